"""The verdict on two recordings, from where they part and from the verdict on each."""

import math
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import pandas as pd

from dsrepro.analysis.causes.suspect import notable_factors
from dsrepro.analysis.judge.wording import IGNORES_LABEL_COUNT, PASS_LABEL_COUNT, SAME_FACTOR, is_a_mean_times
from dsrepro.analysis.statistics import settings_of
from dsrepro.analysis.watching import doubts
from dsrepro.analysis.watching.parting import STAGES, Pair, Parting
from dsrepro.contract.failure import MOST_NAMED, SetUp
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.checks import Divergence
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.record import Arms
from dsrepro.values.watched import Measured, Results, Watched

# MERGED: (was resumed.py) Lines a resumed run up with one that got to the same step by itself.


# A step's hash of its samples is short, so it takes several to place a run by them.
STEPS_TO_PLACE = 3


def lined_up(one: Measured, other: Measured) -> tuple[Measured, Measured]:
    """This numbers the steps of the run that was resumed later as the other does, if the two overlap."""
    shift = _shift_of(one, other)
    return (_shifted(one, shift), other) if shift else (one, _shifted(other, _shift_of(other, one)))


def _shift_of(later: Measured, earlier: Measured) -> int:
    if later.resumed_after == earlier.resumed_after:
        return _by_samples(later, earlier)
    shift = max(0, later.resumed_after - earlier.resumed_after)
    # A step that is skipped for overflow makes no update.
    for point in earlier.points:
        shift += point.skipped and point.step <= shift
    return shift if shift < earlier.points[-1].step else 0


def _by_samples(later: Measured, earlier: Measured) -> int:
    """A run that has loaded the weights and not the optimizer does not know its step, but its data does."""
    first = {step.step: step.samples for step in later.steps[:STEPS_TO_PLACE] if step.batch}
    theirs = {step.step: step.samples for step in earlier.steps}
    if not later.was_loaded or len(set(first.values())) < 2:
        return 0
    shifts = (number - 1 for number in theirs)
    return next((shift for shift in shifts if all(theirs.get(n + shift) == first[n] for n in first)), 0)


def _shifted(run: Measured, shift: int) -> Measured:
    points = [point._replace(step=point.step + shift) for point in run.points]
    steps = [replace(step, step=step.step + shift) for step in run.steps]
    return replace(run, points=points, steps=steps, shift=shift)


# MERGED: (was ratios.py) Says what the ratio between two runs' losses, norms or schedules equals, and which
# MERGED: of the two is off.


# With fewer, two schedules could fit each other by chance.
LEAST_RATES = 3


def explained(parting: Parting, runs: dict[str, Measured], at_fault: str | None) -> str:
    """This is empty unless the ratio is a number of the set-up. `at_fault` departs by itself."""
    if not parting.ratio or not 0 < parting.ratio < math.inf:
        return ""
    ratio = max(parting.ratio, 1 / parting.ratio)
    larger, smaller = list(runs) if parting.ratio > 1 else list(runs)[::-1]
    owners: dict[str, list[str]] = {}
    value = ratio
    for label, run in runs.items():
        loss_scale = next(point.loss_scale for point in run.points if point.step == parting.step)
        for notable, factors in notable_factors(run.ranks, run.accumulation, loss_scale).items():
            for factor in factors if math.isclose(notable, ratio, rel_tol=SAME_FACTOR) else []:
                owners.setdefault(factor, []).append(label)
                value = notable
    if not owners:
        return ""
    named = [factor if len(labels) > 1 else f"{factor} of {labels[0]}" for factor, labels in owners.items()]
    equals = f"The ratio is {value:.6g}, which equals {joined_by_and(named)}."

    if at_fault:
        return f"{equals} {at_fault} is off, as it departs from what its own script asks for."
    for label, off_by, size in ((smaller, 1 / value, "small"), (larger, value, "large")):
        if is_a_mean_times(runs[label].loss_factor, off_by):
            return f"{equals} {label} is off: its loss is {value:.6g} times too {size} for a mean."
    return f"{equals} Which of the two is off is not known."


def of_schedules(runs: dict[str, Measured]) -> str:
    """This is empty unless one run goes through the other's learning rates at another pace, or earlier."""
    rates = {label: {point.step: point.lr for point in run.points} for label, run in runs.items()}
    for fast, slow in permutations(runs):
        if _follows(rates[fast], rates[slow], pace=1, lead=1):
            return f"the schedule in {fast} is one step ahead of that in {slow}."
        for run in runs.values():
            for pace, factors in notable_factors(run.ranks, run.accumulation, 1).items():
                is_whole = pace > 1 and pace == int(pace)
                if is_whole and _follows(rates[fast], rates[slow], int(pace), lead=0):
                    return (
                        f"the schedule in {fast} moves {pace:g} times as fast as in {slow}, which equals "
                        f"{joined_by_and(list(map(str, factors)))}. See how often each steps its scheduler, "
                        "and give the schedule the length that fits."
                    )
    return ""


