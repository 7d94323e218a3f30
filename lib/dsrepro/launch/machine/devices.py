"""Which GPUs, cores and memory are there, and which device does a comparison get?

Planning calls `choose`, which falls back to the CPU when there are too few GPUs, and words the note that says
so. The other functions describe this machine or, if a cluster was chosen, its nodes. Each node runs this file
as a module and prints its `Node`. torch is never imported in the calling process.
"""

import json
import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import TypedDict

import psutil

from dsrepro.launch.machine import cluster
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted
from dsrepro.values.record import SHARED_GPUS, CpuFallbackNote, CpuNote

RANKS_PER_GPU = "DSREPRO_RANKS_PER_GPU"
MOST_RANKS_PER_GPU = 16
_CGROUPS = Path("/sys/fs/cgroup")
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
# This runs in a process of its own, because whatever starts CUDA cannot fork ranks afterwards.
_LIST_GPUS = (
    "import json, torch; count = torch.cuda.device_count() if torch.cuda.is_available() else 0; "
    "cards = map(torch.cuda.get_device_properties, range(count)); "
    "print(json.dumps([(card.name, card.total_memory, str(getattr(card, 'uuid', ''))) for card in cards]))"
)


@dataclass(frozen=True)
class Gpu:
    """One visible GPU, with its memory in bytes."""

    id: str
    """This is how CUDA_VISIBLE_DEVICES names it: an index or a UUID."""
    name: str
    memory: int
    uuid: str = ""


class Node(TypedDict):
    """What a machine of a cluster says that it has."""

    gpus: list[tuple[str, str, int, str]]
    """These are the fields of each `Gpu`."""
    memory: int
    cores: int
    processor: tuple[str, str]


@dataclass(frozen=True)
class Choice:
    """The device of a comparison, with a note for its records or the reason why it cannot run."""

    device: str
    note: str | None = None
    refusal: str | None = None


def choose(wanted: str, ranks: int, available: int, per_gpu: int = 1) -> Choice:
    """One device for all the arms of a comparison, the largest of which has `ranks` ranks."""
    if wanted == "cpu":
        return Choice("cpu", CpuNote("Ran on the CPU, as asked."))
    needed = math.ceil(ranks / per_gpu)
    if available >= needed:
        return Choice("cuda", SHARED_GPUS if ranks > available else None)
    shortage = f"this needs {counted(needed, 'GPU')} and the machine has {available}"
    if wanted == "cuda":
        return Choice("cuda", refusal=f"CUDA was asked for, but {shortage}.")
    return _fallback(shortage if available else "the machine has no usable GPU")


def without_cuda(asked: bool) -> Choice:
    """The choice when the machine has GPUs, but an interpreter that a run names cannot use them."""
    reason = "the torch of the interpreter that was named sees no GPU"
    if asked:
        return Choice("cuda", refusal=f"CUDA was asked for, but {reason}.")
    return _fallback(reason)


def _fallback(reason: str) -> Choice:
    return Choice("cpu", CpuFallbackNote(f"Ran on the CPU, because {reason}."))


def gpus() -> list[Gpu]:
    """The GPUs that runs may use, on all nodes together."""
    if nodes := _nodes():
        uuids = [uuid for node in nodes for *_, uuid in node["gpus"] if uuid]
        if len(set(uuids)) < len(uuids):
            raise BadInput("Two of the nodes have the same GPUs. Name each machine once, or use the CPU.")
        # Ranks are spread evenly, so each node counts for as many as the one with fewest has.
        fewest = min((node["gpus"] for node in nodes), key=len)
        return [Gpu(*card) for card in fewest] * len(nodes)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return name_gpus(_cards(visible), visible)


def ranks_per_gpu() -> int:
    """How many ranks may share a GPU. It comes from the environment, so a notebook need not know."""
    given = os.environ.get(RANKS_PER_GPU, "").strip() or "1"
    if given not in map(str, range(1, MOST_RANKS_PER_GPU + 1)):
        raise BadInput(f"A GPU takes 1 to {MOST_RANKS_PER_GPU} ranks, not {given!r:.80}.")
    if given != "1" and cluster.elsewhere():
        raise BadInput("Ranks can share the GPUs of this machine only. Start dsrepro on a node for that.")
    return int(given)


def shared_gpus() -> list[str]:
    """The GPU of each rank that a watched command may have, or nothing unless sharing was asked for."""
    count = ranks_per_gpu()
    return [gpu.id for gpu in gpus()] * count if count > 1 else []


def has_cuda(python: str) -> bool:
    """Whether another interpreter's torch sees a GPU. It may be built for the CPU alone."""
    return bool(cluster.elsewhere() or _cards(os.environ.get("CUDA_VISIBLE_DEVICES"), python))


def name_gpus(cards: list[tuple[str, int, str]], visible: str | None) -> list[Gpu]:
    """Gives each card its entry in `visible`, the value of CUDA_VISIBLE_DEVICES.

    CUDA numbers the visible devices from 0, and stops at the first entry that is not one.
    """
    ids = map(str, range(len(cards))) if visible is None else visible.split(",")
    return [Gpu(gpu_id.strip(), *card) for gpu_id, card in zip(ids, cards, strict=False)]


@cache
def _cards(visible: str | None, python: str = sys.executable) -> list[tuple[str, int, str]]:
    """The name, memory and UUID of each GPU. The child inherits `visible`, which also keys the cache."""
    if visible == "" or not any(Path(path).exists() for path in _DRIVER_FILES):
        return []
    answer = subprocess.run([python, "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
    return json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else []


def memory() -> int:
    """The bytes of memory on this machine, or on the node with least."""
    if nodes := _nodes():
        return min(node["memory"] for node in nodes)
    return min([psutil.virtual_memory().total, *memory_limits()])


def memory_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> list[int]:
    """The limits of this process's control groups and their parents, as a container or Slurm sets them."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        # Version 2 of control groups names no controller, and version 1 has a line for each.
        if controllers in ("", "memory"):
            group_folder = Path(group.lstrip("/"))
            for folder in (group_folder, *group_folder.parents):
                file = "memory.limit_in_bytes" if controllers else "memory.max"
                with suppress(OSError, ValueError):
                    limits.append(int((root / controllers / folder / file).read_text()))
    return limits


def cores() -> int:
    """The cores that this process may use, or those of the node with fewest."""
    if nodes := _nodes():
        return min(node["cores"] for node in nodes)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> tuple[str, str]:
    """The processor's name and its instruction sets, which decide the kernels that torch picks."""
    distinct = {tuple(node["processor"]) for node in _nodes()} or {_own_processor()}
    names, instruction_sets = zip(*sorted(distinct), strict=True)
    return " and ".join(names), " | ".join(instruction_sets)


@cache
def _own_processor() -> tuple[str, str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {}
    for line in lines:
        key, _, value = line.partition(":")
        facts[key.strip()] = value.strip()
    return facts.get("model name", platform.machine()), facts.get("flags", facts.get("Features", ""))


def _nodes() -> list[Node]:
    chosen = cluster.elsewhere()
    return cluster.ask(chosen, "dsrepro.launch.machine.devices", cache_folder("scratch")) if chosen else []


if __name__ == "__main__":
    own = Node(gpus=list(map(astuple, gpus())), memory=memory(), cores=cores(), processor=processor())
    print(json.dumps(own))
