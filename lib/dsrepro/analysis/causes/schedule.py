"""Which slip in the schedule gives the learning rates that the engine applied?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from dsrepro.analysis.causes.suspect import (
    Suspect,
    affected_steps,
    by_factor,
    notable_factors,
    simplest,
    with_hook,
)
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.setup import RecordedSetup
from dsrepro.config.schedules import learning_rate
from dsrepro.system.wording import counted
from dsrepro.worker.hooks import with_learning_rates

MOST_AHEAD = 8
MOST_BEHIND = 1000
FORMER_WARMUP_MAX_LR = 0.001


@dataclass(frozen=True)
class Slip:
    what: str
    tags: frozenset[str]
    learning_rates: Callable[[int], np.ndarray | float]
    """After so many updates, for each parameter group or for all."""


class _Applied:
    """Learning rates by parameter group, under the number of updates that came before."""

    def __init__(self, assessment: Assessment) -> None:
        run = assessment.joined
        last = assessment.rows[-1].step
        places = run.setup.schedule_places
        group_of_segment = run.group_of[run.tensor_of_segment]
        self.steps: dict[int, int] = {}
        self.ours: dict[int, np.ndarray] = {}
        self.theirs: dict[int, np.ndarray] = {}
        for step in takewhile(lambda step: step.number <= last, run.steps()):
            if step.groups and not step.skipped and step.number in places:
                updates = places[step.number]
                self.steps[updates] = step.number
                self.ours[updates] = np.array([group["lr"] for group in step.groups])
                self.theirs[updates] = np.full(len(step.groups), np.nan)
                np.fmax.at(self.theirs[updates], group_of_segment, step.given.learning_rates)

    def fits(self, slip: Slip, span: list[int]) -> bool:
        return all(
            np.allclose(slip.learning_rates(each), self.theirs[each], rtol=5e-7, atol=0) for each in span
        )


def suspects(assessment: Assessment) -> Iterator[Suspect]:
    setup = assessment.joined.setup
    applied = _Applied(assessment)
    steps, when = affected_steps(assessment, ["learning rate"])
    everywhere = list(applied.steps)
    off = [updates for updates in everywhere if applied.steps[updates] in steps]
    if not off:
        return
    # Preferred where they fit, since a wrong factor can give the same learning rates.
    slips = [slip for slip in _known_slips(setup, applied) if applied.fits(slip, everywhere)]
    slips = slips[:1] or list(_slips(setup, applied, off[0]))
    # A slip that explains every step is likelier than one that starts late, or comes and goes.
    for span, words in ((everywhere, ""), (everywhere[everywhere.index(off[0]) :], when), (off, when)):
        fitting = [slip for slip in slips if applied.fits(slip, span)]
        if len(fitting) == 1:
            right = {step: applied.ours[updates].tolist() for updates, step in applied.steps.items()}
            wrong = right | {
                applied.steps[each]: np.ravel(fitting[0].learning_rates(each)).tolist() for each in off
            }
            yield Suspect(
                "learning rate",
                words + fitting[0].what,
                frozenset({"learning rate"}),
                with_learning_rates(wrong),
                {"setting the right learning rate before each step": with_hook(with_learning_rates(right))},
                tags=fitting[0].tags,
            )
        if fitting:
            return


def _known_slips(setup: RecordedSetup, applied: _Applied) -> Iterator[Slip]:
    recipe = setup.recipe
    if any(len(rates) > 1 for rates in applied.ours.values()):
        what = "every parameter group gets the first group's learning rate"
        yield Slip(what, frozenset({"first_group"}), lambda updates: applied.ours[updates][0])
    if recipe.scheduler == "WarmupLR" and recipe.scheduler_settings["warmup_max_lr"] is None:
        settings = recipe.scheduler_settings | {"warmup_max_lr": FORMER_WARMUP_MAX_LR}
        former = replace(recipe, scheduler_settings=settings)
        what = f"the scheduler warms up to {FORMER_WARMUP_MAX_LR:g}, where the optimizer was given "
        what += f"{recipe.optimizer_settings['lr']:g}" if setup.follows_recipe else "another learning rate"
        yield Slip(what, frozenset({"former_default"}), lambda updates: learning_rate(former, updates))


def _slips(setup: RecordedSetup, applied: _Applied, first: int) -> Iterator[Slip]:
    """`first` is the first update that is off."""
    recipe = setup.recipe
    notable = notable_factors(setup.ranks, recipe.accumulation)

    def scheduled(factor: float = 1, pace: int = 1, offset: int = 0) -> Callable[[int], np.ndarray | float]:
        def after(updates: int) -> np.ndarray | float:
            place = max(0, pace * updates + offset)
            if setup.follows_recipe:
                return factor * learning_rate(recipe, place)
            # Any other schedule is known only as far as the run went.
            return factor * applied.ours[place] if place in applied.ours else np.nan

        return after

    if (theirs := applied.theirs[first][0]) and (ours := applied.ours[first][0]):
        factor = simplest(value := theirs / ours, 2e-7 * value, notable)
        if factor in notable or 1 / factor in notable or factor == float(f"{factor:.4g}"):
            words, tags = by_factor(factor, notable)
            yield Slip(f"the learning rate is {words}", tags, scheduled(factor))
    if recipe.scheduler or np.ptp(list(applied.ours.values()), axis=0).any():
        yield Slip("the scheduler is not stepped", frozenset({"unstepped"}), scheduled(pace=0))
        if setup.follows_recipe:
            what = "the optimizer's own learning rate applies, not the scheduler's"
            yield Slip(what, frozenset({"unscheduled"}), lambda _: recipe.optimizer_settings["lr"])
        for pace in {2, recipe.accumulation, setup.ranks} - {1}:
            what = f"the scheduler is stepped {pace} times for each update"
            yield Slip(what, frozenset({"pace"}), scheduled(pace=pace))
        for offset in {*range(-min(first, MOST_BEHIND), MOST_AHEAD + 1)} - {0}:
            way = "ahead" if offset > 0 else "behind"
            yield Slip(
                f"the scheduler is {counted(abs(offset), 'step')} {way}",
                frozenset({way}),
                scheduled(offset=offset),
            )
