"""What a Python interpreter has installed. Run as a script, it describes the one that runs it."""

import hashlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import metadata, util
from typing import TypedDict

VERSIONED = ("torch", "deepspeed", "accelerate", "torchvision", "transformers", "numpy", "scikit-learn")
# A maintainer edits these in place, or installs them as editable, and their versions stay the same.
EDITED = ("torch", "accelerate", "torchvision", "transformers", "peft", "safetensors", "numpy")
OLDEST = (3, 10)


class Interpreter(TypedDict):
    # Quoted, so that a Python that is too old can still say so.
    executable: str
    python: str
    versions: "dict[str, str | None]"
    deepspeed: "str | None"
    """The package's folder."""
    packages: str
    """This hash changes when any package is installed or removed, or when one of EDITED is edited."""


def version(package: str) -> "str | None":
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@lru_cache(maxsize=1)
def _versions(import_path_state: tuple) -> dict:
    return {package: version(package) for package in VERSIONED}


def _entries(folder: str) -> "list[os.DirEntry]":
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _code_under(folder: str) -> "Iterator[os.DirEntry]":
    for entry in _entries(folder):
        if entry.name.endswith((".py", ".so")):
            yield entry
        # No run reads these folders, which hold most of the files.
        elif entry.name not in ("__pycache__", "include", "tests") and entry.is_dir(follow_symlinks=False):
            yield from _code_under(entry.path)


def _hash_of_packages() -> str:
    """Files count by their size and time, as reading them all would take seconds before every run."""
    on_the_path = [entry for folder in sys.path for entry in _entries(folder)]
    entries = [entry for entry in on_the_path if entry.name.endswith((".dist-info", ".egg-info", ".pth"))]
    for spec in filter(None, map(util.find_spec, EDITED)):
        for folder in spec.submodule_search_locations or []:
            entries += _code_under(folder)
    stamps = set()
    for entry in entries:
        with suppress(OSError):
            status = entry.stat()
            stamps.add((entry.path, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(sorted(stamps)).encode()).hexdigest()


def describe_own() -> Interpreter:
    # Installing a package changes its folder's time.
    state = tuple((folder, os.stat(folder).st_mtime_ns) for folder in sys.path if os.path.isdir(folder))  # noqa: PTH112, PTH116
    spec = util.find_spec("deepspeed")
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "versions": _versions(state),
        "deepspeed": spec.submodule_search_locations[0]
        if spec and spec.origin and spec.submodule_search_locations
        else None,
        "packages": _hash_of_packages(),
    }


def describe(python: "str | None") -> Interpreter:
    from dsrepro.system.errors import BadInput

    if python is None:
        return describe_own()
    try:
        # Through standard input, as a script's own folder would come first on the import path.
        with open(__file__, "rb") as script:  # noqa: PTH123
            ran = subprocess.run(
                [python, "-"], stdin=script, capture_output=True, cwd=os.sep, timeout=60, check=False
            )
        facts = json.loads(ran.stdout.splitlines()[-1])
        found = tuple(int(part) for part in facts["python"].split(".")[:2])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, KeyError, TypeError):
        raise BadInput(
            f"{python} does not run as Python 3.10 or newer. Give an environment's bin/python."
        ) from None
    if found < OLDEST:
        raise BadInput(f"{python} is Python {facts['python']}, and ranks need 3.10 or newer.")
    if not facts["versions"]["torch"]:
        raise BadInput(f"{python} has no torch. Install the reporter's packages there first.")
    return facts


if __name__ == "__main__":
    print(json.dumps(describe_own()))
