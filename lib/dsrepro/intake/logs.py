"""What the readers of log lines share: each gathers one run at a time."""

import math
import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from dsrepro.intake import lines
from dsrepro.intake.items import Found, Item, Series

# MERGED: (was logs.py) What the readers of log lines share: each gathers one run at a time.


NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?|nan|inf|NaN|Infinity)"

# What srun, pdsh, torchrun, mpirun, Ray and docker compose put before a line, or a person as a caption.
_LABEL = re.compile(
    r"[>\s]{0,20}(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}Z )?(?P<label>"
    r"[\w.-]{1,60}(?:: | {1,20}\| )(?:\[(?:rank|default)\d{1,6}\])?"
    r"|\[(?:[A-Za-z][\w.-]{0,60}\d|[Rr]ank \d{1,6}|\d{1,6}(?:,\d{1,6})?)\]"
    r"|\(\w+ pid=\d+)"
)
_RANK_OR_HOST = re.compile(r"(?i)(?!step|iter|epoch).*(?:\d|node|host|master|worker|server)")


def label_of(line: str) -> str:
    found = _LABEL.match(line)
    return found["label"] if found else ""


def with_label_of(first_part: str, part: str) -> str:
    return part if names_a_rank(label_of(part)) else label_of(first_part) + part


@lru_cache(maxsize=1024)
def names_a_rank(label: str) -> bool:
    """Whether it is a rank's or a node's, as "3: " and "worker-1: " are, and "zero3: " is not."""
    is_address = label.count(".") == 3
    return bool(_RANK_OR_HOST.match(label)) and (is_address or not lines.names_a_run(label))


class Ranks:
    """Each rank or node may print the same steps, and their lines interleave. Each step is kept once."""

    def __init__(self) -> None:
        self._reached: dict[str, float] = {}
        """How far each rank has come, in steps or epochs."""
        self._leader = ""
        """The rank whose line was the last to be kept."""
        self._may_join = True
        self.repeats = 0

    def admit_no_more(self) -> None:
        """After a caption or a run's end, a rank that was not yet seen is of another run."""
        self._may_join = False

    def is_repeat(self, label: str, position: float) -> bool:
        """Whether another rank has already printed this step."""
        if label == self._leader or not self._leader or not names_a_rank(label):
            return False
        is_of_this_run = position >= self._reached[label] if label in self._reached else self._may_join
        if not is_of_this_run or position > self._reached[self._leader]:
            return False
        self._reached[label] = position
        self.repeats += 1
        return True

    def keep(self, label: str, position: float) -> None:
        self._may_join = True
        if names_a_rank(label):
            self._leader = label
        # A line that has lost its prefix is taken for the leader's.
        self._reached[self._leader] = position


class Log(ABC):
    kind: str

    def __init__(self, found: Found) -> None:
        self._found = found
        self._start()

    def _start(self) -> None:
        self.line = self.cut_lines = self._first_cut = 0
        self.series = Series()
        self.ranks = Ranks()
        self.is_interrupted = False
        self._name = ""
        self.reset()

    def reset(self) -> None:  # noqa: B027
        """Forgets whatever else the reader keeps of a run."""

    @abstractmethod
    def describe(self) -> tuple[dict[str, Any], list[str]]:
        """The run's values and notes."""

    def interrupt(self) -> None:
        """After a caption or a code fence, only a later step shows that the same run goes on."""
        self.is_interrupted = bool(self.series.count)
        self.ranks.admit_no_more()

    def take_label(self, line: str) -> str:
        """A label may name a run, as in "After: ...", and another such name then ends this run."""
        label = label_of(line)
        if label and not names_a_rank(label) and lines.names_a_run(label):
            if self._name not in ("", label):
                self.finish()
            self._name = label
        return label

    def add_step(self, number: int, label: str, position: float, row: dict[str, Any], new_run: bool) -> None:
        name = self._name
        self.begin(number, new_run)
        self._name = name
        self.is_interrupted = False
        self.ranks.keep(label, position)
        self.series.add(row)

    def begin(self, number: int, new_run: bool = False) -> None:
        if new_run:
            self.finish()
        self.line = self.line or number

    def cut(self, number: int) -> None:
        self.begin(number)
        self.cut_lines += 1
        self._first_cut = self._first_cut or number

    def finish(self) -> None:
        if not self.line:
            return
        values, notes = self.describe()
        item = Item(self.kind, self.line, values, [*notes, *self.series.notes()])
        if self.ranks.repeats:
            item.notes.append(
                f"Lines that repeat a step from another rank are left out ({self.ranks.repeats})."
            )
        if self.cut_lines:
            sentence = (
                f"Line {self._first_cut} is cut off or garbled, and is not read ({self.cut_lines} "
                "such in all)."
            )
            if values:
                item.notes.append(sentence)
            else:
                item.problem = ("incomplete", f"{sentence} Ask for the whole log.")
            item.values["incomplete_lines"] = self.cut_lines
        if item.values:
            self._found.add(item)
        self._start()


# MERGED: (was trainer_logs.py) Reads Hugging Face Trainer's log lines and `trainer_state.json`.


