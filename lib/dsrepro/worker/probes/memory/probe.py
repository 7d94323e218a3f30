"""Follows a process's tensors through start-up and every step. It finds the phases itself, in any loop."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dsrepro.contract.memory import Assumption, Counters, Outlook, Phase, Stretch
from dsrepro.worker.probes.calls import around_modules, is_wrapper, wrap
from dsrepro.worker.probes.memory import kinds, sides
from dsrepro.worker.probes.memory.blocks import Blocks, Mark
from dsrepro.worker.probes.memory.gathers import Gathers, SiteOf
from dsrepro.worker.probes.memory.leaks import Leaks
from dsrepro.worker.probes.memory.reserve import EMPTY_CACHE, Request, most_reserved
from dsrepro.worker.probes.memory.tally import Tally

_ENGINE_PHASES: dict[str, Phase] = {
    "backward": "backward",
    "_take_model_step": "step",
    "save_checkpoint": "save",
    "save_16bit_model": "save",
}


class MemoryProbe:
    """A phase lasts until the next begins. Its taps stay for the rest of the process's life."""

    def __init__(
        self, has_accelerator: bool, hand_over: Callable[[Stretch], None], most_steps: int | None = None
    ) -> None:
        self._most_steps = most_steps
        self.blocks, self._tally = Blocks(has_accelerator), Tally()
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
        owners = [kinds.rank_of_largest_piece(wrapper) for wrapper in wrappers]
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

    def _add_leaks(self, stretch: Stretch, is_last: bool) -> None:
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
            kinds.name_model(self.blocks, model)
            wrapper = vars(model).get("optimizer") if is_wrapper(model) else None
            if wrapper is not None and type(wrapper).__module__.startswith("deepspeed.runtime"):
                kinds.name_wrapper(self.blocks, wrapper)
        for optimizer in list(self._optimizers):
            if not type(optimizer).__module__.startswith("accelerate."):
                kinds.name_optimizer(self.blocks, optimizer)

    def _counters(self) -> Counters | None:
        if not (self._has_accelerator and torch.cuda.is_initialized()):
            return None
        return Counters(
            allocated=torch.cuda.memory_allocated(),
            most_allocated=torch.cuda.max_memory_allocated(),
            most_reserved=torch.cuda.max_memory_reserved(),
        )
