"""The check `replicas`: do the ranks still hold the same weights?"""

import math
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from dsrepro.analysis.judge.joined import JoinedRun, JoinedState, JoinedStep
from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.contract.arithmetic import DIFFERS_FROM, EPS32, eps_of, ratio
from dsrepro.contract.recording import Step, unpack


def in_step(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    gaps = _gaps(run, step.after)
    if gaps is not None:
        units = np.full(len(gaps), _unit(run, step.number))
        yield worst_tensor(step.number, "replicas", run.names, gaps, units, np.ones(len(gaps)))


def over_the_run(run: JoinedRun) -> Iterator[Measurement]:
    """Each line has a sample of the weights, which places a parting that lies between two detailed steps."""
    gaps = {number: _gap_of_samples(run, rows) for number, rows in run.recording.steps.items()}
    for number, gap in gaps.items():
        units = gap / _unit(run, number)
        if units >= DIFFERS_FROM:
            earlier = [each for each in reversed(gaps) if each <= number]
            *_, first_unequal = takewhile(gaps.__getitem__, earlier)
            yield Measurement(first_unequal, "replicas", units, gaps[first_unequal])
            return


def alike(run: JoinedRun, step: JoinedStep) -> dict[str, bool]:
    """This says which of the things that several ranks hold are alike, bit for bit."""
    givens = (
        [] if run.header["partitioned"] else [own["given"]["sketch"] for own in step.details if own["given"]]
    )
    values = {
        "reduced gradient": givens,
        "gradient norm": [repr(row["grad_norm"]) for row in step.rows if row["grad_norm"] is not None],
        "learning rate": [repr(row["lr"]) for row in step.rows],
    }
    found = {kind: len(set(ranks)) == 1 for kind, ranks in values.items() if len(ranks) > 1}
    before = _gaps(run, step.before)
    after = _gaps(run, step.after)
    if before is None or after is None:
        return found
    return {"weights before the step": not before.any(), **found, "weights after the step": not after.any()}


def _unit(run: JoinedRun, number: int) -> float:
    """Ranks that each update their own copy may round differently, if their processors do."""
    if run.has_one_holder:
        return EPS32
    return max(EPS32 * math.sqrt(number), max(map(eps_of, set(run.header["types"].values()))) / 64)


def _gaps(run: JoinedRun, state: JoinedState) -> np.ndarray | None:
    """By tensor, this is how far any rank is from the first that holds it. It is None if none is shared."""
    held = [(share, own) for share, own in zip(run.shares, state.ranks, strict=True) if own["model_picks"]]
    tensors = [tensor for share, _ in held for tensor in share.used.tolist()]
    if len(set(tensors)) == len(tensors):
        return None

    def norms(picks: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(run.tensor_of_common_pick, picks**2, len(run.names)))

    picks = [(share.used_picks, unpack(own["model_picks"])) for share, own in held]
    first, errors = _from_first(picks, len(run.tensor_of_common_pick))
    gaps = _shares(norms(errors), norms(first))
    if all(own["model_totals"] for _, own in held):
        totals = [(share.used, unpack(own["model_totals"]).reshape(-1, 2)) for share, own in held]
        _, errors = _from_first([(used, own[:, 0]) for used, own in totals], len(run.names))
        sizes, _ = _from_first([(used, own[:, 1]) for used, own in totals], len(run.names))
        gaps = np.maximum(gaps, _shares(errors, sizes))
    return gaps


def _from_first(ranks: list[tuple[np.ndarray, np.ndarray]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each rank gives places and values. For each place, this has the first value and the furthest gap."""
    first = np.zeros(length)
    for places, values in reversed(ranks):
        first[places] = values
    errors = np.zeros(length)
    for places, values in ranks:
        errors[places] = np.maximum(errors[places], np.abs(values - first[places]))
    return first, errors


def _shares(errors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Weights that are no longer finite are a finding of their own, and cannot be compared."""
    return np.where((errors > 0) & np.isfinite(errors), errors / np.maximum(sizes, errors), 0)


def _gap_of_samples(run: JoinedRun, rows: list[Step]) -> float:
    first_of_stage: dict[int, tuple[float, float]] = {}
    gaps = [0.0]
    for header, row in zip(run.recording.headers, rows, strict=True):
        if row["sample"] and math.isfinite(row["sample"][1]):
            total, size = row["sample"]
            first_total, first_size = first_of_stage.setdefault(header["stage"], (total, size))
            gaps.append(ratio(math.hypot(total - first_total, size - first_size), max(size, first_size)))
    return max(gaps)
