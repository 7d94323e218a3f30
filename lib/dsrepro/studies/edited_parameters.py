"""`check_parameters`: holds values that were edited in the cell to the types that `-p` is held to."""

import inspect
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsrepro.publish.parameters import Declared, declared, require_type
from dsrepro.publish.pasted import without_pasted
from dsrepro.studies.cells import cells
from dsrepro.studies.outline import saved_notebook
from dsrepro.system.errors import BadInput

_checked: dict[str, Any] = {}


def check_parameters() -> None:
    """Refuses a parameter that does not fit its type. Call it first in the cell after `parameters`."""
    cells()  # From here on, a cell that fails holds back the verdict.
    variables = sys._getframe(1).f_globals
    annotations = variables.get("__annotations__", {})
    declarations = _as_saved() or {
        name: (kind, inspect.formatannotation(kind)) for name, kind in annotations.items()
    }
    values = {name: variables[name] for name in declarations if name in variables}
    for name, value in values.items():
        kind, written = declarations[name]
        require_type(name, value, annotations.get(name, kind), written)
    _checked.clear()
    plain = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    _checked.update(without_pasted(plain, declarations))


def report_as(name: str, value: Any) -> None:
    """For a parameter that got its value in another way, which the command that repeats the report needs."""
    _checked[name] = value


def parameters_in_use() -> dict[str, Any]:
    """As they were last checked. None takes the profile's value, so it is left out."""
    return {name: value for name, value in _checked.items() if value is not None}


def _as_saved() -> Declared:
    """The saved notebook says which names are parameters, and has their types if an edit overwrote them."""
    with suppress(ValueError, KeyError, BadInput):
        return declared(saved_notebook())
    return {}
