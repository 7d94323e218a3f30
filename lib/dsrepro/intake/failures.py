"""Reads how a run failed: the last line of a traceback, and the lines of NCCL's watchdog."""

import re
from typing import Any

from dsrepro.intake.items import Found, Item
from dsrepro.intake.tracebacks import Tracebacks

TRACEBACK = "traceback"
WATCHDOG = "watchdog"
MOST_ERRORS = 5
MOST_RANKS = 1024
_RAISED = re.compile(
    r"[ `]{0,4}(?:\w{1,40}\.){0,8}([A-Z]\w{0,60}(?:Error|Exception)|Exception)(?::(.*)|`?\s*$)"
)
# These only repeat that another process failed, or have a reader of their own.
_SECONDARY = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessRaisedException|SignalException|OutOfMemory|out of memory"
    r"|(?:CUDA|HIP)(?: out(?: of)?)?\s*$|Connection (?:closed|reset) by peer"
    r"|Watchdog caught|communicator was aborted"
)
_TIMED_OUT = re.compile(r"(?:\[(?:PG [^\]]{0,80})?Rank (\d{1,6})\][^\[]{0,80})?WorkNCCL\(([^\n]{0,300})")
_FIELDS = {
    "sequence": re.compile(r"SeqNum=(\d{1,12})"),
    "elements_in": re.compile(r"NumelIn=(\d{1,15})"),
    "elements_out": re.compile(r"NumelOut=(\d{1,15})"),
    "timeout_ms": re.compile(r"Timeout\(ms\)=(\d{1,12})"),
}
_OPERATION = re.compile(r"OpType=(\w{1,40})")
# NCCL's names for each kind of collective hold these words. A barrier is an all-reduce to it.
_KINDS = {
    "REDUCE_SCATTER": "reduce_scatter",
    "ALLGATHER": "all_gather",
    "ALLREDUCE": "all_reduce",
    "ALLTOALL": "all_to_all",
    "BROADCAST": "broadcast",
    "BARRIER": "barrier",
    "SEND": "send",
    "RECV": "recv",
}


def words_of(message: str) -> frozenset[str]:
    """Sizes, names in quotes and devices differ from run to run, so an error goes by its other words."""
    # Only the name tells one missing attribute from another.
    if attribute := re.search(r"has no attribute '(\w{1,100})'", message[:300]):
        return frozenset([f"attribute {attribute[1]}"])
    return frozenset(re.findall(r"[a-z]{3,}", re.sub(r"'[^']*'|\"[^\"]*\"", " ", message[:300].lower())))


class Failures:
    def __init__(self, found: Found, tracebacks: Tracebacks) -> None:
        self._found = found
        self._tracebacks = tracebacks
        self._errors: set[tuple[str, frozenset[str]]] = set()
        self._waits: dict[int | None, dict[str, Any]] = {}
        self._watchdog_at = 0

    def feed_error(self, number: int, line: str, text: str) -> None:
        """`text` is the line without its prefix. It must come before `tracebacks` is shown the line."""
        raised = _RAISED.match(text, 0, 2000)
        if not raised or _SECONDARY.search(text, 0, 2000) or len(self._errors) >= MOST_ERRORS:
            return
        words = words_of(raised[2] or "")
        if (raised[1], words) in self._errors:
            return
        self._errors.add((raised[1], words))
        function = self._tracebacks.last_function(number, line)
        values = {
            "error": raised[1],
            "phase": self._tracebacks.take_phase(number, line),
            "function": function,
        }
        self._found.add(
            Item(TRACEBACK, number, {key: each for key, each in values.items() if each}, words=words)
        )

    def feed_watchdog(self, number: int, line: str) -> None:
        found = _TIMED_OUT.search(line, 0, 2000)
        if not found or len(self._waits) >= MOST_RANKS:
            return
        named = _OPERATION.search(found[2])
        wait: dict[str, Any] = {
            "operation": next((kind for word, kind in _KINDS.items() if named and word in named[1]), "other")
        }
        wait |= {name: int(value[1]) for name, field in _FIELDS.items() if (value := field.search(found[2]))}
        self._watchdog_at = self._watchdog_at or number
        self._waits.setdefault(int(found[1]) if found[1] else None, wait)

    def finish(self) -> None:
        """Each value is a list, with one entry for each rank's first line."""
        if len(self._waits) > 1:
            self._waits.pop(None, None)
        if self._waits:
            waits = [{"rank": rank} | wait for rank, wait in self._waits.items()]
            values = {name: [wait.get(name) for wait in waits] for name in ("rank", "operation", *_FIELDS)}
            self._found.add(Item(WATCHDOG, self._watchdog_at, values))
