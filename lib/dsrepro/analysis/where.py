"""Which of the changes between a good and a bad DeepSpeed causes a difference?

`experiments/locating.py` makes the runs, and calls this file for four steps:

1. `statements_in` reads source as statements, so that comments, docstrings and layout are no change.
2. `hunks_between` finds the statements that differ. A *hunk* is a run of adjacent ones.
3. `rank_hunks` keeps the hunks that a run reached, and orders them by what is known before any is undone.
4. `smallest_cure` looks for few hunks whose undoing removes the difference. `sources_with_hunks_undone` gives
   the source to try.

Only the last step proves anything. The order from the third is a guess that saves experiments.
"""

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
from typing import Generic, NamedTuple, TypeVar

from dsrepro.values.place import Place
from dsrepro.values.record import Record

Change = TypeVar("Change")
StepsByLine = Mapping[tuple[str, int], set[int]]
"""For each file and line, the steps in which it ran on any rank. Step 0 is the start."""

# DeepSpeed's build writes this file, with the version and the commit, so it always differs.
_GENERATED = "git_version_info_installed.py"
# A hunk's diff has so many unchanged lines around it, and at most so many of each side.
CONTEXT = 2
MOST_LINES_SHOWN = 20
# So many of the likeliest changes are undone alone before any group is.
TRIED_ALONE = 3
MOST_EXPERIMENTS = 30
# These are parts of the names in code that works on each stage of a step. The key None is for all others.
_WORDS = {
    "loss": "forward|gat|logit|expert|loss|cast|gather",
    "reduced gradient": "grad|reduce|norm|clip|scale|accum|backward|averag",
    "learning rate": "lr|schedul|warmup|gamma",
    "restored state": "load|state_dict|checkpoint|restore",
    None: "optimizer|step|param|weight|fp32|state",
}


# 1. Statements


@dataclass(frozen=True)
class LogicalLine:
    """One statement, which equals another with the same indentation and tokens wherever the two stand.

    That of an `if` or a `def` ends at its colon.
    """

    depth: int
    tokens: tuple[str, ...]
    lines: range = field(compare=False)
    function: str = field(compare=False)
    """The innermost function that holds it, or that it defines. It is empty outside all functions."""

    @property
    def names(self) -> set[str]:
        return {token for token in self.tokens if token.isidentifier()}

    @property
    def heads_a_function(self) -> bool:
        """Whether it is a decorator or a `def`."""
        return self.tokens[0] == "@" or "def" in self.tokens[:2]


class _OpenFunction(NamedTuple):
    depth: int
    name: str


def statements_in(source: str) -> list[LogicalLine]:
    """Splits source into statements, up to the first that cannot be read as tokens."""
    statements: list[LogicalLine] = []
    functions: list[_OpenFunction] = []  # The outermost comes first.
    # A release that does not compile is found by its traceback.
    with suppress(tokenize.TokenError, SyntaxError, IndexError):
        for depth, tokens, lines in _tokens_by_statement(source):
            functions = [outer for outer in functions if outer.depth < depth]
            if "def" in tokens[:2]:
                functions.append(_OpenFunction(depth, name=tokens[tokens.index("def") + 1]))
            function = functions[-1].name if functions else ""
            statements.append(LogicalLine(depth, tokens, lines, function))
    return statements


def _tokens_by_statement(source: str) -> Iterator[tuple[int, tuple[str, ...], range]]:
    """Yields each statement's depth of indentation, its tokens and its line numbers."""
    pending: list[tokenize.TokenInfo] = []
    depth = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.INDENT:
            depth += 1
        elif token.type == tokenize.DEDENT:
            depth -= 1
        elif token.type == tokenize.NEWLINE:
            # A statement of nothing but strings is a docstring.
            if any(part.type != tokenize.STRING for part in pending):
                first_line, _ = pending[0].start
                last_line, _ = token.start
                yield depth, tuple(part.string for part in pending), range(first_line, last_line + 1)
            pending = []
        elif token.type not in (tokenize.COMMENT, tokenize.NL):
            pending.append(token)


