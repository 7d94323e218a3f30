"""Follows the cells of a notebook in JupyterLab, so that no verdict outlives what it rests on."""

import ast
import warnings
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any

from dsrepro.studies.outline import Outline
from dsrepro.system.errors import BadInput, PlainError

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
        outline = Outline.as_saved()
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
        outline = Outline.as_saved()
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
