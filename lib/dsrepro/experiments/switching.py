"""Checks runs, and judges a setting that should change nothing by switching it off."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from dsrepro.analysis.difference import finding
from dsrepro.analysis.difference.comparison import (
    Quantity,
    RunDifference,
    Stop,
    compare,
    numbers_match,
    precision_of,
)
from dsrepro.analysis.difference.finding import (
    DifferenceFinding,
    between_releases,
    carried_over,
    left_open,
    with_the_parting,
)
from dsrepro.analysis.judge.verdict import with_checks
from dsrepro.analysis.judge.wording import not_checked
from dsrepro.analysis.origin import error_of
from dsrepro.config.keys import Switch, autocast_precision, switches_in
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.arithmetic import AGREES_UP_TO, EPS, TORCH_NAMES
from dsrepro.experiments.replaying import findings_of, replayed
from dsrepro.experiments.runs import Name, attempt, train, train_separately
from dsrepro.experiments.streams import with_races
from dsrepro.system.wording import joined_by_and
from dsrepro.values.checks import Check
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.worker.hooks import nudging_weights, under_autocast

# MERGED: (was differences.py) Makes the runs that hold two set-ups, or two releases, against each other.


NUDGED_RUNS = 3
# Each release's update is replayed, and may rightly follow another default, such as that for clipping.
_OF_RELEASES = (Quantity.LOSS, Quantity.NORM)


def fingerprinted(run: Run) -> Run:
    return run.but(replay=0, fingerprints=True)


def compared(own: Record, other: Record, quantities: Sequence[Quantity]) -> RunDifference:
    """Both have fingerprints. Where one rounding does not cover the gaps, what it does is measured."""
    plain = compare(own, other, quantities)
    has_drifted = plain.stop is Stop.OTHER_WEIGHTS and plain.steps and Quantity.WEIGHTS in quantities
    if not (plain.doubt or has_drifted):
        return plain
    eps = EPS[precision_of(own)]
    hooks = [nudging_weights(eps, seed) for seed in range(NUDGED_RUNS)]
    nudged = train_separately({hook: other.run.but(hooks=[hook, *other.run.hooks]) for hook in hooks})
    return compare(own, other, quantities, [record for record in nudged.values() if record.finished])


def releases_compared(own: Record, other: Record) -> RunDifference | None:
    """Both are of one run, and have finished. It is None if their numbers match, or cannot be followed up."""
    if numbers_match(own, other):
        return None
    ours, theirs = (attempt(fingerprinted(record.run)) for record in (own, other))
    if not (ours.finished and theirs.finished):
        return None
    return compared(ours, theirs, _OF_RELEASES)


def said_of_releases(own: Record, other: Record, comparison: RunDifference | None) -> str:
    """`comparison` is what `releases_compared` gave for them."""
    if comparison:
        return between_releases(comparison)
    if numbers_match(own, other):
        return f"The releases' own losses and gradient norms match within {precision_of(own)}'s rounding."
    return "The releases' own numbers could not be compared."


# MERGED: (was switching.py) Checks runs, and judges a setting that should change nothing by switching it
# MERGED: off.


_SIDES = ("with it on", "with it off")


def switches_of(run: Run) -> list[Switch]:
    return switches_in(run.full_config()) if run.abilities.deepspeed else []


def checked(runs: Mapping[Name, Run], causes: bool) -> dict[Name, Finding]:
    findings = findings_of({name: _switched_off(run) for name, run in runs.items()}, causes)
    for name, run in runs.items():
        if switches_of(run) and findings[name].verdict != "cannot_test":
            findings[name] = with_checks(_with_switches_on(replayed(run), findings[name]))
    return with_races(findings, runs, causes)


def _names(run: Run) -> str:
    return joined_by_and(list(dict.fromkeys(switch.name for switch in switches_of(run))))


def _switched_off(run: Run) -> Run:
    """Each copy of the model gets the samples that it had, so the ranks that shared a copy become one."""
    changes = {key: value for switch in switches_of(run) for key, value in switch.off.items()}
    if run.tensor_ranks > 1:
        recipe, _ = read_recipe(run.full_config(), run.batch_ranks)
        changes |= recipe.batch_keys() | {"train_batch_size": None}
    return run.with_config(changes, ranks=run.data_ranks * run.pipeline_stages) if changes else run


def _with_switches_on(run: Run, off: Finding) -> DifferenceFinding:
    """`off` is the check of the run with them off."""
    on = train(fingerprinted(run))
    records = [on, *off.records]
    names = _names(run)

    unmade = left_open(off.checks, names)

    def found(verdict: str, summary: str, checks: list[Check] = unmade, **more: Any) -> DifferenceFinding:
        summary = " ".join([summary, *(each.assumption for each in switches_of(run) if each.assumption)])
        return DifferenceFinding(
            off.question, verdict, summary, records=records, asked=run, checks=checks, **more
        )

    if not on.finished:
        failure = _failure(on, off)
        return found(failure.verdict, failure.summary, origin=failure.origin, traceback=failure.traceback)
    followed = attempt(fingerprinted(off.records[0].run))
    if not followed.finished:
        summary = f"The run finishes with {names} on, but there is nothing to hold it against."
        return found("inconclusive", f"{summary} With that off: {followed.problem}")
    comparison = compared(on, followed, list(Quantity))
    evidence: dict[str, Any] = {"comparison": comparison, "table": finding.table_of(comparison)}
    if comparison.parting:
        gap = comparison.parting
        summary = f"Switching on {names} changes the run: {finding.described(gap, *_SIDES)}."
        if off.verdict != "agrees":
            doubt = f"The run with it off does not pass either, so it may be the wrong one. {off.summary}"
            return found("inconclusive", f"{summary} {doubt}", **evidence)
        summary += " That is beyond rounding, and the run with it off trains as plain PyTorch would."
        if gap.quantity is Quantity.NORM:
            summary += f" {_effect_on_the_update(comparison)}"
        title = f"{names} changes the {gap.quantity}"
        evidence |= {"first_step": gap.step, "origin": _origin(on), "title": title}
        return found("differs", summary, with_the_parting(unmade, comparison, _SIDES), **evidence)
    if off.verdict != "agrees":
        same = {each.name: getattr(off, each.name) for each in fields(Finding)}
        summary = f"{off.summary} That is with {names} off, and the run with it on was not seen to differ."
        return replace(
            DifferenceFinding(**same, asked=run), summary=summary, records=records, comparison=comparison
        )
    if obstacle := _obstacle(comparison, run):
        summary = f"It is not settled whether {names} changes the run. {obstacle}"
        return found(
            "inconclusive", f"{summary} With it off, the run trains as plain PyTorch would.", **evidence
        )
    sentences = [
        f"With {names} on and off, {finding.agreement(comparison)}.",
        finding.why_stopped(comparison),
        "Only the run with it off was compared with plain PyTorch.",
        off.summary.replace(f" {not_checked(off.checks)}", ""),
    ]
    return found(
        "agrees", " ".join(filter(None, sentences)), carried_over(off.checks, comparison, names), **evidence
    )


def _effect_on_the_update(comparison: RunDifference) -> str:
    """A norm may be wrong only where it is reported. Adam also hides a gradient's scale."""
    updates = [gap for gap in comparison.gaps if gap.quantity is Quantity.UPDATE]
    if updates and updates[-1].units > AGREES_UP_TO:
        return f"It reaches the weights: {finding.described(updates[-1], *_SIDES)}."
    return "That step's update was not seen to change, so it may be only the reported norm that is wrong."


