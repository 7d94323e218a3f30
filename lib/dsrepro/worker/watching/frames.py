"""Reads which objects the failing statement of a frame names. None of the script's code is run for that."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType, MethodType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from dsrepro.contract.failure import META_DEVICE, MOST_NAMED, ZERO_INIT, Context, Oddity
from dsrepro.worker.recorder.stack import name_of_place

# MERGED: (was statement.py) Reads which objects the failing statement of a frame names. None of the
# MERGED: script's code is run for that.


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


class FailingStatement:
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


# MERGED: (was circumstances.py) What was out of the ordinary at an error: in a tensor, or in the contexts
# MERGED: that were open around it.


_PACKAGES = ("torch", "deepspeed")
# torch's messages use these words for them.
_WORDS: dict[Oddity, str] = {
    "inference": r"(?i)inference ?(tensor|mode)",
    "meta": r"(?i)\bmeta\b",
    "freed": r"storage (of )?size (of )?0|not allocated",
    "sparse": r"[Ss]parse",
    "strided": r"contiguous",
}


def oddities_of(tensor: Tensor) -> list[Oddity]:
    """None of these reads an element, so a device that is stuck is not waited for."""
    is_dense = tensor.layout == torch.strided
    has_storage = is_dense and not tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter)
    holds: dict[Oddity, bool] = {
        "inference": tensor.is_inference(),
        "meta": tensor.is_meta,
        "freed": has_storage and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0,
        "sparse": "sparse" in str(tensor.layout),
        "strided": is_dense and not tensor.is_contiguous(),
    }
    return [oddity for oddity in holds if holds[oddity]]


def oddities_in(message: str) -> list[Oddity]:
    return [oddity for oddity, words in _WORDS.items() if re.search(words, message)]


def contexts_around(places: list[tuple[FrameType, int]]) -> list[Context]:
    """All have been left by the time that an error is reported, so they are read from frames and source."""
    contexts: dict[str, Context] = {}
    for frame, line in places:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _PACKAGES:
            found = dict.fromkeys(_running_in(frame), "")
        else:
            found = dict.fromkeys(_opened_by(frame, line), name_of_place(frame, line))
        for name, place in found.items():
            if name:
                contexts.setdefault(name, {"name": name, "opened_in": place})
    return list(contexts.values())[-MOST_NAMED:]


def _running_in(frame: FrameType) -> Iterator[str]:
    """A decorator such as `no_grad` has a frame of its own, and so has zero.Init as it partitions."""
    factory = frame.f_locals.get("ctx_factory")
    if type(factory) is MethodType and vars(factory.__self__).get("mode") is not False:
        yield _name_of(type(factory.__self__), [])
    if frame.f_code.co_name == "_post_init_method":
        yield _name_of(type(frame.f_locals.get("self")), [])


def _opened_by(frame: FrameType, line: int) -> list[str]:
    # Parsing every file of a traceback would hold it back for seconds.
    before = linecache.getlines(frame.f_code.co_filename)[frame.f_code.co_firstlineno - 1 : line]
    if not any(text.lstrip().startswith("with ") for text in before):
        return []
    return [_name_of(called, arguments) for called, arguments in FailingStatement(frame, line).contexts()]


def _name_of(called: Any, arguments: list[Any]) -> str:
    """This is empty for what is neither torch's nor DeepSpeed's."""
    if called is torch.device:
        return META_DEVICE if any(type(each) is str and each == "meta" for each in arguments) else ""
    if not (is_a(called, type) or is_a(called, FunctionType)):
        return ""
    package = str(called.__module__).partition(".")[0]
    name = f"{package}.{called.__name__}"
    if package not in _PACKAGES:
        return ""
    return ZERO_INIT if name == "deepspeed.Init" else name
