"""What a script may mean, but hardly ever does. The engine is right to follow it, so no check fails.

A run with such a doubt is not said to agree, since its reporter would take that for all being well.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dsrepro.analysis.judge import wording
from dsrepro.analysis.judge.checks import gradient
from dsrepro.analysis.judge.joined import Joined
from dsrepro.config.keys import lookup
from dsrepro.values.checks import Check, Name, with_check
from dsrepro.values.finding import Cause, Finding

LOSS_FACTOR = "scale"
INITIALIZATION = "initialization"
LABEL_SHIFT = "label shift"
NO_GRADIENT = "no gradient"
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


def with_doubts(finding: Finding, run: Joined) -> Finding:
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


def _doubts(run: Joined) -> Iterator[Doubt]:
    yield from _of_initial_weights(run)
    yield from _of_precision(run)
    yield from _of_labels(run)
    # Ranks that each hold a slice of the model or of a sample share the loss in their own way.
    if run.is_whole and not run.setup.beyond:
        yield from _of_loss_factor(run)
    yield from _of_gradients(run)


def _of_initial_weights(run: Joined) -> Iterator[Doubt]:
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


def _of_precision(run: Joined) -> Iterator[Doubt]:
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


def _of_labels(run: Joined) -> Iterator[Doubt]:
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


def _of_loss_factor(run: Joined) -> Iterator[Doubt]:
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


def _of_gradients(run: Joined) -> Iterator[Doubt]:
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


def _first_of(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
