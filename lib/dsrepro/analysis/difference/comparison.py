"""Holds two runs' own numbers against each other, for as long as their weights stay near."""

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
    """In the order in which each affects the next."""

    LOSS = "loss"
    NORM = "gradient norm"
    UPDATE = "length of the update"
    WEIGHTS = "weights"


class Stop(Enum):
    """Why the later steps say nothing."""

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
        size = self.own if self.quantity is Quantity.WEIGHTS else abs(self.own - self.other)
        return ratio(size, abs(self.other))


@dataclass(eq=False)
class RunDifference:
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
        return compare(record, self.other, self.quantities, self.nudged)


@dataclass(frozen=True)
class _Step:
    """One step of one run. The arrays have a row for each rank."""

    numbers: dict[Quantity, float]
    skipped: bool
    before: np.ndarray
    after: np.ndarray
    weights_norm: float
    draws: list[str]
    has_drawn: bool


def precision_of(record: Record) -> str:
    """The coarsest that the run computes or communicates in."""
    assert record.job
    precisions = [coarsest_precision(record.job.recipe), autocast_precision(record.job.config) or "fp32"]
    return max(precisions, key=EPS.__getitem__)


def numbers_match(one: Record, other: Record) -> bool:
    """Are all losses and gradient norms alike? This needs no fingerprints, and only a yes settles it."""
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


def compare(
    own: Record, other: Record, quantities: Sequence[Quantity], nudged: Sequence[Record] = ()
) -> RunDifference:
    """All the runs have finished, with fingerprints."""
    comparison = RunDifference(own, other, quantities, nudged)
    scale = _Scale(EPS[precision_of(own)])
    ranks = len(own.raw)
    runs = [_steps_of(record, ranks) for record in (own, other, *nudged)]
    for number, (ours, theirs, *repeats) in enumerate(zip(*runs, strict=True), 1):
        scale.widen(theirs, repeats)
        comparison.stop = _reason_to_stop(ours, theirs, scale, _draw_alike(own, other))
        if comparison.stop:
            break
        gaps = _gaps(number, ours, theirs, scale, _uses_fp16(own))
        comparison.gaps += [_allowing_for_muon(gap, own) for gap in gaps if gap.quantity in quantities]
        if comparison.parting:
            break
        # One run has updated its weights and the other has not, which is what loss scaling is for.
        if ours.skipped != theirs.skipped and _uses_fp16(own):
            comparison.stop = Stop.OVERFLOW
            break
    return comparison


