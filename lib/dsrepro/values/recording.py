"""All that the ranks of one run recorded, whichever driver they had. This is what the judge takes."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dsrepro.contract.folder import Manifest
from dsrepro.contract.journal import (
    LARGEST_SEGMENT,
    SEGMENTS,
    JournalEntry,
    Operation,
    ProcessGroup,
    Pulse,
    Site,
    journal_file,
    pulse_file,
)
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import (
    Action,
    Header,
    Lines,
    Passes,
    Raised,
    Script,
    Step,
    TimeUse,
    Unfollowed,
)
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Removed, Saved
from dsrepro.contract.witness import WitnessResult
from dsrepro.system.wording import spelled_out
from dsrepro.values.non_finite import NonFinite, earliest, in_steps
from dsrepro.values.run import MAX_RANKS

# MERGED: (was journal.py) The ranks' collectives and pulses, as they are read back. A damaged file counts
# MERGED: as none.


_RANKS_FILE = re.compile(r"(?:journal|pulse)(\d{1,3})\.(?:\d|json)")
_NOT_AS_WRITTEN = (OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass(frozen=True)
class Collective:
    """The fields are those of `Entry`, with values in place of their numbers."""

    serial: int
    number: int
    digest: int
    step: int
    group: ProcessGroup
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
    entries = _adapter(list[JournalEntry]).validate_json(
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
            value(ProcessGroup, each.group),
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


# MERGED: (was recording.py) All that the ranks of one run recorded, whichever driver they had. This is what
# MERGED: the judge takes.


@dataclass
class RankRecording:
    header: Header | None = None
    steps: dict[int, Step] = field(default_factory=dict)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    raised: list[Raised] = field(default_factory=list)
    memory: list[StepMemory] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    checkpointed: list[Checkpointed] = field(default_factory=list)
    others: dict[int, RankRecording] = field(default_factory=dict)
    """These are the lines of each optimizer after the first, by its number."""
    removed: Removed | None = None
    time: TimeUse | None = None
    has_idled: bool = False
    is_cut_off: bool = False
    has_trained_aside: bool = False
    has_exited: bool = False
    has_failed: bool = False
    fatal_signal: str | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    ranks: dict[int, RankRecording]
    witnessed: WitnessResult | None = None
    manifest: Manifest | None = None
    """Only a watched command has one."""
    has_another_training: bool = False
    could_not_write: bool = False
    journals: dict[int, Journal] = field(default_factory=dict)
    """These go by rank. A rank has one from its first collective, which may be long before its header."""
    exports: list[Saved] = field(default_factory=list)
    is_of_another_optimizer: bool = False

    @classmethod
    def of_loop(cls, raw: list[dict[str, Any]]) -> Recording:
        """This takes the results of the ranks of our own loop."""
        ranks: list[Lines] = [own["recording"] for own in raw]
        recorded = [RankRecording(own["header"], {row["step"]: row for row in own["steps"]}) for own in ranks]
        return cls(dict(enumerate(recorded)), raw[0]["witnessed"])

    @cached_property
    def of_other_optimizers(self) -> list[Recording]:
        """Each holds one optimizer's header and steps. All else belongs to the whole command."""
        recordings = []
        for number in sorted({number for own in self.ranks.values() for number in own.others}):
            ranks = {rank: own.others.get(number, RankRecording()) for rank, own in self.ranks.items()}
            recordings.append(replace(self, ranks=ranks, is_of_another_optimizer=True))
        return recordings

    @property
    def has_several_optimizers(self) -> bool:
        return self.is_of_another_optimizer or bool(self.of_other_optimizers)

    @cached_property
    def headers(self) -> list[Header]:
        """These are in the order of the ranks. There are none unless every rank has one."""
        found = [own.header for own in self.ranks.values() if own.header]
        is_whole = [(each["rank"], each["ranks"]) for each in found] == [
            (n, len(found)) for n in range(len(found))
        ]
        return found if is_whole else []

    @property
    def script(self) -> Script | None:
        return self.headers[0]["script"]

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """These are the steps that every rank has, by number."""
        own = [self.ranks[rank].steps for rank in range(len(self.headers))]
        shared = sorted(set.intersection(*map(set, own))) if own else []
        return {number: [each[number] for each in own] for number in shared}

    @cached_property
    def passes(self) -> dict[int, list[Passes]]:
        """These are by step and rank, in the steps in which a script's passes were read."""
        found = {
            number: [row["script"]["passes"] for row in rows if row["script"] and row["script"]["passes"]]
            for number, rows in self.steps.items()
        }
        return {number: own for number, own in found.items() if len(own) == len(self.headers)}

    @cached_property
    def non_finite(self) -> NonFinite | None:
        """This counts a step that only some ranks lived to write."""
        return earliest(
            [each for rank, own in self.ranks.items() for each in in_steps(rank, own.steps.values())]
        )

    def steps_with(self, action: Action) -> list[int]:
        return [
            number
            for number, rows in self.steps.items()
            if any(row["script"] and action in row["script"]["actions"] for row in rows)
        ]

    def saw(self, action: Action, by_step: int) -> bool:
        return any(number <= by_step for number in self.steps_with(action))
