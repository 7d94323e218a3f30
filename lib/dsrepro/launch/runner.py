"""How do plans become records? This file runs what cannot be reused.

`run_all` starts the jobs side by side where there are free cores or GPUs, and gives a record for each plan.
`run_in_turns` is for timed comparisons: it takes the whole machine, and the arms alternate so that a slow
spell hits all of them. Both ask `reuse` first, start jobs through `server_link`, and have `outcome` read the
results. The progress bars are at the end.
"""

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
from dsrepro.system.errors import blaming_the_machine
from dsrepro.values.record import Record

HEADLESS = "DSREPRO_HEADLESS"
"""In a kernel that makes a report, this variable holds the notebook's name."""
_FAILURE_FIELDS = (
    *("error", "raised", "traceback", "patches", "ran_out"),
    *("origin", "raised_in", "failed_step", "failed_rank"),
)


def run_all(plans: list[Plan]) -> list[Record]:
    """A record for each plan, in their order. Plans with the same key share one run."""
    keys = [store.key_of([plan]) for plan in plans]
    possible = {key: plan for key, plan in zip(keys, plans, strict=True) if not plan.refusal}
    earlier = {key: reuse.find(key, [plan]) for key, plan in possible.items()}
    missing = {key: plan for key, plan in possible.items() if not earlier[key]}
    fresh = _run_side_by_side(missing) if missing else {}

    records = []
    for key, plan in zip(keys, plans, strict=True):
        reusable = earlier.get(key)
        if plan.refusal:
            records.append(plan.refused(plan))
        elif reusable:
            records.append(reusable.record(plan))
        else:
            records.append(_record_for(plan, fresh[key]))
    return records


def _record_for(plan: Plan, shared: Record) -> Record:
    """The outcome of a run that several plans may share, with this plan's own `Run` and notes."""
    failure = {name: getattr(shared, name) for name in _FAILURE_FIELDS}
    # A run that finished did not itself run out, whatever its witness did.
    failure["ran_out"] = shared.ran_out and not shared.finished
    return plan.record(shared.status, raw=shared.raw, **failure)


@dataclass
class _RunningJob:
    key: str
    taken: TakenSlots
    started_at: float


def _run_side_by_side(plans: dict[str, Plan]) -> dict[str, Record]:
    """Runs the plans, those with the fewest processes first. Plans and records are by their store key."""
    slots = Slots(next(iter(plans.values())).job.device)
    waiting = sorted(plans, key=lambda key: plans[key].job.processes)
    running: dict[Path, _RunningJob] = {}
    records: dict[str, Record] = {}
    gpu_locks = ExitStack()
    try:
        with blaming_the_machine(cache_root()), machine(alone=False), ProgressBar(len(plans)) as progress:
            while waiting or running:
                while waiting:
                    plan = plans[waiting[0]]
                    taken = slots.take(plan)
                    if not taken:
                        break
                    gpu_locks.enter_context(taken.locks)
                    placement = plan.placement(gpus=taken.gpus)
                    folder = server_link.submit(plan.job, placement, plan.environment)
                    running[folder] = _RunningJob(waiting.pop(0), taken, time.time())

                for answer in server_link.ended(list(running), timeout=0.25):
                    folder = Path(answer.folder)
                    ended = running.pop(folder)
                    plan = plans[ended.key]
                    record = outcome.collect(plan, folder, answer.timed_out)
                    records[ended.key] = record
                    slots.give_back(ended.taken, plan, record, time.time() - ended.started_at)
                    if record.ran_out and ended.taken.crowded:
                        # Crowding may be the cause. `slots` will not crowd a run of this size again.
                        waiting.append(ended.key)
                        continue
                    # Where only the witness ran out, a later run may have the memory to judge more.
                    if record.finished and not record.ran_out:
                        reuse.keep(ended.key, [plan], [record.raw])
                    progress.finish(plan.label)

                labels = [plans[job.key].label for job in running.values()]
                progress.show(labels, sum(map(_fraction_done, running)))
    except BaseException:
        # Closing the servers kills the ranks, so that Ctrl-C or an error leaves none behind.
        server_link.close_all()
        raise
    finally:
        gpu_locks.close()
    return records


def _fraction_done(folder: Path) -> float:
    """How far a running job has come, as its ranks have written it down."""
    with suppress(OSError, ValueError):
        return float((folder / "progress").read_text())
    return 0.0


