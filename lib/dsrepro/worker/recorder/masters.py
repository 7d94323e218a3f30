"""Reads one rank's optimizer: its settings, its master weights and moments, and the gradient that it gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.contract import formulas
from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import Picks, Segment, Settings, Totals
from dsrepro.worker.measures import flat, piece_size
from dsrepro.worker.models import local
from dsrepro.worker.recorder.layout import Shard
from dsrepro.worker.recorder.sketches import packed, total

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov")


@dataclass
class Entering:
    """One shard's gradient, as the optimizer is called."""

    index: int
    group: dict[str, Any]
    whole: Tensor
    """This is shaped like the shard's holder."""
    factor: float
    """DeepSpeed's kernels and torch's fused optimizers can be handed the unscaling to do."""


class Masters:
    def __init__(self, optimizer: Optimizer, shards: list[Shard], grid: Grid, reads_moments: bool) -> None:
        self.optimizer = optimizer
        self.shards = shards
        self._sizes = grid.sizes
        self._reads_moments = reads_moments
        self._places = [
            torch.from_numpy(grid.picks_in(segment) - shard.start + shard.offset)
            for segment, shard in zip(segments_of(shards), shards, strict=True)
        ]
        self._held: dict[int, list[int]] = {}
        for index, shard in enumerate(shards):
            self._held.setdefault(id(shard.holder), []).append(index)

    def pick(self, index: int, like_holder: Tensor | None) -> Tensor:
        """Zeros stand for a tensor that does not exist."""
        if like_holder is None:
            return torch.zeros(len(self._places[index]))
        values = local(like_holder).detach()
        return torch.take(values, self._places[index].to(values.device))

    def picks(self) -> Picks:
        states = [self._state_of(shard) for shard in self.shards]
        keys = sorted({"weight"}.union(*states))
        return {key: packed([self.pick(i, own.get(key)) for i, own in enumerate(states)]) for key in keys}

    def totals(self) -> Totals:
        return packed(
            [total(each.within(each.holder), each.start, self._sizes[each.name]) for each in self.shards]
        )

    def counts(self) -> list[int]:
        """For each shard, this is how many steps the optimizer believes that it has taken."""
        counts = {id(holder): count_of(state) for holder, state in self.optimizer.state.items()}
        if type(self.optimizer).__name__ == "FusedAdam":
            # It counts a group's steps in the state of its last parameter, and leaves the others at 0.
            for group in self.optimizer.param_groups:
                members = [id(each) for each in group["params"] if id(each) in counts]
                steps = max((counts[each] for each in members), default=0)
                counts |= dict.fromkeys(members, steps)
        return [counts.get(id(shard.holder), 0) for shard in self.shards]

    def settings(self, group: Mapping[str, Any]) -> Settings:
        is_adamw = isinstance(self.optimizer, torch.optim.AdamW) or getattr(
            self.optimizer, "adam_w_mode", False
        )
        return settings_of(group) | {"decoupled": bool(is_adamw or group.get("decoupled_weight_decay"))}

    def entering(self, named: dict[str, Any]) -> Iterator[Entering]:
        """`named` are the arguments of the optimizer's step. DeepSpeed's LAMB gets its gradients there."""
        divisor = named.get("scale") or getattr(self.optimizer, "grad_scale", None) or 1.0
        factor = float(named.get("grad_scale", 1.0) / divisor)
        for position, group in enumerate(self.optimizer.param_groups):
            gradients = named["grads"][position] if named.get("grads") else [p.grad for p in group["params"]]
            for holder, gradient in zip(group["params"], gradients, strict=True):
                if gradient is not None and id(holder) in self._held:
                    whole = flat(local(gradient))
                    yield from (Entering(index, group, whole, factor) for index in self._held[id(holder)])

    def change_by_formula(self, entering: Entering, count: int) -> Tensor:
        """The total of how Adam or SGD should move every element of a shard, after `count` earlier steps."""
        shard = self.shards[entering.index]
        settings: dict[str, Any] = self.settings(entering.group)
        lr = settings.pop("lr")
        settings = formulas.settings_of({"lr": lr, "settings": settings})
        state = {key: shard.within(value) for key, value in self._state_of(shard).items()}
        gradient = shard.within(entering.whole)
        length = 4 * piece_size(gradient)
        totals = []
        for start in range(0, shard.length, length):
            piece = {key: value[start : start + length].float() for key, value in state.items()}
            own = gradient[start : start + length].float() * entering.factor
            change = formulas.update(settings, lr, piece, own, count + 1)["weight"] - piece["weight"]
            totals.append(total(change, shard.start + start, self._sizes[shard.name]))
        sums, norms = torch.stack(totals).unbind(1)
        return torch.stack([sums.sum(), norms.norm()])

    def _state_of(self, shard: Shard) -> dict[str, Tensor]:
        state = self.optimizer.state.get(shard.holder, {}) if self._reads_moments else {}
        moments = {
            key: value
            for key, value in state.items()
            if key != "step" and isinstance(value, Tensor) and value.numel() == shard.holder.numel()
        }
        return {"weight": shard.holder} | moments


def segments_of(shards: list[Shard]) -> list[Segment]:
    numbers: dict[int, int] = {}
    return [
        {
            "name": shard.name,
            "start": shard.start,
            "length": shard.length,
            "holder": numbers.setdefault(id(shard.holder), len(numbers)),
        }
        for shard in shards
    ]


def settings_of(group: Mapping[str, Any]) -> Settings:
    return {key: _number(group[key]) for key in _SETTINGS if group.get(key) is not None}


def count_of(state: dict[str, Any]) -> int:
    return int(state.get("step", state.get("momentum_buffer") is not None))


def _number(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [float(each or 0) for each in value]
    return value if isinstance(value, bool) else float(value)
