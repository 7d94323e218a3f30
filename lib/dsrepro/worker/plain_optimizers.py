"""What should LAMB and Muon do, written in plain torch?

A DeepSpeed config can ask for either, so the reference needs them as DeepSpeed defines them. `Lamb` also
stands in for DeepSpeed's CUDA kernel on a CPU. `update_gap` is how the witness compares two of Muon's
updates.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsrepro.worker.models import shape_of

# One of torch's parameter groups: "params", and settings such as "lr".
Group = dict[str, Any]

# Muon's Newton-Schulz iteration maps each singular value s to a s + b s^3 + c s^5, five times over.
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# Matrices with these words in their names get Adam, and not Muon.
_LEFT_TO_ADAM = ("embed", "lm_head")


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
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "min_coeff": min_coeff,
            "max_coeff": max_coeff,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: None = None, grads: Any = None, output_params: Any = None, scale: float = 1.0
    ) -> None:
        """In fp16 without ZeRO, DeepSpeed hands over scaled gradients and the weights to round into."""
        for group_index, group in enumerate(self.param_groups):
            for index, weight in enumerate(group["params"]):
                gradient = grads[group_index][index] if grads else weight.grad
                if gradient is not None:
                    self._update(weight, gradient.float() / scale, group)
                    if output_params:
                        output_params[group_index][index].copy_(weight)

    def _update(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        beta1, beta2 = group["betas"]
        exp_avg = state["exp_avg"].mul_(beta1).add_(gradient, alpha=1 - beta1)
        exp_avg_sq = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        direction = exp_avg / (exp_avg_sq.sqrt() + group["eps"]) + group["weight_decay"] * weight

        weight_norm = weight.norm()
        direction_norm = direction.norm()
        clamped_ratio = (weight_norm / direction_norm).clamp(group["min_coeff"], group["max_coeff"])
        trust_ratio = torch.where((weight_norm > 0) & (direction_norm > 0), clamped_ratio, 1.0)
        step_size = group["lr"]
        if group["bias_correction"]:
            step_size *= math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
        weight.sub_(step_size * trust_ratio * direction)


class Muon(torch.optim.Optimizer):
    """Moves matrices along their orthogonalized momentum, and the other parameters by Adam.

    It takes the groups that `split_for_muon` gives. A group's own "lr" outranks `muon_lr` and `adam_lr`.
    """

    update_clipping = 0.0
    """A mirror sets this limit on the norm after orthogonalization, which is where ZeRO clips."""

    def __init__(
        self, groups: list[Group], muon_lr: float | None, adam_lr: float | None, **settings: Any
    ) -> None:
        for group in groups:
            lr = muon_lr if group["use_muon"] else adam_lr
            if lr is not None:
                group.setdefault("lr", lr)
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        moved = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        directions = [
            self.direction(weight, group["momentum"]) if group["use_muon"] else weight.grad
            for group, weight in moved
        ]
        if self.update_clipping and directions:
            norm = torch.stack([direction.norm() for direction in directions]).norm()
            factor = (self.update_clipping / (norm + 1e-6)).clamp(max=1)
            directions = [direction * factor for direction in directions]
        for (group, weight), direction in zip(moved, directions, strict=True):
            decay = group["weight_decay"] * weight
            if group["use_muon"]:
                change = direction + decay
            elif group["adam_w_mode"]:
                change = self._adam_direction(weight, direction, group) + decay
            else:
                change = self._adam_direction(weight, direction + decay, group)
            weight.sub_(group["lr"] * change)

    def direction(self, weight: Any, beta: float) -> Tensor:
        """Advances a matrix's momentum, and orthogonalizes its Nesterov form. Mirrors replace this method."""
        average = self._next_average(weight, weight.grad, beta)
        self.state[weight]["gradient_average"] = average
        return orthogonalized(weight.grad.lerp(average, beta))

    def look_ahead(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """Gives the Nesterov momentum that the next step would orthogonalize. No state is changed."""
        (beta,) = (group["momentum"] for group in self.param_groups if weight in set(group["params"]))
        return gradient.lerp(self._next_average(weight, gradient, beta), beta)

    def _next_average(self, weight: Tensor, gradient: Tensor, beta: float) -> Tensor:
        average = self.state.get(weight, {}).get("gradient_average", 0)
        return beta * average + (1 - beta) * gradient

    def _adam_direction(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
        mean_square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
        return mean / (mean_square.sqrt() + group["eps"])


def is_for_muon(name: str, shape: torch.Size) -> bool:
    """Says whether Muon treats this parameter as a matrix, and does not leave it to Adam."""
    return len(shape) > 1 and not any(word in name.lower() for word in _LEFT_TO_ADAM)


def split_for_muon(groups: list[Group], named: Mapping[str, Tensor]) -> list[Group]:
    """Splits each group into its matrices and then the rest of it, which is DeepSpeed's order."""
    matrices = {parameter for name, parameter in named.items() if is_for_muon(name, shape_of(parameter))}
    halves = []
    for group in groups:
        for use_muon in (True, False):
            members = [parameter for parameter in group["params"] if (parameter in matrices) == use_muon]
            if members:
                halves.append(group | {"use_muon": use_muon, "params": members})
    return halves


def orthogonalized(momentum: Tensor) -> Tensor:
    """Brings a matrix's singular values near 1, and scales it up if it is tall. It always works in fp32."""
    matrix = _as_matrix(momentum)
    rows, columns = matrix.shape[-2:]
    is_tall = rows > columns
    # A wide matrix has the smaller Gram matrix. Dividing by the norm puts every singular value below 1.
    wide = matrix.mT if is_tall else matrix
    wide = wide / (wide.square().sum((-2, -1), keepdim=True).sqrt() + 1e-7)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        cubed = gram @ wide
        wide = linear * wide + cubic * cubed + quintic * (gram @ cubed)
    result = wide.mT * math.sqrt(rows / columns) if is_tall else wide
    return result.reshape(momentum.shape)


def update_gap(engine_update: Tensor, reference_update: Tensor, momentum: Tensor) -> float:
    """Gives the relative error of one matrix's update, in the directions that its `momentum` really has.

    The iteration magnifies a small singular value up to 485 times, and with it the rounding of the
    gradient. So two correct updates can be 60% apart, in directions that the momentum all but lacks.
    """
    engine = _as_matrix(engine_update)
    reference = _as_matrix(reference_update)
    weighting = _as_matrix(momentum)
    rows, columns = weighting.shape[-2:]
    if rows > columns:
        engine = engine.mT
        reference = reference.mT
        weighting = weighting.mT
    # Multiplying by the momentum weighs each direction by its singular value.
    error = float(((engine - reference) @ weighting.mT).norm())
    size = float((reference @ weighting.mT).norm())
    if not size:
        return math.inf if engine.any() else 0.0
    return error / size


def _as_matrix(value: Tensor) -> Tensor:
    """A convolution has one row for each filter. Other tensors are stacks of matrices."""
    return value.float().flatten(1) if value.ndim == 4 else value.float()
