"""Memory that is measured: by phase, by kind and by line."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, compare, train, watch
from dsrepro.experiments import complaints
from forked import SCRIPTS
from support import BASE, awkward, stage
from test_watch_front_ends import TORCHRUN, ZERO_2

PARAMETERS = 256 * 256
ONE_PASS = {"gradient_accumulation_steps": 1, "zero_optimization.reduce_bucket_size": 2 * PARAMETERS}
LEAKING_SCRIPT = """
import torch
model, kept = torch.nn.Linear(4, 2), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    model(torch.randn(8, 4)).square().mean().backward()
    kept.append(torch.zeros(250))
    optimizer.step()
    optimizer.zero_grad()
"""


def square(number, changes=None, **fields):
    run = awkward("square", stage(number, precision="bf16", memory=True, steps=2, **fields))
    return run.with_config(ONE_PASS | (changes or {}))


def for_each_parameter(memory, phase, side="device"):
    return {kind: round(size / PARAMETERS, 1) for kind, size in memory.kinds(phase, side).items()}


@pytest.mark.parametrize(
    ("number", "weights", "masters", "moments"),
    [(2, 2, 2, 4), *(pytest.param(*row, marks=pytest.mark.slow) for row in [(0, 2, 4, 8), (1, 2, 2, 4)])],
)
def test_bytes_for_each_parameter_are_zeros_own_arithmetic(number, weights, masters, moments):
    memory = train(square(number)).memory
    found = for_each_parameter(memory, "step")
    assert (found["weights"], found["master weights"], found["moments"]) == (weights, masters, moments)
    assert sum(memory.kinds().values()) == memory.device_peak
    assert list(memory.phases.index) == ["start", "forward", "backward", "step"]


@pytest.mark.slow
def test_an_offloaded_optimizer_is_the_hosts():
    offload = {"zero_optimization.offload_optimizer": {"device": "cpu"}, "zero_force_ds_cpu_optimizer": False}
    memory = train(square(2, offload)).memory
    device, host = (for_each_parameter(memory, "step", side) for side in ("device", "host"))
    assert (device["moments"], device["master weights"], device["weights"]) == (0, 0, 2)
    assert (host["moments"], host["master weights"]) == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["deepspeed", "pytorch", "ddp", "fsdp", "accelerate", "trainer_deepspeed"])
def test_the_probe_changes_no_number_and_sees_no_growth(engine):
    run = BASE.but(engine=engine, steps=6)
    plain, probed = train(run), train(run.but(memory=True))
    assert list(probed.steps["loss"]) == list(plain.steps["loss"])
    assert plain.memory is None
    assert probed.memory.growth == []
    assert probed.memory.kinds("forward")["weights"] > 0
    assert probed.memory.kinds("step")["moments"] > 0


def test_a_planted_leak_is_found_at_its_line():
    source = Path(__file__).with_name("awkward_workloads.py").read_text().splitlines()
    (growth,) = train(awkward("leaks", stage(3, memory=True, steps=6))).memory.growth
    assert (growth.place.file, growth.bytes_per_step) == ("awkward_workloads.py", 4 * 1000)
    assert "kept.append" in source[growth.place.line - 1]
    assert growth.holder == "Hoarder.kept"


@pytest.mark.slow
def test_triage_sees_a_leak_without_a_model():
    assert "memory grows by" in complaints._answer_leak(awkward("leaks", stage(3))).text


@pytest.mark.slow
def test_watch_finds_a_scripts_leak_and_the_recording_keeps_it(tmp_path):
    (tmp_path / "leaking.py").write_text(LEAKING_SCRIPT)
    found = watch([sys.executable, tmp_path / "leaking.py"], out=tmp_path / "kept", memory=True)
    assert found.verdict == "agrees"
    assert "a step, made at leaking.py:7" in found.summary
    assert "held by the variable kept of the script" in found.summary
    assert [each.bytes_per_step for each in compare(tmp_path / "kept").memory.growth] == [1000]

    file = tmp_path / "kept/results.json.gz"
    text = gzip.decompress(file.read_bytes()).decode()
    assert str(tmp_path) not in text
    results = json.loads(text)
    results["memory"]["0"][0]["spans"] = []
    file.write_bytes(gzip.compress(json.dumps(results).encode()))
    with pytest.raises(BadInput, match="its memory is past a limit"):
        compare(tmp_path / "kept")


@pytest.mark.slow
def test_watch_tells_of_gathered_weights_only_where_the_limits_do_not_explain_them(tmp_path):
    command = [sys.executable, *TORCHRUN.split(), SCRIPTS / "gathering.py"]
    found = watch(command, out=tmp_path / "kept", memory=True)
    assert found.verdict != "crashed", found.summary
    # The script's models are told apart by their number of layers.
    layer = 4 * 32 * 32
    records = [record for step in found.memory.step_records for record in step.get("gathered", [])]
    beyond = [each for each in records if each["bytes"] > each["explained_bytes"]]
    assert {each["model_bytes"] // layer for each in records} == {12, 13, 14, 15, 16}
    assert {each["model_bytes"] // layer for each in beyond} == {15, 16}
    by_hand, fetched = found.memory.over_gathered
    assert (by_hand["bytes"], by_hand["is_by_hand"]) == (16 * layer, True)
    assert by_hand["calls"][-1].startswith("gather_whole (gathering.py, line")
    assert (fetched["bytes"], fetched["is_by_hand"], fetched["activity"]) == (15 * layer, False, "forward")
    assert "64 KiB of weights gathered at once, 100% of the model" in found.summary

    file = tmp_path / "kept/results.json.gz"
    text = gzip.decompress(file.read_bytes()).decode()
    file.write_bytes(gzip.compress(re.sub(r'"model_bytes": ?\d+', '"model_bytes": 0', text).encode()))
    with pytest.raises(BadInput, match="its memory is past a limit"):
        compare(tmp_path / "kept")


@pytest.mark.slow
def test_watch_follows_trainers_memory_under_deepspeed(tmp_path):
    subprocess.run([sys.executable, SCRIPTS / "tiny_llama.py", tmp_path / "llama"], check=True)
    (tmp_path / "zero.json").write_text(json.dumps(ZERO_2))
    script = [SCRIPTS / "trainer.py", "plain", tmp_path / "llama", "--deepspeed", tmp_path / "zero.json"]
    flags = ["--output_dir", tmp_path / "out", "--max_steps", "8"]
    found = watch([sys.executable, *TORCHRUN.split(), *script, *flags], out=tmp_path / "kept", memory=True)
    assert found.verdict == "agrees", found.summary
    kinds = found.memory.kinds("step")
    assert kinds["moments"] == pytest.approx(2 * kinds["master weights"], rel=0.01)
    assert (kinds["weights"] > 0, found.memory.growth) == (True, [])
