"""Where the notebooks and their data are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
OPEN_NOTEBOOK = "JPY_SESSION_NAME"
"""Jupyter's server gives each kernel the path of its notebook."""


def home() -> Path:
    """Where `notebooks`, `data` and `reports` are, also for someone who stands in `notebooks`."""
    here = Path.cwd()
    if here.name != "notebooks":
        return here
    # A project may itself be called that. JupyterLab, though, starts a kernel in its notebook's folder.
    is_project = (here / "notebooks").is_dir() and OPEN_NOTEBOOK not in os.environ
    return here if is_project else here.parent


def folders_named(name: str) -> list[Path]:
    """The working folder's own first, then the ones that came with dsrepro."""
    return [home() / name, shipped_folder(name)]


def shipped_folder(name: str) -> Path:
    shipped = _PACKAGE / "shipped"
    return (shipped if shipped.exists() else _PACKAGE.parents[1]) / name
