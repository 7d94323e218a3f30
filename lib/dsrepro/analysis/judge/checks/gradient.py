"""The check `gradient`: is the optimizer given the mean of the micro-batches' gradients, clipped as asked?

It is written in these words:

    sketch   What is recorded of a gradient. Each tensor is cut into blocks, and each block is summed with
             random signs (`contract/grid.py`). That is linear, so the sketch of a sum is the sum of the
             sketches, and the norm of a sketch estimates the tensor's.
    term     One rank's gradient for one micro-batch (or for a few, pooled), scaled so that the terms of a
             step add up to its mean gradient.
    taps     The recorder's hooks, which see each term as autograd makes it, before the engine accumulates,
             reduces or frees it.
    witness  A second model in plain PyTorch, which makes the terms again from the engine's weights. Only the
             first steps of our own loop have one.
    given    What reached the optimizer, after reduction, unscaling and clipping.
    unit     The error that rounding alone can explain.
    mirror   A suspected fault that the check is told to expect (`values/mirrors.py`). Mirrors only serve to
             find a cause, so skip them on a first reading.

Gradients are recorded only in some steps, the detailed ones. In each, `assessment.py` has `GradientCheck`:

    1. Add up the terms, to get the gradient before clipping.              `expected`, `_add_up`
    2. Work out a unit for each tensor, and one for the overall scale.     `_tensor_units`, `_scale_unit`
    3. Clip the sum as asked, and hold the given gradient against it.      `measure`, `_compare`

That gives up to three measurements: "gradient" (the worst tensor), "gradient scale", and "norm before
clipping". If one is 16 units off or more, `Assessment.departures` lists it, and the verdict is `differs`. For
example, an engine that sums over two ranks where it should average is off by the whole expected gradient,
while a unit in fp32 is a few ten-millionths of that. `assessment.may_be_a_flip` is the one exception: where
the two forward passes differ in their last bits, an error under 2% is only `inconclusive`.

There are two sources of terms. The witness's also judge the backward pass, but only within that pass's noise.
The taps' judge only what the engine did after autograd, but more sharply, and in every detailed step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.judge.joined import GivenGradient, JoinedRun, JoinedStep, Terms
from dsrepro.analysis.judge.measurement import Measurement, exact, worst_tensor
from dsrepro.contract.arithmetic import (
    AGREES_UP_TO,
    EPS,
    EPS32,
    LARGEST_NORM,
    SMALLEST_NORMAL32,
    coarsest_eps,
    ratio,
)
from dsrepro.contract.recording import Evenness, unpack
from dsrepro.contract.witness import WitnessPasses
from dsrepro.values.mirrors import Clipped, Mirror, Rounded, Stale, Weighted
from dsrepro.values.recording import Recording

# One rounding is off by about a fifth of eps. Counting an eighth for each puts a correct sum near one unit.
_SHARE_OF_EPS = 1 / 8
# Beyond this many terms, a running sum in low precision starts to lose small terms one-sidedly.
_UNBIASED_TERMS = 16
# The noise in a tensor with fewer elements is measured too roughly to go by.
_ENOUGH_ELEMENTS = 16
_SMALLEST_FP16 = 2.0**-24
# This is half of fp16's largest number. Nearer to the top, either side may overflow first.
_FP16_SAFELY_FINITE = 65504 / 2
# torch and DeepSpeed both add this to the norm when they clip.
_CLIPPING_EPS = 1e-6


@dataclass(frozen=True)
class ExpectedGradient:
    """The sum of a step's terms before clipping, and how far rounding may take the engine from it."""

    terms: Terms
    sketch: np.ndarray
    units: np.ndarray
    """For each tensor, this is the norm of the error that rounding can explain."""
    scale_unit: float
    """The relative error in the whole gradient's scale that rounding can explain."""
    judged: np.ndarray
    """A mask of the blocks that count. A mirror for one shard cannot apply to a block across its edge."""
    norm: float | None = None
    """The exact norm, if the witness took it and no mirror has changed the sum."""


