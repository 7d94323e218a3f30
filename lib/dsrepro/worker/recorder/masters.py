"""Reads one rank's optimizer: its settings, its master weights and moments, and the gradient that it gets.

`shards.py` says which range of a parameter, or *shard*, lies where in each tensor that the optimizer updates,
or *holder*. `Masters` reads the holders, their moments and their gradients by shard, for `recorder.py`.

DeepSpeed's `safe_get_full_fp32_param` would do for weights under ZeRO, but it gives nothing on stage 0, and
cannot give the gradient at the moment that the optimizer sees it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.contract import arithmetic
from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import SCALAR_STATE, Picks, Settings, pack
from dsrepro.worker.measures import flatten_real, piece_size
from dsrepro.worker.models import local_part
from dsrepro.worker.recorder.shards import (
    Shard,
    segments_of,
)
from dsrepro.worker.recorder.sketches import Location, Picker, TensorRows, bundles, rows_of, total, totals_of
from dsrepro.worker.transfers import Later, Reading

# These keys of a parameter group are recorded. The first line is what Adam and SGD use.
_SETTINGS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov"),
    # torch's other elementwise optimizers have these too.
    *("alpha", "centered", "etas", "initial_accumulator_value", "lambd", "lr_decay"),
    *("momentum_decay", "rho", "step_sizes", "t0"),
)
# These are only kept if they are on, so that Adam's groups read the same in torch and in DeepSpeed's kernels.
_SWITCHES = ("amsgrad", "maximize")


@dataclass
class GroupGradient:
    """One parameter group's gradient, as the optimizer is called."""

    group: dict[str, Any]
    """The entry of the optimizer's `param_groups`."""
    by_holder: dict[int, Tensor]
    """Each holder's gradient, by the holder's number in `Masters`."""
    by_shard: dict[int, Tensor]
    """The same elements, cut into shards, by the shard's number."""
    factor: float | Tensor
    """The unscaling that is still due. DeepSpeed's kernels and torch's fused optimizers can be left to it."""


