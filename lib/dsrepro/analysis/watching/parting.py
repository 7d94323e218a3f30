"""Where do two watched runs part?

`Pair.partings` yields each place at which two recordings differ, and `comparison.py` reports the earliest.
What can be compared depends on how far the runs have come:

- Samples and the optimizer's settings are compared in each step that both read in detail, and the learning
  rate in all steps.
- Outputs, loss and gradient are compared only while the weights are the same, within the `Limits` of their
  precision. A recording has no whole tensors, so this goes by sums under random signs.
- After that, only the curves of the loss and the gradient's norm are left. Rounding makes correct runs drift
  apart, but by degrees. So a gap that opens in one step has a cause, and one that grew slowly is a doubt.

Whatever could not be compared is kept as a doubt, which stops the pair from agreeing. docs/watching.md gives
the limits, under "How two are compared".
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dsrepro.contract.arithmetic import EPS, EPS32, eps_of, ratio
from dsrepro.contract.recording import Packed, Settings, unpack
from dsrepro.system.wording import in_percent, rounded
from dsrepro.values.watched import CoarseStep, Measured, Point

# The stages of a step are in the order in which each affects the next.
STAGES = (
    "model",
    "batch",
    "initial state",
    "buffers",
    "collectives",
    "forward pass",
    "loss",
    "reduced gradient",
    "clipping",
    "learning rate",
    "optimizer state",
    "update",
    "saved model",
)
# Weights in fp32, and settings, count as the same within these shares.
SAME_WEIGHTS = 1e-5
SAME_SETTING = 1e-6
# A tensor with less of the gradient than this can be all rounding, as a bias before a softmax is.
SMALLEST_SHARE = 0.05
_ADAM_AND_SGD_SETTINGS = (
    "lr",
    "betas",
    "eps",
    "momentum",
    "dampening",
    "nesterov",
    "weight_decay",
    "decoupled",
)
_SETTING_NAMES = {"lr": "the learning rate", "decoupled": "decoupled weight decay"}
_SMALL_TENSORS = "the smallest tensors"
_DRAWS = (
    "The forward pass draws random numbers, as dropout does, and each run has its own. So loss and gradient "
    "were not compared."
)

# Fewer steps say too little of how far two runs usually are apart.
FEWEST_EARLIER_STEPS = 5
# Correct runs at the edge of stability can widen their gap a hundredfold in one step.
SUDDEN_FACTOR = 200
# One ReLU on the edge, or one token that goes to another expert, moves a step at once too, but by less.
SUDDEN_LOSS = 0.25
SUDDEN_NORM = 0.5
# A sudden gap in the loss that is over this, but under `SUDDEN_LOSS`, is only a doubt.
SUSPICIOUS_LOSS = 0.01
# So are mean losses over a window of steps that are far apart.
WINDOW = 20
FAR_APART = 0.05
# A loss that has fallen to almost nothing is measured against this share of the first.
SMALLEST_DRIFT = 0.01


@dataclass(frozen=True)
class Limits:
    """The shares by which correct runs can differ. `gradient` is for its direction, `norm` for its size."""

    output: float
    loss: float
    gradient: float
    norm: float


# One ReLU on the edge moves a small batch's gradient by several percent.
FP32_AT_FIRST = Limits(output=0.01, loss=0.001, gradient=0.1, norm=0.02)
FP32_LATER = Limits(output=0.01, loss=0.001, gradient=0.3, norm=0.05)
IN_16_BITS = Limits(output=0.3, loss=0.03, gradient=0.7, norm=0.2)
WITH_EQUAL_OUTPUTS = Limits(output=0.3, loss=0.03, gradient=0.125, norm=0.03)


@dataclass(frozen=True)
class Parting:
    """One difference between the two runs, in one of `STAGES`."""

    step: int
    stage: str
    what: str
    tensor: str | None = None
    ratio: float | None = None
    """The first run's loss or norm is so many times the second's, where that is what parts."""

    @property
    def place(self) -> tuple[int, int]:
        """A key that sorts the earliest parting first."""
        return self.step, STAGES.index(self.stage)


@dataclass(frozen=True)
class CurveGap:
    """The gap between the two runs' curves at one step."""

    step: int
    values: tuple[float, float]
    share: float
    """It is a share of the larger value, or of the values' recent size if that is more."""


