"""A process that imports torch once and forks an agent for each job.

It reads one JSON request a line, and answers each with a line when the job ends. When its input closes,
as it does if the caller dies in any way, it kills what is running and exits.
"""

import gc
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any


@dataclass
class Running:
    folder: str
    agent: BaseProcess
    deadline: float


def serve(scratch: str) -> None:
    # Libraries print while they import, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    running: list[Running] = []
    unread = b""
    try:
        while True:
            if 0 in wait([0, *(job.agent.sentinel for job in running)], timeout=0.2):
                if not (received := os.read(0, 1 << 16)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                running += [_start(json.loads(line)) for line in lines]
            for job in list(running):
                alive = job.agent.is_alive()
                if not alive or time.monotonic() > job.deadline:
                    _kill(job)
                    running.remove(job)
                    print(json.dumps({"folder": job.folder, "timed_out": alive}), file=answers)
    finally:
        for job in running:
            _kill(job)
        shutil.rmtree(scratch, ignore_errors=True)


def _start(request: dict[str, Any]) -> Running:
    from dsrepro.launch.agent import run_agent

    os.environ.update(request["variables"])
    for statement in request["preload"]:
        # The rank repeats the import, and reports the error as the job's.
        with suppress(Exception):
            exec(statement, {})
    gc.freeze()
    agent = multiprocessing.get_context("fork").Process(target=run_agent, args=(Path(request["folder"]),))
    agent.start()
    return Running(request["folder"], agent, time.monotonic() + request["time_limit"])


def _kill(job: Running) -> None:
    assert job.agent.pid
    job.agent.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(job.agent.pid, signal.SIGKILL)
    job.agent.join()


if __name__ == "__main__":
    serve(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)
