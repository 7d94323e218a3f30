"""Which commands would a shell have run from this paste?

`Shell` finds the lines of a command or a script, behind a prompt or inside a sentence, and joins those that
belong together. It then substitutes the variables that earlier lines assigned, splits the text into words,
and gives each simple command to `launch_commands.command_item`. Nothing runs. Pasting often damages a
command, by lost backslashes or a remark among the flags, so flags after such a break are still read and the
item says so.
"""

import re
import shlex
from collections import deque

from dsrepro.intake import lines
from dsrepro.intake import training_settings as settings
from dsrepro.intake.config_file import STRAIGHT_QUOTES
from dsrepro.intake.items import Item, ItemCollector
from dsrepro.intake.launch_commands import CUT, LAUNCHER, command_item, is_known_flag

_LONGEST = 20_000
_MOST_VARIABLES = 500
# Such as `(env) me@box:~$ `, `[me@box work]# `, `$ ` or a notebook's `!`.
_PROMPT = re.compile(
    r"\s*(?:\([\w./-]{1,60}\) ?)?"
    r"(?:\[[^\]@]{1,40}@[^\]]{1,200}\][$#] |[\w.-]{1,40}@[^$#%]{1,200}[$#%] |[$%+\u276f] |!)"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
# An assignment such as `GPUS=8` or `lr=1e-5`, and not "step=1 loss=2", of which logs are full.
_ASSIGNS = r"(?:[A-Z_]\w*\+?=|[a-z]\w*\+?=(?:[\"'($`]|\S*\s*(?:$|[#;&\\])))"
# The start of a script's line: `export GPUS=8`, `srun python`, `for lr in 1 2`, `big) size=7` or `$CMD`.
SCRIPT_LINE = (
    rf"\s*(?:(?:(?:export|local|then|else|do) +)?{_ASSIGNS}|(?:srun|nohup|env|cd|(?:if |elif )?\[\[?) "
    r"|if .{1,200}then\s*$|for \w+ in |case \S+ in|(?:fi|esac)\s*$|[\w*\"|-]{1,40}\) +\w+=|\$\{?[A-Za-z])"
)
# A launcher before an option, a variable or a file: `torchrun --nnodes` or `deepspeed train.py`.
_LAUNCHES = re.compile(
    rf"(?:{LAUNCHER}) +(?:[-$\x22\\\u2013\u2014]|\S{{1,300}}\.(?:py|sh|ya?ml|json)\b)", re.ASCII
)
_SCRIPT_LINE = re.compile(SCRIPT_LINE)
# The same, with the variables and the path before it: `NCCL_DEBUG=INFO bin/deepspeed train.py`.
_LAUNCH_IN_A_LINE = re.compile(
    rf"(?<![\w./=-])(?:[A-Z_]{{1,40}}=\S{{0,200}} +){{0,10}}(?:[\w./~-]{{0,200}}/)?{_LAUNCHES.pattern}",
    re.ASCII,
)
# A line of a command that has lost its backslashes holds flags, or a variable that stands for some.
_FLAG_LINE = re.compile(r"""\s*--[A-Za-z]|\s+"?\$\{?\w+\}?"?[\s\\]*$""")
# A line that starts with the script: `  train.py --bf16`.
_SCRIPT_FIRST = re.compile(r"\s*\S+\.py(?: +--|[\s\\]*$)")
# A flag behind a bullet or a diff's sign: `+ --bf16`.
_FLAG_AFTER_A_MARK = re.compile(r"\s*\S{1,12}? ?(--[\w-]+)")
# Such as `-- bf16`.
_SPACE_IN_A_FLAG = re.compile(rf"(?<!\S)-- (?=(?:{'|'.join(sorted(settings.KEYS - {'deepspeed'}))})\b)")
# An apostrophe that opens no quote: `it's slow`.
_CONTRACTION = re.compile(r"(?<=[A-Za-z])'(?=(?:s|t|m|d|ve|re|ll) )")
# Editors turn a flag's two hyphens into an en dash or an em dash.
_SMART_DASH = re.compile(r"(?<!\S)[\u2013\u2014][-\u2013\u2014]?(?=[a-z])")
# A comma, a backslash or a Chinese word may be all that stands before a flag.
_BEFORE_A_FLAG = re.compile(r"(?<=[^\x00-\x7f])(?=--[a-z])|[,\\] *(?=--[a-z])")
# Command substitution, in backticks or up to three brackets deep: `$(dirname $(pwd))`.
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`")
# Such as `ARGS=(--bf16 --seed 1)`.
_ARRAY = re.compile(r"^(\s*\w+\+?=)\((.*)\)\s*$", re.DOTALL)
# Such as `$LR`, `${LR:-1e-5}` or `"${ARGS[@]}"`. Text in single quotes matches too, so that it is passed
# over.
_VARIABLE = re.compile(
    r"""(?<![\w"])'[^'"]*'|"\$\{(\w+)\[@\]\}"|\$\{(\w+)(?:\[[@*]\]|:?[-=][^{}]*)?\}|\$(\w+)"""
)
_OPERATOR = re.compile(r"[;&|]+")
# Such as `2>&1` or `> out.log`. These are removed, since flags after one still reach the program.
_REDIRECTION = re.compile(r"(?<!\S)(?:\d?>&[\d-]|[\d&]?>[>&]? *(?!-)[^\s;&|'\"]*)")


class Shell:
    """Gathers one command at a time, and remembers the variables of the script around it."""

    def __init__(self, match: ItemCollector) -> None:
        self._collector = match
        self.is_open = False
        self._text = ""
        self._variables: dict[str, str] = {}
        self._branches = 0
        """This counts the open `if` and `case` statements. What is assigned inside one is not known."""
        self._stray_at = 0
        """This is the first line of other text since the open command's last words."""
        self._broken_at = 0
        """This is the first such line after which the command went on."""
        self._shell_stops_at = 0
        """A shell would end the command at this offset in its text, at a comment or a missing backslash."""
        self._indent = 0
        self._after_gap = False
        self._deferred: deque[str] = deque(maxlen=_MOST_VARIABLES)
        """Splitting is slow and logs have lines like `step=1`, so these wait until a command follows."""

    def feed(self, number: int, line: str, uncommented: str) -> None:
        """`uncommented` is the line with spaces for its comments."""
        text = uncommented.rstrip()
        if self.is_open and not text and line.count('"') == 1 and _ends_in_quotes(self._text):
            text = line.rstrip()  # The end of a long string, which only looks like a comment.
        if not text.isascii():
            text = _SMART_DASH.sub("--", text).translate(STRAIGHT_QUOTES)
        before_fence = text.partition("```")[0] if self.is_open else ""
        if not (self.is_open and self._continues_with(before_fence, is_comment=bool(line.strip()))):
            self._start_or_wait(number, line, text)
        if self.is_open and text.endswith("\\") and len(line.rstrip()) > len(uncommented.rstrip()):
            self._note_shell_stop()  # A comment follows the backslash.
        if "```" in line or line.startswith("#!"):
            self.end_script()

    def _start_or_wait(self, number: int, line: str, text: str) -> None:
        """Takes a line that does not continue a command, and starts a new one if it can.

        An open launch stays open for a while after a line that is no part of it, as more flags may follow.
        """
        start = _command_start(line, text)
        indent = len(text) - len(text.lstrip())
        is_launch = self.is_open and bool(_LAUNCHES.search(self._text))
        if is_launch and indent > self._indent and not names_launcher(text):
            start = None  # It stands among the flags, though it looks like a statement.
        if self.is_open:
            self._stray_at = self._stray_at or number
            flag = _FLAG_AFTER_A_MARK.match(text)
            if flag and is_known_flag(flag[1]) and not (start or self._after_gap):
                self._broken_at = self._broken_at or number
            self._is_continued = False
            is_near = number - self._stray_at < lines.FURTHEST_APART
            if start or not is_near or len(self._text) > _LONGEST or not is_launch:
                self.close()
        if start:
            self.is_open = True
            self._line = number
            self._indent = indent
            self._text = ""
            self._uses_backslashes = start.endswith("\\")
            self._shell_stops_at = self._stray_at = self._broken_at = 0
            self._append(start)

    def end_script(self) -> None:
        """Ends the command and forgets the variables, at a code fence or a new script."""
        self.close()
        self._variables = {}
        self._branches = 0
        self._deferred.clear()

    def close(self) -> None:
        """Ends the open command, and reads it unless it can wait."""
        if not self.is_open:
            return
        self.is_open = False
        if "$" not in self._text and not _LAUNCHES.search(self._text):
            if len(self._deferred) == _MOST_VARIABLES:
                self._variables = {}  # A line that is forgotten may have changed any.
            self._deferred.append(self._text)
            return
        while self._deferred:
            for item in self._read(self._deferred.popleft()):
                self._collector.add(item)
        is_broken = bool(self._shell_stops_at) and "--" in self._text[self._shell_stops_at :]
        for item in self._read(self._text, is_broken):
            if self._broken_at:
                sentence = f"line {self._broken_at} breaks it off, and more flags follow. Ask for all of it."
                settings.add_problem(item, "syntax", sentence)
            self._collector.add(item)

    def _read(self, text: str, is_broken: bool = False, is_inner: bool = False) -> list[Item]:
        """Returns the launches in the text, and remembers what it assigns.

        `is_broken` says that a shell would have stopped before the last flags, and `is_inner` that the text
        is the argument of `bash -c`.
        """
        text = _SUBSTITUTION.sub("$(...)", text)
        text = _BEFORE_A_FLAG.sub(" ", text)
        text = _SPACE_IN_A_FLAG.sub("--", text)
        if text.count("'") % 2:
            text = _CONTRACTION.sub("", text)  # A sentence goes on after the command.
        if array := _ARRAY.match(text):
            text = array[1] + '"' + array[2].replace('"', "") + '"'
        is_conditional = False
        items: list[Item] = []
        for words in _simple_commands(self._expanded(text)):
            # What follows a test, or a pattern of `case`, may not run.
            is_conditional |= words[0] in ("[", "[[", "test") or words[0].endswith(")")
            if words[-3:-1] in (["bash", "-c"], ["sh", "-c"]) and not is_inner:
                items += self._read(words[-1], is_broken, is_inner=True)
                continue
            item = self._interpret(words, is_conditional, is_broken)
            if item:
                items.append(item)
            elif items and words[0] != "echo" and any(map(is_known_flag, words)):
                sentence = (
                    "a semicolon, an ampersand or a bar ends it before its last flags. Ask for what ran."
                )
                settings.add_problem(items[-1], "syntax", sentence)
        return items

    def _continues_with(self, text: str, is_comment: bool) -> bool:
        """Adds the text to the open command if it belongs there, and returns whether it did."""
        if len(self._text) > _LONGEST:
            self._text += f" {CUT}"
            return False
        is_quoted = _ends_in_quotes(self._text)
        if not text.strip():
            if is_comment and self._is_continued and not is_quoted:
                self._note_shell_stop()
            self._after_gap = True
            return True
        if not (is_quoted or self._stray_at) and lines.is_omission(text.rstrip("\\")):
            self._append(f"{CUT} {text}")
            return True
        if self._stray_at:
            return self._resumes_with(text)
        # People leave a backslash on a command's last line, so what comes after a gap may be the next one.
        is_next = (_SCRIPT_LINE.match(text) or names_launcher(text)) and _LAUNCHES.search(self._text)
        follows_on = self._is_continued and (not self._after_gap or (text.endswith("\\") and not is_next))
        # A web page shows no backslash at a line's end, so flags count without one.
        if not (is_quoted or follows_on or _FLAG_LINE.match(text) or self._names_the_script(text)):
            return False
        if self._uses_backslashes and not (self._is_continued or is_quoted):
            self._note_shell_stop()
        self._append(text)
        return True

    def _names_the_script(self, text: str) -> bool:
        is_awaited = ".py" not in self._text and _LAUNCHES.search(self._text)
        return bool(is_awaited and _SCRIPT_FIRST.match(text))

    def _resumes_with(self, text: str) -> bool:
        """Other programs have flags too, so only one that we know goes on with the launch."""
        has_known_flag = _FLAG_LINE.match(text) and any(map(is_known_flag, text.split()))
        if not (has_known_flag or self._names_the_script(text)):
            return False
        self._broken_at = self._broken_at or self._stray_at
        self._stray_at = 0
        self._append(text)
        return True

    def _note_shell_stop(self) -> None:
        self._shell_stops_at = self._shell_stops_at or len(self._text)

    def _append(self, text: str) -> None:
        self._is_continued = text.endswith("\\")
        self._after_gap = False
        self._text += " " + text.rstrip("\\")[:_LONGEST]

    def _expanded(self, text: str) -> str:
        # Variables that hold each other could otherwise grow without bound.
        room = _LONGEST

        def value_of(match: re.Match[str]) -> str:
            nonlocal room
            value = self._variables.get(match[1] or match[2] or match[3])
            if value is None:
                return match[0]
            room -= len(value)
            if room < 0:
                return match[0]
            return value.replace('"', '\\"')

        return _VARIABLE.sub(value_of, text)

    def _interpret(self, words: list[str], is_conditional: bool, is_broken: bool) -> Item | None:
        """Returns a simple command's item if it is a launch. Otherwise notes what it does to variables."""
        if words[0] in ("if", "case"):
            self._branches += 1
        elif words[0] in ("fi", "esac"):
            self._branches = max(0, self._branches - 1)
        elif words[0] == "for" and len(words) > 1:
            self._variables.pop(words[1], None)
        elif item := command_item(words, self._variables, self._line, is_broken):
            return item
        else:
            self._assign(words, is_conditional=is_conditional or self._branches > 0)
        return None

    def _assign(self, words: list[str], is_conditional: bool) -> None:
        words = [word for word in words if word not in ("export", "local", "then", "else", "do")]
        assignments = [match for match in map(_ASSIGNMENT.fullmatch, words) if match]
        if len(assignments) < len(words) and not is_conditional:
            return  # They hold for that command alone.
        for assignment in assignments:
            name, plus, value = assignment.groups()
            # A variable whose new value cannot be known is forgotten, and later stays a placeholder.
            earlier = self._variables.pop(name, f"${name}")
            is_computed = "$(" in value and " " not in value
            if not (is_conditional or is_computed) and len(self._variables) < _MOST_VARIABLES:
                self._variables[name] = f"{earlier} {value}"[:_LONGEST] if plus else value


def names_launcher(line: str) -> bool:
    """Whether the line starts a launcher. Substrings are tested first, since most lines come here."""
    has_word = (
        "deepspeed " in line
        or "torchrun " in line
        or "python" in line
        or "launch " in line
        or " train " in line
        or "swift " in line
        or "trl " in line
    )
    return has_word and bool(_LAUNCHES.search(line))


def _command_start(line: str, text: str) -> str | None:
    """Returns the command that starts in this line, without a prompt or a sentence around it."""
    if prompt := _PROMPT.match(line):
        # A root's prompt can look like the start of a comment.
        hides_all = text.strip() and not text[prompt.end() :]
        text = line[prompt.end() :].rstrip() if hides_all else text[prompt.end() :]
    if _SCRIPT_LINE.match(text):
        return text.partition("```")[0]
    match = _LAUNCH_IN_A_LINE.search(text[:_LONGEST]) if names_launcher(text) else None
    if not match:
        return None
    before = text[: match.start()]
    command = text[match.start() :].partition("`" if "`" in before else "```")[0]
    quote = before[-1:]
    if quote in ('"', "'") and command.count(quote) % 2:
        return command.rpartition(quote)[0]
    return command


def _ends_in_quotes(text: str) -> bool:
    """Whether a double quote or an array is still open at the end of the text."""
    is_open_array = "=(" in text and re.match(r"\s*\w+\+?=\(", text) and text.count("(") > text.count(")")
    return bool(is_open_array) or (text.count('"') - text.count('\\"')) % 2 == 1


def _simple_commands(text: str) -> list[list[str]]:
    """Splits the text into words, with a list for each command between `;`, `&` and `|`."""
    lexer = shlex.shlex(_REDIRECTION.sub(" ", text), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    lexer.commenters = ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if _OPERATOR.fullmatch(word):
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:
        commands[-1].append(CUT)  # A quote is left open, so the rest is not known.
    return [words for words in commands if words]
