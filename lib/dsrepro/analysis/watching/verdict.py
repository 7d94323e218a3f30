"""What is the verdict on a watched command?

The judge gives the same verdict on a script's steps as on our own loop's. But a script cannot be run again,
it may do anything between DeepSpeed's calls, and it may end in any way. So `judge_recording` goes on:

    1. The steps of each optimizer are judged. For a difference, `causes.py` names likely causes, and
       `_blame` says whose fault it is from what the script was seen to do.
    2. Anything that dsrepro could not follow rules out an agreement.
    3. `loads_and_saves.py` adds the checks `loading` and `saving`.
    4. How the command ended gives the checks `collectives` and `ending`.
    5. `doubts.py` withholds an agreement from a script that hardly means what it does.

`results.py` calls it once the command has ended. docs/watching.md has the table of what gives which verdict.
"""

from dataclasses import replace

from dsrepro.analysis.judge import wording, wording_raising, wording_ranks, wording_script
from dsrepro.analysis.judge.assessment import Assessment, assess_run
from dsrepro.analysis.judge.checks import collectives, ending, raising
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.measurement import CHECK_OF, GRADIENT, SKIPPED_STATE, STAGES, UPDATE
from dsrepro.analysis.judge.verdict import (
    checks_not_run,
    verdict_on,
    with_collectives,
    with_ending,
    with_non_finite,
)
from dsrepro.analysis.judge.wording import add_sentence
from dsrepro.analysis.watching.causes import SEEN_CAUSES, causes_in
from dsrepro.analysis.watching.doubts import doubt_agreement, with_doubts
from dsrepro.analysis.watching.loads_and_saves import (
    describe_refusal,
    with_loading,
    with_refusal,
    with_saving,
)
from dsrepro.contract.journal import Stall
from dsrepro.contract.recording import Action
from dsrepro.system.wording import counted
from dsrepro.values.checks import GRADIENT_OR_CLIPPING, Check, CheckResult, RankEnding, with_check
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.journals import Journal
from dsrepro.values.non_finite import NonFinite
from dsrepro.values.recording import Recording
from dsrepro.values.watched import QUESTION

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
# Without DeepSpeed, these causes mean that the script does not clear its gradients or does not average them.
_SLIPS_IN_PLAIN_PYTORCH = {"stale gradient", "reduction"}
# A run ends in one of these ways when gloo gives up on a collective.
_ERRORS_OF_GLOO = (ending.EndingKind.ABORTED, ending.EndingKind.RANK_ABORTED, ending.EndingKind.LOST_TOUCH)
_WORST_FIRST = ("differs", "inconclusive", "cannot_test", "agrees")
# A run only agrees if these passed for every optimizer. Another check need not apply to each.
_NEEDED_OF_EACH = ("gradient", "update")
_LONGEST_NAME = 60


def judge_recording(recording: Recording, run: JoinedRun | None) -> Finding:
    """Gives the verdict. `run` holds the recording's steps, and is None if no step is whole."""
    ended = ending.command_ending(recording)
    unfollowed = _unfollowed_by_recorder(recording)
    # A script may have several optimizers, as a GAN does. Each has a recording, and is judged as a run.
    runs = {recording: run}
    for other in recording.of_other_optimizers:
        runs[other] = JoinedRun(other) if 1 in other.steps else None

    if any(runs.values()):
        findings = {source: _judge_steps(steps) for source, steps in runs.items() if steps}
        for source, steps in runs.items():
            if steps:
                obstacles = _unfollowed_by_judge(steps, findings[source], is_explained=bool(unfollowed))
            else:
                obstacles = [wording_script.NO_STEP_OF_ANOTHER]
            unfollowed |= dict.fromkeys(obstacles, "dsrepro")
        finding = _merge_optimizers(findings)
    elif unfollowed:
        finding = Finding(QUESTION, "cannot_test", "")
    elif any(rank.has_idled for rank in recording.ranks.values()):
        finding = _nothing_trains()
    else:
        finding = Finding(QUESTION, "cannot_test", wording_script.why_empty(recording, ended))

    if unfollowed:
        finding = _with_unfollowed(finding, unfollowed)
    elif any(rank.has_trained_aside for rank in recording.ranks.values()):
        finding = add_sentence(
            finding, "Afterwards the script trains other weights without DeepSpeed, and that was not judged."
        )

    finding = replace(finding, checks=finding.checks or checks_not_run(wording.NO_STEP))
    finding = with_loading(finding, recording)
    finding = with_saving(finding, recording)
    finding = _with_end_of_command(finding, recording, ended)
    for steps in filter(None, runs.values()):
        finding = with_doubts(finding, steps)
    return finding


