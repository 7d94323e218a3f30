"""Finds text in braces, over many lines or in the middle of one, and hands on what may be a config."""

import re

from dsrepro.intake import configs
from dsrepro.intake.config_file import MAX_BYTES, MAX_DEPTH, STRAIGHT_QUOTES, has_full_width_marks
from dsrepro.intake.configs import is_config_key
from dsrepro.intake.edits import Edits
from dsrepro.intake.items import Found, Item
from dsrepro.system.errors import BadInput

# MERGED: (was aftermath.py) Watches the text after a config, as a brace too many closes it early and leaves
# MERGED: a valid, shorter one.


_KEY = re.compile(r"""\s*(["'\u201c\u2018]?)([\w.-]+)["'\u201d\u2019]?\s*:""")
_BRACES = re.compile(r""""(?:[^"\\]|\\.)*"?|(?<!\w)'(?:[^'\\]|\\.)*'?|[{}]""")


class TextAfterConfig:
    def __init__(self, items: list[Item], last_line: int, is_nested: bool) -> None:
        """`is_nested` says that the config is a value in a dict whose start was not seen."""
        self.items, self._last_line, self._is_nested = items, last_line, is_nested
        self.is_broken = any(item.problem for item in items)
        self._depth = 0
        self._is_next, self._after_comma, self._after_gap = True, False, False

    def note_gap(self) -> None:
        self._after_gap = True

    def feed(self, number: int, text: str) -> None:
        """`text` has no comments."""
        if self._is_next and text.lstrip().startswith(","):
            self._after_comma, text = True, text.lstrip()[1:]
        if self._is_next and text.strip():
            self._is_next = False
            if (key := _KEY.match(text)) and (self._after_comma or not self._after_gap):
                is_quoted, name = key.groups()
                if is_config_key(name) or (is_quoted and not self._is_nested):
                    self._refuse(f"its keys go on at line {number}")
        for mark in _BRACES.findall(text):
            self._depth += {"{": 1, "}": -1}.get(mark, 0)
            if self._depth < 0 and not self._is_nested:
                self._refuse(f"the }} on line {number} closes nothing")

    def _refuse(self, fault: str) -> None:
        if self.is_broken:
            return
        self.is_broken = True
        for item in self.items:
            item.refuse(
                "stray_bracket",
                f"The config at line {item.line} is closed on line {self._last_line}, but {fault}. "
                "A brace is extra or missing, so ask for the file that ran.",
            )


# MERGED: (was blocks.py) Finds text in braces, over many lines or in the middle of one, and hands on what
# MERGED: may be a config.


_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#|//|/\*|[][{}():,]|```""")
_OPENING = re.compile(r"""\{\s*(?:$|["'\u201c\u2018\ufffd#/.]|\*\*|\w+\s*:)""")
# What a line inside a config can start with. Anything else is prose, so the config was cut off.
_CONTINUES = re.compile(
    r"""\s*(?:$|["'\u201c\u2018\ufffd#/{}()\],:.]|\*\*\w|\[(?!\d{4}-|[A-Za-z]{3})"""
    r"""|[-+]?\d[\d.e+-]*\s*(?:[],#/]|$)|[\w-]+\s*:|[\w.]+(?:[],([]|\s*(?:$|#|/[/*]))"""
    r"""|(?:if|else|for|and|or)\b)"""
)
_OWNER = re.compile(r"""(\w+)["'\u201d\u2019]?\]?\s*[:=]\s*$""", re.ASCII)
_IN_CODE = re.compile(r"(?:(?<!json )=|\breturn|\w\()\s*$", re.ASCII)
_IN_DICT = re.compile(r"""(?:["'\u201d\u2019]\s*:|\{[^{}]*)\s*$""")
_DIVIDEND = re.compile(r"(?<!true)(?<!false)(?<!null)(?<=[\w)\]]) ?$")
_HOST = re.compile(r"[\w.-]+: ")
_MOST_ON_A_LINE, _MOST_TOO_DEEP = 1000, 20
_LONGEST_TYPED = 2000
_FULL_WIDTH = (
    "Full-width marks were repaired. DeepSpeed would not read them so, and this is not the file that ran."
)


