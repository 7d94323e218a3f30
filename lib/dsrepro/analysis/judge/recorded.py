"""The ranks' recordings and the witness's testimony, joined into arrays over the whole model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dsrepro.config.schedules import learning_rate
from dsrepro.contract.grid import Grid
from dsrepro.contract.job import Job
from dsrepro.contract.recording import (
    NO_GRADIENT,
    Backward,
    Forward,
    Group,
    Model,
    Orthogonalized,
    Packed,
    Picks,
    Recording,
    Step,
    Term,
    Testimony,
    first_holders,
    layout_of,
    unpack,
)
from dsrepro.contract.units import eps_of
from dsrepro.values.mirrors import Pool

State = dict[str, np.ndarray]
"""Picks of the master weights, under `weight`, and of each moment."""
NO_SEGMENT = -1


@dataclass(frozen=True)
class Terms:
    """Scaled so that their sum is the step's mean gradient."""

    places: list[tuple[int, list[int]]]
    sketches: np.ndarray
    norms: np.ndarray
    """Terms by tensors."""
    reached: np.ndarray
    """For each tensor, whether any term has a gradient for it."""
    largest: float
    """A bound on the scaled elements of any sum of them."""


@dataclass(frozen=True)
class Gradient:
    """What reached the optimizer."""

    sketch: np.ndarray
    picks: np.ndarray
    norms: np.ndarray
    learning_rates: np.ndarray
    """For each segment, as `norms` is."""


@dataclass(frozen=True)
class JoinedStep:
    number: int
    loss_scale: float
    skipped: bool
    ranks: list[Step]
    models_before: list[Model]
    before: State
    after: State
    given: Gradient
    taps: Terms
    forwards: list[Forward]
    samples: list[list[int]] | None
    """This and the rest are what was expected."""
    groups: list[Group]
    backward: Backward | None
    updated: State | None
    orthogonalized: Orthogonalized | None
    counts: list[int] | None

    @property
    def same_forward(self) -> bool:
        ours = self.backward["forwards"] if self.backward else self.forwards
        return [each["outputs"] for each in ours] == [each["outputs"] for each in self.forwards]


