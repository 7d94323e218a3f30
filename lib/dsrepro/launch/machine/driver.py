"""Has CUDA's driver started in this process? If so, a forked child cannot use a GPU.

Many DeepSpeed releases start the driver as they are imported. A release server therefore preloads only the
statements that `harmless` lets through, and an agent that finds `has_started` spawns its ranks and does not
fork them.
"""

import ctypes
import os
from contextlib import suppress
from functools import cache

# This is CUDA_ERROR_NOT_INITIALIZED.
_NOT_INITIALIZED = 3
_started_before_fork = False


def has_started() -> bool:
    """Whether the driver has started in this process, or in one that it was forked from."""
    return _started_before_fork or _driver_is_running()


def _remember_for_child() -> None:
    """To a forked child the driver says that it has not started, and then refuses to."""
    global _started_before_fork
    _started_before_fork = has_started()


os.register_at_fork(before=_remember_for_child)


def _driver_is_running() -> bool:
    """Asks the driver, which can be running before torch calls it initialized. That does not start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED


@cache
def harmless(statements: tuple[str, ...]) -> tuple[str, ...]:
    """The statements before the first that starts the driver, found by trying them in a child."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        # The child writes one byte for each statement that has left the driver alone.
        try:
            for statement in statements:
                with suppress(Exception):
                    exec(statement, {})
                if has_started():
                    break
                os.write(writer, b".")
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    passed = len(os.read(reader, len(statements)))
    os.close(reader)
    return statements[:passed]
