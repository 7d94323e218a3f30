"""The check `update`: is it the optimizer's formula for the gradient that it was given, at the right rate?"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep, Picks
from dsrepro.analysis.judge.measurement import SKIPPED_STATE, Measurement, exact, ratios, worst_tensor
from dsrepro.contract import arithmetic
from dsrepro.contract.arithmetic import AGREES_UP_TO, EPS, EPS32, SMALLEST_NORMAL32, eps_of, ratio, update_eps
from dsrepro.contract.grid import FIRST_STEPS
from dsrepro.contract.recording import SCALAR_STATE, TorchOptimizer, unpack
from dsrepro.values.mirrors import Mirror, Updated
from dsrepro.values.recording import Recording

# MERGED: (was torch_optimizers.py) One update of an elementwise optimizer of torch's, made by its own class
# MERGED: on the picked elements.  Such an optimizer treats each element by itself. So the picks of many
# MERGED: tensors, or of a flat shard, can be put into one small tensor, and must then come out as they did
# MERGED: in the run.


def update(
    name: TorchOptimizer, settings: dict[str, Any], state: Picks, gradient: np.ndarray, count: int
) -> Picks:
    """`state` holds `weight` and the moments. `count` is this update's number, from 1."""
    # A recording may be a stranger's, so it can only choose among these classes.
    assert name in get_args(TorchOptimizer)
    scalars = np.array([np.zeros(len(gradient)), *(state[key] for key in SCALAR_STATE if key in state)])
    kinds = np.unique(np.nan_to_num(scalars), axis=1, return_inverse=True)[1].ravel()
    after: Picks = {}
    for kind in np.unique(kinds):
        mask = kinds == kind
        own = {key: picks[mask] for key, picks in state.items()}
        for key, values in _step(name, settings, own, gradient[mask], count).items():
            after.setdefault(key, np.zeros(len(gradient)))[mask] = values
    return after


def _step(name: str, settings: dict[str, Any], state: Picks, gradient: np.ndarray, count: int) -> Picks:
    """It computes in fp32, as the run did, since Rprop goes by the sign of a product that can underflow."""
    # Importing torch takes seconds, which the recordings of Adam and SGD are spared.
    import torch

    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    optimizer_class = getattr(torch.optim, name)
    settings = settings | {"decoupled_weight_decay": settings.get("decoupled", False)}
    accepted = inspect.signature(optimizer_class).parameters
    weight = tensor(state["weight"])
    weight.grad = tensor(gradient)
    moments = {key: tensor(picks[0] if key in SCALAR_STATE else picks) for key, picks in state.items()}
    del moments["weight"]
    try:
        optimizer = optimizer_class([weight], **{key: settings[key] for key in settings if key in accepted})
        if moments:
            optimizer.state[weight] = moments | {"step": tensor(count - 1)}
        optimizer.step()
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        # The class refuses these settings or this state. Nothing is held against a reference that is NaN.
        return {"weight": np.full(len(gradient), np.nan)}
    after = optimizer.state[weight] | {"weight": weight}
    return {key: values.double().numpy() for key, values in after.items() if key != "step"}


# MERGED: (was update.py) The check `update`: is it the optimizer's formula for the gradient that it was
# MERGED: given, at the right rate?


# An optimizer with no formula here may take norms, and the witness carries its state over many steps.
WITHOUT_FORMULA = 128 * EPS32
# Muon's iteration may run in bf16, whatever the run's precision, and then leaves gaps of up to 7%.
ORTHOGONALIZING = 2 * EPS["bf16"]
# Where decay cancels a gradient, one rounding moves that element's update by far more than one, and a sum
# cannot allow for single elements as the picks do.
SHARE_OF_CHANGE = 2.0**-12


class SkipFault(StrEnum):
    NEEDLESS = "needless"
    MOVED_WEIGHTS = "moved weights"
    APPLIED_OVERFLOW = "applied overflow"
    LOST_STATE = "lost state"
    MOVED_STATE = "moved state"


@dataclass(frozen=True)
class NonFiniteStep:
    """What became of the step in which a run's numbers stopped being finite."""

    is_spoilt: bool
    was_skipped: bool
    finite_steps: int
    """The run then went on for so many steps with finite numbers, or this is 0."""


