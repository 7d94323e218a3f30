"""Says where one arm's extra time goes: by counts first, and by the clock second."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

import pandas as pd

from dsrepro.analysis.attribution.counts import collectives_of
from dsrepro.analysis.attribution.rises import (
    CLEAR_RISE,
    COUNTS,
    Rise,
    charges_of,
    counted_rises,
    cpu_time_rise,
    in_words,
    is_clearly_more,
    places_of,
    steps_of,
    total,
)
from dsrepro.analysis.statistics import COOL_DOWN, SMALLEST_EFFECT, TIMED_PHASES
from dsrepro.contract.probes import TracedQuantity, TraceMode
from dsrepro.system.tables import table_html
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.place import Place
from dsrepro.values.record import PHASES, Record

# MERGED: (was split.py) Splits a step's time into compute, communication and waiting for other ranks.


PARTS = ["compute", "communication", "waiting"]


def split_of(record: Record) -> pd.Series | None:
    """Median milliseconds on the mean rank. None if some collectives were out of the probe's sight.

    The last rank to reach a collective waits for nobody. So the least time that any rank spends in one is
    communication, and what the others spend beyond it is waiting.
    """
    counted, rows = total(charges_of(record, TracedQuantity.COLLECTIVES)) * len(record.raw), []
    for index in steps_of(record, TraceMode.CLOCK):
        ranks = [rank["steps"][index] for rank in record.raw]
        spent: dict[tuple[str, int], list[float]] = defaultdict(list)
        for rank in ranks:
            turns: dict[str, int] = defaultdict(int)
            for group, milliseconds in rank["trace"]["blocked"]:
                turns[group] += 1
                spent[group, turns[group]].append(milliseconds)
        if sum(map(len, spent.values())) >= round(counted):
            whole = sum(rank[phase] for rank in ranks for phase in PHASES)
            blocked = sum(map(sum, spent.values()))
            communication = sum(min(each) * len(each) for each in spent.values())
            rows.append([whole - blocked, communication, blocked - communication])
    return pd.DataFrame(rows, columns=PARTS).median() / len(record.raw) if rows else None


# MERGED: (was finding.py) Says where one arm's extra time goes: by counts first, and by the clock second.


@dataclass(frozen=True, eq=False, kw_only=True)
class Attribution(Finding):
    """`differs` if the second arm does more in a step than the first, and `agrees` if nothing shows that."""

    where: list[Place] = field(default_factory=list)
    phase: str | None = None
    rises: list[Rise] = field(default_factory=list, repr=False)
    """Counts by the largest factor first, and then CPU time."""
    totals: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    collectives: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    phases: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    split: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"where": [each.to_dict() for each in self.where], "phase": self.phase}

    def _repr_html_(self) -> str:
        if self.totals.empty:
            return super()._repr_html_()
        totals = self.totals.apply(
            lambda row: row.map(lambda n: in_words(TracedQuantity(row.name), n)), axis=1
        )
        collectives = self.collectives.assign(bytes=self.collectives["bytes"].map(in_bytes))
        tables = {
            "Counts": totals.reset_index(names="count"),
            "Collectives": collectives.rename(columns={"arm": "set-up"}),
            "Milliseconds by phase": self.phases.round(1).reset_index(names="set-up"),
            "Milliseconds by kind": self.split.round(1).reset_index(names="set-up"),
        }
        shown = "".join(
            f"<p>{escape(name)}</p>{table_html(each)}" for name, each in tables.items() if len(each)
        )
        folded = f"<details><summary>One step of each set-up, on one rank</summary>{shown}</details>"
        return f"{super()._repr_html_().removesuffix('</div>')}{folded}</div>"


def has_counts(record: Record) -> bool:
    """A step that overflows makes no update, and the first that does allocates the optimizer's state."""
    first = record.run.trace
    return record.finished and not record.steps["skipped"].iloc[first - 2 : first + 1].any()


def attribution_by_counts(earlier: tuple[str, Record], later: tuple[str, Record]) -> Attribution:
    """Takes two traced runs with their names, the baseline first, and leaves the clock out."""
    first, baseline = earlier
    second, arm = later
    question = f"Where does a step of {second} do more than one of {first}?"
    records = [baseline, arm]
    if failed := unfinished(question, records):
        facts = {"records": records, "origin": failed.origin, "traceback": failed.traceback}
        return Attribution(question, failed.verdict, failed.summary, **facts)  # type: ignore[arg-type]
    if not all(map(has_counts, records)):
        summary = "The steps that were to be counted overflowed. Start from a lower loss scale."
        return Attribution(question, "inconclusive", summary, records=records)

    rises = counted_rises(baseline, arm)
    arms = {first: baseline, second: arm}
    collectives = pd.concat([collectives_of(each).assign(arm=name) for name, each in arms.items()])
    sentences = [_by_counts(second, first, rises), _by_collective(collectives, first, second)]
    totals = {name: {q.value: total(charges_of(each, q)) for q in COUNTS} for name, each in arms.items()}
    return Attribution(
        question,
        summary=" ".join(filter(None, sentences)),
        records=records,
        totals=pd.DataFrame(totals),
        collectives=collectives[["arm", "collective", "calls", "bytes"]].reset_index(drop=True),
        **_led_by(rises, slowest=None),
    )


