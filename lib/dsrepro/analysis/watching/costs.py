"""Where do a watched command's memory and time go, and how do two commands differ in them?

Each function here adds sentences to a finding for `experiments/watching.py`. A run can be slow or large and
still train rightly, so none of them changes a verdict.

    with_memory   One recording made with `--memory`: its peak, and what would lower it.
    with_time     One recording: a step's time by phase, and the functions that the host spends it in.
    with_costs    Two recordings: which is slower or larger, and where.
"""

from dataclasses import replace

import pandas as pd

from dsrepro.analysis.judge.wording_ranks import DOING
from dsrepro.analysis.memory import (
    ON_A_CPU,
    PHASE_IN_WORDS,
    functions_holding_more,
    largest_lines,
    peak_in_words,
    remarks_on,
)
from dsrepro.analysis.watching.comparison import Comparison
from dsrepro.contract.memory import SIDES, Gathered, Side
from dsrepro.system.wording import in_bytes, joined_by_and
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory
from dsrepro.values.watched import Measured, Point, Results, Watched

# The host always holds a few batches, so its memory is told only from this share of the device's.
LEAST_HOST_SHARE = 0.1
# With fewer steps, time is not told at all.
FEWEST_STEPS = 10
# Less time than this holds too few samples to name a function.
LEAST_SAMPLED_MS = 1000
# So many functions are named at most, and each needs this share of the time or of the gap.
MOST_NAMED = 3
LEAST_SHARE = 0.1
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
_MEMORY_NAMES = {"device": "Memory", "host": "Host memory"}
# `DOING` words these activities as a place ("in the update"), and the others as an action ("saving").
_PARTS_OF_A_STEP = {"forward", "backward", "update", "evaluating"}

_SLOWED = (
    "Following every tensor slows the steps and switches torch.compile off. So this recording's times are "
    "not the command's own, and if that compiles its model, nor is its memory."
)
_WAYS_DOWN = {
    "activations": "a smaller micro-batch, shorter samples or gradient checkpointing",
    "buckets": "a smaller reduce_bucket_size, or overlap_comm off",
    "moments": "a higher ZeRO stage, more ranks or offload_optimizer",
}
_LOWER_STAGE_3_LIMITS = (
    "smaller stage3_max_live_parameters, stage3_max_reuse_distance and persistence threshold"
)
_ZERO_INIT_ADVICE = (
    "To avoid that, build it under zero.Init, which from_pretrained does only once Trainer's arguments or an "
    "HfDeepSpeedConfig exist."
)
_QUANTIZED_ADVICE = (
    "That is because it is quantized, and from_pretrained never uses zero.Init for a quantized model. To "
    "shard it as it loads, load it without quantization."
)
_GATHERING_BY_HAND_ADVICE = (
    "No limit applies to such a call. Gather one layer at a time, or call the engine and let it fetch each "
    "layer. A trainer that gathers to generate may have a switch, such as TRL's ds3_gather_for_generation."
)
_FETCHING_ADVICE = (
    "Lower limits would not help. DeepSpeed releases a layer's weights in a hook after its pass, so try "
    "another release of DeepSpeed, and look for layers that run twice or whose inputs need no gradient."
)
_RECOMPUTING_ADVICE = (
    "Lower limits would not help. Gradient checkpointing runs these layers twice, which can upset the hooks "
    "that release them. Try another release of DeepSpeed, or the other value of use_reentrant."
)


