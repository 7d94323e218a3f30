"""Takes a recording through the checks, step by step, and gathers what they measure."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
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
ONE_FLIP = 0.02
MOST_WRONG_UPDATES = 4
_ORDER = {quantity: place for place, quantity in enumerate(STAGES)}


@dataclass(frozen=True)
class WrongGradient:
    step: JoinedStep
    expected: gradient.Sum
    previous: np.ndarray
    """The sketch of what the optimizer was given in the step before."""


@dataclass(frozen=True)
class WrongUpdate:
    elements: list[update.Elements]
    """These are of the tensors that depart and had a gradient."""
    unreached: list[str]
    """These are the others that depart."""


@dataclass(eq=False)
class Assessment:
    rows: list[Measurement] = field(default_factory=list)
    """These are by step, and within a step in the order in which each quantity affects the next."""
    names: list[str] = field(default_factory=list)
    alike: dict[int, dict[str, bool]] = field(default_factory=dict)
    """By step, this says which of the things that several ranks hold are alike."""
    whole_steps: list[int] = field(default_factory=list)
    """In these, every element of each rank's weights was read."""
    run: JoinedRun | None = None
    mirrors: list[Mirror] = field(default_factory=list)
    wrong_gradient: WrongGradient | None = None
    """This is the first, from which causes are fitted."""
    wrong_updates: list[WrongUpdate] = field(default_factory=list)
    resets: dict[int, bool] = field(default_factory=dict)
    """By step of a watched script, this says whether the optimizer's state was changed just before it."""

    @cached_property
    def departures(self) -> list[Measurement]:
        return [row for row in self.rows if row.units >= DIFFERS_FROM and not may_be_a_flip(row)]

    @property
    def departing(self) -> set[str]:
        return {row.quantity for row in self.departures}

    @property
    def joined(self) -> JoinedRun:
        """This is for callers that know that there was a recording."""
        assert self.run
        return self.run

    def steps_of(self, *quantities: str) -> list[int]:
        return sorted({row.step for row in self.rows if row.quantity in quantities})


def assess_run(run: JoinedRun, mirrors: list[Mirror], last_step: float = np.inf) -> Assessment:
    """With `mirrors`, the checks expect those faults of the engine."""
    assessment = Assessment(names=run.names, run=run, mirrors=mirrors)
    assessment.rows += [row for row in update.state_in_skipped_steps(run.recording) if row.step <= last_step]
    if run.setup.beyond or not run.is_whole:
        return assessment
    # A run that stops being finite is judged like any other.
    with np.errstate(all="ignore"):
        walk = _Walk(assessment)
        for step in takewhile(lambda step: step.number <= last_step, run.steps()):
            walk.take(step)
        assessment.rows += [row for row in _over_the_run(run, mirrors) if row.step <= last_step]
    assessment.rows.sort(key=lambda row: (row.step, _ORDER[row.quantity]))
    return assessment


_assessed: WeakKeyDictionary[Record, Assessment] = WeakKeyDictionary()


def assess(record: Record) -> Assessment:
    """This is for a run of our own loop, whose mirrors are among its reference hooks."""
    if record not in _assessed:
        _assessed[record] = _assess(record)
    return _assessed[record]


def measurements(record: Record) -> list[Measurement]:
    return assess(record).rows


def departures(record: Record) -> list[Measurement]:
    return assess(record).departures


def departing(record: Record) -> set[str]:
    return assess(record).departing


def may_be_a_flip(row: Measurement) -> bool:
    return row.quantity in GRADIENT and not row.same_forward and row.relative < ONE_FLIP


def _assess(record: Record) -> Assessment:
    if not record.finished or not record.job:
        return Assessment()
    stored = record.raw[0]
    if "recording" in stored:
        mirrors = [each for each in record.run.reference_hooks if isinstance(each, Mirror)]
        return assess_run(JoinedRun(Recording.of_loop(record.raw)), mirrors)
    # The first stored runs hold measurements that were made in the ranks.
    rows = sorted(
        (Measurement(**row) for row in stored["replay"]), key=lambda row: (row.step, _ORDER[row.quantity])
    )
    alike = {row["step"]: row["alike"] for row in stored.get("replicas", [])}
    return Assessment(rows, stored.get("tensors", []), alike)


