"""Do two watched runs train alike, and if not, which of them is off and why?

`compare_findings` takes the verdict on each recording, and goes in four steps:

1. A run that was resumed is lined up with the other, so that their steps have the same numbers.
2. `parting.py` finds where their numbers and settings part. So does a fault or a NaN that only one has.
3. If they part, the earliest place is the finding, and a cause is sought: one run's own fault, a ratio that
   equals a number of the set-up, or a schedule that runs at another pace.
4. If they do not, they agree only if both ended well and nothing was left in doubt.

`with_set_up_differences` then adds what differs between a run that raised an error and one that did not.
`experiments/watching.py` calls both, for `dsrepro compare`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import pandas as pd

from dsrepro.analysis.causes.suspect import notable_factors
from dsrepro.analysis.statistics import settings_of
from dsrepro.analysis.watching import doubts
from dsrepro.analysis.watching.doubts import (
    IGNORES_LABEL_COUNT,
    PASS_LABEL_COUNT,
    SAME_FACTOR,
    is_a_mean_times,
)
from dsrepro.analysis.watching.parting import STAGES, Pair, Parting
from dsrepro.contract.failure import MOST_NAMED, SetUp
from dsrepro.contract.job import Config
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.checks import GRADIENT_OR_CLIPPING, Divergence
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.record import Arms
from dsrepro.values.watched import Measured, Results, Watched

QUESTION = "Do the two runs train alike?"
MOST_CONFIG_KEYS = 40
UNSET = "not set"
# A step's hash of its samples is short, so it takes several to place a run by them.
STEPS_TO_PLACE = 3
# With fewer distinct learning rates, two schedules could fit each other by chance.
LEAST_RATES = 3
# A failed check with no divergence of its own parts the runs in this stage.
_STAGE_OF_CHECK = {"loading": "initial state", "collectives": "collectives", "saving": "saved model"}
# The first NaN or infinity parts them in the stage of its pass, and otherwise in the update.
_STAGE_OF_PASS = {"forward": "forward pass", "backward": "reduced gradient"}
# A norm that is wrong shows in the clipping of one run, and in the gradient's norm of two.
_CLIPPING_AS_GRADIENT = {"clipping": "reduced gradient", GRADIENT_OR_CLIPPING: "reduced gradient"}
# A doubt about only one of the runs accounts for their parting in these stages.
_STAGES_OF_DOUBT = {
    doubts.INITIALIZATION: ("initial state",),
    doubts.LABEL_SHIFT: ("batch", "loss"),
    doubts.BATCH: ("batch",),
    doubts.VOID_CLIPPING: ("clipping",),
    doubts.VOID_SCHEDULE: ("learning rate",),
    doubts.VOID_TERM: ("loss", "reduced gradient"),
    doubts.LOSS_FACTOR: ("loss", "reduced gradient"),
}
# These are the column and the name of the curve that shows a parting in each stage. The rest show the loss.
_CURVES = {"learning rate": ("lr", "learning rate"), "reduced gradient": ("grad_norm", "gradient norm")}


@dataclass(frozen=True, eq=False)
class Comparison(Finding):
    """The verdict on two recordings. Its `table` has the settings that differ."""

    each: dict[str, Finding] = field(default_factory=dict, repr=False, kw_only=True)
    """The verdict on each recording by itself."""
    shifts: dict[str, int] = field(default_factory=dict, repr=False, kw_only=True)
    """This is added to each one's steps. It is 0 unless that run was resumed."""

    def curves(self) -> tuple[str, pd.DataFrame]:
        """The quantity that shows best where they part, and its column by `arm` and `step`."""
        stage = self.divergence.quantity if self.divergence else ""
        column, name = _CURVES.get(stage, ("loss", "loss"))
        steps = Arms({label: finding.records for label, finding in self.each.items()}).steps
        steps = steps.assign(step=steps["step"] + [self.shifts.get(arm, 0) for arm in steps["arm"]])
        return name, steps[["arm", "step", column]].rename(columns={column: name})

    def to_dict(self) -> dict[str, Any]:
        rows = [] if self.table is None else self.table.to_numpy().tolist()
        verdicts = {name: finding.verdict for name, finding in self.each.items()}
        return super().to_dict() | {
            "settings": {name: values for name, *values in rows},
            "verdicts": verdicts,
        }


