"""How does a result look as HTML?

`report` renders `report.html`, `conclusion` what a live notebook shows of it, and `error` the page of a
notebook that failed. The markup is in templates/. Each page is one file, and its policy forbids loading
anything.

Two more things go into a report's page. It carries its own `IndexEntry` in a `<meta>` tag, because a clone
has no `result.json` to build the index from. And `fit_tables` marks each table with the width below which its
rows are stacked, so that none is cut off on a narrow screen.
"""

import html
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from dsrepro.display.markdown import prose_parts
from dsrepro.publish.repeating import made_by, recipe_for, versions_of
from dsrepro.publish.result import (
    FindingJson,
    Result,
    advice_of,
    answer_of,
    checks_of,
    label_of,
    links_of,
    thread_of,
    unchecked_in,
)
from dsrepro.system.privacy import scrub
from dsrepro.values.finding import anchor_of

TEMPLATES = Path(__file__).parent / "templates"

# A report explains whichever of our own words its evidence uses.
_TERMS = {
    "rank": "One process of a run. On a GPU machine each has a GPU; on a CPU a process stands in for one.",
    "reference": "Plain PyTorch, doing what the config says in one process.",
    "compared updates": "The reference gets the run's own weights before each step, and takes that one step.",
    "rounding error": "One unit of the precision in use. Up to 8 of them is a match, and 16 or more is not.",
    "shown both ways": "Removing the cause removes the difference. Adding it to the reference produces it.",
    "paired seeds": "Both set-ups start from the same weights and data for each seed.",
}
_ENTRY_TAG = re.compile(r"""<meta content=(["'])(?P<json>[^<>]*)\1 name="dsrepro-entry"/>""")

# These are in pixels, and style.css has a rule for each.
WIDTHS = {"wide": 340, "wider": 560, "widest": 860}
_LETTER_PIXELS = 8
_PADDING_PIXELS = 20
_LONGEST_WHOLE_WORD = 18
# A cell with this many letters holds sentences, which are hard to read in a column narrower than the next.
_PROSE_FROM = 60
_NARROWEST_PROSE = 14
# The length is bounded, so that an endless number can still be broken.
_NUMBER = re.compile(r"(\d[\d.,]{0,10}\d)")


def report(result: Result, body: str) -> str:
    """Renders `report.html`. `body` is HTML that shows how the result was reached, such as the notebook."""
    notebook = BeautifulSoup(body, "html.parser")
    chapters = _place_under_one_heading(notebook)
    anchors = _keep_first_anchors(notebook)
    # A finding that no cell showed is listed after the notebook.
    unshown = [finding for finding in result["findings"] if anchor_of(finding["question"]) not in anchors]
    findings_by_cause: dict[str, list[FindingJson]] = {}
    for finding in result["findings"]:
        if finding["cause"]:
            findings_by_cause.setdefault(finding["cause"], []).append(finding)
    markup = _render_result(
        "report.html",
        result,
        body=Markup(notebook),
        entry=json.dumps(asdict(_index_entry(result))),
        recipe=recipe_for(result),
        versions=versions_of(result),
        chapters=chapters,
        unshown=unshown,
        causes=findings_by_cause,
        checks=checks_of(result),
        unchecked=unchecked_in(result),
        store_note=result.get("store_note"),
        terms=terms_in(notebook.get_text() + json.dumps([result["findings"], result["limits"]])),
    )
    page = BeautifulSoup(markup, "html.parser")
    fit_tables(page)
    return str(page)


def _place_under_one_heading(notebook: BeautifulSoup) -> dict[str, str]:
    """Makes each heading a level lower, and gives the titles of the main ones by anchor."""
    chapters: dict[str, str] = {}
    for heading in notebook.select(".prose h1, .prose h2, .prose h3"):
        if heading.name == "h3":
            heading.name = "h4"
            heading.attrs = {}
        else:
            anchor = f"chapter-{len(chapters) + 1}"
            heading.name = "h3"
            heading["id"] = anchor
            chapters[anchor] = heading.get_text()
    return chapters


def _keep_first_anchors(notebook: BeautifulSoup) -> set[str]:
    """Leaves each finding's anchor only where it is first shown, and returns the anchors."""
    anchors: set[str] = set()
    for shown in notebook.select(".finding[id]"):
        anchor = str(shown["id"])
        if anchor in anchors:
            del shown["id"]
        else:
            anchors.add(anchor)
    return anchors


def terms_in(text: str) -> dict[str, str]:
    """Returns those of our own words that `text` uses, each with its meaning."""
    words = text.lower()
    return {term: meaning for term, meaning in _TERMS.items() if f" {term}" in words}


def conclusion(result: Result, files: Mapping[str, str]) -> str:
    """Renders what a live notebook shows of its report. `files` are those to attach, with their addresses."""
    return _render_result("conclusion.html", result, files=files)


