"""Locking, writing and searching files. Ranks import this too, so it needs no other package."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

# MERGED: (was files.py) Locking, writing and searching files. Ranks import this too, so it needs no other
# MERGED: package.


@contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Locks a file, or a folder itself, until the block or the process ends.

    Gives False on a file system without locks. Raises BlockingIOError if it is held and `wait` is off.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield lock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    finally:
        os.close(descriptor)


def lock(descriptor: int, how: int) -> bool:
    """`flock`, which gives False on a file system without locks."""
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextmanager
def written_whole(path: Path, only_writer: bool = False) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` whole or not at all.

    An `only_writer` always gets the same one, so that what a killed attempt left is written over.
    """
    partial = Path(f"{path}.partial") if only_writer else path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with written_whole(path) as partial:
        partial.write_text(json.dumps(content))


def holds(path: Path, text: str) -> bool:
    return path.is_file() and text.encode() in path.read_bytes()


# MERGED: (was digests.py) Content hashes of values, files and folders.


SOURCES = (".py", ".cpp", ".cu", ".cuh", ".h")


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_path(path: Path, suffixes: tuple[str, ...] = ("",)) -> str:
    """The hash of a file, or of the names and contents of the files under a folder."""
    if not path.is_dir():
        return of_file(path)
    # Plain strings: with pathlib this takes a tenth of a second for DeepSpeed, before every run.
    files = (
        f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names if name.endswith(suffixes)
    )
    start = len(str(path)) + 1
    return of_value({file[start:]: of_file(file) for file in files if os.path.isfile(file)})  # noqa: PTH113


def of_file(path: Path | str, algorithm: str = "sha256") -> str:
    status = os.stat(path)  # noqa: PTH116
    return _hash_once(str(path), algorithm, status.st_size, status.st_ctime_ns, status.st_ino, status.st_dev)


@lru_cache(maxsize=100_000)
def _hash_once(path: str, algorithm: str, *state: int) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with Path(path).open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
