"""All that the ranks of one run recorded, whichever driver they had. This is what the judge takes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dsrepro.contract.folder import Manifest
from dsrepro.contract.memory import Stretch
from dsrepro.contract.recording import (
    Action,
    Header,
    Lines,
    Passes,
    Raised,
    Script,
    Step,
    TimeUse,
    Unfollowed,
)
from dsrepro.contract.weights import Checkpointed, Held, Loaded, Removed, Saved
from dsrepro.contract.witness import Testimony
from dsrepro.values.journal import Journal
from dsrepro.values.non_finite import NonFinite, earliest, in_steps


@dataclass
class RankRecording:
    header: Header | None = None
    steps: dict[int, Step] = field(default_factory=dict)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    raised: list[Raised] = field(default_factory=list)
    memory: list[Stretch] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    checkpointed: list[Checkpointed] = field(default_factory=list)
    others: dict[int, RankRecording] = field(default_factory=dict)
    """These are the lines of each optimizer after the first, by its number."""
    removed: Removed | None = None
    time: TimeUse | None = None
    has_idled: bool = False
    is_cut_off: bool = False
    has_trained_aside: bool = False
    has_exited: bool = False
    has_failed: bool = False
    fatal_signal: str | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    ranks: dict[int, RankRecording]
    testimony: Testimony | None = None
    manifest: Manifest | None = None
    """Only a watched command has one."""
    has_another_training: bool = False
    could_not_write: bool = False
    journals: dict[int, Journal] = field(default_factory=dict)
    """These go by rank. A rank has one from its first collective, which may be long before its header."""
    exports: list[Saved] = field(default_factory=list)
    is_of_another_optimizer: bool = False

    @classmethod
    def of_loop(cls, raw: list[dict[str, Any]]) -> Recording:
        """This takes the results of the ranks of our own loop."""
        ranks: list[Lines] = [own["recording"] for own in raw]
        recorded = [RankRecording(own["header"], {row["step"]: row for row in own["steps"]}) for own in ranks]
        return cls(dict(enumerate(recorded)), raw[0]["testimony"])

    @cached_property
    def of_other_optimizers(self) -> list[Recording]:
        """Each holds one optimizer's header and steps. All else belongs to the whole command."""
        recordings = []
        for number in sorted({number for own in self.ranks.values() for number in own.others}):
            ranks = {rank: own.others.get(number, RankRecording()) for rank, own in self.ranks.items()}
            recordings.append(replace(self, ranks=ranks, is_of_another_optimizer=True))
        return recordings

    @property
    def has_several_optimizers(self) -> bool:
        return self.is_of_another_optimizer or bool(self.of_other_optimizers)

    @cached_property
    def headers(self) -> list[Header]:
        """These are in the order of the ranks. There are none unless every rank has one."""
        found = [own.header for own in self.ranks.values() if own.header]
        is_whole = [(each["rank"], each["ranks"]) for each in found] == [
            (n, len(found)) for n in range(len(found))
        ]
        return found if is_whole else []

    @property
    def script(self) -> Script | None:
        return self.headers[0]["script"]

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """These are the steps that every rank has, by number."""
        own = [self.ranks[rank].steps for rank in range(len(self.headers))]
        shared = sorted(set.intersection(*map(set, own))) if own else []
        return {number: [each[number] for each in own] for number in shared}

    @cached_property
    def passes(self) -> dict[int, list[Passes]]:
        """These are by step and rank, in the steps in which a script's passes were read."""
        found = {
            number: [row["script"]["passes"] for row in rows if row["script"] and row["script"]["passes"]]
            for number, rows in self.steps.items()
        }
        return {number: own for number, own in found.items() if len(own) == len(self.headers)}

    @cached_property
    def non_finite(self) -> NonFinite | None:
        """This counts a step that only some ranks lived to write."""
        return earliest(
            [each for rank, own in self.ranks.items() for each in in_steps(rank, own.steps.values())]
        )

    def steps_with(self, action: Action) -> list[int]:
        return [
            number
            for number, rows in self.steps.items()
            if any(row["script"] and action in row["script"]["actions"] for row in rows)
        ]

    def saw(self, action: Action, by_step: int) -> bool:
        return any(number <= by_step for number in self.steps_with(action))
