"""The check `loading`: does a resumed run go on from the state that was saved?

In our own loop, the steps on both sides of a checkpoint are in one recording. `restored_state` holds the
state after the load against the state before the save, and `assessment.py` calls it.

A watched script's ranks compare what is loaded with what arrives themselves. What they cannot tell from one
step is whether the scheduler was resumed too. `restart_after` finds that, for `analysis/watching`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsrepro.analysis.judge.checks.update import compare_state
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep, Picks
from dsrepro.analysis.judge.measurement import Measurement, exact
from dsrepro.contract.arithmetic import ratio, rounded_to
from dsrepro.contract.weights import Loaded
from dsrepro.values.mirrors import Mirror, Resumed
from dsrepro.values.recording import Recording

# A schedule's slope changes little from one step to the next, so a change that is so much larger is a jump.
_JUMP_OVER_SLOPE = 2
# A jump must also be more than this share of the saved learning rate.
_LEAST_JUMP = 0.01


@dataclass(frozen=True)
class Restart:
    """A scheduler counts from the beginning, though the optimizer has been resumed."""

    updates: int
    """The run was resumed after so many updates."""
    saved_rate: float
    new_rate: float
    """The rate of the second step after the load, which is the first that the scheduler must have set."""
    jumps: bool
    """A script may count from the beginning and add the steps so far itself. Its rate then does not jump."""


def restored_state(
    run: JoinedRun, step: JoinedStep, saved_step: JoinedStep, first_step: JoinedStep, mirrors: list[Mirror]
) -> Iterator[Measurement]:
    """Measures the weights, moments, loss scale and buffers of `step` against what `saved_step` left."""
    expected = _expected_after_load(run, saved_step, first_step, mirrors)
    # A moment that the engine has lost altogether counts as zeros.
    restored = dict.fromkeys(expected, np.zeros_like(expected["weight"])) | step.before.picks
    yield from compare_state(run, step.number, "restored", restored, expected)

    saved_scale = saved_step.details[0]["next_loss_scale"]
    error = abs(step.loss_scale / saved_scale - 1)
    yield Measurement(
        step.number,
        "restored loss scale",
        units=ratio(error, unit=0),
        relative=error,
        engine=step.loss_scale,
        reference=saved_scale,
    )
    yield from _restored_buffers(run, step, saved_step)


def _expected_after_load(
    run: JoinedRun, saved_step: JoinedStep, first_step: JoinedStep, mirrors: list[Mirror]
) -> Picks:
    """Returns the picks that were saved, with whatever the mirrors say that loading does to them."""
    picks = dict(saved_step.after.picks)
    if Resumed.ROUNDS_WEIGHTS in mirrors:
        picks["weight"] = rounded_to(run.setup.recipe.precision, picks["weight"])
    if Resumed.LOSES_WEIGHTS in mirrors:
        picks["weight"] = first_step.before.picks["weight"]
    if Resumed.LOSES_MOMENTS in mirrors or Resumed.LOSES_MOMENTS_AND_COUNT in mirrors:
        picks = {"weight": picks["weight"]}
    return picks


def _restored_buffers(run: JoinedRun, step: JoinedStep, saved_step: JoinedStep) -> Iterator[Measurement]:
    # A checkpoint holds the first rank's buffers, so each is judged only on the first rank that has it.
    is_restored: dict[str, bool] = {}
    ranks = zip(run.recording.headers, saved_step.after.ranks, step.before.ranks, strict=True)
    for header, saved, loaded in ranks:
        names = header["loop"]["saved_buffers"] if header["loop"] else []
        for name in names:
            is_restored.setdefault(name, loaded["buffers"].get(name) == saved["buffers"].get(name))
    if is_restored:
        lost = next((name for name in is_restored if not is_restored[name]), "")
        yield exact(step.number, "restored buffers", is_wrong=bool(lost), tensor=lost)


def restart_after(load: Loaded, recording: Recording) -> Restart | None:
    """Finds a scheduler that starts again after a load. It takes three applied steps to show that."""
    saved_rate = load.get("lr")
    updates = load.get("updates", 0)
    if saved_rate is None or updates < 2 or load["optimizer"] in ("left out", "lost"):
        return None
    later_steps = [rows[0] for number, rows in recording.steps.items() if number >= load["step"]]
    # A scheduler mostly stands still in a step that is skipped.
    steps = [row for row in later_steps if not row["skipped"]][:3]
    if len(steps) < 3:
        return None
    second_position, third_position = (
        row["script"].get("schedule_position") if row["script"] else None for row in steps[1:]
    )
    if second_position is None or third_position is None:
        return None

    # accelerate moves a scheduler once for each rank, so its stride may be over 1.
    stride = third_position - second_position
    counts_from_start = stride > 0 and second_position <= stride
    first_rate, second_rate, third_rate = (row["lr"] for row in steps)
    is_constant = saved_rate == first_rate == second_rate == third_rate
    if not counts_from_start or is_constant:
        return None

    jump = max(abs(first_rate - saved_rate), abs(second_rate - first_rate))
    slope = abs(third_rate - second_rate)
    jumps = jump > max(_JUMP_OVER_SLOPE * slope, _LEAST_JUMP * saved_rate)
    return Restart(updates, saved_rate, new_rate=second_rate, jumps=jumps)
