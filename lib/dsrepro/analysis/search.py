"""Searches a list of releases for where an answer changes. How the answer is found is up to the caller."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import pandas as pd

from dsrepro.values.finding import Explanation, Finding, Located
from dsrepro.values.record import Record
from dsrepro.values.release_name import Commit, short_name

Releases = Sequence[str | None]


@dataclass(frozen=True, eq=False)
class ReleaseAnswer:
    """One release's answer: a verdict, a count or a ratio. None means that it gave none."""

    release: str | None
    answer: str | float | None
    detail: str
    records: list[Record] = field(default_factory=list)
    interval: tuple[float, float, float] | None = None
    symptoms: tuple[str, ...] = ()
    """What departs. A release can gain a fault beside one that it had."""
    finding: Finding | None = None

    @property
    def name(self) -> str:
        python = self.records[0].run.python if self.records else None
        return short_name(self.release, python)


@dataclass(frozen=True, eq=False)
class Search(Located):
    """`differs` if the answer changes, and `agrees` if it does not. A sweep has only `changes`."""

    good: str | None = None
    bad: str | None = None
    skipped: list[str] = field(default_factory=list)
    changes: list[tuple[str, str]] = field(default_factory=list)
    answers: dict[str, str | float | None] = field(default_factory=dict)
    commit: Commit | None = None
    """In a clone, the later of `good` and `bad`, if they are neighbours."""

    def to_dict(self) -> dict[str, Any]:
        names = ("good", "bad", "skipped", "changes", "answers")
        commit = {"commit": self.commit and asdict(self.commit)}
        return super().to_dict() | {name: getattr(self, name) for name in names} | commit


@dataclass(frozen=True)
class Criterion:
    """What a search follows, and how it compares two answers."""

    question: str
    read: Callable[[Releases], Iterable[ReleaseAnswer]]
    is_bad: Callable[[ReleaseAnswer, ReleaseAnswer, ReleaseAnswer], bool | None]
    """Of a reading, given the good and the bad end. None skips it."""
    differ: Callable[[ReleaseAnswer, ReleaseAnswer], bool]
    wrong_way: Callable[[ReleaseAnswer, ReleaseAnswer], bool] = lambda good, bad: False
    in_words: Callable[[float], str] = "{:,.10g}".format
    """A number with its unit."""
    explain: Callable[[ReleaseAnswer, ReleaseAnswer], Explanation] | None = None
    """Of two readings that differ, in the order of the search. It may make more runs."""
    contrast: Callable[[ReleaseAnswer, ReleaseAnswer], tuple[str, str]] | None = None
    """Words for each side of a change, where the answers alone would not show it."""
    remark: Callable[[ReleaseAnswer, ReleaseAnswer], str] = lambda one, other: ""
    """It says what was seen between two readings, whether they differ or not."""

    def shown(self, reading: ReleaseAnswer) -> str:
        answer = reading.answer
        return self.in_words(answer) if isinstance(answer, float) else answer or "no answer"

    def named(self, reading: ReleaseAnswer, words: str | None = None) -> str:
        symptoms = f" in {', '.join(reading.symptoms)}" if reading.symptoms else ""
        return f"{reading.name} ({words or self.shown(reading)}{symptoms})"

    def change(self, one: ReleaseAnswer, other: ReleaseAnswer, joint: str) -> str:
        words = self.contrast(one, other) if self.contrast else (None, None)
        return f"{self.named(one, words[0])} {joint} {self.named(other, words[1])}"


def bisect_over(releases: Sequence[str], criterion: Criterion) -> Search:
    """`releases` runs from the good end to the bad one."""
    low, high = 0, len(releases) - 1
    good, bad = criterion.read([releases[low], releases[high]])
    read = {low: good, high: bad}
    if problem := _problem_with_ends(good, bad, criterion):
        return _search(criterion, *problem, [good, bad])
    skipped: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        middle = min(untried, key=lambda index: abs(2 * index - low - high))
        (read[middle],) = criterion.read([releases[middle]])
        is_bad = None if read[middle].answer is None else criterion.is_bad(read[middle], good, bad)
        if is_bad is None:
            skipped.add(middle)
        else:
            low, high = (low, middle) if is_bad else (middle, high)
    good, bad = read[low], read[high]
    summary = f"The answer changes between {criterion.change(good, bad, 'and')}."
    if gap := [read[index].name for index in range(low + 1, high)]:
        summary += f" That is a range and not a pair, as what lies between was skipped: {', '.join(gap)}."
    return _search(
        criterion,
        "inconclusive" if gap else "differs",
        summary,
        [read[index] for index in sorted(read)],
        [(good, bad)],
        good=good.name,
        bad=bad.name,
        skipped=[read[index].name for index in sorted(skipped)],
    )


def sweep_over(releases: Releases, criterion: Criterion) -> Search:
    readings = list(criterion.read(releases))
    answered = [reading for reading in readings if reading.answer is not None]
    skipped = [reading.name for reading in readings if reading.answer is None]
    changes = [(one, other) for one, other in pairwise(answered) if criterion.differ(one, other)]
    if len(answered) < 2:
        verdict, summary = "cannot_test", "Fewer than two releases gave an answer."
    elif changes:
        steps = [f"from {criterion.change(one, other, 'to')}" for one, other in changes]
        verdict, summary = "differs", f"The answer changes {', then '.join(steps)}."
    else:
        verdict, summary = "agrees", f"No change was found in {len(answered)} releases."
    summary += f" Skipped: {', '.join(skipped)}." if skipped else ""
    return _search(criterion, verdict, summary, readings, changes, skipped=skipped)


def _problem_with_ends(
    good: ReleaseAnswer, bad: ReleaseAnswer, criterion: Criterion
) -> tuple[str, str] | None:
    for end in (good, bad):
        if end.answer is None:
            return "cannot_test", f"The end {end.name} gives no answer, so choose another. {end.detail}"
    ends = f"{criterion.named(good)} and {criterion.named(bad)}"
    if not criterion.differ(good, bad):
        summary = f"No difference shows between the two ends, {ends}, so there is nothing to bisect."
        return "agrees", f"{summary} {criterion.remark(good, bad)}".strip()
    if criterion.wrong_way(good, bad):
        return "cannot_test", f"The end given as good is not good: {ends}. Swap or move the ends."
    return None


def _search(
    criterion: Criterion,
    verdict: str,
    summary: str,
    readings: list[ReleaseAnswer],
    changes: Sequence[tuple[ReleaseAnswer, ReleaseAnswer]] = (),
    **found: Any,
) -> Search:
    explained = [criterion.explain(*pair) for pair in changes] if criterion.explain else []
    # A release that differs from both its neighbours is explained twice in the same words.
    remarks = [criterion.remark(*pair) for pair in changes]
    sentences = dict.fromkeys([*remarks, *(each.sentence for each in explained)])
    return Search(
        criterion.question,
        verdict,
        " ".join(filter(None, [summary, *sentences])),
        table=pd.DataFrame(
            [(each.name, criterion.shown(each), each.detail) for each in readings],
            columns=["release", "answer", "detail"],
        ),
        records=[record for reading in readings for record in reading.records],
        answers={reading.name: reading.answer for reading in readings},
        changes=[(one.name, other.name) for one, other in changes],
        where=list(dict.fromkeys(place for each in explained for place in each.where)),
        excerpts=[excerpt for each in explained for excerpt in each.excerpts],
        **found,
    )
