"""The patches that this process has made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_notes: dict[str, str] = {}


def note(patch: Callable[..., Any], effect: str | None) -> None:
    """A patch gives None when it finds nothing to do."""
    if effect:
        _notes[patch.__name__] = effect


def patches() -> dict[str, str]:
    return dict(_notes)
