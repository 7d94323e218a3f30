"""Hugging Face's Trainer, made to take one step at a time."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, product
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _push_mode
from transformers import Trainer, TrainerCallback, TrainingArguments

from dsrepro.contract.job import Recipe
from dsrepro.system.errors import BadInput
from dsrepro.system.files import holds
from dsrepro.worker.loop.engines.optimizers import own_scheduler
from dsrepro.worker.loop.trainer_rules import uses_trainers_loss, with_loss
from dsrepro.worker.loop.training import Batch, Training
from dsrepro.worker.patches import contains
from dsrepro.worker.patches.applied import note

# MERGED: (was trainer_loader.py) The parts of Trainer's own DataLoader. accelerate shards it, and only the
# MERGED: order of samples is the run's.


class OrderedSampler:
    """A sampler: each epoch's samples for all ranks, micro-batch after micro-batch."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._steps = count(1)
        self._steps_per_epoch = training.sampler.steps_per_epoch
        self._global_batch = training.sampler.global_batch

    def __len__(self) -> int:
        return self._steps_per_epoch * self._global_batch

    def __iter__(self) -> Iterator[int]:
        job = self._training.job
        for _ in range(self._steps_per_epoch):
            step = next(self._steps)
            for micro, rank in product(range(job.recipe.accumulation), range(job.ranks)):
                yield from self._training.sampler.samples(step, micro, rank)


