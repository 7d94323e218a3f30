"""How does a run train under torch's DistributedDataParallel?

Each rank is a process, and DDP averages the gradients. The master weights, loss scale, clipping and
optimizer are the reference's.
"""

from __future__ import annotations

from contextlib import nullcontext

from torch.nn.parallel import DistributedDataParallel

from dsrepro.worker.loop.engines.reference import Reference
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import Tensors


class Ddp(Reference):
    """The reference, with a real all-reduce in place of its loop over the ranks."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.ranks = [training.rank]
        device_ids = [training.device] if training.device.type == "cuda" else None
        self.module = DistributedDataParallel(training.model, device_ids=device_ids)
        # DDP has just replaced the model's weights with rank 0's.
        for name, weight in self.module_weights().items():
            self.masters[name].copy_(weight)

    def gradient(self, batches: list[list[Batch]], scale: float) -> Tensors:
        (micro_batches,) = batches
        for batch in micro_batches:
            # Gradients add up in `.grad`, and only the last backward pass reduces them.
            with nullcontext() if batch is micro_batches[-1] else self.module.no_sync():
                loss = self.training.forward(self.module, batch)
                with self.training.timer("backward"):
                    (loss / len(micro_batches) * scale).backward()
        return self.unscaled(self.take_gradients(self.recipe.precision), scale)


build = Ddp
