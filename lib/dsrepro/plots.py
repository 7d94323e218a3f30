"""Draws the figures of a report. Notebooks know this module as `dsrepro.plots`.

Each function returns a `Chart`, which a cell shows and `Study.conclude(figure=...)` takes. Where there is
nothing to draw, as when no run finished, the chart says why.

    From what `train` or `time_steps` gave   loss, accuracy, timing, memory, loss_gaps
    From a finding                           divergence, races, parting, attribution, intervals, on_card
    From a notebook's own numbers            lines, gaps, bars, phases, grid, setups, overflows

A curve breaks at a value that is not finite, and a cross marks it. An arm keeps one colour throughout a
study.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from dsrepro.analysis.statistics import WARM_UP, Noise, Timing, loss_gap
from dsrepro.analysis.watching.comparison import Comparison
from dsrepro.contract.arithmetic import AGREES_UP_TO, DIFFERS_FROM
from dsrepro.contract.probes import Race
from dsrepro.display import text_figures
from dsrepro.display.cause_plots import attribution, loss_gaps, overflows
from dsrepro.display.chart import Chart, canvas, colours, nothing_to_draw
from dsrepro.display.memory_plots import memory, on_card
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import point_estimate, rounded
from dsrepro.values.finding import Finding
from dsrepro.values.record import PHASES, Arms

__all__ = [
    "Chart",
    "accuracy",
    "attribution",
    "bars",
    "divergence",
    "gaps",
    "grid",
    "intervals",
    "lines",
    "loss",
    "loss_gaps",
    "memory",
    "on_card",
    "overflows",
    "parting",
    "phases",
    "setups",
    "timing",
]

HOLLOW = "These runs only predict memory, so they have no losses, scores or times."

_NOISE_STYLE: dict[str, Any] = {"color": "#9aa0a6", "alpha": 0.35, "linewidth": 0, "label": "rounding noise"}
_VERDICT_FILLS = {
    "agrees": "#d3ebdc",
    "differs": "#f5b9ae",
    "crashed": "#d9b8e6",
    "inconclusive": "#fbe7b0",
    "fits": "#d3ebdc",
    "may_fit": "#fbe7b0",
    "does_not_fit": "#f5b9ae",
    "predicted": "#d5e4f5",
}
_OTHER_FILL = "#e4e4e4"
# The keys are the values of `Finding.departs`.
_DEPARTURE_COLOURS = {True: "#c4302b", False: "#1a7f55", None: "#7d8791"}
_MOST_TENSORS = 30
_X_LABELS = {"epoch": "epoch", "step": "optimizer step"}
# An error is green while it agrees, yellow until it differs, and ever redder from there.
_UNIT_EDGES = (0, AGREES_UP_TO, DIFFERS_FROM, 1e2, 1e4, 1e6, 1e31)
_UNIT_FILLS = ("#d3ebdc", "#fbe7b0", "#f5b9ae", "#e8836f", "#c4432b", "#7a1a0c")
_PHASE_FILLS = ("#c3ccd5", "#8a99a8", "#e2a23b", "#33424f")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (3, 1.2, 1, 1.2)), (0, (7, 2)))
_MARKERS = "os^Dv"
_NUMBERS = FuncFormatter(lambda value, position: f"{value:g}")


def loss(arms: Arms, noise: Noise | None = None) -> Chart:
    """Draws each arm's training loss for the first seed.

    With `noise`, from `measure_noise`, a second panel has each arm's gap to the first arm, over the gap that
    rounding alone makes.
    """
    arms = arms.computed
    if not arms.records:
        return nothing_to_draw(HOLLOW)
    first_seed = Arms({arm: records[:1] for arm, records in arms.records.items()})
    if not any(record.finished for record in first_seed.all):
        return nothing_to_draw("No run finished, so there is no loss to draw.")
    # The band of noise is by step, and the two panels share their x axis.
    x = "step" if noise else _x_column(first_seed)
    caption = "Training loss for the first seed, as the mean over ranks."
    drawing = canvas(panels=2, height=5.6) if noise else canvas(height=4)
    with drawing as (figure, axes):
        top = axes[0] if noise else axes
        _draw_lines(top, first_seed.steps, x, "loss", _X_LABELS[x], "training loss")
        if noise:
            caption += _draw_noise(top, axes[1], first_seed, noise)
        caption += _mark_non_finite(top, first_seed, x)
        _add_legend(figure)
    return Chart(figure, caption, text_figures.curves(first_seed.steps, x, "loss"))


def _x_column(arms: Arms) -> str:
    return "epoch" if all(record.run.epochs for record in arms.all) else "step"


def gaps(distances: Mapping[str, pd.Series], band: pd.Series, label: str, caption: str) -> Chart:
    """Draws each named distance by step on logarithmic axes, over a `band` of noise."""
    with canvas(height=4) as (figure, axes):
        _draw_gaps(axes, distances, band, label)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(_NUMBERS)
        _add_legend(figure)
    return Chart(figure, caption)


def accuracy(arms: Arms, name: str = "accuracy") -> Chart:
    """Draws each arm's score through training, or as bars if it was scored once. `name` is the score's."""
    arms = arms.computed
    if not arms.records:
        return nothing_to_draw(HOLLOW)
    split = arms.all[0].scored_split
    scores = arms.evaluations.dropna(subset="accuracy")
    scores = scores[scores["split"] == split]
    if scores.empty and arms.all[0].is_watched:
        return nothing_to_draw(f"No {name} was recorded: that takes a loss that ends in a cross-entropy.")
    if scores.empty:
        return nothing_to_draw(f"No run measured {name}: that takes evaluation data and a way to score it.")
    scores = scores.assign(accuracy=100 * scores["accuracy"])

    is_scored_once = (scores.groupby("arm")["step"].nunique() == 1).all()
    if is_scored_once:
        last = scores.groupby("arm", sort=False)["accuracy"].mean().to_dict()
        caption = f"The {name} on the {split} split at the end, as the mean over seeds."
        return bars(last, f"{name} (%)", caption)
    x = _x_column(arms)
    caption = f"The {name} on the {split} split. Lines are means over seeds, and shading is their range."
    with canvas(height=4) as (figure, axes):
        _draw_lines(axes, scores, x, "accuracy", _X_LABELS[x], f"{name} (%)")
        caption += _mark_non_finite(axes, arms, x)
        _add_legend(figure)
    return Chart(figure, caption, text_figures.curves(scores, x, "accuracy"))


def lines(frame: pd.DataFrame, x: str, y: str, xlabel: str, ylabel: str, caption: str) -> Chart:
    """Draws column `y` by `x` for each value of the column `arm`, and shades the range of repeated rows."""
    with canvas(height=4) as (figure, axes):
        _draw_lines(axes, frame, x, y, xlabel, ylabel)
        _add_legend(figure)
    return Chart(figure, caption, text_figures.curves(frame, x, y))


def parting(found: Finding) -> Chart:
    """Draws both runs of a `compare`, in the quantity that shows best where they part."""
    if not isinstance(found, Comparison) or len(found.records) < 2:
        raise BadInput("parting takes what compare gave for two recordings.")
    name, curves = found.curves()
    return lines(curves, "step", name, "optimizer step", name, f"The {name} of both runs.")


def timing(measured: Timing | Arms) -> Chart:
    """Draws each arm's median time in each phase of a step, from what `time_steps` or `train` gave."""
    if isinstance(measured, Timing):
        steps = measured.steps
        how = "The set-ups took turns, with nothing else running."
    elif not measured.computed.records:
        return nothing_to_draw(HOLLOW)
    else:
        steps = measured.computed.steps.query(f"step > {WARM_UP}")
        how = "These runs shared the machine, so this shows where time goes and decides nothing."
    times = steps.melt(id_vars="arm", value_vars=PHASES, var_name="phase", value_name="ms")
    times["phase"] = times["phase"].str.removesuffix("_ms")
    if times.empty:
        return nothing_to_draw(f"No run went past its first {WARM_UP} steps, which are too uneven to time.")
    with canvas(height=1.4 + 0.5 * times["arm"].nunique()) as (figure, axes):
        style = {"estimator": "median", "errorbar": ("pi", 50), "saturation": 1, "err_kws": {"linewidth": 1}}
        palette = list(_PHASE_FILLS[-len(PHASES) :])
        sns.barplot(times, x="ms", y="arm", hue="phase", palette=palette, ax=axes, **style)
        axes.set(xlabel="time per step (ms)", ylabel="")
        _add_legend(figure)
    return Chart(
        figure, f"Median time in each phase, with its quartiles. Backward includes reducing gradients. {how}"
    )


