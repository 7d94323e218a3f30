"""Trainer with its own loader, loss, optimizer and schedule, held against plain PyTorch."""

import math

import pytest
import torch

from dsrepro import BadInput, Run, Workload, check, train
from dsrepro.launch.releases.install import interpreter_with
from support import BASE

AUTO = {
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 0.01,
    "weight_decay": 0.5,
    "warmup_steps": 4,
    "max_steps": 8,
}
# Two steps make an epoch, so the loader starts again several times.
SCRIPT = Run(
    config=AUTO,
    arguments=ARGUMENTS,
    engine="trainer_deepspeed",
    workload="causal_lm",
    options={"layers": 1, "samples": 26},
    ranks=2,
    steps=6,
    device="cpu",
)
TRAINERS_OWN = SCRIPT.with_config({"optimizer": None, "scheduler": None})


def with_arguments(run, **arguments):
    return run.but(arguments=dict(run.arguments) | arguments)


def assert_alike(record, plain):
    assert record.finished, record.traceback or record.error
    for column in ("loss", "grad_norm", "lr"):
        assert list(record.steps[column]) == pytest.approx(list(plain.steps[column]), rel=1e-4), column
    assert record.final("loss") == pytest.approx(plain.final("loss"), rel=1e-4)


def note_bucket(training):
    training.watch = lambda: {"bucket": training.engine.module.zero_reduce_bucket_size()}


def test_the_configs_scheduler_warms_up_otherwise_than_trainers():
    alone, over_deepspeed = train(SCRIPT.but(engine="trainer")), train(SCRIPT.but(hooks=[note_bucket]))
    assert list(alone.steps["lr"]) == pytest.approx([0, 0.0025, 0.005, 0.0075, 0.01, 0.0075])
    assert list(over_deepspeed.steps["lr"]) == pytest.approx([0, 0, 0.005, 0.01 * math.log(3, 4), 0.01, 0.01])
    assert alone.settings["wrapper"].startswith("DistributedDataParallel")
    assert set(over_deepspeed.watched["bucket"]) == {32 * 32}
    assert_alike(over_deepspeed, train(SCRIPT.but(engine="pytorch")))
    assert_alike(alone, train(TRAINERS_OWN.but(engine="pytorch")))


def test_a_verdict_says_that_the_configs_scheduler_replaces_trainers():
    finding = check(SCRIPT.but(workload="mlp", options={}))
    assert finding.verdict == "agrees", finding.summary
    assert "WarmupDecayLR, replaces Trainer's own" in finding.summary.partition(". ")[0]


def test_a_loss_that_weighs_tokens_does_not_depend_on_the_split():
    plain = TRAINERS_OWN.but(engine="pytorch")
    whole = with_arguments(plain, per_device_train_batch_size=12, gradient_accumulation_steps=1).but(ranks=1)
    assert_alike(train(plain), train(whole))
    by_rank = train(with_arguments(plain, average_tokens_across_devices=False))
    assert by_rank.steps["grad_norm"][0] != pytest.approx(train(whole).steps["grad_norm"][0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        TRAINERS_OWN,
        with_arguments(TRAINERS_OWN, average_tokens_across_devices=False, lr_scheduler_type="cosine"),
        with_arguments(TRAINERS_OWN, optim="sgd", lr_scheduler_type="inverse_sqrt").but(
            engine="trainer", ranks=1
        ),
        with_arguments(
            SCRIPT.with_config({"scheduler": None, "zero_optimization.stage": 2}),
            lr_scheduler_type="cosine_with_min_lr",
            lr_scheduler_kwargs={"min_lr": 0.005},
            gradient_checkpointing=True,
        ),
        with_arguments(TRAINERS_OWN, lr_scheduler_type="constant_with_warmup").but(engine="deepspeed"),
        SCRIPT.with_config({"gradient_clipping": None}),
        TRAINERS_OWN.but(engine="ddp"),
    ],
    ids=["own", "by rank", "sgd", "config's optimizer", "no Trainer", "no clipping", "ddp"],
)
def test_plain_pytorch_follows_the_arguments(run):
    assert_alike(train(run), train(run.but(engine="pytorch")))


