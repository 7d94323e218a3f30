"""`index.html`: leads from a symptom, or from a release, to the reports and defects that concern it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from packaging.version import Version

from dsrepro.analysis.causes.known import Defect, known_defects, known_releases
from dsrepro.publish import pages
from dsrepro.publish.catalog import reported
from dsrepro.publish.pages import IndexEntry, entry_in
from dsrepro.system.errors import BadInput


@dataclass(frozen=True)
class Symptom:
    title: str
    command: str
    """This is what someone whose own run has the symptom can try."""
    does: str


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
class Listed:
    """A folder with a report, an error page or both."""

    name: str
    entry: IndexEntry | None
    has_failed: bool
    symptoms: list[str]


@dataclass(frozen=True)
class Row:
    defect: Defect
    links: dict[str, str]
    """Addresses, by the words for each."""
    has: list[str]
    may_have: list[str]
    """These releases are older than any that we saw the defect on, and we do not know where it began."""


def index_page(out: Path) -> str:
    folders = sorted((path for path in out.iterdir() if not path.name.startswith(".")), key=_by_number)
    reports = [each for each in map(_listed, folders) if each.entry or each.has_failed]
    releases = known_releases()
    return pages.render(
        "index.html",
        symptoms=SYMPTOMS,
        reports=reports,
        rows=[_row(defect, releases, reports, out) for defect in known_defects()],
        releases=[str(release) for release in reversed(releases)],
    )


def _by_number(folder: Path) -> tuple[bool, int, str]:
    number = folder.name.partition("_")[0]
    return (False, int(number), folder.name) if number.isdecimal() else (True, 0, folder.name)


def _listed(folder: Path) -> Listed:
    entry = entry_in(folder)
    symptoms = []
    if entry and entry.issue:
        # A notebook of the user's need not have a data file.
        with suppress(BadInput, AttributeError, TypeError):
            symptoms = [name for name in SYMPTOMS if name in reported(entry.issue).get("symptoms", [])]
    return Listed(folder.name, entry, (folder / "error.html").exists(), symptoms)


def _row(defect: Defect, releases: list[Version], reports: list[Listed], out: Path) -> Row:
    links: dict[str, str] = {}
    for each in reports:
        if defect.report and each.entry and each.entry.issue == defect.report:
            links.setdefault("our report", f"{quote(each.name)}/report.html")
    # The repository's other files are there only if the reports are in their usual place.
    if defect.page and (out / os.pardir / defect.page).is_file():
        links["our evidence"] = f"../{defect.page}"
    if defect.link:
        links[f"upstream {defect.link.rpartition('/')[2]}"] = defect.link
    possible = [release for release in releases if defect.may_be_in(release)]
    has = [str(release) for release in possible if defect.is_in(release)]
    may_have = [str(release) for release in possible if not defect.is_in(release)]
    return Row(defect, links, has, may_have)
