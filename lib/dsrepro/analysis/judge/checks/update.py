"""The check `update`: did the optimizer apply its formula to the gradient it was given, at the right rate?

The check starts from the engine's own gradient, right or wrong, so a fault that `gradient.py` finds is not
found again here. An update is not linear, so sketches cannot judge it. It goes by these instead:

    picks    A few dozen single elements of each tensor, read from the master weights, the moments and the
             gradient (`contract/grid.py`). Adam and SGD treat each element by itself, so their formula can
             be worked through on just these.
    totals   One signed sum over all elements of each shard. Each rank takes it of its weights before and
             after the update, and of the change that the formula gives.
    unit     The error that rounding alone can explain. 16 units or more make the verdict `differs`.

In each detailed step, `assessment.py` calls `UpdateCheck.measure`, which takes these steps:

    1. Hold each group's learning rate against the one that was asked for.    "learning rate"
    2. Work out the new weights and moments of the picks.
    3. Hold the engine's picks against those.                                 "optimizer state", "update"
    4. If they agree, hold the totals against each other too.                 "sum of the update"

Step 2 uses the formula in `contract/arithmetic.py` for Adam and SGD, and torch's own class for its other
elementwise optimizers. For the rest, such as LAMB and Muon, it takes the witness's update. `descent.py` is
for updates that none of these can give.

The functions after `UpdateCheck` judge what happens around an update: the state that a step starts from,
steps that are skipped, and a watched script's own slips.
"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple, get_args

import numpy as np

from dsrepro.analysis.judge.joined import SIZE, SUM, JoinedRun, JoinedStep, Picks
from dsrepro.analysis.judge.measurement import SKIPPED_STATE, Measurement, exact, ratios, worst_tensor
from dsrepro.contract import arithmetic
from dsrepro.contract.arithmetic import (
    AGREES_UP_TO,
    EPS,
    EPS32,
    SMALLEST_NORMAL32,
    OptimizerSettings,
    eps_of,
    ratio,
    update_eps,
)
from dsrepro.contract.grid import FIRST_STEPS
from dsrepro.contract.recording import SCALAR_STATE, TorchOptimizer, unpack
from dsrepro.values.mirrors import Mirror, Updated
from dsrepro.values.recording import Recording

# This is the least relative error of an update that only the witness can give. Such an optimizer may take
# norms, and the witness carries its own moments over many steps.
_WITHOUT_FORMULA = 128 * EPS32
# This is the unit for Muon's matrices. Its iteration may run in bf16, whatever the run's precision, and then
# leaves gaps of up to 7%.
MUON_UNIT = 2 * EPS["bf16"]
# This is the least relative error of a total's change. Where decay cancels a gradient, one rounding moves
# that element's update by far more, and a sum cannot allow for single elements as the picks do.
_SHARE_OF_CHANGE = 2.0**-12


class SkipFault(StrEnum):
    """What can be wrong with a step that is skipped for overflow, or that should have been."""

    NEEDLESS = "needless"
    MOVED_WEIGHTS = "moved weights"
    APPLIED_OVERFLOW = "applied overflow"
    LOST_STATE = "lost state"
    """The optimizer's state is no longer finite."""
    MOVED_STATE = "moved state"


@dataclass(frozen=True)
class NonFiniteStep:
    """What became of the step in which a run's numbers stopped being finite."""

    is_spoilt: bool
    """Whether it left weights that are not finite."""
    was_skipped: bool
    finite_steps: int
    """The run then went on for so many steps with finite numbers, or this is 0."""


class _Treatment(NamedTuple):
    """Tensors that are equal in these get the same arithmetic, and so can be worked out together."""

    group: int
    earlier_updates: int
    mirrors: tuple[Updated, ...]


