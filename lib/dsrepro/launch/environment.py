"""The software and hardware that ranks run on."""

import os
import platform
import sys
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Any

from dsrepro import digests
from dsrepro.cache import cache_folder
from dsrepro.errors import BadInput
from dsrepro.launch import devices

PACKAGE = Path(__file__).parents[1]
VERSIONED = ("torch", "deepspeed", "accelerate", "torchvision", "transformers", "numpy", "scikit-learn")
# Variables that can change which kernels run, or how they round.
_NUMERIC = ("ATEN_", "CUBLAS", "CUDNN_", "DNNL_", "DS_", "MKL_", "NCCL_", "NVIDIA_TF32", "ONEDNN_", "TORCH_")
# A shell left over from another launcher must not reconfigure the ranks.
_FOREIGN = ("ACCELERATE_", "TORCHELASTIC_", "LOCAL_SIZE", "DS_ACCELERATOR")
_SOURCES = (".py", ".cpp", ".cu", ".h")


@dataclass(frozen=True)
class Environment:
    device: str
    release: str
    identity: dict[str, Any]
    """All of it that can change a result."""
    variables: dict[str, str]


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def current(device: str) -> Environment:
    release, spec = version("deepspeed"), util.find_spec("deepspeed")
    if not (release and spec and spec.origin):
        raise BadInput("DeepSpeed is not installed in this Python. Run `pip install deepspeed`.")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_FOREIGN)}
    builds_on = {
        "python": platform.python_version(),
        "versions": {package: version(package) for package in VERSIONED},
        "device": device,
        "processor": devices.processor(),
        "gpus": sorted({gpu.name for gpu in devices.gpus()}) if device == "cuda" else [],
    }
    identity = builds_on | {
        # By content, since a maintainer edits an installed DeepSpeed without changing its version.
        "deepspeed": digests.of_path(Path(spec.origin).parent, _SOURCES),
        "worker": [digests.of_path(PACKAGE / part, _SOURCES) for part in ("worker", "job.py", "workload.py")],
        "variables": {key: value for key, value in inherited.items() if key.startswith(_NUMERIC)},
    }
    kernels = cache_folder("kernels") / f"{release}-{device}-{digests.of_value(builds_on)[:12]}"
    return Environment(device, release, identity, _variables(inherited, device, kernels))


def _variables(inherited: dict[str, str], device: str, kernels: Path) -> dict[str, str]:
    defaults = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}
    fixed = {
        "DS_ACCELERATOR": device,
        "TORCH_EXTENSIONS_DIR": str(kernels),
        # ninja is beside the interpreter, whose environment need not be activated.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{inherited.get('PATH', os.defpath)}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Freed memory stays with the process. Otherwise page faults differ between identical processes.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    }
    return defaults | inherited | fixed | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
