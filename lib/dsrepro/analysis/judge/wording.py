"""How does a measurement, an agreement or the scope of a check read in English?

The checks give typed facts and `verdict.py` decides on them. This file makes the sentences, for the
terminal, the summary and the page alike. No verdict depends on what they say. Its siblings word what is
not a measurement:

    wording_script.py   How a watched command ended, and notes on what its script does.
    wording_ranks.py    Collectives that do not match, and stalls.
    wording_raising.py  Where a rank raised an error, and why.

A *clause* here has no capital and no full stop, so that the caller can build a sentence round it.
"""

from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import TypeVar

from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.checks import update
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.measurement import SKIPPED_STATE, Measurement
from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.contract.witness import Split
from dsrepro.system.privacy import scrub
from dsrepro.system.wording import counted, first_sentence, joined_by_and, rounded
from dsrepro.values.checks import Check, CheckName
from dsrepro.values.finding import Finding

_LONGEST_REASON = 200
_MOST_RANGES = 4
_LARGEST_IN_PERCENT = 1e4

NO_STEP = "No step could be judged."
NOT_SETTLED = "A difference was seen, but it could not be settled as a fault."
NO_DESCENT = "an update that cannot be shown to be gradient descent, with or without momentum"
_NO_SUCH_CHECK = "This version of dsrepro does not make this check."
_FITTED = "Each move fits descent along the gradients so far. Its length is taken as it is."
_STATE_IS_MOVED = "A skipped step must leave the optimizer's state as it was."
_STATE_IS_LOST = "The overflow has got into that state, and lowering the loss scale does not take it out."

# These quantities are right or wrong, so their clauses give no size. A tensor's name goes into the braces.
_CLAUSES = {
    "restored buffers": "the buffer {} is not what was saved",
    "frozen weights": "the frozen weight {} changes",
    "same samples": "every rank reads the same samples",
    "no labels": "a micro-batch has no label that counts, as all are the ignored index",
    "evaluation mode": "the model trains in evaluation mode, so dropout and batch statistics are off",
    "scheduler steps": "the scheduler is stepped twice, by engine.step() and by the script",
    "weights unlike masters": (
        "the model's {} was changed and its master weight was not, so the update undoes the change"
    ),
    "other boundary": "DeepSpeed updates at other micro-batches than those with which accelerate ends a step",
    "no accumulation": "each micro-batch gets an update of its own, although the config accumulates",
    "uneven scaling": (
        "the engine divides by the accumulation in hooks on its outputs, and parts of the loss pass through "
        "more of them than others"
    ),
    "nested scaling": (
        "the engine divides by the accumulation in a hook on each of its outputs, and as one output is "
        "computed from another, the gradient is divided more than once"
    ),
    "dropped weights": (
        "{} is unfrozen and gets no update, as DeepSpeed left the weights that were frozen at its start "
        "out of the optimizer"
    ),
    "unheld weights": "{} is unfrozen and gets no update, as no optimizer holds it",
}
# What to change, for the quantities that show a slip which the user can mend.
_ADVICE = {
    "same samples": "Give each rank its own share, as a DistributedSampler does.",
    "no labels": "Look at the collator's masking, and at samples whose answer is cut off by the length.",
    "evaluation mode": "Call model.train() after loading or evaluating. If no dropout is meant, set it to 0.",
    "scheduler steps": "Remove the script's scheduler.step().",
    "weights unlike masters": "Set weights before deepspeed.initialize, and use no Embedding with max_norm.",
    "other boundary": (
        "Upgrade to accelerate 1.8 or newer, which passes its accumulation boundary on. Or give both the "
        "same accumulation, and make it divide the batches of an epoch."
    ),
    "no accumulation": "Run each micro-batch within accelerator.accumulate(model).",
    "nested scaling": "Return the other outputs detached, or call engine.backward(loss).",
    "dropped weights": "Freeze it only after deepspeed.initialize.",
    "unheld weights": "Give it to the optimizer.",
}
_SKIPS = {
    update.SkipFault.NEEDLESS: (
        "the engine skipped the update although the reference's gradient is far from overflowing"
    ),
    update.SkipFault.MOVED_WEIGHTS: "the engine skipped the update and yet changed its weights",
    update.SkipFault.APPLIED_OVERFLOW: (
        "the engine applied a gradient that had overflowed, and its weights are no longer finite"
    ),
}

