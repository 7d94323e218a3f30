"""Reads each micro-batch's gradient as autograd makes it, before an engine reduces or frees it.

These gradients are the *terms* of a sum. The judge adds them up over micro-batches and ranks, and holds the
result against the gradient that reached the optimizer. That shows a micro-batch that was dropped, counted
twice or wrongly scaled.

A driver makes a `MicroGradient` for each backward pass, and calls `add` from a hook on each weight. When the
step ends, `terms_of` turns them into the `Term`s of the recording.
"""

from __future__ import annotations

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import NO_GRADIENT, Term, pack
from dsrepro.worker.measures import flatten_real
from dsrepro.worker.models import local_part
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
    """The gradient of one micro-batch on one rank, as a sketch of each tensor.

    The sketches stay on the device until the step ends, so that a backward pass never waits.
    """

    def __init__(self, grid: Grid, rank: int, micro: int) -> None:
        self.grid = grid
        self.rank = rank
        self.micro = micro
        self.excess = 1.0
        """The engine's factor on this backward pass, over the one that it promises. A driver sets it."""
        self.dtype = torch.float32
        """The coarsest type that any of its tensors came in."""
        self.is_empty = True
        self.sketches = table_for(grid, len(grid.sizes))
        self.extremes: list[Reading] = []
        """The least and the greatest element of each bundle that came in fp16."""
        self._copies: list[tuple[str, Tensor]] = []
        self._copied_elements = 0

    def add(self, name: str, gradient: Tensor) -> None:
        """Takes one tensor's gradient, from a hook on its weight.

        The engine may go on to change or free it. So a small one is copied while there is room, for `finish`
        to read with others of its shape, and any other is sketched at once.
        """
        self.is_empty = False
        values = local_part(gradient)
        if values.requires_grad or values.layout != torch.strided:
            values = flatten_real(values)
        if is_small(values) and self._copied_elements < bundle_size(values):
            self._copies.append((name, values.clone()))
            self._copied_elements += values.numel()
        else:
            self._sketch_bundle([name], flatten_real(values)[None])

    def finish(self) -> None:
        """Sketches the gradients that were copied. The driver calls it after the backward pass."""
        names = [name for name, _ in self._copies]
        copies = {number: copy for number, (_, copy) in enumerate(self._copies)}
        self._copies = []
        self._copied_elements = 0
        # A tensor's blocks depend on its full size, which a rank's part of it need not show.
        full_sizes = [self.grid.sizes[name] for name in names]
        for numbers in bundles(copies, full_sizes):
            self._sketch_bundle([names[number] for number in numbers], rows_of(copies, numbers))

    def absorb(self, other: MicroGradient) -> None:
        """Adds another backward pass of the same micro-batch, as a pipeline's stage may run several."""
        self.sketches.extend(other.sketches)
        self.extremes += other.extremes

    def largest(self) -> float:
        """Returns the largest magnitude among the tensors that came in fp16, or 0 if none did."""
        magnitudes = [np.abs(reading.values()).max() for reading in self.extremes]
        return float(np.max(magnitudes, initial=0))

    def _sketch_bundle(self, names: list[str], rows: Tensor) -> None:
        numbers = [self.grid.numbers[name] for name in names]
        self.sketches.put(numbers, sketch(rows, 0, self.grid.blocks[names[0]]))
        self.dtype = coarsest(self.dtype, rows.dtype)
        if rows.dtype == torch.float16 and rows.numel():
            self.extremes.append(Reading(torch.aminmax(rows)))


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the type that rounds most, among these and fp32."""
    return max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def terms_of(gradients: list[MicroGradient], most: int) -> list[Term]:
    """Makes a term of each micro-batch, by rank. A rank with more than `most` has some of them pooled."""
    ordered = sorted(gradients, key=lambda gradient: (gradient.rank, gradient.micro))
    terms = []
    for _, of_one_rank in groupby(ordered, key=lambda gradient: gradient.rank):
        for pool in _pool_micro_batches(list(of_one_rank), most):
            terms.append(_summed_term(pool))
    return terms


def _pool_micro_batches(gradients: list[MicroGradient], most: int) -> list[list[MicroGradient]]:
    """Groups one rank's micro-batches, so that a recording does not grow with the accumulation."""
    unpooled = [[gradient] for gradient in gradients]
    if len(gradients) <= most:
        pools = unpooled
    elif most < 3:
        pools = [gradients]
    else:
        # The first and the last stay apart, as accumulation goes wrong at its ends.
        pools = [gradients[:1], gradients[1:-1], gradients[-1:]]

    # A term has only one `excess`, so micro-batches that differ in it cannot share one.
    for pool in pools:
        if any(gradient.excess != pool[0].excess for gradient in pool):
            return unpooled
    return pools


def _summed_term(pool: list[MicroGradient]) -> Term:
    first = pool[0]
    sketches = table_for(first.grid, len(first.grid.sizes))
    for gradient in pool:
        sketches.extend(gradient.sketches)
    by_tensor = sketches.summed()
    norms = by_tensor[:, -1]
    return {
        "rank": first.rank,
        "micros": [gradient.micro for gradient in pool],
        "sketch": pack(whole_sketch(by_tensor, first.grid)),
        "norms": pack(np.where(sketches.is_filled(), norms, NO_GRADIENT)),
        "largest": sum(gradient.largest() for gradient in pool),
        "excess": first.excess,
    }
