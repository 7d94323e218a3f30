"""Where a stranger's steps begin and end, and what the script does within them.

A `Follower` drives the recorder (`worker/recorder`) for one optimizer. The watcher and the taps call it:

    begin_backward    The first one after an update begins a step. It hooks each weight's gradient.
    end_backward      The two come once for each micro-batch.
    begin_update      The engine or the script is about to step. It notes the learning rate.
    catch_gradient    The reduced and clipped gradient enters the optimizer.
    end_update        It reads the new weights, waits for the device once, and writes the step's line.

The recorder keeps the numbers. The follower adds what the script did around them (`Action` in
`contract/recording.py`), so that the judge can tell a script's mistake from DeepSpeed's.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dsrepro.contract.grid import Depth, depth_of, is_kept
from dsrepro.contract.recording import (
    MOST_MICRO_BATCHES,
    Action,
    Clip,
    Header,
    Miscount,
    ScriptStep,
    Step,
    Untrained,
)
from dsrepro.contract.weights import Misplaced
from dsrepro.worker.measures import flatten_real
from dsrepro.worker.models import local_part
from dsrepro.worker.probes.peaks import TracedModules
from dsrepro.worker.probes.timer import DeviceTime
from dsrepro.worker.recorder.recorder import RankObjects, Recorder
from dsrepro.worker.recorder.shards import keeps_scaled_norm
from dsrepro.worker.recorder.sketches import TensorRows, norms_of
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.transfers import Later, Reading
from dsrepro.worker.watching import scaling
from dsrepro.worker.watching.copies import read_copies, stale_among
from dsrepro.worker.watching.header import header_of
from dsrepro.worker.watching.loads import Loads
from dsrepro.worker.watching.passes import BackwardPass, ForwardPass, PassFollower, describe_passes, passes_of
from dsrepro.worker.watching.scaling import Scaling, Scores
from dsrepro.worker.watching.training import CannotFollow, WatchedTraining, schedule_position, scheduled_rate
from dsrepro.worker.watching.writer import Sink


@dataclass
class StepSoFar:
    """What the script has done so far in the step that is under way."""

    reads_passes: bool
    """Whether the step's batches and losses are described in its line."""
    position_at_start: int | None
    """The count of the engine's scheduler as the step began."""
    weight_versions: list[int]
    stale_copies: Later[list[Misplaced]] | None = None
    actions: set[Action] = field(default_factory=set)

    # These grow with each backward pass.
    loss_scale: Reading | None = None
    backwards: list[BackwardPass] = field(default_factory=list)
    backward_times: list[tuple[DeviceTime, DeviceTime]] = field(default_factory=list)
    norms_around_script: list[tuple[TensorRows, TensorRows]] = field(default_factory=list)
    """The gradients' norms as DeepSpeed left them to the script, and as it got them back."""

    # These are known by the update.
    clipping: float = 0.0
    grad_norm: Any = None
    lr: float = math.nan
    began_update: DeviceTime | None = None
    schedule_position: int | None = None
    scheduled_lr: float | None = None
    untrained: Untrained | None = None
    ends_by_count: bool = False
    """Whether the engine found the step's end by counting micro-batches, and was not told it."""


@dataclass
class RecordingProgress:
    """How far a recording has got. It outlives the engine, so that one which resumes can go on with it."""

    header: Header
    steps: int = 0
    updates: int = 0
    sets_rates: bool = False


