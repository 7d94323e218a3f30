"""What the recorder writes in each rank: a header, and a line for each step. All of it is plain JSON.

Our own loop and a watched script give the same lines. What only one of the two drivers can know is under
`loop` or `script`, and the other of those is None.
"""

import base64
import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

# pydantic checks no other TypedDict before Python 3.12. torch brings this one along.
from typing_extensions import NotRequired, TypedDict

from dsrepro.contract import memory
from dsrepro.contract.failure import Scene, SetUp
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Misplaced, Refusal, Removed, Saved

NO_GRADIENT = -1.0
"""This stands in place of the norm of a tensor that a backward pass did not reach."""
NO_GROUP = -1
MOST_MICRO_BATCHES = 10_000
MOST_SAMPLES = 512
OUTPUT_SUMS = 8
MOST_PLACES = 30
MOST_OPTIMIZERS = 16
SCALAR_STATE = ("mu_product", "eta", "mu")
"""NAdam and ASGD keep these as one number for each tensor. Each of that tensor's picks repeats it."""

Packed = str
"""An array of fp32 in base64."""
Picks = dict[str, Packed]
"""The picked elements of the master weights, under `weight`, and of each of the optimizer's moments."""
Totals = Packed
"""Two numbers for each tensor or segment: a signed sum of all its elements, and the size of such a sum."""
Settings = dict[str, float | bool | list[float]]
"""The settings of one parameter group."""
TorchOptimizer = Literal[
    "ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"
]
"""The classes in torch.optim that treat each element by itself."""
Quantity = Literal["loss", "gradient", "update"]
QUANTITIES: tuple[Quantity, ...] = ("loss", "gradient", "update")
Action = Literal[
    "zeroes_gradients",
    "edits_gradients",
    "edits_update",
    "sets_learning_rate",
    "steps_scheduler",
    "bypasses_engine",
    "overruns",
    "bypasses_ddp",
    "evaluation_mode",
    "keeps_others_gradient",
    "other_boundary",
    "does_not_accumulate",
]
"""What a script did beside DeepSpeed, or between its backward pass and its update.

It `overruns` with more backward passes than the config's accumulation, and no boundary set by hand.
It `edits_update` with a hook on the optimizer's step, or by changing a weight once the step has begun.
It `keeps_others_gradient` if a backward pass that was for another optimizer is still in this one's gradient.
It has an `other_boundary` if accelerate ends its steps at other micro-batches than the engine.
It `does_not_accumulate` if accelerate has the engine update after one micro-batch, whatever its config says.
"""
Evenness = Literal["even", "uneven", "nested", "doubtful"]
"""Whether DeepSpeed's hooks on the outputs gave each part of the loss its factor once."""


class Resolution(TypedDict):
    """How much of a run is kept. `grid.py` chooses it, and explains sketches and picks."""

    blocks: int
    widest_row: int
    picks: int
    picks_by_name: bool
    """Otherwise a tensor's picks depend on its size alone, so that wrappers may rename it."""
    terms: int
    """A rank with more micro-batches than this pools some of them."""
    first_steps: int | None
    """So many steps are detailed before gaps begin. None means that all are."""
    read: NotRequired[int]
    """The sketches of format 1 read only so many elements of each block."""


class Segment(TypedDict):
    """A stretch of one tensor that one rank's optimizer holds."""

    name: str
    start: int
    length: int
    holder: int
    """Segments with the same number lie in one flat tensor."""


class Loop(TypedDict):
    """What our own loop was asked to do."""

    recipe: dict[str, Any]
    follows_recipe: bool
    """Whether the recipe alone says what the optimizer should do."""
    asked_groups: list[dict[str, Any]] | None
    """The parameter groups that a hook handed to DeepSpeed."""
    saved_buffers: list[str]
    muon_matrices: list[str]
    is_given_updates: bool
    """Whether those reach the optimizer orthogonalized, as under ZeRO, so that their gradient is not seen."""


