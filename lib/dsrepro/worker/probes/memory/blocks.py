"""Notes when each storage is made and freed, by which line, and on which side."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from dsrepro.contract.memory import KINDS, Counters, Kind, Phase
from dsrepro.worker.probes.calls import has_storage, is_tracing_shapes, tensors_among, wraps_others
from dsrepro.worker.probes.memory.reserve import Request

# MERGED: (was lines.py) Which line asked for an operator, and on whose behalf.


class Role(enum.Enum):
    MODEL = enum.auto()
    """Or the script around it."""
    DEEPSPEED = enum.auto()
    ENGINE = enum.auto()
    """torch's optimizers and wrappers."""
    RECORDER = enum.auto()
    LAYER = enum.auto()
    AUTOGRAD = enum.auto()
    PLUMBING = enum.auto()


class Line(NamedTuple):
    file: str
    number: int
    function: str
    role: Role


_ROLES = {
    Role.MODEL: ("deepspeed.runtime.zero.linear", "deepspeed.moe", "deepspeed.runtime.activation_check"),
    Role.RECORDER: (
        *("dsrepro.worker.watching", "dsrepro.worker.recorder", "dsrepro.contract.arithmetic"),
        *("dsrepro.worker.measures", "dsrepro.worker.probes.peaks", "dsrepro.worker.transfers"),
    ),
    Role.LAYER: ("torch.nn.modules",),
    Role.ENGINE: ("torch.optim", "torch.distributed.fsdp", "torch.nn.parallel", "torch.nn.utils.clip_grad"),
    Role.PLUMBING: (
        *("torch.", "contextlib.", "copy.", "deepspeed.comm", "deepspeed.accelerator"),
        "deepspeed.utils.nvtx",
        *("dsrepro.worker.probes", "dsrepro.worker.hollow", "dsrepro.worker.patches"),
    ),
    Role.DEEPSPEED: ("deepspeed.",),
}
_BACKWARD = {("torch.autograd.graph", "_engine_run_backward"), ("torch.autograd", "backward")}


def line_of(frame: FrameType | None) -> Line:
    """The nearest that is more than torch's plumbing. On CUDA, backward runs in a thread with no frames."""
    layer = None
    while frame:
        role = _role(frame.f_globals.get("__name__") or "", frame.f_code.co_name)
        if role is Role.AUTOGRAD:
            break
        if role is Role.LAYER:
            layer = layer or frame
        elif role is not Role.PLUMBING and not (layer and role is Role.RECORDER):
            if layer and role is not Role.MODEL:
                frame, role = layer, Role.MODEL
            file = _file(frame.f_globals.get("__package__") or "", frame.f_code.co_filename)
            return Line(file, frame.f_lineno or 0, frame.f_code.co_name, role)
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return Line("autograd", 0, node.name().rpartition("::")[2] if node else "backward", Role.MODEL)


@cache
def _role(module: str, function: str) -> Role:
    if (module, function) in _BACKWARD:
        return Role.AUTOGRAD
    # zero.Init puts its own functions in the place of torch.empty and the like.
    if module == "deepspeed.runtime.zero.partition_parameters" and function in ("wrapped_fn", "new_tensor"):
        return Role.PLUMBING
    role = next((role for role, names in _ROLES.items() if f"{module}.".startswith(names)), Role.MODEL)
    return Role.PLUMBING if role is Role.LAYER and function != "forward" else role


@cache
def _file(package: str, path: str) -> str:
    """From its package down, so that it names no folder of this machine."""
    return "/".join([*filter(None, package.split(".")), PurePath(path).name])


# MERGED: (was blocks.py) Notes when each storage is made and freed, by which line, and on which side.


