"""Hugging Face's Trainer over DeepSpeed."""

from __future__ import annotations

from typing import Any

import torch

from dsrepro.system.errors import BadInput
from dsrepro.worker.loop.engines.base import StepOutcome
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.engines.stepped_trainer import SteppedTrainer
from dsrepro.worker.loop.trainer_rules import uses_trainers_optimizer
from dsrepro.worker.loop.training import Batch


class TrainerOverDeepSpeed(DeepSpeed):
    def initialize(self, config: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> Any:
        job, workload = self.training.job, self.training.workload
        is_the_workloads = workload.optimizer or workload.parameter_groups
        if is_the_workloads and "optimizer" in config:
            raise BadInput(
                "Trainer gives the config's optimizer all parameters in one group, and passes over the "
                "workload's optimizer and parameter_groups. Remove these, or the config's optimizer."
            )
        if uses_trainers_optimizer(job, workload):
            optimizer = None
        elif optimizer and not is_the_workloads:
            params = self.recipe.optimizer_settings | {"torch_adam": True}
            config["optimizer"], optimizer = {"type": self.recipe.optimizer, "params": params}, None
        if not job.arguments:
            config["gradient_clipping"] = self.recipe.clipping
        # What is "auto" stays so, for transformers to fill in.
        self._trainer = SteppedTrainer(self.training, self.spelt_out(config) | config, optimizer)
        self._trainer.begin()
        return self._trainer.model_wrapped

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        """Trainer's loader makes its own batches."""
        self._trainer.take_step()
        return self.outcome

    def own_settings(self) -> dict[str, Any]:
        return super().own_settings() | {"ranks": self._trainer.args.world_size}


build = TrainerOverDeepSpeed
