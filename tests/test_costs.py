"""What holds memory, where time goes, and what became of saved shards. None of it starts a process."""

import json
import re
import sys
import time
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from dsrepro.analysis.watching.costs import (
    _compare_memories,
    _compare_times,
    _gathering_advice,
    _ways_down,
    with_time,
)
from dsrepro.display.terminal import as_text
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory
from dsrepro.values.watched import Point
from dsrepro.worker.probes.memory.leaks import holder_of
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.watching.saves import Saves
from dsrepro.worker.watching.threads import StackSampler, function_at_work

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

    sampler = StackSampler()
    load_batch()
    sampler.end_step()
    row = sampler.finish()
    assert row["steps"] == 1
    assert next(iter(row["seconds"])).startswith("load_batch (test_costs.py")


def test_a_librarys_wrapper_is_not_named_as_a_place():
    library = {"__name__": "transformers.layers", "look": lambda: frames_from(sys._getframe(1))}
    source = """
def apply_to_each(function):
    return function()
def _attend():
    def wrapped_func(*given):
        return look()
    return apply_to_each(wrapped_func)
"""
    exec(source, library)
    assert function_at_work(library["_attend"]()) == "transformers._attend"
    library["__name__"] = "dsrepro.worker.watching.follower"
    assert function_at_work(library["_attend"]()) is None


def test_time_within_a_tap_of_the_journal_is_the_scripts(tmp_path):
    def slow_backward():
        return function_at_work(frames_from(sys._getframe()))

    journal = JournalWriter(tmp_path, lambda: 1, lambda: False)
    assert journal._backward(slow_backward).startswith("slow_backward (test_costs.py")


def timed(steps_ms, places, detailed=1):
    points = [Point(n, 1, 1, 1, 1, 1, False, 10, 20, 5, ms, 0) for n, ms in enumerate(steps_ms, 1)]
    return SimpleNamespace(points=points, ms_by_place=places, steps=points[:detailed])


def test_a_slower_run_is_told_with_its_phase_and_function():
    quick = timed([900, *[40] * 11], {"forward": 10})
    said = _compare_times({"old": quick, "new": timed([140] * 12, {"forward": 11, "load_batch": 100})})
    assert "140 ms in new and 40 ms in old" in said
    assert "100 ms is elsewhere" in said
    assert said.endswith("100 ms more in load_batch.")


def test_time_is_told_of_the_steps_that_the_recorder_did_not_slow_and_is_no_note():
    finding = Finding("", "agrees", "")
    assert not with_time(finding, timed([900] * 30, {"load_batch": 900}, detailed=24)).timing
    told = with_time(finding, timed([*[900] * 24, *[100] * 20], {"load_batch": 100}, detailed=24))
    assert "Time: Over 20 steps, one takes 100 ms" in as_text(told)
    assert not told.notes


def started_with(host):
    line = {"file": "loading.py", "line": 7, "function": "convert", "kind": "other", "bytes": host}
    sizes = {"device_peak": 100 << 20, "host_peak": host, "device_end": 0, "host_end": 0}
    span = {"step": 0, "phase": "start", "counters": None, **sizes}
    peak = {"phase": "start", "side": "host", "kinds": {"other": host}, "lines": [line]}
    return Memory([{"spans": [span], "peaks": [peak], "change": None, "timeline": []}])


def test_a_higher_peak_on_the_host_is_told_with_its_line():
    peak, made_by = _compare_memories({"old": started_with(50 << 20), "new": started_with(150 << 20)})
    assert peak.startswith("Host memory peaks at 150 MiB in new, at start-up")
    assert "100 MiB more of other from loading.py:7 (convert)" in made_by
    assert not _compare_memories({"old": started_with(512), "new": started_with(9000)})


