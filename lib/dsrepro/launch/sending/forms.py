"""The forms in which a function or class can be sent, from the most readable to the plainest."""

import ast
import builtins
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from dsrepro.launch.sending import imported, rewriting, statements
from dsrepro.launch.sending.statements import Namespace, Statement
from dsrepro.launch.sending.values import cannot_send

MOST_CANDIDATES = 4


class Plainness(IntEnum):
    AS_WRITTEN = 0
    WITH_VALUES = 1
    """What the statement evaluated when it ran gives way to the values that it got."""
    UNDECORATED = 2
    """Nor are the user's decorators run again, or methods kept that have been replaced."""


@dataclass(frozen=True)
class Form:
    value: Any
    statement: Statement
    plainness: Plainness
    module: Namespace

    @property
    def name(self) -> str:
        return self.value.__name__

    @cached_property
    def _functions(self) -> list[FunctionType]:
        if isinstance(self.value, FunctionType):
            return [self.value]
        return [each for each in statements.functions_in(self.value) if self.statement.holds(each.__code__)]

    @cached_property
    def cells(self) -> dict[str, Any]:
        cells = {name: cell for each in self._functions for name, cell in statements.closure_of(each).items()}
        if isinstance(self.value, type):
            cells.pop("__class__", None)
        return cells

    def look_up(self, name: str) -> tuple[object, Any] | None:
        """A key for the variable that `name` means in the statement, and its value."""
        if name in self.cells:
            return id(self.cells[name]), self.cells[name].cell_contents
        if name.startswith("__"):
            return None
        for namespace in (self._functions[0].__globals__ if self._functions else self.module, vars(builtins)):
            # IPython gives each notebook a wrapper of `open`, which only guards the kernel's own streams.
            if name in namespace and not (name == "open" and _is_from_ipython(namespace[name])):
                return (id(namespace), name), namespace[name]
        return None

    def build(self, name: str, express: Callable[[Any, str], str]) -> tuple[ast.stmt, list[ast.expr]]:
        """The statement that defines `name`, and the parts of it that `express` wrote."""
        node = rewriting.standing_alone(self.statement.node, name, set(self.cells))
        supplied: list[ast.expr] = []

        def written(value: Any, attribute: str) -> ast.expr:
            supplied.append(ast.parse(express(value, f"{self.name}.{attribute}"), mode="eval").body)
            return supplied[-1]

        if isinstance(self.value, FunctionType):
            for private in rewriting.private_names(node) - set(self.value.__code__.co_names):
                if any(used.endswith(private) for used in self.value.__code__.co_names):
                    raise cannot_send(self.name, f"uses {private}, so it cannot be taken out of its class")
        if self.plainness is Plainness.UNDECORATED:
            if isinstance(node, ast.ClassDef):
                lines = {function.__code__.co_firstlineno for function in self._functions}
                rewriting.drop_methods(node, keep=lines.__contains__)
            rewriting.drop_decorators(node, keep=self._keeps_decorator)
        if self.plainness >= Plainness.WITH_VALUES:
            rewriting.drop_signature_values(node)
            if isinstance(node, ast.ClassDef):
                rewriting.write_in_values(node, self.value, written)
        return node, supplied

    def text(self, node: ast.stmt) -> str:
        if ast.dump(node) == ast.dump(self.statement.node):
            return self.statement.as_written()
        return ast.unparse(ast.fix_missing_locations(node))

    def _keeps_decorator(self, name: str) -> bool:
        if not isinstance(self.value, type):
            return False
        found = self.look_up(name)
        return bool(imported.module_of(found[1])) if found else name in vars(self.value)


def is_definition(value: Any) -> bool:
    """A function or a class, or what a decorator such as `functools.cache` made of a function."""
    if isinstance(value, FunctionType | type):
        return True
    is_method = isinstance(value, staticmethod | classmethod) or inspect.ismethod(value)
    return not is_method and callable(value) and "__wrapped__" in getattr(value, "__dict__", {})


def forms_of(value: Any, home: Namespace) -> list[Form]:
    if isinstance(value, type):
        return _forms_of_class(value, home)
    forms, inner = [], inspect.unwrap(value)
    if isinstance(inner, FunctionType) and (statement := statements.of_function(inner)):
        forms += [
            Form(inner, statement, each, home) for each in (Plainness.AS_WRITTEN, Plainness.WITH_VALUES)
        ]
    # A library's wrapper is left to its decorator: its own source may not suit the ranks' version.
    is_own = isinstance(value, FunctionType) and (value is inner or imported.is_users(value.__globals__))
    if is_own and (statement := statements.of_function(value)):
        forms.append(Form(value, statement, Plainness.UNDECORATED, home))
    return forms


def _forms_of_class(cls: type, home: Namespace) -> list[Form]:
    is_at_home = cls.__module__ == home.get("__name__") or cls.__module__ not in sys.modules
    module = home if is_at_home else vars(sys.modules[cls.__module__])
    candidates = statements.of_class(cls, module)[:MOST_CANDIDATES]
    if candidates:
        return [
            Form(cls, candidate, plainness, module) for candidate in candidates for plainness in Plainness
        ]
    text, names = _statement_for(cls)
    if cls.__module__ == "builtins" or not (body := statements.parse(text).body):
        return []
    assert isinstance(body[0], ast.ClassDef)
    plainness = Plainness.AS_WRITTEN if names else Plainness.WITH_VALUES
    return [Form(cls, Statement(body[0], "<sent>", text), plainness, names)]


def _statement_for(cls: type) -> tuple[str, Namespace]:
    """For a class that a call made, such as `namedtuple(...)`; and the names that the statement uses."""
    names: Namespace = {}
    lines = ["pass"]
    if issubclass(cls, Enum):
        lines = [f"{name} = None" for name in cls.__members__] or lines
    elif cls.__bases__ == (tuple,) and hasattr(cls, "_fields"):
        names = {"NamedTuple": NamedTuple}
        lines = [f"{name}: object" for name in cls._fields] or lines
    return f"class {cls.__name__}({', '.join(names)}):\n    " + "\n    ".join(lines), names


def _is_from_ipython(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("IPython.")
