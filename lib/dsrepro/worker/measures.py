"""Norms and sums of tensors, in fp64 so that their own rounding does not count."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
# So many fit in a core's cache. Converting a large tensor whole takes several times as long.
PIECE = 1 << 15


def norm(tensor: Tensor) -> float:
    if _is_one_piece(tensor):
        return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
    return math.sqrt(sum(float(piece.dot(piece)) for piece in _pieces(tensor)))


def total_norm(tensors: Tensors) -> float:
    return math.hypot(*map(norm, tensors.values()))


def dot(one: Tensors, other: Tensors) -> float:
    return sum(float(left.dot(right)) for left, right in _paired(one, other))


def norm_of_products(one: Tensors, other: Tensors) -> float:
    return math.hypot(*(norm(left * right) for left, right in _paired(one, other)))


def fingerprint(outputs: Any) -> float:
    """A number that changes if any bit of the outputs does."""
    if isinstance(outputs, Tensor):
        return sum(float(piece.sum()) for piece in _pieces(outputs))
    parts = outputs.values() if hasattr(outputs, "values") else outputs
    return sum(map(fingerprint, parts)) if isinstance(outputs, dict | list | tuple) else 0.0


def _paired(one: Tensors, other: Tensors) -> Iterator[tuple[Tensor, Tensor]]:
    for name, value in other.items():
        yield from zip(_pieces(one[name]), _pieces(value), strict=True)


def _is_one_piece(tensor: Tensor) -> bool:
    return tensor.is_cuda or tensor.numel() <= PIECE


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.detach().reshape(-1)
    for piece in [flat] if _is_one_piece(flat) else flat.split(PIECE):
        yield piece.double()
