"""How much of a ZeRO-3 model is gathered at once, and who asked for it?

ZeRO-3 saves memory only while most weights stay in shards. `Gathers` wraps the two methods of `zero.Init`
through which weights are gathered and partitioned again, and keeps a running sum of the bytes. The stack
shows whether a gather is DeepSpeed's own fetching, or was asked for by hand, as with `GatheredParameters`.
Each has a sum of its own.

Whenever a sum is higher than ever, a `Gathered` record is made. It also holds how much the config's limits
would explain, so that its reader can tell whether it is too much. Only a watched script is followed.
"""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from dsrepro.contract.journal import Activity, Site
from dsrepro.contract.memory import Gathered
from dsrepro.worker.probes.calls import argument, wrap
from dsrepro.worker.probes.memory.blocks import BlockTracker

_ZERO = "deepspeed.runtime.zero."
# Between a gather and whoever caused it, the stack has only frames of these modules.
_PLUMBING = (_ZERO, "deepspeed.utils.", "torch.", "dsrepro.")
# If one of those frames is in one of these, the gather is DeepSpeed's own fetching.
_FETCHERS = (f"{_ZERO}partitioned_param_coordinator", f"{_ZERO}parameter_offload", f"{_ZERO}stage3")
_CHECKPOINTING = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing")
# A gather by hand is reported with so many of the calls that led to it.
CALLS_KEPT = 2
SiteOf = Callable[[list[FrameType]], Site]
"""It names the calls and the activity that a stack stands for."""


@dataclass
class _Account:
    """The sums of one engine's model. It refers to no tensor, so that it keeps no engine alive."""

    model_bytes: int
    explained_bytes: int
    held: Counter[bool] = field(default_factory=Counter)
    """The bytes that are gathered now, by whether that was done by hand."""
    most: Counter[bool] = field(default_factory=Counter)
    """The highest that each of the two has been."""
    recomputes: bool = False


class _GatheredWeight(NamedTuple):
    is_by_hand: bool
    size: int


