"""Where a watched command's time goes, and how two commands differ in time and in memory."""

from dataclasses import replace

import pandas as pd

from dsrepro.analysis.judge.wording_ranks import DOING
from dsrepro.analysis.memory import ON_A_CPU, WHEN, largest_lines, peak_in_words, remarks_on, rises
from dsrepro.analysis.watching.comparison import Comparison
from dsrepro.contract.memory import SIDES, Gathered, Side
from dsrepro.system.wording import in_bytes, joined_by_and
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory
from dsrepro.values.watched import Measured, Point, Results, Watched

# MERGED: (was memory.py) What a recording made with `--memory` adds to its verdict.


# The host always holds a few batches, which are not worth a word.
LEAST_HOST_SHARE = 0.1
_SLOWED = (
    "Following every tensor slows the steps and switches torch.compile off. So this recording's times are "
    "not the command's own, and if that compiles its model, nor is its memory."
)
_WAYS_DOWN = {
    "activations": "a smaller micro-batch, shorter samples or gradient checkpointing",
    "buckets": "a smaller reduce_bucket_size, or overlap_comm off",
    "moments": "a higher ZeRO stage, more ranks or offload_optimizer",
}
_OF_ZERO_INIT = (
    "To avoid that, build it under zero.Init, which from_pretrained does only once Trainer's arguments or an "
    "HfDeepSpeedConfig exist."
)
_OF_QUANTIZED = (
    "That is because it is quantized, and from_pretrained never uses zero.Init for a quantized model. To "
    "shard it as it loads, load it without quantization."
)
_OF_GATHERED_WEIGHTS = (
    "smaller stage3_max_live_parameters, stage3_max_reuse_distance and persistence threshold"
)
_OF_GATHERING_BY_HAND = (
    "No limit applies to such a call. Gather one layer at a time, or call the engine and let it fetch each "
    "layer. A trainer that gathers to generate may have a switch, such as TRL's ds3_gather_for_generation."
)
_OF_FETCHING = (
    "Lower limits would not help. DeepSpeed releases a layer's weights in a hook after its pass, so try "
    "another release of DeepSpeed, and look for layers that run twice or whose inputs need no gradient."
)
_OF_RECOMPUTING = (
    "Lower limits would not help. Gradient checkpointing runs these layers twice, which can upset the hooks "
    "that release them. Try another release of DeepSpeed, or the other value of use_reentrant."
)


def with_memory(finding: Finding, results: Results) -> Finding:
    if not results.memory:
        return finding
    memories = {rank: Memory(stretches) for rank, stretches in results.memory.items()}
    rank, memory = max(memories.items(), key=lambda each: each[1].device_peak)
    of_host = in_bytes(memory.host_peak)
    lines = [largest_lines(memory)]
    if host_matters(memory):
        of_host += f" {WHEN[memory.peak_phase('host')]}"
        lines.append(largest_lines(memory, "host"))
    peaks = f"Rank {rank} peaks at {peak_in_words(memory)}, and its host at {of_host}."
    advice = [*map(_of_gathering, memory.over_gathered), *_ways_down(memory, results.measured)]
    is_on_cpu = results.measured and results.measured.device == "cpu"
    return replace(
        finding,
        summary=" ".join([finding.summary, peaks, *remarks_on(memory), *advice]),
        sketch="\n".join(filter(None, [finding.sketch, *lines])),
        remarks=[*finding.remarks, _SLOWED, *([ON_A_CPU] if is_on_cpu else [])],
        memory=memory,
    )


def host_matters(memory: Memory) -> bool:
    return memory.host_peak > LEAST_HOST_SHARE * memory.device_peak


def gathering_in_words(gathered: Gathered) -> str:
    share = gathered["bytes"] / gathered["model_bytes"]
    said = f"ZeRO-3 has {in_bytes(gathered['bytes'])} of weights gathered at once, {share:.0%} of the model"
    doing = DOING.get(gathered["activity"], "outside the model's passes")
    return f"{said}, {doing}" if doing.startswith(("in ", "outside ")) else f"{said}, while {doing}"


def _of_gathering(gathered: Gathered) -> str:
    said = (
        f"{gathering_in_words(gathered)}. The config's limits and the layers in use explain "
        f"{in_bytes(gathered['explained_bytes'])}."
    )
    if gathered["is_by_hand"]:
        caller = " > ".join(gathered["calls"]) or "the script"
        who = f"They are gathered by hand, as with GatheredParameters, in {caller}."
        return f"{said} {who} {_OF_GATHERING_BY_HAND}"
    is_recomputing = gathered["recomputes"] and gathered["activity"] == "backward"
    advice = _OF_RECOMPUTING if is_recomputing else _OF_FETCHING
    return f"{said} DeepSpeed fetched them itself, and did not release them after use. {advice}"


