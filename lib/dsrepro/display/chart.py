"""A figure with its caption, and the colour of each arm."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.figure import Figure
from PIL import Image

_PALETTE = [
    *("#0173b2", "#de8f05", "#029e73", "#8e5bb5", "#c4302b", "#56b4e9", "#8c613c", "#e377c2"),
    *("#8f9a00", "#1b2a6b", "#6b0f2b", "#00565a", "#f2b27a", "#7fcf9f", "#b8a6e0", "#333333"),
]
_STYLE = {
    **sns.axes_style("whitegrid"),
    **sns.plotting_context("notebook"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 10,
    # Arm names are users' text, and a dollar sign must not start a formula.
    "text.parse_math": False,
}
_colours: dict[str, str] = {}


def colours(arms: Iterable[str]) -> dict[str, str]:
    """An arm keeps the colour that it was first drawn in."""
    return {arm: _colours.setdefault(arm, _PALETTE[len(_colours) % len(_PALETTE)]) for arm in arms}


def forget_colours() -> None:
    _colours.clear()


@dataclass(frozen=True)
class Chart:
    figure: Figure
    caption: str
    sketch: str = ""
    """The same in text, for a comment to which the picture has not been added."""
    is_empty: bool = False
    """There was nothing to draw, and the caption says why."""

    @cached_property
    def png(self) -> bytes:
        drawn = io.BytesIO()
        with mpl.rc_context(_STYLE):
            # Laying out can change the ticks, and wider ones would push an axis's label off the picture.
            self.figure.draw_without_rendering()
            self.figure.savefig(drawn, format="png", dpi=125, pil_kwargs={"compress_level": 0})
        # Reports are committed and attached, and with a palette they take under half the room.
        picture = Image.open(drawn).convert("RGB").quantize()
        stored = io.BytesIO()
        picture.save(stored, "PNG")
        return stored.getvalue()

    def _repr_html_(self) -> str:
        if self.is_empty:
            return f"<p>{escape(self.caption)}</p>"
        caption, data = escape(self.caption), base64.b64encode(self.png).decode()
        return (
            f'<figure><img alt="{caption}" style="max-width:min(100%,720px)" '
            f'src="data:image/png;base64,{data}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )


def nothing_to_draw(why: str) -> Chart:
    with canvas(height=0.9) as (figure, axes):
        axes.set_axis_off()
        axes.text(0.5, 0.5, why, ha="center", va="center", wrap=True)
    return Chart(figure, why, is_empty=True)


@contextmanager
def canvas(panels: int = 1, height: float = 3.6, share_x: bool = True) -> Iterator[tuple[Figure, Any]]:
    """Panels are stacked, never side by side, so that they stay legible on a phone."""
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(6.8, height), layout="constrained")
        yield figure, figure.subplots(panels, 1, sharex=share_x)
