"""Runs what the store lacks, side by side where there are free cores or GPUs."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsrepro.cache import cache_root
from dsrepro.errors import writing_to
from dsrepro.launch import cluster, devices, outcome, server_link, store
from dsrepro.launch.machine_lock import machine
from dsrepro.launch.planning import Plan
from dsrepro.launch.progress import Progress
from dsrepro.record import Record

# Each rank holds its own copy of the model, so a machine with many cores could run out of memory.
MOST_CPU_RANKS_AT_ONCE = 16


@dataclass
class _Started:
    key: str
    slots: list[str]
    at: float


def run_all(plans: list[Plan]) -> list[Record]:
    keys = [store.key_of([plan]) for plan in plans]
    stored = {key: store.load(key) for key in keys}
    missing = {key: plan for key, plan in zip(keys, plans, strict=True) if not (plan.refusal or stored[key])}
    fresh = _run(missing) if missing else {}
    records = []
    for key, plan in zip(keys, plans, strict=True):
        if plan.refusal:
            records.append(plan.record("cannot_test", error=plan.refusal))
        elif results := stored[key]:
            records.append(plan.record("finished", raw=results[0], from_store=True))
        else:
            made = fresh[key]
            failure = {name: getattr(made, name) for name in ("error", "traceback", "patches", "ran_out")}
            records.append(plan.record(made.status, raw=made.raw, **failure))
    return records


def _run(plans: dict[str, Plan]) -> dict[str, Record]:
    on_cuda = next(iter(plans.values())).job.device == "cuda"
    if nodes := cluster.chosen():
        free, widest, on_cuda = [""] * nodes.jobs_at_once, 1, False
    else:
        cpu_slots = [""] * min(devices.cores(), MOST_CPU_RANKS_AT_ONCE)
        free = [gpu.id for gpu in devices.gpus()] if on_cuda else cpu_slots
        widest = len(free)
    waiting = sorted(plans, key=lambda key: plans[key].job.processes)
    running: dict[Path, _Started] = {}
    records: dict[str, Record] = {}
    try:
        with writing_to(cache_root()), machine(alone=False), Progress(len(plans)) as progress:
            while waiting or running:
                while waiting and (needed := min(plans[waiting[0]].job.processes, widest)) <= len(free):
                    key, slots, free = waiting.pop(0), free[:needed], free[needed:]
                    plan = plans[key]
                    placement = plan.placement(gpus=slots if on_cuda else [])
                    folder = server_link.submit(plan.job, placement, plan.environment)
                    running[folder] = _Started(key, slots, time.time())
                for answer in server_link.ended(list(running), timeout=0.25):
                    started = running.pop(Path(answer["folder"]))
                    plan = plans[started.key]
                    free += started.slots
                    record = records[started.key] = outcome.collect(
                        plan, Path(answer["folder"]), answer["timed_out"]
                    )
                    if record.finished:
                        store.save(started.key, [plan], [record.raw], started.at)
                    progress.finish(plan.label)
                progress.show(
                    [plans[each.key].label for each in running.values()], sum(map(_fraction, running))
                )
    except BaseException:
        server_link.close_all()
        raise
    return records


def _fraction(folder: Path) -> float:
    with suppress(OSError, ValueError):
        return float((folder / "progress").read_text())
    return 0.0
