"""When need a report not be made again? When a digest of all that went into it is still the same.

The digest covers the notebook's cells and values, its data files, the files that it names, its models'
revisions, the installed software, dsrepro's own source and the machine. one_report.py stores it in
`result.json`, and build.py compares it at the next build.

What arbitrary code reads cannot be listed. So only the notebooks whose needs `data/offline.json` names get a
digest, and wherever an input could change unseen there is none (`_CannotTell`), and the report is made again.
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
from typing import Any, NamedTuple

from dsrepro.launch.machine import cluster, devices, environment
from dsrepro.launch.releases import checkout
from dsrepro.launch.reuse import links_to_a_folder, wants_fresh_runs
from dsrepro.publish.folder import ERROR_PAGE
from dsrepro.publish.parameters import declared
from dsrepro.publish.result import Result
from dsrepro.publish.workspace import RESULT, unedited_files
from dsrepro.system import files
from dsrepro.system.errors import PlainError
from dsrepro.system.folders import PACK_VARIABLE as PACK
from dsrepro.system.folders import folders_named, shipped_folder
from dsrepro.values.release_name import is_version, split_commit

Notebook = Mapping[str, Any]
# The environment's identity leaves these out, as the store's key has what they decide in another form.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", devices.RANKS_PER_GPU, PACK)


class ReportRow(NamedTuple):
    """A row of the table that `make_reports` returns."""

    notebook: str
    verdict: str
    summary: str
    page: Path


class _CannotTell(Exception):
    """Something could change without changing the digest."""


class Inputs:
    """Gives the digests as things are now. What notebooks have in common is read once."""

    def __init__(self) -> None:
        self._common: str | None = None
        self._revisions: dict[str, str | None] = {}

    def digest(self, name: str, notebook: Notebook, values: Mapping[str, Any]) -> str | None:
        """Returns the digest of a notebook's inputs, or None if its report must be made every time."""
        try:
            needs = _offline_needs(name)
            # At full size, a notebook names models that its needs do not list.
            if values.get("profile") == "full" or cluster.chosen():
                return None
            cells = [[cell["cell_type"], cell["source"], cell["metadata"]] for cell in notebook["cells"]]
            data_files = _data_digests(name, json.dumps(cells))
            named_files = _named_file_digests(notebook, values)
            models = [self._revision(model) for model in needs.get("models", [])]
            notebook_inputs = [name, cells, values, data_files, named_files]
            return files.hash_of_value([notebook_inputs, models, self._common_digest()])
        except (_CannotTell, PlainError, OSError, ValueError, SyntaxError):
            return None  # If it is a fault, running the notebook will say so.

    def _common_digest(self) -> str:
        """Returns the digest of the machine and the software, which all notebooks have in common."""
        if self._common is None:
            gpus = list(map(astuple, devices.gpus()))
            machine = [socket.gethostname(), devices.cores(), devices.memory(), gpus]
            variables = [os.environ.get(name) for name in _VARIABLES]
            software = [environment.find("cpu").identity, _digests_under(environment.PACKAGE)]
            self._common = files.hash_of_value([machine, variables, software])
        return self._common

    def _revision(self, model: str) -> str:
        from dsrepro.downloads import revision_of

        if model not in self._revisions:
            self._revisions[model] = revision_of(model)
        revision = self._revisions[model]
        if revision is None:
            raise _CannotTell
        return revision


def can_be_reused(result: Result) -> bool:
    """Says whether a later build may keep this result. If this one lacked memory, disk or the network,
    another try may find them.
    """
    by_machine = any(finding.get("origin") == "machine" for finding in result["findings"])
    return result["verdict"] != "cannot_test" and not by_machine


def up_to_date_result(folder: Path, digest: str | None) -> Result | None:
    """Returns the result in `folder`, if it has this digest and each of its files is as it was written."""
    if digest is None or wants_fresh_runs() or (folder / ERROR_PAGE).exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        result = json.loads((folder / RESULT).read_bytes())
        if result["inputs"] == digest and result["checksums"].keys() <= unedited_files(folder):
            return result
    return None


def report_row(result: Result, folder: Path) -> ReportRow:
    """Returns the row for the report in `folder`."""
    return ReportRow(folder.name, result["verdict"], result["headline"], folder / "report.html")


