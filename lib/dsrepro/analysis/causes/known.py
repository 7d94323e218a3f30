"""Does a cause that was found resemble a defect that is already known?

`known_defects.toml` lists the defects, with the releases that have each. The table decides nothing. It only
adds an upstream link once a cause has been found by experiment, and fills the index of reports.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomllib
from packaging.version import InvalidVersion, Version

TABLE = Path(__file__).with_name("known_defects.toml")


@dataclass(frozen=True)
class Defect:
    """One entry of `known_defects.toml`."""

    what: str
    symptom: str
    last: str
    """The last release that is known to have it."""
    first: str | None = None
    """The release that brought it. Where that is not known, `first_seen` is the oldest that we saw it on."""
    first_seen: str | None = None
    hidden_in: list[str] = field(default_factory=list)
    """Releases within that range in which it does not show."""
    report: int | None = None
    page: str | None = None
    """A file of this repository that shows it."""
    link: str | None = None
    cause: str | None = None
    """A cause of this kind, with all of `tags`, resembles it in a run that has the settings in `when`."""
    tags: list[str] = field(default_factory=list)
    when: dict[str, Any] = field(default_factory=dict)

    def may_be_in(self, release: Version) -> bool:
        """Includes the releases before `first_seen`, of which nothing is known."""
        is_in_range = Version(self.first or "0") <= release <= Version(self.last)
        return is_in_range and str(release) not in self.hidden_in

    def is_in(self, release: Version) -> bool:
        """Includes only the releases that are known to have it."""
        return self.may_be_in(release) and Version(self.first or self.first_seen or self.last) <= release


def known_defects() -> list[Defect]:
    """Reads the table, in its own order."""
    return [Defect(**fields) for fields in tomllib.loads(TABLE.read_text())["defects"]]


def known_releases() -> list[Version]:
    """Lists the releases that the table can speak of, oldest first."""
    releases = []
    for last in map(Version, tomllib.loads(TABLE.read_text())["series"]):
        releases += [Version(f"{last.major}.{last.minor}.{patch}") for patch in range(last.micro + 1)]
    return releases


def upstream_link(kind: str, tags: frozenset[str], version: str, settings: Mapping[str, Any]) -> str | None:
    """Returns the link of the first defect that resembles this cause, in this release and set-up."""
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        return None
    settings = {"pipeline stages": 1} | dict(settings)
    # `when` can only ask for equal values, so "more than one stage" needs a key of its own.
    settings["pipeline"] = settings["pipeline stages"] > 1
    for defect in known_defects():
        has_same_cause = defect.cause == kind and tags.issuperset(defect.tags)
        if has_same_cause and defect.may_be_in(release) and defect.when.items() <= settings.items():
            return defect.link
    return None
