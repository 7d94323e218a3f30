"""Makes a line of each step of one rank. It takes no step, joins no collective and draws no number.

A driver calls `begin_step`, adds each micro-batch's gradient, calls `catch` as the optimizer is entered,
and gets the line from `end_step`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import Depth, Grid, depth_of
from dsrepro.contract.recording import (
    NO_GROUP,
    QUANTITIES,
    Detail,
    Given,
    Header,
    Packed,
    Settings,
    State,
    Step,
    Trace,
    pack,
    unpack,
)
from dsrepro.contract.units import LARGEST_NORM
from dsrepro.worker.measures import Tensors, fingerprint, first_non_finite, flat
from dsrepro.worker.models import is_expert, local
from dsrepro.worker.probes.peaks import Peaks, owner_of_lost
from dsrepro.worker.recorder.layout import Shard
from dsrepro.worker.recorder.masters import Entering, Masters
from dsrepro.worker.recorder.sketches import (
    describe_buffers,
    exact_norm,
    floats,
    joined_sketch,
    packed,
    sketch,
    total,
)
from dsrepro.worker.recorder.terms import MicroGradient, coarsest, terms_of

# Each step samples so many tensors, in turn. Weights that have parted stay apart, so none is missed.
SAMPLED_TENSORS = 16


@dataclass
class Subject:
    """The live objects of one rank."""

    weights: Tensors
    """The trained tensors that the forward pass uses."""
    frozen: Tensors
    """The tensors that nothing may change."""
    buffers: Callable[[], Tensors]
    optimizer: torch.optim.Optimizer
    shards: Callable[[], list[Shard]]
    module_names: Mapping[int, str]
    """These go by each module's identity."""


@dataclass
class Caught:
    """What was read of one shard's gradient. A cheap step reads only its norm."""

    group: int
    norm: Tensor
    sketch: Tensor | None = None
    picks: Tensor | None = None
    change: Tensor | None = None


@dataclass
class OpenStep:
    number: int
    depth: Depth
    was_loaded: bool
    before: State | None = None
    counts: list[int] = field(default_factory=list)
    gradients: list[MicroGradient] = field(default_factory=list)
    groups: dict[int, Settings] = field(default_factory=dict)
    """These go by each group's identity, since ZeRO-1 and 2 show the optimizer one group at a time."""
    caught: dict[int, Caught] = field(default_factory=dict)


