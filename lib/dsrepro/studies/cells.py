"""Follows the cells of a notebook in JupyterLab, so that no verdict outlives what it rests on."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from dsrepro.launch.progress import HEADLESS
from dsrepro.system.errors import PlainError
from dsrepro.system.folders import OPEN_NOTEBOOK

Stamp = tuple[str, int] | None
"""A cell, and when it was run. None outside a notebook."""


class Concluded(PlainError):
    """Ends a notebook early, after its result has been given."""


def open_notebook() -> Path | None:
    """None for a script, and for a kernel that makes a report."""
    path = Path(os.environ.get(OPEN_NOTEBOOK, ""))
    if path.suffix != ".ipynb" or HEADLESS in os.environ or not cells().shell:
        return None
    return path if path.is_absolute() else Path(path.name).absolute()


class Cells:
    def __init__(self, shell: Any) -> None:
        self.shell = shell if hasattr(shell, "kernel") else None
        self.clock = 0
        """How many times a cell has been run."""
        self._failed: dict[str, str] = {}
        self._runs: dict[str, int] = {}
        self._withdraw: Callable[[str], None] | None = None
        self._relied_on: set[str] = set()
        if self.shell:
            # Libraries ask for widgets, which a reopened notebook would show broken.
            warnings.filterwarnings("ignore", "IProgress not found")
            self._start()
            self.shell.events.register("pre_run_cell", self._start)
            self.shell.events.register("post_run_cell", self._end)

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

    def on_error(self, withdraw: Callable[[str], None]) -> None:
        """Calls `withdraw` with the error, if a cell that has run so far is run again and fails."""
        self._withdraw, self._relied_on = withdraw, set(self._runs)

    def _request(self) -> dict[str, Any]:
        return self.shell.kernel.get_parent().get("metadata", {}) if self.shell else {}

    def _running(self) -> str:
        return self._request().get("cellId", "")

    def _start(self, info: object = None) -> None:
        for deleted in self._request().get("deletedCells", []):
            self._runs.pop(deleted, None)
            self._failed.pop(deleted, None)
        if cell := self._running():
            self._runs[cell] = self.clock = self.clock + 1
            self._failed.pop(cell, None)

    def _end(self, outcome: Any) -> None:
        error = outcome and (outcome.error_before_exec or outcome.error_in_exec)
        if error is None or (cell := self._running()) not in self._runs:
            return
        self._failed[cell] = f"{type(error).__name__}: {error}"
        if self._withdraw and cell in self._relied_on and not isinstance(error, Concluded):
            self._withdraw(self._failed[cell])
            self._withdraw = None


@cache
def cells() -> Cells:
    from IPython import get_ipython

    return Cells(get_ipython())
