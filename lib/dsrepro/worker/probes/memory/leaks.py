"""Finds what holds memory that should have been freed: tensors that pile up, and engines that are over."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsrepro.contract.memory import FEWEST_RISES, Allocated, Holder, LeftOver
from dsrepro.worker.probes.memory.blocks import Blocks
from dsrepro.worker.probes.memory.holders import holder_of
from dsrepro.worker.probes.memory.kinds import tensors_in

# A search takes about a second.
MOST_SEARCHES = 4
Where = tuple[str, int, str]


@dataclass
class Built:
    """An engine, and the optimizer that holds its memory."""

    engine: weakref.ref[Any]
    optimizer: weakref.ref[Any]
    was_destroyed: bool = False


class Leaks:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._rises: Counter[Where] = Counter()
        self._settled: set[Where] = set()
        """These lines have been searched for, or their tensors have become fewer."""
        self._searches = 0
        self._engines: list[Built] = []

    def holders_after(self, change: list[Allocated]) -> list[Holder]:
        """`change` is one step's, with its largest lines first."""
        gained: Counter[Where] = Counter()
        for line in change:
            gained[line["file"], line["line"], line["function"]] += line["bytes"]
        found = []
        for where, size in gained.most_common():
            self._rises[where] += size > 0
            if size < 0:
                self._settled.add(where)
            is_due = self._rises[where] >= FEWEST_RISES and where not in self._settled
            if is_due and self._searches < MOST_SEARCHES:
                self._settled.add(where)
                self._searches += 1
                found += self._holder_at(where)
        return found

    def note_engine(self, engine: Any) -> None:
        if engine.optimizer is not None:
            self._engines.append(Built(weakref.ref(engine), weakref.ref(engine.optimizer)))

    def note_destroyed(self, engine: Any) -> None:
        for each in self._engines:
            each.was_destroyed |= each.engine() is engine

    def left_over(self) -> LeftOver | None:
        """This comes as the process ends, when collecting garbage can change no reading."""
        if len(self._engines) < 2 and not any(each.was_destroyed for each in self._engines):
            return None
        gc.collect()
        last = self._engines[-1]
        # A script may train with several engines at once, and hardly ever deletes its last.
        over = [each for each in self._engines if each.engine() is None or each.was_destroyed]
        kept = [each for each in over if each is not last or (each.was_destroyed and each.engine() is None)]
        kept = [each for each in kept if self._bytes_of(each)]
        if not kept:
            return None
        return LeftOver(
            engines=len(kept),
            bytes=sum(map(self._bytes_of, kept)),
            were_destroyed=all(each.was_destroyed for each in kept),
            holder=holder_of([kept[0].optimizer()], stops_at_attributes=False),
        )

    def _bytes_of(self, built: Built) -> int:
        optimizer = built.optimizer()
        if optimizer is None:
            return 0
        inner = getattr(optimizer, "optimizer", optimizer)
        tensors = tensors_in([vars(optimizer), getattr(inner, "state", None)])
        return sum(block.size for block in set(map(self._blocks.of, tensors)) if block)

    def _holder_at(self, where: Where) -> list[Holder]:
        held = self._piled_up_at(where)
        name = holder_of(held, stops_at_attributes=True) if held else None
        if held and not name:
            return []
        return [Holder(file=where[0], line=where[1], function=where[2], name=name)]

    def _piled_up_at(self, where: Where) -> list[Tensor]:
        """A line's oldest storage may be a buffer and its newest in use, so this takes one between."""
        blocks = [each for each in self._blocks.live() if each.line[:3] == where and each.size]
        wanted = blocks[(len(blocks) - 1) // 2] if blocks else None
        # `isinstance` would ask each object for its class, which some answer with a warning.
        tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
        return [each for each in tensors if wanted and self._blocks.of(each) is wanted][:1]
