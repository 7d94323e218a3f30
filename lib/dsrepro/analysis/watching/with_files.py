"""Adds the checks `loading` and `saving` to the finding on a watched command, and words them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsrepro.analysis.judge.checks import saving
from dsrepro.analysis.judge.checks.loading import restart_after
from dsrepro.analysis.judge.checks.raising import ErrorReason
from dsrepro.analysis.judge.checks.saving import Save, SaveOutcome
from dsrepro.analysis.judge.wording import listed_steps
from dsrepro.analysis.watching.causes import link_for
from dsrepro.contract.weights import PICKS, Copy, Loaded, Refusal
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.checks import Check, Name, with_check
from dsrepro.values.finding import Cause, Finding, resemblance
from dsrepro.values.recording import Recording

NOTHING_SAVED = "Nothing with the model's tensors in it was seen to be saved."
NOTHING_LOADED = "Nothing was seen to be loaded into the model."
MOST_NAMED = 3
_PICKED = f"About {PICKS} elements of each tensor were read."
# Each has a clause on what is wrong, and what to change.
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
_LEAVING_OUT = (
    SaveOutcome.INCOMPLETE,
    SaveOutcome.NAMES_LACKING,
    SaveOutcome.NO_BUFFERS,
    SaveOutcome.PARTIAL,
)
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
# Each has the kind of cause, a clause on what is wrong, what to change, and the origin.
_REFUSALS = {
    "partitioned model": (
        ErrorReason.EMPTY_TENSOR.value,
        "load_state_dict was given whole weights for {tensors}, where the model has a tensor of size 0 since "
        "ZeRO-3 has partitioned it",
        "Resume with engine.load_checkpoint from what engine.save_checkpoint wrote. Or load before "
        "deepspeed.initialize, and under zero.Init inside zero.GatheredParameters with modifier_rank=0.",
        "your_code",
    ),
    "empty file": (
        "empty tensors loaded",
        "load_state_dict was given empty tensors for {tensors}, as a state dict taken under ZeRO-3 has",
        "The values are not in it. Convert that run's checkpoint with zero_to_fp32.py, or save with "
        "engine.save_16bit_model.",
        None,
    ),
}
_KEEP_THE_SCHEDULER = (
    "Unless a new schedule is meant, save and load the scheduler's state. DeepSpeed does so only for one "
    "that deepspeed.initialize was given."
)


@dataclass(frozen=True)
class Fault:
    check: Name
    step: int
    when: str
    kind: str
    clause: str
    advice: str
    origin: str | None
    tags: frozenset[str] = frozenset()


def with_loading(finding: Finding, recording: Recording) -> Finding:
    rows = sorted(
        (row for own in recording.ranks.values() for row in own.loaded), key=lambda row: row["step"]
    )
    # Each rank knows only of its own parts.
    lost = {
        row["step"]: [each for own in rows if own["step"] == row["step"] for each in own["lost"]]
        for row in rows
        if row["lost"]
    }
    faults = (
        fault for row in rows for fault in _faults_of(row | {"lost": lost.get(row["step"], [])}, recording)
    )
    fault = next(faults, None)
    if fault:
        return _failed(finding, fault, recording, leads=fault.step <= (finding.first_step or fault.step))
    judged = [row for row in rows if row["arrived"]]
    check = Check("loading", "not_run", _why_not_loaded(rows))
    if judged:
        state = " So did the optimizer's state." if any(row["optimizer"] == "arrived" for row in rows) else ""
        by = joined_by_and(sorted({by for row in judged for by in row["by"]}))
        steps = listed_steps(sorted({row["step"] for row in judged}))
        tensors = counted(max(row["arrived"] for row in judged), "tensor")
        scope = f"What {by} had for {tensors} arrived in each copy before {steps}.{state} {_PICKED}"
        check = Check("loading", "passed", scope)
    finding = replace(
        finding,
        checks=with_check(finding.checks, check),
        remarks=[*finding.remarks, *dict.fromkeys(_notes(rows))],
    )
    halfway = [row for row in rows if row["optimizer"] == "left out" and row.get("updates")]
    if halfway and finding.verdict == "agrees":
        return _resumed_halfway(finding, halfway[0])
    in_vain = [row for row in rows if row["fits_nothing"] and row["new"]]
    if in_vain and finding.verdict == "agrees":
        return _loaded_in_vain(finding, in_vain[0])
    return _with_caveats(finding, list(dict.fromkeys(_caveats(rows, recording))))


def _resumed_halfway(finding: Finding, load: Loaded) -> Finding:
    """One recording cannot tell whether this is meant, but it is no run that an unbroken one would repeat."""
    said = (
        f"The run resumes after {counted(load['updates'], 'update')}, but load_checkpoint was told to leave "
        "the optimizer's state out, so its moments start afresh and the loss may jump. To resume, set "
        "load_optimizer_states. To begin a new training from these weights, set load_module_only."
    )
    checks = with_check(finding.checks, Check("loading", "not_run", "The optimizer's state was left out."))
    summary = f"{said} The training itself shows no difference."
    return replace(finding, verdict="inconclusive", summary=summary, checks=checks)


def _loaded_in_vain(finding: Finding, load: Loaded) -> Finding:
    """This is how an adapter is lost beside a base model that arrives. But that load may be a mere try."""
    said = (
        f"Before step {load['step']}, one load had no key that fits the model, and nothing was loaded into "
        f"{_some(load['new'])}. Unless those are meant to be new, check that file's keys."
    )
    checks = with_check(finding.checks, Check("loading", "not_run", "One load had no key that fits."))
    summary = f"{said} The training itself shows no difference."
    return replace(finding, verdict="inconclusive", summary=summary, checks=checks)


def of_refusal(refusal: Refusal) -> str:
    advice = _REFUSALS[refusal["reason"]][2]
    return f"The cause is that {_clause_of(refusal)}. {advice}"


def with_refusal(finding: Finding, refusal: Refusal) -> Finding:
    """The run has crashed in a load, for a reason that its sizes show."""
    kind, _, _, origin = _REFUSALS[refusal["reason"]]
    clause = _clause_of(refusal)
    cause = Cause.seen(kind, clause, f"The cause is that {clause}.")
    checks = with_check(finding.checks, Check("loading", "failed", f"{clause}."))
    finding = replace(finding, verdict="crashed", checks=checks)
    return replace(finding, cause=cause.sentence, causes=[cause], origin=origin)


def _clause_of(refusal: Refusal) -> str:
    return _REFUSALS[refusal["reason"]][1].format(tensors=_some(refusal["tensors"]))


def with_saving(finding: Finding, recording: Recording) -> Finding:
    saves = saving.saves_in(recording)
    worst = saving.deciding(saves)
    if worst is None or worst.outcome == SaveOutcome.RIGHT:
        check = (
            Check("saving", "passed", _scope_of(saves))
            if worst
            else Check("saving", "not_run", NOTHING_SAVED)
        )
        return replace(finding, checks=with_check(finding.checks, check))

    clause, advice = _SAVES[worst.outcome]
    tensors = _some(worst.tensors, 0 if worst.outcome in _LEAVING_OUT else worst.compared)
    clause = clause.format(by=worst.by, tensors=tensors, of=f" for {tensors}" if tensors else "")
    when = f"After step {worst.updates}"
    if worst.outcome in saving.FAULTS:
        origin = "deepspeed" if worst.is_deepspeeds else "your_code"
        advice = (
            "What it wrote cannot stand alone."
            if worst.is_deepspeeds and worst.outcome == SaveOutcome.INCOMPLETE
            else advice
        )
        fault = Fault(
            "saving", worst.updates, when, worst.outcome.value, clause, advice, origin, frozenset([worst.by])
        )
        return _failed(finding, fault, recording, leads=finding.verdict != "differs")
    said = f"{when}, {clause}. {advice}"
    finding = replace(finding, checks=with_check(finding.checks, Check("saving", "not_run", said)))
    if worst.outcome in saving.DOUBTS and finding.verdict == "agrees":
        return replace(
            finding, verdict="inconclusive", summary=f"{said} The training itself shows no difference."
        )
    return _with_caveats(finding, [f"{when.lower()}, {clause}. {advice}"])


def _failed(finding: Finding, fault: Fault, recording: Recording, leads: bool) -> Finding:
    """A fault that `leads` comes before any that the finding has."""
    said = f"{fault.when}, {fault.clause}."
    finding = replace(finding, checks=with_check(finding.checks, Check(fault.check, "failed", said)))
    said = f"{said} {fault.advice}".strip()
    if not leads:
        return replace(finding, summary=f"{finding.summary} {said}")
    link = link_for(recording, fault.kind, fault.tags) if fault.origin == "deepspeed" else None
    sentence = (
        f"{fault.clause[0].upper()}{fault.clause[1:]}."
        if fault.clause.startswith("the ")
        else f"{fault.clause}."
    )
    cause = Cause.seen(fault.kind, fault.clause, sentence + resemblance(link), link)
    rest = "The training itself shows no difference." if finding.verdict == "agrees" else ""
    return replace(
        finding,
        verdict="differs",
        summary=f"{said} {finding.summary if finding.non_finite else rest}".strip(),
        first_step=fault.step,
        divergence=None,
        cause=cause.sentence,
        causes=[cause],
        origin=fault.origin,
    )


def _faults_of(row: Loaded, recording: Recording) -> Iterator[Fault]:
    by = joined_by_and(row["by"]) if row["by"] else "load_state_dict"
    is_deepspeeds = "load_checkpoint" in row["by"]

    def fault(kind: str, clause: str, advice: str, origin: str | None) -> Fault:
        return Fault(
            "loading",
            row["step"],
            f"Before step {row['step']}",
            kind,
            clause,
            advice,
            origin,
            frozenset(row["by"]),
        )

    if row["misnamed"]:
        clause = f"{by} left out {_some(row['misnamed'])}, since the keys have another prefix"
        yield fault("keys not loaded", clause, "Rename the keys, and load with strict=True.", "your_code")
    for copy, (clause, advice) in _COPIES.items():
        names = [each["name"] for each in row["lost"] if each["copy"] == copy]
        if not names:
            continue
        origin: str | None = "your_code"
        if is_deepspeeds or copy == "secondary":
            origin = "deepspeed"
            advice = advice if copy == "secondary" else ""
        elif copy == "model" and row["by"] == ["load_state_dict"]:
            advice = _WITH_MODIFIER_RANK
        elif copy == "model" and row.get("ignored_sizes"):
            advice = _WITHOUT_IGNORING
        elif copy != "master":
            origin = None
        clause = clause.format(by=by, tensors=_some(names), them="it" if len(names) == 1 else "them")
        yield fault(f"{copy} copy not loaded", clause, advice, origin)
    if row["optimizer"] == "lost":
        clause = "the optimizer does not have the state that was saved, so its moments start afresh"
        advice = "" if is_deepspeeds else "Under DeepSpeed, resume with engine.load_checkpoint."
        yield fault("optimizer not loaded", clause, advice, "deepspeed" if is_deepspeeds else "your_code")
    if row["fits_nothing"] and not row["arrived"]:
        clause = f"no key that {by} was given fits the model, so it trains from its initial weights"
        yield fault("keys not loaded", clause, "Check the file, and load with strict=True.", "your_code")
    restart = restart_after(row, recording)
    if restart and restart.jumps:
        clause = (
            f"the optimizer is resumed after {counted(restart.updates, 'update')} but the scheduler starts "
            f"over, so the learning rate jumps from {restart.saved_rate:.3g} to {restart.new_rate:.3g}"
        )
        # The engine may have lost its own scheduler's state, or have been told to leave it out.
        is_the_engines = recording.script and recording.script["has_scheduler"]
        yield fault(
            "scheduler not loaded", clause, _KEEP_THE_SCHEDULER, None if is_the_engines else "your_code"
        )


def _caveats(rows: list[Loaded], recording: Recording) -> Iterator[str]:
    """Each of these may be meant, but is too often a slip to be left to a note."""
    for row in rows:
        if row["found_nothing"] and not row["by"]:
            yield "load_checkpoint found no checkpoint, so nothing was resumed."
        restart = restart_after(row, recording)
        if restart:
            yield f"the scheduler counts from 0, though {counted(restart.updates, 'update')} were resumed."
        if row["optimizer"] == "left out":
            yield "load_checkpoint was told to leave the optimizer's state out, so its moments start afresh."
        if len(row["changed"]) > row["arrived"]:
            yield f"most of what was loaded was changed again before step {row['step']}."


def _notes(rows: list[Loaded]) -> Iterator[str]:
    for row in [row for row in rows if row["new"]][:1]:
        yield f"Nothing was loaded into {_some(row['new'])}. That is right for a new head or adapter."
    for row in [row for row in rows if row["changed"]][:1]:
        yield f"The script changed {_some(row['changed'])} between loading and step {row['step']}."


def _with_caveats(finding: Finding, caveats: list[str]) -> Finding:
    return replace(finding, summary=" ".join([finding.summary, *(f"But {each}" for each in caveats)]))


def _why_not_loaded(rows: list[Loaded]) -> str:
    by = sorted({by for row in rows for by in row["by"]})
    if not by:
        return NOTHING_LOADED
    return f"What {joined_by_and(by)} read was converted or cut otherwise, and so could not be compared."


def _scope_of(saves: list[Save]) -> str:
    right = [save for save in saves if save.outcome == SaveOutcome.RIGHT]
    by = joined_by_and(list(dict.fromkeys(save.by for save in right)))
    steps = listed_steps(sorted({save.updates for save in right}))
    others = " Other weights were saved too." if len(right) < len(saves) else ""
    return f"What {by} wrote after {steps} holds the trained weights.{others} {_PICKED}"


def _some(names: list[str], among: int = 0) -> str:
    """As in "a and b", or "3 of 4 tensors (a first)"."""
    names = list(dict.fromkeys(names))
    if among > 1 and names:
        return f"{len(names)} of {among} tensors ({names[0]} first)"
    if len(names) > MOST_NAMED:
        return f"{len(names)} tensors ({names[0]} first)"
    return joined_by_and(names) if names else ""
