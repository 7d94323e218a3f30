"""Why did a rank of a watched command raise its error?

An error's message is never recorded, as it may hold a path or a sample. The rank writes a `ErrorState`
instead (`contract/failure.py`): which function raised, which tensors the failing statement names, and which
types or sizes the message spoke of. `explain` tries the known reasons on that, in order, and
`wording_raising.py` words the first that fits. Nothing is run again to prove it. docs/hangs.md lists the
reasons.
"""

from dataclasses import dataclass
from enum import Enum

from dsrepro.contract.failure import SCRIPT, ErrorState, Oddity, Operand
from dsrepro.contract.journal import PASS_MARK
from dsrepro.values.journals import Journal

DEEPSPEED = "deepspeed"
# What these lack is a slip of whoever asks for it, and says nothing of versions.
_UNVERSIONED_PACKAGES = (SCRIPT, "__main__", "builtins")


class ErrorReason(Enum):
    """Why an error was raised. Each value is the `kind` of the cause that a finding gives."""

    NO_ENGINE = "partitioned model without an engine"
    NOT_GATHERED = "weight not gathered"
    EMPTY_TENSOR = "empty tensor under ZeRO-3"
    OTHER_DTYPE = "unequal types"
    OTHER_DEVICE = "unequal devices"
    ODD_TENSOR = "unusual tensor"
    DETACHED_LOSS = "loss without a gradient"
    LATE_WEIGHT = "weight added after initialize"
    UNREDUCED = "unused weights under DDP"
    OTHER_PATH = "modules change between passes"
    WRONG_OBJECT = "wrapper and model mixed up"
    LACKING = "missing in that version"
    REFUSED = "refused by DeepSpeed"


# Only the script can bring these about.
_ALWAYS_THE_SCRIPTS = (
    ErrorReason.NO_ENGINE,
    ErrorReason.DETACHED_LOSS,
    ErrorReason.LATE_WEIGHT,
    ErrorReason.UNREDUCED,
)
# These are the script's doing if its own code raised the error. Otherwise they, like the remaining reasons,
# can as well be a front end's doing, or a limit of DeepSpeed's.
_THE_RAISERS = (
    ErrorReason.NOT_GATHERED,
    ErrorReason.OTHER_DTYPE,
    ErrorReason.OTHER_DEVICE,
    ErrorReason.WRONG_OBJECT,
    ErrorReason.LACKING,
)


@dataclass(frozen=True)
class ExplainedError:
    """An error, with the reason that its rank's state shows."""

    reason: ErrorReason
    scene: ErrorState
    names: tuple[str, ...] = ()
    """The weights, modules or types that the reason is about."""

    @property
    def origin(self) -> str | None:
        """This is "your_code" where only the script can have done it, and otherwise None."""
        script_raised_it = self.scene["raiser"]["package"] == SCRIPT
        if self.reason in _ALWAYS_THE_SCRIPTS or (self.reason in _THE_RAISERS and script_raised_it):
            return "your_code"
        return None


def explain(scene: ErrorState, journal: Journal) -> ExplainedError | None:
    """Returns the first reason that fits, given the journal of the rank that raised.

    What the failing statement itself shows goes before what is merely unusual in the run.
    """
    if scene["unreduced_weights"]:
        return ExplainedError(ErrorReason.UNREDUCED, scene, tuple(scene["unreduced_weights"]))
    if scene["has_detached_loss"]:
        return ExplainedError(ErrorReason.DETACHED_LOSS, scene)
    if scene["missing"] and "held_by" in scene["missing"]:
        return ExplainedError(ErrorReason.WRONG_OBJECT, scene)
    return (
        _explain_by_versions(scene)
        or _explain_by_partitioned_weight(scene)
        or _explain_by_empty_size(scene)
        or _explain_by_types(scene)
        or _explain_by_devices(scene)
        or _explain_by_unusual_tensor(scene)
        or _explain_within_deepspeed(scene, journal)
    )


def odd_operand(scene: ErrorState) -> tuple[Operand, Oddity] | None:
    """Finds a tensor of the failing statement that is unusual in the very way that the message speaks of."""
    for operand in scene["operands"]:
        for oddity in operand.get("oddities", []):
            if oddity in scene.get("shown_oddities", []):
                return operand, oddity
    return None


def _explain_by_versions(scene: ErrorState) -> ExplainedError | None:
    """Finds that one package asks another for something that the installed version lacks."""
    missing = scene["missing"]
    if not missing:
        return None
    owner = missing["owner"]["package"]
    asker = scene["raiser"]["package"]
    if owner in _UNVERSIONED_PACKAGES or owner == asker or not missing["owner"]["version"]:
        return None
    # A script's own typing error in a call of torch has nothing to do with versions.
    if asker == SCRIPT and owner != DEEPSPEED:
        return None
    # DeepSpeed asks torch's tensors and modules for attributes that it has given them itself.
    if asker == DEEPSPEED and owner == "torch" and "." not in missing["owner"]["name"]:
        return None
    return ExplainedError(ErrorReason.LACKING, scene)


