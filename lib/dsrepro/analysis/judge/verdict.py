"""Turns what the checks measured into a verdict. A run agrees only if its gradient and its update passed."""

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
from dsrepro.values.checks import NAMES, Check, Divergence, Name, with_check
from dsrepro.values.finding import Cause, Finding, unfinished
from dsrepro.values.non_finite import STATE, NonFinite, first_in_reference
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# MERGED: (was between_ranks.py) Adds the check `collectives` to a finding. Where the ranks part, all that
# MERGED: comes after is its effect.


def with_collectives(finding: Finding, compared: ComparedCollectives, ending: str | None) -> Finding:
    """`ending` says how the run broke off, and is None if it did not."""
    parting = compared.parting
    if not parting:
        check = Check("collectives", "not_run", wording_ranks.NO_COLLECTIVES)
        if compared.groups:
            check = Check("collectives", "passed", wording_ranks.scope(compared))
        return replace(finding, checks=with_check(finding.checks, check))

    said = wording_ranks.of_parting(parting)
    finding = replace(finding, checks=with_check(finding.checks, Check("collectives", "failed", said)))
    sentences = [said]
    causes = []
    if parting.reason:
        clause, advice = wording_ranks.cause_of(parting)
        sentences = [f"At step {parting.step}, {clause}.", advice, wording_ranks.of_sides(parting)]
        causes = [Cause.seen(parting.reason.value, clause, f"{clause[0].upper()}{clause[1:]}.")]
    if finding.verdict == "differs" and finding.first_step and finding.first_step < parting.step:
        # The verdict, its causes and its origin stay those of what came first.
        return replace(finding, summary=" ".join([finding.summary, *sentences]))
    sentences.append(ending or "The run went on, with values from collectives that do not belong together.")
    return replace(
        finding,
        verdict="crashed" if ending else "differs",
        summary=" ".join(sentences),
        first_step=parting.step,
        divergence=None,
        non_finite=None
        if not finding.non_finite or finding.non_finite.step >= parting.step
        else finding.non_finite,
        cause=causes[0].sentence if causes else None,
        causes=causes,
        origin=parting.origin,
    )


# MERGED: (was divergence.py) Where a run first leaves the reference: the step, the quantity, the tensor,
# MERGED: and whether the ranks agree.


def first_divergence(assessment: Assessment, clips: bool, ranks: int) -> Divergence:
    first = assessment.departures[0]
    stage = STAGES[first.quantity]
    same = [row for row in assessment.departures if row.step == first.step and STAGES[row.quantity] == stage]
    tensor = next((row.tensor for row in same if row.tensor), None)
    if first.quantity in GRADIENT and clips:
        stage = "reduced gradient or clipping"
    alike = assessment.alike.get(
        first.step, {"weights after the step": False} if first.quantity == "replicas" else {}
    )
    ranks_agree = all(alike.values()) if alike else None
    return Divergence(
        first.step, stage, tensor, ranks_agree, wording.of_ranks(alike, ranks), _units(assessment)
    )


def _units(assessment: Assessment) -> pd.DataFrame:
    """This has the largest error of each tensor in each step. Other quantities get rows of their own."""
    labels = [*(f"({quantity})" for quantity in STAGES), *assessment.names]
    steps = assessment.steps_of(*STAGES)
    units = np.full((len(labels), len(steps)), np.nan)
    for row in assessment.rows:
        place = slice(len(STAGES), None) if row.by_tensor else labels.index(f"({row.quantity})")
        column = steps.index(row.step)
        units[place, column] = np.fmax(units[place, column], row.by_tensor or row.units)
    return pd.DataFrame(units, pd.Index(labels, name="tensor"), pd.Index(steps, name="step")).dropna(
        how="all"
    )


# MERGED: (was verdict.py) Turns what the checks measured into a verdict. A run agrees only if its gradient
# MERGED: and its update passed.


QUESTION = "Does it train as plain PyTorch would with what the config says?"
# A check counts as made only if it measured one of these. Its other quantities can only fail it.
_EARNED_BY: dict[Name, tuple[str, ...]] = {
    "loading": ("restored weights",),
    "data": ("batch", "same samples", "no labels"),
    "forward": ("loss",),
    "gradient": ("gradient",),
    "update": ("update",),
    "replicas": ("replicas",),
}


