"""`check` with a base: fails only on what the base does not also do."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from dsrepro.analysis import races
from dsrepro.analysis.attribution.finding import has_counts
from dsrepro.analysis.attribution.rises import counted_rises, places_of
from dsrepro.analysis.difference.comparison import Quantity, numbers_match
from dsrepro.analysis.difference.finding import (
    DifferenceFinding,
    asked_run,
    failed_record,
    only_races,
    parted_comparison,
    parting_of,
    releases_of,
    table_of,
    with_the_parting,
)
from dsrepro.analysis.judge.checks.streams import new_races, races_in
from dsrepro.analysis.origin import WORSE, adds_nothing, frames_of, new_departures
from dsrepro.experiments.judges import rise_in_memory
from dsrepro.experiments.locating import locate
from dsrepro.experiments.real_size import hollow_run
from dsrepro.experiments.replaying import control, unguarded
from dsrepro.experiments.runs import Name, attempt, traced, train_separately
from dsrepro.experiments.switching import checked, releases_compared, said_of_releases
from dsrepro.values.finding import Explanation, Finding, Located
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

QUESTION = "Does this DeepSpeed do anything wrong that the base does not?"
# Ordinary releases add a few percent to a step's calls.
CLEAR_RISE = 1.25


def gated(finding: Finding, base: str, causes: bool) -> Located:
    """Also looks for the line behind what is new and, if nothing is, for a rise in calls or memory."""
    new = only_new({"head": finding}, base, causes)["head"]
    if new.departs:
        failed = failed_record(new)
        return _explained(new, locate(attempt(failed.run.but(release=base)), failed, parted_comparison(new)))
    if new.verdict != "agrees" or not new.records[0].finished:
        return new
    risen, uncompared = _costs(asked_run(finding).but(replay=0, resume_at=None), base)
    if not risen:
        sentence = f"{' and '.join(uncompared).capitalize()} could not be compared." if uncompared else ""
        new = replace(new, uncompared=uncompared)
        return _explained(new, Explanation(sentence or "Neither calls nor memory rise clearly."))
    summary = f"It trains no worse than {short_name(base)}, but costs more."
    new = replace(new, verdict="differs", summary=summary, origin="deepspeed")
    for each in risen:
        new = _explained(new, each)
    return new


def only_new(findings: Mapping[Name, Finding], base: str, causes: bool) -> dict[Name, Located]:
    """From what `check` found on the head. The first record of each is the head's."""
    failing = {name: asked_run(each).but(release=base) for name, each in findings.items() if each.departs}
    on_base = checked(failing, causes=False)
    passing = [name for name, each in findings.items() if each.verdict == "agrees"]
    unreplayed = train_separately(
        {name: findings[name].records[0].run.but(release=base, replay=0) for name in passing}
    )
    new = {}
    for name, head in findings.items():
        if name in on_base:
            new[name] = _beside(head, on_base[name], base)
        elif name in unreplayed:
            held = _held_against(head, unreplayed[name], base)
            new[name] = held if held.departs else _new_with_streams(head, base) or held
        else:
            new[name] = _without_a_verdict(head, base, causes)
    return new


def _held_against(head: Finding, on_base: Record, base: str) -> Located:
    """The head passes. It may still have changed code that the reference runs too."""
    ours = head.records[0]
    if not on_base.finished:
        return _located(head, summary=f"{head.summary} The run does not finish on {short_name(base)}.")
    # A head that mends a fault of the base's parts from it too.
    if not numbers_match(ours, on_base):
        theirs = checked({"": asked_run(head).but(release=base)}, causes=False)[""]
        if theirs.verdict != "agrees" and not only_races(theirs):
            remark = f"{short_name(base)} does not pass, so the releases' own numbers were not compared."
            return _located(head, summary=f"{head.summary} {remark}")
    comparison = releases_compared(ours, on_base)
    sentence = said_of_releases(ours, on_base, comparison)
    if not (comparison and comparison.parting):
        return _located(head, summary=f"{head.summary} {sentence}")
    return DifferenceFinding(
        QUESTION,
        "differs",
        sentence,
        first_step=comparison.parting.step,
        table=table_of(comparison),
        records=[*head.records, on_base],
        remarks=head.remarks,
        checks=with_the_parting(head.checks, comparison, releases_of(comparison)),
        ending=head.ending,
        origin="deepspeed",
        asked=asked_run(head),
        comparison=comparison,
        title=f"the {comparison.parting.quantity} is not the base's, and either may be the right one",
    )


