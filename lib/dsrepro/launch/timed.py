"""Runs a timed comparison: arms alive together, stepping in turn, stored as one unit."""

import os
import random
import shutil
import tempfile
from pathlib import Path

from dsrepro.contract.job import TurnTaking
from dsrepro.launch import outcome, reuse, store
from dsrepro.launch.machine import devices
from dsrepro.launch.machine.machine_lock import machine
from dsrepro.launch.planning import Plan
from dsrepro.launch.progress import Progress
from dsrepro.launch.servers import server_link
from dsrepro.system.cache import cache_folder, cache_root
from dsrepro.system.errors import working_in
from dsrepro.values.record import Record


def run_in_turns(plans: list[Plan], launches: int, together: bool) -> list[list[Record]]:
    """For each launch, a record of each arm. All the plans have the same number of steps.

    Arms that are not alive `together` take turns by launch.
    """
    if refused := next((plan for plan in plans if plan.refusal), None):
        return [[plan.refused(refused) for plan in plans]]
    conditions = {"launches": launches, "together": together, "cores": devices.cores()}
    key = store.key_of(plans, **conditions)
    earlier = reuse.find(key, plans)
    if earlier:
        return [
            [earlier.record(plan, launch * len(plans) + arm) for arm, plan in enumerate(plans)]
            for launch in range(launches)
        ]
    done = []
    with working_in(cache_root()), machine(alone=True), Progress(launches) as progress:
        for launch in range(launches):
            label = f"timing {', '.join(plan.label for plan in plans)}"
            progress.show([label], 0)
            done.append((_launch if together else _launch_apart)(plans, random.Random(launch)))
            if not all(record.finished for record in done[-1]):
                return done[-1:]
            progress.finish(label)
        reuse.keep(key, plans, [record.raw for records in done for record in records], **conditions)
    return done


def _launch_apart(plans: list[Plan], shuffler: random.Random) -> list[Record]:
    arms = range(len(plans))
    records = {arm: _launch([plans[arm]], shuffler)[0] for arm in shuffler.sample(arms, len(plans))}
    return [records[arm] for arm in arms]


def _launch(plans: list[Plan], shuffler: random.Random) -> list[Record]:
    processes = [plan.job.processes for plan in plans]
    arms = range(len(plans))
    order = [arm for _ in range(plans[0].job.steps) for arm in shuffler.sample(arms, len(plans))]
    pipes = Path(tempfile.mkdtemp(dir=cache_folder("scratch")))
    gpus = [gpu.id for gpu in devices.gpus()] if plans[0].job.device == "cuda" else []
    records: dict[int, Record] = {}
    try:
        for arm in arms:
            for rank in range(processes[arm]):
                os.mkfifo(pipes / f"{arm}.{rank}")
        folders = {}
        for arm, plan in enumerate(plans):
            turns = TurnTaking(str(pipes), arm, order, processes)
            placement = plan.placement(gpus=gpus[: processes[arm]], turns=turns)
            folders[server_link.submit(plan.job, placement, plan.environment)] = arm
        while len(records) < len(plans) and not any(map(_failed_itself, records.values())):
            for answer in server_link.ended(list(folders), timeout=60):
                arm = folders[Path(answer.folder)]
                records[arm] = outcome.collect(plans[arm], Path(answer.folder), answer.timed_out)
    finally:
        # The other arms would wait for ever for a turn from one that has failed.
        if len(records) < len(plans):
            server_link.close_all()
        shutil.rmtree(pipes, ignore_errors=True)
    stopped = "Stopped, because another arm of the timed comparison failed."
    return [records.get(arm) or plans[arm].record("cannot_test", error=stopped) for arm in arms]


def _failed_itself(record: Record) -> bool:
    """An arm whose time ran out while it waited for its turn leaves the one that hangs to be named."""
    return not record.finished and not (record.ran_out and record.status == "cannot_test")