class _Clipping(NamedTuple):
    """How the engine is expected to clip: by `factors`, and then by the whole gradient's norm to `limit`."""

    factors: np.ndarray
    """There is one for each block. They are all 1 unless a mirror says otherwise."""
    judged: np.ndarray
    """A mask of the blocks whose factor is known."""
    limit: float
    """As in DeepSpeed's config, 0 means no clipping."""


class GradientCheck:
    """Judges the gradients of one run, step after step. With `mirrors`, it expects those faults."""

    def __init__(self, run: JoinedRun, mirrors: list[Mirror]) -> None:
        self._run = run
        self._mirrors = mirrors

        # The coarsest type that a gradient passes through decides how much rounding there is.
        recipe = run.setup.recipe
        mirrored = [mirror.precision for mirror in mirrors if isinstance(mirror, Rounded)]
        self._eps = max([coarsest_eps(recipe), *(EPS[precision] for precision in mirrored)])
        precisions = recipe.precision, recipe.accumulation_precision, recipe.communication_precision
        self._uses_fp16 = "fp16" in (*precisions, *mirrored)
        # Kernels may flush to zero whatever is below the normal range of fp32 and bf16.
        self._smallest_number = _SMALLEST_FP16 if self._uses_fp16 else SMALLEST_NORMAL32
        # A norm is one long fp32 sum, which engines add up in different orders.
        self._norm_unit = EPS32 * math.sqrt(run.sizes.sum())

        self._trusts_taps = True
        """This holds until a witnessed step shows that the taps do not add up to the gradient."""
        self.previous = np.zeros(run.grid.length)
        """The sketch of what the optimizer was given in the latest step that was judged."""
        self._previous_unclipped = self.previous

    def terms(self, step: JoinedStep) -> Terms:
        """Returns the witness's terms if it repeated this step, and otherwise the taps'."""
        if not step.witness_passes:
            return step.taps
        # The witness lays out its sketches by the first rank's header.
        placement = self._run.placements[0]
        placed_terms = [(placement, term) for term in step.witness_passes["terms"]]
        return self._run.join_terms(placed_terms, step.loss_scale)

    def expected(self, step: JoinedStep) -> ExpectedGradient:
        """Returns what the gradient should be before clipping, by the best source of terms there is."""
        return self._add_up(step, self.terms(step), step.witness_passes)

    def measure(self, step: JoinedStep, expected: ExpectedGradient) -> list[Measurement]:
        """Holds the given gradient against the witness's sum, if there is one, and against the taps'."""
        tap_sums = self._tap_sums(step)
        if not step.witness_passes:
            return self._compare_with_taps(step, tap_sums)

        rows = [replace(row, same_forward=step.same_forward) for row in self._compare(step, expected)]
        # The witness also tests the taps. If they miss here, they are not used in later steps either.
        tap_sums = [tap_sum for tap_sum in tap_sums if self._agrees_with(tap_sum, expected)]
        if not tap_sums:
            self._trusts_taps = False
        # The witness has judged the scale and the norm, so the taps add only their sharper "gradient".
        return rows + self._compare_with_taps(step, tap_sums)[:1]

    def remember(self, step: JoinedStep, expected: ExpectedGradient) -> None:
        """Keeps this step's gradient, since an engine that fails to clear it adds it to the next."""
        self.previous = step.given.sketch
        unclipping = np.linalg.norm(expected.sketch) / (np.linalg.norm(self.previous) or math.inf)
        self._previous_unclipped = self.previous * (unclipping if self._run.setup.recipe.clipping else 1)

    def overflows(self, step: JoinedStep) -> bool:
        """Whether the expected gradient is not finite, or is too large to be squared in fp32."""
        if step.witness_passes:
            return not step.witness_passes["norm"] < LARGEST_NORM  # Written so, a NaN overflows too.
        return not np.linalg.norm(step.taps.sketches.sum(0)) < LARGEST_NORM

    def could_overflow(self, step: JoinedStep) -> bool:
        """Whether the engine may have met an fp16 overflow that the expected gradient does not show."""
        if self._run.is_watched and step.details[0]["gradient_type"] != "float16":
            return True  # It may have passed through fp16 where no tap sees it, as under autocast.
        if not self._uses_fp16:
            return False
        if not step.witness_passes and not self._trusts_taps:
            return True  # Nothing says how large the terms were.
        return not self.terms(step).largest < _FP16_SAFELY_FINITE

    # Step 1: add up the terms.

    def _add_up(
        self, step: JoinedStep, terms: Terms, witness: WitnessPasses | None, apply_weights: bool = True
    ) -> ExpectedGradient:
        """Sums the terms. `witness` is given if they are its own."""
        run = self._run
        plain_sum = terms.sketches.sum(0)

        # Without mirrors this loop does nothing, and the result is the plain sum.
        judged = np.ones(run.grid.length, dtype=bool)
        stale = np.zeros(run.grid.length)
        for mirror in self._mirrors:
            if isinstance(mirror, Weighted) and apply_weights and step.number in mirror.steps:
                terms, covered = _weigh_terms(run, terms, mirror)
                judged = judged & covered
            elif isinstance(mirror, Stale) and step.number in mirror.steps:
                stale += mirror.weight * (self.previous if mirror.clipped else self._previous_unclipped)
        sketch = terms.sketches.sum(0) + stale

        noise = _backward_noise(run, witness) if witness else None
        underflow = self._underflow(step, terms)
        return ExpectedGradient(
            terms,
            sketch,
            units=self._tensor_units(step, terms, stale, sketch, noise) + underflow,
            scale_unit=self._scale_unit(terms, stale, sketch, noise, underflow),
            judged=judged,
            norm=witness["norm"] if witness and np.array_equal(sketch, plain_sum) else None,
        )

    def _tap_sums(self, step: JoinedStep) -> list[ExpectedGradient]:
        """Returns the sum of the taps' terms, and under a `Weighted` mirror also their weighted sum."""
        # A mirrored fault may lie before the taps. They then show it already, and must not be weighted again.
        sums = [self._add_up(step, step.taps, witness=None, apply_weights=False)]
        if any(isinstance(mirror, Weighted) for mirror in self._mirrors):
            sums.append(self._add_up(step, step.taps, witness=None, apply_weights=True))
        return sums

    # Step 2: work out what rounding can do to that sum. docs/method.md lists the results under "Units".

    def _tensor_units(
        self, step: JoinedStep, terms: Terms, stale: np.ndarray, sketch: np.ndarray, noise: np.ndarray | None
    ) -> np.ndarray:
        """Returns each tensor's unit, apart from underflow. `noise` is None for a sum of the taps' terms."""
        run = self._run
        addend_norms = np.vstack([terms.norms, run.block_norms(stale)])  # [terms + 1, tensors]

        # Each addition rounds a partial sum. Its size goes by the whole sum where the terms point the same
        # way, and by the terms themselves where they cancel.
        partial_sums = np.maximum(np.linalg.norm(addend_norms, axis=0), run.block_norms(sketch))
        # There is an addition for each micro-batch and each rank. Their errors are independent, and so
        # grow with the root of their number.
        roundings = (run.setup.recipe.accumulation + run.setup.ranks) / 2 + 2
        from_adding = (_SHARE_OF_EPS * self._eps + EPS32) * math.sqrt(roundings) * partial_sums
        if noise is None:
            return from_adding

        # The witness ran a backward pass of its own, whose rounding may fall otherwise than the engine's.
        from_backward = run.block_norms(noise) / 2
        # That measurement is too rough for a tiny tensor, and too small if even the forward passes differ.
        # There every term may be off by a whole eps.
        is_rough = (run.sizes < _ENOUGH_ELEMENTS) | (not step.same_forward)
        from_each_term = is_rough * self._eps * addend_norms.sum(0)
        return np.maximum.reduce([from_adding, from_backward, from_each_term])

    def _scale_unit(
        self,
        terms: Terms,
        stale: np.ndarray,
        sketch: np.ndarray,
        noise: np.ndarray | None,
        underflow: np.ndarray,
    ) -> float:
        """Returns the unit of the whole gradient's scale, which is far smaller than a tensor's in 16 bits."""
        size = float(np.linalg.norm(sketch)) or math.inf

        # Only the part of an error along the gradient changes its scale, and there independent errors
        # mostly cancel.
        magnitudes = np.abs(terms.sketches).sum(0) + np.abs(stale)
        from_adding = self._eps * np.linalg.norm(magnitudes * sketch)
        from_backward = abs((np.zeros_like(sketch) if noise is None else noise) @ sketch) / 2
        independent = max(from_adding, from_backward) / size**2

        # What a long sum or an underflow loses is always lost towards zero, and does not cancel.
        from_long_sum = self._eps / 4 * max(1, self._term_count / _UNBIASED_TERMS)
        one_sided = from_long_sum + np.linalg.norm(underflow) / size
        return float(max(independent, one_sided, 4 * EPS32))

    def _underflow(self, step: JoinedStep, terms: Terms) -> np.ndarray:
        """Returns, by tensor, the norm that is lost if each term's elements lose the smallest number."""
        lost_per_element = self._term_count * self._smallest_number / step.loss_scale
        return lost_per_element * np.sqrt(self._run.sizes) * terms.reached

    @property
    def _term_count(self) -> int:
        """The engine adds up so many gradients in a step, however the recorder has pooled them."""
        return self._run.setup.ranks * self._run.setup.recipe.accumulation

    # Step 3: clip the sum, and hold the given gradient against it.

    def _compare(self, step: JoinedStep, expected: ExpectedGradient) -> list[Measurement]:
        """Measures "gradient", then "gradient scale", and then "norm before clipping" if clipping acts."""
        run = self._run
        estimated_norm = corrected_norm(run, step.given, expected, list(range(len(run.layout))))
        norm = expected.norm or estimated_norm

        clipping = self._expected_clipping(step, expected)
        given = step.given.sketch * clipping.judged
        unclipped = expected.sketch * clipping.factors * clipping.judged
        clip_factor = min(1, clipping.limit / (norm + _CLIPPING_EPS)) if clipping.limit else 1

        # This is the least-squares factor from the clipped sum to the given gradient. It should be 1.
        scale = 1.0
        if unclipped.any():
            scale = float(given @ unclipped / (clip_factor * unclipped @ unclipped))

        norm_rows = []
        if clip_factor < 1:
            norm_rows = list(self._norm_before_clipping(step, norm, expected))
            # The engine clips by its own norm, whose rounding is then in every element. As much of the scale
            # as that can explain is moved into the clip factor, and only the rest counts as an error.
            slack = AGREES_UP_TO * self._norm_unit
            excused = min(max(scale, 1 - slack), 1 + slack)
            clip_factor *= excused
            scale /= excused

        # Clipping shrinks the rounding errors with the gradient, so it shrinks the units too.
        factor_by_tensor = np.zeros(len(run.names))
        np.maximum.at(factor_by_tensor, run.tensor_of_block, clipping.factors * clip_factor)

        # These two only go into the numbers that a finding quotes.
        seen_norm = norm if run.is_seen.all() else estimated_norm
        judged_norm = np.linalg.norm(expected.sketch * clipping.judged)
        mirrored_shrinking = float(np.linalg.norm(unclipped) / (judged_norm or math.inf))

        clipped = unclipped * clip_factor
        gradient_row = worst_tensor(
            step.number,
            "gradient",
            run.names,
            errors=run.block_norms(given - clipped),
            units=expected.units * factor_by_tensor,
            sizes=run.block_norms(clipped),
            resolution=ratio(float(np.linalg.norm(expected.units)), seen_norm),
            engine=float(np.linalg.norm(step.given.norms)),
            reference=seen_norm * clip_factor * mirrored_shrinking,
        )
        return [gradient_row, _measure_scale(step.number, scale, expected.scale_unit), *norm_rows]

    def _compare_with_taps(self, step: JoinedStep, tap_sums: list[ExpectedGradient]) -> list[Measurement]:
        """Measures against whichever of the taps' sums is nearest, or not at all if they cannot be used."""
        # Clipping goes by the whole gradient's norm, which the taps cannot give if a part is not seen.
        if not (tap_sums and self._trusts_taps and self._run.is_seen.all()):
            return []
        comparisons = [self._compare(step, tap_sum) for tap_sum in tap_sums]
        return min(comparisons, key=lambda rows: rows[0].units)

    def _agrees_with(self, tap_sum: ExpectedGradient, witness_sum: ExpectedGradient) -> bool:
        errors = self._run.block_norms((tap_sum.sketch - witness_sum.sketch) * witness_sum.judged)
        return bool((errors <= AGREES_UP_TO * witness_sum.units).all())

    def _expected_clipping(self, step: JoinedStep, expected: ExpectedGradient) -> _Clipping:
        """Returns the clipping that the config asks for, unless a mirror puts a faulty rule in its place."""
        run = self._run
        rule = next((mirror for mirror in self._mirrors if isinstance(mirror, Clipped)), None)
        if not rule:
            # Under a mirror that clips Muon's update, the witness has worked out the factor.
            orthogonalized = step.orthogonalized
            factors = np.full(run.grid.length, orthogonalized["factor"] if orthogonalized else 1.0)
            return _Clipping(factors, expected.judged, limit=run.setup.recipe.clipping)

        factors = np.full(run.grid.length, np.nan)
        for segments, factor in clipping_factors(run, step.given, expected, rule):
            factors[run.blocks_in(segments)] = factor
        # A block that is still NaN lies across two pools, and has no single factor.
        return _Clipping(np.nan_to_num(factors), expected.judged & ~np.isnan(factors), limit=0)

    def _norm_before_clipping(
        self, step: JoinedStep, expected_norm: float, expected: ExpectedGradient
    ) -> Iterator[Measurement]:
        """Clipping hides a wrong scale from the optimizer, but not from the norm that the engine reports."""
        engine_norm = step.rows[0]["grad_norm"]
        if engine_norm is None:
            return
        error = abs(engine_norm / expected_norm - 1)
        units = ratio(error, expected.scale_unit + self._norm_unit)
        yield Measurement(
            step.number, "norm before clipping", units, error, engine=engine_norm, reference=expected_norm
        )