def _ways_down(memory: Memory, measured: Measured | None) -> list[str]:
    """No setting helps against a leak, so a run that has one gets no such advice."""
    if not measured or measured.engine != "deepspeed" or memory.growth or memory.left_over:
        return []
    is_stage_3 = measured.settings.get("ZeRO stage") == 3
    said = []
    at_start = memory.phases.reindex(["start"])[["device_peak", "host_peak"]].max(axis=None)
    if is_stage_3 and "zero.Init" not in measured.settings and at_start > memory.device_peak / 2:
        advice = _OF_QUANTIZED if "quantized" in measured.settings else _OF_ZERO_INIT
        said.append(f"Each rank built the whole model before ZeRO-3 cut it. {advice}")
    ways = _WAYS_DOWN | {"weights": _OF_GATHERED_WEIGHTS if is_stage_3 else "ZeRO-3"}
    if memory.over_gathered:
        # Lower limits cannot release what the limits do not hold.
        del ways["weights"]
    kind, size = max(memory.kinds().items(), key=lambda each: each[1])
    if size > memory.device_peak / 2 and kind in ways and memory.peak_phase() != "start":
        said.append(f"Most of the peak is {kind}, which would shrink with {ways[kind]}.")
    return said


# MERGED: (was costs.py) Where a watched command's time goes, and how two commands differ in time and in
# MERGED: memory.


FEWEST_STEPS = 10
# Less time than this holds too few samples to name a function.
LEAST_SAMPLED_MS = 1000
LEAST_SHARE = 0.1
MOST_NAMED = 3
# Two commands were timed at different moments, so a smaller gap says nothing.
SLOWER_FROM = 1.25
LARGER_FROM = 1.1
# A phase's gap must be this much of the whole run's peak, or it could never decide what fits.
LEAST_PHASE_SHARE = 0.05
_PHASES = {
    "forward_ms": "in the forward pass",
    "backward_ms": "in the backward pass",
    "optimizer_ms": "in the update",
    "rest_ms": "elsewhere (as in loading data, evaluating or saving)",
}


def with_time(finding: Finding, measured: Measured | None) -> Finding:
    times = _times(measured) if measured else None
    if measured is None or times is None or not _places(measured):
        return finding
    mean = times.mean()
    phases = joined_by_and([f"{_ms(mean[column])} {where}" for column, where in _PHASES.items()])
    said = f"Over {len(times):,} steps, one takes {_ms(mean['step_ms'])} on average, with {phases}."
    sampled = sum(measured.ms_by_place.values())
    places = _longest(measured.ms_by_place, sampled)
    if places:
        shares = [f"{ms / sampled:.0%} is spent in {place}" for place, ms in places.items()]
        said += f" Of the host's time, {joined_by_and(shares)}."
    return replace(finding, timing=said)


def with_costs(found: Comparison) -> Comparison:
    """A run can be slow or large and train rightly, so neither changes the verdict."""
    memories = {label: own.memory for label, own in found.each.items() if own.memory}
    runs = {
        label: record.measured
        for label, own in found.each.items()
        for record in own.records
        # Following memory slows every operator.
        if isinstance(record, Watched) and not own.memory
    }
    summary = " ".join([found.summary, *_larger_of(memories)])
    return replace(found, summary=summary, timing=_slower_of(runs))


def _slower_of(runs: dict[str, Measured]) -> str:
    timed = {label: times for label, own in runs.items() if (times := _times(own)) is not None}
    if len(timed) < 2:
        return ""
    fast, slow = sorted(timed, key=lambda label: timed[label]["step_ms"].median())
    quick, long = (timed[label]["step_ms"] for label in (fast, slow))
    if not long.median() > SLOWER_FROM * quick.median() > 0 or long.quantile(0.25) <= quick.quantile(0.75):
        return ""
    extra = timed[slow].median() - timed[fast].median()
    phase = max(_PHASES, key=lambda column: extra[column])
    said = (
        f"A step takes {_ms(long.median())} in {slow} and {_ms(quick.median())} in {fast}. "
        f"Of the difference, {_ms(extra[phase])} is {_PHASES[phase]}."
    )
    usual = runs[fast].ms_by_place
    gained = {place: ms - usual.get(place, 0) for place, ms in _places(runs[slow]).items()}
    places = [f"{_ms(ms)} more in {place}" for place, ms in _longest(gained, extra["step_ms"]).items()]
    return f"{said} In {slow}, the host spends {joined_by_and(places)}." if places else said


