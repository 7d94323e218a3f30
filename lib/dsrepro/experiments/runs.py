"""How does a run train, how long does its step take, and where does that time go?

These verbs take a `Run`, or several named ones ("arms"), plan them with `launch`, and give back what was
measured. None of them compares a step with plain PyTorch: `check` does that, and builds on this file.

    train           lets runs train freely, and says whose fault a crash is.
    attempt         does the same without asking whose fault it is. Searches call it for their many runs.
    measure_noise   shows how far rounding alone moves a loss curve.
    time_steps      times the arms' steps in turns.
    attribute_time  traces two arms, and says where the second's extra time goes.
    count_work      counts what a step does, and leaves the clock out.
"""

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

Name = TypeVar("Name")

# By chance, one arm wins every one of this many launches less than once in a hundred.
_FEWEST_LAUNCHES_APART = 8
# The first step allocates, and the second can still differ from all later ones.
COUNTED_STEP = 3
# By this step, fp16's dynamic loss scale has come down from 2**32, so steps are no longer skipped.
_COUNTED_STEP_AFTER_OVERFLOWS = 40
# The plain clock and the threads' CPU time each measure this many steps, in turns.
_CLOCKED_STEPS = 6
_WORK_COLUMNS = (
    TracedQuantity.CALLS,
    TracedQuantity.OPERATORS,
    TracedQuantity.WRITTEN,
    TracedQuantity.COLLECTIVES,
    TracedQuantity.EXCHANGED,
)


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
        return _with_crash_origin(attempt(runs))
    _require_arms(runs)
    chosen_seeds = _distinct_seeds(seeds)
    seeded_runs = {}
    for arm, run in runs.items():
        seeded_runs[arm] = [run.but(seed=seed) for seed in chosen_seeds or [run.seed]]

    # The runs are planned together, which gives them all the same device.
    labelled = [(f"{arm}, seed {run.seed}", run) for arm, arm_runs in seeded_runs.items() for run in arm_runs]
    records = [_with_crash_origin(record) for record in run_all(plan(labelled))]
    remaining = iter(records)
    return Arms({arm: [next(remaining) for _ in arm_runs] for arm, arm_runs in seeded_runs.items()})


def attempt(run: Run) -> Record:
    """Trains one run, without the further runs that say whose fault a crash is."""
    (record,) = run_all(plan([(run.engine, run)]))
    return record


