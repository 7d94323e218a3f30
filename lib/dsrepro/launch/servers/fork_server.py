"""How does a job start without importing torch and DeepSpeed again? It is forked from two levels of servers.

`serve` is the fork server, which `server_link` starts. It imports torch once, and forks a release server for
each DeepSpeed that jobs ask for. `serve_release` imports that DeepSpeed, forks an agent for each job, and
kills the job at its time limit.

The fork server reads one JSON request a line, and answers each with a line when the job ends. When its input
closes, as it does if the caller dies in any way, it kills what is running and exits.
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

MOST_IDLE_SERVERS = 8


class Branch:
    """The fork server's end of one release server. Making one forks that server."""

    def __init__(self, first_request: JobRequest) -> None:
        with without_deepspeed():
            preload(first_request.shared_preload)
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=serve_release, args=(theirs, first_request.release))
        self._process.start()
        theirs.close()
        self.folders: set[str] = set()
        """These are the folders of the jobs that it has not answered yet."""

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
    """Runs the fork server until its input closes, and then removes the folder `scratch`."""
    # Libraries print while they import, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    branches: dict[str, Branch] = {}
    unread = b""
    try:
        while True:
            ready = wait([0, *(branch.connection for branch in branches.values())])
            answering = [key for key, branch in branches.items() if branch.connection in ready]
            for key in answering:
                for answer in _read_answers(branches, key):
                    print(json.dumps(asdict(answer)), file=answers)
            if 0 in ready:
                received = os.read(0, 1 << 16)
                if not received:
                    return
                *lines, unread = (unread + received).split(b"\n")
                for line in lines:
                    request = JobRequest(**json.loads(line))
                    _branch_for(branches, request).submit(request)
    finally:
        for branch in branches.values():
            branch.stop()
        shutil.rmtree(scratch, ignore_errors=True)


def _read_answers(branches: dict[str, Branch], key: str) -> list[JobEnded]:
    """Reads a release server's answer. If that server has died, all its jobs have ended."""
    branch = branches[key]
    try:
        answer: JobEnded = branch.connection.recv()
    except (EOFError, OSError):
        branches.pop(key).stop()
        return [JobEnded(folder, timed_out=False) for folder in branch.folders]
    branch.folders.remove(answer.folder)
    return [answer]


def _branch_for(branches: dict[str, Branch], request: JobRequest) -> Branch:
    """The release server for a request, forked if need be. `branches` stays in the order of last use."""
    request.set_variables()
    branch = branches.pop(request.branch, None) or Branch(request)
    idle = [key for key, other in branches.items() if not other.folders]
    for key in idle[:-MOST_IDLE_SERVERS]:
        branches.pop(key).stop()
    branches[request.branch] = branch
    return branch


@dataclass
class _RunningJob:
    folder: str
    agent: BaseProcess
    deadline: float


def serve_release(connection: Connection, release: str | None) -> None:
    """Runs a release server, which takes `JobRequest`s and sends back a `JobEnded` for each."""
    # SIGTERM becomes an exception, so that the jobs are killed below.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    end_with_parent(signal.SIGTERM)
    if release:
        sys.path.insert(0, release)
    running: list[_RunningJob] = []
    try:
        while True:
            sentinels = [job.agent.sentinel for job in running]
            if connection in wait([connection, *sentinels], timeout=0.2):
                running.append(_start_job(connection.recv()))
            for job in list(running):
                alive = job.agent.is_alive()
                if not alive or time.monotonic() > job.deadline:
                    if alive:
                        supervision.ask_for_stacks(job.agent, Path(job.folder))
                    supervision.kill(job.agent)
                    running.remove(job)
                    # The caller removes the job's folder once it has the answer, so this is read first.
                    late = _late_imports(job)
                    connection.send(JobEnded(job.folder, timed_out=alive))
                    preload(late)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would cut this short.
        for job in running:
            supervision.kill(job.agent)


def _start_job(request: JobRequest) -> _RunningJob:
    request.set_variables()
    preload(request.shared_preload)
    if request.device == "cuda":
        preload(driver.harmless(tuple(request.preload)))
    else:
        preload(request.preload)
    agent = multiprocessing.get_context("fork").Process(target=_run_job, args=(Path(request.folder),))
    agent.start()
    return _RunningJob(request.folder, agent, time.monotonic() + request.time_limit)


def _run_job(folder: Path) -> None:
    supervision.detach(folder / "log")
    _, placement = read_order(folder)
    if placement.nodes:
        node.start_nodes(folder, placement.nodes)
    else:
        # This imports torch, which a server that only starts other nodes never needs.
        from dsrepro.launch.servers.agent import run_agent

        run_agent(folder)


def _late_imports(job: _RunningJob) -> list[str]:
    """What DeepSpeed and torch imported only once the job ran, so that the next job need not."""
    with suppress(OSError, ValueError):
        names = json.loads(Path(job.folder, "imports.json").read_text())
        preloaded = {"deepspeed", "torch"} & sys.modules.keys()
        return [f"__import__({name!r})" for name in names if name.partition(".")[0] in preloaded]
    return []


if __name__ == "__main__":
    serve(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)
