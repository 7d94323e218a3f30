"""A process that imports one DeepSpeed release, and forks an agent for each job."""

import json
import multiprocessing
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from dsrepro.contract.job import read_order
from dsrepro.launch.imports import preload
from dsrepro.launch.machine import driver
from dsrepro.launch.servers import node, supervision
from dsrepro.launch.servers.messages import Answer, Request
from dsrepro.worker.lifetime import end_with_parent


@dataclass
class Running:
    folder: str
    agent: BaseProcess
    deadline: float


def serve(connection: Connection, release: str | None) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    end_with_parent(signal.SIGTERM)
    if release:
        sys.path.insert(0, release)
    running: list[Running] = []
    try:
        while True:
            if connection in wait([connection, *(job.agent.sentinel for job in running)], timeout=0.2):
                running.append(_start(connection.recv()))
            for job in list(running):
                alive = job.agent.is_alive()
                if not alive or time.monotonic() > job.deadline:
                    if alive:
                        supervision.ask_for_stacks(job.agent, Path(job.folder))
                    supervision.kill(job.agent)
                    running.remove(job)
                    late = _late_imports(job)
                    connection.send(Answer(job.folder, timed_out=alive))
                    preload(late)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would cut this short.
        for job in running:
            supervision.kill(job.agent)


def _late_imports(job: Running) -> list[str]:
    """What DeepSpeed and torch imported only once the job ran, so that the next job need not."""
    with suppress(OSError, ValueError):
        names = json.loads(Path(job.folder, "imports.json").read_text())
        known = [
            name for name in names if name.partition(".")[0] in {"deepspeed", "torch"} & sys.modules.keys()
        ]
        return [f"__import__({name!r})" for name in known]
    return []


def _start(request: Request) -> Running:
    request.set_variables()
    preload(request.shared_preload)
    preload(driver.harmless(tuple(request.preload)) if request.device == "cuda" else request.preload)
    agent = multiprocessing.get_context("fork").Process(target=_run_job, args=(Path(request.folder),))
    agent.start()
    return Running(request.folder, agent, time.monotonic() + request.time_limit)


def _run_job(folder: Path) -> None:
    supervision.detach(folder / "log")
    if commands := read_order(folder)[1].nodes:
        node.start_nodes(folder, commands)
    else:
        from dsrepro.launch.servers.agent import run_agent

        run_agent(folder)
