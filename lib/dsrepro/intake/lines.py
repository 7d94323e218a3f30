"""Reads text however an editor, a shell or a web page saved it, a piece at a time."""

import html
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import webencodings

from dsrepro.system.errors import BadInput

# MERGED: (was text.py) Reads text however an editor, a shell or a web page saved it, a piece at a time.


MAX_BYTES = 1_000_000_000
PIECE = 1 << 20
STANDARD_INPUT = "-"
# A web page shows the escape character as one of the others.
_COLOURS = re.compile(r"(?:\x1b|\ufffd|\u241b|\^\[)\[[0-9;?]{0,40}[A-Za-z]")
_ENTITIES = re.compile(r"&(?:quot|gt|lt|amp|nbsp|#39|#34|#x27);")
_INVISIBLE = {"\ufeff": "", "\u200b": "", "\u00a0": " ", "\u202f": " ", "\0": "", "\\_": "_"}
_DOCUMENTS = ("%PDF", "{\\rtf", "\ufffdPNG")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. A very long or redrawn line comes in parts that share a number."""
    return _lines(_decoded(path))


def text_lines(text: str) -> Iterator[tuple[int, str]]:
    if len(text) > MAX_BYTES:
        raise BadInput(f"The text is larger than the limit of {MAX_BYTES:,} bytes.")
    pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    return _lines(piece.encode(errors="replace").decode() for piece in pieces)


def _lines(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    number, rest, line_end = 1, "", ""
    for piece in chain(pieces, [None]):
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
    pieces, _ = webencodings.iter_decode(_pieces(path), "utf-8", errors="replace")
    start = next(pieces, "")
    if start.startswith(_DOCUMENTS) or start.count("\0", 0, 1000) > 1:
        raise BadInput(
            f"{path} is not text, or is in UTF-32, or in UTF-16 with no byte-order mark. "
            "Save it as plain text in UTF-8."
        )
    yield start
    yield from pieces


def _pieces(path: Path) -> Iterator[bytes]:
    too_large = BadInput(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        piped = str(path) == STANDARD_INPUT
        with nullcontext(sys.stdin.buffer) if piped else path.expanduser().open("rb") as stream:
            if not piped and path.expanduser().stat().st_size > MAX_BYTES:
                raise too_large
            total = 0
            while piece := stream.read(PIECE):
                if (total := total + len(piece)) > MAX_BYTES:
                    raise too_large
                yield piece
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


# MERGED: (was comments.py) Blanks the comments of Python, YAML, Hjson, shells and Markdown, in text that
# MERGED: may mix them with prose.


_MARKS = re.compile(
    r'''"""|\'\'\'|"(?:[^"\\]|\\.)*"?|(?<!\w)'(?:[^'\\]|\\.)*'?|\#|//|/\*|<!--|```'''  # Strings hide marks.
)
_ENDS = {"/*": "*/", "<!--": "-->", '"""': '"""', "'''": "'''"}
_BEFORE_A_HASH = tuple(" \t,;{}[])\"'`")


class Comments:
    def __init__(self, is_python: bool) -> None:
        self._is_python, self._in_fence = is_python, False
        self.awaited: str | None = None
        """What ends the comment or long string that is open."""
        self._hides = False

    def blanked(self, line: str, in_braces: bool, is_continued: bool) -> str:
        """Spaces stand for what is hidden, so that positions hold. A continued statement has no docstring."""
        if not self._is_python and line.lstrip().startswith("```") and self.awaited != "-->":
            self.awaited = None
        kept, position = [], 0
        while position < len(line):
            if self.awaited:
                found = line.find(self.awaited, position)
                end = len(line) if found < 0 else found + len(self.awaited)
                kept.append(" " * (end - position) if self._hides else line[position:end])
                self.awaited, position = self.awaited if found < 0 else None, end
            elif mark := _MARKS.search(line, position):
                kept.append(line[position : mark.start()])
                is_comment = self._starts_comment(mark, in_braces, is_continued)
                if is_comment and mark[0] not in _ENDS:
                    return "".join(kept).ljust(len(line))
                kept.append(" " * len(mark[0]) if is_comment else mark[0])
                position = mark.end()
                if mark[0] == "```":
                    self._in_fence = not self._in_fence
                elif is_comment or (mark[0] in ('"""', "'''") and self._in_code):
                    self.awaited, self._hides = _ENDS[mark[0]], is_comment
            else:
                break
        return "".join(kept) + line[position:]

    @property
    def is_hiding(self) -> bool:
        """Whether a comment of several lines is open."""
        return bool(self.awaited) and self._hides

    @property
    def _in_code(self) -> bool:
        return self._is_python or self._in_fence

    def _starts_comment(self, mark: re.Match[str], in_braces: bool, is_continued: bool) -> bool:
        before = mark.string[max(0, mark.start() - 80) : mark.start()]
        is_first = not before.strip(" \t\\")
        match mark[0]:
            case "#":
                is_apart = before.endswith(_BEFORE_A_HASH)
                is_issue_number = mark.string[mark.end() : mark.end() + 1].isdigit()
                return is_first or in_braces or self._is_python or (is_apart and not is_issue_number)
            case "//" | "/*" if not self._is_python:
                is_in_path = before[-1:].isalpha() or before.endswith((":", "/", ".", "*"))
                follows_value = before.rstrip().endswith((",", ";", "{", "}"))
                return is_first or follows_value or (in_braces and not is_in_path)
            case "<!--":
                return not self._in_code and not before.endswith("`")
            case '"""' | "'''":
                # Outside code, people use these as a fence.
                return self._in_code and is_first and not (in_braces or is_continued)
        return False


# MERGED: (was prose.py) Recognizes what people write between the lines that they paste: captions, and marks
# MERGED: of omission.


FURTHEST_APART = 20
"""With more lines than this between them, settings are not taken to be of one file or command."""
DOTS = r"(?:\.{3,}|。{2,}|[·・]{3,}|⋯+|\. \. \.)"
_OMISSION = re.compile(
    rf"[-(\[<{{ ]*{DOTS}[-)\]>}}., ]*(?:[(\[<].{{0,60}})?|.{{0,20}}(?:省略|同上).{{0,20}}"
    r"|[(\[<【].{0,40}(?i:omitted|snip|truncated|skipped|略).{0,40}[)\]>】]"
)
_LONGEST_CAPTION = 400
# A log's line starts with its time, its level or its rank, and a line of code in a traceback is indented.
_OF_A_PROGRAM = re.compile(
    r"\s{4}|\[(?:\d|rank|default)|\d{2,4}[-/]\d\d[-/]\d\d|\*{3}|\s*\[?(?:DEBUG|INFO|WARN|ERROR|NOTE)"
)
_ENDS_IN_A_COLON = re.compile(r":[*_`]{0,3}(?:</\w{1,10}>)?$")
_SET_AS_A_TITLE = re.compile(
    r"#{1,6} ?\w.*|\*\*[^*]+\*\*|[-=]{2,} ?[^-=\s].*[-=]{2}|【.+】|(?:<details>\s*)?<summary>.*"
)
_SAYS_WHICH_RUN = re.compile(
    r"(?i:before|after|with|without|using)\b(?! (?:init|forw|backw|step|creat|/))[^:=]{0,60}"
    r"|(?i:baseline|ddp|fsdp|(?:zero|stage|run)[- ]?\d)|\w{0,12}[前后]"
)
_NAMES_A_RUN = re.compile(
    r"\b(?:before|after(?! \d)|old|new|good|bad|slow|fast|baseline|ddp|fsdp|pytorch)\b|\b0\.\d+\.\d"
    r"|\b(?:zero|stage|run|exp|test|ds|z|fp|bf|gas)[-_ ]?\d|[之改级新化][前后]",
    re.IGNORECASE | re.ASCII,
)


def names_a_run(caption: str) -> bool:
    """Whether it sets what follows against another run, as "After:" does and "Later on:" does not."""
    return bool(_NAMES_A_RUN.search(caption))


def is_omission(line: str) -> bool:
    """Whether the line stands for text that was left out, as "..." and "(省略)" do."""
    return bool(_OMISSION.fullmatch(line.strip()))


def is_caption(line: str) -> bool:
    """Whether a person wrote the line to say what comes next, as in "After:", "### ZeRO-3" and "升级后"."""
    if len(line) > _LONGEST_CAPTION or _OF_A_PROGRAM.match(line):
        return False
    text = line.strip()
    return bool(
        _ENDS_IN_A_COLON.search(text) or _SET_AS_A_TITLE.fullmatch(text) or _SAYS_WHICH_RUN.fullmatch(text)
    )
