"""A new report costs no earlier one on another topic, and nothing that a person wrote."""

import base64
import io
import json
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image

from dsrepro.publish.folder import write_report
from dsrepro.publish.index import index_page
from dsrepro.publish.topics import recordings_topic, release_topic, thread_topic
from dsrepro.publish.workspace import unedited_files, workspace_in
from support import FILES, dsrepro, result_in

TESTS = Path(__file__).parent
SAMPLE = json.loads((TESTS / "formats/result_1.json").read_text())
NOT_COMMITTED = ("result.json", "executed.ipynb")


def write(folder, headline, thread=None, attached=("repro.py",)):
    """Writes a report in which every file depends on the headline."""
    picture = io.BytesIO()
    Image.new("L", (len(headline), 1)).save(picture, "PNG")
    result = SAMPLE | {
        "headline": headline,
        "warnings": [],
        "excerpts": [],
        "comparisons": [],
        "topic": thread and thread_topic(thread),
        "figure": base64.b64encode(picture.getvalue()).decode(),
        "files": [{"name": name, "about": "About.", "text": headline} for name in attached],
    }
    with workspace_in(folder.parent) as workspace:
        return write_report(result, "", workspace, folder, {"executed.ipynb": headline.encode()})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def kept_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.edited*")}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "reports/triage"


def test_a_report_on_another_topic_is_moved_aside_whole(folder):
    write(folder, "First.", "one thread")
    (folder / "notes.txt").write_text("mine")
    first = contents(folder)
    (folder / "error.html").write_text("The second thread failed once.")
    written = write(folder, "The second.", "another thread", attached=())
    (earlier,) = folder.parent.glob("triage--*")
    assert contents(earlier) == first
    assert contents(folder).keys() == FILES
    assert result_in(folder)["headline"] == "The second."
    assert written.notices == [f"The earlier report, on pasted text, is now in {earlier}"]
    assert f"{earlier.name}/report.html" in index_page(folder.parent)


def test_each_topic_keeps_one_report_however_often_it_is_run(folder):
    write(folder, "A1.", "thread a")
    (folder / "summary.md").write_text("mine")
    for headline, thread in [("B1.", "thread b"), ("B2.", "thread b"), ("A2.", "thread a")]:
        write(folder, headline, thread)
    assert [result_in(each)["headline"] for each in sorted(folder.parent.iterdir())] == ["A2.", "B2."]
    assert kept_in(folder) == {"summary.edited.md": b"mine"}


def test_a_report_whose_topic_is_not_known_is_kept(folder):
    write(folder, "First.")
    write(folder, "The second.", "a thread")
    assert result_in(folder.with_name("triage--earlier"))["headline"] == "First."


def test_a_thread_goes_by_its_text_and_recordings_by_their_contents(tmp_path):
    file = tmp_path / "thread.md"
    file.write_bytes(b"It is\r\nslow.")
    thread = thread_topic(str(file))
    recording = recordings_topic(tmp_path, None)
    assert thread["digest"] == thread_topic("\nIt is\nslow.\n")["digest"]
    assert recording == recordings_topic(str(tmp_path))
    file.write_text("It is wrong.")
    assert thread["digest"] != thread_topic(str(file))["digest"]
    assert recording["digest"] != recordings_topic(tmp_path)["digest"]


def test_an_audit_goes_by_its_release_and_base():
    assert release_topic(None) == release_topic(f"v{metadata.version('deepspeed')}")
    topics = [release_topic("0.18.2"), release_topic("0.18.3"), release_topic("0.18.3", "0.18.2")]
    assert len({topic["digest"] for topic in topics}) == 3


def test_git_ignores_a_report_that_was_moved_aside(tmp_path):
    shutil.copy(TESTS.parent / ".gitignore", tmp_path)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    write(tmp_path / "reports/release_audit", "First.", "one topic")
    write(tmp_path / "reports/release_audit", "The second.", "another topic")
    command = ["git", "ls-files", "--others", "--exclude-standard", "reports"]
    listed = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert listed == [
        f"reports/release_audit/{name}" for name in ("report.html", "repro.py", "summary.md", "summary.png")
    ]


