"""What would Hugging Face's Trainer do with a run's arguments, in plain PyTorch?

Every engine follows the same `arguments`, so that a run under Trainer can be compared with one that has
none. `as_arguments_ask` gives the workload Trainer's parameter groups and learning-rate schedule, and
`TrainersLoss` normalizes the loss by the step's labels as Trainer does. `Training` applies both.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from dsrepro.contract.job import Job
from dsrepro.system.errors import BadInput
from dsrepro.system.files import file_contains
from dsrepro.worker.loop.rank_state import Batch, RankState
from dsrepro.worker.patches.applied import note
from dsrepro.worker.plain_optimizers import Group
from dsrepro.workloads import Workload, model_loss

# Trainer spares parameters with such names from weight decay.
_NEVER_DECAYED = re.compile(r"bias|(layer|rms)norm|(^|[._])norm(\.|$)")
# transformers' losses leave out the positions that have this label.
_IGNORED_LABEL = -100


def as_arguments_ask(job: Job, workload: Workload) -> Workload:
    """Gives the workload Trainer's parameter groups and schedule, where nothing else takes their place."""
    arguments = job.arguments
    model = workload.model
    if not arguments:
        return workload
    if arguments["gradient_checkpointing"] and not hasattr(model, "gradient_checkpointing_enable"):
        raise BadInput("The argument gradient_checkpointing needs one of transformers' models.")
    own_parts = [name for name in ("parameter_groups", "optimizer", "scheduler") if getattr(workload, name)]
    if own_parts:
        listed = " and ".join(own_parts)
        note(as_arguments_ask, f"Trainer's arguments give way to the workload's own {listed}.")
    if job.abilities.trainer:
        return workload  # The real Trainer does the rest itself.

    model.train()  # Trainer does this too. `from_pretrained` gives a model in evaluation mode.
    if arguments["gradient_checkpointing"]:
        model.gradient_checkpointing_enable(arguments["gradient_checkpointing_kwargs"])  # type: ignore[operator]
    if uses_trainers_optimizer(job, workload):
        workload = replace(workload, parameter_groups=_group_by_weight_decay)
    if not (job.recipe.scheduler or workload.scheduler):
        workload = replace(workload, scheduler=partial(LambdaLR, lr_lambda=partial(_lr_factor, arguments)))
    return workload


def uses_trainers_optimizer(job: Job, workload: Workload) -> bool:
    """Says whether it is left to Trainer to make the optimizer and its parameter groups."""
    return "optim" in job.arguments and not (workload.parameter_groups or workload.optimizer)


def uses_trainers_loss(job: Job, workload: Workload) -> bool:
    """Says whether the model computes its own loss under Trainer's arguments, which then normalize it."""
    return bool(job.arguments) and workload.loss is model_loss


def _group_by_weight_decay(model: nn.Module) -> list[Group]:
    """Makes Trainer's two groups, of which the second holds biases and norms and has no decay."""
    layer_norms = [layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)]
    in_layer_norms = {parameter for layer in layer_norms for parameter in layer.parameters()}
    decayed = []
    spared = []
    for name, parameter in model.named_parameters():
        if parameter in in_layer_norms or _NEVER_DECAYED.search(name.lower()):
            spared.append(parameter)
        else:
            decayed.append(parameter)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def _lr_factor(arguments: dict[str, Any], updates: int) -> float:
    """Gives the share of the full learning rate that Trainer's schedule uses after `updates` updates."""
    kind = arguments["lr_scheduler_type"]
    warmup = arguments["warmup_steps"]
    if kind != "constant" and updates < warmup:
        return updates / warmup
    if kind.startswith("constant"):
        return 1.0
    if kind == "inverse_sqrt":
        # With no warm-up, transformers takes 10,000 steps as the schedule's timescale.
        return math.sqrt(warmup / updates if warmup else 10_000 / (10_000 + updates))
    progress = (updates - warmup) / max(1, arguments["max_steps"] - warmup)
    if kind == "linear":
        return max(0.0, 1 - progress)

    # The kinds that remain are cosines, which may end above zero.
    options = arguments["lr_scheduler_kwargs"] or {}
    if "min_lr" in options:
        floor = options["min_lr"] / arguments["learning_rate"]
    else:
        floor = options.get("min_lr_rate", 0)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


