"""What finished runs measured: `Record` for one run, and `Arms` for the runs of one comparison.

`launch/` makes a `Record` from the JSON that each rank wrote, and keeps that as `raw`. The tables that users
read, such as `steps` and `evaluations`, combine the ranks' results when they are first asked for.

The functions at the end gather the notes and the versions of several records, for a finding or a report.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dsrepro.contract.job import Job
from dsrepro.contract.results import PhaseKey, RankResult
from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.explained import Explained
from dsrepro.system.tables import pairs_html, table_html
from dsrepro.values.journals import Journal
from dsrepro.values.memory import Memory
from dsrepro.values.non_finite import NonFinite, first_in_results
from dsrepro.values.run import Run

HOW_TO_RUN_AGAIN = "--fresh, or DSREPRO_FRESH=1, runs everything again."
SHARED_GPUS = (
    "Where ranks outnumbered the GPUs they shared one, and NCCL took each for a separate host. That cannot "
    "speak for NVLink or peer-to-peer copies."
)


PHASES: list[PhaseKey] = ["forward_ms", "backward_ms", "optimizer_ms"]
STEP_COLUMNS = [
    "step",
    "epoch",
    "loss",
    "rank0_loss",
    "grad_norm",
    "lr",
    "skipped",
    *PHASES,
    "allreduce_ms",
    "step_ms",
    "loss_scale",
]
COUNT_COLUMNS = ["rank", "step", "phase", "operator", "collective", "dtype", "calls", "bytes"]
EVALUATION_COLUMNS = ["step", "epoch", "split", "loss", "accuracy"]
METRICS = ("loss", "accuracy")
# For each origin of a failure other than DeepSpeed, this sentence goes before the error.
_NOT_DEEPSPEEDS = {
    "your_code": "The fault is in the workload, its hooks or its config, not in DeepSpeed.",
    "machine": "This machine stopped the run.",
    "dsrepro": "dsrepro itself cannot handle this run, which says nothing about DeepSpeed.",
}


# These notes are shown in a place of their own, for which they are told apart by class. To a reader, and in
# JSON, they are plain text.
class CpuNote(str):
    """Says why a run was on the CPU."""


class CpuFallbackNote(CpuNote):
    """Says that a run was on the CPU because it could not have the GPUs."""


class PatchNote(str):
    """Says what one compatibility patch does."""


class StoreNote(str):
    """Says that runs were taken from the store."""


PARTLY_FROM_STORE = StoreNote(f"From the store: some of the runs behind this answer. {HOW_TO_RUN_AGAIN}")


@dataclass(frozen=True, eq=False, repr=False)
class Record(Explained):
    """One run's measurements.

    Attributes:
        run: The Run that was asked for.
        status: "finished", "crashed" or "cannot_test".
        finished: Whether it got to its end.
        error, traceback, failed_step: What stopped the run and in which step, or None.
        origin: Whose fault a failure is: "deepspeed", "your_code", "machine", "dsrepro", or None.
        non_finite: The step, module, pass and rank of the first NaN or infinity, or None.
        steps: A row for each optimizer step, with its training loss, norm, learning rate and times.
        evaluations: A row for each evaluation, with its split, loss and accuracy (0 to 1).
        final: The last "loss" or "accuracy" on a split, as in final("accuracy", "test").
        watched: What a hook's `training.watch` returned, by rank and step.
        counts: For a run with count=True, calls and bytes by rank, step, phase and operator.
        peak_memory: Bytes on the rank that used most: tensors on a GPU, the whole process on a CPU.
        memory, memories: For a run with memory=True, where it went on the fullest rank, and on each.
        settings: What the running engine was set to.
        provenance: The versions and the hardware that it ran on.
        notes: Sentences on the device, the patches, and how the config was understood.
        from_store: Whether an earlier run was used again.
    """

    run: Run
    status: str
    error: str | None = None
    traceback: str | None = None
    notes: list[str] = field(default_factory=list)
    from_store: bool = False
    job: Job | None = None
    """What the ranks were told."""
    raw: list[RankResult] = field(default_factory=list)
    """Each rank's results, as `contract/results.py` describes them."""
    patches: dict[str, str] = field(default_factory=dict)
    """The name of each compatibility patch that dsrepro made, with what it does."""
    ran_out: bool = False
    """Whether it ran out of time or memory, or was killed from outside. That may be the machine's doing."""
    origin: str | None = None
    """Whose fault a failure is: `deepspeed`, `your_code`, `machine`, `dsrepro`, or None if not known."""
    raised_in: str | None = None
    """Whose code raised the error, as in `RankFailure`."""
    failed_step: int | None = None
    caveats: list[str] = field(default_factory=list)
    """Clauses that a verdict must give in its first sentence."""
    raised: str | None = None
    """The exception that a rank raised: `error` without the rank's number and without our explanations."""
    stored_at: float | None = None
    """For a record from the store, this is when it was put there, in seconds since 1970."""
    failed_rank: int | None = None
    journals: dict[int, Journal] = field(default_factory=dict)
    """These are the ranks' latest collectives, in a replayed run that failed."""

    scored_split: ClassVar[str] = "evaluation"
    """The split whose accuracy `summary` gives."""
    is_watched: ClassVar[bool] = False
    """Whether this is the record of a watched script, which cannot be run again."""

    @property
    def verdict(self) -> str:
        """`status`, but `crashed` only where that can be put on DeepSpeed."""
        if self.status != "crashed":
            return self.status
        if self.origin in _NOT_DEEPSPEEDS:
            return "cannot_test"
        # Running out of time or memory may be the machine's doing, unless it was shown to be DeepSpeed's.
        if self.ran_out and self.origin != "deepspeed":
            return "cannot_test"
        return "crashed"

    @property
    def problem(self) -> str | None:
        """The error, led by whose fault it is where that is not DeepSpeed's."""
        if self.status == "crashed" and self.origin in _NOT_DEEPSPEEDS:
            return f"{_NOT_DEEPSPEEDS[self.origin]} {self.error}"
        return self.error

    @cached_property
    def non_finite(self) -> NonFinite | None:
        # A hollow run's losses are made up.
        return None if self.run.hollow else first_in_results(self.raw)

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def settings(self) -> dict[str, Any]:
        """What the running engine was set to."""
        return self.raw[0]["settings"] if self.raw else {}

    @property
    def provenance(self) -> dict[str, Any]:
        return self.raw[0]["provenance"] if self.raw else {}

    @property
    def peak_memory(self) -> float:
        """Bytes on the rank that used most: tensors on a GPU, the whole process on a CPU."""
        return max((result.get("peak_memory", math.nan) for result in self.raw), default=math.nan)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each optimizer step. Loss is the mean over ranks; times are the slowest rank's."""
        rows = []
        steps_by_rank = [result["steps"] for result in self.raw]
        for step, rank_rows in enumerate(zip(*steps_by_rank, strict=True), 1):
            losses = [loss for row in rank_rows for loss in row["losses"]]
            slowest = max(rank_rows, key=lambda row: sum(row[phase] for phase in PHASES))
            times = {phase: slowest[phase] for phase in PHASES}
            rows.append(
                {
                    **rank_rows[0],  # The norm, the learning rate and the loss scale are rank 0's.
                    **times,
                    "step": step,
                    "epoch": step / self.settings["steps per epoch"],
                    "allreduce_ms": slowest["allreduce_ms"],
                    "loss": sum(losses) / len(losses),
                    "rank0_loss": losses[0],
                    "step_ms": sum(times.values()),
                }
            )
        return pd.DataFrame(rows, columns=STEP_COLUMNS).astype(
            {"grad_norm": float, "loss": float, "loss_scale": float}
        )

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """Loss and accuracy (0 to 1) on the `evaluation` and `test` splits."""
        rows = []
        evaluations_by_rank = [result["evaluations"] for result in self.raw]
        # Each rank gives sums over its own share of the split.
        for shares in zip(*evaluations_by_rank, strict=True):
            count = sum(share["count"] for share in shares)
            loss = sum(share["loss"] for share in shares)
            score = sum(share["score"] for share in shares)
            out_of = sum(share["out_of"] for share in shares)
            rows.append(
                {
                    **shares[0],
                    "loss": loss / count if count else math.nan,
                    "accuracy": score / out_of if out_of else math.nan,
                    "epoch": shares[0]["step"] / self.settings["steps per epoch"],
                }
            )
        return pd.DataFrame(rows, columns=EVALUATION_COLUMNS)

    @cached_property
    def watched(self) -> pd.DataFrame:
        """What a hook's `training.watch` returned, by rank and step."""
        index = []
        rows = []
        for rank, result in enumerate(self.raw):
            for step, row in enumerate(result["steps"], 1):
                index.append((rank, step))
                rows.append(row["watched"])
        return pd.DataFrame(rows, index=pd.MultiIndex.from_tuples(index, names=["rank", "step"]))

    @cached_property
    def counts(self) -> pd.DataFrame:
        """For a run with `count=True`, calls and bytes by rank, step, phase, operator and data type."""
        rows = []
        for rank, result in enumerate(self.raw):
            for step, row in enumerate(result["steps"], 1):
                rows += [[rank, step, *counted] for counted in row["counts"]]
        return pd.DataFrame(rows, columns=COUNT_COLUMNS).astype({"collective": bool})

    @cached_property
    def memories(self) -> list[Memory]:
        """For a run with `memory=True`, where each rank's memory went."""
        return [Memory(result["memory"]) for result in self.raw if result.get("memory")]

    @property
    def memory(self) -> Memory | None:
        """The memory of the rank whose device peak is highest."""
        return max(self.memories, key=lambda memory: memory.device_peak, default=None)

    def final(self, metric: str, split: str = "evaluation") -> float:
        """The last `loss` or `accuracy` on a split. The loss on `training` is that of the last step.

        It is NaN for a run that did not get that far, and for the accuracy of a workload that has none.
        """
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        if metric == "loss" and split == "training":
            return float(self.steps["loss"].iloc[-1]) if len(self.steps) else math.nan
        # Which splits an unfinished run would have had is not known, so it is given NaN for either.
        splits = list(dict.fromkeys(self.evaluations["split"])) if self.finished else ["evaluation", "test"]
        if metric == "loss":
            splits = list(dict.fromkeys([*splits, "training"]))
        if split not in splits:
            named = ", ".join(map(repr, splits)) or "no split"
            raise BadInput(f"This run has no {metric} on a split {split!r}. It has one on: {named}.")
        return self.final_or_nan(metric, split)

    def final_or_nan(self, metric: str, split: str = "evaluation") -> float:
        """Like `final`, but gives NaN for an unknown split, as a table of different runs needs."""
        values = self.evaluations.loc[self.evaluations["split"] == split, metric]
        return float(values.iloc[-1]) if len(values) else math.nan

    def summary(self) -> dict[str, Any]:
        """Returns the run's main numbers, under the labels that tables show. Times are medians over the
        steps.
        """
        steps = self.steps
        if self.run.hollow:
            peak = self.memory.device_peak if self.memory else math.nan
            return {"steps": len(steps), "predicted device peak (MB)": float(np.round(peak / 1e6))}
        return {
            "steps": len(steps),
            "skipped": int(steps["skipped"].sum()),
            "last loss": steps["loss"].iloc[-1] if len(steps) else math.nan,
            "evaluation loss": self.final_or_nan("loss"),
            "accuracy (%)": 100 * self.final_or_nan("accuracy", self.scored_split),
            **{name.replace("_ms", " (ms)"): round(float(steps[name].median()), 2) for name in PHASES},
            "peak memory (MB)": float(np.round(self.peak_memory / 1e6)),
        }

    def __repr__(self) -> str:
        return f"<Record: {self.run.engine}, {self.run.ranks} rank(s), {self.error or self.status}>"

    def _repr_html_(self) -> str:
        outcome: dict[str, Any] = self.summary() if self.finished else {"error": self.problem}
        if self.non_finite:
            outcome["problem"] = self.non_finite
        return _notes_html([self]) + pairs_html({"status": self.verdict, "device": self.run.device} | outcome)


