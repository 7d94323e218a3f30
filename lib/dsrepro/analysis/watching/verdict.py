"""The verdict on a watched command: the checks' own, with whose fault it is and how the command ended."""

from dataclasses import replace
from itertools import pairwise

from dsrepro.analysis.judge import wording, wording_raising, wording_ranks
from dsrepro.analysis.judge.assessment import Assessment, assess_run
from dsrepro.analysis.judge.checks import collectives, ending, gradient, raising
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.measurement import CHECK_OF, GRADIENT, SKIPPED_STATE, STAGES, UPDATE
from dsrepro.analysis.judge.verdict import (
    unmade,
    verdict_on,
    with_caveats,
    with_collectives,
    with_ending,
    with_non_finite,
)
from dsrepro.analysis.watching.causes import SEEN, causes_in
from dsrepro.analysis.watching.doubts import with_doubts
from dsrepro.analysis.watching.with_files import of_refusal, with_loading, with_refusal, with_saving
from dsrepro.contract.journal import Stall
from dsrepro.contract.recording import Action
from dsrepro.system.wording import counted
from dsrepro.values.checks import Check, RankEnding, Result, with_check
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.recording import Journal, Recording
from dsrepro.values.watched import QUESTION

# MERGED: (was several.py) Makes one finding of those on several optimizers, each of which was judged as a
# MERGED: run of its own.


_WORST_FIRST = ("differs", "inconclusive", "cannot_test", "agrees")
# A run only agrees if these passed for every optimizer. Another check need not apply to each.
_NEEDED_OF_EACH = ("gradient", "update")
_LONGEST_NAME = 60


def as_one(findings: dict[Recording, Finding]) -> Finding:
    """The worst leads, and of two alike the one whose optimizer came first."""
    labelled = {
        _label(number, recording): each for number, (recording, each) in enumerate(findings.items(), 1)
    }
    label = min(labelled, key=lambda label: _WORST_FIRST.index(labelled[label].verdict))
    worst = labelled[label]
    all_of_them = counted(len(labelled), "optimizer")
    if worst.verdict == "agrees":
        lead = f"Each of the script's {all_of_them} was judged by itself, and agrees. This is of {label}."
    else:
        lead = f"The script has {all_of_them}, and this is of {label}."
    checks = [_check(check, labelled) for check in worst.checks]
    remarks = [remark for each in labelled.values() for remark in each.remarks]
    # What an agreement says beside that, as of a reset, would otherwise be lost.
    remarks += [f"Of {other}: {each.summary}" for other, each in labelled.items() if other != label]
    return replace(
        worst, summary=f"{lead} {worst.summary}", checks=checks, remarks=list(dict.fromkeys(remarks))
    )


def _label(number: int, recording: Recording) -> str:
    header = next((own.header for own in recording.ranks.values() if own.header), None)
    if not header:
        return f"optimizer {number}"
    first_tensor = next(iter(header["sizes"]))[:_LONGEST_NAME]
    return f"optimizer {number} ({header['settings'].get('optimizer')}, with {first_tensor})"


def _check(leading: Check, labelled: dict[str, Finding]) -> Check:
    own = {
        label: check
        for label, each in labelled.items()
        for check in each.checks
        if check.name == leading.name
    }
    order: tuple[Result, ...] = (
        ("failed", "not_run", "passed") if leading.name in _NEEDED_OF_EACH else ("failed", "passed")
    )
    for result in order:
        scopes = [f"Of {label}: {check.scope}" for label, check in own.items() if check.result == result]
        if scopes:
            return replace(leading, result=result, scope=" ".join(scopes))
    return leading


# MERGED: (was verdict.py) The verdict on a watched command: the checks' own, with whose fault it is and how
# MERGED: the command ended.


