"""What did the whole model do in a step? This joins the ranks' lines, so no check need know who held what.

`JoinedRun` takes a `Recording`. Its `steps()` gives a `JoinedStep` for each step that every rank recorded in
detail, with flat arrays over the whole model. Each such array runs along one of four axes:

    tensor    A trained parameter, in the order of `JoinedRun.names`.
    segment   The part of one tensor that one rank's optimizer holds: all of it, or a piece of a ZeRO shard.
    block     One entry of a sketch, which is a signed sum of a run of a tensor's elements.
    pick      A single element that was read as it is. `contract/grid.py` explains blocks and picks.

    tensors    |----------- fc1.weight -----------|--- fc2.weight ----|
    segments   |------- rank 0 -------|-- rank 1 -|----- rank 1 ------|
    blocks     |------|------|------|------|------|----|----|----|----|
    picks       ^^     ^      ^     ^^ ^^   ^   ^^ ^^     ^    ^    ^^

Arrays such as `tensor_of_block` lead from one axis to another. Where several ranks hold the same segment, as
without ZeRO, the first rank's counts. `checks/replicas.py` holds the other ranks against it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from dsrepro.analysis.judge.setup import setup_of
from dsrepro.contract import recording as lines
from dsrepro.contract.grid import Grid
from dsrepro.contract.recording import NO_GRADIENT, Detail, Forward, Header, Packed, Step, Term, unpack
from dsrepro.contract.witness import Orthogonalized, ParameterGroup, WitnessedStep, WitnessPasses
from dsrepro.values.mirrors import Pool
from dsrepro.values.recording import Recording

Picks = dict[str, np.ndarray]
"""The picks of the master weights, under `weight`, and of each moment, such as Adam's `exp_avg_sq`."""
Totals = np.ndarray
"""A row for each segment or tensor, with a sketch of just one block. Its two columns are these."""
SUM = 0  # A signed sum of all the elements.
SIZE = 1  # How large such a sum typically is, which is about the norm of those elements.
NO_SEGMENT = -1


@dataclass(frozen=True)
class Terms:
    """The micro-batches' gradients of one step, scaled so that their sum is the step's mean gradient."""

    places: list[tuple[int, list[int]]]
    """For each term, this has its rank and its micro-batches."""
    sketches: np.ndarray
    """Its shape is [terms, blocks]."""
    norms: np.ndarray
    """Its shape is [terms, tensors]."""
    reached: np.ndarray
    """A mask of the tensors for which any term has a gradient."""
    largest: float
    """In fp16, no element of any sum of terms is larger than this while it carries the loss scale."""


@dataclass(frozen=True)
class GivenGradient:
    """What reached the optimizer, after reduction, unscaling and clipping."""

    sketch: np.ndarray
    picks: np.ndarray
    norms: np.ndarray
    """The exact norm of each segment."""
    learning_rates: np.ndarray
    """The rate that the optimizer had for each segment. It is NaN where the optimizer got no gradient."""
    change: Totals | None
    """By segment, this is the total of how the optimizer's formula should move every element."""


@dataclass(frozen=True)
class JoinedState:
    """The master weights and the optimizer's moments, before or after an update."""

    picks: Picks
    totals: Totals | None
    """These are of the master weights, by segment. They are None unless the step was read whole."""
    ranks: list[lines.State]
    """What each rank wrote, for the checks that look at a rank's own model and buffers."""


