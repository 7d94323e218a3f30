"""How does a stand-in get its fork? Its request passes down one branch of a tree of servers.

Each server has imported more than its parent. The root (`listen`) imports nothing, and starts a new Python
for each `Start`. Below that (`serve`), each `Stage` of the request names a child, which is forked on first
use. The last server forks twice: a supervisor, which reports to the stand-in, and the process that runs the
script. That stays an interpreter like any other: an uncaught error, `atexit` and the exit code are Python's
own doing.

A request travels as five file descriptors: the stand-in's connection, a file with the request as JSON, and
its standard input, output and error. The root ends when its input closes, as it does however its owner dies,
and the other servers end with it.
"""

import builtins
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from dsrepro.launch.preloads import preload, without_deepspeed
from dsrepro.launch.warm.messages import ForkRequest, Stage, Start
from dsrepro.launch.warm.stand_in import STARTED
from dsrepro.worker.lifetime import end_with_parent, signal_group

_FIRST_VARIABLES = dict(os.environ)
MODULE = "dsrepro.launch.warm.server"
MOST_CHILDREN = 8
_DESCRIPTORS = 5
# SO_PEERCRED gives a process id, a user id and a group id.
_CREDENTIALS = struct.Struct("iII")


class Children:
    """The servers below this one, in the order of their last use. One ends when its socket is closed."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}

    def add(self, key: str, to_child: socket.socket) -> None:
        self._sockets[key] = to_child
        for unused in list(self._sockets)[:-MOST_CHILDREN]:
            self._sockets.pop(unused).close()

    def hand_on(self, key: str, descriptors: list[int]) -> bool:
        """Sends a request to the child `key`. It gives False if there is no such child, or if it has died."""
        to_child = self._sockets.pop(key, None)
        if to_child is None:
            return False
        try:
            socket.send_fds(to_child, [b"?"], descriptors)
        except OSError:
            to_child.close()
            return False
        self._sockets[key] = to_child
        return True

    def close(self) -> None:
        while self._sockets:
            _, to_child = self._sockets.popitem()
            to_child.close()


def listen(listener: socket.socket) -> None:
    """Runs the root, which hands each request to the Python that was started for its `Start`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children that end.
    children = Children()
    while 0 not in select.select([listener.fileno(), 0], [], [])[0]:
        # A stand-in whose request is lost runs as an ordinary Python.
        with suppress(OSError, ValueError, IndexError), ExitStack() as cleanup:
            connection = cleanup.enter_context(listener.accept()[0])
            if not _is_from_this_user(connection):
                continue
            _, received, _, _ = socket.recv_fds(connection, 1, _DESCRIPTORS - 1)
            cleanup.callback(_close, received)
            descriptors = [connection.fileno(), *received]
            start = _request_in(descriptors)["start"]
            if not children.hand_on(start["key"], descriptors):
                children.add(start["key"], _new_python(start))
                children.hand_on(start["key"], descriptors)


