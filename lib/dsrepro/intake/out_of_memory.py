"""Reads torch's message that a GPU is out of memory, in each of its wordings."""

import math
import re
from dataclasses import asdict, dataclass, replace

from dsrepro.intake.items import Found, Item
from dsrepro.intake.tracebacks import Phase, Tracebacks

KIND, MENTION = "out_of_memory", "mentioned_out_of_memory"
_OPENING = re.compile(
    r"(?:CUDA|HIP) out of memory|(?:OutOfMemory|Runtime)Error: (?:CUDA|HIP)(?: out(?: of)?)?\s*$"
    r"|(?:CUDA|HIP) error: out of memory|cuda runtime error \(2\) ?: out of memory"
    r"|Allocation on device \d+ would exceed"
)
_MENTION = re.compile(
    r"\bOOM|\b[Oo]om\b|(?i:out[ -]?of[ -]?(?:GPU )?memory)|爆[显内]存|[显内]存(?:不足|不够|溢出|爆)", re.ASCII
)
# The patterns below see the message with no white space, since a terminal wraps it even inside a word.
_SIZE = r"(?<!\d)(?<!\d[.,])(\d{1,15}(?:\.\d{1,4})?)(bytes|[KMG]iB)"
_IN_A_GIB = {"bytes": 2**30, "KiB": 2**20, "MiB": 2**10, "GiB": 1}
_WORDINGS = {
    "tried": ("Triedtoallocate{}", "Requested(?:size)?:{}"),
    "capacity": ("{}totalcapacity", "totalcapaci?tyof{}", "Devicelimit:{}"),
    "free": ("{}(?:is)?free", r"Free\(accordingtoCUDA\):{}"),
    "allocated": ("{}(?:alreadyallocated|isallocatedbyPyTorch)", "Currentlyallocated:{}"),
    "reserved": ("{}reservedintotal",),
    # Before torch 1.4, "cached" was the part of the reserve that was not in use.
    "unused": ("{}(?:cached|isreservedbyPyTorchbutunallocated)",),
    "allowed": ("{}allowed",),
}
_FIGURES = {name: [re.compile(each.format(_SIZE)) for each in forms] for name, forms in _WORDINGS.items()}
_GPU = re.compile(r"(?:GPU|ondevice)(\d{1,4})(?:;|has|would)")
_IS_TORCHS = re.compile(r"Triedtoallocate|error:outofmemory|error\(2\)|wouldexceed")
_END = re.compile(r"cached\)|byPyTorch\)|butunallocated|accordingtoCUDA\):[\d.]+[a-zA-Z]+[sB]|error:out")
_MOST_LINES, _LONGEST, _MOST_KEPT = 12, 2000, 20


@dataclass(frozen=True)
class OutOfMemory:
    """An item's values. Sizes are in GiB, and what the message does not give is None."""

    platform: str
    phase: Phase | None = None
    gpu: int | None = None
    tried_gib: float | None = None
    capacity_gib: float | None = None
    allowed_gib: float | None = None
    """The share of the card to which the process was limited."""
    free_gib: float | None = None
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    """All that torch's allocator holds, with what is allocated."""

    @property
    def needed_gib(self) -> float | None:
        """The run's peak is at least this."""
        if self.allocated_gib is None or self.tried_gib is None:
            return None
        return self.allocated_gib + self.tried_gib

    def is_like(self, other: "OutOfMemory") -> bool:
        sizes = self.capacity_gib, other.capacity_gib
        same_card = not (sizes[0] and sizes[1]) or math.isclose(sizes[0], sizes[1], rel_tol=0.02)
        return same_card and (self.phase == other.phase or None in (self.phase, other.phase))


@dataclass
class _Kept:
    line: int
    message: OutOfMemory
    others: int = 0


class OutOfMemoryMessages:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.tracebacks = Tracebacks()
        self.is_open = False
        self._kept: list[_Kept] = []
        self._mentioned_at = 0

    def feed(self, number: int, line: str, text: str) -> None:
        """`text` is the line without its prefix. Ranks that print at once can share a line."""
        starts = [each.start() for each in _OPENING.finditer(text)]
        if self.is_open:
            self._go_on(text[: starts[0]] if starts else text)
        for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
            self._close()
            self.is_open, self._line, self._lines, self._text = True, number, 0, ""
            self._phase = self.tracebacks.take_phase(number, line)
            self._go_on(text[start:end])

    def note_mention(self, number: int, line: str) -> None:
        if not self._mentioned_at and _MENTION.search(line):
            self._mentioned_at = number

    def end_run(self) -> None:
        self._close()
        self.tracebacks.open.clear()
        for kept in self._kept:
            values = {name: value for name, value in asdict(kept.message).items() if value is not None}
            notes = ["Sizes are in GiB."] if len(values.keys() - {"platform", "phase"}) else []
            if kept.message.needed_gib is None:
                notes.append("The message does not say how much was in use, or is cut off.")
            if kept.others:
                notes.append(
                    f"Like messages follow, as from other ranks ({kept.others}). One stands for all."
                )
            self._found.add(Item(KIND, kept.line, values, notes))
        self._kept = []

    def finish(self) -> None:
        """Comes after the other readers, as a mention alone is not data."""
        items = self._found.items
        if self._mentioned_at and not any(item.kind == KIND for item in items):
            said = f"Line {self._mentioned_at} speaks of running out of memory, without torch's message."
            problem = None if items else ("no_data", f"{said} Ask for the whole error, as text.")
            self._found.add(Item(MENTION, self._mentioned_at, notes=[said] if items else [], problem=problem))

    def _go_on(self, text: str) -> None:
        self._text += "".join(text[:_LONGEST].split())
        self._lines += 1
        if self._lines >= _MOST_LINES or _END.search(self._text):
            self._close()

    def _close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        if not _IS_TORCHS.search(self._text, 0, 120):
            self._mentioned_at = self._mentioned_at or self._line
            return
        message = _parsed(self._text, self._phase)
        kept = next((each for each in self._kept if each.message.is_like(message)), None)
        if kept is None and len(self._kept) < _MOST_KEPT:
            self._kept.append(_Kept(self._line, message))
        elif kept:
            kept.others += 1
            if kept.message.needed_gib is None and message.needed_gib is not None:
                kept.line, kept.message = (
                    self._line,
                    replace(message, phase=message.phase or kept.message.phase),
                )
            elif not kept.message.phase and replace(message, phase=None) == kept.message:
                kept.message = message  # A title or a sentence quoted it before its traceback.


def _parsed(text: str, phase: Phase | None) -> OutOfMemory:
    sizes = {name: _gib(text, patterns) for name, patterns in _FIGURES.items()}
    allocated, unused = sizes["allocated"], sizes["unused"]
    gpu = _GPU.search(text)
    return OutOfMemory(
        platform="HIP" if "HIP" in text[:30] else "CUDA",
        phase=phase,
        gpu=int(gpu[1]) if gpu else None,
        tried_gib=sizes["tried"],
        capacity_gib=sizes["capacity"],
        allowed_gib=sizes["allowed"],
        free_gib=sizes["free"],
        allocated_gib=allocated,
        reserved_gib=sizes["reserved"]
        if allocated is None or unused is None
        else round(allocated + unused, 4),
    )


def _gib(text: str, patterns: list[re.Pattern[str]]) -> float | None:
    found = next(filter(None, (pattern.search(text) for pattern in patterns)), None)
    return round(float(found[1]) / _IN_A_GIB[found[2]], 4) if found else None