@dataclass(frozen=True)
class JoinedStep:
    """One step that every rank recorded in detail, with what the witness made of it."""

    number: int
    loss_scale: float
    skipped: bool
    was_loaded: bool
    """Whether weights or a checkpoint were loaded just before it."""
    rows: list[Step]
    """Each rank's line, as it was written."""
    details: list[Detail]
    """The detailed part of each of those lines."""
    before: JoinedState
    after: JoinedState
    given: GivenGradient
    taps: Terms
    """The terms as the recorder's hooks saw autograd make them in the engine's own backward passes."""
    forwards: list[Forward]
    """Our own loop's forward passes, by rank and micro-batch. A watched script has none here."""
    counts: np.ndarray | None
    """For each tensor, this is how many steps the optimizer says that it has taken."""
    groups: list[ParameterGroup]
    """The rates and settings that the update should use. There are none if that is not known."""
    expected: WitnessedStep | None
    """All that the witness says of this step, if there is a witness."""
    witness_passes: WitnessPasses | None
    """The witness's forward and backward passes, if it ran them and they can stand for the engine's."""

    @property
    def same_forward(self) -> bool:
        """Whether the witness's outputs are the engine's, bit for bit. It is true without a witness."""
        repeated = self.witness_passes["forwards"] if self.witness_passes else self.forwards
        return [forward["outputs"] for forward in repeated] == [
            forward["outputs"] for forward in self.forwards
        ]

    @property
    def orthogonalized(self) -> Orthogonalized | None:
        """What the witness found of Muon's matrices, if there are any."""
        return self.expected["orthogonalized"] if self.expected else None


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank's numbers go among the whole model's. A pipeline's stage has only some tensors."""

    header: Header
    tensors: np.ndarray
    """The tensors in this rank's sketches, in its order."""
    blocks: np.ndarray
    """For each entry of this rank's sketches, this is its place in the whole model's."""
    model_tensors: np.ndarray
    """The tensors that this rank's model computes with."""
    model_picks: np.ndarray
    """For each pick of this rank's model, this is its place among the run's common picks."""
    first_segments: np.ndarray
    """A mask of this rank's segments that no earlier rank has. The other two masks follow from it."""
    first_picks: np.ndarray
    first_blocks: np.ndarray


PlacedTerm = tuple[RankPlacement, Term]


