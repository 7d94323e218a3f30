"""The figure for a gap in loss that is smaller than the loss's swings from step to step."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from dsrepro.display import sketch
from dsrepro.display.chart import Chart, canvas, colours, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Arms, Record

STRETCHES = 20


def loss_gaps(*pairs: Arms) -> Chart:
    """Draws the loss of each pair of set-ups, and below it how far the second of a pair is above the first.

    Both set-ups of a pair have the same seeds, so that what a seed's batches do to the loss cancels.
    """
    if not pairs or not all(isinstance(pair, Arms) and len(pair.records) == 2 for pair in pairs):
        raise BadInput("loss_gaps takes what train gave for two set-ups, once for each pair.")
    if not all(record.finished and not record.run.hollow for pair in pairs for record in pair.all):
        return nothing_to_draw("Not every run finished with a real loss, so the gaps cannot be drawn.")
    rows = []
    with canvas(2, 5.8) as (figure, (upper, lower)):
        lower.axhline(0, color="#444444", linewidth=1)
        for pair in pairs:
            gaps = _draw_pair(upper, lower, pair)
            rows.append(gaps.rename("gap").reset_index().assign(arm=list(pair.records)[1]))
        upper.set(yscale="log", ylabel="training loss")
        upper.yaxis.set_major_formatter(_PlainNumbers())
        upper.yaxis.set_minor_formatter(_PlainNumbers(minor_thresholds=(2, 0.5)))
        lower.set(xlabel="optimizer step", ylabel="loss above its pair's (%)")
        for axes in (upper, lower):
            axes.legend(frameon=False)
    caption = (
        "Training loss, as the mean over ranks, seeds and stretches of steps. Below, how far each dashed "
        "line is above the solid one of its pair. Shading is the range over seeds."
    )
    if lost := [name for pair in pairs for name, each in pair.records.items() if _has_nan(each)]:
        caption += f" A line ends or breaks where a loss is not finite: {', '.join(lost)}."
    return Chart(figure, caption, sketch.curves(pd.concat(rows), "step", "gap"))


def _draw_pair(upper: Axes, lower: Axes, pair: Arms) -> pd.Series:
    """Gives the mean gap in percent, by step."""
    first_name, second_name = pair.records
    first = _by_stretch(pair.records[first_name])
    second = _by_stretch(pair.records[second_name])
    palette = colours(pair.records)
    upper.plot(first.mean(axis=1, skipna=False), color=palette[first_name], label=first_name)
    colour = palette[second_name]
    upper.plot(second.mean(axis=1, skipna=False), color=colour, linestyle="--", label=second_name)
    gaps = 100 * (second - first).div(first.mean(axis=1).abs(), axis=0)
    mean = gaps.mean(axis=1, skipna=False)
    lower.plot(mean, color=colour, linestyle="--", marker=".", label=f"{second_name} against {first_name}")
    lower.fill_between(gaps.index, gaps.min(axis=1), gaps.max(axis=1), color=colour, alpha=0.2, linewidth=0)
    return mean


def _by_stretch(records: list[Record]) -> pd.DataFrame:
    """This has a column for each seed, and a row for each stretch, under its last step."""
    losses = pd.DataFrame({record.run.seed: record.steps.set_index("step")["loss"] for record in records})
    losses = losses.where(np.isfinite(losses))
    stretches = np.array_split(losses.index.to_numpy(), min(STRETCHES, len(losses)))
    means = {steps[-1]: losses.loc[steps].mean(skipna=False) for steps in stretches}
    return pd.DataFrame(means).T.rename_axis("step")


def _has_nan(records: list[Record]) -> bool:
    return not all(np.isfinite(record.steps["loss"]).all() for record in records)


class _PlainNumbers(LogFormatter):
    """Labels the ticks that matplotlib would, as 0.05 and not as a power of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
