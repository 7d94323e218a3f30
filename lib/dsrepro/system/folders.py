"""Where are the notebooks and their data, and where is each thing in a pack?

Notebooks and data are looked for in the user's working folder, and then among those that came with dsrepro.
A pack is a folder that `dsrepro pack` fills for a machine with no network. While DSREPRO_PACK names one,
releases and weights come only from it. `packing/install.py` imports this module before anything is installed,
so it needs only the standard library.
"""

import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from dsrepro.system.errors import BadInput

_PACKAGE = Path(__file__).parents[1]
NOTEBOOK_PATH_VARIABLE = "JPY_SESSION_NAME"
"""Jupyter's server gives each kernel the path of its notebook."""
PACK_VARIABLE = "DSREPRO_PACK"


def project_folder() -> Path:
    """The folder that holds `notebooks`, `data` and `reports`, even when called from inside `notebooks`."""
    here = Path.cwd()
    if here.name != "notebooks":
        return here
    # A project may itself be called that. JupyterLab, though, starts a kernel in its notebook's folder.
    is_project = (here / "notebooks").is_dir() and NOTEBOOK_PATH_VARIABLE not in os.environ
    return here if is_project else here.parent


def folders_named(name: str) -> list[Path]:
    """The user's folder of that name, followed by the one that came with dsrepro."""
    return [project_folder() / name, shipped_folder(name)]


def shipped_folder(name: str) -> Path:
    """A wheel carries these folders inside the package, and a checkout has them at its root."""
    shipped = _PACKAGE / "shipped"
    root = shipped if shipped.exists() else _PACKAGE.parents[1]
    return root / name


@dataclass(frozen=True)
class Pack:
    """The paths in a pack, on which those who write it and those who read it must agree."""

    folder: Path

    @property
    def python(self) -> Path:
        """This file names the Python that the wheels are for. It is written first, and marks a pack."""
        return self.folder / "for-python.txt"

    @property
    def requirements(self) -> Path:
        """This file lists what to install. It is written last, so it marks the pack as whole."""
        return self.folder / "requirements.txt"

    @property
    def names(self) -> Path:
        return self.folder / "made-for.txt"

    def made_for(self) -> list[str]:
        """The names from data/offline.json that were packed, in the order in which they were asked for."""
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
        """The wheel of a DeepSpeed release. The one that gets installed is kept with the other wheels."""
        name = f"deepspeed-{version}[-+]*.whl"
        return next(chain(self.releases.glob(name), self.wheels.glob(name)), None)

    def weights(self, model: str) -> Path:
        return self.folder / "weights" / f"{model}.safetensors"

    def model(self, repository: str) -> Path:
        return self.folder / "models" / repository.replace("/", "--")


def pack_in_use() -> Pack | None:
    """The pack that DSREPRO_PACK names, if any. It is a variable so that no notebook has to change."""
    given = os.environ.get(PACK_VARIABLE)
    if not given:
        return None
    pack = Pack(Path(given).expanduser().absolute())
    if not (pack.python.is_file() and pack.requirements.is_file()):
        raise BadInput(
            f"{PACK_VARIABLE} names {given}, which is not a folder that `dsrepro pack` has finished."
        )
    return pack