def stall_message(stall: Stall, journals: dict[int, Journal]) -> str:
    """Returns what `watch` prints as soon as it notices a stall, while the command is still there."""
    compared = collectives.compare(journals, stall, was_signalled=False)
    # A mismatch of collectives, if there is one, takes the place of this summary.
    stalled = Finding(QUESTION, "cannot_test", wording_ranks.describe_stall(stall))
    summary = with_collectives(stalled, compared, how_it_broke_off="It cannot go on.").summary
    lead = f"No rank has made progress for {stall['seconds']:,.0f} s. {summary}"
    return "\n  ".join([lead, *wording_ranks.stack_of_each_rank(stall, journals)])


# The steps of one optimizer.


def _judge_steps(run: JoinedRun) -> Finding:
    recording = run.recording
    assessment = assess_run(run, mirrors=[])
    # Where the steps cannot be followed, `_with_unfollowed` fills this summary in.
    finding = Finding(QUESTION, "cannot_test", "")
    if assessment.departures or (run.is_whole and not run.setup.unjudgeable):
        finding = verdict_on(
            assessment,
            clips=bool(run.setup.recipe.clipping),
            ranks=len(recording.ranks),
            doubtful_keys=run.setup.doubtful_keys,
        )
        summary = wording.with_caveats(finding.summary, run.setup.remarks.caveats)
        finding = replace(finding, summary=summary, remarks=list(wording_script.hints(run)))

    if finding.verdict == "differs":
        finding = _with_causes(finding, assessment)
        finding = _blame(finding, assessment)
    elif finding.verdict == "agrees":
        finding = doubt_agreement(finding, assessment)

    if recording.non_finite:
        return with_non_finite(finding, assessment, recording.non_finite, lead=str(recording.non_finite))
    if all(rows[0]["skipped"] for rows in recording.steps.values()):
        return add_sentence(finding, _latest_overflow(recording))
    return finding


def _nothing_trains() -> Finding:
    cause = Cause.seen("frozen weights", "nothing trains", "Nothing trains.")
    checks = with_check(
        checks_not_run(wording.NO_STEP), Check("update", "failed", "No weight has a gradient.")
    )
    return Finding(
        QUESTION,
        "differs",
        wording_script.NOTHING_TRAINS,
        first_step=1,
        causes=[cause],
        origin="your_code",
        checks=checks,
    )


def _latest_overflow(recording: Recording) -> str:
    """Says in which module the last step overflowed, if some rank has traced that."""
    step = max(recording.steps)
    for rank, row in enumerate(recording.steps[step]):
        if row["trace"] and row["trace"]["module"]:
            overflow = NonFinite(step, "gradient", rank, row["trace"], row["loss_scale"])
            return overflow.explanation("The latest overflow")
    return ""


def _with_causes(finding: Finding, assessment: Assessment) -> Finding:
    causes = causes_in(assessment)
    # The update is judged on the engine's own gradient, so nothing in it explains a gradient that departs.
    if assessment.departures[0].quantity in GRADIENT and all(cause.quantities == UPDATE for cause in causes):
        notes = [f"Apart from that difference, it looks as if {cause.what}." for cause in causes]
        return replace(finding, remarks=[*finding.remarks, *notes])
    # A cause tells apart what the measurement could not: a wrong reduction and a wrong clipping.
    divergence = finding.divergence
    kinds = {cause.kind for cause in causes if cause.quantities == GRADIENT}
    if divergence and divergence.quantity == GRADIENT_OR_CLIPPING and kinds:
        divergence = replace(divergence, quantity="clipping" if kinds == {"clipping"} else "reduced gradient")
    return replace(finding, causes=causes, divergence=divergence)


# Whose fault a difference is.


