"""What must an engine offer, for the loop to drive it and for the recorder to read it?

An engine takes one training step, and says where this rank keeps its shards of the fp32 master weights.
From those shards, `Engine` puts together whole weights and optimizer state, in the same way for ZeRO, FSDP
and plain PyTorch. It also reads back the settings that are really in force, for the fairness table.

The implementations are in `engines/`.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.rank_state import DTYPES, Batch, RankState
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import named_parameters, trained_shapes
from dsrepro.worker.recorder.shards import Shard

# The rows of the fairness table, by their labels. Which rows there are depends on the engine.
EngineSettings = dict[str, Any]

# A model that is spread over many devices does not fit on one, so it is hashed about this much at a time.
_DIGEST_ELEMENTS = 1 << 26
# torch's optimizers keep these as tensors with one number, so they are not laid out like the weights.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass
class StepOutcome:
    """What an engine says of the step that it has just taken."""

    grad_norm: Tensor | float | None
    """The norm before clipping, if there is one. A tensor is left on its device, so that nothing waits."""
    lr: float
    """The first parameter group's learning rate in this step."""
    skipped: bool
    omitted: bool = False
    """The engine never came to an update, so the skip says nothing of the gradient."""


class ScoringShare(NamedTuple):
    """A rank's place among those that share the scoring of held-out data."""

    place: int
    scorers: int


