"""Where the notebooks and their data are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
OPEN_NOTEBOOK = "JPY_SESSION_NAME"
"""Jupyter's server gives each kernel the path of its notebook."""


def home() -> Path:
    """Where `notebooks`, `data` and `reports` are. JupyterLab starts a kernel in its notebook's folder."""
    here = Path.cwd()
    return here.parent if here.name == "notebooks" and OPEN_NOTEBOOK in os.environ else here


def folders_named(name: str) -> list[Path]:
    """The working folder's own first, then the ones that came with dsrepro."""
    return [home() / name, shipped_folder(name)]


def shipped_folder(name: str) -> Path:
    shipped = _PACKAGE / "shipped"
    return (shipped if shipped.exists() else _PACKAGE.parents[1]) / name
