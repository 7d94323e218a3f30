"""Where stored runs, downloads and compiled kernels are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from dsrepro.errors import BadInput


def cache_root() -> Path:
    return Path(os.environ.get("DSREPRO_CACHE") or user_cache_path("dsrepro")).expanduser().absolute()


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"Cannot use {cache_root()} as the cache: {error.strerror}. Set DSREPRO_CACHE to another folder."
        ) from None
    return folder
