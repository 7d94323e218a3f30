"""Finds the statement that made a function or class, in a file or in a notebook's cells."""

import ast
import inspect
import linecache
import site
import sys
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# MERGED: (was statements.py) Finds the statement that made a function or class, in a file or in a
# MERGED: notebook's cells.


Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Namespace = dict[str, Any]
NOT_LITERAL = object()
_HOLDERS = ("__func__", "__wrapped__", "fget", "fset", "fdel", "func", "default_factory")


@dataclass(frozen=True)
class DefiningStatement:
    node: Definition | ast.Lambda
    filename: str
    file_text: str

    def as_written(self) -> str:
        """With its comments, unless taking its indentation away would change it."""
        lines = self.file_text.split("\n")[_first_line(self.node) - 1 : self.node.end_lineno]
        text = textwrap.dedent("\n".join(lines)).rstrip()
        unchanged = [ast.dump(node) for node in parse(text).body] == [ast.dump(self.node)]
        return text if unchanged else ast.unparse(self.node)

    def holds(self, code: CodeType) -> bool:
        lines = range(_first_line(self.node), (self.node.end_lineno or 0) + 1)
        return code.co_filename == self.filename and code.co_firstlineno in lines


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.Module:
    """The tree is shared, so copy it before changing it. Text that is not Python gives an empty one."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return ast.Module([], [])


def literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return NOT_LITERAL


def texts_of(namespace: Namespace) -> dict[str, str]:
    """By file name, the code that ran in a module or a notebook, oldest first."""
    names = [namespace["__file__"]] if namespace.get("__file__") else []
    if namespace.get("__name__") == "__main__" or not names:
        # A cell is cached with no time of change, as it has no file.
        names += [name for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)]
    return {name: _text(name) for name in names}


def of_function(function: FunctionType) -> DefiningStatement | None:
    return _of_code(function.__code__, function.__code__.co_filename)


def of_class(cls: type, namespace: Namespace) -> list[DefiningStatement]:
    """A class does not record where it was made, so these are the candidates, likeliest first."""
    methods = [found for function in functions_in(cls) if (found := of_function(function))]
    texts = texts_of(namespace) | {method.filename: method.file_text for method in methods}
    codes = [function.__code__ for function in functions_in(cls)]
    candidates = [
        DefiningStatement(node, filename, text)
        for filename, text in texts.items()
        if cls.__name__ in text
        for node in ast.walk(parse(text))
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    ]
    return sorted(candidates, key=lambda each: (sum(map(each.holds, codes)), _fit(each, cls)))[::-1]


def functions_in(value: Any) -> list[FunctionType]:
    """The functions that a function or class is made of, through decorators and nested classes."""
    found, queue = {id(value): value}, [value]
    while queue:
        for part in _parts(queue.pop()):
            if id(part) not in found:
                found[id(part)] = part
                queue.append(part)
    return [each for each in found.values() if type(each) is FunctionType]


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The cells that hold a value, by name."""
    filled = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            _ = cell.cell_contents
            filled[name] = cell
    return filled


def assigned_name(node: ast.AST) -> str | None:
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return name
    return None


def could_make(node: ast.AST, code: CodeType) -> bool:
    if code.co_name != "<lambda>":
        is_def = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        return is_def and _first_line(node) <= code.co_firstlineno <= getattr(node, "lineno", 0)
    if not isinstance(node, ast.Lambda) or node.lineno != code.co_firstlineno:
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    # Python 3.10 records no columns, so there two lambdas on one line cannot be told apart.
    spans = [span for span in getattr(code, "co_positions", list)() if None not in span and span[3]]
    inside = [start <= (line, left) and (last, right) <= end for line, last, left, right in spans]
    return any(inside) or not spans


