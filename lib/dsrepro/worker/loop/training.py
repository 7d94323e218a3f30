"""One rank's training state. Hooks are given this object."""

from __future__ import annotations

import inspect
import linecache
import random
import sys
import types
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import Code, Job
from dsrepro.contract.recording import PlacedSegment
from dsrepro.system.errors import BadInput
from dsrepro.worker import failure
from dsrepro.worker.loop.trainer_rules import TrainersLoss, as_arguments_ask
from dsrepro.worker.one_process import built_for_one_process
from dsrepro.worker.probes.timer import PhaseTimer
from dsrepro.workloads import Workload

if TYPE_CHECKING:
    from dsrepro.worker.loop.engines.base import Engine


# MERGED: (was sampler.py) Which samples each rank trains on.


@dataclass(frozen=True)
class Sampler:
    """Shuffles each epoch, cuts it into global batches, and drops the incomplete one.

    A global batch holds the same samples however it is split over ranks and micro-batches.
    """

    size: int
    ranks: int
    micro_batch: int
    accumulation: int
    seed: int

    @property
    def global_batch(self) -> int:
        return self.ranks * self.micro_batch * self.accumulation

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.global_batch

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.global_batch + (micro * self.ranks + rank % self.ranks) * self.micro_batch
        return _shuffled(self.size, self.seed, epoch)[start : start + self.micro_batch]


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    generator = torch.Generator().manual_seed(mix(seed, epoch))
    return torch.randperm(size, generator=generator).tolist()


def mix(*numbers: int) -> int:
    """One seed from several. Python hashes whole numbers the same way in every process."""
    return hash(numbers) % 2**32


# MERGED: (was training.py) One rank's training state. Hooks are given this object.


DTYPES: dict[str, torch.dtype] = {precision: getattr(torch, name) for precision, name in TORCH_NAMES.items()}


@dataclass
class Batch:
    step: int
    micro: int
    rank: int
    samples: list[int]
    inputs: Any
    targets: Any


