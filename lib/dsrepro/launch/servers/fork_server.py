"""A process that imports torch once, and forks a release server for each DeepSpeed that jobs ask for.

It reads one JSON request a line, and answers each with a line when the job ends. When its input closes,
as it does if the caller dies in any way, it kills what is running and exits.
"""

import json
import multiprocessing
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import wait

from dsrepro.launch.imports import preload, without_deepspeed
from dsrepro.launch.servers import release_server
from dsrepro.launch.servers.messages import Answer, Request

MOST_IDLE_SERVERS = 8


class Branch:
    """This process's end of one release server."""

    def __init__(self, first_request: Request) -> None:
        with without_deepspeed():
            preload(first_request.shared_preload)
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=release_server.serve, args=(theirs, first_request.release))
        self._process.start()
        theirs.close()
        self.folders: set[str] = set()

    def submit(self, request: Request) -> None:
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
                    request = Request(**json.loads(line))
                    _branch_for(branches, request).submit(request)
    finally:
        for branch in branches.values():
            branch.stop()
        shutil.rmtree(scratch, ignore_errors=True)


def _answers(branches: dict[str, Branch], key: str) -> list[Answer]:
    branch = branches[key]
    try:
        answer: Answer = branch.connection.recv()
    except (EOFError, OSError):
        branches.pop(key).stop()
        return [Answer(folder, timed_out=False) for folder in branch.folders]
    branch.folders.remove(answer.folder)
    return [answer]


def _branch_for(branches: dict[str, Branch], request: Request) -> Branch:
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
