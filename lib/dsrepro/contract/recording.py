"""The schema of a recording: what each rank writes of its training, and so what the judge has to go by.

A rank writes one `Header`, and then a `Step` for each optimizer step. All of it is plain JSON, one object to
a line, whose key `row` says which kind of line it is. `Row` lists the kinds.

    Header               the tensors, and which segments of them this rank's optimizer holds
    Step                 the loss, the norm and the learning rate
      detail             only in the steps that are read in detail:
        before           the weights and the optimizer's state, before the update
        terms            each micro-batch's gradient, as autograd made it
        given            the gradient that reached the optimizer
        after            the weights and the optimizer's state, after the update

The judge checks that the `terms` of all ranks add up to `given`, and that `given` leads from `before` to
`after`. Our own loop and a watched script give the same lines. What only one of the two drivers can know is
under `loop` or `script`, and the other of those is None.

No tensor is kept whole. These stand for it, and `grid.py` chooses them:

- A *sketch* cuts the flattened tensor into blocks, and has a sum with random signs for each. It is linear.
- *Totals* are two numbers: one such sum over all the elements, and the size that such a sum has.
- *Picks* are single elements, at fixed places.

"For each tensor" means in the order of `Header.sizes`, and "for each segment" in that of `Header.segments`.
Steps count from 1. Ranks and micro-batches count from 0. Types have torch's names, such as "bfloat16".
"""

import base64
import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

# pydantic checks no other TypedDict before Python 3.12. torch brings this one along.
from typing_extensions import NotRequired, TypedDict

from dsrepro.contract import memory
from dsrepro.contract.failure import ErrorState, SetUp
from dsrepro.contract.job import Config
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Misplaced, Refusal, Removed, Saved

NO_GRADIENT = -1.0
"""This stands in place of the norm of a tensor that a backward pass did not reach."""
NO_GROUP = -1
"""This stands in place of the number of a parameter group, where there is none."""
MOST_MICRO_BATCHES = 10_000
"""`watch` stops following a script after this many backward passes with no update."""
MOST_SAMPLES = 512
"""A step keeps the hashes of at most this many samples."""
OUTPUT_SUMS = 8
"""A module's output is kept as this many signed sums."""
MOST_PLACES = 30
"""`TimeUse` names at most this many functions."""
MOST_OPTIMIZERS = 16
"""`watch` follows at most this many optimizers of one script."""
SCALAR_STATE = ("mu_product", "eta", "mu")
"""NAdam and ASGD keep these as one number for each tensor. Each of that tensor's picks repeats it."""

Packed = str
"""A flat array of little-endian fp32, in base64. `unpack` reads it."""
Picks = dict[str, Packed]
"""The picked elements of the master weights, under `weight`, and of each moment, under its key in the
optimizer's state. Each array has the picks of every segment end to end, as `Grid.picks_in` places them.
"""
Totals = Packed
"""An array of shape (tensors or segments, 2), flattened. Each row has a signed sum of all the elements, and
then an estimate of their norm, which is the size that such a sum has.
"""
Settings = dict[str, float | bool | list[float]]
"""The numeric settings of one parameter group, such as `lr`, `betas` and `weight_decay`."""
TorchOptimizer = Literal[
    "ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"
]
"""The classes in torch.optim that treat each element by itself."""
Quantity = Literal["loss", "gradient", "update"]
"""The stages of a step in which a NaN can be traced: the forward pass, the backward pass and the update."""
TRACED_QUANTITIES: tuple[Quantity, ...] = ("loss", "gradient", "update")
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
"""What a watched script did that may explain a difference.

- `zeroes_gradients`: it cleared the gradients between a backward pass and the update.
- `edits_gradients`: it changed them there in another way.
- `edits_update`: it hooked the optimizer's step, or changed a weight once the step had begun.
- `sets_learning_rate`: it changed a group's rate between two of the engine's updates.
- `steps_scheduler`: it stepped the engine's scheduler itself.
- `bypasses_engine`: neither its forward nor its backward pass went through the engine.
- `overruns`: it ran more backward passes than the config's accumulation, and set no boundary by hand.
- `bypasses_ddp`: it called the model inside DDP's wrapper, and not the wrapper.
- `evaluation_mode`: it trained in evaluation mode, with layers such as dropout for which that matters.
- `keeps_others_gradient`: a backward pass that was for another optimizer is still in this one's gradient.
- `other_boundary`: accelerate ends its steps at other micro-batches than the engine.
- `does_not_accumulate`: accelerate has the engine update after one micro-batch, whatever its config says.
"""
Evenness = Literal["even", "uneven", "nested", "doubtful"]
"""Whether DeepSpeed's hooks on the model's outputs scaled each path from the loss to a weight alike, once.

- `even`: they did.
- `uneven`: a path through one of the outputs got another factor than the others.
- `nested`: the paths got one factor, but from more than one hook.
- `doubtful`: the odd path passes no output. Such a term is often multiplied by zero, and then does no harm.
"""