class Training:
    engine: Engine
    batch: Batch
    """The micro-batch of the latest forward pass."""

    def __init__(self, job: Job, workload: Workload, rank: int, device: torch.device) -> None:
        workload = as_arguments_ask(job, workload)
        self.job, self.workload, self.rank, self.device = job, workload, rank, device
        self.model = workload.model
        self.dtype = DTYPES[job.recipe.precision]
        self.timer = PhaseTimer(device)
        self.sampler = Sampler(
            len(workload.train), job.ranks, job.recipe.micro_batch, job.recipe.accumulation, job.seed
        )
        if not self.sampler.steps_per_epoch:
            raise BadInput(
                f"Impossible batch size: one step takes {self.sampler.global_batch} samples, and the "
                f"workload has {self.sampler.size} to train on. Use a smaller batch or more data."
            )
        self.before_backward: Callable[[Tensor, Batch], Tensor] = lambda loss, batch: loss
        self.watch: Callable[[], dict[str, Any]] = dict
        self.on_outputs: Callable[[Any], None] = lambda outputs: None
        self.judged_settings: dict[str, Any] = {}
        """For the witness, what was read back from the engine that it judges."""
        self.judged_layout: list[PlacedSegment] = []
        """And where that engine keeps each segment of each tensor."""
        self.take_judged_buffers: Callable[[], None] = lambda: None
        """Replaces the model's buffers by those that that engine began with."""
        self.asked_groups: list[dict[str, Any]] | None = None
        """In place of the workload's parameter groups: each has "names", and overrides such as "lr"."""
        self.losses: dict[int, list[Tensor]] = {}
        self.trainers_loss = TrainersLoss(self)

    def start(self, hooks: list[Code]) -> None:
        """Builds the engine. A hook runs after that, except for what it does before a `yield`."""
        functions = [load(code, failure.LOADED_HOOK) for code in hooks]
        abilities, is_pipeline = self.job.abilities, self.job.pipeline_stages > 1
        module = abilities.pipeline_module if is_pipeline else abilities.module
        if self.job.tensor_ranks > 1:
            module = abilities.tensor_parallel_module
        if self.job.sequence_ranks > 1:
            module = abilities.sequence_parallel_module
        if is_pipeline:
            self._seed_each_layer()
        if not (is_pipeline and abilities.distributed):
            self.fill_layers(range(len(list(self.model.children()))))
        paused = {hook: hook(self) for hook in functions if inspect.isgeneratorfunction(hook)}
        for generator in paused.values():
            next(generator, None)
        self.engine = import_module(f"dsrepro.worker.loop.engines.{module}").build(self)
        for hook in functions:
            if hook in paused:
                next(paused[hook], None)
            else:
                hook(self)

    def batches(self, step: int) -> list[list[Batch]]:
        """The step's micro-batches, for each rank that this process stands for."""
        micros = range(self.job.recipe.accumulation)
        return [[self._batch(step, micro, rank) for micro in micros] for rank in self.engine.ranks]

    def forward(self, module: nn.Module, batch: Batch) -> Tensor:
        trainers = self.trainers_loss
        labels = trainers.labels_of_step(batch) if trainers.applies_to(batch) else None
        self.begin(batch)
        with self.timer("forward"):
            outputs = (
                call(module, batch.inputs) if labels is None else trainers.outputs(module, batch, labels)
            )
            return self.loss_of(outputs, batch)

    def begin(self, batch: Batch) -> None:
        """A micro-batch's random draws depend on its place, never on the engine."""
        self.batch = batch
        seed_all(mix(self.job.seed, batch.step, batch.micro, batch.rank, 1), self.device)

    def loss_of(self, outputs: Any, batch: Batch) -> Tensor:
        loss = self.workload.loss(outputs, batch.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise BadInput(f"A workload's loss must give a tensor with one number, and this gave {given}.")
        self.on_outputs(outputs)
        self.losses.setdefault(batch.rank, []).append(loss.detach())
        return self.before_backward(loss, batch)

    def take_losses(self) -> Tensor:
        """Each rank's mean loss since the last call. Only a pipeline's last stage has one."""
        losses, self.losses = self.losses, {}
        means = [torch.stack(losses[rank]).float().mean() for rank in sorted(losses)]
        return torch.stack(means) if means else torch.empty(0)

    def fill_layers(self, indices: range) -> None:
        if self.workload.fill_layer:
            layers = list(self.model.children())
            for index in indices:
                seed_all(mix(self.job.seed, index), self.device)
                self.workload.fill_layer(layers[index])

    def _seed_each_layer(self) -> None:
        """A stage cannot continue the draws of the stage before it, so every layer starts afresh."""

        def seed(index: int, layer: nn.Module, inputs: Any) -> None:
            if layer.training:
                batch = self.batch
                seed_all(mix(self.job.seed, batch.step, batch.micro, batch.rank, 2 + index), self.device)

        for index, layer in enumerate(self.model.children()):
            layer.register_forward_pre_hook(partial(seed, index))

    def fetch(self, dataset: Any, samples: list[int]) -> tuple[Any, Any]:
        if type(dataset) is TensorDataset and not self.workload.collate:
            parts = dataset[torch.tensor(samples)]
        else:
            parts = (self.workload.collate or _stacked)([dataset[index] for index in samples])
        if not isinstance(parts, list | tuple) or len(parts) != 2:
            raise BadInput(
                "Each sample of a workload's data, or what collate gives, must be a pair: (inputs, target)."
            )
        return _moved(parts[0], self.device, self.dtype), _moved(parts[1], self.device, None)

    def _batch(self, step: int, micro: int, rank: int) -> Batch:
        return self.batch_of(step, micro, rank, self.engine.samples(step, micro, rank))

    def batch_of(self, step: int, micro: int, rank: int, samples: list[int]) -> Batch:
        seed_all(mix(self.job.seed, step, micro, rank, 0), self.device)
        return Batch(step, micro, rank, samples, *self.fetch(self.workload.train, samples))


def call(module: Callable[..., Any], inputs: Any) -> Any:
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def load(code: Code, role: str = failure.LOADED_WORKLOAD) -> Callable[..., Any]:
    """Defines the function from the very source that was hashed."""
    return getattr(_run_as_module(code, role), code.name)


def _run_as_module(code: Code, role: str) -> types.ModuleType:
    module = types.ModuleType(f"{role}_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    filename = code.path or f"<{code.name}>"
    if code.path:
        module.__file__ = code.path
        sys.path.insert(0, str(Path(code.path).parent))
    linecache.cache[filename] = (len(code.source), None, code.source.splitlines(keepends=True), filename)
    exec(compile(code.source, filename, "exec", dont_inherit=True), vars(module))
    return module


def make_workload(job: Job, device: torch.device) -> Workload:
    options = job.options | {name: Path(path) for name, path in job.files.items()}
    try:
        with nullcontext() if job.uses_deepspeed else built_for_one_process():
            seed_all(job.seed, device)
            if job.prelude:
                _run_as_module(Code("the caller's changes", job.prelude), failure.LOADED_WORKLOAD)
            function = load(job.workload)
            # Again, as imports may draw numbers, and whether they run depends on what was preloaded.
            seed_all(job.seed, device)
            workload = function(**options)
    except (failure.CannotJudge, BadInput):
        raise
    except Exception as error:
        said = f"The workload {job.workload.name} failed: {type(error).__name__}: {error}"
        raise BadInput(f"{said}\n\n{failure.their_traceback(error)}".rstrip()) from error
    if not isinstance(workload, Workload):
        raise BadInput(f"{job.workload.name} must return a dsrepro.Workload, not {type(workload).__name__}.")
    return workload


def _stacked(rows: list[Any]) -> Any:
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise BadInput(
            f"The workload's samples cannot be stacked into a batch ({error}). Give a collate function that "
            "pads or converts them: Workload(..., collate=f), where f takes a list of samples and gives "
            "(inputs, targets)."
        ) from None


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if hasattr(value, "items"):
        return {key: _moved(inner, device, dtype) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        moved = [_moved(inner, device, dtype) for inner in value]
        return getattr(value, "_make", list)(moved)  # A named tuple keeps its names.
    return value
