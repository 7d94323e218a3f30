"""How did the reporter's run fail?

`Failures` reads the last line of a traceback and the time-outs of NCCL's watchdog. `OutOfMemoryMessages`
reads torch's message that a GPU is full, in each of its wordings. Both ask `Tracebacks`, which follows the
frames above an error, in which phase of training it was raised. Triage takes the complaint from these items,
and the prediction of memory takes its sizes.
"""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from dsrepro.intake.items import Item, ItemCollector, Problem

Phase = Literal["start", "load", "save", "evaluation", "step", "backward", "forward"]
# A frame as Python prints it, `engine.py", line 12, in backward`, or as rich does,
# `engine.py:12 in backward`.
_FRAME = re.compile(r'(\.py)(?:", line \d{1,7},|:\d{1,7},?) in (?:\w{1,60}\.)?(\w{1,60})')
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})\]")
# An exception that cannot be the message of a full GPU: `KeyError: 'lr'`.
_OTHER_ERROR = re.compile(r"\w(?<!OutOfMemory)(?<!Runtime)(?<!Accelerator)(?:Error|Exception): ")
# These see a frame as its file and function: `deepspeed/runtime/engine.py step`. The first phase that any
# frame matches decides, because phases nest: old releases take a step while they start, accelerate steps
# inside its own backward, and checkpointing runs a forward inside the backward pass.
_PHASE_FRAMES: dict[Phase, re.Pattern[str]] = {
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
# A forward pass or a step whose traceback lacks its top may lie inside another phase, unless the traceback
# reaches one of these frames.
_OUTERMOST = re.compile(r"runtime/engine\.py (?:forward|step)$| (?:compute_loss|_take_model_step)$")
_IN_A_LIBRARY = re.compile(r"-packages[/\\]|[/\\]deepspeed[/\\]")
_MOST_LINES_APART = 40
_MOST_OPEN_TRACEBACKS = 4096

# Errors, and NCCL's watchdog.
TRACEBACK = "traceback"
WATCHDOG = "watchdog"
_MOST_ERRORS = 5
_MOST_WAITING_RANKS = 1024
# A traceback's last line: `torch.distributed.DistBackendError: NCCL error`.
_RAISED = re.compile(
    r"[ `]{0,4}(?:\w{1,40}\.){0,8}([A-Z]\w{0,60}(?:Error|Exception)|Exception)(?::(.*)|`?\s*$)"
)
# These only repeat that another process failed, or have a reader of their own.
_SECONDARY = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessRaisedException|SignalException|OutOfMemory|out of memory"
    r"|(?:CUDA|HIP)(?: out(?: of)?)?\s*$|Connection (?:closed|reset) by peer"
    r"|Watchdog caught|communicator was aborted"
)
# Such as `[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)`.
_TIMED_OUT = re.compile(r"(?:\[(?:PG [^\]]{0,80})?Rank (\d{1,6})\][^\[]{0,80})?WorkNCCL\(([^\n]{0,300})")
_WATCHDOG_FIELDS = {
    "sequence": re.compile(r"SeqNum=(\d{1,12})"),
    "elements_in": re.compile(r"NumelIn=(\d{1,15})"),
    "elements_out": re.compile(r"NumelOut=(\d{1,15})"),
    "timeout_ms": re.compile(r"Timeout\(ms\)=(\d{1,12})"),
}
_OPERATION = re.compile(r"OpType=(\w{1,40})")
# NCCL's names for each kind of collective hold these words. A barrier is an all-reduce to it.
_COLLECTIVES = {
    "REDUCE_SCATTER": "reduce_scatter",
    "ALLGATHER": "all_gather",
    "ALLREDUCE": "all_reduce",
    "ALLTOALL": "all_to_all",
    "BROADCAST": "broadcast",
    "BARRIER": "barrier",
    "SEND": "send",
    "RECV": "recv",
}

