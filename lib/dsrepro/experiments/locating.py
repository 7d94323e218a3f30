"""Finds the change between a good and a bad DeepSpeed that makes the difference, by undoing it."""

import ast
import difflib
import linecache
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from dsrepro.analysis.difference.comparison import Quantity, RunDifference
from dsrepro.analysis.judge.checks.streams import new_races, races_in
from dsrepro.analysis.judge.measurement import STAGES
from dsrepro.analysis.origin import adds_nothing, frames_of, new_departures
from dsrepro.analysis.where import (
    Evidence,
    Hunk,
    RankedHunk,
    Steps,
    hunks_between,
    narrowed,
    ranked,
    steps_by_line,
    undone,
)
from dsrepro.experiments.runs import attempt
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.checkout import InstalledRelease
from dsrepro.launch.releases.install import edited_copy, install
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Explanation
from dsrepro.values.place import Excerpt
from dsrepro.values.record import Record
from dsrepro.values.release_name import normal_release, short_name

# MERGED: (was locating.py) Finds the change between a good and a bad DeepSpeed that makes the difference,
# MERGED: by undoing it.


MOST_PLACES, MOST_IN_A_CHANGE, MOST_SHOWN, MOST_FILES = 10, 3, 3, 3
_STAGES_OF_PARTINGS = {
    Quantity.LOSS: "loss",
    Quantity.NORM: "reduced gradient",
    Quantity.UPDATE: "update",
    Quantity.WEIGHTS: "update",
}


@dataclass(frozen=True)
class _Fault:
    """Tells whether a run on an edited copy of the bad release still has the fault."""

    good: Record
    bad: Record
    parted: RunDifference | None

    def is_in(self, record: Record) -> bool:
        if not self.parted:
            return adds_nothing(self.bad, record) and not adds_nothing(self.good, record)
        return record.finished and self.parted.with_own(record).parting is not None

    def is_gone_from(self, record: Record) -> bool:
        if not self.parted:
            return adds_nothing(self.good, record)
        if not record.finished:
            return False
        again = self.parted.with_own(record)
        # An edit that ends the comparison before the step in question has cured nothing.
        return again.steps >= self.parted.steps and not again.doubt


def locate(good: Record, bad: Record, parted: RunDifference | None = None) -> Explanation:
    """Both are of one run, and `bad` departs or crashes where `good` does not.

    If the fault is that `bad` parts from another run, `parted` is that comparison.
    """
    packages = [plan([("", each.run)])[0].environment.deepspeed for each in (good, bad)]
    if not (packages[0] and packages[1] and good.finished):
        return Explanation()
    evidence = _evidence(good, bad, parted, packages[0], packages[1])
    hunks = list(hunks_between(packages[0], packages[1]))
    if not (candidates := ranked(hunks, evidence)):
        if not (evidence.good and (evidence.bad or not bad.finished)):
            return Explanation("The runs could not be followed line by line, so no change is named.")
        return Explanation("The run reaches no Python line that changed, so look at compiled code.")
    # Undoing needs a run that can be judged, and a hang would take the whole time limit each time.
    can_be_undone = not bad.ran_out and bad.status != "cannot_test"
    cure = _cure(candidates, hunks, _Fault(good, bad, parted), packages[1]) if can_be_undone else []
    if len(cure) > MOST_SHOWN:
        places = [each.places[0] for each in cure]
    else:
        places = [place for each in cure for place in each.places[:MOST_IN_A_CHANGE]]
    places += [each.places[0] for each in candidates]
    is_fix = InstalledRelease(bad.run.release, packages[1]).is_older_than(
        InstalledRelease(good.run.release, packages[0])
    )
    excerpts = [_excerpt(each, good, bad, is_fix) for each in cure] if len(cure) <= MOST_SHOWN else []
    return Explanation(_sentence(candidates, cure), list(dict.fromkeys(places))[:MOST_PLACES], excerpts)


def _excerpt(change: RankedHunk, good: Record, bad: Record, is_fix: bool) -> Excerpt:
    """A diff runs from the older source to the newer, so a fix begins with the bad one."""
    good_name = f"the good {short_name(good.run.release, good.run.python)}"
    bad_name = f"the bad {short_name(bad.run.release, bad.run.python)}"
    place = change.places[0]
    where = f"at deepspeed/{place.file}:{place.line}"
    if is_fix:
        title = f"{place.function} in {bad_name} (-), {where}, and in {good_name} (+):"
        return Excerpt(title, change.hunk.reversed().diff())
    return Excerpt(f"{place.function} in {good_name} (-) and {bad_name} (+), {where}:", change.hunk.diff())


