"""Stands in for the optimizer of a script that has none, and updates its weights itself."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.worker.models import local
from dsrepro.worker.transfers import Reading

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ByHand:
    """It has what the recorder reads of an optimizer. No call marks such a step, so the weights must tell."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.param_groups = [{"params": weights}]
        self.state: dict[Tensor, Any] = {}
        self._remembered: Reading | None = None

    def remember(self) -> None:
        """This comes after each backward pass."""
        self._remembered = self._checksums()

    def has_moved(self) -> bool:
        """A change through `.data` is not counted in a tensor's version, so this waits for the values."""
        if self._remembered is None:
            return False
        has_moved = not np.array_equal(self._checksums().values(), self._remembered.values())
        if has_moved:
            self._remembered = None
        return has_moved

    def _checksums(self) -> Reading:
        """A sum of the bits is exact, where one of the values would round a small update away."""
        weights = [local(weight).detach() for weight in self.param_groups[0]["params"]]
        return Reading([each.view(_INTEGERS[each.element_size()]).sum() for each in weights])
