"""Replays runs, and follows each verdict up: with the control, its origin and its causes."""

from collections.abc import Mapping
from dataclasses import replace

from dsrepro.analysis import origin
from dsrepro.analysis.judge.verdict import beside_uninterrupted, judge, shares_its_nan, with_checks
from dsrepro.analysis.origin import control_run, cross_checked, guarded, judge_control, needs_control
from dsrepro.experiments.runs import Name, attempt, train, train_separately
from dsrepro.experiments.subject import MOST_STEPS
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.run import Run


def findings_of(runs: Mapping[Name, Run], causes: bool) -> dict[Name, Finding]:
    replays = {name: replayed(run) for name, run in runs.items()}
    # A run by itself goes before its control, so that nothing is installed for one that is refused.
    records = train_with_controls(replays) if len(replays) > 1 else train_separately(replays)
    return {name: finding_of(record, causes) for name, record in records.items()}


def train_with_controls(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Each control goes beside its run, while that release is imported. `control` then reuses it."""
    together: dict[object, Run] = {}
    for name, run in runs.items():
        together[name] = run
        if needs_control(run):
            together[control_run(run)] = control_run(run)
    records = train_separately(together)
    return {name: records[name] for name in runs}


def replayed(run: Run) -> Run:
    steps = run.replay or min(run.steps, MOST_STEPS)
    if run.resume_at:
        steps = max(steps, run.resume_at + 1 + (run.resume_at + 1 < run.steps))
    return run.but(
        steps=steps, replay=steps, epochs=None, eval_every=None, count=False, trace=0, streams=False
    )


def finding_of(record: Record, causes: bool) -> Finding:
    finding = _judged(record)
    if needs_control(record.run) and finding.verdict != "cannot_test":
        finding = guarded(finding, control(record.run))
    return with_checks(_followed_up(finding, record, causes))


def unguarded(record: Record, causes: bool) -> Finding:
    """Without asking whether the release passes the control."""
    return _followed_up(_judged(record), record, causes)


def _followed_up(finding: Finding, record: Record, causes: bool) -> Finding:
    if finding.verdict == "agrees" and record.job and record.job.resume_at:
        finding = beside_uninterrupted(finding, train(record.run.but(resume_at=None)))
    if finding.verdict == "differs":
        finding = origin.of_difference(replace(finding, draw=divergence_html), attempt)
    if not causes:
        # A cause that is shown both ways can still settle what the cross-check leaves open.
        checked = cross_checked(finding, attempt)
        if finding.verdict != "differs" or checked.verdict == "differs":
            return checked
    if finding.verdict == "differs":
        from dsrepro.analysis.causes.explain import explain

        finding = explain(finding, attempt)
    return cross_checked(finding, attempt)


def divergence_html(finding: Finding) -> str:
    from dsrepro.display import plots

    return plots.divergence(finding)._repr_html_()


def _judged(record: Record) -> Finding:
    if earlier := _before_a_crash_on_nan(record):
        finding = _judged(earlier)
        return replace(
            finding, summary=f"{finding.summary} At step {record.failed_step} the run stops. {record.error}"
        )
    if record.non_finite and not shares_its_nan(record):
        return judge(record, train(origin.free_and_plain(record.run)))
    return judge(record)


def _before_a_crash_on_nan(record: Record) -> Record | None:
    """DeepSpeed gives up once it cannot lower the loss scale. What matters is what came before."""
    steps = (record.failed_step or 0) - 1
    if record.status != "crashed" or record.ran_out or steps <= (record.run.resume_at or 0):
        return None
    earlier = attempt(record.run.but(steps=steps, replay=steps))
    return earlier if earlier.non_finite else None


def control(run: Run) -> Finding:
    """`agrees` if the run's release and interpreter get the simplest training right on its ranks."""
    return judge_control(train(control_run(run)))
