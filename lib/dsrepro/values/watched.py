"""The results of a watched command, as the `Finding` and the `Record` that notebooks and commands show."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import pandas as pd

from dsrepro.contract.failure import SetUp
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import OUTPUT_SUMS, Buffer, Output, Packed, Settings, unpack
from dsrepro.values.checks import Check, Divergence, RankEnding
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.memory import Memory
from dsrepro.values.non_finite import QUANTITIES, NonFinite
from dsrepro.values.record import EVALUATION_COLUMNS, SHARED_GPUS, STEP_COLUMNS, CpuNote, Record
from dsrepro.values.run import MAX_RANKS, Run

# MERGED: (was results.py) What is kept of a watched command, to be attached to a thread: its verdict, its
# MERGED: curves and coarse sums.  It holds no single element of a weight, a gradient or a sample, and its
# MERGED: size does not grow with the ranks. Each class refuses values that do not fit each other, since the
# MERGED: file may be a stranger's.


# A part of the model has so many signed sums of each, and then a norm.
WEIGHT_SUMS = 2
GRADIENT_SUMS = 8
Precision = Literal["fp32", "bf16", "fp16"]


class Point(NamedTuple):
    """One step. Its loss is the mean over the ranks, and its times are the slowest rank's."""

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


@dataclass(frozen=True)
class CoarseStep:
    """What `compare` needs of a step that was read in detail."""

    step: int
    batch: int
    """This counts the samples of all ranks. It is 0 if they could not be read."""
    samples: str
    """This is a short hash of them all, however they were dealt out and padded."""
    input_type: str
    random_state: str | None
    groups: list[Settings]
    """These have the learning rates that were applied. They are empty if the update was not seen."""
    given_norm: float
    is_unmoved: bool
    """Whether the weights are still those of the first step."""
    weights: Packed
    gradient: Packed
    """These two are by part. They are empty where they were not seen, or where there is no more room."""
    labels: str = ""
    """This says where the labels were seen, and after a colon has a short hash of them with their samples."""


@dataclass(frozen=True)
class Measured:
    engine: Literal["deepspeed", "ddp", "fsdp", "pytorch"]
    device: Literal["cpu", "cuda"]
    processes: int
    ranks: int
    """So many ranks, or whole pipelines, share each batch."""
    micro_batch: int
    accumulation: int
    clipping: float
    precision: Precision
    scheduler: str | None
    settings: dict[str, str | int | float]
    """These are the other settings, which are only shown."""
    config: dict[str, Any]
    provenance: dict[str, str]
    patches: dict[str, str]
    notes: list[str]
    has_ended_well: bool
    points: list[Point]

    sizes: dict[str, int]
    """These are the trained tensors. There are none if the ranks do not hold one model between them."""
    group_of: list[int]
    parts: list[str]
    """A part is a tensor, or under an empty name all tensors that are too small to be summed alone."""
    picks_id: str
    sketch_id: str
    """Two runs' weights can be compared if the first of these is equal, and their other sums if both are."""
    split: str
    """This is a short hash of how the first step's samples were dealt out and padded."""
    optimizer_steps: int | None
    """So many had been taken before the first step."""
    loss_factor: float | None
    """The first loss is so many times the mean over its labels, or the mean of the script's own losses."""
    steps: list[CoarseStep]
    outputs: dict[str, Output]
    experts_per_token: dict[str, float]
    buffers: dict[str, Buffer]
    resumed_after: int = 0
    """So many updates had been made before the first step, by what was loaded."""
    was_loaded: bool = False
    ignores_label_count: bool = False
    ms_by_place: dict[str, float] = field(default_factory=dict)
    """In the mean over the ranks, a step keeps the host in each of these functions for about so long."""
    shift: int = 0
    """`compare` has added this to the numbers of the steps, to line them up with another run's."""

    def __post_init__(self) -> None:
        numbers = [point.step for point in self.points]
        _require(numbers[:1] == [1 + self.shift] and numbers == sorted(set(numbers)) and numbers[-1] < 2**31)
        _require(0 <= self.resumed_after < 2**31)
        _require(0 < self.processes <= MAX_RANKS)
        _require(all(0 <= each < 2**31 for each in (self.ranks, self.micro_batch, self.accumulation)))
        _require(len(self.group_of) == len(self.sizes) and {*self.parts} <= {*self.sizes, ""})
        _require(all(len(unpack(each["sums"])) == OUTPUT_SUMS + 2 for each in self.outputs.values()))
        _require(all(len(unpack(each["sketch"])) for each in self.buffers.values()))
        for step in self.steps:
            _require(step.step in numbers)
            _require(not step.groups or all(0 <= each < len(step.groups) for each in self.group_of))
            _require(all(isinstance(group.get("lr"), float) for group in step.groups))
            _require(len(unpack(step.weights)) in (0, len(self.parts) * (WEIGHT_SUMS + 1)))
            _require(len(unpack(step.gradient)) in (0, len(self.parts) * (GRADIENT_SUMS + 1)))


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str | float]]

    def __post_init__(self) -> None:
        _require(all(len(row) == len(self.columns) for row in self.rows))


