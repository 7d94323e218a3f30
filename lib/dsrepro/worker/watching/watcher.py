"""Finds what one process trains. The taps on torch and DeepSpeed tell it what happens. It never raises."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dsrepro.contract.folder import PRIVATE, Order
from dsrepro.contract.grid import THINNED_FROM
from dsrepro.contract.journal import beat_seconds
from dsrepro.contract.memory import Stretch
from dsrepro.contract.recording import Action, Row
from dsrepro.worker.probes.calls import Shortcut, is_wrapper
from dsrepro.worker.probes.memory.probe import MemoryProbe
from dsrepro.worker.recorder.journal import Journal
from dsrepro.worker.watching import errors, scaling, writer
from dsrepro.worker.watching import trainee as trainees
from dsrepro.worker.watching.draws import LostDraws
from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.loads import Loads
from dsrepro.worker.watching.passes import Pass, Passes
from dsrepro.worker.watching.pulse import Pulses
from dsrepro.worker.watching.saves import Saves
from dsrepro.worker.watching.trainee import Asked, CannotFollow
from dsrepro.worker.watching.writer import Taken, Writer

Method = TypeVar("Method", bound=Callable[..., Any])


def guarded(method: Method) -> Method:
    """Gives None once the recording has stopped, and stops it at any error."""

    @wraps(method)
    def safe(self: Watcher, *given: Any, **named: Any) -> Any:
        try:
            return method(self, *given, **named) if self.is_on else None
        except Exception as error:
            self.stop(error)
            return None

    return safe  # type: ignore[return-value]


class Watcher:
    def __init__(self, start_folder: Path, order: Order) -> None:
        self.is_on, self.order, self.passes = True, order, Passes()
        self.follower: Follower | None = None
        self.engines: weakref.WeakKeyDictionary[Any, Asked] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.gathered: weakref.WeakSet[Any] = weakref.WeakSet()
        """FSDP's objects that hold a weight in its sharded and its gathered form."""
        self.engine_calls = 0
        """Of DeepSpeed's methods that are running. What happens outside them is the script's doing."""
        self.memory: MemoryProbe | None = None
        self.has_trained_aside = False
        self._writer, self.updates, self._said = Writer(start_folder), 0, set[str]()
        self._has_followed = False
        self._training_process: int | None = None
        self._has_failed = False
        self._counted: weakref.ref[Any] | None = None
        self._folder = start_folder.parent / PRIVATE
        self._pulses: Pulses | None = None
        self._has_raised = False
        self._has_idled = False
        self._has_gone_backward = False
        self.journal = Journal(self._folder, self._step_under_way, lambda: self.become_a_rank(writer.place()))
        self.shortcut = Shortcut(self.journal.inner_names, self.journal.modules.append)
        self.loads = Loads()
        self.lost_draws = LostDraws()
        self.saves = Saves(self._folder, self.write)
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def move_to(self, start_folder: Path, order: Order) -> None:
        """For a fork of a server, in which the taps were made before the folder was."""
        self.order = order
        self._writer = Writer(start_folder)
        self._folder = start_folder.parent / PRIVATE
        self.journal.folder = self._folder
        self.saves = Saves(self._folder, self.write)

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop(error)

    def become_a_rank(self, place: tuple[int, int]) -> bool:
        """Starts this rank's pulse. It gives False if another process has trained under that rank."""
        if self._pulses is None and self._writer.may_write_as(place[0]):
            beat = beat_seconds(self.order["stall"])
            self._pulses = Pulses(self._folder, place, self.journal, self._step_under_way, beat)
            atexit.register(self.say_goodbye)
        return self._pulses is not None

    def follow_memory(self, has_accelerator: bool) -> None:
        def hand_over(stretch: Stretch) -> None:
            if self._has_followed or self.engines or self.optimizers:
                self.write({"row": "memory", "stretch": stretch})

        self.memory = MemoryProbe(has_accelerator, hand_over, most_steps=THINNED_FROM)
        self.memory.start()

    def stop(self, error: Exception) -> None:
        if not self.is_on:
            return
        self.is_on = False
        if self.follower:
            with suppress(Exception):
                self.follower.remove_taps()
        self.follower, self.passes = None, Passes()
        self.shortcut.open_except_to = None
        if isinstance(error, CannotFollow):
            self.write({"row": "unfollowed", "what": str(error), "origin": error.origin})
        elif not isinstance(error, Taken):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            what = f"this run past a fault of its recorder ({type(error).__name__} in {frame.name})"
            self.write(
                {
                    "row": "unfollowed",
                    "what": what,
                    "origin": "machine" if isinstance(error, OSError) else "dsrepro",
                }
            )
            print(f"dsrepro stops recording, and training goes on: {error!r}", file=sys.stderr)
            if os.environ.get("DSREPRO_DEBUG"):
                traceback.print_exception(error)

    def write(self, row: Row) -> None:
        """For a last word. On a full disk an empty file says it."""
        try:
            self._writer.write(row)
        except OSError:
            self._writer.mark_as_broken()
        except Taken:
            pass

    def report(self, error: BaseException) -> None:
        """An error that ends this process. That of a launcher only repeats a rank's."""
        self._has_raised = True
        with suppress(Exception):
            is_rank = (
                self.follower
                or self.engines
                or self.optimizers
                or writer.place()[1] > 1
                or "RANK" in os.environ
            )
            if is_rank and isinstance(error, Exception):
                self._finish()
                self.write(errors.describe(error, list(self.engines), list(self.journal.modules)))

    def note_exit_code(self, code: object) -> None:
        """In another thread, `sys.exit` ends only that thread."""
        if threading.current_thread() is threading.main_thread():
            self._has_failed = code not in (None, 0)

    def say_goodbye(self) -> None:
        """A rank's file without this line is that of a rank that never got to its end."""
        if self._pulses and self._pulses.process == os.getpid():
            self._pulses.end(self._has_failed or self._has_raised)
        if self._training_process == os.getpid():
            self._training_process = None
            self._finish()
            self.write({"row": "exited", "has_failed": self._has_failed})

    def count_update(self, owner: Any) -> None:
        """Goes on after the recording has stopped, so that the command still ends after its steps."""
        if self._counted is None or self._counted() is None:
            self._counted = weakref.ref(owner)
        self.updates += self._counted() is owner
        self.journal.progress += 1
        with self.guard():
            self.saves.end_holding()  # The first step's one wait has brought its values along.
        if self.updates == self.order["steps"]:
            self._finish()
            self._writer.wait_to_be_ended()

    def enter(self, module: nn.Module, inputs: Any) -> bool:
        """The journal goes on after the recording has stopped, since such a run can still hang."""
        try:
            self.journal.enter(module)
            is_followed = self.is_on and not is_wrapper(module) and self.passes.enter(module, inputs)
            if is_followed:
                self.shortcut.open_except_to = self.passes.outline
            return is_followed
        except Exception as error:
            self.stop(error)
            return False

    @guarded
    def leave(self, module: nn.Module, outputs: Any) -> None:
        ended = self.passes.leave(module, outputs)
        if not self.passes.depth:
            # Any module that the script calls itself begins a pass.
            self.shortcut.open_except_to = None
        if ended and ended.has_weights:
            scaling.before_engines_hooks(outputs, lambda crossing: self._reach(ended, crossing))

    @guarded
    def begin_backward(self, loss: Any, engine: Any = None, divides: bool = True) -> Tensor | None:
        """`engine` is the one whose `backward` was called. Gives the loss to go on with, or None."""
        self._has_gone_backward = True
        if self.follower and self.follower.backward:
            return None
        if self._has_followed and not self.follower:
            raise CannotFollow("a second training")
        if not self.follower and not self._discover(engine):
            return None
        assert self.follower
        if engine is not None and engine is not self.follower.trainee.engine:
            self.leave_unfollowed("a second engine that trains")
            return None
        return self.follower.begin_backward(loss, engine is not None, divides)

    @guarded
    def end_backward(self, roots: list[Tensor]) -> None:
        assert self.follower
        self.follower.end_backward(roots)

    @guarded
    def tell(self, event: Callable[[Follower], Any]) -> Any:
        """Lets a tap act on the follower, if there is one."""
        return event(self.follower) if self.follower else None

    def script_did(self, action: Action) -> None:
        if not self.engine_calls:
            self.tell(lambda follower: follower.note(action))

    def follows(self, engine_or_optimizer: Any) -> bool:
        trainee = self.follower and self.follower.trainee
        return bool(
            trainee and any(engine_or_optimizer is each for each in (trainee.engine, trainee.optimizer))
        )

    @guarded
    def leave_unfollowed(self, what: str) -> None:
        """The recording goes on, but cannot agree."""
        if what not in self._said:
            self._said.add(what)
            self._writer.write({"row": "unfollowed", "what": what, "origin": "dsrepro"})

    @guarded
    def note_other_update(self, optimizer: torch.optim.Optimizer) -> None:
        """A script may train a plain copy after the engine, to compare. That leaves the engine's verdict."""
        if all(weight.grad is None for group in optimizer.param_groups for weight in group["params"]):
            self.note_idle_update()
            return
        if not self.follower:
            self.leave_unfollowed("an update whose passes it did not see")
            return
        engine = self.follower.trainee.engine
        updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not engine or not updated.isdisjoint(map(id, engine.module.parameters())):
            self.leave_unfollowed("a second optimizer")
        elif not self.has_trained_aside:
            self.has_trained_aside = True
            self._writer.write({"row": "aside"})

    def note_idle_update(self) -> None:
        """A step with no gradient changes nothing. If there is no other, nothing trains."""
        if not self._has_idled and self._has_gone_backward:
            self._has_idled = True
            self._writer.write({"row": "idle"})

    @guarded
    def _reach(self, ended: Pass, crossing: scaling.Crossing) -> None:
        if self.follower and (backward := self.follower.backward):
            backward.scaling.crossings.append(crossing)
            if ended not in backward.passes:
                backward.passes.append(ended)

    def _discover(self, engine: Any) -> bool:
        called = [
            module
            for each in self.passes.waiting
            if each.has_weights and (module := each.module()) is not None
        ]
        if engine is None:
            modules = set(called)
            trained = [each for each in self.engines if self.engines[each].started]
            engine = next((each for each in trained if not modules.isdisjoint(each.module.modules())), None)
        if engine is not None:
            trainee = (
                trainees.of_engine(engine, self.engines[engine], self.optimizers)
                if engine in self.engines
                else None
            )
        else:
            trainee = trainees.of_plain_pytorch(called, self.optimizers, self.gathered)
        if trainee and trainee.weights:
            self._require_the_release(trainee)
            self.follower = Follower(trainee, self.passes, self.loads, self._writer, self.gathered, self.stop)
            self.saves.begin_holding(trainee, self.updates)
            self._counted, self._has_followed = weakref.ref(trainee.engine or trainee.optimizer), True
            for root in trainee.roots.values():
                weakref.finalize(root, setattr, self, "follower", None)  # A script may free its model.
            self._training_process = os.getpid()
            self.become_a_rank(writer.place())
            atexit.register(self.say_goodbye)
        return self.follower is not None

    def _require_the_release(self, trainee: trainees.Trainee) -> None:
        release = self.order["release"]
        if (
            release
            and trainee.engine
            and Path(sys.modules["deepspeed"].__file__ or "").parents[1].name != release
        ):
            raise CannotFollow("a rank that imported another DeepSpeed than the release that was asked for")

    def _step_under_way(self) -> int:
        return self.updates + 1

    def _finish(self) -> None:
        """This writes what was held back until the end."""
        self.saves.finish()
        if self.memory:
            self.memory.finish()

    def _leave_to_parent(self) -> None:
        if self.memory and (self.follower or self.engines or self.optimizers):
            self.memory.blocks.is_on = False  # A data loader's process would keep its log for ever.
        if self.follower or self.engines:
            self.is_on, self.follower = False, None
