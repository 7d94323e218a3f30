"""Which runs go side by side, and that it changes no result."""

import pytest

from dsrepro import BadInput, check, check_each, train
from dsrepro.launch import devices
from dsrepro.launch.planning import plan
from dsrepro.launch.slots import Slots
from support import BASE, PLAIN, stage

SMALL = {"seconds": 1, "peak_memory": 1e6}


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
        (2, 2, SMALL | {"peak_memory": float("nan")}, 1),
    ],
)
def test_ranks_share_cores_only_after_a_like_run_was_short_and_light(monkeypatch, cores, ranks, seen, count):
    monkeypatch.setattr(devices, "cores", lambda: cores)
    slots = Slots("cpu")
    if seen:
        slots.give_back([], planned(BASE), **seen)
    assert side_by_side(slots, BASE.but(ranks=ranks, seed=1)) == count


def test_a_small_run_says_nothing_about_another_model(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 2)
    slots = Slots("cpu")
    slots.give_back([], planned(BASE), **SMALL)
    assert side_by_side(slots, BASE.but(options={"width": 9000})) == 1


def test_ranks_never_share_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu(name, "card", 1) for name in "35791"])
    slots, each = Slots("cuda"), planned(BASE.but(device="cuda"))
    slots.give_back([], each, **SMALL)
    assert [slots.take(each) for _ in range(3)] == [["3", "5"], ["7", "9"], None]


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
