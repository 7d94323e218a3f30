"""Which expression gives a value, and would the rebuilt value behave as the live one does?

`expression` writes numbers, containers, enums, paths and the like as Python source. `instance_state` picks
out objects that are nothing but their attributes, which the bundle sets one by one. Anything else, such as a
tensor or an open file, cannot be sent.

`Twins` checks the result. It compares structure and not with `==`, because a rebuilt function or class never
equals its original, and because two names for one list must still be one list in the ranks.
"""

import argparse
import dataclasses
import functools
import inspect
import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from dsrepro.launch.sending.statements import (
    ABSENT,
    address_of,
    closure_of,
    could_make,
    is_users,
    of_function,
)
from dsrepro.system.errors import BadInput

Express = Callable[[Any], str]
USE_A_FILE = "Build it inside the function, or put the code in a file and pass 'FILE.py:FUNCTION'."
_CONSTANTS = (type(None), type(...), bool, int, str, bytes)
_IMMUTABLE = (*_CONSTANTS, float, complex, tuple, frozenset, range, slice, Enum, PurePath, re.Pattern)
_MADE_FROM_TEXT = (
    "decimal.Decimal",
    "fractions.Fraction",
    "torch.device",
    "torch.torch_version.TorchVersion",
)
_DESCRIPTORS = (staticmethod, classmethod, property, MethodType)
# Python and libraries keep these for themselves, and they differ between two classes that are alike.
_BOOKKEEPING = (
    *("__annotat", "__dict__", "__doc__", "__firstlineno__", "__module__", "__orig_bases__", "__qualname__"),
    *("__pydantic_", "__signature__", "__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl"),
    *("_backward_cls", "_torchdynamo_", "_value2member_map_"),
)
_SCALARS = (type(None), bool, int, float, complex, str, bytes)


def cannot_send(label: str, reason: str) -> BadInput:
    """The error for a value that cannot reach the ranks, with advice on what to do instead."""
    return BadInput(f"{label!r} {reason}. {USE_A_FILE}")


def has_identity(value: Any) -> bool:
    """Whether a change made through one name could show through another."""
    is_scalar = type(value).__module__ in ("numpy", "torch") and not hasattr(value, "__len__")
    return not (is_scalar or isinstance(value, _IMMUTABLE + _DESCRIPTORS))


def expression(value: Any, express: Express) -> str | None:
    """An expression for `value`, or None if there is none. `express` writes its parts, and names of types."""
    kind = type(value)
    if kind in _CONSTANTS or (kind is float and math.isfinite(value)):
        return "..." if value is ... else repr(value)
    if kind is list:
        return f"[{', '.join(map(express, value))}]"
    if kind is tuple:
        return f"({express(value[0])},)" if len(value) == 1 else f"({', '.join(map(express, value))})"
    if kind is dict:
        return "{" + ", ".join(f"{express(key)}: {express(member)}" for key, member in value.items()) + "}"
    if kind in (set, frozenset):
        # The members are sorted, as the order of strings in a set changes from one process to the next.
        members = "{" + ", ".join(map(express, sorted(value, key=repr))) + "}" if value else ""
        return members if members and kind is set else f"{express(kind)}({members})"
    if isinstance(value, Enum):
        named = value.name in kind.__members__ and value.name.isidentifier()
        return f"{express(kind)}.{value.name}" if named else f"{express(kind)}({express(value.value)})"
    if inspect.isbuiltin(value) and not isinstance(value.__self__, type(None) | type(sys)):
        return f"{express(value.__self__)}.{value.__name__}"
    if kind is MethodType:
        owner = value.__self__
        if isinstance(owner, type) and getattr(owner, value.__name__, None) == value:
            return f"{express(owner)}.{value.__name__}"
        return f"{express(value.__func__)}.__get__({express(owner)})"
    call = _constructor_call(value)
    if not call:
        return None
    function, positional, named_arguments = call
    arguments = [*map(express, positional)]
    arguments += [f"{name}={express(member)}" for name, member in named_arguments.items()]
    return f"{express(function)}({', '.join(arguments)})"


