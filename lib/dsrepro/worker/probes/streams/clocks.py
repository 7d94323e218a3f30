"""Which uses of a buffer does no wait put in order?

The streams and events here run nothing, and only keep track of what is known to be finished. Each stream
numbers its work with ticks. Its clock says, for every stream, up to which tick that stream's work is sure to
be done before its own next work begins. A wait merges two clocks. These are the vector clocks of race
detectors for threads:

    on a: write the bucket    a's clock is {a: 1}
    b.wait_stream(a)          b's clock is {a: 1}
    on b: read the bucket     b's clock is {a: 1, b: 1}, which covers the write
    on a: write the bucket    a's clock is {a: 2}, which does not cover b's read: a race

`tracker.py` tells `Races` of each allocation, use and free. It keeps each storage's latest uses, and holds
every new use against them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsrepro.contract.probes import Race, Use
from dsrepro.worker import failure
from dsrepro.worker.probes.lines import Line, Role

MOST_RACES = 50

Clock = dict["Stream", int]
"""For each stream, the latest tick that is known to be done."""


class LogicalDevice:
    """The streams of one GPU, and what its host has waited for."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.host_clock: Clock = {}
        self.default = Stream(self, "the default stream")
        self.current = self.default

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        """Makes `stream` the current one for a while. None changes nothing, as in `torch.cuda.stream`."""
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
    """Stands in for `torch.cuda.Stream`."""

    def __init__(self, device: LogicalDevice, name: str) -> None:
        self.name = name
        self.clock: Clock = {}
        self._device = device
        device.streams.append(self)

    def queue(self) -> int:
        """Adds a piece of work, and returns its tick."""
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def has_seen(self, other: Stream, tick: int) -> bool:
        """Whether that work of `other` is sure to be done before this stream's next work begins."""
        # What the host has waited for also comes before anything that it queues from now on.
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
    """Stands in for `torch.cuda.Event`. It holds a stream's clock as that was when it was recorded."""

    def __init__(self, device: LogicalDevice, *args: Any, **kwargs: Any) -> None:
        self.clock: Clock = {}
        self._device = device

    def record(self, stream: Stream | None = None) -> None:
        self.clock = dict((stream or self._device.current).clock)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._device.current).wait_event(self)

    def synchronize(self) -> None:
        _merge(self._device.host_clock, self.clock)

    def query(self) -> bool:
        """Answers as the slowest GPU would, which finishes nothing until the host waits for it."""
        return all(self._device.host_has_seen(stream, tick) for stream, tick in self.clock.items())

    def elapsed_time(self, end: Event) -> float:
        # DeepSpeed's timers divide by this, so it cannot be 0.
        return 1.0


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


class Access(NamedTuple):
    """A read or a write of the bytes from `start` up to `end` of one storage."""

    stream: Stream | None
    """It is None for the host."""
    tick: int
    writes: bool
    start: int
    end: int
    line: Line

    def as_use(self) -> Use:
        stream = self.stream.name if self.stream else "the host"
        file, number, function, role = self.line
        return Use(file, number, function, stream, self.writes, is_the_models=role is Role.MODEL)


class FreedAccess(NamedTuple):
    """The last use on one stream of a buffer that has been freed."""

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
    inherited: list[FreedAccess] = field(default_factory=list)
    """The unfinished uses of freed buffers, whose memory it may have been given."""
    accesses: dict[Stream, dict[tuple[bool, int, int, Line], Access]] = field(default_factory=dict)
    """For each stream, each line's latest read and write of each range of bytes, oldest first."""


