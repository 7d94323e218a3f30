"""Finds how this process has changed modules and classes since it imported them."""

import argparse
import ast
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import psutil

from dsrepro.launch.sending.forms import dotted
from dsrepro.launch.sending.statements import (
    ABSENT,
    NOT_LITERAL,
    Definition,
    Namespace,
    assigned_name,
    can_import,
    claimed_address,
    follow,
    functions_in,
    is_users,
    literal,
    module_of,
    parse,
    texts_of,
)

_CONTAINERS = (list, dict, set)
_PLAIN = (*_CONTAINERS, tuple, str, bytes, float, int, bool, type(None))
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "reverse", "sort"}
_MUTATORS |= {"setdefault", "update"}


@dataclass(frozen=True, eq=False)
class Patch:
    owner: Any
    name: str
    """Dotted, for an attribute of an instance that the module holds."""
    in_place: bool = False
    """The list, dict or set was changed, and not replaced."""
    certain: bool = True
    """False if only a function that may never have been called sets it."""

    @property
    def value(self) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, ABSENT)
        return reduce(lambda holder, name: getattr(holder, name, ABSENT), self.name.split("."), self.owner)

    @property
    def is_undone(self) -> bool:
        """The owner's own function, class or module is back in its place, or never left it."""
        value = getattr(self.value, "__func__", self.value)
        if isinstance(value, ModuleType):
            return value.__name__ == f"{self.owner.__name__}.{self.name}"
        if value is ABSENT:
            return "." in self.name or not (self.certain or isinstance(self.owner, type))
        return self._was_made_here(value) or self._is_handed_on(value) or self._is_own_wrapper(value)

    def _is_handed_on(self, value: Any) -> bool:
        """A package hands on what its modules or its compiled code made, as torch.nn does with GELU."""
        address = claimed_address(value)
        if not (address and address[1] == [self.name] and isinstance(self.owner, ModuleType)):
            return False
        module = address[0]
        if inspect.isbuiltin(value):
            return package_of(module) == package_of(self.owner)
        return module.__name__.startswith(f"{self.owner.__name__}.") and not is_users(vars(module))

    def _is_own_wrapper(self, value: Any) -> bool:
        """DeepSpeed decorates many methods with a wrapper that does not take their names."""
        if type(value) is not FunctionType or any(is_users(each.__globals__) for each in functions_in(value)):
            return False
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package == package_of(self.owner) and any(map(self._was_made_here, functions_in(value)))

    def _was_made_here(self, value: Any) -> bool:
        address = claimed_address(value)
        return bool(address and address[1][-1] == self.name and follow(*address)[-2] is self.owner)


class Patches:
    """Finds what was set on imported things: in the code that set it, and by looking at them."""

    def __init__(self, home: Namespace) -> None:
        namespaces = {id(each): each for each in (home, vars(sys.modules["__main__"])) if is_users(each)}
        self._namespaces = list(namespaces.values())
        self._written = [patch for namespace in self._namespaces for patch in _written_in(namespace)]
        self._seen: set[int] = set()

    def newly_reached(self, owner: Any) -> Iterator[Patch]:
        """Those that matter once `owner` is named, other than for the owners given before."""
        if id(owner) in self._seen or not (module := module_of(owner)):
            return
        self._seen.add(id(owner))
        yield from (patch for patch in self._written if package_of(patch.owner) == package_of(module))
        reached: list[Any] = [*owner.__mro__, module] if isinstance(owner, type) else [module]
        if isinstance(owner, type | ModuleType):
            members = dict(vars(owner))
            yield from (
                Patch(owner, name) for name, each in members.items() if self._is_planted(each, module)
            )
            if is_users(vars(module)):
                yield from _unlike_the_file(owner, module)
                reached += [each for each in members.values() if isinstance(each, type | ModuleType)]
        for each in reached:
            yield from self.newly_reached(each)

    def _is_planted(self, member: Any, module: ModuleType) -> bool:
        if issubclass(type(member), type):
            return member.__module__ == "__main__"
        if not issubclass(type(member), FunctionType | staticmethod | classmethod | property):
            return False
        homes = [function.__globals__ for function in functions_in(member)]
        return any(home is each for home in homes for each in self._namespaces if each is not vars(module))


