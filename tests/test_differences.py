"""Judging by difference on real DeepSpeed: a setting against its absence, and one release against another."""

from pathlib import Path

import pytest

from dsrepro import BadInput, bisect, check, check_each, sweep, train
from dsrepro.experiments.switching import compare_releases
from dsrepro.launch.planning import plan
from dsrepro.worker.hooks import nudging_weights
from support import BASE, CONFIG, stage

BF16 = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
FP16 = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
SLICED = {"tensor_parallel.autotp_size": 2}


def three_of_eight_experts():
    """A shift of all of a token's logits leaves its softmax alone, and here makes them all negative."""
    import torch
    from deepspeed.moe.layer import MoE

    from dsrepro import Workload

    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Linear(8, 24)
            self.mixture = MoE(24, torch.nn.Linear(24, 24), num_experts=8, k=3, capacity_factor=1.5)
            self.mixture.deepspeed_moe.gate.wg.weight.data -= 0.2

        def forward(self, inputs):
            return self.mixture(self.first(inputs).relu())[0]

    inputs = torch.randn(1024, 8)
    return Workload(model=Routed(), train=torch.utils.data.TensorDataset(inputs, inputs.argmax(1)))


def relus_with_dropout():
    import torch
    from torch import nn

    from dsrepro import Workload

    inputs = torch.randn(1024, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 8))
    return Workload(model=model, train=torch.utils.data.TensorDataset(inputs, inputs.argmax(1)))


def needs_fp32_outputs():
    import torch

    from dsrepro import Workload

    inputs = torch.randn(256, 4)
    data = torch.utils.data.TensorDataset(inputs, inputs)
    return Workload(
        model=torch.nn.Linear(4, 4),
        train=data,
        loss=lambda outputs, targets: outputs.flatten() @ targets.flatten(),
        accuracy=None,
    )


def draw_more(training):
    import torch

    def draw(model, inputs):
        torch.rand(1)

    training.model.register_forward_pre_hook(draw)


def freeze_a_norm_when_sliced(training):
    if training.job.tensor_ranks > 1:
        training.model.model.norm.weight.register_hook(lambda gradient: 0 * gradient)


def lose_the_moments_on_nvme(training):
    if training.job.config["zero_optimization"]["offload_optimizer"]["device"] == "nvme":
        training.engine.optimizer.param_groups[0]["betas"] = (0.0, 0.0)


ROUTED = stage(0, workload=three_of_eight_experts, steps=2).with_config(
    {"train_micro_batch_size_per_gpu": 32, "gradient_accumulation_steps": 1}
)


def test_autocast_agrees_with_the_run_that_has_it_off():
    found = check(BASE.with_config(BF16))
    assert found.verdict == "agrees"
    assert found.summary.startswith("With torch_autocast on and off")
    on, off = (record.run for record in found.records[:2])
    assert ("torch_autocast" in on.config, on.replay) == (True, 0)
    assert ("torch_autocast" in off.config, off.replay) == (False, 4)
    passed = [each.name for each in found.checks if each.result == "passed"]
    assert passed == ["forward", "gradient", "update", "ending"]
    assert found.summary.endswith("Not checked: loading, data, replicas, collectives, streams, saving.")
    assert found.summary.count("Not checked") == 1


def test_the_scale_of_torchs_own_scaler_is_not_taken_for_a_gradient():
    assert check(stage(0).with_config(FP16)).verdict == "agrees"


def test_a_fault_that_stays_with_the_setting_off_is_reported_as_that_runs():
    run = BASE.with_config(BF16 | {"optimizer.params.weight_decay": 0.1})
    found = check(run.but(workload="traits", options={"trait": "unused"}), causes=False)
    assert found.verdict == "differs"
    assert "That is with torch_autocast off" in found.summary


def test_a_workload_that_autocast_breaks_is_not_put_on_deepspeed():
    found = check(BASE.with_config(BF16, workload=needs_fp32_outputs))
    assert (found.verdict, found.origin) == ("cannot_test", "your_code")


@pytest.mark.slow
def test_autocasts_scaled_norm_is_found_and_only_new_against_a_base_without_it():
    # With accumulation, 0.17.6 has another fault at stage 2.
    keys = {"gradient_accumulation_steps": 1, "zero_optimization.reduce_bucket_size": 100_000}
    run = BASE.with_config(BF16 | keys)
    found = check_each({release: run.but(release=release) for release in ("0.17.4", "0.17.6")})
    assert [each.verdict for each in found.values()] == ["differs", "agrees"]
    assert [each.name for each in found["0.17.4"].checks if each.result == "failed"] == ["gradient"]
    norms = [record.steps["grad_norm"][0] for record in found["0.17.4"].records[:2]]
    assert norms[0] / norms[1] == pytest.approx(65536, rel=0.02)

    def gate(head, base):
        return check_each({"": run.but(release=head)}, base=base)[""].verdict

    assert gate("0.17.4", "0.17.6") == "differs"
    assert gate("0.17.6", "0.17.4") == "agrees"
    assert gate("0.17.4", "0.17.4") == "agrees"


@pytest.mark.slow
def test_a_config_with_tensor_parallelism_gets_a_model_that_can_be_sliced():
    config = CONFIG | {"tensor_parallel": {"autotp_size": 2}, "train_batch_size": 64}
    found = check(config, steps=3, device="cpu")
    assert found.verdict == "agrees"
    assert [record.run.ranks for record in found.records[:2]] == [4, 2]
    assert any("The workload is causal_lm" in note for note in found.notes)


