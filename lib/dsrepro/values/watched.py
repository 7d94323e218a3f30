"""What is kept of a watched command, to be attached to a thread: its verdict, its curves and coarse sums.

`analysis/watching/results.py` makes `Results` from the ranks' lines, and it is stored as `results.json.gz`.
It holds no single element of a weight, a gradient or a sample, and its size does not grow with the ranks. The
file may be a stranger's, so each class refuses values that do not fit each other.

`finding_in` turns `Results` back into the `Finding` and the `Record` that notebooks and commands show.
`compare` reads the `Measured` of two commands.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import pandas as pd

from dsrepro.contract.failure import SetUp
from dsrepro.contract.job import Config
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import OUTPUT_SUMS, Buffer, Output, Packed, Settings, unpack
from dsrepro.values.checks import Check, Divergence, RankEnding
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.memory import Memory
from dsrepro.values.non_finite import QUANTITIES, NonFinite
from dsrepro.values.record import EVALUATION_COLUMNS, SHARED_GPUS, STEP_COLUMNS, CpuNote, Record
from dsrepro.values.run import MAX_RANKS, Run

QUESTION = "Does the command train as plain PyTorch would with what it asks for?"
# Each part of the model (see `Measured.parts`) has this many signed sums, and then a norm.
WEIGHT_SUMS = 2
GRADIENT_SUMS = 8
Precision = Literal["fp32", "bf16", "fp16"]


class Point(NamedTuple):
    """One step of the curves. Its loss is the mean over the ranks, and its times are the slowest rank's."""

    step: int
    loss: float
    rank0_loss: float
    grad_norm: float
    lr: float
    loss_scale: float
    skipped: bool
    forward_ms: float
    backward_ms: float
    optimizer_ms: float
    step_ms: float
    accuracy: float
    """The share of the step's own labels that the model predicted, or NaN if none were scored."""


@dataclass(frozen=True)
class CoarseStep:
    """What `compare` needs of a step that was read in detail."""

    step: int
    batch: int
    """The number of samples on all ranks. It is 0 if they could not be read."""
    samples: str
    """A short hash of them all, which does not depend on how they were dealt out and padded."""
    input_type: str
    random_state: str | None
    """A short hash of the ranks' generators, or None if no forward pass drew from one."""
    groups: list[Settings]
    """Each group's settings, with the learning rate that was applied, or none if no update was seen."""
    given_norm: float
    """The norm of the gradient that reached the optimizer, or NaN if that was not seen."""
    is_unmoved: bool
    """Whether the weights are still those of the first step."""
    weights: Packed
    """The weights before the step, in the shape (parts, `WEIGHT_SUMS` + 1).

    It is empty if they were not seen, or if the file has no more room.
    """
    gradient: Packed
    """The same for the gradient that reached the optimizer, with `GRADIENT_SUMS`."""
    labels: str = ""
    """Where the labels were seen, and after a colon a short hash of them with their samples."""


