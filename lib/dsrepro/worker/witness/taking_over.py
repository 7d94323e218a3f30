"""Puts what the ranks left into the second model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dsrepro.contract.recording import Lines, Loop
from dsrepro.worker.loop import handover
from dsrepro.worker.loop.engines.reference import Reference
from dsrepro.worker.loop.training import Training, make_workload
from dsrepro.worker.measures import Tensors, fingerprint
from dsrepro.worker.one_process import built_for_one_process


@dataclass
class Handed:
    folder: Path
    recordings: list[Lines]

    @property
    def loop(self) -> Loop:
        loop = self.recordings[0]["header"]["loop"]
        assert loop
        return loop

    def has(self, kind: str, step: int) -> bool:
        return handover.is_left(self.folder, kind, step)

    def fill(self, kind: str, step: int, tensors: Tensors) -> None:
        """Where ranks hold the same stretch, the first one's counts, as it does in the judge."""
        for rank in reversed(range(len(self.recordings))):
            for name, start, values in handover.take(self.folder, kind, step, rank):
                if name in tensors:
                    whole = tensors[name].detach().contiguous()
                    whole.view(-1)[start : start + len(values)] = values
                    tensors[name].detach().copy_(whole)

    def give_buffers(self, training: Training, step: int, only: set[str] | None = None) -> None:
        """Each rank's own, into the set that stands for that rank."""
        reference = training.engine
        assert isinstance(reference, Reference)
        # A pipeline's stages follow each other, and the reference as an engine is one process.
        for process in range(len(self.recordings)):
            reference.buffers.use(process % training.job.ranks)
            buffers = dict(training.model.named_buffers())
            for name, _, values in handover.take(self.folder, handover.BUFFERS, step, process):
                if name in buffers and (only is None or name in only):
                    own = buffers[name]
                    own = torch.view_as_real(own) if own.is_complex() else own
                    if own.numel() == len(values):
                        own.copy_(values.view(own.shape))
        reference.buffers.use(0)

    def give_random_buffers(self, training: Training) -> None:
        """Under zero.Init the draws are others. A buffer is random if another seed changes it."""
        if not any(True for _ in training.model.buffers()):
            return
        built = []
        for seed in (training.job.seed, training.job.seed + 1):
            with built_for_one_process():
                model = make_workload(replace(training.job, seed=seed), training.device).model
            built.append({name: fingerprint(buffer) for name, buffer in model.named_buffers()})
        self.give_buffers(
            training, 1, {name for name, value in built[0].items() if built[1].get(name) != value}
        )