class Resolution(TypedDict):
    """How much of a run is kept. `grid.py` chooses it, and explains sketches and picks."""

    blocks: int
    """A tensor's sketch has at most this many blocks."""
    widest_row: int
    """A block is summed as rows that share their signs. A row has at most this many elements."""
    picks: int
    """At most this many elements of each tensor are picked, besides those at the ends of a segment."""
    picks_by_name: bool
    """Whether a tensor's name decides its picks. Otherwise only its size does, so it may be renamed."""
    terms: int
    """A rank with more micro-batches than this pools some of them."""
    first_steps: int | None
    """This many steps are read in detail before gaps begin. None means that all are."""
    read: NotRequired[int]
    """Only format 1 has this. Its sketches read just this many elements of each block."""


class Segment(TypedDict):
    """A shard: `length` elements of the flattened tensor `name`, from `start`, in a rank's optimizer."""

    name: str
    start: int
    length: int
    holder: int
    """Segments with the same number lie in one of the optimizer's flat tensors."""


class Loop(TypedDict):
    """What our own loop was asked to do."""

    recipe: dict[str, Any]
    """The fields of the job's `Recipe`, which is what the config asks for, such as the optimizer."""
    follows_recipe: bool
    """Whether the recipe alone says what the optimizer should do."""
    asked_groups: list[dict[str, Any]] | None
    """The parameter groups that a hook handed to DeepSpeed, each with `names` in place of its `params`."""
    saved_buffers: list[str]
    """The buffers that are in the model's state dict. It is empty unless the run saves and resumes."""
    muon_matrices: list[str]
    """The tensors that Muon should update. It is empty under any other optimizer."""
    is_given_updates: bool
    """Whether Muon's matrices reach the optimizer orthogonalized, as under ZeRO, hiding their gradient."""


class Script(TypedDict):
    """What a watched script asked for, and where it ran."""

    config: Config
    """The config as DeepSpeed was given it, without free text."""
    known_keys: list[str]
    """The top-level keys that this release's config reader asks for. It is empty if they are not known."""
    optimizer_of_config: bool
    """Whether the optimizer comes from the config, as the script handed over none."""
    scheduler_of_config: bool
    """The same for the learning rate's scheduler."""
    has_scheduler: bool
    asked: list[Settings]
    """The settings of each parameter group, as the script asked for them."""
    asked_of: list[int]
    """For each tensor, the index of its group in `asked`, or `NO_GROUP`."""
    started: list[Settings]
    """The settings of the optimizer's groups once the engine was built."""
    early_steps: int
    """How many steps the optimizer took while the engine was built."""
    provenance: dict[str, str]
    """The versions of the packages, and the hardware."""
    patches: dict[str, str]
    """The name of each compatibility patch that dsrepro made, with what it does."""
    resumed_after: NotRequired[int]
    """How many updates had been made before the first step, going by what was loaded."""
    watches: NotRequired[list[str]]
    """The names of the `watch` commands' hidden folders, one for each node. They tell this run from others.
    """
    lost_draws: NotRequired[list[str]]
    """The weights that were given random values while ZeRO-3 had them partitioned, which changes nothing."""
    stored_as: NotRequired[dict[str, str]]
    """For each type in which this rank keeps trained weights between steps, the first such weight's name."""
    is_causal: NotRequired[bool]
    """Whether the model's class is named as one that predicts the next token."""


