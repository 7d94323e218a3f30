"""The verdict on one recording."""

from dataclasses import replace

import pandas as pd

from dsrepro.analysis.causes.suspect import Suspect
from dsrepro.analysis.judge.assessment import departures
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.watching.causes import causes_in, consistent_with
from dsrepro.analysis.watching.endings import ending_of, why_empty
from dsrepro.analysis.watching.joining import as_record
from dsrepro.analysis.watching.mistakes import Mistake, first_step_with, first_uneven, hints_in, mistakes_in
from dsrepro.contract.watched import Deed
from dsrepro.values.divergence import Divergence
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.mirrors import Mirror
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.watched import Recording, Watched

QUESTION = "Does the command train as plain PyTorch would with what it asks for?"
# What a script does to DeepSpeed's gradient, and so has to answer for.
_DEEDS: dict[Deed, str] = {
    "zeroes_gradients": "The script zeroes the gradients between micro-batches. Leave that to engine.step().",
    "overruns": (
        "The script runs more backward passes in a step than the config's accumulation, and sets no boundary."
    ),
    "bypasses_engine": (
        "The script calls neither the engine nor engine.backward, so nothing divides by the accumulation."
    ),
}
_SLIPS_IN_PLAIN_PYTORCH = {"stale gradient", "reduction"}


def judge_recording(recording: Recording) -> Finding:
    unfollowed = [
        (each["what"], each["origin"]) for own in recording.ranks.values() for each in own.unfollowed
    ]
    if recording.has_another_training:
        unfollowed.append(("a second training, or processes that did not join one group", "dsrepro"))
    if recording.could_not_write:
        unfollowed.append(("this run past a line that its recorder could not write", "machine"))
    ending = ending_of(recording)
    if recording.judged:
        record = as_record(recording)
        unfollowed += [(what, "dsrepro") for what in record.unfollowed]
        finding = _of_steps(record)
    else:
        finding = Finding(QUESTION, "cannot_test", "" if unfollowed else why_empty(recording, ending))
    if unfollowed:
        said = f"dsrepro cannot follow {', or '.join(dict.fromkeys(what for what, _ in unfollowed))}."
        if finding.verdict == "differs" or finding.non_finite:
            finding = replace(finding, summary=f"{finding.summary} {said}")
        else:
            rest = (
                " The rest shows no difference."
                if finding.records and not finding.origin
                else f" {finding.summary}"
            )
            finding = replace(
                finding, verdict="cannot_test", summary=said + rest.rstrip(), origin=unfollowed[0][1]
            )
    elif any(own.has_trained_aside for own in recording.ranks.values()):
        said = "Afterwards the script trains other weights without DeepSpeed, and that was not judged."
        finding = replace(finding, summary=f"{finding.summary} {said}")
    if not ending:
        return finding
    if ending.verdict and finding.verdict != "differs" and not finding.non_finite:
        so_far = " Until then no step departs." if finding.verdict == "agrees" else f" {finding.summary}"
        return replace(
            finding, verdict=ending.verdict, summary=ending.sentence + so_far.rstrip(), origin=ending.origin
        )
    return replace(finding, summary=f"{finding.summary} {ending.sentence}".strip())


def _of_steps(record: Watched) -> Finding:
    if record.beyond:
        lost = record.non_finite
        summary = f"dsrepro cannot follow {', or '.join(record.beyond)}."
        summary += f" {str(lost).capitalize()}. {lost.story()}" if lost else ""
        return Finding(QUESTION, "cannot_test", summary, records=[record], origin="dsrepro", non_finite=lost)
    finding = replace(judge(record), question=QUESTION, remarks=list(hints_in(record)))
    if finding.verdict == "differs":
        finding = _with_origin(_with_causes(finding, causes_in(record)), record)
    elif finding.verdict == "agrees" and (step := first_uneven(record.recording, "doubtful")):
        summary = (
            f"At step {step}, a term of the loss reads the weights directly, and DeepSpeed's hooks do "
            "not divide "
            "it by the accumulation. That matters unless the term is zero."
        )
        finding = replace(finding, verdict="inconclusive", summary=summary)
    elif not record.non_finite and record.steps["skipped"].all():
        finding = replace(finding, summary=f"{finding.summary} {_latest_overflow(record.recording)}".strip())
    return _with_mistakes(finding, mistakes_in(record), record)