class JoinedRun:
    """A recording seen as one model. Unless `is_whole`, it has no steps, and no arrays between the axes."""

    def __init__(self, recording: Recording) -> None:
        headers = recording.headers
        self.recording = recording
        self.header = headers[0]
        self.is_watched = recording.script is not None
        """Whether this is someone's own script, and not our loop."""
        self.setup = setup_of(recording)

        sizes = {name: size for header in headers for name, size in header["sizes"].items()}
        self.grid = Grid(sizes, self.header["resolution"])
        self.names = list(sizes)
        self.sizes = np.array(list(sizes.values()))
        self.layout = lines.layout_of(headers)
        """The segments, which between them hold each element once."""
        self.is_whole = self._ranks_hold_one_model()
        self.no_witness_reason = self._why_witness_is_absent()
        """Why the witness's passes are missing or cannot be used. It is None for a watched script."""
        self.group_of = np.array([self.setup.group_of.get(name, 0) for name in self.names])
        """For each tensor, this is its place in a step's `groups`."""

        # Under ZeRO, Muon's matrices reach the optimizer already orthogonalized.
        unseen = self.setup.muon_matrices if self.setup.is_given_updates else []
        self.is_seen = ~np.isin(self.names, unseen)
        """A mask of the tensors whose gradient reaches the optimizer. The others' sketches are zeroed."""
        if self.is_whole:
            self._index_axes()

    def steps(self) -> Iterator[JoinedStep]:
        """Yields the steps that every rank recorded in detail. Each is joined anew as it is asked for."""
        if not self.is_whole:
            return
        for number, rows in self.recording.steps.items():
            details = [row["detail"] for row in rows if row["detail"]]
            if len(details) == len(rows):
                yield self._join_step(number, rows, details)

    def block_norms(self, sketch: np.ndarray) -> np.ndarray:
        """Returns the norm of each tensor's part of a sketch, which estimates that tensor's norm."""
        return self._norms_by_tensor(self.tensor_of_block, sketch)

    def pick_norms(self, picks: np.ndarray) -> np.ndarray:
        """Returns the norm of each tensor's picks."""
        return self._norms_by_tensor(self.tensor_of_pick, picks)

    def common_pick_norms(self, picks: np.ndarray) -> np.ndarray:
        """Returns the same for the common picks, which leave out the ends of the segments."""
        return self._norms_by_tensor(self.tensor_of_common_pick, picks)

    def segment_norms(self, values: np.ndarray) -> np.ndarray:
        """Takes a value for each segment, and returns the norm of each tensor's."""
        return self._norms_by_tensor(self.tensor_of_segment, values)

    def segment_sums(self, values: np.ndarray) -> np.ndarray:
        """Takes a value for each segment, and returns the sum of each tensor's."""
        return np.bincount(self.tensor_of_segment, values, len(self.names))

    def pools(self, over: tuple[str, ...]) -> dict[Pool, list[int]]:
        """Groups the segments by these keys of theirs. `("stage", "rank")` gives a pool for each shard."""
        pools: dict[Pool, list[int]] = {}
        for index, segment in enumerate(self.layout):
            fields = cast(dict[str, object], segment)
            pool = tuple(fields[key] for key in over)
            pools.setdefault(pool, []).append(index)
        return pools

    def blocks_in(self, segments: list[int]) -> np.ndarray:
        """Returns a mask of the blocks that lie wholly in these segments."""
        is_in_one_segment = np.isin(self.segment_of_block, segments)
        # A block across an edge counts too, if all of its tensor's segments are among these.
        tensors_held_elsewhere = np.delete(self.tensor_of_segment, segments)
        return is_in_one_segment | ~np.isin(self.tensor_of_block, tensors_held_elsewhere)

    def join_terms(self, terms: list[PlacedTerm], loss_scale: float) -> Terms:
        """Joins recorded terms, of which each stage of a pipeline gives a part, and unscales them."""
        places = sorted({(term["rank"], tuple(term["micros"])) for _, term in terms})
        row_of_place = {place: row for row, place in enumerate(places)}
        sketches = np.zeros((len(places), self.grid.length))
        norms = np.full((len(places), len(self.names)), NO_GRADIENT)

        # If the engine put a wrong factor on a backward pass, the taps saw it too. It is divided out here,
        # so that the sum is what was promised, and the engine's gradient departs from it.
        for (placement, term), excess in zip(terms, _excess_factors(terms), strict=True):
            row = row_of_place[term["rank"], tuple(term["micros"])]
            sketches[row, placement.blocks] += unpack(term["sketch"]) / excess
            term_norms = unpack(term["norms"])
            term_norms = np.where(term_norms == NO_GRADIENT, term_norms, term_norms / excess)
            norms[row, placement.tensors] = np.maximum(norms[row, placement.tensors], term_norms)

        # The division by the accumulation comes before the taps, so it is in the terms already.
        divisor = self.setup.ranks * loss_scale
        return Terms(
            places=[(rank, list(micros)) for rank, micros in places],
            sketches=np.where(self.is_seen[self.tensor_of_block], sketches / divisor, 0),
            norms=np.maximum(norms, 0) * self.is_seen / divisor,
            reached=(norms != NO_GRADIENT).any(0),
            largest=sum(term["largest"] for _, term in terms),
        )

    def _norms_by_tensor(self, tensor_of_value: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(tensor_of_value, values**2, len(self.names)))

    # These run once, on the headers.

    def _ranks_hold_one_model(self) -> bool:
        """Whether the segments cover every element, and the ranks agree on the sizes and the resolution."""
        headers = self.recording.headers
        data_ranks = {header["data_rank"] for header in headers}
        return (
            lines.covers(self.layout, self.grid.sizes)
            and all(header["resolution"] == self.header["resolution"] for header in headers)
            and all(header["sizes"].items() <= self.grid.sizes.items() for header in headers)
            and data_ranks == set(range(len(data_ranks)))
        )

    def _why_witness_is_absent(self) -> str | None:
        witnessed = self.recording.witnessed
        if not witnessed:
            return None
        if witnessed["absence"] or not self.header["born_partitioned"]:
            return witnessed["absence"]

        # zero.Init draws other random numbers, and so may change the data that a workload makes after its
        # model. The same samples then give other inputs.
        passes = witnessed["steps"][0]["backward"]
        witness_forwards = passes["forwards"] if passes else []
        engine_forwards = _sorted_forwards(self.recording.steps[1])
        for repeated, original in zip(witness_forwards, engine_forwards, strict=False):
            if repeated["samples"] == original["samples"] and repeated["inputs"] != original["inputs"]:
                return "Without zero.Init, the workload makes other data."
        return None

    def _index_axes(self) -> None:
        """Builds the arrays that lead from one axis to another, and from each rank to the whole model."""
        grid = self.grid
        tensors = np.arange(len(self.names))
        self.tensor_of_segment = np.array([grid.numbers[segment["name"]] for segment in self.layout])
        self.tensor_of_block = np.repeat(tensors, [blocks.count for blocks in grid.blocks.values()])
        self.segment_of_block = self._find_segment_of_block()
        """This is NO_SEGMENT for a block that lies across the edge of a segment."""
        picks_by_segment = [grid.picks_in(segment) for segment in self.layout]
        self.tensor_of_pick = np.repeat(self.tensor_of_segment, list(map(len, picks_by_segment)))

        # The *common* picks are those that a tensor has however it is sharded: all but the segments' ends.
        # They are matched with the segments' picks by their element's place in the flattened model.
        self.tensor_of_common_pick = np.repeat(tensors, list(map(len, grid.picks.values())))
        tensor_starts = np.cumsum(self.sizes) - self.sizes
        all_places = tensor_starts[self.tensor_of_pick] + np.concatenate(picks_by_segment)
        common_places = tensor_starts[self.tensor_of_common_pick] + np.concatenate(list(grid.picks.values()))
        order = np.argsort(all_places)
        in_sorted = np.searchsorted(all_places[order], common_places).clip(max=len(all_places) - 1)
        self.common_picks = order[in_sorted]
        """For each common pick, this is its place among all the picks."""

        headers = self.recording.headers
        is_first_by_rank = lines.first_holders(headers)
        self.placements = [
            self._place_rank(header, is_first)
            for header, is_first in zip(headers, is_first_by_rank, strict=True)
        ]
        self.has_one_holder = all(all(is_first) for is_first in is_first_by_rank)
        """Whether each element is updated by only one rank, as under ZeRO."""

    def _find_segment_of_block(self) -> np.ndarray:
        segment_of_block = np.full(self.grid.length, NO_SEGMENT)
        for index, segment in enumerate(self.layout):
            name = segment["name"]
            block_length = self.grid.blocks[name].length
            end = segment["start"] + segment["length"]
            first_block = math.ceil(segment["start"] / block_length)
            # A tensor's last block may be short, and still lies wholly in the segment that ends the tensor.
            end_block = None if end == self.grid.sizes[name] else end // block_length
            segment_of_block[self.grid.places[name]][first_block:end_block] = index
        return segment_of_block

    def _place_rank(self, header: Header, is_first: list[bool]) -> RankPlacement:
        """`is_first` says of each of the rank's segments whether no earlier rank has it."""
        grid = self.grid
        segments = header["segments"]
        tensors = np.array([grid.numbers[name] for name in header["sizes"]])
        model_tensors = np.array([grid.numbers[name] for name in header["types"]], dtype=int)
        blocks = _places_of(tensors, self.tensor_of_block)
        first_segments = np.array(is_first, dtype=bool)
        first_tensors = [grid.numbers[segments[index]["name"]] for index in np.flatnonzero(first_segments)]
        return RankPlacement(
            header=header,
            tensors=tensors,
            blocks=blocks,
            model_tensors=model_tensors,
            model_picks=_places_of(model_tensors, self.tensor_of_common_pick),
            first_segments=first_segments,
            first_picks=np.repeat(first_segments, [len(grid.picks_in(segment)) for segment in segments]),
            first_blocks=np.isin(self.tensor_of_block[blocks], first_tensors),
        )

    # These run for each step. Their lists have an entry for each rank.

    def _join_step(self, number: int, rows: list[Step], details: list[Detail]) -> JoinedStep:
        witnessed = self.recording.witnessed
        expected = witnessed["steps"][number - 1] if witnessed and witnessed["steps"] else None
        loss_scale = rows[0]["loss_scale"]
        terms: list[PlacedTerm] = []
        for placement, detail in zip(self.placements, details, strict=True):
            terms += [(placement, term) for term in detail["terms"]]
        counts = self._join_counts(details)
        states_before = [self._state_before(rank, number, detail) for rank, detail in enumerate(details)]
        return JoinedStep(
            number=number,
            loss_scale=loss_scale,
            skipped=rows[0]["skipped"],
            was_loaded=any(detail["was_loaded"] for detail in details),
            rows=rows,
            details=details,
            before=self._join_state(states_before),
            after=self._join_state([detail["after"] for detail in details]),
            given=self._join_given(details),
            taps=self.join_terms(terms, loss_scale),
            forwards=_sorted_forwards(rows),
            counts=counts,
            groups=self.setup.groups.get(number, []),
            expected=expected,
            witness_passes=expected["backward"] if expected and not self.no_witness_reason else None,
        )

    def _state_before(self, rank: int, number: int, detail: Detail) -> lines.State:
        """A line leaves out its starting state if that is what the step before left."""
        if detail["before"]:
            return detail["before"]
        earlier = self.recording.ranks[rank].steps[number - 1]["detail"]
        assert earlier
        return earlier["after"]

    def _join_counts(self, details: list[Detail]) -> np.ndarray | None:
        if any(detail["counts"] is None for detail in details):
            return None
        counts = np.zeros(len(self.names), dtype=int)
        counts[self.tensor_of_segment] = self._join_segments(np.array(detail["counts"]) for detail in details)
        return counts

    def _join_state(self, states: list[lines.State]) -> JoinedState:
        keys = sorted({"weight"}.union(*(state["picks"] for state in states)))
        picks = {key: self._join_picks(state["picks"].get(key) for state in states) for key in keys}
        return JoinedState(picks, self._join_totals([state["totals"] for state in states]), states)

    def _join_given(self, details: list[Detail]) -> GivenGradient:
        sketch = np.zeros(self.grid.length)
        norms = []
        rates = []
        for placement, detail in zip(self.placements, details, strict=True):
            given = detail["given"]
            group_rates = [np.ravel(group.get("lr", 0.0))[0] for group in detail["groups"]]
            if given:
                # A shard's sketch is that of its tensors with zeros elsewhere, so such sketches add up.
                is_first = placement.first_blocks
                sketch[placement.blocks[is_first]] += unpack(given["sketch"])[is_first]
                norms.append(unpack(given["norms"]))
                # A segment without a gradient has `NO_GROUP`, which is -1, and so gets the NaN.
                rates.append(np.array([*group_rates, math.nan])[given["groups"]])
            else:
                segment_count = len(placement.first_segments)
                norms.append(np.zeros(segment_count))
                rates.append(np.full(segment_count, math.nan))
        sketch[~self.is_seen[self.tensor_of_block]] = 0

        givens = [detail["given"] for detail in details]
        return GivenGradient(
            sketch=sketch,
            picks=self._join_picks(given["picks"] if given else None for given in givens),
            norms=self._join_segments(norms) * self.is_seen[self.tensor_of_segment],
            learning_rates=self._join_segments(rates),
            change=self._join_totals([given["change"] if given else "" for given in givens]),
        )

    def _join_picks(self, by_rank: Iterable[Packed | None]) -> np.ndarray:
        """Zeros stand for what a rank does not have, such as a moment before the first update."""
        parts = []
        for packed, placement in zip(by_rank, self.placements, strict=True):
            is_first = placement.first_picks
            parts.append(unpack(packed)[is_first] if packed else np.zeros(is_first.sum()))
        return np.concatenate(parts)

    def _join_segments(self, by_rank: Iterable[np.ndarray]) -> np.ndarray:
        pairs = zip(by_rank, self.placements, strict=True)
        return np.concatenate([values[placement.first_segments] for values, placement in pairs])

    def _join_totals(self, by_rank: list[Packed]) -> Totals | None:
        """Returns None if a rank whose segments count has not read its totals in this step."""
        parts = []
        for packed, placement in zip(by_rank, self.placements, strict=True):
            if not placement.first_segments.any():
                continue
            if not packed:
                return None
            parts.append(unpack_totals(packed)[placement.first_segments])
        return np.concatenate(parts)


