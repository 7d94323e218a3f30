"""Which files make up a report, and how do they take the place of the last one's?

`write_report` renders a `Result` into its files, writes them all in the workspace, and only then moves them
into the report's folder. Nothing of a person's is lost on the way: a report on another topic is moved aside
(topics.py), and so is a file that someone has edited (workspace.py). Both `dsrepro report` and a notebook in
JupyterLab write their reports through here.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsrepro.publish import pages, summary
from dsrepro.publish.index import index_page
from dsrepro.publish.pages import read_index_entry
from dsrepro.publish.repeating import command_for, local_inputs
from dsrepro.publish.result import VERDICTS, Result, scrubbed, without_figures
from dsrepro.publish.topics import make_room, topic_in
from dsrepro.publish.workspace import publish, put_in_place, set_aside, stage, unedited_files, with_checksums
from dsrepro.system.files import locked

ERROR_PAGE = "error.html"


@dataclass(frozen=True)
class Written:
    """The names of the files that a report wrote, and what to tell the user about it."""

    names: list[str]
    notices: list[str]
    """Sentences that say where earlier work was moved to."""


def with_origin(result: Result, name: str, values: Mapping[str, Any], **facts: Any) -> Result:
    """Adds to a result the notebook and the parameters that gave it. `facts` go into its provenance too."""
    repeat = {
        "parameters": scrubbed(dict(values)),
        "command": command_for(name, values),
        "local inputs": local_inputs(values),
        **facts,
    }
    return {**result, "notebook": name, "provenance": {**result["provenance"], **repeat}}


def write_report(
    result: Result, body: str, workspace: Path, folder: Path, more_files: Mapping[str, bytes]
) -> Written:
    """Writes a report's files to `folder`. `body` is HTML that shows how the result was reached."""
    attached = {file["name"]: file["text"].encode() for file in result["files"]}
    files = {
        "report.html": pages.report(result, body).encode(),
        "summary.md": summary.markdown(result).encode(),
        "summary.png": base64.b64decode(result["figure"]),
        **attached,
        **more_files,
        "result.json": json.dumps(without_figures(result), indent=1, allow_nan=False).encode(),
    }
    files = with_checksums(files)
    stage(files, workspace)

    with locked(folder.parent):
        # The error is that of the latest attempt, so it must not travel with an earlier report.
        (folder / ERROR_PAGE).unlink(missing_ok=True)
        notices = _move_other_topic_aside(folder, result)
        unedited = unedited_files(folder)
        notices += _move_edits_aside(folder, files, unedited)
        put_in_place(files, workspace, folder)
        # The last report may have written files, such as a repro.py, that this one does not.
        for stale in unedited - files.keys():
            (folder / stale).unlink()
    return Written(list(files), notices)


def _move_other_topic_aside(folder: Path, result: Result) -> list[str]:
    """Moves away a report on another topic, and returns a notice if there was one."""
    moved_to = make_room(folder, result.get("topic"))
    if not moved_to:
        return []
    topic = topic_in(moved_to)
    on_what = f", on {topic['name']}," if topic else ""
    return [f"The earlier report{on_what} is now in {moved_to}"]


def _move_edits_aside(folder: Path, files: Mapping[str, bytes], unedited: set[str]) -> list[str]:
    """Renames whatever of a person's the new files would overwrite, and returns a notice for each."""
    notices = []
    for name in sorted(files.keys() - unedited):
        path = folder / name
        if path.is_dir() or (path.exists() and path.read_bytes() != files[name]):
            notices.append(f"Your edited {name} is now {set_aside(path)}")
    return notices


def write_index(workspace: Path, out: Path) -> None:
    """Writes `index.html` over all the reports in `out`, also those that another build made."""
    with locked(out):
        publish({"index.html": index_page(out).encode()}, workspace, out)


def custom_label(page: Path) -> str | None:
    """Returns the words that a report, such as the audit's, shows in place of its verdict, if it has any."""
    entry = read_index_entry(page.parent) if page.name != ERROR_PAGE else None
    return entry.label if entry and entry.label not in VERDICTS.values() else None
