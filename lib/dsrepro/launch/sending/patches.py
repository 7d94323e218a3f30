"""How has this process changed modules and classes since it imported them?

The ranks import everything afresh, so a monkeypatch in a notebook would be lost unless it is sent too. Python
keeps no list of such changes, and they are found in three ways:

1. The user's cells and scripts are searched for assignments such as `torch.nn.Linear.forward = ...`.
2. Modules and classes are searched for members that the user's code defined.
3. The constants of a user's own module are compared with its file.

A `Patch` only says where a change is. `bundle.py` writes the statement that repeats its present value.
"""

import argparse
import ast
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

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
    """The attribute `name` of the module or class `owner`, which may have been changed."""

    owner: Any
    name: str
    """It is dotted for an attribute of an instance that the module holds."""
    in_place: bool = False
    """The list, dict or set was changed, and not replaced."""
    certain: bool = True
    """This is False if only a function that may never have been called sets it."""

    @property
    def value(self) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, ABSENT)
        value = self.owner
        for name in self.name.split("."):
            value = getattr(value, name, ABSENT)
        return value

    @property
    def is_undone(self) -> bool:
        """Whether the owner's own function, class or module is back in its place, or never left it."""
        value = getattr(self.value, "__func__", self.value)
        if isinstance(value, ModuleType):
            return value.__name__ == f"{self.owner.__name__}.{self.name}"
        if value is ABSENT:
            return "." in self.name or not (self.certain or isinstance(self.owner, type))
        return self._was_defined_by_owner(value) or self._is_reexported(value) or self._is_own_wrapper(value)

    def _is_reexported(self, value: Any) -> bool:
        """A package re-exports what its modules or its compiled code made, as torch.nn does with GELU."""
        address = claimed_address(value)
        if not (address and address.path == [self.name] and isinstance(self.owner, ModuleType)):
            return False
        module = address.module
        if inspect.isbuiltin(value):
            return package_of(module) == package_of(self.owner)
        return module.__name__.startswith(f"{self.owner.__name__}.") and not is_users(vars(module))

    def _is_own_wrapper(self, value: Any) -> bool:
        """DeepSpeed decorates many methods with a wrapper that does not take their names."""
        if type(value) is not FunctionType or any(
            is_users(function.__globals__) for function in functions_in(value)
        ):
            return False
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package == package_of(self.owner) and any(map(self._was_defined_by_owner, functions_in(value)))

    def _was_defined_by_owner(self, value: Any) -> bool:
        address = claimed_address(value)
        if not address or address.path[-1] != self.name:
            return False
        *_, holder, _ = follow(address.module, address.path)
        return holder is self.owner


class _Change(NamedTuple):
    """A place in the user's code that sets, deletes or mutates a dotted name."""

    path: list[str]
    in_place: bool
    at_top_level: bool
    """It is outside any function."""


class Patches:
    """Finds what was set on imported things: in the code that set it, and by looking at them."""

    def __init__(self, home: Namespace) -> None:
        namespaces = {
            id(candidate): candidate
            for candidate in (home, vars(sys.modules["__main__"]))
            if is_users(candidate)
        }
        self._namespaces = list(namespaces.values())
        self._written = [patch for namespace in self._namespaces for patch in _patches_written_in(namespace)]
        self._seen: set[int] = set()

    def newly_reached(self, owner: Any) -> Iterator[Patch]:
        """The patches that matter once code names `owner`. An owner that was given before yields none."""
        if id(owner) in self._seen:
            return
        module = module_of(owner)
        if not module:
            return
        self._seen.add(id(owner))
        # Any part of a package may call any other, so all that was written to the package counts.
        yield from (patch for patch in self._written if package_of(patch.owner) == package_of(module))
        reached: list[Any] = [*owner.__mro__, module] if isinstance(owner, type) else [module]
        if isinstance(owner, type | ModuleType):
            members = dict(vars(owner))
            for name, member in members.items():
                if self._was_defined_by_user(member, module):
                    yield Patch(owner, name)
            if is_users(vars(module)):
                yield from _changed_constants(owner, module)
                reached += [member for member in members.values() if isinstance(member, type | ModuleType)]
        for other in reached:
            yield from self.newly_reached(other)

    def _was_defined_by_user(self, member: Any, module: ModuleType) -> bool:
        if issubclass(type(member), type):
            return member.__module__ == "__main__"
        if not issubclass(type(member), FunctionType | staticmethod | classmethod | property):
            return False
        homes = [function.__globals__ for function in functions_in(member)]
        outside = [namespace for namespace in self._namespaces if namespace is not vars(module)]
        return any(home is namespace for home in homes for namespace in outside)


