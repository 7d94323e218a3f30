"""The answers that `bisect` and `sweep` can follow: a verdict, a count, a timing ratio or a peak."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from dsrepro.analysis.attribution.counts import CALLS, COLLECTIVES, OPERATORS, changed_most
from dsrepro.analysis.attribution.finding import has_counts
from dsrepro.analysis.attribution.rises import Rise, counted_rises, places_of, rise_in
from dsrepro.analysis.difference.comparison import RunDifference, numbers_match
from dsrepro.analysis.difference.finding import failed_record, only_races, parted_comparison, parting_of
from dsrepro.analysis.judge.assessment import departing
from dsrepro.analysis.judge.measurement import STAGES
from dsrepro.analysis.memory import WHEN, peak_in_words, rises
from dsrepro.analysis.origin import error_of, needs_control
from dsrepro.analysis.search import Criterion, ReleaseAnswer, Releases
from dsrepro.analysis.statistics import SMALLEST_EFFECT
from dsrepro.contract.probes import TracedQuantity
from dsrepro.experiments.locating import locate
from dsrepro.experiments.real_size import measured, memory_of, why_not_measured
from dsrepro.experiments.replaying import control, train_with_controls
from dsrepro.experiments.runs import (
    COUNTED_STEP,
    attempt,
    attribute_time,
    time_steps,
    traced,
    train_separately,
)
from dsrepro.experiments.switching import checked, releases_compared, said_of_releases
from dsrepro.launch import per_call
from dsrepro.system.errors import unknown
from dsrepro.system.wording import in_bytes
from dsrepro.values.finding import STREAM_RACE, Explanation, Finding
from dsrepro.values.memory import Memory
from dsrepro.values.place import Place
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

# MERGED: (was memory_judge.py) The device's peak in each phase, as an answer that `bisect` and `sweep` can
# MERGED: follow.


# Of the weights. Releases differ by a few scalars and some padding, which is no change.
SMALLEST_CHANGE = 0.05
MOST_PLACES = 5


def by_memory(run: Run) -> Criterion:
    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        for release in releases:
            record = measured(run.but(release=release))
            if memory := memory_of(record):
                yield ReleaseAnswer(release, float(memory.device_peak), peak_in_words(memory), [record])
            else:
                yield ReleaseAnswer(release, None, why_not_measured(record), [record])

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        phase = _telling_phase(good, bad)
        own, of_good, of_bad = (_peak(each, phase) for each in (reading, good, bad))
        return abs(own - of_bad) < abs(own - of_good)

    question = f"Where does the device's {'predicted ' if run.hollow else ''}peak change?"
    return Criterion(question, read, is_bad, _differ, in_words=in_bytes, explain=_explain, contrast=_contrast)


def rise_in_memory(run: Run, base: str) -> Explanation | None:
    """Empty if no phase needs clearly more than on `base`, and None if either cannot be measured."""
    before, after = by_memory(run).read([base, run.release])
    if before.answer is None or after.answer is None:
        return None
    gaps = {str(phase): _peak(after, phase) - _peak(before, phase) for phase in _memory(after).phases.index}
    phase = max(gaps, key=gaps.__getitem__)
    if gaps[phase] <= max(_smallest_change(before, after), SMALLEST_CHANGE * _peak(before, phase)):
        return Explanation()
    found = _explain(before, after, phase)
    return Explanation(f"The peak is higher {WHEN[phase]}: {found.sentence}", found.where)


def _memory(reading: ReleaseAnswer) -> Memory:
    memory = reading.records[0].memory
    assert memory
    return memory


def _peak(reading: ReleaseAnswer, phase: str) -> int:
    return int(_memory(reading).phases["device_peak"].get(phase, 0))


def _smallest_change(one: ReleaseAnswer, other: ReleaseAnswer) -> float:
    return SMALLEST_CHANGE * max(_memory(each).kinds("forward")["weights"] for each in (one, other))


def _telling_phase(one: ReleaseAnswer, other: ReleaseAnswer) -> str:
    """That of the higher peak or, as equal peaks can hide a change below them, the one that moved most."""
    less, more = sorted(map(_memory, (one, other)), key=lambda each: each.device_peak)
    if more.device_peak - less.device_peak > _smallest_change(one, other):
        return more.peak_phase()
    return str(max(more.phases.index, key=lambda phase: abs(_peak(one, phase) - _peak(other, phase))))


def _differ(one: ReleaseAnswer, other: ReleaseAnswer) -> bool:
    phase = _telling_phase(one, other)
    return abs(_peak(one, phase) - _peak(other, phase)) > _smallest_change(one, other)


def _contrast(one: ReleaseAnswer, other: ReleaseAnswer) -> tuple[str, str]:
    """A large bucket can make two peaks alike in their first three digits."""
    phase = _telling_phase(one, other)
    sizes = _peak(one, phase), _peak(other, phase)
    first, second = map(in_bytes, sizes)
    if first == second:
        first, second = (f"{size:,} bytes" for size in sizes)
    return first, f"{second} {WHEN[phase]}"


def _explain(one: ReleaseAnswer, other: ReleaseAnswer, phase: str | None = None) -> Explanation:
    phase = phase or _telling_phase(one, other)
    less, more = sorted([one, other], key=lambda each: _peak(each, phase))
    gap = _peak(more, phase) - _peak(less, phase)
    sentence = f"{more.name} needs {in_bytes(gap)} more."
    risen = [each for each in rises(_memory(less), _memory(more), phase) if each[2] > gap / 20]
    if risen:
        sentence += f" The largest part is {in_bytes(risen[0][2])} of {risen[0][1]}, made at {risen[0][0]}."
    if abs(_memory(more).device_peak - _memory(less).device_peak) < gap / 2:
        highest = [in_bytes(_memory(each).device_peak) for each in (one, other)]
        sentence += f" The peak over all phases moves less: {highest[0]} and {highest[1]}."
    inside = [place for place, _, _ in risen if place.file.startswith("deepspeed/")][:MOST_PLACES]
    where = [Place(each.file.removeprefix("deepspeed/"), each.line, each.function) for each in inside]
    return Explanation(sentence, where)


# MERGED: (was judges.py) The answers that `bisect` and `sweep` can follow: a verdict, a count, a timing
# MERGED: ratio or a peak.


Measure = Callable[[Record], float]
JUDGES = ("verdict", "count", "time", "memory")
_COUNT_QUESTION = "Where does the count change?"


@dataclass(frozen=True)
class CallsOf:
    """Measures the calls of these operators in a record's last step, on all ranks."""

    operators: tuple[str, ...]

    def __call__(self, record: Record) -> float:
        last = record.counts[record.counts["step"] == len(record.steps)]
        return last.loc[last["operator"].isin(self.operators), "calls"].sum()


