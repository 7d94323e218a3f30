"""The answer that dsrepro's verbs give: a question, its verdict, and the evidence.

A `Finding` is frozen. Each stage that learns more, such as whose fault a difference is or what causes it,
makes a new one with `dataclasses.replace`. A notebook shows it as HTML, and `to_dict` gives the JSON of the
commands. `Located` adds the lines of DeepSpeed's source to a finding that compares two releases.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any

import pandas as pd

from dsrepro.contract.probes import Race, Use
from dsrepro.system import files
from dsrepro.system.errors import unknown
from dsrepro.system.explained import Explained
from dsrepro.system.tables import table_html
from dsrepro.system.wording import first_sentence
from dsrepro.values.checks import RESULTS, Check, Divergence, RankEnding
from dsrepro.values.memory import Memory
from dsrepro.values.mirrors import Mirror
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.place import Excerpt, Place
from dsrepro.values.record import Record, notes_of, store_notes

# The kind of cause that `analysis/races.py` gives.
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
    """Notes of the finding's own, which `notes` shows after those of its runs."""
    divergence: Divergence | None = field(default=None, repr=False, kw_only=True)
    causes: list[Cause] = field(default_factory=list, repr=False, kw_only=True)
    origin: str | None = field(default=None, kw_only=True)
    """Whose fault it is: `deepspeed`, `your_code`, `machine`, `dsrepro`, or None."""
    non_finite: NonFinite | None = field(default=None, kw_only=True)
    checks: list[Check] = field(default_factory=list, repr=False, kw_only=True)
    ending: list[RankEnding] = field(default_factory=list, repr=False, kw_only=True)
    """`checks` and `ending` are empty unless the finding is the verdict on one run."""
    races: list[Race] = field(default_factory=list, repr=False, kw_only=True)
    memory: Memory | None = field(default=None, repr=False, kw_only=True)
    timing: str = field(default="", repr=False, kw_only=True)
    traceback: str | None = field(default=None, repr=False, kw_only=True)
    draw: Callable[[Finding], str] | None = field(default=None, repr=False, kw_only=True)
    """Gives the divergence's figure as HTML."""
    text_figure: str = field(default="", repr=False, kw_only=True)
    """A figure or a table in plain text, for the terminal."""
    answer: str = field(default="", kw_only=True)
    """The verdict in the question's own terms, such as "Yes" or a release."""
    amount: str = field(default="not measured", repr=False, kw_only=True)
    """`interval` in words, with the digits that it deserves."""
    point_estimate: str = field(default="", repr=False, kw_only=True)
    """The estimate alone, as `amount` words it. A figure is labelled with this."""

    def __post_init__(self) -> None:
        if self.verdict not in VERDICTS:
            raise unknown("verdict", self.verdict, VERDICTS)

    @property
    def notes(self) -> list[str]:
        """The device, the patches, how the config was understood, and whether the store was used."""
        return [*notes_of(self.records), *self.remarks, *store_notes(self.records)]

    def has_failed(self, check: str) -> bool:
        return any(listed.name == check and listed.result == "failed" for listed in self.checks)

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
        clause = first_sentence(self.summary) if self.verdict == "agrees" else self.summary
        # An ordinary word loses its capital, and a name such as DeepSpeed or ZeRO keeps it.
        first_word = clause.partition(" ")[0]
        if first_word.istitle():
            clause = clause[:1].lower() + clause[1:]
        return clause.rstrip(".")

    def without_link(self, url: str) -> Finding:
        """Returns the finding with no cause that is said to resemble the thread at `url`."""
        if not self.cause:
            return self
        causes = [replace(cause, upstream=None) if cause.upstream == url else cause for cause in self.causes]
        # `cause` may say more than `causes` do, so it cannot be made anew from them.
        return replace(self, cause=self.cause.replace(resemblance(url), ""), causes=causes)

    def to_dict(self) -> dict[str, Any]:
        names = ("question", "verdict", "summary", "first_step", "cause", "interval", "origin")
        values = {name: getattr(self, name) for name in names} | {
            "answer": self.answer or VERDICTS[self.verdict],
            "divergence": self.divergence.to_dict() if self.divergence else None,
            "non_finite": self.non_finite.to_dict() if self.non_finite else None,
            "causes": [cause.to_dict() for cause in self.causes],
            "checks": [asdict(check) for check in self.checks],
            "ending": [rank.to_dict() for rank in self.ending],
        }
        if self.races:
            values["races"] = [asdict(race) for race in self.races]
        if self.memory:
            values["memory"] = self.memory.to_dict()
        return values

    def _repr_html_(self) -> str:
        cause = f"<p><b>Cause.</b> {escape(self.cause)}</p>" if self.cause else ""
        if self.traceback:
            cause += f"<pre>{escape(self.traceback)}</pre>"
        # The two classes that end in `_ignore` keep MathJax from reading a dollar sign as a formula.
        return (
            f'<div class="finding tex2jax_ignore mathjax_ignore" id="{anchor_of(self.question)}">'
            f"<p><b>{escape(self.question)}</b></p>"
            f'<p><b class="badge {self.verdict}">{escape(self.answer or VERDICTS[self.verdict])}.</b> '
            f"{escape(self.summary)}</p>{cause}{self._measurements_html()}</div>"
        )

    def _measurements_html(self) -> str:
        """Returns the figure and the tables, folded away below the verdict."""
        parts = []
        if self.divergence:
            parts.append(f"<p><b>First divergence.</b> {escape(str(self.divergence))}</p>")
            if self.draw:
                parts.append(self.draw(self))
        if self.table is not None:
            parts.append(table_html(self.table))
        if self.races:
            parts.append(table_html(_races_table(self.races)))
        if self.checks:
            parts.append(table_html(pd.DataFrame(self.checks).replace({"result": RESULTS})))
        html = "".join(parts)
        return f"<details><summary>The measurements</summary>{html}</details>" if html else ""


