"""Fills a pack. Run again on the same folder, it keeps the releases that it has built."""

import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from dsrepro.downloads import MODEL_FILES, pretrained, resnet_weights
from dsrepro.experiments.searching import releases_between
from dsrepro.launch.machine import interpreter
from dsrepro.launch.releases import index
from dsrepro.launch.releases.index import NotInstalled, pip
from dsrepro.launch.releases.install import build_with_pip, side_by_side
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, unknown, writing_to
from dsrepro.system.files import written_whole
from dsrepro.system.folders import VARIABLE, Pack, folders_named, pack_in_use

# MERGED: (was needs.py) What each quick report and the GPU tests fetch, as `data/offline.json` lists it.


class Needs(BaseModel):
    model_config = ConfigDict(extra="forbid")
    releases: list[str] = []
    """Versions, and ranges such as `0.12.6..0.16.2`, any part of which a search may visit."""
    weights: list[str] = []
    models: list[str] = []
    """These are names on huggingface.co."""

    def versions(self) -> list[str]:
        ranges = [entry.partition("..") for entry in self.releases]
        found = [version for first, _, last in ranges for version in releases_between(first, last or first)]
        return list(dict.fromkeys(found))


def needs_of(names: Sequence[str]) -> Needs:
    """Of all that are listed, if there are no names."""
    listed = _listed()
    for name in names:
        if name not in listed:
            raise unknown("name in data/offline.json:", name, listed)
    chosen = [listed[name] for name in names or listed]
    return Needs(
        releases=[entry for each in chosen for entry in each.releases],
        weights=[model for each in chosen for model in each.weights],
        models=[model for each in chosen for model in each.models],
    )


def all_names() -> list[str]:
    return list(_listed())


def _listed() -> dict[str, Needs]:
    listed: dict[str, Needs] = {}
    for folder in reversed(folders_named("data")):
        if (path := folder / "offline.json").is_file():
            try:
                listed |= TypeAdapter(dict[str, Needs]).validate_json(path.read_bytes())
            except ValidationError as error:
                first = error.errors()[0]
                place = "".join(f", {part}" for part in first["loc"])
                raise BadInput(f"{path}{place}: {first['msg']}.") from None
    return listed


# MERGED: (was wheels.py) Downloads the wheels that a stock torch environment lacks, for another machine's
# MERGED: Python.


STOCK = (
    *("torch", "torchvision", "transformers", "huggingface-hub", "safetensors"),
    *("numpy", "scipy", "pandas", "matplotlib", "pillow", "scikit-learn"),
)
_ONLY_FOR_EDITING = ("jupyterlab", "ipywidgets")
_FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis")
_FOR_INSTALLING = ("pip", "hatchling", "editables")
# torch's own wheels need glibc 2.28, so the machine has at least that.
_PLATFORMS = ("manylinux2014", "manylinux2010", "manylinux1", *(f"manylinux_2_{n}" for n in range(5, 29)))


def requirements() -> list[str]:
    """What the reports and the tests need installed."""
    declared = metadata.requires("dsrepro") or []
    own = [line for line in declared if Requirement(line).name not in _ONLY_FOR_EDITING]
    return [*own, *_FOR_TESTS]


def download_wheels(folder: Path, python: str, stock: Collection[str]) -> None:
    """Adds to the wheels in `folder`.

    Dependencies are followed here, as pip would fetch torch, and judge markers by the Python that runs it.
    """
    target = ["--python-version", python, *(f"--platform={name}_{platform.machine()}" for name in _PLATFORMS)]
    asked = {*stock, *(canonicalize_name(wheel.name) for wheel in _wheels_in(folder))}
    while wanted := {name: each for name, each in _required(folder, python).items() if name not in asked}:
        pins = [_as_installed_here(requirement, python) for requirement in wanted.values()]
        pip("download", "--no-deps", "--only-binary=:all:", *target, *pins, cwd=folder)
        asked |= wanted.keys()


def _wheels_in(folder: Path) -> Iterable[metadata.Distribution]:
    return metadata.distributions(path=list(map(str, folder.glob("*.whl"))))


def _required(folder: Path, python: str) -> dict[str, Requirement]:
    """By dsrepro, and by the wheels that are there so far."""
    requires = {canonicalize_name(wheel.name): wheel.requires or [] for wheel in _wheels_in(folder)}
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    waiting = list(map(Requirement, [*requirements(), *_FOR_INSTALLING]))
    found: dict[str, Requirement] = {}
    followed = set()
    while waiting:
        name = canonicalize_name((requirement := waiting.pop()).name)
        found.setdefault(name, Requirement(name)).specifier &= requirement.specifier
        for extra in {"", *requirement.extras}:
            if (name, extra) not in followed:
                followed.add((name, extra))
                for each in map(Requirement, requires.get(name, [])):
                    if not each.marker or each.marker.evaluate(machine | {"extra": extra}):
                        waiting.append(each)
    return found