def with_memory(finding: Finding, results: Results) -> Finding:
    """Adds the highest rank's peak, the lines that made it, and advice, if memory was followed."""
    if not results.memory:
        return finding
    memories = {rank: Memory(steps) for rank, steps in results.memory.items()}
    rank = max(memories, key=lambda rank: memories[rank].device_peak)
    memory = memories[rank]
    host_peak = in_bytes(memory.host_peak)
    listings = [largest_lines(memory)]
    if _host_matters(memory):
        host_peak += f" {PHASE_IN_WORDS[memory.peak_phase('host')]}"
        listings.append(largest_lines(memory, "host"))
    peaks = f"Rank {rank} peaks at {peak_in_words(memory)}, and its host at {host_peak}."
    advice = [*map(_gathering_advice, memory.over_gathered), *_ways_down(memory, results.measured)]
    remarks = [*finding.remarks, _SLOWED]
    if results.measured and results.measured.device == "cpu":
        remarks.append(ON_A_CPU)
    return replace(
        finding,
        summary=" ".join([finding.summary, peaks, *remarks_on(memory), *advice]),
        text_figure="\n".join(filter(None, [finding.text_figure, *listings])),
        remarks=remarks,
        memory=memory,
    )


def _host_matters(memory: Memory) -> bool:
    return memory.host_peak > LEAST_HOST_SHARE * memory.device_peak


def _gathering_in_words(gathered: Gathered) -> str:
    share = gathered["bytes"] / gathered["model_bytes"]
    amount = f"ZeRO-3 has {in_bytes(gathered['bytes'])} of weights gathered at once, {share:.0%} of the model"
    activity = gathered["activity"]
    if activity not in DOING:
        return f"{amount}, outside the model's passes"
    if activity in _PARTS_OF_A_STEP:
        return f"{amount}, {DOING[activity]}"
    return f"{amount}, while {DOING[activity]}"


def _gathering_advice(gathered: Gathered) -> str:
    """Says why ZeRO-3 has gathered more weights than its limits explain, and what to do about it."""
    facts = (
        f"{_gathering_in_words(gathered)}. The config's limits and the layers in use explain "
        f"{in_bytes(gathered['explained_bytes'])}."
    )
    if gathered["is_by_hand"]:
        caller = " > ".join(gathered["calls"]) or "the script"
        who = f"They are gathered by hand, as with GatheredParameters, in {caller}."
        return f"{facts} {who} {_GATHERING_BY_HAND_ADVICE}"
    is_recomputing = gathered["recomputes"] and gathered["activity"] == "backward"
    advice = _RECOMPUTING_ADVICE if is_recomputing else _FETCHING_ADVICE
    return f"{facts} DeepSpeed fetched them itself, and did not release them after use. {advice}"


def _ways_down(memory: Memory, measured: Measured | None) -> list[str]:
    """Gives sentences on the settings that would lower the peak."""
    # No setting helps against a leak, so a run that has one gets no such advice.
    if not measured or measured.engine != "deepspeed" or memory.growth or memory.left_over:
        return []
    is_stage_3 = measured.settings.get("ZeRO stage") == 3
    sentences = []
    at_start = memory.phases.reindex(["start"])[["device_peak", "host_peak"]].max(axis=None)
    if is_stage_3 and "zero.Init" not in measured.settings and at_start > memory.device_peak / 2:
        advice = _QUANTIZED_ADVICE if "quantized" in measured.settings else _ZERO_INIT_ADVICE
        sentences.append(f"Each rank built the whole model before ZeRO-3 cut it. {advice}")

    ways = dict(_WAYS_DOWN)
    # Lower limits cannot release what the limits do not hold.
    if not memory.over_gathered:
        ways["weights"] = _LOWER_STAGE_3_LIMITS if is_stage_3 else "ZeRO-3"
    sizes = memory.kinds()
    kind = max(sizes, key=sizes.__getitem__)
    if sizes[kind] > memory.device_peak / 2 and kind in ways and memory.peak_phase() != "start":
        sentences.append(f"Most of the peak is {kind}, which would shrink with {ways[kind]}.")
    return sentences


