"""Processes: failures, limits and devices."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from dsrepro import BadInput, check, time_steps, train
from dsrepro.launch import preloads
from dsrepro.launch.machine import devices, driver, interpreter
from dsrepro.launch.machine.machine_check import compare_cuda, mixable_versions
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.install import install
from dsrepro.values.record import Record, notes_of
from support import BASE, PLAIN


def fail_on_rank_1(training):
    if training.rank == 1:
        raise RuntimeError(f"planted in {os.getcwd()}")  # noqa: PTH109


def die_on_rank_1(training):
    if training.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def hang(training):
    with open(f"{os.environ['PID_FOLDER']}/{os.getpid()}", "w"):  # noqa: PTH123
        time.sleep(600)


def watch_process(training):
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    listening += [
        each.laddr.ip for each in psutil.Process().parent().net_connections() if each.status == "LISTEN"
    ]
    exposed = sum(address not in ("127.0.0.1", "::1") for address in listening)
    elastic = "TORCHELASTIC_RUN_ID" in os.environ
    training.watch = lambda: {"pid": os.getpid(), "exposed": exposed, "elastic": elastic}


def survivors(folder):
    processes = [
        psutil.Process(int(path.name)) for path in folder.iterdir() if psutil.pid_exists(int(path.name))
    ]
    _, alive = psutil.wait_procs(processes, timeout=10)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_each_run_gets_fresh_elastic_ranks_that_listen_on_loopback_only():
    arms = train({"arm": BASE.but(hooks=[watch_process], steps=1)}, seeds=[0, 1])
    watched = [record.watched for record in arms.all]
    assert len({pid for each in watched for pid in each["pid"]}) == 4
    assert all(each["elastic"].all() and not each["exposed"].any() for each in watched)


def test_a_crash_keeps_its_row_and_names_the_rank_that_failed_first():
    arms = train(
        {"good": BASE, "bad": BASE.but(hooks=[fail_on_rank_1]), "killed": BASE.but(hooks=[die_on_rank_1])}
    )
    assert arms["good"].finished
    assert (arms["bad"].status, arms["bad"].error) == ("crashed", "Rank 1: RuntimeError: planted in .")
    assert arms["bad"].raised == "RuntimeError: planted in ."
    assert [arms[name].origin for name in arms.records] == [None, "your_code", "machine"]
    assert arms["killed"].error.startswith("Rank 1 was killed by SIGKILL")
    assert arms.table()["runs"].tolist() == ["1/1", "0/1", "0/1"]
    assert "planted" in arms._repr_html_()


def test_a_crashed_arm_does_not_hang_a_timed_comparison():
    timing = time_steps({"good": PLAIN, "bad": BASE.but(engine="ddp", hooks=[fail_on_rank_1])}, pairs=9)
    finding = timing.compare("good", "bad")
    assert finding.verdict == "inconclusive"
    assert "planted" in finding.summary


@pytest.mark.slow
def test_the_time_limit_stops_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FOLDER", str(tmp_path))
    record = train(BASE.but(engine="ddp", hooks=[hang], time_limit=4))
    assert record.status == "crashed"
    assert "time limit of 4 s" in record.error
    assert len(list(tmp_path.iterdir())) == 2
    assert not survivors(tmp_path)


def test_killing_the_caller_kills_the_ranks(tmp_path):
    script = "import test_launch as t; t.train(t.BASE.but(engine='ddp', hooks=[t.hang]))"
    variables = os.environ | {"PID_FOLDER": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], env=variables) as caller:
        while len(list(tmp_path.iterdir())) < 2:
            assert caller.poll() is None
            time.sleep(0.1)
        caller.kill()
    assert not survivors(tmp_path)


@pytest.mark.parametrize(
    ("wanted", "needed", "available", "device", "refused"),
    [
        ("auto", 2, 0, "cpu", False),
        ("auto", 1, 1, "cuda", False),
        ("auto", 2, 1, "cpu", False),
        ("auto", 8, 8, "cuda", False),
        ("cpu", 2, 8, "cpu", False),
        ("cuda", 2, 8, "cuda", False),
        ("cuda", 2, 1, "cuda", True),
    ],
)
def test_device_choice(wanted, needed, available, device, refused):
    choice = devices.choose(wanted, needed, available)
    assert (choice.device, bool(choice.refusal), bool(choice.note)) == (device, refused, device == "cpu")


def test_why_the_cpu_was_used_is_said_first_and_once():
    asked, fell_back = (devices.choose(wanted, 2, 0).note for wanted in ("cpu", "auto"))
    records = [Record(BASE, "finished", notes=["A patch.", note]) for note in (asked, fell_back)]
    assert notes_of(records[:1]) == ["Ran on the CPU, as asked.", "A patch."]
    assert notes_of(records) == ["Ran on the CPU, because the machine has no usable GPU.", "A patch."]


def test_a_prediction_does_not_say_that_the_cpu_was_asked_for():
    (predicted,) = plan([("a", BASE.but(device="auto", hollow=True))])
    assert (predicted.job.device, predicted.notes[0]) == ("cpu", "This is a prediction, made on the CPU.")


def test_one_arm_that_does_not_fit_moves_the_whole_comparison(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("0", "one card", 1)])
    fits, too_wide = PLAIN.but(device="auto"), BASE.but(device="auto")
    assert [each.job.device for each in plan([("a", fits)])] == ["cuda"]
    plans = plan([("a", fits), ("b", too_wide)])
    assert [each.job.device for each in plans] == ["cpu", "cpu"]
    assert "needs 2 GPUs and the machine has 1" in plans[0].notes[0]


def test_too_few_gpus_under_cuda_cannot_be_tested():
    assert check(BASE.but(device="cuda", ranks=200)).verdict == "cannot_test"


def test_arms_cannot_ask_for_different_devices():
    with pytest.raises(BadInput, match="share a device"):
        train({"a": BASE, "b": BASE.but(device="cuda")})


@pytest.mark.parametrize(
    ("visible", "ids"),
    [(None, ["0", "1"]), ("5, 3", ["5", "3"]), ("GPU-ab,MIG-cd,-1,2", ["GPU-ab", "MIG-cd"])],
)
def test_gpus_keep_the_names_that_cuda_visible_devices_gave_them(visible, ids):
    assert [gpu.id for gpu in devices.name_gpus([("card", 1)] * 2, visible)] == ids


def test_what_is_imported_untried_before_a_fork_never_asks_for_cuda():
    (each,) = plan([("a", BASE.but(device="cuda", engine="accelerate", workload="transformer"))])
    script = [
        "import sys, torch",
        "def forbid(*arguments): sys.exit('CUDA was touched')",
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = forbid",
        "import dsrepro.launch.servers.fork_server, dsrepro.launch.servers.agent",
        *preloads.shared(each.job, each.environment.deepspeed),
        "assert not dsrepro.launch.machine.driver.has_started()",
        "assert not {'deepspeed', 'transformers', 'pandas', 'pydantic'} & set(sys.modules)",
    ]
    ran = subprocess.run(
        [sys.executable, "-c", "\n".join(script)], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr


def test_only_what_comes_before_the_driver_starts_is_harmless(monkeypatch):
    monkeypatch.setattr(driver, "has_started", lambda: "STARTED" in os.environ)
    statements = ("import json", "1 / 0", "import os; os.environ['STARTED'] = '1'", "import csv")
    assert driver.harmless(statements) == statements[:2]
    assert not driver.has_started()


@pytest.mark.parametrize(
    ("nvcc", "torch_cuda", "state"),
    [("13.0", "13.0", "ok"), ("12.4", "12.1", "ok"), ("11.8", "12.1", "limited"), (None, "12.1", "limited")],
)
def test_nvcc_must_share_torchs_major_version(nvcc, torch_cuda, state):
    assert compare_cuda(nvcc, torch_cuda)[0] == state


def test_an_older_release_needs_the_very_toolkit_of_cuda_13(monkeypatch):
    package = str(install("0.18.3") / "deepspeed")
    assert compare_cuda("13.1", "13.0", mixable_versions(package))[0] == "limited"
    assert compare_cuda("13.0", "13.0", mixable_versions(package))[0] == "ok"
    assert compare_cuda("12.4", "12.1", mixable_versions(package))[0] == "ok"
    assert mixable_versions(interpreter.describe_own()["deepspeed"]) is None
    monkeypatch.setenv("DS_SKIP_CUDA_CHECK", "1")
    assert compare_cuda("13.1", "13.0", mixable_versions(package))[0] == "ok"