@dataclass(frozen=True)
class Elements:
    """Picks that one update treats alike."""

    mask: np.ndarray
    settings: dict[str, Any]
    lr: float
    count: int
    before: Picks
    gradient: np.ndarray
    after: Picks
    torch_optimizer: TorchOptimizer | None = None
    """This class takes the formula's place."""

    def expected(self, changes: dict[str, Any] | None = None) -> Picks:
        settings = self.settings | (changes or {})
        if self.torch_optimizer:
            settings |= {"lr": self.lr}
            return update(self.torch_optimizer, settings, self.before, self.gradient, self.count)
        return arithmetic.update(settings, self.lr, self.before, self.gradient, self.count)

    def after_one_rounding(self, eps: float) -> Picks:
        """This is expected of inputs that are off by as much as a correct optimizer's may be.

        Where terms cancel, one rounding of the gradient moves the result by far more than one. And a
        moment below fp32's normal range loses its digits, which Adam magnifies by dividing by its eps.
        """
        if self.torch_optimizer:
            return self._after_rounding_each_input(eps)
        underflow = np.full_like(self.gradient, SMALLEST_NORMAL32)
        moments = {key: underflow + self.before.get(key, 0) for key in ("exp_avg", "exp_avg_sq")}
        return replace(self, before=self.before | moments, gradient=self.gradient * (1 + eps)).expected()

    def _after_rounding_each_input(self, eps: float) -> Picks:
        """It is not known which terms cancel in a class, so each input is rounded in turn."""
        rounded = [replace(self, gradient=self.gradient * (1 + eps))]
        for key in self.before.keys() - {"weight"}:
            rounded.append(replace(self, before=self.before | {key: self.before[key] * (1 + eps)}))
        outcomes = [each.expected() for each in rounded]
        return {
            key: values + sum(abs(outcome[key] - values) for outcome in outcomes)
            for key, values in self.expected().items()
        }