class Masters:
    """Reads one rank's master weights, and all that the optimizer keeps beside them.

    A shard's number is its index in `shards`. A holder's number is its index in `_holders`.
    """

    def __init__(self, optimizer: Optimizer, shards: list[Shard], grid: Grid, reads_moments: bool) -> None:
        self.optimizer = optimizer
        self.shards = shards
        self.locations = [Location(shard.start, grid.sizes[shard.name]) for shard in shards]
        self._reads_moments = reads_moments

        # Shards that follow each other in one holder are picked at once. A holder whose shards do not all
        # follow each other is listed more than once, and so has several numbers.
        consecutive = groupby(range(len(shards)), lambda number: id(shards[number].holder))
        self._shards_of_holder = [list(numbers) for _, numbers in consecutive]
        self._holders = [shards[numbers[0]].holder for numbers in self._shards_of_holder]
        self._holder_numbers: dict[int, list[int]] = {}
        for number, holder in enumerate(self._holders):
            self._holder_numbers.setdefault(id(holder), []).append(number)

        # The grid counts a pick from the start of its parameter, and the picker from that of the holder.
        pick_indices = [
            grid.picks_in(segment) - shard.start + shard.offset
            for segment, shard in zip(segments_of(shards), shards, strict=True)
        ]
        self.pick_counts = [len(indices) for indices in pick_indices]
        self.picker = Picker(
            np.concatenate([pick_indices[number] for number in numbers]) for numbers in self._shards_of_holder
        )

    def are_same_tensors_as(self, weights: list[Tensor]) -> bool:
        """Says whether the optimizer updates these very tensors, with a shard for each in the same order."""
        return [id(shard.holder) for shard in self.shards] == list(map(id, weights))

    def read_picks(self) -> Later[Picks]:
        """Reads the picked elements of the master weights and of each moment."""
        picks = {key: self.picker.read(tensors) for key, tensors in sorted(self._state_by_holder().items())}
        return lambda: {key: pack(fetch()) for key, fetch in picks.items()}

    def read_totals(self) -> TensorRows:
        """Sums every element of the master weights, with a row for each shard."""
        by_shard = self._cut_into_shards(self._weights_by_holder())
        return totals_of(list(by_shard.values()), self.locations)

    def read_counts(self) -> Counts:
        counts = {id(holder): _step_count(state) for holder, state in self.optimizer.state.items()}
        if type(self.optimizer).__name__ == "FusedAdam":
            # It counts a group's steps in the state of its last parameter, and leaves the others at 0.
            # Before 0.6.5 the count is in the group itself.
            for group in self.optimizer.param_groups:
                holder_ids = [id(holder) for holder in group["params"] if id(holder) in counts]
                steps = max([group.get("step", 0), *(int(counts[holder_id]) for holder_id in holder_ids)])
                counts |= dict.fromkeys(holder_ids, steps)
        return Counts([counts.get(id(shard.holder), 0) for shard in self.shards])

    def settings(self, group: Mapping[str, Any]) -> Settings:
        """Returns a group's settings, and under `decoupled` whether its weight decay is AdamW's."""
        optimizer = self.optimizer
        # FusedAdam says so in an attribute, and torch's Adam can in each group.
        is_adamw = isinstance(optimizer, torch.optim.AdamW) or getattr(optimizer, "adam_w_mode", False)
        return settings_of(group) | {"decoupled": bool(is_adamw or group.get("decoupled_weight_decay"))}

    def gradients(self, step_keywords: dict[str, Any]) -> Iterator[GroupGradient]:
        """Yields the gradient of each group that has one. `step_keywords` are those of `optimizer.step`."""
        # DeepSpeed's LAMB is given a `scale` to divide by, and a GradScaler sets one on a fused optimizer.
        divisor = step_keywords.get("scale") or getattr(self.optimizer, "grad_scale", None)
        factor = step_keywords.get("grad_scale", 1.0) / (1.0 if divisor is None else divisor)
        for position, group in enumerate(self.optimizer.param_groups):
            if step_keywords.get("grads"):
                gradients = step_keywords["grads"][position]  # DeepSpeed's LAMB gets them this way.
            else:
                gradients = [holder.grad for holder in group["params"]]
            by_holder = self._number_gradients(group["params"], gradients)
            if by_holder:
                yield GroupGradient(group, by_holder, self._cut_into_shards(by_holder), factor)

    def _number_gradients(self, holders: list[Tensor], gradients: list[Tensor | None]) -> dict[int, Tensor]:
        """Files each gradient under its holder's number. A sparse one is made dense."""
        by_holder = {}
        for holder, gradient in zip(holders, gradients, strict=True):
            if gradient is None:
                continue
            for number in self._holder_numbers.get(id(holder), ()):
                by_holder[number] = (
                    local_part(gradient) if gradient.layout == torch.strided else flatten_real(gradient)
                )
        return by_holder

    def put_expected_changes(self, gradient: GroupGradient, counts: Counts, changes: TensorRows) -> None:
        """Fills each shard's row of `changes` with the total of how Adam or SGD should move its elements.

        The formula is not linear, so the judge could not work this out from sums. With it, the update of
        every element is checked, and not only that of the picks.
        """
        state = {key: self._cut_into_shards(tensors) for key, tensors in self._state_by_holder().items()}
        # Shards go through the formula together only if they share their location, step count and moments.
        kinds = []
        for number, location in enumerate(self.locations):
            state_keys = [key for key, by_shard in state.items() if number in by_shard]
            kinds.append((location, counts.on_host(number), *state_keys))

        for numbers in bundles(gradient.by_shard, kinds):
            first = numbers[0]
            gradient_rows = rows_of(gradient.by_shard, numbers)
            state_rows = {
                key: rows_of(by_shard, numbers) for key, by_shard in state.items() if first in by_shard
            }
            count = counts.for_bundle(numbers, gradient_rows.device)
            totals = self._expected_change(gradient, state_rows, gradient_rows, count, self.locations[first])
            changes.put(numbers, totals)

    def _expected_change(
        self,
        gradient: GroupGradient,
        state_rows: dict[str, Tensor],
        gradient_rows: Tensor,
        count: Any,
        location: Location,
    ) -> Tensor:
        """Applies the formula to one bundle of shards. The result has the shape (shards, 2)."""
        settings: dict[str, Any] = self.settings(gradient.group)
        lr = settings.pop("lr")
        settings = arithmetic.formula_settings({"lr": lr, "settings": settings})

        # The formula makes temporary tensors, so a large shard goes through it a piece at a time.
        piece_length = 4 * piece_size(gradient_rows)
        totals = []
        for start in range(0, gradient_rows.shape[1], piece_length):
            columns = slice(start, start + piece_length)
            state = {key: rows[:, columns].float() for key, rows in state_rows.items()}
            unscaled = gradient_rows[:, columns].float() * gradient.factor
            change = arithmetic.update(settings, lr, state, unscaled, count + 1)["weight"] - state["weight"]
            totals.append(total(change, location.start + start, location.tensor_size))
        sums, norms = torch.stack(totals).unbind(2)  # Each has the shape (pieces, shards).
        return torch.stack([sums.sum(0), norms.norm(dim=0)], 1)

    def _weights_by_holder(self) -> dict[int, Tensor]:
        return dict(enumerate(map(local_part, self._holders)))

    def _state_by_holder(self) -> dict[str, dict[int, Tensor]]:
        """Returns the master weights under `weight` and each moment under its own key, by holder number."""
        state = {"weight": self._weights_by_holder()}
        if not self._reads_moments:
            return state
        for number, holder in enumerate(self._holders):
            size = holder.numel()
            for key, value in self.optimizer.state.get(holder, {}).items():
                if not isinstance(value, Tensor):
                    continue
                if key in SCALAR_STATE and not value.ndim:
                    state.setdefault(key, {})[number] = value.expand(local_part(holder).shape)
                elif key != "step" and value.numel() == size:
                    state.setdefault(key, {})[number] = local_part(value)
        return state

    def _cut_into_shards(self, by_holder: dict[int, Tensor]) -> dict[int, Tensor]:
        """Cuts tensors that are laid out like the holders. One that is a single shard keeps its shape."""
        by_shard = {}
        for holder_number, tensor in by_holder.items():
            numbers = self._shards_of_holder[holder_number]
            if len(numbers) == 1 and self.shards[numbers[0]].length == tensor.numel():
                by_shard[numbers[0]] = tensor
                continue
            elements = flatten_real(tensor)
            for number in numbers:
                shard = self.shards[number]
                by_shard[number] = elements[shard.offset : shard.offset + shard.length]
        return by_shard


