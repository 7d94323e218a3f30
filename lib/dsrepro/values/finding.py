"""A question, its verdict, and the evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

import pandas as pd

from dsrepro.contract.probes import Race, Use
from dsrepro.system import files
from dsrepro.system.errors import unknown
from dsrepro.system.explained import Explained
from dsrepro.system.tables import table_html
from dsrepro.values.checks import RESULTS, Check, Divergence, RankEnding
from dsrepro.values.memory import Memory
from dsrepro.values.mirrors import Mirror
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.place import Excerpt, Place
from dsrepro.values.record import Record, notes_of, store_notes

# MERGED: (was finding.py) A question, its verdict, and the evidence.


STREAM_RACE = "stream race"
# Each verdict in words that hold however the question was put.
VERDICTS = {
    "agrees": "No difference",
    "differs": "There is a difference",
    "crashed": "It crashes",
    "inconclusive": "Not settled",
    "cannot_test": "Cannot test here",
    "slower": "Slower",
    "faster": "Faster",
    "same": "Equally fast",
    "predicted": "Predicted",
    "fits": "It fits",
    "may_fit": "It may fit",
    "does_not_fit": "It does not fit",
}


def anchor_of(question: str) -> str:
    """A finding's place in a page."""
    return f"finding-{files.of_value(question)[:10]}"


def races_table(races: Iterable[Race]) -> pd.DataFrame:
    def told(use: Use) -> str:
        return f"{'writes' if use.writes else 'reads'}: {use}"

    rows = [
        (race.buffer + (", once freed" if race.was_freed else ""), told(race.first), told(race.second))
        for race in races
    ]
    return pd.DataFrame(rows, columns=["buffer", "first use", "later use, with no wait for the first"])


def resemblance(link: str | None) -> str:
    return f" It resembles {link} upstream." if link else ""


@dataclass(frozen=True)
class Cause:
    kind: str
    what: str
    """A clause that says what the engine does."""
    sentence: str
    """The same, with its evidence."""
    shown_both_ways: bool
    upstream: str | None
    quantities: frozenset[str] = field(repr=False)
    mirror: Callable[..., Any] | Mirror = field(repr=False)
    """A reference hook that makes plain PyTorch do the same."""
    pattern: str = field(default="", repr=False)
    """Tells faults of one kind apart. It holds no step, number or tensor, as these vary with the set-up."""
    remedy: str | None = field(default=None, repr=False)
    """The change that was seen to remove the difference."""

    @classmethod
    def seen(cls, kind: str, what: str, sentence: str, upstream: str | None = None) -> Cause:
        """This is for a cause that was read off a run, and that no reference repeats."""
        return cls(kind, what, sentence, False, upstream, frozenset(), Mirror())

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "what", "shown_both_ways", "upstream")}