def run_in_turns(plans: list[Plan], launches: int, together: bool) -> list[list[Record]]:
    """Runs a timed comparison, and gives for each launch a record of each arm.

    Arms that are alive `together` take turns by step, so all the plans must have the same number of steps.
    Otherwise they take turns by launch. If a launch fails, only its records are given. The comparison is
    stored as one unit, because times from different occasions cannot be compared.
    """
    if refused := next((plan for plan in plans if plan.refusal), None):
        return [[plan.refused(refused) for plan in plans]]
    conditions = {"launches": launches, "together": together, "cores": devices.cores()}
    key = store.key_of(plans, **conditions)
    earlier = reuse.find(key, plans)
    # The store holds one flat list: all the arms of the first launch, then those of the second.
    if earlier:
        return [
            [earlier.record(plan, launch * len(plans) + arm) for arm, plan in enumerate(plans)]
            for launch in range(launches)
        ]
    finished_launches = []
    launch_arms = _launch_together if together else _launch_apart
    with blaming_the_machine(cache_root()), machine(alone=True), ProgressBar(launches) as progress:
        for launch in range(launches):
            label = f"timing {', '.join(plan.label for plan in plans)}"
            progress.show([label], 0)
            records = launch_arms(plans, random.Random(launch))
            if not all(record.finished for record in records):
                return [records]
            finished_launches.append(records)
            progress.finish(label)
        results = [record.raw for records in finished_launches for record in records]
        reuse.keep(key, plans, results, **conditions)
    return finished_launches


def _launch_apart(plans: list[Plan], shuffler: random.Random) -> list[Record]:
    """Runs one arm at a time, in a random order."""
    arms = range(len(plans))
    records = {arm: _launch_together([plans[arm]], shuffler)[0] for arm in shuffler.sample(arms, len(plans))}
    return [records[arm] for arm in arms]


def _launch_together(plans: list[Plan], shuffler: random.Random) -> list[Record]:
    """Starts all the arms at once. They pass the turn to take a step through a named pipe for each rank."""
    processes = [plan.job.processes for plan in plans]
    arms = range(len(plans))
    # Each arm takes one step in each round, and every round has an order of its own.
    order = [arm for _ in range(plans[0].job.steps) for arm in shuffler.sample(arms, len(plans))]
    pipes = Path(tempfile.mkdtemp(dir=cache_folder("scratch")))
    gpus = [gpu.id for gpu in devices.gpus()] if plans[0].job.device == "cuda" else []
    records: dict[int, Record] = {}
    try:
        for arm in arms:
            for rank in range(processes[arm]):
                os.mkfifo(pipes / f"{arm}.{rank}")
        arm_by_folder = {}
        for arm, plan in enumerate(plans):
            turns = TurnTaking(str(pipes), arm, order, processes)
            placement = plan.placement(gpus=gpus[: processes[arm]], turns=turns)
            arm_by_folder[server_link.submit(plan.job, placement, plan.environment)] = arm
        while len(records) < len(plans) and not any(map(_failed_itself, records.values())):
            for answer in server_link.ended(list(arm_by_folder), timeout=60):
                arm = arm_by_folder[Path(answer.folder)]
                records[arm] = outcome.collect(plans[arm], Path(answer.folder), answer.timed_out)
    finally:
        # The other arms would wait for ever for a turn from one that has failed.
        if len(records) < len(plans):
            server_link.close_all()
        shutil.rmtree(pipes, ignore_errors=True)
    stopped = "Stopped, because another arm of the timed comparison failed."
    return [records.get(arm) or plans[arm].record("cannot_test", error=stopped) for arm in arms]


def _failed_itself(record: Record) -> bool:
    """An arm that ran out of time while it waited for its turn has not, so the arm that hangs is awaited."""
    return not record.finished and not (record.ran_out and record.status == "cannot_test")


class ProgressBar:
    """This is a bar in JupyterLab or a terminal, and a line for each finished run while a report is made."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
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


class _CellBar:
    """A bar in plain HTML that vanishes at the end. A widget would be saved, and be broken on reopening."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total = total
        self._started = time.monotonic()
        self._shown = ""
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, done: float, label: str) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        words = f"{done:.1f} of {self._total} runs, {elapsed}: {label}"
        if words != self._shown:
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


def _is_in_kernel() -> bool:
    # Starting a kernel imports ipykernel without IPython.
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
