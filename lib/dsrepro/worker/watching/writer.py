"""One rank's file, and the marks by which it is stopped."""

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
from typing import Any, Protocol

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

# MERGED: (was writer.py) One rank's file, and the marks by which it is stopped.


# The caller ends a command that has taken its steps. A rank that it cannot reach ends itself.
LONGEST_WAIT = 120
# A cheap step's line is shorter than this.
SHORT_LINE = 1024
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class FileTaken(Exception):
    """Another process has this rank's file, or `watch` has judged it and gone."""


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


class Sink(Protocol):
    """This is where the lines on one optimizer go."""

    def begin(self, header: Header) -> None: ...

    def write(self, row: Row) -> None: ...


class OtherOptimizerWriter:
    """Marks the lines on an optimizer that is not the first."""

    def __init__(self, writer: Writer, number: int) -> None:
        self._writer = writer
        self._number = number

    def begin(self, header: Header) -> None:
        self.write(header)

    def write(self, row: Row) -> None:
        if row["row"] == "header" or row["row"] == "step" or row["row"] == "unfollowed":
            self._writer.write({"row": "another", "optimizer": self._number, "line": row})


class HeldBack:
    """Keeps the lines on an update by hand until its second step, as an optimizer may be built before that.

    A script may take gradients and change its weights once before it trains, as when it prunes them.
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
        self.steps += row["row"] == "step"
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


class Writer:
    def __init__(self, start_folder: Path) -> None:
        self._start_folder = start_folder
        self._folder = start_folder.parent / PRIVATE
        self._path: Path | None = None

    def begin(self, header: Header) -> None:
        """A rank trains only once all nodes have joined, so by now each node's `watch` has its folder."""
        assert header["script"]
        with suppress(OSError):  # In a container, only the recording's own folder may be writable.
            (self._start_folder / f"{TRAINING_PREFIX}{os.getpid()}").touch()
        watches = self._start_folder.parent.glob(f"{START_PREFIX}*")
        header["script"]["watches"] = sorted(path.name for path in watches)
        self.write(header)
        # An abort leaves no other trace. A script's own handler must go on printing where it does.
        if not faulthandler.is_enabled():
            faulthandler.enable(
                os.open(self._folder / fault_file(header["rank"]), os.O_WRONLY | os.O_CREAT), False
            )

    def may_write_as(self, rank: int) -> bool:
        return self._folder.exists() and (
            self._path is not None or not (self._folder / rank_file(rank)).exists()
        )

    def write(self, row: Row) -> None:
        try:
            self._append(row)
        except FileNotFoundError:
            if self._folder.exists():
                raise
            raise FileTaken from None

    def _append(self, row: Row) -> None:
        if self._path is None:
            path = self._folder / rank_file(place()[0])
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                if row["row"] == "header":
                    self.mark(self._folder / ANOTHER)
                raise FileTaken from None
            self._path = path
        content = _zipped(_ENCODER.encode(row).encode() + b"\n")
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)

    def mark_as_broken(self) -> None:
        self.mark(self._folder / BROKEN)

    def mark(self, path: Path) -> None:
        with suppress(OSError):
            path.touch()

    def wait_to_be_ended(self) -> None:
        """Exiting would let a shell go on as if training had succeeded."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self.mark(self._start_folder.parent / ".stopped{}of{}".format(*place()))
        deadline = time.monotonic() + LONGEST_WAIT
        while self._start_folder.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        os._exit(1)


def _zipped(line: bytes) -> bytes:
    """Gives one member of a gzip file."""
    if len(line) < SHORT_LINE:
        # Setting up zlib's usual tables would take longer than compressing.
        packer = zlib.compressobj(1, wbits=16 + 9, memLevel=1)
    else:
        # Most of a long line is packed floats, in which a search for repeats finds none.
        packer = zlib.compressobj(1, wbits=16 + zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return packer.compress(line) + packer.flush()


# MERGED: (was plain_values.py) What is kept of a script's own words, so that a recording holds no path,
# MERGED: token or sample.


OTHER = "other"
_WORD = re.compile(r"[A-Za-z][\w.]{0,39}", re.ASCII)
_NUMBER = re.compile(r"[\d.]{1,12}(e[+-]?\d{1,3})?")
_TAKES_A_WORD = re.compile(r"(\w+_)?(type|dtype|device|op|precision)")
_TOKEN = re.compile(r"(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[\w-]*[A-Z0-9])[\w-]{16,}")
DEEPEST, LONGEST = 8, 256


def plain_config(value: Any, key: str = "", depth: int = 0) -> Any:
    """Numbers and switches, and words only where DeepSpeed has a list of them."""
    if isinstance(value, Mapping) and depth < DEEPEST:
        kept = [each for each in value if isinstance(each, str) and _is_word(each)][:LONGEST]
        return {each: plain_config(value[each], each, depth + 1) for each in kept}
    if isinstance(value, list | tuple) and depth < DEEPEST:
        return [plain_config(each, key, depth + 1) for each in value[:LONGEST]]
    if isinstance(value, str):
        is_listed = value == "auto" or (_TAKES_A_WORD.fullmatch(key) and _is_word(value))
        return value if is_listed or _NUMBER.fullmatch(value) else OTHER
    return value if value is None or isinstance(value, bool | int | float) else OTHER


def plain_names(names: Iterable[str]) -> list[str]:
    """Of tensors and modules. One that a script made of other text is numbered."""
    return [
        name if re.fullmatch(r"[\w.-]{1,300}", name) and not _TOKEN.search(name) else f"unnamed{number}"
        for number, name in enumerate(names)
    ]


def _is_word(text: str) -> bool:
    return bool(_WORD.fullmatch(text)) and not _TOKEN.search(text)
