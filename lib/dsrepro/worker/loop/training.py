"""How does a job become a model under an engine, and where can a hook change that?

`make_workload` runs the user's function, from the source that the caller sent. `Training` takes the result,
builds the engine that the job names, and runs the job's hooks around that. Engines then call
`Training.forward` for their micro-batches, so the loss is computed and noted in one place for them all.

The loop in `steps.py` makes a `Training` in each rank, and the witness makes one of its own.
"""

from __future__ import annotations

import inspect
import linecache
import sys
import types
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsrepro.contract.job import Code, Job
from dsrepro.contract.recording import PlacedSegment
from dsrepro.system.errors import BadInput
from dsrepro.worker import failure
from dsrepro.worker.loop.engine import Engine, EngineSettings
from dsrepro.worker.loop.rank_state import Batch, RankState, Sampler, call_model, seed_all
from dsrepro.worker.loop.trainer_rules import TrainersLoss, as_arguments_ask
from dsrepro.worker.one_process import built_for_one_process
from dsrepro.worker.plain_optimizers import Group
from dsrepro.workloads import Workload


class Training(RankState):
    """One rank's training. Hooks are given this object, and `docs/api.md` lists what they may rely on."""

    engine: Engine
    """It exists once `start` has built it."""

    def __init__(self, job: Job, workload: Workload, rank: int, device: torch.device) -> None:
        workload = as_arguments_ask(job, workload)
        super().__init__(job, workload, _make_sampler(job, workload), rank, device)
        self.losses: dict[int, list[Tensor]] = {}
        """The losses of this step's micro-batches so far, by rank."""
        self.trainers_loss = TrainersLoss(self)

        # Hooks and the recorder replace these functions, which do nothing by default.
        self.before_backward: Callable[[Tensor, Batch], Tensor] = lambda loss, batch: loss
        self.watch: Callable[[], dict[str, Any]] = dict
        self.on_outputs: Callable[[Any], None] = lambda outputs: None

        # Only the witness sets these. They tell its reference, and its hooks, of the engine being judged.
        self.judged_settings: EngineSettings = {}
        self.judged_layout: list[PlacedSegment] = []
        """Which rank of that engine keeps which segment of each tensor."""
        self.take_judged_buffers: Callable[[], None] = lambda: None
        """Replaces the model's buffers by those that that engine began with."""
        self.asked_groups: list[Group] | None = None
        """These replace the workload's parameter groups. Each has "names", and overrides such as "lr"."""

    def start(self, hooks: list[Code]) -> None:
        """Builds the engine. A hook runs after that, except for what it does before a `yield`."""
        functions = [load_function(code, failure.LOADED_HOOK) for code in hooks]
        engine_module = _engine_module_for(self.job)
        is_pipeline = self.job.pipeline_stages > 1
        if is_pipeline:
            self.seed_before_each_layer()
        # A stage of a real pipeline fills only its own layers, once DeepSpeed has said which they are.
        if not (is_pipeline and self.job.abilities.distributed):
            layer_count = len(list(self.model.children()))
            self.fill_layers(range(layer_count))

        paused = {hook: hook(self) for hook in functions if inspect.isgeneratorfunction(hook)}
        for generator in paused.values():
            next(generator, None)
        # An engine is imported only when it is asked for, since each needs libraries of its own.
        self.engine = import_module(f"dsrepro.worker.loop.engines.{engine_module}").build(self)
        for hook in functions:
            if hook in paused:
                next(paused[hook], None)
            else:
                hook(self)

    def batches(self, step: int) -> list[list[Batch]]:
        """Gives the step's micro-batches, in one list for each rank that this process stands for."""
        micros = range(self.job.recipe.accumulation)
        return [[self._engines_batch(step, micro, rank) for micro in micros] for rank in self.engine.ranks]

    def forward(self, module: nn.Module, batch: Batch) -> Tensor:
        """Runs one micro-batch through `module`, which is the model or its wrapper, and gives the loss."""
        label_count = None
        if self.trainers_loss.applies_to(batch):
            # Counting moves the random generators, so it must come before they are seeded.
            label_count = self.trainers_loss.count_labels_in_step(batch)
        self.begin(batch)
        with self.timer("forward"):
            if label_count is None:
                outputs = call_model(module, batch.inputs)
            else:
                outputs = self.trainers_loss.forward(module, batch, label_count)
            return self.loss_of(outputs, batch)

    def loss_of(self, outputs: Any, batch: Batch) -> Tensor:
        """Notes the workload's loss, and gives it as hooks have changed it for the backward pass."""
        loss = self.workload.loss(outputs, batch.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise BadInput(f"A workload's loss must give a tensor with one number, and this gave {given}.")
        self.on_outputs(outputs)
        self.losses.setdefault(batch.rank, []).append(loss.detach())
        return self.before_backward(loss, batch)

    def take_losses(self) -> Tensor:
        """Gives each rank's mean loss since the last call. In a pipeline, only the last stage has one."""
        losses = self.losses
        self.losses = {}
        means = [torch.stack(losses[rank]).float().mean() for rank in sorted(losses)]
        return torch.stack(means) if means else torch.empty(0)

    def _engines_batch(self, step: int, micro: int, rank: int) -> Batch:
        """The engine is asked for the samples, since accelerate deals them out itself."""
        return self.make_batch(step, micro, rank, self.engine.samples(step, micro, rank))


def make_workload(job: Job, device: torch.device) -> Workload:
    """Calls the job's workload function under the run's seed. Whatever it raises is the user's bad input."""
    options = job.options | {name: Path(path) for name, path in job.files.items()}
    try:
        with nullcontext() if job.uses_deepspeed else built_for_one_process():
            seed_all(job.seed, device)
            if job.prelude:
                _run_as_module(Code("the caller's changes", job.prelude), failure.LOADED_WORKLOAD)
            function = load_function(job.workload)
            # Imports may draw numbers, and whether they run depends on what was preloaded. So we seed again.
            seed_all(job.seed, device)
            workload = function(**options)
    except (failure.CannotJudge, BadInput):
        raise
    except Exception as error:
        message = f"The workload {job.workload.name} failed: {type(error).__name__}: {error}"
        raise BadInput(f"{message}\n\n{failure.traceback_without_ours(error)}".rstrip()) from error
    if not isinstance(workload, Workload):
        raise BadInput(f"{job.workload.name} must return a dsrepro.Workload, not {type(workload).__name__}.")
    return workload


def load_function(code: Code, role: str = failure.LOADED_WORKLOAD) -> Callable[..., Any]:
    """Defines a workload or a hook from the very source that was hashed for the store.

    `role` begins the name of its module, by which `failure.py` tells whose code a stack frame is.
    """
    return getattr(_run_as_module(code, role), code.name)


def _run_as_module(code: Code, role: str) -> types.ModuleType:
    module = types.ModuleType(f"{role}_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    filename = code.path or f"<{code.name}>"
    if code.path:
        # Like a script, the user's file can import its neighbours.
        module.__file__ = code.path
        sys.path.insert(0, str(Path(code.path).parent))
    # Tracebacks then show the lines that ran, even if the file has changed or there is none.
    linecache.cache[filename] = (len(code.source), None, code.source.splitlines(keepends=True), filename)
    exec(compile(code.source, filename, "exec", dont_inherit=True), vars(module))
    return module


def _make_sampler(job: Job, workload: Workload) -> Sampler:
    recipe = job.recipe
    sampler = Sampler(len(workload.train), job.ranks, recipe.micro_batch, recipe.accumulation, job.seed)
    if not sampler.steps_per_epoch:
        raise BadInput(
            f"Impossible batch size: one step takes {sampler.global_batch} samples, and the "
            f"workload has {sampler.size} to train on. Use a smaller batch or more data."
        )
    return sampler


def _engine_module_for(job: Job) -> str | None:
    """Names the file in `engines/` that runs the job."""
    abilities = job.abilities
    if job.sequence_ranks > 1:
        return abilities.sequence_parallel_module
    if job.tensor_ranks > 1:
        return abilities.tensor_parallel_module
    if job.pipeline_stages > 1:
        return abilities.pipeline_module
    return abilities.module
