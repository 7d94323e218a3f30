"""How does a run train under Hugging Face's accelerate, over DeepSpeed?

`accelerator.prepare` builds the DeepSpeedEngine, and `accelerator.backward` drives it. accelerate also
deals out the samples, with `split_batches` and `dispatch_batches`: rank 0 reads each micro-batch for all
ranks, and every rank is handed its slice.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils import DataLoaderConfiguration, DummyOptim, DummyScheduler, check_cuda_p2p_ib_support
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput
from dsrepro.worker.loop.engines.deepspeed import DeepSpeed
from dsrepro.worker.loop.rank_state import Sampler


class Accelerate(DeepSpeed):
    """DeepSpeed, built and driven by an `Accelerator`."""

    def initialize(self, config: Config, optimizer: Optimizer | None) -> Any:
        if optimizer and "optimizer" in config:
            raise BadInput("accelerate refuses an optimizer in both the config and the workload. Remove one.")
        # These are what `accelerate launch` sets. NCCL reads them at the first collective, still to come.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        if self.training.device.type == "cuda" and not check_cuda_p2p_ib_support():
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        plugin = DeepSpeedPlugin(hf_ds_config=self.with_front_end_keys(config), zero3_init_flag=False)
        self.accelerator = Accelerator(
            deepspeed_plugin=plugin,
            gradient_accumulation_steps=self.recipe.accumulation,
            dataloader_config=DataLoaderConfiguration(split_batches=True, dispatch_batches=True),
            kwargs_handlers=[InitProcessGroupKwargs(backend=dist.get_backend())],
        )

        # accelerate's dummies stand for an optimizer and a scheduler that DeepSpeed is to make.
        optimizer_or_dummy = optimizer or DummyOptim(self.model_parameters())
        schedulers = []
        if self.make_scheduler and optimizer:
            schedulers.append(self.make_scheduler(optimizer))
        elif self.make_scheduler:
            schedulers.append(DummyScheduler(optimizer_or_dummy, lr_scheduler_callable=self.make_scheduler))
        prepared = self.accelerator.prepare(self.training.model, optimizer_or_dummy, *schedulers)
        engine, _, *self._schedulers = prepared
        return engine

    def backward_and_step(self, loss: Tensor, last: bool) -> None:
        self.accelerator.sync_gradients = last
        with self.training.timer("backward"):
            self.accelerator.backward(loss)  # This also calls the engine's `step`.
        for scheduler in self._schedulers:
            scheduler.step()  # accelerate knows whether an update was made, and whether DeepSpeed does this.

    def samples(self, step: int, micro: int, rank: int) -> list[int]:
        """Gives whatever accelerate deals out next, so it must be called once for each micro-batch."""
        return next(self._dispatched_samples).tolist()

    @cached_property
    def _dispatched_samples(self) -> Iterator[Tensor]:
        sampler = self.training.sampler
        ranks = self.training.job.ranks
        loader = DataLoader(_SampleStream(sampler, ranks), batch_size=sampler.micro_batch * ranks)
        return iter(self.accelerator.prepare_data_loader(loader))


class _SampleStream(IterableDataset[int]):
    """Gives the index of every rank's every sample, in the order of training and without end."""

    def __init__(self, sampler: Sampler, ranks: int) -> None:
        self.sampler = sampler
        self.ranks = ranks

    def __iter__(self) -> Iterator[int]:
        for step in itertools.count(1):
            for micro, rank in itertools.product(range(self.sampler.accumulation), range(self.ranks)):
                yield from self.sampler.samples(step, micro, rank)


build = Accelerate