class _Scale:
    """Says how far rounding alone moves each quantity: one rounding of it, or the most that a nudge has."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self._shares = dict.fromkeys(Quantity, 0.0)
        self._drift_before = 0.0
        self._drift_after = 0.0

    def widen(self, step: _Step, repeats: list[_Step]) -> None:
        for repeat in repeats:
            self._drift_before = max(self._drift_before, _distance(repeat.before, step.before))
            self._drift_after = max(self._drift_after, _distance(repeat.after, step.after))
            for quantity, value in step.numbers.items():
                share = ratio(abs(repeat.numbers[quantity] - value), abs(value))
                if math.isfinite(share):
                    self._shares[quantity] = max(self._shares[quantity], share)

    def of_number(self, quantity: Quantity, value: float, apart: float) -> float:
        """Weights that are several units `apart` move a number as many times as far as a nudge does."""
        moved = max(self._eps, self._shares[quantity]) * max(1, apart)
        return max(moved, _least_unit(quantity, self._eps)) * abs(value)

    def of_weights_before(self, step: _Step) -> float:
        return max(self._eps * step.weights_norm, self._drift_before)

    def of_weights_after(self, step: _Step) -> float:
        return max(self._eps * step.weights_norm, self._drift_after)


def _least_unit(quantity: Quantity, eps: float) -> float:
    return max(eps, SMALLEST_DIFFERENCE.get(quantity, 0) / DIFFERS_FROM)


def _draw_alike(own: Record, other: Record) -> bool:
    """One state of the generator gives other masks for a slice of a tensor and, on CUDA, for another type."""
    assert own.job and other.job
    has_other_types = autocast_precision(own.job.config) != autocast_precision(other.job.config)
    if has_other_types and own.job.device == "cuda":
        return False
    return (
        own.job.tensor_ranks == other.job.tensor_ranks and own.job.sequence_ranks == other.job.sequence_ranks
    )


def _reason_to_stop(ours: _Step, theirs: _Step, scale: _Scale, draw_alike: bool) -> Stop | None:
    nearest = min(AGREES_UP_TO * scale.of_weights_before(theirs), FARTHEST * theirs.weights_norm)
    # This is also true of weights that are not finite.
    if not _distance(ours.before, theirs.before) <= nearest:
        return Stop.OTHER_WEIGHTS
    if ours.draws != theirs.draws or (ours.has_drawn and not draw_alike):
        return Stop.OTHER_DRAWS
    if not math.isfinite(theirs.numbers[Quantity.LOSS]):
        return Stop.OVERFLOW
    return None


def _gaps(number: int, ours: _Step, theirs: _Step, scale: _Scale, uses_fp16: bool) -> Iterator[Gap]:
    distance = _distance(ours.before, theirs.before)
    apart = ratio(distance, scale.of_weights_before(theirs))

    def gap(quantity: Quantity, slack: float = 0) -> Gap:
        own = ours.numbers[quantity]
        other = theirs.numbers[quantity]
        size = max(0, abs(own - other) - slack) if math.isfinite(own) else math.inf
        units = ratio(size, scale.of_number(quantity, other, apart))
        return Gap(number, quantity, own, other, units, is_firm=math.isfinite(own) or not uses_fp16)

    norm = theirs.numbers[Quantity.NORM]
    has_norms = not math.isnan(ours.numbers[Quantity.NORM]) and math.isfinite(norm)
    # To first order, other weights change the loss by at most their distance times the gradient's norm.
    yield gap(Quantity.LOSS, slack=distance * norm if has_norms else 0)
    if uses_fp16 and (ours.skipped or theirs.skipped):
        return
    if has_norms:
        yield gap(Quantity.NORM)
    length = theirs.numbers[Quantity.UPDATE]
    if not math.isfinite(length):
        return
    yield gap(Quantity.UPDATE)
    after = _distance(ours.after, theirs.after)
    units = ratio(after, scale.of_weights_after(theirs) * max(1, apart))
    # No ReLU can have tipped if the same weights gave the same loss and norm to the last bit.
    is_exact = not distance and all(
        ours.numbers[quantity] == theirs.numbers[quantity] for quantity in (Quantity.LOSS, Quantity.NORM)
    )
    yield Gap(number, Quantity.WEIGHTS, after, length, units, is_firm=is_exact)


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


def _steps_of(record: Record, ranks: int) -> Iterator[_Step]:
    """With tensor parallelism, several neighbours among `ranks` stand for one rank of a run without it."""
    results = [record.raw[rank * len(record.raw) // ranks] for rank in range(ranks)]
    for index, row in enumerate(record.steps.to_dict("records")):
        prints: list[Fingerprint] = [result["steps"][index]["fingerprint"] for result in results]
        yield _Step(
            numbers={
                Quantity.LOSS: row["loss"],
                Quantity.NORM: row["grad_norm"],
                Quantity.UPDATE: _over_ranks([each["update_length"] for each in prints]),
            },
            skipped=row["skipped"],
            before=np.array([each["before"] for each in prints], dtype=float),
            after=np.array([each["after"] for each in prints], dtype=float),
            weights_norm=_over_ranks([each["weights_norm"] for each in prints]),
            draws=[each["draws"] for each in prints],
            has_drawn=any(each["has_drawn"] for each in prints),
        )


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return _over_ranks(np.linalg.norm(one - other, axis=1).tolist())


def _over_ranks(lengths: list[float]) -> float:
    """The root mean square is the common value of replicas, and also serves for a pipeline's stages."""
    return math.hypot(*lengths) / math.sqrt(len(lengths))
