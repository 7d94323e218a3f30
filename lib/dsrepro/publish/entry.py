"""What the index shows of a report. Each `report.html` holds it, since a clone has no `result.json`."""

import html
import json
import re
from dataclasses import dataclass
from pathlib import Path

from dsrepro.publish.result import Result, advice_of, label_of, thread_of

_IN_PAGE = re.compile(r"""<meta content=(["'])([^<>]*)\1 name="dsrepro-entry"/>""")


@dataclass(frozen=True)
class Entry:
    issue: int | None
    source: str
    """This names the thread or the topic that the report is on."""
    title: str
    verdict: str
    label: str
    advice: str
    headline: str


def entry_of(result: Result) -> Entry:
    topic = result.get("topic")
    on_topic = f"On {topic['name']}" if topic else ""
    return Entry(
        issue=result["issue"],
        source=thread_of(result) if result["issue"] else on_topic,
        title=str(result["title"]),
        verdict=str(result["verdict"]),
        label=str(label_of(result)),
        advice=advice_of(result)[0],
        headline=str(result["headline"]),
    )


def entry_in(folder: Path) -> Entry | None:
    try:
        page = folder / "report.html"
        found = _IN_PAGE.search(page.read_text(encoding="utf-8")) if page.exists() else None
        if found:
            return Entry(**json.loads(html.unescape(found[2])))
        # A report that an earlier version wrote has it only here.
        return entry_of(json.loads((folder / "result.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
