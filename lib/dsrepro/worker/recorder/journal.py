"""Writes down each collective of this rank before it is issued, with the modules that ran before it.

Ranks hang when they issue different collectives. To say where they parted, `JournalWriter.tap` wraps the
methods of torch's `ProcessGroup`, which `torch.distributed` and so DeepSpeed go through. Each call adds a
line to this rank's journal: the group, the kind, size and type, the step, and the functions that asked for
it. The line is written first, so it is there even if the collective never returns.

`contract/journal.py` has the format, and `analysis/judge/checks/collectives.py` compares the ranks' journals.
"""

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
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dsrepro.contract.journal import (
    JOURNAL_FILES,
    LARGEST_JOURNAL_FILE,
    OF_DDP,
    PASS_MARK,
    POINT_TO_POINT,
    JournalEntry,
    Operation,
    ProcessGroup,
    Site,
    journal_file,
)
from dsrepro.worker.measures import dtype_name, tensors_in
from dsrepro.worker.probes.calls import is_deepspeed_engine, wrap
from dsrepro.worker.recorder.stack import frames_from, site_of


class _Methods(NamedTuple):
    """The methods of `ProcessGroup` that issue one kind of collective."""

    names: str
    """Their names in any release of torch, with spaces between them."""
    sized_argument: int | None
    """The position of the argument whose size all ranks must share, or None if there is no such argument."""


_METHODS_BY_KIND = {
    "all_reduce": _Methods("allreduce allreduce_coalesced", sized_argument=0),
    "reduce": _Methods("reduce", sized_argument=0),
    "broadcast": _Methods("broadcast", sized_argument=0),
    "all_gather": _Methods(
        "allgather _allgather_base all_gather_single allgather_coalesced allgather_into_tensor_coalesced "
        "all_gather_single_coalesced",
        sized_argument=0,
    ),
    "reduce_scatter": _Methods(
        "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced "
        "reduce_scatter_single_coalesced",
        sized_argument=1,
    ),
    "gather": _Methods("gather gather_single gather_into_tensor", sized_argument=1),
    "scatter": _Methods("scatter", sized_argument=0),
    "all_to_all": _Methods("alltoall alltoall_base all_to_all_single", sized_argument=None),
    "barrier": _Methods("barrier monitored_barrier", sized_argument=None),
    "send": _Methods("send", sized_argument=0),
    "recv": _Methods("recv recv_anysource", sized_argument=0),
}
# A script that gathers weights by hand, with `GatheredParameters`, ends up in this function of ZeRO-3's.
_GATHER_BY_HAND = "_all_gather"
# For each function in which ZeRO-3 gathers weights, this is the local variable that lists them.
_GATHERED_VARIABLE = {"all_gather_coalesced": "params", _GATHER_BY_HAND: "all_gather_list"}

_MOST_MODULES = 4096
_MOST_CACHED_STACKS = 10_000
# With more ranks than this, each keeps smaller files.
_RANKS_WITH_WHOLE_SEGMENTS = 16


class _Caller(NamedTuple):
    """What the stack says about a collective."""

    site: Site
    gathered: list[Any]
    """The parameters that ZeRO-3 is gathering with it, if any."""
    is_by_hand: bool
    """Whether they are gathered by `GatheredParameters`."""


