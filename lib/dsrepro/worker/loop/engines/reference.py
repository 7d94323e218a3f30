"""What should a config do? The reference answers in plain PyTorch, in one process.

It stands for several ranks by taking their micro-batches in turn. One step is:

    for each rank:
        for each micro-batch:  forward, backward on the scaled loss, add up in the accumulation precision
        round to the communication precision, divide by the ranks, add to the total
    unscale in fp32, skip the step if fp16 overflowed, clip
    update the fp32 master weights, and round them into the model

It runs as the engine `pytorch`, and as the witness's second model. `ddp.py` and `fsdp.py` replace the way
the gradient is made, and keep the rest.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsrepro.config.schedules import LossScale, learning_rate
from dsrepro.worker.loop.engine import Engine, EngineSettings, StepOutcome, fp32_norm
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.rank_state import DTYPES, Batch, call_model
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.patches.applied import note
from dsrepro.worker.recorder.shards import Shard


class Reference(Engine):
    """Mixed-precision data-parallel training, written out step by step."""

    training: Training

    def __init__(self, training: Training) -> None:
        self.prepare_model(training)
        super().__init__(training)
        self.ranks = range(training.job.ranks)
        self.masters = {name: self.master_of(parameter) for name, parameter in self.parameters.items()}

        groups = optimizers.parameter_groups(training, self.parameters)
        self.optimizer = optimizers.make_optimizer(training, groups)
        master_by_parameter: dict[Tensor, Tensor] = {
            parameter: self.masters[name] for name, parameter in self.parameters.items()
        }
        optimizers.move_to_masters(self.optimizer, master_by_parameter)

        optimizers.check_schedule(training, len(self.optimizer.param_groups))
        self._base_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._workloads_scheduler = optimizers.make_workloads_scheduler(training, self.optimizer)
        self._updates = 0
        self._follow_configs_schedule()

        self.clipping = self.recipe.clipping
        self._scaler = LossScale(self.recipe.loss_scaling)
        self._noise = random.Random(training.job.noise) if training.job.noise else None
        # The subclasses have a process for each rank, so they need only the model's own buffers.
        self.buffers = RankBuffers(training.model, training.job.ranks if type(self) is Reference else 1)

    def prepare_model(self, training: Training) -> None:
        """Moves the model to the device, and casts it to the config's precision."""
        for parameter in training.model.to(training.device).parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(training.dtype)
        cast_buffers(training)

    def master_of(self, parameter: Tensor) -> Tensor:
        """Master weights are made from the rounded ones. In fp32 they share the model's own storage."""
        return parameter.detach().float()

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        scale = self.loss_scale
        if self._noise:
            # Another order of summation, and a scale that is divided out again, change only the rounding.
            batches = self._noise.sample(batches, len(batches))
            scale *= 1 + self._noise.randrange(128) / 128
        gradient = self.gradient(batches, scale)
        with self.training.timer("optimizer"):
            grad_norm = self.gradient_norm(gradient)
            # Only fp16 has a loss scale to lower. In other precisions the step is applied as it is.
            overflow = self.recipe.precision == "fp16" and not grad_norm.isfinite()
            self._scaler.update(overflow)
            if overflow:
                return StepOutcome(grad_norm=None, lr=self.optimizer.param_groups[0]["lr"], skipped=True)
            if self.clipping:
                factor = clip_factor(grad_norm, self.clipping)
                for value in gradient.values():
                    value.mul_(factor)
            lr = self.update(gradient)
            return StepOutcome(grad_norm, lr, skipped=False)

    def gradient(self, batches: list[list[Batch]], scale: float) -> Tensors:
        """Gives the mean gradient over all ranks and micro-batches, unscaled and in fp32."""
        ranks = len(batches)
        total: Tensors = {}
        for micro_batches in batches:
            self.buffers.use(micro_batches[0].rank)
            accumulated: Tensors = {}
            for batch in micro_batches:
                loss = self.training.forward(self.training.model, batch)
                with self.training.timer("backward"):
                    (loss / len(micro_batches) * scale).backward()
                    _add_into(accumulated, self.take_gradients(self.recipe.accumulation_precision))
            # This stands for the all-reduce, which the other engines also time as backward.
            with self.training.timer("backward"):
                sent_dtype = DTYPES[self.recipe.communication_precision]
                sent = {name: value.to(sent_dtype) for name, value in accumulated.items()}
                _add_into(total, sent if ranks == 1 else {name: g / ranks for name, g in sent.items()})
        self.buffers.use(0)
        return self.unscaled(total, scale)

    def take_gradients(self, precision: str) -> Tensors:
        """Takes the gradients off the model, so that the next backward pass starts from none."""
        taken = {
            name: parameter.grad.to(DTYPES[precision])
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        }
        self.training.model.zero_grad()
        return taken

    def unscaled(self, gradient: Tensors, scale: float) -> Tensors:
        with self.training.timer("optimizer"):
            if scale == 1:
                return {name: value.float() for name, value in gradient.items()}
            return {name: value.float() / scale for name, value in gradient.items()}

    def gradient_norm(self, gradient: Tensors) -> Tensor:
        return fp32_norm(list(gradient.values()))

    def update(self, gradient: Tensors) -> float:
        """Applies `gradient`, and gives the learning rate that the first group applied it with."""
        lr = self.optimizer.param_groups[0]["lr"]
        for name, value in gradient.items():
            self.masters[name].grad = value
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.copy_masters_to_model()
        self._updates += 1
        if self._workloads_scheduler:
            self._workloads_scheduler.step()
        self._follow_configs_schedule()
        return lr

    def copy_masters_to_model(self) -> None:
        if self.recipe.precision != "fp32":
            for name, parameter in self.parameters.items():
                parameter.detach().copy_(self.masters[name])

    def step_on_zero_gradients(self) -> None:
        """Takes the optimizer step that some releases take while they start. Only a hook calls this.

        DeepSpeed has no scheduler yet at that point, so the step uses the optimizer's own learning rates.
        """
        scheduled = [group["lr"] for group in self.optimizer.param_groups]
        self._set_learning_rates(self._base_learning_rates)
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._set_learning_rates(scheduled)

    def shards(self) -> list[Shard]:
        return [
            Shard(name, start=0, length=master.numel(), holder=master, offset=0)
            for name, master in self.masters.items()
        ]

    def own_settings(self) -> EngineSettings:
        return {
            "micro-batch": self.recipe.micro_batch,
            "accumulation": self.recipe.accumulation,
            "clipping": self.recipe.clipping,
        }

    @property
    def loss_scale(self) -> float:
        return self._scaler.value

    def _follow_configs_schedule(self) -> None:
        if self.recipe.scheduler:
            scheduled = [
                learning_rate(self.recipe, self._updates, group_index, base)
                for group_index, base in enumerate(self._base_learning_rates)
            ]
            self._set_learning_rates(scheduled)

    def _set_learning_rates(self, learning_rates: list[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = lr


def clip_factor(grad_norm: Tensor, limit: float) -> Tensor:
    """Gives the factor of torch's `clip_grad_norm_`. A limit of 0 means no clipping, as in DeepSpeed."""
    if not limit:
        return torch.ones_like(grad_norm)
    return (limit / (grad_norm + 1e-6)).clamp(max=1)


def _add_into(total: Tensors, term: Tensors) -> None:
    for name, value in term.items():
        total[name] = total[name].add_(value) if name in total else value


class RankBuffers:
    """Keeps a set of buffers for each rank, and swaps them into the one model.

    Real ranks each update their own, such as BatchNorm's running statistics, from their own micro-batches.
    """

    def __init__(self, model: nn.Module, ranks: int) -> None:
        self._places = [
            (module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)
        ]
        originals = self._read_from_model()
        copies = [[buffer.clone() for buffer in originals] for _ in range(ranks - 1)]
        self._buffers_by_rank = [originals, *copies]
        self._rank = 0

    def use(self, rank: int) -> None:
        """Puts this rank's buffers into the model."""
        if rank != self._rank:
            self._remember()
            self._rank = rank
            self._install()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what the forward passes in here do to every rank's buffers."""
        self._remember()
        saved = [[buffer.clone() for buffer in buffers] for buffers in self._buffers_by_rank]
        yield
        self._buffers_by_rank = saved
        self._install()

    def _read_from_model(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def _remember(self) -> None:
        """A module may have replaced a buffer, and not only written into it."""
        self._buffers_by_rank[self._rank] = self._read_from_model()

    def _install(self) -> None:
        for (module, name), buffer in zip(self._places, self._buffers_by_rank[self._rank], strict=True):
            setattr(module, name, buffer)


def cast_buffers(training: Training, by_trial: bool = True) -> None:
    """Buffers keep their type, unless the config says otherwise or the model cannot run with it."""
    recipe = training.job.recipe
    if recipe.precision == "fp32":
        return
    if recipe.buffer_precision:
        _cast_floating_buffers(training.model, DTYPES[recipe.buffer_precision])
        return
    # torch refuses fp32 running statistics beside 16-bit weights.
    for module in training.model.modules():
        if isinstance(module, _BatchNorm):
            _cast_floating_buffers(module, training.dtype)
    if by_trial:
        note(cast_for_the_model, cast_for_the_model(training))


def cast_for_the_model(training: Training) -> str | None:
    """Casts as few kinds of buffer as the model can run with, and says which if it cast any.

    Buffers with one name are one kind. It starts from all kinds, and spares each that a trial shows it can.
    """
    originals: dict[str, list[tuple[nn.Module, Tensor]]] = {}
    for module in training.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.dtype != training.dtype:
                originals.setdefault(name, []).append((module, buffer))

    def runs_with_cast(cast_names: list[str]) -> bool:
        for name, places in originals.items():
            for module, buffer in places:
                dtype = training.dtype if name in cast_names else buffer.dtype
                setattr(module, name, buffer.to(dtype, copy=True))
        return _model_runs(training)

    if not originals or _model_runs(training):
        return None
    needed = list(originals)
    for spared in originals:
        fewer = [name for name in needed if name != spared]
        if runs_with_cast(fewer):
            needed = fewer
    runs_with_cast(needed)  # The last trial may have failed, and left its own casts in the model.
    return (
        f"Plain PyTorch runs the model only with the buffers {', '.join(needed)} cast to "
        f"{training.job.recipe.precision}, so they are. From 0.19.2 DeepSpeed casts buffers only if "
        "data_types.buffer_dtype says so."
    )


def _cast_floating_buffers(module: nn.Module, dtype: torch.dtype) -> None:
    for buffer in module.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(dtype)


@torch.no_grad()
def _model_runs(training: Training) -> bool:
    """Tries the first micro-batch. A product with an fp32 buffer is fp32, which a 16-bit layer may refuse."""
    samples = training.sampler.samples(1, 0, 0)
    inputs, targets = training.fetch(training.workload.train, samples)
    training.begin(Batch(step=1, micro=0, rank=0, samples=samples, inputs=inputs, targets=targets))
    with RankBuffers(training.model, ranks=1).preserved():
        try:
            training.workload.loss(call_model(training.model, training.batch.inputs), training.batch.targets)
        except RuntimeError:
            return False
    return True


build = Reference
