"""Which faults can the judge be told to expect of an engine?

A *mirror* makes the reference do what the engine is suspected of. If the difference then goes away, that
fault accounts for it. `analysis/causes` makes mirrors and puts them among a run's `reference_hooks`, and the
checks in `analysis/judge/checks` apply them to what they expect. So those in this file need no further run.
A mirror that must change the witness's own model is a function in `worker/hooks.py`.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Pool = tuple[Any, ...]
"""Names a group of segments by their values of the keys in a mirror's `over`.

With `over=("stage", "rank")`, the pool `(0, 1)` is rank 1's shard of the first pipeline stage. With
`over=()`, the one pool `()` is the whole model.
"""


class Mirror:
    """A fault that the judge can expect. A bare `Mirror()`, for a cause that was seen, changes nothing."""


@dataclass(frozen=True, eq=False)
class Weighted(Mirror):
    """In these steps, the micro-batches' gradients count with other weights than 1."""

    over: tuple[str, ...]
    tables: dict[Pool, list[list[float]]]
    """Each pool's weights go by rank and then by micro-batch. A pool that is left out has weights of 1."""
    steps: list[int]


@dataclass(frozen=True, eq=False)
class Stale(Mirror):
    """In these steps, `weight` times the previous step's gradient is added, as if it had not been cleared."""

    weight: float
    clipped: bool
    """Whether that gradient is added as it was after clipping, or before."""
    steps: list[int]


@dataclass(frozen=True)
class Rounded(Mirror):
    """The gradient passes through a coarser precision than the config asks for."""

    precision: str


@dataclass(frozen=True)
class Clipped(Mirror):
    """The gradient is clipped by another rule: it is scaled by min(most, limit / (norm_factor * norm))."""

    limit: float
    """A limit of 0 means that it is not clipped at all."""
    norm_factor: float = 1.0
    over: tuple[str, ...] = ()
    """Each pool of segments with the same values of these keys has its own norm."""
    only: Pool | None = None
    """If this is given, that pool's norm serves for all."""
    most: float = 1.0
    """If this is over 1, a small gradient is scaled up towards the limit."""


@dataclass(frozen=True, eq=False)
class Updated(Mirror):
    """In these steps, the optimizer updates the named tensors with other settings."""

    changes: dict[str, Any]
    """These are laid over the settings of the formula in `contract/arithmetic.py`."""
    names: list[str]
    steps: list[int]


class Resumed(Mirror, Enum):
    """Loading a checkpoint loses something."""

    ROUNDS_WEIGHTS = auto()
    """The master weights come back rounded to the model's precision."""
    LOSES_WEIGHTS = auto()
    """The master weights are the initial ones again."""
    LOSES_MOMENTS = auto()
    LOSES_MOMENTS_AND_COUNT = auto()


class Scheduled(Mirror, Enum):
    """The learning rates are whatever the engine applied, and not what the schedule gives."""

    AS_APPLIED = auto()
