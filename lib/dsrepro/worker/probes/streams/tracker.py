"""Which bytes does each operator read and write, on which stream, and does the host wait for it?

`Tracker` is a dispatch mode. It runs each operator at once, and then tells `Races` what the operator would
have been on a GPU: work on the current stream, a copy between host and device, or a collective. The rules for
waiting are CUDA's and torch's, and docs/streams.md lists them.

In a backward pass on CUDA, autograd itself changes the current stream. `AutogradStreams` does that here.
"""

from __future__ import annotations

import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dsrepro.worker.probes.calls import has_storage, tensors_among, wraps_others
from dsrepro.worker.probes.lines import Line, Role, line_of
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.streams.clocks import Access, Event, LogicalDevice, Races, Stream, TrackedBuffer

aten = torch.ops.aten
# These give the host a value, or a tensor whose size depends on values, so the host waits for the stream.
_WAITING = {
    "_local_scalar_dense",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "bincount",
    "unique_dim",
    "unique_consecutive",
    "_unique2",
}
# These do so if an index is a mask.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These write nothing into their result.
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
# These take only a size and a type from their first argument.
_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *_UNFILLED}


class Tracker(TorchDispatchMode):
    """Follows every storage, and reports each of its uses to `races`."""

    def __init__(self, device: LogicalDevice, name_of: Callable[[TrackedBuffer], str | None]) -> None:
        super().__init__()
        self.races = Races(device, name_of)
        self.moving_to_device: bool | None = None
        self.is_in_a_step = False
        self.is_paused = False
        """While it is True, new tensors are noted, but no use of any tensor is."""
        self._device = device
        # These two go by `_cdata`, the address of torch's own object for a storage, which views share.
        self._live: dict[int, TrackedBuffer] = {}
        self._weak_references: dict[int, Any] = {}
        self._freed: list[TrackedBuffer] = []
        """The buffers that have been freed, and that `races` has not been told of yet."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented  # It comes back as operators on the tensors inside.
        kwargs = kwargs or {}
        # A view touches no bytes. `lift_fresh` is one in name only: it hands over what `torch.tensor` made.
        if func.namespace == "profiler" or (func.is_view and func is not aten.lift_fresh.default):
            return func(*args, **kwargs)
        line = line_of(sys._getframe())
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs, line)

        result = func(*args, **kwargs)
        reads, writes = _reads_and_writes(func, args, kwargs)
        made = [tensor for tensor in tensors_among(result) if has_storage(tensor) and not self.find(tensor)]
        for tensor in made:
            self._allocate(tensor, self._is_made_on_device(func, args, kwargs, line), line)
        name = _name(func)
        if name not in _UNFILLED:
            writes += made
        is_copy = name in ("copy_", "_to_copy") and bool(writes)
        if is_copy and self._is_transfer(source=reads[-1], target=writes[0]):
            self._transfer(source=reads[-1], target=writes[0], is_async=_is_async(args, kwargs), line=line)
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
        """Notes work: on the current stream if any tensor is the device's, and else on the host."""
        on_device = any(map(self.is_on_device, [*reads, *writes]))
        stream = self._device.current if on_device else None
        tick = stream.queue() if stream else 0
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                # A kernel takes a number from the host as it is queued, so that use is the host's own.
                self._use(tensor, stream if self.is_on_device(tensor) else None, tick, is_write, line)

    def _is_transfer(self, source: Tensor, target: Tensor) -> bool:
        return self.is_on_device(source) != self.is_on_device(target)

    def _transfer(self, source: Tensor, target: Tensor, is_async: bool, line: Line) -> None:
        """Notes a copy between the host and the device."""
        stream = self._device.current
        tick = stream.queue()
        is_upload = self.is_on_device(target)
        on_host = self.find(source if is_upload else target)
        # torch pins the result of a download that is not to block. Each operator gets a new `Line` object, so
        # the last test says that this very operator made the target.
        if on_host and is_async and not is_upload and not on_host.accesses and on_host.made_at is line:
            on_host.is_pinned = True
        is_pinned = bool(on_host and on_host.is_pinned)
        # CUDA stages pageable memory: it reads an upload at once, and waits for a download.
        is_read_at_once = is_upload and not is_pinned
        is_pageable_download = not is_upload and not is_pinned
        self._use(source, None if is_read_at_once else stream, tick, writes=False, line=line)
        self._use(target, stream, tick, writes=True, line=line)
        if not is_async or is_pageable_download:
            stream.synchronize()

    def _collective(self, func: Any, args: Any, kwargs: Any, line: Line) -> Any:
        """Runs a collective to its end, and notes it as work on the current stream."""
        # gloo works on copies, since its threads would keep the real tensors alive for a random time.
        copies = tree_map_only(Tensor, Tensor.clone, args)
        result = func(*copies, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
        name = _name(func)
        # c10d's operators take the tensors that they fill as their first argument.
        outputs = [] if name == "send" else tensors_among(args[0])
        for output, copy in zip(outputs, tensors_among(copies[0]), strict=False):
            output.detach().copy_(copy)
        if name == "barrier":
            self._device.current.synchronize()
        elif name == "broadcast_" and _is_root_of_broadcast(args):
            self.compute(reads=outputs, writes=[], line=line)
        else:
            self.compute(reads=tensors_among(args), writes=outputs, line=line)
        return result

    def _is_made_on_device(self, func: Any, args: Any, kwargs: Any, line: Line) -> bool:
        """A new storage is on the side that was asked for, or else on that of its inputs.

        One of unknown origin is the host's, since that guess can hide a race but cannot invent one.
        """
        asked = kwargs.get("device")
        on_device = sides.side_asked_for(self, asked)
        if on_device is not None:
            return on_device
        # `torch.tensor` builds its result on the host.
        if func is aten.lift_fresh.default:
            return False
        inputs = tensors_among(args)
        if inputs and not sides.means_the_host(func, asked, line):
            return any(map(self.is_on_device, inputs))
        # What the model makes from nothing in a step, such as a mask, it would make on its own device.
        return self.is_in_a_step and line.role is Role.MODEL

    def _allocate(self, tensor: Tensor, on_device: bool, line: Line) -> None:
        while self._freed:
            self.races.free(self._freed.pop())
        storage = tensor.untyped_storage()
        self._live[storage._cdata] = self.races.allocate(on_device, line)
        self._weak_references[storage._cdata] = weakref.ref(storage, partial(self._on_free, storage._cdata))

    def _on_free(self, key: int, weak_reference: Any) -> None:
        """The garbage collector may call this in the middle of anything, so it only takes a note."""
        del self._weak_references[key]
        self._freed.append(self._live.pop(key))

    def _use(self, tensor: Tensor, stream: Stream | None, tick: int, writes: bool, line: Line) -> None:
        buffer = self.find(tensor)
        if self.is_paused or not buffer or not tensor.numel():
            return
        # The range goes from the first element to the last, and so covers the gaps of a strided view.
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        first = tensor.storage_offset()
        width = tensor.element_size()
        start = int(first) * width
        end = int(first + reach + 1) * width
        self.races.use(buffer, Access(stream, tick, writes, start, end, line))


@cache
def _name(func: Any) -> str:
    return func.overloadpacket.__name__


def _reads_and_writes(func: Any, args: Any, kwargs: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Sorts an operator's arguments into the tensors that it only reads, and those that it writes."""
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    if _name(func) in _SHAPED_LIKE:
        return reads, writes
    for place, (name, is_written) in enumerate(_signature(func)):
        value = args[place] if place < len(args) else kwargs.get(name)
        if is_written:
            writes += tensors_among(value)
        else:
            reads += tensors_among(value)
    return reads, writes


@cache
def _signature(func: Any) -> list[tuple[str, bool]]:
    """Returns the name of each of an operator's arguments, and whether the operator writes it."""
    return [
        (argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for argument in func._schema.arguments
    ]


def _is_async(args: Any, kwargs: Any) -> bool:
    """Reads `non_blocking`, which `_to_copy` takes by name and `copy_` as its third argument."""
    return bool(kwargs.get("non_blocking") or (len(args) > 2 and args[2]))


def _is_root_of_broadcast(args: Any) -> bool:
    """Whether this rank is the one that sends, and so only reads its tensors."""
    _, group, root, *_ = args
    return root == dist.ProcessGroup.unbox(group).rank()


def _makes_the_host_wait(name: str, args: Any) -> bool:
    if name in _INDEXING:
        return any(index.dtype is torch.bool for index in tensors_among(args[1]))
    return name in _WAITING


class _StreamChange(NamedTuple):
    first_node: int
    stream: Stream


class AutogradStreams:
    """Runs each node of a backward pass on the stream of its forward pass, as autograd does on CUDA.

    This matters only to a model that uses a stream of its own. Its gradients then reach DeepSpeed's hooks on
    several streams.
    """

    def __init__(self, device: LogicalDevice, tracker: Tracker) -> None:
        self._device = device
        self._tracker = tracker
        # Autograd numbers its nodes as it makes them. These are the numbers at which the stream changed.
        self._changes = [_StreamChange(0, device.default)]

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        """Makes `stream` the current one for a while, and remembers which nodes are made meanwhile."""
        try:
            with self._device.on(stream):
                self._note_the_stream()
                yield
        finally:
            self._note_the_stream()

    def note_kept_leaves(self, model: nn.Module) -> None:
        """Puts the AccumulateGrad nodes that have lived since start-up on the default stream.

        Such a node is made anew in each pass, unless DeepSpeed holds on to it. If it does not, the node that
        is marked here is dropped at once, and the mark with it.
        """
        for weight in model.parameters():
            if weight.requires_grad:
                leaf: Any = torch.autograd.graph.get_gradient_edge(weight).node
                leaf.metadata["stream"] = self._device.default

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps `torch.autograd.backward`, with hooks that change the stream around each node."""
        device = self._device
        caller = device.current
        roots = [tensor.grad_fn for tensor in tensors_among(args[0]) if tensor.grad_fn]
        streams = self._streams_of_graph(roots)
        if set(streams.values()) <= {caller}:
            return original(*args, **kwargs)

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
                hooks.enter_context(root.register_prehook(partial(_run_after_backward, join)))
            for node in streams:
                hooks.enter_context(node.register_prehook(partial(before, node)))
                hooks.enter_context(node.register_hook(partial(after, node)))
            return original(*args, **kwargs)

    def _note_the_stream(self) -> None:
        self._changes.append(_StreamChange(torch.autograd._get_sequence_nr(), self._device.current))

    def _streams_of_graph(self, roots: list[Any]) -> dict[Any, Stream]:
        """Returns every node of the graph, with the stream on which it was made."""
        streams: dict[Any, Stream] = {}
        unvisited = [(root, self._device.current) for root in roots]
        while unvisited:
            node, consumers_stream = unvisited.pop()
            if node in streams:
                continue
            if node.name().endswith("AccumulateGrad"):
                # A leaf has no number. It is made when its weight is first used, and so on that use's stream.
                streams[node] = node.metadata.get("stream", consumers_stream)
            else:
                later = bisect_right(self._changes, node._sequence_nr(), key=lambda change: change.first_node)
                streams[node] = self._changes[later - 1].stream
            unvisited += [(following, streams[node]) for following, _ in node.next_functions if following]
        return streams


def _run_after_backward(callback: Callable[[], None], gradients: Any) -> None:
    """This is a hook, because autograd takes such a callback only while its pass is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
