"""Small changes that let DeepSpeed run here. None touches its arithmetic, and the report lists each."""

from __future__ import annotations

import sys

import deepspeed
from torch.nn.modules.batchnorm import _BatchNorm

from dsrepro.worker.training import Training


def skip_shared_memory_op(training: Training) -> str | None:
    backend = sys.modules["deepspeed.comm.torch"]
    if not hasattr(backend, "build_shm_op"):
        return None
    backend.build_shm_op = lambda: None  # type: ignore[attr-defined]
    return "DeepSpeed's shared-memory op for CPUs is not compiled, so gloo carries every collective."


def allow_fp16(training: Training) -> str | None:
    accelerator = deepspeed.get_accelerator()
    if training.job.recipe.precision != "fp16" or accelerator.is_fp16_supported():
        return None
    accelerator.is_fp16_supported = lambda: True
    return "DeepSpeed refuses fp16 on this CPU. The refusal is lifted, and torch's generic kernels run."


def cast_batch_norm_buffers(training: Training) -> str | None:
    recipe = training.job.recipe
    layers = [module for module in training.model.modules() if isinstance(module, _BatchNorm)]
    if recipe.precision == "fp32" or recipe.buffer_precision or not layers:
        return None
    for layer in layers:
        layer.to(training.dtype)
    return f"BatchNorm's statistics are cast to {recipe.precision}: the CPU kernel refuses mixed types."


CPU_PATCHES = (skip_shared_memory_op, allow_fp16, cast_batch_norm_buffers)


def apply(training: Training) -> None:
    for patch in CPU_PATCHES if training.device.type == "cpu" else ():
        if note := patch(training):
            training.notes.append(f"Patch {patch.__name__}: {note}")
