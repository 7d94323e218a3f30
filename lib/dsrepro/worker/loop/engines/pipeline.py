"""How does a run train under DeepSpeed's pipeline engine?

The layers of an `nn.Sequential` go into a `PipelineModule`, and `train_batch` takes the whole step. That
engine runs a schedule of instructions and calls neither our `forward` nor `step`. So two instructions are
wrapped: the forward pass, to seed it for its micro-batch, and the optimizer step, to observe it.
"""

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
from dsrepro.worker.loop.engine import EngineSettings, ScoringShare, StepOutcome
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.training import Training


class Pipeline(DeepSpeed):
    """One stage of one pipeline. The job has `ranks` pipelines, which share the data."""

    def __init__(self, training: Training) -> None:
        _check_model(training.model, training.job.pipeline_stages)
        deepspeed.init_distributed(dist_backend=dist.get_backend())

        class Stages(PipelineModule):
            def _build(self) -> None:
                # DeepSpeed has just chosen this stage's layers, and has not yet moved them to the device.
                training.fill_layers(range(self._local_start, self._local_stop))
                super()._build()

        self._stages = Stages(
            list(training.model.children()),
            num_stages=training.job.pipeline_stages,
            loss_fn=lambda outputs, targets: training.loss_of(outputs, training.batch),
        )
        super().__init__(training)
        self.ranks = [self.module.grid.get_data_parallel_id()]
        self.partitioned = True
        self.stage = self.module.stage_id
        # Every rank gets the first pipeline's outputs, so only one may count them.
        self.scoring_share = ScoringShare(place=0, scorers=1) if training.rank == 0 else None
        self._awaiting_forward: deque[Batch] = deque()
        self._wrap_instructions()

    def _wrap_instructions(self) -> None:
        # The map belongs to the class, so this engine gets a copy of its own.
        instructions = dict(self.module._INSTRUCTION_MAP)
        self.module._INSTRUCTION_MAP = instructions
        self._real_forward = instructions[schedule.ForwardPass]
        real_update = instructions[schedule.OptimizerStep]
        instructions[schedule.ForwardPass] = lambda engine, **kwargs: self._observed_forward(**kwargs)
        instructions[schedule.OptimizerStep] = lambda engine: self.observe_update(lambda: real_update(engine))

    def own_model(self) -> nn.Module:
        return self._stages

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        (micro_batches,) = batches
        self._awaiting_forward.extend(micro_batches)
        # Waiting for other stages counts as backward, as reducing gradients does.
        with self.training.timer("backward"):
            self.module.train_batch(iter([(batch.inputs, batch.targets) for batch in micro_batches]))
        return self.outcome

    def _observed_forward(self, **kwargs: Any) -> None:
        """Each stage runs its forward passes in the order of the micro-batches."""
        self.training.begin(self._awaiting_forward.popleft())
        with self.training.timer("forward"):
            self._real_forward(self.module, **kwargs)

    @property
    def scored_module(self) -> Callable[..., Any]:
        return self._run_first_pipeline

    def _run_first_pipeline(self, activations: Any) -> Any:
        """Runs the stages one after another, and broadcasts what each gives to all ranks."""
        for stage in range(self.training.job.pipeline_stages):
            owner = self._stages.topology().get_rank(pipe=stage, data=0)
            is_owner = owner == self.training.rank
            message = [_to_device(self._stages(activations), torch.device("cpu")) if is_owner else None]
            dist.broadcast_object_list(message, owner)
            activations = _to_device(message[0], self.training.device)
        return activations

    def own_settings(self) -> EngineSettings:
        return super().own_settings() | {"pipeline stages": self.module.num_stages}


def _to_device(activations: Any, device: torch.device) -> Any:
    """Stages pass each other a tensor or a tuple of tensors."""
    if isinstance(activations, Tensor):
        return activations.to(device)
    return tuple(tensor.to(device) for tensor in activations)


def _check_model(model: nn.Module, stages: int) -> None:
    # `children` and `parameters` leave out repeats, so a smaller count shows that something is shared.
    if not isinstance(model, nn.Sequential) or len(list(model.children())) < len(model):
        raise BadInput(
            "A pipeline needs a model that is an nn.Sequential of distinct layers, such as llama's."
        )
    parameter_counts = [len(list(layer.parameters())) for layer in model]
    if sum(parameter_counts) > len(list(model.parameters())):
        raise BadInput("Layers that share a parameter cannot be split into pipeline stages here.")
    weighted_layers = sum(count > 0 for count in parameter_counts)
    if weighted_layers < stages:
        raise BadInput(
            f"{stages} pipeline stages need as many layers with weights, and the model has {weighted_layers}."
        )


build = Pipeline
