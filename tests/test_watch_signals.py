"""A watched command lives and dies as it does without `watch`. Each case is run both ways, side by side."""

import os
import pty
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from private_slurm import free_port

SCRIPT = Path(__file__).with_name("scripts") / "preempted.py"
WATCH = [sys.executable, "-m", "dsrepro", "watch", "--out", "kept", "--"]
LAUNCHERS = {
    "python": "python {script}",
    "shell": "bash job.sh",
    "timeout": "timeout 600 python {script}",
    "torchrun": "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} {script}",
    "deepspeed": "deepspeed --num_gpus 1 --master_addr 127.0.0.1 --master_port {port} {script}",
    "srun": "srun --oversubscribe --overlap --nodes 1 python {script}",
}
# As an interactive shell does, this keeps the terminal, and puts its job's group in the foreground.
SHELL = """
import fcntl, os, signal, subprocess, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
def to_the_foreground():
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    signal.signal(signal.SIGTTOU, signal.SIG_DFL)
subprocess.run(sys.argv[1:], preexec_fn=to_the_foreground)
signal.pause()
"""
SIGNALS = ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP", "SIGKILL"]
# Where the launcher sends signals of its own, and chance picks one of two outcomes.
RACES = {
    # Its SIGTERM follows ours at once, and the two may arrive as one.
    ("deepspeed", "SIGTERM", "group"): [
        {"signals0": "SIGTERM SIGTERM"},
        {"saved0": "", "signals0": "SIGTERM"},
    ],
    # Slurm's SIGKILL follows its SIGTERM at once, and the script may not have noted the first.
    ("srun", "SIGKILL", "process"): [{}, {"signals0": "SIGTERM"}],
}


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_in(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def as_in_a_new_login():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    def __init__(self, cleanup, folder, words, has_terminal=False, ranks=1):
        self.folder = folder
        folder.mkdir()
        (folder / "job.sh").write_text(f"python {SCRIPT}\necho finished\n")
        self.keyboard, terminal = pty.openpty()
        cleanup.callback(os.close, self.keyboard)
        cleanup.callback(os.close, terminal)
        cleanup.callback(self.kill)
        output = cleanup.enter_context((folder / "output").open("w"))
        self.started = subprocess.Popen(
            [sys.executable, "-c", SHELL, *words] if has_terminal else words,
            cwd=folder,
            stdin=terminal if has_terminal else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=as_in_a_new_login,
        )
        wait_until(lambda: len(list(folder.glob("ready*"))) == ranks)
        self.shell = psutil.Process(self.started.pid) if has_terminal else None
        self.process = self.shell.children()[0] if has_terminal else psutil.Process(self.started.pid)

    def send(self, name, to):
        number = signal.Signals[name]
        if to == "keyboard":
            os.write(self.keyboard, {"SIGINT": b"\x03", "SIGTSTP": b"\x1a"}[name])
        if to == "each process":
            for process in [self.process, *self.process.children(recursive=True)]:
                process.send_signal(number)
        if to in ("process", "process and group"):
            self.process.send_signal(number)
        if to in ("group", "process and group"):
            os.killpg(self.process.pid, number)

    def outcome(self, patience=4):
        """What the script got and did. One that no signal has reached is told to end."""
        with suppress(AssertionError):
            wait_until(lambda: not self._left(), patience)
        (self.folder / "enough").touch()
        wait_until(lambda: not self._left())
        written = [path for kind in ("signals", "saved", "went_on") for path in self.folder.glob(f"{kind}*")]
        return {path.name: path.read_text() for path in sorted(written)}

    def kill(self):
        for process in processes_in(self.folder):
            with suppress(psutil.Error):
                process.kill()
        self.started.wait()

    def _left(self):
        return [each for each in processes_in(self.folder) if each != self.shell]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with ExitStack() as cleanup:

        def start(launcher, before=WATCH, has_terminal=False):
            words = LAUNCHERS[launcher].format(script=SCRIPT, port=free_port()).split()
            folder = tmp_path / ("watched" if "watch" in before else "plain")
            return Job(cleanup, folder, [*before, *words], has_terminal, 2 if launcher == "torchrun" else 1)

        yield start


def outcomes(start, launcher, name, to, has_terminal):
    def run(before):
        job = start(launcher, before, has_terminal)
        job.send(name, to)
        return job.outcome()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, [[], WATCH]))


