"""The lines of one of DeepSpeed's functions that changed between two releases."""

import ast
import difflib
import textwrap

from dsrepro.launch.releases.install import install
from dsrepro.launch.releases.order import Built
from dsrepro.system.errors import BadInput
from dsrepro.values.excerpt import Excerpt
from dsrepro.values.release_name import normal_release, short_name


def changed_lines(file: str, function: str, before: str, after: str, around: int | None = None) -> Excerpt:
    """Shows how a function changed from the older release to the newer, in whichever order they are given.

    `file` is a path within the `deepspeed` package. A release that lacks the function has no lines.
    With `around`, only so many unchanged lines are kept on each side of a change.
    """
    if around is not None and (type(around) is not int or around < 0):
        raise BadInput(f"around is a number of lines, not {around!r:.60}.")
    older = _built(before)
    newer = _built(after)
    if newer.is_older_than(older):
        older, newer = newer, older
    _, old = _function_in(older, file, function)
    line, new = _function_in(newer, file, function)
    diff = [each for each in difflib.ndiff(old, new) if not each.startswith("?")] if old != new else []
    if around is not None:
        diff = _near_changes(diff, around)
    place = f"deepspeed/{file}, line {line}" if new else f"deepspeed/{file}"
    title = f"{function} from {short_name(older.release)} to {short_name(newer.release)} ({place}):"
    return Excerpt(title, "\n".join(diff))


def _built(release: str) -> Built:
    release = normal_release(release)
    return Built(release, install(release) / "deepspeed")


def _function_in(built: Built, file: str, function: str) -> tuple[int, list[str]]:
    try:
        source = (built.package / file).read_text(encoding="utf-8")
    except OSError:
        raise BadInput(f"DeepSpeed {short_name(built.release)} has no file {file}.") from None
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            lines = source.splitlines()[node.lineno - 1 : node.end_lineno]
            return node.lineno, textwrap.dedent("\n".join(lines)).splitlines()
    return 0, []


def _near_changes(diff: list[str], around: int) -> list[str]:
    """A row of dots stands for the lines that are left out between two changes."""
    changed = [index for index, row in enumerate(diff) if row.startswith(("-", "+"))]
    near = [index for index in range(len(diff)) if any(abs(index - each) <= around for each in changed)]
    kept: list[str] = []
    for index in near:
        if kept and index - 1 not in near:
            kept.append("  ...")
        kept.append(diff[index])
    return kept
