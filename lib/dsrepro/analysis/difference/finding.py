"""What does a comparison of two runs mean for a verdict, and how is it worded?

`DifferenceFinding` is a finding that rests on two runs. The functions after it let the gate, the audit and a
search treat any finding alike, whether it is of that kind or not. The rest turn a `RunDifference` into
sentences, a table and checks, for `experiments/switching.py` and `experiments/gate.py`.
"""

import math
from dataclasses import dataclass, field

import pandas as pd

from dsrepro.analysis.difference.comparison import Gap, Quantity, RunDifference, Stop, precision_of
from dsrepro.analysis.judge.checks.streams import races_in
from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.system.wording import counted, in_percent, joined_by_and, rounded
from dsrepro.values.checks import Check, CheckName
from dsrepro.values.finding import Finding, Located
from dsrepro.values.record import Record
from dsrepro.values.release_name import short_name
from dsrepro.values.run import Run

_STOPS = {
    Stop.OTHER_WEIGHTS: "the two runs' weights are not near enough",
    Stop.OTHER_DRAWS: "the two runs may draw other random numbers",
    Stop.OVERFLOW: "a run has overflowed",
}
_CHECK_OF: dict[Quantity, CheckName] = {
    Quantity.LOSS: "forward",
    Quantity.NORM: "gradient",
    Quantity.UPDATE: "update",
    Quantity.WEIGHTS: "update",
}


@dataclass(frozen=True, eq=False)
class DifferenceFinding(Located):
    """A finding that rests on two runs.

    For a setting that was switched off, the first record has it on and the second is replayed without.
    """

    asked: Run = field(kw_only=True, repr=False)
    """Checking this run gives the finding again."""
    comparison: RunDifference | None = field(default=None, kw_only=True, repr=False)
    """It is None if a run did not finish."""
    title: str = field(default="", kw_only=True, repr=False)
    """If the runs part, this clause says how, without the numbers that vary with the set-up."""

    @property
    def why(self) -> str:
        return self.title or super().why


def asked_run(finding: Finding) -> Run:
    """Returns the run that gives this finding again when it is checked."""
    return finding.asked if isinstance(finding, DifferenceFinding) else finding.records[0].run


def parted_comparison(finding: Finding) -> RunDifference | None:
    """Returns the comparison if the finding is that two runs part."""
    if isinstance(finding, DifferenceFinding) and finding.title and finding.departs:
        return finding.comparison
    return None


def parting_of(finding: Finding) -> Gap | None:
    """Returns the gap at which two runs part, if that is the finding."""
    comparison = parted_comparison(finding)
    return comparison.parting if comparison else None


def only_races(finding: Finding) -> bool:
    """Does it depart by a stream race alone, with no numbers that were seen to differ?"""
    failed = [check.name for check in finding.checks if check.result == "failed"]
    return bool(finding.races) and failed == ["streams"]


def failed_record(finding: Finding) -> Record:
    """Returns the run that shows the fault. A fault that stays with a setting off shows in that replay."""
    comparison = parted_comparison(finding)
    if comparison:
        return comparison.own
    if only_races(finding):
        return next(record for record in finding.records if races_in(record))
    first = finding.records[0]
    is_switched = first.finished and not first.run.replay and isinstance(finding, DifferenceFinding)
    return finding.records[1] if is_switched else first


# Sentences and the table


def describe_gap(gap: Gap, own: str, other: str) -> str:
    """Words a gap. `own` and `other` name the two runs, as in "on 0.19.0" and "with it off"."""
    if gap.quantity is Quantity.WEIGHTS:
        return (
            f"after step {gap.step}, the weights {own} lie {in_percent(gap.relative)} of an update from "
            f"those {other}"
        )
    numbers = f"at step {gap.step}, the {gap.quantity} is {gap.own:,.7g} {own} and {gap.other:,.7g} {other}"
    if math.isfinite(gap.relative) and gap.relative > 1:
        return f"{numbers}, or {rounded(gap.own / gap.other, 3)} times as much"
    return numbers


def describe_agreement(comparison: RunDifference) -> str:
    """Says which numbers matched, in which steps, and how closely."""
    worst = _worst_gaps(comparison)
    worst.pop(Quantity.WEIGHTS, None)
    total = len(comparison.own.steps)
    steps = f"all {total} steps" if comparison.steps == total else f"{comparison.steps} of {total} steps"
    names = joined_by_and([f"the {quantity}" for quantity in worst])
    if any(gap.own != gap.other for gap in worst.values()):
        sizes = joined_by_and([in_percent(gap.relative) for gap in worst.values()])
        closeness = f"within {precision_of(comparison.own)}'s rounding (at most {sizes} apart)"
    else:
        closeness = "to the last bit"
    return f"{names} match {closeness} in {steps}"


