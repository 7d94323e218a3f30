"""Which runs go side by side, and that it changes no result."""

import os
import signal
import sys
from pathlib import Path

import pytest

from dsrepro import BadInput, Record, check, check_each, script_command, train
from dsrepro.launch import store
from dsrepro.launch.machine import devices
from dsrepro.launch.planning import plan
from dsrepro.launch.servers.agent import gpu_variables
from dsrepro.launch.slots import Slots, TakenSlots
from dsrepro.system import shared_gpu
from dsrepro.values.record import SHARED_GPUS
from support import BASE, PLAIN, stage

SMALL = {"seconds": 1, "peak_memory": 1e6}


def tell(slots, run, seconds, peak_memory, ran_out=False):
    status, raw = ("crashed", []) if ran_out else ("finished", [{"peak_memory": peak_memory}])
    slots.give_back(TakenSlots(0), planned(run), Record(run, status, raw=raw, ran_out=ran_out), seconds)


def planned(run):
    return plan([("run", run)])[0]


def side_by_side(slots, run):
    each, count = planned(run), 0
    while slots.take(each):
        count += 1
    return count


@pytest.mark.parametrize(
    ("cores", "ranks", "seen", "count"),
    [
        (2, 1, None, 2),
        (2, 2, None, 1),
        (2, 8, None, 1),
        (2, 2, SMALL, 2),
        (2, 8, SMALL, 2),
        (2, 16, SMALL, 1),
        (64, 2, None, 8),
        (64, 2, SMALL, 8),
        (2, 2, SMALL | {"seconds": 1000}, 1),
        (2, 2, SMALL | {"peak_memory": 1e13}, 1),
        (2, 2, SMALL | {"ran_out": True}, 1),
    ],
)
def test_ranks_share_cores_only_after_a_like_run_was_short_and_light(monkeypatch, cores, ranks, seen, count):
    monkeypatch.setattr(devices, "cores", lambda: cores)
    slots = Slots("cpu")
    if seen:
        tell(slots, BASE, **seen)
    assert side_by_side(slots, BASE.but(ranks=ranks, seed=1)) == count


def test_a_small_run_says_nothing_about_another_model(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 2)
    slots = Slots("cpu")
    tell(slots, BASE, **SMALL)
    assert side_by_side(slots, BASE.but(options={"width": 9000})) == 1


def test_runs_never_share_a_gpu_even_if_two_commands_start_them(monkeypatch, capsys):
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu(name, "card", 1) for name in "35791"])
    ours, theirs, each = Slots("cuda"), Slots("cuda"), planned(BASE.but(device="cuda"))
    tell(ours, each.run, **SMALL)
    first, second = ours.take(each), theirs.take(each)
    assert (first.gpus, second.gpus, ours.take(each)) == (["3", "5"], ["7", "9"], None)
    assert "Waiting for another" in capsys.readouterr().err
    ours.give_back(first, each, each.record("crashed"), 1)
    with theirs.take(each).locks, second.locks:
        assert ours.take(each) is None


@pytest.fixture
def two_gpus_of_three_places(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu(name, "card", 1) for name in "46"])
    monkeypatch.setenv(devices.RANKS_PER_GPU, "3")


@pytest.mark.parametrize(("ranks", "is_on_gpus"), [(2, True), (6, True), (7, False)])
def test_a_notebooks_script_stays_on_shared_gpus(two_gpus_of_three_places, ranks, is_on_gpus):
    assert ("CUDA_VISIBLE_DEVICES=" not in script_command("finetune.py", ranks)) == is_on_gpus


def test_ranks_share_a_gpu_only_as_far_as_their_run_needs(two_gpus_of_three_places):
    slots = Slots("cuda")
    taken = [slots.take(planned(BASE.but(device="cuda", ranks=ranks))) for ranks in (1, 3, 2, 1)]
    assert [each and each.gpus for each in taken] == [["4"], ["6", "4", "6"], ["4", "6"], None]
    for each in taken[:3]:
        each.locks.close()


def test_a_run_that_ran_out_beside_others_then_has_its_gpu_to_itself(two_gpus_of_three_places):
    slots, each = Slots("cuda"), planned(BASE.but(device="cuda", ranks=1))
    first = slots.take(each)
    slots.give_back(first, each, each.record("crashed", ran_out=True), 1)
    again = slots.take(each)
    with again.locks:
        assert (first.crowded, again.crowded) == (True, False)
        assert slots.take(planned(BASE.but(device="cuda", ranks=2, steps=99))) is None


def test_a_command_that_does_not_share_keeps_others_off_its_gpu(two_gpus_of_three_places, monkeypatch):
    sharing, each = Slots("cuda"), planned(BASE.but(device="cuda", ranks=1))
    monkeypatch.delenv(devices.RANKS_PER_GPU)
    taken = [Slots("cuda").take(each), sharing.take(each), sharing.take(each)]
    assert [one.gpus for one in taken] == [["4"], ["6"], ["6"]]
    for one in taken:
        one.locks.close()


