"""The largest value that each module makes, forward and backward, which traces a NaN to where it is born."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.recording import Quantity, Resolution, Step, Trace
from dsrepro.worker.measures import first_float
from dsrepro.worker.probes.calls import around_modules, is_wrapper
from dsrepro.worker.transfers import Reading

# MERGED: (was peaks.py) The largest value that each module makes, forward and backward, which traces a NaN
# MERGED: to where it is born.


STEPS_KEPT, MODULES_KEPT = 8, 5
# Forward passes that no backward pass follows must not pile up.
MOST_PENDING = 50_000
# A tensor of up to so many elements may be kept until its forward pass ends.
LARGEST_KEPT = 1 << 16
PASSES: tuple[Quantity, Quantity] = ("loss", "gradient")
Owner = tuple[int, str] | None
"""A module's identity and class, which do not keep it alive. None is the script's own code."""
Stretch = tuple[list[Owner], Reading]
"""Who made some tensors, and the least and greatest element of each."""


@dataclass
class _Seen:
    tensor: weakref.ref[Tensor]
    version: int
    reader: Owner
    """Whose backward pass makes its gradient."""
    is_shared: bool = False


class Peaks:
    def __init__(self) -> None:
        self._calls: list[Owner] = []
        self._seen: dict[int, _Seen] = {}
        self._pending: dict[Quantity, tuple[list[Owner], list[Tensor]]] = {each: ([], []) for each in PASSES}
        self._settled: dict[Quantity, list[Stretch]] = {each: [] for each in PASSES}
        self._earlier: deque[tuple[int, dict[Quantity, list[Stretch]]]] = deque(maxlen=STEPS_KEPT)
        self._glances: list[tuple[Owner, Tensor, int]] = []
        self._is_outline = False
        self._in_fp16: set[Owner] = set()
        """These have made a tensor of that type."""
        self.greatest = 0.0
        """This is the largest value of the latest step's forward passes."""
        self.is_recomputing = False
        """Checkpointing repeats forward passes, whose gradients count and whose values were seen."""

    @contextmanager
    def open(self) -> Iterator[None]:
        """For our own loop, which runs nothing but its step meanwhile."""

        def enter(module: nn.Module, inputs: Any) -> bool:
            self.is_recomputing = torch._C._current_graph_task_id() >= 0
            if not is_wrapper(module):
                self.enter(module, inputs)
            return not is_wrapper(module)

        undo = around_modules(enter, lambda module, outputs: self.leave(outputs))
        try:
            yield
        finally:
            undo()

    def enter(self, module: nn.Module, inputs: Any) -> None:
        caller = self._calls[-1] if self._calls else None
        own = id(module), type(module).__name__
        if caller is None:
            self._limit_pending()
        if (tensor := first_float(inputs)) is not None and not (seen := self._see(tensor, caller)).is_shared:
            seen.is_shared = seen.reader != caller
            seen.reader = caller if seen.is_shared else own
        self._calls.append(own)

    def leave(self, outputs: Any) -> None:
        module = self._calls.pop()
        if (tensor := first_float(outputs)) is not None and (
            seen := self._see(tensor, module)
        ).reader == module:
            seen.reader = self._calls[-1] if self._calls else None

    def glance(self, module: nn.Module | None, value: Any) -> None:
        """This is the cheap way, in place of `enter` and `leave`. It sees no gradient.

        `module` is what gave the value, or None for the model's input. Small tensors are read together later.
        """
        self._is_outline = True
        tensor = None if self.is_recomputing else first_float(value)
        if tensor is None:
            return
        owner = None if module is None else (id(module), type(module).__name__)
        if tensor.numel() > LARGEST_KEPT:
            self.read_glances()
            self._note("loss", owner, tensor)
        else:
            # An attention mask holds minus infinity on purpose.
            kept = tensor if tensor.requires_grad else tensor.nan_to_num(math.nan, math.inf, 0)
            self._glances.append((owner, kept, kept._version))

    def read_glances(self) -> None:
        """This comes as the forward pass ends. What has been overwritten since is no longer its module's."""
        glances = [(owner, tensor) for owner, tensor, version in self._glances if tensor._version == version]
        self._glances = []
        self._limit_pending()
        if not glances:
            return
        with torch.no_grad():
            peaks = torch._foreach_norm([tensor for _, tensor in glances], math.inf)
        owners, ends = self._pending["loss"]
        for (owner, _), peak in zip(glances, peaks, strict=True):
            owners.append(owner)
            ends += peak, peak

    def settle(self) -> None:
        """After a backward pass. It leaves the values on their device, so that nothing waits."""
        for quantity, (owners, ends) in self._pending.items():
            if owners:
                self._settled[quantity].append((owners, Reading(ends)))
        self._pending, self._seen = {each: ([], []) for each in PASSES}, {}

    def forget(self) -> None:
        """This is for passes that belong to no step, which would otherwise pile up."""
        self._settled = {each: [] for each in PASSES}

    def end_step(self, step: int, lost: Quantity | None, names: Mapping[int, str]) -> Trace | None:
        """`lost` is the first quantity that is not finite in this step. `names` are by identity."""
        self.settle()
        now, self._settled = self._settled, {each: [] for each in PASSES}
        trace = self._trace(now, lost, lambda owner: names.get(*owner)) if lost else None
        if trace and self._is_outline:
            trace["is_outline"] = True
        self._is_outline = False
        self._earlier.append((step, now))
        # The least values are left out, since a mask holds the least number of its type.
        self.greatest = max((float(ends.values()[1::2].max()) for _, ends in now["loss"]), default=0.0)
        return trace

    def _limit_pending(self) -> None:
        if max(len(owners) for owners, _ in self._pending.values()) > MOST_PENDING:
            self._pending, self._seen = {each: ([], []) for each in PASSES}, {}

    def _see(self, tensor: Tensor, maker: Owner) -> _Seen:
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != tensor._version:
            seen = self._seen[id(tensor)] = _Seen(weakref.ref(tensor), tensor._version, maker)
            if not self.is_recomputing:
                self._note("loss", maker, tensor)
            if tensor.grad_fn:
                tensor.register_hook(torch.utils.hooks.unserializable_hook(partial(self._on_gradient, seen)))
        return seen

    def _on_gradient(self, seen: _Seen, gradient: Tensor | None) -> None:
        if first_float(gradient) is not None and gradient is not None:
            self._note("gradient", seen.reader, gradient)

    def _note(self, quantity: Quantity, owner: Owner, tensor: Tensor) -> None:
        owners, ends = self._pending[quantity]
        owners.append(owner)
        if tensor.dtype == torch.float16:
            self._in_fp16.add(owner)
        least, greatest = torch.aminmax(tensor.detach())
        # An attention mask holds minus infinity on purpose.
        may_be_a_mask = quantity == "loss" and torch.is_grad_enabled() and not tensor.requires_grad
        ends += least.nan_to_num(math.nan, math.inf, 0) if may_be_a_mask else least, greatest

    def _trace(
        self, now: dict[Quantity, list[Stretch]], lost: Quantity, name_of: Callable[[tuple[int, str]], str]
    ) -> Trace:
        # A NaN in the forward pass can leave the loss finite, and still reach the gradient.
        for quantity in PASSES[: PASSES.index(lost) + 1] if lost in PASSES else ():
            for stretch in now[quantity]:
                made = list(_peaks([stretch]))
                first = next((place for place, (_, peak) in enumerate(made) if not math.isfinite(peak)), None)
                if first is None or (quantity != lost and self._was_harmless(made[first][0])):
                    continue
                owner = next((each for each, _ in made[first:] if each is not None), None)
                trace: Trace = {
                    "quantity": quantity,
                    "module": None if owner is None else name_of(owner),
                    "is_given": made[first][0] is None,
                    "by_step": self._history(made[first][0], quantity),
                    "by_module": [(name_of(each), peak) for each, peak in made[:first] if each is not None][
                        -MODULES_KEPT:
                    ],
                }
                maker, peak = made[first]
                if maker is not None and maker in self._in_fp16:
                    trace["in_fp16"] = "infinite" if math.isinf(peak) else "nan"
                return trace
        return {"quantity": lost, "module": None, "is_given": False, "by_step": [], "by_module": []}

    def _earlier_peaks(self, owner: Owner, quantity: Quantity) -> dict[int, list[float]]:
        """These go by step, for the steps that saw the owner."""
        peaks = {
            step: [peak for each, peak in _peaks(stretches[quantity]) if each == owner]
            for step, stretches in self._earlier
        }
        return {step: own for step, own in peaks.items() if own}

    def _history(self, owner: Owner, quantity: Quantity) -> list[tuple[int, float]]:
        peaks = self._earlier_peaks(owner, quantity)
        return [(step, max(own)) for step, own in peaks.items() if all(map(math.isfinite, own))]

    def _was_harmless(self, owner: Owner) -> bool:
        """Some models clamp what overflows. With no earlier step to go by, the loss is believed."""
        seen = self._earlier_peaks(owner, "loss")
        return not seen or len(self._history(owner, "loss")) < len(seen)


