"""Where two watched runs first part. Their tensors are compared only while their weights are the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from dsrepro.contract.arithmetic import EPS, EPS32, eps_of, ratio
from dsrepro.contract.recording import Packed, Settings, unpack
from dsrepro.system.wording import rounded
from dsrepro.values.watched import CoarseStep, Measured, Point

# MERGED: (was drift.py) Holds two runs' curves against each other, once their weights are no longer the
# MERGED: same.  Rounding makes correct runs drift apart, but by degrees. So a gap that opens in one step
# MERGED: has a cause, and one that has grown slowly may have one or not. docs/watching.md gives the limits.


# Fewer steps say too little of how far two runs usually are apart.
FEWEST_EARLIER_STEPS = 5
# Correct runs at the edge of stability can widen their gap a hundredfold in one step.
SUDDEN_FACTOR = 200
# One ReLU on the edge, or one token that goes to another expert, moves a step at once too, but by less.
SUDDEN_LOSS = 0.25
SUDDEN_NORM = 0.5
SUSPICIOUS_LOSS = 0.01
WINDOW = 20
FAR_APART = 0.05
# A loss that has fallen to almost nothing is measured against this share of the first.
SMALLEST_DRIFT = 0.01


@dataclass(frozen=True)
class CurveGap:
    step: int
    values: tuple[float, float]
    share: float
    """Of the larger value, or of the values' recent size if that is more."""


def gaps_of(curves: pd.DataFrame) -> pd.Series:
    """`curves` has a column for each run, and is indexed by step."""
    sizes = curves.abs().max(axis=1)
    recent = sizes.rolling(WINDOW, min_periods=1).median()
    scales = sizes.clip(lower=recent).clip(lower=SMALLEST_DRIFT * sizes.iloc[0])
    return (curves.iloc[:, 0] - curves.iloc[:, 1]).abs().div(scales).fillna(0)


def sudden_gap(curves: pd.DataFrame, least: float, least_if_equal: float) -> CurveGap | None:
    """The first that is far wider than any before. Runs that were equal bit for bit need a smaller one."""
    if curves.empty:
        return None
    gaps = gaps_of(curves)
    widest = 0.0
    for earlier_steps, (step, gap) in enumerate(gaps.items()):
        limit = max(least, SUDDEN_FACTOR * widest) if widest else least_if_equal
        if earlier_steps >= FEWEST_EARLIER_STEPS and gap > limit:
            return _gap_at(curves, gaps, step)
        widest = max(widest, gap)
    return None


def widest_gap(curves: pd.DataFrame) -> CurveGap | None:
    """Between means over `WINDOW` steps, or over all if there are fewer. Its step is the last of them."""
    if curves.empty:
        return None
    means = curves.rolling(min(WINDOW, len(curves))).mean().dropna()
    gaps = gaps_of(means)
    return _gap_at(means, gaps, gaps.idxmax())


def _gap_at(curves: pd.DataFrame, gaps: pd.Series, step: int) -> CurveGap:
    one, other = curves.loc[step]
    return CurveGap(int(step), (float(one), float(other)), float(gaps[step]))


# MERGED: (was parting.py) Where two watched runs first part. Their tensors are compared only while their
# MERGED: weights are the same.


# These are in the order in which each affects the next.
STAGES = (
    *("model", "batch", "initial state", "buffers", "collectives", "forward pass", "loss"),
    *("reduced gradient", "clipping", "learning rate", "optimizer state", "update", "saved model"),
)
SAME_WEIGHTS = 1e-5
SAME_SETTING = 1e-6
# A tensor with less of the gradient than this can be all rounding, as a bias before a softmax is.
SMALLEST_SHARE = 0.05
_SMALL_TENSORS = "the smallest tensors"
_DRAWS = (
    "The forward pass draws random numbers, as dropout does, and each run has its own. So loss and gradient "
    "were not compared."
)


