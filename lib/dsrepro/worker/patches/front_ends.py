"""Lifts what DeepSpeed and its front ends refuse or get wrong on a CPU.

`engine.py` makes these patches for our own loop. In a watched script, `watching/arming.py` makes each one as
the module that it changes is imported. A patch is noted only once it is needed.
"""

from __future__ import annotations

import os
import sys
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from dsrepro.worker.patches.applied import note


def allow_fp16() -> str | None:
    """Makes DeepSpeed's CPU accelerator say that it supports fp16."""
    module = sys.modules.get("deepspeed.accelerator")
    if module is None:
        return None
    accelerator = module.get_accelerator()
    if accelerator._name != "cpu" or accelerator.is_fp16_supported():
        return None
    accelerator.is_fp16_supported = lambda: True
    if hasattr(accelerator, "supported_dtypes"):
        supported = [*accelerator.supported_dtypes(), torch.float16]
        accelerator.supported_dtypes = lambda: supported
    return "DeepSpeed refuses fp16 on this CPU. The refusal is lifted, and torch's generic kernels run."


def patch_engine() -> None:
    """Puts `allow_fp16` off until an engine checks its config, as a script's is not known beforehand."""
    engine: Any = import_module("deepspeed.runtime.engine").DeepSpeedEngine
    check = engine._do_sanity_check

    @wraps(check)
    def checked(self: Any) -> Any:
        if self.fp16_enabled():
            note(allow_fp16, allow_fp16())
        return check(self)

    engine._do_sanity_check = checked


def count_ranks_in_trainer() -> None:
    """Gives accelerate the gloo backend where it finds none for DeepSpeed's ranks."""
    state: Any = sys.modules["accelerate.state"].PartialState
    prepare = state._prepare_backend

    def with_gloo(*args: Any, **kwargs: Any) -> Any:
        backend, distributed_type = prepare(*args, **kwargs)
        uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if backend is None and uses_deepspeed and "LOCAL_RANK" in os.environ:
            note(
                count_ranks_in_trainer,
                "Where Trainer finds no GPU, it takes each of DeepSpeed's ranks for the only one. It is told "
                "of gloo.",
            )
            backend = "gloo"
        return backend, distributed_type

    state._prepare_backend = with_gloo


def allow_bf16_in_trainer() -> None:
    """Tells Trainer's arguments that there is a GPU with bf16."""

    def is_available() -> bool:
        note(
            allow_bf16_in_trainer,
            "Trainer refuses bf16 with DeepSpeed where it finds no GPU. The refusal is lifted.",
        )
        return True

    vars(sys.modules["transformers.training_args"])["is_torch_bf16_gpu_available"] = is_available


def allow_cpu_in_lightning(module_name: str) -> None:
    """Disarms the checks for CUDA in `module_name`, which holds Lightning's DeepSpeed strategy."""
    module: Any = sys.modules[module_name]

    def accept(devices: Any) -> None:
        note(allow_cpu_in_lightning, "Lightning refuses DeepSpeed without CUDA. The refusal is lifted.")

    # Every accelerator is an instance of `object`.
    module.CUDAAccelerator = object
    module._validate_device_index_selection = accept
    # Lightning would give DeepSpeed the device's number, and a CPU has none.
    module.argparse = SimpleNamespace(Namespace=lambda device_rank: None)