def owner_of_lost(quantity: Quantity, gradients: list[str], weights: list[str]) -> str | None:
    """Where no module's output shows it, this goes by the tensors whose gradient or weight is not finite."""
    # A backward pass meets the last tensor first.
    names = {"gradient": gradients[::-1], "update": weights}.get(quantity, [])
    return next((name.rpartition(".")[0] or name for name in names), None)


def _peaks(stretches: list[Stretch]) -> Iterator[tuple[Owner, float]]:
    for owners, ends in stretches:
        yield from zip(owners, np.abs(ends.values()).reshape(-1, 2).max(1).tolist(), strict=True)


# MERGED: (was outline.py) Chooses the modules whose largest values a step keeps, so that tracing a NaN does
# MERGED: not slow a fast step.  Looking at a module costs the host about as much as a small one's own work.
# MERGED: So a model with many is mostly seen in outline, by what its layers give in the forward pass. It is
# MERGED: seen whole where there is reason or time.


# An outline has this many modules, or one in so many if that is more.
SMALLEST_LIMIT = 48
ONE_IN = 8
# Every module is looked at if that, at the cost of one, takes under this share of a step.
MILLISECONDS_A_MODULE = 0.05
SHARE_OF_A_STEP = 0.01
# Values that have grown by this factor may be on their way to an overflow.
GROWTH = 2