_AnyFinding = TypeVar("_AnyFinding", bound=Finding)


# What departs.


def describe_departures(departures: list[Measurement]) -> str:
    """Gives the summary of a run that differs: the first departure, its effect, and each slip's advice."""
    first = departures[0]
    is_lasting = first.quantity in (*_ADVICE, "replicas")
    sentences = [f"{'From' if is_lasting else 'At'} step {first.step}, {describe(first)}."]

    others_in_step = [row for row in departures if row.step == first.step and row.quantity != first.quantity]
    effects = [row for row in others_in_step if row.quantity in ("gradient", "update")]
    if effects:
        sentences.append(f"In that step, {describe(effects[0])}.")
    if first.quantity == "weights between steps":
        sentences.append("Something other than the optimizer changes it, as pruning or clamping would.")

    for row in departures:
        if row.quantity == SKIPPED_STATE:
            if row is not first:
                sentences.append(f"At step {row.step}, {describe(row)}.")
            sentences.append(_STATE_IS_LOST if row.fault == update.SkipFault.LOST_STATE else _STATE_IS_MOVED)

    # Going backwards leaves each quantity with its earliest row.
    slips = {row.quantity: row for row in reversed(departures) if row.quantity in _ADVICE}
    for row in reversed(slips.values()):
        if row is not first:
            sentences.append(f"From step {row.step}, {describe(row)}.")
        sentences.append(_ADVICE[row.quantity])
    return " ".join(sentences)


def describe(row: Measurement) -> str:
    """Gives a clause on a measurement that is off."""
    quantity = row.quantity
    size = _percent(row.relative)
    units = f"{row.units:,.0f} times a rounding error" if row.units < 1e12 else "far beyond rounding"
    if quantity in _CLAUSES:
        return _CLAUSES[quantity].format(row.tensor)
    if quantity == "stale copy":
        return f"the forward pass uses ZeRO-3's {row.fault} copy of {row.tensor}, which is out of date"
    if quantity == "batch":
        return f"{row.engine} of {row.reference} micro-batches hold other samples than the reference's"
    if quantity == "initial buffers":
        return f"the buffer {row.tensor} is about {size} off what the model's own code gives"
    if quantity == "weights between steps":
        return f"{row.tensor} begins about {size} from where the step before left it"
    if quantity == "buffer precision":
        return f"the buffer {row.tensor} is rounded to {row.dtype}, which changes the model's output"
    if quantity == "skipped step":
        # In stored runs of the first format, `fault` holds the clause itself.
        return next((clause for fault, clause in _SKIPS.items() if fault == row.fault), row.fault or "")
    if quantity == SKIPPED_STATE:
        result = "is no longer finite" if row.fault == update.SkipFault.LOST_STATE else "has changed"
        return f"the update is skipped for overflow, and yet the optimizer's {row.tensor} {result}"
    if quantity == "replicas":
        where = f", most in {row.tensor}" if row.tensor else ""
        return f"the ranks' weights part{where}"
    if quantity == "norm before clipping" and row.relative > 0.05:
        # So far from the engine's, the reference's norm is only an estimate from its sketch.
        return f"the {quantity} is {row.engine:,.6g} against the reference's of about {row.reference:,.3g}"
    if quantity in ("loss", "learning rate", "norm before clipping", "restored loss scale"):
        subject = f"{quantity} of {row.tensor}" if row.tensor else quantity
        return f"the {subject} is {row.engine:.6g} against the reference's {row.reference:.6g}"
    if quantity == "gradient scale":
        return f"the gradient is {row.scale:.3g} times the reference's ({units})"
    if quantity == "model weights":
        return f"a rank's {row.tensor} is not the master weight rounded ({units})"
    if quantity == "sum of the update":
        return f"some elements of {row.tensor} are not updated as the optimizer's formula says ({units})"
    if quantity in ("gradient", "update") and row.reference:
        return _describe_norm_and_worst_tensor(row, size, units)
    return f"{row.tensor} differs in its {quantity} by {size} ({units})"