class Header(TypedDict):
    """A rank's first line. It has what stays the same from step to step."""

    row: Literal["header"]
    rank: int
    ranks: int
    """The number of processes, over all pipeline stages."""
    data_rank: int
    """Which share of each batch this rank works on. Outside a pipeline it is `rank`."""
    stage: int
    """The rank's stage in a pipeline, or 0. ZeRO's stage is in `settings`."""
    engine: str
    """What drives the training, such as "deepspeed" or "ddp"."""
    device: str
    """The type of the device, such as "cpu" or "cuda"."""
    resolution: Resolution
    sizes: dict[str, int]
    """The number of elements in each trained tensor as a whole, in the order of this rank's sketches."""
    types: dict[str, str]
    """The type of each trained tensor that this rank computes with."""
    master_type: str
    """The type of the master weights, which are the copy that the optimizer updates."""
    segments: list[Segment]
    """The ranges of the master weights that this rank holds."""
    partitioned: bool
    """Whether the ranks hold different master weights. Otherwise each repeats rank 0's update."""
    born_partitioned: bool
    """Whether the model was built under zero.Init, which draws other weights than a second model would."""
    has_formula: bool
    """Whether the optimizer is Adam or SGD, whose update the judge works out itself."""
    torch_optimizer: NotRequired[TorchOptimizer | None]
    """For an optimizer with no formula, the class that the judge can run on the picks, if there is one."""
    is_fitted: NotRequired[bool]
    """Whether the update is LBFGS's or a script's own lines, whose moves the judge fits to the gradients."""
    settings: dict[str, Any]
    """What the running engine was set to, under the labels that reports show, such as "ZeRO stage"."""
    loop: Loop | None
    script: Script | None


class Buffer(TypedDict):
    """One of the model's buffers, such as BatchNorm's running mean. Its sketch has at most 8 blocks."""

    dtype: str
    sketch: Packed


class State(TypedDict):
    """What a rank holds before or after an update. Whatever was not read is empty."""

    picks: Picks
    """The picks of the master weights and moments. A rank that only repeats rank 0's update leaves them out.
    """
    totals: Totals
    """The totals of the master weights, for each segment. Such a rank leaves these out too.

    They, `model_totals` and `buffers` are read only in steps of `Depth.WHOLE`.
    """
    model_picks: Packed
    """The picks of the weights that the forward pass uses, if the rank holds those whole between steps."""
    model_totals: Totals
    """The totals of what this rank keeps of each of the weights that the forward pass uses."""
    buffers: dict[str, Buffer]


class Term(TypedDict):
    """One rank's gradient for one or more micro-batches, as autograd made it and before any reduction.

    It holds every factor that was put on the backward pass, such as the loss scale.
    """

    rank: int
    """The data-parallel rank whose samples these are."""
    micros: list[int]
    """The micro-batches whose gradients are added up here, numbered within the step."""
    sketch: Packed
    """The sketches of all tensors, end to end. `Grid.places` says where each one is."""
    norms: Packed
    """For each tensor, an estimate of its norm that is added over `micros`, or `NO_GRADIENT`."""
    largest: float
    """The largest magnitude, added over `micros`. It is 0 except in fp16, where it says if a sum overflows.
    """
    excess: NotRequired[float]
    """The engine's factor on this backward pass, divided by the one that it promises. 1 is right."""


class GivenOnRank(TypedDict):
    """The gradient that reached this rank's optimizer, after reduction, unscaling and clipping."""

    sketch: Packed
    """It is laid out as a `Term`'s. Elements outside this rank's segments count as zeros."""
    picks: Packed
    """They are at the places of `State.picks`, and are left out where those are."""
    norms: Packed
    """The exact norm of each segment."""
    groups: list[int]
    """For each segment, its index in `Detail.groups`, or `NO_GROUP` if the optimizer got no gradient for it.
    """
    change: Totals
    """For each segment, the totals of how Adam's or SGD's formula moves its elements.

    The rank works that out from the optimizer's own settings and state. It is empty where there is no
    formula, and where `State.totals` is.
    """


class Detail(TypedDict):
    """The part of a step that is costly to read, and so is read in only some steps of a long run."""

    before: State | None
    """None means that it equals the `after` of the step before."""
    after: State
    was_loaded: bool
    """Whether a checkpoint was loaded since the step before."""
    counts: list[int] | None
    """For each segment, how many steps the optimizer had counted before this one. Format 1 may lack them."""
    terms: list[Term]
    gradient_type: str
    """The coarsest type that any of the terms came in."""
    given: GivenOnRank | None
    """It is None if no gradient entered the optimizer, as in a step that DeepSpeed skips."""
    groups: list[Settings]
    """The settings of each parameter group, as the optimizer was called."""
    next_loss_scale: float
    """The loss scale after this step. For a watched script it only repeats this step's."""
    paused: list[str]
    """The trained tensors that were frozen in this step."""
    moved_frozen: list[str]
    """The tensors that were never to be trained, and are no longer as they were at the start."""


