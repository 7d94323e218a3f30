"""Keeps an agent and all that it starts in one session, which can be questioned and killed.

The agent's process calls `detach`. Its parent, a release server or a node, calls the other two functions.
"""

import os
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from dsrepro.worker.lifetime import STACK_SIGNAL, end_with_parent, kill_session, signal_group

STACK_SECONDS = 0.3
MOST_WAITS = 6


def detach(log: Path) -> None:
    """Starts a session that dies with its parent, reads nothing and prints to `log`."""
    os.setsid()
    end_with_parent()
    with log.open("w") as written, Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(written.fileno(), 1)
        os.dup2(written.fileno(), 2)


def ask_for_stacks(agent: BaseProcess, folder: Path) -> None:
    """Has each rank write where it is, which tells one that hangs from those that wait for it."""
    assert agent.pid
    signal_group(agent.pid, STACK_SIGNAL)
    for _ in range(MOST_WAITS):  # On a busy machine, a rank may not have run yet.
        was_written = all(stack.stat().st_size for stack in folder.glob("stack*"))
        time.sleep(STACK_SECONDS)
        if was_written:
            return


def kill(agent: BaseProcess) -> None:
    """Kills the agent and its whole session, and reaps it."""
    assert agent.pid
    agent.kill()
    kill_session(agent.pid)
    agent.join()
