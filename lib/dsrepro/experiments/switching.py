"""Checks runs, and judges a setting that the reference cannot follow by switching it off.

`run_checks` is the whole of `check` for runs that are ready. Most configs have no such setting, and go
straight through `replaying.findings_of` and `streams.with_races`.

Autocast, NVMe, and tensor and sequence parallelism are *switches*: they should leave the arithmetic alone.
A config that has some is judged in two links:

    the run with them on  <- own numbers ->  the run with them off  <- replay ->  plain PyTorch

`analysis/difference` compares the two runs' own losses, gradient norms and updates. The gate and `bisect`
compare two releases in the same way, through `compare_releases` at the end of this file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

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
    checks_carried_over,
    checks_left_open,
    checks_with_parting,
    describe_agreement,
    describe_gap,
    describe_releases,
    table_of,
    why_stopped,
)
from dsrepro.analysis.judge.verdict import complete_checks
from dsrepro.analysis.judge.wording import AgreementSummary, add_sentence, as_sentence
from dsrepro.analysis.origin import error_without_sizes
from dsrepro.config.keys import Switch, autocast_precision, switches_in
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.arithmetic import AGREES_UP_TO, EPS, TORCH_NAMES
from dsrepro.experiments.replaying import as_replay, findings_of
from dsrepro.experiments.runs import Name, attempt, train, train_separately
from dsrepro.experiments.streams import with_races
from dsrepro.system.wording import joined_by_and
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.worker.hooks import nudging_weights, under_autocast

_NUDGED_RUNS = 3
# Two releases' updates are not compared. Each is replayed, and may rightly follow another default, such as
# that for clipping.
_COMPARED_BETWEEN_RELEASES = (Quantity.LOSS, Quantity.NORM)
_SIDES = ("with it on", "with it off")


def run_checks(runs: Mapping[Name, Run], causes: bool) -> dict[Name, Finding]:
    """Makes every check of each run: the replay, its switches if it has any, and its streams."""
    findings = findings_of({name: _switched_off(run) for name, run in runs.items()}, causes)
    for name, run in runs.items():
        if switches_of(run) and findings[name].verdict != "cannot_test":
            findings[name] = complete_checks(_judge_switched_on(as_replay(run), off=findings[name]))
    return with_races(findings, runs, causes)


def switches_of(run: Run) -> list[Switch]:
    """Returns the settings of the run that have to be judged by switching them off."""
    return switches_in(run.full_config()) if run.abilities.deepspeed else []


def _switched_off(run: Run) -> Run:
    """Returns the run without its switches, or the run itself if it has none.

    Each copy of the model keeps the samples that it had, so the ranks that shared a copy become one.
    """
    changes = {key: value for switch in switches_of(run) for key, value in switch.off.items()}
    if run.tensor_ranks > 1:
        # DeepSpeed counts each of AutoTP's slices in train_batch_size, so that no longer fits.
        recipe, _ = read_recipe(run.full_config(), run.batch_ranks)
        changes |= recipe.batch_keys() | {"train_batch_size": None}
    return run.with_config(changes, ranks=run.data_ranks * run.pipeline_stages) if changes else run


def _switch_names(run: Run) -> str:
    return joined_by_and(list(dict.fromkeys(switch.name for switch in switches_of(run))))


def _judge_switched_on(run: Run, off: Finding) -> DifferenceFinding:
    """Trains the run with its switches on. `off` is the finding on its replay with them off."""
    names = _switch_names(run)
    on = train(_with_fingerprints(run))
    # Each case below changes what it knows better than this.
    unsettled = DifferenceFinding(
        off.question,
        "inconclusive",
        "",
        records=[on, *off.records],
        asked=run,
        checks=checks_left_open(off.checks, names),
    )
    if not on.finished:
        failure = _explain_failure(on, off)
        finding = replace(unsettled, origin=failure.origin, traceback=failure.traceback)
        return _conclude(finding, failure.verdict, failure.summary)

    # The replay took no fingerprints, so the run with the switches off is trained once more.
    other = attempt(_with_fingerprints(off.records[0].run))
    if not other.finished:
        summary = f"The run finishes with {names} on, but there is nothing to hold it against."
        return _conclude(unsettled, "inconclusive", f"{summary} With that off: {other.problem}")

    comparison = _compare_runs(on, other, list(Quantity))
    finding = replace(unsettled, comparison=comparison, table=table_of(comparison))
    if comparison.parting:
        return _conclude_from_parting(finding, comparison, off)
    if off.verdict != "agrees":
        # The switches change nothing, so the finding on the replay stands.
        inherited = {field.name: getattr(off, field.name) for field in fields(Finding)}
        finding = replace(
            DifferenceFinding(**inherited, asked=run), records=finding.records, comparison=comparison
        )
        return add_sentence(
            finding, f"That is with {names} off, and the run with it on was not seen to differ."
        )
    if obstacle := _why_no_agreement(comparison, run):
        summary = f"It is not settled whether {names} changes the run. {obstacle}"
        return _conclude(
            finding, "inconclusive", f"{summary} With it off, the run trains as plain PyTorch would."
        )

    # Other checks are left open with the switches on, and `complete_checks` lists those.
    assert isinstance(off.summary, AgreementSummary)
    sentences = [
        f"With {names} on and off, {describe_agreement(comparison)}.",
        why_stopped(comparison),
        "Only the run with it off was compared with plain PyTorch.",
        off.summary.without_the_list(),
    ]
    finding = replace(finding, checks=checks_carried_over(off.checks, comparison, names))
    return _conclude(finding, "agrees", " ".join(filter(None, sentences)))


def _conclude(finding: DifferenceFinding, verdict: str, summary: str) -> DifferenceFinding:
    """Sets the verdict. Its summary ends with what our loop had to assume in order to run each switch."""
    assumptions = [switch.assumption for switch in switches_of(finding.asked) if switch.assumption]
    return replace(finding, verdict=verdict, summary=" ".join([summary, *assumptions]))


def _conclude_from_parting(
    finding: DifferenceFinding, comparison: RunDifference, off: Finding
) -> DifferenceFinding:
    """Two runs that part show a fault of the switches only if the one without them is known to be right."""
    gap = comparison.parting
    assert gap
    names = _switch_names(finding.asked)
    summary = f"Switching on {names} changes the run: {describe_gap(gap, *_SIDES)}."
    if off.verdict != "agrees":
        doubt = f"The run with it off does not pass either, so it may be the wrong one. {off.summary}"
        return _conclude(finding, "inconclusive", f"{summary} {doubt}")
    summary += " That is beyond rounding, and the run with it off trains as plain PyTorch would."
    if gap.quantity is Quantity.NORM:
        summary += f" {_effect_on_the_update(comparison)}"
    finding = replace(
        finding,
        checks=checks_with_parting(finding.checks, comparison, _SIDES),
        first_step=gap.step,
        origin=_origin(finding.records[0]),
        title=f"{names} changes the {gap.quantity}",
    )
    return _conclude(finding, "differs", summary)


def _effect_on_the_update(comparison: RunDifference) -> str:
    """A norm may be wrong only where it is reported. Adam also hides a gradient's scale."""
    updates = [gap for gap in comparison.gaps if gap.quantity is Quantity.UPDATE]
    if updates and updates[-1].units > AGREES_UP_TO:
        return f"It reaches the weights: {describe_gap(updates[-1], *_SIDES)}."
    return "That step's update was not seen to change, so it may be only the reported norm that is wrong."


