"""Where a report is put together, and how it replaces the one before."""

import hashlib
import itertools
import json
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dsrepro.publish.result import Result
from dsrepro.system import files
from dsrepro.system.errors import BadInput, writing_to
from dsrepro.system.files import locked

# MERGED: (was workspace.py) Where a report is put together, and how it replaces the one before.


@contextmanager
def workspace_in(out: Path) -> Iterator[Path]:
    """A hidden folder beside the reports. Those of processes that were killed are removed."""
    # On a shared file system, a lock on a folder may not be seen from another machine.
    prefix = f".unfinished-{files.of_value(socket.gethostname())[:8]}-"
    with ExitStack() as stack:
        try:
            with writing_to(out):
                out.mkdir(parents=True, exist_ok=True)
                with locked(out):
                    for other in out.glob(f"{prefix}*"):
                        with suppress(OSError), locked(other, wait=False) as held:
                            if held:
                                shutil.rmtree(other)
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out, prefix=prefix)))
                    stack.enter_context(locked(folder))
        except OSError as error:
            raise BadInput(f"Cannot write reports to {out}: {error.strerror}.") from None
        yield folder


def publish(files: dict[str, bytes], workspace: Path, folder: Path) -> None:
    stage(files, workspace)
    put_in_place(files, workspace, folder)


def stage(files: dict[str, bytes], workspace: Path) -> None:
    """Every file is written before any is moved or replaced, so that a full disk costs no earlier report."""
    for name, content in files.items():
        (workspace / name).write_bytes(content)


def put_in_place(names: Iterable[str], workspace: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        (workspace / name).replace(folder / name)


# MERGED: (was edits.py) Tells the files that a report wrote from those that a person has edited or added
# MERGED: since.  A report records a checksum of each of its files twice. One copy is in `result.json`. A
# MERGED: clone of a repository has no `result.json`, so the other is in `summary.png`, which is committed
# MERGED: with the summary and the scripts.


RESULT, PICTURE = "result.json", "summary.png"
# A PNG is a series of chunks, each a length, a type, its data and a CRC. Viewers pass over a text chunk.
_OUR_CHUNK = b"tEXtdsrepro checksums\0"
_LENGTH_BYTES, _TYPE_BYTES, _CRC_BYTES = 4, 4, 4
_END_CHUNK_BYTES = _LENGTH_BYTES + _TYPE_BYTES + _CRC_BYTES
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def with_checksums(files: Mapping[str, bytes]) -> dict[str, bytes]:
    checksums = {name: _checksum(name, content) for name, content in files.items()}
    result = json.loads(files[RESULT]) | {"checksums": checksums}
    chunk = _OUR_CHUNK + json.dumps(checksums).encode()
    length = (len(chunk) - _TYPE_BYTES).to_bytes(_LENGTH_BYTES, "big")
    crc = zlib.crc32(chunk).to_bytes(_CRC_BYTES, "big")
    image = files[PICTURE][:-_END_CHUNK_BYTES]
    end = files[PICTURE][-_END_CHUNK_BYTES:]
    return {
        **files,
        PICTURE: image + length + chunk + crc + end,
        RESULT: json.dumps(result, indent=1).encode(),
    }


def unedited_in(folder: Path) -> set[str]:
    """The names of the files that are still as a report wrote them."""
    # After a `git pull` the two copies are of different reports, and a file of either is unedited.
    recorded: set[tuple[str, str]] = set()
    with suppress(*_UNREADABLE):
        recorded.update(json.loads(_split_picture((folder / PICTURE).read_bytes())[1]).items())
    with suppress(*_UNREADABLE):
        result = json.loads((folder / RESULT).read_bytes())
        checksums = result.get("checksums") or _checksums_of_older(result, folder)
        recorded.update(checksums.items())
    listed = {name for name, _ in recorded}
    unedited = set()
    for path in folder.glob("*"):
        with suppress(*_UNREADABLE):
            if path.name in listed and (path.name, _checksum(path.name, path.read_bytes())) in recorded:
                unedited.add(path.name)
    return unedited


def set_aside(path: Path) -> Path:
    """Keeps a file that someone has edited, under the first free name."""
    names = (path.with_stem(f"{path.stem}.edited{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def _checksum(name: str, content: bytes) -> str:
    """The two files that hold the checksums are summed without them."""
    if name == PICTURE:
        content = _split_picture(content)[0]
    elif name == RESULT:
        result = json.loads(content)
        result.pop("checksums", None)
        content = json.dumps(result).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _split_picture(png: bytes) -> tuple[bytes, bytes]:
    """Gives the picture without our chunk, and that chunk's text."""
    before, found, after = png.rpartition(_OUR_CHUNK)
    if not found:
        return png, b""
    length = int.from_bytes(before[-_LENGTH_BYTES:], "big")
    text_bytes = length + _TYPE_BYTES - len(_OUR_CHUNK)
    picture = before[:-_LENGTH_BYTES] + after[text_bytes + _CRC_BYTES :]
    return picture, after[:text_bytes]


def _checksums_of_older(result: Result, folder: Path) -> dict[str, str]:
    """A report from before checksums holds its scripts' texts, and the files that nobody edits are trusted.

    Nothing tells whether its summary was edited, so that is kept.
    """
    files = {each["name"]: each["text"].encode() for each in result.get("files", [])}
    for name in ("report.html", "executed.ipynb", PICTURE, RESULT):
        if (folder / name).is_file():
            files[name] = (folder / name).read_bytes()
    return {name: _checksum(name, content) for name, content in files.items()}
