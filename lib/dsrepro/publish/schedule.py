"""How many notebooks run at once, and in which order."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dsrepro.launch.machine import devices
from dsrepro.launch.slots import usable_memory
from dsrepro.system.folders import folders_named

# At its reduced size, a notebook with its kernel, servers and ranks stays below this.
NOTEBOOK_BYTES = 6e9
# A notebook can keep more busy, but mostly has one run of two ranks going, or is drawing.
CORES_FOR_EACH = 2


def room_for_notebooks(device: str | None) -> int:
    """One more than the cores or GPUs can serve, as some notebook is always importing or waiting."""
    by_cores = devices.cores() // CORES_FOR_EACH + 1
    by_memory = int(usable_memory() / NOTEBOOK_BYTES)
    places = 0 if device == "cpu" else len(devices.gpus()) * devices.ranks_per_gpu()
    return max(1, min(by_cores, by_memory, places + 1 if places else by_cores))


def longest_first(names: Iterable[str], out: Path) -> list[str]:
    """So that no long one is left to run by itself at the end. One that was never made counts as long."""
    return sorted(names, key=lambda name: -_seconds_of(name, [out, *folders_named("reports")]))


def _seconds_of(name: str, folders: list[Path]) -> float:
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(json.loads((folder / name / "result.json").read_bytes())["provenance"]["seconds"])
    return math.inf
