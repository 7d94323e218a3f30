"""What `watch` makes of a script's own loop. The recorder is real, and only the launcher is left out."""

import json

import pytest

from dsrepro import compare
from forked import record_all

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("watch")]


def config(**sections):
    return "--config " + json.dumps(sections, separators=(",", ":"))


ADAM = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
DECAY = {
    "type": "WarmupDecayLR",
    "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 3, "total_num_steps": 9},
}
OF_CONFIG = config(optimizer=ADAM, scheduler=DECAY)
CORRECT = {
    "ZeRO-2": "",
    "ZeRO-3 in bf16": "--stage 3 --precision bf16",
    "split otherwise": "--stage 0 --batch 12 --accumulation 1",
    "loss.backward": "--drive direct --precision fp16 --stage 3",
    "boundaries": "--drive boundary --model checkpointed --clip 0.1",
    "unmanaged": "--drive unmanaged",
    "train_batch": "--drive pipeline --stage 1 --precision bf16",
    "experts": "--model experts",
    "saving": f"{OF_CONFIG} --checkpoint saved",
    "resuming": f"{OF_CONFIG} --resume saved",
    "a hook of its own": "--slip hook",
    "a restored scheduler": "--slip fast_forward",
    "DDP": "--engine ddp",
    "DDP in bf16": "--engine ddp --precision bf16",
    "GradScaler": "--engine ddp --precision fp16 --steps 8",
    "FSDP2": "--engine fsdp --precision bf16",
    "two rates under ZeRO-1": "--bias_lr 0.01 --stage 1",
    "two rates under ZeRO-2 in bf16": "--bias_lr 0.01 --precision bf16",
    "two rates under ZeRO-3": "--bias_lr 0.01 --stage 3",
    "two rates under DDP": "--bias_lr 0.01 --engine ddp",
    "vanishing gradients": "--model vanishing --width 16",
    "vanishing gradients in bf16": "--model vanishing --width 16 --depth 42 --precision bf16",
    "vanishing gradients under SGD": "--model vanishing --width 16 --depth 42 --optimizer SGD --engine ddp",
    "long": "--steps 30 --accumulation 12 --batch 1 --model dropout",
}
# The case, its verdict and origin, and words of its summary, cause or notes.
OTHERS = {
    "--slip no_sampler": ("differs", "your_code", "every rank reads the same samples"),
    "--slip scheduler_twice": ("differs", "your_code", "the scheduler is stepped twice"),
    "--slip zero_grad --stage 0": ("differs", "your_code", "only the last micro-batch counts"),
    "--slip late_weights": ("differs", "your_code", "its master weight was not"),
    "--engine ddp --slip no_sync": ("differs", "your_code", "not averaged over all ranks"),
    "--engine ddp --slip zero_grad": ("differs", "your_code", "gradients are not cleared"),
    "--stage 0 --precision bf16": ("differs", "deepspeed", "one step on zero gradients"),
    "--slip divide_twice": ("inconclusive", None, "divides each loss by 3"),
    "--engine ddp --slip discard": ("agrees", None, "counts for nothing"),
    "--slip plain_afterwards": ("agrees", None, "trains other weights without DeepSpeed"),
    "--slip plain_beside": ("cannot_test", "dsrepro", "a second optimizer"),
    "--slip killed": ("cannot_test", None, "2 ranks broke off after 2 steps"),
    "--slip abort": ("crashed", None, "Rank 0 aborted after"),
    "--slip edit --stage 0": ("cannot_test", "dsrepro", "changes the gradients itself"),
    "--engine ddp --slip edit": ("cannot_test", "dsrepro", "cannot follow what this script does"),
    "--slip second_engine": ("cannot_test", "dsrepro", "a second engine that trains"),
    "--optimizer Adafactor": ("cannot_test", "dsrepro", "the optimizer Adafactor"),
    "--slip raise": ("cannot_test", "your_code", "raised ValueError after 2 steps"),
}
UNLIKE = {
    "--seed 1": "batch",
    "--lr 0.002": "learning rate",
    "--bias_lr 0.01 --stage 1": "learning rate",
    "--decay 0.1": "update",
    "--clip 0.01": "clipping",
    "--slip divide_twice": "loss",
    "--slip hook": "reduced gradient",
    "--width 32": "model",
}
LOST = {
    "--model growing --precision fp16 --steps 24": (6, "3", "forward", 0),
    "--model root": (1, "3", "backward", 1),
}
ON_OLD = {
    "--slip by_hand": ("your_code", "only the last micro-batch counts"),
    "--slip second_pass": ("deepspeed", "issues/8224"),
    "--drive pipeline --stage 0": (
        "deepspeed",
        "in pipeline stage 0, the gradient is too small by a factor of 3",
    ),
    "--stage 0 --precision bf16": ("deepspeed", "gradients are not cleared"),
}


