"""`memory`: what does the highest rank need at real size, and does that fit a given GPU?"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dsrepro.analysis.attribution.counts import collectives_of
from dsrepro.analysis.cards import Card, Need
from dsrepro.analysis.memory import FITS, UNSEEN, WHEN, Alternative, Prediction, largest_lines, peak_in_words
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.memory import GIB, Assumption
from dsrepro.experiments.real_size import (
    ARCHITECTURE,
    RealSize,
    Weighed,
    in_step,
    real_size,
    weigh,
    weigh_each,
    why_not_measured,
    with_batch,
)
from dsrepro.experiments.subject import Subject
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted, in_bytes, joined_by_and
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# MERGED: (was savings.py) Settings that save device memory, and the search for the fewest with which a run
# MERGED: fits.


DEFAULT_BUCKET = 500_000_000
SMALL_BUCKET = 50_000_000
_ZERO = "zero_optimization."


@dataclass(frozen=True)
class Saving:
    words: str
    apply: Callable[[Run], Run]
    replaces: str | None = None
    """The words of one that this makes pointless to name."""


def savings(run: Run) -> Iterator[Saving]:
    """Those that `run` does not use yet, from the one that usually slows a step least."""
    config = run.full_config()
    recipe = read_recipe(config, run.ranks)[0]
    stage = keys.lookup(config, f"{_ZERO}stage") or 0
    has_zero, splits = run.abilities.deepspeed, run.abilities.deepspeed and run.ranks > 1
    if has_zero and _is_torchs_adam(config) and not _offloads(config, "offload_optimizer"):
        fused = {"optimizer": {"type": "AdamW"}}
        yield Saving("a fused optimizer", lambda run: in_step(run.with_config(fused)))
    if splits and stage < 2:
        yield _setting("ZeRO stage 2", stage=2)
    bucket = keys.lookup(config, f"{_ZERO}reduce_bucket_size") or DEFAULT_BUCKET
    # Only a size that Trainer is still to work out, which says "auto", is no number by now.
    if has_zero and isinstance(bucket, int | float) and bucket > SMALL_BUCKET:
        yield _setting("reduce_bucket_size 5e7", reduce_bucket_size=SMALL_BUCKET)
    if recipe.micro_batch > 1:
        yield Saving(
            f"a micro-batch of 1, with {recipe.micro_batch} times the accumulation",
            lambda run: with_batch(run, 1, 2),
        )
    if run.workload == ARCHITECTURE and not run.options.get("checkpointing"):
        checkpointing = {"checkpointing": True}
        yield Saving(
            "activation checkpointing", lambda run: run.but(options={**run.options, **checkpointing})
        )
    if splits and stage < 3:
        yield _setting("ZeRO stage 3", "ZeRO stage 2", stage=3)
    if has_zero and not _offloads(config, "offload_optimizer"):
        needs = "" if stage else " under ZeRO"
        yield Saving(f"offload_optimizer to the CPU{needs}", _with_offload("offload_optimizer", 2))
    if has_zero and not _offloads(config, "offload_param"):
        needs = "" if stage == 3 else " under stage 3"
        yield Saving(f"offload_param to the CPU{needs}", _with_offload("offload_param", 3))


def cheapest_that_fits(run: Run, card: Card) -> tuple[Alternative | None, list[Alternative]]:
    """The fewest savings with which it fits or, failing that, with which it may. Also gives all it tried."""
    tried: dict[tuple[Saving, ...], Alternative | None] = {}

    def outcome(chosen: tuple[Saving, ...]) -> Alternative | None:
        if chosen not in tried:
            tried[chosen] = _try(run, chosen, card)
        return tried[chosen]

    def fits(chosen: tuple[Saving, ...]) -> bool:
        found = outcome(chosen)
        return found is not None and found.fits is True

    def may_fit(chosen: tuple[Saving, ...]) -> bool:
        found = outcome(chosen)
        return found is not None and found.fits is not False

    ladder = tuple(savings(run))
    fewest = _fewest(ladder, fits) or _fewest(ladder, may_fit)
    best = tried[fewest] if fewest else None
    return best, list(dict.fromkeys(each for each in tried.values() if each))


def _fewest(
    ladder: tuple[Saving, ...], is_enough: Callable[[tuple[Saving, ...]], bool]
) -> tuple[Saving, ...]:
    """Adds savings until they are enough, and then takes back each that is not needed."""
    rungs = (ladder[:count] for count in range(1, len(ladder) + 1))
    chosen = next(filter(is_enough, rungs), ())
    for saving in reversed(chosen[:-1]):
        fewer = tuple(each for each in chosen if each is not saving)
        if is_enough(fewer):
            chosen = fewer
    return chosen


def _try(run: Run, chosen: tuple[Saving, ...], card: Card) -> Alternative | None:
    for saving in chosen:
        run = saving.apply(run)
    weighed = weigh(run, card)
    memory = weighed.memory
    if memory is None or weighed.need is None:
        return None
    unsaid = {saving.replaces for saving in chosen}
    words = tuple(saving.words for saving in chosen if saving.words not in unsaid)
    verdict = weighed.need.verdict_on(card)
    return Alternative(words, memory.device_peak, memory.host_peak, FITS[verdict])


def _setting(words: str, replaces: str | None = None, **zero: Any) -> Saving:
    changes = {_ZERO + key: value for key, value in zero.items()}
    return Saving(words, lambda run: in_step(run.with_config(changes)), replaces)


def _is_torchs_adam(config: dict[str, Any]) -> bool:
    params = keys.lookup(config, "optimizer.params") or {}
    is_adam = str(keys.lookup(config, "optimizer.type")).lower() in ("adam", "adamw")
    return is_adam and bool(params.get("torch_adam")) and not params.get("fused")


def _offloads(config: dict[str, Any], section: str) -> bool:
    return keys.lookup(config, f"{_ZERO}{section}.device") == "cpu"


def _with_offload(section: str, least_stage: int) -> Callable[[Run], Run]:
    def offloaded(run: Run) -> Run:
        stage = max(least_stage, keys.lookup(run.full_config(), f"{_ZERO}stage") or 0)
        changes = {f"{_ZERO}stage": stage, _ZERO + section: {"device": "cpu"}}
        return in_step(run.with_config(changes | {"zero_force_ds_cpu_optimizer": False}))

    return offloaded


# MERGED: (was predicting.py) `memory`: what does the highest rank need at real size, and does that fit a
# MERGED: given GPU?


QUESTION = "How much memory does one rank need?"
# For each of a hollow run's assumptions, the words that open the summary, and the note.
_ASSUMPTIONS: dict[Assumption, tuple[str, str]] = {
    "balanced routing": (
        "balanced routing",
        "Every expert is given the same number of tokens. Where experts are spread over ranks, or each has "
        "its own buffers, a real router's favourites need more.",
    ),
    "math for bf16": (
        "attention's math kernel",
        "A card older than Ampere has no fused attention in bf16, so torch keeps every score, in fp32.",
    ),
    "math for grouped queries": (
        "attention's math kernel",
        "The queries are grouped, and flash attention needs 16 bits and Ampere or later, so torch falls back "
        "to keeping every score, in fp32. It does not if its memory-efficient kernel takes grouped queries, "
        "as 2.14's does, or if the model repeats its keys, as transformers does for a padded batch. Then "
        "give --attention flash.",
    ),
}


@as_one_call
def memory(subject: Subject, *, search: bool = True, **settings: Any) -> Prediction:
    """Runs a config or a run on hollow tensors, as one rank of all. docs/memory.md lists the `settings`.

    With `gpu`, and unless `search` is off, it looks for settings that fit where these do not.
    """
    asked = real_size(subject, **settings)
    return _predicted(asked, weigh(asked.run, asked.card), search)


@as_one_call
def memory_of_each(
    subjects: Mapping[str, Subject], *, search: bool = True, **settings: Any
) -> dict[str, Prediction]:
    """As `memory`, for named arms, which run side by side."""
    if not isinstance(subjects, Mapping) or not subjects:
        raise BadInput("memory_of_each takes named runs or configs: {'ZeRO-2': one, 'ZeRO-3': other}.")
    asked = {name: real_size(subject, **settings) for name, subject in subjects.items()}
    weighed = weigh_each({name: (each.run, each.card) for name, each in asked.items()})
    return {name: _predicted(each, weighed[name], search) for name, each in asked.items()}


def memory_of_failed_run(subject: Subject, **settings: Any) -> Prediction:
    """As `memory`, for a run that is known to have run out."""
    asked = real_size(subject, **settings)
    return _predicted(asked, weigh(asked.run, asked.card), search=True, ran_out=True)


def _predicted(asked: RealSize, weighed: Weighed, search: bool, ran_out: bool = False) -> Prediction:
    if not weighed.memory:
        return _not_predicted(weighed.record, asked.told.notes)
    made = [_ASSUMPTIONS[each] for each in weighed.assumptions]
    assumed = list(dict.fromkeys([*asked.told.assumed, *(words for words, _ in made)]))
    prediction = _without_a_gpu(weighed, [*(note for _, note in made), *asked.told.notes])
    if asked.card:
        prediction = _on_a_gpu(prediction, asked.run, asked.card, search, ran_out)
    if not assumed:
        return prediction
    # Every summary begins with one of our own words, which may therefore lose its capital.
    summary = prediction.summary[0].lower() + prediction.summary[1:]
    return replace(prediction, summary=f"Assuming {joined_by_and(assumed)}, {summary}", assumed=assumed)


def _not_predicted(record: Record, notes: list[str]) -> Prediction:
    origin = record.origin or "dsrepro"
    return Prediction(
        QUESTION,
        "cannot_test",
        why_not_measured(record),
        records=[record],
        remarks=notes,
        origin=origin,
        traceback=None if origin == "dsrepro" else record.traceback,
    )


def _without_a_gpu(weighed: Weighed, notes: list[str]) -> Prediction:
    found, record, need = weighed.memory, weighed.record, weighed.need
    assert found
    assert need
    run = record.run
    highest = ", the highest" if len(weighed.by_rank) > 1 else ""
    beside = (
        f"For these tensors torch's allocator would reserve {in_bytes(need.reserved)}, given the room. "
        f"CUDA's context{' and NCCL take' if need.ranks > 1 else ' takes'} {in_bytes(need.least_outside)} "
        f"to {in_bytes(need.most_outside)} more."
    )
    return Prediction(
        QUESTION,
        "predicted",
        f"Rank {run.hollow_rank} of {run.ranks}{highest}, {_set_up(run)}, peaks at {peak_in_words(found)}. "
        f"Its host peaks at {in_bytes(found.host_peak)}.",
        table=found.table(),
        records=[record],
        remarks=[*notes, beside, UNSEEN],
        answer=in_bytes(found.device_peak),
        sketch="\n".join([largest_lines(found), *(_exchanged(record) if run.count else [])]),
        memory=found,
        by_rank=weighed.by_rank,
        need=need,
    )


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


def _on_a_gpu(prediction: Prediction, run: Run, card: Card, search: bool, ran_out: bool) -> Prediction:
    need = prediction.need
    assert need
    assert prediction.memory
    verdict = need.verdict_on(card)
    phase = None
    if verdict == "does_not_fit":
        steps = prediction.memory.steps
        too_large = steps[steps["device_peak"] + need.least_outside > card.most_gib * GIB]
        phase = too_large["phase"].iloc[0]
        step = too_large["step"].iloc[0]
        of_step = f" of step {step}" if step else ""
        lead = f"It does not fit in {card.words}: it runs out {WHEN[phase]}{of_step}."
        if need.tensors <= card.most_gib * GIB:
            lead += f" Beside the tensors, the card must hold at least {in_bytes(need.least_outside)}."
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
    if need.doubtful:
        return (
            f"It is too large for {card.words}, but some releases of torch would not take that kernel. With "
            f"a fused one its tensors take {in_bytes(need.tensors - need.doubtful)}."
        )
    if need.least > card.least_gib * GIB:
        return f"It is too large for some kinds of {card.words}, and may run out on the others."
    return (
        f"Its tensors fit in {card.words}, but with the margin for all else it takes "
        f"{in_bytes(need.with_margin)}, so it may still run out."
    )


def _with_savings(prediction: Prediction, run: Run, card: Card) -> Prediction:
    cheapest, tried = cheapest_that_fits(run, card)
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
