"""What a run with `fingerprints` keeps of each step, so that it can be held against another run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any, TypedDict

# MERGED: (was fingerprint.py) What a run with `fingerprints` keeps of each step, so that it can be held
# MERGED: against another run.


class Fingerprint(TypedDict):
    """It is of one rank's copy of the model, with each tensor put together from its shards."""

    before: list[float]
    after: list[float]
    """These sum the weights under random signs, which keeps the distance between two runs' weights."""
    weights_norm: float
    update_length: float
    draws: str
    """This is a digest of the random generator's state after the step."""
    has_drawn: bool
    """The step's last micro-batch drew random numbers."""
    unswapped: list[str]
    """These keys of the config ask for NVMe, and DeepSpeed has written nothing there for them."""


# MERGED: (was streams.py) What a rank saw of the order of work on a GPU's streams. It is stored as plain
# MERGED: JSON.


@dataclass(frozen=True)
class Use:
    """One line reads or writes a buffer."""

    file: str
    line: int
    function: str
    stream: str
    writes: bool
    is_the_models: bool
    """It is part of a forward or backward pass, and not of what DeepSpeed does around those."""

    @property
    def place(self) -> str:
        """autograd's own nodes have no line."""
        return f"{PurePath(self.file).name}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place} ({self.function}, on {self.stream})"


@dataclass(frozen=True)
class Race:
    """No wait puts two uses of the same bytes in order, and at least one of them writes."""

    buffer: str
    first: Use
    second: Use
    """This is the one that the host queued later."""
    was_freed: bool
    """The buffer was freed after the first use, and the second is of a tensor that may get its memory."""
    step: int
    """This is the first step in which it was seen."""

    @classmethod
    def from_json(cls, race: dict[str, Any]) -> Race:
        return replace(cls(**race), first=Use(**race["first"]), second=Use(**race["second"]))


@dataclass(frozen=True)
class StreamsSeen:
    races: list[Race]
    uses: dict[str, int]
    """For each stream, this counts the reads and writes that were followed."""
    scaled_from: dict[str, int]
    """These sizes under zero_optimization were asked for, and were cut down to suit the model."""
    largest_tensor: int
    elements: int
    """This is the size of all that the model trains."""
    bucket: int

    @classmethod
    def from_json(cls, seen: dict[str, Any]) -> StreamsSeen:
        return replace(cls(**seen), races=[Race.from_json(race) for race in seen["races"]])


# MERGED: (was trace.py) What a traced step hands back. Each step measures one thing, so that no probe
# MERGED: measures another.


class TraceMode(str, Enum):
    OPERATORS = "operators"
    CALLS = "calls"
    CLOCK = "clock"
    """Nothing is charged, and so the step takes its usual time."""
    CPU_TIME = "cpu time"


class TracedQuantity(str, Enum):
    """The values are the words for them."""

    CALLS = "Python and C calls"
    OPERATORS = "operator calls"
    WRITTEN = "bytes written"
    COLLECTIVES = "collective calls"
    EXCHANGED = "bytes in collectives"
    CPU_TIME = "ms of CPU time"
    ENTRIES = "calls of the function itself"


class Traced(TypedDict):
    kind: str
    """A `Pass`."""
    functions: list[tuple[str, int, str]]
    """File, line and name. What is not DeepSpeed's, such as the model, has no file."""
    charges: list[tuple[str, list[int], str, str, float]]
    """Phase, the stack as places in `functions`, a `Quantity`, the operator if any, and the amount."""
    blocked: list[tuple[str, float]]
    """For each collective in turn, the ranks that it joins and the milliseconds that it held this one up."""


def pass_of(step: int, first: int) -> TraceMode | None:
    """Counts repeat exactly and are taken once. The two clocks then alternate."""
    if step < first + 2:
        return {first: TraceMode.OPERATORS, first + 1: TraceMode.CALLS}.get(step)
    return TraceMode.CPU_TIME if (step - first) % 2 else TraceMode.CLOCK
