"""Keeps a few elements of all that a script loads, and holds the next step's weights against them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.weights import Copy, Loaded, Misplaced, Names
from dsrepro.worker.measures import type_name
from dsrepro.worker.models import shape_of
from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.recorder.masters import Counts, steps_taken
from dsrepro.worker.recorder.recorder import part_of
from dsrepro.worker.watching.copies import (
    HeldRange,
    Picks,
    copies_of,
    fingerprints,
    is_readable,
    optimizer_tensors,
    persistent_buffers,
    picks_of,
    stale_among,
)
from dsrepro.worker.watching.trainee import Trainee
from dsrepro.worker.watching.writer import plain_names

# MERGED: (was loads.py) Keeps a few elements of all that a script loads, and holds the next step's weights
# MERGED: against them.


MOST_LISTED = 1000


@dataclass
class LoadedWeight:
    """What a load had for one parameter."""

    picks: Picks
    dtype: str
    """This is the parameter's at the time, to which the values were rounded."""
    is_misnamed: bool = False
    missed: Picks | None = None
    """This is what the parameter held just after the load, if the load may not have reached it."""


@dataclass(frozen=True)
class Slot:
    """A parameter is known by its module and attribute, since FSDP and others replace the object itself."""

    module: nn.Module
    attribute: str

    @property
    def weight(self) -> Tensor:
        return self.module._parameters[self.attribute]  # type: ignore[return-value]


