"""Parses a DeepSpeed config written as JSON, Hjson or a Python dict. Nothing in it is evaluated."""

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

from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted

# MERGED: (was hjson_text.py) Loads Hjson, and marks the values that had no quotes: Hjson makes a string of
# MERGED: whatever it cannot read.


_END = r"[ \t]*(?=[,}\]#\n]|//|/\*|\Z)"
_JSON_VALUE = re.compile(rf"(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?){_END}")
# Hjson would take the rest of the line with these, and so hide the keys after them.
_UNQUOTED = re.compile(rf"(?:True|False|None|\$\w+|\$\{{[^{{}}\n]*\}}){_END}|[^\n]*")
_QUOTED_OR_PLAIN_KEY = re.compile(r"""["']|[\w$@][\w.$@/-]*\s*:""", re.ASCII)


@dataclass(frozen=True)
class Unquoted:
    text: str
    line: int


def load_hjson(text: str, make_dict: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    line_ends = [match.start() for match in re.finditer("\n", text)]

    def without_quotes(context: Any, source: str, position: int) -> tuple[Any, int]:
        first, start = decoder.getNext(source, position)
        if first in decoder.PUNCTUATOR or _JSON_VALUE.match(source, start):
            return decoder.scantfnns(context, source, start)
        value = _UNQUOTED.match(source, start)
        assert value
        return Unquoted(value[0].strip(), bisect_left(line_ends, start) + 1), value.end()

    def members(state: tuple[str, int], encoding: str, strict: bool, scan: Any, *rest: Any) -> Any:
        def value_then_key(source: str, position: int) -> tuple[Any, int]:
            value, end = scan(source, position)
            _require_key(source, end)
            return value, end

        _require_key(*state)
        return decoder.JSONObject(state, encoding, strict, value_then_key, *rest)

    reader = decoder.HjsonDecoder(object_pairs_hook=make_dict)
    reader.parse_tfnns, reader.parse_object = without_quotes, members
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    return reader.decode(text)


def _require_key(source: str, position: int) -> None:
    """Hjson would make the remains of a comment mark or a quote part of the next key."""
    first, start = decoder.getNext(source, position)
    if first == ",":
        first, start = decoder.getNext(source, start + 1)
    if first not in ("", "}") and not _QUOTED_OR_PLAIN_KEY.match(source, start):
        raise decoder.HjsonDecodeError("Expecting a key", source, start)


# MERGED: (was config_file.py) Parses a DeepSpeed config written as JSON, Hjson or a Python dict. Nothing in
# MERGED: it is evaluated.


MAX_BYTES = 1_000_000
MAX_DEPTH = 32
STRINGS_AND_COMMENTS = r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(?:#|//)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"""
STRAIGHT_QUOTES = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_ELLIPSIS = re.compile(r"\.\.\.|\u2026")
_PLACEHOLDER = re.compile(r"\$[{(]?\w|\{\{")
# A placeholder in one of these does not change how a config trains.
_LABEL = re.compile(r"(?:path|dir|folder|file|name|project|team|group|workspace|key|url)$")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MOST_NAMED = 10
_UNKNOWN = object()


class ConfigProblem(BadInput):
    def __init__(self, code: str, message: str, certain: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code, self.certain = code, certain or {}


@dataclass
class Parsed:
    config: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)

    def repaired(self, note: str) -> None:
        self.notes.append(note)
        self.repairs.append(note)


def parse_config(text: str, first_line: int = 1, is_code: bool = False) -> Parsed:
    """`is_code` says that the text stands in a Python statement, where `//` divides."""
    if not text.strip():
        raise ConfigProblem("no_data", "the file is empty.")
    parsed = Parsed({})
    if (bare := _bare(text)) != bare.translate(STRAIGHT_QUOTES):
        text = text.translate(STRAIGHT_QUOTES)
        parsed.repaired(
            "Curly quotes were repaired. DeepSpeed would not know these keys, so this is not the "
            "file that ran."
        )
    parsed.config = _Reader(text, first_line, parsed, is_code).read()
    if not isinstance(parsed.config, dict):
        raise ConfigProblem("not_a_config", "a config is an object in braces, and this is not.")
    return parsed


def has_full_width_marks(text: str) -> bool:
    """Whether any stand between the outermost braces. In a string or a comment they do no harm."""
    inside = re.split(r"[{\uff5b]", text, maxsplit=1)[-1].rsplit("}", 1)[0]
    return not unicodedata.is_normalized("NFKC", _bare(inside.translate(STRAIGHT_QUOTES)))


def _bare(text: str) -> str:
    """The text without its strings and comments, on the same lines."""
    return re.sub(STRINGS_AND_COMMENTS, lambda match: "\n" * match[0].count("\n"), text)


class _Reader:
    def __init__(self, text: str, first_line: int, parsed: Parsed, is_code: bool) -> None:
        self._text, self._first_line, self._parsed, self._is_code = text, first_line, parsed, is_code
        self._expressions: dict[str, None] = {}
        self._unknown = 0
        self._python_words: set[str] = set()

    def read(self) -> Any:
        damage = self._damage()
        try:
            config = json.loads(self._text, object_pairs_hook=self._without_duplicates)
        except ValueError:
            tree = self._python_dict()
            if damage and (tree is None or _ELLIPSIS.search(_bare(self._text))):
                raise damage from None
            config = self._hjson() if tree is None else self._literal(tree, "")
        return self._complete(self._checked(config, ""))

    def _damage(self) -> ConfigProblem | None:
        """What the brackets and marks show. Python can still be whole, as its `//` hides no bracket."""
        opened: list[tuple[str, int]] = []
        faults: list[str] = []
        for number, line in enumerate(_bare(self._text).split("\n"), self._first_line):
            if "\ufffd" in line:
                return _not_utf8(number)
            if len(faults) < 3 and _ELLIPSIS.search(line):
                faults.append(f"line {number} is an ellipsis")
            for bracket in re.findall(r"[][{}()]", line):
                if bracket in _CLOSERS:
                    opened.append((bracket, number))
                elif not opened:
                    return _stray(f"the {bracket} on line {number} closes nothing")
                elif _CLOSERS[(last := opened.pop())[0]] != bracket:
                    return _stray(
                        f"the {bracket} on line {number} does not match the {last[0]} on line {last[1]}"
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
            config = load_hjson(self._text, self._without_duplicates)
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
        """Without placeholders, and without what Hjson took as a string for want of understanding it."""
        if isinstance(value, dict):
            return _known({key: self._checked(inner, key) for key, inner in value.items()})
        if isinstance(value, list):
            values = [self._checked(each, name) for each in value]
            return _UNKNOWN if _UNKNOWN in values else values
        if isinstance(value, Unquoted):
            return self._unquoted(value, name)
        if isinstance(value, str) and _PLACEHOLDER.search(value) and not _LABEL.search(name):
            return self._expression(name)
        if isinstance(value, str) and "\ufffd" in value and not _LABEL.search(name):
            raise _not_utf8(self._lines_of(name)[0])
        return value

    def _unquoted(self, value: Unquoted, name: str) -> Any:
        if value.text in ("True", "False", "None"):
            note = f"{name} is Python's {value.text}. In a file, DeepSpeed would read that as a string."
            if note not in self._python_words:
                self._python_words.add(note)
                self._parsed.repaired(note)
            return ast.literal_eval(value.text)
        is_word = value.text.isascii() and value.text.isidentifier()
        return value.text if is_word else self._expression(name, value.line)

    def _expression(self, name: str, line: int | None = None) -> object:
        """`line` counts from the start of the text."""
        if self._unknown < _MOST_NAMED:
            number = self._lines_of(name)[0] if line is None else line + self._first_line - 1
            self._expressions[f"{name[:80]} on line {number}"] = None
        self._unknown += 1
        return _UNKNOWN

    def _python_dict(self) -> ast.Dict | None:
        """The tree, if the text reads as Python with quoted keys. A `//` comment does so only by accident."""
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
        has_python_word = any(isinstance(n, ast.Constant) and isinstance(n.value, bool | None) for n in nodes)
        if (self._is_code or has_python_word) and not any(map(_is_json_word, nodes)):
            return tree
        divided = [n.left for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv)]
        literals = ast.Constant | ast.Dict | ast.List | ast.UnaryOp
        return None if any(isinstance(n, literals) or _is_json_word(n) for n in divided) else tree

    def _literal(self, node: ast.expr, name: str) -> Any:
        if isinstance(node, ast.Dict):
            pairs = []
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant):
                    pairs.append((str(key.value), self._literal(value, str(key.value))))
                else:
                    self._expression("a key", value.lineno)
            return _known(self._without_duplicates(pairs))
        if isinstance(node, ast.List | ast.Tuple):
            values = [self._literal(each, name) for each in node.elts]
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
        return self._expression(name, node.lineno)

    def _complete(self, config: Any) -> Any:
        if named := list(self._expressions):
            if self._unknown > _MOST_NAMED:
                named.append(f"{self._unknown - _MOST_NAMED:,} more")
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
        pattern = re.compile(rf"""(?<!\w){re.escape(key[:200])}["']?\s*:""")
        lines = enumerate(self._text.split("\n"), self._first_line)
        return [number for number, line in lines if pattern.search(line)][:5] or [self._first_line]


def _stray(fault: str) -> ConfigProblem:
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


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not _UNKNOWN}
