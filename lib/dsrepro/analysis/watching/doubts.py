"""What a script may mean, but hardly ever does. The engine is right to follow it, so no check fails.

A run with such a doubt is not said to agree, since its reporter would take that for all being well.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from dsrepro.analysis.judge import wording
from dsrepro.analysis.judge.checks import gradient
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.config.keys import lookup
from dsrepro.contract.recording import Clip, ScriptStep
from dsrepro.system.wording import counted
from dsrepro.values.checks import Check, Name, with_check
from dsrepro.values.finding import Cause, Finding

LOSS_FACTOR = "scale"
INITIALIZATION = "initialization"
LABEL_SHIFT = "label shift"
NO_GRADIENT = "no gradient"
BATCH = "batch size"
VOID_CLIPPING = "void clipping"
VOID_SCHEDULE = "void schedule"
VOID_TERM = "void term"
# A gradient that was clipped in 16 bits is within this of its limit.
CLIPPING_SLACK = 0.05
# Some unused weights are ordinary, such as a pooler's.
MOST_UNREACHED = 0.5


@dataclass(frozen=True)
class Doubt:
    kind: str
    check: Name
    """This is the check that cannot be said to have passed."""
    what: str
    """A clause."""
    advice: str
    can_give_nan: bool = False

    def __str__(self) -> str:
        return f"{self.what[0].upper()}{self.what[1:]}. {self.advice}"


def with_doubts(finding: Finding, run: JoinedRun) -> Finding:
    """Beside another finding, such as a crash, a doubt is only a note, lest it be taken for the cause."""
    doubts = list(_doubts(run))
    leading = []
    if finding.verdict in ("agrees", "inconclusive"):
        leading = [each for each in doubts if each.can_give_nan or not finding.non_finite]
    elif {cause.kind for cause in finding.causes} == {"unused parameter"}:
        # That ZeRO decays such weights matters far less than that they get no gradient.
        leading = [each for each in doubts if each.kind == NO_GRADIENT]
    finding = replace(
        finding, remarks=[*finding.remarks, *(str(each) for each in doubts if each not in leading)]
    )
    if not leading:
        return finding

    said = " ".join(map(str, leading))
    checks = finding.checks
    for each in leading:
        if not finding.has_failed(each.check):
            checks = with_check(checks, Check(each.check, "not_run", f"It is not settled, as {each.what}."))
    causes = [Cause.seen(each.kind, each.what, f"Consistent with this: {each.what}.") for each in leading]
    finding = replace(finding, checks=checks, causes=[*causes, *finding.causes])
    if finding.verdict == "agrees":
        summary = f"{said} If that is meant, the rest shows no difference. {finding.summary}"
        return replace(finding, verdict="inconclusive", summary=summary)
    if finding.non_finite:
        return replace(finding, summary=f"{finding.summary} {said}")
    return replace(finding, summary=f"{said} {finding.summary}", origin=None)


def _doubts(run: JoinedRun) -> Iterator[Doubt]:
    yield from _of_initial_weights(run)
    yield from _of_precision(run)
    yield from _of_labels(run)
    yield from _of_batch(run)
    yield from _of_schedule(run)
    # Ranks that each hold a slice of the model or of a sample share the loss in their own way.
    if run.is_whole and not run.setup.beyond:
        yield from _of_loss_factor(run)
        yield from _of_clipping(run)
    # Where nothing is learnt, every term is void.
    yield from list(_of_gradients(run)) or _of_terms(run)


def _of_initial_weights(run: JoinedRun) -> Iterator[Doubt]:
    script = run.recording.script
    first = next(run.steps(), None)
    if not script or not first or first.number != 1:
        return
    # A weight may be infinite on purpose, as a mask is, so this counts only where the run is lost at once.
    lost = run.recording.non_finite
    spoilt = ~np.isfinite(run.pick_norms(first.before.picks["weight"]))
    if first.before.totals is not None:
        spoilt |= ~np.isfinite(run.segment_sums(first.before.totals[:, 0]))
    if lost and lost.step == 1 and spoilt.any():
        what = f"the weight {run.names[int(np.argmax(spoilt))]} is not finite before the first step"
        advice = (
            "Initialize it if no checkpoint has it, or else look at the checkpoint and at its type's range."
        )
        yield Doubt(INITIALIZATION, "forward", what, advice, can_give_nan=True)

    names = script.get("lost_draws")
    if names and not first.was_loaded:
        what = (
            f"the random initialization of {_first_of(names)} did nothing, as zero.Init had already "
            "partitioned the weights"
        )
        advice = (
            "Initialize them within deepspeed.zero.GatheredParameters, build the model without zero.Init, or "
            "upgrade the library that builds it."
        )
        yield Doubt(INITIALIZATION, "forward", what, advice, can_give_nan=True)


def _of_precision(run: JoinedRun) -> Iterator[Doubt]:
    """DeepSpeed casts a model to the config's type, but not the parts that zero.Init has made."""
    script = run.recording.script
    name = script.get("stored_as", {}).get("float16") if script else None
    if (
        not script
        or not name
        or run.header["engine"] != "deepspeed"
        or lookup(script["config"], "fp16.enabled")
    ):
        return
    what = f"the weight {name} is held in fp16, with no loss scale, as the config does not enable fp16"
    advice = "Load the model in the config's type."
    if run.header["born_partitioned"]:
        advice = "zero.Init makes fp16 weights unless it is given the config or a dtype. Give it the config."
    yield Doubt("weight precision", "forward", what, advice, can_give_nan=True)


