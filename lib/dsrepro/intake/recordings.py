"""Opens a recording, which may be a stranger's. Nothing in it is run, and everything in it is bounded."""

import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from dsrepro.contract.watched import ANOTHER, BROKEN, FORMAT, MANIFEST, THINNED_EVERY, Manifest, Row
from dsrepro.intake.recording_lines import LONGEST_TEXT, StepCheck, is_sound_header, is_sound_memory
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import spelled_out
from dsrepro.values.run import MAX_RANKS
from dsrepro.values.watched import RankFile, Recording

MB = 1_000_000
LARGEST_FILE, LONGEST_LINE, MOST_UNPACKED = 32 * MB, 16 * MB, 600 * MB
MOST_UNPACKED_IN_A_FILE, MOST_LINES = 128 * MB, 100_000
MOST_NAMED = 8
# gzip's own reader would take any amount of padding between lines. A piece unpacks to at most 4 MB.
_GZIP, _PIECE = 16 + zlib.MAX_WBITS, 4096
_RANK_FILE = re.compile(r"rank(0|[1-9][0-9]{0,8})\.jsonl\.gz")


class Damaged(Exception):
    pass


def open_recording(folder: Path) -> Recording:
    manifest = _manifest(folder)
    paths = rank_files(folder)
    _require_all_files(folder, manifest, {path.name for path in paths.values()})
    ranks: dict[int, RankFile] = {}
    room = MOST_UNPACKED
    for rank, path in paths.items():
        try:
            if rank >= MAX_RANKS:
                raise Damaged(f"the limit is {MAX_RANKS} ranks")
            ranks[rank], size = _rank(path, rank, min(room, MOST_UNPACKED_IN_A_FILE))
        except (Damaged, OSError, zlib.error) as error:
            reason = spelled_out(getattr(error, "strerror", None) or str(error)[:200])
            raise BadInput(f"The recording {folder} cannot be opened. In {path.name}: {reason}.") from None
        room -= size
    strangers = [path.name for rank, path in paths.items() if not _belongs(path, ranks[rank], manifest)]
    if strangers:
        raise BadInput(
            f"The recording {folder} is mixed up. Its {MANIFEST} was not written with {_some(strangers)}, "
            "which may be from another run. Copy the folder of one run whole."
        )
    for own in ranks.values():
        _recover_groups(own)
    name = spelled_out(folder.resolve().name)
    return Recording(name, manifest, ranks, (folder / ANOTHER).exists(), (folder / BROKEN).exists())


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


def _belongs(path: Path, own: RankFile, manifest: Manifest) -> bool:
    """Whether the command that the manifest describes wrote this file."""
    if own.header is None:
        return True
    if "watch" in manifest or "watches" in own.header:
        return manifest.get("watch") in own.header.get("watches", [])
    # Without those names there is only the size, which changes if a file is cut or compressed again.
    if not manifest["sizes"] or own.is_cut_off or len(own.member_ends) == 1:
        return True
    # A rank on another node may have added lines after the manifest was written.
    return manifest["sizes"].get(path.name) in own.member_ends


