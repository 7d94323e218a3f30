"""What the readers of log lines share: each gathers one run at a time."""

import re
from abc import ABC, abstractmethod
from typing import Any

from dsrepro.intake.items import Found, Item, Series

NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?|nan|inf|NaN|Infinity)"

# What srun, pdsh, torchrun, mpirun, Ray and docker compose put before a line, or a person in place of a caption.
_LABEL = re.compile(
    r"[>\s]{0,20}(?:(?P<word>[\w.-]{1,60})(?:: | {1,20}\| )(?! *\d+%)"
    r"|\[(?P<bracketed>[A-Za-z][\w.-]{0,60}\d|[Rr]ank \d{1,6}|\d{1,6}(?:,\d{1,6})?)\]"
    r"|\(\w+ (?P<process>pid=\d+))"
)
_HOST = re.compile(r".*\d.*|master|worker|localhost")
_NAME_OF_A_RUN = re.compile(
    r"(?i)(?:zero|stage|run|exp|test|try|ds|z|v|fp|bf|gas|bs|lr)[_-]?\d.*|0\.\d+\.\d+"
)


def label_of(line: str) -> str:
    found = _LABEL.match(line)
    return found[found.lastindex or 0] if found else ""


def names_a_rank(label: str) -> bool:
    """Whether it is a rank's or a node's, as "3" and "worker-1" are, and "After" and "zero3" are not."""
    return bool(_HOST.fullmatch(label)) and not _NAME_OF_A_RUN.fullmatch(label)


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
        if label and names_a_rank(label):
            self._leader = label
            self._reached[label] = position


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
        """A label that is no rank's names a run, as in "After: ...", so another one ends this run."""
        label = label_of(line)
        if label and not names_a_rank(label):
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
