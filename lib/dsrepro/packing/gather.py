"""What does a machine with no network need, and how does it get into a pack?

`dsrepro pack` calls `gather`. That looks up in `data/offline.json` which DeepSpeed releases and weights the
chosen reports and tests use, and copies or builds those. It also downloads the wheels that a stock torch
environment lacks, for the other machine's Python. Run again on the same folder, it keeps the releases that it
has built. `system/folders.py` says where each thing goes.
"""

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
from dsrepro.system.folders import PACK_VARIABLE, Pack, folders_named, pack_in_use

_OLDEST_PYTHON = Version("3.11")
# The other machine is taken to have these, so neither they nor what they require is packed.
STOCK = (
    *("torch", "torchvision", "transformers", "huggingface-hub", "safetensors"),
    *("numpy", "scipy", "pandas", "matplotlib", "pillow", "scikit-learn"),
)
_ONLY_FOR_EDITING = ("jupyterlab", "ipywidgets")
_FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis")
_FOR_INSTALLING = ("pip", "hatchling", "editables")
# torch's own wheels need glibc 2.28, so the machine has at least that.
_PLATFORMS = ("manylinux2014", "manylinux2010", "manylinux1", *(f"manylinux_2_{n}" for n in range(5, 29)))


class Needs(BaseModel):
    """What one quick report, or the GPU tests, would fetch. It is an entry of `data/offline.json`."""

    model_config = ConfigDict(extra="forbid")
    releases: list[str] = []
    """Versions, and ranges such as `0.12.6..0.16.2`, any part of which a search may visit."""
    weights: list[str] = []
    models: list[str] = []
    """These are names on huggingface.co."""

    def versions(self) -> list[str]:
        """Each release once, with the ranges spelled out."""
        versions: list[str] = []
        for entry in self.releases:
            first, _, last = entry.partition("..")
            versions += releases_between(first, last or first)
        return list(dict.fromkeys(versions))


def gather(folder: Path, names: Sequence[str], python: str, also: Sequence[str]) -> None:
    """Fills `folder` for the reports and tests in `names`, or for all of them if there are none.

    `python` is the other machine's version, and `also` names the stock packages that it lacks.
    """
    _check_python(python)
    stock = _stock_without(also)
    if pack_in_use():
        raise BadInput(f"A pack is made from the network, which is not used while {PACK_VARIABLE} is set.")
    installed = interpreter.version("deepspeed")
    if not installed:
        raise BadInput("A pack holds the DeepSpeed release that is installed here, and there is none.")

    # These can fail on a wrong name or a download, so they come before an earlier pack is touched.
    needs = needs_of(names)
    installed = Version(installed).base_version
    published = index.published(installed)
    versions = needs.versions()
    weights = {model: resnet_weights(model) for model in needs.weights}
    models = {repository: pretrained(repository) for repository in needs.models}

    pack = _start_pack(folder.expanduser().absolute(), python)
    with writing_to(folder):
        pack.published.write_text("\n".join(published))
        for model, path in weights.items():
            pack.weights(model).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, pack.weights(model))
        for repository, path in models.items():
            _copy_model(path, pack.model(repository))
        pack.names.write_text("\n".join(dict.fromkeys(names or _needs_by_name())))
        # With this release among the wheels, what it requires is downloaded too.
        shutil.move(_release_wheel(pack, installed), pack.wheels)
        print(f"Downloading wheels for Python {python}.", file=sys.stderr, flush=True)
        try:
            _download_wheels(pack.wheels, python, stock)
        except NotInstalled as error:
            raise NotInstalled(f"The wheels for Python {python} could not be fetched. {error}") from None
        side_by_side(lambda version: _release_wheel(pack, version), versions)
        # This comes last, since it marks the pack as whole.
        pack.requirements.write_text("\n".join(requirements()) + "\n")


def _check_python(python: str) -> None:
    if not re.fullmatch(r"3\.[1-9][0-9]", python) or Version(python) < _OLDEST_PYTHON:
        raise BadInput(f"The Python version is one such as 3.12, from {_OLDEST_PYTHON}, not {python!r:.80}.")


def _stock_without(also: Sequence[str]) -> set[str]:
    optional = [name for name in STOCK if not name.startswith("torch")]
    for name in also:
        if canonicalize_name(name) not in optional:
            raise unknown("package for --also", name, optional)
    return set(STOCK) - set(map(canonicalize_name, also))


