"""Sees whether a skipped step leaves the optimizer's state as it was. That needs no formula."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsrepro.contract.recording import SpoiltState
from dsrepro.worker.measures import is_plain, tensors_in
from dsrepro.worker.models import local
from dsrepro.worker.recorder.sketches import totals_of
from dsrepro.worker.transfers import Later

LONGEST_NAME = 40


class Place(NamedTuple):
    """A tensor that has moved or been converted is summed with other rounding, so it has another place."""

    holder: int
    name: str
    number: int
    dtype: torch.dtype
    device: torch.device
    size: int


Totals = dict[Place, list[float]]
"""Each tensor has a signed sum of all its elements, and the size of such a sum."""


class SkipGuard:
    """The state is as large as the model, so it is read only around skipped steps and before whole ones."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._before: Later[Totals] | None = None
        self._after: Later[Totals] | None = None
        self._latest: Totals | None = None
        """An earlier step's reading still says what was finite, as long as the updates since were."""
        self._follows_skip = False

    def begin_step(self, is_whole: bool) -> None:
        self._before = self._read() if is_whole or self._follows_skip else None
        self._after = None

    def read_ahead(self) -> None:
        """This spares a step that is known to be skipped a second wait for the device."""
        self._after = self._read()

    def forget(self) -> None:
        """The state may rightly have become anything since it was read."""
        self._before = None
        self._latest = None

    def end_step(self, skipped: bool, is_finite: bool) -> SpoiltState | None:
        before = self._before() if self._before else None
        earlier = self._latest if before is None else before
        self._latest = earlier if is_finite else None
        self._follows_skip = skipped
        if not skipped:
            return None
        after = (self._after or self._read())()
        self._latest = after
        if earlier is None:
            return None
        already_lost = _lost_names(earlier)
        for name in _lost_names(after):
            if name not in already_lost:
                return {"name": name, "is_finite": False}
        for place, totals in (before or {}).items():
            # A script may clear the state on purpose when it sees an overflow.
            is_kept = place in after and any(after[place])
            if is_kept and place.name not in already_lost and after[place] != totals:
                return {"name": place.name, "is_finite": True}
        return None

    def _read(self) -> Later[Totals]:
        tensors = dict(self._tensors())
        places = list(tensors)
        table = totals_of(list(tensors.values()), [(0, place.size) for place in places])
        return lambda: dict(zip(places, table.latest().tolist(), strict=True))

    def _tensors(self) -> Iterator[tuple[Place, Tensor]]:
        for holder, state in self._optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else [(holder, state)]:
                for number, tensor in enumerate(map(local, tensors_in(value))):
                    if is_plain(tensor) and tensor.is_floating_point():
                        kind = tensor.dtype, tensor.device, tensor.numel()
                        yield Place(id(holder), _name_of(key), number, *kind), tensor


def _lost_names(totals: Totals) -> list[str]:
    lost = [place.name for place, own in totals.items() if not all(map(math.isfinite, own))]
    return list(dict.fromkeys(lost))


def _name_of(key: Any) -> str:
    """A recording holds no free text of a script's."""
    is_word = isinstance(key, str) and key.isidentifier() and len(key) <= LONGEST_NAME
    return key if is_word else "state"
