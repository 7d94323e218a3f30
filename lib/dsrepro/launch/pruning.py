"""What does the cache hold, and what may be removed from it?

`entries` lists the stored runs, releases, kernels, downloads and scratch folders, each with its size and age.
`prune` removes what is damaged or unfinished and, if asked, what is old. `dsrepro cache` calls both.
"""

import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from dsrepro.launch.machine.machine_lock import machine
from dsrepro.launch.store import DamagedRun, stored
from dsrepro.system.cache import cache_root
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.record import Record

# The cache may be a folder that holds other things too, so only names of these forms are ours.
KINDS = {
    "runs": r"[0-9a-f]{64}\.(json|[0-9a-f]{32})",
    "releases": r"\d+\.\d+\.\d+|(local|git|packages)\.[0-9a-f]{12}",
    "kernels": r".+-(cpu|cuda)-[0-9a-f]{12}",
    "downloads": r"resnet\d+\.safetensors|256_ObjectCategories\.tar|dataset\.zip",
    "images": r"[0-9a-f]{24}",
    "forms": r"(funsd|generated)-[0-9a-f]{12}",
    "scratch": r"(jobs|edit)-\w{8}",
}
_UNFINISHED = r"\.partial|\.unfinished-\w+"
DAY = 86_400


@dataclass(frozen=True)
class CacheEntry:
    """One file or folder in the cache. `kind` is a key of `KINDS`."""

    kind: str
    path: Path
    bytes: int
    days: float
    """This is the time since it was last used."""
    about: str
    leftover: bool
    """It is damaged, or was never finished."""


def entries(kinds: Sequence[str] = ()) -> Iterator[CacheEntry]:
    """What the cache holds of these kinds, or of all kinds if none is named."""
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("kind of entry", kind, KINDS)
    for kind in dict.fromkeys(kinds or KINDS):
        for path in sorted((cache_root() / kind).glob("*")):
            if re.fullmatch(f"({KINDS[kind]})({_UNFINISHED})?", path.name):
                with suppress(FileNotFoundError):
                    yield _inspect_entry(kind, path)


def prune(kinds: Sequence[str] = (), older_than: float | None = None) -> list[CacheEntry]:
    """Removes leftovers and, given a number of days, whatever is older. Gives what it removed."""
    if older_than is not None and not older_than >= 0:
        raise BadInput(f"The age is a number of days from 0, not {older_than}.")
    removed = []
    # Having the machine to ourselves means that no run is using what is removed.
    with machine(alone=True):
        for entry in entries(kinds):
            if entry.leftover or (older_than is not None and entry.days >= older_than):
                name = entry.path.name.partition(".unfinished")[0].removesuffix(".partial")
                lock = entry.path.with_name(f"{name}.lock")
                # What another process is making is not left over.
                with suppress(Timeout), FileLock(lock, timeout=0) if lock.exists() else nullcontext():
                    _remove(entry.path, name)
                    removed.append(entry)
    return removed


def _remove(path: Path, name: str) -> None:
    if path.is_dir() and not path.is_symlink():
        # It is renamed first, so that half a folder is never taken for a whole one.
        shutil.rmtree(path.rename(path.with_name(f"{name}.unfinished-{uuid.uuid4().hex}")))
    else:
        path.unlink()


def _inspect_entry(kind: str, path: Path) -> CacheEntry:
    members = [path, *path.rglob("*")] if path.is_dir() else [path]
    leftover = ".unfinished" in path.name or path.suffix == ".partial"
    about = "unfinished" if leftover else ""
    if kind == "runs" and not leftover:
        try:
            about = "; ".join(dict.fromkeys(map(_summary, stored(path))))
        except DamagedRun:
            about = "damaged"
            leftover = True
        except BadInput:
            about = "from a later version of dsrepro"
    # A download is read for its checksum at each use. The rest are marked.
    status = path.lstat()
    used = max(status.st_mtime, status.st_atime) if kind == "downloads" else status.st_mtime
    days = max(0, time.time() - used) / DAY
    return CacheEntry(kind, path, sum(member.lstat().st_size for member in members), days, about, leftover)


def _summary(record: Record) -> str:
    run = record.run
    version = record.provenance.get("deepspeed")
    engine = f"{run.engine} {version}" if version else run.engine
    return f"{run.workload}, {engine}, {run.ranks} rank(s), {run.steps} step(s), seed {run.seed}"
