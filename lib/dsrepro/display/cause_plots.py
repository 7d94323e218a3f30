"""Draws the figures that point to a cause, where a plain curve would show too little.

`loss_gaps` shows a gap in loss that is smaller than the loss's swings from step to step. `overflows` sets
each step's NaN beside the size of its values. `attribution` shows which functions do the extra work that
`attribute_time` found. Notebooks reach all three through `dsrepro.plots`.
"""

import textwrap
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator, StrMethodFormatter

from dsrepro.analysis.attribution.finding import Attribution
from dsrepro.analysis.attribution.rises import IN_BYTES, amount_in_words
from dsrepro.display import text_figures
from dsrepro.display.chart import Chart, canvas, colours, nothing_to_draw
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import rounded
from dsrepro.values.finding import Finding
from dsrepro.values.record import Arms, Record

_MOST_BINS = 20
_LEAST_PERCENT_SHOWN = 1
_MARKERS = "os^D"
_NAN_COLOUR = "#c4302b"
_FINITE_COLOUR = "#5b6b7a"
_MOST_STEPS_IN_TEXT = 20
_MOST_FUNCTIONS = 6


def loss_gaps(*pairs: Arms) -> Chart:
    """Draws the loss of the first pair of set-ups, and below it the gap within each pair, in percent.

    Both set-ups of a pair have the same seeds, so that what a seed's batches do to the loss cancels. Two
    pairs need not have the same seeds, which is why only their gaps are drawn together.
    """
    if not pairs or not all(isinstance(pair, Arms) and len(pair.records) == 2 for pair in pairs):
        raise BadInput("loss_gaps takes what train gave for two set-ups, once for each pair.")
    if not all(record.finished and not record.run.hollow for pair in pairs for record in pair.all):
        return nothing_to_draw("Not every run finished with a real loss, so the gaps cannot be drawn.")
    with canvas(panels=2, height=5.8) as (figure, (upper, lower)):
        _draw_losses(upper, pairs[0])
        lower.axhline(0, color="#444444", linewidth=1)
        means = [_draw_gap(lower, pair, marker) for pair, marker in zip(pairs, cycle(_MARKERS))]
        low, high = lower.get_ylim()
        # On a finer scale, rounding would look like a gap.
        lower.set_ylim(min(low, -_LEAST_PERCENT_SHOWN), max(high, _LEAST_PERCENT_SHOWN))
        lower.set(xlabel="optimizer step", ylabel="gap in loss (%)")
        lower.legend(frameon=False)
    caption = (
        "Training loss, as the mean over ranks, seeds and stretches of steps. Below, how far one set-up's "
        "loss is above the other's with the same seed. Shading is the range over seeds."
    )
    broken = []
    for pair in pairs:
        broken += [name for name, records in pair.records.items() if not _all_losses_finite(records)]
    if broken:
        caption += f" A line ends or breaks where a loss is not finite: {'; '.join(broken)}."
    return Chart(figure, caption, text_figures.curves(pd.concat(means, ignore_index=True), "step", "gap"))


def _draw_losses(axes: Axes, pair: Arms) -> None:
    for (name, colour), dashes in zip(colours(pair.records).items(), ("-", "--"), strict=True):
        mean = _binned_losses(pair.records[name]).mean(axis=1, skipna=False)
        axes.plot(mean, color=colour, linestyle=dashes, label=name)
    # A loss falls by so much that on a linear scale the late steps would be flat.
    if all(record.steps["loss"].min() > 0 for record in pair.all):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(_PlainNumbers())
        axes.yaxis.set_minor_formatter(_PlainNumbers(minor_thresholds=(2, 0.5)))
    axes.set(ylabel="training loss")
    axes.legend(frameon=False)


def _draw_gap(axes: Axes, pair: Arms, marker: str) -> pd.DataFrame:
    """Draws one pair's gap, and returns its mean by step in the form that `text_figures.curves` takes."""
    baseline, name = pair.records
    first = _binned_losses(pair.records[baseline])
    second = _binned_losses(pair.records[name])
    # The columns are seeds, so each seed is set against itself. The gap is a share of the baseline's mean.
    gaps = 100 * (second - first).div(first.mean(axis=1).abs(), axis=0)
    mean = gaps.mean(axis=1, skipna=False)
    colour = colours(pair.records)[name]
    axes.plot(mean, color=colour, marker=marker, markersize=4, label=f"{name} against {baseline}")
    axes.fill_between(gaps.index, gaps.min(axis=1), gaps.max(axis=1), color=colour, alpha=0.2, linewidth=0)
    return mean.rename("gap").reset_index().assign(arm=name)


