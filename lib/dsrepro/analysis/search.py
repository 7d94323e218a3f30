"""Between which releases does an answer change?

`bisect_over` halves a range of releases, and `sweep_over` asks every one. Neither runs anything itself. The
caller gives a `Criterion`, which gets a release's answer (a verdict, a count or a ratio) and says how two
answers compare. `experiments/judges.py` makes the criteria, and `experiments/searching.py` searches.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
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
        return super().to_dict() | {
            "good": self.good,
            "bad": self.bad,
            "skipped": self.skipped,
            "changes": self.changes,
            "answers": self.answers,
            "commit": asdict(self.commit) if self.commit else None,
        }


@dataclass(frozen=True)
class Criterion:
    """What a search follows, and how it compares two answers."""

    question: str
    read: Callable[[Releases], Iterable[ReleaseAnswer]]
    """Makes the runs, and gives each release's answer in the same order."""
    is_bad: Callable[[ReleaseAnswer, ReleaseAnswer, ReleaseAnswer], bool | None]
    """Takes an answer, the good end and the bad end. If it returns None, that release is skipped."""
    differ: Callable[[ReleaseAnswer, ReleaseAnswer], bool]
    wrong_way: Callable[[ReleaseAnswer, ReleaseAnswer], bool] = lambda good, bad: False
    """Says whether the end that was given as good is not good."""
    in_words: Callable[[float], str] = "{:,.10g}".format
    """Formats a number with its unit."""
    explain: Callable[[ReleaseAnswer, ReleaseAnswer], Explanation] | None = None
    """Explains two answers that differ, given in the order of the search. It may make more runs."""
    contrast: Callable[[ReleaseAnswer, ReleaseAnswer], tuple[str, str]] | None = None
    """Gives words for each side of a change, where the answers alone would not show it."""
    remark: Callable[[ReleaseAnswer, ReleaseAnswer], str] = lambda one, other: ""
    """Says what was seen between two answers, whether they differ or not."""

    def answer_in_words(self, reading: ReleaseAnswer) -> str:
        if isinstance(reading.answer, float):
            return self.in_words(reading.answer)
        return reading.answer or "no answer"

    def release_in_words(self, reading: ReleaseAnswer, words: str | None = None) -> str:
        """Names a release with its answer, as in "0.19.0 (differs in gradient)"."""
        symptoms = f" in {', '.join(reading.symptoms)}" if reading.symptoms else ""
        return f"{reading.name} ({words or self.answer_in_words(reading)}{symptoms})"

    def change_in_words(self, one: ReleaseAnswer, other: ReleaseAnswer, joint: str) -> str:
        one_words, other_words = self.contrast(one, other) if self.contrast else (None, None)
        return f"{self.release_in_words(one, one_words)} {joint} {self.release_in_words(other, other_words)}"


def bisect_over(releases: Sequence[str], criterion: Criterion) -> Search:
    """Finds the neighbours between which the answer changes. `releases` runs from the good end to the bad."""
    low = 0
    high = len(releases) - 1
    good_end, bad_end = criterion.read([releases[low], releases[high]])
    if problem := _problem_with_ends(good_end, bad_end, criterion):
        verdict, summary = problem
        return _as_search(criterion, verdict, summary, [good_end, bad_end])

    readings = {low: good_end, high: bad_end}
    skipped: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        # The true middle may have been skipped, so this is the nearest release that is left.
        middle = min(untried, key=lambda index: abs(2 * index - low - high))
        (reading,) = criterion.read([releases[middle]])
        readings[middle] = reading
        is_bad = None if reading.answer is None else criterion.is_bad(reading, good_end, bad_end)
        if is_bad is None:
            skipped.add(middle)
        elif is_bad:
            high = middle
        else:
            low = middle

    good = readings[low]
    bad = readings[high]
    summary = f"The answer changes between {criterion.change_in_words(good, bad, 'and')}."
    between = [readings[index].name for index in range(low + 1, high)]
    if between:
        summary += f" That is a range and not a pair, as what lies between was skipped: {', '.join(between)}."
    verdict = "inconclusive" if between else "differs"
    in_order = [readings[index] for index in sorted(readings)]
    search = _as_search(criterion, verdict, summary, in_order, changes=[(good, bad)])
    return replace(
        search, good=good.name, bad=bad.name, skipped=[readings[index].name for index in sorted(skipped)]
    )


def sweep_over(releases: Releases, criterion: Criterion) -> Search:
    """Asks every release, and so finds an answer that changes more than once."""
    readings = list(criterion.read(releases))
    answered = [reading for reading in readings if reading.answer is not None]
    skipped = [reading.name for reading in readings if reading.answer is None]
    changes = [(one, other) for one, other in pairwise(answered) if criterion.differ(one, other)]
    if len(answered) < 2:
        verdict = "cannot_test"
        summary = "Fewer than two releases gave an answer."
    elif changes:
        clauses = [f"from {criterion.change_in_words(one, other, 'to')}" for one, other in changes]
        verdict = "differs"
        summary = f"The answer changes {', then '.join(clauses)}."
    else:
        verdict = "agrees"
        summary = f"No change was found in {len(answered)} releases."
    if skipped:
        summary += f" Skipped: {', '.join(skipped)}."
    return replace(_as_search(criterion, verdict, summary, readings, changes), skipped=skipped)


def _problem_with_ends(
    good: ReleaseAnswer, bad: ReleaseAnswer, criterion: Criterion
) -> tuple[str, str] | None:
    """Returns a verdict and a summary if these two ends leave nothing to bisect."""
    for end in (good, bad):
        if end.answer is None:
            return "cannot_test", f"The end {end.name} gives no answer, so choose another. {end.detail}"
    ends = f"{criterion.release_in_words(good)} and {criterion.release_in_words(bad)}"
    if not criterion.differ(good, bad):
        summary = f"No difference shows between the two ends, {ends}, so there is nothing to bisect."
        return "agrees", f"{summary} {criterion.remark(good, bad)}".strip()
    if criterion.wrong_way(good, bad):
        return "cannot_test", f"The end given as good is not good: {ends}. Swap or move the ends."
    return None


def _as_search(
    criterion: Criterion,
    verdict: str,
    summary: str,
    readings: list[ReleaseAnswer],
    changes: Sequence[tuple[ReleaseAnswer, ReleaseAnswer]] = (),
) -> Search:
    """Builds the finding, and has the criterion explain each change."""
    explanations = [criterion.explain(*pair) for pair in changes] if criterion.explain else []
    remarks = [criterion.remark(*pair) for pair in changes]
    # A release that differs from both its neighbours is explained twice in the same words.
    sentences = dict.fromkeys([*remarks, *(explanation.sentence for explanation in explanations)])
    rows = [(reading.name, criterion.answer_in_words(reading), reading.detail) for reading in readings]
    places = [place for explanation in explanations for place in explanation.where]
    return Search(
        criterion.question,
        verdict,
        " ".join(filter(None, [summary, *sentences])),
        table=pd.DataFrame(rows, columns=["release", "answer", "detail"]),
        records=[record for reading in readings for record in reading.records],
        answers={reading.name: reading.answer for reading in readings},
        changes=[(one.name, other.name) for one, other in changes],
        where=list(dict.fromkeys(places)),
        excerpts=[excerpt for explanation in explanations for excerpt in explanation.excerpts],
    )
