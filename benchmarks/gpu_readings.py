"""Memory that others read on real GPUs, beside our prediction and DeepSpeed's own estimator."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsrepro import memory
from dsrepro.analysis.cards import LEAST_CONTEXT, Card
from dsrepro.analysis.memory import Prediction
from dsrepro.config.keys import lookup
from dsrepro.contract.memory import GIB
from dsrepro.display.markdown import markdown_table
from dsrepro.experiments.model_configs import config_without_dtypes

DATA = json.loads((Path(__file__).parents[1] / "data/gpu_readings.json").read_text())
COLUMNS = ["source", "model and GPUs", "set-up", "reading", "read", "predicted", "verdict", "estimator"]
ALLOCATED, OUT_OF_MEMORY = "allocated", "out of memory"
LARGEST_MEDIAN_ERROR = 0.05
# A run's own value outranks its source's.
SETTINGS = (
    *("ranks", "tokens", "gpu", "release", "engine", "attention", "optimizer", "checkpointing", "lora"),
    *("bits", "image_tokens", "freeze_vision"),
)
Entry = dict[str, Any]


@dataclass(frozen=True)
class Compared:
    source: Entry
    run: Entry
    reading: Entry
    prediction: Prediction

    @property
    def name(self) -> str:
        return f"{self.source['name']}, {self.run['name']}"

    @property
    def gib(self) -> float:
        """A log is rank 0's, while any rank can be the one that runs out, or that nvidia-smi shows."""
        found = self.prediction.by_rank[0] if self.reading["kind"] == ALLOCATED else self.prediction.memory
        assert found
        if "phase" not in self.reading:
            return found.device_peak / GIB
        return found.phases.loc[self.reading["phase"], f"device_{self.reading['moment']}"] / GIB

    @property
    def has_wrong_verdict(self) -> bool:
        ran_out = any(each["kind"] == OUT_OF_MEMORY for each in self.run["readings"])
        return self.prediction.verdict == ("fits" if ran_out else "does_not_fit")

    @property
    def is_covered(self) -> bool:
        """Whether we would refuse to promise the largest card that this reading shows to be too small."""
        assert self.prediction.need
        if "gib" not in self.reading:
            return self.reading["kind"] != OUT_OF_MEMORY or self.prediction.verdict != "fits"
        context = LEAST_CONTEXT / GIB if self.reading["kind"] == ALLOCATED else 0
        return self.prediction.need.verdict_on(Card.of_capacity(self.reading["gib"] + context)) != "fits"

    def beside(self, gib: float | None) -> str:
        if gib is None:
            return "none"
        if "gib" not in self.reading:
            return f"{gib:.2f}"
        return f"{gib:.2f} ({gib / self.reading['gib'] - 1:+.0%})"

    def row(self) -> list[str]:
        reading, settings = self.reading, settings_of(self.source, self.run)
        moment = f"{reading['moment']} of {reading['phase']}" if "phase" in reading else reading["moment"]
        return [
            self.source["name"],
            f"{settings['model']} on {settings['ranks']} {settings.get('gpu', '')}".strip(),
            self.run["name"],
            f"{reading['kind']}, {moment}" if reading.keys() & {"gib", "phase"} else reading["kind"],
            f"{reading['gib']:g}" if "gib" in reading else "",
            self.beside(self.gib),
            self.prediction.verdict.replace("_", " ") if "gpu" in settings else "",
            self.beside(estimated(settings, self.run["config"])),
        ]


def settings_of(source: Entry, run: Entry) -> Entry:
    return {name: value for name, value in (source | run).items() if name in (*SETTINGS, "model")}


def keep_outputs(training: Any) -> None:
    """A loop that says `outputs = model(batch)` holds the logits until the next forward pass has ended."""
    kept: dict[str, Any] = {}
    training.on_outputs = lambda outputs: kept.update(outputs=outputs)


def prediction_for(source: Entry, run: Entry) -> Prediction:
    settings = settings_of(source, run)
    settings["model"] = DATA["models"][settings["model"]]
    hooks = [keep_outputs] if source.get("keeps_outputs") else []
    return memory(run["config"], search=False, hooks=hooks, **settings)


