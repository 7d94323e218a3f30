"""Finished runs, as one JSON file each, under a key that covers what can change the result."""

import json
import os
import site
import sys
import sysconfig
from dataclasses import asdict
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from dsrepro import digests
from dsrepro.cache import cache_folder
from dsrepro.job import Job
from dsrepro.launch.environment import PACKAGE, Environment

FORMAT = 1
RankResults = list[dict[str, Any]]


def key_of(jobs: list[Job], environment: Environment, **more: Any) -> str:
    # A file counts by what is in it, not by where it is.
    described = [
        asdict(job) | {"files": {name: digests.of_path(Path(path)) for name, path in job.files.items()}}
        for job in jobs
    ]
    return digests.of_value({"jobs": described, "environment": environment.identity, **more})


def load(key: str) -> list[RankResults] | None:
    """The results under `key`, unless they are missing, damaged, or made from files that have changed."""
    try:
        entry = json.loads(_path(key).read_text())
        if entry["format"] != FORMAT or entry["checksum"] != digests.of_value(entry["results"]):
            return None
        unchanged = all(_signature(path) == signature for path, signature in entry["inputs"].items())
        return entry["results"] if unchanged else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def save(key: str, jobs: list[Job], results: list[RankResults], started: float) -> None:
    read = {path for ranks in results for rank in ranks for path in rank.pop("inputs")}
    named = [path for job in jobs for path in job.files.values()]
    inputs = {_stored_name(path) for path in read if not _is_covered(path, named)} - {None}
    if any(_changed_since(Path(path), started) for path in [*inputs, *named] if path):
        return  # Which version the ranks saw is unknown.
    entry = {
        "format": FORMAT,
        "checksum": digests.of_value(results),
        "inputs": {path: _signature(path) for path in inputs if path},
        "jobs": [asdict(job) for job in jobs],
        "results": results,
    }
    with NamedTemporaryFile("w", dir=cache_folder("runs"), suffix=".partial", delete=False) as stream:
        json.dump(entry, stream)
    Path(stream.name).replace(_path(key))


def _path(key: str) -> Path:
    return cache_folder("runs") / f"{key}.json"


def _is_covered(path: str, named: list[str]) -> bool:
    """Whether the key already covers this file, or it is the system's or a by-product of running."""
    if _installed_package(path):
        return False
    by_products = [str(cache_folder("kernels")), str(cache_folder("scratch"))]
    system = ["/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", sysconfig.get_path("stdlib")]
    folders = [*named, *by_products, *system, str(PACKAGE), str(Path(sys.executable).parent)]
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _installed_package(path: str) -> str | None:
    for folder in [*site.getsitepackages(), site.getusersitepackages()]:
        if path.startswith(folder + os.sep):
            return str(Path(folder, Path(path).relative_to(folder).parts[0]))
    return None


def _stored_name(path: str) -> str | None:
    """An installed package stands for all its files. Files here are relative, as code would name them."""
    if package := _installed_package(path):
        return package
    if not Path(path).exists():
        return None
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def _signature(name: str) -> str:
    path = Path(name)
    if _installed_package(name):
        marker = path / "__init__.py" if path.is_dir() else path
        return str(marker.stat().st_mtime_ns) if marker.exists() else ""
    if path.is_dir():
        return digests.of_value(sorted(each.name for each in path.iterdir() if each.name != "__pycache__"))
    return digests.of_file(path) if path.is_file() else ""


def _changed_since(path: Path, started: float) -> bool:
    return path.is_file() and path.stat().st_mtime > started