@dataclass(frozen=True)
class Cause:
    """One fault that accounts for a difference or a crash, or for a part of it."""

    kind: str
    what: str
    """A clause that says what the engine does."""
    sentence: str
    """The same as a sentence, with its evidence."""
    shown_both_ways: bool
    """Whether removing it removed the difference, and repeating it in the reference produced that."""
    upstream: str | None
    """A link to the known DeepSpeed issue that it resembles."""
    quantities: frozenset[str] = field(repr=False)
    """The quantities that stop departing once the reference does the same."""
    mirror: Callable[..., Any] | Mirror = field(repr=False)
    """A reference hook that makes plain PyTorch do the same."""
    pattern: str = field(default="", repr=False)
    """Tells faults of one kind apart. It holds no step, number or tensor, as these vary with the set-up."""
    remedy: str | None = field(default=None, repr=False)
    """The change that was seen to remove the difference."""

    @classmethod
    def seen(cls, kind: str, what: str, sentence: str, upstream: str | None = None) -> Cause:
        """Makes a cause that was read off a run, and that no reference repeats."""
        return cls(
            kind,
            what,
            sentence,
            shown_both_ways=False,
            upstream=upstream,
            quantities=frozenset(),
            mirror=Mirror(),
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "what", "shown_both_ways", "upstream")}


@dataclass(frozen=True)
class Explanation:
    """Why two releases answer differently."""

    sentence: str = ""
    where: Sequence[Place] = ()
    """The places in DeepSpeed's source that may lie behind it, likeliest first."""
    excerpts: Sequence[Excerpt] = ()
    """The changes whose undoing was seen to remove the difference."""


@dataclass(frozen=True, eq=False)
class Located(Finding):
    """A finding that compares two DeepSpeeds, and says where in the source they part."""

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


def unfinished(question: str, records: Iterable[Record]) -> Finding | None:
    """Returns the finding for runs of which some did not finish, or None if all did."""
    records = list(records)
    failed = [record for record in records if not record.finished]
    if not failed:
        return None
    # A crash that is put on DeepSpeed comes first, then any other crash, then a run that could not be made.
    leading = min(failed, key=lambda record: (record.verdict != "crashed", record.status != "crashed"))
    traceback = None if leading.origin == "dsrepro" else leading.traceback
    return Finding(
        question,
        leading.verdict,
        leading.problem or "",
        records=records,
        origin=leading.origin,
        traceback=traceback,
    )


def anchor_of(question: str) -> str:
    """Returns the HTML id under which a page shows the finding on this question."""
    return f"finding-{files.hash_of_value(question)[:10]}"


def resemblance(link: str | None) -> str:
    """Returns a sentence on a known upstream issue, with a leading space, or nothing if there is none."""
    return f" It resembles {link} upstream." if link else ""


def _races_table(races: Iterable[Race]) -> pd.DataFrame:
    def describe(use: Use) -> str:
        return f"{'writes' if use.writes else 'reads'}: {use}"

    rows = []
    for race in races:
        buffer = f"{race.buffer}, once freed" if race.was_freed else race.buffer
        rows.append((buffer, describe(race.first), describe(race.second)))
    return pd.DataFrame(rows, columns=["buffer", "first use", "later use, with no wait for the first"])
