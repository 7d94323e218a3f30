"""Which storages are alive, which line made each, on which side, and what is it for?

`BlockTracker` is a dispatch mode, and so sees the result of every operator. A storage that it has not met
becomes a `Block`, and a weak reference tells it when that is freed. Each change of size goes into a log of
events, between the marks at which phases begin:

    Mark(step 1, forward), (block a, +4096), (block b, +512), (block a, -4096), Mark(step 1, backward), ...

`tally.py` adds the log up. An operator does not show what its result is for, so a block starts as an
activation or as "other". The `label_` functions at the end then find weights, gradients, moments and buckets
through the objects that hold them.
"""

from __future__ import annotations

import dataclasses
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from dsrepro.contract.memory import KINDS, Counters, Kind, Phase
from dsrepro.worker.probes.calls import has_storage, is_tracing_shapes, tensors_among, wraps_others
from dsrepro.worker.probes.lines import Line, Role, line_of
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.memory.reserve import Request

# In these phases, what the model makes is an activation.
_PASSES = ("forward", "backward", "evaluation")
# A block holds its kind as an index into `KINDS`, where the lower index wins.
_WEIGHTS = KINDS.index("weights")
_BUCKETS = KINDS.index("buckets")
_ACTIVATIONS = KINDS.index("activations")
_OTHER = KINDS.index("other")
# The attributes of DeepSpeed's optimizer wrappers vary with the release, so they are known by parts of their
# names. The first pattern that matches decides.
_KIND_BY_ATTRIBUTE: dict[str, Kind | None] = {
    # These are bookkeeping or lists of weights, though their names may have "grad" or "ipg" in them.
    "norm|position|index|_id|offset|params_in|^ipg_.*params$|has_grad": None,
    "ipg|temp_grad": "buckets",
    "grad": "gradients",
    "fp32": "master weights",
    "bit16|fp16|bf16|lp_param": "weights",
}


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Its kind and side may be learnt late, and then also hold for events not yet added up."""

    line: Line
    on_device: bool
    labelled_kind: int
    is_counted: bool
    """It is False for our own tensors, whose size then stays 0."""
    size: int = 0
    was_sent: bool = False
    """Whether a collective has been given it."""
    weak_reference: Any = None
    """It is kept only so that its callback runs when the storage is freed."""

    @property
    def kind(self) -> int:
        """The index in `KINDS`. What a collective was given, and nothing else explains, is a bucket."""
        return _BUCKETS if self.was_sent and self.labelled_kind == _OTHER else self.labelled_kind

    def label(self, kind: Kind) -> None:
        """Gives it this kind, unless it has one that comes earlier in `KINDS`."""
        self.labelled_kind = min(self.labelled_kind, KINDS.index(kind))


@dataclass(frozen=True)
class Mark:
    """A phase begins. The counters are those at which the one before it ended."""

    step: int
    phase: Phase
    counters: Counters | None


Event = tuple[Block, int] | Mark
"""A block with the change in its size, or else a mark."""


class BlockTracker(TorchDispatchMode):
    """Logs every storage as it is made, resized and freed. The probe sets `phase` and adds the marks."""

    def __init__(self, has_accelerator: bool) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.requests: list[Request] | None = None
        """If it is a list, it gets what a device's allocator would be asked for."""
        self.phase: Phase = "start"
        self.is_on = True
        self.moving_to_device: bool | None = None
        self._counts_new_blocks = True
        self._has_accelerator = has_accelerator
        self._live: dict[int, Block] = {}
        """The blocks by `_cdata`, the address of torch's own object for a storage, which views share."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented  # It comes back as operators on the tensors inside.
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # On a CPU, DeepSpeed goes on asking for each tensor's side after the counting has ended.
        if is_tracing_shapes() or (self._has_accelerator and not self.is_on):
            return result
        if args and isinstance(args[0], nn.Parameter):
            self._see_weights(args[0])
        if _is_view(func):
            # Autograd often takes a gradient over by detaching it, with no copy.
            if self.phase == "backward" and func is torch.ops.aten.detach.default:
                self._see_gradient(result)
            return result
        inputs = tensors_among((args, tuple(kwargs.values())))
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter):
                self._see_weights(tensor)
            if "c10d" in func.namespace:
                sent = self.find(tensor)
                if sent:
                    sent.was_sent = True
        for tensor in filter(has_storage, tensors_among(result)):
            storage = tensor.untyped_storage()
            block = self._live.get(storage._cdata) or self._add_block(
                tensor, func, inputs, kwargs.get("device")
            )
            self._resize(block, storage.nbytes())
        if self.phase == "backward":
            self._see_gradient(result)
        return result

    def find(self, tensor: Tensor) -> Block | None:
        """Returns the block of a tensor's storage. For FSDP's DTensor, that is the local shard's."""
        tensor = getattr(tensor, "_local_tensor", tensor)
        return self._live.get(tensor.untyped_storage()._cdata) if has_storage(tensor) else None

    def is_on_device(self, tensor: Tensor) -> bool:
        block = self.find(tensor)
        return bool(block and block.on_device)

    def live(self) -> list[Block]:
        """Returns the blocks that are alive, oldest first."""
        return list(self._live.values())

    def device_bytes(self) -> int:
        return sum(block.size for block in self.live() if block.on_device)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Tensors that are made meanwhile are ours, and never count."""
        self._counts_new_blocks = False
        try:
            yield
        finally:
            self._counts_new_blocks = True

    def follow_resizing(self) -> None:
        """FSDP frees gathered weights through their storage, which no operator shows."""
        real_resize: Callable[..., Any] = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, size: int) -> Any:
            result = real_resize(storage, size)
            if block := self._live.get(storage._cdata):
                self._resize(block, size)
            return result

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]

    def _add_block(
        self, tensor: Tensor, func: Any, inputs: list[Tensor], asked: torch.device | None
    ) -> Block:
        """Starts to follow a storage, with a size of 0. `asked` is the operator's `device` argument."""
        line = line_of(sys._getframe())
        storage = tensor.untyped_storage()
        is_activation = line.role is Role.MODEL and self.phase in _PASSES
        if self._has_accelerator:
            on_device = not tensor.is_cpu
        else:
            on_device = self._would_be_on_device(func, inputs, asked, line, is_activation)
        is_counted = self._counts_new_blocks and line.role is not Role.RECORDER
        block = Block(line, on_device, _ACTIVATIONS if is_activation else _OTHER, is_counted)
        block.weak_reference = weakref.ref(storage, partial(self._on_free, storage._cdata))
        self._live[storage._cdata] = block
        return block

    def _would_be_on_device(
        self, func: Any, inputs: list[Tensor], asked: torch.device | None, line: Line, is_activation: bool
    ) -> bool:
        """On a CPU, a new storage is on the side that was asked for, or else on that of its inputs."""
        on_device = sides.side_asked_for(self, asked)
        if on_device is not None:
            return on_device
        # A script on a CPU never moves its data, which on a GPU it would have.
        if is_activation:
            return True
        if inputs and not sides.means_the_host(func, asked, line):
            return any(map(self.is_on_device, inputs))
        # DDP and FSDP take the CPU for their device, where DeepSpeed and the optimizers mean the host by it.
        return line.role is Role.ENGINE and asked is not None and "optim" not in line.file

    def _resize(self, block: Block, size: int) -> None:
        if size != block.size and block.is_counted and self.is_on:
            self.events.append((block, size - block.size))
            block.size = size
            if self.requests is not None and block.on_device:
                self.requests.append((block, size))

    def _on_free(self, key: int, weak_reference: Any) -> None:
        self._resize(self._live.pop(key), 0)

    def _see_weights(self, parameter: Tensor) -> None:
        """Labels a weight as a pass uses it, since ZeRO-3 and FSDP hold a whole weight only for that long."""
        if self.phase not in _PASSES:
            return
        block = self._find_or_add(parameter)
        if not block:
            return
        # Master weights and moments keep their label.
        if block.labelled_kind >= _BUCKETS:
            block.labelled_kind = _WEIGHTS
        # A script on a CPU never moves its model either.
        if not (block.on_device or self._has_accelerator) and line_of(sys._getframe()).role is Role.MODEL:
            block.on_device = True

    def _find_or_add(self, tensor: Tensor) -> Block | None:
        """Weights from a file or from NumPy were made by no operator, and so have no block yet."""
        block = self.find(tensor)
        if not block and has_storage(tensor):
            block = self._add_block(tensor, func=None, inputs=[], asked=None)
            self._resize(block, tensor.untyped_storage().nbytes())
        return block

    def _see_gradient(self, result: Any) -> None:
        """Labels a gradient as autograd stores it, since ZeRO may free it in the hook that is given it."""
        node = torch._C._current_autograd_node()
        is_accumulating = node and node.name().endswith("AccumulateGrad") and isinstance(result, Tensor)
        # ZeRO's hooks run under the same node, but have lines of their own.
        if is_accumulating and line_of(sys._getframe()).file == "autograd":
            block = self.find(result)
            if block:
                block.label("gradients")


