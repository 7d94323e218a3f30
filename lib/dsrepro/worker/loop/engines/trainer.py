"""Hugging Face's Trainer with no DeepSpeed: by itself on one rank, and over DDP on several."""

from __future__ import annotations

import os
from typing import Any

from torch import nn

from dsrepro.config.schedules import learning_rate
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.engines.base import Engine, StepOutcome
from dsrepro.worker.loop.engines.stepped_trainer import SteppedTrainer
from dsrepro.worker.loop.trainer_rules import uses_trainers_optimizer
from dsrepro.worker.loop.training import Batch, Training
from dsrepro.worker.recorder.masters import Shard


class PlainTrainer(Engine):
    """In bf16 and fp16 Trainer keeps fp32 weights and uses autocast."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        if training.job.ranks == 1:
            # With this set, Trainer takes even one process for a distributed run, and wraps the model in DDP.
            del os.environ["LOCAL_RANK"]
        optimizer = None
        if not uses_trainers_optimizer(training.job, training.workload):
            optimizer = optimizers.optimizer_for(
                training, optimizers.parameter_groups(training, self.parameters)
            )
            optimizers.check_schedule(training, len(optimizer.param_groups))
        self._trainer = SteppedTrainer(training, None, optimizer)
        self._trainer.begin()
        self.optimizer = self._trainer.optimizer.optimizer  # Inside accelerate's wrapper.
        self._own_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._updates = 0

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        """Trainer's loader makes its own batches."""
        groups = self.optimizer.param_groups
        if self.recipe.scheduler:
            for place, base in enumerate(self._own_learning_rates):
                groups[place]["lr"] = learning_rate(self.recipe, self._updates, place, base)
        lr = groups[0]["lr"]
        self._trainer.take_step()
        skipped = bool(self._trainer.accelerator.optimizer_step_was_skipped)
        self._updates += not skipped
        return StepOutcome(self._trainer.grad_norm, lr, skipped)

    @property
    def called_module(self) -> nn.Module:
        return self._trainer.model_wrapped

    def shards(self) -> list[Shard]:
        return [Shard(name, 0, weight.numel(), weight, 0) for name, weight in self.parameters.items()]

    def own_settings(self) -> dict[str, Any]:
        arguments = self._trainer.args
        return {
            "ranks": arguments.world_size,
            "micro-batch": arguments.per_device_train_batch_size,
            "accumulation": arguments.gradient_accumulation_steps,
            "clipping": float(arguments.max_grad_norm),
        }

    @property
    def loss_scale(self) -> float:
        scaler = self._trainer.accelerator.scaler
        return scaler.get_scale() if scaler else 1.0


build = PlainTrainer