@lru_cache(maxsize=4096)
def _of_code(code: CodeType, filename: str) -> DefiningStatement | None:
    """Remembered, so that editing a running script does not lose the functions that it has sent."""
    text = _text(filename)
    nodes = [
        node
        for node in ast.walk(parse(text))
        if isinstance(node, Definition | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and could_make(node, code)
    ]
    arguments = list(code.co_varnames[: code.co_argcount])
    if len(nodes) > 1:
        nodes = [node for node in nodes if _positional(node) == arguments]
    return DefiningStatement(nodes[0], filename, text) if len(nodes) == 1 else None


def _text(filename: str) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def _positional(node: Any) -> list[str]:
    return [argument.arg for argument in [*node.args.posonlyargs, *node.args.args]]


def _first_line(node: Any) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _fit(statement: DefiningStatement, cls: type) -> int:
    """How well a class statement's plain values and fields match the class."""
    assert isinstance(statement.node, ast.ClassDef)
    values = {**vars(cls), **getattr(cls, "_field_defaults", {})}
    fields = list(inspect.get_annotations(cls))
    body: list[Any] = statement.node.body
    fit = int(fields == [ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)])
    for node in body:
        if name := assigned_name(node):
            now, written = values.get(name), literal(node.value)
            now = inspect.getattr_static(now, "_value_", now)
            fit += 1 if name in values else -1
            fit += type(now) is type(written) and repr(now) == repr(written)
    return fit


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, type):
        inside = f"{value.__qualname__}."
        for member in [*vars(value).values(), *vars(value).get("__dataclass_fields__", {}).values()]:
            if not isinstance(member, type) or member.__qualname__.startswith(inside):
                yield member
        return
    if type(value) is FunctionType:
        contents = (cell.cell_contents for cell in closure_of(value).values())
        yield from (each for each in contents if type(each) is FunctionType)
    for name in _HOLDERS:
        if inspect.getattr_static(value, name, None) is not None:
            yield getattr(value, name, None)


# MERGED: (was imported.py) What the ranks can import, and from where.


ABSENT = object()


def claimed_address(value: Any) -> tuple[ModuleType, list[str]] | None:
    """The module that says it made `value`, and the path to it there, whatever is there now."""
    if not (callable(value) or type(value).__module__ == "typing"):
        return None
    module_name = getattr(getattr(value, "__objclass__", value), "__module__", None)
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    path = getattr(value, "__qualname__", None)
    if module is None or not can_import(module) or not isinstance(path, str):
        return None
    name = getattr(value, "__name__", path)
    if inspect.isbuiltin(value) or getattr(module, name, None) is value:
        path = name
    # functools.wraps gives a cell's function the address of the one that it replaces.
    if "<" in path or (isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__"):
        return None
    return module, path.split(".")


def address_of(value: Any) -> tuple[ModuleType, list[str]] | None:
    """The module to import `value` from, and the path to it there."""
    address = claimed_address(value)
    return address if address and follow(*address)[-1] is value else None


def follow(start: Any, path: list[str]) -> list[Any]:
    """`start` and each thing on the way along `path`, ending in ABSENT if it leads nowhere."""
    found = [start]
    for name in path:
        member = inspect.getattr_static(found[-1], name, ABSENT)
        if member is ABSENT and isinstance(found[-1], ModuleType):
            with suppress(Exception):  # A lazy module imports here, which can fail in any way.
                member = getattr(found[-1], name)
        found.append(member.__func__ if isinstance(member, staticmethod) else member)
    return found


def can_import(module: ModuleType) -> bool:
    if module.__name__ == "__main__" or sys.modules.get(module.__name__) is not module:
        return False
    parent = sys.modules.get(module.__name__.rpartition(".")[0])
    return bool(vars(module).get("__spec__") or vars(module).get("__file__") or parent)


def module_of(owner: Any) -> ModuleType | None:
    """The importable module that is, or holds, `owner`."""
    if isinstance(owner, ModuleType):
        return owner if can_import(owner) else None
    return address[0] if (address := address_of(owner)) else None


def imported_by(node: ast.stmt) -> Iterator[Any]:
    """What the import statements inside a definition give, of what this process has imported."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            yield from (sys.modules.get(alias.name) for alias in each.names)
        elif isinstance(each, ast.ImportFrom) and (module := sys.modules.get(each.module or "")):
            yield from [module, *(vars(module).get(alias.name) for alias in each.names)]


def is_users(namespace: Namespace) -> bool:
    """A notebook, a script, or a module that is not installed."""
    file = namespace.get("__file__")
    return namespace.get("__name__") == "__main__" or bool(file and not _is_installed(file))


@cache
def _is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders.append(str(Path(__file__).parents[2]))
    in_a_site = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_a_site) or any(Path(file).is_relative_to(folder) for folder in folders)
