"""Lets ordinary runs share a machine, and gives a timed one the machine to itself, across processes."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dsrepro.cache import cache_folder
from dsrepro.files import locked


@contextmanager
def machine(alone: bool) -> Iterator[None]:
    path = cache_folder("locks") / socket.gethostname()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, shared=not alone, wait=False))
        except BlockingIOError:
            say_waiting()
            stack.enter_context(locked(path, shared=not alone))
        yield


def say_waiting() -> None:
    print("Waiting for another dsrepro's runs on this machine.", file=sys.stderr, flush=True)
