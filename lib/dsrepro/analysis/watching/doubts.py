"""Does a watched script do something that it may mean, but hardly any script does?

An example is a loss that the script divides by the accumulation, and DeepSpeed then divides again. The engine
is right to follow that, so no check fails. But the run is not said to agree, since its reporter would take
that for all being well. It is `inconclusive`, and the summary opens with what was seen and what to change.

The file has three parts: what a doubt does to a finding, how each doubt is found, and how each is worded.
`verdict.py` calls the first, and docs/watching.md lists the doubts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from dsrepro.analysis.judge import wording
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.checks import gradient
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.config.keys import lookup
from dsrepro.contract.recording import Clip, Passes, ScriptStep
from dsrepro.system.wording import counted
from dsrepro.values.checks import Check, CheckName, with_check
from dsrepro.values.finding import Cause, Finding
from dsrepro.values.recording import Recording

# The kinds of doubt. Each becomes the `kind` of a cause, and `comparison.py` looks some of them up.
LOSS_FACTOR = "scale"
INITIALIZATION = "initialization"
LABEL_SHIFT = "label shift"
BATCH = "batch size"
VOID_CLIPPING = "void clipping"
VOID_SCHEDULE = "void schedule"
VOID_TERM = "void term"
NO_GRADIENT = "no gradient"
WEIGHT_PRECISION = "weight precision"
# A gradient that was clipped in 16 bits is within this share of its limit.
_CLIPPING_SLACK = 0.05
# Some unused weights are ordinary, such as a pooler's, so this share of the tensors may get no gradient.
_MOST_UNREACHED = 0.5
# Micro-batches with unequal numbers of labels move a mean of means by a few percent.
SAME_FACTOR = 0.05
# A trainer may count each sequence's first label, which no token predicts.
_LEAST_OF_A_MEAN = 0.85

IGNORES_LABEL_COUNT = "the loss ignores num_items_in_batch, which Trainer counts on it to divide by"
PASS_LABEL_COUNT = "In compute_loss, hand it to the model, or divide the summed loss by it."


@dataclass(frozen=True)
class Doubt:
    """One thing that the script does, with what to change."""

    kind: str
    check: CheckName
    """This is the check that cannot be said to have passed."""
    what: str
    """A clause that says what was seen."""
    advice: str
    can_give_nan: bool = False

    def __str__(self) -> str:
        return f"{wording.as_sentence(self.what)} {self.advice}"


# What a doubt does to a finding.


def with_doubts(finding: Finding, run: JoinedRun) -> Finding:
    """Adds the run's doubts to its finished finding, in the summary or as notes."""
    doubts = list(_find_doubts(run))
    leading = _leading_doubts(doubts, finding)
    notes = [str(doubt) for doubt in doubts if doubt not in leading]
    finding = replace(finding, remarks=[*finding.remarks, *notes])
    if not leading:
        return finding

    checks = finding.checks
    for doubt in leading:
        if not finding.has_failed(doubt.check):
            checks = with_check(checks, Check(doubt.check, "not_run", f"It is not settled, as {doubt.what}."))
    causes = [Cause.seen(doubt.kind, doubt.what, f"Consistent with this: {doubt.what}.") for doubt in leading]
    finding = replace(finding, checks=checks, causes=[*causes, *finding.causes])

    sentences = " ".join(map(str, leading))
    if finding.verdict == "agrees":
        summary = f"{sentences} If that is meant, the rest shows no difference. {finding.summary}"
        return replace(finding, verdict="inconclusive", summary=summary)
    if finding.non_finite:
        return replace(finding, summary=f"{finding.summary} {sentences}")
    return replace(finding, summary=f"{sentences} {finding.summary}", origin=None)


