"""Names causes from one recording. Each is a way of judging it again, under which the difference goes."""

from collections.abc import Iterator
from dataclasses import replace

from dsrepro.analysis.causes import clipping, optimizer, schedule, weighting
from dsrepro.analysis.causes.accounting import Account
from dsrepro.analysis.causes.explain import STEPS_TO_CONFIRM, peel
from dsrepro.analysis.causes.known import upstream_link
from dsrepro.analysis.causes.state import COUNTED_EARLY_STEP
from dsrepro.analysis.causes.suspect import Suspect, Train, affected_steps
from dsrepro.analysis.judge.assessment import assess, departing, departures
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.values.finding import Cause, resemblance
from dsrepro.values.mirrors import Mirror, Scheduled, Weighted
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.values.watched import Watched

# Fitting takes time by the square of this.
MOST_SEGMENTS = 5000


def causes_in(record: Watched) -> list[Cause]:
    recorded = assess(record).recorded
    if not recorded or len(recorded.layout) > MOST_SEGMENTS:
        return []
    firsts = {row.quantity: row.step for row in reversed(departures(record))}
    start = _up_to(record, max(firsts.values()) + STEPS_TO_CONFIRM)

    def judged_again(run: Run) -> Record:
        mirrors = [each for each in run.reference_hooks if isinstance(each, Mirror)]
        if run.but(reference_hooks=[]) != start.run:
            return Record(run, "cannot_test")
        return replace(start, run=run.but(reference_hooks=mirrors))

    accepted, last = peel(start, judged_again, _suspects)
    return [
        consistent_with(each, record)
        for each in accepted
        if each.read_back or not departing(last) & each.quantities
    ]


def consistent_with(suspect: Suspect, record: Record) -> Cause:
    link = upstream_link(suspect.kind, suspect.tags, record)
    sentence = f"Consistent with this: {suspect.what}.{resemblance(link)}"
    return Cause(suspect.kind, suspect.what, sentence, False, link, suspect.quantities, suspect.mirror)


def _up_to(record: Watched, steps: int) -> Watched:
    raw = [
        own | {"recording": own["recording"] | {"steps": own["recording"]["steps"][:steps]}}
        for own in record.raw
    ]
    return replace(record, raw=raw, run=record.run.but(steps=len(raw[0]["recording"]["steps"])))


def _suspects(record: Record, train: Train) -> Iterator[Suspect]:
    found = departing(record)
    if found & GRADIENT:
        yield from _of_gradient(record, train)
    if "learning rate" in found:
        yield from (replace(each, mirror=Scheduled.AS_APPLIED) for each in schedule.suspects(record))
    elif found & UPDATE:
        for each in optimizer.suspects(record):
            if each.kind == "step count" and record.settings["optimizer steps before training"] == 1:
                yield replace(each, kind="early step", what=COUNTED_EARLY_STEP)
            else:
                yield replace(each, read_back=each.kind == "unused parameter")


def _of_gradient(record: Record, train: Train) -> Iterator[Suspect]:
    """Clipping is undone by the norm that the engine itself took."""
    assessment = assess(record)
    assert assessment.recorded and assessment.wrong_gradient
    limit, norm = (
        assessment.recorded.testimony["clipping"],
        assessment.wrong_gradient.step.ranks[0]["grad_norm"],
    )
    factor = min(1, limit / (norm + 1e-6)) if limit and norm else 1
    # With the right norm, whatever is wrong came after it.
    is_in_clipping = bool(limit and norm) and _has_the_right_norm(record)
    if is_in_clipping and (account := Account.of(record)):
        yield from clipping.suspects(record, account, train)
    # A norm that is wrong itself may not be the one that was clipped by.
    for undone in dict.fromkeys([factor, 1]) if norm or not limit else ():
        if (account := Account.of(record, undone)) and (fit := account.fit()):
            steps = affected_steps(record, GRADIENT)[0]
            for each in weighting.suspects(record, account, fit):
                yield (
                    each
                    if isinstance(each.mirror, Mirror)
                    else replace(each, mirror=Weighted((), fit.weights, steps))
                )
    if not is_in_clipping and (account := Account.of(record)):
        yield from clipping.suspects(record, account, train)


def _has_the_right_norm(record: Record) -> bool:
    return any(
        row.quantity == "norm before clipping" for row in assess(record).rows
    ) and "norm before clipping" not in departing(record)
