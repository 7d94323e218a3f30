"""The scale on which errors are judged. It imports no torch, so that analysis can share it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dsrepro.contract.job import Recipe
from dsrepro.contract.witness import ParameterGroup

# MERGED: (was units.py) The scale on which errors are judged. It imports no torch, so that analysis can
# MERGED: share it.


TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
EPS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
EPS32 = EPS["fp32"]
SMALLEST_NORMAL32 = 2.0**-126
# Engines square the gradient in fp32, for its norm and for Adam.
LARGEST_NORM = 2.0**63
# In units of rounding error. docs/method.md says where the two limits come from.
AGREES_UP_TO = 8
DIFFERS_FROM = 16


def coarsest_precision(recipe: Recipe) -> str:
    return max(
        recipe.precision, recipe.accumulation_precision, recipe.communication_precision, key=EPS.__getitem__
    )


def coarsest_eps(recipe: Recipe) -> float:
    return EPS[coarsest_precision(recipe)]


def eps_of(torch_name: str) -> float:
    """Anything but a 16-bit type is held to fp32."""
    return next((EPS[precision] for precision, name in TORCH_NAMES.items() if name == torch_name), EPS32)


def rounded_to(precision: str, values: np.ndarray) -> np.ndarray:
    if precision != "bf16":
        return values.astype(TORCH_NAMES[precision]).astype(float)
    fractions, exponents = np.frexp(values)  # numpy has no bf16, which keeps 8 binary digits.
    return np.ldexp(np.rint(fractions * 256), exponents - 8)


def ratio(error: float, unit: float) -> float:
    if error == 0:
        return 0.0
    return error / unit if unit and math.isfinite(error) else math.inf


def update_eps(optimizer_settings: dict[str, Any]) -> float:
    """Kernels hold 1 - beta in fp32, which costs Adam's update this much precision."""
    return EPS32 / (1 - max(optimizer_settings.get("betas", [0])))


# MERGED: (was formulas.py) One update of Adam or SGD, written out so that any part can be varied. It takes
# MERGED: arrays or tensors.


def settings_of(group: ParameterGroup) -> dict[str, Any]:
    """A parameter group's settings, with the parts that only a faulty one would change."""
    settings = dict(group["settings"])
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    unvaried = {"lr_factor": 1.0, "gradient_factor": 1.0, "count_offset": 0, "count_factor": 1, "repeats": 1}
    return settings | unvaried | {"corrected": True, "kept": True}


def update(settings: dict[str, Any], lr: float, state: dict[str, Any], gradient: Any, count: int) -> dict:
    """`state` holds `weight` and the moments. `count` is this update's number, from 1."""
    lr, gradient = lr * settings["lr_factor"], gradient * settings["gradient_factor"]
    count = count * settings["count_factor"] + settings["count_offset"]
    if not settings["kept"]:
        state, count = {"weight": state["weight"]}, 1
    for later in reversed(range(settings["repeats"])):
        weight, decayed = state["weight"], gradient
        if settings["decoupled"]:
            weight = weight * (1 - lr * settings["weight_decay"])
        else:
            decayed = gradient + settings["weight_decay"] * weight
        if "beta1" in settings:
            direction, moments = _adam(settings, state, decayed, count - later)
        else:
            direction, moments = _sgd(settings, state, decayed)
        state = {"weight": weight - lr * direction, **moments}
    return state


def _adam(settings: dict[str, Any], state: dict[str, Any], gradient: Any, count: int) -> tuple[Any, dict]:
    first, second = settings["beta1"], settings["beta2"]
    mean = first * state.get("exp_avg", 0) + (1 - first) * gradient
    square = second * state.get("exp_avg_sq", 0) + (1 - second) * gradient**2
    of_mean, of_square = (1 - beta**count if settings["corrected"] else 1 for beta in (first, second))
    direction = mean / of_mean / ((square / of_square) ** 0.5 + settings["eps"])
    return direction, {"exp_avg": mean, "exp_avg_sq": square}


def _sgd(settings: dict[str, Any], state: dict[str, Any], gradient: Any) -> tuple[Any, dict]:
    if not (momentum := settings["momentum"]):
        return gradient, {}
    buffer = gradient
    if "momentum_buffer" in state:
        buffer = momentum * state["momentum_buffer"] + (1 - settings["dampening"]) * gradient
    return gradient + momentum * buffer if settings["nesterov"] else buffer, {"momentum_buffer": buffer}
