"""Makes a line of each step of one rank. It takes no step, joins no collective and draws no number.

A driver calls `begin_step`, adds each micro-batch's gradient, calls `catch` as the optimizer is entered and
`read_outcome` once it has been left, and gets the line from `end_step`. Only that one waits for a device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.arithmetic import LARGEST_NORM
from dsrepro.contract.grid import Depth, Grid, depth_of
from dsrepro.contract.recording import (
    NO_GROUP,
    QUANTITIES,
    Detail,
    Given,
    Header,
    Settings,
    SpoiltState,
    State,
    Step,
    Trace,
    pack,
    unpack,
)
from dsrepro.worker.measures import Tensors, fingerprint, first_non_finite, is_plain, tensors_in
from dsrepro.worker.models import is_expert, local
from dsrepro.worker.probes.peaks import Peaks, owner_of_lost
from dsrepro.worker.recorder.masters import Counts, Entering, Masters, Shard
from dsrepro.worker.recorder.sketches import (
    Picker,
    TensorRows,
    bundles,
    exact_norm,
    read_buffers,
    rows_of,
    sketch,
    table_for,
    totals_of,
    whole_sketch,
)
from dsrepro.worker.recorder.terms import MicroGradient, coarsest, terms_of
from dsrepro.worker.transfers import Later, Reading, to_device

# MERGED: (was skips.py) Sees whether a skipped step leaves the optimizer's state as it was. That needs no
# MERGED: formula.


LONGEST_NAME = 40


class TensorLocation(NamedTuple):
    """A tensor that has moved or been converted is summed with other rounding, so it has another place."""

    holder: int
    name: str
    number: int
    dtype: torch.dtype
    device: torch.device
    size: int


Totals = dict[TensorLocation, list[float]]
"""Each tensor has a signed sum of all its elements, and the size of such a sum."""


class SkipGuard:
    """The state is as large as the model, so it is read only around skipped steps and before whole ones."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._before: Later[Totals] | None = None
        self._after: Later[Totals] | None = None
        self._latest: Totals | None = None
        """An earlier step's reading still says what was finite, as long as the updates since were."""
        self._follows_skip = False

    def begin_step(self, is_whole: bool) -> None:
        self._before = self._read() if is_whole or self._follows_skip else None
        self._after = None

    def read_ahead(self) -> None:
        """This spares a step that is known to be skipped a second wait for the device."""
        self._after = self._read()

    def forget(self) -> None:
        """The state may rightly have become anything since it was read."""
        self._before = None
        self._latest = None

    def end_step(self, skipped: bool, is_finite: bool) -> SpoiltState | None:
        before = self._before() if self._before else None
        earlier = self._latest if before is None else before
        self._latest = earlier if is_finite else None
        self._follows_skip = skipped
        if not skipped:
            return None
        after = (self._after or self._read())()
        self._latest = after
        if earlier is None:
            return None
        already_lost = _lost_names(earlier)
        for name in _lost_names(after):
            if name not in already_lost:
                return {"name": name, "is_finite": False}
        for place, totals in (before or {}).items():
            # A script may clear the state on purpose when it sees an overflow.
            is_kept = place in after and any(after[place])
            if is_kept and place.name not in already_lost and after[place] != totals:
                return {"name": place.name, "is_finite": True}
        return None

    def _read(self) -> Later[Totals]:
        tensors = dict(self._tensors())
        places = list(tensors)
        table = totals_of(list(tensors.values()), [(0, place.size) for place in places])
        return lambda: dict(zip(places, table.latest().tolist(), strict=True))

    def _tensors(self) -> Iterator[tuple[TensorLocation, Tensor]]:
        for holder, state in self._optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else [(holder, state)]:
                for number, tensor in enumerate(map(local, tensors_in(value))):
                    if is_plain(tensor) and tensor.is_floating_point():
                        kind = tensor.dtype, tensor.device, tensor.numel()
                        yield TensorLocation(id(holder), _name_of(key), number, *kind), tensor


def _lost_names(totals: Totals) -> list[str]:
    lost = [place.name for place, own in totals.items() if not all(map(math.isfinite, own))]
    return list(dict.fromkeys(lost))


def _name_of(key: Any) -> str:
    """A recording holds no free text of a script's."""
    is_word = isinstance(key, str) and key.isidentifier() and len(key) <= LONGEST_NAME
    return key if is_word else "state"


# MERGED: (was recorder.py) Makes a line of each step of one rank. It takes no step, joins no collective and
# MERGED: draws no number.  A driver calls `begin_step`, adds each micro-batch's gradient, calls `catch` as
# MERGED: the optimizer is entered and `read_outcome` once it has been left, and gets the line from
# MERGED: `end_step`. Only that one waits for a device.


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
    """What was read of the gradient, with a row for each shard. A cheap step reads only the norms."""

    groups: np.ndarray
    norms: TensorRows
    sketches: TensorRows
    changes: TensorRows
    picks: list[tuple[list[int], Later[np.ndarray], Reading]] = field(default_factory=list)
    """For each group that came, these are its shards, their picks, and the factor that is still due."""


