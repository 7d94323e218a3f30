"""The issue notebooks and the audit, at reduced size."""

import pytest

from caltech_sample import write_archive
from notebook_runs import answer, report
from support import assert_self_contained

pytestmark = pytest.mark.notebooks
SMALL = {
    966: {"rank_counts": 2, "steps": 2, "fused_adam": "false", "reproducer": "false"},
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
}
MARKS = {966: [pytest.mark.long]}
# The verdict at this size, and words of the key finding.
EXPECTED = {
    966: ("reproduced", "LAMB under ZeRO scales its update by shard"),
    2724: ("not_reproduced", "does not show the reported loss of accuracy"),
    # Two seeds cannot show the worse loss.
    4550: ("partly_reproduced", "does not average gradients over the GPUs"),
}
# Words from a question, with the answer that no noise can change.
CERTAIN = {
    966: dict.fromkeys(["ZeRO-3 crash", "is ZeRO-1 wrong", "is ZeRO-3 wrong", "is LAMB wrong"], "Yes"),
    2724: {"steps of 0.8.0": "Yes", "steps of the installed": "Yes"},
    4550: {
        "0.12.6, is a second GPU handled": "No",
        "0.16.2, is a second GPU handled": "Yes",
        "averaging the fp32 buffer mend": "Yes",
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
    assert result["verdict"] == verdict, result["headline"]
    assert key_finding in result["headline"]
    if issue in (966, 4550):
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