# Running out of memory.
OUT_OF_MEMORY = "out_of_memory"
MENTIONED_OUT_OF_MEMORY = "mentioned_out_of_memory"
# Such as `CUDA out of memory`, or as much of it as fits before a terminal wraps:
# `OutOfMemoryError: CUDA out`.
_MESSAGE_START = re.compile(
    r"(?:CUDA|HIP) out of memory|(?:OutOfMemory|Runtime)Error: (?:CUDA|HIP)(?: out(?: of)?)?\s*$"
    r"|(?:CUDA|HIP) error: out of memory|cuda runtime error \(2\) ?: out of memory"
    r"|Allocation on device \d+ would exceed"
)
_MENTIONS_OUT_OF_MEMORY = re.compile(
    r"\bOOM|\b[Oo]om\b|(?i:out[ -]?of[ -]?(?:GPU )?memory)|爆[显内]存|[显内]存(?:不足|不够|溢出|爆)", re.ASCII
)
# The patterns below see the message with no white space, since a terminal wraps it even inside a word. A size
# then reads `20.00MiB`.
_SIZE = r"(?<!\d)(?<!\d[.,])(\d{1,15}(?:\.\d{1,4})?)(bytes|[KMG]iB)"
_UNITS_PER_GIB = {"bytes": 2**30, "KiB": 2**20, "MiB": 2**10, "GiB": 1}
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
_SIZE_PATTERNS = {
    name: [re.compile(wording.format(_SIZE)) for wording in wordings] for name, wordings in _WORDINGS.items()
}
# The card's index: `GPU0hasatotal`.
_GPU = re.compile(r"(?:GPU|ondevice)(\d{1,4})(?:;|has|would)")
# A person who only writes "CUDA out of memory" does not go on like this: `Triedtoallocate`.
_TORCH_WORDING = re.compile(r"Triedtoallocate|error:outofmemory|error\(2\)|wouldexceed")
# The words after the last size in each wording: `reservedintotalbyPyTorch)`.
_MESSAGE_END = re.compile(
    r"cached\)|byPyTorch\)|butunallocated|accordingtoCUDA\):[\d.]+[a-zA-Z]+[sB]|error:out"
)
_MOST_LINES = 12
_LONGEST = 2000
_MOST_KEPT = 20


@dataclass
class _Traceback:
    is_whole: bool
    """Whether enough of its top was pasted to trust the phases."""
    last_line: int
    phases: set[Phase] = field(default_factory=set)
    function: str | None = None
    """This is the last frame's function, if that frame is in a library."""


class Tracebacks:
    """Follows the tracebacks that are being printed. Ranks print at once, so each rank has its own."""

    def __init__(self) -> None:
        self.open: dict[str, _Traceback] = {}

    def feed(self, number: int, line: str) -> None:
        if "Traceback" in line:
            if len(self.open) > _MOST_OPEN_TRACEBACKS:
                self.open.clear()
            self.open[_rank_of(line)] = _Traceback(is_whole=True, last_line=number)
            return
        frame = _FRAME.search(line, 0, 1000) if " in " in line else None
        if frame:
            traceback = self._recent(number, line) or _Traceback(is_whole=False, last_line=number)
            place = f"{line[: frame.end(1)][-60:]} {frame[2]}".replace("\\", "/")
            traceback.phases.update(
                phase for phase, pattern in _PHASE_FRAMES.items() if pattern.search(place)
            )
            traceback.is_whole |= bool(_OUTERMOST.search(place))
            traceback.last_line = number
            traceback.function = frame[2] if _IN_A_LIBRARY.search(line) else None
            self.open[_rank_of(line)] = traceback
        elif self.open and _is_another_error(line):
            self.open.pop(_rank_of(line), None)

    def last_function(self, number: int, line: str) -> str | None:
        traceback = self._recent(number, line)
        return traceback.function if traceback else None

    def take_phase(self, number: int, line: str) -> Phase | None:
        """Returns the phase of the traceback that ends on this line, and forgets that traceback."""
        traceback = self._recent(number, line)
        self.open.pop(_rank_of(line), None)
        if not traceback:
            return None
        phase = next((phase for phase in _PHASE_FRAMES if phase in traceback.phases), None)
        return None if phase in ("forward", "step") and not traceback.is_whole else phase

    def _recent(self, number: int, line: str) -> _Traceback | None:
        """Returns the open traceback of this line's rank, unless its last frame is too far above."""
        traceback = self.open.get(_rank_of(line))
        return traceback if traceback and number - traceback.last_line <= _MOST_LINES_APART else None


