"""Which collectives did each rank issue, and where was it last?

Each rank keeps a *journal* of its collectives and a *pulse* that says where it is, in files that outlive a
kill (`contract/journal.py`). This file reads those back, also while the ranks still run. A damaged file
counts as no file.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dsrepro.contract.journal import (
    JOURNAL_FILES,
    LARGEST_JOURNAL_FILE,
    Heartbeat,
    JournalEntry,
    Operation,
    ProcessGroup,
    Site,
    heartbeat_file,
    journal_file,
)
from dsrepro.system.wording import spell_out_strings
from dsrepro.values.run import MAX_RANKS

_JOURNAL_OR_PULSE = re.compile(r"(?:journal|pulse)(\d{1,3})\.(?:\d|json)")
# Reading a damaged or foreign file can raise any of these. pydantic's errors are ValueErrors.
_DAMAGE = (OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass(frozen=True)
class Collective:
    """One collective that a rank issued. It is a `JournalEntry` with values in place of their numbers."""

    serial: int
    """Its place among all that the rank issued."""
    number: int
    """Its place among its group's, from 1. Sends and receives have 0."""
    digest: int
    """A hash of all the group's operations up to this one."""
    step: int
    group: ProcessGroup
    operation: Operation
    site: Site
    weight: str
    """The first parameter that ZeRO-3 gathers with it, if it gathers any."""
    modules: list[str]
    """The modules that were called since the rank's collective before."""
    is_unwinding: bool
    """Whether an exception was being handled."""
    has_run_out: bool
    """Whether a DataLoader has come to its end since the last forward pass."""


@dataclass(frozen=True)
class Journal:
    """What one rank left of its collectives, and of where it was last."""

    collectives: list[Collective] = field(default_factory=list)
    """They are in order. A long run keeps only its first and its latest ones."""
    pulse: Heartbeat | None = None


def read_journals(folder: Path) -> dict[int, Journal]:
    """Returns, by rank, the journal of each rank that left a journal or a pulse in the folder."""
    pulses = read_pulses(folder)
    return {rank: Journal(_read_collectives(folder, rank), pulses.get(rank)) for rank in _ranks_in(folder)}


def read_pulses(folder: Path) -> dict[int, Heartbeat]:
    """Returns, by rank, each pulse in the folder that can be read."""
    pulses = {}
    for rank in _ranks_in(folder):
        with suppress(*_DAMAGE):
            content = _read_plain_file(heartbeat_file(folder, rank))
            pulses[rank] = _validate(Heartbeat, json.loads(content))
    return pulses


def _ranks_in(folder: Path) -> list[int]:
    ranks = set()
    for path in folder.glob("[jp]*"):
        if match := _JOURNAL_OR_PULSE.fullmatch(path.name):
            ranks.add(int(match[1]))
    return sorted(rank for rank in ranks if rank < MAX_RANKS)


def _read_collectives(folder: Path, rank: int) -> list[Collective]:
    paths = [journal_file(folder, rank, segment) for segment in range(JOURNAL_FILES)]
    collectives = []
    try:
        for path in paths:
            if path.exists():
                collectives += _parse_journal_file(_read_plain_file(path))
    except _DAMAGE:
        return []
    # The later files take turns, so their order is not that of their contents.
    return sorted(collectives, key=lambda collective: collective.serial)


def _parse_journal_file(content: bytes) -> list[Collective]:
    """A line is either an entry, as a list, or gives values that entries refer to, as {"number": value}."""
    *lines, _ = content.split(b"\n")  # A rank may be in the middle of its last line.
    raw_values = {}
    entry_lines = []
    for line in lines:
        if line.startswith(b"{"):
            raw_values.update({int(number): raw for number, raw in json.loads(line).items()})
        else:
            entry_lines.append(line)
    # There can be tens of thousands of entries, so they are validated in one call, and each value only once.
    entries = _adapter(list[JournalEntry]).validate_json(b"[%b]" % b",".join(entry_lines))

    @cache
    def value(kind: Any, number: int) -> Any:
        return _validate(kind, raw_values[number])

    return [
        Collective(
            serial=entry.serial,
            number=entry.number,
            digest=entry.digest,
            step=entry.step,
            group=value(ProcessGroup, entry.group),
            operation=value(Operation, entry.operation),
            site=value(Site, entry.site),
            weight=value(str, entry.weight),
            modules=[value(str, number) for number in entry.modules],
            is_unwinding=entry.is_unwinding,
            has_run_out=entry.has_run_out,
        )
        for entry in entries
    ]


def _read_plain_file(path: Path) -> bytes:
    """The folder may be a stranger's, so this refuses links, and files larger than a rank would write."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > 2 * LARGEST_JOURNAL_FILE:
        raise ValueError(path)
    return path.read_bytes()


def _validate(kind: Any, value: Any) -> Any:
    return _adapter(kind).validate_python(spell_out_strings(value))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
