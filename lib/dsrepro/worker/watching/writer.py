"""One rank's file, and the marks by which it is stopped."""

from __future__ import annotations

import faulthandler
import gzip
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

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

# The caller ends a command that has taken its steps. A rank that it cannot reach ends itself.
LONGEST_WAIT = 120


class Taken(Exception):
    """Another process has this rank's file, or `watch` has judged it and gone."""


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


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
        if not self._folder.exists():
            raise Taken
        if self._path is None:
            path = self._folder / rank_file(place()[0])
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                if row["row"] == "header":
                    self.mark(self._folder / ANOTHER)
                raise Taken from None
            self._path = path
        with self._path.open("ab") as file:
            file.write(gzip.compress(json.dumps(row, separators=(",", ":")).encode() + b"\n", 1, mtime=0))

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
