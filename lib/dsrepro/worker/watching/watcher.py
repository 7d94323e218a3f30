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

from dsrepro.contract.folder import PRIVATE, WatchOrder
from dsrepro.contract.grid import THINNED_FROM
from dsrepro.contract.journal import beat_seconds
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import MOST_OPTIMIZERS, Action, Row
from dsrepro.worker.measures import tensors_in
from dsrepro.worker.probes.calls import Shortcut, is_wrapper
from dsrepro.worker.probes.memory.probe import MemoryProbe
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.recorder.stack import site_of
from dsrepro.worker.watching import errors, scaling, writer
from dsrepro.worker.watching import trainee as trainees
from dsrepro.worker.watching.follower import Follower, RecordingProgress
from dsrepro.worker.watching.header import header_of, is_same_training
from dsrepro.worker.watching.loads import Loads, LostDraws
from dsrepro.worker.watching.optimizers import Others, holds_any, reached_from, trained_in, weights_of
from dsrepro.worker.watching.passes import ForwardPass, PassFollower
from dsrepro.worker.watching.saves import Saves
from dsrepro.worker.watching.threads import Pulses, StackSampler
from dsrepro.worker.watching.trainee import Asked, ByHand, CannotFollow
from dsrepro.worker.watching.writer import FileTaken, HeldBack, OtherOptimizerWriter, Sink, Writer