def compare_findings(each: dict[str, Finding]) -> Comparison:
    """Compares two recordings, given by label. Neither needs a verdict of its own, if it has a step."""
    records = [
        record for finding in each.values() for record in finding.records if isinstance(record, Watched)
    ]
    comparison = Comparison(QUESTION, "cannot_test", "", records=[*records], each=each)
    for label, finding in each.items():
        if not finding.records:
            return _unsettled_by(comparison, finding, f"In {label}: {finding.summary}")

    first, second = each
    runs = dict(zip(each, _lined_up(records[0].measured, records[1].measured), strict=True))
    shifts = {label: run.shift for label, run in runs.items()}
    pair = Pair(runs[first], runs[second], (first, second))
    partings = [*pair.partings(), *_one_sided_partings(each, shifts)]

    remarks = [
        f"{label} was resumed after step {shift}, and its steps are numbered on from there."
        for label, shift in shifts.items()
        if shift
    ]
    remarks += [f"In {label}: {remark}" for label, finding in each.items() for remark in finding.remarks]
    non_finites = [finding.non_finite for finding in each.values() if finding.non_finite]
    comparison = replace(
        comparison,
        table=_settings_table((first, second), records),
        remarks=remarks,
        shifts=shifts,
        non_finite=min(non_finites, key=lambda non_finite: non_finite.step, default=None),
    )

    if partings:
        return _as_differing(comparison, partings, runs)
    for (label, finding), record in zip(each.items(), records, strict=True):
        if not record.measured.has_ended_well or finding.verdict == "inconclusive":
            summary = f"They do not part in what could be compared. In {label}: {finding.summary}"
            return _unsettled_by(comparison, finding, summary)
    if pair.doubts:
        summary = " ".join(["It is not settled whether they part.", *pair.doubts])
        return replace(comparison, verdict="inconclusive", summary=summary)
    return replace(comparison, verdict="agrees", summary=_agreement_summary(pair, each))


def _settings_table(labels: tuple[str, ...], records: list[Watched]) -> pd.DataFrame:
    """Lists the settings, versions and config keys that differ."""
    ours, theirs = (settings_of(record) | record.provenance for record in records)
    if all(record.run.abilities.deepspeed for record in records):
        our_config, their_config = (_flat_config(record.measured.config) for record in records)
        unlike = [key for key in our_config | their_config if our_config.get(key) != their_config.get(key)]
        for key in unlike[:MOST_CONFIG_KEYS]:
            ours[key] = our_config.get(key, "")
            theirs[key] = their_config.get(key, "")
    rows = []
    for name in ours | theirs:
        our_value = ours.get(name, "")
        their_value = theirs.get(name, "")
        # The release is already there, as "DeepSpeed".
        if name != "deepspeed" and our_value != their_value:
            rows.append([name, our_value, their_value])
    return pd.DataFrame(rows, columns=["setting", *labels])


def _flat_config(config: Config) -> dict[str, str]:
    """Returns the config's values as text, under dotted keys."""
    rows = pd.json_normalize([config]).to_dict("records")
    return {str(key): str(value) for row in rows for key, value in row.items()}


# 1. Lining up a resumed run


def _lined_up(one: Measured, other: Measured) -> tuple[Measured, Measured]:
    """Numbers the steps of the run that was resumed later as the other does, if the two overlap."""
    if shift := _find_shift(one, other):
        return _shifted(one, shift), other
    return one, _shifted(other, _find_shift(other, one))


def _find_shift(later: Measured, earlier: Measured) -> int:
    """Says after which of `earlier`'s steps `later` begins. It is 0 if that is not within `earlier`."""
    if later.resumed_after == earlier.resumed_after:
        return _shift_by_samples(later, earlier)
    shift = max(0, later.resumed_after - earlier.resumed_after)
    # `resumed_after` counts updates, and a step that is skipped for overflow makes none.
    for point in earlier.points:
        if point.skipped and point.step <= shift:
            shift += 1
    return shift if shift < earlier.points[-1].step else 0


def _shift_by_samples(later: Measured, earlier: Measured) -> int:
    """A run that has loaded the weights and not the optimizer does not know its step, but its data does."""
    first_samples = {step.step: step.samples for step in later.steps[:STEPS_TO_PLACE] if step.batch}
    earlier_samples = {step.step: step.samples for step in earlier.steps}
    # Steps that all read the same samples would match anywhere.
    if not later.was_loaded or len(set(first_samples.values())) < 2:
        return 0
    for start in earlier_samples:
        shift = start - 1
        if all(earlier_samples.get(step + shift) == samples for step, samples in first_samples.items()):
            return shift
    return 0


def _shifted(run: Measured, shift: int) -> Measured:
    points = [point._replace(step=point.step + shift) for point in run.points]
    steps = [replace(step, step=step.step + shift) for step in run.steps]
    return replace(run, points=points, steps=steps, shift=shift)