def patches_on(libraries: list[str]) -> list[Patch]:
    """All that the user's code has set on these packages, whether or not any function names them."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    if not modules:
        return []
    written = _written_in(vars(sys.modules["__main__"]))
    found = [patch for patch in written if patch.certain and package_of(patch.owner) in libraries]
    for owner in _with_their_classes(modules):
        for name, member in list(vars(owner).items()):
            if _is_users_code(member, libraries) and module_of(owner):
                found.append(Patch(owner, name))
    return found


def _with_their_classes(modules: list[Any]) -> Iterator[Any]:
    # Only `type` is asked, since any other question can make a lazy object import something or warn.
    for module in modules:
        if issubclass(type(module), ModuleType):
            yield module
            for member in list(vars(module).values()):
                if issubclass(type(member), type) and vars(member).get("__module__") == module.__name__:
                    yield member


def _is_users_code(member: Any, libraries: list[str]) -> bool:
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    if issubclass(type(member), type):
        return vars(member).get("__module__") == "__main__"
    if type(member) is not FunctionType:
        return False
    # A library that is installed as editable would pass for the user's.
    home = member.__globals__
    return home.get("__name__", "").partition(".")[0] not in libraries and is_users(home)


def package_of(owner: Any) -> str | None:
    return module.__name__.partition(".")[0] if (module := module_of(owner)) else None


def _written_in(namespace: Namespace) -> Iterator[Patch]:
    held = cache(_held_by_users_modules)
    for text in texts_of(namespace).values():
        for (first, *path), in_place, at_top in _changes(text):
            if first not in namespace or not (path or in_place):
                continue
            along = follow(namespace[first], path)
            if path and module_of(along[-2]):
                owner, name = along[-2], path[-1]
            elif holders := [index for index, each in enumerate(along) if id(each) in held()]:
                owner, name = held()[id(along[holders[0]])]
                name = ".".join([name, *path[holders[0] :]])
            else:
                continue
            patch, module = Patch(owner, name, in_place, certain=at_top), module_of(owner)
            assert module
            if in_place and type(patch.value) not in _CONTAINERS:
                continue
            # A function that changes a library is most often a hook, which does so in the ranks.
            if is_users(vars(module)) or (at_top and module is not sys):
                yield patch


def _held_by_users_modules() -> dict[int, tuple[ModuleType, str]]:
    """By id, where each container or instance is that a cell could have imported by name."""
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    return {
        id(value): (module, name)
        for module in modules
        if is_users(vars(module)) and can_import(module)
        for name, value in vars(module).items()
        if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType))
        and (type(value) in _CONTAINERS or _is_users_class(type(value)))
    }


def _is_users_class(cls: type) -> bool:
    module = module_of(cls)
    return cls in (SimpleNamespace, argparse.Namespace) or bool(module and is_users(vars(module)))


@cache
def _changes(text: str) -> list[tuple[list[str], bool, bool]]:
    """Each dotted name that is set or deleted; whether in place; and whether outside any function."""
    tree, found = parse(text), []
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    inside = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        path, in_place = [], False
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                path = dotted(node)
            case ast.Subscript(target, ctx=ast.Store() | ast.Del()):
                path, in_place = _container(target), True
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS:
                path, in_place = _container(target), True
            case ast.Call(call, [target, ast.Constant(str(name)), *_]) if dotted(target):
                if dotted(call)[-1:] in (["setattr"], ["delattr"], ["object"]):
                    path = [*dotted(target), name]
        if path:
            found.append((path, in_place, node not in inside))
    return found


def _container(node: ast.expr) -> list[str]:
    return _container(node.value) if isinstance(node, ast.Subscript) else dotted(node)


def _unlike_the_file(owner: Any, module: ModuleType) -> Iterator[Patch]:
    """Plain values that differ from the file's. If it was edited since, the ranks are to read the edit."""
    if not _is_unedited(module):
        return
    body: list[Any] = parse(texts_of(vars(module))[str(module.__file__)]).body
    for part in owner.__qualname__.split(".") if isinstance(owner, type) else []:
        body = next((node.body for node in body if isinstance(node, Definition) and node.name == part), [])
    for name, written in _constants(tuple(body)).items():
        now = vars(owner).get(name, ABSENT)
        # A class may turn what its body assigns into something else, as an Enum does.
        is_comparable = type(now) in _PLAIN or (owner is module and now is not ABSENT)
        if is_comparable and not _is_equal(now, written):
            in_place = type(now) is type(written) and type(now) in _CONTAINERS
            yield Patch(owner, name, in_place, certain=not in_place)


@cache
def _constants(body: tuple[Any, ...]) -> dict[str, Any]:
    """Names that are given a literal, once. What starts empty is the module's own to fill, as a cache is."""
    block = ast.Module([node for node in body if not isinstance(node, Definition)], [])
    names = [node for node in ast.walk(block) if isinstance(node, ast.Name)]
    stores = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    values = {
        name: literal(node.value) for node in body if (name := assigned_name(node)) and stores[name] == 1
    }
    return {name: value for name, value in values.items() if value not in (NOT_LITERAL, None, [], {})}


def _is_equal(now: Any, written: Any) -> bool:
    return now == written if isinstance(now, set) else repr(now) == repr(written)


def _is_unedited(module: ModuleType) -> bool:
    with suppress(OSError):
        status = Path(str(module.__file__)).stat()
        if status.st_mtime < psutil.Process().create_time():
            return True
        # The compiled copy's header has the time and size of the source that was imported.
        compiled = Path(getattr(module, "__cached__", None) or "")
        stamp = b"".join(
            (int(each) % 2**32).to_bytes(4, "little") for each in (status.st_mtime, status.st_size)
        )
        return compiled.read_bytes()[8:16] == stamp and compiled.stat().st_mtime >= status.st_mtime
    return False
