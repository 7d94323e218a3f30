"""A verdict is earned: by named checks, over the whole run and the whole tensor, and safe to attach."""

import base64
import gzip
import json

import numpy as np
import pytest
import torch

from dsrepro import check, compare, watch
from dsrepro.contract.grid import Depth, depth_of, is_kept, lean_resolution
from dsrepro.display import terminal
from dsrepro.values.checks import CHECK_NAMES
from forked import SCRIPTS, record_all
from measuring import torchrun
from support import BASE, stage

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("checks")
QUICK = [
    *("late", "late unwrapped", "rows weights", "rows update 0", "unfreeze before", "unfreeze after"),
    *("1:private_rows 8", "1:private_rows 64", "1:accumulate 8 8", "1:accumulate 8 64", "1:accumulate 1 1"),
    "1:accumulate 8 70",
]
ASIDE = {
    "aside empty": ("agrees", None, "match plain PyTorch"),
    "aside max_norm": ("differs", None, "changes weights within a step"),
    "aside max_norm 2": ("differs", "your_code", "its master weight was not"),
    "aside hook 2": ("differs", None, "hooks its optimizer"),
    "aside resets 2": ("agrees", None, "state was changed just before step 4"),
    "aside forgets 2": ("inconclusive", None, "5 of the steps that were read begin with other moments"),
}
MORE = [
    *ASIDE,
    *("1:deep forward", "1:deep growing", "1:deep backward"),
    *(
        "late_schedule",
        "rows none",
        "rows none 3 bf16",
        "rows gradient 0",
        "rows weights 0",
        "rows weights 3",
    ),
    *(
        "rows weights 2 bf16",
        "autocast",
        "autocast bfloat16",
        "autocast float16 2 0",
        "autocast float16 2 0 4",
        "autocast bfloat16 3",
    ),
    *(
        "two_outputs",
        "two_outputs detached",
        "two_outputs engine.backward",
        "nan_gradient",
        "top_k",
        "autocast float16",
    ),
]


def recorded(folder, cases, release=None):
    def script(case):
        ranks, _, words = case.rpartition(":")
        return f"{ranks or 2}:small_faults.py {words}"

    return record_all(folder, {case.rpartition(":")[2]: script(case) for case in cases}, release)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("runs"), QUICK)


@pytest.fixture(scope="module")
def more_runs(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("more"), MORE)


def results_of(finding):
    return {each.name: each.result for each in finding.checks if each.result != "not_run"}


def scope_of(finding, name):
    return next(each.scope for each in finding.checks if each.name == name)


def test_check_lists_every_check_and_how_each_rank_ended():
    finding = check(BASE)
    made = ("data", "forward", "gradient", "update", "replicas", "collectives", "ending")
    assert (finding.verdict, results_of(finding)) == ("agrees", dict.fromkeys(made, "passed"))
    assert "Not checked: loading, streams, saving." in finding.summary
    printed = json.loads(json.dumps(terminal.as_object(finding)))
    assert [each["name"] for each in printed["checks"]] == list(CHECK_NAMES)
    assert printed["ending"] == [
        {"rank": rank, "how": "finished", "step": 4, "error": None, "collective": None, "calls": []}
        for rank in (0, 1)
    ]
    assert "passed   gradient: In steps 1 to 4. Every element counts" in terminal.as_text(finding)


@slow
@pytest.mark.parametrize("case", ASIDE)
def test_what_a_script_does_aside_is_neither_hidden_nor_put_on_deepspeed(more_runs, case):
    verdict, origin, words = ASIDE[case]
    finding = compare(more_runs[case])
    assert (finding.verdict, finding.origin) == (verdict, origin)
    assert words in finding.summary


@slow
@pytest.mark.parametrize(
    ("fault", "module", "words"),
    [
        ("forward", "9", "first shows in the output of 9, on rank 0. Only outer modules were traced"),
        ("growing", "9.2", "arises in the forward pass of 9.2"),
        ("backward", None, "in the backward pass on rank 0, which was not traced in that step"),
    ],
)
def test_a_late_nan_in_a_large_model_is_traced_as_finely_as_its_step_was(more_runs, fault, module, words):
    finding = compare(more_runs[f"deep {fault}"])
    assert (finding.verdict, finding.non_finite.step, finding.non_finite.module) == (
        "inconclusive",
        40,
        module,
    )
    assert words in finding.summary


