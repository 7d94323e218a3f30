"""DeepSpeed, used as its documentation shows: `initialize`, then `backward` and `step`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor

from dsrepro.contract.job import BACKWARD, RESUME_FROM, Job
from dsrepro.system.errors import BadInput
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.engines.base import Engine, StepOutcome, fp32_norm
from dsrepro.worker.loop.resuming import TAG
from dsrepro.worker.loop.training import Batch, Training
from dsrepro.worker.models import is_expert
from dsrepro.worker.patches import contains
from dsrepro.worker.patches import engine as patches
from dsrepro.worker.recorder import masters
from dsrepro.worker.recorder.masters import Shard

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Batch, Training


# MERGED: (was driving.py) The other ways in which DeepSpeed lets a script drive backward through one step's
# MERGED: micro-batches.


def drive(training: Training, engine: Any, batches: list[Batch]) -> None:
    way = training.job.backward
    backward = training.timer("backward")(_backward(way, engine, len(batches)))
    if way in ("loss", "divided", "twice"):
        for batch in batches:
            backward(training.forward(engine, batch))
            engine.step()
        return
    with engine.coalesce_grad_reduction() if way == "coalesced" else nullcontext():
        for batch in batches:
            is_last = batch is batches[-1]
            engine.set_gradient_accumulation_boundary(is_last)
            with engine.no_sync() if way == "no_sync" and not is_last else nullcontext():
                backward(training.forward(engine, batch))
    # Leaving a coalescing block puts back the boundary that held before it.
    engine.set_gradient_accumulation_boundary(True)
    engine.step()


def _backward(way: str, engine: Any, accumulation: int) -> Callable[[Tensor], None]:
    def twice(loss: Tensor) -> None:
        engine.backward(loss / 2, retain_graph=True)
        engine.backward(loss / 2)

    calls = {
        "loss": lambda loss: engine.scale(loss).backward(),
        "divided": lambda loss: engine.backward(loss / accumulation, scale_wrt_gas=False),
        "twice": twice,
    }
    return calls.get(way, engine.backward)


# MERGED: (was deepspeed.py) DeepSpeed, used as its documentation shows: `initialize`, then `backward` and
# MERGED: `step`.


class DeepSpeed(Engine):
    mpu: Any = None
    """This tells DeepSpeed which ranks share one copy of the model."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        patches.apply(training.job, training.model)
        config = dict(training.job.config)
        _check_release(training.job)
        _check_model(training)
        self.groups = optimizers.parameter_groups(training, self.parameters)
        self._has_experts = any(map(is_expert, self.parameters.values()))
        if self._has_experts:
            self.groups = _with_experts_apart(self.groups)
        own_optimizer = None
        if training.workload.optimizer or "optimizer" not in config:
            own_optimizer = optimizers.optimizer_for(training, self.groups)
            config["zero_force_ds_cpu_optimizer"] = False
        if training.workload.optimizer:
            config.setdefault("zero_allow_untested_optimizer", True)
        final = (
            own_optimizer.param_groups
            if own_optimizer
            else optimizers.as_the_config_splits(training, self.groups)
        )
        optimizers.check_schedule(training, len(final))
        self.make_scheduler = (
            partial(optimizers.own_scheduler, training) if training.workload.scheduler else None
        )
        self.module = self.initialize(config, own_optimizer)
        if self.recipe.precision == "bf16" and not hasattr(self.module, "bfloat16_enabled"):
            raise CannotJudge(
                f"DeepSpeed {deepspeed.__version__} has no bf16, and ignores it in a config.", None
            )
        self.optimizer = getattr(self.module.optimizer, "optimizer", self.module.optimizer)
        if self.make_scheduler and self.module.lr_scheduler is self.make_scheduler:
            # Old releases take only a finished scheduler, and keep what they are given.
            self.module.lr_scheduler = self.make_scheduler(self.optimizer)
        self.parameters = self.trained_parameters()  # Only now is it settled which experts are this rank's.
        holds_all = len(self.parameters) == len(self.shapes)
        self.partitioned = masters.is_partitioned(self.module.optimizer) or not holds_all
        self.outcome = StepOutcome(None, 0.0, skipped=True)
        self._keeps_scaled_norm = masters.keeps_scaled_norm(self.module.optimizer)
        # Otherwise every call of `step` is an update, and it is for the loop to count micro-batches.
        self._is_managed = getattr(self.module, "managed_gradient_accumulation", lambda: True)()
        # The call that DeepSpeed's own allreduce timer surrounds.
        self._reduce = training.timer("allreduce")(self.module.allreduce_gradients)
        self.module.allreduce_gradients = self._reduce
        # accelerate calls `step` from inside `backward`, so it is observed where it runs.
        self._step, self.module.step = self.module.step, self._observed_step

    def initialize(self, config: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> Any:
        parameters = None if optimizer else self.model_parameters()
        return deepspeed.initialize(
            None,
            self.own_model(),
            optimizer,
            parameters,
            lr_scheduler=self.make_scheduler,
            mpu=self.mpu,
            config_params=config,
        )[0]

    def model_parameters(self) -> list[Any]:
        """For the config's optimizer. Like most scripts, a workload with no groups gives a plain list."""
        if self.training.workload.parameter_groups or self._has_experts:
            return self.groups
        return list(self.parameters.values())

    def spelt_out(self, config: dict[str, Any]) -> dict[str, Any]:
        """With the keys that accelerate cannot do without."""
        return {"zero_optimization": {"stage": 0}} | config | self.recipe.batch_keys()

    @property
    def scored_module(self) -> Callable[..., Any]:
        return self.module

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        (micro_batches,) = batches
        self.outcome = StepOutcome(None, self.optimizer.param_groups[0]["lr"], skipped=True, omitted=True)
        if self.training.job.backward != "engine":
            drive(self.training, self.module, micro_batches)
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
            self.observe_update(self._step)
        else:
            with self.training.timer("optimizer"):
                self._step()

    def observe_update(self, update: Callable[[], None]) -> None:
        engine = self.module
        lr, skipped_before = float(self.optimizer.param_groups[0]["lr"]), engine.skipped_steps
        grad_norm = None
        loss_scale = self.loss_scale if self._keeps_scaled_norm else 1
        # Autocast to fp16 uses torch's scaler, which the engine's own counters leave out.
        scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        scaler = scaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        autocast_scale = scaler.get_scale() if scaler else 1
        with self.training.timer("optimizer"):
            # With no wrapper DeepSpeed keeps no norm. The reference pays for one in this phase too.
            if engine.optimizer is not self.optimizer:
                update()
            elif self._is_managed:
                grad_norm = self._gradient_norm()
                update()
            else:
                grad_norm = self._norm_within(update)
        skipped = engine.skipped_steps > skipped_before
        if scaler:
            skipped = skipped or scaler.get_scale() < autocast_scale
        if scaler and grad_norm is not None:
            # We took this norm ourselves, before the scaler divided the gradient.
            grad_norm = grad_norm / autocast_scale
        if grad_norm is None and not skipped:
            grad_norm = getattr(engine.optimizer, "_global_grad_norm", None)
            if grad_norm is not None and self._keeps_scaled_norm:
                grad_norm = grad_norm / loss_scale
        self.outcome = StepOutcome(grad_norm, lr, skipped)

    def _norm_within(self, update: Callable[[], None]) -> Tensor | None:
        """An unmanaged engine reduces the gradient inside `step`."""
        norms = []

        def reduce_and_measure() -> None:
            self._reduce()
            norms.append(self._gradient_norm())

        self.module.allreduce_gradients = reduce_and_measure
        update()
        self.module.allreduce_gradients = self._reduce
        return norms[0] if norms else None

    def _gradient_norm(self) -> Tensor:
        gradients = {p: p.grad for p in self.parameters.values() if p.grad is not None}
        if not self.partitioned:
            return fp32_norm(list(gradients.values()))
        counted = [gradient for p, gradient in gradients.items() if self._has_first_copy(p)]
        squared = fp32_norm([torch.zeros((), device=self.training.device), *counted]) ** 2
        dist.all_reduce(squared)
        return squared.sqrt()

    def _has_first_copy(self, parameter: Any) -> bool:
        """Of the ranks that hold a parameter whole, the first stands for them all."""
        if is_expert(parameter):
            return deepspeed.utils.groups._get_expert_data_parallel_rank(parameter.group_name) == 0
        return self.ranks[0] == 0

    def save_checkpoint(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder), TAG)

    def load_checkpoint(self, folder: Path) -> None:
        self.module.load_checkpoint(str(folder), TAG)
        # Loading may replace the tensors that hold the master weights.
        vars(self).pop("_shards", None)

    def shards(self) -> list[Shard]:
        return self._shards

    @cached_property
    def _shards(self) -> list[Shard]:
        return masters.find_shards(self.module.optimizer, self.parameters)

    def gathered_shards(self) -> list[Shard]:
        wrapper, shards = self.module.optimizer, self.shards()
        if self.partitioned and not masters.is_partitioned(wrapper):
            shards = [shard for shard in shards if self._has_first_copy(self.parameters[shard.name])]
        covered = torch.tensor(sum(shard.length for shard in shards), device=self.training.device)
        if self.partitioned:
            dist.all_reduce(covered)
        if int(covered) != sum(shape.numel() for shape in self.shapes.values()):
            raise masters.unreadable(wrapper)
        return shards

    def own_settings(self) -> dict[str, Any]:
        engine = self.module
        return {
            "ZeRO stage": int(engine.zero_optimization_stage()),
            "optimizer wrapper": "none"
            if engine.optimizer is self.optimizer
            else type(engine.optimizer).__name__,
            "micro-batch": engine.train_micro_batch_size_per_gpu(),
            "accumulation": engine.gradient_accumulation_steps(),
            "clipping": float(engine.gradient_clipping()),
        }

    @property
    def loss_scale(self) -> float:
        wrapper = self.module.optimizer
        return float(getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1))


def _check_release(job: Job) -> None:
    autocast = job.config.get("torch_autocast")
    asks_for_autocast = isinstance(autocast, dict) and autocast.get("enabled")
    if asks_for_autocast and not contains("runtime/engine.py", "torch_autocast"):
        raise CannotJudge(
            f"DeepSpeed {deepspeed.__version__} has no torch_autocast, and ignores it in a config.", None
        )
    for name, ways in (("backward", BACKWARD), ("resume_from", RESUME_FROM)):
        if not contains("runtime/engine.py", ways[way := getattr(job, name)]):
            raise CannotJudge(f"DeepSpeed {deepspeed.__version__} does not offer {name}={way!r}.", None)


def _check_model(training: Training) -> None:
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


def _with_experts_apart(groups: list[optimizers.Group]) -> list[optimizers.Group]:
    """ZeRO wants experts in groups of their own. DeepSpeed's function for that tells groups apart by name."""
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    named = [{"name": f"group {place}"} | group for place, group in enumerate(groups)]
    if not any("moe" in group for group in groups):
        named = split(named)
    return [group for group in named if group["params"]]


build = DeepSpeed
