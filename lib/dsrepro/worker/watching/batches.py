"""Hashes of a batch, and signed sums of what modules make of it. Neither depends on padding or on order."""

from __future__ import annotations

import hashlib
import sys
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.recording import OUTPUT_SUMS
from dsrepro.worker.measures import is_plain, tensors_in, type_name
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.transfers import Reading, to_device

MOST_READ = 4096
"""Elements of a sample, and positions of a sequence."""
FEATURES_READ = 512
LONGEST_SHIFT = 2
# Fewer labels could equal some tokens by chance.
FEWEST_LABELS = 8


class Batch:
    def __init__(self, inputs: Any) -> None:
        tensors = [
            each for each in tensors_in(inputs) if is_plain(each) and each.ndim and not each.is_complex()
        ]
        named = _by_name(inputs)
        first, mask = named.get("input_ids", next(iter(tensors), None)), named.get("attention_mask")
        # What needs a gradient is another module's output, and no sample.
        self.is_data = first is not None and not first.grad_fn
        self.size, self.type = (len(first), type_name(first)) if first is not None else (0, "")
        has_mask = first is not None and mask is not None and mask.ndim == 2 and mask.shape == first.shape[:2]
        self._mask = mask.detach() != 0 if has_mask and mask is not None else None
        self.labels: Reading | None = None
        """This has a sum for each sample, if the model is given its labels."""
        self.has_label_count = _has_label_count()
        self.ignores_label_count = self.has_label_count and "num_items_in_batch" not in inputs[1]
        self._tokens: Reading | None = None
        if first is not None and first.ndim == 2 and first.dtype == torch.int64:
            self._tokens = Reading([first])
        if first is not None and self.is_data:
            labels = named.get("labels")
            if labels is not None and labels.shape[:1] == first.shape[:1] and not labels.is_floating_point():
                counted = labels.masked_fill(labels < 0, -1)  # An ignored label adds nothing to its sum.
                is_aligned = self._mask is not None and labels.shape == self._mask.shape
                aligned = self._mask.to(labels.device) if is_aligned and self._mask is not None else None
                self.labels = Reading([_sums_of_rows(counted, aligned)])
            self._samples = Reading([_sums_of_rows(first, self._mask if first.ndim == 2 else None)])
            self._inputs = Reading([_sums_of_rows(each, None) for each in tensors or [first]])

    def samples(self) -> list[str]:
        return [digest(each) for each in self._samples.values()] if self.is_data else []

    def hash_with(self, labels: np.ndarray) -> int:
        """This ties each sample to its own labels."""
        pairs = zip(self._samples.values().tolist(), labels.tolist(), strict=True)
        return sum(zlib.crc32(repr(pair).encode()) for pair in pairs)

    def shifts_of(self, labels: np.ndarray) -> set[int] | None:
        """`labels` are a cross-entropy's, row after row. It is None if they do not fit the tokens."""
        if not self._tokens or not self.size or len(labels) % self.size:
            return None
        tokens = self._tokens.values().reshape(self.size, -1)
        scored = labels.reshape(self.size, -1)
        rows, places = np.nonzero(scored >= 0)
        length = tokens.shape[1]
        if not 0 <= length - scored.shape[1] <= LONGEST_SHIFT:
            return None
        # The last labels may be of tokens that the model was not given.
        is_inside = places + LONGEST_SHIFT < length
        rows = rows[is_inside]
        places = places[is_inside]
        if len(rows) < FEWEST_LABELS:
            return None
        return {
            shift
            for shift in range(LONGEST_SHIFT + 1)
            if np.array_equal(scored[rows, places], tokens[rows, places + shift])
        }

    def inputs(self) -> list[str]:
        return [digest(self._inputs.values())] if self.is_data else []

    def sums_of(self, output: Tensor) -> tuple[Tensor, bool]:
        """Signed sums, the squared norm and the count of elements, and whether they add up over samples."""
        values, mask = torch.atleast_2d(output.detach()), self._mask
        by_sample = output.ndim > 1 and len(output) == self.size
        if mask is not None and by_sample and output.ndim > 2 and output.shape[1] == mask.shape[1]:
            mask = mask.to(values.device)
            signs = _signs(values.device)[_positions(mask)] * mask
            rows = values.flatten(2)[..., :FEATURES_READ].float().where(mask[..., None], 0) * signs[..., None]
        else:
            by_sample &= mask is None
            rows = values.flatten(1)
            rows = rows[:, :: max(1, rows.shape[1] // MOST_READ) | 1][:, :MOST_READ].float()
        features = rows.flatten(0, -2).sum(0) * _signs(values.device)[: rows.shape[-1]]
        padded = torch.nn.functional.pad(features, (0, -len(features) % OUTPUT_SUMS))
        sums = padded.view(-1, OUTPUT_SUMS).sum(0)
        return torch.cat([sums, rows.square().sum()[None], sums.new_full([1], rows.numel())]), by_sample


def digest(values: np.ndarray) -> str:
    return hashlib.blake2b(values.tobytes(), digest_size=6).hexdigest()


def _has_label_count() -> bool:
    """Whether Trainer has counted the step's labels, and so leaves it to the loss to divide by them."""
    steps = (frame for frame in frames_from(sys._getframe()) if frame.f_code.co_name == "training_step")
    return any(frame.f_locals.get("num_items_in_batch") is not None for frame in steps)


def _by_name(value: Any) -> dict[str, Tensor]:
    """Lightning hands the whole batch over as one argument."""
    if isinstance(value, Mapping):
        return {key: each for key, each in value.items() if isinstance(each, Tensor) and is_plain(each)}
    if isinstance(value, tuple):
        return {key: each for part in value for key, each in _by_name(part).items()}
    return {}


def _sums_of_rows(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """In integers, which no device rounds. Floats count as bf16, so that a run in it has the same samples."""
    rows = tensor.detach().reshape(len(tensor), -1)
    if mask is None:
        rows = rows[:, :: max(1, rows.shape[1] // MOST_READ) | 1][:, :MOST_READ]
    if rows.is_floating_point():
        rows = rows.bfloat16().contiguous().view(torch.int16)
    factors = _factors(rows.device)
    weights = factors[: rows.shape[1]] if mask is None else factors[_positions(mask)] * mask
    return ((rows.long() + 1) * weights).sum(1)


def _positions(mask: Tensor) -> Tensor:
    return mask.cumsum(1) % MOST_READ


@cache
def _factors(device: torch.device) -> Tensor:
    return to_device(np.random.RandomState(1).randint(1 << 31, size=MOST_READ, dtype=np.int64), device)


@cache
def _signs(device: torch.device) -> Tensor:
    return (_factors(device) % 2 * 2 - 1).float()
