"""In which forms can a function or class be sent, from the most readable to the plainest?

The statement as the user wrote it is best, but running it again may not give the same object: a default may
name a variable that has since changed, or a decorator may have side effects. `forms_of` lists the
alternatives, and `bundle.py` tries them in turn. `Form.build` makes the syntax tree for one, with the
rewriting functions in the second half of this file, so that it can stand alone at the top of a module.
"""

import ast
import builtins
import copy
import dataclasses
import inspect
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from dsrepro.launch.sending import statements
from dsrepro.launch.sending.statements import DefiningStatement, Definition, Namespace, assigned_name
from dsrepro.launch.sending.values import cannot_send

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")
MOST_CANDIDATES = 4


class Plainness(IntEnum):
    """How far a form departs from the statement as it was written."""

    AS_WRITTEN = 0
    WITH_VALUES = 1
    """What the statement evaluated when it ran gives way to the values that it got."""
    UNDECORATED = 2
    """In addition, the user's decorators and any methods that have been replaced are left out."""


@dataclass(frozen=True)
class Form:
    """One way to write the function or class `value`. Its globals are in `module` if it has no function."""

    value: Any
    statement: DefiningStatement
    plainness: Plainness
    module: Namespace

    @property
    def name(self) -> str:
        return self.value.__name__

    @cached_property
    def _functions(self) -> list[FunctionType]:
        """The live functions that this statement made."""
        if isinstance(self.value, FunctionType):
            return [self.value]
        return [
            function
            for function in statements.functions_in(self.value)
            if self.statement.holds(function.__code__)
        ]

    @cached_property
    def cells(self) -> dict[str, Any]:
        """The closure cells of those functions, by name. They become globals in the source."""
        cells = {}
        for function in self._functions:
            cells.update(statements.closure_of(function))
        if isinstance(self.value, type):
            cells.pop("__class__", None)  # A class statement makes this cell anew.
        return cells

    def look_up(self, name: str) -> tuple[object, Any] | None:
        """A key for the variable that `name` means in the statement, and its value."""
        if name in self.cells:
            return id(self.cells[name]), self.cells[name].cell_contents
        if name.startswith("__"):
            return None
        module_globals = self._functions[0].__globals__ if self._functions else self.module
        for namespace in (module_globals, vars(builtins)):
            # IPython gives each notebook a wrapper of `open`, which only guards the kernel's own streams.
            if name in namespace and not (name == "open" and _is_from_ipython(namespace[name])):
                return (id(namespace), name), namespace[name]
        return None

    def build(self, name: str, express: Callable[[Any, str], str]) -> tuple[ast.stmt, list[ast.expr]]:
        """The statement that defines `name`, and the parts of it that `express` wrote."""
        node = _standalone_copy(self.statement.node, name, set(self.cells))
        supplied: list[ast.expr] = []

        def written(value: Any, attribute: str) -> ast.expr:
            supplied.append(ast.parse(express(value, f"{self.name}.{attribute}"), mode="eval").body)
            return supplied[-1]

        if isinstance(self.value, FunctionType):
            for private in _mangled_names(node) - set(self.value.__code__.co_names):
                if any(used.endswith(private) for used in self.value.__code__.co_names):
                    raise cannot_send(self.name, f"uses {private}, so it cannot be taken out of its class")
        if self.plainness is Plainness.UNDECORATED:
            if isinstance(node, ast.ClassDef):
                lines = {function.__code__.co_firstlineno for function in self._functions}
                _drop_methods(node, keep=lines.__contains__)
            _drop_decorators(node, keep=self._keeps_decorator)
        if self.plainness >= Plainness.WITH_VALUES:
            _drop_signature_values(node)
            if isinstance(node, ast.ClassDef):
                _write_in_values(node, self.value, written)
        return node, supplied

    def text(self, node: ast.stmt) -> str:
        """The source of `node`, with the user's own comments and layout if it was not rewritten."""
        if ast.dump(node) == ast.dump(self.statement.node):
            return self.statement.as_written()
        return ast.unparse(ast.fix_missing_locations(node))

    def _keeps_decorator(self, name: str) -> bool:
        """A class keeps importable decorators, such as `dataclass`, and its own, such as `x.setter`."""
        if not isinstance(self.value, type):
            return False
        slot_and_value = self.look_up(name)
        if not slot_and_value:
            return name in vars(self.value)
        _, decorator = slot_and_value
        return bool(statements.module_of(decorator))