def _describe_norm_and_worst_tensor(row: Measurement, size: str, units: str) -> str:
    """The ratio of the norms leads if it is not 1, as it often gives the fault away."""
    about = "about " if row.relative <= _LARGEST_IN_PERCENT else ""
    worst = f"{row.tensor} is off by {about}{size}, {units}"
    ratio = row.engine / row.reference
    if abs(ratio - 1) > 0.005:
        return f"the {row.quantity} is {ratio:.3g} times as large as the reference's ({worst})"
    return f"the {row.quantity} of {worst}"


def whether_ranks_agree(alike: dict[str, bool], ranks: int) -> str:
    """`alike` says, of each thing that several ranks hold, whether it is the same on all of them."""
    apart = [name for name, is_alike in alike.items() if not is_alike]
    if apart:
        return f"The ranks disagree with each other in the {', '.join(apart)}."
    if alike:
        return f"The ranks agree with each other in all that they share: {', '.join(alike)}."
    return "There is one rank." if ranks == 1 else "The ranks were not compared."


def describe_aftermath(aftermath: update.NonFiniteStep | None) -> str:
    """Says whether a step that was not finite was applied or skipped, if that is known."""
    if not aftermath:
        return ""
    if aftermath.is_spoilt:
        return "The step was applied, and spoiled the weights."
    if not aftermath.was_skipped:
        return ""
    sentence = "The step was skipped, and the weights stayed finite."
    if aftermath.finite_steps:
        sentence += f" Training went on for {counted(aftermath.finite_steps, 'step')}."
    return sentence


# What agrees.


def describe_agreement(assessment: Assessment, updates: int) -> str:
    """Gives the summary of a run that agrees: what was compared, and how large a fault could still hide."""
    run = assessment.run
    sentences = _what_matches(assessment, updates)
    if run and run.recording.witnessed and run.recording.witnessed["split"]:
        sentences.append(_describe_split(run.recording.witnessed["split"]))
    worst = max(row.units for row in assessment.rows)
    sentences.append(
        f"The largest error is {worst:.2f} times a rounding error. The limit is {AGREES_UP_TO}, which here "
        f"lets through {_let_through(assessment)}."
    )
    if run and run.setup.muon_matrices:
        sentences.append(f"Of Muon's updates it lets through {_percent(AGREES_UP_TO * update.MUON_UNIT)}.")
    return " ".join(sentences)


def _what_matches(assessment: Assessment, updates: int) -> list[str]:
    """Only the witness can judge a forward pass, so the claim depends on how many steps it repeated."""
    run = assessment.run
    matches = f"match plain PyTorch in each of {updates} compared updates"
    if run and run.is_watched:
        on_trust = "The forward pass is taken on trust."
        if run.setup.is_fitted:
            return [f"Scaling, reduction and clipping {matches}.", _FITTED, on_trust]
        return [f"Scaling, reduction, clipping and update {matches}.", on_trust]
    if run and run.no_witness_reason:
        return [f"Reduction and update {matches}, but the forward pass was not judged.", why_no_witness(run)]
    witnessed = len(assessment.steps_of("loss"))
    if witnessed < updates:
        repeated = f"the {witnessed} that a second model repeated"
        return [f"Gradient and update {matches}, and so does the forward pass in {repeated}."]
    return [f"Loss, gradient and update {matches}."]


def _describe_split(split: Split) -> str:
    gaps = split["gaps"]
    over = f" on average over {len(gaps)} batches, and up to {max(gaps):.0%}" if len(gaps) > 1 else ""
    return (
        "The result depends on how the batch is split, in plain PyTorch too: the mean gradient of "
        f"{split['micro_batches']} micro-batches is {fmean(gaps):.0%} from that of the same samples as one "
        f"batch{over}. Unequal numbers of tokens do that, as does any loss that is no mean over samples."
    )


def _let_through(assessment: Assessment) -> str:
    """Gives the limit in units as a share of the gradient, which a reader can judge."""

    def limit(quantity: str) -> str:
        resolutions = [row.resolution for row in assessment.rows if row.quantity == quantity]
        return _percent(AGREES_UP_TO * max(resolutions, default=0))

    is_partial = assessment.run and _share_read(assessment.run) < 1
    that_was_read = " that was read" if is_partial else ""
    return (
        f"up to {limit('gradient')} of the gradient{that_was_read}, or {limit('gradient scale')} of its scale"
    )


