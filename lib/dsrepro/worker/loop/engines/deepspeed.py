"""How does a run train under DeepSpeed?

It is used as its documentation shows: `deepspeed.initialize`, and then `backward` and `step` for each
micro-batch. `job.backward` can choose one of the other ways that it offers of driving backward.

`step` returns nothing, so it is wrapped to read each update's learning rate and gradient norm, and whether
it was skipped. Three objects are easy to confuse here:

    self.module             the DeepSpeedEngine
    self.module.optimizer   DeepSpeed's wrapper for ZeRO, fp16 or bf16, or else the optimizer itself
    self.optimizer          the optimizer inside that wrapper, which updates the master weights
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dsrepro.contract.job import BACKWARD_WAYS, RESUME_WAYS, Config, Job
from dsrepro.system.errors import BadInput
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engine import Engine, EngineSettings, StepOutcome, fp32_norm
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.resuming import CHECKPOINT_TAG
from dsrepro.worker.loop.training import Training
from dsrepro.worker.models import is_expert
from dsrepro.worker.patches import contains
from dsrepro.worker.patches import engine as patches
from dsrepro.worker.plain_optimizers import Group
from dsrepro.worker.recorder.shards import (
    Shard,
    find_shards,
    is_partitioned,
    keeps_scaled_norm,
    unreadable_error,
)


class DeepSpeed(Engine):
    """Drives a DeepSpeedEngine. A front end overrides `initialize`, to have its own library build that."""

    training: Training
    mpu: Any = None
    """This tells DeepSpeed which ranks share one copy of the model."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        patches.apply(training.job, training.model)
        config = dict(training.job.config)
        _check_release(training.job)
        _check_model(training)

        self._groups = optimizers.parameter_groups(training, self.parameters)
        self._has_experts = any(map(is_expert, self.parameters.values()))
        if self._has_experts:
            self._groups = _split_off_experts(self._groups)
        client_optimizer = self._make_client_optimizer(config)
        self._check_schedule(client_optimizer)
        self.make_scheduler = None
        if training.workload.scheduler:
            self.make_scheduler = partial(optimizers.make_workloads_scheduler, training)

        self.module = self.initialize(config, client_optimizer)
        if self.recipe.precision == "bf16" and not hasattr(self.module, "bfloat16_enabled"):
            raise CannotJudge(
                f"DeepSpeed {deepspeed.__version__} has no bf16, and ignores it in a config.", origin=None
            )
        self.optimizer = getattr(self.module.optimizer, "optimizer", self.module.optimizer)
        if self.make_scheduler and self.module.lr_scheduler is self.make_scheduler:
            # Old releases take only a finished scheduler, and keep what they are given.
            self.module.lr_scheduler = self.make_scheduler(self.optimizer)

        self.parameters = self.trained_parameters()  # Only now is it settled which experts are this rank's.
        holds_all = len(self.parameters) == len(self.shapes)
        self.partitioned = is_partitioned(self.module.optimizer) or not holds_all
        self._install_observers()

    def _make_client_optimizer(self, config: Config) -> Optimizer | None:
        """Makes the optimizer to hand to DeepSpeed, if any, and adds the keys that let ZeRO accept it."""
        workload = self.training.workload
        if not workload.optimizer and "optimizer" in config:
            return None
        optimizer = optimizers.make_optimizer(self.training, self._groups)
        config["zero_force_ds_cpu_optimizer"] = False
        if workload.optimizer:
            config.setdefault("zero_allow_untested_optimizer", True)
        return optimizer

    def _check_schedule(self, client_optimizer: Optimizer | None) -> None:
        if client_optimizer:
            final_groups = client_optimizer.param_groups
        else:
            final_groups = optimizers.groups_of_configs_optimizer(self.training, self._groups)
        optimizers.check_schedule(self.training, len(final_groups))

    def initialize(self, config: Config, optimizer: Optimizer | None) -> Any:
        """Builds the DeepSpeedEngine. With no `optimizer`, DeepSpeed makes the config's."""
        parameters = None if optimizer else self.model_parameters()
        engine, *_ = deepspeed.initialize(
            None,
            self.own_model(),
            optimizer,
            parameters,
            lr_scheduler=self.make_scheduler,
            mpu=self.mpu,
            config_params=config,
        )
        return engine

    def model_parameters(self) -> list[Any]:
        """Gives what the config's optimizer trains. With no groups it is a plain list, as in most scripts."""
        if self.training.workload.parameter_groups or self._has_experts:
            return self._groups
        return list(self.parameters.values())

    def with_front_end_keys(self, config: Config) -> Config:
        """Adds the keys that DeepSpeed can imply, and that accelerate cannot do without."""
        return {"zero_optimization": {"stage": 0}} | config | self.recipe.batch_keys()

    def _install_observers(self) -> None:
        engine = self.module
        self.outcome = StepOutcome(grad_norm=None, lr=0.0, skipped=True)
        self._keeps_scaled_norm = keeps_scaled_norm(engine.optimizer)
        # A managed engine counts micro-batches itself. Otherwise every call of `step` is an update.
        self._is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        # This is the call that DeepSpeed's own allreduce timer surrounds.
        self._timed_allreduce = self.training.timer("allreduce")(engine.allreduce_gradients)
        engine.allreduce_gradients = self._timed_allreduce
        # accelerate calls `step` from inside `backward`, so it is observed where it runs.
        self._real_step = engine.step
        engine.step = self._observed_step

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        (micro_batches,) = batches
        # This outcome stands if DeepSpeed never comes to an update.
        lr = self.optimizer.param_groups[0]["lr"]
        self.outcome = StepOutcome(grad_norm=None, lr=lr, skipped=True, omitted=True)
        if self.training.job.backward != "engine":
            _drive_another_way(self.training, self.module, micro_batches)
            return self.outcome
        for batch in micro_batches:
            loss = self.training.forward(self.module, batch)
            self.backward_and_step(loss, last=batch is micro_batches[-1])
        return self.outcome

    def backward_and_step(self, loss: Tensor, last: bool) -> None:
        with self.training.timer("backward"):
            self.module.backward(loss)
        if last or self._is_managed:
            self.module.step()

    def _observed_step(self) -> None:
        if not self._is_managed or self.module.is_gradient_accumulation_boundary():
            self.observe_update(self._real_step)
        else:
            with self.training.timer("optimizer"):
                self._real_step()

    def observe_update(self, update: Callable[[], None]) -> None:
        """Calls `update`, which is where DeepSpeed steps its optimizer, and sets `self.outcome`."""
        engine = self.module
        lr = float(self.optimizer.param_groups[0]["lr"])
        skipped_before = engine.skipped_steps
        loss_scale = self.loss_scale if self._keeps_scaled_norm else 1
        # Autocast to fp16 uses torch's scaler, which the engine's own counters leave out.
        scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        scaler = scaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        autocast_scale = scaler.get_scale() if scaler else 1

        with self.training.timer("optimizer"):
            grad_norm = self._update_and_measure_norm(update)

        skipped = engine.skipped_steps > skipped_before
        if scaler:
            # torch's scaler lowers its scale when it skips a step.
            skipped = skipped or scaler.get_scale() < autocast_scale
            if grad_norm is not None:
                # We took this norm ourselves, before the scaler divided the gradient.
                grad_norm = grad_norm / autocast_scale
        if grad_norm is None and not skipped:
            grad_norm = getattr(engine.optimizer, "_global_grad_norm", None)
            if grad_norm is not None and self._keeps_scaled_norm:
                grad_norm = grad_norm / loss_scale
        self.outcome = StepOutcome(grad_norm, lr, skipped)

    def _update_and_measure_norm(self, update: Callable[[], None]) -> Tensor | None:
        """Gives None if DeepSpeed has an optimizer wrapper, since that keeps the norm itself.

        With no wrapper DeepSpeed keeps no norm, so we take one. The reference pays for one in this phase too.
        """
        if self.module.optimizer is not self.optimizer:
            update()
            return None
        if self._is_managed:
            grad_norm = self._gradient_norm()
            update()
            return grad_norm

        # An unmanaged engine reduces the gradient inside `step`, so the norm must be taken in there.
        norms = []

        def reduce_and_measure() -> None:
            self._timed_allreduce()
            norms.append(self._gradient_norm())

        self.module.allreduce_gradients = reduce_and_measure
        update()
        self.module.allreduce_gradients = self._timed_allreduce
        return norms[0] if norms else None

    def _gradient_norm(self) -> Tensor:
        gradients = {p: p.grad for p in self.parameters.values() if p.grad is not None}
        if not self.partitioned:
            return fp32_norm(list(gradients.values()))
        # Experts and pipeline stages put different parameters on different ranks, and each must count once.
        counted = [gradient for p, gradient in gradients.items() if self._has_first_copy(p)]
        # The zero is there for a rank that counts none.
        squared = fp32_norm([torch.zeros((), device=self.training.device), *counted]) ** 2
        dist.all_reduce(squared)
        return squared.sqrt()

    def _has_first_copy(self, parameter: Any) -> bool:
        """Among the ranks that hold a parameter whole, the first stands for them all."""
        if is_expert(parameter):
            return deepspeed.utils.groups._get_expert_data_parallel_rank(parameter.group_name) == 0
        return self.ranks[0] == 0

    @property
    def scored_module(self) -> Callable[..., Any]:
        return self.module

    def save_checkpoint(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder), CHECKPOINT_TAG)

    def load_checkpoint(self, folder: Path) -> None:
        self.module.load_checkpoint(str(folder), CHECKPOINT_TAG)
        # Loading may replace the tensors that hold the master weights, so the shards must be found again.
        vars(self).pop("_shards", None)

    def shards(self) -> list[Shard]:
        return self._shards

    @cached_property
    def _shards(self) -> list[Shard]:
        return find_shards(self.module.optimizer, self.parameters)

    def shards_to_gather(self) -> list[Shard]:
        """The shards are found in DeepSpeed's internals, so this checks that they add up to the model."""
        wrapper = self.module.optimizer
        shards = self.shards()
        if self.partitioned and not is_partitioned(wrapper):
            # Without ZeRO, an expert or a stage can still have replicas, which must not be added twice.
            shards = [shard for shard in shards if self._has_first_copy(self.parameters[shard.name])]
        covered = torch.tensor(sum(shard.length for shard in shards), device=self.training.device)
        if self.partitioned:
            dist.all_reduce(covered)
        if int(covered) != sum(shape.numel() for shape in self.shapes.values()):
            raise unreadable_error(wrapper)
        return shards

    def own_settings(self) -> EngineSettings:
        engine = self.module
        has_wrapper = engine.optimizer is not self.optimizer
        return {
            "ZeRO stage": int(engine.zero_optimization_stage()),
            "optimizer wrapper": type(engine.optimizer).__name__ if has_wrapper else "none",
            "micro-batch": engine.train_micro_batch_size_per_gpu(),
            "accumulation": engine.gradient_accumulation_steps(),
            "clipping": float(engine.gradient_clipping()),
        }

    @property
    def loss_scale(self) -> float:
        # Some wrappers keep the scale in an object of its own, and some have none.
        wrapper = self.module.optimizer
        scale_holder = getattr(wrapper, "loss_scale_config", wrapper)
        return float(getattr(scale_holder, "cur_scale", 1))


