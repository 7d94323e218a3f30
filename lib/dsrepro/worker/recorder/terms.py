"""Each micro-batch's gradient as autograd makes it, before an engine reduces or frees it."""

from __future__ import annotations

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import NO_GRADIENT, Term, pack
from dsrepro.worker.measures import flat
from dsrepro.worker.models import local
from dsrepro.worker.recorder.sketches import (
    bundle_size,
    bundles,
    is_small,
    rows_of,
    sketch,
    table_for,
    whole_sketch,
)
from dsrepro.worker.transfers import Reading


class MicroGradient:
    """Its sketches stay on the device until the step ends, so that a backward pass never waits."""

    def __init__(self, grid: Grid, rank: int, micro: int) -> None:
        self.grid = grid
        self.rank = rank
        self.micro = micro
        self.excess = 1.0
        self.dtype = torch.float32
        """The coarsest type that any of its tensors came in."""
        self.is_empty = True
        self.sketches = table_for(grid, len(grid.sizes))
        self.extremes: list[Reading] = []
        self._copies: list[tuple[str, Tensor]] = []
        self._copied_elements = 0

    def add(self, name: str, gradient: Tensor) -> None:
        """Small gradients are copied while there is room, so that `finish` can read them together."""
        self.is_empty = False
        values = local(gradient)
        if values.requires_grad or values.layout != torch.strided:
            values = flat(values)
        if is_small(values) and self._copied_elements < bundle_size(values):
            self._copies.append((name, values.clone()))
            self._copied_elements += values.numel()
        else:
            self._read([name], flat(values)[None])

    def finish(self) -> None:
        """This comes after its backward pass."""
        names = [name for name, _ in self._copies]
        copies = {number: copy for number, (_, copy) in enumerate(self._copies)}
        self._copies = []
        self._copied_elements = 0
        for numbers in bundles(copies, [self.grid.sizes[name] for name in names]):
            self._read([names[number] for number in numbers], rows_of(copies, numbers))

    def absorb(self, other: MicroGradient) -> None:
        self.sketches.extend(other.sketches)
        self.extremes += other.extremes

    def largest(self) -> float:
        """It is 0 unless some of its tensors came in fp16."""
        return float(np.max([np.abs(each.values()).max() for each in self.extremes], initial=0))

    def _read(self, names: list[str], rows: Tensor) -> None:
        numbers = [self.grid.numbers[name] for name in names]
        self.sketches.put(numbers, sketch(rows, 0, self.grid.blocks[names[0]]))
        self.dtype = coarsest(self.dtype, rows.dtype)
        if rows.dtype == torch.float16 and rows.numel():
            self.extremes.append(Reading(torch.aminmax(rows)))


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def terms_of(gradients: list[MicroGradient], most: int) -> list[Term]:
    """A rank's micro-batches are pooled if there are over `most`."""
    ordered = sorted(gradients, key=lambda each: (each.rank, each.micro))
    by_rank = [list(own) for _, own in groupby(ordered, key=lambda each: each.rank)]
    return [_term(pool) for own in by_rank for pool in _pools(own, most)]


def _pools(gradients: list[MicroGradient], most: int) -> list[list[MicroGradient]]:
    """The first and the last stay apart where there is room, as accumulation goes wrong at its ends."""
    pools = [[each] for each in gradients]
    if len(gradients) > most:
        pools = [gradients] if most < 3 else [gradients[:1], gradients[1:-1], gradients[-1:]]
    if any(each.excess != pool[0].excess for pool in pools for each in pool):
        return [[each] for each in gradients]
    return pools


def _term(pool: list[MicroGradient]) -> Term:
    first = pool[0]
    sketches = table_for(first.grid, len(first.grid.sizes))
    for each in pool:
        sketches.extend(each.sketches)
    by_tensor = sketches.summed()
    return {
        "rank": first.rank,
        "micros": [each.micro for each in pool],
        "sketch": pack(whole_sketch(by_tensor, first.grid)),
        "norms": pack(np.where(sketches.is_filled(), by_tensor[:, -1], NO_GRADIENT)),
        "largest": sum(each.largest() for each in pool),
        "excess": first.excess,
    }