@dataclass
class OpenStep:
    number: int
    depth: Depth
    was_loaded: bool
    counts: Counts
    before: Later[State] | None = None
    gradients: list[MicroGradient] = field(default_factory=list)
    groups: dict[int, Settings] = field(default_factory=dict)
    """These go by each group's identity, since ZeRO-1 and 2 show the optimizer one group at a time."""
    caught: Caught | None = None
    after: Later[State] | None = None
    sample: Reading | None = None
    master_totals: TensorRows | None = None
    """These are read ahead in a step that is known to be skipped."""


class Recorder:
    step: OpenStep

    def __init__(self, subject: Subject, header: Header, peaks: Peaks, updates: int = 0) -> None:
        """`updates` are those that earlier lines of the same recording hold."""
        self.grid = Grid(header["sizes"], header["resolution"])
        self.reads_tensors = True
        """A driver turns this off where it cannot tell what the tensors mean. Every step is then cheap."""
        self.skips = SkipGuard(subject.optimizer)
        self._subject = subject
        self._header = header
        self._peaks = peaks
        self._masters = self._find_masters()
        self._repeats_rank_0 = header["rank"] > 0 and not header["partitioned"]
        self._holds_all = all(part_of(weight) is weight for weight in subject.weights.values())
        self._replicated = [name for name, weight in subject.weights.items() if not is_expert(weight)]
        self._model_picker = Picker(self.grid.picks[name] for name in subject.weights)
        self._sampled_places: dict[tuple[str, torch.device], Tensor] = {}
        self._frozen = self._frozen_fingerprints()
        self._left: State | None = None
        self._updates = updates
        self._whole_until = 0
        self._has_traced = False

    def begin_step(self, number: int, was_loaded: bool) -> None:
        if was_loaded:
            self._masters = self._find_masters()  # Loading may replace the tensors that hold them.
            self._whole_until = number + 1
        depth = Depth.WHOLE if number <= self._whole_until else depth_of(number, self._header["resolution"])
        self.step = OpenStep(number, depth if self.reads_tensors else Depth.CHEAP, was_loaded, Counts([]))
        self.skips.begin_step(is_whole=self.step.depth == Depth.WHOLE)
        if self.step.depth:
            self.step.before = self._read_state()
            self.step.counts = self._masters.read_counts()

    def note_groups(self) -> list[Settings]:
        """This must come before the engine begins its update, while the optimizer has all its groups."""
        self.step.groups = self._groups()
        return list(self.step.groups.values())

    def settings(self) -> list[Settings]:
        return list(self._groups().values())

    def catch(self, named: dict[str, Any]) -> list[tuple[Shard, Tensor, float | Tensor]]:
        """Reads the gradient as it enters the optimizer, which ZeRO calls once for each group.

        Gives each shard's gradient, with the factor that the optimizer will put on it.
        """
        step = self.step
        step.groups |= self._groups()
        numbers = {group: number for number, group in enumerate(step.groups)}
        entered = []
        for entering in self._masters.entering(named):
            self._read_gradient(entering, numbers[id(entering.group)])
            shards = self._masters.shards
            entered += [(shards[index], part, entering.factor) for index, part in entering.parts.items()]
        return entered

    def read_outcome(self, is_skipped: bool) -> None:
        step = self.step
        step.after = self._read_state() if step.depth else None
        step.sample = self._read_sample()
        step.master_totals = self._masters.read_totals() if is_skipped else None
        if is_skipped and self.reads_tensors:
            self.skips.read_ahead()
        self._peaks.settle()

    def given_norm(self) -> float:
        """The norm of this rank's share of the gradient that was caught."""
        return math.hypot(*self.step.caught.norms.latest()[:, 0].tolist()) if self.step.caught else 0.0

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
        spoilt = self.skips.end_step(skipped and self.reads_tensors, is_finite=not row["non_finite"])
        if spoilt:
            row["spoilt_state"] = spoilt
        self._left = detail["after"] if detail else None
        self._updates += not skipped
        return row

    def _groups(self) -> dict[int, Settings]:
        return {id(group): self._masters.settings(group) for group in self._subject.optimizer.param_groups}

    def _find_masters(self) -> Masters:
        # Only the witness can use another optimizer's state, which may be of any class.
        header = self._header
        reads_moments = bool(header["has_formula"] or header.get("torch_optimizer") or header["loop"])
        return Masters(self._subject.optimizer, self._subject.shards(), self.grid, reads_moments)

    def _read_gradient(self, entering: Entering, group: int) -> None:
        step = self.step
        masters = self._masters
        count = len(masters.shards)
        caught = step.caught = step.caught or Caught(
            np.full(count, NO_GROUP), TensorRows(count, 1), table_for(self.grid, count), TensorRows(count, 2)
        )
        caught.groups[list(entering.parts)] = group
        for numbers in bundles(entering.parts, masters.spans if step.depth else None):
            rows = rows_of(entering.parts, numbers)
            caught.norms.put(numbers, exact_norm(rows) * entering.factor)
            if step.depth:
                shard = masters.shards[numbers[0]]
                sums = sketch(rows, shard.start, self.grid.blocks[shard.name])
                caught.sketches.put(numbers, sums * entering.factor)
        if step.depth and not self._repeats_rank_0:
            picks = masters.picker.read(entering.wholes)
            caught.picks.append((list(entering.parts), picks, Reading.of(entering.factor)))
            if step.depth == Depth.WHOLE and self._header["has_formula"]:
                masters.put_changes(entering, step.counts, caught.changes)

    def _read_state(self) -> Later[State]:
        weights = list(self._subject.weights.values())
        is_whole = self.step.depth == Depth.WHOLE
        picks = None if self._repeats_rank_0 else self._masters.read_picks()
        totals = self._masters.read_totals() if is_whole and not self._repeats_rank_0 else None
        model_picks = self._model_picker.read(dict(enumerate(weights))) if self._holds_all else None
        model_totals = totals if self._holds_all and self._masters.are(weights) else None
        if is_whole and not model_totals:
            parts = [part_of(weight) for weight in weights]
            model_totals = totals_of(parts, [(0, part.numel()) for part in parts])
        buffers = read_buffers(self._subject.buffers() if is_whole else {})
        return lambda: {
            "picks": picks() if picks else {},
            "totals": pack(totals.latest()) if totals else "",
            "model_picks": pack(model_picks()) if model_picks else "",
            "model_totals": pack(model_totals.latest()) if model_totals else "",
            "buffers": buffers(),
        }

    def _read_sample(self) -> Reading | None:
        names = self._replicated
        if not (self._holds_all and self.reads_tensors and names):
            return None
        first = self.step.number * SAMPLED_TENSORS
        chosen = [names[(first + offset) % len(names)] for offset in range(min(SAMPLED_TENSORS, len(names)))]
        with torch.no_grad():
            return Reading([self._pick(name) for name in chosen])

    def _pick(self, name: str) -> Tensor:
        weight = self._subject.weights[name]
        key = name, weight.device
        if key not in self._sampled_places:
            self._sampled_places[key] = to_device(self.grid.picks[name], weight.device)
        return weight.take(self._sampled_places[key])

    def _sample(self) -> tuple[float, float] | None:
        if not self.step.sample:
            return None
        values = self.step.sample.values()
        return float(values[::2].sum() - values[1::2].sum()), float(np.linalg.norm(values))

    def _detail(self, next_loss_scale: float) -> Detail:
        step = self.step
        assert step.before and step.after
        before = step.before()
        frozen = self._frozen_fingerprints()
        gradient_type = coarsest(*(each.dtype for each in step.gradients))
        return {
            "before": None if before == self._left else before,
            "after": step.after(),
            "was_loaded": step.was_loaded,
            "counts": step.counts.values(),
            "terms": terms_of(step.gradients, self._header["resolution"]["terms"]),
            "gradient_type": str(gradient_type).removeprefix("torch."),
            "given": self._given(step.caught) if step.caught else None,
            "groups": list(step.groups.values()),
            "next_loss_scale": next_loss_scale,
            "paused": [name for name, weight in self._subject.weights.items() if not weight.requires_grad],
            "moved_frozen": [name for name, value in frozen.items() if value != self._frozen[name]],
        }

    def _given(self, caught: Caught) -> Given:
        masters = self._masters
        by_shard = caught.sketches.latest()
        by_tensor = np.zeros((len(self.grid.sizes), by_shard.shape[1]))
        np.add.at(by_tensor, [self.grid.numbers[shard.name] for shard in masters.shards], by_shard)
        shard_of_pick = np.repeat(np.arange(len(masters.shards)), masters.pick_counts)
        picks = np.zeros(len(shard_of_pick))
        for numbers, own, factor in caught.picks:
            picks = np.where(np.isin(shard_of_pick, numbers), own() * factor.number(), picks)
        return {
            "sketch": pack(whole_sketch(by_tensor, self.grid)),
            "picks": pack(picks) if caught.picks else "",
            "norms": pack(caught.norms.latest()),
            "groups": caught.groups.tolist(),
            "change": pack(caught.changes.latest()) if caught.changes.is_filled().any() else "",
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
        if detail and detail["after"]["totals"]:
            sums = unpack(detail["after"]["totals"])[::2]
        else:
            sums = (self.step.master_totals or self._masters.read_totals()).latest()[:, 0]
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
