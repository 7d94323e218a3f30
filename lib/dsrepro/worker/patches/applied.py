"""Which patches has this process made? A rank's results list them, and so does the report."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_notes: dict[str, str] = {}


def note(patch: Callable[..., Any], effect: str | None) -> None:
    """Lists a patch under its function's name. `effect` is its sentence, or None if it had nothing to do."""
    if effect:
        _notes[patch.__name__] = effect


def patches() -> dict[str, str]:
    """Returns the sentence of each patch so far, by its name."""
    return dict(_notes)
