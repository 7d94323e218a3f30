"""The check `update` where no formula says what it should be: LBFGS, and an update written by hand.

Plain descent moves every weight by one multiple of its gradient. With momentum, and under LBFGS, the move is
one combination of all the gradients so far. Weight decay adds a multiple of the weights:

    move = a * gradient  [+ b * the gradient before + ...]  [+ c * weights]

The few factors are fitted to many picks by least squares, so a tensor that is left out, or is moved in
another way, does not fit. An update that fits none of these rules may be meant. It is then left unjudged, so
this file can let the check pass but never fails it. `assessment.py` calls it for watched scripts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsrepro.analysis.judge.checks.update import was_given
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.contract.arithmetic import AGREES_UP_TO, SMALLEST_NORMAL32, eps_of

# With fewer picks for each fitted factor, a wrong update could fit too.
_PICKS_FOR_A_FACTOR = 2
# A step says nothing if what counts as rounding is more than this share of its move.
_COARSEST_SHARE = 0.1
# A step that takes more than this share off the weights is no weight decay.
_MOST_DECAY = 0.1


@dataclass(frozen=True)
class _Rule:
    """Which optional terms a move may have: the earlier gradients, and the weights themselves."""

    has_history: bool
    has_decay: bool


@dataclass(frozen=True)
class _Fit:
    row: Measurement
    holds: bool
    """Whether the rule gives the move within rounding, with factors that make it a descent."""
    is_sharp: bool
    """Whether the move is large enough, beside rounding, for a wrong one to show."""


_SIMPLEST_FIRST = (
    _Rule(has_history=False, has_decay=False),
    _Rule(has_history=False, has_decay=True),
    _Rule(has_history=True, has_decay=False),
    _Rule(has_history=True, has_decay=True),
)


def over_the_run(run: JoinedRun) -> list[Measurement]:
    """Measures the updates by the simplest rule that fits the first steps, if each later one keeps to it."""
    steps = [step for step in run.steps() if _is_finite(step) and not step.skipped]
    # The earlier gradients are known only for as long as no step is missing.
    unbroken = sum(step.number == place for place, step in enumerate(steps, 1))
    for rule in _SIMPLEST_FIRST:
        fits = list(_fit_steps(run, steps[:unbroken] if rule.has_history else steps, rule))
        if all(fit.holds for fit in fits[:unbroken]):
            holds_throughout = all(fit.holds for fit in fits)
            return [fit.row for fit in fits if fit.is_sharp] if holds_throughout else []
    return []


def _is_finite(step: JoinedStep) -> bool:
    picks = [step.before.picks["weight"], step.after.picks["weight"], step.given.picks]
    return bool(np.isfinite(picks).all())


def _fit_steps(run: JoinedRun, steps: list[JoinedStep], rule: _Rule) -> Iterator[_Fit]:
    """Fits one step after another, for as long as there are enough picks for the factors."""
    gradients: list[np.ndarray] = []
    for step in steps:
        gradients = [step.given.picks, *gradients] if rule.has_history else [step.given.picks]
        factor_count = len(gradients) + rule.has_decay
        if len(run.tensor_of_pick) < _PICKS_FOR_A_FACTOR * factor_count:
            return
        yield _fit_step(run, step, gradients, rule.has_decay)


def _fit_step(run: JoinedRun, step: JoinedStep, gradients: list[np.ndarray], has_decay: bool) -> _Fit:
    """Fits one step's move. `gradients` begin with this step's, and go back in time."""
    norms = run.pick_norms
    before = step.before.picks["weight"]
    move = step.after.picks["weight"] - before
    decaying = before * was_given(run, step)[run.tensor_of_pick]
    columns = np.array([*gradients, decaying] if has_decay else gradients).T  # [picks, factors]
    sizes = norms(before) + norms(move)
    factors = _solve(run, columns, move, sizes)
    fitted = columns @ factors

    # A unit is one rounding of the weights, of the move and of each term in it, plus underflow.
    underflow = SMALLEST_NORMAL32 * norms(np.ones_like(move))
    term_sizes = norms(abs(columns) @ abs(factors))
    units = eps_of(run.header["master_type"]) * (sizes + term_sizes) + underflow
    row = worst_tensor(
        step.number,
        "update",
        run.names,
        errors=norms(move - fitted),
        units=units,
        sizes=norms(fitted),
        engine=float(np.linalg.norm(move)),
        reference=float(np.linalg.norm(fitted)),
    )
    is_sharp = bool(AGREES_UP_TO * np.linalg.norm(units) < _COARSEST_SHARE * row.engine)

    # A line search may step back, and curvature may outweigh the newest gradient. Momentum does neither.
    may_turn = len(gradients) > 1 and run.header["settings"].get("optimizer") == "LBFGS"
    goes_down = may_turn or factors[0] < 0
    decays_a_little = not has_decay or abs(factors[-1]) < _MOST_DECAY
    # The factors of a move that is lost in rounding mean nothing.
    is_descent = not is_sharp or (goes_down and decays_a_little)
    return _Fit(row, holds=bool(row.units <= AGREES_UP_TO and is_descent), is_sharp=is_sharp)


def _solve(run: JoinedRun, columns: np.ndarray, move: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the factors of the columns that come nearest to `move`. `sizes` is by tensor."""
    # Each tensor counts by its own rounding, or that of large weights would leak into the small ones.
    row_scales = np.where(sizes > 0, sizes, sizes.max() or 1)[run.tensor_of_pick]
    scaled = columns / row_scales[:, None]
    # Gradients and weights can be orders of magnitude apart, so the columns are normalized too.
    column_scales = np.linalg.norm(scaled, axis=0).clip(SMALLEST_NORMAL32)
    solution, *_ = np.linalg.lstsq(scaled / column_scales, move / row_scales, rcond=None)
    return solution / column_scales
