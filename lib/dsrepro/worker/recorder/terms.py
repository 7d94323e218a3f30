"""Each micro-batch's gradient as autograd makes it, before an engine reduces or frees it."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import NO_GRADIENT, Term, pack
from dsrepro.worker.measures import flat
from dsrepro.worker.models import local
from dsrepro.worker.recorder.sketches import floats, joined_sketch, sketch


@dataclass(eq=False)
class MicroGradient:
    """Its sketches stay on the device until the step ends, so that a backward pass never waits."""

    grid: Grid
    rank: int
    micro: int
    excess: float = 1.0
    dtype: torch.dtype = torch.float32
    """The coarsest type that any of its tensors came in."""
    sketches: list[tuple[str, Tensor]] = field(default_factory=list)
    extremes: list[Tensor] = field(default_factory=list)

    def add(self, name: str, gradient: Tensor) -> None:
        values = flat(local(gradient))
        self.sketches.append((name, sketch(values, 0, self.grid.blocks[name])))
        self.dtype = coarsest(self.dtype, values.dtype)
        if values.dtype == torch.float16 and len(values):
            self.extremes += torch.aminmax(values)

    def compact(self) -> None:
        """Many small tensors on a GPU would each hold a block of its memory."""
        parts = [part for _, part in self.sketches]
        if len({part.device for part in parts}) == 1:
            views = torch.cat(parts).split([len(part) for part in parts])
            self.sketches = [(name, view) for (name, _), view in zip(self.sketches, views, strict=True)]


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
    whole, norms = joined_sketch([part for each in pool for part in each.sketches], first.grid)
    return {
        "rank": first.rank,
        "micros": [each.micro for each in pool],
        "sketch": pack(whole),
        "norms": pack([norms.get(name, NO_GRADIENT) for name in first.grid.sizes]),
        "largest": sum(float(np.max(np.abs(floats(each.extremes)), initial=0)) for each in pool),
        "excess": first.excess,
    }
