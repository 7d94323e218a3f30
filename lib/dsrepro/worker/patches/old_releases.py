"""Gives DeepSpeed's modules, and no others, a stand-in for a module that they import."""

from __future__ import annotations

import builtins
import collections
import collections.abc
import logging
import math
import os
import shutil
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from dsrepro.system.files import locked
from dsrepro.worker.patches.applied import note

# MERGED: (was redirect.py) Gives DeepSpeed's modules, and no others, a stand-in for a module that they
# MERGED: import.


class View(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def redirect(module: ModuleType, stand_in: ModuleType) -> None:
    intercept_imports(lambda found: stand_in if found is module else found)


def intercept_imports(replace: Callable[[ModuleType], ModuleType]) -> None:
    original = builtins.__import__

    def redirected(name: str, globals: Any = None, *rest: Any, **named: Any) -> ModuleType:
        found = original(name, globals, *rest, **named)
        if (globals or {}).get("__name__", "").partition(".")[0] == "deepspeed":
            return replace(found)
        return found

    builtins.__import__ = redirected


# MERGED: (was missing_names.py) What old releases expect of Python, torch and other packages, and no longer
# MERGED: find.


def add_module(name: str, **contents: Any) -> bool:
    """Adds a stand-in, unless the real module is there."""
    if name in sys.modules or util.find_spec(name):
        return False
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __spec__=util.spec_from_loader(name, None))
    return True


def _add_names(module: str, **names: Any) -> bool:
    lacking = {name: value for name, value in names.items() if not hasattr(import_module(module), name)}
    vars(sys.modules[module]).update(lacking)
    return bool(lacking)


def _unused(*arguments: Any, **named: Any) -> None:
    raise NotImplementedError("This is a stand-in for a part that training does not use.")


def torch_six() -> str | None:
    added = add_module("torch._six", inf=math.inf, string_classes=(str, bytes))
    return "torch._six is supplied, for its infinity." if added else None


def global_rank() -> str | None:
    module = import_module("torch.distributed.distributed_c10d")
    if not hasattr(module, "get_global_rank"):
        return None
    redirect(module, View(module, _get_global_rank=module.get_global_rank))
    return "torch's _get_global_rank is now called get_global_rank."


def tensorboard_x() -> str | None:
    added = add_module("tensorboardX", SummaryWriter=_unused)
    return "tensorboardX, which is imported and not used, has a stand-in." if added else None


def collections_abc() -> str:
    redirect(
        collections, View(collections, Mapping=collections.abc.Mapping, Sequence=collections.abc.Sequence)
    )
    return "Mapping and Sequence are now in collections.abc."


def pydantic_v1() -> str | None:
    pydantic = import_module("pydantic")
    if pydantic.VERSION.startswith("1."):
        return None
    redirect(pydantic, import_module("pydantic.v1"))
    return "DeepSpeed is given pydantic's version 1 interface."


def elastic_agent() -> str | None:
    api = "torch.distributed.elastic.agent.server.api"
    added = _add_names(api, log=logging.getLogger(api), _get_socket_with_port=_unused)
    return "Two names that torch's elastic agent dropped are supplied, and not used." if added else None


def numpy_bufsize() -> str | None:
    return "numpy.BUFSIZE is supplied, and not used." if _add_names("numpy", BUFSIZE=8192) else None


def cxx_standard() -> None:
    """Noted only if a kernel is really built."""
    extensions: Any = import_module("torch.utils.cpp_extension")
    original = extensions.load

    def load(*arguments: Any, **named: Any) -> Any:
        for key in ("extra_cflags", "extra_cuda_cflags"):
            if any(flag in ("-std=c++14", "-std=c++17") for flag in named.get(key) or []):
                named[key] = [flag for flag in named[key] if not flag.startswith("-std=c++")]
                note(
                    cxx_standard, "Kernels are built with torch's C++ standard, not the release's older one."
                )
        return original(*arguments, **named)

    extensions.load = load


def whole_checkpoints() -> None:
    """Noted only if a checkpoint is really loaded. It is one that the same run has just saved."""
    original = torch.load

    def load(*arguments: Any, **named: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("deepspeed.") and "weights_only" not in named:
            named["weights_only"] = False
            note(whole_checkpoints, "torch.load reads the whole checkpoint, as it did by default before 2.6.")
        return original(*arguments, **named)

    torch.load = load


def torch_flatten() -> str:
    operations = SimpleNamespace(
        flatten=torch._utils._flatten_dense_tensors, unflatten=torch._utils._unflatten_dense_tensors
    )
    sys.modules["deepspeed.runtime.engine"].UtilsBuilder.load = lambda *arguments, **named: operations
    return "torch's flatten and unflatten are called directly, not through a compiled wrapper."


# MERGED: (was kernel_lock.py) Older torch marks a kernel build with a file, and waits for ever on one that
# MERGED: a killed build has left.


@cache
def replace_lock_files() -> None:
    """Builds take a lock that ends with its process, so any mark that the holder finds is stale."""
    extensions: Any = import_module("torch.utils.cpp_extension")
    original = extensions.load

    def load(name: str, *arguments: Any, **named: Any) -> Any:
        folder = Path(os.environ["TORCH_EXTENSIONS_DIR"], name)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / "held") as held:
            if held:
                (folder / "lock").unlink(missing_ok=True)
            return original(name, *arguments, **named)

    extensions.load = load


# MERGED: (was without_nvcc.py) Some releases ask every op on import whether it could be built, which raises
# MERGED: on a GPU without nvcc.


def has_nvcc() -> bool:
    home = import_module("torch.utils.cpp_extension").CUDA_HOME
    return bool(home and shutil.which(f"{home}/bin/nvcc"))


def import_without_nvcc() -> None:
    """Noted only if an op's answer really fails."""
    if not has_nvcc():
        intercept_imports(_with_lenient_builders)


def _with_lenient_builders(module: ModuleType) -> ModuleType:
    # A run that needs a kernel makes a builder of its own, which still raises.
    if module.__name__ == "deepspeed.ops.op_builder.all_ops":
        for builder in module.ALL_OPS.values():
            builder.is_compatible = partial(_false_if_it_fails, builder.is_compatible)
    return module


def _false_if_it_fails(is_compatible: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
    try:
        return is_compatible(*arguments, **named)
    except Exception:  # DeepSpeed's own without CUDA_HOME, and an OSError with one that lacks nvcc.
        note(
            import_without_nvcc,
            "There is no nvcc, so ops that look for it on import count as unavailable, as from 0.19.5.",
        )
        return False
