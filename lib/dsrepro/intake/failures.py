"""Reads how a run failed: the last line of a traceback, and the lines of NCCL's watchdog."""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from dsrepro.intake.items import Found, Item

# MERGED: (was tracebacks.py) Tells from a traceback's frames in which phase of training it was raised.


Phase = Literal["start", "load", "save", "evaluation", "step", "backward", "forward"]
_FRAME = re.compile(r'(\.py)(?:", line \d{1,7},|:\d{1,7},?) in (?:\w{1,60}\.)?(\w{1,60})')
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})\]")
_OTHER_ERROR = re.compile(r"\w(?<!OutOfMemory)(?<!Runtime)(?<!Accelerator)(?:Error|Exception): ")
# The first that any frame matches decides, because phases nest: old releases take a step while they start,
# accelerate steps inside its `backward`, and checkpointing runs `forward` inside the backward pass.
_SIGNS: dict[Phase, re.Pattern[str]] = {
    "start": re.compile(
        r"deepspeed/__init__\.py initialize$| (?:from_pretrained|_configure_optimizer|_prepare_deepspeed"
        r"|_configure_distributed_model|initialize_optimizer_states|_setup_for_real_optimizer)$"
    ),
    "load": re.compile(r" (?:deepspeed_)?load_checkpoint$"),
    "save": re.compile(r" _?save_(?:checkpoint|model|16bit_model|pretrained)$"),
    "evaluation": re.compile(
        r" (?:_?evaluate|evaluation(?:_loop)?|prediction_step|validation_step|generate)$"
    ),
    "step": re.compile(r"(?:deepspeed/runtime|torch/optim)/\S+ step$| _take_model_step$"),
    "backward": re.compile(r" (?:backward|_engine_run_backward)$"),
    "forward": re.compile(r" (?:forward|compute_loss)$"),
}
# Without its top, a traceback of these two may lie inside another phase, unless it reaches this far out.
_OUTERMOST = re.compile(r"runtime/engine\.py (?:forward|step)$| (?:compute_loss|_take_model_step)$")
_IN_A_LIBRARY = re.compile(r"-packages[/\\]|[/\\]deepspeed[/\\]")
_FURTHEST, _MOST_RANKS = 40, 4096


@dataclass
class _Traceback:
    is_whole: bool
    last_line: int
    phases: set[Phase] = field(default_factory=set)
    function: str | None = None
    """This is the last frame's, if that is a library's."""


class Tracebacks:
    """Ranks print at once, so each prefix has its own."""

    def __init__(self) -> None:
        self.open: dict[str, _Traceback] = {}

    def feed(self, number: int, line: str) -> None:
        if "Traceback" in line:
            if len(self.open) > _MOST_RANKS:
                self.open.clear()
            self.open[_rank(line)] = _Traceback(is_whole=True, last_line=number)
        elif " in " in line and (frame := _FRAME.search(line, 0, 1000)):
            traceback = self._near(number, line) or _Traceback(is_whole=False, last_line=number)
            place = f"{line[: frame.end(1)][-60:]} {frame[2]}".replace("\\", "/")
            traceback.phases.update(phase for phase, sign in _SIGNS.items() if sign.search(place))
            traceback.is_whole |= bool(_OUTERMOST.search(place))
            traceback.last_line = number
            traceback.function = frame[2] if _IN_A_LIBRARY.search(line) else None
            self.open[_rank(line)] = traceback
        elif self.open and _is_another_error(line):
            self.open.pop(_rank(line), None)

    def last_function(self, number: int, line: str) -> str | None:
        traceback = self._near(number, line)
        return traceback.function if traceback else None

    def take_phase(self, number: int, line: str) -> Phase | None:
        """Of the traceback that ends on this line."""
        traceback = self._near(number, line)
        self.open.pop(_rank(line), None)
        if not traceback:
            return None
        phase = next((phase for phase in _SIGNS if phase in traceback.phases), None)
        return None if phase in ("forward", "step") and not traceback.is_whole else phase

    def _near(self, number: int, line: str) -> _Traceback | None:
        traceback = self.open.get(_rank(line))
        return traceback if traceback and number - traceback.last_line <= _FURTHEST else None


def _is_another_error(line: str) -> bool:
    return bool(_OTHER_ERROR.search(line, 0, 200)) or ("RuntimeError: " in line and " out" not in line)


def _rank(line: str) -> str:
    found = _RANK.search(line, 0, 100)
    return found[1] if found else ""


# MERGED: (was failures.py) Reads how a run failed: the last line of a traceback, and the lines of NCCL's
# MERGED: watchdog.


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


# MERGED: (was out_of_memory.py) Reads torch's message that a GPU is out of memory, in each of its wordings.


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
