"""The check `loading`, as far as it goes: does our own loop resume with the state that it saved?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsrepro.analysis.judge.checks.update import state_against
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, exact
from dsrepro.contract.arithmetic import ratio, rounded_to
from dsrepro.contract.weights import Loaded
from dsrepro.values.mirrors import Mirror, Resumed
from dsrepro.values.recording import Recording

# MERGED: (was loading.py) The check `loading`, as far as it goes: does our own loop resume with the state
# MERGED: that it saved?


def restored(
    run: JoinedRun, step: JoinedStep, last: JoinedStep, first: JoinedStep, mirrors: list[Mirror]
) -> Iterator[Measurement]:
    """`last` is the step before the checkpoint."""
    saved = dict(last.after.picks)
    if Resumed.ROUNDS_WEIGHTS in mirrors:
        saved["weight"] = rounded_to(run.setup.recipe.precision, saved["weight"])
    if Resumed.LOSES_WEIGHTS in mirrors:
        saved["weight"] = first.before.picks["weight"]
    if Resumed.LOSES_MOMENTS in mirrors or Resumed.LOSES_MOMENTS_AND_COUNT in mirrors:
        saved = {"weight": saved["weight"]}
    found = dict.fromkeys(saved, np.zeros_like(saved["weight"])) | step.before.picks
    yield from state_against(run, step.number, "restored", found, saved)

    scale = last.details[0]["next_loss_scale"]
    error = abs(step.loss_scale / scale - 1)
    yield Measurement(
        step.number, "restored loss scale", ratio(error, 0), error, engine=step.loss_scale, reference=scale
    )

    # A checkpoint holds the first rank's buffers, so only those are judged.
    is_kept: dict[str, bool] = {}
    for header, earlier, now in zip(run.recording.headers, last.after.ranks, step.before.ranks, strict=True):
        for name in header["loop"]["saved_buffers"] if header["loop"] else []:
            is_kept.setdefault(name, now["buffers"].get(name) == earlier["buffers"].get(name))
    if is_kept:
        lost = next((name for name in is_kept if not is_kept[name]), "")
        yield exact(step.number, "restored buffers", bool(lost), tensor=lost)


# MERGED: (was resuming.py) Does a script's learning rate go on from where its checkpoint left it?


# A schedule's slope changes little from one step to the next, so a change that is so much larger is a jump.
JUMP_OVER_SLOPE = 2
LEAST_JUMP = 0.01


@dataclass(frozen=True)
class Restart:
    """A scheduler counts from the beginning, though the optimizer has been resumed."""

    updates: int
    saved_rate: float
    new_rate: float
    """This is the rate of the second step, which is the first that the scheduler must have set."""
    jumps: bool
    """A script may count from the beginning and add the steps so far itself. Its rate then does not jump."""


def restart_after(load: Loaded, recording: Recording) -> Restart | None:
    saved_rate = load.get("lr")
    updates = load.get("updates", 0)
    if saved_rate is None or updates < 2 or load["optimizer"] in ("left out", "lost"):
        return None
    steps = [rows[0] for number, rows in recording.steps.items() if number >= load["step"]]
    # A scheduler mostly waits for a step that is skipped.
    steps = [row for row in steps if not row["skipped"]][:3]
    positions = [row["script"].get("schedule_position") if row["script"] else None for row in steps[1:]]
    if len(positions) < 2 or positions[0] is None or positions[1] is None:
        return None

    # accelerate moves a scheduler once for each rank, so its stride may be over 1.
    stride = positions[1] - positions[0]
    first, second, third = (row["lr"] for row in steps)
    if stride <= 0 or positions[0] > stride or saved_rate == first == second == third:
        return None
    jump = max(abs(first - saved_rate), abs(second - first))
    jumps = jump > max(JUMP_OVER_SLOPE * abs(third - second), LEAST_JUMP * saved_rate)
    return Restart(updates, saved_rate, second, jumps)
