"""Reads which objects the failing statement of a frame names. None of the script's code is run for that."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

# A weight that ZeRO-3 has partitioned still gives the right answer to these.
_HARMLESS = ("dtype", "device", "requires_grad", "ds_")


class Statement:
    """It is empty where the source cannot be read."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame = frame
        self._parts: list[ast.AST] = []
        self.is_refusal = False
        """Whether it is an `assert` or a `raise`, whose condition then stands for it."""
        try:
            tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except (SyntaxError, ValueError):
            return
        # The walk goes from the outside in.
        around = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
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
            if isinstance(value, Tensor):
                yield node.id if isinstance(node, ast.Name) else node.attr, value
                return
        for child in ast.iter_child_nodes(node):
            yield from self._tensors_in(child)

    def _value_of(self, node: ast.AST) -> Any:
        """This is None for anything that only running code could tell."""
        if isinstance(node, ast.Name):
            return self._frame.f_locals.get(node.id, self._frame.f_globals.get(node.id))
        if isinstance(node, ast.Attribute):
            return _attribute(self._value_of(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._value_of(node.value)
            if isinstance(owner, nn.Module):
                return _attribute(owner, str(node.slice.value))
            return owner.get(node.slice.value) if type(owner) is dict else None
        return None


def _attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, nn.Module):
        return inspect.getattr_static(owner, name, None)
    # ZeRO-3 gathers a weight that is looked up in a module's `_parameters`, so its lookup is passed over.
    members = {
        key: value for kind in ("_parameters", "_buffers", "_modules") for key, value in _of(owner, kind)
    }
    if name in members:
        return members[name]
    # An engine hands on what it does not have to its model.
    if name not in vars(owner) and "module" in members:
        return _attribute(members["module"], name)
    return vars(owner).get(name)


def _of(module: nn.Module, kind: str) -> Any:
    return vars(module).get(kind, {}).items()