def test_a_run_on_a_shared_gpu_does_not_stand_for_one_on_two(two_gpus_of_three_places, monkeypatch):
    def keys():
        return [store.key_of([planned(BASE.but(device="cuda", ranks=ranks))]) for ranks in (1, 2)]

    on_two = keys()
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("4", "card", 1)])
    assert [ours == theirs for ours, theirs in zip(keys(), on_two, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("ranks", "timed", "device", "says_so"),
    [(2, False, "cuda", False), (6, False, "cuda", True), (7, False, "cpu", False), (3, True, "cpu", False)],
)
def test_shared_gpus_are_named_and_never_timed(two_gpus_of_three_places, ranks, timed, device, says_so):
    (each,) = plan([("run", BASE.but(device="auto", ranks=ranks))], timed)
    assert (each.job.device, SHARED_GPUS in each.notes) == (device, says_so)


@pytest.mark.parametrize(
    ("gpus", "launched", "wanted"),
    [
        ("57", (1, 1, 2), {"CUDA_VISIBLE_DEVICES": "5,7"}),
        ("5713", (3, 1, 2), {"CUDA_VISIBLE_DEVICES": "1,3"}),
        ("575", (2, 2, 3), shared_gpu.environment_for_rank("5", 2)),
    ],
    ids=["one node", "two nodes on this machine", "shared"],
)
def test_a_rank_finds_its_own_gpu(gpus, launched, wanted):
    given = dict(zip(("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, launched), strict=True))
    assert gpu_variables(list(gpus), given) == wanted


@pytest.mark.parametrize(
    ("places", "given", "gpu"),
    [
        ("5757", {"RANK": "2", "WORLD_SIZE": "3"}, "5"),
        ("5757", {"RANK": "1", "WORLD_SIZE": "2"}, None),
        ("5757", {"RANK": "4", "WORLD_SIZE": "5"}, None),
        ("5757", {"RANK": "2", "WORLD_SIZE": "3", "CUDA_VISIBLE_DEVICES": ""}, ""),
        ("5757", {"WORLD_SIZE": "3"}, None),
        ("", {"RANK": "2", "WORLD_SIZE": "3"}, None),
    ],
    ids=["too few GPUs", "enough GPUs", "too few places", "on the CPU", "no rank", "not asked"],
)
def test_a_watched_rank_shares_a_gpu_only_if_it_must(places, given, gpu, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    shared_gpu.move_to_shared_gpu(list(places))
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == gpu
    assert shared_gpu.is_shared() == (os.environ.get("LOCAL_RANK") == "0") == bool(gpu)


@pytest.mark.parametrize("given", ["0", "17", "two", "2.5", "-1"])
def test_an_impossible_number_of_ranks_on_a_gpu_is_refused(monkeypatch, given):
    monkeypatch.setenv(devices.RANKS_PER_GPU, given)
    with pytest.raises(BadInput, match="A GPU takes 1 to 16 ranks"):
        train(BASE)


def test_nodes_that_are_one_machine_do_not_count_its_gpus_twice(monkeypatch):
    monkeypatch.setattr(devices, "_cards", lambda visible: [("card", 1, "one")])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("DSREPRO_HOSTS", "localhost,localhost")
    assert len(devices.gpus()) == 1
    monkeypatch.setattr(devices, "_nodes", lambda: [{"gpus": [("0", "card", 1, "one")]}] * 2)
    with pytest.raises(BadInput, match="same GPUs"):
        devices.gpus()


def test_an_interpreter_without_cuda_keeps_a_comparison_off_the_gpus(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("0", "card", 1)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    other = PLAIN.but(python=sys.executable)
    assert planned(other.but(device="auto")).job.device == "cpu"
    assert "sees no GPU" in planned(other.but(device="cuda")).refusal


def test_our_own_interpreter_can_also_be_named_by_its_path():
    arms = train({"ours": PLAIN.but(seed=5), "named": PLAIN.but(python=sys.executable)})
    assert [record.status for record in arms.all] == ["finished"] * 2


def run_out_once(training):
    mark = Path(os.environ["MARKS"], f"{training.job.seed}.{training.rank}")
    if (training.job.seed, training.rank) == (40, 0) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_that_ran_out_while_crowded_is_run_again(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "cores", lambda: 2)
    monkeypatch.setenv("MARKS", str(tmp_path))
    arms = train({"arm": BASE.but(hooks=[run_out_once])}, seeds=[0, 40, 1])
    assert (tmp_path / "40.0").exists()
    assert [record.status for record in arms.all] == ["finished"] * 3


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4000"}),
        ("0::/", {"memory.max": "4000"}),
        ("3:cpu:/a\n2:memory:/job:7", {"memory/job:7/memory.limit_in_bytes": "4000"}),
    ],
)
def test_a_containers_or_jobs_memory_limit_is_found(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert devices.memory_limits(tmp_path / "membership", tmp_path) == [4000]


def change_nothing(training):
    """So that the store does not answer for the runs alone."""


@pytest.mark.slow
def test_runs_that_shared_cores_give_the_numbers_of_runs_alone():
    shared = train({"arm": BASE.but(hooks=[change_nothing], precision="bf16")}, seeds=range(3)).all
    for record in shared:
        alone = train(record.run.but(hooks=[]))
        assert alone.steps[["loss", "grad_norm"]].equals(record.steps[["loss", "grad_norm"]])


def test_check_each_gives_what_check_gives():
    runs = {
        ("fine", 2): BASE,
        "early step": stage(0, precision="bf16"),
        "no GPUs": BASE.but(device="cuda", ranks=200),
        "one rank": BASE.but(ranks=1),
    }
    found = check_each(runs)
    assert [each.verdict for each in found.values()] == ["agrees", "differs", "cannot_test", "agrees"]
    assert {name: each.to_dict() for name, each in found.items()} == {
        name: check(run).to_dict() for name, run in runs.items()
    }
    with pytest.raises(BadInput, match="dict from names to Runs"):
        check_each([PLAIN])
