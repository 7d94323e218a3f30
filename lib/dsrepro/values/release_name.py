"""How a run names its DeepSpeed: a version, a checkout's folder, or `FOLDER@COMMIT`."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput

# MERGED: (was release_name.py) How a run names its DeepSpeed: a version, a checkout's folder, or
# MERGED: `FOLDER@COMMIT`.


_VERSION = re.compile(r"v?([0-9]{1,4}(?:\.[0-9]{1,4}){2})")


def is_version(release: str) -> bool:
    return bool(_VERSION.fullmatch(release))


def normal_release(release: Any) -> str:
    """A version without its `v`, or an absolute path."""
    if isinstance(release, str) and (version := _VERSION.fullmatch(release.strip())):
        return ".".join(str(int(part)) for part in version[1].split("."))
    if isinstance(release, str | os.PathLike) and os.fspath(release):
        with suppress(OSError, ValueError, RuntimeError):
            folder, commit = split_commit(os.fspath(release))
            if folder.is_dir():
                return f"{folder}@{commit}" if commit else str(folder)
    raise BadInput(
        f"The release {str(release)!r:.80} is neither a version, such as 0.18.2, nor a checkout's folder."
    )


def split_commit(release: str) -> tuple[Path, str | None]:
    folder, _, commit = release.rpartition("@")
    if Path(release).expanduser().is_dir() or not (folder and commit):
        folder, commit = release, ""
    return Path(folder).expanduser().resolve(), commit or None


def own_release() -> str:
    """The version of the DeepSpeed in this Python, which a run uses unless it names another release."""
    try:
        return metadata.version("deepspeed").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise BadInput("DeepSpeed is not installed in this Python. Run `pip install deepspeed`.") from None


def short_name(release: str | None, python: str | None = None) -> str:
    """For labels and sentences, which must not hold this machine's paths. `python` is a run's interpreter."""
    if release is None:
        return "that Python's own release" if python else own_release()
    if is_version(release):
        return release
    folder, commit = split_commit(release)
    return commit[:10] if commit else folder.name


# MERGED: (was commit.py) A commit in a clone of DeepSpeed.


TRACKER = "https://github.com/deepspeedai/DeepSpeed"


@dataclass(frozen=True)
class Commit:
    id: str
    date: str
    subject: str
    link: str | None
    """Its upstream pull request, if the subject ends with that one's number."""

    def __str__(self) -> str:
        return f'{self.id[:10]} of {self.date}, "{self.subject}"' + (f" ({self.link})" if self.link else "")
