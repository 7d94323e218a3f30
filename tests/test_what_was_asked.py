"""The reference follows what a config asks for, and no key, default or cast passes in silence."""

import json
import re
from pathlib import Path

import pytest

from dsrepro import BadInput, bisect, check, control, read, sweep, train
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.config.traps import Defaults
from dsrepro.experiments.triage.setup import config_to_check, prepare
from support import BASE, CONFIG, awkward, stage


def first_sentence(finding):
    return finding.summary.partition(". ")[0]


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path / "config.json"

    return save


def scheduled(kind, **params):
    return BASE.with_config({"scheduler": {"type": kind, "params": params}, "optimizer.params.lr": 5e-7})


@pytest.mark.slow
def test_a_warm_up_that_ignores_the_optimizers_learning_rate_differs_until_it_was_fixed():
    run = scheduled("WarmupLR", warmup_num_steps=1).with_config({"zero_optimization.stage": 1})
    finding = check(run, release="0.17.1")
    assert (finding.verdict, finding.origin) == ("differs", "deepspeed")
    assert [(cause.what, cause.shown_both_ways) for cause in finding.causes] == [
        ("the scheduler warms up to 0.001, where the optimizer was given 5e-07", True)
    ]
    found = bisect(run, good="0.17.2", bad="0.17.1", where=False)
    assert (found.verdict, found.good) == ("differs", "0.17.2")


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (BASE.with_config({"gradient_clipping": None}), "both clip at 1"),
        (BASE.with_config({"optimizer.params.weight_decay": 0.1}), '"Adam" as AdamW'),
        (scheduled("WarmupDecayLR", warmup_num_steps=2, total_num_steps=9), "warm up to 0.001"),
        (scheduled("WarmupLR", warmup_num_steps=9, last_batch_iteration=0), "optimizer's own learning rate"),
        (
            scheduled("WarmupCosineLR", warmup_num_steps=4, total_num_steps=9, last_batch_iteration=2),
            "resume",
        ),
        (scheduled("LRRangeTest", lr_range_test_step_size=2, last_batch_iteration=5), "resume"),
        (scheduled("WarmupLR", warmup_num_steps=9, warmup_type="cosine"), "unknown warmup_type"),
        (BASE.but(workload="traits", options={"trait": "BatchNorm"}, precision="bf16"), "buffer_dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_documented_surprise_is_in_the_first_sentence(run, words):
    finding = check(run)
    assert finding.verdict == "agrees", finding.summary
    assert words in first_sentence(finding)


def test_a_default_that_nobody_documented_is_not_copied():
    assert read_recipe({"train_batch_size": 2}, 2, Defaults(clipping=0.5))[0].clipping == 0


@pytest.mark.parametrize(
    ("use", "release", "verdict"),
    [
        ("in fp32", "0.18.3", "differs"),
        ("in fp32", None, "agrees"),
        ("rounded", "0.18.3", "agrees"),
        ("as it is", "0.18.3", "agrees"),
        ("as it is", None, "crashed"),
    ],
)
@pytest.mark.slow
def test_a_cast_of_buffers_counts_if_it_changes_the_numbers(use, release, verdict):
    finding = check(awkward("with_buffer", BASE.but(precision="bf16", release=release), use=use))
    assert finding.verdict == verdict, finding.summary
    if verdict == "differs":
        assert [(cause.kind, cause.shown_both_ways) for cause in finding.causes] == [
            ("buffer precision", True)
        ]
        assert finding.divergence.tensor == "frequencies"
    if verdict == "crashed":
        assert "data_types.buffer_dtype" in finding.summary


def test_a_buffer_that_needs_the_cast_excuses_no_other():
    finding = check(
        awkward("with_two_kinds_of_buffer", BASE.but(precision="bf16", release="0.18.3")), causes=False
    )
    assert (finding.verdict, finding.divergence.tensor) == ("differs", "frequencies")
    assert "the reference too rounds" in first_sentence(finding)


@pytest.mark.slow
def test_a_fault_beside_one_that_both_ends_have_is_still_bisected():
    run = awkward("with_buffer", BASE.but(precision="bf16"), use="in fp32")
    found = bisect(run, good="0.18.3", bad="0.18.1")
    assert (found.verdict, found.good, found.bad) == ("differs", "0.18.3", "0.18.2"), found.summary
    assert found.where[0].function == "independent_gradient_partition_epilogue"
    assert "- if not i in self.averaged_gradients" in " ".join(found.excerpts[0].diff.split())


def test_a_search_replays_all_the_steps_that_it_is_given():
    found = sweep(CONFIG, ["0.18.3", None], steps=26, device="cpu")
    assert len(found.records[0].steps) == found.records[0].run.replay == 26


def leave_batch_norm_as_deepspeed_does(training):
    for buffer in training.model.buffers():
        buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data


def test_batch_norm_in_16_bits_needs_our_cast_only_where_deepspeed_leaves_buffers_alone():
    run = BASE.but(workload="traits", options={"trait": "BatchNorm"}, precision="bf16")
    asked = run.with_config({"data_types.buffer_dtype": "bf16"})
    records = train({"now": run, "before": run.but(release="0.18.3"), "asked": asked}).all
    assert [(each.finished, "cast_batch_norm_buffers" in each.patches) for each in records] == [
        (True, True),
        (True, False),
        (True, False),
    ]
    assert train(run.but(hooks=[leave_batch_norm_as_deepspeed_does])).status == "crashed"


@pytest.mark.parametrize("release", [None, "0.18.3", pytest.param("0.12.6", marks=pytest.mark.slow)])
def test_every_key_that_a_release_asks_for_is_sorted(release):
    asked = set(control(BASE.but(release=release)).records[0].raw[0]["known_keys"])
    assert {"gradient_predivide_factor", "pipeline", "tensorboard"} <= asked
    assert asked - keys.KNOWN == set()


@pytest.mark.parametrize(
    "keys",
    [
        {"managed_gradient_accumulation": False},
        {"gradient_allreduce_op": "mean", "deterministic_mode": False},
        {
            "pipeline": {"stages": "auto", "activation_checkpoint_interval": 0},
            "compile": {"deepcompile": False},
        },
        {"data_types": {"keep_in_fp32_modules": "auto"}},
        {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}},
        {"a_remark": "mine"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_can_be_followed_reaches_deepspeed(saved, keys):
    finding = check(saved(CONFIG | keys), steps=3, device="cpu")
    assert finding.verdict == "agrees", finding.summary
    assert finding.records[0].job.config == CONFIG | keys


@pytest.mark.parametrize(
    "key",
    [
        {"gradient_allreduce_op": "sum"},
        {"deterministic_mode": True},
        {"compile.deepcompile": True},
        {"data_parallel_size": 2},
        {"expert_parallel.enabled": True},
        {"data_types.keep_in_fp32_modules": ["layers.*.gate"]},
        {"zero_optimization.offload_optimizer.ratio": 0.5},
        {"zero_optimization.zenflow": {}},
    ],
    ids=lambda key: next(iter(key)),
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(saved, key):
    finding = check(saved(dict(BASE.with_config(key).config)), device="cpu")
    assert finding.verdict == "cannot_test"
    assert next(iter(key)) in finding.summary


def test_a_key_that_only_the_release_knows_is_refused_by_name(saved, monkeypatch):
    monkeypatch.setattr(keys, "KNOWN", keys.KNOWN - {"dump_state"})
    finding = check(saved(CONFIG | {"dump_state": False}), device="cpu")
    assert (finding.verdict, "dump_state" in finding.summary) == ("cannot_test", True)


@pytest.mark.parametrize(
    ("release", "section"),
    [
        ("0.18.3", '"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 0}}'),
        (
            None,
            '"scheduler": {"type": "WarmupDecayLR", "params": '
            '{"warmup_num_steps": 2e0, "total_num_steps": 1e5}}',
        ),
        (
            None,
            '"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": [1e-4], "warmup_max_lr": [0.01]}}',
        ),
        (None, '"fp16": {"enabled": true, "loss_scale_window": 1e3, "initial_scale_power": 8}'),
        (None, '"scheduler": {}, "gradient_clipping": -1'),
    ],
)
def test_what_deepspeed_accepts_is_accepted(saved, release, section):
    text = f'{{"train_batch_size": 8, "zero_optimization": {{"stage": 1}}, {section}}}'
    finding = check(saved(text), steps=4, release=release, device="cpu")
    assert finding.verdict == "agrees", finding.summary


def test_a_learning_rate_for_each_of_several_groups_is_named():
    with pytest.raises(BadInput, match="lists 2 learning rates, and the number of parameter groups is 1"):
        check(scheduled("WarmupLR", warmup_max_lr=[0.1, 0.01]))


def test_auto_accumulation_is_what_the_other_batch_keys_leave(saved):
    keys = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": "auto",
    }
    assert read_recipe(config_to_check(saved(keys))[0], ranks=2)[0].accumulation == 8
    assert prepare(read(saved(keys)), device="cpu").run.config["gradient_accumulation_steps"] == 8


@pytest.mark.parametrize(("total", "accumulation", "ranks"), [(32, None, 1), (96, 1, 3), (128, None, 2)])
def test_a_config_runs_on_the_ranks_that_it_implies(saved, total, accumulation, ranks):
    keys = {"train_batch_size": total, "train_micro_batch_size_per_gpu": 32}
    path = saved(keys | ({"gradient_accumulation_steps": accumulation} if accumulation else {}))
    finding = check(path, steps=1, device="cpu")
    assert (finding.verdict, finding.records[0].settings["ranks"]) == ("agrees", ranks)
    with pytest.raises(BadInput, match="Impossible batch size"):
        check(path, ranks=5)


def test_a_schedule_that_is_left_to_trainer_is_not_said_to_agree(saved):
    auto = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    path = saved(CONFIG | {"scheduler": {"type": "WarmupDecayLR", "params": auto}})
    finding = check(path, steps=4, device="cpu")
    assert (finding.verdict, finding.origin) == ("cannot_test", "dsrepro")
    assert re.search("Trainer's own schedule.*logarithmically", finding.summary)
    assert prepare(read(path), device="cpu").left_out == ["Trainer's own schedule"]
    assert check(path, steps=4, device="cpu", release="0.18.2", causes=False).verdict == "differs"


def test_fp8_is_named_as_not_tested(saved):
    settings = (Path(__file__).parent / "pastes/fp8.yaml").read_text()
    for text in (settings, f"{settings}\n{json.dumps(CONFIG)}"):
        finding = check(saved(text), device="cpu")
        assert (finding.verdict, "mixed_precision fp8" in finding.summary) == ("cannot_test", True)
        assert prepare(read(saved(text)), device="cpu").left_out == ["mixed_precision fp8"]


def note_inputs(training):
    seen = {}
    training.model.register_forward_pre_hook(lambda module, inputs: seen.update(inputs=inputs[0].sum()))
    training.watch = seen.copy


def test_every_arms_real_wrapper_is_read_back():
    one = stage(1, ranks=1, steps=1)
    engines = ("pytorch", "trainer", "ddp", "deepspeed", "trainer_deepspeed")
    arms = train({engine: one.but(engine=engine) for engine in engines})
    assert [record.settings["wrapper"] for record in arms.all] == [
        *("none", "none", "DistributedDataParallel", "DeepSpeedEngine", "DeepSpeedEngine")
    ]
    assert arms["deepspeed"].settings["optimizer wrapper"] == "DeepSpeedZeroOptimizer"


def test_trainer_counts_its_ranks_on_a_cpu_and_each_gets_its_own_samples():
    record = train(
        BASE.with_config({"train_batch_size": 32}, engine="trainer_deepspeed", hooks=[note_inputs])
    )
    assert record.settings["ranks"] == 2
    assert record.watched["inputs"].nunique() == 2 * 4
