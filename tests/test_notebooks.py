"""The issue notebooks and the audit, at reduced size."""

import pytest

from notebook_runs import answer, report
from support import assert_self_contained

pytestmark = pytest.mark.notebooks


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
    ],
)
def test_a_notebook_shows_a_fault_and_its_remedy(tmp_path, browser, issue, given, verdict, words, answers):
    folder, result = report(tmp_path, issue, given)
    assert result["verdict"] == verdict, result["headline"]
    assert words in result["headline"]
    assert {question: answer(result, question) for question in answers} == answers
    assert f"[DeepSpeed issue {issue}]" in (folder / "summary.md").read_text()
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
