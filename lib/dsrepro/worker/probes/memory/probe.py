"""Which step and phase is the process in, as its tensors are made and freed?

`MemoryProbe` serves both our own loop and a watched script, so nobody tells it where a step begins. It finds
that out by wrapping torch and DeepSpeed:

    forward      An outermost module with weights is called. After an update, that also begins a step.
    evaluation   The same, with gradients off.
    backward     `torch.autograd.backward`, or the engine's `backward`.
    step         An optimizer's `step`, or the engine's `_take_model_step`.
    save         The engine's `save_checkpoint` or `save_16bit_model`.

A phase lasts until the next begins. At each change, the probe labels the live tensors by kind and puts a mark
into the tracker's log. As each step begins, it hands over a `StepMemory` of the one before.
"""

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

from dsrepro.contract.memory import Assumption, Counters, Outlook, Phase, StepMemory
from dsrepro.worker.probes.calls import around_modules, is_deepspeed_engine, wrap
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.memory.blocks import (
    BlockTracker,
    Mark,
    label_model,
    label_optimizer,
    label_optimizer_wrapper,
)
from dsrepro.worker.probes.memory.gathers import Gathers, SiteOf
from dsrepro.worker.probes.memory.leaks import Leaks
from dsrepro.worker.probes.memory.reserve import EMPTY_CACHE, Request, most_reserved
from dsrepro.worker.probes.memory.tally import Tally

# DeepSpeed's engine works before autograd's backward begins, and around the optimizer's step. So its own
# methods begin those phases.
_ENGINE_PHASES: dict[str, Phase] = {
    "backward": "backward",
    "_take_model_step": "step",
    "save_checkpoint": "save",
    "save_16bit_model": "save",
}


