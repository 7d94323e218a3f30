"""Notices when no rank of a watched command makes progress. It only reads the ranks' pulses."""

import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from dsrepro.contract.folder import Manifest
from dsrepro.contract.journal import Group, Pulse, Stall, beat_seconds
from dsrepro.values.journal import Journal, read_journals, read_pulses

DEFAULT_SECONDS = 300
"""That is half of NCCL's time-out, so the ranks are placed before its watchdog ends them."""
# A command that is ended after so long without progress was not stopped in the middle of its work.
STILL_SECONDS = 60
MOST_PAUSES = 8


class StallWatch:
    """It keeps `stall` and `pauses` in the manifest, and calls `on_stall` once for each stall."""

    def __init__(self, folder: Path, manifest: Manifest, limit: float, on_stall: Callable[[], None]) -> None:
        self.has_run_out = False
        self._folder = folder
        self._manifest = manifest
        self._limit = limit
        self._on_stall = on_stall
        self._looked = time.monotonic()
        self._progress: dict[int, tuple[int, bool]] = {}
        self._steps = 0
        self._idle = 0.0

    def look(self, was_signalled: bool) -> None:
        beat = beat_seconds(self._limit)
        passed = time.monotonic() - self._looked
        if passed < beat / 2:
            return
        self._looked += passed
        pulses = read_pulses(self._folder)
        steps = max((pulse["step"] for pulse in pulses.values()), default=0)
        is_frozen = was_signalled and steps == self._steps
        if is_frozen and "stall" in self._manifest:
            return  # What the ranks do as they are ended is no progress, and hides where they were.
        self._steps = steps

        progress = {rank: (pulse["progress"], pulse["has_exited"]) for rank, pulse in pulses.items()}
        if progress != self._progress:
            self._progress = progress
            self._go_on()
        elif any(map(_is_alive, pulses.values())):
            self._idle += min(passed, beat + 1)  # After Ctrl-Z, the clock has run on without any of us.
            self._stand_still(pulses)

    def _go_on(self) -> None:
        stall = self._manifest.pop("stall", None)
        pauses = self._manifest.setdefault("pauses", [])
        if stall and self.has_run_out and len(pauses) < MOST_PAUSES:
            named = map(str, stall["waited_for"] or stall["pulses"])
            first = next((rank for rank in named if rank in stall["pulses"]), None)
            stall["pulses"] = {first: stall["pulses"][first]} if first else {}
            pauses.append(stall)
        self._idle = 0
        self.has_run_out = False

    def _stand_still(self, pulses: dict[int, Pulse]) -> None:
        if self._idle < min(self._limit, STILL_SECONDS):
            return
        if "stall" not in self._manifest:
            ahead, behind = _who_waits(read_journals(self._folder))
            self._manifest["stall"] = Stall(
                seconds=0, waiting=sorted(ahead), waited_for=sorted(behind - ahead), pulses={}
            )
        stall = self._manifest["stall"]
        stall["seconds"] = round(self._idle, 1)
        # The manifest is attached to threads, and a host's name is nobody's business.
        stall["pulses"] = {str(rank): pulse | {"host": "", "process": 0} for rank, pulse in pulses.items()}
        if self._idle >= self._limit and not self.has_run_out:
            self.has_run_out = True
            self._on_stall()


def _who_waits(journals: dict[int, Journal]) -> tuple[set[int], set[int]]:
    """These are the ranks that are ahead of another in some group, and those that are behind."""
    counts: dict[Group, dict[int, int]] = {}
    for rank, own in journals.items():
        for group, number in {each.group: each.number for each in own.collectives if each.number}.items():
            counts.setdefault(group, dict.fromkeys(group.members, 0))[rank] = number
    ahead = {rank for own in counts.values() for rank in own if own[rank] > min(own.values())}
    behind = {rank for own in counts.values() for rank in own if own[rank] < max(own.values())}
    pulses = {rank: own.pulse for rank, own in journals.items() if own.pulse}
    joining = {rank for rank, pulse in pulses.items() if pulse["activity"] == "joining"}
    if joining:
        return joining, set(range(pulses[min(joining)]["ranks"])) - joining
    return ahead, behind


def _is_alive(pulse: Pulse) -> bool:
    """A shell script may go on with other work once its ranks have ended."""
    if pulse["host"] != socket.gethostname():
        return not pulse["has_exited"]
    try:
        return psutil.Process(pulse["process"]).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