class Loads:
    """It holds what has been loaded since the last step began."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._report = _empty_report()
        self._sources: weakref.WeakKeyDictionary[nn.Module, dict[str, LoadedWeight]] = (
            weakref.WeakKeyDictionary()
        )
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._resumed: weakref.WeakKeyDictionary[Any, tuple[int, float]] = weakref.WeakKeyDictionary()
        """For each optimizer, these are the updates so far and the learning rate that came with them."""
        self._unfit: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._ignoring_sizes: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._missed_buffers: weakref.WeakKeyDictionary[nn.Module, dict[str, Picks]] = (
            weakref.WeakKeyDictionary()
        )
        """These are the buffers that `from_pretrained` did not fill, with what each held just after it."""
        self._by: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def after_state_dict(self, model: nn.Module, state: Mapping[str, Any], unused: list[str]) -> None:
        """`unused` are the keys that torch found no place for."""
        slots = slots_of(model)
        keys = {name: name for name in slots if name in state}
        # A few such keys may be meant for other layers with like names, but hardly most of them.
        if len(unused) > len(state) / 2:
            names = Names(slots)
            keys = {name: key for key in unused if (name := names.of(key))} | keys
        sources = self._keep(model, "load_state_dict", slots, state, keys)
        if state and slots and not keys and len(unused) == len(state):
            self._unfit.add(model)
        # A copy into an ordinary parameter cannot fail, and a hook may convert the values on purpose.
        doubtful = {name: slots[name].weight for name in sources if not _is_ordinary(slots[name].weight)}
        for name, copies in copies_of(doubtful, []).items():
            sources[name].missed = copies.get("model", Picks(0, np.zeros(0), "float32"))
        for name, source in sources.items():
            source.is_misnamed = keys[name] != name

    def after_pretrained(self, model: nn.Module, state: Mapping[str, Any], ignores_sizes: bool) -> None:
        """`state` is what the files hold."""
        conversions = getattr(model, "_weight_conversions", None) or []
        if getattr(model, "hf_quantizer", None) or any(
            getattr(each, "operations", None) for each in conversions
        ):
            self._by[model] = "from_pretrained"
            return  # The model rightly holds other values than its files.
        slots = slots_of(model)
        names = Names(slots)
        keys = {name: key for key in state if (name := names.of(key))} | {
            name: name for name in slots if name in state
        }
        renamed = {key: state[key] for key in state.keys() - set(keys.values())}
        keys |= _paired_by_value({name: slots[name] for name in slots.keys() - keys.keys()}, renamed)
        sources = self._keep(model, "from_pretrained", slots, state, keys)
        if state and slots and not keys:
            self._unfit.add(model)
        for name, copies in copies_of({name: slots[name].weight for name in sources}, []).items():
            if "model" in copies and not copies["model"].equals(sources[name].picks):
                sources[name].missed = copies["model"]
        # A base model's own prefix is expected. With any other, transformers only prints a warning.
        for name, source in sources.items():
            source.is_misnamed = bool(source.missed) and keys[name].startswith(("module.", "_orig_mod."))
        missed = [
            name for name in sources if sources[name].missed and hasattr(slots[name].weight, "ds_tensor")
        ]
        if ignores_sizes and len(missed) > len(sources) / 2:
            self._ignoring_sizes.add(model)
        self._note_missed_buffers(model, state)

    def maybe_loaded(self, model: nn.Module) -> list[Tensor]:
        """These are all its weights, unless the files could be compared and so show which are new."""
        slots = slots_of(model).values()
        loaded = [slot.weight for slot in slots if slot.attribute in self._sources.get(slot.module, {})]
        return loaded or list(model.parameters())

    def after_optimizer(self, optimizer: Any) -> None:
        self._counts[optimizer] = steps_taken(optimizer)
        self._resumed[optimizer] = self._counts[optimizer], _first_rate(optimizer)

    def after_resuming(self, trainee: Trainee) -> None:
        """The engine's count has come from the checkpoint, with or without the optimizer's state."""
        updates = trainee.engine.global_steps - trainee.engine.skipped_steps
        self._resumed[trainee.optimizer] = updates, _first_rate(trainee.optimizer)

    def after_checkpoint(
        self, trainee: Trainee, before: list[int], read: set[int], wants_optimizer: bool
    ) -> None:
        """`before` are the weights' fingerprints before the load, and `read` those of all that it read."""
        engine = trainee.engine
        report = self._report
        self._sources.clear()
        self._missed_buffers.clear()
        self._by[engine.module] = "load_checkpoint"
        report["optimizer"] = "not judged" if wants_optimizer else "left out"
        if trainee.obstacle():
            return
        weights = fingerprints_of_weights(trainee)
        masters, moments = optimizer_tensors(trainee)
        unread = [
            name
            for name, own in zip(masters, fingerprints(masters.values()), strict=True)
            if own and own not in read
        ]
        if not unread or set(weights) <= read | {0}:
            report["arrived"] = len(trainee.weights)
        elif weights == before:
            report["lost"] += [Misplaced(name=name, copy="model") for name in trainee.weights]

        # Fingerprints can only be found again in a checkpoint that is cut as this run is.
        is_cut_alike = getattr(engine, "loaded_checkpoint_dp_world_size", None) == engine.dp_world_size
        if (
            not (wants_optimizer and read and is_cut_alike)
            or getattr(engine, "load_universal_checkpoint", bool)()
        ):
            return
        # A script may ask for master weights that are made from the 16-bit ones.
        if engine.zero_load_from_fp32_weights():
            report["lost"] += [Misplaced(name=name, copy="master") for name in unread]
        keeps_moments = any(
            "betas" in group or group.get("momentum") for group in trainee.optimizer.param_groups
        )
        updates = engine.global_steps - engine.skipped_steps if keeps_moments and masters else 0
        is_lost = not set(fingerprints(moments)) <= read | {0} or (updates and not trainee.optimizer.state)
        report["optimizer"] = "lost" if is_lost else "arrived"
        self._counts[trainee.optimizer] = updates

    def found_nothing(self) -> None:
        self._report["found_nothing"] = True

    def judge(self, trainee: Trainee, step: int, counts: Counts) -> Loaded | None:
        """This comes as a step begins. `counts` is empty if the step does not read them."""
        if not (self._by or self._counts or self._report["found_nothing"]):
            return None
        report = self._report
        report["step"] = step
        modules = {module for root in trainee.roots.values() for module in root.modules()}
        # What was loaded into a wrapper, or into a part, has reached the model too.
        report["by"] = sorted(
            {by for module, by in self._by.items() if not modules.isdisjoint(module.modules())}
        )
        report["fits_nothing"] = not self._unfit.isdisjoint(trainee.roots.values())
        report["ignored_sizes"] = any(not modules.isdisjoint(each.modules()) for each in self._ignoring_sizes)
        if report["by"]:
            self._judge_weights(trainee, report)
        loaded_count = self._counts.get(trainee.optimizer)
        count = max(counts.values(), default=None)
        if loaded_count and count is not None and report["optimizer"] != "lost":
            report["optimizer"] = "arrived" if count else "lost"
        if trainee.optimizer in self._resumed:
            report["updates"], report["lr"] = self._resumed[trainee.optimizer]
        self._forget()
        has_news = report["by"] or loaded_count or report["found_nothing"]
        return report if has_news else None

    def _judge_weights(self, trainee: Trainee, report: Loaded) -> None:
        slots = _slots_in(trainee)
        weights = _weights_of(trainee)
        sources = [self._sources.get(slot.module, {}).get(slot.attribute) for slot in slots.values()]
        copies = copies_of(weights, [] if trainee.obstacle() else trainee.shards())
        if "load_checkpoint" in report["by"] and not any(sources):
            report["lost"] += stale_among(copies, trainee.has_decayed_masters)
        elif any(sources):
            for (name, own), source in zip(copies.items(), sources, strict=True):
                _sort_into(report, name, own, source, trainee)
        report["lost"] += [Misplaced(name=name, copy="model") for name in self._lost_buffers(trainee)]
        for key in ("lost", "misnamed", "changed", "new"):
            del report[key][MOST_LISTED:]

    def _note_missed_buffers(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Under ZeRO-3 transformers loads by a way of its own, which has passed buffers over."""
        places = {name: (module, attribute) for name, module, attribute in persistent_buffers(model)}
        names = Names(places)
        keys = {name: key for key in state if (name := names.of(key))}
        keys |= {name: name for name in places if name in state}
        for name, key in keys.items():
            given = state[key]
            module, attribute = places[name]
            buffer = getattr(module, attribute)
            if is_readable(given) and is_readable(buffer) and given.shape == buffer.shape:
                wanted, found = picks_of([HeldRange.whole(given), HeldRange.whole(buffer)])
                if not found.equals(wanted):
                    self._missed_buffers.setdefault(module, {})[attribute] = found

    def _lost_buffers(self, trainee: Trainee) -> list[str]:
        """A script may have filled such a buffer itself since."""
        lost = []
        for prefix, root in trainee.roots.items():
            for name, module, attribute in persistent_buffers(root):
                missed = self._missed_buffers.get(module, {}).get(attribute)
                if missed and picks_of([HeldRange.whole(getattr(module, attribute))])[0].equals(missed):
                    lost.append(prefix + name)
        return plain_names(lost)

    def _keep(
        self,
        model: nn.Module,
        by: str,
        slots: dict[str, Slot],
        state: Mapping[str, Any],
        keys: dict[str, str],
    ) -> dict[str, LoadedWeight]:
        """`keys` are those of `state`, by the name of the parameter that each is meant for."""
        self._by[model] = by
        fitting = {
            name: state[key]
            for name, key in keys.items()
            if is_readable(state[key])
            and state[key].shape == shape_of(slots[name].weight)
            and slots[name].weight.is_floating_point()
        }
        sources = {}
        for name, picks in zip(fitting, picks_of(list(map(HeldRange.whole, fitting.values()))), strict=True):
            slot = slots[name]
            sources[name] = LoadedWeight(picks, type_name(slot.weight))
            self._sources.setdefault(slot.module, {})[slot.attribute] = sources[name]
        return sources


def fingerprints_of_weights(trainee: Trainee) -> list[int]:
    return fingerprints(map(part_of, trainee.weights.values()))


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """A tied weight has only its first name."""
    slots: dict[int, tuple[str, Slot]] = {}
    for path, module in model.named_modules():
        for attribute, weight in module._parameters.items():
            if weight is not None and shape_of(weight).numel():
                slots.setdefault(id(weight), (f"{path}.{attribute}".lstrip("."), Slot(module, attribute)))
    return dict(slots.values())


def _slots_in(trainee: Trainee) -> dict[str, Slot]:
    return {
        prefix + name: slot for prefix, root in trainee.roots.items() for name, slot in slots_of(root).items()
    }


def _weights_of(trainee: Trainee) -> dict[str, Tensor]:
    """These are in the order of the slots, and the frozen ones are among them."""
    slots = _slots_in(trainee)
    weights = [trainee.stored(slot.weight) for slot in slots.values()]
    return dict(zip(plain_names(slots), weights, strict=True))


def _first_rate(optimizer: Any) -> float:
    rate = optimizer.param_groups[0].get("lr")
    return math.nan if rate is None else float(rate)


def _sort_into(
    report: Loaded, name: str, copies: dict[Copy, Picks], source: LoadedWeight | None, trainee: Trainee
) -> None:
    model = copies.get("model")
    if source is None:
        report["new"].append(name)
    elif model is None or not len(model.beside(source.picks)[0]):
        return  # It was resized, or other ranks hold all its picks.
    elif model.equals(source.picks, source.dtype):
        lost = stale_among({name: copies}, trainee.has_decayed_masters)
        report["lost"] += lost
        report["arrived"] += not lost
    elif source.is_misnamed:
        report["misnamed"].append(name)
    elif source.missed and model.equals(source.missed):
        report["lost"].append(Misplaced(name=name, copy="model"))
    else:
        report["changed"].append(name)


def _paired_by_value(slots: dict[str, Slot], state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """transformers renames the keys of some models as it loads them."""
    tensors = {key: each for key, each in state.items() if is_readable(each)} if slots else {}
    picks = dict(zip(tensors, picks_of(list(map(HeldRange.whole, tensors.values()))), strict=True))
    for name, copies in copies_of({name: slot.weight for name, slot in slots.items()}, []).items():
        alike = (key for key, each in tensors.items() if each.shape == shape_of(slots[name].weight))
        key = next((key for key in alike if "model" in copies and copies["model"].equals(picks[key])), None)
        if key:
            yield name, key


def _is_ordinary(weight: Tensor) -> bool:
    return is_readable(weight) and not hasattr(weight, "ds_tensor")


def _empty_report() -> Loaded:
    return {
        "row": "loaded",
        "step": 0,
        "by": [],
        "arrived": 0,
        "lost": [],
        "misnamed": [],
        "changed": [],
        "new": [],
        "fits_nothing": False,
        "optimizer": "not judged",
        "found_nothing": False,
    }


# MERGED: (was draws.py) Finds weights whose random initialization is lost, because ZeRO-3 had already
# MERGED: partitioned them.  A partitioned weight is an empty tensor, so `normal_` on it changes nothing and
# MERGED: raises no error. Gathering it and partitioning it again gives it a new empty storage. So a weight
# MERGED: that still has the storage that was drawn into has not been written since.


_DRAWS = ("normal_", "uniform_")


class LostDraws:
    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}
        """These go by their address. Each is kept so that no other storage gets that address."""
        self._parts: dict[Tensor, bytes] = {}
        """A script may gather a new head only to look at it, so that goes by its values too."""
        self._tapped: list[str] = []

    def begin(self) -> None:
        """torch's methods are only tapped from `zero.Init` until an engine is built."""
        for name in _DRAWS:
            if name not in vars(Tensor):
                wrap(Tensor, name, self._draw)
                self._tapped.append(name)

    def end(self, model: nn.Module) -> list[str]:
        """This gives the names of the model's weights that were last written by a lost draw."""
        while self._tapped:
            delattr(Tensor, self._tapped.pop())
        parts = self._parts
        self._parts = {}
        return [
            name
            for name, weight in model.named_parameters()
            if self._was_missed(weight) or (weight in parts and parts[weight] == _part_of(weight))
        ]

    def after_loading(self, model: nn.Module, loaded: list[Tensor]) -> None:
        """A loader may initialize what it has already loaded, and then a lost draw does no harm."""
        for weight in filter(self._was_missed, loaded):
            del self._storages[weight.untyped_storage()._cdata]
        for weight in filter(self._was_missed, model.parameters()):
            part = _part_of(weight)
            if part:
                self._parts[weight] = part

    def _was_missed(self, weight: Tensor) -> bool:
        return hasattr(weight, "ds_id") and weight.untyped_storage()._cdata in self._storages

    def _draw(self, draw: Callable[..., Tensor], tensor: Tensor, *given: Any, **named: Any) -> Tensor:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.numel():
            storage = tensor.untyped_storage()
            self._storages[storage._cdata] = storage
        return draw(tensor, *given, **named)


def _part_of(weight: Tensor) -> bytes:
    """These are a few values of this rank's part."""
    part = copies_of({"": weight}, [])[""].get("model")
    return part.values.tobytes() if part else b""