def forms_of(value: Any, home: Namespace) -> list[Form]:
    """The forms to try for a function or class, best first. There are none if its source cannot be found."""
    if isinstance(value, type):
        return _forms_of_class(value, home)
    forms = []
    inner = inspect.unwrap(value)
    statement = statements.of_function(inner) if isinstance(inner, FunctionType) else None
    if statement:
        forms.append(Form(inner, statement, Plainness.AS_WRITTEN, home))
        forms.append(Form(inner, statement, Plainness.WITH_VALUES, home))
    # A library's wrapper is left to its decorator: its own source may not suit the ranks' version.
    is_own = isinstance(value, FunctionType) and (value is inner or statements.is_users(value.__globals__))
    statement = statements.of_function(value) if is_own else None
    if statement:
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
    if cls.__module__ == "builtins":
        return []
    body = statements.parse(text).body
    if not body:
        return []
    assert isinstance(body[0], ast.ClassDef)
    plainness = Plainness.AS_WRITTEN if names else Plainness.WITH_VALUES
    return [Form(cls, DefiningStatement(body[0], "<sent>", text), plainness, names)]


def _statement_for(cls: type) -> tuple[str, Namespace]:
    """Writes a statement for a class that a call such as `namedtuple(...)` made, and the names it uses."""
    names: Namespace = {}
    lines = ["pass"]
    if issubclass(cls, Enum):
        lines = [f"{name} = None" for name in cls.__members__] or lines
    elif cls.__bases__ == (tuple,) and hasattr(cls, "_fields"):
        names = {"NamedTuple": NamedTuple}
        lines = [f"{name}: object" for name in cls._fields] or lines
    return f"class {cls.__name__}({', '.join(names)}):\n    " + "\n    ".join(lines), names


def is_definition(value: Any) -> bool:
    """Whether it is a function or a class, or what a decorator such as `functools.cache` made of one."""
    if isinstance(value, FunctionType | type):
        return True
    is_method = isinstance(value, staticmethod | classmethod) or inspect.ismethod(value)
    return not is_method and callable(value) and "__wrapped__" in getattr(value, "__dict__", {})


def _is_from_ipython(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("IPython.")


def _standalone_copy(node: Definition | ast.Lambda, name: str, free: set[str]) -> ast.stmt:
    """A copy that defines `name`, and finds the variables of its closure, `free`, among the globals."""
    copied: Any = copy.deepcopy(node)
    _free_to_global(copied, free)
    if "__class__" in free and not isinstance(copied, ast.ClassDef):
        _spell_out_super(copied)
    if isinstance(copied, ast.Lambda):
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], copied), copied)
    copied.name = name
    return copied


def outer_names(node: ast.stmt) -> dict[str, bool]:
    """The globals that a statement uses, and whether it needs each before any of its functions is called."""
    names: dict[str, bool] = {}
    for table, at_once in _scopes(_symbol_table(node)):
        for symbol in table.get_symbols():
            if symbol.is_declared_global() or (symbol.is_referenced() and symbol.is_global()):
                names[symbol.get_name()] = names.get(symbol.get_name(), False) or at_once
    return names


def clashes(node: ast.stmt, names: dict[str, str]) -> list[str]:
    """Those of `names`, a map from old to new, that `rename` would confuse with a local variable."""
    _, *inner = _scopes(_symbol_table(node))
    local = [symbol for table, _ in inner for symbol in table.get_symbols() if symbol.is_local()]
    assigned = {symbol.get_name() for symbol in local if not symbol.is_parameter()}
    taken = {symbol.get_name() for symbol in local}
    return [old for old, new in names.items() if old in assigned or new in taken]


