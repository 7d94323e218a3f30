"""Which parameters does a notebook take, and is a given value fit for one?

papermill alone accepts any name and any type. So `declared` reads the types from the notebook's `parameters`
cell without running it, and pydantic holds each value to its type:

    seeds: PositiveInt = 3                           -p seeds=5 gives 5, and -p seeds=0 is refused.
    thread: Annotated[str, "pasted"] | None = None   Its text is kept out of the report.

build.py calls `values_by_notebook` for the values from a command line, and studies/cells.py calls
`require_type` for those edited in the cell. The functions from `without_pasted` on keep a thread's text out
of what is posted.
"""

import ast
import json
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pydantic

from dsrepro.system.errors import BadInput, unknown

if TYPE_CHECKING:
    from nbformat import NotebookNode

TYPES_METADATA_KEY = "dsrepro_types"
"""The key under which a `parameters` cell repeats its annotations in its metadata."""
STAND_IN = "FILE_WITH_THE_PASTED_TEXT"
"""A report shows this in place of pasted text."""
_PASTED_MARK = "pasted"
# An annotation may use these names without importing them.
_TYPES = {name: getattr(typing, name) for name in typing.__all__} | {
    name: getattr(pydantic, name)
    for name in ("Field", "NonNegativeFloat", "NonNegativeInt", "PositiveFloat", "PositiveInt")
}

Declarations = dict[str, "Declaration"]


class Declaration(NamedTuple):
    """A parameter's type, and that type as the notebook writes it."""

    kind: Any
    written: str


def read_notebook(path: Path) -> "NotebookNode":
    """Reads a notebook, and refuses a file that is not one as bad input."""
    import nbformat

    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise BadInput(f"{path.name} cannot be read as a notebook: {str(error)[:200]}") from None


def declared(notebook: Mapping[str, Any]) -> Declarations:
    """Returns the type of each parameter in the notebook's `parameters` cell.

    That is its annotation; else the one that the cell came with, as an edit may have overwritten it; else the
    type of its default.
    """
    cells = [cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", [])]
    if not cells:
        return {}
    first_annotations = cells[0]["metadata"].get(TYPES_METADATA_KEY, {})
    declarations: Declarations = {}
    try:
        for node in ast.parse("".join(cells[0]["source"])).body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                declarations[node.target.id] = _from_annotation(ast.unparse(node.annotation))
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                name = node.targets[0].id
                kind = _type_of_default(node.value)
                if name in first_annotations:
                    declarations.setdefault(name, _from_annotation(first_annotations[name]))
                declarations.setdefault(name, Declaration(kind, getattr(kind, "__name__", "any value")))
    except (SyntaxError, NameError) as error:
        raise BadInput(
            f"The parameters cell must hold plain assignments with standard types: {error}."
        ) from None
    return declarations


def _from_annotation(written: str) -> Declaration:
    # `eval` gives the notebook no new power, as it is about to be run in any case.
    return Declaration(eval(written, dict(_TYPES)), written)


def _type_of_default(default: ast.expr) -> Any:
    try:
        value = ast.literal_eval(default)
    except ValueError:
        return Any
    return Any if value is None else type(value)


def split_assignments(assignments: list[str]) -> dict[str, str]:
    """Splits each `-p KEY=VALUE`. The values stay text until `values_by_notebook` knows their types."""
    values: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise BadInput(f"-p takes KEY=VALUE, such as -p seeds=5, not {assignment!r}.")
        if values.setdefault(name.strip(), value) != value:
            raise BadInput(f"The parameter {name} is given twice, with different values.")
    return values


def values_by_notebook(
    given: Mapping[str, Any], notebooks: dict[Path, Declarations]
) -> dict[Path, dict[str, Any]]:
    """Gives each notebook the typed values of the parameters that it declares.

    A name that none of them declares is refused.
    """
    names = sorted({name for declarations in notebooks.values() for name in declarations})
    for name in given:
        if name not in names:
            raise unknown("parameter", name, names)
    values = {}
    for path, declarations in notebooks.items():
        values[path] = {
            name: _convert(name, value, declarations[name])
            for name, value in given.items()
            if name in declarations
        }
    return values


def _convert(name: str, value: Any, declaration: Declaration) -> Any:
    """Returns the first reading of `value` that fits the declared type, as plain JSON for papermill."""
    adapter = _adapter(declaration.kind)
    reasons = []
    for reading in _readings(value, declaration.kind):
        try:
            return adapter.dump_python(adapter.validate_python(reading), mode="json")
        except pydantic.ValidationError as error:
            reasons.append(error.errors()[0]["msg"])
    raise _refusal(name, value, reasons[-1], declaration.written)


def _readings(value: Any, kind: Any) -> list[Any]:
    """Returns what text from a command line may stand for, the likeliest first."""
    if not isinstance(value, str):
        return [str(value) if isinstance(value, Path) else value]
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = value
    if kind is Any:
        return [parsed, value]
    if isinstance(parsed, list | dict):
        return [value, parsed]
    if "list" in str(kind) or "tuple" in str(kind):
        return [value, [_read_item(item.strip()) for item in value.split(",")]]
    return [value]


def _read_item(item: str) -> int | str:
    """Reads one item of a list such as `1,2,4`. Digits that start with a zero stay text."""
    is_number = item.isascii() and item.isdigit() and item[0] != "0"
    return json.loads(item) if is_number else item


def require_type(name: str, value: Any, declaration: Declaration) -> None:
    """Refuses a cell's value that does not fit. The notebook uses it as it stands, so "3" is no number."""
    adapter = _adapter(declaration.kind)
    try:
        adapter.validate_python(str(value) if isinstance(value, Path) else value, strict=True)
    except pydantic.ValidationError as error:
        raise _refusal(name, value, error.errors()[0]["msg"], declaration.written) from None


def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))


def _refusal(name: str, value: Any, reason: str, written: str) -> BadInput:
    return BadInput(f"The parameter {name} cannot be {value!r:.80}. {reason} ({name}: {written}).")


def without_pasted(values: Mapping[str, Any], declarations: Declarations) -> dict[str, Any]:
    """Returns the values with `STAND_IN` in place of any pasted text."""
    return {
        name: STAND_IN if _is_pasted(name, value, declarations) else value for name, value in values.items()
    }


def leave_out_pasted(executed: Any, declarations: Declarations) -> None:
    """Takes pasted text out of papermill's record of the parameters, and out of the cells that set them."""
    if "papermill" in executed.metadata:
        metadata = executed.metadata.papermill
        metadata["parameters"] = without_pasted(metadata.get("parameters", {}), declarations)
        metadata.pop("default_parameters", None)
    for cell in executed.cells:
        if {"parameters", "injected-parameters"} & set(cell.metadata.get("tags", [])):
            cell.source = _source_without_pasted(cell.source, declarations)


def _source_without_pasted(source: str, declarations: Declarations) -> str:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return ""  # There is no telling which part was pasted, so none is kept.
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            if _is_pasted(name, node.value.value, declarations):
                source = source.replace(ast.get_source_segment(source, node.value) or "", f'"{STAND_IN}"')
    return source


def _is_pasted(name: str, value: Any, declarations: Declarations) -> bool:
    """Says whether a value is a thread's own text, and not the path of a file that holds it."""
    is_marked = name in declarations and repr(_PASTED_MARK) in declarations[name].written
    return is_marked and isinstance(value, str) and not is_existing_path(value)


def is_existing_path(text: str) -> bool:
    """Says whether a parameter's text, which may be a whole pasted thread, names a file or a folder."""
    # Unlike Path's methods, these do not raise on text that is too long for a file's name.
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
