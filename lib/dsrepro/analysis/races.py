"""What do a simulation's stream races mean for a verdict?

A race is two uses of one buffer on two streams, of which one writes, with no wait between them.
`experiments/streams.py` makes the simulated run, and then calls `not_run`, `passed` or `failed` with the
finding that the other checks gave. Each sets the check `streams`. A race makes the verdict `differs` even
where every number matched, since a GPU may run the two uses in either order.
"""

from dataclasses import replace

from dsrepro.analysis.causes.known import upstream_link
from dsrepro.analysis.judge.checks.streams import streams_seen_in
from dsrepro.analysis.judge.wording import AgreementSummary, add_sentence, listed_steps
from dsrepro.contract.probes import Race, StreamsSeen, Use
from dsrepro.system.wording import joined_by_and
from dsrepro.values.checks import Check, with_check
from dsrepro.values.finding import STREAM_RACE, Cause, Finding, resemblance
from dsrepro.values.record import Record

# With overlap_comm, ZeRO-1 and 2 reduce their buckets on the stream that they keep under this name.
_REDUCTION_STREAM = "reduction_stream"
_MEANING = "A GPU may run these in either order, which can give wrong numbers or NaN."


def not_run(finding: Finding, reason: str) -> Finding:
    """Gives the reason for which the check was not made."""
    return _set_check(finding, Check("streams", "not_run", reason))


def passed(finding: Finding, record: Record, oversized: Record | None) -> Finding:
    """Adds a simulation that has no race.

    `oversized` is a second one, of a model with tensors that are larger than a bucket. The user's model need
    not have such tensors, so a race there is only a warning.
    """
    scope = _scope(record)
    if oversized and not oversized.finished:
        scope += " A tensor larger than a bucket takes another path, which could not be tried."
    elif oversized and not streams_seen_in(oversized).races:
        scope += " A second model, with tensors larger than a bucket, has no race either."
    elif oversized:
        warning = _warn_of_larger_tensors(record, oversized)
        scope += f" {warning}"
        finding = _add_warning(finding, warning)
    finding = _set_check(finding, Check("streams", "passed", scope))
    simulations = [record, oversized] if oversized else [record]
    return replace(finding, records=[*finding.records, *simulations])


def failed(finding: Finding, record: Record, remedy: str | None) -> Finding:
    """Adds a simulation that has races. `remedy` is a change with which they were seen to go."""
    races = streams_seen_in(record).races
    first = races[0]
    headline = f"Stream race: {_describe(first)}."
    count = f" In all, {len(races)} pairs of uses are unordered." if len(races) > 1 else ""
    cause = _cause(first, record, remedy)
    finding = replace(
        finding,
        checks=with_check(finding.checks, Check("streams", "failed", f"{headline}{count} {_scope(record)}")),
        records=[*finding.records, record],
        races=races,
        causes=[*finding.causes, cause],
        cause=" ".join(filter(None, [finding.cause, cause.sentence])),
    )
    if finding.verdict == "differs":
        # The verdict and its origin stay those of the wrong numbers that were seen.
        return replace(finding, summary=f"{finding.summary} {headline}")
    return replace(
        finding,
        verdict="differs",
        summary=f"{headline} {_MEANING} {_what_the_replay_showed(finding)}",
        first_step=first.step,
        origin=_origin(record, races),
    )


def is_from_gpus(finding: Finding) -> bool:
    """Whether the run that was judged trained on GPUs. Its simulation is always on the CPU."""
    return finding.records[0].run.device == "cuda"


def _set_check(finding: Finding, check: Check) -> Finding:
    """An agreement names the checks that were not made, so that list is built again."""
    checks = with_check(finding.checks, check)
    summary = finding.summary
    if isinstance(summary, AgreementSummary):
        summary = AgreementSummary.of(summary.before, checks, summary.after)
    return replace(finding, checks=checks, summary=summary)


def _add_warning(finding: Finding, warning: str) -> Finding:
    """In an agreement, the warning goes before the list of the checks that were not made."""
    summary = finding.summary
    if isinstance(summary, AgreementSummary):
        before = f"{summary.before} {warning}"
        return replace(finding, summary=AgreementSummary.of(before, finding.checks, summary.after))
    return add_sentence(finding, warning)


