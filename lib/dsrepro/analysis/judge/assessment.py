"""Which checks run on a recording, in which order, and what did they measure?

    Recording -> JoinedRun -> assess_run -> Assessment -> verdict.py

`_StepJudge.judge` runs the checks on each step that was recorded in detail, in the order in which things
happen in a training step. `_judge_whole_run` adds those that look at all of a watched script's steps
together. Each check gives `Measurement`s. One that is 16 units of rounding or more off is a *departure*, and
`verdict.py` makes a `differs` of that.

The analysis of causes calls this again with *mirrors* (`values/mirrors.py`), which tell the checks to expect
a suspected fault. If the departures then vanish, that fault accounts for them.
"""

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from dsrepro.analysis.judge.checks import data, descent, forward, gradient, loading, replicas, update
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.measurement import GRADIENT, STAGES, UPDATE, Measurement
from dsrepro.contract.arithmetic import DIFFERS_FROM
from dsrepro.values.mirrors import Mirror, Resumed, Scheduled
from dsrepro.values.record import Record
from dsrepro.values.recording import Recording

# If the forward passes differ in their last bits, one ReLU on the edge can move a gradient this much.
_ONE_FLIP = 0.02
# The picks of so many wrong updates are kept, for fitting a cause.
_MOST_WRONG_UPDATES = 4
_CAUSAL_RANK = {quantity: place for place, quantity in enumerate(STAGES)}


@dataclass(frozen=True)
class WrongGradient:
    """A step whose gradient departs, with all that is needed to fit a cause to it."""

    step: JoinedStep
    expected: gradient.ExpectedGradient
    previous: np.ndarray
    """The sketch of what the optimizer was given in the step before."""


@dataclass(frozen=True)
class WrongUpdate:
    """The tensors whose update departs in one step."""

    elements: list[update.Elements]
    """The picks of those that had a gradient."""
    unreached: list[str]
    """The names of those that no backward pass reached."""


@dataclass(eq=False)
class Assessment:
    """All that the checks measured in one run. It holds no verdict yet."""

    rows: list[Measurement] = field(default_factory=list)
    """They are ordered by step, and within a step so that causes come before their effects."""
    names: list[str] = field(default_factory=list)
    """The trained tensors, in the order of each row's `by_tensor`."""
    alike: dict[int, dict[str, bool]] = field(default_factory=dict)
    """By step, this says of each thing that several ranks hold whether they have the same bits."""
    whole_steps: list[int] = field(default_factory=list)
    """The steps in which every element of each rank's weights was read."""
    run: JoinedRun | None = None
    """This is None if the run did not finish, or was stored without a recording."""
    mirrors: list[Mirror] = field(default_factory=list)
    wrong_gradient: WrongGradient | None = None
    """The first step with a wrong gradient."""
    wrong_updates: list[WrongUpdate] = field(default_factory=list)
    """The first few steps with a wrong update."""
    resets: dict[int, bool] = field(default_factory=dict)
    """By step of a watched script, this says whether the optimizer's state was changed just before it."""

    @cached_property
    def departures(self) -> list[Measurement]:
        """The measurements that rounding cannot explain. The first is where the run begins to go wrong."""
        return [row for row in self.rows if row.units >= DIFFERS_FROM and not may_be_a_flip(row)]

    @property
    def departing(self) -> set[str]:
        """The quantities that depart in any step."""
        return {row.quantity for row in self.departures}

    @property
    def joined(self) -> JoinedRun:
        """The same as `run`, for callers that know that there was a recording."""
        assert self.run
        return self.run

    def steps_of(self, *quantities: str) -> list[int]:
        """Returns the steps in which any of these quantities was measured."""
        return sorted({row.step for row in self.rows if row.quantity in quantities})


