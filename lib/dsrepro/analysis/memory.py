"""What does a run's memory come to, in words, and what does one run hold more of than another?

A `Memory` has the tensors that a rank held at the peak of each phase, with the lines that made them.
`Prediction` is the finding that `experiments/predicting.py` makes of that. The functions after it word a
peak, and find the lines behind a gap, for predictions, searches and watched commands alike. Whether a run
fits a card is decided in `cards.py`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from dsrepro.analysis.attribution.counts import collectives_of
from dsrepro.analysis.cards import Need
from dsrepro.contract.memory import LeftOver, Side
from dsrepro.system.wording import counted, in_bytes
from dsrepro.values.finding import Finding
from dsrepro.values.memory import Memory, place_of
from dsrepro.values.place import Place

# Our count is close to torch's if it is within this share plus so many bytes. CUDA's allocator rounds each
# block up, and libraries keep workspaces of their own in it.
COUNTERS_SHARE = 0.02
COUNTERS_BYTES = 128 << 20
PHASE_IN_WORDS = {
    "start": "at start-up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "step": "in the optimizer's step",
    "evaluation": "in evaluation",
    "save": "while saving",
    "load": "while loading a checkpoint",
}
PREDICTION_CAVEAT = (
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
    """The prediction for the same run with some settings changed, in search of one that fits."""

    changes: tuple[str, ...]
    device_peak: int
    host_peak: int
    fits: bool | None
    """None if it may fit."""


@dataclass(frozen=True, eq=False)
class Prediction(Finding):
    """Its verdict is `predicted`, or for a given GPU `fits`, `may_fit` or `does_not_fit`."""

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
        """Leaves out the run's own notes, which are about values. A prediction's tensors have only sizes."""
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
        # The sizes stand at the top level here, and not under "memory" as in other findings.
        fields = {key: value for key, value in super().to_dict().items() if key != "memory"}
        fields |= self.memory.to_dict() if self.memory else dict.fromkeys(("device_peak", "host_peak"))
        if self.need:
            fields |= {
                "assumed": self.assumed,
                "rank": self.records[0].run.hollow_rank,
                "reserved": self.need.reserved,
                "at_least": self.need.least,
                "with_margin": self.need.with_margin,
            }
        if self.memory and self.records[0].run.count:
            fields["collectives"] = self.collectives.to_dict("records")
        if self.verdict in FITS:
            fields |= {
                "fits": self.fits,
                "overflows_in": self.overflows_in,
                "cheapest": vars(self.cheapest) if self.cheapest else None,
                "tried": [vars(alternative) for alternative in self.tried],
            }
        return fields


class HeldMore(NamedTuple):
    """A function that holds more memory in one run than in another."""

    place: Place
    kind: str
    extra_bytes: int


def peak_in_words(memory: Memory) -> str:
    """Words the device's peak and its phase, with each kind of tensor that is over 2% of it."""
    sizes = memory.kinds()
    largest_first = sorted(sizes, key=lambda kind: -sizes[kind])
    parts = [
        f"{kind} {in_bytes(sizes[kind])}" for kind in largest_first if sizes[kind] > memory.device_peak / 50
    ]
    return f"{in_bytes(memory.device_peak)} {PHASE_IN_WORDS[memory.peak_phase()]} ({', '.join(parts)})"


def largest_lines(memory: Memory, side: Side = "device") -> str:
    """Lists the source lines that made most of the peak, as a block of text."""
    rows = memory.lines(side=side).head(LINES_SHOWN).to_dict("records")
    listed = [f"  {in_bytes(row['bytes']):>10}  {row['kind']:<14}  {place_of(row)}" for row in rows]
    peak = "the peak" if side == "device" else "the host's peak"
    return "\n".join([f"At {peak}, most was made by:", *listed])


def remarks_on(memory: Memory) -> list[str]:
    """Remarks on what grows, on what is never freed, and on how our count stands to torch's on CUDA."""
    remarks = [f"The {growth}." for growth in memory.growth[:3]]
    if memory.left_over:
        remarks.append(_left_over_remark(memory.left_over))
    if counters := memory.counters:
        remark = (
            f"torch itself counted {in_bytes(counters['allocated'])} at most, and reserved "
            f"{in_bytes(counters['reserved'])}."
        )
        gap = abs(counters["allocated"] - memory.device_peak)
        if gap > COUNTERS_SHARE * memory.device_peak + COUNTERS_BYTES:
            remark += f" That is {in_bytes(gap)} from our count, so trust torch's total."
        remarks.append(remark)
    return remarks


def _left_over_remark(left: LeftOver) -> str:
    remark = (
        f"{in_bytes(left['bytes'])} is never freed. It belongs to the optimizers of "
        f"{counted(left['engines'], 'engine')} that the script has "
        f"{'destroyed' if left['were_destroyed'] else 'let go of'}"
    )
    remark += f", and is held by {left['holder']}." if left["holder"] else "."
    return remark if left["were_destroyed"] else f"{remark} Call engine.destroy() before you delete one."


def functions_holding_more(
    smaller: Memory, larger: Memory, phase: str, side: Side = "device"
) -> list[HeldMore]:
    """Lists the functions that hold more in `larger` at a phase's peak, by the largest gain first.

    Lines move between releases, so they are matched by file and function.
    """
    larger_lines = larger.lines(phase, side)
    smaller_lines = smaller.lines(phase, side)
    if larger_lines.empty:
        return []
    extra = _bytes_by_function(larger_lines).sub(_bytes_by_function(smaller_lines), fill_value=0)
    extra = extra.sort_values(ascending=False)
    # A function is shown by the first of its lines in the table.
    first_lines = larger_lines.drop_duplicates(["file", "function"]).set_index(["file", "function"])
    held = []
    for (file, function), size in extra[extra > 0].items():
        place = Place(file, int(first_lines.loc[(file, function), "line"]), function)
        held.append(HeldMore(place, first_lines.loc[(file, function), "kind"], int(size)))
    return held


def _bytes_by_function(lines: pd.DataFrame) -> pd.Series:
    return lines.groupby(["file", "function"])["bytes"].sum()
