"""How a run names its DeepSpeed: a version, a checkout's folder, or `FOLDER@COMMIT`.

`Run` passes what the user gave through `normal_release`, so that one release has one spelling. Reports use
`short_name`, which gives away no path. Installing a release is the job of `launch/releases`.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput

TRACKER = "https://github.com/deepspeedai/DeepSpeed"
_VERSION = re.compile(r"v?([0-9]{1,4}(?:\.[0-9]{1,4}){2})")


def is_version(release: str) -> bool:
    """Says whether the release is a version such as 0.18.2, and not a checkout."""
    return bool(_VERSION.fullmatch(release))


def normal_release(release: Any) -> str:
    """Returns a version without its `v`, or a checkout's absolute path. Anything else is bad input."""
    version = _VERSION.fullmatch(release.strip()) if isinstance(release, str) else None
    if version:
        return ".".join(str(int(part)) for part in version[1].split("."))
    if isinstance(release, str | os.PathLike) and os.fspath(release):
        # A path may be too long, hold a null byte, or name a home folder that does not exist.
        with suppress(OSError, ValueError, RuntimeError):
            folder, commit = split_commit(os.fspath(release))
            if folder.is_dir():
                return f"{folder}@{commit}" if commit else str(folder)
    raise BadInput(
        f"The release {str(release)!r:.80} is neither a version, such as 0.18.2, nor a checkout's folder."
    )


def split_commit(release: str) -> tuple[Path, str | None]:
    """Splits `FOLDER@COMMIT` into the absolute folder and the commit, which is None for a plain folder."""
    folder, _, commit = release.rpartition("@")
    whole_path = Path(release).expanduser()
    # A folder's own name may have an `@` in it.
    if whole_path.is_dir() or not (folder and commit):
        return whole_path.resolve(), None
    return Path(folder).expanduser().resolve(), commit


def own_release() -> str:
    """Returns the version of the DeepSpeed in this Python, which a run uses unless it names another."""
    try:
        return metadata.version("deepspeed").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise BadInput("DeepSpeed is not installed in this Python. Run `pip install deepspeed`.") from None


def short_name(release: str | None, python: str | None = None) -> str:
    """Names a release for labels and sentences, which must not hold this machine's paths.

    `python` is the run's interpreter, if that is not this one.
    """
    if release is None:
        return "that Python's own release" if python else own_release()
    if is_version(release):
        return release
    folder, commit = split_commit(release)
    return commit[:10] if commit else folder.name


@dataclass(frozen=True)
class Commit:
    """A commit in a clone of DeepSpeed."""

    id: str
    date: str
    subject: str
    link: str | None
    """Its upstream pull request, if the subject ends with that one's number."""

    def __str__(self) -> str:
        link = f" ({self.link})" if self.link else ""
        return f'{self.id[:10]} of {self.date}, "{self.subject}"{link}'
