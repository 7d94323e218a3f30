"""How does a new report replace the one before without costing anyone their work?

It is put together in a hidden workspace beside the reports, and its files are moved into place only once all
are written. So a full disk or a killed build leaves the earlier report whole.

To tell its own files from those that a person has edited or added since, a report records a checksum of each,
twice. One copy is in `result.json`. A clone of the repository has no `result.json`, so the other is inside
`summary.png`, which is committed with the summary and the scripts. folder.py acts on what they show.
"""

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

RESULT = "result.json"
_PICTURE = "summary.png"
# A PNG is a series of chunks, each a length, a type, its data and a CRC. Viewers pass over a text chunk.
_OUR_CHUNK = b"tEXtdsrepro checksums\0"
_LENGTH_BYTES = 4
_TYPE_BYTES = 4
_CRC_BYTES = 4
_END_CHUNK_BYTES = _LENGTH_BYTES + _TYPE_BYTES + _CRC_BYTES
# Reading a file that is missing, damaged or not ours raises one of these.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


@contextmanager
def workspace_in(out: Path) -> Iterator[Path]:
    """Gives a hidden folder in `out`, and removes any that a killed process left there."""
    # On a shared file system, a lock on a folder may not be seen from another machine.
    prefix = f".unfinished-{files.hash_of_value(socket.gethostname())[:8]}-"
    with ExitStack() as stack:
        try:
            with writing_to(out):
                out.mkdir(parents=True, exist_ok=True)
                with locked(out):
                    _remove_abandoned(out.glob(f"{prefix}*"))
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out, prefix=prefix)))
                    stack.enter_context(locked(folder))
        except OSError as error:
            raise BadInput(f"Cannot write reports to {out}: {error.strerror}.") from None
        yield folder


def _remove_abandoned(workspaces: Iterable[Path]) -> None:
    """Removes the workspaces whose lock is free. A living process holds the lock on its own."""
    for workspace in workspaces:
        with suppress(OSError), locked(workspace, wait=False) as held:
            if held:
                shutil.rmtree(workspace)


def publish(files: dict[str, bytes], workspace: Path, folder: Path) -> None:
    """Writes files in the workspace, and then moves them into `folder`."""
    stage(files, workspace)
    put_in_place(files, workspace, folder)


def stage(files: dict[str, bytes], workspace: Path) -> None:
    """Writes every file before any is moved or replaced, so that a full disk costs no earlier report."""
    for name, content in files.items():
        (workspace / name).write_bytes(content)


def put_in_place(names: Iterable[str], workspace: Path, folder: Path) -> None:
    """Moves staged files into `folder`. Each is a rename, so no reader sees half a file."""
    folder.mkdir(exist_ok=True)
    for name in names:
        (workspace / name).replace(folder / name)


def with_checksums(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns a report's files with all their checksums added to `result.json` and to `summary.png`."""
    checksums = {name: _checksum(name, content) for name, content in files.items()}
    result = json.loads(files[RESULT]) | {"checksums": checksums}
    return {
        **files,
        _PICTURE: _add_chunk(files[_PICTURE], json.dumps(checksums).encode()),
        RESULT: json.dumps(result, indent=1).encode(),
    }


def unedited_files(folder: Path) -> set[str]:
    """Returns the names of the files that are still as a report wrote them."""
    # After a `git pull` the two copies are of different reports, and a file of either is unedited.
    recorded: set[tuple[str, str]] = set()
    with suppress(*_UNREADABLE):
        _, text = _split_picture((folder / _PICTURE).read_bytes())
        recorded.update(json.loads(text).items())
    with suppress(*_UNREADABLE):
        result = json.loads((folder / RESULT).read_bytes())
        checksums = result.get("checksums") or _infer_checksums(result, folder)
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
    """Returns a file's checksum. The two files that hold the checksums are summed without them."""
    if name == _PICTURE:
        content, _ = _split_picture(content)
    elif name == RESULT:
        result = json.loads(content)
        result.pop("checksums", None)
        content = json.dumps(result).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _infer_checksums(result: Result, folder: Path) -> dict[str, str]:
    """Makes checksums for a report that an earlier version wrote without them.

    Its result holds its scripts' texts, and the files that nobody edits are trusted. Nothing tells whether
    its summary was edited, so that gets no checksum and is kept.
    """
    files = {file["name"]: file["text"].encode() for file in result.get("files", [])}
    for name in ("report.html", "executed.ipynb", _PICTURE, RESULT):
        if (folder / name).is_file():
            files[name] = (folder / name).read_bytes()
    return {name: _checksum(name, content) for name, content in files.items()}


def _add_chunk(png: bytes, text: bytes) -> bytes:
    """Puts our text chunk into a PNG, just before the chunk that ends it."""
    chunk = _OUR_CHUNK + text
    length = (len(chunk) - _TYPE_BYTES).to_bytes(_LENGTH_BYTES, "big")
    crc = zlib.crc32(chunk).to_bytes(_CRC_BYTES, "big")
    return png[:-_END_CHUNK_BYTES] + length + chunk + crc + png[-_END_CHUNK_BYTES:]


def _split_picture(png: bytes) -> tuple[bytes, bytes]:
    """Gives the picture without our chunk, and that chunk's text."""
    before, marker, after = png.rpartition(_OUR_CHUNK)
    if not marker:
        return png, b""
    length = int.from_bytes(before[-_LENGTH_BYTES:], "big")
    text_bytes = length + _TYPE_BYTES - len(_OUR_CHUNK)
    picture = before[:-_LENGTH_BYTES] + after[text_bytes + _CRC_BYTES :]
    return picture, after[:text_bytes]
