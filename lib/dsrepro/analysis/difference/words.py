"""Puts a comparison of two runs into sentences, and into a table."""

import math

import pandas as pd

from dsrepro.analysis.difference.comparison import Comparison, Gap, Quantity, Stop, precision_of
from dsrepro.contract.units import AGREES_UP_TO
from dsrepro.system.wording import counted, joined_by_and, rounded
from dsrepro.values.release_name import short_name

_STOPS = {
    Stop.OTHER_WEIGHTS: "the two runs' weights are not near enough",
    Stop.OTHER_DRAWS: "the two runs may draw other random numbers",
    Stop.OVERFLOW: "a run has overflowed",
}


def described(gap: Gap, own: str, other: str) -> str:
    """`own` and `other` name the two runs, as in "on 0.19.0" and "with it off"."""
    if gap.quantity is Quantity.WEIGHTS:
        return (
            f"after step {gap.step}, the weights {own} lie {_percent(gap.relative)} of an update from those "
            f"{other}"
        )
    numbers = f"at step {gap.step}, the {gap.quantity} is {gap.own:,.7g} {own} and {gap.other:,.7g} {other}"
    if math.isfinite(gap.relative) and gap.relative > 1:
        return f"{numbers}, or {rounded(gap.own / gap.other, 3)} times as much"
    return numbers


def agreement(comparison: Comparison) -> str:
    """Says which numbers matched, in which steps, and how closely."""
    worst = _worst_gaps(comparison)
    worst.pop(Quantity.WEIGHTS, None)
    total = len(comparison.own.steps)
    steps = f"all {total} steps" if comparison.steps == total else f"{comparison.steps} of {total} steps"
    names = joined_by_and([f"the {quantity}" for quantity in worst])
    if any(gap.own != gap.other for gap in worst.values()):
        sizes = joined_by_and([_percent(gap.relative) for gap in worst.values()])
        closeness = f"within {precision_of(comparison.own)}'s rounding (at most {sizes} apart)"
    else:
        closeness = "to the last bit"
    return f"{names} match {closeness} in {steps}"


def why_stopped(comparison: Comparison) -> str:
    """Gives a sentence, or nothing if every step was compared."""
    if not comparison.stop or comparison.steps == len(comparison.own.steps):
        return ""
    if not comparison.steps:
        return f"No step could be compared, as {_STOPS[comparison.stop]}."
    return f"After {counted(comparison.steps, 'step')}, {_STOPS[comparison.stop]}."


def releases_of(comparison: Comparison) -> tuple[str, str]:
    own = comparison.own.run
    other = comparison.other.run
    return f"on {short_name(own.release, own.python)}", f"on {short_name(other.release, other.python)}"


def between_releases(comparison: Comparison) -> str:
    """Both releases pass `check`."""
    own, other = releases_of(comparison)
    if comparison.parting:
        return (
            f"The releases part, though each passes the check: {described(comparison.parting, own, other)}, "
            "from the same samples and, but for rounding, the same weights. The check cannot see code that "
            "its reference runs too, such as the MoE gate, so neither release is known to be the right one."
        )
    if comparison.doubt:
        return (
            f"Between the releases, {described(comparison.doubt, own, other)}. That is too large to call "
            "rounding, but proves no change."
        )
    if not comparison.steps:
        return f"The releases' own numbers say nothing. {why_stopped(comparison)}"
    return f"Between the releases, {agreement(comparison)}. {why_stopped(comparison)}".strip()


def table_of(comparison: Comparison) -> pd.DataFrame:
    rows = []
    for quantity in _worst_gaps(comparison):
        gaps = [gap for gap in comparison.gaps if gap.quantity is quantity]
        over = next((str(gap.step) for gap in gaps if gap.units > AGREES_UP_TO), "")
        rows.append([str(quantity), round(max(gap.units for gap in gaps), 2), over])
    table = pd.DataFrame(rows, columns=["quantity", "largest gap (units)", "first step over the limit"])
    return table.loc[:, (table != "").any()]


def _worst_gaps(comparison: Comparison) -> dict[Quantity, Gap]:
    worst = {}
    for quantity in Quantity:
        gaps = [gap for gap in comparison.gaps if gap.quantity is quantity]
        if gaps:
            worst[quantity] = max(gaps, key=lambda gap: gap.relative)
    return worst


def _percent(share: float) -> str:
    return f"{rounded(100 * share)}%"
