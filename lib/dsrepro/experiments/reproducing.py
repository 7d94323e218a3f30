"""What is the smallest run that shows a fault, and is there a script that shows it without dsrepro?

`shrink` takes a finding from `check` that differs or crashed, and gives a `Reproducer`:

1. It cuts the steps, and lets `analysis/shrink.py` take settings away for as long as the fault stays.
2. It checks the small run afresh, which must show the same kind of cause.
3. `script.py` writes that run as `repro.py`.
4. It runs the script both ways: it must fail on this release, and pass on another or after one change.

A step that cannot be done raises `NoScript`, and the reproducer then says why it has no script.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from html import escape
from typing import NamedTuple

from packaging.version import Version

from dsrepro.analysis.difference.finding import only_races
from dsrepro.analysis.judge.assessment import departing, departures
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.origin import error_without_sizes, without_sizes
from dsrepro.analysis.shrink import simplifications, smallest_run
from dsrepro.experiments.checking import check
from dsrepro.experiments.repro_script import NoScript, measurement_in, write_script
from dsrepro.experiments.runs import attempt
from dsrepro.launch.planning import plan
from dsrepro.launch.releases import index
from dsrepro.launch.reuse import as_one_call
from dsrepro.launch.runner import run_all
from dsrepro.system.errors import BadInput, PlainError
from dsrepro.system.privacy import scrub
from dsrepro.system.wording import counted
from dsrepro.values.finding import STREAM_RACE, Cause, Finding
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

# From this release on, DeepSpeed imports on today's torch without our patches.
_OLDEST_UNAIDED = Version("0.15.2")
# A series is the releases that share their first two numbers, such as 0.17.
_MOST_SERIES = 6
_SCRIPT_SECONDS = 600
# The script compares only weights, so it sees a departure only in these quantities.
_MOVES_WEIGHTS = (
    "gradient",
    "gradient scale",
    "update",
    "sum of the update",
    "model weights",
    "replicas",
    "skipped step",
)


@dataclass(frozen=True, eq=False)
class Reproducer:
    """What `shrink` found: a small run, and a script for it if one could be shown to work."""

    run: Run
    """The smallest run that was found to show the fault."""
    summary: str
    script: str | None = field(default=None, repr=False)
    """None unless it was run, and both failed where it should and passed where it should."""
    good: str | None = None
    """A release on which the script passed."""

    def script_named(self, name: str) -> str:
        """Gives the script for saving as `name`, which the command in its header then names."""
        on_one_line = " ".join(name.split())
        return (self.script or "").replace(" repro.py\n", f" {on_one_line}\n", 1)

    def _repr_html_(self) -> str:
        script = ""
        if self.script:
            script = f"<details><summary>repro.py</summary><pre>{escape(self.script)}</pre></details>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self.summary)}</p>{script}</div>'


class _Script(NamedTuple):
    """The text of a `repro.py`, with the run whose release, ranks and device it is started on."""

    run: Run
    text: str
    change: str | None = None
    """The setting by which this differs from the failing script, in words."""


@as_one_call
def shrink(finding: Finding, cause: Cause | None = None, good: str | None = None) -> Reproducer:
    """Finds the smallest run that shows the finding's fault, and a script that has been seen to fail on it.

    It follows `cause`, or else the first. `good` is a release on which the script must pass. Without it,
    one is looked for.
    """
    if isinstance(finding, Finding) and (only_races(finding) or (cause and cause.kind == STREAM_RACE)):
        summary = "No script is offered, as a race changes no number on a CPU. `dsrepro check` shows it."
        return Reproducer(finding.records[0].run, summary)
    if not can_shrink(finding):
        raise BadInput("shrink takes a finding from check that differs, or that crashed with an error.")
    original = finding.records[0]
    if not cause:
        cause = next((listed for listed in finding.causes if listed.kind != STREAM_RACE), None)

    try:
        record, about = _smallest_failure(original, cause)
    except (NoScript, BadInput) as reason:
        return Reproducer(original.run, f"No script is offered, as {str(reason).rstrip('.')}.")
    summary = f"It stays with {_size_in_words(record)}."
    try:
        script = write_script(record, about)
        outcomes, passes_on = _try_both_ways(record, script, about, good)
    except (NoScript, BadInput) as reason:
        return Reproducer(record.run, f"{summary} No script is offered, as {str(reason).rstrip('.')}.")
    return Reproducer(record.run, f"{summary} {outcomes}", script, passes_on)


def can_shrink(finding: Finding) -> bool:
    """Only a replayed run can be shrunk, and only if it departed or raised an error. A hang cannot."""
    if not (isinstance(finding, Finding) and finding.records):
        return False
    record = finding.records[0]
    if not record.run.replay:
        return False
    return bool(finding.divergence) or (finding.verdict == "crashed" and not record.ran_out)


def _smallest_failure(original: Record, cause: Cause | None) -> tuple[Record, str]:
    """Gives the record of the smallest run that fails as `original` did, and a sentence on its fault."""
    assert original.job
    has_the_fault = _test_for_fault(original, cause)
    # With another model the fault may show a little later, so some steps are kept in hand at first.
    shortened = _with_fewest_steps(original, cause, spare_steps=2)
    simplest = smallest_run(shortened.run, original.job.recipe.clipping, has_the_fault)
    small = _with_fewest_steps(attempt(simplest))

    # The script's plain PyTorch has no hooks, so the fault must show without the reference's.
    rechecked = check(small.run.but(reference_hooks=[]), causes=cause is not None)
    record = rechecked.records[0]
    about = None
    if cause:
        same_cause = next((listed for listed in rechecked.causes if listed.kind == cause.kind), None)
        if same_cause:
            about = f"{same_cause.what[0].upper()}{same_cause.what[1:]}."
    elif has_the_fault(small.run) and departures(record) == departures(small):
        about = rechecked.summary
    if about is None or not can_shrink(rechecked):
        raise NoScript("a smaller run did not show the same fault by itself")
    return record, about


def _test_for_fault(original: Record, cause: Cause | None) -> Callable[[Run], bool]:
    """Gives a function that trains a run, and says whether it has the same fault as `original`.

    That is the same crash, or a departure in the same quantity and none in a quantity that had none. A
    smaller run could otherwise drift to another defect.
    """
    if not original.finished:
        return lambda run: error_without_sizes(attempt(run)) == error_without_sizes(original)
    wanted = cause.quantities if cause else {departures(original)[0].quantity}
    seen = departing(original) | wanted
    allowed = set(seen)
    # The gradient and the update are each measured in several ways, and any of them may show the fault.
    for family in (GRADIENT, UPDATE):
        if family & seen:
            allowed |= family

    def departs_alike(run: Run) -> bool:
        quantities = departing(attempt(run))
        return bool(quantities & wanted) and quantities <= allowed

    return departs_alike


def _with_fewest_steps(record: Record, cause: Cause | None = None, spare_steps: int = 0) -> Record:
    """Trains the run again, only until it crashes or its weights move wrongly, as a script must see that."""
    run = record.run
    least = (run.resume_at or 0) + 1
    if not record.finished:
        for steps in range(least, min(run.steps, least + 3)):
            shorter = attempt(run.but(steps=steps, replay=steps))
            if error_without_sizes(shorter) == error_without_sizes(record):
                return shorter
        return record
    of_cause = [row for row in departures(record) if not cause or row.quantity in cause.quantities]
    wrong_steps = [row.step for row in of_cause if row.quantity in _MOVES_WEIGHTS]
    needed = min(wrong_steps, default=run.steps) + spare_steps
    steps = min(run.steps, max(least, needed))
    return attempt(run.but(steps=steps, replay=steps))


def _size_in_words(record: Record) -> str:
    assert record.job
    run = record.run
    recipe = record.job.recipe
    optimizer = record.settings["optimizer"] if record.finished else f"the config's {recipe.optimizer}"
    return (
        f"{counted(run.ranks, 'rank')}, accumulation {recipe.accumulation}, "
        f"{counted(run.steps, 'step')}, {optimizer} in {recipe.precision} and the "
        f"{record.job.workload.name} workload"
    )


def _try_both_ways(record: Record, script: str, about: str, good: str | None) -> tuple[str, str | None]:
    """Runs the script where it should fail and where it should pass, as one that always fails shows nothing.

    Gives what it did, in words, and the release that it passed on if there is one.
    """
    also_bad: list[str] = []
    for should_pass in _scripts_that_should_pass(record, script, about, good, also_bad):
        failing, passing = _run_scripts([_Script(record.run, script), should_pass])
        failed = _confirm_failure(record, failing)
        if not passing.finished or _exited_with_error(passing):
            continue
        measurement = _printed_measurement(passing)
        if not should_pass.change:
            return f"{failed} It passes on {_release_in_words(passing)} ({measurement}).", _version(passing)
        too = f"; the same set-up fails on {', '.join(also_bad)} too" if also_bad else ""
        change = should_pass.change
        return f"{failed} It passes with {change} ({measurement}). No good release was found{too}.", None
    raise NoScript("no release or nearby config was found on which it passes")


def _scripts_that_should_pass(
    record: Record, script: str, about: str, good: str | None, also_bad: list[str]
) -> Iterator[_Script]:
    """Yields scripts whose runs agree with the reference: first on other releases, then with one change.

    Each takes a run, so they are made only as they are asked for. Releases that turn out to have the same
    fault are added to `also_bad`.
    """
    releases = [good] if good else _other_releases(record)
    for release in releases:
        other = attempt(record.run.but(release=release))
        if judge(other).verdict == "agrees":
            yield _Script(other.run, script)
        elif error_without_sizes(other) == error_without_sizes(record) and departing(record) <= departing(
            other
        ):
            also_bad.append(short_name(release))
    for change, apply in [*simplifications(record.run), ("ZeRO stage 1", _with_stage_1)]:
        with suppress(BadInput, NoScript):
            nearby = attempt(apply(record.run))
            if judge(nearby).verdict == "agrees":
                yield _Script(nearby.run, write_script(nearby, about), change)


def _other_releases(record: Record) -> Iterator[str | None]:
    """Yields the installed release, which is None, and then the last of each series, newest first."""
    if record.run.release and not record.run.python:
        yield None
    # With no package index, a nearby config has to do.
    with suppress(PlainError):
        last_in_series = {}
        for name in index.published():
            if Version(name) >= _OLDEST_UNAIDED:
                series, _, _ = name.rpartition(".")
                last_in_series[series] = name
        failing_release = (record.run.release, record.provenance.get("deepspeed"))
        others = [name for name in reversed(last_in_series.values()) if name not in failing_release]
        yield from others[:_MOST_SERIES]


def _with_stage_1(run: Run) -> Run:
    return run.with_config({"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True})


def _run_scripts(scripts: list[_Script]) -> list[Record]:
    """Has each run's ranks execute the script in place of our training loop.

    Such a record is `finished` once the script has ended, whatever its exit code.
    """
    runs = [script.run.but(time_limit=min(script.run.time_limit, _SCRIPT_SECONDS)) for script in scripts]
    plans = plan([("repro.py", run) for run in runs])
    script_plans = [
        replace(planned, job=replace(planned.job, script=script.text))
        for planned, script in zip(plans, scripts, strict=True)
    ]
    return run_all(script_plans)


def _confirm_failure(record: Record, script_record: Record) -> str:
    """Says how the script failed, or raises `NoScript` unless it failed as the run in `record` did."""
    if not script_record.finished:
        raise NoScript(f"it could not be run ({script_record.error})")
    measurement = _printed_measurement(script_record)
    if not _exited_with_error(script_record):
        raise NoScript(f"it passed when it was run ({measurement}): comparing weights does not show this")
    if record.finished:
        # A script that printed no measurement exited for some other reason than a wrong update.
        if measurement:
            return f"The script fails on {_release_in_words(script_record)} ({measurement})."
    elif any(
        error_without_sizes(record) in without_sizes(scrub(rank["errors"])) for rank in script_record.raw
    ):
        return f"The script fails on {_release_in_words(script_record)} with the same error."
    raise NoScript("it did not fail in the same way when it was run")


def _exited_with_error(script_record: Record) -> bool:
    return any(rank["exit"] for rank in script_record.raw)


def _printed_measurement(script_record: Record) -> str | None:
    return measurement_in(script_record.raw[0]["output"])


def _version(script_record: Record) -> str:
    return script_record.provenance["deepspeed"]


def _release_in_words(script_record: Record) -> str:
    how = ", imported through dsrepro's patches for this torch" if script_record.raw[0]["patched"] else ""
    return _version(script_record) + how
