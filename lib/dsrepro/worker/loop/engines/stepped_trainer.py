"""How can our loop take one step at a time with Hugging Face's Trainer, which owns its loop?

`Trainer.train` runs unchanged in a second thread, and a callback pauses it between steps. The two threads
never work at once:

    our loop                  Trainer's thread
    begin()      -------->    builds the optimizer and the engine
                 <--------    pauses in on_train_begin
    take_step()  -------->    runs the micro-batches and the update
                 <--------    pauses in on_step_end

Trainer keeps its own DataLoader, which accelerate shards. Only the order of the samples is the run's.
"""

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

from dsrepro.contract.job import Config, Recipe
from dsrepro.system.errors import BadInput
from dsrepro.system.files import file_contains
from dsrepro.worker.loop.engines.optimizers import make_workloads_scheduler
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.trainer_rules import uses_trainers_loss, with_loss
from dsrepro.worker.loop.training import Training
from dsrepro.worker.patches import contains
from dsrepro.worker.patches.applied import note

# Trainer must know a length, but the run's own loop decides when to stop.
_ENDLESS = 10**9


class SteppedTrainer(Trainer):
    """A Trainer that waits before each step.

    With no `config` it runs without DeepSpeed. With no `optimizer`, Trainer or DeepSpeed makes one.
    """

    def __init__(self, training: Training, config: Config | None, optimizer: Optimizer | None) -> None:
        self._training = training
        self._given_optimizer = optimizer
        self._collator = _Collator(training)
        self._may_step = Semaphore(0)
        self._from_trainer: SimpleQueue[BaseException | None] = SimpleQueue()
        """Trainer's thread puts None here when it pauses, and its error when it fails."""
        self._optimizer_phase = ExitStack()
        self.grad_norm: Tensor | None = None
        """The norm that Trainer's latest clipping gave."""

        with tempfile.TemporaryDirectory() as output_dir:  # Trainer needs one, though it saves nothing.
            arguments = _make_arguments(training, config, output_dir)
            note(warm_up_of_one, warm_up_of_one(arguments, config or {}))
            # On a node whose GPUs are all visible, Trainer would spread the model over them.
            arguments._n_gpu = min(arguments.n_gpu, 1)
            # Trainer's data set is only the samples' indices. The collator fetches the samples themselves.
            indices = range(training.sampler.size)
            callbacks = [self._make_callback()]
            super().__init__(training.model, arguments, self._collator, indices, callbacks=callbacks)
        if not uses_trainers_loss(training.job, training.workload):
            # The workload's loss is a mean over its micro-batch, which Trainer must divide by their number.
            self.model_accepts_loss_kwargs = False
        self._observe_accelerator()

    def _make_callback(self) -> TrainerCallback:
        trainer = self

        class PauseAndTime(TrainerCallback):
            def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
                trainer._pause()

            def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
                trainer._optimizer_phase.enter_context(trainer._training.timer("optimizer"))

            def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
                trainer._optimizer_phase.close()

            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                trainer._pause()

        return PauseAndTime()

    def _observe_accelerator(self) -> None:
        """Times backward and clipping as every engine does, and keeps the norm that clipping gives."""
        timer = self._training.timer
        self.accelerator.backward = timer("backward")(self.accelerator.backward)
        timed_clip = timer("optimizer")(self.accelerator.clip_grad_norm_)

        def clip_and_keep_norm(*args: Any, **kwargs: Any) -> Tensor | None:
            self.grad_norm = timed_clip(*args, **kwargs)
            return self.grad_norm

        self.accelerator.clip_grad_norm_ = clip_and_keep_norm

    # These run in our loop's thread.

    def begin(self) -> None:
        """Starts Trainer, and returns once it is ready for its first step."""
        inherited = (torch.get_num_threads(), _get_current_dispatch_mode_stack())
        Thread(target=self._train_or_report, args=inherited, daemon=True).start()
        self._wait_for_pause()

    def take_step(self) -> None:
        self._may_step.release()
        self._wait_for_pause()

    def _wait_for_pause(self) -> None:
        if error := self._from_trainer.get():
            raise error

    # The rest runs in Trainer's thread.

    def _train_or_report(self, threads: int, dispatch_modes: list[Any]) -> None:
        try:
            # Each thread has its own dispatch modes, by which the memory probe follows tensors. It also has
            # its own number of OpenMP threads and its own current device.
            for mode in dispatch_modes:
                _push_mode(mode)
            torch.set_num_threads(threads)
            if self._training.device.type == "cuda":
                torch.cuda.set_device(self._training.device)
            self.train()
            # `train` returns only if our loop has asked for a step past Trainer's last.
            raise BadInput(f"Trainer stopped after its max_steps, {self.args.max_steps}. Use a shorter run.")
        except BaseException as error:
            self._from_trainer.put(error)

    def _pause(self) -> None:
        self._from_trainer.put(None)
        self._may_step.acquire()

    def _get_train_sampler(self, *args: Any) -> _OrderedSampler:
        return _OrderedSampler(self._training)

    def create_optimizer(self, *args: Any) -> Optimizer:
        """Under DeepSpeed this is the only way to give Trainer an optimizer."""
        self.optimizer: Any = self.optimizer or self._given_optimizer
        return super().create_optimizer(*args)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        """Trainer makes its own only if the workload has none."""
        self.lr_scheduler: Any
        if not self.lr_scheduler:
            self.lr_scheduler = make_workloads_scheduler(self._training, optimizer or self.optimizer)
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Takes each loss through `Training`, so that it is seeded and noted as under any other engine."""
        training = self._training
        batch = self._collator.waiting.popleft()
        if not uses_trainers_loss(training.job, training.workload):
            return training.forward(model, batch)
        training.begin(batch)
        with training.timer("forward"):
            loss, outputs = super().compute_loss(
                model, inputs, return_outputs=True, num_items_in_batch=num_items_in_batch
            )
            # A loss that is divided by the step's tokens is only a part of the step's loss. What is recorded
            # must be a mean, so it is scaled up for that, and back down for Trainer.
            is_part = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            parts = training.job.recipe.accumulation if is_part else 1
            return training.loss_of(with_loss(outputs, loss * parts), batch) / parts


class _OrderedSampler:
    """Gives each epoch's samples for all ranks, micro-batch after micro-batch, for accelerate to deal out."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._steps = count(1)  # It runs on from one epoch into the next.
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


