"""Where one rank's memory went."""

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

LINE_COLUMNS = ["file", "line", "function", "kind", "bytes"]
_SIZES = ["device_peak", "host_peak", "device_end", "host_end"]
_COUNTERS = ["allocated", "most_allocated", "most_reserved"]
# What the limits explain is an estimate, so only what is well beyond it counts.
WELL_BEYOND = 1.5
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
        said = f"{self.side} memory grows by {in_bytes(self.bytes_per_step)} a step, made at {self.place}"
        return f"{said} and held by {self.holder}" if self.holder else said


@dataclass(frozen=True, eq=False)
class Memory:
    """Bytes in live tensors. A phase lasts until the next one begins."""

    stretches: list[StepMemory]

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each phase of each step. The counters are CUDA's own."""
        spans = [span for each in self.stretches for span in each["spans"]]
        rows = pd.DataFrame([{**span, **(span["counters"] or {})} for span in spans])
        ways = {name: "max" if name.endswith("peak") else "last" for name in [*_SIZES, *_COUNTERS]}
        ways = {name: way for name, way in ways.items() if name in rows}
        return rows.groupby(["step", "phase"], sort=False).agg(ways).reset_index()

    @cached_property
    def phases(self) -> pd.DataFrame:
        """Each phase's peak over all steps, and what it left in its last."""
        ways = {name: "max" if name.endswith("peak") else "last" for name in _SIZES}
        table = self.steps.groupby("phase").agg(ways)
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
        """At the peak of a phase, or of the whole run."""
        peak = self._peak(phase, side)
        return {kind: peak["kinds"].get(kind, 0) if peak else 0 for kind in KINDS}

    def lines(self, phase: str | None = None, side: Side = "device") -> pd.DataFrame:
        """The lines that made the most of what is live at that peak."""
        peak = self._peak(phase, side)
        return pd.DataFrame(peak["lines"] if peak else [], columns=LINE_COLUMNS)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """Device bytes by kind, and host bytes, through start-up and the first steps."""
        moments = [moment for each in self.stretches for moment in each["timeline"]]
        rows = [[each["step"], each["phase"], *each["device"], each["host"]] for each in moments]
        return pd.DataFrame(rows, columns=["step", "phase", *KINDS, "host"])

    @cached_property
    def growth(self) -> list[Growth]:
        """Lines whose tensors never became fewer from one step to the next, and were still rising late."""
        steps = [each["change"] for each in self.stretches if each["change"] is not None]
        changes: dict[tuple[Place, Side], list[int]] = defaultdict(lambda: [0] * len(steps))
        for step, lines in enumerate(steps):
            for line in lines:
                changes[place_of(line), line["side"]][step] += line["bytes"]
        found = [holder for each in self.stretches for holder in each.get("holders", [])]
        holders = {place_of(each): each["name"] or _IN_A_GRAPH for each in found}
        rising = [
            Growth(place, side, sum(sizes) / len(sizes), holders.get(place))
            for (place, side), sizes in changes.items()
            if min(sizes) >= 0 and sum(map(bool, sizes)) >= FEWEST_RISES and any(sizes[2 * len(sizes) // 3 :])
        ]
        return sorted(rising, key=lambda each: -each.bytes_per_step)

    @cached_property
    def over_gathered(self) -> list[Gathered]:
        """The most that was gathered by hand, and by DeepSpeed, if ZeRO-3's limits do not explain it."""
        records = [record for each in self.stretches for record in each.get("gathered", [])]
        beyond = [each for each in records if each["bytes"] > WELL_BEYOND * each["explained_bytes"]]
        largest: dict[bool, Gathered] = {}
        for each in sorted(beyond, key=lambda each: -each["bytes"]):
            largest.setdefault(each["is_by_hand"], each)
        return list(largest.values())

    @property
    def left_over(self) -> LeftOver | None:
        return self.stretches[-1].get("left_over") if self.stretches else None

    @property
    def counters(self) -> dict[str, int] | None:
        """On CUDA, the peaks of what torch itself counted as allocated and as reserved."""
        if "most_allocated" not in self.steps:
            return None
        return {name: int(self.steps[f"most_{name}"].max()) for name in ("allocated", "reserved")}

    @property
    def outlook(self) -> Outlook | None:
        return self.stretches[-1].get("outlook") if self.stretches else None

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
                each.place.to_dict()
                | {"side": each.side, "bytes_per_step": each.bytes_per_step, "holder": each.holder}
                for each in self.growth
            ],
            "over_gathered": self.over_gathered,
            "counters": self.counters,
        }

    def table(self) -> pd.DataFrame:
        """In words: each phase's peak, and the kinds that it is made of."""
        kinds = [kind for kind in KINDS if any(self.kinds(phase)[kind] for phase in self.phases.index)]
        rows = [
            [
                phase,
                *map(
                    in_bytes, [row["device_peak"], *(self.kinds(phase)[k] for k in kinds), row["host_peak"]]
                ),
            ]
            for phase, row in self.phases.iterrows()
        ]
        return pd.DataFrame(rows, columns=["phase", "device peak", *kinds, "host peak"])

    def _peak(self, phase: str | None, side: Side) -> Peak | None:
        wanted = phase or self.peak_phase(side), side
        peaks = [peak for each in self.stretches for peak in each["peaks"]]
        return next((peak for peak in reversed(peaks) if (peak["phase"], peak["side"]) == wanted), None)

    def _repr_html_(self) -> str:
        return table_html(self.table())


def place_of(line: Allocated | Holder) -> Place:
    return Place(line["file"], line["line"], line["function"])
