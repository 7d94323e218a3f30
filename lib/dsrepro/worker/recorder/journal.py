"""Writes down each collective of this rank before it is issued, with the modules that ran before it."""

from __future__ import annotations

import json
import os
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dsrepro.contract.journal import (
    LARGEST_SEGMENT,
    PASS_MARK,
    POINT_TO_POINT,
    SEGMENTS,
    JournalEntry,
    Operation,
    ProcessGroup,
    Site,
    journal_file,
)
from dsrepro.worker.measures import tensors_in, type_name
from dsrepro.worker.probes.calls import is_wrapper, wrap
from dsrepro.worker.recorder.stack import frames_from, site_of

MOST_MODULES = 4096
MOST_SITES = 10_000
# With more ranks than this, each keeps less.
RANKS_WITH_WHOLE_SEGMENTS = 16
# For each kind, these are the methods of ProcessGroup in any torch, and the argument that all size alike.
_KINDS: dict[str, tuple[str, int | None]] = {
    "all_reduce": ("allreduce allreduce_coalesced", 0),
    "reduce": ("reduce", 0),
    "broadcast": ("broadcast", 0),
    "all_gather": (
        "allgather _allgather_base all_gather_single allgather_coalesced allgather_into_tensor_coalesced "
        "all_gather_single_coalesced",
        0,
    ),
    "reduce_scatter": (
        "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced "
        "reduce_scatter_single_coalesced",
        1,
    ),
    "gather": ("gather gather_single gather_into_tensor", 1),
    "scatter": ("scatter", 0),
    "all_to_all": ("alltoall alltoall_base all_to_all_single", None),
    "barrier": ("barrier monitored_barrier", None),
    "send": ("send", 0),
    "recv": ("recv recv_anysource", 0),
}
# GatheredParameters calls this function.
_BY_HAND = "_all_gather"
# These functions of ZeRO-3's have the weights under these names.
_GATHERS_WEIGHTS = {"all_gather_coalesced": "params", _BY_HAND: "all_gather_list"}


