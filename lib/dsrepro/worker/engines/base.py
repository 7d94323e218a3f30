"""What every engine offers: one training step, and its state read back as whole tensors."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.worker.training import DTYPES, Batch, Training

Tensors = dict[str, Tensor]


class UnreadableState(Exception):
    """The engine keeps its weights in a way that is not understood, so it cannot be judged."""


@dataclass
class Outcome:
    grad_norm: Tensor | float | None
    lr: float
    skipped: bool


@dataclass
class Shard:
    """`length` elements of a parameter, from `start`, sit at `offset` in one of the optimizer's tensors."""

    name: str
    start: int
    length: int
    holder: Tensor
    offset: int

    def within(self, like_holder: Tensor) -> Tensor:
        return like_holder.detach().reshape(-1)[self.offset : self.offset + self.length]


class Engine(ABC):
    optimizer: torch.optim.Optimizer
    """The optimizer that updates the fp32 master weights."""
    scored_module: nn.Module
    partitioned = False

    def __init__(self, training: Training) -> None:
        self.training, self.recipe = training, training.job.recipe
        self.ranks: Sequence[int] = [training.rank]
        self.parameters = {name: p for name, p in training.model.named_parameters() if p.requires_grad}
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}

    @abstractmethod
    def train_step(self, batches: list[list[Batch]]) -> Outcome: ...

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Where this rank keeps master weights."""

    @abstractmethod
    def own_settings(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def loss_scale(self) -> float: ...

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        return self.training.sampler.samples(step, micro, rank)

    def weights(self, own: bool = False) -> Tensors:
        """The fp32 master weights. Every rank must call this; `own` gives this rank's replica."""
        return self.gather(lambda holder: holder, own)

    def moments(self, own: bool = False) -> dict[str, Tensors]:
        """The optimizer's state for each parameter, such as Adam's `exp_avg`."""
        states = self.optimizer.state
        keys = {key for state in states.values() for key, value in state.items() if _is_moment(key, value)}
        return {
            key: self.gather(lambda holder, key=key: states.get(holder, {}).get(key), own)  # type: ignore[misc]
            for key in sorted(keys)
        }

    def module_weights(self) -> Tensors:
        """The weights that the forward pass uses, where this rank holds them whole."""
        return {name: p.detach() for name, p in self.parameters.items() if not hasattr(p, "ds_id")}

    def train_step_and_catch_gradient(self, batches: list[list[Batch]]) -> tuple[Outcome, Tensors]:
        """Also gives the gradient that reached the optimizer, after reduction, unscaling and clipping."""
        caught: dict[Tensor, Tensor] = {}

        def catch(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
            # DeepSpeedCPUAdam can be handed a factor for unscaling and clipping, to apply itself.
            factor = kwargs.get("grad_scale", 1.0)
            for holder in (holder for group in optimizer.param_groups for holder in group["params"]):
                if holder.grad is not None:
                    caught[holder] = holder.grad.detach().float() * factor

        with self.optimizer.register_step_pre_hook(catch):
            outcome = self.train_step(batches)
        return outcome, self.gather(caught.get)

    def gather(self, pick: Callable[[Tensor], Tensor | None], own: bool = False) -> Tensors:
        sizes = [shape.numel() for shape in self.shapes.values()]
        flat = torch.zeros(sum(sizes), device=self.training.device)
        whole = dict(zip(self.shapes, flat.split(sizes), strict=True))
        for shard in self.shards():
            if (picked := pick(shard.holder)) is not None:
                whole[shard.name][shard.start : shard.start + shard.length] = shard.within(picked)
        if self.partitioned:
            dist.all_reduce(flat)
        elif self.training.job.processes > 1 and not own:
            dist.broadcast(flat, 0)
        return {name: whole[name].view(shape) for name, shape in self.shapes.items()}

    def settings(self) -> dict[str, Any]:
        """What the running engine is really set to, for the fairness table."""
        group = self.optimizer.param_groups[0]
        counts = [float(state.get("step", 0)) for state in self.optimizer.state.values()]
        dtype = next(iter(self.parameters.values())).dtype
        return {
            "ranks": self.training.job.ranks,
            **self.own_settings(),
            "distinct samples per step": self._distinct_samples(),
            "precision": next(name for name, each in DTYPES.items() if each == dtype),
            "optimizer": type(self.optimizer).__name__,
            **{key: group[key] for key in ("betas", "eps", "momentum", "weight_decay") if key in group},
            "optimizer steps before training": int(max(counts, default=0)),
            "initial weights": self._weights_digest(),
        }

    def _distinct_samples(self) -> int:
        sampler, job = self.training.sampler, self.training.job
        places = [(micro, rank) for micro in range(job.recipe.accumulation) for rank in range(job.ranks)]
        return len({sample for micro, rank in places for sample in sampler.samples(1, micro, rank)})

    def _weights_digest(self) -> str:
        try:
            weights = self.weights()
        except UnreadableState:
            return "unreadable"
        digest = hashlib.sha256()
        for value in weights.values():
            digest.update(value.cpu().numpy().data)
        return digest.hexdigest()[:8]


def _is_moment(key: str, value: Any) -> bool:
    return key != "step" and isinstance(value, Tensor)


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def total_norm(tensors: Tensors) -> float:
    return math.hypot(*map(norm, tensors.values()))


def fp32_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The gradient norm as a training loop takes it: in fp32, and left on the device."""
    return torch.stack([torch.linalg.vector_norm(each) for each in gradients]).norm()
