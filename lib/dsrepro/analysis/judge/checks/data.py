"""The check `data`: do the ranks read different samples, with labels that count?

In our own loop the witness says which samples each micro-batch should have, and `in_step` compares them. For
a watched script nobody knows that. There `over_the_run` looks for two faults that show by themselves: every
rank reads the same samples, or the loss has no label to score. `assessment.py` calls both.
"""

import math
from collections.abc import Iterator

from dsrepro.analysis.judge.joined import JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, exact
from dsrepro.contract.recording import ScriptStep
from dsrepro.values.recording import Recording


def in_step(step: JoinedStep) -> Iterator[Measurement]:
    """Measures how many of a step's micro-batches have other samples than the witness gives them."""
    if not step.expected:
        return
    asked = step.expected["samples"]
    read = [forward["samples"] for forward in step.forwards]
    wrong = sum(expected != actual for expected, actual in zip(asked, read, strict=False))
    yield Measurement(
        step.number,
        "batch",
        units=math.inf if wrong else 0.0,
        relative=wrong / len(asked),
        engine=wrong,
        reference=len(asked),
        samples=read,
    )


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    """Judges a watched script's samples and labels."""
    yield from _judge_samples(recording)
    yield from _judge_labels(recording)


def _judge_samples(recording: Recording) -> Iterator[Measurement]:
    """Measures whether every rank reads the same samples, as happens without a DistributedSampler."""
    # Only the first stage of a pipeline is given the samples.
    readers = [rank for rank, header in enumerate(recording.headers) if header["stage"] == 0]
    inputs = []
    losses = []
    for rank in readers:
        rank_passes = [by_rank[rank] for by_rank in recording.passes.values()]
        inputs.append([digest for passes in rank_passes for digest in passes["inputs"]])
        losses.append([loss for passes in rank_passes for loss in passes["losses"]])
    if len(readers) < 2 or not inputs[0]:
        return

    has_same_inputs = all(rank_inputs == inputs[0] for rank_inputs in inputs)
    has_same_losses = bool(losses[0]) and all(rank_losses == losses[0] for rank_losses in losses)
    # Equal inputs alone are not enough, as a model may get the same grid every time, with other targets.
    inputs_vary = len(set(inputs[0])) > 1
    yield exact(1, "same samples", is_wrong=has_same_inputs and (inputs_vary or has_same_losses))


def _judge_labels(recording: Recording) -> Iterator[Measurement]:
    """Measures whether the loss has labels to score. A mean over none is NaN, and a sum teaches nothing."""
    # Labels can be judged only in the steps in which some rank counted them.
    counted_steps: dict[int, list[ScriptStep]] = {}
    for number, rows in recording.steps.items():
        by_rank = [row["script"] for row in rows if row["script"]]
        if any("unlabelled" in counts for counts in by_rank):
            counted_steps[number] = by_rank
    if not counted_steps:
        return

    non_finite = recording.non_finite
    if non_finite and non_finite.quantity == "loss":
        in_that_step = counted_steps.get(non_finite.step, [])
        if any(counts.get("unlabelled") for counts in in_that_step):
            yield exact(non_finite.step, "no labels", is_wrong=True)
            return

    all_counts = [counts for by_rank in counted_steps.values() for counts in by_rank]
    if all(counts.get("unlabelled") == counts["micro_batches"] for counts in all_counts):
        yield exact(min(counted_steps), "no labels", is_wrong=True)
    elif any(counts["scored"] for counts in all_counts):
        yield exact(min(counted_steps), "no labels", is_wrong=False)
