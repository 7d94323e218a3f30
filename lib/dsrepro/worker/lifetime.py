"""What a process asks of the operating system: when to die, how to be questioned, and about memory."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

# Ignored by default, so asking a whole process group does not kill a rank's ninja and pass for its failure.
STACK_SIGNAL = signal.SIGURG
_PR_SET_PDEATHSIG = 1
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
LARGE_BLOCK = 16 << 20
IDLE_SECONDS = 3
# Shares of a core. While training waits, gloo's thread goes on polling its sockets, at 1 to 3%.
IDLE_TRAINING, IDLE_PROCESS = 0.02, 0.1
# Looked up now, since that takes a lock which a child of a threaded process may find held.
_prctl, _mallopt = (getattr(ctypes.CDLL(None), name, None) for name in ("prctl", "mallopt"))


def end_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """So that none is left, however the parent dies."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, by)


def signal_group(leader: int, number: signal.Signals = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_session(leader: int) -> None:
    """Its process group is not enough, as ninja gives each compiler a group of its own."""
    signal_group(leader)
    killed: set[int] = set()
    while members := _session(leader) - killed:  # One may have started another meanwhile.
        for member in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(member, signal.SIGKILL)
        killed |= members


def _session(leader: int) -> set[int]:
    members = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                members.add(int(entry.name))
    return members


def let_threads_finish() -> None:
    """gloo's threads wake each other, and spin on a lock whose holder they have just displaced."""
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
        training, process = time.clock_gettime(training_clock), time.process_time()
        time.sleep(1)
        return (
            time.clock_gettime(training_clock) - training < IDLE_TRAINING
            and time.process_time() - process < IDLE_PROCESS
        )

    def watch() -> None:
        idle = 0
        while True:
            was_marked = idle >= IDLE_SECONDS
            idle = idle + 1 if is_idle_for_a_second() else 0
            with suppress(OSError):
                if idle == IDLE_SECONDS:
                    mark.touch()
                elif was_marked and not idle:
                    mark.unlink()

    threading.Thread(target=watch, daemon=True).start()


def give_back_large_blocks() -> None:
    """Ranks keep freed memory, for steady timing. The witness's gradients would pile up in it."""
    if _mallopt:
        _mallopt(_M_MMAP_MAX, 1 << 16)
        _mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK)
