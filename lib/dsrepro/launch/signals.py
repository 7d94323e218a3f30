"""Gives a watched command the signals that it would have had if dsrepro did not stand in its place.

The command stays in dsrepro's process group, so what a terminal or a scheduler sends to the whole job
reaches it directly. Only a signal that was sent to dsrepro alone has to be passed on. The system does not
say which of the two a signal was, so an idle process, the bystander, waits in the same group. If it got
the signal too, so did the command.

`command.record` calls `started`, and then `Relay.pause` for as long as it waits.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import IO, Any

from dsrepro.system.errors import BadInput
from dsrepro.worker.lifetime import end_with_parent

# The first two cannot be caught. The system sends the others to a process for what that process did.
_NOT_FOR_THE_COMMAND = {
    *(signal.SIGKILL, signal.SIGSTOP),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS),
    *(signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGPROF, signal.SIGVTALRM),
    *(signal.SIGTTIN, signal.SIGTTOU),
}
# These ask nobody to save or to end.
_HARMLESS = {signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH, signal.SIGURG}
# Slurm and systemd signal a job's processes one by one, and `timeout` signals its child and then the group.
# The bystander is therefore asked only after this long.
SETTLING_SECONDS = 0.1
# The bystander starts with every signal blocked, and answers each byte with the signals that have come since
# it was last asked. One that dsrepro never asks about was not sent to the whole job, and is forgotten.
_BYSTANDER = """
import os, select, signal
def take(numbers):
    while signal.sigtimedwait(numbers, 0):
        pass
old = set()
while True:
    if not select.select([0], [], [], 5)[0]:
        take(old)
        old = signal.sigpending()
    elif os.read(0, 1):
        new, old = signal.sigpending(), set()
        take(new)
        print(*map(int, new), flush=True)
    else:
        break
"""


class Relay:
    """A running command, whose signals are passed on while `pause` is called."""

    process: subprocess.Popen[bytes]
    bystander: subprocess.Popen[bytes]

    def __init__(self) -> None:
        self.received: list[int] = []
        """These are the signals so far that could end a process, in the order in which they first came."""
        self._pending: list[int] = []

    def note(self, number: int, frame: FrameType | None) -> None:
        """This is the signal handler. It only takes note, and `pause` acts."""
        self._pending.append(number)
        if number not in _HARMLESS and number not in self.received:
            self.received.append(number)

    def pause(self, seconds: float) -> None:
        """Sleeps, and then passes on the signals that the command has not had already."""
        time.sleep(seconds)
        if not self._pending:
            return
        time.sleep(SETTLING_SECONDS)
        pending = self._pending
        self._pending = []
        sent_to_whole_job = self._seen_by_bystander()
        for number in dict.fromkeys(pending):
            if number in sent_to_whole_job:
                self._send_to_own_group(number)
            else:
                self.process.send_signal(number)
        job_control = [number for number in pending if number in (signal.SIGTSTP, signal.SIGCONT)]
        if job_control and job_control[-1] == signal.SIGTSTP:
            self._suspend()

    def _seen_by_bystander(self) -> set[int]:
        assert self.bystander.stdin and self.bystander.stdout
        with suppress(BrokenPipeError):
            self.bystander.stdin.write(b"?")
        return set(map(int, self.bystander.stdout.readline().split()))

    def _send_to_own_group(self, number: int) -> None:
        """Passes on a signal to the whole job that missed the command, because that has left our group.

        A command such as `timeout` starts a process group of its own. If we lead the job's group, the command
        would have led it in our place, and so would have had the signal.
        """
        with suppress(ProcessLookupError):
            if os.getpgrp() == os.getpid() and os.getpgid(self.process.pid) == self.process.pid:
                os.killpg(self.process.pid, number)

    def _suspend(self) -> None:
        """After Ctrl-Z, a shell takes the terminal back only when its own child has stopped."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self.note)


@contextmanager
def started(command: list[str], variables: dict[str, str], output: IO[Any] | None) -> Iterator[Relay]:
    """Starts the command with our descriptors. `output` takes what it prints, if that is to go elsewhere."""
    relay = Relay()
    with ExitStack() as cleanup:
        previous_handlers = {}
        for number in _catchable():
            previous_handlers[number] = signal.signal(number, relay.note)
            cleanup.callback(signal.signal, number, previous_handlers[number])

        def prepare_child() -> None:
            # What `nohup` or a shell has had us ignore is meant for the command.
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else signal.SIG_DFL)
            # With these handlers in place, only SIGKILL ends us, and that was meant for the command too.
            if previous_handlers:
                end_with_parent()

        try:
            relay.process = subprocess.Popen(
                command,
                env=variables,
                stdout=output,
                stderr=None if output is sys.stderr else output,
                close_fds=False,
                preexec_fn=prepare_child,
            )
        except OSError as error:
            raise BadInput(f"The command {command[0]!r:.200} cannot be started: {error.strerror}.") from None
        relay.bystander = cleanup.enter_context(_start_bystander(command))
        cleanup.callback(relay.bystander.kill)
        yield relay


def _catchable() -> list[int]:
    """The signals to handle. Only the main thread can, and a handler that compiled code set cannot be put
    back.
    """
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = signal.valid_signals() - _NOT_FOR_THE_COMMAND
    return [number for number in numbers if signal.getsignal(number) is not None]


def _start_bystander(command: list[str]) -> subprocess.Popen[bytes]:
    """Its arguments hold the command and no path of ours, so that `pkill -f` finds both or neither."""
    return subprocess.Popen(
        [os.path.realpath(sys.executable), "-I", "-S", "-c", _BYSTANDER, *command],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
    )