@dataclass(frozen=True)
class Elements:
    """Picks that one update treats alike, with all that goes into that update and what the engine made."""

    mask: np.ndarray
    """This selects them among the whole model's picks."""
    settings: OptimizerSettings
    lr: float
    count: int
    """The number of this update, from 1, which Adam's bias correction goes by."""
    before: Picks
    gradient: np.ndarray
    after: Picks
    torch_optimizer: TorchOptimizer | None = None
    """If there is one, this class takes the formula's place."""

    def expected(self, changes: OptimizerSettings | None = None) -> Picks:
        """Returns the weights and moments that the update should leave, with `changes` to its settings."""
        settings = self.settings | (changes or {})
        if self.torch_optimizer:
            settings |= {"lr": self.lr}
            return step_with_torch_class(
                self.torch_optimizer, settings, self.before, self.gradient, self.count
            )
        return arithmetic.update(settings, self.lr, self.before, self.gradient, self.count)

    def after_one_rounding(self, eps: float) -> Picks:
        """Returns what is expected of inputs that are off by as much as a correct optimizer's may be.

        Where terms cancel, one rounding of the gradient moves the result by far more than one rounding. And
        a moment below fp32's normal range loses its digits, which Adam magnifies by dividing by its eps.
        """
        if self.torch_optimizer:
            return self._after_rounding_each_input(eps)
        underflow = np.full_like(self.gradient, SMALLEST_NORMAL32)
        moments = {key: underflow + self.before.get(key, 0) for key in ("exp_avg", "exp_avg_sq")}
        return replace(self, before=self.before | moments, gradient=self.gradient * (1 + eps)).expected()

    def _after_rounding_each_input(self, eps: float) -> Picks:
        """We do not know which terms cancel in a class, so each input is rounded in turn, and all add up."""
        variants = [replace(self, gradient=self.gradient * (1 + eps))]
        for key in self.before.keys() - {"weight"}:
            variants.append(replace(self, before=self.before | {key: self.before[key] * (1 + eps)}))
        outcomes = [variant.expected() for variant in variants]
        nudged = {}
        for key, values in self.expected().items():
            nudged[key] = values + sum(abs(outcome[key] - values) for outcome in outcomes)
        return nudged