class AgreementSummary(str):
    """A summary with the sentence "Not checked: ...", which keeps the text on either side of it.

    The check `streams` is made after the verdict, so that sentence has to be built again from the new checks.
    To a reader, and in JSON, this is plain text.
    """

    before: str
    after: str

    @classmethod
    def of(cls, before: str, checks: list[Check], after: str = "") -> "AgreementSummary":
        not_run = ", ".join(check.name for check in checks if check.result == "not_run")
        summary = cls(f"{before} Not checked: {not_run}. {after}".rstrip())
        summary.before = before
        summary.after = after
        return summary

    def without_the_list(self) -> str:
        return f"{self.before} {self.after}".rstrip()


# What each check has looked at, or why it was not made.


def scope(name: CheckName, assessment: Assessment) -> str:
    """Says what a check that has passed looked at, and in which steps."""
    run = assessment.run

    def steps(*quantities: str) -> str:
        return listed_steps(assessment.steps_of(*quantities))

    if name == "loading":
        return f"Picked elements of the weights and moments, and the buffers, in {steps('restored weights')}."
    if name == "data" and run and run.is_watched:
        return _scope_of_watched_data(assessment, run)
    if name == "data":
        return f"Each micro-batch holds the sampler's samples, in {steps('batch')}."
    if name == "forward" and run and run.is_watched:
        return (
            f"It has the current weights in {steps('model weights', 'stale copy')}, and is in training mode "
            "where that matters. What it computes from them was not judged."
        )
    if name == "forward":
        return f"The loss is a second model's, from the same weights, in {steps('loss')}."
    if name == "gradient":
        return f"In {steps('gradient')}. {_elements_read(run)} It lets through {_let_through(assessment)}."
    if name == "update":
        return f"{_picks_read(run)}, in {steps('update')}.{_sums_read(assessment)} {_rates_read(run)}".strip()
    if name == "replicas":
        return _scope_of_replicas(assessment)
    raise ValueError(f"The check {name} has no words for its scope.")


def why_not_run(name: CheckName, assessment: Assessment) -> str:
    """Says why a check was not made, in a run of which some steps were judged."""
    run = assessment.run
    if run and run.setup.unjudgeable:
        return cannot_follow(run.setup.unjudgeable)
    if name == "loading":
        return "No checkpoint was loaded."
    if name == "data":
        return "One rank reads all the data, or its inputs could not be read."
    if name == "forward":
        reason = (
            why_no_witness(run) if run and run.no_witness_reason else "No second model repeated the passes."
        )
        steps = assessment.steps_of("model weights")
        if steps:
            reason += f" Its weights are the master weights, in {listed_steps(steps)}."
        return reason
    if name == "replicas":
        return "No two ranks hold the same weight." if run else "This stored run has no such measurement."
    if name == "update" and run and run.setup.unfollowed:
        return cannot_follow(run.setup.unfollowed)
    if name == "update" and run and run.setup.is_fitted:
        return cannot_follow([NO_DESCENT])
    if name in ("gradient", "update"):
        return (
            why_no_witness(run)
            if run and run.no_witness_reason
            else "No step had one that could be compared."
        )
    if name == "streams":
        return "A recording does not show streams. `dsrepro check` simulates them for a config."
    return _NO_SUCH_CHECK


def why_no_witness(run: JoinedRun) -> str:
    """Gives the reason for which the witness could not run, cut short and with private text removed."""
    reason = scrub(run.no_witness_reason or "")[:_LONGEST_REASON].rstrip(".")
    return f"The workload could not be repeated in one process: {reason}."


def cannot_follow(obstacles: list[str]) -> str:
    return f"dsrepro cannot follow {', or '.join(dict.fromkeys(obstacles))}."


def _scope_of_watched_data(assessment: Assessment, run: JoinedRun) -> str:
    sentences = []
    if assessment.steps_of("same samples"):
        sentences.append(f"The ranks' inputs differ in {listed_steps(list(run.recording.passes))}.")
    if assessment.steps_of("no labels"):
        sentences.append("The cross-entropy has labels that count.")
    else:
        sentences.append("Labels were not read.")
    return " ".join(sentences)