@dataclass(frozen=True, eq=False)
class Finding(Explained):
    """A question, its verdict, and the evidence.

    Attributes:
        question: What was asked.
        verdict: Such as "agrees", "differs", "crashed", "inconclusive" or "cannot_test".
        summary: The answer in sentences.
        departs: Whether it differs, crashes or takes longer. None if that was not settled.
        why: What a check found, as a clause for a headline.
        origin: Whose fault it is: "deepspeed", "your_code", "machine", "dsrepro", or None.
        first_step: The first step that differs, or None.
        divergence: The step, quantity and tensor in which it first differs, or None.
        non_finite: The step, module, pass and rank of the first NaN or infinity, or None.
        cause, causes: Why it differs, in sentences and as a list. Each has `what`, `remedy` and `upstream`.
        checks: Each check's name, its result, and the scope of what it looked at.
        has_failed: Whether the check of that name failed, as in has_failed("saving").
        ending: How each rank ended.
        races: Uses of a buffer on two streams that no wait puts in order.
        traceback: That of a crash, or None.
        interval, amount: The low end, estimate and high end of what was judged, as numbers and in words.
        memory: Where memory goes, if that was followed.
        timing: Sentences on where a watched command's time goes, if it ran for long enough.
        table: The measurements, or None.
        records: The runs that it rests on.
        notes: Sentences on the device, the patches, and how the config was understood.
        to_dict: The finding as plain JSON values.
    """

    question: str
    verdict: str
    summary: str
    first_step: int | None = None
    cause: str | None = None
    interval: tuple[float, float, float] | None = None
    """Low end, estimate and high end of the difference or ratio that was judged."""
    table: pd.DataFrame | None = field(default=None, repr=False)
    records: list[Record] = field(default_factory=list, repr=False)
    remarks: list[str] = field(default_factory=list, repr=False)
    divergence: Divergence | None = field(default=None, repr=False, kw_only=True)
    causes: list[Cause] = field(default_factory=list, repr=False, kw_only=True)
    origin: str | None = field(default=None, kw_only=True)
    """Whose fault it is: `deepspeed`, `your_code`, `machine`, `dsrepro`, or None."""
    non_finite: NonFinite | None = field(default=None, kw_only=True)
    checks: list[Check] = field(default_factory=list, repr=False, kw_only=True)
    ending: list[RankEnding] = field(default_factory=list, repr=False, kw_only=True)
    """These two are empty unless the finding is the verdict on one run."""
    races: list[Race] = field(default_factory=list, repr=False, kw_only=True)
    memory: Memory | None = field(default=None, repr=False, kw_only=True)
    timing: str = field(default="", repr=False, kw_only=True)
    traceback: str | None = field(default=None, repr=False, kw_only=True)
    draw: Callable[[Finding], str] | None = field(default=None, repr=False, kw_only=True)
    """Gives the divergence's figure as HTML."""
    sketch: str = field(default="", repr=False, kw_only=True)
    """The same in text."""
    answer: str = field(default="", kw_only=True)
    """In the question's own terms, such as "Yes" or a release."""
    amount: str = field(default="not measured", repr=False, kw_only=True)
    """`interval` in words, with the digits that it deserves."""

    def __post_init__(self) -> None:
        if self.verdict not in VERDICTS:
            raise unknown("verdict", self.verdict, VERDICTS)

    @property
    def notes(self) -> list[str]:
        """The device, the patches, how the config was understood, and whether the store was used."""
        return [*notes_of(self.records), *self.remarks, *store_notes(self.records)]

    def has_failed(self, check: str) -> bool:
        return any(each.name == check and each.result == "failed" for each in self.checks)

    @property
    def departs(self) -> bool | None:
        """Does it differ, crash or take longer? None if that was not settled."""
        if self.verdict in ("inconclusive", "cannot_test", "may_fit"):
            return None
        return self.verdict in ("differs", "crashed", "slower", "does_not_fit")

    @property
    def why(self) -> str:
        """What a check found, as a clause for a headline."""
        if self.causes:
            clauses = "; and ".join(cause.what for cause in self.causes)
            # A race is seen directly, and no reference could repeat it.
            is_shown = all(cause.shown_both_ways or cause.kind == STREAM_RACE for cause in self.causes)
            return clauses if is_shown else f"it looks as if {clauses}"
        if self.divergence:
            return (
                f"the first difference is in the {self.divergence.quantity}, at step {self.divergence.step}"
            )
        # The first sentence of an agreement holds what it depends on.
        said = self.summary.partition(". ")[0] if self.verdict == "agrees" else self.summary
        return (said[:1].lower() + said[1:] if said.partition(" ")[0].istitle() else said).rstrip(".")

    def to_dict(self) -> dict[str, Any]:
        names = ("question", "verdict", "summary", "first_step", "cause", "interval", "origin")
        return {name: getattr(self, name) for name in names} | {
            "answer": self.answer or VERDICTS[self.verdict],
            "divergence": self.divergence and self.divergence.to_dict(),
            "non_finite": self.non_finite and self.non_finite.to_dict(),
            "causes": [cause.to_dict() for cause in self.causes],
            "checks": [asdict(check) for check in self.checks],
            "ending": [asdict(rank) for rank in self.ending],
            **({"races": [asdict(race) for race in self.races]} if self.races else {}),
            **({"memory": self.memory.to_dict()} if self.memory else {}),
        }

    def _repr_html_(self) -> str:
        cause = f"<p><b>Cause.</b> {escape(self.cause)}</p>" if self.cause else ""
        if self.traceback:
            cause += f"<pre>{escape(self.traceback)}</pre>"
        numbers = "" if self.table is None else table_html(self.table)
        if self.divergence:
            drawn = self.draw(self) if self.draw else ""
            numbers = f"<p><b>First divergence.</b> {escape(str(self.divergence))}</p>{drawn}{numbers}"
        if self.races:
            numbers += table_html(races_table(self.races))
        if self.checks:
            numbers += table_html(pd.DataFrame(self.checks).replace({"result": RESULTS}))
        if numbers:
            numbers = f"<details><summary>The measurements</summary>{numbers}</details>"
        return (
            f'<div class="finding tex2jax_ignore mathjax_ignore" id="{anchor_of(self.question)}">'
            f"<p><b>{escape(self.question)}</b></p>"
            f'<p><b class="badge {self.verdict}">{escape(self.answer or VERDICTS[self.verdict])}.</b> '
            f"{escape(self.summary)}</p>{cause}{numbers}</div>"
        )


def unfinished(question: str, records: Iterable[Record]) -> Finding | None:
    """The finding for a comparison in which some run did not finish. A crash of DeepSpeed's comes first."""
    records = list(records)
    failed = [record for record in records if not record.finished]
    if not failed:
        return None
    first = min(failed, key=lambda record: (record.verdict != "crashed", record.status != "crashed"))
    traceback = None if first.origin == "dsrepro" else first.traceback
    return Finding(
        question,
        first.verdict,
        first.problem or "",
        records=records,
        origin=first.origin,
        traceback=traceback,
    )


# MERGED: (was located.py) A finding that compares two DeepSpeeds, and says where in the source they part.


@dataclass(frozen=True)
class Explanation:
    """Why two releases answer differently."""

    sentence: str = ""
    where: Sequence[Place] = ()
    """Likeliest first."""
    excerpts: Sequence[Excerpt] = ()
    """The changes whose undoing was seen to remove the difference."""


@dataclass(frozen=True, eq=False)
class Located(Finding):
    where: list[Place] = field(default_factory=list, kw_only=True)
    excerpts: list[Excerpt] = field(default_factory=list, kw_only=True, repr=False)
    uncompared: list[str] = field(default_factory=list, kw_only=True)
    """The costs that could not be measured on both."""
    is_of_control: bool = field(default=False, kw_only=True)
    """The head fails the control, so the run that was asked about is not what was judged."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "where": [place.to_dict() for place in self.where],
            "excerpts": [asdict(excerpt) for excerpt in self.excerpts],
        }

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(excerpt._repr_html_() for excerpt in self.excerpts)
