"""What do the logs that a reporter pasted show?

`figures` draws their loss, gradient norm and timers, and `remarks` says what stands out in them. The triage
notebook shows both. Every number is the reporter's and none was measured here, so no verdict rests on them.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import pandas as pd

from dsrepro import plots
from dsrepro.display.chart import Chart
from dsrepro.experiments.triage.complaint import hidden_nan
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste

CURVE_KINDS = ("trainer_log", "trainer_state", "pipeline_log")
_MOST_RUNS = 8


def figures(paste: Paste) -> list[Chart]:
    """Draws the pasted runs' losses, their gradient norms and their timers, as far as the paste has them."""
    charts = []
    for column, label in (("loss", "loss"), ("grad_norm", "gradient norm before clipping")):
        items = _logs_with(paste, column)
        if items:
            charts.append(_draw_curves(items, column, label))
    times = {_run_name(item): _median_phase_times(item) for item in _timer_logs(paste)}
    if times:
        caption = (
            "The reporter's timers: the median of each phase, without the first step where there are more."
        )
        charts.append(plots.phases(pd.DataFrame(times).T, caption))
    return charts


def remarks(paste: Paste) -> list[str]:
    """Says where the pasted runs spend their time, stop being finite, start differently or skip steps."""
    sentences = [_where_time_went(item) for item in _timer_logs(paste)]
    curves = _logs_with(paste, "loss")
    for item in curves:
        logged = [*item.values["loss"], *item.values.get("grad_norm", [])]
        if not all(math.isfinite(value) for value in logged if value):
            sentences.append(f"In the {_run_name(item)}, the loss or the gradient norm stops being finite.")
    nan = hidden_nan(paste)
    if nan:
        sentences.append(nan)
    for first, second in combinations(curves, 2):
        sentences += _contrast_first_steps(first, second)
    for item in paste.of_kind("overflow_log")[:_MOST_RUNS]:
        skipped = item.values["skipped_steps"]
        if skipped:
            sentences.append(
                f"The {_run_name(item)} skipped {skipped} steps for overflow. A few early skips are "
                "normal in fp16."
            )
    for item in paste.of_kind("throughput_log")[:_MOST_RUNS]:
        average = item.values["running_avg"][-1]
        sentences.append(f"The {_run_name(item)} ends at an average of {average:.4g} samples a second.")
    return sentences


def _median_phase_times(item: Item) -> pd.Series:
    """Returns the milliseconds of each phase of a step. DeepSpeed's `bwd` timer includes the all-reduce."""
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
    # The first step also pays for starting up, so it counts only if there is no other.
    first_counted = min(1, len(steps) - 1)
    return pd.DataFrame(phases).iloc[first_counted:].median().fillna(0)


def _logs_with(paste: Paste, column: str) -> list[Item]:
    return [item for item in paste.of_kind(*CURVE_KINDS) if column in item.values][:_MOST_RUNS]


def _timer_logs(paste: Paste) -> list[Item]:
    return [item for item in paste.of_kind("timer_log") if "total_ms" in item.values][:_MOST_RUNS]


def _run_name(item: Item) -> str:
    return f"run at line {item.line}"


def _where_time_went(item: Item) -> str:
    times = _median_phase_times(item).sort_values(ascending=False)
    shares = ", ".join(
        f"{name} {100 * value / times.sum():.0f}%" for name, value in times.items() if value > 0
    )
    return (
        f"In the {_run_name(item)}, a step takes {times.sum():.4g} ms: {shares or 'no phase has any time'}."
    )


def _contrast_first_steps(first: Item, second: Item) -> Iterator[str]:
    """Runs that start with the same loss most likely share weights and data, so their norms should match."""
    has_same_loss = _first_value(first, "loss") == _first_value(second, "loss")
    first_norm = _first_value(first, "grad_norm")
    second_norm = _first_value(second, "grad_norm")
    if not (has_same_loss and first_norm and second_norm):
        return
    ratio = second_norm / first_norm
    if abs(ratio - 1) > 0.05:
        yield (
            f"The runs at lines {first.line} and {second.line} start with the same loss, and the second's "
            f"gradient norm is {ratio:.3g} times the first's. That may be a scaled gradient, or "
            "a norm taken differently."
        )


def _first_value(item: Item, column: str) -> float | None:
    return item.values.get(column, [None])[0]


def _draw_curves(items: list[Item], column: str, label: str) -> Chart:
    axis = _shared_axis(items)
    frames = []
    for item in items:
        y = item.values[column]
        x = _axis_values(item, axis) if axis else item.values.get("position", range(1, len(y) + 1))
        logged = pd.DataFrame({"x": x, "y": y}, dtype=float).assign(arm=_run_name(item))
        # A NaN that was logged is drawn as one, but a line that has no such value is not.
        frames.append(logged[[value is not None for value in y]])
    frame = pd.concat(frames, ignore_index=True)
    # A pasted step can be any number, and an axis cannot be drawn to one this large.
    frame = frame[frame["x"].abs() < 1e100]
    return plots.lines(frame, "x", "y", axis or "logged line", label, f"The reporter's {label}, as pasted.")


def _shared_axis(items: list[Item]) -> str | None:
    """Returns "step" or "epoch", if every line of every run gives it."""
    for axis in ("step", "epoch"):
        if all(_axis_values(item, axis) for item in items):
            return axis
    return None


def _axis_values(item: Item, axis: str) -> list[float] | None:
    values = item.values.get(axis)
    if not values and axis == "step":
        values = item.values.get("steps")
    return values if values and None not in values else None
