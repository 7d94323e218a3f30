"""How does a run train under Hugging Face's Trainer with no DeepSpeed?

Trainer runs by itself on one rank, and over DDP on several. Beside `trainer_deepspeed.py`, it shows whether
a difference comes from Trainer or from DeepSpeed.
"""

from __future__ import annotations

import os

from torch import nn

from dsrepro.config.schedules import learning_rate
from dsrepro.worker.loop.engine import Engine, EngineSettings, StepOutcome
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.engines.stepped_trainer import SteppedTrainer
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.trainer_rules import uses_trainers_optimizer
from dsrepro.worker.loop.training import Training
from dsrepro.worker.recorder.shards import Shard


class PlainTrainer(Engine):
    """In bf16 and fp16 Trainer keeps fp32 weights and uses autocast, so there are no separate masters."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        if training.job.ranks == 1:
            # With this set, Trainer takes even one process for a distributed run, and wraps the model in DDP.
            del os.environ["LOCAL_RANK"]
        optimizer = None
        if not uses_trainers_optimizer(training.job, training.workload):
            groups = optimizers.parameter_groups(training, self.parameters)
            optimizer = optimizers.make_optimizer(training, groups)
            optimizers.check_schedule(training, len(optimizer.param_groups))
        self._trainer = SteppedTrainer(training, config=None, optimizer=optimizer)
        self._trainer.begin()
        self.optimizer = self._trainer.optimizer.optimizer  # The outer one is accelerate's wrapper.
        self._base_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._updates = 0

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        """`batches` goes unused, since Trainer's loader makes its own."""
        groups = self.optimizer.param_groups
        if self.recipe.scheduler:
            # Without DeepSpeed nothing else would run the config's scheduler.
            for index, base in enumerate(self._base_learning_rates):
                groups[index]["lr"] = learning_rate(self.recipe, self._updates, index, base)
        lr = groups[0]["lr"]
        self._trainer.take_step()
        skipped = bool(self._trainer.accelerator.optimizer_step_was_skipped)
        if not skipped:
            self._updates += 1
        return StepOutcome(self._trainer.grad_norm, lr, skipped)

    @property
    def called_module(self) -> nn.Module:
        return self._trainer.model_wrapped

    def shards(self) -> list[Shard]:
        return [
            Shard(name, start=0, length=weight.numel(), holder=weight, offset=0)
            for name, weight in self.parameters.items()
        ]

    def own_settings(self) -> EngineSettings:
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
