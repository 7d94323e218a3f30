"""What does a recording's folder hold, and is it safe to judge?

The folder may be a stranger's, so nothing in it is run and every size is bounded. `open_results` reads a
folder that has been judged. `open_recording` reads the ranks' own files: gzipped JSON, one row to a line,
which pydantic checks for types and `recording_lines.py` for sense. Whatever is damaged, missing or from
another run raises a `BadInput` that names the file. `experiments/watching.py` calls both.
"""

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
from dsrepro.system.wording import escape_unprintable, spell_out_strings
from dsrepro.values import format_1
from dsrepro.values.journals import read_journals
from dsrepro.values.recording import RankRecording, Recording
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
_FATAL_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
# Reading JSON that has the wrong shape raises one of these. pydantic's error is a ValueError.
_MALFORMED_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class _DamagedRecording(Exception):
    """Says what is wrong with one file. `_cannot_open` adds the names of the file and its folder."""


def open_results(folder: Path) -> Results | None:
    """Returns the results, or None if the folder has yet to be judged and so holds the ranks' own files."""
    manifest = _read_manifest(folder)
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
            raise _DamagedRecording(f"it unpacks to over {MOST_UNPACKED_RESULTS // MB} MB")
        results = TypeAdapter(Results).validate_python(spell_out_strings(json.loads(text)))
        if not all(
            rank_memory and all(map(is_sound_memory, rank_memory)) for rank_memory in results.memory.values()
        ):
            raise _DamagedRecording("its memory is past a limit")
    except (_DamagedRecording, OSError, EOFError, zlib.error, *_MALFORMED_ERRORS) as error:
        raise _cannot_open(folder, path, error) from None
    if manifest.get("watch") not in results.watches:
        raise _mixed_up(folder, [RESULTS])
    return results


def open_recording(folder: Path) -> Recording:
    """Reads and validates the ranks' own files. Those of format 1 are migrated as they are read."""
    manifest = _read_manifest(folder)
    ranks_folder = folder if manifest["format"] == 1 else folder / PRIVATE
    paths = rank_files(ranks_folder)
    _require_all_files(ranks_folder, manifest, {path.name for path in paths.values()})
    ranks: dict[int, RankRecording] = {}
    foreign_files = []
    # All ranks share one limit on what their files unpack to.
    room = MOST_UNPACKED
    for rank, path in paths.items():
        reader = _RankReader(path, rank, manifest["format"], room)
        try:
            ranks[rank] = reader.read()
        except (_DamagedRecording, OSError, zlib.error) as error:
            raise _cannot_open(folder, path, error) from None
        room = reader.room
        if reader.may_lack_its_end(manifest):
            ranks[rank].is_cut_off = True
        if not reader.belongs_to(manifest):
            foreign_files.append(path.name)
    if foreign_files:
        raise _mixed_up(folder, foreign_files)
    recording = Recording(
        ranks,
        manifest=manifest,
        has_another_training=(ranks_folder / ANOTHER).exists(),
        could_not_write=(ranks_folder / BROKEN).exists(),
        journals=read_journals(ranks_folder),
        exports=_read_exports(folder, ranks_folder),
    )
    by_optimizer = [recording, *recording.of_other_optimizers]
    if sum(_joined_size(part.ranks) for part in by_optimizer) > MOST_JOINED:
        raise BadInput(f"The recording {folder} is too large to judge: its ranks hold too many tensors.")
    return recording


def rank_files(folder: Path) -> dict[int, Path]:
    """Returns the ranks' files in the folder, in the order of their ranks."""
    paths = {}
    for path in folder.glob("rank*"):
        if match := _RANK_FILE.fullmatch(path.name):
            paths[int(match[1])] = path
    return dict(sorted(paths.items()))


