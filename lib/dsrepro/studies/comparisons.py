"""The sections Loss, Accuracy, Timing and Memory, which hold every arm of every experiment."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from dsrepro.analysis.noise import Noise
from dsrepro.analysis.timing import WARM_UP, Timing
from dsrepro.display import plots
from dsrepro.display.chart import Chart
from dsrepro.publish.result import Compared, Comparison
from dsrepro.studies.memory_section import memory_section
from dsrepro.system.wording import rounded
from dsrepro.values.record import Arms, Record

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


def comparisons(experiments: list[Experiment], accuracy: str, no_accuracy: str | None) -> list[Comparison]:
    memory = memory_section({each.title: each.arms for each in experiments})
    return [*_of_training(experiments, accuracy, no_accuracy), *memory]


def _of_training(experiments: list[Experiment], accuracy: str, no_accuracy: str | None) -> list[Comparison]:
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


def _loss(experiments: list[Experiment]) -> Comparison:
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


def _accuracy(experiments: list[Experiment], name: str) -> Comparison:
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


def _timing(experiments: list[Experiment]) -> Comparison:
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


def _part(title: str, rows: list[list[str]], chart: Chart) -> Compared:
    part: Compared = {"experiment": title, "rows": rows, "caption": chart.caption}
    if not chart.is_empty:
        part["figure"] = base64.b64encode(chart.png).decode()
    return part


def _without(title: str, why: str) -> Comparison:
    return {"title": title, "remark": why, "columns": [], "parts": []}
