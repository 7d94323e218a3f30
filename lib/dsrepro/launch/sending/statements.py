"""Where did a function or class come from: which statement made it, and can the ranks import it?

`of_function` and `of_class` search files and a notebook's cells for the defining statement. `inspect` would
not do, as it finds no class that a cell defined. `address_of` gives the module and path from which a value
can be imported, in which case no source has to be sent. `is_users` tells the user's own code from what is
installed.
"""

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
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Namespace = dict[str, Any]
NOT_LITERAL = object()
# Methods, decorators, properties, partials and dataclass fields hold a function under these names.
_WRAPPING_ATTRIBUTES = ("__func__", "__wrapped__", "fget", "fset", "fdel", "func", "default_factory")
# This stands for a missing attribute, since None is a value like any other.
ABSENT = object()


@dataclass(frozen=True)
class DefiningStatement:
    """A `def`, `class` or `lambda`, with the file or cell that holds it."""

    node: Definition | ast.Lambda
    filename: str
    file_text: str

    def as_written(self) -> str:
        """Its text with its comments, unless taking the indentation away would change its meaning."""
        lines = self.file_text.split("\n")[first_line(self.node) - 1 : self.node.end_lineno]
        text = textwrap.dedent("\n".join(lines)).rstrip()
        unchanged = [ast.dump(node) for node in parse(text).body] == [ast.dump(self.node)]
        return text if unchanged else ast.unparse(self.node)

    def holds(self, code: CodeType) -> bool:
        """Whether `code` was compiled from within this statement."""
        lines = range(first_line(self.node), (self.node.end_lineno or 0) + 1)
        return code.co_filename == self.filename and code.co_firstlineno in lines


def of_function(function: FunctionType) -> DefiningStatement | None:
    """The statement that made `function`, or None unless exactly one could have."""
    return _find_statement(function.__code__, function.__code__.co_filename)


@lru_cache(maxsize=4096)
def _find_statement(code: CodeType, filename: str) -> DefiningStatement | None:
    """The answer is cached, so that editing a running script does not lose the functions that it has sent."""
    text = _file_text(filename)
    nodes = [
        node
        for node in ast.walk(parse(text))
        if isinstance(node, Definition | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and could_make(node, code)
    ]
    arguments = list(code.co_varnames[: code.co_argcount])
    if len(nodes) > 1:
        nodes = [node for node in nodes if _positional_names(node) == arguments]
    return DefiningStatement(nodes[0], filename, text) if len(nodes) == 1 else None


def could_make(node: ast.AST, code: CodeType) -> bool:
    """Whether compiling `node` could have given `code`, as far as lines and columns tell."""
    if code.co_name != "<lambda>":
        is_def = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        # A decorated function's code starts at its first decorator.
        return is_def and first_line(node) <= code.co_firstlineno <= getattr(node, "lineno", 0)
    if not isinstance(node, ast.Lambda) or node.lineno != code.co_firstlineno:
        return False
    body = node.body
    start = (body.lineno, body.col_offset)
    end = (body.end_lineno or 0, body.end_col_offset or 0)
    # Python 3.10 records no columns, so there two lambdas on one line cannot be told apart.
    spans = [span for span in getattr(code, "co_positions", list)() if None not in span and span[3]]
    inside = [start <= (line, left) and (last, right) <= end for line, last, left, right in spans]
    return any(inside) or not spans


def _positional_names(node: Any) -> list[str]:
    return [argument.arg for argument in [*node.args.posonlyargs, *node.args.args]]


def of_class(cls: type, namespace: Namespace) -> list[DefiningStatement]:
    """A class does not record where it was made, so these are the candidates, likeliest first."""
    methods = list(filter(None, map(of_function, functions_in(cls))))
    texts = texts_of(namespace) | {method.filename: method.file_text for method in methods}
    codes = [function.__code__ for function in functions_in(cls)]
    candidates = []
    for filename, text in texts.items():
        if cls.__name__ not in text:
            continue
        for node in ast.walk(parse(text)):
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                candidates.append(DefiningStatement(node, filename, text))

    def likelihood(candidate: DefiningStatement) -> tuple[int, int]:
        methods_held = sum(map(candidate.holds, codes))
        return methods_held, _likeness_score(candidate, cls)

    # Reversing after the sort puts the latest of equally likely candidates first.
    return sorted(candidates, key=likelihood)[::-1]


def _likeness_score(statement: DefiningStatement, cls: type) -> int:
    """How well a class statement's plain values and fields match the class."""
    assert isinstance(statement.node, ast.ClassDef)
    values = {**vars(cls), **getattr(cls, "_field_defaults", {})}
    fields = list(inspect.get_annotations(cls))
    body: list[Any] = statement.node.body
    score = int(fields == [ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)])
    for node in body:
        if name := assigned_name(node):
            live = values.get(name)
            written = literal(node.value)
            live = inspect.getattr_static(live, "_value_", live)
            score += 1 if name in values else -1
            score += type(live) is type(written) and repr(live) == repr(written)
    return score