def _of_labels(run: JoinedRun) -> Iterator[Doubt]:
    """A batch can be so repetitive that several shifts fit it, so only those that fit every batch count."""
    passes = [own for ranks in run.recording.passes.values() for own in ranks]
    fitting = [set(own["label_shifts"]) for own in passes if "label_shifts" in own]
    shifts = set.intersection(*fitting) if fitting else set()
    script = run.recording.script
    if shifts == {2}:
        what = "the labels are shifted twice, so each position is scored on the token after the next"
        advice = "A model of transformers shifts them itself, so give it labels that equal input_ids."
        yield Doubt(LABEL_SHIFT, "data", what, advice)
    # An autoencoder is rightly scored on its own inputs.
    elif shifts == {0} and script and script.get("is_causal"):
        what = "the labels are not shifted, so each position is scored on the token that it was given"
        yield Doubt(LABEL_SHIFT, "data", what, "Score the logits at each position against the next token.")


def _of_batch(run: JoinedRun) -> Iterator[Doubt]:
    """The engine counts calls of `step`, not passes. A few odd steps are ordinary, as at an epoch's end."""
    scripts = [rows[0]["script"] for rows in run.recording.steps.values()]
    read = [each for each in scripts if each and each["passes"]]
    odd = [each for each in read if _holds_another_batch(each)]
    if len(odd) <= len(read) / 2:
        return
    passes = odd[0]["micro_batches"]
    miscount = odd[0]["miscount"]
    accumulation = miscount["accumulation"]
    what = (
        f"an update holds {passes} backward {'pass' if passes == 1 else 'passes'} and "
        f"{counted(miscount['step_calls'], 'call')} of engine.step, where the config's accumulation is "
        f"{accumulation}, so its batch is {passes / accumulation:.3g} times the config's"
    )
    advice = "Call engine.step once after each backward pass, as the engine counts those calls."
    if passes > accumulation:
        advice = (
            "Two layers may both be accumulating, the script or its trainer and DeepSpeed. Leave it to "
            "gradient_accumulation_steps: call engine.step after every backward pass, and do not divide the "
            "loss."
        )
    yield Doubt(BATCH, "gradient", what, advice)


