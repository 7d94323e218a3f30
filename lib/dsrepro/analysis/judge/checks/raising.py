"""Why a rank raised its error, as far as the state of what it was working on tells."""

from dataclasses import dataclass
from enum import Enum

from dsrepro.contract.failure import SCRIPT, Oddity, Operand, Scene
from dsrepro.contract.journal import PASS_MARK
from dsrepro.values.recording import Journal

DEEPSPEED = "deepspeed"
# What these lack is a slip of whoever asks, and says nothing of versions.
_NO_VERSIONS = (SCRIPT, "__main__", "builtins")


class ErrorReason(Enum):
    """Each value is the kind of a cause."""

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


# The others can as well be a front end's doing, or a limit of DeepSpeed's.
_OF_THE_SCRIPT = (
    ErrorReason.NO_ENGINE,
    ErrorReason.DETACHED_LOSS,
    ErrorReason.LATE_WEIGHT,
    ErrorReason.UNREDUCED,
)
_OF_THE_RAISER = (
    ErrorReason.NOT_GATHERED,
    ErrorReason.OTHER_DTYPE,
    ErrorReason.OTHER_DEVICE,
    ErrorReason.WRONG_OBJECT,
    ErrorReason.LACKING,
)


@dataclass(frozen=True)
class ExplainedError:
    reason: ErrorReason
    scene: Scene
    names: tuple[str, ...] = ()
    """These are the weights, modules or types that the reason is about."""

    @property
    def origin(self) -> str | None:
        is_in_script = self.scene["raiser"]["package"] == SCRIPT
        is_scripts = self.reason in _OF_THE_SCRIPT or (self.reason in _OF_THE_RAISER and is_in_script)
        return "your_code" if is_scripts else None


def explain(scene: Scene, journal: Journal) -> ExplainedError | None:
    """What the failing statement itself shows goes before what is merely unusual in the run."""
    if scene["unreduced_weights"]:
        return ExplainedError(ErrorReason.UNREDUCED, scene, tuple(scene["unreduced_weights"]))
    if scene["has_detached_loss"]:
        return ExplainedError(ErrorReason.DETACHED_LOSS, scene)
    if scene["missing"] and "held_by" in scene["missing"]:
        return ExplainedError(ErrorReason.WRONG_OBJECT, scene)
    is_deepspeeds = scene["raiser"]["package"] == DEEPSPEED
    found = _of_versions(scene)
    # DeepSpeed's own statements work on partitioned weights and on both types all the time.
    if not is_deepspeeds:
        found = found or _of_partitions(scene)
    found = found or _of_empty_size(scene) or _of_types(scene) or _of_devices(scene)
    if not found and odd_operand(scene):
        found = ExplainedError(ErrorReason.ODD_TENSOR, scene)
    return found or (_within_deepspeed(scene, journal) if is_deepspeeds else None)


def odd_operand(scene: Scene) -> tuple[Operand, Oddity] | None:
    """This is a tensor of the failing statement that is unusual in the way that the message speaks of."""
    for operand in scene["operands"]:
        for oddity in operand.get("oddities", []):
            if oddity in scene.get("shown_oddities", []):
                return operand, oddity
    return None


def _of_versions(scene: Scene) -> ExplainedError | None:
    missing = scene["missing"]
    if not missing:
        return None
    owner = missing["owner"]["package"]
    asker = scene["raiser"]["package"]
    # A script's own typing error in a call of torch has nothing to do with versions.
    is_between_packages = owner not in (*_NO_VERSIONS, asker) and (asker != SCRIPT or owner == DEEPSPEED)
    # DeepSpeed asks torch's tensors and modules for attributes that it has given them itself.
    is_deepspeeds_mark = asker == DEEPSPEED and "." not in missing["owner"]["name"] and owner == "torch"
    if not is_between_packages or is_deepspeeds_mark or not missing["owner"]["version"]:
        return None
    return ExplainedError(ErrorReason.LACKING, scene)


def _of_partitions(scene: Scene) -> ExplainedError | None:
    partitioned = tuple(each["name"] for each in scene["operands"] if each["is_partitioned"])
    if not partitioned or scene["missing"]:
        return None
    is_alone = scene["module"] and not scene["is_held"] and scene["activity"] in ("forward", "generating")
    return ExplainedError(
        ErrorReason.NO_ENGINE if is_alone else ErrorReason.NOT_GATHERED, scene, partitioned[:1]
    )


def _of_empty_size(scene: Scene) -> ExplainedError | None:
    if scene["shows_empty_size"] and (scene["has_partitioned_weights"] or scene["stage"] == 3):
        return ExplainedError(ErrorReason.EMPTY_TENSOR, scene)
    return None


def _of_types(scene: Scene) -> ExplainedError | None:
    """The engine must have chosen one of the types that the message sets against each other."""
    shown = scene["shown_dtypes"]
    if scene["stage"] is None or scene["dtype"] not in shown:
        return None
    if len(shown) == 1 and scene["dtype"] == "float32":
        return None
    return ExplainedError(
        ErrorReason.OTHER_DTYPE, scene, tuple(each for each in shown if each != scene["dtype"])
    )


def _of_devices(scene: Scene) -> ExplainedError | None:
    # A single number may be on the CPU beside tensors on any device.
    tensors: list[Operand] = [each for each in scene["operands"] if each["shape"]]
    if scene["shows_device"] and len({each["device"] for each in tensors}) > 1:
        return ExplainedError(ErrorReason.OTHER_DEVICE, scene)
    return None


def _within_deepspeed(scene: Scene, journal: Journal) -> ExplainedError | None:
    if scene["late_weights"]:
        return ExplainedError(ErrorReason.LATE_WEIGHT, scene, tuple(scene["late_weights"]))
    if scene["stage"] == 3 and scene["activity"] in ("forward", "backward", "evaluating", "generating"):
        called = [name for collective in journal.collectives for name in collective.modules]
        changed = _where_passes_part([*called, *scene["latest_modules"]])
        if changed:
            return ExplainedError(ErrorReason.OTHER_PATH, scene, changed)
    # Deep inside DeepSpeed an assertion is about its own state, and not about what it was asked.
    is_at_the_door = scene["entry"] == scene["raiser"] or scene["stage"] is None
    if scene["refused_by"] is not None and is_at_the_door:
        return ExplainedError(ErrorReason.REFUSED, scene, tuple(scene["refused_by"]))
    return None


def _where_passes_part(called: list[str]) -> tuple[str, ...]:
    """This gives the first module in which the last pass leaves the one before, and the one in its place."""
    starts = [place for place, name in enumerate(called) if name.startswith(PASS_MARK)]
    alike = [place for place in starts if called[place] == called[starts[-1]]]
    if len(alike) < 2:
        return ()
    end_of_earlier = starts[starts.index(alike[-2]) + 1]
    pairs = zip(called[alike[-1] :], called[alike[-2] : end_of_earlier], strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), ())
