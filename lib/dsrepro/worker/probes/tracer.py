"""Under which of DeepSpeed's functions does a step's work run?

From a given step on, each step measures one thing, so that no probe measures another:

    first        OPERATORS   A dispatch mode counts operators, collectives and their bytes.
    first + 1    CALLS       A profile function counts Python and C calls.
    then in      CLOCK       Only the collectives are timed, so the step takes its usual time.
    turn         CPU_TIME    The profile function reads the thread's CPU time.

Work is charged to the stack of DeepSpeed's functions that it ran under, in one tree of stacks for each phase.
`Tracer.take` flattens the trees into a `Traced`, and `analysis/attribution` compares those of two runs.
"""

from __future__ import annotations

import gc
import inspect
import linecache
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dsrepro.contract.probes import Traced, TracedQuantity, TraceMode
from dsrepro.worker.probes.counts import OperatorCounter
from dsrepro.worker.probes.timer import PhaseTimer

# An amount is kept under its quantity and its operator. These three quantities have no operator.
_CALLS = (TracedQuantity.CALLS.value, "")
_ENTRIES = (TracedQuantity.ENTRIES.value, "")
_CPU_TIME = (TracedQuantity.CPU_TIME.value, "")
# Here DeepSpeed hands over to work that plain PyTorch does too, and that must not be put on DeepSpeed.
_HANDOVERS = {
    ("torch/nn/modules/module.py", "_call_impl"): "the model",
    ("torch/autograd/__init__.py", "backward"): "autograd",
    ("torch/optim/optimizer.py", "wrapper"): "the optimizer",
}
# A function that takes *args, and has one of these variables in its closure, is taken for a decorator's.
_NAMES_OF_WRAPPED = ("func", "fn", "function", "method", "f")
# These are the methods of a `ProcessGroup` that are timed.
_COLLECTIVE = re.compile("_?(all_?reduce|all_?gather|all_?to_?all|reduce|broadcast|barrier|gather|scatter)")
_POINT_TO_POINT = ("send", "recv")


class Tracer:
    """The probe.

    It starts to measure when a phase begins, and not when it is entered. That puts it in whichever thread
    does the work, and Trainer's loop has a thread of its own.
    """

    def __init__(self, first_step: int, timer: PhaseTimer, on_cuda: bool) -> None:
        self._first_step = first_step
        self._timer = timer
        self._step = 0
        self._mode: TraceMode | None = None
        self._functions = _FunctionTable()
        self._collectives = _CollectiveTimer(on_cuda)
        self._counter = _ChargingCounter(timer, self._charge_operator)
        self.counts = _CountsProbe(self._counter)
        self._roots: dict[str, _StackNode] = defaultdict(_StackNode)
        """The tree of stacks of each phase."""
        self._undo: ExitStack | None = None
        """Closing it ends the measuring. It is None outside the phases."""
        # The profile function keeps these up to date. They hold the running stack, outermost first, and the
        # calls and the start of the time that have not been charged to it yet.
        self._stack: list[_Level] = []
        self._calls = 0
        self._since = 0.0

    def __enter__(self) -> None:
        self._step += 1
        self._mode = _mode_of_step(self._step, self._first_step)
        if self._mode:
            self._timer.listeners.append(self._phase_changed)

    def __exit__(self, *error: Any) -> None:
        if self._mode:
            self._timer.listeners.remove(self._phase_changed)

    def take(self) -> Traced | None:
        """Returns what this step measured, or None if tracing has not begun."""
        if not self._mode:
            return None
        indices: dict[_Function, int] = {}
        charges = []
        for phase, root in self._roots.items():
            for functions, node in root.walk():
                for (quantity, operator), amount in node.spent.items():
                    stack = [indices.setdefault(function, len(indices)) for function in functions]
                    charges.append((phase, stack, quantity, operator, amount))
        self._roots.clear()
        blocked = self._collectives.take()
        return {"kind": self._mode.value, "functions": [*indices], "charges": charges, "blocked": blocked}

    def _phase_changed(self) -> None:
        phase = self._timer.phase
        if self._stack:
            # This comes first, so that the tracer's own calls are not counted.
            sys.setprofile(None)
            self._charge_running_stack()
            self._stack = []
        if phase is None:
            if self._undo:
                self._undo.close()
            self._undo = None
            return
        if self._undo is None:
            self._undo = self._start_measuring()
        if self._mode in (TraceMode.CALLS, TraceMode.CPU_TIME):
            # A phase such as allreduce begins within DeepSpeed, so the stack may not be empty.
            self._stack = self._functions.current_stack(self._roots[phase])
            self._calls = 0
            self._since = time.thread_time()
            sys.setprofile(self._on_event)

    def _start_measuring(self) -> ExitStack:
        undo = ExitStack()
        if self._mode is TraceMode.CLOCK:
            self._collectives.start(undo)
            return undo
        # On CUDA, hooks would otherwise run in autograd's own thread, with no profiler and no callers.
        undo.enter_context(getattr(torch.autograd, "set_multithreading_enabled", nullcontext)(False))
        undo.callback(sys.setprofile, sys.getprofile())
        # A collection would be charged to whichever function it fell in.
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        if self._mode is TraceMode.OPERATORS:
            undo.enter_context(self._counter)
        return undo

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """The profile function. It reads the clock last, so that its own time is charged to nobody."""
        if event == "c_call":
            self._calls += 1
        elif event == "call":
            if self._functions[frame.f_code]:
                self._charge_running_stack()
                self._push(frame)
                self._since = time.thread_time()
            self._calls += 1
        elif event == "return" and frame is self._stack[-1].frame:
            self._charge_running_stack()
            self._stack.pop()
            self._since = time.thread_time()

    def _push(self, frame: FrameType) -> None:
        function = self._functions.running_in(frame)
        assert function
        caller = self._stack[-1].node
        node = caller.child(function)
        self._stack.append(_Level(frame, node))
        if self._mode is TraceMode.CALLS and node is not caller:
            node.spent[_ENTRIES] += 1

    def _charge_running_stack(self) -> None:
        spent = self._stack[-1].node.spent
        if self._mode is TraceMode.CALLS:
            spent[_CALLS] += self._calls
        else:
            spent[_CPU_TIME] += 1000 * (time.thread_time() - self._since)
        self._calls = 0

    def _charge_operator(self, phase: str, name: str, is_collective: bool, size: int) -> None:
        spent = self._functions.current_stack(self._roots[phase])[-1].node.spent
        calls = TracedQuantity.COLLECTIVES if is_collective else TracedQuantity.OPERATORS
        spent[calls.value, name] += 1
        # `empty` and its like only allocate, and a bucket can be far larger than the model.
        if "empty" not in name:
            volume = TracedQuantity.EXCHANGED if is_collective else TracedQuantity.WRITTEN
            spent[volume.value, name] += size


