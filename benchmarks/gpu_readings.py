"""Memory that others read on real GPUs, beside our prediction and DeepSpeed's own estimator."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsrepro import memory
from dsrepro.analysis.cards import Card, Need, need_of
from dsrepro.analysis.memory import Prediction
from dsrepro.config.keys import lookup
from dsrepro.contract.memory import GIB
from dsrepro.display.markdown import markdown_table
from dsrepro.values.memory import Memory

DATA = json.loads((Path(__file__).parents[1] / "data/gpu_readings.json").read_text())
COLUMNS = ["source", "model and GPUs", "set-up", "reading", "read", "predicted", "with margin", "estimator"]
OUT_OF_MEMORY = "out of memory"
# torch's counter leaves out CUDA's context, which takes at least this much of the card.
LEAST_CONTEXT_GIB = 0.3
Entry = dict[str, Any]


def parameters_of(config: Entry, lora: int) -> tuple[int, int]:
    """In all, and in the largest layer. DeepSpeed's own count goes by addresses, which meta tensors lack."""
    import torch

    from dsrepro.workloads.architecture import architecture

    with torch.device("meta"):
        model = architecture(config, tokens=1, lora=lora).model
    layers = [sum(each.numel() for each in layer.parameters(recurse=False)) for layer in model.modules()]
    return sum(each.numel() for each in model.parameters()), max(layers)


def estimated(source: Entry, run: Entry) -> float | None:
    """In GiB. There is none for stages 0 and 1, nor for parameters that are offloaded alone."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

    zero, ranks = run["config"]["zero_optimization"], source["ranks"]
    optimizer, weights = (lookup(zero, f"offload_{part}.device") == "cpu" for part in ("optimizer", "param"))
    if zero["stage"] < 2 or (weights and not optimizer):
        return None
    total, largest = parameters_of(DATA["models"][source["model"]], run.get("lora", 0))
    if zero["stage"] == 2:
        return estimate_zero2_model_states_mem_needs(total, ranks, cpu_offload=optimizer)[1] / GIB
    sizes = estimate_zero3_model_states_mem_needs(
        total, largest, ranks, cpu_offload=optimizer, cpu_offload_params=weights
    )
    return sizes[1] / GIB


def predicted(found: Memory, reading: Entry) -> float:
    if "phase" not in reading:
        return found.device_peak / GIB
    return found.phases.loc[reading["phase"], f"device_{reading['moment']}"] / GIB


def beside(gib: float | None, reading: Entry) -> str:
    if gib is None:
        return "none"
    if reading["kind"] == OUT_OF_MEMORY:
        return f"{gib:.2f} ({'over' if gib > reading['gib'] else 'under'})"
    return f"{gib:.2f} ({gib / reading['gib'] - 1:+.0%})"


def roomiest_too_small(reading: Entry) -> float:
    """In GiB, the largest card that this reading shows to be too small."""
    if reading["kind"] == "allocated":
        return reading["gib"] + LEAST_CONTEXT_GIB
    return reading["gib"]


def is_covered(need: Need, reading: Entry) -> bool:
    return need.verdict_on(Card.of_capacity(roomiest_too_small(reading))) != "fits"


def prediction_for(source: Entry, run: Entry, gpu_gb: float | None = None) -> Prediction:
    return memory(
        run["config"],
        gpu_gb=gpu_gb,
        search=False,
        model=DATA["models"][source["model"]],
        ranks=source["ranks"],
        tokens=source["tokens"],
        attention=source.get("attention"),
        **{name: run[name] for name in ("engine", "checkpointing", "lora") if name in run},
    )


def need_in(prediction: Prediction) -> Need:
    assert prediction.memory
    return need_of(prediction.memory, prediction.records[0].run)


def rows_of(source: Entry, run: Entry, failures: list[str]) -> Iterator[list[str]]:
    # DeepSpeed flattens its weights on the device only if there is room, so it is told the card's size.
    cards = [reading["gib"] for reading in run["readings"] if reading["kind"] == OUT_OF_MEMORY]
    prediction = prediction_for(source, run, min(cards, default=None))
    said = f"{source['name']}, {run['name']}: {prediction.summary}"
    print(said, file=sys.stderr, flush=True)
    if not prediction.memory:
        failures.append(f"No prediction for {said}")
        return
    need = need_in(prediction)
    estimate = estimated(source, run)
    for reading in run["readings"]:
        if not is_covered(need, reading):
            failures.append(f"The margin does not cover {reading['gib']:g} GiB for {said}")
        moment = f"{reading['moment']} of {reading['phase']}" if "phase" in reading else reading["moment"]
        yield [
            source["name"],
            f"{source['model']} on {source['ranks']}",
            run["name"],
            f"{reading['kind']}, {moment}",
            f"{'card of ' if reading['kind'] == OUT_OF_MEMORY else ''}{reading['gib']:g}",
            beside(predicted(prediction.memory, reading), reading),
            f"{need.with_margin / GIB:.1f}",
            beside(estimate, reading),
        ]


def main() -> None:
    """Fails if a set-up gets no prediction, or would be said to fit a card that is too small for it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[source["name"] for source in DATA["sources"]])
    only = parser.parse_args().only
    sources = [source for source in DATA["sources"] if not only or source["name"] in only]
    failures: list[str] = []
    rows = [row for source in sources for run in source["runs"] for row in rows_of(source, run, failures)]
    print("In GiB. Both the prediction and the estimator are of the installed DeepSpeed.\n")
    print(markdown_table({"columns": COLUMNS, "rows": rows}), "\nAssumed:\n", sep="\n")
    for source in sources:
        print(f"- [{source['name']}]({source['url']}): {'; '.join(source['assumed'])}.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