def _evidence(
    good: Record, bad: Record, parted: RunDifference | None, good_package: Path, bad_package: Path
) -> Evidence:
    last = bad.failed_step or bad.run.steps
    stage = None
    if parted and parted.parting:
        last = parted.parting.step
        stage = _STAGES_OF_PARTINGS[parted.parting.quantity]
    elif departures := new_departures(good, bad):
        last = departures[0].step
        stage = STAGES[departures[0].quantity]
    # What runs only after the first wrong step cannot be its cause.
    steps = max(last, (bad.run.resume_at or 0) + 1)

    def followed(record: Record) -> Steps:
        if not record.finished:
            return {}
        return steps_by_line(
            attempt(record.run.but(coverage=True, replay=0, fingerprints=False, steps=steps))
        )

    in_good, in_bad = followed(good), followed(bad)
    mentioned = _names_in(good_package, in_good) | _names_in(bad_package, in_bad)
    # A race's lines point to the fault as a traceback's do.
    uses = [use for race in new_races(races_in(good), races_in(bad)) for use in (race.first, race.second)]
    frames = frames_of(bad) + [(use.file.removeprefix("deepspeed/"), use.line) for use in uses]
    return Evidence(in_good, in_bad, frames, stage, mentioned)


def _names_in(package: Path, lines: Steps) -> frozenset[str]:
    text = "".join(linecache.getline(str(package / file), line) for file, line in lines)
    return frozenset(re.findall(r"\w+", text))


def _cure(candidates: list[RankedHunk], hunks: list[Hunk], fault: _Fault, package: Path) -> list[RankedHunk]:
    with edited_copy(package) as copy:

        def without(changes: list[Hunk]) -> Record | None:
            texts = undone(changes)
            if all(map(_compiles, texts.values())):
                return attempt(fault.bad.run.but(release=copy.with_files(texts)))
            return None

        def keeps_the_fault(changes: list[Hunk]) -> bool:
            record = without(changes)
            return bool(record and fault.is_in(record))

        # Old code may need the modules, classes and imports that were removed, so they come back if harmless.
        restored = [each for each in hunks if not each.new and each.old[0].depth == 0]
        if restored and not keeps_the_fault(restored):
            restored = []
        # If the plain copy has no such fault, no experiment on it proves anything.
        if not restored and not keeps_the_fault([]):
            return []

        def cures(chosen: list[RankedHunk]) -> bool:
            record = without([*restored, *(each.hunk for each in chosen)])
            return bool(record and fault.is_gone_from(record))

        left = [each for each in candidates if each.hunk not in restored]
        return narrowed(left, _groups(left), cures)


def _groups(candidates: list[RankedHunk]) -> list[list[RankedHunk]]:
    """Each of the likeliest files, then all. New imports and constants stay, as other code may need them."""
    undoable = [each for each in candidates if each.hunk.old or each.hunk.new[0].function]
    files = list(dict.fromkeys(each.hunk.file for each in undoable))[:MOST_FILES]
    groups = [*([each for each in undoable if each.hunk.file == file] for file in files), undoable]
    return [group for group in groups if group]


def _compiles(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def _sentence(candidates: list[RankedHunk], cure: list[RankedHunk]) -> str:
    reached = f"The run reaches {len(candidates)} change{'s' if len(candidates) > 1 else ''} in the source."
    if not cure:
        return f"{reached} None was confirmed by undoing it. The likeliest is at {candidates[0].places[0]}."
    if len(cure) == 1:
        return f"{reached} Undoing the one at {cure[0].places[0]} removes the difference."
    first = f"The likeliest is at {cure[0].places[0]}."
    return f"{reached} Undoing {len(cure)} of them together removes the difference. {first}"


# MERGED: (was excerpts.py) The lines of one of DeepSpeed's functions that changed between two releases.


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


def _built(release: str) -> InstalledRelease:
    release = normal_release(release)
    return InstalledRelease(release, install(release) / "deepspeed")


def _function_in(built: InstalledRelease, file: str, function: str) -> tuple[int, list[str]]:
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
