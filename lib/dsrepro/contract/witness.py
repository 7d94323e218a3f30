"""What the witness, a second model in plain PyTorch, makes of the steps that were recorded."""

from typing import Any, TypedDict

from dsrepro.contract.recording import Buffer, Forward, Packed, Picks, Term

WITNESS_FILE = "witness.json"


class ParameterGroup(TypedDict):
    """What one parameter group's next update should use."""

    lr: float
    settings: dict[str, Any]


class WitnessPasses(TypedDict):
    """The second model's passes, from the engine's weights."""

    buffers: dict[str, Buffer]
    forwards: list[Forward]
    terms: list[Term]
    norm: float
    noise: Packed
    """How the gradient changes under another loss scale."""
    gradient_is_lost: bool
    """Whether it overflows under a loss scale of 1 too."""
    non_finite: str | None


class Orthogonalized(TypedDict):
    """How the engine moved Muon's matrices, against the second model."""

    gaps: dict[str, float]
    floors: dict[str, float]
    """The gap that rounding the weights can leave."""
    factor: float
    """A mirror clipped the update by this."""


class Expected(TypedDict):
    samples: list[list[int]]
    groups: list[ParameterGroup]
    backward: WitnessPasses | None
    after: Picks | None
    """Where the judge has no formula for the optimizer, this is the second model's own update."""
    orthogonalized: Orthogonalized | None


class Split(TypedDict):
    micro_batches: int
    gaps: list[float]
    """There is one for each of the first steps."""


class WitnessResult(TypedDict):
    absence: str | None
    """Why the second model ran no forward pass."""
    steps: list[Expected]
    """These are empty if it could not be built."""
    clipping: float
    group_of: dict[str, int]
    counts: dict[str, int]
    """The optimizer's steps before training."""
    initial: Picks
    split: Split | None
    trainers_factor: float | None
    """How many times the model's own loss Trainer's is, if that is not about 1."""


class WitnessFile(TypedDict):
    """This is what WITNESS_FILE holds."""

    witnessed: WitnessResult
    patches: dict[str, str]
    ran_out: bool
    """Whether it ran out of memory, which it might not another time."""


def empty_witness_result(clipping: float, absence: str | None = None) -> WitnessResult:
    return {
        "absence": absence,
        "steps": [],
        "clipping": clipping,
        "group_of": {},
        "counts": {},
        "initial": {},
        "split": None,
        "trainers_factor": None,
    }
