"""The fact that a check gives: one quantity of one step, with its error in units of rounding."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsrepro.values.checks import Name

# Each quantity with its check and its stage of a step, in the order in which each affects the next.
_QUANTITIES: dict[str, tuple[Name, str]] = {
    "initial weights": ("update", "initial state"),
    "initial optimizer state": ("update", "initial state"),
    "initial buffers": ("forward", "initial state"),
    "restored weights": ("loading", "restored state"),
    "restored optimizer state": ("loading", "restored state"),
    "restored buffers": ("loading", "restored state"),
    "restored loss scale": ("loading", "restored state"),
    "weights between steps": ("update", "state between steps"),
    "weights unlike masters": ("forward", "initial state"),
    "stale copy": ("forward", "initial state"),
    "batch": ("data", "batch"),
    "no labels": ("data", "batch"),
    "same samples": ("data", "batch"),
    "buffer precision": ("forward", "buffers"),
    "evaluation mode": ("forward", "forward pass"),
    "loss": ("forward", "loss"),
    "skipped step": ("update", "reduced gradient"),
    "norm before clipping": ("gradient", "reduced gradient"),
    "gradient": ("gradient", "reduced gradient"),
    "gradient scale": ("gradient", "reduced gradient"),
    "other boundary": ("gradient", "reduced gradient"),
    "no accumulation": ("gradient", "reduced gradient"),
    "uneven scaling": ("gradient", "reduced gradient"),
    "nested scaling": ("gradient", "reduced gradient"),
    "scheduler steps": ("update", "learning rate"),
    "learning rate": ("update", "learning rate"),
    "state in a skipped step": ("update", "optimizer state"),
    "optimizer state": ("update", "optimizer state"),
    "dropped weights": ("update", "update"),
    "unheld weights": ("update", "update"),
    "update": ("update", "update"),
    "sum of the update": ("update", "update"),
    "model weights": ("forward", "update"),
    "frozen weights": ("update", "update"),
    "replicas": ("replicas", "update"),
}
CHECK_OF = {quantity: check for quantity, (check, _) in _QUANTITIES.items()}
STAGES = {quantity: stage for quantity, (_, stage) in _QUANTITIES.items()}
GRADIENT = frozenset({"norm before clipping", "gradient", "gradient scale"})
SKIPPED_STATE = "state in a skipped step"
UPDATE = frozenset({"optimizer state", "update"})


@dataclass(frozen=True)
class Measurement:
    """The fields are also those of the rows that earlier versions stored."""

    step: int
    quantity: str
    units: float
    relative: float
    same_forward: bool = True
    """False if the two models' outputs differ in any bit, and this was measured against the second."""
    tensor: str = ""
    """The one that is furthest off."""
    by_tensor: list[float] | None = None
    engine: float = 0.0
    reference: float = 0.0
    resolution: float = 0.0
    """One unit, as a share of the whole."""
    scale: float = 1.0
    loss_scale: float = 1.0
    dtype: str = ""
    fault: str | None = None
    """This says what was wrong with skipping a step, or with not skipping it, or which copy is stale."""
    samples: list[list[int]] | None = None
    training: bool = True


def exact(step: int, quantity: str, is_wrong: bool, **facts: Any) -> Measurement:
    """This is for what rounding cannot touch."""
    return Measurement(step, quantity, math.inf if is_wrong else 0.0, float(is_wrong), **facts)


def ratios(errors: np.ndarray, units: np.ndarray) -> np.ndarray:
    """No error is 0 units even where a unit is 0, and an error that is not finite is infinitely many."""
    return np.where(errors == 0, 0, np.where(np.isfinite(errors) & (units > 0), errors / units, math.inf))


def worst_tensor(
    step: int,
    quantity: str,
    names: list[str],
    errors: np.ndarray,
    units: np.ndarray,
    sizes: np.ndarray,
    **facts: Any,
) -> Measurement:
    # Nothing can be held against a reference that is not finite itself.
    errors = np.where(np.isfinite(sizes), errors, 0)
    in_units = ratios(errors, units)
    worst = int(np.argmax(in_units))
    relative = float(ratios(errors, sizes)[worst])
    facts |= {"tensor": names[worst], "by_tensor": in_units.tolist()}
    return Measurement(step, quantity, float(in_units[worst]), relative, **facts)