def criterion_for(judge: str | Measure, run: Run, baseline: str | None) -> Criterion:
    if callable(judge):
        return _by_measure(run, judge)
    if judge not in JUDGES:
        raise unknown("judge", judge, JUDGES)
    if judge == "memory":
        return by_memory(run)
    if judge == "time":
        return _by_time(run, baseline)
    return _by_verdict(run) if judge == "verdict" else _by_count(run)


def require_called(operators: list[str], records: list[Record]) -> None:
    """A misspelt operator counts 0 everywhere, which would read as no change."""
    called = {name for record in records for name in record.counts["operator"]}
    if called and not called & set(operators):
        raise unknown("operator (no release called it)", operators[0], sorted(called))


def _by_verdict(run: Run) -> Criterion:
    """Two releases that both pass are also held against each other, as the reference shares some code."""

    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        findings = checked({release: run.but(release=release) for release in releases}, causes=False)
        for release, finding in findings.items():
            answer = finding.verdict if finding.verdict in ("agrees", "differs", "crashed") else None
            if finding.records[0].raised_in == "hook":
                answer = "hook raised"  # A hook can be the user's own test of a release.
            elif finding.records[0].raised_in == "config":
                answer = "config refused"
            detail = "" if answer == "agrees" else finding.summary
            symptoms = _symptoms(finding) if answer == "differs" else ()
            yield ReleaseAnswer(release, answer, detail, finding.records, symptoms=symptoms, finding=finding)

    @cache
    def between(one: ReleaseAnswer, other: ReleaseAnswer) -> RunDifference | None:
        return releases_compared(other.records[0], one.records[0]) if _both_pass(one, other) else None

    def parted(one: ReleaseAnswer, other: ReleaseAnswer) -> RunDifference | None:
        comparison = between(one, other)
        return comparison if comparison and comparison.parting else None

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        """Another crash than an end's says nothing about that one."""
        if _both_pass(good, bad):
            return parts_like_the_bad(reading, good, bad)
        if good.symptoms and reading.answer in ("agrees", "differs") and bad.answer == "differs":
            return bool((set(bad.symptoms) - set(good.symptoms)) & set(reading.symptoms))
        own, of_good, of_bad = ((each.answer, error_of(each.records[0])) for each in (reading, good, bad))
        return {of_good: False, of_bad: True}.get(own)

    def parts_like_the_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        ends = parted(good, bad)
        assert ends
        if reading.answer != "agrees":
            return None
        if parted(good, reading):
            return True
        if numbers_match(reading.records[0], good.records[0]):
            return False
        # It is on the good side only if it was seen to match in the step at which the ends part.
        comparison = between(good, reading)
        return False if comparison and comparison.steps >= ends.steps and not comparison.doubt else None

    def differ(one: ReleaseAnswer, other: ReleaseAnswer) -> bool:
        return (one.answer, one.symptoms) != (other.answer, other.symptoms) or bool(parted(one, other))

    def explain(good: ReleaseAnswer, bad: ReleaseAnswer) -> Explanation:
        assert bad.finding
        comparison = parted(good, bad) or parted_comparison(bad.finding)
        failed = comparison.own if comparison else failed_record(bad.finding)
        return locate(attempt(failed.run.but(release=good.release)), failed, comparison)

    def contrast(one: ReleaseAnswer, other: ReleaseAnswer) -> tuple[str, str]:
        comparison = parted(one, other)
        if not (comparison and comparison.parting):
            return "", ""
        gap = comparison.parting
        return f"{gap.quantity} {gap.other:,.7g}", f"{gap.quantity} {gap.own:,.7g}"

    def remark(one: ReleaseAnswer, other: ReleaseAnswer) -> str:
        if not _both_pass(one, other):
            return ""
        return said_of_releases(other.records[0], one.records[0], between(one, other))

    return Criterion(
        "Where does DeepSpeed stop or start training as plain PyTorch would?",
        read,
        is_bad,
        differ,
        wrong_way=lambda good, bad: (
            good.answer != "agrees" and not set() < set(good.symptoms) < set(bad.symptoms)
        ),
        explain=explain,
        contrast=contrast,
        remark=remark,
    )


