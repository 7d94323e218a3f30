"""Why `load_state_dict` raised an error, as far as the sizes on its two sides tell."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dsrepro.contract.weights import Refusal
from dsrepro.worker.models import shape_of
from dsrepro.worker.watching.loads import MOST_LISTED, slots_of
from dsrepro.worker.watching.plain_values import plain_names


def refusal_in(error: BaseException) -> Refusal | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = frames[-1]
    if (last.f_globals.get("__name__"), last.f_code.co_name) != (nn.Module.__module__, "load_state_dict"):
        return None
    empty, partitioned = _unequal(last.f_locals["self"], last.f_locals["state_dict"])
    if empty:
        return {"reason": "empty file", "tensors": plain_names(empty[:MOST_LISTED])}
    # If the engine itself loads whole weights into parts, the checkpoint is of another stage.
    is_engines = any(str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime") for frame in frames)
    if partitioned and not is_engines:
        return {"reason": "partitioned model", "tensors": plain_names(partitioned[:MOST_LISTED])}
    return None


def _unequal(model: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """These are the weights that are empty in `state` alone, and those that are in the model alone."""
    empty = []
    partitioned = []
    for name, slot in slots_of(model).items():
        given = state.get(name)
        if not isinstance(given, Tensor):
            continue
        if slot.weight.numel() and not given.numel():
            empty.append(name)
        elif not slot.weight.numel() and given.shape == shape_of(slot.weight):
            partitioned.append(name)
    return empty, partitioned
