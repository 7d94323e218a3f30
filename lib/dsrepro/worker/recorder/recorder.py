"""Makes one line of the recording for each step of one rank.

The recorder takes no step, joins no collective and draws no random number, so the run ends on the same bits
as without it. A driver (`loop/recorded.py` or `watching/follower.py`) calls it at these points of a step:

    begin_step       reads the weights and the optimizer's state, before the update
    step.gradients   gets each micro-batch's gradient, which the driver reads with `terms.py`
    note_groups      reads the learning rates and other settings
    catch            reads the reduced and clipped gradient, as it enters the optimizer
    read_outcome     reads the weights and the optimizer's state again, after the update
    end_step         returns the line, a `Step` of `contract/recording.py`

All but `end_step` only queue their readings on the device (see `transfers.py`), so a step waits for it once.
How much is read depends on the step's `Depth`, which `contract/grid.py` chooses.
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
    TRACED_QUANTITIES,
    Detail,
    GivenOnRank,
    Header,
    Quantity,
    Settings,
    SpoiltState,
    State,
    Step,
    Trace,
    pack,
    unpack,
)
from dsrepro.worker.measures import Tensors, fingerprint, first_non_finite, is_plain, tensors_in
from dsrepro.worker.models import is_expert, local_part
from dsrepro.worker.probes.peaks import Peaks, module_of_non_finite
from dsrepro.worker.recorder.masters import Counts, GroupGradient, Masters
from dsrepro.worker.recorder.shards import Shard
from dsrepro.worker.recorder.sketches import (
    Location,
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

# To compare the replicas, each step samples this many tensors, in turn. Weights that have diverged between
# ranks stay different, so none is missed.
_SAMPLED_TENSORS = 16
# A longer key of the optimizer's state is taken for free text, and is not recorded.
_LONGEST_STATE_NAME = 40


@dataclass
class RankObjects:
    """The live objects of one rank, which a driver hands to the recorder."""

    weights: Tensors
    """The trained tensors that the forward pass uses."""
    frozen: Tensors
    """The tensors that nothing may change."""
    buffers: Callable[[], Tensors]
    optimizer: torch.optim.Optimizer
    shards: Callable[[], list[Shard]]
    """Finds this rank's shards of the master weights. It is called again after each load."""
    module_names: Mapping[int, str]
    """Each module's name, by the module's `id`."""


class ShardGradient(NamedTuple):
    """One shard's gradient, as it enters the optimizer."""

    shard: Shard
    gradient: Tensor
    factor: float | Tensor
    """The optimizer will multiply the gradient by this."""


class _GroupPicks(NamedTuple):
    """The picked elements of one parameter group's gradient."""

    shard_numbers: list[int]
    values: Later[np.ndarray]
    """The picks of all this rank's shards, with zeros for those of other groups."""
    factor: Reading
    """The optimizer will multiply the gradient by this. `values` do not include it."""


@dataclass
class _GivenReadings:
    """What was read of the gradient that entered the optimizer. It becomes the line's `GivenOnRank`.

    Each table has a row for each shard. A cheap step fills only `groups` and `norms`.
    """

    groups: np.ndarray
    norms: TensorRows
    sketches: TensorRows
    changes: TensorRows
    picks: list[_GroupPicks] = field(default_factory=list)


@dataclass
class OpenStep:
    """The readings of the step that is under way. Their values are fetched when it ends."""

    number: int
    depth: Depth
    was_loaded: bool
    counts: Counts
    before: Later[State] | None = None
    gradients: list[MicroGradient] = field(default_factory=list)
    groups: dict[int, Settings] = field(default_factory=dict)
    """Each group's settings, by the group's `id`, as ZeRO-1 and 2 show the optimizer one group at a time."""
    given: _GivenReadings | None = None
    after: Later[State] | None = None
    sample: Reading | None = None
    master_totals: TensorRows | None = None
    """These are read ahead in a step that is known to be skipped, which spares it a second wait."""