class UpdateCheck:
    """Judges the updates of one run, step after step. With `mirrors`, it expects those faults.

    It counts the updates itself, and carries the moments from each step to the next, so that it does not
    depend on the engine's bookkeeping. For each step, call `with_carried_moments`, `measure` and `advance`.
    """

    def __init__(self, run: JoinedRun, mirrors: list[Mirror]) -> None:
        self._run = run
        self._mirrors = [mirror for mirror in mirrors if isinstance(mirror, Updated)]
        self._master_eps = eps_of(run.header["master_type"])
        initial_counts = run.recording.witnessed["counts"] if run.recording.witnessed else {}
        self.counts = np.array([initial_counts.get(name, 0) for name in run.names])
        """How often each tensor should have been updated so far."""
        self._early_steps = run.recording.script["early_steps"] if run.recording.script else 0
        """Some releases step the optimizer on zero gradients as they start. Those steps should not count."""
        self.resets: dict[int, bool] = {}
        """For each watched step that follows a detailed one, whether the moments were changed in between."""
        self._moments: Picks = {}
        """The moments that the engine's latest update left."""
        self._unseen_moments: Picks = {}
        """The formula's own values, for the moments that the engine's optimizer does not show."""

    def with_carried_moments(self, step: JoinedStep, follows_previous: bool) -> JoinedStep:
        """Has a step start from the moments that the last one left, so that a lost or changed moment shows.

        `follows_previous` says that the step just before was judged too. After a gap or a load there is
        nothing to carry. A script may also reset its optimizer on purpose, so its new state is accepted.
        """
        is_watched = self._run.is_watched
        engine_moments = _moments_in(step.before.picks)
        is_reset = not all(
            np.array_equal(picks, engine_moments.get(key, ()), equal_nan=True)
            for key, picks in self._moments.items()
        )
        if follows_previous and is_watched and not step.was_loaded:
            self.resets[step.number] = is_reset

        if not follows_previous or step.was_loaded or (is_watched and is_reset):
            self._moments = engine_moments
            if step.was_loaded:
                self._early_steps = 0  # The loaded count has replaced the one that held them.
            if is_watched and step.counts is not None:
                self.counts = np.maximum(step.counts - self._early_steps, 0)

        picks = self._unseen_moments | self._moments | {"weight": step.before.picks["weight"]}
        return replace(step, before=replace(step.before, picks=picks))

    def with_applied_learning_rates(self, step: JoinedStep) -> JoinedStep:
        """Has a step expect whatever rates the engine applied, for the mirror `Scheduled.AS_APPLIED`."""
        group_of_segment = self._run.group_of[self._run.tensor_of_segment]
        applied = {}
        for number, lr in zip(group_of_segment, step.given.learning_rates, strict=True):
            if not math.isnan(lr):
                applied[number] = float(lr)
        groups = [
            group | {"lr": applied.get(number, group["lr"])} for number, group in enumerate(step.groups)
        ]
        return replace(step, groups=groups)

    def measure(self, step: JoinedStep, reached: np.ndarray) -> list[Measurement]:
        """Judges one update. `reached` masks the tensors that had a gradient, and so should move."""
        if not step.groups:
            return []  # Nothing says what this update should have been.
        setup = self._run.setup
        rows = list(self._measure_learning_rate(step))

        # For each tensor, `eps` is the relative error of the change that a correct optimizer makes.
        eps_by_group = np.array([update_eps(group["settings"]) for group in step.groups])
        eps = np.maximum(eps_by_group[self._run.group_of], self._master_eps)

        if setup.has_formula or setup.torch_optimizer:
            rows += self._measure_by_formula(step, reached, eps)
        elif step.expected and step.expected["after"]:
            expected = {key: unpack(picks) for key, picks in step.expected["after"].items()}
            rows += self._measure_picks(
                step, expected, nudged=expected, eps=np.maximum(eps, _WITHOUT_FORMULA)
            )
        return rows

    def advance(self, step: JoinedStep, reached: np.ndarray) -> None:
        """Counts an update that was applied, and keeps the moments that it left."""
        # A flat optimizer has one count for all its tensors, so it also counts for those that are frozen.
        frozen_names = [name for detail in step.details for name in detail["paused"]]
        is_frozen = np.isin(self._run.names, frozen_names)
        is_counted = reached | (is_frozen & was_given(self._run, step))
        self.counts = self.counts + is_counted
        self._moments = _moments_in(step.after.picks)

    def elements(self, step: JoinedStep, tensors: np.ndarray) -> Iterator[Elements]:
        """Groups the picks of the masked tensors by how the update treats them. Call it before `advance`."""
        run = self._run
        active_mirrors = [mirror for mirror in self._mirrors if step.number in mirror.steps]
        tensors_by_treatment: dict[_Treatment, list[int]] = {}
        for tensor in np.flatnonzero(tensors).tolist():
            mirrors = tuple(mirror for mirror in active_mirrors if run.names[tensor] in mirror.names)
            treatment = _Treatment(run.group_of[tensor], self.counts[tensor], mirrors)
            tensors_by_treatment.setdefault(treatment, []).append(tensor)

        for treatment, members in tensors_by_treatment.items():
            group = step.groups[treatment.group]
            settings = (
                dict(group["settings"]) if run.setup.torch_optimizer else arithmetic.formula_settings(group)
            )
            for mirror in treatment.mirrors:
                settings |= mirror.changes
            mask = np.isin(run.tensor_of_pick, members)
            # Before its first update a tensor should have no moments, whatever the engine holds for it.
            before = (
                step.before.picks if treatment.earlier_updates else {"weight": step.before.picks["weight"]}
            )
            yield Elements(
                mask=mask,
                settings=settings,
                lr=group["lr"],
                count=int(treatment.earlier_updates) + 1,
                before=_select(before, mask),
                gradient=step.given.picks[mask],
                after=_select(step.after.picks, mask),
                torch_optimizer=run.setup.torch_optimizer,
            )

    def _measure_learning_rate(self, step: JoinedStep) -> Iterator[Measurement]:
        """Step 1: measures the segment whose learning rate is furthest off."""
        run = self._run
        was_applied = ~np.isnan(step.given.learning_rates)
        if not was_applied.any():
            return
        applied = step.given.learning_rates[was_applied]
        tensors = run.tensor_of_segment[was_applied]
        asked = np.array([group["lr"] for group in step.groups])[run.group_of[tensors]]
        worst = int(np.argmax(ratios(abs(applied - asked), asked)))
        # Naming a tensor would mislead if they all have the same rate.
        has_several_rates = len(set(asked)) > 1 or len(set(applied)) > 1
        tensor = run.names[tensors[worst]] if has_several_rates else ""
        yield _compare_rates(step.number, float(applied[worst]), float(asked[worst]), tensor)

    def _measure_by_formula(
        self, step: JoinedStep, reached: np.ndarray, eps: np.ndarray
    ) -> list[Measurement]:
        """Takes steps 2 to 4 for an optimizer whose update can be worked out here."""
        expected = self._apply_formula(step, reached, with_rounded_inputs=False)
        nudged = self._apply_formula(step, reached, with_rounded_inputs=True)
        self._unseen_moments = {key: picks for key, picks in expected.items() if key not in step.after.picks}
        rows = self._measure_picks(step, expected, nudged, eps)
        # The ranks took the totals under the optimizer's own settings. Only the picks can show that those
        # are the right ones.
        if not self._mirrors and all(row.units <= AGREES_UP_TO for row in rows):
            rows += self._measure_totals(step, eps)
        return rows

    def _apply_formula(self, step: JoinedStep, reached: np.ndarray, with_rounded_inputs: bool) -> Picks:
        """Step 2: returns the picks that the update should leave. A tensor with no gradient stays put."""
        before = step.before.picks
        expected = {"weight": before["weight"].copy()}
        for elements in self.elements(step, reached):
            outcome = (
                elements.after_one_rounding(self._master_eps) if with_rounded_inputs else elements.expected()
            )
            for key, values in outcome.items():
                if key not in expected:
                    expected[key] = before.get(key, np.zeros_like(before["weight"])).copy()
                expected[key][elements.mask] = values
        return expected

    def _measure_picks(
        self, step: JoinedStep, expected: Picks, nudged: Picks, eps: np.ndarray
    ) -> list[Measurement]:
        """Step 3: measures each moment, and then the weights. `nudged` is `expected` with rounded inputs."""
        run = self._run
        norms = run.pick_norms
        rows = []
        # A summary quotes the first row that departs, so the order must not be that of a set.
        keys = sorted(expected.keys() & step.after.picks.keys(), key=lambda key: (key == "weight", key))
        for key in keys:
            errors = norms(step.after.picks[key] - expected[key])
            before = step.before.picks.get(key, np.zeros_like(expected[key]))
            # The engine keeps its state in fp32, so beyond that range infinity is the right answer.
            in_fp32 = expected[key].astype(np.float32).astype(float)
            # Every unit allows for what rounding the inputs does to the result, and for underflow.
            underflow = SMALLEST_NORMAL32 * norms(np.ones_like(in_fp32))
            sensitivity = norms(nudged[key] - expected[key]) + underflow
            if key == "weight":
                rows.append(self._measure_weights(step, in_fp32, errors, sensitivity, eps))
            else:
                # A moment is a blend of its old value and the gradient, so both sizes can be rounded.
                sizes = norms(in_fp32)
                units = eps * (sizes + norms(before)) + sensitivity
                rows.append(worst_tensor(step.number, "optimizer state", run.names, errors, units, sizes))
        return rows

    def _measure_weights(
        self,
        step: JoinedStep,
        expected: np.ndarray,
        errors: np.ndarray,
        sensitivity: np.ndarray,
        eps: np.ndarray,
    ) -> Measurement:
        """Measures "update". `expected` is by pick, and the other arrays are by tensor."""
        run = self._run
        before = step.before.picks["weight"]
        moved = run.pick_norms(expected - before)
        # Storing the new weight rounds once at the weight's size. Working out the change rounds at its own.
        units = self._master_eps * run.pick_norms(before) + eps * moved + sensitivity

        # Picks cannot judge Muon's matrices. The witness has compared them whole, as a share of their update.
        orthogonalized = step.orthogonalized
        if orthogonalized:
            for name, gap in orthogonalized["gaps"].items():
                tensor = run.grid.numbers[name]
                errors[tensor] = gap
                moved[tensor] = 1
                units[tensor] = MUON_UNIT + orthogonalized["floors"][name]

        return worst_tensor(
            step.number,
            "update",
            run.names,
            errors,
            units,
            sizes=moved,
            engine=_estimate_whole_norm(run, step.after.picks["weight"] - before),
            reference=_estimate_whole_norm(run, expected - before),
        )

    def _measure_totals(self, step: JoinedStep, eps: np.ndarray) -> Iterator[Measurement]:
        """Step 4: every element counts in a total, so this also sees a wrong update of unpicked ones."""
        run = self._run
        before = step.before.totals
        after = step.after.totals
        change = step.given.change
        if before is None or after is None or change is None or not _totals_decay_as_asked(step):
            return
        errors = run.segment_norms(after[:, SUM] - before[:, SUM] - change[:, SUM])
        sizes = run.segment_norms(before[:, SIZE])
        moved = run.segment_norms(change[:, SIZE])
        # The unit has the same parts as for the picks: the weights' size, the change, and underflow.
        units = max(self._master_eps, 4 * EPS32) * sizes + np.maximum(eps, _SHARE_OF_CHANGE) * moved
        units += SMALLEST_NORMAL32 / EPS32 * np.sqrt(run.sizes)
        yield worst_tensor(step.number, "sum of the update", run.names, errors, units, moved)


