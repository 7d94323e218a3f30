"""A thread that tells `watch` whether this rank makes progress, and where it is when it makes none."""

from __future__ import annotations

import inspect
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType

from dsrepro.contract.journal import Pulse, pulse_file
from dsrepro.contract.recording import MOST_PLACES, TimeUse
from dsrepro.system.files import write_json
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.recorder.stack import frames_from, is_in_library, site_of

# MERGED: (was pulse.py) A thread that tells `watch` whether this rank makes progress, and where it is when
# MERGED: it makes none.


class Pulses:
    """It reports on the thread that made it. A rank that waits in a collective has let go of the GIL."""

    def __init__(
        self,
        folder: Path,
        place: tuple[int, int],
        journal: JournalWriter,
        step: Callable[[], int],
        seconds: float,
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


# MERGED: (was sampling.py) A thread that notes now and then which function the training thread is in, to
# MERGED: say where its time goes.


SHORTEST_PAUSE = 0.05
# The pause grows with the run, so that a long one is hardly ever interrupted.
PAUSE_SHARE = 1 / 500
# Unlike the taps, these never call the script's code, so all time inside them is the recorder's.
_RECORDER = (
    "dsrepro.worker.recorder",
    "dsrepro.worker.measures",
    "dsrepro.worker.transfers",
    "dsrepro.worker.watching.follower",
    "dsrepro.worker.watching.scaling",
    "dsrepro.worker.watching.watcher",
)
_PASSED_OVER = {"dsrepro", "torch", *sys.stdlib_module_names}


class StackSampler:
    """It covers the steps that are not read in detail, on the thread that makes their updates."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._is_on = True
        self._steps = 0
        self._seconds: dict[str, float] = defaultdict(float)
        self._of_step: list[tuple[str, float]] = []
        threading.Thread(target=self._keep_sampling, daemon=True, name="dsrepro").start()

    def end_step(self) -> None:
        self._steps += 1
        while self._of_step:
            place, seconds = self._of_step.pop()
            self._seconds[place] += seconds

    def forget_step(self) -> None:
        self._of_step.clear()

    def finish(self) -> TimeUse:
        self._is_on = False
        longest = sorted(self._seconds, key=self._seconds.__getitem__, reverse=True)[:MOST_PLACES]
        return {
            "row": "time",
            "steps": self._steps,
            "seconds": {each: self._seconds[each] for each in longest},
        }

    def _keep_sampling(self) -> None:
        began = time.monotonic()
        last = began
        while self._is_on:
            time.sleep(max(SHORTEST_PAUSE, PAUSE_SHARE * (last - began)))
            # A call that keeps the GIL delays this thread until it returns, so a sample counts for the delay.
            now = time.monotonic()
            with suppress(Exception):
                # The stack is read well within one turn at the GIL, so it keeps no tensor alive for longer.
                place = place_of(frames_from(sys._current_frames().get(self._thread)))
                if place:
                    self._of_step.append((place, now - last))
            last = now


def place_of(frames: list[FrameType]) -> str | None:
    """This names the innermost function that does work of its own. It is None for the recorder's time.

    `frames` begin with the innermost.
    """
    frames = [frame for frame in frames if not _is_journals_tap(frame)]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if modules[0].startswith("dsrepro.") or any(module.startswith(_RECORDER) for module in modules):
        return None
    for depth, (frame, module) in enumerate(zip(frames, modules, strict=True)):
        package = module.partition(".")[0]
        code = frame.f_code
        if package in _PASSED_OVER or module.startswith("deepspeed.comm"):
            continue
        if not is_in_library(frame):
            (name,) = site_of([frame]).calls
        elif _only_passes_on(code):
            continue
        else:
            name = f"{package}.{getattr(code, 'co_qualname', code.co_name).rpartition('<locals>.')[2]}"
        # A function of torch's, such as a collective, says little without its caller.
        of_torch = [call for call in site_of(frames[:depth]).calls if call.startswith("torch")]
        return " > ".join([name, *of_torch[-1:]])
    return None


def _is_journals_tap(frame: FrameType) -> bool:
    """These stay on the stack while the script's collective, backward pass or data loader runs."""
    is_ours = str(frame.f_globals.get("__name__")).startswith("dsrepro.")
    return is_ours and frame.f_code.co_name in (
        "wrapped",
        "_collective",
        "_of_ddp",
        "_backward",
        "_next_batch",
    )


def _only_passes_on(code: CodeType) -> bool:
    """A decorator's inner function takes any arguments, and a helper that maps takes a function first."""
    is_decorator = code.co_flags & inspect.CO_NESTED and code.co_flags & inspect.CO_VARARGS
    maps = code.co_argcount > 0 and code.co_varnames[0] in ("function", "func", "fn")
    return bool(is_decorator or maps or code.co_name.startswith("<"))