def _mode_of_step(step: int, first_step: int) -> TraceMode | None:
    """Counts repeat exactly, and so are taken once. The two clocks then alternate."""
    if step < first_step:
        return None
    if step == first_step:
        return TraceMode.OPERATORS
    if step == first_step + 1:
        return TraceMode.CALLS
    return TraceMode.CPU_TIME if (step - first_step) % 2 else TraceMode.CLOCK


class _ChargingCounter(OperatorCounter):
    """Counts operators as usual, and also has each one charged to its stack."""

    def __init__(self, timer: PhaseTimer, charge: Callable[[str, str, bool, int], None]) -> None:
        super().__init__(timer)
        self._charge = charge

    def add(self, phase: str, name: str, is_collective: bool, dtype: str, size: int) -> None:
        super().add(phase, name, is_collective, dtype, size)
        self._charge(phase, name, is_collective, size)


class _CountsProbe(nullcontext):
    """Hands over the tracer's counts as an `OperatorCounter` would. Entering it does nothing."""

    def __init__(self, counter: OperatorCounter) -> None:
        super().__init__()
        self.take = counter.take


class _Function(NamedTuple):
    """One of DeepSpeed's functions or, with no file, one of `_HANDOVERS`."""

    file: str
    line: int
    name: str


class _StackNode:
    """One stack in the tree, with what was spent while it was the whole stack."""

    def __init__(self, function: _Function | None = None) -> None:
        self.function = function
        self.children: dict[_Function, _StackNode] = {}
        self.spent: dict[tuple[str, str], float] = defaultdict(float)

    def child(self, function: _Function) -> _StackNode:
        """Returns the stack after a call of `function`."""
        # A function under its own decorator adds no level, and nor does a module within the model.
        if function == self.function:
            return self
        if function not in self.children:
            self.children[function] = _StackNode(function)
        return self.children[function]

    def walk(self, stack: tuple[_Function, ...] = ()) -> Iterator[tuple[tuple[_Function, ...], _StackNode]]:
        """Yields this node and all below it, each with the functions that lead to it."""
        yield stack, self
        for function, child in self.children.items():
            yield from child.walk((*stack, function))


class _Level(NamedTuple):
    """A running function, and its place in the tree. The root has no frame."""

    frame: FrameType | None
    node: _StackNode


