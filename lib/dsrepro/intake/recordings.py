"""Opens a recording's folder, which may be a stranger's. Nothing in it is run, and everything is bounded."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from dsrepro.contract.folder import (
    ANOTHER,
    BROKEN,
    EXPORT_PREFIX,
    FORMAT,
    MANIFEST,
    PRIVATE,
    RESULTS,
    Manifest,
    fault_file,
)
from dsrepro.contract.grid import THINNED_FROM
from dsrepro.contract.recording import MOST_OPTIMIZERS, Header, Row, Step, Unfollowed
from dsrepro.contract.weights import Saved
from dsrepro.intake.recording_lines import (
    LONGEST_TEXT,
    StepCheck,
    is_sound_header,
    is_sound_memory,
    is_sound_picked,
    is_sound_save,
    is_sound_time,
)
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import spelled_out
from dsrepro.values import format_1
from dsrepro.values.recording import RankRecording, Recording, as_text, read_journals
from dsrepro.values.run import MAX_RANKS
from dsrepro.values.watched import Results

MB = 1_000_000
LARGEST_RESULTS = 25 * MB
MOST_UNPACKED_RESULTS = 128 * MB
# These are for the ranks' own files, which nobody is asked to send.
LARGEST_FILE = 1000 * MB
LONGEST_LINE = 96 * MB
MOST_UNPACKED = 4000 * MB
MOST_LINES = 200_000
# A step's terms times the tensors of the whole model, which is what a pipeline's stages are widened to.
MOST_JOINED = 6_000_000
MOST_NAMED = 8
MOST_EXPORTED_FILES = 1000
# gzip's own reader would take any amount of padding between lines. A piece unpacks to at most 4 MB.
_GZIP = 16 + zlib.MAX_WBITS
_PIECE = 4096
_RANK_FILE = re.compile(r"rank(0|[1-9][0-9]{0,8})\.jsonl\.gz")
# Python's fault handler begins with one of these.
_FAULTS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_NOT_AS_WRITTEN = (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError)


class DamagedRecording(Exception):
    pass


def open_results(folder: Path) -> Results | None:
    """This is None if the folder has yet to be judged, and so holds the ranks' own files."""
    manifest = _manifest(folder)
    path = folder / RESULTS
    if manifest["format"] == 1 or (not path.exists() and (folder / PRIVATE).is_dir()):
        return None
    if not path.exists():
        is_unzipped = path.with_suffix("").exists()
        advice = f"Run `gzip {path.stem}` there" if is_unzipped else "Copy its folder whole"
        raise BadInput(f"The recording {folder} lacks {RESULTS}. {advice}.")
    try:
        _require_plain_file(path, LARGEST_RESULTS)
        with gzip.open(path) as file:
            text = file.read(MOST_UNPACKED_RESULTS + 1)
        if len(text) > MOST_UNPACKED_RESULTS:
            raise DamagedRecording(f"it unpacks to over {MOST_UNPACKED_RESULTS // MB} MB")
        results = TypeAdapter(Results).validate_python(as_text(json.loads(text)))
        if not all(own and all(map(is_sound_memory, own)) for own in results.memory.values()):
            raise DamagedRecording("its memory is past a limit")
    except (DamagedRecording, OSError, EOFError, zlib.error, *_NOT_AS_WRITTEN) as error:
        raise _unopened(folder, path, error) from None
    if manifest.get("watch") not in results.watches:
        raise _mixed_up(folder, [RESULTS])
    return results


def open_recording(folder: Path) -> Recording:
    manifest = _manifest(folder)
    inner = folder if manifest["format"] == 1 else folder / PRIVATE
    paths = rank_files(inner)
    _require_all_files(inner, manifest, {path.name for path in paths.values()})
    ranks: dict[int, RankRecording] = {}
    strangers = []
    room = MOST_UNPACKED
    for rank, path in paths.items():
        reader = _RankReader(path, rank, manifest["format"], room)
        try:
            ranks[rank] = reader.read()
        except (DamagedRecording, OSError, zlib.error) as error:
            raise _unopened(folder, path, error) from None
        room = reader.room
        if reader.may_lack_its_end(manifest):
            ranks[rank].is_cut_off = True
        strangers += [] if reader.belongs_to(manifest) else [path.name]
    if strangers:
        raise _mixed_up(folder, strangers)
    marks = (inner / ANOTHER).exists(), (inner / BROKEN).exists()
    recording = Recording(ranks, None, manifest, *marks, read_journals(inner), _exports(folder, inner))
    if sum(_joined_size(each.ranks) for each in [recording, *recording.of_other_optimizers]) > MOST_JOINED:
        raise BadInput(f"The recording {folder} is too large to judge: its ranks hold too many tensors.")
    return recording


def _exports(folder: Path, inner: Path) -> list[Saved]:
    exports = []
    for path in sorted(inner.glob(f"{EXPORT_PREFIX}*.json"))[:MOST_EXPORTED_FILES]:
        try:
            _require_plain_file(path, LONGEST_LINE)
            exports.append(TypeAdapter(Saved).validate_python(as_text(json.loads(path.read_bytes()))))
            if not is_sound_save(exports[-1]):
                raise DamagedRecording("it is past a limit")
        except (DamagedRecording, OSError, *_NOT_AS_WRITTEN) as error:
            raise _unopened(folder, path, error) from None
    return exports