# 2. What only one of them has


def _one_sided_partings(each: dict[str, Finding], shifts: dict[str, int]) -> Iterator[Parting]:
    """Yields a fault or a NaN that only one run has. That holds after the weights have drifted apart too."""
    for label, other_label in permutations(each):
        finding = each[label]
        other = each[other_label]
        shift = shifts[label]
        # This is the other run's last step, by this run's numbers. Nothing after it can be compared.
        last_shared = int(other.records[0].steps["step"].max()) + shifts[other_label] - shift

        stage = _stage_of_fault(finding)
        first_step = finding.first_step
        if stage and first_step and first_step <= last_shared and not _have_same_fault(finding, other):
            what = f"{label} departs from what its own script asks for"
            if finding.causes and not finding.divergence:
                what = f"in {label}, {finding.causes[0].what}"
            tensor = finding.divergence.tensor if finding.divergence else None
            yield Parting(first_step + shift, stage, what, tensor)

        non_finite = finding.non_finite
        if not non_finite or non_finite.step > last_shared:
            continue
        if not other.non_finite or non_finite.step < other.non_finite.step:
            stage = _STAGE_OF_PASS.get(non_finite.pass_name, "update")
            what = f"only in {label} the {non_finite.quantity} is NaN or infinite. {non_finite.explanation()}"
            yield Parting(non_finite.step + shift, stage, what.rstrip(". "), non_finite.module)


def _stage_of_fault(finding: Finding) -> str | None:
    """Says in which of `STAGES` a run departs by itself, if it does."""
    if finding.divergence:
        quantity = finding.divergence.quantity
        stage = _CLIPPING_AS_GRADIENT.get(quantity, quantity)
        return stage if stage in STAGES else "update"
    if not finding.first_step:
        return None
    for check in finding.checks:
        if check.result == "failed" and check.name in _STAGE_OF_CHECK:
            return _STAGE_OF_CHECK[check.name]
    return None


def _have_same_fault(one: Finding, other: Finding) -> bool:
    """Two runs with no fault have the same one too."""
    if one.first_step != other.first_step:
        return False
    if not one.first_step:
        return True
    return [cause.what for cause in one.causes] == [cause.what for cause in other.causes]


# 3. If they part


def _as_differing(comparison: Comparison, partings: list[Parting], runs: dict[str, Measured]) -> Comparison:
    first = min(partings, key=lambda parting: parting.place)
    # Several partings can share the first place, and not all of them know a tensor.
    tensors = [parting.tensor for parting in partings if parting.place == first.place and parting.tensor]
    tensor = tensors[0] if tensors else None
    at_fault = _run_at_fault(comparison, first)
    ratio_sentences = _explain_ratio(first, runs, at_fault)
    summary = f"They part at step {first.step}, in the {first.stage}: {first.what}. {ratio_sentences}"
    comparison = replace(
        comparison,
        verdict="differs",
        summary=summary.strip(),
        first_step=first.step,
        divergence=Divergence(first.step, first.stage, tensor, None, "", pd.DataFrame()),
    )
    if at_fault:
        finding = comparison.each[at_fault]
        cause = f"In {at_fault}: {finding.cause or finding.summary}"
        return replace(comparison, cause=cause, causes=finding.causes, origin=finding.origin)
    comparison = replace(comparison, remarks=[*comparison.remarks, *_tf32_remarks(runs)])
    return _with_likely_cause(comparison, first.stage, runs)


def _run_at_fault(comparison: Comparison, first: Parting) -> str | None:
    """Names the run whose own fault, which the other does not share, accounts for where they part."""
    if _have_same_fault(*comparison.each.values()):
        return None
    first_stage = _CLIPPING_AS_GRADIENT.get(first.stage, first.stage)
    for label, finding in comparison.each.items():
        stage = _stage_of_fault(finding)
        if not stage or not finding.first_step:
            continue
        step = finding.first_step + comparison.shifts[label]
        if step < first.step or (step == first.step and stage == first_stage):
            return label
    return None