def train_separately(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Trains runs that are not compared with each other, so each gets the device that it would get alone."""
    return {name: _with_crash_origin(record) for name, record in attempt_each(runs).items()}


def attempt_each(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Trains each run as `attempt` does, side by side where cores or GPUs are free."""
    # Runs that are planned together share a device, so only those with the same needs go together.
    names_by_needs: dict[tuple[str, int], list[Name]] = {}
    for name, run in runs.items():
        names_by_needs.setdefault((run.device, gpus_needed(run)), []).append(name)
    records: dict[Name, Record] = {}
    for names in names_by_needs.values():
        plans = plan([(_label(runs[name]), runs[name]) for name in names])
        records.update(zip(names, run_all(plans), strict=True))
    return {name: records[name] for name in runs}


def measure_noise(record: Record, reruns: int = 4) -> Noise:
    """Reruns the reference for `record`'s run, on its device, with the rounding changed."""
    reference = record.run.but(engine="pytorch", replay=0, count=False, trace=0)
    arms = train({f"noise {number}": reference.but(noise=number) for number in range(reruns + 1)})
    # A noise of 0 leaves the rounding as it is.
    unchanged, *changed = arms.all
    return Noise(unchanged, changed)


def _with_crash_origin(record: Record) -> Record:
    """If the run crashed, makes the further runs that tell whose fault that is."""
    return origin.blame_crash(record, attempt)


def _require_arms(arms: Mapping[str, Run]) -> None:
    if not isinstance(arms, Mapping) or not arms or not all(isinstance(run, Run) for run in arms.values()):
        raise BadInput("Arms are a dict from names to Runs, such as {'ZeRO-2': run}.")


def _distinct_seeds(seeds: Iterable[int] | None) -> list[int] | None:
    if seeds is None:
        return None
    if isinstance(seeds, int):
        raise BadInput(f"seeds takes the seeds themselves, such as range({seeds}).")
    distinct = list(dict.fromkeys(seeds))
    if not distinct:
        raise BadInput("seeds is empty.")
    return distinct


def _label(run: Run) -> str:
    return f"{run.engine}, {short_name(run.release, run.python)}, {run.ranks} rank(s)"


@as_one_call
def time_steps(
    arms: Mapping[str, Run], pairs: int | None = None, launches: int | None = None, together: bool = True
) -> Timing:
    """Times `pairs` steps of each arm, in turns. The default is 100 on one rank and 300 on more.

    Arms that do not fit in memory `together` take turns by launch, which needs more launches. So do all
    arms on a cluster.
    """
    _require_arms(arms)
    if together and cluster.chosen():
        together = False
        launches = max(launches or 0, _FEWEST_LAUNCHES_APART)
    if launches is None:
        launches = 3 if together else _FEWEST_LAUNCHES_APART
    if not together and launches < _FEWEST_LAUNCHES_APART:
        raise BadInput(f"Arms that are timed apart need {_FEWEST_LAUNCHES_APART} launches or more.")
    if pairs is None:
        pairs = 100 if all(run.ranks == 1 for run in arms.values()) else 300
    if not 2 <= launches <= pairs:
        raise BadInput(
            f"Timing needs at least 2 launches and a pair in each, not {pairs} pairs in {launches}."
        )

    steps = WARM_UP + math.ceil(pairs / launches) + COOL_DOWN
    plans = plan([(arm, _training_only(run, steps)) for arm, run in arms.items()], timed=True)
    records_by_arm: dict[str, list[Record]] = {arm: [] for arm in arms}
    for launch in run_in_turns(plans, launches, together):
        for arm, record in zip(arms, launch, strict=True):
            records_by_arm[arm].append(_with_crash_origin(record))
    return Timing(Arms(records_by_arm), together)


@as_one_call
def attribute_time(arms: Mapping[str, Run], together: bool = True) -> Attribution:
    """In which phase, functions and collectives does the second arm do more than the first?

    The arms take turns by step or, if they do not fit in memory `together`, run one after the other.
    """
    is_pair = isinstance(arms, Mapping) and len(arms) == 2
    if not is_pair or not all(isinstance(run, Run) for run in arms.values()):
        raise BadInput("attribute_time takes two named Runs, the baseline first: {'old': run, 'new': other}.")

    def train_in_turns(runs: Mapping[str, Run]) -> dict[str, Record]:
        plans = plan(list(runs.items()), timed=True)
        (records,) = run_in_turns(plans, launches=1, together=together and not cluster.chosen())
        return {name: _with_crash_origin(record) for name, record in zip(runs, records, strict=True)}

    return attribution(traced(arms, train_in_turns, more_steps=2 * _CLOCKED_STEPS + COOL_DOWN))


def traced(
    runs: Mapping[Name, Run], train: Callable[[dict[Name, Run]], dict[Name, Record]], more_steps: int = 0
) -> dict[Name, Record]:
    """Trains the runs with `train`, counting what a step of each does, and goes on for `more_steps`.

    DeepSpeed skips the update of a step that overflows in fp16, so its counts would be too low. If that
    happens in any run, all are run again and counted at a later step.
    """
    for counted_step in (COUNTED_STEP, _COUNTED_STEP_AFTER_OVERFLOWS):
        # Operators and collectives are counted in one step, and Python's calls in the next.
        steps = counted_step + 1 + more_steps
        records = train({name: _training_only(run, steps, trace=counted_step) for name, run in runs.items()})
        if all(has_counts(record) for record in records.values() if record.finished):
            break
    return records


def _training_only(run: Run, steps: int, trace: int = 0) -> Run:
    """Leaves out evaluating, resuming, replaying and counting, which would be measured with the steps."""
    return run.but(
        steps=steps, trace=trace, epochs=None, eval_every=None, resume_at=None, replay=0, count=False
    )


@dataclass(frozen=True, eq=False)
class Work:
    """The arms of a comparison by counts, as `count_work` gives them."""

    arms: Arms

    def table(self, phase: str | None = None) -> pd.DataFrame:
        """Each count in one step, or in one phase of it, on the mean rank. A run that failed has NaN."""
        if phase is not None and phase not in TIMED_PHASES:
            raise unknown("phase", phase, TIMED_PHASES)
        rows = {}
        for name in self.arms.records:
            record = self.arms[name]
            rows[name] = {quantity.value: _count(record, quantity, phase) for quantity in _WORK_COLUMNS}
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
    _require_arms(arms)
    # Counts have no noise, so the runs may share the machine.
    records = traced(arms, train_separately)
    return Work(Arms({name: [record] for name, record in records.items()}))


def _count(record: Record, quantity: TracedQuantity, phase: str | None) -> float:
    if not has_counts(record):
        return math.nan
    in_phase = [charge for charge in charges_of(record, quantity) if phase in (None, charge.phase)]
    return float(round(total(in_phase)))
