"""What did the ranks of one run record? A `Recording` holds all of it, and is what the judge takes.

Our own loop and a watched script write the same lines (`contract/recording.py`), so both give this one type.
`Recording.of_loop` builds it from the results of our ranks, and `intake/recordings.py` from the folder that
`watch` leaves. Its properties line the ranks up, step by step.

Each rank also keeps a *journal* of its collectives and a *pulse* that says where it is, in files that outlive
a kill (`contract/journal.py`). The second half of this file reads those back, also while the ranks still
run. A damaged file counts as no file.
"""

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
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import (
    Action,
    Header,
    Passes,
    Raised,
    Script,
    Step,
    TimeUse,
    Unfollowed,
)
from dsrepro.contract.results import RankResult
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Removed, Saved
from dsrepro.contract.witness import WitnessResult
from dsrepro.system.wording import escape_unprintable
from dsrepro.values.non_finite import NonFinite, earliest, non_finite_steps
from dsrepro.values.run import MAX_RANKS

_JOURNAL_OR_PULSE = re.compile(r"(?:journal|pulse)(\d{1,3})\.(?:\d|json)")
# Reading a damaged or foreign file can raise any of these. pydantic's errors are ValueErrors.
_DAMAGE = (OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass
class RankRecording:
    """One rank's lines, sorted by their kind."""

    header: Header | None = None
    """This is None if the rank never got as far as training."""
    steps: dict[int, Step] = field(default_factory=dict)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    """What the script did that the recorder could not follow."""
    raised: list[Raised] = field(default_factory=list)
    memory: list[StepMemory] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    checkpointed: list[Checkpointed] = field(default_factory=list)
    others: dict[int, RankRecording] = field(default_factory=dict)
    """The lines of each optimizer after the first, by its number."""
    removed: Removed | None = None
    time: TimeUse | None = None
    has_idled: bool = False
    """Whether an optimizer took a step in which none of its weights had a gradient."""
    is_cut_off: bool = False
    """Whether its file is incomplete, so that its last lines may be missing."""
    has_trained_aside: bool = False
    """Whether a plain torch optimizer updated weights that the engine does not hold."""
    has_exited: bool = False
    """Whether the rank ended by itself, and was not killed."""
    has_failed: bool = False
    """Whether it asked for an exit code other than 0."""
    fatal_signal: str | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    """All that the ranks of one run recorded, with what the witness made of it if there was one."""

    ranks: dict[int, RankRecording]
    witnessed: WitnessResult | None = None
    """Only our own loop has a witness."""
    manifest: Manifest | None = None
    """Only a watched command has a manifest."""
    has_another_training: bool = False
    """Whether the command also trained something that is not in this recording."""
    could_not_write: bool = False
    """Whether some rank failed to write its lines."""
    journals: dict[int, Journal] = field(default_factory=dict)
    """These go by rank. A rank has one from its first collective, which may be long before its header."""
    exports: list[Saved] = field(default_factory=list)
    """What was exported from checkpoints, as by zero_to_fp32.py."""
    is_of_another_optimizer: bool = False
    """Whether this is one of another recording's `of_other_optimizers`."""

    @classmethod
    def of_loop(cls, raw: list[RankResult]) -> Recording:
        """Builds a recording from the results of the ranks of our own loop."""
        ranks = {}
        for rank, result in enumerate(raw):
            lines = result["recording"]
            ranks[rank] = RankRecording(lines["header"], {row["step"]: row for row in lines["steps"]})
        return cls(ranks, witnessed=raw[0]["witnessed"])

    @cached_property
    def headers(self) -> list[Header]:
        """The ranks' headers in order. There are none unless every rank has one."""
        headers = [recorded.header for recorded in self.ranks.values() if recorded.header]
        is_complete = all(
            header["rank"] == rank and header["ranks"] == len(headers) for rank, header in enumerate(headers)
        )
        return headers if is_complete else []

    @property
    def script(self) -> Script | None:
        """What a watched script asked for. It is None for our own loop."""
        return self.headers[0]["script"]

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """The steps that every rank has, in order, each with the line of every rank."""
        by_rank = [self.ranks[rank].steps for rank in range(len(self.headers))]
        if not by_rank:
            return {}
        shared_numbers = sorted(set.intersection(*map(set, by_rank)))
        return {number: [steps[number] for steps in by_rank] for number in shared_numbers}

    @cached_property
    def passes(self) -> dict[int, list[Passes]]:
        """A script's forward and backward passes by step and rank, in the steps where all ranks read them."""
        passes = {}
        for number, rows in self.steps.items():
            by_rank = [row["script"]["passes"] for row in rows if row["script"] and row["script"]["passes"]]
            if len(by_rank) == len(self.headers):
                passes[number] = by_rank
        return passes

    @cached_property
    def non_finite(self) -> NonFinite | None:
        """The first NaN or infinity in any rank, even in a step that only some ranks lived to write."""
        candidates: list[NonFinite] = []
        for rank, recorded in self.ranks.items():
            candidates += non_finite_steps(rank, recorded.steps.values())
        return earliest(candidates)

    @cached_property
    def of_other_optimizers(self) -> list[Recording]:
        """A recording for each optimizer after the first, so that each can be judged like a run of its own.

        Each has that optimizer's headers and steps. All else belongs to the whole command.
        """
        numbers = {number for recorded in self.ranks.values() for number in recorded.others}
        recordings = []
        for number in sorted(numbers):
            ranks = {
                rank: recorded.others.get(number, RankRecording()) for rank, recorded in self.ranks.items()
            }
            recordings.append(replace(self, ranks=ranks, is_of_another_optimizer=True))
        return recordings

    @property
    def has_several_optimizers(self) -> bool:
        return self.is_of_another_optimizer or bool(self.of_other_optimizers)

    def steps_with(self, action: Action) -> list[int]:
        """Returns the steps in which the script did this on any rank."""
        return [
            number
            for number, rows in self.steps.items()
            if any(row["script"] and action in row["script"]["actions"] for row in rows)
        ]

    def saw(self, action: Action, by_step: int) -> bool:
        """Whether the script did this in step `by_step` or before."""
        return any(number <= by_step for number in self.steps_with(action))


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


def spell_out_strings(value: Any) -> Any:
    """Spells out the control characters in every string of a JSON value.

    Names and words from a recording go into our sentences, where they must not act on a terminal or begin a
    line of their own.
    """
    if isinstance(value, str):
        return escape_unprintable(value)
    if isinstance(value, dict):
        return {escape_unprintable(key): spell_out_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(spell_out_strings, value))
    return value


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
