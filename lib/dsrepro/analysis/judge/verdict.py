"""Which verdict follows from the measurements?

`assessment.py` has taken each recorded step through the checks. That gives one `Measurement` for each
quantity and step, whose error is counted in units: one unit is what rounding can explain. `_decide` holds
the rule that turns those errors into a verdict:

    some error is DIFFERS_FROM (16) units or more                            differs
    the largest is under that, and over AGREES_UP_TO (8)                     inconclusive
    none is over 8, and some step had its gradient and its update compared   agrees

One exception softens the first line. If the engine's forward pass and the witness's differ in their last
bits, one ReLU can flip, so a gradient that is off by under 2% is `inconclusive` (`may_be_a_flip`).

For example, an engine that forgets to divide by the accumulation hands the optimizer a gradient that is too
large. `checks/gradient.py` measures how far that is from the mean over the batch, the row becomes one of
`Assessment.departures`, `_decide` says `differs`, and `_check` marks the check `gradient` as failed.

`experiments/replaying.py` calls `judge` for a run of our own loop. `analysis/watching/verdict.py` calls
`verdict_on` and the functions that add to a finding, for a watched script. Whose fault a difference is, and
its cause, are found later.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dsrepro.analysis.judge import wording, wording_ranks
from dsrepro.analysis.judge.assessment import Assessment, assess, departures, may_be_a_flip
from dsrepro.analysis.judge.checks import collectives, ending, update
from dsrepro.analysis.judge.checks.collectives import ComparedCollectives
from dsrepro.analysis.judge.measurement import CHECK_OF, GRADIENT, STAGES, Measurement
from dsrepro.analysis.statistics import loss_gap
from dsrepro.config.keys import unknown_keys
from dsrepro.contract.arithmetic import AGREES_UP_TO, coarsest_eps
from dsrepro.system.privacy import scrub_foreign
from dsrepro.system.wording import counted
from dsrepro.values.checks import CHECK_NAMES, GRADIENT_OR_CLIPPING, Check, CheckName, Divergence, with_check
from dsrepro.values.finding import Cause, Finding, unfinished
from dsrepro.values.non_finite import OPTIMIZER_STATE, NonFinite, first_in_reference
from dsrepro.values.record import Record
from dsrepro.values.run import Run

QUESTION = "Does it train as plain PyTorch would with what the config says?"
# A check counts as made only if it measured one of these. Its other quantities can only fail it.
_PASSES_BY: dict[CheckName, tuple[str, ...]] = {
    "loading": ("restored weights",),
    "data": ("batch", "same samples", "no labels"),
    "forward": ("loss",),
    "gradient": ("gradient",),
    "update": ("update",),
    "replicas": ("replicas",),
}


def judge(record: Record, plain: Record | None = None) -> Finding:
    """Gives the verdict on a replayed run of our own loop.

    `plain` is a free run of plain PyTorch. It is needed only to say whether that stays finite where the
    engine does not.
    """
    failure = unfinished(QUESTION, [record])
    if failure:
        return complete_checks(failure)
    assert record.job
    assessment = assess(record)

    # A config key that this release reads and the reference does not know may rightly change the numbers.
    keys_of_release = record.raw[0].get("known_keys") or []
    unfollowed_keys = unknown_keys(record.job.config)
    new_keys = [key for key in unfollowed_keys if key in keys_of_release]
    if new_keys:
        summary = f"This DeepSpeed knows {', '.join(new_keys)}, and the reference cannot follow that."
        return complete_checks(Finding(QUESTION, "cannot_test", summary, records=[record], origin="dsrepro"))
    # Where the release does not know a key either, only a hook can have acted on it. An old release cannot
    # be asked which keys it knows.
    doubtful_keys = unfollowed_keys if record.run.hooks or not keys_of_release else []

    finding = verdict_on(
        assessment, clips=bool(record.job.recipe.clipping), ranks=len(record.raw), doubtful_keys=doubtful_keys
    )

    # Without a witness, an optimizer with no formula cannot be judged.
    joined = assessment.run
    if (
        joined
        and joined.no_witness_reason
        and finding.verdict != "differs"
        and not assessment.steps_of("update")
    ):
        summary = (
            f"Only a second model could say what this optimizer should do. {wording.why_no_witness(joined)}"
        )
        finding = replace(finding, verdict="cannot_test", summary=summary, origin="dsrepro")
    summary = wording.with_caveats(finding.summary, _caveats(record))
    finding = replace(finding, summary=summary, records=[record])

    if _is_wrong_export(finding, record.run):
        # Such an export can hold anything, so a NaN after it says nothing more.
        lead = f"What {record.run.saved_by} wrote after step {record.run.resume_at} is not what was trained."
        return complete_checks(replace(finding, summary=f"{lead} {finding.summary}"))
    return complete_checks(_account_for_non_finite(finding, plain))


def verdict_on(assessment: Assessment, clips: bool, ranks: int, doubtful_keys: Sequence[str]) -> Finding:
    """Gives the part of a verdict that is the same for our loop and a watched script.

    `doubtful_keys` are config keys that the reference does not know, and that may be meant to change the
    numbers. The finding still lacks the check `ending`.
    """
    verdict, summary = _decide(assessment, doubtful_keys)
    checks = [_check(name, assessment) for name in CHECK_NAMES if name != "ending"]
    finding = Finding(QUESTION, verdict, summary, table=_error_table(assessment), checks=checks)
    if verdict != "differs":
        return finding
    divergence = _first_divergence(assessment, clips, ranks)
    return replace(finding, first_step=divergence.step, divergence=divergence)


def _decide(assessment: Assessment, doubtful_keys: Sequence[str]) -> tuple[str, str]:
    """Returns the verdict and its summary. The first case that holds decides."""
    departed = assessment.departures
    if _weights_were_misread(departed):
        return "cannot_test", "The weights read from the engine are not the ones that it computes with."
    if departed and doubtful_keys:
        keys = scrub_foreign(", ".join(doubtful_keys))
        doubt = f"The reference does not know {keys}, which may be meant to do this."
        return "inconclusive", f"{wording.describe_departures(departed)} {doubt}"
    if departed:
        return "differs", wording.describe_departures(departed)

    # Nothing departs. That alone is no agreement, since little or nothing may have been compared.
    updates = _compared_updates(assessment)
    if not updates:
        reason = "was skipped for overflow, or had a learning rate or a gradient of 0"
        return "inconclusive", f"Every step {reason}, so no update could be compared."
    worst = max(assessment.rows, key=lambda row: row.units)
    if worst.units > AGREES_UP_TO:
        doubt = "That is too small to call a defect and too large to call rounding."
        if may_be_a_flip(worst):
            doubt = "The two forward passes differ in their last bits, which can do that."
        return "inconclusive", f"At step {worst.step}, {wording.describe(worst)}. {doubt}"
    judged_steps = {row.step for row in updates}.intersection(assessment.steps_of("gradient"))
    if not judged_steps:
        return "inconclusive", "No step had both a gradient and an update that could be compared."
    return "agrees", wording.describe_agreement(assessment, len(judged_steps))


def _check(name: CheckName, assessment: Assessment) -> Check:
    """Gives one check's result, from the measurements of the quantities that belong to it."""
    for row in assessment.departures:
        if CHECK_OF[row.quantity] == name:
            return Check(name, "failed", f"At step {row.step}, {wording.describe(row)}.")
    if any(CHECK_OF[row.quantity] == name and row.units > AGREES_UP_TO for row in assessment.rows):
        return Check(name, "not_run", wording.NOT_SETTLED)
    if _was_measured(name, assessment):
        return Check(name, "passed", wording.scope(name, assessment))
    return Check(name, "not_run", wording.why_not_run(name, assessment))


