"""`check` with a base: does this DeepSpeed do anything wrong that the base does not?

The *head* is the DeepSpeed that is judged, and the *base* is the one that is trusted. `check` has already
judged the head. `only_new` runs the base as far as that verdict calls for:

    The head differs or crashes   `_judge_failing_head`   Does the base have the same fault?
    The head agrees               `_judge_passing_head`   Do the two releases' own numbers part?
    The head has no verdict       `_judge_unjudged_head`  Does it break what works on the base?

So `agrees` means here that nothing is new. `gate` goes on to look for the changed lines behind what is new
or, if nothing is, for a rise in calls or memory. docs/gate.md has the whole table of verdicts.
"""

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
    checks_with_parting,
    failed_record,
    only_races,
    parted_comparison,
    parting_of,
    release_labels,
    table_of,
)
from dsrepro.analysis.judge.checks.streams import new_races, races_in
from dsrepro.analysis.origin import WORSE_BY, adds_nothing, deepspeed_frames, new_departures
from dsrepro.experiments.judges import rise_in_memory
from dsrepro.experiments.locating import locate
from dsrepro.experiments.real_size import hollow_run
from dsrepro.experiments.replaying import control, finding_without_control
from dsrepro.experiments.runs import Name, attempt, traced, train_separately
from dsrepro.experiments.switching import compare_releases, describe_release_comparison, run_checks
from dsrepro.values.finding import Explanation, Finding, Located
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

QUESTION = "Does this DeepSpeed do anything wrong that the base does not?"
# Ordinary releases add a few percent to a step's calls.
_CLEAR_RISE = 1.25


def gate(head: Finding, base: str, causes: bool) -> Located:
    """Says what is new in the head's finding, with the lines behind it. If nothing is, it compares costs."""
    (new,) = only_new({"head": head}, base, causes).values()
    if new.departs:
        on_head = failed_record(new)
        on_base = attempt(on_head.run.but(release=base))
        return _with_explanation(new, locate(on_base, on_head, parted_comparison(new)))
    if new.verdict != "agrees" or not new.records[0].finished:
        return new

    rises, uncompared = _rises_in_cost(asked_run(head).but(replay=0, resume_at=None), base)
    if not rises:
        sentence = "Neither calls nor memory rise clearly."
        if uncompared:
            sentence = f"{' and '.join(uncompared).capitalize()} could not be compared."
        return _with_explanation(replace(new, uncompared=uncompared), Explanation(sentence))
    summary = f"It trains no worse than {short_name(base)}, but costs more."
    new = replace(new, verdict="differs", summary=summary, origin="deepspeed")
    for rise in rises:
        new = _with_explanation(new, rise)
    return new


def only_new(findings: Mapping[Name, Finding], base: str, causes: bool) -> dict[Name, Located]:
    """Turns what `check` found on the head into what is new. The first record of each is the head's."""
    failing = {name: asked_run(head).but(release=base) for name, head in findings.items() if head.departs}
    base_findings = run_checks(failing, causes=False)
    # Where the head agrees, the base's own numbers are enough to begin with, so it is not replayed.
    passing = {
        name: head.records[0].run.but(release=base, replay=0)
        for name, head in findings.items()
        if head.verdict == "agrees"
    }
    base_records = train_separately(passing)

    new = {}
    for name, head in findings.items():
        if name in base_findings:
            new[name] = _judge_failing_head(head, base_findings[name], base)
        elif name in base_records:
            new[name] = _judge_passing_head(head, base_records[name], base)
        else:
            new[name] = _judge_unjudged_head(head, base, causes)
    return new


# The head differs or crashes.


def _judge_failing_head(head: Finding, on_base: Finding, base: str) -> Located:
    head_record = failed_record(head)
    base_record = failed_record(on_base)
    base_name = short_name(base)
    records = [*head.records, *on_base.records]
    if head.races:
        by_races = _judge_races(head, on_base, base)
        if by_races:
            return replace(by_races, records=records)

    base_computes_right = on_base.verdict == "agrees" or only_races(on_base)
    if base_computes_right or (on_base.verdict == "differs" and head.verdict == "crashed"):
        return _gate_finding(head, summary=f"New since {base_name}. {head.summary}", records=records)

    # What a replay measures cannot be held against a gap between the runs with a setting on and off.
    both_are_replays = not (parting_of(head) or parting_of(on_base))
    if _part_no_worse(head, on_base) or (
        both_are_replays and on_base.departs and adds_nothing(base_record, head_record)
    ):
        return replace(_shared_fault(head, head_record, base), records=records)

    if parting_of(head) and parting_of(on_base):
        summary = f"On {base_name} the runs part too, but later or by less. {head.summary}"
        return _gate_finding(head, summary=summary, records=records)
    both_differ = both_are_replays and on_base.verdict == head.verdict == "differs"
    worse_rows = new_departures(base_record, head_record) if both_differ else []
    if worse_rows:
        first = worse_rows[0]
        worse = f"the {first.quantity} at step {first.step} is over twice as far off as it ever is there"
        summary = f"{base_name} differs from plain PyTorch too, but {worse}. {head.summary}"
        return _gate_finding(head, summary=summary, records=records)
    summary = (
        f"It is not settled whether this is new. On {_release_name(head_record)}: {head.summary} "
        f"On {base_name}: {on_base.summary}"
    )
    return replace(_without_the_fault(head, "inconclusive", summary), records=records)


