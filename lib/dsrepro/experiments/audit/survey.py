"""Checks set-ups until each pair of levels has been tried, and keeps what each one showed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from dsrepro.analysis.difference.finding import failed_record, only_races, parting_of
from dsrepro.analysis.judge.assessment import departures
from dsrepro.analysis.origin import crash_of
from dsrepro.experiments.audit.groups import FailedSetup, FailureGroup, draft, group, is_of_control
from dsrepro.experiments.audit.pairs import Levels, pairs_in
from dsrepro.experiments.audit.parts import Part
from dsrepro.experiments.checking import check, check_each
from dsrepro.experiments.reproducing import Reproducer, shrink
from dsrepro.experiments.runs import attempt
from dsrepro.experiments.switching import checked, switches_of
from dsrepro.launch.reuse import as_one_call
from dsrepro.values.finding import Finding, Located
from dsrepro.values.place import Excerpt
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# MERGED: (was survey.py) Checks set-ups until each pair of levels has been tried, and keeps what each one
# MERGED: showed.


Results = list[tuple[Levels, Finding]]


def name_of(setup: Levels) -> str:
    return ", ".join(f"{factor} {level}" for factor, level in setup.items())


def levels_table(parts: Sequence[Part]) -> pd.DataFrame:
    """A row for each setting and a column for each part."""
    columns = {
        part.name: {factor: ", ".join(map(str, levels)) for factor, levels in part.factors.items()}
        for part in parts
    }
    return pd.DataFrame(columns).fillna("")


class Survey:
    """Making one runs every set-up. With a `base`, only what that release does not also do counts."""

    def __init__(
        self, parts: Sequence[Part], *, steps: int, device: str, base: str | None, seed: int, coverings: int
    ) -> None:
        self.base = base
        self._steps = steps
        self._device = device
        self._parts: dict[str, Part] = {}
        self.by_part = {part.name: self._cover(part, seed, coverings) for part in parts}
        self.results = [result for of_part in self.by_part.values() for result in of_part]
        self.cases = {name_of(setup): finding for setup, finding in self.results}
        """A CI service shows each of these as a test."""
        self.pairs = sum(len(part.combinations.pairs) for part in parts)

    def part_of(self, setup: Levels) -> Part:
        return self._parts[name_of(setup)]

    def run_for(self, setup: Levels) -> Run:
        return self.part_of(setup).run_for(setup).but(replay=self._steps, device=self._device)

    @cached_property
    def groups(self) -> list[FailureGroup]:
        return group(self.results)

    @property
    def judged_pairs(self) -> int:
        judged = ([setup for setup, found in part if _is_judged(found)] for part in self.by_part.values())
        return sum(len(pairs_in(setups)) for setups in judged)

    @property
    def is_whole(self) -> bool:
        """A set-up that hung or was killed may be this machine's doing, so it rules out a clean bill."""
        ran_out = any(finding.records[0].ran_out for _, finding in self.results)
        return self.judged_pairs >= self.pairs and not ran_out

    @property
    def failing(self) -> int:
        """A set-up with two causes counts once."""
        return len({id(failure.setup) for each in self.groups for failure in each.failures})

    @property
    def matching(self) -> int:
        return sum(finding.verdict == "agrees" for _, finding in self.results)

    @property
    def failing_on_base_too(self) -> int:
        if not self.base or self.groups:
            return 0
        return sum(finding.records[-1].run.release == self.base for _, finding in self.results)

    def unsettled(self) -> pd.DataFrame:
        return pd.DataFrame(
            setup | {"why there is no verdict": finding.summary}
            for setup, finding in self.results
            if finding.departs is None or finding.records[0].ran_out
        )

    def table(self, part: str) -> pd.DataFrame:
        """A row for each set-up, with its verdict and the letters of its causes."""
        rows = [
            setup | {"verdict": finding.verdict.replace("_", " "), "cause": self._letters_of(setup)}
            for setup, finding in self.by_part[part]
        ]
        return pd.DataFrame(rows).sort_values(["stage", "precision", "cause"])

    def _letters_of(self, setup: Levels) -> str:
        return " ".join(
            each.letter for each in self.groups if any(one.setup is setup for one in each.failures)
        )

    def _cover(self, part: Part, seed: int, coverings: int) -> Results:
        setups = [each for turn in range(coverings) for each in part.combinations.cover(seed + turn)]
        first = self._check(part, setups)
        # A crash says nothing of a set-up's other pairs, so those are tried again in other company.
        settled = [(setup, finding.records[0]) for setup, finding in first if finding.departs is not None]
        done = [setup for setup, record in settled if record.finished]
        crashed = [setup for setup, record in settled if not record.finished]
        return first + self._check(part, part.combinations.cover(seed, done=done, unlike=crashed))

    def _check(self, part: Part, setups: list[Levels]) -> Results:
        self._parts.update(dict.fromkeys(map(name_of, setups), part))
        runs = dict(enumerate(map(self.run_for, setups)))
        findings = check_each(runs, causes=not self.base, base=self.base)
        return list(zip(setups, findings.values(), strict=True))