@dataclass(frozen=True)
class FirstDivergence:
    step: int
    quantity: str
    tensor: str | None
    ranks_agree: bool | None
    ranks: str
    steps: list[int]
    units: dict[str, list[float]]
    """These are the errors of the tensors that are furthest off, in each of `steps`."""

    def __post_init__(self) -> None:
        _require(self.step in self.steps and all(len(row) == len(self.steps) for row in self.units.values()))


@dataclass(frozen=True)
class NamedCause:
    kind: str
    what: str
    sentence: str
    upstream: str | None


@dataclass(frozen=True)
class Results:
    watches: list[str | None]
    """These are random names, one for each node. They tie the file to its folder's manifest."""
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
    measured: Measured | None
    """This is None if no step is whole."""
    first_step: int | None = None
    """This is for a fault that has no `divergence`, as in a collective or a save."""
    raised_with: SetUp | None = None
    """This is None unless a rank raised an error."""

    def __post_init__(self) -> None:
        _require(not self.non_finite or self.non_finite.quantity in QUANTITIES)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its parts do not fit each other")


# MERGED: (was watched.py) The results of a watched command, as the `Finding` and the `Record` that
# MERGED: notebooks and commands show.


QUESTION = "Does the command train as plain PyTorch would with what it asks for?"


@dataclass(frozen=True, eq=False, repr=False)
class Watched(Record):
    """Its `run` only describes the set-up to a reader. Its accuracy is that on each step's own batches."""

    results: Results = field(kw_only=True)
    measured: Measured = field(kw_only=True)
    scored_split: ClassVar[str] = "training"
    is_watched: ClassVar[bool] = True

    @cached_property
    def non_finite(self) -> NonFinite | None:
        return self.results.non_finite

    @cached_property
    def memories(self) -> list[Memory]:
        return [Memory(stretches) for stretches in self.results.memory.values()]

    @cached_property
    def steps(self) -> pd.DataFrame:
        """`step_ms` is the time from one update to the next, with the loading of data."""
        return pd.DataFrame(self.measured.points).reindex(columns=STEP_COLUMNS)

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        scored = pd.DataFrame(self.measured.points)[["step", "accuracy"]].dropna(ignore_index=True)
        return scored.assign(split=self.scored_split).reindex(columns=EVALUATION_COLUMNS)


def finding_in(results: Results) -> Finding:
    causes = [Cause.seen(each.kind, each.what, each.sentence, each.upstream) for each in results.causes]
    return Finding(
        QUESTION,
        results.verdict,
        results.summary,
        first_step=results.divergence.step if results.divergence else results.first_step,
        cause=" ".join(each.sentence for each in causes) or None,
        table=pd.DataFrame(results.table.rows, columns=results.table.columns) if results.table else None,
        records=[_record(results, results.measured)] if results.measured else [],
        remarks=results.remarks,
        divergence=_divergence(results.divergence) if results.divergence else None,
        causes=causes,
        origin=results.origin,
        non_finite=results.non_finite,
        checks=results.checks,
        ending=results.ending,
    )


def _divergence(kept: FirstDivergence) -> Divergence:
    units = pd.DataFrame(list(kept.units.values()), pd.Index(kept.units, dtype=str), kept.steps, dtype=float)
    return Divergence(kept.step, kept.quantity, kept.tensor, kept.ranks_agree, kept.ranks, units)


def _record(results: Results, measured: Measured) -> Watched:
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
        "finished",
        notes=[*on_cpu, *shared, *measured.notes, *patches],
        raw=[{"settings": settings, "provenance": measured.provenance}],
        patches=measured.patches,
        results=results,
        measured=measured,
    )