_ENTRY = re.compile(r"\{([^{}]{0,20000})(\})?")
_QUOTE = "['\"\u2018\u2019\u201c\u201d\ufffd]"
_FIELD = re.compile(
    rf"{_QUOTE}(\w{{1,60}}){_QUOTE}: ?(?:tensor\(\[?|np\.float\d\d\(|{_QUOTE})?({NUMBER})(?![\w.])"
)
_SPEED = re.compile(r"\| ?\d+/\d+ \[[\d:]+<[\d:?]+, +(\d{1,9}\.\d+)(s/it|it/s)")
_CURVE = ("step", "epoch", "loss", "grad_norm", "learning_rate")
_SUMMARY = ("train_runtime", "train_samples_per_second", "train_loss")
_LONGEST_ENTRY = 20_000


class TrainerLines(Log):
    kind = "trainer_log"
    progress_bar = ""
    """The latest line with one."""

    def reset(self) -> None:
        self._evaluations = Series()
        self._summary: dict[str, float] = {}
        self._bar_at_last_loss = ""
        self._blew_up = False
        self._evaluating_ranks = Ranks()

    def feed(self, number: int, line: str) -> bool:
        """Whether the line held an entry."""
        read = False
        for body, closed in _ENTRY.findall(line):
            read |= self.add(number, body, bool(closed), line)
        return read

    def add(self, number: int, body: str, closed: bool, line: str = "") -> bool:
        row = {name: float(value) for name, value in _FIELD.findall(body)}
        if not ("loss" in row or "eval_loss" in row or "train_runtime" in row):
            return False
        label = self.take_label(line)
        position = row.get("step", row.get("epoch", 0))
        if not closed:
            self.cut(number)
        elif "loss" in row:
            if not self.ranks.is_repeat(label, position):
                self.add_step(number, label, position, row, new_run=self._starts_again(row))
                self._bar_at_last_loss = self.progress_bar
                self._blew_up |= not math.isfinite(row["loss"] + row.get("grad_norm", 0))
        else:
            self.begin(number)
            if "eval_loss" in row and not self._evaluating_ranks.is_repeat(label, position):
                self._evaluating_ranks.keep(label, position)
                self._evaluations.add(row | {"loss": row["eval_loss"]})
            self._summary |= {name: row[name] for name in _SUMMARY if name in row}
            if self._summary:
                self.ranks.admit_no_more()
        return True

    def _starts_again(self, row: dict[str, float]) -> bool:
        last = self.series.last
        if self._summary or row.get("step", 1) <= last.get("step", 0):
            return True
        # Trainer rounds the epoch, so lines of one run can share it.
        if self.is_interrupted:
            return row.get("epoch", 0) <= last.get("epoch", 0)
        return row.get("epoch", 0) < last.get("epoch", 0)

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        values = self.series.columns(*_CURVE) | self._evaluations.columns(
            "step", "epoch", "loss", prefix="eval_"
        )
        values |= self._summary
        if (speed := _SPEED.search(self._bar_at_last_loss[-500:] or "")) and (rate := float(speed[1])):
            values["seconds_per_it"] = rate if speed[2] == "s/it" else round(1 / rate, 4)
        self.progress_bar = ""
        notes = {
            "The loss or the gradient norm stops being finite, so a loss of 0.0 is a failure.": self._blew_up,
            "grad_norm is measured before clipping.": "grad_norm" in values,
            "train_loss is the mean over the run, and no point on the curve.": "train_loss" in values,
            "A new run starts where the epoch goes back. These lines carry no step.": "step" not in values,
        }
        return values, [note for note, applies in notes.items() if applies]


class TrainerState(TrainerLines):
    """Reads `log_history` an entry at a time, as the file can be long."""

    kind = "trainer_state"
    is_open = False

    def open(self, number: int, line: str) -> str:
        if not (start := re.search(rf"log_history{_QUOTE}: ?\[", line)):
            return line
        self.finish()
        self.is_open, self._unread = True, ""
        return self.take(number, line[start.end() :])

    def take(self, number: int, line: str) -> str:
        """Gives back what follows the history on this line."""
        if "}" not in line and "]" not in line and "`" not in line and len(self._unread) < _LONGEST_ENTRY:
            self._unread += line
            return ""
        text, position = self._unread + line, 0
        for entry in _ENTRY.finditer(text):
            between = text[position : entry.start()]
            is_unfinished = not entry[2] and entry.end() == len(text)
            if is_unfinished or _closes_list(between):
                break
            if between.strip(", \t") or not entry[2]:
                self.cut(number)
            if entry[2]:
                self.add(number, entry[1], True)
            position = entry.end()
        self._unread = text[position:]
        ended = _closes_list(self._unread.partition("{")[0])
        if ended or "`" in self._unread or len(self._unread) >= _LONGEST_ENTRY:
            self.close(number, ended)
            return self._unread.partition("]")[2] if ended else line[line.find("`") :]
        return ""

    def close(self, number: int, whole: bool = False) -> None:
        if self.is_open:
            self.is_open = False
            if not whole:
                self.cut(number)
            self.finish()


def _closes_list(text: str) -> bool:
    """A mark of omission, "[...]", closes nothing."""
    return text.count("]") > text.count("[")
