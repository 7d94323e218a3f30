"""DeepSpeed's pipeline engine, over the layers of an `nn.Sequential`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe import schedule
from torch import Tensor, nn

from dsrepro.system.errors import BadInput
from dsrepro.worker.loop.engines.base import StepOutcome
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.training import Batch, Training


class Pipeline(DeepSpeed):
    def __init__(self, training: Training) -> None:
        _check_model(training.model, training.job.pipeline_stages)
        deepspeed.init_distributed(dist_backend=dist.get_backend())

        class Stages(PipelineModule):
            def _build(self) -> None:
                training.fill_layers(range(self._local_start, self._local_stop))
                super()._build()

        self._stages = Stages(
            list(training.model.children()),
            num_stages=training.job.pipeline_stages,
            loss_fn=lambda outputs, targets: training.loss_of(outputs, training.batch),
        )
        super().__init__(training)
        self.ranks = [self.module.grid.get_data_parallel_id()]
        self.partitioned, self.stage = True, self.module.stage_id
        self.scoring_share = (0, 1) if training.rank == 0 else None
        self._waiting: deque[Batch] = deque()
        instructions = self.module._INSTRUCTION_MAP = dict(self.module._INSTRUCTION_MAP)
        self._forward, update = instructions[schedule.ForwardPass], instructions[schedule.OptimizerStep]
        instructions[schedule.ForwardPass] = lambda engine, **named: self._observed_forward(**named)
        instructions[schedule.OptimizerStep] = lambda engine: self.observe_update(lambda: update(engine))

    def own_model(self) -> nn.Module:
        return self._stages

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        (micro_batches,) = batches
        self._waiting.extend(micro_batches)
        # Waiting for other stages counts as backward, as reducing gradients does.
        with self.training.timer("backward"):
            self.module.train_batch(iter([(batch.inputs, batch.targets) for batch in micro_batches]))
        return self.outcome

    def _observed_forward(self, **named: Any) -> None:
        self.training.begin(self._waiting.popleft())
        with self.training.timer("forward"):
            self._forward(self.module, **named)

    @property
    def scored_module(self) -> Callable[..., Any]:
        return self._through_first_pipeline

    def _through_first_pipeline(self, value: Any) -> Any:
        for stage in range(self.training.job.pipeline_stages):
            owner = self._stages.topology().get_rank(pipe=stage, data=0)
            held = [_to(self._stages(value), torch.device("cpu")) if owner == self.training.rank else None]
            dist.broadcast_object_list(held, owner)
            value = _to(held[0], self.training.device)
        return value

    def own_settings(self) -> dict[str, Any]:
        return super().own_settings() | {"pipeline stages": self.module.num_stages}


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else tuple(each.to(device) for each in value)


def _check_model(model: nn.Module, stages: int) -> None:
    if not isinstance(model, nn.Sequential) or len(list(model.children())) < len(model):
        raise BadInput(
            "A pipeline needs a model that is an nn.Sequential of distinct layers, such as llama's."
        )
    counts = [len(list(layer.parameters())) for layer in model]
    if sum(counts) > len(list(model.parameters())):
        raise BadInput("Layers that share a parameter cannot be split into pipeline stages here.")
    if (weighted := sum(map(bool, counts))) < stages:
        raise BadInput(
            f"{stages} pipeline stages need as many layers with weights, and the model has {weighted}."
        )


build = Pipeline
