"""Waits for a process to import torch or DeepSpeed, and then patches and taps them. It imports neither."""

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

Action = Callable[[], None]
_LIGHTNING = ("lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed")
_OTHER_ACCELERATORS = ("torch_npu", "torch_mlu", "torch_musa", "torch_sdaa", "habana_frameworks")
_ahead: list[Armed] = []


def arm(start_folder: str) -> None:
    """The recording goes into the folder above."""
    armed = Armed(Path(start_folder), _order_in(start_folder))
    armed.begin()
    _wait_for_imports(armed)


def arm_ahead() -> None:
    """For a server, whose imports are tapped before any command is known. Each fork calls `move_to`."""
    order: WatchOrder = {
        "steps": None,
        "release": None,
        "ends_with": None,
        "records": True,
        "memory": False,
        "stall": math.inf,
        "shared_gpus": [],
    }
    _ahead.append(Armed(Path(os.devnull, "nowhere"), order))
    _wait_for_imports(_ahead[0])


def move_to(start_folder: str) -> None:
    Path(start_folder, "loaded").touch()
    _ahead[0].move_to(Path(start_folder), _order_in(start_folder))


def _order_in(start_folder: str) -> WatchOrder:
    return json.loads(Path(start_folder, "order.json").read_bytes())


def _wait_for_imports(armed: Armed) -> None:
    before = {"deepspeed": armed.before_deepspeed}
    after: dict[str, Action] = {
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
    sys.meta_path.insert(0, AroundImports(before, after))
    for name in [name for name in after if name in sys.modules]:
        after[name]()


def _attempt(action: Action | None) -> None:
    """The script's import must go through whatever happens to ours."""
    try:
        if action:
            action()
    except Exception as error:
        print(f"dsrepro cannot patch or watch this process: {error!r}", file=sys.stderr)


def _end_with(process: int) -> None:
    while Path(f"/proc/{process}").exists():
        time.sleep(1)
    os._exit(1)


class AroundImports:
    """Stays armed until a module really runs, since transformers looks for DeepSpeed without importing it."""

    def __init__(self, before: dict[str, Action], after: dict[str, Action]) -> None:
        self._before, self._after = before, after

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._after:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            is_ours = module.__name__ == name  # A loader may serve other modules too.
            if is_ours:
                _attempt(self._before.pop(name, None))
            run(module)
            if is_ours:
                _attempt(self._after.pop(name, None))

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


class Armed:
    def __init__(self, folder: Path, order: WatchOrder) -> None:
        self._folder = folder
        self._order = order
        self._watcher: Watcher | None = None
        self._files: FileTaps | None = None

    def begin(self) -> None:
        shared_gpu.take_a_place(self._order["shared_gpus"])
        if self._order["ends_with"] and Path(f"/proc/{self._order['ends_with']}").exists():
            threading.Thread(target=_end_with, args=[self._order["ends_with"]], daemon=True).start()

    def move_to(self, folder: Path, order: WatchOrder) -> None:
        self._folder = folder
        self._order = order
        self.begin()
        if self._watcher:
            self._watcher.move_to(folder, order)
        if "deepspeed" in sys.modules:
            self._name_local_size()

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
        """torch compiles nothing while tensors are followed, and `fullgraph` would make an error of that."""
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
        import_module("torch")  # Its taps import the patches, so it cannot be left to those.
        if self._patched_device == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
            self._name_local_size()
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

    def _name_local_size(self) -> None:
        if self._order["release"]:  # Older ones would ask numactl how many devices there are.
            os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))

    @property
    def _patched_device(self) -> str | None:
        """On an accelerator, a script's own DeepSpeed runs as it is."""
        return "cpu" if self._is_on_cpu else "cuda" if self._order["release"] else None

    @cached_property
    def _is_on_cpu(self) -> bool:
        if named := os.environ.get("DS_ACCELERATOR"):
            return named == "cpu"
        torch = import_module("torch")
        has_xpu = getattr(torch._C, "_has_xpu", False)
        # Counting devices does not start CUDA, which a script that forks would not survive.
        return not (torch.cuda.device_count() or has_xpu or any(map(util.find_spec, _OTHER_ACCELERATORS)))