def _measure_scale(step_number: int, scale: float, unit: float) -> Measurement:
    error = abs(scale - 1)
    return Measurement(step_number, "gradient scale", ratio(error, unit), error, scale=scale, resolution=unit)


def _backward_noise(run: JoinedRun, witness: WitnessPasses) -> np.ndarray:
    """Returns the sketch of how far rounding alone moved the witness's gradient when it was made again."""
    noise = np.nan_to_num(unpack(witness["noise"]), nan=0, posinf=0, neginf=0)
    return noise * run.is_seen[run.tensor_of_block]


def _weigh_terms(run: JoinedRun, terms: Terms, mirror: Weighted) -> tuple[Terms, np.ndarray]:
    """Returns the terms times the mirror's weights, and a mask of the blocks that lie within one pool."""
    sketches = terms.sketches.copy()
    # A tensor that is split over pools has several weights. The largest gives a bound on its norm.
    largest_weights = np.zeros_like(terms.norms)
    covered = np.zeros(run.grid.length, dtype=bool)
    for pool, segments in run.pools(mirror.over).items():
        table = mirror.tables.get(pool)
        weights = np.array([[table[rank][micros[0]] if table else 1] for rank, micros in terms.places])
        blocks = run.blocks_in(segments)
        tensors = run.tensor_of_segment[segments]
        sketches[:, blocks] *= weights
        largest_weights[:, tensors] = np.maximum(largest_weights[:, tensors], np.abs(weights))
        covered |= blocks
    return replace(terms, sketches=sketches, norms=terms.norms * largest_weights), covered