@cache
def _is_view(func: Any) -> bool:
    """`torch.tensor` hands its result over through `lift_fresh`, which is a view in name only."""
    return getattr(func, "is_view", False) and func is not torch.ops.aten.lift_fresh.default


def label_model(blocks: BlockTracker, model: nn.Module) -> None:
    """Labels a model's weights, ZeRO-3's shards of them, and their gradients."""
    for parameter in model.parameters():
        # FSDP updates its shards directly, and gathers rounded copies of them.
        _label(blocks, parameter, "master weights" if hasattr(parameter, "_local_tensor") else "weights")
        _label(blocks, getattr(parameter, "ds_tensor", None), "weights")
        _label(blocks, [parameter.grad, getattr(parameter, "grad_accum", None)], "gradients")


def label_optimizer(blocks: BlockTracker, optimizer: Optimizer) -> None:
    """Labels what a torch optimizer holds. What it updates is a master, unless the model uses it too."""
    for group in optimizer.param_groups:
        _label(blocks, group["params"], "master weights")
        _label(blocks, [parameter.grad for parameter in group["params"]], "gradients")
    _label(blocks, list(optimizer.state.values()), "moments")


def label_optimizer_wrapper(blocks: BlockTracker, wrapper: Any) -> None:
    """Labels what one of DeepSpeed's optimizer wrappers holds, by the names of its attributes."""
    for attribute, value in list(vars(wrapper).items()):
        if kind := _kind_of_attribute(attribute):
            _label(blocks, value, kind)


@cache
def _kind_of_attribute(attribute: str) -> Kind | None:
    return next((kind for pattern, kind in _KIND_BY_ATTRIBUTE.items() if re.search(pattern, attribute)), None)


def _label(blocks: BlockTracker, value: Any, kind: Kind) -> None:
    for tensor in tensors_in(value):
        if block := blocks.find(tensor):
            block.label(kind)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in nested lists, tuples and dicts, and in the buffers of DeepSpeed's buckets."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, name, None) for name in ("buffer", "buffer_meta")])
