"""The check `streams`: is each use of a buffer on two CUDA streams put in order by a wait?

The ranks find the races themselves, by simulating streams (`worker/probes/streams`). This file says which
configs are worth such a run, joins what the ranks saw, and tells which races are new in a release.
`experiments/streams.py` starts the run.
"""

from collections import Counter
from dataclasses import replace

from dsrepro.config.keys import lookup
from dsrepro.contract.job import Config
from dsrepro.contract.probes import Race, StreamsSeen
from dsrepro.values.record import Record


def overlaps(config: Config) -> bool:
    """Whether ZeRO reduces gradients on a second stream while the backward pass goes on."""
    stage = lookup(config, "zero_optimization.stage")
    if not stage:
        return False
    overlap_comm = lookup(config, "zero_optimization.overlap_comm")
    if overlap_comm is None:
        return bool(stage == 3)  # DeepSpeed turns it on by itself under ZeRO-3.
    return bool(overlap_comm)


def has_work_in_flight(config: Config) -> bool:
    """Whether anything runs beside the default stream under this config, so that there could be a race."""
    stage = lookup(config, "zero_optimization.stage")
    offloads = lookup(config, "zero_optimization.offload_optimizer.device") in ("cpu", "nvme")
    pins_memory = offloads and lookup(config, "zero_optimization.offload_optimizer.pin_memory")
    # ZeRO-3 always gathers on NCCL's stream, and a copy to pinned memory runs beside the host.
    return stage == 3 or overlaps(config) or bool(stage and pins_memory)


def streams_seen_in(record: Record) -> StreamsSeen:
    """Joins what the ranks of a finished run with `streams` saw. Each racing pair of lines is kept once."""
    ranks = [StreamsSeen.from_json(result["steps"][-1]["streams"]) for result in record.raw]
    races: dict[tuple[str, str], Race] = {}
    uses: Counter[str] = Counter()
    for seen in ranks:
        uses.update(seen.uses)
        for race in seen.races:
            races.setdefault((str(race.first), str(race.second)), race)
    return replace(ranks[0], races=sorted(races.values(), key=lambda race: race.step), uses=dict(uses))


def races_in(record: Record) -> list[Race]:
    """Returns a run's races, or none if it did not simulate streams or did not finish."""
    return streams_seen_in(record).races if record.run.streams and record.finished else []


def new_races(base: list[Race], head: list[Race]) -> list[Race]:
    """Returns the races of `head` that `base` does not have."""
    known = set(map(race_identity, base))
    return [race for race in head if race_identity(race) not in known]


def race_identity(race: Race) -> tuple[str, str]:
    """Returns what makes a race the same one in another release: its functions, since lines move."""
    # Whatever is allocated next may get freed memory, so there the second use says nothing.
    second = "freed" if race.was_freed else race.second.function
    return race.first.function, second