def _leading_doubts(doubts: list[Doubt], finding: Finding) -> list[Doubt]:
    """Returns those that go into the summary. Beside a crash or a fault, one would be taken for its cause."""
    if finding.verdict in ("agrees", "inconclusive"):
        return [doubt for doubt in doubts if doubt.can_give_nan or not finding.non_finite]
    if {cause.kind for cause in finding.causes} == {"unused parameter"}:
        # That ZeRO decays such weights matters far less than that they get no gradient.
        return [doubt for doubt in doubts if doubt.kind == NO_GRADIENT]
    return []


def doubt_agreement(finding: Finding, assessment: Assessment) -> Finding:
    """Withholds the agreement on one optimizer's steps, if they were right only from a doubtful start.

    The judge takes the script's loss, its leftover gradients and its optimizer's moments as they are. These
    doubts replace the summary and name no cause, so they are no `Doubt`.
    """
    recording = assessment.joined.recording
    if step := gradient.first_step_scaled(recording, "doubtful"):
        return replace(finding, verdict="inconclusive", summary=_word_undivided_term(step))
    if steps := recording.steps_with("keeps_others_gradient"):
        return replace(finding, verdict="inconclusive", summary=_word_others_gradient(steps[0]))

    # A script may reset its optimizer now and then, but hardly in two steps in a row of those that are read.
    reset_steps = [step for step, is_reset in assessment.resets.items() if is_reset]
    if any(earlier and later for earlier, later in pairwise(assessment.resets.values())):
        summary = _word_lost_state(reset_steps)
        checks = with_check(finding.checks, Check("update", "not_run", summary))
        return replace(finding, verdict="inconclusive", summary=summary, checks=checks)
    if reset_steps:
        return wording.add_sentence(finding, _word_reset_state(reset_steps[0]))
    return finding


# How each doubt is found. Each function reads the recording, and hands its facts to one of the next part.


def _find_doubts(run: JoinedRun) -> Iterator[Doubt]:
    yield from _find_bad_initial_weights(run)
    yield from _find_unasked_fp16(run)
    yield from _find_label_shift(run.recording)
    yield from _find_other_batch(run.recording)
    yield from _find_void_schedule(run.recording)
    # Ranks that each hold a slice of the model or of a sample share the loss in their own way.
    if run.is_whole and not run.setup.unjudgeable:
        yield from _find_loss_factor(run)
        yield from _find_void_clipping(run)
    # Where nothing is learnt every term of the loss is void, so a void term would be no news.
    missing_gradients = list(_find_missing_gradients(run))
    yield from missing_gradients
    if not missing_gradients:
        yield from _find_void_term(run)


def _find_bad_initial_weights(run: JoinedRun) -> Iterator[Doubt]:
    script = run.recording.script
    first = next(run.steps(), None)
    if not script or not first or first.number != 1:
        return
    is_not_finite = ~np.isfinite(run.pick_norms(first.before.picks["weight"]))
    if first.before.totals is not None:
        is_not_finite |= ~np.isfinite(run.segment_sums(first.before.totals[:, 0]))
    # A weight may be infinite on purpose, as a mask is, so this counts only if step 1 is not finite either.
    non_finite = run.recording.non_finite
    if non_finite and non_finite.step == 1 and is_not_finite.any():
        yield _word_non_finite_weight(run.names[int(np.argmax(is_not_finite))])

    # Under zero.Init a partitioned weight is empty, so `normal_` or `uniform_` on it changes nothing.
    uninitialized = script.get("lost_draws")
    if uninitialized and not first.was_loaded:
        yield _word_lost_initialization(uninitialized)


def _find_unasked_fp16(run: JoinedRun) -> Iterator[Doubt]:
    """DeepSpeed casts a model to the config's type, but not the parts that zero.Init has made."""
    script = run.recording.script
    if not script or run.header["engine"] != "deepspeed":
        return
    weight = script.get("stored_as", {}).get("float16")
    if weight and not lookup(script["config"], "fp16.enabled"):
        yield _word_unasked_fp16(weight, under_zero_init=run.header["born_partitioned"])


