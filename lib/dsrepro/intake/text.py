"""Reads text however an editor, a shell or a web page saved it, a piece at a time."""

import codecs
import html
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from dsrepro.errors import BadInput

MAX_BYTES = 1_000_000_000
PIECE = 1 << 20
STANDARD_INPUT = "-"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A web page shows the escape character as one of the others.
_COLOURS = re.compile(r"(?:\x1b|\ufffd|\u241b|\^\[)\[[0-9;?]{0,40}[A-Za-z]")
_ENTITIES = re.compile(r"&(?:quot|gt|lt|amp|nbsp|#39|#34|#x27);")
_INVISIBLE = {"\ufeff": "", "\u200b": "", "\u00a0": " ", "\u202f": " ", "\0": "", "\\_": "_"}
_NOT_TEXT = (b"%PDF", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"\x1f\x8b", b"{\\rtf")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("dsrepro-windows-1252", _as_windows_1252)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. A very long or redrawn line comes in parts that share a number."""
    number, rest, line_end = 1, "", ""
    for piece in chain(_decoded(path), [None]):
        text = rest + (line_end or "\n" if piece is None else piece)
        if not line_end and len(text) > 0:
            line_end = "\r" if "\r" in text and "\n" not in text else "\n"
        whole, ended, rest = text.rpartition(line_end or "\n")
        for line in _tidied(whole).split(line_end) if ended else ():
            # A progress bar returns to the start of its line, which editors still count as one.
            for part in line.strip("\r\n").split("\r" if line_end == "\n" else "\n"):
                yield number, part
            number += 1
        if len(rest) > PIECE:
            cut = max(rest.rfind("}"), rest.rfind("\r")) + 1 or len(rest)
            yield from ((number, part) for part in _tidied(rest[:cut]).split("\r"))
            rest = rest[cut:]


def _tidied(text: str) -> str:
    for unwanted, wanted in _INVISIBLE.items():
        text = text.replace(unwanted, wanted)
    if any(mark in text for mark in ("\x1b", "\ufffd", "\u241b", "^[")):
        text = _COLOURS.sub("", text)
    return _ENTITIES.sub(lambda match: html.unescape(match[0]).replace("\u00a0", " "), text)


def _decoded(path: Path) -> Iterator[str]:
    too_large = BadInput(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        piped = str(path) == STANDARD_INPUT
        with nullcontext(sys.stdin.buffer) if piped else path.expanduser().open("rb") as stream:
            if not piped and path.expanduser().stat().st_size > MAX_BYTES:
                raise too_large
            data = stream.read(PIECE)
            decoder, total = _decoder(data, path), 0
            while data:
                if (total := total + len(data)) > MAX_BYTES:
                    raise too_large
                yield decoder.decode(data)
                data = stream.read(PIECE)
            yield decoder.decode(b"", final=True)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def _decoder(start: bytes, path: Path) -> codecs.IncrementalDecoder:
    encoding = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
    even, odd = (start[first:1000:2].count(0) for first in (0, 1))
    if encoding is None and max(even, odd) > len(start[:1000]) / 4 and min(even, odd) < max(even, odd) / 8:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if encoding:
        return codecs.getincrementaldecoder(encoding)("replace")
    if start.startswith(_NOT_TEXT) or start[:1000].count(0) > 1:
        raise BadInput(f"{path} is not text. Save it as plain text in UTF-8.")
    return codecs.getincrementaldecoder("utf-8")("dsrepro-windows-1252")
