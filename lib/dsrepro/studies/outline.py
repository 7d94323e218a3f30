"""The open notebook as it was last saved. A kernel is told nothing else of its cells' order or tags."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsrepro.launch.progress import HEADLESS
from dsrepro.system.folders import OPEN_NOTEBOOK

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
class Outline:
    """The ids of the code cells, from the `parameters` cell on."""

    cells: list[str] = field(default_factory=list)
    setting_up: list[str] = field(default_factory=list)
    """These turn the parameters into runs: their own cell, the next, and any more up to the `plan` cell."""

    @classmethod
    def as_saved(cls) -> "Outline":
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
