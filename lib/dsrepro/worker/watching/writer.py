"""How a line gets into a rank's file, and which of a script's own words may be in it.

Each line is JSON in a gzip member of its own, and is appended at once. So the file of a rank that is killed
is whole up to its last line. A follower writes to a `Sink`: the `Writer` itself, or one of two adapters in
front of it. The writer also leaves empty files as marks for `watch`, which runs in another process.

People attach recordings to public threads. So names and configs go through `plain_names` and `plain_config`,
at the end of this file, which keep paths, access tokens and samples out.
"""

from __future__ import annotations

import faulthandler
import json
import os
import re
import sys
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from dsrepro.contract.folder import (
    ANOTHER,
    BROKEN,
    PRIVATE,
    START_PREFIX,
    TRAINING_PREFIX,
    fault_file,
    rank_file,
)
from dsrepro.contract.recording import Header, Row

# `watch` ends a command that has taken its steps. A rank that it cannot reach ends itself after this long.
_LONGEST_WAIT_SECONDS = 120
# The line of a step that is not read in detail has fewer bytes than this.
_SHORT_LINE = 1024
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)

# This stands in a config for any value that is not kept.
_OTHER = "other"
_DEEPEST_CONFIG = 8
_MOST_ITEMS = 256
_WORD = re.compile(r"[A-Za-z][\w.]{0,39}", re.ASCII)
_NUMBER = re.compile(r"[\d.]{1,12}(e[+-]?\d{1,3})?")
_KEY_THAT_TAKES_A_WORD = re.compile(r"(\w+_)?(type|dtype|device|op|precision)")
_ACCESS_TOKEN = re.compile(r"(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[\w-]*[A-Z0-9])[\w-]{16,}")


class FileTaken(Exception):
    """Another process has this rank's file, or `watch` has judged it and gone."""


class WorldPlace(NamedTuple):
    """A rank, and how many ranks there are."""

    rank: int
    world_size: int


def place_in_world() -> WorldPlace:
    """A process that has joined no process group counts as the only rank."""
    if dist.is_available() and dist.is_initialized():
        return WorldPlace(dist.get_rank(), dist.get_world_size())
    return WorldPlace(rank=0, world_size=1)


class Sink(Protocol):
    """Where a follower sends the lines about its optimizer."""

    def begin(self, header: Header) -> None: ...

    def write(self, row: Row) -> None: ...


class Writer:
    """Writes this process's lines. With the first, it claims its rank's file by creating it."""

    def __init__(self, start_folder: Path) -> None:
        self._start_folder = start_folder
        self._folder = start_folder.parent / PRIVATE
        self._path: Path | None = None

    def begin(self, header: Header) -> None:
        """Writes the header, and lets `watch` know that this process trains."""
        assert header["script"]
        with suppress(OSError):  # In a container, only the recording's own folder may be writable.
            (self._start_folder / f"{TRAINING_PREFIX}{os.getpid()}").touch()

        # A rank trains only once all nodes have joined, so each node's `watch` has made its folder by then.
        watches = self._start_folder.parent.glob(f"{START_PREFIX}*")
        header["script"]["watches"] = sorted(path.name for path in watches)
        self.write(header)

        # An abort leaves no other trace. A script's own handler must go on printing where it does.
        if not faulthandler.is_enabled():
            descriptor = os.open(self._folder / fault_file(header["rank"]), os.O_WRONLY | os.O_CREAT)
            faulthandler.enable(descriptor, all_threads=False)

    def may_write_as(self, rank: int) -> bool:
        if not self._folder.exists():
            return False
        return self._path is not None or not (self._folder / rank_file(rank)).exists()

    def write(self, row: Row) -> None:
        try:
            self._append(row)
        except FileNotFoundError:
            if self._folder.exists():
                raise
            # `watch` deletes the folder once it has judged it.
            raise FileTaken from None

    def mark_as_broken(self) -> None:
        """A disk that is too full for a line may still take an empty file."""
        _leave_mark(self._folder / BROKEN)

    def wait_to_be_ended(self) -> None:
        """Tells `watch` that this rank has taken its `--steps`, and never returns.

        Exiting at once would let a shell script go on as if training had succeeded.
        """
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        _leave_mark(self._start_folder.parent / ".stopped{}of{}".format(*place_in_world()))
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self._start_folder.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        os._exit(1)

    def _append(self, row: Row) -> None:
        if self._path is None:
            self._path = self._claim_file(row)
        unwritten = _gzip_member(_ENCODER.encode(row).encode() + b"\n")
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        try:
            while unwritten:
                written = os.write(descriptor, unwritten)
                unwritten = unwritten[written:]
        finally:
            os.close(descriptor)

    def _claim_file(self, first_row: Row) -> Path:
        path = self._folder / rank_file(place_in_world().rank)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            if first_row["row"] == "header":
                _leave_mark(self._folder / ANOTHER)
            raise FileTaken from None
        return path