class MemoryProbe:
    """Follows a process's tensors from `start` until `finish`, or until `most_steps` steps are over.

    Its wrappers stay for the rest of the process's life.
    """

    def __init__(
        self, has_accelerator: bool, hand_over: Callable[[StepMemory], None], most_steps: int | None = None
    ) -> None:
        self._has_accelerator = has_accelerator
        self._hand_over = hand_over
        self._most_steps = most_steps
        self.blocks = BlockTracker(has_accelerator)
        self._tally = Tally()
        self._leaks = Leaks(self.blocks)
        self._gathers: Gathers | None = None
        self._step = 0
        self._has_updated = True
        """Whether the next forward pass begins a step, and is not just another micro-batch."""
        self._depth = 0
        """How many of the calls that can begin a phase are running. Only the outermost does begin one."""
        # The probe must not be what keeps a model or an optimizer alive.
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def start(self) -> None:
        """Wraps torch, and begins to count."""
        self.blocks.follow_resizing()
        if not self._has_accelerator:
            sides.keep_sides_apart(self.blocks)
        around_modules(self._enter_module, self._leave_module)
        torch.autograd.backward = self._as_phase("backward", torch.autograd.backward)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(lambda optimizer, *args: self._label_all())
        self.blocks.__enter__()

    def count_gathers(self, site_of: SiteOf) -> None:
        """Also counts ZeRO-3's gathered weights. Call it before `follow_deepspeed`."""
        self._gathers = Gathers(self.blocks, site_of)

    def follow_deepspeed(self, deepspeed: Any, capacity: int | None = None) -> None:
        """Wraps DeepSpeed, once it is imported. On a CPU, it is told that the device has `capacity` bytes."""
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
        """Keeps what a device's allocator would be asked for, which `outlook` replays."""
        requests: list[Request] = []
        self.blocks.requests = requests
        # DeepSpeed empties the allocator's cache while it starts.
        if has_deepspeed:
            accelerator: Any = type(sys.modules["deepspeed.accelerator"].get_accelerator())
            accelerator.empty_cache = lambda self: requests.append(EMPTY_CACHE)

    def outlook(self, assumptions: set[Assumption]) -> Outlook:
        """Returns what a hollow run that has ended can tell beyond its own tensors."""
        wrappers = [vars(model).get("optimizer") for model in self._models if is_deepspeed_engine(model)]
        ranks = [_rank_of_largest_piece(wrapper) for wrapper in wrappers]
        return Outlook(
            reserved=most_reserved(self.blocks.requests or []),
            rank_of_largest_piece=next((rank for rank in ranks if rank is not None), None),
            assumptions=sorted(assumptions),
        )

    def finish(self) -> None:
        """Hands over the rest, and counts no more."""
        self._end_step(is_last=True)
        self.blocks.is_on = False

    def _enter_module(self, module: nn.Module, inputs: Any) -> bool:
        # A module with no weights, such as a loss, is not the model.
        if self._depth or next(module.parameters(), None) is None:
            return False
        self._models.add(module)
        if torch.is_grad_enabled():
            if self._has_updated:
                self._begin_step()
            self._begin_phase("forward")
        else:
            self._begin_phase("evaluation" if self._step else "start")
        self._depth += 1
        return True

    def _leave_module(self, module: nn.Module, outputs: Any) -> None:
        self._depth -= 1

    def _as_phase(self, phase: Phase, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that a call of it begins `phase`."""

        @wraps(function)
        def in_phase(*args: Any, **kwargs: Any) -> Any:
            # For a method of the engine, the first argument is the engine.
            if args and isinstance(args[0], nn.Module):
                self._models.add(args[0])
            if not self._depth:
                self._begin_phase(phase)
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self._label_all()

        return in_phase

    def _before_update(self, optimizer: Optimizer, *args: Any) -> None:
        self._optimizers.add(optimizer)
        # Some releases step while they start, which stays part of start-up.
        if self._step and not self._depth:
            self._begin_phase("step")
        self._label_all()

    def _build_engine(self, build: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        build(engine, *args, **kwargs)
        self._leaks.note_engine(engine)
        if self._gathers:
            with suppress(Exception):
                self._gathers.note_engine(engine)

    def _destroy_engine(self, destroy: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        self._leaks.note_destroyed(engine)
        destroy(engine, *args, **kwargs)

    def _begin_step(self) -> None:
        # Start-up is not handed over by itself, but with the first step.
        if self._step == self._most_steps:
            self.finish()
        elif self._step:
            self._end_step(is_last=False)
        self._step += 1
        self._has_updated = False

    def _begin_phase(self, phase: Phase) -> None:
        if phase == "step":
            self._has_updated = True
        if phase != self.blocks.phase and self.blocks.is_on:
            self._mark(phase)

    def _mark(self, phase: Phase) -> None:
        self._label_all()
        self.blocks.phase = phase
        self.blocks.events.append(Mark(self._step, phase, self._counters()))

    def _end_step(self, is_last: bool) -> None:
        """Adds up the log so far, and hands the result over."""
        if not self.blocks.is_on:
            return
        self._mark(self.blocks.phase)
        log = self.blocks.events
        # Another thread may free a block at any moment. What comes after the last mark is left for later.
        count = max(index for index, event in enumerate(log) if isinstance(event, Mark)) + 1
        events = log[:count]
        del log[:count]
        memory = self._tally.add(events, is_whole_step=not is_last)
        gathered = self._gathers.take_records() if self._gathers else []
        if gathered:
            memory["gathered"] = gathered
        # The search meets every kind of object that a script has, and must never end its training.
        with suppress(Exception):
            self._add_leaks(memory, is_last)
        self._hand_over(memory)

    def _add_leaks(self, memory: StepMemory, is_last: bool) -> None:
        holders = self._leaks.holders_after(memory["change"] or [])
        if holders:
            memory["holders"] = holders
        left_over = self._leaks.left_over() if is_last else None
        if left_over:
            memory["left_over"] = left_over

    def _label_all(self) -> None:
        """Labels what the models and optimizers hold now. A gradient may be gone again by the next mark."""
        if not self.blocks.is_on:
            return
        for model in list(self._models):
            label_model(self.blocks, model)
            wrapper = vars(model).get("optimizer") if is_deepspeed_engine(model) else None
            if wrapper is not None and type(wrapper).__module__.startswith("deepspeed.runtime"):
                label_optimizer_wrapper(self.blocks, wrapper)
        for optimizer in list(self._optimizers):
            # accelerate's optimizers only wrap another, which is seen by itself.
            if not type(optimizer).__module__.startswith("accelerate."):
                label_optimizer(self.blocks, optimizer)

    def _counters(self) -> Counters | None:
        if not (self._has_accelerator and torch.cuda.is_initialized()):
            return None
        return Counters(
            allocated=torch.cuda.memory_allocated(),
            most_allocated=torch.cuda.max_memory_allocated(),
            most_reserved=torch.cuda.max_memory_reserved(),
        )


def _rank_of_largest_piece(wrapper: Any) -> int | None:
    """Under ZeRO-1 and 2, finds the rank whose shard has the largest piece of any one tensor.

    They cut each flat group into equal shards, wherever its tensors end. They copy each piece of a gradient
    for its norm, so that rank may need the most memory.
    """
    groups = getattr(wrapper, "round_robin_bit16_groups", None)
    if not groups:
        return None
    pieces = []
    for group, shard_size in zip(groups, map(int, wrapper.partition_size), strict=True):
        start = 0
        for parameter in group:
            end = start + parameter.numel()
            first_rank = start // shard_size
            last_rank = (end - 1) // shard_size
            for rank in range(first_rank, last_rank + 1):
                piece_size = min(end, (rank + 1) * shard_size) - max(start, rank * shard_size)
                pieces.append((piece_size, rank))
            start = end
    _, rank_of_largest = max(pieces)
    return rank_of_largest
