"""The check `gradient`: is what reached the optimizer the mean of the micro-batches' own, clipped as asked?

There are two sums. The witness's judges the backward pass too, within that pass's noise. The taps' judges
only what the engine did afterwards, more sharply and in every step. docs/method.md derives the units.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dsrepro.analysis.judge.joined import Gradient, JoinedRun, JoinedStep, Terms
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

# One rounding is off by about a fifth of eps. This puts a correct sum near one unit.
SHARE_OF_EPS = 1 / 8
# Beyond this many terms, a running sum in low precision starts to lose small terms one-sidedly.
UNBIASED_TERMS = 16
# The noise in a tensor with few elements is measured too roughly to go by.
ENOUGH_ELEMENTS = 16
SMALLEST_FP16 = 2.0**-24
FP16_SAFELY_FINITE = 65504 / 2


@dataclass(frozen=True)
class Sum:
    """A gradient before clipping."""

    terms: Terms
    sketch: np.ndarray
    units: np.ndarray
    """For each tensor."""
    scale_unit: float
    judged: np.ndarray
    """A mask of blocks. A mirror for one shard cannot be applied across its edge."""
    norm: float | None = None
    """If it is known exactly."""


class GradientCheck:
    def __init__(self, run: JoinedRun, mirrors: list[Mirror]) -> None:
        self._run = run
        self._mirrors = mirrors
        recipe = run.setup.recipe
        rounded = [each.precision for each in mirrors if isinstance(each, Rounded)]
        self._eps = max([coarsest_eps(recipe), *(EPS[precision] for precision in rounded)])
        precisions = recipe.precision, recipe.accumulation_precision, recipe.communication_precision, *rounded
        # Kernels may flush to zero whatever is below the normal range of fp32 and bf16.
        self._smallest = SMALLEST_FP16 if "fp16" in precisions else SMALLEST_NORMAL32
        # A norm is one long fp32 sum, which engines add up in different orders.
        self._norm_unit = EPS32 * math.sqrt(run.sizes.sum())
        self._taps_hold = True
        """They do until a witnessed step shows that they are not the terms."""
        self.previous = np.zeros(run.grid.length)
        self._previous_unclipped = self.previous

    def overflows(self, step: JoinedStep) -> bool:
        size = step.backward["norm"] if step.backward else np.linalg.norm(step.taps.sketches.sum(0))
        return not size < LARGEST_NORM

    def could_overflow(self, step: JoinedStep) -> bool:
        """Near the top of fp16's range either side may overflow first."""
        if self._run.is_watched and step.details[0]["gradient_type"] != "float16":
            return True  # It may have passed through fp16 where no tap sees it, as under autocast.
        if self._smallest != SMALLEST_FP16:
            return False
        return not (step.backward or self._taps_hold) or not self.terms(step).largest < FP16_SAFELY_FINITE

    def terms(self, step: JoinedStep) -> Terms:
        if not step.backward:
            return step.taps
        whole_model = self._run.shares[0]
        return self._run.terms([(whole_model, term) for term in step.backward["terms"]], step.loss_scale)

    def expected(self, step: JoinedStep) -> Sum:
        return self._sum(step, self.terms(step), witnessed=bool(step.backward))

    def measure(self, step: JoinedStep, expected: Sum) -> list[Measurement]:
        # A mirrored fault may lie before the taps, which then have it already.
        is_weighted = any(isinstance(each, Weighted) for each in self._mirrors)
        tapped = [self._sum(step, step.taps, weighted=each) for each in dict.fromkeys([False, is_weighted])]
        rows = []
        if step.backward:
            rows = [replace(row, same_forward=step.same_forward) for row in self._against(step, expected)]
            tapped = [each for each in tapped if self._is_alike(each, expected)]
            self._taps_hold &= bool(tapped)
        # Clipping goes by the whole gradient's norm, which the taps cannot give if a part is not seen.
        if tapped and self._taps_hold and self._run.is_seen.all():
            closest = min((self._against(step, each) for each in tapped), key=lambda own: own[0].units)
            rows += closest[:1] if step.backward else closest
        return rows

    def remember(self, step: JoinedStep, expected: Sum) -> None:
        self.previous = step.given.sketch
        unclipping = np.linalg.norm(expected.sketch) / (np.linalg.norm(self.previous) or math.inf)
        self._previous_unclipped = self.previous * (unclipping if self._run.setup.recipe.clipping else 1)

    def _is_alike(self, tapped: Sum, expected: Sum) -> bool:
        errors = self._run.block_norms((tapped.sketch - expected.sketch) * expected.judged)
        return bool((errors <= AGREES_UP_TO * expected.units).all())

    def _sum(self, step: JoinedStep, terms: Terms, witnessed: bool = False, weighted: bool = True) -> Sum:
        """This adds the terms up, as the mirrors say that the engine does."""
        judged = np.ones(self._run.grid.length, dtype=bool)
        stale = np.zeros(self._run.grid.length)
        plain = terms.sketches.sum(0)
        for mirror in self._mirrors:
            if isinstance(mirror, Weighted) and weighted and step.number in mirror.steps:
                terms, judged = self._weighted(terms, mirror, judged)
            elif isinstance(mirror, Stale) and step.number in mirror.steps:
                stale += mirror.weight * (self.previous if mirror.clipped else self._previous_unclipped)
        sketch = terms.sketches.sum(0) + stale
        backward = step.backward if witnessed else None
        units, scale_unit = self._units(step, terms, stale, backward)
        norm = backward["norm"] if backward and np.array_equal(sketch, plain) else None
        return Sum(terms, sketch, units, scale_unit, judged, norm)

    def _units(
        self, step: JoinedStep, terms: Terms, stale: np.ndarray, backward: WitnessPasses | None
    ) -> tuple[np.ndarray, float]:
        """This is what rounding can do to each tensor of a sum, and to its scale."""
        run = self._run
        accumulation = run.setup.recipe.accumulation
        count = run.setup.ranks * accumulation
        sketch = terms.sketches.sum(0) + stale
        parts = np.vstack([terms.norms, run.block_norms(stale)])

        # Each addition rounds a partial sum, whose size lies between that of the terms and of the whole.
        partial_sums = np.maximum(np.linalg.norm(parts, axis=0), run.block_norms(sketch))
        roundings = (accumulation + run.setup.ranks) / 2 + 2
        units = (SHARE_OF_EPS * self._eps + EPS32) * math.sqrt(roundings) * partial_sums
        underflow = count * self._smallest / step.loss_scale * np.sqrt(run.sizes) * terms.reached
        noise = np.zeros_like(sketch)
        if backward:
            noise = np.nan_to_num(unpack(backward["noise"]), nan=0, posinf=0, neginf=0)
            noise *= run.is_seen[run.tensor_of_block]
            is_rough = (run.sizes < ENOUGH_ELEMENTS) | (not step.same_forward)
            units = np.maximum.reduce(
                [units, run.block_norms(noise) / 2, is_rough * self._eps * parts.sum(0)]
            )

        # Along the gradient's own direction independent errors cancel, so its scale is known more sharply.
        size = float(np.linalg.norm(sketch)) or math.inf
        spread = np.abs(terms.sketches).sum(0) + np.abs(stale)
        independent = max(self._eps * np.linalg.norm(spread * sketch), abs(noise @ sketch) / 2) / size**2
        one_sided = self._eps / 4 * max(1, count / UNBIASED_TERMS) + np.linalg.norm(underflow) / size
        return units + underflow, float(max(independent, one_sided, 4 * EPS32))

    def _weighted(self, terms: Terms, mirror: Weighted, judged: np.ndarray) -> tuple[Terms, np.ndarray]:
        sketches = terms.sketches.copy()
        largest = np.zeros_like(terms.norms)
        covered = np.zeros_like(judged)
        for pool, segments in self._run.pools(mirror.over).items():
            table = mirror.tables.get(pool)
            weights = np.array([[table[rank][micros[0]] if table else 1] for rank, micros in terms.places])
            blocks = self._run.blocks_in(segments)
            tensors = self._run.tensor_of_segment[segments]
            sketches[:, blocks] *= weights
            largest[:, tensors] = np.maximum(largest[:, tensors], np.abs(weights))
            covered |= blocks
        return replace(terms, sketches=sketches, norms=terms.norms * largest), judged & covered

    def _against(self, step: JoinedStep, expected: Sum) -> list[Measurement]:
        """The gradient's own row comes first."""
        run = self._run
        estimated_norm = true_norm(run, step.given, expected, list(range(len(run.layout))))
        norm = expected.norm or estimated_norm
        factors, judged, limit = self._mirrored_clipping(step, expected)
        given = step.given.sketch * judged
        ours = expected.sketch * factors * judged
        clipped_by = min(1, limit / (norm + 1e-6)) if limit else 1
        scale = float(given @ ours / (clipped_by * ours @ ours)) if ours.any() else 1.0
        of_norm = []
        if clipped_by < 1:
            of_norm = list(self._norm_before_clipping(step, norm, expected))
            # The engine clips by its own norm, whose rounding then is in every element.
            slack = AGREES_UP_TO * self._norm_unit
            allowed = min(max(scale, 1 - slack), 1 + slack)
            clipped_by *= allowed
            scale /= allowed

        of_tensors = np.zeros(len(run.names))
        np.maximum.at(of_tensors, run.tensor_of_block, factors * clipped_by)
        shrinking = float(np.linalg.norm(ours) / (np.linalg.norm(expected.sketch * judged) or math.inf))
        seen_norm = norm if run.is_seen.all() else estimated_norm
        whole = worst_tensor(
            step.number,
            "gradient",
            run.names,
            errors=run.block_norms(given - ours * clipped_by),
            units=expected.units * of_tensors,
            sizes=run.block_norms(ours * clipped_by),
            resolution=ratio(float(np.linalg.norm(expected.units)), seen_norm),
            engine=float(np.linalg.norm(step.given.norms)),
            reference=seen_norm * clipped_by * shrinking,
        )
        error = abs(scale - 1)
        unit = expected.scale_unit
        of_scale = Measurement(
            step.number, "gradient scale", ratio(error, unit), error, scale=scale, resolution=unit
        )
        return [whole, of_scale, *of_norm]

    def _mirrored_clipping(self, step: JoinedStep, expected: Sum) -> tuple[np.ndarray, np.ndarray, float]:
        """This gives each block's factor, the blocks that can be judged, and the limit still to apply."""
        run = self._run
        rule = next((each for each in self._mirrors if isinstance(each, Clipped)), None)
        if not rule:
            orthogonalized = step.expected and step.expected["orthogonalized"]
            factors = np.full(run.grid.length, orthogonalized["factor"] if orthogonalized else 1.0)
            return factors, expected.judged, run.setup.recipe.clipping
        factors = np.full(run.grid.length, np.nan)
        for pool, own in clipping_factors(run, step.given, expected, rule):
            factors[run.blocks_in(pool)] = own
        return np.nan_to_num(factors), expected.judged & ~np.isnan(factors), 0

    def _norm_before_clipping(self, step: JoinedStep, ours: float, expected: Sum) -> Iterator[Measurement]:
        """Clipping hides a wrong scale from the optimizer, but not from the norm."""
        theirs = step.rows[0]["grad_norm"]
        if theirs is not None:
            error = abs(theirs / ours - 1)
            units = ratio(error, expected.scale_unit + self._norm_unit)
            yield Measurement(
                step.number, "norm before clipping", units, error, engine=theirs, reference=ours
            )


