"""Where does a step of one set-up spend more than a step of another?

Two traced runs come in, the baseline first, and an `Attribution` goes out to `experiments/runs.py`. Counts
come first, because they repeat exactly: `attribution_by_counts` names the counts that rose and the functions
behind them. `attribution` then adds what the clock says: the phase that grew, the rise in CPU time, and how a
step splits into compute, communication and waiting.
"""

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
    amount_in_words,
    charges_of,
    counted_rises,
    cpu_time_rise,
    is_clearly_more,
    places_of,
    total,
    trace_of,
    traced_steps,
)
from dsrepro.analysis.statistics import COOL_DOWN, SMALLEST_EFFECT, TIMED_PHASES
from dsrepro.contract.probes import Traced, TracedQuantity, TraceMode
from dsrepro.system.tables import table_html
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.place import Place
from dsrepro.values.record import PHASES, Record

PARTS = ["compute", "communication", "waiting"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Attribution(Finding):
    """`differs` if the second arm does more in a step than the first, and `agrees` if nothing shows that."""

    where: list[Place] = field(default_factory=list)
    phase: str | None = None
    rises: list[Rise] = field(default_factory=list, repr=False)
    """The counts come first, by the largest factor, and then CPU time."""
    totals: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    collectives: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    phases: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    split: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"where": [place.to_dict() for place in self.where], "phase": self.phase}

    def _repr_html_(self) -> str:
        if self.totals.empty:
            return super()._repr_html_()

        def row_in_words(row: pd.Series) -> pd.Series:
            return row.map(lambda amount: amount_in_words(TracedQuantity(row.name), amount))

        totals = self.totals.apply(row_in_words, axis=1)
        collectives = self.collectives.assign(bytes=self.collectives["bytes"].map(in_bytes))
        tables = {
            "Counts": totals.reset_index(names="count"),
            "Collectives": collectives.rename(columns={"arm": "set-up"}),
            "Milliseconds by phase": self.phases.round(1).reset_index(names="set-up"),
            "Milliseconds by kind": self.split.round(1).reset_index(names="set-up"),
        }
        shown = "".join(
            f"<p>{escape(name)}</p>{table_html(table)}" for name, table in tables.items() if len(table)
        )
        folded = f"<details><summary>One step of each set-up, on one rank</summary>{shown}</details>"
        return f"{super()._repr_html_().removesuffix('</div>')}{folded}</div>"


def attribution(arms: dict[str, Record]) -> Attribution:
    """Adds what the clock says to the counts, for two runs that took turns. The baseline comes first."""
    counted = attribution_by_counts(*arms.items())
    if counted.totals.empty:
        return counted
    cpu_time = cpu_time_rise(*arms.values())

    timed = {name: _timed_steps(record) for name, record in arms.items()}
    phases = pd.DataFrame({name: steps[list(TIMED_PHASES)].median() for name, steps in timed.items()}).T
    baseline_ms, arm_ms = (list(steps["step_ms"]) for steps in timed.values())
    slowest_phase = _grows_most(phases) if is_clearly_more(baseline_ms, arm_ms) else None

    splits = {}
    caveats = []
    for name, record in arms.items():
        parts = _split_step_time(record)
        if parts is None:
            caveats.append(f"Some collectives of {name} cannot be timed, so it has no split.")
        else:
            splits[name] = parts
    split = pd.DataFrame(splits, index=PARTS).T

    sentences = [
        counted.summary,
        _clock_sentence(phases, split, slowest_phase),
        _cpu_time_sentence(cpu_time, counted.rises),
        *caveats,
    ]
    rises = [*counted.rises, cpu_time] if cpu_time else [*counted.rises]
    clocked = replace(counted, summary=" ".join(filter(None, sentences)), phases=phases, split=split)
    return _concluded(clocked, rises, slowest_phase)