class _RankReader:
    def __init__(self, path: Path, rank: int, format_number: int, room: int) -> None:
        self.room = room
        self._path = path
        self._rank = rank
        self._old_lines = format_1.WatchedLines() if format_number == 1 else None
        self._own = RankRecording()
        self._checks: dict[int, StepCheck] = {}
        """These go by each optimizer's number, which is 0 for the first."""
        self._member_ends: set[int] = set()
        """These are the sizes that the file has had, as each line was added."""

    def read(self) -> RankRecording:
        if self._rank >= MAX_RANKS:
            raise DamagedRecording(f"the limit is {MAX_RANKS} ranks")
        for number, line in enumerate(self._lines(), 1):
            if number > MOST_LINES:
                raise DamagedRecording(f"it has over {MOST_LINES:,} lines")
            try:
                is_sound = self._take(self._parsed(line))
            except _NOT_AS_WRITTEN as error:
                raise DamagedRecording(f"line {number} is damaged{_place_of(error)}") from None
            if not is_sound:
                raise DamagedRecording(f"line {number} does not fit the rest, or is past a limit")
        fault = self._path.with_name(fault_file(self._rank))
        if fault.is_file() and not self._own.has_exited:
            with fault.open(errors="replace") as file:
                first_line = file.readline(100)
            self._own.fatal_signal = next(
                (name for words, name in _FAULTS.items() if words in first_line), None
            )
        return self._own

    def belongs_to(self, manifest: Manifest) -> bool:
        """Whether the command that the manifest describes wrote this file."""
        script = self._own.header and self._own.header["script"]
        if not script:
            return True
        if "watch" in manifest or "watches" in script:
            return manifest.get("watch") in script.get("watches", [])
        # Without those names there is only the size, which changes if a file is cut or compressed again.
        if not manifest["sizes"] or self._own.is_cut_off or len(self._member_ends) == 1:
            return True
        # A rank on another node may have added lines after the manifest was written.
        return manifest["sizes"].get(self._path.name) in self._member_ends

    def may_lack_its_end(self, manifest: Manifest) -> bool:
        """Without `watch` in the manifest, a rank that multiprocessing had forked wrote no last line."""
        is_unfinished = self._own.header is not None and not self._own.has_exited
        return is_unfinished and "watch" not in manifest and manifest["exit_code"] == 0

    def _parsed(self, line: bytes) -> Row:
        row = as_text(json.loads(line))
        if not self._old_lines:
            return _rows().validate_python(row)
        migrated = _rows().validate_python(self._old_lines.migrated(row))
        if self._own.header and self._old_lines.has_lost_groups:
            self._own.header["has_formula"] = False
        return migrated

    def _take(self, row: Row) -> bool:
        """This says whether the line fits those before it."""
        own = self._own
        if row["row"] == "header" or row["row"] == "step" or row["row"] == "unfollowed":
            return self._take_of_optimizer(row, 0)
        if row["row"] == "another":
            return 0 < row["optimizer"] < MOST_OPTIMIZERS and self._take_of_optimizer(
                row["line"], row["optimizer"]
            )
        if row["row"] == "memory":
            own.memory.append(row["stretch"])
            return len(own.memory) <= THINNED_FROM + 1 and is_sound_memory(row["stretch"])
        if row["row"] == "loaded":
            own.loaded.append(row)
        elif row["row"] == "held":
            own.held.append(row)
            return all(is_sound_picked(copy) for each in row["tensors"].values() for copy in each["copies"])
        elif row["row"] == "saved":
            own.saved.append(row)
            return is_sound_save(row)
        elif row["row"] == "checkpointed":
            own.checkpointed.append(row)
        elif row["row"] == "removed":
            own.removed = row
        elif row["row"] == "time":
            own.time = row
            return is_sound_time(row)
        elif row["row"] == "idle":
            own.has_idled = True
        elif row["row"] == "aside":
            own.has_trained_aside = True
        elif row["row"] == "exited":
            own.has_exited = True
            own.has_failed = row.get("has_failed", False)
        else:
            own.raised.append(
                row | {"error": row["error"][:LONGEST_TEXT], "place": row["place"][:LONGEST_TEXT]}
            )
        return True

    def _take_of_optimizer(self, row: Header | Step | Unfollowed, number: int) -> bool:
        own = self._own.others.setdefault(number, RankRecording()) if number else self._own
        if row["row"] == "header":
            if own.header or not is_sound_header(row, self._rank):
                return False
            own.header = row
            self._checks[number] = StepCheck(row)
            return True
        if row["row"] == "step":
            own.steps[row["step"]] = row
            return number in self._checks and self._checks[number].is_sound(row)
        own.unfollowed.append(row | {"what": row["what"][:LONGEST_TEXT]})
        return True

    def _lines(self) -> Iterator[bytes]:
        _require_plain_file(self._path, LARGEST_FILE)
        content = self._path.read_bytes()
        start = 0
        while start < len(content):
            # A file that was compressed again has all its lines in one member.
            member = zlib.decompressobj(_GZIP)
            text = bytearray()
            line_start = 0
            while not member.eof and start < len(content):
                piece = content[start : start + _PIECE]
                unpacked = member.decompress(piece)
                start += len(piece) - len(member.unused_data)
                if b"\n" in unpacked:
                    line_start = len(text) + unpacked.rindex(b"\n")
                text += unpacked
                self.room -= len(unpacked)
                if len(text) - line_start > LONGEST_LINE:
                    raise DamagedRecording(f"a line has no end within {LONGEST_LINE // MB} MB")
                if self.room < 0:
                    raise DamagedRecording(f"the ranks' files unpack to over {MOST_UNPACKED // MB} MB")
            if not member.eof:
                self._own.is_cut_off = True
            elif not text.endswith(b"\n"):
                raise DamagedRecording("a line has no end")
            else:
                self._member_ends.add(start)
                yield from io.BytesIO(text)