def with_time(finding: Finding, measured: Measured | None) -> Finding:
    """Adds a step's mean time by phase and by function, if the command ran for long enough to tell."""
    if measured is None:
        return finding
    times = _step_times(measured)
    if times is None or not _sampled_places(measured):
        return finding
    mean = times.mean()
    phases = joined_by_and([f"{_ms(mean[column])} {where}" for column, where in _PHASES.items()])
    timing = f"Over {len(times):,} steps, one takes {_ms(mean['step_ms'])} on average, with {phases}."
    sampled_ms = sum(measured.ms_by_place.values())
    places = _longest_places(measured.ms_by_place, sampled_ms)
    if places:
        shares = [f"{ms / sampled_ms:.0%} is spent in {place}" for place, ms in places.items()]
        timing += f" Of the host's time, {joined_by_and(shares)}."
    return replace(finding, timing=timing)


def _step_times(measured: Measured) -> pd.DataFrame | None:
    """Returns each step's milliseconds by phase, or None if too few steps can be timed."""
    points = _undisturbed_points(measured)
    if len(points) < FEWEST_STEPS:
        return None
    times = pd.DataFrame(points)[["forward_ms", "backward_ms", "optimizer_ms", "step_ms"]]
    inside = times["forward_ms"] + times["backward_ms"] + times["optimizer_ms"]
    return times.assign(rest_ms=(times["step_ms"] - inside).clip(lower=0))


def _undisturbed_points(measured: Measured) -> list[Point]:
    """Leaves out the steps that were read in detail, since the recorder's own work slows those."""
    detailed = {step.step for step in measured.steps}
    return [point for point in measured.points if point.step not in detailed]


def _sampled_places(measured: Measured) -> dict[str, float]:
    """Returns the host's milliseconds in a step by function, or nothing if too little time was sampled."""
    sampled = sum(measured.ms_by_place.values()) * len(_undisturbed_points(measured))
    return measured.ms_by_place if sampled >= LEAST_SAMPLED_MS else {}


def _longest_places(places: dict[str, float], whole: float) -> dict[str, float]:
    longest = sorted(places, key=places.__getitem__, reverse=True)[:MOST_NAMED]
    return {place: places[place] for place in longest if places[place] > LEAST_SHARE * whole}


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 10 else f"{milliseconds:.1f} ms"


def with_costs(comparison: Comparison) -> Comparison:
    """Adds which of two runs is slower, and which holds more memory."""
    memories = {}
    timed_runs = {}
    for label, finding in comparison.each.items():
        # Following memory slows every operator, so such a run's times say nothing.
        if finding.memory:
            memories[label] = finding.memory
            continue
        for record in finding.records:
            if isinstance(record, Watched):
                timed_runs[label] = record.measured
    summary = " ".join([comparison.summary, *_compare_memories(memories)])
    return replace(comparison, summary=summary, timing=_compare_times(timed_runs))


def _compare_times(runs: dict[str, Measured]) -> str:
    """Says which run is clearly slower, and in which phase and functions. It is empty if neither is."""
    times = {}
    for label, run in runs.items():
        step_times = _step_times(run)
        if step_times is not None:
            times[label] = step_times
    if len(times) < 2:
        return ""
    fast, slow = sorted(times, key=lambda label: times[label]["step_ms"].median())
    fast_ms = times[fast]["step_ms"]
    slow_ms = times[slow]["step_ms"]
    is_much_slower = slow_ms.median() > SLOWER_FROM * fast_ms.median() > 0
    middle_halves_overlap = slow_ms.quantile(0.25) <= fast_ms.quantile(0.75)
    if not is_much_slower or middle_halves_overlap:
        return ""

    extra = times[slow].median() - times[fast].median()
    phase = max(_PHASES, key=lambda column: extra[column])
    text = (
        f"A step takes {_ms(slow_ms.median())} in {slow} and {_ms(fast_ms.median())} in {fast}. "
        f"Of the difference, {_ms(extra[phase])} is {_PHASES[phase]}."
    )
    usual = runs[fast].ms_by_place
    gained = {place: ms - usual.get(place, 0) for place, ms in _sampled_places(runs[slow]).items()}
    places = [f"{_ms(ms)} more in {place}" for place, ms in _longest_places(gained, extra["step_ms"]).items()]
    return f"{text} In {slow}, the host spends {joined_by_and(places)}." if places else text