# A script that does one of these to DeepSpeed's gradient has to answer for it.
_ACTIONS: dict[Action, str] = {
    "zeroes_gradients": "The script zeroes the gradients between micro-batches. Leave that to engine.step().",
    "overruns": (
        "The script runs more backward passes in a step than the config's accumulation, and sets no boundary."
    ),
    "bypasses_engine": (
        "The script calls neither the engine nor engine.backward, so nothing divides by the accumulation."
    ),
}
_MAY_BE_THE_SCRIPT = (
    "The script hooks its optimizer or changes weights within a step, which may be the cause."
)
_BYPASSES_DDP = (
    "The script goes round DDP's wrapper and calls the model itself, so gradients are not averaged over the "
    "ranks. Call the wrapped model."
)
_ERRORS_OF_GLOO = (ending.Kind.ABORTED, ending.Kind.RANK_ABORTED, ending.Kind.LOST_TOUCH)
_SLIPS_IN_PLAIN_PYTORCH = {"stale gradient", "reduction"}


def judge_recording(recording: Recording, run: JoinedRun | None) -> Finding:
    """`run` is None if no step is whole."""
    ended = ending.of_command(recording)
    ranks = [own for each in [recording, *recording.of_other_optimizers] for own in each.ranks.values()]
    unfollowed = {each["what"]: each["origin"] for own in ranks for each in own.unfollowed}
    if recording.has_another_training:
        unfollowed["a second training, or processes that did not join one group"] = "dsrepro"
    if recording.could_not_write:
        unfollowed["this run past a line that its recorder could not write"] = "machine"
    runs = {recording: run} | {
        each: JoinedRun(each) if 1 in each.steps else None for each in recording.of_other_optimizers
    }
    if any(runs.values()):
        findings = {each: _of_steps(own) for each, own in runs.items() if own}
        for each, own in runs.items():
            obstacles = (
                _obstacles(own, findings[each], bool(unfollowed)) if own else [wording.NO_STEP_OF_ANOTHER]
            )
            unfollowed |= dict.fromkeys(obstacles, "dsrepro")
        finding = as_one(findings) if len(findings) > 1 else next(iter(findings.values()))
    elif any(own.has_idled for own in recording.ranks.values()) and not unfollowed:
        cause = Cause.seen("frozen weights", "nothing trains", "Nothing trains.")
        checks = with_check(unmade(wording.NO_STEP), Check("update", "failed", "No weight has a gradient."))
        finding = Finding(
            QUESTION, "differs", wording.NOTHING_TRAINS, 1, causes=[cause], origin="your_code", checks=checks
        )
    else:
        finding = Finding(QUESTION, "cannot_test", "" if unfollowed else wording.why_empty(recording, ended))

    if unfollowed:
        finding = _with_unfollowed(finding, list(unfollowed), next(iter(unfollowed.values())))
    elif any(own.has_trained_aside for own in recording.ranks.values()):
        finding = _adding(
            finding, "Afterwards the script trains other weights without DeepSpeed, and that was not judged."
        )
    finding = replace(finding, checks=finding.checks or unmade(wording.NO_STEP))
    finding = with_saving(with_loading(finding, recording), recording)
    finding = _with_end(finding, recording, ended)
    for own in filter(None, runs.values()):
        finding = with_doubts(finding, own)
    return finding


def _obstacles(run: JoinedRun, finding: Finding, is_explained: bool) -> list[str]:
    obstacles = [] if run.is_whole or is_explained else ["ranks that do not hold one model between them"]
    is_unchecked = any(check.name == "update" and check.result == "not_run" for check in finding.checks)
    if run.setup.is_fitted and is_unchecked:
        obstacles.append(wording.NO_DESCENT)
    return [*obstacles, *run.setup.beyond, *run.setup.unfollowed]


