"""Makes one notebook's report: runs it, and writes its folder and the index."""

import sys
import threading
import time
from pathlib import Path
from typing import Any

import nbformat

from dsrepro.publish import pages
from dsrepro.publish.execution import NotebookFailure, execute, planning_part, result_of
from dsrepro.publish.folder import ERROR_PAGE, with_origin, write_index, write_report
from dsrepro.publish.kernels import Kernel
from dsrepro.publish.notebook_body import notebook_html
from dsrepro.publish.parameters import declared
from dsrepro.publish.pasted import leave_out_pasted, without_pasted
from dsrepro.publish.repeating import command_for
from dsrepro.publish.result import store_note_of
from dsrepro.publish.workspace import publish
from dsrepro.system.errors import BadInput

# Reports that are made at once share a workspace.
_writing = threading.Lock()


def try_plan(
    notebook: nbformat.NotebookNode, values: dict[str, Any], workspace: Path, kernel: Kernel
) -> None:
    """Refuses values that make an impossible run now, and not after another notebook has trained."""
    if plan := planning_part(notebook):
        _, failure = execute(plan, values, workspace / "plan.ipynb", kernel)
        if failure and failure.bad_input:
            raise BadInput(failure.message)


def make_report(
    notebook: nbformat.NotebookNode, values: dict[str, Any], workspace: Path, out: Path, kernel: Kernel
) -> tuple[str, str, str, Path]:
    """The notebook's name, verdict, summary and page."""
    name, started = kernel.name, time.monotonic()
    print(f"{name}: running", file=sys.stderr, flush=True)
    executed, failure = execute(notebook, values, workspace / f"{name}.running.ipynb", kernel)
    declarations = declared(notebook)
    leave_out_pasted(executed, declarations)
    result, shown, folder = result_of(executed), without_pasted(values, declarations), out / name
    with _writing:
        if failure or result is None:
            failure = failure or NotebookFailure(
                "The notebook never called study.conclude(...), so it has no verdict."
            )
            has_report = (folder / "report.html").exists()
            page = pages.error(name, command_for(name, shown), failure.message, failure.traceback, has_report)
            publish({ERROR_PAGE: page.encode()}, workspace, folder)
            row = name, "bad_input" if failure.bad_input else "failed", failure.message, folder / ERROR_PAGE
        else:
            result = with_origin(result, name, shown, seconds=round(time.monotonic() - started))
            saved = {"executed.ipynb": nbformat.writes(executed).encode()}
            written = write_report(result, notebook_html(executed), workspace, folder, saved)
            for notice in written.notices:
                print(f"{name}: {notice}", file=sys.stderr, flush=True)
            row = name, result["verdict"], result["headline"], folder / "report.html"
            store_note = store_note_of(result)
            if store_note:
                print(f"{name}: {store_note}", file=sys.stderr, flush=True)
        write_index(workspace, out)
    return row
