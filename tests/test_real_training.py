"""What real training scripts bring trains on each engine as it does on the reference."""

import pytest
import torch

from dsrepro import BadInput, train
from dsrepro.config.recipe import read_recipe
from dsrepro.config.schedules import learning_rate
from dsrepro.worker import plain_optimizers
from dsrepro.worker.hooks import clip_after_orthogonalizing
from support import BASE, CONFIG

TAGGER = BASE.with_config({"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}, workload="tagger")
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}
MUON = {"type": "Muon", "params": {"lr": 0.01, "adam_lr": 1e-3, "weight_decay": 0.1, "torch_adam": True}}
SGD = {"type": "SGD", "params": {"lr": 0.5}}
STAGE = "zero_optimization.stage"
slow = pytest.mark.slow


def slow_ones(*values):
    return [pytest.param(value, marks=slow) for value in values]


def watch_groups(training):
    groups = training.engine.optimizer.param_groups
    training.watch = lambda: {f"lr {place}": group["lr"] for place, group in enumerate(groups)}


def finished(run):
    record = train(run)
    assert record.status == "finished", record.traceback or record.error
    return record


def assert_follows_the_reference(run, tolerance=1e-5, columns=("loss", "grad_norm", "lr")):
    ours, plain = finished(run), finished(run.but(engine="pytorch"))
    assert ours.settings["initial weights"] == plain.settings["initial weights"]
    for column in columns:
        assert list(ours.steps[column]) == pytest.approx(list(plain.steps[column]), rel=tolerance), column
    assert ours.final("loss") == pytest.approx(plain.final("loss"), rel=tolerance)
    return ours, plain


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp", *slow_ones("ddp", "accelerate")])
@pytest.mark.parametrize("optimizer", ["RMSprop", *slow_ones(None, "Adagrad")])
def test_a_workloads_groups_optimizer_and_scheduler_are_used(engine, optimizer):
    options = {"groups": True, "optimizer": optimizer, "scheduler": "step", "ragged": True}
    run = TAGGER.but(engine=engine, options=options, hooks=[watch_groups])
    if engine == "accelerate" and optimizer:
        run = run.with_config({"optimizer": None})
    for record in assert_follows_the_reference(run):
        assert record.settings["optimizer"] == (optimizer or "AdamW")
        assert list(record.steps.lr / record.steps.lr[0]) == [1, 1, 0.5, 0.5]
        assert list(record.watched["lr 1"][0]) == [3e-4, 1.5e-4, 1.5e-4, 7.5e-5]


def test_warm_up_takes_each_group_to_its_own_learning_rate():
    run = TAGGER.with_config({"scheduler": WARMUP}, options={"groups": True}, hooks=[watch_groups])
    for record in assert_follows_the_reference(run):
        assert list(record.watched.iloc[-1][["lr 0", "lr 1"]]) == [1e-3, 3e-4]


def test_a_schedule_may_list_a_learning_rate_for_each_group():
    listed = {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_max_lr": [0.1, 0.01]}}
    recipe, remarks = read_recipe(CONFIG | {"scheduler": listed}, 2)
    assert [learning_rate(recipe, 5, group) for group in (0, 1)] == [0.1, 0.01]
    assert not remarks.unmirrored


def test_two_schedulers_are_refused():
    with pytest.raises(BadInput, match="scheduler WarmupLR and the workload has its own"):
        train(TAGGER.with_config({"scheduler": WARMUP}, options={"scheduler": "step"}, engine="pytorch"))


def without_the_bias():
    import torch

    from dsrepro import Workload

    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
    return Workload(torch.nn.Linear(4, 2), data, parameter_groups=lambda model: [{"params": model.weight}])


def test_a_parameter_in_no_group_is_named():
    with pytest.raises(BadInput, match="bias is in the workload's parameter groups 0 times"):
        train(BASE.but(workload=without_the_bias, engine="pytorch"))


def with_names():
    from collections import namedtuple

    from dsrepro import Workload

    class Net(torch.nn.Linear):
        def forward(self, pair):
            return super().forward(pair.left - pair.right)

    pair = namedtuple("Pair", "left right")
    data = [(pair(*row), 1) for row in torch.randn(64, 2, 4)]
    return Workload(
        Net(4, 2), data, data, parameter_groups=lambda model: [{"params": model.named_parameters()}]
    )


def test_inputs_and_parameters_may_have_names():
    assert_follows_the_reference(BASE.but(workload=with_names))


@pytest.mark.parametrize("engine", ["deepspeed", *slow_ones("accelerate", "ddp", "fsdp")])
def test_a_model_under_zero_init_trains(engine):
    options = {"zero_init": "fp32", "groups": True}
    assert_follows_the_reference(TAGGER.with_config({STAGE: 3}, options=options, engine=engine))


def test_zero_init_below_stage_3_is_refused():
    with pytest.raises(BadInput, match="needs ZeRO stage 3, and the config has 2"):
        train(TAGGER.but(options={"zero_init": "fp32"}))


def loaded_under_zero_3(folder):
    from transformers.integrations import HfDeepSpeedConfig

    from dsrepro.workloads.finetune import finetune

    kept = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}})
    workload = finetune(pretrained=folder)
    del kept
    return workload


