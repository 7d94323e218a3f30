"""What one process trains, and which follower each thing that happens in it belongs to.

A process has one `Watcher`, and all taps report to it. It notes each engine and optimizer that is built, but
cannot know which of them will train until the first backward pass. It then gives that one a `Follower`, which
records the steps. It also counts the updates for `--steps`, and writes the last lines when the process ends.

The watcher never raises. Whatever goes wrong in a `guarded` method or under `guard()` ends up in `stop`,
which writes down why the recording ends there, and training goes on.
"""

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
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from dsrepro.contract.folder import PRIVATE, WatchOrder
from dsrepro.contract.grid import THINNED_FROM
from dsrepro.contract.journal import heartbeat_seconds
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import MOST_OPTIMIZERS, Action, Row
from dsrepro.worker.measures import tensors_in
from dsrepro.worker.probes.calls import Shortcut, is_deepspeed_engine
from dsrepro.worker.probes.memory.probe import MemoryProbe
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.recorder.stack import site_of
from dsrepro.worker.watching import errors, scaling
from dsrepro.worker.watching.follower import Follower, RecordingProgress
from dsrepro.worker.watching.header import header_of, is_same_training
from dsrepro.worker.watching.loads import Loads, LostDraws
from dsrepro.worker.watching.optimizers import (
    OtherOptimizers,
    holds_any,
    trainable_weights,
    weights_of,
    weights_reached,
)
from dsrepro.worker.watching.passes import ForwardPass, PassFollower
from dsrepro.worker.watching.saves import Saves
from dsrepro.worker.watching.threads import HeartbeatThread, StackSampler
from dsrepro.worker.watching.training import (
    ByHand,
    CannotFollow,
    EngineSetup,
    WatchedTraining,
    sharded_by_gathered,
    training_in_plain_pytorch,
    training_of_engine,
)
from dsrepro.worker.watching.writer import (
    FileTaken,
    HeldBackWriter,
    OtherOptimizerWriter,
    Sink,
    WorldPlace,
    Writer,
    place_in_world,
)

if TYPE_CHECKING:
    from dsrepro.contract.job import Config

_Method = TypeVar("_Method", bound=Callable[..., Any])
_SHARED_WEIGHTS = "two optimizers that hold the same weights"


def guarded(method: _Method) -> _Method:
    """Makes a method stop the recording at any error, and do nothing but return None once it has stopped."""

    @wraps(method)
    def safe(self: Watcher, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs) if self.is_on else None
        except Exception as error:
            self.stop(error)
            return None

    return safe  # type: ignore[return-value]


