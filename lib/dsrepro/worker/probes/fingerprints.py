"""Notes where each step finds the weights and where it leaves them, whatever their layout."""

from __future__ import annotations

import hashlib
import zlib
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from dsrepro.contract.probes import Fingerprint
from dsrepro.worker import nvme
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import named_parameters

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Training

# With this many sums, a distance is known to within about a tenth.
SUMS = 64


class Fingerprints:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._before: Tensors = {}
        self._after: Tensors = {}

    def __enter__(self) -> None:
        self._before = self._after or self._weights()

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        # After an error the other ranks may never join a collective.
        if error is None:
            self._after = self._weights()

    def take(self) -> Fingerprint:
        moves = [self._after[name] - weight for name, weight in self._before.items()]
        generator = _default_generator(self._training.device)
        state = generator.get_state()
        # The loop seeds the generator before each micro-batch.
        as_seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
        return {
            "before": _signed_sums(self._before),
            "after": _signed_sums(self._after),
            "weights_norm": _norm(list(self._before.values())),
            "update_length": _norm(moves),
            "draws": hashlib.sha256(state.numpy().tobytes()).hexdigest()[:8],
            "has_drawn": not torch.equal(state, as_seeded),
            "unswapped": nvme.unswapped(self._training.job),
        }

    def _weights(self) -> Tensors:
        """These are the weights that the forward pass uses. The master weights may be on a disk."""
        engine = self._training.engine
        held = set(engine.own_model().parameters())
        weights = {}
        for name, parameter in named_parameters(self._training.model).items():
            if parameter in held:
                whole = engine.whole_weight(name, _unpartitioned(parameter))
                weights[name] = whole.to("cpu", torch.float32, copy=True)
        return weights


def _unpartitioned(parameter: Any) -> Tensor:
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    if getattr(parameter, "nvme_swapper", None):
        # Only DeepSpeed can fetch a partition from the disk.
        with import_module("deepspeed").zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    # DeepSpeed's own gather would refresh copies that a defect may have left stale.
    own = parameter.ds_tensor.detach().to(parameter.device)
    group = parameter.ds_process_group
    partitions = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(partitions, own, group)
    return torch.cat(partitions)[: parameter.ds_numel].view(parameter.ds_shape)


def _signed_sums(weights: Tensors) -> list[float]:
    sums = torch.zeros(SUMS, dtype=torch.float64)
    for name in sorted(weights):
        flat = weights[name].flatten().double()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        signs = 2 * torch.randint(2, flat.shape, generator=generator, dtype=torch.int8) - 1
        padded = functional.pad(flat * signs, (0, -len(flat) % SUMS))
        sums += padded.view(-1, SUMS).sum(0)
    return sums.tolist()


def _norm(tensors: list[Tensor]) -> float:
    return float(sum(each.double().square().sum() for each in tensors)) ** 0.5


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