def _find_label_shift(recording: Recording) -> Iterator[Doubt]:
    """A language model should score each position on the next token, which is a shift of 1."""
    # A batch can be so repetitive that several shifts fit it, so only those that fit every batch count.
    fitting = [set(passes["label_shifts"]) for passes in _all_passes(recording) if "label_shifts" in passes]
    shifts = set.intersection(*fitting) if fitting else set()
    if shifts == {2}:
        yield _word_labels_shifted_twice()
    # An autoencoder is rightly scored on its own inputs.
    elif shifts == {0} and recording.script and recording.script.get("is_causal"):
        yield _word_unshifted_labels()


def _find_other_batch(recording: Recording) -> Iterator[Doubt]:
    """The engine counts calls of `step`, and not backward passes, so the two can get out of line."""
    steps = [rows[0]["script"] for rows in recording.steps.values()]
    detailed = [step for step in steps if step and step["passes"]]
    miscounted = [step for step in detailed if _holds_another_batch(step)]
    # A few such steps are ordinary, as at an epoch's end.
    if len(miscounted) > len(detailed) / 2:
        first = miscounted[0]
        miscount = first["miscount"]
        yield _word_other_batch(first["micro_batches"], miscount["step_calls"], miscount["accumulation"])


def _holds_another_batch(step: ScriptStep) -> bool:
    miscount = step.get("miscount")
    passes = step["passes"]
    if not miscount or not passes:
        return False
    accumulation = miscount["accumulation"]
    # Adversarial training and several losses go back through one micro-batch more than once.
    distinct_inputs = len(set(passes["inputs"]))
    if step["micro_batches"] > accumulation and distinct_inputs == accumulation:
        return False
    # A script may accumulate by itself, if it takes the mean and the engine does not accumulate too.
    mean_cross_entropy = (passes["cross_entropy"] or 0) / max(step["scored"], 1)
    factor = sum(passes["losses"]) / mean_cross_entropy if mean_cross_entropy else None
    takes_the_mean = miscount["is_averaged"] or is_a_mean_times(factor, 1)
    return accumulation > 1 or not takes_the_mean


def _find_void_schedule(recording: Recording) -> Iterator[Doubt]:
    """Finds two steps between which the scheduler's rate moves, while the update's stays."""
    steps = [rows[0] for rows in recording.steps.values()]
    for earlier, later in pairwise(steps):
        scheduled_before = earlier["script"].get("scheduled_lr") if earlier["script"] else None
        scheduled = later["script"].get("scheduled_lr") if later["script"] else None
        if scheduled_before is None or scheduled is None:
            continue
        # A script may copy a schedule's rate across, or scale it. Then the update's rate moves as well.
        if scheduled != scheduled_before and later["lr"] == earlier["lr"]:
            yield _word_void_schedule(later["step"], scheduled, applied=later["lr"])
            return


def _find_loss_factor(run: JoinedRun) -> Iterator[Doubt]:
    """The step's loss should be a mean over its labels, however they are dealt out."""
    factor = gradient.loss_factor(run.recording)
    divisors = _likely_divisors(run)
    first_passes = run.recording.passes.get(1, [])
    has_label_count = any(passes.get("has_label_count") for passes in first_passes)

    too_small_by = [name for name, count in divisors.items() if is_a_mean_times(factor, 1 / count)]
    if too_small_by:
        is_trainers = run.header["engine"] == "deepspeed" and has_label_count
        yield _word_loss_too_small(divisors[too_small_by[0]], too_small_by, is_trainers)

    # A loss that is a sum can be larger by any number, so this needs Trainer's word that it is a mean.
    too_large_by = [name for name, count in divisors.items() if is_a_mean_times(factor, count)]
    ignores_count = ignores_label_count(run.recording)
    if too_large_by and (has_label_count or ignores_count):
        yield _word_loss_too_large(divisors[too_large_by[0]], too_large_by, ignores_count)


