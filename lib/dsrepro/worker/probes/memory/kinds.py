"""Tells what a storage is for from the objects that hold it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dsrepro.contract.memory import Kind
from dsrepro.worker.probes.memory.blocks import Blocks

# Of the attributes of DeepSpeed's optimizer wrappers, whose names vary with the release. The first holds.
_NAMES: dict[str, Kind | None] = {
    "norm|position|index|_id|offset|params_in|^ipg_.*params$|has_grad": None,
    "ipg|temp_grad": "buckets",
    "grad": "gradients",
    "fp32": "master weights",
    "bit16|fp16|bf16|lp_param": "weights",
}


def name_model(blocks: Blocks, model: nn.Module) -> None:
    for parameter in model.parameters():
        # FSDP updates its shards directly, and gathers rounded copies of them.
        _call(blocks, parameter, "master weights" if hasattr(parameter, "_local_tensor") else "weights")
        _call(blocks, getattr(parameter, "ds_tensor", None), "weights")
        _call(blocks, [parameter.grad, getattr(parameter, "grad_accum", None)], "gradients")


def name_optimizer(blocks: Blocks, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        _call(blocks, group["params"], "master weights")
        _call(blocks, [each.grad for each in group["params"]], "gradients")
    _call(blocks, list(optimizer.state.values()), "moments")


def name_wrapper(blocks: Blocks, wrapper: Any) -> None:
    for name, held in list(vars(wrapper).items()):
        if kind := _kind_named(name):
            _call(blocks, held, kind)


def rank_of_largest_piece(wrapper: Any) -> int | None:
    """ZeRO-1 and 2 cut each flat group into equal parts, and copy each piece of a gradient for its norm."""
    groups = getattr(wrapper, "round_robin_bit16_groups", None)
    if not groups:
        return None
    pieces = []
    for group, part in zip(groups, map(int, wrapper.partition_size), strict=True):
        start = 0
        for parameter in group:
            end = start + parameter.numel()
            for rank in range(start // part, -(-end // part)):
                pieces.append((min(end, (rank + 1) * part) - max(start, rank * part), rank))
            start = end
    return max(pieces)[1]


@cache
def _kind_named(attribute: str) -> Kind | None:
    return next((kind for pattern, kind in _NAMES.items() if re.search(pattern, attribute)), None)


def _call(blocks: Blocks, held: Any, kind: Kind) -> None:
    for tensor in tensors_in(held):
        if block := blocks.of(tensor):
            block.call(kind)


def tensors_in(held: Any) -> Iterator[Tensor]:
    if isinstance(held, Tensor):
        yield held
    elif isinstance(held, list | tuple | dict):
        for each in list(held.values() if isinstance(held, dict) else held):
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(held):
        yield from tensors_in([getattr(held, name, None) for name in ("buffer", "buffer_meta")])
