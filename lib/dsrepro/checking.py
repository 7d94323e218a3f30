"""`check`: does an engine train as plain PyTorch would with what the config says?"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from dsrepro.analysis.control import control_run, cross_checked, guarded, judge_control, needs_control
from dsrepro.analysis.replay import beside_uninterrupted, judge
from dsrepro.errors import BadInput
from dsrepro.experiments import Name, train, train_separately
from dsrepro.finding import Finding
from dsrepro.record import Record
from dsrepro.run import Run
from dsrepro.triage.setup import config_to_check

Subject = Run | Mapping[str, Any] | str | PathLike[str]
MOST_STEPS = 24


def as_run(subject: Subject, line: int | None = None, **fields: Any) -> tuple[Run, list[str]]:
    """The run, and notes on how a file was read. A config gets 2 ranks unless `fields` say otherwise."""
    if isinstance(subject, Run):
        return subject.but(**fields), []
    if not isinstance(subject, Mapping | str | PathLike):
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")
    config, notes = (subject, []) if isinstance(subject, Mapping) else config_to_check(Path(subject), line)
    # The batch keys are checked against these, so they cannot wait for `but`.
    sizes = {"ranks": fields.pop("ranks", 2), "pipeline_stages": fields.pop("pipeline_stages", 1)}
    if type(resume_at := fields.get("resume_at")) is int:
        sizes["steps"] = max(MOST_STEPS, resume_at + 2)
    return Run(config=config, **sizes).but(**fields), notes


def check(subject: Subject, *, causes: bool = True, **fields: Any) -> Finding:
    """Replays the first steps of a run, a config or a pasted file. `fields` replace the run's.

    Finding `causes` takes a few more runs for each.
    """
    run, notes = as_run(subject, **fields)
    record = train(_replayed(run, every_step="steps" in fields))
    return replace(_finding(record, causes), remarks=notes)


def check_each(runs: Mapping[Name, Run], *, causes: bool = True) -> dict[Name, Finding]:
    """`check` of each run, with their replays side by side where cores or GPUs are free."""
    if not isinstance(runs, Mapping) or not all(isinstance(run, Run) for run in runs.values()):
        raise BadInput("check_each takes a dict from names to Runs.")
    records = train_with_controls({name: _replayed(run) for name, run in runs.items()})
    return {name: _finding(record, causes) for name, record in records.items()}


def train_with_controls(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """Each control goes beside its run, while that release is imported. `control` finds it in the store."""
    together: dict[object, Run] = {}
    for name, run in runs.items():
        together[name] = run
        if needs_control(run):
            together[control_run(run)] = control_run(run)
    records = train_separately(together)
    return {name: records[name] for name in runs}


def _replayed(run: Run, every_step: bool = False) -> Run:
    steps = run.replay or (run.steps if every_step else min(run.steps, MOST_STEPS))
    if run.resume_at:
        steps = max(steps, run.resume_at + 1 + (run.resume_at + 1 < run.steps))
    return run.but(steps=steps, replay=steps, epochs=None, eval_every=None, count=False)


def _finding(record: Record, causes: bool) -> Finding:
    finding = judge(record)
    if needs_control(record.run) and record.status != "cannot_test":
        finding = guarded(finding, control(record.run))
    if finding.verdict == "agrees" and record.job and record.job.resume_at:
        finding = beside_uninterrupted(finding, train(record.run.but(resume_at=None)))
    if not causes:
        # A cause that is shown both ways can still settle what the cross-check leaves open.
        checked = cross_checked(finding, train)
        if finding.verdict != "differs" or checked.verdict == "differs":
            return checked
    if finding.verdict == "differs":
        from dsrepro.analysis.causes.explain import explain

        finding = explain(finding, train)
    return cross_checked(finding, train)


def control(run: Run) -> Finding:
    """`agrees` if the run's release and interpreter get the simplest training right on its ranks."""
    return judge_control(train(control_run(run)))
