"""Reads one rank's optimizer: its settings, its master weights and moments, and the gradient that it gets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, repeat
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.contract import arithmetic
from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import SCALAR_STATE, Picks, Segment, Settings, pack
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.measures import flat, piece_size
from dsrepro.worker.models import local, shape_of
from dsrepro.worker.patches import contains
from dsrepro.worker.recorder.sketches import Picker, TensorRows, bundles, rows_of, total, totals_of
from dsrepro.worker.transfers import Later, Reading

# MERGED: (was layout.py) Finds where each of DeepSpeed's optimizer wrappers keeps the master copy of each
# MERGED: parameter.  `safe_get_full_fp32_param` would do for weights under ZeRO, but gives nothing on stage
# MERGED: 0, and cannot give the gradient at the moment that the optimizer sees it.


# A parameter, its first element in the holder's coordinates, how many of its elements are kept together
# from there, where those start within the parameter, and the holder.
Placing = tuple[Tensor, int, int, int, Tensor]


@dataclass
class Shard:
    """`length` elements of a parameter, from `start`, sit at `offset` in one of the optimizer's tensors."""

    name: str
    start: int
    length: int
    holder: Tensor
    offset: int

    def within(self, like_holder: Tensor) -> Tensor:
        return local(like_holder).detach().reshape(-1)[self.offset : self.offset + self.length]


def unreadable(wrapper: Any) -> CannotJudge:
    return CannotJudge(f"dsrepro cannot read the master weights of this release's {type(wrapper).__name__}.")


def is_partitioned(wrapper: Any) -> bool:
    return hasattr(wrapper, "dp_process_group")


def keeps_scaled_norm(wrapper: Any) -> bool:
    """Such a wrapper clips rightly, but keeps the norm with the loss scale in it.

    The unfused one for fp16 does so to this day, and up to 0.6.1 they all did.
    """
    package, _, module = type(wrapper).__module__.partition(".")
    file = f"{module.replace('.', '/')}.py"
    return package == "deepspeed" and contains(file, "self._global_grad_norm = get_global_norm(")


def find_shards(wrapper: Any, parameters: Mapping[str, Tensor]) -> list[Shard]:
    """This rank's. No other rank is asked."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    shards = []
    try:
        for parameter, offset, length, start, holder in _placings(wrapper, parameters):
            first = max(0, -offset)
            last = min(length, holder.numel() - offset, shape_of(parameter).numel() - start)
            if first < last:
                shards.append(
                    Shard(names[id(parameter)], start + first, last - first, holder, offset + first)
                )
    except (AttributeError, KeyError) as error:
        raise unreadable(wrapper) from error
    return shards


def _placings(wrapper: Any, parameters: Mapping[str, Tensor]) -> Iterator[Placing]:
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        yield from _stage_3(wrapper)
    elif hasattr(wrapper, "single_partition_of_fp32_groups"):
        groups = wrapper.bit16_groups if hasattr(wrapper, "bit16_groups") else wrapper.fp16_groups
        yield from _flat(groups, wrapper.single_partition_of_fp32_groups, _parts(wrapper))
    elif hasattr(wrapper, "local_sub_partitions_of_fp32_groups"):
        # The first ZeRO-1 deals the buffer out to the ranks in rounds.
        part = dist.get_rank(wrapper.dp_process_group)
        for group, holders in zip(
            wrapper.fp16_groups, wrapper.local_sub_partitions_of_fp32_groups, strict=True
        ):
            for turn, holder in enumerate(holders):
                yield from _flat([group], [holder], [turn * wrapper.partition_count + part])
    elif hasattr(wrapper, "fp32_groups_flat_partition"):
        yield from _flat(wrapper.bf16_groups, wrapper.fp32_groups_flat_partition, _parts(wrapper))
    elif hasattr(wrapper, "fp32_groups_flat"):
        yield from _flat(wrapper.fp16_groups, wrapper.fp32_groups_flat, repeat(0))
    elif hasattr(wrapper, "optimizer"):
        for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            yield from ((p, 0, p.numel(), 0, master) for p, master in zip(group, masters, strict=True))
    else:
        yield from ((p, 0, p.numel(), 0, p) for p in parameters.values())


def _parts(wrapper: Any) -> Iterable[int]:
    """Which part of each group this rank keeps. Experts are cut among the ranks that hold the same ones."""
    return map(dist.get_rank, getattr(wrapper, "real_dp_process_group", repeat(wrapper.dp_process_group)))


def _flat(groups: list[list[Tensor]], holders: list[Tensor], parts: Iterable[int]) -> Iterator[Placing]:
    """A group's parameters are views of one buffer, and the holder mirrors one equal part of it."""
    for group, holder, part in zip(groups, holders, parts, strict=False):
        for parameter in group:
            offset = int(parameter.storage_offset()) - part * holder.numel()
            yield parameter, offset, parameter.numel(), 0, holder