def _blame(finding: Finding, assessment: Assessment) -> Finding:
    """Sets the origin by the first departure. Only what the script cannot have done is put on DeepSpeed."""
    run = assessment.joined
    first = assessment.departures[0]
    detail = run.recording.steps[first.step][0]["detail"]
    uses_deepspeed = run.header["engine"] == "deepspeed"

    if first.quantity == SKIPPED_STATE:
        is_deepspeeds = uses_deepspeed and not run.recording.saw("edits_update", by_step=first.step)
        return replace(finding, origin="deepspeed" if is_deepspeeds else None)
    if first.quantity == "weights unlike masters" and detail and detail["was_loaded"]:
        # The checkpoint may have held them so.
        return replace(finding, origin=None)
    if first.quantity in SEEN_CAUSES:
        return replace(finding, origin=SEEN_CAUSES[first.quantity].origin)
    if not uses_deepspeed:
        return _blame_without_deepspeed(finding, assessment)
    if first.quantity == "weights between steps":
        return finding  # Both the script and DeepSpeed run between two steps.

    is_in_update = STAGES[first.quantity] in ("optimizer state", "update")
    if is_in_update and run.recording.saw("edits_update", by_step=first.step):
        return add_sentence(finding, _MAY_BE_THE_SCRIPT)
    if first.quantity not in GRADIENT | {"skipped step", "replicas"}:
        return replace(finding, origin="deepspeed")

    # What is left can all come from a gradient that the script has tampered with.
    if run.recording.saw("edits_gradients", by_step=first.step):
        return _cannot_judge(finding, "a script that changes the gradients itself")
    for action in _ACTIONS:
        if run.recording.saw(action, by_step=first.step):
            return _blame_action(finding, action)
    # What the script did is seen in detailed steps only, and ranks can part between those.
    return replace(finding, origin="deepspeed" if detail else None)


def _blame_action(finding: Finding, action: Action) -> Finding:
    finding = add_sentence(finding, _ACTIONS[action])
    # Under ZeRO, zeroing may do nothing, and the release is known to lose gradients by itself.
    if action == "zeroes_gradients" and any(cause.upstream for cause in finding.causes):
        return finding
    # The fault is the script's, so a link to an issue of DeepSpeed's would mislead.
    causes = [
        replace(cause, upstream=None, sentence=f"Consistent with this: {cause.what}.")
        for cause in finding.causes
    ]
    return replace(finding, causes=causes, origin="your_code")


def _blame_without_deepspeed(finding: Finding, assessment: Assessment) -> Finding:
    """In plain PyTorch the script makes its own steps, so only a known slip counts as a fault."""
    run = assessment.joined
    first = assessment.departures[0]
    if run.recording.has_another_training and CHECK_OF[first.quantity] == "update":
        # Under Hogwild, each process changes the weights of the others at any time.
        return _cannot_judge(finding, "processes that may update the same weights in shared memory")
    may_be_unreduced = first.quantity in GRADIENT | {"replicas"}
    if may_be_unreduced and run.recording.saw("bypasses_ddp", by_step=first.step):
        return replace(finding, summary=f"{_BYPASSES_DDP} {finding.summary}", origin="your_code")

    kinds = {cause.kind for cause in finding.causes if cause.quantities}
    has_only_slips = bool(kinds) and kinds <= _SLIPS_IN_PLAIN_PYTORCH
    is_slip = first.quantity in ("weights between steps", "replicas") or has_only_slips
    # Without DDP or FSDP, ranks may be meant to differ.
    ranks_differ = "reduction" in kinds or "replicas" in assessment.departing
    may_be_meant = run.header["engine"] == "pytorch" and ranks_differ
    if is_slip and not may_be_meant:
        return replace(finding, origin="your_code")
    for row in assessment.departures:
        if row.quantity in SEEN_CAUSES:
            return replace(finding, origin=SEEN_CAUSES[row.quantity].origin)
    return _cannot_judge(finding, "what this script does between its backward pass and the end of its update")


def _cannot_judge(finding: Finding, obstacle: str) -> Finding:
    """Withdraws a difference that the script may mean. Its causes are kept as notes."""
    summary = f"{wording.cannot_follow([obstacle])} {finding.summary}"
    notes = [*(cause.sentence for cause in finding.causes), *finding.remarks]
    return Finding(QUESTION, "cannot_test", summary, remarks=notes, origin="dsrepro", checks=finding.checks)


# Several optimizers.


