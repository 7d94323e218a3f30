"""How can one CPU play both a device and its host, so that offloading can be seen?

The device is called "cpu:0", and the host "cpu". torch makes no difference between the two, so the probe that
follows the storages remembers the side of each. DeepSpeed alone is told that a tensor is on "cpu:0", and a
move between the two sides makes a copy, as it does with a GPU.

The memory probe and the streams probe both work this way. For a new tensor, both first ask
`side_asked_for` and `means_the_host`. Where those do not settle it, each probe guesses by rules of its own,
since the streams probe must never invent a race.
"""

from __future__ import annotations

import sys
from typing import Any, Protocol

import torch
from torch import Tensor

from dsrepro.worker.patches import applied, on_cpu
from dsrepro.worker.probes.lines import Line, Role

DEVICE = torch.device("cpu", 0)
# These modules of DeepSpeed move tensors to `device_name()`. Elsewhere it is wanted as a type, for autocast.
_MOVERS = ("partition_parameters", "stage3", "stage_1_and_2", "stage2")


class Sides(Protocol):
    """A tracker that knows which side each storage is on."""

    moving_to_device: bool | None
    """While a move is under way, this says where its result goes. Otherwise it is None."""

    def is_on_device(self, tensor: Tensor) -> bool: ...


def keep_sides_apart(tracker: Sides) -> None:
    """Replaces `Tensor.device`, `Tensor.to` and `Tensor.cpu`, for the rest of the process's life."""
    real_to = Tensor.to
    real_device = Tensor.device

    def device(tensor: Tensor) -> torch.device:
        if _is_deepspeeds_call() and tracker.is_on_device(tensor):
            return DEVICE
        return real_device.__get__(tensor)

    def move(tensor: Tensor, to_device: bool, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        # A release that knows only CUDA calls both sides "cpu" here. A copy for it could be one of a buffer
        # that a collective is still filling.
        tells_sides_apart = on_cpu.map_cuda_to_cpu.__name__ not in applied.patches()
        kwargs["copy"] = copy or (tells_sides_apart and tracker.is_on_device(tensor) != to_device)
        tracker.moving_to_device = to_device
        try:
            return real_to(tensor, "cpu", *args, **kwargs)
        finally:
            tracker.moving_to_device = None

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_positional = bool(args) and isinstance(args[0], str | torch.device)
        asked = args[0] if is_positional else kwargs.get("device")
        target = torch.device(asked) if isinstance(asked, str | torch.device) else None
        # Only DeepSpeed means the host by a bare "cpu". To others it is the only device that there is.
        if target and target.type == "cpu" and (target.index is not None or _is_deepspeeds_call()):
            kwargs.pop("device", None)
            other_args = args[1:] if is_positional else args
            to_device = target.index is not None
            return move(tensor, to_device, *other_args, **kwargs)
        return real_to(tensor, *args, **kwargs)

    def cpu(tensor: Tensor, **kwargs: Any) -> Tensor:
        if _is_deepspeeds_call():
            return move(tensor, to_device=False, **kwargs)
        return real_to(tensor, "cpu", **kwargs)

    tensor_class: Any = Tensor
    tensor_class.device = property(device)
    tensor_class.to = to
    tensor_class.cpu = cpu


def _is_deepspeeds_call() -> bool:
    """Whether DeepSpeed called our caller. This counts frames, so call it from the replaced method itself."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("deepspeed.")


def name_the_device(tracker: Sides) -> Any:
    """Makes DeepSpeed's accelerator call its device "cpu:0", and returns the accelerator's class.

    DeepSpeed must be imported already.
    """
    accelerator: Any = type(sys.modules["deepspeed.accelerator"].get_accelerator())

    def device_name(self: Any, device_index: int | None = None) -> str:
        is_for_a_move = sys._getframe(1).f_globals.get("__name__", "").endswith(_MOVERS)
        return str(DEVICE) if is_for_a_move or device_index is not None else "cpu"

    accelerator.device_name = device_name
    accelerator.current_device_name = lambda self: str(DEVICE)
    accelerator.on_accelerator = lambda self, tensor: tracker.is_on_device(tensor)
    return accelerator


def side_asked_for(tracker: Sides, asked: torch.device | None) -> bool | None:
    """Says whether a new tensor is on the device, if a move or the name "cpu:0" settles it, and else None.

    `asked` is the `device` argument of the operator that makes the tensor.
    """
    if tracker.moving_to_device is not None:
        return tracker.moving_to_device
    if asked is not None and asked.index is not None:
        return True
    return None


def means_the_host(func: Any, asked: torch.device | None, line: Line) -> bool:
    """Whether an operator that is given a bare "cpu" is to make its result on the host, whatever its inputs.

    DeepSpeed alone is told the device's name, so it alone means the host by "cpu". A cast is the exception,
    as torch may fill in its device. A real move goes through `keep_sides_apart`.
    """
    return asked is not None and line.role is Role.DEEPSPEED and func is not torch.ops.aten._to_copy.default
