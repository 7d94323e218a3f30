"""Where does memory go, and will it fit?

`memory` draws one rank's device memory through start-up and the first steps, stacked by kind, with a panel
for each arm. `on_card` holds predicted peaks against a card's size and against what a thread reported.
Notebooks reach both through `dsrepro.plots`.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dsrepro.analysis.memory import PHASE_IN_WORDS, Prediction
from dsrepro.contract.memory import GIB, KINDS
from dsrepro.display import text_figures
from dsrepro.display.chart import Chart, canvas, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.memory import Memory
from dsrepro.values.record import Arms, Record

Measured = Record | Memory | Prediction

# The first step makes the optimizer's moments, and the second is like all that follow.
_DRAWN_STEPS = 2
_MOST_PANELS = 12
_LETTERS_IN_A_TITLE = 62
_COLOURS = ("#1b4f8a", "#7fb2de", "#8e5bb5", "#029e73", "#c4302b", "#f0b24a", "#b9c0c7")
_FILLS = dict(zip(KINDS, _COLOURS, strict=True))
_PASSES = ("forward", "backward")
_PHASE_LABELS = {"start": "start-up", "evaluation": "eval"}
# These are multiples of the device's peak. A host that holds less than the first is not drawn. One that holds
# more than the second would flatten the stacks, so its line leaves the panel.
_LEAST_HOST = 0.05
_MOST_HOST = 2.0


class _Span(NamedTuple):
    """A part of a panel's x axis: one phase of a step, or all its micro-batches together."""

    label: str
    row_count: int
    """How many rows of the timeline it covers."""
    width: float
    begins_step: bool


def memory(arms: Mapping[str, Measured] | Arms) -> Chart:
    """Draws a panel for each arm, with its device memory stacked by kind. All have one scale.

    It takes what `train` gave for runs with `memory=True`, or names with a record or a prediction each.
    """
    given = {arm: arms[arm] for arm in arms.records} if isinstance(arms, Arms) else arms
    if not isinstance(given, Mapping) or not all(isinstance(value, Measured) for value in given.values()):
        raise BadInput("memory takes names, each with a record, a record's memory or a prediction.")
    drawn = _memories_to_draw(given)
    if not drawn:
        return nothing_to_draw("No run measured its memory: that takes memory=True.")
    predicted = [arm for arm in drawn if _is_predicted(given[arm])]
    peaks = {arm: usage.device_peak for arm, usage in drawn.items()}

    device = max(peaks.values())
    hosts = {arm: usage.host_peak for arm, usage in drawn.items() if usage.host_peak > _LEAST_HOST * device}
    host_heights = [min(size, _MOST_HOST * (device or size)) for size in hosts.values()]
    top = max([1, device, *host_heights])
    panel_height = 1.65 if len(drawn) > 1 else 2.6
    with canvas(len(drawn), height=1.1 + panel_height * len(drawn), share_x=False) as (figure, panels):
        for axes, (arm, usage) in zip(np.atleast_1d(panels), drawn.items(), strict=True):
            _draw_panel(axes, usage.timeline, top, with_host=arm in hosts)
            title = _panel_title(arm, usage, is_predicted=arm in predicted, with_host=arm in hosts)
            axes.set_title(title, loc="left")
        _add_legend(figure)

    labels = [
        f"{in_bytes(usage.device_peak)} {PHASE_IN_WORDS[usage.peak_phase()]}" for usage in drawn.values()
    ]
    left_out = [arm for arm in given if arm not in drawn]
    return Chart(figure, _caption(len(drawn), predicted, left_out), text_figures.bars(peaks, labels))


def _memories_to_draw(given: Mapping[str, Measured]) -> dict[str, Memory]:
    memories: dict[str, Memory] = {}
    for arm, measured in given.items():
        usage = measured if isinstance(measured, Memory) else measured.memory
        if usage and len(usage.timeline) and len(memories) < _MOST_PANELS:
            memories[arm] = usage
    return memories


def _is_predicted(measured: Measured) -> bool:
    return isinstance(measured, Prediction) or (isinstance(measured, Record) and measured.run.hollow)


