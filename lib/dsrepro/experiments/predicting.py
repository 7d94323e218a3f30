"""`memory`: what does one rank need at real size, and does that fit a given GPU?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dsrepro.analysis.cards import Card, Need, more_on_the_last_rank, need_of
from dsrepro.analysis.collectives import collectives_of
from dsrepro.analysis.memory import (
    FITS,
    UNSEEN,
    WHEN,
    Prediction,
    largest_lines,
    peak_in_words,
)
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.memory import GIB
from dsrepro.experiments.real_size import ARCHITECTURE, hollow_run, with_batch
from dsrepro.experiments.runs import train
from dsrepro.experiments.savings import cheapest_that_fits
from dsrepro.experiments.subject import Subject
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted, in_bytes
from dsrepro.values.memory import Memory
from dsrepro.values.record import Record
from dsrepro.values.run import Run

QUESTION = "How much memory does one rank need?"
# The first micro-batch, one in the middle and the last each have a path of their own.
MOST_MICRO_BATCHES = 3


@as_one_call
def memory(subject: Subject, *, search: bool = True, **settings: Any) -> Prediction:
    """Runs a config or a run as rank 0 of all, on hollow tensors. docs/memory.md lists the `settings`.

    With `gpu_gb`, and unless `search` is off, it looks for settings that fit where these do not.
    """
    run, notes = hollow_run(subject, **settings)
    return _predicted(run, measured(run), notes, search)


@as_one_call
def memory_of_each(
    subjects: Mapping[str, Subject], *, search: bool = True, **settings: Any
) -> dict[str, Prediction]:
    """As `memory`, for named arms, which run side by side."""
    if not isinstance(subjects, Mapping) or not subjects:
        raise BadInput("memory_of_each takes named runs or configs: {'ZeRO-2': one, 'ZeRO-3': other}.")
    hollow = {name: hollow_run(subject, **settings) for name, subject in subjects.items()}
    records = train({name: _shortened(run) for name, (run, _) in hollow.items()})
    return {name: _predicted(run, records[name], notes, search) for name, (run, notes) in hollow.items()}


def memory_of_failed_run(subject: Subject, capacity_gib: float, **settings: Any) -> Prediction:
    """As `memory`, for a run that is known to have run out on a card that reported this capacity."""
    run, notes = hollow_run(subject, gpu_gb=capacity_gib, **settings)
    prediction = _without_a_gpu(run, measured(run), notes)
    return _on_a_gpu(prediction, run, Card.of_capacity(capacity_gib), search=True, ran_out=True)


def _predicted(run: Run, record: Record, notes: list[str], search: bool) -> Prediction:
    prediction = _without_a_gpu(run, record, notes)
    if run.gpu_gb is None:
        return prediction
    return _on_a_gpu(prediction, run, Card.from_gpu_gb(run.gpu_gb), search)


def _without_a_gpu(run: Run, record: Record, notes: list[str]) -> Prediction:
    if not (found := memory_of(record)):
        summary = why_not_measured(record)
        origin = record.origin or "dsrepro"
        traceback = None if origin == "dsrepro" else record.traceback
        return Prediction(
            QUESTION,
            "cannot_test",
            summary,
            records=[record],
            remarks=notes,
            origin=origin,
            traceback=traceback,
        )
    more = more_on_the_last_rank(found, run)
    others = f" The last rank can need up to {in_bytes(more)} more on its device." if more else ""
    return Prediction(
        QUESTION,
        "predicted",
        f"Rank 0 of {run.ranks}, {_set_up(run)}, peaks at {peak_in_words(found)}. Its host peaks at "
        f"{in_bytes(found.host_peak)}.{others}",
        table=found.table(),
        records=[record],
        remarks=[*notes, UNSEEN],
        answer=in_bytes(found.device_peak),
        sketch="\n".join([largest_lines(found), *(_exchanged(record) if run.count else [])]),
        memory=found,
    )


def measured(run: Run) -> Record:
    return train(_shortened(run))


def _shortened(run: Run) -> Run:
    recipe = read_recipe(run.full_config(), run.ranks)[0]
    if recipe.accumulation > MOST_MICRO_BATCHES and not run.count:
        return with_batch(run, recipe.micro_batch, MOST_MICRO_BATCHES)
    return run


def memory_of(record: Record) -> Memory | None:
    return record.memory if record.finished and not record.steps["skipped"].any() else None


def why_not_measured(record: Record) -> str:
    return record.problem or "A step was skipped as an overflow, so the optimizer's memory is missing."


def _set_up(run: Run) -> str:
    recipe = read_recipe(run.full_config(), run.ranks)[0]
    has_tokens = run.workload == ARCHITECTURE and "image_size" not in run.options["config"]
    length = f" of {run.options['tokens']:,} tokens" if has_tokens else ""
    return f"in {recipe.precision} with {counted(recipe.micro_batch, 'sample')}{length} at a time"


def _exchanged(record: Record) -> list[str]:
    rows = collectives_of(record).itertuples(index=False)
    listed = [
        f"  {in_bytes(size):>10}  {counted(int(calls), 'call')} of {name}" for name, calls, size in rows
    ]
    return ["In a step, its collectives take and give:", *listed] if listed else ["It uses no collective."]


def _on_a_gpu(
    prediction: Prediction, run: Run, card: Card, search: bool, ran_out: bool = False
) -> Prediction:
    if prediction.memory is None:
        return prediction
    need = need_of(prediction.memory, run)
    verdict = need.verdict_on(card)
    steps = prediction.memory.steps
    too_large = steps[steps["device_peak"] > card.most_gib * GIB]
    phase = None
    if verdict == "does_not_fit":
        phase = too_large["phase"].iloc[0]
        step = too_large["step"].iloc[0]
        of_step = f" of step {step}" if step else ""
        lead = f"It does not fit in {card.words}: it runs out {WHEN[phase]}{of_step}."
    elif verdict == "may_fit":
        lead = _why_it_may_not_fit(need, card)
    elif ran_out:
        # What happened outranks the prediction. Savings would be judged with the same blind spot.
        verdict = "may_fit"
        search = False
        lead = (
            f"Its tensors leave {in_bytes(card.least_gib * GIB - need.tensors)} of {card.words} free, and "
            "yet the reported run ran out. So it held something that is not predicted, or was set up "
            "otherwise than is assumed here."
        )
    else:
        lead = (
            f"It fits in {card.words}: with the margin for all else, it takes {in_bytes(need.with_margin)}."
        )
    judged = replace(
        prediction,
        question=f"Does one rank fit in {card.words}?",
        verdict=verdict,
        summary=f"{lead} {prediction.summary}",
        answer="",
        fits=FITS[verdict],
        overflows_in=phase,
    )
    return _with_savings(judged, run, card) if search and verdict != "fits" else judged


def _why_it_may_not_fit(need: Need, card: Card) -> str:
    if need.tensors > card.least_gib * GIB:
        return f"Its tensors are too large for some kinds of {card.words}, and it may run out on the others."
    return (
        f"Its tensors fit in {card.words}, but with the margin for all else it takes "
        f"{in_bytes(need.with_margin)}, so it may still run out."
    )


def _with_savings(prediction: Prediction, run: Run, card: Card) -> Prediction:
    cheapest, tried = cheapest_that_fits(run, card, lambda other: memory_of(measured(other)))
    if cheapest and cheapest.fits is prediction.fits:
        # A change that only may fit is no advice for a run that already may.
        cheapest = None
    if cheapest is None:
        advice = f"None of the {counted(len(tried), 'other set-up')} that were tried gets a better verdict."
    else:
        opening = "The cheapest change that was found to fit"
        if not cheapest.fits:
            opening = "No change that was tried leaves the whole margin. The cheapest that may fit"
        advice = (
            f"{opening} is {' and '.join(cheapest.changes)}: {in_bytes(cheapest.device_peak)} on the "
            f"device, and {in_bytes(cheapest.host_peak)} on the host."
        )
    sketch = [prediction.sketch]
    if tried:
        sketch.append("Tried:")
        sketch += [f"  {in_bytes(each.device_peak):>10}  {'; '.join(each.changes)}" for each in tried]
    return replace(
        prediction,
        summary=f"{prediction.summary} {advice}",
        sketch="\n".join(sketch),
        tried=tried,
        cheapest=cheapest,
    )