@dataclass(frozen=True, eq=False)
class Arms(Explained):
    """The records of one comparison. `arms[name]` is that set-up's record for the first seed.

    Attributes:
        records: For each set-up's name, one record for each seed.
        all: Every record, in one list.
        steps, evaluations: The records' tables one below the other, with the columns `arm` and `seed`.
        per_seed: A measure of each record, as seeds by set-ups, as in per_seed(lambda r: r.final("loss")).
        only: The same comparison with just the named set-ups.
        largest_loss_gap: The largest difference in loss between any two of them, in any step.
        table: A row for each set-up, with means over the seeds that finished.
    """

    records: dict[str, list[Record]]

    def __getitem__(self, arm: str) -> Record:
        """The arm's record for the first seed."""
        if arm not in self.records:
            raise unknown("arm", arm, self.records)
        return self.records[arm][0]

    @property
    def all(self) -> list[Record]:
        return [record for records in self.records.values() for record in records]

    @property
    def computed(self) -> Arms:
        """The same comparison without the hollow runs, whose losses and times are made up."""
        computed = {}
        for arm, records in self.records.items():
            if not any(record.run.hollow for record in records):
                computed[arm] = records
        return Arms(computed)

    def only(self, *arms: str) -> Arms:
        # `self[arm]` is there for its error, which names the arms that exist.
        return Arms({arm: self.records[arm] for arm in arms if self[arm]})

    def per_seed(self, measure: Callable[[Record], float]) -> pd.DataFrame:
        """`measure` of each record, as seeds by arms. A run that did not finish gives NaN."""
        columns = {}
        for arm, records in self.records.items():
            columns[arm] = {
                record.run.seed: measure(record) if record.finished else math.nan for record in records
            }
        return pd.DataFrame(columns)

    def largest_loss_gap(self) -> float:
        """The largest gap in loss between any two arms in any step, for the first seed.

        It is NaN unless all arms have every loss.
        """
        if not all(self[arm].finished for arm in self.records):
            return math.nan
        losses = pd.DataFrame({arm: self[arm].steps["loss"] for arm in self.records})
        return float(np.ptp(losses.to_numpy(), axis=1).max())

    @property
    def steps(self) -> pd.DataFrame:
        return self._stacked(lambda record: record.steps)

    @property
    def evaluations(self) -> pd.DataFrame:
        return self._stacked(lambda record: record.evaluations)

    def table(self) -> pd.DataFrame:
        """A row for each arm, with means over the seeds that finished."""
        rows = []
        for arm, records in self.records.items():
            summaries = [record.summary() for record in records if record.finished]
            means = pd.DataFrame(summaries).mean(skipna=False).to_dict()
            row = {"arm": arm, "runs": f"{len(summaries)}/{len(records)}", **means}
            problems = [f"{record.verdict}: {record.problem}" for record in records if not record.finished]
            problems += [str(record.non_finite) for record in records if record.non_finite]
            if problems:
                row["problem"] = problems[0]
            rows.append(row)
        return pd.DataFrame(rows)

    def _stacked(self, table_of: Callable[[Record], pd.DataFrame]) -> pd.DataFrame:
        frames = [
            table_of(record).assign(arm=arm, seed=record.run.seed)
            for arm, records in self.records.items()
            for record in records
        ]
        filled = [frame for frame in frames if len(frame)]
        # If all are empty, one of them still supplies the columns.
        return pd.concat(filled or frames[:1], ignore_index=True)

    def __repr__(self) -> str:
        return self.table().to_string(index=False)

    def _repr_html_(self) -> str:
        times = '<p class="device">Ranks may have shared a core or a GPU, so these times decide nothing.</p>'
        return _notes_html(self.all) + table_html(self.table()) + times