class JournalWriter:
    """Keeps one rank's journal.

    A fault of its own never reaches the training. It then stops and removes its files, so that no rank is
    judged by half a journal.
    """

    def __init__(self, folder: Path, step: Callable[[], int], may_begin: Callable[[], bool]) -> None:
        """`step` gives the number of the step under way. `may_begin` is asked before the first line."""
        self.progress = 0
        """This rises with each module and collective. `watch` takes a rank for stalled when it stops."""
        self.is_on = True
        self.folder = folder
        self._step = step
        self._may_begin = may_begin
        self._lock = threading.RLock()
        self._files: _JournalFiles | None = None
        # For each process group, by name, these are the count of its collectives and their running hash.
        self._counts: dict[str, int] = {}
        self._digests: dict[str, int] = {}
        self._groups: dict[tuple[str, int], ProcessGroup] = {}
        self._known_stacks: dict[tuple[int, ...], tuple[Site, int | None]] = {}
        """For each stack that was seen, its site and the depth of its frame that gathers weights."""
        self._names: dict[int, str] = {}
        """The names of modules and of ZeRO-3's parameters, by `id`."""
        self.modules: deque[str] = deque(maxlen=_MOST_MODULES)
        """The modules that were called since the latest collective. One without weights has an empty name."""
        self.inner_names: dict[int, str] = {}
        """For these modules, by `id`, a driver may save time by adding the name to `modules` itself."""
        self._is_grad_enabled = True
        self._has_run_out = False
        self._ddp_to_reduce: weakref.WeakSet[Any] = weakref.WeakSet()
        """The DDP wrappers that will reduce their gradients in the next backward pass."""
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def tap(self) -> None:
        """Wraps the functions that issue collectives. The driver must also call `enter` with each module."""
        if not dist.is_available():
            return
        for kind, methods in _METHODS_BY_KIND.items():
            for name in methods.names.split():
                wrap(dist.ProcessGroup, name, partial(self._collective, kind, methods.sized_argument))
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        # DDP issues its collectives from C++. These are the places in Python that lead to them.
        wrap(torch.autograd, "backward", self._backward)
        wrap(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", partial(self._of_ddp, "all_reduce"))
        wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", partial(self._of_ddp, "broadcast"))

    def enter(self, module: nn.Module) -> None:
        """Notes that a module is being called."""
        self.progress += 1
        name = self._names.get(id(module))
        if name is None:
            name = self._name_all_in(module)
        if name.startswith(PASS_MARK):
            # This is a whole model, so a forward pass begins.
            self._is_grad_enabled = torch.is_grad_enabled()
            self._has_run_out = False
        elif isinstance(module, DistributedDataParallel):
            # DDP decides in its forward pass whether to reduce, which it does not under `no_sync`.
            if module.require_backward_grad_sync and torch.is_grad_enabled():
                self._ddp_to_reduce.add(module)
            else:
                self._ddp_to_reduce.discard(module)
        if name:
            self.modules.append(name)

    def totals(self) -> dict[str, tuple[int, int]]:
        """Returns, for each process group, how many collectives were issued and the hash of them all."""
        if not self.is_on:
            return {}
        return {name: (count, self._digests[name]) for name, count in self._counts.items()}

    def _name_all_in(self, model: nn.Module) -> str:
        """Names a module that is seen for the first time, with all that it holds, and returns its name.

        An outer module is always called before those inside it, so this one is taken for a whole model. A
        module without weights gets the empty name.
        """
        if not (model._parameters or model._modules):
            return ""  # transformers calls some functions as modules that no model holds, in every layer.
        if (
            is_deepspeed_engine(model)
            or isinstance(model, DistributedDataParallel)
            or not _has_weights(model)
        ):
            return ""
        for path, module in model.named_modules():
            if not _has_weights(module):
                name = ""
            elif path:
                name = path
            else:
                name = PASS_MARK + type(model).__name__
            self._remember(module, name)
        for name, weight in model.named_parameters():
            if hasattr(weight, "ds_id"):  # ZeRO-3 gives this to each parameter that it partitions.
                self._remember(weight, name)
        return self._names[id(model)]

    def _remember(self, owner: Any, name: str) -> None:
        """Keeps a module's or parameter's name only while it lives, since its `id` may then be reused."""
        if id(owner) not in self._names:
            weakref.finalize(owner, self._forget, id(owner)).atexit = False
        self._names[id(owner)] = name
        if not name.startswith(PASS_MARK) and not isinstance(owner, DistributedDataParallel):
            self.inner_names[id(owner)] = name

    def _forget(self, identity: int) -> None:
        self._names.pop(identity, None)
        self.inner_names.pop(identity, None)

    # The next four methods wrap torch's, and so stay on the stack while torch's run. `watching/threads.py`
    # knows them by name, to tell the time spent under them from the recorder's own.

    def _collective(
        self,
        kind: str,
        sized_argument: int | None,
        issue: Callable[..., Any],
        group: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tensors = []
        if sized_argument is not None and sized_argument < len(args):
            tensors = list(tensors_in(args[sized_argument]))
        # torch passes the collective's options last. Those of a broadcast or a reduce name its root.
        root = getattr(args[-1], "rootRank", None) if args else None
        self._note(group, kind, tensors, root)
        return issue(group, *args, **kwargs)

    def _of_ddp(self, kind: str, issue: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes a collective that one of DDP's methods is about to issue from C++."""
        self._note(ddp.process_group, kind + OF_DDP, tensors=[], root=None)
        return issue(ddp, *args, **kwargs)

    def _backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DDP reduces its buckets from C++, so they count as one collective for each backward pass."""
        while self._ddp_to_reduce:
            group = self._ddp_to_reduce.pop().process_group
            self._note(group, "all_reduce" + OF_DDP, tensors=[], root=None, in_backward=True)
        return run(*args, **kwargs)

    def _next_batch(self, take: Callable[[Any], Any], batches: Any) -> Any:
        """Notes when a DataLoader runs out, since a rank with fewer batches leaves the others waiting."""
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
                if not self._files and not self._may_begin():
                    self.is_on = False
                elif process_group.size() > 1:
                    self._write(self._group_of(process_group), kind, tensors, root, in_backward)
        except Exception:
            self.is_on = False
            with suppress(Exception):
                _JournalFiles.remove(self.folder, dist.get_rank())

    def _write(
        self, group: ProcessGroup, kind: str, tensors: list[torch.Tensor], root: int | None, in_backward: bool
    ) -> None:
        caller = self._find_caller()
        site = caller.site
        if in_backward:
            site = Site(site.calls, "backward", is_engines=True)
        operation = Operation(
            kind,
            size=sum(tensor.numel() for tensor in tensors),
            dtype=dtype_name(tensors[0]) if tensors else "",
            root=root,
            weights=_hash_of_gathered(caller),
        )
        # Only two ranks take part in a send or a receive, so those are no part of the group's sequence.
        number = 0 if kind in POINT_TO_POINT else self._add_to_sequence(group, operation)

        if self._files is None:
            self._files = _JournalFiles(self.folder, dist.get_rank(), dist.get_world_size())
        files = self._files
        files.make_room()
        first_weight = self._names.get(id(caller.gathered[0]), "") if caller.gathered else ""
        entry = JournalEntry(
            serial=self.progress,
            number=number,
            digest=self._digests.get(group.name, 0),
            step=self._step(),
            group=files.number_of(group),
            operation=files.number_of(operation),
            site=files.number_of(site),
            weight=files.number_of(first_weight),
            modules=[files.number_of(name) for name in list(self.modules) if name],
            is_unwinding=sys.exc_info()[0] is not None,
            has_run_out=self._has_run_out,
        )
        self.modules.clear()
        files.add(entry)

    def _add_to_sequence(self, group: ProcessGroup, operation: Operation) -> int:
        """Adds the operation to its group's count and running hash, and returns its number from 1."""
        number = self._counts.get(group.name, 0) + 1
        self._counts[group.name] = number
        earlier_digest = self._digests.get(group.name, 0)
        self._digests[group.name] = zlib.crc32(repr(tuple(operation)).encode(), earlier_digest)
        return number

    def _group_of(self, process_group: Any) -> ProcessGroup:
        """Describes a process group. The group itself is not kept, so that a script can destroy it."""
        name = process_group.group_name
        key = name, process_group.size()
        if key not in self._groups:
            members = tuple(dist.get_process_group_ranks(process_group))
            self._groups[key] = ProcessGroup(name, members, backend=str(process_group.name()))
        return self._groups[key]

    def _find_caller(self) -> _Caller:
        frames = frames_from(sys._getframe(1))
        # The same few stacks come again in every step, so each is summarized once. A stack is known by the
        # instruction that each of its frames is at.
        key = tuple([id(frame.f_code) + frame.f_lasti for frame in frames])
        if key not in self._known_stacks:
            if len(self._known_stacks) > _MOST_CACHED_STACKS:
                self._known_stacks.clear()
            self._known_stacks[key] = site_of(frames), _depth_of_gathering(frames)
        site, gathering_depth = self._known_stacks[key]

        if torch._C._current_graph_task_id() >= 0:
            # On a GPU the backward pass has a thread of its own, whose stack does not show it.
            site = Site(site.calls, "backward", site.is_engines)
        elif site.activity == "forward" and not self._is_grad_enabled:
            site = Site(site.calls, "evaluating", site.is_engines)

        if gathering_depth is None:
            return _Caller(site, gathered=[], is_by_hand=False)
        frame = frames[gathering_depth]
        function = frame.f_code.co_name
        gathered = frame.f_locals.get(_GATHERED_VARIABLE[function], ())
        return _Caller(site, list(gathered), is_by_hand=function == _GATHER_BY_HAND)

    def _leave_to_parent(self) -> None:
        """Keeps a forked process, such as a DataLoader's worker, from writing into its parent's files."""
        if self._files is not None:
            self.is_on = False


class _JournalFiles:
    """The files of one journal. Each write goes straight to the system, which keeps it however we die."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.remove(folder, rank)  # An earlier program of the same command may have left some.
        self._paths = [journal_file(folder, rank, segment) for segment in range(JOURNAL_FILES)]
        share = LARGEST_JOURNAL_FILE * min(ranks, _RANKS_WITH_WHOLE_SEGMENTS) // ranks
        self._most_bytes = max(LARGEST_JOURNAL_FILE // 8, share)
        self._new_definitions = ""
        self._open(0)

    @staticmethod
    def remove(folder: Path, rank: int) -> None:
        for segment in range(JOURNAL_FILES):
            journal_file(folder, rank, segment).unlink(missing_ok=True)

    def make_room(self) -> None:
        """Goes on to the next file if this one is full. The first is kept, and the others take turns."""
        if self._size > self._most_bytes:
            os.close(self._descriptor)
            self._open(self._segment % (JOURNAL_FILES - 1) + 1)

    def number_of(self, value: Any) -> int:
        """Returns the number that stands for a value in this file. A new one is defined before the next
        entry.
        """
        number = self._numbers.get(value)
        if number is None:
            number = len(self._numbers)
            self._numbers[value] = number
            self._new_definitions += json.dumps({number: value}) + "\n"
        return number

    def add(self, entry: JournalEntry) -> None:
        content = (self._new_definitions + json.dumps(entry) + "\n").encode()
        self._new_definitions = ""
        self._size += len(content)
        if os.write(self._descriptor, content) < len(content):
            raise OSError("The disk is full.")

    def _open(self, segment: int) -> None:
        self._descriptor = os.open(self._paths[segment], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._segment = segment
        self._size = 0
        # Each file defines its own numbers, so that it can be read when an earlier one has been overwritten.
        self._numbers: dict[Any, int] = {}


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _depth_of_gathering(frames: list[FrameType]) -> int | None:
    """Returns the index of the frame in which ZeRO-3 is gathering weights, if there is one."""
    for depth, frame in enumerate(frames):
        # Other functions have the same names, so the variable must be there too.
        variable = _GATHERED_VARIABLE.get(frame.f_code.co_name)
        if variable in frame.f_code.co_varnames:
            return depth
    return None


def _hash_of_gathered(caller: _Caller) -> int:
    """Hashes which parameters ZeRO-3 is gathering. It is 0 where the ranks cannot be compared in that."""
    # A `ds_id` counts parameters as they are built, and those gathered by hand may be outside any engine.
    if caller.is_by_hand or not caller.gathered:
        return 0
    ds_ids = [weight.ds_id for weight in caller.gathered]
    return zlib.crc32(repr(ds_ids).encode())