def _merge_optimizers(findings: dict[Recording, Finding]) -> Finding:
    """Makes one finding of those on each optimizer. The worst leads, and of two alike the earlier."""
    if len(findings) == 1:
        return next(iter(findings.values()))
    by_label = {
        _optimizer_label(number, recording): finding
        for number, (recording, finding) in enumerate(findings.items(), 1)
    }
    worst_label = min(by_label, key=lambda label: _WORST_FIRST.index(by_label[label].verdict))
    worst = by_label[worst_label]
    optimizers = counted(len(by_label), "optimizer")
    if worst.verdict == "agrees":
        lead = (
            f"Each of the script's {optimizers} was judged by itself, and agrees. This is of {worst_label}."
        )
    else:
        lead = f"The script has {optimizers}, and this is of {worst_label}."
    checks = [_merge_check(check, by_label) for check in worst.checks]
    remarks = [remark for finding in by_label.values() for remark in finding.remarks]
    # Even another's agreement may tell of something, such as a reset of its state, that would be lost.
    remarks += [
        f"Of {label}: {finding.summary}" for label, finding in by_label.items() if label != worst_label
    ]
    return replace(
        worst, summary=f"{lead} {worst.summary}", checks=checks, remarks=list(dict.fromkeys(remarks))
    )


def _optimizer_label(number: int, recording: Recording) -> str:
    header = next((rank.header for rank in recording.ranks.values() if rank.header), None)
    if not header:
        return f"optimizer {number}"
    first_tensor = next(iter(header["sizes"]))[:_LONGEST_NAME]
    return f"optimizer {number} ({header['settings'].get('optimizer')}, with {first_tensor})"


def _merge_check(leading: Check, by_label: dict[str, Finding]) -> Check:
    """Gives the worst result of one check over all optimizers, with the scope of each that has it."""
    checks = {}
    for label, finding in by_label.items():
        for check in finding.checks:
            if check.name == leading.name:
                checks[label] = check
    worst_first: tuple[CheckResult, ...] = ("failed", "passed")
    if leading.name in _NEEDED_OF_EACH:
        worst_first = ("failed", "not_run", "passed")
    for result in worst_first:
        scopes = [f"Of {label}: {check.scope}" for label, check in checks.items() if check.result == result]
        if scopes:
            return replace(leading, result=result, scope=" ".join(scopes))
    return leading


# What could not be followed.


def _unfollowed_by_recorder(recording: Recording) -> dict[str, str]:
    """Returns each thing that the recorder could not follow, with whose fault that is."""
    unfollowed: dict[str, str] = {}
    for source in [recording, *recording.of_other_optimizers]:
        for rank in source.ranks.values():
            unfollowed |= {row["what"]: row["origin"] for row in rank.unfollowed}
    if recording.has_another_training:
        unfollowed["a second training, or processes that did not join one group"] = "dsrepro"
    if recording.could_not_write:
        unfollowed["this run past a line that its recorder could not write"] = "machine"
    return unfollowed


def _unfollowed_by_judge(run: JoinedRun, finding: Finding, is_explained: bool) -> list[str]:
    """`is_explained` says that another obstacle is known, which may be why the model is not whole."""
    obstacles = []
    if not run.is_whole and not is_explained:
        obstacles.append("ranks that do not hold one model between them")
    update_was_not_run = any(check.name == "update" and check.result == "not_run" for check in finding.checks)
    if run.setup.is_fitted and update_was_not_run:
        obstacles.append(wording.NO_DESCENT)
    return [*obstacles, *run.setup.unjudgeable, *run.setup.unfollowed]


def _with_unfollowed(finding: Finding, unfollowed: dict[str, str]) -> Finding:
    """What was followed can still differ, but it cannot agree. The first obstacle gives the origin."""
    first_obstacle, origin = next(iter(unfollowed.items()))
    if origin == "your_code":
        sentence = f"The script has a mistake: {first_obstacle}."
    else:
        sentence = wording.cannot_follow(list(unfollowed))
    finding = replace(finding, checks=finding.checks or checks_not_run(sentence))
    if finding.verdict == "differs" or finding.non_finite:
        return add_sentence(finding, sentence)
    has_passed = any(check.result == "passed" for check in finding.checks)
    rest = "The rest shows no difference." if has_passed and not finding.origin else finding.summary
    return replace(finding, verdict="cannot_test", summary=f"{sentence} {rest}".strip(), origin=origin)


# How the command ended.


