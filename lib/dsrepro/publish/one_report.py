"""Makes one notebook's report: runs it, and writes its folder and the index."""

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
from dsrepro.publish.result import RESULT_TYPE, Result, scrubbed, store_note_of
from dsrepro.publish.up_to_date import Inputs, Row, can_stand, row_of
from dsrepro.publish.workspace import publish
from dsrepro.system.errors import BadInput

# MERGED: (was execution.py) Runs one notebook with papermill.


PLAN_TAG = "plan"
_OUR_FOLDER = "/{}/{}/".format(*Path(__file__).parts[-4:-2])
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class NotebookFailure:
    message: str
    traceback: str = ""
    bad_input: bool = False


def execute(
    notebook: nbformat.NotebookNode, parameters: dict[str, Any], saved_as: Path, kernel: Kernel
) -> tuple[nbformat.NotebookNode, NotebookFailure | None]:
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
        plain = error.ename in ("BadInput", "DiskFull", "DownloadFailed", "MachineFault", "NotInstalled")
        message = error.evalue if plain else f"{error.ename}: {error.evalue}"
        details = "" if plain else _COLOURS.sub("", "\n".join(filter(_is_theirs, error.traceback)))
        if error.ename != "Concluded":
            failure = NotebookFailure(message, details, bad_input=error.ename == "BadInput")
    except DeadKernelError:
        failure = NotebookFailure(
            "The notebook's kernel died. That often means that the machine ran out of memory."
        )
    executed = nbformat.read(saved_as, as_version=4)
    # papermill stops at a cell that was interrupted, and returns as if all were well.
    states = [cell.metadata.get("papermill", {}).get("status") for cell in executed.cells]
    if kernel.stopped or (not failure and "running" in states):
        raise KeyboardInterrupt
    return _tidied(executed), failure


def _is_theirs(frame: str) -> bool:
    """IPython gives a traceback frame by frame, each headed by its file."""
    heading = _COLOURS.sub("", frame).partition("\n")[0]
    return not (heading.startswith("File ") and _OUR_FOLDER in heading)


def planning_part(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode | None:
    """The cells up to the last one tagged `plan`, which define the runs and train nothing."""
    tagged = [index for index, cell in enumerate(notebook.cells) if PLAN_TAG in cell.metadata.get("tags", [])]
    return nbformat.from_dict({**notebook, "cells": notebook.cells[: tagged[-1] + 1]}) if tagged else None


def result_of(executed: nbformat.NotebookNode) -> Result | None:
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    results = [output["data"][RESULT_TYPE] for output in outputs if RESULT_TYPE in output.get("data", {})]
    return results[-1] if results else None


def _tidied(executed: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Without progress lines, papermill's error banners and this machine's paths."""
    banners = {"papermill-error-cell-tag"}
    executed.cells = [cell for cell in executed.cells if not banners & set(cell.metadata.get("tags", []))]
    for cell in executed.cells:
        if "outputs" in cell:
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr" and output.get("ename") != "Concluded"
            ]
    for key in ("input_path", "output_path"):
        executed.metadata.get("papermill", {}).pop(key, None)
    return nbformat.from_dict(scrubbed(executed))


# MERGED: (was notebook_body.py) An executed notebook as the HTML that a report holds.


TITLE_TAG = "title"


def notebook_html(executed: NotebookNode) -> str:
    """Without the title and the result, which the first screen has."""
    cells: list[dict[str, Any]] = []
    for original in executed.cells:
        if TITLE_TAG in original.metadata.get("tags", []):
            continue
        cell = dict(original)
        if cell["cell_type"] == "code":
            cell["outputs"] = [out for out in cell["outputs"] if RESULT_TYPE not in out.get("data", {})]
            # Code that shows nothing shares a fold with the code after it.
            if cells and cells[-1].get("outputs") == []:
                cell["source"] = f"{cells.pop()['source']}\n\n\n{cell['source']}"
        cells.append(cell)
    exporter = HTMLExporter(template_name="base", template_file=str(TEMPLATES / "notebook.html.j2"))
    exporter.exclude_anchor_links = True
    return exporter.from_notebook_node(from_dict({**executed, "cells": cells}))[0]


# MERGED: (was one_report.py) Makes one notebook's report: runs it, and writes its folder and the index.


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
