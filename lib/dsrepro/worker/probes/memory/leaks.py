"""Finds what holds memory that should have been freed: tensors that pile up, and engines that are over."""

from __future__ import annotations

import dataclasses
import gc
import inspect
import re
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dsrepro.contract.memory import FEWEST_RISES, Allocated, Holder, Kind, LeftOver
from dsrepro.worker.probes.memory.blocks import BlockTracker

# MERGED: (was holders.py) Says in a script's own names what keeps an object alive, by following Python's
# MERGED: references back from it.


# Each level costs one pass over all of Python's objects.
DEEPEST = 8
WIDEST = 200
_CONTAINERS = (dict, list, tuple, set)


def holder_of(held: list[Any], stops_at_attributes: bool) -> str | None:
    """`held` has the object, so that no variable of the caller's is taken for its holder.

    An attribute says most about a tensor. For an object with parts of its own it would only be one of those
    parts, so then the search goes on to a variable or a hook.
    """
    level = held
    seen = {id(held), *map(id, held)}
    hook = None
    for _ in range(DEEPEST):
        identities = set(map(id, level))
        referrers = _referrers_of(level, seen)
        names = [*_variables_among(referrers, identities), *_locals_among(identities)]
        if stops_at_attributes:
            names += _attributes_among(referrers, level)
        if names:
            return names[0]
        hook = hook or _hook_among(referrers, identities)
        level = referrers[:WIDEST]
        seen.update([id(level), id(referrers), *map(id, level)])
        if not level:
            break
    return hook


def _referrers_of(level: list[Any], seen: set[int]) -> list[Any]:
    return [each for each in gc.get_referrers(*level) if id(each) not in seen and type(each) is not FrameType]


def _variables_among(referrers: list[Any], identities: set[int]) -> Iterator[str]:
    for each in referrers:
        if type(each) is dict and "__builtins__" in each and "__name__" in each:
            where = "the script" if each["__name__"] == "__main__" else each["__name__"]
            yield from (f"the variable {name} of {where}" for name in _keys_of(each, identities))


def _locals_among(identities: set[int]) -> Iterator[str]:
    """The garbage collector does not list the variables of a function that is running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_ours = str(frame.f_globals.get("__name__")).startswith("dsrepro.")
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_ours:
            variables = frame.f_locals
            names = _keys_of(variables, identities)
            # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
            if type(variables) is dict and frame.f_trace is None:
                variables.clear()
            yield from (f"the variable {name} of {frame.f_code.co_name}" for name in names)
        frame = frame.f_back


def _attributes_among(referrers: list[Any], level: list[Any]) -> Iterator[str]:
    """An object refers to its attributes directly or through its dict, as Python sees fit."""
    identities = set(map(id, level))
    owners = [each for each in referrers if type(each) not in _CONTAINERS]
    dicts = [each for each in referrers if type(each) is dict]
    for owner in [*owners, *gc.get_referrers(*dicts[:WIDEST])]:
        attributes = vars(owner) if type(owner).__dictoffset__ else {}
        kind = owner if issubclass(type(owner), type) else type(owner)
        yield from (f"{kind.__name__}.{name}" for name in _keys_of(attributes, identities))


def _hook_among(referrers: list[Any], identities: set[int]) -> str | None:
    """torch keeps hooks in a dict by their handles' numbers, and the collector cannot see who holds that."""
    for each in referrers:
        for key, value in list(each.items()) if type(each) in (dict, OrderedDict) else ():
            if type(key) is int and type(value) is FunctionType and id(value) in identities:
                return f"the hook {value.__name__} of {value.__module__}"
    return None


def _keys_of(mapping: Any, identities: set[int]) -> list[str]:
    return [
        name
        for name, value in list(mapping.items())
        if id(value) in identities and isinstance(name, str) and name.isidentifier()
    ]


# MERGED: (was kinds.py) Tells what a storage is for from the objects that hold it.


# Of the attributes of DeepSpeed's optimizer wrappers, whose names vary with the release. The first holds.
_NAMES: dict[str, Kind | None] = {
    "norm|position|index|_id|offset|params_in|^ipg_.*params$|has_grad": None,
    "ipg|temp_grad": "buckets",
    "grad": "gradients",
    "fp32": "master weights",
    "bit16|fp16|bf16|lp_param": "weights",
}


def name_model(blocks: BlockTracker, model: nn.Module) -> None:
    for parameter in model.parameters():
        # FSDP updates its shards directly, and gathers rounded copies of them.
        _call(blocks, parameter, "master weights" if hasattr(parameter, "_local_tensor") else "weights")
        _call(blocks, getattr(parameter, "ds_tensor", None), "weights")
        _call(blocks, [parameter.grad, getattr(parameter, "grad_accum", None)], "gradients")


def name_optimizer(blocks: BlockTracker, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        _call(blocks, group["params"], "master weights")
        _call(blocks, [each.grad for each in group["params"]], "gradients")
    _call(blocks, list(optimizer.state.values()), "moments")


def name_wrapper(blocks: BlockTracker, wrapper: Any) -> None:
    for name, held in list(vars(wrapper).items()):
        if kind := _kind_named(name):
            _call(blocks, held, kind)


def rank_of_largest_piece(wrapper: Any) -> int | None:
    """ZeRO-1 and 2 cut each flat group into equal parts, and copy each piece of a gradient for its norm."""
    groups = getattr(wrapper, "round_robin_bit16_groups", None)
    if not groups:
        return None
    pieces = []
    for group, part in zip(groups, map(int, wrapper.partition_size), strict=True):
        start = 0
        for parameter in group:
            end = start + parameter.numel()
            for rank in range(start // part, -(-end // part)):
                pieces.append((min(end, (rank + 1) * part) - max(start, rank * part), rank))
            start = end
    return max(pieces)[1]


@cache
def _kind_named(attribute: str) -> Kind | None:
    return next((kind for pattern, kind in _NAMES.items() if re.search(pattern, attribute)), None)


def _call(blocks: BlockTracker, held: Any, kind: Kind) -> None:
    for tensor in tensors_in(held):
        if block := blocks.of(tensor):
            block.call(kind)


def tensors_in(held: Any) -> Iterator[Tensor]:
    if isinstance(held, Tensor):
        yield held
    elif isinstance(held, list | tuple | dict):
        for each in list(held.values() if isinstance(held, dict) else held):
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(held):
        yield from tensors_in([getattr(held, name, None) for name in ("buffer", "buffer_meta")])


# MERGED: (was leaks.py) Finds what holds memory that should have been freed: tensors that pile up, and
# MERGED: engines that are over.


# A search takes about a second.
MOST_SEARCHES = 4
Where = tuple[str, int, str]


@dataclass
class BuiltEngine:
    """An engine, and the optimizer that holds its memory."""

    engine: weakref.ref[Any]
    optimizer: weakref.ref[Any]
    was_destroyed: bool = False


class Leaks:
    def __init__(self, blocks: BlockTracker) -> None:
        self._blocks = blocks
        self._rises: Counter[Where] = Counter()
        self._settled: set[Where] = set()
        """These lines have been searched for, or their tensors have become fewer."""
        self._searches = 0
        self._engines: list[BuiltEngine] = []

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
            self._engines.append(BuiltEngine(weakref.ref(engine), weakref.ref(engine.optimizer)))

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

    def _bytes_of(self, built: BuiltEngine) -> int:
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