def was_given(run: JoinedRun, step: JoinedStep) -> np.ndarray:
    """Returns a mask of the tensors for which the optimizer got a gradient, if only of zeros."""
    return run.segment_sums(~np.isnan(step.given.learning_rates)) > 0


def _moments_in(picks: Picks) -> Picks:
    return {key: values for key, values in picks.items() if key != "weight"}


def _select(picks: Picks, mask: np.ndarray) -> Picks:
    return {key: values[mask] for key, values in picks.items()}


def _totals_decay_as_asked(step: JoinedStep) -> bool:
    """Not every release's kernel shows whether it decouples the decay, and then the rank has guessed."""
    asked = {group["settings"]["decoupled"] for group in step.groups if group["settings"]["weight_decay"]}
    assumed = {group.get("decoupled") for group in step.details[0]["groups"]}
    return asked <= assumed


def _estimate_whole_norm(run: JoinedRun, picks: np.ndarray) -> float:
    elements_per_pick = run.sizes / np.bincount(run.tensor_of_pick).clip(1)
    return float(np.linalg.norm(run.pick_norms(picks) * np.sqrt(elements_per_pick)))


def _compare_rates(step_number: int, applied: float, asked: float, tensor: str = "") -> Measurement:
    error = ratio(abs(applied - asked), asked)
    return Measurement(
        step_number, "learning rate", error / EPS32, error, tensor=tensor, engine=applied, reference=asked
    )


