"""At which step do two runs' own numbers part by more than rounding can explain?

`compare` goes through the steps of both runs, and measures the gap in the loss, the gradient's norm, the
length of the update and the weights. It stops once the runs no longer start a step from nearly the same
weights and random state, since their numbers then differ by right.

Each gap is given in units. A unit is at least one rounding, but a model can magnify that. So the caller may
add *nudged* runs, which repeat one run from weights that were moved by one rounding, and the unit grows to
the most that a nudge changes the number. Without them a large gap is only a doubt, and never a parting.

`experiments/switching.py` calls this for a setting that is on and off, and for two releases.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto

import numpy as np

from dsrepro.config.keys import autocast_precision
from dsrepro.contract.arithmetic import AGREES_UP_TO, DIFFERS_FROM, EPS, coarsest_precision, ratio
from dsrepro.contract.probes import Fingerprint
from dsrepro.values.record import Record


class Quantity(StrEnum):
    """The numbers of a step that are compared, in the order in which each affects the next."""

    LOSS = "loss"
    NORM = "gradient norm"
    UPDATE = "length of the update"
    WEIGHTS = "weights"


class Stop(Enum):
    """The reasons for which later steps cannot be compared."""

    OTHER_WEIGHTS = auto()
    OTHER_DRAWS = auto()
    OVERFLOW = auto()


# The last bits of a forward pass can tip a ReLU, which moves the gradient by up to 2%. Adam then gives
# a whole step to weights that would have had none, so the update needs more room still.
SMALLEST_DIFFERENCE = {Quantity.NORM: 0.02, Quantity.UPDATE: 0.2}
# Weights that are further apart than this share of their norm are never near, whatever moved them.
FARTHEST = EPS["bf16"]


@dataclass(frozen=True)
class Gap:
    """One quantity of one step, in both runs."""

    step: int
    quantity: Quantity
    own: float
    other: float
    """For the weights, `own` is the distance between the runs, and this is the length of the update."""
    units: float
    """This is the gap in multiples of what rounding does to the quantity."""
    is_firm: bool = True
    """It is false where a tipped ReLU, Muon or an overflow in fp16 could explain a gap of any size."""

    @property
    def relative(self) -> float:
        """The gap as a share of `other`."""
        size = self.own if self.quantity is Quantity.WEIGHTS else abs(self.own - self.other)
        return ratio(size, abs(self.other))


@dataclass(eq=False)
class RunDifference:
    """The gaps between the run under test, `own`, and the run that it is held against."""

    own: Record
    other: Record
    quantities: Sequence[Quantity]
    nudged: Sequence[Record]
    """These repeat `other` from weights that were moved by one rounding, to show what that does."""
    gaps: list[Gap] = field(default_factory=list)
    stop: Stop | None = None

    @property
    def parting(self) -> Gap | None:
        """The first gap that rounding cannot explain. Only nudged runs can show that of a model."""
        clear = [gap for gap in self.gaps if gap.is_firm and gap.units >= DIFFERS_FROM]
        return clear[0] if clear and self.nudged else None

    @property
    def doubt(self) -> Gap | None:
        """The first gap that is too large to call rounding."""
        return next((gap for gap in self.gaps if gap.units > AGREES_UP_TO), None)

    @property
    def steps(self) -> int:
        """The runs were compared up to this step."""
        return max((gap.step for gap in self.gaps), default=0)

    def with_own(self, record: Record) -> "RunDifference":
        """Holds another run against the same `other` and the same nudged runs."""
        return compare(record, self.other, self.quantities, self.nudged)


@dataclass(frozen=True)
class _Step:
    """One step of one run."""

    numbers: dict[Quantity, float]
    skipped: bool
    before: np.ndarray
    after: np.ndarray
    """These two are sums of the weights under random signs, with a row for each rank."""
    weights_norm: float
    draws: list[str]
    """Each rank's digest of the random generator's state."""
    has_drawn: bool


def compare(
    own: Record, other: Record, quantities: Sequence[Quantity], nudged: Sequence[Record] = ()
) -> RunDifference:
    """Measures the gaps until the runs part or cannot be compared. All have finished, with fingerprints."""
    comparison = RunDifference(own, other, quantities, nudged)
    rounding = _Rounding(EPS[precision_of(own)])
    uses_fp16 = _uses_fp16(own)
    can_draw_alike = _can_draw_alike(own, other)
    runs = [_read_steps(record, ranks=len(own.raw)) for record in (own, other, *nudged)]
    for number, (ours, theirs, *nudged_steps) in enumerate(zip(*runs, strict=True), start=1):
        rounding.widen(theirs, nudged_steps)
        comparison.stop = _reason_to_stop(ours, theirs, rounding, can_draw_alike)
        if comparison.stop:
            break
        gaps = _measure_gaps(number, ours, theirs, rounding, uses_fp16)
        comparison.gaps += [_allowing_for_muon(gap, own) for gap in gaps if gap.quantity in quantities]
        if comparison.parting:
            break
        # One run has updated its weights and the other has not, which is what loss scaling is for.
        if ours.skipped != theirs.skipped and uses_fp16:
            comparison.stop = Stop.OVERFLOW
            break
    return comparison


def numbers_match(one: Record, other: Record) -> bool:
    """Are all losses and gradient norms alike?

    This is the cheap test, which needs no fingerprints. Only a yes settles the matter, and a no needs
    `compare`.
    """
    eps = EPS[precision_of(one)]
    for quantity, column in ((Quantity.LOSS, "loss"), (Quantity.NORM, "grad_norm")):
        ours = one.steps[column]
        theirs = other.steps[column]
        limit = AGREES_UP_TO * _least_unit(quantity, eps) * theirs.abs()
        # A skipped step has no norm, and some releases keep none.
        is_absent = ours.isna() | theirs.isna() if quantity is Quantity.NORM else False
        if not (((ours - theirs).abs() <= limit) | is_absent).all():
            return False
    return True


def precision_of(record: Record) -> str:
    """Returns the coarsest precision that the run computes or communicates in."""
    assert record.job
    precisions = [coarsest_precision(record.job.recipe), autocast_precision(record.job.config) or "fp32"]
    return max(precisions, key=EPS.__getitem__)


class _Rounding:
    """Says how far rounding alone moves each quantity: one rounding of it, or the most that a nudge has."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self._shares = dict.fromkeys(Quantity, 0.0)
        self._drift_before = 0.0
        self._drift_after = 0.0

    def widen(self, step: _Step, nudged_steps: list[_Step]) -> None:
        """Takes in how far the nudged runs are from the run that they repeat. Units never shrink."""
        for nudged in nudged_steps:
            self._drift_before = max(self._drift_before, _distance(nudged.before, step.before))
            self._drift_after = max(self._drift_after, _distance(nudged.after, step.after))
            for quantity, value in step.numbers.items():
                share = ratio(abs(nudged.numbers[quantity] - value), abs(value))
                if math.isfinite(share):
                    self._shares[quantity] = max(self._shares[quantity], share)

    def unit_of_number(self, quantity: Quantity, value: float, units_apart: float) -> float:
        """Weights that are several units apart move a number as many times as far as a nudge does."""
        moved = max(self._eps, self._shares[quantity]) * max(1, units_apart)
        return max(moved, _least_unit(quantity, self._eps)) * abs(value)

    def unit_of_weights_before(self, step: _Step) -> float:
        return max(self._eps * step.weights_norm, self._drift_before)

    def unit_of_weights_after(self, step: _Step) -> float:
        return max(self._eps * step.weights_norm, self._drift_after)


