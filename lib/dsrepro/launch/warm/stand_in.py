"""Stands where a Python would, for one that a server forks: `python -I -S stand_in.py PLAN ARGUMENT...`.

It hands over its arguments, variables, folder and streams, passes signals on, and ends as the fork does.
The fork is killed if this is. With no server to be had, it becomes an ordinary Python.
It runs without site-packages, so it may import only the standard library.
"""

import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

STARTED = b"+"
# Any other signal acts on this process as it would on the fork.
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGABRT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTERM")


def main(plan_file: str, arguments: list[str]) -> None:
    """Asks for a fork, passes signals on to it, and exits as it does."""
    try:
        connection = _ask_for_fork(plan_file, arguments)
    except OSError:
        os.execv(sys.executable, [sys.executable, *arguments])

    def pass_on(number: int, frame: object) -> None:
        with suppress(OSError):
            connection.send(bytes([number]))

    for name in _PASSED_ON:
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], pass_on)
    # If no exit code comes, the fork's supervisor has died, which kills the fork.
    code = -signal.SIGKILL.value
    with suppress(OSError, ValueError):
        code = int(connection.recv(16))
    _end_with(code)


def _ask_for_fork(plan_file: str, arguments: list[str]) -> socket.socket:
    with open(plan_file, "rb") as file:  # noqa: PTH123
        plan = json.load(file)
    request = plan | {"arguments": arguments, "variables": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect("\0" + plan["address"])
    # A file in memory takes a request of any length, which a message does not.
    with open(os.memfd_create("request"), "w") as file:  # noqa: PTH123
        json.dump(request, file)
        file.flush()
        socket.send_fds(connection, [b"?"], [file.fileno(), 0, 1, 2])
    if connection.recv(1) != STARTED:
        raise ConnectionError
    return connection


def _end_with(code: int) -> None:
    """Exits with `code`, or dies of the same signal as the fork if `code` is negative."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core that matters is the fork's.
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports needs no traceback.
    main(sys.argv[1], sys.argv[2:])