def _origin(on: Record) -> str | None:
    """The caller's hooks and patches may be what does not suit the setting."""
    assert on.job
    return None if on.run.hooks or on.job.prelude else "deepspeed"


def _why_no_agreement(comparison: RunDifference, run: Run) -> str | None:
    """Says why runs that did not part cannot be said to agree, or returns None if they can."""
    if comparison.doubt:
        gap = as_sentence(describe_gap(comparison.doubt, *_SIDES))
        return f"{gap} That is too large to call rounding, but proves no defect."
    if not any(gap.quantity is Quantity.UPDATE and gap.other for gap in comparison.gaps):
        return why_stopped(comparison) or "No step made an update that could be compared."
    switches = switches_of(run)
    # Weights may drift apart under a switch that rounds otherwise, but not under one that only moves them.
    if comparison.stop is Stop.OTHER_WEIGHTS and all(switch.keeps_every_bit for switch in switches):
        return why_stopped(comparison)
    last_steps = [rank["steps"][-1] for rank in comparison.own.raw]
    for switch in switches:
        if all(switch.key in step["fingerprint"]["unswapped"] for step in last_steps):
            return (
                f"Nothing was written for {switch.key}, as small tensors stay in memory. Try a larger model."
            )
    return None


def _explain_failure(on: Record, off: Finding) -> Finding:
    """Finds out whether the switches are to blame for a run that did not finish with them on."""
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
        names = _switch_names(on.run)
        return replace(failure, summary=f"{failure.summary} With {names} off, the run finishes.")
    return failure


def _plain_autocast_fails_alike(on: Record, off: Run) -> bool:
    precision = autocast_precision(on.run.full_config())
    if not precision:
        return False
    hooks = [under_autocast(TORCH_NAMES[precision])]
    plain = attempt(off.but(engine="pytorch", replay=0, resume_at=None, hooks=hooks))
    return plain.status == "crashed" and error_without_sizes(plain) == error_without_sizes(on)


# Holding two runs' own numbers against each other.


def compare_releases(own: Record, other: Record) -> RunDifference | None:
    """Compares one run on two releases, on both of which it has finished.

    It returns None if their numbers match, or if a run does not finish once its weights are read.
    """
    if numbers_match(own, other):
        return None
    own_again = attempt(_with_fingerprints(own.run))
    other_again = attempt(_with_fingerprints(other.run))
    if not (own_again.finished and other_again.finished):
        return None
    return _compare_runs(own_again, other_again, _COMPARED_BETWEEN_RELEASES)


def describe_release_comparison(own: Record, other: Record, comparison: RunDifference | None) -> str:
    """Words the `comparison` that `compare_releases` gave for these two records."""
    if comparison:
        return describe_releases(comparison)
    if numbers_match(own, other):
        return f"The releases' own losses and gradient norms match within {precision_of(own)}'s rounding."
    return "The releases' own numbers could not be compared."


def _with_fingerprints(run: Run) -> Run:
    """A fingerprint of each step says whether two runs still have the same weights, and can be compared."""
    return run.but(replay=0, fingerprints=True)


def _compare_runs(own: Record, other: Record, quantities: Sequence[Quantity]) -> RunDifference:
    """Compares two runs that have fingerprints."""
    comparison = compare(own, other, quantities)
    has_drifted = (
        comparison.stop is Stop.OTHER_WEIGHTS and comparison.steps and Quantity.WEIGHTS in quantities
    )
    if not (comparison.doubt or has_drifted):
        return comparison
    # A model can magnify one rounding. How much is measured, by runs whose weights are nudged by that much.
    eps = EPS[precision_of(own)]
    hooks = [nudging_weights(eps, seed) for seed in range(_NUDGED_RUNS)]
    nudged = train_separately({hook: other.run.but(hooks=[hook, *other.run.hooks]) for hook in hooks})
    return compare(own, other, quantities, [record for record in nudged.values() if record.finished])