def _read_manifest(folder: Path) -> Manifest:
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
        return TypeAdapter(Manifest).validate_python(spell_out_strings(content))
    except OSError as error:
        raise BadInput(f"The recording {folder} cannot be opened: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"The recording {folder} is damaged: its {MANIFEST} cannot be read.") from None


def _require_all_files(folder: Path, manifest: Manifest, present: set[str]) -> None:
    """Archivers and browsers unpack or rename files, and a thread may get only some of them."""
    unzipped = [path.name for path in folder.glob("rank*.jsonl") if f"{path.name}.gz" not in present]
    if unzipped:
        raise BadInput(
            f"In the recording {folder}, {_listed(unzipped)} must be compressed as when it was written. "
            "Run `gzip rank*.jsonl` there."
        )
    missing = [name for name in manifest["sizes"] if _RANK_FILE.fullmatch(name) and name not in present]
    if missing:
        raise BadInput(f"The recording {folder} lacks {_listed(missing)}. Copy its folder whole.")


def _read_exports(folder: Path, ranks_folder: Path) -> list[Saved]:
    exports = []
    for path in sorted(ranks_folder.glob(f"{EXPORT_PREFIX}*.json"))[:MOST_EXPORTED_FILES]:
        try:
            _require_plain_file(path, LONGEST_LINE)
            exports.append(
                TypeAdapter(Saved).validate_python(spell_out_strings(json.loads(path.read_bytes())))
            )
            if not is_sound_save(exports[-1]):
                raise _DamagedRecording("it is past a limit")
        except (_DamagedRecording, OSError, *_MALFORMED_ERRORS) as error:
            raise _cannot_open(folder, path, error) from None
    return exports


class _RankReader:
    """Reads one rank's file. `room` is how many bytes may still be unpacked."""

    def __init__(self, path: Path, rank: int, format_number: int, room: int) -> None:
        self.room = room
        self._path = path
        self._rank = rank
        self._migration = format_1.WatchedLines() if format_number == 1 else None
        self._recorded = RankRecording()
        self._checks: dict[int, StepCheck] = {}
        """These go by each optimizer's number, which is 0 for the first."""
        self._member_ends: set[int] = set()
        """Each line is appended as a gzip member, so these are the sizes that the file has had."""

    def read(self) -> RankRecording:
        if self._rank >= MAX_RANKS:
            raise _DamagedRecording(f"the limit is {MAX_RANKS} ranks")
        for number, line in enumerate(self._lines(), 1):
            if number > MOST_LINES:
                raise _DamagedRecording(f"it has over {MOST_LINES:,} lines")
            try:
                is_sound = self._take(self._parsed(line))
            except _MALFORMED_ERRORS as error:
                raise _DamagedRecording(f"line {number} is damaged{_place_of(error)}") from None
            if not is_sound:
                raise _DamagedRecording(f"line {number} does not fit the rest, or is past a limit")
        self._note_fatal_signal()
        return self._recorded

    def _note_fatal_signal(self) -> None:
        fault = self._path.with_name(fault_file(self._rank))
        if fault.is_file() and not self._recorded.has_exited:
            with fault.open(errors="replace") as file:
                first_line = file.readline(100)
            signals = (name for words, name in _FATAL_SIGNALS.items() if words in first_line)
            self._recorded.fatal_signal = next(signals, None)

    def belongs_to(self, manifest: Manifest) -> bool:
        """Whether the command that the manifest describes wrote this file."""
        script = self._recorded.header and self._recorded.header["script"]
        if not script:
            return True
        if "watch" in manifest or "watches" in script:
            return manifest.get("watch") in script.get("watches", [])
        # Without those names there is only the size, which changes if a file is cut or compressed again.
        if not manifest["sizes"] or self._recorded.is_cut_off or len(self._member_ends) == 1:
            return True
        # A rank on another node may have added lines after the manifest was written.
        return manifest["sizes"].get(self._path.name) in self._member_ends

    def may_lack_its_end(self, manifest: Manifest) -> bool:
        """Without `watch` in the manifest, a rank that multiprocessing had forked wrote no last line."""
        is_unfinished = self._recorded.header is not None and not self._recorded.has_exited
        return is_unfinished and "watch" not in manifest and manifest["exit_code"] == 0

    def _parsed(self, line: bytes) -> Row:
        row = spell_out_strings(json.loads(line))
        if not self._migration:
            return _row_adapter().validate_python(row)
        migrated = _row_adapter().validate_python(self._migration.migrated(row))
        if self._recorded.header and self._migration.has_lost_groups:
            self._recorded.header["has_formula"] = False
        return migrated

    def _take(self, row: Row) -> bool:
        """Stores the row, and returns whether it is within the limits and fits those before it."""
        recorded = self._recorded
        if row["row"] == "header" or row["row"] == "step" or row["row"] == "unfollowed":
            return self._take_optimizer_row(row, optimizer=0)
        if row["row"] == "another":
            optimizer = row["optimizer"]
            return 0 < optimizer < MOST_OPTIMIZERS and self._take_optimizer_row(row["line"], optimizer)
        if row["row"] == "memory":
            recorded.memory.append(row["stretch"])
            return len(recorded.memory) <= THINNED_FROM + 1 and is_sound_memory(row["stretch"])
        if row["row"] == "loaded":
            recorded.loaded.append(row)
        elif row["row"] == "held":
            recorded.held.append(row)
            return all(
                is_sound_picked(copy) for tensor in row["tensors"].values() for copy in tensor["copies"]
            )
        elif row["row"] == "saved":
            recorded.saved.append(row)
            return is_sound_save(row)
        elif row["row"] == "checkpointed":
            recorded.checkpointed.append(row)
        elif row["row"] == "removed":
            recorded.removed = row
        elif row["row"] == "time":
            recorded.time = row
            return is_sound_time(row)
        elif row["row"] == "idle":
            recorded.has_idled = True
        elif row["row"] == "aside":
            recorded.has_trained_aside = True
        elif row["row"] == "exited":
            recorded.has_exited = True
            recorded.has_failed = row.get("has_failed", False)
        else:
            recorded.raised.append(
                row | {"error": row["error"][:LONGEST_TEXT], "place": row["place"][:LONGEST_TEXT]}
            )
        return True

    def _take_optimizer_row(self, row: Header | Step | Unfollowed, optimizer: int) -> bool:
        recorded = (
            self._recorded.others.setdefault(optimizer, RankRecording()) if optimizer else self._recorded
        )
        if row["row"] == "header":
            if recorded.header or not is_sound_header(row, self._rank):
                return False
            recorded.header = row
            self._checks[optimizer] = StepCheck(row)
            return True
        if row["row"] == "step":
            recorded.steps[row["step"]] = row
            return optimizer in self._checks and self._checks[optimizer].is_sound(row)
        recorded.unfollowed.append(row | {"what": row["what"][:LONGEST_TEXT]})
        return True

    def _lines(self) -> Iterator[bytes]:
        """Yields the lines of each whole gzip member. A last member that is cut off is dropped."""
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
                    raise _DamagedRecording(f"a line has no end within {LONGEST_LINE // MB} MB")
                if self.room < 0:
                    raise _DamagedRecording(f"the ranks' files unpack to over {MOST_UNPACKED // MB} MB")
            if not member.eof:
                self._recorded.is_cut_off = True
            elif not text.endswith(b"\n"):
                raise _DamagedRecording("a line has no end")
            else:
                self._member_ends.add(start)
                yield from io.BytesIO(text)


@cache
def _row_adapter() -> TypeAdapter[Row]:
    return TypeAdapter(Annotated[Row, Field(discriminator="row")])


def _joined_size(ranks: dict[int, RankRecording]) -> int:
    """Returns the model's tensors times the most gradient terms that any step has over all ranks."""
    tensors: set[str] = set()
    # A term is known by its data-parallel rank and its first micro-batch, which a pipeline's stages share.
    terms_by_step: dict[int, set[tuple[int, int]]] = {}
    for recorded in ranks.values():
        if recorded.header:
            tensors.update(recorded.header["sizes"])
        for row in recorded.steps.values():
            terms = row["detail"]["terms"] if row["detail"] else []
            step_terms = terms_by_step.setdefault(row["step"], set())
            step_terms.update((term["rank"], term["micros"][0]) for term in terms)
    return len(tensors) * max(map(len, terms_by_step.values()), default=0)


def _require_plain_file(path: Path, largest: int) -> None:
    if not path.is_file() or path.is_symlink():
        raise _DamagedRecording("it is a link or no plain file")
    if path.stat().st_size > largest:
        raise _DamagedRecording(f"it is over {largest // MB} MB")


def _cannot_open(folder: Path, path: Path, error: BaseException) -> BadInput:
    reason = getattr(error, "strerror", None) or str(error)[:200]
    if isinstance(error, _MALFORMED_ERRORS):
        reason = f"it is damaged{_place_of(error)}"
    return BadInput(f"The recording {folder} cannot be opened. In {path.name}: {escape_unprintable(reason)}.")


def _place_of(error: BaseException) -> str:
    """Returns " at " and the field that pydantic refused, or "" for any other error."""
    place = ".".join(map(str, error.errors()[0]["loc"]))[:80] if isinstance(error, ValidationError) else ""
    return f" at {place}" if place else ""


def _mixed_up(folder: Path, names: list[str]) -> BadInput:
    return BadInput(
        f"The recording {folder} is mixed up. Its {MANIFEST} was not written with {_listed(names)}, which "
        "may be from another run. Copy the folder of one run whole."
    )


def _listed(names: list[str]) -> str:
    shown = ", ".join(escape_unprintable(name) for name in sorted(names)[:MOST_NAMED])
    return shown if len(names) <= MOST_NAMED else f"{shown} and {len(names) - MOST_NAMED} more"