def phases(
    times: pd.DataFrame,
    caption: str,
    label: str = "time per step (ms)",
    ends: Mapping[str, str] | None = None,
) -> Chart:
    """Draws a stacked bar for each row of `times`, whose columns are the phases of a step.

    Each bar ends in its total, or in the words that `ends` has for its row.
    """
    totals = times.sum(axis=1)
    written = [ends[name] if ends else rounded(total, 3) for name, total in totals.items()]
    with canvas(height=1.5 + 0.4 * len(times)) as (figure, axes):
        starts = times.fillna(0).cumsum(axis=1) - times.fillna(0)
        for phase, colour in zip(times, cycle(_PHASE_FILLS), strict=False):
            axes.barh(
                list(times.index), times[phase].fillna(0), left=starts[phase], color=colour, label=phase
            )
        axes.bar_label(axes.containers[-1], written, padding=3, fontsize=9)
        axes.set(xlabel=label, xlim=(0, (1.6 if ends else 1.1) * totals.max()), ylim=(len(times) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        _add_legend(figure)
    return Chart(figure, caption, text_figures.bars(totals.to_dict(), written))


def intervals(
    findings: Mapping[str, Finding], label: str, caption: str, reported: float | None = None
) -> Chart:
    """Draws each finding's interval in the colour of its verdict, beside what the thread `reported`."""
    with canvas(height=1.3 + 0.42 * len(findings)) as (figure, axes):
        axes.axvline(0, color="#444444", linewidth=1)
        if reported is not None:
            axes.axvline(reported, color="#222222", linestyle="--", label=f"reported: {rounded(reported, 3)}")
        for row, finding in enumerate(findings.values()):
            colour = _DEPARTURE_COLOURS[finding.departs]
            if finding.interval:
                low, middle, high = finding.interval
                axes.plot((low, high), [row, row], color=colour, linewidth=2.5)
                axes.plot(middle, row, "o", color=colour, markersize=8)
                backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
                axes.text(middle, row - 0.22, _estimate_label(finding), ha="center", fontsize=9, bbox=backing)
            else:
                axes.text(0, row, f" {finding.verdict.replace('_', ' ')}", va="center")
        axes.set_yticks(range(len(findings)), list(findings))
        axes.set(xlabel=label, ylim=(len(findings) - 0.5, -0.7))
        axes.margins(x=0.12)
        _add_legend(figure)
    return Chart(figure, caption, _intervals_in_text(findings, reported))


def _intervals_in_text(findings: Mapping[str, Finding], reported: float | None) -> str:
    values: dict[str, float | None] = {}
    labels = {}
    if reported is not None:
        values["reported"] = reported
        labels["reported"] = rounded(reported, 3)
    for name, finding in findings.items():
        # Bars are scaled to the longest, so one for a gap that was ruled out could look like a finding.
        if finding.verdict == "agrees":
            values[name] = 0.0
        else:
            values[name] = finding.interval[1] if finding.interval else None
        labels[name] = _estimate_label(finding)
    return text_figures.bars(values, list(labels.values()))


def _estimate_label(finding: Finding) -> str:
    """Returns the estimate as the finding itself words it, so that a figure and a sentence round alike."""
    if not finding.interval:
        return "(unsettled)" if finding.departs is None else ""
    middle = finding.point_estimate or point_estimate(finding.interval)
    return f"{middle} (unsettled)" if finding.departs is None else middle


def bars(values: Mapping[str, float | None], label: str, caption: str) -> Chart:
    """Draws a bar for each name, such as a count for each release. A value of None keeps its row."""
    labels = ["no answer" if value is None else rounded(value, 3) for value in values.values()]
    with canvas(height=1.1 + 0.26 * len(values)) as (figure, axes):
        drawn = axes.barh(list(values), text_figures.bar_lengths(values), color="#5b6b7a")
        axes.bar_label(drawn, labels, padding=3)
        axes.set(xlabel=label, ylim=(len(values) - 0.4, -0.6))
        axes.margins(x=0.12)
        axes.grid(axis="y", visible=False)
    return Chart(figure, caption, text_figures.bars(values, labels))


def grid(
    verdicts: pd.DataFrame, caption: str, labels: pd.DataFrame | None = None, show_verdicts: bool = True
) -> Chart:
    """Draws a table of verdicts as coloured cells.

    Each cell shows its verdict, and under that its text from `labels`. With `show_verdicts=False` it shows
    only that text.
    """
    first_lines = verdicts if show_verdicts or labels is None else labels
    second_lines = labels if show_verdicts else None
    row_height = 0.3 if second_lines is None else 0.42
    with canvas(height=0.9 + row_height * len(verdicts)) as (figure, axes):
        for (row, column), verdict in np.ndenumerate(verdicts.to_numpy()):
            if not isinstance(verdict, str):
                continue  # pandas has NaN in a cell with no verdict.
            fill = _VERDICT_FILLS.get(verdict, _OTHER_FILL)
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=fill, linewidth=2))
            text = first_lines.iat[row, column].replace("_", " ")
            if second_lines is not None:
                text += f"\n{second_lines.iat[row, column]}"
            axes.text(column, row, text.strip(), ha="center", va="center", fontsize=8.5)
        axes.set_xticks(range(verdicts.shape[1]), map(_heading, verdicts.columns), fontsize=9)
        axes.set_yticks(range(len(verdicts)), map(_heading, verdicts.index), fontsize=9)
        axes.set(xlim=(-0.5, verdicts.shape[1] - 0.5), ylim=(len(verdicts) - 0.5, -0.5))
        _style_as_table(axes)

    rows = []
    for name, values in first_lines.iterrows():
        cells = [value.replace("_", " ") if isinstance(value, str) else "" for value in values]
        rows.append([_heading(name), *cells])
    return Chart(figure, caption, text_figures.table(["", *map(_heading, verdicts.columns)], rows))