class Pair:
    """Compares two runs whose steps are lined up. Going through `partings` fills in the public attributes."""

    def __init__(self, one: Measured, other: Measured, labels: tuple[str, str]) -> None:
        self.doubts: list[str] = []
        """These say why some things could not be compared."""
        self.limits: list[Limits] = []
        """There is one for each step whose numbers were compared."""
        self.steps_with_same_samples = 0
        self.widest: CurveGap | None = None
        """This is the widest gap between their mean losses."""
        self.first_step = 1 + max(one.shift, other.shift)
        """This is the first step that both have."""
        self._one = one
        self._other = other
        self._labels = labels
        self._is_fp32 = one.precision == other.precision == "fp32"
        # Wrappers may rename the tensors, so the same sizes in the same order will do.
        self._is_laid_out_alike = (
            not (one.sizes and other.sizes)
            or one.sizes == other.sizes
            or list(one.sizes.values()) == list(other.sizes.values())
        )
        if self.first_step == 1:
            self._is_split_alike = one.split == other.split
        else:
            # `split` is of each run's own first step, and those are not the same step here.
            ours, theirs = ((run.ranks, run.micro_batch, run.accumulation) for run in (one, other))
            self._is_split_alike = ours == theirs
        self.points = self._pair_points()
        """Both runs' numbers, for each step that can be compared."""

    def _pair_points(self) -> dict[int, tuple[Point, Point]]:
        their_points = {point.step: point for point in self._other.points}
        points = {}
        for ours in self._one.points:
            theirs = their_points.get(ours.step)
            if theirs is None:
                continue
            # Loss scalers differ in when they skip. From there on the two are no longer at the same update.
            if ours.skipped != theirs.skipped:
                self._doubt(
                    f"Only one skipped step {ours.step} for overflow, so later steps were not compared."
                )
                break
            points[ours.step] = ours, theirs
        return points

    def partings(self) -> Iterator[Parting]:
        """Yields the differences that are found, in no particular order. Call it once."""
        if other_model := self._compare_models():
            yield other_model
            return
        their_steps = {step.step: step for step in self._other.steps}
        shared = [step for step in self._one.steps if step.step in their_steps and step.step in self.points]
        if self.first_step > 1 and self.first_step not in [step.step for step in shared]:
            yield from self._compare_resumed_loss()
        for step in shared:
            yield from self._compare_step(step, their_steps[step.step])
        if not self.limits and not self.doubts:
            self._doubt("Their first steps could not be compared.")
        yield from self._compare_later_learning_rates()
        yield from self._compare_curves()

    def _compare_models(self) -> Parting | None:
        if self._is_laid_out_alike:
            return None
        ours = self._one.sizes
        theirs = self._other.sizes
        if sum(ours.values()) == sum(theirs.values()):
            self._doubt(
                f"They hold as many weights, but in {self._both(f'{len(ours)} tensors', len(theirs))}, as "
                "when experts are fused. So only samples, loss, norm and learning rate were compared."
            )
            return None
        first_unlike = next((name for name in [*ours, *theirs] if ours.get(name) != theirs.get(name)), None)
        counts = (f"{sum(sizes.values()):,} weights in {len(sizes)} tensors" for sizes in (ours, theirs))
        return Parting(1, "model", f"they train other models: {self._both(*counts)}", first_unlike)

    def _compare_resumed_loss(self) -> Iterator[Parting]:
        """The run that went on by itself was not read in detail where the other resumed, but has its loss."""
        resumed = self._one if self._one.shift else self._other
        if self.first_step not in self.points or not resumed.steps:
            return
        limits = FP32_LATER if self._is_fp32 else IN_16_BITS
        ours, theirs = self.points[self.first_step]
        if _relative_gap(ours.loss, theirs.loss) <= limits.loss:
            self.limits.append(limits)
        elif resumed.steps[0].random_state:
            self._doubt(_DRAWS)
        else:
            yield Parting(self.first_step, "loss", self._losses_in_words(ours, theirs))

    # One step that both runs read in detail

    def _compare_step(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        yield from self._compare_samples(one, other)
        if one.step == self.first_step:
            yield from self._compare_initial_state(one, other)
        # Once one step's numbers could not be compared, no later step's are.
        compared_all_so_far = len(self.limits) == one.step - self.first_step
        limits = self._choose_limits(one, other) if compared_all_so_far else None
        if limits:
            self.limits.append(limits)
            yield from self._compare_numbers(one, other, limits)
        point, _ = self.points[one.step]
        if not point.skipped:
            yield from self._compare_clipping_limits(one, other)
            if self._is_laid_out_alike:
                yield from self._compare_optimizer_settings(one, other)

    def _compare_samples(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        input_types = {one.input_type, other.input_type}
        if not (one.batch and other.batch):
            if self._one.sizes and self._other.sizes:
                self._doubt("The samples could not be compared.")
        elif one.batch != other.batch:
            yield Parting(one.step, "batch", f"a step has {self._both(f'{one.batch} samples', other.batch)}")
        elif one.samples == other.samples:
            self.steps_with_same_samples += 1
            # Two hashes of labels can be compared only if the labels were seen in the same place.
            our_source, *_ = one.labels.partition(":")
            their_source, *_ = other.labels.partition(":")
            if our_source == their_source and one.labels != other.labels:
                yield Parting(one.step, "batch", "they read the same samples, but the labels differ")
        elif "derived" in input_types or ("float16" in input_types and len(input_types) > 1):
            # Inputs that another model made, or that only one run cast to fp16, differ by rounding.
            self._doubt("The model's inputs differ, though perhaps only by rounding.")
        else:
            yield Parting(one.step, "batch", "they read other samples")

    def _compare_initial_state(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        # Weights in fp32 may have passed through the run's precision, as peft's adapters do.
        limit = 4 * max(EPS[self._one.precision], EPS[self._other.precision])
        gaps = self._weight_gaps(one, other)
        our_count = self._earlier_updates(self._one)
        their_count = self._earlier_updates(self._other)
        if gaps is not None and gaps.max() > limit:
            name = self._one.parts[int(np.argmax(gaps > limit))]
            what = f"they start from other weights, first in {name or _SMALL_TENSORS}"
            yield Parting(self.first_step, "initial state", what, name or None)
        elif None not in (our_count, their_count) and our_count != their_count:
            what = f"the optimizer has taken {self._both(f'{our_count} steps', their_count)}"
            yield Parting(self.first_step, "initial state", what)

    def _earlier_updates(self, run: Measured) -> int | None:
        """Counts the steps that a run's optimizer has taken before the first step that both runs have."""
        if run.optimizer_steps is None or run.shift:
            return run.optimizer_steps
        skipped = sum(point.skipped for point in run.points if point.step < self.first_step)
        return run.optimizer_steps + self.first_step - 1 - skipped

    def _choose_limits(self, one: CoarseStep, other: CoarseStep) -> Limits | None:
        """Returns how far this step's numbers may differ, or None if they cannot be compared."""
        # Dropout's masks are the same only from the same random state, over micro-batches of the same shape.
        is_random = one.random_state or other.random_state
        if is_random and (one.random_state != other.random_state or not self._is_split_alike):
            if one.step == self.first_step:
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

    def _weight_gaps(self, one: CoarseStep, other: CoarseStep) -> np.ndarray | None:
        """Returns each part's gap as a share of its norm. A tiny model has no sums, and then this is None."""
        sums = self._sums_by_part(one.weights, other.weights)
        if sums is None:
            return None
        ours, theirs = sums
        if not ours.any():
            return None
        norms = np.maximum(ours[:, -1], theirs[:, -1])
        return np.linalg.norm(ours - theirs, axis=1) / np.where(norms > 0, norms, 1)

    def _sums_by_part(self, ours: Packed, theirs: Packed) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns both runs' sums with their rows in the same order, or None if they cannot be compared.

        A row is of one part, which is a tensor or all the smallest tensors. It has signed sums and then the
        norm. Parts are matched by name, or by position if a wrapper has renamed them.
        """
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

    def _compare_numbers(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Iterator[Parting]:
        ours, theirs = self.points[one.step]
        partings = []
        if _relative_gap(ours.loss, theirs.loss) > limits.loss:
            what = self._losses_in_words(ours, theirs)
            partings.append(Parting(one.step, "loss", what, ratio=ratio(ours.loss, theirs.loss)))
        if not ours.skipped:
            partings += self._compare_gradients(one, other, limits)
        # Where batches are split otherwise, a module's output only says where a difference comes from.
        if one.step == 1 and self._is_laid_out_alike and (partings or self._is_split_alike):
            yield from self._compare_buffers()
            yield from self._compare_routing(limits)
            yield from self._compare_outputs(limits)
        yield from partings

    def _compare_buffers(self) -> Iterator[Parting]:
        our_buffers = self._one.buffers
        their_buffers = self._other.buffers
        if len(our_buffers) != len(their_buffers) or self._one.sketch_id != self._other.sketch_id:
            return
        for (name, one), other in zip(our_buffers.items(), their_buffers.values(), strict=True):
            ours = np.nan_to_num(unpack(one["sketch"]))
            theirs = np.nan_to_num(unpack(other["sketch"]))
            if len(ours) != len(theirs):
                continue
            size = float(max(np.linalg.norm(ours), np.linalg.norm(theirs)))
            error = ratio(float(np.linalg.norm(ours - theirs)), size)
            if error > max(4 * eps_of(one["dtype"]), 4 * eps_of(other["dtype"]), 1000 * EPS32):
                yield Parting(1, "buffers", f"the buffer {name} differs by about {in_percent(error)}", name)
                return

    def _compare_routing(self, limits: Limits) -> Iterator[Parting]:
        # An expert's capacity goes by the micro-batch, so another split routes otherwise by right.
        if not self._is_split_alike:
            return
        for name, ours in self._one.experts_per_token.items():
            theirs = self._other.experts_per_token.get(name, ours)
            if _relative_gap(ours, theirs) > max(limits.output, SMALLEST_SHARE):
                both = self._both(f"{ours:.2f} experts", f"{theirs:.2f}")
                yield Parting(1, "forward pass", f"the gate {name} gives a token {both}", name)
                return

    def _compare_outputs(self, limits: Limits) -> Iterator[Parting]:
        for name, one in self._one.outputs.items():
            other = self._other.outputs.get(name)
            # Sums that were taken by sample do not depend on how the batch was split.
            if not other or not (self._is_split_alike or (one["by_sample"] and other["by_sample"])):
                continue
            *our_sums, our_square, _ = unpack(one["sums"])
            *their_sums, their_square, _ = unpack(other["sums"])
            our_norm = abs(our_square) ** 0.5
            their_norm = abs(their_square) ** 0.5
            size = float(max(np.linalg.norm(our_sums), np.linalg.norm(their_sums), our_norm))
            gap_in_sums = ratio(float(np.linalg.norm(np.subtract(our_sums, their_sums))), size)
            error = max(gap_in_sums, _relative_gap(our_norm, their_norm))
            if math.isfinite(size) and error > limits.output:
                what = f"the output of {name} differs by about {in_percent(error)}"
                yield Parting(1, "forward pass", what, name)
                return

    def _compare_gradients(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Iterator[Parting]:
        """Compares the norm before clipping, then the direction, and then the norm after clipping."""
        ours, theirs = self.points[one.step]
        clipped_norms = one.given_norm, other.given_norm
        # What the optimizer was given is measured alike in both runs, so without clipping it is preferred.
        if self._one.clipping or self._other.clipping or math.isnan(sum(clipped_norms)):
            norms = ours.grad_norm, theirs.grad_norm
        else:
            norms = clipped_norms
        other_direction = self._compare_directions(one, other, limits)
        if _relative_gap(*norms) > limits.norm:
            both = self._both(*(rounded(norm, 6 if norm > 1000 else 4) for norm in norms))
            tensor = other_direction.tensor if other_direction else None
            yield Parting(
                one.step, "reduced gradient", f"the gradient's norm is {both}", tensor, ratio(*norms)
            )
        elif other_direction:
            yield other_direction
        elif _relative_gap(*clipped_norms) > limits.norm:
            both = self._both(*(rounded(norm, 3) for norm in clipped_norms))
            yield Parting(one.step, "clipping", f"the gradient's norm after clipping is {both}")

    def _compare_directions(self, one: CoarseStep, other: CoarseStep, limits: Limits) -> Parting | None:
        sums = self._sums_by_part(one.gradient, other.gradient)
        if sums is None or self._one.sketch_id != self._other.sketch_id:
            return None
        our_sums, their_sums = sums
        # Both gradients are scaled to length 1, so the last column is each part's share of the whole.
        ours = our_sums / (one.given_norm or 1)
        theirs = their_sums / (other.given_norm or 1)
        gaps = np.linalg.norm((ours - theirs)[:, :-1], axis=1)
        errors = gaps / np.maximum(ours[:, -1], theirs[:, -1]).clip(SMALLEST_SHARE)
        worst = int(np.argmax(errors))
        # In loose limits the whole is judged, as one tensor's noise has no bound.
        error = np.linalg.norm(gaps) if limits in (IN_16_BITS, FP32_LATER) else errors[worst]
        if not error > limits.gradient:
            return None
        name = self._one.parts[worst]
        what = f"the gradient of {name or _SMALL_TENSORS} differs by about {in_percent(errors[worst])}"
        return Parting(one.step, "reduced gradient", what, name or None)

    def _compare_clipping_limits(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        """Limits that differ count only once a gradient is over the lower. A limit of 0 is no clipping."""
        limits = self._one.clipping, self._other.clipping
        if not _relative_gap(*limits) > SAME_SETTING:
            return
        lower_limit = min(limit for limit in limits if limit)
        if max(one.given_norm, other.given_norm) > lower_limit * (1 + IN_16_BITS.norm / 10):
            both = self._both(*(f"at {limit:g}" if limit else "off" for limit in limits))
            yield Parting(one.step, "clipping", f"clipping is {both}")

    def _compare_optimizer_settings(self, one: CoarseStep, other: CoarseStep) -> Iterator[Parting]:
        """Compares the settings that each tensor gets, as two runs may group their parameters otherwise."""
        if not (one.groups and other.groups and self._one.sizes and self._other.sizes):
            return
        group_pairs = [
            (tensor, one.groups[ours], other.groups[theirs])
            for (ours, theirs), tensor in self._pair_groups().items()
        ]
        # An earlier recording lacks the settings of other optimizers, so those count only if both have them.
        in_both = set.intersection(*map(set, [*one.groups, *other.groups]))
        for key in dict.fromkeys([*_ADAM_AND_SGD_SETTINGS, *sorted(in_both)]):
            unlike = [
                (tensor, ours, theirs)
                for tensor, ours, theirs in group_pairs
                if _setting_differs(key, ours, theirs)
            ]
            if not unlike:
                continue
            first_tensor, ours, theirs = unlike[0]
            # No tensor is named if the setting differs for all of them.
            tensor = first_tensor if len(unlike) < len(group_pairs) else None
            name = _SETTING_NAMES.get(key, key)
            both = self._both(_setting_in_words(ours.get(key)), _setting_in_words(theirs.get(key)))
            what = f"{name} of {tensor} is {both}" if tensor else f"{name} is {both}"
            yield Parting(one.step, "learning rate" if key == "lr" else "update", what, tensor)
            return

    def _pair_groups(self) -> dict[tuple[int, int], str]:
        """Finds each pair of parameter groups that share a tensor, with the first such tensor's name."""
        their_groups = self._other.group_of
        if self._one.sizes == self._other.sizes:
            by_name = dict(zip(self._other.sizes, their_groups, strict=True))
            their_groups = [by_name[name] for name in self._one.sizes]
        pairs: dict[tuple[int, int], str] = {}
        for name, ours, theirs in zip(self._one.sizes, self._one.group_of, their_groups, strict=True):
            pairs.setdefault((ours, theirs), name)
        return pairs

    # All steps

    def _compare_later_learning_rates(self) -> Iterator[Parting]:
        """Only the first group's rate is kept, which is the same group in both if the rates began alike."""
        with_groups = {step.step for step in self._one.steps if step.groups}
        with_groups &= {step.step for step in self._other.steps if step.groups}
        for step, (ours, theirs) in self.points.items():
            if _relative_gap(ours.lr, theirs.lr) > SAME_SETTING:
                # Where the groups were compared by tensor, that has settled it.
                if step not in with_groups or not self._is_laid_out_alike:
                    both = self._both(_setting_in_words(ours.lr), _setting_in_words(theirs.lr))
                    yield Parting(step, "learning rate", f"the learning rate is {both}")
                return

    def _compare_curves(self) -> Iterator[Parting]:
        """Labels and most later samples are not recorded, so a slip in them shows only here."""
        losses = self._curves("loss")
        self.widest = _widest_gap(losses)
        if self.widest is None:
            self._doubt("The losses could not be compared.")
        elif self.widest.share > FAR_APART:
            means = self._both(*(rounded(mean, 3) for mean in self.widest.values))
            self._doubt(
                f"By step {self.widest.step} the mean loss is {means}. Rounding alone can grow to that, so "
                "try several seeds."
            )
        if not self.limits:
            return  # They were not comparable from the start.

        limits = FP32_LATER if self._is_fp32 else IN_16_BITS
        first_uncompared = self.first_step + len(self.limits)
        gap = _sudden_gap(losses, SUDDEN_LOSS, limits.loss)
        if gap and gap.step >= first_uncompared:
            yield Parting(gap.step, "loss", self._jump_in_words("the loss", gap))
        gap = _sudden_gap(losses, SUSPICIOUS_LOSS, limits.loss)
        if gap and gap.step >= first_uncompared:
            self._doubt(
                f"At step {gap.step} {self._jump_in_words('the loss', gap)}. Rounding seldom does that."
            )
        gap = _sudden_gap(self._curves("grad_norm"), SUDDEN_NORM, limits.norm)
        if gap and gap.step >= first_uncompared:
            yield Parting(gap.step, "reduced gradient", self._jump_in_words("the gradient's norm", gap))

    def _curves(self, name: str) -> pd.DataFrame:
        """Returns one field of `Point` by step, with a column for each run, where both values are finite."""
        values = [(getattr(ours, name), getattr(theirs, name)) for ours, theirs in self.points.values()]
        curves = pd.DataFrame(values, index=list(self.points), dtype=float)
        return curves[np.isfinite(curves).all(axis=1)]

    # Words

    def _doubt(self, sentence: str) -> None:
        if sentence not in self.doubts:
            self.doubts.append(sentence)

    def _both(self, ours: object, theirs: object) -> str:
        our_label, their_label = self._labels
        return f"{ours} in {our_label} and {theirs} in {their_label}"

    def _losses_in_words(self, ours: Point, theirs: Point) -> str:
        return f"the loss is {self._both(rounded(ours.loss, 4), rounded(theirs.loss, 4))}"

    def _jump_in_words(self, name: str, gap: CurveGap) -> str:
        values = self._both(*(rounded(value, 4) for value in gap.values))
        return f"{name} is {values}, and until then the two kept together"


def _sudden_gap(curves: pd.DataFrame, least: float, least_if_equal: float) -> CurveGap | None:
    """Finds the first gap that is far wider than any before it, and over `least`.

    Runs that were equal bit for bit until then have no gap to go by, so `least_if_equal` is their limit.
    """
    if curves.empty:
        return None
    gaps = _gaps_by_step(curves)
    widest = 0.0
    for earlier_steps, (step, gap) in enumerate(gaps.items()):
        limit = max(least, SUDDEN_FACTOR * widest) if widest else least_if_equal
        if earlier_steps >= FEWEST_EARLIER_STEPS and gap > limit:
            return _gap_at(curves, gaps, step)
        widest = max(widest, gap)
    return None


def _widest_gap(curves: pd.DataFrame) -> CurveGap | None:
    """Finds the widest gap between means over `WINDOW` steps, or over all. Its step is the last of them."""
    if curves.empty:
        return None
    means = curves.rolling(min(WINDOW, len(curves))).mean().dropna()
    gaps = _gaps_by_step(means)
    return _gap_at(means, gaps, gaps.idxmax())


def _gaps_by_step(curves: pd.DataFrame) -> pd.Series:
    """Returns the relative gap between the two columns. A dip in the values does not inflate it."""
    sizes = curves.abs().max(axis=1)
    recent = sizes.rolling(WINDOW, min_periods=1).median()
    scales = sizes.clip(lower=recent).clip(lower=SMALLEST_DRIFT * sizes.iloc[0])
    return (curves.iloc[:, 0] - curves.iloc[:, 1]).abs().div(scales).fillna(0)


def _gap_at(curves: pd.DataFrame, gaps: pd.Series, step: int) -> CurveGap:
    one, other = curves.loc[step]
    return CurveGap(int(step), (float(one), float(other)), float(gaps[step]))


def _setting_differs(key: str, one: Settings, other: Settings) -> bool:
    """Do two parameter groups differ in this setting, in a step in which it can act?"""
    ours = np.array(one.get(key, 0), dtype=float)
    theirs = np.array(other.get(key, 0), dtype=float)
    if key == "lr" and np.isnan([ours, theirs]).any():
        return False
    # Nothing moves the weights while the learning rate is 0, as at the start of a warm-up.
    if key != "lr" and not np.array(one["lr"]) > 0:
        return False
    if key == "decoupled" and not one.get("weight_decay"):
        return False
    return ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=SAME_SETTING, atol=0)


def _relative_gap(one: float, other: float) -> float:
    """Returns the gap as a share of the larger. If either is not known it is NaN, which is over no limit."""
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


def _setting_in_words(value: object) -> str:
    if value is None:
        return "not set"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
