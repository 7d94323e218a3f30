"""Loads Hjson, and marks the values that had no quotes: Hjson makes a string of whatever it cannot read."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hjson import decoder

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
