"""Holds the gradient that reached the optimizer against the sum of the micro-batches' own.

There are two sums. The witness's judges the backward pass too, within that pass's noise. The taps' judges
only what the engine did afterwards, more sharply and in every step. docs/method.md derives the units.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.analysis.judge.recorded import Gradient, JoinedStep, Recorded, Terms
from dsrepro.contract.recording import unpack
from dsrepro.contract.units import (
    AGREES_UP_TO,
    EPS,
    EPS32,
    LARGEST_NORM,
    SMALLEST_NORMAL32,
    coarsest_eps,
    ratio,
)
from dsrepro.values.mirrors import Clipped, Mirror, Rounded, Stale, Weighted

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


class GradientJudge:
    def __init__(self, recorded: Recorded, mirrors: list[Mirror]) -> None:
        self._recorded, self._mirrors, recipe = recorded, mirrors, recorded.job.recipe
        rounded = [each.precision for each in mirrors if isinstance(each, Rounded)]
        self._eps = max([coarsest_eps(recipe), *(EPS[precision] for precision in rounded)])
        precisions = recipe.precision, recipe.accumulation_precision, recipe.communication_precision, *rounded
        # Kernels may flush to zero whatever is below the normal range of fp32 and bf16.
        self._smallest = SMALLEST_FP16 if "fp16" in precisions else SMALLEST_NORMAL32
        self._sizes = np.array(list(recorded.grid.sizes.values()))
        # A norm is one long fp32 sum, which engines add up in different orders.
        self._norm_unit = EPS32 * math.sqrt(self._sizes.sum())
        self._taps_hold = True
        """Until a witnessed step shows that they are not the terms."""
        self.previous = np.zeros(recorded.grid.length)
        self._previous_unclipped = self.previous

    def overflows(self, step: JoinedStep) -> bool:
        size = step.backward["norm"] if step.backward else np.linalg.norm(step.taps.sketches.sum(0))
        return not size < LARGEST_NORM

    def could_overflow(self, step: JoinedStep) -> bool:
        """Near the top of fp16's range either side may overflow first."""
        if self._smallest != SMALLEST_FP16:
            return step.taps.largest == math.inf
        return not (step.backward or self._taps_hold) or not self.terms(step).largest < FP16_SAFELY_FINITE

    def terms(self, step: JoinedStep) -> Terms:
        return self._recorded.terms(step.backward["terms"], step.loss_scale) if step.backward else step.taps

    def expected(self, step: JoinedStep) -> Sum:
        return self._sum(step, self.terms(step), witnessed=bool(step.backward))

    def measure(self, step: JoinedStep, expected: Sum) -> list[Measurement]:
        # A mirrored fault may lie before the taps, which then have it already.
        tapped = [self._sum(step, step.taps, weighted=each) for each in self._weighings()]
        rows = []
        if step.backward:
            rows = [replace(row, same_forward=step.same_forward) for row in self._against(step, expected)]
            tapped = [each for each in tapped if self._is_alike(each, expected)]
            self._taps_hold &= bool(tapped)
        # Clipping goes by the whole gradient's norm, which the taps cannot give if a part is not seen.
        if tapped and self._taps_hold and self._recorded.is_seen.all():
            closest = min((self._against(step, each) for each in tapped), key=lambda own: own[0].units)
            rows += closest[:1] if step.backward else closest
        return rows

    def remember(self, step: JoinedStep, expected: Sum) -> None:
        self.previous = step.given.sketch
        unclipping = np.linalg.norm(expected.sketch) / (np.linalg.norm(self.previous) or math.inf)
        self._previous_unclipped = self.previous * (unclipping if self._recorded.testimony["clipping"] else 1)

    def _weighings(self) -> list[bool]:
        return [False, True] if any(isinstance(each, Weighted) for each in self._mirrors) else [False]

    def _is_alike(self, tapped: Sum, expected: Sum) -> bool:
        errors = self._recorded.block_norms((tapped.sketch - expected.sketch) * expected.judged)
        return bool((errors <= AGREES_UP_TO * expected.units).all())

    def _sum(self, step: JoinedStep, terms: Terms, witnessed: bool = False, weighted: bool = True) -> Sum:
        recorded, job = self._recorded, self._recorded.job
        judged, stale = np.ones(recorded.grid.length, dtype=bool), np.zeros(recorded.grid.length)
        plain = terms.sketches.sum(0)
        for mirror in self._mirrors:
            if isinstance(mirror, Weighted) and weighted and step.number in mirror.steps:
                terms, judged = self._weighted(terms, mirror, judged)
            elif isinstance(mirror, Stale) and step.number in mirror.steps:
                stale += mirror.weight * (self.previous if mirror.clipped else self._previous_unclipped)
        sketch, count = terms.sketches.sum(0) + stale, job.ranks * job.recipe.accumulation
        size = float(np.linalg.norm(sketch)) or math.inf
        parts = np.vstack([terms.norms, recorded.block_norms(stale)])

        # Each addition rounds a partial sum, whose size lies between that of the terms and of the whole.
        partial_sums = np.maximum(np.linalg.norm(parts, axis=0), recorded.block_norms(sketch))
        roundings = (job.recipe.accumulation + job.ranks) / 2 + 2
        units = (SHARE_OF_EPS * self._eps + EPS32) * math.sqrt(roundings) * partial_sums
        underflow = count * self._smallest / step.loss_scale * np.sqrt(self._sizes) * terms.reached
        noise = np.zeros_like(sketch)
        if witnessed and step.backward:
            noise = np.nan_to_num(unpack(step.backward["noise"]), nan=0, posinf=0, neginf=0)
            noise *= recorded.is_seen[recorded.tensor_of_block]
            is_rough = (self._sizes < ENOUGH_ELEMENTS) | (not step.same_forward)
            units = np.maximum.reduce(
                [units, recorded.block_norms(noise) / 2, is_rough * self._eps * parts.sum(0)]
            )

        # Along the gradient's own direction independent errors cancel, so its scale is known more sharply.
        spread = np.abs(terms.sketches).sum(0) + np.abs(stale)
        independent = max(self._eps * np.linalg.norm(spread * sketch), abs(noise @ sketch) / 2) / size**2
        one_sided = self._eps / 4 * max(1, count / UNBIASED_TERMS) + np.linalg.norm(underflow) / size
        is_exact = witnessed and np.array_equal(sketch, plain)
        norm = step.backward["norm"] if step.backward and is_exact else None
        return Sum(
            terms, sketch, units + underflow, float(max(independent, one_sided, 4 * EPS32)), judged, norm
        )

    def _weighted(self, terms: Terms, mirror: Weighted, judged: np.ndarray) -> tuple[Terms, np.ndarray]:
        recorded = self._recorded
        sketches, largest = terms.sketches.copy(), np.zeros_like(terms.norms)
        covered = np.zeros_like(judged)
        for pool, segments in recorded.pools(mirror.over).items():
            table = mirror.tables.get(pool)
            weights = np.array([[table[rank][micros[0]] if table else 1] for rank, micros in terms.places])
            blocks, tensors = recorded.blocks_in(segments), recorded.tensor_of_segment[segments]
            sketches[:, blocks] *= weights
            largest[:, tensors] = np.maximum(largest[:, tensors], np.abs(weights))
            covered |= blocks
        return replace(terms, sketches=sketches, norms=terms.norms * largest), judged & covered

    def _against(self, step: JoinedStep, expected: Sum) -> list[Measurement]:
        """The gradient's own row comes first."""
        recorded, rows, segments = self._recorded, [], list(range(len(self._recorded.layout)))
        size = expected.norm or true_norm(recorded, step.given, expected, segments)
        factors, judged = np.ones(recorded.grid.length), expected.judged
        limit, scale_unit = recorded.testimony["clipping"], expected.scale_unit
        if step.orthogonalized:
            factors *= step.orthogonalized["factor"]
        if rule := next((each for each in self._mirrors if isinstance(each, Clipped)), None):
            factors[:], limit = np.nan, 0
            for pool, own in clipping_factors(recorded, step.given, expected, rule):
                factors[recorded.blocks_in(pool)] = own
            factors, judged = np.nan_to_num(factors), judged & ~np.isnan(factors)
        given, ours = step.given.sketch * judged, expected.sketch * factors * judged
        factor = min(1, limit / (size + 1e-6)) if limit else 1
        scale = float(given @ ours / (factor * ours @ ours)) if ours.any() else 1.0
        if factor < 1:
            # Clipping hides a wrong scale from the optimizer, but not from the norm.
            if (theirs := step.ranks[0]["grad_norm"]) is not None:
                error = abs(theirs / size - 1)
                units = ratio(error, scale_unit + self._norm_unit)
                rows.append(
                    Measurement(
                        step.number, "norm before clipping", units, error, engine=theirs, reference=size
                    )
                )
            slack = AGREES_UP_TO * self._norm_unit
            allowed = min(max(scale, 1 - slack), 1 + slack)
            factor, scale = factor * allowed, scale / allowed
        of_tensors = np.zeros(len(recorded.names))
        np.maximum.at(of_tensors, recorded.tensor_of_block, factors * factor)
        shrinking = float(np.linalg.norm(ours) / (np.linalg.norm(expected.sketch * judged) or math.inf))
        seen_size = size if recorded.is_seen.all() else true_norm(recorded, step.given, expected, segments)
        whole = worst_tensor(
            step.number,
            "gradient",
            recorded.names,
            recorded.block_norms(given - ours * factor),
            expected.units * of_tensors,
            recorded.block_norms(ours * factor),
            resolution=ratio(float(np.linalg.norm(expected.units)), seen_size),
            engine=float(np.linalg.norm(step.given.norms)),
            reference=seen_size * factor * shrinking,
        )
        error = abs(scale - 1)
        of_scale = Measurement(
            step.number, "gradient scale", ratio(error, scale_unit), error, scale=scale, resolution=scale_unit
        )
        return [whole, of_scale, *rows]


def true_norm(recorded: Recorded, given: Gradient, expected: Sum, segments: list[int]) -> float:
    """A sketch only estimates a norm. The given gradient's is known, and shows by how much it is off."""
    blocks = recorded.blocks_in(segments) & expected.judged
    ours, theirs = (float(np.linalg.norm(each[blocks])) for each in (expected.sketch, given.sketch))
    return ours * float(np.linalg.norm(given.norms[segments])) / theirs if 0 < theirs < math.inf else ours


def clipping_factors(
    recorded: Recorded, given: Gradient, expected: Sum, rule: Clipped
) -> Iterator[tuple[list[int], float]]:
    """Each pool's segments, and their factor."""
    pools = recorded.pools(rule.over)
    for segments in pools.values():
        norm = rule.norm_factor * true_norm(
            recorded, given, expected, pools[rule.only] if rule.only else segments
        )
        yield segments, min(rule.most, rule.limit / (norm + 1e-6)) if rule.limit else 1.0
