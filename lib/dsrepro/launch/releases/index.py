"""Which DeepSpeed releases have been published, and how is pip run?

`published` asks the package index at most once a day, unless a version is missing from the saved list, and
reads a pack's list where there is no network. The index is reached only through `pip`, so that the user's own
index and proxy settings apply. `install.py` builds with the same function.
"""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from importlib import util
from pathlib import Path

from packaging.version import Version

from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, DiskFull, PlainError
from dsrepro.system.files import written_whole
from dsrepro.system.folders import pack_in_use
from dsrepro.system.privacy import scrub
from dsrepro.values.release_name import is_version
from dsrepro.worker.lifetime import end_with_parent, signal_group

TIME_LIMIT = 900
_running_groups: set[int] = set()
FRESH_SECONDS = 24 * 3600


class NotInstalled(PlainError):
    """A release could not be fetched or built on this machine."""


class PipFailed(NotInstalled):
    """pip ran to its end, and reported an error."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"pip said: {reason}")
        self.reason = reason


class Stopped(NotInstalled):
    """pip timed out or was killed, so trying in another way would not help."""


def published(*needed: str) -> list[str]:
    """Every version on the package index, oldest first. Refuses any of `needed` that is not among them."""
    pack = pack_in_use()
    known = _read_versions(pack.published) if pack else _saved_or_asked(needed)
    for version in needed:
        if version not in known:
            older = [release for release in known if Version(release) < Version(version)][-1:]
            newer = [release for release in known if Version(release) > Version(version)][:1]
            raise BadInput(f"There is no DeepSpeed {version}. Nearest to it: {' and '.join(older + newer)}.")
    return known


def between(first: str, last: str) -> list[str]:
    """The releases from `first` to `last`, both included, in that direction."""
    known = published(first, last)
    start = known.index(first)
    end = known.index(last)
    return known[start : end + 1] if start <= end else known[end : start + 1][::-1]


def _saved_or_asked(needed: tuple[str, ...]) -> list[str]:
    """The saved list, refreshed if it is old or lacks a needed version. An old one serves if that fails."""
    saved = cache_folder("releases") / "published.txt"
    known = _read_versions(saved)
    complete = bool(known) and set(needed) <= set(known)
    if not complete or time.time() - saved.stat().st_mtime > FRESH_SECONDS:
        try:
            return _ask_index(saved)
        except NotInstalled:
            if not complete:
                raise
    return known


def _ask_index(saved: Path) -> list[str]:
    try:
        output = pip("index", "versions", "--retries", "1", "deepspeed", cwd=saved.parent)
    except NotInstalled as error:
        raise NotInstalled(
            f"The package index could not be asked for DeepSpeed's releases. {error}"
        ) from None
    listed = re.search(r"^Available versions: (.*)", output, re.MULTILINE)
    versions = sorted(filter(is_version, listed[1].split(", ") if listed else []), key=Version)
    if not versions:
        raise NotInstalled("The package index lists no DeepSpeed release.")
    with written_whole(saved) as partial:
        partial.write_text("\n".join(versions))
    return versions


def _read_versions(path: Path) -> list[str]:
    return list(filter(is_version, path.read_text(errors="replace").split())) if path.exists() else []


def pip(*arguments: str, cwd: Path, variables: dict[str, str] | None = None) -> str:
    """Runs pip and gives its output. Whatever it started, such as a compiler, is killed when it ends."""
    if util.find_spec("pip") is None:
        raise NotInstalled("Other releases are installed with pip. Run `python -m ensurepip` to get it.")
    # DeepSpeed's setup.py reads variables such as DS_BUILD_OPS, and the user's must not change our build.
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
        _running_groups.add(process.pid)
        try:
            output, errors = process.communicate(timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise Stopped(f"pip did not finish in {TIME_LIMIT} s.") from None
        finally:
            _running_groups.discard(process.pid)
            signal_group(process.pid)
    if process.returncode < 0:
        raise Stopped(f"pip was killed by {signal.Signals(-process.returncode).name}.")
    if process.returncode and os.strerror(errno.ENOSPC) in errors:
        raise DiskFull.under(cwd)
    if process.returncode:
        raise PipFailed(scrub(_failure_reason(errors)))
    return output


def stop_all() -> None:
    """Kills every running pip. Ctrl-C reaches only the main thread, and others may be waiting for one."""
    for group in list(_running_groups):
        signal_group(group)


def _failure_reason(output: str) -> str:
    """The build's own exception if there is one. pip's last lines only say that something failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    raised = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return (raised or lines or ["nothing"])[-1][:300]
