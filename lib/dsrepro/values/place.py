"""Pieces of source code that a finding points to: one line, or the lines that a change touched."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any


@dataclass(frozen=True)
class Place:
    """A line of source, such as the one that allocates a tensor."""

    file: str
    """The path within its package. A place that can only be DeepSpeed's leaves out `deepspeed/`."""
    line: int
    """It is 0 where there is no line to give."""
    function: str

    def __str__(self) -> str:
        line = f":{self.line}" if self.line else ""
        return f"{self.file}{line} ({self.function})"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Excerpt:
    """Lines of DeepSpeed that changed, as a notebook shows them."""

    title: str
    diff: str
    """It is empty if nothing changed."""

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.title)}</p><pre>{escape(self.diff or 'No line changed.')}</pre>"
