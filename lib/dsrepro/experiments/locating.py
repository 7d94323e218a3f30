"""Which changed lines make a run go wrong on one DeepSpeed, when it goes right on another?

`locate` takes the two records and answers by experiment:

1. It trains again on each release, up to the first wrong step, and notes which of DeepSpeed's lines ran.
2. It diffs the two packages. `analysis/where.py` keeps the changes (hunks) that were reached, and ranks them.
3. It undoes hunks in a scratch copy of the bad release, and trains on that copy until the fault is gone.

The hunks whose undoing removes the fault are the "cure". Without one, the likeliest hunk is named as
unconfirmed. `bisect` and the gate call `locate`. Notebooks call `changed_lines`, which runs nothing, to quote
how one function differs between two releases.
"""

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
from dsrepro.analysis.origin import adds_nothing, deepspeed_frames, new_departures
from dsrepro.analysis.where import (
    Evidence,
    Hunk,
    RankedHunk,
    StepsByLine,
    hunks_between,
    rank_hunks,
    smallest_cure,
    sources_with_hunks_undone,
    steps_by_line,
)
from dsrepro.experiments.runs import attempt
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.checkout import InstalledRelease
from dsrepro.launch.releases.install import edited_copy, install
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Explanation
from dsrepro.values.place import Excerpt, Place
from dsrepro.values.record import Record
from dsrepro.values.release_name import normal_release, short_name

_MOST_PLACES = 10
_MOST_PLACES_IN_A_HUNK = 3
# A cure of more hunks than this is listed by its places alone, with no diffs.
_MOST_HUNKS_SHOWN = 3
_MOST_FILES_UNDONE_SINGLY = 3
# Hunks are ranked by the stage of a step that goes wrong. These are the stages for two runs that part.
_STAGES_OF_PARTINGS = {
    Quantity.LOSS: "loss",
    Quantity.NORM: "reduced gradient",
    Quantity.UPDATE: "update",
    Quantity.WEIGHTS: "update",
}


@dataclass(frozen=True)
class _Fault:
    """Tells whether a run on an edited copy of the bad release still has the fault.

    The two questions are not opposites. A copy that an edit has broken in some other way neither has the
    fault nor is rid of it.
    """

    good: Record
    bad: Record
    parted: RunDifference | None

    def is_in(self, record: Record) -> bool:
        if not self.parted:
            # It is no worse than the bad release, and worse than the good one.
            return adds_nothing(self.bad, record) and not adds_nothing(self.good, record)
        return record.finished and self.parted.with_own(record).parting is not None

    def is_gone_from(self, record: Record) -> bool:
        if not self.parted:
            return adds_nothing(self.good, record)
        if not record.finished:
            return False
        comparison = self.parted.with_own(record)
        # An edit that ends the comparison before the step in question has cured nothing.
        return comparison.steps >= self.parted.steps and not comparison.doubt


def locate(good: Record, bad: Record, parted: RunDifference | None = None) -> Explanation:
    """Finds the changes to DeepSpeed's source by which `bad` departs or crashes where `good` does not.

    The two records are of the same run on two releases. If the fault is that `bad` parts from another run,
    and not from the reference, `parted` is that comparison.
    """
    good_package = _deepspeed_package(good)
    bad_package = _deepspeed_package(bad)
    if not (good_package and bad_package and good.finished):
        return Explanation()
    fault = _Fault(good, bad, parted)

    evidence = _gather_evidence(fault, good_package, bad_package)
    hunks = list(hunks_between(good_package, bad_package))
    candidates = rank_hunks(hunks, evidence)
    if not candidates:
        # A run that crashed is never followed, as its traceback stands for its lines.
        were_followed = evidence.good and (evidence.bad or not bad.finished)
        if not were_followed:
            return Explanation("The runs could not be followed line by line, so no change is named.")
        return Explanation("The run reaches no Python line that changed, so look at compiled code.")

    # Undoing needs a run that can be judged, and a hang would take the whole time limit each time.
    can_be_undone = not bad.ran_out and bad.status != "cannot_test"
    cure = _find_cure(candidates, hunks, fault, bad_package) if can_be_undone else []

    good_release = InstalledRelease(good.run.release, good_package)
    is_fix = InstalledRelease(bad.run.release, bad_package).is_older_than(good_release)
    shown = cure if len(cure) <= _MOST_HUNKS_SHOWN else []
    excerpts = [_excerpt(change, good, bad, is_fix) for change in shown]
    return Explanation(_sentence(candidates, cure), _places(candidates, cure), excerpts)


