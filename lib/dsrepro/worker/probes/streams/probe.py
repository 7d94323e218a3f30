"""Sets a rank up so that its streams can be followed, and suits the config's sizes to a small model."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsrepro.contract.job import Job
from dsrepro.contract.probes import StreamsSeen
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.patches import contains
from dsrepro.worker.probes.calls import tensors_among, wrap
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.memory.blocks import line_of
from dsrepro.worker.probes.streams.clocks import Event, LogicalDevice, Stream, TrackedBuffer
from dsrepro.worker.probes.streams.tracker import AutogradStreams, Tracker

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Training


# MERGED: (was cuda_calls.py) Makes the calls by which DeepSpeed talks to a GPU act on the logical streams.


_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("_all_gather_base", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("_reduce_scatter_base", "all_to_all", "all_to_all_single"),
)
_TENSOR_TYPES = {
    "ByteTensor": torch.uint8,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
}
_ASSIGNED = re.compile(r"\s*(?:self\.)?_*(\w+) =")


def give_streams(
    accelerator: Any, device: LogicalDevice, tracker: Tracker, autograd: AutogradStreams
) -> None:
    """This changes the accelerator's class, so that DeepSpeed takes the paths that it takes on CUDA."""
    for question in ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure"):
        setattr(accelerator, question, lambda self: False)
    accelerator.use_host_timers = lambda self: False
    accelerator.Stream = lambda self, *options, **named: Stream(device, _name_given(sys._getframe(1)))
    accelerator.Event = staticmethod(partial(Event, device))
    accelerator.stream = lambda self, stream: autograd.on(stream)
    accelerator.current_stream = lambda self, device_index=None: device.current
    accelerator.default_stream = lambda self, device_index=None: device.default
    accelerator.synchronize = lambda self, device_index=None: device.synchronize()
    for name, dtype in _TENSOR_TYPES.items():
        setattr(accelerator, name, staticmethod(partial(_from_list, dtype)))

    def pin_memory(self: Any, tensor: Tensor, *options: Any, **named: Any) -> Tensor:
        buffer = tracker.find(tensor)
        if buffer:
            buffer.is_pinned = True
        return tensor

    accelerator.pin_memory = pin_memory


def follow_torch(device: LogicalDevice, tracker: Tracker) -> None:
    """These calls mean more on a GPU than a CPU's operators show."""

    def record_stream(tensor: Tensor, stream: Stream) -> None:
        buffer = tracker.find(tensor)
        if buffer:
            buffer.recorded.add(stream)

    def tolist(original: Callable[..., Any], tensor: Tensor) -> Any:
        tracker.compute([tensor], [], line_of(sys._getframe()))
        if tracker.is_on_device(tensor):
            device.current.synchronize()
        return original(tensor)

    def from_numbers(original: Callable[..., Tensor], *given: Any, **named: Any) -> Tensor:
        """torch builds it on the host, and then makes a copy that blocks."""
        place = named.get("device")
        if isinstance(place, str | torch.device) and torch.device(place).index is not None:
            return original(*given, **named | {"device": "cpu"}).to(place)
        return original(*given, **named)

    torch.Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]
    wrap(Tensor, "tolist", tolist)
    wrap(torch, "tensor", from_numbers)
    streams_of_groups: dict[Any, Stream] = {}
    for name in _COLLECTIVES:
        wrap(dist, name, partial(_collective, device, tracker, streams_of_groups))


