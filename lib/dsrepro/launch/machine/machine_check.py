"""What can this machine run, and what is missing?

`doctor` gives the table that `dsrepro doctor` prints: packages, devices, compilers and the cache. Whatever
needs torch is tried in another process, by `trial_build.py`, so that a broken torch becomes a row and not a
crash. `compare_needs` sets what one study needs beside what there is.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from dsrepro.launch.machine import devices, interpreter
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput

if TYPE_CHECKING:  # It imports torch, which is only tried in a process of its own.
    from dsrepro.launch.machine.trial_build import Trial

# A row holds what was checked, its state, and a detail.
Row = tuple[str, str, str]
_WITHOUT_KERNELS = "Configs that use DeepSpeed's own Adam cannot be tested; torch_adam still can."


def doctor() -> pd.DataFrame:
    """A row for each thing that runs need. `state` is `ok`, `limited` or `missing`."""
    rows = [*_package_rows(), *_torch_rows(), _cache_row()]
    return pd.DataFrame(rows, columns=["what", "state", "detail"])


def compare_needs(gpus: int, gpu_gb: float, memory_gb: float, disk_gb: float) -> pd.DataFrame:
    """What a study needs, beside what this machine has. Disk is what is free for the cache."""
    large_enough = sum(gpu.memory >= gpu_gb * 1e9 for gpu in devices.gpus()) if gpus else 0
    rows = [
        (f"GPUs with {gpu_gb:g} GB" if gpu_gb else "GPUs", gpus, large_enough),
        ("GB of memory", memory_gb, devices.memory() // 10**9),
        ("GB of free disk", disk_gb, shutil.disk_usage(cache_folder("runs")).free // 10**9),
    ]
    asked_for = [(what, needed, here) for what, needed, here in rows if needed]
    return pd.DataFrame(asked_for, columns=["what", "needed", "here"])


def _package_rows() -> Iterator[Row]:
    yield "python", "ok", sys.version.split()[0]
    for name in (*interpreter.VERSIONED, "papermill"):
        version = interpreter.version(name)
        yield name, "ok" if version else "missing", version or f"Run `pip install {name}`."


def _torch_rows() -> Iterator[Row]:
    # As for the ranks, ninja is beside the interpreter.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    command = [sys.executable, "-m", "dsrepro.launch.machine.trial_build"]
    answer = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False
    )
    if answer.returncode:
        yield "import torch", "missing", (answer.stderr.strip().splitlines() or ["failed"])[-1]
        return
    trial: Trial = json.loads(answer.stdout.splitlines()[-1])
    yield from _device_rows(trial)
    yield _nvcc_row(trial)
    yield _compiler_row(trial["compiler_trouble"])


def _device_rows(trial: "Trial") -> Iterator[Row]:
    memory = devices.memory() / 2**30
    cpu = f"{devices.cores()} cores, {memory:.0f} GiB. Any number of ranks can share them through gloo."
    if trial["gloo"]:
        yield "CPU", "ok", cpu
    else:
        yield "CPU", "missing", "This torch was built without gloo."
    gpus = devices.gpus()
    if not gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not trial["cuda"]:
            reason = "This torch was built without CUDA"
        elif visible is None:
            reason = "None found"
        else:
            reason = f"None found with CUDA_VISIBLE_DEVICES={visible!r}"
        yield "GPUs", "limited", f"{reason}. Runs use the CPU, and findings are not confirmed on CUDA."
    else:
        names = ", ".join(sorted({gpu.name for gpu in gpus}))
        most = len(gpus) * devices.ranks_per_gpu()
        beyond = f"Comparisons with over {most} rank(s) use the CPU. --ranks-per-gpu raises that."
        yield "GPUs", "ok", f"{len(gpus)} ({names}). {beyond}"
        yield ("NCCL", "ok", "in torch") if trial["nccl"] else ("NCCL", "missing", "This torch lacks it.")


def nvcc_version(cuda_home: str | None) -> str | None:
    """The version of the compiler that DeepSpeed would use: the one under torch's CUDA_HOME."""
    if cuda_home is None:
        return None
    try:
        output = subprocess.check_output([Path(cuda_home, "bin", "nvcc"), "-V"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    match = re.search(r"release (\d+\.\d+)", output)
    return match[1] if match else None


def mixable_versions(package: str | None) -> set[str] | None:
    """The CUDA versions that a release lets differ in their minor number, or None if it accepts any.

    Older releases list them in `cuda_minor_mismatch_ok`, which has none of CUDA 13.
    """
    builder = Path(package or "", "ops/op_builder/builder.py")
    source = builder.read_text(errors="replace") if package and builder.is_file() else ""
    table = re.search(r"^cuda_minor_mismatch_ok = \{.*?^\}", source, re.MULTILINE | re.DOTALL)
    is_waived = os.environ.get("DS_SKIP_CUDA_CHECK") == "1" and "DS_SKIP_CUDA_CHECK" in source
    return set(re.findall(r'"(\d+\.\d+)"', table[0])) if table and not is_waived else None


def compare_cuda(
    nvcc: str | None, torch_cuda: str | None, mixable: set[str] | None = None
) -> tuple[str, str]:
    """The state and detail for this pair of CUDA versions.

    DeepSpeed builds its kernels when the major versions match, and the release allows the minor ones.
    """
    if torch_cuda is None:
        return "ok", "Not needed, as this torch was built without CUDA."
    if nvcc is None:
        return (
            "limited",
            f"Not found. On a GPU, install CUDA {torch_cuda} and set CUDA_HOME. {_WITHOUT_KERNELS}",
        )
    if nvcc.split(".")[0] != torch_cuda.split(".")[0]:
        return (
            "limited",
            f"{nvcc}, but torch has CUDA {torch_cuda}: point CUDA_HOME at that. {_WITHOUT_KERNELS}",
        )
    if nvcc != torch_cuda and mixable is not None and not {nvcc, torch_cuda} <= mixable:
        return (
            "limited",
            f"{nvcc}, and torch has CUDA {torch_cuda}. The installed DeepSpeed refuses that pair, unless "
            f"DS_SKIP_CUDA_CHECK is 1. {_WITHOUT_KERNELS}",
        )
    if nvcc != torch_cuda:
        return "ok", f"{nvcc}, and torch has CUDA {torch_cuda}. Older DeepSpeed releases may want them equal."
    return "ok", f"{nvcc}, the same as torch's CUDA."


def _nvcc_row(trial: "Trial") -> Row:
    version = nvcc_version(trial["cuda_home"])
    if trial["cuda"] and trial["cuda_home"] and not version:
        advice = f"Point it at CUDA {trial['cuda']}. {_WITHOUT_KERNELS}"
        return (
            "nvcc",
            "limited",
            f"CUDA_HOME is {trial['cuda_home']}, which has no bin/nvcc that runs. {advice}",
        )
    mixable = mixable_versions(interpreter.describe_own()["deepspeed"])
    state, detail = compare_cuda(version, trial["cuda"], mixable)
    if state == "ok" and trial["nvcc_trouble"]:
        failure = (
            f"{version} in {trial['cuda_home']} could not build a trial kernel: {trial['nvcc_trouble']}."
        )
        return "nvcc", "limited", f"{failure} On a GPU it takes the whole CUDA toolkit. {_WITHOUT_KERNELS}"
    return "nvcc", state, detail


def _compiler_row(trouble: str | None) -> Row:
    if trouble:
        return "C++ compiler", "limited", f"Could not build a trial kernel: {trouble}. {_WITHOUT_KERNELS}"
    return "C++ compiler", "ok", "Built a trial kernel. DeepSpeed's take a minute or two, on first use."


def _cache_row() -> Row:
    try:
        folder = cache_folder("runs").parent
    except BadInput as error:
        return "cache", "missing", str(error)
    if not os.access(folder, os.W_OK):
        return "cache", "missing", f"{folder} is not writable. Set DSREPRO_CACHE to another folder."
    return "cache", "ok", f"{folder}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free."
