"""Where does each step find the weights, and where does it leave them?

Around each step, every weight is put together from its shards and copied to the host. Only a small
`Fingerprint` of them is kept. It does not depend on how an engine lays the weights out, so
`analysis/difference` can find the first step at which any two runs part.
"""

from __future__ import annotations

import hashlib
import zlib
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from dsrepro.contract.probes import Fingerprint
from dsrepro.worker import nvme
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import named_parameters

# With this many sums, a distance is known to within about a tenth.
SUMS = 64


class Fingerprints:
    """The probe. Under ZeRO-3 it issues collectives, so every rank must enter it."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._before: Tensors = {}
        self._after: Tensors = {}

    def __enter__(self) -> None:
        # Each step but the first is taken to start where the one before ended.
        self._before = self._after or self._copy_weights()

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        # After an error the other ranks may never join a collective.
        if error is None:
            self._after = self._copy_weights()

    def take(self) -> Fingerprint:
        updates = [self._after[name] - weight for name, weight in self._before.items()]
        generator = _default_generator(self._training.device)
        state = generator.get_state()
        # The loop seeds the generator before each micro-batch, so any other state means that it was used.
        as_seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
        return {
            "before": _sketch(self._before),
            "after": _sketch(self._after),
            "weights_norm": _norm(list(self._before.values())),
            "update_length": _norm(updates),
            "draws": hashlib.sha256(state.numpy().tobytes()).hexdigest()[:8],
            "has_drawn": not torch.equal(state, as_seeded),
            "unswapped": nvme.unused_offload_keys(self._training.job),
        }

    def _copy_weights(self) -> Tensors:
        """Copies the weights that the forward pass uses, and not the masters, which may be on a disk."""
        engine = self._training.engine
        # A pipeline's stage holds only some of the model's weights.
        held = set(engine.own_model().parameters())
        weights = {}
        for name, parameter in named_parameters(self._training.model).items():
            if parameter in held:
                whole = engine.whole_weight(name, _unpartitioned(parameter))
                weights[name] = whole.to("cpu", torch.float32, copy=True)
        return weights


def _unpartitioned(parameter: Any) -> Tensor:
    """Returns a whole weight, which under ZeRO-3 must be gathered from the ranks."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    if getattr(parameter, "nvme_swapper", None):
        # Only DeepSpeed can fetch a partition from the disk.
        with import_module("deepspeed").zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    # DeepSpeed's own gather would refresh copies that a defect may have left stale.
    shard = parameter.ds_tensor.detach().to(parameter.device)
    group = parameter.ds_process_group
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, shard, group)
    # ZeRO-3 pads a weight so that its shards are equal.
    return torch.cat(shards)[: parameter.ds_numel].view(parameter.ds_shape)


def _sketch(weights: Tensors) -> list[float]:
    """Deals the elements out to `SUMS` sums, each element under a random sign."""
    sums = torch.zeros(SUMS, dtype=torch.float64)
    for name in sorted(weights):
        flat = weights[name].flatten().double()
        # The signs depend only on the weight's name, so every run draws the same ones.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        signs = 2 * torch.randint(2, flat.shape, generator=generator, dtype=torch.int8) - 1
        padded = functional.pad(flat * signs, (0, -len(flat) % SUMS))
        sums += padded.view(-1, SUMS).sum(0)
    return sums.tolist()


def _norm(tensors: list[Tensor]) -> float:
    return float(sum(tensor.double().square().sum() for tensor in tensors)) ** 0.5


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
