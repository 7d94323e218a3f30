"""Checks parameters against a notebook's `parameters` cell. papermill alone accepts any name and type."""

import ast
import json
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from dsrepro.system.errors import BadInput, unknown

if TYPE_CHECKING:
    from nbformat import NotebookNode


# MERGED: (was parameters.py) Checks parameters against a notebook's `parameters` cell. papermill alone
# MERGED: accepts any name and type.


FIRST_TYPES = "dsrepro_types"
Declared = dict[str, tuple[Any, str]]
_TYPES = {name: getattr(typing, name) for name in typing.__all__} | {
    name: getattr(pydantic, name)
    for name in ("Field", "NonNegativeFloat", "NonNegativeInt", "PositiveFloat", "PositiveInt")
}


def split_assignments(assignments: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise BadInput(f"-p takes KEY=VALUE, such as -p seeds=5, not {assignment!r}.")
        if values.setdefault(name.strip(), value) != value:
            raise BadInput(f"The parameter {name} is given twice, with different values.")
    return values


def read_notebook(path: Path) -> "NotebookNode":
    import nbformat

    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise BadInput(f"{path.name} cannot be read as a notebook: {str(error)[:200]}") from None


def declared(notebook: Mapping[str, Any]) -> Declared:
    """Each parameter's type, and how it is written.

    That is its annotation; else the one that the cell came with, as an edit may have overwritten it; else the
    type of its default.
    """
    cells = [cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", [])]
    first_written = cells[0]["metadata"].get(FIRST_TYPES, {}) if cells else {}
    found: Declared = {}
    try:
        for node in ast.parse("".join(cells[0]["source"])).body if cells else []:
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                found[node.target.id] = _annotated(ast.unparse(node.annotation))
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                name, kind = node.targets[0].id, _type_of(node.value)
                if name in first_written:
                    found.setdefault(name, _annotated(first_written[name]))
                found.setdefault(name, (kind, getattr(kind, "__name__", "any value")))
    except (SyntaxError, NameError) as error:
        raise BadInput(
            f"The parameters cell must hold plain assignments with standard types: {error}."
        ) from None
    return found


def _annotated(written: str) -> tuple[Any, str]:
    return eval(written, dict(_TYPES)), written  # The notebook is about to be run in any case.


def _type_of(default: ast.expr) -> Any:
    try:
        value = ast.literal_eval(default)
    except ValueError:
        return Any
    return Any if value is None else type(value)


def share_out(given: Mapping[str, Any], notebooks: dict[Path, Declared]) -> dict[Path, dict[str, Any]]:
    """For each notebook, the typed values of the given parameters that it declares."""
    names = sorted({name for each in notebooks.values() for name in each})
    for name in given:
        if name not in names:
            raise unknown("parameter", name, names)
    return {
        path: {name: typed(name, value, *own[name]) for name, value in given.items() if name in own}
        for path, own in notebooks.items()
    }


def typed(name: str, value: Any, kind: Any, written: str) -> Any:
    adapter = pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))
    reasons = []
    for reading in _readings(value, kind):
        try:
            return adapter.dump_python(adapter.validate_python(reading), mode="json")
        except pydantic.ValidationError as error:
            reasons.append(error.errors()[0]["msg"])
    raise _refusal(name, value, reasons[-1], written)


def require_type(name: str, value: Any, kind: Any, written: str) -> None:
    """For a value in a cell, which is used as it stands, so that "3" is no number."""
    adapter = pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))
    try:
        adapter.validate_python(str(value) if isinstance(value, Path) else value, strict=True)
    except pydantic.ValidationError as error:
        raise _refusal(name, value, error.errors()[0]["msg"], written) from None


def _refusal(name: str, value: Any, reason: str, written: str) -> BadInput:
    return BadInput(f"The parameter {name} cannot be {value!r:.80}. {reason} ({name}: {written}).")


def _readings(value: Any, kind: Any) -> list[Any]:
    """What text from a command line may stand for, the likeliest first."""
    if not isinstance(value, str):
        return [str(value) if isinstance(value, Path) else value]
    readings: list[Any] = [value]
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = value
    if kind is Any or isinstance(parsed, list | dict):
        readings.insert(0 if kind is Any else 1, parsed)
    elif "list" in str(kind) or "tuple" in str(kind):
        items = [item.strip() for item in value.split(",")]
        readings.append(
            [
                json.loads(item) if item.isascii() and item.isdigit() and item[0] != "0" else item
                for item in items
            ]
        )
    return readings


# MERGED: (was pasted.py) Keeps a thread's text, given as a parameter, out of the report that is posted.


MARK = "pasted"
"""In a parameter's annotation, as in `Annotated[str, "pasted"]`."""
STAND_IN = "FILE_WITH_THE_PASTED_TEXT"


def without_pasted(values: Mapping[str, Any], declarations: Declared) -> dict[str, Any]:
    return {
        name: STAND_IN if _is_pasted(name, value, declarations) else value for name, value in values.items()
    }


def leave_out_pasted(executed: Any, declarations: Declared) -> None:
    """From papermill's record of the parameters, and from the cells that set them."""
    if "papermill" in executed.metadata:
        kept = executed.metadata.papermill
        kept["parameters"] = without_pasted(kept.get("parameters", {}), declarations)
        kept.pop("default_parameters", None)
    for cell in executed.cells:
        if {"parameters", "injected-parameters"} & set(cell.metadata.get("tags", [])):
            cell.source = _source_without_pasted(cell.source, declarations)


def _source_without_pasted(source: str, declarations: Declared) -> str:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return ""
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            if _is_pasted(name, node.value.value, declarations):
                source = source.replace(ast.get_source_segment(source, node.value) or "", f'"{STAND_IN}"')
    return source


def _is_pasted(name: str, value: Any, declarations: Declared) -> bool:
    is_marked = name in declarations and repr(MARK) in declarations[name][1]
    # Unlike Path's, this takes text that is too long for a name.
    return is_marked and isinstance(value, str) and not os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
