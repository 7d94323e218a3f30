"""torch's FSDP2 (`fully_shard`), with the reference's loss scale, clipping and optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engines.base import fp32_norm
from dsrepro.worker.loop.engines.reference import Reference, cast_buffers
from dsrepro.worker.loop.training import DTYPES, Batch, Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import local
from dsrepro.worker.recorder.masters import Shard


class Fsdp(Reference):
    """The sharded parameters are the master weights. FSDP rounds them as it gathers them."""

    partitioned = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.ranks = [training.rank]
        self.module: Any = training.model

    def prepare_model(self, training: Training) -> None:
        if not hasattr(fsdp, "fully_shard"):
            raise CannotJudge(f"FSDP2 needs torch 2.6 or later, and this is {torch.__version__}.", "machine")
        if training.job.memory:
            cast_buffers(training, by_trial=False)  # A trial needs the whole model on the device.
        else:
            super().prepare_model(training)
        mesh = init_device_mesh(training.device.type, (training.job.ranks,))
        reduced_in = DTYPES[training.job.recipe.communication_precision]
        policy = fsdp.MixedPrecisionPolicy(training.dtype, reduced_in, cast_forward_inputs=False)
        for unit in [*_blocks(training.model), training.model]:
            for parameter in unit.parameters():
                if local(parameter) is parameter:
                    whole = parameter.data.to(training.device)
                    parameter.data = whole.to(training.dtype).float() if whole.is_floating_point() else whole
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def master_of(self, parameter: Tensor) -> Tensor:
        return parameter

    def gradient(self, batches: list[list[Batch]], scale: float) -> Tensors:
        (micro_batches,) = batches
        for batch in micro_batches:
            self.module.set_requires_gradient_sync(batch is micro_batches[-1])
            loss = self.training.forward(self.module, batch)
            with self.training.timer("backward"):
                (loss / len(micro_batches) * scale).backward()
        return self.unscaled(self.take_gradients("fp32"), scale)

    def gradient_norm(self, gradient: Tensors) -> Tensor:
        squared = fp32_norm([local(value) for value in gradient.values()]) ** 2
        dist.all_reduce(squared)
        return squared.sqrt()

    def copy_masters_to_model(self) -> None:
        pass

    def module_weights(self) -> Tensors:
        return {}

    def shards(self) -> list[Shard]:
        """Each rank has an equal number of rows, until they run out."""
        shards = []
        for name, master in self.masters.items():
            if length := local(master).numel():
                rows = -(-len(master) // self.training.job.ranks)
                start = self.training.rank * rows * master.shape[1:].numel()
                shards.append(Shard(name, start, length, master, 0))
        return shards

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"wrapper": "fully_shard", "precision": self.recipe.precision}


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers, which are gathered one at a time. One that shares a weight stays with the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for block in model if isinstance(model, nn.Sequential) else _listed_in(model):
        if {uses[each] for each in block.parameters()} == {1} and type(
            block
        ).forward is not nn.Module.forward:
            yield block


def _listed_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _listed_in(child)


build = Fsdp