def _from_list(dtype: torch.dtype, numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu:0")


def _name_given(frame: Any) -> str:
    """A stream is called what the statement that makes it calls it."""
    for number in (frame.f_lineno, frame.f_lineno - 1):
        assigned = _ASSIGNED.match(linecache.getline(frame.f_code.co_filename, number))
        if assigned:
            return assigned[1]
    return "a second stream"


def _collective(
    device: LogicalDevice,
    tracker: Tracker,
    streams_of_groups: dict[Any, Stream],
    original: Callable[..., Any],
    *given: Any,
    **named: Any,
) -> Any:
    """As in NCCL, one that blocks is on the current stream, and any other is on its group's own."""
    if not named.get("async_op"):
        return original(*given, **named)
    group = named.get("group") or dist.group.WORLD
    if group not in streams_of_groups:
        streams_of_groups[group] = Stream(device, "NCCL's stream")
    stream = streams_of_groups[group]
    stream.wait_stream(device.current)
    with device.on(stream):
        original(*given, **named | {"async_op": False})
    # torch keeps such a collective's tensors from the allocator until it is done.
    for tensor in tensors_among([*given, *named.values()]):
        tensor.record_stream(stream)  # type: ignore[arg-type]
    # An event's `wait` does what the work's does: the current stream waits, and the host goes on.
    return stream.record_event()


# MERGED: (was probe.py) Sets a rank up so that its streams can be followed, and suits the config's sizes to
# MERGED: a small model.


# With one bucket that holds the whole model, nothing is refilled and so nothing can race.
BUCKETS = 8
_DEFAULT_SIZES = {
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_reuse_distance": 1e9,
    "stage3_max_live_parameters": 1e9,
    "sub_group_size": 1e9,
}
_DEEPEST_NAME = 4


class StreamsProbe:
    """It starts before the model is built, so that it knows which side each tensor is on."""

    def __init__(self) -> None:
        if not contains("accelerator/cpu_accelerator.py", "def is_synchronized_device"):
            raise CannotJudge("This release has no CPU accelerator to give streams to.", None)
        self._device = LogicalDevice()
        self._tracker = Tracker(self._device, self._name_of)
        self._training: Training | None = None
        self._sizes: list[int] = []
        self._scaled_from: dict[str, int] = {}
        self._autograd = AutogradStreams(self._device, self._tracker)
        sides.keep_sides_apart(self._tracker)
        accelerator = sides.name_the_device(self._tracker)
        give_streams(accelerator, self._device, self._tracker, self._autograd)
        follow_torch(self._device, self._tracker)
        wrap(torch.autograd, "backward", self._autograd.backward)
        register_optimizer_step_pre_hook(self._before_update)
        self._tracker.__enter__()

    def scale_sizes(self, job: Job, model: nn.Module) -> None:
        """A real model fills many buckets, and ZeRO-3 gathers and releases its matrices as it goes."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        shapes = [torch.Size(getattr(parameter, "ds_shape", parameter.shape)) for parameter in trained]
        self._sizes = [shape.numel() for shape in shapes]
        # A tensor that is larger than a bucket takes another path, which the config may never take.
        bucket = max(*self._sizes, sum(self._sizes) // BUCKETS)
        wanted = {"reduce_bucket_size": bucket}
        if job.zero_stage == 3:
            wanted = dict.fromkeys(_DEFAULT_SIZES, bucket)
            wanted["stage3_max_live_parameters"] = 4 * bucket
            vectors = [shape.numel() for shape in shapes if len(shape) < 2]
            wanted["stage3_param_persistence_threshold"] = max(vectors, default=0)
        zero = job.config["zero_optimization"]
        for key, size in wanted.items():
            # DeepSpeed takes these keys without their prefix too.
            spelling = key if key in zero else key.removeprefix("stage3_")
            spelling = spelling if spelling in zero else key
            asked = zero.get(spelling, _DEFAULT_SIZES[key])
            asked = _DEFAULT_SIZES[key] if asked == "auto" else asked
            if asked > size:
                zero[spelling] = size
                self._scaled_from[key] = int(asked)

    def begin(self, training: Training) -> None:
        """Start-up is not judged. A script takes long enough from there to its first step."""
        self._training = training
        self._autograd.note_kept_leaves(training.model)
        self._device.synchronize()
        self._tracker.races.is_judging = True

    def __enter__(self) -> None:
        self._tracker.is_in_a_step = True

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        self._tracker.is_in_a_step = False

    def take(self) -> dict[str, Any]:
        """Gives what was seen in all steps so far."""
        assert self._training
        races = self._tracker.races
        zero = self._training.job.config["zero_optimization"]
        seen = StreamsSeen(
            races=list(races.found.values()),
            uses=dict(races.uses),
            scaled_from=self._scaled_from,
            largest_tensor=max(self._sizes),
            elements=sum(self._sizes),
            bucket=int(zero["reduce_bucket_size"]),
        )
        return asdict(seen)

    def _before_update(self, optimizer: torch.optim.Optimizer, *given: Any) -> None:
        """DeepSpeed's own kernels take pointers, so no operator shows what they touch."""
        line = line_of(sys._getframe())
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._tracker.compute([parameter.grad], [parameter], line)

    def _name_of(self, buffer: TrackedBuffer) -> str | None:
        assert self._training
        wrapper = getattr(self._training.engine.called_module, "optimizer", None)
        named = [*_tensors_in(wrapper, "", _DEEPEST_NAME), *_tensors_of(self._training.model)]
        return next((name for name, tensor in named if self._tracker.find(tensor) is buffer), None)


def _tensors_in(holder: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Gives the tensors that DeepSpeed's optimizer holds, by their attributes and without indices."""
    if isinstance(holder, Tensor):
        if not isinstance(holder, nn.Parameter):
            yield path.removeprefix("."), holder
        if holder.is_leaf and holder.grad is not None and not isinstance(holder, nn.Parameter):
            yield f"{path.removeprefix('.')}.grad", holder.grad
    elif depth and isinstance(holder, list | tuple | dict):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors_in(each, path, depth - 1)
    elif depth and type(holder).__module__.startswith("deepspeed.runtime"):
        for attribute, each in getattr(holder, "__dict__", {}).items():
            # Python puts the class's name before a private attribute.
            yield from _tensors_in(each, f"{path}.{attribute.rpartition('__')[2]}", depth - 1)


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        yield f"the weight {name}", parameter
        if parameter.grad is not None:
            yield f"the gradient of {name}", parameter.grad
