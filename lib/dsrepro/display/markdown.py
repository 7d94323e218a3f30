"""Text, code and tables as GitHub's Markdown."""

import re
from collections.abc import Iterable, Mapping
from typing import TypedDict

from dsrepro.system.wording import spelled_out


class TextTable(TypedDict):
    columns: list[str]
    rows: list[list[str]]


def text(value: str) -> str:
    """`value` as GitHub will show it letter for letter: no markup, mention, reference or link."""
    escaped = re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", _one_line(value))
    return unlinked(escaped)


def _one_line(value: str) -> str:
    return spelled_out(" ".join(value.split()))


def unlinked(escaped: str) -> str:
    """A backslash does not stop GitHub's own linking, but a zero-width space does."""
    return re.sub(r"(@|#(?=\d)|:(?=//)|\bwww(?=\.))", r"\1&#8203;", escaped)


def prose(value: str, links: Mapping[str, str] | None = None) -> str:
    """Like `text`, but what stands between backticks stays code, and the addresses in `links` are links."""
    parts = []
    for index, part in enumerate(prose_parts(_one_line(value), links or {})):
        if index % 2 == 0:
            parts.append(text(f"x{part}x")[1:-1])
        else:
            parts.append(f"[{links[part]}]({part})" if links and part in links else part)
    return "".join(parts)


def prose_parts(value: str, links: Iterable[str]) -> list[str]:
    """Plain text in the even places, and code or one of `links` in the odd ones."""
    addresses = "".join(f"|{re.escape(link)}(?![\\w/#?])" for link in links)
    return re.split(f"(`[^`\\n]+`{addresses})", value)


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    lines = [spelled_out(line, but="\t") for line in code.rstrip().splitlines()]
    return "\n".join([fence + language, *lines, fence])


def markdown_table(table: TextTable) -> str:
    rows = [
        [*map(text, table["columns"])],
        ["---"] * len(table["columns"]),
        *([*map(text, r)] for r in table["rows"]),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
