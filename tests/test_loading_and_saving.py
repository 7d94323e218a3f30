"""What a watched script loads, saves and resumes, and the slips that keep it from training."""

import json

import pytest

from dsrepro import Run, check, compare
from forked import record_all, save_tiny_llama
from support import CONFIG

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("loading and saving")]
# The check that fails, the kind of cause, and words of the summary.
SLIPS = {
    "prefix ddp": ("loading", "keys not loaded", "the keys have another prefix"),
    "strangers 2": ("loading", "keys not loaded", "trains from its initial weights"),
    "gathered 3": ("loading", "model copy not loaded", "modifier_rank=0"),
    "late_load 2 bf16": ("loading", "master copy not loaded", "before deepspeed.initialize"),
    "state_dict 3": ("saving", "empty tensors", "in place of 6 of 6 tensors"),
    "early_copy ddp": ("saving", "untrained weights saved", "the values from before training"),
    "idle ddp": ("update", "frozen weights", "Nothing trains"),
}
OTHERS = [
    *("unbroken 3", "resume 3", "resume 3 no_optimizer", "unbroken ddp", "resume ddp", "resume ddp right"),
    *("new_head ddp", "best ddp", "head ddp", "another ddp", "another ddp right", "export 3"),
    *("unlabelled ddp", "unlabelled ddp right"),
]
# The verdict, and the kind of cause.
SECOND_LIVES = {
    "lost 2": ("differs", "scheduler not loaded"),
    "kept 2 freed": ("agrees", None),
    "offset 1": ("agrees", None),
    "config 3": ("agrees", None),
    "kept 2 unlike": ("cannot_test", None),
}
UNDER_TRAINER = {
    "right": "--out ../out",
    "resumed": "--out ../out --resume",
    "unwrapped": "--slip unwrapped",
    "shift": "--slip shift",
    "tokens": "--slip tokens",
    "eval": "--slip eval --dropout 0.1",
    "eval without dropout": "--slip eval",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    cases = [*SLIPS, *(f"{case} right" for case in SLIPS), *OTHERS]
    named = {case: f"load_and_save.py {case}" for case in cases}
    named |= {case: f"second_life.py {case}" for case in SECOND_LIVES}
    return record_all(tmp_path_factory.mktemp("runs"), named, device=device)


@pytest.fixture(scope="module")
def lives(tmp_path_factory, device):
    work = tmp_path_factory.mktemp("lives")
    save_tiny_llama(work / "llama")
    named = {name: f"whole_life.py trainer ../llama {flags}" for name, flags in UNDER_TRAINER.items()}
    return record_all(work / "runs", named, device=device)


def results(finding):
    return {check.name: check.result for check in finding.checks}


@pytest.mark.parametrize("case", SLIPS)
def test_a_slip_is_the_scripts_and_its_twin_agrees(runs, case):
    name, kind, words = SLIPS[case]
    finding = compare(runs[case])
    assert (finding.verdict, finding.origin) == ("differs", "your_code"), finding.summary
    assert (results(finding)[name], [cause.kind for cause in finding.causes]) == ("failed", [kind])
    assert words in finding.summary

    twin = compare(runs[f"{case} right"])
    assert (twin.verdict, results(twin)[name]) == ("agrees", "passed"), twin.summary


def test_a_cause_takes_a_capital_unless_it_starts_with_a_name(runs):
    assert compare(runs["strangers 2"]).cause.startswith("No key that load_state_dict was given")
    assert compare(runs["prefix ddp"]).cause.startswith("load_state_dict left out")


def test_a_batch_with_no_labels_is_named_as_the_cause_of_a_nan(runs):
    assert results(compare(runs["unlabelled ddp"]))["data"] == "failed"
    assert compare(runs["unlabelled ddp right"]).verdict == "agrees"


def test_a_new_head_is_a_note(runs):
    finding = compare(runs["new_head ddp"])
    assert (finding.verdict, results(finding)["loading"]) == ("agrees", "passed")
    assert any("Nothing was loaded into head.weight and head.bias" in note for note in finding.notes)


@pytest.mark.parametrize(
    ("case", "verdict", "saving"),
    [
        ("best ddp", "agrees", "not_run"),
        ("head ddp", "agrees", "not_run"),
        ("another ddp", "inconclusive", "not_run"),
        ("another ddp right", "agrees", "passed"),
        ("export 3", "agrees", "passed"),
        ("new_head ddp", "agrees", "not_run"),
    ],
)
def test_saving_passes_only_if_the_trained_weights_were_written(runs, case, verdict, saving):
    finding = compare(runs[case])
    assert (finding.verdict, results(finding)["saving"]) == (verdict, saving), finding.summary


@pytest.mark.parametrize(
    ("unbroken", "resumed", "verdict"),
    [
        ("unbroken 3", "resume 3", "agrees"),
        ("unbroken 3", "resume 3 no_optimizer", "differs"),
        ("unbroken ddp", "resume ddp right", "agrees"),
        ("unbroken ddp", "resume ddp", "differs"),
    ],
)
def test_a_resumed_run_is_lined_up_by_step(runs, unbroken, resumed, verdict):
    for pair in ((unbroken, resumed), (resumed, unbroken)):
        finding = compare(*(runs[name] for name in pair))
        assert finding.verdict == verdict, finding.summary


def test_a_resume_that_leaves_the_optimizer_out_does_not_agree(runs):
    finding = compare(runs["resume 3 no_optimizer"])
    assert finding.verdict == "inconclusive"
    assert "its moments start afresh" in finding.summary


@pytest.mark.parametrize("case", SECOND_LIVES)
def test_an_engine_that_resumes_goes_on_with_the_recording(runs, case):
    verdict, kind = SECOND_LIVES[case]
    finding = compare(runs[case])
    assert finding.verdict == verdict, finding.summary
    assert [cause.kind for cause in finding.causes] == ([kind] if kind else [])
    assert len(finding.records[0].steps) == (5 if "unlike" in case else 9)
    if verdict == "agrees":
        assert {results(finding)[each] for each in ("loading", "saving", "update")} == {"passed"}


def test_a_whole_life_under_trainer_passes_each_check_that_it_meets(lives):
    for name in ("right", "resumed"):
        finding = compare(lives[name])
        assert finding.verdict == "agrees", finding.summary
        assert {results(finding)[each] for each in ("loading", "saving", "collectives")} == {"passed"}
    assert compare(lives["right"], lives["resumed"]).verdict == "agrees"


@pytest.mark.parametrize(("name", "words"), [("unwrapped", "goes round DDP"), ("eval", "evaluation mode")])
def test_a_slip_under_trainer_is_the_scripts(lives, name, words):
    finding = compare(lives[name])
    assert (finding.verdict, finding.origin) == ("differs", "your_code"), finding.summary
    assert words in finding.summary


def test_evaluation_mode_that_changes_nothing_is_no_fault(lives):
    assert compare(lives["eval without dropout"]).verdict == "agrees"


@pytest.mark.parametrize(("name", "words"), [("shift", "labels differ"), ("tokens", "num_items_in_batch")])
def test_compare_names_a_slip_in_the_loss(lives, name, words):
    finding = compare(lives["right"], lives[name])
    assert finding.verdict == "differs"
    assert words in f"{finding.summary} {finding.cause}"


@pytest.mark.parametrize(("release", "saving"), [("0.16.0", "failed"), ("0.16.1", "passed")])
def test_check_exports_as_zero_to_fp32_does(release, saving):
    config = CONFIG | {"zero_optimization": {"stage": 3}}
    run = Run(config=config, ranks=2, steps=4, resume_at=2, resume_from="fp32 export", device="cpu")
    finding = check(run.but(release=release))
    assert results(finding)["saving"] == saving, finding.summary
    assert [cause.kind for cause in finding.causes] == (["wrong export"] if saving == "failed" else [])


def test_a_watched_script_can_name_its_config_and_free_what_it_saved(tmp_path):
    record_all(tmp_path, {"unharmed": f"1:unharmed.py {tmp_path / 'seen.json'}"})
    assert json.loads((tmp_path / "seen.json").read_text()) == {"batch": 3, "freed": True}
