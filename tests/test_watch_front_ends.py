"""`watch` under each launcher and front end on two real ranks: right on this release, and wrong on 0.18.2."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsrepro import watch
from private_slurm import free_port

SCRIPTS = Path(__file__).with_name("scripts")
BAD, ITS_DEFECT = "0.18.2", "only the last micro-batch counts"
ZERO_2 = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000}} | dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
TORCHRUN = "-m torch.distributed.run --standalone --nproc-per-node 2"
LAUNCHES = {
    "deepspeed": (
        "deepspeed --hostfile hosts --master_port {port} --master_addr 127.0.0.1 --no_ssh --node_rank 0 "
        "{scripts}/loop.py"
    ),
    "accelerate launch": "accelerate launch --use_deepspeed --zero_stage 2 --num_processes 2 "
    "--gradient_accumulation_steps 3 --main_process_port {port} {scripts}/accelerated.py",
    "Trainer": f"python {TORCHRUN} {{scripts}}/trainer.py plain {{model}} --deepspeed zero2.json",
    "peft": f"python {TORCHRUN} {{scripts}}/trainer.py LoRA {{model}} --deepspeed zero2.json",
}
FRONT_ENDS = {
    "TRL's SFT": ("trl", f"python {TORCHRUN} {{scripts}}/trainer.py SFT {{model}} --deepspeed zero2.json"),
    "TRL's DPO": ("trl", f"python {TORCHRUN} {{scripts}}/trainer.py DPO {{model}} --deepspeed zero2.json"),
    "Lightning": ("trl", "python {scripts}/with_lightning.py deepspeed mended"),
    "LLaMA-Factory": ("factory", "env FORCE_TORCHRUN=1 NPROC_PER_NODE=2 llamafactory-cli train factory.yaml"),
}
PACKAGES = {
    "trl": ["trl==1.20.0 lightning==2.6.6 datasets==5.2.0"],
    # Without what only its web pages and its server need.
    "factory": [
        "accelerate==1.11.0 datasets==4.0.0 peft==0.18.1 transformers==5.6.0 trl==0.24.0 omegaconf einops",
        "kernels<0.13",
        "--no-deps llamafactory==0.9.5 torchaudio==2.11.1 torchdata==0.11.0",
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    subprocess.run([sys.executable, SCRIPTS / "tiny_llama.py", folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It has our packages but not dsrepro, whose .pth file is not read from there."""
    made = {}

    def environment(name):
        if name not in made:
            made[name] = folder = tmp_path_factory.mktemp(name)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
                sysconfig.get_path("purelib")
            )
            for packages in PACKAGES.get(name, []):
                pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
                subprocess.run([*pip, *packages.split()], check=True, capture_output=True)
            (folder / "bin/torchrun").write_text(
                f'#!/bin/sh\nexec {folder}/bin/python -m torch.distributed.run "$@"\n'
            )
            (folder / "bin/torchrun").chmod(0o755)
        return made[name] / "bin"

    return environment


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "zero2.json").write_text(json.dumps(ZERO_2))
    (tmp_path / "hosts").write_text("localhost slots=2\n")


def watched(command, model=None, out="out/recording", **named):
    filled = command.format(port=free_port(), scripts=SCRIPTS, model=model)
    return watch(filled, out=f"{out}{named.get('release') or ''}", **named)


def assert_tells_right_from_wrong(command, model=None):
    right, wrong = watched(command, model), watched(command, model, release=BAD)
    assert right.verdict == "agrees", right.summary
    assert right.records[0].settings["ranks"] == 2
    assert (wrong.verdict, wrong.origin, wrong.records[0].provenance["deepspeed"]) == (
        "differs",
        "deepspeed",
        BAD,
    )
    assert ITS_DEFECT in wrong.cause


@pytest.mark.front_ends
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_launcher(name, model):
    assert_tells_right_from_wrong(LAUNCHES[name], model)


@pytest.mark.front_ends
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(own[0])) for name, own in FRONT_ENDS.items()]
)
def test_a_front_end_in_an_environment_without_dsrepro(name, model, environment, monkeypatch, tmp_path):
    packages, command = FRONT_ENDS[name]
    monkeypatch.setenv("PATH", f"{environment(packages)}:{os.environ['PATH']}")
    assert subprocess.run(
        ["python", "-c", "import dsrepro.worker"], capture_output=True, check=False
    ).returncode
    pairs = [
        {"instruction": f"{n % 97} {n % 89}", "input": "", "output": f"{n % 83} " * (2 + n % 7)}
        for n in range(96)
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"pairs": {"file_name": "pairs.json"}}))
    settings = {
        "model_name_or_path": str(model),
        "do_train": True,
        "template": "empty",
        "deepspeed": "zero2.json",
    }
    settings |= {
        "dataset": "pairs",
        "dataset_dir": ".",
        "output_dir": "trained",
        "overwrite_output_dir": True,
    }
    settings |= {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    (tmp_path / "factory.yaml").write_text(json.dumps(settings | {"report_to": "none"}))
    assert_tells_right_from_wrong(command, model)


@pytest.mark.front_ends
@pytest.mark.xdist_group("trl")
def test_lightning_over_ddp_runs_its_passes_inside_the_optimizers_step(environment):
    finding = watched(f"{environment('trl')}/python {{scripts}}/with_lightning.py ddp")
    assert (finding.verdict, finding.records[0].settings["clipping"]) == ("agrees", 0.5), finding.summary


@pytest.mark.front_ends
@pytest.mark.xdist_group("trl")
def test_lightning_and_deepspeed_both_divide_by_the_accumulation(environment):
    finding = watched(f"{environment('trl')}/python {{scripts}}/with_lightning.py deepspeed")
    assert finding.verdict == "inconclusive"
    assert "the gradient is 3 times too small" in finding.summary


@pytest.mark.front_ends
@pytest.mark.xdist_group("trl")
def test_a_frozen_second_engine_is_left_alone(environment, model, tmp_path):
    (tmp_path / "zero3.json").write_text(json.dumps(ZERO_2 | {"zero_optimization": {"stage": 3}}))
    command = FRONT_ENDS["TRL's DPO"][1].replace("zero2", "zero3")
    finding = watched(f"{environment('trl')}/{command}", model)
    assert finding.verdict == "agrees", finding.summary


@pytest.mark.front_ends
def test_srun_over_two_nodes(slurm):
    rank = "RANK=$SLURM_PROCID LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    assert_tells_right_from_wrong(f"srun --nodes 2 sh -c {shlex.quote(rank + ' python {scripts}/loop.py')}")


@pytest.mark.slow
def test_each_node_watches_its_own_command_into_one_folder(environment):
    launch = f"{environment('bare')}/torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    commands = [f"{launch} --node-rank {node} {{scripts}}/loop.py --steps 100000" for node in (0, 1)]
    with ThreadPoolExecutor() as nodes:
        findings = list(nodes.map(lambda command: watched(command, steps=3, release=BAD), commands))
    assert [(ITS_DEFECT in each.cause, len(each.records[0].steps)) for each in findings] == [(True, 3)] * 2
    assert "exited" not in findings[0].summary + findings[1].summary
    assert sorted(path.name for path in Path(f"out/recording{BAD}").iterdir()) == [
        "recording.json",
        "results.json.gz",
    ]