def _as_installed_here(requirement: Requirement, python: str) -> str:
    """These versions are known to work together. pip's own may be too old for the other Python."""
    version = interpreter.version(requirement.name)
    if version and version in requirement.specifier and requirement.name != "pip":
        pythons = metadata.metadata(requirement.name).json.get("requires_python", "")
        if python in SpecifierSet(str(pythons)):
            return f"{requirement.name}=={version}"
    return str(requirement)


# MERGED: (was gather.py) Fills a pack. Run again on the same folder, it keeps the releases that it has
# MERGED: built.


OLDEST_PYTHON = Version("3.11")


def gather(folder: Path, names: Sequence[str], python: str, also: Sequence[str]) -> None:
    """`also` names stock packages that the other machine lacks."""
    _check_python(python)
    stock = _stock_without(also)
    if pack_in_use():
        raise BadInput(f"A pack is made from the network, which is not used while {VARIABLE} is set.")
    if not (installed := interpreter.version("deepspeed")):
        raise BadInput("A pack holds the DeepSpeed release that is installed here, and there is none.")
    needs, installed = needs_of(names), Version(installed).base_version
    published, versions = index.published(installed), needs.versions()
    weights = {model: resnet_weights(model) for model in needs.weights}
    models = {repository: pretrained(repository) for repository in needs.models}
    pack = _begin(folder.expanduser().absolute(), python)
    with writing_to(folder):
        pack.published.write_text("\n".join(published))
        for model, path in weights.items():
            pack.weights(model).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, pack.weights(model))
        for repository, path in models.items():
            _copy_model(path, pack.model(repository))
        pack.names.write_text("\n".join(dict.fromkeys(names or all_names())))
        shutil.move(_release_wheel(pack, installed), pack.wheels)
        print(f"Downloading wheels for Python {python}.", file=sys.stderr, flush=True)
        try:
            download_wheels(pack.wheels, python, stock)
        except NotInstalled as error:
            raise NotInstalled(f"The wheels for Python {python} could not be fetched. {error}") from None
        side_by_side(lambda version: _release_wheel(pack, version), versions)
        pack.requirements.write_text("\n".join(requirements()) + "\n")


def _check_python(python: str) -> None:
    if not re.fullmatch(r"3\.[1-9][0-9]", python) or Version(python) < OLDEST_PYTHON:
        raise BadInput(f"The Python version is one such as 3.12, from {OLDEST_PYTHON}, not {python!r:.80}.")


def _stock_without(also: Sequence[str]) -> set[str]:
    optional = [name for name in STOCK if not name.startswith("torch")]
    for name in also:
        if canonicalize_name(name) not in optional:
            raise unknown("package for --also", name, optional)
    return set(STOCK) - set(map(canonicalize_name, also))


def _begin(folder: Path, python: str) -> Pack:
    pack = Pack(folder)
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if not pack.python.exists() and any(folder.iterdir()):
                raise BadInput(f"{folder} holds other files. Give a new folder, or an earlier pack.")
            pack.requirements.unlink(missing_ok=True)
            pack.python.write_text(python)
            shutil.rmtree(pack.wheels, ignore_errors=True)
            pack.wheels.mkdir()
            pack.releases.mkdir(exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot write a pack to {folder}: {error.strerror}.") from None
    return pack


def _copy_model(source: Path, target: Path) -> None:
    """The hub's cache may hold the weights in several formats, and a pack needs one."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    weights = "*.safetensors" if any(source.glob("*.safetensors")) else "*.bin"
    for pattern in (*MODEL_FILES, weights):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def _release_wheel(pack: Pack, version: str) -> Path:
    """A wheel holds the release's source, and spares the other machine its setup.py."""
    if earlier := pack.release(version):
        return earlier
    print(f"Packing DeepSpeed {version}.", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as work:
        try:
            build_with_pip(["wheel", f"deepspeed=={version}"], Path(work), {})
        except NotInstalled as error:
            raise NotInstalled(f"DeepSpeed {version} could not be packed. {error}") from None
        (built,) = Path(work).glob("*.whl")
        with written_whole(pack.releases / built.name, only_writer=True) as partial:
            shutil.copyfile(built, partial)
    return pack.releases / built.name
