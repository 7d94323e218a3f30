"""Whose fault is a crash or a difference?

A fault is put on DeepSpeed only if no other run can account for it. So each function here is given `attempt`,
which trains a run, and tries the same run in plain PyTorch, without its hooks or without the recorder. The
answer is the `origin` of a record or a finding: "deepspeed", "your_code", "dsrepro", or None if that is open.
docs/method.md lists the rules under "Whose fault". The file has four parts:

    A crash          `blame_crash`, which `experiments/runs.py` calls for each run that it trains.
    A difference     `blame_difference`, which `experiments/replaying.py` calls for a run that differs.
    What is new      What one DeepSpeed gets wrong and another does not, for the gate.
    The same crash   What tells one crash from another.

`control.py` has the further checks that a run on another release must pass.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from dsrepro.analysis.judge.assessment import departing, departures, measurements
from dsrepro.analysis.judge.checks.streams import new_races, races_in
from dsrepro.analysis.judge.measurement import Measurement
from dsrepro.analysis.judge.wording import describe
from dsrepro.config.recipe import read_recipe
from dsrepro.launch.sending.source import built_in_workloads
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.run import Run

Attempt = Callable[[Run], Record]

# A defect that two releases share gives errors of one size, but for rounding. A new one is this much larger.
WORSE_BY = 2
_DEEPSPEED_FRAME = re.compile(r'File "[^"]*/deepspeed/([^"]+)", line (\d+)')


# A crash.


def blame_crash(record: Record, attempt: Attempt) -> Record:
    """Returns the record with the origin of its crash. Any other record is returned as it is."""
    if record.status != "crashed" or record.origin:
        return record
    # Running out of time or memory outside DeepSpeed may be the machine's doing.
    if record.ran_out and record.raised_in != "deepspeed":
        return record
    if record.run.hollow:
        # Its numbers are made up, so a crash may be of our making.
        return replace(record, origin="your_code" if record.raised_in == "workload" else "dsrepro")
    if record.run.replay:
        unrecorded = attempt(record.run.but(replay=0, reference_hooks=[]))
        if unrecorded.finished:
            return replace(record, origin="dsrepro")
        # The recorder may only have met the fault first, so the error is that of the run without it.
        return replace(blame_crash(unrecorded, attempt), run=record.run, job=record.job, notes=record.notes)
    if not record.run.abilities.distributed:
        return replace(record, origin="dsrepro" if record.raised_in == "dsrepro" else "your_code")
    return _blame_distributed_crash(record, attempt)


def _blame_distributed_crash(record: Record, attempt: Attempt) -> Record:
    for plain in _runs_without_deepspeed(record, attempt):
        if _fails_alike(plain, record):
            return replace(
                record, origin=plain.origin, error=plain.error, raised=plain.raised, traceback=plain.traceback
            )
        if plain.ran_out and record.ran_out:
            return record
        # A model that stops being finite by itself makes DeepSpeed give up at its lowest loss scale.
        non_finite = plain.non_finite
        if (
            non_finite
            and non_finite.quantity != "evaluation loss"
            and non_finite.step < (record.failed_step or 0)
        ):
            return replace(
                record, origin="your_code", error=f"In plain PyTorch, {non_finite}. {record.error}"
            )
        # The reference may have got through only by casting something, and its note on that is a lead.
        hint = plain.patches.get("cast_for_the_model")
        if plain.finished and hint and not plain.run.hooks:
            record = replace(record, error=f"{record.error} {hint}")
    if _has_callers_patch(record):
        return record
    # A rank that dies of a signal leaves no traceback, so `raised_in` is None.
    may_be_deepspeed = record.raised_in in ("deepspeed", "workload", None)
    is_deepspeed = may_be_deepspeed and record.run.abilities.deepspeed
    return replace(record, origin="deepspeed" if is_deepspeed else "dsrepro")


def _runs_without_deepspeed(record: Record, attempt: Attempt) -> Iterator[Record]:
    """Trains up to the step that failed: in plain PyTorch without the hooks, with them, and under Trainer.

    Each is trained only when it is asked for, so the caller can stop at the first that settles the matter.
    """
    assert record.job
    plain = _as_plain(record.run)
    _, remarks = read_recipe(plain.full_config(), plain.data_ranks)
    if remarks.unmirrored:
        # The reference would refuse this config, so it gets only the batch and the precision.
        recipe = record.job.recipe
        plain = plain.but(config=recipe.batch_keys(), precision=recipe.precision)
    if record.failed_step is not None:
        plain = plain.but(steps=max(1, record.failed_step), epochs=None)
    for hooks in [(), plain.hooks] if plain.hooks else [()]:
        with suppress(BadInput):
            yield blame_crash(attempt(plain.but(hooks=hooks)), attempt)
    shortened = record.run.but(steps=plain.steps, epochs=plain.epochs, resume_at=None)
    if alone := _train_under_trainer_alone(shortened, attempt):
        yield blame_crash(alone, attempt)


def _fails_alike(plain: Record, record: Record) -> bool:
    """Whether the crash of `plain` accounts for that of `record`."""
    if plain.status != "crashed" or plain.ran_out or plain.raised_in == "deepspeed":
        return False
    if error_without_sizes(plain) == error_without_sizes(record):
        return True
    # With the run's hooks it must be the same error, since a hook may need DeepSpeed.
    return not plain.run.hooks and plain.origin == "your_code"


# A difference.


def blame_difference(finding: Finding, attempt: Attempt) -> Finding:
    """Returns the finding with its origin, or `cannot_test` if it differs without DeepSpeed too."""
    record = finding.records[0]
    run = record.run
    plain = _as_plain(run).but(reference_hooks=[])
    if rows := _departures_of_plain_pytorch(record, attempt):
        summary = (
            "This workload cannot be judged, as plain PyTorch departs from a copy of itself: at step "
            f"{rows[0].step}, {describe(rows[0])}. It may keep state outside its buffers, draw from a "
            "random generator of its own, or ask for its rank."
        )
        return Finding(finding.question, "cannot_test", summary, records=finding.records, origin="dsrepro")

    quantity = departures(record)[0].quantity
    alone = _train_under_trainer_alone(run, attempt)
    rows = [row for row in departures(alone) if row.quantity == quantity] if alone else []
    if rows:
        summary = (
            "The reference cannot follow Trainer here, which departs from it without DeepSpeed too: at step "
            f"{rows[0].step}, {describe(rows[0])}."
        )
        return Finding(finding.question, "cannot_test", summary, records=finding.records, origin="dsrepro")

    def departs_alike(other: Run) -> bool:
        return quantity in departing(attempt(other))

    if run.hooks and not departs_alike(run.but(hooks=[])):
        if departs_alike(plain):
            return _not_blaming_deepspeed(
                finding, "The run's hooks do the same to plain PyTorch.", origin="your_code"
            )
        return _not_blaming_deepspeed(
            finding, "It takes the run's hooks to show this, so they may be at fault."
        )
    if run.reference_hooks and departs_alike(plain.but(hooks=[], reference_hooks=run.reference_hooks)):
        return _not_blaming_deepspeed(finding, "Plain PyTorch too departs from a reference with these hooks.")
    if _has_callers_patch(record):
        reason = "The calling process has patched what the ranks import, which may be at fault."
        return _not_blaming_deepspeed(finding, reason)
    return replace(finding, origin="deepspeed" if run.abilities.deepspeed else None)


def _departures_of_plain_pytorch(record: Record, attempt: Attempt) -> list[Measurement]:
    """Replays a user's workload in plain PyTorch, to see whether a second model can repeat it at all."""
    if record.run.workload in built_in_workloads():
        return []
    plain = _as_plain(record.run).but(hooks=[], reference_hooks=[])
    rows = departures(attempt(plain))
    # One process cannot show a model that asks for its rank, so DDP is tried. Only its first loss counts,
    # since DDP shares buffers between the ranks, which could mislead later.
    if not rows and _wrong_first_loss(record) and plain.data_ranks > 1 and plain.pipeline_stages == 1:
        return _wrong_first_loss(attempt(plain.but(engine="ddp")))
    return rows