class Forward(TypedDict):
    """One micro-batch's forward pass, in our own loop."""

    rank: int
    micro: int
    samples: list[int]
    """The indices of its samples in the data set."""
    inputs: str
    """A fingerprint of its inputs and targets: the sum of their elements in fp64, as text."""
    outputs: str
    """The same of the model's outputs."""
    loss: float
    """The micro-batch's own loss, not yet divided by the accumulation."""


class LoopStep(TypedDict):
    """What only our own loop knows of a step."""

    forwards: list[Forward]
    """The micro-batches whose loss this process took."""
    passes: int
    """How often the model was called."""
    in_training_mode: bool


class Output(TypedDict):
    """What one module gave in the first step, added over its calls."""

    sums: Packed
    """It has `OUTPUT_SUMS` signed sums, then the squared norm, and then the count of elements."""
    dtype: str
    by_sample: bool
    """Whether the sums are the same however the batch is split and padded."""


class Passes(TypedDict):
    """What a watched script's forward and backward passes were seen to do, in a detailed step."""

    losses: list[float]
    """Each micro-batch's loss times its weight in the step, so that they add up to `Step.loss`."""
    inputs: list[str]
    """A hash of each micro-batch's input."""
    samples: list[str]
    """A hash of each sample. Only the least `MOST_SAMPLES` are kept, in sorted order."""
    labels: NotRequired[dict[str, int]]
    """The sum of a hash of each sample with its labels, so that the ranks' can be added up.

    Its one key says where the labels were seen: `given` to the model, or `scored` by the loss.
    """
    label_shifts: NotRequired[list[int]]
    """At each of these distances ahead, the input has the very token that a position is scored on."""
    has_label_count: NotRequired[bool]
    """Whether Trainer had `num_items_in_batch`, and so takes the step's losses to add up to a mean."""
    ignores_label_count: NotRequired[bool]
    """Whether Trainer had `num_items_in_batch`, and the model was not given it."""
    has_void_term: NotRequired[bool]
    """Whether a single number that the model gave went into each loss with a factor of zero."""
    batch: int
    """The number of samples, over this rank's micro-batches."""
    input_type: str
    """The input's type, or `derived` for floats that another module may have made, with its own rounding."""
    outputs: dict[str, Output]
    """The outputs by module name, in the order in which the modules ended. Only the first step has them."""
    routing: dict[str, tuple[float, float]]
    """For each MoE gate, the places that experts gave to tokens, and then the number of tokens.

    Only the first step has them.
    """
    random_state: str | None
    """A hash of the state of torch's generator. It is None unless the forward pass drew from that."""
    divisors: list[float]
    """For each loss that the script's last operator divided and the engine is to divide too, that divisor."""
    cross_entropy: float | None
    """The cross-entropy, summed over the labels that were scored, or None if there were none."""
    scaling: Evenness
    """The worst among the step's backward passes."""
    clipping: float
    """The limit on the gradient's norm, or 0 for none."""
    schedule_positions: tuple[int | None, int | None]
    """The scheduler's count as the step began and after the update, or None where it is not known."""


class Untrained(TypedDict):
    """A weight that was frozen at the start and now gets a gradient, though no optimizer holds it."""

    name: str
    was_handed_over: bool
    """Whether it was among the parameters that the script gave to DeepSpeed."""


class Miscount(TypedDict):
    """The engine counted its way to an update, which holds more or fewer passes than its config says."""

    accumulation: int
    """The config's `gradient_accumulation_steps`."""
    step_calls: int
    """How often the script called `engine.step()` for this update."""
    is_averaged: bool
    """Whether the script's and the engine's divisions are seen to come to one by the number of passes."""


class Clip(TypedDict):
    """Beside DeepSpeed, the script asked torch or accelerate to clip the gradient of every trained weight."""

    by: Literal["norm", "value"]
    limit: float
    is_late: bool
    """Whether the engine had already updated, as in accelerate's `backward`.

    Such a call belongs to the step before the one whose line has it.
    """


