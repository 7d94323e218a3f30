"""What is in a user's own DeepSpeed checkout? Nothing here writes to it.

`install.py` copies the work tree or one commit out of it, and builds the copy. A bisection asks for the
commits between two others. `InstalledRelease` tells which of two DeepSpeeds came first, by their history or
their versions.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from dsrepro.system import files
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import TRACKER, Commit, is_version, split_commit

# These are all that setup.py reads, apart from the files beside it.
_FOLDERS = ("accelerator", "bin", "csrc", "deepspeed", "op_builder", "requirements")
# The build writes the version into this file, for a checkout as for a published release.
_VERSION_FILE = "git_version_info_installed.py"


def digest(folder: Path) -> str:
    """A hash of the work tree's sources, so that an edited checkout is installed again."""
    if not ((folder / "setup.py").is_file() and (folder / "deepspeed").is_dir()):
        raise BadInput(f"{folder} is not a DeepSpeed checkout: that has setup.py and a deepspeed folder.")
    parts = [folder / name for name in (*_FOLDERS, "setup.py", "version.txt")]
    return files.hash_of_value(
        [files.hash_of_path(part, files.SOURCE_SUFFIXES) for part in parts if part.exists()]
    )


def copy_work_tree(folder: Path, target: Path) -> None:
    """Copies what setup.py needs, without compiled files."""
    target.mkdir()
    for entry in folder.iterdir():
        if entry.name in _FOLDERS:
            ignore = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(entry, target / entry.name, symlinks=True, ignore=ignore)
        elif entry.is_file() and not entry.name.startswith(".") and entry.stat().st_size < 1e6:
            shutil.copy(entry, target)


def copy_commit(folder: Path, commit: str, target: Path) -> None:
    """Copies the files of one commit."""
    target.mkdir()
    # An index of our own leaves the clone's index and work tree as they are.
    index = {"GIT_INDEX_FILE": str(target.parent / "index")}
    _git(folder, "read-tree", commit, variables=index)
    _git(folder, "checkout-index", "--all", f"--prefix={target}/", variables=index)


def commit_id(folder: Path, revision: str) -> str:
    """The full id of a branch, tag or other revision."""
    try:
        return _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BadInput as error:
        raise BadInput(f"{revision!r:.80} is not a commit in {folder}. {error}") from None


def commits_between(folder: Path, first: str, last: str) -> list[str]:
    """The commits from `first` to `last`, both included, along first parents, in that direction."""
    first_id = commit_id(folder, first)
    last_id = commit_id(folder, last)
    for older, newer in ((first_id, last_id), (last_id, first_id)):
        if is_ancestor(folder, older, newer):
            newest_first = _git(folder, "rev-list", "--first-parent", f"{older}..{newer}").split()
            # If `older` came in through a merge, the first parents before that merge do not contain it.
            descendants = set(_git(folder, "rev-list", "--ancestry-path", f"{older}..{newer}").split())
            path = [older, *(commit for commit in reversed(newest_first) if commit in descendants)]
            return path if older == first_id else path[::-1]
    raise BadInput(f"Neither of {first} and {last} is an ancestor of the other. Start from their merge base.")


def describe_commit(folder: Path, commit: str) -> Commit:
    """A commit's id, date and subject, with a link to the pull request whose number ends the subject."""
    shown = _git(folder, "show", "--no-patch", "--no-show-signature", "--format=%H %cs %s", commit)
    whole_id, date, *subject = shown.split(" ", 2)
    number = re.search(r"\(#([0-9]+)\)$", shown)
    pull_request = f"{TRACKER}/pull/{number[1]}" if number else None
    return Commit(whole_id, date, "".join(subject)[:200], pull_request)


def is_ancestor(folder: Path, older: str, newer: str) -> bool:
    return _git(folder, "merge-base", older, newer) == commit_id(folder, older)


def _git(folder: Path, *arguments: str, variables: dict[str, str] | None = None) -> str:
    # A variable such as GIT_DIR would point git at another repository.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    # With these, our own index is one file, and a sparse clone still gives every file.
    settings = ["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"]
    try:
        ran = subprocess.run(
            ["git", "-C", folder, *settings, *arguments],
            env=inherited | (variables or {}),
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except (OSError, ValueError) as error:
        raise BadInput(f"Commits are read with git, which could not be run: {error}.") from None
    if ran.returncode:
        raise BadInput(f"git {arguments[0]} said: {ran.stderr.strip()[:200] or 'nothing was found'}")
    return ran.stdout.strip()


@dataclass(frozen=True)
class _CommitInClone:
    clone: Path
    revision: str


@dataclass(frozen=True)
class InstalledRelease:
    """A run's `release`, and the `deepspeed` package that it stands for."""

    release: str | None
    package: Path

    def is_older_than(self, other: "InstalledRelease") -> bool:
        """This is False where nothing tells, as for a checkout with the version of the other."""
        ours = self._commit()
        theirs = other._commit()
        if ours and theirs and ours != theirs and ours.clone == theirs.clone:
            try:
                return is_ancestor(ours.clone, ours.revision, theirs.revision)
            except BadInput:
                # Two commits of one clone need not have any history in common.
                return False
        # An unknown version is the empty tuple.
        return () < self._version() < other._version()

    def _commit(self) -> _CommitInClone | None:
        if self.release is None or is_version(self.release):
            return None
        folder, revision = split_commit(self.release)
        return _CommitInClone(folder, revision) if revision else None

    def _version(self) -> tuple[int, ...]:
        path = self.package / _VERSION_FILE
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        match = re.search(r"^version\s*=\s*['\"](\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
        return tuple(map(int, match.groups())) if match else ()
