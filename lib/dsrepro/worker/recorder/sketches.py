"""Reduces tensors to the few numbers that a recording keeps, on the device where they lie.

- A *sketch* cuts a tensor into blocks, and sums each with fixed random signs. Every element counts in it, and
  it is linear, so the judge can add up the sketches of shards, micro-batches and ranks.
- A *total* is a sketch with a single block.
- *Picks* are single elements, for what is not linear. `contract/grid.py` chooses the blocks and the picks.

A model has hundreds of tensors and few shapes. For a small tensor, calling an operator costs more than its
work does, on a GPU too. So small tensors of one shape are copied into a *bundle*, with a row for each, and
read together. A large one is a bundle by itself, which is read where it lies and is never copied. The sums
run along the last dimension, so they take one flat tensor or the rows of a bundle:

    table = TensorRows(len(tensors), 1)
    for numbers in bundles(tensors):
        table.put(numbers, exact_norm(rows_of(tensors, numbers)))
    table.latest()  # Nothing before this waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsrepro.contract.grid import WIDEST_ROW, Blocks, Grid
from dsrepro.contract.recording import Buffer, pack
from dsrepro.worker.measures import Tensors, dtype_name, flatten_real, piece_size
from dsrepro.worker.transfers import Later, Reading, read_each, to_device

# A bundle is a copy, so it has at most this many elements.
_BUNDLE_ON_HOST = 1 << 20
_BUNDLE_ON_DEVICE = 1 << 22
# A tensor counts as small if this many of its size would fit in one bundle.
_FEWEST_TO_FIT = 16

_BUFFER_BLOCKS = 8
_WIDEST_ROW_OF_TOTAL = 511
# A norm is taken over rows of this length, which are combined in fp64. One long sum in fp32 is too rough.
_NORM_ROW = 4096


class Location(NamedTuple):
    """Where a shard lies in its tensor. That decides which signs its elements get."""

    start: int
    tensor_size: int


def sketch(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """Sketches a tensor that holds `values` from its element `start`, and zeros elsewhere.

    The last dimension of the result has a signed sum for each block, and then an estimate of the norm.
    """
    # A block is a matrix whose rows all get the same signs. `columns` has the sums down its columns, in the
    # shape (..., blocks.count, blocks.width).
    if blocks.rows == 1:
        zeros_after = blocks.count * blocks.width - start - values.shape[-1]
        shape = blocks.count, blocks.width
        columns = functional.pad(values.double(), (start, zeros_after)).unflatten(-1, shape)
    else:
        columns = _column_sums(values, start, blocks)
    sums = columns @ _signs(values.device)[: blocks.width]
    norm = torch.linalg.vector_norm(columns, dim=(-2, -1))
    return torch.cat([sums, norm[..., None]], -1)


def _column_sums(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """Adds up the rows of each block, which is as fast as reading them.

    A shard may begin and end anywhere in a block. So it is taken in pieces that can each be viewed as
    (blocks, rows, columns), without padding or copying it.
    """
    *leading, length = values.shape
    columns = torch.zeros(*leading, blocks.count, blocks.width, dtype=torch.float64, device=values.device)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # 16-bit values are converted as they are summed, and a limit on the piece bounds that copy.
    longest_piece = length if values.dtype == dtype else 4 * piece_size(values)

    done = 0
    while done < length:
        block, within_block = divmod(start + done, blocks.length)
        column = within_block % blocks.width
        available = min(length - done, longest_piece)
        if within_block == 0 and available >= blocks.length:
            # Take whole blocks.
            shape = available // blocks.length, blocks.rows, blocks.width
        elif column == 0 and available >= blocks.width:
            # Take whole rows, up to the end of this block.
            shape = 1, min(available, blocks.length - within_block) // blocks.width, blocks.width
        else:
            # Take a part of one row.
            shape = 1, 1, min(available, blocks.width - column)
        block_count, _, width = shape
        piece_length = math.prod(shape)
        piece = values[..., done : done + piece_length].unflatten(-1, shape)
        columns[..., block : block + block_count, column : column + width].add_(piece.sum(-2, dtype=dtype))
        done += piece_length
    return columns


@cache
def _signs(device: torch.device) -> Tensor:
    """Every process gets the same signs, from a generator of their own that leaves the script's alone."""
    return to_device(np.random.RandomState(0).choice([-1.0, 1.0], WIDEST_ROW), device)


