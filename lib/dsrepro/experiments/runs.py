"""Runs experiments: free training, noise, and timed comparisons."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar, overload

import pandas as pd

from dsrepro.analysis import origin
from dsrepro.analysis.attribution.finding import Attribution, attribution, attribution_by_counts, has_counts
from dsrepro.analysis.attribution.rises import charges_of, total
from dsrepro.analysis.statistics import COOL_DOWN, TIMED_PHASES, WARM_UP, Noise, Timing
from dsrepro.contract.probes import TracedQuantity
from dsrepro.launch.machine import cluster
from dsrepro.launch.planning import gpus_needed, plan
from dsrepro.launch.reuse import as_one_call
from dsrepro.launch.runner import run_all, run_in_turns
from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.tables import table_html
from dsrepro.values.record import Arms, Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

# MERGED: (was runs.py) Runs experiments: free training, noise, and timed comparisons.


# One arm wins every one of this many launches by chance less than once in a hundred.
FEWEST_LAUNCHES_APART = 8
Name = TypeVar("Name")


@overload
def train(runs: Run) -> Record: ...
@overload
def train(runs: Mapping[str, Run], seeds: Iterable[int] | None = None) -> Arms: ...


@as_one_call
def train(runs: Run | Mapping[str, Run], seeds: Iterable[int] | None = None) -> Record | Arms:
    """Trains one run, or named arms on one device, each with every seed."""
    if isinstance(runs, Run):
        if seeds is not None:
            raise BadInput("To train over several seeds, name the arm: train({'name': run}, seeds).")
        return origin.of_crash(attempt(runs), attempt)
    check_arms(runs)
    if isinstance(seeds, int):
        raise BadInput(f"seeds takes the seeds themselves, such as range({seeds}).")
    chosen = None if seeds is None else list(dict.fromkeys(seeds))
    if chosen == []:
        raise BadInput("seeds is empty.")
    variants = {arm: [run.but(seed=seed) for seed in chosen or [run.seed]] for arm, run in runs.items()}
    labelled = [(f"{arm}, seed {run.seed}", run) for arm, each in variants.items() for run in each]
    records = iter(_with_origins(run_all(plan(labelled))))
    return Arms({arm: [next(records) for _ in each] for arm, each in variants.items()})


def attempt(run: Run) -> Record:
    """`train` of one run, without the further runs that say whose fault a crash is."""
    return run_all(plan([(run.engine, run)]))[0]


def train_separately(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Runs that are no comparison, so that each gets the device that it would get alone."""
    return {name: origin.of_crash(record, attempt) for name, record in attempt_each(runs).items()}


