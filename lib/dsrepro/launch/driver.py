"""Whether CUDA's driver has started in a process, whose children can then not use it."""

import ctypes
import os
from contextlib import suppress
from functools import cache

_NOT_INITIALIZED = 3


def has_started() -> bool:
    """Asks the driver, which can be running before torch calls it initialized. Asking does not start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED


@cache
def harmless(statements: tuple[str, ...]) -> tuple[str, ...]:
    """Those before the first that starts the driver, found by trying them in a child."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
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