def judge(record: Record, plain: Record | None = None) -> Finding:
    """This is for our own loop. `plain` is a free run of plain PyTorch, to say whether it stays finite."""
    failed = unfinished(QUESTION, [record])
    if failed:
        return with_checks(failed)
    assert record.job
    assessment = assess(record)
    known_keys = record.raw[0].get("known_keys") or []
    strange_keys = unknown_keys(record.job.config)
    new_keys = [key for key in strange_keys if key in known_keys]
    if new_keys:
        summary = f"This DeepSpeed knows {', '.join(new_keys)}, and the reference cannot follow that."
        return with_checks(Finding(QUESTION, "cannot_test", summary, records=[record], origin="dsrepro"))

    # Where the release does not know a key either, only a hook can have acted on it.
    doubtful_keys = strange_keys if record.run.hooks or not known_keys else []
    finding = verdict_on(assessment, bool(record.job.recipe.clipping), len(record.raw), doubtful_keys)
    run = assessment.run
    if run and run.absence and finding.verdict != "differs" and not assessment.steps_of("update"):
        summary = f"Only a second model could say what this optimizer should do. {wording.why_alone(run)}"
        finding = replace(finding, verdict="cannot_test", summary=summary, origin="dsrepro")
    finding = replace(finding, summary=with_caveats(finding.summary, _caveats(record)), records=[record])
    if _is_wrong_export(finding, record.run):
        # Such an export can hold anything, so a NaN after it says nothing more.
        lead = f"What {record.run.saved_by} wrote after step {record.run.resume_at} is not what was trained."
        return with_checks(replace(finding, summary=f"{lead} {finding.summary}"))
    return with_checks(_with_non_finite_beside_plain(finding, plain))


def verdict_on(assessment: Assessment, clips: bool, ranks: int, doubtful_keys: Sequence[str]) -> Finding:
    """This is the part of a verdict that is the same for both drivers. It lacks the check `ending`."""
    verdict, summary = _verdict(assessment, doubtful_keys)
    checks = [_check(name, assessment) for name in NAMES if name != "ending"]
    finding = Finding(QUESTION, verdict, summary, table=_table(assessment), checks=checks)
    if verdict != "differs":
        return finding
    divergence = first_divergence(assessment, clips, ranks)
    return replace(finding, first_step=divergence.step, divergence=divergence)


def with_checks(finding: Finding) -> Finding:
    """This completes the checks of a finding on our own loop, whichever way it came to its verdict."""
    if finding.ending or not finding.records:
        return settled(finding)
    record = finding.records[0]
    if record.finished:
        last = Check(
            "ending", "passed", f"Every rank got to its end, after {counted(len(record.steps), 'step')}."
        )
    else:
        last = Check("ending", "failed" if record.status == "crashed" else "not_run", record.problem or "")
    finding = _with_saving(replace(finding, checks=finding.checks or unmade(wording.NO_STEP)), record.run)
    compared = collectives.of_our_ranks(record)
    if record.finished or compared.parting:
        finding = with_collectives(finding, compared, None if record.finished else record.error)
    return with_ending(replace(finding, ending=ending.of_our_ranks(record)), last)


def _with_saving(finding: Finding, run: Run) -> Finding:
    """Our own loop reads back what it saved. An export's fault shows in the load that follows."""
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
    return replace(finding, checks=with_check(with_check(finding.checks, loading), saving))


def _is_wrong_export(finding: Finding, run: Run) -> bool:
    """The moments come from the checkpoint that an export is laid over, so only the weights speak of it."""
    if not (run.resume_from.endswith("export") and finding.divergence and finding.table is not None):
        return False
    errors = finding.table.set_index("quantity")["largest error (units)"]
    is_first = finding.divergence.quantity == STAGES["restored weights"]
    return is_first and errors.get("restored weights", 0) > AGREES_UP_TO


