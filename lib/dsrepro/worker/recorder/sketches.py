"""Sums of tensors in which every element counts. No large tensor is copied, and nothing waits for a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsrepro.contract.grid import WIDEST_ROW, Blocks, Grid
from dsrepro.contract.recording import Buffer, Packed, pack
from dsrepro.worker.measures import Tensors, flat, piece_size, type_name

BUFFER_BLOCKS = 8
TOTAL_ROW = 511
# Norms of rows this long are added in fp64, as one long sum in fp32 is too rough.
NORM_ROW = 4096


def sketch(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """The sketch of a tensor that holds `values` from `start` and zeros elsewhere, then about its norm."""
    if blocks.rows == 1:
        padding = start, blocks.count * blocks.width - start - len(values)
        columns = functional.pad(values.double(), padding).view(blocks.count, blocks.width)
    else:
        columns = _column_sums(values, start, blocks)
    sums = columns @ _signs(values.device)[: blocks.width]
    return torch.cat([sums, torch.linalg.vector_norm(columns)[None]])


def total(values: Tensor, start: int, size: int) -> Tensor:
    """The same with one block, for a tensor of `size` elements."""
    return sketch(values, start, Blocks.of(size, 1, TOTAL_ROW)) if size else torch.zeros(2)


def joined_sketch(parts: Sequence[tuple[str, Tensor]], grid: Grid) -> tuple[np.ndarray, dict[str, float]]:
    """Adds sketches of named tensors into the whole model's, and gives each tensor's norm."""
    whole = np.zeros(grid.length)
    norms: dict[str, float] = {}
    for (name, _), values in zip(parts, on_host([part for _, part in parts]), strict=True):
        whole[grid.places[name]] += values[:-1]
        norms[name] = norms.get(name, 0) + values[-1]
    return whole, norms


def sketch_of_all(tensors: Tensors, grid: Grid) -> np.ndarray:
    parts = [(name, sketch(flat(tensor), 0, grid.blocks[name])) for name, tensor in tensors.items()]
    return joined_sketch(parts, grid)[0]


def describe_buffers(buffers: Tensors) -> dict[str, Buffer]:
    described: dict[str, Buffer] = {}
    for name, buffer in buffers.items():
        values = flat(buffer)
        sums = sketch(values, 0, Blocks.of(len(values), BUFFER_BLOCKS))[:-1]
        described[name] = {"dtype": type_name(buffer), "sketch": packed([sums])}
    return described


def exact_norm(values: Tensor) -> Tensor:
    in_rows = len(values) - len(values) % NORM_ROW
    dtype = torch.promote_types(values.dtype, torch.float32)
    rows = torch.linalg.vector_norm(values[:in_rows].view(-1, NORM_ROW), dim=1, dtype=dtype)
    return torch.linalg.vector_norm(torch.cat([rows, values[in_rows:].to(dtype)]), dtype=torch.float64)


def on_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """They come in one transfer, since each transfer waits for the device."""
    if not tensors:
        return []
    return np.split(_joined(tensors), np.cumsum([each.numel() for each in tensors[:-1]], dtype=int))


def floats(tensors: Sequence[Tensor]) -> list[float]:
    return _joined(tensors).tolist() if tensors else []


def packed(tensors: Sequence[Tensor]) -> Packed:
    return pack(_joined(tensors)) if tensors else ""


def _joined(tensors: Sequence[Tensor]) -> np.ndarray:
    device = tensors[0].device
    return torch.cat([each.to(device).reshape(-1) for each in tensors]).cpu().double().numpy()


def _column_sums(values: Tensor, start: int, blocks: Blocks) -> Tensor:
    """A block's rows share their signs, so they are added first, which is as fast as reading them."""
    columns = torch.zeros(blocks.count, blocks.width, dtype=torch.float64, device=values.device)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # 16-bit values are converted as they are summed, and a piece bounds that copy.
    most = len(values) if values.dtype == dtype else 4 * piece_size(values)
    done = 0
    while done < len(values):
        block, within = divmod(start + done, blocks.length)
        column = within % blocks.width
        left = min(len(values) - done, most)
        if within == 0 and left >= blocks.length:
            shape = left // blocks.length, blocks.rows, blocks.width
        elif column == 0 and left >= blocks.width:
            shape = 1, min(left, blocks.length - within) // blocks.width, blocks.width
        else:
            shape = 1, 1, min(left, blocks.width - column)
        piece = values[done : done + math.prod(shape)].view(shape)
        columns[block : block + shape[0], column : column + shape[2]] += piece.sum(1, dtype=dtype)
        done += piece.numel()
    return columns


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], WIDEST_ROW)).to(device)
