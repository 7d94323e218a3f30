"""When the taps and patches go in: as the script itself imports each library.

`start.py` calls `arm` in every Python of a watched command, and many of those never train. So this imports
neither torch nor DeepSpeed. It puts a finder on `sys.meta_path`, which runs a method of `_ArmedProcess` just
before or just after one of the modules in `_wait_for_imports` is executed. `after_torch` creates the
process's `Watcher`, and the later methods connect more taps to it.
"""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dsrepro.system import shared_gpu

if TYPE_CHECKING:
    from dsrepro.contract.folder import WatchOrder
    from dsrepro.worker.watching.on_files import FileTaps
    from dsrepro.worker.watching.watcher import Watcher

_ImportCallback = Callable[[], None]
_LIGHTNING = ("lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed")
_OTHER_ACCELERATORS = ("torch_npu", "torch_mlu", "torch_musa", "torch_sdaa", "habana_frameworks")

# `arm_ahead` leaves its one entry here, where each fork of the server finds it.
_armed_ahead: list[_ArmedProcess] = []


def arm(start_folder: str) -> None:
    """Arms a new Python. `start_folder` is the hidden folder that `watch` keeps inside the recording's."""
    armed = _ArmedProcess(Path(start_folder), _read_order(start_folder))
    armed.begin()
    _wait_for_imports(armed)


def arm_ahead() -> None:
    """Arms a server of `launch/warm`, which imports torch before any command is known.

    The order and the folder are placeholders. Each fork of the server replaces them by calling `move_to`.
    """
    order: WatchOrder = {
        "steps": None,
        "release": None,
        "ends_with": None,
        "records": True,
        "memory": False,
        "stall": math.inf,
        "shared_gpus": [],
    }
    _armed_ahead.append(_ArmedProcess(Path(os.devnull, "nowhere"), order))
    _wait_for_imports(_armed_ahead[0])


def move_to(start_folder: str) -> None:
    """Does for a fork of an armed server what `start.py` does for a new Python."""
    Path(start_folder, "loaded").touch()
    _armed_ahead[0].move_to(Path(start_folder), _read_order(start_folder))


def _read_order(start_folder: str) -> WatchOrder:
    return json.loads(Path(start_folder, "order.json").read_bytes())


def _wait_for_imports(armed: _ArmedProcess) -> None:
    before = {"deepspeed": armed.before_deepspeed}
    after: dict[str, _ImportCallback] = {
        "torch": armed.after_torch,
        "torch._dynamo": armed.after_dynamo,
        "deepspeed": armed.after_deepspeed,
        "deepspeed.utils.zero_to_fp32": armed.after_exporter,
        "torch.distributed.fsdp": armed.after_fsdp,
        "safetensors.torch": armed.after_safetensors,
        "transformers.modeling_utils": armed.after_transformers,
        "accelerate.state": armed.after_accelerate,
        "accelerate.accelerator": armed.after_accelerator,
        "transformers.training_args": armed.after_trainer_arguments,
    }
    after |= {name: partial(armed.after_lightning, name) for name in _LIGHTNING}
    sys.meta_path.insert(0, _AroundImports(before, after))

    already_imported = [name for name in after if name in sys.modules]
    for name in already_imported:
        after[name]()


class _AroundImports:
    """A finder that runs callbacks around the execution of some modules, and leaves the finding to others.

    A callback is used up when its module is executed, and not when it is found, because transformers looks
    for DeepSpeed without importing it.
    """

    def __init__(self, before: dict[str, _ImportCallback], after: dict[str, _ImportCallback]) -> None:
        self._before = before
        self._after = after

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._after:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            is_awaited = module.__name__ == name  # A loader may serve other modules too.
            if is_awaited:
                _attempt(self._before.pop(name, None))
            execute(module)
            if is_awaited:
                _attempt(self._after.pop(name, None))

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _attempt(callback: _ImportCallback | None) -> None:
    """The script's import must go through, whatever happens to our callback."""
    try:
        if callback:
            callback()
    except Exception as error:
        print(f"dsrepro cannot patch or watch this process: {error!r}", file=sys.stderr)