def _with_end(finding: Finding, recording: Recording, ended: ending.Ending) -> Finding:
    assert recording.manifest
    stall = ending.stall_of(recording)
    compared = collectives.compare(recording.journals, stall, bool(recording.manifest.get("signals")))
    parting = compared.parting
    explained = None
    # Where the ranks have parted, an error is only the effect of that.
    refusal = None if parting else ended.refusal
    if ended.scene and not parting and not refusal:
        explained = raising.explain(ended.scene, recording.journals.get(ended.ranks[0], Journal()))
    # The recorder may have seen the script's mistake before DeepSpeed raised an error over it.
    is_scripts = bool(ended.scene) and (finding.verdict, finding.origin) == ("cannot_test", "your_code")
    origin = "your_code" if is_scripts else ended.origin
    said = wording.of_ending(ended, bool(explained or refusal or is_scripts or (parting and parting.reason)))
    if refusal:
        said += f" {of_refusal(refusal)}"
    if ended.scene:
        said += f" {wording_raising.of_error(ended.scene, explained)}"
    if ended.kind in _ERRORS_OF_GLOO and not parting:
        said = f"{said} {wording_ranks.of_absent(ending.absent_ranks(recording))}".strip()
    if stall and not parting:
        said += f" {wording_ranks.of_stall(stall)}"
    if parting and parting.group.backend == "gloo" and ended.kind in _ERRORS_OF_GLOO:
        said += f" {wording_ranks.ON_NCCL}"
    if ended.verdict and finding.verdict != "differs" and not finding.non_finite:
        so_far = "Until then no step departs." if finding.verdict == "agrees" else finding.summary
        finding = replace(finding, verdict=ended.verdict, summary=f"{said} {so_far}".strip(), origin=origin)
        if explained:
            finding = _with_cause_of_error(finding, explained)
        elif refusal:
            finding = with_refusal(finding, refusal)
    elif explained or refusal:
        # The error is what the reader came for, though the verdict is that of the earlier step.
        finding = replace(finding, summary=f"{said} Apart from that: {finding.summary}")
    elif ended.kind not in (ending.Kind.FINISHED, ending.Kind.TOOK_ITS_STEPS):
        finding = _adding(finding, said)
    finding = with_collectives(finding, compared, said if ended.verdict else None)

    ranks = [_placed(each, recording, stall) for each in ending.of_ranks(recording, ended)]
    pauses = list(map(wording_ranks.of_pause, recording.manifest.get("pauses", [])))
    last = Check("ending", ended.result, said) if ranks else Check("ending", "not_run", wording.NO_STEP)
    return with_ending(replace(finding, ending=ranks, remarks=[*finding.remarks, *pauses]), last)


def _with_cause_of_error(finding: Finding, explained: raising.ExplainedError) -> Finding:
    clause = wording_raising.cause_of(explained)[0]
    cause = Cause.seen(explained.reason.value, clause, f"The cause is that {clause}.")
    return replace(finding, verdict="crashed", cause=cause.sentence, causes=[cause], origin=explained.origin)


def _placed(rank: RankEnding, recording: Recording, stall: Stall | None) -> RankEnding:
    if rank.how in ("finished", "stopped"):
        return rank
    issued = recording.journals.get(rank.rank, Journal()).collectives
    if issued:
        last = issued[-1]
        rank = replace(rank, collective=wording_ranks.of_collective(last), calls=list(last.site.calls))
    raised = recording.ranks[rank.rank].raised if rank.rank in recording.ranks else []
    if raised and "scene" in raised[0]:
        rank = replace(rank, calls=raised[0]["scene"]["calls"])
    pulse = stall["pulses"].get(str(rank.rank)) if stall else None
    return replace(rank, calls=pulse["calls"]) if pulse else rank


def tell_of_stall(stall: Stall, journals: dict[int, Journal]) -> str:
    """This is what `watch` says at once, while the command is still there."""
    compared = collectives.compare(journals, stall, was_signalled=False)
    found = Finding(QUESTION, "cannot_test", wording_ranks.of_stall(stall))
    summary = with_collectives(found, compared, "It cannot go on.").summary
    lead = f"No rank has made progress for {stall['seconds']:,.0f} s. {summary}"
    return "\n  ".join([lead, *wording_ranks.where_each_is(stall, journals)])