def _stage_3(wrapper: Any) -> Iterator[Placing]:
    """Each parameter is cut into equal parts, and a rank's parts lie end to end."""
    for group, holder in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        for parameter in group:
            _, offset, length = wrapper.grad_position[wrapper.get_param_id(parameter)]
            yield parameter, offset, length, dist.get_rank() * length, holder


# MERGED: (was masters.py) Reads one rank's optimizer: its settings, its master weights and moments, and the
# MERGED: gradient that it gets.


_SETTINGS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov"),
    # torch's other elementwise optimizers have these too.
    *("alpha", "centered", "etas", "initial_accumulator_value", "lambd", "lr_decay"),
    *("momentum_decay", "rho", "step_sizes", "t0"),
)
# These are only kept if they are on, so that Adam's groups read the same in torch and in DeepSpeed's kernels.
_SWITCHES = ("amsgrad", "maximize")


@dataclass
class Entering:
    """One parameter group's gradient, as the optimizer is called."""

    group: dict[str, Any]
    wholes: dict[int, Tensor]
    """These go by each holder's number, and have as many elements as it has."""
    parts: dict[int, Tensor]
    """These go by each shard's number."""
    factor: float | Tensor
    """DeepSpeed's kernels and torch's fused optimizers can be handed the unscaling to do."""


class Counts:
    """For each shard, this is how many steps the optimizer believes that it has taken."""

    def __init__(self, counts: list[int | Tensor]) -> None:
        self._counts = counts
        # torch's fused and capturable optimizers count on the device.
        self._on_device = [number for number, count in enumerate(counts) if isinstance(count, Tensor)]
        self._reading = Reading([each for each in counts if isinstance(each, Tensor)])

    def values(self) -> list[int]:
        read = dict(zip(self._on_device, self._reading.values(), strict=True))
        return [int(read.get(number, count)) for number, count in enumerate(self._counts)]

    def known(self, number: int) -> int | None:
        count = self._counts[number]
        return None if isinstance(count, Tensor) else count

    def column(self, numbers: list[int], device: torch.device) -> Any:
        """The shards must have one known count, or all be counted on the device."""
        counts: list[Any] = [self._counts[number] for number in numbers]
        return (
            torch.stack(counts).to(device).double().view(-1, 1)
            if isinstance(counts[0], Tensor)
            else counts[0]
        )


