"""Causes are measured, shown both ways, and withheld when the evidence is not there."""

import pytest
import torch

from cases import DEFECTS, MISTAKES, dropped_micro_batch, never_reduce
from dsrepro import BadInput, Workload, check, plots, train
from dsrepro.analysis.causes import known
from dsrepro.analysis.causes.accounting import GradientAccount
from dsrepro.analysis.causes.suspect import simplest
from dsrepro.analysis.judge.assessment import assess
from support import BASE, stage

FIRST_QUANTITY = {
    "identical data": "batch",
    "left in evaluation mode": "loss",
    "doubled gradients": "reduced gradient",
    "halve one gradient": "reduced gradient",
    "never clear": "reduced gradient",
    "other clipping": "clipping",
    "step the scheduler too": "learning rate",
    "coupled decay": "optimizer state",
    "wrong eps": "update",
    "resume without the optimizer": "restored state",
    "resume without the scheduler": "learning rate",
}


@pytest.mark.parametrize("name", FIRST_QUANTITY)
@pytest.mark.slow
def test_a_planted_mistake_gets_its_first_quantity_and_its_cause(name):
    finding = check(MISTAKES[name].run)
    ((kind, words),) = MISTAKES[name].causes.items()
    (cause,) = finding.causes
    assert (finding.divergence.quantity, cause.kind) == (FIRST_QUANTITY[name], kind)
    assert words in cause.what
    assert cause.shown_both_ways
    assert "Shown both ways" in finding.cause


@pytest.mark.slow
def test_lost_micro_batches_are_named_without_the_table_of_known_defects(tmp_path, monkeypatch):
    run = DEFECTS["7718, 0.18.2"].run
    assert check(run).causes[0].upstream.endswith("/7718")
    (tmp_path / "none.toml").write_text("defects = []")
    monkeypatch.setattr(known, "TABLE", tmp_path / "none.toml")
    (cause,) = check(run).causes
    assert (
        cause.what == "only the last micro-batch counts (weights by rank and micro-batch: 0 0 0 1 | 0 0 0 1)"
    )
    assert (cause.shown_both_ways, cause.upstream) == (True, None)


def test_a_pipeline_clips_by_the_first_stages_norm():
    finding = check(stage(0, pipeline_stages=2).with_config({"gradient_clipping": 0.05}))
    assert [(cause.what, cause.shown_both_ways) for cause in finding.causes] == [
        ("the norm for clipping counts only pipeline stage 0", True)
    ]


def test_ranks_that_disagree_are_said_to():
    divergence = check(stage(0, hooks=[never_reduce]), causes=False).divergence
    assert (divergence.step, divergence.ranks_agree) == (1, False)
    assert "reduced gradient" in divergence.ranks


def test_the_divergence_is_drawn_as_tensors_by_steps():
    finding = check(MISTAKES["halve one gradient"].run, causes=False)
    units = finding.divergence.shown(30)
    assert (finding.divergence.tensor, finding.divergence.ranks_agree) == ("2.weight", True)
    assert list(units.columns) == [1, 2, 3, 4, 5, 6]
    assert [name for name in units.index[units[1] >= 16] if "(" not in name] == ["2.weight"]
    assert plots.divergence(finding).png.startswith(b"\x89PNG")
    assert finding.to_dict()["divergence"]["tensor"] == "2.weight"


def noisy_gradients(training):
    training.model[2].weight.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))


def scale_that_wanders(training):
    training.before_backward = lambda loss, batch: loss * (1 + batch.step / 3)


def noisy_updates(training):
    optimizer = training.engine.optimizer
    (group,) = optimizer.param_groups
    optimizer.register_step_post_hook(lambda *given: group["params"][0].data.mul_(1 + 1e-3 * torch.randn(1)))


@pytest.mark.parametrize("fault", [noisy_gradients, scale_that_wanders, noisy_updates])
@pytest.mark.slow
def test_what_no_fit_explains_gets_no_cause(fault):
    finding = check(BASE.but(hooks=[fault]))
    assert (finding.verdict, finding.cause, finding.causes) == ("differs", None, [])