def _drive_another_way(training: Training, engine: Any, micro_batches: list[Batch]) -> None:
    """Takes one step in the way that `job.backward` names. `docs/training.md` has a table of them."""
    way = training.job.backward
    backward = training.timer("backward")(_backward_call(way, engine, len(micro_batches)))
    if way in ("loss", "divided", "twice"):
        for batch in micro_batches:
            backward(training.forward(engine, batch))
            engine.step()
        return

    # In the other ways, the script marks the last micro-batch itself, and calls `step` only once.
    with engine.coalesce_grad_reduction() if way == "coalesced" else nullcontext():
        for batch in micro_batches:
            is_last = batch is micro_batches[-1]
            engine.set_gradient_accumulation_boundary(is_last)
            with engine.no_sync() if way == "no_sync" and not is_last else nullcontext():
                backward(training.forward(engine, batch))
    # Leaving a coalescing block puts back the boundary that held before it.
    engine.set_gradient_accumulation_boundary(True)
    engine.step()


def _backward_call(way: str, engine: Any, accumulation: int) -> Callable[[Tensor], None]:
    """Gives the function that runs one micro-batch's backward pass from its loss."""

    def twice(loss: Tensor) -> None:
        engine.backward(loss / 2, retain_graph=True)
        engine.backward(loss / 2)

    calls = {
        "loss": lambda loss: engine.scale(loss).backward(),
        "divided": lambda loss: engine.backward(loss / accumulation, scale_wrt_gas=False),
        "twice": twice,
    }
    return calls.get(way, engine.backward)


