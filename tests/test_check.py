"""Real DeepSpeed against the reference: what must agree, and the real defects that must not."""

import pytest

from dsrepro import check
from support import BASE, stage

OFFLOAD = {"zero_optimization.offload_optimizer": {"device": "cpu"}}


def assert_agrees(finding):
    assert finding.verdict == "agrees", finding.summary
    assert (finding.first_step, finding.cause) == (None, None)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_zero_stages_agree_with_accumulation(number, precision):
    assert_agrees(check(stage(number, precision=precision)))


def test_stage_0_agrees_in_fp32():
    assert_agrees(check(stage(0)))


def test_stage_0_in_bf16_steps_adam_once_too_often():
    finding = check(stage(0, precision="bf16"))
    assert (finding.verdict, finding.first_step) == ("differs", 1)
    # Adam's bias correction at step 2, on moments that have seen one gradient.
    expected = (0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5
    assert f"{expected:.3g} times" in finding.summary
    assert "zero gradients" in finding.cause
    assert "both ways" in finding.cause


def test_the_early_step_also_decays_the_weights():
    finding = check(stage(0, precision="bf16").with_config({"optimizer.params.weight_decay": 0.1}))
    assert "initial weights" in finding.summary
    assert "both ways" in finding.cause


def test_stage_0_in_fp16_divides_by_a_scale_that_it_never_applied():
    finding = check(stage(0, precision="fp16"))
    assert finding.verdict == "differs"
    assert "too small by the loss scale, 65536" in finding.cause
    assert {cause.kind: cause.shown_both_ways for cause in finding.causes} == {
        "early step": True,
        "scale": True,
    }


def warm_up(kind, **more):
    return {"scheduler": {"type": kind, "params": {"warmup_num_steps": 3, **more}}}


SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}}
SETTINGS = {
    "coupled decay": {"optimizer.params.weight_decay": 0.1, "optimizer.params.adam_w_mode": False},
    "decoupled decay": {"optimizer.params.weight_decay": 0.1},
    "torch's default decay": {"optimizer.params.weight_decay": None},
    "sgd": {"optimizer": SGD},
    "no optimizer": {"optimizer": None},
    "clipping": {"gradient_clipping": 0.05},
    "clipping on stage 0": {"gradient_clipping": 0.05, "zero_optimization.stage": 0},
    "clipping in bf16 on stage 3": {
        "gradient_clipping": 0.05,
        "zero_optimization.stage": 3,
        "bf16.enabled": True,
    },
    "implied accumulation": {"gradient_accumulation_steps": None, "train_batch_size": 24},
    "log warm-up": warm_up("WarmupLR", warmup_min_lr=1e-4),
    "linear decay": warm_up("WarmupDecayLR", total_num_steps=6, warmup_max_lr=0.01, warmup_type="linear"),
    "cosine": warm_up("WarmupCosineLR", total_num_steps=7, warmup_min_ratio=0.1),
    "range test": {"scheduler": {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 2}}},
    "offload": OFFLOAD,
    "offload on stage 3": OFFLOAD
    | {"zero_optimization.stage": 3, "zero_optimization.offload_param.device": "cpu"},
    "fp32 accumulation": {
        "bf16.enabled": True,
        "zero_optimization.stage": 1,
        "data_types.grad_accum_dtype": "fp32",
    },
    "bf16 communication": {"communication_data_type": "bf16"},
    "small buckets": {
        "zero_optimization.reduce_bucket_size": 500,
        "zero_optimization.round_robin_gradients": True,
    },
}


@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_the_reference_follows_the_config(changes):
    assert_agrees(check(BASE.with_config(changes, steps=9 if "scheduler" in changes else 3)))


def test_omitted_clipping_follows_the_release_and_says_so():
    finding = check(BASE.with_config({"gradient_clipping": None}))
    assert_agrees(finding)
    assert finding.records[0].settings["clipping"] == 1.0
    assert any("gradient_clipping is omitted" in note for note in finding.notes)


@pytest.mark.parametrize(
    "run",
    [
        stage(3, ranks=3, precision="bf16"),
        stage(1, ranks=1),
        BASE.but(engine="ddp", precision="bf16"),
        BASE.but(engine="accelerate", precision="bf16"),
        stage(3, workload="transformer", options={"dropout": 0.1}, steps=2),
        stage(1, workload="resnet", options={"stages": 1}, precision="bf16", steps=2),
    ],
    ids=["three ranks", "one rank", "ddp", "accelerate", "dropout and tied weights", "batch norm"],
)
@pytest.mark.slow
def test_other_set_ups_agree(run):
    assert_agrees(check(run))


def test_overflow_skips_the_same_steps_as_the_reference():
    from dsrepro import train

    run = BASE.with_config({"fp16": {"enabled": True, "initial_scale_power": 24}}, steps=10, replay=10)
    arms = train({"engine": run, "reference": run.but(engine="pytorch", replay=0)})
    skipped = arms["engine"].steps["skipped"].tolist()
    assert skipped[0]
    assert not skipped[-1]
    assert skipped == arms["reference"].steps["skipped"].tolist()
    assert_agrees(check(run))


def test_no_applied_update_is_inconclusive():
    finding = check(BASE.with_config({"fp16": {"enabled": True, "initial_scale_power": 40}}))
    assert finding.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"optimizer": {"type": "Lion"}}, "optimizer Lion"),
        ({"optimizer.params.amsgrad": True}, "amsgrad"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler OneCycle"),
        ({"torch_autocast.enabled": True, "zero_optimization.zero_quantized_weights": True}, "quantized"),
    ],
)
def test_what_cannot_be_mirrored_is_named(changes, named):
    finding = check(BASE.with_config(changes))
    assert finding.verdict == "cannot_test"
    assert named in finding.summary


def test_a_refusal_by_deepspeed_is_a_crash_with_its_message():
    finding = check(BASE.with_config({"optimizer": SGD, "zero_allow_untested_optimizer": None}))
    assert finding.verdict == "crashed"
    assert "untested ZeRO Optimizer" in finding.summary


def test_monitors_are_left_out_and_listed(tmp_path):
    finding = check(BASE.with_config({"csv_monitor": {"enabled": True, "output_path": str(tmp_path)}}))
    assert_agrees(finding)
    assert any("csv_monitor" in note for note in finding.notes)
    assert not list(tmp_path.iterdir())


@pytest.mark.kernels
@pytest.mark.xdist_group("1436")  # Which builds one of the same kernels.
@pytest.mark.parametrize(
    ("number", "changes", "verdict"),
    [
        (0, {}, "differs"),
        (1, {}, "agrees"),
        (3, {}, "agrees"),
        (2, OFFLOAD, "agrees"),
        (3, OFFLOAD, "agrees"),
    ],
)
def test_deepspeeds_own_adam(number, changes, verdict):
    own = {"optimizer.params": {"lr": 1e-3, "weight_decay": 0.1}, "gradient_clipping": 0.1}
    finding = check(stage(number, precision="bf16").with_config(own | changes))
    assert finding.records[0].settings["optimizer"] == ("DeepSpeedCPUAdam" if changes else "FusedAdam")
    assert finding.verdict == verdict, finding.summary
    assert verdict == "agrees" or "both ways" in finding.cause