def _binned_losses(records: list[Record]) -> pd.DataFrame:
    """Averages the loss over bins of steps, with a column for each seed, under each bin's last step."""
    losses = pd.DataFrame({record.run.seed: record.steps.set_index("step")["loss"] for record in records})
    losses = losses.where(np.isfinite(losses))
    bins = np.array_split(losses.index.to_numpy(), min(_MOST_BINS, len(losses)))
    means = {steps[-1]: losses.loc[steps].mean(skipna=False) for steps in bins}
    return pd.DataFrame(means).T.rename_axis("step")


def _all_losses_finite(records: list[Record]) -> bool:
    return all(np.isfinite(record.steps["loss"]).all() for record in records)


class _PlainNumbers(LogFormatter):
    """Labels the ticks that matplotlib would, as 0.05 and not as a power of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def overflows(
    is_lost: pd.DataFrame, largest: pd.Series, limit: float, limit_name: str, caption: str
) -> Chart:
    """Draws a row for each run with a cross at each NaN, and below it each step's `largest` against `limit`.

    `is_lost` says whether a step had a NaN. It has a row for each step and a column for each run, which is
    empty once that run has ended.
    """
    runs = {str(name): column.dropna().astype(bool) for name, column in is_lost.items()}
    counts = {name: f"NaN in {is_nan.sum()} of {len(is_nan)}" for name, is_nan in runs.items()}
    with canvas(panels=2, height=4.6) as (figure, (above, below)):
        for row, is_nan in enumerate(runs.values()):
            above.plot(is_nan.index[is_nan], [row] * is_nan.sum(), "X", color=_NAN_COLOUR, markersize=9)
            above.plot(is_nan.index[~is_nan], [row] * (~is_nan).sum(), ".", color=_FINITE_COLOUR)
        above.set_yticks(range(len(runs)), [f"{name}\n{count}" for name, count in counts.items()], fontsize=9)
        above.set(ylim=(len(runs) - 0.5, -0.5))

        below.plot(largest.index, largest, "o", color=_FINITE_COLOUR)
        below.axhline(limit, color="#222222", linestyle="--", label=f"{limit_name}, {limit:,.0f}")
        highest = {"xy": (largest.idxmax(), largest.max()), "xytext": (0, 6), "textcoords": "offset points"}
        below.annotate(rounded(largest.max(), 3), ha="center", fontsize=9, **highest)
        below.margins(y=0.2)
        below.set(xlabel="optimizer step", ylabel="largest value", ylim=(0, None))
        below.xaxis.set_major_locator(MaxNLocator(integer=True))
        below.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        figure.legend(loc="outside lower right", frameon=False)

    rows = []
    for name, is_nan in runs.items():
        marks = "".join("x" if had_nan else "." for had_nan in is_nan.iloc[:_MOST_STEPS_IN_TEXT])
        rows.append([name, marks, counts[name]])
    over = "".join("^" if value > limit else "." for value in largest.iloc[:_MOST_STEPS_IN_TEXT])
    rows.append([f"over {limit_name}", over, f"up to {rounded(largest.max(), 3)}"])
    return Chart(figure, caption, text_figures.table(["", "steps", ""], rows))


def attribution(found: Finding) -> Chart:
    """Draws the functions behind the largest rise in `attribute_time`. Grey ones are not DeepSpeed's."""
    if not isinstance(found, Attribution):
        raise BadInput("attribution takes what attribute_time gave.")
    if not found.rises:
        return nothing_to_draw("No function was found to do more, so there is none to draw.")
    rise = found.rises[0]
    blames = rise.blames[:_MOST_FUNCTIONS]
    labels = [f"+{amount_in_words(rise.quantity, blame.extra)}" for blame in blames]
    names = [f"{textwrap.fill(blame.function.name, 36)}\n{blame.function.file}".strip() for blame in blames]
    scale = 1e6 if rise.quantity in IN_BYTES else 1
    prefix = "mega" if rise.quantity in IN_BYTES else ""
    with canvas(height=1.1 + 0.5 * len(blames)) as (figure, axes):
        fills = ["#c4302b" if blame.function.file else "#9aa0a6" for blame in blames]
        drawn = axes.barh(names, [blame.extra / scale for blame in blames], color=fills)
        axes.bar_label(drawn, labels, padding=3)
        axes.set(xlabel=f"extra {prefix}{rise.quantity.value} in a step", ylim=(len(blames) - 0.4, -0.6))
        axes.tick_params(axis="y", labelsize=9)
        axes.locator_params(axis="x", nbins=4)
        axes.margins(x=0.3)
        axes.grid(axis="y", visible=False)
    caption = f"A step has {rise.amounts} on each rank. These functions are responsible for most of the rise."
    # Functions of two files can share a name, and the space that tells them apart here is not shown.
    extras = {blame.function.name + " " * row: blame.extra for row, blame in enumerate(blames)}
    return Chart(figure, caption, text_figures.bars(extras, labels))
