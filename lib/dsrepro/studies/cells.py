"""Follows the cells of a notebook in JupyterLab, so that no verdict outlives what it rests on."""

import ast
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from html import escape
from itertools import takewhile
from pathlib import Path
from typing import Any

from IPython.display import display

from dsrepro.launch.runner import HEADLESS
from dsrepro.publish import pages
from dsrepro.publish.folder import with_origin, write_index, write_report
from dsrepro.publish.parameters import Declared, declared, require_type, without_pasted
from dsrepro.publish.result import RESULT_TYPE, Result, scrubbed
from dsrepro.publish.workspace import workspace_in
from dsrepro.system.errors import BadInput, PlainError, writing_to
from dsrepro.system.folders import OPEN_NOTEBOOK, home
from dsrepro.values.finding import Finding

# MERGED: (was outline.py) The open notebook as it was last saved. A kernel is told nothing else of its
# MERGED: cells' order or tags.


_SETS_UP = {"parameters", "plan"}


def open_notebook() -> Path | None:
    """None for a script, and for a kernel that makes a report."""
    from IPython import get_ipython

    path = Path(os.environ.get(OPEN_NOTEBOOK, ""))
    if path.suffix != ".ipynb" or HEADLESS in os.environ or not hasattr(get_ipython(), "kernel"):
        return None
    return path if path.is_absolute() else Path(path.name).absolute()


def saved_notebook() -> dict[str, Any]:
    """It has no cells if no notebook is open, or if its file cannot be read."""
    path = open_notebook()
    if path:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
    return {"cells": []}


@dataclass(frozen=True)
class NotebookOutline:
    """The ids of the code cells, from the `parameters` cell on."""

    cells: list[str] = field(default_factory=list)
    setting_up: list[str] = field(default_factory=list)
    """These turn the parameters into runs: their own cell, the next, and any more up to the `plan` cell."""

    @classmethod
    def as_saved(cls) -> "NotebookOutline":
        tags = {
            cell["id"]: set(cell["metadata"].get("tags", []))
            for cell in saved_notebook()["cells"]
            if cell["cell_type"] == "code" and "id" in cell and "".join(cell["source"]).strip()
        }
        ids = list(tags)
        first = next((index for index, cell in enumerate(ids) if "parameters" in tags[cell]), None)
        if first is None:
            return cls()
        last = max(index for index, cell in enumerate(ids) if tags[cell] & _SETS_UP)
        return cls(ids[first:], ids[first : max(last, first + 1) + 1])

    def above(self, cell: str) -> list[str]:
        """A cell that has not been saved yet is taken to be the last."""
        return self.cells[: self.cells.index(cell)] if cell in self.cells else self.cells

    def set_up_by(self, cell: str) -> list[str]:
        return [each for each in self.above(cell) if each in self.setting_up]


# MERGED: (was cells.py) Follows the cells of a notebook in JupyterLab, so that no verdict outlives what it
# MERGED: rests on.


Stamp = tuple[str, int] | None
"""A cell, and when it was run. None outside a notebook."""


class Concluded(PlainError):
    """Ends a notebook early, after its result has been given."""


class _Gate(ast.NodeTransformer):
    """IPython shows each cell's code to its transformers first, and one of them may refuse it."""

    def __init__(self, refusal: Callable[[], str | None]) -> None:
        self._refusal = refusal

    def visit(self, node: ast.AST) -> ast.AST:
        from IPython.core.error import InputRejected

        class NotRun(PlainError, InputRejected):
            pass

        if refusal := self._refusal():
            raise NotRun(refusal)
        return node


