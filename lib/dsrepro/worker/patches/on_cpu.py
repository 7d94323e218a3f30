"""Runs a release that knows only CUDA on the CPU, where all work is already in order."""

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
from dsrepro.worker.patches.old_releases import View, add_module, redirect

# MERGED: (was intel_cpu.py) Lets DeepSpeed's CPU accelerator work with gloo alone.


def intel_extensions() -> str | None:
    added = [add_module(name) for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")]
    return (
        "Intel's two extension modules, which are imported and not used, have stand-ins."
        if any(added)
        else None
    )


def gloo_for_ccl() -> str:
    sys.modules["deepspeed.accelerator"].get_accelerator()._communication_backend_name = "gloo"
    return "The backend is gloo, not oneCCL."


def type_names() -> str:
    return name_types_as("cpu")


def name_types_as(device: str) -> str:
    """Gradients are bucketed by these names, and those in no bucket are silently left unreduced."""
    original = torch.Tensor.type

    def named_type(tensor: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        result = original(tensor, *arguments, **named)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("deepspeed."):
            return result.replace("torch.", f"torch.{device}.", 1)
        return result

    torch.Tensor.type = named_type  # type: ignore[assignment]
    return f"DeepSpeed sees type names such as torch.{device}.FloatTensor, which it sorts gradients by."


def gradients_by_type() -> None:
    """Noted only if it comes to be needed, which is with contiguous_gradients off."""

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
    """Noted only if it comes to be needed."""
    backend = sys.modules["deepspeed.comm.torch"].TorchBackend
    gather = backend.all_gather_into_tensor

    def all_gather_into_tensor(
        self: Any, output_tensor: Any, input_tensor: Any, *rest: Any, **named: Any
    ) -> Any:
        if output_tensor.requires_grad and torch.is_grad_enabled():
            note(
                detached_all_gather,
                "Weights are detached for all-gather. Without that this release crashes on gloo, which "
                "copies into them in place.",
            )
            output_tensor, input_tensor = output_tensor.detach(), input_tensor.detach()
        return gather(self, output_tensor, input_tensor, *rest, **named)

    backend.all_gather_into_tensor = all_gather_into_tensor


def one_rank_without_stream() -> None:
    """Noted only if it comes to be needed, which is under ZeRO-3 on one rank."""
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


# MERGED: (was cuda_on_cpu.py) Runs a release that knows only CUDA on the CPU, where all work is already in
# MERGED: order.


_MEMORY = ("memory_allocated", "memory_cached", "memory_reserved")
_NOTHING_TO_DO = (
    *("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)
_TYPES = ("BFloat16Tensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "LongTensor")


def _nothing(*arguments: Any, **named: Any) -> None:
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


def _on_cpu(device: Any) -> Any:
    return "cpu" if isinstance(device, str) and device.startswith("cuda") else device


def _without_cuda(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    named = {key: _on_cpu(value) for key, value in named.items() if key != "pin_memory"}
    return function(*map(_on_cpu, arguments), **named)


def streams_for_cpu() -> str:
    accelerator = type(sys.modules["deepspeed.accelerator"].get_accelerator())
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        setattr(accelerator, name, _Finished)
    accelerator.stream = nullcontext
    accelerator.memory_stats = _memory_stats
    torch.Tensor.record_stream = _nothing  # type: ignore[method-assign]
    return (
        "Streams, events and memory statistics, which this release's CPU accelerator lacks, have stand-ins."
    )


def map_cuda_to_cpu() -> str:
    cuda = View(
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
        nvtx=View(torch.cuda.nvtx, range=nullcontext, range_push=_nothing, range_pop=_nothing),
        get_rng_state=lambda *device: torch.get_rng_state(),
        **dict.fromkeys(_NOTHING_TO_DO, _nothing),
        **{prefix + name: lambda *device: 0 for name in _MEMORY for prefix in ("", "max_")},
        **{name: getattr(torch, name) for name in _TYPES},
    )
    makers = {
        name: partial(_without_cuda, getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")
    }
    redirect(torch.cuda, cuda)
    redirect(torch, View(torch, cuda=cuda, device=lambda *where: torch.device("cpu"), **makers))

    tensor: Any = torch.Tensor
    tensor.cuda = tensor.pin_memory = lambda self, *arguments, **named: self
    tensor.record_stream = _nothing
    module: Any = torch.nn.Module
    move = module.to
    module.to = lambda self, *arguments, **named: _without_cuda(partial(move, self), *arguments, **named)
    return (
        "This release knows only CUDA, so its device, streams, events, pinned memory and memory statistics "
        f"are mapped to the CPU. {name_types_as('cuda')}"
    )


# MERGED: (was gloo_order.py) NCCL ends collectives in the order in which they began. gloo's threads do not.


def wait_for_each_gather() -> None:
    """Noted only if it comes to be needed."""
    partitions: Any = sys.modules["deepspeed.runtime.zero.partition_parameters"]
    gather = partitions.Init._allgather_params_coalesced

    def one_after_another(*given: Any, **named: Any) -> Any:
        partitions.dist = _Waiting(collectives := partitions.dist)
        try:
            return gather(*given, **named)
        finally:
            partitions.dist = collectives

    partitions.Init._allgather_params_coalesced = one_after_another


class _Waiting:
    def __init__(self, collectives: Any) -> None:
        self._collectives = collectives

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._collectives, name)

        def gather_and_wait(*given: Any, **named: Any) -> Any:
            note(
                wait_for_each_gather,
                "ZeRO-3 waits for each all-gather of its small weights. This release waits only for the "
                "last, and on gloo then reads memory that is not yet filled.",
            )
            handle = original(*given, **named)
            handle.wait()
            return handle

        return gather_and_wait if "all_gather" in name else original
