"""Finds where each of DeepSpeed's optimizer wrappers keeps the master copy of each parameter.

`safe_get_full_fp32_param` would do for weights under ZeRO, but gives nothing on stage 0, and cannot
give the gradient at the moment that the optimizer sees it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.models import local, shape_of
from dsrepro.worker.patches import contains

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
