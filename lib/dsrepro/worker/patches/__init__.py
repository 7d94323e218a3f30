"""Small changes that let a release run on this torch and device. The report lists each that was made.

None edits DeepSpeed's files or its arithmetic. A patch is chosen by what the release's source contains, and
not by its version, so the choice also holds for a commit between two releases.

A patch is a function, and is reported under that function's name. It returns the sentence for the report, or
None if it found nothing to do. A patch that matters only on some paths returns None too, and notes its
sentence itself once such a path is taken. docs/releases.md lists them all.

Start with the two tables below, which say what is patched around the import of DeepSpeed.

    old_releases.py   What old releases expect of Python, torch and other packages, and no longer find.
    on_cpu.py         What a release needs in order to run on a CPU, with gloo.
    front_ends.py     What DeepSpeed, Trainer and Lightning refuse or get wrong on a CPU.
    engine.py         What depends on the config or the model. Only our own loop makes these.
    applied.py        The list of the patches that this process has made.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module, util
from pathlib import Path
from typing import NamedTuple

from dsrepro.system.files import file_contains
from dsrepro.worker.patches import old_releases, on_cpu
from dsrepro.worker.patches.applied import note

Patch = Callable[[], str | None]


class Rule(NamedTuple):
    """A patch is made on one of `devices` if `file`, in DeepSpeed's package, contains `text`."""

    patch: Patch
    devices: tuple[str, ...]
    file: str
    text: str


ANY = ("cpu", "cuda")
CPU = ("cpu",)
CUDA = ("cuda",)
_WAITS_FOR_STREAM = "def wait(self) -> None:\n        get_accelerator().current_stream().synchronize()"
BEFORE_IMPORT = [
    Rule(old_releases.torch_six, ANY, "runtime/utils.py", "\nfrom torch._six"),
    Rule(old_releases.global_rank, ANY, "runtime/engine.py", "distributed_c10d import _get_global_rank"),
    Rule(old_releases.tensorboard_x, ANY, "runtime/engine.py", "\nfrom tensorboardX"),
    Rule(old_releases.tensorboard_x, ANY, "monitor/tensorboard.py", "\nfrom tensorboardX"),
    Rule(old_releases.collections_abc, ANY, "runtime/config_utils.py", "collections.Mapping"),
    Rule(old_releases.pydantic_v1, ANY, "runtime/zero/config.py", "from pydantic import Field, validator"),
    Rule(old_releases.elastic_agent, ANY, "elasticity/elastic_agent.py", "agent.server.api import log"),
    Rule(old_releases.elastic_agent, ANY, "elasticity/elastic_agent.py", "api import _get_socket_with_port"),
    Rule(old_releases.numpy_bufsize, ANY, "autotuning/scheduler.py", "import BUFSIZE"),
    Rule(old_releases.cxx_standard, ANY, "ops/op_builder/builder.py", "-std=c++1"),
    Rule(old_releases.import_without_nvcc, CUDA, "git_version_info.py", "= builder.is_compatible()"),
    Rule(on_cpu.map_cuda_to_cpu, CPU, "runtime/engine.py", "torch.cuda.set_device"),
    Rule(on_cpu.intel_extensions, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    Rule(on_cpu.type_names, CPU, "runtime/engine.py", "torch.{}.HalfTensor"),
]
AFTER_IMPORT = [
    Rule(old_releases.torch_flatten, ANY, "runtime/engine.py", "UtilsBuilder()"),
    Rule(on_cpu.gloo_for_ccl, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    Rule(on_cpu.detached_all_gather, CPU, "accelerator/cpu_accelerator.py", "\nimport oneccl_bindings"),
    # The flat buffer is built from weights that were not detached.
    Rule(on_cpu.detached_all_gather, CPU, "runtime/zero/stage_1_and_2.py", "use_cpu_data=False)\n"),
    Rule(on_cpu.gradients_by_type, CPU, "runtime/zero/stage_1_and_2.py", "torch.{}.HalfTensor"),
    Rule(on_cpu.wait_for_each_gather, CPU, "runtime/zero/partition_parameters.py", "launch_handles[-1].wait"),
    Rule(on_cpu.streams_for_cpu, CPU, "accelerator/cpu_accelerator.py", "return noop_decorator"),
    Rule(on_cpu.one_rank_without_stream, CPU, "runtime/zero/partition_parameters.py", _WAITS_FOR_STREAM),
    Rule(on_cpu.skip_shared_memory_op, CPU, "comm/torch.py", "def build_shm_op"),
]


def import_deepspeed(device: str) -> None:
    """Imports DeepSpeed, with the patches that it needs on this device."""
    apply("before", device)
    old_releases.replace_lock_files()
    import_module("deepspeed")
    apply("after", device)


@cache
def apply(when: str, device: str) -> None:
    """Makes the patches that come "before" or "after" DeepSpeed's import. A second call does nothing."""
    rules = BEFORE_IMPORT if when == "before" else AFTER_IMPORT
    for patch in chosen(rules, device):
        note(patch, patch())


def chosen(rules: list[Rule], device: str) -> list[Patch]:
    """Returns the patches that the installed release needs, each once and in the order of the rules."""
    patches = [rule.patch for rule in rules if device in rule.devices and contains(rule.file, rule.text)]
    return list(dict.fromkeys(patches))


def contains(file: str, text: str) -> bool:
    """Whether a file in DeepSpeed's package has this text. It does not import DeepSpeed."""
    spec = util.find_spec("deepspeed")
    assert spec and spec.origin
    return file_contains(Path(spec.origin).parent / file, text)


def cannot_import_unaided(device: str) -> bool:
    """Whether a new Python needs our patches merely to import this release."""
    # These two are made before the import, but matter only later.
    needed = set(chosen(BEFORE_IMPORT, device)) - {old_releases.cxx_standard, on_cpu.type_names}
    if needed == {old_releases.import_without_nvcc}:
        return not old_releases.has_nvcc()
    return bool(needed)
