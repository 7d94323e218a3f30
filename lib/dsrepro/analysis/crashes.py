"""Tells whether two crashes are the same one."""

import re

from dsrepro.values.record import Record

_FRAME = re.compile(r'File "[^"]*/deepspeed/([^"]+)", line (\d+)')


def frames_of(record: Record) -> list[tuple[str, int]]:
    """DeepSpeed's, innermost first."""
    return [(file, int(line)) for file, line in reversed(_FRAME.findall(record.traceback or ""))]


def crash_of(record: Record) -> str:
    """Within one release. A message may name a tensor or be empty, so the line and the type stand for it."""
    if frames := frames_of(record):
        return f"{frames[0]} {message_of(record).partition(':')[0]}"
    return error_of(record)


def error_of(record: Record) -> str:
    """A crash's message, without the rank and the sizes, which change with the set-up."""
    return without_sizes(message_of(record))[:120].rstrip(".")


def message_of(record: Record) -> str:
    """The same whichever rank failed first."""
    return record.raised or record.error or ""


def without_sizes(text: str) -> str:
    return re.sub(r"\d+", "N", " ".join(text.split()))
