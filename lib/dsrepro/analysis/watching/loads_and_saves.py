"""Did what a watched script loaded arrive, and does what it saved hold the trained weights?

These are the checks `loading` and `saving`. For loads, each rank has written a `Loaded` row, which says what
each copy of the weights held as the next step began. For saves, `judge/checks/saving.py` gives each one's
outcome. What is wrong with either has one of three weights:

    a fault   makes the verdict `differs`, as when a load misses the master weights,
    a doubt   makes an agreement `inconclusive`, as when the optimizer's state is left out of a resumed run,
    a caveat  adds a sentence, as when no checkpoint was found.

`verdict.py` calls the three `with_` functions. They and their steps decide, and the last part of the file
words what they find. docs/checkpoints.md lists every case.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsrepro.analysis.judge.checks import saving
from dsrepro.analysis.judge.checks.loading import restart_after
from dsrepro.analysis.judge.checks.raising import ErrorReason
from dsrepro.analysis.judge.checks.saving import Save, SaveOutcome
from dsrepro.analysis.judge.wording import as_sentence, listed_steps
from dsrepro.analysis.watching.causes import known_issue
from dsrepro.contract.weights import SAVED_PICKS, Copy, Loaded, Refusal
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.checks import Check, CheckName, with_check
from dsrepro.values.finding import Cause, Finding, resemblance
from dsrepro.values.recording import Recording


class _RefusalCause(NamedTuple):
    kind: str
    clause: str
    advice: str
    origin: str | None


@dataclass(frozen=True)
class _Fault:
    """A load or a save that makes the verdict `differs`."""

    check: CheckName
    step: int
    """A load comes before this step, and a save after it."""
    kind: str
    clause: str
    advice: str
    origin: str | None
    functions: frozenset[str]
    """These loaded or saved. They choose among the known upstream issues."""
    capitalizes: bool = False
    """Whether the clause takes a capital as a sentence. Most begin with a name, which must not."""


_MOST_NAMED = 3
_PICKED = f"About {SAVED_PICKS} elements of each tensor were read."
_TRAINING_IS_RIGHT = "The training itself shows no difference."
# For each outcome of a save: a clause on what is wrong, and what to change. `by` is the function that saved.
_SAVES = {
    SaveOutcome.EMPTY: (
        "{by} wrote empty tensors in place of {tensors}",
        "Under ZeRO-3 a rank holds only its part. Set stage3_gather_16bit_weights_on_model_save, and call "
        "trainer.save_model or engine.save_16bit_model on every rank.",
    ),
    SaveOutcome.CUT: (
        "{by} wrote only a part of each of {tensors}",
        "A rank's own shards are no model. Gather the weights on every rank, and save those.",
    ),
    SaveOutcome.WRONG: ("{by} wrote other values than were trained{of}", "Do not use what it wrote."),
    SaveOutcome.BLANK: (
        "{by} wrote zeros or NaN in place of {tensors}",
        "Save the trained model's own tensors.",
    ),
    SaveOutcome.UNTRAINED: (
        "{by} wrote {tensors} with the values from before training",
        "Save the model that the optimizer updates, and not a copy that was made earlier.",
    ),
    SaveOutcome.INCOMPLETE: (
        "{by} left out {tensors}",
        "What it wrote cannot stand alone. With peft, name each other trained module in modules_to_save.",
    ),
    SaveOutcome.NAMES_LACKING: (
        "{by} left out {tensors}, which the model's state dict has as other names of tied weights, or as "
        "buffers",
        "A strict load of it fails, and any other leaves those as they were unless they are tied there too. "
        "Add those keys to what it gives, or try a newer DeepSpeed.",
    ),
    SaveOutcome.MISNAMED: (
        "{by} wrote {tensors} under keys with the name of a wrapper, such as DDP or torch.compile",
        "A model without that wrapper does not load them. Save the state dict of the unwrapped model.",
    ),
    SaveOutcome.DECLINED: (
        "{by} wrote nothing, and the model was not saved in any other way",
        "Under ZeRO-3 it needs stage3_gather_16bit_weights_on_model_save.",
    ),
    SaveOutcome.NO_BUFFERS: (
        "{by} wrote every weight, but left out {tensors}, which training has changed too",
        "Unless that is meant, save the buffers as well, as state_dict does and named_parameters does not.",
    ),
    SaveOutcome.NO_OPTIMIZER: (
        "{by} left out the optimizer's state",
        "A run that resumes from it starts Adam afresh.",
    ),
    SaveOutcome.REMOVED: (
        "{by} wrote shards that were then deleted, though its index lists them",
        "Each rank that takes itself for the main one clears the folder of shards that it does not know. "
        "Give save_pretrained is_main_process, or call it on rank 0 alone.",
    ),
    SaveOutcome.OTHER: (
        "{by} wrote other values than were trained{of}",
        "Unless that is meant to be another model, the trained one was not saved.",
    ),
    SaveOutcome.EARLIER: (
        "{by} wrote other values than were trained{of}",
        "They lie near the way that training took, as an average or an earlier copy does.",
    ),
    SaveOutcome.PARTIAL: ("{by} wrote nothing under the names of {tensors}", "That is taken to be meant."),
}
# These outcomes name tensors that were not written, so they are not counted among those that were compared.
_LEAVING_OUT = (
    SaveOutcome.INCOMPLETE,
    SaveOutcome.NAMES_LACKING,
    SaveOutcome.NO_BUFFERS,
    SaveOutcome.PARTIAL,
)
# For each copy of the weights that a load can miss: a clause on what is wrong, and what to change.
_COPIES: dict[Copy, tuple[str, str]] = {
    "model": ("{tensors} did not get what {by} had for {them}", ""),
    "master": (
        "{by} did not reach the master weights of {tensors}, so the first update undoes it",
        "Load the weights before deepspeed.initialize.",
    ),
    "gathered": ("{by} did not reach the gathered copy of {tensors}, which the forward pass uses", ""),
    "secondary": (
        "{by} did not reach hpZ's secondary copy of {tensors}, which the forward pass uses",
        "Upgrade DeepSpeed, or set zero_hpz_partition_size to 1.",
    ),
}
_WITH_MODIFIER_RANK = "Under ZeRO-3, load inside zero.GatheredParameters with modifier_rank=0."
_WITHOUT_IGNORING = (
    "It was given ignore_mismatched_sizes, and under ZeRO-3 every weight is empty as it loads, so each seems "
    "mismatched and is dropped. Leave that argument out."
)
_KEEP_THE_SCHEDULER = (
    "Unless a new schedule is meant, save and load the scheduler's state. DeepSpeed does so only for one "
    "that deepspeed.initialize was given."
)
# The reasons for which `load_state_dict` raises an error under ZeRO-3.
_REFUSALS = {
    "partitioned model": _RefusalCause(
        kind=ErrorReason.EMPTY_TENSOR.value,
        clause=(
            "load_state_dict was given whole weights for {tensors}, where the model has a tensor of size 0 "
            "since ZeRO-3 has partitioned it"
        ),
        advice=(
            "Resume with engine.load_checkpoint from what engine.save_checkpoint wrote. Or load before "
            "deepspeed.initialize, and under zero.Init inside zero.GatheredParameters with modifier_rank=0."
        ),
        origin="your_code",
    ),
    "empty file": _RefusalCause(
        kind="empty tensors loaded",
        clause=(
            "load_state_dict was given empty tensors for {tensors}, as a state dict taken under ZeRO-3 has"
        ),
        advice=(
            "The values are not in it. Convert that run's checkpoint with zero_to_fp32.py, or save with "
            "engine.save_16bit_model."
        ),
        origin=None,
    ),
}


# The check `loading`.


def with_loading(finding: Finding, recording: Recording) -> Finding:
    """Adds the check `loading`."""
    loads = [load for rank in recording.ranks.values() for load in rank.loaded]
    loads.sort(key=lambda load: load["step"])
    fault = next(_load_faults(loads, recording), None)
    if fault:
        # A load comes before the step of its number, so it also leads a difference in that step.
        comes_first = not finding.first_step or fault.step <= finding.first_step
        return _with_fault(finding, fault, recording, leads=comes_first)

    if any(load["arrived"] for load in loads):
        check = Check("loading", "passed", _scope_of_loads(loads))
    else:
        check = Check("loading", "not_run", _why_no_load_was_judged(loads))
    finding = replace(
        finding, checks=with_check(finding.checks, check), remarks=[*finding.remarks, *_notes_on_loads(loads)]
    )

    if finding.verdict == "agrees":
        for load in loads:
            # One recording cannot tell whether this is meant, but an unbroken run would not repeat it.
            if load["optimizer"] == "left out" and load.get("updates"):
                return _with_doubtful_load(
                    finding, _word_half_resumed(load), "The optimizer's state was left out."
                )
        for load in loads:
            # This is how an adapter is lost beside a base model that arrives. But the load may be a mere try.
            if load["fits_nothing"] and load["new"]:
                return _with_doubtful_load(
                    finding, _word_load_in_vain(load), "One load had no key that fits."
                )
    return _with_caveats(finding, list(dict.fromkeys(_caveats_on_loads(loads, recording))))


def _load_faults(loads: list[Loaded], recording: Recording) -> Iterator[_Fault]:
    """Yields the faults of all loads, the earliest first."""
    steps_with_losses = {load["step"] for load in loads if load["lost"]}
    for load in loads:
        if load["step"] in steps_with_losses:
            # Each rank knows only of its own shards, so what they have lost is put together.
            of_each_rank = [other["lost"] for other in loads if other["step"] == load["step"]]
            load = load | {"lost": [tensor for lost in of_each_rank for tensor in lost]}
        yield from _faults_of_load(load, recording)


def _faults_of_load(load: Loaded, recording: Recording) -> Iterator[_Fault]:
    by = joined_by_and(load["by"]) if load["by"] else "load_state_dict"

    def fault(kind: str, clause: str, advice: str, origin: str | None, capitalizes: bool = False) -> _Fault:
        return _Fault(
            "loading", load["step"], kind, clause, advice, origin, frozenset(load["by"]), capitalizes
        )

    if load["misnamed"]:
        clause = f"{by} left out {_name_tensors(load['misnamed'])}, since the keys have another prefix"
        yield fault("keys not loaded", clause, "Rename the keys, and load with strict=True.", "your_code")

    for copy, (template, _) in _COPIES.items():
        names = [tensor["name"] for tensor in load["lost"] if tensor["copy"] == copy]
        if names:
            clause = template.format(
                by=by, tensors=_name_tensors(names), them="it" if len(names) == 1 else "them"
            )
            advice, origin = _advice_and_origin_of_missed_copy(load, copy)
            yield fault(f"{copy} copy not loaded", clause, advice, origin)

    if load["optimizer"] == "lost":
        clause = "the optimizer does not have the state that was saved, so its moments start afresh"
        is_deepspeeds = "load_checkpoint" in load["by"]
        advice = "" if is_deepspeeds else "Under DeepSpeed, resume with engine.load_checkpoint."
        origin = "deepspeed" if is_deepspeeds else "your_code"
        yield fault("optimizer not loaded", clause, advice, origin, capitalizes=True)

    if load["fits_nothing"] and not load["arrived"]:
        clause = f"no key that {by} was given fits the model, so it trains from its initial weights"
        advice = "Check the file, and load with strict=True."
        yield fault("keys not loaded", clause, advice, "your_code", capitalizes=True)

    restart = restart_after(load, recording)
    if restart and restart.jumps:
        clause = (
            f"the optimizer is resumed after {counted(restart.updates, 'update')} but the scheduler starts "
            f"over, so the learning rate jumps from {restart.saved_rate:.3g} to {restart.new_rate:.3g}"
        )
        # The engine may have lost its own scheduler's state, or have been told to leave it out.
        is_the_engines = recording.script and recording.script["has_scheduler"]
        origin = None if is_the_engines else "your_code"
        yield fault("scheduler not loaded", clause, _KEEP_THE_SCHEDULER, origin, capitalizes=True)


def _advice_and_origin_of_missed_copy(load: Loaded, copy: Copy) -> tuple[str, str | None]:
    _, advice = _COPIES[copy]
    # DeepSpeed has to keep hpZ's copy up to date whoever loads, and every copy when it loads itself.
    if copy == "secondary":
        return advice, "deepspeed"
    if "load_checkpoint" in load["by"]:
        return "", "deepspeed"
    if copy == "model" and load["by"] == ["load_state_dict"]:
        return _WITH_MODIFIER_RANK, "your_code"
    if copy == "model" and load.get("ignored_sizes"):
        return _WITHOUT_IGNORING, "your_code"
    if copy == "master":
        return advice, "your_code"
    return advice, None


def _with_doubtful_load(finding: Finding, doubt: str, scope: str) -> Finding:
    checks = with_check(finding.checks, Check("loading", "not_run", scope))
    return replace(finding, verdict="inconclusive", summary=f"{doubt} {_TRAINING_IS_RIGHT}", checks=checks)


def _caveats_on_loads(loads: list[Loaded], recording: Recording) -> Iterator[str]:
    """Each of these may be meant, but is too often a slip to be left to a note."""
    for load in loads:
        if load["found_nothing"] and not load["by"]:
            yield "load_checkpoint found no checkpoint, so nothing was resumed."
        restart = restart_after(load, recording)
        if restart:
            yield f"the scheduler counts from 0, though {counted(restart.updates, 'update')} were resumed."
        if load["optimizer"] == "left out":
            yield "load_checkpoint was told to leave the optimizer's state out, so its moments start afresh."
        if len(load["changed"]) > load["arrived"]:
            yield f"most of what was loaded was changed again before step {load['step']}."


def with_refusal(finding: Finding, refusal: Refusal) -> Finding:
    """Gives the cause of a run that has crashed in `load_state_dict`, for a reason that its sizes show."""
    reason = _REFUSALS[refusal["reason"]]
    clause = _refusal_clause(refusal)
    cause = Cause.seen(reason.kind, clause, f"The cause is that {clause}.")
    checks = with_check(finding.checks, Check("loading", "failed", f"{clause}."))
    return replace(
        finding, verdict="crashed", checks=checks, cause=cause.sentence, causes=[cause], origin=reason.origin
    )


# The check `saving`.


def with_saving(finding: Finding, recording: Recording) -> Finding:
    """Adds the check `saving`."""
    saves = saving.saves_in(recording)
    worst = saving.deciding_save(saves)
    if worst is None:
        check = Check("saving", "not_run", "Nothing with the model's tensors in it was seen to be saved.")
        return replace(finding, checks=with_check(finding.checks, check))
    if worst.outcome == SaveOutcome.RIGHT:
        return replace(
            finding, checks=with_check(finding.checks, Check("saving", "passed", _scope_of_saves(saves)))
        )

    clause, advice = _word_save(worst)
    if worst.outcome in saving.FAULTS:
        origin = "deepspeed" if worst.is_deepspeeds else "your_code"
        fault = _Fault(
            "saving", worst.updates, worst.outcome.value, clause, advice, origin, frozenset([worst.by])
        )
        return _with_fault(finding, fault, recording, leads=finding.verdict != "differs")

    sentences = f"After step {worst.updates}, {clause}. {advice}"
    finding = replace(finding, checks=with_check(finding.checks, Check("saving", "not_run", sentences)))
    if worst.outcome in saving.DOUBTS and finding.verdict == "agrees":
        return replace(finding, verdict="inconclusive", summary=f"{sentences} {_TRAINING_IS_RIGHT}")
    return _with_caveats(finding, [f"after step {worst.updates}, {clause}. {advice}"])


# What a fault or a caveat does to a finding.


def _with_fault(finding: Finding, fault: _Fault, recording: Recording, leads: bool) -> Finding:
    """A fault that `leads` gives the verdict, the cause and the origin. Any other adds a sentence."""
    when = f"Before step {fault.step}" if fault.check == "loading" else f"After step {fault.step}"
    scope = f"{when}, {fault.clause}."
    finding = replace(finding, checks=with_check(finding.checks, Check(fault.check, "failed", scope)))
    sentences = f"{scope} {fault.advice}".strip()
    if not leads:
        return replace(finding, summary=f"{finding.summary} {sentences}")

    link = known_issue(recording, fault.kind, fault.functions) if fault.origin == "deepspeed" else None
    sentence = as_sentence(fault.clause) if fault.capitalizes else f"{fault.clause}."
    cause = Cause.seen(fault.kind, fault.clause, sentence + resemblance(link), link)
    if finding.non_finite:
        sentences += f" {finding.summary}"
    elif finding.verdict == "agrees":
        sentences += f" {_TRAINING_IS_RIGHT}"
    return replace(
        finding,
        verdict="differs",
        summary=sentences.strip(),
        first_step=fault.step,
        divergence=None,
        cause=cause.sentence,
        causes=[cause],
        origin=fault.origin,
    )


def _with_caveats(finding: Finding, caveats: list[str]) -> Finding:
    return replace(finding, summary=" ".join([finding.summary, *(f"But {caveat}" for caveat in caveats)]))


# The sentences. Nothing from here on decides a verdict.


def describe_refusal(refusal: Refusal) -> str:
    """Says why `load_state_dict` raised its error, and what to change."""
    return f"The cause is that {_refusal_clause(refusal)}. {_REFUSALS[refusal['reason']].advice}"


def _refusal_clause(refusal: Refusal) -> str:
    return _REFUSALS[refusal["reason"]].clause.format(tensors=_name_tensors(refusal["tensors"]))


def _word_half_resumed(load: Loaded) -> str:
    return (
        f"The run resumes after {counted(load['updates'], 'update')}, but load_checkpoint was told to leave "
        "the optimizer's state out, so its moments start afresh and the loss may jump. To resume, set "
        "load_optimizer_states. To begin a new training from these weights, set load_module_only."
    )


def _word_load_in_vain(load: Loaded) -> str:
    return (
        f"Before step {load['step']}, one load had no key that fits the model, and nothing was loaded into "
        f"{_name_tensors(load['new'])}. Unless those are meant to be new, check that file's keys."
    )


def _notes_on_loads(loads: list[Loaded]) -> Iterator[str]:
    """Each note tells only of the first load that calls for it."""
    with_new = next((load for load in loads if load["new"]), None)
    if with_new:
        tensors = _name_tensors(with_new["new"])
        yield f"Nothing was loaded into {tensors}. That is right for a new head or adapter."
    with_changed = next((load for load in loads if load["changed"]), None)
    if with_changed:
        tensors = _name_tensors(with_changed["changed"])
        yield f"The script changed {tensors} between loading and step {with_changed['step']}."


def _scope_of_loads(loads: list[Loaded]) -> str:
    arrived = [load for load in loads if load["arrived"]]
    by = joined_by_and(_loading_functions(arrived))
    tensors = counted(max(load["arrived"] for load in arrived), "tensor")
    steps = listed_steps(sorted({load["step"] for load in arrived}))
    state = " So did the optimizer's state." if any(load["optimizer"] == "arrived" for load in loads) else ""
    return f"What {by} had for {tensors} arrived in each copy before {steps}.{state} {_PICKED}"


def _why_no_load_was_judged(loads: list[Loaded]) -> str:
    by = _loading_functions(loads)
    if not by:
        return "Nothing was seen to be loaded into the model."
    return f"What {joined_by_and(by)} read was converted or cut otherwise, and so could not be compared."


def _loading_functions(loads: list[Loaded]) -> list[str]:
    return sorted({function for load in loads for function in load["by"]})


def _word_save(save: Save) -> tuple[str, str]:
    """Returns a clause on what is wrong with a save, and what to change."""
    template, advice = _SAVES[save.outcome]
    tensors = _name_tensors(save.tensors, among=0 if save.outcome in _LEAVING_OUT else save.compared)
    clause = template.format(by=save.by, tensors=tensors, of=f" for {tensors}" if tensors else "")
    if save.is_deepspeeds and save.outcome == SaveOutcome.INCOMPLETE:
        # The usual advice is on peft, which has no part in what DeepSpeed writes.
        advice = "What it wrote cannot stand alone."
    return clause, advice


def _scope_of_saves(saves: list[Save]) -> str:
    right = [save for save in saves if save.outcome == SaveOutcome.RIGHT]
    by = joined_by_and(list(dict.fromkeys(save.by for save in right)))
    steps = listed_steps(sorted({save.updates for save in right}))
    others = " Other weights were saved too." if len(right) < len(saves) else ""
    return f"What {by} wrote after {steps} holds the trained weights.{others} {_PICKED}"


def _name_tensors(names: list[str], among: int = 0) -> str:
    """Names a few tensors, as in "a and b", and counts more, as in "3 of 4 tensors (a first)"."""
    names = list(dict.fromkeys(names))
    if not names:
        return ""
    if among > 1:
        return f"{len(names)} of {among} tensors ({names[0]} first)"
    if len(names) > _MOST_NAMED:
        return f"{len(names)} tensors ({names[0]} first)"
    return joined_by_and(names)