def _both_pass(one: ReleaseAnswer, other: ReleaseAnswer) -> bool:
    return one.answer == other.answer == "agrees"


def _symptoms(finding: Finding) -> tuple[str, ...]:
    races = tuple(f"{cause.kind} ({cause.pattern})" for cause in finding.causes if cause.kind == STREAM_RACE)
    if only_races(finding):
        return races
    if parting := parting_of(finding):
        return (str(parting.quantity), *races)
    found = departing(failed_record(finding))
    return (*dict.fromkeys(stage for quantity, stage in STAGES.items() if quantity in found), *races)


def _by_measure(run: Run, measure: Measure) -> Criterion:
    length = {"steps": COUNTED_STEP, "epochs": None, "eval_every": None, "resume_at": None}
    counted = run.but(count=True, trace=0, replay=0, **length)
    operators = measure.operators if isinstance(measure, CallsOf) else ()

    def measured(record: Record) -> float:
        with per_call.forgetting():
            return float(measure(record))

    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        records = train_with_controls({release: counted.but(release=release) for release in releases})
        for release, record in records.items():
            yield _failed_control(record.run) or ReleaseAnswer(
                release, measured(record) if record.finished else None, record.error or "", [record]
            )

    def explain(one: ReleaseAnswer, other: ReleaseAnswer) -> Explanation:
        less, more = sorted([one, other], key=_number)
        pair = traced(
            {each.release: run.but(release=each.release) for each in (less, more)}, train_separately
        )
        if not all(map(has_counts, pair.values())):
            return Explanation()
        before, after = pair.values()
        if operators:
            return _blamed(more, [rise_in(TracedQuantity.OPERATORS, before, after, operators)])
        return _blamed(more, counted_rises(before, after))

    unit = f" calls of {' and '.join(operators)} a step" if operators else ""
    return Criterion(
        _COUNT_QUESTION,
        read,
        lambda reading, good, bad: _is_nearer_the_bad(*map(_number, (reading, good, bad))),
        lambda one, other: one.answer != other.answer,
        in_words=lambda answer: f"{answer:,.10g}{unit}",
        explain=explain,
    )


