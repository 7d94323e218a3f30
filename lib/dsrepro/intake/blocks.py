"""Finds text in braces, over many lines or in the middle of one, and hands on what may be a config."""

import re

from dsrepro.errors import BadInput
from dsrepro.intake import configs
from dsrepro.intake.config_file import MAX_BYTES, MAX_DEPTH, STRAIGHT_QUOTES
from dsrepro.intake.items import Found, Item

_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#.*|//.*|/\*|[][{}():,]|```""")
_OPENING = re.compile(r"""\{\s*(?:$|["'\u201c\u2018#/.\u2026]|\*\*|\w+\s*:)""")
# What a line inside a config can start with. Anything else is prose, so the config was cut off.
_CONTINUES = re.compile(
    r"""\s*(?:$|["'\u201c\u2018#/{}()\],.\u2026]|\*\*\w|\[(?!\d{4}-|[A-Za-z]{3})|[-+]?\d[\d.e+-]*\s*(?:[],]|$)"""
    r"""|[\w-]+\s*:|[\w.]+(?:[,([]|\s*$)|(?:if|else|for|and|or)\b)"""
)
_OWNER = re.compile(r"""(\w+)["'\u201d\u2019]?\]?\s*[:=]\s*$""")
_HOST = re.compile(r"[\w.-]+: ")
_EDIT = re.compile(r"\b(\w{1,60})(?:\[[^\]]{1,80}\]){0,5}(?:\.(?:update|pop)\(|(?<=\]) *[-+*]?=(?!=))")
_MOST_ON_A_LINE, _MOST_TOO_DEEP = 1000, 20


class Blocks:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.is_open = False
        self._named: dict[str, Item] = {}
        self._too_deep = 0

    def note_edit(self, number: int, line: str) -> None:
        """Python that changes a config after it was written leaves its values unknown."""
        if self._named and (edit := _EDIT.search(line)) and (item := self._named.pop(edit[1], None)):
            sentence = f"Line {number} changes the config at line {item.line}, and nothing is evaluated."
            item.problem = ("unresolved_expression", f"{sentence} Ask for the final values.")
            item.values = {}

    def feed(self, number: int, line: str) -> None:
        if self.is_open:
            line = self._without_host(line)
            if not (self._in_comment or self._stack[-1] == "(" or _CONTINUES.match(line)):
                self.close()
        if not self.is_open and line.count("{") == line.count("}") and not configs.mentions_config(line):
            return
        position = 0
        for _ in range(_MOST_ON_A_LINE):
            if not self.is_open:
                if not (opening := _OPENING.search(line, position)):
                    return
                position = opening.start()
                self._open(number, line, position)
            position = self._take(line, position)
            if self.is_open:
                return

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for item in configs.read_block("\n".join(self._lines).rstrip(), self._first_line, self._owner):
                self._found.add(item)
                if self._owner and not item.problem:
                    self._named[self._owner] = item
            self._too_deep += len(self._stack) > MAX_DEPTH
            if self._too_deep > _MOST_TOO_DEEP:
                raise BadInput(f"text is nested deeper than the limit of {MAX_DEPTH}, again and again.")

    def _open(self, number: int, line: str, position: int) -> None:
        owner, host = _OWNER.search(line[max(0, position - 80) : position]), _HOST.match(line)
        self.is_open, self._first_line, self._in_comment = True, number, False
        self._owner, self._host = owner and owner[1], host and host[0]
        self._lines: list[str] = []
        self._stack: list[str] = []
        self._size, self._previous = 0, ":"

    def _without_host(self, line: str) -> str:
        """A launcher puts the same host name before every line."""
        return line[len(self._host) :] if self._host and line.startswith(self._host) else line

    def _take(self, line: str, start: int) -> int:
        """Adds the line from `start`, and gives where the block ended on it."""
        end, ended = self._scan(line if line.isascii() else line.translate(STRAIGHT_QUOTES), start)
        self._lines.append(line[start:end])
        self._size += end - start + 1
        if self._size > MAX_BYTES:
            self.is_open = False
            if configs.mentions_config("\n".join(self._lines)):
                problem = ("too_large", f"The config is larger than the limit of {MAX_BYTES:,} bytes.")
                self._found.add(Item("ds_config", self._first_line, problem=problem))
        elif ended:
            self.close()
        return len(line) if len(self._stack) > MAX_DEPTH else end

    def _scan(self, line: str, position: int) -> tuple[int, bool]:
        while True:
            if self._in_comment:
                if (position := line.find("*/", position)) < 0:
                    return len(line), False
                self._in_comment, position = False, position + 2
            if not (token := _TOKENS.search(line, position)):
                return len(line), False
            position, mark = token.end(), token[0]
            # A brace where a key belongs starts something new.
            if mark == "```" or (mark == "{" and self._stack[-1:] == ["{"] and self._previous == ","):
                return token.start(), True
            self._in_comment = mark == "/*"
            if mark in ("{", "[", "("):
                self._stack.append(mark)
            elif mark in ("}", "]", ")"):
                self._stack.pop()
            if not self._stack or len(self._stack) > MAX_DEPTH:
                return position, True
            if mark[0] not in "#/":
                self._previous = mark[0]
