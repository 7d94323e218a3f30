"""What a rank leaves of its collectives and of where it is, in files that outlive an abort or a kill.

torch's flight recorder keeps its entries in the process, loses them on SIGKILL, and names no module.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

SEGMENTS = 3
"""A journal's first file is kept for good. The other two take turns, so the latest collectives are there."""
LARGEST_SEGMENT = 1 << 20
MOST_CALLS = 10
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


class ProcessGroup(NamedTuple):
    name: str
    members: tuple[int, ...]
    backend: str


class Operation(NamedTuple):
    """All ranks of a group must issue equal ones, in the same order."""

    kind: str
    size: int
    """This counts elements. It is 0 where ranks may differ in that, as in an all-to-all."""
    dtype: str
    root: int | None
    weights: int
    """This is a hash of which parameters ZeRO-3 gathers, since two layers may be equally large."""


class Site(NamedTuple):
    """Where a thread is."""

    calls: tuple[str, ...]
    """These are the script's own functions and the libraries' public ones, outermost first."""
    activity: Activity
    is_engines: bool
    """Whether it is in the code of DeepSpeed, DDP or FSDP, and not of the script or its trainer."""


class JournalEntry(NamedTuple):
    """A line of a journal. `group`, `operation`, `site`, `weight` and `modules` are numbers of values.

    An earlier line of the same file gives each of those values, as {"number": value}.
    """

    serial: int
    number: int
    """This is its place among its group's, from 1. Sends and receives have 0."""
    digest: int
    """This is a hash of all the group's operations up to this one."""
    step: int
    group: int
    operation: int
    site: int
    weight: int
    """The name of the first parameter that ZeRO-3 gathers."""
    modules: list[int]
    """These have been called since the line before."""
    is_unwinding: bool
    """Whether an exception was being handled."""
    has_run_out: bool
    """Whether a DataLoader has come to its end since the last forward pass."""


class Pulse(TypedDict):
    """A rank writes this anew whenever it changes, from a thread of its own."""

    ranks: int
    host: str
    process: int
    progress: int
    """This counts calls of modules, collectives and updates."""
    step: int
    """This is the step that is under way."""
    calls: list[str]
    activity: Activity
    has_exited: bool
    has_failed: bool


class Stall(TypedDict):
    """A time in which no rank made progress."""

    seconds: float
    waiting: list[int]
    """These ranks have issued a collective that another has not."""
    waited_for: list[int]
    pulses: dict[str, Pulse]
    """These go by rank."""


def journal_file(folder: Path, rank: int, segment: int) -> Path:
    return folder / f"journal{rank}.{segment}"


def pulse_file(folder: Path, rank: int) -> Path:
    return folder / f"pulse{rank}.json"


def beat_seconds(stall: float) -> float:
    return min(2.0, stall / 4)
