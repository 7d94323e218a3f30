"""Which runs may go side by side."""

import math
import socket
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field

import psutil

from dsrepro.launch.machine import cluster, devices
from dsrepro.launch.machine.machine_lock import say_waiting
from dsrepro.launch.planning import Plan
from dsrepro.system import files
from dsrepro.system.cache import cache_folder
from dsrepro.system.files import locked
from dsrepro.values.record import Record

# Each rank holds its own copy of the model, so a machine with many cores could run out of memory.
MOST_CPU_RANKS_AT_ONCE = 16
# A run is short if it takes less than this share of its time limit.
SHORT = 0.05
_DECIDE_SIZE = ("workload", "options", "files", "steps", "epochs", "replay", "count", "script", "hollow")
_UNKNOWN = (math.inf, math.inf)


@dataclass
class TakenSlots:
    count: int
    crowded: bool = False
    """Whether its ranks share cores or GPUs that the run could have had to itself."""
    gpus: list[str] = field(default_factory=list)
    locks: ExitStack = field(default_factory=ExitStack)


class Slots:
    """One for each core, place on a GPU, or job that a cluster takes at once. A rank has one to itself.

    But CPU ranks spend much of their time waiting for each other. So once a run has shown itself to be short
    and light, the ranks of each run like it share cores.
    """

    def __init__(self, device: str) -> None:
        self._nodes = cluster.elsewhere() if device == "cuda" else cluster.chosen()
        self._gpus = devices.gpus() if device == "cuda" and not self._nodes else []
        self._places = [(gpu, place) for place in range(devices.ranks_per_gpu()) for gpu in self._gpus]
        here = len(self._places) or min(devices.cores(), MOST_CPU_RANKS_AT_ONCE)
        self._count = self._free = self._nodes.jobs_at_once if self._nodes else here
        self._largest: dict[str, tuple[float, float]] = {}
        self._ours: set[str] = set()
        """The places in use here. Locks would do, if every file system had them."""
        self._said = False

    def take(self, plan: Plan) -> TakenSlots | None:
        """None if the run has to wait."""
        alone = needed = 1 if self._nodes else min(plan.job.processes, self._count)
        if not (self._nodes or self._gpus) and self._is_small(plan):
            needed = min(alone, math.ceil(plan.job.processes * self._count / MOST_CPU_RANKS_AT_ONCE))
        if needed > self._free:
            return None
        taken = TakenSlots(needed, crowded=needed < alone)
        if self._gpus:
            ran_out = self._largest.get(_size_of(plan)) == _UNKNOWN
            taken.crowded = len(self._places) > max(len(self._gpus), needed) and not ran_out
            if not self._lock_gpus(taken):
                return None
        self._free -= needed
        return taken

    def give_back(self, taken: TakenSlots, plan: Plan, record: Record, seconds: float) -> None:
        taken.locks.close()
        self._free += taken.count
        if record.ran_out or math.isfinite(record.peak_memory):
            size = _size_of(plan)
            longest, heaviest = self._largest.get(size, (0, 0))
            seen = max(longest, seconds), max(heaviest, record.peak_memory)
            self._largest[size] = _UNKNOWN if record.ran_out else seen

    def _lock_gpus(self, taken: TakenSlots) -> bool:
        """By locks, so that another dsrepro on this machine takes other GPUs."""
        # A run's ranks share no more than they must, so how they talk never depends on what else runs.
        most_on_one = math.ceil(taken.count / len(self._gpus))
        folder, held_by_another = cache_folder("locks"), False
        for gpu, place in self._places:
            card = f"gpu-{files.of_value(gpu.uuid or [socket.gethostname(), gpu.id])[:24]}"
            name = f"{card}-{place}"
            wanted = len(taken.gpus) < taken.count and taken.gpus.count(gpu.id) < most_on_one
            if wanted and name not in self._ours:
                try:
                    with ExitStack() as both:
                        if gpu.id not in taken.gpus:
                            both.enter_context(locked(folder / card, shared=taken.crowded, wait=False))
                        both.enter_context(locked(folder / name, wait=False))
                        taken.locks.push(both.pop_all())
                except BlockingIOError:
                    held_by_another = True
                    continue
                self._ours.add(name)
                taken.locks.callback(self._ours.discard, name)
                taken.gpus.append(gpu.id)
        if len(taken.gpus) == taken.count:
            return True
        taken.locks.close()
        if held_by_another and not self._said:
            self._said = True
            say_waiting()
        return False

    def _is_small(self, plan: Plan) -> bool:
        seconds, peak_memory = self._largest.get(_size_of(plan), _UNKNOWN)
        ranks = min(plan.job.processes * self._count, MOST_CPU_RANKS_AT_ONCE)
        return seconds < SHORT * plan.run.time_limit and ranks * peak_memory < usable_memory() / 2


def _size_of(plan: Plan) -> str:
    job = asdict(plan.job)
    return files.of_value([plan.job.recipe.micro_batch, *(job[name] for name in _DECIDE_SIZE)])


def usable_memory() -> int:
    """A container's or a Slurm job's limit does not show in what the machine has."""
    return min([psutil.virtual_memory().available, *devices.memory_limits()])
