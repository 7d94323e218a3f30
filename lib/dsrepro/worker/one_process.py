"""How can a workload that was written for several ranks be built whole in one process?

The reference and the witness run the user's own function, which may use `zero.Init`, start a process group,
or spread experts over ranks. While it runs, `built_for_one_process` replaces those parts of DeepSpeed and
transformers by ones that need no other rank, and afterwards it puts them back.
"""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from dsrepro.worker.failure import CannotJudge


class _Replacement(NamedTuple):
    """An attribute to set for the time being, if this release has it."""

    owner: Any
    name: str
    value: Any


@contextmanager
def built_for_one_process() -> Iterator[None]:
    """A workload that is made in here is whole, and needs no other rank."""
    with ExitStack() as undo:

        def adapt(module: ModuleType) -> None:
            for owner, name, value in _REPLACEMENTS[module.__name__](module):
                if hasattr(owner, name):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)

        for name in _REPLACEMENTS.keys() & sys.modules.keys():
            adapt(sys.modules[name])
        # Importing those modules takes seconds and most workloads need neither, so we wait until one does.
        finder = _AdaptOnImport(adapt)
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        yield


class _AdaptOnImport:
    """An import finder that lets the usual ones load a module, and then adapts it."""

    def __init__(self, adapt: Callable[[ModuleType], None]) -> None:
        self._adapt = adapt

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _REPLACEMENTS:
            return None
        usual_finders = [finder for finder in sys.meta_path if not isinstance(finder, _AdaptOnImport)]
        specs = (finder.find_spec(name, path, target) for finder in usual_finders)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                # A rank that runs DeepSpeed imported it before the workload's draws began. So
                # whatever the import draws here must not move the generators.
                random_state = random.getstate()
                with torch.random.fork_rng(devices=[]):
                    execute(module)
                random.setstate(random_state)
                self._adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _deepspeed_replacements(deepspeed: Any) -> Iterator[_Replacement]:
    yield _Replacement(deepspeed, "init_distributed", _do_nothing)
    yield _Replacement(getattr(deepspeed, "comm", None), "init_distributed", _do_nothing)
    if hasattr(deepspeed, "zero"):
        for method in ("__init__", "__enter__", "__exit__"):
            yield _Replacement(deepspeed.zero.Init, method, _do_nothing)
    if moe_module := sys.modules.get("deepspeed.moe.layer"):
        yield _Replacement(moe_module.MoE, "__init__", _init_with_every_expert(moe_module.MoE.__init__))


def _transformers_replacements(integration: ModuleType) -> Iterator[_Replacement]:
    """transformers builds models under zero.Init for as long as it knows of a ZeRO-3 config."""
    yield _Replacement(integration, "set_hf_deepspeed_config", _do_nothing)
    yield _Replacement(integration, "_hf_deepspeed_config_weak_ref", None)


_REPLACEMENTS = {
    "deepspeed": _deepspeed_replacements,
    "transformers.integrations.deepspeed": _transformers_replacements,
}


def _init_with_every_expert(real_init: Callable[..., None]) -> Callable[..., None]:
    """Wraps `MoE.__init__` to drop `ep_size`, so that the layer holds all of its experts.

    Each rank routes and drops its own tokens, so where an expert sits does not change the result.
    """
    signature = inspect.signature(real_init)

    def build_locally(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        ep_size = arguments.pop("ep_size", 1)
        if ep_size > 1:
            _require_token_by_token(arguments["expert"])
        real_init(**arguments)
        sharded_moe: Any = sys.modules["deepspeed.moe.sharded_moe"]
        if not isinstance(sharded_moe._AllToAll, _ExchangeWithinGroup):
            sharded_moe._AllToAll = _ExchangeWithinGroup(sharded_moe._AllToAll)

    build_locally.__signature__ = signature  # type: ignore[attr-defined]
    return build_locally


def _require_token_by_token(expert: nn.Module) -> None:
    """Refuses an expert whose output for a token depends on which other tokens it is given with."""
    for module in expert.modules():
        if isinstance(module, _BatchNorm) or (isinstance(module, _DropoutNd) and module.p):
            raise CannotJudge(
                f"The reference cannot follow {type(module).__name__} inside experts that are spread over "
                "ranks, where it meets the tokens of several ranks together."
            )


class _ExchangeWithinGroup:
    """Stands in for the experts' all-to-all, and skips it in a layer that has no process group.

    Older releases exchange tokens even there.
    """

    def __init__(self, exchange: Any) -> None:
        self._exchange = exchange

    def apply(self, group: Any, tokens: Tensor) -> Tensor:
        return tokens.contiguous() if group is None else self._exchange.apply(group, tokens)
