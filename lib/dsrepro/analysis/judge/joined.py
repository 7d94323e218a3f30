"""The ranks' lines, joined into arrays over the whole model, so that no check need know who held what."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dsrepro.analysis.judge.setup import setup_of
from dsrepro.contract import recording as lines
from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import NO_GRADIENT, Detail, Forward, Header, Packed, Step, Term, unpack
from dsrepro.contract.witness import Expected, ParameterGroup, WitnessPasses
from dsrepro.values.mirrors import Pool
from dsrepro.values.recording import Recording

Picks = dict[str, np.ndarray]
"""The picks of the master weights, under `weight`, and of each moment."""
NO_SEGMENT = -1


@dataclass(frozen=True)
class Terms:
    """These are scaled so that their sum is the step's mean gradient."""

    places: list[tuple[int, list[int]]]
    """Each term has a rank and its micro-batches."""
    sketches: np.ndarray
    norms: np.ndarray
    """This is terms by tensors."""
    reached: np.ndarray
    """For each tensor, this says whether any term has a gradient for it."""
    largest: float
    """This bounds the scaled elements of any sum of them."""


@dataclass(frozen=True)
class Gradient:
    """What reached the optimizer."""

    sketch: np.ndarray
    picks: np.ndarray
    norms: np.ndarray
    """These are by segment, as the rest are."""
    learning_rates: np.ndarray
    """A rate is NaN where the optimizer got no gradient."""
    change: np.ndarray | None


@dataclass(frozen=True)
class JoinedState:
    picks: Picks
    totals: np.ndarray | None
    """For each segment, this has a signed sum of its master weights and the size of such a sum."""
    ranks: list[lines.State]


@dataclass(frozen=True)
class JoinedStep:
    number: int
    loss_scale: float
    skipped: bool
    was_loaded: bool
    rows: list[Step]
    details: list[Detail]
    before: JoinedState
    after: JoinedState
    given: Gradient
    taps: Terms
    forwards: list[Forward]
    counts: np.ndarray | None
    """For each tensor, this is how many steps the optimizer says that it has taken."""
    groups: list[ParameterGroup]
    """These are what the update should use. They are empty if that is not known."""
    expected: Expected | None
    backward: WitnessPasses | None
    """This is the witness's, if it can stand for the run."""

    @property
    def same_forward(self) -> bool:
        ours = self.backward["forwards"] if self.backward else self.forwards
        return [each["outputs"] for each in ours] == [each["outputs"] for each in self.forwards]


@dataclass(frozen=True)
class Share:
    """Where one rank's numbers go among the whole model's. A pipeline's stage has only some tensors."""

    header: Header
    tensors: np.ndarray
    blocks: np.ndarray
    used: np.ndarray
    """These are the tensors that it computes with."""
    used_picks: np.ndarray
    first_segments: np.ndarray
    """This masks its segments that no earlier rank has. The other two masks follow from it."""
    first_picks: np.ndarray
    first_blocks: np.ndarray


