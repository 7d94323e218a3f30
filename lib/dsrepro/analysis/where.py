"""Reads Python source as statements, so that comments, docstrings and layout make no difference."""

import io
import keyword
import re
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from dsrepro.values.place import Place
from dsrepro.values.record import Record

# MERGED: (was statements.py) Reads Python source as statements, so that comments, docstrings and layout
# MERGED: make no difference.


@dataclass(frozen=True)
class LogicalLine:
    """One logical line. That of an `if` or a `def` ends at its colon."""

    depth: int
    tokens: tuple[str, ...]
    lines: range = field(compare=False)
    function: str = field(compare=False)
    """The innermost that holds it, or that it defines. Empty outside all functions."""

    @property
    def names(self) -> set[str]:
        return {token for token in self.tokens if token.isidentifier()}

    @property
    def heads_a_function(self) -> bool:
        return self.tokens[0] == "@" or "def" in self.tokens[:2]


def statements_in(source: str) -> list[LogicalLine]:
    """Those before the first that cannot be read as tokens."""
    statements: list[LogicalLine] = []
    functions: list[tuple[int, str]] = []
    pending: list[tokenize.TokenInfo] = []
    depth = 0
    try:
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type in (tokenize.INDENT, tokenize.DEDENT):
                depth += 1 if token.type == tokenize.INDENT else -1
            elif token.type == tokenize.NEWLINE:
                if any(each.type != tokenize.STRING for each in pending):
                    words = tuple(each.string for each in pending)
                    functions = [each for each in functions if each[0] < depth]
                    if "def" in words[:2]:
                        functions.append((depth, words[words.index("def") + 1]))
                    lines = range(pending[0].start[0], token.start[0] + 1)
                    statements.append(LogicalLine(depth, words, lines, functions[-1][1] if functions else ""))
                pending = []
            elif token.type not in (tokenize.COMMENT, tokenize.NL):
                pending.append(token)
    except (tokenize.TokenError, SyntaxError, IndexError):
        pass  # A head that does not compile is found by its traceback.
    return statements


# MERGED: (was hunks.py) The statements that differ between a good and a bad DeepSpeed.


# Written by the build, with the version and the commit.
_GENERATED = "git_version_info_installed.py"
CONTEXT, MOST_LINES_SHOWN = 2, 20


@dataclass(frozen=True, eq=False)
class SourceFile:
    """One file of one DeepSpeed. It is empty if that has no such file."""

    text: str

    @cached_property
    def statements(self) -> list[LogicalLine]:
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
    good: SourceFile
    bad: SourceFile
    in_good: slice
    in_bad: slice

    @property
    def old(self) -> list[LogicalLine]:
        return self.good.statements[self.in_good]

    @property
    def new(self) -> list[LogicalLine]:
        return self.bad.statements[self.in_bad]

    @property
    def old_lines(self) -> list[str]:
        return self.good.lines(self.good.span(self.in_good))

    @property
    def span(self) -> range:
        return self.bad.span(self.in_bad)

    def place_of(self, statement: LogicalLine | None) -> Place:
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
        before, after = (SourceFile(_text_of(folder / file)) for folder in (good, bad))
        if before.text != after.text:
            yield from hunks_in(file, before, after)


def hunks_in(file: str, good: SourceFile, bad: SourceFile) -> Iterator[Hunk]:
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


# MERGED: (was ranking.py) Keeps the changes that a run reached, and orders them by what is known before any
# MERGED: is undone.


Steps = Mapping[tuple[str, int], set[int]]
"""By file and line, the steps in which it ran on any rank. 0 is the start."""
# Parts of the names in code that works on each stage of a step. The key None is for all others.
_WORDS = {
    "loss": "forward|gat|logit|expert|loss|cast|gather",
    "reduced gradient": "grad|reduce|norm|clip|scale|accum|backward|averag",
    "learning rate": "lr|schedul|warmup|gamma",
    "restored state": "load|state_dict|checkpoint|restore",
    None: "optimizer|step|param|weight|fp32|state",
}


@dataclass(frozen=True)
class Evidence:
    good: Steps
    bad: Steps
    """Empty if it crashed."""
    frames: list[tuple[str, int]]
    """Of the bad one's traceback, innermost first."""
    stage: str | None
    """Where its steps first depart."""
    mentioned: frozenset[str]
    """The names in all lines that ran."""


@dataclass(frozen=True, eq=False)
class RankedHunk:
    hunk: Hunk
    places: list[Place]
    """Its statements that ran, likeliest first."""
    score: tuple[float, ...]


def steps_by_line(record: Record) -> Steps:
    steps = defaultdict(set)
    for rank in record.raw:
        for file, line, ran_in in rank["coverage"]:
            steps[file, line].update(ran_in)
    return dict(steps)


def ranked(hunks: Iterable[Hunk], evidence: Evidence) -> list[RankedHunk]:
    reached = filter(None, (_candidate(hunk, evidence) for hunk in hunks))
    return sorted(reached, key=lambda each: each.score, reverse=True)