def attribution(arms: dict[str, Record]) -> Attribution:
    """Adds what the clock says to the counts, for two runs that took turns."""
    counted = attribution_by_counts(*arms.items())
    if counted.totals.empty:
        return counted
    cpu_time = cpu_time_rise(*arms.values())
    clock = {name: _clocked(record) for name, record in arms.items()}
    phases = pd.DataFrame({name: steps[list(TIMED_PHASES)].median() for name, steps in clock.items()}).T
    splits = {name: parts for name, each in arms.items() if (parts := split_of(each)) is not None}
    split = pd.DataFrame(splits, index=PARTS).T
    is_slower = is_clearly_more(*(list(steps["step_ms"]) for steps in clock.values()))
    slowest = str(phases.diff().iloc[1].idxmax()) if is_slower else None
    sentences = [
        counted.summary,
        _by_clock(phases, split, slowest),
        _by_cpu_time(cpu_time, counted.rises),
        *(
            f"Some collectives of {name} cannot be timed, so it has no split."
            for name in arms
            if name not in splits
        ),
    ]
    rises = [*counted.rises, *filter(None, [cpu_time])]
    summary = " ".join(filter(None, sentences))
    return replace(counted, summary=summary, phases=phases, split=split, **_led_by(rises, slowest))


def _led_by(rises: list[Rise], slowest: str | None) -> dict[str, Any]:
    """The fields that follow from the rises, and from the phase that the clock found to grow most."""
    return {
        "verdict": "differs" if rises or slowest else "agrees",
        "table": _table(rises) if rises else None,
        "answer": _answer(rises, slowest),
        "amount": rises[0].amounts if rises else "no more work",
        "where": places_of(rises),
        "phase": rises[0].phase if rises else slowest,
        "rises": rises,
    }


def _answer(rises: list[Rise], slowest: str | None) -> str:
    if not rises:
        return f"In the {slowest} phase" if slowest else "Nowhere that shows"
    name = rises[0].blames[0].function.name
    return f"In many functions, led by {name}" if rises[0].is_spread else f"In {name}"


def _clocked(record: Record) -> pd.DataFrame:
    timed = [index for index in steps_of(record, TraceMode.CLOCK) if index < len(record.steps) - COOL_DOWN]
    steps = record.steps.iloc[timed].rename(columns={f"{phase}_ms": phase for phase in TIMED_PHASES})
    return steps.assign(backward=steps["backward"] - steps["allreduce"])


def _by_counts(arm: str, baseline: str, rises: list[Rise]) -> str:
    if not rises:
        return (
            f"Counts show nothing: {arm} is not {SMALLEST_EFFECT:.0%} above {baseline} in calls, operators, "
            "collectives or bytes."
        )
    lead, *others = rises
    said = f"A step of {arm} has {lead.amounts} on each rank."
    said += f" That grows most in {lead.phase}, and {lead.culprit}."
    also = [f"{each.amounts} (led by {each.blames[0].function.name})" for each in others]
    return f"{said} It also has {'; '.join(also)}." if also else said


def _by_collective(collectives: pd.DataFrame, baseline: str, arm: str) -> str:
    if collectives.empty:
        return ""
    both = collectives.pivot(index="collective", columns="arm", values=["calls", "bytes"])
    calls, sizes = (both[what].reindex(columns=[baseline, arm]).fillna(0) for what in ("calls", "bytes"))
    grown = pd.DataFrame({"calls": calls[arm] - calls[baseline], "bytes": sizes[arm] - sizes[baseline]})
    if not (grown > 0).to_numpy().any():
        return "No collective grows."
    name = (
        grown.sort_values(["calls", "bytes"]).index[-1]
        if grown["calls"].max() > 0
        else grown["bytes"].idxmax()
    )
    before, after = (
        f"{calls.loc[name, each]:,.10g} ({in_bytes(sizes.loc[name, each])})" for each in (baseline, arm)
    )
    return f"Calls of {name} go from {before} to {after}."


def _by_clock(phases: pd.DataFrame, split: pd.DataFrame, slowest: str | None) -> str:
    if not slowest:
        return f"The clock, which here settles only a rise of {CLEAR_RISE:.0%} or more, shows no clear one."
    before, after = (rounded(each, 3) for each in phases[slowest])
    said = f"By the clock, {slowest} grows most, from {before} to {after} ms"
    if len(split) < 2:
        return f"{said}."
    return f"{said}, and the largest part of the extra time is {split.diff().iloc[1].idxmax()}."


def _by_cpu_time(rise: Rise | None, counted: list[Rise]) -> str:
    if not rise:
        return ""
    if counted and counted[0].blames[0].function == rise.blames[0].function:
        return f"CPU time points there too, with {rise.share(rise.blames[0]):.0%} of its rise."
    return f"In CPU time, {rise.culprit}."


def _table(rises: list[Rise]) -> pd.DataFrame:
    rows = [
        (
            rise.quantity.value,
            str(each.function.place or each.function.name),
            each.phase,
            in_words(rise.quantity, each.extra),
            f"{rise.share(each):.0%}",
        )
        for rise in rises
        for each in rise.leading
    ]
    return pd.DataFrame(rows, columns=["quantity", "function", "phase", "extra", "share"])
