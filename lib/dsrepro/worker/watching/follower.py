"""Drives the recorder from a stranger's script: finds its steps, and notes what it does in them."""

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
    Untrained,
)
from dsrepro.contract.weights import Misplaced
from dsrepro.worker.measures import flat
from dsrepro.worker.models import local
from dsrepro.worker.probes.peaks import TracedModules
from dsrepro.worker.probes.timer import DeviceTime
from dsrepro.worker.recorder.masters import keeps_scaled_norm
from dsrepro.worker.recorder.recorder import Recorder, Subject
from dsrepro.worker.recorder.sketches import TensorRows, norms_of
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.transfers import Later, Reading
from dsrepro.worker.watching import scaling
from dsrepro.worker.watching.copies import read_copies, stale_among
from dsrepro.worker.watching.header import header_of
from dsrepro.worker.watching.loads import Loads
from dsrepro.worker.watching.passes import BackwardPass, ForwardPass, PassFollower, describe_passes, passes_of
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.trainee import CannotFollow, Trainee, schedule_position, scheduled_rate
from dsrepro.worker.watching.writer import Sink

# MERGED: (was boundaries.py) Holds DeepSpeed's updates against where accelerate ends its steps. Each counts
# MERGED: micro-batches by itself.


class Boundaries:
    def __init__(self) -> None:
        self._ends: list[bool] = []
        """For each backward pass since the last update, this says whether accelerate ended a step with it."""
        self._has_accumulated = False
        self._is_end_of_data = False

    def note_backward(self) -> None:
        """Only a backward pass that goes through accelerate counts."""
        if "accelerate.accelerator" not in sys.modules:
            return
        for frame in frames_from(sys._getframe()):
            is_accelerates = frame.f_globals.get("__name__") == "accelerate.accelerator"
            if is_accelerates and frame.f_code.co_name == "backward":
                state = frame.f_locals["self"].gradient_state
                self._ends.append(bool(state.sync_gradients))
                self._has_accumulated |= not state.sync_gradients
                self._is_end_of_data = bool(state.end_of_dataloader)
                return

    def at_update(self, accumulation: int) -> Iterator[Action]:
        """`accumulation` is the engine's."""
        ends = self._ends
        self._ends = []
        if not ends:
            return
        if self._has_accumulated:
            if any(ends[:-1]) or not ends[-1]:
                yield "other_boundary"
        # Outside `accumulate`, accelerate ends a step each time. Older releases leave DeepSpeed to count.
        elif len(ends) == 1 and accumulation > 1 and not self._is_end_of_data:
            yield "does_not_accumulate"


# MERGED: (was follower.py) Drives the recorder from a stranger's script: finds its steps, and notes what it
# MERGED: does in them.


@dataclass
class ScriptsStep:
    """What the script has done so far in one step."""

    reads_passes: bool
    first_position: int | None
    versions: list[int]
    loss_scale: Reading | None = None
    backwards: list[BackwardPass] = field(default_factory=list)
    backward_times: list[tuple[DeviceTime, DeviceTime]] = field(default_factory=list)
    norms_around_script: list[tuple[TensorRows, TensorRows]] = field(default_factory=list)
    """These are of the gradients as DeepSpeed left them to the script, and as it got them back."""
    actions: set[Action] = field(default_factory=set)
    untrained: Untrained | None = None
    stale: Later[list[Misplaced]] | None = None
    clipping: float = 0.0
    grad_norm: Any = None
    lr: float = math.nan
    began_update: DeviceTime | None = None
    schedule_position: int | None = None
    scheduled_lr: float | None = None
    goes_by_count: bool = False
    """Whether the engine found the step's end by counting, and was not told it."""


@dataclass
class RecordingProgress:
    """How far a recording has got. It outlives the engine, so that one which resumes can go on with it."""

    header: Header
    steps: int = 0
    updates: int = 0
    sets_rates: bool = False


