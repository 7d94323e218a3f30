"""Says where one rank's memory went.

The memory probe counts the bytes in live tensors, and hands over a `StepMemory` for each training step (see
`contract/memory.py`). `Memory` turns those into what a user asks: each phase's peak, the kinds of tensor and
the lines of source that make it up, and what piles up from step to step. `Record.memory` gives one.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from dsrepro.contract.memory import (
    FEWEST_RISES,
    KINDS,
    PHASES,
    Allocated,
    Gathered,
    Holder,
    LeftOver,
    Outlook,
    Peak,
    Side,
    StepMemory,
)
from dsrepro.system.tables import table_html
from dsrepro.system.wording import in_bytes
from dsrepro.values.place import Place

_LINE_COLUMNS = ["file", "line", "function", "kind", "bytes"]
_SIZES = ["device_peak", "host_peak", "device_end", "host_end"]
_COUNTERS = ["allocated", "most_allocated", "most_reserved"]
# What ZeRO-3's limits allow it to gather is an estimate, so only this many times as much counts as too much.
_WELL_BEYOND = 1.5
_IN_A_GRAPH = "autograd's graph, as when a loss or an output is kept without detach()"


@dataclass(frozen=True)
class Growth:
    """Tensors from one line that pile up."""

    place: Place
    side: Side
    bytes_per_step: float
    holder: str | None = None
    """This says what keeps them alive, if that was found."""

    def __str__(self) -> str:
        sentence = f"{self.side} memory grows by {in_bytes(self.bytes_per_step)} a step, made at {self.place}"
        return f"{sentence} and held by {self.holder}" if self.holder else sentence


@dataclass(frozen=True, eq=False)
class Memory:
    """The bytes in one rank's live tensors, by step and phase. A phase lasts until the next one begins."""

    step_records: list[StepMemory]
    """One entry for each training step, with start-up in the first."""

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each phase of each step. The counters are CUDA's own."""
        spans = [span for step in self.step_records for span in step["spans"]]
        rows = pd.DataFrame([{**span, **(span["counters"] or {})} for span in spans])
        # A run on the CPU has no counters.
        columns = [name for name in [*_SIZES, *_COUNTERS] if name in rows]
        return rows.groupby(["step", "phase"], sort=False).agg(_aggregations(columns)).reset_index()

    @cached_property
    def phases(self) -> pd.DataFrame:
        """Each phase's peak over all steps, and what it left in its last."""
        table = self.steps.groupby("phase").agg(_aggregations(_SIZES))
        return table.reindex([phase for phase in PHASES if phase in table.index])

    @property
    def device_peak(self) -> int:
        return int(self.phases["device_peak"].max())

    @property
    def host_peak(self) -> int:
        return int(self.phases["host_peak"].max())

    def peak_phase(self, side: Side = "device") -> str:
        return str(self.phases[f"{side}_peak"].idxmax())

    def kinds(self, phase: str | None = None, side: Side = "device") -> dict[str, int]:
        """Returns the bytes in each kind of tensor at the peak of a phase, or of the whole run."""
        peak = self._peak(phase, side)
        sizes = peak["kinds"] if peak else {}
        return {kind: sizes.get(kind, 0) for kind in KINDS}

    def lines(self, phase: str | None = None, side: Side = "device") -> pd.DataFrame:
        """Returns the lines that made the most of what is live at that same peak."""
        peak = self._peak(phase, side)
        return pd.DataFrame(peak["lines"] if peak else [], columns=_LINE_COLUMNS)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """Device bytes by kind, and host bytes, through start-up and the first steps."""
        moments = [moment for step in self.step_records for moment in step["timeline"]]
        rows = [[moment["step"], moment["phase"], *moment["device"], moment["host"]] for moment in moments]
        return pd.DataFrame(rows, columns=["step", "phase", *KINDS, "host"])

    @cached_property
    def growth(self) -> list[Growth]:
        """Lines whose tensors never became fewer from one step to the next, and were still rising late."""
        holders = {}
        for step in self.step_records:
            for holder in step.get("holders", []):
                holders[place_of(holder)] = holder["name"] or _IN_A_GRAPH

        rising = []
        for (place, side), changes in self._changes_by_line().items():
            if _keeps_rising(changes):
                rising.append(Growth(place, side, sum(changes) / len(changes), holders.get(place)))
        return sorted(rising, key=lambda growth: -growth.bytes_per_step)

    @cached_property
    def over_gathered(self) -> list[Gathered]:
        """The most that was gathered by hand, and by DeepSpeed, if ZeRO-3's limits do not explain it."""
        readings = [gathered for step in self.step_records for gathered in step.get("gathered", [])]
        largest: dict[bool, Gathered] = {}
        for gathered in sorted(readings, key=lambda gathered: -gathered["bytes"]):
            if gathered["bytes"] > _WELL_BEYOND * gathered["explained_bytes"]:
                largest.setdefault(gathered["is_by_hand"], gathered)
        return list(largest.values())

    @property
    def left_over(self) -> LeftOver | None:
        """The optimizers of deleted engines that still hold memory at the end, if there are any."""
        return self.step_records[-1].get("left_over") if self.step_records else None

    @property
    def counters(self) -> dict[str, int] | None:
        """On CUDA, the peaks of what torch itself counted as allocated and as reserved."""
        if "most_allocated" not in self.steps:
            return None
        return {name: int(self.steps[f"most_{name}"].max()) for name in ("allocated", "reserved")}

    @property
    def outlook(self) -> Outlook | None:
        """For a hollow run, what it can tell of a GPU beyond its own tensors."""
        return self.step_records[-1].get("outlook") if self.step_records else None

    @property
    def reserved(self) -> int | None:
        """For a hollow run, the most that torch's caching allocator would hold for these tensors."""
        return self.outlook["reserved"] if self.outlook else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "device_peak": self.device_peak,
            "host_peak": self.host_peak,
            "phases": {phase: int(size) for phase, size in self.phases["device_peak"].items()},
            "kinds": self.kinds(),
            "host_phases": {phase: int(size) for phase, size in self.phases["host_peak"].items()},
            "host_kinds": self.kinds(side="host"),
            "where": self.lines().to_dict("records"),
            "growth": [
                growth.place.to_dict()
                | {"side": growth.side, "bytes_per_step": growth.bytes_per_step, "holder": growth.holder}
                for growth in self.growth
            ],
            "over_gathered": self.over_gathered,
            "counters": self.counters,
        }

    def table(self) -> pd.DataFrame:
        """Returns each phase's peak and the kinds that it is made of, with sizes as text."""
        kinds_by_phase = {phase: self.kinds(phase) for phase in self.phases.index}
        shown_kinds = [kind for kind in KINDS if any(sizes[kind] for sizes in kinds_by_phase.values())]
        rows = []
        for phase, peaks in self.phases.iterrows():
            by_kind = [kinds_by_phase[phase][kind] for kind in shown_kinds]
            sizes = [peaks["device_peak"], *by_kind, peaks["host_peak"]]
            rows.append([phase, *map(in_bytes, sizes)])
        return pd.DataFrame(rows, columns=["phase", "device peak", *shown_kinds, "host peak"])

    def _changes_by_line(self) -> dict[tuple[Place, Side], list[int]]:
        """Returns, for each line of source, how many bytes its live tensors gained in each step."""
        steps = [step["change"] for step in self.step_records if step["change"] is not None]
        changes: dict[tuple[Place, Side], list[int]] = defaultdict(lambda: [0] * len(steps))
        for index, lines in enumerate(steps):
            for line in lines:
                changes[place_of(line), line["side"]][index] += line["bytes"]
        return changes

    def _peak(self, phase: str | None, side: Side) -> Peak | None:
        wanted_phase = phase or self.peak_phase(side)
        # The probe reports a phase's highest moment so far, so the last report is the one that counts.
        for step in reversed(self.step_records):
            for peak in reversed(step["peaks"]):
                if peak["phase"] == wanted_phase and peak["side"] == side:
                    return peak
        return None

    def _repr_html_(self) -> str:
        return table_html(self.table())


def place_of(line: Allocated | Holder) -> Place:
    """Returns the line of source that an entry of the probe's is about."""
    return Place(line["file"], line["line"], line["function"])


def _aggregations(columns: list[str]) -> dict[str, str]:
    """Tells pandas how to combine rows: a peak by its largest value, and any other column by its last."""
    return {name: "max" if name.endswith("peak") else "last" for name in columns}


def _keeps_rising(changes: list[int]) -> bool:
    """Tells a leak from buffers that are made in the first steps, or from one larger batch."""
    never_falls = min(changes) >= 0
    rises_often = sum(map(bool, changes)) >= FEWEST_RISES
    last_third = changes[2 * len(changes) // 3 :]
    return never_falls and rises_often and any(last_third)
