"""How do our processes end when they should, and show what they are doing when they hang?

These are requests to the operating system, mostly Linux's. Servers and ranks use them to die with their
parent and to kill what they started. A rank also offers its stack on a signal, and marks the times when it
only waits, from which the caller tells a deadlock. This file needs only the standard library, since the
caller imports it too.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

# This signal asks a rank for its stack. Other processes ignore it by default, so sending it to a whole
# process group does not kill a rank's ninja, which would pass for the rank's failure.
STACK_SIGNAL = signal.SIGURG

# A rank is marked as idle after this many idle seconds in a row.
IDLE_SECONDS = 3
# These are shares of a core. While training waits, gloo's thread goes on polling its sockets, at 1 to 3%.
_IDLE_TRAINING_SHARE = 0.02
_IDLE_PROCESS_SHARE = 0.1

# These numbers are from <sys/prctl.h> and <malloc.h>.
_PR_SET_PDEATHSIG = 1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_LARGE_BLOCK_BYTES = 16 << 20
# The functions are looked up now, since that takes a lock which a child of a threaded process may find held.
_prctl = getattr(ctypes.CDLL(None), "prctl", None)
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)


def end_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Has the kernel signal this process when its parent dies, so that none is ever left behind."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, by)


def signal_group(leader: int, number: signal.Signals = signal.SIGKILL) -> None:
    """Signals a process group, which may have ended already."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_session(leader: int) -> None:
    """Kills all that `leader` started. Its process group is not enough, as ninja gives each compiler one."""
    signal_group(leader)
    killed: set[int] = set()
    while members := _session_members(leader) - killed:  # One may have started another meanwhile.
        for member in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(member, signal.SIGKILL)
        killed |= members


def _session_members(leader: int) -> set[int]:
    members = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                members.add(int(entry.name))
    return members


def use_batch_scheduling() -> None:
    """Asks for batch scheduling, under which a thread that wakes does not displace the one that runs.

    Otherwise gloo's threads wake each other, and spin on a lock whose holder they have just displaced.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def be_supervised(stack_file: Path) -> None:
    """Writes this rank's stack when asked, and offers it as the first to be killed if memory runs out."""
    faulthandler.register(STACK_SIGNAL, os.open(stack_file, os.O_WRONLY | os.O_CREAT), all_threads=False)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def mark_while_idle(mark: Path) -> None:
    """Keeps `mark` in place while the calling thread only waits, which tells a deadlock from slow work."""
    training_clock = time.pthread_getcpuclockid(threading.get_ident())

    def is_idle_for_a_second() -> bool:
        training_before = time.clock_gettime(training_clock)
        process_before = time.process_time()
        time.sleep(1)
        training_share = time.clock_gettime(training_clock) - training_before
        process_share = time.process_time() - process_before
        return training_share < _IDLE_TRAINING_SHARE and process_share < _IDLE_PROCESS_SHARE

    def watch() -> None:
        idle_seconds = 0
        while True:
            was_marked = idle_seconds >= IDLE_SECONDS
            idle_seconds = idle_seconds + 1 if is_idle_for_a_second() else 0
            with suppress(OSError):
                if idle_seconds == IDLE_SECONDS:
                    mark.touch()
                elif was_marked and not idle_seconds:
                    mark.unlink()

    threading.Thread(target=watch, daemon=True).start()


def give_back_large_blocks() -> None:
    """Has malloc return large blocks to the system when they are freed.

    Ranks are set to keep freed memory, for steady timing. The witness's gradients would pile up in it.
    """
    if _mallopt:
        _mallopt(_M_MMAP_MAX, 1 << 16)
        _mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
