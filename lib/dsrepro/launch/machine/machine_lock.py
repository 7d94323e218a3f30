"""How does a timed run get the machine to itself, across processes?

There is one lock file for each host, in the cache. Ordinary runs hold it shared, and a timed run holds it
exclusively, each inside `machine`.

A build that runs notebooks side by side holds a `share` for the whole of each notebook, since even drawing
would disturb another's timing. The kernel inherits that descriptor. It gives way by unlocking and locking it
again whenever it enters `machine`.
"""

import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput
from dsrepro.system.files import lock, locked

SHARE = "DSREPRO_SHARE"
"""In a kernel that runs beside another, this holds the descriptor of its `share` and the locked file."""


@contextmanager
def machine(alone: bool) -> Iterator[None]:
    """Waits for the machine's lock and holds it: exclusively with `alone`, and otherwise shared."""
    if not is_shared():
        with _opened() as descriptor:
            _take(descriptor, alone)
            yield
        return
    inherited = _inherited_share()
    if inherited is not None:
        # A second descriptor would wait for ever for the kernel's own share, so that one is converted.
        try:
            _take(inherited, alone, quietly=True)
            yield
        finally:
            lock(inherited, fcntl.LOCK_SH)
    elif alone:
        # This is a subprocess of a kernel, which keeps its share until this process ends.
        raise BadInput("A notebook whose subprocess needs the machine to itself must be run by itself.")
    else:
        yield


@contextmanager
def share(quietly: bool) -> Iterator[int]:
    """Holds a shared lock for all of a notebook's work, and gives the descriptor for its kernel."""
    with _opened() as descriptor:
        _take(descriptor, alone=False, quietly=quietly)
        yield descriptor


def give_way() -> None:
    """In a notebook that runs beside others, this waits while one of them times."""
    if is_shared():
        with machine(alone=False):
            pass


def share_variables(descriptor: int) -> dict[str, str]:
    """The variables that tell a kernel which descriptor is its share."""
    return {SHARE: f"{descriptor} {_path()}"}


def is_shared() -> bool:
    """Whether this process, or a kernel that started it, holds a `share`."""
    return os.environ.get(SHARE, "").partition(" ")[2] == str(_path())


def say_waiting() -> None:
    print("Waiting for another dsrepro's runs on this machine.", file=sys.stderr, flush=True)


def _take(descriptor: int, alone: bool, quietly: bool = False) -> None:
    """Locks through a turnstile, so that a timed run is not overtaken for ever by others that overlap.

    Whoever waits for the lock holds the turnstile meanwhile, and so keeps later arrivals out.
    """
    turnstile = Path(f"{_path()}.turnstile")
    mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    lock(descriptor, fcntl.LOCK_UN)
    with suppress(BlockingIOError), locked(turnstile, wait=False):
        lock(descriptor, mode | fcntl.LOCK_NB)
        return
    if not quietly:
        say_waiting()
    with locked(turnstile):
        lock(descriptor, mode)


def _inherited_share() -> int | None:
    """The share's descriptor, if this process has it. A subprocess inherits only the variable."""
    with suppress(OSError, ValueError):
        descriptor = int(os.environ[SHARE].split()[0])
        if os.path.samestat(os.fstat(descriptor), _path().stat()):
            return descriptor
    return None


@contextmanager
def _opened() -> Iterator[int]:
    with _path().open("a+b") as file:
        try:
            yield file.fileno()
        finally:
            lock(file.fileno(), fcntl.LOCK_UN)  # A child that lives on may have a copy of the descriptor.


def _path() -> Path:
    return cache_folder("locks") / socket.gethostname()
