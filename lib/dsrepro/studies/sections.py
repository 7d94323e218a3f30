"""The sections Loss, Accuracy, Timing and Memory, which hold every arm of every experiment."""

import base64
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

import pandas as pd

import dsrepro
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.memory import LINES_SHOWN, ON_A_CPU, UNSEEN, WHEN, remarks_on
from dsrepro.analysis.statistics import WARM_UP, Noise, Timing, fairness
from dsrepro.contract.memory import PHASES
from dsrepro.display import plots
from dsrepro.display.chart import Chart
from dsrepro.display.markdown import TextTable
from dsrepro.publish.result import Fairness, FoldedTable, Section, SectionPart
from dsrepro.system.tables import cell
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.checks import NAMES
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory, place_of
from dsrepro.values.record import SHARED_GPUS, Arms, Record, notes_of, provenance_of
from dsrepro.values.watched import Watched

# MERGED: (was memory_section.py) The section Memory, which a report has only where memory was measured or
# MERGED: predicted.


_MEASURED = "Bytes in live tensors, on the rank whose device peak is highest."
_PREDICTED = "What is marked as predicted ran as one rank, on tensors that have real sizes and no values."


def memory_section(experiments: Mapping[str, Arms]) -> list[Section]:
    measured = {title: found for title, arms in experiments.items() if (found := _measured(arms))}
    records = [record for arms in measured.values() for record in arms.values()]
    if not records:
        return []
    seen = {phase for record in records for each in record.memories for phase in each.phases.index}
    phases: list[str] = [phase for phase in PHASES if phase in seen]
    real = [record for record in records if not record.run.hollow]
    said = [_MEASURED] if real else []
    said += [ON_A_CPU] if any(record.run.device == "cpu" for record in real) else []
    said += [_PREDICTED, UNSEEN] if len(real) < len(records) else []
    return [
        {
            "title": "Memory",
            "remark": " ".join([*said, "The table has the device's peak in each phase, and the host's."]),
            "columns": ["set-up", *("start-up" if phase == "start" else phase for phase in phases), "host"],
            "parts": [_memory_part(title, arms, phases) for title, arms in measured.items()],
        }
    ]


def _measured(arms: Arms) -> dict[str, Record]:
    """Each arm's first seed that has any."""
    firsts = {arm: next((r for r in records if r.memory), None) for arm, records in arms.records.items()}
    return {arm: record for arm, record in firsts.items() if record}


def _memory_part(title: str, arms: dict[str, Record], phases: list[str]) -> SectionPart:
    chart = plots.memory(arms)
    found = {_label(arm, record): record.memory for arm, record in arms.items() if record.memory}
    part: SectionPart = {
        "experiment": title,
        "rows": [[arm, *_peaks(each, phases), in_bytes(each.host_peak)] for arm, each in found.items()],
        "caption": chart.caption,
        "remarks": [f"{arm}: {remark}" for arm, each in found.items() for remark in remarks_on(each)],
        "details": [_largest_lines(arm, each) for arm, each in found.items() if len(each.lines())],
    }
    if not chart.is_empty:
        part["figure"] = base64.b64encode(chart.png).decode()
    return part


def _label(arm: str, record: Record) -> str:
    marks = ["predicted"] if record.run.hollow else []
    marks += [] if record.finished else ["did not finish"]
    return f"{arm} ({', '.join(marks)})" if marks else arm


def _peaks(memory: Memory, phases: list[str]) -> list[str]:
    peaks = memory.phases["device_peak"]
    return [in_bytes(peaks[phase]) if phase in peaks else "" for phase in phases]


def _largest_lines(arm: str, memory: Memory) -> FoldedTable:
    lines = memory.lines().head(LINES_SHOWN).to_dict("records")
    rows = [[str(place_of(line)), line["kind"], in_bytes(line["bytes"])] for line in lines]
    return {
        "title": f"{arm}: the lines that hold most at its peak, {WHEN[memory.peak_phase()]}",
        "table": {"columns": ["made at", "kind", "size"], "rows": rows},
    }


# MERGED: (was comparisons.py) The sections Loss, Accuracy, Timing and Memory, which hold every arm of every
# MERGED: experiment.


_NO_RUNS = "No training run finished, so there is nothing to compare."


@dataclass(frozen=True)
class Experiment:
    title: str
    outcome: Arms | Timing
    noise: Noise | None = None
    loss: Chart | None = None

    @property
    def arms(self) -> Arms:
        return self.outcome.arms if isinstance(self.outcome, Timing) else self.outcome

    @property
    def is_timed(self) -> bool:
        return isinstance(self.outcome, Timing)


