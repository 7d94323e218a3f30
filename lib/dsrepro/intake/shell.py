"""Finds shell commands in a thread, and splits them into words. Variables are looked up, and nothing runs."""

import re
import shlex
from collections import deque

from dsrepro.intake import lines
from dsrepro.intake import training_settings as settings
from dsrepro.intake.config_file import STRAIGHT_QUOTES
from dsrepro.intake.items import Found, Item
from dsrepro.intake.launch_commands import CUT, LAUNCHER, command_item, is_known_flag

_LONGEST, _MOST_VARIABLES = 20_000, 500
_PROMPT = re.compile(
    r"\s*(?:\([\w./-]{1,60}\) ?)?"
    r"(?:\[[^\]@]{1,40}@[^\]]{1,200}\][$#] |[\w.-]{1,40}@[^$#%]{1,200}[$#%] |[$%+\u276f] |!)"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
# Not "step=1 loss=2", of which logs are full.
_ASSIGNS = r"(?:[A-Z_]\w*\+?=|[a-z]\w*\+?=(?:[\"'($`]|\S*\s*(?:$|[#;&\\])))"
SCRIPT_LINE = (
    rf"\s*(?:(?:(?:export|local|then|else|do) +)?{_ASSIGNS}|(?:srun|nohup|env|cd|(?:if |elif )?\[\[?) "
    r"|if .{1,200}then\s*$|for \w+ in |case \S+ in|(?:fi|esac)\s*$|[\w*\"|-]{1,40}\) +\w+=|\$\{?[A-Za-z])"
)
_LAUNCHES = re.compile(
    rf"(?:{LAUNCHER}) +(?:[-$\x22\\\u2013\u2014]|\S{{1,300}}\.(?:py|sh|ya?ml|json)\b)", re.ASCII
)
_STARTS_LINE = re.compile(SCRIPT_LINE)
_IN_A_LINE = re.compile(
    rf"(?<![\w./=-])(?:[A-Z_]{{1,40}}=\S{{0,200}} +){{0,10}}(?:[\w./~-]{{0,200}}/)?{_LAUNCHES.pattern}",
    re.ASCII,
)
# A line of a command that has lost its backslashes holds flags, or a variable that stands for some.
_FLAG_LINE = re.compile(r"""\s*--[A-Za-z]|\s+"?\$\{?\w+\}?"?[\s\\]*$""")
_SCRIPT_FIRST = re.compile(r"\s*\S+\.py(?: +--|[\s\\]*$)")
_FLAG_AFTER_A_MARK = re.compile(r"\s*\S{1,12}? ?(--[\w-]+)")
_SPACE_IN_A_FLAG = re.compile(rf"(?<!\S)-- (?=(?:{'|'.join(sorted(settings.KEYS - {'deepspeed'}))})\b)")
_CONTRACTION = re.compile(r"(?<=[A-Za-z])'(?=(?:s|t|m|d|ve|re|ll) )")
_SMART_DASH = re.compile(r"(?<!\S)[\u2013\u2014][-\u2013\u2014]?(?=[a-z])")
# A comma, a backslash or a Chinese word may be all that stands before a flag.
_BEFORE_A_FLAG = re.compile(r"(?<=[^\x00-\x7f])(?=--[a-z])|[,\\] *(?=--[a-z])")
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`")
_ARRAY = re.compile(r"^(\s*\w+\+?=)\((.*)\)\s*$", re.DOTALL)
_VARIABLE = re.compile(
    r"""(?<![\w"])'[^'"]*'|"\$\{(\w+)\[@\]\}"|\$\{(\w+)(?:\[[@*]\]|:?[-=][^{}]*)?\}|\$(\w+)"""
)
_OPERATOR = re.compile(r"[;&|]+")
# Flags after a redirection still reach the program.
_REDIRECTION = re.compile(r"(?<!\S)(?:\d?>&[\d-]|[\d&]?>[>&]? *(?!-)[^\s;&|'\"]*)")


def names_launcher(line: str) -> bool:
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


class Shell:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.is_open, self._text = False, ""
        self._variables: dict[str, str] = {}
        self._branches = 0
        self._stray_at = 0
        """The first line of other text since the open command's last words."""
        self._broken_at = 0
        """The first such line after which the command went on."""
        self._stops_at = self._indent = 0
        self._after_gap = False
        self._unread: deque[str] = deque(maxlen=_MOST_VARIABLES)
        """Splitting is slow and logs have lines like `step=1`, so these wait until a command follows."""

    def feed(self, number: int, line: str, live: str) -> None:
        """`live` is the line with spaces for its comments."""
        text = live.rstrip()
        if self.is_open and not text and line.count('"') == 1 and _ends_in_quotes(self._text):
            text = line.rstrip()  # The end of a long string, which only looks like a comment.
        if not text.isascii():
            text = _SMART_DASH.sub("--", text).translate(STRAIGHT_QUOTES)
        if not (self.is_open and self._takes(text.partition("```")[0], is_comment=bool(line.strip()))):
            self._start_or_wait(number, line, text)
        if self.is_open and text.endswith("\\") and len(line.rstrip()) > len(live.rstrip()):
            self._stops_at = self._stops_at or len(self._text)  # A comment follows the backslash.
        if "```" in line or line.startswith("#!"):
            self.end_script()

    def _start_or_wait(self, number: int, line: str, text: str) -> None:
        """A launch stays open for a while after a line that is no part of it, as more flags may follow."""
        start = _start_of(line, text)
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
            self._stops_at = self._stray_at = self._broken_at = 0
            self._add(start)

    def end_script(self) -> None:
        self.close()
        self._variables, self._branches = {}, 0
        self._unread.clear()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        if "$" not in self._text and not _LAUNCHES.search(self._text):
            if len(self._unread) == _MOST_VARIABLES:
                self._variables = {}  # A line that is forgotten may have changed any.
            self._unread.append(self._text)
            return
        while self._unread:
            for item in self._read(self._unread.popleft()):
                self._found.add(item)
        is_broken = bool(self._stops_at) and "--" in self._text[self._stops_at :]
        for item in self._read(self._text, is_broken):
            if self._broken_at:
                fault = f"line {self._broken_at} breaks it off, and more flags follow. Ask for all of it."
                settings.fault(item, "syntax", fault)
            self._found.add(item)

    def _read(self, text: str, is_broken: bool = False, is_inner: bool = False) -> list[Item]:
        """Gives the launches, and remembers what is assigned."""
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
            is_conditional |= words[0] in ("[", "[[", "test") or words[0].endswith(")")
            if words[-3:-1] in (["bash", "-c"], ["sh", "-c"]) and not is_inner:
                items += self._read(words[-1], is_broken, is_inner=True)
                continue
            item = self._follow(words, is_conditional, is_broken)
            if item:
                items.append(item)
            elif items and words[0] != "echo" and any(map(is_known_flag, words)):
                fault = "a semicolon, an ampersand or a bar ends it before its last flags. Ask for what ran."
                settings.fault(items[-1], "syntax", fault)
        return items

    def _takes(self, text: str, is_comment: bool) -> bool:
        if len(self._text) > _LONGEST:
            self._text += f" {CUT}"
            return False
        is_quoted = _ends_in_quotes(self._text)
        if not text.strip():
            if is_comment and self._is_continued and not is_quoted:
                self._stops_at = self._stops_at or len(self._text)
            self._after_gap = True
            return True
        if not (is_quoted or self._stray_at) and lines.is_omission(text.rstrip("\\")):
            self._add(f"{CUT} {text}")
            return True
        if self._stray_at:
            return self._resumes(text)
        # People leave a backslash on a command's last line, so what comes after a gap may be the next one.
        is_next = (_STARTS_LINE.match(text) or names_launcher(text)) and _LAUNCHES.search(self._text)
        follows_on = self._is_continued and (not self._after_gap or (text.endswith("\\") and not is_next))
        # A web page shows no backslash at a line's end, so flags count without one.
        if not (is_quoted or follows_on or _FLAG_LINE.match(text) or self._names_the_script(text)):
            return False
        if self._uses_backslashes and not (self._is_continued or is_quoted):
            self._stops_at = self._stops_at or len(self._text)
        self._add(text)
        return True

    def _names_the_script(self, text: str) -> bool:
        is_awaited = ".py" not in self._text and _LAUNCHES.search(self._text)
        return bool(is_awaited and _SCRIPT_FIRST.match(text))

    def _resumes(self, text: str) -> bool:
        """Other programs have flags too, so only one that we know goes on with the launch."""
        has_known_flag = _FLAG_LINE.match(text) and any(map(is_known_flag, text.split()))
        if not (has_known_flag or self._names_the_script(text)):
            return False
        self._broken_at = self._broken_at or self._stray_at
        self._stray_at = 0
        self._add(text)
        return True

    def _add(self, text: str) -> None:
        self._is_continued, self._after_gap = text.endswith("\\"), False
        self._text += " " + text.rstrip("\\")[:_LONGEST]

    def _expanded(self, text: str) -> str:
        room = _LONGEST

        def value_of(match: re.Match[str]) -> str:
            nonlocal room
            value = self._variables.get(match[1] or match[2] or match[3])
            if value is None or (room := room - len(value)) < 0:
                return match[0]
            return value.replace('"', '\\"')

        return _VARIABLE.sub(value_of, text)

    def _follow(self, words: list[str], is_conditional: bool, is_broken: bool) -> Item | None:
        if words[0] in ("if", "case"):
            self._branches += 1
        elif words[0] in ("fi", "esac"):
            self._branches = max(0, self._branches - 1)
        elif words[0] == "for" and len(words) > 1:
            self._variables.pop(words[1], None)
        elif item := command_item(words, self._variables, self._line, is_broken):
            return item
        else:
            self._assign(words, is_conditional or self._branches > 0)
        return None

    def _assign(self, words: list[str], is_conditional: bool) -> None:
        words = [word for word in words if word not in ("export", "local", "then", "else", "do")]
        assignments = [found for word in words if (found := _ASSIGNMENT.fullmatch(word))]
        if len(assignments) < len(words) and not is_conditional:
            return  # They hold for that command alone.
        for name, plus, value in (each.groups() for each in assignments):
            earlier = self._variables.pop(name, f"${name}")
            is_computed = "$(" in value and " " not in value
            if not (is_conditional or is_computed) and len(self._variables) < _MOST_VARIABLES:
                self._variables[name] = f"{earlier} {value}"[:_LONGEST] if plus else value


def _start_of(line: str, text: str) -> str | None:
    """What a shell would get of a line, without a prompt or a sentence around it."""
    if prompt := _PROMPT.match(line):
        # A root's prompt can look like the start of a comment.
        hides_all = text.strip() and not text[prompt.end() :]
        text = line[prompt.end() :].rstrip() if hides_all else text[prompt.end() :]
    if _STARTS_LINE.match(text):
        return text.partition("```")[0]
    if not (found := _IN_A_LINE.search(text[:_LONGEST]) if names_launcher(text) else None):
        return None
    before = text[: found.start()]
    command = text[found.start() :].partition("`" if "`" in before else "```")[0]
    quote = before[-1:]
    if quote in ('"', "'") and command.count(quote) % 2:
        return command.rpartition(quote)[0]
    return command


def _ends_in_quotes(text: str) -> bool:
    is_open_array = "=(" in text and re.match(r"\s*\w+\+?=\(", text) and text.count("(") > text.count(")")
    return bool(is_open_array) or (text.count('"') - text.count('\\"')) % 2 == 1


def _simple_commands(text: str) -> list[list[str]]:
    lexer = shlex.shlex(_REDIRECTION.sub(" ", text), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split, lexer.commenters = True, ""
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