class TracedModules:
    def __init__(self, roots: Iterable[nn.Module], resolution: Resolution) -> None:
        models = list(roots)
        self._modules = len({id(module) for model in models for module in model.modules()})
        self._outline = outline_of(models, max(SMALLEST_LIMIT, self._modules // ONE_IN))
        self._whole_until = resolution["first_steps"] or math.inf
        self._greatest = 0.0
        self._has_lost = False

    def for_step_after(self, row: Step, greatest: float) -> frozenset[int] | None:
        """Gives the modules by identity, or None for all. `greatest` is the largest value in `row`'s step."""
        assert row["script"]
        step = row["step"]
        was_loaded = row["detail"] and row["detail"]["was_loaded"]
        # Only the first NaN is traced, so what comes after it is no reason to look closer.
        self._has_lost |= bool(row["non_finite"])
        if was_loaded or (not self._has_lost and (row["skipped"] or greatest > GROWTH * self._greatest)):
            self._whole_until = max(self._whole_until, step + STEPS_KEPT)
        if step < self._whole_until or self._modules <= SMALLEST_LIMIT:
            self._greatest = max(self._greatest, greatest)
            return None
        cost = MILLISECONDS_A_MODULE * self._modules * row["script"]["micro_batches"]
        return None if cost < SHARE_OF_A_STEP * sum(row["script"]["ms"][:-1]) else self._outline


def outline_of(roots: list[nn.Module], limit: int) -> frozenset[int]:
    """This takes the tree of modules level by level, while they fit."""
    outline: set[int] = set()
    level = roots
    while level and len(outline) + len(level) <= limit:
        outline.update(map(id, level))
        level = [child for module in level for child in module.children()]
    room = limit - len(outline)
    if room > limit // 2:
        # One long row of layers would otherwise leave little but the model itself.
        outline.update(map(id, level[:: math.ceil(len(level) / room) or 1]))
    return frozenset(outline)
