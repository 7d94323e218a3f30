"""`report`: which notebooks run, with what values, and how many at once."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from dsrepro.launch.machine import cluster, machine_lock
from dsrepro.publish import catalog
from dsrepro.publish.parameters import declared, read_notebook, share_out
from dsrepro.publish.workspace import workspace_in
from dsrepro.system.errors import BadInput, unknown, writing_to
from dsrepro.system.folders import home
from dsrepro.values.run import DEVICES

PROFILES = ("quick", "full")
# One notebook imports, draws or waits for a last run while the other trains.
MOST_AT_ONCE = 2


def make_reports(
    *names: str | int,
    parameters: Mapping[str, Any] | None = None,
    profile: str | None = None,
    device: str | None = None,
    out: Path | str = "reports",
) -> pd.DataFrame:
    """Runs the named notebooks, or every issue's, and gives a row for each.

    A notebook that fails has the verdict `failed`, or `bad_input`, and its error page as its page.
    """
    notebooks = {path: read_notebook(path) for path in catalog.find_notebooks([str(name) for name in names])}
    values = _values(notebooks, dict(parameters or {}), {"profile": profile, "device": device})
    named = {path.stem: (notebook, values[path]) for path, notebook in notebooks.items()}
    out = Path(os.path.relpath(home() / out)) if out == "reports" else Path(out)
    with writing_to(out), workspace_in(out) as workspace:
        # These take seconds to import, so bad input is refused first.
        from papermill.iorw import local_file_io_cwd

        from dsrepro.publish.kernels import in_kernels
        from dsrepro.publish.one_report import make_report, try_plan

        if parameters:
            in_kernels(named, lambda kernel: try_plan(*named[kernel.name], workspace, kernel), 1)
        small = not parameters and profile != "full" and not cluster.chosen()
        at_once = min(len(named), MOST_AT_ONCE) if small and not machine_lock.is_shared() else 1
        # papermill keeps the working folder in a global, which its threads would restore out of order.
        with local_file_io_cwd():
            rows = in_kernels(
                named, lambda kernel: make_report(*named[kernel.name], workspace, out, kernel), at_once
            )
    return pd.DataFrame(rows, columns=["notebook", "verdict", "summary", "page"])


def _values(
    notebooks: dict[Path, nbformat.NotebookNode], given: dict[str, Any], options: dict[str, str | None]
) -> dict[Path, dict[str, Any]]:
    declarations = {path: declared(notebook) for path, notebook in notebooks.items()}
    for (name, value), choices in zip(options.items(), (PROFILES, DEVICES), strict=True):
        if value is None:
            continue
        if value not in choices:
            raise unknown(name, value, choices)
        if given.get(name, value) != value:
            raise BadInput(f"{name} is given twice, as {value} and as {given[name]}.")
        lacking = [path.name for path, own in declarations.items() if name not in own]
        if lacking and value != choices[0]:
            raise BadInput(f"{lacking[0]} has no {name} parameter, so it cannot be run with {name} {value}.")
        if len(lacking) < len(notebooks):
            given = given | {name: value}
    return share_out(given, declarations)
