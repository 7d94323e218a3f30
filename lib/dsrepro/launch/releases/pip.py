"""Runs pip, so that the user's own index and proxy settings apply."""

import errno
import os
import subprocess
import sys
from importlib import util
from pathlib import Path

from dsrepro.errors import DiskFull, PlainError
from dsrepro.privacy import scrub

TIME_LIMIT = 900


class NotInstalled(PlainError):
    """A release could not be fetched or built on this machine."""


def pip(*arguments: str, cwd: Path, variables: dict[str, str] | None = None) -> str:
    if util.find_spec("pip") is None:
        raise NotInstalled("Other releases are installed with pip. Run `python -m ensurepip` to get it.")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("DS_")}
    settings = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PIP_USER": "0"}
    try:
        ran = subprocess.run(
            [sys.executable, "-m", "pip", *arguments],
            env=inherited | settings | (variables or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NotInstalled(f"pip did not finish in {TIME_LIMIT} s.") from None
    if ran.returncode and os.strerror(errno.ENOSPC) in ran.stderr:
        raise DiskFull.under(cwd)
    if ran.returncode:
        raise NotInstalled(f"pip said: {scrub(_reason(ran.stderr))}")
    return ran.stdout


def _reason(output: str) -> str:
    """The build's own exception if there is one. pip's last lines only say that something failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    raised = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return (raised or lines or ["nothing"])[-1][:300]
