"""Which lines of a log make up one run, and what do Trainer's lines say?

A paste may hold several runs, and several ranks may print each step. `Log` is the base of every reader of
logs: it gathers the rows of one run, and makes an item of them when the run ends. `Ranks` keeps each step
once. Both go by a line's label, which is what stands before it: a rank or a node ("worker-1: "), or a run's
name ("After: ").

`TrainerLines` and `TrainerState` read Hugging Face Trainer's logs. DeepSpeed's own are in `engine_logs.py`.
"""

import math
import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from dsrepro.intake import lines
from dsrepro.intake.items import Item, ItemCollector, LogRow, Problem, Series

NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?|nan|inf|NaN|Infinity)"

# What srun, pdsh, torchrun, mpirun, Ray and docker compose put before a line, or a person as a caption.
# Such as `3: `, `node1: [rank0]`, `[default0]`, `[1,0]`, `(Worker pid=7`, `web_1  | ` or `After: `.
_LABEL = re.compile(
    r"[>\s]{0,20}(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}Z )?(?P<label>"
    r"[\w.-]{1,60}(?:: | {1,20}\| )(?:\[(?:rank|default)\d{1,6}\])?"
    r"|\[(?:[A-Za-z][\w.-]{0,60}\d|[Rr]ank \d{1,6}|\d{1,6}(?:,\d{1,6})?)\]"
    r"|\(\w+ pid=\d+)"
)
# A label with a digit or a word for a machine: `gpu03: ` or `master: `, and not "step 3".
_RANK_OR_HOST = re.compile(r"(?i)(?!step|iter|epoch).*(?:\d|node|host|master|worker|server)")

# The rest is for Trainer, which prints each entry of its log as a dict.
# A dict's body, and its closing brace unless it is cut off: `{'loss': 2.31, 'epoch': 0.1}`.
_ENTRY = re.compile(r"\{([^{}]{0,20000})(\})?")
_QUOTE = "['\"\u2018\u2019\u201c\u201d\ufffd]"
# A key with a number: `'loss': 2.31`, `'loss': '2.31'` or `'grad_norm': tensor(1.5`.
_FIELD = re.compile(
    rf"{_QUOTE}(\w{{1,60}}){_QUOTE}: ?(?:tensor\(\[?|np\.float\d\d\(|{_QUOTE})?({NUMBER})(?![\w.])"
)
# The end of tqdm's bar: `| 10/500 [00:20<16:20,  2.00s/it`.
_SPEED = re.compile(r"\| ?\d+/\d+ \[[\d:]+<[\d:?]+, +(\d{1,9}\.\d+)(s/it|it/s)")
_CURVE = ("step", "epoch", "loss", "grad_norm", "learning_rate")
_SUMMARY = ("train_runtime", "train_samples_per_second", "train_loss")
_LONGEST_ENTRY = 20_000


