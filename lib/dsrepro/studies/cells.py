"""How does a verdict stay true in a live notebook, whose cells can fail, be edited and run in any order?

`dsrepro report` runs a notebook once from the top, and stops at an error. In JupyterLab nothing holds a user
to that, so three things here do:

- `check_parameters` holds values that were edited in the cell to the types that `-p` is held to.
- `Cells` listens to IPython, and knows when each cell last ran and whether it failed. `Study` asks it which
  of its statements still count.
- `show` gives the result to the notebook. In JupyterLab it also writes the report, and withdraws the verdict
  from the screen if a cell that it rested on is run again and fails.

JupyterLab sends a cell's id with each request to run it. The cells' order and tags are not sent, so they are
read from the notebook as it was last saved (`_Outline`).
"""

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
from typing import Any, NamedTuple

from IPython.display import display

from dsrepro.launch.runner import HEADLESS
from dsrepro.publish import pages
from dsrepro.publish.folder import with_origin, write_index, write_report
from dsrepro.publish.parameters import Declaration, Declarations, declared, require_type, without_pasted
from dsrepro.publish.result import RESULT_TYPE, Result, scrubbed
from dsrepro.publish.workspace import workspace_in
from dsrepro.system.errors import BadInput, PlainError, writing_to
from dsrepro.system.folders import NOTEBOOK_PATH_VARIABLE, project_folder
from dsrepro.values.finding import Finding

_SET_UP_TAGS = {"parameters", "plan"}
_NO_CELLS = (
    "<p>This report was written from a live notebook, so it holds the findings and not the cells. The "
    "command above writes it with them.</p>"
)

# `check_parameters` keeps the values here, for the command that repeats a live notebook's report.
_checked_parameters: dict[str, Any] = {}


class Concluded(PlainError):
    """Ends a notebook early, after its result has been given."""


class Stamp(NamedTuple):
    """One run of a cell: the cell's id, and `Cells.clock` as it began."""

    cell: str
    clock: int


def check_parameters() -> None:
    """Refuses a parameter that does not fit its type. Call it first in the cell after `parameters`."""
    cells()  # From here on, a cell that fails holds back the verdict.
    variables = sys._getframe(1).f_globals
    annotations = variables.get("__annotations__", {})
    declarations = _saved_declarations()
    if not declarations:
        declarations = {
            name: Declaration(kind, inspect.formatannotation(kind)) for name, kind in annotations.items()
        }
    values = {name: variables[name] for name in declarations if name in variables}
    for name, value in values.items():
        # An annotation that has run is newer than the saved one.
        kind = annotations.get(name, declarations[name].kind)
        require_type(name, value, Declaration(kind, declarations[name].written))

    _checked_parameters.clear()
    plain = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    _checked_parameters.update(without_pasted(plain, declarations))


def report_as(name: str, value: Any) -> None:
    """Sets what the command that repeats the report gives for a parameter that got its value elsewhere."""
    _checked_parameters[name] = value


def _parameters_in_use() -> dict[str, Any]:
    """Returns the parameters as last checked. None takes the profile's value, so it is left out."""
    return {name: value for name, value in _checked_parameters.items() if value is not None}


def _saved_declarations() -> Declarations:
    """The saved notebook says which names are parameters, and has their types if an edit overwrote them."""
    with suppress(ValueError, KeyError, BadInput):
        return declared(_saved_notebook())
    return {}


@cache
def cells() -> "Cells":
    """Returns this kernel's one `Cells`, which starts to listen at the first call."""
    from IPython import get_ipython

    return Cells(get_ipython())


