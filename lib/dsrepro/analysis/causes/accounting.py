"""Fits the gradient that the engine used as a weighted sum of the reference's terms. Right is all ones.

A term is one rank's gradient for one micro-batch. The last weight is for the previous step's gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsrepro.analysis.causes.suspect import notable_factors, simplest
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.contract.arithmetic import coarsest_eps
from dsrepro.contract.grid import MOST_TERMS
from dsrepro.values.mirrors import Pool

FEWEST_BLOCKS = 64
WORST_CONDITION = 30
# The residual that a fit may leave: in units of rounding, and as a share of the gradient. Strictest first,
# so that no compromise between two tensors passes where a finer fit is exact.
TOLERANCES = ((2, 1e-6), (8, 1e-6), (8, 0.05))
# An fp16 gradient that is this much too small has lost digits to underflow, of about that share.
UNDERFLOWS_BELOW, UNDERFLOW = 1 / 16, 0.05
# Keys of a segment. Segments that share their values are pooled.
POOLINGS = ((), ("stage",), ("stage", "rank"))
EACH_SEGMENT = ("stage", "rank", "name")
Tolerance = tuple[float, float]


@dataclass(frozen=True)
class GradientFit:
    over: tuple[str, ...]
    weights: dict[Pool, list[list[float]]]
    """By rank and micro-batch, for each pool of segments."""
    stale: float


class Account:
    """The inner products of one step's terms, for each segment of each tensor."""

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
        columns = np.vstack(
            [wrong.expected.terms.sketches, wrong.previous, wrong.step.given.sketch / clipped_by]
        )
        parts = [columns[:, self.run.segment_of_block == index] for index in range(len(self.layout))]
        with np.errstate(all="ignore"):
            self.products = np.array([part @ part.T for part in parts])
        self._blocks = [part.shape[1] for part in parts]
        self._units = wrong.expected.units[self.run.tensor_of_segment]
        self.right = np.array([1.0] * len(wrong.expected.terms.places) + [0.0])
        self.notable = notable_factors(
            self.setup.ranks, self.setup.recipe.accumulation, wrong.step.loss_scale
        )
        self.eps = coarsest_eps(self.setup.recipe)

    @classmethod
    def of(cls, assessment: Assessment, clipped_by: float = 1) -> "Account | None":
        wrong = assessment.wrong_gradient
        if not wrong or len(wrong.expected.terms.places) > MOST_TERMS:
            return None
        account = cls(assessment, clipped_by)
        return account if np.isfinite(account.products).all() else None

    def fit(self) -> GradientFit | None:
        """The coarsest pooling that leaves no residual. None if there is none, or it cannot be trusted."""
        for tolerance in TOLERANCES:
            # With one batch for every step, a gradient that is kept looks much like one that is doubled.
            guess = self.guess() if tolerance == TOLERANCES[-1] else None
            if guess and guess.stale:
                return guess
            for over in (*POOLINGS, EACH_SEGMENT):
                for stale in (False, True):
                    pools = self.run.pools(over)
                    groups = list(pools.values()) if over in POOLINGS else self._alike(stale, tolerance)
                    solved = [self._solve(group, stale) for group in groups]
                    weights = {
                        index: own
                        for group, own in zip(groups, solved, strict=True)
                        for index in group
                        if own is not None and self.explains(own, index, tolerance)
                    }
                    if len(weights) == len(self.layout) and len({own[-1] for own in weights.values()}) == 1:
                        return self._as_fit(over, pools, weights)
        return None

    def guess(self) -> GradientFit | None:
        """A model that is too small to fit can still be held against the common faults, if only one suits."""
        pools = self.run.pools(("stage", "rank"))
        suited = []
        for weights_for in self._common_faults():
            weights = {index: weights_for(pool[1]) for pool, members in pools.items() for index in members}
            if all(self.explains(own, index, TOLERANCES[1]) for index, own in weights.items()):
                suited.append(weights)
        if not suited or any(not np.array_equal([*each.values()], [*suited[0].values()]) for each in suited):
            return None
        is_uniform = len({own.tobytes() for own in suited[0].values()}) == 1
        over = () if is_uniform else ("stage", "rank")
        return self._as_fit(over, self.run.pools(over), suited[0])

    def _common_faults(self) -> Iterator[Callable[[int], np.ndarray]]:
        """Each gives the weights in the shard of a rank."""
        places = self.expected.terms.places
        ranks = np.array([*(rank for rank, _ in places), -1])
        is_last = np.array([*(micros == [self.setup.recipe.accumulation - 1] for _, micros in places), False])
        yield lambda rank: self.right * is_last
        yield lambda rank: np.ones_like(self.right)
        for factor in (*self.notable, *(1 / each for each in self.notable)):
            yield partial(lambda factor, rank: self.right * factor, factor)
        for factor in (1, self.setup.ranks):
            yield partial(lambda factor, rank: self.right * (ranks == rank) * factor, factor)

    def explains(self, weights: np.ndarray, index: int, tolerance: Tolerance) -> bool:
        units, share = tolerance[0], max(tolerance[1], self._underflow(weights))
        rounding = units * self._units[index] * np.abs(weights).max()
        return (
            _residual(self.products[index], weights) <= rounding + share * self.products[index, -1, -1] ** 0.5
        )

    def scale(self) -> float:
        """How many times the right gradient the engine's is."""
        total = self.products.sum(0)
        return float(total[-1, :-1] @ self.right / (self.right @ total[:-1, :-1] @ self.right or np.nan))

    def _underflow(self, weights: np.ndarray) -> float:
        underflows = self.setup.recipe.precision == "fp16" and np.abs(weights).max() < UNDERFLOWS_BELOW
        return UNDERFLOW if underflows else 0

    def _alike(self, stale: bool, tolerance: Tolerance) -> list[list[int]]:
        """Groups of segments with the same weights. A tiny one joins a larger one whose weights suit it."""
        groups: list[tuple[np.ndarray, list[int]]] = [(self.right, [])]
        leftover = []
        for index in sorted(range(len(self.layout)), key=lambda index: -self._blocks[index]):
            suited = [members for weights, members in groups if self.explains(weights, index, tolerance)]
            if suited:
                suited[0].append(index)
            elif (own := self._solve([index], stale)) is not None:
                groups.append((own, [index]))
            else:
                leftover.append(index)
        return [members for members in [*(members for _, members in groups), leftover] if members]

    def _solve(self, indices: list[int], stale: bool) -> np.ndarray | None:
        total = self.products[indices].sum(0)
        sizes = np.sqrt(total.diagonal()[:-1]) * np.append(self.right[:-1], stale)
        used = np.flatnonzero(sizes)
        blocks = sum(self._blocks[index] for index in indices)
        if not len(used):
            return self.right
        if blocks < max(FEWEST_BLOCKS, 2 * len(used)):
            return None
        normal = total[np.ix_(used, used)] / np.outer(sizes[used], sizes[used])
        if np.linalg.cond(normal) > WORST_CONDITION**2:
            return None
        inverse, weights, errors = np.linalg.inv(normal), self.right.copy(), np.zeros(len(sizes))
        weights[used] = inverse @ (total[-1, used] / sizes[used]) / sizes[used]
        errors[used] = np.sqrt(inverse.diagonal() / min(blocks, 256)) / sizes[used]
        bias = max(self.eps, self._underflow(weights[used])) / 2
        margins = 4 * errors * _residual(total, weights) + bias * np.abs(weights[used]).max()
        return self._rounded(weights, margins)

    def _rounded(self, weights: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Weights that cannot be told apart become one, and as simple a number as their error allows."""
        rounded = weights.copy()
        order = np.argsort(weights[:-1])
        gaps = np.diff(weights[order]) > np.maximum(margins[order][1:], margins[order][:-1])
        for members in [*np.split(order, np.flatnonzero(gaps) + 1), np.array([len(weights) - 1])]:
            rounded[members] = simplest(weights[members].mean(), margins[members].mean(), self.notable)
        return rounded

    def _as_fit(
        self, over: tuple[str, ...], pools: dict[Pool, list[int]], weights: dict[int, np.ndarray]
    ) -> GradientFit:
        def table(own: np.ndarray) -> list[list[float]]:
            rows = np.ones((self.setup.ranks, self.setup.recipe.accumulation))
            for (rank, micro_batches), weight in zip(self.expected.terms.places, own, strict=False):
                rows[rank, micro_batches] = weight
            return rows.tolist()

        tables = {key: table(weights[members[0]]) for key, members in pools.items()}
        return GradientFit(over, tables, float(weights[0][-1]))


def _residual(products: np.ndarray, weights: np.ndarray) -> float:
    signed = np.append(weights, -1)
    return float(np.sqrt(max(0, signed @ products @ signed)))
