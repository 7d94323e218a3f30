"""The audit's levels on real DeepSpeed: ways of driving backward and of resuming, and what they show."""

import subprocess
import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, Run, check, check_each
from dsrepro.contract.job import BACKWARD_WAYS
from dsrepro.experiments.audit.groups import draft, group
from dsrepro.experiments.audit.pairs import Combinations, pairs_in
from dsrepro.experiments.audit.parts import CONFIG, parts_of
from dsrepro.experiments.audit.survey import needed_levels
from mutations import mutations_of
from support import BASE, stage

USUAL = Run(config=CONFIG, device="cpu", steps=4)


@pytest.mark.parametrize("seed", range(3))
def test_each_16_bit_optimizer_is_audited_with_clipping_and_with_accumulation(seed):
    part = part_named("16-bit optimizer")
    runs = list(map(part.run_for, part.combinations.cover(seed)))

    def wrappers_with(is_set):
        return {
            (run.precision, run.config["zero_optimization"]["stage"], run.pipeline_stages)
            for run in runs
            if is_set(run.config)
        }

    every = {("fp16", 0, 1), ("bf16", 0, 2), *(("bf16", number, 1) for number in range(4))}
    assert wrappers_with(lambda config: config["gradient_clipping"]) == every
    assert wrappers_with(lambda config: config["gradient_accumulation_steps"] > 1) == every
    assert wrappers_with(lambda config: "data_types" in config) == {
        ("bf16", number, 1) for number in (1, 2, 3)
    }


@pytest.mark.parametrize("resume_from", ["checkpoint", "fewer ranks"])
def test_a_crash_before_the_run_resumes_has_a_verdict(resume_from):
    run = stage(1, workload="habits", options={"returns": "dataclass"}, backward="loss", steps=6)
    found = check(run.but(resume_at=3, resume_from=resume_from))
    assert (found.verdict, found.origin, found.records[0].failed_step) == ("crashed", "deepspeed", 1)


def test_a_part_with_nothing_to_vary_is_left_out():
    assert [part.name for part in parts_of(USUAL, precisions=["fp32"], scripts=False, rank_counts=[1])] == [
        "Config",
        "Streams",
    ]


def part_named(name, **choices):
    return next(part for part in parts_of(USUAL, **choices) if part.name == name)


@pytest.mark.parametrize("seed", range(3))
def test_each_neutral_setting_is_audited_at_each_stage_that_has_it(seed):
    setups = part_named("Neutral settings", kernels=True).combinations.cover(seed)
    everywhere = {(setting, number) for setting in ("autocast", "AutoTP", "Ulysses") for number in range(4)}
    assert {(each["setting"], each["stage"]) for each in setups} == everywhere | {("hpZ", 3), ("NVMe", 3)}
    assert "NVMe" not in part_named("Neutral settings").factors["setting"]


@pytest.mark.slow
def test_the_audit_finds_that_dependent_outputs_are_divided_twice():
    part = part_named("Outputs")
    setups = {setup["stage"]: setup for setup in part.combinations.cover()}
    found = check_each({number: part.run_for(setup) for number, setup in setups.items()})
    assert {number: each.verdict for number, each in found.items()} == {2: "differs", 3: "agrees"}
    (cause,) = found[2].causes
    assert (cause.kind, cause.shown_both_ways) == ("dependent outputs", True)
    needed = needed_levels(part, setups[2], found[2].records[0])
    assert needed == {"returns": "loss and logits", "loop": "loss", "accum.": 3}
    assert check(part.run_for(setups[2]).but(backward="engine")).verdict == "agrees"


@pytest.mark.slow
def test_a_setting_that_changes_the_run_is_grouped_and_drafted():
    part = part_named("Neutral settings")
    setups = [part.plainest | {"stage": number, "precision": "fp16"} for number in (1, 2)]
    found = check_each(dict(enumerate(map(part.run_for, setups))))
    (only,) = group(list(zip(setups, found.values(), strict=True)))
    assert only.title == "torch_autocast changes the gradient norm"
    assert "It reaches the weights" in draft(only, "No script.")
    needed = needed_levels(part, setups[1], found[1].records[0])
    assert needed == {"stage": 2, "precision": "fp16", "setting": "autocast"}


def test_each_way_of_driving_backward_agrees():
    runs = {way: stage(1, backward=way, steps=2) for way in BACKWARD_WAYS if way != "engine"}
    assert {way: each.verdict for way, each in check_each(runs).items()} == dict.fromkeys(runs, "agrees")


