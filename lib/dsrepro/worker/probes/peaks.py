"""In which module does a NaN or an infinity first appear?

`Peaks` notes the least and the greatest element of what goes into and comes out of each module, and of the
gradients of those tensors. The notes stay on the device, and are read together when the step ends. If the
recorder then finds that the step is not finite, the first note that is not finite names the module, and the
notes of the last few steps show how its values grew. The result is a `Trace`.

Looking at a module costs the host about as much as a small module's own work. So in a watched script, a model
with many is mostly seen in outline: only its outer modules, and only in the forward pass. `TracedModules`
decides in which steps there is a reason or the time to see them all.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.recording import Quantity, Resolution, Step, Trace
from dsrepro.worker.measures import first_float
from dsrepro.worker.probes.calls import around_modules, is_deepspeed_engine
from dsrepro.worker.transfers import Reading

# A trace shows the module in so many earlier steps, and so many of the modules that ran before it.
STEPS_KEPT = 8
MODULES_KEPT = 5
# Forward passes that no backward pass follows must not pile up.
MOST_PENDING = 50_000
# In outline, a tensor of up to so many elements may be kept until its forward pass ends.
LARGEST_KEPT = 1 << 16
# The forward pass goes by the quantity "loss", and the backward pass by "gradient".
PASSES: tuple[Quantity, Quantity] = ("loss", "gradient")

# An outline has this many modules, or one in so many if that is more.
SMALLEST_LIMIT = 48
ONE_IN = 8
# Every module is looked at if that, at this cost for each, takes under this share of a step.
MILLISECONDS_A_MODULE = 0.05
SHARE_OF_A_STEP = 0.01
# Values that have grown by this factor may be on their way to an overflow.
GROWTH = 2

Owner = tuple[int, str] | None
"""A module's `id` and the name of its class, which do not keep it alive. None is the script's own code."""


@dataclass
class _SeenTensor:
    """A tensor that has gone into or come out of a module since the last backward pass."""

    tensor: weakref.ref[Tensor]
    version: int
    """A change in place raises torch's version of a tensor, which then counts as a new one."""
    reader: Owner
    """Who reads the tensor, and so whose backward pass makes its gradient."""
    is_shared: bool = False
    """Whether several modules read it. Its gradient is then a sum, and is put on their caller."""


@dataclass
class _Pending:
    """Notes on tensors, in the order in which they were made."""

    owners: list[Owner] = field(default_factory=list)
    extremes: list[Tensor] = field(default_factory=list)
    """Each owner has two: the least element, and then the greatest."""


class _Settled(NamedTuple):
    """The same notes, once their extremes have been gathered into one reading."""

    owners: list[Owner]
    extremes: Reading


class _Peak(NamedTuple):
    """The largest absolute value in one tensor."""

    owner: Owner
    value: float


_StepNotes = dict[Quantity, list[_Settled]]
"""For each kind of pass, one entry for each time that the notes were settled: as a rule, each micro-batch."""


