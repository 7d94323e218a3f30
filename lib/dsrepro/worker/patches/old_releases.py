"""Supplies what old releases expect of Python, torch and other packages, and no longer find.

The tables in `__init__.py` say which release gets which patch. There are three ways to supply a name, and the
tools for them are at the end of this file:

    add_module   A module is missing, and a stand-in takes its place.
    _add_names   A module lacks a name, which is added to it.
    redirect     DeepSpeed's modules, and no others, get a stand-in when they import a module.
"""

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


def torch_six() -> str | None:
    added = add_module("torch._six", inf=math.inf, string_classes=(str, bytes))
    return "torch._six is supplied, for its infinity." if added else None


def global_rank() -> str | None:
    module = import_module("torch.distributed.distributed_c10d")
    if not hasattr(module, "get_global_rank"):
        return None
    redirect(module, ModuleView(module, _get_global_rank=module.get_global_rank))
    return "torch's _get_global_rank is now called get_global_rank."


def tensorboard_x() -> str | None:
    added = add_module("tensorboardX", SummaryWriter=_unused)
    return "tensorboardX, which is imported and not used, has a stand-in." if added else None


def collections_abc() -> str:
    stand_in = ModuleView(collections, Mapping=collections.abc.Mapping, Sequence=collections.abc.Sequence)
    redirect(collections, stand_in)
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
    added = _add_names("numpy", BUFSIZE=8192)
    return "numpy.BUFSIZE is supplied, and not used." if added else None


def cxx_standard() -> None:
    """Drops a release's C++ standard from its kernels' flags, so that torch's own applies.

    It is noted only if a kernel is really built.
    """
    extensions: Any = import_module("torch.utils.cpp_extension")
    original = extensions.load

    def load(*args: Any, **kwargs: Any) -> Any:
        for key in ("extra_cflags", "extra_cuda_cflags"):
            flags = kwargs.get(key) or []
            if any(flag in ("-std=c++14", "-std=c++17") for flag in flags):
                kwargs[key] = [flag for flag in flags if not flag.startswith("-std=c++")]
                note(
                    cxx_standard, "Kernels are built with torch's C++ standard, not the release's older one."
                )
        return original(*args, **kwargs)

    extensions.load = load


def whole_checkpoints() -> None:
    """Lets DeepSpeed unpickle all of a checkpoint, which is safe as the same run has just saved it.

    It is noted only if a checkpoint is really loaded.
    """
    original = torch.load

    def load(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("deepspeed.") and "weights_only" not in kwargs:
            kwargs["weights_only"] = False
            note(whole_checkpoints, "torch.load reads the whole checkpoint, as it did by default before 2.6.")
        return original(*args, **kwargs)

    torch.load = load


def torch_flatten() -> str:
    """Spares the build of DeepSpeed's utils op, which only wraps these two functions of torch."""
    operations = SimpleNamespace(
        flatten=torch._utils._flatten_dense_tensors, unflatten=torch._utils._unflatten_dense_tensors
    )
    sys.modules["deepspeed.runtime.engine"].UtilsBuilder.load = lambda *args, **kwargs: operations
    return "torch's flatten and unflatten are called directly, not through a compiled wrapper."


@cache
def replace_lock_files() -> None:
    """Keeps a kernel build that was killed from blocking all later ones.

    Older torch marks a build with a file called `lock`, and waits for ever on one that is left behind. So
    each build first takes a lock that ends with its process. Any such file that it then finds is stale.
    """
    extensions: Any = import_module("torch.utils.cpp_extension")
    original = extensions.load

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        folder = Path(os.environ["TORCH_EXTENSIONS_DIR"], name)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / "held") as has_lock:
            # Some file systems have no locks. There the file may belong to a build that is running.
            if has_lock:
                (folder / "lock").unlink(missing_ok=True)
            return original(name, *args, **kwargs)

    extensions.load = load


def import_without_nvcc() -> None:
    """Some releases ask every op on import whether it could be built, which raises on a GPU without nvcc.

    This makes the answer "no" instead. It is noted only if an op's answer really fails.
    """
    if not has_nvcc():
        _intercept_imports(_make_builders_lenient)


def has_nvcc() -> bool:
    cuda_home = import_module("torch.utils.cpp_extension").CUDA_HOME
    return bool(cuda_home and shutil.which(f"{cuda_home}/bin/nvcc"))


def _make_builders_lenient(module: ModuleType) -> ModuleType:
    # A run that needs a kernel makes a builder of its own, which still raises.
    if module.__name__ == "deepspeed.ops.op_builder.all_ops":
        for builder in module.ALL_OPS.values():
            builder.is_compatible = partial(_false_if_it_fails, builder.is_compatible)
    return module


def _false_if_it_fails(is_compatible: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    try:
        return is_compatible(*args, **kwargs)
    except Exception:  # It is DeepSpeed's own without CUDA_HOME, and an OSError if that lacks nvcc.
        note(
            import_without_nvcc,
            "There is no nvcc, so ops that look for it on import count as unavailable, as from 0.19.5.",
        )
        return False


def add_module(name: str, **contents: Any) -> bool:
    """Adds a stand-in unless the real module is there, and says whether it did."""
    if name in sys.modules or util.find_spec(name):
        return False
    module = ModuleType(name)
    sys.modules[name] = module
    # `find_spec` raises for a module in `sys.modules` that has no spec.
    vars(module).update(contents, __spec__=util.spec_from_loader(name, None))
    return True


def _add_names(module: str, **names: Any) -> bool:
    """Adds those of the names that the module lacks, and says whether there were any."""
    lacking = {name: value for name, value in names.items() if not hasattr(import_module(module), name)}
    vars(sys.modules[module]).update(lacking)
    return bool(lacking)


def _unused(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("This is a stand-in for a part that training does not use.")


class ModuleView(ModuleType):
    """A module with some of its names replaced. The module itself is left as it is."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def redirect(module: ModuleType, stand_in: ModuleType) -> None:
    """From here on, DeepSpeed gets `stand_in` when it imports `module`."""
    _intercept_imports(lambda imported: stand_in if imported is module else imported)


def _intercept_imports(replace: Callable[[ModuleType], ModuleType]) -> None:
    """Passes the result of each import statement in DeepSpeed's own modules through `replace`."""
    original = builtins.__import__

    def redirected(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> ModuleType:
        imported = original(name, globals, *args, **kwargs)
        importer = (globals or {}).get("__name__", "")
        if importer.partition(".")[0] == "deepspeed":
            return replace(imported)
        return imported

    builtins.__import__ = redirected