# torch's other elementwise optimizers, such as RMSprop, stand in for a formula.


def step_with_torch_class(
    name: TorchOptimizer, settings: OptimizerSettings, state: Picks, gradient: np.ndarray, count: int
) -> Picks:
    """Returns the picks after one step of the class `name` in torch.optim.

    Such a class treats each element by itself. So the picks of many tensors can be put into one small
    tensor, and must come out as they did in the run. `state` holds `weight` and the moments, and `count` is
    this update's number, from 1.
    """
    # A recording may be a stranger's, so it can only choose among these classes.
    assert name in get_args(TorchOptimizer)
    # NAdam and ASGD keep some state as one number for a whole tensor. Picks can share a tensor only if they
    # agree in those numbers. The row of zeros puts all picks together for the other classes.
    scalars = np.array([np.zeros(len(gradient)), *(state[key] for key in SCALAR_STATE if key in state)])
    _, batch_of_pick = np.unique(np.nan_to_num(scalars), axis=1, return_inverse=True)
    batch_of_pick = batch_of_pick.ravel()

    after: Picks = {}
    for batch in np.unique(batch_of_pick):
        mask = batch_of_pick == batch
        outcome = _step_torch_optimizer(name, settings, _select(state, mask), gradient[mask], count)
        for key, values in outcome.items():
            after.setdefault(key, np.zeros(len(gradient)))[mask] = values
    return after


