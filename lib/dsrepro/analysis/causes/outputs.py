"""Asks whether the gradient is wrong because one of the model's outputs was computed from another."""

from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.causes.suspect import Remedies, Suspect, Train, with_hook
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.values.record import Record
from dsrepro.worker.mirrors import divide_at_each_output
from dsrepro.worker.remedies import return_copies

# Copies of the outputs can change the order in which gradients are added, and so their last bits.
CLEAR_CHANGE = 0.01


def suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """A hook on each output divides by the accumulation, so a path through two is divided twice."""
    assert record.job
    job = record.job
    if job.recipe.accumulation == 1 or job.pipeline_stages > 1 or not job.uses_deepspeed:
        return
    # Any other fault that divides twice fits the mirror too, but only this one minds what is returned.
    remedy = with_hook(return_copies)
    copied = train(remedy(record.run))
    if not copied.finished or not _norms_differ(record, copied):
        return
    what = (
        "a gradient that passes through two of the model's outputs, such as its loss and the prediction "
        "that it came from, is divided by the accumulation twice"
    )
    remedies: Remedies = {"returning a copy of each output": remedy}
    yield Suspect("dependent outputs", what, GRADIENT, divide_at_each_output, remedies)


def _norms_differ(one: Record, other: Record) -> bool:
    norms = one.steps["grad_norm"]
    other_norms = other.steps["grad_norm"]
    return not np.allclose(norms, other_norms, rtol=CLEAR_CHANGE, atol=0, equal_nan=True)
