"""Whose fault a crash or a difference is. Only what other runs cannot account for is put on DeepSpeed."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from dsrepro.analysis.judge.assessment import departing, departures, measurements
from dsrepro.analysis.judge.checks.streams import new_races, races_in
from dsrepro.analysis.judge.measurement import Measurement
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.judge.wording import describe
from dsrepro.config.recipe import read_recipe
from dsrepro.launch.sending.source import built_in_workloads
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.release_name import is_version, own_release, short_name
from dsrepro.values.run import Run

# MERGED: (was crashes.py) Tells whether two crashes are the same one.


_FRAME = re.compile(r'File "[^"]*/deepspeed/([^"]+)", line (\d+)')


def frames_of(record: Record) -> list[tuple[str, int]]:
    """DeepSpeed's, innermost first."""
    return [(file, int(line)) for file, line in reversed(_FRAME.findall(record.traceback or ""))]


def crash_of(record: Record) -> str:
    """Within one release. A message may name a tensor or be empty, so the line and the type stand for it."""
    if frames := frames_of(record):
        return f"{frames[0]} {message_of(record).partition(':')[0]}"
    return error_of(record)


def error_of(record: Record) -> str:
    """A crash's message, without the rank and the sizes, which change with the set-up."""
    return without_sizes(message_of(record))[:120].rstrip(".")


def message_of(record: Record) -> str:
    """The same whichever rank failed first."""
    return record.raised or record.error or ""


def without_sizes(text: str) -> str:
    return re.sub(r"\d+", "N", " ".join(text.split()))


# MERGED: (was control.py) Guards a verdict on another release or interpreter, where a compatibility gap can
# MERGED: imitate a defect.


QUESTION = "Does the simplest training, stage 0 with SGD in fp32, match plain PyTorch?"
_CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
}
_STEPS = 3
_MAPPING = "map_cuda_to_cpu"
# Releases that need the same mapping, and whose ZeRO stages agree with the reference under it.
_NEIGHBOURS = ("0.4.0", "0.7.7", "0.8.0")


def needs_control(run: Run) -> bool:
    return bool(run.release or run.python)


def control_run(run: Run) -> Run:
    same = {name: getattr(run, name) for name in ("release", "python", "ranks", "device", "time_limit")}
    return Run(config=_CONFIG, steps=_STEPS, replay=_STEPS, **same)


def judge_control(record: Record) -> Finding:
    finding = judge(record)
    if finding.verdict in ("agrees", "cannot_test"):
        return Finding(QUESTION, finding.verdict, finding.summary, records=[record], origin=finding.origin)
    outcome = "crashes" if finding.verdict == "crashed" else "does not agree with plain PyTorch"
    release = short_name(record.run.release, record.run.python)
    summary = (
        f"Even the simplest training (stage 0, SGD, fp32) {outcome} on {release} here, so no result on it "
        f"can be trusted. {finding.summary}"
    )
    return Finding(QUESTION, "cannot_test", summary, records=[record])


def guarded(finding: Finding, control: Finding) -> Finding:
    records = [*finding.records, *control.records]
    if control.verdict == "agrees" or finding.verdict == "cannot_test":
        return replace(finding, records=records)
    return Finding(finding.question, "cannot_test", control.summary, records=records, origin=control.origin)


def cross_checked(finding: Finding, train: Callable[[Run], Record]) -> Finding:
    """Where CUDA was mapped to the CPU, a fault counts only once it is shown not to be the mapping's."""
    record = finding.records[0]
    # Of the causes, only this one is read from the engine's own state, which the mapping does not touch.
    shown = [(cause.kind, cause.shown_both_ways) for cause in finding.causes] == [("early step", True)]
    if _MAPPING not in record.patches or finding.verdict not in ("differs", "crashed") or shown:
        return finding
    unmapped = train(record.run.but(release=None, python=None))
    if unmapped.status == record.status and _symptoms(record) <= _symptoms(unmapped):
        summary = f"{finding.summary} {own_release()}, which needs no mapping to the CPU, does the same."
        return replace(finding, summary=summary, records=[*finding.records, unmapped])
    neighbour = train(record.run.but(release=_neighbour(record.run.release)))
    records, name = [*finding.records, neighbour], neighbour.run.release
    if neighbour.finished and _symptoms(record) - _symptoms(neighbour):
        summary = f"{finding.summary} {name} does not do this under the same patches."
        return replace(finding, summary=summary, records=records)
    summary = f"{finding.summary} Running {name} did not rule out that mapping CUDA to the CPU causes this."
    return Finding(finding.question, "inconclusive", summary, table=finding.table, records=records)


