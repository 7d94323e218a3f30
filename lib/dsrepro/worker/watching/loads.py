"""Whether what a script loaded has arrived in every copy of the weights that training uses.

`on_files.py` calls an `after_` method of `Loads` after each load, which keeps a few elements (`Picks`) of
each tensor that was handed in. A script may load several times, build its engine afterwards, or repair a load
itself. So nothing is concluded until the next step begins. The follower then calls `judge`, which compares
those elements with the weights and gives the `loaded` line. docs/checkpoints.md lists what that can find.

`LostDraws`, at the end, finds weights whose random initialization did not arrive.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.weights import Copy, KeyMatcher, Loaded, Misplaced
from dsrepro.worker.measures import dtype_name
from dsrepro.worker.models import shape_of
from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.recorder.masters import Counts, steps_taken
from dsrepro.worker.recorder.recorder import tensor_on_this_rank
from dsrepro.worker.watching.copies import (
    Picks,
    copies_of,
    fingerprints,
    is_readable,
    masters_and_moments,
    persistent_buffers,
    picks_of,
    stale_among,
)
from dsrepro.worker.watching.training import WatchedTraining
from dsrepro.worker.watching.writer import plain_names

MOST_LISTED = 1000
_RANDOM_FILLS = ("normal_", "uniform_")


@dataclass(frozen=True)
class Slot:
    """Where a parameter sits. It is known by that, since FSDP and others replace the object itself."""

    module: nn.Module
    attribute: str

    @property
    def weight(self) -> Tensor:
        return self.module._parameters[self.attribute]  # type: ignore[return-value]


@dataclass
class _LoadedWeight:
    """What a load had for one parameter."""

    picks: Picks
    dtype: str
    """The parameter's type at the time, to which the values were rounded."""
    is_misnamed: bool = False
    held_after_load: Picks | None = None
    """What the parameter held just after the load. It is only kept if the load may not have reached it."""


class _ResumePoint(NamedTuple):
    updates: int
    lr: float