class BlockReader:
    """Whatever stands around the configs goes on to `edits`."""

    def __init__(self, found: Found, edits: Edits) -> None:
        self._found, self._edits = found, edits
        self.is_open = False
        self.aftermath: TextAfterConfig | None = None
        self._code: list[str] = []
        self._code_line = self._too_deep = 0
        self._host: str | None = None

    def feed(self, number: int, line: str, live: str, typed: str) -> None:
        """`live` is the line with spaces for its comments, and `typed` the line before it was normalized."""
        if self.is_open or self.aftermath:
            line, live = self._go_on(line, live)
        if not self.is_open:
            self._code_line = number
        if not line.isascii():
            live = live.translate(STRAIGHT_QUOTES)
        position = 0
        if self.is_open or _may_stay_open(live) or configs.mentions_config(live):
            position = self._take_blocks(number, line, live, typed)
        if not self.is_open:
            self._pass_on(number, live[position:])
            self._end_statement()
            if "```" in live:
                self._settle()

    def close(self) -> None:
        self._end_block(0)
        self._end_statement()
        self._settle()

    def _go_on(self, line: str, live: str) -> tuple[str, str]:
        # A launcher puts the same host name before every line.
        if self._host and line.startswith(self._host):
            line, live = line[len(self._host) :], live[len(self._host) :]
        if self.is_open:
            if not (self._in_comment or self._stack[-1] == "(" or self._belongs(line)):
                self.close()
        elif not _CONTINUES.match(live):
            self._settle()
        elif self.aftermath and not line.strip():
            self.aftermath.note_gap()
        return line, live

    def _belongs(self, line: str) -> bool:
        if _CONTINUES.match(line):
            return True
        # If a damaged line could open a block, the rest of this config would pass for a whole one.
        opening = _OPENING.search(line)
        if not opening or "=" in line[: opening.start()] or "```" in line:
            return False
        return not (self._is_cut_log_line() or self._is_after_gap())

    def _is_cut_log_line(self) -> bool:
        first = self._lines[0]
        is_config = self._is_code or first.strip() == "{" or configs.mentions_config(first)
        return len(self._lines) == 1 and not is_config

    def _is_after_gap(self) -> bool:
        return not self._lines[-1].strip()

    def _take_blocks(self, number: int, line: str, live: str, typed: str) -> int:
        straight, position = line if line.isascii() else line.translate(STRAIGHT_QUOTES), 0
        for _ in range(_MOST_ON_A_LINE):
            if not self.is_open:
                if not (opening := _OPENING.search(live, position)):
                    break
                self._pass_on(number, live[position : opening.start()])
                position = opening.start()
                self._open(number, live, position)
            end, ended = self._scan(straight, position)
            self._lines.append(line[position:end])
            self._live.append(live[position:end])
            self._typed.append(typed[:_LONGEST_TYPED])
            self._size += end - position + 1
            position = len(line) if len(self._stack) > MAX_DEPTH else end
            if self._size > MAX_BYTES:
                self._drop_large_block()
            elif ended:
                self._end_block(number)
            else:
                break
        return position

    def _open(self, number: int, line: str, position: int) -> None:
        before = line[max(0, position - 80) : position]
        owner, host = _OWNER.search(before), _HOST.match(line)
        self.is_open, self._first_line, self._in_comment = True, number, False
        self._owner, self._host = owner[1] if owner else None, host[0] if host else None
        self._is_code, self._is_nested = bool(_IN_CODE.search(before)), bool(_IN_DICT.search(before))
        self._lines: list[str] = []
        self._live: list[str] = []
        self._typed: list[str] = []
        self._stack: list[str] = []
        self._size = 0

    def _end_block(self, number: int) -> None:
        if not self.is_open:
            return
        self.is_open, text = False, "\n".join(self._lines).rstrip()
        items = list(configs.read_block(text, self._first_line, self._owner, self._is_code))
        whole = [item for item in items if not item.problem]
        if whole and has_full_width_marks("\n".join(self._typed)):
            for item in whole:
                item.notes.append(_FULL_WIDTH)
                item.repairs.append(_FULL_WIDTH)
        self._code.append(self._edits.stand_in_for(whole) if whole else "\n".join(self._live))
        is_debris = self.aftermath and self.aftermath.is_broken and self._owner and not whole
        if items and not (is_debris and not self._is_code):
            self._settle()
            self.aftermath = TextAfterConfig(items, number, self._is_nested)
        self._too_deep += len(self._stack) > MAX_DEPTH
        if self._too_deep > _MOST_TOO_DEEP:
            raise BadInput(f"text is nested deeper than the limit of {MAX_DEPTH}, again and again.")

    def _drop_large_block(self) -> None:
        self.is_open = False
        if configs.mentions_config("\n".join(self._lines)):
            problem = ("too_large", f"The config is larger than the limit of {MAX_BYTES:,} bytes.")
            self._found.add(Item("ds_config", self._first_line, problem=problem))

    def _pass_on(self, number: int, text: str) -> None:
        self._code.append(text)
        if self.aftermath:
            self.aftermath.feed(number, text)

    def _end_statement(self) -> None:
        if self._code:
            code, self._code = "".join(self._code), []
            if self._edits.wants(code):
                self._edits.feed(self._code_line, code)

    def _settle(self) -> None:
        if self.aftermath:
            for item in self.aftermath.items:
                self._found.add(item)
            self.aftermath = None

    def _scan(self, line: str, position: int) -> tuple[int, bool]:
        """Where the block's part of the line ends, and whether the block ends there."""
        if line.startswith("{") and self._gives_way():
            return 0, True
        while True:
            if self._in_comment:
                if (position := line.find("*/", position)) < 0:
                    return len(line), False
                self._in_comment, position = False, position + 2
            if not (token := _TOKENS.search(line, position)):
                return len(line), False
            position, mark = token.end(), token[0]
            if mark == "```":
                return token.start(), True
            if mark == "#" or (mark == "//" and not self._divides(line, token.start())):
                return len(line), False
            self._in_comment = mark == "/*"
            if mark in ("{", "[", "("):
                self._stack.append(mark)
            elif mark in ("}", "]", ")"):
                self._stack.pop()
            if not self._stack or len(self._stack) > MAX_DEPTH:
                return position, True

    def _divides(self, line: str, position: int) -> bool:
        return self._is_code and bool(_DIVIDEND.search(line[max(0, position - 8) : position]))

    def _gives_way(self) -> bool:
        """Whether a brace that starts a line starts something new. Else it is a fault in this block."""
        if self._stack[-1:] != ["{"] or self._in_comment:
            return False
        awaits_key = "".join(self._live[-5:]).rstrip().endswith(",")
        return awaits_key and self._is_after_gap()


def _may_stay_open(line: str) -> bool:
    """Without a full scan, as logs are full of small dicts. A brace in a string can even the count."""
    if line.count("{") != line.count("}"):
        return True
    return line.rfind("{") > line.rfind("}") or line.rstrip().endswith(",")
