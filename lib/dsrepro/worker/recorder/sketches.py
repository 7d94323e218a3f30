"""Sums of tensors in which every element counts. No large tensor is copied, and nothing waits for a GPU.

Each function sums along the last dimension, so it takes one flat tensor or the rows of a bundle.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsrepro.contract.grid import WIDEST_ROW, Blocks, Grid
from dsrepro.contract.recording import Buffer, pack
from dsrepro.worker.measures import Tensors, flat, piece_size, type_name
from dsrepro.worker.transfers import Later, Reading, apart, to_device

# MERGED: (was bundles.py) Reads small tensors of one shape together, with one operator for them all.  A
# MERGED: model has hundreds of tensors and few shapes. For a small tensor, calling an operator costs more
# MERGED: than its work does, on a GPU too. A large one is read where it lies, and is never copied.


# A bundle is a copy, and has at most so many elements. A tensor is small if `FEWEST_TO_FIT` would fit in one.
BUNDLE_ON_HOST = 1 << 20
BUNDLE_ON_DEVICE = 1 << 22
FEWEST_TO_FIT = 16


def bundle_size(tensor: Tensor) -> int:
    return BUNDLE_ON_HOST if tensor.is_cpu else BUNDLE_ON_DEVICE


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() * FEWEST_TO_FIT <= bundle_size(tensor)


def bundles(tensors: Mapping[int, Tensor], kinds: Sequence[Hashable] | None = None) -> Iterator[list[int]]:
    """Gives the numbers of tensors that can be read together. Those of different `kinds` cannot."""
    alike: dict[Hashable, list[int]] = {}
    for number, tensor in tensors.items():
        key = tensor.shape, tensor.dtype, tensor.device, kinds and kinds[number]
        alike.setdefault(key, []).append(number)
    for numbers in alike.values():
        first = tensors[numbers[0]]
        count = bundle_size(first) // max(1, first.numel()) if is_small(first) else 1
        for start in range(0, len(numbers), count):
            yield numbers[start : start + count]


def rows_of(tensors: Mapping[int, Tensor], numbers: list[int]) -> Tensor:
    """This has a row for each tensor of a bundle."""
    if len(numbers) == 1:
        return flat(tensors[numbers[0]])[None]
    alike = [tensors[number] for number in numbers]
    with torch.no_grad():
        # Stacking would first make a view of each.
        joined = flat(torch.cat(alike) if alike[0].ndim else torch.stack(alike))
    return joined.view(len(alike), len(joined) // len(alike))


class TensorRows:
    """A row of numbers for each tensor, filled a bundle at a time. Rows that are not filled hold zeros."""

    def __init__(self, rows: int, width: int) -> None:
        self._shape = rows, width
        self._filled: list[tuple[Sequence[int], Reading]] = []

    def put(self, numbers: Sequence[int], rows: Tensor) -> None:
        """Rows that are too short get zeros before their last column, which is a sketch's norm."""
        self._filled.append((numbers, Reading([rows])))

    def extend(self, other: TensorRows) -> None:
        self._filled += other._filled

    def is_filled(self) -> np.ndarray:
        filled = np.zeros(self._shape[0], dtype=bool)
        for numbers, _ in self._filled:
            filled[numbers] = True
        return filled

    def latest(self) -> np.ndarray:
        """Where a row was put more than once, the last counts."""
        table = np.zeros(self._shape)
        for numbers, rows in self._padded():
            table[numbers] = rows
        return table

    def summed(self) -> np.ndarray:
        table = np.zeros(self._shape)
        with np.errstate(invalid="ignore"):  # A gradient that has overflowed holds both infinities.
            for numbers, rows in self._padded():
                np.add.at(table, numbers, rows)
        return table

    def _padded(self) -> Iterator[tuple[Sequence[int], np.ndarray]]:
        for numbers, reading in self._filled:
            rows = reading.values().reshape(len(numbers), -1)
            padded = np.zeros((len(numbers), self._shape[1]))
            padded[:, : rows.shape[1] - 1] = rows[:, :-1]
            padded[:, -1] = rows[:, -1]
            yield numbers, padded


class Picker:
    """Reads the same few elements of each of several tensors, time after time."""

    def __init__(self, places: Iterable[np.ndarray]) -> None:
        self._places = list(places)
        self._starts = np.cumsum([0, *map(len, self._places)])
        self._plans: dict[Hashable, tuple[Tensor, np.ndarray]] = {}

    def read(self, tensors: Mapping[int, Tensor]) -> Later[np.ndarray]:
        """Gives all the picks end to end, with zeros for a tensor that is left out."""
        taken = []
        targets = []
        for numbers in bundles(tensors):
            first = tensors[numbers[0]]
            places, target = self._plan(numbers, first)
            # `take` needs no flat copy of a tensor that is laid out in another order.
            taken.append(
                torch.take(first.detach() if len(numbers) == 1 else rows_of(tensors, numbers), places)
            )
            targets.append(target)
        reading = Reading(taken)

        def picks() -> np.ndarray:
            values = np.zeros(self._starts[-1])
            if targets:
                values[np.concatenate(targets)] = reading.values()
            return values

        return picks

    def _plan(self, numbers: list[int], first: Tensor) -> tuple[Tensor, np.ndarray]:
        """These are the places of a bundle's picks in its rows, and among all the picks."""
        key = *numbers, first.device
        if key not in self._plans:
            places = [self._places[number] + row * first.numel() for row, number in enumerate(numbers)]
            targets = [np.arange(self._starts[number], self._starts[number + 1]) for number in numbers]
            self._plans[key] = to_device(np.concatenate(places), first.device), np.concatenate(targets)
        return self._plans[key]


