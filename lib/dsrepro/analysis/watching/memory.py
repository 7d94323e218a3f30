"""What a recording made with `--memory` adds to its verdict."""

from dataclasses import replace

from dsrepro.analysis.memory import ON_A_CPU, largest_lines, peak_in_words, remarks_on
from dsrepro.system.wording import in_bytes
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory
from dsrepro.values.results import Measured, Results

_SLOWED = (
    "Following every tensor slows the steps and switches torch.compile off. So this recording's times are "
    "not the command's own, and if that compiles its model, nor is its memory."
)
_WAYS_DOWN = {
    "activations": "a smaller micro-batch, shorter samples or gradient checkpointing",
    "buckets": "a smaller reduce_bucket_size, or overlap_comm off",
    "moments": "a higher ZeRO stage, more ranks or offload_optimizer",
}
_OF_GATHERED_WEIGHTS = (
    "smaller stage3_max_live_parameters, stage3_max_reuse_distance and persistence threshold"
)


def with_memory(finding: Finding, results: Results) -> Finding:
    if not results.memory:
        return finding
    memories = {rank: Memory(stretches) for rank, stretches in results.memory.items()}
    rank, memory = max(memories.items(), key=lambda each: each[1].device_peak)
    peaks = f"Rank {rank} peaks at {peak_in_words(memory)}, and its host at {in_bytes(memory.host_peak)}."
    is_on_cpu = results.measured and results.measured.device == "cpu"
    return replace(
        finding,
        summary=" ".join(
            [finding.summary, peaks, *(remarks_on(memory) + _ways_down(memory, results.measured))]
        ),
        sketch="\n".join(filter(None, [finding.sketch, largest_lines(memory)])),
        remarks=[*finding.remarks, _SLOWED, *([ON_A_CPU] if is_on_cpu else [])],
        memory=memory,
    )


def _ways_down(memory: Memory, measured: Measured | None) -> list[str]:
    """No setting helps against a leak, so a run that has one gets no such advice."""
    if not measured or measured.engine != "deepspeed" or memory.growth or memory.left_over:
        return []
    is_stage_3 = measured.settings.get("ZeRO stage") == 3
    said = []
    at_start = memory.phases.reindex(["start"])[["device_peak", "host_peak"]].max(axis=None)
    if is_stage_3 and "zero.Init" not in measured.settings and at_start > memory.device_peak / 2:
        said.append(
            "Each rank built the whole model before ZeRO-3 cut it. To avoid that, build it under zero.Init, "
            "which from_pretrained does only once Trainer's arguments or an HfDeepSpeedConfig exist."
        )
    ways = _WAYS_DOWN | {"weights": _OF_GATHERED_WEIGHTS if is_stage_3 else "ZeRO-3"}
    kind, size = max(memory.kinds().items(), key=lambda each: each[1])
    if size > memory.device_peak / 2 and kind in ways and memory.peak_phase() != "start":
        said.append(f"Most of the peak is {kind}, which would shrink with {ways[kind]}.")
    return said
