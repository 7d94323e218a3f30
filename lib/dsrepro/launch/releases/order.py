"""Which of two DeepSpeeds came first."""

import re
from dataclasses import dataclass
from pathlib import Path

from dsrepro.launch.releases import checkout
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import is_version, split_commit

# The build writes the version into this file, for a checkout as for a published release.
_VERSION_FILE = "git_version_info_installed.py"


@dataclass(frozen=True)
class Built:
    """A run's `release`, and the `deepspeed` package that it stands for."""

    release: str | None
    package: Path

    def is_older_than(self, other: "Built") -> bool:
        """This is False where nothing tells, as for a checkout with the version of the other."""
        ours = self._commit()
        theirs = other._commit()
        if ours and theirs and ours != theirs and ours[0] == theirs[0]:
            try:
                return checkout.is_ancestor(ours[0], ours[1], theirs[1])
            except BadInput:
                # Two commits of one clone need not have any history in common.
                return False
        return () < self._version() < other._version()

    def _commit(self) -> tuple[Path, str] | None:
        if self.release is None or is_version(self.release):
            return None
        folder, revision = split_commit(self.release)
        return (folder, revision) if revision else None

    def _version(self) -> tuple[int, ...]:
        path = self.package / _VERSION_FILE
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        found = re.search(r"^version\s*=\s*['\"](\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
        return tuple(map(int, found.groups())) if found else ()
