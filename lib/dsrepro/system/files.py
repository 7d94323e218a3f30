"""Locks files, writes them so that no reader sees half of one, and hashes their contents.

The hashes go into the keys under which runs are stored, so that a run is reused only while its code and its
inputs are the same. Ranks import this module too, so it needs only the standard library.
"""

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

# These are the suffixes of the files that count as code when a package is hashed.
SOURCE_SUFFIXES = (".py", ".cpp", ".cu", ".cuh", ".h")


@contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Locks a file, or a folder itself, until the block or the process ends.

    Gives False on a file system without locks. Raises BlockingIOError if it is held and `wait` is off.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    flags = os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o666)
    try:
        yield lock(descriptor, operation)
    finally:
        os.close(descriptor)


def lock(descriptor: int, how: int) -> bool:
    """Calls `flock`, and returns False in place of an error on a file system without locks."""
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

    A caller that is the `only_writer` always gets the same temporary path, so that what a killed attempt left
    is written over. Otherwise the path is unique, and the last writer to finish wins.
    """
    partial = Path(f"{path}.partial") if only_writer else path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Writes the file whole, so that a process that is waiting for it never reads a part."""
    with written_whole(path) as partial:
        partial.write_text(json.dumps(content))


def file_contains(path: Path, text: str) -> bool:
    """Whether the file exists and contains `text`. This can tell what a library does without importing it."""
    return path.is_file() and text.encode() in path.read_bytes()


def hash_of_value(value: Any) -> str:
    """The SHA-256 of a value that JSON can hold. The order of a dict's keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_of_path(path: Path, suffixes: tuple[str, ...] = ("",)) -> str:
    """The hash of a file, or of the names and contents of the files under a folder."""
    if not path.is_dir():
        return hash_of_file(path)
    # The paths are plain strings. With pathlib this takes a tenth of a second for DeepSpeed, before each run.
    prefix_length = len(str(path)) + 1
    hashes = {}
    for folder, _, names in os.walk(path):
        for name in names:
            file = f"{folder}/{name}"
            if name.endswith(suffixes) and os.path.isfile(file):  # noqa: PTH113
                hashes[file[prefix_length:]] = hash_of_file(file)
    return hash_of_value(hashes)


def hash_of_file(path: Path | str, algorithm: str = "sha256") -> str:
    """The hash of a file's contents. The file is read again only if it has changed."""
    status = os.stat(path)  # noqa: PTH116
    return _hash_once(str(path), algorithm, status.st_size, status.st_ctime_ns, status.st_ino, status.st_dev)


@lru_cache(maxsize=100_000)
def _hash_once(path: str, algorithm: str, *file_status: int) -> str:
    """`file_status` is there only to be part of the key of `lru_cache`."""
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with Path(path).open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
