"""What does a pasted thread hold?

`read` and `read_text` put each source through a `Scanner`, and return a `Paste`: the items that were found,
and what the reporter's sentences mention. `dsrepro read` prints it, and triage starts from it. A notebook
shows it as one table for each item, without the values that may be private.
"""

import html
import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from dsrepro.config.keys import DROPPED
from dsrepro.contract.cards import Mention
from dsrepro.intake.items import Item, Problem, abridged, flattened, printable
from dsrepro.intake.lines import STANDARD_INPUT, UnreadableFile, read_lines, text_lines
from dsrepro.intake.mentions import NamedSetup, Topics
from dsrepro.intake.scanner import Scanner
from dsrepro.intake.training_settings import SETTINGS_KINDS
from dsrepro.system.errors import BadInput
from dsrepro.system.tables import table_html

FORMAT = 1
_NOTHING_RECOGNIZED = "Nothing was recognized: no config, versions or log lines. Ask for them as text."
_LONGEST_NAME = 255
_LONGEST_PATH = 4096

_MOST_ROWS = 60
# The keys that a table shows: `zero_optimization.stage` or `implied effective_batch`.
_PLAIN_KEY = re.compile(r"(?:implied )?\w{1,60}(?:\.\w{1,60}){0,4}")
# Keys whose values may be private: `nvme_path` or `job_name`.
_NAMES_SOMETHING = re.compile(r"(?:path|dir|folder|file|url|host|addr|name|project|team|group|user|model)$")
# One word or a version: `torch.bfloat16` or `2.4.0+cu121`.
_PLAIN_TEXT = re.compile(r"(?:torch\.)?\w{1,40}|v?\d[\w.+-]{0,40}")


@dataclass(frozen=True, repr=False)
class Paste:
    """Everything that was read from one or more sources."""

    items: list[Item]
    topics: Topics = field(default_factory=Topics)
    """These are what the sentences of the first file speak of."""
    cards: dict[Mention, int] = field(default_factory=dict)
    """Each GPU that is named has the first line that names it."""
    named_setup: NamedSetup = field(default_factory=NamedSetup)
    """This is the set-up that the first file names outside any config."""

    def of_kind(self, *kinds: str) -> list[Item]:
        """Returns the items of these kinds that have no problem."""
        return [item for item in self.items if item.kind in kinds and not item.problem]

    @property
    def problems(self) -> list[Item]:
        return [item for item in self.items if item.problem]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "items": [item.to_dict() for item in self.items]}

    def __repr__(self) -> str:
        """Leaves out the values, because a notebook stores this and a config's strings can be private."""
        return f"<Paste: {', '.join(item.kind for item in self.items)}>"

    def __str__(self) -> str:
        lines = []
        for item in self.items:
            lines.append(f"{item.place}: {item.kind}")
            if item.problem:
                lines.append(f"  problem ({item.problem.code}): {item.problem.sentence}")
            values = printable(flattened(item.values)) | flattened(item.implied, "implied ")
            lines += [
                f"  {key} = {abridged(value)}"
                for key, value in values.items()
                if abridged(value).strip("-, ")
            ]
            lines += [f"  note: {note}" for note in item.notes]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return "".join(map(_item_html, self.items))


def read(*paths: str | PathLike[str]) -> Paste:
    """Reads files, or standard input for `-`. What is ambiguous or cut off becomes an item with a problem."""
    items = []
    scanners = []
    cards: dict[Mention, int] = {}
    for path in map(Path, paths):
        if not can_be_path(str(path)):
            raise BadInput(
                "read takes the paths of files, and was given text. Save the text in a file, or give it to "
                "dsrepro.experiments.triage.setup.read_thread."
            )
        scanner = Scanner(is_python=path.suffix == ".py")
        scanners.append(scanner)
        try:
            source_items = scanner.scan(read_lines(path))
        except BadInput as error:
            message = str(error) if isinstance(error, UnreadableFile) else f"In {path}, {error}"
            raise BadInput(message) from None
        source = "standard input" if str(path) == STANDARD_INPUT else path.name
        items += _with_source(source_items, source)
        cards = scanner.cards.lines | cards
    first = scanners[0] if scanners else Scanner()
    return Paste(items, first.topics, cards, first.named_setup)


def read_text(text: str) -> Paste:
    """Does what `read` does, for the pasted text itself."""
    scanner = Scanner()
    items = _with_source(scanner.scan(text_lines(text)), "pasted text")
    return Paste(items, scanner.topics, scanner.cards.lines, scanner.named_setup)


def can_be_path(text: str) -> bool:
    """Tells a file's path from pasted text that was given in its place."""
    data = text.encode(errors="replace")
    is_too_long = len(data) >= _LONGEST_PATH or max(map(len, data.split(b"/"))) > _LONGEST_NAME
    return not (is_too_long or any(mark in text for mark in "\n\r\0"))


def _with_source(items: list[Item], source: str) -> list[Item]:
    """Marks the items with their source. A source with none gets one that says so."""
    items = items or [Item("unknown", 1, problem=Problem("no_data", _NOTHING_RECOGNIZED))]
    for item in items:
        item.source = source
    return items


def _item_html(item: Item) -> str:
    """Shows what was read of an item in two columns, which fit a phone."""
    values = printable(flattened(item.values) | flattened(item.implied, "implied "))
    rows = [
        (key, abridged(value) if _may_show(item, key, value) else "not shown")
        for key, value in values.items()
        if _PLAIN_KEY.fullmatch(key) and abridged(value).strip("-, {}")
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [("...", f"{len(rows) - _MOST_ROWS} more")]
    heading = printable(f"{item.place}: {item.kind.replace('_', ' ')}.")
    remarks = printable(item.problem.sentence if item.problem else " ".join(item.notes))
    table = table_html(pd.DataFrame(rows, columns=["what was read", "value"])) if rows else ""
    return f"<p><b>{html.escape(heading)}</b> {html.escape(remarks)}</p>{table}"


def _may_show(item: Item, key: str, value: Any) -> bool:
    """A config's text can name a project, a model or a machine in ways that no filter knows."""
    values = value if isinstance(value, list) else [value]
    texts = [element for element in values if isinstance(element, str | list | dict)]
    if not texts or item.kind in SETTINGS_KINDS:  # Those kinds keep only listed words.
        return True
    if key.partition(".")[0] in DROPPED or _NAMES_SOMETHING.search(key):
        return False
    return all(_PLAIN_TEXT.fullmatch(str(element)) for element in texts)