def own_recipe():
    inputs = torch.randn(256, 8)
    return Workload(
        model=torch.nn.Linear(8, 4),
        train=(data := torch.utils.data.TensorDataset(inputs, inputs[:, :4].argmax(1))),
        evaluation=data,
        parameter_groups=lambda model: [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}],
        optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["trainer", "trainer_deepspeed"])
def test_trainer_takes_a_workloads_groups_optimizer_and_scheduler(engine):
    run = BASE.with_config({"optimizer": None}, workload=own_recipe)
    assert_alike(train(run.but(engine=engine)), train(run.but(engine="pytorch")))


@pytest.mark.slow
def test_trainer_runs_a_configs_scheduler_without_arguments():
    params = {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_max_lr": 1e-3}
    run = BASE.with_config(
        {"scheduler": {"type": "WarmupDecayLR", "params": params}}, engine="trainer_deepspeed"
    )
    assert_alike(train(run), train(run.but(engine="pytorch")))
    with pytest.raises(BadInput, match="max_steps, 4"):
        train(run.but(steps=5))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"arguments": {"learnig_rate": 0.1}}, "Did you mean 'learning_rate'"),
        ({"arguments": {"learning_rate": "fast"}}, "learning_rate is 'fast'"),
        ({"arguments": {"num_train_epochs": 3}}, "Give the argument max_steps"),
        ({"arguments": {"deepspeed": "ds.json"}}, "as the run's config"),
        ({"arguments": {}}, '"auto" is filled in by Trainer'),
        ({"steps": 9}, "stops after max_steps"),
        (
            {"config": AUTO | {"gradient_accumulation_steps": 2}},
            "gradient_accumulation_steps is 2.*make it 3",
        ),
        ({"config": AUTO | {"steps_per_print": "auto"}}, "steps_per_print"),
    ],
)
def test_wrong_arguments_are_refused_by_name(changes, said):
    with pytest.raises(BadInput, match=said):
        SCRIPT.but(**changes)


def test_no_argument_is_passed_over_in_silence():
    record = train(with_arguments(TRAINERS_OWN, optim="adafactor", label_smoothing_factor=0.1, save_steps=5))
    assert (record.status, record.origin) == ("cannot_test", "dsrepro")
    assert "label_smoothing_factor, optim adafactor" in record.error
    assert any("save_steps" in note for note in record.notes)
    caveats = SCRIPT.with_config({"optimizer.params.weight_decay": None}).joined().remarks.caveats
    assert caveats == ["the config's optimizer does not take Trainer's weight_decay"]


def test_every_keyword_of_training_arguments_is_known():
    from transformers import TrainingArguments

    from dsrepro.config import arguments as names

    known = {*names.Followed.model_fields, *names.NEWER_NAMES, *names.LEFT_OUT, *names.NOT_FOLLOWED}
    keywords = {name for name, field in TrainingArguments.__dataclass_fields__.items() if field.init}
    assert keywords - known == {"deepspeed", "num_train_epochs"}


def test_a_changed_key_takes_its_argument_along():
    changed = SCRIPT.with_config({"gradient_accumulation_steps": 1}).full_config()
    assert (changed["gradient_accumulation_steps"], changed["train_batch_size"]) == (1, 4)


@pytest.mark.front_ends
def test_no_warm_up_runs_on_a_transformers_that_fills_in_zero():
    run = with_arguments(SCRIPT, warmup_steps=0).but(ranks=1, steps=3)
    older = check(run.but(python=interpreter_with({"transformers": "5.17.0"})))
    assert older.verdict == "agrees", older.summary
    assert "Your own script needs that too" in older.records[0].patches["warm_up_of_one"]
    installed = train(run)
    assert "warm_up_of_one" not in installed.patches
    assert list(older.records[0].steps["lr"]) == list(installed.steps["lr"])