def _was_measured(name: CheckName, assessment: Assessment) -> bool:
    if name == "update":
        return bool(_compared_updates(assessment))
    if name == "forward" and assessment.run and assessment.run.is_watched:
        # A watched script has no witness, so its check is only that the model has the current weights.
        return bool(assessment.steps_of("model weights", "stale copy"))
    return bool(assessment.steps_of(*_PASSES_BY.get(name, ())))


def _compared_updates(assessment: Assessment) -> list[Measurement]:
    """A step that should move no weight says nothing of the update, so it is left out."""
    return [row for row in assessment.rows if row.quantity == "update" and row.reference > 0]


def _weights_were_misread(departed: list[Measurement]) -> bool:
    """Weights that were read wrongly look unlike the initial ones, and give the reference another loss."""
    in_first_step = {row.quantity: row for row in departed if row.step == 1}
    is_scrambled = "initial weights" in in_first_step and in_first_step["initial weights"].relative > 0.5
    return is_scrambled and "loss" in in_first_step and "batch" not in in_first_step


def _caveats(record: Record) -> list[str]:
    """Returns clauses on the surprises that the reference has followed, on which the verdict depends."""
    factor = record.raw[0].get("witnessed", {}).get("trainers_factor")
    if not factor:
        return record.caveats
    normalization = (
        f"both follow Trainer's normalization, which makes this model's loss {factor:.4g} times its own, "
        "with or without DeepSpeed"
    )
    return [*record.caveats, normalization]