def _likely_divisors(run: JoinedRun) -> dict[str, int]:
    """Returns, by name, the numbers by which a loss is often divided once too often or too seldom."""
    accumulation = run.setup.recipe.accumulation
    ranks = run.setup.ranks
    divisors = {"the accumulation": accumulation}
    # Without an engine that averages, a script rightly divides by the ranks itself.
    if run.header["engine"] != "pytorch":
        divisors["the ranks"] = ranks
        if accumulation > 1 and ranks > 1:
            divisors["both the accumulation and the ranks"] = accumulation * ranks
    return {name: count for name, count in divisors.items() if count > 1}


def is_a_mean_times(loss_factor: float | None, multiple: float) -> bool:
    """Whether `loss_factor`, the ratio of a loss to the mean over its labels, is about `multiple`."""
    return loss_factor is not None and _LEAST_OF_A_MEAN <= loss_factor / multiple <= 1 + SAME_FACTOR


def ignores_label_count(recording: Recording) -> bool:
    """Whether Trainer had `num_items_in_batch` in the first step, and the model was not given it."""
    return any(passes.get("ignores_label_count") for passes in recording.passes.get(1, []))


def _find_void_clipping(run: JoinedRun) -> Iterator[Doubt]:
    """Whatever makes a script's own clipping void, it shows in the gradient that reaches the optimizer."""
    clips = _clips_by_step(run)
    if not clips:
        return
    for step in run.steps():
        if step.skipped:
            continue
        for clip in clips.get(step.number, []):
            size = _size_that_shows_no_clipping(step, clip)
            if size is not None:
                yield _word_void_clipping(clip, run.setup.recipe.clipping, step.number, size)
                return


def _clips_by_step(run: JoinedRun) -> dict[int, list[Clip]]:
    """Returns the calls of `clip_grad_norm_` and `clip_grad_value_`, by the step that each is for."""
    config_limit = run.setup.recipe.clipping or 0
    clips: dict[int, list[Clip]] = {}
    for number, rows in run.recording.steps.items():
        script_step = rows[0]["script"]
        if not script_step:
            continue
        for clip in script_step.get("clips", []):
            # A limit that the config has too is DeepSpeed's to keep, and the gradient's check sees to that.
            if clip["by"] == "value" or not math.isclose(clip["limit"], config_limit, rel_tol=1e-6):
                # A call after the engine has updated, as under accelerate, is recorded with the next step.
                meant_for = number - 1 if clip["is_late"] else number
                clips.setdefault(meant_for, []).append(clip)
    return clips


def _size_that_shows_no_clipping(step: JoinedStep, clip: Clip) -> float | None:
    """Returns the gradient's largest element or its norm, if the clipping cannot have left it so."""
    highest = clip["limit"] * (1 + _CLIPPING_SLACK)
    if clip["by"] == "value":
        largest = float(np.abs(step.given.picks).max(initial=0))
        return largest if largest > highest else None
    norm = float(np.linalg.norm(step.given.norms))
    # A norm below the limit shows it too, if the limit should have acted and a lower one has.
    # That holds only for a late call: one in time may have acted, and the config's limit after it.
    should_have_acted = clip["is_late"] and (step.rows[0]["grad_norm"] or 0) > highest
    is_clipped_lower = should_have_acted and norm < clip["limit"] * (1 - _CLIPPING_SLACK)
    return norm if norm > highest or is_clipped_lower else None


def _find_missing_gradients(run: JoinedRun) -> Iterator[Doubt]:
    has_gradient = np.zeros(len(run.names), dtype=bool)
    is_all_zero = True
    has_steps = False
    for step in run.steps():
        if step.skipped:
            continue
        has_steps = True
        has_gradient |= step.taps.reached
        is_all_zero = is_all_zero and not step.taps.norms.any()
        # Joining a step is slow, and in most runs the first settles this.
        if not is_all_zero and 1 - has_gradient.mean() <= _MOST_UNREACHED:
            return
    if not has_steps:
        return

    unreached = [name for name, is_reached in zip(run.names, has_gradient, strict=True) if not is_reached]
    if len(unreached) > _MOST_UNREACHED * len(run.names):
        yield _word_unreached_tensors(unreached, total=len(run.names))
    elif is_all_zero:
        yield _word_zero_gradient()