class Watcher:
    """The state of one watched process. Its methods are in the order in which a training calls them."""

    def __init__(self, start_folder: Path, order: WatchOrder) -> None:
        self.is_on = True
        self.order = order
        self._folder = start_folder.parent / PRIVATE
        self._writer = Writer(start_folder)
        self._unfollowed_reasons: set[str] = set()

        # These are what the script has built.
        self.engines: weakref.WeakKeyDictionary[Any, EngineSetup] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        """These are in the order in which they were built, which is the same in every rank."""
        self.fsdp_params: weakref.WeakSet[Any] = weakref.WeakSet()
        """FSDP2's objects that hold a weight in its sharded and its gathered form."""
        self.latest_config: Config | None = None

        # These say who follows it.
        self.passes = PassFollower()
        self.follower: Follower | None = None
        """It follows the engine, or the first optimizer. Loads, saves and the trace of a NaN go by it."""
        self.others = OtherOptimizers()
        self._has_followed = False
        self._has_followed_engine = False
        self._progress: RecordingProgress | None = None
        self._held_back: HeldBackWriter | None = None

        # These say how far the training has got.
        self.engine_calls = 0
        """How many of DeepSpeed's methods are running. What happens outside them is the script's doing."""
        self.updates = 0
        self._counted: weakref.ref[Any] | None = None
        """The engine or the optimizer whose updates count as the steps of the run."""
        self.has_trained_aside = False
        """Whether a plain optimizer has updated weights that the engine does not hold."""
        self._awaits_update_by_hand = False
        self._has_run_backward = False
        self._has_noted_idle_update = False

        # These say how the process ends.
        self._training_pid: int | None = None
        self._has_raised = False
        self._exits_with_failure = False

        # These are recorded beside the steps.
        self.memory: MemoryProbe | None = None
        self._sampler: StackSampler | None = None
        self._heartbeat: HeartbeatThread | None = None
        self.journal = JournalWriter(
            self._folder, self._step_under_way, lambda: self.become_a_rank(place_in_world())
        )
        self.shortcut = Shortcut(self.journal.inner_names, self.journal.modules.append)
        self.loads = Loads()
        self.lost_draws = LostDraws()
        self.saves = Saves(self._folder, self.write)
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def move_to(self, start_folder: Path, order: WatchOrder) -> None:
        """Points a fork of a server at its command's folder, which did not exist when the taps were made."""
        self.order = order
        self._writer = Writer(start_folder)
        self._folder = start_folder.parent / PRIVATE
        self.journal.folder = self._folder
        self.saves = Saves(self._folder, self.write)

    def become_a_rank(self, place: WorldPlace) -> bool:
        """Starts this rank's heartbeat. Returns False if another process has trained under that rank."""
        if self._heartbeat is None and self._writer.may_write_as(place.rank):
            seconds = heartbeat_seconds(self.order["stall"])
            self._heartbeat = HeartbeatThread(
                self._folder, place, self.journal, self._step_under_way, seconds
            )
            atexit.register(self.note_end_of_process)
        return self._heartbeat is not None

    def follow_memory(self, has_accelerator: bool) -> None:
        def write_memory(step_memory: StepMemory) -> None:
            # A launcher may import torch too, and must not claim a rank's file.
            if self._has_followed or self.engines or self.optimizers:
                self.write({"row": "memory", "stretch": step_memory})

        self.memory = MemoryProbe(has_accelerator, write_memory, most_steps=THINNED_FROM)
        self.memory.count_gathers(site_of)
        self.memory.start()

    @guarded
    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[optimizer] = None
        if self._held_back and not self._held_back.is_released:
            # What looked like an update by hand only prepared the training, so the recording begins again.
            self.follower = None
            self.updates = 0
            self.saves = Saves(self._folder, self.write)
            self._held_back = None
            self._has_followed = False
            self._counted = None

    # The forward and backward passes.

    def enter_module(self, module: nn.Module, inputs: Any) -> bool:
        """Returns whether `leave_module` must be called too.

        This is not `guarded`. The journal goes on after the recording has stopped, as the run can still hang.
        """
        try:
            if self._awaits_update_by_hand and torch.is_grad_enabled():
                self.end_update_by_hand()
            self.journal.enter(module)
            is_followed = self.is_on and not is_deepspeed_engine(module) and self.passes.enter(module, inputs)
            if is_followed:
                self.shortcut.open_except_to = self.passes.outline
            return is_followed
        except Exception as error:
            self.stop(error)
            return False

    @guarded
    def leave_module(self, module: nn.Module, outputs: Any) -> None:
        ended = self.passes.leave(module, outputs)
        if not self.passes.depth:
            # Any module that the script calls itself begins a pass, so none may take the shortcut.
            self.shortcut.open_except_to = None
        if ended and ended.has_weights:
            scaling.before_engines_hooks(outputs, lambda crossing: self._note_reached(ended, crossing))

    @guarded
    def begin_backward(self, loss: Any, engine: Any = None, divides: bool = True) -> Tensor | None:
        """Returns the loss to go on with, or None if this pass is not followed and needs no `end_backward`.

        `engine` is the one whose `backward` was called. It `divides` the loss by its accumulation, unless the
        script has told it not to.
        """
        self._has_run_backward = True
        # `engine.backward` goes on to call torch's, and reentrant checkpointing runs passes within a pass.
        if any(follower.backward for follower in self.followers):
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
        if engine is not None and engine is not self.follower.training.engine:
            self.note_unfollowed("a second engine that trains")
            return None
        return self.follower.begin_backward(loss, through_engine=engine is not None, divides=divides)

    def _begin_plain_backward(self, loss: Any) -> Any:
        first = self.follower
        if first and not self.others.count and self._is_only_optimizer(first.training.optimizer):
            # Most scripts have one optimizer, and are spared the walk through the graph.
            reached = [first]
        else:
            reached = self._followers_reached(list(tensors_in(loss)))
        self.others.before_backward(reached, self.passes)
        for follower in reached:
            follower.begin_backward(loss, through_engine=False, divides=True)
        return loss if reached else None

    @guarded
    def _note_reached(self, forward: ForwardPass, crossing: scaling.Crossing) -> None:
        """A gradient has arrived at an output of this forward pass, which ties it to the backward pass."""
        for follower in self.followers:
            backward = follower.backward
            if backward:
                backward.scaling.crossings.append(crossing)
                if forward not in backward.passes:
                    backward.passes.append(forward)

    @guarded
    def end_backward(self, roots: list[Tensor]) -> None:
        reached = [follower for follower in self.followers if follower.backward]
        for follower in reached:
            follower.end_backward(roots)
        if self.follower not in reached:
            # The first follower shares our `passes`, and would have done this.
            self.passes.end_backward()
            if not (self.follower and self.follower.step):
                self.passes.peaks.forget()
        self.catch_update_by_hand()

    # The updates.

    @guarded
    def follower_of_step(self, optimizer: Any) -> Follower | None:
        """The follower that records this optimizer's step, if any does."""
        followers = (follower for follower in self.followers if follower.training.optimizer is optimizer)
        follower = next(followers, None)
        if follower and not follower.training.engine and not follower.has_gradient:
            # In plain PyTorch, a step with no gradient changes nothing and is left out.
            return follower if _has_any_gradient(optimizer) else None
        return follower

    def count_update(self, owner: Any) -> None:
        """Notes that an engine or an optimizer has stepped. After the last of `--steps`, it never returns.

        This goes on after the recording has stopped, so that the command still ends after its steps.
        """
        if self._counted is None or self._counted() is None:
            self._counted = weakref.ref(owner)
        if self._counted() is owner:
            self.updates += 1
        self.journal.progress += 1
        with self.guard():
            # The first step's one wait has brought along the weights that `_follow_first` asked for.
            self.saves.finish_snapshot()
            self._sample_time()
        if self.updates == self.order["steps"]:
            self._write_last_lines()
            self._writer.wait_to_be_ended()

    @guarded
    def note_other_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Decides what it means for the verdict that an optimizer has stepped with no follower."""
        if not _has_any_gradient(optimizer):
            self._note_idle_update()
            return

        engine = self.follower.training.engine if self.follower else None
        if not engine:
            if self._shares_weights_with_followed(optimizer):
                # Later steps would only show that something else changes the weights.
                raise CannotFollow(_SHARED_WEIGHTS)
            self.note_unfollowed("an update whose passes it did not see")
        elif holds_any(optimizer, engine.module.parameters()):
            self.note_unfollowed("a second optimizer")
        elif not self.has_trained_aside:
            # A script may train a plain copy after the engine, to compare. That leaves the engine's verdict.
            self.has_trained_aside = True
            self._writer.write({"row": "aside"})

    def _note_idle_update(self) -> None:
        """A step with no gradient changes nothing. If a run has no other kind, this line says why."""
        if not self._has_noted_idle_update and self._has_run_backward:
            self._has_noted_idle_update = True
            self._writer.write({"row": "idle"})

    @guarded
    def catch_update_by_hand(self) -> None:
        """A script with no optimizer may update and clear the gradient at any time, so it is read at once."""
        follower = self.follower
        if follower and isinstance(follower.training.optimizer, ByHand) and follower.has_gradient:
            follower.begin_update()
            follower.catch_gradient({})
            follower.training.optimizer.remember()
            self._awaits_update_by_hand = True

    @guarded
    def end_update_by_hand(self) -> None:
        """Ends the step of a script with no optimizer, if its weights have moved since the backward pass.

        This comes before whatever may follow such an update: a pass, `zero_grad`, a save, a load, the end.
        """
        self._awaits_update_by_hand = False
        follower = self.follower
        if not follower:
            return
        optimizer = follower.training.optimizer
        if isinstance(optimizer, ByHand) and follower.has_gradient and optimizer.has_moved():
            follower.end_update(skipped=False)
            self.count_update(optimizer)

    def _sample_time(self) -> None:
        """Only ordinary steps are profiled, since following memory or reading a step in detail slows it."""
        is_ordinary = self.follower and not self.memory and not self.follower.is_detailed
        if self._sampler and is_ordinary:
            self._sampler.end_step()
        elif self._sampler:
            self._sampler.forget_step()
        elif is_ordinary:
            self._sampler = StackSampler()

    def _step_under_way(self) -> int:
        return self.updates + 1

    # How the taps reach a follower.

    @property
    def followers(self) -> list[Follower]:
        return [self.follower, *self.others.followers] if self.follower else list(self.others.followers)

    def follows(self, engine_or_optimizer: Any) -> bool:
        if not self.follower:
            return False
        training = self.follower.training
        return engine_or_optimizer is training.engine or engine_or_optimizer is training.optimizer

    @guarded
    def notify(self, event: Callable[[Follower], Any]) -> None:
        """Calls `event` with the first follower, if there is one."""
        if self.follower:
            event(self.follower)

    @guarded
    def notify_holders(self, weights: Callable[[], list[Tensor]], event: Callable[[Follower], Any]) -> None:
        """Calls `event` with each follower whose optimizer holds some of the weights.

        With only one optimizer, all that the script does is taken to concern it, and `weights` is not called.
        """
        followers = self.followers
        if self.others.count:
            touched = weights()
            followers = [
                follower for follower in followers if holds_any(follower.training.optimizer, touched)
            ]
        for follower in followers:
            event(follower)

    def note_script_action(self, action: Action) -> None:
        if not self.engine_calls:
            self.notify(lambda follower: follower.note_action(action))

    # Finding what is trained.

    def _called_modules(self) -> list[nn.Module]:
        """The modules with weights that the script has called since the last backward pass."""
        modules = [forward.module() for forward in self.passes.waiting if forward.has_weights]
        return [module for module in dict.fromkeys(modules) if module is not None]

    def _discover_engine(self, engine: Any) -> None:
        if engine is None:
            engine = self._engine_of_called_modules()
        if engine is not None and engine in self.engines:
            training = training_of_engine(engine, self.engines[engine], self.optimizers)
            if training.weights:
                self._require_the_release(training)
                self._follow_first(training, self._writer)
                self._has_followed_engine = True

    def _engine_of_called_modules(self) -> Any:
        """A plain `loss.backward()` names no engine, so it is found by the forward passes before it."""
        called = set(self._called_modules())
        trainable = [engine for engine, setup in self.engines.items() if setup.started_groups]
        return next((engine for engine in trainable if not called.isdisjoint(engine.module.modules())), None)

    def _require_the_release(self, training: WatchedTraining) -> None:
        release = self.order["release"]
        if release and training.engine:
            installed_in = Path(sys.modules["deepspeed"].__file__ or "").parents[1]
            if installed_in.name != release:
                raise CannotFollow(
                    "a rank that imported another DeepSpeed than the release that was asked for"
                )

    def _follow_if_resumed(self, engine: Any) -> None:
        """DeepSpeed asks for a new engine to load into, so a script that tests its resuming builds one."""
        setup = self.engines.get(engine)
        earlier = self._progress
        is_within_step = self.follower and self.follower.step
        if not (earlier and setup and setup.was_loaded) or is_within_step:
            return
        training = training_of_engine(engine, setup, self.optimizers)
        shards = training.readable_shards()
        if not training.weights:
            return
        if is_same_training(header_of(training, shards), earlier.header, earlier.sets_rates):
            self._follow(training, self._writer, earlier)

    def _followers_reached(self, roots: list[Tensor]) -> list[Follower]:
        """In plain PyTorch, an optimizer gets its follower when a backward pass first reaches its weights."""
        called = self._called_modules()
        self.others.note_called(called)
        sharded = sharded_by_gathered(self.fsdp_params)
        weights = weights_reached(roots, called)
        if not (self._has_followed or self.optimizers or self.engines):
            self._follow_by_hand(trainable_weights(called) or weights, called)

        weights = [sharded.get(id(weight), weight) for weight in weights]
        reached = [optimizer for optimizer in self.optimizers if holds_any(optimizer, weights)]
        for optimizer in reached:
            if self._shares_weights_with_followed(optimizer):
                continue
            if any(other is not optimizer and holds_any(other, weights_of(optimizer)) for other in reached):
                raise CannotFollow(_SHARED_WEIGHTS)
            is_alone = len(self.optimizers) == 1 and not self._has_followed
            modules = called if is_alone else self.others.modules_of(optimizer, sharded)
            self._follow_plain(training_in_plain_pytorch(optimizer, modules, self.optimizers, sharded))
        return [follower for follower in self.followers if holds_any(follower.training.optimizer, weights)]

    def _is_only_optimizer(self, optimizer: Any) -> bool:
        return all(other is optimizer for other in self.optimizers)

    def _shares_weights_with_followed(self, optimizer: Any) -> bool:
        return any(
            holds_any(follower.training.optimizer, weights_of(optimizer)) for follower in self.followers
        )

    def _follow_by_hand(self, weights: list[Tensor], called: list[nn.Module]) -> None:
        training = training_in_plain_pytorch(ByHand(weights), called, optimizers=(), sharded={})
        if training.weights:
            self._held_back = HeldBackWriter(self._writer)
            self._follow_first(training, self._held_back)

    def _follow_plain(self, training: WatchedTraining) -> None:
        if not training.weights:
            return
        if not self._has_followed:
            self._follow_first(training, self._writer)
        elif self.others.count + 1 >= MOST_OPTIMIZERS:
            raise CannotFollow(f"more than {MOST_OPTIMIZERS} optimizers")
        else:
            passes = PassFollower()
            sink = OtherOptimizerWriter(self._writer, self.others.count + 1)
            follower = Follower(training, passes, Loads(), sink, self.fsdp_params, self.stop)
            self.others.add(follower, passes)
            self._drop_with_its_model(follower)

    def _follow_first(self, training: WatchedTraining, sink: Sink) -> None:
        self._follow(training, sink)
        # With the weights from before training, the judge can tell if a script saves those by mistake.
        self.saves.begin_snapshot(training, self.updates)
        self._training_pid = os.getpid()
        self.become_a_rank(place_in_world())
        atexit.register(self.note_end_of_process)

    def _follow(
        self, training: WatchedTraining, sink: Sink, earlier: RecordingProgress | None = None
    ) -> None:
        self.follower = Follower(
            training, self.passes, self.loads, sink, self.fsdp_params, self.stop, earlier
        )
        self._progress = self.follower.progress
        self._counted = weakref.ref(training.engine or training.optimizer)
        self._has_followed = True
        self._drop_with_its_model(self.follower)

    def _drop_with_its_model(self, follower: Follower) -> None:
        """A script may free its model, and a follower would keep the weights alive."""
        for root in follower.training.roots.values():
            weakref.finalize(root, self._drop, weakref.ref(follower))

    def _drop(self, reference: weakref.ref[Follower]) -> None:
        follower = reference()
        if follower is None:
            return
        if follower is self.follower:
            self.end_update_by_hand()
            self.follower = None
        else:
            self.others.remove(follower)

    # When the recording cannot go on.

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Stops the recording at any error in the block. Unlike `guarded`, it also runs after a stop."""
        try:
            yield
        except Exception as error:
            self.stop(error)

    @guarded
    def note_unfollowed(self, what: str) -> None:
        """Says once that `what` was not followed. The recording goes on, but can no longer agree."""
        if what not in self._unfollowed_reasons:
            self._unfollowed_reasons.add(what)
            self._writer.write({"row": "unfollowed", "what": what, "origin": "dsrepro"})

    def stop(self, error: Exception) -> None:
        """Ends the recording for good, lets go of the script's tensors, and writes down why."""
        if not self.is_on:
            return
        self.is_on = False
        with suppress(Exception):
            for follower in self.followers:
                follower.remove_gradient_hooks()
            if self._held_back and self._held_back.steps:
                self._held_back.release()
        self.follower = None
        self.passes = PassFollower()
        self.others = OtherOptimizers()
        self.shortcut.open_except_to = None

        if isinstance(error, CannotFollow):
            self.write({"row": "unfollowed", "what": str(error), "origin": error.origin})
        elif not isinstance(error, FileTaken):
            self._report_own_fault(error)

    def _report_own_fault(self, error: Exception) -> None:
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        self.write(
            {
                "row": "unfollowed",
                "what": f"this run past a fault of its recorder ({type(error).__name__} in {innermost.name})",
                "origin": "machine" if isinstance(error, OSError) else "dsrepro",
            }
        )
        print(f"dsrepro stops recording, and training goes on: {error!r}", file=sys.stderr)
        if os.environ.get("DSREPRO_DEBUG"):
            traceback.print_exception(error)

    def write(self, row: Row) -> None:
        """Writes a line where no guard could catch a failure. On a full disk, a mark is left in its place."""
        try:
            self._writer.write(row)
        except OSError:
            self._writer.mark_as_broken()
        except FileTaken:
            pass

    # The end of the process.

    def report(self, error: BaseException) -> None:
        """Writes down the error that ends a rank. A launcher's only repeats a rank's, and is left out."""
        self._has_raised = True
        with suppress(Exception):
            has_trained = self.follower or self.engines or self.optimizers
            is_rank = has_trained or place_in_world().world_size > 1 or "RANK" in os.environ
            if is_rank and isinstance(error, Exception):
                # What the error has broken may break these lines too, and the error is worth more.
                with suppress(Exception):
                    self._write_last_lines()
                modules = list(self.journal.modules)
                self.write(errors.describe(error, list(self.engines), modules, self.latest_config))

    def note_exit_code(self, code: object) -> None:
        # In any other thread, `sys.exit` ends only that thread.
        if threading.current_thread() is threading.main_thread():
            self._exits_with_failure = code not in (None, 0)

    def note_end_of_process(self) -> None:
        """Writes the `exited` line. A file without it is that of a rank that never got to its end."""
        # A forked child inherits this watcher and its `atexit` entries, but is not the rank.
        if self._heartbeat and self._heartbeat.process == os.getpid():
            self._heartbeat.end(has_failed=self._exits_with_failure or self._has_raised)
        if self._training_pid == os.getpid():
            self._training_pid = None
            self.end_update_by_hand()
            self._write_last_lines()
            self.write({"row": "exited", "has_failed": self._exits_with_failure})

    def _write_last_lines(self) -> None:
        with self.guard():
            if self._held_back and self._held_back.steps:
                self._held_back.release()
            elif self._held_back:
                self.note_unfollowed("backward passes after which no weight is changed in place")
        self.saves.finish()
        if self._sampler:
            self.write(self._sampler.finish())
            self._sampler = None
        if self.memory:
            self.memory.finish()

    def _leave_to_parent(self) -> None:
        """Runs in a forked child, such as a data loader's worker, which must not record its parent's run."""
        self._sampler = None
        if self.memory and (self.follower or self.engines or self.optimizers):
            self.memory.blocks.is_on = False  # The child would keep its log for ever.
        if self.followers or self.engines:
            self.is_on = False
            self.follower = None
            self.others = OtherOptimizers()


def _has_any_gradient(optimizer: Any) -> bool:
    return any(weight.grad is not None for weight in weights_of(optimizer))