# 2. Hunks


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
        """Returns the text of these lines, which are numbered from 1."""
        return self._lines[max(numbers.start, 1) - 1 : numbers.stop - 1]

    def span(self, part: slice) -> range:
        """Returns the line numbers of these statements, or with none the empty range where they would be."""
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
    """These two are slices of each file's statements. One is empty for an addition or a removal."""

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
        """Its line numbers in the bad file."""
        return self.bad.span(self.in_bad)

    def place_of(self, statement: LogicalLine | None) -> Place:
        """Returns the statement's first line that is new. None stands for a removal, and gives its place."""
        if statement is None:
            return Place(self.file, self.span.start, self.old[0].function or "<module>")
        old_texts = set(map(str.strip, self.old_lines))
        numbered = zip(statement.lines, self.bad.lines(statement.lines), strict=False)
        new_numbers = (number for number, text in numbered if text.strip() not in old_texts)
        return Place(self.file, next(new_numbers, statement.lines.start), statement.function or "<module>")

    def reversed(self) -> "Hunk":
        """Returns the change that leads from the bad file to the good one, as a fix does."""
        return Hunk(self.file, self.bad, self.good, self.in_bad, self.in_good)

    def diff(self) -> str:
        """Shows the hunk with a little context, and without the indentation that all its lines share."""
        span = self.span
        parts = [
            (" ", self.bad.lines(range(span.start - CONTEXT, span.start))),
            ("-", _shortened(self.old_lines)),
            ("+", _shortened(self.bad.lines(span))),
            (" ", self.bad.lines(range(span.stop, span.stop + CONTEXT))),
        ]
        marks = []
        texts = []
        for mark, lines in parts:
            marks += [mark] * len(lines)
            texts += lines
        dedented = textwrap.dedent("\n".join(texts)).split("\n")
        rows = [f"{mark} {text}".rstrip() for mark, text in zip(marks, dedented, strict=True)]
        return "\n".join(rows).strip("\n")


def hunks_between(good: Path, bad: Path) -> Iterator[Hunk]:
    """Yields the changes between the Python files of two `deepspeed` packages."""
    files = {path.relative_to(folder).as_posix() for folder in (good, bad) for path in folder.rglob("*.py")}
    for file in sorted(files - {_GENERATED}):
        good_file = _read_source(good / file)
        bad_file = _read_source(bad / file)
        if good_file.text != bad_file.text:
            yield from hunks_in(file, good_file, bad_file)


def hunks_in(file: str, good: SourceFile, bad: SourceFile) -> Iterator[Hunk]:
    """Yields the changes between two versions of one file."""
    matcher = SequenceMatcher(None, good.statements, bad.statements, autojunk=False)
    for kind, good_start, good_stop, bad_start, bad_stop in matcher.get_opcodes():
        if kind != "equal":
            yield Hunk(file, good, bad, slice(good_start, good_stop), slice(bad_start, bad_stop))


def sources_with_hunks_undone(hunks: Iterable[Hunk]) -> dict[str, str]:
    """Returns the text of each bad file, with the good one's lines in place of these changes."""
    files: dict[str, list[str]] = {}
    # Going from the bottom up keeps the line numbers of the remaining hunks true.
    for hunk in sorted(hunks, key=lambda hunk: hunk.span.start, reverse=True):
        lines = files.setdefault(hunk.file, hunk.bad.text.split("\n"))
        lines[hunk.span.start - 1 : hunk.span.stop - 1] = hunk.old_lines
    return {file: "\n".join(lines) for file, lines in files.items()}


def _read_source(path: Path) -> SourceFile:
    return SourceFile(path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else "")


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= MOST_LINES_SHOWN:
        return lines
    indent = lines[0].removesuffix(lines[0].lstrip())
    return [*lines[:MOST_LINES_SHOWN], f"{indent}({len(lines) - MOST_LINES_SHOWN} more lines)"]


