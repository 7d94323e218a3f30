"""LAMB in plain torch, for the reference and for DeepSpeed on a CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


class Lamb(torch.optim.Optimizer):
    """Adam's direction, scaled for each tensor by the ratio of the weights' norm to the direction's.

    As in DeepSpeed's kernel, bias correction scales the step and stays out of that ratio.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        limits = {"bias_correction": bias_correction, "min_coeff": min_coeff, "max_coeff": max_coeff}
        super().__init__(params, settings | limits)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: None = None, grads: Any = None, output_params: Any = None, scale: float = 1.0
    ) -> None:
        """In fp16 without ZeRO, DeepSpeed hands over scaled gradients and the weights to round into."""
        for index, group in enumerate(self.param_groups):
            for place, weight in enumerate(group["params"]):
                gradient = grads[index][place] if grads else weight.grad
                if gradient is not None:
                    self._update(weight, gradient.float() / scale, group)
                    if output_params:
                        output_params[index][place].copy_(weight)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        first, second = group["betas"]
        mean = state["exp_avg"].mul_(first).add_(gradient, alpha=1 - first)
        square = state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        weight_norm, direction_norm = weight.norm(), direction.norm()
        limited = (weight_norm / direction_norm).clamp(group["min_coeff"], group["max_coeff"])
        trust = torch.where((weight_norm > 0) & (direction_norm > 0), limited, 1.0)
        rate = group["lr"]
        if group["bias_correction"]:
            rate *= math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
        weight.sub_(rate * trust * direction)