def corrected_norm(
    run: JoinedRun, given: GivenGradient, expected: ExpectedGradient, segments: list[int]
) -> float:
    """Estimates the expected gradient's norm over these segments, more closely than its sketch does.

    The given gradient has both a sketch and an exact norm, which shows by what factor a sketch's norm is off
    in this direction. The expected gradient points much the same way, so it gets the same correction.
    """
    blocks = run.blocks_in(segments) & expected.judged
    expected_estimate = float(np.linalg.norm(expected.sketch[blocks]))
    given_estimate = float(np.linalg.norm(given.sketch[blocks]))
    if not 0 < given_estimate < math.inf:
        return expected_estimate
    return expected_estimate * float(np.linalg.norm(given.norms[segments])) / given_estimate


def clipping_factors(
    run: JoinedRun, given: GivenGradient, expected: ExpectedGradient, rule: Clipped
) -> Iterator[tuple[list[int], float]]:
    """Yields the segments of each pool, with the factor by which a faulty rule of clipping scales them."""
    pools = run.pools(rule.over)
    for segments in pools.values():
        segments_in_norm = pools[rule.only] if rule.only else segments
        norm = rule.norm_factor * corrected_norm(run, given, expected, segments_in_norm)
        factor = min(rule.most, rule.limit / (norm + _CLIPPING_EPS)) if rule.limit else 1.0
        yield segments, factor


