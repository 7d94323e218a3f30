"""Makes a fork of a server into the Python that a stand-in stands for.

It stays an interpreter like any other: an uncaught error, `atexit` and the exit code are Python's own doing.
"""

import builtins
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from dsrepro.launch.warm.messages import Request
from dsrepro.launch.warm.stand_in import STARTED
from dsrepro.worker.lifetime import end_with_parent, signal_group

_FIRST_VARIABLES = dict(os.environ)


def begin(request: Request, descriptors: list[int]) -> None:
    """Forks again, and returns only in the child. The parent tells the stand-in how that ends."""
    connection = socket.socket(fileno=descriptors[0])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    process = os.fork()
    if process:
        try:
            for descriptor in descriptors[1:]:
                os.close(descriptor)
            _keep(process, connection, request["marks"])
        finally:
            os._exit(0)
    os.setsid()
    end_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream, descriptor in enumerate(descriptors[2:]):
        os.dup2(descriptor, stream)
    for descriptor in descriptors[1:]:
        os.close(descriptor)
    with connection:
        if request["marks"]:
            Path(f"{request['marks']}{os.getpid()}").touch()
        connection.send(STARTED)


def run(request: Request) -> None:
    os.chdir(request["folder"])
    _take_variables(request["variables"])
    _seed_anew()
    arguments = request["arguments"]
    sys.orig_argv = [sys.executable, *arguments]
    sys.argv = arguments[1:] if arguments[0] == "-u" else arguments
    is_module = sys.argv[0] == "-m"
    first = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([str(first), *map(os.path.abspath, named), *sys.path])
    for statement in request["after_fork"]:
        exec(statement, {})
    if is_module:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(sys.argv[0]).absolute())


def _keep(process: int, connection: socket.socket, marks: str | None) -> None:
    def pass_signals_on() -> None:
        with suppress(OSError):
            while number := connection.recv(1):
                signal_group(process, signal.Signals(number[0]))
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
        signal_group(process)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    # Until it is reaped, no other process can get the id that the mark names.
    os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
    if marks:
        Path(f"{marks}{process}").unlink(missing_ok=True)
    code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    connection.send(str(code).encode())


def _take_variables(given: dict[str, str]) -> None:
    """What the imports have set is kept, as they will not run again."""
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
    """`runpy` would drop the script's objects before `atexit`, which Python itself does not."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(compile(path.read_bytes(), str(path), "exec"), vars(main))
