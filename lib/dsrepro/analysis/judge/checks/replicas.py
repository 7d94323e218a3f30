"""The check `replicas`: do the ranks still hold the same weights?

Wherever several ranks have a whole tensor in their model, each is held against the first of them. `in_step`
does that for a detailed step, by picks and totals. `over_the_run` goes by the small sample of the weights
that every step of a watched script records, and so finds the step in which the ranks first came apart.
`assessment.py` calls both.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.judge.joined import SIZE, SUM, JoinedRun, JoinedState, JoinedStep, unpack_totals
from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.contract.arithmetic import DIFFERS_FROM, EPS32, eps_of, ratio
from dsrepro.contract.recording import Step, unpack


class _RankValues(NamedTuple):
    """One rank's values, and their places in an array over the whole model."""

    places: np.ndarray
    values: np.ndarray


def in_step(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    """Measures the tensor in which the ranks are furthest apart after a step, if they share any."""
    gaps = _gaps_by_tensor(run, step.after)
    if gaps is not None:
        units = np.full(len(gaps), _unit(run, step.number))
        # The gaps are relative already.
        yield worst_tensor(step.number, "replicas", run.names, gaps, units, sizes=np.ones(len(gaps)))


def over_the_run(run: JoinedRun) -> Iterator[Measurement]:
    """Reports the first gap between the ranks' samples that departs, at the step in which it opened."""
    gaps = {number: _gap_between_samples(run, rows) for number, rows in run.recording.steps.items()}
    unequal_since = None
    for number, gap in gaps.items():
        if not gap:
            unequal_since = None
            continue
        # A gap may take some steps to grow beyond rounding.
        if unequal_since is None:
            unequal_since = number
        units = gap / _unit(run, number)
        if units >= DIFFERS_FROM:
            yield Measurement(unequal_since, "replicas", units, relative=gaps[unequal_since])
            return


def bitwise_agreement(run: JoinedRun, step: JoinedStep) -> dict[str, bool]:
    """Says of each thing that several ranks hold whether they have the same bits, in the order of a step."""
    # Under ZeRO each rank's optimizer gets another part of the gradient, so there is nothing to compare.
    gradients = []
    if not run.header["partitioned"]:
        gradients = [detail["given"]["sketch"] for detail in step.details if detail["given"]]
    # By its `repr`, one NaN equals another.
    values = {
        "reduced gradient": gradients,
        "gradient norm": [repr(row["grad_norm"]) for row in step.rows if row["grad_norm"] is not None],
        "learning rate": [repr(row["lr"]) for row in step.rows],
    }
    agreement = {kind: len(set(by_rank)) == 1 for kind, by_rank in values.items() if len(by_rank) > 1}

    gaps_before = _gaps_by_tensor(run, step.before)
    gaps_after = _gaps_by_tensor(run, step.after)
    if gaps_before is None or gaps_after is None:
        return agreement
    return {
        "weights before the step": not gaps_before.any(),
        **agreement,
        "weights after the step": not gaps_after.any(),
    }


def _unit(run: JoinedRun, step_number: int) -> float:
    """Returns the relative gap between ranks that rounding can explain by this step."""
    if run.has_one_holder:
        return EPS32  # One rank updates each element, and the others are sent a copy.
    # Ranks that each update their own copy may round differently, if their processors do, and then drift.
    drift = EPS32 * math.sqrt(step_number)
    model_eps = max(eps_of(dtype) for dtype in set(run.header["types"].values()))
    return max(drift, model_eps / 64)


def _gaps_by_tensor(run: JoinedRun, state: JoinedState) -> np.ndarray | None:
    """Returns how far any rank is from the first that holds each tensor, or None if no two share one."""
    ranks = zip(run.placements, state.ranks, strict=True)
    holders = [(placement, rank_state) for placement, rank_state in ranks if rank_state["model_picks"]]
    held_tensors = [tensor for placement, _ in holders for tensor in placement.model_tensors.tolist()]
    if len(set(held_tensors)) == len(held_tensors):
        return None

    picks = [
        _RankValues(placement.model_picks, unpack(rank_state["model_picks"]))
        for placement, rank_state in holders
    ]
    first_picks = _first_values(picks, len(run.tensor_of_common_pick))
    errors = _furthest_from(first_picks, picks)
    gaps = _relative_gaps(run.common_pick_norms(errors), run.common_pick_norms(first_picks))
    if not all(rank_state["model_totals"] for _, rank_state in holders):
        return gaps

    # The totals cover the elements that were not picked.
    sums = []
    sizes = []
    for placement, rank_state in holders:
        totals = unpack_totals(rank_state["model_totals"])
        sums.append(_RankValues(placement.model_tensors, totals[:, SUM]))
        sizes.append(_RankValues(placement.model_tensors, totals[:, SIZE]))
    errors = _furthest_from(_first_values(sums, len(run.names)), sums)
    return np.maximum(gaps, _relative_gaps(errors, _first_values(sizes, len(run.names))))


def _first_values(ranks: list[_RankValues], length: int) -> np.ndarray:
    """Returns, for each place, the value of the first rank that has it."""
    first = np.zeros(length)
    for places, values in reversed(ranks):
        first[places] = values
    return first


def _furthest_from(first: np.ndarray, ranks: list[_RankValues]) -> np.ndarray:
    """Returns, for each place, the largest distance of any rank's value from `first`."""
    errors = np.zeros(len(first))
    for places, values in ranks:
        errors[places] = np.maximum(errors[places], np.abs(values - first[places]))
    return errors


def _relative_gaps(errors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    # Weights that are no longer finite are a finding of their own, and cannot be compared.
    return np.where((errors > 0) & np.isfinite(errors), errors / np.maximum(sizes, errors), 0)


def _gap_between_samples(run: JoinedRun, rows: list[Step]) -> float:
    """Returns the largest relative gap between a rank's sample and the first one of its pipeline stage."""
    first_of_stage: dict[int, tuple[float, float]] = {}
    gaps = [0.0]
    for header, row in zip(run.recording.headers, rows, strict=True):
        if not row["sample"]:
            continue
        total, size = row["sample"]
        if math.isfinite(size):
            first_total, first_size = first_of_stage.setdefault(header["stage"], (total, size))
            distance = math.hypot(total - first_total, size - first_size)
            gaps.append(ratio(distance, max(size, first_size)))
    return max(gaps)
