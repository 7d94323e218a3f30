"""Which patches does this run's config or model need?

Our loop calls `apply` once the model is built, just before DeepSpeed's engine is. The patches here may change
the job's config or the model in place. A watched script gets none of those that this file defines.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Job, sized_by_width
from dsrepro.worker.patches import contains, front_ends
from dsrepro.worker.patches.applied import note
from dsrepro.worker.patches.old_releases import whole_checkpoints
from dsrepro.worker.plain_optimizers import Lamb


def apply(job: Job, model: nn.Module) -> None:
    """Makes and notes each patch that this job needs."""
    if job.resume_at:
        whole_checkpoints()
    for patch in (sizes_for_auto, cast_batch_norm_buffers, lamb_in_torch):
        note(patch, patch(job, model))
    if job.device != "cpu":
        return
    note(smaller_bucket, smaller_bucket(job, model))
    if job.recipe.precision == "fp16":
        note(front_ends.allow_fp16, front_ends.allow_fp16())
    if job.abilities.trainer:
        # The two patches expect their modules to be imported already.
        import_module("transformers.training_args")
        import_module("accelerate.state")
        front_ends.count_ranks_in_trainer()
        front_ends.allow_bf16_in_trainer()


def sizes_for_auto(job: Job, model: nn.Module) -> str | None:
    """Fills in ZeRO's sizes that say "auto" from the model's hidden size, as Trainer does.

    Only a model with no hidden size is worth a note, since its run departs from Trainer's rule.
    """
    zero = job.config.get("zero_optimization")
    if not isinstance(zero, dict):
        return None
    keys = [key.partition(".")[2] for key in SIZED_BY_THE_MODEL]
    auto_keys = [key for key in keys if zero.get(key) == "auto"]
    if not auto_keys:
        return None
    hidden_size = _hidden_size(model)
    if not hidden_size:
        for key in auto_keys:
            del zero[key]
        return f"The model has no hidden size, so DeepSpeed's defaults stand for {', '.join(auto_keys)}."
    # Trainer fills them in by itself.
    if not job.abilities.trainer:
        sizes = dict(zip(keys, sized_by_width(hidden_size).values(), strict=True))
        zero |= {key: sizes[key] for key in auto_keys}
    return None


def _hidden_size(model: nn.Module) -> int:
    """Reads it from a Hugging Face model's config. Any other model has 0."""
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    return getattr(config, "hidden_size", 0) or max(getattr(config, "hidden_sizes", [0]))


def cast_batch_norm_buffers(job: Job, model: nn.Module) -> str | None:
    """Casts BatchNorm's statistics to the run's 16-bit type, on a release that would leave them in fp32."""
    recipe = job.recipe
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if recipe.precision == "fp32" or recipe.buffer_precision or not layers:
        return None
    # A release from before data_types.buffer_dtype casts every buffer by itself.
    if not contains("runtime/constants.py", "BUFFER_DTYPE"):
        return None
    for layer in layers:
        layer.to(getattr(torch, TORCH_NAMES[recipe.precision]))
    return (
        f"BatchNorm's statistics are cast to {recipe.precision}. From 0.19.2 DeepSpeed leaves them in fp32 "
        "unless data_types.buffer_dtype is set, and torch then raises an error."
    )


def lamb_in_torch(job: Job, model: nn.Module) -> str | None:
    """Replaces DeepSpeed's FusedLamb where its CUDA kernel cannot be built."""
    if job.recipe.optimizer != "Lamb":
        return None
    if job.device == "cpu":
        lacking = "CUDA"
    elif contains("ops/csrc/lamb/fused_lamb_cuda_kernel.cu", "#include <THC/THCGeneral.h>"):
        lacking = "a header that torch has dropped"
    else:
        return None
    package: Any = import_module("deepspeed.ops.lamb")
    package.FusedLamb = Lamb
    return f"DeepSpeed's LAMB kernel needs {lacking}, so a LAMB written in torch stands in for it."


def smaller_bucket(job: Job, model: nn.Module) -> str | None:
    """Shrinks ZeRO-1 and 2's bucket in a replay, on a release that reduces all of it however empty it is."""
    zero = job.config.get("zero_optimization")
    if not (job.replay and isinstance(zero, dict) and zero.get("stage") in (1, 2)):
        return None
    enough = max(1_000_000, 8 * sum(parameter.numel() for parameter in model.parameters()))
    asked = zero.get("reduce_bucket_size", 5e8)
    is_oversized = isinstance(asked, int | float) and asked > enough
    reduces_whole_bucket = "self.average_tensor(self.ipg_buffer[self.ipg_index])"
    if not (is_oversized and contains("runtime/zero/stage_1_and_2.py", reduces_whole_bucket)):
        return None
    zero["reduce_bucket_size"] = enough
    return (
        "This release reduces its whole gradient bucket however little is in it, so the bucket is cut to "
        f"{enough:,} elements for the check. The model still fits in it many times."
    )