def _holds_another_batch(step: ScriptStep) -> bool:
    miscount = step.get("miscount")
    passes = step["passes"]
    if not miscount or not passes:
        return False
    accumulation = miscount["accumulation"]
    # Adversarial training and several losses go back through one micro-batch more than once.
    if step["micro_batches"] > accumulation == len(set(passes["inputs"])):
        return False
    # A script may accumulate by itself, if it takes the mean and the engine does not accumulate too.
    cross_entropy = (passes["cross_entropy"] or 0) / max(step["scored"], 1)
    factor = sum(passes["losses"]) / cross_entropy if cross_entropy else None
    return accumulation > 1 or not (miscount["is_averaged"] or wording.is_a_mean_times(factor, 1))


def _of_schedule(run: JoinedRun) -> Iterator[Doubt]:
    """A script may copy a schedule's rate across, or scale it. Then the update's rate moves as well."""
    steps = [rows[0] for rows in run.recording.steps.values()]
    for earlier, later in pairwise(steps):
        before = earlier["script"].get("scheduled_lr") if earlier["script"] else None
        after = later["script"].get("scheduled_lr") if later["script"] else None
        if before is None or after is None or before == after or earlier["lr"] != later["lr"]:
            continue
        what = (
            f"the scheduler sets the rates of other parameter groups than those that are updated: in step "
            f"{later['step']} it has {after:.3g}, while the update stays at {later['lr']:.3g}"
        )
        advice = (
            "Build the scheduler on the optimizer that is stepped. Under DeepSpeed that is engine.optimizer, "
            "which an optimizer in the config replaces. Loading an optimizer's state makes its groups anew."
        )
        yield Doubt(VOID_SCHEDULE, "update", what, advice)
        return


def _of_clipping(run: JoinedRun) -> Iterator[Doubt]:
    """Whatever makes a script's clipping void, it shows in the gradient that reaches the optimizer."""
    of_config = run.setup.recipe.clipping
    clips: dict[int, list[Clip]] = {}
    for number, rows in run.recording.steps.items():
        for clip in rows[0]["script"].get("clips", []) if rows[0]["script"] else []:
            # A limit that the config has too is DeepSpeed's to keep, and the gradient's check sees to that.
            if clip["by"] == "value" or not math.isclose(clip["limit"], of_config or 0, rel_tol=1e-6):
                clips.setdefault(number - clip["is_late"], []).append(clip)
    for step in run.steps() if clips else ():
        for clip in [] if step.skipped else clips.get(step.number, []):
            shown = _void_in(step, clip)
            if not shown:
                continue
            setting = f"{of_config:g}" if of_config else "off"
            what = (
                f"the script's clip_grad_{clip['by']}_ at {clip['limit']:g} does nothing, as DeepSpeed clips "
                f"only by the config's gradient_clipping, which is {setting}, "
                f"and step {step.number}'s gradient reaches the optimizer with {shown}"
            )
            advice = f"Set gradient_clipping to {clip['limit']:g} in DeepSpeed's config."
            if clip["by"] == "value":
                advice = "Use gradient_clipping, or clamp each gradient in a hook on its weight."
            yield Doubt(VOID_CLIPPING, "gradient", what, advice)
            return


def _void_in(step: JoinedStep, clip: Clip) -> str | None:
    """This gives the measurement that shows it, if there is one."""
    above = clip["limit"] * (1 + CLIPPING_SLACK)
    if clip["by"] == "value":
        largest = float(np.abs(step.given.picks).max(initial=0))
        return f"an element of {largest:.3g}" if largest > above else None
    norm = float(np.linalg.norm(step.given.norms))
    # A call in time may have acted, and the config's lower limit after it.
    was_to_act = clip["is_late"] and (step.rows[0]["grad_norm"] or 0) > above
    is_lower = was_to_act and norm < clip["limit"] * (1 - CLIPPING_SLACK)
    return f"a norm of {norm:.3g}" if norm > above or is_lower else None


