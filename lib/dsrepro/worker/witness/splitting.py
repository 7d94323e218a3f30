"""Does the gradient depend on how a batch is split into micro-batches?

It does when the loss is a mean over tokens and their counts differ. No engine is at fault for that.
"""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor

from dsrepro.contract.units import coarsest_eps
from dsrepro.contract.witness import Split
from dsrepro.worker.loop.engines.reference import Reference
from dsrepro.worker.loop.trainer_arguments import uses_trainers_loss
from dsrepro.worker.loop.training import Batch, Training, call
from dsrepro.worker.measures import Tensors, total_norm

# A whole batch may not fit in memory, which is why it was split.
MOST_JOINED = 4
# The gap varies with the batch, so a small model is given several.
MOST_STEPS, MOST_ELEMENTS = 8, 1 << 24
SAME_LOSS = 1e-5
SMALLEST_GAP, SMALLEST_GAP_IN_EPS = 0.01, 8


def dependence_on_split(training: Training, reference: Reference, loss_scale: float) -> Split | None:
    """Measured at the first weights, and in evaluation mode so that dropout does not count."""
    job = training.job
    count = min(job.ranks * job.recipe.accumulation, MOST_JOINED)
    if count == 1 or uses_trainers_loss(job, training.workload):
        return None
    elements = sum(master.numel() for master in reference.masters.values())
    steps = range(1, 1 + min(MOST_STEPS, max(1, MOST_ELEMENTS // elements)))
    modes = {module: module.training for module in training.model.modules()}
    training.model.eval()
    gaps = [0.0]
    # The note is a favour. A model that cannot take a larger batch, or this mode, goes without it.
    with reference.buffers.preserved(), suppress(Exception):
        gaps = [_gap(training, reference, step, loss_scale) for step in steps]
    training.model.zero_grad()
    for module, mode in modes.items():
        module.training = mode
    is_clear = max(gaps) > max(SMALLEST_GAP, SMALLEST_GAP_IN_EPS * coarsest_eps(training.job.recipe))
    return {"micro_batches": count, "gaps": gaps} if is_clear and math.isfinite(sum(gaps)) else None


def trainers_factor(training: Training, reference: Reference) -> float | None:
    """Not 1 for a model that takes Trainer's count of labels and ignores it, or whose labels it miscounts."""
    if not uses_trainers_loss(training.job, training.workload):
        return None
    batch, factor = training.batch_of(1, 0, 0, reference.samples(1, 0, 0)), 1.0
    if training.trainers_loss.applies_to(batch):
        with reference.buffers.preserved(), suppress(Exception):
            factor = training.trainers_loss.against_own(batch)
    return factor if math.isfinite(factor) and abs(factor - 1) > SMALLEST_GAP else None


def _gap(training: Training, reference: Reference, step: int, scale: float) -> float:
    parts = [batch for own in training.batches(step) for batch in own][:MOST_JOINED]
    whole = training.batch_of(step, 0, 0, [sample for batch in parts for sample in batch.samples])

    def loss_of(batch: Batch) -> Tensor:
        training.begin(batch)
        return training.workload.loss(call(training.model, batch.inputs), batch.targets).float()

    def gradient_of(batches: list[Batch]) -> Tensors:
        for batch in batches:
            (loss_of(batch) / len(batches) * scale).backward()
        return reference.take_gradients("fp32")

    with torch.no_grad():
        if math.isclose(sum(map(loss_of, parts)) / len(parts), loss_of(whole), rel_tol=SAME_LOSS):
            return 0.0
    joined, split = gradient_of([whole]), gradient_of(parts)
    return total_norm({name: split[name].sub_(value) for name, value in joined.items()}) / total_norm(joined)
