"""Whole reports: a new notebook, failures, and hostile text."""

import re

import pytest

from dsrepro import make_reports
from dsrepro.publish import pages, summary
from support import FILES, assert_report_is_whole, assert_self_contained, dsrepro, result_in, write_notebook

ADAM = "4550_adam_on_two_gpus"


def test_a_new_notebook_gives_a_report_that_loads_nothing(tmp_path, browser):
    assert dsrepro("new", 12, cwd=tmp_path).returncode == 0
    ran = dsrepro("report", 12, "-p", "steps=12", "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    folder = tmp_path / "reports/12_investigation"
    assert_report_is_whole(folder)
    result, text = result_in(folder), assert_self_contained(browser, folder / "report.html")
    assert result["verdict"] == "not_reproduced"
    assert result["headline"] in text
    assert "import pandas" not in text, "code is folded"
    assert "Was it fair?" in text
    assert result["title"] in assert_self_contained(browser, tmp_path / "reports/index.html")
    assert "`12_investigation.ipynb` does not come with it" in (folder / "summary.md").read_text()


def test_a_full_profile_checks_the_hardware_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcomes = make_reports(5175, profile="full", out=tmp_path)
    assert outcomes["verdict"].tolist() == ["cannot_test"]
    assert "needs 8 GPUs" in outcomes["summary"][0]


@pytest.mark.slow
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


@pytest.mark.slow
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

    markdown = (after_a_failure[0] / "2_second/summary.md").read_text().split("To repeat")[0]
    html = mistune.create_markdown(escape=False, plugins=["table"])(markdown)
    html = re.sub("<pre>.*?</pre>", "", html, flags=re.DOTALL)
    assert (html.count("<img"), html.count("<a ")) == (0, 1), "only the issue's link"
    assert "<script" not in html
    assert "@someone" not in html
    assert "#12" not in html
    assert summary.text("zero_stage is *fine*") == r"zero_stage is \*fine\*"


def test_commands_in_prose_are_set_as_code():
    assert pages._prose("Run `a <b>`.") == "Run <code>a &lt;b&gt;</code>."


def test_a_kernel_that_dies_is_a_failure(tmp_path):
    notebook = write_notebook(tmp_path / "3_dies.ipynb", "import os; os._exit(1)")
    outcomes = make_reports(str(notebook), out=tmp_path / "out")
    assert outcomes["verdict"].tolist() == ["failed"]
    assert "kernel died" in outcomes["summary"][0]


@pytest.mark.slow
def test_attached_files_are_replaced_and_edited_ones_kept(tmp_path):
    attach = "for name in text.split():\n    study.attach(name, 'new', 'About.')\nstudy.conclude"
    notebook = write_notebook(
        tmp_path / "4_files.ipynb", CONCLUDE.replace("study.conclude", attach), parameters="text: str = ''"
    )
    folder = tmp_path / "4_files"
    make_reports(str(notebook), parameters={"text": "a.md b.py"}, out=tmp_path)
    (folder / "a.md").write_text("mine")
    make_reports(str(notebook), parameters={"text": "a.md"}, out=tmp_path)
    attached = {path.name: path.read_text() for path in folder.iterdir() if path.name not in FILES}
    assert attached == {"a.md": "new", "a.edited.md": "mine"}
