"""What does the memory probe report about a rank?

`worker/probes/memory` hands over one `StepMemory` for each training step, with start-up in the first. They
are stored as JSON, in a run's results or in a recording, and `values/memory.py` reads them. All sizes are
bytes in live tensors. docs/memory.md explains phases, kinds and sides.
"""

from typing import Literal, get_args

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.journal import Activity

Phase = Literal["start", "forward", "backward", "step", "evaluation", "save"]
# A storage that fits two kinds gets the earlier one. In fp32, for example, a weight may be its own master.
Kind = Literal["weights", "master weights", "moments", "buckets", "gradients", "activations", "other"]
Side = Literal["device", "host"]
PHASES: tuple[Phase, ...] = get_args(Phase)
KINDS: tuple[Kind, ...] = get_args(Kind)
SIDES: tuple[Side, ...] = get_args(Side)
GIB = 1 << 30
# A line counts as growing once its bytes have risen in this many steps. Fewer would not do, since buffers are
# still being made in the first steps, and a larger batch makes one step hold more.
FEWEST_RISES = 3
# A hollow run takes the attention kernel that torch would choose on an Ampere or a Volta card, or else always
# a fused one, or always the math kernel.
KERNELS = ("ampere", "volta", "fused", "math")
# A hollow run has neither values nor a GPU. The prediction states which of these it had to assume instead.
Assumption = Literal["balanced routing", "math for bf16", "math for grouped queries"]


class Allocated(TypedDict):
    """The bytes of one kind that one line of source made.

    What one of autograd's own nodes made has the file "autograd", the line 0 and the node's name.
    """

    file: str
    line: int
    function: str
    kind: Kind
    side: Side
    bytes: int


class Counters(TypedDict):
    """The readings of torch's CUDA allocator. The largest values are those since the process began."""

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
    """The readings as the phase ended, or None without CUDA."""


class Peak(TypedDict):
    """What was live at the highest moment that a phase has had so far."""

    phase: Phase
    side: Side
    kinds: dict[Kind, int]
    lines: list[Allocated]
    """The lines that hold the most, largest first."""


class Moment(TypedDict):
    """One point of the timeline."""

    step: int
    phase: Phase
    device: list[int]
    """The bytes of each kind, in the order of `KINDS`."""
    host: int


class Outlook(TypedDict):
    """What a hollow run can tell of a GPU beyond its own tensors."""

    reserved: int
    """The most that the caching allocator would hold."""
    rank_of_largest_piece: int | None
    """Under ZeRO-1 and 2, this rank owns the largest piece of any one tensor."""
    assumptions: list[Assumption]


class Holder(TypedDict):
    """What keeps alive the tensors of a line that grows."""

    file: str
    line: int
    function: str
    name: str | None
    """The variable, attribute or hook.

    It is None if no tensor in Python has their storage, as when autograd has saved it.
    """


class LeftOver(TypedDict):
    """The optimizers of engines that were deleted or destroyed, and that still hold memory at the end."""

    engines: int
    bytes: int
    were_destroyed: bool
    """Whether `destroy` was called on every one of them."""
    holder: str | None
    """The variable or hook that keeps the first of them alive, if one was found."""


class Gathered(TypedDict):
    """The most of one ZeRO-3 model that was gathered at once so far, by hand or by DeepSpeed's fetching."""

    bytes: int
    model_bytes: int
    explained_bytes: int
    """The config's limits, the persistent weights and the layers in use account for this much."""
    activity: Activity
    is_by_hand: bool
    """Whether a call such as `GatheredParameters` asked for it, and not DeepSpeed's own fetching."""
    calls: list[str]
    """The last calls that led to a gather by hand, the outer one first."""
    recomputes: bool
    """Whether weights were fetched under gradient checkpointing."""


class StepMemory(TypedDict):
    """What the probe saw from one step's first forward pass up to the next step's."""

    spans: list[Span]
    peaks: list[Peak]
    """One for each phase and side that rose higher than in any step before."""
    timeline: list[Moment]
    """It is empty after the first few steps."""
    change: list[Allocated] | None
    """What each line gained or lost by the start of the next step. The first and the last step have None."""
    outlook: NotRequired[Outlook]
    """Only the last step of a hollow run has it."""
    holders: NotRequired[list[Holder]]
    left_over: NotRequired[LeftOver]
    gathered: NotRequired[list[Gathered]]