def watch_partitioning(training):
    before = hasattr(next(training.model.parameters()), "ds_id")
    yield
    training.watch = lambda: {"partitioned when built": before}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    from dsrepro.workloads.finetune import small_llama

    folder = tmp_path_factory.mktemp("pretrained")
    small_llama().save_pretrained(folder)
    return folder


@slow
def test_transformers_uses_zero_init_only_under_deepspeed(pretrained):
    fields = {"workload": loaded_under_zero_3, "options": {"folder": pretrained}}
    records = assert_follows_the_reference(
        TAGGER.with_config({STAGE: 3}, hooks=[watch_partitioning], **fields)
    )
    assert [record.watched["partitioned when built"].iloc[0] for record in records] == [1, 0]


def watch_trained(training):
    names = list(training.engine.shapes)
    training.watch = lambda: {"adapters": sum("lora_" in name for name in names), "all": len(names)}


@slow
@pytest.mark.parametrize("engine", ["deepspeed", "fsdp"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2**-7)])
def test_lora_trains_only_the_adapters_of_a_pretrained_model(pretrained, engine, precision, tolerance):
    options = {"pretrained": pretrained, "lora": 4, "loaded_in": precision, "checkpointing": "reentrant"}
    run = TAGGER.but(workload="finetune", options=options, engine=engine, precision=precision)
    ours, _ = assert_follows_the_reference(run.but(hooks=[watch_trained]), tolerance)
    assert ours.watched["adapters"].iloc[0] == ours.watched["all"].iloc[0] == 28


@pytest.mark.parametrize("checkpointing", ["deepspeed", *slow_ones("reentrant", "non-reentrant")])
def test_checkpointing_leaves_training_as_it_was(checkpointing):
    run = TAGGER.but(options={"dropout": 0.1})
    ours, _ = assert_follows_the_reference(run.but(options={"dropout": 0.1, "checkpointing": checkpointing}))
    assert list(ours.steps.loss) == list(finished(run).steps.loss)


def watch_weights(training):
    training.watch = lambda: {name: value.square().sum() for name, value in training.engine.weights().items()}


def assert_ends_on_the_references_weights(run, **named):
    ours, plain = assert_follows_the_reference(run.but(hooks=[*run.hooks, watch_weights]), **named)
    assert dict(ours.watched.iloc[-1]) == pytest.approx(dict(plain.watched.iloc[-1]), rel=1e-5)
    return ours.watched.iloc[-1]


@slow
def test_fsdp_shards_rows_that_do_not_divide_among_the_ranks():
    assert_ends_on_the_references_weights(TAGGER.but(engine="fsdp", ranks=3, options={"width": 4}))


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fsdp_keeps_fp32_masters_under_16_bits(precision):
    run = TAGGER.with_config({"fp16.initial_scale_power": 8}, engine="fsdp", precision=precision)
    assert assert_follows_the_reference(run, 2**-7)[0].settings["precision"] == precision


