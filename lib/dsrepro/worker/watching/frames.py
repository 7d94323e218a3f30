"""What a stack frame of a traceback shows, read without running any of the script's code.

`errors.py` asks which tensors and containers a failing statement names, and which contexts were open around
it. `FailingStatement` parses the frame's source, and looks those names up in the frame.

A property or a `__getattr__` could raise again, wait for a stuck device or, under ZeRO-3, start a collective.
So this file has its own forms of `isinstance`, `getattr` and `named_parameters`, which only read dicts.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from dsrepro.contract.failure import META_DEVICE, MOST_NAMED, ZERO_INIT, Context, Oddity
from dsrepro.worker.recorder.stack import module_name_of, name_of_place

_Kind = TypeVar("_Kind")
# This is the value of anything that only running code could tell.
_UNKNOWN = object()
# A weight that ZeRO-3 has partitioned still gives the right answer for attributes that begin so.
_HARMLESS_ATTRIBUTES = ("dtype", "device", "requires_grad", "ds_")
# Only the context managers of these packages are named.
_CONTEXT_PACKAGES = ("torch", "deepspeed")
# torch's messages use these words for each way in which a tensor can be out of the ordinary.
_ODDITY_WORDS: dict[Oddity, str] = {
    "inference": r"(?i)inference ?(tensor|mode)",
    "meta": r"(?i)\bmeta\b",
    "freed": r"storage (of )?size (of )?0|not allocated",
    "sparse": r"[Ss]parse",
    "strided": r"contiguous",
}


class FailingStatement:
    """The statement that a frame was running at `line`. It names nothing if the source cannot be read."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame = frame
        self._nesting = list(_statements_at(_parse_file(frame.f_code.co_filename), line))
        """The statements that contain the line, from the outside in."""
        self._expressions: list[ast.AST] = []
        self.is_refusal = False
        """Whether it is an `assert` or a `raise`, whose condition then stands for it."""
        if not self._nesting:
            return

        statement = self._nesting[-1]
        self.is_refusal = isinstance(statement, ast.Assert | ast.Raise)
        if isinstance(statement, ast.Assert):
            self._expressions = [statement.test]
        elif isinstance(statement, ast.Raise):
            self._expressions = [node.test for node in self._nesting[-2:] if isinstance(node, ast.If)]
        else:
            # Of an `if` or a loop, only the head has failed, and not the body.
            children = ast.iter_child_nodes(statement)
            self._expressions = [node for node in children if not isinstance(node, ast.stmt)]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that it reads, each with the last part of its name: `weight` for `self.fc.weight`."""
        for expression in self._expressions:
            yield from self._tensors_in(expression)

    def _tensors_in(self, node: ast.AST) -> Iterator[tuple[str, Tensor]]:
        if isinstance(node, ast.Attribute) and node.attr.startswith(_HARMLESS_ATTRIBUTES):
            return
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            value = self._value_of(node)
            if is_a(value, Tensor):
                yield _last_name(node), value
                return
        for child in ast.iter_child_nodes(node):
            yield from self._tensors_in(child)

    def attributes(self) -> list[str]:
        """The names of all attributes in it, each once."""
        return list(dict.fromkeys(node.attr for node in self._nodes() if isinstance(node, ast.Attribute)))

    def looked_into(self) -> Iterator[tuple[str, Any]]:
        """What it indexes or zips, and any None that it takes an attribute of, each with its name."""
        for node in self._nodes():
            for owner in self._looked_into_by(node):
                if isinstance(owner, ast.Name | ast.Attribute):
                    yield _last_name(owner), self._value_of(owner)

    def _looked_into_by(self, node: ast.AST) -> list[ast.expr]:
        if isinstance(node, ast.Subscript):
            return [node.value]
        if isinstance(node, ast.Attribute) and self._value_of(node.value) is None:
            return [node.value]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "zip":
            return node.args
        return []

    def contexts(self) -> Iterator[tuple[Any, list[Any]]]:
        """For each `with` around it in its own function, what was called there and the arguments."""
        for block in self._nesting[:-1]:
            if not isinstance(block, ast.With) or block.lineno < self._frame.f_code.co_firstlineno:
                continue
            for item in block.items:
                call = item.context_expr
                if isinstance(call, ast.Call) and not self._may_be_switched_off(call):
                    yield self._value_of(call.func), [self._value_of(argument) for argument in call.args]

    def _may_be_switched_off(self, call: ast.Call) -> bool:
        """Contexts such as `autocast(enabled=...)` and `inference_mode(False)` may do nothing."""
        if any(self._value_of(argument) is False for argument in call.args):
            return True
        switches = [keyword.value for keyword in call.keywords if keyword.arg in ("enabled", "mode")]
        return any(self._value_of(switch) is not True for switch in switches)

    def _nodes(self) -> Iterator[ast.AST]:
        for expression in self._expressions:
            yield from ast.walk(expression)

    def _value_of(self, node: ast.AST) -> Any:
        """Evaluates constants, names, attributes and constant indices. Anything else is `_UNKNOWN`."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._frame.f_locals.get(node.id, self._frame.f_globals.get(node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute):
            return _attribute(self._value_of(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._value_of(node.value)
            if is_a(owner, nn.Module):
                # A Sequential or a ModuleList keeps its items as children that are named "0", "1" and so on.
                return _attribute(owner, str(node.slice.value))
            return owner.get(node.slice.value, _UNKNOWN) if type(owner) is dict else _UNKNOWN
        return _UNKNOWN


@lru_cache(maxsize=16)
def _parse_file(file: str) -> ast.AST:
    # A source's warnings would be printed again, above the traceback.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError, RecursionError):
            return ast.parse("")


def _statements_at(outer: ast.AST, line: int) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(outer):
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _statements_at(node, line)
        elif isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            yield node
            yield from _statements_at(node, line)


def _last_name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


# Looking at objects without running their code.


class Member(NamedTuple):
    """A module or a weight in a model. The model itself has an empty name."""

    name: str
    value: Any


def is_a(value: object, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """`isinstance` also asks for `__class__`, at which a lazy proxy builds what it stands for."""
    return issubclass(type(value), kind)


def members_of(model: nn.Module) -> dict[int, Member]:
    """A model's modules and weights, by `id` and in torch's order. A model may override torch's own walk."""
    members: dict[int, Member] = {}
    to_visit = [Member("", model)]
    while to_visit:
        member = to_visit.pop()
        if member.value is None or id(member.value) in members:
            continue
        members[id(member.value)] = member
        if is_a(member.value, nn.Module):
            prefix = f"{member.name}." if member.name else ""
            children = [*_registered(member.value, "_parameters"), *_registered(member.value, "_modules")]
            to_visit += [Member(prefix + key, child) for key, child in reversed(children)]
    return members


def has_attribute(owner: object, name: str) -> bool:
    """`hasattr` would run a property, and an engine would ask its model."""
    if inspect.getattr_static(owner, name, _UNKNOWN) is not _UNKNOWN:
        return True
    return is_a(owner, nn.Module) and name in _direct_members(owner)


def _attribute(owner: Any, name: str) -> Any:
    if not is_a(owner, nn.Module):
        return inspect.getattr_static(owner, name, _UNKNOWN)
    members = _direct_members(owner)
    if name in members:
        return members[name]
    # An engine hands on what it does not have to its model.
    if name not in vars(owner) and "module" in members:
        return _attribute(members["module"], name)
    return vars(owner).get(name, _UNKNOWN)


def _direct_members(module: nn.Module) -> dict[str, object]:
    members: dict[str, object] = {}
    for registry in ("_parameters", "_buffers", "_modules"):
        members.update(_registered(module, registry))
    return members


def _registered(module: nn.Module, registry: str) -> Any:
    """ZeRO-3 gathers a weight that is looked up by key in `_parameters`, so only the items are read."""
    return vars(module).get(registry, {}).items()


def function_name_of(frame: FrameType) -> str:
    """The function's name with its class, which only Python 3.11 and later can tell."""
    code = frame.f_code
    return getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]


# What was out of the ordinary, in a tensor or in the contexts around the error.


def oddities_of(tensor: Tensor) -> list[Oddity]:
    """None of these tests reads an element, so a device that is stuck is not waited for."""
    is_dense = tensor.layout == torch.strided
    has_storage = is_dense and not tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter)
    tests: dict[Oddity, bool] = {
        "inference": tensor.is_inference(),
        "meta": tensor.is_meta,
        "freed": has_storage and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0,
        "sparse": "sparse" in str(tensor.layout),
        "strided": is_dense and not tensor.is_contiguous(),
    }
    return [oddity for oddity, holds in tests.items() if holds]


def oddities_in(message: str) -> list[Oddity]:
    """The oddities that an error message of torch's speaks of."""
    return [oddity for oddity, words in _ODDITY_WORDS.items() if re.search(words, message)]


def contexts_around(places: list[tuple[FrameType, int]]) -> list[Context]:
    """The contexts of torch and DeepSpeed that were open at these frames and lines, outermost first.

    All have been left by the time that an error is reported, so they are read from the frames and the source.
    """
    contexts: dict[str, Context] = {}
    for frame, line in places:
        if module_name_of(frame).partition(".")[0] in _CONTEXT_PACKAGES:
            names = list(_contexts_run_by(frame))
            opened_in = ""
        else:
            names = _contexts_opened_in(frame, line)
            opened_in = name_of_place(frame, line)
        for name in filter(None, names):
            contexts.setdefault(name, {"name": name, "opened_in": opened_in})
    return list(contexts.values())[-MOST_NAMED:]


def _contexts_run_by(frame: FrameType) -> Iterator[str]:
    """A context that is used as a decorator has a frame of its own, and so has zero.Init as it partitions."""
    factory = frame.f_locals.get("ctx_factory")
    if type(factory) is MethodType and vars(factory.__self__).get("mode") is not False:
        yield _context_name(type(factory.__self__), arguments=[])
    if frame.f_code.co_name == "_post_init_method":
        yield _context_name(type(frame.f_locals.get("self")), arguments=[])


def _contexts_opened_in(frame: FrameType, line: int) -> list[str]:
    # Parsing every file of a traceback would hold it back for seconds, so the text is searched first.
    lines_before = linecache.getlines(frame.f_code.co_filename)[frame.f_code.co_firstlineno - 1 : line]
    if not any(text.lstrip().startswith("with ") for text in lines_before):
        return []
    statement = FailingStatement(frame, line)
    return [_context_name(called, arguments) for called, arguments in statement.contexts()]


def _context_name(called: Any, arguments: list[Any]) -> str:
    """The name is empty for a context that is neither torch's nor DeepSpeed's."""
    if called is torch.device:
        is_meta = any(type(argument) is str and argument == "meta" for argument in arguments)
        return META_DEVICE if is_meta else ""
    if not (is_a(called, type) or is_a(called, FunctionType)):
        return ""
    package = str(called.__module__).partition(".")[0]
    if package not in _CONTEXT_PACKAGES:
        return ""
    name = f"{package}.{called.__name__}"
    return ZERO_INIT if name == "deepspeed.Init" else name
