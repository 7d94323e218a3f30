"""How much would torch's caching allocator reserve for a run's tensors?

A GPU fills up with what is reserved, which is more than what is in use. The allocator takes segments from the
driver, splits them into pieces for tensors, and keeps the pieces that are freed for later ones. A hollow run
has no such allocator, so `most_reserved` replays its allocations through a model of one.

The rules are those of c10/cuda/CUDACachingAllocator.cpp at its default settings, for one stream.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

MIB = 1 << 20
# Every request is rounded up to a multiple of this.
SMALLEST_BLOCK = 512
# Requests of up to the first size are small, and share segments of the second.
LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
# Other requests under the first size share segments of the second. Larger ones get a segment of their own.
SMALLEST_ALONE = 10 * MIB
SHARED_SEGMENT = 20 * MIB

Request = tuple[Hashable, int]
"""A storage and its new size, which is 0 once it is freed."""
EMPTY_CACHE: Request = (None, 0)


def most_reserved(requests: Iterable[Request]) -> int:
    """Returns the peak, on a card so large that the allocator is never forced to give its cache back."""
    allocator = _CachingAllocator()
    pieces: dict[Hashable, _Piece] = {}
    most = 0
    for storage, size in requests:
        if storage is None:
            allocator.empty_cache()
            continue
        # A storage that grows gets its new block before it gives up the old one.
        old = pieces.pop(storage, None)
        if size:
            pieces[storage] = allocator.allocate(size)
        if old:
            allocator.free(old)
        most = max(most, allocator.reserved)
    return most


@dataclass(eq=False, slots=True)
class _Piece:
    """A part of a segment, linked to its neighbours in that segment."""

    address: int
    size: int
    is_small: bool
    is_free: bool = False
    before: _Piece | None = None
    after: _Piece | None = None


class _CachingAllocator:
    def __init__(self) -> None:
        self.reserved = 0
        self._next_address = 0
        # Small and large requests never share a segment. Each has a pool of free pieces, under `is_small`.
        # A pool has entries of (size, address, piece) in order, so the first that fits is the best fit.
        self._pools: dict[bool, list[tuple[int, int, _Piece]]] = {True: [], False: []}

    def allocate(self, wanted: int) -> _Piece:
        size = _rounded_up(wanted, SMALLEST_BLOCK)
        is_small = size <= LARGEST_SMALL
        pool = self._pools[is_small]
        best_fit = bisect_left(pool, (size,))
        if best_fit < len(pool):
            _, _, piece = pool.pop(best_fit)
        else:
            piece = self._new_segment(size, is_small)
        piece.is_free = False
        # A remainder is split off only if a request from the same pool could use it.
        spare = piece.size - size
        is_worth_splitting = spare >= SMALLEST_BLOCK if is_small else spare > LARGEST_SMALL
        if is_worth_splitting:
            rest = _Piece(piece.address + size, spare, is_small, before=piece, after=piece.after)
            if piece.after:
                piece.after.before = rest
            piece.after = rest
            piece.size = size
            self._cache(rest)
        return piece

    def free(self, piece: _Piece) -> None:
        """Puts a piece back into its pool, merged with whichever of its neighbours are free."""
        if piece.after and piece.after.is_free:
            self._uncache(piece.after)
            _absorb_next(piece)
        if piece.before and piece.before.is_free:
            piece = piece.before
            self._uncache(piece)
            _absorb_next(piece)
        self._cache(piece)

    def empty_cache(self) -> None:
        """Only a segment of which no part is in use can go back to the driver."""
        for pool in self._pools.values():
            whole_segments = [piece for _, _, piece in pool if not (piece.before or piece.after)]
            for piece in whole_segments:
                self._uncache(piece)
                self.reserved -= piece.size

    def _new_segment(self, size: int, is_small: bool) -> _Piece:
        if is_small:
            size = SMALL_SEGMENT
        elif size < SMALLEST_ALONE:
            size = SHARED_SEGMENT
        else:
            size = _rounded_up(size, SMALL_SEGMENT)
        segment = _Piece(self._next_address, size, is_small)
        self._next_address += size
        self.reserved += size
        return segment

    def _cache(self, piece: _Piece) -> None:
        piece.is_free = True
        insort(self._pools[piece.is_small], (piece.size, piece.address, piece))

    def _uncache(self, piece: _Piece) -> None:
        pool = self._pools[piece.is_small]
        del pool[bisect_left(pool, (piece.size, piece.address))]


def _absorb_next(piece: _Piece) -> None:
    assert piece.after
    piece.size += piece.after.size
    piece.after = piece.after.after
    if piece.after:
        piece.after.before = piece


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