def _start_pack(folder: Path, python: str) -> Pack:
    """Marks the folder as an unfinished pack, and clears its wheels, which may be for another Python."""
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
    """Copies the weights in one format only, although the hub's cache may hold several."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    weights = "*.safetensors" if any(source.glob("*.safetensors")) else "*.bin"
    for pattern in (*MODEL_FILES, weights):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def _release_wheel(pack: Pack, version: str) -> Path:
    """Builds a release's wheel unless the pack has it. A wheel spares the other machine its setup.py."""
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


def needs_of(names: Sequence[str]) -> Needs:
    """What those reports and tests need together. With no names, it is what all of them need."""
    listed = _needs_by_name()
    for name in names:
        if name not in listed:
            raise unknown("name in data/offline.json:", name, listed)
    chosen = [listed[name] for name in names or listed]
    return Needs(
        releases=[entry for needs in chosen for entry in needs.releases],
        weights=[model for needs in chosen for model in needs.weights],
        models=[model for needs in chosen for model in needs.models],
    )


def _needs_by_name() -> dict[str, Needs]:
    """Reads `data/offline.json`. The user's own file is read last, so its entries override ours."""
    listed: dict[str, Needs] = {}
    for folder in reversed(folders_named("data")):
        path = folder / "offline.json"
        if not path.is_file():
            continue
        try:
            listed |= TypeAdapter(dict[str, Needs]).validate_json(path.read_bytes())
        except ValidationError as error:
            first_error = error.errors()[0]
            location = "".join(f", {part}" for part in first_error["loc"])
            raise BadInput(f"{path}{location}: {first_error['msg']}.") from None
    return listed


def requirements() -> list[str]:
    """What the reports and the tests need installed."""
    declared = metadata.requires("dsrepro") or []
    for_reports = [line for line in declared if Requirement(line).name not in _ONLY_FOR_EDITING]
    return [*for_reports, *_FOR_TESTS]


def _download_wheels(folder: Path, python: str, stock: Collection[str]) -> None:
    """Adds to the wheels in `folder` until all that they and dsrepro require is there or in `stock`.

    Dependencies are followed here and not by pip, which would fetch torch, and would judge environment
    markers by the Python that runs it.
    """
    platforms = [f"--platform={name}_{platform.machine()}" for name in _PLATFORMS]
    target = ["--python-version", python, *platforms]
    provided = {*stock, *(canonicalize_name(wheel.name) for wheel in _wheels_in(folder))}
    # Each round's wheels tell what the next round needs.
    while True:
        required = _requirements_so_far(folder, python)
        missing = {name: requirement for name, requirement in required.items() if name not in provided}
        if not missing:
            return
        pins = [_pin_to_local_version(requirement, python) for requirement in missing.values()]
        pip("download", "--no-deps", "--only-binary=:all:", *target, *pins, cwd=folder)
        provided |= missing.keys()


def _wheels_in(folder: Path) -> Iterable[metadata.Distribution]:
    return metadata.distributions(path=list(map(str, folder.glob("*.whl"))))


def _requirements_so_far(folder: Path, python: str) -> dict[str, Requirement]:
    """What dsrepro requires, directly or through the wheels in `folder`, with all limits on each package."""
    dependencies = {canonicalize_name(wheel.name): wheel.requires or [] for wheel in _wheels_in(folder)}
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    waiting = list(map(Requirement, [*requirements(), *_FOR_INSTALLING]))
    combined: dict[str, Requirement] = {}
    followed = set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        combined.setdefault(name, Requirement(name))
        combined[name].specifier &= requirement.specifier
        # The empty extra stands for what the package always requires.
        for extra in {"", *requirement.extras}:
            if (name, extra) in followed:
                continue
            followed.add((name, extra))
            for dependency in map(Requirement, dependencies.get(name, [])):
                if not dependency.marker or dependency.marker.evaluate(machine | {"extra": extra}):
                    waiting.append(dependency)
    return combined


def _pin_to_local_version(requirement: Requirement, python: str) -> str:
    """Asks for the version that is installed here if it suits, since those are known to work together.

    pip is never pinned, as the one here may be too old for the other Python.
    """
    version = interpreter.version(requirement.name)
    if version and version in requirement.specifier and requirement.name != "pip":
        pythons = metadata.metadata(requirement.name).json.get("requires_python", "")
        if python in SpecifierSet(str(pythons)):
            return f"{requirement.name}=={version}"
    return str(requirement)