# The evidence that a finding shows.


def _first_divergence(assessment: Assessment, clips: bool, ranks: int) -> Divergence:
    # Departures are sorted by step, and within a step in the order in which each quantity affects the next.
    first = assessment.departures[0]
    stage = STAGES[first.quantity]
    in_stage = [
        row for row in assessment.departures if row.step == first.step and STAGES[row.quantity] == stage
    ]
    tensor = next((row.tensor for row in in_stage if row.tensor), None)
    if first.quantity in GRADIENT and clips:
        stage = GRADIENT_OR_CLIPPING

    # A watched script's replicas can also be seen to part in a step that was not read in detail.
    if_not_detailed = {"weights after the step": False} if first.quantity == "replicas" else {}
    alike = assessment.alike.get(first.step, if_not_detailed)
    return Divergence(
        step=first.step,
        quantity=stage,
        tensor=tensor,
        ranks_agree=all(alike.values()) if alike else None,
        ranks=wording.whether_ranks_agree(alike, ranks),
        units=_errors_by_tensor_and_step(assessment),
    )


def _errors_by_tensor_and_step(assessment: Assessment) -> pd.DataFrame:
    """Returns the largest error of each tensor in each step. Other quantities get rows of their own."""
    labels = [*(f"({quantity})" for quantity in STAGES), *assessment.names]
    tensor_rows = slice(len(STAGES), None)
    steps = assessment.steps_of(*STAGES)
    units = np.full((len(labels), len(steps)), np.nan)
    for row in assessment.rows:
        place = tensor_rows if row.by_tensor else labels.index(f"({row.quantity})")
        column = steps.index(row.step)
        units[place, column] = np.fmax(units[place, column], row.by_tensor or row.units)
    table = pd.DataFrame(units, pd.Index(labels, name="tensor"), pd.Index(steps, name="step"))
    return table.dropna(how="all")


def _error_table(assessment: Assessment) -> pd.DataFrame:
    """Returns a row for each quantity that was measured, with its largest error."""
    rows = []
    for quantity in STAGES:
        measured = [row for row in assessment.rows if row.quantity == quantity]
        if not measured:
            continue
        worst = max(measured, key=lambda row: row.units)
        first_over = next((str(row.step) for row in measured if row.units > AGREES_UP_TO), "")
        rows.append([quantity, round(worst.units, 2), first_over, worst.tensor if first_over else ""])
    table = pd.DataFrame(
        rows, columns=["quantity", "largest error (units)", "first step over the limit", "tensor"]
    )
    # The last two columns are empty in a run that agrees, and are then dropped.
    return table.loc[:, (table != "").any()]


# NaN and infinity.


def shares_its_nan(record: Record) -> bool:
    """Whether the run follows the reference up to a step in which both stop being finite."""
    in_engine = record.non_finite
    in_reference = first_in_reference(record.raw)
    return bool(in_engine and in_reference and in_engine.step == in_reference.step and not departures(record))


