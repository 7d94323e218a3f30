"""The check `streams`: which configs use a second stream, and the races that a run's ranks saw."""

from collections import Counter
from dataclasses import replace
from typing import Any

from dsrepro.config.keys import lookup
from dsrepro.contract.probes import Race, StreamsSeen
from dsrepro.values.record import Record


def overlaps(config: dict[str, Any]) -> bool:
    """DeepSpeed turns overlap_comm on by itself under ZeRO-3."""
    stage = lookup(config, "zero_optimization.stage")
    asked = lookup(config, "zero_optimization.overlap_comm")
    return bool(stage) and bool(stage == 3 if asked is None else asked)


def has_work_in_flight(config: dict[str, Any]) -> bool:
    """ZeRO-3 always gathers on NCCL's stream, and a copy to pinned memory runs beside the host."""
    stage = lookup(config, "zero_optimization.stage")
    offloads = lookup(config, "zero_optimization.offload_optimizer.device") in ("cpu", "nvme")
    pins = offloads and lookup(config, "zero_optimization.offload_optimizer.pin_memory")
    return stage == 3 or overlaps(config) or bool(stage and pins)


def seen_in(record: Record) -> StreamsSeen:
    """This joins the ranks of a finished run with `streams`. Each pair of lines is kept once."""
    ranks = [StreamsSeen.from_json(rank["steps"][-1]["streams"]) for rank in record.raw]
    races: dict[tuple[str, str], Race] = {}
    uses: Counter[str] = Counter()
    for rank in ranks:
        uses.update(rank.uses)
        for race in rank.races:
            races.setdefault((str(race.first), str(race.second)), race)
    return replace(ranks[0], races=sorted(races.values(), key=lambda race: race.step), uses=dict(uses))


def races_in(record: Record) -> list[Race]:
    return seen_in(record).races if record.run.streams and record.finished else []


def new_races(base: list[Race], head: list[Race]) -> list[Race]:
    known = set(map(identity, base))
    return [race for race in head if identity(race) not in known]


def identity(race: Race) -> tuple[str, str]:
    """Lines move between releases, and whatever is allocated next may get freed memory."""
    return race.first.function, "freed" if race.was_freed else race.second.function
