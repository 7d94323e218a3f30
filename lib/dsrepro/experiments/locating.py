"""Finds the change between a good and a bad DeepSpeed that makes the difference, by undoing it."""

import ast
import linecache
import re
from pathlib import Path

from dsrepro.analysis.crashes import frames_of
from dsrepro.analysis.judge.measurement import STAGES
from dsrepro.analysis.novelty import adds_nothing, new_departures
from dsrepro.analysis.where.hunks import Hunk, hunks_between, undone
from dsrepro.analysis.where.narrowing import narrowed
from dsrepro.analysis.where.ranking import Candidate, Evidence, Steps, ranked, steps_by_line
from dsrepro.experiments.runs import attempt
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.edited import edited_copy
from dsrepro.values.excerpt import Excerpt
from dsrepro.values.located import Explanation
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name

MOST_PLACES, MOST_IN_A_CHANGE, MOST_SHOWN, MOST_FILES = 10, 3, 3, 3


def locate(good: Record, bad: Record) -> Explanation:
    """Both are replays of one run, and `bad` departs or crashes where `good` does not."""
    packages = [plan([("", each.run)])[0].environment.deepspeed for each in (good, bad)]
    if not (packages[0] and packages[1] and good.finished):
        return Explanation()
    evidence = _evidence(good, bad, packages[0], packages[1])
    hunks = list(hunks_between(packages[0], packages[1]))
    if not (candidates := ranked(hunks, evidence)):
        if not (evidence.good and (evidence.bad or not bad.finished)):
            return Explanation("The runs could not be followed line by line, so no change is named.")
        return Explanation("The run reaches no Python line that changed, so look at compiled code.")
    # Undoing needs a run that can be judged, and a hang would take the whole time limit each time.
    cure = (
        [] if bad.ran_out or bad.status == "cannot_test" else _cure(candidates, hunks, good, bad, packages[1])
    )
    if len(cure) > MOST_SHOWN:
        places = [each.places[0] for each in cure]
    else:
        places = [place for each in cure for place in each.places[:MOST_IN_A_CHANGE]]
    places += [each.places[0] for each in candidates]
    names = f"in the good {short_name(good.run.release)} (-) and the bad {short_name(bad.run.release)} (+)"
    excerpts = [
        Excerpt(f"{place.function} {names}, at deepspeed/{place.file}:{place.line}:", each.hunk.diff())
        for each in (cure if len(cure) <= MOST_SHOWN else [])
        for place in each.places[:1]
    ]
    return Explanation(_sentence(candidates, cure), list(dict.fromkeys(places))[:MOST_PLACES], excerpts)


def _evidence(good: Record, bad: Record, good_package: Path, bad_package: Path) -> Evidence:
    first = next(iter(new_departures(good, bad)), None)
    # What runs only after the first wrong step cannot be its cause.
    last = first.step if first else bad.failed_step or bad.run.steps
    steps = max(last, (bad.run.resume_at or 0) + 1)

    def followed(record: Record) -> Steps:
        if not record.finished:
            return {}
        return steps_by_line(attempt(record.run.but(coverage=True, replay=0, steps=steps)))

    in_good, in_bad = followed(good), followed(bad)
    mentioned = _names_in(good_package, in_good) | _names_in(bad_package, in_bad)
    stage = STAGES[first.quantity] if first else None
    return Evidence(in_good, in_bad, frames_of(bad), stage, mentioned)


def _names_in(package: Path, lines: Steps) -> frozenset[str]:
    text = "".join(linecache.getline(str(package / file), line) for file, line in lines)
    return frozenset(re.findall(r"\w+", text))


def _cure(
    candidates: list[Candidate], hunks: list[Hunk], good: Record, bad: Record, package: Path
) -> list[Candidate]:
    with edited_copy(package) as copy:

        def without(changes: list[Hunk]) -> Record | None:
            texts = undone(changes)
            if all(map(_compiles, texts.values())):
                return attempt(bad.run.but(release=copy.with_files(texts)))
            return None

        def keeps_the_fault(changes: list[Hunk]) -> bool:
            record = without(changes)
            return bool(record and adds_nothing(bad, record) and not adds_nothing(good, record))

        # Old code may need the modules, classes and imports that were removed, so they come back if harmless.
        restored = [each for each in hunks if not each.new and each.old[0].depth == 0]
        if restored and not keeps_the_fault(restored):
            restored = []
        # If the plain copy has no such fault, no experiment on it proves anything.
        if not restored and not keeps_the_fault([]):
            return []

        def cures(chosen: list[Candidate]) -> bool:
            record = without([*restored, *(each.hunk for each in chosen)])
            return bool(record and adds_nothing(good, record))

        left = [each for each in candidates if each.hunk not in restored]
        return narrowed(left, _groups(left), cures)


def _groups(candidates: list[Candidate]) -> list[list[Candidate]]:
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


def _sentence(candidates: list[Candidate], cure: list[Candidate]) -> str:
    reached = f"The run reaches {len(candidates)} change{'s' if len(candidates) > 1 else ''} in the source."
    if not cure:
        return f"{reached} None was confirmed by undoing it. The likeliest is at {candidates[0].places[0]}."
    if len(cure) == 1:
        return f"{reached} Undoing the one at {cure[0].places[0]} removes the difference."
    first = f"The likeliest is at {cure[0].places[0]}."
    return f"{reached} Undoing {len(cure)} of them together removes the difference. {first}"
