"""Streams and events that run nothing, and only keep track of what is known to be finished.

Each stream numbers its work. A clock says, for every stream, up to which number that work is sure to be
done. A wait merges two clocks. These are the vector clocks of race detectors for threads.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsrepro.contract.probes import Race, Use
from dsrepro.worker import failure
from dsrepro.worker.probes.memory.blocks import Line, Role

# MERGED: (was clocks.py) Streams and events that run nothing, and only keep track of what is known to be
# MERGED: finished.  Each stream numbers its work. A clock says, for every stream, up to which number that
# MERGED: work is sure to be done. A wait merges two clocks. These are the vector clocks of race detectors
# MERGED: for threads.


Clock = dict["Stream", int]


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


class LogicalDevice:
    """The streams of one GPU, and what its host has waited for."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.host_clock: Clock = {}
        self.default = Stream(self, "the default stream")
        self.current = self.default

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        outer = self.current
        self.current = stream or outer
        try:
            yield
        finally:
            self.current = outer

    def synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def host_has_seen(self, stream: Stream, tick: int) -> bool:
        return self.host_clock.get(stream, 0) >= tick


class Stream:
    def __init__(self, device: LogicalDevice, name: str) -> None:
        self.name = name
        self.clock: Clock = {}
        self._device = device
        device.streams.append(self)

    def queue(self) -> int:
        """Adds a piece of work, and gives its number."""
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def has_seen(self, other: Stream, tick: int) -> bool:
        """What the host has waited for also comes before anything that it queues from now on."""
        return self.clock.get(other, 0) >= tick or self._device.host_has_seen(other, tick)

    def wait_stream(self, other: Stream) -> None:
        _merge(self.clock, other.clock)

    def wait_event(self, event: Event) -> None:
        _merge(self.clock, event.clock)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._device)
        event.record(self)
        return event

    def synchronize(self) -> None:
        _merge(self._device.host_clock, self.clock)

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    def __init__(self, device: LogicalDevice, *options: Any, **named_options: Any) -> None:
        self.clock: Clock = {}
        self._device = device

    def record(self, stream: Stream | None = None) -> None:
        self.clock = dict((stream or self._device.current).clock)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._device.current).wait_event(self)

    def synchronize(self) -> None:
        _merge(self._device.host_clock, self.clock)

    def query(self) -> bool:
        """This is the answer of the slowest GPU, which finishes nothing until the host waits for it."""
        return all(self._device.host_has_seen(stream, tick) for stream, tick in self.clock.items())

    def elapsed_time(self, end: Event) -> float:
        """DeepSpeed's timers divide by this."""
        return 1.0


# MERGED: (was buffers.py) Remembers how each storage was used, and finds the uses that no wait puts in
# MERGED: order.


MOST_RACES = 50


class Access(NamedTuple):
    stream: Stream | None
    """This is None for the host."""
    tick: int
    writes: bool
    start: int
    end: int
    line: Line

    def as_use(self) -> Use:
        stream = self.stream.name if self.stream else "the host"
        file, number, function, role = self.line
        return Use(file, number, function, stream, self.writes, is_the_models=role is Role.MODEL)


class Leftover(NamedTuple):
    """This is the last use on one stream of a buffer that has been freed."""

    access: Access
    made_at: Line


@dataclass(eq=False)
class TrackedBuffer:
    """One storage."""

    on_device: bool
    made_at: Line
    owner: Stream
    """The caching allocator gives its memory back to the stream that was current when it was made."""
    is_pinned: bool = False
    recorded: set[Stream] = field(default_factory=set)
    """`record_stream` makes the allocator hold the memory back until these streams are done with it."""
    inherited: list[Leftover] = field(default_factory=list)
    """These are unfinished uses of the memory that it may have been given."""
    accesses: dict[Stream, dict[tuple[bool, int, int, Line], Access]] = field(default_factory=dict)
    """For each stream, this has each line's latest read and write of each range of bytes, oldest first."""


