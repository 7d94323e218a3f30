"""`watch` on whole commands on a GPU. tests/test_watch.py runs its loops on one too."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dsrepro import compare, watch
from dsrepro.launch.machine import devices
from dsrepro.values.record import SHARED_GPUS
from private_slurm import free_port

pytestmark = pytest.mark.gpu
SCRIPTS = Path(__file__).with_name("scripts")
FINETUNE = Path(__file__).parents[1] / "data/scripts/finetune.py"
TORCHRUN = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node"
BY_TRAINER = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, gpu):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(devices.RANKS_PER_GPU, "2")


def finetune(out, zero=None, flags="", **named):
    command = f"{TORCHRUN} 2 {FINETUNE} --output_dir out --max_steps 6 --save_strategy no --report_to none"
    command += f" --per_device_train_batch_size 2 --gradient_accumulation_steps 3 {flags}"
    if zero:
        precisions = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
        config = {"zero_optimization": {"reduce_bucket_size": 20_000} | zero} | precisions
        Path("zero.json").write_text(json.dumps(config | dict.fromkeys(BY_TRAINER, "auto")))
        command += " --deepspeed zero.json"
    return watch(command, out=out, **named)


@pytest.mark.parametrize(
    ("zero", "flags"),
    [({"stage": 2, "overlap_comm": True}, "--bf16"), ({"stage": 3}, "--bf16"), ({"stage": 1}, "--fp16")],
    ids=["ZeRO-2 with overlap", "ZeRO-3", "ZeRO-1 in fp16"],
)
def test_trainer_agrees_with_deepspeed_and_without(zero, flags, gpu):
    # Without a GPU, Trainer uses DDP only if it is told to use the CPU.
    without = flags if gpu == "cuda" else f"{flags} --use_cpu"
    for finding in finetune("zero", zero, flags), finetune("ddp", None, without):
        assert finding.verdict == "agrees", finding.summary
        assert finding.records[0].run.device == gpu
        assert (SHARED_GPUS in finding.notes) == (len(devices.gpus()) == 1)
    assert compare("zero", "ddp").verdict != "differs", compare("zero", "ddp").summary


def test_a_real_defect_is_named():
    finding = finetune("old", {"stage": 2}, release="0.18.2")
    assert (finding.verdict, finding.origin) == ("differs", "deepspeed"), finding.summary
    assert "only the last micro-batch counts" in finding.cause


def test_memory_is_followed():
    finding = finetune("memory", {"stage": 3}, "--bf16", memory=True, steps=3)
    assert finding.verdict == "agrees", finding.summary
    assert finding.records[0].memory.device_peak > 0


@pytest.mark.parametrize(
    "command",
    [
        "-m deepspeed.launcher.runner --num_gpus 1 --master_port {port} {scripts}/loop.py",
        "-m accelerate.commands.launch --use_deepspeed --zero_stage 2 --num_processes 2 "
        "--gradient_accumulation_steps 3 --main_process_port {port} {scripts}/accelerated.py",
    ],
    ids=["deepspeed", "accelerate launch"],
)
def test_a_launcher(command, gpu):
    finding = watch(f"{sys.executable} {command.format(port=free_port(), scripts=SCRIPTS)}", out="recording")
    assert (finding.verdict, finding.records[0].run.device) == ("agrees", gpu), finding.summary


def test_a_watched_run_ends_on_the_same_bits():
    command = f"{TORCHRUN} 1 {SCRIPTS}/loop.py --model dropout --precision bf16 --save"
    assert watch(f"{command} watched", out="recording").verdict == "agrees"
    subprocess.run(shlex.split(f"{command} plain"), check=True)
    torch.testing.assert_close(torch.load("watched0", "cpu"), torch.load("plain0", "cpu"), rtol=0, atol=0)