def with_phases(gathered=(), **weights):
    """Each phase's peak is so many MiB of weights, from one line."""
    spans = []
    peaks = []
    for phase, mebibytes in weights.items():
        size = mebibytes << 20
        sizes = {"device_peak": size, "host_peak": 0, "device_end": 0, "host_end": 0}
        spans.append({"step": 1, "phase": phase, "counters": None, **sizes})
        line = {"file": "zero.py", "line": 7, "function": "gather", "kind": "weights", "bytes": size}
        peaks.append({"phase": phase, "side": "device", "kinds": {"weights": size}, "lines": [line]})
    return Memory([{"spans": spans, "peaks": peaks, "change": None, "gathered": list(gathered)}])


def test_a_phase_that_differs_is_told_although_the_peaks_are_equal():
    old = with_phases(forward=100, backward=140, step=220)
    assert _compare_memories({"old": old, "new": with_phases(forward=115, backward=200, step=220)}) == [
        "Memory in the backward pass reaches 200 MiB in new, and 140 MiB in old.",
        "It then holds 60 MiB more of weights from zero.py:7 (gather).",
    ]


@pytest.mark.parametrize(
    ("phases", "sentences"),
    [
        ({"start": 8, "backward": 140, "step": 220}, 0),
        ({"start": 1, "backward": 153, "step": 220}, 0),
        ({"start": 1, "backward": 140, "step": 220, "evaluation": 200}, 0),
        ({"start": 51, "backward": 190, "step": 270}, 2),
        ({"start": 1, "backward": 240, "step": 250}, 4),
    ],
    ids=["small beside the peak", "small for the phase", "one run's only", "all raised", "raised far more"],
)
def test_a_phase_is_told_only_if_it_adds_something(phases, sentences):
    old = with_phases(start=1, backward=140, step=220)
    assert len(_compare_memories({"old": old, "new": with_phases(**phases)})) == sentences


def gathering(mebibytes, **more):
    sizes = {"bytes": mebibytes << 20, "model_bytes": 80 << 20, "explained_bytes": 10 << 20}
    return sizes | {"activity": "backward", "is_by_hand": False, "calls": [], "recomputes": False} | more


def test_only_the_largest_gathering_of_each_kind_that_is_well_beyond_the_limits_is_told():
    assert not with_phases([gathering(14)], step=100).over_gathered
    by_hand = gathering(80, is_by_hand=True)
    memory = with_phases([gathering(20), by_hand, gathering(40)], step=100)
    assert memory.over_gathered == [by_hand, gathering(40)]
    (said,) = _compare_memories({"old": with_phases(step=100), "new": memory})
    assert said.startswith("In new, ZeRO-3 has 80 MiB of weights gathered at once")
    measured = SimpleNamespace(engine="deepspeed", settings={"ZeRO stage": 3, "zero.Init": "yes"})
    assert "stage3_max_live_parameters" in _ways_down(with_phases(step=100), measured)[0]
    assert not _ways_down(memory, measured)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({}, "50% of the model, in the backward pass. .* did not release them.* need no gradient"),
        ({"recomputes": True}, "did not release them.* use_reentrant"),
        ({"is_by_hand": True, "activity": "saving", "calls": ["a", "b"]}, "while saving. .* in a > b. "),
    ],
)
def test_a_gathering_is_told_with_its_phase_and_its_caller(more, words):
    assert re.search(words, _gathering_advice(gathering(40, **more)))


@pytest.mark.parametrize(
    ("more", "words"), [({}, "HfDeepSpeedConfig"), ({"quantized": "yes"}, "is quantized")]
)
def test_a_model_that_is_built_whole_gets_advice_that_can_help(more, words):
    measured = SimpleNamespace(engine="deepspeed", settings={"ZeRO stage": 3} | more)
    (said,) = _ways_down(started_with(50 << 20), measured)
    assert words in said


def test_times_that_overlap_are_not_told_apart():
    assert not _compare_times({"one": timed([40, 90, 40] * 4, {}), "other": timed([60, 40, 90] * 4, {})})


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