def _draw_panel(axes: Axes, timeline: pd.DataFrame, top: float, *, with_host: bool) -> None:
    """Draws one arm's timeline, on an axis that reaches a little above `top` bytes."""
    unit = in_bytes(top).split()[1]
    scale = 1024 ** ("bytes", "KiB", "MiB", "GiB", "TiB").index(unit)
    shown = timeline[timeline["step"] <= max(_DRAWN_STEPS, timeline["step"].min())]

    # Each span has a fixed width, over which its rows are spread evenly.
    x: list[float] = []
    ticks = {}
    edge = 0.0
    for span in _spans(shown):
        if edge:
            axes.axvline(edge, color="#444444", linewidth=1.2 if span.begins_step else 0.5)
        x += np.linspace(edge, edge + span.width, span.row_count, endpoint=False).tolist()
        ticks[edge + span.width / 2] = span.label
        edge += span.width
    # A step plot holds each value until the next point, so the last row is repeated at the right edge.
    rows = pd.concat([shown, shown.tail(1)])
    x.append(edge)

    kinds = [kind for kind in KINDS if rows[kind].any()]
    if kinds:
        fills = [_FILLS[kind] for kind in kinds]
        sizes = rows[kinds].to_numpy(float).T / scale
        axes.stackplot(x, sizes, labels=kinds, colors=fills, step="post", linewidth=0)
    if with_host:
        axes.step(x, rows["host"] / scale, "--", where="post", color="#111111", linewidth=1.6, label="host")
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=11 if edge <= 8 else 8.5)
    axes.set(xlim=(0, edge), ylim=(0, 1.06 * top / scale), ylabel=unit)
    axes.grid(axis="x", visible=False)


def _spans(timeline: pd.DataFrame) -> Iterator[_Span]:
    for _, step in timeline.groupby("step", sort=False):
        micro_batches = sum(phase == "forward" for phase, _ in groupby(step["phase"]))
        together = f"{micro_batches} micro-batches"
        names = list(step["phase"])
        if micro_batches > 1:
            names = [together if phase in _PASSES else phase for phase in names]
        for index, (name, rows) in enumerate(groupby(names)):
            if name == together:
                width = 2.4
            elif name in _PASSES:
                width = 1.2
            else:
                width = 0.9
            yield _Span(_PHASE_LABELS.get(name, name), len(list(rows)), width, begins_step=index == 0)


def _panel_title(arm: str, usage: Memory, *, is_predicted: bool, with_host: bool) -> str:
    host = f", host {in_bytes(usage.host_peak)}" if with_host else ""
    peak = f"{'predicted ' if is_predicted else ''}peak {in_bytes(usage.device_peak)}{host}"
    gap = "\n" if len(arm + peak) > _LETTERS_IN_A_TITLE else " "
    return f"{arm[:_LETTERS_IN_A_TITLE]}:{gap}{peak}"


def _add_legend(figure: Figure) -> None:
    """Names, in the order of the stack, each kind that any panel has."""
    handles = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    names = [name for name in (*KINDS, "host") if name in handles]
    style = {"frameon": False, "fontsize": 11.5, "handlelength": 1.2, "columnspacing": 1.2}
    figure.legend([handles[name] for name in names], names, loc="outside upper center", ncols=4, **style)


def _caption(panels: int, predicted: list[str], left_out: list[str]) -> str:
    what = "Predicted device memory" if len(predicted) == panels else "Device memory"
    caption = f"{what} of one rank, through start-up and the first steps. Width is not time."
    if 0 < len(predicted) < panels:
        caption += f" Predicted, not measured: {', '.join(predicted)}."
    if left_out:
        caption += f" Not drawn: {', '.join(left_out)}."
    return caption


def on_card(
    predictions: Mapping[str, Prediction], caption: str, reported: Mapping[str, float | None] | None = None
) -> Chart:
    """Draws each prediction's tensors and the allocator's reserve, beside the card's size and `reported` GiB.

    `predictions` is what `memory_of_each` gave. A reported reading of None is a run that ran out of memory.
    """
    needs = {name: prediction.need for name, prediction in predictions.items() if prediction.need}
    if not needs or len(needs) < len(predictions):
        raise BadInput("on_card takes what memory_of_each gave, and each set-up must have been predicted.")
    tensors = {name: need.tensors / GIB for name, need in needs.items()}
    labels = [rounded(size, 3) for size in tensors.values()]
    reserved = [need.reserved / GIB for need in needs.values()]
    first_prediction = next(iter(predictions.values()))
    card = first_prediction.records[0].run.gpu_gb
    readings = {name: size for name, size in (reported or {}).items() if name in needs}
    with canvas(height=1.9 + 0.36 * len(needs)) as (figure, axes):
        axes.barh(list(needs), reserved, color="#c3ccd5", label="reserved for them, predicted")
        drawn = axes.barh(list(needs), list(tensors.values()), color="#33424f", label="tensors, predicted")
        axes.bar_label(drawn, labels, label_type="center", color="white")
        if card:
            axes.axvline(card, color="#222222", linestyle="--", linewidth=1.2, label="the card")
        read = {name: size for name, size in readings.items() if size is not None}
        if read:
            axes.plot(list(read.values()), list(read), "D", color="#c4302b", label="reported reading")
        ran_out = [name for name, size in readings.items() if size is None]
        if ran_out and card:
            at_card = [card] * len(ran_out)
            axes.plot(at_card, ran_out, "X", color="#c4302b", ms=11, label="reported out of memory")
        axes.set(xlabel="GiB on one GPU", ylim=(len(needs) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return Chart(figure, caption, text_figures.bars(tensors, labels))