class Recorder:
    step: OpenStep

    def __init__(self, subject: Subject, header: Header, peaks: Peaks) -> None:
        self.grid = Grid(header["sizes"], header["resolution"])
        self.reads_tensors = True
        """A driver turns this off where it cannot tell what the tensors mean. Every step is then cheap."""
        self._subject = subject
        self._header = header
        self._peaks = peaks
        self._masters = self._find_masters()
        self._repeats_rank_0 = header["rank"] > 0 and not header["partitioned"]
        self._holds_all = all(part_of(weight) is weight for weight in subject.weights.values())
        self._replicated = [name for name, weight in subject.weights.items() if not is_expert(weight)]
        self._frozen = self._frozen_fingerprints()
        self._left: State | None = None
        self._updates = 0
        self._whole_until = 0
        self._has_traced = False

    def begin_step(self, number: int, was_loaded: bool) -> None:
        if was_loaded:
            self._masters = self._find_masters()  # Loading may replace the tensors that hold them.
            self._whole_until = number + 1
        depth = Depth.WHOLE if number <= self._whole_until else depth_of(number, self._header["resolution"])
        self.step = OpenStep(number, depth if self.reads_tensors else Depth.CHEAP, was_loaded)
        if self.step.depth:
            self.step.before = self._state()
            self.step.counts = self._masters.counts()

    def note_groups(self) -> list[Settings]:
        """This must come before the engine begins its update, while the optimizer has all its groups."""
        self.step.groups = self._groups()
        return list(self.step.groups.values())

    def settings(self) -> list[Settings]:
        return list(self._groups().values())

    def catch(self, named: dict[str, Any]) -> list[tuple[Shard, Entering]]:
        """Reads the gradient as it enters the optimizer, which ZeRO calls once for each group."""
        step = self.step
        step.groups |= self._groups()
        numbers = {group: number for number, group in enumerate(step.groups)}
        entered = [(self._masters.shards[each.index], each) for each in self._masters.entering(named)]
        for shard, entering in entered:
            step.caught[entering.index] = self._read(shard, entering, numbers[id(entering.group)])
        return entered

    def given_norm(self) -> float:
        """The norm of this rank's share of the gradient that was caught."""
        return math.hypot(*floats([each.norm for each in self.step.caught.values()]))

    def end_step(
        self,
        losses: list[float],
        grad_norm: float | None,
        lr: float,
        loss_scales: tuple[float, float],
        skipped: bool,
        has_lost_buffer: bool = False,
    ) -> Step:
        """`losses` add up to the step's. `loss_scales` are this step's and the next one's."""
        detail = self._detail(loss_scales[1]) if self.step.depth else None
        sample = self._sample()
        is_too_large = not skipped and not (self.given_norm() + (grad_norm or 0)) < LARGEST_NORM
        is_suspect = skipped or is_too_large or not all(map(math.isfinite, [*losses, *(sample or ())]))
        lost_weights = self._lost_weights(detail, is_suspect)
        row: Step = {
            "row": "step",
            "step": self.step.number,
            "updates": self._updates,
            "loss": sum(losses) if losses else None,
            "grad_norm": grad_norm,
            "lr": lr,
            "loss_scale": loss_scales[0],
            "skipped": skipped,
            "has_finite_weights": not lost_weights,
            "sample": sample,
            "non_finite": first_non_finite(losses, is_too_large, bool(lost_weights), has_lost_buffer),
            "trace": None,
            "detail": detail,
            "loop": None,
            "script": None,
        }
        row["trace"] = self._trace(row, lost_weights)
        self._left = detail["after"] if detail else None
        self._updates += not skipped
        return row

    def _groups(self) -> dict[int, Settings]:
        return {id(group): self._masters.settings(group) for group in self._subject.optimizer.param_groups}

    def _find_masters(self) -> Masters:
        # Only the witness can use another optimizer's state, which may be of any class.
        reads_moments = self._header["has_formula"] or bool(self._header["loop"])
        return Masters(self._subject.optimizer, self._subject.shards(), self.grid, reads_moments)

    def _read(self, shard: Shard, entering: Entering, group: int) -> Caught:
        values = shard.within(entering.whole)
        caught = Caught(group, exact_norm(values) * entering.factor)
        if self.step.depth:
            caught.sketch = sketch(values, shard.start, self.grid.blocks[shard.name]) * entering.factor
        if self.step.depth and not self._repeats_rank_0:
            caught.picks = self._masters.pick(entering.index, entering.whole).double() * entering.factor
            if self.step.depth == Depth.WHOLE and self._header["has_formula"]:
                caught.change = self._masters.change_by_formula(entering, self.step.counts[entering.index])
        return caught

    def _state(self) -> State:
        weights = self._subject.weights
        state: State = {"picks": {}, "totals": "", "model_picks": "", "model_totals": "", "buffers": {}}
        if not self._repeats_rank_0:
            state["picks"] = self._masters.picks()
        if self._holds_all:
            state["model_picks"] = packed([self._pick(name) for name in weights])
        if self.step.depth == Depth.WHOLE:
            parts = [flat(part_of(weight)) for weight in weights.values()]
            state["totals"] = "" if self._repeats_rank_0 else self._masters.totals()
            state["model_totals"] = packed([total(part, 0, len(part)) for part in parts])
            state["buffers"] = describe_buffers(self._subject.buffers())
        return state

    def _pick(self, name: str) -> Tensor:
        weight = self._subject.weights[name].detach()
        return torch.take(weight, torch.from_numpy(self.grid.picks[name]).to(weight.device))

    def _sample(self) -> tuple[float, float] | None:
        names = self._replicated
        if not (self._holds_all and self.reads_tensors and names):
            return None
        first = self.step.number * SAMPLED_TENSORS
        chosen = {names[(first + offset) % len(names)]: None for offset in range(SAMPLED_TENSORS)}
        values = np.array(floats([self._pick(name) for name in chosen]))
        return float(values[::2].sum() - values[1::2].sum()), float(np.linalg.norm(values))

    def _detail(self, next_loss_scale: float) -> Detail:
        step = self.step
        frozen = self._frozen_fingerprints()
        gradient_type = coarsest(*(each.dtype for each in step.gradients))
        return {
            "before": None if step.before == self._left else step.before,
            "after": self._state(),
            "was_loaded": step.was_loaded,
            "counts": step.counts,
            "terms": terms_of(step.gradients, self._header["resolution"]["terms"]),
            "gradient_type": str(gradient_type).removeprefix("torch."),
            "given": self._given() if step.caught else None,
            "groups": list(step.groups.values()),
            "next_loss_scale": next_loss_scale,
            "paused": [name for name, weight in self._subject.weights.items() if not weight.requires_grad],
            "moved_frozen": [name for name, value in frozen.items() if value != self._frozen[name]],
        }

    def _given(self) -> Given:
        shards = self._masters.shards
        nothing = Caught(NO_GROUP, torch.zeros(()))
        caught = [self.step.caught.get(index, nothing) for index in range(len(shards))]
        sketches = [
            (s.name, own.sketch) for s, own in zip(shards, caught, strict=True) if own.sketch is not None
        ]

        def gathered(parts: list[Tensor | None], missing: Callable[[int], Tensor]) -> Packed:
            if all(part is None for part in parts):
                return ""
            return packed([missing(index) if part is None else part for index, part in enumerate(parts)])

        return {
            "sketch": pack(joined_sketch(sketches, self.grid)[0]),
            "picks": gathered([own.picks for own in caught], lambda index: self._masters.pick(index, None)),
            "norms": packed([own.norm for own in caught]),
            "groups": [own.group for own in caught],
            "change": gathered([own.change for own in caught], lambda index: torch.zeros(2)),
        }

    def _frozen_fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(part_of(weight)) for name, weight in self._subject.frozen.items()}

    def _lost_weights(self, detail: Detail | None, is_suspect: bool) -> list[str]:
        """The tensors whose master weights are no longer finite. All are read only where there is a sign."""
        if detail:
            seen = detail["after"]["totals"] or detail["after"]["picks"].get("weight", "")
            is_suspect |= not np.isfinite(unpack(seen)).all()
        if not is_suspect:
            return []
        sums = unpack(self._masters.totals())[::2]
        return [
            shard.name
            for shard, own in zip(self._masters.shards, sums, strict=True)
            if not math.isfinite(own)
        ]

    def _trace(self, row: Step, lost_weights: list[str]) -> Trace | None:
        """A skipped step is traced too, in case no lower loss scale cures it."""
        lost = next((each for each in QUANTITIES if each == row["non_finite"]), None)
        if row["skipped"] and not lost:
            lost = "gradient"
        trace = self._peaks.end_step(
            row["step"], None if self._has_traced else lost, self._subject.module_names
        )
        # Only the first real loss of finite numbers is told, and tracing later ones would fill the recording.
        self._has_traced |= bool(row["non_finite"]) or (row["skipped"] and row["loss_scale"] <= 1)
        if trace and not trace["module"]:
            terms = row["detail"]["terms"] if row["detail"] else []
            norms = sum((unpack(term["norms"]) for term in terms), np.zeros(len(self.grid.sizes)))
            gradients = [
                name for name, norm in zip(self.grid.sizes, norms, strict=True) if not math.isfinite(norm)
            ]
            trace["module"] = owner_of_lost(trace["quantity"], gradients, lost_weights)
        return trace


def part_of(weight: Tensor) -> Tensor:
    """What this rank keeps of a weight between steps."""
    return local(getattr(weight, "ds_tensor", weight))