def with_ending(finding: Finding, last: Check) -> Finding:
    """This adds the last check. An agreement then names those that were not made."""
    finding = settled(replace(finding, checks=[*(finding.checks or unmade(wording.NO_STEP)), last]))
    if finding.verdict != "agrees":
        return finding
    return replace(finding, summary=f"{finding.summary} {wording.not_checked(finding.checks)}")


def unmade(reason: str) -> list[Check]:
    return [Check(name, "not_run", reason) for name in NAMES if name != "ending"]


def settled(finding: Finding) -> Finding:
    """A check has failed only if the verdict stands behind that, or if the run itself shows it."""
    if finding.verdict == "differs" or finding.non_finite:
        return finding
    doubted = [
        Check(each.name, "not_run", wording.NOT_SETTLED)
        if each.result == "failed" and each.name not in ("ending", "collectives")
        else each
        for each in finding.checks
    ]
    return replace(finding, checks=doubted)


def with_non_finite(finding: Finding, assessment: Assessment, lost: NonFinite, lead: str) -> Finding:
    """A run that stops being finite never agrees. `lead` is a clause that says where it does."""
    aftermath = update.aftermath(assessment.run.recording, lost.step) if assessment.run else None
    said = " ".join(
        filter(None, [f"{lead[0].upper()}{lead[1:]}.", lost.story(), wording.of_aftermath(aftermath)])
    )
    if aftermath and aftermath.is_spoilt:
        spoilt = Check(
            "update", "failed", f"Step {lost.step} was applied, and left weights that are not finite."
        )
        checks = [
            spoilt if each.name == "update" and each.result != "failed" else each for each in finding.checks
        ]
        finding = replace(finding, checks=checks)
    if finding.verdict == "differs" and lost.quantity == STATE:
        return replace(finding, non_finite=lost)  # The check of skipped steps has told it already.
    if finding.verdict == "differs":
        return replace(finding, summary=f"{said} {finding.summary}", non_finite=lost)
    if finding.verdict == "agrees":
        said += f" Each update that could be compared ({len(_updates(assessment))}) matches within rounding."
    return replace(finding, verdict="inconclusive", summary=said, non_finite=lost, origin=None)


def with_caveats(summary: str, caveats: list[str]) -> str:
    """They go into the first sentence, which is all that some readers see."""
    if not caveats:
        return summary
    first, stop, rest = summary.removesuffix(".").partition(". ")
    return f"{first}, given that {' and that '.join(caveats)}{stop}{rest}."


def shares_its_nan(record: Record) -> bool:
    """Whether the run follows the reference up to a step in which both stop being finite."""
    theirs = record.non_finite
    ours = first_in_reference(record.raw)
    return bool(theirs and ours and theirs.step == ours.step and not departures(record))


def beside_uninterrupted(finding: Finding, uninterrupted: Record) -> Finding:
    """Adds how a resumed run that agrees compares with one that never stopped."""
    resumed = finding.records[0]
    assert resumed.job
    summary = (
        f"{finding.summary} It was saved after step {resumed.run.resume_at} and resumed in new processes"
    )
    if uninterrupted.finished:
        gap = loss_gap(resumed, uninterrupted).max()
        same = f"are within {gap:.1e} of" if gap else "equal, bit for bit,"
        summary += f", and its losses {same} those of an uninterrupted run"
        if gap > AGREES_UP_TO * coarsest_eps(resumed.job.recipe) * resumed.steps["loss"].abs().max():
            summary += ". That is more than rounding, so some state that the checks do not see may be lost"
            finding = replace(finding, verdict="inconclusive")
    return replace(finding, summary=f"{summary}.", records=[*finding.records, uninterrupted])