def comparisons(experiments: list[Experiment], accuracy: str, no_accuracy: str | None) -> list[Section]:
    memory = memory_section({each.title: each.arms for each in experiments})
    return [*_of_training(experiments, accuracy, no_accuracy), *memory]


def _of_training(experiments: list[Experiment], accuracy: str, no_accuracy: str | None) -> list[Section]:
    computed = [each if each.is_timed else replace(each, outcome=each.arms.computed) for each in experiments]
    ran = [each for each in computed if any(record.finished for record in each.arms.all)]
    if not ran:
        has_hollow = any(record.finished for each in experiments for record in each.arms.all)
        why = plots.HOLLOW if has_hollow else _NO_RUNS
        return [_without(title, why) for title in ("Loss", "Accuracy", "Timing")]
    # A timed run is cut short, so its loss is shown only for an arm that no other experiment has.
    untimed = {arm for each in ran if not each.is_timed for arm in each.arms.records}
    trained = [each for each in ran if not each.is_timed or each.arms.records.keys() - untimed]
    return [
        _loss(trained),
        _without("Accuracy", no_accuracy) if no_accuracy else _accuracy(trained, accuracy),
        _timing(sorted(ran, key=lambda each: not each.is_timed)),
    ]


def _loss(experiments: list[Experiment]) -> Section:
    measures: list[Callable[[Record], float]] = [
        lambda record: record.steps["loss"].iloc[-1],
        lambda record: record.final_or_nan("loss"),
    ]
    if experiments[0].arms.all[0].is_watched:
        measures.pop()
    return {
        "title": "Loss",
        "remark": "Each set-up's loss at the end, as the mean over its seeds.",
        "columns": ["set-up", "last step", "evaluation"][: 1 + len(measures)],
        "parts": [
            _part(each.title, _rows(each.arms, measures, 4), each.loss or plots.loss(each.arms, each.noise))
            for each in experiments
        ],
    }


def _accuracy(experiments: list[Experiment], name: str) -> Section:
    charts = [plots.accuracy(each.arms, name) for each in experiments]
    if all(chart.is_empty for chart in charts):
        return _without("Accuracy", charts[0].caption)
    split = experiments[0].arms.all[0].scored_split
    return {
        "title": "Accuracy",
        "remark": f"Each set-up's {name} on the {split} data at the end, as the mean over its seeds.",
        "columns": ["set-up", f"{name} (%)"],
        "parts": [
            _part(
                each.title,
                _rows(each.arms, [lambda record: 100 * record.final_or_nan("accuracy", split)], 3),
                chart,
            )
            for each, chart in zip(experiments, charts, strict=True)
        ],
    }


def _timing(experiments: list[Experiment]) -> Section:
    """Where arms took turns, runs that shared the machine would only mislead, and add their other arms."""
    timed = {arm for each in experiments if each.is_timed for arm in each.arms.records}
    parts = []
    for each in experiments:
        arms = [arm for arm in each.arms.records if each.is_timed or arm not in timed]
        outcome = each.outcome if each.is_timed else each.arms.only(*arms)
        if arms and not (chart := plots.timing(outcome)).is_empty:
            steps = outcome.steps if each.is_timed else outcome.steps.query(f"step > {WARM_UP}")
            medians = steps.groupby("arm")["step_ms"].median()
            rows = [[arm, _shown(medians.get(arm, math.nan), 3)] for arm in arms]
            title = each.title if each.is_timed or not timed else f"{each.title}, on a shared machine"
            parts.append(_part(title, rows, chart))
    if not parts:
        return _without(
            "Timing", f"No run went past its first {WARM_UP} steps, which are too uneven to time."
        )
    remark = "Speed was not judged. These runs shared the machine, so their times are only a guide."
    if timed:
        remark = "Speed is judged on set-ups that took turns, with nothing else running."
    return {"title": "Timing", "remark": remark, "columns": ["set-up", "median step (ms)"], "parts": parts}


def _rows(arms: Arms, measures: list[Callable[[Record], float]], digits: int) -> list[list[str]]:
    rows = []
    for arm, records in arms.records.items():
        done = [record for record in records if record.finished]
        means = [pd.Series(map(measure, done), dtype=float).mean(skipna=False) for measure in measures]
        missing = "not finite" if any(record.non_finite for record in records) else "not measured"
        rows.append([arm, *(_shown(mean, digits, missing if done else "did not finish") for mean in means)])
    return rows


