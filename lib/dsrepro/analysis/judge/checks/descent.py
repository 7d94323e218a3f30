"""The check `update` where no formula says what it should be: LBFGS, and an update written by hand.

Plain descent moves every weight by one multiple of its gradient. With momentum, and under LBFGS, the move is
one combination of all the gradients so far. Weight decay adds a multiple of the weights. The few factors are
fitted to many picks, so a tensor that is left out, or is moved in another way, does not fit.

An update that fits none of these may be meant. It is then left unjudged, and never counts as a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsrepro.analysis.judge.checks.update import was_given
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.contract.arithmetic import AGREES_UP_TO, SMALLEST_NORMAL32, eps_of

# With fewer picks for each fitted factor, a wrong update could fit too.
PICKS_FOR_A_FACTOR = 2
# A step says nothing if what counts as rounding is more than this share of its move.
COARSEST_SHARE = 0.1
# A step that takes more than this share off the weights is no weight decay.
MOST_DECAY = 0.1


@dataclass(frozen=True)
class Rule:
    has_history: bool
    has_decay: bool


@dataclass(frozen=True)
class DescentFit:
    row: Measurement
    holds: bool
    is_sharp: bool
    """Whether the move is large enough, beside rounding, for a wrong one to show."""


_SIMPLEST_FIRST = (Rule(False, False), Rule(False, True), Rule(True, False), Rule(True, True))


def over_the_run(run: JoinedRun) -> list[Measurement]:
    """The first steps choose the rule, and each later one must keep to it."""
    steps = [step for step in run.steps() if _is_finite(step) and not step.skipped]
    first_steps = sum(step.number == place for place, step in enumerate(steps, 1))
    for rule in _SIMPLEST_FIRST:
        # The history is only known for as long as every step was read.
        fits = list(_fits(run, steps[:first_steps] if rule.has_history else steps, rule))
        if all(fit.holds for fit in fits[:first_steps]):
            holds_throughout = all(fit.holds for fit in fits)
            return [fit.row for fit in fits if fit.is_sharp] if holds_throughout else []
    return []


def _is_finite(step: JoinedStep) -> bool:
    return bool(
        np.isfinite([step.before.picks["weight"], step.after.picks["weight"], step.given.picks]).all()
    )


def _fits(run: JoinedRun, steps: list[JoinedStep], rule: Rule) -> Iterator[DescentFit]:
    gradients: list[np.ndarray] = []
    for step in steps:
        gradients = [step.given.picks, *gradients] if rule.has_history else [step.given.picks]
        if len(run.tensor_of_pick) < PICKS_FOR_A_FACTOR * (len(gradients) + rule.has_decay):
            return
        yield _fit(run, step, gradients, rule.has_decay)


def _fit(run: JoinedRun, step: JoinedStep, gradients: list[np.ndarray], has_decay: bool) -> DescentFit:
    """`gradients` begin with this step's."""
    norms = run.pick_norms
    before = step.before.picks["weight"]
    move = step.after.picks["weight"] - before
    decayed = before * was_given(run, step)[run.tensor_of_pick]
    columns = np.array([*gradients, decayed] if has_decay else gradients).T

    # Each tensor counts by its own rounding, or that of large weights would leak into the small ones.
    floor = SMALLEST_NORMAL32 * norms(np.ones_like(move))
    sizes = norms(before) + norms(move)
    row_scales = np.where(sizes > 0, sizes, sizes.max() or 1)[run.tensor_of_pick]
    scaled = columns / row_scales[:, None]
    column_scales = np.linalg.norm(scaled, axis=0).clip(SMALLEST_NORMAL32)
    factors = np.linalg.lstsq(scaled / column_scales, move / row_scales, rcond=None)[0] / column_scales

    fitted = columns @ factors
    units = eps_of(run.header["master_type"]) * (sizes + norms(abs(columns) @ abs(factors))) + floor
    moved = {"engine": float(np.linalg.norm(move)), "reference": float(np.linalg.norm(fitted))}
    row = worst_tensor(step.number, "update", run.names, norms(move - fitted), units, norms(fitted), **moved)
    is_sharp = bool(AGREES_UP_TO * np.linalg.norm(units) < COARSEST_SHARE * row.engine)
    # A line search may step back, and curvature may outweigh the newest gradient. Momentum does neither.
    may_turn = len(gradients) > 1 and run.header["settings"].get("optimizer") == "LBFGS"
    goes_down = may_turn or factors[0] < 0
    decays_a_little = not has_decay or abs(factors[-1]) < MOST_DECAY
    is_descent = not is_sharp or (goes_down and decays_a_little)
    return DescentFit(row, bool(row.units <= AGREES_UP_TO and is_descent), is_sharp)
