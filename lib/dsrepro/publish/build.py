"""`report`: which notebooks run, with what values, and how many at once."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from dsrepro.launch.machine import cluster, devices, machine_lock
from dsrepro.launch.slots import usable_memory
from dsrepro.launch.warm import link
from dsrepro.publish import catalog
from dsrepro.publish.folder import write_index
from dsrepro.publish.parameters import declared, read_notebook, share_out
from dsrepro.publish.up_to_date import Inputs, Row, row_of, standing_result
from dsrepro.publish.workspace import workspace_in
from dsrepro.system.errors import BadInput, unknown, writing_to
from dsrepro.system.folders import folders_named, home
from dsrepro.values.run import DEVICES

# MERGED: (was schedule.py) How many notebooks run at once, and in which order.


# At its reduced size, a notebook with its kernel, servers and ranks stays below this.
NOTEBOOK_BYTES = 6e9
# A notebook can keep more busy, but mostly has one run of two ranks going, or is drawing.
CORES_FOR_EACH = 2


def room_for_notebooks(device: str | None) -> int:
    """One more than the cores or GPUs can serve, as some notebook is always importing or waiting."""
    by_cores = devices.cores() // CORES_FOR_EACH + 1
    by_memory = int(usable_memory() / NOTEBOOK_BYTES)
    places = 0 if device == "cpu" else len(devices.gpus()) * devices.ranks_per_gpu()
    return max(1, min(by_cores, by_memory, places + 1 if places else by_cores))


def longest_first(names: Iterable[str], out: Path) -> list[str]:
    """So that no long one is left to run by itself at the end. One that was never made counts as long."""
    return sorted(names, key=lambda name: -_seconds_of(name, [out, *folders_named("reports")]))


def _seconds_of(name: str, folders: list[Path]) -> float:
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(json.loads((folder / name / "result.json").read_bytes())["provenance"]["seconds"])
    return math.inf


# MERGED: (was build.py) `report`: which notebooks run, with what values, and how many at once.


PROFILES = ("quick", "full")


def make_reports(
    *names: str | int,
    parameters: Mapping[str, Any] | None = None,
    profile: str | None = None,
    device: str | None = None,
    out: Path | str = "reports",
) -> pd.DataFrame:
    """Runs the named notebooks, or every issue's, and gives a row for each.

    A notebook that fails has the verdict `failed`, or `bad_input`, and its error page as its page. A report
    that is up to date is left as it is, unless DSREPRO_FRESH is set.
    """
    notebooks = {path: read_notebook(path) for path in catalog.find_notebooks([str(name) for name in names])}
    values = _values(notebooks, dict(parameters or {}), {"profile": profile, "device": device})
    named = {path.stem: (notebook, values[path]) for path, notebook in notebooks.items()}
    out = Path(os.path.relpath(home() / out)) if out == "reports" else Path(out)
    with writing_to(out), workspace_in(out) as workspace:
        inputs = Inputs()
        digests = {name: inputs.digest(name, *named[name]) for name in named}
        rows = {}
        for name, digest in digests.items():
            result = standing_result(out / name, digest)
            if result:
                print(f"{name}: up to date", file=sys.stderr, flush=True)
                rows[name] = row_of(result, out / name)
        to_make = {name: named[name] for name in longest_first(named, out) if name not in rows}
        if to_make:
            is_small = not parameters and profile != "full" and not cluster.chosen()
            at_once = room_for_notebooks(device) if is_small and not machine_lock.is_shared() else 1
            rows |= _make(to_make, digests, bool(parameters), at_once, workspace, out)
        else:
            write_index(workspace, out)
    return pd.DataFrame([rows[name] for name in named], columns=["notebook", "verdict", "summary", "page"])


def _make(
    named: dict[str, tuple[nbformat.NotebookNode, dict[str, Any]]],
    digests: dict[str, str | None],
    tries_plans: bool,
    at_once: int,
    workspace: Path,
    out: Path,
) -> dict[str, Row]:
    # These take seconds to import, which bad input and a build with nothing to do need not wait for.
    from papermill.iorw import local_file_io_cwd

    from dsrepro.publish.kernels import Kernel, in_kernels
    from dsrepro.publish.one_report import make_report, try_plan

    def make(kernel: Kernel) -> Row:
        return make_report(*named[kernel.name], digests[kernel.name], workspace, out, kernel)

    if tries_plans:
        in_kernels(named, lambda kernel: try_plan(*named[kernel.name], workspace, kernel), 1)
    # papermill keeps the working folder in a global, which its threads would restore out of order.
    with local_file_io_cwd():
        try:
            rows = in_kernels(named, make, min(len(named), at_once))
        finally:
            link.close()  # The servers that the notebooks shared hold a gigabyte or more.
    return dict(zip(named, rows, strict=True))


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