def _explain_by_partitioned_weight(scene: ErrorState) -> ExplainedError | None:
    """Finds that the statement uses a weight that ZeRO-3 has not gathered."""
    # DeepSpeed's own statements work on partitioned weights all the time.
    if scene["raiser"]["package"] == DEEPSPEED:
        return None
    partitioned = [operand["name"] for operand in scene["operands"] if operand["is_partitioned"]]
    if not partitioned or scene["missing"]:
        return None
    # Only an engine puts the hooks on a model that gather its weights.
    is_running = scene["module"] and scene["activity"] in ("forward", "generating")
    reason = ErrorReason.NO_ENGINE if is_running and not scene["is_held"] else ErrorReason.NOT_GATHERED
    return ExplainedError(reason, scene, (partitioned[0],))


def _explain_by_empty_size(scene: ErrorState) -> ExplainedError | None:
    """Finds a size of 0 in the message, which is what ZeRO-3 leaves in place of a partitioned weight."""
    if scene["shows_empty_size"] and (scene["has_partitioned_weights"] or scene["stage"] == 3):
        return ExplainedError(ErrorReason.EMPTY_TENSOR, scene)
    return None


def _explain_by_types(scene: ErrorState) -> ExplainedError | None:
    """Finds that the engine has chosen one of the types that the message sets against each other."""
    in_message = scene["shown_dtypes"]
    engine_dtype = scene["dtype"]
    if scene["stage"] is None or engine_dtype not in in_message:
        return None
    # The model would be in fp32 without the engine too.
    if in_message == ["float32"]:
        return None
    other_dtypes = tuple(dtype for dtype in in_message if dtype != engine_dtype)
    return ExplainedError(ErrorReason.OTHER_DTYPE, scene, other_dtypes)


def _explain_by_devices(scene: ErrorState) -> ExplainedError | None:
    # A single number may be on the CPU beside tensors on any device.
    devices = {operand["device"] for operand in scene["operands"] if operand["shape"]}
    if scene["shows_device"] and len(devices) > 1:
        return ExplainedError(ErrorReason.OTHER_DEVICE, scene)
    return None


def _explain_by_unusual_tensor(scene: ErrorState) -> ExplainedError | None:
    return ExplainedError(ErrorReason.ODD_TENSOR, scene) if odd_operand(scene) else None


def _explain_within_deepspeed(scene: ErrorState, journal: Journal) -> ExplainedError | None:
    """Explains an error of DeepSpeed's own by what is unusual in the run, or by what it was asked to do."""
    if scene["raiser"]["package"] != DEEPSPEED:
        return None
    if scene["late_weights"]:
        return ExplainedError(ErrorReason.LATE_WEIGHT, scene, tuple(scene["late_weights"]))

    # ZeRO-3 prefetches weights by the order in which the modules ran in an earlier pass.
    if scene["stage"] == 3 and scene["activity"] in ("forward", "backward", "evaluating", "generating"):
        called = [name for collective in journal.collectives for name in collective.modules]
        changed = _first_changed_modules([*called, *scene["latest_modules"]])
        if changed:
            return ExplainedError(ErrorReason.OTHER_PATH, scene, changed)

    # Deep inside DeepSpeed an assertion is about its own state. It is about what was asked only in the very
    # function that was called, or before there is an engine.
    is_about_request = scene["entry"] == scene["raiser"] or scene["stage"] is None
    if scene["refused_by"] is not None and is_about_request:
        return ExplainedError(ErrorReason.REFUSED, scene, tuple(scene["refused_by"]))
    return None


def _first_changed_modules(called: list[str]) -> tuple[str, ...]:
    """Finds where the latest forward pass leaves the path of the same model's pass before.

    It returns the module that the latest pass ran and the one that the earlier ran there, or else nothing.
    """
    starts = [place for place, name in enumerate(called) if name.startswith(PASS_MARK)]
    starts_of_same_model = [place for place in starts if called[place] == called[starts[-1]]]
    if len(starts_of_same_model) < 2:
        return ()
    earlier_start, latest_start = starts_of_same_model[-2:]
    earlier_end = starts[starts.index(earlier_start) + 1]
    for latest, earlier in zip(called[latest_start:], called[earlier_start:earlier_end], strict=False):
        if latest != earlier:
            return latest, earlier
    return ()