class Peaks:
    """Keeps the extremes of each module's tensors, for this step and the last few.

    Call `enter` and `leave` around each module, or in outline `glance` after it and `read_glances` after the
    model. Then call `settle` after each backward pass, and `end_step` after the update.
    """

    def __init__(self) -> None:
        self._running: list[Owner] = []
        """The modules that are in their forward pass, outermost first."""
        self._seen: dict[int, _SeenTensor] = {}
        self._pending = {quantity: _Pending() for quantity in PASSES}
        self._settled: _StepNotes = {quantity: [] for quantity in PASSES}
        self._earlier_steps: deque[tuple[int, _StepNotes]] = deque(maxlen=STEPS_KEPT)
        self._glances: list[tuple[Owner, Tensor, int]] = []
        """Small tensors that are yet to be read, each with its version at the time."""
        self._is_outline = False
        self._in_fp16: set[Owner] = set()
        """The owners that have made a tensor in fp16."""
        self.greatest = 0.0
        """The largest value in the latest step's forward passes."""
        self.is_recomputing = False
        """Whether checkpointing repeats a forward pass. Its values were seen, but its gradients count."""

    @contextmanager
    def open(self) -> Iterator[None]:
        """Follows every module that is called. It suits our own loop, which runs only its step meanwhile."""

        def enter(module: nn.Module, inputs: Any) -> bool:
            # A forward pass within a backward pass is checkpointing's.
            self.is_recomputing = torch._C._current_graph_task_id() >= 0
            # DeepSpeed's engine hooks the model's outputs after the model has given them.
            if is_deepspeed_engine(module):
                return False
            self.enter(module, inputs)
            return True

        undo = around_modules(enter, lambda module, outputs: self.leave(outputs))
        try:
            yield
        finally:
            undo()

    def enter(self, module: nn.Module, inputs: Any) -> None:
        """Notes a module's first floating-point input. If that is new, the module's caller has made it."""
        caller = self._running[-1] if self._running else None
        callee = (id(module), type(module).__name__)
        if caller is None:
            self._limit_pending()
        tensor = first_float(inputs)
        if tensor is not None:
            seen = self._see(tensor, maker=caller)
            if not seen.is_shared:
                # If the reader is not the caller, another module has had this tensor already.
                seen.is_shared = seen.reader != caller
                seen.reader = caller if seen.is_shared else callee
        self._running.append(callee)

    def leave(self, outputs: Any) -> None:
        """Notes the first floating-point output of the innermost module, which passes to its caller."""
        module = self._running.pop()
        tensor = first_float(outputs)
        if tensor is None:
            return
        seen = self._see(tensor, maker=module)
        if seen.reader == module:
            seen.reader = self._running[-1] if self._running else None

    def glance(self, module: nn.Module | None, value: Any) -> None:
        """Notes a value in outline. This is cheaper than `enter` and `leave`, and sees no gradient.

        `module` is what gave the value, or None for the model's input. Small tensors are read together later.
        """
        self._is_outline = True
        tensor = None if self.is_recomputing else first_float(value)
        if tensor is None:
            return
        owner = None if module is None else (id(module), type(module).__name__)
        if tensor.numel() > LARGEST_KEPT:
            # The notes must stay in order, so the small tensors before it are read first.
            self.read_glances()
            self._note("loss", owner, tensor)
        else:
            # An attention mask holds minus infinity on purpose.
            kept = tensor if tensor.requires_grad else tensor.nan_to_num(math.nan, math.inf, 0)
            self._glances.append((owner, kept, kept._version))

    def read_glances(self) -> None:
        """Notes the small tensors that `glance` has kept, with one operator for them all."""
        # What has been overwritten since is no longer its module's value.
        glances = [(owner, tensor) for owner, tensor, version in self._glances if tensor._version == version]
        self._glances = []
        self._limit_pending()
        if not glances:
            return
        with torch.no_grad():
            peaks = torch._foreach_norm([tensor for _, tensor in glances], math.inf)
        pending = self._pending["loss"]
        for (owner, _), peak in zip(glances, peaks, strict=True):
            pending.owners.append(owner)
            # The largest absolute value stands for both extremes.
            pending.extremes += (peak, peak)

    def settle(self) -> None:
        """Closes the notes of a micro-batch. Their values stay on the device, so that nothing waits."""
        for quantity, pending in self._pending.items():
            if pending.owners:
                self._settled[quantity].append(_Settled(pending.owners, Reading(pending.extremes)))
        self._clear_pending()

    def forget(self) -> None:
        """Drops the settled notes. It is for passes that belong to no step, which would otherwise pile up."""
        self._settled = {quantity: [] for quantity in PASSES}

    def end_step(self, step: int, lost: Quantity | None, names: Mapping[int, str]) -> Trace | None:
        """Closes a step, and returns its trace if one is asked for.

        `lost` is the first quantity that is not finite in this step, or None to trace nothing. `names` has
        the modules' names by `id`.
        """
        self.settle()
        notes = self._settled
        self._settled = {quantity: [] for quantity in PASSES}
        trace = self._trace(notes, lost, names) if lost else None
        if trace and self._is_outline:
            trace["is_outline"] = True
        self._is_outline = False
        self._earlier_steps.append((step, notes))
        # The least values are left out, since a mask holds the least number of its type.
        greatest_by_pass = (float(settled.extremes.values()[1::2].max()) for settled in notes["loss"])
        self.greatest = max(greatest_by_pass, default=0.0)
        return trace

    def _limit_pending(self) -> None:
        if max(len(pending.owners) for pending in self._pending.values()) > MOST_PENDING:
            self._clear_pending()

    def _clear_pending(self) -> None:
        self._pending = {quantity: _Pending() for quantity in PASSES}
        self._seen = {}

    def _see(self, tensor: Tensor, maker: Owner) -> _SeenTensor:
        """Notes a tensor as `maker`'s and hooks its gradient, unless it has been seen already."""
        seen = self._seen.get(id(tensor))
        # Python may give a new tensor the `id` of one that was freed.
        if seen is None or seen.tensor() is not tensor or seen.version != tensor._version:
            seen = _SeenTensor(weakref.ref(tensor), tensor._version, maker)
            self._seen[id(tensor)] = seen
            if not self.is_recomputing:
                self._note("loss", maker, tensor)
            if tensor.grad_fn:
                # Without this mark, torch warns of the hook if the script saves the tensor.
                tensor.register_hook(torch.utils.hooks.unserializable_hook(partial(self._on_gradient, seen)))
        return seen

    def _on_gradient(self, seen: _SeenTensor, gradient: Tensor | None) -> None:
        if first_float(gradient) is not None and gradient is not None:
            self._note("gradient", seen.reader, gradient)

    def _note(self, quantity: Quantity, owner: Owner, tensor: Tensor) -> None:
        pending = self._pending[quantity]
        pending.owners.append(owner)
        if tensor.dtype == torch.float16:
            self._in_fp16.add(owner)
        least, greatest = torch.aminmax(tensor.detach())
        # An attention mask holds minus infinity on purpose.
        may_be_a_mask = quantity == "loss" and torch.is_grad_enabled() and not tensor.requires_grad
        if may_be_a_mask:
            least = least.nan_to_num(math.nan, math.inf, 0)
        pending.extremes += (least, greatest)

    def _trace(self, notes: _StepNotes, lost: Quantity, names: Mapping[int, str]) -> Trace:
        """Finds the step's first value that is not finite. If there is none, the trace names no module."""
        # A NaN in the forward pass can leave the loss finite, and still reach the gradient. So the passes
        # before the one that is lost are searched too.
        searched = PASSES[: PASSES.index(lost) + 1] if lost in PASSES else ()
        for quantity in searched:
            for settled in notes[quantity]:
                peaks = list(_peaks_in([settled]))
                first = next(
                    (index for index, peak in enumerate(peaks) if not math.isfinite(peak.value)), None
                )
                if first is None:
                    continue
                if quantity == lost or not self._was_harmless(peaks[first].owner):
                    return self._describe(quantity, peaks, first, names)
        return {"quantity": lost, "module": None, "is_given": False, "by_step": [], "by_module": []}

    def _describe(
        self, quantity: Quantity, peaks: list[_Peak], first: int, names: Mapping[int, str]
    ) -> Trace:
        """Makes the trace of a pass in which `peaks[first]` is the first that is not finite."""

        def name_of(module: tuple[int, str]) -> str:
            identity, class_name = module
            return names.get(identity, class_name)

        maker, first_value = peaks[first]
        # If the script made it, as with bad data, the first module after it is named.
        module = next((owner for owner, _ in peaks[first:] if owner is not None), None)
        modules_before = [(name_of(owner), value) for owner, value in peaks[:first] if owner is not None]
        trace: Trace = {
            "quantity": quantity,
            "module": None if module is None else name_of(module),
            "is_given": maker is None,
            "by_step": self._finite_history(maker, quantity),
            "by_module": modules_before[-MODULES_KEPT:],
        }
        if maker is not None and maker in self._in_fp16:
            trace["in_fp16"] = "infinite" if math.isinf(first_value) else "nan"
        return trace

    def _was_harmless(self, owner: Owner) -> bool:
        """Whether to pass over an output that is not finite, in a step whose loss is finite.

        Some models clamp what overflows, so it is passed over if an earlier step had the same. With no
        earlier step to go by, the loss is believed.
        """
        steps_seen = self._earlier_peaks(owner, "loss")
        return not steps_seen or len(self._finite_history(owner, "loss")) < len(steps_seen)

    def _finite_history(self, owner: Owner, quantity: Quantity) -> list[tuple[int, float]]:
        """Returns the owner's largest value in each earlier step in which all its values were finite."""
        by_step = self._earlier_peaks(owner, quantity)
        return [(step, max(values)) for step, values in by_step.items() if all(map(math.isfinite, values))]

    def _earlier_peaks(self, owner: Owner, quantity: Quantity) -> dict[int, list[float]]:
        """Returns the owner's peaks in each earlier step that saw it."""
        by_step = {
            step: [peak.value for peak in _peaks_in(notes[quantity]) if peak.owner == owner]
            for step, notes in self._earlier_steps
        }
        return {step: values for step, values in by_step.items() if values}