def notes_of(records: Iterable[Record]) -> list[str]:
    """Returns each of the records' notes once, starting with why a CPU was used."""
    notes = dict.fromkeys(note for record in records for note in record.notes)
    on_cpu = [note for note in notes if isinstance(note, CpuNote)]
    # A follow-up run asks for the device that an earlier one fell back to, so the fallback is the reason.
    fallbacks = [note for note in on_cpu if isinstance(note, CpuFallbackNote)]
    others = [note for note in notes if note not in on_cpu]
    return [*(fallbacks or on_cpu), *others]


def store_notes(records: Sequence[Record], before: float = math.inf) -> list[str]:
    """Says whether all or some of the records came from the store, counting those put there `before`."""
    reused = [record for record in records if record.from_store and (record.stored_at or 0) < before]
    if not reused:
        return []
    if len(reused) < len(records):
        return [PARTLY_FROM_STORE]
    return [StoreNote(f"From the store: the runs behind this answer. {HOW_TO_RUN_AGAIN}")]


def provenance_of(records: Iterable[Record]) -> dict[str, str]:
    """Returns each fact of the records' provenance, such as a version, with every value that it had."""
    seen: dict[str, dict[str, None]] = {}  # The inner dicts serve as sets that keep their order.
    for record in records:
        for name, value in record.provenance.items():
            seen.setdefault(name, {})[str(value)] = None
    return {name: ", ".join(sorted(values, key=_in_version_order)) for name, values in seen.items()}


def _in_version_order(text: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", text)]


def _notes_html(records: Iterable[Record]) -> str:
    reasons = [note for note in notes_of(records) if isinstance(note, CpuNote)]
    return "".join(f'<p class="device">{escape(reason)}</p>' for reason in reasons)