class TrainersLoss:
    """Trainer gives the model the step's number of labels, and adds up the losses where others average.

    That weighs every token the same if the model divides by `num_items_in_batch`. Some take it and do not.
    """

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._counted_step = 0
        self._labels_by_rank: list[int] = []

    def applies_to(self, batch: Batch) -> bool:
        """Says whether Trainer would pass `num_items_in_batch` to the model along with this batch."""
        if not uses_trainers_loss(self._state.job, self._state.workload) or "labels" not in batch.inputs:
            return False
        if not _trainer_counts_labels():
            return False
        takes_any_keyword = inspect.getfullargspec(self._base_model.forward).varkw is not None
        return getattr(self._base_model, "accepts_loss_kwargs", takes_any_keyword)

    def count_labels_in_step(self, batch: Batch) -> int:
        """Gives Trainer's `num_items_in_batch` for the step and rank of `batch`.

        Once in each step it fetches all of that step's batches again, which moves the random generators.
        """
        state = self._state
        job = state.job
        if batch.step != self._counted_step:
            self._counted_step = batch.step
            self._labels_by_rank = [0] * job.ranks
            for rank in range(job.ranks):
                for micro in range(job.recipe.accumulation):
                    samples = state.sampler.samples(batch.step, micro, rank)
                    labels = self._count_labels(state.make_batch(batch.step, micro, rank, samples))
                    self._labels_by_rank[rank] += labels
        if self._ranks_counted > 1:
            return sum(self._labels_by_rank)
        return self._labels_by_rank[batch.rank]

    def forward(self, module: Callable[..., Any], batch: Batch, label_count: int) -> Any:
        """Gives the model's outputs, with a loss whose mean over the step's micro-batches is Trainer's."""
        count = torch.tensor(float(label_count), device=self._state.device)
        outputs = module(**batch.inputs, num_items_in_batch=count)
        # Our engines average over micro-batches and ranks. Multiplying first turns that into Trainer's sum.
        loss = model_loss(outputs, None) * self._ranks_counted * self._state.job.recipe.accumulation
        return with_loss(outputs, loss)

    @torch.no_grad()
    def ratio_to_models_loss(self, batch: Batch) -> float:
        """Gives Trainer's loss as a multiple of the model's own, were every micro-batch this one."""
        state = self._state
        copies = self._ranks_counted * state.job.recipe.accumulation
        state.begin(batch)
        trainers_loss = model_loss(self.forward(state.model, batch, copies * self._count_labels(batch)), None)
        state.begin(batch)
        own_loss = model_loss(state.model(**batch.inputs), None)
        return float(trainers_loss / own_loss)

    @property
    def _ranks_counted(self) -> int:
        """The number of ranks whose labels go into one count."""
        job = self._state.job
        return job.ranks if job.arguments["average_tokens_across_devices"] and _trainer_can_average() else 1

    @property
    def _base_model(self) -> Any:
        """The model without peft's wrapper."""
        model = self._state.model
        return getattr(model, "get_base_model", lambda: model)()

    def _count_labels(self, batch: Batch) -> int:
        labels = batch.inputs["labels"]
        if self._leaves_out_the_first_label():
            labels = labels[..., 1:]
        scored = batch.inputs.get("shift_labels", labels)
        return int((scored != _IGNORED_LABEL).sum())

    def _leaves_out_the_first_label(self) -> bool:
        """Trainer goes by `loss_type`, which some models that predict the next token lack."""
        loss_type = getattr(self._base_model, "loss_type", None)
        if not loss_type:
            return False
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        config = getattr(self._base_model, "config", None)
        has_encoder = getattr(config, "is_encoder_decoder", False)
        return LOSS_MAPPING.get(loss_type) is ForCausalLMLoss and not has_encoder


def with_loss(outputs: Any, loss: Tensor) -> Any:
    """Puts `loss` where transformers' models have theirs: first in a tuple, or else under "loss"."""
    if isinstance(outputs, tuple | list):
        return (loss, *outputs[1:])
    outputs["loss"] = loss
    return outputs


@cache
def _trainer_counts_labels() -> bool:
    """Before transformers 4.46, Trainer takes the mean of the model's own losses."""
    return _transformers_has("trainer.py", "num_items_in_batch")


@cache
def _trainer_can_average() -> bool:
    return _transformers_has("training_args.py", "average_tokens_across_devices")


def _transformers_has(file_name: str, text: str) -> bool:
    """Searches its source, since importing Trainer takes seconds."""
    package = find_spec("transformers")
    if not (package and package.origin):
        return True  # With no transformers installed, the rules of its recent releases hold.
    return file_contains(Path(package.origin).with_name(file_name), text)
