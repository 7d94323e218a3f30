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
from dsrepro.worker.patches import old_releases, on_cpu
from dsrepro.worker.patches.applied import note

# The patch, the devices that it is for, and a file of the release with the text that calls for it.
PatchRule = tuple[Callable[[], str | None], tuple[str, ...], str, str]
ANY, CPU, CUDA = ("cpu", "cuda"), ("cpu",), ("cuda",)
_WAITS_FOR_STREAM = "def wait(self) -> None:\n        get_accelerator().current_stream().synchronize()"
BEFORE_IMPORT: list[PatchRule] = [
    (old_releases.torch_six, ANY, "runtime/utils.py", "\nfrom torch._six"),
    (old_releases.global_rank, ANY, "runtime/engine.py", "distributed_c10d import _get_global_rank"),
    (old_releases.tensorboard_x, ANY, "runtime/engine.py", "\nfrom tensorboardX"),
    (old_releases.tensorboard_x, ANY, "monitor/tensorboard.py", "\nfrom tensorboardX"),
    (old_releases.collections_abc, ANY, "runtime/config_utils.py", "collections.Mapping"),
    (old_releases.pydantic_v1, ANY, "runtime/zero/config.py", "from pydantic import Field, validator"),
    (old_releases.elastic_agent, ANY, "elasticity/elastic_agent.py", "agent.server.api import log"),
    (old_releases.elastic_agent, ANY, "elasticity/elastic_agent.py", "api import _get_socket_with_port"),
    (old_releases.numpy_bufsize, ANY, "autotuning/scheduler.py", "import BUFSIZE"),
    (old_releases.cxx_standard, ANY, "ops/op_builder/builder.py", "-std=c++1"),
    (old_releases.import_without_nvcc, CUDA, "git_version_info.py", "= builder.is_compatible()"),
    (on_cpu.map_cuda_to_cpu, CPU, "runtime/engine.py", "torch.cuda.set_device"),
    (on_cpu.intel_extensions, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    (on_cpu.type_names, CPU, "runtime/engine.py", "torch.{}.HalfTensor"),
]
AFTER_IMPORT: list[PatchRule] = [
    (old_releases.torch_flatten, ANY, "runtime/engine.py", "UtilsBuilder()"),
    (on_cpu.gloo_for_ccl, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    (on_cpu.detached_all_gather, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    # The flat buffer is built from weights that were not detached.
    (on_cpu.detached_all_gather, CPU, "runtime/zero/stage_1_and_2.py", "use_cpu_data=False)\n"),
    (on_cpu.gradients_by_type, CPU, "runtime/zero/stage_1_and_2.py", "torch.{}.HalfTensor"),
    (on_cpu.wait_for_each_gather, CPU, "runtime/zero/partition_parameters.py", "launch_handles[-1].wait"),
    (on_cpu.streams_for_cpu, CPU, "accelerator/cpu_accelerator.py", "return noop_decorator"),
    (on_cpu.one_rank_without_stream, CPU, "runtime/zero/partition_parameters.py", _WAITS_FOR_STREAM),
    (on_cpu.skip_shared_memory_op, CPU, "comm/torch.py", "def build_shm_op"),
]


def import_deepspeed(device: str) -> None:
    apply("before", device)
    old_releases.replace_lock_files()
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
    needed = set(chosen(BEFORE_IMPORT, device)) - {old_releases.cxx_standard, on_cpu.type_names}
    if needed == {old_releases.import_without_nvcc}:
        return not old_releases.has_nvcc()
    return bool(needed)
