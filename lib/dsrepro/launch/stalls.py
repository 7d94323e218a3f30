"""Has a watched command stalled, and which ranks wait for which?

`command.py` polls a `StallWatch` while the command runs. It reads the ranks' pulses and journals, and notes
each stall in the manifest, from which the verdict explains it.
"""

import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from dsrepro.contract.folder import (
    Manifest,
)
from dsrepro.contract.journal import Heartbeat, ProcessGroup, Stall, heartbeat_seconds
from dsrepro.values.journals import Journal, read_journals, read_pulses

# A command that is ended after so long without progress was not stopped in the middle of its work.
STILL_SECONDS = 60
MOST_PAUSES = 8


class StallWatch:
    """Notices when no rank makes progress. It only reads files, so a hung rank cannot hang it.

    Each rank keeps rewriting a small file, its *pulse*, with its step and a count of its progress. This class
    keeps `stall` and `pauses` in the manifest, and calls `on_stall` once for each stall that lasts `limit`
    seconds.
    """

    def __init__(self, folder: Path, manifest: Manifest, limit: float, on_stall: Callable[[], None]) -> None:
        self.has_run_out = False
        self._folder = folder
        self._manifest = manifest
        self._limit = limit
        self._on_stall = on_stall
        self._last_look = time.monotonic()
        self._progress: dict[int, tuple[int, bool]] = {}
        self._steps = 0
        self._idle_seconds = 0.0

    def look(self, was_signalled: bool) -> None:
        """Reads the pulses, unless it has just done so. The caller polls this."""
        beat = heartbeat_seconds(self._limit)
        passed = time.monotonic() - self._last_look
        if passed < beat / 2:
            return
        self._last_look += passed
        pulses = read_pulses(self._folder)
        steps = max((pulse["step"] for pulse in pulses.values()), default=0)
        is_frozen = was_signalled and steps == self._steps
        if is_frozen and "stall" in self._manifest:
            return  # What the ranks do as they are ended is no progress, and hides where they were.
        self._steps = steps

        progress = {rank: (pulse["progress"], pulse["has_exited"]) for rank, pulse in pulses.items()}
        if progress != self._progress:
            self._progress = progress
            self._note_progress()
        elif any(map(_is_alive, pulses.values())):
            # After Ctrl-Z, the clock has run on without any of us.
            self._idle_seconds += min(passed, beat + 1)
            self._note_no_progress(pulses)

    def _note_progress(self) -> None:
        """A stall that was reported and has now ended is kept as a pause, with the pulse of one rank."""
        stall = self._manifest.pop("stall", None)
        pauses = self._manifest.setdefault("pauses", [])
        if stall and self.has_run_out and len(pauses) < MOST_PAUSES:
            ranks_to_blame = map(str, stall["waited_for"] or stall["pulses"])
            first = next((rank for rank in ranks_to_blame if rank in stall["pulses"]), None)
            stall["pulses"] = {first: stall["pulses"][first]} if first else {}
            pauses.append(stall)
        self._idle_seconds = 0
        self.has_run_out = False

    def _note_no_progress(self, pulses: dict[int, Heartbeat]) -> None:
        if self._idle_seconds < min(self._limit, STILL_SECONDS):
            return
        if "stall" not in self._manifest:
            ahead, behind = _who_waits(read_journals(self._folder))
            self._manifest["stall"] = Stall(
                seconds=0, waiting=sorted(ahead), waited_for=sorted(behind - ahead), pulses={}
            )
        stall = self._manifest["stall"]
        stall["seconds"] = round(self._idle_seconds, 1)
        # The manifest is attached to threads, and a host's name is nobody's business.
        stall["pulses"] = {str(rank): pulse | {"host": "", "process": 0} for rank, pulse in pulses.items()}
        if self._idle_seconds >= self._limit and not self.has_run_out:
            self.has_run_out = True
            self._on_stall()


def _who_waits(journals: dict[int, Journal]) -> tuple[set[int], set[int]]:
    """The ranks that are ahead of another in some process group's collectives, and those that are behind."""
    counts: dict[ProcessGroup, dict[int, int]] = {}
    for rank, journal in journals.items():
        last_numbers = {call.group: call.number for call in journal.collectives if call.number}
        for group, number in last_numbers.items():
            counts.setdefault(group, dict.fromkeys(group.members, 0))[rank] = number
    ahead: set[int] = set()
    behind: set[int] = set()
    for by_rank in counts.values():
        ahead |= {rank for rank, count in by_rank.items() if count > min(by_rank.values())}
        behind |= {rank for rank, count in by_rank.items() if count < max(by_rank.values())}

    # Ranks that are still joining the process group wait for all that are not.
    pulses = {rank: journal.pulse for rank, journal in journals.items() if journal.pulse}
    joining = {rank for rank, pulse in pulses.items() if pulse["activity"] == "joining"}
    if joining:
        return joining, set(range(pulses[min(joining)]["ranks"])) - joining
    return ahead, behind


def _is_alive(pulse: Heartbeat) -> bool:
    """Whether the rank still runs. A shell script may go on with other work once its ranks have ended."""
    if pulse["host"] != socket.gethostname():
        return not pulse["has_exited"]
    try:
        return psutil.Process(pulse["process"]).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