def _follows(fast: dict[int, float], slow: dict[int, float], pace: int, lead: int) -> bool:
    places = {step: 1 + lead + pace * (step - 1) for step in fast}
    pairs = [(fast[step], slow[place]) for step, place in places.items() if place in slow]
    are_equal = all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)
    return are_equal and len(set(pairs)) >= LEAST_RATES


# MERGED: (was comparison.py) The verdict on two recordings, from where they part and from the verdict on
# MERGED: each.


QUESTION = "Do the two runs train alike?"
MOST_CONFIG_KEYS = 40
_STAGE_OF_CHECK = {"loading": "initial state", "collectives": "collectives", "saving": "saved model"}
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
_CURVES = {"learning rate": ("lr", "learning rate"), "reduced gradient": ("grad_norm", "gradient norm")}


@dataclass(frozen=True, eq=False)
class Comparison(Finding):
    """Its `table` has the settings that differ."""

    each: dict[str, Finding] = field(default_factory=dict, repr=False, kw_only=True)
    """The verdict on each recording by itself."""
    shifts: dict[str, int] = field(default_factory=dict, repr=False, kw_only=True)
    """This is added to each one's steps. It is 0 unless that run was resumed."""

    def curves(self) -> tuple[str, pd.DataFrame]:
        """The quantity that shows best where they part, and its column by `arm` and `step`."""
        column, name = _CURVES.get(self.divergence.quantity if self.divergence else "", ("loss", "loss"))
        steps = Arms({label: own.records for label, own in self.each.items()}).steps
        steps = steps.assign(step=steps["step"] + [self.shifts.get(arm, 0) for arm in steps["arm"]])
        return name, steps[["arm", "step", column]].rename(columns={column: name})

    def to_dict(self) -> dict[str, Any]:
        rows = [] if self.table is None else self.table.to_numpy().tolist()
        verdicts = {name: own.verdict for name, own in self.each.items()}
        return super().to_dict() | {
            "settings": {name: values for name, *values in rows},
            "verdicts": verdicts,
        }


def compare_findings(each: dict[str, Finding]) -> Comparison:
    """Neither run need have a verdict of its own, as long as each has a step."""
    records = [record for own in each.values() for record in own.records if isinstance(record, Watched)]
    found = Comparison(QUESTION, "cannot_test", "", records=[*records], each=each)
    for label, own in each.items():
        if not own.records:
            return _as_in(found, label, f"In {label}: {own.summary}")
    first, second = each
    measured = dict(zip(each, lined_up(records[0].measured, records[1].measured), strict=True))
    pair = Pair(measured[first], measured[second], (first, second))
    shifts = {label: own.shift for label, own in measured.items()}
    partings = [*pair.partings(), *_of_their_own(each, shifts)]
    resumed = [
        f"{label} was resumed after step {shift}, and its steps are numbered on from there."
        for label, shift in shifts.items()
        if shift
    ]
    lost = [own.non_finite for own in each.values() if own.non_finite]
    found = replace(
        found,
        table=_settings((first, second), records),
        remarks=[*resumed, *(f"In {label}: {hint}" for label, own in each.items() for hint in own.remarks)],
        shifts=shifts,
        non_finite=min(lost, key=lambda own: own.step, default=None),
    )
    if partings:
        return _parted(found, partings, measured)
    for (label, own), record in zip(each.items(), records, strict=True):
        if not record.measured.has_ended_well or own.verdict == "inconclusive":
            return _as_in(
                found, label, f"They do not part in what could be compared. In {label}: {own.summary}"
            )
    if pair.doubts:
        summary = " ".join(["It is not settled whether they part.", *pair.doubts])
        return replace(found, verdict="inconclusive", summary=summary)
    return replace(found, verdict="agrees", summary=_agreement(pair, each))


def _as_in(found: Comparison, label: str, summary: str) -> Comparison:
    """What keeps one run from its end keeps the pair from agreeing. A fault of its own is no parting."""
    own = found.each[label]
    verdict = "inconclusive" if own.verdict == "differs" else own.verdict
    return replace(found, verdict=verdict, summary=summary, origin=own.origin)