class Counts:
    """For each shard, how many steps the optimizer believes that it has taken.

    torch's fused and capturable optimizers count on the device. Those counts stay there until `values`.
    """

    def __init__(self, counts: list[int | Tensor]) -> None:
        self._counts = counts
        self._on_device = [number for number, count in enumerate(counts) if isinstance(count, Tensor)]
        self._reading = Reading([count for count in counts if isinstance(count, Tensor)])

    def values(self) -> list[int]:
        fetched = dict(zip(self._on_device, self._reading.values(), strict=True))
        return [int(fetched.get(number, count)) for number, count in enumerate(self._counts)]

    def on_host(self, number: int) -> int | None:
        """Returns a shard's count if that needs no wait for the device."""
        count = self._counts[number]
        return None if isinstance(count, Tensor) else count

    def for_bundle(self, numbers: list[int], device: torch.device) -> Any:
        """Returns the one count that these shards share, or a column of counts if they are on the device."""
        counts: list[Any] = [self._counts[number] for number in numbers]
        if isinstance(counts[0], Tensor):
            return torch.stack(counts).to(device).double().view(-1, 1)
        return counts[0]


def steps_taken(optimizer: Any) -> int:
    """Returns the most steps that the optimizer has counted for any tensor."""
    states = getattr(optimizer, "state", {}).values()
    counts = Counts([_step_count(state) for state in states])
    return max(counts.values(), default=0)


def _step_count(state: dict[str, Any]) -> int | Tensor:
    """Returns the count in one parameter's state, which stays a tensor if it is on a device."""
    # SGD keeps no count. Its momentum buffer at least shows that it has taken a step.
    has_momentum = state.get("momentum_buffer") is not None
    count = state.get("step", has_momentum)
    return count if isinstance(count, Tensor) and not count.is_cpu else int(count)


def settings_of(group: Mapping[str, Any]) -> Settings:
    """Returns the settings of an entry of `param_groups`, as plain numbers for the recording."""
    numbers = {key: _as_json(group[key]) for key in _SETTINGS if _is_numeric(group.get(key))}
    switches = {key: True for key in _SWITCHES if group.get(key)}
    return numbers | switches


def _is_numeric(value: Any) -> bool:
    """A script's own optimizer may keep anything under these names. Adafactor's first eps may be None."""
    if isinstance(value, list | tuple):
        return all(item is None or _is_numeric(item) for item in value)
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [float(item or 0) for item in value]
    return value if isinstance(value, bool) else float(value)
