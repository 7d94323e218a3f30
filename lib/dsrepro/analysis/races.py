"""Adds the check `streams` to a finding, and words it."""

from dataclasses import replace

from dsrepro.analysis.causes.known import upstream_link
from dsrepro.analysis.judge.checks.streams import seen_in
from dsrepro.analysis.judge.wording import listed_steps, not_checked
from dsrepro.contract.probes import Race, StreamsSeen, Use
from dsrepro.system.wording import joined_by_and
from dsrepro.values.checks import Check, with_check
from dsrepro.values.finding import STREAM_RACE, Cause, Finding, resemblance
from dsrepro.values.record import Record

ONE_STREAM = "This config uses no second stream."
_REDUCTION = "reduction_stream"
_MEANING = "A GPU may run these in either order, which can give wrong numbers or NaN."


def is_from_gpus(finding: Finding) -> bool:
    return finding.records[0].run.device == "cuda"


def not_run(finding: Finding, reason: str) -> Finding:
    return _with_check(finding, Check("streams", "not_run", reason))


def passed(finding: Finding, record: Record, oversized: Record | None) -> Finding:
    """`oversized` is a second run, of a model with tensors that are larger than a bucket."""
    seen = seen_in(record)
    scope = _scope(record)
    if oversized and not oversized.finished:
        scope += " A tensor larger than a bucket takes another path, which could not be tried."
    elif oversized and not seen_in(oversized).races:
        scope += " A second model, with tensors larger than a bucket, has no race either."
    elif oversized:
        race = seen_in(oversized).races[0]
        asked = seen.scaled_from.get("reduce_bucket_size", seen.bucket)
        warning = (
            f"But if your model has a tensor of over {asked:,} elements, the reduce_bucket_size, this "
            f"release has a stream race: {_clause(race)}.{resemblance(_link(race, oversized))}"
        )
        scope += f" {warning}"
        finding = replace(finding, summary=_before_the_unchecked(finding, warning))
    finding = _with_check(finding, Check("streams", "passed", scope))
    return replace(finding, records=[*finding.records, *filter(None, [record, oversized])])


def failed(finding: Finding, record: Record, remedy: str | None) -> Finding:
    """`remedy` is a change with which the races were seen to go."""
    races = seen_in(record).races
    race = races[0]
    clause = _clause(race)
    more = f" In all, {len(races)} pairs of uses are unordered." if len(races) > 1 else ""
    said = f"Stream race: {clause}."
    link = _link(race, record)
    way_round = f" With {remedy}, no race is left." if remedy else ""
    cause = replace(
        Cause.seen(
            STREAM_RACE, _title(race), f"On a GPU, {_title(race)}.{way_round}{resemblance(link)}", link
        ),
        pattern=_pattern(race),
        remedy=remedy,
    )
    finding = replace(
        finding,
        checks=with_check(finding.checks, Check("streams", "failed", f"{said}{more} {_scope(record)}")),
        records=[*finding.records, record],
        races=races,
        causes=[*finding.causes, cause],
        cause=" ".join(filter(None, [finding.cause, cause.sentence])),
    )
    if finding.verdict == "differs":
        # The verdict and its origin stay those of the wrong numbers that were seen.
        return replace(finding, summary=f"{finding.summary} {said}")
    return replace(
        finding,
        verdict="differs",
        summary=f"{said} {_MEANING} {_what_the_run_showed(finding)}",
        first_step=race.step,
        origin=_origin(record, races),
    )


def _what_the_run_showed(finding: Finding) -> str:
    agrees = finding.verdict == "agrees"
    if is_from_gpus(finding):
        matched = "In this run on CUDA it did no harm: each step matches plain PyTorch."
        return matched if agrees else finding.summary
    matched = "On a CPU, where everything runs in order, each step matches plain PyTorch."
    return f"No GPU was used to see that. {matched if agrees else finding.summary}"


def _with_check(finding: Finding, check: Check) -> Finding:
    """An agreement ends with the checks that were not made, so that list changes too."""
    checks = with_check(finding.checks, check)
    summary = finding.summary.replace(not_checked(finding.checks), not_checked(checks))
    return replace(finding, checks=checks, summary=summary)


def _before_the_unchecked(finding: Finding, sentence: str) -> str:
    unchecked = not_checked(finding.checks)
    before, found, after = finding.summary.partition(unchecked)
    return f"{before.rstrip()} {sentence} {found}{after}".rstrip()


def _scope(record: Record) -> str:
    seen = seen_in(record)
    steps = listed_steps(list(record.steps["step"]))
    streams = joined_by_and(list(seen.uses))
    sentences = [
        f"{sum(seen.uses.values()):,} reads and writes in {steps}, on {streams}, simulated on a CPU."
    ]
    if seen.scaled_from:
        sentences.append(_scaling(seen))
    if record.steps["skipped"].all():
        sentences.append("No step made an update.")
    sentences.append("Each step begins with a copy of its batch that blocks, and nothing is compiled.")
    return " ".join(sentences)


def _scaling(seen: StreamsSeen) -> str:
    sentence = f"To suit a model of {seen.elements:,} weights, a bucket holds {seen.bucket:,}"
    others = [key for key in seen.scaled_from if key != "reduce_bucket_size"]
    return f"{sentence}, and ZeRO-3's other sizes were cut too." if others else f"{sentence}."


def _clause(race: Race) -> str:
    first = f"{_verb(race.first)} at {race.first}"
    if race.was_freed:
        return (
            f"{race.buffer} is {first} and freed with no record_stream or wait, so its memory may already "
            f"be written at {race.second}"
        )
    return f"{race.buffer} is {first} and {_verb(race.second)} at {race.second}, with no wait between"


def _title(race: Race) -> str:
    """This holds no line, as those vary with the release and the set-up."""
    if race.was_freed:
        return f"{race.buffer} is freed while {race.first.stream} may still use it"
    verb = "overwrite" if race.second.writes else "read"
    return f"{race.second.stream} may {verb} {race.buffer} before {race.first.stream} is done with it"


def _verb(use: Use) -> str:
    return "written" if use.writes else "read"


def _pattern(race: Race) -> str:
    """This tells races apart, whatever the release. Those upstream are all of ZeRO-1 and 2's one stream."""
    if race.first.stream == _REDUCTION:
        return "freed" if race.was_freed else "overwritten"
    if race.second.stream == _REDUCTION:
        return "reduced early"
    return f"{race.first.stream} and {race.second.stream}"


def _link(race: Race, record: Record) -> str | None:
    version = record.provenance.get("deepspeed", "")
    return upstream_link(STREAM_RACE, frozenset([_pattern(race)]), version, record.settings)


def _origin(record: Record, races: list[Race]) -> str | None:
    """A model that forgets a wait on a stream of its own also races with DeepSpeed's lines."""
    assert record.job
    if any(race.first.is_the_models and race.second.is_the_models for race in races):
        return "your_code"
    return None if record.run.hooks or record.job.prelude else "deepspeed"
