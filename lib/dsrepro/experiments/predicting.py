"""How much memory does the highest rank need at real size, and does that fit a given GPU?

`memory` has `real_size.py` build and train a hollow run, and then makes a `Prediction` in up to three steps:

1. It reports the peak, and what is live at it. Without a GPU, that is the answer.
2. It words the verdict on the GPU: `fits`, `may_fit` or `does_not_fit`. `Need.verdict_on` decides which.
3. Unless the run fits, it tries settings that save memory, with a hollow run for each combination, and
   advises the cheapest that is enough.

What had to be assumed opens the summary. The command line, notebooks and triage call it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dsrepro.analysis.attribution.counts import collectives_of
from dsrepro.analysis.cards import Card, Need
from dsrepro.analysis.memory import (
    FITS,
    PHASE_IN_WORDS,
    PREDICTION_CAVEAT,
    Alternative,
    Prediction,
    largest_lines,
    peak_in_words,
)
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import Config
from dsrepro.contract.memory import GIB, Assumption
from dsrepro.experiments.real_size import (
    ARCHITECTURE,
    RealSize,
    Weighed,
    real_size,
    weigh,
    weigh_each,
    why_not_measured,
    with_batch,
    with_model_matching_config,
)
from dsrepro.experiments.subject import Subject
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted, in_bytes, joined_by_and
from dsrepro.values.memory import Memory
from dsrepro.values.record import Record
from dsrepro.values.run import Run

_QUESTION = "How much memory does one rank need?"
# This is DeepSpeed's default for reduce_bucket_size, in elements.
_DEFAULT_BUCKET = 500_000_000
_SMALL_BUCKET = 50_000_000
_ZERO = "zero_optimization."


class _Wording(NamedTuple):
    """How the reader is told of something that a hollow rank assumed as it ran."""

    assumed: str
    """This follows the word "Assuming" in the summary."""
    note: str


_ASSUMPTIONS: dict[Assumption, _Wording] = {
    "balanced routing": _Wording(
        "balanced routing",
        "Every expert is given the same number of tokens. Where experts are spread over ranks, or each has "
        "its own buffers, a real router's favourites need more.",
    ),
    "math for bf16": _Wording(
        "attention's math kernel",
        "A card older than Ampere has no fused attention in bf16, so torch keeps every score, in fp32.",
    ),
    "math for grouped queries": _Wording(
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
    return _predict(asked, weigh(asked.run, asked.card), search)


@as_one_call
def memory_of_each(
    subjects: Mapping[str, Subject], *, search: bool = True, **settings: Any
) -> dict[str, Prediction]:
    """Does as `memory` for named arms, which run side by side."""
    if not isinstance(subjects, Mapping) or not subjects:
        raise BadInput("memory_of_each takes named runs or configs: {'ZeRO-2': one, 'ZeRO-3': other}.")
    arms = {name: real_size(subject, **settings) for name, subject in subjects.items()}
    weighed = weigh_each({name: (asked.run, asked.card) for name, asked in arms.items()})
    return {name: _predict(asked, weighed[name], search) for name, asked in arms.items()}


def memory_of_failed_run(subject: Subject, **settings: Any) -> Prediction:
    """Does as `memory` for a run that is known to have run out of memory, and so never says `fits`."""
    asked = real_size(subject, **settings)
    return _predict(asked, weigh(asked.run, asked.card), search=True, ran_out=True)


def _predict(asked: RealSize, weighed: Weighed, search: bool, ran_out: bool = False) -> Prediction:
    if not weighed.memory:
        return _cannot_test(weighed.record, asked.assumptions.notes)
    # Some things were assumed to build the run, and others by the rank as it ran.
    by_the_rank = [_ASSUMPTIONS[assumption] for assumption in weighed.assumptions]
    assumed = list(dict.fromkeys(asked.assumptions.assumed + [wording.assumed for wording in by_the_rank]))
    notes = [wording.note for wording in by_the_rank] + asked.assumptions.notes

    prediction = _report_peak(weighed, notes)
    if asked.card:
        prediction = _judge_on_card(prediction, asked.run, asked.card, search, ran_out)
    if not assumed:
        return prediction
    # Every summary begins with one of our own words, which may therefore lose its capital.
    summary = prediction.summary[0].lower() + prediction.summary[1:]
    return replace(prediction, summary=f"Assuming {joined_by_and(assumed)}, {summary}", assumed=assumed)


def _cannot_test(record: Record, notes: list[str]) -> Prediction:
    origin = record.origin or "dsrepro"
    return Prediction(
        _QUESTION,
        "cannot_test",
        why_not_measured(record),
        records=[record],
        remarks=notes,
        origin=origin,
        traceback=None if origin == "dsrepro" else record.traceback,
    )


def _report_peak(weighed: Weighed, notes: list[str]) -> Prediction:
    rank_memory = weighed.memory
    need = weighed.need
    assert rank_memory
    assert need
    run = weighed.record.run
    highest = ", the highest" if len(weighed.by_rank) > 1 else ""
    summary = (
        f"Rank {run.hollow_rank} of {run.ranks}{highest}, {_batch_in_words(run)}, peaks at "
        f"{peak_in_words(rank_memory)}. Its host peaks at {in_bytes(rank_memory.host_peak)}."
    )
    beside_tensors = (
        f"For these tensors torch's allocator would reserve {in_bytes(need.reserved)}, given the room. "
        f"CUDA's context{' and NCCL take' if need.ranks > 1 else ' takes'} {in_bytes(need.least_outside)} "
        f"to {in_bytes(need.most_outside)} more."
    )
    listing = [largest_lines(rank_memory)]
    if run.count:
        listing += _list_collectives(weighed.record)
    return Prediction(
        _QUESTION,
        "predicted",
        summary,
        table=rank_memory.table(),
        records=[weighed.record],
        remarks=[*notes, beside_tensors, PREDICTION_CAVEAT],
        answer=in_bytes(rank_memory.device_peak),
        text_figure="\n".join(listing),
        memory=rank_memory,
        by_rank=weighed.by_rank,
        need=need,
    )


def _batch_in_words(run: Run) -> str:
    recipe, _ = read_recipe(run.full_config(), run.ranks)
    has_tokens = run.workload == ARCHITECTURE and "image_size" not in run.options["config"]
    length = f" of {run.options['tokens']:,} tokens" if has_tokens else ""
    return f"in {recipe.precision} with {counted(recipe.micro_batch, 'sample')}{length} at a time"


def _list_collectives(record: Record) -> list[str]:
    rows = collectives_of(record).itertuples(index=False)
    lines = [f"  {in_bytes(size):>10}  {counted(int(calls), 'call')} of {name}" for name, calls, size in rows]
    return ["In a step, its collectives take and give:", *lines] if lines else ["It uses no collective."]


def _judge_on_card(prediction: Prediction, run: Run, card: Card, search: bool, ran_out: bool) -> Prediction:
    need = prediction.need
    assert need
    assert prediction.memory
    verdict = need.verdict_on(card)
    phase = None
    if verdict == "does_not_fit":
        step, phase = _first_step_and_phase_too_large(prediction.memory, need, card)
        lead = _why_it_does_not_fit(need, card, step, phase)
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
    return _add_advice(judged, run, card) if search and verdict != "fits" else judged


def _first_step_and_phase_too_large(rank_memory: Memory, need: Need, card: Card) -> tuple[int, str]:
    peaks = rank_memory.steps
    too_large = peaks[peaks["device_peak"] + need.least_outside > card.most_gib * GIB]
    return too_large["step"].iloc[0], too_large["phase"].iloc[0]


def _why_it_does_not_fit(need: Need, card: Card, step: int, phase: str) -> str:
    # The start-up comes before the first step, and has no number.
    of_step = f" of step {step}" if step else ""
    sentence = f"It does not fit in {card.words}: it runs out {PHASE_IN_WORDS[phase]}{of_step}."
    if need.tensors <= card.most_gib * GIB:
        # The tensors alone would fit, so the verdict would look wrong without this.
        sentence += f" Beside the tensors, the card must hold at least {in_bytes(need.least_outside)}."
    return sentence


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


def _add_advice(prediction: Prediction, run: Run, card: Card) -> Prediction:
    cheapest, tried = _cheapest_that_fits(run, card)
    if cheapest and cheapest.fits is prediction.fits:
        # A change that only may fit is no advice for a run that already may.
        cheapest = None
    if cheapest is None:
        advice = f"None of the {counted(len(tried), 'other set-up')} that were tried gets a better verdict."
    else:
        lead = "The cheapest change that was found to fit"
        if not cheapest.fits:
            lead = "No change that was tried leaves the whole margin. The cheapest that may fit"
        advice = (
            f"{lead} is {' and '.join(cheapest.changes)}: {in_bytes(cheapest.device_peak)} on the "
            f"device, and {in_bytes(cheapest.host_peak)} on the host."
        )
    listing = [prediction.text_figure]
    if tried:
        listing.append("Tried:")
        listing += [f"  {in_bytes(other.device_peak):>10}  {'; '.join(other.changes)}" for other in tried]
    return replace(
        prediction,
        summary=f"{prediction.summary} {advice}",
        text_figure="\n".join(listing),
        tried=tried,
        cheapest=cheapest,
    )


@dataclass(frozen=True)
class Saving:
    """A change to a run that saves memory on the device."""

    words: str
    apply: Callable[[Run], Run]
    stage: int | None = None
    """The ZeRO stage, for a saving that does nothing but raise it."""


_Savings = tuple[Saving, ...]


def _cheapest_that_fits(run: Run, card: Card) -> tuple[Alternative | None, list[Alternative]]:
    """Gives the fewest savings with which the run fits or, failing that, may fit. Also gives all it tried."""
    outcomes: dict[_Savings, Alternative | None] = {}

    def outcome(chosen: _Savings) -> Alternative | None:
        if chosen not in outcomes:
            outcomes[chosen] = _try_savings(run, chosen, card)
        return outcomes[chosen]

    def fits(chosen: _Savings) -> bool:
        alternative = outcome(chosen)
        return alternative is not None and alternative.fits is True

    def may_fit(chosen: _Savings) -> bool:
        alternative = outcome(chosen)
        return alternative is not None and alternative.fits is not False

    available = tuple(savings(run))
    fewest = _fewest_savings(available, fits) or _fewest_savings(available, may_fit)
    cheapest = outcomes[fewest] if fewest else None
    tried = [alternative for alternative in outcomes.values() if alternative]
    return cheapest, list(dict.fromkeys(tried))


def _fewest_savings(available: _Savings, is_enough: Callable[[_Savings], bool]) -> _Savings:
    """Adds savings in order until they are enough, and then takes back each that is not needed."""
    prefixes = (available[:count] for count in range(1, len(available) + 1))
    chosen = next(filter(is_enough, prefixes), ())
    # The last one is needed, since those before it were not enough.
    for saving in reversed(chosen[:-1]):
        fewer = tuple(kept for kept in chosen if kept is not saving)
        if is_enough(fewer):
            chosen = fewer
    return chosen


def _try_savings(run: Run, chosen: _Savings, card: Card) -> Alternative | None:
    """Predicts the run with these savings. It gives None if that run fails."""
    for saving in chosen:
        run = saving.apply(run)
    weighed = weigh(run, card)
    rank_memory = weighed.memory
    if rank_memory is None or weighed.need is None:
        return None
    # Stage 3 takes the place of stage 2, so only the highest is named.
    highest_stage = max((saving.stage for saving in chosen if saving.stage), default=None)
    words = tuple(saving.words for saving in chosen if saving.stage in (None, highest_stage))
    verdict = weighed.need.verdict_on(card)
    return Alternative(words, rank_memory.device_peak, rank_memory.host_peak, FITS[verdict])


def savings(run: Run) -> Iterator[Saving]:
    """Yields the savings that `run` does not use yet, from the one that usually slows a step least."""
    config = run.full_config()
    recipe, _ = read_recipe(config, run.ranks)
    stage = keys.lookup(config, f"{_ZERO}stage") or 0
    has_zero = run.abilities.deepspeed
    can_shard = has_zero and run.ranks > 1
    if has_zero and _uses_unfused_torch_adam(config) and not _offloads(config, "offload_optimizer"):
        # Without `torch_adam`, DeepSpeed builds its own Adam.
        yield Saving("a fused optimizer", _config_change({"optimizer": {"type": "AdamW"}}))
    if can_shard and stage < 2:
        yield Saving("ZeRO stage 2", _config_change({f"{_ZERO}stage": 2}), stage=2)
    bucket = keys.lookup(config, f"{_ZERO}reduce_bucket_size") or _DEFAULT_BUCKET
    # Only a size that Trainer is still to work out, which says "auto", is no number by now.
    if has_zero and isinstance(bucket, int | float) and bucket > _SMALL_BUCKET:
        yield Saving("reduce_bucket_size 5e7", _config_change({f"{_ZERO}reduce_bucket_size": _SMALL_BUCKET}))
    if recipe.micro_batch > 1:
        yield Saving(
            f"a micro-batch of 1, with {recipe.micro_batch} times the accumulation",
            # The run that is tried has two micro-batches in a step, however many the advice would give.
            lambda run: with_batch(run, micro_batch=1, accumulation=2),
        )
    if run.workload == ARCHITECTURE and not run.options.get("checkpointing"):
        yield Saving("activation checkpointing", _with_checkpointing)
    if can_shard and stage < 3:
        yield Saving("ZeRO stage 3", _config_change({f"{_ZERO}stage": 3}), stage=3)
    if has_zero and not _offloads(config, "offload_optimizer"):
        needs = "" if stage else " under ZeRO"
        offload = _offload_change("offload_optimizer", least_stage=2)
        yield Saving(f"offload_optimizer to the CPU{needs}", offload)
    if has_zero and not _offloads(config, "offload_param"):
        needs = "" if stage == 3 else " under stage 3"
        offload = _offload_change("offload_param", least_stage=3)
        yield Saving(f"offload_param to the CPU{needs}", offload)


def _uses_unfused_torch_adam(config: Config) -> bool:
    params = keys.lookup(config, "optimizer.params") or {}
    is_adam = str(keys.lookup(config, "optimizer.type")).lower() in ("adam", "adamw")
    return is_adam and bool(params.get("torch_adam")) and not params.get("fused")


def _offloads(config: Config, section: str) -> bool:
    return keys.lookup(config, f"{_ZERO}{section}.device") == "cpu"


def _config_change(changes: Config) -> Callable[[Run], Run]:
    return lambda run: with_model_matching_config(run.with_config(changes))


def _offload_change(section: str, least_stage: int) -> Callable[[Run], Run]:
    def offload(run: Run) -> Run:
        # An earlier saving may have raised the stage, so it is read from the run as it is by then.
        stage = max(least_stage, keys.lookup(run.full_config(), f"{_ZERO}stage") or 0)
        changes = {
            f"{_ZERO}stage": stage,
            _ZERO + section: {"device": "cpu"},
            # With offload, DeepSpeed otherwise refuses a script's optimizer that is not its own CPU Adam.
            "zero_force_ds_cpu_optimizer": False,
        }
        return with_model_matching_config(run.with_config(changes))

    return offload


def _with_checkpointing(run: Run) -> Run:
    return run.but(options={**run.options, "checkpointing": True})
