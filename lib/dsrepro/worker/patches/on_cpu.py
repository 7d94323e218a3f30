"""What does a release need in order to train on a CPU, with gloo?

The oldest know only CUDA, which `map_cuda_to_cpu` stands in for. That is simple, as a CPU's work is already
in order and no stream has anything to wait for. Later ones have a CPU accelerator, and the other patches each
fill one of its gaps, so that ZeRO does what it does on a GPU. The tables in `__init__.py` say which release
gets which.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from dsrepro.worker.patches.applied import note
from dsrepro.worker.patches.old_releases import ModuleView, add_module, redirect

# A release that knows only CUDA takes these from `torch.cuda`.
_MEMORY_COUNTERS = ("memory_allocated", "memory_cached", "memory_reserved")
_NOTHING_TO_DO = (
    "synchronize",
    "set_device",
    "empty_cache",
    "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
)
_TENSOR_TYPES = ("BFloat16Tensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "LongTensor")
# It also passes these functions of torch a CUDA device, or `pin_memory`.
_FACTORIES = ("empty", "ones", "tensor", "zeros")


def map_cuda_to_cpu() -> str:
    """Runs a release that has no accelerator interface, and calls `torch.cuda` directly."""
    cuda = _cuda_stand_in()
    factories = {name: partial(_call_on_cpu, getattr(torch, name)) for name in _FACTORIES}
    redirect(torch.cuda, cuda)
    redirect(torch, ModuleView(torch, cuda=cuda, device=lambda *where: torch.device("cpu"), **factories))

    # A redirected import does not reach methods, so these change for the whole process.
    tensor: Any = torch.Tensor
    tensor.cuda = tensor.pin_memory = lambda self, *args, **kwargs: self
    tensor.record_stream = _nothing
    module: Any = torch.nn.Module
    move = module.to
    module.to = lambda self, *args, **kwargs: _call_on_cpu(partial(move, self), *args, **kwargs)
    about_type_names = _name_types_as("cuda")
    return (
        "This release knows only CUDA, so its device, streams, events, pinned memory and memory statistics "
        f"are mapped to the CPU. {about_type_names}"
    )


def _cuda_stand_in() -> ModuleView:
    """Returns a `torch.cuda` whose one device is the CPU, with no work in flight and no memory in use."""
    return ModuleView(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: "cpu",
        device_count=lambda: 1,
        Stream=_Finished,
        Event=_Finished,
        current_stream=_Finished,
        default_stream=_Finished,
        stream=nullcontext,
        memory_stats=_memory_stats,
        nvtx=ModuleView(torch.cuda.nvtx, range=nullcontext, range_push=_nothing, range_pop=_nothing),
        get_rng_state=lambda *device: torch.get_rng_state(),
        **dict.fromkeys(_NOTHING_TO_DO, _nothing),
        **{prefix + name: lambda *device: 0 for name in _MEMORY_COUNTERS for prefix in ("", "max_")},
        **{name: getattr(torch, name) for name in _TENSOR_TYPES},
    )


def _call_on_cpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs = {key: _cpu_for_cuda(value) for key, value in kwargs.items() if key != "pin_memory"}
    return function(*map(_cpu_for_cuda, args), **kwargs)


def _cpu_for_cuda(argument: Any) -> Any:
    return "cpu" if isinstance(argument, str) and argument.startswith("cuda") else argument


def streams_for_cpu() -> str:
    """Completes the first CPU accelerators, whose releases use streams and events in ZeRO all the same."""
    accelerator = type(sys.modules["deepspeed.accelerator"].get_accelerator())
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        setattr(accelerator, name, _Finished)
    accelerator.stream = nullcontext
    accelerator.memory_stats = _memory_stats
    torch.Tensor.record_stream = _nothing  # type: ignore[method-assign]
    return (
        "Streams, events and memory statistics, which this release's CPU accelerator lacks, have stand-ins."
    )


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _memory_stats(*device: Any) -> dict[str, int]:
    return {"num_alloc_retries": 0}


class _Finished:
    """A stream or an event, with nothing left to wait for."""

    __init__ = record = wait = synchronize = wait_stream = wait_event = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _Finished) -> float:
        return 0.0


def intel_extensions() -> str | None:
    """Lets a CPU accelerator that imports Intel's extensions be imported without them."""
    added = [add_module(name) for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")]
    if not any(added):
        return None
    return "Intel's two extension modules, which are imported and not used, have stand-ins."


def gloo_for_ccl() -> str:
    sys.modules["deepspeed.accelerator"].get_accelerator()._communication_backend_name = "gloo"
    return "The backend is gloo, not oneCCL."


def type_names() -> str:
    """Serves a release that looks for names such as torch.cpu.FloatTensor, which torch never gives."""
    return _name_types_as("cpu")


def _name_types_as(device: str) -> str:
    """Puts a device into what `Tensor.type()` tells DeepSpeed.

    DeepSpeed buckets gradients by these names, and silently leaves those that fit no bucket unreduced.
    """
    original = torch.Tensor.type

    def named_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("deepspeed."):
            return result.replace("torch.", f"torch.{device}.", 1)
        return result

    torch.Tensor.type = named_type  # type: ignore[assignment]
    return f"DeepSpeed sees type names such as torch.{device}.FloatTensor, which it sorts gradients by."


def gradients_by_type() -> None:
    """Makes ZeRO-1 and 2 bucket gradients by dtype. It is noted only with contiguous_gradients off."""

    def split(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        note(
            gradients_by_type,
            "ZeRO sorts gradients by their dtype, as it does on CUDA. On a CPU this release looks for type "
            "names that do not exist, and so reduces none of them.",
        )
        dtypes = (torch.float16, torch.float32, torch.float64, torch.bfloat16)
        buckets = [[tensor for tensor in tensors if tensor.dtype == dtype] for dtype in dtypes]
        return [bucket for bucket in buckets if bucket]

    zero: Any = import_module("deepspeed.runtime.zero.stage_1_and_2")
    zero.split_half_float_double = split


def detached_all_gather() -> None:
    """Hides an all-gather into weights from autograd. It is noted only if one needs that."""
    backend = sys.modules["deepspeed.comm.torch"].TorchBackend
    gather = backend.all_gather_into_tensor

    def all_gather_into_tensor(
        self: Any, output_tensor: Any, input_tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if output_tensor.requires_grad and torch.is_grad_enabled():
            note(
                detached_all_gather,
                "Weights are detached for all-gather. Without that this release crashes on gloo, which "
                "copies into them in place.",
            )
            output_tensor = output_tensor.detach()
            input_tensor = input_tensor.detach()
        return gather(self, output_tensor, input_tensor, *args, **kwargs)

    backend.all_gather_into_tensor = all_gather_into_tensor


def one_rank_without_stream() -> None:
    """Gives ZeRO-3's handles a stream to wait for. It is noted only on one rank, where they are used."""
    partition = import_module("deepspeed.runtime.zero.partition_parameters")
    stream = SimpleNamespace(synchronize=lambda: None)

    def with_stream(wait: Callable[[Any], None]) -> Callable[[Any], None]:
        def patched_wait(handle: Any) -> None:
            note(one_rank_without_stream, "On one rank ZeRO-3 waits for a stream, which a CPU need not do.")
            with patch.object(partition.get_accelerator(), "current_stream", lambda: stream):
                wait(handle)

        return patched_wait

    for handle in (partition.NoGatherHandle, partition.NoGatherCoalescedHandle):
        handle.wait = with_stream(handle.wait)


def skip_shared_memory_op() -> str:
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
    return "DeepSpeed's shared-memory op for CPUs is not compiled, so gloo carries every collective."


def wait_for_each_gather() -> None:
    """Makes ZeRO-3 wait for each all-gather in `_allgather_params_coalesced`. It is noted only if that runs.

    DeepSpeed waits for the last alone. That is enough on NCCL, which ends collectives in the order in which
    they began. gloo's threads do not.
    """
    partitions: Any = sys.modules["deepspeed.runtime.zero.partition_parameters"]
    gather = partitions.Init._allgather_params_coalesced

    def one_after_another(*args: Any, **kwargs: Any) -> Any:
        collectives = partitions.dist
        partitions.dist = _WaitingCollectives(collectives)
        try:
            return gather(*args, **kwargs)
        finally:
            partitions.dist = collectives

    partitions.Init._allgather_params_coalesced = one_after_another


class _WaitingCollectives:
    """Stands in for `deepspeed.comm`, and waits for each all-gather before it returns the handle."""

    def __init__(self, collectives: Any) -> None:
        self._collectives = collectives

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._collectives, name)

        def gather_and_wait(*args: Any, **kwargs: Any) -> Any:
            note(
                wait_for_each_gather,
                "ZeRO-3 waits for each all-gather of its small weights. This release waits only for the "
                "last, and on gloo then reads memory that is not yet filled.",
            )
            handle = original(*args, **kwargs)
            handle.wait()
            return handle

        return gather_and_wait if "all_gather" in name else original