class ScriptStep(TypedDict):
    """What is known only of a watched script's step."""

    micro_batches: int
    """The number of backward passes that went into the update."""
    hits: int
    """How many of the `scored` labels the model predicted."""
    scored: int
    """How many labels a final cross-entropy counted. It is 0 for any other loss."""
    unlabelled: NotRequired[int]
    """How many micro-batches had a cross-entropy in which every label is ignored."""
    ms: tuple[float, float, float, float]
    """The milliseconds in forward passes, in backward passes, in the update, and since the step before."""
    actions: list[Action]
    untrained: Untrained | None
    stale: NotRequired[list[Misplaced] | None]
    """Under ZeRO-3, the first copy of a weight that was unlike the rank's others as the step began.

    It is empty if all were alike, and None if they were not read.
    """
    passes: Passes | None
    """It is None in most steps of a long run."""
    schedule_position: NotRequired[int | None]
    """The count of the engine's scheduler, or else of the script's, as the update began."""
    scheduled_lr: NotRequired[float]
    """The first rate in the optimizer that this scheduler was given, if the update used another."""
    miscount: NotRequired[Miscount]
    clips: NotRequired[list[Clip]]


class Trace(TypedDict):
    """Where a NaN or an infinity first appears in a rank."""

    quantity: Quantity
    """Whether it appears in the forward pass (`loss`), the backward pass (`gradient`) or the update."""
    module: str | None
    """The module's name, or None if no module shows it."""
    is_given: bool
    """Whether it came to that module from outside the model: with the data, or from the loss."""
    by_step: list[tuple[int, float]]
    """Pairs of an earlier step and the module's largest value in it, oldest first."""
    by_module: list[tuple[str, float]]
    """Pairs of a name and a largest value, for the modules that ran just before it."""
    is_outline: NotRequired[bool]
    """Whether that step kept only what the model's outer modules gave, and no gradient."""
    in_fp16: NotRequired[Literal["infinite", "nan"]]
    """What the first such value was. The key is there only if the module that made it computes in fp16."""


class SpoiltState(TypedDict):
    """A part of the optimizer's state that a skipped step did not leave as it was."""

    name: str
    """Its key in the state, such as `exp_avg`."""
    is_finite: bool
    """Whether it has only changed, and holds no NaN or infinity."""


class Step(TypedDict):
    """One optimizer step on one rank, with all its micro-batches. A skipped step counts too."""

    row: Literal["step"]
    step: int
    updates: int | None
    """How many steps before this one were not skipped. Format 1 does not always say."""
    loss: float | None
    """This rank's loss without the loss scale, or None if it takes none, as in a pipeline's early stages."""
    grad_norm: float | None
    """The gradient's norm before clipping, or None if it is not known."""
    lr: float
    """The learning rate of the first parameter group."""
    loss_scale: float
    skipped: bool
    """Whether the update was left out, as it is after an overflow in fp16."""
    has_finite_weights: bool
    """Whether this rank's master weights are finite after the step.

    All of them are searched only if something else in the step was not finite, or it was skipped.
    """
    spoilt_state: NotRequired[SpoiltState]
    sample: tuple[float, float] | None
    """A signed sum and the norm of a few elements of the weights, which every replica should have alike.

    The tensors take turns. It is None if the rank does not hold its weights whole.
    """
    non_finite: Literal["loss", "gradient", "update", "buffer"] | None
    """The first quantity in the step with a NaN or an infinity, if any.

    An applied gradient counts from a norm of `LARGEST_NORM`. The gradient of a skipped step does not count.
    """
    trace: Trace | None
    """Where a NaN or an overflow began. Steps after the first that is more than an overflow have none."""
    detail: Detail | None
    """It is None in a step of `Depth.CHEAP`."""
    loop: LoopStep | None
    script: ScriptStep | None


class Unfollowed(TypedDict):
    """The recorder met something that it cannot follow, so the run cannot be judged in full."""

    row: Literal["unfollowed"]
    what: str
    """A phrase that names it, such as "a change in which weights are trained"."""
    origin: Literal["dsrepro", "your_code", "machine"]
    """Whose doing that is."""


class OtherOptimizerLine(TypedDict):
    """In plain PyTorch, each optimizer after the first has lines of its own, as if it were another run."""

    row: Literal["another"]
    optimizer: int
    """The optimizers are numbered from 1, in the order in which backward passes reached them."""
    line: Header | Step | Unfollowed


class OtherTraining(TypedDict):
    """A plain torch optimizer has updated weights that the engine does not hold.

    If the engine trains on after that, the two belong together, and an `Unfollowed` line says so.
    """

    row: Literal["aside"]


