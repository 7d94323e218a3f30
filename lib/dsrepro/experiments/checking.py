"""`check`: does an engine train as plain PyTorch would with what the config says?

`check` trains the first steps with the recorder on, and holds each step against the reference's from the
same weights. This is the way from a config to a verdict, such as `differs` for a wrong gradient:

    check                        Reads the config into a `Run` (subject.py).
      switching.run_checks       Switches off what the reference cannot follow, if the config has any.
        replaying.findings_of    Trains the run. The ranks record each step, and the witness repeats it.
          verdict.judge          Is in analysis/judge, and makes the `Finding` in two steps:
            assessment.assess    measures each error in units of rounding (checks/gradient.py and others),
            verdict._decide      and says `differs` if one is 16 units or more.

To see why a run got its verdict, open `analysis/judge/verdict.py`. The other files qualify that verdict on
the way back. `replaying.py` asks whose fault a difference is and what causes it, `switching.py` judges the
settings that it switched off, `streams.py` looks for races, and `gate.py` keeps only what is new.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dsrepro.experiments.runs import Name
from dsrepro.experiments.subject import Subject, as_run
from dsrepro.experiments.switching import run_checks
from dsrepro.experiments.triage.setup import TrainersScheduleNote
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Finding
from dsrepro.values.release_name import normal_release
from dsrepro.values.run import Run


@as_one_call
def check(subject: Subject, *, causes: bool = True, base: str | None = None, **fields: Any) -> Finding:
    """Replays the first steps of a run, a config or a pasted file. `fields` replace the run's.

    Finding `causes` takes a few more runs for each. With `base`, only what that release does not do fails.
    """
    run, notes = as_run(subject, **fields)
    base = _validated_base(base, [run])
    (finding,) = run_checks({"": run}, causes).values()
    if base:
        from dsrepro.experiments.gate import gate

        return replace(gate(finding, base, causes), remarks=notes)
    on_schedule = next((note for note in notes if isinstance(note, TrainersScheduleNote)), None)
    if finding.verdict == "agrees" and on_schedule:
        # The file leaves its schedule to Trainer, so an agreement would say nothing of the user's script.
        summary = f"{on_schedule} With the numbers that were assumed, every step matches."
        remarks = [note for note in notes if note is not on_schedule]
        return replace(finding, verdict="cannot_test", summary=summary, origin="dsrepro", remarks=remarks)
    return replace(finding, remarks=notes)


@as_one_call
def check_each(
    runs: Mapping[Name, Run], *, causes: bool = True, base: str | None = None
) -> dict[Name, Finding]:
    """`check` of each run, with their replays side by side where cores or GPUs are free.

    With `base`, it compares the steps alone: it neither looks for lines, nor counts calls and memory.
    """
    if not isinstance(runs, Mapping) or not all(isinstance(run, Run) for run in runs.values()):
        raise BadInput("check_each takes a dict from names to Runs.")
    base = _validated_base(base, runs.values())
    findings = run_checks(runs, causes)
    if base:
        from dsrepro.experiments.gate import only_new

        return dict(only_new(findings, base, causes))
    return findings


def _validated_base(base: str | None, runs: Iterable[Run]) -> str | None:
    if base is None:
        return None
    if not all(run.abilities.deepspeed for run in runs):
        raise BadInput("base is another DeepSpeed, so it goes with an engine that uses DeepSpeed.")
    return normal_release(base)