def _new_python(start: Start) -> socket.socket:
    ours, theirs = _socket_pair()
    # torchrun often asks `inspect` for its stack, which searches all modules for each frame without a file.
    options = ["-P", "-u", "-X", "frozen_modules=off"]
    with theirs:
        subprocess.Popen(
            [start["python"], *options, "-m", MODULE, "serve", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            env=start["variables"],
            cwd=start["folder"],
            pass_fds=[theirs.fileno()],
            preexec_fn=end_with_parent,
        )
    return ours


def _is_from_this_user(connection: socket.socket) -> bool:
    """The socket has no file whose permissions would keep others out."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()


def serve(from_parent: socket.socket) -> ForkRequest:
    """Runs a server below the root. It returns only in a fork that is to run a script."""
    children = Children()
    depth = 0
    while True:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        _, descriptors, _, _ = socket.recv_fds(from_parent, 1, _DESCRIPTORS)
        if not descriptors:
            os._exit(0)
        request = _request_in(descriptors)
        stage = request["stages"][depth] if depth < len(request["stages"]) else None
        # With no stage left, this server has made all the imports that the request asks for.
        if stage is None:
            if os.fork() == 0:
                children.close()
                from_parent.close()
                _fork_under_supervisor(request, descriptors)
                return request
        elif not children.hand_on(stage["key"], descriptors):
            ours, theirs = _socket_pair()
            # The request waits in the socket while the child imports.
            children.add(stage["key"], ours)
            children.hand_on(stage["key"], descriptors)
            if os.fork() == 0:
                # The child goes on in this loop, as the server one level down.
                children.close()
                from_parent.close()
                from_parent = theirs
                depth += 1
                _run_stage(stage)
            else:
                theirs.close()
        _close(descriptors)


def _run_stage(stage: Stage) -> None:
    end_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may ask how a program of its own ended.
    with ExitStack() as hidden:
        if stage["hides_deepspeed"]:
            hidden.enter_context(without_deepspeed())
        preload(stage["statements"])
    # What is left in a buffer would be printed by every fork.
    sys.stdout.flush()
    sys.stderr.flush()


def _fork_under_supervisor(request: ForkRequest, descriptors: list[int]) -> None:
    """Forks again, and returns only in the child. The parent tells the stand-in how that ends."""
    to_stand_in, request_file, *streams = descriptors
    connection = socket.socket(fileno=to_stand_in)
    # With SIGCHLD ignored, as it is in a server, the child's exit code would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    process = os.fork()
    if process:
        try:
            _close([request_file, *streams])
            _supervise(process, connection, request["marks"])
        finally:
            os._exit(0)
    os.setsid()
    end_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    _close([request_file, *streams])
    with connection:
        if request["marks"]:
            Path(f"{request['marks']}{os.getpid()}").touch()
        connection.send(STARTED)


def _supervise(process: int, connection: socket.socket, marks: str | None) -> None:
    """Passes the stand-in's signals on to `process`, and sends back its exit code."""

    def pass_signals_on() -> None:
        with suppress(OSError):
            while number := connection.recv(1):
                signal_group(process, signal.Signals(number[0]))
        # The connection has closed, so the stand-in is gone, and the fork must not outlive it.
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
        signal_group(process)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    # Until it is reaped, no other process can get the id that the mark names.
    os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
    if marks:
        Path(f"{marks}{process}").unlink(missing_ok=True)
    _, status = os.waitpid(process, 0)
    code = os.waitstatus_to_exitcode(status)
    connection.send(str(code).encode())


def run(request: ForkRequest) -> None:
    """Gives this fork the folder, variables, arguments and path of a new Python, and runs the script."""
    os.chdir(request["folder"])
    _take_variables(request["variables"])
    _seed_anew()
    arguments = request["arguments"]
    sys.orig_argv = [sys.executable, *arguments]
    sys.argv = arguments[1:] if arguments[0] == "-u" else arguments
    is_module = sys.argv[0] == "-m"
    script_folder = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([str(script_folder), *map(os.path.abspath, python_path), *sys.path])
    for statement in request["after_fork"]:
        exec(statement, {})
    if is_module:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(sys.argv[0]).absolute())


def _take_variables(given: dict[str, str]) -> None:
    """Takes the stand-in's variables, and keeps what the imports have set, as they will not run again."""
    set_by_imports = dict(os.environ.items() - _FIRST_VARIABLES.items())
    os.environ.clear()
    os.environ.update(given | set_by_imports)


def _seed_anew() -> None:
    """Otherwise ranks that set no seed would all draw the same numbers. `random` sees to itself."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _run_script(path: Path) -> None:
    """Runs a file as `__main__`. `runpy` would drop its objects before `atexit`, which Python does not."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(compile(path.read_bytes(), str(path), "exec"), vars(main))


def _request_in(descriptors: list[int]) -> ForkRequest:
    file = descriptors[1]
    return json.loads(os.pread(file, os.fstat(file).st_size, 0))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


if __name__ == "__main__":
    # This frame stays below a script's own, and the recorder tells ours by the module's name.
    __name__ = MODULE
    given = socket.socket(fileno=int(sys.argv[2]))
    if sys.argv[1] == "listen":
        listen(given)
    else:
        run(serve(given))
