"""How does one notebook become a report?

`make_report`, which build.py calls, runs the notebook with papermill and takes the `Result` from its outputs.
The executed cells become the report's body, and folder.py writes the files. A notebook that fails, or that
never concludes, gets an error page, and its earlier report stays. The index is written again either way.
"""

import logging
import re
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from nbformat import NotebookNode, from_dict

from dsrepro.launch import setbacks
from dsrepro.publish import pages
from dsrepro.publish.folder import ERROR_PAGE, with_origin, write_index, write_report
from dsrepro.publish.kernels import Kernel
from dsrepro.publish.pages import TEMPLATES
from dsrepro.publish.parameters import declared, leave_out_pasted, without_pasted
from dsrepro.publish.repeating import command_for
from dsrepro.publish.result import RESULT_TYPE, Result, scrubbed
from dsrepro.publish.up_to_date import Inputs, ReportRow, can_be_reused, report_row
from dsrepro.publish.workspace import publish
from dsrepro.system.errors import BadInput

_PLAN_TAG = "plan"
_TITLE_TAG = "title"
# The messages of these errors say all that a user needs, so they are shown without a traceback.
_PLAIN_ERRORS = ("BadInput", "DiskFull", "DownloadFailed", "MachineFault", "NotInstalled")
# This is "/lib/dsrepro/" in a clone, and "/site-packages/dsrepro/" from a wheel.
_OUR_FOLDER = "/{}/{}/".format(*Path(__file__).parts[-4:-2])
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_NEVER_CONCLUDED = "The notebook never called study.conclude(...), so it has no verdict."
_NOT_REUSABLE = "Something could not run on this machine, so the next build will try again."

# Reports that are made at once share a workspace, and stage files of the same names in it.
_writing = threading.Lock()


@dataclass
class NotebookFailure:
    """Why a notebook gave no result, as its error page says it."""

    message: str
    traceback: str = ""
    bad_input: bool = False


def make_report(
    notebook: NotebookNode,
    values: dict[str, Any],
    digest: str | None,
    workspace: Path,
    out: Path,
    kernel: Kernel,
) -> ReportRow:
    """Runs a notebook and writes its folder in `out`. `digest` is that of its inputs as the build began."""
    name = kernel.name
    folder = out / name
    started = time.monotonic()
    _tell(name, "running")
    # The kernel creates this file if the machine, and not DeepSpeed, decides a run.
    setback = workspace.absolute() / f"{name}.setback"
    kernel.variables[setbacks.MARK] = str(setback)
    executed, failure = execute(notebook, values, workspace / f"{name}.running.ipynb", kernel)

    declarations = declared(notebook)
    leave_out_pasted(executed, declarations)
    result = _result_in(executed)
    shown_values = without_pasted(values, declarations)
    with _writing:
        if failure or result is None:
            failure = failure or NotebookFailure(_NEVER_CONCLUDED)
            row = _write_error_page(name, failure, shown_values, workspace, folder)
        else:
            result = with_origin(result, name, shown_values, seconds=round(time.monotonic() - started))
            is_reusable = can_be_reused(result) and not setback.exists()
            if digest and not is_reusable:
                _tell(name, _NOT_REUSABLE)
            # If an input has changed meanwhile, which version the notebook saw is unknown.
            elif digest and Inputs().digest(name, notebook, values) == digest:
                result["inputs"] = digest
            row = _write_result(name, result, executed, workspace, folder)
        write_index(workspace, out)
    return row


def _write_result(
    name: str, result: Result, executed: NotebookNode, workspace: Path, folder: Path
) -> ReportRow:
    saved = {"executed.ipynb": nbformat.writes(executed).encode()}
    written = write_report(result, _notebook_html(executed), workspace, folder, saved)
    for notice in written.notices:
        _tell(name, notice)
    store_note = result.get("store_note")
    if store_note:
        _tell(name, store_note)
    return report_row(result, folder)


def _write_error_page(
    name: str, failure: NotebookFailure, values: dict[str, Any], workspace: Path, folder: Path
) -> ReportRow:
    has_report = (folder / "report.html").exists()
    page = pages.error(name, command_for(name, values), failure.message, failure.traceback, has_report)
    publish({ERROR_PAGE: page.encode()}, workspace, folder)
    verdict = "bad_input" if failure.bad_input else "failed"
    return ReportRow(name, verdict, failure.message, folder / ERROR_PAGE)


def _tell(name: str, news: str) -> None:
    print(f"{name}: {news}", file=sys.stderr, flush=True)


