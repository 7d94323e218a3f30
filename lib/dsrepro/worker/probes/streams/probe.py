"""How is a rank on a CPU made to use streams as it would on CUDA?

Our loop uses `StreamsProbe` in four stages:

    StreamsProbe()   Before the model is built. DeepSpeed's accelerator gets the streams of `clocks.py`, and
                     the calls of torch that mean more on a GPU are wrapped.
    scale_sizes      Before the engine is built. ZeRO's sizes are cut, so a small model fills many buckets.
    begin            After start-up. From here on, uses are judged.
    take             After each step. It returns a `StreamsSeen`, with each race's buffer named as DeepSpeed
                     names it.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsrepro.contract.job import Config, Job
from dsrepro.contract.probes import StreamsSeen
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.patches import contains
from dsrepro.worker.probes.calls import tensors_among, wrap
from dsrepro.worker.probes.lines import line_of
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.streams.clocks import Event, LogicalDevice, Stream, TrackedBuffer
from dsrepro.worker.probes.streams.tracker import AutogradStreams, Tracker

# With one bucket that holds the whole model, nothing is refilled and so nothing can race.
BUCKETS = 8
# These are the sizes under zero_optimization that may be cut, with DeepSpeed's defaults.
_DEFAULT_SIZES = {
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_reuse_distance": 1e9,
    "stage3_max_live_parameters": 1e9,
    "sub_group_size": 1e9,
}
# A buffer's name is looked for so many attributes or containers deep in DeepSpeed's optimizer.
_DEEPEST_NAME = 4
_COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "_all_gather_base",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
    "_reduce_scatter_base",
    "all_to_all",
    "all_to_all_single",
)
# On CUDA, the accelerator's constructors of these names make their tensors on the device.
_TENSOR_TYPES = {
    "ByteTensor": torch.uint8,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
}
# This finds `reduction_stream` in `self.reduction_stream = ...`.
_ASSIGNED = re.compile(r"\s*(?:self\.)?_*(\w+) =")


class StreamsProbe:
    """The probe. Make it before the model is built, so that it knows which side each tensor is on."""

    def __init__(self) -> None:
        if not contains("accelerator/cpu_accelerator.py", "def is_synchronized_device"):
            raise CannotJudge("This release has no CPU accelerator to give streams to.", None)
        self._device = LogicalDevice()
        self._tracker = Tracker(self._device, self._name_of)
        self._zero: Config = {}
        self._model: nn.Module | None = None
        self._engine: nn.Module | None = None
        self._sizes: list[int] = []
        """The number of elements in each weight that is trained."""
        self._scaled_from: dict[str, int] = {}
        self._autograd = AutogradStreams(self._device, self._tracker)
        sides.keep_sides_apart(self._tracker)
        accelerator = sides.name_the_device(self._tracker)
        _give_streams(accelerator, self._device, self._tracker, self._autograd)
        _follow_torch(self._device, self._tracker)
        wrap(torch.autograd, "backward", self._autograd.backward)
        register_optimizer_step_pre_hook(self._before_update)
        self._tracker.__enter__()

    def scale_sizes(self, job: Job, model: nn.Module) -> None:
        """Cuts the sizes in the job's config, in place, so that a small model behaves like a real one.

        A real model fills many buckets, and ZeRO-3 gathers and releases its matrices as it goes.
        """
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        shapes = [torch.Size(getattr(parameter, "ds_shape", parameter.shape)) for parameter in trained]
        self._sizes = [shape.numel() for shape in shapes]
        zero = job.config["zero_optimization"]
        for key, size in _sizes_that_suit(shapes, job.zero_stage).items():
            spelling = _spelling_in(zero, key)
            asked = zero.get(spelling, "auto")
            if asked == "auto":
                asked = _DEFAULT_SIZES[key]
            if asked > size:
                zero[spelling] = size
                self._scaled_from[key] = int(asked)

    def begin(self, job: Job, model: nn.Module, engine: nn.Module) -> None:
        """Begins to judge. Start-up counts as finished, since a script takes long to reach its first step."""
        self._zero = job.config["zero_optimization"]
        self._model = model
        self._engine = engine
        self._autograd.note_kept_leaves(model)
        self._device.synchronize()
        self._tracker.races.is_judging = True

    def __enter__(self) -> None:
        self._tracker.is_in_a_step = True

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        self._tracker.is_in_a_step = False

    def take(self) -> dict[str, Any]:
        """Returns a `StreamsSeen` of all steps so far, as JSON."""
        races = self._tracker.races
        seen = StreamsSeen(
            races=list(races.found.values()),
            uses=dict(races.uses),
            scaled_from=self._scaled_from,
            largest_tensor=max(self._sizes),
            elements=sum(self._sizes),
            bucket=int(self._zero["reduce_bucket_size"]),
        )
        return asdict(seen)

    def _before_update(self, optimizer: torch.optim.Optimizer, *args: Any) -> None:
        """Notes the update, as DeepSpeed's kernels take pointers and no operator shows what they touch."""
        line = line_of(sys._getframe())
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._tracker.compute(reads=[parameter.grad], writes=[parameter], line=line)

    def _name_of(self, buffer: TrackedBuffer) -> str | None:
        """Names a buffer by the attribute of DeepSpeed's optimizer that holds it, or else by its weight."""
        assert self._model is not None
        wrapper = getattr(self._engine, "optimizer", None)
        named = [
            *_named_tensors_in(wrapper, path="", depth=_DEEPEST_NAME),
            *_named_weights_and_gradients(self._model),
        ]
        return next((name for name, tensor in named if self._tracker.find(tensor) is buffer), None)


