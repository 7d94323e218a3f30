"""What are the lines of a paste, and which parts of them are comments or a person's captions?

`read_lines` and `text_lines` decode text however an editor, a shell or a web page saved it. They work a piece
at a time, so a large log is never held whole. `Comments` then blanks the comments of Python, YAML, Hjson,
shells and Markdown, in text that may mix them with prose. `is_caption`, `names_a_run` and `is_omission`
recognize what people write between the lines that they paste.
"""

import html
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import webencodings

from dsrepro.system.errors import BadInput

MAX_BYTES = 1_000_000_000
_PIECE = 1 << 20
STANDARD_INPUT = "-"
# ANSI colour codes, as in `^[[31m`. A web page shows the escape character as one of the other three.
_COLOURS = re.compile(r"(?:\x1b|\ufffd|\u241b|\^\[)\[[0-9;?]{0,40}[A-Za-z]")
_ENTITIES = re.compile(r"&(?:quot|gt|lt|amp|nbsp|#39|#34|#x27);")
# What editors and web pages slip in, with what replaces it. The last is Markdown's escaped underscore.
_INVISIBLE = {"\ufeff": "", "\u200b": "", "\u00a0": " ", "\u202f": " ", "\0": "", "\\_": "_"}
_DOCUMENT_SIGNATURES = ("%PDF", "{\\rtf", "\ufffdPNG")

# The marks that open a comment, a docstring or a code fence. Strings match too, so that a mark inside one is
# passed over, as in `"a # b"`.
_COMMENT_MARKS = re.compile(r'''"""|\'\'\'|"(?:[^"\\]|\\.)*"?|(?<!\w)'(?:[^'\\]|\\.)*'?|\#|//|/\*|<!--|```''')
_CLOSING_MARKS = {"/*": "*/", "<!--": "-->", '"""': '"""', "'''": "'''"}
_BEFORE_A_HASH = tuple(" \t,;{}[])\"'`")

FURTHEST_APART = 20
"""With more lines than this between them, settings are not taken to be of one file or command."""
DOTS = r"(?:\.{3,}|。{2,}|[·・]{3,}|⋯+|\. \. \.)"
# A whole line that stands for missing text: `...`, `[...] (more keys)` or `<rest omitted>`.
_OMISSION = re.compile(
    rf"[-(\[<{{ ]*{DOTS}[-)\]>}}., ]*(?:[(\[<].{{0,60}})?|.{{0,20}}(?:省略|同上).{{0,20}}"
    r"|[(\[<【].{0,40}(?i:omitted|snip|truncated|skipped|略).{0,40}[)\]>】]"
)
_LONGEST_CAPTION = 400
# A log's line starts with its time, its level or its rank, and a line of code in a traceback is indented.
_PROGRAM_OUTPUT = re.compile(
    r"\s{4}|\[(?:\d|rank|default)|\d{2,4}[-/]\d\d[-/]\d\d|\*{3}|\s*\[?(?:DEBUG|INFO|WARN|ERROR|NOTE)"
)
# Markup may follow the colon: `**My log:**`.
_ENDS_IN_A_COLON = re.compile(r":[*_`]{0,3}(?:</\w{1,10}>)?$")
# Such as `### ZeRO-3`, `**Old run**`, `== new ==` or `<summary>Log</summary>`.
_SET_AS_A_TITLE = re.compile(
    r"#{1,6} ?\w.*|\*\*[^*]+\*\*|[-=]{2,} ?[^-=\s].*[-=]{2}|【.+】|(?:<details>\s*)?<summary>.*"
)
# A caption with no markup: `with offload` or `stage 2`. DeepSpeed's own labels for memory, such as "After
# initializing optimizer states", are left out.
_SAYS_WHICH_RUN = re.compile(
    r"(?i:before|after|with|without|using)\b(?! (?:init|forw|backw|step|creat|/))[^:=]{0,60}"
    r"|(?i:baseline|ddp|fsdp|(?:zero|stage|run)[- ]?\d)|\w{0,12}[前后]"
)
# A word that sets one run against another: `after`, `0.14.4` or `zero3`.
_NAMES_A_RUN = re.compile(
    r"\b(?:before|after(?! \d)|old|new|good|bad|slow|fast|baseline|ddp|fsdp|pytorch)\b|\b0\.\d+\.\d"
    r"|\b(?:zero|stage|run|exp|test|ds|z|fp|bf|gas)[-_ ]?\d|[之改级新化][前后]",
    re.IGNORECASE | re.ASCII,
)


