"""Where a run first leaves the reference: the step, the quantity, the tensor, and whether the ranks agree."""

import numpy as np
import pandas as pd

from dsrepro.analysis.judge import wording
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.measurement import GRADIENT, STAGES
from dsrepro.values.divergence import Divergence


def first_divergence(assessment: Assessment, clips: bool, ranks: int) -> Divergence:
    first = assessment.departures[0]
    stage = STAGES[first.quantity]
    same = [row for row in assessment.departures if row.step == first.step and STAGES[row.quantity] == stage]
    tensor = next((row.tensor for row in same if row.tensor), None)
    if first.quantity in GRADIENT and clips:
        stage = "reduced gradient or clipping"
    alike = assessment.alike.get(
        first.step, {"weights after the step": False} if first.quantity == "replicas" else {}
    )
    ranks_agree = all(alike.values()) if alike else None
    return Divergence(
        first.step, stage, tensor, ranks_agree, wording.of_ranks(alike, ranks), _units(assessment)
    )


def _units(assessment: Assessment) -> pd.DataFrame:
    """This has the largest error of each tensor in each step. Other quantities get rows of their own."""
    labels = [*(f"({quantity})" for quantity in STAGES), *assessment.names]
    steps = assessment.steps_of(*STAGES)
    units = np.full((len(labels), len(steps)), np.nan)
    for row in assessment.rows:
        place = slice(len(STAGES), None) if row.by_tensor else labels.index(f"({row.quantity})")
        column = steps.index(row.step)
        units[place, column] = np.fmax(units[place, column], row.by_tensor or row.units)
    return pd.DataFrame(units, pd.Index(labels, name="tensor"), pd.Index(steps, name="step")).dropna(
        how="all"
    )
