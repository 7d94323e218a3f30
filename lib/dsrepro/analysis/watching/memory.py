"""What a recording made with `--memory` adds to its verdict."""

from dataclasses import replace

from dsrepro.analysis.judge.wording_ranks import DOING
from dsrepro.analysis.memory import ON_A_CPU, WHEN, largest_lines, peak_in_words, remarks_on
from dsrepro.contract.memory import Gathered
from dsrepro.system.wording import in_bytes
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory
from dsrepro.values.results import Measured, Results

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
