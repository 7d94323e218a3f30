"""Which versions of DeepSpeed and the packages around it does a paste name?

`Versions` makes three kinds of item: `ds_report`, `versions` for lists such as pip's, and
`mentioned_versions` for those in sentences, which may not be the ones that ran. A sentence can name several
packages, so `_versions_in` goes through its words to tell which numbers are DeepSpeed's. Triage picks the
release to run from these items.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from dsrepro.intake.items import Item, ItemCollector, Problem

# These tell whose version a number in a sentence is.
# Chinese and Japanese put no space beside a Latin word or a number, so their letters are words of their own.
_LATIN = r"A-Za-z_\u00c0-\u024f"
# Splits a sentence into versions (`v0.14.4`, or `>=0.9.3`, which sets the bound), other numbers, words and
# the punctuation between clauses.
_WORDS = re.compile(
    r"(?P<bound>(?<![-=])[<>~!]=? ?)?(?<![A-Za-z0-9_])(?<!\d\.)"
    r"[vV]?(?P<version>\d+\.\d+\.(?:\d+|[xX*])|(?<=[vV])0\.\d+)(?!\.?\d)[A-Za-z0-9_+]*"
    rf"|\d(?a:[\w.]*)|(?i:deepspeed)(?=v?\d)|[{_LATIN}][{_LATIN}\d'-]*|[^\W\d{_LATIN}]+|[,;!?。]|\.(?!\S)"
)
# A word with two slashes: `/envs/ds-0.14.4/lib`.
_PATH = re.compile(r"(?<![!-~])(?=[!-~]*?[A-Za-z]{2}/[!-~]*?/)[!-~]+")
# As in `upgraded to 0.18`. Without this or a "v" before it, 0.18 is more likely a loss than a release.
_MOVED_TO = re.compile(r"(?:(?:grad|updat)\w{1,3} to|[级新退][到至]) ?(?=0\.\d)")
_DEEPSPEED = re.compile(r"deepspeed(?:'s|-v?\d+)?|ds")
# These stand between a package and its version, as in "peft was updated from 0.10.0 to 0.11.1".
_LINK = re.compile(
    r"to|from|and|or|vs|versus|v|versions?|release[sd]?|is|was|at|has|been|now|still|back|then|also|"
    r"(?:up|down)grad\w+|updat\w+|pinn\w+|install\w*|bump\w*|revert\w*|switch\w*|roll\w*|mov\w+|"
    r"[版本号升降级更新回退换成到至从由为是用的了和或也]+"
)
# Any other Latin word before a version may be a package, as no list of packages is complete.
_ORDINARY = re.compile(
    r"on|in|with|under|since|until|till|through|before|after|between|than|but|not|while|whereas|when|once|"
    r"if|so|as|for|of|by|unlike|like|including|except|both|only|even|however|although|though|because|yet|"
    r"i|i'm|i've|we|it|that|this|the|an?|us(?:e[sd]?|ing)|tr(?:y|ied|ying)|test(?:ed|ing)|r[au]n(?:ning)?|"
    r"work\w*|fail\w*|fine|ok|okay|good|bad|broken?|breaks|slow\w*|fast\w*|latest|new\w*|old\w*|previous|"
    r"current|going|went|compared|hang\w*|crash\w*|"
    # The words that most often come before a version in German, French, Spanish, Portuguese and Italian.
    r"mit|auf|aber|seit|ab|bei|von|avec|mais|depuis|vers|en|de|la|con|pero|desde|com|mas|para|na|ma|alla"
)
# These are known to be packages wherever they stand, as in "I removed peft and went to 0.11.1".
_PACKAGE = re.compile(
    r"torch[a-z-]+|accelerate|peft|trl|bitsandbytes|datasets|diffusers|tokenizers|vllm|xformers|triton|"
    r"lightning|safetensors|apex|axolotl|ray|wandb|flash[_-]att\w+|deepspeed[_-][a-z]+|mii|"
    r"llama[_-]?factory|(?:ms[_-])?swift|huggingface[_-]hub|sentencepiece|einops|timm|liger[\w-]*|openrlhf|verl"
)
# DeepSpeed's versions all start with 0, and it is years since those of these packages did.
_PAST_ZERO = re.compile(r"(?:py)?torch|transformers|python|cuda|nccl")

# These read ds_report and lists.
# Such as `2.4`, `0.15.0rc1` or `2.4.0+cu121`.
_VERSION = (
    r"(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?(?:(?:a|b|rc|\.dev|\.post)\d{1,10})?(?:\+\w[\w.]{0,40}\w)?)(?![.\d]?\d)"
)
_REPORT_ROWS = {
    "deepspeed info": "deepspeed",
    "torch version": "torch",
    "torch cuda version": "cuda",
    "torch hip version": "hip",
    "nvcc version": "nvcc",
    "deepspeed wheel compiled w.": "wheel_torch",
}
# A row of ds_report, with its version and git hash: `deepspeed info ...... 0.14.4, unknown, unknown`.
_REPORT_ROW = re.compile(
    rf"({'|'.join(map(re.escape, _REPORT_ROWS))}) [.\ufffd]{{2,40}} "
    rf"(?:torch )?(?:{_VERSION}(?:, (\w{{1,40}}))?)?"
)
_NAME = r"(?<![\w/.-])(deepspeed|(?:py)?torch|transformers|accelerate|peft)"
_LABEL = r"(?:version|versi[óo]n|vers[ãa]o|版本[号號]?|バージョン|버전|версия)"
_MARKUP = r"[`*\"'】]{0,2}"
_LABELLED = rf"[ _]?[的の]? ?{_LABEL}(?: \(GPU\?\))?(?: is| ?[是为])?{_MARKUP} ?[:=]?[\s*]{{0,8}}"
# A package with its version: `torch==2.4.0`, `deepspeed   0.14.4` or `**transformers version**: 4.44.2`.
_LISTED = re.compile(
    rf"{_NAME}{_MARKUP}(?: info: version=|{_LABELLED}|==?|-| ?:[\s*]{{0,8}}|\s{{0,60}}(?:[|=]=? {{0,40}})?)"
    rf"[`\"'(]?v?{_VERSION}",
    re.IGNORECASE | re.ASCII,
)
# pip show and the forms of issue trackers put a name on one line, `Name: deepspeed` or
# `### DeepSpeed version`, and the version on a later one.
_SHOWN = re.compile(
    rf"(?:Name: |^[#* -]*(?=\w+ ?{_LABEL})){_NAME}(?: ?{_LABEL})?[*: ]*$", re.IGNORECASE | re.ASCII
)
# Such as `Version: 0.14.4`, or the number alone.
_SHOWN_VERSION = re.compile(rf"(?:Version: |^[`* ]*v?){_VERSION}[`* ]*$")
# A quick test for a package's name before a number, a row's dots or the line's end: `torch 2.4`.
_MAY_HAVE_VERSION = re.compile(
    r"(?:eep[sS]peed|orch|ransformers|ccelerate|peft|PEFT|Peft|nvcc)(?:[^/\]]{0,70}?\d\.\d|"
    rf"[\w .]{{0,20}} [.\ufffd]{{2}}|(?i: ?{_LABEL})?[*:\s]*$)|ds_report"
)
# Such as `0.14.4`, `0.14.x` or `v0.14`, and not the address 10.0.0.1. It starts with a literal, so that it is
# fast on the lines of a log.
_LIKE_A_RELEASE = re.compile(r"0\.(?<![\d.]0\.)(?:(?:(?<=[vV到至]0\.)|(?<=[到至o] 0\.))\d|\d\d?\.[\dxX*])")
# The issue template's heading: `**ds_report output**`.
_HEADING = re.compile(r"^\W{0,10}ds_report(?: output)?\W{0,10}$")
_ENGLISH_WORD = re.compile(r"(?<!\S)[A-Za-z']{1,20}[,.?!]?(?!\S)")
# Words that introduce a list, and do not make its line a sentence.
_CAPTION = re.compile(rf"{_LABEL}|我的|环境|信息|如下")
# One such word makes a sentence: that a release works says nothing of which one ran.
_REMARK = re.compile(r"[^\W\x00-\x7f]|(?i:\b(?:work(?:s|ed|ing)|fine|ok|okay|good)\b)")
_PRINTED = re.compile(r"DeepSpeed info: version=|Successfully installed")
# The versions in pip's progress and in warnings are those of whichever package is speaking.
_OF_OTHER_PACKAGES = re.compile(
    r"Requirement already|Collecting |Downloading |Using cached |Version: [\w.+]+\s*$|"
    r"Warning: |WARNING|[Dd]eprecat"
)
_PIN = re.compile(r"[=:]")
_MOST_VERSIONS = 20
_MOST_WORDS_IN_A_LIST = 1
_LONGEST_SENTENCE = 4000
MENTIONED = "mentioned_versions"
MAYBE_DEEPSPEED = "maybe_deepspeed"
"""Stands in place of a package, for versions in sentences that do not make plain whose they are."""


class Versions:
    """Reads ds_report, lists of packages, and versions in sentences."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._report: Item | None = None
        self._listed: dict[str, Item] = {}
        """There is one item for lists and one for sentences, by kind."""
        self._heading_at = 0
        self._has_report = False
        self._awaited_package: str | None = None
        """This package's version is due on the next line."""
        self._uncertain: dict[tuple[str, str], int] = {}
        """Each package and version here has its line. They count only if a release is named outright."""
        self._releases: set[str] = set()
        """These are the releases of DeepSpeed that were named outright."""

    def wants(self, line: str) -> bool:
        return bool(self._awaited_package or _MAY_HAVE_VERSION.search(line) or _LIKE_A_RELEASE.search(line))

    def feed(self, number: int, line: str, uncommented: str) -> None:
        """`uncommented` is the line without its comments."""
        # In Markdown this mark starts a title, which may well name the release.
        is_title = line.startswith("# ") and not _PIN.search(line)
        is_heading = is_title or (line.startswith("##") and "==" not in line)
        if not is_heading:
            line = uncommented
        rows = list(_REPORT_ROW.finditer(line))
        for row in rows:
            label, row_version, git_hash = row.groups()
            self._add_row(number, _REPORT_ROWS[label], row_version, git_hash)
        if rows or "install path" in line or not line.strip():
            return
        version = _SHOWN_VERSION.search(line) if self._awaited_package else None
        if self._awaited_package and version:
            self._add("versions", number, self._awaited_package, version[1])
        shown = _SHOWN.search(line)
        self._awaited_package = shown[1] if shown else None
        is_prose = is_title or _is_prose(line)
        for package, text in _LISTED.findall(line):
            self._add(MENTIONED if is_prose else "versions", number, package, text)
        if _LIKE_A_RELEASE.search(line) and not _OF_OTHER_PACKAGES.search(line):
            self._read_sentence(number, line[:_LONGEST_SENTENCE], is_prose)
        if _HEADING.match(line):
            self._heading_at = self._heading_at or number

    def _read_sentence(self, number: int, line: str, is_prose: bool) -> None:
        named = _versions_in(line)
        listed = [text for package, text in _LISTED.findall(line) if package.lower() == "deepspeed"]
        # A list's line may name two, as in "deepspeed 0.17.1 -> 0.18.2".
        kind = "versions" if listed and not is_prose else MENTIONED
        for version in named.deepspeeds:
            if version not in map(_release_of, listed):
                self._add(kind, number, "deepspeed", version)
        uncertain = [("deepspeed" if is_prose else MAYBE_DEEPSPEED, version) for version in named.ownerless]
        # Outside a sentence, a word before a version is a package, as in `pip list`.
        if is_prose:
            uncertain += [(MAYBE_DEEPSPEED, version) for version in named.doubtful]
        for package_and_version in uncertain:
            if len(self._uncertain) < _MOST_VERSIONS:
                self._uncertain.setdefault(package_and_version, number)

    def finish(self) -> None:
        self._close_report()
        if self._heading_at and not self._has_report:
            sentence = (
                f"The ds_report heading on line {self._heading_at} has no report under it. Ask for ds_report."
            )
            self._collector.add(
                Item("ds_report", self._heading_at, problem=Problem("no_ds_report", sentence))
            )
        if self._releases:
            for (package, version), number in self._uncertain.items():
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
            self._collector.add(item)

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
        values = self._report.values
        values[name] = version
        if name == "deepspeed" and version:
            values[name], _, build = version.partition("+")
            self._releases.add(_release_of(version))
            values["git_hash"] = git_hash if git_hash not in (None, "unknown") else build or None

    def _close_report(self) -> None:
        report = self._report
        self._report = None
        if report is None:
            return
        self._has_report = True
        if not report.values.get("deepspeed"):
            sentence = f"The ds_report at line {report.line} has no deepspeed info row. Ask for all of it."
            report.problem = Problem("no_ds_report", sentence)
        elif report.values["git_hash"] not in (None, "unknown"):
            report.notes.append("This was built from source, so it is not the release of the same number.")
        if "wheel_torch" in report.values:
            report.notes.append(
                'wheel_torch is not the torch that ran. [NO] under "installed" only means built on demand.'
            )
        self._collector.add(report)


