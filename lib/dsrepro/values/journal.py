"""The ranks' collectives and pulses, as they are read back. A damaged file counts as none."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dsrepro.contract.journal import (
    LARGEST_SEGMENT,
    SEGMENTS,
    Entry,
    Group,
    Operation,
    Pulse,
    Site,
    journal_file,
    pulse_file,
)
from dsrepro.system.wording import spelled_out
from dsrepro.values.run import MAX_RANKS

_RANKS_FILE = re.compile(r"(?:journal|pulse)(\d{1,3})\.(?:\d|json)")
_NOT_AS_WRITTEN = (OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass(frozen=True)
class Collective:
    """The fields are those of `Entry`, with values in place of their numbers."""

    serial: int
    number: int
    digest: int
    step: int
    group: Group
    operation: Operation
    site: Site
    weight: str
    modules: list[str]
    is_unwinding: bool
    has_run_out: bool


@dataclass(frozen=True)
class Journal:
    collectives: list[Collective] = field(default_factory=list)
    """These are a rank's first and its latest, in their order."""
    pulse: Pulse | None = None


def read_journals(folder: Path) -> dict[int, Journal]:
    pulses = read_pulses(folder)
    return {rank: Journal(_collectives(folder, rank), pulses.get(rank)) for rank in _ranks_in(folder)}


def read_pulses(folder: Path) -> dict[int, Pulse]:
    pulses = {}
    for rank in _ranks_in(folder):
        with suppress(*_NOT_AS_WRITTEN):
            pulses[rank] = _checked(Pulse, json.loads(_content(pulse_file(folder, rank))))
    return pulses


def as_text(value: Any) -> Any:
    """Names and words from a recording go into our sentences, where they must not act or begin a line."""
    if isinstance(value, str):
        return spelled_out(value)
    if isinstance(value, dict):
        return {spelled_out(key): as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_text, value))
    return value


def _ranks_in(folder: Path) -> list[int]:
    matches = [_RANKS_FILE.fullmatch(path.name) for path in folder.glob("[jp]*")]
    return sorted({int(match[1]) for match in matches if match and int(match[1]) < MAX_RANKS})


def _collectives(folder: Path, rank: int) -> list[Collective]:
    paths = [journal_file(folder, rank, segment) for segment in range(SEGMENTS)]
    try:
        collectives = [each for path in paths if path.exists() for each in _in_segment(_content(path))]
    except _NOT_AS_WRITTEN:
        return []
    return sorted(collectives, key=lambda each: each.serial)


def _in_segment(content: bytes) -> list[Collective]:
    *lines, _ = content.split(b"\n")  # A rank may be in the middle of its last line.
    raw = {
        int(number): value for line in lines if line[:1] == b"{" for number, value in json.loads(line).items()
    }
    entries = _adapter(list[Entry]).validate_json(
        b"[%b]" % b",".join(line for line in lines if line[:1] != b"{")
    )

    @cache
    def value(kind: Any, number: int) -> Any:
        return _checked(kind, raw[number])

    return [
        Collective(
            each.serial,
            each.number,
            each.digest,
            each.step,
            value(Group, each.group),
            value(Operation, each.operation),
            value(Site, each.site),
            value(str, each.weight),
            [value(str, number) for number in each.modules],
            each.is_unwinding,
            each.has_run_out,
        )
        for each in entries
    ]


def _content(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > 2 * LARGEST_SEGMENT:
        raise ValueError(path)
    return path.read_bytes()


def _checked(kind: Any, value: Any) -> Any:
    return _adapter(kind).validate_python(as_text(value))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