def _shown(value: float, digits: int, missing: str = "not measured") -> str:
    return rounded(value, digits) if math.isfinite(value) else missing


def _part(title: str, rows: list[list[str]], chart: Chart) -> SectionPart:
    part: SectionPart = {"experiment": title, "rows": rows, "caption": chart.caption}
    if not chart.is_empty:
        part["figure"] = base64.b64encode(chart.png).decode()
    return part


def _without(title: str, why: str) -> Section:
    return {"title": title, "remark": why, "columns": [], "parts": []}


# MERGED: (was conditions.py) The conditions under which a study's runs were made: settings, hooks, versions
# MERGED: and devices.


MOST_NAMED_RELEASES = 3
# A reader of the first screen does not know the checks' names.
_LOOKS_AT = {
    "loading": "loading",
    "data": "data sharding",
    "forward": "the forward pass",
    "gradient": "gradients",
    "update": "updates",
    "replicas": "weights across ranks",
    "collectives": "collectives",
    "streams": "CUDA streams",
    "saving": "saving",
    "ending": "shutdown",
}


def as_text(table: pd.DataFrame) -> TextTable:
    if not isinstance(table.index, pd.RangeIndex):
        table = table.rename_axis(table.index.name or "").reset_index()
    rows = [[cell(value) for value in row] for row in table.astype(object).to_numpy()]
    # The API calls a set-up an arm, which a report's reader has never heard.
    columns = ["set-up" if name == "arm" else str(name) for name in table.columns]
    return {"columns": columns, "rows": rows}


def hooks_of(records: list[Record]) -> dict[str, str]:
    """Hooks that differ under one name, as those fitted to a cause do, are numbered."""
    sources: dict[str, dict[str, None]] = {}
    for job in (record.job for record in records if record.job):
        for hook in [*job.hooks, *job.reference_hooks]:
            sources.setdefault(hook.name, {})[hook.source] = None
    return {
        name if number == 1 else f"{name} ({number})": source
        for name, each in sources.items()
        for number, source in enumerate(each, 1)
    }


def fairness_of(title: str, arms: Arms) -> Fairness:
    shared, rest = fairness(arms)
    return {"experiment": title, "shared": shared, "table": as_text(rest)}


def provenance_for(records: list[Record], devices: list[str]) -> dict[str, Any]:
    return {
        "dsrepro": dsrepro.__version__,
        **provenance_of(records),
        "device": " and ".join(devices) or "none",
        "date": datetime.now(timezone.utc).date().isoformat(),
    }


def unchecked(findings: list[Finding], records: list[Record]) -> list[str]:
    """These are the checks that no run of a study was put through. A search lists only some."""
    checks = [check for finding in findings for check in finding.checks]
    for record in records:
        if isinstance(record, Watched):
            checks += record.results.checks
        elif record.finished and record.run.replay:
            checks += judge(record).checks
    made = {check.name for check in checks if check.result != "not_run"}
    return [name for name in NAMES if name not in made]


def unchecked_sentence(names: list[str]) -> str:
    if len(names) == len(NAMES):
        return "Not checked: whether the training is correct."
    return f"Not checked: {', '.join(_LOOKS_AT[name] for name in names)}." if names else ""


def scope_of(records: list[Record], devices: list[str]) -> str:
    facts = provenance_for(records, devices)
    if len(releases := facts.get("deepspeed", "").split(", ")) > MOST_NAMED_RELEASES:
        facts["deepspeed"] = f"{releases[0]} to {releases[-1]}"
    if "torch" in facts:
        # A suffix such as +cu130 would suggest a GPU. The list of versions keeps it.
        facts["torch"] = re.sub(r"\+[\w.]+", "", facts["torch"])
    versions = " and ".join(
        f"{name} {facts[name.lower()]}" for name in ("DeepSpeed", "torch") if name.lower() in facts
    )
    if not versions:
        return "No run finished."
    predicted = [record.run.hollow for record in records]
    if all(predicted):
        return f"Predicted on a CPU with {versions}; not confirmed on CUDA."
    how = "Memory is predicted; smaller runs were measured" if any(predicted) else "Measured"
    if devices == ["cpu"]:
        return f"{how} on a CPU with {versions}; not confirmed on CUDA."
    partly = " Experiments that needed more GPUs ran on the CPU, and say so." if "cpu" in devices else ""
    shared = f" {SHARED_GPUS}" if SHARED_GPUS in notes_of(records) else ""
    return f"{how} on {facts.get('gpu', 'a GPU')} with {versions}.{shared}{partly}"
