"""Saves a run and takes it up again, perhaps through exported weights or on fewer ranks."""

from __future__ import annotations

import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from dsrepro.contract.job import Job
from dsrepro.worker import nvme
from dsrepro.worker.failure import WrongExport
from dsrepro.worker.loop.training import Training, make_workload
from dsrepro.worker.measures import Tensors

TAG = "interrupted"
SAVED, RELAYED = "checkpoint", "relayed"


def configured(job: Job, loads: bool) -> Job:
    """With the keys that DeepSpeed asks for, for this way of saving or loading."""
    config = dict(job.config)
    if job.resume_from == "16-bit export" and job.zero_stage == 3:
        config["zero_optimization"] |= {"stage3_gather_16bit_weights_on_model_save": True}
    if loads and _is_universal(job):
        config["checkpoint"] = config.get("checkpoint", {}) | {"load_universal": True}
    return replace(job, config=config)


def save(training: Training, folder: Path) -> None:
    training.engine.save_checkpoint(folder / SAVED)
    if training.job.resume_from == "16-bit export":
        engine: Any = training.engine.called_module
        engine.save_16bit_model(str(folder / SAVED), "exported.bin")


def load(training: Training, folder: Path) -> None:
    """An export has no optimizer state, so it is laid over the checkpoint. A right one changes nothing."""
    way = training.job.resume_from
    _load(training, folder / (RELAYED if way == "fewer ranks" else SAVED))
    if way == "16-bit export":
        exported = torch.load(folder / SAVED / "exported.bin", map_location="cpu", weights_only=True)
        _into_model(training, exported)
    elif way == "fp32 export":
        exported = _exported_to_fp32(folder / SAVED, training.rank)
        _into_model(training, exported)
        for shard in training.engine.shards():
            values = exported[shard.name].flatten()[shard.start : shard.start + shard.length]
            shard.within(shard.holder).copy_(values)


def relay(job: Job, rank: int, device: torch.device, folder: Path) -> None:
    """Loads the checkpoint on another number of ranks, and saves it again from there."""
    job = nvme.in_scratch(configured(job, loads=True), folder)
    training = Training(job, make_workload(job, device), rank, device)
    training.start(job.hooks)
    _load(training, folder / SAVED)
    training.engine.save_checkpoint(folder / RELAYED)


def _load(training: Training, checkpoints: Path) -> None:
    if _is_universal(training.job):
        checkpoints = _made_universal(checkpoints, training.rank)
    training.engine.load_checkpoint(checkpoints)


def _exported_to_fp32(checkpoints: Path, rank: int) -> Tensors:
    """Runs the copy of zero_to_fp32.py that lies in the checkpoint, as its command line does."""
    exported = checkpoints / "fp32"
    if rank == 0:
        script = str(checkpoints / "zero_to_fp32.py")
        with patch.object(sys, "argv", [script, str(checkpoints), str(exported)]):
            runpy.run_path(script, run_name="__main__")
    dist.barrier()
    # Before 0.15.2 it writes one file, and since then a folder.
    files = sorted(exported.glob("*.bin")) if exported.is_dir() else [exported]
    return {name: each for file in files for name, each in torch.load(file, "cpu", weights_only=True).items()}


def _made_universal(checkpoints: Path, rank: int) -> Path:
    """Runs DeepSpeed's converter with the flags of its command line."""
    universal = checkpoints / "universal"
    if rank == 0:
        converter = import_module("deepspeed.checkpoint.ds_to_universal")
        flags = [f"--input_folder={checkpoints / TAG}", f"--output_folder={universal / TAG}"]
        flags += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        with patch.object(sys, "argv", [converter.__name__, *flags]):
            converter.main(converter.parse_arguments())
    dist.barrier()
    return universal


def _into_model(training: Training, exported: Tensors) -> None:
    import deepspeed

    if missing := [name for name in training.model.state_dict() if name not in exported]:
        raise WrongExport(f"The exported weights lack tensors of the model, such as {missing[0]}")
    partitioned = [each for each in training.model.parameters() if hasattr(each, "ds_id")]
    with deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0, enabled=bool(partitioned)):
        training.model.load_state_dict(exported)


def _is_universal(job: Job) -> bool:
    """Without ZeRO, every rank loads the same file."""
    return job.resume_from == "fewer ranks" and job.zero_stage > 0
