"""Charges a step's calls, operators and CPU time to the DeepSpeed functions that they ran under."""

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

from dsrepro.contract.probes import Traced, TracedQuantity, TraceMode, pass_of
from dsrepro.worker.probes.counts import Counter
from dsrepro.worker.probes.timer import PhaseTimer

# MERGED: (was stacks.py) Follows which of DeepSpeed's functions are running, as a tree of stacks.


# Where DeepSpeed hands over to work that plain PyTorch does too, and that must not be put on DeepSpeed.
_HANDOVERS = {
    ("torch/nn/modules/module.py", "_call_impl"): "the model",
    ("torch/autograd/__init__.py", "backward"): "autograd",
    ("torch/optim/optimizer.py", "wrapper"): "the optimizer",
}
_WRAPPED = ("func", "fn", "function", "method", "f")


class Function(NamedTuple):
    file: str
    line: int
    name: str


class StackNode:
    """One stack, with what was spent while it was the whole stack."""

    def __init__(self, function: Function | None = None) -> None:
        self.function = function
        self.children: dict[Function, StackNode] = {}
        self.spent: dict[tuple[str, str], float] = defaultdict(float)

    def under(self, function: Function) -> StackNode:
        if function == self.function:
            return self
        if function not in self.children:
            self.children[function] = StackNode(function)
        return self.children[function]

    def walk(self, stack: tuple[Function, ...] = ()) -> Iterator[tuple[tuple[Function, ...], StackNode]]:
        yield stack, self
        for function, child in self.children.items():
            yield from child.walk((*stack, function))


class Functions(dict[CodeType, Function | None]):
    """The function that each piece of code is, or None if it is charged to its caller."""

    def __init__(self) -> None:
        super().__init__()
        package = sys.modules.get("deepspeed")
        self._folder = package.__path__[0] + os.sep if package else None
        self._decorators: dict[CodeType, str] = {}

    def __missing__(self, code: CodeType) -> Function | None:
        path, name, function = code.co_filename, code.co_name, None
        # Comprehensions and lambdas are part of the function that holds them.
        if self._folder and path.startswith(self._folder) and not name.startswith("<"):
            function = Function(path.removeprefix(self._folder), _line_of_def(code), name)
            wrapped = [each for each in _WRAPPED if each in code.co_freevars]
            if wrapped and code.co_flags & inspect.CO_VARARGS:
                self._decorators[code] = wrapped[0]
        elif handover := _HANDOVERS.get((path[path.rfind("/torch/") + 1 :], name)):
            function = Function("", 0, handover)
        self[code] = function
        return function

    def running_in(self, frame: FrameType) -> Function | None:
        """A decorator's frame, such as nvtx's, stands for the function that it wraps."""
        code = frame.f_code
        function = self[code]
        if function is None or code not in self._decorators:
            return function
        wrapped, seen = frame.f_locals.get(self._decorators[code]), set()
        while inspect.isfunction(wrapped := inspect.unwrap(wrapped)) and wrapped not in seen:  # type: ignore[arg-type]
            seen.add(wrapped)
            code = wrapped.__code__
            function = self[code] or function
            if code not in self._decorators or not wrapped.__closure__:
                break
            wrapped = wrapped.__closure__[code.co_freevars.index(self._decorators[code])].cell_contents
        return function

    def stack(self, root: StackNode) -> list[tuple[FrameType | None, StackNode]]:
        """The calling thread's, outermost first."""
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame:
            frames.append(frame)
            frame = frame.f_back
        stack: list[tuple[FrameType | None, StackNode]] = [(None, root)]
        for frame in reversed(frames[1:]):
            if function := self.running_in(frame):
                stack.append((frame, stack[-1][1].under(function)))
        return stack