def _obstacle(comparison: RunDifference, run: Run) -> str | None:
    """Says why runs that did not part cannot be said to agree."""
    if comparison.doubt:
        gap = finding.described(comparison.doubt, *_SIDES)
        return f"{gap[0].upper()}{gap[1:]}. That is too large to call rounding, but proves no defect."
    if not any(gap.quantity is Quantity.UPDATE and gap.other for gap in comparison.gaps):
        return finding.why_stopped(comparison) or "No step made an update that could be compared."
    switches = switches_of(run)
    if comparison.stop is Stop.OTHER_WEIGHTS and all(switch.keeps_every_bit for switch in switches):
        return finding.why_stopped(comparison)
    last_steps = [result["steps"][-1] for result in comparison.own.raw]
    for switch in switches:
        if all(switch.key in step["fingerprint"]["unswapped"] for step in last_steps):
            return (
                f"Nothing was written for {switch.key}, as small tensors stay in memory. Try a larger model."
            )
    return None


def _failure(on: Record, off: Finding) -> Finding:
    """The run with the settings on did not finish."""
    if on.status == "crashed" and not on.ran_out:
        if attempt(on.run.but(fingerprints=False)).finished:
            summary = f"The run finishes unless dsrepro reads its weights. {on.error}"
            return Finding(off.question, "cannot_test", summary, origin="dsrepro")
        if _plain_autocast_fails_alike(on, off.records[0].run):
            summary = f"The workload fails under autocast in plain PyTorch too. {on.error}"
            return Finding(off.question, "cannot_test", summary, origin="your_code", traceback=on.traceback)
    failure = unfinished(off.question, [on])
    assert failure
    if failure.verdict == "crashed" and off.records[0].finished:
        names = _names(on.run)
        return replace(failure, summary=f"{failure.summary} With {names} off, the run finishes.")
    return failure


def _plain_autocast_fails_alike(on: Record, off: Run) -> bool:
    precision = autocast_precision(on.run.full_config())
    if not precision:
        return False
    hooks = [under_autocast(TORCH_NAMES[precision])]
    plain = attempt(off.but(engine="pytorch", replay=0, resume_at=None, hooks=hooks))
    return plain.status == "crashed" and error_of(plain) == error_of(on)


def _origin(on: Record) -> str | None:
    """The caller's hooks and patches may be what does not suit the setting."""
    assert on.job
    return None if on.run.hooks or on.job.prelude else "deepspeed"
