"""What does a check hand back? A `Measurement`: one quantity in one step, with its error in units.

A *unit* is the error that rounding alone can explain, which each check works out for its own quantities.
Dividing by it puts every quantity, in every precision, on one scale: up to 8 units is a match, and 16 or more
is a *departure* (see `contract/arithmetic.py`).

The checks build measurements with `worst_tensor` and `exact`, and `assessment.py` gathers them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsrepro.values.checks import CheckName


class _Quantity(NamedTuple):
    check: CheckName
    """The check that fails if this quantity departs."""
    stage: str
    """The part of a training step that a finding names as the place of the first divergence."""


# The order is causal: a quantity can affect only those below it. So within a step, the first one that departs
# is the nearest to the fault, and the later ones may be its effects.
_QUANTITIES = {
    "initial weights": _Quantity("update", "initial state"),
    "initial optimizer state": _Quantity("update", "initial state"),
    "initial buffers": _Quantity("forward", "initial state"),
    "restored weights": _Quantity("loading", "restored state"),
    "restored optimizer state": _Quantity("loading", "restored state"),
    "restored buffers": _Quantity("loading", "restored state"),
    "restored loss scale": _Quantity("loading", "restored state"),
    "weights between steps": _Quantity("update", "state between steps"),
    "weights unlike masters": _Quantity("forward", "initial state"),
    "stale copy": _Quantity("forward", "initial state"),
    "batch": _Quantity("data", "batch"),
    "no labels": _Quantity("data", "batch"),
    "same samples": _Quantity("data", "batch"),
    "buffer precision": _Quantity("forward", "buffers"),
    "evaluation mode": _Quantity("forward", "forward pass"),
    "loss": _Quantity("forward", "loss"),
    "skipped step": _Quantity("update", "reduced gradient"),
    "norm before clipping": _Quantity("gradient", "reduced gradient"),
    "gradient": _Quantity("gradient", "reduced gradient"),
    "gradient scale": _Quantity("gradient", "reduced gradient"),
    "other boundary": _Quantity("gradient", "reduced gradient"),
    "no accumulation": _Quantity("gradient", "reduced gradient"),
    "uneven scaling": _Quantity("gradient", "reduced gradient"),
    "nested scaling": _Quantity("gradient", "reduced gradient"),
    "scheduler steps": _Quantity("update", "learning rate"),
    "learning rate": _Quantity("update", "learning rate"),
    "state in a skipped step": _Quantity("update", "optimizer state"),
    "optimizer state": _Quantity("update", "optimizer state"),
    "dropped weights": _Quantity("update", "update"),
    "unheld weights": _Quantity("update", "update"),
    "update": _Quantity("update", "update"),
    "sum of the update": _Quantity("update", "update"),
    "model weights": _Quantity("forward", "update"),
    "frozen weights": _Quantity("update", "update"),
    "replicas": _Quantity("replicas", "update"),
}
CHECK_OF = {name: quantity.check for name, quantity in _QUANTITIES.items()}
STAGES = {name: quantity.stage for name, quantity in _QUANTITIES.items()}
GRADIENT = frozenset({"norm before clipping", "gradient", "gradient scale"})
"""The quantities that come from comparing the optimizer's gradient with the expected one."""
UPDATE = frozenset({"optimizer state", "update"})
"""The quantities that come from comparing picked elements with the optimizer's formula."""
SKIPPED_STATE = "state in a skipped step"


@dataclass(frozen=True)
class Measurement:
    """How far one quantity is from what it should be, in one step.

    The oldest stored runs hold measurements under these field names, so the names cannot change.
    """

    step: int
    quantity: str
    """A key of `_QUANTITIES`."""
    units: float
    """The error divided by what rounding can explain. This decides the verdict."""
    relative: float
    """The error as a share of the expected value."""
    same_forward: bool = True
    """False if this was measured against the witness, and its outputs differ from the engine's in any bit."""
    tensor: str = ""
    """The tensor that is furthest off."""
    by_tensor: list[float] | None = None
    """Each tensor's error in units, in the order of `JoinedRun.names`."""

    # The other fields are there to word a finding or to fit a cause. Each quantity fills in those it has.
    engine: float = 0.0
    """The value or norm that the engine had."""
    reference: float = 0.0
    """The value or norm that it should have had."""
    resolution: float = 0.0
    """One unit, as a share of the whole."""
    scale: float = 1.0
    """The engine's gradient as a multiple of the expected one."""
    loss_scale: float = 1.0
    dtype: str = ""
    fault: str | None = None
    """What was wrong with skipping a step, or with not skipping it, or which copy of a weight is stale."""
    samples: list[list[int]] | None = None
    """The samples that the engine read, for each rank and micro-batch."""
    training: bool = True
    """Whether the model was in training mode on every rank."""


def worst_tensor(
    step: int,
    quantity: str,
    names: list[str],
    errors: np.ndarray,
    units: np.ndarray,
    sizes: np.ndarray,
    **facts: Any,
) -> Measurement:
    """Measures a quantity by the tensor that is the most units off, so that no large one hides a small.

    The arrays have an entry for each of `names`: the norm of its error, its unit, and the norm of its
    expected value. `facts` are further fields of the measurement.
    """
    # Nothing can be held against a reference that is not finite itself.
    errors = np.where(np.isfinite(sizes), errors, 0)
    in_units = ratios(errors, units)
    worst = int(np.argmax(in_units))
    relative = float(ratios(errors, sizes)[worst])
    facts |= {"tensor": names[worst], "by_tensor": in_units.tolist()}
    return Measurement(step, quantity, float(in_units[worst]), relative, **facts)


def exact(step: int, quantity: str, *, is_wrong: bool, **facts: Any) -> Measurement:
    """Measures something that rounding cannot touch. It is either 0 units off, or infinitely many."""
    return Measurement(step, quantity, math.inf if is_wrong else 0.0, float(is_wrong), **facts)


def ratios(errors: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Divides errors by units without ever giving NaN, which would compare as under every limit.

    No error is 0 units even where a unit is 0, and an error that is not finite is infinitely many.
    """
    is_divisible = np.isfinite(errors) & (units > 0)
    return np.where(errors == 0, 0, np.where(is_divisible, errors / units, math.inf))