def _without_a_verdict(head: Finding, base: str, causes: bool) -> Located:
    """That may be because the head breaks even the control."""
    run = head.records[0].run
    if (controlled := control(run)).verdict == "agrees":
        return _in_another_precision(head, base) or _located(head)
    record = controlled.records[0]
    failure = unguarded(record, causes)
    # What fails while DeepSpeed is imported looks like the machine's fault, until the base runs here.
    raises = frames_of(record) and record.origin != "dsrepro" and not record.ran_out
    if not (failure.departs or raises) or control(run.but(release=base)).verdict != "agrees":
        return _located(head)
    simplest = "The simplest training (stage 0, SGD, fp32)"
    lead = f"{simplest} passes on {short_name(base)}, and fails on {_head(record)}."
    summary = f"{lead} {failure.summary if failure.departs else record.raised or record.error}"
    return _located(failure, verdict="differs", summary=summary, origin="deepspeed", is_of_control=True)


def _in_another_precision(head: Finding, base: str) -> Located | None:
    """The reference cannot follow such weights. If the base casts them, the workload is not to blame."""
    record = head.records[0]
    if record.status != "cannot_test" or record.origin != "dsrepro" or not record.job:
        return None
    run, asked = record.run.but(replay=0, steps=1, resume_at=None), record.job.recipe.precision
    ours, theirs = attempt(run), attempt(run.but(release=base))
    if not (ours.finished and theirs.finished and theirs.settings["precision"] == asked):
        return None
    if (kept := ours.settings["precision"]) == asked:
        return None
    summary = (
        f"New since {short_name(base)}. The config asks for {asked}, and the weights are kept in {kept}."
    )
    return _located(head, verdict="differs", summary=summary, origin="deepspeed")


def _beside(head: Finding, other: Finding, base: str) -> Located:
    """The head differs or crashes."""
    ours = failed_record(head)
    theirs = failed_record(other)
    name = short_name(base)
    records = [*head.records, *other.records]
    heads: dict[str, Any] = {"remarks": head.remarks, "checks": head.checks, "ending": head.ending}
    if head.races and (settled := _beside_a_race(head, other, base)):
        return replace(settled, records=records)
    is_right_there = other.verdict == "agrees" or only_races(other)
    if is_right_there or (other.verdict == "differs" and head.verdict == "crashed"):
        return _located(head, summary=f"New since {name}. {head.summary}", records=records)
    # What a replay measures cannot be held against a gap between two runs.
    is_replayed = not (parting_of(head) or parting_of(other))
    if _part_alike(head, other) or (is_replayed and other.departs and adds_nothing(theirs, ours)):
        summary = f"Nothing is new, but {name} and {_head(ours)} share a fault: {head.why}."
        return Located(QUESTION, "agrees", summary, records=records, **heads)
    if parting_of(head) and parting_of(other):
        summary = f"On {name} the runs part too, but later or by less. {head.summary}"
        return _located(head, summary=summary, records=records)
    both_differ = is_replayed and other.verdict == head.verdict == "differs"
    if both_differ and (rows := new_departures(theirs, ours)):
        worse = f"the {rows[0].quantity} at step {rows[0].step} is over twice as far off as it ever is there"
        summary = f"{name} differs from plain PyTorch too, but {worse}. {head.summary}"
        return _located(head, summary=summary, records=records)
    summary = (
        f"It is not settled whether this is new. On {_head(ours)}: {head.summary} On {name}: {other.summary}"
    )
    return Located(QUESTION, "inconclusive", summary, records=records, **heads)


