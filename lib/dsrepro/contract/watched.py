"""The files that `watch` leaves in a folder. Each line of a rank's is JSON, in a gzip member of its own.

So a killed rank's file is whole up to its last line, and every line has a checksum.
"""

from typing import Any, Literal

# pydantic checks no other TypedDict before Python 3.12. torch brings this one along.
from typing_extensions import NotRequired, TypedDict

from dsrepro.contract import memory

FORMAT = 1
MANIFEST = "recording.json"
ANOTHER = "another_training"
"""An empty file, left by a process that trained and found its rank taken."""
BROKEN = "recorder_could_not_write"
"""Another."""
START_PREFIX = ".start-"
"""Each `watch` that writes to a folder keeps a hidden one in it while it runs, under a random name."""
TRAINING_PREFIX = "training-"
"""In there, a rank leaves an empty file that is named after its process."""
JUDGED_STEPS, MOST_MICRO_BATCHES = 24, 10_000
OUTPUT_SUMS = 8
# From there on one step in two is kept, then one in three, so that a long run can still be attached.
THINNED_EVERY = 2000

Packed = str
Settings = dict[str, float | bool | list[float]]
"""Those of a parameter group."""
Engine = Literal["deepspeed", "ddp", "fsdp", "pytorch"]
Quantity = Literal["loss", "gradient", "update"]
QUANTITIES: tuple[Quantity, ...] = ("loss", "gradient", "update")
Deed = Literal[
    "zeroes_gradients",
    "edits_gradients",
    "sets_learning_rate",
    "steps_scheduler",
    "bypasses_engine",
    "overruns",
]
"""What a script did beside DeepSpeed, or between its backward pass and its update.

It `overruns` with more backward passes than the config's accumulation, and no boundary set by hand.
"""


class Order(TypedDict):
    """What the ranks are told. It lies beside their `sitecustomize`, and is deleted with it."""

    steps: int | None
    release: str | None
    """The name of the folder that DeepSpeed must come from."""
    ends_with: int | None
    """A process on the ranks' own machine, for a notebook's command."""
    records: bool
    """Otherwise only the patches are made, for a baseline."""
    memory: bool


class Manifest(TypedDict):
    format: int
    ending: Literal["unknown", "exited", "stopped", "interrupted"]
    exit_code: int | None
    was_loaded: bool
    """Whether any process of the command loaded the recorder."""
    sizes: dict[str, int]
    """Of the ranks' files at the end, by which one that has gone since is known."""
    watch: NotRequired[str]
    """The name of the hidden folder of the `watch` that wrote this."""
    signals: NotRequired[list[int]]
    """Those that were sent to the command through dsrepro, or to both."""


class Detail(TypedDict):
    """For each tensor: the blocks of its sketch, the elements that are read of each, and its picks."""

    blocks: int
    read: int
    picks: int


class Stretch(TypedDict):
    name: str
    start: int
    length: int


class Held(TypedDict):
    dtype: str
    size: int
    picks: Packed


class Header(TypedDict):
    row: Literal["header"]
    rank: int
    ranks: int
    data_rank: int
    stage: int
    """Of a pipeline."""
    engine: Engine
    device: str
    detail: Detail
    sizes: dict[str, int]
    types: dict[str, str]
    master_type: str
    stretches: list[Stretch]
    """Those of the trained tensors that this rank's optimizer holds."""
    partitioned: bool
    born_partitioned: bool
    config: dict[str, Any]
    """As DeepSpeed was given it, without free text."""
    known_keys: list[str]
    optimizer_of_config: bool
    scheduler_of_config: bool
    has_scheduler: bool
    has_formula: bool
    asked: list[Settings]
    asked_of: list[int]
    """For each tensor, its group among `asked`, or -1."""
    started: list[Settings]
    """The optimizer's groups once the engine was built."""
    early_steps: int
    """That the optimizer took meanwhile."""
    buffers: dict[str, Held]
    settings: dict[str, str | int]
    provenance: dict[str, str]
    patches: dict[str, str]
    watches: NotRequired[list[str]]
    """The hidden folders that this rank saw, one for each node. They tell its run from any other."""