def _latest_overflow(recording: Recording) -> str:
    rows = recording.steps[number := max(recording.steps)]
    traced = [(rank, row) for rank, row in enumerate(rows) if row["birth"] and row["birth"]["module"]]
    return next(
        (
            NonFinite(number, "gradient", rank, row["birth"], row["loss_scale"]).story("The latest overflow")
            for rank, row in traced
        ),
        "",
    )


def _with_causes(finding: Finding, causes: list[Cause]) -> Finding:
    divergence, kinds = finding.divergence, {cause.kind for cause in causes if cause.quantities == GRADIENT}
    if divergence and divergence.quantity == "reduced gradient or clipping" and kinds:
        divergence = replace(divergence, quantity="clipping" if kinds == {"clipping"} else "reduced gradient")
    return replace(
        finding,
        cause=" ".join(each.sentence for each in causes) or None,
        causes=causes,
        divergence=divergence,
    )


def _with_origin(finding: Finding, record: Watched) -> Finding:
    """Only what the script cannot have done is put on DeepSpeed."""
    recording, kinds = record.recording, {cause.kind for cause in finding.causes}
    if not record.run.abilities.deepspeed:
        # Without DDP or FSDP, ranks may be meant to differ.
        is_meant = not record.run.abilities.distributed and "reduction" in kinds
        if kinds and kinds <= _SLIPS_IN_PLAIN_PYTORCH and not is_meant:
            return replace(finding, origin="your_code")
        return _unjudged(finding, "what this script does between its backward pass and the end of its update")
    if departures(record)[0].quantity in GRADIENT | {"skipped step"}:
        until = finding.first_step or 0
        if (first_step_with(recording, "edits_gradients") or until + 1) <= until:
            return _unjudged(finding, "a script that changes the gradients itself")
        for deed, sentence in _DEEDS.items():
            if (first_step_with(recording, deed) or until + 1) <= until:
                # Under ZeRO, zeroing may do nothing, and the release is known to do this by itself.
                if deed == "zeroes_gradients" and any(each.upstream for each in finding.causes):
                    return replace(finding, summary=f"{finding.summary} {sentence}")
                causes = [
                    replace(each, upstream=None, sentence=f"Consistent with this: {each.what}.")
                    for each in finding.causes
                ]
                return replace(
                    _with_causes(finding, causes), summary=f"{finding.summary} {sentence}", origin="your_code"
                )
    return replace(finding, origin="deepspeed")


def _unjudged(finding: Finding, what: str) -> Finding:
    summary = f"dsrepro cannot follow {what}. {finding.summary}"
    hints = [*(cause.sentence for cause in finding.causes), *finding.remarks]
    return Finding(
        QUESTION,
        "cannot_test",
        summary,
        records=finding.records,
        remarks=hints,
        origin="dsrepro",
        non_finite=finding.non_finite,
    )


def _with_mistakes(finding: Finding, mistakes: list[Mistake], record: Watched) -> Finding:
    if not mistakes:
        return finding
    first = mistakes[0]
    said = " ".join(f"From step {each.step}, {each.what}. {each.advice}".strip() for each in mistakes)
    causes = [
        consistent_with(Suspect(each.kind, each.what, frozenset(), Mirror()), record) for each in mistakes
    ]
    if finding.verdict == "differs" and (finding.first_step or 0) <= first.step:
        return replace(_with_causes(finding, [*finding.causes, *causes]), summary=f"{finding.summary} {said}")
    rest = "" if finding.verdict == "agrees" else f" {finding.summary}"
    return replace(
        _with_causes(finding, [*causes, *finding.causes]),
        verdict="differs",
        summary=said + rest,
        first_step=first.step,
        origin=first.origin,
        divergence=Divergence(first.step, first.quantity, first.tensor, None, "", pd.DataFrame()),
    )
