"""`summary.md`: the comment to post, which with `summary.png` stands alone."""

import re
from typing import Any

COMMENT_LIMIT = 65_536
_CUT = "\n\n(Cut to fit a comment. The attached report has the rest.)\n"


def text(value: str) -> str:
    """`value` as GitHub will show it letter for letter: no markup, mention, reference or link."""
    escaped = re.sub(
        r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", " ".join(value.split())
    )
    # A backslash does not stop GitHub's own linking, but a zero-width space does.
    return re.sub(r"(@|#(?=\d)|:(?=//)|\bwww(?=\.))", r"\1&#8203;", escaped)


def prose(value: str) -> str:
    """Like `text`, but what stands between backticks stays code, where nothing is markup."""
    parts = re.split(r"(`[^`\n]+`)", " ".join(value.split()))
    kept = (part if index % 2 else text(f"x{part}x")[1:-1] for index, part in enumerate(parts))
    return "".join(kept)


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def markdown(result: dict[str, Any]) -> str:
    provenance = dict(result["provenance"])
    command = provenance.pop("command")
    facts = [f"{name} {value}" for name, value in provenance.items() if name not in ("parameters", "seconds")]
    link = f"[DeepSpeed issue {result['issue']}]({result['url']}): " if result["issue"] else ""
    lines = [
        f"## {link}{text(result['title'])}",
        f"**{result['verdict'].replace('_', ' ').capitalize()}.** {prose(result['headline'])}",
        f"*{text(result['scope'])}*",
        f"**Next:** {prose(result['next_action'])}",
        f"![{text(result['caption'])}](summary.png)",
        markdown_table(result["table"]),
        "### Findings",
        "\n".join(map(_finding, result["findings"])),
        "### Limits",
        "\n".join(f"- {text(limit)}" for limit in [*result["limits"], *result["notes"]]),
        "### To repeat",
        fenced(command),
        *(f"`{file['name']}`, beside the report: {text(file['about'])}" for file in result.get("files", [])),
        text("; ".join(facts)) + ".",
    ]
    for listed in result["lists"]:
        lines += [f"### {text(listed['title'])}", "\n".join(f"- {text(point)}" for point in listed["points"])]
    whole = "\n\n".join(lines) + "\n"
    return whole if len(whole) <= COMMENT_LIMIT else whole[: COMMENT_LIMIT - len(_CUT)] + _CUT


def _finding(finding: dict[str, Any]) -> str:
    cause = f" Cause: {text(finding['cause'])}" if finding["cause"] else ""
    verdict = finding["verdict"].replace("_", " ").capitalize()
    return f"- {text(finding['question'])} **{verdict}.** {text(finding['summary'])}{cause}"


def markdown_table(table: dict[str, Any]) -> str:
    rows = [
        [*map(text, table["columns"])],
        ["---"] * len(table["columns"]),
        *([*map(text, r)] for r in table["rows"]),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
