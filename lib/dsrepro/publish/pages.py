"""The HTML pages. Each is one file, and its policy forbids loading anything."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from dsrepro.display.markdown import prose_parts
from dsrepro.publish.entry import entry_of
from dsrepro.publish.fitting import fit_tables
from dsrepro.publish.glossary import terms_in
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
