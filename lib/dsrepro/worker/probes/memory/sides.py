"""Gives a CPU a device beside its host, so that offloading can be seen.

The device is called "cpu:0". DeepSpeed alone is told that a tensor is there, and a move between the two
sides makes a copy, as it does with a GPU.
"""

from __future__ import annotations

import sys
from typing import Any, Protocol

import torch
from torch import Tensor

from dsrepro.worker.patches import applied, on_cpu

DEVICE = torch.device("cpu", 0)
# Elsewhere the bare name of the device is wanted as a type, for autocast.
_MOVERS = ("partition_parameters", "stage3", "stage_1_and_2", "stage2")


class Sides(Protocol):
    """This knows which side each storage is on."""

    moving_to_device: bool | None
    """While a move is under way, this says where its result goes."""

    def is_on_device(self, tensor: Tensor) -> bool: ...


def keep_sides_apart(blocks: Sides) -> None:
    to, own_device = Tensor.to, Tensor.device

    def device(tensor: Tensor) -> torch.device:
        is_told = _is_deepspeeds_call() and blocks.is_on_device(tensor)
        return DEVICE if is_told else own_device.__get__(tensor)

    def move(tensor: Tensor, on_device: bool, *given: Any, copy: bool = False, **named: Any) -> Tensor:
        # A release that knows only CUDA calls both sides "cpu" here. A copy for it could be one of a buffer
        # that a collective is still filling.
        tells_sides_apart = on_cpu.map_cuda_to_cpu.__name__ not in applied.patches()
        named["copy"] = copy or (tells_sides_apart and blocks.is_on_device(tensor) != on_device)
        blocks.moving_to_device = on_device
        try:
            return to(tensor, "cpu", *given, **named)
        finally:
            blocks.moving_to_device = None

    def moved(tensor: Tensor, *given: Any, **named: Any) -> Tensor:
        is_first = bool(given) and isinstance(given[0], str | torch.device)
        target = given[0] if is_first else named.get("device")
        place = torch.device(target) if isinstance(target, str | torch.device) else None
        if place and place.type == "cpu" and (place.index is not None or _is_deepspeeds_call()):
            named.pop("device", None)
            return move(tensor, place.index is not None, *given[is_first:], **named)
        return to(tensor, *given, **named)

    def cpu(tensor: Tensor, **named: Any) -> Tensor:
        return move(tensor, False, **named) if _is_deepspeeds_call() else to(tensor, "cpu", **named)

    tensors: Any = Tensor
    tensors.device, tensors.to, tensors.cpu = property(device), moved, cpu


def name_the_device(blocks: Sides) -> Any:
    """To DeepSpeed, once it is imported. Gives the class of its accelerator."""
    accelerator: Any = type(sys.modules["deepspeed.accelerator"].get_accelerator())

    def device_name(self: Any, device_index: int | None = None) -> str:
        is_place = sys._getframe(1).f_globals.get("__name__", "").endswith(_MOVERS)
        return str(DEVICE) if is_place or device_index is not None else "cpu"

    accelerator.device_name = device_name
    accelerator.current_device_name = lambda self: str(DEVICE)
    accelerator.on_accelerator = lambda self, tensor: blocks.is_on_device(tensor)
    return accelerator


def _is_deepspeeds_call() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("deepspeed.")
