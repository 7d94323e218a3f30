"""Where does a config start and end in a paste?

A block is text in braces, over many lines or in the middle of one. `BlockReader` counts brackets to find each
block, and gives its text to `configs.read_block`. The code around the blocks goes to `Edits`, which looks for
changes to them. A config's items are held back while `TextAfterConfig` reads on, because one brace too many
closes a config early and leaves a valid, shorter one.
"""

import re

from dsrepro.intake import configs
from dsrepro.intake.config_file import MAX_BYTES, MAX_DEPTH, STRAIGHT_QUOTES, has_full_width_marks
from dsrepro.intake.configs import is_config_key
from dsrepro.intake.edits import Edits
from dsrepro.intake.items import Item, ItemCollector, Problem
from dsrepro.system.errors import BadInput

# A key at the start of a line, and its opening quote if it has one: `  "stage": 3`.
_KEY = re.compile(r"""\s*(["'\u201c\u2018]?)([\w.-]+)["'\u201d\u2019]?\s*:""")
# Strings match too, so that a brace inside one is not counted: `"a}b"`.
_BRACES = re.compile(r""""(?:[^"\\]|\\.)*"?|(?<!\w)'(?:[^'\\]|\\.)*'?|[{}]""")

# Strings, comment marks, brackets, punctuation and code fences, as in `"stage": 3, # ZeRO`.
_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#|//|/\*|[][{}():,]|```""")
# A brace that may open a dict: `{"fp16"`, `{stage:`, `{**base`, or one that ends its line.
_OPENING = re.compile(r"""\{\s*(?:$|["'\u201c\u2018\ufffd#/.]|\*\*|\w+\s*:)""")
# What a line inside a config can start with: `"stage": 3`, `},`, `5e8,`, `stage: 3` or `else None`. Anything
# else is prose or a log, so the config was cut off.
_CONTINUES = re.compile(
    r"""\s*(?:$|["'\u201c\u2018\ufffd#/{}()\],:.]|\*\*\w|\[(?!\d{4}-|[A-Za-z]{3})"""
    r"""|[-+]?\d[\d.e+-]*\s*(?:[],#/]|$)|[\w-]+\s*:|[\w.]+(?:[],([]|\s*(?:$|#|/[/*]))"""
    r"""|(?:if|else|for|and|or)\b)"""
)

# These three are searched in the text before an opening brace.
# The key or variable that gets the block: `"fp16": ` or `ds_config = `.
_OWNER = re.compile(r"""(\w+)["'\u201d\u2019]?\]?\s*[:=]\s*$""", re.ASCII)
# The block is a Python expression: `config = `, `return ` or `initialize(`. The engine's dump prints JSON
# after "json =".
_IN_CODE = re.compile(r"(?:(?<!json )=|\breturn|\w\()\s*$", re.ASCII)
# The block is a value in another dict: `"deepspeed": `.
_IN_DICT = re.compile(r"""(?:["'\u201d\u2019]\s*:|\{[^{}]*)\s*$""")
# What stands before a // that divides and starts no comment: `batch_size `.
_DIVIDEND = re.compile(r"(?<!true)(?<!false)(?<!null)(?<=[\w)\]]) ?$")
# What pdsh puts before each line: `worker-1: `.
_HOST = re.compile(r"[\w.-]+: ")
_MOST_ON_A_LINE = 1000
_MOST_TOO_DEEP = 20
_LONGEST_TYPED = 2000
_FULL_WIDTH = (
    "Full-width marks were repaired. DeepSpeed would not read them so, and this is not the file that ran."
)