# MERGED: (was sketches.py) Sums of tensors in which every element counts. No large tensor is copied, and
# MERGED: nothing waits for a GPU.  Each function sums along the last dimension, so it takes one flat tensor
# MERGED: or the rows of a bundle.


BUFFER_BLOCKS = 8
TOTAL_ROW = 511
# Norms of rows this long are added in fp64, as one long sum in fp32 is too rough.
NORM_ROW = 4096


def sketch(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """The sketch of a tensor that holds `values` from `start` and zeros elsewhere, then about its norm."""
    if blocks.rows == 1:
        padding = start, blocks.count * blocks.width - start - values.shape[-1]
        columns = functional.pad(values.double(), padding).unflatten(-1, (blocks.count, blocks.width))
    else:
        columns = _column_sums(values, start, blocks)
    sums = columns @ _signs(values.device)[: blocks.width]
    return torch.cat([sums, torch.linalg.vector_norm(columns, dim=(-2, -1))[..., None]], -1)


def total(values: Tensor, start: int, size: int) -> Tensor:
    """The same with one block, for a tensor of `size` elements."""
    return sketch(values, start, Blocks.of(size, 1, TOTAL_ROW))


def totals_of(parts: Sequence[Tensor], spans: Sequence[tuple[int, int]]) -> TensorRows:
    """For each part, `spans` has where it starts in its tensor, and that tensor's size."""
    table = TensorRows(len(parts), 2)
    present = {number: part for number, part in enumerate(parts) if spans[number][1]}
    for numbers in bundles(present, spans):
        table.put(numbers, total(rows_of(present, numbers), *spans[numbers[0]]))
    return table


def norms_of(tensors: Mapping[int, Tensor], count: int) -> TensorRows:
    table = TensorRows(count, 1)
    for numbers in bundles(tensors):
        table.put(numbers, exact_norm(rows_of(tensors, numbers)))
    return table


def table_for(grid: Grid, rows: int) -> TensorRows:
    """Each of its rows has room for any tensor's sketch and norm."""
    return TensorRows(rows, grid.is_block.shape[1] + 1)


def whole_sketch(by_tensor: np.ndarray, grid: Grid) -> np.ndarray:
    """This lays the rows of a table of sketches end to end."""
    return by_tensor[:, :-1][grid.is_block]


def sketch_of_all(tensors: Tensors, grid: Grid) -> np.ndarray:
    table = table_for(grid, len(grid.sizes))
    for name, tensor in tensors.items():
        table.put([grid.numbers[name]], sketch(flat(tensor), 0, grid.blocks[name]))
    return whole_sketch(table.latest(), grid)


def read_buffers(buffers: Tensors) -> Later[dict[str, Buffer]]:
    types = {name: type_name(buffer) for name, buffer in buffers.items()}
    rows = map(flat, buffers.values())
    sums = apart([sketch(each, 0, Blocks.of(len(each), BUFFER_BLOCKS))[:-1] for each in rows])
    return lambda: {
        name: {"dtype": types[name], "sketch": pack(own)} for name, own in zip(types, sums(), strict=True)
    }


def exact_norm(values: Tensor) -> Tensor:
    in_rows = values.shape[-1] - values.shape[-1] % NORM_ROW
    dtype = torch.promote_types(values.dtype, torch.float32)
    terms = values[..., in_rows:].to(dtype)
    if in_rows:
        rows = values[..., :in_rows].unflatten(-1, (-1, NORM_ROW))
        terms = torch.cat([torch.linalg.vector_norm(rows, dim=-1, dtype=dtype), terms], -1)
    return torch.linalg.vector_norm(terms, dim=-1, dtype=torch.float64)


def _column_sums(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """A block's rows share their signs, so they are added first, which is as fast as reading them."""
    *leading, length = values.shape
    columns = torch.zeros(*leading, blocks.count, blocks.width, dtype=torch.float64, device=values.device)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # 16-bit values are converted as they are summed, and a piece bounds that copy.
    most = length if values.dtype == dtype else 4 * piece_size(values)
    done = 0
    while done < length:
        block, within = divmod(start + done, blocks.length)
        column = within % blocks.width
        left = min(length - done, most)
        if within == 0 and left >= blocks.length:
            shape = left // blocks.length, blocks.rows, blocks.width
        elif column == 0 and left >= blocks.width:
            shape = 1, min(left, blocks.length - within) // blocks.width, blocks.width
        else:
            shape = 1, 1, min(left, blocks.width - column)
        piece = values[..., done : done + math.prod(shape)].unflatten(-1, shape)
        columns[..., block : block + shape[0], column : column + shape[2]].add_(piece.sum(-2, dtype=dtype))
        done += math.prod(shape)
    return columns


@cache
def _signs(device: torch.device) -> Tensor:
    return to_device(np.random.RandomState(0).choice([-1.0, 1.0], WIDEST_ROW), device)
