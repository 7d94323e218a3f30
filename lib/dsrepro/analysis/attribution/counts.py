"""What a step exchanges."""

from dataclasses import dataclass

import pandas as pd

from dsrepro.analysis.attribution.rises import charges_of, collective_behind, factor_of, summed, total
from dsrepro.contract.probes import TracedQuantity
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Record

# MERGED: (was collectives.py) What a step exchanges.


def collectives_of(record: Record) -> pd.DataFrame:
    """A row for each `collective` in the last counted step, with its `calls` and `bytes` on one rank.

    That is the mean over the ranks that ran. Bytes are those of a call's inputs and outputs together.
    """
    counts = record.counts
    if counts.empty:
        raise BadInput("Collectives are read from a finished run with count=True.")
    rows = counts[counts["collective"] & (counts["step"] == counts["step"].max())]
    totals = rows.groupby("operator")[["calls", "bytes"]].sum() / len(record.raw)
    return totals.sort_values("bytes", ascending=False).rename_axis("collective").reset_index()


# MERGED: (was step_counts.py) What a search by count compares: a step's operators, its collectives, and its
# MERGED: Python and C calls.


# Nearly every release changes its Python calls a little. They count as changed from the first of these
# factors, and can come before a change of operators or collectives from the second.
CALLS_CHANGE, CALLS_LEAD = 1.05, 1.25


@dataclass(frozen=True)
class Count:
    quantity: TracedQuantity
    collective: str | None = None
    """Leaves out all others."""

    def of(self, record: Record) -> float:
        """In a traced run's step, on all its ranks. As in `Record.counts`, a collective is an operator."""
        if self.quantity is TracedQuantity.CALLS:
            return float(round(total(charges_of(record, TracedQuantity.CALLS)) * len(record.raw)))
        if self.quantity is TracedQuantity.OPERATORS:
            return float(record.counts["calls"].sum())
        calls = _calls_by_collective(record)
        return calls.get(self.collective, 0.0) if self.collective else sum(calls.values())

    def in_words(self, record: Record) -> str:
        unit = f"calls of {self.collective}" if self.collective else self.quantity.value
        return f"{self.of(record):,.0f} {unit}"


CALLS, OPERATORS = Count(TracedQuantity.CALLS), Count(TracedQuantity.OPERATORS)
COLLECTIVES = Count(TracedQuantity.COLLECTIVES)


def changed_most(one: Record, other: Record) -> Count | None:
    """By factor, so that a collective which is called twenty times as often is not lost in a total."""
    fewer, more = sorted([one, other], key=COLLECTIVES.of)
    name = collective_behind(_calls_by_collective(fewer), _calls_by_collective(more))
    factors = {
        each: factor_of(each.quantity, *sorted([each.of(one), each.of(other)]))
        for each in (Count(TracedQuantity.COLLECTIVES, name), OPERATORS, CALLS)
    }
    changed = [each for each, factor in factors.items() if each != CALLS and factor > 1]
    if factors[CALLS] > (CALLS_LEAD if changed else CALLS_CHANGE):
        changed.append(CALLS)
    return max(changed, key=factors.__getitem__, default=None)


def _calls_by_collective(record: Record) -> dict[str, float]:
    rows = record.counts[record.counts["collective"]]
    return summed(zip(rows["operator"], rows["calls"], strict=True))
