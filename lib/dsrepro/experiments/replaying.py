"""Replays runs, has them judged, and makes the further runs that each verdict calls for.

A replayed run trains with the recorder on, so that each step can be held against the reference's from the
same weights. `finding_of` takes its record through these stages:

    1. `analysis/judge/verdict.py` gives the verdict.
    2. On another release or interpreter, the control must pass for that verdict to count.
    3. A resumed run that agrees is compared with one that never stopped.
    4. For a run that differs, `analysis/origin.py` finds whose fault it is, and `analysis/causes` its cause.
    5. An old release that knows only CUDA runs on the CPU through a patch, which maps its CUDA calls. A
       fault that this mapping may have caused is not blamed on DeepSpeed.

`switching.run_checks` calls `findings_of` for `check`, the audit and a search.
"""

from collections.abc import Mapping
from dataclasses import replace

from dsrepro.analysis import origin
from dsrepro.analysis.control import (
    control_run,
    judge_control,
    needs_control,
    require_control,
    rule_out_mapping,
)
from dsrepro.analysis.judge.verdict import beside_uninterrupted, complete_checks, judge, shares_its_nan
from dsrepro.experiments.runs import Name, attempt, train, train_separately
from dsrepro.experiments.subject import MOST_STEPS
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.run import Run


def findings_of(runs: Mapping[Name, Run], causes: bool) -> dict[Name, Finding]:
    """Replays each run and gives its finding. With `causes`, a difference is also explained."""
    replays = {name: as_replay(run) for name, run in runs.items()}
    # A run by itself goes before its control, so that nothing is installed for one that is refused.
    records = train_with_controls(replays) if len(replays) > 1 else train_separately(replays)
    return {name: finding_of(record, causes) for name, record in records.items()}


def as_replay(run: Run) -> Run:
    """Returns the run cut to its first steps, each of which is recorded, with its other probes off."""
    steps = run.replay or min(run.steps, MOST_STEPS)
    if run.resume_at:
        # The replay has to go on after the load, for two steps if the run has that many.
        steps_after_load = 2 if run.resume_at + 1 < run.steps else 1
        steps = max(steps, run.resume_at + steps_after_load)
    return run.but(
        steps=steps, replay=steps, epochs=None, eval_every=None, count=False, trace=0, streams=False
    )


def train_with_controls(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Trains each run with its control beside it, while that release is imported.

    The controls are not returned, since `control` finds them in the store.
    """
    together: dict[object, Run] = {}
    for name, run in runs.items():
        together[name] = run
        if needs_control(run):
            # As its own key, a control that several runs share is trained once.
            together[control_run(run)] = control_run(run)
    records = train_separately(together)
    return {name: records[name] for name in runs}


def finding_of(record: Record, causes: bool) -> Finding:
    """Judges a replayed run, and follows the verdict up."""
    finding = _judge(record)
    if needs_control(record.run) and finding.verdict != "cannot_test":
        finding = require_control(finding, control(record.run))
    return complete_checks(_follow_up(finding, record, causes))


def finding_without_control(record: Record, causes: bool) -> Finding:
    """Does the same without asking whether the release passes the control. The gate judges a control so."""
    return _follow_up(_judge(record), record, causes)


def control(run: Run) -> Finding:
    """`agrees` if the run's release and interpreter get the simplest training right on its ranks."""
    return judge_control(train(control_run(run)))


def _judge(record: Record) -> Finding:
    """Calls the judge, after any further run that it needs to account for a NaN."""
    if earlier := _steps_before_a_crash_on_nan(record):
        finding = _judge(earlier)
        summary = f"{finding.summary} At step {record.failed_step} the run stops. {record.error}"
        return replace(finding, summary=summary)
    if record.non_finite and not shares_its_nan(record):
        return judge(record, plain=train(origin.as_free_plain_run(record.run)))
    return judge(record)


def _steps_before_a_crash_on_nan(record: Record) -> Record | None:
    """Replays a crashed run up to the step before, and returns that if it is already not finite.

    DeepSpeed raises once it cannot lower the loss scale any further. What matters is what came before.
    """
    steps = (record.failed_step or 0) - 1
    if record.status != "crashed" or record.ran_out or steps <= (record.run.resume_at or 0):
        return None
    earlier = attempt(record.run.but(steps=steps, replay=steps))
    return earlier if earlier.non_finite else None


def _follow_up(finding: Finding, record: Record, causes: bool) -> Finding:
    if finding.verdict == "agrees" and record.job and record.job.resume_at:
        finding = beside_uninterrupted(finding, train(record.run.but(resume_at=None)))
    if finding.verdict == "differs":
        finding = origin.blame_difference(replace(finding, draw=divergence_html), attempt)
    if not causes:
        # Causes are looked for all the same if the mapping leaves a difference open, as one that is shown
        # both ways can still settle it.
        cross_checked = rule_out_mapping(finding, attempt)
        is_left_open = finding.verdict == "differs" and cross_checked.verdict != "differs"
        if not is_left_open:
            return cross_checked
    if finding.verdict == "differs":
        from dsrepro.analysis.causes.explain import explain

        finding = explain(finding, attempt)
    return rule_out_mapping(finding, attempt)


def divergence_html(finding: Finding) -> str:
    """Draws each tensor's error by step. The plots are imported only once a finding is shown."""
    from dsrepro import plots

    return plots.divergence(finding)._repr_html_()
