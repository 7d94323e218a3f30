"""What holds memory, where time goes, and what became of saved shards. None of it starts a process."""

import json
import time
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from dsrepro.analysis.watching.costs import _slower_of
from dsrepro.values.results import Point
from dsrepro.worker.probes.memory.holders import holder_of
from dsrepro.worker.watching.sampling import Sampler
from dsrepro.worker.watching.saves import Saves

TABLE = {}


@dataclass
class Meter:
    history: list


def test_a_holder_is_named_as_the_script_names_it():
    TABLE[1] = (torch.zeros(1),)
    assert holder_of([TABLE[1][0]], True) == f"the variable TABLE of {__name__}"

    meter = Meter([{"loss": torch.zeros(1)}])
    assert holder_of([meter.history[0]["loss"]], True) == "Meter.history"
    assert holder_of([meter.history[0]["loss"]], False).startswith("the variable meter of test_a_holder")


def test_a_hook_that_only_torch_holds_is_named():
    def hook_onto(node):
        meter = Meter([])

        def count(*gradients):
            meter.history.append(1)

        node.register_hook(count)
        return weakref.ref(meter)

    output = torch.ones(1, requires_grad=True) * 2
    meter = hook_onto(output.grad_fn)
    assert holder_of([meter()], False) == f"the hook count of {__name__}"


def test_the_sampler_names_the_line_that_takes_the_time():
    def load_batch():
        time.sleep(0.4)

    sampler = Sampler()
    load_batch()
    sampler.end_step()
    row = sampler.finish()
    assert row["steps"] == 1
    assert next(iter(row["seconds"])).startswith("load_batch (test_costs.py")


def timed(steps_ms, places):
    points = [Point(n, 1, 1, 1, 1, 1, False, 10, 20, 5, ms, 0) for n, ms in enumerate(steps_ms, 1)]
    return SimpleNamespace(points=points, ms_by_place=places)


def test_a_slower_run_is_told_with_its_phase_and_function():
    quick = timed([900, *[40] * 9], {"forward": 10})
    (said,) = _slower_of({"old": quick, "new": timed([140] * 10, {"forward": 11, "load_batch": 100})})
    assert "140 ms in new and 40 ms in old" in said
    assert "100 ms is elsewhere" in said
    assert said.endswith("100 ms more in load_batch.")


def test_times_that_overlap_are_not_told_apart():
    assert not _slower_of({"one": timed([40, 90, 40] * 3, {}), "other": timed([60, 40, 90] * 3, {})})


@pytest.mark.parametrize(("deleted", "count"), [([], 0), (["a.bin"], 1), (["a.bin", "m.index.json"], 0)])
def test_a_shard_that_is_gone_counts_only_while_its_index_lists_it(tmp_path, deleted, count):
    rows = []
    saves = Saves(tmp_path, rows.append)
    (tmp_path / "m.index.json").write_text(json.dumps({"weight_map": {"x": "a.bin", "y": "b.bin"}}))
    for name in ("a.bin", "b.bin"):
        (tmp_path / name).touch()
        saves.note_path(tmp_path / name, 3)
    for name in deleted:
        (tmp_path / name).unlink()
    saves.finish()
    assert sum(row["shards"] for row in rows) == count
