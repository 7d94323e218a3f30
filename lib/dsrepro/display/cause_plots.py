"""The figure for a gap in loss that is smaller than the loss's swings from step to step."""

import textwrap
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator, StrMethodFormatter

from dsrepro.analysis.attribution.finding import Attribution
from dsrepro.analysis.attribution.rises import IN_BYTES, in_words
from dsrepro.display import text_figures
from dsrepro.display.chart import Chart, canvas, colours, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import rounded
from dsrepro.values.finding import Finding
from dsrepro.values.record import Arms, Record

# MERGED: (was loss_gaps.py) The figure for a gap in loss that is smaller than the loss's swings from step
# MERGED: to step.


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
    return Chart(figure, caption, text_figures.curves(pd.concat(means, ignore_index=True), "step", "gap"))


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


# MERGED: (was overflow_plot.py) The figure that sets each step's NaN beside the size of its values.


_LOST = "#c4302b"
_FINITE = "#5b6b7a"
MOST_STEPS_SKETCHED = 20


def overflows(
    is_lost: pd.DataFrame, largest: pd.Series, limit: float, limit_name: str, caption: str
) -> Chart:
    """Above, a row for each run with a cross at each NaN. Below, each step's `largest` value against `limit`.

    `is_lost` has a row for each step and a column for each run, which is empty once that run has ended.
    """
    runs = {str(name): column.dropna().astype(bool) for name, column in is_lost.items()}
    counts = {name: f"NaN in {lost.sum()} of {len(lost)}" for name, lost in runs.items()}
    with canvas(2, 4.6) as (figure, (above, below)):
        for row, lost in enumerate(runs.values()):
            above.plot(lost.index[lost], [row] * lost.sum(), "X", color=_LOST, markersize=9)
            above.plot(lost.index[~lost], [row] * (~lost).sum(), ".", color=_FINITE)
        above.set_yticks(range(len(runs)), [f"{name}\n{count}" for name, count in counts.items()], fontsize=9)
        above.set(ylim=(len(runs) - 0.5, -0.5))

        below.plot(largest.index, largest, "o", color=_FINITE)
        below.axhline(limit, color="#222222", linestyle="--", label=f"{limit_name}, {limit:,.0f}")
        highest = {"xy": (largest.idxmax(), largest.max()), "xytext": (0, 6), "textcoords": "offset points"}
        below.annotate(rounded(largest.max(), 3), ha="center", fontsize=9, **highest)
        below.margins(y=0.2)
        below.set(xlabel="optimizer step", ylabel="largest value", ylim=(0, None))
        below.xaxis.set_major_locator(MaxNLocator(integer=True))
        below.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        figure.legend(loc="outside lower right", frameon=False)
    rows = [
        [name, "".join("x" if each else "." for each in lost.iloc[:MOST_STEPS_SKETCHED]), counts[name]]
        for name, lost in runs.items()
    ]
    over = "".join("^" if each > limit else "." for each in largest.iloc[:MOST_STEPS_SKETCHED])
    rows.append([f"over {limit_name}", over, f"up to {rounded(largest.max(), 3)}"])
    return Chart(figure, caption, text_figures.table(["", "steps", ""], rows))


# MERGED: (was attribution.py) The figure of `attribute_time`.


MOST_FUNCTIONS = 6


def attribution(found: Finding) -> Chart:
    """The functions that are responsible for the largest rise. Grey ones are not DeepSpeed's."""
    if not isinstance(found, Attribution):
        raise BadInput("attribution takes what attribute_time gave.")
    if not found.rises:
        return nothing_to_draw("No function was found to do more, so there is none to draw.")
    rise = found.rises[0]
    blames = rise.blames[:MOST_FUNCTIONS]
    labels = [f"+{in_words(rise.quantity, each.extra)}" for each in blames]
    names = [f"{textwrap.fill(each.function.name, 36)}\n{each.function.file}".strip() for each in blames]
    scale, unit = (1e6, "mega") if rise.quantity in IN_BYTES else (1, "")
    with canvas(height=1.1 + 0.5 * len(blames)) as (figure, axes):
        colours = ["#c4302b" if each.function.file else "#9aa0a6" for each in blames]
        drawn = axes.barh(names, [each.extra / scale for each in blames], color=colours)
        axes.bar_label(drawn, labels, padding=3)
        axes.set(xlabel=f"extra {unit}{rise.quantity.value} in a step", ylim=(len(blames) - 0.4, -0.6))
        axes.tick_params(axis="y", labelsize=9)
        axes.locator_params(axis="x", nbins=4)
        axes.margins(x=0.3)
        axes.grid(axis="y", visible=False)
    caption = f"A step has {rise.amounts} on each rank. These functions are responsible for most of the rise."
    # Functions of two files can share a name, and the space that tells them apart here is not shown.
    extras = {each.function.name + " " * row: each.extra for row, each in enumerate(blames)}
    return Chart(figure, caption, text_figures.bars(extras, labels))