def _recover_groups(own: RankFile) -> None:
    """A recording without `watches` has 0 for every parameter group that ZeRO-1 or ZeRO-2 stepped.

    The groups that the script gave are the optimizer's, less those that were empty.
    """
    header = own.header
    if not header or "watches" in header or header["settings"].get("ZeRO stage") not in (1, 2):
        return
    used = sorted(set(header["asked_of"]))
    asked_of = dict(zip(header["sizes"], header["asked_of"], strict=True))
    for row in own.steps.values():
        judged = row["judged"]
        if not judged or not judged["given"] or len(judged["groups"]) == 1:
            continue
        if len(used) != len(judged["groups"]) or -1 in used:
            header["has_formula"] = False  # The update is then not judged.
            continue
        numbers = judged["given"]["groups"]
        for index, stretch in enumerate(header["stretches"]):
            if numbers[index] == 0:
                numbers[index] = used.index(asked_of[stretch["name"]])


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
        if (number := content["format"]) != FORMAT:
            raise BadInput(
                f"The recording {folder} has format {number!r:.20}, and this dsrepro opens format "
                f"{FORMAT}. Upgrade it."
            )
        return TypeAdapter(Manifest).validate_python(content)
    except OSError as error:
        raise BadInput(f"The recording {folder} cannot be opened: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"The recording {folder} is damaged: its {MANIFEST} cannot be read.") from None


def _rank(path: Path, rank: int, room: int) -> tuple[RankFile, int]:
    own = RankFile()
    size = 0
    check: StepCheck | None = None
    for number, line in enumerate(_lines(path, own), 1):
        if (size := size + len(line)) > room or number > MOST_LINES:
            raise Damaged(f"it unpacks to over {room // MB} MB or {MOST_LINES:,} lines")
        try:
            row: Row = _as_text(_rows().validate_json(line))
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))[:80]
            raise Damaged(f"line {number} is damaged{f' at {where}' if where else ''}") from None
        if row["row"] == "header":
            _require(own.header is None and is_sound_header(row, rank), number)
            own.header = row
            check = StepCheck(row)
        elif row["row"] == "step":
            _require(check is not None and check.is_sound(row) and row["step"] not in own.steps, number)
            _require(row["step"] > THINNED_EVERY or row["step"] == len(own.steps) + 1, number)
            own.steps[row["step"]] = row
        elif row["row"] == "unfollowed":
            own.unfollowed.append(row | {"what": row["what"][:LONGEST_TEXT]})
        elif row["row"] == "memory":
            _require(len(own.memory) <= THINNED_EVERY and is_sound_memory(row["stretch"]), number)
            own.memory.append(row["stretch"])
        elif row["row"] == "aside":
            own.has_trained_aside = True
        elif row["row"] == "exited":
            own.has_exited = True
            own.has_failed = row.get("has_failed", False)
        else:
            own.raised.append(
                row | {"error": row["error"][:LONGEST_TEXT], "place": row["place"][:LONGEST_TEXT]}
            )
    return own, size


def _lines(path: Path, own: RankFile) -> Iterator[bytes]:
    if not path.is_file() or path.is_symlink():
        raise Damaged("it is a link or no plain file")
    if path.stat().st_size > LARGEST_FILE:
        raise Damaged(f"it is over {LARGEST_FILE // MB} MB")
    content = path.read_bytes()
    start = 0
    while start < len(content):
        # A file that was compressed again has all its lines in one member.
        member = zlib.decompressobj(_GZIP)
        text = bytearray()
        last_line_end = 0
        while not member.eof and start < len(content):
            piece = content[start : start + _PIECE]
            text += member.decompress(piece)
            start += len(piece) - len(member.unused_data)
            last_line_end = max(last_line_end, text.rfind(b"\n", last_line_end))
            if len(text) - last_line_end > LONGEST_LINE:
                raise Damaged(f"a line has no end within {LONGEST_LINE // MB} MB")
            if len(text) > MOST_UNPACKED_IN_A_FILE:
                raise Damaged(f"it unpacks to over {MOST_UNPACKED_IN_A_FILE // MB} MB")
        if not member.eof:
            own.is_cut_off = True
        elif not text.endswith(b"\n"):
            raise Damaged("a line has no end")
        else:
            own.member_ends.add(start)
            yield from io.BytesIO(text)


def _as_text(value: Any) -> Any:
    """Names and words from a recording go into our sentences, where they must not act or begin a line."""
    if isinstance(value, str):
        return spelled_out(value)
    if isinstance(value, dict):
        return {spelled_out(key): _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_as_text, value))
    return value


@cache
def _rows() -> TypeAdapter[Row]:
    return TypeAdapter(Annotated[Row, Field(discriminator="row")])


def _require(holds: bool, line: int) -> None:
    if not holds:
        raise Damaged(f"line {line} does not fit the rest, or is past a limit")
