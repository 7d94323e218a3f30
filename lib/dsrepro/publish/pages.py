"""The HTML pages. Each is one file, and its policy forbids loading anything."""

import html
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from dsrepro.display.markdown import prose_parts
from dsrepro.publish.repeating import made_by, recipe_for, versions_of
from dsrepro.publish.result import (
    Result,
    advice_of,
    answer_of,
    checks_of,
    label_of,
    links_of,
    store_note_of,
    thread_of,
    unchecked_in,
)
from dsrepro.system.privacy import scrub
from dsrepro.values.finding import anchor_of

# MERGED: (was fitting.py) Marks each table with the width below which its rows are stacked, so that none is
# MERGED: cut off.


# In pixels, for the table's font. style.css has a rule for each of `WIDTHS`.
LETTER, PADDING = 8, 20
WIDTHS = {"wide": 340, "wider": 560, "widest": 860}
LONGEST_WHOLE_WORD = 18
# A column of sentences is hard to read if it is narrower than this many letters.
NARROWEST_PROSE, PROSE_FROM = 14, 60
# Bounded, so that an endless number can still be broken.
NUMBER = re.compile(r"(\d[\d.,]{0,10}\d)")


def fit_tables(page: BeautifulSoup) -> None:
    for table in page.find_all("table"):
        rows = [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]
        count = max(map(len, rows), default=0)
        headings = table.select("thead tr")
        columns = list(zip(*(row for row in rows if len(row) == count), strict=True))
        for cell in (cell for row in rows for cell in row):
            if _longest_word(cell) > LONGEST_WHOLE_WORD:
                cell["class"] = "breaks"
                _keep_numbers_whole(cell, page)
        for column in columns:
            label = " ".join(cell.get_text() for cell in column if cell.parent in headings).strip()
            for cell in column:
                cell["data-label"] = label
        needed = sum(PADDING + LETTER * max(map(_letters, column)) for column in columns)
        table["class"] = " ".join(name for name, width in WIDTHS.items() if needed > width)


def _keep_numbers_whole(cell: Tag, page: BeautifulSoup) -> None:
    """A line number that is broken in two reads as another."""
    for text in list(cell.strings):
        pieces = enumerate(NUMBER.split(text))
        text.replace_with(
            *(
                page.new_tag("span", attrs={"class": "whole"}, string=each) if n % 2 else each
                for n, each in pieces
            )
        )


def _longest_word(cell: Tag) -> int:
    return max(map(len, cell.get_text().split()), default=0)


def _letters(cell: Tag) -> int:
    is_prose = len(cell.get_text()) >= PROSE_FROM
    return max(min(_longest_word(cell), LONGEST_WHOLE_WORD), NARROWEST_PROSE if is_prose else 0)


# MERGED: (was entry.py) What the index shows of a report. Each `report.html` holds it, since a clone has no
# MERGED: `result.json`.


_IN_PAGE = re.compile(r"""<meta content=(["'])([^<>]*)\1 name="dsrepro-entry"/>""")


@dataclass(frozen=True)
class IndexEntry:
    issue: int | None
    source: str
    """This names the thread or the topic that the report is on."""
    title: str
    verdict: str
    label: str
    advice: str
    headline: str


def entry_of(result: Result) -> IndexEntry:
    topic = result.get("topic")
    on_topic = f"On {topic['name']}" if topic else ""
    return IndexEntry(
        issue=result["issue"],
        source=thread_of(result) if result["issue"] else on_topic,
        title=str(result["title"]),
        verdict=str(result["verdict"]),
        label=str(label_of(result)),
        advice=advice_of(result)[0],
        headline=str(result["headline"]),
    )