def _with_end_of_command(finding: Finding, recording: Recording, ended: ending.Ending) -> Finding:
    """Adds the checks `collectives` and `ending`. A bad end gives the verdict, unless a step did before."""
    assert recording.manifest
    stall = ending.stall_of(recording)
    compared = collectives.compare(
        recording.journals, stall, was_signalled=bool(recording.manifest.get("signals"))
    )
    mismatch = compared.parting

    # Where the ranks' collectives have parted, an error is only the effect of that, and gets no cause.
    refusal = None if mismatch else ended.refusal
    explained = None
    if ended.scene and not mismatch and not refusal:
        explained = raising.explain(ended.scene, recording.journals.get(ended.ranks[0], Journal()))
    # The recorder may have seen the script's mistake before DeepSpeed raised an error over it.
    is_scripts_mistake = (
        bool(ended.scene) and finding.verdict == "cannot_test" and finding.origin == "your_code"
    )

    is_explained = bool(explained or refusal or is_scripts_mistake or (mismatch and mismatch.reason))
    how_it_ended = wording_script.describe_ending(ended, is_explained)
    if refusal:
        how_it_ended += f" {describe_refusal(refusal)}"
    if ended.scene:
        how_it_ended += f" {wording_raising.describe_error(ended.scene, explained)}"
    how_it_ended = " ".join([how_it_ended, *_sentences_on_waiting(recording, ended, stall, mismatch)])

    if ended.verdict and finding.verdict != "differs" and not finding.non_finite:
        so_far = "Until then no step departs." if finding.verdict == "agrees" else finding.summary
        origin = "your_code" if is_scripts_mistake else ended.origin
        finding = replace(
            finding, verdict=ended.verdict, summary=f"{how_it_ended} {so_far}".strip(), origin=origin
        )
        if explained:
            finding = _with_cause_of_error(finding, explained)
        elif refusal:
            finding = with_refusal(finding, refusal)
    elif explained or refusal:
        # The error is what the reader came for, though the verdict is that of the earlier step.
        finding = replace(finding, summary=f"{how_it_ended} Apart from that: {finding.summary}")
    elif ended.kind not in (ending.EndingKind.FINISHED, ending.EndingKind.TOOK_ITS_STEPS):
        finding = add_sentence(finding, how_it_ended)
    finding = with_collectives(finding, compared, how_it_broke_off=how_it_ended if ended.verdict else None)

    ranks = [_with_last_place(rank, recording, stall) for rank in ending.rank_endings(recording, ended)]
    pauses = [wording_ranks.describe_pause(pause) for pause in recording.manifest.get("pauses", [])]
    check = (
        Check("ending", ended.result, how_it_ended) if ranks else Check("ending", "not_run", wording.NO_STEP)
    )
    return with_ending(replace(finding, ending=ranks, remarks=[*finding.remarks, *pauses]), check)


def _sentences_on_waiting(
    recording: Recording,
    ended: ending.Ending,
    stall: Stall | None,
    mismatch: collectives.CollectiveMismatch | None,
) -> list[str]:
    """Says which ranks the others waited for. For a mismatch, `with_collectives` says that instead."""
    is_error_of_gloo = ended.kind in _ERRORS_OF_GLOO
    if mismatch:
        return [wording_ranks.ON_NCCL] if mismatch.group.backend == "gloo" and is_error_of_gloo else []
    sentences = []
    absent = ending.absent_ranks(recording) if is_error_of_gloo else {}
    if absent:
        sentences.append(wording_ranks.describe_absent(absent))
    if stall:
        sentences.append(wording_ranks.describe_stall(stall))
    return sentences


def _with_cause_of_error(finding: Finding, explained: raising.ExplainedError) -> Finding:
    clause, _ = wording_raising.cause_of(explained)
    cause = Cause.seen(explained.reason.value, clause, f"The cause is that {clause}.")
    return replace(finding, verdict="crashed", cause=cause.sentence, causes=[cause], origin=explained.origin)


def _with_last_place(rank: RankEnding, recording: Recording, stall: Stall | None) -> RankEnding:
    """Adds the last collective and the stack of a rank that did not get to its end.

    The stack is that of its stall, or else of its error, or else of that collective.
    """
    if rank.how in ("finished", "stopped"):
        return rank
    issued = recording.journals.get(rank.rank, Journal()).collectives
    if issued:
        last = issued[-1]
        rank = replace(
            rank,
            collective=wording_ranks.describe_collective(last),
            collective_kind=last.operation.plain_kind,
            calls=list(last.site.calls),
        )
    raised = recording.ranks[rank.rank].raised if rank.rank in recording.ranks else []
    if raised and "scene" in raised[0]:
        rank = replace(rank, calls=raised[0]["scene"]["calls"])
    pulse = stall["pulses"].get(str(rank.rank)) if stall else None
    return replace(rank, calls=pulse["calls"]) if pulse else rank