class Script(TypedDict):
    """What a watched script asked for, and where it ran."""

    config: dict[str, Any]
    """This is as DeepSpeed was given it, without free text."""
    known_keys: list[str]
    optimizer_of_config: bool
    scheduler_of_config: bool
    has_scheduler: bool
    asked: list[Settings]
    asked_of: list[int]
    """For each tensor, this is its group among `asked`, or `NO_GROUP`."""
    started: list[Settings]
    """The optimizer's groups once the engine was built."""
    early_steps: int
    """The steps that the optimizer took while the engine was built."""
    provenance: dict[str, str]
    patches: dict[str, str]
    resumed_after: NotRequired[int]
    """So many updates had been made before the first step, by what was loaded."""
    watches: NotRequired[list[str]]
    """The hidden folders that this rank saw, one for each node. They tell its run from any other."""
    lost_draws: NotRequired[list[str]]
    """These weights were given random values while ZeRO-3 had them partitioned, which changes nothing."""
    stored_as: NotRequired[dict[str, str]]
    """For each type in which this rank keeps trained weights between steps, this names the first."""
    is_causal: NotRequired[bool]
    """Whether the model's class is named as one that predicts the next token."""


class Header(TypedDict):
    row: Literal["header"]
    rank: int
    ranks: int
    data_rank: int
    stage: int
    """The rank's place in a pipeline."""
    engine: str
    device: str
    resolution: Resolution
    sizes: dict[str, int]
    """The trained tensors, in the order of this rank's sketches."""
    types: dict[str, str]
    """Those of them that this rank computes with, and their types."""
    master_type: str
    segments: list[Segment]
    partitioned: bool
    born_partitioned: bool
    """Whether the model was built under zero.Init, which draws other weights than a second model would."""
    has_formula: bool
    """Whether the optimizer is Adam or SGD, whose update the judge works out itself."""
    torch_optimizer: NotRequired[TorchOptimizer | None]
    """Otherwise this is the class that the judge can run on the picks, if there is one."""
    is_fitted: NotRequired[bool]
    """Whether it is LBFGS or a script's own lines, whose moves the judge fits to the gradients."""
    settings: dict[str, Any]
    loop: Loop | None
    script: Script | None


class Buffer(TypedDict):
    dtype: str
    sketch: Packed


class State(TypedDict):
    """What a rank holds before or after an update. Whatever was not read is empty."""

    picks: Picks
    """A rank whose optimizer only repeats rank 0's leaves these out."""
    totals: Totals
    """These are of the master weights, by segment."""
    model_picks: Packed
    """These are of the weights that the forward pass uses, if the rank holds them whole."""
    model_totals: Totals
    buffers: dict[str, Buffer]


class Term(TypedDict):
    """One rank's gradient for one or more micro-batches, as autograd made it."""

    rank: int
    micros: list[int]
    sketch: Packed
    norms: Packed
    largest: float
    """The largest element is only taken in fp16, where it decides whether a sum overflows."""
    excess: NotRequired[float]
    """The engine put so many times the promised factor on this backward pass."""


class Given(TypedDict):
    """What reached the optimizer, after reduction, unscaling and clipping."""

    sketch: Packed
    picks: Packed
    norms: Packed
    groups: list[int]
    """For each segment, as `norms` is. It is `NO_GROUP` where the optimizer got no gradient."""
    change: Totals
    """What the formula makes of every element of each segment, under the optimizer's own settings."""


class Detail(TypedDict):
    """The part of a step that is dear to read, and so is read in only some steps of a long run."""

    before: State | None
    """None means that it is what the step before left."""
    after: State
    was_loaded: bool
    counts: list[int] | None
    """For each segment, this is how many steps the optimizer had taken."""
    terms: list[Term]
    gradient_type: str
    given: Given | None
    groups: list[Settings]
    next_loss_scale: float
    paused: list[str]
    """The trained tensors that were frozen in this step."""
    moved_frozen: list[str]


class Forward(TypedDict):
    rank: int
    micro: int
    samples: list[int]
    inputs: str
    outputs: str
    """This is a fingerprint, as `inputs` is."""
    loss: float


class LoopStep(TypedDict):
    forwards: list[Forward]
    passes: int
    """How often the model was called."""
    in_training_mode: bool


