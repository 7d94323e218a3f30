"""Finds notebooks and what their threads reported, and starts new ones."""

import json
import os
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.folders import folders_named, home

TEMPLATE = "_template.ipynb"
_TEMPLATE_NUMBER = "99999"


def _notebooks() -> dict[str, Path]:
    found = {
        path.stem: path
        for folder in reversed(folders_named("notebooks"))
        for path in folder.glob("[!_.]*.ipynb")
    }
    return dict(sorted(found.items()))


def _number(stem: str) -> str:
    return stem.partition("_")[0]


def find_notebooks(names: list[str]) -> list[Path]:
    """The notebooks with these names, numbers or paths. With none, every issue's."""
    known = _notebooks()
    if not names:
        return [path for stem, path in known.items() if _number(stem).isdigit()]
    found = []
    for name in names:
        if name.endswith(".ipynb") and Path(name).is_file():
            found.append(Path(name).absolute())
            continue
        wanted = name.removesuffix(".ipynb").removeprefix("#")
        matches = [stem for stem in known if wanted in (stem, _number(stem))]
        if not matches:
            raise unknown("notebook", name, sorted({_number(stem) for stem in known} | set(known)))
        if len(matches) > 1:
            raise BadInput(f"{name} could be {' or '.join(matches)}. Give the whole name.")
        found.append(known[matches[0]])
    found = list(dict.fromkeys(found))
    if len({path.stem for path in found}) < len(found):
        raise BadInput("Two of these notebooks have the same name, so one report would replace the other.")
    return found


def reported(issue: int) -> dict[str, Any]:
    """What the thread reported, from `data/NUMBER.json`."""
    for folder in folders_named("data"):
        if (path := folder / f"{issue}.json").is_file():
            try:
                return json.loads(path.read_bytes())
            except ValueError as error:
                raise BadInput(f"{path} is not valid JSON: {error}.") from None
    raise BadInput(f"There is no data/{issue}.json with what the thread reported.")


def new_notebook(number: int) -> Path:
    """Copies the template to `notebooks/NUMBER_investigation.ipynb`, and gives that path."""
    if type(number) is not int or number < 1:
        raise BadInput(f"An issue's number is a positive whole number, not {number!r}.")
    if taken := [stem for stem in _notebooks() if _number(stem) == str(number)]:
        raise BadInput(f"Issue {number} already has a notebook: {taken[0]}.")
    template = next(
        folder / TEMPLATE for folder in folders_named("notebooks") if (folder / TEMPLATE).exists()
    )
    target = Path(os.path.relpath(home() / "notebooks"), f"{number}_investigation.ipynb")
    try:
        target.parent.mkdir(exist_ok=True)
        with target.open("x", encoding="utf-8") as stream:
            stream.write(template.read_text(encoding="utf-8").replace(_TEMPLATE_NUMBER, str(number)))
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}.") from None
    return target
