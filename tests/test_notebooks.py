"""The issue notebooks and the audit, at reduced size."""

import json

import pytest

from caltech_sample import write_archive
from notebook_runs import answer, report
from predicting import SMALL_MODELS
from support import assert_self_contained

pytestmark = pytest.mark.notebooks
SMALL = {
    966: {"rank_counts": 2, "steps": 2, "fused_adam": "false", "reproducer": "false"},
    1436: {"model": "small", "forms": "generated", "precision": "fp32", "tokens": 16, "steps": 4, "pairs": 9},
    2724: {
        "model": "resnet18",
        "stages": 1,
        "size": 16,
        "batch": 4,
        "epochs": 1,
        "train_images": 16,
        "pairs": 9,
        "seeds": 2,
    },
    4550: {"seeds": 2, "steps": 12, "rank_counts": 2, "fused_adam": "false", "find_fix": "false"}
    | {"reproducer": "false"}
    | {"transformer_steps": 2, "transformer_seeds": 2, "transformer_width": 8},
    5175: {"model": "small", "pipeline_stages": 2, "tokens": 4, "pairs": 9, "steps": 2, "micro_batches": 2}
    | {"bad": "0.12.6", "sweep_over": "the ends"},
    7885: {"width": 16, "ranks": 1, "batch": 2, "tokens": 8, "steps": 3, "pairs": 9, "bad": "0.18.5"},
}
# 1436 compiles DeepSpeedCPUAdam.
MARKS = {966: [pytest.mark.long], 1436: [pytest.mark.kernels]}
# The verdict at this size, and words of the key finding. What rests on timing is settled by `SPEED`.
EXPECTED = {
    966: ("reproduced", "LAMB under ZeRO scales its update by shard"),
    1436: ("partly_reproduced", "Transfers between a GPU and the host cannot be measured"),
    2724: ("not_reproduced", "does not show the reported loss of accuracy"),
    # Two seeds cannot show the worse loss.
    4550: ("partly_reproduced", "does not average gradients over the GPUs"),
    5175: ("reproduced", "zeroes the bf16 gradients that it used to drop"),
    7885: ("reproduced", "Our tensors are tiny"),
}
# The timed question, and the verdict if nine pairs do not show that it is slower.
SPEED = {
    1436: ("offload slower than no DeepSpeed", "cannot_test"),
    5175: ("Is throughput lower", "partly_reproduced"),
    7885: ("Is a step slower", "cannot_test"),
}
# Words from a question, with the answer that no noise can change.
CERTAIN = {
    966: dict.fromkeys(["ZeRO-3 crash", "is ZeRO-1 wrong", "is ZeRO-3 wrong", "is LAMB wrong"], "Yes"),
    1436: {"'no DeepSpeed' take": "Yes", "'offload, CPUAdam' take": "Yes"},
    2724: {"steps of 0.8.0": "Yes", "steps of the installed": "Yes"},
    4550: {
        "0.12.6, is a second GPU handled": "No",
        "0.16.2, is a second GPU handled": "Yes",
        "averaging the fp32 buffer mend": "Yes",
    },
    5175: {"do more work": "Yes", "loss unchanged": "Yes", "does 0.12.6 train": "Yes"},
    7885: {
        "adds the work": "0.18.5",
        "do more": "In count_used_parameters_in_backward",
        "loss unchanged": "Yes",
    },
}


@pytest.mark.parametrize(
    "issue",
    [pytest.param(each, marks=[pytest.mark.xdist_group(str(each)), *MARKS.get(each, [])]) for each in SMALL],
)
def test_a_notebook_gives_its_verdict_and_a_whole_report(tmp_path, browser, issue):
    given = SMALL[issue] | ({"images": write_archive(tmp_path)} if issue == 2724 else {})
    folder, result = report(tmp_path, issue, given)
    assert {words: answer(result, words) for words in CERTAIN[issue]} == CERTAIN[issue]
    verdict, key_finding = EXPECTED[issue]
    if issue in SPEED and answer(result, SPEED[issue][0]) != "Yes":
        verdict = SPEED[issue][1]
    assert result["verdict"] == verdict, result["headline"]
    assert key_finding in result["headline"]
    if issue == 1436:
        for table in (each["table"] for each in result["fairness"]):
            wrappers = {row[0]: row[table["columns"].index("wrapper")] for row in table["rows"]}
            assert wrappers.pop("no DeepSpeed") == "none"
            assert set(wrappers.values()) == {"DeepSpeedEngine"}
    if issue in (966, 4550, 5175):
        assert any("Shown both ways" in (each["cause"] or "") for each in result["findings"])
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.xdist_group("4550")
def test_4550_on_a_fixed_release_is_not_reproduced(tmp_path):
    _, result = report(tmp_path, 4550, SMALL[4550] | {"release": "0.16.2"})
    assert answer(result, "On 0.16.2, do the weights on two GPUs part") == "No"
    assert result["verdict"] == "not_reproduced"
    assert "differ only by rounding" in result["headline"]