class Recorder:
    """Records the steps of one rank. The module's docstring gives the order of the calls."""

    step: OpenStep

    def __init__(self, subject: RankObjects, header: Header, peaks: Peaks, updates: int = 0) -> None:
        """`updates` counts the updates that earlier lines of the same recording hold."""
        self.grid = Grid(header["sizes"], header["resolution"])
        self.reads_tensors = True
        """A driver turns this off where it cannot tell what the tensors mean. Every step is then cheap."""
        self.skips = SkipGuard(subject.optimizer)
        self._subject = subject
        self._header = header
        self._peaks = peaks
        self._masters = self._find_masters()
        # Without partitioning, every rank's optimizer does the same work, so only rank 0's is read in full.
        self._repeats_rank_0 = header["rank"] > 0 and not header["partitioned"]
        # Under ZeRO-3 and FSDP, a rank holds only a part of each of the model's weights between steps.
        self._holds_whole_weights = all(
            tensor_on_this_rank(weight) is weight for weight in subject.weights.values()
        )
        self._replicated_names = [name for name, weight in subject.weights.items() if not is_expert(weight)]
        self._model_picker = Picker(self.grid.picks[name] for name in subject.weights)
        self._sample_indices: dict[tuple[str, torch.device], Tensor] = {}
        self._frozen_at_start = self._frozen_fingerprints()
        self._state_after_last_step: State | None = None
        self._updates = updates
        self._read_whole_until = 0
        self._has_traced = False

    def begin_step(self, number: int, was_loaded: bool) -> None:
        """Opens a step. `was_loaded` says that a checkpoint was loaded since the step before."""
        if was_loaded:
            self._masters = self._find_masters()  # Loading may replace the tensors that hold them.
            self._read_whole_until = number + 1
        depth = self._depth_of(number)
        self.step = OpenStep(number, depth, was_loaded, Counts([]))
        self.skips.begin_step(is_whole=depth == Depth.WHOLE)
        if self._is_detailed:
            self.step.before = self._read_state()
            self.step.counts = self._masters.read_counts()

    def note_groups(self) -> list[Settings]:
        """Keeps each parameter group's settings for this step, and returns them.

        This must come before the engine begins its update, while the optimizer has all its groups.
        """
        self.step.groups = self._settings_by_group()
        return list(self.step.groups.values())

    def settings(self) -> list[Settings]:
        """Returns each parameter group's settings as they are now, without recording them."""
        return list(self._settings_by_group().values())

    def catch(self, named: dict[str, Any]) -> list[ShardGradient]:
        """Reads the gradient as it enters the optimizer, which ZeRO calls once for each group.

        `named` are the keyword arguments of `optimizer.step`. The driver gets each shard's gradient back,
        in case the witness needs it whole.
        """
        step = self.step
        step.groups |= self._settings_by_group()
        group_numbers = {group_id: number for number, group_id in enumerate(step.groups)}
        shard_gradients = []
        for gradient in self._masters.gradients(named):
            self._read_gradient(gradient, group_numbers[id(gradient.group)])
            for number, values in gradient.by_shard.items():
                shard_gradients.append(ShardGradient(self._masters.shards[number], values, gradient.factor))
        return shard_gradients

    def read_outcome(self, is_skipped: bool) -> None:
        """Queues the step's last readings, once the engine has made its update or skipped it."""
        step = self.step
        step.after = self._read_state() if self._is_detailed else None
        step.sample = self._read_sample()
        step.master_totals = self._masters.read_totals() if is_skipped else None
        if is_skipped and self.reads_tensors:
            self.skips.read_ahead()
        self._peaks.settle()

    def given_norm(self) -> float:
        """Returns the norm of this rank's share of the gradient that `catch` read, or 0 if it read none."""
        if not self.step.given:
            return 0.0
        shard_norms = self.step.given.norms.latest()[:, 0]
        return math.hypot(*shard_norms.tolist())

    def end_step(
        self,
        losses: list[float],
        grad_norm: float | None,
        lr: float,
        loss_scales: tuple[float, float],
        skipped: bool,
        has_lost_buffer: bool = False,
    ) -> Step:
        """Fetches the step's readings, and returns its line. The driver fills in `loop` or `script`.

        `losses` add up to the step's loss. `loss_scales` are this step's and the next one's.
        `has_lost_buffer` says that one of the model's buffers is no longer finite.
        """
        loss_scale, next_loss_scale = loss_scales
        detail = self._detail(next_loss_scale) if self._is_detailed else None
        sample = self._sample_totals()

        # Written with `not ... <`, the comparison also catches a norm that is NaN.
        is_gradient_too_large = not skipped and not (self.given_norm() + (grad_norm or 0)) < LARGEST_NORM
        is_all_finite = all(map(math.isfinite, [*losses, *(sample or ())]))
        is_suspect = skipped or is_gradient_too_large or not is_all_finite
        non_finite_weights = self._non_finite_weights(detail, is_suspect)
        non_finite = first_non_finite(
            losses, is_gradient_too_large, bool(non_finite_weights), has_lost_buffer
        )

        row: Step = {
            "row": "step",
            "step": self.step.number,
            "updates": self._updates,
            "loss": sum(losses) if losses else None,
            "grad_norm": grad_norm,
            "lr": lr,
            "loss_scale": loss_scale,
            "skipped": skipped,
            "has_finite_weights": not non_finite_weights,
            "sample": sample,
            "non_finite": non_finite,
            "trace": None,
            "detail": detail,
            "loop": None,
            "script": None,
        }
        row["trace"] = self._trace(row, non_finite_weights)
        spoilt_state = self.skips.end_step(skipped and self.reads_tensors, is_finite=not non_finite)
        if spoilt_state:
            row["spoilt_state"] = spoilt_state

        self._state_after_last_step = detail["after"] if detail else None
        if not skipped:
            self._updates += 1
        return row

    @property
    def _is_detailed(self) -> bool:
        return self.step.depth > Depth.CHEAP

    def _depth_of(self, number: int) -> Depth:
        if not self.reads_tensors:
            return Depth.CHEAP
        if number <= self._read_whole_until:
            return Depth.WHOLE
        return depth_of(number, self._header["resolution"])

    def _settings_by_group(self) -> dict[int, Settings]:
        return {id(group): self._masters.settings(group) for group in self._subject.optimizer.param_groups}

    def _find_masters(self) -> Masters:
        header = self._header
        # Moments are read only where something can use them: the judge's formula, a class of torch's that
        # the judge runs, or the witness of our own loop. Another optimizer's state may be of any class.
        reads_moments = bool(header["has_formula"] or header.get("torch_optimizer") or header["loop"])
        return Masters(self._subject.optimizer, self._subject.shards(), self.grid, reads_moments)

    # The methods named `_read_...` queue work on the device while the step runs, and never wait for it.

    def _read_state(self) -> Later[State]:
        weights = list(self._subject.weights.values())
        is_whole = self.step.depth == Depth.WHOLE

        picks = None
        totals = None
        if not self._repeats_rank_0:
            picks = self._masters.read_picks()
            if is_whole:
                totals = self._masters.read_totals()

        model_picks = None
        model_totals = None
        if self._holds_whole_weights:
            model_picks = self._model_picker.read(dict(enumerate(weights)))
            if self._masters.are_same_tensors_as(weights):
                model_totals = totals
        if is_whole and not model_totals:
            parts = [tensor_on_this_rank(weight) for weight in weights]
            model_totals = totals_of(parts, [Location(0, part.numel()) for part in parts])

        buffers = read_buffers(self._subject.buffers() if is_whole else {})
        return lambda: {
            "picks": picks() if picks else {},
            "totals": pack(totals.latest()) if totals else "",
            "model_picks": pack(model_picks()) if model_picks else "",
            "model_totals": pack(model_totals.latest()) if model_totals else "",
            "buffers": buffers(),
        }

    def _read_gradient(self, gradient: GroupGradient, group_number: int) -> None:
        step = self.step
        masters = self._masters
        if step.given is None:
            shard_count = len(masters.shards)
            step.given = _GivenReadings(
                groups=np.full(shard_count, NO_GROUP),
                norms=TensorRows(shard_count, 1),
                sketches=table_for(self.grid, shard_count),
                changes=TensorRows(shard_count, 2),
            )
        given = step.given
        given.groups[list(gradient.by_shard)] = group_number

        # Shards can be sketched together only if they have the same location. A norm does not depend on that.
        is_detailed = self._is_detailed
        for numbers in bundles(gradient.by_shard, masters.locations if is_detailed else None):
            rows = rows_of(gradient.by_shard, numbers)
            given.norms.put(numbers, exact_norm(rows) * gradient.factor)
            if is_detailed:
                shard = masters.shards[numbers[0]]
                sums = sketch(rows, shard.start, self.grid.blocks[shard.name])
                given.sketches.put(numbers, sums * gradient.factor)

        if is_detailed and not self._repeats_rank_0:
            picks = masters.picker.read(gradient.by_holder)
            given.picks.append(_GroupPicks(list(gradient.by_shard), picks, Reading.of(gradient.factor)))
            if step.depth == Depth.WHOLE and self._header["has_formula"]:
                masters.put_expected_changes(gradient, step.counts, given.changes)

    def _read_sample(self) -> Reading | None:
        """Reads a few elements of some of the weights that every replica should hold alike."""
        names = self._replicated_names
        if not (self._holds_whole_weights and self.reads_tensors and names):
            return None
        first = self.step.number * _SAMPLED_TENSORS
        count = min(_SAMPLED_TENSORS, len(names))
        sampled_names = [names[(first + offset) % len(names)] for offset in range(count)]
        with torch.no_grad():
            return Reading([self._picked_elements(name) for name in sampled_names])

    def _picked_elements(self, name: str) -> Tensor:
        weight = self._subject.weights[name]
        key = name, weight.device
        if key not in self._sample_indices:
            self._sample_indices[key] = to_device(self.grid.picks[name], weight.device)
        return weight.take(self._sample_indices[key])

    # The methods below turn the readings into parts of the line, once the step has ended.

    def _sample_totals(self) -> tuple[float, float] | None:
        """Returns the sampled elements' sum with alternating signs, and their norm."""
        if not self.step.sample:
            return None
        values = self.step.sample.values()
        signed_sum = values[::2].sum() - values[1::2].sum()
        return float(signed_sum), float(np.linalg.norm(values))

    def _detail(self, next_loss_scale: float) -> Detail:
        step = self.step
        assert step.before and step.after
        before = step.before()
        frozen = self._frozen_fingerprints()
        moved_frozen = [name for name, value in frozen.items() if value != self._frozen_at_start[name]]
        gradient_type = coarsest(*(gradient.dtype for gradient in step.gradients))
        return {
            # A step usually begins with what the one before left, which need not be written twice.
            "before": None if before == self._state_after_last_step else before,
            "after": step.after(),
            "was_loaded": step.was_loaded,
            "counts": step.counts.values(),
            "terms": terms_of(step.gradients, self._header["resolution"]["terms"]),
            "gradient_type": str(gradient_type).removeprefix("torch."),
            "given": self._describe_given(step.given) if step.given else None,
            "groups": list(step.groups.values()),
            "next_loss_scale": next_loss_scale,
            "paused": [name for name, weight in self._subject.weights.items() if not weight.requires_grad],
            "moved_frozen": moved_frozen,
        }

    def _describe_given(self, given: _GivenReadings) -> GivenOnRank:
        shards = self._masters.shards

        # A sketch is linear, so the sketches of a tensor's shards add up to this rank's part of the tensor's.
        by_shard = given.sketches.latest()
        by_tensor = np.zeros((len(self.grid.sizes), by_shard.shape[1]))
        tensor_of_shard = [self.grid.numbers[shard.name] for shard in shards]
        np.add.at(by_tensor, tensor_of_shard, by_shard)

        # Each group supplies the picks of its own shards.
        shard_of_pick = np.repeat(np.arange(len(shards)), self._masters.pick_counts)
        picks = np.zeros(len(shard_of_pick))
        for group in given.picks:
            is_in_group = np.isin(shard_of_pick, group.shard_numbers)
            picks = np.where(is_in_group, group.values() * group.factor.number(), picks)

        return {
            "sketch": pack(whole_sketch(by_tensor, self.grid)),
            "picks": pack(picks) if given.picks else "",
            "norms": pack(given.norms.latest()),
            "groups": given.groups.tolist(),
            "change": pack(given.changes.latest()) if given.changes.is_filled().any() else "",
        }

    def _frozen_fingerprints(self) -> dict[str, str]:
        return {
            name: fingerprint(tensor_on_this_rank(weight)) for name, weight in self._subject.frozen.items()
        }

    def _non_finite_weights(self, detail: Detail | None, is_suspect: bool) -> list[str]:
        """Names the tensors whose master weights are no longer finite.

        That takes a sum of every element, so it is only done where the step shows a sign of trouble.
        """
        if detail:
            already_read = detail["after"]["totals"] or detail["after"]["picks"].get("weight", "")
            is_suspect |= not np.isfinite(unpack(already_read)).all()
        if not is_suspect:
            return []

        # A shard's totals are its signed sum and then a size. One NaN or infinity shows in the sum.
        if detail and detail["after"]["totals"]:
            sums = unpack(detail["after"]["totals"])[::2]
        else:
            totals = self.step.master_totals or self._masters.read_totals()
            sums = totals.latest()[:, 0]
        return [
            shard.name
            for shard, signed_sum in zip(self._masters.shards, sums, strict=True)
            if not math.isfinite(signed_sum)
        ]

    def _trace(self, row: Step, non_finite_weights: list[str]) -> Trace | None:
        """Finds the module in which this step's first NaN or infinity appeared, if it has one."""
        quantity = None if self._has_traced else _quantity_to_trace(row)
        trace = self._peaks.end_step(row["step"], quantity, self._subject.module_names)

        # Only the first failure that is more than an ordinary fp16 overflow is reported, and tracing the
        # later ones would fill the recording.
        if row["non_finite"] or (row["skipped"] and row["loss_scale"] <= 1):
            self._has_traced = True

        if trace and not trace["module"]:
            # No module's output showed it, so the tensors that are not finite have to say where it is.
            non_finite_gradients = self._non_finite_gradients(row["detail"])
            trace["module"] = module_of_non_finite(
                trace["quantity"], non_finite_gradients, non_finite_weights
            )
        return trace

    def _non_finite_gradients(self, detail: Detail | None) -> list[str]:
        """Names the tensors whose gradient is not finite in some micro-batch. A cheap step knows of none."""
        terms = detail["terms"] if detail else []
        norms = np.zeros(len(self.grid.sizes))
        for term in terms:
            norms += unpack(term["norms"])
        return [name for name, norm in zip(self.grid.sizes, norms, strict=True) if not math.isfinite(norm)]


