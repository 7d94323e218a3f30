"""The errors that users are meant to read."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class PlainError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class BadInput(PlainError):
    """Something the user gave is wrong. The message names the cause and the fix."""


class DownloadFailed(PlainError):
    """Data or weights could not be fetched, or did not match their checksum."""


class DiskFull(PlainError):
    @classmethod
    def under(cls, folder: object) -> "DiskFull":
        return cls(
            f"The disk that holds {folder} is full. Finished runs and earlier reports are kept. Free some "
            "space, for instance with `dsrepro cache prune --older-than 30`, and run this again."
        )


@contextmanager
def writing_to(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE:
            raise DiskFull.under(folder) from None
        raise


def unknown(kind: str, given: object, choices: Iterable[str]) -> BadInput:
    """The error for a name that is not one of `choices`."""
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return BadInput(f"Unknown {kind} {given!r}.{guess} Choose from: {', '.join(names) or 'none'}.")
