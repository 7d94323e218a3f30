"""What every engine offers: one training step, and its state read back as whole tensors."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engines.optimizers import make_optimizer as make_optimizer
from dsrepro.worker.loop.training import DTYPES, Batch, Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import named_parameters, trained_shapes
from dsrepro.worker.recorder.masters import Shard

# A model that is spread over many devices does not fit on one.
DIGEST_ELEMENTS = 1 << 26
# torch's optimizers keep these as tensors with one number.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass
class StepOutcome:
    grad_norm: Tensor | float | None
    lr: float
    skipped: bool
    omitted: bool = False
    """The engine never came to an update, so the skip says nothing of the gradient."""


class Engine(ABC):
    optimizer: torch.optim.Optimizer
    """The optimizer that updates the fp32 master weights."""
    partitioned = False
    stage = 0
    """Of a pipeline."""

    def __init__(self, training: Training) -> None:
        self.training, self.recipe = training, training.job.recipe
        self.ranks: Sequence[int] = [training.rank]
        self.scoring_share: tuple[int, int] | None = (training.rank, training.job.processes)
        """This rank's place among those that score held-out data, and their number."""
        self.shapes = trained_shapes(training.model)
        self.parameters = self.trained_parameters()

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Those that this rank holds, under the names that they have in the whole model."""
        held, named = set(self.own_model().parameters()), named_parameters(self.training.model)
        return {name: p for name, p in named.items() if p.requires_grad and p in held}

    def own_model(self) -> nn.Module:
        """The part of the model that this rank runs."""
        return self.training.model

    @property
    def called_module(self) -> nn.Module:
        """What a training step's forward pass really calls."""
        return getattr(self, "module", self.training.model)

    @property
    def scored_module(self) -> Callable[..., Any]:
        return self.training.model

    @abstractmethod
    def train_step(self, batches: list[list[Batch]]) -> StepOutcome: ...

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Where this rank keeps master weights."""

    @abstractmethod
    def own_settings(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def loss_scale(self) -> float: ...

    def gathered_shards(self) -> list[Shard]:
        """Those that this rank adds when the whole is gathered. Every rank must call this."""
        return self.shards()

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        return self.training.sampler.samples(step, micro, rank)

    def weights(self, own: bool = False) -> Tensors:
        """The fp32 master weights. Every rank must call this; `own` gives this rank's replica."""
        return self.gather(lambda holder: holder, own)

    def moments(self, own: bool = False) -> dict[str, Tensors]:
        """The optimizer's state for each parameter, such as Adam's `exp_avg`."""
        states = self.optimizer.state
        keys = {key for state in states.values() for key, value in state.items() if is_moment(key, value)}
        if self.recipe.optimizer == "Muon":
            keys.discard("momentum_buffer")  # ZeRO lays it out by whole matrices, unlike the weights.
        return {
            key: self.gather(lambda holder, key=key: states.get(holder, {}).get(key), own)  # type: ignore[misc]
            for key in sorted(keys)
        }

    def module_weights(self) -> Tensors:
        """The weights that the forward pass uses, where this rank holds them whole."""
        return {name: p.detach() for name, p in self.parameters.items() if not hasattr(p, "ds_id")}

    def whole_weight(self, name: str, held: Tensor) -> Tensor:
        """Puts a weight together from the slices that tensor parallelism made. Every rank must call this."""
        return held

    def save_checkpoint(self, folder: Path) -> None:
        raise NotImplementedError

    def load_checkpoint(self, folder: Path) -> None:
        raise NotImplementedError

    def gather(
        self, pick: Callable[[Tensor], Tensor | None], own: bool = False, names: Sequence[str] = ()
    ) -> Tensors:
        shapes = {name: self.shapes[name] for name in names or self.shapes}
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), device=self.training.device)
        whole = dict(zip(shapes, flat.split(sizes), strict=True))
        for shard in self.gathered_shards():
            if shard.name in whole and (picked := pick(shard.holder)) is not None:
                whole[shard.name][shard.start : shard.start + shard.length] = shard.within(picked)
        if self.partitioned:
            dist.all_reduce(flat)
        elif self.training.job.processes > 1 and not own:
            dist.broadcast(flat, 0)
        return {name: whole[name].view(shape) for name, shape in shapes.items()}

    def settings(self) -> dict[str, Any]:
        """What the running engine is really set to, for the fairness table."""
        group = self.optimizer.param_groups[0]
        counts = [float(state.get("step", 0)) for state in self.optimizer.state.values()]
        dtype = next(iter(self.parameters.values())).dtype
        return {
            "ranks": self.training.job.ranks,
            "wrapper": _wrapper_name(self.called_module, self.own_model()),
            **self.own_settings(),
            "distinct samples per step": self._distinct_samples(),
            "precision": next(name for name, each in DTYPES.items() if each == dtype),
            "optimizer": type(self.optimizer).__name__,
            **{key: group[key] for key in ("betas", "eps", "momentum", "weight_decay") if key in group},
            "optimizer steps before training": int(max(counts, default=0)),
            "initial weights": self._weights_digest(),
        }

    def _distinct_samples(self) -> int:
        sampler, job = self.training.sampler, self.training.job
        places = [(micro, rank) for micro in range(job.recipe.accumulation) for rank in range(job.ranks)]
        return len({sample for micro, rank in places for sample in sampler.samples(1, micro, rank)})

    def _weights_digest(self) -> str:
        if self.training.job.hollow:
            return "no values"
        pieces: dict[int, list[str]] = {}
        for name, end in zip(
            self.shapes, accumulate(shape.numel() for shape in self.shapes.values()), strict=True
        ):
            pieces.setdefault(end // DIGEST_ELEMENTS, []).append(name)
        digest = hashlib.sha256()
        try:
            for names in pieces.values():
                for value in self.gather(lambda holder: holder, names=names).values():
                    digest.update(value.cpu().numpy().data)
        except CannotJudge:
            return "unreadable"
        return digest.hexdigest()[:8]


def _wrapper_name(called: nn.Module, model: nn.Module) -> str:
    if called is model:
        return "none"
    searching = ", finding unused parameters" if getattr(called, "find_unused_parameters", False) else ""
    return type(called).__name__ + searching


def is_moment(key: str, value: Any) -> bool:
    return key not in _SCALAR_STATE and isinstance(value, Tensor)


def fp32_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The gradient norm as a training loop takes it: in fp32, and left on the device."""
    return torch.stack([torch.linalg.vector_norm(each) for each in gradients]).norm()
