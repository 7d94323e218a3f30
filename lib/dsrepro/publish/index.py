"""How does a reader get from a symptom, or from a release, to the reports and defects that concern it?

`index_page` renders `index.html` from the report folders that are on disk and from `known_defects.toml`. An
issue's report is listed under the `symptoms` in its `data/NUMBER.json`, which are keys of `SYMPTOMS`. Any
other goes under "Audits and other reports".
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from packaging.version import Version

from dsrepro.analysis.causes.known import Defect, known_defects, known_releases
from dsrepro.publish import pages
from dsrepro.publish.catalog import reported
from dsrepro.publish.pages import IndexEntry, read_index_entry
from dsrepro.system.errors import BadInput


@dataclass(frozen=True)
class Symptom:
    """A heading of the index."""

    title: str
    command: str
    """This is what someone whose own run has the symptom can try."""
    does: str
    """This says what the command does, and follows it in a sentence."""


SYMPTOMS = {
    "loss": Symptom(
        "The loss differs",
        "dsrepro check ds_config.json",
        "trains a small model with your config, and holds each step against plain PyTorch",
    ),
    "nan": Symptom(
        "NaN",
        "dsrepro watch -- torchrun train.py",
        "runs your own command, and names the step and the module of the first NaN",
    ),
    "slower": Symptom(
        "Slower",
        "dsrepro bisect ds_config.json --judge time --good 0.18.4 --bad 0.18.5",
        "finds the release between two in which your config got slower",
    ),
    "memory": Symptom(
        "Out of memory",
        "dsrepro memory ds_config.json --model Qwen/Qwen2.5-7B --ranks 8 --gpu A100-40GB",
        "predicts, with no GPU, whether a model fits, and what takes the room",
    ),
    "hang": Symptom(
        "A hang",
        "dsrepro watch --stall 120 -- torchrun train.py",
        "runs your own command, and says where each rank is stuck",
    ),
    "checkpoint": Symptom(
        "A bad checkpoint",
        "dsrepro watch -- torchrun train.py",
        "runs your own command, and checks that what it loads and saves holds the right weights",
    ),
    "crash": Symptom(
        "A crash",
        "dsrepro report triage -p thread=thread.md",
        "reads a thread that you saved as text, and tries its config on its release",
    ),
}


@dataclass(frozen=True)
class _ReportFolder:
    """A folder with a report, an error page or both."""

    name: str
    entry: IndexEntry | None
    has_failed: bool
    symptoms: list[str]


@dataclass(frozen=True)
class _DefectRow:
    """A known defect, with its links and the releases for which the index shows it."""

    defect: Defect
    links: dict[str, str]
    """Addresses, by the words for each."""
    has: list[str]
    may_have: list[str]
    """These releases are older than any that we saw the defect on, and we do not know where it began."""


def index_page(out: Path) -> str:
    """Returns the HTML of the index over the report folders in `out`."""
    folders = sorted((path for path in out.iterdir() if not path.name.startswith(".")), key=_by_number)
    reports = [report for report in map(_read_folder, folders) if report.entry or report.has_failed]
    releases = known_releases()
    return pages.render(
        "index.html",
        symptoms=SYMPTOMS,
        reports=reports,
        rows=[_defect_row(defect, releases, reports, out) for defect in known_defects()],
        releases=[str(release) for release in reversed(releases)],
    )


def _by_number(folder: Path) -> tuple[bool, int, str]:
    """Sorts issues' reports by number, and the others after them by name."""
    number = folder.name.partition("_")[0]
    if number.isdecimal():
        return False, int(number), folder.name
    return True, 0, folder.name


def _read_folder(folder: Path) -> _ReportFolder:
    entry = read_index_entry(folder)
    symptoms = []
    if entry and entry.issue:
        # A notebook of the user's need not have a data file.
        with suppress(BadInput, AttributeError, TypeError):
            symptoms = [name for name in SYMPTOMS if name in reported(entry.issue).get("symptoms", [])]
    return _ReportFolder(folder.name, entry, has_failed=(folder / "error.html").exists(), symptoms=symptoms)


def _defect_row(
    defect: Defect, releases: list[Version], reports: list[_ReportFolder], out: Path
) -> _DefectRow:
    links: dict[str, str] = {}
    for report in reports:
        if defect.report and report.entry and report.entry.issue == defect.report:
            links.setdefault("our report", f"{quote(report.name)}/report.html")
    # The repository's other files are there only if the reports are in their usual place.
    if defect.page and (out / os.pardir / defect.page).is_file():
        links["our evidence"] = f"../{defect.page}"
    if defect.link:
        _, _, number = defect.link.rpartition("/")
        links[f"upstream {number}"] = defect.link
    possible = [release for release in releases if defect.may_be_in(release)]
    has = [str(release) for release in possible if defect.is_in(release)]
    may_have = [str(release) for release in possible if not defect.is_in(release)]
    return _DefectRow(defect, links, has, may_have)
