"""Ties a process's life to its parent's, so that none is left however the parent dies."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

STACK_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1


def end_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def be_supervised(stack_file: Path) -> None:
    """Writes this rank's stack when asked, and offers it as the first to be killed if memory runs out."""
    faulthandler.register(STACK_SIGNAL, os.open(stack_file, os.O_WRONLY | os.O_CREAT), all_threads=False)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