class BlockReader:
    """Finds the blocks. Whatever stands around the configs goes on to `edits`."""

    def __init__(self, collector: ItemCollector, edits: Edits) -> None:
        self._collector = collector
        self._edits = edits
        self.is_open = False
        self.after_config: TextAfterConfig | None = None
        """This holds the last config's items until the text after it has been seen."""
        self._code: list[str] = []
        """These are the pieces of the statement for `edits`, with a stand-in for each config."""
        self._code_line = 0
        self._too_deep_count = 0
        self._host: str | None = None

    def feed(self, number: int, line: str, uncommented: str, typed: str) -> None:
        """`uncommented` has spaces for the comments, and `typed` is the line before it was normalized."""
        if self.is_open or self.after_config:
            line, uncommented = self._continue_or_close(line, uncommented)
        if not self.is_open:
            self._code_line = number
        if not line.isascii():
            uncommented = uncommented.translate(STRAIGHT_QUOTES)
        position = 0
        if self.is_open or _may_stay_open(uncommented) or configs.mentions_config(uncommented):
            position = self._take_blocks(number, line, uncommented, typed)
        if not self.is_open:
            self._pass_on_code(number, uncommented[position:])
            self._end_statement()
            if "```" in uncommented:
                self._release_config()

    def close(self) -> None:
        self._end_block(number=0)
        self._end_statement()
        self._release_config()

    def _continue_or_close(self, line: str, uncommented: str) -> tuple[str, str]:
        """Closes what this line cannot be part of. Returns both forms without the host's name."""
        # A launcher puts the same host name before every line.
        if self._host and line.startswith(self._host):
            line = line[len(self._host) :]
            uncommented = uncommented[len(self._host) :]
        if self.is_open:
            if not (self._in_comment or self._brackets[-1] == "(" or self._belongs_to_block(line)):
                self.close()
        elif not _CONTINUES.match(uncommented):
            self._release_config()
        elif self.after_config and not line.strip():
            self.after_config.note_gap()
        return line, uncommented

    def _belongs_to_block(self, line: str) -> bool:
        if _CONTINUES.match(line):
            return True
        # If a damaged line could open a block, the rest of this config would pass for a whole one.
        opening = _OPENING.search(line)
        if not opening or "=" in line[: opening.start()] or "```" in line:
            return False
        return not (self._is_cut_log_line() or self._is_after_gap())

    def _is_cut_log_line(self) -> bool:
        """Whether the open block is only a dict in a log, whose line was cut off."""
        first = self._lines[0]
        is_config = self._is_code or first.strip() == "{" or configs.mentions_config(first)
        return len(self._lines) == 1 and not is_config

    def _is_after_gap(self) -> bool:
        return not self._lines[-1].strip()

    def _take_blocks(self, number: int, line: str, uncommented: str, typed: str) -> int:
        """Takes the line's blocks, or its part of the open one. Returns where the rest begins."""
        straight = line if line.isascii() else line.translate(STRAIGHT_QUOTES)
        position = 0
        for _ in range(_MOST_ON_A_LINE):
            if not self.is_open:
                opening = _OPENING.search(uncommented, position)
                if not opening:
                    break
                self._pass_on_code(number, uncommented[position : opening.start()])
                position = opening.start()
                self._open(number, uncommented, position)
            end, ended = self._find_block_end(straight, position)
            self._lines.append(line[position:end])
            self._uncommented.append(uncommented[position:end])
            self._typed.append(typed[:_LONGEST_TYPED])
            self._size += end - position + 1
            position = len(line) if len(self._brackets) > MAX_DEPTH else end
            if self._size > MAX_BYTES:
                self._drop_large_block()
            elif ended:
                self._end_block(number)
            else:
                break
        return position

    def _open(self, number: int, line: str, position: int) -> None:
        before = line[max(0, position - 80) : position]
        owner = _OWNER.search(before)
        host = _HOST.match(line)
        self.is_open = True
        self._first_line = number
        self._in_comment = False
        self._owner = owner[1] if owner else None
        self._host = host[0] if host else None
        self._is_code = bool(_IN_CODE.search(before))
        self._is_nested = bool(_IN_DICT.search(before))
        self._lines: list[str] = []
        self._uncommented: list[str] = []
        self._typed: list[str] = []
        self._brackets: list[str] = []
        self._size = 0

    def _end_block(self, number: int) -> None:
        if not self.is_open:
            return
        self.is_open = False
        text = "\n".join(self._lines).rstrip()
        items = list(configs.read_block(text, self._first_line, self._owner, is_code=self._is_code))
        whole = [item for item in items if not item.problem]
        if whole and has_full_width_marks("\n".join(self._typed)):
            for item in whole:
                item.notes.append(_FULL_WIDTH)
                item.repairs.append(_FULL_WIDTH)
        self._code.append(self._edits.stand_in_for(whole) if whole else "\n".join(self._uncommented))
        # The sections that follow a broken config are its remains, and get no items of their own.
        follows_broken_config = self.after_config and self.after_config.is_broken
        is_remains = follows_broken_config and self._owner and not whole and not self._is_code
        if items and not is_remains:
            self._release_config()
            self.after_config = TextAfterConfig(items, number, self._is_nested)
        self._too_deep_count += len(self._brackets) > MAX_DEPTH
        if self._too_deep_count > _MOST_TOO_DEEP:
            raise BadInput(f"text is nested deeper than the limit of {MAX_DEPTH}, again and again.")

    def _drop_large_block(self) -> None:
        self.is_open = False
        if configs.mentions_config("\n".join(self._lines)):
            problem = Problem("too_large", f"The config is larger than the limit of {MAX_BYTES:,} bytes.")
            self._collector.add(Item("ds_config", self._first_line, problem=problem))

    def _pass_on_code(self, number: int, text: str) -> None:
        self._code.append(text)
        if self.after_config:
            self.after_config.feed(number, text)

    def _end_statement(self) -> None:
        if self._code:
            code = "".join(self._code)
            self._code = []
            if self._edits.wants(code):
                self._edits.feed(self._code_line, code)

    def _release_config(self) -> None:
        """Hands in the config that was held back."""
        if self.after_config:
            for item in self.after_config.items:
                self._collector.add(item)
            self.after_config = None

    def _find_block_end(self, line: str, position: int) -> tuple[int, bool]:
        """Returns where the block's part of the line ends, and whether the block ends there."""
        if line.startswith("{") and self._brace_starts_new_block():
            return 0, True
        while True:
            if self._in_comment:
                position = line.find("*/", position)
                if position < 0:
                    return len(line), False
                self._in_comment = False
                position += 2
            token = _TOKENS.search(line, position)
            if not token:
                return len(line), False
            position = token.end()
            mark = token[0]
            if mark == "```":
                return token.start(), True
            if mark == "#" or (mark == "//" and not self._divides(line, token.start())):
                return len(line), False
            self._in_comment = mark == "/*"
            if mark in ("{", "[", "("):
                self._brackets.append(mark)
            elif mark in ("}", "]", ")"):
                self._brackets.pop()
            if not self._brackets or len(self._brackets) > MAX_DEPTH:
                return position, True

    def _divides(self, line: str, position: int) -> bool:
        return self._is_code and bool(_DIVIDEND.search(line[max(0, position - 8) : position]))

    def _brace_starts_new_block(self) -> bool:
        """Whether a brace that starts a line starts something new. Else it is a fault in this block."""
        if self._brackets[-1:] != ["{"] or self._in_comment:
            return False
        awaits_key = "".join(self._uncommented[-5:]).rstrip().endswith(",")
        return awaits_key and self._is_after_gap()


class TextAfterConfig:
    """Refuses a config if the text after its closing brace shows that it closed too early."""

    def __init__(self, items: list[Item], last_line: int, is_nested: bool) -> None:
        """`is_nested` says that the config is a value in a dict whose start was not seen."""
        self.items = items
        self._last_line = last_line
        self._is_nested = is_nested
        self.is_broken = any(item.problem for item in items)
        self._depth = 0
        self._awaits_first_text = True
        self._after_comma = False
        self._after_gap = False

    def note_gap(self) -> None:
        self._after_gap = True

    def feed(self, number: int, text: str) -> None:
        """`text` has no comments."""
        if self._awaits_first_text and text.lstrip().startswith(","):
            self._after_comma = True
            text = text.lstrip()[1:]
        if self._awaits_first_text and text.strip():
            self._awaits_first_text = False
            key = _KEY.match(text)
            if key and (self._after_comma or not self._after_gap):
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


def _may_stay_open(line: str) -> bool:
    """Guesses whether a block goes on past this line. Logs have too many small dicts to scan each."""
    if line.count("{") != line.count("}"):
        return True
    # A brace in a string can even the count.
    return line.rfind("{") > line.rfind("}") or line.rstrip().endswith(",")
