"""The results of a watched command, as the `Finding` and the `Record` that notebooks and commands show."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import pandas as pd

from dsrepro.values.divergence import Divergence
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.memory import Memory
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.notes import SHARED_GPUS, CpuNote
from dsrepro.values.record import EVALUATION_COLUMNS, STEP_COLUMNS, Record
from dsrepro.values.results import FirstDivergence, Measured, Results
from dsrepro.values.run import Run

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
