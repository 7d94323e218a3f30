"""Reads which objects the failing statement of a frame names. None of the script's code is run for that."""

from __future__ import annotations

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, TypeGuard, TypeVar

from torch import Tensor, nn

Kind = TypeVar("Kind")
# A weight that ZeRO-3 has partitioned still gives the right answer to these.
_HARMLESS = ("dtype", "device", "requires_grad", "ds_")
_UNKNOWN = object()


def is_a(value: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """`isinstance` also asks for `__class__`, at which a lazy proxy builds what it stands for."""
    return issubclass(type(value), kind)


def members_of(model: nn.Module) -> dict[int, tuple[str, Any]]:
    """These are its modules and weights with their names, by identity. A model may override torch's walk."""
    found: dict[int, tuple[str, Any]] = {}
    waiting: list[tuple[str, Any]] = [("", model)]
    while waiting:
        name, member = waiting.pop()
        if member is None or id(member) in found:
            continue
        found[id(member)] = name, member
        if is_a(member, nn.Module):
            inner = [*_of(member, "_parameters"), *_of(member, "_modules")]
            waiting += [(f"{name}.{key}" if name else key, each) for key, each in reversed(inner)]
    return found


def has_attribute(owner: object, name: str) -> bool:
    """`hasattr` would run a property, and an engine would ask its model."""
    if inspect.getattr_static(owner, name, _UNKNOWN) is not _UNKNOWN:
        return True
    return is_a(owner, nn.Module) and name in _own_members(owner)


class Statement:
    """It is empty where the source cannot be read."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame = frame
        self._parts: list[ast.AST] = []
        self.is_refusal = False
        """Whether it is an `assert` or a `raise`, whose condition then stands for it."""
        self._around = around = list(_statements_at(_tree_of(frame.f_code.co_filename), line))
        if not around:
            return
        innermost = around[-1]
        self.is_refusal = isinstance(innermost, ast.Assert | ast.Raise)
        if isinstance(innermost, ast.Assert):
            self._parts = [innermost.test]
        elif isinstance(innermost, ast.Raise):
            self._parts = [node.test for node in around[-2:] if isinstance(node, ast.If)]
        else:
            self._parts = [node for node in ast.iter_child_nodes(innermost) if not isinstance(node, ast.stmt)]

    def contexts(self) -> Iterator[tuple[Any, list[Any]]]:
        """For each `with` around it in its function, this gives what was called and the arguments."""
        for block in self._around[:-1]:
            if not isinstance(block, ast.With) or block.lineno < self._frame.f_code.co_firstlineno:
                continue
            for call in (item.context_expr for item in block.items):
                if isinstance(call, ast.Call) and not self._may_be_off(call):
                    yield self._value_of(call.func), [self._value_of(each) for each in call.args]

    def _may_be_off(self, call: ast.Call) -> bool:
        switches = [each.value for each in call.keywords if each.arg in ("enabled", "mode")]
        is_off = any(self._value_of(each) is False for each in call.args)
        return is_off or any(self._value_of(each) is not True for each in switches)

    def looked_into(self) -> Iterator[tuple[str, Any]]:
        """These are what it takes an item of or zips, and any None that it takes an attribute of."""
        for node in (node for part in self._parts for node in ast.walk(part)):
            for owner in self._looked_into_by(node):
                if isinstance(owner, ast.Name | ast.Attribute):
                    yield owner.id if isinstance(owner, ast.Name) else owner.attr, self._value_of(owner)

    def _looked_into_by(self, node: ast.AST) -> list[ast.expr]:
        if isinstance(node, ast.Subscript):
            return [node.value]
        if isinstance(node, ast.Attribute) and self._value_of(node.value) is None:
            return [node.value]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "zip":
            return node.args
        return []

    def attributes(self) -> list[str]:
        nodes = [node for part in self._parts for node in ast.walk(part)]
        return list(dict.fromkeys(node.attr for node in nodes if isinstance(node, ast.Attribute)))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each comes with the last name under which the statement reads it."""
        for part in self._parts:
            yield from self._tensors_in(part)

    def _tensors_in(self, node: ast.AST) -> Iterator[tuple[str, Tensor]]:
        if isinstance(node, ast.Attribute) and node.attr.startswith(_HARMLESS):
            return
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            value = self._value_of(node)
            if is_a(value, Tensor):
                yield node.id if isinstance(node, ast.Name) else node.attr, value
                return
        for child in ast.iter_child_nodes(node):
            yield from self._tensors_in(child)

    def _value_of(self, node: ast.AST) -> Any:
        """This is `_UNKNOWN` for anything that only running code could tell."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._frame.f_locals.get(node.id, self._frame.f_globals.get(node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute):
            return _attribute(self._value_of(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._value_of(node.value)
            if is_a(owner, nn.Module):
                return _attribute(owner, str(node.slice.value))
            return owner.get(node.slice.value, _UNKNOWN) if type(owner) is dict else _UNKNOWN
        return _UNKNOWN


@lru_cache(maxsize=16)
def _tree_of(file: str) -> ast.AST:
    # A source's warnings would be printed again, above the traceback.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError, RecursionError):
            return ast.parse("")


def _statements_at(outer: ast.AST, line: int) -> Iterator[ast.stmt]:
    """These go from the outside in."""
    for node in ast.iter_child_nodes(outer):
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _statements_at(node, line)
        elif isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            yield node
            yield from _statements_at(node, line)


def _attribute(owner: Any, name: str) -> Any:
    if not is_a(owner, nn.Module):
        return inspect.getattr_static(owner, name, _UNKNOWN)
    members = _own_members(owner)
    if name in members:
        return members[name]
    # An engine hands on what it does not have to its model.
    if name not in vars(owner) and "module" in members:
        return _attribute(members["module"], name)
    return vars(owner).get(name, _UNKNOWN)


def _own_members(module: nn.Module) -> dict[str, Any]:
    """ZeRO-3 gathers a weight that is looked up in a module's `_parameters`, so its lookup is passed over."""
    kinds = ("_parameters", "_buffers", "_modules")
    return {key: value for kind in kinds for key, value in _of(module, kind)}


def _of(module: nn.Module, kind: str) -> Any:
    return vars(module).get(kind, {}).items()
