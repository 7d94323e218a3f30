"""Holds the optimizer's update against the right one for the gradient that it was given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsrepro.analysis.judge import formulas
from dsrepro.analysis.judge.measurement import Measurement, worst_tensor
from dsrepro.analysis.judge.recorded import JoinedStep, Recorded, State
from dsrepro.contract.units import EPS, EPS32, SMALLEST_NORMAL32, ratio, update_eps
from dsrepro.values.mirrors import Mirror, Updated

# An optimizer with no formula here may take norms, and the witness carries its state over many steps.
WITHOUT_FORMULA = 128 * EPS32
# Muon's iteration may run in bf16, whatever the run's precision, and then leaves gaps of up to 7%.
ORTHOGONALIZING = 2 * EPS["bf16"]


@dataclass(frozen=True)
class Elements:
    """Picks that one update treats alike."""

    mask: np.ndarray
    settings: dict[str, Any]
    lr: float
    count: int
    before: State
    gradient: np.ndarray
    after: State

    def expected(self, changes: dict[str, Any] | None = None) -> State:
        settings = self.settings | (changes or {})
        return formulas.update(settings, self.lr, self.before, self.gradient, self.count)

    def with_one_rounding(self, eps: float) -> "Elements":
        """The same, with inputs that are off by as much as a correct optimizer's may be.

        Where terms cancel, one rounding of the gradient moves the result by far more than one. And a
        moment below fp32's normal range loses its digits, which Adam magnifies by dividing by its eps.
        """
        underflow = np.full_like(self.gradient, SMALLEST_NORMAL32)
        moments = {key: underflow + self.before.get(key, 0) for key in ("exp_avg", "exp_avg_sq")}
        return replace(self, before=self.before | moments, gradient=self.gradient * (1 + eps))


class UpdateJudge:
    def __init__(self, recorded: Recorded, mirrors: list[Mirror]) -> None:
        self._recorded = recorded
        self._mirrors = [each for each in mirrors if isinstance(each, Updated)]
        self.counts = np.array([recorded.testimony["counts"].get(name, 0) for name in recorded.names])
        """How often each tensor should have been updated."""
        self._moments: State = {}
        self._unseen: State = {}
        """The formula's moments, for those that the engine's optimizer does not show after an update."""

    def with_carried_moments(self, step: JoinedStep) -> JoinedStep:
        """Starts from what the last update left, so that a moment that was lost or changed since shows."""
        if step.ranks[0]["opening"]:
            self._moments = step.before
        return replace(step, before=self._unseen | self._moments | {"weight": step.before["weight"]})

    def with_applied_learning_rates(self, step: JoinedStep) -> JoinedStep:
        of_segments = self._recorded.group_of[self._recorded.tensor_of_segment]
        pairs = zip(of_segments, step.given.learning_rates, strict=True)
        applied = {number: float(lr) for number, lr in pairs if not math.isnan(lr)}
        return replace(
            step, groups=[own | {"lr": applied.get(n, own["lr"])} for n, own in enumerate(step.groups)]
        )

    def advance(self, step: JoinedStep, reached: np.ndarray) -> None:
        self.counts += reached
        self._moments = step.after

    def measure(self, step: JoinedStep, reached: np.ndarray) -> Iterator[Measurement]:
        recorded, norms = self._recorded, self._recorded.pick_norms
        yield from self._learning_rate(step)
        eps = np.array([update_eps(group["settings"]) for group in step.groups])[recorded.group_of]
        eps = np.maximum(eps, recorded.master_eps)
        if recorded.header["has_formula"]:
            expected = self._by_formula(step, reached)
            self._unseen = {key: picks for key, picks in expected.items() if key not in step.after}
            nudged = self._by_formula(step, reached, is_rounded=True)
        elif step.updated:
            expected, nudged, eps = step.updated, step.updated, np.maximum(eps, WITHOUT_FORMULA)
        else:
            return
        for key in sorted(expected.keys() & step.after.keys(), key=lambda key: key == "weight"):
            before, after = step.before.get(key, np.zeros_like(expected[key])), step.after[key]
            ours = expected[key].astype(np.float32).astype(float)  # Beyond fp32's range, infinity is right.
            errors, sensitivity = norms(after - expected[key]), norms(nudged[key] - expected[key])
            sensitivity += SMALLEST_NORMAL32 * norms(np.ones_like(ours))
            if key == "weight":
                moved = norms(ours - before)
                units = recorded.master_eps * norms(before) + eps * moved + sensitivity
                sizes = {"engine": self._in_all(after - before), "reference": self._in_all(ours - before)}
                if step.orthogonalized:
                    for name, gap in step.orthogonalized["gaps"].items():
                        tensor = recorded.names.index(name)
                        errors[tensor], moved[tensor] = gap, 1
                        units[tensor] = ORTHOGONALIZING + step.orthogonalized["floors"][name]
                yield worst_tensor(step.number, "update", recorded.names, errors, units, moved, **sizes)
            else:
                units = eps * (norms(ours) + norms(before)) + sensitivity
                yield worst_tensor(step.number, "optimizer state", recorded.names, errors, units, norms(ours))

    def elements(self, step: JoinedStep, tensors: np.ndarray) -> Iterator[Elements]:
        """Of the tensors in this mask, before `counts` has been advanced."""
        recorded, alike = self._recorded, dict[tuple[int, int, tuple[Updated, ...]], list[int]]()
        for tensor in np.flatnonzero(tensors).tolist():
            name = recorded.names[tensor]
            mirrors = tuple(
                each for each in self._mirrors if step.number in each.steps and name in each.names
            )
            alike.setdefault((recorded.group_of[tensor], self.counts[tensor], mirrors), []).append(tensor)
        for (number, done, mirrors), members in alike.items():
            group, mask = step.groups[number], np.isin(recorded.tensor_of_pick, members)
            settings = formulas.settings_of(group)
            for mirror in mirrors:
                settings |= mirror.changes
            before = {key: picks[mask] for key, picks in step.before.items() if done or key == "weight"}
            after = {key: picks[mask] for key, picks in step.after.items()}
            yield Elements(mask, settings, group["lr"], int(done) + 1, before, step.given.picks[mask], after)

    def _by_formula(self, step: JoinedStep, reached: np.ndarray, is_rounded: bool = False) -> State:
        """A tensor that no micro-batch reached stays as it is."""
        zeros, expected = np.zeros_like(step.given.picks), {"weight": step.before["weight"].copy()}
        for elements in self.elements(step, reached):
            if is_rounded:
                elements = elements.with_one_rounding(self._recorded.master_eps)
            for key, values in elements.expected().items():
                expected.setdefault(key, step.before.get(key, zeros).copy())[elements.mask] = values
        return expected

    def _learning_rate(self, step: JoinedStep) -> Iterator[Measurement]:
        recorded, theirs = self._recorded, step.given.learning_rates
        ours = np.array([group["lr"] for group in step.groups])[recorded.group_of[recorded.tensor_of_segment]]
        errors = [
            ratio(abs(a - b), b) if not math.isnan(a) else -1 for a, b in zip(theirs, ours, strict=True)
        ]
        if (error := float(max(errors))) >= 0:
            worst = int(np.argmax(errors))
            tensor = recorded.layout[worst]["name"] if len(set(ours)) > 1 or len(set(theirs)) > 1 else ""
            both: dict[str, Any] = {"engine": float(theirs[worst]), "reference": float(ours[worst])}
            yield Measurement(step.number, "learning rate", error / EPS32, error, tensor=tensor, **both)

    def _in_all(self, picks: np.ndarray) -> float:
        """An estimate of the whole model's norm."""
        recorded = self._recorded
        shares = np.array(list(recorded.grid.sizes.values())) / np.bincount(recorded.tensor_of_pick).clip(1)
        return float(np.linalg.norm(recorded.pick_norms(picks) * np.sqrt(shares)))
