"""What does the witness hand to the judge?

The *witness* is a second model in plain PyTorch. Once the ranks of our own loop have ended, it takes the
engine's weights from before each recorded step, and repeats that step (`worker/witness.py`). What it finds is
plain JSON of these shapes, in which arrays are packed as in `recording.py`:

    WitnessFile
      WitnessResult        The run as a whole.
        WitnessedStep      One for each step.
          ParameterGroup   What the update should use.
          WitnessPasses    The forward and backward passes, in the first steps only.
          Orthogonalized   For Muon only.
"""

from typing import Any, TypedDict

from dsrepro.contract.recording import Buffer, Forward, Packed, Picks, Term

WITNESS_FILE = "witness.json"


class ParameterGroup(TypedDict):
    """What one parameter group's next update should use."""

    lr: float
    settings: dict[str, Any]
    """These go by torch's names, such as `betas`. `decoupled` says whether the decay is AdamW's."""


class WitnessPasses(TypedDict):
    """The witness's forward and backward passes for one step, from the engine's weights."""

    buffers: dict[str, Buffer]
    """These are as the step found them."""
    forwards: list[Forward]
    terms: list[Term]
    norm: float
    """The exact norm of the step's gradient, before clipping."""
    noise: Packed
    """The sketch of how the gradient changes under another loss scale, which only rounding can cause."""
    gradient_is_lost: bool
    """Whether the gradient overflows under a loss scale of 1 too."""
    non_finite: str | None
    """The first quantity that is not finite, if any is."""


class Orthogonalized(TypedDict):
    """How the engine moved Muon's matrices, against how the witness did. They are compared whole."""

    gaps: dict[str, float]
    """By matrix, this is the gap between the two updates, as a share of the witness's."""
    floors: dict[str, float]
    """By matrix, this is the gap that rounding the weights can leave."""
    factor: float
    """A mirror clipped the update by this factor. Without one it is 1."""


class WitnessedStep(TypedDict):
    """What one step should have done."""

    samples: list[list[int]]
    """The samples of each micro-batch, rank after rank."""
    groups: list[ParameterGroup]
    backward: WitnessPasses | None
    """This is None in the steps whose passes the witness did not repeat."""
    after: Picks | None
    """Where the judge has no formula for the optimizer, this is what the witness's own update left."""
    orthogonalized: Orthogonalized | None


class Split(TypedDict):
    """How far the mean gradient of some micro-batches is from that of the same samples as one batch.

    They differ if the loss is a mean over tokens whose counts differ. That is no fault of an engine's.
    """

    micro_batches: int
    gaps: list[float]
    """There is a relative gap for each of the first steps."""


class WitnessResult(TypedDict):
    """All that the witness found in one run."""

    absence: str | None
    """Why the witness could not run its passes, if it could not."""
    steps: list[WitnessedStep]
    """These are empty if it could not be built."""
    clipping: float
    """The limit that the gradient should be clipped to, or 0 for none."""
    group_of: dict[str, int]
    """For each tensor, this is its place in a step's `groups`."""
    counts: dict[str, int]
    """For each tensor, this is how many steps the optimizer had taken before training."""
    initial: Picks
    """The weights and moments that training should start from."""
    split: Split | None
    """This is None unless the gap is large enough to mention."""
    trainers_factor: float | None
    """Trainer's loss as a multiple of the model's own, if that is not about 1."""


class WitnessFile(TypedDict):
    """What the witness's process writes to WITNESS_FILE."""

    witnessed: WitnessResult
    patches: dict[str, str]
    ran_out: bool
    """Whether it ran out of memory, which it might not another time."""


def empty_witness_result(clipping: float, absence: str | None = None) -> WitnessResult:
    """Returns the result of a witness that has repeated no step, either so far or because of `absence`."""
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
