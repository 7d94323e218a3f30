"""Which line of source asked for an operator, and whose code is that line?

A dispatch mode is called from deep within torch. `line_of` walks up the stack, past all that only passes a
call on, to the first line that a person would want to see. The memory probe charges a new tensor to that
line, and the streams probe names it in a race. Both also go by the line's `Role` to tell the model's work
from DeepSpeed's.
"""

from __future__ import annotations

import enum
from functools import cache
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

import torch


class Role(enum.Enum):
    """Whose code a stack frame runs. A `Line` has one of the first four."""

    MODEL = enum.auto()
    """The model, or the script around it."""
    DEEPSPEED = enum.auto()
    ENGINE = enum.auto()
    """torch's optimizers, gradient clipping, DDP and FSDP."""
    RECORDER = enum.auto()
    """Our own code that reads the training, whose tensors are not the run's."""
    LAYER = enum.auto()
    """The `forward` of one of torch's own modules."""
    AUTOGRAD = enum.auto()
    """The call that starts a backward pass."""
    PLUMBING = enum.auto()
    """Code that only passes a call on."""


class Line(NamedTuple):
    """A line of source. The work of one of autograd's nodes has the file "autograd" and the number 0."""

    file: str
    number: int
    function: str
    role: Role


# A module has the first role with a prefix that fits its name. One that fits none is the model's.
_MODULE_PREFIXES = {
    # These parts of DeepSpeed compute the model's own passes.
    Role.MODEL: ("deepspeed.runtime.zero.linear", "deepspeed.moe", "deepspeed.runtime.activation_check"),
    Role.RECORDER: (
        "dsrepro.worker.watching",
        "dsrepro.worker.recorder",
        "dsrepro.contract.arithmetic",
        "dsrepro.worker.measures",
        "dsrepro.worker.probes.peaks",
        "dsrepro.worker.transfers",
    ),
    Role.LAYER: ("torch.nn.modules",),
    Role.ENGINE: ("torch.optim", "torch.distributed.fsdp", "torch.nn.parallel", "torch.nn.utils.clip_grad"),
    Role.PLUMBING: (
        "torch.",
        "contextlib.",
        "copy.",
        "deepspeed.comm",
        "deepspeed.accelerator",
        "deepspeed.utils.nvtx",
        "dsrepro.worker.probes",
        "dsrepro.worker.hollow",
        "dsrepro.worker.patches",
    ),
    Role.DEEPSPEED: ("deepspeed.",),
}
_STARTS_BACKWARD = {("torch.autograd.graph", "_engine_run_backward"), ("torch.autograd", "backward")}


def line_of(frame: FrameType | None) -> Line:
    """Returns the nearest line, from `frame` outwards, that does more than pass a call on.

    The work of a layer such as `nn.Linear` goes to the model's line that called it. If no line of the model's
    did, as when DeepSpeed calls an `nn.Sequential`, it goes to the layer's own.
    """
    layer = None
    while frame:
        role = _role(frame.f_globals.get("__name__") or "", frame.f_code.co_name)
        if role is Role.AUTOGRAD:
            break
        if role is Role.LAYER:
            layer = layer or frame
        # If the recorder has called a layer, it is only a wrapper around the model's work.
        elif role is not Role.PLUMBING and not (layer and role is Role.RECORDER):
            if layer and role is not Role.MODEL:
                frame = layer
                role = Role.MODEL
            file = _path_in_package(frame.f_globals.get("__package__") or "", frame.f_code.co_filename)
            return Line(file, frame.f_lineno or 0, frame.f_code.co_name, role)
        frame = frame.f_back
    # Autograd's nodes have no Python frames. On CUDA they run in a thread that has none above them either.
    node = torch._C._current_autograd_node()
    node_name = node.name().rpartition("::")[2] if node else "backward"
    return Line("autograd", 0, node_name, Role.MODEL)


@cache
def _role(module: str, function: str) -> Role:
    if (module, function) in _STARTS_BACKWARD:
        return Role.AUTOGRAD
    # zero.Init puts its own functions in the place of torch.empty and the like.
    if module == "deepspeed.runtime.zero.partition_parameters" and function in ("wrapped_fn", "new_tensor"):
        return Role.PLUMBING
    for role, prefixes in _MODULE_PREFIXES.items():
        if f"{module}.".startswith(prefixes):
            return Role.PLUMBING if role is Role.LAYER and function != "forward" else role
    return Role.MODEL


@cache
def _path_in_package(package: str, path: str) -> str:
    """Starts the path at the top package, so that it names no folder of this machine."""
    return "/".join([*filter(None, package.split(".")), PurePath(path).name])