def _joined_size(ranks: dict[int, RankRecording]) -> int:
    tensors = {name for own in ranks.values() if own.header for name in own.header["sizes"]}
    places: dict[int, set[tuple[int, int]]] = {}
    for row in (row for own in ranks.values() for row in own.steps.values()):
        terms = row["detail"]["terms"] if row["detail"] else []
        places.setdefault(row["step"], set()).update((term["rank"], term["micros"][0]) for term in terms)
    return len(tensors) * max(map(len, places.values()), default=0)


def _require_plain_file(path: Path, largest: int) -> None:
    if not path.is_file() or path.is_symlink():
        raise DamagedRecording("it is a link or no plain file")
    if path.stat().st_size > largest:
        raise DamagedRecording(f"it is over {largest // MB} MB")


def _unopened(folder: Path, path: Path, error: BaseException) -> BadInput:
    reason = getattr(error, "strerror", None) or str(error)[:200]
    if isinstance(error, _NOT_AS_WRITTEN):
        reason = f"it is damaged{_place_of(error)}"
    return BadInput(f"The recording {folder} cannot be opened. In {path.name}: {spelled_out(reason)}.")


def _place_of(error: BaseException) -> str:
    place = ".".join(map(str, error.errors()[0]["loc"]))[:80] if isinstance(error, ValidationError) else ""
    return f" at {place}" if place else ""


def _mixed_up(folder: Path, names: list[str]) -> BadInput:
    return BadInput(
        f"The recording {folder} is mixed up. Its {MANIFEST} was not written with {_some(names)}, which "
        "may be from another run. Copy the folder of one run whole."
    )


def _require_all_files(folder: Path, manifest: Manifest, present: set[str]) -> None:
    """Archivers and browsers unpack or rename files, and a thread may get only some of them."""
    unzipped = [path.name for path in folder.glob("rank*.jsonl") if f"{path.name}.gz" not in present]
    if unzipped:
        raise BadInput(
            f"In the recording {folder}, {_some(unzipped)} must be compressed as when it was written. "
            "Run `gzip rank*.jsonl` there."
        )
    missing = [name for name in manifest["sizes"] if _RANK_FILE.fullmatch(name) and name not in present]
    if missing:
        raise BadInput(f"The recording {folder} lacks {_some(missing)}. Copy its folder whole.")


def _some(names: list[str]) -> str:
    shown = ", ".join(spelled_out(name) for name in sorted(names)[:MOST_NAMED])
    return shown if len(names) <= MOST_NAMED else f"{shown} and {len(names) - MOST_NAMED} more"


def rank_files(folder: Path) -> dict[int, Path]:
    found = {
        int(match[1]): path for path in folder.glob("rank*") if (match := _RANK_FILE.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def _manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        if not folder.is_dir():
            advice = (
                "A recording is a folder; unpack an archive first" if folder.exists() else "It does not exist"
            )
            raise BadInput(f"{folder} is no recording. {advice}.")
        if not path.is_file() or path.is_symlink():
            raise BadInput(
                f"{folder} is no recording, as it has no {MANIFEST}. `dsrepro watch --out` makes one."
            )
        if path.stat().st_size > MB:
            raise BadInput(f"The recording {folder} is damaged: its {MANIFEST} is over 1 MB.")
        content = json.loads(path.read_bytes())
        number = content["format"]
        if number > FORMAT:
            raise BadInput(
                f"The recording {folder} has format {number!r:.20}, and this dsrepro opens formats up to "
                f"{FORMAT}. Upgrade it."
            )
        return TypeAdapter(Manifest).validate_python(as_text(content))
    except OSError as error:
        raise BadInput(f"The recording {folder} cannot be opened: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"The recording {folder} is damaged: its {MANIFEST} cannot be read.") from None


@cache
def _rows() -> TypeAdapter[Row]:
    return TypeAdapter(Annotated[Row, Field(discriminator="row")])
