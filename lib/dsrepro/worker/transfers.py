"""Moves values between the host and a device, waiting for the device as seldom as possible.

A host that waits cannot queue the next kernels, and the device then idles. So a `Reading` copies its tensors
on their own device. The first time that a value is needed, all the readings on that device come over in one
transfer:

    loss = Reading.of(loss_tensor)  # No wait.
    norm = Reading.of(norm_tensor)  # No wait.
    loss.number()                   # One wait, which fetches both.
    norm.number()                   # No wait.

The recorder and the code that watches a script read tensors this way, so that a step waits only once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Value = TypeVar("Value")
Later = Callable[[], Value]
"""A function that gives a value which readings have already captured. Calling it may wait for the device."""

# The references are weak, so a reading that nothing asks for, such as that of an evaluation's batch, is
# dropped and never fetched.
_unfetched: weakref.WeakValueDictionary[int, _DeviceCopy] = weakref.WeakValueDictionary()


class Reading:
    """A snapshot of the elements of some small tensors, laid end to end.

    Make all of a step's readings before asking any for its values, and the step waits once.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        by_device = groupby(tensors, lambda tensor: tensor.device)
        self._parts = [_snapshot(list(on_one_device)) for _, on_one_device in by_device]

    @classmethod
    def of(cls, value: Tensor | float) -> Reading:
        """Reads a value that may be a tensor or a plain number, as a loss scale may."""
        if isinstance(value, Tensor):
            return cls([value])
        reading = cls([])
        reading._parts.append(np.array([value], dtype=float))
        return reading

    def values(self) -> np.ndarray:
        """Returns one flat array. Elements in int64 stay exact, and all others come in fp64."""
        arrays = [part.array() if isinstance(part, _DeviceCopy) else part for part in self._parts]
        # The empty array lets a reading of no tensors be concatenated too.
        values = arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.int64), *arrays])
        return values if values.dtype == np.int64 else values.astype(float, copy=False)

    def number(self) -> float:
        return float(self.values()[0])


def read_each(tensors: Sequence[Tensor]) -> Later[list[np.ndarray]]:
    """Makes one reading of all the tensors, which later gives a flat array for each."""
    reading = Reading(tensors)
    ends = np.cumsum([tensor.numel() for tensor in tensors], dtype=int)
    # Splitting at the last end leaves an empty array after it.
    return lambda: np.split(reading.values(), ends)[:-1]


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to a device without waiting for it.

    An ordinary copy would wait for all that the device has queued. One from pinned memory does not.
    """
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class _DeviceCopy:
    """A flat tensor that stays on its device until it, or another on that device, is asked for."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _unfetched[id(self)] = self

    def array(self) -> np.ndarray:
        if not self.tensor.is_cpu:
            _fetch_all_on(self.tensor.device)
        return self.tensor.numpy()


def _snapshot(tensors: list[Tensor]) -> np.ndarray | _DeviceCopy:
    """Copies tensors that are all on one device into one row, which training cannot overwrite."""
    if any(tensor.ndim for tensor in tensors):
        copy = torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])
    elif tensors[0].is_cpu:
        return np.array([tensor.item() for tensor in tensors])
    else:
        copy = torch.stack(tensors)
    copy = copy.detach()
    if copy.dtype == torch.bfloat16:
        copy = copy.float()  # NumPy has no bf16.
    return copy.numpy() if copy.is_cpu else _DeviceCopy(copy)


def _fetch_all_on(device: torch.device) -> None:
    """Brings every copy that is still on the device to the host, in one transfer."""
    copies = [copy for copy in _unfetched.values() if copy.tensor.device == device]
    # As bytes they can share one tensor. With the widest types first, each begins at a multiple of its
    # element size, which torch requires of the view that turns the bytes back.
    copies.sort(key=lambda copy: -copy.tensor.element_size())
    on_device = [copy.tensor.view(torch.uint8) for copy in copies]
    lengths = [len(device_bytes) for device_bytes in on_device]
    on_host = torch.cat(on_device).cpu().split(lengths)
    for copy, host_bytes in zip(copies, on_host, strict=True):
        copy.tensor = host_bytes.view(copy.tensor.dtype)
        del _unfetched[id(copy)]