def _account_for_non_finite(finding: Finding, plain: Record | None) -> Finding:
    """Says where the engine or the reference stops being finite, and whether plain PyTorch does so too."""
    record = finding.records[0]
    in_engine = record.non_finite
    in_reference = first_in_reference(record.raw)
    if not in_engine:
        if not in_reference:
            return finding
        lead = f"{in_reference} in plain PyTorch, though not in the engine"
        return replace(with_non_finite(finding, assess(record), in_reference, lead), non_finite=None)

    is_in_plain_too = shares_its_nan(record)
    if is_in_plain_too:
        lead = in_engine.beside(in_reference)
    elif plain and plain.finished:
        lead = in_engine.beside(plain.non_finite)
        is_in_plain_too = bool(plain.non_finite)
    else:
        lead = str(in_engine)
    finding = with_non_finite(finding, assess(record), in_engine, lead)
    if finding.verdict == "differs" or not is_in_plain_too:
        return finding
    summary = f"{finding.summary} Look for the cause in the model, the data or the settings."
    return replace(finding, summary=summary, origin="your_code")


def with_non_finite(finding: Finding, assessment: Assessment, non_finite: NonFinite, lead: str) -> Finding:
    """A run that stops being finite never agrees. `lead` is a clause that says where it does."""
    aftermath = update.aftermath(assessment.run.recording, non_finite.step) if assessment.run else None
    sentences = [wording.as_sentence(lead), non_finite.explanation(), wording.describe_aftermath(aftermath)]
    explanation = " ".join(filter(None, sentences))
    if aftermath and aftermath.is_spoilt and not finding.has_failed("update"):
        scope = f"Step {non_finite.step} was applied, and left weights that are not finite."
        finding = replace(finding, checks=with_check(finding.checks, Check("update", "failed", scope)))

    if finding.verdict == "differs" and non_finite.quantity == OPTIMIZER_STATE:
        # The check of skipped steps has already put this into the summary.
        return replace(finding, non_finite=non_finite)
    if finding.verdict == "differs":
        return replace(finding, summary=f"{explanation} {finding.summary}", non_finite=non_finite)
    if finding.verdict == "agrees":
        updates = len(_compared_updates(assessment))
        explanation += f" Each update that could be compared ({updates}) matches within rounding."
    return replace(finding, verdict="inconclusive", summary=explanation, non_finite=non_finite, origin=None)


# The checks that do not come from measurements: `saving`, `collectives` and `ending`.


def complete_checks(finding: Finding) -> Finding:
    """Adds those three checks to a finding on our own loop, whichever way it came to its verdict.

    It is called again after the runs that follow a verdict up, since they may have changed that verdict.
    """
    if finding.ending or not finding.records:
        return _withdraw_unproven_failures(finding)
    record = finding.records[0]
    finding = replace(finding, checks=finding.checks or checks_not_run(wording.NO_STEP))
    finding = _with_saving(finding, record.run)

    compared = collectives.compare_loop_ranks(record)
    if record.finished or compared.parting:
        finding = with_collectives(
            finding, compared, how_it_broke_off=None if record.finished else record.error
        )

    if record.finished:
        scope = f"Every rank got to its end, after {counted(len(record.steps), 'step')}."
        ending_check = Check("ending", "passed", scope)
    else:
        ending_check = Check(
            "ending", "failed" if record.status == "crashed" else "not_run", record.problem or ""
        )
    return with_ending(replace(finding, ending=ending.loop_rank_endings(record)), ending_check)


def checks_not_run(reason: str) -> list[Check]:
    """Returns every check but `ending`, each as not run for this reason."""
    return [Check(name, "not_run", reason) for name in CHECK_NAMES if name != "ending"]


def _with_saving(finding: Finding, run: Run) -> Finding:
    """Our own loop reads back what it saved, so a save is judged by the load that follows it."""
    loading = next(check for check in finding.checks if check.name == "loading")
    read_back = f"What {run.saved_by} wrote after step {run.resume_at} was read back."
    if not run.resume_at:
        saving = Check("saving", "not_run", "Nothing was saved.")
    elif loading.result == "passed":
        saving = Check("saving", "passed", read_back)
    elif _is_wrong_export(finding, run):
        saving = Check("saving", "failed", f"{read_back} {loading.scope}")
        loading = Check("loading", "not_run", "A wrong export was laid over the checkpoint.")
    elif loading.result == "failed":
        saving = Check("saving", "not_run", "Saving and loading cannot be told apart here.")
    else:
        return finding
    checks = with_check(finding.checks, loading)
    return replace(finding, checks=with_check(checks, saving))


