"""Sees every operator, and says which bytes it reads and writes, on which stream, and whether the host waits.

The rules for waiting are CUDA's and torch's. docs/streams.md lists them.
"""

from __future__ import annotations

import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dsrepro.worker.probes.calls import has_storage, tensors_among, wraps_others
from dsrepro.worker.probes.memory.blocks import Line, Role, line_of
from dsrepro.worker.probes.streams.clocks import Access, Event, LogicalDevice, Races, Stream, TrackedBuffer

# MERGED: (was tracker.py) Sees every operator, and says which bytes it reads and writes, on which stream,
# MERGED: and whether the host waits.  The rules for waiting are CUDA's and torch's. docs/streams.md lists
# MERGED: them.


aten = torch.ops.aten
# These give the host a value, or a tensor whose size depends on values, so the host waits for the stream.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("unique_dim", "unique_consecutive", "_unique2"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
# These take only a size and a type from their first argument.
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *_UNFILLED}


class Tracker(TorchDispatchMode):
    """A storage is on the side that was asked for, or else on that of its inputs. One of unknown origin is
    the host's, since that guess can hide a race but cannot invent one.
    """

    def __init__(self, device: LogicalDevice, name_of: Callable[[TrackedBuffer], str | None]) -> None:
        super().__init__()
        self.races = Races(device, name_of)
        self.moving_to_device: bool | None = None
        self.is_in_a_step = False
        self.is_paused = False
        """While it is, new tensors are noted, and their uses are not."""
        self._device = device
        self._live: dict[int, TrackedBuffer] = {}
        self._watches: dict[int, Any] = {}
        self._freed: list[TrackedBuffer] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented  # It comes back as operators on the tensors inside.
        kwargs = kwargs or {}
        if func.namespace == "profiler" or (func.is_view and func is not aten.lift_fresh.default):
            return func(*args, **kwargs)
        line = line_of(sys._getframe())
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs, line)

        result = func(*args, **kwargs)
        reads, writes = _arguments(func, args, kwargs)
        made = [each for each in tensors_among(result) if has_storage(each) and not self.find(each)]
        for tensor in made:
            self._allocate(tensor, self._is_made_on_device(func, args, kwargs, line), line)
        name = _name(func)
        if name not in _UNFILLED:
            writes += made
        if name in ("copy_", "_to_copy") and writes and self._is_transfer(reads[-1], writes[0]):
            is_async = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            self._transfer(reads[-1], writes[0], bool(is_async), line)
        else:
            self.compute(reads, writes, line)
            if _makes_the_host_wait(name, args) and any(map(self.is_on_device, reads)):
                self._device.current.synchronize()
        return result

    def find(self, tensor: Tensor) -> TrackedBuffer | None:
        return self._live.get(tensor.untyped_storage()._cdata) if has_storage(tensor) else None

    def is_on_device(self, tensor: Tensor) -> bool:
        buffer = self.find(tensor)
        return bool(buffer and buffer.on_device)

    def compute(self, reads: list[Tensor], writes: list[Tensor], line: Line) -> None:
        """Work with any tensor of the device is queued on the current stream. The host does the rest."""
        on_device = any(map(self.is_on_device, [*reads, *writes]))
        stream = self._device.current if on_device else None
        tick = stream.queue() if stream else 0
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                # A kernel takes a number from the host as it is queued.
                self._use(tensor, stream if self.is_on_device(tensor) else None, tick, is_write, line)

    def _is_transfer(self, source: Tensor, target: Tensor) -> bool:
        return self.is_on_device(source) != self.is_on_device(target)

    def _transfer(self, source: Tensor, target: Tensor, is_async: bool, line: Line) -> None:
        stream = self._device.current
        tick = stream.queue()
        is_upload = self.is_on_device(target)
        on_host = self.find(source if is_upload else target)
        # torch pins the result of a download that is not to block.
        if on_host and is_async and not is_upload and not on_host.accesses and on_host.made_at is line:
            on_host.is_pinned = True
        is_pinned = bool(on_host and on_host.is_pinned)
        # CUDA stages pageable memory: it reads an upload at once, and waits for a download.
        self._use(source, None if is_upload and not is_pinned else stream, tick, False, line)
        self._use(target, stream, tick, True, line)
        if not is_async or not (is_upload or is_pinned):
            stream.synchronize()

    def _collective(self, func: Any, args: Any, kwargs: Any, line: Line) -> Any:
        """gloo works on copies, since its threads would keep the real tensors alive for a random time."""
        copies = tree_map_only(Tensor, Tensor.clone, args)
        result = func(*copies, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
        outputs = [] if _name(func) == "send" else tensors_among(args[0])
        for output, copy in zip(outputs, tensors_among(copies[0]), strict=False):
            output.detach().copy_(copy)
        if _name(func) == "barrier":
            self._device.current.synchronize()
        elif _name(func) == "broadcast_" and args[2] == dist.ProcessGroup.unbox(args[1]).rank():
            self.compute(outputs, [], line)
        else:
            self.compute(tensors_among(args), outputs, line)
        return result

    def _is_made_on_device(self, func: Any, args: Any, kwargs: Any, line: Line) -> bool:
        asked = kwargs.get("device")
        if self.moving_to_device is not None:
            return self.moving_to_device
        if asked is not None and asked.index is not None:
            return True
        if func is aten.lift_fresh.default:
            return False
        inputs = tensors_among(args)
        # DeepSpeed alone is told the device's name, so it alone means the host by "cpu".
        names_the_host = asked is not None and line.role is Role.DEEPSPEED and _name(func) != "_to_copy"
        if inputs and not names_the_host:
            return any(map(self.is_on_device, inputs))
        return self.is_in_a_step and line.role is Role.MODEL

    def _allocate(self, tensor: Tensor, on_device: bool, line: Line) -> None:
        while self._freed:
            self.races.free(self._freed.pop())
        storage = tensor.untyped_storage()
        self._live[storage._cdata] = self.races.allocate(on_device, line)
        self._watches[storage._cdata] = weakref.ref(storage, partial(self._on_free, storage._cdata))

    def _on_free(self, key: int, watch: Any) -> None:
        """The garbage collector may call this in the middle of anything, so it only takes a note."""
        del self._watches[key]
        self._freed.append(self._live.pop(key))

    def _use(self, tensor: Tensor, stream: Stream | None, tick: int, writes: bool, line: Line) -> None:
        buffer = self.find(tensor)
        if self.is_paused or not buffer or not tensor.numel():
            return
        first = tensor.storage_offset()
        last = first + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        width = tensor.element_size()
        self.races.use(buffer, Access(stream, tick, writes, int(first) * width, int(last + 1) * width, line))


@cache
def _name(func: Any) -> str:
    return func.overloadpacket.__name__


def _arguments(func: Any, args: Any, kwargs: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the tensors that an operator reads, and those that it writes."""
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    if _name(func) in _SHAPED_LIKE:
        return reads, writes
    for place, (name, is_written) in enumerate(_signature(func)):
        value = args[place] if place < len(args) else kwargs.get(name)
        (writes if is_written else reads).extend(tensors_among(value))
    return reads, writes


@cache
def _signature(func: Any) -> list[tuple[str, bool]]:
    return [
        (each.name, bool(each.alias_info and each.alias_info.is_write)) for each in func._schema.arguments
    ]


def _makes_the_host_wait(name: str, args: Any) -> bool:
    if name in _INDEXING:
        return any(index.dtype is torch.bool for index in tensors_among(args[1]))
    return name in _WAITING


# MERGED: (was backward.py) Runs each node of a backward pass on the stream of its forward pass, as autograd
# MERGED: does on CUDA.  This matters only to a model that uses a stream of its own. Its gradients then
# MERGED: reach DeepSpeed's hooks on several streams.


class AutogradStreams:
    def __init__(self, device: LogicalDevice, tracker: Tracker) -> None:
        self._device = device
        self._tracker = tracker
        # Autograd numbers its nodes as it makes them. These are the numbers at which the stream changed.
        self._changes = [(0, device.default)]

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        try:
            with self._device.on(stream):
                self._note_the_stream()
                yield
        finally:
            self._note_the_stream()

    def note_kept_leaves(self, model: nn.Module) -> None:
        """A weight's node is made anew in each pass, unless DeepSpeed has held on to it since start-up."""
        for weight in model.parameters():
            if weight.requires_grad:
                leaf: Any = torch.autograd.graph.get_gradient_edge(weight).node
                leaf.metadata["stream"] = self._device.default

    def backward(self, original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        device = self._device
        caller = device.current
        roots = [tensor.grad_fn for tensor in tensors_among(given[0]) if tensor.grad_fn]
        streams = self._streams_of_graph(roots)
        if set(streams.values()) <= {caller}:
            return original(*given, **named)

        # Each node waits for those that hand it a gradient. The roots get theirs from the caller.
        inputs_ready: dict[Any, list[Event]] = {node: [] for node in streams}

        def before(node: Any, gradients: Any) -> None:
            self._tracker.is_paused = False
            device.current = streams[node]
            for event in inputs_ready[node]:
                event.wait()
            for gradient in tensors_among(gradients):
                gradient.record_stream(device.current)  # type: ignore[arg-type]

        def after(node: Any, *gradients: Any) -> None:
            for following, _ in node.next_functions:
                if following:
                    inputs_ready[following].append(device.current.record_event())
            # Between nodes autograd adds gradients up, and puts that in order by itself.
            self._tracker.is_paused = True

        def join() -> None:
            """Autograd's last callbacks run on the caller's stream, which has waited for every leaf."""
            self._tracker.is_paused = False
            device.current = caller
            for stream in set(streams.values()):
                caller.wait_stream(stream)

        with ExitStack() as hooks:
            for root in roots:
                inputs_ready[root].append(caller.record_event())
                hooks.enter_context(root.register_prehook(partial(_at_the_end, join)))
            for node in streams:
                hooks.enter_context(node.register_prehook(partial(before, node)))
                hooks.enter_context(node.register_hook(partial(after, node)))
            return original(*given, **named)

    def _note_the_stream(self) -> None:
        self._changes.append((torch.autograd._get_sequence_nr(), self._device.current))

    def _streams_of_graph(self, roots: list[Any]) -> dict[Any, Stream]:
        streams: dict[Any, Stream] = {}
        unvisited = [(root, self._device.current) for root in roots]
        while unvisited:
            node, consumers_stream = unvisited.pop()
            if node in streams:
                continue
            if node.name().endswith("AccumulateGrad"):
                # A leaf has no number. It is made when its weight is first used.
                streams[node] = node.metadata.get("stream", consumers_stream)
            else:
                latest = bisect_right(self._changes, node._sequence_nr(), key=lambda change: change[0]) - 1
                streams[node] = self._changes[latest][1]
            unvisited += [(following, streams[node]) for following, _ in node.next_functions if following]
        return streams


def _at_the_end(callback: Callable[[], None], gradients: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