def _judge_races(head: Finding, on_base: Finding, base: str) -> Located | None:
    """Judges a head that has a stream race. It returns None if the head's numbers are what decides."""
    base_name = short_name(base)
    # The race may show only in the oversized model, which the base's own check need not have run.
    head_simulation = next(record for record in head.records if races_in(record))
    base_simulation = attempt(head_simulation.run.but(release=base))
    if base_simulation.finished and new_races([*on_base.races, *races_in(base_simulation)], head.races):
        lead = f"New since {base_name}."
        if on_base.departs:
            lead = f"{base_name} differs too, but a stream race is new."
        return _gate_finding(head, summary=f"{lead} {head.summary}")
    if not only_races(head):
        return None
    if not base_simulation.finished:
        lead = f"It is not settled whether this is new, as {base_name}'s streams could not be followed."
        return _gate_finding(head, verdict="inconclusive", summary=f"{lead} {head.summary}")
    return _shared_fault(head, head.records[0], base)


def _part_no_worse(head: Finding, on_base: Finding) -> bool:
    """Whether a setting changes the training on both, and on the head no earlier and not by much more."""
    head_gap = parting_of(head)
    base_gap = parting_of(on_base)
    if not (head_gap and base_gap):
        return False
    order = list(Quantity)
    head_place = (head_gap.step, order.index(head_gap.quantity))
    base_place = (base_gap.step, order.index(base_gap.quantity))
    if head_place == base_place:
        return head_gap.relative <= WORSE_BY * base_gap.relative
    return head_place > base_place


def _shared_fault(head: Finding, head_record: Record, base: str) -> Located:
    """A fault that the base has too passes the gate, but is named."""
    summary = (
        f"Nothing is new, but {short_name(base)} and {_release_name(head_record)} share a fault: {head.why}."
    )
    return _without_the_fault(head, "agrees", summary)


def _without_the_fault(head: Finding, verdict: str, summary: str) -> Located:
    """Keeps the head's checks, but drops its divergence, causes and origin, as no new fault was shown."""
    return Located(QUESTION, verdict, summary, remarks=head.remarks, checks=head.checks, ending=head.ending)


# The head agrees.


def _judge_passing_head(head: Finding, base_record: Record, base: str) -> Located:
    by_numbers = _compare_own_numbers(head, base_record, base)
    if by_numbers.departs:
        return by_numbers
    return _new_in_simulations(head, base) or by_numbers


def _compare_own_numbers(head: Finding, base_record: Record, base: str) -> Located:
    """A replay cannot see a change to code that the reference runs too, such as the MoE gate. This can."""
    head_record = head.records[0]
    if not base_record.finished:
        return _gate_finding(head, summary=f"{head.summary} The run does not finish on {short_name(base)}.")
    if not numbers_match(head_record, base_record):
        # A head that mends a fault of the base's parts from it too, so the base has to pass first.
        (on_base,) = run_checks({"": asked_run(head).but(release=base)}, causes=False).values()
        if on_base.verdict != "agrees" and not only_races(on_base):
            remark = f"{short_name(base)} does not pass, so the releases' own numbers were not compared."
            return _gate_finding(head, summary=f"{head.summary} {remark}")
    comparison = compare_releases(head_record, base_record)
    sentence = describe_release_comparison(head_record, base_record, comparison)
    if not (comparison and comparison.parting):
        return _gate_finding(head, summary=f"{head.summary} {sentence}")
    return DifferenceFinding(
        QUESTION,
        "differs",
        sentence,
        first_step=comparison.parting.step,
        table=table_of(comparison),
        records=[*head.records, base_record],
        remarks=head.remarks,
        checks=checks_with_parting(head.checks, comparison, release_labels(comparison)),
        ending=head.ending,
        origin="deepspeed",
        asked=asked_run(head),
        comparison=comparison,
        title=f"the {comparison.parting.quantity} is not the base's, and either may be the right one",
    )