class Cells:
    """Follows the cells that this kernel runs. Outside JupyterLab there are no cell ids, so it sees none."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell if hasattr(shell, "kernel") else None
        self.clock = 0
        """Counts the runs of all cells."""
        self._failed: dict[str, str] = {}
        """The error of each cell whose latest run failed."""
        self._runs: dict[str, int] = {}
        """The clock at each cell's latest run, in the order in which the cells first ran."""
        self._is_refused = False
        """Whether we kept the current cell from running, which is no failure of its own."""
        self._withdraw: Callable[[str], None] | None = None
        self._relied_on: set[str] = set()
        if self.shell:
            # Libraries ask for widgets, which a reopened notebook would show broken.
            warnings.filterwarnings("ignore", "IProgress not found")
            self._before_cell()  # The cell that is running began before we listened.
            self.shell.events.register("pre_run_cell", self._before_cell)
            self.shell.events.register("post_run_cell", self._after_cell)
            self.shell.ast_transformers.append(_Gate(self._refusal))

    def stamp(self) -> Stamp | None:
        """Returns the current run of the current cell, if there is one."""
        cell = self._running_cell()
        return Stamp(cell, self._runs[cell]) if cell in self._runs else None

    def is_current(self, stamp: Stamp | None) -> bool:
        """Says whether a stamp still counts, which it does until its cell is run again or deleted."""
        return stamp is None or self._runs.get(stamp.cell) == stamp.clock

    def standing_error(self, since: int) -> str | None:
        """Returns the error of a failed cell that first ran before this one, or ran after clock `since`."""
        earlier = list(takewhile(lambda cell: cell != self._running_cell(), self._runs))
        for cell, error in self._failed.items():
            if cell in earlier or self._runs[cell] > since:
                return error
        return None

    def require_one_set_of_parameters(self) -> None:
        """Refuses a verdict if some cell above has not been run since the parameters were last set."""
        outline = _Outline.as_saved()
        for cell in outline.above(self._running_cell()):
            set_up_at = max((self._runs.get(above, 0) for above in outline.set_up_by(cell)), default=0)
            if self._runs.get(cell, set_up_at) < set_up_at:
                raise BadInput(
                    "No verdict, as the parameters were set again after some cells above had run. The report "
                    "would name values that never ran. Save the notebook, and run all cells."
                )

    def on_error(self, withdraw: Callable[[str], None]) -> None:
        """Calls `withdraw` with the error, if a cell that has run so far is run again and fails."""
        self._withdraw = withdraw
        self._relied_on = set(self._runs)

    def _request_metadata(self) -> dict[str, Any]:
        return self.shell.kernel.get_parent().get("metadata", {}) if self.shell else {}

    def _running_cell(self) -> str:
        return self._request_metadata().get("cellId", "")

    def _refusal(self) -> str | None:
        """Returns why the current cell must not run, which is that a cell which sets up its runs has failed.

        A kernel drops only the cells that are waiting when one fails, and Run All may still be sending more.
        """
        if not self._failed:
            return None
        outline = _Outline.as_saved()
        cell = self._running_cell()
        # A new cell may be there to look into the error, so it runs.
        if cell not in outline.cells:
            return None
        if self._failed.keys().isdisjoint(outline.set_up_by(cell)):
            return None
        self._is_refused = True
        return "The parameters were refused above. Mend them, and run all cells."

    def _before_cell(self, info: object = None) -> None:
        self._is_refused = False
        for deleted in self._request_metadata().get("deletedCells", []):
            self._runs.pop(deleted, None)
            self._failed.pop(deleted, None)
        cell = self._running_cell()
        if cell:
            self.clock += 1
            self._runs[cell] = self.clock
            self._failed.pop(cell, None)

    def _after_cell(self, outcome: Any) -> None:
        error = (outcome.error_before_exec or outcome.error_in_exec) if outcome else None
        cell = self._running_cell()
        if error is None or cell not in self._runs or self._is_refused:
            return
        self._failed[cell] = f"{type(error).__name__}: {error}"
        if self._withdraw and cell in self._relied_on and not isinstance(error, Concluded):
            self._withdraw(self._failed[cell])
            self._withdraw = None


class _Gate(ast.NodeTransformer):
    """IPython shows each cell's code to its transformers first, and one of them may refuse it."""

    def __init__(self, refusal: Callable[[], str | None]) -> None:
        self._refusal = refusal

    def visit(self, node: ast.AST) -> ast.AST:
        from IPython.core.error import InputRejected

        class NotRun(PlainError, InputRejected):
            pass

        refusal = self._refusal()
        if refusal:
            raise NotRun(refusal)
        return node


