"""`report`: runs notebooks, and writes each one's folder and the index."""

import base64
import json
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from dsrepro.errors import BadInput, unknown, writing_to
from dsrepro.files import locked
from dsrepro.privacy import scrub
from dsrepro.report import catalog
from dsrepro.report.parameters import declared, read_notebook, share_out
from dsrepro.report.workspace import attached_in, publish, set_aside, workspace_in
from dsrepro.run import DEVICES

PROFILES = ("quick", "full")
ERROR_PAGE = "error.html"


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
    out = Path(out)
    rows = []
    with writing_to(out), workspace_in(out) as workspace:
        from dsrepro.report import pages

        if parameters:
            for path in notebooks:
                _try_plan(notebooks[path], values[path], workspace / "plan.ipynb")
        for path, notebook in notebooks.items():
            print(f"{path.stem}: running", file=sys.stderr, flush=True)
            rows.append(_make_report(path.stem, notebook, values[path], workspace, out / path.stem))
            with locked(out):
                publish({"index.html": pages.index(out).encode()}, workspace, out)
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


def _try_plan(notebook: nbformat.NotebookNode, values: dict[str, Any], saved_as: Path) -> None:
    """Refuses values that make an impossible run now, and not after another notebook has trained."""
    from dsrepro.report.execution import execute, planning_part

    if plan := planning_part(notebook):
        _, failure = execute(plan, values, saved_as)
        if failure and failure.bad_input:
            raise BadInput(failure.message)


def _make_report(
    name: str, notebook: nbformat.NotebookNode, values: dict[str, Any], workspace: Path, folder: Path
) -> tuple[str, str, str, Path]:
    from dsrepro.report import pages, summary
    from dsrepro.report.execution import Failure, execute, result_of, scrubbed

    started = time.monotonic()
    executed, failure = execute(notebook, values, workspace / "executed.ipynb")
    result, command = result_of(executed), _command(name, values)
    if failure or result is None:
        failure = failure or Failure("The notebook never called study.conclude(...), so it has no verdict.")
        page = pages.error(
            name, command, failure.message, failure.traceback, has_report=(folder / "report.html").exists()
        )
        publish({ERROR_PAGE: page.encode()}, workspace, folder)
        return name, "bad_input" if failure.bad_input else "failed", failure.message, folder / ERROR_PAGE

    result = {**result, "notebook": name}
    seconds = round(time.monotonic() - started)
    result["provenance"] = {
        **result["provenance"],
        "parameters": scrubbed(values),
        "command": command,
        "seconds": seconds,
    }
    figure = result.pop("figure")
    attached = {file["name"]: file["text"].encode() for file in result["files"]}
    files = attached | {
        "executed.ipynb": nbformat.writes(executed).encode(),
        "report.html": pages.report(result, figure, executed).encode(),
        "summary.md": summary.markdown(result).encode(),
        "summary.png": base64.b64decode(figure),
        "result.json": json.dumps(result, indent=1, allow_nan=False).encode(),
    }
    with locked(folder.parent):
        unedited = attached_in(folder)
        for edited in attached.keys() - unedited:
            set_aside(folder / edited)
        publish(files, workspace, folder)
        for stale in (ERROR_PAGE, *(unedited - attached.keys())):
            (folder / stale).unlink(missing_ok=True)
    return name, result["verdict"], result["headline"], folder / "report.html"


def _command(name: str, values: dict[str, Any]) -> str:
    words = ["dsrepro", "report", name]
    for key, value in values.items():
        text = scrub(value) if isinstance(value, str) else json.dumps(value)
        words += [f"--{key}", text] if key in ("profile", "device") else ["-p", f"{key}={text}"]
    return shlex.join(words)
