"""Whether two copies of a tensor hold the same values, told from a few of their elements.

A rank may have several copies of one weight: the model's own or its shard of that, the master weights, and
under ZeRO-3 a gathered copy and hpZ's secondary shard. `loads.py`, `saves.py` and the follower compare those
with each other and with the tensors of a file. There are two ways to do so:

- `Picks` are the values at about 32 positions that depend only on the whole tensor's size. A shard has some
  of them, so it can be compared with the whole tensor without any collective.
- A fingerprint is one hash of a tensor. It finds a tensor again in a checkpoint, where it has no name.
"""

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
from dsrepro.worker.measures import dtype_name
from dsrepro.worker.models import local_part, shape_of
from dsrepro.worker.recorder.shards import Shard
from dsrepro.worker.transfers import Later, read_each, to_device
from dsrepro.worker.watching.training import CannotFollow, WatchedTraining, local_shard

# The positions that a fingerprint reads grow by a quarter each time, and do not depend on the tensor's size.
# So a flat tensor has the same first ones, however much ZeRO has padded it.
_FINGERPRINT_POSITIONS = np.unique((1.25 ** np.arange(125)).astype(np.int64)) - 1
_DEEPEST_NESTING = 8


@dataclass(frozen=True)
class Picks:
    """The values that one copy holds at a tensor's `positions`, beginning with the one numbered `first`."""

    first: int
    values: np.ndarray
    dtype: str

    def overlap(self, other: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The values of both, at the positions that both hold."""
        start = max(self.first, other.first)
        end = max(start, min(self.first + len(self.values), other.first + len(other.values)))
        ours = self.values[start - self.first : end - self.first]
        theirs = other.values[start - other.first : end - other.first]
        return ours, theirs

    def overlaps(self, other: Picks) -> bool:
        ours, _ = self.overlap(other)
        return len(ours) > 0

    def equals(self, other: Picks, *dtypes: str) -> bool:
        """Whether they agree where they overlap, up to a rounding to either's type or to one of `dtypes`."""
        ours, theirs = self.overlap(other)
        if ours.tobytes() == theirs.tobytes():
            return True  # Most are identical, and the test below costs a third of judging a load.
        return bool(are_close(ours, theirs, self.dtype, other.dtype, *dtypes).all())

    def packed(self) -> Picked:
        return {"first": self.first, "values": pack(self.values), "dtype": self.dtype}  # type: ignore[typeddict-item]


Copies = dict[str, dict[Copy, Picks]]
"""For each weight's name, the picks of each copy that this rank has of it."""


@dataclass(frozen=True)
class _HeldRange:
    """`length` elements of a tensor of `size`, from `start`, lie in `holder` at `offset`."""

    size: int
    start: int
    length: int
    holder: Tensor
    offset: int = 0

    @classmethod
    def whole(cls, tensor: Tensor) -> _HeldRange:
        return cls(size=tensor.numel(), start=0, length=tensor.numel(), holder=tensor)


def is_readable(tensor: Any) -> bool:
    """Whether it is a dense tensor of floats with values. A quantized one or a DTensor is not."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and not tensor.is_nested and dtype_name(tensor) in FLOATS


def picks_of(tensors: Iterable[Tensor]) -> list[Picks]:
    """The picks of whole tensors. This waits for their device."""
    return _read_picks([_HeldRange.whole(tensor) for tensor in tensors])()


def copies_of(weights: Mapping[str, Tensor], shards: Iterable[Shard] = ()) -> Copies:
    """The same as `read_copies`, but it waits for the device at once."""
    return read_copies(weights, shards)()


def read_copies(weights: Mapping[str, Tensor], shards: Iterable[Shard]) -> Later[Copies]:
    """Captures the picks of each copy of each weight. `shards` are the master weights, by the same names."""
    # The ranges are kept apart from their labels, so that the function below does not hold on to them. A
    # range would keep a weight alive that ZeRO-3 has gathered.
    labels: list[tuple[str, Copy]] = []
    ranges = []
    for name, weight in weights.items():
        for copy, held in _ranges_in_model(name, weight):
            labels.append((name, copy))
            ranges.append(held)
    for shard in shards:
        in_model = weights.get(shard.name)
        if in_model is not None and shard.holder is not in_model and is_readable(shard.holder):
            size = shape_of(in_model).numel()
            labels.append((shard.name, "master"))
            ranges.append(_HeldRange(size, shard.start, shard.length, shard.holder, shard.offset))
    read_picks = _read_picks(ranges)

    def by_name() -> Copies:
        copies: Copies = {name: {} for name in weights}
        for (name, copy), picks in zip(labels, read_picks(), strict=True):
            copies[name][copy] = picks
        return copies

    return by_name


def stale_among(copies: Mapping[str, Mapping[Copy, Picks]], has_decayed: bool) -> list[Misplaced]:
    """The copies that differ from the model's own.

    If an early step `has_decayed` the master weights, they are allowed as much as a rounding to bf16.
    """
    slack = ["bfloat16"] if has_decayed else []
    stale = []
    for name, picks_by_copy in copies.items():
        in_model = picks_by_copy.get("model")
        if in_model is None or not np.isfinite(in_model.values).all():
            continue
        for copy, picks in picks_by_copy.items():
            if not picks.equals(in_model, *slack):
                stale.append(Misplaced(name=name, copy=copy))
    return stale


def _ranges_in_model(name: str, weight: Any) -> Iterator[tuple[Copy, _HeldRange]]:
    size = shape_of(weight).numel()
    if getattr(weight, "ds_tensor", None) is not None:
        yield from _ranges_under_zero_3(weight, size)
    elif is_readable(weight):
        yield "model", _HeldRange.whole(weight)
    elif local_part(weight) is not weight and is_readable(local_part(weight)):
        # This is a DTensor, which can be placed in the whole only if FSDP2 has cut it by rows.
        try:
            shard = local_shard(name, weight)
        except CannotFollow:
            return
        yield "model", _HeldRange(size, shard.start, shard.length, local_part(weight))


def _ranges_under_zero_3(weight: Any, size: int) -> Iterator[tuple[Copy, _HeldRange]]:
    secondary_group = getattr(weight, "ds_zero_param_process_group", None)
    shards_and_groups: dict[Copy, tuple[Any, Any]] = {
        "model": (weight.ds_tensor, weight.ds_process_group),
        "secondary": (getattr(weight, "ds_secondary_tensor", None), secondary_group),
    }
    for copy, (shard, group) in shards_and_groups.items():
        # A shard that is on NVMe is shorter than its `ds_numel`, and cannot be read.
        if is_readable(shard) and shard.numel() == getattr(shard, "ds_numel", None):
            start = dist.get_rank(group) * shard.numel()
            yield copy, _HeldRange(size, start, shard.numel(), shard)
    if weight.ds_status.name == "AVAILABLE" and is_readable(weight.data) and weight.data.numel() == size:
        yield "gathered", _HeldRange.whole(weight.data)


def _read_picks(ranges: list[_HeldRange]) -> Later[list[Picks]]:
    firsts = []
    taken = []
    with torch.no_grad():
        for held in ranges:
            first, indices = _pick_indices(
                held.size, held.start, held.length, held.offset, held.holder.device
            )
            firsts.append(first)
            taken.append(held.holder.take(indices))
    values = read_each(taken)
    dtypes = [dtype_name(held.holder) for held in ranges]
    return lambda: list(map(Picks, firsts, values(), dtypes))


@lru_cache(maxsize=2048)
def _pick_indices(
    size: int, start: int, length: int, offset: int, device: torch.device
) -> tuple[int, Tensor]:
    """The number of the first pick that falls in a range, and where in its holder all of those lie."""
    wanted = positions(size)
    first, end = np.searchsorted(wanted, [start, start + length])
    return int(first), to_device(wanted[first:end] - start + offset, device)


def fingerprints(tensors: Iterable[Any]) -> list[int]:
    """A hash of each readable tensor that is not empty. Padding with zeros keeps it, and all zeros give 0."""
    readable = [tensor for tensor in tensors if is_readable(tensor) and tensor.numel()]
    with torch.no_grad():
        taken = [tensor.take(_fingerprint_indices(tensor.numel(), tensor.device)) for tensor in readable]
    return [zlib.crc32(values.tobytes().rstrip(b"\0")) for values in read_each(taken)()]


@lru_cache(maxsize=256)
def _fingerprint_indices(size: int, device: torch.device) -> Tensor:
    return to_device(_FINGERPRINT_POSITIONS[size > _FINGERPRINT_POSITIONS], device)


def masters_and_moments(training: WatchedTraining) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The tensors that the optimizer updates, and those in its state.

    ZeRO puts many weights into one flat tensor, which then goes by the name of the first.
    """
    first_names = {shard.holder: shard.name for shard in reversed(training.shards())}
    moments = []
    for holder in first_names:
        state = training.optimizer.state.get(holder, {})
        moments += [tensor for tensor in all_tensors_in(state) if tensor.ndim]
    masters = {name: holder for holder, name in reversed(first_names.items()) if is_readable(holder)}
    return masters, moments


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """For each buffer that a state dict has, this gives its key, its module and its attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, buffer in module._buffers.items():
            if buffer is not None and attribute not in module._non_persistent_buffers_set:
                yield f"{path}.{attribute}".lstrip("."), module, attribute


def all_tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The same as `measures.tensors_in`, but only so deep, since what a script saves may contain itself."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST_NESTING:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from all_tensors_in(part, depth + 1)