class UpdateCheck:
    def __init__(self, run: JoinedRun, mirrors: list[Mirror]) -> None:
        self._run = run
        self._mirrors = [each for each in mirrors if isinstance(each, Updated)]
        self._master_eps = eps_of(run.header["master_type"])
        counts = run.recording.witnessed["counts"] if run.recording.witnessed else {}
        self.counts = np.array([counts.get(name, 0) for name in run.names])
        """This is how often each tensor should have been updated."""
        self._early_steps = run.recording.script["early_steps"] if run.recording.script else 0
        self.resets: dict[int, bool] = {}
        """For each watched step that follows one that was read, this says whether its moments are others."""
        self._moments: Picks = {}
        self._unseen: Picks = {}
        """These are the formula's moments, for those that the engine's optimizer does not show."""

    def with_carried_moments(self, step: JoinedStep, follows: bool) -> JoinedStep:
        """A step starts from what the last one left, so that a moment that was lost or changed shows.

        A script may reset its optimizer on purpose, so a watched one's new state is taken as it is.
        """
        found = {key: picks for key, picks in step.before.picks.items() if key != "weight"}
        is_reset = not all(
            np.array_equal(picks, found.get(key, ()), equal_nan=True) for key, picks in self._moments.items()
        )
        if follows and self._run.is_watched and not step.was_loaded:
            self.resets[step.number] = is_reset
        if not follows or step.was_loaded or (self._run.is_watched and is_reset):
            self._moments = found
            self._early_steps *= not step.was_loaded
            if self._run.is_watched and step.counts is not None:
                self.counts = np.maximum(step.counts - self._early_steps, 0)
        picks = self._unseen | self._moments | {"weight": step.before.picks["weight"]}
        return replace(step, before=replace(step.before, picks=picks))

    def with_applied_learning_rates(self, step: JoinedStep) -> JoinedStep:
        pairs = zip(self._run.group_of[self._run.tensor_of_segment], step.given.learning_rates, strict=True)
        applied = {number: float(lr) for number, lr in pairs if not math.isnan(lr)}
        return replace(
            step, groups=[own | {"lr": applied.get(n, own["lr"])} for n, own in enumerate(step.groups)]
        )

    def advance(self, step: JoinedStep, reached: np.ndarray) -> None:
        """A flat optimizer has one count for all its tensors, so it also counts for those that are frozen."""
        is_paused = np.isin(self._run.names, [name for own in step.details for name in own["paused"]])
        self.counts = self.counts + (reached | (is_paused & was_given(self._run, step)))
        self._moments = {key: picks for key, picks in step.after.picks.items() if key != "weight"}

    def measure(self, step: JoinedStep, reached: np.ndarray) -> list[Measurement]:
        if not step.groups:
            return []
        rows = list(self._learning_rate(step))
        eps = np.array([update_eps(group["settings"]) for group in step.groups])[self._run.group_of]
        eps = np.maximum(eps, self._master_eps)
        if self._run.setup.has_formula or self._run.setup.torch_optimizer:
            expected = self._by_formula(step, reached, is_rounded=False)
            self._unseen = {key: picks for key, picks in expected.items() if key not in step.after.picks}
            of_picks = self._picks(step, expected, self._by_formula(step, reached, is_rounded=True), eps)
            # The rank took the optimizer's own settings, which only the picks show to be the right ones.
            is_formula = not self._mirrors and all(row.units <= AGREES_UP_TO for row in of_picks)
            return [*rows, *of_picks, *(self._sums(step, eps) if is_formula else [])]
        if step.expected and step.expected["after"]:
            expected = {key: unpack(picks) for key, picks in step.expected["after"].items()}
            return [*rows, *self._picks(step, expected, expected, np.maximum(eps, WITHOUT_FORMULA))]
        return rows

    def elements(self, step: JoinedStep, tensors: np.ndarray) -> Iterator[Elements]:
        """These are of the tensors in this mask, before `counts` has been advanced."""
        run = self._run
        active = [each for each in self._mirrors if step.number in each.steps]
        alike: dict[tuple[int, int, tuple[Updated, ...]], list[int]] = {}
        for tensor in np.flatnonzero(tensors).tolist():
            mirrors = tuple(each for each in active if run.names[tensor] in each.names)
            alike.setdefault((run.group_of[tensor], self.counts[tensor], mirrors), []).append(tensor)
        for (number, done, mirrors), members in alike.items():
            group = step.groups[number]
            settings = dict(group["settings"]) if run.setup.torch_optimizer else arithmetic.settings_of(group)
            for mirror in mirrors:
                settings |= mirror.changes
            mask = np.isin(run.tensor_of_pick, members)
            before = {key: picks[mask] for key, picks in step.before.picks.items() if done or key == "weight"}
            after = {key: picks[mask] for key, picks in step.after.picks.items()}
            gradient = step.given.picks[mask]
            count = int(done) + 1
            yield Elements(
                mask, settings, group["lr"], count, before, gradient, after, run.setup.torch_optimizer
            )

    def _by_formula(self, step: JoinedStep, reached: np.ndarray, is_rounded: bool) -> Picks:
        """A tensor that no micro-batch reached stays as it is."""
        before = step.before.picks
        expected = {"weight": before["weight"].copy()}
        for elements in self.elements(step, reached):
            outcome = elements.after_one_rounding(self._master_eps) if is_rounded else elements.expected()
            for key, values in outcome.items():
                if key not in expected:
                    expected[key] = before.get(key, np.zeros_like(before["weight"])).copy()
                expected[key][elements.mask] = values
        return expected

    def _picks(self, step: JoinedStep, expected: Picks, nudged: Picks, eps: np.ndarray) -> list[Measurement]:
        """`nudged` is what is expected after one rounding of the inputs."""
        run = self._run
        norms = run.pick_norms
        rows = []
        for key in sorted(expected.keys() & step.after.picks.keys(), key=lambda key: key == "weight"):
            before = step.before.picks.get(key, np.zeros_like(expected[key]))
            after = step.after.picks[key]
            ours = expected[key].astype(np.float32).astype(float)  # Beyond fp32's range, infinity is right.
            errors = norms(after - expected[key])
            sensitivity = norms(nudged[key] - expected[key]) + SMALLEST_NORMAL32 * norms(np.ones_like(ours))
            if key != "weight":
                units = eps * (norms(ours) + norms(before)) + sensitivity
                rows.append(
                    worst_tensor(step.number, "optimizer state", run.names, errors, units, norms(ours))
                )
                continue
            moved = norms(ours - before)
            units = self._master_eps * norms(before) + eps * moved + sensitivity
            orthogonalized = step.expected and step.expected["orthogonalized"]
            if orthogonalized:
                for name, gap in orthogonalized["gaps"].items():
                    tensor = run.grid.numbers[name]
                    errors[tensor] = gap
                    moved[tensor] = 1
                    units[tensor] = ORTHOGONALIZING + orthogonalized["floors"][name]
            sizes = {"engine": self._in_all(after - before), "reference": self._in_all(ours - before)}
            rows.append(worst_tensor(step.number, "update", run.names, errors, units, moved, **sizes))
        return rows

    def _sums(self, step: JoinedStep, eps: np.ndarray) -> Iterator[Measurement]:
        """Every element counts here, so this sees a wrong update of elements that were not picked."""
        run = self._run
        before, after, change = step.before.totals, step.after.totals, step.given.change
        if before is None or after is None or change is None or not self._decays_as_asked(step):
            return
        errors = np.sqrt(run.segment_sums((after[:, 0] - before[:, 0] - change[:, 0]) ** 2))
        sizes = np.sqrt(run.segment_sums(before[:, 1] ** 2))
        moved = np.sqrt(run.segment_sums(change[:, 1] ** 2))
        units = max(self._master_eps, 4 * EPS32) * sizes + np.maximum(eps, SHARE_OF_CHANGE) * moved
        units += SMALLEST_NORMAL32 / EPS32 * np.sqrt(run.sizes)
        yield worst_tensor(step.number, "sum of the update", run.names, errors, units, moved)

    def _decays_as_asked(self, step: JoinedStep) -> bool:
        """Not every release's kernel shows whether it decouples the decay, and then the rank has guessed."""
        asked = {group["settings"]["decoupled"] for group in step.groups if group["settings"]["weight_decay"]}
        return asked <= {group.get("decoupled") for group in step.details[0]["groups"]}

    def _learning_rate(self, step: JoinedStep) -> Iterator[Measurement]:
        run = self._run
        applied = ~np.isnan(step.given.learning_rates)
        if not applied.any():
            return
        theirs = step.given.learning_rates[applied]
        tensors = run.tensor_of_segment[applied]
        ours = np.array([group["lr"] for group in step.groups])[run.group_of[tensors]]
        worst = int(np.argmax(ratios(abs(theirs - ours), ours)))
        has_several = len(set(ours)) > 1 or len(set(theirs)) > 1
        tensor = run.names[tensors[worst]] if has_several else ""
        yield _rates(step.number, float(theirs[worst]), float(ours[worst]), tensor)

    def _in_all(self, picks: np.ndarray) -> float:
        """This estimates the whole model's norm."""
        shares = self._run.sizes / np.bincount(self._run.tensor_of_pick).clip(1)
        return float(np.linalg.norm(self._run.pick_norms(picks) * np.sqrt(shares)))


