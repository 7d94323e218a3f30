"""Counts a step's operator calls, bytes and collectives. Unlike time, these have no noise."""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dsrepro.worker import failure
from dsrepro.worker.probes.timer import PhaseTimer

# MERGED: (was counts.py) Counts a step's operator calls, bytes and collectives. Unlike time, these have no
# MERGED: noise.


class Counter(TorchDispatchMode):
    """Sees each operator that Python or autograd calls, and not those that it calls in turn.

    Bytes are those written, or handed to a collective. Views write none. A call on a list of tensors,
    such as `_foreach_zero_`, counts once for each, under the plain name.
    """

    def __init__(self, timer: PhaseTimer) -> None:
        super().__init__()
        self._timer = timer
        self._seen: dict[tuple[str, str, bool, str], list[int]] = defaultdict(lambda: [0, 0])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        space, _, name = func._schema.name.partition("::")
        if self._timer.phase is None or space == "profiler":
            return result
        collective = "c10d" in space
        written = list(_tensors(args)) if collective else _written(func._schema, args, kwargs or {}, result)
        for call in [[each] for each in written] if name.startswith("_foreach_") else [written]:
            typed = next(_tensors([call, args]), None)
            dtype = "" if typed is None else str(typed.dtype).removeprefix("torch.")
            size = sum(each.numel() * each.element_size() for each in call)
            self.add(self._timer.phase, name.removeprefix("_foreach_"), collective, dtype, size)
        return result

    def add(self, phase: str, name: str, collective: bool, dtype: str, size: int) -> None:
        totals = self._seen[phase, name, collective, dtype]
        totals[0] += 1
        totals[1] += size

    def take(self) -> list[list[Any]]:
        rows = [[*key, *totals] for key, totals in sorted(self._seen.items())]
        self._seen.clear()
        return rows


def _written(schema: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    changed = [
        given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    is_view = any(each.alias_info for each in schema.returns)
    return list(_tensors(changed or (None if is_view else result)))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


# MERGED: (was coverage.py) Which of DeepSpeed's lines run, and in which steps.


class Coverage:
    """Follows the rest of the process's life. What ran while DeepSpeed was imported is not seen."""

    def __init__(self) -> None:
        self._folder = sys.modules["deepspeed"].__path__[0] + os.sep
        self._steps: dict[tuple[str, int], set[int]] = defaultdict(set)
        # On a GPU, gradient hooks would run in autograd's own threads, which cannot be traced.
        torch.autograd.set_multithreading_enabled(False)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if frame.f_code.co_filename.startswith(self._folder) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and frame.f_lineno:
            self._steps[frame.f_code.co_filename, frame.f_lineno].add(failure.position.step or 0)
        return self._on_line

    def take(self) -> list[tuple[str, int, list[int]]]:
        """Each file and line with its steps, where 0 is the start."""
        seen = list(self._steps.items())
        return [(path.removeprefix(self._folder), line, sorted(steps)) for (path, line), steps in seen]
