"""Parses a DeepSpeed config written as JSON, Hjson or a Python dict. Nothing in it is evaluated."""

import ast
import json
import math
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import hjson

from dsrepro.errors import BadInput

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
STRINGS_AND_COMMENTS = r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(?:#|//)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"""
STRAIGHT_QUOTES = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_ELLIPSIS = re.compile(r"\.\.\.|\u2026")
_PLACEHOLDER = re.compile(r"\$\{?\w|\{\{")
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


def parse_config(text: str, first_line: int = 1) -> Parsed:
    if not text.strip():
        raise ConfigProblem("no_data", "the file is empty.")
    parsed = Parsed({})
    if (bare := _bare(text)) != bare.translate(STRAIGHT_QUOTES):
        text = text.translate(STRAIGHT_QUOTES)
        parsed.repaired(
            "Curly quotes were repaired. DeepSpeed would not know these keys, so this is not the "
            "file that ran."
        )
    parsed.config = _Reader(text, first_line, parsed).read()
    if not isinstance(parsed.config, dict):
        raise ConfigProblem("not_a_config", "a config is an object in braces, and this is not.")
    return parsed


def _bare(text: str) -> str:
    """The text without its strings and comments, on the same lines."""
    return re.sub(STRINGS_AND_COMMENTS, lambda match: "\n" * match[0].count("\n"), text)


class _Reader:
    def __init__(self, text: str, first_line: int, parsed: Parsed) -> None:
        self._text, self._first_line, self._parsed = text, first_line, parsed
        self._expressions: list[str] = []

    def read(self) -> Any:
        unclosed, elided = self._survey()
        try:
            return json.loads(self._text, object_pairs_hook=self._without_duplicates)
        except ValueError:
            pass
        if not elided and (tree := self._python_dict()) is not None:
            return self._complete(self._literal(tree, ""))
        if elided or unclosed > 0:
            faults = [f"line {number} is an ellipsis" for number in elided[:3]]
            faults += [f"it is cut off, with {unclosed} bracket{'s' * (unclosed > 1)} never closed"] * (
                unclosed > 0
            )
            ask = "Ask for the whole config: missing keys are not defaults."
            raise ConfigProblem("incomplete", f"{' and '.join(faults)}. {ask}")
        return self._complete(self._checked(self._hjson(), ""))

    def _survey(self) -> tuple[int, list[int]]:
        depth, elided = 0, []
        for number, line in enumerate(_bare(self._text).split("\n"), self._first_line):
            elided += [number] * bool(_ELLIPSIS.search(line))
            for bracket in re.finditer(r"[][{}()]", line):
                depth += 1 if bracket[0] in "[{(" else -1
                if depth > MAX_DEPTH:
                    raise ConfigProblem(
                        "too_deep", f"line {number} is nested deeper than the limit of {MAX_DEPTH}."
                    )
        return depth, elided

    def _hjson(self) -> Any:
        try:
            config = hjson.loads(self._text, object_pairs_hook=self._without_duplicates)
        except hjson.HjsonDecodeError as error:
            line = error.lineno + self._first_line - 1
            raise ConfigProblem("syntax", f"line {line} is not JSON, Hjson or a Python dict.") from None
        except (IndexError, RecursionError, OverflowError, ValueError):
            raise ConfigProblem("syntax", "this is not JSON, Hjson or a Python dict.") from None
        self._parsed.notes.append("Comments and loose commas are Hjson, which DeepSpeed accepts from 0.8.1.")
        return config

    def _checked(self, value: Any, name: str) -> Any:
        """Hjson takes whatever it does not understand, to the end of the line, as a string."""
        if isinstance(value, dict):
            return _known({key: self._checked(inner, key) for key, inner in value.items()})
        if not isinstance(value, str) or not (_PLACEHOLDER.search(value) or self._is_unquoted(value)):
            return value
        word = value.rstrip(", ")
        if word in ("True", "False", "None"):
            self._parsed.repaired(
                f"{name} is Python's {word}. In a file, DeepSpeed would read that as a string."
            )
            return ast.literal_eval(word)
        if value.isidentifier() or not value:
            return value
        self._expressions.append(f"{name} on line {self._lines_of(name)[0]}")
        return _UNKNOWN

    def _is_unquoted(self, value: str) -> bool:
        return f'"{value}"' not in self._text and f"'{value}'" not in self._text and value in self._text

    def _python_dict(self) -> ast.Dict | None:
        """The tree, if the text reads as Python with quoted keys. A `//` comment does so only by accident."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(f"({self._text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        if not isinstance(tree, ast.Dict) or not all(
            isinstance(key, ast.Constant | None) for key in tree.keys
        ):
            return None
        divisions = [n for n in ast.walk(tree) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv)]
        commented = (isinstance(n.left, ast.Constant | ast.Dict) or _is_json_word(n.left) for n in divisions)
        return None if any(commented) else tree

    def _literal(self, node: ast.expr, name: str) -> Any:
        if isinstance(node, ast.Dict):
            pairs = []
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant):
                    pairs.append((str(key.value), self._literal(value, str(key.value))))
                else:
                    self._expressions.append(f"a key on line {value.lineno + self._first_line - 1}")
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
        self._expressions.append(f"{name} on line {node.lineno + self._first_line - 1}")
        return _UNKNOWN

    def _complete(self, config: Any) -> Any:
        if named := list(dict.fromkeys(self._expressions))[:10]:
            what = "is an expression" if len(named) == 1 else "are expressions"
            message = f"{' and '.join(named)} {what}, and nothing is evaluated. Ask for the values."
            raise ConfigProblem("unresolved_expression", message, config if isinstance(config, dict) else {})
        return config

    def _without_duplicates(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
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


def _is_json_word(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("true", "false", "null")


def _is_infinity(node: ast.expr) -> bool:
    match node:
        case ast.Name("inf") | ast.Call(ast.Name("float"), [ast.Constant("inf")]):
            return True
    return False


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not _UNKNOWN}