@dataclass(frozen=True)
class _Outline:
    """The ids of the saved notebook's code cells, from the `parameters` cell on."""

    cells: list[str] = field(default_factory=list)
    setting_up: list[str] = field(default_factory=list)
    """These turn the parameters into runs: their own cell, the next, and any more up to the `plan` cell."""

    @classmethod
    def as_saved(cls) -> "_Outline":
        tags = {
            cell["id"]: set(cell["metadata"].get("tags", []))
            for cell in _saved_notebook()["cells"]
            if cell["cell_type"] == "code" and "id" in cell and "".join(cell["source"]).strip()
        }
        ids = list(tags)
        first = next((index for index, cell in enumerate(ids) if "parameters" in tags[cell]), None)
        if first is None:
            return cls()
        last = max(index for index, cell in enumerate(ids) if tags[cell] & _SET_UP_TAGS)
        last = max(last, first + 1)
        return cls(cells=ids[first:], setting_up=ids[first : last + 1])

    def above(self, cell: str) -> list[str]:
        """Returns the cells above this one. A cell that has not been saved yet is taken to be the last."""
        return self.cells[: self.cells.index(cell)] if cell in self.cells else self.cells

    def set_up_by(self, cell: str) -> list[str]:
        """Returns the cells above this one that turn the parameters into runs."""
        return [above for above in self.above(cell) if above in self.setting_up]


def open_notebook() -> Path | None:
    """Returns the notebook that is open in JupyterLab, or None in a script and under `dsrepro report`."""
    from IPython import get_ipython

    path = Path(os.environ.get(NOTEBOOK_PATH_VARIABLE, ""))
    if path.suffix != ".ipynb" or HEADLESS in os.environ or not hasattr(get_ipython(), "kernel"):
        return None
    # A relative path starts at the server's root, while the kernel starts in the notebook's own folder.
    return path if path.is_absolute() else Path(path.name).absolute()


def _saved_notebook() -> dict[str, Any]:
    """Returns the open notebook's JSON. It has no cells if none is open, or if its file cannot be read."""
    path = open_notebook()
    if path:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
    return {"cells": []}


def show(result: Result, findings: list[Finding]) -> None:
    """Displays the result as the cell's output. In JupyterLab, this also writes the report's files."""
    notebook = open_notebook()
    cells().require_one_set_of_parameters()
    files = _write_live_report(result, findings, notebook) if notebook else {}
    shown = {
        RESULT_TYPE: result,
        "text/html": pages.conclusion(result, files),
        "text/plain": result["headline"],
    }
    if not notebook:
        # Under `dsrepro report`, the build takes the result from this output and writes the report.
        display(shown, raw=True)
        return
    handle = display(shown, raw=True, display_id=True)

    def withdraw(error: str) -> None:
        words = f"No verdict: a cell that it rested on was run again, and failed. {error}"
        handle.update({"text/html": f"<p>{escape(words)}</p>", "text/plain": words}, raw=True)

    cells().on_error(withdraw)


def _write_live_report(result: Result, findings: list[Finding], notebook: Path) -> dict[str, str]:
    """Writes the report, and returns each file's path from the notebook, as JupyterLab's links need it."""
    out = project_folder() / "reports"
    body = _NO_CELLS + "".join(finding._repr_html_() for finding in findings)
    result = with_origin(scrubbed(result), notebook.stem, _parameters_in_use())
    with writing_to(out), workspace_in(out) as workspace:
        written = write_report(result, scrubbed(body), workspace, out / notebook.stem, more_files={})
        write_index(workspace, out)
    for notice in written.notices:
        print(notice)
    _reload_tabs(["/reports/index.html", *(f"/{notebook.stem}/{name}" for name in written.names)])
    return {name: os.path.relpath(out / notebook.stem / name, notebook.parent) for name in written.names}


def _reload_tabs(paths: list[str]) -> None:
    """Has JupyterLab show the new files in any tabs that hold the old ones."""
    script = Path(__file__).with_name("reload_tabs.js").read_text()
    call = f"{script}\nreloadTabs({json.dumps(paths)});"
    display({"application/javascript": call, "text/plain": ""}, raw=True)