def _line_of_def(code: CodeType) -> int:
    """The code's own first line is that of its first decorator."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return code.co_firstlineno + next((n for n, text in enumerate(lines) if f"def {code.co_name}" in text), 0)


# MERGED: (was blocking.py) Times how long each collective holds a rank up. It adds no collective and no
# MERGED: wait of its own.


_COLLECTIVE = re.compile("_?(all_?reduce|all_?gather|all_?to_?all|reduce|broadcast|barrier|gather|scatter)")
_PAIRED = ("send", "recv")


class Blocking:
    """Sees what Python calls. On CUDA it reads events, and so sees only the default stream."""

    def __init__(self, on_cuda: bool) -> None:
        self._on_cuda = on_cuda
        self._calls: list[tuple[str, list[tuple[Any, Any]]]] = []
        self._by_work: dict[Any, list[tuple[Any, Any]]] = {}

    def start(self, undo: ExitStack) -> None:
        for name in dir(dist.ProcessGroup):
            if _COLLECTIVE.match(name) or name in _PAIRED:
                _replace(dist.ProcessGroup, name, self._timed_call, undo)
        _replace(dist.distributed_c10d.Work, "wait", self._timed_wait, undo)

    def take(self) -> list[tuple[str, float]]:
        if self._on_cuda and self._calls:
            torch.cuda.synchronize()
        calls, self._calls, self._by_work = self._calls, [], {}
        return [(ranks, sum(self._milliseconds(*span) for span in spans)) for ranks, spans in calls]

    def _timed_call(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(group: Any, *given: Any, **named: Any) -> Any:
            if self._on_cuda and torch.cuda.current_stream() != torch.cuda.default_stream():
                return call(group, *given, **named)
            ranks = dist.get_process_group_ranks(group)
            if name in _PAIRED:
                ranks = [dist.get_rank(), ranks[given[1]]][:: 1 if name == "send" else -1]
            began = self._now()
            work = call(group, *given, **named)
            self._by_work[work] = spans = [(began, self._now())]
            self._calls.append((("to" if name in _PAIRED else ",").join(map(str, ranks)), spans))
            return work

        return timed

    def _timed_wait(self, name: str, wait: Callable[..., Any]) -> Callable[..., Any]:
        def timed(work: Any, *given: Any, **named: Any) -> Any:
            began = self._now()
            result = wait(work, *given, **named)
            self._by_work.get(work, []).append((began, self._now()))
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


def _replace(owner: type, name: str, wrap: Callable[[str, Any], Any], undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, wrap(name, getattr(owner, name)))


# MERGED: (was tracer.py) Charges a step's calls, operators and CPU time to the DeepSpeed functions that
# MERGED: they ran under.


_CALLS, _ENTRIES, _CPU_TIME = (
    (each.value, "") for each in (TracedQuantity.CALLS, TracedQuantity.ENTRIES, TracedQuantity.CPU_TIME)
)


class Tracer:
    """Starts when a phase does, and so in whichever thread does the work: Trainer's loop has its own."""

    def __init__(self, first: int, timer: PhaseTimer, on_cuda: bool) -> None:
        self._first, self._timer, self._step = first, timer, 0
        self._pass: TraceMode | None = None
        self._functions, self._blocking = Functions(), Blocking(on_cuda)
        self._counter = _ChargingCounter(timer, self._charge_operator)
        self.counts = _Counted(self._counter)
        self._roots: dict[str, StackNode] = defaultdict(StackNode)
        self._stack: list[tuple[FrameType | None, StackNode]] = []
        self._undo: ExitStack | None = None
        self._calls, self._since = 0, 0.0

    def __enter__(self) -> None:
        self._step += 1
        self._pass = pass_of(self._step, self._first)
        if self._pass:
            self._timer.listeners.append(self._phase_changed)

    def __exit__(self, *error: Any) -> None:
        if self._pass:
            self._timer.listeners.remove(self._phase_changed)

    def take(self) -> Traced | None:
        if not self._pass:
            return None
        numbers: dict[Function, int] = {}
        charges = [
            (phase, [numbers.setdefault(each, len(numbers)) for each in stack], *what, amount)
            for phase, root in self._roots.items()
            for stack, node in root.walk()
            for what, amount in node.spent.items()
        ]
        self._roots.clear()
        blocked = self._blocking.take()
        return {"kind": self._pass.value, "functions": [*numbers], "charges": charges, "blocked": blocked}

    def _phase_changed(self) -> None:
        phase = self._timer.phase
        if self._stack:
            sys.setprofile(None)
            self._settle()
            self._stack = []
        if phase is None:
            if self._undo:
                self._undo.close()
            self._undo = None
            return
        self._undo = self._undo or self._start()
        if self._pass in (TraceMode.CALLS, TraceMode.CPU_TIME):
            self._stack = self._functions.stack(self._roots[phase])
            self._calls, self._since = 0, time.thread_time()
            sys.setprofile(self._on_event)

    def _start(self) -> ExitStack:
        undo = ExitStack()
        if self._pass is TraceMode.CLOCK:
            self._blocking.start(undo)
            return undo
        # On CUDA, hooks would otherwise run in autograd's own thread, with no profiler and no callers.
        undo.enter_context(getattr(torch.autograd, "set_multithreading_enabled", nullcontext)(False))
        undo.callback(sys.setprofile, sys.getprofile())
        if gc.isenabled():  # A collection would be charged to whichever function it fell in.
            gc.disable()
            undo.callback(gc.enable)
        if self._pass is TraceMode.OPERATORS:
            undo.enter_context(self._counter)
        return undo

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            self._calls += 1
        elif event == "call":
            if self._functions[frame.f_code]:
                self._settle()
                self._push(frame)
                self._since = time.thread_time()
            self._calls += 1
        elif event == "return" and frame is self._stack[-1][0]:
            self._settle()
            self._stack.pop()
            self._since = time.thread_time()

    def _push(self, frame: FrameType) -> None:
        function, caller = self._functions.running_in(frame), self._stack[-1][1]
        assert function
        node = caller.under(function)
        self._stack.append((frame, node))
        if self._pass is TraceMode.CALLS and node is not caller:
            node.spent[_ENTRIES] += 1

    def _settle(self) -> None:
        spent = self._stack[-1][1].spent
        if self._pass is TraceMode.CALLS:
            spent[_CALLS] += self._calls
        else:
            spent[_CPU_TIME] += 1000 * (time.thread_time() - self._since)
        self._calls = 0

    def _charge_operator(self, phase: str, name: str, collective: bool, size: int) -> None:
        spent = self._functions.stack(self._roots[phase])[-1][1].spent
        spent[(TracedQuantity.COLLECTIVES if collective else TracedQuantity.OPERATORS).value, name] += 1
        if "empty" not in name:  # These only allocate, and a bucket can be far larger than the model.
            spent[(TracedQuantity.EXCHANGED if collective else TracedQuantity.WRITTEN).value, name] += size


class _ChargingCounter(Counter):
    def __init__(self, timer: PhaseTimer, charge: Callable[[str, str, bool, int], None]) -> None:
        super().__init__(timer)
        self._charge = charge

    def add(self, phase: str, name: str, collective: bool, dtype: str, size: int) -> None:
        super().add(phase, name, collective, dtype, size)
        self._charge(phase, name, collective, size)


class _Counted(nullcontext):
    """Hands over the operators' pass as a counted run's probe would. The tracer turns it on and off."""

    def __init__(self, counter: Counter) -> None:
        super().__init__()
        self.take = counter.take
