"""Judges the state that a run or a step starts from, and the copies of it that the ranks compute with."""

import math
from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.measurement import Measurement, exact, worst_tensor
from dsrepro.analysis.judge.recorded import JoinedStep, Recorded, State, state_of
from dsrepro.contract.recording import Model, unpack
from dsrepro.contract.units import EPS32, SMALLEST_NORMAL32, eps_of, ratio, rounded_to
from dsrepro.values.mirrors import Mirror, Resumed

FP16_SMALLEST_NORMAL, FP16_LARGEST = 2.0**-14, 65504


def initial(recorded: Recorded, step: JoinedStep) -> Iterator[Measurement]:
    expected = state_of(recorded.testimony["initial"])
    if recorded.header["born_partitioned"] or not expected:
        expected["weight"] = step.before["weight"]
    yield from _held_against(recorded, step, "initial", step.before, expected)


def restored(
    recorded: Recorded, step: JoinedStep, last: JoinedStep, first: JoinedStep, mirrors: list[Mirror]
) -> Iterator[Measurement]:
    """`last` is the step before the checkpoint."""
    saved, zeros = dict(last.after), np.zeros_like(last.after["weight"])
    if Resumed.ROUNDS_WEIGHTS in mirrors:
        saved["weight"] = rounded_to(recorded.job.recipe.precision, saved["weight"])
    if Resumed.LOSES_WEIGHTS in mirrors:
        saved["weight"] = first.before["weight"]
    if Resumed.LOSES_MOMENTS in mirrors or Resumed.LOSES_MOMENTS_AND_COUNT in mirrors:
        saved = {"weight": saved["weight"]}
    yield from _held_against(recorded, step, "restored", dict.fromkeys(saved, zeros) | step.before, saved)

    scale = last.ranks[0]["next_loss_scale"]
    error = abs(step.loss_scale / scale - 1)
    yield Measurement(
        step.number, "restored loss scale", ratio(error, 0), error, engine=step.loss_scale, reference=scale
    )

    # A checkpoint holds the first rank's buffers, so only those are judged.
    is_kept: dict[str, bool] = {}
    for own, earlier, model in zip(recorded.recordings, last.ranks, step.models_before, strict=True):
        for name in own["header"]["saved_buffers"]:
            is_kept.setdefault(name, model["buffers"].get(name) == earlier["model"]["buffers"].get(name))
    if is_kept:
        yield exact(
            step.number, "restored buffers", [name for name in is_kept if not is_kept[name]], len(is_kept)
        )


def between_steps(recorded: Recorded, step: JoinedStep, last: JoinedStep) -> Measurement:
    return _gap(recorded, step, "weights between steps", step.before["weight"], last.after["weight"])


def _held_against(
    recorded: Recorded, step: JoinedStep, when: str, state: State, expected: State
) -> Iterator[Measurement]:
    for key, theirs in state.items():
        ours = expected.get(key, np.zeros_like(theirs))
        quantity = f"{when} weights" if key == "weight" else f"{when} optimizer state"
        yield _gap(recorded, step, quantity, theirs, ours)


def _gap(
    recorded: Recorded, step: JoinedStep, quantity: str, theirs: np.ndarray, ours: np.ndarray
) -> Measurement:
    errors, sizes = recorded.pick_norms(theirs - ours), recorded.pick_norms(ours)
    size = float(np.linalg.norm(theirs))
    return worst_tensor(step.number, quantity, recorded.names, errors, EPS32 * sizes, sizes, engine=size)


class CopyJudge:
    """Each rank's model must be the master weights, rounded."""

    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._among_masters = {name: recorded.common_picks(name) for name in recorded.names}

    def measure(self, step: JoinedStep) -> Iterator[Measurement]:
        yield self._held_against(step.number, [row["model"] for row in step.ranks], step.after)

    def of_opening(self, step: JoinedStep) -> Measurement:
        return self._held_against(step.number, step.models_before, step.before)

    def _held_against(self, number: int, models: list[Model], state: State) -> Measurement:
        worst = (0.0, 0.0, "")
        for own, model in zip(self._recorded.recordings, models, strict=True):
            picks, done = unpack(model["picks"]), 0
            for name in model["fingerprints"]:
                masters, dtype = state["weight"][self._among_masters[name]], own["header"]["types"][name]
                error = _furthest(picks[done : done + len(masters)], masters, dtype)
                worst, done = max(worst, (error / eps_of(dtype), error, name)), done + len(masters)
        # Picks can miss a few elements. Where one rank sends each weight to all, no bit may differ.
        if self._recorded.has_one_holder and (apart := _apart([model["fingerprints"] for model in models])):
            worst = max(worst, (math.inf, worst[1], apart[0]))
        return Measurement(number, "model weights", worst[0], worst[1], tensor=worst[2])


def frozen(step: JoinedStep) -> Iterator[Measurement]:
    if moved := [name for row in step.ranks for name in row["moved_frozen"]]:
        yield exact(step.number, "frozen weights", moved, len(moved))


def replicas(recorded: Recorded, step: JoinedStep) -> dict[str, bool]:
    """Which of the things that several ranks hold are alike, bit for bit."""
    givens = [row["given"] for row in step.ranks if row["given"]]
    held: dict[str, list[dict[str, str]]] = {
        "weights before the step": [model["fingerprints"] for model in step.models_before],
        "reduced gradient": []
        if recorded.header["partitioned"]
        else [{"": each["sketch"]} for each in givens],
        "gradient norm": [{"": repr(row["grad_norm"])} for row in step.ranks if row["grad_norm"] is not None],
        "learning rate": [{"": repr(row["lr"])} for row in step.ranks],
        "weights after the step": [row["model"]["fingerprints"] for row in step.ranks],
    }
    return {
        kind: not _apart(ranks)
        for kind, ranks in held.items()
        if sum(map(len, ranks)) > len(set().union(*ranks))
    }


def _apart(ranks: list[dict[str, str]]) -> list[str]:
    first: dict[str, str] = {}
    return [name for own in ranks for name, value in own.items() if first.setdefault(name, value) != value]


def _furthest(weights: np.ndarray, masters: np.ndarray, dtype: str) -> float:
    smallest = FP16_SMALLEST_NORMAL if dtype == "float16" else SMALLEST_NORMAL32
    errors = np.abs(weights - masters) / (np.abs(masters) + smallest)
    # A master weight beyond fp16's range is rightly infinite in the model.
    errors[np.isinf(weights) & (np.abs(masters) > FP16_LARGEST)] = 0
    return float(np.nan_to_num(errors, nan=0).max(initial=0))
