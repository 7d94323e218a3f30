"""Runs one notebook with papermill, in a kernel of this very Python."""

import logging
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from dsrepro.launch.progress import HEADLESS
from dsrepro.privacy import scrub
from dsrepro.report.pages import RESULT_TYPE

PLAN_TAG = "plan"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Failure:
    message: str
    traceback: str = ""
    bad_input: bool = False


class _OwnKernel(AsyncKernelManager):
    """Ignores installed kernel specs, one of which may be called python3 and belong to another Python."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

    async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
        arguments = [*settings.pop("extra_arguments", []), "--log-level=ERROR"]
        await super().start_kernel(**settings, extra_arguments=arguments, env={**os.environ, HEADLESS: "1"})


def execute(
    notebook: nbformat.NotebookNode, parameters: dict[str, Any], saved_as: Path
) -> tuple[nbformat.NotebookNode, Failure | None]:
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    nbformat.write(notebook, saved_as)
    failure = None
    try:
        papermill.execute_notebook(
            saved_as,
            saved_as,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            stderr_file=sys.stderr,
            kernel_manager_class=_OwnKernel,
        )
    except papermill.PapermillExecutionError as error:
        plain = error.ename in ("BadInput", "DiskFull", "DownloadFailed")
        message = error.evalue if plain else f"{error.ename}: {error.evalue}"
        details = "" if plain else _COLOURS.sub("", "\n".join(error.traceback))
        if error.ename != "Concluded":
            failure = Failure(message, details, bad_input=error.ename == "BadInput")
    except DeadKernelError:
        failure = Failure("The notebook's kernel died. That often means that the machine ran out of memory.")
    executed = nbformat.read(saved_as, as_version=4)
    # papermill stops at a cell that was interrupted, and returns as if all were well.
    if not failure and any(
        cell.metadata.get("papermill", {}).get("status") == "running" for cell in executed.cells
    ):
        raise KeyboardInterrupt
    return _tidied(executed), failure


def planning_part(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode | None:
    """The cells up to the last one tagged `plan`, which define the runs and train nothing."""
    tagged = [index for index, cell in enumerate(notebook.cells) if PLAN_TAG in cell.metadata.get("tags", [])]
    return nbformat.from_dict({**notebook, "cells": notebook.cells[: tagged[-1] + 1]}) if tagged else None


def result_of(executed: nbformat.NotebookNode) -> dict[str, Any] | None:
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


def scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: inner if key in ("image/png", "figure") else scrubbed(inner) for key, inner in value.items()
        }
    if isinstance(value, list):
        return [scrubbed(inner) for inner in value]
    return scrub(value) if isinstance(value, str) else value