def why_stopped(comparison: RunDifference) -> str:
    """Says in a sentence why later steps were not compared. It is empty if all were."""
    if not comparison.stop or comparison.steps == len(comparison.own.steps):
        return ""
    if not comparison.steps:
        return f"No step could be compared, as {_STOPS[comparison.stop]}."
    return f"After {counted(comparison.steps, 'step')}, {_STOPS[comparison.stop]}."


def release_labels(comparison: RunDifference) -> tuple[str, str]:
    """Names the two runs for `describe_gap`, as in "on 0.19.0"."""
    own = comparison.own.run
    other = comparison.other.run
    return f"on {short_name(own.release, own.python)}", f"on {short_name(other.release, other.python)}"


def describe_releases(comparison: RunDifference) -> str:
    """Says what the numbers show of two releases that both pass `check`."""
    own, other = release_labels(comparison)
    if comparison.parting:
        gap = describe_gap(comparison.parting, own, other)
        return (
            f"The releases part, though each passes the check: {gap}, "
            "from the same samples and, but for rounding, the same weights. The check cannot see code that "
            "its reference runs too, such as the MoE gate, so neither release is known to be the right one."
        )
    if comparison.doubt:
        return (
            f"Between the releases, {describe_gap(comparison.doubt, own, other)}. That is too large to call "
            "rounding, but proves no change."
        )
    if not comparison.steps:
        return f"The releases' own numbers say nothing. {why_stopped(comparison)}"
    return f"Between the releases, {describe_agreement(comparison)}. {why_stopped(comparison)}".strip()


def table_of(comparison: RunDifference) -> pd.DataFrame:
    """Gives a row for each quantity that was compared. A column with nothing in it is left out."""
    rows = []
    for quantity, gaps in _gaps_by_quantity(comparison).items():
        largest = max(gap.units for gap in gaps)
        first_over = next((str(gap.step) for gap in gaps if gap.units > AGREES_UP_TO), "")
        rows.append([str(quantity), round(largest, 2), first_over])
    table = pd.DataFrame(rows, columns=["quantity", "largest gap (units)", "first step over the limit"])
    return table.loc[:, (table != "").any()]


def _gaps_by_quantity(comparison: RunDifference) -> dict[Quantity, list[Gap]]:
    by_quantity = {}
    for quantity in Quantity:
        if gaps := [gap for gap in comparison.gaps if gap.quantity is quantity]:
            by_quantity[quantity] = gaps
    return by_quantity


def _worst_gaps(comparison: RunDifference) -> dict[Quantity, Gap]:
    by_quantity = _gaps_by_quantity(comparison)
    return {quantity: max(gaps, key=lambda gap: gap.relative) for quantity, gaps in by_quantity.items()}


# Checks


def checks_with_parting(
    checks: list[Check], comparison: RunDifference, sides: tuple[str, str]
) -> list[Check]:
    """Returns `checks`, with the one in which the runs first part marked as failed."""
    gap = comparison.parting
    assert gap
    clause = describe_gap(gap, *sides)
    failed = Check(_CHECK_OF[gap.quantity], "failed", f"{clause[0].upper()}{clause[1:]}.")
    return [failed if check.name == failed.name else check for check in checks]


def checks_left_open(checks: list[Check], settings: str) -> list[Check]:
    """Marks the checks as not run, since what held with the settings off is not known with them on."""
    reason = f"It was made only with {settings} off."
    return [
        check if check.result == "not_run" else Check(check.name, "not_run", reason)
        for check in checks
        if check.name != "ending"
    ]


def checks_carried_over(checks: list[Check], comparison: RunDifference, settings: str) -> list[Check]:
    """A check that passed with the settings off holds with them on, as far as the runs' numbers match."""
    passed = {check.name for check in checks if check.result == "passed"}
    carried = {check.name: check for check in checks_left_open(checks, settings)}
    for quantity in (Quantity.LOSS, Quantity.NORM, Quantity.UPDATE):
        name = _CHECK_OF[quantity]
        steps = sum(gap.quantity is quantity for gap in comparison.gaps)
        if steps and name in passed:
            scope = f"Only the {quantity}, against the run with {settings} off, in {counted(steps, 'step')}."
            carried[name] = Check(name, "passed", scope)
    return list(carried.values())