def _quantity_to_trace(row: Step) -> Quantity | None:
    for quantity in TRACED_QUANTITIES:
        if quantity == row["non_finite"]:
            return quantity
    # A skipped step is traced too, in case no lower loss scale cures it.
    return "gradient" if row["skipped"] else None


def tensor_on_this_rank(weight: Tensor) -> Tensor:
    """Returns what this rank keeps of a weight between steps: ZeRO-3's or FSDP's shard, or else all of it."""
    return local_part(getattr(weight, "ds_tensor", weight))


class _StateKey(NamedTuple):
    """Identifies one tensor of the optimizer's state.

    A tensor that has been moved or converted is summed with other rounding, so it gets another key.
    """

    parameter_id: int
    name: str
    number: int
    """Its place among the tensors under that name, since an entry of the state may be a list of them."""
    dtype: torch.dtype
    device: torch.device
    size: int


_StateTotals = dict[_StateKey, list[float]]
"""For each tensor of the state, a signed sum of all its elements, and the size of such a sum."""


class SkipGuard:
    """Checks that a skipped step leaves the optimizer's state as it was. That needs no formula.

    The state is as large as the model, so it is summed only after a skipped step, and before a step that
    follows a skipped one or whose weights are read whole.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._before: Later[_StateTotals] | None = None
        self._after: Later[_StateTotals] | None = None
        self._latest: _StateTotals | None = None
        """An earlier step's reading still says what was finite, as long as the updates since were."""
        self._follows_skip = False

    def begin_step(self, is_whole: bool) -> None:
        self._before = self._read() if is_whole or self._follows_skip else None
        self._after = None

    def read_ahead(self) -> None:
        """Reads the state after a step that is known to be skipped, which spares it a second wait."""
        self._after = self._read()

    def forget(self) -> None:
        """Drops the earlier readings, since a load may rightly have changed the state to anything."""
        self._before = None
        self._latest = None

    def end_step(self, skipped: bool, is_finite: bool) -> SpoiltState | None:
        """Returns the first part of the state that a skipped step has changed, if there is one."""
        before = self._before() if self._before else None
        earlier = self._latest if before is None else before
        self._latest = earlier if is_finite else None
        self._follows_skip = skipped
        if not skipped:
            return None

        fetch_after = self._after or self._read()
        after = fetch_after()
        self._latest = after
        if earlier is None:
            return None

        already_non_finite = _non_finite_names(earlier)
        for name in _non_finite_names(after):
            if name not in already_non_finite:
                return {"name": name, "is_finite": False}

        # A change that stays finite shows only against a reading from the start of this very step.
        for key, totals in (before or {}).items():
            # A script may clear the state on purpose when it sees an overflow.
            was_cleared = key not in after or not any(after[key])
            if not was_cleared and key.name not in already_non_finite and after[key] != totals:
                return {"name": key.name, "is_finite": True}
        return None

    def _read(self) -> Later[_StateTotals]:
        tensors = dict(self._state_tensors())
        keys = list(tensors)
        table = totals_of(list(tensors.values()), [Location(0, key.size) for key in keys])
        return lambda: dict(zip(keys, table.latest().tolist(), strict=True))

    def _state_tensors(self) -> Iterator[tuple[_StateKey, Tensor]]:
        for parameter, state in self._optimizer.state.items():
            # An optimizer may also keep a value of its own directly in `state`, beside the parameters' dicts.
            entries = state.items() if isinstance(state, dict) else [(parameter, state)]
            for key, value in entries:
                for number, tensor in enumerate(map(local_part, tensors_in(value))):
                    if is_plain(tensor) and tensor.is_floating_point():
                        name = _recordable_name(key)
                        size = tensor.numel()
                        yield (
                            _StateKey(id(parameter), name, number, tensor.dtype, tensor.device, size),
                            tensor,
                        )


def _non_finite_names(totals: _StateTotals) -> list[str]:
    names = [key.name for key, pair in totals.items() if not all(map(math.isfinite, pair))]
    return list(dict.fromkeys(names))


def _recordable_name(key: Any) -> str:
    """Keeps a key such as `exp_avg` and replaces any other, as a recording holds no free text of a script."""
    is_word = isinstance(key, str) and key.isidentifier() and len(key) <= _LONGEST_STATE_NAME
    return key if is_word else "state"
