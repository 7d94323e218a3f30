"""What old releases expect of Python, torch and other packages, and no longer find."""

from __future__ import annotations

import collections
import collections.abc
import logging
import math
import sys
from importlib import import_module, util
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from dsrepro.worker.patches.applied import note
from dsrepro.worker.patches.redirect import View, redirect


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