def _by_count(run: Run) -> Criterion:
    """The answer is the operators' calls, and a search follows the count in which its ends differ most."""

    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        records = traced({release: run.but(release=release) for release in releases}, train_with_controls)
        for release, record in records.items():
            if untrusted := _failed_control(record.run):
                yield untrusted
            elif not has_counts(record):
                yield ReleaseAnswer(release, None, record.error or "The counted steps overflowed.", [record])
            else:
                detail = f"{COLLECTIVES.in_words(record)}, {CALLS.in_words(record)}"
                yield ReleaseAnswer(release, OPERATORS.of(record), detail, [record])

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        followed = changed_most(good.records[0], bad.records[0])
        assert followed
        return _is_nearer_the_bad(*(followed.of(each.records[0]) for each in (reading, good, bad)))

    def explain(one: ReleaseAnswer, other: ReleaseAnswer) -> Explanation:
        count = changed_most(one.records[0], other.records[0]) or CALLS
        less, more = sorted([one, other], key=lambda each: count.of(each.records[0]))
        only = [count.collective] if count.collective else []
        return _blamed(more, [rise_in(count.quantity, less.records[0], more.records[0], only)])

    def contrast(one: ReleaseAnswer, other: ReleaseAnswer) -> tuple[str, str]:
        count = changed_most(one.records[0], other.records[0]) or CALLS
        first, second = (f"{count.in_words(each.records[0])} a step" for each in (one, other))
        return first + (f", summed over {run.ranks} ranks" if run.ranks > 1 else ""), second

    return Criterion(
        _COUNT_QUESTION,
        read,
        is_bad,
        lambda one, other: changed_most(one.records[0], other.records[0]) is not None,
        in_words="{:,.0f} operator calls a step".format,
        explain=explain,
        contrast=contrast,
    )


def _is_nearer_the_bad(own: float, good: float, bad: float) -> bool | None:
    return None if abs(own - good) == abs(own - bad) else abs(own - bad) < abs(own - good)


def _blamed(more: ReleaseAnswer, rises: Sequence[Rise | None]) -> Explanation:
    if not (found := [each for each in rises if each]):
        return Explanation()
    first = found[0]
    sentence = f"{more.name} has more {first.quantity.value}, most of all in {first.phase}: {first.culprit}."
    return Explanation(sentence, places_of(found))


def _by_time(run: Run, baseline: str | None) -> Criterion:
    def read(release: str | None) -> ReleaseAnswer:
        if untrusted := _failed_control(run.but(release=release)):
            return untrusted
        if release == baseline:
            return ReleaseAnswer(release, 1.0, "The baseline.", interval=(1, 1, 1))
        timing = time_steps({"baseline": run.but(release=baseline), "other": run.but(release=release)})
        finding = timing.compare("baseline", "other")
        ratio = finding.interval and round(finding.interval[1], 3)
        return ReleaseAnswer(release, ratio, finding.summary, finding.records, finding.interval)

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        assert reading.interval
        halfway = math.sqrt(_number(bad))
        return True if reading.interval[0] > halfway else False if reading.interval[2] < halfway else None

    def differ(one: ReleaseAnswer, other: ReleaseAnswer) -> bool:
        assert one.interval and other.interval
        faster, slower = sorted([one.interval, other.interval], key=lambda interval: interval[1])
        return slower[0] > faster[2] and slower[1] > (1 + SMALLEST_EFFECT) * faster[1]

    def explain(one: ReleaseAnswer, other: ReleaseAnswer) -> Explanation:
        faster, slower = sorted([one, other], key=_number)
        found = attribute_time({each.name: run.but(release=each.release) for each in (faster, slower)})
        if found.verdict not in ("differs", "agrees"):
            return Explanation()
        return Explanation(found.summary, found.where)

    question = f"Where does a step's time change, as a multiple of {short_name(baseline)}'s?"
    return Criterion(
        question,
        partial(map, read),
        is_bad,
        differ,
        wrong_way=lambda good, bad: _number(bad) < 1,
        in_words="{:.2f} times as long".format,
        explain=explain,
    )


def _failed_control(run: Run) -> ReleaseAnswer | None:
    if needs_control(run) and (finding := control(run)).verdict != "agrees":
        return ReleaseAnswer(run.release, None, finding.summary, finding.records)
    return None


def _number(reading: ReleaseAnswer) -> float:
    assert isinstance(reading.answer, float)
    return reading.answer