# 3. Ranking


@dataclass(frozen=True)
class Evidence:
    """What was seen in one run on each DeepSpeed."""

    good: StepsByLine
    bad: StepsByLine
    """It is empty if the bad run crashed."""
    frames: list[tuple[str, int]]
    """The file and line of each frame in the bad run's traceback, innermost first."""
    stage: str | None
    """The stage of a step in which the bad run first departs."""
    mentioned: frozenset[str]
    """The names in all lines that ran."""


class _Score(NamedTuple):
    """Scores are compared as tuples, so each field only breaks the ties of those above it."""

    has_line_in_traceback: bool
    has_function_in_traceback: bool
    ran: bool
    weaker_signs: int


@dataclass(frozen=True, eq=False)
class RankedHunk:
    """A hunk that a run reached, with how likely it is to be the cause."""

    hunk: Hunk
    places: list[Place]
    """Its statements that ran, likeliest first."""
    score: _Score


class _Executed(NamedTuple):
    statement: LogicalLine
    steps: set[int]


def steps_by_line(record: Record) -> StepsByLine:
    """Merges the coverage of all the ranks."""
    steps = defaultdict(set)
    for rank in record.raw:
        for file, line, ran_in in rank["coverage"]:
            steps[file, line].update(ran_in)
    return dict(steps)


def rank_hunks(hunks: Iterable[Hunk], evidence: Evidence) -> list[RankedHunk]:
    """Returns the hunks that either run reached, likeliest first."""
    reached = filter(None, (_rank(hunk, evidence) for hunk in hunks))
    return sorted(reached, key=lambda candidate: candidate.score, reverse=True)


def _rank(hunk: Hunk, evidence: Evidence) -> RankedHunk | None:
    """Scores a hunk. Returns None if nothing shows that either run reached it."""
    new = _executed(hunk.file, hunk.bad.statements, hunk.in_bad, evidence.bad)
    old = _executed(hunk.file, hunk.good.statements, hunk.in_good, evidence.good)
    ran = [*new, *old]
    traceback_lines = [line for file, line in evidence.frames if file == hunk.file]
    raised_at = [line for line in traceback_lines if line in hunk.span]
    if not (
        ran or raised_at or _is_reached_after_crash(hunk, evidence) or _defines_what_is_used(hunk, evidence)
    ):
        return None
    topic = re.compile(_WORDS.get(evidence.stage, _WORDS[None]))

    def is_on_topic(statement: LogicalLine) -> bool:
        return any(map(topic.search, statement.names))

    # The statements in the traceback come first. A `def` comes last, and a name that suits the stage helps.
    statements = _statements_at(raised_at, hunk.new)
    statements += sorted(
        (executed.statement for executed in new),
        key=lambda statement: (statement.heads_a_function, not is_on_topic(statement)),
    )
    places = [hunk.place_of(statement) for statement in statements]
    if not places:
        places = [hunk.place_of(hunk.new[0] if hunk.new else None)]

    functions = {statement.function for statement in [*hunk.new, *hunk.old]} - {""}
    traceback_functions = {
        statement.function for statement in _statements_at(traceback_lines, hunk.bad.statements)
    }
    weaker_signs = [
        any(max(executed.steps) > 0 for executed in ran),  # It runs in a step, and not only at the start.
        any(is_on_topic(executed.statement) for executed in ran),
        any(map(topic.search, functions)),
        bool(new and old),  # It replaces what ran, where most changes only add to it.
    ]
    score = _Score(bool(raised_at), bool(functions & traceback_functions), bool(ran), sum(weaker_signs))
    return RankedHunk(hunk, list(dict.fromkeys(places)), score)


def _statements_at(lines: list[int], statements: list[LogicalLine]) -> list[LogicalLine]:
    return [statement for line in lines for statement in statements if line in statement.lines]


