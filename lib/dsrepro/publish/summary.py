"""`summary.md`: the comment to post. It stands alone, and what a reader in a hurry can skip is folded."""

from collections.abc import Iterator
from html import escape

from dsrepro.display.markdown import fenced, markdown_table, prose, text, unlinked
from dsrepro.publish.pages import terms_in
from dsrepro.publish.repeating import made_by, recipe_for, versions_of
from dsrepro.publish.result import (
    Result,
    advice_of,
    answer_of,
    checks_of,
    label_of,
    links_of,
    sentences,
    thread_of,
    unchecked_in,
)

COMMENT_LIMIT = 65_536
WORDS_BEFORE_FIGURE = 150
WORDS_UNFOLDED = 300
MOST_WORDS_IN_FIGURE = 110
# A link to a picture would be a broken image in the comment, as GitHub has to be given the file.
FIGURE_PLACE = "<!-- Figure: drop summary.png here. -->"
_CUT = "(Cut to fit a comment. The attached report has the rest.)"
Paragraph = tuple[str, list[str]]
"""The words that open it, and its sentences."""


def markdown(result: Result) -> str:
    links, (lead, advice) = links_of(result), advice_of(result)
    issue = f"[{thread_of(result)}]({result['url']}): " if result["issue"] else ""
    heading = f"## {issue}{text(result['title'])}"
    scope = f"*{prose(made_by(result))} {text(result['scope'])}*"
    verdict = prose(f"{label_of(result)}. {lead}", links)
    told = [(f"**{verdict}**", result["headline"]), ("**Next:**", advice)]
    told += [("**Also found:**", warning) for warning in result.get("warnings", [])]
    paragraphs = [(opening, [prose(each, links) for each in sentences(said)]) for opening, said in told]

    first, paragraphs = _take(paragraphs, WORDS_BEFORE_FIGURE - _words(heading, scope, FIGURE_PLACE), True)
    shown = [heading, *first, scope, *_figure(result)]
    second, paragraphs = _take(paragraphs, WORDS_UNFOLDED - _words(*shown))
    folded, _ = _take(paragraphs, COMMENT_LIMIT)
    for excerpt in result.get("excerpts", []):
        quoted = f"{text(excerpt['title'])}\n\n{fenced(excerpt['diff'], 'diff')}"
        (second if _words(*shown, *second, quoted) <= WORDS_UNFOLDED else folded).append(quoted)
    if result["table"]["rows"]:
        shown.append(markdown_table(result["table"]))
    folds = [_fold(title, parts) for title, parts in [("More", folded), *_evidence(result)] if any(parts)]
    return _within_limit([*shown, *second, *folds])


def _words(*texts: str) -> int:
    return sum(len(each.split()) for each in texts)


def _take(paragraphs: list[Paragraph], words: int, leads: bool = False) -> tuple[list[str], list[Paragraph]]:
    """As many whole sentences as fit, in their order, and those that are left."""
    taken: list[str] = []
    for index, (opening, said) in enumerate(paragraphs):
        count = 0
        while count < len(said) and _words(*taken, opening, *said[: count + 1]) <= words:
            count += 1
        is_shown = count > 0 or (leads and index == 0)
        if is_shown:
            taken.append(" ".join([opening, *said[:count]]).strip())
        if count < len(said):
            return taken, [
                ("**Continued:**" if is_shown else opening, said[count:]),
                *paragraphs[index + 1 :],
            ]
    return taken, []


def _figure(result: Result) -> list[str]:
    sketch, caption = result.get("sketch", ""), text(result["caption"])
    if not sketch or _words(sketch, caption) > MOST_WORDS_IN_FIGURE:
        return [FIGURE_PLACE]
    return [FIGURE_PLACE, fenced(sketch, "text"), caption]


def _evidence(result: Result) -> Iterator[tuple[str, list[str]]]:
    links = links_of(result)
    findings = [
        f"- {text(each['question'])} **{text(answer_of(each))}.** {text(each['summary'])}"
        + (f" Cause: {prose(each['cause'], links)}" if each["cause"] else "")
        for each in result["findings"]
    ]
    terms = [f"*{term.capitalize()}:* {meaning}" for term, meaning in terms_in(" ".join(findings)).items()]
    yield "Each question, with its evidence", ["\n".join(findings), " ".join(terms)]
    checks = checks_of(result)
    unchecked = [f"Not checked, {each}" for each in unchecked_in(result)]
    yield "Checks", [markdown_table(checks) if checks["rows"] else "", _points(unchecked)]
    for listed in result["lists"]:
        yield listed["title"], [_points(listed["points"])]
    yield "Limits", [_points([*result["limits"], *result["notes"]])]
    recipe = recipe_for(result)
    versions = "; ".join(f"{name} {value}" for name, value in versions_of(result).items())
    yield "To repeat", [prose(recipe.sentences), fenced(recipe.commands, "sh"), f"{text(versions)}."]
    for file in result.get("files", []):
        if file["name"].endswith(".py"):
            yield file["name"], [prose(file["about"]), fenced(file["text"], "python")]
    others = [each for each in result.get("files", []) if not each["name"].endswith(".py")]
    yield "Other files beside the report", [_points([f"{each['name']}: {each['about']}" for each in others])]


def _points(points: list[str]) -> str:
    return "\n".join(f"- {text(point)}" for point in points)


def _fold(title: str, parts: list[str]) -> str:
    name = unlinked(
        escape(" ".join(title.split()), quote=False)
    )  # Inside a tag, a backslash escapes nothing.
    return "\n\n".join([f"<details><summary>{name}</summary>", *filter(None, parts), "</details>"])


def _within_limit(blocks: list[str]) -> str:
    """Leaves out whole blocks, the largest first, so that no fold or fence stays open."""
    kept = list(blocks)
    while len("\n\n".join([*kept, _CUT])) >= COMMENT_LIMIT:
        kept.remove(max(kept, key=len))
    return "\n\n".join(kept if kept == blocks else [*kept, _CUT]) + "\n"