@dataclass(frozen=True)
class Limits:
    """Shares by which correct runs can differ."""

    output: float
    loss: float
    gradient: float
    norm: float


# One ReLU on the edge moves a small batch's gradient by several percent.
FP32_AT_FIRST = Limits(0.01, 0.001, 0.1, 0.02)
FP32_LATER = Limits(0.01, 0.001, 0.3, 0.05)
IN_16_BITS = Limits(0.3, 0.03, 0.7, 0.2)
WITH_EQUAL_OUTPUTS = Limits(0.3, 0.03, 0.125, 0.03)


@dataclass(frozen=True)
class Parting:
    step: int
    stage: str
    what: str
    tensor: str | None = None
    ratio: float | None = None
    """The first run's loss or norm is so many times the second's, where that is what parts."""

    @property
    def place(self) -> tuple[int, int]:
        return self.step, STAGES.index(self.stage)


class Pair:
    def __init__(self, one: Measured, other: Measured, labels: tuple[str, str]) -> None:
        self.doubts: dict[str, None] = {}
        """These say why some things could not be compared."""
        self.limits: list[Limits] = []
        """There is one for each step whose numbers were compared."""
        self.steps_with_same_samples = 0
        self.widest: CurveGap | None = None
        """This is between their mean losses."""
        self._one = one
        self._other = other
        self._labels = labels
        self._is_fp32 = one.precision == other.precision == "fp32"
        self.first = 1 + max(one.shift, other.shift)
        """This is the first step that both have."""
        self._is_laid_out_alike = (
            not (one.sizes and other.sizes)
            or one.sizes == other.sizes
            or list(one.sizes.values()) == list(other.sizes.values())
        )
        self._is_split_alike = one.split == other.split
        if self.first > 1:
            batches = [(each.ranks, each.micro_batch, each.accumulation) for each in (one, other)]
            self._is_split_alike = batches[0] == batches[1]
        theirs = {point.step: point for point in other.points}
        shared = [(point, theirs[point.step]) for point in one.points if point.step in theirs]
        # Loss scalers differ in when they skip. From there on the two are no longer at the same update.
        alike = list(takewhile(lambda pair: pair[0].skipped == pair[1].skipped, shared))
        self.points = {pair[0].step: pair for pair in alike}
        if len(alike) < len(shared):
            step = shared[len(alike)][0].step
            self._doubt(f"Only one skipped step {step} for overflow, so later steps were not compared.")

    def partings(self) -> Iterator[Parting]:
        ours = self._one.sizes
        theirs = self._other.sizes
        if not self._is_laid_out_alike and sum(ours.values()) == sum(theirs.values()):
            self._doubt(
                f"They hold as many weights, but in {self._both(f'{len(ours)} tensors', len(theirs))}, as "
                "when experts are fused. So only samples, loss, norm and learning rate were compared."
            )
        elif not self._is_laid_out_alike:
            name = next((each for each in [*ours, *theirs] if ours.get(each) != theirs.get(each)), None)
            counts = (f"{sum(own.values()):,} weights in {len(own)} tensors" for own in (ours, theirs))
            yield Parting(1, "model", f"they train other models: {self._both(*counts)}", name)
            return
        others = {step.step: step for step in self._other.steps}
        shared = [
            (one, others[one.step])
            for one in self._one.steps
            if one.step in others and one.step in self.points
        ]
        if self.first > 1 and self.first not in [one.step for one, _ in shared]:
            yield from self._resumed_unread()
        for one, other in shared:
            yield from self._in_step(one, other)
        if not self.limits and not self.doubts:
            self._doubt("Their first steps could not be compared.")
        yield from self._later_learning_rates()
        yield from self._later_curves()

    def _in_step(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        yield from self._samples(one, other)
        if one.step == self.first:
            yield from self._initial_state(one, other)
        limits = self._limits(one, other) if len(self.limits) == one.step - self.first else None
        if limits:
            self.limits.append(limits)
            yield from self._numbers(one, other, limits)
        if not self.points[one.step][0].skipped:
            yield from self._clipping_limit(one, other)
            if self._is_laid_out_alike:
                yield from self._settings(one, other)

    def _resumed_unread(self) -> Iterator[Parting]:
        """The run that went on by itself was not read in detail there, but it has its loss and its norm."""
        resumed = self._one if self._one.shift else self._other
        if self.first not in self.points or not resumed.steps:
            return
        limits = FP32_LATER if self._is_fp32 else IN_16_BITS
        ours, theirs = self.points[self.first]
        if _gap(ours.loss, theirs.loss) <= limits.loss:
            self.limits.append(limits)
        elif resumed.steps[0].random_state:
            self._doubt(_DRAWS)
        else:
            what = f"the loss is {self._both(rounded(ours.loss, 4), rounded(theirs.loss, 4))}"
            yield Parting(self.first, "loss", what)

    def _both(self, one: object, other: object) -> str:
        return f"{one} in {self._labels[0]} and {other} in {self._labels[1]}"

    def _doubt(self, sentence: str) -> None:
        self.doubts[sentence] = None

    def _samples(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        types = {one.input_type, other.input_type}
        if not (one.batch and other.batch):
            if self._one.sizes and self._other.sizes:
                self._doubt("The samples could not be compared.")
        elif one.batch != other.batch:
            yield Parting(one.step, "batch", f"a step has {self._both(f'{one.batch} samples', other.batch)}")
        elif one.samples == other.samples:
            self.steps_with_same_samples += 1
            are_seen_alike = one.labels.partition(":")[0] == other.labels.partition(":")[0]
            if are_seen_alike and one.labels != other.labels:
                yield Parting(one.step, "batch", "they read the same samples, but the labels differ")
        elif "derived" in types or ("float16" in types and len(types) > 1):
            self._doubt("The model's inputs differ, though perhaps only by rounding.")
        else:
            yield Parting(one.step, "batch", "they read other samples")

    def _by_part(self, ours: Packed, theirs: Packed) -> tuple[np.ndarray, np.ndarray] | None:
        """This gives both runs' sums, in the order of the first's parts. Wrappers may have renamed those."""
        one = self._one
        other = self._other
        if not (ours and theirs) or one.picks_id != other.picks_id or len(one.parts) != len(other.parts):
            return None
        if not self._is_laid_out_alike:
            return None
        order = list(range(len(other.parts)))
        if set(one.parts) == set(other.parts):
            places = dict(zip(other.parts, order, strict=True))
            order = [places[name] for name in one.parts]
        return unpack(ours).reshape(len(order), -1), unpack(theirs).reshape(len(order), -1)[order]

    def _weight_gaps(self, one: CoarseStep, other: CoarseStep) -> np.ndarray | None:
        """These are by part, as a share of its size. A tiny model has no sums, and then this is None."""
        sums = self._by_part(one.weights, other.weights)
        if sums is None or not sums[0].any():
            return None
        sizes = np.maximum(sums[0][:, -1], sums[1][:, -1])
        return np.linalg.norm(sums[0] - sums[1], axis=1) / np.where(sizes > 0, sizes, 1)

    def _initial_state(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        # Weights in fp32 may have passed through the run's precision, as peft's adapters do.
        limit = 4 * max(EPS[self._one.precision], EPS[self._other.precision])
        gaps = self._weight_gaps(one, other)
        counts = [self._steps_before(each) for each in (self._one, self._other)]
        if gaps is not None and gaps.max() > limit:
            name = self._one.parts[int(np.argmax(gaps > limit))]
            what = f"they start from other weights, first in {name or _SMALL_TENSORS}"
            yield Parting(self.first, "initial state", what, name or None)
        elif None not in counts and counts[0] != counts[1]:
            yield Parting(
                self.first,
                "initial state",
                f"the optimizer has taken {self._both(f'{counts[0]} steps', counts[1])}",
            )

    def _steps_before(self, run: Measured) -> int | None:
        """So many has its optimizer taken before the first step that both have."""
        if run.optimizer_steps is None or run.shift:
            return run.optimizer_steps
        skipped = sum(point.skipped for point in run.points if point.step < self.first)
        return run.optimizer_steps + self.first - 1 - skipped

    def _limits(self, one: CoarseStep, other: CoarseStep) -> Limits | None:
        """This is None if the step's numbers cannot be compared."""
        is_random = one.random_state or other.random_state
        if is_random and (one.random_state != other.random_state or not self._is_split_alike):
            if one.step == self.first:
                self._doubt(_DRAWS)
            return None
        if one.step > 1 and not (one.is_unmoved and other.is_unmoved):
            gaps = self._weight_gaps(one, other)
            if gaps is None or gaps.max() > (SAME_WEIGHTS if self._is_fp32 else 0):
                return None
            if gaps.max():
                return FP32_LATER
        if self._is_fp32:
            return FP32_AT_FIRST
        ours, theirs = self.points[one.step]
        has_equal_outputs = (
            self._one.outputs and self._one.outputs == self._other.outputs and ours.loss == theirs.loss
        )
        return WITH_EQUAL_OUTPUTS if self._is_split_alike and has_equal_outputs else IN_16_BITS

    def _numbers(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Iterator[Parting]:
        ours, theirs = self.points[one.step]
        found = []
        if _gap(ours.loss, theirs.loss) > limits.loss:
            what = f"the loss is {self._both(rounded(ours.loss, 4), rounded(theirs.loss, 4))}"
            found.append(Parting(one.step, "loss", what, ratio=ratio(ours.loss, theirs.loss)))
        if not ours.skipped:
            found += self._gradient(one, other, limits)
        # Where batches are split otherwise, a module's output only says where a difference comes from.
        if one.step == 1 and self._is_laid_out_alike and (found or self._is_split_alike):
            yield from self._buffers()
            yield from self._routing(limits)
            yield from self._outputs(limits)
        yield from found

    def _buffers(self) -> Iterator[Parting]:
        ours = self._one.buffers
        theirs = self._other.buffers
        if len(ours) != len(theirs) or self._one.sketch_id != self._other.sketch_id:
            return
        for (name, one), other in zip(ours.items(), theirs.values(), strict=True):
            sums = [np.nan_to_num(unpack(each["sketch"])) for each in (one, other)]
            if len(sums[0]) == len(sums[1]):
                error = ratio(float(np.linalg.norm(sums[0] - sums[1])), float(max(map(np.linalg.norm, sums))))
                if error > max(4 * eps_of(one["dtype"]), 4 * eps_of(other["dtype"]), 1000 * EPS32):
                    yield Parting(1, "buffers", f"the buffer {name} differs by about {_percent(error)}", name)
                    return

    def _routing(self, limits: Limits) -> Iterator[Parting]:
        """An expert's capacity goes by the micro-batch, so another split routes otherwise by right."""
        for name, ours in self._one.experts_per_token.items() if self._is_split_alike else ():
            theirs = self._other.experts_per_token.get(name, ours)
            if _gap(ours, theirs) > max(limits.output, SMALLEST_SHARE):
                both = self._both(f"{ours:.2f} experts", f"{theirs:.2f}")
                yield Parting(1, "forward pass", f"the gate {name} gives a token {both}", name)
                return

    def _outputs(self, limits: Limits) -> Iterator[Parting]:
        for name, one in self._one.outputs.items():
            other = self._other.outputs.get(name)
            if not other or not (self._is_split_alike or (one["by_sample"] and other["by_sample"])):
                continue
            *ours, our_square, _ = unpack(one["sums"])
            *theirs, their_square, _ = unpack(other["sums"])
            our_norm = abs(our_square) ** 0.5
            size = float(max(np.linalg.norm(ours), np.linalg.norm(theirs), our_norm))
            of_sums = ratio(float(np.linalg.norm(np.subtract(ours, theirs))), size)
            error = max(of_sums, _gap(our_norm, abs(their_square) ** 0.5))
            if math.isfinite(size) and error > limits.output:
                yield Parting(
                    1, "forward pass", f"the output of {name} differs by about {_percent(error)}", name
                )
                return

    def _gradient(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Iterator[Parting]:
        given = one.given_norm, other.given_norm
        norms = self.points[one.step][0].grad_norm, self.points[one.step][1].grad_norm
        if not (self._one.clipping or self._other.clipping or math.isnan(sum(given))):
            norms = given
        turned = self._turned(one, other, limits)
        if _gap(*norms) > limits.norm:
            shown = (rounded(each, 6 if each > 1000 else 4) for each in norms)
            what = f"the gradient's norm is {self._both(*shown)}"
            yield Parting(
                one.step, "reduced gradient", what, turned.tensor if turned else None, ratio(*norms)
            )
        elif turned:
            yield turned
        elif _gap(*given) > limits.norm:
            both = self._both(*(rounded(each, 3) for each in given))
            yield Parting(one.step, "clipping", f"the gradient's norm after clipping is {both}")

    def _turned(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Parting | None:
        """This compares the gradients' directions."""
        sums = self._by_part(one.gradient, other.gradient)
        if sums is None or self._one.sketch_id != self._other.sketch_id:
            return None
        ours = sums[0] / (one.given_norm or 1)
        theirs = sums[1] / (other.given_norm or 1)
        gaps = np.linalg.norm((ours - theirs)[:, :-1], axis=1)
        errors = gaps / np.maximum(ours[:, -1], theirs[:, -1]).clip(SMALLEST_SHARE)
        worst = int(np.argmax(errors))
        # In loose limits the whole is judged, as one tensor's noise has no bound.
        error = np.linalg.norm(gaps) if limits in (IN_16_BITS, FP32_LATER) else errors[worst]
        if not error > limits.gradient:
            return None
        name = self._one.parts[worst]
        what = f"the gradient of {name or _SMALL_TENSORS} differs by about {_percent(errors[worst])}"
        return Parting(one.step, "reduced gradient", what, name or None)

    def _clipping_limit(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        """Another limit counts once a gradient is over the lower."""
        limits = self._one.clipping, self._other.clipping
        largest = max(one.given_norm, other.given_norm)
        if _gap(*limits) > SAME_SETTING and largest > min(filter(None, limits)) * (1 + IN_16_BITS.norm / 10):
            both = self._both(*(f"at {each:g}" if each else "off" for each in limits))
            yield Parting(one.step, "clipping", f"clipping is {both}")

    def _settings(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        if not (one.groups and other.groups and self._one.sizes and self._other.sizes):
            return
        their_groups = self._other.group_of
        if self._one.sizes == self._other.sizes:
            by_name = dict(zip(self._other.sizes, their_groups, strict=True))
            their_groups = [by_name[name] for name in self._one.sizes]
        # Each pair of groups is looked at once, under the name of its first tensor.
        pairs: dict[tuple[int, int], str] = {}
        for name, ours, theirs in zip(self._one.sizes, self._one.group_of, their_groups, strict=True):
            pairs.setdefault((ours, theirs), name)
        of_adam_and_sgd = [
            "lr",
            "betas",
            "eps",
            "momentum",
            "dampening",
            "nesterov",
            "weight_decay",
            "decoupled",
        ]
        # An earlier recording lacks the settings of other optimizers, so those count only if both have them.
        in_both = set.intersection(*map(set, [*one.groups, *other.groups]))
        for key in dict.fromkeys([*of_adam_and_sgd, *sorted(in_both)]):
            unlike = [pair for pair in pairs if _differ(key, one.groups[pair[0]], other.groups[pair[1]])]
            if unlike:
                ours, theirs = unlike[0]
                tensor = pairs[ours, theirs] if len(unlike) < len(pairs) else None
                label = {"lr": "the learning rate", "decoupled": "decoupled weight decay"}.get(key, key)
                both = self._both(_shown(one.groups[ours].get(key)), _shown(other.groups[theirs].get(key)))
                what = f"{label} of {tensor} is {both}" if tensor else f"{label} is {both}"
                yield Parting(one.step, "learning rate" if key == "lr" else "update", what, tensor)
                return

    def _later_learning_rates(self) -> Iterator[Parting]:
        """Only the first group's is kept, which is the same group in both if the rates began alike."""
        by_group = {step.step for step in self._one.steps if step.groups}
        by_group &= {step.step for step in self._other.steps if step.groups}
        for step, (ours, theirs) in self.points.items():
            if _gap(ours.lr, theirs.lr) > SAME_SETTING:
                if step not in by_group or not self._is_laid_out_alike:
                    both = self._both(_shown(ours.lr), _shown(theirs.lr))
                    yield Parting(step, "learning rate", f"the learning rate is {both}")
                return

    def _later_curves(self) -> Iterator[Parting]:
        """Labels and most later samples are not recorded, so a slip in them shows only here."""
        losses = self._curves("loss")
        self.widest = widest_gap(losses)
        if self.widest is None:
            self._doubt("The losses could not be compared.")
        elif self.widest.share > FAR_APART:
            means = self._both(*(rounded(each, 3) for each in self.widest.values))
            self._doubt(
                f"By step {self.widest.step} the mean loss is {means}. Rounding alone can grow to that, so "
                "try several seeds."
            )
        if not self.limits:
            return  # They were not comparable from the start.
        limits = FP32_LATER if self._is_fp32 else IN_16_BITS
        gap = sudden_gap(losses, SUDDEN_LOSS, limits.loss)
        if gap and gap.step >= self.first + len(self.limits):
            yield self._sudden(gap, "loss", "the loss")
        gap = sudden_gap(losses, SUSPICIOUS_LOSS, limits.loss)
        if gap and gap.step >= self.first + len(self.limits):
            what = self._sudden(gap, "loss", "the loss").what
            self._doubt(f"At step {gap.step} {what}. Rounding seldom does that.")
        gap = sudden_gap(self._curves("grad_norm"), SUDDEN_NORM, limits.norm)
        if gap and gap.step >= self.first + len(self.limits):
            yield self._sudden(gap, "reduced gradient", "the gradient's norm")

    def _curves(self, column: str) -> pd.DataFrame:
        """This has only the steps in which both values are known and finite."""
        place = Point._fields.index(column)
        values = [(ours[place], theirs[place]) for ours, theirs in self.points.values()]
        curves = pd.DataFrame(values, list(self.points), dtype=float)
        return curves[np.isfinite(curves).all(axis=1)]

    def _sudden(self, gap: CurveGap, stage: str, name: str) -> Parting:
        values = self._both(*(rounded(each, 4) for each in gap.values))
        return Parting(gap.step, stage, f"{name} is {values}, and until then the two kept together")


def _differ(key: str, one: Settings, other: Settings) -> bool:
    """A setting counts once it can act."""
    ours = np.array(one.get(key, 0), dtype=float)
    theirs = np.array(other.get(key, 0), dtype=float)
    if key == "lr" and np.isnan([ours, theirs]).any():
        return False
    if key != "lr" and not np.array(one["lr"]) > 0:
        return False
    if key == "decoupled" and not one.get("weight_decay"):
        return False
    return ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=SAME_SETTING, atol=0)


def _gap(one: float, other: float) -> float:
    """This is NaN, which is over no limit, if either is not known."""
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


def _shown(value: object) -> str:
    if value is None:
        return "not set"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _percent(share: float) -> str:
    return f"{rounded(100 * share)}%"
