"""Ranks that wait for each other: where they part, why, and that a slow one is no fault."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, compare, watch
from dsrepro.launch.machine import devices
from forked import record_all

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("collectives")]
SCRIPT = Path(__file__).with_name("scripts") / "out_of_step.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", str(SCRIPT)]
# The step, the kind of cause, and words of the summary.
PARTINGS = {
    "skip 3": (3, "skipped module", "rank 1 skipped the module vision"),
    "skip 2": (3, "skipped module", "rank 1 skipped the module vision"),
    "twice 3": (3, "unequal calls", "rank 0 ran the module vision fewer times"),
    "order 3": (3, "other modules", "experts.0 and experts.1"),
    "save 2": (4, "save on one rank", "only rank 0 went to save the model, in after_step_3"),
    "sample 3": (4, "evaluation on one rank", "in write_a_sample (out_of_step.py"),
    "evaluation 3": (4, "unequal evaluation", "rank 1 evaluated fewer batches"),
    "log ddp": (4, "collective on one rank", "only rank 0 issued a collective, in log"),
    "gather ddp": (4, "unequal sizes", "in gather_predictions"),
    "types ddp": (4, "unequal types in a collective", "tensors of unequal types"),
    "groups ddp": (4, "order of groups", "different groups"),
    "classes 2": (1, "unequal models", "tensors of other sizes"),
    "bad_batch 3": (3, "unequal passes", "rank 1 began another forward pass"),
    "term 2": (3, "unequal gradients", "a term of the loss that only some ranks have"),
    "chunks 3": (4, "unequal loops", "gathered head.weight more often than the others (3 times against 2"),
    "batches 2": (4, "unequal batches", "rank 1 ran out of batches"),
    "batches ddp barrier": (4, "unequal batches", "rank 1 ran out of batches"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    cases = [*PARTINGS, *(f"{case} right" for case in PARTINGS), "slow 2"]
    named = {case: f"out_of_step.py {case}" for case in cases}
    # A GPU is idle for longer as NCCL starts.
    return record_all(
        tmp_path_factory.mktemp("runs"), named, stall=6 if device == "cpu" else 20, device=device
    )


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv(devices.RANKS_PER_GPU, "2")


def result_of(finding, name):
    return next(check.result for check in finding.checks if check.name == name)


@pytest.mark.parametrize("case", PARTINGS)
def test_a_parting_is_placed_and_explained(runs, case):
    step, kind, words = PARTINGS[case]
    finding = compare(runs[case])
    assert finding.verdict in ("crashed", "differs"), finding.summary
    assert (finding.first_step, finding.origin) == (step, "your_code"), finding.summary
    assert [cause.kind for cause in finding.causes] == [kind]
    assert words in finding.summary
    assert result_of(finding, "collectives") == "failed"


@pytest.mark.parametrize("case", PARTINGS)
def test_its_mended_twin_agrees(runs, case):
    finding = compare(runs[f"{case} right"])
    assert (finding.verdict, result_of(finding, "collectives")) == ("agrees", "passed"), finding.summary


def test_a_hang_is_explained_behind_an_earlier_difference(tmp_path, device):
    stall = 6 if device == "cpu" else 20
    finding = compare(
        record_all(tmp_path, {"run": "out_of_step.py sample 3"}, "0.12.6", stall, device)["run"]
    )
    assert [cause.kind for cause in finding.causes] == ["early step"]
    assert "At step 4, only rank 0 ran a forward pass outside training" in finding.summary


def test_an_abort_of_gloo_is_said_to_be_a_hang_on_gpus(runs, device):
    assert ("on GPUs expect a hang" in compare(runs["skip 2"]).summary) == (device == "cpu")


def test_a_rank_that_never_comes_is_named_and_not_blamed(runs):
    finding = compare(runs["slow 2"])
    assert (finding.verdict, finding.origin, finding.causes) == ("crashed", None, [])
    assert "The others wait for rank 1, which is in wait_for_the_disk" in finding.summary
    waiting, slow = finding.to_dict()["ending"]
    assert (waiting["how"], waiting["step"]) == ("stalled", 3)
    assert waiting["collective"].startswith("all_reduce of 3,996")
    assert slow["calls"][-1].startswith("wait_for_the_disk")


@pytest.mark.long
def test_a_time_out_names_the_rank_that_was_waited_for():
    finding = watch([*TORCHRUN, "time_out", "ddp"], out="out")
    assert finding.verdict == "crashed"
    assert "rank 1, which stood still in wait_for_the_disk" in finding.summary


def test_a_slow_rank_is_named_and_the_run_agrees(monkeypatch, capfd):
    monkeypatch.setenv("PAUSE", "6")
    finding = watch([*TORCHRUN, "slow", "ddp", "right"], stall=2, out="out")
    assert finding.verdict == "agrees", finding.summary
    assert any(
        "The others waited for rank 1, which was in wait_for_the_disk" in note for note in finding.notes
    )
    assert "The others wait for rank 1" in capfd.readouterr().err


def test_a_hung_job_is_placed_at_once_and_ctrl_c_does_not_make_it_agree():
    command = [
        sys.executable,
        "-m",
        "dsrepro",
        "watch",
        "--json",
        "--stall=2",
        "--",
        *TORCHRUN,
        "groups",
        "ddp",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        assert any("wait for each other in different groups" in line for line in job.stderr)
        os.killpg(job.pid, signal.SIGINT)
        found = json.loads(job.communicate()[0])
    assert (job.returncode, found["verdict"], found["first_step"]) == (1, "crashed", 4)


def test_end_on_stall_leaves_no_rank_and_no_private_file(device):
    finding = watch(
        [*TORCHRUN, "slow", "ddp"], stall=2 if device == "cpu" else 15, end_on_stall=True, out="out"
    )
    assert [rank.how for rank in finding.ending] == ["stalled", "stalled"]
    assert sorted(path.name for path in Path("out").iterdir()) == ["recording.json", "results.json.gz"]
    assert str(SCRIPT.parent) not in Path("out/recording.json").read_text()


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_stall_must_be_some_seconds(seconds):
    with pytest.raises(BadInput, match="stall must be a number of seconds"):
        watch(["true"], stall=seconds)