class Output(TypedDict):
    sums: Packed
    """These are signed sums of what a module gave, then its squared norm, then the count of elements."""
    dtype: str
    by_sample: bool
    """Whether they are the same however the batch is split and padded."""


class Passes(TypedDict):
    """What a watched script's forward and backward passes were seen to do, in a detailed step."""

    losses: list[float]
    inputs: list[str]
    """There is a hash for each micro-batch."""
    samples: list[str]
    """And there is one for each sample, up to a limit."""
    labels: NotRequired[dict[str, int]]
    """This is a hash of each sample with its labels, under `given` to the model or `scored` by the loss."""
    label_shifts: NotRequired[list[int]]
    """At each of these distances ahead, the input has the very token that a position is scored on."""
    has_label_count: NotRequired[bool]
    """Whether Trainer had `num_items_in_batch`, and so takes the step's losses to add up to a mean."""
    ignores_label_count: NotRequired[bool]
    """Whether Trainer had `num_items_in_batch`, and the model was not given it."""
    has_void_term: NotRequired[bool]
    """Whether a single number that the model gave went into each loss with a factor of zero."""
    batch: int
    input_type: str
    """It is `derived` for floats that another module may have made, and that may differ by rounding."""
    outputs: dict[str, Output]
    """These are kept in the first step, in the order in which the modules ended."""
    routing: dict[str, tuple[float, float]]
    """So are, for each MoE gate, the places that experts gave to tokens, and the tokens."""
    random_state: str | None
    """It is only kept if the forward pass drew from it."""
    divisors: list[float]
    """These are of the losses whose last operator divides."""
    cross_entropy: float | None
    """The sum over the labels that were scored."""
    scaling: Evenness
    clipping: float
    schedule_positions: tuple[int | None, int | None]
    """These are before and after the update."""


class Untrained(TypedDict):
    """A weight that was frozen at the start and now gets a gradient, though no optimizer holds it."""

    name: str
    was_handed_over: bool


class Miscount(TypedDict):
    """The engine counted to an update by itself, and that holds more or fewer passes than its config says."""

    accumulation: int
    """This is the config's."""
    step_calls: int
    is_averaged: bool
    """Whether the script's and the engine's divisions are seen to come to one by the number of passes."""


class Clip(TypedDict):
    """Beside DeepSpeed, the script asked torch or accelerate to clip the gradient of every trained weight."""

    by: Literal["norm", "value"]
    limit: float
    is_late: bool
    """Whether the engine had already updated, as in accelerate's `backward`. It is of the step before."""


class ScriptStep(TypedDict):
    micro_batches: int
    hits: int
    scored: int
    unlabelled: NotRequired[int]
    """So many micro-batches had a cross-entropy in which every label is ignored."""
    ms: tuple[float, float, float, float]
    """Forward, backward, update, and all since the step before."""
    actions: list[Action]
    untrained: Untrained | None
    stale: NotRequired[list[Misplaced] | None]
    """Under ZeRO-3, these copies were unlike the rank's part as the step began. None if that was not read."""
    passes: Passes | None
    schedule_position: NotRequired[int | None]
    """This is the count of the engine's scheduler, or else of the script's, as the update began."""
    scheduled_lr: NotRequired[float]
    """This is the first rate in the optimizer that this scheduler was given, if the update has another."""
    miscount: NotRequired[Miscount]
    clips: NotRequired[list[Clip]]


class Trace(TypedDict):
    """Where a NaN or an infinity first appears in a rank."""

    quantity: Quantity
    module: str | None
    is_given: bool
    """Whether it came to that module from outside the model: with the data, or from the loss."""
    by_step: list[tuple[int, float]]
    """The module's largest value in the steps before."""
    by_module: list[tuple[str, float]]
    """The largest values of the modules just before it."""
    is_outline: NotRequired[bool]
    """Whether that step kept only what the model's outer modules gave, and no gradient."""
    in_fp16: NotRequired[Literal["infinite", "nan"]]
    """This says what the first value was, if the module that made it computes in fp16."""


class SpoiltState(TypedDict):
    """A part of the optimizer's state that a skipped step did not leave as it was."""

    name: str
    is_finite: bool