def _least_unit(quantity: Quantity, eps: float) -> float:
    """Returns the smallest unit as a share of the number, at which `SMALLEST_DIFFERENCE` just parts."""
    return max(eps, SMALLEST_DIFFERENCE.get(quantity, 0) / DIFFERS_FROM)


def _reason_to_stop(ours: _Step, theirs: _Step, rounding: _Rounding, can_draw_alike: bool) -> Stop | None:
    allowed = min(AGREES_UP_TO * rounding.unit_of_weights_before(theirs), FARTHEST * theirs.weights_norm)
    # The test is negated so that weights which are not finite fail it too.
    if not _distance(ours.before, theirs.before) <= allowed:
        return Stop.OTHER_WEIGHTS
    if ours.draws != theirs.draws or (ours.has_drawn and not can_draw_alike):
        return Stop.OTHER_DRAWS
    if not math.isfinite(theirs.numbers[Quantity.LOSS]):
        return Stop.OVERFLOW
    return None


def _can_draw_alike(own: Record, other: Record) -> bool:
    """One state of the generator gives other masks for a slice of a tensor and, on CUDA, for another type."""
    assert own.job and other.job
    has_other_types = autocast_precision(own.job.config) != autocast_precision(other.job.config)
    if has_other_types and own.job.device == "cuda":
        return False
    return (
        own.job.tensor_ranks == other.job.tensor_ranks and own.job.sequence_ranks == other.job.sequence_ranks
    )


