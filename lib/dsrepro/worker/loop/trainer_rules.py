"""What Trainer's arguments ask for, in plain PyTorch, for the engines that have no Trainer."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from dsrepro.contract.job import Job
from dsrepro.system.errors import BadInput
from dsrepro.system.files import holds
from dsrepro.worker.patches.applied import note
from dsrepro.workloads import Workload, model_loss

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Batch, Training


# MERGED: (was trainer_arguments.py) What Trainer's arguments ask for, in plain PyTorch, for the engines
# MERGED: that have no Trainer.


_NEVER_DECAYED = re.compile(r"bias|(layer|rms)norm|(^|[._])norm(\.|$)")


def as_arguments_ask(job: Job, workload: Workload) -> Workload:
    """The workload with Trainer's parameter groups and schedule, where nothing else takes their place."""
    arguments, model = job.arguments, workload.model
    if not arguments:
        return workload
    if arguments["gradient_checkpointing"] and not hasattr(model, "gradient_checkpointing_enable"):
        raise BadInput("The argument gradient_checkpointing needs one of transformers' models.")
    if own := [name for name in ("parameter_groups", "optimizer", "scheduler") if getattr(workload, name)]:
        note(as_arguments_ask, f"Trainer's arguments give way to the workload's own {' and '.join(own)}.")
    if job.abilities.trainer:
        return workload
    model.train()  # As Trainer does. `from_pretrained` gives a model in evaluation mode.
    if arguments["gradient_checkpointing"]:
        model.gradient_checkpointing_enable(arguments["gradient_checkpointing_kwargs"])  # type: ignore[operator]
    if uses_trainers_optimizer(job, workload):
        workload = replace(workload, parameter_groups=_decayed_and_spared)
    if not (job.recipe.scheduler or workload.scheduler):
        workload = replace(workload, scheduler=partial(LambdaLR, lr_lambda=partial(_share, arguments)))
    return workload


def uses_trainers_optimizer(job: Job, workload: Workload) -> bool:
    return "optim" in job.arguments and not (workload.parameter_groups or workload.optimizer)


def uses_trainers_loss(job: Job, workload: Workload) -> bool:
    return bool(job.arguments) and workload.loss is model_loss


def _decayed_and_spared(model: nn.Module) -> list[dict[str, Any]]:
    in_norms = {p for layer in model.modules() if isinstance(layer, nn.LayerNorm) for p in layer.parameters()}
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        is_spared = parameter in in_norms or _NEVER_DECAYED.search(name.lower())
        (spared if is_spared else decayed).append(parameter)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def _share(arguments: dict[str, Any], updates: int) -> float:
    """Of the full learning rate, once `updates` updates have been applied."""
    kind, warmup = arguments["lr_scheduler_type"], arguments["warmup_steps"]
    if kind != "constant" and updates < warmup:
        return updates / warmup
    if kind.startswith("constant"):
        return 1.0
    if kind == "inverse_sqrt":
        return math.sqrt(warmup / updates if warmup else 10_000 / (10_000 + updates))
    progress = (updates - warmup) / max(1, arguments["max_steps"] - warmup)
    if kind == "linear":
        return max(0.0, 1 - progress)
    extra = arguments["lr_scheduler_kwargs"] or {}
    floor = extra["min_lr"] / arguments["learning_rate"] if "min_lr" in extra else extra.get("min_lr_rate", 0)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


# MERGED: (was trainer_loss.py) Trainer's loss normalization, in plain PyTorch.


IGNORED = -100


class TrainersLoss:
    """Trainer gives the model the step's number of labels, and adds up the losses where others average.

    That weighs every token the same if the model divides by `num_items_in_batch`. Some take it and do not.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._step = 0
        self._by_rank: list[int] = []

    def applies_to(self, batch: Batch) -> bool:
        training = self._training
        if not uses_trainers_loss(training.job, training.workload) or "labels" not in batch.inputs:
            return False
        if not _trainer_counts_labels():
            return False
        takes_any_keyword = inspect.getfullargspec(self._model.forward).varkw is not None
        return getattr(self._model, "accepts_loss_kwargs", takes_any_keyword)

    def labels_of_step(self, batch: Batch) -> int:
        """Fetches the step's batches again, which moves the random generators."""
        training, job = self._training, self._training.job
        if batch.step != self._step:
            self._step, self._by_rank = batch.step, [0] * job.ranks
            for rank in range(job.ranks):
                for micro in range(job.recipe.accumulation):
                    samples = training.sampler.samples(batch.step, micro, rank)
                    self._by_rank[rank] += self._labels_in(
                        training.batch_of(batch.step, micro, rank, samples)
                    )
        return sum(self._by_rank) if self._ranks_counted > 1 else self._by_rank[batch.rank]

    def outputs(self, module: Callable[..., Any], batch: Batch, labels: int) -> Any:
        """With a loss whose mean over the step's micro-batches is Trainer's."""
        count = torch.tensor(float(labels), device=self._training.device)
        outputs = module(**batch.inputs, num_items_in_batch=count)
        loss = model_loss(outputs, None) * self._ranks_counted * self._training.job.recipe.accumulation
        return with_loss(outputs, loss)

    @torch.no_grad()
    def against_own(self, batch: Batch) -> float:
        """As a multiple of the model's own loss, were every micro-batch this one."""
        training, copies = self._training, self._ranks_counted * self._training.job.recipe.accumulation
        training.begin(batch)
        trainers = model_loss(self.outputs(training.model, batch, copies * self._labels_in(batch)), None)
        training.begin(batch)
        return float(trainers / model_loss(training.model(**batch.inputs), None))

    @property
    def _ranks_counted(self) -> int:
        job = self._training.job
        return job.ranks if job.arguments["average_tokens_across_devices"] and _trainer_can_average() else 1

    @property
    def _model(self) -> Any:
        """Without peft's wrapper."""
        model = self._training.model
        return getattr(model, "get_base_model", lambda: model)()

    def _labels_in(self, batch: Batch) -> int:
        labels = batch.inputs["labels"]
        scored = labels[..., 1:] if self._leaves_out_the_first_label() else labels
        return int((batch.inputs.get("shift_labels", scored) != IGNORED).sum())

    def _leaves_out_the_first_label(self) -> bool:
        """Trainer goes by `loss_type`, which some models that predict the next token lack."""
        if not (loss_type := getattr(self._model, "loss_type", None)):
            return False
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        has_encoder = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        return LOSS_MAPPING.get(loss_type) is ForCausalLMLoss and not has_encoder


@cache
def _trainer_counts_labels() -> bool:
    """Before transformers 4.46, Trainer takes the mean of the model's own losses."""
    return _transformers_has("trainer.py", "num_items_in_batch")


@cache
def _trainer_can_average() -> bool:
    return _transformers_has("training_args.py", "average_tokens_across_devices")


def _transformers_has(file_name: str, text: str) -> bool:
    """Its source is read, since importing Trainer takes seconds. With no transformers, today's rule holds."""
    package = find_spec("transformers")
    return not (package and package.origin) or holds(Path(package.origin).with_name(file_name), text)


def with_loss(outputs: Any, loss: Tensor) -> Any:
    if isinstance(outputs, tuple | list):
        return (loss, *outputs[1:])
    outputs["loss"] = loss
    return outputs
