"""Reads a few elements of each copy that this rank has of a weight, and of tensors bound for a file."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.contract.recording import pack
from dsrepro.contract.weights import FLOATS, Copy, Misplaced, Picked, are_close, positions
from dsrepro.worker.measures import type_name
from dsrepro.worker.models import local, shape_of
from dsrepro.worker.recorder.masters import Shard
from dsrepro.worker.transfers import Later, apart, to_device
from dsrepro.worker.watching.trainee import CannotFollow, Trainee, own_rows

# These grow by a quarter each time, so a tensor has the same first ones however long its padding is.
_FINGERPRINTED = np.unique((1.25 ** np.arange(125)).astype(np.int64)) - 1
DEEPEST = 8


@dataclass(frozen=True)
class HeldRange:
    """`length` elements of a tensor of `size`, from `start`, lie in `holder` at `offset`."""

    size: int
    start: int
    length: int
    holder: Tensor
    offset: int = 0

    @classmethod
    def whole(cls, tensor: Tensor) -> HeldRange:
        return cls(tensor.numel(), 0, tensor.numel(), tensor)


@dataclass(frozen=True)
class Picks:
    first: int
    values: np.ndarray
    dtype: str

    def beside(self, other: Picks) -> tuple[np.ndarray, np.ndarray]:
        """These are the values of both, at the positions that both hold."""
        start = max(self.first, other.first)
        end = max(start, min(self.first + len(self.values), other.first + len(other.values)))
        return self.values[start - self.first : end - self.first], other.values[
            start - other.first : end - other.first
        ]

    def equals(self, other: Picks, *dtypes: str) -> bool:
        ours, theirs = self.beside(other)
        if ours.tobytes() == theirs.tobytes():
            return True  # Most are, and the test below costs a third of judging a load.
        return bool(are_close(ours, theirs, self.dtype, other.dtype, *dtypes).all())

    def packed(self) -> Picked:
        return {"first": self.first, "values": pack(self.values), "dtype": self.dtype}  # type: ignore[typeddict-item]


Copies = dict[str, dict[Copy, Picks]]


def is_readable(tensor: Any) -> bool:
    """A quantized or sharded tensor, or one without values, is not."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and not tensor.is_nested and type_name(tensor) in FLOATS


def picks_of(stretches: list[HeldRange]) -> list[Picks]:
    return _read_picks(stretches)()


def _read_picks(stretches: list[HeldRange]) -> Later[list[Picks]]:
    firsts = []
    taken = []
    with torch.no_grad():
        for each in stretches:
            first, places = _places(each.size, each.start, each.length, each.offset, each.holder.device)
            firsts.append(first)
            taken.append(each.holder.take(places))
    values = apart(taken)
    types = [type_name(each.holder) for each in stretches]
    return lambda: list(map(Picks, firsts, values(), types))


def copies_of(weights: Mapping[str, Tensor], shards: Iterable[Shard]) -> Copies:
    return read_copies(weights, shards)()


def read_copies(weights: Mapping[str, Tensor], shards: Iterable[Shard]) -> Later[Copies]:
    """`shards` are the master weights, under the same names."""
    stretches = [(name, *each) for name, weight in weights.items() for each in _stretches(name, weight)]
    for shard in shards:
        weight = weights.get(shard.name)
        if weight is not None and shard.holder is not weight and is_readable(shard.holder):
            size = shape_of(weight).numel()
            stretch = HeldRange(size, shard.start, shard.length, shard.holder, shard.offset)
            stretches.append((shard.name, "master", stretch))
    picks = _read_picks([stretch for _, _, stretch in stretches])
    # A stretch is not kept, since it would hold on to a weight that ZeRO-3 has gathered.
    places = [(name, copy) for name, copy, _ in stretches]

    def sorted_out() -> Copies:
        copies: Copies = {name: {} for name in weights}
        for (name, copy), own in zip(places, picks(), strict=True):
            copies[name][copy] = own
        return copies

    return sorted_out


def stale_among(copies: Mapping[str, Mapping[Copy, Picks]], has_decayed: bool) -> list[Misplaced]:
    """These copies differ from the model's own."""
    slack = ["bfloat16"] if has_decayed else []
    return [
        Misplaced(name=name, copy=copy)
        for name, own in copies.items()
        if "model" in own and np.isfinite(own["model"].values).all()
        for copy, picks in own.items()
        if not picks.equals(own["model"], *slack)
    ]


def fingerprints(tensors: Iterable[Any]) -> list[int]:
    """Each is a hash of some elements, which padding with zeros does not change. That of zeros is 0."""
    readable = [each for each in tensors if is_readable(each) and each.numel()]
    with torch.no_grad():
        taken = [each.take(_fingerprinted(each.numel(), each.device)) for each in readable]
    return [zlib.crc32(values.tobytes().rstrip(b"\0")) for values in apart(taken)()]


def optimizer_tensors(trainee: Trainee) -> tuple[dict[str, Tensor], list[Tensor]]:
    """These are the tensors that the optimizer updates, under the first name in each, and their moments."""
    names = {shard.holder: shard.name for shard in reversed(trainee.shards())}
    states = [trainee.optimizer.state.get(holder, {}) for holder in names]
    moments = [each for state in states for each in all_tensors_in(state) if each.ndim]
    return {name: holder for holder, name in reversed(names.items()) if is_readable(holder)}, moments


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """For each buffer that a state dict has, this gives its key, its module and its attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, buffer in module._buffers.items():
            if buffer is not None and attribute not in module._non_persistent_buffers_set:
                yield f"{path}.{attribute}".lstrip("."), module, attribute


def all_tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple) and depth < DEEPEST:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from all_tensors_in(part, depth + 1)


def _stretches(name: str, weight: Any) -> Iterator[tuple[Copy, HeldRange]]:
    size = shape_of(weight).numel()
    part = getattr(weight, "ds_tensor", None)
    if part is not None:
        yield from _under_zero_3(weight, size)
    elif is_readable(weight):
        yield "model", HeldRange.whole(weight)
    elif local(weight) is not weight and is_readable(local(weight)):
        try:
            rows = own_rows(name, weight)
        except CannotFollow:
            return
        yield "model", HeldRange(size, rows.start, rows.length, local(weight))


def _under_zero_3(weight: Any, size: int) -> Iterator[tuple[Copy, HeldRange]]:
    """A part that is on NVMe is shorter than its `ds_numel`, and cannot be read."""
    secondary_group = getattr(weight, "ds_zero_param_process_group", None)
    parts: dict[Copy, tuple[Any, Any]] = {
        "model": (weight.ds_tensor, weight.ds_process_group),
        "secondary": (getattr(weight, "ds_secondary_tensor", None), secondary_group),
    }
    for copy, (part, group) in parts.items():
        if is_readable(part) and part.numel() == getattr(part, "ds_numel", None):
            yield copy, HeldRange(size, dist.get_rank(group) * part.numel(), part.numel(), part)
    if weight.ds_status.name == "AVAILABLE" and is_readable(weight.data) and weight.data.numel() == size:
        yield "gathered", HeldRange.whole(weight.data)


@lru_cache(maxsize=2048)
def _places(size: int, start: int, length: int, offset: int, device: torch.device) -> tuple[int, Tensor]:
    wanted = positions(size)
    first, end = np.searchsorted(wanted, [start, start + length])
    return int(first), to_device(wanted[first:end] - start + offset, device)


@lru_cache(maxsize=256)
def _fingerprinted(size: int, device: torch.device) -> Tensor:
    return to_device(_FINGERPRINTED[size > _FINGERPRINTED], device)
