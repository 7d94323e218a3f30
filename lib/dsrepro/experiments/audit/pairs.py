"""Chooses few set-ups that between them hold every allowed pair of levels."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from dsrepro.system.errors import BadInput

Levels = dict[str, Any]
"""A set-up, as each factor's level."""
Pair = tuple[tuple[str, Any], tuple[str, Any]]
MOST_COMBINATIONS, DRAWN = 500_000, 60_000


def pairs_in(setups: Iterable[Levels]) -> set[Pair]:
    return {pair for setup in setups for pair in combinations(setup.items(), 2)}


class Combinations:
    """Every allowed combination of the factors' levels or, if they are too many, a fixed sample."""

    def __init__(self, factors: Mapping[str, Sequence[Any]], allowed: Callable[[Levels], bool]) -> None:
        if not all(factors.values()):
            raise BadInput("Each factor needs a level.")
        rows: Iterable[Sequence[Any]] = product(*factors.values())
        if math.prod(map(len, factors.values())) > MOST_COMBINATIONS:
            chance = random.Random(0)
            rows = zip(*(chance.choices(levels, k=DRAWN) for levels in factors.values()), strict=True)
        every = (dict(zip(factors, levels, strict=True)) for levels in rows)
        self._setups = list(filter(allowed, every))
        if not self._setups:
            raise BadInput("DeepSpeed allows no combination of these levels.")
        self._numbers: dict[Pair, int] = {}
        self._held = np.array(
            [
                [
                    self._numbers.setdefault(pair, len(self._numbers))
                    for pair in combinations(setup.items(), 2)
                ]
                for setup in self._setups
            ]
        )
        self.pairs = set(self._numbers)

    def cover(
        self, seed: int = 0, done: Iterable[Levels] = (), unlike: Iterable[Levels] = ()
    ) -> list[Levels]:
        """Greedily covers the pairs that `done` lacks. Ties go to the set-up with least of `unlike` in it."""
        wanted = 1 - self._marked(done)
        shuffler = random.Random(seed)
        ties = np.array([shuffler.random() for _ in self._setups]) - self._marked(unlike)[self._held].sum(1)
        chosen = []
        while wanted.any():
            best = int(np.argmax(wanted[self._held].sum(1) * (self._held.shape[1] + 1) + ties))
            chosen.append(self._setups[best])
            wanted[self._held[best]] = 0
        return chosen

    def _marked(self, setups: Iterable[Levels]) -> np.ndarray:
        marks = np.zeros(len(self._numbers), dtype=np.int32)
        marks[[self._numbers[pair] for pair in pairs_in(setups)]] = 1
        return marks
