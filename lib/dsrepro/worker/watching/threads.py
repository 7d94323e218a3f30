"""Whether a rank makes progress, and where its time goes: the two threads that we add to a rank.

Both look at the training thread's stack from outside, and never stop it. `HeartbeatThread` keeps a small file
up to date, by which `launch/stalls.py` notices a stall and says where each rank is. `StackSampler` is a
sampling profiler, whose totals become the `time` line at the end of the rank's file. The watcher starts both.
"""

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

from dsrepro.contract.journal import Heartbeat, heartbeat_file
from dsrepro.contract.recording import MOST_PLACES, TimeUse
from dsrepro.system.files import write_json
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.recorder.stack import frames_from, is_in_library, module_name_of, site_of
from dsrepro.worker.watching.frames import function_name_of
from dsrepro.worker.watching.writer import WorldPlace

_SHORTEST_PAUSE_SECONDS = 0.05
# The sampler's pause grows with the run, so that a long one is hardly ever interrupted.
_PAUSE_SHARE = 1 / 500
# Unlike the taps, these modules never call the script's code, so all time inside them is the recorder's.
_RECORDER_MODULES = (
    "dsrepro.worker.recorder",
    "dsrepro.worker.measures",
    "dsrepro.worker.transfers",
    "dsrepro.worker.watching.follower",
    "dsrepro.worker.watching.scaling",
    "dsrepro.worker.watching.watcher",
)
# These functions of ours stay on the stack while the script's collective, backward pass or data loader runs.
_WAITING_TAPS = ("wrapped", "_collective", "_of_ddp", "_backward", "_next_batch")
# Time in these packages is put on the function that called them.
_PASSED_OVER = {"dsrepro", "torch", *sys.stdlib_module_names}


class HeartbeatThread:
    """Writes a `Heartbeat` about the thread that made it, every so many `seconds` if anything has changed.

    It goes on while the rank hangs, since a rank that waits in a collective has let go of the GIL.
    """

    def __init__(
        self,
        folder: Path,
        place: WorldPlace,
        journal: JournalWriter,
        step: Callable[[], int],
        seconds: float,
    ) -> None:
        self.process = os.getpid()
        self._path = heartbeat_file(folder, place.rank)
        self._ranks = place.world_size
        self._journal = journal
        self._step = step
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._last: Heartbeat | None = None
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
            is_stuck = self._last and self._last["progress"] == progress and not has_exited
            site = site_of(_stack_of(self._thread) if is_stuck else [])
            pulse: Heartbeat = {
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


class StackSampler:
    """Notes now and then which function the thread that made it is in.

    The watcher ends each step with `end_step`, or with `forget_step` if the recorder has slowed it.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._is_on = True
        self._steps = 0
        self._seconds: dict[str, float] = defaultdict(float)
        self._samples_of_step: list[tuple[str, float]] = []
        threading.Thread(target=self._keep_sampling, daemon=True, name="dsrepro").start()

    def end_step(self) -> None:
        self._steps += 1
        # Popping needs no lock, though the other thread may append meanwhile.
        while self._samples_of_step:
            place, seconds = self._samples_of_step.pop()
            self._seconds[place] += seconds

    def forget_step(self) -> None:
        self._samples_of_step.clear()

    def finish(self) -> TimeUse:
        self._is_on = False
        longest = sorted(self._seconds, key=self._seconds.__getitem__, reverse=True)[:MOST_PLACES]
        return {
            "row": "time",
            "steps": self._steps,
            "seconds": {place: self._seconds[place] for place in longest},
        }

    def _keep_sampling(self) -> None:
        began = time.monotonic()
        last = began
        while self._is_on:
            time.sleep(max(_SHORTEST_PAUSE_SECONDS, _PAUSE_SHARE * (last - began)))
            # A call that keeps the GIL delays this thread until it returns, so a sample counts for the delay.
            now = time.monotonic()
            with suppress(Exception):
                # The stack is read well within one turn at the GIL, so it keeps no tensor alive for longer.
                place = function_at_work(_stack_of(self._thread))
                if place:
                    self._samples_of_step.append((place, now - last))
            last = now


def _stack_of(thread: int) -> list[FrameType]:
    return frames_from(sys._current_frames().get(thread))


def function_at_work(frames: list[FrameType]) -> str | None:
    """Names the innermost function that does work of its own, or returns None if the time is the recorder's.

    `frames` begin with the innermost.
    """
    frames = [frame for frame in frames if not _is_waiting_tap(frame)]
    modules = [module_name_of(frame) for frame in frames]
    if modules[0].startswith("dsrepro.") or any(module.startswith(_RECORDER_MODULES) for module in modules):
        return None
    for depth, (frame, module) in enumerate(zip(frames, modules, strict=True)):
        package = module.partition(".")[0]
        if package in _PASSED_OVER or module.startswith("deepspeed.comm"):
            continue
        if not is_in_library(frame):
            (name,) = site_of([frame]).calls
        elif _only_passes_on(frame.f_code):
            continue
        else:
            name = f"{package}.{function_name_of(frame)}"
        # A function of torch's, such as a collective, says little alone, so it is named behind its caller.
        torch_calls = [call for call in site_of(frames[:depth]).calls if call.startswith("torch")]
        return " > ".join([name, *torch_calls[-1:]])
    return None


def _is_waiting_tap(frame: FrameType) -> bool:
    return module_name_of(frame).startswith("dsrepro.") and frame.f_code.co_name in _WAITING_TAPS


def _only_passes_on(code: CodeType) -> bool:
    """Whether a library's function merely calls another, so that its name would tell a user nothing."""
    is_decorator = code.co_flags & inspect.CO_NESTED and code.co_flags & inspect.CO_VARARGS
    takes_a_function = code.co_argcount > 0 and code.co_varnames[0] in ("function", "func", "fn")
    is_anonymous = code.co_name.startswith("<")
    return bool(is_decorator or takes_a_function or is_anonymous)
