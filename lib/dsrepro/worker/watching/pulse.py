"""A thread that tells `watch` whether this rank makes progress, and where it is when it makes none."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dsrepro.contract.journal import Pulse, pulse_file
from dsrepro.system.files import write_json
from dsrepro.worker.recorder.journal import Journal
from dsrepro.worker.recorder.stack import frames_from, site_of


class Pulses:
    """It reports on the thread that made it. A rank that waits in a collective has let go of the GIL."""

    def __init__(
        self, folder: Path, place: tuple[int, int], journal: Journal, step: Callable[[], int], seconds: float
    ) -> None:
        self.process = os.getpid()
        self._path = pulse_file(folder, place[0])
        self._ranks = place[1]
        self._journal = journal
        self._step = step
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._last: Pulse | None = None
        self._beat()
        threading.Thread(target=self._keep_beating, args=[seconds], daemon=True, name="dsrepro").start()

    def end(self, has_failed: bool) -> None:
        self._beat(has_exited=True, has_failed=has_failed)

    def _keep_beating(self, seconds: float) -> None:
        while not (self._last and self._last["has_exited"]):
            time.sleep(seconds)
            self._beat()

    def _beat(self, has_exited: bool = False, has_failed: bool = False) -> None:
        with self._lock, suppress(Exception):
            if self._last and self._last["has_exited"]:
                return
            progress = self._journal.progress
            # A stack holds on to its tensors while it is read, so that of a busy rank is left alone.
            is_still = self._last and self._last["progress"] == progress and not has_exited
            site = site_of(frames_from(sys._current_frames().get(self._thread)) if is_still else [])
            pulse: Pulse = {
                "ranks": self._ranks,
                "host": socket.gethostname(),
                "process": self.process,
                "progress": progress,
                "step": self._step(),
                "calls": list(site.calls),
                "activity": site.activity,
                "has_exited": has_exited,
                "has_failed": has_failed,
            }
            if pulse != self._last:
                self._last = pulse
                write_json(self._path, pulse)