def _offline_needs(name: str) -> dict[str, list[str]]:
    """Returns the notebook's entry in `data/offline.json`, if the notebook comes with dsrepro."""
    number = name.partition("_")[0]
    needs = json.loads((shipped_folder("data") / "offline.json").read_bytes())
    if number not in needs or not (shipped_folder("notebooks") / f"{name}.ipynb").exists():
        raise _CannotTell
    return needs[number]


def _data_digests(name: str, text: str) -> list[dict[str, str]]:
    """Digests the files in `data/`, but for those of threads that the notebook's `text` never mentions."""
    numbers = set(re.findall(r"\d+", f"{name} {text}"))

    def concerns_it(file: str) -> bool:
        stem = file.partition(".")[0]
        return not stem.isdecimal() or stem in numbers

    by_folder = []
    for folder in folders_named("data"):
        digests = _digests_under(folder)
        by_folder.append({file: digest for file, digest in digests.items() if concerns_it(file)})
    return by_folder


def _digests_under(folder: Path) -> dict[str, str]:
    digests = {}
    for parent, folders, names in os.walk(folder):
        # A wheel has the notebooks and their data in `shipped`.
        folders[:] = set(folders) - {"__pycache__", ".ipynb_checkpoints", "shipped"}
        for name in names:
            path = Path(parent, name)
            digests[str(path.relative_to(folder))] = files.hash_of_file(path)
    return digests


def _named_file_digests(notebook: Notebook, values: Mapping[str, Any]) -> dict[str, str]:
    """Digests the files, folders and checkouts that parameters name, and the files that other cells name."""
    named = {}
    for cell in notebook["cells"]:
        nodes = ast.walk(ast.parse(cell["source"])) if cell["cell_type"] == "code" else []
        holds_parameters = "parameters" in cell["metadata"].get("tags", [])
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                _require_installed(node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                named[node.value] = _digest_if_path(node.value, folders_too=holds_parameters)
    declarations = declared(notebook)
    for name, value in values.items():
        for text in _texts_in(value):
            named[text] = _digest_if_path(text, folders_too=True)
            # Text that is no file, version or `Literal` choice may name a model, which the hub can replace.
            if not (named[text] or is_version(text) or repr(text) in declarations[name].written):
                raise _CannotTell
    return {text: contents for text, contents in named.items() if contents}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        for inner in items:
            yield from _texts_in(inner)


def _digest_if_path(text: str, folders_too: bool) -> str:
    """Digests what `text` names on this machine, or returns an empty string if it names nothing."""
    try:
        # A workload may be named as `file.py:function`, and a checkout as `FOLDER@COMMIT`.
        path, commit = split_commit(re.sub(r"(?<=\.py):\w+$", "", text))
        if not (text and path.exists()):
            return ""
    except (OSError, ValueError, RuntimeError):
        return ""
    is_checkout = (path / "setup.py").is_file() and (path / "deepspeed").is_dir()
    if is_checkout:
        return checkout.commit_id(path, commit) if commit else checkout.digest(path)
    if path.is_dir() and not folders_too:
        return ""
    # A program can read any other file, and an adapter names its base model.
    is_program = path.suffix == ".py" or (path.is_file() and os.access(path, os.X_OK))
    is_adapter = (path / "adapter_config.json").exists()
    leads_elsewhere = is_adapter or (path / ".git").exists() or links_to_a_folder(path)
    if is_program or leads_elsewhere or not (path.is_file() or path.is_dir()):
        raise _CannotTell
    return files.hash_of_path(path)


def _require_installed(statement: ast.Import | ast.ImportFrom) -> None:
    """Gives up on a notebook that imports a module of the user's own, which is in no package's digest."""
    if isinstance(statement, ast.ImportFrom):
        modules = [statement.module or ""]
    else:
        modules = [alias.name for alias in statement.names]
    packages = {module.partition(".")[0] for module in modules}
    for package in packages - {"dsrepro", *sys.stdlib_module_names}:
        spec = util.find_spec(package)
        if spec is None or "-packages" not in str(spec.origin):
            raise _CannotTell