def _deepspeed_package(record: Record) -> Path | None:
    (planned,) = plan([("", record.run)])
    return planned.environment.deepspeed


def _gather_evidence(fault: _Fault, good_package: Path, bad_package: Path) -> Evidence:
    """Gathers what the hunks are ranked by: the lines that ran, the traceback, and the stage that fails."""
    good = fault.good
    bad = fault.bad
    first_wrong_step, stage = _first_wrong_step_and_stage(fault)
    # What runs only after the first wrong step cannot be its cause. A run must get past its resuming.
    steps = max(first_wrong_step, (bad.run.resume_at or 0) + 1)
    good_lines = _lines_that_run(good, steps)
    bad_lines = _lines_that_run(bad, steps)
    mentioned = _names_in(good_package, good_lines) | _names_in(bad_package, bad_lines)

    frames = list(deepspeed_frames(bad))
    # A race's lines point to the fault as a traceback's do.
    for race in new_races(races_in(good), races_in(bad)):
        frames += [(use.file.removeprefix("deepspeed/"), use.line) for use in (race.first, race.second)]
    return Evidence(good_lines, bad_lines, frames, stage, mentioned)


def _first_wrong_step_and_stage(fault: _Fault) -> tuple[int, str | None]:
    """The stage is the part of a step that goes wrong, such as "update". A crash or a race has none."""
    if fault.parted and fault.parted.parting:
        parting = fault.parted.parting
        return parting.step, _STAGES_OF_PARTINGS[parting.quantity]
    if departures := new_departures(fault.good, fault.bad):
        first = departures[0]
        return first.step, STAGES[first.quantity]
    return fault.bad.failed_step or fault.bad.run.steps, None


def _lines_that_run(record: Record, steps: int) -> StepsByLine:
    if not record.finished:
        return {}
    return steps_by_line(attempt(record.run.but(coverage=True, replay=0, fingerprints=False, steps=steps)))


def _names_in(package: Path, lines: StepsByLine) -> frozenset[str]:
    text = "".join(linecache.getline(str(package / file), line) for file, line in lines)
    return frozenset(re.findall(r"\w+", text))


def _find_cure(
    candidates: list[RankedHunk], hunks: list[Hunk], fault: _Fault, bad_package: Path
) -> list[RankedHunk]:
    """Gives the fewest candidates that were seen to remove the fault when undone, or none."""
    with edited_copy(bad_package) as copy:

        def train_without(changes: list[Hunk]) -> Record | None:
            sources = sources_with_hunks_undone(changes)
            # Undoing half of an edit can leave a file that is not Python.
            if not all(map(_compiles, sources.values())):
                return None
            return attempt(fault.bad.run.but(release=copy.with_files(sources)))

        def keeps_the_fault(changes: list[Hunk]) -> bool:
            record = train_without(changes)
            return bool(record and fault.is_in(record))

        # Old code may need the modules, classes and imports that were removed, so they come back if harmless.
        restored = [hunk for hunk in hunks if _only_removes_top_level_code(hunk)]
        if restored and not keeps_the_fault(restored):
            restored = []
        # If the plain copy has no such fault, no experiment on it proves anything.
        if not restored and not keeps_the_fault([]):
            return []

        def cures(chosen: list[RankedHunk]) -> bool:
            record = train_without([*restored, *(change.hunk for change in chosen)])
            return bool(record and fault.is_gone_from(record))

        remaining = [change for change in candidates if change.hunk not in restored]
        return smallest_cure(remaining, _groups_to_undo(remaining), cures)


def _only_removes_top_level_code(hunk: Hunk) -> bool:
    return not hunk.new and hunk.old[0].depth == 0


def _groups_to_undo(candidates: list[RankedHunk]) -> list[list[RankedHunk]]:
    """Hunks can depend on each other, so those of each likely file are undone together, and then all."""
    # What was only added outside functions, such as an import or a constant, stays: other code may need it.
    undoable = [change for change in candidates if change.hunk.old or change.hunk.new[0].function]
    by_file: dict[str, list[RankedHunk]] = {}
    for change in undoable:
        by_file.setdefault(change.hunk.file, []).append(change)
    groups = list(by_file.values())[:_MOST_FILES_UNDONE_SINGLY]
    return [*groups, undoable] if undoable else []