def instance_state(value: Any) -> dict[str, Any] | None:
    """The attributes of an instance that is nothing but its attributes, such as a config."""
    # The last of the bases is `object`.
    bases = [base for base in type(value).__mro__ if base.__module__ not in ("abc", "typing")][:-1]
    if not bases or not all(map(_is_plain_class, bases)):
        return None
    slots = []
    for base in bases:
        slots += [name for name, member in vars(base).items() if inspect.ismemberdescriptor(member)]
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return held | getattr(value, "__dict__", {})


def is_config(value: Any) -> bool:
    """Whether it is a mutable instance that is nothing but its attributes."""
    return not isinstance(value, type) and has_identity(value) and instance_state(value) is not None


def _is_plain_class(cls: type) -> bool:
    address = address_of(cls)
    if dataclasses.is_dataclass(cls) or cls is argparse.Namespace or cls in argparse.Namespace.__bases__:
        return True
    return is_users(vars(address.module)) if address else cls.__module__ not in sys.stdlib_module_names


def _constructor_call(value: Any) -> tuple[Any, list[Any], dict[str, Any]] | None:
    """The function, positional arguments and keyword arguments that make `value`, if they are known."""
    kind = type(value)
    positional = _constructor_arguments(value)
    if positional is not None:
        return kind, positional, {}
    if isinstance(value, PurePath):
        return Path, [str(value)], {}
    if kind is re.Pattern:
        return re.compile, [value.pattern, value.flags], {}
    if kind in (functools.partial, functools.partialmethod):
        return kind, [value.func, *value.args], value.keywords
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind, list(value), {}
    if kind in (SimpleNamespace, argparse.Namespace) or _is_made_by_its_fields(value):
        return (kind, [], vars(value)) if all(map(str.isidentifier, vars(value))) else None
    return None


def _constructor_arguments(value: Any) -> list[Any] | None:
    """The positional arguments from which the value's own type makes it, if they are known."""
    kind = type(value)
    name = f"{kind.__module__}.{kind.__name__}"
    if kind in (float, complex) or name in _MADE_FROM_TEXT:
        return [str(value)]
    if kind in (range, slice):
        return [value.start, value.stop, value.step]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset, value.fdel] if value.fset or value.fdel else [value.fget]
    if kind in (OrderedDict, Counter):
        return [dict(value)]
    if kind is defaultdict:
        return [value.default_factory, dict(value)]
    if kind is deque:
        return [list(value), value.maxlen]
    if name == "typing.TypeVar":
        return [value.__name__, *value.__constraints__]
    if name == "torch.Size":
        return [list(value)]
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].number | sys.modules["numpy"].bool_):
        return [value.item()] if type(value.item()) is not kind else None
    return None


def _is_made_by_its_fields(value: Any) -> bool:
    """Whether calling a dataclass with the instance's attributes gives that instance again."""
    if not dataclasses.is_dataclass(value) or hasattr(value, "__post_init__"):
        return False
    initializer = getattr(type(value).__init__, "__code__", None)
    # An `__init__` that dataclasses generated has no file.
    if initializer is None or initializer.co_filename != "<string>":
        return False
    return list(inspect.signature(type(value)).parameters) == list(getattr(value, "__dict__", [None]))


def attributes(value: Any) -> dict[str, Any]:
    """What can be set on a function, class or instance after it is made."""
    members = getattr(value, "__dict__", {})
    settable = {name: member for name, member in members.items() if not name.startswith(_BOOKKEEPING)}
    if isinstance(value, FunctionType):
        settable |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if isinstance(value, FunctionType | type):
        settable["__name__"] = value.__name__
    return settable