def divergence(finding: Finding) -> Chart:
    """Draws each tensor's error in each step, in units of rounding, for a `check` that differs."""
    if not finding.divergence:
        raise BadInput(
            f"Only a check that differs has a divergence to draw, and this one is {finding.verdict}."
        )
    units = finding.divergence.shown(_MOST_TENSORS)
    with canvas(height=max(2.3, 1.3 + 0.2 * len(units))) as (figure, axes):
        shades = ListedColormap(_UNIT_FILLS)
        drawn = axes.imshow(
            units.clip(upper=1e30), cmap=shades, norm=BoundaryNorm(_UNIT_EDGES, shades.N), aspect="auto"
        )
        scale = figure.colorbar(drawn, ax=axes, label="units of rounding", ticks=_UNIT_EDGES[:-1], aspect=14)
        scale.set_ticklabels([f"{edge:,.0f}" for edge in _UNIT_EDGES[:-1]], fontsize=9)
        axes.set_yticks(range(len(units)), [name[-36:] for name in units.index], fontsize=8.5)
        steps_per_tick = math.ceil(units.shape[1] / 12)
        axes.set_xticks(range(0, units.shape[1], steps_per_tick), units.columns[::steps_per_tick])
        axes.set(xlabel="optimizer step")
        axes.grid(visible=False)
    left_out = len(finding.divergence.shown(10**9)) - len(units)
    caption = f"Each tensor's largest error in each step. Up to {AGREES_UP_TO} units is rounding."
    if left_out:
        caption += f" {left_out} rows with smaller errors are left out."
    return Chart(figure, caption)


