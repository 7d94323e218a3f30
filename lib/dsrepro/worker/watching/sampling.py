"""A thread that notes now and then which function the training thread is in, to say where its time goes."""

from __future__ import annotations

import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

from dsrepro.contract.recording import MOST_PLACES, TimeUse
from dsrepro.worker.recorder.stack import frames_from, site_of

SHORTEST_PAUSE = 0.05
# The pause grows with the run, so that a long one is hardly ever interrupted.
PAUSE_SHARE = 1 / 500
_RECORDER = ("dsrepro.worker.recorder", "dsrepro.worker.measures", "dsrepro.worker.transfers")


class Sampler:
    """It covers the time from the first update to the last, on the thread that makes them."""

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
                place = self._place()
                if place:
                    self._of_step.append((place, now - last))
            last = now

    def _place(self) -> str | None:
        """The stack is read well within one turn at the GIL, so it keeps no tensor alive for longer."""
        frames = frames_from(sys._current_frames().get(self._thread))
        if any(str(frame.f_globals.get("__name__")).startswith(_RECORDER) for frame in frames):
            return None
        calls = site_of(frames).calls
        # A function of torch's, such as a collective, says little without its caller.
        count = 2 if calls and calls[-1].startswith("torch") else 1
        return " > ".join(calls[-count:]) or None