def _is_judged(finding: Finding) -> bool:
    return finding.verdict in ("agrees", "differs") and not is_of_control(finding)


# MERGED: (was needs.py) Which of a failing set-up's levels its fault needs.


@as_one_call
def needed_levels(part: Part, setup: Levels, failed: Record) -> Levels:
    """Those that cannot be made their factor's plainest without losing the first symptom."""

    def stays(tried: Levels) -> bool:
        run = part.run_for(tried)
        # A replay that shows nothing has failed for a stream race.
        if switches_of(run) or not _symptom(failed):
            return _switched_symptom(run) == _switched_symptom(part.run_for(setup))
        first_step = failed.failed_step or next((row.step for row in departures(failed)), 1)
        steps = min(run.steps, max(first_step, (run.resume_at or 0) + 1))
        return _symptom(attempt(run.but(steps=steps, replay=steps))) == _symptom(failed)

    # Backwards, since the stage comes first and other levels depend on it.
    for factor, plainest in reversed(part.plainest.items()):
        tried = setup | {factor: plainest}
        if tried != setup and factor not in part.defining and part.supported(tried) and stays(tried):
            setup = tried
    return {
        factor: level
        for factor, level in setup.items()
        if level != part.plainest[factor] or factor in part.defining
    }


def _symptom(record: Record) -> str | None:
    if not record.finished:
        return crash_of(record)
    return next((row.quantity for row in departures(record)), None)


def _switched_symptom(run: Run) -> str | None:
    finding = checked({"": run}, causes=False)[""]
    if parting_of(finding) or only_races(finding):
        return finding.why
    return _symptom(failed_record(finding)) if finding.departs else None


# MERGED: (was leads.py) What a maintainer gets for each cause: a script, the levels that it needs, or its
# MERGED: place in the source.


@dataclass
class Lead:
    group: FailureGroup
    failure: FailedSetup
    """This is the one that was followed up."""
    pointer: str = "none"
    """This is for the table of causes."""
    draft: str = ""
    reproducer: Reproducer | None = None
    script_name: str = ""
    needs: str = ""
    """These are the levels without which the fault goes, where no script can be written."""
    is_repeat: bool = False
    """An earlier cause needs the same levels, so the two count as one."""
    excerpts: list[Excerpt] = field(default_factory=list)

    @property
    def row(self) -> tuple[str, str, str]:
        cause = self.failure.cause
        hedge = "probably " if cause and not cause.shown_both_ways else ""
        return f"{self.group.letter}: {hedge}{self.group.title}", self.group.seen_in, self.pointer


def leads_of(survey: Survey, most: int) -> list[Lead]:
    """There is one for each group, but only the first `most` are followed up, as that takes many runs."""
    leads: list[Lead] = []
    for each in survey.groups:
        if len(leads) >= most:
            leads.append(Lead(each, each.clearest))
        elif survey.base:
            leads.append(_located(survey, each))
        elif survey.part_of(each.clearest.setup).is_shrinkable:
            leads.append(_shrunk(each, f"repro_{each.letter}.py" if leads else "repro.py"))
        else:
            leads.append(_with_needs(survey, each, leads))
    return leads


def place_of(finding: Finding) -> str:
    return str(finding.where[0]) if isinstance(finding, Located) and finding.where else "not found"


def _located(survey: Survey, group: FailureGroup) -> Lead:
    failure = group.clearest
    finding = check(survey.run_for(failure.setup), base=survey.base)
    failure.finding = finding
    failure.cause = next(iter(finding.causes), None)
    survey.cases[name_of(failure.setup)] = finding
    excerpts = finding.excerpts if isinstance(finding, Located) else []
    return Lead(group, failure, place_of(finding), excerpts=excerpts)


def _shrunk(group: FailureGroup, name: str) -> Lead:
    failure = group.clearest
    reproducer = shrink(failure.finding, failure.cause)
    lead = Lead(group, failure, draft=draft(group, reproducer), reproducer=reproducer, script_name=name)
    if reproducer.script:
        lead.pointer = f"{name}, which passes on {reproducer.good}" if reproducer.good else name
    return lead


def _with_needs(survey: Survey, group: FailureGroup, earlier: Sequence[Lead]) -> Lead:
    failure = group.clearest
    levels = needed_levels(survey.part_of(failure.setup), failure.setup, failure.finding.records[0])
    needs = name_of(levels) or "no special level"
    twin = next((each.group.letter for each in earlier if each.needs == needs), None)
    return Lead(
        group,
        failure,
        f"needs the same as {twin}" if twin else f"needs {needs}",
        draft(group, f"From the plainest set-up, it takes {needs}."),
        needs=needs,
        is_repeat=twin is not None,
    )
