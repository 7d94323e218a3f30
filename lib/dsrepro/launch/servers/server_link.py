"""How does the caller hand a job to a fork server, and hear that it has ended?

The runner calls `submit`, which starts a server if need be, and then polls `ended`. There is one server for
each interpreter and device, and it lives until the caller exits or its environment changes. Requests and
answers are lines of JSON on the server's standard input and output. The job itself and its results are files
in the folder that `submit` gives.
"""

import atexit
import json
import math
import os
import select
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dsrepro.contract.job import Job, Placement, write_order
from dsrepro.launch import preloads
from dsrepro.launch.machine.environment import Environment
from dsrepro.launch.servers.messages import JobEnded, JobRequest
from dsrepro.launch.warm import link as warm
from dsrepro.launch.warm.messages import ForkPlan
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, cache_root
from dsrepro.system.errors import MachineFault
from dsrepro.system.files import write_json
from dsrepro.system.privacy import scrub

_DIED = "The process that starts ranks has died."
# By interpreter and device, this has a hash of what each server was started with, and the link to it.
_links: dict[tuple[str | None, str], tuple[str, "ServerLink"]] = {}


def submit(job: Job, placement: Placement, environment: Environment) -> Path:
    """Starts a job, and gives the folder that its results will be in."""
    # A server keeps the code that it started with, and its libraries read variables as they were imported.
    # So it is replaced when either changes.
    without_release = environment.identity | {"deepspeed": None}
    state = files.hash_of_value([without_release, str(cache_root())])
    key = (environment.identity["interpreter"], environment.device)
    known_state, link = _links.get(key, (None, None))
    if link is None or known_state != state or not link.alive:
        if link:
            link.close()
        link = ServerLink(environment)
        _links[key] = (state, link)
    return link.submit(job, placement, environment)


def ended(folders: list[Path], timeout: float) -> list[JobEnded]:
    """Waits up to `timeout` seconds, and gives an answer for each of these jobs that has ended."""
    scratches = {folder.parent for folder in folders}
    links = [link for _, link in _links.values() if link.scratch in scratches]
    if len(links) < len(scratches):
        raise MachineFault(_DIED)
    readable, _, _ = select.select(links, [], [], timeout)
    return [answer for link in readable for answer in link.read_answers()]


@atexit.register
def close_all() -> None:
    """Ends every server, and with them every running job."""
    while _links:
        _, (_, link) = _links.popitem()
        link.close()


class ServerLink:
    """The caller's end of one fork server. Making one starts that server."""

    def __init__(self, environment: Environment) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="jobs-", dir=cache_folder("scratch")))
        self._unread = b""
        self._variables_sent = set(environment.variables)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [
                *self._python_command(environment),
                "-m",
                "dsrepro.launch.servers.fork_server",
                str(self.scratch),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment.variables,
            cwd=self.scratch,
            # Ctrl-C then reaches only the caller, which ends the server by closing its input.
            start_new_session=True,
        )

    def _python_command(self, environment: Environment) -> list[str]:
        """Notebooks that are built together fork their servers from one, and so import torch once."""
        if not (warm.SHARED in os.environ and environment.is_own_python and environment.device == "cpu"):
            return [environment.interpreter["executable"]]
        plan: ForkPlan = {
            "address": warm.address(),
            "start": warm.start_with(environment.variables, environment.identity | {"deepspeed": None}),
            "stages": [warm.stage(preloads.FOR_A_BUILD)],
            "after_fork": [],
            "marks": None,
        }
        write_json(self.scratch / "plan.json", plan)
        return warm.python_for(self.scratch / "plan.json")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and self.scratch.exists()

    def submit(self, job: Job, placement: Placement, environment: Environment) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write_order(folder, job, placement)
        self._variables_sent.update(environment.variables)
        request = JobRequest(
            folder=str(folder),
            release=str(environment.release) if environment.release else None,
            branch=files.hash_of_value([str(environment.release), environment.identity["deepspeed"]]),
            # Nodes import for themselves, and keep the time limit themselves.
            shared_preload=[] if placement.nodes else preloads.shared(job, environment.deepspeed),
            preload=[] if placement.nodes else preloads.of_release(job),
            device=job.device,
            time_limit=math.inf if placement.nodes else placement.time_limit,
            variables=environment.variables,
            unset=sorted(self._variables_sent - environment.variables.keys()),
        )
        assert self._process.stdin
        self._process.stdin.write(json.dumps(asdict(request)).encode() + b"\n")
        self._process.stdin.flush()
        return folder

    def fileno(self) -> int:
        """With this, `select` can wait on a link."""
        assert self._process.stdout
        return self._process.stdout.fileno()

    def read_answers(self) -> list[JobEnded]:
        received = os.read(self.fileno(), 1 << 16)
        if not received:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise MachineFault(f"{_DIED} {scrub(last_line)}".strip())
        *lines, self._unread = (self._unread + received).split(b"\n")
        return [JobEnded(**json.loads(line)) for line in lines]

    def close(self) -> None:
        """Kills whatever is still running."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        self._log.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