def _peaks_in(notes: list[_Settled]) -> Iterator[_Peak]:
    for owners, extremes in notes:
        values = np.abs(extremes.values()).reshape(-1, 2).max(1).tolist()
        for owner, value in zip(owners, values, strict=True):
            yield _Peak(owner, value)


def module_of_non_finite(quantity: Quantity, gradients: list[str], weights: list[str]) -> str | None:
    """Names a module where no trace does, from the names of the gradients and weights that are not finite."""
    if quantity == "gradient" and gradients:
        # A backward pass meets the last tensor first.
        tensor_name = gradients[-1]
    elif quantity == "update" and weights:
        tensor_name = weights[0]
    else:
        return None
    module_name = tensor_name.rpartition(".")[0]
    return module_name or tensor_name


class TracedModules:
    """Chooses, step by step, between all of a watched model's modules and its outline.

    docs/watching.md has the rules as a table, under "NaN and infinity".
    """

    def __init__(self, roots: Iterable[nn.Module], resolution: Resolution) -> None:
        models = list(roots)
        self._module_count = len({id(module) for model in models for module in model.modules()})
        self._outline = _outline_of(models, limit=max(SMALLEST_LIMIT, self._module_count // ONE_IN))
        self._whole_until = resolution["first_steps"] or math.inf
        """Every module is traced up to this step."""
        self._greatest = 0.0
        """The largest value in the steps after which every module had to be traced."""
        self._has_lost = False

    def for_step_after(self, row: Step, greatest: float) -> frozenset[int] | None:
        """Returns the `id`s of the modules to trace, or None for all. `greatest` is from `row`'s step."""
        script = row["script"]
        assert script
        step = row["step"]
        was_loaded = row["detail"] and row["detail"]["was_loaded"]
        # Only the first NaN is traced, so what comes after it is no reason to look closer.
        self._has_lost |= bool(row["non_finite"])
        may_overflow = not self._has_lost and (row["skipped"] or greatest > GROWTH * self._greatest)
        if was_loaded or may_overflow:
            self._whole_until = max(self._whole_until, step + STEPS_KEPT)
        if step < self._whole_until or self._module_count <= SMALLEST_LIMIT:
            self._greatest = max(self._greatest, greatest)
            return None
        cost_ms = MILLISECONDS_A_MODULE * self._module_count * script["micro_batches"]
        # The last entry is no phase, but the time since the step before.
        step_ms = sum(script["ms"][:-1])
        return None if cost_ms < SHARE_OF_A_STEP * step_ms else self._outline


def _outline_of(roots: list[nn.Module], limit: int) -> frozenset[int]:
    """Takes the tree of modules level by level, for as long as a whole level fits within `limit`."""
    outline: set[int] = set()
    level = roots
    while level and len(outline) + len(level) <= limit:
        outline.update(map(id, level))
        level = [child for module in level for child in module.children()]
    room = limit - len(outline)
    if room > limit // 2:
        # One long row of layers would otherwise leave little but the model itself, so some of them are taken.
        stride = math.ceil(len(level) / room) or 1
        outline.update(map(id, level[::stride]))
    return frozenset(outline)