def _find_void_term(run: JoinedRun) -> Iterator[Doubt]:
    # A factor may grow from zero, or be zero only on a rank that has no data for its term. So it takes
    # several steps, and every rank in each.
    has_several_steps = len(run.recording.passes) > 1
    if has_several_steps and all(passes.get("has_void_term") for passes in _all_passes(run.recording)):
        yield _word_void_term(uses_deepspeed=run.header["engine"] == "deepspeed")


def _all_passes(recording: Recording) -> list[Passes]:
    """Returns what each rank's passes did in each step that was read in detail."""
    return [passes for by_rank in recording.passes.values() for passes in by_rank]


# How each doubt is worded. Nothing here reads the recording.


def _word_non_finite_weight(weight: str) -> Doubt:
    what = f"the weight {weight} is not finite before the first step"
    advice = "Initialize it if no checkpoint has it, or else look at the checkpoint and at its type's range."
    return Doubt(INITIALIZATION, "forward", what, advice, can_give_nan=True)


def _word_lost_initialization(weights: list[str]) -> Doubt:
    what = (
        f"the random initialization of {_first_and_count(weights)} did nothing, as zero.Init had already "
        "partitioned the weights"
    )
    advice = (
        "Initialize them within deepspeed.zero.GatheredParameters, build the model without zero.Init, or "
        "upgrade the library that builds it."
    )
    return Doubt(INITIALIZATION, "forward", what, advice, can_give_nan=True)


def _word_unasked_fp16(weight: str, under_zero_init: bool) -> Doubt:
    what = f"the weight {weight} is held in fp16, with no loss scale, as the config does not enable fp16"
    advice = "Load the model in the config's type."
    if under_zero_init:
        advice = "zero.Init makes fp16 weights unless it is given the config or a dtype. Give it the config."
    return Doubt(WEIGHT_PRECISION, "forward", what, advice, can_give_nan=True)


def _word_labels_shifted_twice() -> Doubt:
    what = "the labels are shifted twice, so each position is scored on the token after the next"
    advice = "A model of transformers shifts them itself, so give it labels that equal input_ids."
    return Doubt(LABEL_SHIFT, "data", what, advice)


def _word_unshifted_labels() -> Doubt:
    what = "the labels are not shifted, so each position is scored on the token that it was given"
    return Doubt(LABEL_SHIFT, "data", what, "Score the logits at each position against the next token.")


def _word_other_batch(passes: int, step_calls: int, accumulation: int) -> Doubt:
    what = (
        f"an update holds {passes} backward {'pass' if passes == 1 else 'passes'} and "
        f"{counted(step_calls, 'call')} of engine.step, where the config's accumulation is "
        f"{accumulation}, so its batch is {passes / accumulation:.3g} times the config's"
    )
    advice = "Call engine.step once after each backward pass, as the engine counts those calls."
    if passes > accumulation:
        advice = (
            "Two layers may both be accumulating, the script or its trainer and DeepSpeed. Leave it to "
            "gradient_accumulation_steps: call engine.step after every backward pass, and do not divide the "
            "loss."
        )
    return Doubt(BATCH, "gradient", what, advice)


def _word_void_schedule(step: int, scheduled: float, applied: float) -> Doubt:
    what = (
        "the scheduler sets the rates of other parameter groups than those that are updated: in step "
        f"{step} it has {scheduled:.3g}, while the update stays at {applied:.3g}"
    )
    advice = (
        "Build the scheduler on the optimizer that is stepped. Under DeepSpeed that is engine.optimizer, "
        "which an optimizer in the config replaces. Loading an optimizer's state makes its groups anew."
    )
    return Doubt(VOID_SCHEDULE, "update", what, advice)