class Loads:
    """What has been loaded since the last step began. Models and optimizers are held weakly."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._report = _empty_report()
        self._loaded_by: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        """For each model, the name of the function that loaded into it last."""
        self._sources: weakref.WeakKeyDictionary[nn.Module, dict[str, _LoadedWeight]] = (
            weakref.WeakKeyDictionary()
        )
        """What was loaded for each `Slot`, by its module and then its attribute."""
        self._missed_buffers: weakref.WeakKeyDictionary[nn.Module, dict[str, Picks]] = (
            weakref.WeakKeyDictionary()
        )
        """The buffers that `from_pretrained` did not fill, with what each held just after it."""
        self._models_no_key_fit: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._models_ignoring_sizes: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loaded_step_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._resume_points: weakref.WeakKeyDictionary[Any, _ResumePoint] = weakref.WeakKeyDictionary()

    # Loads that name their tensors.

    def after_state_dict(self, model: nn.Module, state: Mapping[str, Any], unused: list[str]) -> None:
        """Follows `load_state_dict`. `unused` are the keys that torch found no place for."""
        slots = slots_of(model)
        keys = {name: name for name in slots if name in state}
        # A few unused keys may be meant for other layers with like names. If most are, their prefix is wrong.
        if len(unused) > len(state) / 2:
            keys = _keys_by_similar_name(slots, unused) | keys
        sources = self._keep_picks(model, "load_state_dict", slots, state, keys)
        if state and slots and not keys and len(unused) == len(state):
            self._models_no_key_fit.add(model)

        # A copy into an ordinary parameter cannot fail, and a hook may convert the values on purpose.
        doubtful = {name: slots[name].weight for name in sources if not _is_ordinary(slots[name].weight)}
        for name, copies in copies_of(doubtful).items():
            no_picks = Picks(first=0, values=np.zeros(0), dtype="float32")
            sources[name].held_after_load = copies.get("model", no_picks)
        for name, source in sources.items():
            source.is_misnamed = keys[name] != name

    def after_pretrained(self, model: nn.Module, state: Mapping[str, Any], ignores_sizes: bool) -> None:
        """Follows `from_pretrained`. `state` is what its files hold."""
        if _converts_as_it_loads(model):
            self._loaded_by[model] = "from_pretrained"
            return

        slots = slots_of(model)
        keys = _keys_by_name(slots, state)
        unpaired_tensors = {key: state[key] for key in state.keys() - set(keys.values())}
        unpaired_slots = {name: slots[name] for name in slots.keys() - keys.keys()}
        keys |= _keys_by_value(unpaired_slots, unpaired_tensors)
        sources = self._keep_picks(model, "from_pretrained", slots, state, keys)
        if state and slots and not keys:
            self._models_no_key_fit.add(model)

        missed_under_zero_3 = 0
        for name, copies in copies_of({name: slots[name].weight for name in sources}).items():
            source = sources[name]
            if "model" in copies and not copies["model"].equals(source.picks):
                source.held_after_load = copies["model"]
                # A base model's own prefix is expected. With a wrapper's, transformers only prints a warning.
                source.is_misnamed = keys[name].startswith(("module.", "_orig_mod."))
                if hasattr(slots[name].weight, "ds_tensor"):
                    missed_under_zero_3 += 1
        if ignores_sizes and missed_under_zero_3 > len(sources) / 2:
            self._models_ignoring_sizes.add(model)
        self._note_missed_buffers(model, state)

    def maybe_loaded(self, model: nn.Module) -> list[Tensor]:
        """The weights that were loaded. If the files could not be compared, any may have been."""
        loaded = [slot.weight for slot in slots_of(model).values() if self._source_of(slot)]
        return loaded or list(model.parameters())

    def _keep_picks(
        self,
        model: nn.Module,
        by: str,
        slots: dict[str, Slot],
        state: Mapping[str, Any],
        keys: dict[str, str],
    ) -> dict[str, _LoadedWeight]:
        """`keys` are those of `state`, by the name of the parameter that each is meant for."""
        self._loaded_by[model] = by
        fitting = {name: state[key] for name, key in keys.items() if _fits(state[key], slots[name].weight)}
        sources = {}
        for name, picks in zip(fitting, picks_of(fitting.values()), strict=True):
            slot = slots[name]
            sources[name] = _LoadedWeight(picks, dtype_name(slot.weight))
            self._sources.setdefault(slot.module, {})[slot.attribute] = sources[name]
        return sources

    def _source_of(self, slot: Slot) -> _LoadedWeight | None:
        return self._sources.get(slot.module, {}).get(slot.attribute)

    def _note_missed_buffers(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Under ZeRO-3 transformers loads by a way of its own, which has been seen to pass buffers over."""
        places = {name: (module, attribute) for name, module, attribute in persistent_buffers(model)}
        for name, key in _keys_by_name(places, state).items():
            in_file = state[key]
            module, attribute = places[name]
            buffer = getattr(module, attribute)
            if is_readable(in_file) and is_readable(buffer) and in_file.shape == buffer.shape:
                wanted, held = picks_of([in_file, buffer])
                if not held.equals(wanted):
                    self._missed_buffers.setdefault(module, {})[attribute] = held

    # Checkpoints and optimizers.

    def after_optimizer(self, optimizer: Any) -> None:
        """Follows an optimizer's own `load_state_dict`."""
        updates = steps_taken(optimizer)
        self._loaded_step_counts[optimizer] = updates
        self._resume_points[optimizer] = _ResumePoint(updates, _first_rate(optimizer))

    def after_resuming(self, training: WatchedTraining) -> None:
        """The engine's count of steps has come from a checkpoint, with or without the optimizer's state."""
        optimizer = training.optimizer
        self._resume_points[optimizer] = _ResumePoint(training.engine_updates, _first_rate(optimizer))

    def after_finding_no_checkpoint(self) -> None:
        self._report["found_nothing"] = True

    def after_checkpoint(
        self, training: WatchedTraining, before: list[int], read: set[int], wants_optimizer: bool
    ) -> None:
        """Follows `load_checkpoint`, whose flat tensors have no names and so go by their fingerprints.

        `before` are those of the weights before the load, and `read` those of all tensors in its files.
        """
        engine = training.engine
        report = self._report
        # A checkpoint replaces whatever was loaded before it.
        self._sources.clear()
        self._missed_buffers.clear()
        self._loaded_by[engine.module] = "load_checkpoint"
        report["optimizer"] = "not judged" if wants_optimizer else "left out"
        if training.obstacle():
            return

        weights = fingerprints_of_weights(training)
        masters, moments = masters_and_moments(training)
        # A tensor of zeros has the fingerprint 0, and tells nothing about where it came from.
        explained = read | {0}
        master_prints = zip(masters, fingerprints(masters.values()), strict=True)
        unread_masters = [name for name, fingerprint in master_prints if fingerprint not in explained]
        if not unread_masters or set(weights) <= explained:
            report["arrived"] = len(training.weights)
        elif weights == before:
            report["lost"] += [Misplaced(name=name, copy="model") for name in training.weights]

        # Flat tensors can only be found again in a checkpoint that is sharded as this run is.
        is_sharded_alike = getattr(engine, "loaded_checkpoint_dp_world_size", None) == engine.dp_world_size
        if not (wants_optimizer and read and is_sharded_alike):
            return
        if getattr(engine, "load_universal_checkpoint", lambda: False)():
            return
        # A config may ask for master weights that are made from the 16-bit ones, and are then in no file.
        if engine.zero_load_from_fp32_weights():
            report["lost"] += [Misplaced(name=name, copy="master") for name in unread_masters]

        updates = training.engine_updates if _keeps_moments(training.optimizer) and masters else 0
        has_other_moments = not set(fingerprints(moments)) <= explained
        lacks_moments = updates and not training.optimizer.state
        report["optimizer"] = "lost" if has_other_moments or lacks_moments else "arrived"
        self._loaded_step_counts[training.optimizer] = updates

    # Judging, as the next step begins.

    def judge(self, training: WatchedTraining, step: int, counts: Counts) -> Loaded | None:
        """Returns the `loaded` line if anything was loaded into this training, and forgets all loads.

        `counts` are the optimizer's counts of its steps. There are none if this step does not read them.
        """
        if not (self._loaded_by or self._loaded_step_counts or self._report["found_nothing"]):
            return None
        report = self._report
        report["step"] = step
        modules = set(training.modules())

        def is_trained(model: nn.Module) -> bool:
            """What was loaded into a wrapper around the trained model, or into a part of it, counts too."""
            return not modules.isdisjoint(model.modules())

        report["by"] = sorted({by for model, by in self._loaded_by.items() if is_trained(model)})
        report["fits_nothing"] = not self._models_no_key_fit.isdisjoint(training.roots.values())
        report["ignored_sizes"] = any(map(is_trained, self._models_ignoring_sizes))
        if report["by"]:
            self._judge_weights(training, report)

        # An optimizer that was loaded with some steps behind it, and counts none here, has been reset since.
        loaded_count = self._loaded_step_counts.get(training.optimizer)
        count = max(counts.values(), default=None)
        if loaded_count and count is not None and report["optimizer"] != "lost":
            report["optimizer"] = "arrived" if count else "lost"
        if training.optimizer in self._resume_points:
            report["updates"], report["lr"] = self._resume_points[training.optimizer]

        self._forget()
        has_news = report["by"] or loaded_count or report["found_nothing"]
        return report if has_news else None

    def _judge_weights(self, training: WatchedTraining, report: Loaded) -> None:
        # Frozen weights are judged too, so this goes by the models and not by the optimizer.
        slots: dict[str, Slot] = {}
        for prefix, root in training.roots.items():
            slots |= {prefix + name: slot for name, slot in slots_of(root).items()}
        stored = [training.stored(slot.weight) for slot in slots.values()]
        weights = dict(zip(plain_names(slots), stored, strict=True))
        sources = [self._source_of(slot) for slot in slots.values()]
        copies = copies_of(weights, training.readable_shards())

        if any(sources):
            for (name, picks_by_copy), source in zip(copies.items(), sources, strict=True):
                _judge_weight(report, name, picks_by_copy, source, training)
        elif "load_checkpoint" in report["by"]:
            report["lost"] += stale_among(copies, training.has_decayed_masters)
        report["lost"] += [Misplaced(name=name, copy="model") for name in self._lost_buffers(training)]
        for key in ("lost", "misnamed", "changed", "new"):
            del report[key][MOST_LISTED:]

    def _lost_buffers(self, training: WatchedTraining) -> list[str]:
        """A buffer that the load missed is only lost if the script has not filled it since."""
        lost = []
        for prefix, root in training.roots.items():
            for name, module, attribute in persistent_buffers(root):
                held_after_load = self._missed_buffers.get(module, {}).get(attribute)
                if held_after_load:
                    (held,) = picks_of([getattr(module, attribute)])
                    if held.equals(held_after_load):
                        lost.append(prefix + name)
        return plain_names(lost)


