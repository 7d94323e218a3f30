"""How much did each rank's micro-batches count in the gradient that reached the optimizer?

A *term* is the reference's gradient for one micro-batch of one rank. In the first step that departs, the
engine's gradient is fitted by least squares as

    w[0] * term[0] + ... + w[n - 1] * term[n - 1] + w[n] * (the previous step's gradient)

A correct engine gives 1 for every term and 0 for the last. With two ranks, `0 0 0 1 | 0 0 0 1` says that only
the last micro-batch counts. In this file, "weights" are always these coefficients, and never the model's.

The fit is made on sketches, which are linear, so the weights are those of the whole gradients. A *segment* is
the part of a tensor that lies in one rank's shard, and a *pool* is a set of segments that are fitted
together. `gradient.py` says what the fitted weights mean.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.causes.suspect import notable_factors, simplest
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.contract.arithmetic import coarsest_eps
from dsrepro.contract.grid import MOST_TERMS
from dsrepro.values.mirrors import Pool


class Tolerance(NamedTuple):
    """The residual that a fit may leave: so many units of rounding, plus a share of the gradient."""

    units: float
    share: float


STRICT = Tolerance(units=2, share=1e-6)
USUAL = Tolerance(units=8, share=1e-6)
LOOSE = Tolerance(units=8, share=0.05)
# A fit is not trusted if it rests on fewer blocks of the sketch than this, or if its terms are too alike.
FEWEST_BLOCKS = 64
WORST_CONDITION = 30
# An fp16 gradient that is scaled below the first has lost digits to underflow, of about the second's share.
UNDERFLOWS_BELOW = 1 / 16
UNDERFLOW = 0.05
# Segments that have the same values under these keys are pooled: all, each pipeline stage, each shard.
POOLINGS = ((), ("stage",), ("stage", "rank"))
EACH_SEGMENT = ("stage", "rank", "name")

Table = list[list[float]]
"""Weights with a row for each rank, and a column for each micro-batch."""


@dataclass(frozen=True)
class GradientFit:
    """Weights that turn the reference's terms into the engine's gradient."""

    over: tuple[str, ...]
    """The keys by which the segments were pooled."""
    weights: dict[Pool, Table]
    stale: float
    """The weight of the previous step's gradient."""


