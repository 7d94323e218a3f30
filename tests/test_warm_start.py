"""Commands from `script_command` are forked from servers, and record what new Pythons would."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict

import psutil
import pytest

from dsrepro import compare, script_command, watch
from dsrepro.intake.recordings import open_results
from dsrepro.launch.warm import link, scripts

pytestmark = pytest.mark.skipif(not link.IS_POSSIBLE, reason="only Linux has the servers")

ZERO_3 = {"stage": 3, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0}
ZERO_3 |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
# It says what kind of Python it finds itself in, and then ends as it is told to.
PROBE = """
import atexit, json, os, sys, time
import numpy
import torch

seen = {
    "is_warm": "dsrepro.launch.warm.messages" in sys.modules,
    "draws": [torch.rand(1).item(), numpy.random.rand()],
    "python": [__name__, __file__, sys.argv, sys.path[0], os.getcwd(), torch.get_num_threads()],
    "variables": [os.environ["WORLD_SIZE"], os.environ.get("PYTHON_EXEC"), os.environ.get("SETTING")],
    "process": os.getpid(),
}
with open(f"seen{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
atexit.register(lambda: print("goodbye from", os.environ["RANK"], "with", len(seen)))
exec(sys.argv[1])
"""
TRAINS = """
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    (tmp_path / "data/scripts").mkdir(parents=True)
    (tmp_path / "data/scripts/probe.py").write_text(PROBE)
    monkeypatch.chdir(tmp_path)

    def run(code, ranks=1, **options):
        out = tmp_path / f"recording{len(list(tmp_path.glob('recording*')))}"
        with (tmp_path / "output.txt").open("w") as output:
            command = [*script_command("probe.py", ranks, "cpu"), code]
            finding = watch(command, out=out, output=output, **options)
        seen = [json.loads((tmp_path / f"seen{rank}.json").read_text()) for rank in range(ranks)]
        manifest = json.loads((out / "recording.json").read_text())
        return finding, manifest, seen, (tmp_path / "output.txt").read_text()

    return run


def is_gone(process):
    deadline = time.monotonic() + 20
    try:
        while time.monotonic() < deadline:
            if psutil.Process(process).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return True
    return False


def both_ways(folder, command, **options):
    with (folder / "output.txt").open("w") as output:
        return [
            watch(command, out=folder / name, output=output, warm=name == "warm", **options)
            for name in ("warm", "cold")
        ]


def without_times(folder):
    results = asdict(open_results(folder)) | {"watches": None}
    times = dict.fromkeys(["forward_ms", "backward_ms", "optimizer_ms", "step_ms"], 0)
    points = results["measured"]["points"]
    points[:] = [point._replace(**times) for point in points]
    return json.dumps(results, indent=1, sort_keys=True)  # The same patches are made in another order.


@pytest.mark.slow
def test_trainer_on_an_old_release_records_the_same_warm_and_cold(tmp_path):
    config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    (tmp_path / "ds.json").write_text(json.dumps(config))
    flags = [f"--deepspeed={tmp_path}/ds.json", f"--output_dir={tmp_path}/out", "--max_steps=3"]
    flags += ["--gradient_accumulation_steps=2", "--report_to=none"]
    warm, _ = both_ways(tmp_path, script_command("finetune.py", 2, "cpu") + flags, release="0.17.6")
    assert (warm.verdict, warm.records[0].provenance["deepspeed"]) == ("differs", "0.17.6")
    assert without_times(tmp_path / "warm") == without_times(tmp_path / "cold")
    assert compare(tmp_path / "warm", tmp_path / "cold").divergence is None


@pytest.mark.slow
def test_ranks_that_part_under_zero_3_end_the_same_warm_and_cold(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": ZERO_3}))
    command = [*script_command("unlike_ranks.py", 2, "cpu"), f"--config={tmp_path}/ds.json", "--slip=skip"]
    warm, cold = both_ways(tmp_path, command, stall=20, end_on_stall=True)
    for finding in (warm, cold):
        assert (finding.verdict, finding.first_step) == ("crashed", 3)
        assert [cause.kind for cause in finding.causes] == ["skipped module"]
        assert "at second_vision.0, with one all_gather of 408 float32" in finding.summary
        assert (finding.ending[1].how, finding.ending[1].error) == ("aborted", "SIGABRT")
    assert warm.ending[1].calls == cold.ending[1].calls
    # Whether rank 0 issues one more collective before it learns of the abort is a race, which decides its
    # innermost call.
    assert warm.ending[0].calls[:-1] == cold.ending[0].calls[:-1]


def test_a_fork_is_the_python_that_torchrun_would_have_started(probe, tmp_path):
    finding, manifest, seen, output = probe(TRAINS, ranks=2)
    script = str(tmp_path / "data/scripts/probe.py")
    for rank in seen:
        assert rank["is_warm"]
        assert rank["python"] == ["__main__", script, [script, TRAINS], script[:-9], str(tmp_path), 1]
        assert rank["variables"] == ["2", None, None]
    assert not set(seen[0]["draws"]) & set(seen[1]["draws"])
    assert "goodbye from 0 with 5" in output and "goodbye from 1 with 5" in output
    assert (manifest["ending"], manifest["exit_code"], manifest["was_loaded"]) == ("exited", 0, True)
    assert len(finding.records[0].steps) == 4


@pytest.mark.parametrize(
    ("ending", "printed", "how"),
    [
        ("raise KeyError('lost')", "KeyError: 'lost'", "raised"),
        ("sys.exit(7)", "exitcode: 7", "failed"),
        ("os.abort()", "exitcode: -6", "aborted"),
    ],
)
def test_torchrun_and_the_recording_see_how_a_fork_ends(probe, ending, printed, how):
    finding, manifest, _, output = probe(TRAINS + ending)
    assert manifest["exit_code"] == 1
    assert printed in output
    assert [rank.how for rank in finding.ending] == [how]


def test_a_fork_that_hangs_is_placed_in_its_script_and_ended(probe):
    finding, manifest, (seen,), _ = probe(TRAINS + "time.sleep(500)", stall=1, end_on_stall=True)
    assert manifest["ending"] == "stalled"
    assert [call.partition(",")[0] for call in finding.ending[0].calls] == [
        "<module> (probe.py",
        "<module> (<string>",
    ]
    assert is_gone(seen["process"])


def test_a_signal_reaches_the_ranks_through_torchrun(probe):
    handles = "import signal; signal.signal(15, lambda *_: sys.exit('told to end'))"
    received = []
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        _, manifest, _, output = probe(f"{handles}; os.kill({os.getpid()}, 15); time.sleep(500)")
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert "told to end" in output
    assert manifest["signals"] == received == [signal.SIGTERM]


def test_the_servers_end_with_their_owner(probe):
    probe(TRAINS)
    (root,) = [each for each in psutil.Process().children() if "listen" in each.cmdline()]
    servers = root.children(recursive=True)
    link.close()
    assert servers and all(is_gone(server.pid) for server in servers)


def test_only_script_commands_are_known_as_such(probe, tmp_path):
    command = script_command("probe.py", 2, "cpu")
    assert scripts.script_in([*command, "--flag"]).arguments == ["--flag"]
    assert scripts.script_in([*command[:-1], str(tmp_path / "probe.py")]) is None
    assert scripts.script_in(["torchrun", *command[-2:]]) is None
    assert scripts.script_in(["nice", *command]) is None


@pytest.mark.slow
def test_the_command_line_and_a_script_that_prepares_its_imports_get_new_pythons(probe, tmp_path):
    command = [sys.executable, "-m", "dsrepro", "watch", "--", *script_command("probe.py", 1, "cpu"), TRAINS]
    subprocess.run(command, check=False, capture_output=True)
    assert not json.loads((tmp_path / "seen0.json").read_text())["is_warm"]
    prepares = PROBE.replace("import numpy\n", "import numpy\nos.environ['SETTING'] = 'early'\n")
    (tmp_path / "data/scripts/probe.py").write_text(prepares)
    (seen,) = probe(TRAINS)[2]
    assert (seen["is_warm"], seen["variables"][2]) == (False, "early")


def test_without_its_server_a_stand_in_is_an_ordinary_python(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"address": f"dsrepro-none-{os.getpid()}"}))
    command = [*link.python_for(tmp_path / "plan.json"), "-c", "import numpy; raise SystemExit(5)"]
    assert subprocess.run(command, check=False).returncode == 5
