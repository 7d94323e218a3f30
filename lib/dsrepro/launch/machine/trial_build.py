"""Can this machine compile DeepSpeed's kernels?

`doctor` runs this file as a module. It builds one tiny C++ kernel and one CUDA kernel through torch's
`cpp_extension`, as DeepSpeed builds its own, and prints a `Trial` as JSON.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.utils import cpp_extension

# torch/extension.h and ATen.h would take a minute. These are what they, and the kernels, need of the machine.
_FOR_CPU = """
#include <Python.h>
#include <omp.h>
#include <c10/util/Half.h>
float trial() { return c10::Half(1.0f) * omp_get_max_threads(); }
"""
_FOR_CUDA = """
#if __has_include(<ATen/cuda/CUDAContextLight.h>)
#include <ATen/cuda/CUDAContextLight.h>
#else
#include <ATen/cuda/CUDAContext.h>
#endif
#include <cuda_fp16.h>
__global__ void trial(__half* values) { values[threadIdx.x] = __float2half(1.0f); }
"""


class Trial(TypedDict):
    """What torch was built with, and the first error of each build that failed."""

    cuda: str | None
    """This is the version that torch was built with."""
    cuda_home: str | None
    gloo: bool
    nccl: bool
    compiler_trouble: str | None
    nvcc_trouble: str | None


def main() -> None:
    """Prints the `Trial`."""
    if not torch.cuda.is_available():
        # With no GPU to ask, torch has to be told an architecture.
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")
    openmp = ["-fopenmp"]
    trial: Trial = {
        "cuda": torch.version.cuda,
        "cuda_home": cpp_extension.CUDA_HOME,
        "gloo": torch.distributed.is_gloo_available(),
        "nccl": torch.distributed.is_nccl_available(),
        "compiler_trouble": _build_error("on_cpu.cpp", _FOR_CPU, extra_cflags=openmp, extra_ldflags=openmp),
        # In most releases DeepSpeedCPUAdam links cuRAND when there is a GPU.
        "nvcc_trouble": torch.version.cuda
        and _build_error("on_cuda.cu", _FOR_CUDA, extra_ldflags=["-lcurand"]),
    }
    print(json.dumps(trial))


def _build_error(file: str, source: str, **flags: Any) -> str | None:
    """The first error in compiling, linking and loading the file, if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file)
        path.write_text(source)
        try:
            cpp_extension.load(
                path.stem, [str(path)], build_directory=folder, is_python_module=False, **flags
            )
        except Exception as error:  # torch raises several kinds, and passes on those of subprocess.
            message = str(error).replace(f"{folder}/", "").strip()
            first_error = re.search(
                r"(?<=error: )(?!ld returned).*|nvcc fatal.*|cannot find .*|\S+: not found", message
            )
            return (first_error[0] if first_error else message.splitlines()[-1])[:200].rstrip(". ")
    return None


if __name__ == "__main__":
    main()