def _is_prose(line: str) -> bool:
    """Whether the line is a person's sentence, and not a program's output or a list."""
    if _PRINTED.search(line):
        return False
    rest = _LISTED.sub(" ", line)
    has_words = len(_ENGLISH_WORD.findall(rest)) > _MOST_WORDS_IN_A_LIST
    return has_words or bool(_REMARK.search(_CAPTION.sub(" ", rest)))


def _release_of(version: str) -> str:
    """Leaves out what follows the numbers, as in 0.14.4+abc and 0.15.0rc1."""
    return re.split(r"\.?[^\d.]", version)[0]


class _Word(NamedTuple):
    text: str
    version: str | None


@dataclass
class _VersionsInLine:
    """The versions in one line that are not plainly another package's."""

    deepspeeds: list[str] = field(default_factory=list)
    ownerless: list[str] = field(default_factory=list)
    """No package at all is named before these."""
    doubtful: list[str] = field(default_factory=list)
    """These follow a word that we do not know or an earlier mention of another package, or are not whole."""


def _versions_in(line: str) -> _VersionsInLine:
    """Sorts versions by the package named just before each, or else the one that was last spoken of."""
    words = _words_of(line)
    named = _VersionsInLine()
    # Both are lists of `named`. The next version goes to `owner`, or nowhere if it is another package's.
    # An ordinary word ends a package's claim, and `owner` falls back to `subject`.
    subject = named.ownerless
    owner: list[str] | None = subject
    for index, (word, version) in enumerate(words):
        if version and version.startswith("0."):
            if owner is not None and not _is_followed_by_other_package(words, index):
                is_whole = version.count(".") == 2 and version[-1].isdigit()
                (owner if is_whole else named.doubtful).append(version)
            if owner is named.doubtful:
                subject = owner
        elif _DEEPSPEED.fullmatch(word):
            subject = named.deepspeeds
            owner = subject
        elif _PACKAGE.fullmatch(word):
            subject = named.doubtful
            owner = None
        elif version or _is_ordinary(word):
            owner = subject
        elif not (word[0].isdigit() or _LINK.fullmatch(word)):
            owner = named.doubtful
    # In "0.14.4 is the last DeepSpeed that works", the name comes after its version.
    if any(_DEEPSPEED.fullmatch(word.text) for word in words):
        named.deepspeeds[:0] = named.ownerless
        named.ownerless.clear()
    return named