def races(found: Sequence[Race]) -> Chart:
    """Draws the first of a finding's `races`, with a lane for each of its two streams."""
    race = found[0]
    with canvas(height=2.6) as (figure, axes):
        for lane, use in enumerate((race.first, race.second)):
            axes.barh(lane, 0.7, left=0.3 * lane, height=0.6, color=_VERDICT_FILLS["differs"])
            is_second = lane == 1
            what = "its freed memory" if is_second and race.was_freed else race.buffer
            words = f"{'writes' if use.writes else 'reads'} {what}\n{use.place}, {use.function}"
            axes.text(0.35 + 0.3 * lane, lane, words, ha="center", va="center", fontsize=8.5)
        axes.axvspan(0.3, 0.7, color="#000000", alpha=0.06)
        axes.set_yticks([0, 1], [race.first.stream, race.second.stream])
        axes.set(xticks=[0.5], xticklabels=["no wait keeps these apart"], ylim=(1.5, -0.5))
        axes.grid(visible=False)
    rows = [[use.stream, f"{use.place} ({use.function})"] for use in (race.first, race.second)]
    caption = "Two uses of one buffer that a GPU may run at the same time. The lengths are not measured."
    return Chart(figure, caption, text_figures.table(["stream", "use"], rows))


def setups(table: pd.DataFrame, verdicts: Sequence[str], caption: str) -> Chart:
    """Draws `table` with a row for each set-up, in the colour of that set-up's entry in `verdicts`."""
    cells = table.astype(str)
    widths = np.array([max(len(name), cells[name].str.len().max()) + 2.0 for name in cells])
    centres = widths.cumsum() - widths / 2
    with canvas(height=0.5 + 0.17 * len(cells)) as (figure, axes):
        for row, (verdict, values) in enumerate(zip(verdicts, cells.to_numpy(), strict=True)):
            fill = _VERDICT_FILLS.get(verdict, _OTHER_FILL)
            axes.add_patch(Rectangle((0, row - 0.5), widths.sum(), 1, facecolor=fill, linewidth=0.8))
            for centre, value in zip(centres, values, strict=True):
                axes.text(centre, row, value, ha="center", va="center", fontsize=7)
        axes.set_xticks(centres, cells.columns, fontsize=7, fontweight="bold")
        axes.set(xlim=(0, widths.sum()), ylim=(len(cells) - 0.5, -0.5), yticks=[])
        _style_as_table(axes)
    return Chart(figure, caption)