class Races:
    def __init__(self, device: LogicalDevice, name_of: Callable[[TrackedBuffer], str | None]) -> None:
        self.is_judging = False
        self.found: dict[tuple[Use, Use], Race] = {}
        self.uses: Counter[str] = Counter()
        self._device = device
        self._name_of = name_of
        self._pools: dict[Stream, dict[tuple[Stream, Line | None], Leftover]] = defaultdict(dict)

    def allocate(self, on_device: bool, line: Line) -> TrackedBuffer:
        """Sizes are left aside, as a small model cannot tell which block a real one's tensor gets."""
        buffer = TrackedBuffer(on_device, line, self._device.current)
        if on_device:
            pool = self._pools[buffer.owner]
            for key, leftover in list(pool.items()):
                if self._device.host_has_seen(key[0], leftover.access.tick):
                    del pool[key]
            buffer.inherited = list(pool.values())
        return buffer

    def free(self, buffer: TrackedBuffer) -> None:
        # The allocator of pinned memory waits for copies by itself.
        if not buffer.on_device:
            return
        pool = self._pools[buffer.owner]
        for stream, accesses in buffer.accesses.items():
            if stream in buffer.recorded and stream is not buffer.owner:
                continue
            last = next(reversed(accesses.values()))
            # Of the owner's own work, the latest stands for all. Other streams' is kept by its line.
            key = (stream, None if stream is buffer.owner else last.line)
            if key not in pool or pool[key].access.tick < last.tick:
                pool[key] = Leftover(last, buffer.made_at)

    def use(self, buffer: TrackedBuffer, access: Access) -> None:
        if self.is_judging:
            self._judge(buffer, access)
        # What the host does is over before it queues anything more, so it need not be kept.
        if access.stream:
            accesses = buffer.accesses.setdefault(access.stream, {})
            key = (access.writes, access.start, access.end, access.line)
            accesses.pop(key, None)
            accesses[key] = access

    def _judge(self, buffer: TrackedBuffer, access: Access) -> None:
        if access.stream:
            self.uses[access.stream.name] += 1
        for earlier in self._unfinished(buffer, access):
            overlaps = earlier.start < access.end and access.start < earlier.end
            if overlaps and (earlier.writes or access.writes):
                self._note(earlier, access, buffer, buffer.made_at)
        if access.writes:
            for leftover in buffer.inherited:
                if not self._comes_after(access, leftover.access):
                    self._note(leftover.access, access, None, leftover.made_at)

    def _unfinished(self, buffer: TrackedBuffer, access: Access) -> list[Access]:
        """Gives the earlier accesses that may not be done when this one begins, oldest first."""
        unfinished = []
        for accesses in buffer.accesses.values():
            for earlier in reversed(accesses.values()):
                if self._comes_after(access, earlier):
                    break
                unfinished.append(earlier)
        return unfinished[::-1]

    def _comes_after(self, access: Access, earlier: Access) -> bool:
        assert earlier.stream
        if access.stream:
            return access.stream.has_seen(earlier.stream, earlier.tick)
        return self._device.host_has_seen(earlier.stream, earlier.tick)

    def _note(self, first: Access, second: Access, buffer: TrackedBuffer | None, made_at: Line) -> None:
        """`buffer` is None if it has been freed."""
        uses = (first.as_use(), second.as_use())
        # Any allocation may get freed memory, so only the first that could is named.
        key = uses if buffer else (uses[0], uses[0])
        if key in self.found or len(self.found) >= MOST_RACES:
            return
        name = self._name_of(buffer) if buffer else None
        step = failure.position.step or 1
        self.found[key] = Race(name or _by_its_origin(made_at), *uses, was_freed=not buffer, step=step)


def _by_its_origin(made_at: Line) -> str:
    if made_at.file == "autograd":
        return "a gradient from the backward pass"
    return f"the tensor made at {made_at.file}:{made_at.number}"
