"""What software and hardware do the ranks run on, and what of that could change a result?

Planning calls `find` with a device, an interpreter and a release. The `Environment` that it gives has the
ranks' variables, and an `identity`: versions, hashes of DeepSpeed's source and of ours, the hardware, and the
variables that count as inputs. The identity is part of each key in the store, so a run is not reused once any
of that has changed.
"""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from dsrepro.launch.machine import cluster, devices, interpreter
from dsrepro.launch.machine.interpreter import Interpreter
from dsrepro.launch.per_call import once_per_call
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, mark_used
from dsrepro.system.errors import BadInput

PACKAGE = Path(__file__).parents[2]
# These can change which kernels run, or how they round, so they are also sent to other nodes.
_NUMERIC = (
    *("ATEN_", "CUBLAS", "CUDA_HOME", "CUDNN_", "DNNL_", "DS_"),
    *("MKL_", "NCCL_", "NVIDIA_TF32", "ONEDNN_", "TORCH_"),
)
# A shell left over from another launcher must not reconfigure the ranks.
_OTHER_LAUNCHERS = ("ACCELERATE_", "TORCHELASTIC_", "LOCAL_SIZE", "DS_ACCELERATOR")
# The training libraries read hundreds of variables, so each counts as an input unless it is known not to be.
_NO_INPUT = re.compile(
    "|".join(
        [
            # These tell one shell, terminal, login or batch job from another.
            r"_|PWD|OLDPWD|SHLVL|SHELL|PS\d|HOSTNAME|DISPLAY|WINDOW\w*|COLUMNS|LINES|STY|\w*(TERM|TTY)(_\w+)?",
            r"(SSH|TMUX|XDG_SESSION|DBUS|VSCODE|SLURM|SLURMD|GITHUB|RUNNER)(_\w+)?|\w*COLOR\w*|\w*PAGER",
            # These are set by what starts dsrepro: make, an activated environment, Jupyter or pytest.
            r"MAKE\w*|MFLAGS|ONLY|PROFILE|DEVICE|PATH|VIRTUAL_ENV\w*|MPLBACKEND|(JPY|PYDEVD|PYTEST)_\w+",
            # Importing torch's compiler or scikit-learn sets these.
            r"TORCHINDUCTOR_CACHE_DIR|KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK",
            # What these decide is in the key in another form, or changes no result.
            r"CUDA_VISIBLE_DEVICES|TORCH_EXTENSIONS_DIR|DSREPRO_(?!HOSTS|SLURM)\w+",
        ]
    )
)
# Freed memory stays with the process. Otherwise page faults differ between identical processes, and take a
# fifth of a pretrained model's time.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
_RANKS_CODE = ("worker", "contract", "config/schedules.py", "workloads")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_describe = once_per_call(interpreter.describe)


class _BuildTarget(TypedDict):
    """What a compiled kernel depends on, besides its source."""

    python: str
    interpreter: str | None
    """This is the interpreter that the run names, or None for the caller's."""
    versions: dict[str, str | None]
    device: str
    processor: tuple[str, str]
    gpus: list[str]


class Identity(_BuildTarget):
    """All of an environment that can change a result. `deepspeed`, `packages` and `worker` are hashes."""

    deepspeed: str | None
    packages: str
    worker: list[str]
    variables: dict[str, str]
    nodes: int | None


@dataclass(frozen=True)
class Environment:
    """An interpreter, a DeepSpeed and a device, with the variables that ranks get there."""

    device: str
    interpreter: Interpreter
    release: Path | None
    """This is a folder to put first on the import path, or None for the interpreter's own DeepSpeed."""
    identity: Identity
    """A fork server is replaced when this changes."""
    variables: dict[str, str]
    """These are the caller's own, with `set_here` over them."""
    set_here: dict[str, str]
    """These are the ones that dsrepro sets, also in the command that starts each node."""

    @property
    def deepspeed(self) -> Path | None:
        """The folder of the `deepspeed` package that ranks import, if there is one."""
        if self.release:
            return self.release / "deepspeed"
        installed = self.interpreter["deepspeed"]
        return Path(installed) if installed else None

    @property
    def is_own_python(self) -> bool:
        return self.interpreter["executable"] == sys.executable


