"""What ran in each step? Unlike time, the answer has no noise.

`OperatorCounter` counts a step's calls, collectives and bytes, by phase. `Coverage` notes which of
DeepSpeed's lines ran, so that a search through a release's changes can leave out the rest.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dsrepro.worker import failure
from dsrepro.worker.probes.calls import tensors_among
from dsrepro.worker.probes.timer import PhaseTimer


@dataclass(slots=True)
class _Totals:
    calls: int = 0
    bytes: int = 0


class OperatorCounter(TorchDispatchMode):
    """Sees each operator that Python or autograd calls, and not those that it calls in turn.

    Bytes are those written, or handed to a collective. Views write none. A call on a list of tensors,
    such as `_foreach_zero_`, counts once for each, under the plain name.
    """

    def __init__(self, timer: PhaseTimer) -> None:
        super().__init__()
        self._timer = timer
        self._totals: dict[tuple[str, str, bool, str], _Totals] = defaultdict(_Totals)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        namespace, _, name = func._schema.name.partition("::")
        if self._timer.phase is None or namespace == "profiler":
            return result
        is_collective = "c10d" in namespace
        counted = tensors_among(args) if is_collective else _written(func._schema, args, kwargs, result)
        tensors_by_call = [[tensor] for tensor in counted] if name.startswith("_foreach_") else [counted]
        for tensors in tensors_by_call:
            # A call that writes nothing, such as a view, is listed under the dtype of its first input.
            typed = tensors or tensors_among(args)
            dtype = str(typed[0].dtype).removeprefix("torch.") if typed else ""
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
            self.add(self._timer.phase, name.removeprefix("_foreach_"), is_collective, dtype, size)
        return result

    def add(self, phase: str, name: str, is_collective: bool, dtype: str, size: int) -> None:
        """Counts one call of `size` bytes."""
        totals = self._totals[phase, name, is_collective, dtype]
        totals.calls += 1
        totals.bytes += size

    def take(self) -> list[list[Any]]:
        """Returns and clears the counts, as rows [phase, name, is_collective, dtype, calls, bytes]."""
        rows = [[*key, totals.calls, totals.bytes] for key, totals in sorted(self._totals.items())]
        self._totals.clear()
        return rows


def _written(schema: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """Returns the tensors that an operator changed in place, or else those that it made."""
    by_name = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    changed = [
        by_name.get(argument.name)
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    if changed:
        return tensors_among(changed)
    is_view = any(returned.alias_info for returned in schema.returns)
    return [] if is_view else tensors_among(result)


class Coverage:
    """Notes in which steps each of DeepSpeed's lines runs, for the rest of the process's life.

    What ran while DeepSpeed was imported is not seen.
    """

    def __init__(self) -> None:
        self._folder = sys.modules["deepspeed"].__path__[0] + os.sep
        self._steps: dict[tuple[str, int], set[int]] = defaultdict(set)
        # On a GPU, gradient hooks would run in autograd's own threads, which cannot be traced.
        torch.autograd.set_multithreading_enabled(False)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def take(self) -> list[tuple[str, int, list[int]]]:
        """Returns each file and line with the steps in which it ran. Step 0 is start-up."""
        # Tracing is still on, so another thread could add a line meanwhile.
        seen = list(self._steps.items())
        return [(path.removeprefix(self._folder), line, sorted(steps)) for (path, line), steps in seen]

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        # Python traces a frame's lines only if this returns a function for them.
        return self._on_line if frame.f_code.co_filename.startswith(self._folder) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and frame.f_lineno:
            self._steps[frame.f_code.co_filename, frame.f_lineno].add(failure.position.step or 0)
        return self._on_line
