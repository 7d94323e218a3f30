"""A recording of someone's own training command."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import pandas as pd

from dsrepro.contract.memory import Stretch
from dsrepro.contract.watched import Header, Judged, Manifest, Raised, Step, Unfollowed
from dsrepro.values.memory import Memory
from dsrepro.values.non_finite import NonFinite, earliest
from dsrepro.values.record import EVALUATION_COLUMNS, PHASES, STEP_COLUMNS, Record


@dataclass
class RankFile:
    header: Header | None = None
    steps: dict[int, Step] = field(default_factory=dict)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    raised: list[Raised] = field(default_factory=list)
    memory: list[Stretch] = field(default_factory=list)
    member_ends: set[int] = field(default_factory=set)
    """The sizes that the file has had, as each line was added."""
    is_cut_off: bool = False
    has_trained_aside: bool = False
    has_exited: bool = False
    has_failed: bool = False


@dataclass(frozen=True, eq=False)
class Recording:
    """A folder's files, as they were read."""

    name: str
    manifest: Manifest
    ranks: dict[int, RankFile]
    has_another_training: bool = False
    could_not_write: bool = False

    @cached_property
    def headers(self) -> list[Header]:
        """In the order of the ranks, and none unless every rank has one."""
        first = self.ranks[0].header if 0 in self.ranks else None
        found = [
            self.ranks[rank].header if rank in self.ranks else None
            for rank in range(first["ranks"] if first else 0)
        ]
        whole = [each for each in found if each and each["ranks"] == len(found)]
        return whole if len(whole) == len(found) else []

    @cached_property
    def steps(self) -> dict[int, list[Step]]:
        """Those that every rank has, by number."""
        own = [self.ranks[rank].steps for rank in range(len(self.headers))]
        shared = sorted(set.intersection(*map(set, own))) if own else []
        return {number: [each[number] for each in own] for number in shared}

    @cached_property
    def non_finite(self) -> NonFinite | None:
        """Also of a step that only some ranks lived to write."""
        found = []
        for rank, own in self.ranks.items():
            for row in own.steps.values():
                if not math.isfinite(row["loss"] or 0):
                    found.append(NonFinite(row["step"], "loss", rank, row["birth"], row["loss_scale"]))
                elif (birth := row["birth"]) and (not row["skipped"] or row["loss_scale"] <= 1):
                    quantity = "update" if birth["quantity"] == "update" else "gradient"
                    found.append(NonFinite(row["step"], quantity, rank, birth, row["loss_scale"]))
        return earliest(found)

    @cached_property
    def memories(self) -> dict[int, Memory]:
        return {rank: Memory(own.memory) for rank, own in self.ranks.items() if own.memory}

    @cached_property
    def judged(self) -> list[list[Judged]]:
        """The first steps, by rank."""
        steps: list[list[Judged]] = []
        while (rows := self.steps.get(len(steps) + 1)) and all(row["judged"] for row in rows):
            steps.append([row["judged"] for row in rows if row["judged"]])
        return steps


@dataclass(frozen=True, eq=False, repr=False)
class Watched(Record):
    """Its `run` only describes the set-up. Its accuracy is that on each step's own batches."""

    recording: Recording = field(kw_only=True)
    beyond: list[str] = field(default_factory=list, kw_only=True)
    """Parts of the set-up under which nothing can be judged."""
    unfollowed: list[str] = field(default_factory=list, kw_only=True)
    """And those that leave the rest to be judged."""
    scored_split: ClassVar[str] = "training"
    is_watched: ClassVar[bool] = True

    @cached_property
    def non_finite(self) -> NonFinite | None:
        return self.recording.non_finite

    @cached_property
    def memories(self) -> list[Memory]:
        return list(self.recording.memories.values())

    @cached_property
    def steps(self) -> pd.DataFrame:
        """`step_ms` is the time from one update to the next, with the loading of data."""
        rows = []
        for number, ranks in self.recording.steps.items():
            losses = [row["loss"] for row in ranks if row["loss"] is not None] or [math.nan]
            *phases, whole = max((row["ms"] for row in ranks), key=lambda ms: sum(ms[:-1]))
            times = dict(zip(PHASES, phases, strict=True)) | {"step_ms": whole}
            rows.append(
                {
                    **ranks[0],
                    **times,
                    "step": number,
                    "loss": sum(losses) / len(losses),
                    "rank0_loss": losses[0],
                }
            )
        return pd.DataFrame(rows, columns=STEP_COLUMNS).astype({"grad_norm": float, "loss": float})

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        rows = [
            {
                "step": number,
                "split": self.scored_split,
                "accuracy": sum(row["hits"] for row in ranks) / scored,
            }
            for number, ranks in self.recording.steps.items()
            if (scored := sum(row["scored"] for row in ranks))
        ]
        return pd.DataFrame(rows, columns=EVALUATION_COLUMNS)