def _of_steps(run: JoinedRun) -> Finding:
    recording = run.recording
    assessment = assess_run(run, [])
    finding = Finding(QUESTION, "cannot_test", "")
    if assessment.departures or (run.is_whole and not run.setup.beyond):
        finding = verdict_on(
            assessment, bool(run.setup.recipe.clipping), len(recording.ranks), run.setup.doubtful_keys
        )
        summary = with_caveats(finding.summary, run.setup.remarks.caveats)
        finding = replace(finding, summary=summary, remarks=list(wording.hints(run)))
    doubtful_step = gradient.first_step_scaled(recording, "doubtful")
    if finding.verdict == "differs":
        finding = _with_origin(_with_causes(finding, assessment), assessment)
    elif finding.verdict == "agrees" and doubtful_step:
        finding = replace(finding, verdict="inconclusive", summary=wording.undivided_term(doubtful_step))
    elif finding.verdict == "agrees" and recording.steps_with("keeps_others_gradient"):
        said = wording.keeps_others_gradient(recording.steps_with("keeps_others_gradient")[0])
        finding = replace(finding, verdict="inconclusive", summary=said)
    elif finding.verdict == "agrees":
        finding = _with_resets(finding, assessment.resets)
    if recording.non_finite:
        return with_non_finite(finding, assessment, recording.non_finite, str(recording.non_finite))
    if all(rows[0]["skipped"] for rows in recording.steps.values()):
        return _adding(finding, _latest_overflow(recording))
    return finding


def _with_resets(finding: Finding, resets: dict[int, bool]) -> Finding:
    """A script may reset its optimizer now and then, but hardly at each step that happens to be read."""
    steps = [step for step, is_reset in resets.items() if is_reset]
    if any(earlier and later for earlier, later in pairwise(resets.values())):
        said = wording.state_not_kept(steps)
        checks = with_check(finding.checks, Check("update", "not_run", said))
        return replace(finding, verdict="inconclusive", summary=said, checks=checks)
    return _adding(finding, wording.state_was_reset(steps[0])) if steps else finding


def _with_unfollowed(finding: Finding, unfollowed: list[str], origin: str) -> Finding:
    """The rest can still differ, but it cannot agree."""
    said = wording.cannot_follow(unfollowed)
    if origin == "your_code":
        said = f"The script has a mistake: {unfollowed[0]}."
    finding = replace(finding, checks=finding.checks or unmade(said))
    if finding.verdict == "differs" or finding.non_finite:
        return _adding(finding, said)
    has_passed = any(check.result == "passed" for check in finding.checks)
    rest = "The rest shows no difference." if has_passed and not finding.origin else finding.summary
    return replace(finding, verdict="cannot_test", summary=f"{said} {rest}".strip(), origin=origin)


def _latest_overflow(recording: Recording) -> str:
    number = max(recording.steps)
    for rank, row in enumerate(recording.steps[number]):
        if row["trace"] and row["trace"]["module"]:
            return NonFinite(number, "gradient", rank, row["trace"], row["loss_scale"]).story(
                "The latest overflow"
            )
    return ""


def _with_causes(finding: Finding, assessment: Assessment) -> Finding:
    causes = causes_in(assessment)
    # The update is judged on the engine's own gradient, so nothing in it explains a gradient that departs.
    if assessment.departures[0].quantity in GRADIENT and all(each.quantities == UPDATE for each in causes):
        aside = [f"Apart from that difference, it looks as if {each.what}." for each in causes]
        return replace(finding, remarks=[*finding.remarks, *aside])
    divergence = finding.divergence
    kinds = {cause.kind for cause in causes if cause.quantities == GRADIENT}
    if divergence and divergence.quantity == "reduced gradient or clipping" and kinds:
        divergence = replace(divergence, quantity="clipping" if kinds == {"clipping"} else "reduced gradient")
    return replace(finding, causes=causes, divergence=divergence)