def _scope_of_replicas(assessment: Assessment) -> str:
    run = assessment.run
    sentences = [f"Picked elements of each tensor, in {listed_steps(assessment.steps_of('replicas'))}."]
    if assessment.whole_steps:
        sentences.append(f"Every element in a sum, in {listed_steps(assessment.whole_steps)}.")
    # A watched script also keeps a few weights in the steps that are not read in detail.
    if run and run.is_watched and run.recording.steps[1][0]["sample"]:
        sentences.append(f"A few elements in each of {counted(len(run.recording.steps), 'step')}.")
    return " ".join(sentences)


def _share_read(run: JoinedRun) -> float:
    """Returns the least share of any tensor that was read. Only format 1's sketches left elements out."""
    read = run.header["resolution"].get("read")
    if not read:
        return 1.0
    longest_block = max(blocks.length for blocks in run.grid.blocks.values())
    return min(1.0, read / longest_block)


def _elements_read(run: JoinedRun | None) -> str:
    if run and _share_read(run) < 1:
        return f"This recording holds as little as {_percent(_share_read(run))} of a tensor."
    if run and not run.is_seen.all():
        return "Muon's matrices were not seen."
    return "Every element counts in a sum."


def _picks_read(run: JoinedRun | None) -> str:
    if not run:
        # A stored run of the first format has no recording. Its ranks measured whole tensors.
        return "Every element"
    picks = len(run.tensor_of_pick)
    return f"{picks:,} elements ({_percent(picks / run.sizes.sum())}) one by one"


def _sums_read(assessment: Assessment) -> str:
    steps = assessment.steps_of("sum of the update")
    return f" Every element in a sum, in {listed_steps(steps)}." if steps else ""


def _rates_read(run: JoinedRun | None) -> str:
    if not run or not run.is_watched:
        return ""
    if run.setup.is_fitted:
        return _FITTED
    if not run.setup.first_rates:
        return "The learning rate is taken as the script sets it."
    return f"The learning rate is the config's in {counted(len(run.setup.first_rates), 'step')}."


# The parts of which summaries are made, here and in the files that add to a finding.


def add_sentence(finding: _AnyFinding, sentence: str) -> _AnyFinding:
    """Returns the finding with a sentence at the end of its summary."""
    summary = finding.summary
    if isinstance(summary, AgreementSummary):
        after = f"{summary.after} {sentence}".strip()
        return replace(finding, summary=AgreementSummary.of(summary.before, finding.checks, after))
    return replace(finding, summary=f"{summary} {sentence}".strip())


def with_caveats(summary: str, caveats: list[str]) -> str:
    """Puts these clauses into the summary's first sentence, which is all that some readers see."""
    if not caveats:
        return summary
    text = summary.removesuffix(".")
    first = first_sentence(text)
    return f"{first}, given that {' and that '.join(caveats)}{text.removeprefix(first)}."


def as_sentence(clause: str) -> str:
    # `str.capitalize` would lower the other letters, as in ZeRO.
    return f"{clause[0].upper()}{clause[1:]}."


def listed_steps(steps: list[int]) -> str:
    """Lists sorted steps, as in "steps 1 to 24, 35 and 36"."""
    if not steps:
        return "no step"
    # Along consecutive steps, the step minus its place in the list stays the same.
    groups = groupby(enumerate(steps), key=lambda numbered: numbered[1] - numbered[0])
    ranges = [[step for _, step in group] for _, group in groups]
    parts = []
    for consecutive in ranges[:_MOST_RANGES]:
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]} to {consecutive[-1]}")
        else:
            parts.extend(map(str, consecutive))
    if len(ranges) > _MOST_RANGES:
        parts.append(f"{sum(map(len, ranges[_MOST_RANGES:]))} more up to {steps[-1]:,}")
    return f"{'step' if len(steps) == 1 else 'steps'} {joined_by_and(parts)}"


def _percent(fraction: float) -> str:
    if fraction > _LARGEST_IN_PERCENT:
        return "more than its own size"
    digits = 3 if fraction >= 1e-4 else 2
    return f"{rounded(100 * fraction, digits)}%"
