"""Every name, argument, flag and notebook parameter that the first release documented is still accepted.

`released/interface.json` was written from that release. `...` is a default that is no literal.
"""

import ast
import inspect
import json
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dsrepro
from dsrepro.cli.commands import app
from dsrepro.publish.parameters import declared, read_notebook, values_by_notebook

RELEASED = json.loads((Path(__file__).parent / "released/interface.json").read_text())
NOTEBOOKS = Path(dsrepro.__file__).parents[2] / "notebooks"


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_released_call_means_what_it_did(name):
    module, path = name.split(":")
    found = reduce(getattr, path.split("."), import_module(module))
    if isinstance(found, type) and issubclass(found, Exception):
        assert str(found("why")) == "why"
        return
    then, now = (
        inspect.signature(eval(f"lambda {RELEASED['calls'][name][1:-1]}: 0")),
        inspect.signature(found),
    )
    for index, old in enumerate(then.parameters.values()):
        new = now.parameters[old.name]
        if old.kind is old.KEYWORD_ONLY:
            assert new.kind in (old.KEYWORD_ONLY, old.POSITIONAL_OR_KEYWORD)
        elif old.kind is old.VAR_KEYWORD:
            assert new.kind is old.kind
        else:
            assert (new.kind, list(now.parameters).index(old.name)) == (old.kind, index)
        if old.default is ...:
            assert new.default is not new.empty
        elif old.default is not old.empty:
            assert new.default == old.default
    added = [each for each in now.parameters.values() if each.name not in then.parameters]
    named = [each for each in added if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert [each.name for each in named if each.default is each.empty] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_has_its_flags(command):
    shown = CliRunner().invoke(app, [*command.split()[1:], "--help"])
    assert shown.exit_code == 0
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.output))


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_released_notebook_has_its_parameters_and_their_defaults(name):
    path, released = NOTEBOOKS / f"{name}.ipynb", RELEASED["parameters"][name]
    notebook = read_notebook(path)
    assert values_by_notebook(released, {path: declared(notebook)}) == {path: released}
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    defaults = {node.target.id: ast.literal_eval(node.value) for node in ast.parse(cell.source).body}
    assert released.items() <= defaults.items()