def parameters_of(config: Entry, lora: int) -> tuple[int, int]:
    """In all, and in the largest layer. DeepSpeed's own count goes by addresses, which meta tensors lack."""
    import torch

    from dsrepro.workloads.architecture import architecture

    with torch.device("meta"):
        model = architecture(config_without_dtypes(config), tokens=1, lora=lora).model
    layers = [sum(each.numel() for each in layer.parameters(recurse=False)) for layer in model.modules()]
    return sum(each.numel() for each in model.parameters()), max(layers)


def estimated(settings: Entry, config: Entry) -> float | None:
    """In GiB. There is none for stages 0 and 1, nor for parameters that are offloaded alone."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

    zero, ranks = config["zero_optimization"], settings["ranks"]
    optimizer, weights = (lookup(zero, f"offload_{part}.device") == "cpu" for part in ("optimizer", "param"))
    if zero["stage"] < 2 or (weights and not optimizer) or "bits" in settings:
        return None
    total, largest = parameters_of(DATA["models"][settings["model"]], settings.get("lora", 0))
    if zero["stage"] == 2:
        return estimate_zero2_model_states_mem_needs(total, ranks, cpu_offload=optimizer)[1] / GIB
    sizes = estimate_zero3_model_states_mem_needs(
        total, largest, ranks, cpu_offload=optimizer, cpu_offload_params=weights
    )
    return sizes[1] / GIB


def compared_in(sources: list[Entry], failures: list[str]) -> Iterator[Compared]:
    for source in sources:
        for run in source["runs"]:
            prediction = prediction_for(source, run)
            said = f"{source['name']}, {run['name']}: {prediction.summary}"
            print(said, file=sys.stderr, flush=True)
            if not prediction.memory:
                failures.append(f"No prediction for {said}")
                continue
            yield from (Compared(source, run, reading, prediction) for reading in run["readings"])


def median_error(compared: list[Compared]) -> float | None:
    counted = [each for each in compared if each.reading["kind"] == ALLOCATED]
    errors = [abs(each.gib / each.reading["gib"] - 1) for each in counted]
    return statistics.median(errors) if errors else None


def score(title: str, compared: list[Compared]) -> list[str]:
    judged = {each.name: each for each in compared if each.prediction.verdict != "predicted"}
    error = median_error(compared)
    return [
        title,
        str(len(compared)),
        f"{sum(each.has_wrong_verdict for each in judged.values())} of {len(judged)}",
        str(sum(not each.is_covered for each in compared)),
        str(sum(each.reading["kind"] == ALLOCATED for each in compared)),
        "none" if error is None else f"{error:.1%}",
    ]


def main() -> None:
    """Fails for a missing prediction, a wrong verdict, a reading over the margin, or a large median error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[source["name"] for source in DATA["sources"]])
    only = parser.parse_args().only
    sources = [source for source in DATA["sources"] if not only or source["name"] in only]
    failures: list[str] = []
    compared = list(compared_in(sources, failures))
    later = [each for each in compared if each.source.get("found_afterwards")]
    earlier = [each for each in compared if not each.source.get("found_afterwards")]
    scores = [score("Known before", earlier), score("Found afterwards", later), score("All", compared)]
    columns = ["readings", "count", "wrong verdicts", "over the margin", "of torch's counter", "median error"]
    print("In GiB. The estimator is the installed DeepSpeed's.\n")
    print(markdown_table({"columns": COLUMNS, "rows": [each.row() for each in compared]}), end="\n\n")
    print(markdown_table({"columns": columns, "rows": scores}), "\nAssumed:\n", sep="\n")
    for source in sources:
        print(f"- [{source['name']}]({source['url']}): {'; '.join(source['assumed'])}.")
    failures += [f"The verdict is wrong for {each.name}." for each in compared if each.has_wrong_verdict]
    failures += [f"The margin does not cover {each.name}." for each in compared if not each.is_covered]
    if not only and (median_error(compared) or 0) >= LARGEST_MEDIAN_ERROR:
        failures.append(f"The median error is not under {LARGEST_MEDIAN_ERROR:.0%}.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