@pytest.mark.parametrize(
    ("launcher", "name", "to"),
    [
        ("shell", "SIGTERM", "group"),
        ("python", "SIGUSR1", "group"),
        ("python", "SIGINT", "process"),
        ("python", "SIGINT", "keyboard"),
        ("python", "SIGTERM", "each process"),
        ("python", "SIGTERM", "process and group"),
    ],
)
def test_a_preempted_job_gets_its_signal_once_and_saves(start, launcher, name, to):
    job = start(launcher, has_terminal=to == "keyboard")
    job.send(name, to)
    assert job.outcome(patience=60) == {"saved0": "", "signals0": name}


@pytest.mark.slow
def test_a_job_that_saves_for_longer_than_we_wait_is_left_to_finish(start, monkeypatch):
    monkeypatch.setenv("SAVING_SECONDS", "15")
    job = start("shell")
    job.send("SIGTERM", "group")
    assert job.outcome(patience=60) == {"saved0": "", "signals0": "SIGTERM"}
    assert job.started.wait() == 3
    assert "killed by SIGTERM" in (job.folder / "output").read_text()


@pytest.mark.slow
def test_a_command_that_leaves_our_group_still_gets_its_signal(start):
    job = start("timeout")
    job.send("SIGTERM", "group")
    assert job.outcome(patience=60)["signals0"].startswith("SIGTERM")


@pytest.mark.slow
@pytest.mark.parametrize("to", ["keyboard", "process"])
def test_a_suspended_job_stops_whole_and_goes_on(start, to):
    job = start("python", has_terminal=True)
    (command,) = [each for each in job.process.children() if each.cmdline()[1] == str(SCRIPT)]
    job.send("SIGTSTP", to)
    wait_until(lambda: job.process.status() == command.status() == psutil.STATUS_STOPPED)
    job.send("SIGCONT", "group" if to == "keyboard" else to)
    assert job.outcome(patience=0) == {"went_on0": ""}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "to"), [("SIGKILL", "process"), ("SIGTERM", "process")])
@pytest.mark.parametrize("launcher", ["python", "shell", "torchrun"])
def test_a_signal_to_dsrepro_alone_is_one_to_the_command_alone(start, launcher, name, to):
    plain, watched = outcomes(start, launcher, name, to, has_terminal=False)
    assert watched == plain


@pytest.mark.front_ends
@pytest.mark.xdist_group("signals")
@pytest.mark.parametrize("has_terminal", [False, True], ids=["no terminal", "terminal"])
@pytest.mark.parametrize("to", ["process", "group"])
@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("launcher", ["python", "shell", "torchrun", "deepspeed", "srun"])
def test_each_signal_under_each_launcher(start, request, launcher, name, to, has_terminal):
    if launcher == "srun":
        request.getfixturevalue("slurm")
        # An srun that was killed keeps its node in the tests' private Slurm.
        request.addfinalizer(lambda: subprocess.run(["scancel", "--partition", "all"], check=True))
    plain, watched = outcomes(start, launcher, name, to, has_terminal)
    print("outcome:", launcher, name, to, has_terminal, plain, watched, sep=" | ")
    if (launcher, name, to) in RACES:
        assert plain in RACES[launcher, name, to]
        assert watched in RACES[launcher, name, to]
    else:
        assert watched == plain


def test_descriptors_and_ignored_signals_are_inherited(tmp_path):
    (tmp_path / "shown.sh").write_text('cat "$1"; echo there >&5; grep SigIgn /proc/self/status\n')
    line = 'trap "" HUP; "$@" sh shown.sh <(echo hi) 5>five; cat five'
    plain, watched = (
        subprocess.run(
            ["bash", "-c", line, "-", *before], cwd=tmp_path, capture_output=True, text=True
        ).stdout
        for before in ([], WATCH)
    )
    first, ignored, last = plain.splitlines()
    assert (first, last) == ("hi", "there")
    assert int(ignored.split()[1], 16) & 1, "SIGHUP is the first signal"
    lines = watched.splitlines()
    assert lines[:2] + lines[-1:] == [first, ignored, last]
