"""How high did memory rise in each phase, what was live then, and what has grown?

The probe hands `Tally` one step's log of blocks that were made and freed. The log is gone through twice. The
first time keeps only totals, which give each phase's peak and the timeline, and shows where a phase rose
higher than ever before. The second time keeps every block, and stops at those points to see which lines hold
the memory. Adding up afterwards, and not as each event comes, lets a block count under a kind that was learnt
only after it was made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from dsrepro.contract.memory import KINDS, SIDES, Allocated, Moment, Peak, Phase, Side, Span, StepMemory
from dsrepro.worker.probes.lines import Line
from dsrepro.worker.probes.memory.blocks import Block, Event, Mark

# The timeline has start-up and so many steps. A step's points are shared out among its phases.
DRAWN_STEPS = 3
MOMENTS_IN_A_STEP = 120
MOST_MOMENTS_IN_A_PHASE = 30
# A peak or a change lists at most so many lines.
MOST_LINES = 24


class _Origin(NamedTuple):
    """Bytes are added up under this key. `kind` is an index into `KINDS`."""

    line: Line
    kind: int
    side: Side


_Records = dict[tuple[Phase, Side], int]
"""For each phase and side that rose higher than ever, how many of the step's events lead up to that."""


class _Totals:
    """The live bytes: on the device by kind, and on the host as one sum."""

    def __init__(self, held: Mapping[Block, int]) -> None:
        self.device = [0] * len(KINDS)
        self.host = 0
        for block, size in held.items():
            self.add(block, size)

    def add(self, block: Block, change: int) -> None:
        if block.on_device:
            self.device[block.kind] += change
        else:
            self.host += change


class Tally:
    """Adds up the log step by step, and remembers what is live in between."""

    def __init__(self) -> None:
        self._held: dict[Block, int] = {}
        """Each live block's size, as far as the log has been added up."""
        self._mark = Mark(step=0, phase="start", counters=None)
        """The latest mark, which says whose the next events are."""
        self._highest: dict[tuple[Phase, Side], int] = {}

    def add(self, events: list[Event], is_whole_step: bool) -> StepMemory:
        """Sums up `events`, which follow those of the last call and end with a mark."""
        held_before = dict(self._held)
        has_start_up = self._mark.phase == "start"
        spans, timeline, records = self._follow_totals(events)
        peaks = self._follow_blocks(events, records)
        change = None
        if is_whole_step and not has_start_up:
            gained = _by_origin(self._held)
            gained.subtract(_by_origin(held_before))
            change = _largest(gained)
        return StepMemory(spans=spans, peaks=peaks, timeline=timeline, change=change)

    def _follow_totals(self, events: list[Event]) -> tuple[list[Span], list[Moment], _Records]:
        totals = _Totals(self._held)
        spans: dict[tuple[int, Phase], Span] = {}
        timeline: list[Moment] = []
        records: _Records = {}
        mark_count = sum(isinstance(event, Mark) for event in events)
        # A phase's first moment is what it begins with, and then each event gives one.
        moments: list[Moment] = []
        for index, event in enumerate(events):
            if not moments:
                moments.append(self._observe(totals, records, events_done=index))
            if isinstance(event, Mark):
                # With gradient accumulation a phase comes several times in a step, and they share one span.
                key = (self._mark.step, self._mark.phase)
                spans[key] = _span(moments, ending=event, earlier=spans.get(key))
                if self._mark.step <= DRAWN_STEPS:
                    share = min(MOST_MOMENTS_IN_A_PHASE, MOMENTS_IN_A_STEP // mark_count)
                    timeline += _thinned(moments, max(1, share))
                self._mark = event
                moments = []
            else:
                totals.add(*event)
                moments.append(self._observe(totals, records, events_done=index + 1))
        return list(spans.values()), timeline, records

    def _observe(self, totals: _Totals, records: _Records, events_done: int) -> Moment:
        """Returns this moment, and enters it in `records` if it is the highest that its phase has had."""
        phase = self._mark.phase
        for side, size in zip(SIDES, (sum(totals.device), totals.host), strict=True):
            if size > self._highest.get((phase, side), 0):
                self._highest[phase, side] = size
                records[phase, side] = events_done
        return Moment(step=self._mark.step, phase=phase, device=totals.device.copy(), host=totals.host)

    def _follow_blocks(self, events: list[Event], records: _Records) -> list[Peak]:
        """Brings `_held` up to date, and stops at each record on the way to describe it."""
        peaks = []
        done = 0
        for phase, side in sorted(records, key=records.__getitem__):
            end = records[phase, side]
            self._apply(events[done:end])
            done = end
            peaks.append(self._peak(phase, side))
        self._apply(events[done:])
        return peaks

    def _apply(self, events: list[Event]) -> None:
        for event in events:
            if not isinstance(event, Mark):
                block, change = event
                size = self._held.pop(block, 0) + change
                if size:
                    self._held[block] = size

    def _peak(self, phase: Phase, side: Side) -> Peak:
        on_side = {origin: size for origin, size in _by_origin(self._held).items() if origin.side == side}
        kinds = dict.fromkeys(KINDS, 0)
        for origin, size in on_side.items():
            kinds[KINDS[origin.kind]] += size
        return Peak(phase=phase, side=side, kinds=kinds, lines=_largest(on_side))


def _span(moments: list[Moment], ending: Mark, earlier: Span | None) -> Span:
    """Sums a phase up. `earlier` is the span of the same phase in the step's earlier micro-batches."""
    device_peak = max(sum(moment["device"]) for moment in moments)
    host_peak = max(moment["host"] for moment in moments)
    last = moments[-1]
    return Span(
        step=last["step"],
        phase=last["phase"],
        device_peak=max(earlier["device_peak"] if earlier else 0, device_peak),
        host_peak=max(earlier["host_peak"] if earlier else 0, host_peak),
        device_end=sum(last["device"]),
        host_end=last["host"],
        counters=ending.counters,
    )


def _thinned(moments: list[Moment], count: int) -> list[Moment]:
    """Keeps the highest of each of `count` equal parts, so that no peak is lost, and then the last moment."""
    part_size = -(-len(moments) // count)  # This rounds up.
    parts = [moments[start : start + part_size] for start in range(0, len(moments), part_size)]
    highest = [max(part, key=lambda moment: sum(moment["device"])) for part in parts]
    return [*highest, moments[-1]]


def _by_origin(held: Mapping[Block, int]) -> Counter[_Origin]:
    totals: Counter[_Origin] = Counter()
    for block, size in held.items():
        side: Side = "device" if block.on_device else "host"
        totals[_Origin(block.line, block.kind, side)] += size
    return totals


def _largest(totals: Mapping[_Origin, int]) -> list[Allocated]:
    """Lists the lines with the most bytes. In a change, a loss ranks as high as a gain."""
    ranked = sorted(totals, key=lambda origin: -abs(totals[origin]))[:MOST_LINES]
    return [
        Allocated(
            file=origin.line.file,
            line=origin.line.number,
            function=origin.line.function,
            kind=KINDS[origin.kind],
            side=origin.side,
            bytes=totals[origin],
        )
        for origin in ranked
        if totals[origin]
    ]