class Engine(ABC):
    """One way of training, as seen from one process."""

    optimizer: torch.optim.Optimizer
    """The optimizer that updates the fp32 master weights, without any wrapper."""
    partitioned = False
    """Whether the ranks hold different parts of the master weights, and not a replica each."""
    stage = 0
    """This rank's stage in a pipeline."""

    def __init__(self, training: RankState) -> None:
        self.training = training
        self.recipe = training.job.recipe
        self.ranks: Sequence[int] = [training.rank]
        """The data-parallel ranks whose micro-batches this process takes."""
        self.scoring_share: ScoringShare | None = ScoringShare(training.rank, training.job.processes)
        """This is None on a rank that must join the forward passes but whose scores do not count."""
        self.shapes = trained_shapes(training.model)
        """The shapes of all trained parameters, also those that only other ranks hold."""
        self.parameters = self.trained_parameters()

    # Every engine implements these four.

    @abstractmethod
    def train_step(self, batches: list[list[Batch]]) -> StepOutcome:
        """Takes one optimizer step. `batches` holds the micro-batches of each of `self.ranks`."""

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Says where this rank keeps master weights."""

    @abstractmethod
    def own_settings(self) -> EngineSettings:
        """Gives the settings that only this engine knows how to read back."""

    @property
    @abstractmethod
    def loss_scale(self) -> float:
        """The scale that the next step will use."""

    # An engine overrides these where it departs from plain data parallelism.

    def own_model(self) -> nn.Module:
        """Gives the part of the model that this rank runs."""
        return self.training.model

    @property
    def called_module(self) -> nn.Module:
        """What a training step's forward pass really calls: the engine's wrapper, if it has one."""
        return getattr(self, "module", self.training.model)

    @property
    def scored_module(self) -> Callable[..., Any]:
        """What an evaluation calls."""
        return self.training.model

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        return self.training.sampler.samples(step, micro, rank)

    def shards_to_gather(self) -> list[Shard]:
        """Gives the shards that this rank adds when whole tensors are gathered. Every rank must call this."""
        return self.shards()

    def module_weights(self) -> Tensors:
        """Gives the weights that the forward pass uses, except those that ZeRO-3 has partitioned."""
        return {name: p.detach() for name, p in self.parameters.items() if not hasattr(p, "ds_id")}

    def whole_weight(self, name: str, held: Tensor) -> Tensor:
        """Puts a weight together from the slices that tensor parallelism made. Every rank must call this."""
        return held

    def save_checkpoint(self, folder: Path) -> None:
        raise NotImplementedError

    def load_checkpoint(self, folder: Path) -> None:
        raise NotImplementedError

    # The rest reads an engine's state back, through the methods above.

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Finds the trained parameters that this rank holds, under their names in the whole model."""
        held = set(self.own_model().parameters())
        named = named_parameters(self.training.model)
        return {name: p for name, p in named.items() if p.requires_grad and p in held}

    def weights(self, own: bool = False) -> Tensors:
        """Gathers the fp32 master weights. Every rank must call this.

        Where each rank has a replica, all get rank 0's, unless `own` asks for this rank's.
        """
        return self._gather(lambda holder: holder, own)

    def moments(self, own: bool = False) -> dict[str, Tensors]:
        """Gathers the optimizer's state for each parameter, such as Adam's `exp_avg`, as `weights` does."""
        states = self.optimizer.state
        keys = {key for state in states.values() for key, value in state.items() if _is_moment(key, value)}
        if self.recipe.optimizer == "Muon":
            keys.discard("momentum_buffer")  # ZeRO lays it out by whole matrices, unlike the weights.

        def moment_of(key: str, holder: Tensor) -> Tensor | None:
            return states.get(holder, {}).get(key)

        return {key: self._gather(partial(moment_of, key), own) for key in sorted(keys)}

    def settings(self) -> EngineSettings:
        """Reads what the running engine is really set to, for the fairness table."""
        group = self.optimizer.param_groups[0]
        step_counts = [float(state.get("step", 0)) for state in self.optimizer.state.values()]
        weight_dtype = next(iter(self.parameters.values())).dtype
        return {
            "ranks": self.training.job.ranks,
            "wrapper": _wrapper_name(self.called_module, self.own_model()),
            **self.own_settings(),
            "distinct samples per step": self._count_distinct_samples(),
            "precision": next(precision for precision, dtype in DTYPES.items() if dtype == weight_dtype),
            "optimizer": type(self.optimizer).__name__,
            **{key: group[key] for key in ("betas", "eps", "momentum", "weight_decay") if key in group},
            "optimizer steps before training": int(max(step_counts, default=0)),
            "initial weights": self._weights_digest(),
        }

    def _gather(
        self, pick: Callable[[Tensor], Tensor | None], own: bool = False, names: Sequence[str] = ()
    ) -> Tensors:
        """Puts whole tensors together from the ranks' shards, for `names` or else for every parameter.

        `pick` is given a tensor that holds master weights, and returns the one to read in its place.
        """
        shapes = {name: self.shapes[name] for name in names or self.shapes}
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), device=self.training.device)
        views = dict(zip(shapes, flat.split(sizes), strict=True))
        for shard in self.shards_to_gather():
            picked = pick(shard.holder) if shard.name in views else None
            if picked is not None:
                views[shard.name][shard.start : shard.start + shard.length] = shard.within(picked)
        if self.partitioned:
            # Each element was written by one rank and is zero on the others, so the sum is exact.
            dist.all_reduce(flat)
        elif self.training.job.processes > 1 and not own:
            dist.broadcast(flat, 0)
        return {name: views[name].view(shape) for name, shape in shapes.items()}

    def _count_distinct_samples(self) -> int:
        """Counts in the first step. It falls short of the global batch if ranks read the same samples."""
        job = self.training.job
        samples: set[int] = set()
        for micro in range(job.recipe.accumulation):
            for rank in range(job.ranks):
                samples.update(self.training.sampler.samples(1, micro, rank))
        return len(samples)

    def _weights_digest(self) -> str:
        """Hashes the master weights, which shows at a glance whether two runs start from the same."""
        if self.training.job.hollow:
            return "no values"
        names_by_piece: dict[int, list[str]] = {}
        elements_so_far = 0
        for name, shape in self.shapes.items():
            elements_so_far += shape.numel()
            names_by_piece.setdefault(elements_so_far // _DIGEST_ELEMENTS, []).append(name)
        digest = hashlib.sha256()
        try:
            for names in names_by_piece.values():
                for weight in self._gather(lambda holder: holder, names=names).values():
                    digest.update(weight.cpu().numpy().data)
        except CannotJudge:
            return "unreadable"
        return digest.hexdigest()[:8]


def fp32_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Takes the gradient norm as a training loop does: not in fp64, and without leaving the device."""
    return torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).norm()


def _is_moment(key: str, value: Any) -> bool:
    return key not in _SCALAR_STATE and isinstance(value, Tensor)


def _wrapper_name(called: nn.Module, model: nn.Module) -> str:
    if called is model:
        return "none"
    suffix = ", finding unused parameters" if getattr(called, "find_unused_parameters", False) else ""
    return type(called).__name__ + suffix
