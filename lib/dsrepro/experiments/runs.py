"""Runs experiments: free training, noise, and timed comparisons."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar, overload

from dsrepro.analysis import origin
from dsrepro.analysis.noise import Noise
from dsrepro.analysis.timing import COOL_DOWN, WARM_UP, Timing
from dsrepro.launch.machine import cluster
from dsrepro.launch.planning import gpus_needed, plan
from dsrepro.launch.reuse import as_one_call
from dsrepro.launch.runner import run_all
from dsrepro.launch.timed import run_in_turns
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Arms, Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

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
