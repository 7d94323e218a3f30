"""Which notebooks does `dsrepro report` run, with what values, and how many at once?

`make_reports` finds the notebooks and checks every value before anything runs. It leaves the reports that are
up to date, and hands each of the other notebooks to one_report.py with a kernel, the longest first.
"""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import pandas as pd

from dsrepro.launch.machine import cluster, devices, machine_lock
from dsrepro.launch.slots import usable_memory
from dsrepro.launch.warm import link
from dsrepro.publish import catalog
from dsrepro.publish.folder import write_index
from dsrepro.publish.parameters import declared, read_notebook, values_by_notebook
from dsrepro.publish.up_to_date import Inputs, ReportRow, report_row, up_to_date_result
from dsrepro.publish.workspace import workspace_in
from dsrepro.system.errors import BadInput, unknown, writing_to
from dsrepro.system.folders import folders_named, project_folder
from dsrepro.values.run import DEVICES

_PROFILES = ("quick", "full")
# At its reduced size, a notebook with its kernel, servers and ranks stays below this.
_BYTES_PER_NOTEBOOK = 6e9
# A notebook can keep more cores busy, but mostly has one run of two ranks going, or is drawing.
_CORES_PER_NOTEBOOK = 2


class _Task(NamedTuple):
    """A notebook, with the parameter values to run it with and the digest of its inputs."""

    notebook: nbformat.NotebookNode
    values: dict[str, Any]
    digest: str | None


def make_reports(
    *names: str | int,
    parameters: Mapping[str, Any] | None = None,
    profile: str | None = None,
    device: str | None = None,
    out: Path | str = "reports",
) -> pd.DataFrame:
    """Runs the named notebooks, or every issue's, and writes their reports to `out`.

    A name is an issue's number, a notebook's name or its path. `parameters` are what `-p` gives, and
    `profile` is "quick" or "full". The table that comes back has each notebook's verdict, summary and page.

    A notebook that fails has the verdict `failed`, or `bad_input`, and its error page as its page. A report
    that is up to date is left as it is, unless DSREPRO_FRESH is set.
    """
    notebooks = {path: read_notebook(path) for path in catalog.find_notebooks([str(name) for name in names])}
    values = _parameter_values(notebooks, dict(parameters or {}), profile, device)
    # The default is the project's own folder, also for a call from inside `notebooks/`.
    out = Path(os.path.relpath(project_folder() / out)) if out == "reports" else Path(out)

    with writing_to(out), workspace_in(out) as workspace:
        inputs = Inputs()
        tasks = {}
        for path, notebook in notebooks.items():
            digest = inputs.digest(path.stem, notebook, values[path])
            tasks[path.stem] = _Task(notebook, values[path], digest)
        rows = _up_to_date_rows(tasks, out)
        to_make = {name: tasks[name] for name in longest_first(tasks, out) if name not in rows}
        if to_make:
            # How much room a notebook takes is known only at its default size, on this machine.
            is_small = not parameters and profile != "full" and not cluster.chosen()
            at_once = room_for_notebooks(device) if is_small and not machine_lock.is_shared() else 1
            rows |= _run_notebooks(to_make, workspace, out, at_once, try_plans=bool(parameters))
        else:
            write_index(workspace, out)
    return pd.DataFrame([rows[name] for name in tasks], columns=["notebook", "verdict", "summary", "page"])


def _parameter_values(
    notebooks: dict[Path, nbformat.NotebookNode],
    given: dict[str, Any],
    profile: str | None,
    device: str | None,
) -> dict[Path, dict[str, Any]]:
    """Returns each notebook's typed values. `profile` and `device` are parameters like those in `given`."""
    declarations = {path: declared(notebook) for path, notebook in notebooks.items()}
    for name, value, choices in (("profile", profile, _PROFILES), ("device", device, DEVICES)):
        if value is None:
            continue
        if value not in choices:
            raise unknown(name, value, choices)
        if given.get(name, value) != value:
            raise BadInput(f"{name} is given twice, as {value} and as {given[name]}.")
        # The first choice is the default, which a notebook without this parameter is taken to follow.
        lacking = [path.name for path, parameters in declarations.items() if name not in parameters]
        if lacking and value != choices[0]:
            raise BadInput(f"{lacking[0]} has no {name} parameter, so it cannot be run with {name} {value}.")
        if len(lacking) < len(notebooks):
            given = given | {name: value}
    return values_by_notebook(given, declarations)


def _up_to_date_rows(tasks: dict[str, _Task], out: Path) -> dict[str, ReportRow]:
    rows = {}
    for name, task in tasks.items():
        result = up_to_date_result(out / name, task.digest)
        if result:
            print(f"{name}: up to date", file=sys.stderr, flush=True)
            rows[name] = report_row(result, out / name)
    return rows


def longest_first(names: Iterable[str], out: Path) -> list[str]:
    """Orders notebooks by their last build's time, so that no long one is left to run alone at the end."""
    return sorted(names, key=lambda name: -_last_build_seconds(name, [out, *folders_named("reports")]))


def _last_build_seconds(name: str, folders: list[Path]) -> float:
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, TypeError):
            result = json.loads((folder / name / "result.json").read_bytes())
            return float(result["provenance"]["seconds"])
    return math.inf  # A report that was never made counts as long.


def room_for_notebooks(device: str | None) -> int:
    """Returns how many notebooks may run at once.

    That is one more than the cores or GPUs can serve, as some notebook is always importing or waiting.
    """
    by_cores = devices.cores() // _CORES_PER_NOTEBOOK + 1
    by_memory = int(usable_memory() / _BYTES_PER_NOTEBOOK)
    gpu_slots = 0 if device == "cpu" else len(devices.gpus()) * devices.ranks_per_gpu()
    room = min(by_cores, by_memory)
    if gpu_slots:
        room = min(room, gpu_slots + 1)
    return max(1, room)


def _run_notebooks(
    tasks: dict[str, _Task], workspace: Path, out: Path, at_once: int, *, try_plans: bool
) -> dict[str, ReportRow]:
    # These take seconds to import, which bad input and a build with nothing to do need not wait for.
    from papermill.iorw import local_file_io_cwd

    from dsrepro.publish.kernels import Kernel, in_kernels
    from dsrepro.publish.one_report import make_report, try_plan

    def plan(kernel: Kernel) -> None:
        task = tasks[kernel.name]
        try_plan(task.notebook, task.values, workspace, kernel)

    def make(kernel: Kernel) -> ReportRow:
        task = tasks[kernel.name]
        return make_report(task.notebook, task.values, task.digest, workspace, out, kernel)

    if try_plans:
        in_kernels(tasks, plan, at_once=1)
    # papermill keeps the working folder in a global, which its threads would restore out of order.
    with local_file_io_cwd():
        try:
            rows = in_kernels(tasks, make, at_once=min(len(tasks), at_once))
        finally:
            link.close()  # The servers that the notebooks shared hold a gigabyte or more.
    return dict(zip(tasks, rows, strict=True))