class Races:
    """Remembers how each storage was used, and finds the uses that no wait puts in order.

    There are two kinds of race. Two streams may use one buffer. Or a buffer is freed while another stream
    still uses it, and the allocator gives its memory to a new tensor, which is then written.
    """

    def __init__(self, device: LogicalDevice, name_of: Callable[[TrackedBuffer], str | None]) -> None:
        self.is_judging = False
        """While it is False, uses are only remembered."""
        self.found: dict[tuple[Use, Use], Race] = {}
        self.uses: Counter[str] = Counter()
        """How many uses were judged on each stream, by its name."""
        self._device = device
        self._name_of = name_of
        self._pools: dict[Stream, dict[tuple[Stream, Line | None], FreedAccess]] = defaultdict(dict)
        """For each stream, the last uses of the memory that has gone back to it."""

    def allocate(self, on_device: bool, line: Line) -> TrackedBuffer:
        """Makes a buffer that may have got any of the memory that has gone back to the current stream.

        Sizes are left aside, as a small model cannot tell which block a real one's tensor gets.
        """
        buffer = TrackedBuffer(on_device, line, owner=self._device.current)
        if on_device:
            pool = self._pools[buffer.owner]
            # What the host has waited for can no longer race with anything.
            for (stream, used_at), freed in list(pool.items()):
                if self._device.host_has_seen(stream, freed.access.tick):
                    del pool[stream, used_at]
            buffer.inherited = list(pool.values())
        return buffer

    def free(self, buffer: TrackedBuffer) -> None:
        """Gives a buffer's memory back to its owner, with each stream's last use of it."""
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
                pool[key] = FreedAccess(last, buffer.made_at)

    def use(self, buffer: TrackedBuffer, access: Access) -> None:
        """Holds a use against the earlier ones, and remembers it."""
        if self.is_judging:
            self._judge(buffer, access)
        # What the host does is over before it queues anything more, so it need not be kept.
        if access.stream:
            accesses = buffer.accesses.setdefault(access.stream, {})
            key = (access.writes, access.start, access.end, access.line)
            # Taking the old entry out first keeps the dict in the order of the ticks.
            accesses.pop(key, None)
            accesses[key] = access

    def _judge(self, buffer: TrackedBuffer, access: Access) -> None:
        if access.stream:
            self.uses[access.stream.name] += 1
        for earlier in self._unfinished(buffer, access):
            overlaps = earlier.start < access.end and access.start < earlier.end
            if overlaps and (earlier.writes or access.writes):
                self._note_race(earlier, access, buffer=buffer, made_at=buffer.made_at)
        if access.writes:
            for freed in buffer.inherited:
                if not self._comes_after(access, freed.access):
                    self._note_race(freed.access, access, buffer=None, made_at=freed.made_at)

    def _unfinished(self, buffer: TrackedBuffer, access: Access) -> list[Access]:
        """Returns the earlier accesses that may not be done when this one begins, each stream's in order."""
        unfinished = []
        for accesses in buffer.accesses.values():
            for earlier in reversed(accesses.values()):
                # A stream works in order, so all its older accesses are then done too.
                if self._comes_after(access, earlier):
                    break
                unfinished.append(earlier)
        return unfinished[::-1]

    def _comes_after(self, access: Access, earlier: Access) -> bool:
        assert earlier.stream
        if access.stream:
            return access.stream.has_seen(earlier.stream, earlier.tick)
        return self._device.host_has_seen(earlier.stream, earlier.tick)

    def _note_race(self, first: Access, second: Access, buffer: TrackedBuffer | None, made_at: Line) -> None:
        """Keeps a race, unless the same two lines have raced before. `buffer` is None if it was freed."""
        first_use = first.as_use()
        second_use = second.as_use()
        # Any allocation may get freed memory, so only the first that could is named.
        key = (first_use, second_use) if buffer else (first_use, first_use)
        if key in self.found or len(self.found) >= MOST_RACES:
            return
        name = self._name_of(buffer) if buffer else None
        self.found[key] = Race(
            buffer=name or _name_by_origin(made_at),
            first=first_use,
            second=second_use,
            was_freed=not buffer,
            step=failure.position.step or 1,
        )


def _name_by_origin(made_at: Line) -> str:
    if made_at.file == "autograd":
        return "a gradient from the backward pass"
    return f"the tensor made at {made_at.file}:{made_at.number}"