def _neighbour(release: str | None) -> str:
    own = Version(release) if release and is_version(release) else Version("0")
    return next((each for each in _NEIGHBOURS if Version(each) > own), _NEIGHBOURS[-2])


def _symptoms(record: Record) -> set[str]:
    if record.finished:
        return departing(record)
    return {message_of(record)}


# MERGED: (was novelty.py) What one DeepSpeed gets wrong that another does not.


# A defect that both have gives errors of one size, but for rounding.
WORSE = 2


def new_departures(base: Record, head: Record) -> list[Measurement]:
    """Those that are over twice as large as any error of that quantity on the base."""
    if not head.run.replay:
        return []
    worst: dict[str, float] = {}
    for row in measurements(base):
        worst[row.quantity] = max(worst.get(row.quantity, 0), row.units)
    return [row for row in departures(head) if row.units > WORSE * worst.get(row.quantity, 0)]


def adds_nothing(base: Record, head: Record) -> bool:
    """Both are replays of one run, or have its streams. A head that ran out has shown nothing."""
    if new_races(races_in(base), races_in(head)):
        return False
    if head.finished and base.finished:
        return not new_departures(base, head) and (not head.non_finite or bool(base.non_finite))
    both_raise = base.status == head.status == "crashed" and not (base.ran_out or head.ran_out)
    return both_raise and error_of(base) == error_of(head)


# MERGED: (was origin.py) Whose fault a crash or a difference is. Only what other runs cannot account for is
# MERGED: put on DeepSpeed.


Attempt = Callable[[Run], Record]


def of_crash(record: Record, attempt: Attempt) -> Record:
    """`record` with its origin. Where the judge only met the fault first, with the run's own error."""
    if record.status != "crashed" or record.origin or (record.ran_out and record.raised_in != "deepspeed"):
        return record
    if record.run.hollow:  # Its numbers are made up, so a crash may be of our making.
        return replace(record, origin="your_code" if record.raised_in == "workload" else "dsrepro")
    if record.run.replay:
        unjudged = attempt(record.run.but(replay=0, reference_hooks=[]))
        if unjudged.finished:
            return replace(record, origin="dsrepro")
        return replace(of_crash(unjudged, attempt), run=record.run, job=record.job, notes=record.notes)
    if not record.run.abilities.distributed:
        return replace(record, origin="dsrepro" if record.raised_in == "dsrepro" else "your_code")
    for plain in _in_plain_pytorch(record, attempt):
        if _fails_alike(plain, record):
            return replace(
                record, origin=plain.origin, error=plain.error, raised=plain.raised, traceback=plain.traceback
            )
        if plain.ran_out and record.ran_out:
            return record
        lost = plain.non_finite
        if lost and lost.quantity != "evaluation loss" and lost.step < (record.failed_step or 0):
            error = f"In plain PyTorch, {lost}. {record.error}"
            return replace(record, origin="your_code", error=error)
        if plain.finished and (hint := plain.patches.get("cast_for_the_model")) and not plain.run.hooks:
            record = replace(record, error=f"{record.error} {hint}")
    if _is_patched(record):
        return record
    # A rank that dies of a signal leaves no traceback.
    may_be_deepspeed = record.raised_in in ("deepspeed", "workload", None)
    is_deepspeed = may_be_deepspeed and record.run.abilities.deepspeed
    return replace(record, origin="deepspeed" if is_deepspeed else "dsrepro")


