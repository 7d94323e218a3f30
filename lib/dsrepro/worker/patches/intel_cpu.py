"""Lets DeepSpeed's CPU accelerator work with gloo alone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from dsrepro.worker.patches.applied import note
from dsrepro.worker.patches.missing_names import add_module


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
