"""Checks runs, and judges a setting that should change nothing by switching it off."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from dsrepro.analysis.crashes import error_of
from dsrepro.analysis.difference import words
from dsrepro.analysis.difference.checks import carried_over, left_open, with_the_parting
from dsrepro.analysis.difference.comparison import Comparison, Quantity, Stop
from dsrepro.analysis.difference.finding import Compared
from dsrepro.analysis.judge.verdict import with_checks
from dsrepro.analysis.judge.wording import not_checked
from dsrepro.config.recipe import read_recipe
from dsrepro.config.switches import Switch, autocast_precision, switches_in
from dsrepro.contract.units import AGREES_UP_TO, TORCH_NAMES
from dsrepro.experiments.differences import compared, fingerprinted
from dsrepro.experiments.replaying import findings_of, replayed
from dsrepro.experiments.runs import Name, attempt, train
from dsrepro.experiments.streams import with_races
from dsrepro.system.wording import joined_by_and
from dsrepro.values.checks import Check
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.worker.rounding import under_autocast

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


def _with_switches_on(run: Run, off: Finding) -> Compared:
    """`off` is the check of the run with them off."""
    on = train(fingerprinted(run))
    records = [on, *off.records]
    names = _names(run)

    unmade = left_open(off.checks, names)

    def found(verdict: str, summary: str, checks: list[Check] = unmade, **more: Any) -> Compared:
        summary = " ".join([summary, *(each.assumption for each in switches_of(run) if each.assumption)])
        return Compared(off.question, verdict, summary, records=records, asked=run, checks=checks, **more)

    if not on.finished:
        failure = _failure(on, off)
        return found(failure.verdict, failure.summary, origin=failure.origin, traceback=failure.traceback)
    followed = attempt(fingerprinted(off.records[0].run))
    if not followed.finished:
        summary = f"The run finishes with {names} on, but there is nothing to hold it against."
        return found("inconclusive", f"{summary} With that off: {followed.problem}")
    comparison = compared(on, followed, list(Quantity))
    evidence: dict[str, Any] = {"comparison": comparison, "table": words.table_of(comparison)}
    if comparison.parting:
        gap = comparison.parting
        summary = f"Switching on {names} changes the run: {words.described(gap, *_SIDES)}."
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
        return replace(Compared(**same, asked=run), summary=summary, records=records, comparison=comparison)
    if obstacle := _obstacle(comparison, run):
        summary = f"It is not settled whether {names} changes the run. {obstacle}"
        return found(
            "inconclusive", f"{summary} With it off, the run trains as plain PyTorch would.", **evidence
        )
    sentences = [
        f"With {names} on and off, {words.agreement(comparison)}.",
        words.why_stopped(comparison),
        "Only the run with it off was compared with plain PyTorch.",
        off.summary.replace(f" {not_checked(off.checks)}", ""),
    ]
    return found(
        "agrees", " ".join(filter(None, sentences)), carried_over(off.checks, comparison, names), **evidence
    )


def _effect_on_the_update(comparison: Comparison) -> str:
    """A norm may be wrong only where it is reported. Adam also hides a gradient's scale."""
    updates = [gap for gap in comparison.gaps if gap.quantity is Quantity.UPDATE]
    if updates and updates[-1].units > AGREES_UP_TO:
        return f"It reaches the weights: {words.described(updates[-1], *_SIDES)}."
    return "That step's update was not seen to change, so it may be only the reported norm that is wrong."


def _obstacle(comparison: Comparison, run: Run) -> str | None:
    """Says why runs that did not part cannot be said to agree."""
    if comparison.doubt:
        gap = words.described(comparison.doubt, *_SIDES)
        return f"{gap[0].upper()}{gap[1:]}. That is too large to call rounding, but proves no defect."
    if not any(gap.quantity is Quantity.UPDATE and gap.other for gap in comparison.gaps):
        return words.why_stopped(comparison) or "No step made an update that could be compared."
    switches = switches_of(run)
    if comparison.stop is Stop.OTHER_WEIGHTS and all(switch.keeps_every_bit for switch in switches):
        return words.why_stopped(comparison)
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
