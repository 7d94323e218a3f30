"""What does a study conclude? `Result` is that, as JSON.

`Study.conclude` makes it and displays it as an output of type `RESULT_TYPE`. The report's page and summary
are rendered from it, and `result.json` stores it without its figures. A key is `NotRequired` if it is added
or removed along that way, or if a result that an earlier version stored may lack it.

The functions after the types derive what both the page and the summary show.
"""

import copy
import re
from typing import Any, NamedTuple, NotRequired, TypedDict

from dsrepro.display.markdown import TextTable
from dsrepro.system.privacy import scrub
from dsrepro.values import finding
from dsrepro.values.checks import CHECK_WORDS, RESULTS, CheckName
from dsrepro.values.release_name import TRACKER

FORMAT = 1
RESULT_TYPE = "application/vnd.dsrepro.result+json"
VERDICTS = {
    "reproduced": "Reproduced",
    "partly_reproduced": "Partly reproduced",
    "not_reproduced": "Not reproduced",
    "cannot_test": "Cannot test here",
}
_MOST_WORDS_IN_LEAD = 30
_UPSTREAM = re.compile(rf"{re.escape(TRACKER)}/(?P<kind>pull|issues)/(?P<number>\d+)")
# A full stop before a small letter, as in "e.g. this", ends no sentence.
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+(?=[^a-z\s])")

FindingJson = dict[str, Any]
"""What `Finding.to_dict` gives, to which a subclass may add keys."""


class Fairness(TypedDict):
    """The settings of one experiment's arms, from which a reader can tell whether they compare fairly."""

    experiment: str
    shared: dict[str, str]
    table: TextTable
    """The settings in which the arms differ."""


class Points(TypedDict):
    """A heading with a list under it, such as the questions for the reporter."""

    title: str
    points: list[str]


class Attachment(TypedDict):
    """A text file that is written beside the report, such as `repro.py`."""

    name: str
    about: str
    text: str


class Topic(TypedDict):
    """The thread, recordings or release that a report is on."""

    name: str
    digest: str
    """Two reports are on the same topic if this is equal, whatever their names."""


class Quotation(TypedDict):
    """Changed lines of DeepSpeed, for the first screen."""

    title: str
    diff: str


class FoldedTable(TypedDict):
    """A table that is hidden under its title until the reader opens it."""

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


class ReportSection(TypedDict):
    """Loss, accuracy, timing or memory, over every arm. With no `parts`, `remark` says why."""

    title: str
    remark: str
    columns: list[str]
    parts: list[SectionPart]


class Result(TypedDict):
    """All that a report says. The keys from `verdict` to `excerpts` make its first screen."""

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
    """Says what the runs were made on, and what was not checked."""
    not_checked: NotRequired[list[CheckName]]
    """The names of the checks that no run was put through."""
    figure: NotRequired[str]
    """A PNG in base64. Only the notebook holds it, as the report has `summary.png`."""
    caption: str
    sketch: NotRequired[str]
    """The figure drawn in text, for the summary. It has nothing to do with a tensor's sketch."""
    table: TextTable
    excerpts: NotRequired[list[Quotation]]
    comparisons: NotRequired[list[ReportSection]]
    findings: list[FindingJson]
    fairness: list[Fairness]
    limits: list[str]
    lists: list[Points]
    notes: list[str]
    store_note: NotRequired[str]
    """The one among `notes` which says that runs were reused. It is shown outside their fold."""
    hooks: dict[str, str]
    """Each hook's source, by name."""
    files: NotRequired[list[Attachment]]
    provenance: dict[str, Any]
    """Versions and hardware by name. `folder.with_origin` adds how to repeat the report."""
    notebook: NotRequired[str]
    """The notebook's name, which is known once a report is written."""
    topic: NotRequired[Topic | None]
    inputs: NotRequired[str]
    """A digest of all that went into it. While that is the same, the report is not made again."""
    checksums: NotRequired[dict[str, str]]
    """The checksum of each file as it was written. Only `result.json` holds them."""


class Advice(NamedTuple):
    """What the reader should do, split into the words that stand beside the verdict, and the rest."""

    lead: str
    rest: str


def label_of(result: Result) -> str:
    """Returns the verdict as a reader is shown it."""
    return result.get("label") or VERDICTS.get(result["verdict"], result["verdict"])


def thread_of(result: Result) -> str:
    """Names the thread, as in "DeepSpeed issue 4550"."""
    kind = "pull request" if "/pull/" in (result["url"] or "") else "issue"
    return f"DeepSpeed {kind} {result['issue']}"


def answer_of(listed: FindingJson) -> str:
    """Returns a finding's answer, such as "Yes", or its verdict in words if it has none."""
    return listed.get("answer") or finding.VERDICTS[listed["verdict"]]


def checks_of(result: Result) -> TextTable:
    """Tabulates which checks passed, failed or were not run, for each finding that judges one run."""
    rows = []
    for listed in result["findings"]:
        checks = listed.get("checks", [])
        if not checks:
            continue
        row = [listed["question"]]
        for outcome in RESULTS:
            row.append(", ".join(check["name"] for check in checks if check["result"] == outcome))
        rows.append(row)
    return {"columns": ["question", *RESULTS.values()], "rows": rows}


def unchecked_in(result: Result) -> list[str]:
    """Returns, for each check that was not run, its name and what it would have asked."""
    return [
        f"{name}: {words.question}"
        for name, words in CHECK_WORDS.items()
        if name in result.get("not_checked", [])
    ]


def split_sentences(text: str) -> list[str]:
    """Splits text into its sentences."""
    return [sentence for sentence in _BETWEEN_SENTENCES.split(text.strip()) if sentence]


def advice_of(result: Result) -> Advice:
    """Splits the next action. Its first sentence leads, unless that is too long to stand by the verdict."""
    first, *rest = split_sentences(result["next_action"]) or [""]
    if len(first.split()) > _MOST_WORDS_IN_LEAD:
        return Advice(lead="", rest=result["next_action"])
    return Advice(lead=first, rest=" ".join(rest))


def links_of(result: Result) -> dict[str, str]:
    """Returns the upstream threads that causes resemble, with words for each.

    No other address in a report becomes a link.
    """
    links = {}
    for listed in result["findings"]:
        for cause in listed.get("causes", []):
            if match := _UPSTREAM.fullmatch(cause["upstream"] or ""):
                kind = "pull request" if match["kind"] == "pull" else "issue"
                links[cause["upstream"]] = f"{kind} {match['number']}"
    return links


def without_figures(result: Result) -> Result:
    """Returns a copy with no PNGs, as `result.json` holds it."""
    stored = copy.deepcopy(result)
    stored.pop("figure", None)
    for comparison in stored.get("comparisons", []):
        for part in comparison["parts"]:
            part.pop("figure", None)
    return stored


def scrubbed(value: Any) -> Any:
    """Returns a copy of some JSON with `scrub` applied to its text, but not to its pictures in base64."""
    if isinstance(value, dict):
        return {
            key: inner if key in ("image/png", "figure") else scrubbed(inner) for key, inner in value.items()
        }
    if isinstance(value, list):
        return [scrubbed(inner) for inner in value]
    return scrub(value) if isinstance(value, str) else value
