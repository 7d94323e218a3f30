"""How is a run saved after `resume_at`, and taken up again in new processes?

The first processes end with `save`, and the next begin with `load`. `job.resume_from` says by which route:

    checkpoint      save_checkpoint -> load_checkpoint
    16-bit export   the same, and then the file from save_16bit_model is laid over the weights
    fp32 export     the same, and then the files from zero_to_fp32.py are laid over the weights
    fewer ranks     save_checkpoint -> `relay` loads and saves on one rank fewer -> load_checkpoint

Every route uses DeepSpeed's own tools, as a user would. Nothing is compared here: the recorder notes the
state on both sides, and the judge holds one against the other.
"""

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

CHECKPOINT_TAG = "interrupted"
# These folders of the run hold the first checkpoint, and the one that the relay saves.
_SAVED = "checkpoint"
_RELAYED = "relayed"
_16_BIT_FILE = "exported.bin"


def with_checkpoint_keys(job: Job, loads: bool) -> Job:
    """Adds the config keys that DeepSpeed needs for the job's way of saving or loading."""
    config = dict(job.config)
    if job.resume_from == "16-bit export" and job.zero_stage == 3:
        config["zero_optimization"] |= {"stage3_gather_16bit_weights_on_model_save": True}
    if loads and _needs_universal_checkpoint(job):
        config["checkpoint"] = config.get("checkpoint", {}) | {"load_universal": True}
    return replace(job, config=config)


def save(training: Training, folder: Path) -> None:
    """Saves the checkpoint, and the 16-bit export too, since only a live engine can make that."""
    training.engine.save_checkpoint(folder / _SAVED)
    if training.job.resume_from == "16-bit export":
        deepspeed_engine: Any = training.engine.called_module
        deepspeed_engine.save_16bit_model(str(folder / _SAVED), _16_BIT_FILE)


def relay(job: Job, rank: int, device: torch.device, folder: Path) -> None:
    """Loads the checkpoint on another number of ranks, and saves it again from there."""
    job = with_checkpoint_keys(job, loads=True)
    job = nvme.with_scratch_paths(job, folder)
    training = Training(job, make_workload(job, device), rank, device)
    training.start(job.hooks)
    _load_checkpoint(training, folder / _SAVED)
    training.engine.save_checkpoint(folder / _RELAYED)


def load(training: Training, folder: Path) -> None:
    """Loads the checkpoint, and any export over it.

    An export has no optimizer state, so the run cannot go on from it alone. A right one changes nothing.
    """
    route = training.job.resume_from
    _load_checkpoint(training, folder / (_RELAYED if route == "fewer ranks" else _SAVED))
    if route == "16-bit export":
        exported = torch.load(folder / _SAVED / _16_BIT_FILE, map_location="cpu", weights_only=True)
        _load_into_model(training, exported)
    elif route == "fp32 export":
        exported = _export_to_fp32(folder / _SAVED, training.rank)
        _load_into_model(training, exported)
        # This export claims to be the master weights, so it replaces those too.
        for shard in training.engine.shards():
            values = exported[shard.name].flatten()[shard.start : shard.start + shard.length]
            shard.within(shard.holder).copy_(values)


def _load_checkpoint(training: Training, checkpoints: Path) -> None:
    if _needs_universal_checkpoint(training.job):
        checkpoints = _convert_to_universal(checkpoints, training.rank)
    training.engine.load_checkpoint(checkpoints)


def _needs_universal_checkpoint(job: Job) -> bool:
    """ZeRO's files are cut for one number of ranks. Without ZeRO, every rank loads the same file."""
    return job.resume_from == "fewer ranks" and job.zero_stage > 0


def _convert_to_universal(checkpoints: Path, rank: int) -> Path:
    """Runs DeepSpeed's converter with the flags of its command line."""
    universal = checkpoints / "universal"
    if rank == 0:
        converter = import_module("deepspeed.checkpoint.ds_to_universal")
        flags = [
            f"--input_folder={checkpoints / CHECKPOINT_TAG}",
            f"--output_folder={universal / CHECKPOINT_TAG}",
            "--num_extract_workers=1",
            "--num_merge_workers=1",
            "--inject_missing_state",
        ]
        with patch.object(sys, "argv", [converter.__name__, *flags]):
            converter.main(converter.parse_arguments())
    dist.barrier()
    return universal


def _export_to_fp32(checkpoints: Path, rank: int) -> Tensors:
    """Runs the copy of zero_to_fp32.py that lies in the checkpoint, as its command line does."""
    output = checkpoints / "fp32"
    if rank == 0:
        script = str(checkpoints / "zero_to_fp32.py")
        with patch.object(sys, "argv", [script, str(checkpoints), str(output)]):
            runpy.run_path(script, run_name="__main__")
    dist.barrier()
    # Before 0.15.2 it writes one file, and since then a folder.
    files = sorted(output.glob("*.bin")) if output.is_dir() else [output]
    exported: Tensors = {}
    for file in files:
        exported.update(torch.load(file, map_location="cpu", weights_only=True))
    return exported


def _load_into_model(training: Training, exported: Tensors) -> None:
    import deepspeed

    missing = [name for name in training.model.state_dict() if name not in exported]
    if missing:
        raise WrongExport(f"The exported weights lack tensors of the model, such as {missing[0]}")
    # ZeRO-3's parameters can be written only while they are gathered.
    partitioned = [parameter for parameter in training.model.parameters() if hasattr(parameter, "ds_id")]
    with deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0, enabled=bool(partitioned)):
        training.model.load_state_dict(exported)