class _FunctionTable(dict[CodeType, _Function | None]):
    """Maps a code object to its function, or to None if its work is charged to its caller.

    It is a dict that fills itself, because the profile function looks up every call in it.
    """

    def __init__(self) -> None:
        super().__init__()
        package = sys.modules.get("deepspeed")
        self._folder = package.__path__[0] + os.sep if package else None
        self._decorators: dict[CodeType, str] = {}
        """For the code of each decorator's wrapper, the variable that holds the wrapped function."""

    def __missing__(self, code: CodeType) -> _Function | None:
        path = code.co_filename
        name = code.co_name
        path_in_torch = path[path.rfind("/torch/") + 1 :]
        function = None
        # Comprehensions and lambdas, whose names begin with "<", are part of the function that holds them.
        if self._folder and path.startswith(self._folder) and not name.startswith("<"):
            function = _Function(path.removeprefix(self._folder), _line_of_def(code), name)
            variables = [variable for variable in _NAMES_OF_WRAPPED if variable in code.co_freevars]
            if variables and code.co_flags & inspect.CO_VARARGS:
                self._decorators[code] = variables[0]
        elif handover := _HANDOVERS.get((path_in_torch, name)):
            function = _Function("", 0, handover)
        self[code] = function
        return function

    def running_in(self, frame: FrameType) -> _Function | None:
        """Returns a frame's function. A decorator's frame, such as nvtx's, stands for what it wraps."""
        code = frame.f_code
        function = self[code]
        if function is None or code not in self._decorators:
            return function
        wrapped: Any = frame.f_locals.get(self._decorators[code])
        seen = set()
        # Decorators may be stacked. `unwrap` sees through those that use `functools.wraps`, and the closure
        # leads through the others.
        while inspect.isfunction(wrapped := inspect.unwrap(wrapped)) and wrapped not in seen:
            seen.add(wrapped)
            code = wrapped.__code__
            function = self[code] or function
            if code not in self._decorators or not wrapped.__closure__:
                break
            cell = code.co_freevars.index(self._decorators[code])
            wrapped = wrapped.__closure__[cell].cell_contents
        return function

    def current_stack(self, root: _StackNode) -> list[_Level]:
        """Returns the calling thread's stack as a path from `root`, outermost first."""
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            frames.append(frame)
            frame = frame.f_back
        stack = [_Level(None, root)]
        for frame in reversed(frames[1:]):
            if function := self.running_in(frame):
                stack.append(_Level(frame, stack[-1].node.child(function)))
        return stack


def _line_of_def(code: CodeType) -> int:
    """Finds the line with `def`, since the code's own first line is that of its first decorator."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    offset = next((index for index, text in enumerate(lines) if f"def {code.co_name}" in text), 0)
    return code.co_firstlineno + offset


_Span = tuple[Any, Any]
"""A beginning and an end, as CUDA events or else as seconds."""


class _CollectiveTimer:
    """Times how long each collective holds the rank up: in the call itself, and in each wait for its work.

    It adds no collective and no wait to the step. It sees only what Python calls. On CUDA it reads events,
    and so sees only the default stream.
    """

    def __init__(self, on_cuda: bool) -> None:
        self._on_cuda = on_cuda
        self._calls: list[tuple[str, list[_Span]]] = []
        """Each collective's ranks and spans, in the order of the calls."""
        self._spans_by_work: dict[Any, list[_Span]] = {}
        """The same lists of spans, so that a wait can add to them."""

    def start(self, undo: ExitStack) -> None:
        for name in dir(dist.ProcessGroup):
            if _COLLECTIVE.match(name) or name in _POINT_TO_POINT:
                _replace_method(dist.ProcessGroup, name, self._timed_call, undo)
        _replace_method(dist.distributed_c10d.Work, "wait", self._timed_wait, undo)

    def take(self) -> list[tuple[str, float]]:
        """Returns each collective's ranks, as in "0,1" or for a send "0to1", and its milliseconds."""
        if self._on_cuda and self._calls:
            torch.cuda.synchronize()
        calls = self._calls
        self._calls = []
        self._spans_by_work = {}
        return [(ranks, sum(self._milliseconds(*span) for span in spans)) for ranks, spans in calls]

    def _timed_call(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        separator = "to" if name in _POINT_TO_POINT else ","

        def timed(group: Any, *args: Any, **kwargs: Any) -> Any:
            if self._on_cuda and torch.cuda.current_stream() != torch.cuda.default_stream():
                return call(group, *args, **kwargs)
            ranks = dist.get_process_group_ranks(group)
            if name in _POINT_TO_POINT:
                # The second argument is the peer's rank within the group. Both ends put the sender first.
                peer = ranks[args[1]]
                ranks = [dist.get_rank(), peer] if name == "send" else [peer, dist.get_rank()]
            began = self._now()
            work = call(group, *args, **kwargs)
            spans = [(began, self._now())]
            self._spans_by_work[work] = spans
            self._calls.append((separator.join(map(str, ranks)), spans))
            return work

        return timed

    def _timed_wait(self, name: str, wait: Callable[..., Any]) -> Callable[..., Any]:
        def timed(work: Any, *args: Any, **kwargs: Any) -> Any:
            began = self._now()
            result = wait(work, *args, **kwargs)
            self._spans_by_work.get(work, []).append((began, self._now()))
            return result

        return timed

    def _now(self) -> Any:
        if not self._on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _milliseconds(self, began: Any, ended: Any) -> float:
        return began.elapsed_time(ended) if self._on_cuda else 1000 * (ended - began)


def _replace_method(owner: type, name: str, wrap: Callable[[str, Any], Any], undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, wrap(name, getattr(owner, name)))
