"""Each fault is caused for real. Afterwards no process is left, nothing is lost, and a second try goes on."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from dsrepro import downloads, time_steps, train
from dsrepro.launch.servers import server_link
from dsrepro.publish.build import room_for_notebooks
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import DiskFull, DownloadFailed
from support import BASE, FILES, PLAIN, dsrepro, result_in, write_notebook

NOTEBOOK = """
import os, pathlib, time
import pandas as pd
from dsrepro import Run, Study, plots, train

def hang_if_told(training):
    told = os.environ.get("HANG")
    if told and not os.path.exists(told):
        pathlib.Path(told).write_text("")
        time.sleep(600)

run = Run(config={"train_batch_size": 8}, engine="pytorch", steps=2, device="cpu", seed=seed)
first = train(run)
if os.environ.get("HANG"):
    pathlib.Path("kernel").write_text(str(os.getpid()))
second = train(run.but(engine="ddp", ranks=2, hooks=[hang_if_told]))
Study(1, "Faults").conclude(
    "cannot_test", f"{first.from_store} {second.from_store}", next_action="",
    figure=plots.bars({"a": 1}, "", ""), table=pd.DataFrame({"a": [1]}),
)
"""


def processes_with(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def assert_none_is_left(mark):
    deadline = time.monotonic() + 10
    while (left := processes_with(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not [process.cmdline() for process in left]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a notebook, whose first report was made by two commands at once."""
    folder = tmp_path_factory.mktemp("faults")
    write_notebook(folder / "notebooks/1_faults.ipynb", NOTEBOOK)
    command = [sys.executable, "-m", "dsrepro", "report", "1"]
    both = [subprocess.Popen(command, cwd=folder) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0]
    return folder


def report_in(home):
    return {path.name: path.read_bytes() for path in (home / "reports/1_faults").iterdir()}


@pytest.mark.slow
@pytest.mark.xdist_group("faults")
def test_two_commands_at_once_leave_one_whole_report(home):
    assert report_in(home).keys() == FILES
    assert result_in(home / "reports/1_faults")["headline"].encode() in report_in(home)["report.html"]
    assert {path.name for path in (home / "reports").iterdir()} == {"1_faults", "index.html"}


STOPS = {
    "Ctrl-C": lambda command, kernel: os.killpg(command, signal.SIGINT),
    "SIGTERM": lambda command, kernel: os.kill(command, signal.SIGTERM),
    "SIGKILL": lambda command, kernel: os.kill(command, signal.SIGKILL),
    "the kernel killed": lambda command, kernel: os.kill(kernel, signal.SIGKILL),
}