def _style_as_table(axes: Axes) -> None:
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)


def _heading(label: Any) -> str:
    """Returns a row's or a column's name. With a MultiIndex, pandas gives that as a tuple."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def needs(table: pd.DataFrame) -> Chart:
    """Draws how much of each need this machine meets, for `Study.needs`."""
    shares = (100 * table["here"] / table["needed"]).clip(upper=100).round()
    caption = "How much of each need this machine meets."
    return bars(dict(zip(table["what"], shares, strict=True)), "share of what is needed (%)", caption)


def outcomes(arms: Arms) -> Chart:
    """Draws how many runs of each arm finished, for `Study.require`."""
    finished = {arm: sum(record.finished for record in records) for arm, records in arms.records.items()}
    with canvas(height=1.2 + 0.35 * len(finished)) as (figure, axes):
        axes.barh(list(finished), list(finished.values()), color=list(colours(finished).values()))
        axes.set(xlabel="runs that finished", xlim=(0, max(map(len, arms.records.values()))))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.invert_yaxis()
    in_text = text_figures.bars(finished, list(map(str, finished.values())))
    return Chart(figure, "How many runs of each set-up finished.", in_text)


def _draw_lines(axes: Axes, frame: pd.DataFrame, x: str, y: str, xlabel: str, ylabel: str) -> None:
    """Draws each arm's mean of `y` by `x`.

    A line breaks where a value is not finite, since one drawn across would say that all was well.
    """
    frame = frame.assign(**{y: _drawable(frame[y])})
    has_few_points = frame[x].nunique() <= 12
    # Arms often coincide, and paper may have no colour, so each also has its own dashes and marker.
    styles = zip(colours(frame["arm"].unique()).items(), cycle(_DASHES), cycle(_MARKERS))
    broken_lines = 0
    for (arm, colour), dashes, marker in styles:
        values = frame[frame["arm"] == arm].groupby(x)[y]
        # `count` leaves out NaN, so a point has a mean only if every seed is finite there.
        mean = values.mean().where(values.count() == values.size())
        # A point with no neighbour makes no line, and is seen only if it has a marker.
        is_alone = mean.shift(1).isna() & mean.shift(-1).isna()
        axes.plot(
            mean.index,
            mean.to_numpy(),
            color=colour,
            linestyle=dashes,
            linewidth=1.8 if has_few_points else 1.3,
            marker=marker if has_few_points or (is_alone & mean.notna()).any() else "",
            markevery=None if has_few_points else is_alone.tolist(),
            markersize=5,
            label=str(arm),
        )
        if values.size().max() > 1:
            axes.fill_between(mean.index, values.min(), values.max(), color=colour, alpha=0.12, linewidth=0)
        not_finite = mean.index[mean.isna()]
        if len(not_finite):
            _draw_crosses(axes, not_finite, row=broken_lines, colour=colour)
            broken_lines += 1
    if broken_lines:
        axes.plot([], [], "x", color="#222222", label="no finite value")  # This is only for the legend.
    if has_few_points:
        axes.set_xticks(sorted(frame[x].unique()))
    axes.set(xlabel=xlabel, ylabel=ylabel)


def _draw_crosses(axes: Axes, places: pd.Index, row: int, colour: str) -> None:
    """Draws crosses in a row along the top, where they cannot be read as a value."""
    heights = [0.97 - 0.05 * row] * len(places)
    axes.plot(places, heights, "x", color=colour, markeredgewidth=1.8, transform=axes.get_xaxis_transform())
    axes.set_ymargin(0.12 + 0.07 * row)


def _draw_gaps(axes: Axes, distances: Mapping[str, pd.Series], band: pd.Series, label: str) -> None:
    axes.fill_between(band.index, 0, _drawable(band), **_NOISE_STYLE)
    for (arm, colour), dashes in zip(colours(distances).items(), cycle(_DASHES)):
        sns.lineplot(
            x=distances[arm].index,
            y=_drawable(distances[arm]),
            color=colour,
            linestyle=dashes,
            label=arm,
            linewidth=1.3,
            ax=axes,
        )
    # The scale is linear near zero, so that a gap of exactly nothing can be drawn.
    axes.set_yscale("symlog", linthresh=1e-8, linscale=0.5)
    axes.yaxis.set_major_formatter(FuncFormatter(_gap_tick))
    axes.set(xlabel="optimizer step", ylabel=label)
    axes.set_ylim(bottom=-2e-9)


def _gap_tick(value: float, position: int) -> str:
    """Labels a small gap as 1e-6, and any other as a plain number."""
    if 0 < value < 0.01:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:g}"


def _drawable(values: pd.Series) -> pd.Series:
    """Turns huge values into NaN, as matplotlib cannot put ticks on an axis that nears the largest floats."""
    return values.astype(float).where(lambda floats: floats.abs() < 1e100)


def _mark_non_finite(axes: Axes, arms: Arms, x: str) -> str:
    """Draws where each arm stops being finite, and returns a sentence for the caption."""
    marked = []
    for arm, colour in colours(arms.records).items():
        firsts = [(record.non_finite.step, record) for record in arms.records[arm] if record.non_finite]
        if not firsts:
            continue
        step, record = min(firsts, key=itemgetter(0))
        steps_per_unit = record.settings["steps per epoch"] if x == "epoch" else 1
        axes.axvline(step / steps_per_unit, color=colour, linestyle=":", linewidth=1.5)
        marked.append(f"{arm} at step {step}")
    return f" Dotted lines mark the first NaN or infinity: {', '.join(marked)}." if marked else ""


def _draw_noise(top: Axes, bottom: Axes, arms: Arms, noise: Noise) -> str:
    """Draws the band of noise around the loss and under the gaps, and returns sentences for the caption."""
    band = noise.band()
    if not len(band):
        return ""
    baseline, *others = arms.records
    centre = noise.reference.steps.set_index("step")["loss"].reindex(band.index)
    top.fill_between(band.index, centre - band, centre + band, **_NOISE_STYLE)
    distances = {arm: loss_gap(arms[arm], arms[baseline]) for arm in others}
    _draw_gaps(bottom, distances, band, "gap in loss")
    reruns = f"{len(noise.reruns)} reruns of plain PyTorch"
    return (
        f" Below, each set-up's distance from {baseline}. "
        f"Grey is the largest gap so far among {reruns} that differ only in rounding."
    )


def _add_legend(figure: Figure) -> None:
    """Puts one legend above all the panels, where it hides no data."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
        # seaborn gives the axes a legend of their own.
        legend = axes.get_legend()
        if legend:
            legend.remove()
    if entries:
        # A row has room for about 75 letters, and an entry's handle takes about 6.
        longest_label = max(map(len, entries))
        columns = max(1, 75 // (longest_label + 6))
        figure.legend(
            entries.values(), list(entries), loc="outside upper center", ncols=columns, frameon=False
        )