class Failures:
    """Makes an item of each different error, and one item of all the watchdog's time-outs."""

    def __init__(self, match: ItemCollector, tracebacks: Tracebacks) -> None:
        self._collector = match
        self._tracebacks = tracebacks
        self._errors: set[tuple[str, frozenset[str]]] = set()
        self._waits: dict[int | None, dict[str, str | int]] = {}
        """This has the first collective that each rank timed out in. None stands for a line with no rank."""
        self._watchdog_at = 0

    def feed_error(self, number: int, line: str, text: str) -> None:
        """`text` is the line without its prefix. Call this before `tracebacks` is shown the line."""
        raised = _RAISED.match(text, 0, 2000)
        if not raised or _SECONDARY.search(text, 0, 2000) or len(self._errors) >= _MOST_ERRORS:
            return
        error, message = raised.groups()
        words = error_words(message or "")
        if (error, words) in self._errors:
            return
        self._errors.add((error, words))
        function = self._tracebacks.last_function(number, line)
        phase = self._tracebacks.take_phase(number, line)
        values = {"error": error, "phase": phase, "function": function}
        known = {key: value for key, value in values.items() if value}
        self._collector.add(Item(TRACEBACK, number, known, words=words))

    def feed_watchdog(self, number: int, line: str) -> None:
        timed_out = _TIMED_OUT.search(line, 0, 2000)
        if not timed_out or len(self._waits) >= _MOST_WAITING_RANKS:
            return
        rank, work = timed_out.groups()
        operation = _OPERATION.search(work)
        kinds = (kind for word, kind in _COLLECTIVES.items() if operation and word in operation[1])
        wait: dict[str, str | int] = {"operation": next(kinds, "other")}
        for name, pattern in _WATCHDOG_FIELDS.items():
            if match := pattern.search(work):
                wait[name] = int(match[1])
        self._watchdog_at = self._watchdog_at or number
        self._waits.setdefault(int(rank) if rank else None, wait)

    def finish(self) -> None:
        """Hands in the watchdog's item. Each of its values is a list with one entry for each rank."""
        if len(self._waits) > 1:
            self._waits.pop(None, None)
        if self._waits:
            waits = [{"rank": rank} | wait for rank, wait in self._waits.items()]
            values = {
                name: [wait.get(name) for wait in waits] for name in ("rank", "operation", *_WATCHDOG_FIELDS)
            }
            self._collector.add(Item(WATCHDOG, self._watchdog_at, values))


def error_words(message: str) -> frozenset[str]:
    """Returns the words by which an error is known again, without the sizes and quoted names that vary."""
    # Only the name tells one missing attribute from another.
    if attribute := re.search(r"has no attribute '(\w{1,100})'", message[:300]):
        return frozenset([f"attribute {attribute[1]}"])
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", " ", message[:300].lower())
    return frozenset(re.findall(r"[a-z]{3,}", unquoted))


@dataclass(frozen=True)
class OutOfMemory:
    """What torch's message says. Sizes are in GiB, and what the message does not give is None."""

    platform: str
    phase: Phase | None = None
    gpu: int | None = None
    tried_gib: float | None = None
    capacity_gib: float | None = None
    allowed_gib: float | None = None
    """This is the share of the card to which the process was limited."""
    free_gib: float | None = None
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    """This is all that torch's allocator holds, including what is allocated."""

    @property
    def needed_gib(self) -> float | None:
        """The run's peak is at least this."""
        if self.allocated_gib is None or self.tried_gib is None:
            return None
        return self.allocated_gib + self.tried_gib

    def is_like(self, other: "OutOfMemory") -> bool:
        """Whether both may tell of one failure: nothing shows another card or another phase."""
        same_card = True
        if self.capacity_gib and other.capacity_gib:
            same_card = math.isclose(self.capacity_gib, other.capacity_gib, rel_tol=0.02)
        return same_card and (self.phase == other.phase or None in (self.phase, other.phase))


@dataclass
class _MessageGroup:
    """Like messages, as from several ranks. The one that says most stands for the others."""

    line: int
    message: OutOfMemory
    others: int = 0


