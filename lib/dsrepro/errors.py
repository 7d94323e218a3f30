"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class PlainError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class BadInput(PlainError):
    """Something the user gave is wrong. The message names the cause and the fix."""


class DownloadFailed(PlainError):
    """Data or weights could not be fetched, or did not match their checksum."""


def unknown(kind: str, given: object, choices: Iterable[str]) -> BadInput:
    """The error for a name that is not one of `choices`."""
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return BadInput(f"Unknown {kind} {given!r}.{guess} Choose from: {', '.join(names) or 'none'}.")
