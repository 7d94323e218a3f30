"""What the readers of log lines share: each gathers one run at a time."""

import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from dsrepro.intake import prose
from dsrepro.intake.items import Found, Item, Series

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
    return bool(_RANK_OR_HOST.match(label)) and (is_address or not prose.names_a_run(label))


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
        if label and not names_a_rank(label) and prose.names_a_run(label):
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