def entry_in(folder: Path) -> IndexEntry | None:
    try:
        page = folder / "report.html"
        found = _IN_PAGE.search(page.read_text(encoding="utf-8")) if page.exists() else None
        if found:
            return IndexEntry(**json.loads(html.unescape(found[2])))
        # A report that an earlier version wrote has it only here.
        return entry_of(json.loads((folder / "result.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


# MERGED: (was glossary.py) The few words of our own that a report's evidence uses.


TERMS = {
    "rank": "One process of a run. On a GPU machine each has a GPU; on a CPU a process stands in for one.",
    "reference": "Plain PyTorch, doing what the config says in one process.",
    "compared updates": "The reference gets the run's own weights before each step, and takes that one step.",
    "rounding error": "One unit of the precision in use. Up to 8 of them is a match, and 16 or more is not.",
    "shown both ways": "Removing the cause removes the difference. Adding it to the reference produces it.",
    "paired seeds": "Both set-ups start from the same weights and data for each seed.",
}


def terms_in(text: str) -> dict[str, str]:
    words = text.lower()
    return {term: meaning for term, meaning in TERMS.items() if f" {term}" in words}


# MERGED: (was pages.py) The HTML pages. Each is one file, and its policy forbids loading anything.


TEMPLATES = Path(__file__).parent / "templates"


def _prose(text: str, links: Mapping[str, str] | None = None) -> Markup:
    """Escaped text, with `commands` set as code and the addresses in `links` as links."""
    parts = []
    for index, part in enumerate(prose_parts(text, links or {})):
        if index % 2 == 0:
            parts.append(escape(part))
        elif links and part in links:
            parts.append(Markup('<a href="{}">{}</a>').format(part, links[part]))
        else:
            parts.append(Markup("<code>{}</code>").format(part[1:-1]))
    return Markup().join(parts)


_templates = Environment(loader=FileSystemLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined)
_templates.filters |= {"prose": _prose, "answer": answer_of, "anchor": anchor_of, "thread": thread_of}


def render(name: str, /, **values: Any) -> str:
    return _templates.get_template(name).render(**values)


def _render(name: str, result: Result, **more: Any) -> str:
    shared = {"label": label_of(result), "advice": advice_of(result), "links": links_of(result)}
    verdicts = {each["question"]: each["verdict"] for each in result["findings"]}
    return render(name, result=result, made_by=made_by(result), verdicts=verdicts, **shared, **more)


def conclusion(result: Result, files: Mapping[str, str]) -> str:
    """What a live notebook shows of its report. `files` are those to attach, with their addresses."""
    return _render("conclusion.html", result, files=files)


def report(result: Result, body: str) -> str:
    notebook = BeautifulSoup(body, "html.parser")
    chapters = _place_under_one_heading(notebook)
    anchors = set()
    for shown in notebook.select(".finding[id]"):
        if shown["id"] in anchors:
            del shown["id"]
        else:
            anchors.add(shown["id"])
    causes: dict[str, list[dict[str, Any]]] = {}
    for finding in result["findings"]:
        if finding["cause"]:
            causes.setdefault(finding["cause"], []).append(finding)
    html = _render(
        "report.html",
        result,
        body=Markup(notebook),
        entry=json.dumps(asdict(entry_of(result))),
        recipe=recipe_for(result),
        versions=versions_of(result),
        chapters=chapters,
        unshown=[each for each in result["findings"] if anchor_of(each["question"]) not in anchors],
        causes=causes,
        checks=checks_of(result),
        unchecked=unchecked_in(result),
        store_note=store_note_of(result),
        terms=terms_in(notebook.get_text() + json.dumps([result["findings"], result["limits"]])),
    )
    page = BeautifulSoup(html, "html.parser")
    fit_tables(page)
    return str(page)


def _place_under_one_heading(notebook: BeautifulSoup) -> dict[str, str]:
    """Makes each heading a level lower, and gives the titles of the main ones by anchor."""
    chapters: dict[str, str] = {}
    for heading in notebook.select(".prose h1, .prose h2, .prose h3"):
        if heading.name == "h3":
            heading.name, heading.attrs = "h4", {}
        else:
            heading.name, heading["id"] = "h3", (anchor := f"chapter-{len(chapters) + 1}")
            chapters[anchor] = heading.get_text()
    return chapters


def error(name: str, command: str, message: str, traceback: str, has_report: bool) -> str:
    return render(
        "error.html",
        name=name,
        command=command,
        message=scrub(message),
        traceback=scrub(traceback),
        has_report=has_report,
    )
