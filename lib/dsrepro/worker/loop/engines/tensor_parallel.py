"""How does a run train under DeepSpeed with AutoTP?

Neighbouring ranks hold slices of one model and read the same samples. Which weights AutoTP has sliced, and
along which dimension, is told from their shapes before and after. The master weights cannot be read back,
so such a run is not replayed, but compared with one that has tensor parallelism switched off.
"""

from __future__ import annotations

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engine import ScoringShare, fp32_norm
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.training import Training
from dsrepro.worker.models import named_parameters, shape_of
from dsrepro.worker.patches import contains
from dsrepro.worker.recorder.shards import Shard

# These are AutoTP's words for a model in which it finds no transformer layers.
_REFUSALS = ("Not able to determine model policy", "AutoTP not supported for model")
_NOTHING_SLICED = (
    "AutoTP slices no layer of this model, so tensor parallelism cannot be tested on it. "
    "It slices a transformer, such as the workload causal_lm."
)


class TensorParallel(DeepSpeed):
    """One of the `job.tensor_ranks` processes that together are one data-parallel rank."""

    def __init__(self, training: Training) -> None:
        job = training.job
        if not hasattr(deepspeed, "tp_model_init"):
            raise CannotJudge(f"DeepSpeed {deepspeed.__version__} cannot train with AutoTP.", origin=None)
        self._whole_shapes = _parameter_shapes(training.model)
        try:
            # Before `initialize` learned to slice the model, a script had to, as Trainer does.
            if not contains("runtime/engine.py", "_apply_autotp_partitioning"):
                deepspeed.init_distributed(dist.get_backend())
                training.model.to(training.dtype)
                deepspeed.tp_model_init(training.model, job.tensor_ranks, training.dtype)
            super().__init__(training)
        except AssertionError as error:
            if any(words in str(error) for words in _REFUSALS):
                raise CannotJudge(_NOTHING_SLICED) from error
            raise

        shapes = _parameter_shapes(training.model)
        self._sliced_names = {
            name for name, shape in shapes.items() if shape != self._whole_shapes.get(name, shape)
        }
        if not self._sliced_names:
            raise CannotJudge(_NOTHING_SLICED)
        self._process_group = deepspeed.utils.groups.get_tensor_model_parallel_group()
        data_rank = training.rank // job.tensor_ranks
        self.ranks = [data_rank]
        self.scoring_share = ScoringShare(data_rank, job.ranks)

    def whole_weight(self, name: str, held: Tensor) -> Tensor:
        if name not in self._sliced_names:
            return held
        # Slices may be of unequal sizes, which `all_gather` does not take.
        slices: list[Any] = [None] * self.training.job.tensor_ranks
        dist.all_gather_object(slices, held.cpu().clone(), self._process_group)
        sizes = zip(held.shape, self._whole_shapes[name], strict=True)
        sliced_dimension = next(index for index, (part, whole) in enumerate(sizes) if part != whole)
        return torch.cat(slices, sliced_dimension)

    def _gradient_norm(self) -> Tensor:
        """Every slice counts, and a weight that each rank holds whole counts once."""
        is_first = dist.get_rank(self._process_group) == 0
        gradients = [torch.zeros((), device=self.training.device)]
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and (is_first or name in self._sliced_names):
                gradients.append(parameter.grad)
        squared = fp32_norm(gradients) ** 2
        dist.all_reduce(squared, group=self._process_group)
        return squared.sqrt()

    def shards_to_gather(self) -> list[Shard]:
        raise CannotJudge("The master weights of a model that AutoTP has sliced cannot be read.")


def _parameter_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: shape_of(parameter) for name, parameter in named_parameters(model).items()}


build = TensorParallel
