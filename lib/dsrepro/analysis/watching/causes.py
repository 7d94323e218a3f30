"""Which faults would explain a difference in a watched run?

For our own loop, `analysis/causes` tests each suspect by training again. A script cannot be run again, so
here its one recording is judged again instead, with the suspect's *mirror*, which makes the judge expect that
fault. A suspect is kept if the difference then goes. That is weaker than an experiment, so each cause is
worded "consistent with". Some faults need no fitting, as the recorder has seen them directly: `SEEN_CAUSES`.

`verdict.py` calls `causes_in` for a run that differs.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from dsrepro.analysis.causes import gradient, schedule, update
from dsrepro.analysis.causes.accounting import GradientAccount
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


class SeenCause(NamedTuple):
    """The kind of cause that a departing quantity stands for by itself, and whose fault that is."""

    kind: str
    origin: str | None


# These quantities are seen and not fitted, so each is its own cause.
SEEN_CAUSES = {
    "same samples": SeenCause("samples", "your_code"),
    "no labels": SeenCause("labels", "your_code"),
    "evaluation mode": SeenCause("evaluation mode", "your_code"),
    "stale copy": SeenCause("stale copy", None),
    "scheduler steps": SeenCause("learning rate", "your_code"),
    "weights unlike masters": SeenCause("master weights", "your_code"),
    "unheld weights": SeenCause("frozen weights", "your_code"),
    "dropped weights": SeenCause("frozen weights", "deepspeed"),
    "other boundary": SeenCause("boundary", "your_code"),
    "no accumulation": SeenCause("boundary", "your_code"),
    "uneven scaling": SeenCause("second pass", "deepspeed"),
    "nested scaling": SeenCause("dependent outputs", "deepspeed"),
}
# The time that fitting takes grows with the square of the segments, so a run with more is not fitted.
_MOST_SEGMENTS = 5000


def causes_in(assessment: Assessment) -> list[Cause]:
    """Returns the causes that were seen directly, and then those that were fitted."""
    # Going backwards leaves each quantity with its earliest row.
    slips = {row.quantity: row for row in reversed(assessment.departures) if row.quantity in SEEN_CAUSES}
    seen = [
        Suspect(SEEN_CAUSES[row.quantity].kind, describe(row), quantities=frozenset(), mirror=Mirror())
        for row in reversed(slips.values())
    ]
    suspects = [*seen, *update.skip_suspects(assessment), *_fit_suspects(assessment)]
    return [_as_cause(suspect, assessment.joined) for suspect in suspects]


def known_issue(recording: Recording, kind: str, tags: frozenset[str]) -> str | None:
    """Returns a link to the upstream issue that such a fault resembles, given the release and settings."""
    if not recording.headers or not recording.script:
        return None
    first_header = recording.headers[0]
    settings = first_header["settings"] | {
        "precision": precision_of(*first_header["types"].values()),
        "pipeline stages": len({header["stage"] for header in recording.headers}),
    }
    return upstream_link(kind, tags, recording.script["provenance"].get("deepspeed", ""), settings)


def _as_cause(suspect: Suspect, run: JoinedRun) -> Cause:
    link = known_issue(run.recording, suspect.kind, suspect.tags)
    return Cause(
        suspect.kind,
        suspect.what,
        sentence=f"Consistent with this: {suspect.what}.{resemblance(link)}",
        shown_both_ways=False,
        upstream=link,
        quantities=suspect.quantities,
        mirror=suspect.mirror,
    )


def _fit_suspects(assessment: Assessment) -> list[Suspect]:
    """Judges the recording again under each suspect in turn, and keeps those that remove a difference."""
    run = assessment.joined
    if len(run.layout) > _MOST_SEGMENTS:
        return []
    last_step = last_step_to_fit(assessment)

    def judge_again(tried: Assessment, suspect: Suspect) -> Assessment:
        # A mirror that is a hook would need a second model, so it changes nothing here.
        if not isinstance(suspect.mirror, Mirror):
            return tried
        return assess_run(run, [*tried.mirrors, suspect.mirror], last_step)

    accepted, remainder = peel(assess_run(run, [], last_step), _suspects, judge_again, lambda tried: tried)
    # One that was read back from the engine's state stands even if its quantities go on departing.
    return [
        suspect for suspect in accepted if suspect.read_back or not remainder.departing & suspect.quantities
    ]


def _suspects(assessment: Assessment) -> Iterator[Suspect]:
    departing = assessment.departing
    if departing & GRADIENT:
        yield from _gradient_suspects(assessment)
    # A wrong learning rate makes the update wrong too, so the optimizer is suspected only without one.
    if "learning rate" in departing:
        for suspect in schedule.suspects(assessment):
            yield replace(suspect, mirror=Scheduled.AS_APPLIED)
    elif departing & UPDATE:
        yield from _update_suspects(assessment)


def _gradient_suspects(assessment: Assessment) -> Iterator[Suspect]:
    account = GradientAccount.of(assessment)
    clipping_suspects = list(gradient.clipping_suspects(account, None)) if account else []
    # With the right norm before clipping, whatever is wrong came after it, so clipping is tried first.
    has_right_norm = (
        assessment.steps_of("norm before clipping") and "norm before clipping" not in assessment.departing
    )
    if has_right_norm:
        yield from clipping_suspects
    yield from _weighting_suspects(assessment)
    if not has_right_norm:
        yield from clipping_suspects


def _weighting_suspects(assessment: Assessment) -> Iterator[Suspect]:
    """Fits the first wrong gradient as a weighted sum of each rank's and micro-batch's own."""
    steps, _ = affected_steps(assessment, GRADIENT)
    for clipping_factor in _likely_clipping_factors(assessment):
        account = GradientAccount.of(assessment, clipping_factor)
        if not account:
            continue
        fit = account.fit() or account.guess()
        if not fit:
            continue
        for suspect in gradient.weighting_suspects(account, fit):
            if isinstance(suspect.mirror, Mirror):
                yield suspect
            else:
                # There is no second model to hook, so the judge is given the fitted weights themselves.
                yield replace(suspect, mirror=Weighted((), fit.weights, steps))


def _likely_clipping_factors(assessment: Assessment) -> list[float]:
    """A script's clipping cannot be turned off, so it is undone by the norm that the engine itself took."""
    assert assessment.wrong_gradient
    limit = assessment.joined.setup.recipe.clipping
    norm = assessment.wrong_gradient.step.rows[0]["grad_norm"]
    if not limit:
        return [1]
    if not norm:
        return []
    factor = min(1, limit / (norm + 1e-6))
    # A norm that is wrong itself may not be the one that was clipped by, so no clipping is tried too.
    return list(dict.fromkeys([factor, 1]))