@dataclass(frozen=True)
class Measured:
    """A watched command's set-up and curves, and the coarse sums that `compare` goes by."""

    engine: Literal["deepspeed", "ddp", "fsdp", "pytorch"]
    device: Literal["cpu", "cuda"]
    processes: int
    ranks: int
    """How many ranks, or whole pipelines, share each batch."""
    micro_batch: int
    accumulation: int
    clipping: float
    precision: Precision
    scheduler: str | None
    settings: dict[str, str | int | float]
    """The other settings, which are only shown."""
    config: Config
    provenance: dict[str, str]
    patches: dict[str, str]
    notes: list[str]
    has_ended_well: bool
    points: list[Point]

    sizes: dict[str, int]
    """The trained tensors' sizes. There are none if the ranks do not hold one model between them."""
    group_of: list[int]
    """For each tensor, the index of its parameter group in `CoarseStep.groups`."""
    parts: list[str]
    """A part is a tensor, or under an empty name all tensors that are too small to be summed alone."""
    picks_id: str
    """Two runs' weights can be compared only if this is equal."""
    sketch_id: str
    """Their other sums can be compared only if this is equal too."""
    split: str
    """A short hash of how the first step's samples were dealt out and padded."""
    optimizer_steps: int | None
    """How many steps the optimizer had counted before the first, or None if that is not known."""
    loss_factor: float | None
    """The first loss divided by the mean over its labels, or by the mean of the script's own losses."""
    steps: list[CoarseStep]
    outputs: dict[str, Output]
    """What each module gave in the first step, added over the ranks."""
    experts_per_token: dict[str, float]
    """For each MoE gate, how many experts a token got on average in the first step."""
    buffers: dict[str, Buffer]
    resumed_after: int = 0
    """How many updates had been made before the first step, going by what was loaded."""
    was_loaded: bool = False
    """Whether anything was loaded before the first step."""
    ignores_label_count: bool = False
    """Whether the loss ignores Trainer's `num_items_in_batch`."""
    ms_by_place: dict[str, float] = field(default_factory=dict)
    """For each function, about how long a step keeps the host in it, in the mean over the ranks."""
    shift: int = 0
    """`compare` has added this to the numbers of the steps, to line them up with another run's."""

    def __post_init__(self) -> None:
        numbers = [point.step for point in self.points]
        _require(numbers[:1] == [1 + self.shift])
        _require(numbers == sorted(set(numbers)))
        _require(numbers[-1] < 2**31)

        _require(0 <= self.resumed_after < 2**31)
        _require(0 < self.processes <= MAX_RANKS)
        _require(all(0 <= count < 2**31 for count in (self.ranks, self.micro_batch, self.accumulation)))

        _require(len(self.group_of) == len(self.sizes))
        _require({*self.parts} <= {*self.sizes, ""})
        # An output's sums are followed by its squared norm and its count of elements.
        _require(all(len(unpack(output["sums"])) == OUTPUT_SUMS + 2 for output in self.outputs.values()))
        _require(all(len(unpack(buffer["sketch"])) for buffer in self.buffers.values()))

        for step in self.steps:
            _require(step.step in numbers)
            if step.groups:
                _require(all(0 <= group < len(step.groups) for group in self.group_of))
            _require(all(isinstance(group.get("lr"), float) for group in step.groups))
            _require(len(unpack(step.weights)) in (0, len(self.parts) * (WEIGHT_SUMS + 1)))
            _require(len(unpack(step.gradient)) in (0, len(self.parts) * (GRADIENT_SUMS + 1)))


@dataclass(frozen=True)
class Table:
    """A `Finding`'s table, as plain lists."""

    columns: list[str]
    rows: list[list[str | float]]

    def __post_init__(self) -> None:
        _require(all(len(row) == len(self.columns) for row in self.rows))


@dataclass(frozen=True)
class FirstDivergence:
    """A `Divergence`, as plain lists."""

    step: int
    quantity: str
    tensor: str | None
    ranks_agree: bool | None
    ranks: str
    steps: list[int]
    units: dict[str, list[float]]
    """For each of the tensors that are furthest off, its error in each of `steps`, in units of rounding."""

    def __post_init__(self) -> None:
        _require(self.step in self.steps)
        _require(all(len(row) == len(self.steps) for row in self.units.values()))


@dataclass(frozen=True)
class NamedCause:
    """What is stored of a `Cause`."""

    kind: str
    what: str
    sentence: str
    upstream: str | None


