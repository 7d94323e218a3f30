"""A line of source."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any

# MERGED: (was place.py) A line of source.


@dataclass(frozen=True)
class Place:
    file: str
    """Within its package. A place that can only be DeepSpeed's leaves out `deepspeed/`."""
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''} ({self.function})"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


# MERGED: (was excerpt.py) Lines of DeepSpeed that changed.


@dataclass(frozen=True)
class Excerpt:
    title: str
    diff: str
    """Empty if nothing changed."""

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.title)}</p><pre>{escape(self.diff or 'No line changed.')}</pre>"
