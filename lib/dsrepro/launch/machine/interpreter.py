"""What does a Python interpreter have installed?

`describe` answers for this interpreter directly. For another, it pipes this file into that Python, which
prints its own `describe_own` as JSON. The top of the file may therefore import only the standard library, and
must work in a Python that is too old for the ranks.
"""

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
    """What an interpreter says of itself."""

    # Some types are quoted, so that a Python that is too old can still say so.
    executable: str
    python: str
    versions: "dict[str, str | None]"
    deepspeed: "str | None"
    """This is the package's folder."""
    packages: str
    """This hash changes when any package is installed or removed, or when one of EDITED is edited."""


def describe(python: "str | None") -> Interpreter:
    """Describes `python`, or this interpreter if that is None, and refuses one that cannot run ranks."""
    from dsrepro.system.errors import BadInput

    if python is None:
        return describe_own()
    try:
        # It goes through standard input, as a script's own folder would come first on the import path.
        with open(__file__, "rb") as script:  # noqa: PTH123
            ran = subprocess.run(
                [python, "-"], stdin=script, capture_output=True, cwd=os.sep, timeout=60, check=False
            )
        facts = json.loads(ran.stdout.splitlines()[-1])
        major_and_minor = tuple(int(part) for part in facts["python"].split(".")[:2])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, KeyError, TypeError):
        raise BadInput(
            f"{python} does not run as Python 3.10 or newer. Give an environment's bin/python."
        ) from None
    if major_and_minor < OLDEST:
        raise BadInput(f"{python} is Python {facts['python']}, and ranks need 3.10 or newer.")
    if not facts["versions"]["torch"]:
        raise BadInput(f"{python} has no torch. Install the reporter's packages there first.")
    return facts


def describe_own() -> Interpreter:
    """Describes the interpreter that is running, without importing any of its packages."""
    # Installing a package changes its folder's time.
    state = tuple((folder, os.stat(folder).st_mtime_ns) for folder in sys.path if os.path.isdir(folder))  # noqa: PTH112, PTH116
    spec = util.find_spec("deepspeed")
    # A plain folder named deepspeed gives a spec too, but one with no origin.
    folders = spec.submodule_search_locations if spec and spec.origin else None
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "versions": _versions(state),
        "deepspeed": folders[0] if folders else None,
        "packages": _hash_of_packages(),
    }


def version(package: str) -> "str | None":
    """The installed version of a package, or None if it is missing."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@lru_cache(maxsize=1)
def _versions(import_path_state: tuple) -> dict:
    """The argument is only the key of the cache."""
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


if __name__ == "__main__":
    print(json.dumps(describe_own()))