class UnreadableFile(BadInput):
    """The message names the file, which those of the readers cannot."""


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A very long or redrawn line comes in parts that share a number."""
    return _numbered_lines(_decoded(path))


def text_lines(text: str) -> Iterator[tuple[int, str]]:
    """Does what `read_lines` does, for text that is already in memory."""
    if len(text) > MAX_BYTES:
        raise BadInput(f"The text is larger than the limit of {MAX_BYTES:,} bytes.")
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    # Encoding replaces lone surrogates, which could not be printed later.
    return _numbered_lines(piece.encode(errors="replace").decode() for piece in pieces)


def _numbered_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    number = 1
    unfinished = ""
    line_end = ""
    for piece in chain(pieces, [None]):
        if piece is None:
            piece = line_end or "\n"  # The last line may lack its end.
        text = unfinished + piece
        # The first text decides how lines end: with "\r" only if it has no "\n" at all.
        if not line_end and text:
            line_end = "\r" if "\r" in text and "\n" not in text else "\n"
        finished, has_line_end, unfinished = text.rpartition(line_end or "\n")
        if has_line_end:
            # A progress bar returns to the start of its line, which editors still count as one.
            part_end = "\r" if line_end == "\n" else "\n"
            for line in _tidied(finished).split(line_end):
                for part in line.strip("\r\n").split(part_end):
                    yield number, part
                number += 1
        if len(unfinished) > _PIECE:
            # A very long line is cut after a dict or a redrawing if it has one, so that entries stay whole.
            cut = max(unfinished.rfind("}"), unfinished.rfind("\r")) + 1 or len(unfinished)
            for part in _tidied(unfinished[:cut]).split("\r"):
                yield number, part
            unfinished = unfinished[cut:]


def _tidied(text: str) -> str:
    """Removes invisible characters and colour codes, and resolves HTML entities."""
    for unwanted, wanted in _INVISIBLE.items():
        text = text.replace(unwanted, wanted)
    if any(mark in text for mark in ("\x1b", "\ufffd", "\u241b", "^[")):
        text = _COLOURS.sub("", text)
    return _ENTITIES.sub(lambda match: html.unescape(match[0]).replace("\u00a0", " "), text)


def _decoded(path: Path) -> Iterator[str]:
    """Decodes UTF-8, or UTF-16 if there is a byte-order mark, as PowerShell writes it."""
    pieces, _ = webencodings.iter_decode(_byte_pieces(path), "utf-8", errors="replace")
    start = next(pieces, "")
    if start.startswith(_DOCUMENT_SIGNATURES) or start.count("\0", 0, 1000) > 1:
        raise UnreadableFile(
            f"{path} is not text, or is in UTF-32, or in UTF-16 with no byte-order mark. "
            "Save it as plain text in UTF-8."
        )
    yield start
    yield from pieces


def _byte_pieces(path: Path) -> Iterator[bytes]:
    too_large = UnreadableFile(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        piped = str(path) == STANDARD_INPUT
        with nullcontext(sys.stdin.buffer) if piped else path.expanduser().open("rb") as stream:
            if not piped and path.expanduser().stat().st_size > MAX_BYTES:
                raise too_large
            total = 0
            while piece := stream.read(_PIECE):
                total += len(piece)
                if total > MAX_BYTES:
                    raise too_large
                yield piece
    except OSError as error:
        raise UnreadableFile(f"Cannot read {path}: {error.strerror}.") from None


class Comments:
    """Blanks comments line by line, and remembers one that stays open."""

    def __init__(self, is_python: bool) -> None:
        self._is_python = is_python
        self._in_fence = False
        self.awaited: str | None = None
        """This is the mark that will end the open comment or long string."""
        self._hides = False
        """Whether what is open is a comment. A long string is kept."""

    def blanked(self, line: str, in_braces: bool, is_continued: bool) -> str:
        """Returns the line with spaces for its comments, so that positions hold.

        `in_braces` says that the line is inside a dict, and `is_continued` that it is in the middle of a
        statement. Triple quotes are no docstring in either place.
        """
        # A code fence ends whatever was left open, except for an HTML comment, which can hold fences.
        if not self._is_python and line.lstrip().startswith("```") and self.awaited != "-->":
            self.awaited = None
        kept = []
        position = 0
        while position < len(line):
            if self.awaited:
                closed_at = line.find(self.awaited, position)
                end = len(line) if closed_at < 0 else closed_at + len(self.awaited)
                kept.append(" " * (end - position) if self._hides else line[position:end])
                position = end
                if closed_at >= 0:
                    self.awaited = None
            elif mark := _COMMENT_MARKS.search(line, position):
                kept.append(line[position : mark.start()])
                is_comment = self._starts_comment(mark, in_braces, is_continued)
                if is_comment and mark[0] not in _CLOSING_MARKS:
                    return "".join(kept).ljust(len(line))
                kept.append(" " * len(mark[0]) if is_comment else mark[0])
                position = mark.end()
                if mark[0] == "```":
                    self._in_fence = not self._in_fence
                elif is_comment or (mark[0] in ('"""', "'''") and self._in_code):
                    self.awaited = _CLOSING_MARKS[mark[0]]
                    self._hides = is_comment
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
        """Tells a comment from the same mark in prose, as in an issue's number, a URL or a glob."""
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


def names_a_run(caption: str) -> bool:
    """Whether it sets what follows against another run, as "After:" does and "Later on:" does not."""
    return bool(_NAMES_A_RUN.search(caption))


def is_omission(line: str) -> bool:
    """Whether the line stands for text that was left out, as "..." and "(省略)" do."""
    return bool(_OMISSION.fullmatch(line.strip()))


def is_caption(line: str) -> bool:
    """Whether a person wrote the line to say what comes next, as in "After:", "### ZeRO-3" and "升级后"."""
    if len(line) > _LONGEST_CAPTION or _PROGRAM_OUTPUT.match(line):
        return False
    text = line.strip()
    return bool(
        _ENDS_IN_A_COLON.search(text) or _SET_AS_A_TITLE.fullmatch(text) or _SAYS_WHICH_RUN.fullmatch(text)
    )
