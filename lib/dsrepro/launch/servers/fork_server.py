"""A process that imports torch once, and forks a release server for each DeepSpeed that jobs ask for.

It reads one JSON request a line, and answers each with a line when the job ends. When its input closes,
as it does if the caller dies in any way, it kills what is running and exits.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from dsrepro.contract.job import read_order
from dsrepro.launch.machine import driver
from dsrepro.launch.preloads import preload, without_deepspeed
from dsrepro.launch.servers import node, supervision
from dsrepro.launch.servers.messages import JobEnded, JobRequest
from dsrepro.worker.lifetime import end_with_parent

# MERGED: (was release_server.py) A process that imports one DeepSpeed release, and forks an agent for each
# MERGED: job.


@dataclass
class Running:
    folder: str
    agent: BaseProcess
    deadline: float


def serve_release(connection: Connection, release: str | None) -> None:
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
                    connection.send(JobEnded(job.folder, timed_out=alive))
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


def _start(request: JobRequest) -> Running:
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


# MERGED: (was fork_server.py) A process that imports torch once, and forks a release server for each
# MERGED: DeepSpeed that jobs ask for.  It reads one JSON request a line, and answers each with a line when
# MERGED: the job ends. When its input closes, as it does if the caller dies in any way, it kills what is
# MERGED: running and exits.


MOST_IDLE_SERVERS = 8


class Branch:
    """This process's end of one release server."""

    def __init__(self, first_request: JobRequest) -> None:
        with without_deepspeed():
            preload(first_request.shared_preload)
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=serve_release, args=(theirs, first_request.release))
        self._process.start()
        theirs.close()
        self.folders: set[str] = set()

    def submit(self, request: JobRequest) -> None:
        self.folders.add(request.folder)
        with suppress(OSError):  # Its death shows when it is read.
            self.connection.send(request)

    def stop(self) -> None:
        self._process.terminate()
        self._process.join(2)
        self._process.kill()
        self._process.join()
        self.connection.close()


def serve(scratch: str) -> None:
    # Libraries print while they import, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    branches: dict[str, Branch] = {}
    unread = b""
    try:
        while True:
            ready = wait([0, *(branch.connection for branch in branches.values())])
            for key in [key for key, branch in branches.items() if branch.connection in ready]:
                for answer in _answers(branches, key):
                    print(json.dumps(asdict(answer)), file=answers)
            if 0 in ready:
                if not (received := os.read(0, 1 << 16)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                for line in lines:
                    request = JobRequest(**json.loads(line))
                    _branch_for(branches, request).submit(request)
    finally:
        for branch in branches.values():
            branch.stop()
        shutil.rmtree(scratch, ignore_errors=True)


def _answers(branches: dict[str, Branch], key: str) -> list[JobEnded]:
    branch = branches[key]
    try:
        answer: JobEnded = branch.connection.recv()
    except (EOFError, OSError):
        branches.pop(key).stop()
        return [JobEnded(folder, timed_out=False) for folder in branch.folders]
    branch.folders.remove(answer.folder)
    return [answer]


def _branch_for(branches: dict[str, Branch], request: JobRequest) -> Branch:
    """Keeps `branches` in the order of their last use."""
    request.set_variables()
    branch = branches.pop(request.branch, None) or Branch(request)
    for key in [key for key, other in branches.items() if not other.folders][:-MOST_IDLE_SERVERS]:
        branches.pop(key).stop()
    branches[request.branch] = branch
    return branch


if __name__ == "__main__":
    serve(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)
