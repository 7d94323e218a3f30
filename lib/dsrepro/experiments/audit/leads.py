"""What a maintainer gets for each cause: a script, the levels that it needs, or its place in the source."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dsrepro.experiments.audit.groups import FailedSetup, Group, draft
from dsrepro.experiments.audit.needs import needed_levels
from dsrepro.experiments.audit.survey import Survey, name_of
from dsrepro.experiments.checking import check
from dsrepro.experiments.reproducing import Reproducer, shrink
from dsrepro.values.excerpt import Excerpt
from dsrepro.values.finding import Finding
from dsrepro.values.located import Located


@dataclass
class Lead:
    group: Group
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


def _located(survey: Survey, group: Group) -> Lead:
    failure = group.clearest
    finding = check(survey.run_for(failure.setup), base=survey.base)
    failure.finding = finding
    failure.cause = next(iter(finding.causes), None)
    survey.cases[name_of(failure.setup)] = finding
    excerpts = finding.excerpts if isinstance(finding, Located) else []
    return Lead(group, failure, place_of(finding), excerpts=excerpts)


def _shrunk(group: Group, name: str) -> Lead:
    failure = group.clearest
    reproducer = shrink(failure.finding, failure.cause)
    lead = Lead(group, failure, draft=draft(group, reproducer), reproducer=reproducer, script_name=name)
    if reproducer.script:
        lead.pointer = f"{name}, which passes on {reproducer.good}" if reproducer.good else name
    return lead


def _with_needs(survey: Survey, group: Group, earlier: Sequence[Lead]) -> Lead:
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