def _new_in_simulations(head: Finding, base: str) -> Located | None:
    """A head that agrees may still race with a larger tensor, or crash in code that only a GPU reaches."""
    base_name = short_name(base)
    for head_record in head.records:
        if not head_record.run.streams:
            continue
        if head_record.finished and not races_in(head_record):
            continue
        base_record = attempt(head_record.run.but(release=base))
        if not base_record.finished:
            continue
        if new_races(races_in(base_record), races_in(head_record)):
            raced = races.failed(head, head_record, remedy=None)
            summary = f"New since {base_name}, for a tensor larger than a bucket. {raced.summary}"
            return _gate_finding(raced, summary=summary)
        if head_record.status == "crashed":
            summary = (
                f"With simulated streams the run finishes on {base_name}, and not on "
                f"{_release_name(head_record)}. That is a fault in code that only a GPU reaches, or a call "
                f"that dsrepro does not simulate. {head_record.error}"
            )
            return _gate_finding(
                head, verdict="inconclusive", summary=summary, traceback=head_record.traceback
            )
    return None


# The head has no verdict.


def _judge_unjudged_head(head: Finding, base: str, causes: bool) -> Located:
    """A head that fails the control gets no verdict from `check`. If the base passes it, that is a fault."""
    run = head.records[0].run
    head_control = control(run)
    if head_control.verdict == "agrees":
        return _new_wrong_precision(head, base) or _gate_finding(head)
    record = head_control.records[0]
    failure = finding_without_control(record, causes)
    # What fails while DeepSpeed is imported looks like the machine's fault, until the base runs here.
    raises_in_deepspeed = deepspeed_frames(record) and record.origin != "dsrepro" and not record.ran_out
    if not (failure.departs or raises_in_deepspeed):
        return _gate_finding(head)
    if control(run.but(release=base)).verdict != "agrees":
        return _gate_finding(head)

    simplest = "The simplest training (stage 0, SGD, fp32)"
    lead = f"{simplest} passes on {short_name(base)}, and fails on {_release_name(record)}."
    detail = failure.summary if failure.departs else (record.raised or record.error)
    return _gate_finding(
        failure, verdict="differs", summary=f"{lead} {detail}", origin="deepspeed", is_of_control=True
    )


def _new_wrong_precision(head: Finding, base: str) -> Located | None:
    """Finds a head that keeps the weights in another precision than the config's, while the base does not.

    The reference cannot follow such weights. If the base casts them, the workload is not to blame.
    """
    record = head.records[0]
    if record.status != "cannot_test" or record.origin != "dsrepro" or not record.job:
        return None
    asked = record.job.recipe.precision
    one_step = record.run.but(replay=0, steps=1, resume_at=None)
    on_head = attempt(one_step)
    on_base = attempt(one_step.but(release=base))
    if not (on_head.finished and on_base.finished and on_base.settings["precision"] == asked):
        return None
    kept = on_head.settings["precision"]
    if kept == asked:
        return None
    summary = (
        f"New since {short_name(base)}. The config asks for {asked}, and the weights are kept in {kept}."
    )
    return _gate_finding(head, verdict="differs", summary=summary, origin="deepspeed")


# Costs, and the finding.


def _rises_in_cost(run: Run, base: str) -> tuple[list[Explanation], list[str]]:
    """Returns the clear rises, and what could not be measured on both. Time is too noisy to compare."""
    explanations = []
    uncompared = []
    on_base, on_head = traced({"base": run.but(release=base), "head": run}, train_separately).values()
    if has_counts(on_base) and has_counts(on_head):
        rises = [rise for rise in counted_rises(on_base, on_head) if rise.factor >= _CLEAR_RISE]
        if rises:
            sentence = f"A step has {rises[0].amounts} on each rank, and {rises[0].culprit}."
            explanations.append(Explanation(sentence, places_of(rises)))
    else:
        uncompared.append("calls")

    with_memory_followed, _ = hollow_run(run, hollow=False, device=run.device)
    memory = rise_in_memory(with_memory_followed, base)
    if memory is None:
        uncompared.append("memory")
    elif memory.sentence:
        explanations.append(memory)
    return explanations, uncompared


def _with_explanation(finding: Located, explanation: Explanation) -> Located:
    return replace(
        finding,
        summary=f"{finding.summary} {explanation.sentence}".strip(),
        where=[*finding.where, *explanation.where],
        excerpts=[*finding.excerpts, *explanation.excerpts],
    )


def _gate_finding(finding: Finding, **changes: Any) -> Located:
    """Returns the finding as the answer to the gate's question, with all its evidence and these changes."""
    if not isinstance(finding, Located):
        finding = Located(**{field.name: getattr(finding, field.name) for field in fields(Finding)})
    return replace(finding, question=QUESTION, **changes)


def _release_name(record: Record) -> str:
    return short_name(record.run.release, record.run.python)