def _wrong_first_loss(record: Record) -> list[Measurement]:
    return [row for row in departures(record) if row.step == 1 and row.quantity == "loss"]


def _not_blaming_deepspeed(finding: Finding, reason: str, origin: str | None = None) -> Finding:
    return replace(finding, summary=f"{finding.summary} {reason}", origin=origin)


def _has_callers_patch(record: Record) -> bool:
    """No further run can tell the caller's patch from DeepSpeed, as each would have the patch too."""
    return bool(record.job and record.job.prelude)


def _train_under_trainer_alone(run: Run, attempt: Attempt) -> Record | None:
    """Trains a run of Trainer over DeepSpeed without DeepSpeed. It returns None for any other run."""
    if run.abilities.trainer and run.abilities.deepspeed:
        with suppress(BadInput):
            # By itself, Trainer takes 16 bits to mean autocast, which the reference does not follow.
            return attempt(run.but(engine="trainer", precision="fp32", hooks=[], reference_hooks=[]))
    return None


def as_free_plain_run(run: Run) -> Run:
    """Returns the run in plain PyTorch, training on by itself with no replay and no hooks."""
    return _as_plain(run).but(replay=0, hooks=[])


def _as_plain(run: Run) -> Run:
    return run.but(engine="pytorch", resume_at=None, count=False, trace=0, fingerprints=False)


