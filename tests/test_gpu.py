"""What needs a GPU. Run with `make test-gpu`; with one GPU, two ranks share it."""

import pytest
import torch

from dsrepro import check, time_steps, train
from dsrepro.launch import devices
from support import BASE, PLAIN, stage
from test_planted_faults import doubled_gradients, wrong_learning_rate

pytestmark = pytest.mark.gpu


def on_gpus(run, ranks):
    if not devices.gpus():
        pytest.skip("needs a GPU")
    return run.but(device="cuda", ranks=ranks)


@pytest.fixture(autouse=True)
def one_gpu_is_enough(monkeypatch):
    monkeypatch.setenv(devices.RANKS_PER_GPU, "2")


@pytest.fixture(params=[1, 2])
def ranks(request):
    return request.param


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_zero_stages_agree(number, precision, ranks):
    finding = check(on_gpus(stage(number, precision=precision), ranks))
    assert finding.verdict == "agrees", finding.summary


@pytest.mark.parametrize(
    "run",
    [
        BASE.but(engine="ddp"),
        BASE.but(engine="accelerate"),
        BASE.but(workload="resnet", steps=2),
        BASE.but(workload="transformer", options={"dropout": 0.1}, precision="bf16"),
        BASE.with_config({"optimizer.params.torch_adam": None}),
        BASE.with_config(
            {"optimizer.params.torch_adam": None, "zero_optimization.offload_optimizer.device": "cpu"}
        ),
        BASE.but(engine="trainer_deepspeed", precision="bf16"),
        stage(0).with_config({"optimizer": {"type": "Lamb"}}),
        BASE.but(release="0.18.3"),
    ],
    ids=["ddp", "accelerate", "resnet", "transformer", "fused adam", "offload", "trainer", "lamb", "release"],
)
def test_other_set_ups_agree(run, ranks):
    finding = check(on_gpus(run, ranks))
    assert finding.verdict == "agrees", finding.summary


def test_a_pipeline_agrees():
    finding = check(on_gpus(stage(0, workload="llama", pipeline_stages=2), 2))
    assert finding.verdict == "agrees", finding.summary


def test_an_old_release_runs_without_the_cpu_mapping(ranks):
    finding = check(on_gpus(stage(0, release="0.4.0"), ranks))
    assert finding.verdict == "agrees", finding.summary
    assert "map_cuda_to_cpu" not in finding.records[0].patches


@pytest.mark.parametrize("fault", [wrong_learning_rate, doubled_gradients])
def test_faults_are_caught(fault, ranks):
    assert check(on_gpus(BASE.but(hooks=[fault], precision="bf16"), ranks)).verdict == "differs"


def watch_cuda(training):
    facts = {"tf32": torch.backends.cudnn.allow_tf32, "visible": torch.cuda.device_count()}
    training.watch = lambda: facts | {"device": torch.cuda.current_device()}


def test_each_rank_has_its_own_gpu_and_is_measured_on_it(ranks):
    if len(devices.gpus()) < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    record = train(on_gpus(BASE.but(hooks=[watch_cuda]), ranks))
    first = record.watched.xs(1, level="step")
    assert first["device"].tolist() == list(range(ranks))
    assert (first["visible"] == ranks).all()
    assert not first["tf32"].any()
    assert (record.steps[["forward_ms", "backward_ms", "optimizer_ms"]] > 0).all(axis=None)
    assert record.peak_memory > 0
    assert record.provenance["gpu"] == devices.gpus()[0].name
    assert not any(note.startswith("Patch") for note in record.notes)


def test_two_nodes_on_this_machine_give_one_nodes_numbers(monkeypatch):
    alone = train(on_gpus(BASE, 2))
    monkeypatch.setenv("DSREPRO_HOSTS", "localhost,localhost")
    spread = train(alone.run)
    assert spread.provenance["nodes"] == 2
    assert spread.steps["loss"].equals(alone.steps["loss"])


def test_arms_take_turns_on_the_same_gpus(ranks):
    timing = time_steps({"plain": on_gpus(PLAIN, 1), "engine": on_gpus(BASE, ranks)}, pairs=30)
    if len(devices.gpus()) < ranks:
        assert timing.compare("plain", "engine").verdict == "cannot_test"
        return
    low, ratio, high = timing.compare("plain", "engine").interval
    assert 0 < low <= ratio <= high
