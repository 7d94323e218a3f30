"""Where memory goes through start-up and the first steps."""

from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from dsrepro.analysis.memory import WHEN, Prediction
from dsrepro.contract.memory import GIB, KINDS
from dsrepro.display import text_figures
from dsrepro.display.chart import Chart, canvas, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.memory import Memory
from dsrepro.values.record import Arms, Record

# MERGED: (was memory_plots.py) Where memory goes through start-up and the first steps.


Measured = Record | Memory | Prediction
# The first step makes the moments, and the second is like all that follow.
DRAWN_STEPS, MOST_PANELS, LETTERS_IN_A_TITLE = 2, 12, 62
_COLOURS = ("#1b4f8a", "#7fb2de", "#8e5bb5", "#029e73", "#c4302b", "#f0b24a", "#b9c0c7")
_FILLS = dict(zip(KINDS, _COLOURS, strict=True))
_SHORT = {"start": "start-up", "evaluation": "eval"}
# A host that holds far more than the device would flatten the stacks, so its line may leave the panel.
_LEAST_HOST, _MOST_HOST = 0.05, 2.0


def memory(arms: Mapping[str, Measured] | Arms) -> Chart:
    """A panel for each arm, with its device memory stacked by kind. All have one scale."""
    given = {arm: arms[arm] for arm in arms.records} if isinstance(arms, Arms) else arms
    if not isinstance(given, Mapping) or not all(isinstance(each, Measured) for each in given.values()):
        raise BadInput("memory takes names, each with a record, a record's memory or a prediction.")
    found = {arm: each if isinstance(each, Memory) else each.memory for arm, each in given.items()}
    drawn = dict([(arm, each) for arm, each in found.items() if each and len(each.timeline)][:MOST_PANELS])
    if not drawn:
        return nothing_to_draw("No run measured its memory: that takes memory=True.")
    predicted = [arm for arm in drawn if _is_predicted(given[arm])]
    device = max(each.device_peak for each in drawn.values())
    hosts = {arm: each.host_peak for arm, each in drawn.items() if each.host_peak > _LEAST_HOST * device}
    top = max([1, device, *(min(size, _MOST_HOST * (device or size)) for size in hosts.values())])
    with canvas(len(drawn), 1.1 + (1.65 if len(drawn) > 1 else 2.6) * len(drawn), False) as (figure, panels):
        for axes, (arm, each) in zip(np.atleast_1d(panels), drawn.items(), strict=True):
            _panel(axes, each.timeline, top, arm in hosts)
            host = f", host {in_bytes(each.host_peak)}" if arm in hosts else ""
            peak = f"{'predicted ' if arm in predicted else ''}peak {in_bytes(each.device_peak)}{host}"
            gap = "\n" if len(arm + peak) > LETTERS_IN_A_TITLE else " "
            axes.set_title(f"{arm[:LETTERS_IN_A_TITLE]}:{gap}{peak}", loc="left")
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        names = [name for name in (*KINDS, "host") if name in entries]
        style = {"frameon": False, "fontsize": 11.5, "handlelength": 1.2, "columnspacing": 1.2}
        figure.legend([entries[name] for name in names], names, loc="outside upper center", ncols=4, **style)
    peaks = {arm: each.device_peak for arm, each in drawn.items()}
    labels = [f"{in_bytes(each.device_peak)} {WHEN[each.peak_phase()]}" for each in drawn.values()]
    left_out = [arm for arm in given if arm not in drawn]
    return Chart(figure, _caption(len(drawn), predicted, left_out), text_figures.bars(peaks, labels))


def _is_predicted(measured: Measured) -> bool:
    return isinstance(measured, Prediction) or (isinstance(measured, Record) and measured.run.hollow)


def _caption(panels: int, predicted: list[str], left_out: list[str]) -> str:
    what = "Predicted device memory" if len(predicted) == panels else "Device memory"
    caption = f"{what} of one rank, through start-up and the first steps. Width is not time."
    if 0 < len(predicted) < panels:
        caption += f" Predicted, not measured: {', '.join(predicted)}."
    return caption + (f" Not drawn: {', '.join(left_out)}." if left_out else "")


def _panel(axes: Axes, timeline: pd.DataFrame, top: float, with_host: bool) -> None:
    unit = in_bytes(top).split()[1]
    scale = 1024 ** ("bytes", "KiB", "MiB", "GiB", "TiB").index(unit)
    moments = timeline[timeline["step"] <= max(DRAWN_STEPS, timeline["step"].min())]
    x: list[float] = []
    ticks, edge = {}, 0.0
    for label, count, width, begins_step in _parts(moments):
        if edge:
            axes.axvline(edge, color="#444444", linewidth=1.2 if begins_step else 0.5)
        x += np.linspace(edge, edge + width, count, endpoint=False).tolist()
        ticks[edge + width / 2] = label
        edge += width
    rows, x = pd.concat([moments, moments.tail(1)]), [*x, edge]
    kinds = [kind for kind in KINDS if rows[kind].any()]
    if kinds:
        fills, sizes = [_FILLS[kind] for kind in kinds], rows[kinds].to_numpy(float).T / scale
        axes.stackplot(x, sizes, labels=kinds, colors=fills, step="post", linewidth=0)
    if with_host:
        axes.step(x, rows["host"] / scale, "--", where="post", color="#111111", linewidth=1.6, label="host")
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=11 if edge <= 8 else 8.5)
    axes.set(xlim=(0, edge), ylim=(0, 1.06 * top / scale), ylabel=unit)
    axes.grid(axis="x", visible=False)


def _parts(moments: pd.DataFrame) -> Iterator[tuple[str, int, float, bool]]:
    """Each one's name, moments and width, and whether it begins a step. Micro-batches are one part."""
    for _, step in moments.groupby("step", sort=False):
        passes = sum(phase == "forward" for phase, _ in groupby(step["phase"]))
        together = dict.fromkeys(("forward", "backward"), f"{passes} micro-batches") if passes > 1 else {}
        for place, (name, rows) in enumerate(groupby(together.get(each, each) for each in step["phase"])):
            width = 2.4 if name in together.values() else 1.2 if name in ("forward", "backward") else 0.9
            yield _SHORT.get(name, name), len(list(rows)), width, place == 0


# MERGED: (was card_plot.py) The figure that holds predictions of memory against a card.


def on_card(
    predictions: Mapping[str, Prediction], caption: str, reported: Mapping[str, float | None] | None = None
) -> Chart:
    """Each prediction's tensors and the allocator's reserve, beside the card's size and `reported` GiB.

    A reading of None is a run that ran out of memory.
    """
    needs = {name: each.need for name, each in predictions.items() if each.need}
    if not needs or len(needs) < len(predictions):
        raise BadInput("on_card takes what memory_of_each gave, and each set-up must have been predicted.")
    tensors = {name: need.tensors / GIB for name, need in needs.items()}
    labels = [rounded(size, 3) for size in tensors.values()]
    reserved = [need.reserved / GIB for need in needs.values()]
    card = next(iter(predictions.values())).records[0].run.gpu_gb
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
        lost = [name for name, size in readings.items() if size is None]
        if lost and card:
            axes.plot([card] * len(lost), lost, "X", color="#c4302b", ms=11, label="reported out of memory")
        axes.set(xlabel="GiB on one GPU", ylim=(len(needs) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return Chart(figure, caption, text_figures.bars(tensors, labels))
