"""What did the ranks of one run record? A `Recording` holds all of it, and is what the judge takes.

Our own loop and a watched script write the same lines (`contract/recording.py`), so both give this one type.
`Recording.of_loop` builds it from the results of our ranks, and `intake/recordings.py` from the folder that
`watch` leaves. Its properties line the ranks up, step by step.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from dsrepro.contract.folder import Manifest
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import (
    Action,
    Header,
    Passes,
    Raised,
    Script,
    Step,
    TimeUse,
    Unfollowed,
)
from dsrepro.contract.results import RankResult
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Removed, Saved
from dsrepro.contract.witness import WitnessResult
from dsrepro.values.journals import (
    Journal,
)
from dsrepro.values.non_finite import NonFinite, earliest, non_finite_steps


@dataclass
class RankRecording:
    """One rank's lines, sorted by their kind."""

    header: Header | None = None
    """This is None if the rank never got as far as training."""
    steps: dict[int, Step] = field(default_factory=dict)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    """What the script did that the recorder could not follow."""
    raised: list[Raised] = field(default_factory=list)
    memory: list[StepMemory] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    checkpointed: list[Checkpointed] = field(default_factory=list)
    others: dict[int, RankRecording] = field(default_factory=dict)
    """The lines of each optimizer after the first, by its number."""
    removed: Removed | None = None
    time: TimeUse | None = None
    has_idled: bool = False
    """Whether an optimizer took a step in which none of its weights had a gradient."""
    is_cut_off: bool = False
    """Whether its file is incomplete, so that its last lines may be missing."""
    has_trained_aside: bool = False
    """Whether a plain torch optimizer updated weights that the engine does not hold."""
    has_exited: bool = False
    """Whether the rank ended by itself, and was not killed."""
    has_failed: bool = False
    """Whether it asked for an exit code other than 0."""
    fatal_signal: str | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    """All that the ranks of one run recorded, with what the witness made of it if there was one."""

    ranks: dict[int, RankRecording]
    witnessed: WitnessResult | None = None
    """Only our own loop has a witness."""
    manifest: Manifest | None = None
    """Only a watched command has a manifest."""
    has_another_training: bool = False
    """Whether the command also trained something that is not in this recording."""
    could_not_write: bool = False
    """Whether some rank failed to write its lines."""
    journals: dict[int, Journal] = field(default_factory=dict)
    """These go by rank. A rank has one from its first collective, which may be long before its header."""
    exports: list[Saved] = field(default_factory=list)
    """What was exported from checkpoints, as by zero_to_fp32.py."""
    is_of_another_optimizer: bool = False
    """Whether this is one of another recording's `of_other_optimizers`."""

    @classmethod
    def of_loop(cls, raw: list[RankResult]) -> Recording:
        """Builds a recording from the results of the ranks of our own loop."""
        ranks = {}
        for rank, result in enumerate(raw):
            lines = result["recording"]
            ranks[rank] = RankRecording(lines["header"], {row["step"]: row for row in lines["steps"]})
        return cls(ranks, witnessed=raw[0]["witnessed"])

    @cached_property
    def headers(self) -> list[Header]:
        """The ranks' headers in order. There are none unless every rank has one."""
        headers = [recorded.header for recorded in self.ranks.values() if recorded.header]
        is_complete = all(
            header["rank"] == rank and header["ranks"] == len(headers) for rank, header in enumerate(headers)
        )
        return headers if is_complete else []

    @property
    def script(self) -> Script | None:
        """What a watched script asked for. It is None for our own loop."""
        return self.headers[0]["script"]

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """The steps that every rank has, in order, each with the line of every rank."""
        by_rank = [self.ranks[rank].steps for rank in range(len(self.headers))]
        if not by_rank:
            return {}
        shared_numbers = sorted(set.intersection(*map(set, by_rank)))
        return {number: [steps[number] for steps in by_rank] for number in shared_numbers}

    @cached_property
    def passes(self) -> dict[int, list[Passes]]:
        """A script's forward and backward passes by step and rank, in the steps where all ranks read them."""
        passes = {}
        for number, rows in self.steps.items():
            by_rank = [row["script"]["passes"] for row in rows if row["script"] and row["script"]["passes"]]
            if len(by_rank) == len(self.headers):
                passes[number] = by_rank
        return passes

    @cached_property
    def non_finite(self) -> NonFinite | None:
        """The first NaN or infinity in any rank, even in a step that only some ranks lived to write."""
        candidates: list[NonFinite] = []
        for rank, recorded in self.ranks.items():
            candidates += non_finite_steps(rank, recorded.steps.values())
        return earliest(candidates)

    @cached_property
    def of_other_optimizers(self) -> list[Recording]:
        """A recording for each optimizer after the first, so that each can be judged like a run of its own.

        Each has that optimizer's headers and steps. All else belongs to the whole command.
        """
        numbers = {number for recorded in self.ranks.values() for number in recorded.others}
        recordings = []
        for number in sorted(numbers):
            ranks = {
                rank: recorded.others.get(number, RankRecording()) for rank, recorded in self.ranks.items()
            }
            recordings.append(replace(self, ranks=ranks, is_of_another_optimizer=True))
        return recordings

    @property
    def has_several_optimizers(self) -> bool:
        return self.is_of_another_optimizer or bool(self.of_other_optimizers)

    def steps_with(self, action: Action) -> list[int]:
        """Returns the steps in which the script did this on any rank."""
        return [
            number
            for number, rows in self.steps.items()
            if any(row["script"] and action in row["script"]["actions"] for row in rows)
        ]

    def saw(self, action: Action, by_step: int) -> bool:
        """Whether the script did this in step `by_step` or before."""
        return any(number <= by_step for number in self.steps_with(action))