def _with_likely_cause(comparison: Comparison, stage: str, runs: dict[str, Measured]) -> Comparison:
    """Adds something that only one run does, and that would part them in this stage. Nothing tests it."""
    ignoring = [label for label, run in runs.items() if run.ignores_label_count]
    if len(ignoring) == 1 and stage in ("loss", "reduced gradient"):
        sentence = f"Consistent with this: in {ignoring[0]}, {IGNORES_LABEL_COUNT}."
        cause = Cause.seen("label count", IGNORES_LABEL_COUNT, sentence)
        return replace(comparison, cause=f"{sentence} {PASS_LABEL_COUNT}", causes=[cause], origin="your_code")

    doubted = []
    for label, finding in comparison.each.items():
        for cause in finding.causes:
            if finding.verdict == "inconclusive" and stage in _STAGES_OF_DOUBT.get(cause.kind, ()):
                doubted.append((label, cause))
    if len(doubted) == 1:
        label, cause = doubted[0]
        sentence = f"Consistent with this: in {label}, {cause.what}."
        return replace(comparison, cause=sentence, causes=[cause], origin="your_code")

    if stage != "learning rate":
        return comparison
    if pace := describe_schedule_pace(runs):
        return replace(comparison, cause=f"Consistent with this: {pace}")
    if len({run.scheduler for run in runs.values()}) > 1:
        label = next(label for label, run in runs.items() if run.scheduler)
        what = f"in {label}, the config's {runs[label].scheduler} takes the place of the other run's schedule"
        return replace(comparison, cause=f"Consistent with this: {what}.")
    return comparison


def _explain_ratio(parting: Parting, runs: dict[str, Measured], at_fault: str | None) -> str:
    """Says which number of the set-up the ratio of two losses or norms equals, and which run is off.

    It is empty if the ratio equals none. `at_fault` is the run that departs by itself, if one does.
    """
    if not parting.ratio or not 0 < parting.ratio < math.inf:
        return ""
    ratio = max(parting.ratio, 1 / parting.ratio)
    runs_by_factor: dict[str, list[str]] = {}
    value = ratio
    for label, run in runs.items():
        loss_scale = next(point.loss_scale for point in run.points if point.step == parting.step)
        for notable, factors in notable_factors(run.ranks, run.accumulation, loss_scale).items():
            if math.isclose(notable, ratio, rel_tol=SAME_FACTOR):
                value = notable
                for factor in factors:
                    runs_by_factor.setdefault(factor, []).append(label)
    if not runs_by_factor:
        return ""
    # A number that both runs have needs no label.
    named = [
        factor if len(labels) > 1 else f"{factor} of {labels[0]}" for factor, labels in runs_by_factor.items()
    ]
    equals = f"The ratio is {value:.6g}, which equals {joined_by_and(named)}."

    if at_fault:
        return f"{equals} {at_fault} is off, as it departs from what its own script asks for."
    larger, smaller = list(runs) if parting.ratio > 1 else list(runs)[::-1]
    for label, off_by, size in ((smaller, 1 / value, "small"), (larger, value, "large")):
        if is_a_mean_times(runs[label].loss_factor, off_by):
            return f"{equals} {label} is off: its loss is {value:.6g} times too {size} for a mean."
    return f"{equals} Which of the two is off is not known."


def describe_schedule_pace(runs: dict[str, Measured]) -> str:
    """Says if one run goes through the other's learning rates a step ahead, or at a multiple of its pace."""
    rates = {label: {point.step: point.lr for point in run.points} for label, run in runs.items()}
    for fast, slow in permutations(runs):
        if _follows_schedule(rates[fast], rates[slow], pace=1, lead=1):
            return f"the schedule in {fast} is one step ahead of that in {slow}."
        # A scheduler that is stepped for each rank or micro-batch runs that many times as fast.
        for run in runs.values():
            for pace, factors in notable_factors(run.ranks, run.accumulation).items():
                is_whole = pace > 1 and pace == int(pace)
                if is_whole and _follows_schedule(rates[fast], rates[slow], int(pace), lead=0):
                    return (
                        f"the schedule in {fast} moves {pace:g} times as fast as in {slow}, which equals "
                        f"{joined_by_and(list(map(str, factors)))}. See how often each steps its scheduler, "
                        "and give the schedule the length that fits."
                    )
    return ""


def _follows_schedule(fast: dict[int, float], slow: dict[int, float], pace: int, lead: int) -> bool:
    """Does `fast` have every `pace`th rate of `slow`, starting `lead` steps into it?"""
    step_in_slow = {step: 1 + lead + pace * (step - 1) for step in fast}
    pairs = [(fast[step], slow[later]) for step, later in step_in_slow.items() if later in slow]
    are_equal = all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)
    return are_equal and len(set(pairs)) >= LEAST_RATES


def _tf32_remarks(runs: dict[str, Measured]) -> list[str]:
    # A CPU ignores the setting, and an older recording does not have it.
    tf32 = {label: "off" if run.device == "cpu" else run.settings.get("TF32") for label, run in runs.items()}
    if None in tf32.values() or len(set(tf32.values())) == 1:
        return []
    uses = "; ".join(f"{use} in {label}" for label, use in tf32.items())
    return [f"Their use of TF32 differs ({uses}). Its rounding alone can part two correct runs in fp32."]


