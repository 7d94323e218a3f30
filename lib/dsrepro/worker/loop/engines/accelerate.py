"""Hugging Face accelerate over DeepSpeed, with `split_batches` and `dispatch_batches`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils import DataLoaderConfiguration, DummyOptim, DummyScheduler, check_cuda_p2p_ib_support
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dsrepro.system.errors import BadInput
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.training import Sampler


class SampleStream(IterableDataset[int]):
    """Every sample's index, in the order of training."""

    def __init__(self, sampler: Sampler, ranks: int) -> None:
        self.sampler, self.ranks = sampler, ranks

    def __iter__(self) -> Iterator[int]:
        for step in itertools.count(1):
            for micro, rank in itertools.product(range(self.sampler.accumulation), range(self.ranks)):
                yield from self.sampler.samples(step, micro, rank)


class Accelerate(DeepSpeed):
    def initialize(self, config: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> Any:
        if optimizer and "optimizer" in config:
            raise BadInput("accelerate refuses an optimizer in both the config and the workload. Remove one.")
        # These are what `accelerate launch` sets. NCCL reads them at the first collective, still to come.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        if self.training.device.type == "cuda" and not check_cuda_p2p_ib_support():
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        self.accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self.spelt_out(config), zero3_init_flag=False),
            gradient_accumulation_steps=self.recipe.accumulation,
            dataloader_config=DataLoaderConfiguration(split_batches=True, dispatch_batches=True),
            kwargs_handlers=[InitProcessGroupKwargs(backend=dist.get_backend())],
        )
        parts = [optimizer or DummyOptim(self.model_parameters())]
        if self.make_scheduler and optimizer:
            parts.append(self.make_scheduler(optimizer))
        elif self.make_scheduler:
            parts.append(DummyScheduler(parts[0], lr_scheduler_callable=self.make_scheduler))
        engine, _, *self._schedulers = self.accelerator.prepare(self.training.model, *parts)
        return engine

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        return next(self._dispatched).tolist()

    @cached_property
    def _dispatched(self) -> Iterator[Tensor]:
        """Rank 0 draws each global micro-batch of indices, and accelerate hands every rank its slice."""
        sampler, ranks = self.training.sampler, self.training.job.ranks
        loader = DataLoader(SampleStream(sampler, ranks), batch_size=sampler.micro_batch * ranks)
        return iter(self.accelerator.prepare_data_loader(loader))

    def backward_and_step(self, loss: Tensor, last: bool) -> None:
        self.accelerator.sync_gradients = last
        with self.training.timer("backward"):
            self.accelerator.backward(loss)
        for scheduler in self._schedulers:
            scheduler.step()  # accelerate knows whether an update was made, and whether DeepSpeed does this.


build = Accelerate
