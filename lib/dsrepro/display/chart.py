"""What do all figures have in common?

Each is drawn on a `canvas`, takes its arms' colours from `colours`, and is returned as a `Chart`, which a
notebook shows and a report stores.
"""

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
_colour_by_arm: dict[str, str] = {}


def colours(arms: Iterable[str]) -> dict[str, str]:
    """Returns each arm's colour. An arm keeps the one that it was first drawn in, throughout a study."""
    chosen = {}
    for arm in arms:
        next_colour = _PALETTE[len(_colour_by_arm) % len(_PALETTE)]
        chosen[arm] = _colour_by_arm.setdefault(arm, next_colour)
    return chosen


def forget_colours() -> None:
    """Starts the palette again, as each new `Study` does."""
    _colour_by_arm.clear()


@dataclass(frozen=True)
class Chart:
    """A matplotlib figure with its caption. `Chart(figure, caption)` wraps one of your own for a report."""

    figure: Figure
    caption: str
    text_figure: str = ""
    """The same figure drawn in text, for a comment to which the picture has not been added."""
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

    @property
    def png_base64(self) -> str:
        return base64.b64encode(self.png).decode()

    def _repr_html_(self) -> str:
        if self.is_empty:
            return f"<p>{escape(self.caption)}</p>"
        caption = escape(self.caption)
        return (
            f'<figure><img alt="{caption}" style="max-width:min(100%,720px)" '
            f'src="data:image/png;base64,{self.png_base64}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )


def nothing_to_draw(why: str) -> Chart:
    """Returns an empty chart, which shows only the sentence that says why."""
    with canvas(height=0.9) as (figure, axes):
        axes.set_axis_off()
        axes.text(0.5, 0.5, why, ha="center", va="center", wrap=True)
    return Chart(figure, why, is_empty=True)


@contextmanager
def canvas(panels: int = 1, height: float = 3.6, share_x: bool = True) -> Iterator[tuple[Figure, Any]]:
    """Gives a figure in our style and its axes, which are an array if there are several panels.

    Panels are stacked, never side by side, so that they stay legible on a phone. `height` is in inches.
    """
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(6.8, height), layout="constrained")
        yield figure, figure.subplots(panels, 1, sharex=share_x)