def boundaries(recording: Recording) -> Iterator[Measurement]:
    """A gradient can be a right mean, and yet over other micro-batches than the script's step."""
    for number in recording.steps_with("other_boundary")[:1]:
        yield exact(number, "other boundary", True)
    # One short step may be the rest of an epoch.
    if recording.steps_with("does_not_accumulate")[:2] == [1, 2]:
        yield exact(1, "no accumulation", True)


def scaling_by_hooks(recording: Recording) -> Iterator[Measurement]:
    """From 0.18.3, DeepSpeed divides by the accumulation in hooks on the model's outputs."""
    faults: tuple[Evenness, ...] = ("uneven", "nested")
    for fault in faults:
        number = first_step_scaled(recording, fault)
        if number:
            yield exact(number, f"{fault} scaling", True)


def first_step_scaled(recording: Recording, how: Evenness) -> int | None:
    steps = recording.passes.items()
    return next((number for number, ranks in steps if any(own["scaling"] == how for own in ranks)), None)


def loss_factor(recording: Recording) -> float | None:
    """The first step's loss is so many times a mean over its batch, where the loss's graph shows that."""
    ranks = recording.passes.get(1, [])
    rows = recording.steps[1]
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    cross_entropy = sum(own["cross_entropy"] or 0 for own in ranks)
    labels = sum(row["script"]["scored"] for row in rows if row["script"])
    if losses and cross_entropy > 0:
        return sum(losses) / len(losses) / (cross_entropy / max(labels, 1))
    # DeepSpeed divides each loss by the accumulation, and so did the script.
    divisors = ranks[-1]["divisors"] if ranks else []
    return 1 / len(divisors) if divisors and divisors == [len(divisors)] * len(ranks[-1]["losses"]) else None


def true_norm(run: JoinedRun, given: Gradient, expected: Sum, segments: list[int]) -> float:
    """A sketch only estimates a norm. The given gradient's is known, and shows by how much it is off."""
    blocks = run.blocks_in(segments) & expected.judged
    ours = float(np.linalg.norm(expected.sketch[blocks]))
    theirs = float(np.linalg.norm(given.sketch[blocks]))
    return ours * float(np.linalg.norm(given.norms[segments])) / theirs if 0 < theirs < math.inf else ours


def clipping_factors(
    run: JoinedRun, given: Gradient, expected: Sum, rule: Clipped
) -> Iterator[tuple[list[int], float]]:
    """This gives each pool's segments, and their factor."""
    pools = run.pools(rule.over)
    for segments in pools.values():
        norm = rule.norm_factor * true_norm(run, given, expected, pools[rule.only] if rule.only else segments)
        yield segments, min(rule.most, rule.limit / (norm + 1e-6)) if rule.limit else 1.0
