"""What a rank really ran on."""

from __future__ import annotations

import platform
import resource
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

# MERGED: (was provenance.py) What a rank really ran on.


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


# MERGED: (was schema.py) Which top-level config keys the imported DeepSpeed knows.


def known_keys() -> list[str] | None:
    """Those that its own reader asks a config for. None for an old one, which cannot be given a dict."""
    asked: set[str] = set()

    class Watched(dict[str, Any]):
        def __contains__(self, key: Any) -> bool:
            asked.add(key)
            return super().__contains__(key)

        def get(self, key: str, default: Any = None) -> Any:
            asked.add(key)
            return super().get(key, default)

        def keys(self) -> Any:
            return self

    with suppress(Exception):
        import_module("deepspeed.runtime.config").DeepSpeedConfig(Watched(train_micro_batch_size_per_gpu=1))
        return sorted(asked)
    return None
