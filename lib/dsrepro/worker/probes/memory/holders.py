"""Says in a script's own names what keeps an object alive, by following Python's references back from it."""

from __future__ import annotations

import gc
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

# Each level costs one pass over all of Python's objects.
DEEPEST = 8
WIDEST = 200
_CONTAINERS = (dict, list, tuple, set)


def holder_of(held: list[Any], stops_at_attributes: bool) -> str | None:
    """`held` has the object, so that no variable of the caller's is taken for its holder.

    An attribute says most about a tensor. For an object with parts of its own it would only be one of those
    parts, so then the search goes on to a variable or a hook.
    """
    level = held
    seen = {id(held), *map(id, held)}
    hook = None
    for _ in range(DEEPEST):
        identities = set(map(id, level))
        referrers = _referrers_of(level, seen)
        names = [*_variables_among(referrers, identities), *_locals_among(identities)]
        if stops_at_attributes:
            names += _attributes_among(referrers, level)
        if names:
            return names[0]
        hook = hook or _hook_among(referrers, identities)
        level = referrers[:WIDEST]
        seen.update([id(level), id(referrers), *map(id, level)])
        if not level:
            break
    return hook


def _referrers_of(level: list[Any], seen: set[int]) -> list[Any]:
    return [each for each in gc.get_referrers(*level) if id(each) not in seen and type(each) is not FrameType]


def _variables_among(referrers: list[Any], identities: set[int]) -> Iterator[str]:
    for each in referrers:
        if type(each) is dict and "__builtins__" in each and "__name__" in each:
            where = "the script" if each["__name__"] == "__main__" else each["__name__"]
            yield from (f"the variable {name} of {where}" for name in _keys_of(each, identities))


def _locals_among(identities: set[int]) -> Iterator[str]:
    """The garbage collector does not list the variables of a function that is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_ours = str(frame.f_globals.get("__name__")).startswith("dsrepro.")
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_ours:
            variables = frame.f_locals
            names = _keys_of(variables, identities)
            # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
            if type(variables) is dict and frame.f_trace is None:
                variables.clear()
            yield from (f"the variable {name} of {frame.f_code.co_name}" for name in names)
        frame = frame.f_back


def _attributes_among(referrers: list[Any], level: list[Any]) -> Iterator[str]:
    """An object refers to its attributes directly or through its dict, as Python sees fit."""
    identities = set(map(id, level))
    owners = [each for each in referrers if type(each) not in _CONTAINERS]
    dicts = [each for each in referrers if type(each) is dict]
    for owner in [*owners, *gc.get_referrers(*dicts[:WIDEST])]:
        attributes = vars(owner) if type(owner).__dictoffset__ else {}
        kind = owner if issubclass(type(owner), type) else type(owner)
        yield from (f"{kind.__name__}.{name}" for name in _keys_of(attributes, identities))


def _hook_among(referrers: list[Any], identities: set[int]) -> str | None:
    """torch keeps hooks in a dict by their handles' numbers, and the collector cannot see who holds that."""
    for each in referrers:
        for key, value in list(each.items()) if type(each) in (dict, OrderedDict) else ():
            if type(key) is int and type(value) is FunctionType and id(value) in identities:
                return f"the hook {value.__name__} of {value.__module__}"
    return None


def _keys_of(mapping: Any, identities: set[int]) -> list[str]:
    return [
        name
        for name, value in list(mapping.items())
        if id(value) in identities and isinstance(name, str) and name.isidentifier()
    ]
