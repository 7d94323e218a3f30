"""Counts how much of each ZeRO-3 model is gathered at once, and notes who asked for it at the most."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from dsrepro.contract.journal import Activity, Site
from dsrepro.contract.memory import Gathered
from dsrepro.worker.probes.calls import argument, wrap
from dsrepro.worker.probes.memory.blocks import BlockTracker

_ZERO = "deepspeed.runtime.zero."
_FETCHERS = (f"{_ZERO}partitioned_param_coordinator", f"{_ZERO}parameter_offload", f"{_ZERO}stage3")
_PLUMBING = (_ZERO, "deepspeed.utils.", "torch.", "dsrepro.")
_CHECKPOINTING = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing")
CALLS_KEPT = 2
SiteOf = Callable[[list[FrameType]], Site]


@dataclass
class GatheredModel:
    """One engine's model. It refers to no tensor, so that it keeps no engine alive."""

    model_bytes: int
    explained_bytes: int
    held: Counter[bool] = field(default_factory=Counter)
    """The bytes that are gathered now, by whether that was done by hand. `most` has the same keys."""
    most: Counter[bool] = field(default_factory=Counter)
    recomputes: bool = False


class Gathers:
    def __init__(self, blocks: BlockTracker, site_of: SiteOf) -> None:
        self._blocks = blocks
        self._site_of = site_of
        # Weights go by DeepSpeed's own number, which it never gives out twice.
        self._accounts: dict[int, GatheredModel] = {}
        self._gathered: dict[int, tuple[bool, int]] = {}
        self._records: dict[tuple[int, bool], Gathered] = {}

    def follow(self, zero_init: type) -> None:
        """In every release, each way to gather begins with the first of these methods."""
        wrap(zero_init, "_ensure_availability_of_partitioned_params", self._gather)
        wrap(zero_init, "_partition", self._release)

    def note_engine(self, engine: Any) -> None:
        weights = [each for each in engine.module.parameters() if hasattr(each, "ds_id")]
        if not weights or engine.zero_optimization_stage() != 3:
            return
        # A single rank holds every weight anyway, unless they are offloaded.
        if engine.dp_world_size == 1 and not engine.zero_offload_param():
            return
        account = GatheredModel(sum(map(_bytes_of, weights)), _explained_bytes(engine, weights))
        for each in weights:
            self._accounts[each.ds_id] = account
            self._gathered.pop(each.ds_id, None)

    def take_records(self) -> list[Gathered]:
        """Gives those that were set since the last call."""
        records = list(self._records.values())
        self._records.clear()
        return records

    def _gather(self, begin: Callable[..., Any], *given: Any, **named: Any) -> Any:
        # Counting comes first, so that a gather which runs out of memory is counted. It must never raise.
        if self._blocks.is_on:
            with suppress(Exception):
                self._count(argument(given, named, 1, "params"))
        return begin(*given, **named)

    def _release(self, partition: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with suppress(Exception):
            self._discount(argument(given, named, 1, "param_list"))
        return partition(*given, **named)

    def _count(self, weights: list[Any]) -> None:
        # A list with this frame in it would be a cycle, and keep every caller's tensors alive.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        callers = _outside_zero(frames)
        is_by_hand = not _has_module(frames[: len(frames) - len(callers)], _FETCHERS)
        risen = {}
        for each in weights:
            account = self._accounts.get(each.ds_id)
            if account and each.ds_id not in self._gathered:
                self._gathered[each.ds_id] = is_by_hand, _bytes_of(each)
                account.held[is_by_hand] += _bytes_of(each)
                risen[id(account)] = account
        for key, account in risen.items():
            account.recomputes = account.recomputes or _has_module(frames, _CHECKPOINTING)
            if account.held[is_by_hand] > account.most[is_by_hand]:
                account.most[is_by_hand] = account.held[is_by_hand]
                self._records[key, is_by_hand] = self._record(account, is_by_hand, callers)

    def _discount(self, weights: list[Any]) -> None:
        for each in weights:
            if each.ds_id not in self._gathered:
                continue
            is_by_hand, size = self._gathered.pop(each.ds_id)
            self._accounts[each.ds_id].held[is_by_hand] -= size
            # Outside a pass, nothing else tells a gathered weight from a collective's buffer.
            if block := self._blocks.of(each):
                block.call("weights")

    def _record(self, account: GatheredModel, is_by_hand: bool, callers: list[FrameType]) -> Gathered:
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
    """The most that DeepSpeed's own rules keep gathered.

    It prefetches while fewer than max_live_parameters are gathered, keeps what is used again within
    max_reuse_distance, and never releases persistent weights. No limit holds back what is in use.
    """
    bytes_each = sum(map(_bytes_of, weights)) / sum(each.ds_numel for each in weights)
    limits = engine.zero_max_live_parameters() + engine.zero_max_reuse_distance()
    persistent = sum(_bytes_of(each) for each in weights if each.ds_persist)
    # One layer may still be held while the next is fetched.
    in_use = 2 * _largest_layer(engine.module)
    return min(int(limits * bytes_each) + persistent + in_use, sum(map(_bytes_of, weights)))


def _largest_layer(model: nn.Module) -> int:
    """A module's own weights are used together. So are a leaf's, and those of a layer that is recomputed."""
    together = []
    for module in model.modules():
        together.append(module.parameters(recurse=getattr(module, "_z3_leaf", False)))
        if isinstance(module, nn.ModuleList | nn.Sequential):
            together += [layer.parameters() for layer in module.children()]
    return max(sum(_bytes_of(each) for each in weights if hasattr(each, "ds_id")) for weights in together)


def _bytes_of(weight: Any) -> int:
    return weight.ds_numel * weight.element_size()


def _outside_zero(frames: list[FrameType]) -> list[FrameType]:
    """`frames` begin with the innermost."""
    for depth, frame in enumerate(frames):
        if not _has_module([frame], _PLUMBING):
            return frames[depth:]
    return []


def _has_module(frames: list[FrameType], names: tuple[str, ...]) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(names) for frame in frames)