def total(values: Tensor, start: int, size: int) -> Tensor:
    """Sketches a shard of a tensor of `size` elements with one block, giving a signed sum and its size."""
    return sketch(values, start, Blocks.of(size, 1, _WIDEST_ROW_OF_TOTAL))


def exact_norm(values: Tensor) -> Tensor:
    """Returns the Euclidean norm in fp64, without making an fp64 copy of the values."""
    in_whole_rows = values.shape[-1] - values.shape[-1] % _NORM_ROW
    dtype = torch.promote_types(values.dtype, torch.float32)
    # The elements that fill no row go into the last norm as they are, beside the norm of each row.
    terms = values[..., in_whole_rows:].to(dtype)
    if in_whole_rows:
        rows = values[..., :in_whole_rows].unflatten(-1, (-1, _NORM_ROW))
        terms = torch.cat([torch.linalg.vector_norm(rows, dim=-1, dtype=dtype), terms], -1)
    return torch.linalg.vector_norm(terms, dim=-1, dtype=torch.float64)


def totals_of(shards: Sequence[Tensor], locations: Sequence[Location]) -> TensorRows:
    """Reads the `total` of each shard. The row of an empty tensor stays zero."""
    table = TensorRows(len(shards), 2)
    non_empty = {number: shard for number, shard in enumerate(shards) if locations[number].tensor_size}
    for numbers in bundles(non_empty, locations):
        location = locations[numbers[0]]
        table.put(numbers, total(rows_of(non_empty, numbers), location.start, location.tensor_size))
    return table


def norms_of(tensors: Mapping[int, Tensor], count: int) -> TensorRows:
    """Reads each tensor's norm into the row of its number, in a table of `count` rows."""
    table = TensorRows(count, 1)
    for numbers in bundles(tensors):
        table.put(numbers, exact_norm(rows_of(tensors, numbers)))
    return table


def table_for(grid: Grid, rows: int) -> TensorRows:
    """Makes a table in which each row has room for any tensor's sketch and norm."""
    most_blocks = grid.is_block.shape[1]
    return TensorRows(rows, most_blocks + 1)


def whole_sketch(by_tensor: np.ndarray, grid: Grid) -> np.ndarray:
    """Lays the tensors' sketches end to end, without their padding and their norms."""
    return by_tensor[:, :-1][grid.is_block]


def sketch_of_all(tensors: Tensors, grid: Grid) -> np.ndarray:
    """Returns the sketch of a whole model's tensors at once. A tensor that is left out counts as zeros."""
    table = table_for(grid, len(grid.sizes))
    for name, tensor in tensors.items():
        table.put([grid.numbers[name]], sketch(flatten_real(tensor), 0, grid.blocks[name]))
    return whole_sketch(table.latest(), grid)


def read_buffers(buffers: Tensors) -> Later[dict[str, Buffer]]:
    """Reads the type and a short sketch of each of a model's buffers."""
    types = {name: dtype_name(buffer) for name, buffer in buffers.items()}
    fetch_sketches = read_each([_buffer_sketch(buffer) for buffer in buffers.values()])
    return lambda: {
        name: {"dtype": types[name], "sketch": pack(sums)}
        for name, sums in zip(types, fetch_sketches(), strict=True)
    }


def _buffer_sketch(buffer: Tensor) -> Tensor:
    values = flatten_real(buffer)
    sums_and_norm = sketch(values, 0, Blocks.of(len(values), _BUFFER_BLOCKS))
    return sums_and_norm[:-1]


def bundles(tensors: Mapping[int, Tensor], kinds: Sequence[Hashable] | None = None) -> Iterator[list[int]]:
    """Yields the numbers of tensors that can be read together.

    They must have one shape, type and device. If `kinds` is given, their entries in it must be equal too.
    """
    alike: dict[Hashable, list[int]] = {}
    for number, tensor in tensors.items():
        kind = kinds[number] if kinds else None
        alike.setdefault((tensor.shape, tensor.dtype, tensor.device, kind), []).append(number)
    for numbers in alike.values():
        first = tensors[numbers[0]]
        per_bundle = bundle_size(first) // max(1, first.numel()) if is_small(first) else 1
        for start in range(0, len(numbers), per_bundle):
            yield numbers[start : start + per_bundle]


