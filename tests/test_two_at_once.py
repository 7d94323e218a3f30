"""Notebooks that run beside each other."""

import os
import signal
from contextlib import ExitStack

import psutil
import pytest

from dsrepro import make_reports
from dsrepro.launch.machine import machine_lock
from dsrepro.launch.machine.machine_lock import machine
from dsrepro.publish import build
from support import write_notebook

START = """
import os, pathlib, subprocess, sys, time
from dsrepro.launch.machine.machine_lock import machine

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
    monkeypatch.setattr(build, "room_for_notebooks", lambda device: 2)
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
    code = f"from dsrepro.launch.machine.machine_lock import machine; machine({alone}).__enter__()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    note("run by itself" in ran.stderr)
"""
    assert run_together(tmp_path, monkeypatch, nested, "")[0] == ["False", "True"]


def test_notebooks_with_other_parameters_may_be_large_and_so_take_turns(tmp_path, monkeypatch):
    source = "note('start'); time.sleep(1); note('end')"
    log, _ = run_together(tmp_path, monkeypatch, source, source, parameters={"seed": 1})
    assert log == ["start", "end", "start", "end"]


def test_a_child_that_outlives_its_kernel_keeps_no_lock(tmp_path, monkeypatch):
    leaves = "note(subprocess.Popen(['sleep', '100'], close_fds=False, start_new_session=True).pid)"
    (child,), _ = run_together(tmp_path, monkeypatch, leaves, "")
    try:
        with machine(alone=True):
            assert psutil.Process(int(child)).status() != psutil.STATUS_ZOMBIE
    finally:
        os.kill(int(child), signal.SIGKILL)


def test_waiting_for_another_command_is_said(tmp_path, monkeypatch):
    with ExitStack() as other:
        other.enter_context(machine(alone=True))
        monkeypatch.setattr(machine_lock, "say_waiting", lambda: (said.append(True), other.close()))
        said = []
        assert run_together(tmp_path, monkeypatch, "note('ran')", "")[0] == ["ran"]
    assert said == [True]


def test_a_kernel_that_has_finished_is_not_interrupted(tmp_path, monkeypatch):
    # ipykernel puts this handler in place whenever a cell has ended.
    source = "get_ipython().kernel.saved_sigint_handler = lambda *_: note('interrupted'); note('ran')"
    assert run_together(tmp_path, monkeypatch, source)[0] == ["ran"]


@pytest.mark.slow
def test_notebooks_fork_their_ranks_from_one_server_and_train_as_they_would_alone(tmp_path, monkeypatch):
    trains = """
from dsrepro import Run, train

def note_server(training):
    import psutil

    servers = [each for each in psutil.Process().parents() if "dsrepro.launch.warm.server" in each.cmdline()]
    with open("log", "a") as log:
        print(servers[-1].pid if servers else "own", file=log)

run = Run(config={"train_micro_batch_size_per_gpu": 4}, ranks=1, steps=3, device="cpu", hooks=[note_server])
pathlib.Path(f"loss{os.getpid()}").write_text(repr(train(run).steps["loss"].tolist()))
"""
    run_together(tmp_path, monkeypatch, trains, trains)
    (first, second, alone), _ = run_together(tmp_path, monkeypatch, trains)
    assert first == second != alone == "own"
    losses = [path.read_text() for path in tmp_path.glob("loss*")]
    assert losses == [losses[0]] * 3


@pytest.mark.slow
def test_a_notebook_may_make_reports_itself_and_time_with_another_cache(tmp_path, monkeypatch):
    nested = """
from dsrepro import make_reports
note(len(make_reports(2, 3, out="inner")))
os.environ["DSREPRO_CACHE"] = "another"
with machine(alone=True):
    note("timed")
"""
    log, _ = run_together(tmp_path, monkeypatch, nested, "with machine(alone=True): pass", "")
    assert log == ["2", "timed"]