def _compare_memories(memories: dict[str, Memory]) -> list[str]:
    """Gives sentences on a leak that only one run has, on weights that stay gathered, and on their peaks."""
    if len(memories) < 2:
        return []
    sentences = []
    for label, memory in memories.items():
        if memory.growth and not any(other.growth for other in memories.values() if other is not memory):
            sentences.append(f"Only in {label}, {memory.growth[0]}.")
    for label, memory in memories.items():
        if memory.over_gathered:
            gathering = _gathering_in_words(memory.over_gathered[0])
            sentences.append(f"In {label}, {gathering}, which its limits do not explain.")
    for side in SIDES:
        if side == "device" or any(map(_host_matters, memories.values())):
            sentences += _compare_peaks(memories, side)
    return sentences


def _compare_peaks(memories: dict[str, Memory], side: Side) -> list[str]:
    """Compares the peaks of the whole runs, and then those of the other phases."""
    by_phase = pd.DataFrame({label: memory.phases[f"{side}_peak"] for label, memory in memories.items()})
    peaks = by_phase.max()
    small = str(peaks.idxmin())
    large = str(peaks.idxmax())
    if not peaks[large] > LARGER_FROM * peaks[small]:
        highest = max(peaks[large], *(memory.device_peak for memory in memories.values()))
        return _compare_phases(memories, side, by_phase, least_gap=LEAST_PHASE_SHARE * highest)
    phase = memories[large].peak_phase(side)
    gap = peaks[large] - peaks[small]
    return [
        f"{_MEMORY_NAMES[side]} peaks at {in_bytes(peaks[large])} in {large}, {PHASE_IN_WORDS[phase]}, "
        f"and at {in_bytes(peaks[small])} in {small}.",
        *_held_more(memories[small], memories[large], phase, side, gap),
        # What raises the peak usually raises the other phases by as much, which is not worth telling twice.
        *_compare_phases(memories, side, by_phase.drop(phase), least_gap=2 * gap),
    ]


def _compare_phases(
    memories: dict[str, Memory], side: Side, by_phase: pd.DataFrame, least_gap: float
) -> list[str]:
    """Words the phase with the widest gap, which may be the one to run out with a larger model or batch."""
    shared = by_phase.dropna()
    lowest = shared.min(axis="columns")
    gaps = shared.max(axis="columns") - lowest
    gaps = gaps[(gaps > least_gap) & (gaps > (LARGER_FROM - 1) * lowest)]
    if gaps.empty:
        return []
    phase = str(gaps.idxmax())
    peaks = shared.loc[phase]
    small = str(peaks.idxmin())
    large = str(peaks.idxmax())
    return [
        f"{_MEMORY_NAMES[side]} {PHASE_IN_WORDS[phase]} reaches {in_bytes(peaks[large])} in {large}, "
        f"and {in_bytes(peaks[small])} in {small}.",
        *_held_more(memories[small], memories[large], phase, side, gaps[phase]),
    ]


def _held_more(smaller: Memory, larger: Memory, phase: str, side: Side, gap: float) -> list[str]:
    """Gives a sentence on the functions that hold most of a gap, if any stand out."""
    # What one function holds less and another just as much more has only moved, as between releases.
    moved = {fall.extra_bytes for fall in functions_holding_more(larger, smaller, phase, side)}
    risen = [
        rise for rise in functions_holding_more(smaller, larger, phase, side) if rise.extra_bytes not in moved
    ]
    parts = [
        f"{in_bytes(rise.extra_bytes)} more of {rise.kind} from {rise.place}"
        for rise in risen[:MOST_NAMED]
        if rise.extra_bytes > LEAST_SHARE * gap
    ]
    return [f"It then holds {joined_by_and(parts)}."] if parts else []
