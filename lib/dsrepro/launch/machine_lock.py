"""Lets ordinary runs share a machine, and gives a timed one the machine to itself, across processes."""

import fcntl
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dsrepro.cache import cache_folder


@contextmanager
def machine(alone: bool) -> Iterator[None]:
    kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    with (cache_folder("locks") / socket.gethostname()).open("a+") as lock:
        # Some cluster file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                print("Waiting for another dsrepro's runs on this machine.", file=sys.stderr, flush=True)
                fcntl.flock(lock, kind)
        yield
