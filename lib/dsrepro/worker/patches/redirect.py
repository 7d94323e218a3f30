"""Gives DeepSpeed's modules, and no others, a stand-in for a module that they import."""

from __future__ import annotations

import builtins
from types import ModuleType
from typing import Any


class View(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def redirect(module: ModuleType, stand_in: ModuleType) -> None:
    original = builtins.__import__

    def redirected(name: str, globals: Any = None, *rest: Any, **named: Any) -> ModuleType:
        found = original(name, globals, *rest, **named)
        if found is module and (globals or {}).get("__name__", "").partition(".")[0] == "deepspeed":
            return stand_in
        return found

    builtins.__import__ = redirected
