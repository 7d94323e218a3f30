"""The reports and their index, as a visitor reads, prints and repeats them."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from chromium_page import new_page
from dsrepro import own_release, plots
from dsrepro.analysis.causes.known import known_defects, known_releases
from dsrepro.publish.index import SYMPTOMS, index_page
from dsrepro.publish.pages import read_index_entry
from support import assert_self_contained, dsrepro, result_in, write_notebook

REPOSITORY = Path(__file__).parents[1]
REPORTS = REPOSITORY / "reports"
OF_ISSUES = [REPORTS / path.stem for path in sorted((REPOSITORY / "notebooks").glob("[0-9]*.ipynb"))]
OUR_WORDS = r"\b(installed|(full|quick)`? profile|replay\w*|arms?|controls?|hollow|witness)\b"
RELEASE = r"\b\d+\.\d+\.\d+\b"
# These are a number of tokens, and fp16's largest value.
NOT_MEASURED = {"1,024", "65,504"}
each_report = pytest.mark.parametrize("folder", OF_ISSUES, ids=lambda folder: folder.name)


@contextmanager
def opened(chromium, file):
    with new_page(chromium) as page:
        page.goto(file.as_uri())
        yield page


def page_in(folder):
    return BeautifulSoup((folder / "report.html").read_text(), "html.parser")


def test_the_committed_index_is_that_of_the_committed_reports(tmp_path):
    archived = subprocess.run(["git", "archive", "HEAD"], cwd=REPOSITORY, capture_output=True, check=False)
    if archived.returncode:
        pytest.skip("This copy is no git repository.")
    subprocess.run(["tar", "-x"], input=archived.stdout, cwd=tmp_path, check=True)
    index = (tmp_path / "reports/index.html").read_text()
    assert index == index_page(tmp_path / "reports")
    links = [link["href"] for link in BeautifulSoup(index, "html.parser").select("a[href]")]
    files = {link for link in links if not link.startswith(("#", "https://"))}
    assert files >= {f"{folder.name}/report.html" for folder in [*OF_ISSUES, REPORTS / "release_audit"]}
    assert [name for name in files if not (tmp_path / "reports" / name).is_file()] == []


def test_each_report_is_under_a_symptom():
    page = BeautifulSoup(index_page(REPORTS), "html.parser")
    under = {name: str(page.find(id=name).find_next_sibling("ul")) for name in SYMPTOMS}
    assert [folder.name for folder in OF_ISSUES if folder.name not in "".join(under.values())] == []
    for symptom, number in {"nan": 643, "memory": 3901, "hang": 6667, "checkpoint": 6791}.items():
        assert f'href="{number}_' in under[symptom]


@pytest.mark.slow
def test_a_release_number_leads_to_its_defects(chromium, browser):
    assert_self_contained(browser, REPORTS / "index.html")
    with opened(chromium, REPORTS / "index.html") as page:
        shown = {}
        for release in ("0.17.5", "0.17.6", "0.18.3"):
            page.get_by_label("DeepSpeed release").select_option(release)
            shown[release] = page.inner_text("#release")
    assert [each for each in shown if "only the last accumulated" in shown[each]] == ["0.17.6"]
    assert [each for each in shown if "can be freed while" in shown[each]] == ["0.17.6", "0.18.3"]
    assert "returns a dataclass" not in shown["0.18.3"], "it was only seen later"


def test_the_table_of_defects_is_whole_and_reaches_our_release():
    releases = list(map(str, known_releases()))
    assert own_release() in releases
    for defect in known_defects():
        assert defect.symptom in SYMPTOMS
        assert releases.index(defect.first or defect.first_seen) <= releases.index(defect.last)
        assert defect.page is None or (REPOSITORY / defect.page).is_file()
    pages = {defect.page for defect in known_defects()}
    assert {f"defects/{path.name}" for path in (REPOSITORY / "defects").glob("[a-z]*.md")} <= pages


def test_a_report_prints_whole_and_needs_no_colour(chromium):
    with opened(chromium, OF_ISSUES[0] / "report.html") as page:
        assert "check_parameters" not in page.inner_text("body")
        page.emulate_media(media="print")
        assert "check_parameters" in page.inner_text("body")
        style = page.locator(".headline .badge").evaluate("badge => ({...getComputedStyle(badge)})")
    assert (style["color"], style["borderTopStyle"]) == ("rgb(0, 0, 0)", "solid")


@each_report
def test_a_report_is_small_says_what_made_it_and_has_no_word_of_ours(folder):
    assert (folder / "report.html").stat().st_size < 700_000
    page = page_in(folder)
    summary = (folder / "summary.md").read_text()
    for first_screen in (page.header.get_text(), summary.partition("<details>")[0]):
        assert "Made by dsrepro" in first_screen
        assert f"dsrepro report {folder.name}" in first_screen
    for code in page.select("pre, code, style"):
        code.decompose()
    assert re.findall(rf".{{0,40}}{OUR_WORDS}", page.get_text(" "), re.IGNORECASE) == []


@each_report
def test_a_headlines_measurements_are_in_the_table_or_the_figure(folder):
    entry = read_index_entry(folder)
    measured = re.findall(r"\d[\d,]*[.,]\d+", re.sub(RELEASE, "", f"{entry.advice} {entry.headline}"))
    summary = (folder / "summary.md").read_text()
    evidence = summary[summary.index("<!-- Figure") :].partition("<details>")[0]
    assert set(measured) - NOT_MEASURED <= set(re.findall(r"\d[\d,]*[.,]\d+", evidence))


def test_a_curve_breaks_at_a_nan_and_marks_it():
    frame = pd.DataFrame({"arm": "fp16", "step": range(1, 6), "loss": [3, 2, math.nan, math.inf, 1]})
    chart = plots.lines(frame, "step", "loss", "step", "loss", "A caption.")
    curve, crosses, _ = chart.figure.axes[0].lines
    assert [math.isnan(value) for value in curve.get_ydata()] == [False, False, True, True, False]
    assert list(crosses.get_xdata()) == [3, 4]
    assert "█▅xx▁" in chart.text_figure


ECHO = """
from dsrepro import Study
Study(None, "A title").conclude("cannot_test", repr([text, sizes, is_on]))
"""


@pytest.mark.slow
def test_the_commands_to_repeat_a_report_run_as_they_are_pasted(tmp_path):
    parameters = "text: str = ''\nsizes: list[int] = []\nis_on: bool = True\npath: str = ''"
    write_notebook(tmp_path / "notebooks/5_echo.ipynb", ECHO, parameters=parameters)
    (tmp_path / "mine.txt").touch()
    given = ['text=it\'s $HOME; "a" `b`', "sizes=1,2", "is_on=false", "path=mine.txt"]
    ran = dsrepro("report", 5, *(word for each in given for word in ("-p", each)), cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    folder = tmp_path / "reports/5_echo"
    first = result_in(folder)
    commands = page_in(folder).find(id="commands").get_text()
    assert commands in (folder / "summary.md").read_text()
    assert "does not hold the files behind `path`" in (folder / "summary.md").read_text()

    # This is a clone whose environment is there already, and nothing of it is on the PATH.
    shutil.rmtree(tmp_path / "reports")
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (tmp_path / ".venv/.installed").touch()
    environment = os.environ | {"PATH": os.defpath}
    subprocess.run(["sh", "-e"], input=commands, text=True, cwd=tmp_path, env=environment, check=True)
    assert result_in(folder)["headline"] == first["headline"] == repr([given[0][5:], [1, 2], False])


def test_a_report_of_an_earlier_version_is_listed(tmp_path):
    sample = REPOSITORY / "tests/formats/result_1.json"
    (tmp_path / "old").mkdir()
    shutil.copy(sample, tmp_path / "old/result.json")
    assert read_index_entry(tmp_path / "old").headline == json.loads(sample.read_text())["headline"]
