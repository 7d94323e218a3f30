"""The figure that sets each step's NaN beside the size of its values."""

import pandas as pd
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from dsrepro.display import sketch
from dsrepro.display.chart import Chart, canvas
from dsrepro.system.wording import rounded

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
    return Chart(figure, caption, sketch.table(["", "steps", ""], rows))
