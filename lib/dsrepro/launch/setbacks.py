"""Tells a build that this machine, and not DeepSpeed, decided how a run ended.

A run may have run out of memory, or its release may not have installed. Another attempt could end otherwise,
so the build never takes that notebook's report as up to date.
"""

import os
from contextlib import suppress
from pathlib import Path

MARK = "DSREPRO_SETBACK"
"""In a kernel that makes a report, this variable names the file that is created to mark a setback."""


def note() -> None:
    """Marks a setback. It does nothing outside a build."""
    if MARK in os.environ:
        # Where not even this can be written, the report cannot be either.
        with suppress(OSError):
            Path(os.environ[MARK]).touch()
