"""Names causes from one recording. Each is a way of judging it again, under which the difference goes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from dsrepro.analysis.causes import gradient, schedule, update
from dsrepro.analysis.causes.accounting import Account
from dsrepro.analysis.causes.explain import last_step_to_fit, peel
from dsrepro.analysis.causes.known import upstream_link
from dsrepro.analysis.causes.state import COUNTED_EARLY_STEP
from dsrepro.analysis.causes.suspect import Suspect, affected_steps
from dsrepro.analysis.judge.assessment import Assessment, assess_run
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.analysis.judge.setup import precision_of
from dsrepro.analysis.judge.wording import describe
from dsrepro.values.finding import Cause, resemblance
from dsrepro.values.mirrors import Mirror, Scheduled, Weighted
from dsrepro.values.recording import Recording

# Fitting takes time by the square of this.
MOST_SEGMENTS = 5000
# These quantities are seen and not fitted, so each is its own cause. They have a kind and an origin.
SEEN: dict[str, tuple[str, str | None]] = {
    "same samples": ("samples", "your_code"),
    "no labels": ("labels", "your_code"),
    "evaluation mode": ("evaluation mode", "your_code"),
    "stale copy": ("stale copy", None),
    "scheduler steps": ("learning rate", "your_code"),
    "weights unlike masters": ("master weights", "your_code"),
    "unheld weights": ("frozen weights", "your_code"),
    "dropped weights": ("frozen weights", "deepspeed"),
    "other boundary": ("boundary", "your_code"),
    "no accumulation": ("boundary", "your_code"),
    "uneven scaling": ("second pass", "deepspeed"),
    "nested scaling": ("dependent outputs", "deepspeed"),
}


def causes_in(assessment: Assessment) -> list[Cause]:
    firsts = {row.quantity: row for row in reversed(assessment.departures) if row.quantity in SEEN}
    seen = [
        Suspect(SEEN[quantity][0], describe(row), frozenset(), Mirror()) for quantity, row in firsts.items()
    ]
    suspects = [*reversed(seen), *update.skip_suspects(assessment), *_fitted(assessment)]
    return [_consistent_with(each, assessment.joined) for each in suspects]


def _fitted(assessment: Assessment) -> list[Suspect]:
    run = assessment.joined
    if len(run.layout) > MOST_SEGMENTS:
        return []
    last_step = last_step_to_fit(assessment)

    def mirrored(tried: Assessment, suspect: Suspect) -> Assessment:
        # A mirror that is a hook would need a second model, so it changes nothing here.
        if not isinstance(suspect.mirror, Mirror):
            return tried
        return assess_run(run, [*tried.mirrors, suspect.mirror], last_step)

    accepted, last = peel(assess_run(run, [], last_step), _suspects, mirrored, lambda tried: tried)
    return [each for each in accepted if each.read_back or not last.departing & each.quantities]


def _consistent_with(suspect: Suspect, run: JoinedRun) -> Cause:
    link = link_for(run.recording, suspect.kind, suspect.tags)
    sentence = f"Consistent with this: {suspect.what}.{resemblance(link)}"
    return Cause(suspect.kind, suspect.what, sentence, False, link, suspect.quantities, suspect.mirror)


def link_for(recording: Recording, kind: str, tags: frozenset[str]) -> str | None:
    if not recording.headers or not recording.script:
        return None
    header = recording.headers[0]
    settings = header["settings"] | {
        "precision": precision_of(*header["types"].values()),
        "pipeline stages": len({each["stage"] for each in recording.headers}),
    }
    return upstream_link(kind, tags, recording.script["provenance"].get("deepspeed", ""), settings)


def _suspects(assessment: Assessment) -> Iterator[Suspect]:
    found = assessment.departing
    if found & GRADIENT:
        yield from _of_gradient(assessment)
    if "learning rate" in found:
        yield from (replace(each, mirror=Scheduled.AS_APPLIED) for each in schedule.suspects(assessment))
    elif found & UPDATE:
        yield from _of_update(assessment)


def _of_update(assessment: Assessment) -> Iterator[Suspect]:
    """No second model can update unused weights, so that cause counts only where they depart most."""
    script = assessment.joined.recording.script
    wrong = assessment.wrong_updates
    has_unused_aside = bool(wrong and wrong[0].unreached) and not _departs_most_where_unused(assessment)
    if has_unused_aside:
        if not wrong[0].elements:
            return
        # In later steps, the counts of the tensors that were unused are off too.
        assessment = replace(assessment, wrong_updates=[replace(wrong[0], unreached=[])])
    for each in update.optimizer_suspects(assessment):
        if each.kind == "step count" and script and script["early_steps"] == 1:
            # The early step was seen, so it holds although the unused weights go on departing.
            yield replace(each, kind="early step", what=COUNTED_EARLY_STEP, read_back=has_unused_aside)
        else:
            yield replace(each, read_back=each.kind == "unused parameter")


def _departs_most_where_unused(assessment: Assessment) -> bool:
    run = assessment.joined
    first = next(row for row in assessment.departures if row.quantity in UPDATE)
    tensor = run.names.index(first.tensor)
    so_far = takewhile(lambda step: step.number <= first.step, run.steps())
    return any(not step.taps.reached[tensor] for step in so_far)


def _of_gradient(assessment: Assessment) -> Iterator[Suspect]:
    """Clipping cannot be turned off, so it is undone by the norm that the engine itself took."""
    assert assessment.wrong_gradient
    limit = assessment.joined.setup.recipe.clipping
    norm = assessment.wrong_gradient.step.rows[0]["grad_norm"]
    as_given = Account.of(assessment)
    of_clipping = list(gradient.clipping_suspects(as_given, None)) if as_given else []
    # With the right norm, whatever is wrong came after it.
    has_right_norm = (
        assessment.steps_of("norm before clipping") and "norm before clipping" not in assessment.departing
    )
    if has_right_norm:
        yield from of_clipping

    steps, _ = affected_steps(assessment, GRADIENT)
    clipped_by = min(1, limit / (norm + 1e-6)) if limit and norm else 1
    # A norm that is wrong itself may not be the one that was clipped by.
    for undone in dict.fromkeys([clipped_by, 1]) if norm or not limit else ():
        account = Account.of(assessment, undone)
        fit = account and (account.fit() or account.guess())
        for each in gradient.weighting_suspects(account, fit) if account and fit else ():
            assert fit
            yield (
                each
                if isinstance(each.mirror, Mirror)
                else replace(each, mirror=Weighted((), fit.weights, steps))
            )
    if not has_right_norm:
        yield from of_clipping
