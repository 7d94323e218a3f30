"""A visit stops in time, loses nothing, and goes on. tests/test_pack.py makes a whole one from a pack."""

import json
import os
import subprocess
import sys
import threading
import time
import zipfile

import psutil
import pytest

from dsrepro import BadInput
from dsrepro.packing import visit
from dsrepro.packing.logbook import Logbook, LogbookEntry, StepState
from dsrepro.packing.visit import Visit, VisitStep

TESTS = """
import os, pathlib, time, pytest

def test_passes():
    with open("times", "a") as times:
        times.write("once")

@pytest.mark.xdist_group("some")
@pytest.mark.parametrize("text", ["a@b | c"])
def test_fails(text):
    assert text == "the right text"

def test_skips():
    pytest.skip("needs two cards")

def test_ends_pytest():
    os._exit(0)

def test_is_reached():
    pass
"""
SLOW_FIXTURE = """
import time, pytest

@pytest.fixture(scope="module")
def runs():
    time.sleep(600)

def test_first(runs):
    pass

def test_second(runs):
    pass
"""


@pytest.fixture
def book(tmp_path):
    (tmp_path / "results").mkdir()
    book = Logbook(tmp_path / "results")
    book.open_for("cpu")
    return book


def shell(name, script):
    return VisitStep(name, ["sh", "-c", script])


def go(book, steps, seconds=300):
    Visit(book, book.folder.parent, "cpu", seconds).follow(steps)
    return states_in(book)


def states_in(book):
    return {name.rpartition("::")[2]: entry.state for name, entry in book.entries().items()}


def logged_pytest(book, *more):
    plugin = ["-p", "dsrepro.packing.logged_tests", f"--logbook={book.folder}"]
    bare = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-p", "xdist.plugin"]
    return VisitStep(visit.TEST_STEPS[0], [*bare, *plugin, *more])


def test_a_visit_that_is_stopped_goes_on_where_it_was(book, tmp_path):
    steps = [
        shell("first", "printf once >> times"),
        shell("long", "test -e child || { sleep 600 & echo $! > pid; mv pid child; wait; }"),
        shell("last", "exit 4"),
    ]
    job = Visit(book, tmp_path, "cpu", 300)

    def stop_in_the_long_step():
        while not (tmp_path / "child").exists():
            time.sleep(0.05)
        job.stop_now()

    threading.Thread(target=stop_in_the_long_step, daemon=True).start()
    job.follow(steps)
    assert states_in(book) == {"first": "passed", "long": "waiting", "last": "waiting"}
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert visit.conclude(book, steps, "cpu") == visit.UNFINISHED

    assert go(book, steps) == {"first": "passed", "long": "passed", "last": "failed"}
    assert (tmp_path / "times").read_text() == "once"
    assert visit.conclude(book, steps, "cpu") == visit.WENT_WRONG
    assert "says nothing of a GPU" in book.summary.read_text()


def test_a_step_that_hangs_takes_half_a_job_and_is_repeated_only_if_asked(book):
    steps = [shell("hangs", "test -e mended || exec sleep 600")]
    assert go(book, steps, seconds=3) == {"hangs": "too slow"}
    (book.folder.parent / "mended").touch()
    assert go(book, steps) == {"hangs": "too slow"}
    visit.reopen_what_went_wrong(book)
    assert go(book, steps) == {"hangs": "passed"}
    assert visit.conclude(book, steps, "cpu") == 0


def test_what_a_killed_job_left_is_taken_up(book):
    book.note(LogbookEntry("was running", StepState.RUNNING, at=0))
    with book.steps.open("a") as stream:
        stream.write('\n{"step": "cut sh')
    assert go(book, [shell("was running", "true")]) == {"was running": "passed"}


def test_reports_are_kept_and_one_that_could_not_test_does_not_pass(book):
    def report(verdict):
        result = json.dumps({"verdict": verdict, "headline": "So it is."})
        return shell(verdict, f"mkdir -p made/{verdict}; echo '{result}' > made/{verdict}/result.json")

    states = go(book, [report("reproduced"), report("cannot_test")])
    assert states == {"reproduced": "passed", "cannot_test": "failed"}
    with zipfile.ZipFile(book.files) as archive:
        assert archive.namelist() == ["reproduced/result.json", "cannot_test/result.json"]
    assert len(list(book.folder.iterdir())) == 4


@pytest.mark.parametrize(
    "flags", [[], ["--numprocesses=2", *visit.SIDE_BY_SIDE]], ids=["alone", "with xdist"]
)
def test_each_test_is_a_step_of_its_own(book, tmp_path, flags):
    (tmp_path / "test_some.py").write_text(TESTS)
    steps = [logged_pytest(book, *flags)]
    assert go(book, steps) == {
        steps[0].name: "passed",
        "test_passes": "passed",
        "test_fails[a@b | c]": "failed",
        "test_skips": "skipped",
        "test_ends_pytest": "failed",
        "test_is_reached": "passed",
    }
    assert (tmp_path / "times").read_text() == "once"
    assert "the right text" in book.log.read_text()
    assert "needs two cards" in book.summary.read_text()


def test_a_fixture_that_is_too_slow_is_not_made_again_for_each_test(book, tmp_path):
    (tmp_path / "test_slow.py").write_text(SLOW_FIXTURE)
    job = Visit(book, tmp_path, "cpu", 60)
    job.longest_step = 1
    job.follow([logged_pytest(book)])
    assert list(states_in(book).values()) == ["passed", "too slow", "too slow"]
    assert book.entries()["test_slow.py::test_second"].seconds == 0


def test_a_rehearsal_never_counts_for_a_gpu_and_other_folders_are_left_alone(book, tmp_path):
    with pytest.raises(BadInput, match="not from a visit with --device cuda"):
        book.open_for("cuda")
    with pytest.raises(BadInput, match="holds other files"):
        Logbook(tmp_path).open_for("cpu")


@pytest.mark.parametrize(
    ("flags", "message"), [([], "Set DSREPRO_PACK"), (["--minutes=nan"], "not a positive number")]
)
def test_bad_input_is_refused_by_a_python_without_our_packages(tmp_path, flags, message):
    variables = {"PATH": os.defpath}
    command = [sys.executable, "-S", visit.__file__, tmp_path / "results", *flags]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (ran.returncode, message in ran.stderr) == (2, True), ran.stderr
    assert not (tmp_path / "results").exists()