class Cells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell if hasattr(shell, "kernel") else None
        self.clock = 0
        """How many times a cell has been run."""
        self._failed: dict[str, str] = {}
        self._runs: dict[str, int] = {}
        self._is_refused = False
        self._withdraw: Callable[[str], None] | None = None
        self._relied_on: set[str] = set()
        if self.shell:
            # Libraries ask for widgets, which a reopened notebook would show broken.
            warnings.filterwarnings("ignore", "IProgress not found")
            self._start()
            self.shell.events.register("pre_run_cell", self._start)
            self.shell.events.register("post_run_cell", self._end)
            self.shell.ast_transformers.append(_Gate(self._refusal))

    def stamp(self) -> Stamp:
        cell = self._running()
        return (cell, self._runs[cell]) if cell in self._runs else None

    def is_current(self, stamp: Stamp) -> bool:
        """False once its cell has been run again or deleted."""
        return stamp is None or self._runs.get(stamp[0]) == stamp[1]

    def error_behind(self, since: int) -> str | None:
        """That of a cell which still stands failed, and comes before this one or has run since then."""
        earlier = list(takewhile(lambda cell: cell != self._running(), self._runs))
        return next(
            (error for cell, error in self._failed.items() if cell in earlier or self._runs[cell] > since),
            None,
        )

    def require_one_set_of_parameters(self) -> None:
        """Refuses a verdict if some cell above has not been run since the parameters were last set."""
        outline = NotebookOutline.as_saved()
        for cell in outline.above(self._running()):
            set_up_at = max((self._runs.get(each, 0) for each in outline.set_up_by(cell)), default=0)
            if self._runs.get(cell, set_up_at) < set_up_at:
                raise BadInput(
                    "No verdict, as the parameters were set again after some cells above had run. The report "
                    "would name values that never ran. Save the notebook, and run all cells."
                )

    def on_error(self, withdraw: Callable[[str], None]) -> None:
        """Calls `withdraw` with the error, if a cell that has run so far is run again and fails."""
        self._withdraw, self._relied_on = withdraw, set(self._runs)

    def _request(self) -> dict[str, Any]:
        return self.shell.kernel.get_parent().get("metadata", {}) if self.shell else {}

    def _running(self) -> str:
        return self._request().get("cellId", "")

    def _refusal(self) -> str | None:
        """A kernel drops only the cells that are waiting when one fails, and Run All may still be sending."""
        if not self._failed:
            return None
        outline = NotebookOutline.as_saved()
        cell = self._running()
        # A new cell may be there to look into the error, so it runs.
        if cell not in outline.cells or not self._failed.keys() & set(outline.set_up_by(cell)):
            return None
        self._is_refused = True
        return "The parameters were refused above. Mend them, and run all cells."

    def _start(self, info: object = None) -> None:
        self._is_refused = False
        for deleted in self._request().get("deletedCells", []):
            self._runs.pop(deleted, None)
            self._failed.pop(deleted, None)
        if cell := self._running():
            self._runs[cell] = self.clock = self.clock + 1
            self._failed.pop(cell, None)

    def _end(self, outcome: Any) -> None:
        error = outcome and (outcome.error_before_exec or outcome.error_in_exec)
        cell = self._running()
        if error is None or cell not in self._runs or self._is_refused:
            return
        self._failed[cell] = f"{type(error).__name__}: {error}"
        if self._withdraw and cell in self._relied_on and not isinstance(error, Concluded):
            self._withdraw(self._failed[cell])
            self._withdraw = None


@cache
def cells() -> Cells:
    from IPython import get_ipython

    return Cells(get_ipython())


# MERGED: (was edited_parameters.py) `check_parameters`: holds values that were edited in the cell to the
# MERGED: types that `-p` is held to.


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


# MERGED: (was showing.py) Gives a result to the notebook that reached it. In JupyterLab, that also writes
# MERGED: the files to attach.


_NO_CELLS = (
    "<p>This report was written from a live notebook, so it holds the findings and not the cells. The "
    "command above writes it with them.</p>"
)


def show(result: Result, findings: list[Finding]) -> None:
    notebook = open_notebook()
    cells().require_one_set_of_parameters()
    files = _write(result, findings, notebook) if notebook else {}
    shown = {
        RESULT_TYPE: result,
        "text/html": pages.conclusion(result, files),
        "text/plain": result["headline"],
    }
    if not notebook:
        display(shown, raw=True)
        return
    handle = display(shown, raw=True, display_id=True)

    def withdraw(error: str) -> None:
        words = f"No verdict: a cell that it rested on was run again, and failed. {error}"
        handle.update({"text/html": f"<p>{escape(words)}</p>", "text/plain": words}, raw=True)

    cells().on_error(withdraw)


def _write(result: Result, findings: list[Finding], notebook: Path) -> dict[str, str]:
    """Each file's address from the notebook, which is the kind of link that JupyterLab opens."""
    out = home() / "reports"
    body = _NO_CELLS + "".join(finding._repr_html_() for finding in findings)
    result = with_origin(scrubbed(result), notebook.stem, parameters_in_use())
    with writing_to(out), workspace_in(out) as workspace:
        written = write_report(result, scrubbed(body), workspace, out / notebook.stem, {})
        write_index(workspace, out)
    for notice in written.notices:
        print(notice)
    _reload_tabs(["/reports/index.html", *(f"/{notebook.stem}/{name}" for name in written.names)])
    return {name: os.path.relpath(out / notebook.stem / name, notebook.parent) for name in written.names}


def _reload_tabs(paths: list[str]) -> None:
    script = Path(__file__).with_name("reload_tabs.js").read_text()
    call = f"{script}\nreloadTabs({json.dumps(paths)});"
    display({"application/javascript": call, "text/plain": ""}, raw=True)