class _Collator:
    """Fetches the samples that this rank was dealt."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._calls = count()
        self.waiting: deque[Batch] = deque()
        """The loader runs ahead, so micro-batches wait here for their forward pass."""

    def __call__(self, samples: list[int]) -> dict[str, Any]:
        training = self._training
        steps_before, micro = divmod(next(self._calls), training.job.recipe.accumulation)
        batch = training.make_batch(steps_before + 1, micro, training.rank, samples)
        self.waiting.append(batch)
        # Trainer expects a dict of keyword arguments.
        return batch.inputs if isinstance(batch.inputs, dict) else {"inputs": batch.inputs}


def _make_arguments(training: Training, config: Config | None, output_dir: str) -> TrainingArguments:
    job = training.job
    recipe = job.recipe
    on_cpu = training.device.type == "cpu"
    asked = job.arguments or _arguments_matching(recipe, over_deepspeed=config is not None)
    if "average_tokens_across_devices" not in TrainingArguments.__dataclass_fields__:
        asked = {name: value for name, value in asked.items() if name != "average_tokens_across_devices"}
    return TrainingArguments(
        output_dir,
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


def _arguments_matching(recipe: Recipe, over_deepspeed: bool) -> dict[str, Any]:
    """Makes arguments for a run that has none, since Trainer refuses a config that contradicts them."""
    optimizer = recipe.optimizer_settings
    schedule = recipe.scheduler_settings if over_deepspeed else {}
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


def warm_up_of_one(arguments: TrainingArguments, config: Config) -> str | None:
    """Asks for one step of warm-up where this DeepSpeed would refuse none, and says so if it did.

    DeepSpeed runs any warm-up of under 2 steps alike, and later transformers fill in 1 themselves.
    """
    is_auto = config.get("scheduler", {}).get("params", {}).get("warmup_num_steps") == "auto"
    if arguments.warmup_steps or not is_auto:
        return None
    integration = Path(transformers.__file__).with_name("integrations") / "deepspeed.py"
    fills_in_one = file_contains(integration, "max(1, args.get_warmup_steps(")
    if fills_in_one or not contains("runtime/lr_schedules.py", "warmup_num_steps must be a positive"):
        return None
    arguments.warmup_steps = 1
    return (
        'With no warm-up, this transformers fills in 0 for an "auto" warmup_num_steps, which this DeepSpeed '
        "refuses. The run has warmup_steps=1, which trains alike. Your own script needs that too."
    )