def _check_release(job: Job) -> None:
    """Refuses a job that asks for something that this release's source does not have."""
    autocast = job.config.get("torch_autocast")
    asks_for_autocast = isinstance(autocast, dict) and autocast.get("enabled")
    if asks_for_autocast and not contains("runtime/engine.py", "torch_autocast"):
        raise CannotJudge(
            f"DeepSpeed {deepspeed.__version__} has no torch_autocast, and ignores it in a config.",
            origin=None,
        )
    for field, text_by_way in (("backward", BACKWARD_WAYS), ("resume_from", RESUME_WAYS)):
        way = getattr(job, field)
        if not contains("runtime/engine.py", text_by_way[way]):
            raise CannotJudge(
                f"DeepSpeed {deepspeed.__version__} does not offer {field}={way!r}.", origin=None
            )


def _check_model(training: Training) -> None:
    """Refuses a model that the job does not suit, as a crash inside DeepSpeed would look like its fault."""
    stage = training.job.zero_stage
    if stage != 3 and any(hasattr(parameter, "ds_id") for parameter in training.model.parameters()):
        raise BadInput(
            f"A model that is built under zero.Init needs ZeRO stage 3, and the config has {stage}."
        )
    module: Any
    for module in training.model.modules():
        if hasattr(module, "deepspeed_moe") and training.job.ranks % module.ep_size:
            raise BadInput(
                f"ranks is {training.job.ranks}, and must be a multiple of ep_size {module.ep_size}."
            )


def _split_off_experts(groups: list[Group]) -> list[Group]:
    """ZeRO wants experts in groups of their own. DeepSpeed's function for that tells groups apart by name."""
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    named = [{"name": f"group {index}"} | group for index, group in enumerate(groups)]
    is_split_already = any("moe" in group for group in groups)
    if not is_split_already:
        named = split(named)
    return [group for group in named if group["params"]]


build = DeepSpeed