def attempt_each(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """`attempt` of each run, side by side where cores or GPUs are free."""
    alike: dict[tuple[str, int], list[Name]] = {}
    for name, run in runs.items():
        alike.setdefault((run.device, gpus_needed(run)), []).append(name)
    records: dict[Name, Record] = {}
    for names in alike.values():
        plans = plan([(_label(runs[name]), runs[name]) for name in names])
        records |= zip(names, run_all(plans), strict=True)
    return {name: records[name] for name in runs}


def measure_noise(record: Record, reruns: int = 4) -> Noise:
    """Reruns the reference for `record`'s run, on its device, with the rounding changed."""
    reference = record.run.but(engine="pytorch", replay=0, count=False, trace=0)
    records = train({f"noise {number}": reference.but(noise=number) for number in range(reruns + 1)}).all
    return Noise(records[0], records[1:])


@as_one_call
def time_steps(
    arms: Mapping[str, Run], pairs: int | None = None, launches: int | None = None, together: bool = True
) -> Timing:
    """Times `pairs` steps of each arm, in turns. The default is 100 on one rank and 300 on more.

    Arms that do not fit in memory `together` take turns by launch, which needs more launches. So do all
    arms on a cluster.
    """
    check_arms(arms)
    if together and cluster.chosen():
        together, launches = False, max(launches or 0, FEWEST_LAUNCHES_APART)
    if launches is None:
        launches = 3 if together else FEWEST_LAUNCHES_APART
    if not together and launches < FEWEST_LAUNCHES_APART:
        raise BadInput(f"Arms that are timed apart need {FEWEST_LAUNCHES_APART} launches or more.")
    if pairs is None:
        pairs = 100 if all(run.ranks == 1 for run in arms.values()) else 300
    if not 2 <= launches <= pairs:
        raise BadInput(
            f"Timing needs at least 2 launches and a pair in each, not {pairs} pairs in {launches}."
        )
    steps = WARM_UP + math.ceil(pairs / launches) + COOL_DOWN
    plain = {"epochs": None, "eval_every": None, "replay": 0, "count": False, "trace": 0, "resume_at": None}
    plans = plan([(arm, run.but(steps=steps, **plain)) for arm, run in arms.items()], timed=True)
    by_launch = [_with_origins(records) for records in run_in_turns(plans, launches, together)]
    return Timing(
        Arms({arm: [records[index] for records in by_launch] for index, arm in enumerate(arms)}), together
    )


def _with_origins(records: list[Record]) -> list[Record]:
    return [origin.of_crash(record, attempt) for record in records]


def _label(run: Run) -> str:
    return f"{run.engine}, {short_name(run.release, run.python)}, {run.ranks} rank(s)"


def check_arms(arms: Mapping[str, Run]) -> None:
    if not isinstance(arms, Mapping) or not arms or not all(isinstance(run, Run) for run in arms.values()):
        raise BadInput("Arms are a dict from names to Runs, such as {'ZeRO-2': run}.")


# MERGED: (was attributing.py) `attribute_time`: traces two arms, and says where the second's extra time
# MERGED: goes.


# The first step allocates, and the second can still differ from all later ones.
COUNTED_STEP = 3
# By then a dynamic loss scale has come down from 2**32.
AFTER_OVERFLOWS = 40
CLOCKED_STEPS = 6


@as_one_call
def attribute_time(arms: Mapping[str, Run], together: bool = True) -> Attribution:
    """In which phase, functions and collectives does the second arm do more than the first?

    The arms take turns by step or, if they do not fit in memory `together`, run one after the other.
    """
    if not isinstance(arms, Mapping) or len(arms) != 2 or not all(isinstance(r, Run) for r in arms.values()):
        raise BadInput("attribute_time takes two named Runs, the baseline first: {'old': run, 'new': other}.")

    def in_turns(runs: Mapping[str, Run]) -> dict[str, Record]:
        plans = plan(list(runs.items()), timed=True)
        (records,) = run_in_turns(plans, launches=1, together=together and not cluster.chosen())
        return {name: origin.of_crash(each, attempt) for name, each in zip(runs, records, strict=True)}

    return attribution(traced(arms, in_turns, 2 * CLOCKED_STEPS + COOL_DOWN))


def traced(
    runs: Mapping[Name, Run], train: Callable[[dict[Name, Run]], dict[Name, Record]], more_steps: int = 0
) -> dict[Name, Record]:
    """Counts each run's step, and goes on for `more_steps`. If one overflows there, all are counted later."""
    plain = {"epochs": None, "eval_every": None, "resume_at": None, "replay": 0, "count": False}
    for first in (COUNTED_STEP, AFTER_OVERFLOWS):
        steps = first + 1 + more_steps
        records = train({name: run.but(trace=first, steps=steps, **plain) for name, run in runs.items()})
        if all(has_counts(record) for record in records.values() if record.finished):
            break
    return records


# MERGED: (was counting.py) `count_work`: what a step of each arm does. Counts have no noise, so the runs
# MERGED: may share the machine.


_IN_ORDER = (
    TracedQuantity.CALLS,
    TracedQuantity.OPERATORS,
    TracedQuantity.WRITTEN,
    TracedQuantity.COLLECTIVES,
    TracedQuantity.EXCHANGED,
)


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


def _count(record: Record, quantity: TracedQuantity, phase: str | None) -> float:
    if not has_counts(record):
        return math.nan
    in_phase = [charge for charge in charges_of(record, quantity) if phase in (None, charge.phase)]
    return float(round(total(in_phase)))
