"""Keeps the changes that a run reached, and orders them by what is known before any is undone."""

import keyword
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dsrepro.analysis.where.hunks import Hunk
from dsrepro.analysis.where.statements import Statement
from dsrepro.values.place import Place
from dsrepro.values.record import Record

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
class Candidate:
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


def ranked(hunks: Iterable[Hunk], evidence: Evidence) -> list[Candidate]:
    reached = filter(None, (_candidate(hunk, evidence) for hunk in hunks))
    return sorted(reached, key=lambda each: each.score, reverse=True)


def _candidate(hunk: Hunk, evidence: Evidence) -> Candidate | None:
    new = _that_ran(hunk.file, hunk.bad.statements, hunk.in_bad, evidence.bad)
    old = _that_ran(hunk.file, hunk.good.statements, hunk.in_good, evidence.good)
    raised = [line for file, line in evidence.frames if file == hunk.file and line in hunk.span]
    # After a crash, only the good one can tell that the place of an addition is reached.
    before = slice(max(hunk.in_good.start - 1, 0), hunk.in_good.start + 1)
    beside = [] if evidence.bad else _that_ran(hunk.file, hunk.good.statements, before, evidence.good)
    if not (new or old or raised or beside or _defines_what_is_used(hunk, evidence)):
        return None
    words = re.compile(_WORDS.get(evidence.stage, _WORDS[None]))

    def is_on_topic(statement: Statement) -> bool:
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
    return Candidate(hunk, list(dict.fromkeys(places)), score)


def _that_ran(
    file: str, statements: list[Statement], part: slice, steps: Steps
) -> list[tuple[Statement, set[int]]]:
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

    def defined(statement: Statement) -> set[str]:
        if "import" in statement.tokens:
            return statement.names
        return {statement.tokens[1] if statement.tokens[0] == "class" else statement.tokens[0]}

    old, new = ([each for each in side if not each.function] for side in (hunk.old, hunk.new))
    names = {name for each in [*old, *new] for name in defined(each)}
    if all("import" in each.tokens for each in [*old, *new]):
        names -= {name for each in old for name in each.names} & {name for each in new for name in each.names}
    return bool(names.difference(keyword.kwlist) & evidence.mentioned)
