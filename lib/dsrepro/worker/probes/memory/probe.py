"""Follows a process's tensors through start-up and every step. It finds the phases itself, in any loop."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dsrepro.contract.memory import (
    KINDS,
    SIDES,
    Allocated,
    Assumption,
    Counters,
    Moment,
    Outlook,
    Peak,
    Phase,
    Side,
    Span,
    StepMemory,
)
from dsrepro.worker.probes.calls import around_modules, is_wrapper, wrap
from dsrepro.worker.probes.memory import leaks, sides
from dsrepro.worker.probes.memory.blocks import Block, BlockTracker, Event, Line, Mark
from dsrepro.worker.probes.memory.gathers import Gathers, SiteOf
from dsrepro.worker.probes.memory.leaks import Leaks
from dsrepro.worker.probes.memory.reserve import EMPTY_CACHE, Request, most_reserved

# MERGED: (was tally.py) Turns the log of blocks that were made and freed into peaks, a timeline and what
# MERGED: grew.


DRAWN_STEPS, MOMENTS_IN_A_STEP, MOST_LINES = 3, 120, 24
ByLine = Counter[tuple[Line, int, Side]]


class Tally:
    def __init__(self) -> None:
        self._held: dict[Block, int] = {}
        self._mark = Mark(0, "start", None)
        self._highest: dict[tuple[Phase, Side], int] = {}

    def add(self, events: list[Event], is_whole_step: bool) -> StepMemory:
        """`events` end with a mark, and follow those of the last call."""
        before, is_first = dict(self._held), self._mark.phase == "start"
        spans, timeline, tops = self._follow(events)
        peaks = []
        self._held, done = dict(before), 0
        for (phase, side), end in sorted(tops.items(), key=lambda top: top[1]):
            self._apply(events[done:end])
            done = end
            peaks.append(self._peak(phase, side))
        self._apply(events[done:])
        change = _by_line(self._held)
        change.subtract(_by_line(before))
        told = _largest(change) if is_whole_step and not is_first else None
        return StepMemory(spans=spans, peaks=peaks, timeline=timeline, change=told)

    def _follow(self, events: list[Event]) -> tuple[list[Span], list[Moment], dict[tuple[Phase, Side], int]]:
        """Also gives, for each phase that rose higher than ever, how many events lead up to that."""
        kinds, host = [0] * len(KINDS), 0
        for block, size in self._held.items():
            if block.on_device:
                kinds[block.kind] += size
            else:
                host += size
        spans: dict[tuple[int, Phase], Span] = {}
        timeline: list[Moment] = []
        tops: dict[tuple[Phase, Side], int] = {}
        marks = [place for place, event in enumerate(events) if isinstance(event, Mark)]
        for first, last in zip([-1, *marks], marks, strict=False):
            step, phase = self._mark.step, self._mark.phase
            moments = []
            for place in range(first, last):
                if place > first and not isinstance(event := events[place], Mark):
                    if event[0].on_device:
                        kinds[event[0].kind] += event[1]
                    else:
                        host += event[1]
                for side, size in zip(SIDES, (sum(kinds), host), strict=True):
                    if size > self._highest.get((phase, side), 0):
                        self._highest[phase, side], tops[phase, side] = size, place + 1
                moments.append(Moment(step=step, phase=phase, device=kinds.copy(), host=host))
            ending = events[last]
            assert isinstance(ending, Mark)
            self._mark = ending
            spans[step, phase] = _span(moments, ending, spans.get((step, phase)))
            if step <= DRAWN_STEPS:
                timeline += _thinned(moments, max(1, min(30, MOMENTS_IN_A_STEP // len(marks))))
        return list(spans.values()), timeline, tops

    def _apply(self, events: list[Event]) -> None:
        for event in events:
            if not isinstance(event, Mark):
                block, change = event
                if size := self._held.pop(block, 0) + change:
                    self._held[block] = size

    def _peak(self, phase: Phase, side: Side) -> Peak:
        lines = Counter({key: size for key, size in _by_line(self._held).items() if key[2] == side})
        kinds = dict.fromkeys(KINDS, 0)
        for (_, kind, _), size in lines.items():
            kinds[KINDS[kind]] += size
        return Peak(phase=phase, side=side, kinds=kinds, lines=_largest(lines))


def _span(moments: list[Moment], ending: Mark, earlier: Span | None) -> Span:
    last = moments[-1]
    return Span(
        step=last["step"],
        phase=last["phase"],
        device_peak=max(earlier["device_peak"] if earlier else 0, *(sum(each["device"]) for each in moments)),
        host_peak=max(earlier["host_peak"] if earlier else 0, *(each["host"] for each in moments)),
        device_end=sum(last["device"]),
        host_end=last["host"],
        counters=ending.counters,
    )


def _thinned(moments: list[Moment], count: int) -> list[Moment]:
    """The highest of each of `count` equal parts, so that no peak is lost, and then the last."""
    size = -(-len(moments) // count)
    parts = [moments[start : start + size] for start in range(0, len(moments), size)]
    return [*(max(part, key=lambda each: sum(each["device"])) for part in parts), moments[-1]]


def _by_line(held: Mapping[Block, int]) -> ByLine:
    totals: ByLine = Counter()
    for block, size in held.items():
        totals[block.line, block.kind, "device" if block.on_device else "host"] += size
    return totals


def _largest(totals: ByLine) -> list[Allocated]:
    ranked = sorted(totals.items(), key=lambda item: -abs(item[1]))[:MOST_LINES]
    return [
        Allocated(file=at.file, line=at.number, function=at.function, kind=KINDS[kind], side=side, bytes=size)
        for (at, kind, side), size in ranked
        if size
    ]


# MERGED: (was probe.py) Follows a process's tensors through start-up and every step. It finds the phases
# MERGED: itself, in any loop.


_ENGINE_PHASES: dict[str, Phase] = {
    "backward": "backward",
    "_take_model_step": "step",
    "save_checkpoint": "save",
    "save_16bit_model": "save",
}


class MemoryProbe:
    """A phase lasts until the next begins. Its taps stay for the rest of the process's life."""

    def __init__(
        self, has_accelerator: bool, hand_over: Callable[[StepMemory], None], most_steps: int | None = None
    ) -> None:
        self._most_steps = most_steps
        self.blocks, self._tally = BlockTracker(has_accelerator), Tally()
        self._leaks = Leaks(self.blocks)
        self._gathers: Gathers | None = None
        self._has_accelerator, self._hand_over = has_accelerator, hand_over
        self._step, self._has_updated, self._depth = 0, True, 0
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def start(self) -> None:
        self.blocks.follow_resizing()
        if not self._has_accelerator:
            sides.keep_sides_apart(self.blocks)
        around_modules(self._enter_module, self._leave_module)
        torch.autograd.backward = self._as_phase("backward", torch.autograd.backward)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(lambda optimizer, *given: self._name_all())
        self.blocks.__enter__()

    def count_gathers(self, site_of: SiteOf) -> None:
        """This comes before `follow_deepspeed`. `site_of` names the calls that frames stand for."""
        self._gathers = Gathers(self.blocks, site_of)

    def follow_deepspeed(self, deepspeed: Any, capacity: int | None = None) -> None:
        """Its engine works before autograd's backward begins, and around the optimizer's step."""
        # A dispatch mode imports this at its first operator, which fails within an older zero.Init.
        import_module("torch._dynamo")
        engine = deepspeed.DeepSpeedEngine
        for name in _ENGINE_PHASES.keys() & vars(engine).keys():
            setattr(engine, name, self._as_phase(_ENGINE_PHASES[name], vars(engine)[name]))
        wrap(engine, "__init__", self._build_engine)
        wrap(engine, "destroy", self._destroy_engine)
        # The oldest releases have no ZeRO-3.
        if self._gathers and hasattr(deepspeed, "zero"):
            self._gathers.follow(deepspeed.zero.Init)
        if self._has_accelerator:
            return
        accelerator = sides.name_the_device(self.blocks)
        # The capacity decides what DeepSpeed dares to do on the device.
        if capacity:
            accelerator.total_memory = lambda _, device_index=None: capacity
            accelerator.available_memory = lambda _, device_index=None: capacity - self.blocks.device_bytes()

    def keep_requests(self, has_deepspeed: bool) -> None:
        """Keeps what `outlook` replays. DeepSpeed empties the allocator's cache while it starts."""
        requests: list[Request] = []
        self.blocks.requests = requests
        if has_deepspeed:
            accelerator: Any = type(sys.modules["deepspeed.accelerator"].get_accelerator())
            accelerator.empty_cache = lambda self: requests.append(EMPTY_CACHE)

    def outlook(self, assumptions: set[Assumption]) -> Outlook:
        wrappers = [vars(model).get("optimizer") for model in self._models if is_wrapper(model)]
        owners = [leaks.rank_of_largest_piece(wrapper) for wrapper in wrappers]
        return Outlook(
            reserved=most_reserved(self.blocks.requests or []),
            rank_of_largest_piece=next((rank for rank in owners if rank is not None), None),
            assumptions=sorted(assumptions),
        )

    def finish(self) -> None:
        """Hands over the rest, and counts no more."""
        self._flush(is_whole_step=False)
        self.blocks.is_on = False

    def _flush(self, is_whole_step: bool) -> None:
        if not self.blocks.is_on:
            return
        self._mark(self.blocks.phase)
        events = self.blocks.events
        # Another thread may free a block at any moment.
        count = max(place for place, event in enumerate(events) if isinstance(event, Mark)) + 1
        taken, events[:count] = events[:count], []
        stretch = self._tally.add(taken, is_whole_step)
        gathered = self._gathers.take_records() if self._gathers else []
        if gathered:
            stretch["gathered"] = gathered
        # The search meets every kind of object that a script has, and must never end its training.
        with suppress(Exception):
            self._add_leaks(stretch, is_last=not is_whole_step)
        self._hand_over(stretch)

    def _add_leaks(self, stretch: StepMemory, is_last: bool) -> None:
        holders = self._leaks.holders_after(stretch["change"] or [])
        if holders:
            stretch["holders"] = holders
        left_over = self._leaks.left_over() if is_last else None
        if left_over:
            stretch["left_over"] = left_over

    def _build_engine(self, build: Callable[..., None], engine: Any, *given: Any, **named: Any) -> None:
        build(engine, *given, **named)
        self._leaks.note_engine(engine)
        if self._gathers:
            with suppress(Exception):
                self._gathers.note_engine(engine)

    def _destroy_engine(self, destroy: Callable[..., None], engine: Any, *given: Any, **named: Any) -> None:
        self._leaks.note_destroyed(engine)
        destroy(engine, *given, **named)

    def _enter_module(self, module: nn.Module, inputs: Any) -> bool:
        if self._depth or next(module.parameters(), None) is None:
            return False
        self._models.add(module)
        if not torch.is_grad_enabled():
            self._begin("evaluation" if self._step else "start")
        else:
            if self._has_updated:
                if self._step == self._most_steps:
                    self.finish()
                elif self._step:
                    self._flush(is_whole_step=True)
                self._step, self._has_updated = self._step + 1, False
            self._begin("forward")
        self._depth += 1
        return True

    def _leave_module(self, module: nn.Module, outputs: Any) -> None:
        self._depth -= 1

    def _as_phase(self, phase: Phase, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def in_phase(*given: Any, **named: Any) -> Any:
            if given and isinstance(given[0], nn.Module):
                self._models.add(given[0])
            if not self._depth:
                self._begin(phase)
            self._depth += 1
            try:
                return function(*given, **named)
            finally:
                self._depth -= 1
                self._name_all()

        return in_phase

    def _before_update(self, optimizer: Optimizer, *given: Any) -> None:
        self._optimizers.add(optimizer)
        if self._step and not self._depth:  # Some releases step while they start.
            self._begin("step")
        self._name_all()

    def _begin(self, phase: Phase) -> None:
        self._has_updated |= phase == "step"
        if phase != self.blocks.phase and self.blocks.is_on:
            self._mark(phase)

    def _mark(self, phase: Phase) -> None:
        self._name_all()
        self.blocks.phase = phase
        self.blocks.events.append(Mark(self._step, phase, self._counters()))

    def _name_all(self) -> None:
        if not self.blocks.is_on:
            return
        for model in list(self._models):
            leaks.name_model(self.blocks, model)
            wrapper = vars(model).get("optimizer") if is_wrapper(model) else None
            if wrapper is not None and type(wrapper).__module__.startswith("deepspeed.runtime"):
                leaks.name_wrapper(self.blocks, wrapper)
        for optimizer in list(self._optimizers):
            if not type(optimizer).__module__.startswith("accelerate."):
                leaks.name_optimizer(self.blocks, optimizer)

    def _counters(self) -> Counters | None:
        if not (self._has_accelerator and torch.cuda.is_initialized()):
            return None
        return Counters(
            allocated=torch.cuda.memory_allocated(),
            most_allocated=torch.cuda.max_memory_allocated(),
            most_reserved=torch.cuda.max_memory_reserved(),
        )