def assess_run(run: JoinedRun, mirrors: list[Mirror], last_step: float = np.inf) -> Assessment:
    """Runs the checks up to `last_step`. With `mirrors`, they expect those faults of the engine."""
    assessment = Assessment(names=run.names, run=run, mirrors=mirrors)
    # A skipped step must leave the optimizer alone under any settings, so this is judged even if nothing
    # else can be.
    assessment.rows += [row for row in update.state_in_skipped_steps(run.recording) if row.step <= last_step]
    if run.setup.unjudgeable or not run.is_whole:
        return assessment

    # A run that stops being finite is judged like any other, so numpy need not warn of it.
    with np.errstate(all="ignore"):
        step_judge = _StepJudge(assessment)
        for step in run.steps():
            if step.number > last_step:
                break
            step_judge.judge(step)
        # Every step of our own loop is detailed, so there is nothing between them to look at.
        if run.is_watched:
            assessment.rows += [row for row in _judge_whole_run(run, mirrors) if row.step <= last_step]
    assessment.rows.sort(key=_causal_order)
    return assessment


class _StepJudge:
    """Judges the detailed steps one after another, and carries over what each needs of the one before."""

    def __init__(self, assessment: Assessment) -> None:
        self._assessment = assessment
        self._run = assessment.joined
        self._mirrors = assessment.mirrors
        self._gradients = gradient.GradientCheck(self._run, self._mirrors)
        self._updates = update.UpdateCheck(self._run, self._mirrors)
        assessment.resets = self._updates.resets  # The check fills this in as it goes.
        self._first_step: JoinedStep | None = None
        self._latest_step: JoinedStep | None = None

    def judge(self, step: JoinedStep) -> None:
        """Runs every check on one step, and adds their measurements to the assessment."""
        run = self._run
        rows = self._assessment.rows
        previous = self._step_just_before(step)
        self._first_step = self._first_step or step

        # 1. The state that the step begins with.
        rows += self._judge_starting_state(step, previous)
        if Scheduled.AS_APPLIED in self._mirrors:
            step = self._updates.with_applied_learning_rates(step)
        step = self._updates.with_carried_moments(step, follows_previous=previous is not None)

        # 2. The batch and the forward pass.
        rows += data.in_step(step)
        rows += forward.against_witness(run, step)

        # 3. The gradient and the update. If there was no update to judge, the question is whether skipping
        #    it was right.
        reached = self._tensors_with_gradient(step)
        overflows = self._gradients.overflows(step)
        if step.skipped or overflows:
            may_have_overflowed = overflows or self._gradients.could_overflow(step)
            rows.append(update.skipped_step(run, step, may_have_overflowed))
        else:
            rows += self._judge_gradient(step)
            rows += self._judge_update(step, reached)
            rows += forward.model_weights(run, step.number, step.after)

        # 4. The state that the step leaves.
        rows += update.frozen_weights(step)
        rows += replicas.in_step(run, step)

        self._finish(step, reached)

    def _step_just_before(self, step: JoinedStep) -> JoinedStep | None:
        """A long run is detailed only here and there, so the latest step that was judged may be far back."""
        latest = self._latest_step
        return latest if latest and latest.number == step.number - 1 else None

    def _judge_starting_state(self, step: JoinedStep, previous: JoinedStep | None) -> list[Measurement]:
        run = self._run
        rows: list[Measurement] = []
        if step.number == 1:
            rows += update.initial_state(run, step)
        if previous and not step.was_loaded:
            rows.append(update.weights_between_steps(run, step, previous))

        if run.is_watched:
            # What a script has loaded is taken as it is here. `analysis/watching` judges its loads.
            if run.header["engine"] == "deepspeed":
                rows += forward.weights_unlike_masters(run, step, None if step.was_loaded else previous)
        elif previous and self._first_step and step.was_loaded:
            rows += loading.restored_state(run, step, previous, self._first_step, self._mirrors)
            if Resumed.LOSES_MOMENTS_AND_COUNT in self._mirrors:
                self._updates.counts[:] = 0
        return rows

    def _tensors_with_gradient(self, step: JoinedStep) -> np.ndarray:
        """Returns a mask of the tensors that the optimizer should update."""
        run = self._run
        reached = self._gradients.terms(step).reached
        if run.is_watched and run.header["engine"] != "deepspeed":
            # In plain PyTorch, a script decides whether an unused weight has a gradient of zero or none.
            return reached | update.was_given(run, step)
        return reached

    def _judge_gradient(self, step: JoinedStep) -> list[Measurement]:
        expected = self._gradients.expected(step)
        rows = self._gradients.measure(step, expected)
        if not self._assessment.wrong_gradient and any(row.units >= DIFFERS_FROM for row in rows):
            self._assessment.wrong_gradient = WrongGradient(step, expected, self._gradients.previous)
        self._gradients.remember(step, expected)
        return rows

    def _judge_update(self, step: JoinedStep, reached: np.ndarray) -> list[Measurement]:
        rows = self._updates.measure(step, reached)
        units = [row.by_tensor for row in rows if row.quantity in UPDATE and row.by_tensor]
        departs = np.max(units, axis=0) >= DIFFERS_FROM if units else np.zeros_like(reached)
        wrong_updates = self._assessment.wrong_updates
        if departs.any() and len(wrong_updates) < _MOST_WRONG_UPDATES:
            elements = list(self._updates.elements(step, departs & reached))
            unreached = [self._run.names[tensor] for tensor in np.flatnonzero(departs & ~reached)]
            wrong_updates.append(WrongUpdate(elements, unreached))
        return rows

    def _finish(self, step: JoinedStep, reached: np.ndarray) -> None:
        """Notes what the next step and the wording of the verdict need to know of this step."""
        if not step.skipped:
            self._updates.advance(step, reached)
        self._assessment.alike[step.number] = replicas.bitwise_agreement(self._run, step)
        if all(state["model_totals"] for state in step.after.ranks):
            self._assessment.whole_steps.append(step.number)
        self._latest_step = step


