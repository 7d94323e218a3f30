"""Which runs may go side by side?

The runner asks `Slots.take` before it starts a job, and calls `give_back` when that has ended. A slot is a
core, a place on a GPU, or one of the jobs that a cluster takes at once. GPUs are also locked, so that two
dsrepro commands on one machine take different ones.
"""

import math
import socket
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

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
SHORT_SHARE = 0.05
_SIZE_FIELDS = ("workload", "options", "files", "steps", "epochs", "replay", "count", "script", "hollow")


class _Cost(NamedTuple):
    """The most that any run of one size has taken."""

    seconds: float
    peak_memory: float


# A size that has run out of time or memory keeps this cost, so it is never crowded again.
_UNBOUNDED = _Cost(math.inf, math.inf)


@dataclass
class TakenSlots:
    """What one job holds while it runs. Closing `locks` frees its GPUs."""

    count: int
    crowded: bool = False
    """This says whether its ranks share cores or GPUs that the run could have had to itself."""
    gpus: list[str] = field(default_factory=list)
    locks: ExitStack = field(default_factory=ExitStack)


class Slots:
    """Counts the free slots. As a rule, a rank has one to itself.

    But CPU ranks spend much of their time waiting for each other. So once a run has shown itself to be short
    and light, the ranks of each run like it share cores.
    """

    def __init__(self, device: str) -> None:
        self._nodes = cluster.elsewhere() if device == "cuda" else cluster.chosen()
        self._gpus = devices.gpus() if device == "cuda" and not self._nodes else []
        self._places = [(gpu, place) for place in range(devices.ranks_per_gpu()) for gpu in self._gpus]
        local_count = len(self._places) or min(devices.cores(), MOST_CPU_RANKS_AT_ONCE)
        self._count = self._nodes.jobs_at_once if self._nodes else local_count
        self._free = self._count
        self._cost_by_size: dict[str, _Cost] = {}
        self._places_in_use: set[str] = set()
        """The locks alone would tell which places this process uses, but not every file system has locks."""
        self._has_said_waiting = False

    def take(self, plan: Plan) -> TakenSlots | None:
        """Takes the slots for a run, or gives None if it has to wait."""
        uncrowded = 1 if self._nodes else min(plan.job.processes, self._count)
        needed = uncrowded
        if not (self._nodes or self._gpus) and self._is_small(plan):
            # Each rank counts for so little that MOST_CPU_RANKS_AT_ONCE of them fill the machine.
            needed = min(uncrowded, math.ceil(plan.job.processes * self._count / MOST_CPU_RANKS_AT_ONCE))
        if needed > self._free:
            return None
        taken = TakenSlots(needed, crowded=needed < uncrowded)
        if self._gpus:
            ran_out = self._cost_by_size.get(_size_key(plan)) == _UNBOUNDED
            taken.crowded = len(self._places) > max(len(self._gpus), needed) and not ran_out
            if not self._lock_gpus(taken):
                return None
        self._free -= needed
        return taken

    def give_back(self, taken: TakenSlots, plan: Plan, record: Record, seconds: float) -> None:
        """Frees a run's slots, and learns what a run of its size costs."""
        taken.locks.close()
        self._free += taken.count
        if record.ran_out:
            self._cost_by_size[_size_key(plan)] = _UNBOUNDED
        elif math.isfinite(record.peak_memory):
            size = _size_key(plan)
            known = self._cost_by_size.get(size, _Cost(seconds=0, peak_memory=0))
            self._cost_by_size[size] = _Cost(
                max(known.seconds, seconds), max(known.peak_memory, record.peak_memory)
            )

    def _lock_gpus(self, taken: TakenSlots) -> bool:
        """Locks a place on a GPU for each slot and fills in `taken.gpus`, or locks none and gives False."""
        # A run's ranks share no more than they must, so how they talk never depends on what else runs.
        most_on_one = math.ceil(taken.count / len(self._gpus))
        folder = cache_folder("locks")
        held_by_another = False
        for gpu, place in self._places:
            card = f"gpu-{files.hash_of_value(gpu.uuid or [socket.gethostname(), gpu.id])[:24]}"
            place_name = f"{card}-{place}"
            wanted = len(taken.gpus) < taken.count and taken.gpus.count(gpu.id) < most_on_one
            if wanted and place_name not in self._places_in_use:
                try:
                    # The card's lock is shared only among runs that accept crowding. A place's never is.
                    with ExitStack() as both:
                        if gpu.id not in taken.gpus:
                            both.enter_context(locked(folder / card, shared=taken.crowded, wait=False))
                        both.enter_context(locked(folder / place_name, wait=False))
                        taken.locks.push(both.pop_all())
                except BlockingIOError:
                    held_by_another = True
                    continue
                self._places_in_use.add(place_name)
                taken.locks.callback(self._places_in_use.discard, place_name)
                taken.gpus.append(gpu.id)
        if len(taken.gpus) == taken.count:
            return True
        taken.locks.close()
        if held_by_another and not self._has_said_waiting:
            self._has_said_waiting = True
            say_waiting()
        return False

    def _is_small(self, plan: Plan) -> bool:
        """Whether runs of this size have been short, and a machine full of them would use under half the
        memory.
        """
        seconds, peak_memory = self._cost_by_size.get(_size_key(plan), _UNBOUNDED)
        ranks = min(plan.job.processes * self._count, MOST_CPU_RANKS_AT_ONCE)
        return seconds < SHORT_SHARE * plan.run.time_limit and ranks * peak_memory < usable_memory() / 2


def _size_key(plan: Plan) -> str:
    """Runs with the same key are taken to need the same time and memory, whatever their engine or config."""
    job = asdict(plan.job)
    return files.hash_of_value([plan.job.recipe.micro_batch, *(job[name] for name in _SIZE_FIELDS)])


def usable_memory() -> int:
    """The bytes that runs may use. A container's or Slurm's limit does not show in what is available."""
    return min([psutil.virtual_memory().available, *devices.memory_limits()])