def of_difference(finding: Finding, attempt: Attempt) -> Finding:
    """`finding` with its origin, or `cannot_test` if plain PyTorch departs from the reference too."""
    record = finding.records[0]
    run, plain = record.run, _as_plain(record.run).but(reference_hooks=[])
    if found := _departures_without_deepspeed(record, attempt):
        summary = (
            "This workload cannot be judged, as plain PyTorch departs from a copy of itself: at step "
            f"{found[0].step}, {describe(found[0])}. It may keep state outside its buffers, draw from a "
            "random generator of its own, or ask for its rank."
        )
        return Finding(finding.question, "cannot_test", summary, records=finding.records, origin="dsrepro")
    first = departures(record)[0].quantity

    def shows_it(other: Run) -> bool:
        return first in departing(attempt(other))

    in_trainer = [row for alone in _trainer_alone(run, attempt) for row in departures(alone)]
    if found := [row for row in in_trainer if row.quantity == first]:
        summary = (
            "The reference cannot follow Trainer here, which departs from it without DeepSpeed too: at step "
            f"{found[0].step}, {describe(found[0])}."
        )
        return Finding(finding.question, "cannot_test", summary, records=finding.records, origin="dsrepro")
    if run.hooks and not shows_it(run.but(hooks=[])):
        if shows_it(plain):
            return _doubted(finding, "The run's hooks do the same to plain PyTorch.", "your_code")
        return _doubted(finding, "It takes the run's hooks to show this, so they may be at fault.")
    if run.reference_hooks and shows_it(plain.but(hooks=[], reference_hooks=run.reference_hooks)):
        return _doubted(finding, "Plain PyTorch too departs from a reference with these hooks.")
    if _is_patched(record):
        return _doubted(
            finding, "The calling process has patched what the ranks import, which may be at fault."
        )
    return replace(finding, origin="deepspeed" if run.abilities.deepspeed else None)


def _is_patched(record: Record) -> bool:
    """No further run can tell the caller's patch from DeepSpeed, as each would have the patch too."""
    return bool(record.job and record.job.prelude)


def _departures_without_deepspeed(record: Record, attempt: Attempt) -> list[Measurement]:
    if record.run.workload in built_in_workloads():
        return []
    plain = _as_plain(record.run).but(hooks=[], reference_hooks=[])
    found = departures(attempt(plain))
    # One process cannot show a model that asks for its rank. Later, DDP's shared buffers could mislead.
    if not found and _loss_at_once(record) and plain.data_ranks > 1 and plain.pipeline_stages == 1:
        return _loss_at_once(attempt(plain.but(engine="ddp")))
    return found


def _loss_at_once(record: Record) -> list[Measurement]:
    return [row for row in departures(record) if (row.step, row.quantity) == (1, "loss")]


def _doubted(finding: Finding, doubt: str, origin: str | None = None) -> Finding:
    return replace(finding, summary=f"{finding.summary} {doubt}", origin=origin)


def _in_plain_pytorch(record: Record, attempt: Attempt) -> Iterator[Record]:
    """The run up to the step that failed, without its hooks and then with them."""
    assert record.job
    plain, recipe = _as_plain(record.run), record.job.recipe
    if read_recipe(plain.full_config(), plain.data_ranks)[1].unmirrored:
        plain = plain.but(config=recipe.batch_keys(), precision=recipe.precision)
    if record.failed_step is not None:
        plain = plain.but(steps=max(1, record.failed_step), epochs=None)
    for hooks in dict.fromkeys([(), plain.hooks]):
        with suppress(BadInput):
            yield of_crash(attempt(plain.but(hooks=hooks)), attempt)
    shortened = record.run.but(steps=plain.steps, epochs=plain.epochs, resume_at=None)
    for alone in _trainer_alone(shortened, attempt):
        yield of_crash(alone, attempt)


def _trainer_alone(run: Run, attempt: Attempt) -> Iterator[Record]:
    """For Trainer over DeepSpeed. In fp32, since by itself Trainer means autocast by 16 bits."""
    if run.abilities.trainer and run.abilities.deepspeed:
        with suppress(BadInput):
            yield attempt(run.but(engine="trainer", precision="fp32", hooks=[], reference_hooks=[]))


def _fails_alike(plain: Record, record: Record) -> bool:
    """With the run's hooks it must be the same error, since a hook may need DeepSpeed."""
    if plain.status != "crashed" or plain.ran_out or plain.raised_in == "deepspeed":
        return False
    return error_of(plain) == error_of(record) or (not plain.run.hooks and plain.origin == "your_code")


def free_and_plain(run: Run) -> Run:
    return _as_plain(run).but(replay=0, hooks=[])


def _as_plain(run: Run) -> Run:
    return run.but(engine="pytorch", resume_at=None, count=False, trace=0, fingerprints=False)
