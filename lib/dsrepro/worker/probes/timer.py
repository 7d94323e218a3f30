"""How long did each phase of a step take?

Every engine of our loop runs its phases under `with timer("forward"):` and the like, so all are timed in the
same way. The timer only marks each change of phase. The loop takes a step's marks, and turns them into
milliseconds later, when waiting for the device disturbs nothing. The watcher uses `DeviceTime` by itself.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

PHASES = ("forward", "backward", "allreduce", "optimizer")


class DeviceTime:
    """A point in the work of a device, which an event marks without waiting.

    The host runs ahead of a GPU, so by its clock the time goes to whichever call next waits.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds = time.perf_counter()
        self._event: Any = None
        # The backend is a module such as `torch.cuda`.
        backend: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
        if hasattr(backend, "Event") and hasattr(backend, "current_stream"):
            self._event = backend.Event(enable_timing=True)
            self._event.record(backend.current_stream(device))

    def wait(self) -> None:
        """Blocks until the device has come to this point."""
        if self._event:
            self._event.synchronize()

    def milliseconds_since(self, start: DeviceTime) -> float:
        """Goes by the events if the device has passed both, and else by the host's clock. It never waits."""
        if self._event and start.device == self.device and start._event.query() and self._event.query():
            return float(start._event.elapsed_time(self._event))
        return 1000 * (self._seconds - start._seconds)


Marks = list[tuple[str | None, DeviceTime]]
"""Each change of phase, as the phase that begins and its time. Time under None is not counted."""


class PhaseTimer:
    """Marks each change of phase: with the clock on a CPU, with an event on CUDA, so nothing waits.

    Phases nest, and time in the inner one does not count for the outer one. Only allreduce is
    given both by itself and as part of backward.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.phase: str | None = None
        self._marks: Marks = []
        self.listeners: list[Callable[[], None]] = []
        """These are called after each change of phase, in the thread that makes it."""

    @contextmanager
    def __call__(self, phase: str | None) -> Iterator[None]:
        outer = self.phase
        self._enter(phase)
        try:
            yield
        finally:
            self._enter(outer)

    def take(self) -> Marks:
        """Returns the marks since the last call."""
        marks = self._marks
        self._marks = []
        return marks

    def milliseconds(self, marks: Marks) -> dict[str, float]:
        """Adds up each phase's time, under keys such as `forward_ms`. This waits for the device."""
        for _, moment in marks:
            moment.wait()
        spent = dict.fromkeys(PHASES, 0.0)
        for (phase, start), (_, end) in pairwise(marks):
            if phase:
                spent[phase] += end.milliseconds_since(start)
        spent["backward"] += spent["allreduce"]
        return {f"{phase}_ms": value for phase, value in spent.items()}

    def _enter(self, phase: str | None) -> None:
        self.phase = phase
        self._marks.append((phase, DeviceTime(self._device)))
        for listener in self.listeners:
            listener()
