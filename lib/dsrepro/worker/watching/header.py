"""What the first line of a watched rank's file says: what is trained, how it is sharded, and what was asked.

A `Follower` calls `header_of` once, at the first backward pass. The judge reads all later lines against this
one. `contract/recording.py` explains each key, under `Header` and `Script`.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import torch

from dsrepro.contract.grid import lean_resolution
from dsrepro.contract.recording import NO_GROUP, Header, Script
from dsrepro.system import shared_gpu
from dsrepro.worker import provenance
from dsrepro.worker.measures import dtype_name
from dsrepro.worker.models import is_expert, shape_of
from dsrepro.worker.patches import applied
from dsrepro.worker.recorder.masters import steps_taken
from dsrepro.worker.recorder.recorder import tensor_on_this_rank
from dsrepro.worker.recorder.shards import Shard, is_partitioned, segments_of
from dsrepro.worker.recorder.terms import coarsest
from dsrepro.worker.watching.training import WatchedTraining
from dsrepro.worker.watching.writer import place_in_world, plain_name, plain_names

FRONT_ENDS = ("peft", "trl", "lightning", "pytorch_lightning")
# Every rank must choose the same resolution. A pipeline stage knows how many layers the whole model has, but
# not how many tensors, so it assumes this many in each.
_TENSORS_IN_A_LAYER = 8
_CAUSAL_CLASS_NAME = re.compile("Causal|GPT")
# These keys of `Script` may differ between an engine and the one that resumes its training.
_CHANGED_BY_RESUMING = ("resumed_after", "watches", "provenance", "patches")


def header_of(training: WatchedTraining, shards: list[Shard]) -> Header:
    """`shards` are this rank's shards of the master weights. There are none if those cannot be read."""
    rank, ranks = place_in_world()
    engine = training.engine
    weights = training.weights
    device = training.device
    is_pipeline = training.is_pipeline
    tensor_count = len(engine.module._layer_specs) * _TENSORS_IN_A_LAYER if is_pipeline else len(weights)
    is_sharded = training.kind == "fsdp" or bool(engine and is_partitioned(engine.optimizer))
    return {
        "row": "header",
        "rank": rank,
        "ranks": ranks,
        "data_rank": engine.grid.get_data_parallel_id() if is_pipeline else rank,
        "stage": engine.stage_id if is_pipeline else 0,
        "engine": training.kind,
        "device": device.type,
        "resolution": lean_resolution(tensor_count, ranks),
        "sizes": {name: shape_of(weight).numel() for name, weight in weights.items()},
        "types": {name: dtype_name(weight) for name, weight in weights.items()},
        "master_type": str(coarsest(*{shard.holder.dtype for shard in shards})).removeprefix("torch."),
        "segments": segments_of(shards),
        "partitioned": is_sharded or is_pipeline or any(map(is_expert, weights.values())),
        "born_partitioned": training.setup.built_under_zero_init,
        "has_formula": training.has_formula,
        "torch_optimizer": None if training.has_formula else training.torch_optimizer,
        "is_fitted": training.is_fitted,
        "settings": _settings(training),
        "loop": None,
        "script": _describe_script(training, device),
    }


def is_same_training(first: Header, second: Header, sets_rates: bool) -> bool:
    """Whether the steps of both can be judged under either header, so that one may resume the other.

    If the script `sets_rates` itself, the judge takes its learning rates as they are. The rates that the two
    optimizers began with then do not matter.
    """
    return _lasting_part(first, sets_rates) == _lasting_part(second, sets_rates)


def _lasting_part(header: Header, sets_rates: bool) -> object:
    """A copy of the header without what may change when the training is resumed."""
    script: dict[str, Any] = dict(header["script"] or {})
    for key in _CHANGED_BY_RESUMING:
        script.pop(key, None)
    if sets_rates:
        for key in ("asked", "started"):
            script[key] = [group | {"lr": None} for group in script[key]]
    return {**header, "script": script}


def _describe_script(training: WatchedTraining, device: torch.device) -> Script:
    setup = training.setup
    weights = training.weights
    facts = provenance.describe(device, bool(training.engine))
    facts |= {name: getattr(sys.modules.get(name), "__version__", None) for name in FRONT_ENDS}
    facts["shared gpu"] = "yes" if device.type == "cuda" and shared_gpu.is_shared() else None
    return {
        "config": setup.config,
        "known_keys": (provenance.known_keys() or []) if training.engine else [],
        "optimizer_of_config": not setup.was_given_optimizer,
        "scheduler_of_config": setup.scheduler_of_config,
        "has_scheduler": setup.has_scheduler,
        "asked": setup.given_groups,
        "asked_of": [setup.group_of_weight.get(id(weight), NO_GROUP) for weight in weights.values()],
        "started": setup.started_groups,
        "early_steps": setup.early_steps,
        "resumed_after": _updates_so_far(training),
        "provenance": {name: str(value) for name, value in facts.items() if value},
        "patches": applied.patches(),
        "lost_draws": plain_names(setup.lost_draws),
        # Going backwards leaves the name of the first weight of each type.
        "stored_as": {
            dtype_name(tensor_on_this_rank(weight)): name for name, weight in reversed(weights.items())
        },
        "is_causal": any(_CAUSAL_CLASS_NAME.search(type(root).__name__) for root in training.roots.values()),
    }


def _updates_so_far(training: WatchedTraining) -> int:
    if training.engine:
        return int(training.engine_updates)
    return steps_taken(training.optimizer)


def _settings(training: WatchedTraining) -> dict[str, str | int]:
    """The settings, beside the config, that can make two runs differ."""
    settings: dict[str, str | int] = {"optimizer": plain_name(type(training.optimizer).__name__)}
    settings["TF32"] = _allowed_tf32()
    # from_pretrained leaves its quantizer on the model, which peft may have wrapped since.
    if any(vars(module).get("hf_quantizer") for module in training.modules()):
        settings["quantized"] = "yes"
    engine = training.engine
    if engine:
        has_no_wrapper = engine.optimizer is training.optimizer
        settings["ZeRO stage"] = int(engine.zero_optimization_stage())
        settings["optimizer wrapper"] = "none" if has_no_wrapper else type(engine.optimizer).__name__
    return settings


def _allowed_tf32() -> str:
    """Says where a GPU may round the factors of an fp32 product to 10 bits."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "off"
    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        # From torch 2.9 the older switches raise an error once a script has used the newer ones.
        in_products = cuda.matmul.fp32_precision == "tf32"
        in_convolutions = cudnn.conv.fp32_precision == "tf32"
    else:
        in_products = cuda.matmul.allow_tf32
        in_convolutions = cudnn.allow_tf32
    allowed = {"matrix products": in_products, "convolutions": in_convolutions}
    return " and ".join(name for name, is_allowed in allowed.items() if is_allowed) or "off"