def _larger_of(memories: dict[str, Memory]) -> list[str]:
    if len(memories) < 2:
        return []
    said = [
        f"Only in {label}, {own.growth[0]}."
        for label, own in memories.items()
        if own.growth and not any(other.growth for other in memories.values() if other is not own)
    ]
    said += [
        f"In {label}, {gathering_in_words(own.over_gathered[0])}, which its limits do not explain."
        for label, own in memories.items()
        if own.over_gathered
    ]
    for side in SIDES:
        if side == "device" or any(map(host_matters, memories.values())):
            said += _higher_peaks(memories, side)
    return said


def _higher_peaks(memories: dict[str, Memory], side: Side) -> list[str]:
    """A phase that is not the highest here may be the one that runs out with a larger model or batch."""
    by_phase = pd.DataFrame({label: own.phases[f"{side}_peak"] for label, own in memories.items()})
    peaks = by_phase.max()
    small = str(peaks.idxmin())
    large = str(peaks.idxmax())
    name = "Memory" if side == "device" else "Host memory"
    said = []
    least_gap = LEAST_PHASE_SHARE * max(peaks[large], *(own.device_peak for own in memories.values()))
    if peaks[large] > LARGER_FROM * peaks[small]:
        phase = memories[large].peak_phase(side)
        gap = peaks[large] - peaks[small]
        said.append(
            f"{name} peaks at {in_bytes(peaks[large])} in {large}, {WHEN[phase]}, "
            f"and at {in_bytes(peaks[small])} in {small}."
        )
        said += _held_more(memories[small], memories[large], phase, side, gap)
        # What raises the peak usually raises the other phases by as much, which is not worth telling twice.
        least_gap = 2 * gap
        by_phase = by_phase.drop(phase)

    shared = by_phase.dropna()
    lowest = shared.min(axis="columns")
    gaps = shared.max(axis="columns") - lowest
    gaps = gaps[(gaps > least_gap) & (gaps > (LARGER_FROM - 1) * lowest)]
    if gaps.empty:
        return said
    phase = str(gaps.idxmax())
    peaks = shared.loc[phase]
    small = str(peaks.idxmin())
    large = str(peaks.idxmax())
    said.append(
        f"{name} {WHEN[phase]} reaches {in_bytes(peaks[large])} in {large}, "
        f"and {in_bytes(peaks[small])} in {small}."
    )
    return said + _held_more(memories[small], memories[large], phase, side, gaps[phase])


def _held_more(smaller: Memory, larger: Memory, phase: str, side: Side, gap: float) -> list[str]:
    # What one function holds less and another just as much more has only moved, as between releases.
    moved = {size for _, _, size in rises(larger, smaller, phase, side)}
    risen = [each for each in rises(smaller, larger, phase, side) if each[2] not in moved]
    parts = [
        f"{in_bytes(size)} more of {kind} from {place}"
        for place, kind, size in risen[:MOST_NAMED]
        if size > LEAST_SHARE * gap
    ]
    return [f"It then holds {joined_by_and(parts)}."] if parts else []


def _times(measured: Measured) -> pd.DataFrame | None:
    points = _usual_points(measured)
    if len(points) < FEWEST_STEPS:
        return None
    times = pd.DataFrame(points)[["forward_ms", "backward_ms", "optimizer_ms", "step_ms"]]
    inside = times["forward_ms"] + times["backward_ms"] + times["optimizer_ms"]
    return times.assign(rest_ms=(times["step_ms"] - inside).clip(lower=0))


def _usual_points(measured: Measured) -> list[Point]:
    """In a step that is read in detail, the recorder's own work lies within the passes and the update."""
    detailed = {each.step for each in measured.steps}
    return [point for point in measured.points if point.step not in detailed]


def _places(measured: Measured) -> dict[str, float]:
    sampled = sum(measured.ms_by_place.values()) * len(_usual_points(measured))
    return measured.ms_by_place if sampled >= LEAST_SAMPLED_MS else {}


def _longest(places: dict[str, float], whole: float) -> dict[str, float]:
    named = sorted(places, key=places.__getitem__, reverse=True)[:MOST_NAMED]
    return {each: places[each] for each in named if places[each] > LEAST_SHARE * whole}


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 10 else f"{milliseconds:.1f} ms"
