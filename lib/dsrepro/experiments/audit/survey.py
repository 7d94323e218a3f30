"""Does a release train as plain PyTorch would in every pair of levels, and what is known where it does not?

A `Survey` takes the audit's parts. For each, it checks set-ups until every pair of levels has been tried, and
keeps what each showed. `leads_of` then follows up each group of failures, to give a maintainer one of these:

    with a base release        the changed lines behind the fault
    else, if it can be shrunk  a script that shows it
    else                       the levels without which it goes

`notebooks/release_audit.ipynb` calls both, and `data/release_audit.toml` words the survey's counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from dsrepro.analysis.difference.finding import failed_record, only_races, parting_of
from dsrepro.analysis.judge.assessment import departures
from dsrepro.analysis.origin import crash_key
from dsrepro.experiments.audit.groups import FailedSetup, FailureGroup, draft, group, is_of_control
from dsrepro.experiments.audit.pairs import Levels, pairs_in
from dsrepro.experiments.audit.parts import Part
from dsrepro.experiments.checking import check, check_each
from dsrepro.experiments.reproducing import Reproducer, shrink
from dsrepro.experiments.runs import attempt
from dsrepro.experiments.switching import run_checks, switches_of
from dsrepro.launch.reuse import as_one_call
from dsrepro.values.finding import Finding, Located
from dsrepro.values.place import Excerpt
from dsrepro.values.record import Record
from dsrepro.values.run import Run

Results = list[tuple[Levels, Finding]]


class Survey:
    """Making one runs every set-up. With a `base`, only what that release does not also do counts."""

    def __init__(
        self, parts: Sequence[Part], *, steps: int, device: str, base: str | None, seed: int, coverings: int
    ) -> None:
        """Each set-up is replayed for `steps`. Every pair is covered `coverings` times."""
        self.base = base
        self._steps = steps
        self._device = device
        self._parts_by_setup: dict[str, Part] = {}
        self.by_part = {part.name: self._check_all_pairs(part, seed, coverings) for part in parts}
        self.results = [result for part_results in self.by_part.values() for result in part_results]
        self.cases = {_name_of(setup): finding for setup, finding in self.results}
        """A CI service shows each of these as a test."""
        self.pairs = sum(len(part.combinations.pairs) for part in parts)

    def _check_all_pairs(self, part: Part, seed: int, coverings: int) -> Results:
        setups = []
        for covering in range(coverings):
            setups += part.combinations.cover(seed + covering)
        results = self._check(part, setups)

        # A crash says nothing of a set-up's other pairs, so those are tried once more, in set-ups as unlike
        # the crashed ones as can be. So are the pairs of a set-up that got no verdict.
        settled = [(setup, finding.records[0]) for setup, finding in results if finding.departs is not None]
        done = [setup for setup, record in settled if record.finished]
        crashed = [setup for setup, record in settled if not record.finished]
        retries = part.combinations.cover(seed, done=done, unlike=crashed)
        return results + self._check(part, retries)

    def _check(self, part: Part, setups: list[Levels]) -> Results:
        for setup in setups:
            self._parts_by_setup[_name_of(setup)] = part
        runs = {index: self.run_for(setup) for index, setup in enumerate(setups)}
        # With a base, causes are looked for only later, in the one failure of each group that is followed up.
        findings = check_each(runs, causes=not self.base, base=self.base)
        return list(zip(setups, findings.values(), strict=True))

    def part_of(self, setup: Levels) -> Part:
        return self._parts_by_setup[_name_of(setup)]

    def run_for(self, setup: Levels) -> Run:
        return self.part_of(setup).run_for(setup).but(replay=self._steps, device=self._device)

    @cached_property
    def groups(self) -> list[FailureGroup]:
        return group(self.results)

    @property
    def judged_pairs(self) -> int:
        """This counts the pairs that were in a set-up whose steps were compared."""
        count = 0
        for results in self.by_part.values():
            judged = [setup for setup, finding in results if _is_judged(finding)]
            count += len(pairs_in(judged))
        return count

    @property
    def is_whole(self) -> bool:
        """Whether everything was judged, without which the audit may not say that all is well.

        A set-up that hung or was killed rules that out, though it may be this machine's doing.
        """
        ran_out = any(finding.records[0].ran_out for _, finding in self.results)
        return self.judged_pairs >= self.pairs and not ran_out

    @property
    def failing(self) -> int:
        """This counts the set-ups that failed. One with two causes counts once."""
        return len({id(failure.setup) for failure_group in self.groups for failure in failure_group.failures})

    @property
    def matching(self) -> int:
        return sum(finding.verdict == "agrees" for _, finding in self.results)

    @property
    def failing_on_base_too(self) -> int:
        """If nothing new was found, this counts the set-ups that passed because the base fails alike."""
        if not self.base or self.groups:
            return 0
        return sum(finding.records[-1].run.release == self.base for _, finding in self.results)

    def unsettled(self) -> pd.DataFrame:
        """Gives a row for each set-up that got no verdict, hung or was killed."""
        return pd.DataFrame(
            setup | {"why there is no verdict": finding.summary}
            for setup, finding in self.results
            if finding.departs is None or finding.records[0].ran_out
        )

    def table(self, part: str) -> pd.DataFrame:
        """Gives a row for each set-up, with its verdict and the letters of its causes."""
        rows = [
            setup | {"verdict": finding.verdict.replace("_", " "), "cause": self._letters_of(setup)}
            for setup, finding in self.by_part[part]
        ]
        return pd.DataFrame(rows).sort_values(["stage", "precision", "cause"])

    def _letters_of(self, setup: Levels) -> str:
        letters = []
        for failure_group in self.groups:
            if any(failure.setup is setup for failure in failure_group.failures):
                letters.append(failure_group.letter)
        return " ".join(letters)


def levels_table(parts: Sequence[Part]) -> pd.DataFrame:
    """Gives the levels that are tried, with a row for each factor and a column for each part."""
    columns = {}
    for part in parts:
        columns[part.name] = {factor: ", ".join(map(str, levels)) for factor, levels in part.factors.items()}
    return pd.DataFrame(columns).fillna("")


def _name_of(setup: Levels) -> str:
    return ", ".join(f"{factor} {level}" for factor, level in setup.items())


def _is_judged(finding: Finding) -> bool:
    return finding.verdict in ("agrees", "differs") and not is_of_control(finding)


@dataclass
class Lead:
    """What a maintainer gets for one group of failures."""

    group: FailureGroup
    failure: FailedSetup
    """This is the one that was followed up."""
    pointer: str = "none"
    """This names the script, the levels or the place, in the table of causes."""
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
        """This is the lead's row in the table of causes: what it is, where it was seen, and its pointer."""
        cause = self.failure.cause
        hedge = "probably " if cause and not cause.shown_both_ways else ""
        return f"{self.group.letter}: {hedge}{self.group.title}", self.group.seen_in, self.pointer