def rename(node: ast.AST, names: dict[str, str]) -> None:
    """Renames outer variables wherever no parameter hides them."""
    if isinstance(node, ast.Name):
        node.id = names.get(node.id, node.id)
    elif isinstance(node, ast.Global):
        node.names = [names.get(name, name) for name in node.names]
    body: list[Any] = []
    visible = names
    if isinstance(node, _FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        parameters = {
            argument.arg for argument in ast.iter_child_nodes(node.args) if isinstance(argument, ast.arg)
        }
        visible = {old: new for old, new in names.items() if old not in parameters}
    for child in ast.iter_child_nodes(node):
        rename(child, visible if child in body else names)


@contextmanager
def without(parts: list[ast.expr]) -> Iterator[None]:
    """Hides the names in these parts of a tree, under one that stands for no variable."""
    names = [(node, node.id) for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
    for node, _ in names:
        node.id = "__hidden__"
    yield
    for node, name in names:
        node.id = name


def _mangled_names(node: ast.AST) -> set[str]:
    """Names such as `__cache`, which Python mangles inside a class and not outside it."""
    names = [getattr(child, "attr", "") for child in ast.walk(node)]
    return {name for name in names if name.startswith("__") and not name.endswith("__")}


def dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """The parts of every name and dotted name under `node`. For `a.b`, that includes `a` itself."""
    for child in ast.walk(node):
        if isinstance(child, ast.Name | ast.Attribute):
            parts = dotted(child)
            if parts:
                yield parts


def dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`, or nothing for another kind of expression."""
    if isinstance(node, ast.Attribute):
        parts = dotted(node.value)
        return [*parts, node.attr] if parts else []
    return [node.id] if isinstance(node, ast.Name) else []


def _drop_decorators(node: ast.stmt, keep: Callable[[str], bool]) -> None:
    """Removes from a definition and its methods each decorator whose first name `keep` refuses."""
    for definition in _definitions(node):
        if not isinstance(definition, ast.Lambda):
            definition.decorator_list = [
                decorator for decorator in definition.decorator_list if keep(next(dotted_names(decorator))[0])
            ]


def _drop_methods(node: ast.ClassDef, keep: Callable[[int], bool]) -> None:
    """Removes each method whose first line number `keep` refuses."""
    kept = [
        member
        for member in node.body
        if not isinstance(member, ast.FunctionDef) or keep(statements.first_line(member))
    ]
    node.body = kept or [ast.Pass()]


def _drop_signature_values(node: ast.stmt) -> None:
    """Removes defaults and annotations, which were evaluated when the statement ran.

    The bundle then assigns the live defaults to the twin.
    """
    for definition in _definitions(node):
        if isinstance(definition, _FUNCTIONS):
            definition.args.defaults = []
            definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
            for argument in ast.walk(definition.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
            definition.returns = None


def _write_in_values(node: ast.ClassDef, cls: type, written: Callable[[Any, str], ast.expr]) -> None:
    """Puts the class's bases and values in place of the expressions that once gave them."""
    if "__orig_bases__" not in vars(cls) and cls.__bases__ != (tuple,):
        node.bases = [written(base, "__bases__") for base in cls.__bases__ if base is not object]
    for keyword in node.keywords:
        if keyword.arg == "metaclass":
            keyword.value = written(type(cls), "__class__")
    values = _values_at_creation(cls)
    fields = vars(cls).get("__dataclass_fields__", {})
    body: list[Any] = node.body
    for member in body:
        name = assigned_name(member) or ""
        if isinstance(member, ast.ClassDef) and isinstance(vars(cls).get(member.name), type):
            _write_in_values(member, vars(cls)[member.name], written)
        elif name in fields and _calls_field(member.value):
            for keyword in member.value.keywords:
                if keyword.arg == "default":
                    keyword.value = written(fields[name].default, name)
        elif name and name in values and (name in fields or not inspect.isroutine(values[name])):
            member.value = written(values[name], name)
        elif name and name not in fields:
            # The bundle sets or deletes this attribute once the class exists.
            member.value = ast.Constant(None)
        if isinstance(member, ast.AnnAssign):
            annotation = ast.unparse(member.annotation)
            # ClassVar and InitVar tell a dataclass something. Other annotations need not be evaluated.
            if "Var" not in annotation:
                member.annotation = ast.Constant(annotation)


def _calls_field(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func)[-1:] == ["field"]


def _values_at_creation(cls: type) -> dict[str, Any]:
    """What the class body assigned, before an Enum, dataclass or NamedTuple made something else of it."""
    if issubclass(cls, Enum):
        return {**vars(cls), **{name: member.value for name, member in cls.__members__.items()}}
    fields = vars(cls).get("__dataclass_fields__", {}).values()
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    return {**vars(cls), **vars(cls).get("_field_defaults", {}), **defaults}


def _definitions(node: ast.AST) -> Iterator[Definition | ast.Lambda]:
    if isinstance(node, ast.Assign):
        node = node.value
    if isinstance(node, Definition | ast.Lambda):
        yield node
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            yield from _definitions(member)


def _symbol_table(node: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(ast.fix_missing_locations(node)), "<sent>", "exec")


def _scopes(table: symtable.SymbolTable, at_once: bool = True) -> Iterator[tuple[symtable.SymbolTable, bool]]:
    """Each scope from `table` down, and whether its code runs as soon as the statement does."""
    yield table, at_once
    for child in table.get_children():
        runs_now = isinstance(child, symtable.Class) or child.get_name() in _COMPREHENSIONS
        yield from _scopes(child, at_once and runs_now)


def _free_to_global(node: ast.AST, free: set[str]) -> None:
    """Turns `nonlocal` into `global` for the closure's variables, which become globals in the source."""
    for field in ("body", "orelse", "finalbody"):
        block = getattr(node, field, None)
        if isinstance(block, list):
            block[:] = [new for old in block for new in _declarations(old, free)]
    for child in ast.iter_child_nodes(node):
        _free_to_global(child, free)


def _declarations(node: ast.stmt, free: set[str]) -> list[ast.stmt]:
    if not isinstance(node, ast.Nonlocal):
        return [node]
    return [ast.Global([name]) if name in free else ast.Nonlocal([name]) for name in node.names]


def _spell_out_super(method: Any) -> None:
    """Gives `super()` its arguments, since it finds them by itself only inside a class statement."""
    first = [*method.args.posonlyargs, *method.args.args][:1]
    for node in ast.walk(method):
        if first and isinstance(node, ast.Call) and dotted(node.func) == ["super"] and not node.args:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(first[0].arg, ast.Load())]
