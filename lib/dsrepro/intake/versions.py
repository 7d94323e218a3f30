"""Reads `ds_report`, and package versions however they are listed."""

import re
from typing import Any

from dsrepro.intake.items import Found, Item
from dsrepro.intake.sentences import versions_in

_VERSION = (
    r"(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?(?:(?:a|b|rc|\.dev|\.post)\d{1,10})?(?:\+\w[\w.]{0,40}\w)?)(?![.\d]?\d)"
)
_ROWS = {
    "deepspeed info": "deepspeed",
    "torch version": "torch",
    "torch cuda version": "cuda",
    "torch hip version": "hip",
    "nvcc version": "nvcc",
    "deepspeed wheel compiled w.": "wheel_torch",
}
_ROW = re.compile(
    rf"({'|'.join(map(re.escape, _ROWS))}) [.\ufffd]{{2,40}} "
    rf"(?:torch )?(?:{_VERSION}(?:, (\w{{1,40}}))?)?"
)
_NAME = r"(?<![\w/.-])(deepspeed|(?:py)?torch|transformers|accelerate|peft)"
_LABEL = r"(?:version|versi[óo]n|vers[ãa]o|版本[号號]?|バージョン|버전|версия)"
_MARKUP = r"[`*\"'】]{0,2}"
_LABELLED = rf"[ _]?[的の]? ?{_LABEL}(?: \(GPU\?\))?(?: is| ?[是为])?{_MARKUP} ?[:=]?[\s*]{{0,8}}"
_LISTED = re.compile(
    rf"{_NAME}{_MARKUP}(?: info: version=|{_LABELLED}|==?|-| ?:[\s*]{{0,8}}|\s{{0,60}}(?:[|=]=? {{0,40}})?)"
    rf"[`\"'(]?v?{_VERSION}",
    re.IGNORECASE | re.ASCII,
)
# `pip show` and the forms of issue trackers put a package's version on a line after its name.
_SHOWN = re.compile(
    rf"(?:Name: |^[#* -]*(?=\w+ ?{_LABEL})){_NAME}(?: ?{_LABEL})?[*: ]*$", re.IGNORECASE | re.ASCII
)
_SHOWN_VERSION = re.compile(rf"(?:Version: |^[`* ]*v?){_VERSION}[`* ]*$")
_MAY_HAVE_ONE = re.compile(
    r"(?:eep[sS]peed|orch|ransformers|ccelerate|peft|PEFT|Peft|nvcc)(?:[^/\]]{0,70}?\d\.\d|"
    rf"[\w .]{{0,20}} [.\ufffd]{{2}}|(?i: ?{_LABEL})?[*:\s]*$)|ds_report"
)
# This starts with a literal, so that it is fast on the lines of a log. An address such as 10.0.0.1 is none.
_LIKE_A_RELEASE = re.compile(r"0\.(?<![\d.]0\.)(?:(?:(?<=[vV到至]0\.)|(?<=[到至o] 0\.))\d|\d\d?\.[\dxX*])")
_HEADING = re.compile(r"^\W{0,10}ds_report(?: output)?\W{0,10}$")
_WORD = re.compile(r"(?<!\S)[A-Za-z']{1,20}[,.?!]?(?!\S)")
_CAPTION = re.compile(rf"{_LABEL}|我的|环境|信息|如下")
# One such word makes a sentence: that a release works says nothing of which one ran.
_REMARK = re.compile(r"[^\W\x00-\x7f]|(?i:\b(?:work(?:s|ed|ing)|fine|ok|okay|good)\b)")
_PRINTED = re.compile(r"DeepSpeed info: version=|Successfully installed")
# The versions in pip's progress and in warnings are those of whichever package is speaking.
_OF_OTHERS = re.compile(
    r"Requirement already|Collecting |Downloading |Using cached |Version: [\w.+]+\s*$|"
    r"Warning: |WARNING|[Dd]eprecat"
)
_PIN = re.compile(r"[=:]")
_MOST_VERSIONS, _MOST_WORDS_IN_A_LIST = 20, 1
_LONGEST_SENTENCE = 4000
MENTIONED = "mentioned_versions"
MAYBE_DEEPSPEED = "maybe_deepspeed"
"""Stands in place of a package, for versions in sentences that do not make plain whose they are."""