# What is new.


def new_departures(base: Record, head: Record) -> list[Measurement]:
    """Returns the head's departures that are over twice the base's worst error in that quantity."""
    if not head.run.replay:
        return []
    worst_on_base: dict[str, float] = {}
    for row in measurements(base):
        worst_on_base[row.quantity] = max(worst_on_base.get(row.quantity, 0), row.units)
    return [row for row in departures(head) if row.units > WORSE_BY * worst_on_base.get(row.quantity, 0)]


def adds_nothing(base: Record, head: Record) -> bool:
    """Whether the head was seen to have no fault that the base does not have.

    Both are replays of one run, or simulations of its streams. A run that ran out of time or memory has
    shown nothing.
    """
    if new_races(races_in(base), races_in(head)):
        return False
    if head.finished and base.finished:
        return not new_departures(base, head) and (not head.non_finite or bool(base.non_finite))
    both_raise = base.status == head.status == "crashed" and not (base.ran_out or head.ran_out)
    return both_raise and error_without_sizes(base) == error_without_sizes(head)


# The same crash.


def crash_key(record: Record) -> str:
    """Returns a key that is equal for the same crash within one release.

    A message may name a tensor or be empty, so DeepSpeed's innermost line and the error's type stand for it.
    """
    frames = deepspeed_frames(record)
    if not frames:
        return error_without_sizes(record)
    error_type, _, _ = message_of(record).partition(":")
    return f"{frames[0]} {error_type}"


def deepspeed_frames(record: Record) -> list[tuple[str, int]]:
    """Returns the file and line of each of DeepSpeed's stack frames in the traceback, innermost first."""
    return [(file, int(line)) for file, line in reversed(_DEEPSPEED_FRAME.findall(record.traceback or ""))]


def error_without_sizes(record: Record) -> str:
    """Returns a crash's message without the rank and the sizes, which change with the set-up."""
    return without_sizes(message_of(record))[:120].rstrip(".")


def message_of(record: Record) -> str:
    """Returns a crash's message in a form that is the same whichever rank failed first."""
    return record.raised or record.error or ""


def without_sizes(text: str) -> str:
    """Puts the text on one line, with an N for each number."""
    return re.sub(r"\d+", "N", " ".join(text.split()))