def functions_in(value: Any) -> list[FunctionType]:
    """The functions that a function or class is made of, through decorators and nested classes."""
    seen = {id(value): value}
    queue = [value]
    while queue:
        for part in _parts(queue.pop()):
            if id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)
    return [member for member in seen.values() if type(member) is FunctionType]


def _parts(value: Any) -> Iterator[Any]:
    """What `value` directly holds that may be, or lead to, one of its functions."""
    if isinstance(value, type):
        inside = f"{value.__qualname__}."
        for member in [*vars(value).values(), *vars(value).get("__dataclass_fields__", {}).values()]:
            if not isinstance(member, type) or member.__qualname__.startswith(inside):
                yield member
        return
    if type(value) is FunctionType:
        contents = (cell.cell_contents for cell in closure_of(value).values())
        yield from (content for content in contents if type(content) is FunctionType)
    for name in _WRAPPING_ATTRIBUTES:
        if inspect.getattr_static(value, name, None) is not None:
            yield getattr(value, name, None)


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.Module:
    """Gives a shared tree, so copy it before changing it. Text that is not Python gives an empty one."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return ast.Module([], [])


def literal(node: ast.expr) -> Any:
    """The value of a literal expression, or NOT_LITERAL."""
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
    return {name: _file_text(name) for name in names}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The cells that hold a value, by name."""
    filled = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            _ = cell.cell_contents
            filled[name] = cell
    return filled


def assigned_name(node: ast.AST) -> str | None:
    """The name in `name = value` or `name: type = value`, or None for any other statement."""
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return name
    return None


def _file_text(filename: str) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def first_line(node: Any) -> int:
    """The line on which a statement starts, counting its decorators."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


class Address(NamedTuple):
    """A module, and the attributes that lead from it to a value, such as `["Linear", "forward"]`."""

    module: ModuleType
    path: list[str]


def claimed_address(value: Any) -> Address | None:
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
    return Address(module, path.split("."))


def address_of(value: Any) -> Address | None:
    """The module to import `value` from, and the path to it there."""
    address = claimed_address(value)
    return address if address and follow(*address)[-1] is value else None


def follow(start: Any, path: list[str]) -> list[Any]:
    """`start` and each thing on the way along `path`, ending in ABSENT if it leads nowhere."""
    along = [start]
    for name in path:
        member = inspect.getattr_static(along[-1], name, ABSENT)
        if member is ABSENT and isinstance(along[-1], ModuleType):
            with suppress(Exception):  # A lazy module imports here, which can fail in any way.
                member = getattr(along[-1], name)
        along.append(member.__func__ if isinstance(member, staticmethod) else member)
    return along


def can_import(module: ModuleType) -> bool:
    """Whether a rank would get this module by importing its name."""
    if module.__name__ == "__main__" or sys.modules.get(module.__name__) is not module:
        return False
    parent = sys.modules.get(module.__name__.rpartition(".")[0])
    return bool(vars(module).get("__spec__") or vars(module).get("__file__") or parent)


def module_of(owner: Any) -> ModuleType | None:
    """The importable module that is, or holds, `owner`."""
    if isinstance(owner, ModuleType):
        return owner if can_import(owner) else None
    address = address_of(owner)
    return address.module if address else None


def imported_by(node: ast.stmt) -> Iterator[Any]:
    """What the import statements inside a definition give, of what this process has imported."""
    for child in ast.walk(node):
        if isinstance(child, ast.Import):
            yield from (sys.modules.get(alias.name) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            module = sys.modules.get(child.module or "")
            if module:
                yield from [module, *(vars(module).get(alias.name) for alias in child.names)]


def is_users(namespace: Namespace) -> bool:
    """Whether these are the globals of a notebook, a script, or a module that is not installed."""
    file = namespace.get("__file__")
    return namespace.get("__name__") == "__main__" or bool(file and not _is_installed(file))


@cache
def _is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    # dsrepro counts as installed even when it runs from a checkout.
    folders.append(str(Path(__file__).parents[2]))
    in_a_site = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_a_site) or any(Path(file).is_relative_to(folder) for folder in folders)
