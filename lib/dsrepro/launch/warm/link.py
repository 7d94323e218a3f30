"""The owner's end of the servers. Notebooks that are built together share those of the build."""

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
"""In a kernel that makes a report, the address of the build's servers."""
IS_POSSIBLE = sys.platform == "linux"
_starting = threading.Lock()
_roots: dict[str, subprocess.Popen[bytes]] = {}


def address() -> str:
    """Starts the root, unless there is one."""
    if SHARED in os.environ:
        return os.environ[SHARED]
    with _starting:
        for name, root in _roots.items():
            if root.poll() is None:
                return name
        name = f"dsrepro-{uuid.uuid4().hex}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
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
    """`state` is all that a server must not outlive: the code that it imports, and what that reads."""
    folder = str(Path.cwd())
    imports = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    reads_folder = not all(Path(each).is_absolute() for each in imports)
    key = files.of_value([state, sys.executable, folder if reads_folder else None])
    return {"key": key, "python": sys.executable, "variables": variables, "folder": folder}


def stage(statements: list[str], hides_deepspeed: bool = True, state: object = None) -> Stage:
    key = files.of_value([statements, hides_deepspeed, state])
    return {"key": key, "statements": statements, "hides_deepspeed": hides_deepspeed}


@atexit.register
def close() -> None:
    while _roots:
        root = _roots.popitem()[1]
        assert root.stdin
        root.stdin.close()
        root.kill()
        root.wait()
