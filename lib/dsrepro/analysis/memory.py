"""What a run's memory comes to, in words, and how two runs' differ."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dsrepro.analysis.attribution.counts import collectives_of
from dsrepro.analysis.cards import Need
from dsrepro.contract.memory import LeftOver, Side
from dsrepro.system.wording import counted, in_bytes
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory, place_of
from dsrepro.values.place import Place

# CUDA's allocator rounds each block up, and libraries keep workspaces of their own in it.
COUNTERS_SHARE, COUNTERS_BYTES = 0.02, 128 << 20
WHEN = {
    "start": "at start-up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "step": "in the optimizer's step",
    "evaluation": "in evaluation",
    "save": "while saving",
    "load": "while loading a checkpoint",
}
UNSEEN = (
    "This is a prediction, made on a CPU. Its peaks count only tensors. A GPU also holds CUDA's context, "
    "NCCL's buffers, kernels' workspaces and what the allocator reserves, so nvidia-smi reads higher. "
    "Freeing is taken to be prompt, which it is not when streams overlap. Evaluation and saving are not run."
)
ON_A_CPU = "On a CPU, the device stands for what would be on a GPU."
LINES_SHOWN = 5
# `may_fit` is neither, so that a program which reads only `fits` gets no promise from it.
FITS = {"fits": True, "may_fit": None, "does_not_fit": False}


@dataclass(frozen=True)
class Alternative:
    changes: tuple[str, ...]
    device_peak: int
    host_peak: int
    fits: bool | None
    """None if it may fit."""


@dataclass(frozen=True, eq=False)
class Prediction(Finding):
    """`predicted`, or for a given GPU `fits`, `may_fit` or `does_not_fit`."""

    fits: bool | None = None
    """None if it may fit, or if no GPU was given."""
    overflows_in: str | None = None
    """The first phase whose tensors the GPU cannot hold."""
    tried: list[Alternative] = field(default_factory=list, repr=False)
    cheapest: Alternative | None = None
    assumed: list[str] = field(default_factory=list)
    """What was not given, and can decide the verdict."""
    by_rank: dict[int, Memory] = field(default_factory=dict, repr=False)
    """The ranks that were run. `memory` is the highest."""
    need: Need | None = field(default=None, repr=False)

    @property
    def notes(self) -> list[str]:
        """A run's own notes are about its numbers, which a hollow run does not have."""
        return self.remarks

    @property
    def collectives(self) -> pd.DataFrame:
        """With `count=True`, what the rank exchanges in one step."""
        return collectives_of(self.records[0])

    @property
    def device_peak(self) -> int | None:
        return self.memory.device_peak if self.memory else None

    @property
    def host_peak(self) -> int | None:
        return self.memory.host_peak if self.memory else None

    def to_dict(self) -> dict[str, Any]:
        sizes = self.memory.to_dict() if self.memory else dict.fromkeys(("device_peak", "host_peak"))
        if self.need:
            sizes |= {
                "assumed": self.assumed,
                "rank": self.records[0].run.hollow_rank,
                "reserved": self.need.reserved,
                "at_least": self.need.least,
                "with_margin": self.need.with_margin,
            }
        fitting = {
            "fits": self.fits,
            "overflows_in": self.overflows_in,
            "cheapest": self.cheapest and vars(self.cheapest),
            "tried": [vars(each) for each in self.tried],
        }
        if self.memory and self.records[0].run.count:
            sizes["collectives"] = self.collectives.to_dict("records")
        common = {key: value for key, value in super().to_dict().items() if key != "memory"}
        return common | sizes | (fitting if self.verdict in FITS else {})


def peak_in_words(memory: Memory) -> str:
    kinds = sorted(memory.kinds().items(), key=lambda kind: -kind[1])
    parts = [f"{kind} {in_bytes(size)}" for kind, size in kinds if size > memory.device_peak / 50]
    return f"{in_bytes(memory.device_peak)} {WHEN[memory.peak_phase()]} ({', '.join(parts)})"


def largest_lines(memory: Memory, side: Side = "device") -> str:
    rows = memory.lines(side=side).head(LINES_SHOWN).to_dict("records")
    listed = [f"  {in_bytes(row['bytes']):>10}  {row['kind']:<14}  {place_of(row)}" for row in rows]
    peak = "the peak" if side == "device" else "the host's peak"
    return "\n".join([f"At {peak}, most was made by:", *listed])


def remarks_on(memory: Memory) -> list[str]:
    """Growth, and on CUDA how our count stands to torch's."""
    remarks = [f"The {growth}." for growth in memory.growth[:3]]
    if memory.left_over:
        remarks.append(_of_left_over(memory.left_over))
    if counters := memory.counters:
        gap = abs(counters["allocated"] - memory.device_peak)
        is_close = gap <= COUNTERS_SHARE * memory.device_peak + COUNTERS_BYTES
        remarks.append(
            f"torch itself counted {in_bytes(counters['allocated'])} at most, and reserved "
            f"{in_bytes(counters['reserved'])}."
            + ("" if is_close else f" That is {in_bytes(gap)} from our count, so trust torch's total.")
        )
    return remarks


def _of_left_over(left: LeftOver) -> str:
    said = (
        f"{in_bytes(left['bytes'])} is never freed. It belongs to the optimizers of "
        f"{counted(left['engines'], 'engine')} that the script has "
        f"{'destroyed' if left['were_destroyed'] else 'let go of'}"
    )
    said += f", and is held by {left['holder']}." if left["holder"] else "."
    return said if left["were_destroyed"] else f"{said} Call engine.destroy() before you delete one."


def rises(smaller: Memory, larger: Memory, phase: str, side: Side = "device") -> list[tuple[Place, str, int]]:
    """At a phase's peak, the lines whose functions hold more in `larger`, with kind and extra bytes.

    Lines move between releases, so they are matched by file and function.
    """
    more, fewer = larger.lines(phase, side), smaller.lines(phase, side)
    if more.empty:
        return []
    extra = _by_function(more).sub(_by_function(fewer), fill_value=0).sort_values(ascending=False)
    first = more.drop_duplicates(["file", "function"]).set_index(["file", "function"])
    return [
        (Place(file, int(first.loc[(file, name), "line"]), name), first.loc[(file, name), "kind"], int(size))
        for (file, name), size in extra[extra > 0].items()
    ]


def _by_function(lines: pd.DataFrame) -> pd.Series:
    return lines.groupby(["file", "function"])["bytes"].sum()