class Twins:
    """Pairs of a live object and its rebuilt twin. Whatever shares the one must share the other."""

    def __init__(self) -> None:
        self._twins: dict[int, tuple[Any, Any]] = {}
        self._taken: set[int] = set()
        self._assumed: dict[tuple[int, int], Any] = {}
        self.sent_cells: set[int] = set()
        """These are the ids of the closure cells that became globals."""

    def pair(self, live: Any, twin: Any) -> None:
        self._twins[id(live)] = live, twin
        self._taken.add(id(twin))

    def twin_of(self, live: Any) -> Any:
        return self._twins[id(live)][1]

    def are_free(self, live: Any, twin: Any) -> bool:
        """Whether the two may become a pair: neither is paired already, and neither is simply imported."""
        paired = id(live) in self._twins or id(twin) in self._taken
        return not (paired or address_of(live) or address_of(twin))

    def same(self, live: Any, twin: Any) -> bool:
        """Whether `twin` can stand for `live`. A live object that is paired accepts only its own twin."""
        self._assumed.clear()
        return self._same(live, twin)

    def same_contents(self, live: Any, twin: Any) -> bool:
        """Whether a pair still holds the same things."""
        self._assumed.clear()
        return self._same(_comparable_state(live), _comparable_state(twin))

    def same_frame(self, live: Any, twin: Any) -> bool:
        """Whether they agree in what no attribute can change: code and closure, or bases and type."""
        self._assumed.clear()
        return self._same_frame(live, twin)

    def _same(self, live: Any, twin: Any) -> bool:
        if live is twin or (id(live), id(twin)) in self._assumed:
            return True
        if id(live) in self._twins:
            return self.twin_of(live) is twin
        if type(live) in _SCALARS:
            return type(live) is type(twin) and repr(live) == repr(twin)
        if twin is ABSENT or isinstance(live, ModuleType | GeneratorType) or not self.are_free(live, twin):
            return False
        # A cycle is alike unless something else in it differs. Holding the two keeps their ids in use.
        self._assumed[id(live), id(twin)] = live, twin
        if not self._same_frame(live, twin):
            return False
        if type(live) in (list, tuple):
            return len(live) == len(twin) and all(map(self._same, live, twin))
        return self._same(_comparable_state(live), _comparable_state(twin))

    def _same_frame(self, live: Any, twin: Any) -> bool:
        if not self._same(type(live), type(twin)):
            return False
        if isinstance(live, type):
            return self._same(live.__bases__, twin.__bases__)
        if not isinstance(live, FunctionType):
            return True
        twin_cells = closure_of(twin)
        if not same_code(live, twin):
            return False
        for name, cell in closure_of(live).items():
            if name in twin_cells:
                if not self._same(cell.cell_contents, twin_cells[name].cell_contents):
                    return False
            elif id(cell) not in self.sent_cells:
                return False
        return True


def same_code(live: FunctionType, twin: FunctionType) -> bool:
    """Whether both come from one statement. A twin is compiled with that statement's file name and lines."""
    if live.__code__.co_filename != twin.__code__.co_filename:
        return False
    if live.__code__ == twin.__code__:
        return True
    statement = of_function(live)
    return bool(statement and could_make(statement.node, twin.__code__))


def _comparable_state(value: Any) -> Any:
    """What a value holds, as a list that `Twins` can compare part by part."""
    if isinstance(value, FunctionType | type):
        return sorted(attributes(value).items())
    if type(value) in (dict, MappingProxyType):
        return list(value.items())
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if type(value) in (list, tuple):
        return list(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, dataclasses.Field):
        return [getattr(value, name) for name in value.__slots__ if name != "type"]
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return [str(value.dtype), value.requires_grad, list(value.shape), value.is_meta or value.tolist()]
    return [sorted(attributes(value).items()), _copying_recipe(value)]


def _copying_recipe(value: Any) -> list[Any]:
    """What `copy` would make it from. A lock and the like have nothing to compare."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return []
    if isinstance(recipe, str):
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]
