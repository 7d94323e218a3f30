"""Finds weights whose random initialization is lost, because ZeRO-3 had already partitioned them.

A partitioned weight is an empty tensor, so `normal_` on it changes nothing and raises no error. Gathering it
and partitioning it again gives it a new empty storage. So a weight that still has the storage that was drawn
into has not been written since.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.watching.copies import copies_of

_DRAWS = ("normal_", "uniform_")


class LostDraws:
    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}
        """These go by their address. Each is kept so that no other storage gets that address."""
        self._parts: dict[Tensor, bytes] = {}
        """A script may gather a new head only to look at it, so that goes by its values too."""
        self._tapped: list[str] = []

    def begin(self) -> None:
        """torch's methods are only tapped from `zero.Init` until an engine is built."""
        for name in _DRAWS:
            if name not in vars(Tensor):
                wrap(Tensor, name, self._draw)
                self._tapped.append(name)

    def end(self, model: nn.Module) -> list[str]:
        """This gives the names of the model's weights that were last written by a lost draw."""
        while self._tapped:
            delattr(Tensor, self._tapped.pop())
        parts = self._parts
        self._parts = {}
        return [
            name
            for name, weight in model.named_parameters()
            if self._was_missed(weight) or (weight in parts and parts[weight] == _part_of(weight))
        ]

    def after_loading(self, model: nn.Module, loaded: list[Tensor]) -> None:
        """A loader may initialize what it has already loaded, and then a lost draw does no harm."""
        for weight in filter(self._was_missed, loaded):
            del self._storages[weight.untyped_storage()._cdata]
        for weight in filter(self._was_missed, model.parameters()):
            part = _part_of(weight)
            if part:
                self._parts[weight] = part

    def _was_missed(self, weight: Tensor) -> bool:
        return hasattr(weight, "ds_id") and weight.untyped_storage()._cdata in self._storages

    def _draw(self, draw: Callable[..., Tensor], tensor: Tensor, *given: Any, **named: Any) -> Tensor:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.numel():
            storage = tensor.untyped_storage()
            self._storages[storage._cdata] = storage
        return draw(tensor, *given, **named)


def _part_of(weight: Tensor) -> bytes:
    """These are a few values of this rank's part."""
    part = copies_of({"": weight}, [])[""].get("model")
    return part.values.tobytes() if part else b""