def _judge_weight(
    report: Loaded,
    name: str,
    copies: dict[Copy, Picks],
    source: _LoadedWeight | None,
    training: WatchedTraining,
) -> None:
    """Enters one weight in the part of the report where it belongs."""
    in_model = copies.get("model")
    if source is None:
        report["new"].append(name)
    elif in_model is None or not in_model.overlaps(source.picks):
        return  # It was resized, or other ranks hold all its picks.
    elif in_model.equals(source.picks, source.dtype):
        # The model has it. The master weights may not, if it was loaded after `deepspeed.initialize`.
        stale = stale_among({name: copies}, training.has_decayed_masters)
        report["lost"] += stale
        if not stale:
            report["arrived"] += 1
    elif source.is_misnamed:
        report["misnamed"].append(name)
    elif source.held_after_load and in_model.equals(source.held_after_load):
        report["lost"].append(Misplaced(name=name, copy="model"))
    else:
        report["changed"].append(name)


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


def fingerprints_of_weights(training: WatchedTraining) -> list[int]:
    """Under ZeRO-3 these are of this rank's shards."""
    return fingerprints(map(tensor_on_this_rank, training.weights.values()))


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """The slot of each parameter that has elements, by name. A tied weight has only its first name."""
    named_slots: dict[int, tuple[str, Slot]] = {}
    for path, module in model.named_modules():
        for attribute, weight in module._parameters.items():
            if weight is not None and shape_of(weight).numel():
                name = f"{path}.{attribute}".lstrip(".")
                named_slots.setdefault(id(weight), (name, Slot(module, attribute)))
    return dict(named_slots.values())


