"""What does a rank train, on which samples, and with which random draws?

Two engines can be compared step by step only if they are fed alike. So nothing here knows of an engine:
the samples of a micro-batch, and the seeds under which it is fetched and run, depend only on the run's
seed and on the micro-batch's place, which is its step, its index within the step, and its rank.

`Training` extends `RankState` with the engine and with what hooks can change.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import Job
from dsrepro.system.errors import BadInput
from dsrepro.worker.probes.timer import PhaseTimer
from dsrepro.workloads import Workload

DTYPES: dict[str, torch.dtype] = {precision: getattr(torch, name) for precision, name in TORCH_NAMES.items()}

# A micro-batch has a separate seed for each of these uses. A pipeline's layers count up from the last.
_SEED_FOR_FETCHING = 0
_SEED_FOR_FORWARD = 1
_SEED_FOR_FIRST_LAYER = 2


@dataclass
class Batch:
    """One micro-batch, with its place in the run. Steps count from 1, and `micro` and `rank` from 0."""

    step: int
    micro: int
    rank: int
    samples: list[int]
    """The indices of its samples in the workload's training data."""
    inputs: Any
    targets: Any


@dataclass(frozen=True)
class Sampler:
    """Shuffles each epoch, cuts it into global batches, and drops the incomplete one.

    A global batch holds the same samples however it is split over ranks and micro-batches. With two of each,
    it is dealt out in this order:

        | micro 0, rank 0 | micro 0, rank 1 | micro 1, rank 0 | micro 1, rank 1 |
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
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        slot = micro * self.ranks + rank % self.ranks
        start = step_in_epoch * self.global_batch + slot * self.micro_batch
        return _epoch_order(self.size, self.seed, epoch)[start : start + self.micro_batch]


class RankState:
    """One rank's model, data and device."""

    batch: Batch
    """The micro-batch of the latest forward pass."""

    def __init__(
        self, job: Job, workload: Workload, sampler: Sampler, rank: int, device: torch.device
    ) -> None:
        self.job = job
        self.workload = workload
        self.sampler = sampler
        self.rank = rank
        self.device = device
        self.model = workload.model
        self.dtype = DTYPES[job.recipe.precision]
        self.timer = PhaseTimer(device)

    def make_batch(self, step: int, micro: int, rank: int, samples: list[int]) -> Batch:
        """Fetches a micro-batch under its own seed, since a data set may draw random numbers."""
        seed_all(_derive_seed(self.job.seed, step, micro, rank, _SEED_FOR_FETCHING), self.device)
        inputs, targets = self.fetch(self.workload.train, samples)
        return Batch(step, micro, rank, samples, inputs, targets)

    def fetch(self, dataset: Any, samples: list[int]) -> tuple[Any, Any]:
        """Gives the inputs and targets on the device. Floating inputs are cast to the run's precision."""
        if type(dataset) is TensorDataset and not self.workload.collate:
            # Indexing once gives what stacking the samples one by one would.
            collated = dataset[torch.tensor(samples)]
        else:
            collate = self.workload.collate or _stack_samples
            collated = collate([dataset[index] for index in samples])
        if not isinstance(collated, list | tuple) or len(collated) != 2:
            raise BadInput(
                "Each sample of a workload's data, or what collate gives, must be a pair: (inputs, target)."
            )
        inputs = _to_device(collated[0], self.device, self.dtype)
        targets = _to_device(collated[1], self.device, dtype=None)
        return inputs, targets

    def begin(self, batch: Batch) -> None:
        """Seeds the forward pass of `batch`, so that dropout draws alike under every engine."""
        self.batch = batch
        self._seed_current_batch(_SEED_FOR_FORWARD)

    def seed_before_each_layer(self) -> None:
        """A pipeline stage cannot continue the draws of the stage before it, so every layer starts afresh."""

        def seed_layer(index: int, layer: nn.Module, inputs: Any) -> None:
            if layer.training:
                self._seed_current_batch(_SEED_FOR_FIRST_LAYER + index)

        for index, layer in enumerate(self.model.children()):
            layer.register_forward_pre_hook(partial(seed_layer, index))

    def fill_layers(self, indices: range) -> None:
        """Gives values to layers that the workload left on the meta device.

        Each layer has its own seed, so it gets the same weights on whichever rank holds it.
        """
        if self.workload.fill_layer:
            layers = list(self.model.children())
            for index in indices:
                seed_all(_derive_seed(self.job.seed, index), self.device)
                self.workload.fill_layer(layers[index])

    def _seed_current_batch(self, use: int) -> None:
        batch = self.batch
        seed_all(_derive_seed(self.job.seed, batch.step, batch.micro, batch.rank, use), self.device)


def call_model(module: Callable[..., Any], inputs: Any) -> Any:
    """Inputs that are a dict become keyword arguments, as transformers' models expect."""
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


def seed_all(seed: int, device: torch.device) -> None:
    """Seeds Python's and torch's generators, and numpy's if it has been imported."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _derive_seed(*numbers: int) -> int:
    """Makes one seed from several numbers. Python hashes whole numbers the same way in every process."""
    return hash(numbers) % 2**32


@lru_cache(maxsize=2)
def _epoch_order(size: int, seed: int, epoch: int) -> list[int]:
    generator = torch.Generator().manual_seed(_derive_seed(seed, epoch))
    return torch.randperm(size, generator=generator).tolist()


def _stack_samples(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise BadInput(
            f"The workload's samples cannot be stacked into a batch ({error}). Give a collate function that "
            "pads or converts them: Workload(..., collate=f), where f takes a list of samples and gives "
            "(inputs, targets)."
        ) from None


def _to_device(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Moves every tensor within `value`, and casts the floating ones if `dtype` is given."""
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if hasattr(value, "items"):
        return {key: _to_device(inner, device, dtype) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        moved = [_to_device(inner, device, dtype) for inner in value]
        return getattr(value, "_make", list)(moved)  # A named tuple keeps its names.
    return value