class OutOfMemoryMessages:
    """Joins the lines of each message, and makes an item of each group of like messages."""

    def __init__(self, match: ItemCollector) -> None:
        self._collector = match
        self.tracebacks = Tracebacks()
        self.is_open = False
        self._groups: list[_MessageGroup] = []
        self._mentioned_at = 0

    def feed(self, number: int, line: str, text: str) -> None:
        """`text` is the line without its prefix. Ranks that print at once can share a line."""
        starts = [match.start() for match in _MESSAGE_START.finditer(text)]
        if self.is_open:
            self._extend_message(text[: starts[0]] if starts else text)
        for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
            self._close()
            self.is_open = True
            self._line = number
            self._lines = 0
            self._text = ""
            self._phase = self.tracebacks.take_phase(number, line)
            self._extend_message(text[start:end])

    def note_mention(self, number: int, line: str) -> None:
        if not self._mentioned_at and _MENTIONS_OUT_OF_MEMORY.search(line):
            self._mentioned_at = number

    def end_run(self) -> None:
        """Hands in the messages so far, so that those of the next run are not grouped with them."""
        self._close()
        self.tracebacks.open.clear()
        for group in self._groups:
            values = {name: value for name, value in asdict(group.message).items() if value is not None}
            notes = ["Sizes are in GiB."] if values.keys() - {"platform", "phase"} else []
            if group.message.needed_gib is None:
                notes.append("The message does not say how much was in use, or is cut off.")
            if group.others:
                notes.append(
                    f"Like messages follow, as from other ranks ({group.others}). One stands for all."
                )
            self._collector.add(Item(OUT_OF_MEMORY, group.line, values, notes))
        self._groups = []

    def finish(self) -> None:
        """Hands in a mere mention. Call this after the other readers: alone, a mention is a problem."""
        items = self._collector.items
        if self._mentioned_at and not any(item.kind == OUT_OF_MEMORY for item in items):
            sentence = f"Line {self._mentioned_at} speaks of running out of memory, without torch's message."
            problem = None if items else Problem("no_data", f"{sentence} Ask for the whole error, as text.")
            self._collector.add(
                Item(
                    MENTIONED_OUT_OF_MEMORY,
                    self._mentioned_at,
                    notes=[sentence] if items else [],
                    problem=problem,
                )
            )

    def _extend_message(self, text: str) -> None:
        self._text += "".join(text[:_LONGEST].split())
        self._lines += 1
        if self._lines >= _MOST_LINES or _MESSAGE_END.search(self._text):
            self._close()

    def _close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        if not _TORCH_WORDING.search(self._text, 0, 120):
            self._mentioned_at = self._mentioned_at or self._line
            return
        message = _parse_message(self._text, self._phase)
        group = next((group for group in self._groups if group.message.is_like(message)), None)
        if group is None and len(self._groups) < _MOST_KEPT:
            self._groups.append(_MessageGroup(self._line, message))
        elif group:
            group.others += 1
            if group.message.needed_gib is None and message.needed_gib is not None:
                group.line = self._line
                group.message = replace(message, phase=message.phase or group.message.phase)
            elif not group.message.phase and replace(message, phase=None) == group.message:
                group.message = message  # A title or a sentence quoted it before its traceback.


def _is_another_error(line: str) -> bool:
    return bool(_OTHER_ERROR.search(line, 0, 200)) or ("RuntimeError: " in line and " out" not in line)


def _rank_of(line: str) -> str:
    match = _RANK.search(line, 0, 100)
    return match[1] if match else ""


def _parse_message(text: str, phase: Phase | None) -> OutOfMemory:
    sizes = {name: _size_in_gib(text, patterns) for name, patterns in _SIZE_PATTERNS.items()}
    allocated = sizes["allocated"]
    unused = sizes["unused"]
    reserved = sizes["reserved"]
    if allocated is not None and unused is not None:
        reserved = round(allocated + unused, 4)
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
        reserved_gib=reserved,
    )


def _size_in_gib(text: str, patterns: list[re.Pattern[str]]) -> float | None:
    for pattern in patterns:
        if match := pattern.search(text):
            size, unit = match.groups()
            return round(float(size) / _UNITS_PER_GIB[unit], 4)
    return None