def _keys_by_name(names: Mapping[str, object], state: Mapping[str, Any]) -> dict[str, str]:
    """The key in `state` for each name that has one. The very same name wins over one with another prefix."""
    same = {name: name for name in names if name in state}
    return _keys_by_similar_name(names, state) | same


def _keys_by_similar_name(names: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    known = KeyMatcher(names)
    keys_by_name = {}
    for key in keys:
        if name := known.of(key):
            keys_by_name[name] = key
    return keys_by_name


def _keys_by_value(slots: dict[str, Slot], state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """transformers renames the keys of some models as it loads them, so those are paired by their values."""
    if not slots:
        return
    tensors = {key: value for key, value in state.items() if is_readable(value)}
    picks = dict(zip(tensors, picks_of(tensors.values()), strict=True))
    for name, copies in copies_of({name: slot.weight for name, slot in slots.items()}).items():
        if "model" not in copies:
            continue
        shape = shape_of(slots[name].weight)
        same_shape = (key for key, tensor in tensors.items() if tensor.shape == shape)
        if key := next((key for key in same_shape if copies["model"].equals(picks[key])), None):
            yield name, key


def _converts_as_it_loads(model: nn.Module) -> bool:
    """A model that transformers quantizes or rearranges rightly holds other values than its files."""
    if getattr(model, "hf_quantizer", None):
        return True
    conversions = getattr(model, "_weight_conversions", None) or []
    return any(getattr(conversion, "operations", None) for conversion in conversions)


def _fits(value: Any, weight: Tensor) -> bool:
    return is_readable(value) and value.shape == shape_of(weight) and weight.is_floating_point()


def _is_ordinary(weight: Tensor) -> bool:
    return is_readable(weight) and not hasattr(weight, "ds_tensor")


def _keeps_moments(optimizer: Any) -> bool:
    return any("betas" in group or group.get("momentum") for group in optimizer.param_groups)


def _first_rate(optimizer: Any) -> float:
    rate = optimizer.param_groups[0].get("lr")
    return math.nan if rate is None else float(rate)


class LostDraws:
    """Finds weights whose random initialization is lost, because ZeRO-3 had already partitioned them.

    A partitioned weight is an empty tensor, so `normal_` on it changes nothing and raises no error. Gathering
    it and partitioning it again gives it a new empty storage. So a weight that still has the storage that was
    drawn into has not been written since.
    """

    def __init__(self) -> None:
        self._empty_storages: dict[int, torch.UntypedStorage] = {}
        """Those that were drawn into, by address. Each is kept, so that no other storage gets its address."""
        self._shard_values: dict[Tensor, bytes] = {}
        """A script may gather a new head only to look at it, so such a weight is known by its values too."""
        self._tapped: list[str] = []

    def begin(self) -> None:
        """Taps torch's methods. That lasts only from `zero.Init` until an engine is built."""
        for name in _RANDOM_FILLS:
            # `Tensor` inherits them from its base in C++, so it only has its own while they are tapped.
            if name not in vars(Tensor):
                wrap(Tensor, name, self._draw)
                self._tapped.append(name)

    def _draw(self, draw: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.numel():
            storage = tensor.untyped_storage()
            self._empty_storages[storage._cdata] = storage
        return draw(tensor, *args, **kwargs)

    def after_loading(self, model: nn.Module, loaded: list[Tensor]) -> None:
        """A loader may initialize what it has already loaded, and then a lost draw does no harm."""
        for weight in filter(self._missed_its_draw, loaded):
            del self._empty_storages[weight.untyped_storage()._cdata]
        for weight in filter(self._missed_its_draw, model.parameters()):
            if values := _picks_of_shard(weight):
                self._shard_values[weight] = values

    def end(self, model: nn.Module) -> list[str]:
        """Removes the taps, and returns the names of the weights that were last written by a lost draw."""
        while self._tapped:
            delattr(Tensor, self._tapped.pop())
        shard_values = self._shard_values
        self._shard_values = {}

        def is_unchanged(weight: Tensor) -> bool:
            return weight in shard_values and shard_values[weight] == _picks_of_shard(weight)

        return [
            name
            for name, weight in model.named_parameters()
            if self._missed_its_draw(weight) or is_unchanged(weight)
        ]

    def _missed_its_draw(self, weight: Tensor) -> bool:
        return hasattr(weight, "ds_id") and weight.untyped_storage()._cdata in self._empty_storages


def _picks_of_shard(weight: Tensor) -> bytes:
    (copies,) = copies_of({"": weight}).values()
    return copies["model"].values.tobytes() if "model" in copies else b""