class Follower:
    def __init__(
        self,
        trainee: Trainee,
        passes: PassFollower,
        loads: Loads,
        writer: Sink,
        gathered: Iterable[Any],
        on_fault: Callable[[Exception], None],
        earlier: RecordingProgress | None = None,
    ) -> None:
        self.trainee = trainee
        self.step: ScriptsStep | None = None
        self.backward: BackwardPass | None = None
        self.is_muted = False
        """A gradient that `autograd.grad` asks for passes the taps, and is added to nothing."""
        self.scheduler: Any = None
        """This is a script's own."""
        self._passes = passes
        self._loads = loads
        self._writer = writer
        self._gathered = gathered
        self._on_fault = on_fault
        self._taps: list[RemovableHandle] = []
        self._boundaries = Boundaries()
        self._step_calls = 0
        self._clips: list[Clip] = []
        self._ended: DeviceTime | None = None
        self._gradient_norms: TensorRows | None = None
        self._rates_left = [group.get("lr") for group in trainee.asked.started]
        self._position_left = trainee.asked.position

        obstacle = trainee.obstacle()
        shards = (lambda: []) if obstacle else trainee.shards
        subject = Subject(
            trainee.weights, {}, trainee.buffers, trainee.optimizer, shards, trainee.module_names
        )
        self.progress = earlier or RecordingProgress(header_of(trainee, shards()))
        self._header = self.progress.header
        self._recorder = Recorder(subject, self._header, passes.peaks, self.progress.updates)
        self._device = passes.device = trainee.device
        self._outline = TracedModules(trainee.roots.values(), self._header["resolution"])
        if not earlier:
            writer.begin(self._header)
        if obstacle:
            self._stop_reading_tensors(obstacle)

    def begin_backward(self, loss: Any, is_the_engines: bool, divides: bool) -> Tensor | None:
        """Gives the loss to go on with."""
        engine = self.trainee.engine
        step = self.step = self.step or self._begin_step()
        if len(step.backwards) >= MOST_MICRO_BATCHES:
            raise CannotFollow(
                f"{MOST_MICRO_BATCHES:,} backward passes, and no step of its optimizer", "your_code"
            )
        self.note_edits()
        if is_the_engines:
            self._boundaries.note_backward()
        is_inner_stage = self.trainee.is_pipeline and not engine.is_last_stage()
        if engine and not is_the_engines and not is_inner_stage and not hasattr(engine, "scale"):
            raise CannotFollow("loss.backward() on a release that needs engine.backward(loss)", "your_code")

        share = 1 / engine.gradient_accumulation_steps() if engine and divides and not is_inner_stage else 1.0
        loss_scale = self.trainee.loss_scale if engine else self._passes.script_scale()
        step.loss_scale = Reading.of(loss_scale)
        gradient = MicroGradient(self._recorder.grid, self._header["data_rank"], len(step.backwards))
        backward = self.backward = BackwardPass(
            gradient, Scaling(share, is_the_engines), DeviceTime(self._device)
        )
        is_scalar = isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None
        if is_scalar and not is_inner_stage:
            unscaled = loss if is_the_engines else self._passes.unscaled(loss, loss_scale)
            backward.loss = Reading.of(local(unscaled).detach())
            backward.scores = scaling.scores_of(loss, with_cross_entropy=step.reads_passes)
            backward.labels = scaling.labels_of(loss) if step.reads_passes else None
            if share != 1 or (engine and step.reads_passes):
                backward.divisor = scaling.divisor_of(loss)
        self._passes.peaks.is_recomputing = True
        if not self.is_detailed:
            return loss
        self._add_taps(gradient)
        return backward.scaling.alias(loss) if is_the_engines and is_scalar else loss

    def end_backward(self, roots: list[Tensor]) -> None:
        assert self.backward and self.step
        backward = self.backward
        step = self.step
        self.backward = None
        step.backward_times.append((backward.began, DeviceTime(self._device)))
        self.remove_taps()
        self._passes.end_backward()
        backward.scaling.end(roots if self.is_detailed else [])
        backward.gradient.finish()
        if self.is_detailed and backward.gradient.is_empty:
            return  # It was for something else than the trained weights.
        if self.trainee.is_pipeline and step.backwards and step.backwards[-1].passes == backward.passes:
            # A stage runs one backward pass for each of its outputs.
            step.backwards[-1].gradient.absorb(backward.gradient)
        else:
            step.backwards.append(backward)
        self.look_at_gradients()
        is_direct = self.trainee.engine and backward.scaling.seed is None and not self.trainee.is_pipeline
        if self.is_detailed and is_direct and not any(each.through_engine for each in backward.passes):
            step.actions.add("bypasses_engine")

    def begin_update(self) -> None:
        step = self.step
        if not step or not step.backwards:
            raise CannotFollow("an update that no backward pass came before")
        step.began_update = DeviceTime(self._device)
        rates = [group.get("lr") for group in self._recorder.note_groups()]
        step.lr = float(np.ravel([math.nan if rates[0] is None else rates[0]])[0])
        scheduler = getattr(self.trainee.engine, "lr_scheduler", None) or self.scheduler
        step.schedule_position = schedule_position(scheduler)
        step.scheduled_lr = scheduled_rate(scheduler)
        step.untrained = self.trainee.untrained()
        step.actions.update(self._ways_of_calling(passes_of(step.backwards)))
        self.note_edits()
        if self.trainee.engine:
            step.clipping = float(self.trainee.engine.gradient_clipping())
            step.actions.update(self._actions_beside_engine(step, rates))

    def begin_update_of_script(self) -> None:
        if self.trainee.engine:
            raise CannotFollow("it steps the optimizer itself, where engine.step() must", "your_code")
        self.begin_update()

    def catch(self, named: dict[str, Any]) -> None:
        if self.step and (self.is_detailed or self._told_norm(self.step) is None):
            self._recorder.catch(named)

    def end_update(self, skipped: bool | Tensor) -> None:
        """Under a GradScaler, only the device knows whether a fused optimizer skipped its step."""
        assert self.step
        step = self.step
        self.step = None
        ended = DeviceTime(self._device)
        engine = self.trainee.engine
        self._rates_left = [group.get("lr") for group in self._recorder.settings()]
        self._position_left = schedule_position(engine.lr_scheduler if engine else self.scheduler)
        told = self._told_norm(step)
        told_norm = None if told is None else Reading.of(told)
        next_scale = Reading.of(self.trainee.loss_scale) if engine else None
        was_skipped = Reading.of(skipped)
        if self.trainee.asked.was_loaded:
            self._recorder.skips.forget()  # The script went back to a checkpoint within this step.
        self._recorder.read_outcome(is_skipped=skipped is True)

        # Nothing more is read after this, so the first value that is asked for is the step's one wait.
        assert step.loss_scale
        loss_scale = step.loss_scale.number()
        # Under torch_autocast in fp16, torch's scaler skips a step and lowers its scale unknown to DeepSpeed.
        skipped = bool(was_skipped.number() or (next_scale and next_scale.number() < loss_scale))
        for backward in step.backwards if self.is_detailed else []:
            backward.gradient.excess = backward.scaling.excess(loss_scale)
            self._recorder.step.gradients.append(backward.gradient)
        shares = [each.loss.number() * each.scaling.share for each in step.backwards if each.loss]
        norm = None if skipped else self._norm(step, told_norm, loss_scale)
        row = self._recorder.end_step(shares, norm, step.lr, (loss_scale, loss_scale), skipped)
        self.progress.updates += not skipped
        self.progress.sets_rates |= "sets_learning_rate" in step.actions
        milliseconds = self._milliseconds(step, ended)
        row["script"] = self._describe(step, shares, milliseconds)
        if row["detail"] or row["trace"] or step.reads_passes or is_kept(row["step"], self._header["ranks"]):
            self._writer.write(row)

        self._passes.reads_outputs = False
        self._passes.reads_batches = (
            depth_of(self.progress.steps + 1, self._header["resolution"]) > Depth.CHEAP
        )
        self._passes.next_outline = self._outline.for_step_after(row, self._passes.peaks.greatest)
        self._gradient_norms = None
        self._step_calls = 0
        self._clips = []
        self._ended = DeviceTime(self._device)

    def remove_taps(self) -> None:
        while self._taps:
            self._taps.pop().remove()

    def note(self, action: Action) -> None:
        if self.step and self.step.backwards:
            self.step.actions.add(action)

    def clipped_by_script(self, limit: float, norm: Tensor) -> None:
        """An infinite limit only asks for the norm."""
        if self.step and not self.trainee.engine and not self.step.clipping:
            self.step.grad_norm = local(norm).detach()
            self.step.clipping = limit if math.isfinite(limit) else 0

    def note_step_call(self) -> None:
        self._step_calls += 1
        self.note_edits()

    def note_clip(self, by: Literal["norm", "value"], limit: float, weights: Iterable[Tensor]) -> None:
        """A limit on only some of the weights says nothing of the whole gradient."""
        clip: Clip = {"by": by, "limit": limit, "is_late": not (self.step and self.step.backwards)}
        covers_all = set(map(id, self.trainee.weights.values())) <= set(map(id, weights))
        if 0 < limit < math.inf and covers_all and clip not in self._clips:
            self._clips.append(clip)

    def clipped_by_engine(self, norm: Any) -> None:
        """With no optimizer wrapper, DeepSpeed keeps no norm."""
        if self.step:
            self.step.grad_norm = norm

    def zeroed_by_script(self) -> None:
        """In plain PyTorch a script may throw a backward pass away, as adversarial training does."""
        if not self.step or not self.step.backwards or self.trainee.engine or self.backward:
            return
        gradients = [each.grad for each in self.trainee.weights.values() if each.grad is not None]
        if not any(flat(local(each)).any() for each in gradients):
            self.step.backwards.clear()
            self.step.actions.add("zeroes_gradients")

    def look_at_gradients(self) -> None:
        """This is as DeepSpeed leaves them to the script. In a pipeline, the script never gets a turn."""
        if self.trainee.engine and not self.trainee.is_pipeline and self.step and self.is_detailed:
            norms = self._gradient_norms or self._norms_on_weights()
            self._gradient_norms = norms if norms.is_filled().any() else None

    def note_edits(self) -> None:
        """Reads the gradients again, now that the script has had its turn."""
        earlier = self._gradient_norms
        self._gradient_norms = None
        if earlier and self.step and self.step.backwards:
            self.step.norms_around_script.append((earlier, self._norms_on_weights()))

    @property
    def is_detailed(self) -> bool:
        """Between two steps, this is of the one that has ended."""
        return self._recorder.step.depth > Depth.CHEAP

    def _begin_step(self) -> ScriptsStep:
        trainee = self.trainee
        if self._recorder.reads_tensors and trainee.trains_other_weights():
            self._stop_reading_tensors("a change in which weights are trained")
        self.progress.steps += 1
        self._recorder.begin_step(self.progress.steps, trainee.asked.was_loaded)
        trainee.asked.was_loaded = False
        position = schedule_position(getattr(trainee.engine, "lr_scheduler", None))
        reads_passes = self.is_detailed or self._passes.reads_batches
        loaded = self._loads.judge(trainee, self.progress.steps, self._recorder.step.counts)
        if loaded:
            self._writer.write(loaded)
        return ScriptsStep(reads_passes, position, self._versions(), stale=self._read_stale())

    def _read_stale(self) -> Later[list[Misplaced]] | None:
        """Under ZeRO-3 no rank holds a weight whole, so each holds its own copies against each other."""
        trainee = self.trainee
        if self._recorder.step.depth < Depth.WHOLE or self._header["settings"].get("ZeRO stage") != 3:
            return None
        copies = read_copies(trainee.weights, trainee.shards())
        has_decayed = trainee.has_decayed_masters
        return lambda: stale_among(copies(), has_decayed)[:1]

    def _versions(self) -> list[int]:
        """Under a wrapper, a change to the model's weights does not reach those that are updated."""
        updates_model = getattr(self.trainee.engine, "optimizer", None) is self.trainee.optimizer
        return self.trainee.versions() if updates_model and self.is_detailed else []

    def _stop_reading_tensors(self, obstacle: str) -> None:
        """Loss, norm and learning rate are still kept, so that the run can be compared with another."""
        self._recorder.reads_tensors = False
        self._writer.write({"row": "unfollowed", "what": obstacle, "origin": "dsrepro"})

    def _add_taps(self, gradient: MicroGradient) -> None:
        """Each pass gets new ones, so that they run after the script's hooks and are never saved."""
        whole = {id(each.sharded_param): getattr(each, "_unsharded_param", None) for each in self._gathered}
        for name, weight in self.trainee.weights.items():
            tapped = whole.get(id(weight), weight)
            if tapped is not None and tapped.requires_grad:
                self._taps.append(tapped.register_hook(partial(self._on_gradient, gradient, name)))

    def _on_gradient(self, own: MicroGradient, name: str, gradient: Tensor | None) -> None:
        try:
            if gradient is not None and not self.is_muted:
                own.add(name, gradient)
        except Exception as error:
            self._on_fault(error)

    def _norms_on_weights(self) -> TensorRows:
        sizes = self._recorder.grid.sizes
        held = {}
        for number, (name, weight) in enumerate(self.trainee.weights.items()):
            gradient = weight.grad
            if gradient is not None and gradient.numel() == sizes[name]:
                held[number] = local(gradient) if gradient.layout == torch.strided else flat(gradient)
        return norms_of(held, len(sizes))

    def _ways_of_calling(self, passes: list[ForwardPass]) -> Iterator[Action]:
        """One pass in training mode is enough, since adversarial training adds others on purpose."""
        own = [each for each in passes if each.has_weights]
        if own and all(each.is_in_evaluation_mode for each in own) and self.trainee.has_idle_layers():
            yield "evaluation_mode"
        if own and all(each.bypasses_ddp for each in own):
            yield "bypasses_ddp"

    def _actions_beside_engine(self, step: ScriptsStep, rates: list[Any]) -> Iterator[Action]:
        engine = self.trainee.engine
        position = schedule_position(engine.lr_scheduler)
        if not self._recorder.step.was_loaded:
            if position != self._position_left and None not in (position, self._position_left):
                yield "steps_scheduler"
            elif rates != self._rates_left:
                yield "sets_learning_rate"
        is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        is_told = getattr(engine, "_is_gradient_accumulation_boundary", None) is not None
        step.goes_by_count = is_managed and not is_told
        if step.goes_by_count and len(step.backwards) > engine.gradient_accumulation_steps():
            yield "overruns"
        yield from self._boundaries.at_update(engine.gradient_accumulation_steps())
        if self.trainee.has_step_hooks() or step.versions != self._versions():
            yield "edits_update"

    def _told_norm(self, step: ScriptsStep) -> Any:
        wrapper = getattr(self.trainee.engine, "optimizer", None)
        return getattr(wrapper, "_global_grad_norm", None) if step.grad_norm is None else step.grad_norm

    def _norm(self, step: ScriptsStep, told: Reading | None, loss_scale: float) -> float | None:
        """This is before clipping. If no code took it, it is known only where one rank holds it all."""
        if told is None:
            return self._recorder.given_norm() if self._holds_all_masters and not step.clipping else None
        norm = told.number()
        if not norm >= 0:
            return math.nan  # ZeRO gives -1 for a norm that is not finite.
        return norm / loss_scale if self._keeps_scaled_norm else norm

    @cached_property
    def _keeps_scaled_norm(self) -> bool:
        return keeps_scaled_norm(getattr(self.trainee.engine, "optimizer", None))

    @cached_property
    def _holds_all_masters(self) -> bool:
        held = sum(segment["length"] for segment in self._header["segments"])
        return held == sum(self._header["sizes"].values()) and not self.trainee.is_pipeline

    def _milliseconds(self, step: ScriptsStep, ended: DeviceTime) -> tuple[float, float, float, float]:
        assert step.began_update
        passes = passes_of(step.backwards)
        starts = [self._ended] if self._ended else [step.backwards[0].began, *(each.began for each in passes)]
        forward = sum(each.ended.milliseconds_since(each.began) for each in passes if each.ended)
        backward = sum(end.milliseconds_since(start) for start, end in step.backward_times)
        update = ended.milliseconds_since(step.began_update)
        whole = max(ended.milliseconds_since(start) for start in starts)
        return round(forward, 2), round(backward, 2), round(update, 2), round(whole, 2)

    def _describe(
        self, step: ScriptsStep, shares: list[float], milliseconds: tuple[float, float, float, float]
    ) -> ScriptStep:
        scores = [each.scores.values().tolist() for each in step.backwards if each.scores]
        scored = sum(each[1] for each in scores)
        passes = None
        if step.reads_passes:
            passes = describe_passes(
                step.backwards,
                self.trainee.module_names,
                losses=shares,
                cross_entropy=sum(each[2] for each in scores) if scored else None,
                clipping=step.clipping,
                schedule_positions=(step.first_position, self._position_left),
            )
        described: ScriptStep = {
            "micro_batches": len(step.backwards),
            "hits": int(sum(each[0] for each in scores)),
            "scored": int(scored),
            "unlabelled": sum(not each[1] for each in scores),
            "ms": milliseconds,
            "actions": sorted(step.actions.union(_edits_in(step))),
            "untrained": step.untrained,
            "stale": step.stale() if step.stale else None,
            "passes": passes,
            "schedule_position": step.schedule_position,
        }
        if step.scheduled_lr is not None and step.scheduled_lr != step.lr:
            described["scheduled_lr"] = float(step.scheduled_lr)
        miscount = self._miscount(step)
        if miscount:
            described["miscount"] = miscount
        if self._clips:
            described["clips"] = self._clips
        return described

    def _miscount(self, step: ScriptsStep) -> Miscount | None:
        """A pipeline runs its own passes, so its script cannot miscount them."""
        if not step.goes_by_count or not step.reads_passes or self.trainee.is_pipeline:
            return None
        accumulation = int(self.trainee.engine.gradient_accumulation_steps())
        passes = len(step.backwards)
        if passes == accumulation:
            return None
        is_averaged = all(
            math.isclose(each.scaling.share * passes, each.divisor.number() if each.divisor else 1)
            for each in step.backwards
        )
        return {"accumulation": accumulation, "step_calls": self._step_calls, "is_averaged": is_averaged}


def _edits_in(step: ScriptsStep) -> Iterator[Action]:
    for earlier, later in step.norms_around_script:
        norms = np.nan_to_num(later.latest())
        has_same_tensors = (later.is_filled() == earlier.is_filled()).all()
        if not norms.any():
            yield "zeroes_gradients"
        elif not has_same_tensors or (norms != np.nan_to_num(earlier.latest())).any():
            yield "edits_gradients"
