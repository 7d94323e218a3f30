"""Where are stored runs, releases, downloads and compiled kernels kept?

The cache has one folder for each kind of thing. Several commands may use it at once, and any may be killed,
so `made_once` builds an entry under a lock and gives it its name only when it is whole. `launch/pruning.py`
lists and prunes the entries.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from dsrepro.system.errors import BadInput, writing_to


def cache_root() -> Path:
    """The folder that DSREPRO_CACHE names, or else the user's usual cache. It may not exist yet."""
    folder = os.environ.get("DSREPRO_CACHE") or user_cache_path("dsrepro")
    return Path(folder).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """The cache's folder for one kind of entry, which is made if it is missing."""
    folder = cache_root() / name
    try:
        with writing_to(cache_root()):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"Cannot use {cache_root()} as the cache: {error.strerror}. Set DSREPRO_CACHE to another folder."
        ) from None
    return folder


def made_once(
    target: Path, make: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.exists
) -> Path:
    """Returns the folder `target`, which `make` builds unless it is already there.

    `make` creates and fills a folder at the path that it is given. That becomes `target` whole or not at all.
    """
    if not is_whole(target):
        with writing_to(target.parent), FileLock(f"{target}.lock"):
            # Another process may have made it while this one waited for the lock.
            if not is_whole(target):
                _make_anew(target, make)
    mark_used(target)
    return target


def _make_anew(target: Path, make: Callable[[Path], None]) -> None:
    """Clears what a killed attempt left, builds beside `target`, and renames the result into place."""
    unfinished_prefix = f"{target.name}.unfinished-"
    for leftover in [target, *target.parent.glob(f"{unfinished_prefix}*")]:
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=unfinished_prefix) as work:
        built = Path(work, "whole")
        make(built)
        built.replace(target)


def mark_used(path: Path) -> None:
    """Sets the modification time, by which `dsrepro cache prune --older-than` tells what is in use."""
    with suppress(OSError):
        os.utime(path)