def _with_origin(finding: Finding, assessment: Assessment) -> Finding:
    """Only what the script cannot have done is put on DeepSpeed."""
    run = assessment.joined
    first = assessment.departures[0]
    row = run.recording.steps[first.step][0]
    if first.quantity == SKIPPED_STATE:
        is_engines = run.header["engine"] == "deepspeed" and not run.recording.saw("edits_update", first.step)
        return replace(finding, origin="deepspeed" if is_engines else None)
    if first.quantity in SEEN:
        # What a checkpoint held may be what is unlike.
        was_loaded = (
            first.quantity == "weights unlike masters" and row["detail"] and row["detail"]["was_loaded"]
        )
        return replace(finding, origin=None if was_loaded else SEEN[first.quantity][1])
    if run.header["engine"] != "deepspeed":
        return _without_deepspeed(finding, assessment)
    if first.quantity == "weights between steps":
        return finding  # Both the script and DeepSpeed run between two steps.
    is_in_update = STAGES[first.quantity] in ("optimizer state", "update")
    if is_in_update and run.recording.saw("edits_update", by_step=first.step):
        return _adding(finding, _MAY_BE_THE_SCRIPT)
    if first.quantity not in GRADIENT | {"skipped step", "replicas"}:
        return replace(finding, origin="deepspeed")
    if run.recording.saw("edits_gradients", by_step=first.step):
        return _unjudged(finding, "a script that changes the gradients itself")
    for action, sentence in _ACTIONS.items():
        if run.recording.saw(action, by_step=first.step):
            # Under ZeRO, zeroing may do nothing, and the release is known to do this by itself.
            if action == "zeroes_gradients" and any(each.upstream for each in finding.causes):
                return _adding(finding, sentence)
            causes = [
                replace(each, upstream=None, sentence=f"Consistent with this: {each.what}.")
                for each in finding.causes
            ]
            return replace(_adding(finding, sentence), causes=causes, origin="your_code")
    # What the script did is seen in detailed steps only, and ranks can part between those.
    return replace(finding, origin="deepspeed" if row["detail"] else None)


def _without_deepspeed(finding: Finding, assessment: Assessment) -> Finding:
    first = assessment.departures[0]
    if assessment.joined.recording.has_another_training and CHECK_OF[first.quantity] == "update":
        # Under Hogwild, each process changes the weights of the others at any time.
        return _unjudged(finding, "processes that may update the same weights in shared memory")
    kinds = {cause.kind for cause in finding.causes if cause.quantities}
    is_unreduced = first.quantity in GRADIENT | {"replicas"}
    if is_unreduced and assessment.joined.recording.saw("bypasses_ddp", by_step=first.step):
        return replace(finding, summary=f"{_BYPASSES_DDP} {finding.summary}", origin="your_code")
    # Without DDP or FSDP, ranks may be meant to differ.
    may_be_meant = assessment.joined.header["engine"] == "pytorch" and (
        "reduction" in kinds or "replicas" in assessment.departing
    )
    is_slip = first.quantity in ("weights between steps", "replicas") or (
        kinds and kinds <= _SLIPS_IN_PLAIN_PYTORCH
    )
    if is_slip and not may_be_meant:
        return replace(finding, origin="your_code")
    seen = [row for row in assessment.departures if row.quantity in SEEN]
    if seen:
        return replace(finding, origin=SEEN[seen[0].quantity][1])
    return _unjudged(finding, "what this script does between its backward pass and the end of its update")


def _unjudged(finding: Finding, what: str) -> Finding:
    summary = f"{wording.cannot_follow([what])} {finding.summary}"
    hints = [*(cause.sentence for cause in finding.causes), *finding.remarks]
    return Finding(QUESTION, "cannot_test", summary, remarks=hints, origin="dsrepro", checks=finding.checks)


def _adding(finding: Finding, sentence: str) -> Finding:
    return replace(finding, summary=f"{finding.summary} {sentence}".strip())