class _ArmedProcess:
    """What is done at each import. Our own modules import torch, so they are imported late here too.

    Taps only look. Patches (`worker/patches`) change a library, so that it runs on a CPU or on this torch.
    A process whose order has `records` off gets the patches alone, and has no watcher.
    """

    def __init__(self, folder: Path, order: WatchOrder) -> None:
        self._folder = folder
        self._order = order
        self._watcher: Watcher | None = None
        self._files: FileTaps | None = None

    def begin(self) -> None:
        shared_gpu.move_to_shared_gpu(self._order["shared_gpus"])
        # A notebook's command must not outlive the process that it was started for.
        process = self._order["ends_with"]
        if process and Path(f"/proc/{process}").exists():
            threading.Thread(target=_exit_when_gone, args=[process], daemon=True).start()

    def move_to(self, folder: Path, order: WatchOrder) -> None:
        self._folder = folder
        self._order = order
        self.begin()
        if self._watcher:
            self._watcher.move_to(folder, order)
        if "deepspeed" in sys.modules:
            self._set_local_size()

    def after_torch(self) -> None:
        if self._order["records"]:
            from dsrepro.worker.watching import on_files, on_torch, watcher

            self._watcher = watcher.Watcher(self._folder, self._order)
            on_torch.tap(self._watcher)
            self._files = on_files.FileTaps(self._watcher)
            self._files.tap_torch()
            if self._order["memory"]:
                self._watcher.follow_memory(has_accelerator=not self._is_on_cpu)

    def after_dynamo(self) -> None:
        """torch compiles nothing while `--memory` follows tensors, and `fullgraph` would raise at that."""
        compiler = getattr(sys.modules["torch"], "compiler", None)
        if self._order["records"] and self._order["memory"] and compiler and hasattr(compiler, "set_stance"):
            compiler.set_stance("force_eager")

    def after_exporter(self) -> None:
        if self._files:
            self._files.tap_exporter()

    def after_safetensors(self) -> None:
        if self._files:
            self._files.tap_safetensors()

    def after_transformers(self) -> None:
        if self._files:
            self._files.tap_transformers()

    def after_fsdp(self) -> None:
        if self._watcher:
            with self._watcher.guard():
                import_module("dsrepro.worker.watching.on_torch").tap_fsdp(self._watcher)

    def before_deepspeed(self) -> None:
        # The taps on torch import the patches, so the patches must not be the first to import torch.
        import_module("torch")
        if self._patched_device == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
            self._set_local_size()
        if self._patched_device:
            import_module("dsrepro.worker.patches").apply("before", self._patched_device)

    def after_deepspeed(self) -> None:
        if self._patched_device:
            import_module("dsrepro.worker.patches").apply("after", self._patched_device)
        if self._is_on_cpu:
            import_module("dsrepro.worker.patches.front_ends").patch_engine()
        if self._watcher and self._files:
            with self._watcher.guard():
                import_module("dsrepro.worker.watching.on_deepspeed").tap(self._watcher)
                self._files.tap_deepspeed()
                if self._watcher.memory:
                    self._watcher.memory.follow_deepspeed(sys.modules["deepspeed"])

    def after_accelerate(self) -> None:
        if self._is_on_cpu:
            import_module("dsrepro.worker.patches.front_ends").count_ranks_in_trainer()

    def after_accelerator(self) -> None:
        if self._watcher:
            with self._watcher.guard():
                import_module("dsrepro.worker.watching.on_torch").tap_accelerate(self._watcher)

    def after_trainer_arguments(self) -> None:
        if self._is_on_cpu:
            import_module("dsrepro.worker.patches.front_ends").allow_bf16_in_trainer()

    def after_lightning(self, name: str) -> None:
        if self._is_on_cpu:
            import_module("dsrepro.worker.patches.front_ends").allow_cpu_in_lightning(name)

    def _set_local_size(self) -> None:
        # Without this variable, older releases would ask numactl how many devices there are.
        if self._order["release"]:
            os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))

    @property
    def _patched_device(self) -> str | None:
        """The device for which DeepSpeed is patched. On an accelerator, a script's own runs as it is."""
        if self._is_on_cpu:
            return "cpu"
        return "cuda" if self._order["release"] else None

    @cached_property
    def _is_on_cpu(self) -> bool:
        if accelerator := os.environ.get("DS_ACCELERATOR"):
            return accelerator == "cpu"
        torch = import_module("torch")
        has_xpu = getattr(torch._C, "_has_xpu", False)
        # Counting devices does not start CUDA, which a script that forks would not survive.
        return not (torch.cuda.device_count() or has_xpu or any(map(util.find_spec, _OTHER_ACCELERATORS)))


def _exit_when_gone(process: int) -> None:
    while Path(f"/proc/{process}").exists():
        time.sleep(1)
    os._exit(1)
