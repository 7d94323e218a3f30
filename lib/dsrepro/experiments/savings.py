"""Settings that save device memory, and the search for the fewest with which a run fits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from dsrepro.analysis.memory import Alternative, more_on_the_last_rank, verdict_on
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.experiments.real_size import ARCHITECTURE, in_step, with_batch
from dsrepro.values.memory import Memory
from dsrepro.values.run import Run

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
    if splits and stage < 2:
        yield _setting("ZeRO stage 2", stage=2)
    bucket = keys.lookup(config, f"{_ZERO}reduce_bucket_size") or 5e8
    if has_zero and bucket != "auto" and bucket > SMALL_BUCKET:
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


def cheapest_that_fits(
    run: Run, gpu_gb: float, measure: Callable[[Run], Memory | None]
) -> tuple[Alternative | None, list[Alternative]]:
    """Adds savings until there is room to spare, and then takes back each that is not needed.

    Also gives all that it tried.
    """
    tried: dict[tuple[Saving, ...], tuple[str | None, Alternative | None]] = {}

    def outcome(chosen: tuple[Saving, ...]) -> str | None:
        if chosen not in tried:
            changed = reduce(lambda run, saving: saving.apply(run), chosen, run)
            unsaid = {saving.replaces for saving in chosen}
            words = tuple(saving.words for saving in chosen if saving.words not in unsaid)
            tried[chosen] = None, None
            if memory := measure(changed):
                verdict = verdict_on(memory.device_peak, gpu_gb, more_on_the_last_rank(memory, changed))
                fits = verdict != "does_not_fit"
                tried[chosen] = verdict, Alternative(words, memory.device_peak, memory.host_peak, fits)
        return tried[chosen][0]

    ladder, best = tuple(savings(run)), None
    for good in ({"fits"}, {"fits", "may_fit"}):
        rungs = (ladder[:count] for count in range(1, len(ladder) + 1))
        if chosen := next((rung for rung in rungs if outcome(rung) in good), None):
            for saving in reversed(chosen[:-1]):
                if outcome(fewer := tuple(each for each in chosen if each is not saving)) in good:
                    chosen = fewer
            best = tried[chosen][1]
            break
    return best, list(dict.fromkeys(each for _, each in tried.values() if each))


def _setting(words: str, replaces: str | None = None, **zero: Any) -> Saving:
    changes = {_ZERO + key: value for key, value in zero.items()}
    return Saving(words, lambda run: in_step(run.with_config(changes)), replaces)


def _offloads(config: dict[str, Any], section: str) -> bool:
    return keys.lookup(config, f"{_ZERO}{section}.device") == "cpu"


def _with_offload(section: str, least_stage: int) -> Callable[[Run], Run]:
    def offloaded(run: Run) -> Run:
        stage = max(least_stage, keys.lookup(run.full_config(), f"{_ZERO}stage") or 0)
        changes = {f"{_ZERO}stage": stage, _ZERO + section: {"device": "cpu"}}
        return in_step(run.with_config(changes | {"zero_force_ds_cpu_optimizer": False}))

    return offloaded
