"""Holds two runs' curves against each other, once their weights are no longer the same.

Rounding makes correct runs drift apart, but by degrees. So a gap that opens in one step has a cause, and
one that has grown slowly may have one or not. docs/watching.md gives the limits.
"""

from dataclasses import dataclass

import pandas as pd

# Fewer steps say too little of how far two runs usually are apart.
FEWEST_EARLIER_STEPS = 5
# Correct runs at the edge of stability can widen their gap a hundredfold in one step.
SUDDEN_FACTOR = 200
# One ReLU on the edge, or one token that goes to another expert, moves a step at once too, but by less.
SUDDEN_LOSS = 0.25
SUDDEN_NORM = 0.5
SUSPICIOUS_LOSS = 0.01
WINDOW = 20
FAR_APART = 0.05
# A loss that has fallen to almost nothing is measured against this share of the first.
SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class Gap:
    step: int
    values: tuple[float, float]
    share: float
    """Of the larger value, or of the values' recent size if that is more."""


def gaps_of(curves: pd.DataFrame) -> pd.Series:
    """`curves` has a column for each run, and is indexed by step."""
    sizes = curves.abs().max(axis=1)
    recent = sizes.rolling(WINDOW, min_periods=1).median()
    scales = sizes.clip(lower=recent).clip(lower=SMALLEST_SHARE * sizes.iloc[0])
    return (curves.iloc[:, 0] - curves.iloc[:, 1]).abs().div(scales).fillna(0)


def sudden_gap(curves: pd.DataFrame, least: float, least_if_equal: float) -> Gap | None:
    """The first that is far wider than any before. Runs that were equal bit for bit need a smaller one."""
    if curves.empty:
        return None
    gaps = gaps_of(curves)
    widest = 0.0
    for earlier_steps, (step, gap) in enumerate(gaps.items()):
        limit = max(least, SUDDEN_FACTOR * widest) if widest else least_if_equal
        if earlier_steps >= FEWEST_EARLIER_STEPS and gap > limit:
            return _gap_at(curves, gaps, step)
        widest = max(widest, gap)
    return None


def widest_gap(curves: pd.DataFrame) -> Gap | None:
    """Between means over `WINDOW` steps, or over all if there are fewer. Its step is the last of them."""
    if curves.empty:
        return None
    means = curves.rolling(min(WINDOW, len(curves))).mean().dropna()
    gaps = gaps_of(means)
    return _gap_at(means, gaps, gaps.idxmax())


def _gap_at(curves: pd.DataFrame, gaps: pd.Series, step: int) -> Gap:
    one, other = curves.loc[step]
    return Gap(int(step), (float(one), float(other)), float(gaps[step]))
