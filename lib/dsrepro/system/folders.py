"""Where the notebooks and their data are."""

import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from dsrepro.system.errors import BadInput

# MERGED: (was folders.py) Where the notebooks and their data are.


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


# MERGED: (was pack.py) Where things are in a pack, and which pack this process takes them from.


VARIABLE = "DSREPRO_PACK"


@dataclass(frozen=True)
class Pack:
    folder: Path

    @property
    def python(self) -> Path:
        """Holds the version that the wheels are for. Written first, it marks the folder as a pack."""
        return self.folder / "for-python.txt"

    @property
    def requirements(self) -> Path:
        """Written last, it marks the pack as whole."""
        return self.folder / "requirements.txt"

    @property
    def names(self) -> Path:
        return self.folder / "made-for.txt"

    def made_for(self) -> list[str]:
        """These are names from data/offline.json, in the order in which they were asked for."""
        return self.names.read_text().splitlines() if self.names.exists() else []

    @property
    def wheels(self) -> Path:
        return self.folder / "wheels"

    @property
    def releases(self) -> Path:
        return self.folder / "releases"

    @property
    def published(self) -> Path:
        return self.releases / "published.txt"

    def release(self, version: str) -> Path | None:
        """The release that is installed from the pack is among its wheels."""
        name = f"deepspeed-{version}[-+]*.whl"
        return next(chain(self.releases.glob(name), self.wheels.glob(name)), None)

    def weights(self, model: str) -> Path:
        return self.folder / "weights" / f"{model}.safetensors"

    def model(self, repository: str) -> Path:
        return self.folder / "models" / repository.replace("/", "--")


def pack_in_use() -> Pack | None:
    """From the environment, so that a notebook need not know."""
    if not (given := os.environ.get(VARIABLE)):
        return None
    pack = Pack(Path(given).expanduser().absolute())
    if not (pack.python.is_file() and pack.requirements.is_file()):
        raise BadInput(f"{VARIABLE} names {given}, which is not a folder that `dsrepro pack` has finished.")
    return pack
