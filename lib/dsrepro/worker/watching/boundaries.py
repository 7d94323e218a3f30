"""Holds DeepSpeed's updates against where accelerate ends its steps. Each counts micro-batches by itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from dsrepro.contract.recording import Action
from dsrepro.worker.recorder.stack import frames_from


class Boundaries:
    def __init__(self) -> None:
        self._ends: list[bool] = []
        """For each backward pass since the last update, this says whether accelerate ended a step with it."""
        self._has_accumulated = False
        self._is_end_of_data = False

    def note_backward(self) -> None:
        """Only a backward pass that goes through accelerate counts."""
        if "accelerate.accelerator" not in sys.modules:
            return
        for frame in frames_from(sys._getframe()):
            is_accelerates = frame.f_globals.get("__name__") == "accelerate.accelerator"
            if is_accelerates and frame.f_code.co_name == "backward":
                state = frame.f_locals["self"].gradient_state
                self._ends.append(bool(state.sync_gradients))
                self._has_accumulated |= not state.sync_gradients
                self._is_end_of_data = bool(state.end_of_dataloader)
                return

    def at_update(self, accumulation: int) -> Iterator[Action]:
        """`accumulation` is the engine's."""
        ends = self._ends
        self._ends = []
        if not ends:
            return
        if self._has_accumulated:
            if any(ends[:-1]) or not ends[-1]:
                yield "other_boundary"
        # Outside `accumulate`, accelerate ends a step each time. Older releases leave DeepSpeed to count.
        elif len(ends) == 1 and accumulation > 1 and not self._is_end_of_data:
            yield "does_not_accumulate"
