"""How is text written so that GitHub shows it as it is?

A summary quotes error messages, names and other words that are not ours. Posted as they are, they could turn
into markup, mention a person or link to another issue. `text` and `prose` prevent that for sentences,
`fenced` for code, and `markdown_table` for tables.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TypedDict

from dsrepro.system.wording import escape_unprintable

_MARKUP = re.compile(
    r"[\\`*\[\]<>|~&$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word, as in zero_stage, is no markup.
    r"|^[#+=-]"  # These are markup only at the start of a line.
)


class TextTable(TypedDict):
    """A table whose cells are already written out, as a result stores it."""

    columns: list[str]
    rows: list[list[str]]


def text(value: str) -> str:
    """Escapes `value`, so that GitHub shows it letter for letter: no markup, mention, reference or link."""
    return unlinked(_MARKUP.sub(r"\\\g<0>", _one_line(value)))


def unlinked(escaped: str) -> str:
    """Stops GitHub's own linking with zero-width spaces, as a backslash does not stop it."""
    return re.sub(r"(@|#(?=\d)|:(?=//)|\bwww(?=\.))", r"\1&#8203;", escaped)


def _one_line(value: str) -> str:
    return escape_unprintable(" ".join(value.split()))


def prose(value: str, links: Mapping[str, str] | None = None) -> str:
    """Like `text`, but what stands between backticks stays code, and the addresses in `links` are links."""
    parts = []
    for index, part in enumerate(prose_parts(_one_line(value), links or {})):
        if index % 2 == 0:
            # The letters around it keep `text` from stripping its spaces, or taking it for a line's start.
            parts.append(text(f"x{part}x")[1:-1])
        elif links and part in links:
            parts.append(f"[{links[part]}]({part})")
        else:
            parts.append(part)
    return "".join(parts)


def prose_parts(value: str, links: Iterable[str]) -> list[str]:
    """Splits text so that plain text is in the even places, and code or one of `links` in the odd ones."""
    addresses = "".join(f"|{re.escape(link)}(?![\\w/#?])" for link in links)
    return re.split(f"(`[^`\\n]+`{addresses})", value)


def fenced(code: str, language: str = "") -> str:
    """Returns a code block, whose fence is longer than any run of backticks in the code."""
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, 1 + longest_run)
    lines = [escape_unprintable(line, but="\t") for line in code.rstrip().splitlines()]
    return "\n".join([fence + language, *lines, fence])


def markdown_table(table: TextTable) -> str:
    """Returns the table in Markdown, with every cell escaped."""
    headings = [text(column) for column in table["columns"]]
    rule = ["---"] * len(headings)
    body = [list(map(text, row)) for row in table["rows"]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *body])