def try_plan(notebook: NotebookNode, values: dict[str, Any], workspace: Path, kernel: Kernel) -> None:
    """Refuses values that make an impossible run now, and not after another notebook has trained."""
    plan = _planning_cells(notebook)
    if plan:
        _, failure = execute(plan, values, workspace / "plan.ipynb", kernel)
        if failure and failure.bad_input:
            raise BadInput(failure.message)


def _planning_cells(notebook: NotebookNode) -> NotebookNode | None:
    """Returns the cells up to the last one tagged `plan`, which define the runs and train nothing."""
    tagged = [index for index, cell in enumerate(notebook.cells) if _has_tag(cell, _PLAN_TAG)]
    return from_dict({**notebook, "cells": notebook.cells[: tagged[-1] + 1]}) if tagged else None


def execute(
    notebook: NotebookNode, parameters: dict[str, Any], saved_as: Path, kernel: Kernel
) -> tuple[NotebookNode, NotebookFailure | None]:
    """Runs a notebook in `kernel`, and returns it with its outputs, and its failure if it had one.

    papermill works on files, so the notebook is written to `saved_as` first.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    nbformat.write(notebook, saved_as)
    failure = None
    template = str(saved_as).replace("{", "{{").replace("}", "}}")  # papermill fills parameters into paths.
    try:
        papermill.execute_notebook(
            template,
            template,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            stderr_file=sys.stderr,
            request_save_on_cell_execute=False,
            kernel_manager_class=kernel.manager(),
        )
    except papermill.PapermillExecutionError as error:
        failure = _failure_from(error)
    except DeadKernelError:
        failure = NotebookFailure(
            "The notebook's kernel died. That often means that the machine ran out of memory."
        )
    executed = nbformat.read(saved_as, as_version=4)
    # papermill stops at a cell that was interrupted, and returns as if all were well.
    states = [cell.metadata.get("papermill", {}).get("status") for cell in executed.cells]
    if kernel.stopped or (not failure and "running" in states):
        raise KeyboardInterrupt
    return _tidy(executed), failure


def _failure_from(error: papermill.PapermillExecutionError) -> NotebookFailure | None:
    """Describes a cell's error. It was raised in the kernel, so only its class's name is known here."""
    if error.ename == "Concluded":
        return None  # The notebook gave its result, and ended early on purpose.
    if error.ename in _PLAIN_ERRORS:
        return NotebookFailure(error.evalue, bad_input=error.ename == "BadInput")
    frames = [frame for frame in error.traceback if not _is_our_frame(frame)]
    return NotebookFailure(f"{error.ename}: {error.evalue}", _COLOURS.sub("", "\n".join(frames)))


def _is_our_frame(frame: str) -> bool:
    """Says whether a frame is in dsrepro. IPython gives a traceback frame by frame, each under its file."""
    heading = _COLOURS.sub("", frame).partition("\n")[0]
    return heading.startswith("File ") and _OUR_FOLDER in heading


def _tidy(executed: NotebookNode) -> NotebookNode:
    """Removes progress lines, papermill's error banners and this machine's paths."""
    executed.cells = [cell for cell in executed.cells if not _has_tag(cell, "papermill-error-cell-tag")]
    for cell in executed.cells:
        if "outputs" in cell:
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr" and output.get("ename") != "Concluded"
            ]
    for key in ("input_path", "output_path"):
        executed.metadata.get("papermill", {}).pop(key, None)
    return from_dict(scrubbed(executed))


def _result_in(executed: NotebookNode) -> Result | None:
    """Returns the last result that `Study.conclude` displayed, if there is one."""
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    results = [output["data"][RESULT_TYPE] for output in outputs if RESULT_TYPE in output.get("data", {})]
    return results[-1] if results else None


def _notebook_html(executed: NotebookNode) -> str:
    """Renders the executed cells for the report, without the title and result that its first screen has."""
    cells: list[dict[str, Any]] = []
    for original in executed.cells:
        if _has_tag(original, _TITLE_TAG):
            continue
        cell = dict(original)
        if cell["cell_type"] == "code":
            cell["outputs"] = [out for out in cell["outputs"] if RESULT_TYPE not in out.get("data", {})]
            # Code that shows nothing shares a fold with the code after it.
            if cells and cells[-1].get("outputs") == []:
                previous = cells.pop()
                cell["source"] = f"{previous['source']}\n\n\n{cell['source']}"
        cells.append(cell)
    exporter = HTMLExporter(template_name="base", template_file=str(TEMPLATES / "notebook.html.j2"))
    exporter.exclude_anchor_links = True
    html, _ = exporter.from_notebook_node(from_dict({**executed, "cells": cells}))
    return html


def _has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])
