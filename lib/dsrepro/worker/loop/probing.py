"""Which probes does a job ask for? Each is off unless a field of `Job` turns it on.

Our loop enters those of `probes_for` around each step, and stores what they saw in that step's row. The
memory probe must also see start-up, so the loop gets it earlier, from `start_memory_probe`. For the same
reason it starts `Coverage` and `StreamsProbe` by itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from dsrepro.contract.job import Job
from dsrepro.contract.memory import GIB, StepMemory
from dsrepro.contract.results import ProbeKey
from dsrepro.worker.loop.fingerprints import Fingerprints
from dsrepro.worker.loop.training import Training
from dsrepro.worker.probes.counts import OperatorCounter
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.memory.probe import MemoryProbe
from dsrepro.worker.probes.tracer import Tracer

# A hollow run that names no GPU tells DeepSpeed that its device has this much memory.
_PLENTY_GB = 1e6


class Probe(Protocol):
    """A context manager that is entered around each training step."""

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...

    def take(self) -> Any:
        """Returns what it saw since the last call, as plain JSON."""


def probes_for(training: Training) -> dict[ProbeKey, Probe]:
    """Returns the probes by the key under which each step's row keeps what they saw."""
    job = training.job
    timer = training.timer
    probes: dict[ProbeKey, Probe] = {}
    if job.fingerprints:
        probes["fingerprint"] = Fingerprints(training)
    if job.count:
        probes["counts"] = OperatorCounter(timer)
    if job.trace:
        tracer = Tracer(job.trace, timer, on_cuda=job.device == "cuda")
        # The tracer counts operators in one of its steps, and those counts take the place of any others.
        probes |= {"trace": tracer, "counts": tracer.counts}
    return probes


def start_memory_probe(
    job: Job, device: torch.device, hand_over: Callable[[StepMemory], None]
) -> tuple[MemoryProbe | None, torch.device]:
    """Starts the memory probe if the job asks for it, and returns it with the device to train on.

    Call it before the model is built, since that can be the peak.
    """
    if not job.memory:
        return None, device
    probe = MemoryProbe(has_accelerator=device.type != "cpu", hand_over=hand_over)
    probe.start()
    if job.hollow:
        probe.keep_requests(job.uses_deepspeed)
    if job.uses_deepspeed:
        capacity_gb = job.gpu_gb or (_PLENTY_GB if job.hollow else None)
        capacity = int(capacity_gb * GIB) if capacity_gb else None
        probe.follow_deepspeed(sys.modules["deepspeed"], capacity)
    training_device = sides.DEVICE if device.type == "cpu" else device
    return probe, training_device
