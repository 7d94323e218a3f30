"""What a recording shows of the script itself: mistakes, which make a verdict, and mere hints."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dsrepro.analysis.judge.assessment import assess
from dsrepro.analysis.judge.state import CopyJudge
from dsrepro.contract.units import DIFFERS_FROM
from dsrepro.contract.watched import Deed
from dsrepro.values.watched import Recording, Watched


@dataclass(frozen=True)
class Mistake:
    step: int
    kind: str
    quantity: str
    what: str
    advice: str = ""
    origin: str | None = "your_code"
    tensor: str | None = None


def steps_with(recording: Recording, deed: Deed) -> list[int]:
    return [n for n, ranks in enumerate(recording.judged, 1) if any(deed in own["deeds"] for own in ranks)]


def first_step_with(recording: Recording, deed: Deed) -> int | None:
    return next(iter(steps_with(recording, deed)), None)


def _stepped_twice_from(recording: Recording) -> int | None:
    """One move may be a scheduler that is restored, or that has a step of its own in each epoch."""
    steps = [each for each in steps_with(recording, "steps_scheduler") if each > 1]
    return steps[0] if len(steps) > 1 or steps == [len(recording.judged)] == [2] else None


def mistakes_in(record: Watched) -> list[Mistake]:
    recording, found = record.recording, list(_weights_unlike_masters(record))
    if _reads_the_same_samples(recording):
        advice = "Give each rank its own share, as a DistributedSampler does."
        found.append(Mistake(1, "samples", "batch", "every rank reads the same samples", advice))
    if step := _stepped_twice_from(recording):
        what = "the scheduler is stepped twice, by engine.step() and by the script"
        found.append(
            Mistake(step, "learning rate", "learning rate", what, "Remove the script's scheduler.step().")
        )
    if step := first_uneven(recording, "uneven"):
        what = (
            "the engine divides by the accumulation in hooks on its outputs, and parts of the loss pass "
            "through more of them than others"
        )
        found.append(Mistake(step, "second pass", "reduced gradient", what, origin="deepspeed"))
    return sorted(found, key=lambda each: each.step)


def first_uneven(recording: Recording, how: str) -> int | None:
    return next(
        (n for n, ranks in enumerate(recording.judged, 1) if any(own["scaling"] == how for own in ranks)),
        None,
    )


def hints_in(record: Watched) -> Iterator[str]:
    recording = record.recording
    first, accumulation = recording.judged[0][-1], record.settings["accumulation"]
    if accumulation > 1 and first["divisors"] == [accumulation] * accumulation:
        yield (
            f"The script divides each loss by {accumulation}, and DeepSpeed divides by the accumulation "
            "again. "
            f"Unless that is meant, the gradient is {accumulation} times too small."
        )
    if first_step_with(recording, "overruns"):
        yield (
            "A step has more backward passes than the config's accumulation. Some releases then keep "
            "only the "
            "last; set gradient_accumulation_steps, or call engine.set_gradient_accumulation_boundary."
        )
    if first_step_with(recording, "sets_learning_rate") and recording.headers[0]["scheduler_of_config"]:
        yield "The script sets the learning rate over the config's scheduler, so the schedule was not judged."
    if (step := first_step_with(recording, "steps_scheduler")) and not _stepped_twice_from(recording):
        yield f"The script moves the engine's scheduler before step {step}, so the schedule was not judged."
    if (step := first_step_with(recording, "zeroes_gradients")) and not record.run.abilities.deepspeed:
        yield (
            f"In step {step} the script zeroes the gradients after a backward pass, which then counts for "
            "nothing."
        )
    positions = [ranks[0]["schedule_position"] for ranks in recording.judged]
    paces = {
        later - earlier for earlier, later in pairwise(positions) if earlier is not None and later is not None
    }
    # accelerate steps a scheduler once for each rank, on purpose.
    if recording.headers[0]["engine"] != "deepspeed" and len(paces) == 1 and (pace := paces.pop()) > 1:
        yield f"The scheduler moves {pace} steps for each update. Check that its length allows for that."
    if record.settings["master weights"] != "fp32":
        yield (
            f"The weights are updated in {record.settings['master weights']} with no fp32 copy, which "
            "rounds small "
            "updates away. The update is judged only to that precision."
        )
    if loaded := next(
        (n for n, ranks in enumerate(recording.judged, 1) if (o := ranks[0]["opening"]) and o["was_loaded"]),
        None,
    ):
        yield f"A checkpoint was loaded before step {loaded}. Its state is taken as it is."


def _reads_the_same_samples(recording: Recording) -> bool:
    """Equal inputs alone are not enough: a model may get the same grid every time, with other targets."""
    firsts = [rank for rank, header in enumerate(recording.headers) if header["stage"] == 0]
    inputs = [[each for ranks in recording.judged for each in ranks[rank]["inputs"]] for rank in firsts]
    losses = [[each for ranks in recording.judged for each in ranks[rank]["losses"]] for rank in firsts]
    if len(firsts) < 2 or not inputs[0] or any(own != inputs[0] for own in inputs):
        return False
    return len(set(inputs[0])) > 1 or (bool(losses[0]) and all(own == losses[0] for own in losses))


def _weights_unlike_masters(record: Watched) -> Iterator[Mistake]:
    """The next update overwrites whatever was put into the model alone."""
    if not (recorded := assess(record).recorded) or not record.run.abilities.deepspeed:
        return
    copies = CopyJudge(recorded)
    for step, ranks in zip(recorded.steps(), record.recording.judged, strict=False):
        if step.counts is not None and np.isfinite(step.before["weight"]).all():
            row = copies.of_opening(step)
            if row.units >= DIFFERS_FROM and all(each.units < DIFFERS_FROM for each in copies.measure(step)):
                is_loaded = any(own["opening"] and own["opening"]["was_loaded"] for own in ranks)
                what = (
                    f"the model's {row.tensor} was changed and its master weight was not, so the update "
                    "undoes the change"
                )
                advice = "" if is_loaded else "Set weights before deepspeed.initialize."
                yield Mistake(
                    step.number,
                    "master weights",
                    "initial state",
                    what,
                    advice,
                    None if is_loaded else "your_code",
                    row.tensor,
                )
                return
