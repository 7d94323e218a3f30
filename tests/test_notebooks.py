"""The five issue notebooks and the audit, in their full profiles at reduced size."""

import pytest

from caltech_sample import write_archive
from support import assert_report_is_whole, assert_self_contained, dsrepro, result_in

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
}
# Words from a question, with the verdict that no noise can change.
CERTAIN = {
    966: {
        "ZeRO-3 run": "crashed",
        "ZeRO-1 train": "differs",
        "ZeRO-3 clip": "differs",
        "LAMB train": "differs",
    },
    1436: {"'no DeepSpeed'": "agrees", "'offload, CPUAdam'": "agrees"},
    2724: {"steps of 0.8.0": "agrees", "steps of the installed": "agrees"},
    4550: {
        "averaged over the ranks": "differs",
        "0.16.2, any early step": "agrees",
        "same weights and Adam": "agrees",
    },
    5175: {"rewrite as many bytes": "differs", "loss unchanged": "agrees", "does 0.12.6 train": "agrees"},
}


@pytest.mark.parametrize(
    "issue", [pytest.param(each, marks=pytest.mark.xdist_group(str(each))) for each in SMALL]
)
def test_a_notebook_gives_a_whole_report_from_its_runs(tmp_path, browser, issue):
    given = SMALL[issue] | ({"images": write_archive(tmp_path)} if issue == 2724 else {})
    options = [word for name, value in given.items() for word in ("-p", f"{name}={value}")]
    ran = dsrepro("report", issue, *options, "--profile", "full", "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    (folder,) = (tmp_path / "reports").glob(f"{issue}_*")
    assert_report_is_whole(folder)
    result = result_in(folder)
    for words, verdict in CERTAIN[issue].items():
        assert [each["verdict"] for each in result["findings"] if words in each["question"]] == [verdict], (
            words
        )
    if issue in (966, 4550, 5175):
        assert any("Shown both ways" in (each["cause"] or "") for each in result["findings"])
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


def test_the_audit_finds_stage_0s_early_step_and_drafts_an_issue(tmp_path, browser):
    given = {"stages": 0, "precisions": "bf16", "rank_counts": 1, "coverings": 1, "steps": 4}
    given |= {"kernels": "false", "most_drafts": 1}
    options = [word for name, value in given.items() for word in ("-p", f"{name}={value}")]
    ran = dsrepro("report", "release_audit", *options, "--profile", "full", "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    folder = tmp_path / "reports/release_audit"
    assert_report_is_whole(folder)
    result = result_in(folder)
    assert result["verdict"] == "reproduced"
    assert "zero gradients" in result["table"]["rows"][0][1]
    assert (folder / "repro.py").read_text() in (folder / "draft_A.md").read_text()
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")
