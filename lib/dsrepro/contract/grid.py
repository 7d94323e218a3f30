"""Which numbers stand for a tensor, and in which steps are they read, so that a recording stays small?

A *sketch* cuts a flat tensor into blocks, and sums each with random signs. It is linear, every element counts
in it, and its norm estimates the tensor's. *Picks* are single elements, for what is not linear.

    elements   a  b  c  d  e  f  g  h  i
    sketch     (a-b+c)  (d-e+f)  (g-h+i)
    picks         b           f  g

The recorder, the witness and the judge each build a `Grid` from the same sizes and `Resolution`, and so agree
on every block and pick without sending any. `depth_of` and `is_kept` say how much of each step is recorded.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

from dsrepro.contract.recording import Resolution, Segment

# These two limits are for each tensor.
MOST_BLOCKS = 128
MOST_PICKS = 64
WIDEST_ROW = 8191
# The ranks share so many terms in a step. A rank with more micro-batches than its share pools some.
MOST_TERMS = 48
# So many elements are picked at each end of a segment.
_EDGE_PICKS = 2

# A watched script's first steps are all detailed. There are fewer of them in a large run, so that ranks times
# tensors times first steps stays under `_TENSORS_IN_FIRST_STEPS`, unless that leaves too few.
FIRST_STEPS = 24
_FEWEST_FIRST_STEPS = 4
_TENSORS_IN_FIRST_STEPS = 100_000
_FIRST_WHOLE_STEPS = 3
# After so many steps only one line in two is kept, after twice as many one in four, and so on.
THINNED_FROM = 2000
FEWEST_UNTHINNED = 100


class Depth(IntEnum):
    """How much of a step is read. Each includes those before it."""

    CHEAP = 0
    """Loss, norm, learning rate, and a few elements of the weights."""
    DETAILED = 1
    """Every element of each gradient, and the picks of the update."""
    WHOLE = 2
    """Every element of the weights and of their update."""


@dataclass(frozen=True)
class Blocks:
    """How a flat tensor is cut for its sketch: as if padded with zeros and viewed as [count, rows, width]."""

    count: int
    rows: int
    width: int
    """It is odd, so that a block's signs do not line up with a matrix's rows."""

    @classmethod
    def of(cls, size: int, most: int, widest_row: int = WIDEST_ROW) -> Blocks:
        """Cuts a tensor of `size` elements into at most `most` blocks."""
        least_length = max(1, math.ceil(size / most))
        rows = math.ceil(least_length / widest_row)
        width = math.ceil(least_length / rows) | 1
        count = math.ceil(size / (rows * width))
        return cls(count, rows, width)

    @property
    def length(self) -> int:
        """The number of elements in one block."""
        return self.rows * self.width


class Grid:
    """The blocks and picks of each of a model's tensors. The model's sketch is theirs, laid end to end."""

    def __init__(self, sizes: dict[str, int], resolution: Resolution) -> None:
        self.sizes = sizes
        self.numbers = {name: number for number, name in enumerate(sizes)}
        self.blocks: dict[str, Blocks] = {}
        self.picks: dict[str, np.ndarray] = {}
        """The picked places in each flat tensor, which are the same however it is sharded."""
        self.places: dict[str, slice] = {}
        """Where each tensor is in the whole model's sketch."""
        self.length = 0
        """The length of the whole model's sketch."""
        for name, size in sizes.items():
            blocks = Blocks.of(size, resolution["blocks"], resolution["widest_row"])
            seed_name = name if resolution["picks_by_name"] else ""
            self.blocks[name] = blocks
            self.picks[name] = _random_places(seed_name, size, resolution["picks"])
            self.places[name] = slice(self.length, self.length + blocks.count)
            self.length += blocks.count

        counts = np.array([blocks.count for blocks in self.blocks.values()], dtype=int)
        self.is_block = np.arange(counts.max(initial=0)) < counts[:, None]
        """This has a row for each tensor, which is true for as many columns as it has blocks."""

    def picks_in(self, segment: Segment) -> np.ndarray:
        """Returns the tensor's picks that lie in a segment, and its two ends, where sharding goes wrong."""
        start = segment["start"]
        end = start + segment["length"]
        edges = [*range(start, start + _EDGE_PICKS), *range(end - _EDGE_PICKS, end)]
        places = {*self.picks[segment["name"]].tolist(), *edges}
        return np.array(sorted(place for place in places if start <= place < end), dtype=int)


def fine_resolution(tensors: int, ranks: int) -> Resolution:
    """Returns the resolution for our own loop, which takes few steps, and whose time does not count."""
    # The tensors share a budget of blocks and picks, so a model with more tensors gets fewer for each.
    return {
        "blocks": _clamp(16384 // tensors, 32, MOST_BLOCKS),
        "widest_row": WIDEST_ROW,
        "picks": _clamp(8192 // tensors, 24, MOST_PICKS),
        "picks_by_name": True,
        "terms": MOST_TERMS // ranks,
        "first_steps": None,
    }


def lean_resolution(tensors: int, ranks: int) -> Resolution:
    """Returns the resolution for a watched script, which may be large and long, and must not be slowed."""
    return {
        "blocks": _clamp(2048 // tensors, 8, MOST_BLOCKS),
        "widest_row": 511,
        "picks": _clamp(2048 // tensors, 8, MOST_PICKS),
        "picks_by_name": False,
        "terms": min(8 if tensors <= 64 else 4, MOST_TERMS // ranks),
        "first_steps": _clamp(_TENSORS_IN_FIRST_STEPS // (tensors * ranks), _FEWEST_FIRST_STEPS, FIRST_STEPS),
    }


def depth_of(step: int, resolution: Resolution) -> Depth:
    """Returns how much of a step is read: the first steps in detail, and later ones at widening gaps.

    Later steps are read in pairs, since some faults show only from one step to the next. With 24 first steps,
    those that are read whole are 1 to 3, 23 and 24, 35 and 36, 53 and 54, and so on.
    """
    first_steps = resolution["first_steps"]
    if first_steps is None or step <= _FIRST_WHOLE_STEPS:
        return Depth.WHOLE
    # A run that is too large for all the first steps also gets wider gaps.
    growth = 1.5 if first_steps == FIRST_STEPS else 4
    end_of_pair = first_steps
    while end_of_pair < step:
        end_of_pair = math.ceil(end_of_pair * growth)
    if step >= end_of_pair - 1:
        return Depth.WHOLE
    return Depth.DETAILED if step <= first_steps else Depth.CHEAP


def is_kept(step: int, ranks: int) -> bool:
    """Whether the line of a cheap step is written. Thinning begins sooner where over 16 ranks write."""
    thinned_from = _clamp(16 * THINNED_FROM // ranks, FEWEST_UNTHINNED, THINNED_FROM)
    stride = 1 << (step // thinned_from).bit_length()
    return step % stride == 0


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


@lru_cache(maxsize=4096)
def _random_places(seed_name: str, size: int, count: int) -> np.ndarray:
    """Returns up to `count` sorted places in a flat tensor, which are the same in every process."""
    if size <= count:
        return np.arange(size)
    # This is the one generator whose draws numpy promises never to change.
    generator = np.random.RandomState(zlib.crc32(seed_name.encode()))
    return np.unique(generator.randint(size, size=count))