class JoinedRun:
    def __init__(self, recording: Recording) -> None:
        headers = recording.headers
        self.recording = recording
        self.header = headers[0]
        self.is_watched = recording.script is not None
        self.setup = setup_of(recording)
        sizes = {name: size for own in headers for name, size in own["sizes"].items()}
        self.grid = Grid(sizes, self.header["resolution"])
        self.names = list(sizes)
        self.sizes = np.array(list(sizes.values()))
        self.layout = lines.layout_of(headers)
        self.is_whole = self._holds_one_model()
        self.absence = self._absence_of_witness()
        self.group_of = np.array([self.setup.group_of.get(name, 0) for name in self.names])
        unseen = self.setup.muon_matrices if self.setup.is_given_updates else []
        self.is_seen = ~np.isin(self.names, unseen)
        """For each tensor, this says whether its gradient reaches the optimizer. Other sketches are zero."""
        if self.is_whole:
            self._lay_out()

    def steps(self) -> Iterator[JoinedStep]:
        """These are the steps that every rank recorded in detail."""
        for number, rows in self.recording.steps.items() if self.is_whole else ():
            details = [row["detail"] for row in rows if row["detail"]]
            if len(details) == len(rows):
                yield self._step(number, rows, details)

    def terms(self, terms: Iterable[tuple[Share, Term]], loss_scale: float) -> Terms:
        """A pipeline's stages each give a part of a term."""
        terms = list(terms)
        places = sorted({(term["rank"], tuple(term["micros"])) for _, term in terms})
        rows = {place: row for row, place in enumerate(places)}
        sketches = np.zeros((len(places), self.grid.length))
        norms = np.full((len(places), len(self.names)), NO_GRADIENT)
        excesses = _excesses(terms)
        for (share, term), excess in zip(terms, excesses, strict=True):
            row = rows[term["rank"], tuple(term["micros"])]
            sketches[row, share.blocks] += unpack(term["sketch"]) / excess
            own = unpack(term["norms"])
            own = np.where(own == NO_GRADIENT, own, own / excess)
            norms[row, share.tensors] = np.maximum(norms[row, share.tensors], own)
        divisor = self.setup.ranks * loss_scale
        return Terms(
            [(rank, list(micros)) for rank, micros in places],
            np.where(self.is_seen[self.tensor_of_block], sketches / divisor, 0),
            np.maximum(norms, 0) * self.is_seen / divisor,
            (norms != NO_GRADIENT).any(0),
            sum(term["largest"] for _, term in terms),
        )

    def block_norms(self, sketch: np.ndarray) -> np.ndarray:
        """These are by tensor, as the results of the next two are."""
        return np.sqrt(np.bincount(self.tensor_of_block, sketch**2, len(self.names)))

    def pick_norms(self, picks: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self.tensor_of_pick, picks**2, len(self.names)))

    def segment_sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.tensor_of_segment, values, len(self.names))

    def pools(self, over: tuple[str, ...]) -> dict[Pool, list[int]]:
        """The segments that share their values of these keys."""
        pools: dict[Pool, list[int]] = {}
        for index, segment in enumerate(self.layout):
            pools.setdefault(tuple(cast(dict[str, Any], segment)[key] for key in over), []).append(index)
        return pools

    def blocks_in(self, segments: list[int]) -> np.ndarray:
        """This masks the blocks that lie wholly in these segments."""
        others = np.delete(self.tensor_of_segment, segments)
        return np.isin(self.segment_of_block, segments) | ~np.isin(self.tensor_of_block, others)

    def _holds_one_model(self) -> bool:
        headers = self.recording.headers
        data_ranks = {own["data_rank"] for own in headers}
        return (
            lines.covers(self.layout, self.grid.sizes)
            and all(own["resolution"] == self.header["resolution"] for own in headers)
            and all(own["sizes"].items() <= self.grid.sizes.items() for own in headers)
            and data_ranks == set(range(len(data_ranks)))
        )

    def _absence_of_witness(self) -> str | None:
        """zero.Init draws other numbers, and so may change the data that a workload makes after its model."""
        witnessed = self.recording.witnessed
        if not witnessed or witnessed["absence"] or not self.header["born_partitioned"]:
            return witnessed and witnessed["absence"]
        backward = witnessed["steps"][0]["backward"]
        pairs = zip(
            backward["forwards"] if backward else [], _forwards(self.recording.steps[1]), strict=False
        )
        if any(ours["samples"] == its["samples"] and ours["inputs"] != its["inputs"] for ours, its in pairs):
            return "Without zero.Init, the workload makes other data."
        return None

    def _lay_out(self) -> None:
        grid = self.grid
        tensors = np.arange(len(self.names))
        self.tensor_of_segment = np.array([grid.numbers[segment["name"]] for segment in self.layout])
        self.tensor_of_block = np.repeat(tensors, [blocks.count for blocks in grid.blocks.values()])
        self.segment_of_block = self._segment_of_block()
        """This is NO_SEGMENT for a block that lies across an edge."""
        picks = [grid.picks_in(segment) for segment in self.layout]
        self.tensor_of_pick = np.repeat(self.tensor_of_segment, list(map(len, picks)))
        self.tensor_of_common_pick = np.repeat(tensors, list(map(len, grid.picks.values())))

        # Every layout has a tensor's own picks, and beside them the ends of its own segments.
        starts = np.cumsum(self.sizes) - self.sizes
        held = starts[self.tensor_of_pick] + np.concatenate(picks)
        common = starts[self.tensor_of_common_pick] + np.concatenate(list(grid.picks.values()))
        order = np.argsort(held)
        self.common_picks = order[np.searchsorted(held[order], common).clip(max=len(held) - 1)]
        """This says where the tensors' own picks are among those of the segments."""

        firsts = lines.first_holders(self.recording.headers)
        self.shares = [self._share(*each) for each in zip(self.recording.headers, firsts, strict=True)]
        self.has_one_holder = all(map(all, firsts))

    def _segment_of_block(self) -> np.ndarray:
        owners = np.full(self.grid.length, NO_SEGMENT)
        for index, segment in enumerate(self.layout):
            name = segment["name"]
            length = self.grid.blocks[name].length
            end = segment["start"] + segment["length"]
            first_block = math.ceil(segment["start"] / length)
            end_block = None if end == self.grid.sizes[name] else end // length
            owners[self.grid.places[name]][first_block:end_block] = index
        return owners

    def _share(self, header: Header, firsts: list[bool]) -> Share:
        grid = self.grid
        tensors = np.array([grid.numbers[name] for name in header["sizes"]])
        used = np.array([grid.numbers[name] for name in header["types"]], dtype=int)
        blocks = _places_of(tensors, self.tensor_of_block)
        pairs = zip(header["segments"], firsts, strict=True)
        first_tensors = [grid.numbers[segment["name"]] for segment, is_first in pairs if is_first]
        first_segments = np.array(firsts, dtype=bool)
        return Share(
            header,
            tensors,
            blocks,
            used,
            used_picks=_places_of(used, self.tensor_of_common_pick),
            first_segments=first_segments,
            first_picks=np.repeat(first_segments, [len(grid.picks_in(each)) for each in header["segments"]]),
            first_blocks=np.isin(self.tensor_of_block[blocks], first_tensors),
        )

    def _step(self, number: int, rows: list[Step], details: list[Detail]) -> JoinedStep:
        witnessed = self.recording.witnessed
        expected = witnessed["steps"][number - 1] if witnessed and witnessed["steps"] else None
        terms = [
            (share, term) for share, own in zip(self.shares, details, strict=True) for term in own["terms"]
        ]
        counts = None
        if all(own["counts"] is not None for own in details):
            counts = np.zeros(len(self.names), dtype=int)
            counts[self.tensor_of_segment] = self._by_segment(np.array(own["counts"]) for own in details)
        return JoinedStep(
            number=number,
            loss_scale=rows[0]["loss_scale"],
            skipped=rows[0]["skipped"],
            was_loaded=any(own["was_loaded"] for own in details),
            rows=rows,
            details=details,
            before=self._state([self._before(rank, number, own) for rank, own in enumerate(details)]),
            after=self._state([own["after"] for own in details]),
            given=self._given(details),
            taps=self.terms(terms, rows[0]["loss_scale"]),
            forwards=_forwards(rows),
            counts=counts,
            groups=self.setup.groups.get(number, []),
            expected=expected,
            backward=expected["backward"] if expected and not self.absence else None,
        )

    def _before(self, rank: int, number: int, detail: Detail) -> lines.State:
        if detail["before"]:
            return detail["before"]
        earlier = self.recording.ranks[rank].steps[number - 1]["detail"]
        assert earlier
        return earlier["after"]

    def _state(self, ranks: list[lines.State]) -> JoinedState:
        keys = sorted({"weight"}.union(*(own["picks"] for own in ranks)))
        picks = {key: self._by_pick(own["picks"].get(key) for own in ranks) for key in keys}
        return JoinedState(picks, self._totals([own["totals"] for own in ranks]), ranks)

    def _given(self, details: list[Detail]) -> Gradient:
        sketch = np.zeros(self.grid.length)
        norms = []
        rates = []
        for share, detail in zip(self.shares, details, strict=True):
            given = detail["given"]
            segments = len(share.first_segments)
            if given:
                sketch[share.blocks[share.first_blocks]] += unpack(given["sketch"])[share.first_blocks]
            # `NO_GROUP` indexes the last of these.
            of_groups = np.array([*(np.ravel(own.get("lr", 0.0))[0] for own in detail["groups"]), math.nan])
            norms.append(unpack(given["norms"]) if given else np.zeros(segments))
            rates.append(of_groups[given["groups"]] if given else np.full(segments, math.nan))
        sketch[~self.is_seen[self.tensor_of_block]] = 0
        givens = [detail["given"] for detail in details]
        return Gradient(
            sketch,
            self._by_pick(given["picks"] if given else None for given in givens),
            self._by_segment(norms) * self.is_seen[self.tensor_of_segment],
            self._by_segment(rates),
            self._totals([given["change"] if given else "" for given in givens]),
        )

    def _by_pick(self, ranks: Iterable[Packed | None]) -> np.ndarray:
        """Zeros stand for what a rank does not have, such as a moment before the first update."""
        parts = [
            unpack(own)[share.first_picks] if own else np.zeros(share.first_picks.sum())
            for own, share in zip(ranks, self.shares, strict=True)
        ]
        return np.concatenate(parts)

    def _by_segment(self, ranks: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [own[share.first_segments] for own, share in zip(ranks, self.shares, strict=True)]
        )

    def _totals(self, ranks: list[Packed]) -> np.ndarray | None:
        holders = [
            (own, share) for own, share in zip(ranks, self.shares, strict=True) if share.first_segments.any()
        ]
        if not all(own for own, _ in holders):
            return None
        return np.concatenate([unpack(own).reshape(-1, 2)[share.first_segments] for own, share in holders])


def _places_of(tensors: np.ndarray, tensor_of_place: np.ndarray) -> np.ndarray:
    """The places of these tensors, in their order, in an array that has each tensor's side by side."""
    starts = np.searchsorted(tensor_of_place, tensors)
    lengths = np.searchsorted(tensor_of_place, tensors, side="right") - starts
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(starts, lengths) + within


def _excesses(terms: list[tuple[Share, Term]]) -> list[float]:
    """A wrong factor in a pipeline's stage is also in the gradient of each stage before it."""
    wrong = [(share.header["stage"], term) for share, term in terms if term.get("excess", 1) != 1]
    return [
        math.prod(
            other["excess"]
            for stage, other in wrong
            if other["rank"] == term["rank"]
            and stage >= share.header["stage"]
            and term["micros"][0] in other["micros"]
        )
        for share, term in terms
    ]


def _forwards(rows: list[Step]) -> list[Forward]:
    forwards = [each for row in rows if row["loop"] for each in row["loop"]["forwards"]]
    return sorted(forwards, key=lambda each: (each["rank"], each["micro"]))
