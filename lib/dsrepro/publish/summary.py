"""How does a result read as a comment on GitHub? `markdown` writes `summary.md`, which stands alone.

What a reader in a hurry can skip is folded. The verdict, the headline, the advice and the warnings are dealt
out, a whole sentence at a time, over three places:

    ## Title
    **Verdict.** The first sentences...       up to 150 words, with the title and the scope
    *Scope*, the figure, the table
    **Continued:** more sentences...          up to 300 words in all, without the table
    > More                                    the rest, folded
    > Each question, Checks, Limits, ...      the evidence, folded
"""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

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
    split_sentences,
    thread_of,
    unchecked_in,
)

COMMENT_LIMIT = 65_536
"""GitHub takes no more characters than this in a comment."""
_WORDS_BEFORE_FIGURE = 150
_WORDS_UNFOLDED = 300
_MOST_WORDS_IN_FIGURE = 110
# A link to a picture would be a broken image in the comment, as GitHub has to be given the file.
_FIGURE_PLACE = "<!-- Figure: drop summary.png here. -->"
_CUT = "(Cut to fit a comment. The attached report has the rest.)"


class _Paragraph(NamedTuple):
    """Sentences, with the words in bold that lead them. All are Markdown already."""

    lead: str
    sentences: list[str]


class _Fold(NamedTuple):
    """Blocks of Markdown that are hidden under a title. A fold whose blocks are all empty is left out."""

    title: str
    blocks: list[str]


def markdown(result: Result) -> str:
    """Returns the text of `summary.md`."""
    issue = f"[{thread_of(result)}]({result['url']}): " if result["issue"] else ""
    heading = f"## {issue}{text(result['title'])}"
    scope = f"*{prose(made_by(result))} {text(result['scope'])}*"

    room = _WORDS_BEFORE_FIGURE - _count_words(heading, scope, _FIGURE_PLACE)
    above_figure, remaining = _take_sentences(_paragraphs(result), room, keep_first_lead=True)
    top = [heading, *above_figure, scope, *_figure_blocks(result)]
    below_table, remaining = _take_sentences(remaining, _WORDS_UNFOLDED - _count_words(*top))
    folded, _ = _take_sentences(remaining, COMMENT_LIMIT)

    for excerpt in result.get("excerpts", []):
        quoted = f"{text(excerpt['title'])}\n\n{fenced(excerpt['diff'], 'diff')}"
        if _count_words(*top, *below_table, quoted) <= _WORDS_UNFOLDED:
            below_table.append(quoted)
        else:
            folded.append(quoted)
    if result["table"]["rows"]:
        top.append(markdown_table(result["table"]))
    folds = [_Fold("More", folded), *_evidence_folds(result)]
    details = [_render_fold(fold) for fold in folds if any(fold.blocks)]
    return _join_within_limit([*top, *below_table, *details])


def _paragraphs(result: Result) -> list[_Paragraph]:
    """Returns the verdict with the headline, the rest of the advice, and each warning."""
    links = links_of(result)
    advice = advice_of(result)

    def paragraph(lead: str, words: str) -> _Paragraph:
        return _Paragraph(lead, [prose(sentence, links) for sentence in split_sentences(words)])

    verdict = prose(f"{label_of(result)}. {advice.lead}", links)
    return [
        paragraph(f"**{verdict}**", result["headline"]),
        paragraph("**Next:**", advice.rest),
        *(paragraph("**Also found:**", warning) for warning in result.get("warnings", [])),
    ]


def _count_words(*blocks: str) -> int:
    return sum(len(block.split()) for block in blocks)


def _take_sentences(
    paragraphs: list[_Paragraph], most_words: int, keep_first_lead: bool = False
) -> tuple[list[str], list[_Paragraph]]:
    """Returns as many whole sentences as fit, joined into paragraphs, and the paragraphs that are left.

    `keep_first_lead` is for the verdict, which is shown even if no sentence fits after it.
    """
    taken: list[str] = []
    for index, (lead, sentences) in enumerate(paragraphs):
        count = 0
        while count < len(sentences) and _count_words(*taken, lead, *sentences[: count + 1]) <= most_words:
            count += 1
        is_begun = count > 0 or (keep_first_lead and index == 0)
        if is_begun:
            taken.append(" ".join([lead, *sentences[:count]]).strip())
        if count < len(sentences):
            rest = _Paragraph("**Continued:**" if is_begun else lead, sentences[count:])
            return taken, [rest, *paragraphs[index + 1 :]]
    return taken, []


def _figure_blocks(result: Result) -> list[str]:
    """Returns the place for the picture, and the figure in text if it has one that is short enough."""
    text_figure = result.get("sketch", "")
    caption = text(result["caption"])
    if not text_figure or _count_words(text_figure, caption) > _MOST_WORDS_IN_FIGURE:
        return [_FIGURE_PLACE]
    return [_FIGURE_PLACE, fenced(text_figure, "text"), caption]


def _evidence_folds(result: Result) -> Iterator[_Fold]:
    yield _findings_fold(result)

    checks = checks_of(result)
    unchecked = [f"Not checked, {check}" for check in unchecked_in(result)]
    yield _Fold("Checks", [markdown_table(checks) if checks["rows"] else "", _bullets(unchecked)])
    for listed in result["lists"]:
        yield _Fold(listed["title"], [_bullets(listed["points"])])
    yield _Fold("Limits", [_bullets([*result["limits"], *result["notes"]])])

    recipe = recipe_for(result)
    versions = "; ".join(f"{name} {value}" for name, value in versions_of(result).items())
    yield _Fold("To repeat", [prose(recipe.sentences), fenced(recipe.commands, "sh"), f"{text(versions)}."])

    # A script is quoted whole, so that the comment needs no attachment.
    other_files = []
    for file in result.get("files", []):
        if file["name"].endswith(".py"):
            yield _Fold(file["name"], [prose(file["about"]), fenced(file["text"], "python")])
        else:
            other_files.append(f"{file['name']}: {file['about']}")
    yield _Fold("Other files beside the report", [_bullets(other_files)])


def _findings_fold(result: Result) -> _Fold:
    links = links_of(result)
    lines = []
    for finding in result["findings"]:
        line = f"- {text(finding['question'])} **{text(answer_of(finding))}.** {text(finding['summary'])}"
        if finding["cause"]:
            line += f" Cause: {prose(finding['cause'], links)}"
        lines.append(line)
    terms = [f"*{term.capitalize()}:* {meaning}" for term, meaning in terms_in(" ".join(lines)).items()]
    return _Fold("Each question, with its evidence", ["\n".join(lines), " ".join(terms)])


def _bullets(points: list[str]) -> str:
    return "\n".join(f"- {text(point)}" for point in points)


def _render_fold(fold: _Fold) -> str:
    # Inside a tag a backslash escapes nothing, so the title is escaped as HTML.
    title = unlinked(escape(" ".join(fold.title.split()), quote=False))
    return "\n\n".join([f"<details><summary>{title}</summary>", *filter(None, fold.blocks), "</details>"])


def _join_within_limit(blocks: list[str]) -> str:
    """Leaves out whole blocks, the largest first, so that no fold or fence stays open."""
    kept = list(blocks)
    while len("\n\n".join([*kept, _CUT])) >= COMMENT_LIMIT:
        kept.remove(max(kept, key=len))
    return "\n\n".join(kept if kept == blocks else [*kept, _CUT]) + "\n"
