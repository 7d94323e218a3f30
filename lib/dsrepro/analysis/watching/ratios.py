"""Says what the ratio between two runs' losses, norms or schedules equals, and which of the two is off."""

import math
from itertools import permutations

from dsrepro.analysis.causes.suspect import notable_factors
from dsrepro.analysis.judge.wording import SAME_FACTOR, is_a_mean_times
from dsrepro.analysis.watching.parting import Parting
from dsrepro.system.wording import joined_by_and
from dsrepro.values.results import Measured

# With fewer, two schedules could fit each other by chance.
LEAST_RATES = 3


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


def of_schedules(runs: dict[str, Measured]) -> str:
    """This is empty unless one run goes through the other's learning rates at another pace, or earlier."""
    rates = {label: {point.step: point.lr for point in run.points} for label, run in runs.items()}
    for fast, slow in permutations(runs):
        if _follows(rates[fast], rates[slow], pace=1, lead=1):
            return f"the schedule in {fast} is one step ahead of that in {slow}."
        for run in runs.values():
            for pace, factors in notable_factors(run.ranks, run.accumulation, 1).items():
                is_whole = pace > 1 and pace == int(pace)
                if is_whole and _follows(rates[fast], rates[slow], int(pace), lead=0):
                    return (
                        f"the schedule in {fast} moves {pace:g} times as fast as in {slow}, which equals "
                        f"{joined_by_and(list(map(str, factors)))}. See how often each steps its scheduler, "
                        "and give the schedule the length that fits."
                    )
    return ""


def _follows(fast: dict[int, float], slow: dict[int, float], pace: int, lead: int) -> bool:
    places = {step: 1 + lead + pace * (step - 1) for step in fast}
    pairs = [(fast[step], slow[place]) for step, place in places.items() if place in slow]
    are_equal = all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)
    return are_equal and len(set(pairs)) >= LEAST_RATES