def _word_loss_too_small(count: int, divisor_names: list[str], is_trainers: bool) -> Doubt:
    what = (
        f"the script or its trainer divides each loss by {count} ({' or '.join(divisor_names)}) once too "
        f"often, so the gradient is {count} times too small"
    )
    advice = "Remove that division, as DeepSpeed or the script already takes the mean."
    if is_trainers:
        advice = (
            "Trainer's loss is already a share of the step's. Upgrade transformers, or see that "
            "engine.backward gets scale_wrt_gas=False and that the labels are counted once."
        )
    return Doubt(LOSS_FACTOR, "gradient", what, advice)


def _word_loss_too_large(count: int, divisor_names: list[str], ignores_count: bool) -> Doubt:
    effect = f"so the gradient is {count} times too large"
    if ignores_count:
        return Doubt(LOSS_FACTOR, "gradient", f"{IGNORES_LABEL_COUNT}, {effect}", PASS_LABEL_COUNT)
    what = f"the loss is {count} times ({' or '.join(divisor_names)}) the mean over its labels, {effect}"
    advice = "See that the model divides by num_items_in_batch, or set accepts_loss_kwargs = False."
    return Doubt(LOSS_FACTOR, "gradient", what, advice)


def _word_void_clipping(clip: Clip, config_limit: float | None, step: int, size: float) -> Doubt:
    setting = f"{config_limit:g}" if config_limit else "off"
    if clip["by"] == "value":
        evidence = f"an element of {size:.3g}"
        advice = "Use gradient_clipping, or clamp each gradient in a hook on its weight."
    else:
        evidence = f"a norm of {size:.3g}"
        advice = f"Set gradient_clipping to {clip['limit']:g} in DeepSpeed's config."
    what = (
        f"the script's clip_grad_{clip['by']}_ at {clip['limit']:g} does nothing, as DeepSpeed clips "
        f"only by the config's gradient_clipping, which is {setting}, "
        f"and step {step}'s gradient reaches the optimizer with {evidence}"
    )
    return Doubt(VOID_CLIPPING, "gradient", what, advice)


def _word_unreached_tensors(unreached: list[str], total: int) -> Doubt:
    what = f"most trained tensors never get a gradient: {_first_and_count(unreached)}, of {total}"
    advice = (
        "Look for a detach or a no_grad, and for reentrant checkpointing whose input needs no gradient. "
        "Freeze what is not meant to train."
    )
    return Doubt(NO_GRADIENT, "gradient", what, advice)


def _word_zero_gradient() -> Doubt:
    what = "the gradient is exactly zero in every step that was read, so nothing is learnt"
    advice = "Look for a factor or a mask of zero in the loss, and for terms that cancel."
    return Doubt(NO_GRADIENT, "gradient", what, advice)


def _word_void_term(uses_deepspeed: bool) -> Doubt:
    what = (
        "a term that the model gives, such as an auxiliary loss, goes into the loss with a factor of "
        "zero in every step that was read"
    )
    advice = "See where its coefficient is read."
    if uses_deepspeed:
        advice += " The engine's `config` is DeepSpeed's, and the model's is `engine.module.config`."
    return Doubt(VOID_TERM, "gradient", what, advice)


def _word_undivided_term(step: int) -> str:
    return (
        f"At step {step}, a term of the loss reads the weights directly, and DeepSpeed's hooks do not "
        "divide it by the accumulation. That matters unless the term is zero."
    )


def _word_others_gradient(step: int) -> str:
    return (
        f"In step {step}, its gradient still holds a backward pass on which another optimizer has taken a "
        "step. Unless that is meant, clear its gradients just before its own backward pass. Given that "
        "gradient, each update is right."
    )


def _word_lost_state(steps: list[int]) -> str:
    return (
        f"The optimizer does not keep its state: {len(steps)} of the steps that were read begin with other "
        f"moments than the step before left, first step {steps[0]}. Unless the script resets them on "
        "purpose, they are being lost. Given those moments, each update is right."
    )


def _word_reset_state(step: int) -> str:
    return (
        f"But the optimizer's state was changed just before step {step}, and no checkpoint was loaded. "
        "That is taken to be meant."
    )


def _first_and_count(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