@dataclass(frozen=True)
class Results:
    """The whole of `results.json.gz`. Most fields are those of the `Finding`."""

    watches: list[str | None]
    """The random name of each node's `watch`. These tie the file to its folder's manifest."""
    verdict: Literal["agrees", "differs", "crashed", "inconclusive", "cannot_test"]
    summary: str
    origin: Literal["deepspeed", "your_code", "machine", "dsrepro"] | None
    remarks: list[str]
    causes: list[NamedCause]
    divergence: FirstDivergence | None
    table: Table | None
    non_finite: NonFinite | None
    checks: list[Check]
    ending: list[RankEnding]
    memory: dict[int, list[StepMemory]]
    """With `--memory`, each step's readings by rank."""
    measured: Measured | None
    """This is None if no step is whole."""
    first_step: int | None = None
    """The step of a fault that has no `divergence`, as in a collective or a save."""
    raised_with: SetUp | None = None
    """This is None unless a rank raised an error."""

    def __post_init__(self) -> None:
        _require(not self.non_finite or self.non_finite.quantity in QUANTITIES)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its parts do not fit each other")


@dataclass(frozen=True, eq=False, repr=False)
class Watched(Record):
    """The record of a watched command.

    Its `run` only describes the set-up to a reader. Its accuracy is that on each step's own batches.
    """

    results: Results = field(kw_only=True)
    measured: Measured = field(kw_only=True)
    scored_split: ClassVar[str] = "training"
    is_watched: ClassVar[bool] = True

    @cached_property
    def non_finite(self) -> NonFinite | None:
        return self.results.non_finite

    @cached_property
    def memories(self) -> list[Memory]:
        return [Memory(steps) for steps in self.results.memory.values()]

    @cached_property
    def steps(self) -> pd.DataFrame:
        """`step_ms` is the time from one update to the next, with the loading of data."""
        return pd.DataFrame(self.measured.points).reindex(columns=STEP_COLUMNS)

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        scored = pd.DataFrame(self.measured.points)[["step", "accuracy"]].dropna(ignore_index=True)
        return scored.assign(split=self.scored_split).reindex(columns=EVALUATION_COLUMNS)


def finding_in(results: Results) -> Finding:
    """Builds the `Finding` that a command's stored results stand for."""
    causes = [Cause.seen(cause.kind, cause.what, cause.sentence, cause.upstream) for cause in results.causes]
    return Finding(
        QUESTION,
        results.verdict,
        results.summary,
        first_step=results.divergence.step if results.divergence else results.first_step,
        cause=" ".join(cause.sentence for cause in causes) or None,
        table=pd.DataFrame(results.table.rows, columns=results.table.columns) if results.table else None,
        records=[_as_record(results, results.measured)] if results.measured else [],
        remarks=results.remarks,
        divergence=_as_divergence(results.divergence) if results.divergence else None,
        causes=causes,
        origin=results.origin,
        non_finite=results.non_finite,
        checks=results.checks,
        ending=results.ending,
    )


def _as_divergence(stored: FirstDivergence) -> Divergence:
    tensors = pd.Index(stored.units, dtype=str)
    units = pd.DataFrame(list(stored.units.values()), index=tensors, columns=stored.steps, dtype=float)
    return Divergence(stored.step, stored.quantity, stored.tensor, stored.ranks_agree, stored.ranks, units)


def _as_record(results: Results, measured: Measured) -> Watched:
    # A `Record` needs a `Run`, and that needs a valid config. This one is never trained.
    run = Run(
        config={"train_micro_batch_size_per_gpu": 1},
        workload="a watched command",
        engine=measured.engine,
        ranks=measured.processes,
        device=measured.device,
        steps=measured.points[-1].step,
    )
    settings = {
        **measured.settings,
        "ranks": measured.ranks,
        "micro-batch": measured.micro_batch,
        "accumulation": measured.accumulation,
        "clipping": measured.clipping,
        "precision": measured.precision,
        "scheduler": measured.scheduler or "the script's, if any",
    }
    on_cpu = [CpuNote("The command ran on the CPU.")] if measured.device == "cpu" else []
    shared = [SHARED_GPUS] if "shared gpu" in measured.provenance else []
    patches = [f"Patch {name}: {what}" for name, what in measured.patches.items()]
    return Watched(
        run,
        status="finished",
        notes=[*on_cpu, *shared, *measured.notes, *patches],
        raw=[{"settings": settings, "provenance": measured.provenance}],
        patches=measured.patches,
        results=results,
        measured=measured,
    )
