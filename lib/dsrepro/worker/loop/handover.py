"""Whole tensors that the ranks leave for the witness. They are deleted with the run's folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsrepro.worker.measures import flat

WEIGHTS, GRADIENT, UPDATED, FROZEN, BUFFERS = "weights", "gradient", "updated", "frozen", "buffers"
Stretch = tuple[str, int, Tensor]
"""A tensor's name, a place in it, and its elements from there."""


def leave(folder: Path, kind: str, step: int, rank: int, stretches: Iterable[Stretch]) -> None:
    """Adds to what is there."""
    with (folder / f"{kind}.{step}.{rank}").open("ab") as file:
        for name, start, values in stretches:
            own = flat(values).cpu()
            array = (own.float() if own.dtype == torch.bfloat16 else own).numpy()
            np.save(file, np.array([name, str(start), array.dtype.str, str(array.nbytes)]))
            # Not numpy's writer, which gives no error number when the disk is full.
            file.write(np.ascontiguousarray(array).data)
            file.flush()


def is_left(folder: Path, kind: str, step: int) -> bool:
    return (folder / f"{kind}.{step}.0").exists()


def take(folder: Path, kind: str, step: int, rank: int) -> Iterator[Stretch]:
    if (path := folder / f"{kind}.{step}.{rank}").exists():
        with path.open("rb") as file:
            while file.tell() < path.stat().st_size:
                name, start, dtype, size = np.load(file).tolist()
                yield name, int(start), torch.from_numpy(np.frombuffer(file.read(int(size)), dtype).copy())
