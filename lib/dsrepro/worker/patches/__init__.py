"""Small changes that let a release run on this torch and device. The report lists each that was made.

None edits DeepSpeed's files or its arithmetic. A patch is chosen by what the release's source contains,
which also holds for a commit between two releases.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module, util
from pathlib import Path

from dsrepro.system.files import holds
from dsrepro.worker.patches import (
    cuda_on_cpu,
    gloo_order,
    intel_cpu,
    kernel_lock,
    missing_names,
    without_nvcc,
)
from dsrepro.worker.patches.applied import note

# The patch, the devices that it is for, and a file of the release with the text that calls for it.
PatchRule = tuple[Callable[[], str | None], tuple[str, ...], str, str]
ANY, CPU, CUDA = ("cpu", "cuda"), ("cpu",), ("cuda",)
_WAITS_FOR_STREAM = "def wait(self) -> None:\n        get_accelerator().current_stream().synchronize()"
BEFORE_IMPORT: list[PatchRule] = [
    (missing_names.torch_six, ANY, "runtime/utils.py", "\nfrom torch._six"),
    (missing_names.global_rank, ANY, "runtime/engine.py", "distributed_c10d import _get_global_rank"),
    (missing_names.tensorboard_x, ANY, "runtime/engine.py", "\nfrom tensorboardX"),
    (missing_names.tensorboard_x, ANY, "monitor/tensorboard.py", "\nfrom tensorboardX"),
    (missing_names.collections_abc, ANY, "runtime/config_utils.py", "collections.Mapping"),
    (missing_names.pydantic_v1, ANY, "runtime/zero/config.py", "from pydantic import Field, validator"),
    (missing_names.elastic_agent, ANY, "elasticity/elastic_agent.py", "agent.server.api import log"),
    (missing_names.elastic_agent, ANY, "elasticity/elastic_agent.py", "api import _get_socket_with_port"),
    (missing_names.numpy_bufsize, ANY, "autotuning/scheduler.py", "import BUFSIZE"),
    (missing_names.cxx_standard, ANY, "ops/op_builder/builder.py", "-std=c++1"),
    (without_nvcc.import_without_nvcc, CUDA, "git_version_info.py", "= builder.is_compatible()"),
    (cuda_on_cpu.map_cuda_to_cpu, CPU, "runtime/engine.py", "torch.cuda.set_device"),
    (intel_cpu.intel_extensions, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    (intel_cpu.type_names, CPU, "runtime/engine.py", "torch.{}.HalfTensor"),
]
AFTER_IMPORT: list[PatchRule] = [
    (missing_names.torch_flatten, ANY, "runtime/engine.py", "UtilsBuilder()"),
    (intel_cpu.gloo_for_ccl, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    (intel_cpu.detached_all_gather, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    # The flat buffer is built from weights that were not detached.
    (intel_cpu.detached_all_gather, CPU, "runtime/zero/stage_1_and_2.py", "use_cpu_data=False)\n"),
    (intel_cpu.gradients_by_type, CPU, "runtime/zero/stage_1_and_2.py", "torch.{}.HalfTensor"),
    (gloo_order.wait_for_each_gather, CPU, "runtime/zero/partition_parameters.py", "launch_handles[-1].wait"),
    (cuda_on_cpu.streams_for_cpu, CPU, "accelerator/cpu_accelerator.py", "return noop_decorator"),
    (intel_cpu.one_rank_without_stream, CPU, "runtime/zero/partition_parameters.py", _WAITS_FOR_STREAM),
    (intel_cpu.skip_shared_memory_op, CPU, "comm/torch.py", "def build_shm_op"),
]


def import_deepspeed(device: str) -> None:
    apply("before", device)
    kernel_lock.replace_lock_files()
    import_module("deepspeed")
    apply("after", device)


@cache
def apply(when: str, device: str) -> None:
    for patch in chosen(BEFORE_IMPORT if when == "before" else AFTER_IMPORT, device):
        note(patch, patch())


def chosen(rules: list[PatchRule], device: str) -> list[Callable[[], str | None]]:
    return list(
        dict.fromkeys(patch for patch, devices, *mark in rules if device in devices and contains(*mark))
    )


def contains(file: str, text: str) -> bool:
    spec = util.find_spec("deepspeed")
    assert spec and spec.origin
    return holds(Path(spec.origin).parent / file, text)


def cannot_import_unaided(device: str) -> bool:
    needed = set(chosen(BEFORE_IMPORT, device)) - {missing_names.cxx_standard, intel_cpu.type_names}
    if needed == {without_nvcc.import_without_nvcc}:
        return not without_nvcc.has_nvcc()
    return bool(needed)
