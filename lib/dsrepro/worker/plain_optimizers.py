"""LAMB in plain torch, for the reference and for DeepSpeed on a CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsrepro.worker.models import shape_of

# MERGED: (was lamb.py) LAMB in plain torch, for the reference and for DeepSpeed on a CPU.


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


# MERGED: (was muon.py) Muon in plain torch, for the reference: orthogonalized momentum for matrices, and
# MERGED: Adam for the rest.


# Muon's definition maps each singular value s to a s + b s^3 + c s^5, five times over.
POLYNOMIAL, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
LEFT_TO_ADAM = ("embed", "lm_head")


def is_for_muon(name: str, shape: torch.Size) -> bool:
    return len(shape) > 1 and not any(word in name.lower() for word in LEFT_TO_ADAM)


def split_groups(groups: list[dict[str, Any]], named: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Each group's matrices and then the rest of it, which is DeepSpeed's order."""
    matrices = {parameter for name, parameter in named.items() if is_for_muon(name, shape_of(parameter))}
    halves = [
        group | {"use_muon": use_muon, "params": [p for p in group["params"] if (p in matrices) == use_muon]}
        for group in groups
        for use_muon in (True, False)
    ]
    return [half for half in halves if half["params"]]


def orthogonalized(momentum: Tensor) -> Tensor:
    """With its singular values brought near 1, and lengthened if it is tall. Always in fp32."""
    matrix = _as_matrix(momentum)
    rows, columns = matrix.shape[-2:]
    wide = matrix.mT if rows > columns else matrix
    wide = wide / (wide.square().sum((-2, -1), keepdim=True).sqrt() + 1e-7)
    linear, cubic, quintic = POLYNOMIAL
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        cubed = gram @ wide
        wide = linear * wide + cubic * cubed + quintic * (gram @ cubed)
    return (wide.mT * math.sqrt(rows / columns) if rows > columns else wide).reshape(momentum.shape)


def gap(engine_update: Tensor, reference_update: Tensor, momentum: Tensor) -> float:
    """The relative error of one matrix's update, in the directions that its `momentum` really has.

    The iteration magnifies a small singular value up to 485 times, and with it the rounding of the
    gradient. So two correct updates can be 60% apart, in directions that the momentum all but lacks.
    """
    engine, reference, weight = map(_as_matrix, (engine_update, reference_update, momentum))
    if weight.shape[-2] > weight.shape[-1]:
        engine, reference, weight = engine.mT, reference.mT, weight.mT
    error, size = float(((engine - reference) @ weight.mT).norm()), float((reference @ weight.mT).norm())
    if not size:
        return math.inf if engine.any() else 0.0
    return error / size


class Muon(torch.optim.Optimizer):
    """Takes the groups of `split_groups`. A group's own "lr" outranks `muon_lr` and `adam_lr`."""

    update_clipping = 0.0
    """A limit on the norm after orthogonalization, where ZeRO applies `gradient_clipping`."""

    def __init__(
        self, groups: list[dict[str, Any]], muon_lr: float | None, adam_lr: float | None, **settings: Any
    ) -> None:
        for group in groups:
            if (lr := muon_lr if group["use_muon"] else adam_lr) is not None:
                group.setdefault("lr", lr)
        super().__init__(groups, settings)

    def look_ahead(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """The Nesterov momentum that the next step would orthogonalize. No state is changed."""
        (beta,) = (group["momentum"] for group in self.param_groups if weight in set(group["params"]))
        return gradient.lerp(self._next_average(weight, gradient, beta), beta)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        moved = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        directions = [
            self.direction(p, group["momentum"]) if group["use_muon"] else p.grad for group, p in moved
        ]
        if self.update_clipping and directions:
            norm = torch.stack([direction.norm() for direction in directions]).norm()
            directions = [each * (self.update_clipping / (norm + 1e-6)).clamp(max=1) for each in directions]
        for (group, weight), direction in zip(moved, directions, strict=True):
            decay = group["weight_decay"] * weight
            if group["use_muon"]:
                change = direction + decay
            elif group["adam_w_mode"]:
                change = self._adam(weight, direction, group) + decay
            else:
                change = self._adam(weight, direction + decay, group)
            weight.sub_(group["lr"] * change)

    def _next_average(self, weight: Tensor, gradient: Tensor, beta: float) -> Tensor:
        return beta * self.state.get(weight, {}).get("gradient_average", 0) + (1 - beta) * gradient

    def direction(self, weight: Any, beta: float) -> Tensor:
        average = self.state[weight]["gradient_average"] = self._next_average(weight, weight.grad, beta)
        return orthogonalized(weight.grad.lerp(average, beta))

    def _adam(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        first, second = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first ** state["step"])
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second) / (1 - second ** state["step"])
        return mean / (square.sqrt() + group["eps"])


def _as_matrix(value: Tensor) -> Tensor:
    """A convolution has one row for each filter. Other tensors are stacks of matrices."""
    return value.float().flatten(1) if value.ndim == 4 else value.float()
