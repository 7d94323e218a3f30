"""The probes that a job asks for. Each is off otherwise."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch

from dsrepro.contract.job import Job
from dsrepro.contract.memory import GIB, StepMemory
from dsrepro.worker.probes.counts import Counter
from dsrepro.worker.probes.fingerprints import Fingerprints
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.memory.probe import MemoryProbe
from dsrepro.worker.probes.tracer import Tracer

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Training

_PLENTY_GB = 1e6


class Probe(Protocol):
    """Is entered around each training step."""

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...

    def take(self) -> Any:
        """What it saw since the last call, as plain JSON."""


def probes_for(training: Training) -> dict[str, Probe]:
    """By the key under which each step's row keeps what they saw."""
    job = training.job
    timer = training.timer
    probes: dict[str, Probe] = {}
    if job.fingerprints:
        probes["fingerprint"] = Fingerprints(training)
    if job.count:
        probes["counts"] = Counter(timer)
    if job.trace:
        tracer = Tracer(job.trace, timer, job.device == "cuda")
        probes |= {"trace": tracer, "counts": tracer.counts}
    return probes


def memory_probe(
    job: Job, device: torch.device, hand_over: Callable[[StepMemory], None]
) -> tuple[MemoryProbe | None, torch.device]:
    """It starts before the model is built, which can be the peak. Also gives the device to train on."""
    if not job.memory:
        return None, device
    probe = MemoryProbe(device.type != "cpu", hand_over)
    probe.start()
    if job.hollow:
        probe.keep_requests(job.uses_deepspeed)
    if job.uses_deepspeed:
        capacity = job.gpu_gb or (_PLENTY_GB if job.hollow else None)
        probe.follow_deepspeed(sys.modules["deepspeed"], int(capacity * GIB) if capacity else None)
    return probe, sides.DEVICE if device.type == "cpu" else device