class Opening(TypedDict):
    """The state before the first step, and before any whose state is not what the last one left."""

    state: dict[str, Packed]
    model: Packed
    counts: list[int]
    """The optimizer's steps so far, for each stretch."""
    was_loaded: bool
    schedule_position: int | None


class Term(TypedDict):
    micros: list[int]
    sketch: Packed
    norms: Packed
    largest: float
    excess: float
    """How many times the promised factor the engine put on this backward pass."""


class Given(TypedDict):
    sketch: Packed
    picks: Packed
    norms: Packed
    groups: list[int]
    """For each stretch, as `norms` is. It is -1 where the optimizer got no gradient."""


class Output(TypedDict):
    """Signed sums of what a module gave, and last its squared norm."""

    sums: Packed
    dtype: str
    by_sample: bool
    """Whether they are the same however the batch is split and padded."""


class Judged(TypedDict):
    opening: Opening | None
    terms: list[Term]
    gradient_type: str
    given: Given | None
    groups: list[Settings]
    clipping: float
    after: dict[str, Packed]
    """Empty where rank 0 holds the same, as are the given picks and the opening state."""
    model: Packed
    losses: list[float]
    inputs: list[str]
    """A hash for each micro-batch."""
    samples: list[str]
    """And one for each sample, up to a limit."""
    batch: int
    input_type: str
    """Or `derived`, for floats that another module may have made, and that may differ by rounding."""
    outputs: dict[str, Output]
    """In the first step, and in the order in which the modules ended."""
    random_state: str | None
    """If the forward pass drew from it."""
    deeds: list[Deed]
    divisors: list[float]
    """Of the losses whose last operator divides."""
    scaling: Literal["even", "uneven", "doubtful"]
    """Whether all parts of the loss got the same factor."""
    schedule_position: int | None


class Birth(TypedDict):
    """Where a NaN or an infinity first appears in a rank."""

    quantity: Quantity
    module: str | None
    is_given: bool
    """Whether it came to that module from outside the model: with the data, or from the loss."""
    by_step: list[tuple[int, float]]
    """The module's largest value in the steps before."""
    by_module: list[tuple[str, float]]
    """Those of the modules just before it."""


class Step(TypedDict):
    row: Literal["step"]
    step: int
    micro_batches: int
    loss: float | None
    hits: int
    scored: int
    grad_norm: float | None
    lr: float
    loss_scale: float
    skipped: bool
    ms: tuple[float, float, float, float]
    """Forward, backward, update, and all since the step before."""
    birth: Birth | None
    judged: Judged | None


class Unfollowed(TypedDict):
    row: Literal["unfollowed"]
    what: str
    origin: Literal["dsrepro", "your_code", "machine"]


class Aside(TypedDict):
    """A plain torch optimizer has updated weights that the engine does not hold.

    If the engine trains on after that, the two belong together, and an `Unfollowed` line says so.
    """

    row: Literal["aside"]


class Raised(TypedDict):
    """An error's message is not kept, as it may hold a path or a sample."""

    row: Literal["raised"]
    error: str
    place: str
    raised_in: Literal["script", "model", "initialize", "engine", "loss_scaler", "collective", "memory"]


class Exited(TypedDict):
    """The rank ended by itself, and was not killed."""

    row: Literal["exited"]
    has_failed: NotRequired[bool]
    """Whether it asked for an exit code other than 0, which a shell script around it may not pass on."""


class Tensors(TypedDict):
    """Under `--memory`, for each of the first `THINNED_EVERY` steps."""

    row: Literal["memory"]
    stretch: memory.Stretch


Row = Header | Step | Unfollowed | Aside | Raised | Exited | Tensors


def rank_file(rank: int) -> str:
    return f"rank{rank}.jsonl.gz"


def is_kept(step: int) -> bool:
    return step % (1 + step // THINNED_EVERY) == 0
