"""Makes the runs that hold two set-ups, or two releases, against each other."""

from collections.abc import Sequence

from dsrepro.analysis.difference.comparison import (
    Comparison,
    Quantity,
    Stop,
    compare,
    numbers_match,
    precision_of,
)
from dsrepro.analysis.difference.words import between_releases
from dsrepro.contract.units import EPS
from dsrepro.experiments.runs import attempt, train_separately
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.worker.rounding import nudging_weights

NUDGED_RUNS = 3
# Each release's update is replayed, and may rightly follow another default, such as that for clipping.
_OF_RELEASES = (Quantity.LOSS, Quantity.NORM)


def fingerprinted(run: Run) -> Run:
    return run.but(replay=0, fingerprints=True)


def compared(own: Record, other: Record, quantities: Sequence[Quantity]) -> Comparison:
    """Both have fingerprints. Where one rounding does not cover the gaps, what it does is measured."""
    plain = compare(own, other, quantities)
    has_drifted = plain.stop is Stop.OTHER_WEIGHTS and plain.steps and Quantity.WEIGHTS in quantities
    if not (plain.doubt or has_drifted):
        return plain
    eps = EPS[precision_of(own)]
    hooks = [nudging_weights(eps, seed) for seed in range(NUDGED_RUNS)]
    nudged = train_separately({hook: other.run.but(hooks=[hook, *other.run.hooks]) for hook in hooks})
    return compare(own, other, quantities, [record for record in nudged.values() if record.finished])


def releases_compared(own: Record, other: Record) -> Comparison | None:
    """Both are of one run, and have finished. It is None if their numbers match, or cannot be followed up."""
    if numbers_match(own, other):
        return None
    ours, theirs = (attempt(fingerprinted(record.run)) for record in (own, other))
    if not (ours.finished and theirs.finished):
        return None
    return compared(ours, theirs, _OF_RELEASES)


def said_of_releases(own: Record, other: Record, comparison: Comparison | None) -> str:
    """`comparison` is what `releases_compared` gave for them."""
    if comparison:
        return between_releases(comparison)
    if numbers_match(own, other):
        return f"The releases' own losses and gradient norms match within {precision_of(own)}'s rounding."
    return "The releases' own numbers could not be compared."
