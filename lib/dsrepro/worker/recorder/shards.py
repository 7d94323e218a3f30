"""Which elements of which parameter does this rank's optimizer update?

DeepSpeed wraps the optimizer, and mostly hands it flat fp32 tensors in place of the model's parameters. Here
a tensor that the optimizer updates is called a *holder*, and the range of one parameter that lies in it a
*shard*. With two ranks under ZeRO-2:

    parameters   a a a a b b b b b b c c
    holders     [  rank 0   |  rank 1   ]

Rank 0's holder has all of a and the first two elements of b. Rank 1's has the rest of b, and c.

`find_shards` works out that layout for each of DeepSpeed's wrappers, without asking another rank.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from dsrepro.contract.recording import Segment
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.models import local_part, shape_of
from dsrepro.worker.patches import contains


@dataclass
class Shard:
    """`length` elements of the parameter `name`, from its element `start`, sit at `offset` in `holder`."""

    name: str
    start: int
    length: int
    holder: Tensor
    offset: int

    def within(self, like_holder: Tensor) -> Tensor:
        """Returns this shard's elements of the holder, or of a tensor that is laid out like it."""
        return local_part(like_holder).detach().reshape(-1)[self.offset : self.offset + self.length]


class _Placement(NamedTuple):
    """Where a wrapper puts a range of a parameter, before that is cut to what this rank's holder has."""

    parameter: Tensor
    start: int
    """The range's first element within the parameter."""
    length: int
    holder: Tensor
    offset: int
    """The same element within the holder. It is negative if the range begins before the holder."""


def find_shards(wrapper: Any, parameters: Mapping[str, Tensor]) -> list[Shard]:
    """Returns this rank's shards of the master weights. `wrapper` is the engine's `optimizer`."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    shards = []
    try:
        for parameter, start, length, holder, offset in _placements(wrapper, parameters):
            # Leave out what lies before or after this rank's holder, and padding past the parameter's end.
            first = max(0, -offset)
            end = min(length, holder.numel() - offset, shape_of(parameter).numel() - start)
            if first < end:
                shards.append(Shard(names[id(parameter)], start + first, end - first, holder, offset + first))
    except (AttributeError, KeyError) as error:
        raise unreadable_error(wrapper) from error
    return shards


def _placements(wrapper: Any, parameters: Mapping[str, Tensor]) -> Iterator[_Placement]:
    """Tells the wrappers apart by their attributes, since releases have renamed and moved their classes."""
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        yield from _zero_3_placements(wrapper)
    elif hasattr(wrapper, "single_partition_of_fp32_groups"):
        # ZeRO-1 and 2. Old releases call the 16-bit groups `fp16_groups`.
        groups = wrapper.bit16_groups if hasattr(wrapper, "bit16_groups") else wrapper.fp16_groups
        yield from _flat_placements(groups, wrapper.single_partition_of_fp32_groups, _partition_ids(wrapper))
    elif hasattr(wrapper, "local_sub_partitions_of_fp32_groups"):
        yield from _first_zero_1_placements(wrapper)
    elif hasattr(wrapper, "fp32_groups_flat_partition"):
        # BF16_Optimizer partitions its master weights as ZeRO-1 does.
        groups = wrapper.bf16_groups
        yield from _flat_placements(groups, wrapper.fp32_groups_flat_partition, _partition_ids(wrapper))
    elif hasattr(wrapper, "fp32_groups_flat"):
        # The fused FP16_Optimizer keeps each group whole, on every rank.
        yield from _flat_placements(wrapper.fp16_groups, wrapper.fp32_groups_flat, repeat(0))
    elif hasattr(wrapper, "optimizer"):
        # FP16_UnfusedOptimizer keeps an fp32 copy of each parameter.
        for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            for parameter, master in zip(group, masters, strict=True):
                yield _Placement(parameter, start=0, length=parameter.numel(), holder=master, offset=0)
    else:
        # There is no wrapper, so the optimizer updates the model's own parameters.
        for parameter in parameters.values():
            yield _Placement(parameter, start=0, length=parameter.numel(), holder=parameter, offset=0)


def _zero_3_placements(wrapper: Any) -> Iterator[_Placement]:
    """ZeRO-3 cuts each parameter into equal parts, and lays a rank's parts end to end."""
    for group, holder in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        for parameter in group:
            _, offset, length = wrapper.grad_position[wrapper.get_param_id(parameter)]
            start = dist.get_rank() * length
            yield _Placement(parameter, start, length, holder, offset)


def _first_zero_1_placements(wrapper: Any) -> Iterator[_Placement]:
    """DeepSpeed's first ZeRO-1 deals a group's buffer out to the ranks in rounds, with a holder for each."""
    rank = dist.get_rank(wrapper.dp_process_group)
    for group, holders in zip(wrapper.fp16_groups, wrapper.local_sub_partitions_of_fp32_groups, strict=True):
        for round_number, holder in enumerate(holders):
            partition_id = round_number * wrapper.partition_count + rank
            yield from _flat_placements([group], [holder], [partition_id])


def _flat_placements(
    groups: list[list[Tensor]], holders: list[Tensor], partition_ids: Iterable[int]
) -> Iterator[_Placement]:
    """A group's parameters are views of one flat buffer, and its holder mirrors one equal part of that."""
    for group, holder, partition_id in zip(groups, holders, partition_ids, strict=False):
        for parameter in group:
            offset = int(parameter.storage_offset()) - partition_id * holder.numel()
            yield _Placement(parameter, start=0, length=parameter.numel(), holder=holder, offset=offset)


def _partition_ids(wrapper: Any) -> Iterable[int]:
    """Says which part of each group this rank keeps. Experts are cut among the ranks that share them."""
    process_groups = getattr(wrapper, "real_dp_process_group", repeat(wrapper.dp_process_group))
    return map(dist.get_rank, process_groups)


def unreadable_error(wrapper: Any) -> CannotJudge:
    """Makes the error for a wrapper whose layout is none of those above."""
    return CannotJudge(f"dsrepro cannot read the master weights of this release's {type(wrapper).__name__}.")


def is_partitioned(wrapper: Any) -> bool:
    """Says whether the wrapper divides the master weights among the ranks."""
    return hasattr(wrapper, "dp_process_group")


def keeps_scaled_norm(wrapper: Any) -> bool:
    """Says whether the wrapper's `_global_grad_norm` still has the loss scale in it.

    Such a wrapper clips rightly. The unfused one for fp16 is one to this day, and up to 0.6.1 they all were.
    """
    package, _, module = type(wrapper).__module__.partition(".")
    file = f"{module.replace('.', '/')}.py"
    return package == "deepspeed" and contains(file, "self._global_grad_norm = get_global_norm(")


def segments_of(shards: list[Shard]) -> list[Segment]:
    """Describes the shards for the recording's header, with a number in place of each holder."""
    holder_numbers: dict[int, int] = {}
    segments: list[Segment] = []
    for shard in shards:
        holder = holder_numbers.setdefault(id(shard.holder), len(holder_numbers))
        segments.append({"name": shard.name, "start": shard.start, "length": shard.length, "holder": holder})
    return segments