def unpack_totals(packed: Packed) -> Totals:
    """Unpacks the totals that one rank wrote."""
    return unpack(packed).reshape(-1, 2)


def _places_of(tensors: np.ndarray, tensor_of_place: np.ndarray) -> np.ndarray:
    """Returns the places of these tensors, in their order, in an array that is sorted by tensor.

    For example, the tensors [2, 0] have the places [3, 4, 0, 1] in [0, 0, 1, 2, 2].
    """
    starts = np.searchsorted(tensor_of_place, tensors)
    lengths = np.searchsorted(tensor_of_place, tensors, side="right") - starts
    offsets = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(starts, lengths) + offsets


def _excess_factors(terms: list[PlacedTerm]) -> list[float]:
    """Returns, for each term, how many times the promised factor the engine put on its backward pass."""
    wrong_terms = [
        (placement.header["stage"], term) for placement, term in terms if term.get("excess", 1) != 1
    ]
    factors = []
    for placement, term in terms:
        # Gradients flow back through a pipeline, so a stage's wrong factor is also in each stage before it.
        factor: float = 1
        for stage, wrong in wrong_terms:
            is_same_pass = wrong["rank"] == term["rank"] and term["micros"][0] in wrong["micros"]
            if is_same_pass and stage >= placement.header["stage"]:
                factor *= wrong["excess"]
        factors.append(factor)
    return factors


def _sorted_forwards(rows: list[Step]) -> list[Forward]:
    forwards = [forward for row in rows if row["loop"] for forward in row["loop"]["forwards"]]
    return sorted(forwards, key=lambda forward: (forward["rank"], forward["micro"]))
