"""Does a script's learning rate go on from where its checkpoint left it?"""

from dataclasses import dataclass

from dsrepro.contract.weights import Loaded
from dsrepro.values.recording import Recording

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