def _of_their_own(each: dict[str, Finding], shifts: dict[str, int]) -> list[Parting]:
    """A fault or a NaN that only one of them has. That holds after the weights have drifted apart too."""
    found = []
    for (label, own), (other_label, other) in zip(each.items(), reversed(each.items()), strict=True):
        shift = shifts[label]
        last = int(other.records[0].steps["step"].max()) + shifts[other_label] - shift
        stage = _stage_of_fault(own)
        if stage and own.first_step and own.first_step <= last and _fault(own) != _fault(other):
            what = f"{label} departs from what its own script asks for"
            if own.causes and not own.divergence:
                what = f"in {label}, {own.causes[0].what}"
            found.append(
                Parting(
                    own.first_step + shift, stage, what, own.divergence.tensor if own.divergence else None
                )
            )
        if (
            (lost := own.non_finite)
            and lost.step <= last
            and lost.step < (other.non_finite.step if other.non_finite else last + 1)
        ):
            stage = {"forward": "forward pass", "backward": "reduced gradient"}.get(lost.pass_name, "update")
            what = f"only in {label} the {lost.quantity} is NaN or infinite. {lost.story()}".rstrip(". ")
            found.append(Parting(lost.step + shift, stage, what, lost.module))
    return found


def _stage_of_fault(finding: Finding) -> str | None:
    if finding.divergence:
        # A norm that is wrong shows in the clipping of one run, and in the gradient's norm of two.
        quantity = finding.divergence.quantity.replace("clipping", "reduced gradient", 1)
        return next((each for each in STAGES if quantity.startswith(each)), "update")
    failed = [check.name for check in finding.checks if check.result == "failed" and finding.first_step]
    return next((_STAGE_OF_CHECK[name] for name in failed if name in _STAGE_OF_CHECK), None)


def _fault(finding: Finding) -> object:
    return finding.first_step and (finding.first_step, [cause.what for cause in finding.causes])


def _parted(found: Comparison, partings: list[Parting], measured: dict[str, Measured]) -> Comparison:
    first = min(partings, key=lambda each: each.place)
    tensor = next((each.tensor for each in partings if each.place == first.place and each.tensor), None)
    at_fault = _at_fault(found, first)
    of_ratio = explained(first, measured, at_fault)
    found = replace(
        found,
        verdict="differs",
        summary=f"They part at step {first.step}, in the {first.stage}: {first.what}. {of_ratio}".strip(),
        remarks=[*found.remarks, *([] if at_fault else _on_tf32(measured))],
        first_step=first.step,
        divergence=Divergence(first.step, first.stage, tensor, None, "", pd.DataFrame()),
    )
    if at_fault:
        own = found.each[at_fault]
        return replace(
            found, cause=f"In {at_fault}: {own.cause or own.summary}", causes=own.causes, origin=own.origin
        )
    ignoring = [label for label, own in measured.items() if own.ignores_label_count]
    if len(ignoring) == 1 and first.stage in ("loss", "reduced gradient"):
        cause = Cause.seen(
            "label count",
            IGNORES_LABEL_COUNT,
            f"Consistent with this: in {ignoring[0]}, {IGNORES_LABEL_COUNT}.",
        )
        return replace(
            found, cause=f"{cause.sentence} {PASS_LABEL_COUNT}", causes=[cause], origin="your_code"
        )
    doubted = [
        (label, cause)
        for label, own in found.each.items()
        for cause in own.causes
        if own.verdict == "inconclusive" and first.stage in _STAGES_OF_DOUBT.get(cause.kind, ())
    ]
    if len(doubted) == 1:
        label, cause = doubted[0]
        said = f"Consistent with this: in {label}, {cause.what}."
        return replace(found, cause=said, causes=[cause], origin="your_code")
    pace = of_schedules(measured) if first.stage == "learning rate" else ""
    if pace:
        return replace(found, cause=f"Consistent with this: {pace}")
    schedulers = {label: own.scheduler for label, own in measured.items()}
    if first.stage == "learning rate" and len(set(schedulers.values())) > 1:
        label, name = next((label, name) for label, name in schedulers.items() if name)
        what = f"in {label}, the config's {name} takes the place of the other run's schedule"
        return replace(found, cause=f"Consistent with this: {what}.")
    return found


def _on_tf32(measured: dict[str, Measured]) -> list[str]:
    """A CPU ignores the setting, and a recording from before it was kept does not have it."""
    used = {
        label: "off" if own.device == "cpu" else own.settings.get("TF32") for label, own in measured.items()
    }
    if None in used.values() or len(set(used.values())) == 1:
        return []
    each = "; ".join(f"{where} in {label}" for label, where in used.items())
    return [f"Their use of TF32 differs ({each}). Its rounding alone can part two correct runs in fp32."]


def _at_fault(found: Comparison, first: Parting) -> str | None:
    """This is the run whose own fault, which the other does not share, accounts for where they part."""
    one, other = found.each.values()
    for label, own in found.each.items() if _fault(one) != _fault(other) else ():
        stage = _stage_of_fault(own)
        if not stage or not own.first_step:
            continue
        step = own.first_step + found.shifts[label]
        if step < first.step or (
            step == first.step and stage == first.stage.replace("clipping", "reduced gradient")
        ):
            return label
    return None


