"""Lines a resumed run up with one that got to the same step by itself."""

from dataclasses import replace

from dsrepro.values.results import Measured

# A step's hash of its samples is short, so it takes several to place a run by them.
STEPS_TO_PLACE = 3


def lined_up(one: Measured, other: Measured) -> tuple[Measured, Measured]:
    """This numbers the steps of the run that was resumed later as the other does, if the two overlap."""
    shift = _shift_of(one, other)
    return (_shifted(one, shift), other) if shift else (one, _shifted(other, _shift_of(other, one)))


def _shift_of(later: Measured, earlier: Measured) -> int:
    if later.resumed_after == earlier.resumed_after:
        return _by_samples(later, earlier)
    shift = max(0, later.resumed_after - earlier.resumed_after)
    # A step that is skipped for overflow makes no update.
    for point in earlier.points:
        shift += point.skipped and point.step <= shift
    return shift if shift < earlier.points[-1].step else 0


def _by_samples(later: Measured, earlier: Measured) -> int:
    """A run that has loaded the weights and not the optimizer does not know its step, but its data does."""
    first = {step.step: step.samples for step in later.steps[:STEPS_TO_PLACE] if step.batch}
    theirs = {step.step: step.samples for step in earlier.steps}
    if not later.was_loaded or len(set(first.values())) < 2:
        return 0
    shifts = (number - 1 for number in theirs)
    return next((shift for shift in shifts if all(theirs.get(n + shift) == first[n] for n in first)), 0)


def _shifted(run: Measured, shift: int) -> Measured:
    points = [point._replace(step=point.step + shift) for point in run.points]
    steps = [replace(step, step=step.step + shift) for step in run.steps]
    return replace(run, points=points, steps=steps, shift=shift)
