"""Adds the check `collectives` to a finding. Where the ranks part, all that comes after is its effect."""

from dataclasses import replace

from dsrepro.analysis.judge import wording_ranks
from dsrepro.analysis.judge.checks.collectives import Compared
from dsrepro.values.checks import Check, with_check
from dsrepro.values.finding import Cause, Finding


def with_collectives(finding: Finding, compared: Compared, ending: str | None) -> Finding:
    """`ending` says how the run broke off, and is None if it did not."""
    parting = compared.parting
    if not parting:
        check = Check("collectives", "not_run", wording_ranks.NO_COLLECTIVES)
        if compared.groups:
            check = Check("collectives", "passed", wording_ranks.scope(compared))
        return replace(finding, checks=with_check(finding.checks, check))

    said = wording_ranks.of_parting(parting)
    finding = replace(finding, checks=with_check(finding.checks, Check("collectives", "failed", said)))
    sentences = [said]
    causes = []
    if parting.reason:
        clause, advice = wording_ranks.cause_of(parting)
        sentences = [f"At step {parting.step}, {clause}.", advice, wording_ranks.of_sides(parting)]
        causes = [Cause.seen(parting.reason.value, clause, f"{clause[0].upper()}{clause[1:]}.")]
    if finding.verdict == "differs" and finding.first_step and finding.first_step < parting.step:
        # The verdict, its causes and its origin stay those of what came first.
        return replace(finding, summary=" ".join([finding.summary, *sentences]))
    sentences.append(ending or "The run went on, with values from collectives that do not belong together.")
    return replace(
        finding,
        verdict="crashed" if ending else "differs",
        summary=" ".join(sentences),
        first_step=parting.step,
        divergence=None,
        non_finite=None
        if not finding.non_finite or finding.non_finite.step >= parting.step
        else finding.non_finite,
        cause=causes[0].sentence if causes else None,
        causes=causes,
        origin=parting.origin,
    )