def _judge_whole_run(run: JoinedRun, mirrors: list[Mirror]) -> list[Measurement]:
    """Runs the checks that go by what even a cheap step records, or by several steps together."""
    rows: list[Measurement] = []
    rows += data.over_the_run(run.recording)
    rows += forward.over_the_run(run.recording)
    rows += gradient.over_the_run(run.recording)
    rows += update.over_the_run(run.recording)
    if run.setup.is_fitted:
        rows += descent.over_the_run(run)
    if Scheduled.AS_APPLIED not in mirrors:
        rows += update.learning_rates_in_cheap_steps(run)
    rows += replicas.over_the_run(run)
    return rows


def may_be_a_flip(row: Measurement) -> bool:
    """Whether a gradient's error could come from one ReLU that fell the other way in the witness."""
    return row.quantity in GRADIENT and not row.same_forward and row.relative < _ONE_FLIP


def _causal_order(row: Measurement) -> tuple[int, int]:
    return row.step, _CAUSAL_RANK[row.quantity]


# The rest is for runs of our own loop, which come as a `Record`. Many callers ask about the same record.
_assessments: WeakKeyDictionary[Record, Assessment] = WeakKeyDictionary()


def assess(record: Record) -> Assessment:
    """Assesses a run of our own loop, once. Its mirrors are among its reference hooks."""
    if record not in _assessments:
        _assessments[record] = _assess_record(record)
    return _assessments[record]


def measurements(record: Record) -> list[Measurement]:
    """Returns all that the checks measured in a run of our own loop."""
    return assess(record).rows


def departures(record: Record) -> list[Measurement]:
    """Returns the measurements that rounding cannot explain, with the earliest first."""
    return assess(record).departures


def departing(record: Record) -> set[str]:
    """Returns the quantities that depart in any step."""
    return assess(record).departing


def _assess_record(record: Record) -> Assessment:
    if not record.finished or not record.job:
        return Assessment()
    stored = record.raw[0]
    if "recording" in stored:
        mirrors = [hook for hook in record.run.reference_hooks if isinstance(hook, Mirror)]
        return assess_run(JoinedRun(Recording.of_loop(record.raw)), mirrors)

    # The oldest stored runs have no recording. They hold measurements that were made in the ranks.
    rows = sorted((Measurement(**row) for row in stored["replay"]), key=_causal_order)
    alike = {row["step"]: row["alike"] for row in stored.get("replicas", [])}
    return Assessment(rows=rows, names=stored.get("tensors", []), alike=alike)