Method = TypeVar("Method", bound=Callable[..., Any])
_SHARED_WEIGHTS = "two optimizers that hold the same weights"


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
    def __init__(self, start_folder: Path, order: WatchOrder) -> None:
        self.is_on, self.order, self.passes = True, order, PassFollower()
        self.follower: Follower | None = None
        """This is of the engine, or of the first optimizer. Loads, saves and the trace of a NaN go by it."""
        self.others = Others()
        self.engines: weakref.WeakKeyDictionary[Any, Asked] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        """These are in the order in which they were built, which is the same in every rank."""
        self.gathered: weakref.WeakSet[Any] = weakref.WeakSet()
        """FSDP's objects that hold a weight in its sharded and its gathered form."""
        self.engine_calls = 0
        """Of DeepSpeed's methods that are running. What happens outside them is the script's doing."""
        self.latest_config: dict[str, Any] | None = None
        self.memory: MemoryProbe | None = None
        self.has_trained_aside = False
        self._writer, self.updates, self._said = Writer(start_folder), 0, set[str]()
        self._has_followed = False
        self._has_followed_engine = False
        self._held_back: HeldBack | None = None
        self._awaits_update_by_hand = False
        self._progress: RecordingProgress | None = None
        self._sampler: StackSampler | None = None
        self._training_process: int | None = None
        self._has_failed = False
        self._counted: weakref.ref[Any] | None = None
        self._folder = start_folder.parent / PRIVATE
        self._pulses: Pulses | None = None
        self._has_raised = False
        self._has_idled = False
        self._has_gone_backward = False
        self.journal = JournalWriter(
            self._folder, self._step_under_way, lambda: self.become_a_rank(writer.place())
        )
        self.shortcut = Shortcut(self.journal.inner_names, self.journal.modules.append)
        self.loads = Loads()
        self.lost_draws = LostDraws()
        self.saves = Saves(self._folder, self.write)
        os.register_at_fork(after_in_child=self._leave_to_parent)

    @property
    def followers(self) -> list[Follower]:
        return [self.follower, *self.others.passes] if self.follower else list(self.others.passes)

    def move_to(self, start_folder: Path, order: WatchOrder) -> None:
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
        def hand_over(stretch: StepMemory) -> None:
            if self._has_followed or self.engines or self.optimizers:
                self.write({"row": "memory", "stretch": stretch})

        self.memory = MemoryProbe(has_accelerator, hand_over, most_steps=THINNED_FROM)
        self.memory.count_gathers(site_of)
        self.memory.start()

    def stop(self, error: Exception) -> None:
        if not self.is_on:
            return
        self.is_on = False
        with suppress(Exception):
            for follower in self.followers:
                follower.remove_taps()
            if self._held_back and self._held_back.steps:
                self._held_back.release()
        self.follower, self.passes = None, PassFollower()
        self.others = Others()
        self.shortcut.open_except_to = None
        if isinstance(error, CannotFollow):
            self.write({"row": "unfollowed", "what": str(error), "origin": error.origin})
        elif not isinstance(error, FileTaken):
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
        except FileTaken:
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
                # What the error has broken may break this too, and the error is worth more.
                with suppress(Exception):
                    self._finish()
                modules = list(self.journal.modules)
                self.write(errors.describe(error, list(self.engines), modules, self.latest_config))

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
            self.end_update_by_hand()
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
            self._sample_time()
        if self.updates == self.order["steps"]:
            self._finish()
            self._writer.wait_to_be_ended()

    def enter(self, module: nn.Module, inputs: Any) -> bool:
        """The journal goes on after the recording has stopped, since such a run can still hang."""
        try:
            if self._awaits_update_by_hand and torch.is_grad_enabled():
                self.end_update_by_hand()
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
        if any(each.backward for each in self.followers):
            return None
        self.end_update_by_hand()
        if not self._has_followed:
            self._discover_engine(engine)
        if engine is None and not self._has_followed_engine:
            return None if self.engine_calls else self._begin_plain_backward(loss)
        if engine is not None and not self.follows(engine):
            self._follow_if_resumed(engine)
        if self._has_followed and not self.follower:
            raise CannotFollow("a second training")
        if not self.follower:
            return None
        if engine is not None and engine is not self.follower.trainee.engine:
            self.leave_unfollowed("a second engine that trains")
            return None
        return self.follower.begin_backward(loss, engine is not None, divides)

    @guarded
    def end_backward(self, roots: list[Tensor]) -> None:
        reached = [each for each in self.followers if each.backward]
        for follower in reached:
            follower.end_backward(roots)
        if self.follower not in reached:
            self.passes.end_backward()
            if not (self.follower and self.follower.step):
                self.passes.peaks.forget()
        self.catch_update_by_hand()

    @guarded
    def catch_update_by_hand(self) -> None:
        """The script may update its weights and clear the gradient at any time, so that is read at once."""
        follower = self.follower
        by_hand = follower and follower.trainee.optimizer
        if follower and isinstance(by_hand, ByHand) and follower.step and follower.step.backwards:
            follower.begin_update()
            follower.catch({})
            by_hand.remember()
            self._awaits_update_by_hand = True

    @guarded
    def end_update_by_hand(self) -> None:
        """This comes before whatever may follow such an update: a pass, clearing, a save, a load, the end."""
        self._awaits_update_by_hand = False
        follower = self.follower
        by_hand = follower and follower.trainee.optimizer
        if (
            follower
            and isinstance(by_hand, ByHand)
            and follower.step
            and follower.step.backwards
            and by_hand.has_moved()
        ):
            follower.end_update(skipped=False)
            self.count_update(by_hand)

    @guarded
    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[optimizer] = None
        if self._held_back and not self._held_back.is_released:
            # What looked like an update by hand only prepared the training.
            self.follower = None
            self.updates = 0
            self.saves = Saves(self._folder, self.write)
            self._held_back = None
            self._has_followed = False
            self._counted = None

    @guarded
    def tell(self, event: Callable[[Follower], Any]) -> Any:
        """Lets a tap act on the follower, if there is one."""
        return event(self.follower) if self.follower else None

    @guarded
    def tell_holders(self, weights: Callable[[], list[Tensor]], event: Callable[[Follower], Any]) -> None:
        """With several optimizers, what a script does to some weights concerns only those that hold them."""
        followers = self.followers
        if self.others.count:
            touched = weights()
            followers = [each for each in followers if holds_any(each.trainee.optimizer, touched)]
        for follower in followers:
            event(follower)

    @guarded
    def follower_of_step(self, optimizer: Any) -> Follower | None:
        """In plain PyTorch, a step with no gradient changes nothing and is left out."""
        follower = next((each for each in self.followers if each.trainee.optimizer is optimizer), None)
        if follower and not follower.trainee.engine and not (follower.step and follower.step.backwards):
            return follower if any(each.grad is not None for each in weights_of(optimizer)) else None
        return follower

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
        engine = self.follower and self.follower.trainee.engine
        if not engine and any(
            holds_any(each.trainee.optimizer, weights_of(optimizer)) for each in self.followers
        ):
            # Later steps would only show that something else changes the weights.
            raise CannotFollow(_SHARED_WEIGHTS)
        if not engine:
            self.leave_unfollowed("an update whose passes it did not see")
            return
        updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not updated.isdisjoint(map(id, engine.module.parameters())):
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
    def _reach(self, ended: ForwardPass, crossing: scaling.Crossing) -> None:
        for backward in filter(None, (each.backward for each in self.followers)):
            backward.scaling.crossings.append(crossing)
            if ended not in backward.passes:
                backward.passes.append(ended)

    def _called(self) -> list[nn.Module]:
        """These are the modules with weights that the script has called since the last backward pass."""
        modules = [each.module() for each in self.passes.waiting if each.has_weights]
        return [module for module in dict.fromkeys(modules) if module is not None]

    def _discover_engine(self, engine: Any) -> None:
        if engine is None:
            modules = set(self._called())
            trained = [each for each in self.engines if self.engines[each].started]
            engine = next((each for each in trained if not modules.isdisjoint(each.module.modules())), None)
        if engine is not None and engine in self.engines:
            trainee = trainees.of_engine(engine, self.engines[engine], self.optimizers)
            if trainee.weights:
                self._require_the_release(trainee)
                self._follow_first(trainee, self._writer)
                self._has_followed_engine = True

    def _begin_plain_backward(self, loss: Any) -> Any:
        only = self.follower
        if only and not self.others.count and all(each is only.trainee.optimizer for each in self.optimizers):
            # Most scripts have one optimizer, and are spared the walk through the graph.
            reached = [only]
        else:
            reached = self._followers_reached(list(tensors_in(loss)))
        self.others.before_backward(reached, self.passes)
        for follower in reached:
            follower.begin_backward(loss, False, True)
        return loss if reached else None

    def _followers_reached(self, roots: list[Tensor]) -> list[Follower]:
        """An optimizer gets its follower when a backward pass first reaches one of its weights."""
        called = self._called()
        self.others.note_called(called)
        sharded = trainees.sharded_by_gathered(self.gathered)
        weights = reached_from(roots, called)
        if not (self._has_followed or self.optimizers or self.engines):
            self._follow_by_hand(trained_in(called) or weights, called)
        weights = [sharded.get(id(each), each) for each in weights]
        owners = [each for each in self.optimizers if holds_any(each, weights)]
        for owner in owners:
            followed = [each.trainee.optimizer for each in self.followers]
            if any(holds_any(each, weights_of(owner)) for each in followed):
                continue
            if any(each is not owner and holds_any(each, weights_of(owner)) for each in owners):
                raise CannotFollow(_SHARED_WEIGHTS)
            is_alone = len(self.optimizers) == 1 and not self._has_followed
            modules = called if is_alone else self.others.modules_of(owner, sharded)
            self._follow_plain(trainees.of_plain_pytorch(owner, modules, self.optimizers, sharded))
        return [each for each in self.followers if holds_any(each.trainee.optimizer, weights)]

    def _follow_by_hand(self, weights: list[Tensor], called: list[nn.Module]) -> None:
        trainee = trainees.of_plain_pytorch(ByHand(weights), called, (), {})
        if trainee.weights:
            self._held_back = HeldBack(self._writer)
            self._follow_first(trainee, self._held_back)

    def _follow_plain(self, trainee: trainees.Trainee) -> None:
        if not trainee.weights:
            return
        if not self._has_followed:
            self._follow_first(trainee, self._writer)
        elif self.others.count + 1 >= MOST_OPTIMIZERS:
            raise CannotFollow(f"more than {MOST_OPTIMIZERS} optimizers")
        else:
            passes = PassFollower()
            sink = OtherOptimizerWriter(self._writer, self.others.count + 1)
            follower = Follower(trainee, passes, Loads(), sink, self.gathered, self.stop)
            self.others.add(follower, passes)
            self._drop_with_its_model(follower)

    def _follow(
        self, trainee: trainees.Trainee, sink: Sink, earlier: RecordingProgress | None = None
    ) -> None:
        self.follower = Follower(trainee, self.passes, self.loads, sink, self.gathered, self.stop, earlier)
        self._progress = self.follower.progress
        self._counted = weakref.ref(trainee.engine or trainee.optimizer)
        self._has_followed = True
        self._drop_with_its_model(self.follower)

    def _follow_first(self, trainee: trainees.Trainee, sink: Sink) -> None:
        self._follow(trainee, sink)
        self.saves.begin_holding(trainee, self.updates)
        self._training_process = os.getpid()
        self.become_a_rank(writer.place())
        atexit.register(self.say_goodbye)

    def _drop_with_its_model(self, follower: Follower) -> None:
        """A script may free its model, and a follower would keep the weights alive."""
        for root in follower.trainee.roots.values():
            weakref.finalize(root, self._drop, weakref.ref(follower))

    def _drop(self, reference: weakref.ref[Follower]) -> None:
        follower = reference()
        if follower is None:
            return
        if follower is self.follower:
            self.end_update_by_hand()
            self.follower = None
        elif follower in self.others.passes:
            self.others.remove(follower)

    def _follow_if_resumed(self, engine: Any) -> None:
        """DeepSpeed asks for a new engine to load into, so a script that tests its resuming builds one."""
        asked = self.engines.get(engine)
        if not (self._progress and asked and asked.was_loaded) or (self.follower and self.follower.step):
            return
        trainee = trainees.of_engine(engine, asked, self.optimizers)
        shards = [] if trainee.obstacle() else trainee.shards()
        earlier = self._progress
        if trainee.weights and is_same_training(
            header_of(trainee, shards), earlier.header, earlier.sets_rates
        ):
            self._follow(trainee, self._writer, earlier)

    def _sample_time(self) -> None:
        """Following memory slows every operator, and reading a step in detail slows its passes."""
        is_usual = self.follower and not self.memory and not self.follower.is_detailed
        if self._sampler and is_usual:
            self._sampler.end_step()
        elif self._sampler:
            self._sampler.forget_step()
        elif is_usual:
            self._sampler = StackSampler()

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
        with self.guard():
            if self._held_back and self._held_back.steps:
                self._held_back.release()
            elif self._held_back:
                self.leave_unfollowed("backward passes after which no weight is changed in place")
        self.saves.finish()
        if self._sampler:
            self.write(self._sampler.finish())
            self._sampler = None
        if self.memory:
            self.memory.finish()

    def _leave_to_parent(self) -> None:
        self._sampler = None
        if self.memory and (self.follower or self.engines or self.optimizers):
            self.memory.blocks.is_on = False  # A data loader's process would keep its log for ever.
        if self.followers or self.engines:
            self.is_on, self.follower = False, None
            self.others = Others()
