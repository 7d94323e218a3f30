"""How does a process get warm servers, and name what it wants of them?

`address` starts the root of the tree, unless a build has one that its notebooks share. `start_with` and
`stage` make the parts of a `ForkPlan`, each with the key by which the servers recognise it. `python_for`
gives the command that carries out such a plan.
"""

import atexit
import os
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

from dsrepro.launch.warm import stand_in
from dsrepro.launch.warm.messages import Stage, Start
from dsrepro.launch.warm.server import MODULE
from dsrepro.system import files

SHARED = "DSREPRO_SERVERS"
"""In a kernel that makes a report, this variable holds the address of the build's servers."""
IS_POSSIBLE = sys.platform == "linux"
_starting = threading.Lock()
_roots: dict[str, subprocess.Popen[bytes]] = {}


def address() -> str:
    """The name of the root server's socket. The root is started if there is none."""
    if SHARED in os.environ:
        return os.environ[SHARED]
    with _starting:
        for name, root in _roots.items():
            if root.poll() is None:
                return name
        name = f"dsrepro-{uuid.uuid4().hex}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            # The leading zero byte makes an abstract socket, which leaves no file behind.
            listener.bind(f"\0{name}")
            listener.listen()
            _roots[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", MODULE, "listen", str(listener.fileno())],
                stdin=subprocess.PIPE,
                # A fork repeats an import that has failed, and then its own output has the error.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        return name


def python_for(plan_file: Path) -> list[str]:
    """The words that take the place of `python` in a command."""
    return [sys.executable, "-I", "-S", stand_in.__file__, str(plan_file)]


def start_with(variables: dict[str, str], state: object) -> Start:
    """How the first server of a branch is started.

    `state` is all that a server must not outlive: the code that it imports, and what that reads.
    """
    folder = str(Path.cwd())
    imports = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    # The working folder matters to the imports only through a relative entry in PYTHONPATH.
    reads_folder = not all(Path(entry).is_absolute() for entry in imports)
    key = files.hash_of_value([state, sys.executable, folder if reads_folder else None])
    return {"key": key, "python": sys.executable, "variables": variables, "folder": folder}


def stage(statements: list[str], hides_deepspeed: bool = True, state: object = None) -> Stage:
    """A server that has run `statements`. Another is forked when they or `state` differ."""
    key = files.hash_of_value([statements, hides_deepspeed, state])
    return {"key": key, "statements": statements, "hides_deepspeed": hides_deepspeed}


@atexit.register
def close() -> None:
    """Kills the roots that this process started, and with them all their servers."""
    while _roots:
        _, root = _roots.popitem()
        assert root.stdin
        root.stdin.close()
        root.kill()
        root.wait()
