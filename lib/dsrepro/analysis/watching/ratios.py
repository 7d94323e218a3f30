"""Says what the ratio between two runs' losses or norms equals, and which of the two is off."""

import math

from dsrepro.analysis.causes.suspect import notable_factors
from dsrepro.analysis.judge.wording import SAME_FACTOR, is_a_mean_times
from dsrepro.analysis.watching.parting import Parting
from dsrepro.system.wording import joined_by_and
from dsrepro.values.results import Measured


def explained(parting: Parting, runs: dict[str, Measured], at_fault: str | None) -> str:
    """This is empty unless the ratio is a number of the set-up. `at_fault` departs by itself."""
    if not parting.ratio or not 0 < parting.ratio < math.inf:
        return ""
    ratio = max(parting.ratio, 1 / parting.ratio)
    larger, smaller = list(runs) if parting.ratio > 1 else list(runs)[::-1]
    owners: dict[str, list[str]] = {}
    value = ratio
    for label, run in runs.items():
        loss_scale = next(point.loss_scale for point in run.points if point.step == parting.step)
        for notable, factors in notable_factors(run.ranks, run.accumulation, loss_scale).items():
            for factor in factors if math.isclose(notable, ratio, rel_tol=SAME_FACTOR) else []:
                owners.setdefault(factor, []).append(label)
                value = notable
    if not owners:
        return ""
    named = [factor if len(labels) > 1 else f"{factor} of {labels[0]}" for factor, labels in owners.items()]
    equals = f"The ratio is {value:.6g}, which equals {joined_by_and(named)}."

    if at_fault:
        return f"{equals} {at_fault} is off, as it departs from what its own script asks for."
    for label, off_by, size in ((smaller, 1 / value, "small"), (larger, value, "large")):
        if is_a_mean_times(runs[label].loss_factor, off_by):
            return f"{equals} {label} is off: its loss is {value:.6g} times too {size} for a mean."
    return f"{equals} Which of the two is off is not known."
