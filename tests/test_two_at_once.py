"""Notebooks that run beside each other."""

from dsrepro import make_reports
from support import write_notebook

START = """
import os, pathlib, subprocess, sys, time
from dsrepro.launch.machine_lock import machine

def note(text):
    with open("log", "a") as log:
        print(text, file=log)

def wait_for(text):
    deadline = time.monotonic() + 100
    while not (os.path.exists("log") and text in pathlib.Path("log").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
"""
TIMES = """
wait_for("drawing")
note("asking")
with machine(alone=True):
    note("timing")
    time.sleep(0.5)
    note("timed")
"""
DRAWS = """
note("drawing")
wait_for("asking")
time.sleep(1)
note("drawn")
with machine(alone=False):
    note("training")
"""


def run_together(folder, monkeypatch, *sources, **options):
    monkeypatch.chdir(folder)
    for number, source in enumerate(sources, 1):
        write_notebook(folder / f"notebooks/{number}_{{odd}}.ipynb", START, source)
    outcomes = make_reports(*range(1, len(sources) + 1), out="{out}", **options)
    assert outcomes["notebook"].tolist() == [f"{number}_{{odd}}" for number in range(1, len(sources) + 1)]
    return (folder / "log").read_text().split(), outcomes["summary"].tolist()


def test_a_timed_run_waits_for_all_the_other_notebooks_work_and_is_not_overtaken(tmp_path, monkeypatch):
    log, summaries = run_together(tmp_path, monkeypatch, TIMES, DRAWS)
    assert log == ["drawing", "asking", "drawn", "timing", "timed", "training"]
    assert all("never called study.conclude" in summary for summary in summaries)


def test_a_kernel_that_dies_while_timing_holds_up_no_other(tmp_path, monkeypatch):
    dies = TIMES.replace("time.sleep(0.5)", "os.kill(os.getpid(), 9)")
    log, summaries = run_together(tmp_path, monkeypatch, dies, DRAWS, "note('third')")
    assert set(log[-2:]) == {"training", "third"}
    assert "kernel died" in summaries[0]


def test_a_subprocess_that_would_wait_for_its_own_kernel_is_refused(tmp_path, monkeypatch):
    nested = """
for alone in (False, True):
    code = f"from dsrepro.launch.machine_lock import machine; machine({alone}).__enter__()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    note("run by itself" in ran.stderr)
"""
    assert run_together(tmp_path, monkeypatch, nested, "")[0] == ["False", "True"]


def test_notebooks_with_other_parameters_may_be_large_and_so_take_turns(tmp_path, monkeypatch):
    source = "note('start'); time.sleep(1); note('end')"
    log, _ = run_together(tmp_path, monkeypatch, source, source, parameters={"seed": 1})
    assert log == ["start", "end", "start", "end"]