class Idle(TypedDict):
    """After a backward pass, an optimizer took a step in which none of its weights had a gradient."""

    row: Literal["idle"]


class Raised(TypedDict):
    """The rank raised an error. Its message is not kept, as that may hold a path or a sample."""

    row: Literal["raised"]
    error: str
    """The name of the error's class."""
    place: str
    """The module, line and function, if DeepSpeed's own code raised it. Otherwise it is empty."""
    raised_in: Literal["script", "model", "initialize", "engine", "loss_scaler", "collective", "memory"]
    """Where it came from.

    - `script`: DeepSpeed was not on the stack.
    - `model`: other code raised it within a call of DeepSpeed's.
    - `initialize`: DeepSpeed raised it before an engine stood, or while one was being built.
    - `engine`: DeepSpeed raised it after that.
    - `loss_scaler`: DeepSpeed gave up at its lowest loss scale.
    - `collective`: torch.distributed raised it, as when a rank loses touch with another.
    - `memory`: the rank ran out of memory.
    """
    scene: NotRequired[ErrorState]
    set_up: NotRequired[SetUp]
    refusal: NotRequired[Refusal]


class Exited(TypedDict):
    """The rank ended by itself, and was not killed."""

    row: Literal["exited"]
    has_failed: NotRequired[bool]
    """Whether it asked for an exit code other than 0, which a shell script around it may not pass on."""


class MemoryUse(TypedDict):
    """With `--memory`, where this rank's memory went in one step."""

    row: Literal["memory"]
    stretch: memory.StepMemory


class TimeUse(TypedDict):
    """Where the training thread was, as sampled by another thread."""

    row: Literal["time"]
    steps: int
    """How many steps were sampled."""
    seconds: dict[str, float]
    """For each function, about how long the thread was in it over all those steps."""


Row = (
    Header
    | Step
    | Unfollowed
    | OtherOptimizerLine
    | OtherTraining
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
"""Any line that a watched rank writes. Our own loop writes only a `Header` and `Step`s."""


class PlacedSegment(Segment):
    """A segment, with the data-parallel rank and the pipeline stage that hold it."""

    rank: int
    stage: int


class Lines(TypedDict):
    """One rank's lines in a run of our own loop."""

    header: Header
    steps: list[Step]


def pack(values: Any) -> Packed:
    """Encodes an array of any shape as `Packed`. A value beyond fp32's range becomes infinite."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.asarray(values, dtype="<f4").tobytes()).decode()


def unpack(packed: Packed) -> np.ndarray:
    """Decodes `Packed` into a flat array of fp64."""
    return np.frombuffer(base64.b64decode(packed), dtype="<f4").astype(float)


def lines_path(folder: Path, rank: int) -> Path:
    """Returns the file into which a rank of our own loop writes its lines."""
    return folder / f"recording{rank}.jsonl"


def read_lines(folder: Path, rank: int) -> Lines:
    """Reads the file at `lines_path`."""
    header, *steps = map(json.loads, lines_path(folder, rank).read_text().splitlines())
    return {"header": header, "steps": steps}


def first_holders(headers: list[Header]) -> list[list[bool]]:
    """Says of each segment of each rank whether that rank is the first to hold it. Replicas repeat one."""
    first_ranks: dict[tuple[str, int], int] = {}
    is_first_by_rank = []
    for rank, header in enumerate(headers):
        is_first = []
        for segment in header["segments"]:
            first_rank = first_ranks.setdefault((segment["name"], segment["start"]), rank)
            is_first.append(first_rank == rank)
        is_first_by_rank.append(is_first)
    return is_first_by_rank


def layout_of(headers: list[Header]) -> list[PlacedSegment]:
    """Returns the segments of all ranks without the repeated ones, so that each element is in one."""
    layout: list[PlacedSegment] = []
    for header, firsts in zip(headers, first_holders(headers), strict=True):
        for segment, is_first in zip(header["segments"], firsts, strict=True):
            if is_first:
                layout.append({**segment, "rank": header["data_rank"], "stage": header["stage"]})
    return layout


def covers(layout: list[PlacedSegment], sizes: dict[str, int]) -> bool:
    """Says whether the segments, which must not overlap, have as many elements as the whole model."""
    return sum(segment["length"] for segment in layout) == sum(sizes.values())
