"""Figures drawn in text. A comment shows them as it is pasted, while a picture has to be uploaded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dsrepro.system.wording import rounded

BAR_WIDTH, CURVE_WIDTH, LONGEST_NAME = 16, 20, 36
_NOT_FINITE = "x"
_LEVELS = "▁▂▃▄▅▆▇█"


def bars(values: Mapping[str, float | None], labels: Sequence[str]) -> str:
    """Negative values go to the left of the axis."""
    drawn = [value if value and math.isfinite(value) else 0 for value in values.values()]
    least, most = min([0, *drawn]), max([0, *drawn])
    scale = BAR_WIDTH / ((most - least) or 1)
    left = round(-least * scale)
    shapes = [f"{'█' * round(-value * scale):>{left}}│{'█' * round(value * scale)}" for value in drawn]
    return _aligned(list(zip(values, shapes, labels, strict=True)))


def curves(frame: pd.DataFrame, x: str, y: str) -> str:
    """Each arm's course on one scale, with its first and last value."""
    values = frame[y].astype(float).where(lambda each: each.abs() < 1e15)
    least = values.min()
    spread = (values.max() - least) or 1
    rows = []
    for arm, own in values.groupby(frame["arm"].to_numpy(), sort=False):
        places = frame.loc[frame["arm"] == arm, x].to_numpy()
        course = own.groupby(places).agg(lambda each: each.mean(skipna=False))
        parts = np.array_split(course.to_numpy(), min(CURVE_WIDTH, len(course)))
        drawn = "".join(_level((part.mean() - least) / spread) for part in parts)
        ends = f"{rounded(course.iloc[0], 3)} to {rounded(course.iloc[-1], 3)}"
        lost = f", {_NOT_FINITE} is not finite" if _NOT_FINITE in drawn else ""
        rows.append((str(arm), drawn, ends + lost))
    return _aligned(rows)


def _level(share: float) -> str:
    return _NOT_FINITE if math.isnan(share) else _LEVELS[round(share * (len(_LEVELS) - 1))]


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return _aligned([columns, *rows])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(str(name).split())[:LONGEST_NAME], *rest] for name, *rest in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
