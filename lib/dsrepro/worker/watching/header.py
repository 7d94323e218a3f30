"""The first line of a watched rank's file."""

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
from dsrepro.worker.measures import type_name
from dsrepro.worker.models import is_expert, shape_of
from dsrepro.worker.patches import applied
from dsrepro.worker.recorder import masters
from dsrepro.worker.recorder.masters import segments_of, steps_taken
from dsrepro.worker.recorder.recorder import part_of
from dsrepro.worker.recorder.terms import coarsest
from dsrepro.worker.watching.trainee import Trainee
from dsrepro.worker.watching.writer import place, plain_names

FRONT_ENDS = ("peft", "trl", "lightning", "pytorch_lightning")
# Every rank must choose the same resolution, and a stage knows only the layers of the whole pipeline.
TENSORS_IN_A_LAYER = 8
_CAUSAL = re.compile("Causal|GPT")
_OF_THE_MOMENT = ("resumed_after", "watches", "provenance", "patches")


def header_of(trainee: Trainee, shards: list[masters.Shard]) -> Header:
    rank, ranks = place()
    engine = trainee.engine
    weights = trainee.weights
    device = trainee.device
    tensors = len(engine.module._layer_specs) * TENSORS_IN_A_LAYER if trainee.is_pipeline else len(weights)
    is_cut = trainee.kind == "fsdp" or bool(engine and masters.is_partitioned(engine.optimizer))
    return {
        "row": "header",
        "rank": rank,
        "ranks": ranks,
        "data_rank": engine.grid.get_data_parallel_id() if trainee.is_pipeline else rank,
        "stage": engine.stage_id if trainee.is_pipeline else 0,
        "engine": trainee.kind,
        "device": device.type,
        "resolution": lean_resolution(tensors, ranks),
        "sizes": {name: shape_of(weight).numel() for name, weight in weights.items()},
        "types": {name: type_name(weight) for name, weight in weights.items()},
        "master_type": str(coarsest(*{shard.holder.dtype for shard in shards})).removeprefix("torch."),
        "segments": segments_of(shards),
        "partitioned": is_cut or trainee.is_pipeline or any(map(is_expert, weights.values())),
        "born_partitioned": trainee.asked.born_partitioned,
        "has_formula": trainee.has_formula,
        "torch_optimizer": None if trainee.has_formula else trainee.torch_optimizer,
        "is_fitted": trainee.is_fitted,
        "settings": _settings(trainee),
        "loop": None,
        "script": _script(trainee, device),
    }


def is_same_training(one: Header, other: Header, sets_rates: bool) -> bool:
    """Whether the steps of both can be judged under either header.

    Once a script `sets_rates` itself, they are taken as they are, whatever its optimizer began with.
    """

    def lasting(header: Header) -> dict[str, Any]:
        script: dict[str, Any] = {
            key: value for key, value in (header["script"] or {}).items() if key not in _OF_THE_MOMENT
        }
        for key in ("asked", "started") if sets_rates else ():
            script[key] = [group | {"lr": None} for group in script[key]]
        return {**header, "script": script}

    return lasting(one) == lasting(other)


def _script(trainee: Trainee, device: torch.device) -> Script:
    asked = trainee.asked
    facts = provenance.describe(device, bool(trainee.engine))
    facts |= {name: getattr(sys.modules.get(name), "__version__", None) for name in FRONT_ENDS}
    facts["shared gpu"] = "yes" if device.type == "cuda" and shared_gpu.is_shared() else None
    return {
        "config": asked.config,
        "known_keys": (provenance.known_keys() or []) if trainee.engine else [],
        "optimizer_of_config": not asked.has_optimizer,
        "scheduler_of_config": asked.scheduler_of_config,
        "has_scheduler": asked.has_scheduler,
        "asked": asked.groups,
        "asked_of": [asked.group_of.get(id(weight), NO_GROUP) for weight in trainee.weights.values()],
        "started": asked.started,
        "early_steps": asked.early_steps,
        "resumed_after": _updates_so_far(trainee),
        "provenance": {name: str(value) for name, value in facts.items() if value},
        "patches": applied.patches(),
        "lost_draws": plain_names(asked.lost_draws),
        "stored_as": {type_name(part_of(weight)): name for name, weight in reversed(trainee.weights.items())},
        "is_causal": any(_CAUSAL.search(type(root).__name__) for root in trainee.roots.values()),
    }


def _updates_so_far(trainee: Trainee) -> int:
    if trainee.engine:
        return int(trainee.engine.global_steps - trainee.engine.skipped_steps)
    return steps_taken(trainee.optimizer)


def _settings(trainee: Trainee) -> dict[str, str | int]:
    settings: dict[str, str | int] = {"optimizer": plain_names([type(trainee.optimizer).__name__])[0]}
    settings["TF32"] = _allowed_tf32()
    # from_pretrained leaves its quantizer on the model, which peft may have wrapped since.
    if any(vars(module).get("hf_quantizer") for root in trainee.roots.values() for module in root.modules()):
        settings["quantized"] = "yes"
    engine = trainee.engine
    if engine:
        is_bare = engine.optimizer is trainee.optimizer
        settings["ZeRO stage"] = int(engine.zero_optimization_stage())
        settings["optimizer wrapper"] = "none" if is_bare else type(engine.optimizer).__name__
    return settings


def _allowed_tf32() -> str:
    """This says where a GPU may round the factors of an fp32 product to 10 bits."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "off"
    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        # From torch 2.9 the older switches raise an error once a script has used the newer ones.
        allowed = [each.fp32_precision == "tf32" for each in (cuda.matmul, cudnn.conv)]
    else:
        allowed = [cuda.matmul.allow_tf32, cudnn.allow_tf32]
    names = [name for name, is_on in zip(("matrix products", "convolutions"), allowed, strict=True) if is_on]
    return " and ".join(names) or "off"
