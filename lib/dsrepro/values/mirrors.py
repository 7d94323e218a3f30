"""Faults that the judge can expect of an engine, given in `reference_hooks`. They need no further run.

A mirror that must change the second model is a function in `worker/hooks.py`.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Pool = tuple[Any, ...]
"""The values that some segments share, under the keys that `over` names."""


class Mirror:
    pass


@dataclass(frozen=True, eq=False)
class Weighted(Mirror):
    over: tuple[str, ...]
    tables: dict[Pool, list[list[float]]]
    """By rank and micro-batch."""
    steps: list[int]


@dataclass(frozen=True, eq=False)
class Stale(Mirror):
    """The previous step's gradient is added, as it was before or after clipping."""

    weight: float
    clipped: bool
    steps: list[int]


@dataclass(frozen=True)
class Rounded(Mirror):
    precision: str


@dataclass(frozen=True)
class Clipped(Mirror):
    limit: float
    norm_factor: float = 1.0
    over: tuple[str, ...] = ()
    """Each pool of segments with the same values of these keys has its own norm."""
    only: Pool | None = None
    """The pool whose norm serves for all."""
    most: float = 1.0


@dataclass(frozen=True, eq=False)
class Updated(Mirror):
    changes: dict[str, Any]
    """To the settings of the optimizer's formula."""
    names: list[str]
    steps: list[int]


class Resumed(Mirror, Enum):
    ROUNDS_WEIGHTS = auto()
    LOSES_WEIGHTS = auto()
    LOSES_MOMENTS = auto()
    LOSES_MOMENTS_AND_COUNT = auto()


class Scheduled(Mirror, Enum):
    AS_APPLIED = auto()
