"""What a study concludes, as its notebook holds it and as `result.json` stores it."""

import copy
import re
from typing import Any, NotRequired, TypedDict

from dsrepro.display.markdown import TextTable
from dsrepro.system.privacy import scrub
from dsrepro.values import finding
from dsrepro.values.checks import QUESTIONS, RESULTS
from dsrepro.values.record import FROM_STORE
from dsrepro.values.release_name import TRACKER

FORMAT = 1
RESULT_TYPE = "application/vnd.dsrepro.result+json"
VERDICTS = {
    "reproduced": "Reproduced",
    "partly_reproduced": "Partly reproduced",
    "not_reproduced": "Not reproduced",
    "cannot_test": "Cannot test here",
}
MOST_WORDS_IN_LEAD = 30
_UPSTREAM = re.compile(rf"{re.escape(TRACKER)}/(pull|issues)/(\d+)")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+(?=[^a-z\s])")


class Fairness(TypedDict):
    experiment: str
    shared: dict[str, str]
    table: TextTable
    """The settings in which the arms differ."""


class Points(TypedDict):
    title: str
    points: list[str]


class Attachment(TypedDict):
    name: str
    about: str
    text: str


class Topic(TypedDict):
    """The thread, recordings or release that a report is on."""

    name: str
    digest: str
    """Two reports are on the same topic if this is equal, whatever their names."""


class Quotation(TypedDict):
    title: str
    diff: str


class FoldedTable(TypedDict):
    title: str
    table: TextTable


class SectionPart(TypedDict):
    """One experiment's part in a comparison."""

    experiment: str
    rows: list[list[str]]
    caption: str
    figure: NotRequired[str]
    remarks: NotRequired[list[str]]
    details: NotRequired[list[FoldedTable]]


class Section(TypedDict):
    """Loss, accuracy, timing or memory, over every arm. With no `parts`, `remark` says why."""

    title: str
    remark: str
    columns: list[str]
    parts: list[SectionPart]


class Result(TypedDict):
    format: int
    issue: int | None
    title: str
    url: str | None
    verdict: str
    label: NotRequired[str]
    """The verdict as a reader is shown it."""
    headline: str
    next_action: str
    warnings: NotRequired[list[str]]
    scope: str
    not_checked: NotRequired[list[str]]
    figure: NotRequired[str]
    """A PNG in base64. Only the notebook holds it, as the report has `summary.png`."""
    caption: str
    sketch: NotRequired[str]
    table: TextTable
    excerpts: NotRequired[list[Quotation]]
    comparisons: NotRequired[list[Section]]
    findings: list[dict[str, Any]]
    """From `Finding.to_dict`, to which a subclass may add."""
    fairness: list[Fairness]
    limits: list[str]
    lists: list[Points]
    notes: list[str]
    hooks: dict[str, str]
    files: NotRequired[list[Attachment]]
    provenance: dict[str, Any]
    notebook: NotRequired[str]
    """Its name, which is known once a report is written."""
    topic: NotRequired[Topic | None]
    inputs: NotRequired[str]
    """A digest of all that went into it. While that is the same, the report is not made again."""
    checksums: NotRequired[dict[str, str]]
    """Of each file as it was written. Only `result.json` holds them."""


def label_of(result: Result) -> str:
    return result.get("label") or VERDICTS.get(result["verdict"], result["verdict"])


def thread_of(result: Result) -> str:
    kind = "pull request" if "/pull/" in (result["url"] or "") else "issue"
    return f"DeepSpeed {kind} {result['issue']}"


def answer_of(listed: dict[str, Any]) -> str:
    return listed.get("answer") or finding.VERDICTS[listed["verdict"]]


def checks_of(result: Result) -> TextTable:
    """This has a row for each finding that is the verdict on one run."""
    rows = []
    for listed in result["findings"]:
        checks = listed.get("checks", [])
        names = [", ".join(each["name"] for each in checks if each["result"] == kind) for kind in RESULTS]
        rows += [[listed["question"], *names]] if checks else []
    return {"columns": ["question", *RESULTS.values()], "rows": rows}


def unchecked_in(result: Result) -> list[str]:
    """This says what each check that was not made would have asked."""
    return [f"{name}: {asks}" for name, asks in QUESTIONS.items() if name in result.get("not_checked", [])]


def store_note_of(result: Result) -> str | None:
    return next((note for note in result["notes"] if note.startswith(FROM_STORE)), None)


def sentences(text: str) -> list[str]:
    return [each for each in _BETWEEN_SENTENCES.split(text.strip()) if each]


def advice_of(result: Result) -> tuple[str, str]:
    """What to do, in the words that stand beside the verdict, and the rest."""
    first, *rest = sentences(result["next_action"]) or [""]
    if len(first.split()) > MOST_WORDS_IN_LEAD:
        return "", result["next_action"]
    return first, " ".join(rest)


def links_of(result: Result) -> dict[str, str]:
    """The upstream threads that causes resemble, with words for each. No other address becomes a link."""
    addresses = [cause["upstream"] or "" for each in result["findings"] for cause in each.get("causes", [])]
    return {
        found[0]: f"{'pull request' if found[1] == 'pull' else 'issue'} {found[2]}"
        for found in map(_UPSTREAM.fullmatch, addresses)
        if found
    }


def without_figures(result: Result) -> Result:
    """As `result.json` holds it."""
    stored = copy.deepcopy(result)
    stored.pop("figure", None)
    for comparison in stored.get("comparisons", []):
        for part in comparison["parts"]:
            part.pop("figure", None)
    return stored


def scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: inner if key in ("image/png", "figure") else scrubbed(inner) for key, inner in value.items()
        }
    if isinstance(value, list):
        return [scrubbed(inner) for inner in value]
    return scrub(value) if isinstance(value, str) else value