class Masters:
    def __init__(self, optimizer: Optimizer, shards: list[Shard], grid: Grid, reads_moments: bool) -> None:
        self.optimizer = optimizer
        self.shards = shards
        self.spans = [(shard.start, grid.sizes[shard.name]) for shard in shards]
        """For each shard, this has where it starts in its parameter, and that parameter's size."""
        self._reads_moments = reads_moments
        places = [
            grid.picks_in(segment) - shard.start + shard.offset
            for segment, shard in zip(segments_of(shards), shards, strict=True)
        ]
        self.pick_counts = [len(each) for each in places]
        # Shards that follow each other in one holder are picked at once. Such a run is a holder's number.
        self._runs = [list(run) for _, run in groupby(range(len(shards)), lambda n: id(shards[n].holder))]
        self._holders = [shards[run[0]].holder for run in self._runs]
        self._numbers: dict[int, list[int]] = {}
        for number, holder in enumerate(self._holders):
            self._numbers.setdefault(id(holder), []).append(number)
        self.picker = Picker(np.concatenate([places[index] for index in run]) for run in self._runs)

    def are(self, weights: list[Tensor]) -> bool:
        """Whether the optimizer updates these very tensors, and has a shard for each in the same order."""
        return [id(shard.holder) for shard in self.shards] == list(map(id, weights))

    def read_picks(self) -> Later[Picks]:
        picks = {key: self.picker.read(tensors) for key, tensors in sorted(self._state().items())}
        return lambda: {key: pack(own()) for key, own in picks.items()}

    def read_totals(self) -> TensorRows:
        parts = self._parts_of(dict(enumerate(map(local, self._holders))))
        return totals_of(list(parts.values()), self.spans)

    def read_counts(self) -> Counts:
        counts = {id(holder): _count_or_counter(state) for holder, state in self.optimizer.state.items()}
        if type(self.optimizer).__name__ == "FusedAdam":
            # It counts a group's steps in the state of its last parameter, and leaves the others at 0.
            # Before 0.6.5 the count is in the group itself.
            for group in self.optimizer.param_groups:
                members = [id(each) for each in group["params"] if id(each) in counts]
                steps = max([group.get("step", 0), *(int(counts[each]) for each in members)])
                counts |= dict.fromkeys(members, steps)
        return Counts([counts.get(id(shard.holder), 0) for shard in self.shards])

    def settings(self, group: Mapping[str, Any]) -> Settings:
        is_adamw = isinstance(self.optimizer, torch.optim.AdamW) or getattr(
            self.optimizer, "adam_w_mode", False
        )
        return settings_of(group) | {"decoupled": bool(is_adamw or group.get("decoupled_weight_decay"))}

    def entering(self, named: dict[str, Any]) -> Iterator[Entering]:
        """`named` are the arguments of the optimizer's step. DeepSpeed's LAMB gets its gradients there."""
        divisor = named.get("scale") or getattr(self.optimizer, "grad_scale", None)
        factor = named.get("grad_scale", 1.0) / (1.0 if divisor is None else divisor)
        for position, group in enumerate(self.optimizer.param_groups):
            gradients = named["grads"][position] if named.get("grads") else [p.grad for p in group["params"]]
            wholes = {
                number: local(gradient) if gradient.layout == torch.strided else flat(gradient)
                for holder, gradient in zip(group["params"], gradients, strict=True)
                if gradient is not None
                for number in self._numbers.get(id(holder), ())
            }
            if wholes:
                yield Entering(group, wholes, self._parts_of(wholes), factor)

    def put_changes(self, entering: Entering, counts: Counts, changes: TensorRows) -> None:
        """Gives each shard the total of how Adam or SGD should move every one of its elements."""
        state = {key: self._parts_of(tensors) for key, tensors in self._state().items()}
        kinds = [
            (span, counts.known(index), *(key for key, parts in state.items() if index in parts))
            for index, span in enumerate(self.spans)
        ]
        for numbers in bundles(entering.parts, kinds):
            gradient = rows_of(entering.parts, numbers)
            rows = {key: rows_of(parts, numbers) for key, parts in state.items() if numbers[0] in parts}
            count = counts.column(numbers, gradient.device)
            changes.put(numbers, self._change(entering, rows, gradient, count, self.spans[numbers[0]]))

    def _change(
        self,
        entering: Entering,
        state: dict[str, Tensor],
        gradient: Tensor,
        count: Any,
        span: tuple[int, int],
    ) -> Tensor:
        settings: dict[str, Any] = self.settings(entering.group)
        lr = settings.pop("lr")
        settings = arithmetic.settings_of({"lr": lr, "settings": settings})
        first, size = span
        length = 4 * piece_size(gradient)
        totals = []
        for start in range(0, gradient.shape[1], length):
            piece = {key: rows[:, start : start + length].float() for key, rows in state.items()}
            own = gradient[:, start : start + length].float() * entering.factor
            change = arithmetic.update(settings, lr, piece, own, count + 1)["weight"] - piece["weight"]
            totals.append(total(change, first + start, size))
        sums, norms = torch.stack(totals).unbind(2)
        return torch.stack([sums.sum(0), norms.norm(dim=0)], 1)

    def _state(self) -> dict[str, dict[int, Tensor]]:
        """These are the master weights and each of the moments, by the number of their holder."""
        state = {"weight": dict(enumerate(map(local, self._holders)))}
        for number, holder in enumerate(self._holders) if self._reads_moments else ():
            size = holder.numel()
            for key, value in self.optimizer.state.get(holder, {}).items():
                if key in SCALAR_STATE and isinstance(value, Tensor) and not value.ndim:
                    state.setdefault(key, {})[number] = value.expand(local(holder).shape)
                elif key != "step" and isinstance(value, Tensor) and value.numel() == size:
                    state.setdefault(key, {})[number] = local(value)
        return state

    def _parts_of(self, wholes: dict[int, Tensor]) -> dict[int, Tensor]:
        """Cuts tensors that are like the holders into shards. One that is a whole shard keeps its shape."""
        parts = {}
        for number, whole in wholes.items():
            run = self._runs[number]
            if len(run) == 1 and self.shards[run[0]].length == whole.numel():
                parts[run[0]] = whole
                continue
            row = flat(whole)
            for index in run:
                shard = self.shards[index]
                parts[index] = row[shard.offset : shard.offset + shard.length]
        return parts


def segments_of(shards: list[Shard]) -> list[Segment]:
    numbers: dict[int, int] = {}
    return [
        {
            "name": shard.name,
            "start": shard.start,
            "length": shard.length,
            "holder": numbers.setdefault(id(shard.holder), len(numbers)),
        }
        for shard in shards
    ]


def settings_of(group: Mapping[str, Any]) -> Settings:
    settings = {key: _number(group[key]) for key in _SETTINGS if _is_numeric(group.get(key))}
    return settings | {key: True for key in _SWITCHES if group.get(key)}


def steps_taken(optimizer: Any) -> int:
    """This is the most that it has counted for any tensor."""
    states = getattr(optimizer, "state", {}).values()
    return max(Counts([_count_or_counter(state) for state in states]).values(), default=0)


def _count_or_counter(state: dict[str, Any]) -> int | Tensor:
    count = state.get("step", state.get("momentum_buffer") is not None)
    return count if isinstance(count, Tensor) and not count.is_cpu else int(count)


def _is_numeric(value: Any) -> bool:
    """A stranger's optimizer may keep anything under these names. Adafactor's first eps may be None."""
    if isinstance(value, list | tuple):
        return all(each is None or _is_numeric(each) for each in value)
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _number(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [float(each or 0) for each in value]
    return value if isinstance(value, bool) else float(value)
