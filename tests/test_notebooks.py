"""The issue notebooks and the audit, at reduced size."""

import pytest

from notebook_runs import report
from support import assert_self_contained

pytestmark = pytest.mark.notebooks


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
