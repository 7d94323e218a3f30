"""Puts the checks' facts into words, for the terminal, the summary and the page. Nothing reads them back."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import fmean

from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.checks import update
from dsrepro.analysis.judge.checks.ending import Ending, Kind
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.measurement import SKIPPED_STATE, Measurement
from dsrepro.analysis.judge.setup import precision_of
from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.contract.witness import Split
from dsrepro.system.privacy import scrub
from dsrepro.system.wording import counted, joined_by_and, rounded
from dsrepro.values.checks import Check, Name
from dsrepro.values.recording import Recording

MOST_OF_A_REASON = 200
MOST_RANGES = 4
# Micro-batches with unequal numbers of labels move a mean of means by a few percent.
SAME_FACTOR = 0.05
# A trainer may count each sequence's first label, which no token predicts.
LEAST_OF_A_MEAN = 0.85
NO_SUCH_CHECK = "This version of dsrepro does not make this check."
NO_STEP = "No step could be judged."
NOT_SETTLED = "A difference was seen, but it could not be settled as a fault."
IGNORES_LABEL_COUNT = "the loss ignores num_items_in_batch, which Trainer counts on it to divide by"
PASS_LABEL_COUNT = "In compute_loss, hand it to the model, or divide the summed loss by it."
NOTHING_TRAINS = (
    "Nothing trains: the optimizer takes its steps, but none of its weights has a gradient. Unfreeze some, "
    "and build the optimizer from the model that is called."
)
NO_DESCENT = "an update that cannot be shown to be gradient descent, with or without momentum"
NO_STEP_OF_ANOTHER = "an optimizer whose weights get gradients, and which takes no step"
_FITTED = "Each move fits descent along the gradients so far. Its length is taken as it is."
_STATE_IS_MOVED = "A skipped step must leave the optimizer's state as it was."
_STATE_IS_LOST = "The overflow has got into that state, and lowering the loss scale does not take it out."
_UNKNOWN = "Nothing was run again, so it is not known whose fault that is."

# A tensor's name goes in place of the braces.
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
ADVICE = {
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
_ENDINGS = {
    Kind.FINISHED: "Every rank got to its end, {when}.",
    Kind.FINISHED_ON_SIGNAL: "The command got {error}, and ended by itself {when}.",
    Kind.TOOK_ITS_STEPS: "The command was ended {when}, as was asked.",
    Kind.CTRL_C: "The command was interrupted, and the recording breaks off {when}.",
    Kind.INTERRUPTED: "The command was interrupted, and the recording breaks off {when}.",
    Kind.CUT_OFF: "The recording breaks off {when}, so how the command ended is not known.",
    Kind.KILLED: "The command was killed by {error} {when}.",
    Kind.BROKE_OFF_ON_SIGNAL: "The command got {error}, and broke off {when}.",
    Kind.RANKS_BROKE_OFF: (
        "{who} broke off {when}, as when a process is killed. The command exited with code {error}. {unknown}"
    ),
    Kind.ABORTED: "The command failed {when}, with {error}. {unknown}",
    Kind.RANK_ABORTED: "{who} aborted {when}, with {error}. {unknown}",
    Kind.LOST_TOUCH: "{who} lost touch with the others {when}. {unknown}",
    Kind.STALLED: "The run stalled {when}: no rank made progress for {error}.",
    Kind.FAILED: "The command failed {when}, with code {error}. {unknown}",
    Kind.RANK_FAILED: "{who} failed {when}, though the command did not. {unknown}",
    Kind.AT_LOWEST_SCALE: "DeepSpeed gave up {when}, at its lowest loss scale.",
    Kind.OUT_OF_MEMORY: "{who} ran out of memory {when}.",
    Kind.RAISED_IN_SCRIPT: "{who} raised {error} {when}, outside DeepSpeed.",
    Kind.RAISED_IN_MODEL: "{who} raised {error} {when}, in code that DeepSpeed called. {unknown}",
    Kind.RAISED_AT_START: "{who} raised {error} {when}, in {place}. {unknown}",
    Kind.RAISED_IN_ENGINE: "{who} raised {error} {when}, in {place}. {unknown}",
}


def describe(row: Measurement) -> str:
    """This gives a clause on a measurement that is off."""
    quantity = row.quantity
    size = percent(row.relative)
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
        # The first stored runs hold the words themselves.
        return next((words for fault, words in _SKIPS.items() if fault == row.fault), row.fault or "")
    if quantity == SKIPPED_STATE:
        result = "is no longer finite" if row.fault == update.SkipFault.LOST_STATE else "has changed"
        return f"the update is skipped for overflow, and yet the optimizer's {row.tensor} {result}"
    if quantity == "replicas":
        return f"the ranks' weights part{f', most in {row.tensor}' if row.tensor else ''}"
    if quantity == "norm before clipping" and row.relative > 0.05:  # Then the reference's is an estimate.
        return f"the {quantity} is {row.engine:,.6g} against the reference's of about {row.reference:,.3g}"
    if quantity in ("loss", "learning rate", "norm before clipping", "restored loss scale"):
        named = f"{quantity} of {row.tensor}" if row.tensor else quantity
        return f"the {named} is {row.engine:.6g} against the reference's {row.reference:.6g}"
    if quantity == "gradient scale":
        return f"the gradient is {row.scale:.3g} times the reference's ({units})"
    if quantity == "model weights":
        return f"a rank's {row.tensor} is not the master weight rounded ({units})"
    if quantity == "sum of the update":
        return f"some elements of {row.tensor} are not updated as the optimizer's formula says ({units})"
    if quantity in ("gradient", "update") and row.reference:
        ratio = row.engine / row.reference
        whole = f"the {quantity} is {ratio:.3g} times as large as the reference's"
        worst = f"{row.tensor} is off by {'about ' if size[0].isdigit() else ''}{size}, {units}"
        return f"{whole} ({worst})" if abs(ratio - 1) > 0.005 else f"the {quantity} of {worst}"
    return f"{row.tensor} differs in its {quantity} by {size} ({units})"


def of_departures(found: list[Measurement]) -> str:
    """This tells the first, its effect in that step, and each slip that has advice."""
    first = found[0]
    sentences = [
        f"{'From' if first.quantity in (*ADVICE, 'replicas') else 'At'} step {first.step}, {describe(first)}."
    ]
    effects = [row for row in found if row.step == first.step and row.quantity != first.quantity]
    sentences += [
        f"In that step, {describe(row)}." for row in effects if row.quantity in ("gradient", "update")
    ][:1]
    if first.quantity == "weights between steps":
        sentences.append("Something other than the optimizer changes it, as pruning or clamping would.")
    for row in (each for each in found if each.quantity == SKIPPED_STATE):
        sentences += [] if row is first else [f"At step {row.step}, {describe(row)}."]
        sentences.append(_STATE_IS_LOST if row.fault == update.SkipFault.LOST_STATE else _STATE_IS_MOVED)
    slips = {row.quantity: row for row in reversed(found) if row.quantity in ADVICE}
    for row in reversed(slips.values()):
        sentences += [] if row is first else [f"From step {row.step}, {describe(row)}."]
        sentences.append(ADVICE[row.quantity])
    return " ".join(sentences)


def of_ranks(alike: dict[str, bool], ranks: int) -> str:
    apart = [name for name, is_alike in alike.items() if not is_alike]
    if apart:
        return f"The ranks disagree with each other in the {', '.join(apart)}."
    if alike:
        return f"The ranks agree with each other in all that they share: {', '.join(alike)}."
    return "There is one rank." if ranks == 1 else "The ranks were not compared."


def of_ending(ending: Ending, is_explained: bool = False) -> str:
    return (
        _ENDINGS[ending.kind]
        .format(
            who=f"Rank {ending.ranks[0]}" if len(ending.ranks) == 1 else counted(len(ending.ranks), "rank"),
            when=f"after {counted(ending.steps, 'step')}" if ending.steps else "before its first update",
            error=ending.error,
            place=ending.place,
            unknown="" if is_explained else _UNKNOWN,
        )
        .strip()
    )


def of_aftermath(aftermath: update.NonFiniteStep | None) -> str:
    if not aftermath:
        return ""
    if aftermath.is_spoilt:
        return "The step was applied, and spoiled the weights."
    went_on = (
        f" Training went on for {counted(aftermath.finite_steps, 'step')}." if aftermath.finite_steps else ""
    )
    return f"The step was skipped, and the weights stayed finite.{went_on}" if aftermath.was_skipped else ""


def agreement(assessment: Assessment, updates: int) -> str:
    run = assessment.run
    matches = f"match plain PyTorch in each of {updates} compared updates"
    witnessed = len(assessment.steps_of("loss"))
    sentences = [f"Loss, gradient and update {matches}."]
    if run and run.is_watched:
        sentences = [
            f"Scaling, reduction, clipping and update {matches}.",
            "The forward pass is taken on trust.",
        ]
        if run.setup.is_fitted:
            sentences[:1] = [f"Scaling, reduction and clipping {matches}.", _FITTED]
    elif run and run.absence:
        sentences = [f"Reduction and update {matches}, but the forward pass was not judged.", why_alone(run)]
    elif witnessed < updates:
        repeated = f"the {witnessed} that a second model repeated"
        sentences = [f"Gradient and update {matches}, and so does the forward pass in {repeated}."]
    if run and run.recording.witnessed and run.recording.witnessed["split"]:
        sentences.append(_dependence(run.recording.witnessed["split"]))
    worst = max(row.units for row in assessment.rows)
    sentences.append(
        f"The largest error is {worst:.2f} times a rounding error. The limit is {AGREES_UP_TO}, which here "
        f"lets through {_let_through(assessment)}."
    )
    if run and run.setup.muon_matrices:
        sentences.append(
            f"Of Muon's updates it lets through {percent(AGREES_UP_TO * update.ORTHOGONALIZING)}."
        )
    return " ".join(sentences)


def not_checked(checks: list[Check]) -> str:
    return f"Not checked: {', '.join(check.name for check in checks if check.result == 'not_run')}."


def why_alone(run: JoinedRun) -> str:
    reason = scrub(run.absence or "")[:MOST_OF_A_REASON].rstrip(".")
    return f"The workload could not be repeated in one process: {reason}."


def cannot_follow(what: list[str]) -> str:
    return f"dsrepro cannot follow {', or '.join(dict.fromkeys(what))}."


def scope(name: Name, assessment: Assessment) -> str:
    """This says what a check that was made has looked at."""
    run = assessment.run

    def steps(*quantities: str) -> str:
        return listed_steps(assessment.steps_of(*quantities))

    if name == "loading":
        return f"Picked elements of the weights and moments, and the buffers, in {steps('restored weights')}."
    if name == "data" and run and run.is_watched:
        inputs = f"The ranks' inputs differ in {listed_steps(list(run.recording.passes))}."
        labels = (
            "The cross-entropy has labels that count."
            if assessment.steps_of("no labels")
            else "Labels were not read."
        )
        return f"{inputs} {labels}" if assessment.steps_of("same samples") else labels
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
    sentences = [f"Picked elements of each tensor, in {steps('replicas')}."]
    if assessment.whole_steps:
        sentences.append(f"Every element in a sum, in {listed_steps(assessment.whole_steps)}.")
    if run and _is_sampled(run):
        sentences.append(f"A few elements in each of {counted(len(run.recording.steps), 'step')}.")
    return " ".join(sentences)


def why_not(name: Name, assessment: Assessment) -> str:
    """This says why a check was not made, in a run of which some steps were judged."""
    run = assessment.run
    if run and run.setup.beyond:
        return cannot_follow(run.setup.beyond)
    if name == "loading":
        return "No checkpoint was loaded."
    if name == "data":
        return "One rank reads all the data, or its inputs could not be read."
    if name == "forward":
        reason = why_alone(run) if run and run.absence else "No second model repeated the passes."
        copies = assessment.steps_of("model weights")
        return reason + (f" Its weights are the master weights, in {listed_steps(copies)}." if copies else "")
    if name == "replicas":
        return "No two ranks hold the same weight." if run else "This stored run has no such measurement."
    if name == "update" and run and run.setup.unfollowed:
        return cannot_follow(run.setup.unfollowed)
    if name == "update" and run and run.setup.is_fitted:
        return cannot_follow([NO_DESCENT])
    if name in ("gradient", "update"):
        return why_alone(run) if run and run.absence else "No step had one that could be compared."
    if name == "streams":
        return "A recording does not show streams. `dsrepro check` simulates them for a config."
    return NO_SUCH_CHECK


def hints(run: JoinedRun) -> Iterator[str]:
    """This tells what a watched script does that may be meant, and so decides no verdict."""
    recording = run.recording
    assert recording.script
    if recording.steps_with("overruns"):
        yield (
            "A step has more backward passes than the config's accumulation. Some releases then keep only "
            "the last; set gradient_accumulation_steps, or call engine.set_gradient_accumulation_boundary."
        )
    if recording.script["scheduler_of_config"]:
        for step in recording.steps_with("sets_learning_rate")[:1]:
            yield f"From step {step} the script sets the learning rate, so the schedule was not judged."
    for step in [] if update.stepped_twice_from(recording) else recording.steps_with("steps_scheduler")[:1]:
        yield f"The script moves the engine's scheduler before step {step}, so it is not judged."
    if run.header["engine"] == "deepspeed":
        yield from _changed_settings(run)
    else:
        yield from _hints_without_deepspeed(run)
    if run.setup.torch_optimizer and recording.script["early_steps"]:
        yield "DeepSpeed steps the optimizer on zero gradients as it starts, which may change its state."
    if precision_of(run.header["master_type"]) != "fp32":
        yield (
            f"The weights are updated in {precision_of(run.header['master_type'])} with no fp32 copy, "
            "which rounds small updates away. The update is judged only to that precision."
        )
    details = [rows[0]["detail"] for rows in recording.steps.values()]
    paused = [detail["paused"][0] for detail in details if detail and detail["paused"]]
    if paused and run.header["settings"].get("ZeRO stage"):
        yield (
            f"ZeRO counts the steps in which {paused[0]} is frozen, and plain PyTorch would not. So once "
            "it is unfrozen, Adam corrects its bias less. The update was judged by ZeRO's count."
        )


def ignores_label_count(recording: Recording) -> bool:
    return any(own.get("ignores_label_count") for own in recording.passes.get(1, []))


def is_a_mean_times(loss_factor: float | None, multiple: float) -> bool:
    return loss_factor is not None and LEAST_OF_A_MEAN <= loss_factor / multiple <= 1 + SAME_FACTOR


def undivided_term(step: int) -> str:
    return (
        f"At step {step}, a term of the loss reads the weights directly, and DeepSpeed's hooks do not "
        "divide it by the accumulation. That matters unless the term is zero."
    )


def keeps_others_gradient(step: int) -> str:
    return (
        f"In step {step}, its gradient still holds a backward pass on which another optimizer has taken a "
        "step. Unless that is meant, clear its gradients just before its own backward pass. Given that "
        "gradient, each update is right."
    )


def state_was_reset(step: int) -> str:
    return (
        f"But the optimizer's state was changed just before step {step}, and no checkpoint was loaded. "
        "That is taken to be meant."
    )


def state_not_kept(steps: list[int]) -> str:
    return (
        f"The optimizer does not keep its state: {len(steps)} of the steps that were read begin with other "
        f"moments than the step before left, first step {steps[0]}. Unless the script resets them on "
        "purpose, they are being lost. Given those moments, each update is right."
    )


def why_empty(recording: Recording, ending: Ending) -> str:
    """This is for a recording in which no step is whole."""
    assert recording.manifest
    headers = [own.header for own in recording.ranks.values() if own.header]
    if headers and not recording.headers:
        return (
            f"Only {len(headers)} of {max(each['ranks'] for each in headers)} ranks left a "
            "recording. Every node must see the folder, and be handed PYTHONPATH."
        )
    if (
        not recording.manifest["was_loaded"]
        and not recording.ranks
        and recording.manifest["ending"] == "exited"
    ):
        return (
            "The command never trains, as far as dsrepro can see: none of its processes loaded the recorder. "
            "That takes Python, with the PYTHONPATH that it was given and without -E, -I or -S."
        )
    if ending.kind not in (Kind.FINISHED, Kind.TOOK_ITS_STEPS):
        return ""  # It might have trained, had it gone on.
    if headers:
        return "Backward passes ran, and the optimizer took no step. An update by hand beside it is not seen."
    return (
        "The command never trains, as far as dsrepro can see: no backward pass was followed by an update, in "
        "Python 3.10 or newer. An update from torch.autograd.grad or torch.func is not seen."
    )


def percent(fraction: float) -> str:
    if fraction > 1e4:
        return "more than its own size"
    return f"{rounded(100 * fraction, 3 if fraction >= 1e-4 else 2)}%"


def _changed_settings(run: JoinedRun) -> Iterator[str]:
    script = run.recording.script
    detail = run.recording.steps[1][0]["detail"]
    if not script or not detail or detail["was_loaded"]:
        return
    for started, used in zip(script["started"], detail["groups"], strict=False):
        # A warm-up of the script's own begins by changing the learning rate.
        for key in sorted(started.keys() & used.keys() - {"lr"}):
            if started[key] != used[key]:
                yield (
                    f"The script changes the optimizer's {key} from {started[key]} to {used[key]} once the "
                    "engine is built. The update was judged by the new value."
                )
                return


def _hints_without_deepspeed(run: JoinedRun) -> Iterator[str]:
    # With several optimizers it is right to clear what another one's backward pass has left.
    for step in (
        [] if run.recording.has_several_optimizers else run.recording.steps_with("zeroes_gradients")[:1]
    ):
        yield (
            f"In step {step} the script zeroes the gradients after a backward pass, which then counts for "
            "nothing."
        )
    positions = [
        (number, ranks[0]["schedule_positions"][1]) for number, ranks in run.recording.passes.items()
    ]
    paces = {
        later - earlier
        for (number, earlier), (following, later) in pairwise(positions)
        if following == number + 1 and earlier is not None and later is not None
    }
    # accelerate steps a scheduler once for each rank, on purpose.
    if len(paces) == 1 and max(paces) > 1:
        yield f"The scheduler moves {max(paces)} steps for each update. Its length must allow for that."


def _let_through(assessment: Assessment) -> str:
    tensors, scale = (
        percent(
            AGREES_UP_TO
            * max((row.resolution for row in assessment.rows if row.quantity == quantity), default=0)
        )
        for quantity in ("gradient", "gradient scale")
    )
    is_partial = assessment.run and _share_read(assessment.run) < 1
    return f"up to {tensors} of the gradient{' that was read' if is_partial else ''}, or {scale} of its scale"


def _share_read(run: JoinedRun) -> float:
    """This is the least share of any tensor. Only the sketches of format 1 left elements out."""
    read = run.header["resolution"].get("read")
    return min(1.0, read / max(each.length for each in run.grid.blocks.values())) if read else 1.0


def _elements_read(run: JoinedRun | None) -> str:
    if run and _share_read(run) < 1:
        return f"This recording holds as little as {percent(_share_read(run))} of a tensor."
    return (
        "Every element counts in a sum." if not run or run.is_seen.all() else "Muon's matrices were not seen."
    )


def _picks_read(run: JoinedRun | None) -> str:
    if not run:
        return "Every element"
    picks = len(run.tensor_of_pick)
    return f"{picks:,} elements ({percent(picks / run.sizes.sum())}) one by one"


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


def _is_sampled(run: JoinedRun) -> bool:
    return run.is_watched and bool(run.recording.steps[1][0]["sample"])


def listed_steps(steps: list[int]) -> str:
    """As in "steps 1 to 24, 35 and 36"."""
    runs = [[step for _, step in own] for _, own in groupby(enumerate(steps), lambda each: each[1] - each[0])]
    parts = [
        [f"{own[0]} to {own[-1]}"] if len(own) > 2 else list(map(str, own)) for own in runs[:MOST_RANGES]
    ]
    named = [each for part in parts for each in part]
    if len(runs) > MOST_RANGES:
        named.append(f"{sum(map(len, runs[MOST_RANGES:]))} more up to {steps[-1]:,}")
    return f"{'step' if len(steps) == 1 else 'steps'} {joined_by_and(named)}" if steps else "no step"


def _dependence(split: Split) -> str:
    gaps = split["gaps"]
    over = f" on average over {len(gaps)} batches, and up to {max(gaps):.0%}" if len(gaps) > 1 else ""
    return (
        "The result depends on how the batch is split, in plain PyTorch too: the mean gradient of "
        f"{split['micro_batches']} micro-batches is {fmean(gaps):.0%} from that of the same samples as one "
        f"batch{over}. Unequal numbers of tokens do that, as does any loss that is no mean over samples."
    )
