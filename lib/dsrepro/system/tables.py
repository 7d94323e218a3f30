"""Tables as HTML, for notebooks and reports.

Every value goes through `cell`, so that numbers are rounded alike in every table. pandas escapes the text, so
nothing that a reporter pasted can become markup.
"""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd


def cell(value: Any) -> str:
    """A value as text. A missing one is empty, and most floats have four significant digits."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    return str(value)


def table_html(frame: pd.DataFrame) -> str:
    cells = frame.astype(object).map(cell)
    return f'<div class="table">{cells.to_html(index=False, border=0)}</div>'


def pairs_html(pairs: Mapping[str, Any]) -> str:
    """A table with one row for each name and its value."""
    values = [cell(value) for value in pairs.values()]
    return table_html(pd.DataFrame({"field": list(pairs), "value": values}))