PASSES = ("forward", "backward", "evaluation")
_ACTIVATIONS, _OTHER = KINDS.index("activations"), KINDS.index("other")
_WEIGHTS, _BUCKETS = KINDS.index("weights"), KINDS.index("buckets")


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Its kind and side may be learnt late, and then hold for its whole life."""

    line: Line
    on_device: bool
    named_kind: int
    is_counted: bool
    size: int = 0
    was_sent: bool = False
    watch: Any = None

    @property
    def kind(self) -> int:
        return _BUCKETS if self.was_sent and self.named_kind == _OTHER else self.named_kind

    def call(self, kind: Kind) -> None:
        self.named_kind = min(self.named_kind, KINDS.index(kind))


@dataclass(frozen=True)
class Mark:
    """A phase begins. The counters are those at which the one before it ended."""

    step: int
    phase: Phase
    counters: Counters | None


Event = tuple[Block, int] | Mark


class BlockTracker(TorchDispatchMode):
    """With no accelerator, a storage is on the side that was asked for, or else on that of its inputs."""

    def __init__(self, has_accelerator: bool) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.requests: list[Request] | None = None
        """If it is a list, it gets what a device's allocator would be asked for."""
        self.phase: Phase = "start"
        self.is_on = self.is_counting = True
        self.moving_to_device: bool | None = None
        self._has_accelerator = has_accelerator
        self._live: dict[int, Block] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented  # It comes back as operators on the tensors inside.
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_tracing_shapes() or (self._has_accelerator and not self.is_on):
            return result
        if args and isinstance(args[0], nn.Parameter):
            self._see_weights(args[0])
        if _is_view(func):
            if self.phase == "backward" and func is torch.ops.aten.detach.default:
                self._see_gradient(result)
            return result
        inputs = tensors_among((args, tuple(kwargs.values())))
        for each in inputs:
            if isinstance(each, nn.Parameter):
                self._see_weights(each)
            if "c10d" in func.namespace and (block := self.of(each)):
                block.was_sent = True
        for each in filter(has_storage, tensors_among(result)):
            storage = each.untyped_storage()
            block = self._live.get(storage._cdata) or self._new(each, func, inputs, kwargs.get("device"))
            self.resize(block, storage.nbytes())
        if self.phase == "backward":
            self._see_gradient(result)
        return result

    def of(self, tensor: Tensor) -> Block | None:
        tensor = getattr(tensor, "_local_tensor", tensor)
        return self._live.get(tensor.untyped_storage()._cdata) if has_storage(tensor) else None

    def is_on_device(self, tensor: Tensor) -> bool:
        return bool((block := self.of(tensor)) and block.on_device)

    def adopt(self, tensor: Tensor) -> Block | None:
        """Weights that were read from a file or from NumPy were made by no operator."""
        if not (block := self.of(tensor)) and has_storage(tensor):
            block = self._new(tensor, None, [], None)
            self.resize(block, tensor.untyped_storage().nbytes())
        return block

    def live(self) -> list[Block]:
        """The oldest come first."""
        return list(self._live.values())

    def device_bytes(self) -> int:
        return sum(block.size for block in self.live() if block.on_device)

    def resize(self, block: Block, size: int) -> None:
        if size != block.size and block.is_counted and self.is_on:
            self.events.append((block, size - block.size))
            block.size = size
            if self.requests is not None and block.on_device:
                self.requests.append((block, size))

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self.is_counting = False
        try:
            yield
        finally:
            self.is_counting = True

    def follow_resizing(self) -> None:
        """FSDP frees gathered weights through their storage, which no operator shows."""
        resize: Callable[..., Any] = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            if block := self._live.get(storage._cdata):
                self.resize(block, size)
            return result

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]

    def _new(self, tensor: Tensor, func: Any, inputs: list[Tensor], asked: torch.device | None) -> Block:
        line, storage = line_of(sys._getframe()), tensor.untyped_storage()
        is_activation = line.role is Role.MODEL and self.phase in PASSES
        if self._has_accelerator:
            on_device = not tensor.is_cpu
        elif self.moving_to_device is not None:
            on_device = self.moving_to_device
        elif is_activation or (asked is not None and asked.index is not None):
            on_device = True
        elif inputs and (asked is None or line.role is not Role.DEEPSPEED or _is_cast(func)):
            on_device = any(map(self.is_on_device, inputs))
        else:
            # torch's wrappers take the CPU for their device, and DeepSpeed means the host by it.
            on_device = line.role is Role.ENGINE and asked is not None and "optim" not in line.file
        is_counted = self.is_counting and line.role is not Role.RECORDER
        block = Block(line, on_device, _ACTIVATIONS if is_activation else _OTHER, is_counted)
        block.watch = weakref.ref(storage, partial(self._freed, storage._cdata))
        self._live[storage._cdata] = block
        return block

    def _freed(self, key: int, watch: Any) -> None:
        self.resize(self._live.pop(key), 0)

    def _see_weights(self, parameter: Tensor) -> None:
        """ZeRO-3 and FSDP hold a whole weight only while it is used."""
        if self.phase not in PASSES or not (block := self.adopt(parameter)):
            return
        if block.named_kind >= _BUCKETS:
            block.named_kind = _WEIGHTS
        # A script on a CPU never moves its model, which on a GPU it would have.
        if not (block.on_device or self._has_accelerator) and line_of(sys._getframe()).role is Role.MODEL:
            block.on_device = True

    def _see_gradient(self, result: Any) -> None:
        """ZeRO may free a gradient in the very hook that is given it."""
        node = torch._C._current_autograd_node()
        is_kept = node and node.name().endswith("AccumulateGrad") and isinstance(result, Tensor)
        if is_kept and line_of(sys._getframe()).file == "autograd" and (block := self.of(result)):
            block.call("gradients")


@cache
def _is_view(func: Any) -> bool:
    """`torch.tensor` hands its result over as a view of itself."""
    return getattr(func, "is_view", False) and func is not torch.ops.aten.lift_fresh.default


def _is_cast(func: Any) -> bool:
    return func is torch.ops.aten._to_copy.default
