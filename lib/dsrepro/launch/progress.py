"""One bar over the runs of a comparison."""

import os
import sys
from types import TracebackType

from tqdm.auto import tqdm

HEADLESS = "DSREPRO_HEADLESS"
"""In a kernel that makes a report, the notebook's name."""


class Progress:
    """A bar in JupyterLab or a terminal; a line for each finished run when a report is being made."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._as_lines = HEADLESS in os.environ
        in_view = "ipykernel" in sys.modules or sys.stderr.isatty()
        self._bar = tqdm(
            total=total,
            disable=self._as_lines or not in_view or not total,
            leave=False,
            bar_format="{desc} {bar} {n:.1f} of {total} runs, {elapsed}",
        )

    def show(self, labels: list[str], fraction_running: float) -> None:
        self._bar.n = min(self._total, self._done + fraction_running)
        self._bar.set_description_str("; ".join(labels)[:60])

    def finish(self, label: str) -> None:
        self._done += 1
        if self._as_lines:
            line = f"  {os.environ[HEADLESS]}, run {self._done} of {self._total}: {label}"
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.close()
