"""When a report need not be made again: a digest of all that went into it is still the same.

What any code reads cannot be listed. So this is only for the notebooks whose needs `data/offline.json` names.
"""

import ast
import json
import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple
from importlib import util
from pathlib import Path
from typing import Any

from dsrepro.launch.machine import cluster, devices, environment
from dsrepro.launch.releases import checkout
from dsrepro.launch.reuse import links_to_a_folder, wants_fresh_runs
from dsrepro.publish.folder import ERROR_PAGE
from dsrepro.publish.parameters import declared
from dsrepro.publish.result import Result
from dsrepro.publish.workspace import RESULT, unedited_in
from dsrepro.system import files
from dsrepro.system.errors import PlainError
from dsrepro.system.folders import VARIABLE as PACK
from dsrepro.system.folders import folders_named, shipped_folder
from dsrepro.values.release_name import is_version, split_commit

Notebook = Mapping[str, Any]
Row = tuple[str, str, str, Path]
"""A notebook's name, verdict, summary and page."""
# The store has what these decide in another form.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", devices.RANKS_PER_GPU, PACK)


class _CannotTell(Exception):
    """Something could change without changing the digest."""


class Inputs:
    """Gives the digests as things are now. What notebooks have in common is read once."""

    def __init__(self) -> None:
        self._common: str | None = None
        self._revisions: dict[str, str | None] = {}

    def digest(self, name: str, notebook: Notebook, values: Mapping[str, Any]) -> str | None:
        """None if the report must be made every time."""
        try:
            needs = _needs_of(name)
            # At full size, a notebook names models that its needs do not list.
            if values.get("profile") == "full" or cluster.chosen():
                return None
            cells = [[cell["cell_type"], cell["source"], cell["metadata"]] for cell in notebook["cells"]]
            own = [name, cells, values, _data_for(name, json.dumps(cells)), _named_in(notebook, values)]
            models = list(map(self._revision, needs.get("models", [])))
            return files.of_value([own, models, self._shared()])
        except (_CannotTell, PlainError, OSError, ValueError, SyntaxError):
            return None  # If it is a fault, running the notebook will say so.

    def _shared(self) -> str:
        if self._common is None:
            gpus = list(map(astuple, devices.gpus()))
            machine = [socket.gethostname(), devices.cores(), devices.memory(), gpus]
            variables = [os.environ.get(name) for name in _VARIABLES]
            software = [environment.find("cpu").identity, _files_under(environment.PACKAGE)]
            self._common = files.of_value([machine, variables, software])
        return self._common

    def _revision(self, model: str) -> str:
        from dsrepro.downloads import revision_of

        if model not in self._revisions:
            self._revisions[model] = revision_of(model)
        revision = self._revisions[model]
        if revision is None:
            raise _CannotTell
        return revision


def can_stand(result: Result) -> bool:
    """Another try may find the memory, the disk or the network that this one lacked."""
    by_machine = any(finding.get("origin") == "machine" for finding in result["findings"])
    return result["verdict"] != "cannot_test" and not by_machine


def standing_result(folder: Path, digest: str | None) -> Result | None:
    """That of the report in `folder`, if it has this digest and each of its files is as it was written."""
    if digest is None or wants_fresh_runs() or (folder / ERROR_PAGE).exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        result = json.loads((folder / RESULT).read_bytes())
        if result["inputs"] == digest and result["checksums"].keys() <= unedited_in(folder):
            return result
    return None


def row_of(result: Result, folder: Path) -> Row:
    return folder.name, result["verdict"], result["headline"], folder / "report.html"


def _needs_of(name: str) -> dict[str, list[str]]:
    number = name.partition("_")[0]
    needs = json.loads((shipped_folder("data") / "offline.json").read_bytes())
    if number not in needs or not (shipped_folder("notebooks") / f"{name}.ipynb").exists():
        raise _CannotTell
    return needs[number]


def _data_for(name: str, text: str) -> list[dict[str, str]]:
    """All of it but the files of threads that the notebook never mentions."""
    numbers = set(re.findall(r"\d+", f"{name} {text}"))

    def concerns_it(file: str) -> bool:
        stem = file.partition(".")[0]
        return not stem.isdecimal() or stem in numbers

    every = map(_files_under, folders_named("data"))
    return [{file: digest for file, digest in files.items() if concerns_it(file)} for files in every]


def _files_under(folder: Path) -> dict[str, str]:
    found = {}
    for parent, folders, names in os.walk(folder):
        # A wheel has the notebooks and their data in `shipped`.
        folders[:] = set(folders) - {"__pycache__", ".ipynb_checkpoints", "shipped"}
        for name in names:
            path = Path(parent, name)
            found[str(path.relative_to(folder))] = files.of_file(path)
    return found


def _named_in(notebook: Notebook, values: Mapping[str, Any]) -> dict[str, str]:
    """The contents of the files, folders and checkouts that parameters name, and of files that cells do."""
    named = {}
    for cell in notebook["cells"]:
        nodes = ast.walk(ast.parse(cell["source"])) if cell["cell_type"] == "code" else []
        holds_parameters = "parameters" in cell["metadata"].get("tags", [])
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                _require_installed(node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                named[node.value] = _contents(node.value, folders_too=holds_parameters)
    types = declared(notebook)
    for name, value in values.items():
        for text in _texts_in(value):
            named[text] = _contents(text, folders_too=True)
            # Any other text may be the name of a model, which can be replaced on the hub.
            if not (named[text] or is_version(text) or repr(text) in types[name][1]):
                raise _CannotTell
    return {text: contents for text, contents in named.items() if contents}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _contents(text: str, folders_too: bool) -> str:
    """This is empty if the text names nothing on this machine."""
    try:
        path, commit = split_commit(re.sub(r"(?<=\.py):\w+$", "", text))
        if not (text and path.exists()):
            return ""
    except (OSError, ValueError, RuntimeError):
        return ""
    if (path / "setup.py").is_file() and (path / "deepspeed").is_dir():
        return checkout.commit_id(path, commit) if commit else checkout.digest(path)
    if path.is_dir() and not folders_too:
        return ""
    # A program can read any other file, and an adapter names its base model.
    is_program = path.suffix == ".py" or (path.is_file() and os.access(path, os.X_OK))
    leads_on = (path / "adapter_config.json").exists() or (path / ".git").exists() or links_to_a_folder(path)
    if is_program or leads_on or not (path.is_file() or path.is_dir()):
        raise _CannotTell
    return files.of_path(path)


def _require_installed(statement: ast.Import | ast.ImportFrom) -> None:
    """A module of the user's own is in no package's digest."""
    is_from = isinstance(statement, ast.ImportFrom)
    names = [getattr(statement, "module", None) or ""] if is_from else [each.name for each in statement.names]
    for package in {name.partition(".")[0] for name in names} - {"dsrepro", *sys.stdlib_module_names}:
        spec = util.find_spec(package)
        if spec is None or "-packages" not in str(spec.origin):
            raise _CannotTell