def _is_wrong_export(finding: Finding, run: Run) -> bool:
    """Whether the run resumed from an export, such as zero_to_fp32.py's, and began with wrong weights.

    The export is laid over a checkpoint, from which the moments come. So only the weights speak of it.
    """
    if not (run.resume_from.endswith("export") and finding.divergence and finding.table is not None):
        return False
    errors = finding.table.set_index("quantity")["largest error (units)"]
    departs_on_resuming = finding.divergence.quantity == STAGES["restored weights"]
    return departs_on_resuming and errors.get("restored weights", 0) > AGREES_UP_TO


def with_collectives(
    finding: Finding, compared: ComparedCollectives, how_it_broke_off: str | None
) -> Finding:
    """Adds the check `collectives`. Once the ranks' collectives part, all that comes after is its effect.

    `how_it_broke_off` is a sentence, or None for a run that did not break off.
    """
    mismatch = compared.parting
    if not mismatch:
        if compared.groups:
            check = Check("collectives", "passed", wording_ranks.scope(compared))
        else:
            check = Check("collectives", "not_run", wording_ranks.NO_COLLECTIVES)
        return replace(finding, checks=with_check(finding.checks, check))

    description = wording_ranks.describe_mismatch(mismatch)
    finding = replace(finding, checks=with_check(finding.checks, Check("collectives", "failed", description)))
    sentences = [description]
    causes = []
    if mismatch.reason:
        clause, advice = wording_ranks.cause_of(mismatch)
        sentences = [f"At step {mismatch.step}, {clause}.", advice, wording_ranks.describe_sides(mismatch)]
        causes = [Cause.seen(mismatch.reason.value, clause, wording.as_sentence(clause))]
    if finding.verdict == "differs" and finding.first_step and finding.first_step < mismatch.step:
        # The verdict, its causes and its origin stay those of what came first.
        return replace(finding, summary=" ".join([finding.summary, *sentences]))

    sentences.append(
        how_it_broke_off or "The run went on, with values from collectives that do not belong together."
    )
    has_earlier_nan = finding.non_finite and finding.non_finite.step < mismatch.step
    return replace(
        finding,
        verdict="crashed" if how_it_broke_off else "differs",
        summary=" ".join(sentences),
        first_step=mismatch.step,
        divergence=None,
        non_finite=finding.non_finite if has_earlier_nan else None,
        cause=causes[0].sentence if causes else None,
        causes=causes,
        origin=mismatch.origin,
    )


def with_ending(finding: Finding, ending_check: Check) -> Finding:
    """Adds the last check. An agreement then names those that were not made."""
    checks = finding.checks or checks_not_run(wording.NO_STEP)
    finding = _withdraw_unproven_failures(replace(finding, checks=[*checks, ending_check]))
    if finding.verdict != "agrees":
        return finding
    return replace(finding, summary=wording.AgreementSummary.of(finding.summary, finding.checks))


def _withdraw_unproven_failures(finding: Finding) -> Finding:
    """A check has failed only if the verdict stands behind that, or if the run itself shows it."""
    if finding.verdict == "differs" or finding.non_finite:
        return finding
    checks = []
    for check in finding.checks:
        is_unproven = check.result == "failed" and check.name not in ("ending", "collectives")
        checks.append(Check(check.name, "not_run", wording.NOT_SETTLED) if is_unproven else check)
    return replace(finding, checks=checks)


def beside_uninterrupted(finding: Finding, uninterrupted: Record) -> Finding:
    """Adds how the losses of a resumed run that agrees compare with those of one that never stopped."""
    resumed = finding.records[0]
    assert resumed.job
    remark = f"It was saved after step {resumed.run.resume_at} and resumed in new processes"
    if uninterrupted.finished:
        gap = loss_gap(resumed, uninterrupted).max()
        closeness = f"are within {gap:.1e} of" if gap else "equal, bit for bit,"
        remark += f", and its losses {closeness} those of an uninterrupted run"
        if gap > AGREES_UP_TO * coarsest_eps(resumed.job.recipe) * resumed.steps["loss"].abs().max():
            remark += ". That is more than rounding, so some state that the checks do not see may be lost"
            finding = replace(finding, verdict="inconclusive")
    finding = wording.add_sentence(finding, f"{remark}.")
    return replace(finding, records=[*finding.records, uninterrupted])