class GradientAccount:
    """Holds the inner products of one step's gradients in each segment, and fits weights to them."""

    def __init__(self, assessment: Assessment, clipped_by: float = 1) -> None:
        """`clipped_by` is a factor to undo, where the run cannot be repeated without clipping."""
        wrong = assessment.wrong_gradient
        assert wrong
        self.assessment = assessment
        self.run = assessment.joined
        self.setup = self.run.setup
        self.layout = self.run.layout
        self.step = wrong.step
        self.expected = wrong.expected
        sketches = np.vstack(
            [wrong.expected.terms.sketches, wrong.previous, wrong.step.given.sketch / clipped_by]
        )
        by_segment = [
            sketches[:, self.run.segment_of_block == segment] for segment in range(len(self.layout))
        ]
        # Each segment gets a Gram matrix. Its rows are the terms, the previous gradient, and the engine's.
        with np.errstate(all="ignore"):
            self.products = np.array([part @ part.T for part in by_segment])
        self._blocks = [part.shape[1] for part in by_segment]
        self._units = wrong.expected.units[self.run.tensor_of_segment]
        # These are the weights of a correct engine.
        self.right = np.array([1.0] * len(wrong.expected.terms.places) + [0.0])
        self.notable = notable_factors(
            self.setup.ranks, self.setup.recipe.accumulation, wrong.step.loss_scale
        )
        self.eps = coarsest_eps(self.setup.recipe)

    @classmethod
    def of(cls, assessment: Assessment, clipped_by: float = 1) -> "GradientAccount | None":
        """Returns None if no gradient departs, or if its terms are too many or not finite."""
        wrong = assessment.wrong_gradient
        if not wrong or len(wrong.expected.terms.places) > MOST_TERMS:
            return None
        account = cls(assessment, clipped_by)
        return account if np.isfinite(account.products).all() else None

    def fit(self) -> GradientFit | None:
        """Fits under the coarsest pooling that will do. Returns None if no fit can be trusted."""
        # The strictest comes first, so that no compromise between tensors passes where a finer fit is exact.
        for tolerance in (STRICT, USUAL, LOOSE):
            if tolerance == LOOSE:
                # With one batch for every step, a gradient that is kept looks much like one that is doubled.
                guess = self.guess()
                if guess and guess.stale:
                    return guess
            for over in (*POOLINGS, EACH_SEGMENT):
                for allow_stale in (False, True):
                    if fit := self._fit_pools(over, allow_stale, tolerance):
                        return fit
        return None

    def guess(self) -> GradientFit | None:
        """Tries the common faults on a model that is too small to fit. Those that suit it must all agree."""
        shards = self.run.pools(("stage", "rank"))
        suited = []
        for by_rank in self._common_faults({rank for _, rank in shards}):
            by_segment = {}
            for (_, rank), segments in shards.items():
                by_segment.update(dict.fromkeys(segments, by_rank[rank]))
            if all(self.explains(weights, segment, USUAL) for segment, weights in by_segment.items()):
                suited.append(by_segment)
        if not suited:
            return None
        first = suited[0]
        if not all(np.array_equal([*other.values()], [*first.values()]) for other in suited):
            return None
        is_uniform = len({weights.tobytes() for weights in first.values()}) == 1
        over = () if is_uniform else ("stage", "rank")
        return self._as_fit(over, self.run.pools(over), first)

    def explains(self, weights: np.ndarray, segment: int, tolerance: Tolerance) -> bool:
        """Do these weights give the engine's gradient in this segment?"""
        share = max(tolerance.share, self._underflow_share(weights))
        rounding = tolerance.units * self._units[segment] * np.abs(weights).max()
        engine_norm = self.products[segment, -1, -1] ** 0.5
        return _residual(self.products[segment], weights) <= rounding + share * engine_norm

    def scale(self) -> float:
        """Says how many times the right gradient the engine's is, by projecting the one on the other."""
        total = self.products.sum(0)
        overlap = total[-1, :-1] @ self.right
        right_norm_squared = self.right @ total[:-1, :-1] @ self.right
        return float(overlap / (right_norm_squared or np.nan))

    def _fit_pools(
        self, over: tuple[str, ...], allow_stale: bool, tolerance: Tolerance
    ) -> GradientFit | None:
        pools = self.run.pools(over)
        groups = (
            list(pools.values()) if over in POOLINGS else self._group_like_segments(allow_stale, tolerance)
        )
        solutions = [self._solve(group, allow_stale) for group in groups]
        by_segment = {}
        for group, weights in zip(groups, solutions, strict=True):
            for segment in group:
                if weights is not None and self.explains(weights, segment, tolerance):
                    by_segment[segment] = weights
        # A fit has one weight for the previous gradient, so all the segments must agree on it.
        stale_weights = {weights[-1] for weights in by_segment.values()}
        if len(by_segment) == len(self.layout) and len(stale_weights) == 1:
            return self._as_fit(over, pools, by_segment)
        return None

    def _common_faults(self, owners: set[int]) -> Iterator[dict[int, np.ndarray]]:
        """Yields, for each fault, the weights in the shard of each rank in `owners`."""
        places = self.expected.terms.places
        last_micro_batch = self.setup.recipe.accumulation - 1
        # The entry at the end of both arrays stands for the previous gradient.
        rank_of_term = np.array([*(rank for rank, _ in places), -1])
        is_last = np.array([*(micro_batches == [last_micro_batch] for _, micro_batches in places), False])

        # Only the last micro-batch counts.
        yield dict.fromkeys(owners, self.right * is_last)
        # The previous gradient is not cleared.
        yield dict.fromkeys(owners, np.ones_like(self.right))
        # The gradient is multiplied or divided by a number of the set-up.
        for factor in (*self.notable, *(1 / notable for notable in self.notable)):
            yield dict.fromkeys(owners, self.right * factor)
        # Nothing is reduced, so each shard has only its own rank's terms, divided by the ranks or not.
        for factor in (1, self.setup.ranks):
            yield {rank: self.right * (rank_of_term == rank) * factor for rank in owners}

    def _underflow_share(self, weights: np.ndarray) -> float:
        underflows = self.setup.recipe.precision == "fp16" and np.abs(weights).max() < UNDERFLOWS_BELOW
        return UNDERFLOW if underflows else 0

    def _group_like_segments(self, allow_stale: bool, tolerance: Tolerance) -> list[list[int]]:
        """Groups the segments that have the same weights.

        The largest go first, so that one which is too small to fit can join a group whose weights suit it.
        """
        groups: list[tuple[np.ndarray, list[int]]] = [(self.right, [])]
        leftover = []
        for segment in sorted(range(len(self.layout)), key=lambda segment: -self._blocks[segment]):
            suited = [members for weights, members in groups if self.explains(weights, segment, tolerance)]
            if suited:
                suited[0].append(segment)
                continue
            solution = self._solve([segment], allow_stale)
            if solution is None:
                leftover.append(segment)
            else:
                groups.append((solution, [segment]))
        grouped = [members for _, members in groups]
        return [members for members in [*grouped, leftover] if members]

    def _solve(self, segments: list[int], allow_stale: bool) -> np.ndarray | None:
        """Solves the normal equations of these segments. Returns None if the answer cannot be trusted."""
        total = self.products[segments].sum(0)
        # A term that is zero here says nothing, so it is left out and keeps its right weight.
        norms = np.sqrt(total.diagonal()[:-1]) * np.append(self.right[:-1], allow_stale)
        used = np.flatnonzero(norms)
        blocks = sum(self._blocks[segment] for segment in segments)
        if not len(used):
            return self.right
        if blocks < max(FEWEST_BLOCKS, 2 * len(used)):
            return None
        # The terms are scaled to length 1. The normal matrix has the square of their condition number.
        normal = total[np.ix_(used, used)] / np.outer(norms[used], norms[used])
        if np.linalg.cond(normal) > WORST_CONDITION**2:
            return None
        inverse = np.linalg.inv(normal)
        weights = self.right.copy()
        weights[used] = inverse @ (total[-1, used] / norms[used]) / norms[used]

        # A weight is known to within four standard errors, plus half a rounding of the largest weight.
        errors = np.zeros(len(norms))
        errors[used] = np.sqrt(inverse.diagonal() / min(blocks, 256)) / norms[used]
        bias = max(self.eps, self._underflow_share(weights[used])) / 2
        margins = 4 * errors * _residual(total, weights) + bias * np.abs(weights[used]).max()
        return self._simplified(weights, margins)

    def _simplified(self, weights: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Weights that cannot be told apart become one, and as simple a number as their error allows."""
        order = np.argsort(weights[:-1])
        is_gap = np.diff(weights[order]) > np.maximum(margins[order][1:], margins[order][:-1])
        clusters = np.split(order, np.flatnonzero(is_gap) + 1)
        previous_gradient = np.array([len(weights) - 1])
        simplified = weights.copy()
        for members in [*clusters, previous_gradient]:
            simplified[members] = simplest(weights[members].mean(), margins[members].mean(), self.notable)
        return simplified

    def _as_fit(
        self, over: tuple[str, ...], pools: dict[Pool, list[int]], by_segment: dict[int, np.ndarray]
    ) -> GradientFit:
        tables = {pool: self._as_table(by_segment[segments[0]]) for pool, segments in pools.items()}
        return GradientFit(over, tables, stale=float(by_segment[0][-1]))

    def _as_table(self, weights: np.ndarray) -> Table:
        table = np.ones((self.setup.ranks, self.setup.recipe.accumulation))
        # Where there are many micro-batches, one term stands for several.
        for (rank, micro_batches), weight in zip(self.expected.terms.places, weights, strict=False):
            table[rank, micro_batches] = weight
        return table.tolist()


def _residual(products: np.ndarray, weights: np.ndarray) -> float:
    """Returns the norm of the weighted sum minus the engine's gradient, from their Gram matrix."""
    signed = np.append(weights, -1)
    return float(np.sqrt(max(0, signed @ products @ signed)))
