"""Draws figures in text. A comment shows them as it is pasted, while a picture has to be uploaded.

Each function returns aligned rows, of a name, a shape and some numbers:

    DDP     │████████          1.00        DDP     █▆▄▃▂▂▁▁  2.31 to 0.412
    ZeRO-3  │████████████████  2.00        ZeRO-2  █▇▆▅xxxx  2.31 to nan, x is not finite
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dsrepro.system.wording import rounded

# These are in characters.
_BAR_WIDTH = 16
_CURVE_WIDTH = 20
_LONGEST_NAME = 36
_NOT_FINITE = "x"
_LEVELS = "▁▂▃▄▅▆▇█"


def bars(values: Mapping[str, float | None], labels: Sequence[str]) -> str:
    """Draws a bar for each name, with its label after it. Negative values go to the left of the axis."""
    lengths = bar_lengths(values)
    least = min([0, *lengths])
    most = max([0, *lengths])
    scale = _BAR_WIDTH / ((most - least) or 1)
    left_width = round(-least * scale)
    shapes = []
    for length in lengths:
        # A string times a negative number is empty, so only one side has a bar.
        left = "█" * round(-length * scale)
        right = "█" * round(length * scale)
        shapes.append(f"{left:>{left_width}}│{right}")
    return _aligned(list(zip(values, shapes, labels, strict=True)))


def bar_lengths(values: Mapping[str, float | None]) -> list[float]:
    """Returns the values, with zero for any that is missing or not finite."""
    return [value if value and math.isfinite(value) else 0 for value in values.values()]


def curves(frame: pd.DataFrame, x: str, y: str) -> str:
    """Draws `y` by `x` for each value of the column `arm`, on one scale, with its first and last value."""
    values = frame[y].astype(float).where(lambda column: column.abs() < 1e15)
    least = values.min()
    spread = (values.max() - least) or 1
    rows = []
    for arm, arm_values in values.groupby(frame["arm"].to_numpy(), sort=False):
        positions = frame.loc[frame["arm"] == arm, x].to_numpy()
        means = arm_values.groupby(positions).agg(lambda repeats: repeats.mean(skipna=False))
        bins = np.array_split(means.to_numpy(), min(_CURVE_WIDTH, len(means)))
        shape = "".join(_level((points.mean() - least) / spread) for points in bins)
        ends = f"{rounded(means.iloc[0], 3)} to {rounded(means.iloc[-1], 3)}"
        legend = f", {_NOT_FINITE} is not finite" if _NOT_FINITE in shape else ""
        rows.append((str(arm), shape, ends + legend))
    return _aligned(rows)


def _level(share: float) -> str:
    return _NOT_FINITE if math.isnan(share) else _LEVELS[round(share * (len(_LEVELS) - 1))]


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lines up the rows under their headings."""
    return _aligned([columns, *rows])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """Pads the columns to one width each. The first holds names, which are put on one line and cut short."""
    cells = []
    for name, *rest in rows:
        one_line = " ".join(str(name).split())
        cells.append([one_line[:_LONGEST_NAME], *rest])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