def leads_of(survey: Survey, most: int) -> list[Lead]:
    """Gives a lead for each group, but follows up only the first `most`, as that takes many runs."""
    leads: list[Lead] = []
    for failure_group in survey.groups:
        if len(leads) >= most:
            lead = Lead(failure_group, failure_group.clearest)
        elif survey.base:
            lead = _lead_with_place(survey, failure_group)
        elif survey.part_of(failure_group.clearest.setup).is_shrinkable:
            script_name = f"repro_{failure_group.letter}.py" if leads else "repro.py"
            lead = _lead_with_script(failure_group, script_name)
        else:
            lead = _lead_with_levels(survey, failure_group, earlier=leads)
        leads.append(lead)
    return leads


def place_of(finding: Finding) -> str:
    """Gives the likeliest place in DeepSpeed's source, for a finding that was made against a base."""
    return str(finding.where[0]) if isinstance(finding, Located) and finding.where else "not found"


def _lead_with_place(survey: Survey, failure_group: FailureGroup) -> Lead:
    failure = failure_group.clearest
    # Unlike the survey's `check_each`, `check` looks for the changed lines. Its finding takes over.
    finding = check(survey.run_for(failure.setup), base=survey.base)
    failure.finding = finding
    failure.cause = finding.causes[0] if finding.causes else None
    survey.cases[_name_of(failure.setup)] = finding
    excerpts = finding.excerpts if isinstance(finding, Located) else []
    return Lead(failure_group, failure, pointer=place_of(finding), excerpts=excerpts)


def _lead_with_script(failure_group: FailureGroup, name: str) -> Lead:
    failure = failure_group.clearest
    reproducer = shrink(failure.finding, failure.cause)
    report = draft(failure_group, reproducer)
    lead = Lead(failure_group, failure, draft=report, reproducer=reproducer, script_name=name)
    if reproducer.script:
        lead.pointer = f"{name}, which passes on {reproducer.good}" if reproducer.good else name
    return lead


def _lead_with_levels(survey: Survey, failure_group: FailureGroup, earlier: Sequence[Lead]) -> Lead:
    failure = failure_group.clearest
    levels = needed_levels(survey.part_of(failure.setup), failure.setup, failure.finding.records[0])
    needs = _name_of(levels) or "no special level"
    same_as = next((lead.group.letter for lead in earlier if lead.needs == needs), None)
    return Lead(
        failure_group,
        failure,
        pointer=f"needs the same as {same_as}" if same_as else f"needs {needs}",
        draft=draft(failure_group, f"From the plainest set-up, it takes {needs}."),
        needs=needs,
        is_repeat=same_as is not None,
    )


@as_one_call
def needed_levels(part: Part, setup: Levels, failed: Record) -> Levels:
    """Gives the levels of a failing set-up that its fault needs. `failed` is that set-up's record.

    Each factor in turn is set to its plainest level, and stays there if the first symptom is still the same.
    """
    # The factors are taken backwards, since the stage comes first and other levels depend on it.
    for factor, plainest in reversed(part.plainest.items()):
        plainer = setup | {factor: plainest}
        if plainer == setup or factor in part.defining or not part.supported(plainer):
            continue
        if _keeps_the_symptom(part, plainer, setup, failed):
            setup = plainer
    return {
        factor: level
        for factor, level in setup.items()
        if level != part.plainest[factor] or factor in part.defining
    }


def _keeps_the_symptom(part: Part, plainer: Levels, setup: Levels, failed: Record) -> bool:
    run = part.run_for(plainer)
    # One replay cannot show what a neutral setting changes, nor a stream race, so those take a whole check.
    # A failure whose replay shows nothing is such a race.
    if switches_of(run) or not _replay_symptom(failed):
        return _checked_symptom(run) == _checked_symptom(part.run_for(setup))
    first_wrong_step = failed.failed_step or next((row.step for row in departures(failed)), 1)
    first_step_after_resuming = (run.resume_at or 0) + 1
    steps = min(run.steps, max(first_wrong_step, first_step_after_resuming))
    return _replay_symptom(attempt(run.but(steps=steps, replay=steps))) == _replay_symptom(failed)


def _replay_symptom(record: Record) -> str | None:
    """Names the crash, or the first quantity that departs from the reference."""
    if not record.finished:
        return crash_key(record)
    return next((row.quantity for row in departures(record)), None)


def _checked_symptom(run: Run) -> str | None:
    (finding,) = run_checks({"": run}, causes=False).values()
    if parting_of(finding) or only_races(finding):
        return finding.why
    return _replay_symptom(failed_record(finding)) if finding.departs else None