def find(device: str, python: str | None = None, release: Path | None = None) -> Environment:
    """The environment for ranks on `device`. Without `python` or `release`, it has this interpreter's own."""
    facts = _describe(python)
    if not (release or facts["deepspeed"] or python):
        raise BadInput("DeepSpeed is not installed in this Python. Run `pip install deepspeed`.")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_OTHER_LAUNCHERS)}
    numeric = {key: value for key, value in inherited.items() if key.startswith(_NUMERIC)}
    # A compiled kernel suits only what it was built for, so each such combination has a folder of its own.
    builds_on: _BuildTarget = {
        "python": facts["python"],
        "interpreter": python,
        "versions": facts["versions"],
        "device": device,
        "processor": devices.processor(),
        "gpus": sorted({gpu.name for gpu in devices.gpus()}) if device == "cuda" else [],
    }
    name = release.name if release else "installed"
    kernels = cache_folder("kernels") / f"{name}-{device}-{files.hash_of_value(builds_on)[:12]}"
    mark_used(kernels)
    set_here = _variables_to_set(inherited, numeric, device, facts["executable"], kernels)
    if not cluster.elsewhere():
        # Ranks on one machine talk over loopback, and so listen on no other interface.
        set_here |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": _LOOPBACK}
    elif "GLOO_SOCKET_IFNAME" in inherited:
        set_here["GLOO_SOCKET_IFNAME"] = inherited["GLOO_SOCKET_IFNAME"]
    variables = inherited | set_here
    package = release / "deepspeed" if release else facts["deepspeed"]
    nodes = cluster.chosen()
    identity: Identity = {
        **builds_on,
        # DeepSpeed counts by its content, since a maintainer edits it without changing its version.
        "deepspeed": files.hash_of_path(Path(package), files.SOURCE_SUFFIXES) if package else None,
        "packages": facts["packages"],
        "worker": [files.hash_of_path(PACKAGE / part, files.SOURCE_SUFFIXES) for part in _RANKS_CODE],
        "variables": inputs_among(variables),
        "nodes": nodes.nodes if nodes else None,
    }
    return Environment(device, facts, release, identity, variables, set_here)


def inputs_among(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that may change a result."""
    return {name: value for name, value in variables.items() if not _NO_INPUT.fullmatch(name)}


def _package_alone() -> Path:
    """A folder in which another Python sees dsrepro, and none of the packages installed beside it."""
    folder = cache_folder("scratch") / f"package-{files.hash_of_value(str(PACKAGE))[:12]}"
    folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (folder / "dsrepro").symlink_to(PACKAGE)
    return folder


def _variables_to_set(
    inherited: dict[str, str], numeric: dict[str, str], device: str, python: str, kernels: Path
) -> dict[str, str]:
    programs = [str(Path(python).parent), str(Path(sys.executable).parent), inherited.get("PATH", os.defpath)]
    imports = [None if python == sys.executable else str(_package_alone()), inherited.get("PYTHONPATH")]
    fixed = {
        "TORCH_EXTENSIONS_DIR": str(kernels),
        # ninja is beside the interpreter, whose environment need not be activated.
        "PATH": os.pathsep.join(programs),
        "PYTHONPATH": os.pathsep.join(filter(None, imports)),
        # With one thread for each rank, rounding does not depend on the machine's size.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        # With this, torch can say whether CUDA is available without starting the driver.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        **KEEPING_MEMORY,
    }
    # CUDA is left for DeepSpeed to detect: naming it sends 0.12.4 and 0.12.5 into endless recursion.
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    # cuBLAS needs this to be deterministic. It comes first, so that a user's own value wins.
    defaults = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return defaults | numeric | fixed | (on_cpu if device == "cpu" else {})
