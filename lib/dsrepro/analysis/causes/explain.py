"""Names the causes of a departure, one after another, and shows each both ways."""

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
from dsrepro.values.finding import Cause, Finding, resemblance
from dsrepro.values.record import Record
from dsrepro.values.run import Run

MOST_CAUSES = 4
# A fit is made on the first step that departs, and must hold on this many more.
STEPS_TO_CONFIRM = 3
Tried = TypeVar("Tried")


def explain(finding: Finding, train: Train) -> Finding:
    """`finding` with the causes that the measurements support. `train` runs the experiments."""
    if finding.verdict != "differs":
        return finding
    ran: list[Record] = []

    def experiment(run: Run) -> Record:
        try:
            ran.append(train(run))
        except BadInput as error:  # A variant that this workload cannot take shows nothing.
            return Record(run, "cannot_test", error=str(error))
        return ran[-1]

    def mirrored(record: Record, suspect: Suspect) -> Record | None:
        again = experiment(record.run.but(reference_hooks=[*record.run.reference_hooks, suspect.mirror]))
        return again if again.finished else None

    start = _shortened(finding.records[0], experiment)
    if not start.finished:
        return finding
    accepted, last = peel(start, lambda record: _suspects(record, experiment), mirrored, assess)
    leaves = frozenset().union(*(each.leaves for each in accepted))
    whole = all(row.units <= AGREES_UP_TO for row in measurements(last) if row.quantity not in leaves)
    causes = [
        _confirmed(each, accepted, start, whole, experiment)
        for each in accepted
        if not departing(last) & each.quantities
    ]
    causes = [*_of_skipped_steps(finding.records[0]), *(causes or _wrong_export(finding))]
    sentences = [cause.sentence for cause in causes]
    if accepted and causes and (rest := departing(last) - leaves):
        sentences.append(f"A difference in the {' and '.join(sorted(rest))} remains unexplained.")
    divergence = finding.divergence
    if divergence and divergence.quantity == "reduced gradient or clipping":
        probe = gradient.unclipped(start, experiment)
        kinds = {cause.kind for cause in causes if cause.quantities == GRADIENT}
        in_gradient = departing(probe) & GRADIENT and kinds != {"clipping"}
        if probe.finished:
            divergence = replace(divergence, quantity="reduced gradient" if in_gradient else "clipping")
    return replace(
        finding,
        cause=" ".join(sentences) or None,
        causes=causes,
        divergence=divergence,
        records=[*finding.records, *ran],
    )


def _of_skipped_steps(record: Record) -> Iterator[Cause]:
    for each in update.skip_suspects(assess(record)):
        link = upstream_link(each.kind, each.tags, record.provenance.get("deepspeed", ""), record.settings)
        yield Cause.seen(each.kind, each.what, f"The cause is that {each.what}.{resemblance(link)}", link)


def _wrong_export(finding: Finding) -> list[Cause]:
    """No reference can repeat an export that holds stray memory, so this cause is only seen."""
    if not finding.has_failed("saving"):
        return []
    record = finding.records[0]
    by = record.run.saved_by
    kind = SaveOutcome.WRONG.value
    link = upstream_link(kind, frozenset([by]), record.provenance.get("deepspeed", ""), record.settings)
    what = f"{by} wrote other values than were trained"
    return [Cause.seen(kind, what, f"{what}.{resemblance(link)}", link)]


def _shortened(record: Record, train: Train) -> Record:
    steps = last_step_to_fit(assess(record))
    if steps >= record.run.steps:
        return record
    resume_at = record.run.resume_at if (record.run.resume_at or steps) < steps else None
    return train(record.run.but(steps=steps, replay=steps, resume_at=resume_at))


def _suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """In causal order. The optimizer is judged on the engine's own gradient, so it has its own suspects."""
    found = departing(record)
    yield from state.suspects(record)
    yield from update.muon_suspects(record)
    if found & GRADIENT:
        yield from gradient.suspects(record, train)
    if "learning rate" in found:
        yield from schedule.suspects(assess(record))
    if found & UPDATE:
        yield from update.optimizer_suspects(assess(record))


def peel(
    start: Tried,
    suspects: Callable[[Tried], Iterator[Suspect]],
    mirrored: Callable[[Tried, Suspect], Tried | None],
    assessed: Callable[[Tried], Assessment],
) -> tuple[list[Suspect], Tried]:
    """Makes the reference do as each suspect says, and looks for the next in what is left.

    What is tried is a run of our own loop, or the assessment of a recording that cannot be run again.
    """
    accepted: list[Suspect] = []

    def next_suspect(tried: Tried) -> tuple[Suspect, Tried] | None:
        """One that removes its difference comes before one that only puts it off."""
        partial = None
        for suspect in suspects(tried):
            if any(suspect.kind == each.kind and suspect.quantities == each.quantities for each in accepted):
                continue
            again = mirrored(tried, suspect)
            if again is None or assessed(again).departing - assessed(tried).departing:
                continue
            before, after = (
                [row.step for row in assessed(each).departures if row.quantity in suspect.quantities]
                for each in (tried, again)
            )
            if not after or suspect.read_back:
                return suspect, again
            if not partial and before and after[0] > before[0]:
                partial = suspect, again
        return partial

    last = start
    while len(accepted) < MOST_CAUSES and (found := next_suspect(last)):
        suspect, last = found
        accepted.append(suspect)
    return accepted, last


def last_step_to_fit(assessment: Assessment) -> int:
    """This is a little after the last quantity has begun to depart."""
    firsts = {row.quantity: row.step for row in reversed(assessment.departures)}
    return max(firsts.values()) + STEPS_TO_CONFIRM


def _confirmed(suspect: Suspect, accepted: list[Suspect], start: Record, whole: bool, train: Train) -> Cause:
    run, remedy = start.run, None
    if whole:
        others = [each.mirror for each in accepted if each is not suspect]
        remedies = dict(suspect.remedies)
        if run.resume_at and all(row.step > run.resume_at for row in departures(start)):
            remedies = state.UNINTERRUPTED | remedies
        isolated = run.but(reference_hooks=[*run.reference_hooks, *others])
        remedy = next(
            (name for name, change in remedies.items() if judge(train(change(isolated))).verdict == "agrees"),
            None,
        )
    engine = "rank 0" if suspect.leaves else "the engine"
    others_too = {1: "", 2: ", with the other cause allowed for"}.get(
        len(accepted), ", with the other causes allowed for"
    )
    if remedy:
        sentence = (
            f"{suspect.what[0].upper()}{suspect.what[1:]}. Shown both ways{others_too}: {remedy} removes the "
            f"difference, and a reference that does the same agrees with {engine} over {run.steps} steps."
        )
    else:
        sentence = (
            f"Consistent with this: {suspect.what}. A reference that does the same matches {engine} in this "
            f"respect over {run.steps} steps{others_too}."
        )
    link = upstream_link(suspect.kind, suspect.tags, start.provenance.get("deepspeed", ""), start.settings)
    sentence += resemblance(link)
    return Cause(
        suspect.kind,
        suspect.what,
        sentence,
        bool(remedy),
        link,
        suspect.quantities,
        suspect.mirror,
        pattern=" ".join(sorted(suspect.tags)),
        remedy=remedy,
    )
