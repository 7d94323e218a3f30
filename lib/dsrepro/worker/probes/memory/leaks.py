"""What holds memory that should have been freed?

There are two kinds of leak. A line's tensors may pile up from step to step, or an engine that was deleted or
destroyed may keep its optimizer's memory. The probe tells `Leaks` of each step's change and of each engine.
When one looks like a leak, `holder_of` follows Python's references back from the object, until it comes to
something that the script's author would know by name:

    tensor  <-  dict  <-  list  <-  the attribute `history` of a Meter        gives "Meter.history"

Take care when editing: any list, dict or closure of ours that refers to the object is a referrer too.
"""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from dsrepro.contract.memory import FEWEST_RISES, Allocated, Holder, LeftOver
from dsrepro.worker.probes.memory.blocks import BlockTracker, tensors_in

# A search takes about a second.
MOST_SEARCHES = 4
# It goes back so many levels of references, and follows so many objects in each. A level costs one pass over
# all of Python's objects.
DEEPEST = 8
WIDEST = 200
_CONTAINERS = (dict, list, tuple, set)


class _Place(NamedTuple):
    """A line of source, whatever kinds of tensor it makes and on whichever side."""

    file: str
    line: int
    function: str


@dataclass
class _BuiltEngine:
    """An engine, and the optimizer that holds its memory."""

    engine: weakref.ref[Any]
    optimizer: weakref.ref[Any]
    was_destroyed: bool = False

    @property
    def was_deleted(self) -> bool:
        return self.engine() is None


