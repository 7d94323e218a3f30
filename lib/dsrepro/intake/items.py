"""What was found in pasted text."""

import math
from dataclasses import dataclass, field
from typing import Any

from dsrepro.system.errors import BadInput
from dsrepro.system.privacy import scrub_foreign, without_secrets

MAX_ITEMS = 500
MAX_POINTS = 2000
_SHOWN_NUMBERS = 8


@dataclass
class Item:
    """One config, version list or run's log. With a `problem`, `values` has only what is certain."""

    kind: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problem: tuple[str, str] | None = None
    """A code, and a sentence that says what is wrong and what to ask for."""
    source: str = ""
    implied: dict[str, Any] = field(default_factory=dict)
    repairs: list[str] = field(default_factory=list)
    """Those of the notes that say where DeepSpeed would have read the text otherwise."""
    doubt: str | None = None
    """The note that says why other values may have run, though these were read whole."""
    words: frozenset[str] = field(default=frozenset(), repr=False)
    """These are of an error's message, by which it is known again. They are never shown."""

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    @property
    def fingerprint(self) -> int:
        return hash(repr((self.kind, self.values, self.problem and self.problem[0], sorted(self.words))))

    def refuse(self, code: str, sentence: str) -> None:
        """For an item that later text puts wholly in doubt."""
        self.problem, self.values, self.implied, self.notes = (code, sentence), {}, {}, []
        self.doubt = None

    def to_dict(self) -> dict[str, Any]:
        error = self.problem and {"code": self.problem[0], "reason": self.problem[1]}
        head = {
            "kind": self.kind,
            "source": self.source,
            "line": self.line,
            "status": "error" if error else "ok",
        }
        return printable(
            head | {"error": error, "values": self.values, "implied": self.implied, "notes": self.notes}
        )


class Found:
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
        """The item that had this fingerprint when it was added."""
        return self._items.get(fingerprint)

    @property
    def items(self) -> list[Item]:
        return sorted(self._items.values(), key=lambda item: item.line)


class Series:
    """Rows of named numbers. Past `MAX_POINTS`, an even sample of them and the last are kept."""

    def __init__(self) -> None:
        self.count, self._stride = 0, 1
        self._rows: list[tuple[int, dict[str, Any]]] = []
        self.last: dict[str, Any] = {}

    def add(self, row: dict[str, Any]) -> None:
        if not self.count % self._stride:
            self._rows.append((self.count, row))
            if len(self._rows) > MAX_POINTS:
                self._rows, self._stride = self._rows[::2], 2 * self._stride
        self.count += 1
        self.last = row

    @property
    def rows(self) -> list[dict[str, Any]]:
        rows = [row for _, row in self._rows]
        return [*rows, self.last] if rows and rows[-1] is not self.last else rows

    def columns(self, *names: str, prefix: str = "") -> dict[str, Any]:
        rows = self.rows
        found: dict[str, Any] = {
            name: [row.get(name) for row in rows] for name in names if any(name in row for row in rows)
        }
        if self._stride > 1:
            found["position"] = [*(index + 1 for index, _ in self._rows), self.count][: len(rows)]
        return {prefix + name: values for name, values in found.items()}

    def notes(self) -> list[str]:
        thinned = (
            f"Of {self.count:,} lines, one in {self._stride} and the last are kept; position says which."
        )
        return [thinned] if self._stride > 1 else []


def printable(value: Any) -> Any:
    """As strict JSON, without the reporter's home paths and secrets."""
    if isinstance(value, dict):
        return {scrub_foreign(str(key)): printable(inner) for key, inner in without_secrets(value).items()}
    if isinstance(value, list | tuple):
        return [printable(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return scrub_foreign(value) if isinstance(value, str) else value


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= (
            flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict) and value
            else {prefix + key: value}
        )
    return flat


def abridged(value: Any) -> str:
    if not isinstance(value, list):
        return "" if value is None else str(value)
    shown = value if len(value) <= _SHOWN_NUMBERS else [*value[:4], "...", *value[-2:]]
    return ", ".join("-" if each is None else str(each) for each in shown)