@contextmanager
def in_a_terminal(*arguments, **options):
    """A process group that takes Ctrl-C, even if the tests run in the background, where it is ignored."""
    command = subprocess.Popen(
        [sys.executable, *arguments],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
    try:
        yield command
    finally:
        command.kill()
        command.wait()


@pytest.mark.slow
@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize(("seed", "stop"), list(enumerate(STOPS, 1)), ids=STOPS)
def test_a_stopped_report_leaves_no_process_and_loses_nothing(home, tmp_path, seed, stop):
    earlier, stored = report_in(home), set(cache_folder("runs").iterdir())
    mark, hanging = uuid.uuid4().hex, tmp_path / "hanging"
    variables = os.environ | {"MARK": mark, "HANG": str(hanging)}
    with in_a_terminal(
        "-m", "dsrepro", "report", "1", "-p", f"seed={seed}", cwd=home, env=variables
    ) as command:
        while not hanging.exists():
            assert command.poll() is None
            time.sleep(0.1)
        assert len(processes_with(mark)) >= 6
        STOPS[stop](command.pid, int((home / "kernel").read_text()))
        assert_none_is_left(mark)
        assert command.wait() != 0
    assert {name: report_in(home)[name] for name in FILES} == {name: earlier[name] for name in FILES}
    assert len(set(cache_folder("runs").iterdir()) - stored) == 1, "the first run, and nothing of the second"
    if stop == "SIGKILL":  # The others differ only in that they clean up after themselves.
        # The variables count as inputs, so they stay as they were. The hook hangs only once.
        again = [sys.executable, "-m", "dsrepro", "report", "1", "-p", f"seed={seed}"]
        assert subprocess.run(again, cwd=home, env=variables, timeout=500, check=False).returncode == 0
        assert result_in(home / "reports/1_faults")["headline"] == "True False"
    assert {path.name for path in (home / "reports").iterdir()} == {"1_faults", "index.html"}


@pytest.mark.slow
@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGKILL"])
def test_stopping_notebooks_that_run_at_once_leaves_no_process_and_starts_no_more(tmp_path, stop):
    waits = "import os, pathlib, time; pathlib.Path(f'kernel{os.getpid()}').touch(); time.sleep(600)"
    room = room_for_notebooks(device=None)
    numbers = range(1, room + 2)
    for number in numbers:
        write_notebook(tmp_path / f"notebooks/{number}_waits.ipynb", waits)
    mark = uuid.uuid4().hex
    arguments = ["-m", "dsrepro", "report", *map(str, numbers)]
    with in_a_terminal(*arguments, cwd=tmp_path, env=os.environ | {"MARK": mark}) as command:
        while len(list(tmp_path.glob("kernel*"))) < room:
            assert command.poll() is None
            time.sleep(0.1)
        STOPS[stop](command.pid, None)
        assert_none_is_left(mark)
    assert len(list(tmp_path.glob("kernel*"))) == room
    assert not list(tmp_path.glob("reports/*/*.html"))


def hang_on_rank_1(training):
    if training.rank == 1:
        time.sleep(600)


def exhaust_rank_1(training):
    import resource

    import torch

    if training.rank == 1:
        limit = psutil.Process().memory_info().vms + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        torch.ones(2**29)


def kill_rank_1_at_step_3(training):
    training.watch = lambda: os.kill(os.getpid(), 9) if (training.rank, training.batch.step) == (1, 3) else {}


def terminate_rank_1(training):
    if training.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def terminate_rank_1_unseen(training):
    """The agent is held up, as on a busy machine, until rank 0 has failed for want of its peer."""
    if training.rank == 1:
        subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"])
        os.kill(os.getppid(), signal.SIGSTOP)
    terminate_rank_1(training)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (hang_on_rank_1, "Rank 1 was in hang_on_rank_1"),
        (exhaust_rank_1, "Rank 1: RuntimeError"),
        (kill_rank_1_at_step_3, "Rank 1 was killed by SIGKILL"),
        (terminate_rank_1, "Rank 1 was killed by SIGTERM"),
        (terminate_rank_1_unseen, "Rank 1 was killed by SIGTERM"),
    ],
)
def test_the_rank_that_fails_is_named_and_its_run_is_not_stored(fault, message):
    train(BASE)
    stored = set(cache_folder("runs").iterdir())
    arms = train({"good": BASE, "bad": BASE.but(hooks=[fault], time_limit=5 if "hang" in message else 60)})
    assert arms["good"].from_store
    assert (arms["bad"].status, arms["bad"].ran_out) == ("crashed", True)
    assert message in arms["bad"].error
    assert set(cache_folder("runs").iterdir()) == stored
    # Below us stand a fork server and its release servers. Anything deeper is an agent or a rank.
    fork_servers = [each for each in psutil.Process().children() if "fork_server" in " ".join(each.cmdline())]
    servers = [server for fork_server in fork_servers for server in fork_server.children()]
    assert not [child for server in servers for child in server.children()]


def hang_at_step_3(training):
    training.before_backward = lambda loss, batch: time.sleep(600) if batch.step == 3 else loss


def test_the_arm_that_hangs_in_a_timed_comparison_is_the_one_named():
    train(PLAIN)
    arms = {"waits": PLAIN.but(time_limit=3), "hangs": PLAIN.but(hooks=[hang_at_step_3], time_limit=5)}
    timing = time_steps(arms, pairs=9)
    assert (timing.arms["waits"].status, timing.arms["hangs"].status) == ("cannot_test", "crashed")
    assert "<hang_at_step_3>" in timing.compare("waits", "hangs").summary