def rows_of(tensors: Mapping[int, Tensor], numbers: list[int]) -> Tensor:
    """Returns a bundle as a matrix, with one flattened tensor in each row."""
    if len(numbers) == 1:
        return flatten_real(tensors[numbers[0]])[None]
    alike = [tensors[number] for number in numbers]
    with torch.no_grad():
        # Stacking would first make a view of each, so it is kept for scalars, which `cat` refuses.
        joined = flatten_real(torch.cat(alike) if alike[0].ndim else torch.stack(alike))
    return joined.view(len(alike), len(joined) // len(alike))


def bundle_size(tensor: Tensor) -> int:
    """Returns the most elements that a bundle may have on this tensor's device."""
    return _BUNDLE_ON_HOST if tensor.is_cpu else _BUNDLE_ON_DEVICE


def is_small(tensor: Tensor) -> bool:
    """Says whether the tensor is worth copying into a bundle."""
    return tensor.numel() * _FEWEST_TO_FIT <= bundle_size(tensor)


class TensorRows:
    """A table with a row of numbers for each tensor or shard, which is filled a bundle at a time.

    The rows stay on the device until `latest` or `summed` is called. Those that were never put hold zeros.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._height = rows
        self._width = width
        self._bundles: list[tuple[Sequence[int], Reading]] = []

    def put(self, numbers: Sequence[int], rows: Tensor) -> None:
        """Fills the rows `numbers`. A short row gets zeros before its last column, a sketch's norm."""
        self._bundles.append((numbers, Reading([rows])))

    def extend(self, other: TensorRows) -> None:
        self._bundles += other._bundles

    def is_filled(self) -> np.ndarray:
        """Says of each row whether it was put. This does not wait for the device."""
        filled = np.zeros(self._height, dtype=bool)
        for numbers, _ in self._bundles:
            filled[numbers] = True
        return filled

    def latest(self) -> np.ndarray:
        """Returns the table. Where a row was put more than once, the last counts."""
        table = np.zeros((self._height, self._width))
        for numbers, rows in self._padded_bundles():
            table[numbers] = rows
        return table

    def summed(self) -> np.ndarray:
        """Returns the table. Where a row was put more than once, its values are added."""
        table = np.zeros((self._height, self._width))
        with np.errstate(invalid="ignore"):  # A gradient that has overflowed holds both infinities.
            for numbers, rows in self._padded_bundles():
                np.add.at(table, numbers, rows)
        return table

    def _padded_bundles(self) -> Iterator[tuple[Sequence[int], np.ndarray]]:
        for numbers, reading in self._bundles:
            rows = reading.values().reshape(len(numbers), -1)
            padded = np.zeros((len(numbers), self._width))
            padded[:, : rows.shape[1] - 1] = rows[:, :-1]
            padded[:, -1] = rows[:, -1]
            yield numbers, padded


class _PickPlan(NamedTuple):
    """How to pick from one bundle."""

    sources: Tensor
    """The picks' indices in the flattened bundle, on its device."""
    targets: np.ndarray
    """Their indices among the picks of all tensors."""


class Picker:
    """Reads the same few elements of each of several tensors, step after step."""

    def __init__(self, indices: Iterable[np.ndarray]) -> None:
        """`indices` has an array for each tensor, in the order of the tensors' numbers."""
        self._indices = list(indices)
        # Each tensor's picks begin here among all the picks. The last entry is the count of them all.
        self._starts = np.cumsum([0, *map(len, self._indices)])
        self._plans: dict[Hashable, _PickPlan] = {}

    def read(self, tensors: Mapping[int, Tensor]) -> Later[np.ndarray]:
        """Reads all the picks end to end, with zeros for a tensor that is left out."""
        taken = []
        targets = []
        for numbers in bundles(tensors):
            first = tensors[numbers[0]]
            plan = self._plan(numbers, first)
            if len(numbers) == 1:
                # `take` needs no flat copy of a tensor that is laid out in another order.
                taken.append(torch.take(first.detach(), plan.sources))
            else:
                taken.append(torch.take(rows_of(tensors, numbers), plan.sources))
            targets.append(plan.targets)
        reading = Reading(taken)

        def fetch() -> np.ndarray:
            values = np.zeros(self._starts[-1])
            if targets:
                values[np.concatenate(targets)] = reading.values()
            return values

        return fetch

    def _plan(self, numbers: list[int], first: Tensor) -> _PickPlan:
        """Plans are kept, so that a bundle's indices are copied to the device only once."""
        key = *numbers, first.device
        if key not in self._plans:
            sources = [self._indices[number] + row * first.numel() for row, number in enumerate(numbers)]
            targets = [np.arange(self._starts[number], self._starts[number + 1]) for number in numbers]
            on_device = to_device(np.concatenate(sources), first.device)
            self._plans[key] = _PickPlan(on_device, np.concatenate(targets))
        return self._plans[key]