class Recorded:
    def __init__(self, job: Job, raw: list[dict[str, Any]]) -> None:
        self.job = job
        self.recordings: list[Recording] = [rank["recording"] for rank in raw]
        self.testimony: Testimony = raw[0]["testimony"]
        self.header = self.recordings[0]["header"]
        self.grid, self.layout = (
            Grid(self.header["sizes"], self.header.get("detail")),
            layout_of(self.recordings),
        )
        self.names = list(self.grid.sizes)
        self.master_eps = eps_of(self.header.get("master_type", "float32"))
        self._firsts = [np.array(own, dtype=bool) for own in first_holders(self.recordings)]
        self.has_one_holder = all(own.all() for own in self._firsts)
        self.absence = self.testimony["absence"] or self._other_data()
        self.group_of = np.array([self.testimony["group_of"].get(name, 0) for name in self.names])

        self.tensor_of_segment = np.array([self.grid.numbers[segment["name"]] for segment in self.layout])
        counts = [blocks.count for blocks in self.grid.blocks.values()]
        self.tensor_of_block = np.repeat(np.arange(len(counts)), counts)
        unseen = self.header["muon_matrices"] if self.header["is_given_updates"] else []
        self.is_seen = ~np.isin(self.names, unseen)
        """For each tensor, whether its gradient reaches the optimizer. Other sketches are zero here."""
        self.segment_of_block = self._segment_of_block()
        """NO_SEGMENT for a block that lies across an edge."""
        picks = [self.grid.picks_in(segment) for segment in self.layout]
        self.element_of_pick = np.concatenate(picks)
        self.tensor_of_pick = np.repeat(self.tensor_of_segment, list(map(len, picks)))
        self._first_picks = [
            np.repeat(firsts, [len(self.grid.picks_in(segment)) for segment in own["header"]["segments"]])
            for own, firsts in zip(self.recordings, self._firsts, strict=True)
        ]

    def common_picks(self, name: str) -> np.ndarray:
        """Where a tensor's picks are that every layout has, in the order of its elements."""
        own = np.flatnonzero(self.tensor_of_pick == self.grid.numbers[name])
        own = own[np.argsort(self.element_of_pick[own])]
        return own[np.isin(self.element_of_pick[own], self.grid.picks[name])]

    @property
    def can_be_judged(self) -> bool:
        """With no second model, only the config can say what the optimizer should do."""
        if self.header["is_given_updates"]:
            return not self.absence
        if "detail" in self.header:
            return True
        return bool(self.testimony["steps"]) or (self.header["follows_recipe"] and self.header["has_formula"])

    def steps(self) -> Iterator[JoinedStep]:
        models: list[Model] = []
        updates = 0
        for index, ranks in enumerate(zip(*(own["steps"] for own in self.recordings), strict=True)):
            first = ranks[0]
            expected = self.testimony["steps"][index] if self.testimony["steps"] else None
            yield JoinedStep(
                number=first["step"],
                loss_scale=first["loss_scale"],
                skipped=first["skipped"],
                ranks=list(ranks),
                models_before=[own["opening"] for own in ranks if own["opening"]] or models,
                before=self._state([own["before"] for own in ranks]),
                after=self._state([own["after"] for own in ranks]),
                given=self._given(ranks),
                taps=self.terms([term for own in ranks for term in own["terms"]], first["loss_scale"]),
                forwards=_forwards(ranks),
                samples=expected["samples"] if expected else None,
                groups=expected["groups"] if expected else [self._group_of_the_config(updates)],
                backward=expected["backward"] if expected and not self.absence else None,
                updated=state_of(expected["after"]) if expected and expected["after"] else None,
                orthogonalized=expected["orthogonalized"] if expected else None,
                counts=expected.get("counts") if expected else None,
            )
            models, updates = [own["model"] for own in ranks], updates + (not first["skipped"])

    def terms(self, terms: list[Term], loss_scale: float) -> Terms:
        """A pipeline's stages each give a part of a term."""
        places = sorted({(term["rank"], tuple(term["micros"])) for term in terms})
        sketches = np.zeros((len(places), self.grid.length))
        norms = np.full((len(places), len(self.names)), NO_GRADIENT)
        for term in terms:
            row = places.index((term["rank"], tuple(term["micros"])))
            sketches[row] += unpack(term["sketch"])
            norms[row] = np.maximum(norms[row], unpack(term["norms"]))
        divisor = self.job.ranks * loss_scale
        return Terms(
            [(rank, list(micros)) for rank, micros in places],
            np.where(self.is_seen[self.tensor_of_block], sketches / divisor, 0),
            np.maximum(norms, 0) * self.is_seen / divisor,
            (norms != NO_GRADIENT).any(0),
            sum(term["largest"] for term in terms),
        )

    def block_norms(self, sketch: np.ndarray) -> np.ndarray:
        """For each tensor, as are `pick_norms`."""
        return np.sqrt(np.bincount(self.tensor_of_block, sketch**2, len(self.names)))

    def pick_norms(self, picks: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self.tensor_of_pick, picks**2, len(self.names)))

    def pools(self, over: tuple[str, ...]) -> dict[Pool, list[int]]:
        """The segments that share their values of these keys."""
        pools: dict[Pool, list[int]] = {}
        for index, segment in enumerate(self.layout):
            pools.setdefault(tuple(cast(dict[str, Any], segment)[key] for key in over), []).append(index)
        return pools

    def blocks_in(self, segments: list[int]) -> np.ndarray:
        """A mask of the blocks that lie wholly in these segments."""
        others = np.delete(self.tensor_of_segment, segments)
        return np.isin(self.segment_of_block, segments) | ~np.isin(self.tensor_of_block, others)

    def _segment_of_block(self) -> np.ndarray:
        owners = np.full(self.grid.length, NO_SEGMENT)
        for index, segment in enumerate(self.layout):
            name, start = segment["name"], segment["start"]
            blocks = self.grid.blocks[name]
            starts = np.arange(blocks.count) * blocks.length
            ends = np.minimum(starts + blocks.length, self.grid.sizes[name])
            owners[self.grid.places[name]][(start <= starts) & (ends <= start + segment["length"])] = index
        return owners

    def _state(self, ranks: list[Picks]) -> State:
        keys = {key for own in ranks for key in own}
        return {key: self._joined(own.get(key) for own in ranks) for key in sorted(keys)}

    def _joined(self, ranks: Iterable[Packed | None]) -> np.ndarray:
        parts = zip(ranks, self._first_picks, strict=True)
        return np.concatenate([unpack(own)[first] if own else np.zeros(first.sum()) for own, first in parts])

    def _given(self, ranks: Iterable[Step]) -> Gradient:
        givens = [own["given"] for own in ranks]
        sketch, norms, learning_rates, done = np.zeros(self.grid.length), [], [], 0
        for given, firsts in zip(givens, self._firsts, strict=True):
            count = int(firsts.sum())
            if given:
                own = np.isin(self.tensor_of_block, self.tensor_of_segment[done : done + count])
                sketch[own] += unpack(given["sketch"])[own]
            norms.append(np.array(given["norms"])[firsts] if given else np.zeros(count))
            learning_rates.append(
                np.array(given["learning_rates"])[firsts] if given else np.full(count, np.nan)
            )
            done += count
        picks = self._joined(given["picks"] if given else None for given in givens)
        sketch[~self.is_seen[self.tensor_of_block]] = 0
        seen_norms = np.concatenate(norms) * self.is_seen[self.tensor_of_segment]
        return Gradient(sketch, picks, seen_norms, np.concatenate(learning_rates))

    def _group_of_the_config(self, updates: int) -> Group:
        recipe = self.job.recipe
        settings = {key: value for key, value in recipe.optimizer_settings.items() if key != "lr"}
        return {
            "lr": learning_rate(recipe, updates),
            "settings": settings | {"decoupled": recipe.optimizer == "AdamW"},
        }

    def _other_data(self) -> str | None:
        """zero.Init draws other numbers, and so may change the data that a workload makes after its model."""
        if not self.header["born_partitioned"] or not (backward := self.testimony["steps"][0]["backward"]):
            return None
        pairs = zip(
            backward["forwards"], _forwards([own["steps"][0] for own in self.recordings]), strict=False
        )
        if any(
            ours["samples"] == theirs["samples"] and ours["inputs"] != theirs["inputs"]
            for ours, theirs in pairs
        ):
            return "Without zero.Init, the workload makes other data."
        return None


def state_of(picks: Picks) -> State:
    return {key: unpack(packed) for key, packed in picks.items()}


def _forwards(ranks: Iterable[Step]) -> list[Forward]:
    return sorted((each for own in ranks for each in own["forwards"]), key=lambda f: (f["rank"], f["micro"]))