def _step_torch_optimizer(
    name: str, settings: OptimizerSettings, state: Picks, gradient: np.ndarray, count: int
) -> Picks:
    # Importing torch takes seconds, which the recordings of Adam and SGD are spared.
    import torch

    def tensor(values: Any) -> torch.Tensor:
        # This is fp32, as in the run, since Rprop goes by the sign of a product that can underflow.
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    optimizer_class = getattr(torch.optim, name)
    settings = settings | {"decoupled_weight_decay": settings.get("decoupled", False)}
    accepted = inspect.signature(optimizer_class).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}

    weight = tensor(state["weight"])
    weight.grad = tensor(gradient)
    moments = {
        key: tensor(picks[0] if key in SCALAR_STATE else picks) for key, picks in _moments_in(state).items()
    }
    try:
        optimizer = optimizer_class([weight], **arguments)
        if moments:
            optimizer.state[weight] = moments | {"step": tensor(count - 1)}
        optimizer.step()
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        # The class refuses these settings or this state. Nothing is held against a reference that is NaN.
        return {"weight": np.full(len(gradient), np.nan)}
    after = optimizer.state[weight] | {"weight": weight}
    return {key: values.double().numpy() for key, values in after.items() if key != "step"}


# Outside an update, nothing should change the weights or the optimizer's state.


