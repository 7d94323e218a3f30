"""What does the text of a config say, whether it is JSON, Hjson or a Python dict?

`parse_config` tries JSON, then Python's syntax tree, then Hjson, which DeepSpeed itself loads configs with.
Nothing is evaluated. Text that is damaged, or has an expression or a placeholder for a value, raises a
`ConfigProblem` that names the line. Hjson makes a string of whatever it cannot read, so its decoder is hooked
to mark the values that had no quotes. Those are then checked like any other expression.
"""

import ast
import json
import math
import re
import unicodedata
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hjson import HjsonDecodeError, decoder

from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted

_VALUE_END = r"[ \t]*(?=[,}\]#\n]|//|/\*|\Z)"
# A number or one of JSON's words, with nothing else before the value ends: `5e8,` or `true }`.
_JSON_VALUE = re.compile(rf"(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?){_VALUE_END}")
# Any other value without quotes. `True,` and `${STAGE},` end at the comma, where Hjson would take the rest of
# the line and so hide the keys after them.
_UNQUOTED = re.compile(rf"(?:True|False|None|\$\w+|\$\{{[^{{}}\n]*\}}){_VALUE_END}|[^\n]*")
_QUOTED_OR_PLAIN_KEY = re.compile(r"""["']|[\w$@][\w.$@/-]*\s*:""", re.ASCII)

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
# A string in either quotes, even an unclosed one, or a comment after #, // or /*.
STRINGS_AND_COMMENTS = r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(?:#|//)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"""
STRAIGHT_QUOTES = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_ELLIPSIS = re.compile(r"\.\.\.|\u2026")
# What a shell or a template would fill in: `$STAGE`, `${LR}` or `{{ lr }}`.
_PLACEHOLDER = re.compile(r"\$[{(]?\w|\{\{")
# A placeholder in one of these does not change how a config trains.
_LABEL_KEY = re.compile(r"(?:path|dir|folder|file|name|project|team|group|workspace|key|url)$")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MOST_NAMED = 10
# This stands for the value of an expression until its key is dropped.
_UNKNOWN = object()


class ConfigProblem(BadInput):
    """The text is not a whole, plain config. `certain` has the settings that could still be read."""

    def __init__(self, code: str, message: str, certain: Config | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.certain = certain or {}


@dataclass
class Parsed:
    """A config with notes on it. `repairs` are those that say where DeepSpeed would read it otherwise."""

    config: Config
    notes: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)

    def note_repair(self, note: str) -> None:
        self.notes.append(note)
        self.repairs.append(note)


@dataclass(frozen=True)
class _Unquoted:
    """An Hjson value that had no quotes. `line` counts from the start of the text."""

    text: str
    line: int


def parse_config(text: str, first_line: int = 1, is_code: bool = False) -> Parsed:
    """Parses a config that starts on `first_line` of its source, or raises a `ConfigProblem`.

    `is_code` says that the text stands in a Python statement, where `//` divides.
    """
    if not text.strip():
        raise ConfigProblem("no_data", "the file is empty.")
    parsed = Parsed({})
    # Curly quotes do no harm inside a string or a comment.
    bare = _without_strings_and_comments(text)
    if bare != bare.translate(STRAIGHT_QUOTES):
        text = text.translate(STRAIGHT_QUOTES)
        parsed.note_repair(
            "Curly quotes were repaired. DeepSpeed would not know these keys, so this is not the "
            "file that ran."
        )
    parsed.config = _ConfigParser(text, first_line, parsed, is_code).read()
    if not isinstance(parsed.config, dict):
        raise ConfigProblem("not_a_config", "a config is an object in braces, and this is not.")
    return parsed


def has_full_width_marks(text: str) -> bool:
    """Whether any stand between the outermost braces. In a string or a comment they do no harm."""
    inside = re.split(r"[{\uff5b]", text, maxsplit=1)[-1].rsplit("}", 1)[0]
    return not unicodedata.is_normalized(
        "NFKC", _without_strings_and_comments(inside.translate(STRAIGHT_QUOTES))
    )


class _ConfigParser:
    def __init__(self, text: str, first_line: int, parsed: Parsed, is_code: bool) -> None:
        self._text = text
        self._first_line = first_line
        self._parsed = parsed
        self._is_code = is_code
        # This is an ordered set of the first few expressions, each as "KEY on line N".
        self._expressions: dict[str, None] = {}
        self._expression_count = 0
        self._noted_python_words: set[str] = set()

    def read(self) -> Any:
        damage = self._find_damage()
        try:
            config = json.loads(self._text, object_pairs_hook=self._without_duplicates)
        except ValueError:
            tree = self._python_dict()
            # Python that parses is whole, as its `//` hides no bracket. An ellipsis parses too, though.
            if damage and (tree is None or _ELLIPSIS.search(_without_strings_and_comments(self._text))):
                raise damage from None
            config = self._hjson() if tree is None else self._literal(tree, "")
        return self._require_no_expressions(self._checked(config, ""))

    def _find_damage(self) -> ConfigProblem | None:
        """Returns the problem that brackets, ellipses or undecodable bytes show, if there is one."""
        opened: list[tuple[str, int]] = []
        faults: list[str] = []
        for number, line in enumerate(
            _without_strings_and_comments(self._text).split("\n"), self._first_line
        ):
            if "\ufffd" in line:
                return _not_utf8(number)
            if len(faults) < 3 and _ELLIPSIS.search(line):
                faults.append(f"line {number} is an ellipsis")
            for bracket in re.findall(r"[][{}()]", line):
                if bracket in _CLOSERS:
                    opened.append((bracket, number))
                elif not opened:
                    return _stray_bracket(f"the {bracket} on line {number} closes nothing")
                else:
                    opener, opened_at = opened.pop()
                    if _CLOSERS[opener] != bracket:
                        return _stray_bracket(
                            f"the {bracket} on line {number} does not match the {opener} on line {opened_at}"
                        )
                if len(opened) > MAX_DEPTH:
                    raise ConfigProblem(
                        "too_deep", f"line {number} is nested deeper than the limit of {MAX_DEPTH}."
                    )
        if opened:
            count = counted(len(opened), "bracket")
            last_line = self._first_line + self._text.rstrip().count("\n")
            faults.append(f"it is cut off or lacks a bracket, with {count} still open on line {last_line}")
        ask = "Ask for the whole config: missing keys are not defaults."
        return ConfigProblem("incomplete", f"{' and '.join(faults)}. {ask}") if faults else None

    def _hjson(self) -> Any:
        try:
            config = _load_hjson(self._text, self._without_duplicates)
        except HjsonDecodeError as error:
            line = error.lineno + self._first_line - 1
            if "{{" in self._text.split("\n")[error.lineno - 1]:
                message = f"line {line} has a template's {{{{, and nothing is evaluated. Ask for the values."
                raise ConfigProblem("unresolved_expression", message) from None
            raise ConfigProblem("syntax", f"line {line} is not JSON, Hjson or a Python dict.") from None
        except (IndexError, RecursionError, OverflowError, ValueError):
            raise ConfigProblem("syntax", "this is not JSON, Hjson or a Python dict.") from None
        self._parsed.notes.append("Comments and loose commas are Hjson, which DeepSpeed accepts from 0.8.1.")
        return config

    def _checked(self, value: Any, name: str) -> Any:
        """Returns the value of the key `name` without placeholders and unquoted expressions."""
        if isinstance(value, dict):
            return _without_unknown({key: self._checked(inner, key) for key, inner in value.items()})
        if isinstance(value, list):
            values = [self._checked(element, name) for element in value]
            return _UNKNOWN if _UNKNOWN in values else values
        if isinstance(value, _Unquoted):
            return self._unquoted(value, name)
        if isinstance(value, str) and _PLACEHOLDER.search(value) and not _LABEL_KEY.search(name):
            return self._note_expression(name)
        if isinstance(value, str) and "\ufffd" in value and not _LABEL_KEY.search(name):
            raise _not_utf8(self._lines_of(name)[0])
        return value

    def _unquoted(self, value: _Unquoted, name: str) -> Any:
        if value.text in ("True", "False", "None"):
            note = f"{name} is Python's {value.text}. In a file, DeepSpeed would read that as a string."
            if note not in self._noted_python_words:
                self._noted_python_words.add(note)
                self._parsed.note_repair(note)
            return ast.literal_eval(value.text)
        is_word = value.text.isascii() and value.text.isidentifier()
        return value.text if is_word else self._note_expression(name, value.line)

    def _note_expression(self, name: str, line: int | None = None) -> object:
        """Notes that a key's value is not known. `line` counts from the start of the text."""
        if self._expression_count < _MOST_NAMED:
            number = self._lines_of(name)[0] if line is None else line + self._first_line - 1
            self._expressions[f"{name[:80]} on line {number}"] = None
        self._expression_count += 1
        return _UNKNOWN

    def _python_dict(self) -> ast.Dict | None:
        """Returns the syntax tree if the text is a Python dict with quoted keys."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(f"({self._text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        if not isinstance(tree, ast.Dict):
            return None
        quoted = [isinstance(key, ast.Constant | None) for key in tree.keys]
        if not (all(quoted) or (self._is_code and any(quoted))):
            return None
        nodes = list(ast.walk(tree))
        has_python_word = any(
            isinstance(node, ast.Constant) and isinstance(node.value, bool | None) for node in nodes
        )
        if (self._is_code or has_python_word) and not any(map(_is_json_word, nodes)):
            return tree
        # Hjson with a comment can parse by accident: `"stage": 3 // ZeRO` is a division to Python.
        dividends = [
            node.left for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)
        ]
        literals = ast.Constant | ast.Dict | ast.List | ast.UnaryOp
        return None if any(isinstance(node, literals) or _is_json_word(node) for node in dividends) else tree

    def _literal(self, node: ast.expr, name: str) -> Any:
        """Returns the value of a Python literal. Any other node is noted as an expression."""
        if isinstance(node, ast.Dict):
            pairs = []
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant):
                    pairs.append((str(key.value), self._literal(value, str(key.value))))
                else:
                    self._note_expression("a key", value.lineno)
            return _without_unknown(self._without_duplicates(pairs))
        if isinstance(node, ast.List | ast.Tuple):
            values = [self._literal(element, name) for element in node.elts]
            return _UNKNOWN if _UNKNOWN in values else values
        if isinstance(node, ast.Name) and _is_json_word(node):
            return json.loads(node.id)
        # accelerate sets steps_per_print to this, and the engine prints it so.
        if _is_infinity(node):
            return math.inf
        signed = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd)
        constant = node.operand if isinstance(node, ast.UnaryOp) and signed else node
        allowed = (int, float) if signed else (int, float, str, type(None))
        if isinstance(constant, ast.Constant) and isinstance(constant.value, allowed):
            plain = constant.value if isinstance(constant.value, bool) else ast.literal_eval(node)
            if not isinstance(plain, int) or plain.bit_length() < 200:
                return plain
        return self._note_expression(name, node.lineno)

    def _require_no_expressions(self, config: Any) -> Any:
        if named := list(self._expressions):
            if self._expression_count > _MOST_NAMED:
                named.append(f"{self._expression_count - _MOST_NAMED:,} more")
            what = "is an expression" if len(named) == 1 else "are expressions"
            message = f"{' and '.join(named)} {what}, and nothing is evaluated. Ask for the values."
            raise ConfigProblem("unresolved_expression", message, config if isinstance(config, dict) else {})
        return config

    def _without_duplicates(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if "\ufffd" in key:
                raise _not_utf8(self._lines_of(key)[0])
            if key in seen:
                lines = " and ".join(map(str, dict.fromkeys(self._lines_of(key))))
                message = f"the key {key!r:.60} appears twice (line {lines}). DeepSpeed refuses such a file."
                raise ConfigProblem("duplicate_key", f"{message} Ask which one ran.")
            seen[key] = value
        return seen

    def _lines_of(self, key: str) -> list[int]:
        """Returns the first few lines that set this key, or else the config's first line."""
        pattern = re.compile(rf"""(?<!\w){re.escape(key[:200])}["']?\s*:""")
        lines = enumerate(self._text.split("\n"), self._first_line)
        return [number for number, line in lines if pattern.search(line)][:5] or [self._first_line]


def _load_hjson(text: str, make_dict: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    """Loads Hjson, with an `_Unquoted` for each value that has no quotes and is not JSON."""
    line_ends = [match.start() for match in re.finditer("\n", text)]

    def without_quotes(context: Any, source: str, position: int) -> tuple[Any, int]:
        first, start = decoder.getNext(source, position)
        if first in decoder.PUNCTUATOR or _JSON_VALUE.match(source, start):
            return decoder.scantfnns(context, source, start)
        value = _UNQUOTED.match(source, start)
        assert value
        return _Unquoted(value[0].strip(), bisect_left(line_ends, start) + 1), value.end()

    def members(state: tuple[str, int], encoding: str, strict: bool, scan: Any, *rest: Any) -> Any:
        def value_then_key(source: str, position: int) -> tuple[Any, int]:
            value, end = scan(source, position)
            _require_key(source, end)
            return value, end

        _require_key(*state)
        return decoder.JSONObject(state, encoding, strict, value_then_key, *rest)

    reader = decoder.HjsonDecoder(object_pairs_hook=make_dict)
    reader.parse_tfnns = without_quotes
    reader.parse_object = members
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    return reader.decode(text)


def _require_key(source: str, position: int) -> None:
    """Hjson would make the remains of a comment mark or a quote part of the next key."""
    first, start = decoder.getNext(source, position)
    if first == ",":
        first, start = decoder.getNext(source, start + 1)
    if first not in ("", "}") and not _QUOTED_OR_PLAIN_KEY.match(source, start):
        raise decoder.HjsonDecodeError("Expecting a key", source, start)


def _without_strings_and_comments(text: str) -> str:
    """Keeps the line breaks, so that line numbers hold."""
    return re.sub(STRINGS_AND_COMMENTS, lambda match: "\n" * match[0].count("\n"), text)


def _stray_bracket(fault: str) -> ConfigProblem:
    return ConfigProblem("stray_bracket", f"{fault}. Ask for the file that ran.")


def _not_utf8(line: int) -> ConfigProblem:
    return ConfigProblem("encoding", f"line {line} has bytes that are not UTF-8. Save the file as UTF-8.")


def _is_json_word(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id in ("true", "false", "null")


def _is_infinity(node: ast.expr) -> bool:
    match node:
        case ast.Name("inf") | ast.Call(ast.Name("float"), [ast.Constant("inf")]):
            return True
    return False


def _without_unknown(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if value is not _UNKNOWN}