def patches_on(libraries: list[str]) -> list[Patch]:
    """All that the user's code has set on these packages, whether or not any function names them."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    if not modules:
        return []
    written = _patches_written_in(vars(sys.modules["__main__"]))
    patches = [patch for patch in written if patch.certain and package_of(patch.owner) in libraries]
    for owner in _modules_and_classes(modules):
        for name, member in list(vars(owner).items()):
            if _is_users_code(member, libraries) and module_of(owner):
                patches.append(Patch(owner, name))
    return patches


def _modules_and_classes(modules: list[Any]) -> Iterator[Any]:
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
    """The name of the top-level package that is or holds `owner`, if the ranks can import it."""
    module = module_of(owner)
    return module.__name__.partition(".")[0] if module else None


def _patches_written_in(namespace: Namespace) -> Iterator[Patch]:
    """The changes to imported things that the code of a notebook or module spells out."""
    held_by_users = cache(_held_by_users_modules)
    for text in texts_of(namespace).values():
        for change in _changes_in(text):
            first, *path = change.path
            if first not in namespace or not (path or change.in_place):
                continue
            along = follow(namespace[first], path)
            if path and module_of(along[-2]):
                owner = along[-2]
                name = path[-1]
            else:
                # After `from helpers import settings`, `settings.lr = 1` changes the module helpers.
                depths = [depth for depth, value in enumerate(along) if id(value) in held_by_users()]
                if not depths:
                    continue
                depth = depths[0]
                owner, held_as = held_by_users()[id(along[depth])]
                name = ".".join([held_as, *path[depth:]])
            patch = Patch(owner, name, change.in_place, certain=change.at_top_level)
            module = module_of(owner)
            assert module
            if change.in_place and type(patch.value) not in _CONTAINERS:
                continue
            # A function that changes a library is most often a hook, which does so in the ranks.
            if is_users(vars(module)) or (change.at_top_level and module is not sys):
                yield patch


def _held_by_users_modules() -> dict[int, tuple[ModuleType, str]]:
    """By id, where each container or instance is that a cell could have imported by name."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    held = {}
    for module in modules:
        if not (is_users(vars(module)) and can_import(module)):
            continue
        for name, value in vars(module).items():
            if name.startswith("__") or callable(value) or isinstance(value, ModuleType):
                continue
            if type(value) in _CONTAINERS or _is_users_class(type(value)):
                held[id(value)] = (module, name)
    return held


def _is_users_class(cls: type) -> bool:
    module = module_of(cls)
    return cls in (SimpleNamespace, argparse.Namespace) or bool(module and is_users(vars(module)))


@cache
def _changes_in(text: str) -> list[_Change]:
    """Each assignment, deletion or mutating call in `text`, whatever it is made to."""
    tree = parse(text)
    changes = []
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    in_functions = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        path = []
        in_place = False
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                path = dotted(node)
            case ast.Subscript(target, ctx=ast.Store() | ast.Del()):
                path = _container(target)
                in_place = True
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS:
                path = _container(target)
                in_place = True
            case ast.Call(call, [target, ast.Constant(str(name)), *_]) if dotted(target):
                # "object" is for `mock.patch.object`.
                if dotted(call)[-1:] in (["setattr"], ["delattr"], ["object"]):
                    path = [*dotted(target), name]
        if path:
            changes.append(_Change(path, in_place, at_top_level=node not in in_functions))
    return changes


def _container(node: ast.expr) -> list[str]:
    """The dotted name under any subscripts, so `a.b` for `a.b[0][1]`."""
    return _container(node.value) if isinstance(node, ast.Subscript) else dotted(node)


def _changed_constants(owner: Any, module: ModuleType) -> Iterator[Patch]:
    """Plain values that differ from the file's. If it was edited since, the ranks are to read the edit."""
    if not _is_unedited(module):
        return
    body: list[Any] = parse(texts_of(vars(module))[str(module.__file__)]).body
    if isinstance(owner, type):
        for part in owner.__qualname__.split("."):
            bodies = (node.body for node in body if isinstance(node, Definition) and node.name == part)
            body = next(bodies, [])
    for name, written in _constants(tuple(body)).items():
        live = vars(owner).get(name, ABSENT)
        # A class may turn what its body assigns into something else, as an Enum does.
        is_comparable = type(live) in _PLAIN or (owner is module and live is not ABSENT)
        if is_comparable and not _is_equal(live, written):
            in_place = type(live) is type(written) and type(live) in _CONTAINERS
            yield Patch(owner, name, in_place, certain=not in_place)


@cache
def _constants(body: tuple[Any, ...]) -> dict[str, Any]:
    """Names that are given a literal, once. What starts empty is the module's own to fill, as a cache is."""
    block = ast.Module([node for node in body if not isinstance(node, Definition)], [])
    names = [node for node in ast.walk(block) if isinstance(node, ast.Name)]
    stores = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    values = {}
    for node in body:
        name = assigned_name(node)
        if name and stores[name] == 1:
            values[name] = literal(node.value)
    return {name: value for name, value in values.items() if value not in (NOT_LITERAL, None, [], {})}


def _is_equal(live: Any, written: Any) -> bool:
    return live == written if isinstance(live, set) else repr(live) == repr(written)


def _is_unedited(module: ModuleType) -> bool:
    """Whether a module's file is still what this process imported."""
    with suppress(OSError):
        status = Path(str(module.__file__)).stat()
        if status.st_mtime < psutil.Process().create_time():
            return True
        # The compiled copy's header has the time and size of the source that was imported.
        compiled = Path(getattr(module, "__cached__", None) or "")
        stamp = b"".join(
            (int(number) % 2**32).to_bytes(4, "little") for number in (status.st_mtime, status.st_size)
        )
        return compiled.read_bytes()[8:16] == stamp and compiled.stat().st_mtime >= status.st_mtime
    return False