class JournalWriter:
    """It never raises. After a fault it removes its files, so that no rank is judged by half a journal."""

    def __init__(self, folder: Path, step: Callable[[], int], may_begin: Callable[[], bool]) -> None:
        """`may_begin` is asked once, before the first line."""
        self.progress = 0
        self.is_on = True
        self.folder = folder
        self._step = step
        self._may_begin = may_begin
        self._lock = threading.RLock()
        self._file: _Segments | None = None
        self._counts: dict[str, int] = {}
        self._digests: dict[str, int] = {}
        self._groups: dict[tuple[str, int], ProcessGroup] = {}
        self._sites: dict[tuple[int, ...], tuple[Site, int | None]] = {}
        self._names: dict[int, str] = {}
        """These are of modules and parameters, by identity."""
        self.modules: deque[str] = deque(maxlen=MOST_MODULES)
        """These have been called since the latest collective. One without weights has an empty name."""
        self.inner_names: dict[int, str] = {}
        """For these modules, by identity, adding the name to `modules` does as well as `enter`."""
        self._has_gradients = True
        self._has_run_out = False
        self._to_reduce: weakref.WeakSet[Any] = weakref.WeakSet()
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def tap(self) -> None:
        """The driver must also call `enter` with each module."""
        if not dist.is_available():
            return
        for kind, (methods, sized) in _KINDS.items():
            for method in methods.split():
                wrap(dist.ProcessGroup, method, partial(self._collective, kind, sized))
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        # DDP issues its collectives from C++. These are the places in Python that lead to them.
        wrap(torch.autograd, "backward", self._backward)
        wrap(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", partial(self._of_ddp, "all_reduce"))
        wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", partial(self._of_ddp, "broadcast"))

    def enter(self, module: nn.Module) -> None:
        self.progress += 1
        name = self._names.get(id(module))
        if name is None:
            name = self._name_all_in(module)
        if name.startswith(PASS_MARK):
            self._has_gradients = torch.is_grad_enabled()
            self._has_run_out = False
        elif isinstance(module, DistributedDataParallel):
            if module.require_backward_grad_sync and torch.is_grad_enabled():
                self._to_reduce.add(module)
            else:
                self._to_reduce.discard(module)
        if name:
            self.modules.append(name)

    def totals(self) -> dict[str, tuple[int, int]]:
        """For each group, this has how many collectives were issued, and the hash of them all."""
        return {name: (count, self._digests[name]) for name, count in self._counts.items() if self.is_on}

    def _name_all_in(self, model: nn.Module) -> str:
        """An outer module is always called before those inside it. One without weights gets no name."""
        if not (model._parameters or model._modules):
            return ""  # transformers calls some functions as modules that no model holds, in every layer.
        if (
            is_wrapper(model)
            or isinstance(model, DistributedDataParallel)
            or not any(True for _ in model.parameters())
        ):
            return ""
        for name, module in model.named_modules():
            has_weights = next(module.parameters(), None) is not None
            self._remember(module, (name or PASS_MARK + type(model).__name__) if has_weights else "")
        for name, weight in model.named_parameters():
            if hasattr(weight, "ds_id"):
                self._remember(weight, name)
        return self._names[id(model)]

    def _remember(self, owner: Any, name: str) -> None:
        if id(owner) not in self._names:
            weakref.finalize(owner, self._forget, id(owner)).atexit = False
        self._names[id(owner)] = name
        if not name.startswith(PASS_MARK) and not isinstance(owner, DistributedDataParallel):
            self.inner_names[id(owner)] = name

    def _forget(self, identity: int) -> None:
        self._names.pop(identity, None)
        self.inner_names.pop(identity, None)

    def _collective(
        self, kind: str, sized: int | None, issue: Callable[..., Any], group: Any, *given: Any, **named: Any
    ) -> Any:
        tensors = [] if sized is None or sized >= len(given) else list(tensors_in(given[sized]))
        root = getattr(given[-1], "rootRank", None) if given else None
        self._note(group, kind, tensors, root)
        return issue(group, *given, **named)

    def _of_ddp(self, kind: str, issue: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
        self._note(model.process_group, f"{kind} of DDP", [], None)
        return issue(model, *given, **named)

    def _backward(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        while self._to_reduce:
            self._note(self._to_reduce.pop().process_group, "all_reduce of DDP", [], None, in_backward=True)
        return run(*given, **named)

    def _next_batch(self, take: Callable[[Any], Any], batches: Any) -> Any:
        try:
            return take(batches)
        except StopIteration:
            self._has_run_out = True
            raise

    def _note(
        self,
        process_group: Any,
        kind: str,
        tensors: list[torch.Tensor],
        root: int | None,
        in_backward: bool = False,
    ) -> None:
        self.progress += 1
        if not self.is_on:
            return
        try:
            with self._lock:
                if not self._file and not self._may_begin():
                    self.is_on = False
                elif process_group.size() > 1:
                    self._write(self._group_of(process_group), kind, tensors, root, in_backward)
        except Exception:
            self.is_on = False
            with suppress(Exception):
                _Segments.remove(self.folder, dist.get_rank())

    def _write(
        self, group: ProcessGroup, kind: str, tensors: list[torch.Tensor], root: int | None, in_backward: bool
    ) -> None:
        site, gathered, is_by_hand = self._where()
        if in_backward:
            site = Site(site.calls, "backward", is_engines=True)
        # Weights are numbered as they are built, and those gathered by hand may be outside any engine.
        numbered = [] if is_by_hand else gathered
        operation = Operation(
            kind,
            sum(each.numel() for each in tensors),
            type_name(tensors[0]) if tensors else "",
            root,
            zlib.crc32(repr([each.ds_id for each in numbered]).encode()) if numbered else 0,
        )
        number = 0
        if kind not in POINT_TO_POINT:
            number = self._counts[group.name] = self._counts.get(group.name, 0) + 1
            self._digests[group.name] = zlib.crc32(
                repr(operation[:]).encode(), self._digests.get(group.name, 0)
            )

        file = self._file = self._file or _Segments(self.folder, dist.get_rank(), dist.get_world_size())
        file.make_room()
        entry = JournalEntry(
            serial=self.progress,
            number=number,
            digest=self._digests.get(group.name, 0),
            step=self._step(),
            group=file.number_of(group),
            operation=file.number_of(operation),
            site=file.number_of(site),
            weight=file.number_of(self._names.get(id(gathered[0]), "") if gathered else ""),
            modules=[file.number_of(name) for name in list(self.modules) if name],
            is_unwinding=sys.exc_info()[0] is not None,
            has_run_out=self._has_run_out,
        )
        self.modules.clear()
        file.add(entry)

    def _group_of(self, process_group: Any) -> ProcessGroup:
        """The group itself is not kept, so that a script can destroy it."""
        key = process_group.group_name, process_group.size()
        if key not in self._groups:
            members = tuple(dist.get_process_group_ranks(process_group))
            self._groups[key] = ProcessGroup(key[0], members, str(process_group.name()))
        return self._groups[key]

    def _where(self) -> tuple[Site, list[Any], bool]:
        """This also gives the parameters that ZeRO-3 is gathering, and whether it was asked to by hand."""
        frames = frames_from(sys._getframe(1))
        key = tuple([id(frame.f_code) + frame.f_lasti for frame in frames])
        if key not in self._sites:
            if len(self._sites) > MOST_SITES:
                self._sites.clear()
            self._sites[key] = site_of(frames), _depth_of_gathering(frames)
        site, depth = self._sites[key]
        if torch._C._current_graph_task_id() >= 0:
            # On a GPU the backward pass has a thread of its own, whose stack does not show it.
            site = Site(site.calls, "backward", site.is_engines)
        elif site.activity == "forward" and not self._has_gradients:
            site = Site(site.calls, "evaluating", site.is_engines)
        if depth is None:
            return site, [], False
        function = frames[depth].f_code.co_name
        gathered = frames[depth].f_locals.get(_GATHERS_WEIGHTS[function], ())
        return site, list(gathered), function == _BY_HAND

    def _leave_to_parent(self) -> None:
        self.is_on &= self._file is None


class _Segments:
    """The files of one journal. Each write goes straight to the system, which keeps it however we die."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.remove(folder, rank)  # An earlier program of the same command may have left some.
        self._paths = [journal_file(folder, rank, segment) for segment in range(SEGMENTS)]
        self._largest = max(
            LARGEST_SEGMENT // 8, LARGEST_SEGMENT * min(ranks, RANKS_WITH_WHOLE_SEGMENTS) // ranks
        )
        self._unwritten = ""
        self._open(0)

    @staticmethod
    def remove(folder: Path, rank: int) -> None:
        for segment in range(SEGMENTS):
            journal_file(folder, rank, segment).unlink(missing_ok=True)

    def make_room(self) -> None:
        if self._size > self._largest:
            os.close(self._descriptor)
            self._open(self._segment % (SEGMENTS - 1) + 1)

    def number_of(self, value: Any) -> int:
        number = self._numbers.get(value)
        if number is None:
            number = self._numbers[value] = len(self._numbers)
            self._unwritten += json.dumps({number: value}) + "\n"
        return number

    def add(self, entry: JournalEntry) -> None:
        content = (self._unwritten + json.dumps(entry) + "\n").encode()
        self._unwritten = ""
        self._size += len(content)
        if os.write(self._descriptor, content) < len(content):
            raise OSError("The disk is full.")

    def _open(self, segment: int) -> None:
        self._descriptor = os.open(self._paths[segment], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._segment = segment
        self._size = 0
        self._numbers: dict[Any, int] = {}


def _depth_of_gathering(frames: list[FrameType]) -> int | None:
    for depth, frame in enumerate(frames):
        if _GATHERS_WEIGHTS.get(frame.f_code.co_name) in frame.f_code.co_varnames:
            return depth
    return None