class Follower:
    """Records the steps of one optimizer. Its methods may raise, and are called under the watcher's guard.

    Autograd calls the hooks on gradients outside any guard, so those hand their errors to `on_fault`.
    """

    def __init__(
        self,
        training: WatchedTraining,
        passes: PassFollower,
        loads: Loads,
        sink: Sink,
        fsdp_params: Iterable[Any],
        on_fault: Callable[[Exception], None],
        earlier: RecordingProgress | None = None,
    ) -> None:
        self.training = training
        self.step: StepSoFar | None = None
        self.backward: BackwardPass | None = None
        self.is_muted = False
        """This is set within `autograd.grad`, whose gradients pass our hooks but are added to no weight."""
        self.scheduler: Any = None
        """The script's own scheduler, once it has stepped."""
        self._passes = passes
        self._loads = loads
        self._sink = sink
        self._fsdp_params = fsdp_params
        self._on_fault = on_fault
        self._gradient_hooks: list[RemovableHandle] = []
        self._accelerate = _AccelerateBoundaries()

        # These go from one update to the next, since a script may do such things before its backward pass.
        self._step_calls = 0
        self._clips: list[Clip] = []
        self._norms_left_to_script: TensorRows | None = None
        self._last_step_ended: DeviceTime | None = None
        self._rates_after_update = [group.get("lr") for group in training.setup.started_groups]
        self._position_after_update = training.setup.schedule_position

        obstacle = training.obstacle()
        shards = (lambda: []) if obstacle else training.shards
        subject = RankObjects(
            weights=training.weights,
            frozen={},
            buffers=training.buffers,
            optimizer=training.optimizer,
            shards=shards,
            module_names=training.module_names,
        )
        self.progress = earlier or RecordingProgress(header_of(training, shards()))
        self._header = self.progress.header
        self._recorder = Recorder(subject, self._header, passes.peaks, self.progress.updates)
        self._device = training.device
        passes.device = self._device
        self._traced_modules = TracedModules(training.roots.values(), self._header["resolution"])
        if not earlier:
            sink.begin(self._header)
        if obstacle:
            self._stop_reading_tensors(obstacle)

    @property
    def is_detailed(self) -> bool:
        """Whether this step's gradients are read whole. Between two steps, it is about the one that ended."""
        return self._recorder.step.depth > Depth.CHEAP

    @property
    def has_gradient(self) -> bool:
        """Whether a backward pass has ended since the last update."""
        return bool(self.step and self.step.backwards)

    # The backward passes.

    def begin_backward(self, loss: Any, through_engine: bool, divides: bool) -> Tensor | None:
        """Returns the loss to go on with. `through_engine` says whether `engine.backward` was called."""
        engine = self.training.engine
        if self.step is None:
            self.step = self._begin_step()
        step = self.step
        if len(step.backwards) >= MOST_MICRO_BATCHES:
            raise CannotFollow(
                f"{MOST_MICRO_BATCHES:,} backward passes, and no step of its optimizer", "your_code"
            )
        self._read_norms_after_script()
        if through_engine:
            self._accelerate.note_backward()
        # A pipeline stage before the last has no loss. It starts from the gradient that the next one sends.
        is_inner_stage = self.training.is_pipeline and not engine.is_last_stage()
        if engine and not through_engine and not is_inner_stage and not hasattr(engine, "scale"):
            raise CannotFollow("loss.backward() on a release that needs engine.backward(loss)", "your_code")

        share = 1 / engine.gradient_accumulation_steps() if engine and divides and not is_inner_stage else 1.0
        loss_scale = self.training.loss_scale if engine else self._passes.script_scale()
        step.loss_scale = Reading.of(loss_scale)
        gradient = MicroGradient(self._recorder.grid, self._header["data_rank"], len(step.backwards))
        backward = BackwardPass(gradient, Scaling(share, through_engine), DeviceTime(self._device))
        self.backward = backward

        is_scalar = isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None
        if is_scalar and not is_inner_stage:
            # `engine.backward` scales the loss itself. Any other way, it has been scaled before it gets here.
            unscaled = loss if through_engine else self._passes.unscaled(loss, loss_scale)
            backward.loss = Reading.of(local_part(unscaled).detach())
            backward.scores = scaling.read_scores(loss, with_cross_entropy=step.reads_passes)
            backward.labels = scaling.read_labels(loss) if step.reads_passes else None
            if share != 1 or (engine and step.reads_passes):
                backward.divisor = scaling.read_divisor(loss)

        # A module that is called from here on is being recomputed by activation checkpointing.
        self._passes.peaks.is_recomputing = True
        if not self.is_detailed:
            return loss
        self._add_gradient_hooks(gradient)
        return backward.scaling.alias(loss) if through_engine and is_scalar else loss

    def _begin_step(self) -> StepSoFar:
        training = self.training
        if self._recorder.reads_tensors and training.trains_other_weights():
            self._stop_reading_tensors("a change in which weights are trained")
        self.progress.steps += 1
        self._recorder.begin_step(self.progress.steps, training.setup.was_loaded)
        training.setup.was_loaded = False
        position = schedule_position(getattr(training.engine, "lr_scheduler", None))
        reads_passes = self.is_detailed or self._passes.reads_batches

        loaded = self._loads.judge(training, self.progress.steps, self._recorder.step.counts)
        if loaded:
            self._sink.write(loaded)
        return StepSoFar(reads_passes, position, self._weight_versions(), stale_copies=self._read_stale())

    def _stop_reading_tensors(self, obstacle: str) -> None:
        """Loss, norm and learning rate are still kept, so that the run can be compared with another."""
        self._recorder.reads_tensors = False
        self._sink.write({"row": "unfollowed", "what": obstacle, "origin": "dsrepro"})

    def _read_stale(self) -> Later[list[Misplaced]] | None:
        """Under ZeRO-3 no rank holds a weight whole, so each compares its own copies with each other."""
        training = self.training
        if self._recorder.step.depth < Depth.WHOLE or self._header["settings"].get("ZeRO stage") != 3:
            return None
        copies = read_copies(training.weights, training.shards())
        has_decayed = training.has_decayed_masters
        return lambda: stale_among(copies(), has_decayed)[:1]

    def _weight_versions(self) -> list[int]:
        """Under an optimizer wrapper, a change to the model's weights does not reach the updated ones."""
        updates_model = getattr(self.training.engine, "optimizer", None) is self.training.optimizer
        return self.training.versions() if updates_model and self.is_detailed else []

    def _add_gradient_hooks(self, micro_gradient: MicroGradient) -> None:
        """Each pass gets new hooks, so that they run after the script's own and are never saved."""
        # Under FSDP2, autograd computes the gradient of the gathered weight, and not that of the shard.
        gathered = {
            id(param.sharded_param): getattr(param, "_unsharded_param", None) for param in self._fsdp_params
        }
        for name, weight in self.training.weights.items():
            in_graph = gathered.get(id(weight), weight)
            if in_graph is not None and in_graph.requires_grad:
                hook = partial(self._on_gradient, micro_gradient, name)
                self._gradient_hooks.append(in_graph.register_hook(hook))

    def _on_gradient(self, micro_gradient: MicroGradient, name: str, gradient: Tensor | None) -> None:
        try:
            if gradient is not None and not self.is_muted:
                micro_gradient.add(name, gradient)
        except Exception as error:
            self._on_fault(error)

    def remove_gradient_hooks(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def end_backward(self, roots: list[Tensor]) -> None:
        assert self.backward and self.step
        backward = self.backward
        step = self.step
        self.backward = None
        step.backward_times.append((backward.began, DeviceTime(self._device)))
        self.remove_gradient_hooks()
        self._passes.end_backward()
        backward.scaling.end(roots if self.is_detailed else [])
        backward.gradient.finish()
        if self.is_detailed and backward.gradient.is_empty:
            return  # The pass was for something other than the trained weights.

        is_pipeline = self.training.is_pipeline
        if is_pipeline and step.backwards and step.backwards[-1].passes == backward.passes:
            # A stage runs one backward pass for each of its outputs, and together they are one micro-batch.
            step.backwards[-1].gradient.absorb(backward.gradient)
        else:
            step.backwards.append(backward)
        self.read_norms_before_script()

        # A pass has a seed only if it went through `engine.backward`.
        is_direct = self.training.engine and backward.scaling.seed is None and not is_pipeline
        if self.is_detailed and is_direct and not any(forward.through_engine for forward in backward.passes):
            step.actions.add("bypasses_engine")

    # What the script does between its backward passes and the update.

    def note_action(self, action: Action) -> None:
        if self.step and self.step.backwards:
            self.step.actions.add(action)

    def note_engine_step_call(self) -> None:
        """`engine.step()` is called for each micro-batch, and updates only after the last."""
        self._step_calls += 1
        self._read_norms_after_script()

    def note_zero_grad(self) -> None:
        """In plain PyTorch a script may throw a backward pass away, as adversarial training does."""
        if not self.step or not self.step.backwards or self.training.engine or self.backward:
            return
        gradients = [weight.grad for weight in self.training.weights.values() if weight.grad is not None]
        if not any(flatten_real(local_part(gradient)).any() for gradient in gradients):
            self.step.backwards.clear()
            self.step.actions.add("zeroes_gradients")

    def note_script_clipped(self, limit: float, norm: Tensor) -> None:
        """Without DeepSpeed, the script's own clipping is the step's. An infinite limit only measures."""
        if self.step and not self.training.engine and not self.step.clipping:
            self.step.grad_norm = local_part(norm).detach()
            self.step.clipping = limit if math.isfinite(limit) else 0

    def note_clip_request(
        self, by: Literal["norm", "value"], limit: float, weights: Iterable[Tensor]
    ) -> None:
        """Under DeepSpeed, the script's own clipping may do nothing. The judge checks whether it did."""
        clip: Clip = {"by": by, "limit": limit, "is_late": not self.has_gradient}
        # A limit on only some of the weights says nothing of the whole gradient.
        covers_all = set(map(id, self.training.weights.values())) <= set(map(id, weights))
        if 0 < limit < math.inf and covers_all and clip not in self._clips:
            self._clips.append(clip)

    def note_engine_clipped(self, norm: Any) -> None:
        """With no optimizer wrapper, DeepSpeed does not keep the norm, so it is taken as it is computed."""
        if self.step:
            self.step.grad_norm = norm

    def read_norms_before_script(self) -> None:
        """Reads the gradients' norms as DeepSpeed returns to the script, to see later if that edits them."""
        # In a pipeline, the script never gets a turn.
        if self.training.engine and not self.training.is_pipeline and self.step and self.is_detailed:
            norms = self._norms_left_to_script or self._read_gradient_norms()
            self._norms_left_to_script = norms if norms.is_filled().any() else None

    def _read_norms_after_script(self) -> None:
        before = self._norms_left_to_script
        self._norms_left_to_script = None
        if before and self.step and self.step.backwards:
            self.step.norms_around_script.append((before, self._read_gradient_norms()))

    def _read_gradient_norms(self) -> TensorRows:
        """The norm of each whole `weight.grad`. ZeRO-2 and 3 leave none there."""
        sizes = self._recorder.grid.sizes
        gradients = {}
        for number, (name, weight) in enumerate(self.training.weights.items()):
            gradient = weight.grad
            if gradient is not None and gradient.numel() == sizes[name]:
                gradients[number] = (
                    local_part(gradient) if gradient.layout == torch.strided else flatten_real(gradient)
                )
        return norms_of(gradients, len(sizes))

    # The update.

    def begin_update_by_script(self) -> None:
        if self.training.engine:
            raise CannotFollow("it steps the optimizer itself, where engine.step() must", "your_code")
        self.begin_update()

    def begin_update(self) -> None:
        step = self.step
        if not step or not step.backwards:
            raise CannotFollow("an update that no backward pass came before")
        step.began_update = DeviceTime(self._device)
        rates = [group.get("lr") for group in self._recorder.note_groups()]
        first_rate = math.nan if rates[0] is None else rates[0]
        step.lr = float(np.ravel([first_rate])[0])
        scheduler = getattr(self.training.engine, "lr_scheduler", None) or self.scheduler
        step.schedule_position = schedule_position(scheduler)
        step.scheduled_lr = scheduled_rate(scheduler)
        step.untrained = self.training.untrained()
        step.actions.update(self._actions_in_forward(passes_of(step.backwards)))
        self._read_norms_after_script()
        if self.training.engine:
            step.clipping = float(self.training.engine.gradient_clipping())
            step.ends_by_count = _counts_micro_batches(self.training.engine)
            step.actions.update(self._actions_beside_engine(step, rates))

    def _actions_in_forward(self, passes: list[ForwardPass]) -> Iterator[Action]:
        """One ordinary pass is enough to clear a step, since adversarial training adds others on purpose."""
        of_model = [forward for forward in passes if forward.has_weights]
        if not of_model:
            return
        if all(forward.is_in_evaluation_mode for forward in of_model) and self.training.has_idle_layers():
            yield "evaluation_mode"
        if all(forward.bypasses_ddp for forward in of_model):
            yield "bypasses_ddp"

    def _actions_beside_engine(self, step: StepSoFar, rates: list[Any]) -> Iterator[Action]:
        engine = self.training.engine
        # The engine changes its schedule and rates only within an update, unless it loads a checkpoint.
        position = schedule_position(engine.lr_scheduler)
        last_position = self._position_after_update
        if not self._recorder.step.was_loaded:
            if position != last_position and None not in (position, last_position):
                yield "steps_scheduler"
            elif rates != self._rates_after_update:
                yield "sets_learning_rate"
        if step.ends_by_count and len(step.backwards) > engine.gradient_accumulation_steps():
            yield "overruns"
        yield from self._accelerate.actions_at_update(engine.gradient_accumulation_steps())
        if self.training.has_step_hooks() or step.weight_versions != self._weight_versions():
            yield "edits_update"

    def catch_gradient(self, step_kwargs: dict[str, Any]) -> None:
        """Reads the gradient as it enters `optimizer.step()`. A cheap step does so only to learn its norm."""
        if self.step and (self.is_detailed or self._reported_norm(self.step) is None):
            self._recorder.catch(step_kwargs)

    def end_update(self, skipped: bool | Tensor) -> None:
        """`skipped` may be a tensor: under a GradScaler, only the device knows what a fused optimizer did."""
        assert self.step
        step = self.step
        self.step = None
        ended = DeviceTime(self._device)
        engine = self.training.engine
        self._rates_after_update = [group.get("lr") for group in self._recorder.settings()]
        self._position_after_update = schedule_position(engine.lr_scheduler if engine else self.scheduler)

        # First capture all that is still needed, without asking for any value.
        reported_norm = self._reported_norm(step)
        norm_reading = None if reported_norm is None else Reading.of(reported_norm)
        next_scale = Reading.of(self.training.loss_scale) if engine else None
        skipped_reading = Reading.of(skipped)
        if self.training.setup.was_loaded:
            self._recorder.skips.forget()  # The script went back to a checkpoint within this step.
        self._recorder.read_outcome(is_skipped=skipped is True)

        # Nothing more is read after this, so the first value that is asked for is the step's one wait.
        assert step.loss_scale
        loss_scale = step.loss_scale.number()
        # Under torch_autocast in fp16, torch's scaler skips a step and lowers its scale unknown to DeepSpeed.
        was_skipped = bool(skipped_reading.number() or (next_scale and next_scale.number() < loss_scale))
        if self.is_detailed:
            for backward in step.backwards:
                backward.gradient.excess = backward.scaling.excess(loss_scale)
                self._recorder.step.gradients.append(backward.gradient)
        losses = [
            backward.loss.number() * backward.scaling.share for backward in step.backwards if backward.loss
        ]
        norm = None if was_skipped else self._norm_before_clipping(step, norm_reading, loss_scale)
        row = self._recorder.end_step(losses, norm, step.lr, (loss_scale, loss_scale), was_skipped)

        if not was_skipped:
            self.progress.updates += 1
        self.progress.sets_rates |= "sets_learning_rate" in step.actions
        row["script"] = self._describe(step, losses, self._milliseconds(step, ended))
        # Of a long run's cheap steps, only some are kept.
        if row["detail"] or row["trace"] or step.reads_passes or is_kept(row["step"], self._header["ranks"]):
            self._sink.write(row)
        self._prepare_next_step(row)

    def _prepare_next_step(self, row: Step) -> None:
        """A step's forward passes come before it is known to have begun, so their depth is chosen here."""
        next_depth = depth_of(self.progress.steps + 1, self._header["resolution"])
        self._passes.reads_outputs = False
        self._passes.reads_batches = next_depth > Depth.CHEAP
        self._passes.next_outline = self._traced_modules.for_step_after(row, self._passes.peaks.greatest)
        self._norms_left_to_script = None
        self._step_calls = 0
        self._clips = []
        self._last_step_ended = DeviceTime(self._device)

    def _reported_norm(self, step: StepSoFar) -> Any:
        """The gradient's norm as the script or DeepSpeed computed it, or None if neither did."""
        if step.grad_norm is not None:
            return step.grad_norm
        wrapper = getattr(self.training.engine, "optimizer", None)
        return getattr(wrapper, "_global_grad_norm", None)

    def _norm_before_clipping(
        self, step: StepSoFar, reported: Reading | None, loss_scale: float
    ) -> float | None:
        if reported is None:
            # We join no collective, so we can only take the norm ourselves where one rank holds all of it.
            return self._recorder.given_norm() if self._holds_all_masters and not step.clipping else None
        norm = reported.number()
        if not norm >= 0:
            return math.nan  # ZeRO gives -1 for a norm that is not finite.
        return norm / loss_scale if self._keeps_scaled_norm else norm

    @cached_property
    def _keeps_scaled_norm(self) -> bool:
        return keeps_scaled_norm(getattr(self.training.engine, "optimizer", None))

    @cached_property
    def _holds_all_masters(self) -> bool:
        held = sum(segment["length"] for segment in self._header["segments"])
        return held == sum(self._header["sizes"].values()) and not self.training.is_pipeline

    # The script's part of a step's line.

    def _milliseconds(self, step: StepSoFar, ended: DeviceTime) -> tuple[float, float, float, float]:
        """The times of the forward passes, the backward passes, the update and the whole step."""
        assert step.began_update
        passes = passes_of(step.backwards)
        if self._last_step_ended:
            starts = [self._last_step_ended]
        else:
            starts = [step.backwards[0].began, *(forward.began for forward in passes)]
        in_forward = sum(
            forward.ended.milliseconds_since(forward.began) for forward in passes if forward.ended
        )
        in_backward = sum(end.milliseconds_since(start) for start, end in step.backward_times)
        in_update = ended.milliseconds_since(step.began_update)
        in_all = max(ended.milliseconds_since(start) for start in starts)
        return round(in_forward, 2), round(in_backward, 2), round(in_update, 2), round(in_all, 2)

    def _describe(
        self, step: StepSoFar, losses: list[float], milliseconds: tuple[float, float, float, float]
    ) -> ScriptStep:
        scores = [
            Scores(*backward.scores.values().tolist()) for backward in step.backwards if backward.scores
        ]
        scored = sum(score.labels for score in scores)
        passes = None
        if step.reads_passes:
            passes = describe_passes(
                step.backwards,
                self.training.module_names,
                losses=losses,
                cross_entropy=sum(score.cross_entropy for score in scores) if scored else None,
                clipping=step.clipping,
                schedule_positions=(step.position_at_start, self._position_after_update),
            )
        described: ScriptStep = {
            "micro_batches": len(step.backwards),
            "hits": int(sum(score.hits for score in scores)),
            "scored": int(scored),
            "unlabelled": sum(not score.labels for score in scores),
            "ms": milliseconds,
            "actions": sorted(step.actions.union(_gradient_edits(step))),
            "untrained": step.untrained,
            "stale": step.stale_copies() if step.stale_copies else None,
            "passes": passes,
            "schedule_position": step.schedule_position,
        }
        if step.scheduled_lr is not None and step.scheduled_lr != step.lr:
            described["scheduled_lr"] = float(step.scheduled_lr)
        if miscount := self._miscount(step):
            described["miscount"] = miscount
        if self._clips:
            described["clips"] = self._clips
        return described

    def _miscount(self, step: StepSoFar) -> Miscount | None:
        """Describes an update that holds more or fewer backward passes than the config's accumulation."""
        # A pipeline runs its own passes, so its script cannot miscount them.
        if not step.ends_by_count or not step.reads_passes or self.training.is_pipeline:
            return None
        accumulation = int(self.training.engine.gradient_accumulation_steps())
        passes = len(step.backwards)
        if passes == accumulation:
            return None
        # The step is still a mean if the engine's share and the script's own division come to 1 / passes.
        is_averaged = all(
            math.isclose(
                backward.scaling.share * passes, backward.divisor.number() if backward.divisor else 1
            )
            for backward in step.backwards
        )
        return {"accumulation": accumulation, "step_calls": self._step_calls, "is_averaged": is_averaged}


def _counts_micro_batches(engine: Any) -> bool:
    """Whether the engine finds the end of a step by itself. Older releases have no unmanaged accumulation."""
    is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    is_told_the_boundary = getattr(engine, "_is_gradient_accumulation_boundary", None) is not None
    return is_managed and not is_told_the_boundary


def _gradient_edits(step: StepSoFar) -> Iterator[Action]:
    for before, after in step.norms_around_script:
        norms = np.nan_to_num(after.latest())
        has_same_tensors = (after.is_filled() == before.is_filled()).all()
        if not norms.any():
            yield "zeroes_gradients"
        elif not has_same_tensors or (norms != np.nan_to_num(before.latest())).any():
            yield "edits_gradients"


class _AccelerateBoundaries:
    """Compares where accelerate ends its steps with where the engine updates. Each counts by itself."""

    def __init__(self) -> None:
        self._ends_step: list[bool] = []
        """For each backward pass since the last update, whether accelerate ended a step with it."""
        self._has_accumulated = False
        self._is_end_of_data = False

    def note_backward(self) -> None:
        """Only a pass that comes from `Accelerator.backward` counts, so that is looked for on the stack."""
        if "accelerate.accelerator" not in sys.modules:
            return
        for frame in frames_from(sys._getframe()):
            is_in_accelerate = frame.f_globals.get("__name__") == "accelerate.accelerator"
            if is_in_accelerate and frame.f_code.co_name == "backward":
                state = frame.f_locals["self"].gradient_state
                self._ends_step.append(bool(state.sync_gradients))
                self._has_accumulated |= not state.sync_gradients
                self._is_end_of_data = bool(state.end_of_dataloader)
                return

    def actions_at_update(self, engine_accumulation: int) -> Iterator[Action]:
        ends_step = self._ends_step
        self._ends_step = []
        if not ends_step:
            return
        if self._has_accumulated:
            if any(ends_step[:-1]) or not ends_step[-1]:
                yield "other_boundary"
        # Outside `accumulate`, accelerate ends a step each time. Older releases leave DeepSpeed to count.
        elif len(ends_step) == 1 and engine_accumulation > 1 and not self._is_end_of_data:
            yield "does_not_accumulate"
