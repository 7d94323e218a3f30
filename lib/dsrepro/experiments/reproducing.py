"""`shrink`: from a finding to the smallest run that shows it, and a script that has been seen to fail."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from html import escape

from packaging.version import Version

from dsrepro.analysis.difference.finding import only_races
from dsrepro.analysis.judge.assessment import departing, departures
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.origin import error_of, without_sizes
from dsrepro.analysis.shrink import simplifications, smallest
from dsrepro.experiments.checking import check
from dsrepro.experiments.runs import attempt
from dsrepro.experiments.script import NoScript, measurement_in, write_script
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

# From here on, a release imports on today's torch with no help.
OLDEST_UNAIDED = Version("0.15.2")
MOST_SERIES = 6
SCRIPT_SECONDS = 600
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
    run: Run
    """The smallest run that was found to show the fault."""
    summary: str
    script: str | None = field(default=None, repr=False)
    """None unless it was run, and both failed where it should and passed where it should."""
    good: str | None = None
    """A release on which the script passed."""

    def script_named(self, name: str) -> str:
        """The script, with its own command naming another file."""
        return (self.script or "").replace(" repro.py\n", f" {' '.join(name.split())}\n", 1)

    def _repr_html_(self) -> str:
        script = (
            f"<details><summary>repro.py</summary><pre>{escape(self.script)}</pre></details>"
            if self.script
            else ""
        )
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self.summary)}</p>{script}</div>'


def can_shrink(finding: Finding) -> bool:
    if not (isinstance(finding, Finding) and finding.records and finding.records[0].run.replay):
        return False
    return bool(finding.divergence) or (finding.verdict == "crashed" and not finding.records[0].ran_out)


@as_one_call
def shrink(finding: Finding, cause: Cause | None = None, good: str | None = None) -> Reproducer:
    """Follows `cause`, or else the first. `good` is a release to pass on; without it, one is looked for."""
    if isinstance(finding, Finding) and (only_races(finding) or (cause and cause.kind == STREAM_RACE)):
        summary = "No script is offered, as a race changes no number on a CPU. `dsrepro check` shows it."
        return Reproducer(finding.records[0].run, summary)
    if not can_shrink(finding):
        raise BadInput("shrink takes a finding from check that differs, or that crashed with an error.")
    original = finding.records[0]
    cause = cause or next((each for each in finding.causes if each.kind != STREAM_RACE), None)
    try:
        record, about = _smallest(original, cause)
    except (NoScript, BadInput) as reason:
        return Reproducer(original.run, f"No script is offered, as {str(reason).rstrip('.')}.")
    summary = f"It stays with {_size(record)}."
    try:
        script = write_script(record, about)
        outcomes, passes_on = _try_both_ways(record, script, about, good)
    except (NoScript, BadInput) as reason:
        return Reproducer(record.run, f"{summary} No script is offered, as {str(reason).rstrip('.')}.")
    return Reproducer(record.run, f"{summary} {outcomes}", script, passes_on)


def _smallest(original: Record, cause: Cause | None) -> tuple[Record, str]:
    """The smallest run, which must fail as the original did with no reference hook, and words for that."""
    assert original.job
    stays = _recognizer(original, cause)
    small = _fewest_steps(smallest(_fewest_steps(original, cause).run, original.job.recipe.clipping, stays))
    shrunk = check(small.run.but(reference_hooks=[]), causes=cause is not None)
    record = shrunk.records[0]
    if cause:
        same = [
            f"{each.what[0].upper()}{each.what[1:]}." for each in shrunk.causes if each.kind == cause.kind
        ]
    else:
        is_same = stays(small.run) and departures(record) == departures(small)
        same = [shrunk.summary] if is_same else []
    if not same or not can_shrink(shrunk):
        raise NoScript("a smaller run did not show the same fault by itself")
    return record, same[0]


def _recognizer(original: Record, cause: Cause | None) -> Callable[[Run], bool]:
    """The same crash, or a departure in the same quantity, and none in a quantity that had none."""
    if not original.finished:
        return lambda run: error_of(attempt(run)) == error_of(original)
    wanted = cause.quantities if cause else {departures(original)[0].quantity}
    allowed = departing(original) | wanted
    allowed = allowed.union(*(family for family in (GRADIENT, UPDATE) if family & allowed))

    def stays(run: Run) -> bool:
        found = departing(attempt(run))
        return bool(found & wanted) and found <= allowed

    return stays


def _fewest_steps(subject: Run | Record, cause: Cause | None = None) -> Record:
    """Up to the first step in which the weights move wrongly, so that a script can see it."""
    record = attempt(subject) if isinstance(subject, Run) else subject
    run = record.run
    least = (run.resume_at or 0) + 1
    if record.finished:
        wanted = [row for row in departures(record) if not cause or row.quantity in cause.quantities]
        moved = [row.step for row in wanted if row.quantity in _MOVES_WEIGHTS]
        # Before shrinking, a margin: with another model the fault may show a little later.
        margin = 2 if record is subject else 0
        steps = min(run.steps, max(least, min(moved, default=run.steps) + margin))
        return attempt(run.but(steps=steps, replay=steps))
    shorter = (
        attempt(run.but(steps=steps, replay=steps)) for steps in range(least, min(run.steps, least + 3))
    )
    return next((each for each in shorter if error_of(each) == error_of(record)), record)


def _size(record: Record) -> str:
    assert record.job
    run, job = record.run, record.job
    optimizer = record.settings["optimizer"] if record.finished else f"the config's {job.recipe.optimizer}"
    return (
        f"{counted(run.ranks, 'rank')}, accumulation {job.recipe.accumulation}, "
        f"{counted(run.steps, 'step')}, {optimizer} in {job.recipe.precision} and the "
        f"{job.workload.name} workload"
    )


def _try_both_ways(record: Record, script: str, about: str, good: str | None) -> tuple[str, str | None]:
    """What the script did, and the release that it passed on. One that fails everywhere shows nothing."""
    also_bad: list[str] = []
    for change, other, its_script in _agreeing(record, script, about, good, also_bad):
        failing, passing = _run_scripts([(record.run, script), (other, its_script)])
        failed = _how_it_failed(record, failing)
        if passing.finished and not any(rank["exit"] for rank in passing.raw):
            if not change:
                return f"{failed} It passes on {_release(passing)} ({_error(passing)}).", _version(passing)
            too = f"; the same set-up fails on {', '.join(also_bad)} too" if also_bad else ""
            return (
                f"{failed} It passes with {change} ({_error(passing)}). No good release was found{too}.",
                None,
            )
    raise NoScript("no release or nearby config was found on which it passes")


def _agreeing(
    record: Record, script: str, about: str, good: str | None, also_bad: list[str]
) -> Iterator[tuple[str | None, Run, str]]:
    """Runs that agree with the reference, with their scripts: on other releases, then with one change."""
    for release in [good] if good else _other_releases(record):
        verdict = judge(other := attempt(record.run.but(release=release))).verdict
        if verdict == "agrees":
            yield None, other.run, script
        elif error_of(other) == error_of(record) and departing(record) <= departing(other):
            also_bad.append(short_name(release))
    for name, change in [*simplifications(record.run), ("ZeRO stage 1", _with_stage_1)]:
        with suppress(BadInput, NoScript):
            if judge(nearby := attempt(change(record.run))).verdict == "agrees":
                yield name, nearby.run, write_script(nearby, about)


def _run_scripts(scripts: list[tuple[Run, str]]) -> list[Record]:
    plans = plan(
        [("repro.py", run.but(time_limit=min(run.time_limit, SCRIPT_SECONDS))) for run, _ in scripts]
    )
    return run_all(
        [
            replace(each, job=replace(each.job, script=text))
            for each, (_, text) in zip(plans, scripts, strict=True)
        ]
    )


def _how_it_failed(record: Record, ran: Record) -> str:
    if not ran.finished:
        raise NoScript(f"it could not be run ({ran.error})")
    if not any(rank["exit"] for rank in ran.raw):
        raise NoScript(f"it passed when it was run ({_error(ran)}): comparing weights does not show this")
    if record.finished and _error(ran):
        return f"The script fails on {_release(ran)} ({_error(ran)})."
    if not record.finished and any(
        error_of(record) in without_sizes(scrub(rank["errors"])) for rank in ran.raw
    ):
        return f"The script fails on {_release(ran)} with the same error."
    raise NoScript("it did not fail in the same way when it was run")


def _error(ran: Record) -> str | None:
    return measurement_in(ran.raw[0]["output"])


def _version(ran: Record) -> str:
    return ran.provenance["deepspeed"]


def _with_stage_1(run: Run) -> Run:
    return run.with_config({"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True})


def _other_releases(record: Record) -> Iterator[str | None]:
    """The installed release, then the last of each series, newest first."""
    if record.run.release and not record.run.python:
        yield None
    with suppress(PlainError):  # With no package index, a nearby config has to do.
        usable = [name for name in index.published() if Version(name) >= OLDEST_UNAIDED]
        lasts = {name.rpartition(".")[0]: name for name in usable}.values()
        own = (record.run.release, record.provenance.get("deepspeed"))
        yield from [name for name in reversed(lasts) if name not in own][:MOST_SERIES]


def _release(ran: Record) -> str:
    how = ", imported through dsrepro's patches for this torch" if ran.raw[0]["patched"] else ""
    return _version(ran) + how
