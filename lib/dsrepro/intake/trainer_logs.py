"""Reads Hugging Face Trainer's log lines and `trainer_state.json`."""

import math
import re
from typing import Any

from dsrepro.intake.items import Series
from dsrepro.intake.logs import NUMBER, Log, Ranks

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
