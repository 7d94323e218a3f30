"""Reads a DeepSpeed config saved as JSON, Hjson or a Python dict. Nothing in it is evaluated."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import hjson

from dsrepro.errors import BadInput
from dsrepro.intake.text import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
_FENCED = re.compile(r"^[ \t]*```[^\n`{]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_REPLY_MARKS = re.compile(r"^[ \t]*(?:> ?)+", re.MULTILINE)
_ASSIGNMENT = re.compile(r"\A\s*\w+\s*=\s*(?=\{)")
_STRINGS_AND_COMMENTS = re.compile(
    r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(?:#|//)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"""
)
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"})
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None})


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    try:
        return parse_config(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def parse_config(text: str) -> dict[str, Any]:
    text = _unwrapped(text.translate(_INVISIBLE))
    if not text.strip():
        raise BadInput("the file is empty.")
    bare = _bare(text)
    if bare != bare.translate(_TYPOGRAPHY):
        text = text.translate(_TYPOGRAPHY)
        bare = _bare(text)
    config = _parse(text, _open_brackets(bare))
    if not isinstance(config, dict):
        raise BadInput("a config is an object in braces, and this is not.")
    return config


def _unwrapped(text: str) -> str:
    """The config without Markdown around it, on the lines where it stood."""
    text = _REPLY_MARKS.sub("", text)
    blocks = list(_FENCED.finditer(text)) if text.count("```") < 100 else []
    if len(blocks) > 1:
        raise BadInput(f"there are {len(blocks)} code blocks. Keep only the one with the config.")
    return "\n" * text.count("\n", 0, blocks[0].start(1)) + blocks[0][1] if blocks else text


def _bare(text: str) -> str:
    """The text without its strings and comments, on the same lines."""
    return _STRINGS_AND_COMMENTS.sub(lambda match: "\n" * match[0].count("\n"), text)


def _open_brackets(bare: str) -> int:
    depth = 0
    for number, line in enumerate(bare.split("\n"), 1):
        if line.strip(" \t,") in ("...", "\u2026"):
            raise BadInput(
                f"line {number} is an ellipsis. Give the whole config: missing keys are not defaults."
            )
        for bracket in re.findall(r"[][{}()]", line):
            depth += 1 if bracket in "[{(" else -1
            if depth > MAX_DEPTH:
                raise BadInput(f"line {number} is nested deeper than the limit of {MAX_DEPTH}.")
    return depth


def _parse(text: str, unclosed: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except ValueError:
        pass
    if (tree := _python_dict(text)) is not None:
        return _literal(tree, "the config")
    if unclosed > 0:
        raise BadInput(f"the config is cut off: {unclosed} bracket{'s' * (unclosed > 1)} never closed.")
    try:
        return hjson.loads(text, object_pairs_hook=_without_duplicates)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"line {error.lineno} is not JSON, Hjson or a Python dict: {error.msg}.") from None
    except (IndexError, RecursionError, OverflowError, ValueError):
        raise BadInput("this is not JSON, Hjson or a Python dict.") from None


def _python_dict(text: str) -> ast.Dict | None:
    """The tree, if the text reads as Python with quoted keys. A `//` comment does so only by accident."""
    assigned = _ASSIGNMENT.search(text)
    value = _ASSIGNMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    try:
        tree = ast.parse(f"({value}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    quoted_keys = all(isinstance(key, ast.Constant) for key in tree.keys)
    has_comment = any(isinstance(node, ast.FloorDiv) for node in ast.walk(tree))
    return tree if assigned or (quoted_keys and not has_comment) else None


def _literal(node: ast.expr, name: str) -> Any:
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        keys = [str(key.value) for key in node.keys if isinstance(key, ast.Constant)]
        return _without_duplicates([(k, _literal(v, k)) for k, v in zip(keys, node.values, strict=True)])
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(each, name) for each in node.elts]
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null"):
        return json.loads(node.id)
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise BadInput(f"on line {node.lineno}, {name} is an expression. Write its value instead.") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise BadInput(f"the key {key!r} appears twice. DeepSpeed refuses such a file; keep one.")
        seen[key] = value
    return seen
