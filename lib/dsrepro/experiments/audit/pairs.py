"""Which few set-ups between them hold every allowed pair of levels?

There are far too many combinations of settings to run them all, but most defects need only one or two
settings to show. So it is enough that each pair of levels, such as stage 2 with an accumulation of 4, is in
some set-up. `Combinations` lists the allowed set-ups, and its `cover` picks among them greedily. `parts.py`
supplies the factors, and `survey.py` runs what is picked.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from dsrepro.system.errors import BadInput

Levels = dict[str, Any]
"""A set-up, as each factor's level: {"stage": 2, "precision": "bf16", "accum.": 4}."""
Pair = tuple[tuple[str, Any], tuple[str, Any]]
"""Two factors, each with its level: (("stage", 2), ("accum.", 4))."""

_MOST_COMBINATIONS = 500_000
_SAMPLE_SIZE = 60_000


class Combinations:
    """Every allowed combination of the factors' levels or, if they are too many, a fixed sample."""

    def __init__(self, factors: Mapping[str, Sequence[Any]], allowed: Callable[[Levels], bool]) -> None:
        if not all(factors.values()):
            raise BadInput("Each factor needs a level.")
        self._setups = list(filter(allowed, _all_or_a_sample(factors)))
        if not self._setups:
            raise BadInput("DeepSpeed allows no combination of these levels.")
        # The pairs are numbered, so that numpy can score all set-ups at once.
        self._pair_numbers: dict[Pair, int] = {}
        # This has a row for each set-up, with the numbers of the pairs that it holds.
        self._held = np.array([self._number_pairs(setup) for setup in self._setups])
        self.pairs = set(self._pair_numbers)

    def cover(
        self, seed: int = 0, done: Iterable[Levels] = (), unlike: Iterable[Levels] = ()
    ) -> list[Levels]:
        """Chooses set-ups that hold all the pairs which those in `done` lack.

        Each is the one that adds most pairs. Ties go to the set-up that shares fewest pairs with those in
        `unlike`, and then to chance.
        """
        is_missing = 1 - self._pair_mask(done)
        chance = random.Random(seed)
        shared_with_unlike = self._pair_mask(unlike)[self._held].sum(axis=1)
        tie_breaks = np.array([chance.random() for _ in self._setups]) - shared_with_unlike
        # With this weight, one more pair counts for more than any tie-break.
        weight = self._held.shape[1] + 1
        chosen = []
        while is_missing.any():
            pairs_added = is_missing[self._held].sum(axis=1)
            best = int(np.argmax(pairs_added * weight + tie_breaks))
            chosen.append(self._setups[best])
            is_missing[self._held[best]] = 0
        return chosen

    def _number_pairs(self, setup: Levels) -> list[int]:
        """Gives the numbers of the set-up's pairs. A pair that is new gets the next number."""
        numbers = self._pair_numbers
        return [numbers.setdefault(pair, len(numbers)) for pair in combinations(setup.items(), 2)]

    def _pair_mask(self, setups: Iterable[Levels]) -> np.ndarray:
        """Gives, by a pair's number, 1 if any of the set-ups holds it and 0 if none does."""
        mask = np.zeros(len(self._pair_numbers), dtype=np.int32)
        mask[[self._pair_numbers[pair] for pair in pairs_in(setups)]] = 1
        return mask


def pairs_in(setups: Iterable[Levels]) -> set[Pair]:
    """Gives each pair of levels that any of the set-ups holds. They must list their factors in one order."""
    return {pair for setup in setups for pair in combinations(setup.items(), 2)}


def _all_or_a_sample(factors: Mapping[str, Sequence[Any]]) -> Iterator[Levels]:
    rows: Iterable[Sequence[Any]] = product(*factors.values())
    if math.prod(map(len, factors.values())) > _MOST_COMBINATIONS:
        # The seed is fixed, so that the pairs to cover are the same in every audit.
        chance = random.Random(0)
        columns = [chance.choices(levels, k=_SAMPLE_SIZE) for levels in factors.values()]
        rows = zip(*columns, strict=True)
    return (dict(zip(factors, levels, strict=True)) for levels in rows)
