"""Which answer do `bisect` and `sweep` follow from one release to the next?

The search itself, in `analysis/search.py`, knows nothing of training. It is given a `Criterion`, which reads
each release's answer, says whether two answers differ, puts an answer on the good or the bad side, and
explains a change. `criterion_for` builds one for each judge that the caller can name:

    judge        a release's answer                      a change is explained by
    "verdict"    the verdict of `check`                  undoing changed lines (`locating.py`)
    "count"      the operator calls in a step            the functions that do more
    a function   what it gives for a counted record      the functions that do more
    "time"       a step's time, over the baseline's      `attribute_time`
    "memory"     the device's peak                       the lines that hold more

Throughout, `good` and `bad` are the answers at the two ends of a bisection, and `reading` is that of a
release between them. An `is_bad` that gives None has that release skipped. `searching.py` calls
`criterion_for`, and `gate.py` calls `rise_in_memory`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from dsrepro.analysis.attribution.counts import CALLS, COLLECTIVES, OPERATORS, changed_most
from dsrepro.analysis.attribution.finding import has_counts
from dsrepro.analysis.attribution.rises import Rise, counted_rises, places_of, rise_in
from dsrepro.analysis.control import needs_control
from dsrepro.analysis.difference.comparison import RunDifference, numbers_match
from dsrepro.analysis.difference.finding import failed_record, only_races, parted_comparison, parting_of
from dsrepro.analysis.judge.assessment import departing
from dsrepro.analysis.judge.measurement import STAGES
from dsrepro.analysis.memory import PHASE_IN_WORDS, functions_holding_more, peak_in_words
from dsrepro.analysis.origin import error_without_sizes
from dsrepro.analysis.search import Criterion, ReleaseAnswer, Releases
from dsrepro.analysis.statistics import SMALLEST_EFFECT
from dsrepro.contract.probes import TracedQuantity
from dsrepro.experiments.locating import locate
from dsrepro.experiments.real_size import memory_of, train_for_memory, why_not_measured
from dsrepro.experiments.replaying import control, train_with_controls
from dsrepro.experiments.runs import (
    COUNTED_STEP,
    attempt,
    attribute_time,
    time_steps,
    traced,
    train_separately,
)
from dsrepro.experiments.switching import compare_releases, describe_release_comparison, run_checks
from dsrepro.launch import per_call
from dsrepro.system.errors import unknown
from dsrepro.system.wording import in_bytes
from dsrepro.values.finding import STREAM_RACE, Explanation, Finding
from dsrepro.values.memory import Memory
from dsrepro.values.place import Place
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

Measure = Callable[[Record], float]

_JUDGES = ("verdict", "count", "time", "memory")
_COUNT_QUESTION = "Where does the count change?"
# Releases differ by a few scalars and some padding, so memory must move by this share of the weights.
_SMALLEST_MEMORY_CHANGE = 0.05
_MOST_PLACES = 5


def criterion_for(judge: str | Measure, run: Run, baseline: str | None) -> Criterion:
    """Gives what a search follows. Only "time" uses `baseline`, the release that others are timed against."""
    if callable(judge):
        return _by_measure(run, judge)
    if judge not in _JUDGES:
        raise unknown("judge", judge, _JUDGES)
    if judge == "verdict":
        return _by_verdict(run)
    if judge == "count":
        return _by_count(run)
    if judge == "time":
        return _by_time(run, baseline)
    return _by_memory(run)


# The judge "verdict".


def _by_verdict(run: Run) -> Criterion:
    judge = _VerdictJudge(run)
    return Criterion(
        "Where does DeepSpeed stop or start training as plain PyTorch would?",
        judge.read,
        judge.is_bad,
        judge.differ,
        wrong_way=_good_end_is_not_good,
        explain=judge.explain,
        contrast=judge.contrast,
        remark=judge.remark,
    )


class _VerdictJudge:
    """Follows the verdict of `check`.

    The reference shares some code with the run, so a fault there would leave both releases agreeing with it.
    Two releases that both agree are therefore also held against each other.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        # A comparison can take several runs, and a search asks for the same one again and again.
        self._comparison = cache(_compare_if_both_agree)

    def read(self, releases: Releases) -> Iterator[ReleaseAnswer]:
        findings = run_checks({release: self._run.but(release=release) for release in releases}, causes=False)
        for release, finding in findings.items():
            answer = _verdict_answer(finding)
            detail = "" if answer == "agrees" else finding.summary
            symptoms = _symptoms(finding) if answer == "differs" else ()
            yield ReleaseAnswer(release, answer, detail, finding.records, symptoms=symptoms, finding=finding)

    def differ(self, first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
        if first.answer != second.answer or first.symptoms != second.symptoms:
            return True
        return bool(self._comparison_if_parted(first, second))

    def is_bad(self, reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        if _both_agree(good, bad):
            return self._parts_from_the_good_end(reading, good, bad)
        if good.symptoms and reading.answer in ("agrees", "differs") and bad.answer == "differs":
            # The good end has a fault too, so the search is for the one that the bad end has gained.
            gained = set(bad.symptoms) - set(good.symptoms)
            return bool(gained & set(reading.symptoms))
        if _have_same_outcome(reading, bad):
            return True
        if _have_same_outcome(reading, good):
            return False
        # Any other outcome, such as an unrelated crash, says nothing about the change between the ends.
        return None

    def explain(self, good: ReleaseAnswer, bad: ReleaseAnswer) -> Explanation:
        assert bad.finding
        comparison = self._comparison_if_parted(good, bad) or parted_comparison(bad.finding)
        failed = comparison.own if comparison else failed_record(bad.finding)
        on_good_release = attempt(failed.run.but(release=good.release))
        return locate(on_good_release, failed, comparison)

    def contrast(self, first: ReleaseAnswer, second: ReleaseAnswer) -> tuple[str, str]:
        """Where both verdicts are `agrees`, gives the two numbers in which the releases part."""
        comparison = self._comparison_if_parted(first, second)
        if not (comparison and comparison.parting):
            return "", ""
        gap = comparison.parting
        return f"{gap.quantity} {gap.other:,.7g}", f"{gap.quantity} {gap.own:,.7g}"

    def remark(self, first: ReleaseAnswer, second: ReleaseAnswer) -> str:
        if not _both_agree(first, second):
            return ""
        return describe_release_comparison(_record(second), _record(first), self._comparison(first, second))

    def _comparison_if_parted(self, first: ReleaseAnswer, second: ReleaseAnswer) -> RunDifference | None:
        comparison = self._comparison(first, second)
        return comparison if comparison and comparison.parting else None

    def _parts_from_the_good_end(
        self, reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer
    ) -> bool | None:
        """This is `is_bad` for two ends that both agree with the reference, and yet part from each other."""
        between_ends = self._comparison_if_parted(good, bad)
        assert between_ends
        if reading.answer != "agrees":
            return None
        if self._comparison_if_parted(good, reading):
            return True
        if numbers_match(_record(reading), _record(good)):
            return False
        # It is on the good side only if it was seen to match in the step at which the ends part.
        comparison = self._comparison(good, reading)
        if comparison and comparison.steps >= between_ends.steps and not comparison.doubt:
            return False
        return None


def _verdict_answer(finding: Finding) -> str | None:
    raised_in = finding.records[0].raised_in
    if raised_in == "hook":
        # A hook can be the user's own test of a release.
        return "hook raised"
    if raised_in == "config":
        return "config refused"
    return finding.verdict if finding.verdict in ("agrees", "differs", "crashed") else None


def _symptoms(finding: Finding) -> tuple[str, ...]:
    """Names what is wrong in a run that differs, so that a search can tell one fault from another."""
    races = tuple(f"{cause.kind} ({cause.pattern})" for cause in finding.causes if cause.kind == STREAM_RACE)
    if only_races(finding):
        return races
    if parting := parting_of(finding):
        return (str(parting.quantity), *races)
    quantities = departing(failed_record(finding))
    stages_of_step = dict.fromkeys(stage for quantity, stage in STAGES.items() if quantity in quantities)
    return (*stages_of_step, *races)


def _good_end_is_not_good(good: ReleaseAnswer, bad: ReleaseAnswer) -> bool:
    """A release that differs can still be the good end, if the bad end has all its symptoms and more."""
    has_fewer_symptoms = bool(good.symptoms) and set(good.symptoms) < set(bad.symptoms)
    return good.answer != "agrees" and not has_fewer_symptoms


def _both_agree(first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
    return first.answer == second.answer == "agrees"


def _have_same_outcome(first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
    return first.answer == second.answer and error_without_sizes(_record(first)) == error_without_sizes(
        _record(second)
    )


def _compare_if_both_agree(first: ReleaseAnswer, second: ReleaseAnswer) -> RunDifference | None:
    return compare_releases(_record(second), _record(first)) if _both_agree(first, second) else None


# The judge "count", and a function of the caller's that measures a counted run.


def _by_count(run: Run) -> Criterion:
    """The answer is the operators' calls, but a search follows the count in which its ends differ most."""

    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        records = traced({release: run.but(release=release) for release in releases}, train_with_controls)
        for release, record in records.items():
            if untrusted := _answer_if_control_fails(record.run):
                yield untrusted
            elif not has_counts(record):
                yield ReleaseAnswer(release, None, record.error or "The counted steps overflowed.", [record])
            else:
                detail = f"{COLLECTIVES.in_words(record)}, {CALLS.in_words(record)}"
                yield ReleaseAnswer(release, OPERATORS.of(record), detail, [record])

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        count = changed_most(_record(good), _record(bad))
        assert count
        return _is_nearer_the_bad(count.of(_record(reading)), count.of(_record(good)), count.of(_record(bad)))

    def differ(first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
        return changed_most(_record(first), _record(second)) is not None

    def explain(first: ReleaseAnswer, second: ReleaseAnswer) -> Explanation:
        count = changed_most(_record(first), _record(second)) or CALLS
        less, more = sorted([first, second], key=lambda reading: count.of(_record(reading)))
        collectives = [count.collective] if count.collective else []
        return _explain_rises(more, [rise_in(count.quantity, _record(less), _record(more), collectives)])

    def contrast(first: ReleaseAnswer, second: ReleaseAnswer) -> tuple[str, str]:
        count = changed_most(_record(first), _record(second)) or CALLS
        first_words = f"{count.in_words(_record(first))} a step"
        if run.ranks > 1:
            first_words += f", summed over {run.ranks} ranks"
        return first_words, f"{count.in_words(_record(second))} a step"

    return Criterion(
        _COUNT_QUESTION,
        read,
        is_bad,
        differ,
        in_words="{:,.0f} operator calls a step".format,
        explain=explain,
        contrast=contrast,
    )


@dataclass(frozen=True)
class CallsOf:
    """Measures the calls of these operators in a record's last step, on all ranks."""

    operators: tuple[str, ...]

    def __call__(self, record: Record) -> float:
        last_step = record.counts[record.counts["step"] == len(record.steps)]
        return last_step.loc[last_step["operator"].isin(self.operators), "calls"].sum()


def require_called(operators: list[str], records: list[Record]) -> None:
    """Refuses operators that no run called. A misspelt one counts 0 everywhere, which reads as no change."""
    called = {name for record in records for name in record.counts["operator"]}
    if called and not called & set(operators):
        raise unknown("operator (no release called it)", operators[0], sorted(called))


def _by_measure(run: Run, measure: Measure) -> Criterion:
    counted_run = run.but(
        count=True, trace=0, replay=0, steps=COUNTED_STEP, epochs=None, eval_every=None, resume_at=None
    )
    operators = measure.operators if isinstance(measure, CallsOf) else ()

    def value_of(record: Record) -> float:
        # The caller's function may change anything, so what this call has remembered is dropped.
        with per_call.forgetting():
            return float(measure(record))

    def read(releases: Releases) -> Iterator[ReleaseAnswer]:
        records = train_with_controls({release: counted_run.but(release=release) for release in releases})
        for release, record in records.items():
            if untrusted := _answer_if_control_fails(record.run):
                yield untrusted
            else:
                value = value_of(record) if record.finished else None
                yield ReleaseAnswer(release, value, record.error or "", [record])

    def is_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
        return _is_nearer_the_bad(_number(reading), _number(good), _number(bad))

    def explain(first: ReleaseAnswer, second: ReleaseAnswer) -> Explanation:
        less, more = sorted([first, second], key=_number)
        # Only a traced run says which of DeepSpeed's functions made the calls.
        runs = {reading.release: run.but(release=reading.release) for reading in (less, more)}
        records = traced(runs, train_separately)
        if not all(map(has_counts, records.values())):
            return Explanation()
        before, after = records.values()
        if operators:
            return _explain_rises(more, [rise_in(TracedQuantity.OPERATORS, before, after, operators)])
        return _explain_rises(more, counted_rises(before, after))

    unit = f" calls of {' and '.join(operators)} a step" if operators else ""
    return Criterion(
        _COUNT_QUESTION,
        read,
        is_bad,
        differ=lambda first, second: first.answer != second.answer,
        in_words=lambda answer: f"{answer:,.10g}{unit}",
        explain=explain,
    )


def _is_nearer_the_bad(value: float, good: float, bad: float) -> bool | None:
    from_good = abs(value - good)
    from_bad = abs(value - bad)
    return None if from_good == from_bad else from_bad < from_good


def _explain_rises(more: ReleaseAnswer, possible_rises: Sequence[Rise | None]) -> Explanation:
    """Words the first rise in the counts of the release that does `more`, and gives the places of all."""
    seen = [rise for rise in possible_rises if rise]
    if not seen:
        return Explanation()
    first = seen[0]
    sentence = f"{more.name} has more {first.quantity.value}, most of all in {first.phase}: {first.culprit}."
    return Explanation(sentence, places_of(seen))


# The judge "time".


def _by_time(run: Run, baseline: str | None) -> Criterion:
    """Each release is timed in turns with the baseline, and its answer is the ratio of the two."""

    def read_release(release: str | None) -> ReleaseAnswer:
        if untrusted := _answer_if_control_fails(run.but(release=release)):
            return untrusted
        if release == baseline:
            return ReleaseAnswer(release, 1.0, "The baseline.", interval=(1, 1, 1))
        timing = time_steps({"baseline": run.but(release=baseline), "other": run.but(release=release)})
        finding = timing.compare("baseline", "other")
        ratio = None
        if finding.interval:
            _, estimate, _ = finding.interval
            ratio = round(estimate, 3)
        return ReleaseAnswer(release, ratio, finding.summary, finding.records, finding.interval)

    def explain(first: ReleaseAnswer, second: ReleaseAnswer) -> Explanation:
        faster, slower = sorted([first, second], key=_number)
        arms = {reading.name: run.but(release=reading.release) for reading in (faster, slower)}
        attribution = attribute_time(arms)
        if attribution.verdict not in ("differs", "agrees"):
            return Explanation()
        return Explanation(attribution.summary, attribution.where)

    return Criterion(
        f"Where does a step's time change, as a multiple of {short_name(baseline)}'s?",
        partial(map, read_release),
        _is_as_slow_as_the_bad,
        _times_differ,
        wrong_way=lambda good, bad: _number(bad) < 1,
        in_words="{:.2f} times as long".format,
        explain=explain,
    )


def _is_as_slow_as_the_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool | None:
    """A release is put on one side only if its whole confidence interval is on that side."""
    assert reading.interval
    low, _, high = reading.interval
    # The good end is the baseline, whose ratio is 1, so this is the geometric mean of the two ends.
    halfway = math.sqrt(_number(bad))
    if low > halfway:
        return True
    if high < halfway:
        return False
    return None


def _times_differ(first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
    """The confidence intervals must not overlap, and the estimates must be far enough apart to matter."""
    assert first.interval and second.interval
    faster, slower = sorted([first.interval, second.interval], key=_estimate)
    _, faster_estimate, faster_high = faster
    slower_low, slower_estimate, _ = slower
    return slower_low > faster_high and slower_estimate > (1 + SMALLEST_EFFECT) * faster_estimate


def _estimate(interval: tuple[float, float, float]) -> float:
    _, estimate, _ = interval
    return estimate


# The judge "memory".


def _by_memory(run: Run) -> Criterion:
    """The answer is the device's peak, but a search follows the peak of one phase of the step."""
    return Criterion(
        f"Where does the device's {'predicted ' if run.hollow else ''}peak change?",
        partial(_read_peaks, run),
        _is_peak_nearer_the_bad,
        _peaks_differ,
        in_words=in_bytes,
        explain=_explain_peaks,
        contrast=_contrast_peaks,
    )


def rise_in_memory(run: Run, base: str) -> Explanation | None:
    """Explains the phase in which `run` needs most beyond what it needs on the release `base`.

    The explanation is empty if no phase needs clearly more, and None if either cannot be measured.
    """
    before, after = _read_peaks(run, [base, run.release])
    if before.answer is None or after.answer is None:
        return None
    gaps = {str(phase): _peak(after, phase) - _peak(before, phase) for phase in _memory(after).phases.index}
    phase = max(gaps, key=gaps.__getitem__)
    tolerance = max(_smallest_change(before, after), _SMALLEST_MEMORY_CHANGE * _peak(before, phase))
    if gaps[phase] <= tolerance:
        return Explanation()
    explanation = _explain_peaks(before, after, phase)
    return Explanation(
        f"The peak is higher {PHASE_IN_WORDS[phase]}: {explanation.sentence}", explanation.where
    )


def _read_peaks(run: Run, releases: Releases) -> Iterator[ReleaseAnswer]:
    for release in releases:
        record = train_for_memory(run.but(release=release))
        if memory := memory_of(record):
            yield ReleaseAnswer(release, float(memory.device_peak), peak_in_words(memory), [record])
        else:
            yield ReleaseAnswer(release, None, why_not_measured(record), [record])


def _is_peak_nearer_the_bad(reading: ReleaseAnswer, good: ReleaseAnswer, bad: ReleaseAnswer) -> bool:
    phase = _phase_to_follow(good, bad)
    peak = _peak(reading, phase)
    return abs(peak - _peak(bad, phase)) < abs(peak - _peak(good, phase))


def _peaks_differ(first: ReleaseAnswer, second: ReleaseAnswer) -> bool:
    phase = _phase_to_follow(first, second)
    return abs(_peak(first, phase) - _peak(second, phase)) > _smallest_change(first, second)


def _explain_peaks(first: ReleaseAnswer, second: ReleaseAnswer, phase: str | None = None) -> Explanation:
    phase = phase or _phase_to_follow(first, second)
    less, more = sorted([first, second], key=lambda reading: _peak(reading, phase))
    gap = _peak(more, phase) - _peak(less, phase)
    sentence = f"{more.name} needs {in_bytes(gap)} more."

    # The rises come largest first, and only those that make up over 5% of the gap are worth naming.
    all_rises = functions_holding_more(_memory(less), _memory(more), phase)
    large_rises = [(place, kind, size) for place, kind, size in all_rises if size > gap / 20]
    if large_rises:
        place, kind, size = large_rises[0]
        sentence += f" The largest part is {in_bytes(size)} of {kind}, made at {place}."
    if abs(_memory(more).device_peak - _memory(less).device_peak) < gap / 2:
        first_peak = in_bytes(_memory(first).device_peak)
        second_peak = in_bytes(_memory(second).device_peak)
        sentence += f" The peak over all phases moves less: {first_peak} and {second_peak}."

    in_deepspeed = [
        Place(place.file.removeprefix("deepspeed/"), place.line, place.function)
        for place, _, _ in large_rises
        if place.file.startswith("deepspeed/")
    ]
    return Explanation(sentence, in_deepspeed[:_MOST_PLACES])


def _contrast_peaks(first: ReleaseAnswer, second: ReleaseAnswer) -> tuple[str, str]:
    phase = _phase_to_follow(first, second)
    sizes = [_peak(first, phase), _peak(second, phase)]
    first_words, second_words = map(in_bytes, sizes)
    # A large bucket can make two peaks alike in their first three digits.
    if first_words == second_words:
        first_words, second_words = (f"{size:,} bytes" for size in sizes)
    return first_words, f"{second_words} {PHASE_IN_WORDS[phase]}"


def _phase_to_follow(first: ReleaseAnswer, second: ReleaseAnswer) -> str:
    """Gives the phase of the higher peak or, as equal peaks can hide a change, the phase that moved most."""
    less, more = sorted([_memory(first), _memory(second)], key=lambda memory: memory.device_peak)
    if more.device_peak - less.device_peak > _smallest_change(first, second):
        return more.peak_phase()
    return str(max(more.phases.index, key=lambda phase: abs(_peak(first, phase) - _peak(second, phase))))


def _smallest_change(first: ReleaseAnswer, second: ReleaseAnswer) -> float:
    """Gives the bytes by which two releases' peaks must differ for that to count."""
    weight_bytes = max(_memory(reading).kinds("forward")["weights"] for reading in (first, second))
    return _SMALLEST_MEMORY_CHANGE * weight_bytes


def _peak(reading: ReleaseAnswer, phase: str) -> int:
    return int(_memory(reading).phases["device_peak"].get(phase, 0))


def _memory(reading: ReleaseAnswer) -> Memory:
    memory = _record(reading).memory
    assert memory
    return memory


# What several judges share.


def _answer_if_control_fails(run: Run) -> ReleaseAnswer | None:
    """A release that gets the simplest training wrong on this machine gives no answer, and is skipped."""
    if not needs_control(run):
        return None
    finding = control(run)
    if finding.verdict == "agrees":
        return None
    return ReleaseAnswer(run.release, None, finding.summary, finding.records)


def _record(reading: ReleaseAnswer) -> Record:
    """Gives the record of the run itself. Any others are of the runs that followed it up."""
    return reading.records[0]


def _number(reading: ReleaseAnswer) -> float:
    assert isinstance(reading.answer, float)
    return reading.answer
