"""What runs record, and that the engines are set up alike."""

import sys

import numpy as np
import pytest
import torch

from dsrepro import BadInput, Workload, measure_noise, time_steps, train
from dsrepro.analysis.statistics import fairness
from support import BASE, PLAIN, stage


@pytest.fixture(scope="module")
def engines():
    run = BASE.but(steps=6, eval_every=3)
    whole = {"train_micro_batch_size_per_gpu": 32, "gradient_accumulation_steps": 1}
    return train(
        {
            "unsplit": run.with_config(whole, engine="pytorch", ranks=1),
            **{engine: run.but(engine=engine) for engine in ("pytorch", "ddp", "deepspeed", "accelerate")},
            "stage 0": run.with_config({"zero_optimization.stage": 0}),
            "stage 3": run.with_config({"zero_optimization.stage": 3}),
        }
    )


def test_every_engine_records_the_same_training(engines):
    expected = engines["unsplit"]
    for arm in engines.records:
        record = engines[arm]
        for column in ("loss", "grad_norm", "lr"):
            np.testing.assert_allclose(record.steps[column], expected.steps[column], rtol=1e-4, err_msg=arm)
        np.testing.assert_allclose(record.evaluations["loss"], expected.evaluations["loss"], rtol=1e-4)
        assert record.evaluations["step"].tolist() == [3, 6]
        assert record.final("accuracy") == pytest.approx(expected.final("accuracy"), abs=0.005)
        assert (record.steps[["forward_ms", "backward_ms", "optimizer_ms"]] > 0).all(axis=None)
        assert record.peak_memory > 1e7
        assert record.provenance["torch"] == torch.__version__


def test_loss_is_the_mean_over_ranks(engines):
    steps = engines["deepspeed"].steps
    assert (steps["loss"] - steps["rank0_loss"]).abs().max() > 1e-3


def test_fairness_separates_what_is_shared_from_what_differs(engines):
    shared, rest = fairness(engines)
    assert shared["global batch"] == shared["distinct samples per step"] == "32"
    assert "initial weights" in shared
    assert rest.set_index("arm").loc["unsplit", "micro-batch"] == "32"


def test_the_reference_is_a_textbook_loop():
    from dsrepro.worker.loop.training import Sampler
    from dsrepro.workloads.mlp import mlp

    torch.manual_seed(0)
    workload = mlp()
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-3, weight_decay=0)
    losses = []
    for step in range(1, 5):
        inputs, labels = workload.train[Sampler(len(workload.train), 1, 32, 1, seed=0).samples(step, 0, 0)]
        loss = torch.nn.functional.cross_entropy(workload.model(inputs), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(workload.model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    record = train(PLAIN.with_config({"gradient_clipping": 0.05}))
    np.testing.assert_allclose(record.steps["loss"], losses, rtol=1e-6)


def normalized():
    inputs = torch.randn(200, 4) + 3
    data = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 12).long())
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 2))
    return Workload(model=model, train=data, evaluation=data, test=data)


def test_evaluation_uses_rank_0s_statistics_and_leaves_training_alone():
    run = stage(3, workload=normalized, epochs=2)
    arms = train({"engine": run, "reference": run.but(engine="pytorch"), "often": run.but(eval_every=1)})
    assert arms["engine"].evaluations[["epoch", "split"]].to_numpy().tolist() == [
        [1, "evaluation"],
        [2, "evaluation"],
        [2, "test"],
    ]
    np.testing.assert_allclose(
        arms["engine"].evaluations["loss"], arms["reference"].evaluations["loss"], rtol=1e-5
    )
    assert arms["often"].final("loss") == arms["engine"].final("loss")


def test_noise_is_rounding_and_nothing_more():
    exact, coarse = (
        measure_noise(train(PLAIN.but(precision=p, steps=20)), 2).band() for p in ("fp32", "bf16")
    )
    assert exact.max() < 1e-5 < coarse.max() < 0.02
    assert coarse.is_monotonic_increasing


def test_a_batch_larger_than_the_data_is_bad_input():
    with pytest.raises(BadInput, match=r"takes 32 samples.*has 20"):
        train(PLAIN.but(options={"samples": 20}))


def log_turns(training):
    import os
    import time

    def slow(loss, batch):
        if training.rank == batch.rank == batch.micro == 0:
            with open(os.environ["TURN_LOG"], "a") as log:  # noqa: PTH123
                print(training.job.engine, "start", file=log, flush=True)
                time.sleep(0.01)
                print(training.job.engine, "end", file=log)
        return loss

    training.before_backward = slow


def test_timed_arms_take_turns(tmp_path, monkeypatch):
    monkeypatch.setenv("TURN_LOG", str(tmp_path / "log"))
    arms = {engine: BASE.but(engine=engine, hooks=[log_turns]) for engine in ("pytorch", "ddp")}
    timing = time_steps(arms, pairs=10, launches=2)
    events = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert [event for _, event in events] == ["start", "end"] * (2 * 2 * 9)
    rounds = [{events[index][0], events[index + 2][0]} for index in range(0, len(events), 4)]
    assert rounds == [{"pytorch", "ddp"}] * 18
    assert timing.steps.groupby("arm").size().tolist() == [10, 10]


def test_timed_arms_are_stored_as_one():
    arms = {engine: BASE.but(engine=engine) for engine in ("pytorch", "ddp")}
    timing = time_steps(arms, pairs=10, launches=2)
    again = time_steps(arms, pairs=10, launches=2)
    assert all(record.from_store for record in again.arms.all)
    assert again.compare("pytorch", "ddp").interval == timing.compare("pytorch", "ddp").interval


def count_our_reads(training):
    """Reading a tensor's value is what makes a program wait for a GPU."""
    reads = {"item", "tolist", "numpy", "cpu", "equal", "__float__", "__int__", "__bool__", "__index__"}

    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), named=None):
            caller = sys._getframe(1).f_globals["__name__"]
            self.count += getattr(function, "__name__", "") in reads and caller.startswith("dsrepro.")
            return function(*arguments, **named or {})

    mode = Reads().__enter__()
    training.watch = lambda: {"reads": mode.count}


@pytest.mark.parametrize(
    "run",
    [stage(0), stage(2, precision="bf16"), PLAIN.with_config({"gradient_clipping": 0.1})],
    ids=["ZeRO-0", "ZeRO-2", "PyTorch"],
)
def test_recording_reads_no_tensor_between_steps(run):
    reads = train(run.but(hooks=[count_our_reads], steps=6, eval_every=4)).watched.loc[0, "reads"]
    assert reads[1] == reads[4]
    assert reads[5] > reads[4], "evaluating does read, so the count works"