def _measure_gaps(
    number: int, ours: _Step, theirs: _Step, rounding: _Rounding, uses_fp16: bool
) -> Iterator[Gap]:
    """Yields the gaps of one step, as far into it as both runs have numbers."""
    distance_before = _distance(ours.before, theirs.before)
    units_apart = ratio(distance_before, rounding.unit_of_weights_before(theirs))

    def gap(quantity: Quantity, slack: float = 0) -> Gap:
        own = ours.numbers[quantity]
        other = theirs.numbers[quantity]
        size = max(0, abs(own - other) - slack) if math.isfinite(own) else math.inf
        units = ratio(size, rounding.unit_of_number(quantity, other, units_apart))
        return Gap(number, quantity, own, other, units, is_firm=math.isfinite(own) or not uses_fp16)

    norm = theirs.numbers[Quantity.NORM]
    has_norms = not math.isnan(ours.numbers[Quantity.NORM]) and math.isfinite(norm)
    # To first order, other weights change the loss by at most their distance times the gradient's norm.
    yield gap(Quantity.LOSS, slack=distance_before * norm if has_norms else 0)
    if uses_fp16 and (ours.skipped or theirs.skipped):
        return
    if has_norms:
        yield gap(Quantity.NORM)
    update_length = theirs.numbers[Quantity.UPDATE]
    if not math.isfinite(update_length):
        return
    yield gap(Quantity.UPDATE)

    distance_after = _distance(ours.after, theirs.after)
    units = ratio(distance_after, rounding.unit_of_weights_after(theirs) * max(1, units_apart))
    # No ReLU can have tipped if the same weights gave the same loss and norm to the last bit.
    is_exact = not distance_before and all(
        ours.numbers[quantity] == theirs.numbers[quantity] for quantity in (Quantity.LOSS, Quantity.NORM)
    )
    yield Gap(number, Quantity.WEIGHTS, distance_after, update_length, units, is_firm=is_exact)


def _allowing_for_muon(gap: Gap, record: Record) -> Gap:
    """Muon blows rounding errors in a gradient of low rank up to full size, and no nudge shows that.

    ZeRO reports the norm of that update in place of the gradient's.
    """
    assert record.job
    if record.job.recipe.optimizer == "Muon" and gap.quantity is not Quantity.LOSS:
        return replace(gap, is_firm=False)
    return gap


def _uses_fp16(record: Record) -> bool:
    assert record.job
    recipe = record.job.recipe
    return "fp16" in (recipe.precision, recipe.communication_precision, autocast_precision(record.job.config))


def _read_steps(record: Record, ranks: int) -> Iterator[_Step]:
    """Yields the record's steps, with a row for each of `ranks`.

    With tensor parallelism, several neighbours among `ranks` stand for one rank of a run without it.
    """
    results = [record.raw[rank * len(record.raw) // ranks] for rank in range(ranks)]
    for index, row in enumerate(record.steps.to_dict("records")):
        fingerprints: list[Fingerprint] = [result["steps"][index]["fingerprint"] for result in results]
        update_length = _root_mean_square([fingerprint["update_length"] for fingerprint in fingerprints])
        yield _Step(
            numbers={
                Quantity.LOSS: row["loss"],
                Quantity.NORM: row["grad_norm"],
                Quantity.UPDATE: update_length,
            },
            skipped=row["skipped"],
            before=np.array([fingerprint["before"] for fingerprint in fingerprints], dtype=float),
            after=np.array([fingerprint["after"] for fingerprint in fingerprints], dtype=float),
            weights_norm=_root_mean_square([fingerprint["weights_norm"] for fingerprint in fingerprints]),
            draws=[fingerprint["draws"] for fingerprint in fingerprints],
            has_drawn=any(fingerprint["has_drawn"] for fingerprint in fingerprints),
        )


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return _root_mean_square(np.linalg.norm(one - other, axis=1).tolist())


def _root_mean_square(lengths: list[float]) -> float:
    """Over ranks, this gives the common value of replicas, and also serves for a pipeline's stages."""
    return math.hypot(*lengths) / math.sqrt(len(lengths))
