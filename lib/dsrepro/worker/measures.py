"""How are tensors found in a nested value, and summed up in a number?

The recorder, the witness and the watcher share these helpers. Norms and sums are taken in fp64, so that
their own rounding does not count, and a piece at a time, so that no fp64 copy of a whole tensor is made.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

# Tensors by the name of their parameter or buffer.
Tensors = dict[str, Tensor]

# So many elements fit in a core's cache. Converting a large tensor whole takes several times as long.
PIECE = 1 << 16
# On a GPU each piece costs a launch, so pieces only bound the memory.
_GPU_PIECE = 1 << 24
# `first_float` is called often, so its types are built once. A plain dict is quicker to test than Mapping.
_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, Mapping)
_FLOATS = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


def total_norm(tensors: Tensors) -> float:
    """Gives the norm of all the tensors' elements together."""
    pieces = (piece for tensor in tensors.values() for piece in _fp64_pieces(tensor))
    return math.sqrt(sum(float(piece.dot(piece)) for piece in pieces))


def fingerprint(value: Any) -> str:
    """Sums all the tensors in `value`, to tell whether two are the same. In text, NaN equals NaN."""
    pieces = (piece for tensor in tensors_in(value) for piece in _fp64_pieces(tensor))
    return repr(float(sum(piece.sum().cpu() for piece in pieces)))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Finds every tensor in nested mappings, lists and tuples, such as a model's inputs or outputs."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        for part in parts:
            yield from tensors_in(part)


def is_plain(tensor: Tensor) -> bool:
    """Says whether the tensor is dense, of no subclass, and has elements to read."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_meta and not tensor.is_inference() and tensor.numel() > 0


def first_float(value: Any) -> Tensor | None:
    """Finds the first plain floating tensor in a nested value.

    This runs twice for each call of a module, so unlike `tensors_in` it makes no generator.
    """
    if isinstance(value, Tensor):
        return value if value.dtype in _FLOATS and is_plain(value) else None
    if isinstance(value, _SEQUENCES):
        parts: Iterable[Any] = value
    elif isinstance(value, _MAPPINGS):
        parts = value.values()
    else:
        return None
    for part in parts:
        tensor = first_float(part)
        if tensor is not None:
            return tensor
    return None


def non_finite_buffers(model: nn.Module) -> set[str]:
    """Names them. A mask may hold infinities from the start, so callers look for the names that are new."""
    return {
        name
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not buffer.isfinite().all()
    }


def first_non_finite(
    losses: list[float], gradient: bool, update: bool, buffer: bool
) -> Literal["loss", "gradient", "update", "buffer"] | None:
    """Names the earliest quantity of a step that is not finite. Each flag says that its quantity is not."""
    if not all(map(math.isfinite, losses)):
        return "loss"
    if gradient:
        return "gradient"
    if update:
        return "update"
    return "buffer" if buffer else None


def flatten_real(tensor: Tensor) -> Tensor:
    """Gives the elements as one dense row of real numbers, in which a complex element takes two places."""
    dense = tensor.detach().to_dense()
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    return dense.reshape(-1)


def dtype_name(tensor: Tensor) -> str:
    """Names the dtype as recordings do, such as "bfloat16"."""
    return str(tensor.dtype).removeprefix("torch.")


def piece_size(tensor: Tensor) -> int:
    """Says how many elements to work on at a time, on this tensor's device."""
    return PIECE if tensor.is_cpu else _GPU_PIECE


def _fp64_pieces(tensor: Tensor) -> Iterator[Tensor]:
    return (piece.double() for piece in flatten_real(tensor).split(piece_size(tensor)))