def initial_state(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    """Measures the state that the first step starts from against the witness's, if there is a witness."""
    if not run.recording.witnessed:
        return
    expected = {key: unpack(picks) for key, picks in run.recording.witnessed["initial"].items()}
    # Under zero.Init the witness draws other weights, so only the optimizer's state is judged.
    if run.header["born_partitioned"] or not expected:
        expected["weight"] = step.before.picks["weight"]
    yield from compare_state(run, step.number, "initial", step.before.picks, expected)


def weights_between_steps(run: JoinedRun, step: JoinedStep, previous: JoinedStep) -> Measurement:
    """Measures whether a step starts from the master weights that the one before left."""
    quantity = "weights between steps"
    rows = [
        _compare_picks(
            run, step.number, quantity, step.before.picks["weight"], previous.after.picks["weight"]
        )
    ]
    if step.before.totals is not None and previous.after.totals is not None:
        errors = run.segment_norms(step.before.totals[:, SUM] - previous.after.totals[:, SUM])
        sizes = run.segment_norms(previous.after.totals[:, SIZE])
        rows.append(worst_tensor(step.number, quantity, run.names, errors, EPS32 * sizes, sizes))
    return max(rows, key=lambda row: row.units)


def frozen_weights(step: JoinedStep) -> Iterator[Measurement]:
    """Reports a frozen weight that some rank saw move."""
    moved = [name for detail in step.details for name in detail["moved_frozen"]]
    if moved:
        yield exact(step.number, "frozen weights", is_wrong=True, tensor=moved[0])


def compare_state(
    run: JoinedRun, step_number: int, when: str, state: Picks, expected: Picks
) -> Iterator[Measurement]:
    """Measures the weights and each moment. `when` is "initial" or "restored", and begins each quantity."""
    for key, picks in state.items():
        quantity = f"{when} weights" if key == "weight" else f"{when} optimizer state"
        yield _compare_picks(run, step_number, quantity, picks, expected.get(key, np.zeros_like(picks)))


def _compare_picks(
    run: JoinedRun, step_number: int, quantity: str, actual: np.ndarray, expected: np.ndarray
) -> Measurement:
    """These values should only have been copied, so a unit is one rounding in fp32."""
    errors = run.pick_norms(actual - expected)
    sizes = run.pick_norms(expected)
    norm = float(np.linalg.norm(actual))
    return worst_tensor(step_number, quantity, run.names, errors, EPS32 * sizes, sizes, engine=norm)


# A step whose gradient overflows in fp16 should be skipped, and should then change nothing.


def skipped_step(run: JoinedRun, step: JoinedStep, may_have_overflowed: bool) -> Measurement:
    """Judges a step that was skipped or that overflowed. Only a clear case counts as a fault."""
    fault = _skip_fault(run, step) if may_have_overflowed else SkipFault.NEEDLESS
    return exact(step.number, "skipped step", is_wrong=bool(fault), fault=fault)


def _skip_fault(run: JoinedRun, step: JoinedStep) -> SkipFault | None:
    before = step.before.picks["weight"]
    if not np.isfinite(before).all():
        return None  # The weights were lost before this step.
    if step.skipped:
        is_unchanged = np.array_equal(before, step.after.picks["weight"])
        return None if is_unchanged else SkipFault.MOVED_WEIGHTS
    # Only in fp16 is an engine expected to look for an overflow.
    has_finite_weights = all(row["has_finite_weights"] for row in step.rows)
    if run.setup.recipe.precision == "fp16" and not has_finite_weights:
        return SkipFault.APPLIED_OVERFLOW
    return None


def state_in_skipped_steps(recording: Recording) -> Iterator[Measurement]:
    """Reports a skipped step that changed any optimizer's state. `tensor` then names that state."""
    first_by_fault: dict[SkipFault, Measurement] = {}
    for number, rows in recording.steps.items():
        for row in rows:
            if "spoilt_state" in row:
                state = row["spoilt_state"]
                fault = SkipFault.MOVED_STATE if state["is_finite"] else SkipFault.LOST_STATE
                measurement = exact(number, SKIPPED_STATE, is_wrong=True, fault=fault, tensor=state["name"])
                first_by_fault.setdefault(fault, measurement)
    # Where both come about, the state that is not finite is what ends the training.
    worst = first_by_fault.get(SkipFault.LOST_STATE) or first_by_fault.get(SkipFault.MOVED_STATE)
    if worst:
        yield worst


def aftermath(recording: Recording, number: int) -> NonFiniteStep | None:
    """Says what came of step `number`, the first that is not finite. It is None if some rank lacks it."""
    if number not in recording.steps:
        return None
    rows = recording.steps[number]
    later_rows = [row for later, ranks in recording.steps.items() if later > number for row in ranks]
    stays_finite = bool(later_rows) and not any(row["non_finite"] for row in later_rows)
    recovers = stays_finite and not later_rows[-1]["skipped"]
    return NonFiniteStep(
        is_spoilt=not all(row["has_finite_weights"] for row in rows),
        was_skipped=rows[0]["skipped"],
        finite_steps=max(recording.steps) - number if recovers else 0,
    )


# The rest is for watched scripts, and goes by what every step records.


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    """Reports a scheduler that is stepped twice, and the first weight with a gradient and no optimizer."""
    twice_from = stepped_twice_from(recording)
    if twice_from:
        yield exact(twice_from, "scheduler steps", is_wrong=True)
    for number, rows in recording.steps.items():
        for row in rows:
            untrained = row["script"]["untrained"] if row["script"] else None
            if untrained:
                quantity = "dropped weights" if untrained["was_handed_over"] else "unheld weights"
                yield exact(number, quantity, is_wrong=True, tensor=untrained["name"])
                return


def stepped_twice_from(recording: Recording) -> int | None:
    """Returns the step from which the script keeps stepping a scheduler that the engine steps too.

    A move now and then may be a scheduler that is restored, or that is also stepped in each epoch. So it
    takes two moves that are close together.
    """
    moves = [number for number in recording.steps_with("steps_scheduler") if number > 1]
    if moves == [max(recording.steps)] == [2]:
        return 2  # A run of two steps can show only one move.
    return next((earlier for earlier, later in pairwise(moves) if later - earlier < FIRST_STEPS), None)


def learning_rates_in_cheap_steps(run: JoinedRun) -> Iterator[Measurement]:
    """Reports the first wrong rate between the detailed steps. Every step records the first group's."""
    for number, asked in run.setup.first_rates.items():
        row = run.recording.steps[number][0]
        measurement = _compare_rates(number, row["lr"], asked)
        if not row["detail"] and not row["skipped"] and measurement.units > AGREES_UP_TO:
            yield measurement
            return
