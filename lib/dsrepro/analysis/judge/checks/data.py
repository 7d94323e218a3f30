"""The check `data`: do the ranks read different samples, and in our own loop the sampler's?"""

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
