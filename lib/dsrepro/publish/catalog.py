"""Which notebooks are there, and what did their threads report?

An issue's notebook is `notebooks/NUMBER_words.ipynb`, and what its thread reported is `data/NUMBER.json`.
Both are looked for in each of `folders_named`, where the first that has one wins. `new_notebook` starts a
notebook from the template, for `dsrepro new`.
"""

import json
import os
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.folders import folders_named, project_folder

TEMPLATE = "_template.ipynb"
# The template has this wherever the issue's number belongs.
_TEMPLATE_NUMBER = "99999"


def find_notebooks(names: list[str]) -> list[Path]:
    """Returns the notebooks with these names, numbers or paths, or every issue's if there are no names."""
    known = _notebooks_by_name()
    if not names:
        return [path for stem, path in known.items() if _leading_number(stem).isdigit()]
    paths = list(dict.fromkeys(_find_notebook(name, known) for name in names))
    if len({path.stem for path in paths}) < len(paths):
        raise BadInput("Two of these notebooks have the same name, so one report would replace the other.")
    return paths


def _find_notebook(name: str, known: dict[str, Path]) -> Path:
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name).absolute()
    wanted = name.removesuffix(".ipynb").removeprefix("#")
    matches = [stem for stem in known if wanted in (stem, _leading_number(stem))]
    if not matches:
        raise unknown("notebook", name, sorted({_leading_number(stem) for stem in known} | set(known)))
    if len(matches) > 1:
        raise BadInput(f"{name} could be {' or '.join(matches)}. Give the whole name.")
    return known[matches[0]]


def _notebooks_by_name() -> dict[str, Path]:
    """Lists every notebook but those, such as the template, whose names start with `_` or a dot."""
    by_name = {}
    for folder in reversed(folders_named("notebooks")):
        for path in folder.glob("[!_.]*.ipynb"):
            by_name[path.stem] = path
    return dict(sorted(by_name.items()))


def _leading_number(stem: str) -> str:
    return stem.partition("_")[0]


def reported(issue: int) -> dict[str, Any]:
    """Returns what the thread with this number reported, as `data/NUMBER.json` holds it."""
    for folder in folders_named("data"):
        path = folder / f"{issue}.json"
        if path.is_file():
            try:
                return json.loads(path.read_bytes())
            except ValueError as error:
                raise BadInput(f"{path} is not valid JSON: {error}.") from None
    raise BadInput(f"There is no data/{issue}.json with what the thread reported.")


def new_notebook(number: int) -> Path:
    """Copies the template to `notebooks/NUMBER_investigation.ipynb`, and gives that path."""
    if type(number) is not int or number < 1:
        raise BadInput(f"An issue's number is a positive whole number, not {number!r}.")
    taken = [stem for stem in _notebooks_by_name() if _leading_number(stem) == str(number)]
    if taken:
        raise BadInput(f"Issue {number} already has a notebook: {taken[0]}.")
    template = next(
        folder / TEMPLATE for folder in folders_named("notebooks") if (folder / TEMPLATE).exists()
    )
    target = Path(os.path.relpath(project_folder() / "notebooks"), f"{number}_investigation.ipynb")
    try:
        target.parent.mkdir(exist_ok=True)
        with target.open("x", encoding="utf-8") as stream:
            stream.write(template.read_text(encoding="utf-8").replace(_TEMPLATE_NUMBER, str(number)))
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}.") from None
    return target