def _update_suspects(assessment: Assessment) -> Iterator[Suspect]:
    """No second model can update unused weights here, so that cause counts only where they depart most."""
    script = assessment.joined.recording.script
    first = assessment.wrong_updates[0] if assessment.wrong_updates else None
    ignores_unused = False
    if first and first.unreached and not _departs_most_where_unused(assessment):
        if not first.elements:
            return
        ignores_unused = True
        # Only the first wrong update is kept. In later ones, the unused tensors' counts of steps are off too.
        assessment = replace(assessment, wrong_updates=[replace(first, unreached=[])])
    for suspect in update.optimizer_suspects(assessment):
        if suspect.kind == "step count" and script and script["early_steps"] == 1:
            # The early step was seen, so it holds although the unused weights go on departing.
            yield replace(suspect, kind="early step", what=COUNTED_EARLY_STEP, read_back=ignores_unused)
        else:
            yield replace(suspect, read_back=suspect.kind == "unused parameter")


def _departs_most_where_unused(assessment: Assessment) -> bool:
    """Whether the worst tensor of the first wrong update had gone without a gradient in some step by then."""
    run = assessment.joined
    first = next(row for row in assessment.departures if row.quantity in UPDATE)
    tensor = run.names.index(first.tensor)
    steps_so_far = takewhile(lambda step: step.number <= first.step, run.steps())
    return any(not step.taps.reached[tensor] for step in steps_so_far)