@slow
def test_following_memory_switches_compiling_off_and_says_so(tmp_path):
    command = [*torchrun(1), SCRIPTS / "small_faults.py", "compiled"]
    finding = watch(list(map(str, command)), out=tmp_path / "recording", memory=True)
    assert finding.verdict == "agrees", finding.summary
    assert any("switches torch.compile off" in note for note in finding.notes)


def never_reduce(training):
    training.engine.module.allreduce_gradients = lambda: None


def test_a_fault_fails_its_own_checks_and_no_others():
    results = results_of(check(stage(0, hooks=[never_reduce]), causes=False))
    assert (results["gradient"], results["replicas"]) == ("failed", "failed")
    assert (results["data"], results["update"], results["ending"]) == ("passed", "passed", "passed")


def raise_on_rank_1(training):
    training.before_backward = lambda loss, batch: loss * (1 / ((batch.rank, batch.step) != (1, 3)))


def test_a_run_that_fails_has_made_no_check_but_its_ending():
    finding = check(BASE.but(hooks=[raise_on_rank_1]))
    assert results_of(finding) == {"ending": "failed"}
    assert (finding.ending[1].how, finding.ending[1].step) == ("raised", 2)


def test_a_watched_run_says_which_steps_were_read_and_what_was_not_checked(runs):
    finding = compare(runs["late"])
    assert finding.verdict == "agrees"
    assert "Not checked: loading, streams, saving." in finding.summary
    assert scope_of(finding, "gradient").startswith("In steps 1 to 24, 35, 36, 53, 54, 80 and 81.")
    assert "in each of 110 steps" in scope_of(finding, "replicas")


def test_ranks_that_part_between_two_detailed_steps_are_placed(runs):
    finding = compare(runs["late unwrapped"])
    assert (finding.verdict, finding.first_step, finding.origin) == ("differs", 101, "your_code")
    assert results_of(finding)["replicas"] == "failed"


@slow
def test_a_schedule_is_held_against_the_config_in_every_step(more_runs):
    finding = compare(more_runs["late_schedule"])
    assert (finding.verdict, finding.first_step, finding.divergence.quantity) == (
        "differs",
        42,
        "learning rate",
    )


@pytest.mark.parametrize(
    ("case", "step", "failed"),
    [
        ("rows weights", 2, "forward"),
        ("rows update 0", 1, "update"),
        pytest.param("rows gradient 0", 1, "gradient", marks=slow),
        pytest.param("rows weights 0", 2, "update", marks=slow),
        pytest.param("rows weights 3", 2, "update", marks=slow),
        pytest.param("rows weights 2 bf16", 2, "forward", marks=slow),
    ],
)
def test_two_rows_of_a_large_matrix_count(request, case, step, failed):
    finding = compare(request.getfixturevalue("runs" if case in QUICK else "more_runs")[case])
    assert (finding.verdict, finding.first_step, finding.divergence.tensor) == ("differs", step, "2.weight")
    assert [name for name, result in results_of(finding).items() if result == "failed"] == [failed]


def test_a_weight_that_was_frozen_at_the_start_gets_no_update(runs):
    before = compare(runs["unfreeze before"])
    assert (before.verdict, before.first_step, before.origin) == ("differs", 5, "deepspeed")
    assert "0.weight is unfrozen and gets no update" in before.summary
    assert compare(runs["unfreeze after"]).verdict == "agrees"


@slow
@pytest.mark.parametrize(
    "case",
    [
        *(
            "rows none",
            "rows none 3 bf16",
            "autocast bfloat16",
            "autocast float16 2 0",
            "autocast float16 2 0 4",
            "autocast bfloat16 3",
        ),
        "two_outputs detached",
        "two_outputs engine.backward",
    ],
)
def test_the_correct_twins_agree(more_runs, case):
    finding = compare(more_runs[case])
    assert finding.verdict == "agrees", finding.summary


@slow
def test_outputs_that_depend_on_each_other_are_the_cause(more_runs):
    finding = compare(more_runs["two_outputs"])
    assert (finding.verdict, finding.origin, finding.causes[0].kind) == (
        "differs",
        "deepspeed",
        "dependent outputs",
    )


@slow
def test_autocast_is_judged_by_itself_and_against_fp32(more_runs, tmp_path):
    assert compare(more_runs["autocast"], more_runs["autocast bfloat16"]).verdict == "agrees"
    old = recorded(tmp_path, ["autocast", "autocast bfloat16"], "0.17.4")
    assert compare(old["autocast bfloat16"]).verdict == "differs"
    found = compare(*old.values())
    assert "The ratio is 65536, which equals the loss scale of autocast bfloat16" in found.summary
    assert "autocast bfloat16 is off" in found.summary