def _beside_a_race(head: Finding, other: Finding, base: str) -> Located | None:
    """The head has a stream race. This gives None if its numbers are what decides."""
    name = short_name(base)
    # The race may show only in a second model, which the base's own check need not have run.
    ours = next(record for record in head.records if races_in(record))
    theirs = attempt(ours.run.but(release=base))
    was_followed = theirs.finished
    if was_followed and new_races([*other.races, *races_in(theirs)], head.races):
        lead = f"{name} differs too, but a stream race is new." if other.departs else f"New since {name}."
        return _located(head, summary=f"{lead} {head.summary}")
    if not only_races(head):
        return None
    if not was_followed:
        lead = f"It is not settled whether this is new, as {name}'s streams could not be followed."
        return _located(head, verdict="inconclusive", summary=f"{lead} {head.summary}")
    summary = f"Nothing is new, but {name} and {_head(head.records[0])} share a fault: {head.why}."
    return Located(QUESTION, "agrees", summary, remarks=head.remarks, checks=head.checks, ending=head.ending)


def _new_with_streams(head: Finding, base: str) -> Located | None:
    """The head agrees. But it may crash in code that only a GPU reaches, or race with a larger tensor."""
    name = short_name(base)
    for ours in head.records:
        if not ours.run.streams or (ours.finished and not races_in(ours)):
            continue
        theirs = attempt(ours.run.but(release=base))
        if theirs.finished and new_races(races_in(theirs), races_in(ours)):
            raced = races.failed(head, ours, remedy=None)
            return _located(
                raced, summary=f"New since {name}, for a tensor larger than a bucket. {raced.summary}"
            )
        if theirs.finished and ours.status == "crashed":
            summary = (
                f"With simulated streams the run finishes on {name}, and not on {_head(ours)}. That is a "
                "fault in code that only a GPU reaches, or a call that dsrepro does not simulate. "
                f"{ours.error}"
            )
            return _located(head, verdict="inconclusive", summary=summary, traceback=ours.traceback)
    return None


def _part_alike(head: Finding, base: Finding) -> bool:
    """Does a setting change the training on both, and on the head no earlier and by no more?"""
    ours = parting_of(head)
    theirs = parting_of(base)
    if not (ours and theirs):
        return False
    order = list(Quantity)
    our_place = (ours.step, order.index(ours.quantity))
    their_place = (theirs.step, order.index(theirs.quantity))
    return our_place > their_place or (our_place == their_place and ours.relative <= WORSE * theirs.relative)


def _costs(run: Run, base: str) -> tuple[list[Explanation], list[str]]:
    """The clear rises, and what could not be measured on both."""
    risen, uncompared = [], []
    before, after = traced({"base": run.but(release=base), "head": run}, train_separately).values()
    if not (has_counts(before) and has_counts(after)):
        uncompared.append("calls")
    elif rises := [each for each in counted_rises(before, after) if each.factor >= CLEAR_RISE]:
        first = rises[0]
        sentence = f"A step has {first.amounts} on each rank, and {first.culprit}."
        risen.append(Explanation(sentence, places_of(rises)))
    followed, _ = hollow_run(run, hollow=False, device=run.device)
    memory = rise_in_memory(followed, base)
    if memory is None:
        uncompared.append("memory")
    elif memory.sentence:
        risen.append(memory)
    return risen, uncompared


def _explained(finding: Located, explanation: Explanation) -> Located:
    return replace(
        finding,
        summary=f"{finding.summary} {explanation.sentence}".strip(),
        where=[*finding.where, *explanation.where],
        excerpts=[*finding.excerpts, *explanation.excerpts],
    )


def _located(finding: Finding, **changes: Any) -> Located:
    if isinstance(finding, Located):
        return replace(finding, question=QUESTION, **changes)
    same = {each.name: getattr(finding, each.name) for each in fields(Finding)}
    return replace(Located(**same), question=QUESTION, **changes)


def _head(record: Record) -> str:
    return short_name(record.run.release, record.run.python)