class Log(ABC):
    """Gathers one run at a time. A subclass parses lines in its `feed`, and sums a run up in `describe`."""

    kind: str

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._start_run()

    def _start_run(self) -> None:
        self.line = 0
        """This is the run's first line, or 0 until it has begun."""
        self.cut_lines = 0
        self._first_cut = 0
        self.series = Series()
        self.ranks = Ranks()
        self.is_interrupted = False
        self._run_name = ""
        self.reset()

    def reset(self) -> None:  # noqa: B027
        """Forgets whatever else the reader keeps of a run."""

    @abstractmethod
    def describe(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the values and the notes of the run's item."""

    def interrupt(self) -> None:
        """After a caption or a code fence, only a later step shows that the same run goes on."""
        self.is_interrupted = bool(self.series.count)
        self.ranks.admit_no_more()

    def take_label(self, line: str) -> str:
        """Returns the line's label. If it names another run than before, as "After: " may, this run ends."""
        label = label_of(line)
        if label and not names_a_rank(label) and lines.names_a_run(label):
            if self._run_name not in ("", label):
                self.finish()
            self._run_name = label
        return label

    def add_step(self, number: int, label: str, position: float, row: LogRow, new_run: bool) -> None:
        """Adds a row. `position` is its step or epoch, and `new_run` ends the run before it."""
        # Ending a run forgets its name, but this line's label already names the next one.
        name = self._run_name
        self.begin(number, new_run)
        self._run_name = name
        self.is_interrupted = False
        self.ranks.keep(label, position)
        self.series.add(row)

    def begin(self, number: int, new_run: bool = False) -> None:
        if new_run:
            self.finish()
        self.line = self.line or number

    def note_cut_line(self, number: int) -> None:
        self.begin(number)
        self.cut_lines += 1
        self._first_cut = self._first_cut or number

    def finish(self) -> None:
        """Hands in the run as an item, if one has begun, and gets ready for the next."""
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
                item.problem = Problem("incomplete", f"{sentence} Ask for the whole log.")
            item.values["incomplete_lines"] = self.cut_lines
        if item.values:
            self._collector.add(item)
        self._start_run()


class Ranks:
    """Each rank or node may print the same steps, and their lines interleave. Each step is kept once."""

    def __init__(self) -> None:
        self._reached: dict[str, float] = {}
        """This is how far each rank has come, in steps or epochs."""
        self._leader = ""
        """This is the rank whose line was the last to be kept."""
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
        """Notes that this rank's line for the step is the one that is kept."""
        self._may_join = True
        if names_a_rank(label):
            self._leader = label
        # A line that has lost its prefix is taken for the leader's.
        self._reached[self._leader] = position


def label_of(line: str) -> str:
    """Returns what a launcher or a person put before the line, or "" if there is nothing."""
    match = _LABEL.match(line)
    return match["label"] if match else ""


def with_label_of(first_part: str, part: str) -> str:
    """Gives a later part of a redrawn line the label of its first part, unless it names a rank itself."""
    return part if names_a_rank(label_of(part)) else label_of(first_part) + part


@lru_cache(maxsize=1024)
def names_a_rank(label: str) -> bool:
    """Whether it is a rank's or a node's, as "3: " and "worker-1: " are, and "zero3: " is not."""
    is_address = label.count(".") == 3
    return bool(_RANK_OR_HOST.match(label)) and (is_address or not lines.names_a_run(label))


class TrainerLines(Log):
    """Reads the dicts that Trainer prints for its losses, its evaluations and its final summary."""

    kind = "trainer_log"
    progress_bar = ""
    """The scanner sets this to the latest line that has a progress bar."""

    def reset(self) -> None:
        self._evaluations = Series()
        self._summary: dict[str, float] = {}
        self._bar_at_last_loss = ""
        self._blew_up = False
        self._evaluating_ranks = Ranks()

    def feed(self, number: int, line: str) -> bool:
        """Whether the line held an entry."""
        has_entry = False
        for body, closed in _ENTRY.findall(line):
            has_entry |= self.add(number, body, closed=bool(closed), line=line)
        return has_entry

    def add(self, number: int, body: str, closed: bool, line: str = "") -> bool:
        """Takes the text between an entry's braces. Returns whether it was one of Trainer's."""
        row = {name: float(value) for name, value in _FIELD.findall(body)}
        if not ("loss" in row or "eval_loss" in row or "train_runtime" in row):
            return False
        label = self.take_label(line)
        position = row.get("step", row.get("epoch", 0))
        if not closed:
            self.note_cut_line(number)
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
        # Trainer prints its summary last, so a loss after it is another run's.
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
        speed = _SPEED.search(self._bar_at_last_loss[-500:])
        rate = float(speed[1]) if speed else 0
        if speed and rate:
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
    """Reads `log_history` in trainer_state.json an entry at a time, as the file can be long."""

    kind = "trainer_state"
    is_open = False

    def open(self, number: int, line: str) -> str:
        """Returns what follows the history, or the same object if the line does not start one."""
        start = re.search(rf"log_history{_QUOTE}: ?\[", line)
        if not start:
            return line
        self.finish()
        self.is_open = True
        self._unread = ""
        return self.take(number, line[start.end() :])

    def take(self, number: int, line: str) -> str:
        """Gives back what follows the history on this line."""
        if "}" not in line and "]" not in line and "`" not in line and len(self._unread) < _LONGEST_ENTRY:
            self._unread += line
            return ""
        text = self._unread + line
        position = 0
        for entry in _ENTRY.finditer(text):
            body, closing_brace = entry.groups()
            between = text[position : entry.start()]
            is_unfinished = not closing_brace and entry.end() == len(text)
            if is_unfinished or _closes_list(between):
                break
            if between.strip(", \t") or not closing_brace:
                self.note_cut_line(number)
            if closing_brace:
                self.add(number, body, closed=True)
            position = entry.end()
        self._unread = text[position:]
        ended = _closes_list(self._unread.partition("{")[0])
        if ended or "`" in self._unread or len(self._unread) >= _LONGEST_ENTRY:
            self.close(number, whole=ended)
            return self._unread.partition("]")[2] if ended else line[line.find("`") :]
        return ""

    def close(self, number: int, whole: bool = False) -> None:
        if self.is_open:
            self.is_open = False
            if not whole:
                self.note_cut_line(number)
            self.finish()


def _closes_list(text: str) -> bool:
    """A mark of omission, "[...]", closes nothing."""
    return text.count("]") > text.count("[")