def _executed(file: str, statements: list[LogicalLine], part: slice, steps: StepsByLine) -> list[_Executed]:
    """Returns those of the statements in `part` that ran."""
    executed = []
    for index in range(*part.indices(len(statements))):
        # A function's decorators and `def` ran at import. They count as its first statement does.
        body = index
        while body + 1 < len(statements) and statements[body].heads_a_function:
            body += 1
        ran_in = {step for line in statements[body].lines for step in steps.get((file, line), ())}
        if ran_in:
            executed.append(_Executed(statements[index], ran_in))
    return executed


def _is_reached_after_crash(hunk: Hunk, evidence: Evidence) -> bool:
    """A crash leaves no coverage, so only the good run can tell that the place of an addition is reached."""
    if evidence.bad:
        return False
    neighbours = slice(max(hunk.in_good.start - 1, 0), hunk.in_good.start + 1)
    return bool(_executed(hunk.file, hunk.good.statements, neighbours, evidence.good))


def _defines_what_is_used(hunk: Hunk, evidence: Evidence) -> bool:
    """Does it change a class, a constant, a default or an import that some line which ran mentions?

    Those are set at import, before any line can be followed.
    """
    old = [statement for statement in hunk.old if not statement.function]
    new = [statement for statement in hunk.new if not statement.function]
    names = {name for statement in [*old, *new] for name in _names_defined_by(statement)}
    # If only imports change, a name that both sides have is no change.
    if all("import" in statement.tokens for statement in [*old, *new]):
        old_names = {name for statement in old for name in statement.names}
        new_names = {name for statement in new for name in statement.names}
        names -= old_names & new_names
    return bool(names.difference(keyword.kwlist) & evidence.mentioned)


def _names_defined_by(statement: LogicalLine) -> set[str]:
    if "import" in statement.tokens:
        return statement.names
    return {statement.tokens[1] if statement.tokens[0] == "class" else statement.tokens[0]}


# 4. Narrowing


class _OutOfExperiments(Exception):
    pass


class _Experiments(Generic[Change]):
    """Tries each set of changes once, within `MOST_EXPERIMENTS`, and keeps the last set that cured."""

    def __init__(self, cures: Callable[[list[Change]], bool]) -> None:
        self._cures = cures
        self._answers: dict[frozenset[Change], bool] = {}
        self.smallest: list[Change] = []

    def cures(self, changes: list[Change]) -> bool:
        key = frozenset(changes)
        if key not in self._answers:
            if len(self._answers) == MOST_EXPERIMENTS:
                raise _OutOfExperiments
            self._answers[key] = self._cures(changes)
            if self._answers[key]:
                self.smallest = changes
        return self._answers[key]


def smallest_cure(
    changes: Sequence[Change], groups: Sequence[list[Change]], cures: Callable[[list[Change]], bool]
) -> list[Change]:
    """Returns the smallest set of changes that was seen to cure, or none. `changes` are likeliest first.

    A change may depend on another, so if the first few do not cure alone, `groups` are tried before the rest.
    """
    experiments = _Experiments(cures)
    with suppress(_OutOfExperiments):
        alone = [[change] for change in changes]
        if any(map(experiments.cures, [*alone[:TRIED_ALONE], *groups, *alone])):
            _reduce(experiments)
    return experiments.smallest


def _reduce(experiments: _Experiments[Change]) -> None:
    """Leaves ever shorter slices out of the set that cures, the least likely first."""
    length = len(experiments.smallest)
    while length > 1:
        length = (length + 1) // 2
        stop = len(experiments.smallest)
        while stop > 0:
            start = max(stop - length, 0)
            rest = experiments.smallest[:start] + experiments.smallest[stop:]
            if rest:
                experiments.cures(rest)  # If it does, `rest` becomes the smallest set.
            stop = start
        length = min(length, len(experiments.smallest))
