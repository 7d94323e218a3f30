"""Lets ordinary work share a machine, and gives a timed run the machine to itself, across processes."""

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
"""In a kernel that runs beside another, the descriptor of its `share` and the file that it locks."""


@contextmanager
def machine(alone: bool) -> Iterator[None]:
    if not is_shared():
        with _opened() as descriptor:
            _take(descriptor, alone)
            yield
    elif (inherited := _inherited_share()) is not None:
        try:
            _take(inherited, alone, quietly=True)
            yield
        finally:
            lock(inherited, fcntl.LOCK_SH)
    elif alone:
        # This process's own kernel keeps its share until this process ends.
        raise BadInput("A notebook whose subprocess needs the machine to itself must be run by itself.")
    else:
        yield


@contextmanager
def share(quietly: bool) -> Iterator[int]:
    """For all the work of a notebook, whose kernel inherits the descriptor and gives way in `machine`."""
    with _opened() as descriptor:
        _take(descriptor, alone=False, quietly=quietly)
        yield descriptor


def give_way() -> None:
    """In a notebook that runs beside others, this waits while one of them times."""
    if is_shared():
        with machine(alone=False):
            pass


def handed_on(descriptor: int) -> dict[str, str]:
    return {SHARE: f"{descriptor} {_path()}"}


def is_shared() -> bool:
    """Whether this process, or a kernel that started it, holds a `share`."""
    return os.environ.get(SHARE, "").partition(" ")[2] == str(_path())


def say_waiting() -> None:
    print("Waiting for another dsrepro's runs on this machine.", file=sys.stderr, flush=True)


def _take(descriptor: int, alone: bool, quietly: bool = False) -> None:
    """Through a turnstile, so that a timed run is not overtaken for ever by others that overlap."""
    turnstile, how = Path(f"{_path()}.turnstile"), fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    lock(descriptor, fcntl.LOCK_UN)
    with suppress(BlockingIOError), locked(turnstile, wait=False):
        lock(descriptor, how | fcntl.LOCK_NB)
        return
    if not quietly:
        say_waiting()
    with locked(turnstile):
        lock(descriptor, how)


def _inherited_share() -> int | None:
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