@pytest.mark.parametrize(
    ("issue", "given", "verdict", "words"),
    [
        pytest.param(
            7718,
            {"model": "small", "tokens": 16, "steps": 2, "later": "[]"},
            "reproduced",
            "only the last of the 4",
            marks=pytest.mark.front_ends,
        ),
        pytest.param(
            4932,
            {"model": "small", "tokens": 512, "steps": 1},
            "partly_reproduced",
            "hold wrong values",
            marks=pytest.mark.front_ends,
        ),
        pytest.param(
            643,
            {"model": "google/flan-t5-small", "tokens": 16, "batch": 2, "steps": 4},
            "reproduced",
            "DenseReluDense.wo",
            marks=pytest.mark.front_ends,
        ),
    ],
)
def test_a_notebook_that_watches_a_script(tmp_path, browser, issue, given, verdict, words):
    folder, result = report(tmp_path, issue, given)
    assert (result["verdict"], words in result["headline"]) == (verdict, True), result["headline"]
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.parametrize(
    ("issue", "given", "verdict", "words", "answers"),
    [
        (
            6667,
            {"stages": 2, "steps": 6, "newest": "false"},
            # gloo aborts, so a CPU cannot show the waiting itself.
            "partly_reproduced",
            "ZeRO-2 on 0.15.3 stops in the backward pass of step 3",
            {"plain PyTorch get to its end": "Yes", "blank picture train as plain PyTorch": "Yes"},
        ),
        (
            6791,
            {"width": 64, "steps": 8, "newest": "false"},
            "reproduced",
            "does not write the trained weights",
            {"by 0.16.0's script the": "No", "by 0.16.1's script the": "Yes", "a new checkpoint": "Yes"},
        ),
        (
            7188,
            {"steps": 4, "others": "[]"},
            "partly_reproduced",
            "As in the thread, that takes both settings",
            {"be overwritten": "Yes", "ZeRO-3, are": "Yes", "norm at 1.414": "Yes", "go NaN": "Not tested"},
        ),
        (
            7967,
            {"width": 16, "ranks": 1, "accumulation": 3, "steps": 4, "seeds": 2, "pairs": 9}
            | {"other_setups": "false", "lower_rate": "false"},
            "reproduced",
            "only the first and the last of 3 micro-batches count",
            {"0.19.0 with offload have the right": "Yes", "without offload have the right": "Yes"},
        ),
    ],
)
def test_a_notebook_shows_a_fault_and_its_remedy(tmp_path, browser, issue, given, verdict, words, answers):
    folder, result = report(tmp_path, issue, given)
    assert result["verdict"] == verdict, result["headline"]
    assert words in result["headline"]
    assert {question: answer(result, question) for question in answers} == answers
    kind = "pull request" if issue == 7967 else "issue"
    assert f"[DeepSpeed {kind} {issue}]" in (folder / "summary.md").read_text()
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


def test_3901_predicts_six_set_ups_and_then_really_runs_them(tmp_path, browser):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODELS[0]))
    folder, result = report(tmp_path, 3901, {"model": tmp_path, "ranks": 2, "tokens": 16, "steps": 2})
    columns, rows = result["table"]["columns"], result["table"]["rows"]
    predicted, measured = (columns.index(f"{how}, GiB of tensors") for how in ("predicted", "measured"))
    assert len(rows) == 6
    assert [row[predicted] for row in rows] == [row[measured] for row in rows]
    assert result["verdict"] == "partly_reproduced"
    assert "Speed needs GPUs" in result["headline"]
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.long
def test_the_audit_finds_stage_0s_early_step_and_drafts_an_issue(tmp_path, browser):
    given = {"stages": 0, "precisions": "bf16", "rank_counts": 1, "coverings": 1, "steps": 4}
    given |= {"kernels": "false", "most_drafts": 1}
    folder, result = report(tmp_path, "release_audit", given)
    assert (result["verdict"], result["label"]) == (
        "reproduced",
        f"{len(result['table']['rows'])} differences found",
    )
    assert "zero gradients" in result["table"]["rows"][0][0]
    assert (folder / "repro.py").read_text() in (folder / "draft_A.md").read_text()
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")
