"""Which runs may go side by side."""

import math
from dataclasses import asdict

import psutil

from dsrepro import digests
from dsrepro.launch import cluster, devices
from dsrepro.launch.planning import Plan

# Each rank holds its own copy of the model, so a machine with many cores could run out of memory.
MOST_CPU_RANKS_AT_ONCE = 16
# A run is small if it takes less than this share of its time limit.
SHORT = 0.05
_DECIDE_SIZE = ("workload", "options", "files", "steps", "epochs", "replay")


class Slots:
    """One for each GPU, core, or job that a cluster takes at once. A rank has one to itself.

    But CPU ranks spend much of their time waiting for each other. So once a run has shown itself to be short
    and light, the ranks of each run like it share cores.
    """

    def __init__(self, device: str) -> None:
        self._nodes = cluster.chosen()
        self.are_gpus = device == "cuda" and not self._nodes
        if self._nodes:
            self._free = [""] * self._nodes.jobs_at_once
        elif self.are_gpus:
            self._free = [gpu.id for gpu in devices.gpus()]
        else:
            self._free = [""] * min(devices.cores(), MOST_CPU_RANKS_AT_ONCE)
        self._count = len(self._free)
        self._largest: dict[str, tuple[float, float]] = {}

    def take(self, plan: Plan) -> list[str] | None:
        """None if the run has to wait."""
        needed = 1 if self._nodes else plan.job.processes
        if not (self._nodes or self.are_gpus) and self._is_small(plan):
            needed = math.ceil(needed * self._count / MOST_CPU_RANKS_AT_ONCE)
        if min(needed, self._count) > len(self._free):
            return None
        taken, self._free = self._free[:needed], self._free[needed:]
        return taken

    def give_back(self, taken: list[str], plan: Plan, seconds: float, peak_memory: float) -> None:
        self._free += taken
        if math.isfinite(peak_memory):
            longest, heaviest = self._largest.get(_size_of(plan), (0, 0))
            self._largest[_size_of(plan)] = max(longest, seconds), max(heaviest, peak_memory)

    def _is_small(self, plan: Plan) -> bool:
        seconds, peak_memory = self._largest.get(_size_of(plan), (math.inf, math.inf))
        ranks = min(plan.job.processes * self._count, MOST_CPU_RANKS_AT_ONCE)
        return seconds < SHORT * plan.run.time_limit and ranks * peak_memory < _usable_memory() / 2


def _size_of(plan: Plan) -> str:
    job = asdict(plan.job)
    return digests.of_value([plan.job.recipe.micro_batch, *(job[name] for name in _DECIDE_SIZE)])


def _usable_memory() -> int:
    """A container's or a Slurm job's limit does not show in what the machine has."""
    return min([psutil.virtual_memory().available, *devices.memory_limits()])
