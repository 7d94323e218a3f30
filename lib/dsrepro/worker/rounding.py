"""Hooks that change only how a run rounds. The caller imports this, and has no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def nudging_weights(eps: float, seed: int) -> Callable[[Any], Any]:
    """Moves each initial weight by up to `eps` of itself, alike on every rank."""

    def nudge_weights(training: Any) -> Iterator[None]:
        import torch

        generator = torch.Generator().manual_seed(seed)
        for parameter in training.model.parameters():
            # Under zero.Init a rank holds only its partition.
            weight = getattr(parameter, "ds_tensor", parameter).data
            if weight.is_floating_point() and not weight.is_meta:
                shares = 2 * torch.rand(weight.shape, generator=generator, dtype=torch.float64) - 1
                weight.copy_(weight.double() * (1 + eps * shares.to(weight.device)))
        yield

    return nudge_weights


def under_autocast(dtype_name: str) -> Callable[[Any], Any]:
    """Runs the model's forward pass under autocast, as DeepSpeed's `torch_autocast` does."""

    def use_autocast(training: Any) -> None:
        import torch

        autocast = torch.autocast(training.device.type, getattr(torch, dtype_name))
        training.model.forward = autocast(training.model.forward)

    return use_autocast
