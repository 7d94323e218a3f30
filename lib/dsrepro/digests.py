"""Content hashes of values, files and folders."""

import hashlib
import json
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_path(path: Path, suffixes: Collection[str] | None = None) -> str:
    """The hash of a file, or of the names and contents of the files under a folder."""
    if not path.is_dir():
        return of_file(path)
    files = (each for each in path.rglob("*") if suffixes is None or each.suffix in suffixes)
    return of_value({str(each.relative_to(path)): of_file(each) for each in files if each.is_file()})


def of_file(path: Path, algorithm: str = "sha256") -> str:
    status = path.stat()
    return _hash_once(path.absolute(), algorithm, status.st_size, status.st_ctime_ns, status.st_ino)


@lru_cache(maxsize=100_000)
def _hash_once(path: Path, algorithm: str, *state: int) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
