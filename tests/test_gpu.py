"""What needs a GPU. Run with `make test-gpu`; with one GPU, two ranks share it.

With `--rehearse` they run on the CPU, apart from those that call `need_gpus`.
"""

import pytest
import torch

from dsrepro import check, doctor, time_steps, train
from dsrepro.analysis.memory import COUNTERS_BYTES, COUNTERS_SHARE
from dsrepro.launch.machine import devices
from support import BASE, PLAIN, stage
from test_planted_faults import doubled_gradients, wrong_learning_rate
from test_trainer import SCRIPT, with_arguments

pytestmark = pytest.mark.gpu
FUSED_ADAM = BASE.with_config({"optimizer.params.torch_adam": None})


def need_gpus(count):
    if len(devices.gpus()) < count:
        pytest.skip(f"needs {count} GPU(s)")


@pytest.fixture
def on_gpus(gpu):
    return lambda run, ranks: run.but(device=gpu, ranks=ranks)


@pytest.fixture(autouse=True)
def one_gpu_is_enough(monkeypatch):
    monkeypatch.setenv(devices.RANKS_PER_GPU, "2")


@pytest.fixture(params=[1, 2])
def ranks(request):
    return request.param


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_zero_stages_agree(number, precision, ranks, on_gpus):
    finding = check(on_gpus(stage(number, precision=precision), ranks))
    assert finding.verdict == "agrees", finding.summary


@pytest.mark.parametrize(
    "run",
    [
        BASE.but(engine="ddp"),
        BASE.but(engine="accelerate"),
        BASE.but(workload="resnet", steps=2),
        BASE.but(workload="transformer", options={"dropout": 0.1}, precision="bf16"),
        BASE.but(engine="trainer_deepspeed", precision="bf16"),
        with_arguments(SCRIPT, warmup_steps=0),
        BASE.but(release="0.18.3"),
    ],
    ids=["ddp", "accelerate", "resnet", "transformer", "trainer", "trainer with no warm-up", "release"],
)
def test_other_set_ups_agree(run, ranks, on_gpus):
    finding = check(on_gpus(run, ranks))
    assert finding.verdict == "agrees", finding.summary


def test_simulated_streams_do_not_make_a_finding_from_a_gpu_speak_of_the_cpu(on_gpus):
    need_gpus(1)
    overlapping = on_gpus(stage(2, precision="bf16").with_config({"zero_optimization.overlap_comm": True}), 2)
    right = check(overlapping)
    assert right.verdict == "agrees", right.summary
    assert not [note for note in right.notes if "CPU" in note]
    racing = check(overlapping, release="0.17.4")
    assert racing.has_failed("streams"), racing.summary
    assert "No GPU was used" not in racing.summary


@pytest.fixture(scope="module")
def compilers(gpu):
    rows = doctor().set_index("what").loc[["nvcc", "C++ compiler"] if gpu == "cuda" else ["C++ compiler"]]
    if lacking := rows.loc[rows["state"] != "ok", "detail"].tolist():
        pytest.skip(f"kernels cannot be built here: {lacking[0]}")


@pytest.mark.kernels
@pytest.mark.usefixtures("compilers")
@pytest.mark.parametrize(
    "run",
    [
        FUSED_ADAM,
        FUSED_ADAM.with_config({"zero_optimization.offload_optimizer.device": "cpu"}),
        stage(0).with_config({"optimizer": {"type": "Lamb"}}),
    ],
    ids=["fused adam", "offload", "lamb"],
)
def test_deepspeeds_kernels_agree(run, ranks, on_gpus):
    finding = check(on_gpus(run, ranks))
    assert finding.verdict == "agrees", finding.summary


def test_without_nvcc_only_a_run_that_needs_a_kernel_cannot_be_tested(tmp_path, monkeypatch, on_gpus):
    need_gpus(1)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    finding = check(on_gpus(BASE.but(release="0.18.3"), 1))
    assert finding.verdict == "agrees", finding.summary
    assert "import_without_nvcc" in finding.records[0].patches
    assert check(on_gpus(FUSED_ADAM.but(release="0.18.3"), 1)).verdict == "cannot_test"


def test_a_pipeline_agrees(on_gpus):
    finding = check(on_gpus(stage(0, workload="llama", pipeline_stages=2), 2))
    assert finding.verdict == "agrees", finding.summary


def test_an_old_release_runs_without_the_cpu_mapping(ranks, on_gpus, gpu):
    finding = check(on_gpus(stage(0, release="0.4.0"), ranks))
    assert finding.verdict == "agrees", finding.summary
    assert ("map_cuda_to_cpu" in finding.records[0].patches) == (gpu == "cpu")


@pytest.mark.parametrize("fault", [wrong_learning_rate, doubled_gradients])
def test_faults_are_caught(fault, ranks, on_gpus):
    assert check(on_gpus(BASE.but(hooks=[fault], precision="bf16"), ranks)).verdict == "differs"


def watch_cuda(training):
    facts = {"tf32": torch.backends.cudnn.allow_tf32, "visible": torch.cuda.device_count()}
    training.watch = lambda: facts | {"device": torch.cuda.current_device()}


def test_each_rank_has_its_own_gpu_and_is_measured_on_it(ranks, on_gpus):
    need_gpus(ranks)
    record = train(on_gpus(BASE.but(hooks=[watch_cuda]), ranks))
    first = record.watched.xs(1, level="step")
    assert first["device"].tolist() == list(range(ranks))
    assert (first["visible"] == ranks).all()
    assert not first["tf32"].any()
    assert (record.steps[["forward_ms", "backward_ms", "optimizer_ms"]] > 0).all(axis=None)
    assert record.peak_memory > 0
    assert record.provenance["gpu"] == devices.gpus()[0].name
    assert not any(note.startswith("Patch") for note in record.notes)


def test_two_nodes_on_this_machine_give_one_nodes_numbers(monkeypatch, on_gpus):
    alone = train(on_gpus(BASE, 2))
    monkeypatch.setenv("DSREPRO_HOSTS", "localhost,localhost")
    spread = train(alone.run)
    assert spread.provenance["nodes"] == 2
    assert spread.steps["loss"].equals(alone.steps["loss"])


def test_arms_take_turns_on_the_same_gpus(ranks, on_gpus, gpu):
    need_gpus(ranks if gpu == "cuda" else 0)
    timing = time_steps({"plain": on_gpus(PLAIN, 1), "engine": on_gpus(BASE, ranks)}, pairs=30)
    low, ratio, high = timing.compare("plain", "engine").interval
    assert 0 < low <= ratio <= high


def test_timed_ranks_never_share_a_gpu():
    need_gpus(1)
    too_many = len(devices.gpus()) + 1
    timing = time_steps(
        {"plain": PLAIN.but(device="cuda"), "engine": BASE.but(device="cuda", ranks=too_many)}
    )
    assert {record.status for record in timing.arms.all} == {"cannot_test"}
    assert f"needs {too_many} GPU" in timing.compare("plain", "engine").summary


@pytest.mark.parametrize("number", [2, 3])
def test_measured_memory_is_what_torch_counts(number, ranks, on_gpus):
    need_gpus(1)
    memory = train(on_gpus(stage(number, precision="bf16", memory=True), ranks)).memory
    counted = memory.counters["allocated"]
    assert abs(counted - memory.device_peak) <= COUNTERS_SHARE * counted + COUNTERS_BYTES
    assert memory.counters["reserved"] >= counted