@pytest.mark.parametrize(
    ("stage", "ranks", "ep_size"),
    [(2, 2, 2), *(pytest.param(*case, marks=slow) for case in [(0, 2, 2), (2, 2, 1), (0, 4, 2), (1, 4, 2)])],
)
def test_each_expert_ends_as_the_references_expert_of_that_name(stage, ranks, ep_size):
    run = TAGGER.with_config({STAGE: stage, "optimizer": SGD}, workload="moe", ranks=ranks)
    sizes = assert_ends_on_the_references_weights(run.but(options={"ep_size": ep_size}))
    assert sizes.filter(regex=r"deepspeed_experts\.\d\.0\.weight").nunique() == 4


def dropout_in_experts():
    import torch
    from deepspeed.moe.layer import MoE

    from dsrepro import Workload

    expert = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1))
    return Workload(MoE(4, expert, num_experts=2, ep_size=2), train=[])


@slow
def test_random_draws_inside_spread_experts_are_refused_by_name():
    record = train(BASE.but(workload=dropout_in_experts, engine="pytorch"))
    assert (record.status, "Dropout inside experts" in record.error) == ("cannot_test", True)


def uncompiled(training):
    """DeepSpeed compiles its Muon, which takes longer than all these tests."""
    import torch

    torch.compiler.set_stance("force_eager")


@pytest.mark.parametrize("stage", [2, *slow_ones(0, 3)])
def test_muon_follows_its_definition(stage):
    changes = {
        "optimizer": MUON,
        "gradient_clipping": 0,
        STAGE: stage,
        "zero_optimization.reduce_scatter": stage < 3,
    }
    run = TAGGER.with_config(changes, options={"groups": True}, hooks=[uncompiled])
    # ZeRO reports the norm of the orthogonalized update. In fp16 its iteration is good to about 1e-3.
    assert_follows_the_reference(run, 1e-3, columns=("loss", "lr"))


@slow
def test_zero_clips_muons_update_in_place_of_its_gradient():
    run = TAGGER.with_config({"optimizer": MUON}, hooks=[uncompiled])
    ours, plain = finished(run), finished(run.but(engine="pytorch"))
    assert ours.final("loss") > 1.02 * plain.final("loss")
    mirrored = finished(run.but(engine="pytorch", hooks=[clip_after_orthogonalizing]))
    assert list(ours.steps.loss) == pytest.approx(list(mirrored.steps.loss), rel=1e-3)


@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (8, 3, 3, 3)])
def test_muon_brings_singular_values_near_1(shape):
    update = plain_optimizers.orthogonalized(
        torch.randn(shape, generator=torch.Generator().manual_seed(0))
    ).flatten(1)
    values = torch.linalg.svdvals(update) / max(1, update.shape[0] / update.shape[1]) ** 0.5
    assert 0.6 < values.min() <= values.max() < 1.3


def test_muons_gap_passes_rounding_and_catches_a_half_that_was_not_averaged():
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 64, 4, generator=generator) @ torch.randn(2, 4, 64, generator=generator)
    mean = (first + second) / 2
    right, rounded = plain_optimizers.orthogonalized(mean), plain_optimizers.orthogonalized(mean.bfloat16())
    assert (rounded - right).norm() > 0.1 * right.norm()
    assert plain_optimizers.update_gap(rounded, right, mean) < 0.01
    assert (
        plain_optimizers.update_gap(
            plain_optimizers.orthogonalized(torch.cat([mean[:32], first[32:]])), right, mean
        )
        > 0.2
    )


def test_a_muon_setting_that_the_reference_lacks_is_named():
    per_head = {"type": "Muon", "params": {"lr": 0.01, "per_head_muon": True}}
    (unmirrored,) = read_recipe(CONFIG | {"optimizer": per_head}, 2).remarks.unmirrored
    assert str(unmirrored) == "optimizer.params.per_head_muon"