class Gathers:
    """Keeps the sums for every ZeRO-3 engine of the process."""

    def __init__(self, blocks: BlockTracker, site_of: SiteOf) -> None:
        self._blocks = blocks
        self._site_of = site_of
        # These two go by a weight's `ds_id`, which DeepSpeed never gives out twice.
        self._accounts: dict[int, _Account] = {}
        self._gathered: dict[int, _GatheredWeight] = {}
        self._records: dict[tuple[int, bool], Gathered] = {}
        """The records not yet taken, by the account's `id` and by whether the gather was by hand."""

    def follow(self, zero_init: type) -> None:
        """Wraps `zero.Init`. In every release, each way to gather begins with the first of these methods."""
        wrap(zero_init, "_ensure_availability_of_partitioned_params", self._gather)
        wrap(zero_init, "_partition", self._release)

    def note_engine(self, engine: Any) -> None:
        """Opens an account for an engine that has just been built, if its weights are in shards."""
        weights = [weight for weight in engine.module.parameters() if hasattr(weight, "ds_id")]
        if not weights or engine.zero_optimization_stage() != 3:
            return
        # A single rank holds every weight anyway, unless they are offloaded.
        if engine.dp_world_size == 1 and not engine.zero_offload_param():
            return
        account = _Account(sum(map(_whole_bytes, weights)), _explained_bytes(engine, weights))
        for weight in weights:
            self._accounts[weight.ds_id] = account
            # An earlier engine may have had the same weight, and the new account starts from nothing.
            self._gathered.pop(weight.ds_id, None)

    def take_records(self) -> list[Gathered]:
        """Returns the records that were set since the last call."""
        records = list(self._records.values())
        self._records.clear()
        return records

    def _gather(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Counting comes first, so that a gather which runs out of memory is counted. It must never raise.
        if self._blocks.is_on:
            with suppress(Exception):
                self._count(argument(args, kwargs, 1, "params"))
        return original(*args, **kwargs)

    def _release(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            self._discount(argument(args, kwargs, 1, "param_list"))
        return original(*args, **kwargs)

    def _count(self, weights: list[Any]) -> None:
        # A list with this frame in it would be a cycle, and keep every caller's tensors alive.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        depth = _depth_of_plumbing(frames)
        is_by_hand = not _has_frame_in(frames[:depth], _FETCHERS)
        risen = {}
        for weight in weights:
            account = self._accounts.get(weight.ds_id)
            if account and weight.ds_id not in self._gathered:
                size = _whole_bytes(weight)
                self._gathered[weight.ds_id] = _GatheredWeight(is_by_hand, size)
                account.held[is_by_hand] += size
                risen[id(account)] = account
        for identity, account in risen.items():
            account.recomputes = account.recomputes or _has_frame_in(frames, _CHECKPOINTING)
            if account.held[is_by_hand] > account.most[is_by_hand]:
                account.most[is_by_hand] = account.held[is_by_hand]
                self._records[identity, is_by_hand] = self._record(
                    account, is_by_hand, callers=frames[depth:]
                )

    def _discount(self, weights: list[Any]) -> None:
        for weight in weights:
            if weight.ds_id not in self._gathered:
                continue
            is_by_hand, size = self._gathered.pop(weight.ds_id)
            self._accounts[weight.ds_id].held[is_by_hand] -= size
            # Outside a pass, nothing else tells a gathered weight from a collective's buffer.
            if block := self._blocks.find(weight):
                block.label("weights")

    def _record(self, account: _Account, is_by_hand: bool, callers: list[FrameType]) -> Gathered:
        site = self._site_of(callers)
        activity: Activity = site.activity
        if torch._C._current_graph_task_id() >= 0:
            # On a GPU the backward pass has a thread of its own, whose stack does not show it.
            activity = "backward"
        elif activity == "forward" and self._blocks.phase == "evaluation":
            activity = "evaluating"
        return Gathered(
            bytes=account.held[is_by_hand],
            model_bytes=account.model_bytes,
            explained_bytes=account.explained_bytes,
            activity=activity,
            is_by_hand=is_by_hand,
            calls=list(site.calls[-CALLS_KEPT:]) if is_by_hand else [],
            recomputes=account.recomputes,
        )


def _explained_bytes(engine: Any, weights: list[Any]) -> int:
    """Returns the most that DeepSpeed's own rules keep gathered.

    It prefetches while fewer than max_live_parameters are gathered, keeps what is used again within
    max_reuse_distance, and never releases persistent weights. No limit holds back what is in use.
    """
    model_bytes = sum(map(_whole_bytes, weights))
    # The two limits count elements.
    bytes_per_element = model_bytes / sum(weight.ds_numel for weight in weights)
    limits = engine.zero_max_live_parameters() + engine.zero_max_reuse_distance()
    persistent = sum(_whole_bytes(weight) for weight in weights if weight.ds_persist)
    # One layer may still be held while the next is fetched.
    in_use = 2 * _largest_layer_bytes(engine.module)
    return min(int(limits * bytes_per_element) + persistent + in_use, model_bytes)


def _largest_layer_bytes(model: nn.Module) -> int:
    """Returns the size of the largest set of weights that are used together."""
    layers = []
    for module in model.modules():
        # ZeRO-3 fetches a module's own weights together, and for a leaf module those of its children too.
        layers.append(module.parameters(recurse=getattr(module, "_z3_leaf", False)))
        # Checkpointing recomputes a whole layer, which is taken to be an entry of such a list.
        if isinstance(module, nn.ModuleList | nn.Sequential):
            layers += [child.parameters() for child in module.children()]
    return max(sum(_whole_bytes(weight) for weight in layer if hasattr(weight, "ds_id")) for layer in layers)


def _whole_bytes(weight: Any) -> int:
    """Returns a weight's size when it is gathered. Its own `numel` is 0 while it is not."""
    return weight.ds_numel * weight.element_size()


def _depth_of_plumbing(frames: list[FrameType]) -> int:
    """Counts the frames, from the innermost, that come before the first outside `_PLUMBING`."""
    for depth, frame in enumerate(frames):
        if not _has_frame_in([frame], _PLUMBING):
            return depth
    return len(frames)


def _has_frame_in(frames: list[FrameType], module_prefixes: tuple[str, ...]) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(module_prefixes) for frame in frames)