def attribution_by_counts(earlier: tuple[str, Record], later: tuple[str, Record]) -> Attribution:
    """Takes two traced runs with their names, the baseline first, and leaves the clock out."""
    baseline_name, baseline = earlier
    arm_name, arm = later
    question = f"Where does a step of {arm_name} do more than one of {baseline_name}?"
    records = [baseline, arm]
    if failed := unfinished(question, records):
        return Attribution(
            question,
            failed.verdict,
            failed.summary,
            records=records,
            origin=failed.origin,
            traceback=failed.traceback,
        )
    if not all(map(has_counts, records)):
        summary = "The steps that were to be counted overflowed. Start from a lower loss scale."
        return Attribution(question, "inconclusive", summary, records=records)

    rises = counted_rises(baseline, arm)
    arms = {baseline_name: baseline, arm_name: arm}
    collectives = pd.concat([collectives_of(record).assign(arm=name) for name, record in arms.items()])
    sentences = [
        _count_sentences(rises, baseline_name, arm_name),
        _collective_sentence(collectives, baseline_name, arm_name),
    ]
    counted = Attribution(
        question,
        "inconclusive",  # `_concluded` gives the real verdict.
        " ".join(filter(None, sentences)),
        records=records,
        totals=pd.DataFrame({name: _totals(record) for name, record in arms.items()}),
        collectives=collectives[["arm", "collective", "calls", "bytes"]].reset_index(drop=True),
    )
    return _concluded(counted, rises, slowest_phase=None)


def has_counts(record: Record) -> bool:
    """Did the run finish, with an update in both counted steps and in the step before them?

    A step that overflows makes no update, and the first that does also allocates the optimizer's state.
    """
    first = record.run.trace
    return record.finished and not record.steps["skipped"].iloc[first - 2 : first + 1].any()


def _concluded(finding: Attribution, rises: list[Rise], slowest_phase: str | None) -> Attribution:
    """Gives the finding its verdict. The first rise leads it, or else the phase that the clock found."""
    return replace(
        finding,
        verdict="differs" if rises or slowest_phase else "agrees",
        table=_blame_table(rises) if rises else None,
        answer=_answer(rises, slowest_phase),
        amount=rises[0].amounts if rises else "no more work",
        where=places_of(rises),
        phase=rises[0].phase if rises else slowest_phase,
        rises=rises,
    )


def _totals(record: Record) -> dict[str, float]:
    return {quantity.value: total(charges_of(record, quantity)) for quantity in COUNTS}


def _timed_steps(record: Record) -> pd.DataFrame:
    """Returns the steps that only the clock measured, with allreduce taken out of backward."""
    timed = [
        index for index in traced_steps(record, TraceMode.CLOCK) if index < len(record.steps) - COOL_DOWN
    ]
    steps = record.steps.iloc[timed].rename(columns={f"{phase}_ms": phase for phase in TIMED_PHASES})
    return steps.assign(backward=steps["backward"] - steps["allreduce"])


def _split_step_time(record: Record) -> pd.Series | None:
    """Splits a step into `PARTS`, in median milliseconds on the mean rank.

    The last rank to reach a collective waits for nobody. So the least time that any rank spends in one is
    communication, and what the others spend beyond it is waiting. Returns None if some collectives were out
    of the probe's sight, as DDP's are.
    """
    collective_calls = total(charges_of(record, TracedQuantity.COLLECTIVES)) * len(record.raw)
    rows = []
    for index in traced_steps(record, TraceMode.CLOCK):
        step_by_rank = [rank["steps"][index] for rank in record.raw]
        durations = _durations_by_collective([trace_of(step) for step in step_by_rank])
        if sum(map(len, durations)) < round(collective_calls):
            continue
        whole = sum(step[phase] for step in step_by_rank for phase in PHASES)
        blocked = sum(map(sum, durations))
        communication = sum(min(by_rank) * len(by_rank) for by_rank in durations)
        rows.append([whole - blocked, communication, blocked - communication])
    return pd.DataFrame(rows, columns=PARTS).median() / len(record.raw) if rows else None


