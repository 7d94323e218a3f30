"""Downloads the wheels that a stock torch environment lacks, for another machine's Python."""

import platform
from collections.abc import Collection, Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dsrepro.launch.machine import interpreter
from dsrepro.launch.releases.pip import pip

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
