"""What do the readers make of a paste?

Each thing that is found is an `Item`: a config, a command, a list of versions, or one run's log. Readers add
theirs to an `ItemCollector`, and those of logs gather their rows in a `Series` first. The functions at the
end prepare an item's values for showing. docs/investigating.md lists the kinds and the codes of problems.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsrepro.system.errors import BadInput
from dsrepro.system.privacy import scrub_foreign, without_secrets

MAX_ITEMS = 500
MAX_POINTS = 2000
_SHOWN_NUMBERS = 8

LogRow = dict[str, Any]
"""One line of a log, by column. The log decides which columns there are."""


class Problem(NamedTuple):
    """Why an item cannot be taken for what ran."""

    code: str
    sentence: str
    """This says what is wrong, and what to ask the reporter for."""


@dataclass
class Item:
    """One config, version list or run's log. With a `problem`, `values` has only what is certain."""

    kind: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    """The keys depend on the kind. For a config, they are DeepSpeed's."""
    notes: list[str] = field(default_factory=list)
    problem: Problem | None = None
    source: str = ""
    implied: dict[str, Any] = field(default_factory=dict)
    """These were worked out from the values, as the number of ranks is from the three batch sizes."""
    repairs: list[str] = field(default_factory=list)
    """These are the notes that say where DeepSpeed would have read the text otherwise."""
    doubt: str | None = None
    """This is the note that says why other values may have run, though these were read whole."""
    words: frozenset[str] = field(default=frozenset(), repr=False)
    """An error is recognized again by these words of its message. They are never shown."""
    seems_partial: bool = field(default=False, repr=False)
    """Whether a launch's settings name no model and no output folder, and so may be only a part."""
    is_broken_in_two: bool = field(default=False, repr=False)
    """Whether a comment or a missing backslash would make a shell stop before a command's end."""

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    @property
    def fingerprint(self) -> int:
        """Is the same for items that say the same, wherever they stand."""
        code = self.problem.code if self.problem else None
        return hash(repr((self.kind, self.values, code, sorted(self.words))))

    def refuse(self, code: str, sentence: str) -> None:
        """Gives the item a problem and drops all that was read, because later text puts it in doubt."""
        self.problem = Problem(code, sentence)
        self.values = {}
        self.implied = {}
        self.notes = []
        self.doubt = None
        self.seems_partial = False
        self.is_broken_in_two = False

    def to_dict(self) -> dict[str, Any]:
        error = {"code": self.problem.code, "reason": self.problem.sentence} if self.problem else None
        head = {
            "kind": self.kind,
            "source": self.source,
            "line": self.line,
            "status": "error" if error else "ok",
        }
        return printable(
            head | {"error": error, "values": self.values, "implied": self.implied, "notes": self.notes}
        )


class ItemCollector:
    """Gathers one source's items. A repeat, as in a quoted reply or from another rank, is kept once."""

    def __init__(self) -> None:
        self._items: dict[int, Item] = {}

    def add(self, item: Item) -> None:
        self._items.setdefault(item.fingerprint, item)
        if len(self._items) > MAX_ITEMS:
            raise BadInput(
                f"there are more than {MAX_ITEMS} different items, which is the limit. Give a part."
            )

    def get(self, fingerprint: int) -> Item | None:
        """Returns the item that had this fingerprint when it was added."""
        return self._items.get(fingerprint)

    @property
    def items(self) -> list[Item]:
        return sorted(self._items.values(), key=lambda item: item.line)


class Series:
    """Rows of named numbers. Past `MAX_POINTS`, an even sample of them and the last are kept."""

    def __init__(self) -> None:
        self.count = 0
        self._stride = 1
        # Each kept row comes with its index among all that were added.
        self._rows: list[tuple[int, LogRow]] = []
        self.last: LogRow = {}

    def add(self, row: LogRow) -> None:
        if not self.count % self._stride:
            self._rows.append((self.count, row))
            if len(self._rows) > MAX_POINTS:
                self._rows = self._rows[::2]
                self._stride = 2 * self._stride
        self.count += 1
        self.last = row

    @property
    def rows(self) -> list[LogRow]:
        rows = [row for _, row in self._rows]
        return [*rows, self.last] if rows and rows[-1] is not self.last else rows

    def columns(self, *names: str, prefix: str = "") -> dict[str, Any]:
        """Returns a list for each name that some row has, and the rows' positions if they were thinned."""
        rows = self.rows
        columns: dict[str, Any] = {
            name: [row.get(name) for row in rows] for name in names if any(name in row for row in rows)
        }
        if self._stride > 1:
            positions = [index + 1 for index, _ in self._rows]
            # The last row needs a position of its own only if it is not in the sample.
            columns["position"] = [*positions, self.count][: len(rows)]
        return {prefix + name: values for name, values in columns.items()}

    def notes(self) -> list[str]:
        thinned = (
            f"Of {self.count:,} lines, one in {self._stride} and the last are kept; position says which."
        )
        return [thinned] if self._stride > 1 else []


def printable(value: Any) -> Any:
    """Returns the value as strict JSON, without the reporter's home paths and secrets."""
    if isinstance(value, dict):
        return {scrub_foreign(str(key)): printable(inner) for key, inner in without_secrets(value).items()}
    if isinstance(value, list | tuple):
        return [printable(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return scrub_foreign(value) if isinstance(value, str) else value


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested settings into dotted keys, such as `zero_optimization.stage`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def abridged(value: Any) -> str:
    """Writes a value as text, with only the ends of a long list."""
    if not isinstance(value, list):
        return "" if value is None else str(value)
    shown = value if len(value) <= _SHOWN_NUMBERS else [*value[:4], "...", *value[-2:]]
    return ", ".join("-" if element is None else str(element) for element in shown)
