"""How many collectives, operators and Python calls does one step make?

Counts repeat exactly, so they can show a cost that the clock is too noisy for. `collectives_of` lists what a
step exchanges. `Count` is a total that `bisect --judge count` follows, and `changed_most` chooses it from the
two ends of the search.
"""

from dataclasses import dataclass

import pandas as pd

from dsrepro.analysis.attribution.rises import charges_of, collective_behind, growth_factor, summed, total
from dsrepro.contract.probes import TracedQuantity
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Record

# Nearly every release changes its Python calls a little, so they count as changed only beyond this factor.
CALLS_CHANGE = 1.05
# If the operators or the collectives have changed too, the calls compete with them only beyond this one.
CALLS_LEAD = 1.25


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


@dataclass(frozen=True)
class Count:
    """One total of a step that can be read from any traced run."""

    quantity: TracedQuantity
    collective: str | None = None
    """If this is given, no other collective is counted."""

    def of(self, record: Record) -> float:
        """Counts over all the ranks. As in `Record.counts`, a collective is also an operator."""
        if self.quantity is TracedQuantity.CALLS:
            return float(round(total(charges_of(record, TracedQuantity.CALLS)) * len(record.raw)))
        if self.quantity is TracedQuantity.OPERATORS:
            return float(record.counts["calls"].sum())
        calls = _calls_by_collective(record)
        return calls.get(self.collective, 0.0) if self.collective else sum(calls.values())

    def in_words(self, record: Record) -> str:
        unit = f"calls of {self.collective}" if self.collective else self.quantity.value
        return f"{self.of(record):,.0f} {unit}"


CALLS = Count(TracedQuantity.CALLS)
OPERATORS = Count(TracedQuantity.OPERATORS)
COLLECTIVES = Count(TracedQuantity.COLLECTIVES)


def changed_most(one: Record, other: Record) -> Count | None:
    """Returns the count that differs between two runs by the largest factor, if any does.

    It goes by factor so that a collective which is called twenty times as often is not lost in a total.
    """
    fewer, more = sorted([one, other], key=COLLECTIVES.of)
    collective = collective_behind(_calls_by_collective(fewer), _calls_by_collective(more))
    factors = {}
    for count in (Count(TracedQuantity.COLLECTIVES, collective), OPERATORS, CALLS):
        smaller, larger = sorted([count.of(one), count.of(other)])
        factors[count] = growth_factor(count.quantity, smaller, larger)
    changed = [count for count, factor in factors.items() if count != CALLS and factor > 1]
    if factors[CALLS] > (CALLS_LEAD if changed else CALLS_CHANGE):
        changed.append(CALLS)
    return max(changed, key=factors.__getitem__, default=None)


def _calls_by_collective(record: Record) -> dict[str, float]:
    rows = record.counts[record.counts["collective"]]
    return summed(zip(rows["operator"], rows["calls"], strict=True))