@pytest.mark.slow
@pytest.mark.xdist_group("installs")
@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_a_stopped_install_leaves_no_process(tmp_path, stop):
    (tmp_path / "config.json").write_text(json.dumps(dict(BASE.config)))
    mark = uuid.uuid4().hex
    variables = os.environ | {"MARK": mark, "DSREPRO_CACHE": str(tmp_path / "cache")}
    arguments = ["-m", "dsrepro", "check", "config.json", "--release", "0.18.3"]
    with in_a_terminal(*arguments, cwd=tmp_path, env=variables) as command:
        while not list(tmp_path.glob("cache/releases/*unfinished*/pip-*")):
            assert command.poll() is None
            time.sleep(0.05)
        STOPS[stop](command.pid, None)
        assert_none_is_left(mark)
    assert not (tmp_path / "cache/releases/0.18.3").exists()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    server_link.close_all()
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leave=0):
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - leave))


@pytest.mark.slow
@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize("leave", [0, 20_000], ids=["before the run", "while it runs"])
def test_a_full_cache_is_named_and_is_no_verdict(small_disk, monkeypatch, leave):
    monkeypatch.setenv("DSREPRO_CACHE", str(small_disk))
    train(PLAIN)
    fill(small_disk, leave)
    with pytest.raises(DiskFull, match="is full"):
        train(PLAIN.but(steps=200))
    (small_disk / "ballast").unlink()
    assert len(list(cache_folder("runs").iterdir())) == 1
    assert [train(run).from_store for run in (PLAIN, PLAIN.but(steps=200))] == [True, False]


@pytest.mark.slow
@pytest.mark.xdist_group("faults")
def test_a_full_disk_costs_no_earlier_report(home, small_disk):
    shutil.copytree(home / "reports", small_disk / "reports")
    earlier = report_in(small_disk)
    fill(small_disk, leave=40_000)
    ran = dsrepro("report", 1, "--out", small_disk / "reports", cwd=home)
    assert ran.returncode == 1
    assert "is full" in ran.stderr
    assert "Traceback" not in ran.stderr
    assert report_in(small_disk) == earlier


def test_a_damaged_download_is_fetched_again_or_named_with_no_network(tmp_path):
    source = tmp_path / "data.bin"
    source.write_bytes(b"abc")
    md5 = "900150983cd24fb0d6963f7d28e17f72"
    downloads.fetch(source.as_uri(), md5).write_bytes(b"ab")
    assert downloads.fetch(source.as_uri(), md5).read_bytes() == b"abc"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/data.bin"
        assert downloads.fetch(url, md5).read_bytes() == b"abc", "a whole copy needs no network"
        downloads.fetch(url, md5).write_bytes(b"ab")
        with pytest.raises(DownloadFailed, match="You can put a copy at"):
            downloads.fetch(url, md5)


@pytest.mark.slow
def test_a_timed_comparison_in_another_process_keeps_ordinary_runs_waiting():
    from dsrepro.launch.machine.machine_lock import machine

    script = "from support import PLAIN; from dsrepro import train; print(train(PLAIN.but(seed=77)).status)"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with machine(alone=True):
        other = subprocess.Popen(
            [sys.executable, "-c", script],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert "Waiting for another" in other.stderr.readline()
    assert other.communicate()[0] == "finished\n"


def test_the_cache_can_be_listed_and_pruned(tmp_path, monkeypatch):
    train(PLAIN)
    whole = next(cache_folder("runs").iterdir()).read_bytes()
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path))
    later = json.dumps(json.loads(whole) | {"format": 2}).encode()
    for name, content in {"a": whole, "b": whole, "c": whole[:100], "d": later}.items():
        (cache_folder("runs") / f"{name * 64}.json").write_bytes(content)
    os.utime(cache_folder("runs") / f"{'b' * 64}.json", (0, time.time() - 40 * 86_400))
    (cache_folder("releases") / "0.1.0.unfinished-x").mkdir()
    (cache_folder("runs") / "mine.json").write_text("not the cache's")

    def listed():
        entries = json.loads(dsrepro("cache", "list", "--json").stdout)["entries"]
        return {entry["path"][-6:]: entry["about"] for entry in entries}

    assert listed()["c.json"] == "damaged"
    assert "Removed 2 entries" in dsrepro("cache", "prune").stdout
    assert "Removed 1 entries" in dsrepro("cache", "prune", "runs", "--older-than", 30).stdout
    assert listed().keys() == {"a.json", "d.json"}
    assert dsrepro("cache", "prune", "..", "--older-than", 0).returncode == 2
    assert (cache_folder("runs") / "mine.json").exists()