class Step(TypedDict):
    row: Literal["step"]
    step: int
    updates: int | None
    """So many steps before this one were not skipped."""
    loss: float | None
    grad_norm: float | None
    lr: float
    """This is the first group's."""
    loss_scale: float
    skipped: bool
    has_finite_weights: bool
    spoilt_state: NotRequired[SpoiltState]
    sample: tuple[float, float] | None
    """The totals of a few elements of the weights that other ranks should hold alike."""
    non_finite: Literal["loss", "gradient", "update", "buffer"] | None
    trace: Trace | None
    detail: Detail | None
    loop: LoopStep | None
    script: ScriptStep | None


class Unfollowed(TypedDict):
    row: Literal["unfollowed"]
    what: str
    origin: Literal["dsrepro", "your_code", "machine"]


class OtherOptimizerLine(TypedDict):
    """In plain PyTorch, each optimizer after the first has lines of its own, as if it were another run."""

    row: Literal["another"]
    optimizer: int
    """They are numbered from 1, in the order in which backward passes reached them."""
    line: Header | Step | Unfollowed


class Aside(TypedDict):
    """A plain torch optimizer has updated weights that the engine does not hold.

    If the engine trains on after that, the two belong together, and an `Unfollowed` line says so.
    """

    row: Literal["aside"]


class Idle(TypedDict):
    """After a backward pass, an optimizer took a step in which none of its weights had a gradient."""

    row: Literal["idle"]


class Raised(TypedDict):
    """An error's message is not kept, as it may hold a path or a sample."""

    row: Literal["raised"]
    error: str
    place: str
    raised_in: Literal["script", "model", "initialize", "engine", "loss_scaler", "collective", "memory"]
    scene: NotRequired[Scene]
    set_up: NotRequired[SetUp]
    refusal: NotRequired[Refusal]


class Exited(TypedDict):
    """The rank ended by itself, and was not killed."""

    row: Literal["exited"]
    has_failed: NotRequired[bool]
    """Whether it asked for an exit code other than 0, which a shell script around it may not pass on."""


class MemoryUse(TypedDict):
    row: Literal["memory"]
    stretch: memory.StepMemory


class TimeUse(TypedDict):
    """In so many steps, the training thread was seen to be in each function for about so long."""

    row: Literal["time"]
    steps: int
    seconds: dict[str, float]


Row = (
    Header
    | Step
    | Unfollowed
    | OtherOptimizerLine
    | Aside
    | Idle
    | Raised
    | Exited
    | MemoryUse
    | Loaded
    | Held
    | Saved
    | Checkpointed
    | Removed
    | TimeUse
)


class PlacedSegment(Segment):
    rank: int
    stage: int


class Lines(TypedDict):
    """One rank's lines in a run of our own loop."""

    header: Header
    steps: list[Step]


def pack(values: Any) -> Packed:
    with np.errstate(over="ignore"):
        return base64.b64encode(np.asarray(values, dtype="<f4").tobytes()).decode()


def unpack(packed: Packed) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed), dtype="<f4").astype(float)


def lines_path(folder: Path, rank: int) -> Path:
    return folder / f"recording{rank}.jsonl"


def read_lines(folder: Path, rank: int) -> Lines:
    header, *steps = map(json.loads, lines_path(folder, rank).read_text().splitlines())
    return {"header": header, "steps": steps}


def first_holders(headers: list[Header]) -> list[list[bool]]:
    """For each rank's segments, this says whether no earlier rank has the same one."""
    first: dict[tuple[str, int], int] = {}
    return [
        [first.setdefault((each["name"], each["start"]), rank) == rank for each in header["segments"]]
        for rank, header in enumerate(headers)
    ]


def layout_of(headers: list[Header]) -> list[PlacedSegment]:
    """These segments hold each element once."""
    return [
        {**segment, "rank": header["data_rank"], "stage": header["stage"]}
        for header, firsts in zip(headers, first_holders(headers), strict=True)
        for segment, is_first in zip(header["segments"], firsts, strict=True)
        if is_first
    ]


def covers(layout: list[PlacedSegment], sizes: dict[str, int]) -> bool:
    return sum(segment["length"] for segment in layout) == sum(sizes.values())
