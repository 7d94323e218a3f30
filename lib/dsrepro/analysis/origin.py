"""Whose fault a crash or a difference is. Only what other runs cannot account for is put on DeepSpeed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from dsrepro.analysis.crashes import error_of
from dsrepro.analysis.judge.assessment import departing, departures
from dsrepro.analysis.judge.measurement import Measurement
from dsrepro.analysis.judge.wording import describe
from dsrepro.config.recipe import read_recipe
from dsrepro.launch.source import built_in_workloads
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.run import Run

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