def _leave_mark(path: Path) -> None:
    with suppress(OSError):
        path.touch()


def _gzip_member(line: bytes) -> bytes:
    # Adding 16 to `wbits` asks zlib for gzip's header and trailer.
    if len(line) < _SHORT_LINE:
        # Setting up zlib's usual tables would take longer than compressing.
        packer = zlib.compressobj(level=1, wbits=16 + 9, memLevel=1)
    else:
        # Most of a long line is packed floats, in which a search for repeats finds none.
        packer = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return packer.compress(line) + packer.flush()


class OtherOptimizerWriter:
    """The sink of an optimizer that is not the first. It wraps each line in one that has its number."""

    def __init__(self, writer: Writer, number: int) -> None:
        self._writer = writer
        self._number = number

    def begin(self, header: Header) -> None:
        self.write(header)

    def write(self, row: Row) -> None:
        if row["row"] == "header" or row["row"] == "step" or row["row"] == "unfollowed":
            self._writer.write({"row": "another", "optimizer": self._number, "line": row})


class HeldBackWriter:
    """The sink of a script that has no optimizer. It keeps all lines back until the second step.

    A script may take gradients and change its weights once before it trains, as when it prunes them. If it
    then builds an optimizer, the watcher drops these lines and begins again.
    """

    def __init__(self, writer: Writer) -> None:
        self.steps = 0
        self.is_released = False
        self._writer = writer
        self._rows: list[Row] = []

    def begin(self, header: Header) -> None:
        self.write(header)

    def write(self, row: Row) -> None:
        self._rows.append(row)
        if row["row"] == "step":
            self.steps += 1
        if self.is_released or self.steps > 1:
            self.release()

    def release(self) -> None:
        self.is_released = True
        while self._rows:
            row = self._rows.pop(0)
            if row["row"] == "header":
                self._writer.begin(row)
            else:
                self._writer.write(row)


def plain_config(value: Any, key: str = "", depth: int = 0) -> Any:
    """A copy of a DeepSpeed config without free text.

    Numbers and switches are kept. A word is kept only where DeepSpeed chooses from a list, as for a `dtype`.
    """
    if isinstance(value, Mapping) and depth < _DEEPEST_CONFIG:
        names = [name for name in value if isinstance(name, str) and _is_word(name)]
        return {name: plain_config(value[name], name, depth + 1) for name in names[:_MOST_ITEMS]}
    if isinstance(value, list | tuple) and depth < _DEEPEST_CONFIG:
        return [plain_config(item, key, depth + 1) for item in value[:_MOST_ITEMS]]
    if isinstance(value, str):
        is_choice = value == "auto" or (_KEY_THAT_TAKES_A_WORD.fullmatch(key) and _is_word(value))
        return value if is_choice or _NUMBER.fullmatch(value) else _OTHER
    return value if value is None or isinstance(value, bool | int | float) else _OTHER


def plain_names(names: Iterable[str]) -> list[str]:
    """Keeps ordinary names of tensors and modules. One that a script made of other text gets a number."""
    return [name if _is_plain_name(name) else f"unnamed{number}" for number, name in enumerate(names)]


def plain_name(name: str) -> str:
    """The same as `plain_names`, for a name that stands alone."""
    return plain_names([name])[0]


def _is_plain_name(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]{1,300}", name)) and not _ACCESS_TOKEN.search(name)


def _is_word(text: str) -> bool:
    return bool(_WORD.fullmatch(text)) and not _ACCESS_TOKEN.search(text)
