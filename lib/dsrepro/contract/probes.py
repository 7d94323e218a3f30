"""What do the probes of `worker/probes` put into each step's row?

    key in the row   type          written by        read by
    fingerprint      Fingerprint   fingerprints.py   analysis/difference
    streams          StreamsSeen   streams/          analysis/judge/checks/streams.py
    trace            Traced        tracer.py         analysis/attribution

All three are stored as plain JSON. The memory probe's types are in `memory.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any, TypedDict


class Fingerprint(TypedDict):
    """A summary of one step, by which it can be held against the same step of another run.

    It describes one rank's copy of the model, with each tensor put together from its shards.
    """

    before: list[float]
    """A sketch of the weights before the step.

    It sums them under random signs, which roughly keeps the distance between two runs' weights.
    """
    after: list[float]
    """The same sketch after the step."""
    weights_norm: float
    """The norm of the weights before the step."""
    update_length: float
    """The norm of the step's change to them."""
    draws: str
    """A digest of the random generator's state after the step."""
    has_drawn: bool
    """Whether the step's last micro-batch drew random numbers."""
    unswapped: list[str]
    """The keys of the config that ask for NVMe, and for which DeepSpeed has written nothing there."""


@dataclass(frozen=True)
class Use:
    """A read or a write of a buffer, by one line on one stream."""

    file: str
    line: int
    function: str
    stream: str
    writes: bool
    is_the_models: bool
    """Whether it is part of a forward or backward pass, and not of what DeepSpeed does around those."""

    @property
    def place(self) -> str:
        # Autograd's own nodes have no line.
        return f"{PurePath(self.file).name}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place} ({self.function}, on {self.stream})"


@dataclass(frozen=True)
class Race:
    """Two uses of the same bytes that no wait puts in order, and of which at least one writes."""

    buffer: str
    """The attribute or weight that holds the tensor, or else where it was made."""
    first: Use
    second: Use
    """The use that the host queued later."""
    was_freed: bool
    """Whether the buffer was freed after the first use. The second then writes a tensor that may reuse it."""
    step: int
    """The first step in which it was seen."""

    @classmethod
    def from_json(cls, race: dict[str, Any]) -> Race:
        return replace(cls(**race), first=Use(**race["first"]), second=Use(**race["second"]))


@dataclass(frozen=True)
class StreamsSeen:
    """What a rank has seen of the order of work on its simulated streams, in all steps so far."""

    races: list[Race]
    uses: dict[str, int]
    """How many reads and writes were followed on each stream."""
    scaled_from: dict[str, int]
    """The sizes under zero_optimization that were cut down to suit the model, as they were before."""
    largest_tensor: int
    """The number of elements in the largest weight that is trained."""
    elements: int
    """The number of elements in all weights that are trained."""
    bucket: int
    """The `reduce_bucket_size` that the run used."""

    @classmethod
    def from_json(cls, seen: dict[str, Any]) -> StreamsSeen:
        return replace(cls(**seen), races=[Race.from_json(race) for race in seen["races"]])


class TraceMode(str, Enum):
    """What a traced step measures. Each measures one thing, so that no probe measures another."""

    OPERATORS = "operators"
    CALLS = "calls"
    CLOCK = "clock"
    """Nothing is charged, and so the step takes its usual time."""
    CPU_TIME = "cpu time"


class TracedQuantity(str, Enum):
    """What can be charged to a function. The values are stored, and are also the words that reports use."""

    CALLS = "Python and C calls"
    OPERATORS = "operator calls"
    WRITTEN = "bytes written"
    COLLECTIVES = "collective calls"
    EXCHANGED = "bytes in collectives"
    CPU_TIME = "ms of CPU time"
    ENTRIES = "calls of the function itself"


class Traced(TypedDict):
    """What one traced step measured, by phase and by the stack of DeepSpeed's functions that it ran under."""

    kind: str
    """The value of the step's `TraceMode`."""
    functions: list[tuple[str, int, str]]
    """Each function's file, line and name. What is not DeepSpeed's, such as the model, has no file."""
    charges: list[tuple[str, list[int], str, str, float]]
    """Rows of phase, stack, `TracedQuantity`, operator (or "") and amount.

    A stack is a list of indices into `functions`, with the outermost first.
    """
    blocked: list[tuple[str, float]]
    """For each collective in turn, the ranks that it joins and the milliseconds that it held this one up."""