# 4. If they do not part


def _unsettled_by(comparison: Comparison, finding: Finding, summary: str) -> Comparison:
    """Gives the pair the verdict of the run that keeps it from agreeing. Its own fault is no parting."""
    verdict = "inconclusive" if finding.verdict == "differs" else finding.verdict
    return replace(comparison, verdict=verdict, summary=summary, origin=finding.origin)


def _agreement_summary(pair: Pair, each: dict[str, Finding]) -> str:
    assert pair.widest
    limits = pair.limits[0]
    subject = f"From step {pair.first_step}, where one was resumed, they" if pair.first_step > 1 else "They"
    if pair.steps_with_same_samples:
        steps = counted(pair.steps_with_same_samples, "step")
        what_is_same = f"samples and settings are the same in {steps}, and the learning rate in"
    else:
        what_is_same = "the learning rate is the same in"
    sentences = [
        f"{subject} do not part: {what_is_same} {len(pair.points)}.",
        f"While the weights are the same ({counted(len(pair.limits), 'step')}), loss and gradient match to "
        f"within {limits.loss:.1%} of the loss and {limits.norm:.0%} of the norm.",
        f"In all steps, their mean losses stay within {pair.widest.share:.1%} of each other.",
    ]
    unjudged = [
        f"In {label}: {finding.summary}"
        for label, finding in each.items()
        if finding.verdict == "cannot_test"
    ]
    sentences += unjudged or ["Each run was also judged by itself."]
    first = next(iter(each.values()))
    if first.verdict == "differs":
        sentences.append(f"Both depart alike from what they ask for: {first.why}.")
    return " ".join(sentences)


# If only one raised an error


def with_set_up_differences(comparison: Comparison, results: dict[str, Results]) -> Comparison:
    """Adds what differs between a run that raised an error and one that did not, however early it raised.

    That only says where to look, so the verdict and the origin stay.
    """
    for bad, good in permutations(results):
        bad_set_up = results[bad].raised_with
        good_run = results[good].measured
        if bad_set_up and good_run and not results[good].raised_with:
            bad_run = results[bad].measured
            if bad_run and bad_run.config:
                # The latest config may be another engine's than that of the one that trains.
                bad_set_up = {**bad_set_up, "config": bad_run.config}
            return _with_differences(comparison, bad, good, bad_set_up, good_run)
    return comparison


def _with_differences(
    comparison: Comparison, bad: str, good: str, bad_set_up: SetUp, good_run: Measured
) -> Comparison:
    # Only the run that raised has its versions without the build's suffix.
    versions = {name: version.partition("+")[0] for name, version in good_run.provenance.items()}
    values = {
        name: (version, versions[name])
        for name, version in bad_set_up["packages"].items()
        if name in versions
    }
    values |= _config_values(bad_set_up, good_run)
    unlike = [[name, in_bad, in_good] for name, (in_bad, in_good) in values.items() if in_bad != in_good]

    named = [f"{name} ({in_bad} in {bad}, {in_good} in {good})" for name, in_bad, in_good in unlike]
    if len(named) > MOST_NAMED:
        named[MOST_NAMED:] = ["more"]
    if named:
        text = f"Only {bad} raises an error, and they differ in {joined_by_and(named)}."
    else:
        text = f"Only {bad} raises an error. No version or setting that both recorded differs."
    if bad_set_up["config"] is None and good_run.config:
        text += f" In {bad}, DeepSpeed had not read a config by then."

    table = comparison.table
    if table is None and unlike:
        table = pd.DataFrame(unlike[:MOST_CONFIG_KEYS], columns=["setting", bad, good])
        table = table[["setting", *comparison.each]]
    return replace(comparison, summary=f"{comparison.summary} {text}", table=table)


def _config_values(bad_set_up: SetUp, good_run: Measured) -> dict[str, tuple[str, str]]:
    """Pairs each config key's value in the run that raised with its value in the other."""
    if bad_set_up["config"] is None:
        return {}
    if not good_run.config:
        return {"the use of DeepSpeed": ("yes", "no")}
    in_bad = _flat_config(bad_set_up["config"])
    in_good = _flat_config(good_run.config)
    # A front end fills in each "auto" only as it makes the engine, and then adds keys of its own.
    is_unfinished = "auto" in in_bad.values()
    keys = [key for key in in_bad if in_bad[key] != "auto"] if is_unfinished else list(in_bad | in_good)
    return {key: (in_bad.get(key, UNSET), in_good.get(key, UNSET)) for key in keys}