class Versions:
    def __init__(self, found: Found) -> None:
        self._found = found
        self._report: Item | None = None
        self._listed: dict[str, Item] = {}
        self._heading_at = 0
        self._has_report = False
        self._shown: str | None = None
        """The package whose version is due on the next line."""
        self._unnamed: dict[tuple[str, str], int] = {}
        """The line of each package and version that counts only if the paste names a release outright."""
        self._releases: set[str] = set()

    def wants(self, line: str) -> bool:
        return bool(self._shown or _MAY_HAVE_ONE.search(line) or _LIKE_A_RELEASE.search(line))

    def feed(self, number: int, line: str, live: str) -> None:
        """`live` is the line without its comments."""
        # In Markdown this mark starts a title, which may well name the release.
        is_title = line.startswith("# ") and not _PIN.search(line)
        line = line if is_title or (line.startswith("##") and "==" not in line) else live
        rows = list(_ROW.finditer(line))
        for row in rows:
            self._add_row(number, _ROWS[row[1]], row[2], row[3])
        if rows or "install path" in line or not line.strip():
            return
        if self._shown and (version := _SHOWN_VERSION.search(line)):
            self._add("versions", number, self._shown, version[1])
        shown = _SHOWN.search(line)
        self._shown = shown[1] if shown else None
        is_prose = is_title or _is_prose(line)
        for package, text in _LISTED.findall(line):
            self._add(MENTIONED if is_prose else "versions", number, package, text)
        if _LIKE_A_RELEASE.search(line) and not _OF_OTHERS.search(line):
            self._read_sentence(number, line[:_LONGEST_SENTENCE], is_prose)
        if _HEADING.match(line):
            self._heading_at = self._heading_at or number

    def _read_sentence(self, number: int, line: str, is_prose: bool) -> None:
        named = versions_in(line)
        listed = [text for package, text in _LISTED.findall(line) if package.lower() == "deepspeed"]
        # A list's line may name two, as in "deepspeed 0.17.1 -> 0.18.2".
        kind = "versions" if listed and not is_prose else MENTIONED
        for version in named.deepspeeds:
            if version not in map(_release_of, listed):
                self._add(kind, number, "deepspeed", version)
        unnamed = [("deepspeed" if is_prose else MAYBE_DEEPSPEED, version) for version in named.ownerless]
        # Outside a sentence, a word before a version is a package, as in `pip list`.
        if is_prose:
            unnamed += [(MAYBE_DEEPSPEED, version) for version in named.doubtful]
        for each in unnamed:
            if len(self._unnamed) < _MOST_VERSIONS:
                self._unnamed.setdefault(each, number)

    def finish(self) -> None:
        self._close_report()
        if self._heading_at and not self._has_report:
            sentence = (
                f"The ds_report heading on line {self._heading_at} has no report under it. Ask for ds_report."
            )
            self._found.add(Item("ds_report", self._heading_at, problem=("no_ds_report", sentence)))
        if self._releases:
            for (package, version), number in self._unnamed.items():
                if version not in self._releases:
                    self._add(MENTIONED, number, package, version)
        for item in self._listed.values():
            for package, versions in item.values.items():
                item.values[package] = versions if len(versions) > 1 else versions[0]
                if package == MAYBE_DEEPSPEED:
                    item.notes.append(f"The text does not make plain whose versions {package} holds.")
                elif len(versions) > 1:
                    item.notes.append(f"Several versions of {package} are named, so which ran is not known.")
            if item.kind == MENTIONED:
                item.notes.append("These stand in sentences, and may not be the versions that ran.")
            self._found.add(item)

    def _add(self, kind: str, number: int, package: str, version: str) -> None:
        package = package.lower().removeprefix("py")
        item = self._listed.setdefault(kind, Item(kind, number))
        item.line = min(item.line, number)
        versions = item.values.setdefault(package, [])
        if version not in versions and len(versions) < _MOST_VERSIONS:
            versions.append(version)
            if package == "deepspeed":
                self._releases.add(_release_of(version))

    def _add_row(self, number: int, name: str, version: str | None, git_hash: str | None) -> None:
        if self._report and name in self._report.values:
            self._close_report()
        self._report = self._report or Item("ds_report", number)
        values: dict[str, Any] = self._report.values
        values[name] = version
        if name == "deepspeed" and version:
            values[name], _, build = version.partition("+")
            self._releases.add(_release_of(version))
            values["git_hash"] = git_hash if git_hash not in (None, "unknown") else build or None

    def _close_report(self) -> None:
        report, self._report = self._report, None
        if report is None:
            return
        self._has_report = True
        if not report.values.get("deepspeed"):
            sentence = f"The ds_report at line {report.line} has no deepspeed info row. Ask for all of it."
            report.problem = ("no_ds_report", sentence)
        elif report.values["git_hash"] not in (None, "unknown"):
            report.notes.append("This was built from source, so it is not the release of the same number.")
        if "wheel_torch" in report.values:
            report.notes.append(
                'wheel_torch is not the torch that ran. [NO] under "installed" only means built on demand.'
            )
        self._found.add(report)


def _is_prose(line: str) -> bool:
    if _PRINTED.search(line):
        return False
    rest = _LISTED.sub(" ", line)
    has_words = len(_WORD.findall(rest)) > _MOST_WORDS_IN_A_LIST
    return has_words or bool(_REMARK.search(_CAPTION.sub(" ", rest)))


def _release_of(version: str) -> str:
    """Leaves out what follows the numbers, as in 0.14.4+abc and 0.15.0rc1."""
    return re.split(r"\.?[^\d.]", version)[0]