class Leaks:
    """Decides when a line or an engine looks enough like a leak to search for its holder."""

    def __init__(self, blocks: BlockTracker) -> None:
        self._blocks = blocks
        self._rises: Counter[_Place] = Counter()
        """In how many steps each line's bytes have risen."""
        self._settled: set[_Place] = set()
        """The lines that have been searched for, or whose bytes have fallen in some step."""
        self._searches = 0
        self._engines: list[_BuiltEngine] = []

    def holders_after(self, change: list[Allocated]) -> list[Holder]:
        """Takes one step's change, and returns the holders of the lines that now count as growing."""
        gained: Counter[_Place] = Counter()
        for allocated in change:
            gained[_Place(allocated["file"], allocated["line"], allocated["function"])] += allocated["bytes"]
        holders = []
        # The searches are few, so the line that gained the most goes first.
        for place, size in gained.most_common():
            if size > 0:
                self._rises[place] += 1
            elif size < 0:
                self._settled.add(place)
            is_growing = self._rises[place] >= FEWEST_RISES and place not in self._settled
            if is_growing and self._searches < MOST_SEARCHES:
                self._settled.add(place)
                self._searches += 1
                if holder := self._holder_at(place):
                    holders.append(holder)
        return holders

    def note_engine(self, engine: Any) -> None:
        if engine.optimizer is not None:
            self._engines.append(_BuiltEngine(weakref.ref(engine), weakref.ref(engine.optimizer)))

    def note_destroyed(self, engine: Any) -> None:
        for built in self._engines:
            if built.engine() is engine:
                built.was_destroyed = True

    def left_over(self) -> LeftOver | None:
        """Finds the engines that are over, and whose optimizers still hold memory.

        It collects garbage, so call it only at the end, when that can change no reading.
        """
        if len(self._engines) < 2 and not any(built.was_destroyed for built in self._engines):
            return None
        gc.collect()
        *earlier, last = self._engines
        # A script may train with several engines at once, so only one that it has given up is over.
        over = [built for built in earlier if built.was_deleted or built.was_destroyed]
        # It hardly ever deletes its last one, so that counts only if it was both destroyed and deleted.
        if last.was_destroyed and last.was_deleted:
            over.append(last)
        leaking = [built for built in over if self._bytes_held_by(built)]
        if not leaking:
            return None
        return LeftOver(
            engines=len(leaking),
            bytes=sum(map(self._bytes_held_by, leaking)),
            were_destroyed=all(built.was_destroyed for built in leaking),
            holder=holder_of([leaking[0].optimizer()], stops_at_attributes=False),
        )

    def _bytes_held_by(self, built: _BuiltEngine) -> int:
        optimizer = built.optimizer()
        if optimizer is None:
            return 0
        # DeepSpeed's wrapper has the weights and buckets, and the optimizer within it has the moments.
        inner = getattr(optimizer, "optimizer", optimizer)
        tensors = tensors_in([vars(optimizer), getattr(inner, "state", None)])
        return sum(block.size for block in set(map(self._blocks.find, tensors)) if block)

    def _holder_at(self, place: _Place) -> Holder | None:
        """Returns None if the search fails, and a holder with no name if Python has none of the tensors."""
        held = self._one_piled_up_at(place)
        name = None
        if held:
            name = holder_of(held, stops_at_attributes=True)
            if not name:
                return None
        return Holder(file=place.file, line=place.line, function=place.function, name=name)

    def _one_piled_up_at(self, place: _Place) -> list[Tensor]:
        """Returns one of a line's tensors in a list, as `holder_of` wants it, or else an empty list."""
        blocks = [
            block
            for block in self._blocks.live()
            if (block.line.file, block.line.number, block.line.function) == place and block.size
        ]
        if not blocks:
            return []
        # A line's oldest storage may be a buffer and its newest in use, so this takes one between.
        wanted = blocks[(len(blocks) - 1) // 2]
        # `isinstance` would ask each object for its class, which some answer with a warning.
        tensors = (candidate for candidate in gc.get_objects() if issubclass(type(candidate), Tensor))
        return [tensor for tensor in tensors if self._blocks.find(tensor) is wanted][:1]


def holder_of(held: list[Any], stops_at_attributes: bool) -> str | None:
    """Says in a script's own names what keeps an object alive: a variable, an attribute or a hook.

    `held` is a list with the object in it, so that no variable of the caller's is taken for its holder.

    An attribute says most about a tensor. For an object with parts of its own it would only be one of those
    parts, so without `stops_at_attributes` the search goes on to a variable or a hook.
    """
    level = held
    seen = {id(held), *map(id, held)}
    hook = None
    for _ in range(DEEPEST):
        identities = set(map(id, level))
        referrers = _referrers_of(level, seen)
        names = [*_globals_among(referrers, identities), *_locals_among(identities)]
        if stops_at_attributes:
            names += _attributes_among(referrers, level)
        if names:
            return names[0]
        # A hook is named only if no later level has a variable.
        hook = hook or _hook_among(referrers, identities)
        level = referrers[:WIDEST]
        # Our own two lists refer to the next level's objects too.
        seen.update([id(level), id(referrers), *map(id, level)])
        if not level:
            break
    return hook


def _referrers_of(level: list[Any], seen: set[int]) -> list[Any]:
    return [
        referrer
        for referrer in gc.get_referrers(*level)
        if id(referrer) not in seen and type(referrer) is not FrameType
    ]


def _globals_among(referrers: list[Any], identities: set[int]) -> Iterator[str]:
    for referrer in referrers:
        is_a_modules_globals = (
            type(referrer) is dict and "__builtins__" in referrer and "__name__" in referrer
        )
        if is_a_modules_globals:
            where = "the script" if referrer["__name__"] == "__main__" else referrer["__name__"]
            yield from (f"the variable {name} of {where}" for name in _names_in(referrer, identities))


def _locals_among(identities: set[int]) -> Iterator[str]:
    """Walks the stack, since the garbage collector does not list the variables of a running function."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_ours = str(frame.f_globals.get("__name__")).startswith("dsrepro.")
        is_a_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_a_function and not is_ours:
            variables = frame.f_locals
            names = _names_in(variables, identities)
            # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
            if type(variables) is dict and frame.f_trace is None:
                variables.clear()
            yield from (f"the variable {name} of {frame.f_code.co_name}" for name in names)
        frame = frame.f_back


def _attributes_among(referrers: list[Any], level: list[Any]) -> Iterator[str]:
    identities = set(map(id, level))
    # An object refers to its attributes directly or through its dict, as Python sees fit.
    owners = [referrer for referrer in referrers if type(referrer) not in _CONTAINERS]
    dicts = [referrer for referrer in referrers if type(referrer) is dict]
    for owner in [*owners, *gc.get_referrers(*dicts[:WIDEST])]:
        attributes = vars(owner) if type(owner).__dictoffset__ else {}
        owners_class = owner if issubclass(type(owner), type) else type(owner)
        yield from (f"{owners_class.__name__}.{name}" for name in _names_in(attributes, identities))


def _hook_among(referrers: list[Any], identities: set[int]) -> str | None:
    """torch keeps hooks in a dict by their handles' numbers, and the collector cannot see who holds that."""
    for referrer in referrers:
        if type(referrer) not in (dict, OrderedDict):
            continue
        for key, value in list(referrer.items()):
            if type(key) is int and type(value) is FunctionType and id(value) in identities:
                return f"the hook {value.__name__} of {value.__module__}"
    return None


def _names_in(namespace: Any, identities: set[int]) -> list[str]:
    """Returns the names under which a namespace has one of these objects."""
    return [
        name
        for name, value in list(namespace.items())
        if id(value) in identities and isinstance(name, str) and name.isidentifier()
    ]