@pytest.mark.parametrize("name", sorted(FILES | {"repro.py"}))
def test_any_edited_file_is_kept_and_no_other(folder, name):
    write(folder, "First.")
    (folder / name).write_text("mine")
    written = write(folder, "The second.")
    write(folder, "And a third one.")
    kept = name.replace(".", ".edited.")
    assert kept_in(folder) == {kept: b"mine"}
    assert written.notices == [f"Your edited {name} is now {folder / kept}"]
    assert "And a third one." in (folder / "summary.md").read_text()


def test_added_files_stay_and_unedited_ones_that_are_no_longer_made_go(folder):
    write(folder, "First.", attached=("a.md", "b.md"))
    for name in ("b.md", "notes.md", "repro.py"):
        (folder / name).write_text("mine")
    write(folder, "The second.")
    assert contents(folder).keys() - FILES == {"b.md", "notes.md", "repro.py", "repro.edited.py"}


@pytest.mark.parametrize("edited", [[], ["summary.md"], ["repro.py"]])
def test_a_fresh_clone_keeps_only_what_was_edited_there(folder, edited):
    write(folder, "First.", attached=("repro.py", "draft_M.md"))
    for name in NOT_COMMITTED:
        (folder / name).unlink()
    for name in edited:
        (folder / name).write_text("mine")
    write(folder, "The second.")
    assert kept_in(folder) == {name.replace(".", ".edited."): b"mine" for name in edited}
    assert not (folder / "draft_M.md").exists()


def test_files_that_came_with_a_pull_are_not_taken_for_edits(folder, tmp_path):
    write(folder, "Ours.")
    write(tmp_path / "upstream", "Theirs, committed.")
    for name in ("report.html", "summary.md", "summary.png", "repro.py"):
        shutil.copy(tmp_path / "upstream" / name, folder)
    write(folder, "The next.")
    assert kept_in(folder) == {}


def test_a_summary_from_before_checksums_is_kept(folder):
    folder.mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text("old")
    (folder / "result.json").write_text(json.dumps(SAMPLE))
    write(folder, "The next.")
    assert kept_in(folder) == {"summary.edited.md": b"old"}


def test_the_picture_with_its_checksums_is_a_valid_png(folder):
    write(folder, "First.")
    with Image.open(folder / "summary.png") as picture:
        picture.verify()
    with Image.open(folder / "summary.png") as picture:
        assert json.loads(picture.text["dsrepro checksums"]) == result_in(folder)["checksums"]


@pytest.mark.slow
def test_a_second_triage_names_where_the_first_went(folder, tmp_path):
    for text in ("It is slow.", "It is wrong."):
        (tmp_path / "thread.md").write_text(text)
        ran = dsrepro("report", "triage", "-p", "thread=thread.md", cwd=tmp_path)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    (earlier,) = folder.parent.glob("triage--thread.md-*")
    assert f"reports/{earlier.name}" in ran.stderr
    assert contents(earlier).keys() == contents(folder).keys() == FILES
    assert f"{earlier.name}/report.html" in (folder.parent / "index.html").read_text()


def test_the_committed_reports_are_as_they_were_written(tmp_path):
    """Otherwise `make reports` in a fresh clone would take them for someone's edits."""
    archived = subprocess.run(
        ["git", "archive", "HEAD", "reports"], cwd=TESTS.parent, capture_output=True, check=False
    )
    if archived.returncode:
        pytest.skip("This copy is no git repository.")
    subprocess.run(["tar", "-x"], input=archived.stdout, cwd=tmp_path, check=True)
    for committed in (tmp_path / "reports").glob("*/"):
        assert unedited_files(committed) == contents(committed).keys(), f"Regenerate {committed.name}."