class Collator:
    """Reads the samples that this rank was dealt. The loader runs ahead, so batches wait in `made`."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._places = count()
        self.made: deque[Batch] = deque()

    def __call__(self, samples: list[int]) -> dict[str, Any]:
        training = self._training
        steps_before, micro = divmod(next(self._places), training.job.recipe.accumulation)
        batch = training.batch_of(steps_before + 1, micro, training.rank, samples)
        self.made.append(batch)
        return batch.inputs if isinstance(batch.inputs, dict) else {"inputs": batch.inputs}


# MERGED: (was stepped_trainer.py) Hugging Face's Trainer, made to take one step at a time.


# Trainer must know a length. The run's own loop decides when to stop.
_ENDLESS = 10**9


class SteppedTrainer(Trainer):
    """Trainer owns its loop, so `train` runs in a thread that waits before each step.

    With no `optimizer`, Trainer or DeepSpeed makes one.
    """

    def __init__(
        self, training: Training, config: dict[str, Any] | None, optimizer: Optimizer | None
    ) -> None:
        self._training, self._given_optimizer = training, optimizer
        self._collator = Collator(training)
        self._may_step = Semaphore(0)
        self._from_trainer: SimpleQueue[BaseException | None] = SimpleQueue()
        self._updating = ExitStack()
        self.grad_norm: Tensor | None = None
        outer = self

        class Signals(TrainerCallback):
            def on_train_begin(self, *arguments: Any, **named: Any) -> None:
                outer._from_trainer.put(None)
                outer._may_step.acquire()

            def on_pre_optimizer_step(self, *arguments: Any, **named: Any) -> None:
                outer._updating.enter_context(training.timer("optimizer"))

            def on_optimizer_step(self, *arguments: Any, **named: Any) -> None:
                outer._updating.close()

            on_step_end = on_train_begin

        with tempfile.TemporaryDirectory() as unused:
            arguments = _arguments(training, config, unused)
            note(warm_up_of_one, warm_up_of_one(arguments, config or {}))
            # On a node whose GPUs are all visible, Trainer would spread the model over them.
            arguments._n_gpu = min(arguments.n_gpu, 1)
            samples = range(training.sampler.size)
            super().__init__(training.model, arguments, self._collator, samples, callbacks=[Signals()])
        if not uses_trainers_loss(training.job, training.workload):
            # The workload's loss is a mean over its micro-batch, which Trainer must divide by their number.
            self.model_accepts_loss_kwargs = False
        self.accelerator.backward = training.timer("backward")(self.accelerator.backward)
        clip = training.timer("optimizer")(self.accelerator.clip_grad_norm_)
        self.accelerator.clip_grad_norm_ = lambda *given, **named: self._keep_norm(clip(*given, **named))

    def begin(self) -> None:
        inherited = torch.get_num_threads(), _get_current_dispatch_mode_stack()
        Thread(target=self._train_or_report, args=inherited, daemon=True).start()
        self._wait()

    def take_step(self) -> None:
        self._may_step.release()
        self._wait()

    def _get_train_sampler(self, *given: Any) -> OrderedSampler:
        return OrderedSampler(self._training)

    def create_optimizer(self, *given: Any) -> Optimizer:
        """Under DeepSpeed this is the only way to give Trainer an optimizer."""
        self.optimizer: Any = self.optimizer or self._given_optimizer
        return super().create_optimizer(*given)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        self.lr_scheduler: Any = self.lr_scheduler or own_scheduler(
            self._training, optimizer or self.optimizer
        )
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        training, batch = self._training, self._collator.made.popleft()
        if not uses_trainers_loss(training.job, training.workload):
            return training.forward(model, batch)
        training.begin(batch)
        with training.timer("forward"):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            # Divided by the step's tokens, a loss is a part of the step's. What is recorded must be a mean.
            is_part = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            parts = training.job.recipe.accumulation if is_part else 1
            return training.loss_of(with_loss(outputs, loss * parts), batch) / parts

    def _keep_norm(self, norm: Tensor) -> Tensor:
        self.grad_norm = norm
        return norm

    def _train_or_report(self, threads: int, modes: list[Any]) -> None:
        try:
            for mode in modes:  # Those that follow memory.
                _push_mode(mode)
            torch.set_num_threads(threads)  # OpenMP keeps this for each thread.
            if self._training.device.type == "cuda":
                torch.cuda.set_device(self._training.device)
            self.train()
            raise BadInput(f"Trainer stopped after its max_steps, {self.args.max_steps}. Use a shorter run.")
        except BaseException as error:
            self._from_trainer.put(error)

    def _wait(self) -> None:
        if error := self._from_trainer.get():
            raise error


def _arguments(training: Training, config: dict[str, Any] | None, folder: str) -> TrainingArguments:
    job, recipe = training.job, training.job.recipe
    on_cpu = training.device.type == "cpu"
    asked = job.arguments or _to_match(recipe, over_deepspeed=config is not None)
    if "average_tokens_across_devices" not in TrainingArguments.__dataclass_fields__:
        asked = {name: value for name, value in asked.items() if name != "average_tokens_across_devices"}
    return TrainingArguments(
        folder,
        deepspeed=config,
        use_cpu=on_cpu and config is None,
        ddp_backend="gloo" if on_cpu and (config or job.ranks > 1) else None,
        per_device_train_batch_size=recipe.micro_batch,
        gradient_accumulation_steps=recipe.accumulation,
        bf16=recipe.precision == "bf16",
        fp16=recipe.precision == "fp16",
        # The collator has put each batch on its device.
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{name: value for name, value in asked.items() if value is not None},
    )


def warm_up_of_one(arguments: TrainingArguments, config: dict[str, Any]) -> str | None:
    """DeepSpeed runs any warm-up of under 2 steps alike, and later transformers fill in 1 themselves."""
    is_auto = config.get("scheduler", {}).get("params", {}).get("warmup_num_steps") == "auto"
    if arguments.warmup_steps or not is_auto:
        return None
    integration = Path(transformers.__file__).with_name("integrations") / "deepspeed.py"
    fills_in_one = holds(integration, "max(1, args.get_warmup_steps(")
    if fills_in_one or not contains("runtime/lr_schedules.py", "warmup_num_steps must be a positive"):
        return None
    arguments.warmup_steps = 1
    return (
        'With no warm-up, this transformers fills in 0 for an "auto" warmup_num_steps, which this DeepSpeed '
        "refuses. The run has warmup_steps=1, which trains alike. Your own script needs that too."
    )


def _to_match(recipe: Recipe, over_deepspeed: bool) -> dict[str, Any]:
    """For a run with no arguments of its own, since Trainer holds the config against them."""
    optimizer, schedule = recipe.optimizer_settings, recipe.scheduler_settings if over_deepspeed else {}
    betas = optimizer.get("betas", (0.9, 0.999))
    return {
        "max_steps": int(schedule.get("total_num_steps", _ENDLESS)),
        "warmup_steps": int(schedule.get("warmup_num_steps", 0)),
        "max_grad_norm": recipe.clipping,
        "learning_rate": optimizer["lr"],
        "adam_beta1": betas[0],
        "adam_beta2": betas[1],
        "adam_epsilon": optimizer.get("eps", 1e-8),
        "weight_decay": optimizer["weight_decay"],
        "lr_scheduler_type": "constant",
    }