def line():
    inputs = torch.randn(512, 1)
    return Workload(torch.nn.Linear(1, 2), torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long()))


def nearly_equal_samples():
    inputs = 1 + 1e-3 * torch.randn(512, 32)
    return Workload(torch.nn.Linear(32, 8), torch.utils.data.TensorDataset(inputs, torch.zeros(512).long()))


@pytest.mark.parametrize("workload", [line, nearly_equal_samples], ids=["tiny", "badly conditioned"])
@pytest.mark.slow
def test_a_fit_that_cannot_be_trusted_is_made_on_a_larger_model_and_confirmed_on_this_one(workload):
    finding = check(BASE.but(workload=workload, hooks=[dropped_micro_batch]))
    assert GradientAccount(assess(finding.records[0])).fit() is None
    assert "lacks micro-batch 3 of rank 1" in finding.cause
    assert finding.causes[0].shown_both_ways


def test_what_is_kept_does_not_grow_with_the_model():
    run = BASE.but(hooks=[dropped_micro_batch], replay=4)
    small, large = (train(run.but(options={"width": width})) for width in (64, 1024))
    assert len(str(large.raw)) < 1.2 * len(str(small.raw))
    assert GradientAccount(assess(large)).fit().weights == {(): [[1, 1, 1, 1], [1, 1, 0, 1]]}


def test_many_micro_batches_are_pooled():
    def only_the_last(training):
        training.before_backward = lambda loss, batch: loss * (batch.micro == 31)

    run = stage(1, hooks=[only_the_last], steps=1).with_config({"gradient_accumulation_steps": 32})
    assert check(run).causes[0].what == "only the last micro-batch counts"


@pytest.mark.parametrize(
    ("value", "tolerance", "expected"),
    [
        (0.002, 0.01, 0),
        (0.3331, 1e-3, 1 / 3),
        (1.0493, 1e-3, 1.05),
        (1.4142, 1e-3, 2**0.5),
        (1.52e-5, 1e-7, 2**-16),
    ],
)
def test_fitted_numbers_are_as_simple_as_their_error_allows(value, tolerance, expected):
    assert simplest(value, tolerance, [2**0.5, 65536]) == expected


@pytest.mark.parametrize(("number", "precision"), [(0, "fp32"), (2, "fp16"), (3, "bf16")])
def test_a_resumed_run_equals_an_uninterrupted_one(number, precision):
    def watch_process(training):
        import os

        training.watch = lambda: {"process": os.getpid()}

    finding = check(stage(number, precision=precision, resume_at=2, hooks=[watch_process]))
    assert finding.verdict == "agrees"
    assert "equal, bit for bit" in finding.summary
    assert finding.records[0].watched.loc[0]["process"].value_counts().tolist() == [2, 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"resume_at": 4}, "leaves none of 4"), ({"resume_at": 1, "engine": "ddp"}, "resumed")],
)
def test_impossible_resuming_is_refused(fields, message):
    with pytest.raises(BadInput, match=message):
        BASE.but(**fields)


def with_a_counter():
    class Counting(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * self.calls.add_(1).clone()

    model = Counting(32, 4)
    model.register_buffer("calls", torch.zeros(()))
    return Workload(model, torch.utils.data.TensorDataset(torch.randn(256, 32), torch.randint(4, (256,))))


def lose_buffers(training):
    load = training.engine.load_checkpoint
    training.engine.load_checkpoint = lambda folder: (load(folder), training.model.calls.zero_())


def test_buffers_are_followed_through_a_checkpoint():
    run = BASE.but(workload=with_a_counter, resume_at=2)
    assert check(run).verdict == "agrees"
    lost = check(run.but(hooks=[lose_buffers]))
    assert (lost.first_step, lost.divergence.quantity, lost.divergence.tensor) == (
        3,
        "restored state",
        "calls",
    )
