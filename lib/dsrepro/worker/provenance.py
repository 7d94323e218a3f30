"""What did a rank really run on?

The caller may be another interpreter or another machine, so the rank itself reports its packages, its GPU,
its peak memory, and the config keys that its DeepSpeed knows. These go into its results, and into the
header of a watched command's recording.
"""

from __future__ import annotations

import platform
import resource
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

PACKAGES = ("torch", "deepspeed", "accelerate", "torchvision", "transformers")


def describe(device: torch.device, uses_deepspeed: bool) -> dict[str, Any]:
    """Gives the versions of Python and of the `PACKAGES` that were imported, and on CUDA names the GPU."""
    facts: dict[str, Any] = {"python": platform.python_version()}
    facts |= {name: str(sys.modules[name].__version__) for name in PACKAGES if name in sys.modules}
    if not uses_deepspeed:
        facts.pop("deepspeed", None)  # Another run may have had it imported before the fork.
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
        facts["cuda"] = torch.version.cuda
        facts["host threads"] = torch.get_num_threads()
        if torch.distributed.is_initialized():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def peak_memory(device: torch.device) -> int:
    """Gives bytes: the most that tensors took on a GPU, or else the most that the whole process held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def known_keys() -> list[str] | None:
    """Finds which top-level config keys this DeepSpeed knows, by noting those that its reader looks up.

    It gives None for an old release, whose reader cannot be given a dict.
    """
    asked: set[str] = set()

    class NotingConfig(dict[str, Any]):
        def __contains__(self, key: Any) -> bool:
            asked.add(key)
            return super().__contains__(key)

        def get(self, key: str, default: Any = None) -> Any:
            asked.add(key)
            return super().get(key, default)

        def keys(self) -> Any:
            return self  # So `key in config.keys()` is noted too.

    with suppress(Exception):
        read_config = import_module("deepspeed.runtime.config").DeepSpeedConfig
        read_config(NotingConfig(train_micro_batch_size_per_gpu=1))
        return sorted(asked)
    return None
