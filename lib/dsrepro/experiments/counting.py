"""`count_work`: what a step of each arm does. Counts have no noise, so the runs may share the machine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from dsrepro.analysis.attribution.charges import charges_of, total
from dsrepro.analysis.attribution.finding import Attribution, attribution_by_counts, has_counts
from dsrepro.analysis.timing import TIMED_PHASES
from dsrepro.contract.trace import Quantity
from dsrepro.experiments.attributing import traced
from dsrepro.experiments.runs import check_arms, train_separately
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.tables import table_html
from dsrepro.values.record import Arms, Record
from dsrepro.values.run import Run

_IN_ORDER = (Quantity.CALLS, Quantity.OPERATORS, Quantity.WRITTEN, Quantity.COLLECTIVES, Quantity.EXCHANGED)


@dataclass(frozen=True, eq=False)
class Work:
    """The arms of a comparison by counts."""

    arms: Arms

    def table(self, phase: str | None = None) -> pd.DataFrame:
        """Each count in one step, or in one phase of it, on the mean rank. A run that failed has NaN."""
        if phase is not None and phase not in TIMED_PHASES:
            raise unknown("phase", phase, TIMED_PHASES)
        rows = {
            name: {quantity.value: _count(self.arms[name], quantity, phase) for quantity in _IN_ORDER}
            for name in self.arms.records
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    def compare(self, baseline: str, arm: str) -> Attribution:
        """In which phase and functions does `arm` do more than `baseline`?"""
        if baseline == arm:
            raise BadInput(f"compare takes two different names, and both are {arm!r}.")
        return attribution_by_counts((baseline, self.arms[baseline]), (arm, self.arms[arm]))

    def _repr_html_(self) -> str:
        shown = self.table().map("{:,.0f}".format, na_action="ignore").fillna("did not finish")
        return table_html(shown.reset_index(names="in one step, on each rank"))


@as_one_call
def count_work(arms: Mapping[str, Run]) -> Work:
    """Counts the calls, operators, collectives and bytes in a step of each named run."""
    check_arms(arms)
    records = traced(arms, train_separately)
    return Work(Arms({name: [record] for name, record in records.items()}))


def _count(record: Record, quantity: Quantity, phase: str | None) -> float:
    if not has_counts(record):
        return math.nan
    in_phase = [charge for charge in charges_of(record, quantity) if phase in (None, charge.phase)]
    return float(round(total(in_phase)))