def recorded(folder, cases, device, release=None):
    cases = list(dict.fromkeys(cases))
    named = {f"run{n}": f"loop.py {case}" for n, case in enumerate(cases)}
    folders = record_all(folder, named, release, device=device)
    return dict(zip(cases, folders.values(), strict=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    return recorded(tmp_path_factory.mktemp("runs"), [*CORRECT.values(), *OTHERS, *UNLIKE, *LOST], device)


@pytest.fixture(scope="module")
def old_runs(tmp_path_factory, device):
    return recorded(tmp_path_factory.mktemp("old"), ON_OLD, device, "0.18.5")


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_run_agrees(runs, name, device):
    finding = compare(runs[CORRECT[name]])
    assert (finding.verdict, finding.non_finite) == ("agrees", None), finding.summary
    assert finding.records[0].run.device == device


def test_the_first_steps_are_judged_and_all_are_kept(runs):
    finding = compare(runs[CORRECT["long"]])
    steps = finding.records[0].steps
    assert "each of 24 compared updates" in finding.summary
    assert steps["lr"].tolist() == pytest.approx([1e-3 * 0.9**step for step in range(30)])
    assert (steps[["loss", "grad_norm", "step_ms"]] > 0).all(axis=None)


def test_an_overflow_that_a_lower_scale_cures_is_no_alarm(runs):
    assert compare(runs[CORRECT["GradScaler"]]).records[0].steps["skipped"].any()


@pytest.mark.parametrize("case", OTHERS)
def test_whose_fault_it_is_and_what_cannot_be_followed(runs, case):
    finding = compare(runs[case])
    assert (finding.verdict, finding.origin) == OTHERS[case][:2], finding.summary
    assert OTHERS[case][2] in " ".join([finding.summary, finding.cause or "", *finding.notes])
    assert not any(cause.shown_both_ways for cause in finding.causes)


@pytest.mark.parametrize("case", ON_OLD)
def test_a_real_defect_is_named(old_runs, case):
    finding = compare(old_runs[case])
    assert (finding.verdict, finding.origin) == ("differs", ON_OLD[case][0])
    assert finding.cause.startswith("Consistent with")
    assert ON_OLD[case][1] in finding.cause


@pytest.mark.parametrize("case", LOST)
def test_a_nan_is_traced_to_its_module_pass_and_rank(runs, case):
    finding = compare(runs[case])
    lost = finding.to_dict()["non_finite"]
    assert (lost["step"], lost["module"], lost["pass"], lost["rank"]) == LOST[case]
    assert (finding.verdict, lost["loss_scale_can_help"]) == ("inconclusive", False)
    if lost["pass"] == "forward":
        *_, before, last = (each["largest"] for each in lost["growth"])
        assert 5 < last / before < 20


@pytest.mark.parametrize(
    "name", ["DDP", "split otherwise", "unmanaged", "DDP in bf16", "ZeRO-3 in bf16", "FSDP2"]
)
def test_correct_twins_do_not_part(runs, name):
    found = compare(runs[""], runs[CORRECT[name]])
    assert found.verdict == "agrees", found.summary


@pytest.mark.parametrize("case", UNLIKE)
def test_the_stage_in_which_two_runs_part(runs, case):
    found = compare(runs[""], runs[case])
    assert (found.verdict, found.first_step, found.divergence.quantity) == ("differs", 1, UNLIKE[case])


def test_runs_that_cannot_be_judged_alone_are_still_compared(runs):
    unknown = runs["--optimizer Adafactor"]
    results = {check.name: check.result for check in compare(unknown).checks}
    assert (results["gradient"], results["update"]) == ("passed", "not_run")
    assert compare(unknown, unknown).verdict == "agrees"
    assert compare(runs[""], unknown).verdict == "differs"


def test_a_run_that_aborted_or_was_killed_agrees_with_no_other(runs):
    assert compare(runs[""], runs["--slip abort"]).verdict == "crashed"
    assert compare(runs[""], runs["--slip killed"]).verdict == "cannot_test"


def test_two_rates_under_zero_are_those_under_ddp(runs):
    found = compare(runs[CORRECT["two rates under DDP"]], runs[CORRECT["two rates under ZeRO-1"]])
    assert found.verdict == "agrees", found.summary


@pytest.mark.kernels
def test_fused_adam_counts_its_steps_by_group_after_a_resume(tmp_path, device):
    shared = "--optimizer FusedAdam --stage 0"
    folders = recorded(tmp_path, [f"{shared} --checkpoint saved", f"{shared} --resume saved"], device)
    for finding in map(compare, folders.values()):
        assert finding.verdict == "agrees", finding.summary
        assert finding.records[0].settings["optimizer"] == "FusedAdam"


def test_weights_that_fsdp_leaves_gathered_keep_their_names(runs):
    sharded, plain = (compare(runs[case]).records[0].measured for case in (CORRECT["FSDP2"], ""))
    assert sharded.sizes == plain.sizes


def test_a_fault_that_begins_later_is_found_in_bf16_too(runs):
    found = compare(runs[CORRECT["DDP in bf16"]], runs["--engine ddp --slip zero_grad"])
    assert (found.first_step, found.divergence.quantity, found.origin) == (2, "reduced gradient", "your_code")
    assert found.to_dict()["settings"]["precision"] == ["bf16", "fp32"]
