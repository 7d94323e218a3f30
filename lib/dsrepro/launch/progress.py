"""One bar over the runs of a comparison."""

import os
import sys
import time
from html import escape
from types import TracebackType

from tqdm import tqdm

HEADLESS = "DSREPRO_HEADLESS"
"""In a kernel that makes a report, the notebook's name."""


class _CellBar:
    """Plain HTML, which ends as nothing. A widget would be saved, and be broken when the notebook reopens."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total, self._started, self._shown = total, time.monotonic(), ""
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, done: float, label: str) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        if (words := f"{done:.1f} of {self._total} runs, {elapsed}: {label}") != self._shown:
            self._shown = words
            html = f'<progress max="{self._total}" value="{done}"></progress> {escape(words)}'
            self._handle.update({"text/html": html}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


class _TerminalBar:
    def __init__(self, total: int) -> None:
        self._bar = tqdm(
            total=total, leave=False, bar_format="{desc} {bar} {n:.1f} of {total} runs, {elapsed}"
        )

    def show(self, done: float, label: str) -> None:
        self._bar.n = done
        self._bar.set_description_str(label)

    def close(self) -> None:
        self._bar.close()


class Progress:
    """A bar in JupyterLab or a terminal; a line for each finished run when a report is being made."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._as_lines = HEADLESS in os.environ
        self._bar: _CellBar | _TerminalBar | None = None
        if total and not self._as_lines:
            if _is_in_kernel():
                self._bar = _CellBar(total)
            elif sys.stderr.isatty():
                self._bar = _TerminalBar(total)

    def show(self, labels: list[str], fraction_running: float) -> None:
        if self._bar:
            self._bar.show(min(self._total, self._done + fraction_running), "; ".join(labels)[:60])

    def finish(self, label: str) -> None:
        self._done += 1
        if self._as_lines:
            line = f"  {os.environ[HEADLESS]}, run {self._done} of {self._total}: {label}"
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar:
            self._bar.close()


def _is_in_kernel() -> bool:
    # Starting a kernel imports ipykernel without IPython.
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