def _words_of(line: str) -> list[_Word]:
    """Leaves out numbers in a path or in a requirement such as `>=0.9.3`: they name no release that ran."""
    without_paths = _PATH.sub(" ", line)
    matches = _WORDS.finditer(_MOVED_TO.sub(r"\g<0> v", without_paths))
    return [_Word(match[0].lower(), match["version"]) for match in matches if not match["bound"]]


def _is_ordinary(word: str) -> bool:
    """Whether it parts a package from a version. No package has a name that is not ASCII."""
    if _LINK.fullmatch(word):
        return False
    is_punctuation = word in ",.;!?"
    return (
        is_punctuation or not word.isascii() or bool(_ORDINARY.fullmatch(word) or _PAST_ZERO.fullmatch(word))
    )


def _is_followed_by_other_package(words: list[_Word], index: int) -> bool:
    """Whether the version at `index` is claimed afterwards, as in "0.11.1 of peft" and "the 0.11.1 peft"."""
    after = [word.text for word in words[index + 1 : index + 4]]
    match after:
        case ["version" | "release", "of", package] | ["of", package, *_]:
            return not _DEEPSPEED.fullmatch(package)
        case ["for" | "的" | "版本的", package, *_]:
            return bool(_PACKAGE.fullmatch(package))
        case [package, *rest]:
            has_own_version = any(word.lstrip("v")[:1].isdigit() for word in rest)
            return bool(_PACKAGE.fullmatch(package)) and not has_own_version
    return False
