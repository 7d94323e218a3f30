"""How does a run train under Hugging Face's Trainer, over DeepSpeed?

Trainer fills in the config's "auto", builds the DeepSpeedEngine and drives it. Its updates are observed in
the same way as when our own loop drives it.
"""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput
from dsrepro.worker.loop.engine import EngineSettings, StepOutcome
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.engines.stepped_trainer import SteppedTrainer
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.trainer_rules import uses_trainers_optimizer


class TrainerOverDeepSpeed(DeepSpeed):
    """DeepSpeed, built and driven by a `SteppedTrainer`."""

    def initialize(self, config: Config, optimizer: Optimizer | None) -> Any:
        job = self.training.job
        workload = self.training.workload
        workload_decides = workload.optimizer or workload.parameter_groups
        if workload_decides and "optimizer" in config:
            raise BadInput(
                "Trainer gives the config's optimizer all parameters in one group, and passes over the "
                "workload's optimizer and parameter_groups. Remove these, or the config's optimizer."
            )
        if uses_trainers_optimizer(job, workload):
            optimizer = None
        elif optimizer and not workload_decides:
            # Nobody named an optimizer, so this is our default one. It goes in through the config.
            params = self.recipe.optimizer_settings | {"torch_adam": True}
            config["optimizer"] = {"type": self.recipe.optimizer, "params": params}
            optimizer = None
        if not job.arguments:
            config["gradient_clipping"] = self.recipe.clipping
        # The config's own values win, so what is "auto" stays so for transformers to fill in.
        self._trainer = SteppedTrainer(self.training, self.with_front_end_keys(config) | config, optimizer)
        self._trainer.begin()
        return self._trainer.model_wrapped

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        """`batches` goes unused, since Trainer's loader makes its own."""
        self._trainer.take_step()
        return self.outcome

    def own_settings(self) -> EngineSettings:
        return super().own_settings() | {"ranks": self._trainer.args.world_size}


build = TrainerOverDeepSpeed