def _durations_by_collective(traces: list[Traced]) -> list[list[float]]:
    """Lists each rank's milliseconds in each collective. A group's nth call is the same on all its ranks."""
    durations: dict[tuple[str, int], list[float]] = defaultdict(list)
    for trace in traces:
        calls: dict[str, int] = defaultdict(int)
        for group, milliseconds in trace["blocked"]:
            calls[group] += 1
            durations[group, calls[group]].append(milliseconds)
    return list(durations.values())


def _grows_most(by_arm: pd.DataFrame) -> str:
    """Names the column in which the second row is furthest above the first."""
    return str(by_arm.diff().iloc[1].idxmax())


def _answer(rises: list[Rise], slowest_phase: str | None) -> str:
    if not rises:
        return f"In the {slowest_phase} phase" if slowest_phase else "Nowhere that shows"
    name = rises[0].blames[0].function.name
    return f"In many functions, led by {name}" if rises[0].is_spread else f"In {name}"


def _count_sentences(rises: list[Rise], baseline: str, arm: str) -> str:
    if not rises:
        return (
            f"Counts show nothing: {arm} is not {SMALLEST_EFFECT:.0%} above {baseline} in calls, operators, "
            "collectives or bytes."
        )
    lead, *others = rises
    text = f"A step of {arm} has {lead.amounts} on each rank."
    text += f" That grows most in {lead.phase}, and {lead.culprit}."
    also = [f"{rise.amounts} (led by {rise.blames[0].function.name})" for rise in others]
    return f"{text} It also has {'; '.join(also)}." if also else text


def _collective_sentence(collectives: pd.DataFrame, baseline: str, arm: str) -> str:
    """Names the collective that gains most calls, or most bytes if none gains any calls."""
    if collectives.empty:
        return ""
    both = collectives.pivot(index="collective", columns="arm", values=["calls", "bytes"])
    calls = both["calls"].reindex(columns=[baseline, arm]).fillna(0)
    sizes = both["bytes"].reindex(columns=[baseline, arm]).fillna(0)
    grown = pd.DataFrame({"calls": calls[arm] - calls[baseline], "bytes": sizes[arm] - sizes[baseline]})
    if not (grown > 0).to_numpy().any():
        return "No collective grows."
    if grown["calls"].max() > 0:
        name = grown.sort_values(["calls", "bytes"]).index[-1]
    else:
        name = grown["bytes"].idxmax()

    def amounts(set_up: str) -> str:
        return f"{calls.loc[name, set_up]:,.10g} ({in_bytes(sizes.loc[name, set_up])})"

    return f"Calls of {name} go from {amounts(baseline)} to {amounts(arm)}."


def _clock_sentence(phases: pd.DataFrame, split: pd.DataFrame, slowest_phase: str | None) -> str:
    if not slowest_phase:
        return f"The clock, which here settles only a rise of {CLEAR_RISE:.0%} or more, shows no clear one."
    before, after = phases[slowest_phase]
    clause = f"By the clock, {slowest_phase} grows most, from {rounded(before, 3)} to {rounded(after, 3)} ms"
    if len(split) < 2:
        return f"{clause}."
    return f"{clause}, and the largest part of the extra time is {_grows_most(split)}."


def _cpu_time_sentence(rise: Rise | None, counted: list[Rise]) -> str:
    if not rise:
        return ""
    if counted and counted[0].blames[0].function == rise.blames[0].function:
        return f"CPU time points there too, with {rise.share(rise.blames[0]):.0%} of its rise."
    return f"In CPU time, {rise.culprit}."


def _blame_table(rises: list[Rise]) -> pd.DataFrame:
    rows = [
        (
            rise.quantity.value,
            str(blamed.function.place or blamed.function.name),
            blamed.phase,
            amount_in_words(rise.quantity, blamed.extra),
            f"{rise.share(blamed):.0%}",
        )
        for rise in rises
        for blamed in rise.leading
    ]
    return pd.DataFrame(rows, columns=["quantity", "function", "phase", "extra", "share"])