@pytest.mark.slow
def test_one_small_tensor_that_stands_still_under_tensor_parallelism_does_not_agree():
    run = stage(1, workload="causal_lm", hooks=[freeze_a_norm_when_sliced]).with_config(SLICED)
    assert check(run).verdict in ("differs", "inconclusive")


def drop_attention(training):
    for layer in training.model.model.layers:
        layer.self_attn.attention_dropout = 0.3


@pytest.mark.slow
def test_other_dropout_masks_in_a_sliced_layer_are_no_difference():
    run = stage(1, workload="causal_lm", hooks=[drop_attention], reference_hooks=[drop_attention])
    found = check(run.with_config(SLICED))
    assert (found.verdict, "other random numbers" in found.summary) == ("inconclusive", True)


def test_tensor_parallelism_that_cannot_be_tried_is_refused_by_name():
    assert "slices no layer" in check(BASE.with_config(SLICED)).summary
    through_accelerate = train(BASE.with_config(SLICED, engine="accelerate"))
    assert (through_accelerate.verdict, "autotp_size" in through_accelerate.error) == ("cannot_test", True)
    with pytest.raises(BadInput, match="multiple of autotp_size"):
        BASE.with_config(SLICED, ranks=3)


SPLIT = {"sequence_parallel_size": 2}


@pytest.mark.slow
def test_a_config_with_sequence_parallelism_is_held_against_whole_sequences():
    found = check(CONFIG | SPLIT, steps=3, ranks=4, device="cpu")
    assert found.verdict == "agrees"
    assert [record.run.ranks for record in found.records[:2]] == [4, 2]
    assert found.summary.startswith("With sequence parallelism on and off")


def average_over_a_sequences_ranks(training):
    if training.job.sequence_ranks > 1:
        training.engine.module.optimizer.sequence_parallel_size = 1


@pytest.mark.slow
def test_stretches_that_are_averaged_and_not_added_fail_the_gradient():
    run = stage(2, workload="causal_lm", hooks=[average_over_a_sequences_ranks]).with_config(SPLIT)
    found = check(run)
    assert [each.name for each in found.checks if each.result == "failed"] == ["gradient"]
    norms = [record.steps["grad_norm"][0] for record in found.records[:2]]
    assert norms[0] / norms[1] == pytest.approx(0.5, rel=0.001)


def test_sequence_parallelism_that_cannot_be_tried_is_refused_by_name():
    found = check(BASE.with_config(SPLIT))
    assert (found.verdict, "tested only on a Llama" in found.summary) == ("cannot_test", True)
    with pytest.raises(BadInput, match="multiple of sequence_parallel_size"):
        BASE.with_config(SPLIT, ranks=3)


def on_nvme(folder, **fields):
    offload = {"device": "nvme", "nvme_path": str(folder)}
    keys = {"zero_optimization.offload_optimizer": offload, "zero_force_ds_cpu_optimizer": False}
    return stage(3, steps=3, **fields).with_config(keys)


def test_the_ranks_are_never_told_a_configs_nvme_path(tmp_path):
    (planned,) = plan([("", on_nvme(tmp_path))])
    assert str(tmp_path) not in repr(planned.job.config)


@pytest.mark.kernels
@pytest.mark.skipif(not Path("/usr/include/libaio.h").exists(), reason="It needs Debian's libaio-dev.")
def test_nvme_offload_is_held_against_offload_to_the_host(tmp_path):
    wide = on_nvme(tmp_path, options={"width": 1024})
    found = check(wide)
    assert (found.verdict, "to the last bit" in found.summary) == ("agrees", True)
    assert check(wide.but(hooks=[lose_the_moments_on_nvme])).verdict == "differs"
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_a_change_in_the_gate_that_the_witness_shares_is_found_at_its_lines():
    found = bisect(ROUTED, "0.18.9", "0.19.0")
    assert (found.verdict, found.answers) == ("differs", {"0.18.9": "agrees", "0.19.0": "agrees"})
    assert "neither release is known to be the right one" in found.summary
    assert "removes the difference" in found.summary
    assert (found.where[0].file, found.where[0].function) == ("moe/sharded_moe.py", "topkgating")
    assert sweep(ROUTED, ["0.18.9", "0.19.0", None]).changes == [("0.18.9", "0.19.0")]
    gated = check_each({"": ROUTED.but(release="0.19.0")}, base="0.18.9")[""]
    assert (gated.verdict, gated.first_step) == ("differs", 1)


@pytest.mark.slow
def test_a_head_that_mends_the_bases_fault_passes_the_gate():
    found = check_each({"": BASE.but(release="0.18.3")}, base="0.18.2")[""]
    assert found.verdict == "agrees"
    assert "0.18.2 does not pass" in found.summary


@pytest.mark.slow
def test_a_changed_default_for_clipping_is_no_difference_between_releases():
    sgd = {"type": "SGD", "params": {"lr": 0.5}}
    run = stage(1, workload=relus_with_dropout).with_config({"gradient_clipping": None, "optimizer": sgd})
    found = bisect(
        run.with_config({"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}),
        "0.19.2",
        "0.19.3",
    )
    assert found.verdict == "agrees"
    assert "weights are not near enough" in found.summary


@pytest.mark.parametrize(
    "change",
    [{"hooks": [nudging_weights(2**-23, 7)]}, {"hooks": [draw_more]}, {"seed": 1}],
    ids=["rounding", "other draws", "other weights"],
)
def test_runs_that_differ_for_an_innocent_reason_do_not_part(change):
    run = stage(1, workload=relus_with_dropout, steps=8)
    comparison = compare_releases(train(run.but(**change)), train(run))
    assert not (comparison and comparison.parting)
