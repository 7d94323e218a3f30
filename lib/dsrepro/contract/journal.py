"""What a rank leaves of its collectives and of where it is, in files that outlive an abort or a kill.

A rank's *journal* has a `JournalEntry` for each collective, which `worker/recorder/journal.py` writes before
issuing it. The check `collectives` looks for the first entry in which the ranks of a group differ. torch's
flight recorder would not do: it keeps its entries in the process, loses them on SIGKILL, and names no module.

A watched rank also keeps a `Heartbeat` in a file. From those, `watch` notices a `Stall`.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

JOURNAL_FILES = 3
"""A journal has this many files. The first is kept for good, and the others take turns with the latest lines.
"""
LARGEST_JOURNAL_FILE = 1 << 20
"""A file is full once it has more bytes than this."""
MOST_CALLS = 10
"""A `Site` keeps this many calls, the innermost."""
PASS_MARK = ">"
"""This goes before the name of a whole model, whose call begins a forward pass."""
POINT_TO_POINT = ("send", "recv")

Activity = Literal[
    "joining",
    "building",
    "loading",
    "forward",
    "backward",
    "update",
    "evaluating",
    "generating",
    "saving",
    "leaving",
    "script",
]
"""What a thread is doing, going by the libraries' functions on its stack.

`joining` and `leaving` are making and destroying a process group, and `building` is compiling a kernel. It is
`script` where no function says more.
"""


class ProcessGroup(NamedTuple):
    """One of torch's process groups. Its `members` are global ranks."""

    name: str
    members: tuple[int, ...]
    backend: str


OF_DDP = " of DDP"
"""This follows the kind of a collective that DDP issues from C++."""


class Operation(NamedTuple):
    """One collective. All ranks of a group must issue equal ones, in the same order."""

    kind: str
    """Such as "all_reduce", or "all_reduce of DDP" for those that DDP issues from C++."""
    size: int
    """The number of elements. It is 0 where ranks may differ in that, as in an all-to-all."""
    dtype: str
    root: int | None
    """The root of a collective that has one, such as a broadcast."""
    weights: int
    """A hash of which parameters ZeRO-3 gathers, since two layers may be equally large. Otherwise it is 0."""

    @property
    def plain_kind(self) -> str:
        """The kind, whether or not DDP issued it."""
        return self.kind.removesuffix(OF_DDP)


class Site(NamedTuple):
    """Where a thread is."""

    calls: tuple[str, ...]
    """The script's own functions and the libraries' public ones, outermost first."""
    activity: Activity
    is_engines: bool
    """Whether it is within a call of DeepSpeed, DDP or FSDP, and not just in the script or its trainer."""


class JournalEntry(NamedTuple):
    """A line of a journal, written as a JSON list.

    Values repeat from step to step, so `group`, `operation`, `site`, `weight` and `modules` hold numbers that
    stand for them. An earlier line of the same file defines each number, as in {"0": ["0", [0, 1], "gloo"]}.
    """

    serial: int
    """The rank's count of progress, which puts the lines of all its files in order."""
    number: int
    """Its place among its group's collectives, from 1. Sends and receives have 0."""
    digest: int
    """A hash of all the group's operations up to this one, which also covers lines that were overwritten."""
    step: int
    group: int
    operation: int
    site: int
    weight: int
    """The name of the first parameter that ZeRO-3 gathers, or the empty name."""
    modules: list[int]
    """The modules that have been called since the line before."""
    is_unwinding: bool
    """Whether an exception was being handled."""
    has_run_out: bool
    """Whether a DataLoader has come to its end since the last forward pass."""


class Heartbeat(TypedDict):
    """A rank's heartbeat. The rank writes it anew whenever it changes, from a thread of its own."""

    ranks: int
    host: str
    process: int
    """The id of the rank's process on `host`."""
    progress: int
    """The count of calls of modules, collectives and updates."""
    step: int
    """The step that is under way."""
    calls: list[str]
    """This and `activity` say where the training thread is, as in a `Site`."""
    activity: Activity
    has_exited: bool
    has_failed: bool


class Stall(TypedDict):
    """A time in which no rank made progress."""

    seconds: float
    waiting: list[int]
    """The ranks that have issued a collective that another has not."""
    waited_for: list[int]
    """The ranks that have not issued it."""
    pulses: dict[str, Heartbeat]
    """Each rank's last heartbeat, under its number as text."""


def journal_file(folder: Path, rank: int, segment: int) -> Path:
    """Returns the path of one of the `JOURNAL_FILES` files of a rank's journal."""
    return folder / f"journal{rank}.{segment}"


def heartbeat_file(folder: Path, rank: int) -> Path:
    """Returns the path of a rank's heartbeat."""
    return folder / f"pulse{rank}.json"


def heartbeat_seconds(stall: float) -> float:
    """Returns the time between heartbeats, if `stall` seconds without progress count as a stall."""
    return min(2.0, stall / 4)
