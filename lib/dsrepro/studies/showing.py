"""Gives a result to the notebook that reached it. In JupyterLab, that also writes the files to attach."""

import json
import os
from html import escape
from pathlib import Path

from IPython.display import display

from dsrepro.publish import pages
from dsrepro.publish.folder import with_origin, write_index, write_report
from dsrepro.publish.result import RESULT_TYPE, Result, scrubbed
from dsrepro.publish.workspace import workspace_in
from dsrepro.studies.cells import cells
from dsrepro.studies.edited_parameters import parameters_in_use
from dsrepro.studies.outline import open_notebook
from dsrepro.system.errors import writing_to
from dsrepro.system.folders import home
from dsrepro.values.finding import Finding

_NO_CELLS = (
    "<p>This report was written from a live notebook, so it holds the findings and not the cells. The "
    "command above writes it with them.</p>"
)


def show(result: Result, findings: list[Finding]) -> None:
    notebook = open_notebook()
    cells().require_one_set_of_parameters()
    files = _write(result, findings, notebook) if notebook else {}
    shown = {
        RESULT_TYPE: result,
        "text/html": pages.conclusion(result, files),
        "text/plain": result["headline"],
    }
    if not notebook:
        display(shown, raw=True)
        return
    handle = display(shown, raw=True, display_id=True)

    def withdraw(error: str) -> None:
        words = f"No verdict: a cell that it rested on was run again, and failed. {error}"
        handle.update({"text/html": f"<p>{escape(words)}</p>", "text/plain": words}, raw=True)

    cells().on_error(withdraw)


def _write(result: Result, findings: list[Finding], notebook: Path) -> dict[str, str]:
    """Each file's address from the notebook, which is the kind of link that JupyterLab opens."""
    out = home() / "reports"
    body = _NO_CELLS + "".join(finding._repr_html_() for finding in findings)
    result = with_origin(scrubbed(result), notebook.stem, parameters_in_use())
    with writing_to(out), workspace_in(out) as workspace:
        written = write_report(result, scrubbed(body), workspace, out / notebook.stem, {})
        write_index(workspace, out)
    for notice in written.notices:
        print(notice)
    _reload_tabs(["/reports/index.html", *(f"/{notebook.stem}/{name}" for name in written.names)])
    return {name: os.path.relpath(out / notebook.stem / name, notebook.parent) for name in written.names}


def _reload_tabs(paths: list[str]) -> None:
    script = Path(__file__).with_name("reload_tabs.js").read_text()
    call = f"{script}\nreloadTabs({json.dumps(paths)});"
    display({"application/javascript": call, "text/plain": ""}, raw=True)
