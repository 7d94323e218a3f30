"""Whole reports: the real notebooks at reduced size, failures, and hostile text."""

from pathlib import Path

import pytest

from caltech_sample import write_archive
from dsrepro import make_reports
from dsrepro.report import summary
from support import assert_self_contained, dsrepro, result_in, write_notebook

FILES = {"report.html", "summary.md", "summary.png", "result.json", "executed.ipynb"}
RESNET, ADAM, NEW = "2724_resnet_accuracy_and_speed", "4550_adam_on_two_gpus", "12_investigation"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    home = tmp_path_factory.mktemp("work")
    given = {"seeds": 2, "steps": 12, "rank_counts": 2, "transformer_steps": 2, "fused_adam": "false"}
    given |= {"images": write_archive(home), "model": "resnet18", "stages": 1, "size": 16, "batch": 4}
    given |= {"epochs": 1, "train_images": 16, "pairs": 9, "transformer_seeds": 2, "transformer_width": 8}
    assert dsrepro("new", 12, cwd=home).returncode == 0
    options = [word for name, value in given.items() for word in ("-p", f"{name}={value}")]
    ran = dsrepro("report", *options, "--profile", "full", "--device", "cpu", cwd=home)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return home / "reports"


@pytest.mark.parametrize("name", [RESNET, ADAM, NEW])
def test_a_report_has_its_files_and_nothing_private(reports, name):
    assert {path.name for path in (reports / name).iterdir()} == FILES
    result = result_in(reports / name)
    assert result["format"] == 1
    assert result["verdict"] in ("reproduced", "partly_reproduced", "not_reproduced", "cannot_test")
    assert all({"question", "verdict", "summary"} <= finding.keys() for finding in result["findings"])
    assert result["provenance"]["deepspeed"]
    assert "not confirmed on CUDA" in (reports / name / "summary.md").read_text()
    for file in FILES - {"summary.png"}:
        text = (reports / name / file).read_text()
        assert str(reports.parent) not in text
        assert str(Path(__file__).parents[1]) not in text


@pytest.mark.parametrize("name", [RESNET, ADAM, NEW])
def test_no_request_leaves_a_report(reports, browser, name):
    text = assert_self_contained(browser, reports / name / "report.html")
    assert result_in(reports / name)["headline"] in text
    assert "import pandas" not in text, "code is folded"
    assert "Was it fair?" in text


def test_the_index_lists_every_report(reports, browser):
    text = assert_self_contained(browser, reports / "index.html")
    assert all(result_in(reports / name)["title"] in text for name in (RESNET, ADAM, NEW))


def verdicts(folder):
    return {finding["question"]: finding["verdict"] for finding in result_in(folder)["findings"]}


def test_findings_come_from_the_runs(reports):
    assert result_in(reports / NEW)["verdict"] == "not_reproduced"
    assert verdicts(reports / RESNET)["Are DeepSpeed's steps the ones that plain PyTorch takes?"] == "agrees"
    assert verdicts(reports / RESNET)["Does a faithful port learn as fast as plain PyTorch?"] == "agrees"
    assert verdicts(reports / ADAM)["Do both ranks hold the same weights and Adam state?"] == "agrees"
    assert "2 seeds" in result_in(reports / ADAM)["headline"]


def test_too_few_gpus_under_cuda_gives_a_cannot_test_report(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcomes = make_reports(4550, device="cuda", out=tmp_path)
    assert outcomes["verdict"].tolist() == ["cannot_test"]
    assert "needs 2 GPUs" in result_in(tmp_path / ADAM)["headline"]


HOSTILE = "<img src=//localhost/x><script>1</script> @someone ![a](b) $x$ | #12"
CONCLUDE = """
import pandas as pd
from dsrepro import Finding, Study, plots
study = Study(1, text)
display(study.finding(Finding(text, "agrees", text, cause=text, table=pd.DataFrame({text: [text]}))))
print(text)
figure = plots.lines(pd.DataFrame({"arm": text, "x": [1, 2], "y": [1, 2]}), "x", "y", text, text, text)
table = pd.DataFrame({text: [text]})
study.conclude("cannot_test", text, next_action=text, figure=figure, table=table, limits=[text])
"""


@pytest.fixture(scope="module")
def after_a_failure(tmp_path_factory):
    home = tmp_path_factory.mktemp("failure")
    first = write_notebook(home / "1_first.ipynb", CONCLUDE, parameters="text: str = ''")
    second = write_notebook(home / "2_second.ipynb", CONCLUDE, parameters="text: str = ''")
    assert dsrepro("report", first, "-p", "text=good", cwd=home).returncode == 0
    good = {name: (home / "reports/1_first" / name).read_bytes() for name in FILES}
    write_notebook(first, "raise KeyError(text)", parameters="text: str = ''")
    return home / "reports", good, dsrepro("report", first, second, "-p", f"text={HOSTILE}", cwd=home)


def test_a_failing_notebook_keeps_its_last_report_and_stops_no_other(after_a_failure):
    reports, good, ran = after_a_failure
    assert ran.returncode == 1
    assert {name: (reports / "1_first" / name).read_bytes() for name in FILES} == good
    assert "KeyError" in (reports / "1_first/error.html").read_text()
    assert result_in(reports / "2_second")["headline"] == HOSTILE
    assert "1_first/error.html" in (reports / "index.html").read_text()
    assert {path.name for path in reports.iterdir()} == {"1_first", "2_second", "index.html"}


@pytest.mark.parametrize("page", ["1_first/error.html", "2_second/report.html", "index.html"])
def test_users_text_stays_text_in_pages(after_a_failure, browser, page):
    assert HOSTILE in assert_self_contained(browser, after_a_failure[0] / page)


def test_users_text_stays_text_in_the_summary(after_a_failure):
    import mistune

    markdown = (after_a_failure[0] / "2_second/summary.md").read_text().split("### To repeat")[0]
    html = mistune.create_markdown(escape=False, plugins=["table"])(markdown)
    assert html.count("<img") == html.count("<a ") == 1, "only our figure and the issue's link"
    assert "<script" not in html
    assert "@someone" not in html
    assert "#12" not in html
    assert summary.text("zero_stage is *fine*") == r"zero_stage is \*fine\*"


def test_a_kernel_that_dies_is_a_failure(tmp_path):
    notebook = write_notebook(tmp_path / "3_dies.ipynb", "import os; os._exit(1)")
    outcomes = make_reports(str(notebook), out=tmp_path / "out")
    assert outcomes["verdict"].tolist() == ["failed"]
    assert "kernel died" in outcomes["summary"][0]