def was_given(run: JoinedRun, step: JoinedStep) -> np.ndarray:
    """For each tensor, this says whether the optimizer got a gradient for it, if only of zeros."""
    return run.segment_sums(~np.isnan(step.given.learning_rates)) > 0


def initial(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    """Under zero.Init the second model draws other weights, so only the optimizer's state is judged."""
    if run.recording.witnessed:
        expected = {key: unpack(picks) for key, picks in run.recording.witnessed["initial"].items()}
        if run.header["born_partitioned"] or not expected:
            expected["weight"] = step.before.picks["weight"]
        yield from state_against(run, step.number, "initial", step.before.picks, expected)


def between_steps(run: JoinedRun, step: JoinedStep, last: JoinedStep) -> Measurement:
    rows = [
        _gap(
            run, step.number, "weights between steps", step.before.picks["weight"], last.after.picks["weight"]
        )
    ]
    if step.before.totals is not None and last.after.totals is not None:
        errors = np.sqrt(run.segment_sums((step.before.totals[:, 0] - last.after.totals[:, 0]) ** 2))
        sizes = np.sqrt(run.segment_sums(last.after.totals[:, 1] ** 2))
        rows.append(
            worst_tensor(step.number, "weights between steps", run.names, errors, EPS32 * sizes, sizes)
        )
    return max(rows, key=lambda row: row.units)


def state_against(
    run: JoinedRun, number: int, when: str, state: Picks, expected: Picks
) -> Iterator[Measurement]:
    for key, theirs in state.items():
        quantity = f"{when} weights" if key == "weight" else f"{when} optimizer state"
        yield _gap(run, number, quantity, theirs, expected.get(key, np.zeros_like(theirs)))


def frozen(step: JoinedStep) -> Iterator[Measurement]:
    moved = [name for own in step.details for name in own["moved_frozen"]]
    if moved:
        yield exact(step.number, "frozen weights", True, tensor=moved[0])


def skipped(run: JoinedRun, step: JoinedStep, may_have_overflowed: bool) -> Measurement:
    """This is for a step that was skipped or that overflowed. Only a clear case is judged."""
    before = step.before.picks["weight"]
    is_spoilt = not all(row["has_finite_weights"] for row in step.rows)
    fault = None
    if not may_have_overflowed:
        fault = SkipFault.NEEDLESS
    elif not np.isfinite(before).all():
        pass
    elif step.skipped and not np.array_equal(before, step.after.picks["weight"]):
        fault = SkipFault.MOVED_WEIGHTS
    elif run.setup.recipe.precision == "fp16" and is_spoilt and not step.skipped:
        fault = SkipFault.APPLIED_OVERFLOW
    return exact(step.number, "skipped step", bool(fault), fault=fault)


def state_in_skipped_steps(recording: Recording) -> Iterator[Measurement]:
    """This holds for any optimizer. The state's name stands in the place of a tensor's."""
    firsts: dict[SkipFault, Measurement] = {}
    for number, rows in recording.steps.items():
        for spoilt in (row["spoilt_state"] for row in rows if "spoilt_state" in row):
            fault = SkipFault.MOVED_STATE if spoilt["is_finite"] else SkipFault.LOST_STATE
            firsts.setdefault(fault, exact(number, SKIPPED_STATE, True, fault=fault, tensor=spoilt["name"]))
    # Where both come about, the state that is not finite is what ends the training.
    worst = firsts.get(SkipFault.LOST_STATE) or firsts.get(SkipFault.MOVED_STATE)
    if worst:
        yield worst


def later_learning_rates(run: JoinedRun) -> Iterator[Measurement]:
    """Each line has the first group's rate, so a wrong one is found between the detailed steps too."""
    for number, ours in run.setup.first_rates.items():
        row = run.recording.steps[number][0]
        measured = _rates(number, row["lr"], ours, "")
        if not row["detail"] and not row["skipped"] and measured.units > AGREES_UP_TO:
            yield measured
            return


def slips_of_script(recording: Recording) -> Iterator[Measurement]:
    twice_from = stepped_twice_from(recording)
    if twice_from:
        yield exact(twice_from, "scheduler steps", True)
    for number, rows in recording.steps.items():
        for untrained in (row["script"]["untrained"] for row in rows if row["script"]):
            if untrained:
                quantity = "dropped weights" if untrained["was_handed_over"] else "unheld weights"
                yield exact(number, quantity, True, tensor=untrained["name"])
                return


def stepped_twice_from(recording: Recording) -> int | None:
    """A move now and then may be a scheduler that is restored, or that is also stepped in each epoch."""
    moves = [number for number in recording.steps_with("steps_scheduler") if number > 1]
    if moves == [max(recording.steps)] == [2]:
        return 2
    return next((earlier for earlier, later in pairwise(moves) if later - earlier < FIRST_STEPS), None)


def aftermath(recording: Recording, number: int) -> NonFiniteStep | None:
    """`number` is the first step that is not finite."""
    if number not in recording.steps:
        return None
    rows = recording.steps[number]
    later = [row for each, ranks in recording.steps.items() if each > number for row in ranks]
    goes_on = bool(later) and not any(row["non_finite"] for row in later) and not later[-1]["skipped"]
    return NonFiniteStep(
        is_spoilt=not all(row["has_finite_weights"] for row in rows),
        was_skipped=rows[0]["skipped"],
        finite_steps=max(recording.steps) - number if goes_on else 0,
    )


def _rates(number: int, theirs: float, ours: float, tensor: str) -> Measurement:
    error = ratio(abs(theirs - ours), ours)
    return Measurement(
        number, "learning rate", error / EPS32, error, tensor=tensor, engine=theirs, reference=ours
    )


def _gap(run: JoinedRun, number: int, quantity: str, theirs: np.ndarray, ours: np.ndarray) -> Measurement:
    errors = run.pick_norms(theirs - ours)
    sizes = run.pick_norms(ours)
    return worst_tensor(
        number, quantity, run.names, errors, EPS32 * sizes, sizes, engine=float(np.linalg.norm(theirs))
    )