def _compiles(source: str) -> bool:
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return True


def _sentence(candidates: list[RankedHunk], cure: list[RankedHunk]) -> str:
    reached = f"The run reaches {len(candidates)} change{'s' if len(candidates) > 1 else ''} in the source."
    if not cure:
        return f"{reached} None was confirmed by undoing it. The likeliest is at {candidates[0].places[0]}."
    place = cure[0].places[0]
    if len(cure) == 1:
        return f"{reached} Undoing the one at {place} removes the difference."
    likeliest = f"The likeliest is at {place}."
    return f"{reached} Undoing {len(cure)} of them together removes the difference. {likeliest}"


def _places(candidates: list[RankedHunk], cure: list[RankedHunk]) -> list[Place]:
    """Lists the cure's lines first, and then the likeliest line of each other candidate."""
    places_per_hunk = 1 if len(cure) > _MOST_HUNKS_SHOWN else _MOST_PLACES_IN_A_HUNK
    places = [place for change in cure for place in change.places[:places_per_hunk]]
    places += [change.places[0] for change in candidates]
    return list(dict.fromkeys(places))[:_MOST_PLACES]


def _excerpt(change: RankedHunk, good: Record, bad: Record, is_fix: bool) -> Excerpt:
    """A diff runs from the older source to the newer, so that of a fix begins with the bad release."""
    good_name = f"the good {short_name(good.run.release, good.run.python)}"
    bad_name = f"the bad {short_name(bad.run.release, bad.run.python)}"
    place = change.places[0]
    where = f"at deepspeed/{place.file}:{place.line}"
    if is_fix:
        title = f"{place.function} in {bad_name} (-), {where}, and in {good_name} (+):"
        return Excerpt(title, change.hunk.reversed().diff())
    return Excerpt(f"{place.function} in {good_name} (-) and {bad_name} (+), {where}:", change.hunk.diff())


def changed_lines(file: str, function: str, before: str, after: str, around: int | None = None) -> Excerpt:
    """Shows how a function changed from the older release to the newer, in whichever order they are given.

    `file` is a path within the `deepspeed` package. A release that lacks the function has no lines.
    With `around`, only so many unchanged lines are kept on each side of a change.
    """
    if around is not None and (type(around) is not int or around < 0):
        raise BadInput(f"around is a number of lines, not {around!r:.60}.")
    older = _install_release(before)
    newer = _install_release(after)
    if newer.is_older_than(older):
        older, newer = newer, older
    _, old_lines = _read_function(older, file, function)
    line_number, new_lines = _read_function(newer, file, function)

    diff = []
    if old_lines != new_lines:
        # ndiff's rows that begin with "?" only point at the characters that changed.
        diff = [row for row in difflib.ndiff(old_lines, new_lines) if not row.startswith("?")]
    if around is not None:
        diff = _rows_near_changes(diff, around)
    place = f"deepspeed/{file}, line {line_number}" if new_lines else f"deepspeed/{file}"
    title = f"{function} from {short_name(older.release)} to {short_name(newer.release)} ({place}):"
    return Excerpt(title, "\n".join(diff))


def _install_release(release: str) -> InstalledRelease:
    release = normal_release(release)
    return InstalledRelease(release, install(release) / "deepspeed")


def _read_function(installed: InstalledRelease, file: str, function: str) -> tuple[int, list[str]]:
    """Gives the number of the function's first line and its lines, or 0 and none if the file lacks it."""
    try:
        source = (installed.package / file).read_text(encoding="utf-8")
    except OSError:
        raise BadInput(f"DeepSpeed {short_name(installed.release)} has no file {file}.") from None
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            lines = source.splitlines()[node.lineno - 1 : node.end_lineno]
            return node.lineno, textwrap.dedent("\n".join(lines)).splitlines()
    return 0, []


def _rows_near_changes(diff: list[str], around: int) -> list[str]:
    """A row of dots stands for the lines that are left out between two changes."""
    changes = [index for index, row in enumerate(diff) if row.startswith(("-", "+"))]

    def is_near_a_change(index: int) -> bool:
        return any(abs(index - change) <= around for change in changes)

    kept: list[str] = []
    for index, row in enumerate(diff):
        if not is_near_a_change(index):
            continue
        if kept and not is_near_a_change(index - 1):
            kept.append("  ...")
        kept.append(row)
    return kept