def _sizes_that_suit(shapes: list[torch.Size], zero_stage: int | None) -> dict[str, int]:
    """Returns the most that each of ZeRO's sizes may be, for a model that trains weights of these shapes."""
    sizes = [shape.numel() for shape in shapes]
    # A tensor that is larger than a bucket takes another path, which the config may never take.
    bucket = max(*sizes, sum(sizes) // BUCKETS)
    if zero_stage != 3:
        return {"reduce_bucket_size": bucket}
    limits = dict.fromkeys(_DEFAULT_SIZES, bucket)
    limits["stage3_max_live_parameters"] = 4 * bucket
    # In a real model, only biases and the like are small enough to stay gathered.
    vectors = [shape.numel() for shape in shapes if len(shape) < 2]
    limits["stage3_param_persistence_threshold"] = max(vectors, default=0)
    return limits


def _spelling_in(zero: Config, key: str) -> str:
    """Returns a key as the config spells it. DeepSpeed takes ZeRO-3's keys without their prefix too."""
    short_key = key.removeprefix("stage3_")
    return short_key if key not in zero and short_key in zero else key


def _named_tensors_in(holder: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors within DeepSpeed's optimizer, each with its path of attributes, without indices."""
    if isinstance(holder, nn.Parameter):
        return  # The model has a better name for it.
    if isinstance(holder, Tensor):
        name = path.removeprefix(".")
        yield name, holder
        if holder.is_leaf and holder.grad is not None:
            yield f"{name}.grad", holder.grad
    elif depth and isinstance(holder, list | tuple | dict):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _named_tensors_in(item, path, depth - 1)
    elif depth and type(holder).__module__.startswith("deepspeed.runtime"):
        for attribute, value in getattr(holder, "__dict__", {}).items():
            # Python puts the class's name before a private attribute.
            plain_name = attribute.rpartition("__")[2]
            yield from _named_tensors_in(value, f"{path}.{plain_name}", depth - 1)


def _named_weights_and_gradients(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        yield f"the weight {name}", parameter
        if parameter.grad is not None:
            yield f"the gradient of {name}", parameter.grad


def _give_streams(
    accelerator: Any, device: LogicalDevice, tracker: Tracker, autograd: AutogradStreams
) -> None:
    """Changes the accelerator's class, so that DeepSpeed takes the paths that it takes on CUDA."""
    # Where one of these is true, DeepSpeed leaves out streams, events or waits.
    for question in ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure"):
        setattr(accelerator, question, lambda self: False)
    accelerator.use_host_timers = lambda self: False
    accelerator.Stream = lambda self, *args, **kwargs: Stream(device, _stream_name(sys._getframe(1)))
    accelerator.Event = staticmethod(partial(Event, device))
    accelerator.stream = lambda self, stream: autograd.on(stream)
    accelerator.current_stream = lambda self, device_index=None: device.current
    accelerator.default_stream = lambda self, device_index=None: device.default
    accelerator.synchronize = lambda self, device_index=None: device.synchronize()
    for name, dtype in _TENSOR_TYPES.items():
        setattr(accelerator, name, staticmethod(partial(_from_list, dtype)))

    def pin_memory(self: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        buffer = tracker.find(tensor)
        if buffer:
            buffer.is_pinned = True
        return tensor

    accelerator.pin_memory = pin_memory


def _follow_torch(device: LogicalDevice, tracker: Tracker) -> None:
    """Wraps the calls that mean more on a GPU than a CPU's operators show."""

    def record_stream(tensor: Tensor, stream: Stream) -> None:
        buffer = tracker.find(tensor)
        if buffer:
            buffer.recorded.add(stream)

    def tolist(original: Callable[..., Any], tensor: Tensor) -> Any:
        """On a CPU it reads the elements with no operator. On a GPU the host waits for a download."""
        tracker.compute(reads=[tensor], writes=[], line=line_of(sys._getframe()))
        if tracker.is_on_device(tensor):
            device.current.synchronize()
        return original(tensor)

    def from_numbers(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """For a GPU, `torch.tensor` builds its result on the host, and then makes a copy that blocks."""
        asked = kwargs.get("device")
        if isinstance(asked, str | torch.device) and torch.device(asked).index is not None:
            return original(*args, **kwargs | {"device": "cpu"}).to(asked)
        return original(*args, **kwargs)

    torch.Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]
    wrap(Tensor, "tolist", tolist)
    wrap(torch, "tensor", from_numbers)
    streams_of_groups: dict[Any, Stream] = {}
    for name in _COLLECTIVES:
        wrap(dist, name, partial(_collective, device, tracker, streams_of_groups))


def _from_list(dtype: torch.dtype, numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu:0")


def _stream_name(frame: FrameType) -> str:
    """Names a stream after the variable or attribute that it is assigned to."""
    # The statement may have begun on the line before.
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
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a collective as NCCL does: on the current stream if it blocks, and else on its group's own."""
    if not kwargs.get("async_op"):
        return original(*args, **kwargs)
    group = kwargs.get("group") or dist.group.WORLD
    if group not in streams_of_groups:
        streams_of_groups[group] = Stream(device, "NCCL's stream")
    stream = streams_of_groups[group]
    stream.wait_stream(device.current)
    with device.on(stream):
        original(*args, **kwargs | {"async_op": False})
    # torch keeps such a collective's tensors from the allocator until it is done.
    for tensor in tensors_among([*args, *kwargs.values()]):
        tensor.record_stream(stream)  # type: ignore[arg-type]
    # An event's `wait` does what the work's does: the current stream waits, and the host goes on.
    return stream.record_event()