def _candidate(hunk: Hunk, evidence: Evidence) -> RankedHunk | None:
    new = _that_ran(hunk.file, hunk.bad.statements, hunk.in_bad, evidence.bad)
    old = _that_ran(hunk.file, hunk.good.statements, hunk.in_good, evidence.good)
    raised = [line for file, line in evidence.frames if file == hunk.file and line in hunk.span]
    # After a crash, only the good one can tell that the place of an addition is reached.
    before = slice(max(hunk.in_good.start - 1, 0), hunk.in_good.start + 1)
    beside = [] if evidence.bad else _that_ran(hunk.file, hunk.good.statements, before, evidence.good)
    if not (new or old or raised or beside or _defines_what_is_used(hunk, evidence)):
        return None
    words = re.compile(_WORDS.get(evidence.stage, _WORDS[None]))

    def is_on_topic(statement: LogicalLine) -> bool:
        return any(map(words.search, statement.names))

    own = [each for line in raised for each in hunk.new if line in each.lines]
    own += sorted((each for each, _ in new), key=lambda each: (each.heads_a_function, not is_on_topic(each)))
    places = [hunk.place_of(each) for each in own] or [hunk.place_of(hunk.new[0] if hunk.new else None)]
    ran = [*new, *old]
    functions = {each.function for each in [*hunk.new, *hunk.old]} - {""}
    in_traceback = functions & {
        each.function
        for file, line in evidence.frames
        if file == hunk.file
        for each in hunk.bad.statements
        if line in each.lines
    }
    signs = [
        any(max(steps) > 0 for _, steps in ran),
        any(is_on_topic(each) for each, _ in ran),
        any(map(words.search, functions)),
        bool(new and old),  # It replaces what ran, where most changes only add to it.
    ]
    score = (bool(raised), bool(in_traceback), bool(ran), sum(signs))
    return RankedHunk(hunk, list(dict.fromkeys(places)), score)


def _that_ran(
    file: str, statements: list[LogicalLine], part: slice, steps: Steps
) -> list[tuple[LogicalLine, set[int]]]:
    """A function's decorators and `def` ran at import. They count as its first statement does."""
    found = []
    for index in range(*part.indices(len(statements))):
        first = index
        while first + 1 < len(statements) and statements[first].heads_a_function:
            first += 1
        if ran_in := {step for line in statements[first].lines for step in steps.get((file, line), ())}:
            found.append((statements[index], ran_in))
    return found


def _defines_what_is_used(hunk: Hunk, evidence: Evidence) -> bool:
    """A class, a constant, a default or an import, which was set before anything could be followed."""

    def defined(statement: LogicalLine) -> set[str]:
        if "import" in statement.tokens:
            return statement.names
        return {statement.tokens[1] if statement.tokens[0] == "class" else statement.tokens[0]}

    old, new = ([each for each in side if not each.function] for side in (hunk.old, hunk.new))
    names = {name for each in [*old, *new] for name in defined(each)}
    if all("import" in each.tokens for each in [*old, *new]):
        names -= {name for each in old for name in each.names} & {name for each in new for name in each.names}
    return bool(names.difference(keyword.kwlist) & evidence.mentioned)


# MERGED: (was narrowing.py) Finds few changes whose undoing removes a difference, in few experiments.


Change = TypeVar("Change")
TRIED_ALONE, MOST_EXPERIMENTS = 3, 30


class _OutOfExperiments(Exception):
    pass


class _Experiments(Generic[Change]):
    def __init__(self, cures: Callable[[list[Change]], bool]) -> None:
        self._cures = cures
        self._answers: dict[frozenset[Change], bool] = {}
        self.smallest: list[Change] = []

    def __call__(self, changes: list[Change]) -> bool:
        if (key := frozenset(changes)) not in self._answers:
            if len(self._answers) == MOST_EXPERIMENTS:
                raise _OutOfExperiments
            self._answers[key] = self._cures(changes)
            if self._answers[key]:
                self.smallest = changes
        return self._answers[key]


def narrowed(
    changes: Sequence[Change], groups: Sequence[list[Change]], cures: Callable[[list[Change]], bool]
) -> list[Change]:
    """The smallest set that was seen to cure, or none. `changes` are likeliest first.

    A change may depend on another, so where the first few do not cure alone, one of `groups` must.
    """
    experiments = _Experiments(cures)
    with suppress(_OutOfExperiments):
        alone = [[each] for each in changes]
        if any(map(experiments, [*alone[:TRIED_ALONE], *groups, *alone])):
            _reduce(experiments)
    return experiments.smallest


def _reduce(experiments: _Experiments[Change]) -> None:
    """Leaves out ever shorter stretches, the least likely first."""
    length = len(experiments.smallest)
    while length > 1:
        length = (length + 1) // 2
        stop = len(experiments.smallest)
        while stop > 0:
            start, kept = max(stop - length, 0), experiments.smallest
            if rest := kept[:start] + kept[stop:]:
                experiments(rest)
            stop = start
        length = min(length, len(experiments.smallest))
