"""Runs what cannot be reused, side by side where there are free cores or GPUs."""

import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from types import TracebackType

from tqdm import tqdm

from dsrepro.contract.job import TurnTaking
from dsrepro.launch import outcome, reuse, store
from dsrepro.launch.machine import devices
from dsrepro.launch.machine.machine_lock import machine
from dsrepro.launch.planning import Plan
from dsrepro.launch.servers import server_link
from dsrepro.launch.slots import Slots, TakenSlots
from dsrepro.system.cache import cache_folder, cache_root
from dsrepro.system.errors import working_in
from dsrepro.values.record import Record

# MERGED: (was progress.py) One bar over the runs of a comparison.


HEADLESS = "DSREPRO_HEADLESS"
"""In a kernel that makes a report, the notebook's name."""


class _CellBar:
    """Plain HTML, which ends as nothing. A widget would be saved, and be broken when the notebook reopens."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total, self._started, self._shown = total, time.monotonic(), ""
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, done: float, label: str) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        if (words := f"{done:.1f} of {self._total} runs, {elapsed}: {label}") != self._shown:
            self._shown = words
            html = f'<progress max="{self._total}" value="{done}"></progress> {escape(words)}'
            self._handle.update({"text/html": html}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


class _TerminalBar:
    def __init__(self, total: int) -> None:
        self._bar = tqdm(
            total=total, leave=False, bar_format="{desc} {bar} {n:.1f} of {total} runs, {elapsed}"
        )

    def show(self, done: float, label: str) -> None:
        self._bar.n = done
        self._bar.set_description_str(label)

    def close(self) -> None:
        self._bar.close()


class ProgressBar:
    """A bar in JupyterLab or a terminal; a line for each finished run when a report is being made."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._as_lines = HEADLESS in os.environ
        self._bar: _CellBar | _TerminalBar | None = None
        if total and not self._as_lines:
            if _is_in_kernel():
                self._bar = _CellBar(total)
            elif sys.stderr.isatty():
                self._bar = _TerminalBar(total)

    def show(self, labels: list[str], fraction_running: float) -> None:
        if self._bar:
            self._bar.show(min(self._total, self._done + fraction_running), "; ".join(labels)[:60])

    def finish(self, label: str) -> None:
        self._done += 1
        if self._as_lines:
            line = f"  {os.environ[HEADLESS]}, run {self._done} of {self._total}: {label}"
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar:
            self._bar.close()


def _is_in_kernel() -> bool:
    # Starting a kernel imports ipykernel without IPython.
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


# MERGED: (was runner.py) Runs what cannot be reused, side by side where there are free cores or GPUs.


_OF_A_FAILURE = (
    *("error", "raised", "traceback", "patches", "ran_out"),
    *("origin", "raised_in", "failed_step", "failed_rank"),
)


@dataclass
class _Started:
    key: str
    taken: TakenSlots
    at: float


def run_all(plans: list[Plan]) -> list[Record]:
    keys = [store.key_of([plan]) for plan in plans]
    possible = {key: plan for key, plan in zip(keys, plans, strict=True) if not plan.refusal}
    earlier = {key: reuse.find(key, [plan]) for key, plan in possible.items()}
    missing = {key: plan for key, plan in possible.items() if not earlier[key]}
    fresh = _run(missing) if missing else {}
    records = []
    for key, plan in zip(keys, plans, strict=True):
        found = earlier.get(key)
        if plan.refusal:
            records.append(plan.refused(plan))
        elif found:
            records.append(found.record(plan))
        else:
            made = fresh[key]
            failure = {name: getattr(made, name) for name in _OF_A_FAILURE}
            # A run that finished did not itself run out, whatever its witness did.
            failure["ran_out"] = made.ran_out and not made.finished
            records.append(plan.record(made.status, raw=made.raw, **failure))
    return records


def _run(plans: dict[str, Plan]) -> dict[str, Record]:
    slots = Slots(next(iter(plans.values())).job.device)
    waiting = sorted(plans, key=lambda key: plans[key].job.processes)
    running: dict[Path, _Started] = {}
    records: dict[str, Record] = {}
    held = ExitStack()
    try:
        with working_in(cache_root()), machine(alone=False), ProgressBar(len(plans)) as progress:
            while waiting or running:
                while waiting and (taken := slots.take(plan := plans[waiting[0]])):
                    held.enter_context(taken.locks)
                    placement = plan.placement(gpus=taken.gpus)
                    folder = server_link.submit(plan.job, placement, plan.environment)
                    running[folder] = _Started(waiting.pop(0), taken, time.time())
                for answer in server_link.ended(list(running), timeout=0.25):
                    started = running.pop(Path(answer.folder))
                    plan = plans[started.key]
                    record = records[started.key] = outcome.collect(
                        plan, Path(answer.folder), answer.timed_out
                    )
                    slots.give_back(started.taken, plan, record, time.time() - started.at)
                    if record.ran_out and started.taken.crowded:
                        waiting.append(started.key)  # Crowding may be the cause, and is now off for it.
                        continue
                    # Where only the witness ran out, a later run may have the memory to judge more.
                    if record.finished and not record.ran_out:
                        reuse.keep(started.key, [plan], [record.raw])
                    progress.finish(plan.label)
                progress.show(
                    [plans[each.key].label for each in running.values()], sum(map(_fraction, running))
                )
    except BaseException:
        server_link.close_all()
        raise
    finally:
        held.close()
    return records


def _fraction(folder: Path) -> float:
    with suppress(OSError, ValueError):
        return float((folder / "progress").read_text())
    return 0.0


# MERGED: (was timed.py) Runs a timed comparison: arms alive together, stepping in turn, stored as one unit.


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
    with working_in(cache_root()), machine(alone=True), ProgressBar(launches) as progress:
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