@slow
def test_zero_clips_the_scaled_gradient_under_autocast_in_fp16(more_runs):
    finding = compare(more_runs["autocast float16"])
    assert (finding.verdict, finding.origin) == ("differs", "deepspeed")
    assert "the norm for clipping is too large by the loss scale" in finding.cause
    assert compare(more_runs["autocast float16 2 0 4"]).records[0].steps["skipped"].any()


@slow
def test_a_gradient_that_is_not_finite_is_applied_or_skipped(more_runs, tmp_path):
    applied = compare(recorded(tmp_path, ["nan_gradient"], "0.19.2")["nan_gradient"])
    skipped = compare(more_runs["nan_gradient"])
    assert "The step was applied, and spoiled the weights." in applied.summary
    assert (
        "The step was skipped, and the weights stayed finite. Training went on for 3 steps."
        in skipped.summary
    )
    assert [results_of(each)["update"] for each in (applied, skipped)] == ["failed", "passed"]


@slow
def test_two_releases_part_in_the_gate(more_runs, tmp_path):
    old = recorded(tmp_path, ["top_k"], "0.18.9")["top_k"]
    found = compare(old, more_runs["top_k"])
    assert (found.verdict, found.divergence.tensor) == ("differs", "moe.deepspeed_moe.gate")
    before, after = (each.measured.experts_per_token["moe.deepspeed_moe.gate"] for each in found.records)
    assert before < 1.5 < 2.5 < after <= 3


@pytest.mark.parametrize("right", ["accumulate 8 8", "accumulate 1 1"])
def test_a_ratio_is_named_with_the_run_that_is_off(runs, right):
    for pair in ([right, "accumulate 8 64"], ["accumulate 8 64", right]):
        summary = compare(*(runs[name] for name in pair)).summary
        assert "The ratio is 8, which equals the accumulation" in summary
        assert "accumulate 8 64 is off: its loss is 8 times too small" in summary
    assert "8 times too small" in compare(runs["accumulate 8 64"]).summary
    assert "too small" not in compare(runs[right]).summary


def test_a_loss_that_counts_a_few_labels_too_many_is_still_seen_to_be_divided_twice(runs):
    assert "8 times too small" in compare(runs["accumulate 8 70"]).summary


def numbers_in(value, key=""):
    """These are all that a file holds, whether written out or packed."""
    if isinstance(value, dict):
        return [number for name, each in value.items() for number in numbers_in(each, name)]
    if isinstance(value, list):
        return [number for each in value for number in numbers_in(each, key)]
    if isinstance(value, str) and key in ("weights", "gradient", "sums", "sketch") and len(value) > 4:
        return np.frombuffer(base64.b64decode(value), "<f4").tolist()
    return [value] if isinstance(value, float) else []


@pytest.mark.parametrize("width", [8, 64])
def test_no_element_of_a_sample_a_weight_or_a_gradient_is_left(runs, width):
    folder = runs[f"private_rows {width}"]
    assert compare(folder).verdict == "agrees"
    assert sorted(path.name for path in folder.iterdir()) == ["recording.json", "results.json.gz"]
    results = json.loads(gzip.decompress((folder / "results.json.gz").read_bytes()))
    kept = np.abs([each for each in numbers_in(results["measured"] | {"points": []}) if each not in (0, 1)])
    elements = torch.load(folder.with_name(f"elements{width}.pt")).abs().numpy()
    assert not np.isclose(kept[:, None], elements, rtol=1e-6, atol=0).any()
    assert len(kept) < len(elements) / 10


@pytest.mark.parametrize(("tensors", "ranks"), [(300, 2), (300, 256), (20_000, 1)])
def test_a_million_steps_leave_few_lines_and_the_gaps_widen(tensors, ranks):
    resolution = lean_resolution(tensors, ranks)
    starts = [step for step in range(1, 20_000) if depth_of(step, resolution) == Depth.WHOLE]
    assert 8 < len(starts) < 40
    assert starts[-1] > 20_000 / 4
    assert sum(is_kept(step, ranks) for step in range(1, 10**6)) * ranks < 250_000


@slow
def test_thousands_of_tensors_get_a_verdict_and_a_small_file(tmp_path):
    folder = recorded(tmp_path, ["1:many 3000 6"])["many 3000 6"]
    assert compare(folder).verdict == "agrees"
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1_000_000