def _agreement(pair: Pair, each: dict[str, Finding]) -> str:
    assert pair.widest
    limits = pair.limits[0]
    samples = pair.steps_with_same_samples
    same = f"samples and settings are the same in {counted(samples, 'step')}, and the learning rate in"
    sentences = [
        f"They do not part: {same if samples else 'the learning rate is the same in'} {len(pair.points)}.",
        f"While the weights are the same ({counted(len(pair.limits), 'step')}), loss and gradient match to "
        f"within {limits.loss:.1%} of the loss and {limits.norm:.0%} of the norm.",
        f"In all steps, their mean losses stay within {pair.widest.share:.1%} of each other.",
    ]
    if pair.first > 1:
        sentences[0] = f"From step {pair.first}, where one was resumed, t{sentences[0][1:]}"
    unjudged = [f"In {label}: {own.summary}" for label, own in each.items() if own.verdict == "cannot_test"]
    sentences += unjudged or ["Each run was also judged by itself."]
    first = next(iter(each.values()))
    if first.verdict == "differs":
        sentences.append(f"Both depart alike from what they ask for: {first.why}.")
    return " ".join(sentences)


def flat_config(config: dict[str, Any]) -> dict[str, str]:
    rows = pd.json_normalize([config]).to_dict("records")
    return {str(key): str(value) for row in rows for key, value in row.items()}


def _settings(labels: tuple[str, ...], records: list[Watched]) -> pd.DataFrame:
    ours, theirs = (settings_of(record) | record.provenance for record in records)
    if all(record.run.abilities.deepspeed for record in records):
        configs = [flat_config(record.measured.config) for record in records]
        keys = [key for key in configs[0] | configs[1] if configs[0].get(key) != configs[1].get(key)][
            :MOST_CONFIG_KEYS
        ]
        ours, theirs = (
            own | {key: config.get(key, "") for key in keys}
            for own, config in zip((ours, theirs), configs, strict=True)
        )
    rows = [[name, ours.get(name, ""), theirs.get(name, "")] for name in ours | theirs if name != "deepspeed"]
    return pd.DataFrame([row for row in rows if row[1] != row[2]], columns=["setting", *labels])


# MERGED: (was set_ups.py) Says what differs between a run that raised an error and one that did not,
# MERGED: however early it raised.


UNSET = "not set"


def with_set_ups(found: Comparison, results: dict[str, Results]) -> Comparison:
    """What differs is only where to look, so the verdict and the origin stay."""
    for bad, good in (list(results), list(reversed(results))):
        raised = results[bad].raised_with
        measured = results[good].measured
        if raised and measured and not results[good].raised_with:
            own = results[bad].measured
            if own and own.config:
                # The latest config may be another engine's than that of the one that trains.
                raised = {**raised, "config": own.config}
            return _with_differences(found, bad, good, raised, measured)
    return found


def _with_differences(
    found: Comparison, bad: str, good: str, raised: SetUp, measured: Measured
) -> Comparison:
    # Only the run that raised has its versions without the build's suffix.
    versions = {name: version.partition("+")[0] for name, version in measured.provenance.items()}
    pairs = {name: (own, versions[name]) for name, own in raised["packages"].items() if name in versions}
    pairs |= _settings_at_error(raised, measured)
    pairs = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    named = [f"{name} ({ours} in {bad}, {theirs} in {good})" for name, (ours, theirs) in pairs.items()]
    if len(named) > MOST_NAMED:
        named[MOST_NAMED:] = ["more"]
    if named:
        said = f"Only {bad} raises an error, and they differ in {joined_by_and(named)}."
    else:
        said = f"Only {bad} raises an error. No version or setting that both recorded differs."
    if raised["config"] is None and measured.config:
        said += f" In {bad}, DeepSpeed had not read a config by then."
    table = found.table
    if table is None and pairs:
        rows = [[name, *pair] for name, pair in pairs.items()][:MOST_CONFIG_KEYS]
        table = pd.DataFrame(rows, columns=["setting", bad, good])[["setting", *found.each]]
    return replace(found, summary=f"{found.summary} {said}", table=table)


def _settings_at_error(raised: SetUp, measured: Measured) -> dict[str, tuple[str, str]]:
    if raised["config"] is None:
        return {}
    if not measured.config:
        return {"the use of DeepSpeed": ("yes", "no")}
    ours = flat_config(raised["config"])
    theirs = flat_config(measured.config)
    # A front end fills in each "auto" only as it makes the engine, and then adds keys of its own.
    is_unfinished = "auto" in ours.values()
    keys = [key for key in ours if ours[key] != "auto"] if is_unfinished else list(ours | theirs)
    return {key: (ours.get(key, UNSET), theirs.get(key, UNSET)) for key in keys}
