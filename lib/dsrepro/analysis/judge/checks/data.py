"""The check `data`: do the ranks read different samples, with labels that count?"""

import math
from collections.abc import Iterator

from dsrepro.analysis.judge.joined import JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, exact
from dsrepro.values.recording import Recording


def in_step(step: JoinedStep) -> Iterator[Measurement]:
    if not step.expected:
        return
    asked = step.expected["samples"]
    read = [forward["samples"] for forward in step.forwards]
    wrong = sum(ours != theirs for ours, theirs in zip(asked, read, strict=False))
    units = math.inf if wrong else 0.0
    yield Measurement(
        step.number, "batch", units, wrong / len(asked), engine=wrong, reference=len(asked), samples=read
    )


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    yield from _same_samples(recording)
    yield from _labels(recording)


def _labels(recording: Recording) -> Iterator[Measurement]:
    """A mean over no labels is NaN, and a sum over none teaches nothing."""
    scripts = {
        number: [row["script"] for row in rows if row["script"]] for number, rows in recording.steps.items()
    }
    read = {number: own for number, own in scripts.items() if any("unlabelled" in each for each in own)}
    lost = recording.non_finite
    if lost and lost.quantity == "loss" and any(each.get("unlabelled") for each in read.get(lost.step, [])):
        yield exact(lost.step, "no labels", True)
    elif read and all(
        each.get("unlabelled") == each["micro_batches"] for own in read.values() for each in own
    ):
        yield exact(min(read), "no labels", True)
    elif any(each["scored"] for own in read.values() for each in own):
        yield exact(min(read), "no labels", False)


def _same_samples(recording: Recording) -> Iterator[Measurement]:
    """Equal inputs alone are not enough, as a model may get the same grid every time, with other targets."""
    readers = [rank for rank, header in enumerate(recording.headers) if header["stage"] == 0]
    steps = recording.passes.values()
    inputs = [[each for ranks in steps for each in ranks[rank]["inputs"]] for rank in readers]
    losses = [[each for ranks in steps for each in ranks[rank]["losses"]] for rank in readers]
    if len(readers) < 2 or not inputs[0]:
        return
    has_same_inputs = all(own == inputs[0] for own in inputs)
    has_same_losses = bool(losses[0]) and all(own == losses[0] for own in losses)
    inputs_vary = len(set(inputs[0])) > 1
    yield exact(1, "same samples", has_same_inputs and (inputs_vary or has_same_losses))
