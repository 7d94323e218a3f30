"""`attribute_time`: traces two arms, and says where the second's extra time goes."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from dsrepro.analysis import origin
from dsrepro.analysis.attribution.finding import Attribution, attribution, has_counts
from dsrepro.analysis.timing import COOL_DOWN
from dsrepro.experiments.runs import attempt
from dsrepro.launch.machine import cluster
from dsrepro.launch.planning import plan
from dsrepro.launch.reuse import as_one_call
from dsrepro.launch.timed import run_in_turns
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# The first step allocates, and the second can still differ from all later ones.
COUNTED_STEP = 3
# By then a dynamic loss scale has come down from 2**32.
AFTER_OVERFLOWS = 40
CLOCKED_STEPS = 6
Name = TypeVar("Name")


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
