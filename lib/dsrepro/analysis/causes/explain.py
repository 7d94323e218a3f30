"""Which of the suspects really cause a run's difference from plain PyTorch?

`explain` takes a finding of `check` that differs, and a function that trains. It goes in three steps:

1. The run is cut short, a little after the last quantity begins to depart.
2. `peel` makes the reference do what a suspect says that the engine does. This is the suspect's *mirror*.
   If that removes or delays the difference, the suspect is accepted, and the next is sought in what is left.
3. Each accepted suspect's *remedies* are tried on the engine. If one removes the difference, the cause is
   "shown both ways". Otherwise the measurements are only "consistent with" it.

`watching/causes.py` uses `peel` too, on a recording that cannot be run again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from dsrepro.analysis.causes import gradient, schedule, state, update
from dsrepro.analysis.causes.known import upstream_link
from dsrepro.analysis.causes.suspect import Suspect, Train
from dsrepro.analysis.judge.assessment import Assessment, assess, departing, departures, measurements
from dsrepro.analysis.judge.checks.saving import SaveOutcome
from dsrepro.analysis.judge.measurement import GRADIENT, UPDATE
from dsrepro.analysis.judge.verdict import judge
from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.system.errors import BadInput
from dsrepro.values.checks import GRADIENT_OR_CLIPPING, Divergence
from dsrepro.values.finding import Cause, Finding, resemblance
from dsrepro.values.record import Record
from dsrepro.values.run import Run

MOST_CAUSES = 4
# A fit is made on the first step that departs, and must hold on this many more.
STEPS_TO_CONFIRM = 3
Trial = TypeVar("Trial")
"""A run of our own loop, or the assessment of a recording that cannot be run again."""


def explain(finding: Finding, train: Train) -> Finding:
    """Returns `finding` with the causes that the measurements support. `train` runs the experiments."""
    if finding.verdict != "differs":
        return finding
    experiments: list[Record] = []

    def experiment(run: Run) -> Record:
        try:
            record = train(run)
        except BadInput as error:  # A variant that this workload cannot take shows nothing.
            return Record(run, "cannot_test", error=str(error))
        experiments.append(record)
        return record

    def mirrored(record: Record, suspect: Suspect) -> Record | None:
        again = experiment(record.run.but(reference_hooks=[*record.run.reference_hooks, suspect.mirror]))
        return again if again.finished else None

    start = _shortened(finding.records[0], experiment)
    if not start.finished:
        return finding
    accepted, last = peel(start, lambda record: _suspects(record, experiment), mirrored, assess)

    # `last` has every accepted mirror. What they cannot repeat on other ranks is not held against them.
    excused = frozenset().union(*(suspect.leaves for suspect in accepted))
    explains_all = all(row.units <= AGREES_UP_TO for row in measurements(last) if row.quantity not in excused)
    tested = [
        _tested_cause(suspect, accepted, start, explains_all, experiment)
        for suspect in accepted
        if not departing(last) & suspect.quantities
    ]
    causes = [*_skipped_step_causes(finding.records[0]), *(tested or _wrong_export_causes(finding))]
    sentences = [cause.sentence for cause in causes]
    unexplained = departing(last) - excused
    if accepted and causes and unexplained:
        sentences.append(f"A difference in the {' and '.join(sorted(unexplained))} remains unexplained.")

    divergence = _gradient_or_clipping(finding.divergence, causes, start, experiment)
    return replace(
        finding,
        cause=" ".join(sentences) or None,
        causes=causes,
        divergence=divergence,
        records=[*finding.records, *experiments],
    )


def _shortened(record: Record, train: Train) -> Record:
    """Runs it again with only the steps that a fit needs, since every experiment repeats them."""
    steps = last_step_to_fit(assess(record))
    if steps >= record.run.steps:
        return record
    resume_at = record.run.resume_at
    if not resume_at or resume_at >= steps:
        resume_at = None
    return train(record.run.but(steps=steps, replay=steps, resume_at=resume_at))


def last_step_to_fit(assessment: Assessment) -> int:
    """Returns a step a little after the last quantity has begun to depart."""
    first_steps = {row.quantity: row.step for row in reversed(assessment.departures)}
    return max(first_steps.values()) + STEPS_TO_CONFIRM


def _suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """Yields suspects in causal order, and lazily, as some of them cost a run."""
    quantities = departing(record)
    yield from state.suspects(record)
    yield from update.muon_suspects(record)
    if quantities & GRADIENT:
        yield from gradient.suspects(record, train)
    if "learning rate" in quantities:
        yield from schedule.suspects(assess(record))
    # The optimizer is judged on the engine's own gradient, so a wrong gradient does not account for this.
    if quantities & UPDATE:
        yield from update.optimizer_suspects(assess(record))


def peel(
    start: Trial,
    suspects: Callable[[Trial], Iterator[Suspect]],
    mirrored: Callable[[Trial, Suspect], Trial | None],
    assessed: Callable[[Trial], Assessment],
) -> tuple[list[Suspect], Trial]:
    """Makes the reference do as each suspect says, and looks for the next in what is left.

    Returns the suspects that were accepted, and the trial that has all their mirrors.
    """
    accepted: list[Suspect] = []

    def departing_steps(trial: Trial, suspect: Suspect) -> list[int]:
        return [row.step for row in assessed(trial).departures if row.quantity in suspect.quantities]

    def next_suspect(trial: Trial) -> tuple[Suspect, Trial] | None:
        """Prefers a suspect that removes its difference to one that only puts it off."""
        delaying = None
        for suspect in suspects(trial):
            if any(
                suspect.kind == other.kind and suspect.quantities == other.quantities for other in accepted
            ):
                continue
            again = mirrored(trial, suspect)
            # A mirror that makes another quantity depart is not what the engine does.
            if again is None or assessed(again).departing - assessed(trial).departing:
                continue
            steps_before = departing_steps(trial, suspect)
            steps_after = departing_steps(again, suspect)
            if not steps_after or suspect.read_back:
                return suspect, again
            if not delaying and steps_before and steps_after[0] > steps_before[0]:
                delaying = suspect, again
        return delaying

    last = start
    while len(accepted) < MOST_CAUSES:
        chosen = next_suspect(last)
        if not chosen:
            break
        suspect, last = chosen
        accepted.append(suspect)
    return accepted, last


def _tested_cause(
    suspect: Suspect, accepted: list[Suspect], start: Record, explains_all: bool, train: Train
) -> Cause:
    """Turns an accepted suspect into a cause. No remedy is tried while a difference is unexplained."""
    remedy = _working_remedy(suspect, accepted, start, train) if explains_all else None
    link = _link(suspect.kind, suspect.tags, start)
    sentence = _evidence_sentence(suspect, remedy, len(accepted), start.run.steps) + resemblance(link)
    return Cause(
        suspect.kind,
        suspect.what,
        sentence,
        shown_both_ways=bool(remedy),
        upstream=link,
        quantities=suspect.quantities,
        mirror=suspect.mirror,
        pattern=" ".join(sorted(suspect.tags)),
        remedy=remedy,
    )


def _working_remedy(suspect: Suspect, accepted: list[Suspect], start: Record, train: Train) -> str | None:
    """Names the first remedy with which the run agrees, when only the other causes are mirrored."""
    run = start.run
    remedies = dict(suspect.remedies)
    # A difference that begins only after resuming may go with the resuming, so that is tried first.
    if run.resume_at and all(row.step > run.resume_at for row in departures(start)):
        remedies = state.UNINTERRUPTED | remedies
    other_mirrors = [other.mirror for other in accepted if other is not suspect]
    isolated = run.but(reference_hooks=[*run.reference_hooks, *other_mirrors])
    for name, change in remedies.items():
        if judge(train(change(isolated))).verdict == "agrees":
            return name
    return None


def _evidence_sentence(suspect: Suspect, remedy: str | None, accepted_count: int, steps: int) -> str:
    engine = "rank 0" if suspect.leaves else "the engine"
    if accepted_count == 1:
        others_too = ""
    elif accepted_count == 2:
        others_too = ", with the other cause allowed for"
    else:
        others_too = ", with the other causes allowed for"
    if remedy:
        return (
            f"{suspect.what[0].upper()}{suspect.what[1:]}. Shown both ways{others_too}: {remedy} removes the "
            f"difference, and a reference that does the same agrees with {engine} over {steps} steps."
        )
    return (
        f"Consistent with this: {suspect.what}. A reference that does the same matches {engine} in this "
        f"respect over {steps} steps{others_too}."
    )


def _skipped_step_causes(record: Record) -> Iterator[Cause]:
    for suspect in update.skip_suspects(assess(record)):
        link = _link(suspect.kind, suspect.tags, record)
        yield Cause.seen(
            suspect.kind, suspect.what, f"The cause is that {suspect.what}.{resemblance(link)}", link
        )


def _wrong_export_causes(finding: Finding) -> list[Cause]:
    """No reference can repeat an export that holds stray memory, so this cause is only seen."""
    if not finding.has_failed("saving"):
        return []
    record = finding.records[0]
    exporter = record.run.saved_by
    kind = SaveOutcome.WRONG.value
    link = _link(kind, frozenset([exporter]), record)
    what = f"{exporter} wrote other values than were trained"
    return [Cause.seen(kind, what, f"{what}.{resemblance(link)}", link)]


def _gradient_or_clipping(
    divergence: Divergence | None, causes: list[Cause], start: Record, train: Train
) -> Divergence | None:
    """The judge sees the gradient only after clipping. A run without clipping tells which is wrong."""
    if not divergence or divergence.quantity != GRADIENT_OR_CLIPPING:
        return divergence
    unclipped = gradient.unclipped(start, train)
    kinds = {cause.kind for cause in causes if cause.quantities == GRADIENT}
    # An engine that clips unasked still departs without clipping.
    is_in_gradient = departing(unclipped) & GRADIENT and kinds != {"clipping"}
    if not unclipped.finished:
        return divergence
    return replace(divergence, quantity="reduced gradient" if is_in_gradient else "clipping")


def _link(kind: str, tags: frozenset[str], record: Record) -> str | None:
    return upstream_link(kind, tags, record.provenance.get("deepspeed", ""), record.settings)
