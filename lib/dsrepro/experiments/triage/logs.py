"""Figures and remarks from the logs that a reporter pasted. All of it is reported, and none measured here."""

import math
from collections.abc import Iterator
from itertools import combinations

import pandas as pd

from dsrepro.display import plots
from dsrepro.display.chart import Chart
from dsrepro.experiments.triage.complaint import hidden_nan
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste

CURVE_KINDS = ("trainer_log", "trainer_state", "pipeline_log")
MOST_RUNS = 8


def figures(paste: Paste) -> list[Chart]:
    charts = []
    for column, label in (("loss", "loss"), ("grad_norm", "gradient norm before clipping")):
        if items := [item for item in paste.of_kind(*CURVE_KINDS) if column in item.values][:MOST_RUNS]:
            charts.append(_curves(items, column, label))
    if times := {_name(item): phase_times(item) for item in _timed(paste)}:
        caption = (
            "The reporter's timers: the median of each phase, without the first step where there are more."
        )
        charts.append(plots.phases(pd.DataFrame(times).T, caption))
    return charts


def remarks(paste: Paste) -> list[str]:
    found = [_where_time_went(item) for item in _timed(paste)]
    curves = [item for item in paste.of_kind(*CURVE_KINDS) if "loss" in item.values][:MOST_RUNS]
    for item in curves:
        numbers = [
            value for column in ("loss", "grad_norm") for value in item.values.get(column, []) if value
        ]
        if not all(map(math.isfinite, numbers)):
            found.append(f"In the {_name(item)}, the loss or the gradient norm stops being finite.")
    found += filter(None, [hidden_nan(paste)])
    for one, other in combinations(curves, 2):
        found += _first_step_contrast(one, other)
    for item in paste.of_kind("overflow_log")[:MOST_RUNS]:
        if skipped := item.values["skipped_steps"]:
            found.append(
                f"The {_name(item)} skipped {skipped} steps for overflow. A few early skips are "
                "normal in fp16."
            )
    for item in paste.of_kind("throughput_log")[:MOST_RUNS]:
        found.append(
            f"The {_name(item)} ends at an average of {item.values['running_avg'][-1]:.4g} samples a second."
        )
    return found


def phase_times(item: Item) -> pd.Series:
    steps = pd.DataFrame(
        {key: item.values.get(key) for key in ("fwd_ms", "bwd_ms", "bwd_allreduce_ms", "step_ms")},
        dtype=float,
    )
    allreduce = steps["bwd_allreduce_ms"]
    phases = {
        "forward": steps["fwd_ms"],
        "backward": steps["bwd_ms"] - allreduce.fillna(0),
        "allreduce": allreduce,
        "optimizer": steps["step_ms"],
    }
    return pd.DataFrame(phases).iloc[min(1, len(steps) - 1) :].median().fillna(0)


def _timed(paste: Paste) -> list[Item]:
    return [item for item in paste.of_kind("timer_log") if "total_ms" in item.values][:MOST_RUNS]


def _name(item: Item) -> str:
    return f"run at line {item.line}"


def _where_time_went(item: Item) -> str:
    times = phase_times(item).sort_values(ascending=False)
    shares = ", ".join(
        f"{name} {100 * value / times.sum():.0f}%" for name, value in times.items() if value > 0
    )
    return f"In the {_name(item)}, a step takes {times.sum():.4g} ms: {shares or 'no phase has any time'}."


def _first_step_contrast(one: Item, other: Item) -> Iterator[str]:
    (loss, norm), (other_loss, other_norm) = (
        [item.values.get(key, [None])[0] for key in ("loss", "grad_norm")] for item in (one, other)
    )
    if loss == other_loss and norm and other_norm and abs(other_norm / norm - 1) > 0.05:
        yield (
            f"The runs at lines {one.line} and {other.line} start with the same loss, and the second's "
            f"gradient norm is {other_norm / norm:.3g} times the first's. That may be a scaled gradient, or "
            "a norm taken differently."
        )


def _curves(items: list[Item], column: str, label: str) -> Chart:
    def axis(item: Item, name: str) -> list[float] | None:
        values = item.values.get(name) or (item.values.get("steps") if name == "step" else None)
        return values if values and None not in values else None

    shared = next((name for name in ("step", "epoch") if all(axis(item, name) for item in items)), None)
    frames = []
    for item in items:
        y = item.values[column]
        x = axis(item, shared) if shared else item.values.get("position", range(1, len(y) + 1))
        logged = pd.DataFrame({"x": x, "y": y}, dtype=float).assign(arm=_name(item))
        # A NaN that was logged is drawn as one, but a line that has no such value is not.
        frames.append(logged[[value is not None for value in y]])
    frame = pd.concat(frames, ignore_index=True)
    frame = frame[frame["x"].abs() < 1e100]
    return plots.lines(frame, "x", "y", shared or "logged line", label, f"The reporter's {label}, as pasted.")
