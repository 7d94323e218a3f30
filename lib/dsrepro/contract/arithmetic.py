"""How large is a rounding error, and what should one update of Adam or SGD give?

The first half is the scale on which all errors are judged: each precision's eps, and the two limits that turn
an error into a verdict. The second half writes out Adam and SGD. The judge applies them to picked elements in
numpy, and each rank's recorder applies them to whole shards in torch.

It imports no torch, so that the analysis can share it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dsrepro.contract.job import Recipe
from dsrepro.contract.witness import ParameterGroup

# An error is measured in *units*: multiples of what rounding alone can explain. Between these two limits the
# verdict is `inconclusive`. docs/figures.md has the largest error of a correct run, and the smallest planted
# fault that is caught.
AGREES_UP_TO = 8
DIFFERS_FROM = 16

TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Each eps is the gap between 1 and the next number, as in `torch.finfo`.
EPS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
EPS32 = EPS["fp32"]
SMALLEST_NORMAL32 = 2.0**-126
# Engines square the gradient in fp32, for its norm and for Adam. So a larger norm counts as an overflow.
LARGEST_NORM = 2.0**63

OptimizerSettings = dict[str, Any]
"""A parameter group's settings under torch's names. `decoupled` says whether the decay is AdamW's."""
OptimizerState = dict[str, Any]
"""The `weight` and its moments under torch's names, as arrays or as tensors."""

# The formula has these settings beside torch's own. With these values it is the correct optimizer. The
# analysis of causes changes them, to see which fault would give the engine's update.
_WITHOUT_FAULTS: OptimizerSettings = {
    "lr_factor": 1.0,
    "gradient_factor": 1.0,
    "count_offset": 0,  # The count of steps is so far ahead.
    "count_factor": 1,  # The count advances by so much in each step.
    "repeats": 1,  # The optimizer steps so often on each gradient.
    "corrected": True,  # Adam corrects the bias of its moments.
    "kept": True,  # The moments are kept from one step to the next.
}


def coarsest_precision(recipe: Recipe) -> str:
    """Returns the coarsest precision in which a run computes, accumulates or sends its gradients."""
    return max(
        recipe.precision, recipe.accumulation_precision, recipe.communication_precision, key=EPS.__getitem__
    )


def coarsest_eps(recipe: Recipe) -> float:
    """Returns the eps of a run's coarsest precision, which most units are multiples of."""
    return EPS[coarsest_precision(recipe)]


def eps_of(torch_name: str) -> float:
    """Returns the eps of a type such as "bfloat16". Anything but a 16-bit type is held to fp32's."""
    return next((EPS[precision] for precision, name in TORCH_NAMES.items() if name == torch_name), EPS32)


def update_eps(optimizer_settings: OptimizerSettings) -> float:
    """Returns the relative error of a correct optimizer's update."""
    # Kernels work out 1 - beta in fp32, which loses three digits for a beta of 0.999.
    return EPS32 / (1 - max(optimizer_settings.get("betas", [0])))


def rounded_to(precision: str, values: np.ndarray) -> np.ndarray:
    """Returns the values as that precision would hold them, in fp64."""
    if precision != "bf16":
        return values.astype(TORCH_NAMES[precision]).astype(float)
    fractions, exponents = np.frexp(values)  # numpy has no bf16, which keeps 8 binary digits.
    return np.ldexp(np.rint(fractions * 256), exponents - 8)


def ratio(error: float, unit: float) -> float:
    """Divides an error by a unit. No error is 0 even if the unit is, and a NaN error is infinitely large."""
    if error == 0:
        return 0.0
    return error / unit if unit and math.isfinite(error) else math.inf


def formula_settings(group: ParameterGroup) -> OptimizerSettings:
    """Returns a parameter group's settings as `update` takes them, with each one a single value."""
    settings = dict(group["settings"])
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    return settings | _WITHOUT_FAULTS


def update(
    settings: OptimizerSettings, lr: float, state: OptimizerState, gradient: Any, count: int
) -> OptimizerState:
    """Returns the state after one update: Adam's if the settings have betas, and otherwise SGD's.

    `settings` come from `formula_settings`, and `count` is this update's number, from 1.
    """
    lr = lr * settings["lr_factor"]
    gradient = gradient * settings["gradient_factor"]
    count = count * settings["count_factor"] + settings["count_offset"]
    if not settings["kept"]:
        state = {"weight": state["weight"]}
        count = 1

    for repeats_left in reversed(range(settings["repeats"])):
        weight = state["weight"]
        effective_gradient = gradient
        # AdamW shrinks the weight itself. Adam and SGD add the decay to the gradient.
        if settings["decoupled"]:
            weight = weight * (1 - lr * settings["weight_decay"])
        else:
            effective_gradient = gradient + settings["weight_decay"] * weight
        if "beta1" in settings:
            direction, moments = _adam(settings, state, effective_gradient, count - repeats_left)
        else:
            direction, moments = _sgd(settings, state, effective_gradient)
        state = {"weight": weight - lr * direction, **moments}
    return state


def _adam(
    settings: OptimizerSettings, state: OptimizerState, gradient: Any, count: int
) -> tuple[Any, OptimizerState]:
    """Returns the direction that the learning rate multiplies, and the new moments."""
    beta1 = settings["beta1"]
    beta2 = settings["beta2"]
    exp_avg = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
    exp_avg_sq = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient**2
    bias_correction1 = 1 - beta1**count if settings["corrected"] else 1
    bias_correction2 = 1 - beta2**count if settings["corrected"] else 1
    direction = exp_avg / bias_correction1 / ((exp_avg_sq / bias_correction2) ** 0.5 + settings["eps"])
    return direction, {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def _sgd(settings: OptimizerSettings, state: OptimizerState, gradient: Any) -> tuple[Any, OptimizerState]:
    """Returns the direction that the learning rate multiplies, and the new momentum buffer if any."""
    momentum = settings["momentum"]
    if not momentum:
        return gradient, {}
    # As in torch, the buffer starts as the first gradient, with no dampening.
    buffer = gradient
    if "momentum_buffer" in state:
        buffer = momentum * state["momentum_buffer"] + (1 - settings["dampening"]) * gradient
    direction = gradient + momentum * buffer if settings["nesterov"] else buffer
    return direction, {"momentum_buffer": buffer}
