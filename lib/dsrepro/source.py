"""Finds the source of a workload or hook, so that it can be hashed and sent to the ranks."""

import ast
import inspect
import linecache
import symtable
import sys
import textwrap
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from dsrepro.errors import BadInput, unknown
from dsrepro.job import Code

WORKLOADS = Path(__file__).parent / "workloads"
_USE_A_FILE = "Build it inside the function, or put the code in a file and pass 'FILE.py:FUNCTION'."


def built_in_workloads() -> list[str]:
    return sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))


def find_code(function: str | Callable[..., Any]) -> Code:
    """The current source of a built-in name, a `FILE.py:FUNCTION`, or a function object."""
    if isinstance(function, str):
        return _from_name(function)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise BadInput(f"A workload or hook must be a function made with def, not {function!r:.80}.")
    bundle = _Bundle()
    bundle.add(function.__name__, _latest(function))
    return Code(function.__name__, "\n\n".join(bundle.parts))


def _from_name(name: str) -> Code:
    if name in built_in_workloads():
        return Code(name, (WORKLOADS / f"{name}.py").read_text())
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise unknown("workload", name, [*built_in_workloads(), "FILE.py:FUNCTION"])
    path = Path(file).expanduser().resolve()
    try:
        with tokenize.open(path) as stream:
            source = stream.read()
        table = symtable.symtable(source, file, "exec")
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{file} is not valid Python saved as UTF-8: {error}.") from None
    if function not in table.get_identifiers():
        defined = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_namespace()]
        raise unknown(f"function in {file}:", function, defined)
    return Code(function, source, str(path))


def _latest(function: Any) -> Any:
    """A cell that was edited and run again has replaced the function of that name."""
    newest = function.__globals__.get(function.__qualname__)
    return newest if function.__module__ == "__main__" and inspect.isfunction(newest) else function


class _Bundle:
    """Statements that define a function and everything that it names, dependencies first."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.values: dict[str, Any] = {}

    def add(self, name: str, value: Any) -> None:
        if name in self.values:
            if self.values[name] is not value:
                raise BadInput(f"The name {name!r} means two things in this function's helpers. Rename one.")
            return
        first = not self.values
        self.values[name] = value
        if inspect.ismodule(value):
            alias = "" if name == value.__name__ else f" as {name}"
            self.parts.append(f"import {value.__name__}{alias}")
        elif not first and (statement := _import_of(name, value)):
            self.parts.append(statement)
        elif inspect.isfunction(value) or inspect.isclass(value):
            self._add_definition(name, value)
        elif isinstance(value, PurePath):
            self.parts.append(f"import pathlib\n{name} = pathlib.Path({str(value)!r})")
        elif _is_literal(value):
            self.parts.append(f"{name} = {value!r}")
        else:
            kind = type(value).__name__
            raise BadInput(f"{name!r} is a {kind}, which cannot be sent to the ranks. {_USE_A_FILE}")

    def _add_definition(self, name: str, value: Any) -> None:
        source = _definition(value)
        scope = _scope(value)
        for used in dict.fromkeys(_global_names(symtable.symtable(source, name, "exec"))):
            if used in scope and used != value.__name__ and not used.startswith("__"):
                self.add(used, scope[used])
        self.parts.append(source if name == value.__name__ else f"{source}\n{name} = {value.__name__}")


def _import_of(name: str, value: Any) -> str | None:
    """An import statement for something that belongs to an importable module."""
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "memory_format"):
        return f"from torch import {str(value).removeprefix('torch.')} as {name}"
    own_name = getattr(value, "__name__", None)
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    if module is None or module.__name__ == "__main__" or not isinstance(own_name, str):
        return None
    if getattr(module, own_name, None) is not value:
        return None
    return f"from {module.__name__} import {own_name} as {name}"


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, RuntimeError):
        return False


def _methods(value: Any) -> list[Any]:
    members = vars(value).values() if inspect.isclass(value) else [value]
    unwrapped = (inspect.unwrap(getattr(member, "__func__", member)) for member in members)
    return [each for each in unwrapped if inspect.isfunction(each) and each.__module__ == value.__module__]


def _scope(value: Any) -> dict[str, Any]:
    scope = dict(vars(sys.modules[value.__module__])) if value.__module__ in sys.modules else {}
    for function in _methods(value):
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        scope |= function.__globals__ | dict(zip(function.__code__.co_freevars, cells, strict=True))
    return scope


def _definition(value: Any) -> str:
    """The `def` or `class` statement, which `inspect` cannot find for a class made in a cell."""
    for function in _methods(value):
        code = function.__code__
        lines = linecache.getlines(code.co_filename, function.__globals__)
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == value.__name__:
                start = min(each.lineno for each in [node, *node.decorator_list])
                if start <= code.co_firstlineno <= (node.end_lineno or start):
                    text = textwrap.dedent("".join(lines[start - 1 : node.end_lineno])).rstrip()
                    return ast.unparse(node) if text[0].isspace() else text
    raise BadInput(f"Cannot find the source of {value.__name__}. {_USE_A_FILE}")


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)
