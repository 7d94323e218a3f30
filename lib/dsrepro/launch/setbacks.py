"""Tells a build that this machine, and not DeepSpeed, decided a run. That report is never up to date."""

import os
from contextlib import suppress
from pathlib import Path

MARK = "DSREPRO_SETBACK"
"""In a kernel that makes a report, the file that says so by being there."""


def note() -> None:
    if MARK in os.environ:
        # Where not even this can be written, the report cannot be either.
        with suppress(OSError):
            Path(os.environ[MARK]).touch()
