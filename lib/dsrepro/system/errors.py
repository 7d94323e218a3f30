"""The errors that users are meant to read.

A `PlainError` has a cause outside dsrepro's code, such as bad input or a full disk, and its message says what
to do. The command line and notebooks show only that message. None of these errors is a verdict on DeepSpeed.
"""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# A write fails with these when the disk is full, the quota is used up, or the file is over the size limit.
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class PlainError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class BadInput(PlainError):
    """Something the user gave is wrong. The message names the cause and the fix."""


class DownloadFailed(PlainError):
    """Data or weights could not be fetched, or did not match their checksum."""


class MachineFault(PlainError):
    """This machine stopped the work, which says nothing about DeepSpeed."""


class DiskFull(MachineFault):
    """A write failed for want of space."""

    @classmethod
    def under(cls, folder: object, code: int = errno.ENOSPC) -> "DiskFull":
        """The error for a write in `folder` that failed with the errno `code`, with advice that suits it."""
        kept = "Finished runs and earlier reports are kept."
        if code == errno.EFBIG:
            return cls(
                f"A file in {folder} is larger than this disk or the file-size limit allows. {kept} "
                "Raise the limit (`ulimit -f`), and run this again."
            )
        return cls(
            f"The disk that holds {folder} is full. {kept} Free some space, for instance with "
            "`dsrepro cache prune --older-than 30`, and run this again."
        )


@contextmanager
def writing_to(folder: object) -> Iterator[None]:
    """Raises `DiskFull`, naming `folder`, if the block runs out of space. Other errors pass through."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE:
            raise DiskFull.under(folder, error.errno) from None
        raise


@contextmanager
def blaming_the_machine(cache: object) -> Iterator[None]:
    """Blames any OSError on the machine, which is right for a block that touches only the cache."""
    try:
        with writing_to(cache):
            yield
    except OSError as error:
        raise MachineFault(
            f"This machine refused work in the cache {cache}: {error.strerror or error}. DSREPRO_CACHE names "
            "another folder."
        ) from None


def unknown(kind: str, given: object, choices: Iterable[str]) -> BadInput:
    """The error for a name that is not one of `choices`."""
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return BadInput(f"Unknown {kind} {given!r}.{guess} Choose from: {', '.join(names) or 'none'}.")
