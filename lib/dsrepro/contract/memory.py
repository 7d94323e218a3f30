"""What the memory probe hands over: one stretch for each training step, with start-up in the first."""

from typing import Literal, get_args

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.journal import Activity

Phase = Literal["start", "forward", "backward", "step", "evaluation", "save"]
# Where a tensor could be called two things, the earlier holds.
Kind = Literal["weights", "master weights", "moments", "buckets", "gradients", "activations", "other"]
Side = Literal["device", "host"]
PHASES: tuple[Phase, ...] = get_args(Phase)
KINDS: tuple[Kind, ...] = get_args(Kind)
SIDES: tuple[Side, ...] = get_args(Side)
GIB = 1 << 30
# Buffers are still being made in the first steps, and a larger batch makes one step hold more.
FEWEST_RISES = 3
# Attention's kernel is the one that torch chooses on such a card, or else is always fused or always math.
KERNELS = ("ampere", "volta", "fused", "math")
Assumption = Literal["balanced routing", "math for bf16", "math for grouped queries"]


class Allocated(TypedDict):
    """Bytes of one kind that one line made. What a backward formula made has the line 0."""

    file: str
    line: int
    function: str
    kind: Kind
    side: Side
    bytes: int


class Counters(TypedDict):
    """CUDA's allocator's own. The largest values are since the process began."""

    allocated: int
    most_allocated: int
    most_reserved: int


class Span(TypedDict):
    """One phase of one step, over all its micro-batches. Start-up is step 0."""

    step: int
    phase: Phase
    device_peak: int
    host_peak: int
    device_end: int
    host_end: int
    counters: Counters | None


class Peak(TypedDict):
    """What was live at the highest moment that a phase has had so far."""

    phase: Phase
    side: Side
    kinds: dict[Kind, int]
    lines: list[Allocated]


class Moment(TypedDict):
    step: int
    phase: Phase
    device: list[int]
    """In the order of `KINDS`."""
    host: int


class Outlook(TypedDict):
    """What a hollow run can tell of a GPU beyond its own tensors."""

    reserved: int
    """This is the most that the caching allocator would hold."""
    rank_of_largest_piece: int | None
    """Under ZeRO-1 and 2, this rank owns the largest piece of any one tensor."""
    assumptions: list[Assumption]


class Holder(TypedDict):
    """What keeps the tensors alive that one line makes."""

    file: str
    line: int
    function: str
    name: str | None
    """It is None if no tensor in Python has their storage, as when autograd has saved it."""


class LeftOver(TypedDict):
    """The optimizers of engines that were deleted or destroyed, and that still hold memory at the end."""

    engines: int
    bytes: int
    were_destroyed: bool
    holder: str | None


class Gathered(TypedDict):
    """The most of one ZeRO-3 model that was gathered at once so far, by hand or by DeepSpeed's fetching."""

    bytes: int
    model_bytes: int
    explained_bytes: int
    """The config's limits, the persistent weights and the layers in use account for this much."""
    activity: Activity
    is_by_hand: bool
    calls: list[str]
    """These asked for it by hand, the outer first."""
    recomputes: bool
    """Whether weights were fetched under gradient checkpointing."""


class StepMemory(TypedDict):
    spans: list[Span]
    peaks: list[Peak]
    timeline: list[Moment]
    change: list[Allocated] | None
    """Between the beginnings of this step and the next. None for the first and the last step."""
    outlook: NotRequired[Outlook]
    """Only the last stretch of a hollow run has it."""
    holders: NotRequired[list[Holder]]
    left_over: NotRequired[LeftOver]
    gathered: NotRequired[list[Gathered]]