def _over_the_run(run: JoinedRun, mirrors: list[Mirror]) -> list[Measurement]:
    """These go by what every line holds, or by several steps together."""
    if not run.is_watched:
        return []  # Every step of our own loop is detailed.
    return [
        *data.over_the_run(run.recording),
        *forward.over_the_run(run.recording),
        *gradient.boundaries(run.recording),
        *gradient.scaling_by_hooks(run.recording),
        *update.slips_of_script(run.recording),
        *(descent.over_the_run(run) if run.setup.is_fitted else []),
        *([] if Scheduled.AS_APPLIED in mirrors else update.later_learning_rates(run)),
        *replicas.over_the_run(run),
    ]


class _Walk:
    def __init__(self, assessment: Assessment) -> None:
        self._assessment = assessment
        self._run = assessment.joined
        self._gradients = gradient.GradientCheck(self._run, assessment.mirrors)
        self._updates = update.UpdateCheck(self._run, assessment.mirrors)
        assessment.resets = self._updates.resets
        self._first: JoinedStep | None = None
        self._last: JoinedStep | None = None

    def take(self, step: JoinedStep) -> None:
        run = self._run
        rows = self._assessment.rows
        last = self._last if self._last and self._last.number == step.number - 1 else None
        self._first = self._first or step
        rows += self._start(step, last)
        if Scheduled.AS_APPLIED in self._assessment.mirrors:
            step = self._updates.with_applied_learning_rates(step)
        step = self._updates.with_carried_moments(step, follows=last is not None)
        rows += data.in_step(step)
        rows += forward.against_witness(run, step)

        reached = self._gradients.terms(step).reached
        if run.is_watched and run.header["engine"] != "deepspeed":
            # In plain PyTorch, a script decides whether an unused weight has a gradient of zero or none.
            reached = reached | update.was_given(run, step)
        overflows = self._gradients.overflows(step)
        if step.skipped or overflows:
            rows.append(update.skipped(run, step, overflows or self._gradients.could_overflow(step)))
        else:
            rows += self._gradient(step)
            rows += self._update(step, reached)
            rows += forward.model_weights(run, step.number, step.after)
        rows += update.frozen(step)
        rows += replicas.in_step(run, step)
        if not step.skipped:
            self._updates.advance(step, reached)
        self._assessment.alike[step.number] = replicas.alike(run, step)
        if all(own["model_totals"] for own in step.after.ranks):
            self._assessment.whole_steps.append(step.number)
        self._last = step

    def _start(self, step: JoinedStep, last: JoinedStep | None) -> list[Measurement]:
        """This judges the state that a step begins with. What a watched script loaded is taken as it is."""
        run = self._run
        mirrors = self._assessment.mirrors
        rows = list(update.initial(run, step)) if step.number == 1 else []
        if last and not step.was_loaded:
            rows.append(update.between_steps(run, step, last))
        if run.is_watched:
            if run.header["engine"] == "deepspeed":
                rows += forward.set_behind_masters(run, step, None if step.was_loaded else last)
        elif last and self._first and step.was_loaded:
            rows += loading.restored(run, step, last, self._first, mirrors)
            if Resumed.LOSES_MOMENTS_AND_COUNT in mirrors:
                self._updates.counts[:] = 0
        return rows

    def _gradient(self, step: JoinedStep) -> list[Measurement]:
        expected = self._gradients.expected(step)
        rows = self._gradients.measure(step, expected)
        if not self._assessment.wrong_gradient and any(row.units >= DIFFERS_FROM for row in rows):
            self._assessment.wrong_gradient = WrongGradient(step, expected, self._gradients.previous)
        self._gradients.remember(step, expected)
        return rows

    def _update(self, step: JoinedStep, reached: np.ndarray) -> list[Measurement]:
        rows = self._updates.measure(step, reached)
        units = [row.by_tensor for row in rows if row.quantity in UPDATE and row.by_tensor]
        departs = np.max(units, axis=0) >= DIFFERS_FROM if units else np.zeros_like(reached)
        wrong = self._assessment.wrong_updates
        if departs.any() and len(wrong) < MOST_WRONG_UPDATES:
            unreached = [self._run.names[tensor] for tensor in np.flatnonzero(departs & ~reached)]
            wrong.append(WrongUpdate(list(self._updates.elements(step, departs & reached)), unreached))
        return rows
