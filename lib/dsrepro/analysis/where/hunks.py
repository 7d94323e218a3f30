"""The statements that differ between a good and a bad DeepSpeed."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from dsrepro.analysis.where.statements import Statement, statements_in
from dsrepro.values.place import Place

# Written by the build, with the version and the commit.
_GENERATED = "git_version_info_installed.py"
CONTEXT, MOST_LINES_SHOWN = 2, 20


@dataclass(frozen=True, eq=False)
class Source:
    """One file of one DeepSpeed. It is empty if that has no such file."""

    text: str

    @cached_property
    def statements(self) -> list[Statement]:
        return statements_in(self.text)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def lines(self, numbers: range) -> list[str]:
        return self._lines[max(numbers.start, 1) - 1 : numbers.stop - 1]

    def span(self, part: slice) -> range:
        """The lines of these statements. With none, the empty range where they would stand."""
        if chosen := self.statements[part]:
            return range(chosen[0].lines.start, chosen[-1].lines.stop)
        start = self.statements[part.start - 1].lines.stop if part.start else 1
        return range(start, start)


@dataclass(frozen=True, eq=False)
class Hunk:
    """Adjacent statements that were changed, added or removed."""

    file: str
    good: Source
    bad: Source
    in_good: slice
    in_bad: slice

    @property
    def old(self) -> list[Statement]:
        return self.good.statements[self.in_good]

    @property
    def new(self) -> list[Statement]:
        return self.bad.statements[self.in_bad]

    @property
    def old_lines(self) -> list[str]:
        return self.good.lines(self.good.span(self.in_good))

    @property
    def span(self) -> range:
        return self.bad.span(self.in_bad)

    def place_of(self, statement: Statement | None) -> Place:
        """Its first line that is new. What was removed is placed where it stood."""
        if statement is None:
            return Place(self.file, self.span.start, self.old[0].function or "<module>")
        before = set(map(str.strip, self.old_lines))
        numbered = zip(statement.lines, self.bad.lines(statement.lines), strict=False)
        line = next((n for n, text in numbered if text.strip() not in before), statement.lines.start)
        return Place(self.file, line, statement.function or "<module>")

    def reversed(self) -> "Hunk":
        """This is the change that leads from the bad one to the good one, as a fix does."""
        return Hunk(self.file, self.bad, self.good, self.in_bad, self.in_good)

    def diff(self) -> str:
        start, stop = self.span.start, self.span.stop
        parts = [
            (" ", self.bad.lines(range(start - CONTEXT, start))),
            ("-", _shortened(self.old_lines)),
            ("+", _shortened(self.bad.lines(self.span))),
            (" ", self.bad.lines(range(stop, stop + CONTEXT))),
        ]
        marks = [mark for mark, lines in parts for _ in lines]
        texts = textwrap.dedent("\n".join(line for _, lines in parts for line in lines)).split("\n")
        rows = [f"{mark} {text}".rstrip() for mark, text in zip(marks, texts, strict=True)]
        return "\n".join(rows).strip("\n")


def hunks_between(good: Path, bad: Path) -> Iterator[Hunk]:
    """Both are `deepspeed` packages."""
    files = {path.relative_to(folder).as_posix() for folder in (good, bad) for path in folder.rglob("*.py")}
    for file in sorted(files - {_GENERATED}):
        before, after = (Source(_text_of(folder / file)) for folder in (good, bad))
        if before.text != after.text:
            yield from hunks_in(file, before, after)


def hunks_in(file: str, good: Source, bad: Source) -> Iterator[Hunk]:
    matcher = SequenceMatcher(None, good.statements, bad.statements, autojunk=False)
    for kind, good_start, good_stop, bad_start, bad_stop in matcher.get_opcodes():
        if kind != "equal":
            yield Hunk(file, good, bad, slice(good_start, good_stop), slice(bad_start, bad_stop))


def undone(hunks: Iterable[Hunk]) -> dict[str, str]:
    """The text of each of the bad one's files, with the good one's lines in place of these changes."""
    files: dict[str, list[str]] = {}
    for hunk in sorted(hunks, key=lambda each: each.span.start, reverse=True):
        lines = files.setdefault(hunk.file, hunk.bad.text.split("\n"))
        lines[hunk.span.start - 1 : hunk.span.stop - 1] = hunk.old_lines
    return {file: "\n".join(lines) for file, lines in files.items()}


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= MOST_LINES_SHOWN:
        return lines
    indent = lines[0].removesuffix(lines[0].lstrip())
    return [*lines[:MOST_LINES_SHOWN], f"{indent}({len(lines) - MOST_LINES_SHOWN} more lines)"]
