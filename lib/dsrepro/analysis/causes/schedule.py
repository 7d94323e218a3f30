"""Which slip in the schedule gives the learning rates that the engine applied?

Each slip, such as a scheduler that is one step ahead or is stepped once for each micro-batch, predicts a
learning rate for every update. `suspects` holds these against the rates that were recorded, and names a slip
only if no other fits as well. It needs no further run, so it also serves for a watched command.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from dsrepro.analysis.causes.suspect import (
    Suspect,
    affected_steps,
    describe_factor,
    notable_factors,
    simplest,
    with_hook,
)
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.setup import RecordedSetup
from dsrepro.config.schedules import learning_rate
from dsrepro.system.wording import counted
from dsrepro.worker.hooks import with_learning_rates

# A scheduler is suspected of being up to so many steps ahead or behind.
MOST_AHEAD = 8
MOST_BEHIND = 1000
# Through DeepSpeed 0.17.1, WarmupLR without `warmup_max_lr` goes to this, and not to the optimizer's rate.
FORMER_WARMUP_MAX_LR = 0.001

Schedule = Callable[[int], np.ndarray | float]
"""Gives the learning rate after so many updates, either for each parameter group or for all."""


@dataclass(frozen=True)
class _Slip:
    what: str
    tags: frozenset[str]
    learning_rates: Schedule


class _Rates:
    """Holds the learning rates of each parameter group, as expected and as applied.

    The key is the number of updates that came before. It is not the step, as a skipped step makes no update.
    """

    def __init__(self, assessment: Assessment) -> None:
        run = assessment.joined
        last_step = assessment.rows[-1].step
        updates_before = run.setup.schedule_places
        group_of_segment = run.group_of[run.tensor_of_segment]
        self.steps: dict[int, int] = {}
        self.expected: dict[int, np.ndarray] = {}
        self.applied: dict[int, np.ndarray] = {}
        for step in takewhile(lambda step: step.number <= last_step, run.steps()):
            if step.groups and not step.skipped and step.number in updates_before:
                updates = updates_before[step.number]
                self.steps[updates] = step.number
                self.expected[updates] = np.array([group["lr"] for group in step.groups])
                # The engine's rates were recorded by segment. A group gets the highest of its segments'.
                self.applied[updates] = np.full(len(step.groups), np.nan)
                np.fmax.at(self.applied[updates], group_of_segment, step.given.learning_rates)

    def fits(self, slip: _Slip, span: list[int]) -> bool:
        return all(
            np.allclose(slip.learning_rates(updates), self.applied[updates], rtol=5e-7, atol=0)
            for updates in span
        )


def suspects(assessment: Assessment) -> Iterator[Suspect]:
    """Yields the one slip that gives the applied learning rates. If two fit alike, it yields neither."""
    setup = assessment.joined.setup
    rates = _Rates(assessment)
    steps, when = affected_steps(assessment, ["learning rate"])
    all_updates = list(rates.steps)
    wrong_updates = [updates for updates in all_updates if rates.steps[updates] in steps]
    if not wrong_updates:
        return
    first_wrong = wrong_updates[0]
    # A known slip is preferred where it fits, since a wrong factor can give the same learning rates.
    known = [slip for slip in _known_slips(setup, rates) if rates.fits(slip, all_updates)]
    slips = known[:1] or list(_general_slips(setup, rates, first_wrong))

    # A slip that explains every step is likelier than one that starts late, or comes and goes.
    from_first_wrong = all_updates[all_updates.index(first_wrong) :]
    for span, prefix in ((all_updates, ""), (from_first_wrong, when), (wrong_updates, when)):
        fitting = [slip for slip in slips if rates.fits(slip, span)]
        if len(fitting) == 1:
            yield _as_suspect(fitting[0], prefix, rates, wrong_updates)
        if fitting:
            return


def _as_suspect(slip: _Slip, prefix: str, rates: _Rates, wrong_updates: list[int]) -> Suspect:
    right = {step: rates.expected[updates].tolist() for updates, step in rates.steps.items()}
    slipped = {
        rates.steps[updates]: np.ravel(slip.learning_rates(updates)).tolist() for updates in wrong_updates
    }
    return Suspect(
        "learning rate",
        prefix + slip.what,
        frozenset({"learning rate"}),
        mirror=with_learning_rates(right | slipped),
        remedies={"setting the right learning rate before each step": with_hook(with_learning_rates(right))},
        tags=slip.tags,
    )


def _known_slips(setup: RecordedSetup, rates: _Rates) -> Iterator[_Slip]:
    recipe = setup.recipe
    if any(len(by_group) > 1 for by_group in rates.expected.values()):
        what = "every parameter group gets the first group's learning rate"
        yield _Slip(what, frozenset({"first_group"}), lambda updates: rates.expected[updates][0])
    if recipe.scheduler == "WarmupLR" and recipe.scheduler_settings["warmup_max_lr"] is None:
        settings = recipe.scheduler_settings | {"warmup_max_lr": FORMER_WARMUP_MAX_LR}
        former = replace(recipe, scheduler_settings=settings)
        what = f"the scheduler warms up to {FORMER_WARMUP_MAX_LR:g}, where the optimizer was given "
        what += f"{recipe.optimizer_settings['lr']:g}" if setup.follows_recipe else "another learning rate"
        yield _Slip(what, frozenset({"former_default"}), lambda updates: learning_rate(former, updates))


def _general_slips(setup: RecordedSetup, rates: _Rates, first_wrong: int) -> Iterator[_Slip]:
    """Yields the right schedule with a wrong factor, pace or offset."""
    recipe = setup.recipe
    notable = notable_factors(setup.ranks, recipe.accumulation)

    def scheduled(factor: float = 1, pace: int = 1, offset: int = 0) -> Schedule:
        def after(updates: int) -> np.ndarray | float:
            position = max(0, pace * updates + offset)
            if setup.follows_recipe:
                return factor * learning_rate(recipe, position)
            # Any other schedule is known only as far as the run went.
            return factor * rates.expected[position] if position in rates.expected else np.nan

        return after

    # The factor is read off the first parameter group.
    applied = rates.applied[first_wrong][0]
    expected = rates.expected[first_wrong][0]
    if applied and expected:
        ratio = applied / expected
        factor = simplest(ratio, 2e-7 * ratio, notable)
        # Any two rates have some ratio, so only a round one, or a number of the set-up, counts.
        if factor in notable or 1 / factor in notable or factor == float(f"{factor:.4g}"):
            words, tags = describe_factor(factor, notable)
            yield _Slip(f"the learning rate is {words}", tags, scheduled(factor))

    has_schedule = recipe.scheduler or np.ptp(list(rates.expected.values()), axis=0).any()
    if not has_schedule:
        return
    yield _Slip("the scheduler is not stepped", frozenset({"unstepped"}), scheduled(pace=0))
    if setup.follows_recipe:
        what = "the optimizer's own learning rate applies, not the scheduler's"
        yield _Slip(what, frozenset({"unscheduled"}), lambda _: recipe.optimizer_settings["lr"])
    for pace in {2, recipe.accumulation, setup.ranks} - {1}:
        what = f"the scheduler is stepped {pace} times for each update"
        yield _Slip(what, frozenset({"pace"}), scheduled(pace=pace))
    for offset in {*range(-min(first_wrong, MOST_BEHIND), MOST_AHEAD + 1)} - {0}:
        direction = "ahead" if offset > 0 else "behind"
        what = f"the scheduler is {counted(abs(offset), 'step')} {direction}"
        yield _Slip(what, frozenset({direction}), scheduled(offset=offset))