def error(name: str, command: str, message: str, traceback: str, has_report: bool) -> str:
    """Renders the page of a notebook that failed. `has_report` says that an earlier report is beside it."""
    return render(
        "error.html",
        name=name,
        command=command,
        message=scrub(message),
        traceback=scrub(traceback),
        has_report=has_report,
    )


def _render_result(name: str, result: Result, **more: Any) -> str:
    """Renders a template that holds the first screen, with the values that the first screen needs."""
    return render(
        name,
        result=result,
        label=label_of(result),
        advice=advice_of(result),
        links=links_of(result),
        made_by=made_by(result),
        verdicts={finding["question"]: finding["verdict"] for finding in result["findings"]},
        **more,
    )


def render(name: str, /, **values: Any) -> str:
    """Fills in the file of this name in templates/."""
    return _environment().get_template(name).render(**values)


@cache
def _environment() -> Environment:
    environment = Environment(loader=FileSystemLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"prose": _prose, "answer": answer_of, "anchor": anchor_of, "thread": thread_of}
    return environment


def _prose(text: str, links: Mapping[str, str] | None = None) -> Markup:
    """Escapes text, with `commands` set as code and the addresses in `links` as links."""
    parts = []
    for index, part in enumerate(prose_parts(text, links or {})):
        if index % 2 == 0:
            parts.append(escape(part))
        elif links and part in links:
            parts.append(Markup('<a href="{}">{}</a>').format(part, links[part]))
        else:
            parts.append(Markup("<code>{}</code>").format(part[1:-1]))
    return Markup().join(parts)


@dataclass(frozen=True)
class IndexEntry:
    """What the index shows of a report."""

    issue: int | None
    source: str
    """This names the thread or the topic that the report is on."""
    title: str
    verdict: str
    label: str
    advice: str
    headline: str


def _index_entry(result: Result) -> IndexEntry:
    topic = result.get("topic")
    on_topic = f"On {topic['name']}" if topic else ""
    return IndexEntry(
        issue=result["issue"],
        source=thread_of(result) if result["issue"] else on_topic,
        title=str(result["title"]),
        verdict=str(result["verdict"]),
        label=str(label_of(result)),
        advice=advice_of(result).lead,
        headline=str(result["headline"]),
    )


def read_index_entry(folder: Path) -> IndexEntry | None:
    """Reads the index entry of the report in `folder`, or returns None if there is none that can be read."""
    try:
        page = folder / "report.html"
        match = _ENTRY_TAG.search(page.read_text(encoding="utf-8")) if page.exists() else None
        if match:
            return IndexEntry(**json.loads(html.unescape(match["json"])))
        # A report that an earlier version wrote has it only here.
        return _index_entry(json.loads((folder / "result.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def fit_tables(page: BeautifulSoup) -> None:
    """Gives each table a class for each of `WIDTHS` that it needs more than, for style.css to act on."""
    for table in page.find_all("table"):
        rows = [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]
        headings = table.select("thead tr")
        # A row with a cell that spans several columns says nothing about any one of them.
        column_count = max(map(len, rows), default=0)
        full_rows = [row for row in rows if len(row) == column_count]
        columns = list(zip(*full_rows, strict=True))

        for cell in chain.from_iterable(rows):
            if _longest_word(cell) > _LONGEST_WHOLE_WORD:
                cell["class"] = "breaks"
                _keep_numbers_whole(cell, page)
        # In a stacked row, each cell shows its column's heading.
        for column in columns:
            label = " ".join(cell.get_text() for cell in column if cell.parent in headings).strip()
            for cell in column:
                cell["data-label"] = label
        needed = sum(
            _PADDING_PIXELS + _LETTER_PIXELS * max(map(_letters_needed, column)) for column in columns
        )
        table["class"] = " ".join(name for name, width in WIDTHS.items() if needed > width)


def _keep_numbers_whole(cell: Tag, page: BeautifulSoup) -> None:
    """Keeps the browser from breaking a number, as a line number that is broken in two reads as another."""
    for text in list(cell.strings):
        pieces: list[str | Tag] = []
        for index, piece in enumerate(_NUMBER.split(text)):
            is_number = index % 2 == 1
            pieces.append(
                page.new_tag("span", attrs={"class": "whole"}, string=piece) if is_number else piece
            )
        text.replace_with(*pieces)


def _longest_word(cell: Tag) -> int:
    return max(map(len, cell.get_text().split()), default=0)


def _letters_needed(cell: Tag) -> int:
    """Returns the narrowest width, in letters, at which a cell can be read."""
    letters = min(_longest_word(cell), _LONGEST_WHOLE_WORD)
    is_prose = len(cell.get_text()) >= _PROSE_FROM
    return max(letters, _NARROWEST_PROSE) if is_prose else letters
