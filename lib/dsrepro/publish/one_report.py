"""Makes one notebook's report: runs it, and writes its folder and the index."""

import sys
import threading
import time
from pathlib import Path
from typing import Any

import nbformat

from dsrepro.launch import setbacks
from dsrepro.publish import pages
from dsrepro.publish.execution import NotebookFailure, execute, planning_part, result_of
from dsrepro.publish.folder import ERROR_PAGE, with_origin, write_index, write_report
from dsrepro.publish.kernels import Kernel
from dsrepro.publish.notebook_body import notebook_html
from dsrepro.publish.parameters import declared
from dsrepro.publish.pasted import leave_out_pasted, without_pasted
from dsrepro.publish.repeating import command_for
from dsrepro.publish.result import store_note_of
from dsrepro.publish.up_to_date import Inputs, Row, can_stand, row_of
from dsrepro.publish.workspace import publish
from dsrepro.system.errors import BadInput

# Reports that are made at once share a workspace.
_writing = threading.Lock()
_NOT_LASTING = "Something could not run on this machine, so the next build will try again."


def try_plan(
    notebook: nbformat.NotebookNode, values: dict[str, Any], workspace: Path, kernel: Kernel
) -> None:
    """Refuses values that make an impossible run now, and not after another notebook has trained."""
    if plan := planning_part(notebook):
        _, failure = execute(plan, values, workspace / "plan.ipynb", kernel)
        if failure and failure.bad_input:
            raise BadInput(failure.message)


def make_report(
    notebook: nbformat.NotebookNode,
    values: dict[str, Any],
    digest: str | None,
    workspace: Path,
    out: Path,
    kernel: Kernel,
) -> Row:
    """`digest` is that of its inputs as the build began."""
    name, started = kernel.name, time.monotonic()
    print(f"{name}: running", file=sys.stderr, flush=True)
    setback = workspace.absolute() / f"{name}.setback"
    kernel.variables[setbacks.MARK] = str(setback)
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
            # If an input has changed meanwhile, which version the notebook saw is unknown.
            is_lasting = can_stand(result) and not setback.exists()
            if digest and is_lasting and Inputs().digest(name, notebook, values) == digest:
                result["inputs"] = digest
            elif digest and not is_lasting:
                print(f"{name}: {_NOT_LASTING}", file=sys.stderr, flush=True)
            saved = {"executed.ipynb": nbformat.writes(executed).encode()}
            written = write_report(result, notebook_html(executed), workspace, folder, saved)
            for notice in written.notices:
                print(f"{name}: {notice}", file=sys.stderr, flush=True)
            row = row_of(result, folder)
            store_note = store_note_of(result)
            if store_note:
                print(f"{name}: {store_note}", file=sys.stderr, flush=True)
        write_index(workspace, out)
    return row
