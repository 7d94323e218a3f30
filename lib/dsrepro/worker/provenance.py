"""What a rank really ran on, and which of the user's files it read."""

from __future__ import annotations

import os
import platform
import resource
import sys
from pathlib import Path
from typing import Any

import torch

PACKAGES = ("torch", "deepspeed", "accelerate", "torchvision", "transformers")


def describe(device: torch.device, uses_deepspeed: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"python": platform.python_version()}
    facts |= {name: str(sys.modules[name].__version__) for name in PACKAGES if name in sys.modules}
    if not uses_deepspeed:
        facts.pop("deepspeed", None)  # Another run may have had it imported before the fork.
    if device.type == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
        facts["host threads"] = torch.get_num_threads()
        if torch.distributed.is_initialized():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class FileWatch:
    """Notes each file and folder that Python reads, since a workload can read what its run does not name."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._modules = set(sys.modules)
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
        elif event not in ("os.listdir", "os.scandir"):
            return
        # Imports are taken from sys.modules: the importer also lists every folder on the path.
        if isinstance(arguments[0], str | os.PathLike) and not _importing():
            self._paths.add(os.fsdecode(arguments[0]))

    def read(self) -> list[str]:
        modules = [vars(sys.modules[name]) for name in set(sys.modules) - self._modules if sys.modules[name]]
        files = {module.get("__file__") for module in modules}
        return sorted(str(Path(path).absolute()) for path in self._paths | files if isinstance(path, str))


def _importing() -> bool:
    """A search for a package's version lists those folders too."""
    frame = sys._getframe(2)
    searching = frame.f_globals.get("__name__") in ("importlib.metadata", "importlib_metadata")
    return searching or frame.f_code.co_filename.startswith("<frozen importlib")