def _verdict(assessment: Assessment, doubtful_keys: Sequence[str]) -> tuple[str, str]:
    found = assessment.departures
    if _is_misread(found):
        return "cannot_test", "The weights read from the engine are not the ones that it computes with."
    if found and doubtful_keys:
        keys = scrub_foreign(", ".join(doubtful_keys))
        doubt = f"The reference does not know {keys}, which may be meant to do this."
        return "inconclusive", f"{wording.of_departures(found)} {doubt}"
    if found:
        return "differs", wording.of_departures(found)
    updates = _updates(assessment)
    if not updates:
        reason = "was skipped for overflow, or had a learning rate or a gradient of 0"
        return "inconclusive", f"Every step {reason}, so no update could be compared."
    worst = max(assessment.rows, key=lambda row: row.units)
    if worst.units > AGREES_UP_TO:
        doubt = "That is too small to call a defect and too large to call rounding."
        if may_be_a_flip(worst):
            doubt = "The two forward passes differ in their last bits, which can do that."
        return "inconclusive", f"At step {worst.step}, {wording.describe(worst)}. {doubt}"
    judged = {row.step for row in updates}.intersection(assessment.steps_of("gradient"))
    if not judged:
        return "inconclusive", "No step had both a gradient and an update that could be compared."
    return "agrees", wording.agreement(assessment, len(judged))


def _check(name: Name, assessment: Assessment) -> Check:
    for row in assessment.departures:
        if CHECK_OF[row.quantity] == name:
            return Check(name, "failed", f"At step {row.step}, {wording.describe(row)}.")
    if any(CHECK_OF[row.quantity] == name and row.units > AGREES_UP_TO for row in assessment.rows):
        return Check(name, "not_run", wording.NOT_SETTLED)
    earned_by = _EARNED_BY.get(name, ())
    if name == "forward" and assessment.run and assessment.run.is_watched:
        earned_by = ("model weights", "stale copy")
    is_made = _updates(assessment) if name == "update" else assessment.steps_of(*earned_by)
    if is_made:
        return Check(name, "passed", wording.scope(name, assessment))
    return Check(name, "not_run", wording.why_not(name, assessment))


def _updates(assessment: Assessment) -> list[Measurement]:
    """A step that should move no weight says nothing of the update."""
    return [row for row in assessment.rows if row.quantity == "update" and row.reference > 0]


def _is_misread(found: list[Measurement]) -> bool:
    """Weights that were read wrongly look unlike the initial ones, and give the reference another loss."""
    at_first = {row.quantity: row for row in found if row.step == 1}
    is_scrambled = "initial weights" in at_first and at_first["initial weights"].relative > 0.5
    return is_scrambled and "loss" in at_first and "batch" not in at_first


def _with_non_finite_beside_plain(finding: Finding, plain: Record | None) -> Finding:
    record = finding.records[0]
    theirs = record.non_finite
    ours = first_in_reference(record.raw)
    if not theirs:
        if not ours:
            return finding
        lead = f"{ours} in plain PyTorch, though not in the engine"
        return replace(with_non_finite(finding, assess(record), ours, lead), non_finite=None)
    is_shared = shares_its_nan(record)
    if is_shared:
        lead = theirs.beside(ours)
    elif plain and plain.finished:
        lead = theirs.beside(plain.non_finite)
        is_shared = bool(plain.non_finite)
    else:
        lead = str(theirs)
    finding = with_non_finite(finding, assess(record), theirs, lead)
    if finding.verdict == "differs" or not is_shared:
        return finding
    summary = f"{finding.summary} Look for the cause in the model, the data or the settings."
    return replace(finding, summary=summary, origin="your_code")


def _caveats(record: Record) -> list[str]:
    factor = record.raw[0].get("witnessed", {}).get("trainers_factor")
    if not factor:
        return record.caveats
    normalization = (
        f"both follow Trainer's normalization, which makes this model's loss {factor:.4g} times its own, "
        "with or without DeepSpeed"
    )
    return [*record.caveats, normalization]


def _table(assessment: Assessment) -> pd.DataFrame:
    rows = []
    for quantity in STAGES:
        own = [row for row in assessment.rows if row.quantity == quantity]
        if own:
            worst = max(own, key=lambda row: row.units)
            over = next((str(row.step) for row in own if row.units > AGREES_UP_TO), "")
            rows.append([quantity, round(worst.units, 2), over, worst.tensor if over else ""])
    table = pd.DataFrame(
        rows, columns=["quantity", "largest error (units)", "first step over the limit", "tensor"]
    )
    return table.loc[:, (table != "").any()]