def test_an_unmanaged_engine_without_zero_is_judged_by_its_reduced_norm():
    run = stage(0, steps=2).with_config({"managed_gradient_accumulation": False, "gradient_clipping": 0.01})
    assert check(run).verdict == "agrees"


def never_step(training):
    training.engine.module.step = lambda: None


def test_an_update_that_never_comes_is_not_called_a_nan():
    found = check(BASE.but(hooks=[never_step], steps=1), causes=False)
    assert (found.verdict, found.non_finite) == ("differs", None)
    assert "NaN" not in found.summary


@pytest.mark.slow
def test_a_run_resumes_through_each_export_and_on_fewer_ranks():
    ways = ("fp32 export", "16-bit export", "fewer ranks")
    runs = {
        (number, way): stage(number, precision="bf16", resume_at=2, resume_from=way)
        for number in (2, 3)
        for way in ways
    }
    assert {name: each.verdict for name, each in check_each(runs).items()} == dict.fromkeys(runs, "agrees")


def spoil_the_export(training):
    import torch

    save = training.engine.module.save_16bit_model

    def save_doubled(folder, name):
        save(folder, name)
        if training.rank == 0:
            path = f"{folder}/{name}"
            torch.save({key: 2 * value for key, value in torch.load(path).items()}, path)

    training.engine.module.save_16bit_model = save_doubled


@pytest.mark.slow
def test_a_wrong_export_shows_in_the_first_step_after_it():
    run = stage(3, resume_at=2, resume_from="16-bit export", hooks=[spoil_the_export])
    found = check(run, causes=False)
    assert (found.verdict, found.first_step) == ("differs", 3)


@pytest.mark.slow
def test_frozen_weights_missing_from_an_export_need_only_three_levels():
    saving = parts_of(USUAL)[2]
    needed = {"stage": 1, "model": "LoRA", "resume": "fp32 export"}
    setup = saving.plainest | needed | {"groups": 2, "buckets": "small"}
    found = check(saving.run_for(setup))
    assert (found.verdict, found.origin) == ("crashed", "deepspeed")
    assert "lack tensors" in found.summary
    assert needed_levels(saving, setup, found.records[0]) == needed


@pytest.mark.slow
def test_what_a_release_lacks_is_left_out_of_the_audit_and_refused_by_name():
    old = USUAL.but(release="0.18.2")
    assert {"loss", "coalesced", "unmanaged"}.isdisjoint(parts_of(old)[1].factors["loop"])
    assert "boundary" in parts_of(old)[1].factors["loop"]
    found = check(stage(1, release="0.18.2", backward="coalesced"))
    assert found.verdict == "cannot_test"
    assert "backward='coalesced'" in found.summary


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backward": "lose"}, "loss"),
        ({"resume_from": ["export"]}, "resume_from"),
        ({"backward": "loss", "engine": "accelerate"}, "drive backward themselves"),
        ({"resume_at": 2, "resume_from": "fewer ranks", "ranks": 1}, "at least 2"),
        ({"resume_at": 2, "resume_from": "fp32 export", "pipeline_stages": 2}, "only from a checkpoint"),
    ],
)
def test_a_way_that_cannot_be_is_refused(fields, words):
    with pytest.raises(BadInput, match=words):
        BASE.but(**fields)


def test_too_many_combinations_to_list_are_still_covered():
    combinations = Combinations({name: range(4) for name in "abcdefghijk"}, lambda setup: True)
    assert len(pairs_in(combinations.cover())) == 55 * 16


def test_a_mutation_changes_one_line_and_still_compiles():
    source = "def f(é, b):\n    print(b + 1)\n    if é < b:\n        b /= 2\n"
    found = mutations_of(source)
    assert {line: {each.after.strip() for each in own} for line, own in found.items()} == {
        3: {"if not (é < b):", "if é <= b:"},
        4: {"b *= 2", "pass", "b /= 3"},
    }
    for mutation in found[3] + found[4]:
        compile(mutation.applied_to(source), "mutant", "exec")


@pytest.mark.slow
@pytest.mark.long
def test_the_script_for_a_dataclass_fails_and_its_neighbour_passes():
    script = Path(__file__).parents[1] / "defects/dataclass_output.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1", script]
    bad, good = (
        subprocess.run([*launcher, kind, "1"], capture_output=True, text=True, check=False)
        for kind in ("dataclass", "namedtuple")
    )
    assert "KeyError: 0" in bad.stderr
    assert (bad.returncode, good.returncode) == (1, 0)
