"""How does a run train under torch's FSDP2?

`fully_shard` is applied to each repeated layer and then to the whole model. FSDP gathers the weights and
reduces the gradients. The loss scale, clipping and optimizer are the reference's, and act on the shards.
"""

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
from dsrepro.worker.loop.engine import EngineSettings, fp32_norm
from dsrepro.worker.loop.engines.reference import Reference, cast_buffers
from dsrepro.worker.loop.rank_state import DTYPES, Batch
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import local_part
from dsrepro.worker.recorder.shards import Shard


class Fsdp(Reference):
    """The sharded parameters are the master weights. FSDP rounds them as it gathers them."""

    partitioned = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.ranks = [training.rank]
        self.module: Any = training.model

    def prepare_model(self, training: Training) -> None:
        if not hasattr(fsdp, "fully_shard"):
            message = f"FSDP2 needs torch 2.6 or later, and this is {torch.__version__}."
            raise CannotJudge(message, origin="machine")
        if training.job.memory:
            cast_buffers(training, by_trial=False)  # A trial needs the whole model on the device.
        else:
            super().prepare_model(training)
        mesh = init_device_mesh(training.device.type, (training.job.ranks,))
        policy = fsdp.MixedPrecisionPolicy(
            param_dtype=training.dtype,
            reduce_dtype=DTYPES[training.job.recipe.communication_precision],
            cast_forward_inputs=False,
        )
        for unit in [*_repeated_layers(training.model), training.model]:
            for parameter in unit.parameters():
                is_sharded_already = local_part(parameter) is not parameter
                if not is_sharded_already:
                    # As in the reference, the master weights start from the rounded ones.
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
        squared = fp32_norm([local_part(value) for value in gradient.values()]) ** 2
        dist.all_reduce(squared)
        return squared.sqrt()

    def copy_masters_to_model(self) -> None:
        """There is nothing to copy, as the next forward pass gathers the master weights themselves."""

    def module_weights(self) -> Tensors:
        """No rank holds a weight whole between steps."""
        return {}

    def shards(self) -> list[Shard]:
        """FSDP gives each rank an equal number of rows, until they run out."""
        shards = []
        for name, master in self.masters.items():
            length = local_part(master).numel()
            if length:
                rows_per_rank = -(-len(master) // self.training.job.ranks)  # This rounds up.
                row_length = master.shape[1:].numel()
                start = self.training.rank * rows_per_rank * row_length
                shards.append(Shard(name, start, length, holder=master, offset=0))
        return shards

    def settings(self) -> EngineSettings:
        """Neither of these can be read off the model, which has no wrapper and keeps fp32 parameters."""
        return super().settings() | {"wrapper": "fully_shard", "precision": self.recipe.precision}


def _repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Finds the layers to gather one at a time. One that shares a weight stays with the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = model if isinstance(model, nn.Sequential) else _members_of_module_lists(model)
    for layer in layers:
        has_only_its_own_weights = {uses[parameter] for parameter in layer.parameters()} == {1}
        # FSDP gathers in a forward hook, which a mere container never runs.
        has_forward = type(layer).forward is not nn.Module.forward
        if has_only_its_own_weights and has_forward:
            yield layer


def _members_of_module_lists(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        else:
            yield from _members_of_module_lists(child)


build = Fsdp
