"""The reference: plain PyTorch in one process, doing what the config says.

It stands for several ranks by taking their micro-batches in turn.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsrepro.config.schedules import LossScale, learning_rate
from dsrepro.worker.loop.engines import optimizers
from dsrepro.worker.loop.engines.base import Engine, StepOutcome, fp32_norm
from dsrepro.worker.loop.training import DTYPES, Batch, Training, call
from dsrepro.worker.measures import Tensors
from dsrepro.worker.patches.applied import note
from dsrepro.worker.recorder.masters import Shard

# MERGED: (was buffers.py) How the reference treats buffers, such as BatchNorm's running statistics.


class RankBuffers:
    """Each rank has buffers of its own, so one process that stands for several keeps a set for each."""

    def __init__(self, model: nn.Module, ranks: int) -> None:
        self._places = [
            (module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)
        ]
        own = [getattr(module, name) for module, name in self._places]
        self._sets = [own] + [[buffer.clone() for buffer in own] for _ in range(ranks - 1)]
        self._rank = 0

    def use(self, rank: int) -> None:
        if rank != self._rank:
            self._remember()
            self._rank = rank
            self._install()

    def load(self, by_rank: list[dict[tuple[nn.Module, str], Tensor]]) -> None:
        self._remember()
        for buffers, values in zip(self._sets, by_rank, strict=True):
            for index, place in enumerate(self._places):
                buffers[index] = values[place].to(buffers[index]) if place in values else buffers[index]
        self._install()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self._remember()
        saved = [[buffer.clone() for buffer in buffers] for buffers in self._sets]
        yield
        self._sets = saved
        self._install()

    def _remember(self) -> None:
        self._sets[self._rank] = [getattr(module, name) for module, name in self._places]

    def _install(self) -> None:
        for (module, name), buffer in zip(self._places, self._sets[self._rank], strict=True):
            setattr(module, name, buffer)


def cast_buffers(training: Training, by_trial: bool = True) -> None:
    """Buffers keep their type, unless the config says otherwise or the model cannot run with it."""
    recipe, model = training.job.recipe, training.model
    if recipe.precision == "fp32":
        return
    if recipe.buffer_precision:
        _cast(model, DTYPES[recipe.buffer_precision])
        return
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            _cast(module, training.dtype)
    if by_trial:
        note(cast_for_the_model, cast_for_the_model(training))


def cast_for_the_model(training: Training) -> str | None:
    """Casts as few kinds of buffer as the model can run with. Buffers with one name are one kind."""
    originals: dict[str, list[tuple[nn.Module, Tensor]]] = {}
    for module in training.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.dtype != training.dtype:
                originals.setdefault(name, []).append((module, buffer))

    def runs_with_cast(names: list[str]) -> bool:
        for name, places in originals.items():
            for module, buffer in places:
                setattr(module, name, buffer.to(training.dtype if name in names else buffer.dtype, copy=True))
        return _runs(training)

    if not originals or _runs(training):
        return None
    needed = list(originals)
    for name in originals:
        if runs_with_cast(fewer := [each for each in needed if each != name]):
            needed = fewer
    runs_with_cast(needed)
    return (
        f"Plain PyTorch runs the model only with the buffers {', '.join(needed)} cast to "
        f"{training.job.recipe.precision}, so they are. From 0.19.2 DeepSpeed casts buffers only if "
        "data_types.buffer_dtype says so."
    )


def _cast(module: nn.Module, dtype: torch.dtype) -> None:
    for buffer in module.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(dtype)


@torch.no_grad()
def _runs(training: Training) -> bool:
    """A product with an fp32 buffer is fp32, which the next 16-bit layer may refuse."""
    samples = training.sampler.samples(1, 0, 0)
    training.begin(Batch(1, 0, 0, samples, *training.fetch(training.workload.train, samples)))
    with RankBuffers(training.model, 1).preserved():
        try:
            training.workload.loss(call(training.model, training.batch.inputs), training.batch.targets)
        except RuntimeError:
            return False
    return True


# MERGED: (was reference.py) The reference: plain PyTorch in one process, doing what the config says.  It
# MERGED: stands for several ranks by taking their micro-batches in turn.


class Reference(Engine):
    def __init__(self, training: Training) -> None:
        self.prepare_model(training)
        super().__init__(training)
        self.ranks = range(training.job.ranks)
        self.masters = {name: self.master_of(p) for name, p in self.parameters.items()}
        groups = optimizers.parameter_groups(training, self.parameters)
        self.optimizer = optimizers.optimizer_for(training, groups)
        optimizers.move_to_masters(self.optimizer, {p: self.masters[n] for n, p in self.parameters.items()})
        optimizers.check_schedule(training, len(self.optimizer.param_groups))
        self._own_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scheduler = optimizers.own_scheduler(training, self.optimizer)
        self._updates = 0
        self._follow_schedule()
        self.clipping = self.recipe.clipping
        self._scaler = LossScale(self.recipe.loss_scaling)
        self._noise = random.Random(training.job.noise) if training.job.noise else None
        self.buffers = RankBuffers(training.model, training.job.ranks if type(self) is Reference else 1)

    def prepare_model(self, training: Training) -> None:
        for parameter in training.model.to(training.device).parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(training.dtype)
        cast_buffers(training)

    def master_of(self, parameter: Tensor) -> Tensor:
        """Master weights are made from the rounded ones. In fp32 they are the model's own."""
        return parameter.detach().float()

    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        scale = self.loss_scale
        if self._noise:
            # Neutral in exact arithmetic: another order of summation, and a scale that is divided out.
            batches = self._noise.sample(batches, len(batches))
            scale *= 1 + self._noise.randrange(128) / 128
        gradient = self.gradient(batches, scale)
        with self.training.timer("optimizer"):
            grad_norm = self.gradient_norm(gradient)
            overflow = self.recipe.precision == "fp16" and not grad_norm.isfinite()
            self._scaler.update(overflow)
            if overflow:
                return StepOutcome(None, self.optimizer.param_groups[0]["lr"], skipped=True)
            if self.clipping:
                factor = clip_factor(grad_norm, self.clipping)
                for value in gradient.values():
                    value.mul_(factor)
            return StepOutcome(grad_norm, self.update(gradient), skipped=False)

    def gradient(self, batches: list[list[Batch]], scale: float) -> Tensors:
        """The mean gradient in fp32."""
        ranks = len(batches)
        total: Tensors = {}
        for micro_batches in batches:
            self.buffers.use(micro_batches[0].rank)
            own: Tensors = {}
            for batch in micro_batches:
                loss = self.training.forward(self.training.model, batch)
                with self.training.timer("backward"):
                    (loss / len(micro_batches) * scale).backward()
                    _add(own, self.take_gradients(self.recipe.accumulation_precision))
            with self.training.timer("backward"):
                sent = {name: g.to(DTYPES[self.recipe.communication_precision]) for name, g in own.items()}
                _add(total, sent if ranks == 1 else {name: g / ranks for name, g in sent.items()})
        self.buffers.use(0)
        return self.unscaled(total, scale)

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
        if self._scheduler:
            self._scheduler.step()
        self._follow_schedule()
        return lr

    def step_on_zero_gradients(self) -> None:
        """As some releases do while they start. No scheduler exists then, so the rate is the optimizer's."""
        scheduled = [group["lr"] for group in self.optimizer.param_groups]
        self._set_learning_rates(self._own_learning_rates)
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._set_learning_rates(scheduled)

    def take_gradients(self, precision: str) -> Tensors:
        taken = {n: p.grad.to(DTYPES[precision]) for n, p in self.parameters.items() if p.grad is not None}
        self.training.model.zero_grad()
        return taken

    def unscaled(self, gradient: Tensors, scale: float) -> Tensors:
        with self.training.timer("optimizer"):
            return {name: g.float() if scale == 1 else g.float() / scale for name, g in gradient.items()}

    def shards(self) -> list[Shard]:
        return [Shard(name, 0, master.numel(), master, 0) for name, master in self.masters.items()]

    def own_settings(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "micro-batch": recipe.micro_batch,
            "accumulation": recipe.accumulation,
            "clipping": recipe.clipping,
        }

    @property
    def loss_scale(self) -> float:
        return self._scaler.value

    def _follow_schedule(self) -> None:
        if self.recipe.scheduler:
            own = enumerate(self._own_learning_rates)
            self._set_learning_rates([learning_rate(self.recipe, self._updates, *group) for group in own])

    def _set_learning_rates(self, learning_rates: list[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = lr

    def copy_masters_to_model(self) -> None:
        if self.recipe.precision != "fp32":
            for name, parameter in self.parameters.items():
                parameter.detach().copy_(self.masters[name])


def clip_factor(grad_norm: Tensor, limit: float) -> Tensor:
    return (limit / (grad_norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(grad_norm)


def _add(total: Tensors, term: Tensors) -> None:
    for name, value in term.items():
        total[name] = total[name].add_(value) if name in total else value


build = Reference