# The rest is for watched scripts. Their gradient can be the right mean of the taps' terms, and still not be
# what the script means, because the terms themselves are the wrong ones or are wrongly scaled.


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    """Reports the faults in the terms themselves that the ranks noted, each at its first step."""
    # accelerate may end its steps at other micro-batches than the engine does.
    other_boundaries = recording.steps_with("other_boundary")
    if other_boundaries:
        yield exact(other_boundaries[0], "other boundary", is_wrong=True)
    # One short step may be the rest of an epoch, so it takes two to show that nothing is accumulated.
    if recording.steps_with("does_not_accumulate")[:2] == [1, 2]:
        yield exact(1, "no accumulation", is_wrong=True)

    # From 0.18.3, DeepSpeed divides by the accumulation in hooks on the model's outputs. Parts of a loss can
    # then get different factors ("uneven"), or pass through several such hooks ("nested").
    faults: tuple[Evenness, ...] = ("uneven", "nested")
    for fault in faults:
        number = first_step_scaled(recording, fault)
        if number:
            yield exact(number, f"{fault} scaling", is_wrong=True)


def first_step_scaled(recording: Recording, how: Evenness) -> int | None:
    """Returns the first step in which DeepSpeed's hooks scaled some rank's loss in this way."""
    for number, ranks in recording.passes.items():
        if any(passes["scaling"] == how for passes in ranks):
            return number
    return None


def loss_factor(recording: Recording) -> float | None:
    """Returns the first step's loss as a multiple of its batch's mean, if the loss's graph shows that."""
    ranks = recording.passes.get(1, [])
    rows = recording.steps[1]
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    cross_entropy = sum(passes["cross_entropy"] or 0 for passes in ranks)
    labels = sum(row["script"]["scored"] for row in rows if row["script"])
    if losses and cross_entropy > 0:
        mean_loss = sum(losses) / len(losses)
        mean_cross_entropy = cross_entropy / max(labels, 1)
        return mean_loss / mean_cross_entropy

    # DeepSpeed divides each loss by the accumulation. If each loss also ends in a division by the number of
    # micro-batches, the script has done so too.
    divisors = ranks[-1]["divisors"] if ranks else []
    if divisors and divisors == [len(divisors)] * len(ranks[-1]["losses"]):
        return 1 / len(divisors)
    return None
