"""`dsrepro watch` does no harm to the command that it runs."""

import gzip
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from dsrepro import BadInput, compare, make_reports, watch
from forked import SCRIPTS, record_all
from private_slurm import free_port
from support import assert_report_is_whole, assert_self_contained, dsrepro, result_in
from test_watch_front_ends import TORCHRUN, ZERO_2

TOKEN = "hf_" + "A1b2" * 6
ALONE = [sys.executable, SCRIPTS / "loop.py", "--engine", "pytorch"]
ODD = f"""
import copy, gc, os, sys, weakref, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
model.add_module("/home/ann/{TOKEN}", torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step in range(4):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 and sys.argv[2:]:
        os.unlink(sys.argv[2])
        os.mkdir(sys.argv[2])
torch.save([copy.deepcopy(model), torch.rand(1)], sys.argv[1])
weight = weakref.ref(model[0].weight)
del model, optimizer
gc.collect()
assert weight() is None
print("trained", "sitecustomize" in sys.modules and getattr(sys.modules["sitecustomize"], "MINE", None))
"""


def is_left(mark):
    return any(mark in " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))


@pytest.mark.slow
def test_a_script_ends_on_the_same_files_and_leaves_no_secret(tmp_path, monkeypatch):
    for name in ("plain", "watched", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 7")
    (tmp_path / "odd.py").write_text(ODD)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}")
    command = [sys.executable, tmp_path / "odd.py", "model.pt"]
    subprocess.run(command, cwd=tmp_path / "plain", check=True)
    ran = dsrepro("watch", "--out", "../kept", "--json", "--", *command, cwd=tmp_path / "watched")
    assert (ran.returncode, json.loads(ran.stdout)["verdict"]) == (0, "agrees")
    assert "trained 7" in ran.stderr
    assert [path.name for path in (tmp_path / "watched").iterdir()] == ["model.pt"]
    assert (tmp_path / "watched/model.pt").read_bytes() == (tmp_path / "plain/model.pt").read_bytes()
    kept = gzip.decompress((tmp_path / "kept/results.json.gz").read_bytes()).decode()
    assert [word for word in (TOKEN, "/home", str(tmp_path)) if word in kept] == []

    ran = dsrepro(
        "watch", "--out", "lost", "--", *command, "lost/private-do-not-attach/rank0.jsonl.gz", cwd=tmp_path
    )
    assert "trained 7" in ran.stdout, "a fault of the recorder's stops only the recording"
    assert ran.returncode != 0


@pytest.mark.slow
def test_a_script_that_imports_deepspeed_first_and_is_left_in_the_background(tmp_path):
    script = f"import deepspeed, runpy; runpy.run_path('{SCRIPTS}/loop.py')"
    finding = watch(["sh", "-c", f'{sys.executable} -c "{script}" --engine pytorch &'], out=tmp_path)
    assert finding.verdict == "agrees", finding.summary


def test_two_learning_rates_under_zero_2_agree_and_so_does_a_plain_copy_afterwards(tmp_path):
    script = [SCRIPTS / "loop.py", "--bias_lr", 0.01, "--slip", "plain_afterwards"]
    ran = dsrepro("watch", "--json", "--out", tmp_path, "--", sys.executable, *TORCHRUN.split(), *script)
    assert (ran.returncode, json.loads(ran.stdout)["verdict"]) == (0, "agrees"), ran.stdout
    record = compare(tmp_path).records[0]
    assert (record.settings["ranks"], record.settings["ZeRO stage"]) == (2, 2)
    assert [group["lr"] for group in record.measured.steps[0].groups] == [0.001, 0.01]
    assert record.measured.group_of == [0, 1] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["recording.json", "results.json.gz"]


@pytest.mark.parametrize(
    ("slip", "afterwards", "words"),
    [
        ("killed", "echo finished", "Rank 0 broke off after 2 steps"),
        pytest.param("exit", "echo finished", "Rank 0 failed after 2 steps", marks=pytest.mark.slow),
        pytest.param("killed", "", "killed by SIGKILL after 2 steps", marks=pytest.mark.slow),
        pytest.param("abort", "", "failed after 2 steps, with SIGABRT", marks=pytest.mark.slow),
        pytest.param("abort", "true", "Rank 0 aborted after 2 steps, with SIGABRT", marks=pytest.mark.slow),
        pytest.param("segfault", "", "failed after 2 steps, with SIGSEGV", marks=pytest.mark.slow),
        pytest.param("", "false", "failed after 4 steps, with code 1", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_died_or_failed_never_agrees(tmp_path, slip, afterwards, words):
    command = [*ALONE, "--slip", slip]
    if afterwards:
        command = ["sh", "-c", f'"$@"; {afterwards}', "-", *command]
    ran = dsrepro("watch", "--out", "kept", "--", *command, cwd=tmp_path)
    finding = compare(tmp_path / "kept")
    has_crashed = slip in ("abort", "segfault")
    assert (ran.returncode, finding.verdict) == ((1, "crashed") if has_crashed else (3, "cannot_test"))
    assert finding.checks[-1].result == "failed"
    assert (finding.ending[0].how == "aborted") == has_crashed
    assert words in finding.summary


@pytest.mark.slow
def test_a_script_that_skips_pythons_cleanup_has_got_to_its_end(tmp_path):
    assert watch([*ALONE, "--slip", "leave"], out=tmp_path).verdict == "agrees"


@pytest.mark.slow
def test_a_node_waits_for_a_rank_that_is_still_saving_on_another(tmp_path):
    port = free_port()
    place = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} GLOO_SOCKET_IFNAME=lo"
    script = f"import runpy, sys, time; runpy.run_path('{SCRIPTS}/loop.py'); time.sleep(SECONDS)"

    def node(rank):
        command = [sys.executable, "-c", script.replace("SECONDS", str(8 * rank)), "--engine", "ddp"]
        return dsrepro("watch", "--out", tmp_path, "--", "env", f"RANK={rank}", *place.split(), *command)

    with ThreadPoolExecutor() as nodes:
        assert [ran.returncode for ran in nodes.map(node, [0, 1])] == [0, 0]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_steps_end_the_whole_command_and_leave_no_process(tmp_path):
    script = f"{sys.executable} {TORCHRUN} {SCRIPTS}/loop.py --engine ddp --steps 987654; touch afterwards"
    ran = dsrepro("watch", "--steps", 3, "--out", "kept", "--", "sh", "-c", script, cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "step 2 is done" in ran.stdout
    assert "each of 3 compared updates" in ran.stdout
    assert "not run  ending: The command was ended after 3 steps" in ran.stdout
    assert "Traceback" not in ran.stderr
    assert not is_left("987654")
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.slow
def test_an_interrupted_command_is_judged_as_far_as_it_went(tmp_path):
    command = [sys.executable, "-m", "dsrepro", "watch", "--json", "--out", tmp_path, "--", *ALONE]
    with subprocess.Popen(
        [*command, "--steps", "876543"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("step 3"))
        process.send_signal(signal.SIGINT)
        finding = json.loads(process.communicate()[0])
    assert (finding["verdict"], "breaks off after" in finding["summary"]) == ("agrees", True)
    assert process.returncode == 128 + signal.SIGINT, "the command failed, so nothing may follow an &&"
    assert not is_left("876543")


@pytest.mark.parametrize(
    ("command", "words"),
    [([sys.executable, "-c", "print(1)"], "no backward pass"), (["false"], "loaded the recorder")],
)
def test_a_command_that_never_trains_cannot_be_tested(tmp_path, command, words):
    finding = watch(command, out=tmp_path)
    assert (finding.verdict, "never trains" in finding.summary, words in finding.summary) == (
        "cannot_test",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("command", "named", "message"),
    [
        ([], {}, "Give the command"),
        (["no-such-program"], {}, "cannot be started"),
        ("python 'unclosed", {}, "list of words"),
        (["true"], {"steps": 0}, "positive whole number"),
        (["true"], {"release": "0.18"}, "neither a version"),
        (["true"], {"out": Path(__file__).parent}, "new or empty folder"),
        (["true"], {"out": Path(__file__).with_name("formats") / "recording_1"}, "holds a recording already"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, command, named, message):
    with pytest.raises(BadInput, match=message):
        watch(command, **{"out": tmp_path / "kept"} | named)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_configs_scheduler_in_trainers_place_is_the_learning_rate(tmp_path, browser):
    subprocess.run([sys.executable, SCRIPTS / "tiny_llama.py", tmp_path / "llama"], check=True)
    auto = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = ZERO_2 | {
        "zero_optimization": {"stage": 3},
        "scheduler": {"type": "WarmupDecayLR", "params": auto},
    }
    (tmp_path / "zero.json").write_text(
        json.dumps(config | {"tensorboard": {"output_path": f"/home/ann/{TOKEN}"}})
    )
    shared = "trainer.py plain llama --max_steps 12 --warmup_steps 4"
    runs = record_all(tmp_path, {"ddp": f"{shared} --use_cpu 1", "z3": f"{shared} --deepspeed zero.json"})
    assert (
        TOKEN
        not in gzip.decompress((runs["z3"] / "private-do-not-attach/rank0.jsonl.gz").read_bytes()).decode()
    )

    ran = dsrepro("compare", "ddp", "z3", cwd=tmp_path)
    assert ran.returncode == 1
    assert "They part at step 2, in the learning rate" in ran.stdout
    assert "the config's WarmupDecayLR" in ran.stdout
    assert [line.split()[0] for line in ran.stdout.splitlines() if "█" in line] == ["ddp", "z3"]

    make_reports("compare", parameters={"first": runs["ddp"], "second": runs["z3"]}, out=tmp_path / "reports")
    folder = tmp_path / "reports/compare"
    assert_report_is_whole(folder)
    result = result_in(folder)
    assert (result["label"], result["caption"]) == (
        "A difference was found",
        "The learning rate of both runs.",
    )
    assert [len(each["parts"][0]["rows"]) for each in result["comparisons"]] == [2, 2, 2]
    assert "learning rate" in assert_self_contained(browser, folder / "report.html")