def _of_loss_factor(run: JoinedRun) -> Iterator[Doubt]:
    """The step's loss should be a mean over its labels, however they are dealt out."""
    recording = run.recording
    factor = gradient.loss_factor(recording)
    accumulation = run.setup.recipe.accumulation
    divisors = {"the accumulation": accumulation}
    # Without an engine that averages, a script rightly divides by the ranks itself.
    if run.header["engine"] != "pytorch":
        divisors["the ranks"] = run.setup.ranks
    if "the ranks" in divisors and min(divisors.values()) > 1:
        divisors["both the accumulation and the ranks"] = accumulation * run.setup.ranks
    first = recording.passes.get(1, [])

    counts = {name: count for name, count in divisors.items() if count > 1}
    too_small = [name for name, count in counts.items() if wording.is_a_mean_times(factor, 1 / count)]
    if too_small:
        count = divisors[too_small[0]]
        what = (
            f"the script or its trainer divides each loss by {count} ({' or '.join(too_small)}) once too "
            f"often, so the gradient is {count} times too small"
        )
        advice = "Remove that division, as DeepSpeed or the script already takes the mean."
        if run.header["engine"] == "deepspeed" and any(own.get("has_label_count") for own in first):
            advice = (
                "Trainer's loss is already a share of the step's. Upgrade transformers, or see that "
                "engine.backward gets scale_wrt_gas=False and that the labels are counted once."
            )
        yield Doubt(LOSS_FACTOR, "gradient", what, advice)

    # A loss that is a sum can be larger by any number, so this needs Trainer's word that it is a mean.
    too_large = [name for name, count in counts.items() if wording.is_a_mean_times(factor, count)]
    if too_large and any(own.get("has_label_count") or own.get("ignores_label_count") for own in first):
        count = divisors[too_large[0]]
        effect = f"so the gradient is {count} times too large"
        if wording.ignores_label_count(recording):
            what = f"{wording.IGNORES_LABEL_COUNT}, {effect}"
            yield Doubt(LOSS_FACTOR, "gradient", what, wording.PASS_LABEL_COUNT)
        else:
            what = f"the loss is {count} times ({' or '.join(too_large)}) the mean over its labels, {effect}"
            advice = "See that the model divides by num_items_in_batch, or set accepts_loss_kwargs = False."
            yield Doubt(LOSS_FACTOR, "gradient", what, advice)


def _of_gradients(run: JoinedRun) -> Iterator[Doubt]:
    reached = np.zeros(len(run.names), dtype=bool)
    is_zero = True
    has_steps = False
    for step in run.steps():
        if step.skipped:
            continue
        has_steps = True
        reached |= step.taps.reached
        is_zero = is_zero and not step.taps.norms.any()
        # Joining a step is dear, and in most runs the first settles this.
        if not is_zero and 1 - reached.mean() <= MOST_UNREACHED:
            return
    if not has_steps:
        return

    unreached = [name for name, is_reached in zip(run.names, reached, strict=True) if not is_reached]
    if len(unreached) > MOST_UNREACHED * len(run.names):
        what = f"most trained tensors never get a gradient: {_first_of(unreached)}, of {len(run.names)}"
        advice = (
            "Look for a detach or a no_grad, and for reentrant checkpointing whose input needs no gradient. "
            "Freeze what is not meant to train."
        )
        yield Doubt(NO_GRADIENT, "gradient", what, advice)
    elif is_zero:
        what = "the gradient is exactly zero in every step that was read, so nothing is learnt"
        advice = "Look for a factor or a mask of zero in the loss, and for terms that cancel."
        yield Doubt(NO_GRADIENT, "gradient", what, advice)


def _of_terms(run: JoinedRun) -> Iterator[Doubt]:
    """A factor may grow from zero, or be zero only on a rank that has no data for its term."""
    passes = [own for ranks in run.recording.passes.values() for own in ranks]
    if len(run.recording.passes) > 1 and all(own.get("has_void_term") for own in passes):
        what = (
            "a term that the model gives, such as an auxiliary loss, goes into the loss with a factor of "
            "zero in every step that was read"
        )
        advice = "See where its coefficient is read."
        if run.header["engine"] == "deepspeed":
            advice += " The engine's `config` is DeepSpeed's, and the model's is `engine.module.config`."
        yield Doubt(VOID_TERM, "gradient", what, advice)


def _first_of(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