def _cause(race: Race, record: Record, remedy: str | None) -> Cause:
    title = _title(race)
    link = _upstream_link(race, record)
    way_round = f" With {remedy}, no race is left." if remedy else ""
    cause = Cause.seen(STREAM_RACE, title, f"On a GPU, {title}.{way_round}{resemblance(link)}", link)
    return replace(cause, pattern=_pattern(race), remedy=remedy)


def _origin(record: Record, races: list[Race]) -> str | None:
    # A model that forgets a wait on a stream of its own also races with DeepSpeed's lines, so one race
    # between two of its own lines is enough.
    if any(race.first.is_the_models and race.second.is_the_models for race in races):
        return "your_code"
    assert record.job
    return None if record.run.hooks or record.job.prelude else "deepspeed"


def _pattern(race: Race) -> str:
    """Tells races apart, whatever the release. Those known upstream are all on the reduction stream."""
    if race.first.stream == _REDUCTION_STREAM:
        return "freed" if race.was_freed else "overwritten"
    if race.second.stream == _REDUCTION_STREAM:
        return "reduced early"
    return f"{race.first.stream} and {race.second.stream}"


def _upstream_link(race: Race, record: Record) -> str | None:
    version = record.provenance.get("deepspeed", "")
    return upstream_link(STREAM_RACE, frozenset([_pattern(race)]), version, record.settings)


# The sentences.


def _describe(race: Race) -> str:
    """Gives a clause with the buffer, and the line and stream of each use."""
    first = f"{_verb(race.first)} at {race.first}"
    if race.was_freed:
        return (
            f"{race.buffer} is {first} and freed with no record_stream or wait, so its memory may already "
            f"be written at {race.second}"
        )
    return f"{race.buffer} is {first} and {_verb(race.second)} at {race.second}, with no wait between"


def _title(race: Race) -> str:
    """Gives a shorter clause that holds no line, as lines vary with the release and the set-up."""
    if race.was_freed:
        return f"{race.buffer} is freed while {race.first.stream} may still use it"
    verb = "overwrite" if race.second.writes else "read"
    return f"{race.second.stream} may {verb} {race.buffer} before {race.first.stream} is done with it"


def _verb(use: Use) -> str:
    return "written" if use.writes else "read"


def _warn_of_larger_tensors(record: Record, oversized: Record) -> str:
    race = streams_seen_in(oversized).races[0]
    seen = streams_seen_in(record)
    # The simulation may have cut the bucket to suit its model, and the user knows the size in the config.
    bucket = seen.scaled_from.get("reduce_bucket_size", seen.bucket)
    return (
        f"But if your model has a tensor of over {bucket:,} elements, the reduce_bucket_size, this "
        f"release has a stream race: {_describe(race)}.{resemblance(_upstream_link(race, oversized))}"
    )


def _what_the_replay_showed(finding: Finding) -> str:
    agrees = finding.verdict == "agrees"
    if is_from_gpus(finding):
        matched = "In this run on CUDA it did no harm: each step matches plain PyTorch."
        return matched if agrees else finding.summary
    matched = "On a CPU, where everything runs in order, each step matches plain PyTorch."
    return f"No GPU was used to see that. {matched if agrees else finding.summary}"


def _scope(record: Record) -> str:
    seen = streams_seen_in(record)
    steps = listed_steps(list(record.steps["step"]))
    streams = joined_by_and(list(seen.uses))
    sentences = [
        f"{sum(seen.uses.values()):,} reads and writes in {steps}, on {streams}, simulated on a CPU."
    ]
    if seen.scaled_from:
        sentences.append(_describe_cut_sizes(seen))
    if record.steps["skipped"].all():
        sentences.append("No step made an update.")
    sentences.append("Each step begins with a copy of its batch that blocks, and nothing is compiled.")
    return " ".join(sentences)


def _describe_cut_sizes(seen: StreamsSeen) -> str:
    """No bucket is refilled if one holds the whole model, so the simulation makes them smaller."""
    sentence = f"To suit a model of {seen.elements:,} weights, a bucket holds {seen.bucket:,}"
    has_other_sizes = any(key != "reduce_bucket_size" for key in seen.scaled_from)
    return f"{sentence}, and ZeRO-3's other sizes were cut too." if has_other_sizes else f"{sentence}."
