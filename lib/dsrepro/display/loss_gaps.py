"""The figure for a gap in loss that is smaller than the loss's swings from step to step."""

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from dsrepro.display import sketch
from dsrepro.display.chart import Chart, canvas, colours, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Arms, Record

STRETCHES = 20
LEAST_PERCENT_SHOWN = 1
_MARKERS = "os^D"


def loss_gaps(*pairs: Arms) -> Chart:
    """Draws the loss of the first pair of set-ups, and below it the gap within each pair, in percent.

    Both set-ups of a pair have the same seeds, so that what a seed's batches do to the loss cancels. Two
    pairs need not have the same seeds, which is why only their gaps are drawn together.
    """
    if not pairs or not all(isinstance(pair, Arms) and len(pair.records) == 2 for pair in pairs):
        raise BadInput("loss_gaps takes what train gave for two set-ups, once for each pair.")
    if not all(record.finished and not record.run.hollow for pair in pairs for record in pair.all):
        return nothing_to_draw("Not every run finished with a real loss, so the gaps cannot be drawn.")
    with canvas(2, 5.8) as (figure, (upper, lower)):
        _draw_losses(upper, pairs[0])
        lower.axhline(0, color="#444444", linewidth=1)
        means = [_draw_gap(lower, pair, marker) for pair, marker in zip(pairs, cycle(_MARKERS))]
        low, high = lower.get_ylim()
        # On a finer scale, rounding would look like a gap.
        lower.set_ylim(min(low, -LEAST_PERCENT_SHOWN), max(high, LEAST_PERCENT_SHOWN))
        lower.set(xlabel="optimizer step", ylabel="gap in loss (%)")
        lower.legend(frameon=False)
    caption = (
        "Training loss, as the mean over ranks, seeds and stretches of steps. Below, how far one set-up's "
        "loss is above the other's with the same seed. Shading is the range over seeds."
    )
    lost = [name for pair in pairs for name, records in pair.records.items() if _has_nan(records)]
    if lost:
        caption += f" A line ends or breaks where a loss is not finite: {'; '.join(lost)}."
    return Chart(figure, caption, sketch.curves(pd.concat(means, ignore_index=True), "step", "gap"))


def _draw_losses(axes: Axes, pair: Arms) -> None:
    for (name, colour), dashes in zip(colours(pair.records).items(), ("-", "--"), strict=True):
        mean = _by_stretch(pair.records[name]).mean(axis=1, skipna=False)
        axes.plot(mean, color=colour, linestyle=dashes, label=name)
    # A loss falls by so much that on a linear scale the late steps would be flat.
    if all(record.steps["loss"].min() > 0 for record in pair.all):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(_PlainNumbers())
        axes.yaxis.set_minor_formatter(_PlainNumbers(minor_thresholds=(2, 0.5)))
    axes.set(ylabel="training loss")
    axes.legend(frameon=False)


def _draw_gap(axes: Axes, pair: Arms, marker: str) -> pd.DataFrame:
    """Gives the mean gap by step, in the form that a figure in text takes."""
    baseline, name = pair.records
    first = _by_stretch(pair.records[baseline])
    second = _by_stretch(pair.records[name])
    gaps = 100 * (second - first).div(first.mean(axis=1).abs(), axis=0)
    mean = gaps.mean(axis=1, skipna=False)
    colour = colours(pair.records)[name]
    axes.plot(mean, color=colour, marker=marker, markersize=4, label=f"{name} against {baseline}")
    axes.fill_between(gaps.index, gaps.min(axis=1), gaps.max(axis=1), color=colour, alpha=0.2, linewidth=0)
    return mean.rename("gap").reset_index().assign(arm=name)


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
