"""Is predicted memory right, is it quick at real size, and does the probe find what it should?"""

import json
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from dsrepro import Run, bisect, train
from dsrepro.experiments.real_size import hollow_run, train_for_memory, weigh, weigh_each
from dsrepro.launch.machine import devices
from dsrepro.system.wording import counted
from measuring import Results, dsrepro

SMALL = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
SMALL_MODELS = [
    SMALL | {"model_type": "llama", "intermediate_size": 688},
    {"model_type": "gpt2", "vocab_size": 1024, "n_embd": 256, "n_layer": 3, "n_head": 4},
    SMALL | {"model_type": "bert", "intermediate_size": 1024, "architectures": ["BertForMaskedLM"]},
]
LLAMA = {"model_type": "llama", "vocab_size": 32000}
LLAMA_1B = LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
LLAMA_7B = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
CPU = {"device": "cpu"}
ZEROS: dict[str, dict[str, Any]] = {
    "stage 0": {"stage": 0},
    "ZeRO-1": {"stage": 1},
    "ZeRO-2": {"stage": 2},
    "ZeRO-3": {"stage": 3},
    "ZeRO-2, offload": {"stage": 2, "offload_optimizer": CPU},
    "ZeRO-3, optimizer offloaded": {"stage": 3, "offload_optimizer": CPU},
    "ZeRO-3, both offloaded": {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU},
}
# Each is a key of ZEROS, the ranks, and whether activations are checkpointed.
ON_A_GPU = [
    ("stage 0", 1, False),
    ("ZeRO-2", 1, True),
    ("ZeRO-1", 2, True),
    ("ZeRO-2", 2, False),
    ("ZeRO-3", 2, True),
    ("ZeRO-2, offload", 2, True),
    ("ZeRO-3, both offloaded", 2, False),
]
GIB = 2**30
# At their defaults the buckets would dwarf a small model, and any prediction would be within 2%.
SMALL_BUCKETS = {
    "reduce_bucket_size": 200_000,
    "allgather_bucket_size": 200_000,
    "stage3_prefetch_bucket_size": 200_000,
    "stage3_param_persistence_threshold": 1000,
}


def config_of(zero: dict[str, Any], precision: str = "bf16") -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": zero,
        **({} if precision == "fp32" else {precision: {"enabled": True}}),
    }


def as_on_a_gpu(training: Any) -> Iterator[None]:
    from dsrepro.worker.hollow import use_gpu_kernels

    use_gpu_kernels(training.job)
    yield


def set_ups() -> dict[str, Run]:
    """The cycles' lengths are 7, 3, 4 and 5, so no two settings keep step."""
    precisions = cycle(["bf16", "fp32", "fp16", "bf16", "fp32"])
    choices = zip(range(30), cycle(ZEROS), cycle(SMALL_MODELS), cycle([1, 2, 3, 4]), precisions, strict=False)
    return {
        f"{model['model_type']}, {zero}, {precision}, {ranks} ranks": hollow_run(
            config_of(ZEROS[zero] | SMALL_BUCKETS, precision),
            model=model,
            tokens=128,
            micro_batch=2,
            ranks=ranks,
            checkpointing=number % 8 >= 4,
        )[0]
        for number, zero, model, ranks, precision in choices
    }


def against_real_runs() -> Results:
    runs = set_ups()
    predicted = weigh_each({name: (run, None) for name, run in runs.items()})
    real = train({name: run.but(hollow=False, hooks=[as_on_a_gpu]) for name, run in runs.items()})
    gaps = {}
    for name in runs:
        if problem := predicted[name].record.problem or real[name].problem:
            yield False, f"{name}: {problem}"
            continue
        ours = predicted[name].by_rank[0]
        first = real[name].memories[0]
        highest = max(each.device_peak for each in real[name].memories)
        our_highest = max(each.device_peak for each in predicted[name].by_rank.values())
        gaps[name] = {
            "rank 0": ours.device_peak / first.device_peak - 1,
            "its host": ours.host_peak / first.host_peak - 1,
            "the highest rank": our_highest / highest - 1,
        }
        said = ", ".join(f"{what} {gap:+.2%}" for what, gap in gaps[name].items())
        yield abs(gaps[name]["rank 0"]) <= 0.02, f"{name}: {said}"
    for what, column in pd.DataFrame(gaps).T.items():
        within = (column.abs() <= 0.02).sum()
        span = f"from {column.min():+.2%} to {column.max():+.2%}"
        yield within == len(runs), f"{within} of {len(runs)} are within 2% of {what}: {span}"


def against_a_gpu() -> Results:
    """Predictions are held against torch's own counter, in real runs of a 1.1B model."""
    if not devices.gpus():
        yield True, "Not measured, as there is no GPU."
        return
    for zero, ranks, checkpointing in ON_A_GPU:
        name = f"{zero}, {counted(ranks, 'rank')}{', checkpointing' * checkpointing}"
        config = config_of(ZEROS[zero])
        size = {"model": LLAMA_1B, "tokens": 2048, "micro_batch": 2}
        run = hollow_run(config, ranks=ranks, checkpointing=checkpointing, **size)[0]
        predicted = weigh(run, None)
        real = train_for_memory(run.but(hollow=False, device="cuda"))
        if not predicted.memory or not real.finished:
            yield False, f"{name}: {predicted.record.problem or real.problem}"
            continue
        allocated = max(each.counters["allocated"] for each in real.memories if each.counters)
        reserved = max(each.counters["reserved"] for each in real.memories if each.counters)
        gap = predicted.memory.device_peak / allocated - 1
        said = f"predicted {predicted.memory.device_peak / GIB:.2f} GiB, counted {allocated / GIB:.2f}"
        yield abs(gap) <= 0.05, f"{name}: {said}, {gap:+.1%} (5%); {reserved / GIB:.2f} were reserved"


def real_size() -> Results:
    for name, model, ranks, stage, limit in [
        ("7B", LLAMA_7B, 8, 2, 30),
        ("7B", LLAMA_7B, 8, 3, 30),
        ("70B", LLAMA_70B, 64, 3, 120),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(model))
            Path(folder, "zero.json").write_text(json.dumps(config_of({"stage": stage})))
            flags = ["--model", ".", "--ranks", ranks, "--tokens", 2048, "--checkpointing", "--json"]
            took = dsrepro("memory", "zero.json", *flags, cwd=folder, memory=True)
        peak = json.loads(took.output[took.output.index("{") :])["device_peak"] / 2**30
        yield (
            took.seconds < limit and took.gigabytes < 2,
            f"{name} on {ranks} ranks, ZeRO-{stage}: {took.seconds:.0f} s ({limit}), "
            f"{took.gigabytes:.2f} GB (2). It predicts {peak:.2f} GiB",
        )


def offload_regression() -> Results:
    """Upstream pull request 7309 mended it."""
    config = config_of(ZEROS["ZeRO-2, offload"])
    size = {"model": LLAMA_7B, "tokens": 2048, "checkpointing": True, "ranks": 1}
    search = bisect(config, "0.17.4", "0.16.5", judge="memory", **size)
    places = [str(place) for place in search.where]
    is_found = (search.good, search.bad) == ("0.17.0", "0.16.9")
    yield is_found and "stage_1_and_2.py:1891" in "".join(places[:1]), search.summary
