"""Runs pip, so that the user's own index and proxy settings apply."""

import errno
import os
import signal
import subprocess
import sys
from importlib import util
from pathlib import Path

from dsrepro.system.errors import DiskFull, PlainError
from dsrepro.system.privacy import scrub
from dsrepro.worker.lifetime import end_with_parent, signal_group

TIME_LIMIT = 900
_running: set[int] = set()


class NotInstalled(PlainError):
    """A release could not be fetched or built on this machine."""


class PipFailed(NotInstalled):
    def __init__(self, reason: str) -> None:
        super().__init__(f"pip said: {reason}")
        self.reason = reason


class Stopped(NotInstalled):
    """Trying in another way would not help."""


def pip(*arguments: str, cwd: Path, variables: dict[str, str] | None = None) -> str:
    if util.find_spec("pip") is None:
        raise NotInstalled("Other releases are installed with pip. Run `python -m ensurepip` to get it.")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("DS_")}
    # A notebook's kernel sets this, and pip's last line would then be a colour code.
    inherited.pop("FORCE_COLOR", None)
    settings = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PIP_USER": "0"}
    with subprocess.Popen(
        [sys.executable, "-m", "pip", *arguments],
        env=inherited | settings | (variables or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
        preexec_fn=end_with_parent,
    ) as process:
        _running.add(process.pid)
        try:
            output, errors = process.communicate(timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise Stopped(f"pip did not finish in {TIME_LIMIT} s.") from None
        finally:
            _running.discard(process.pid)
            signal_group(process.pid)
    if process.returncode < 0:
        raise Stopped(f"pip was killed by {signal.Signals(-process.returncode).name}.")
    if process.returncode and os.strerror(errno.ENOSPC) in errors:
        raise DiskFull.under(cwd)
    if process.returncode:
        raise PipFailed(scrub(_reason(errors)))
    return output


def stop_all() -> None:
    """Ctrl-C reaches only the main thread, and others may be waiting for pip."""
    for group in list(_running):
        signal_group(group)


def _reason(output: str) -> str:
    """The build's own exception if there is one. pip's last lines only say that something failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    raised = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return (raised or lines or ["nothing"])[-1][:300]
