"""Drives the recorder from a stranger's script: finds its steps, and notes what it does in them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import Depth, depth_of, is_kept
from dsrepro.contract.recording import MOST_MICRO_BATCHES, Action, ScriptStep, Untrained
from dsrepro.contract.weights import Misplaced
from dsrepro.worker.measures import flat
from dsrepro.worker.models import local
from dsrepro.worker.recorder.layout import keeps_scaled_norm
from dsrepro.worker.recorder.recorder import Recorder, Subject
from dsrepro.worker.recorder.sketches import floats
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.watching import losses
from dsrepro.worker.watching.copies import copies_of, stale_among
from dsrepro.worker.watching.header import header_of
from dsrepro.worker.watching.loads import Loads
from dsrepro.worker.watching.passes import Backward, Pass, Passes, describe_passes, passes_of
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.trainee import CannotFollow, Trainee, schedule_position
from dsrepro.worker.watching.writer import Writer


@dataclass
class ScriptsStep:
    """What the script has done so far in one step."""

    loss_scale: float
    reads_passes: bool
    first_position: int | None
    versions: list[int]
    backwards: list[Backward] = field(default_factory=list)
    actions: set[Action] = field(default_factory=set)
    untrained: Untrained | None = None
    stale: list[Misplaced] | None = None
    clipping: float = 0.0
    grad_norm: Any = None
    lr: float = math.nan
    backward_seconds: float = 0.0
    began_update: float = 0.0


class Follower:
    def __init__(
        self,
        trainee: Trainee,
        passes: Passes,
        loads: Loads,
        writer: Writer,
        gathered: Iterable[Any],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.trainee = trainee
        self.step: ScriptsStep | None = None
        self.backward: Backward | None = None
        self.is_muted = False
        """A gradient that `autograd.grad` asks for passes the taps, and is added to nothing."""
        self.scheduler: Any = None
        """This is a script's own."""
        self._passes = passes
        self._loads = loads
        self._writer = writer
        self._gathered = gathered
        self._on_fault = on_fault
        self._taps = ExitStack()
        self._steps = 0
        self._ended: float | None = None
        self._gradient_norms: dict[str, Tensor] = {}
        self._rates_left = [group.get("lr") for group in trainee.asked.started]
        self._position_left = trainee.asked.position

        obstacle = trainee.obstacle()
        shards = (lambda: []) if obstacle else trainee.shards
        subject = Subject(
            trainee.weights, {}, trainee.buffers, trainee.optimizer, shards, trainee.module_names
        )
        self._header = header_of(trainee, shards())
        self._recorder = Recorder(subject, self._header, passes.peaks)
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
        is_inner_stage = self.trainee.is_pipeline and not engine.is_last_stage()
        if engine and not is_the_engines and not is_inner_stage and not hasattr(engine, "scale"):
            raise CannotFollow("loss.backward() on a release that needs engine.backward(loss)", "your_code")

        share = 1 / engine.gradient_accumulation_steps() if engine and divides and not is_inner_stage else 1.0
        step.loss_scale = self.trainee.loss_scale if engine else self._passes.script_scale()
        gradient = MicroGradient(self._recorder.grid, self._header["data_rank"], len(step.backwards))
        promised = share * step.loss_scale if is_the_engines else share
        backward = self.backward = Backward(gradient, Scaling(promised), share)
        is_scalar = isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None
        if is_scalar and not is_inner_stage:
            unscaled = loss if is_the_engines else self._passes.unscaled(loss, step.loss_scale)
            backward.loss = local(unscaled).detach().clone()
            backward.scores = losses.scores_of(loss, with_cross_entropy=step.reads_passes)
            backward.labels = losses.labels_of(loss) if step.reads_passes else None
            backward.divisor = losses.divisor_of(loss) if share != 1 else None
        self._passes.peaks.is_recomputing = True
        if not self._is_detailed:
            return loss
        self._add_taps(gradient)
        return backward.scaling.alias(loss) if is_the_engines and is_scalar else loss

    def end_backward(self, roots: list[Tensor]) -> None:
        assert self.backward and self.step
        backward = self.backward
        step = self.step
        self.backward = None
        self.remove_taps()
        self._passes.end_backward()
        step.backward_seconds += time.perf_counter() - backward.began
        backward.scaling.end(roots if self._is_detailed else [])
        backward.gradient.compact()
        if self._is_detailed and not backward.gradient.sketches:
            return  # It was for something else than the trained weights.
        if self.trainee.is_pipeline and step.backwards and step.backwards[-1].passes == backward.passes:
            # A stage runs one backward pass for each of its outputs.
            step.backwards[-1].gradient.sketches += backward.gradient.sketches
            step.backwards[-1].gradient.extremes += backward.gradient.extremes
        else:
            step.backwards.append(backward)
        self.look_at_gradients()
        is_direct = self.trainee.engine and backward.scaling.seed is None and not self.trainee.is_pipeline
        if self._is_detailed and is_direct and not any(each.through_engine for each in backward.passes):
            step.actions.add("bypasses_engine")

    def begin_update(self) -> None:
        step = self.step
        if not step or not step.backwards:
            raise CannotFollow("an update that no backward pass came before")
        step.began_update = time.perf_counter()
        rates = [group.get("lr") for group in self._recorder.note_groups()]
        step.lr = float(np.ravel([math.nan if rates[0] is None else rates[0]])[0])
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
        if self.step and (self._is_detailed or self._told_norm(self.step) is None):
            self._recorder.catch(named)

    def end_update(self, skipped: bool) -> None:
        assert self.step
        step = self.step
        self.step = None
        milliseconds = self._milliseconds(step)
        engine = self.trainee.engine
        # Under torch_autocast in fp16, torch's scaler skips a step and lowers its scale unknown to DeepSpeed.
        skipped |= bool(engine) and self.trainee.loss_scale < step.loss_scale
        self._rates_left = [group.get("lr") for group in self._recorder.settings()]
        self._position_left = schedule_position(engine.lr_scheduler if engine else self.scheduler)
        for backward in step.backwards if self._is_detailed else []:
            backward.gradient.excess = backward.scaling.excess()
            self._recorder.step.gradients.append(backward.gradient)

        known = [each for each in step.backwards if each.loss is not None]
        values = floats([each.loss for each in known if each.loss is not None])
        shares = [value * each.share for value, each in zip(values, known, strict=True)]
        norm = None if skipped else self._norm(step)
        row = self._recorder.end_step(shares, norm, step.lr, (step.loss_scale, step.loss_scale), skipped)
        row["script"] = self._describe(step, shares, milliseconds)
        if row["detail"] or row["trace"] or step.reads_passes or is_kept(row["step"], self._header["ranks"]):
            self._writer.write(row)
        self._passes.reads_outputs = False
        self._passes.reads_batches = depth_of(self._steps + 1, self._header["resolution"]) > Depth.CHEAP
        self._gradient_norms = {}
        self._ended = time.perf_counter()

    def remove_taps(self) -> None:
        self._taps.close()

    def note(self, action: Action) -> None:
        if self.step and self.step.backwards:
            self.step.actions.add(action)

    def clipped_by_script(self, limit: float, norm: Tensor) -> None:
        """An infinite limit only asks for the norm."""
        if self.step and not self.trainee.engine and not self.step.clipping:
            self.step.grad_norm = local(norm).detach()
            self.step.clipping = limit if math.isfinite(limit) else 0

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
        if self.trainee.engine and not self.trainee.is_pipeline and self.step and self._is_detailed:
            self._gradient_norms = self._gradient_norms or self._norms_on_weights()

    def note_edits(self) -> None:
        """Compares the gradients with those that DeepSpeed left, now that the script has had its turn."""
        earlier = self._gradient_norms
        self._gradient_norms = {}
        if not earlier:
            return
        now = self._norms_on_weights()
        norms = np.nan_to_num(floats(list(now.values())))
        if not norms.any():
            self.note("zeroes_gradients")
        elif now.keys() != earlier.keys() or (norms != np.nan_to_num(floats(list(earlier.values())))).any():
            self.note("edits_gradients")

    @property
    def _is_detailed(self) -> bool:
        return self._recorder.step.depth > Depth.CHEAP

    def _begin_step(self) -> ScriptsStep:
        trainee = self.trainee
        if self._recorder.reads_tensors and trainee.trains_other_weights():
            self._stop_reading_tensors("a change in which weights are trained")
        self._steps += 1
        self._recorder.begin_step(self._steps, trainee.asked.was_loaded)
        trainee.asked.was_loaded = False
        position = schedule_position(getattr(trainee.engine, "lr_scheduler", None))
        reads_passes = self._is_detailed or self._passes.reads_batches
        loaded = self._loads.judge(trainee, self._steps, max(self._recorder.step.counts, default=None))
        if loaded:
            self._writer.write(loaded)
        return ScriptsStep(trainee.loss_scale, reads_passes, position, self._versions(), stale=self._stale())

    def _stale(self) -> list[Misplaced] | None:
        """Under ZeRO-3 no rank holds a weight whole, so each holds its own copies against each other."""
        trainee = self.trainee
        if self._recorder.step.depth < Depth.WHOLE or self._header["settings"].get("ZeRO stage") != 3:
            return None
        return list(stale_among(copies_of(trainee.weights, trainee.shards()), trainee))[:1]

    def _versions(self) -> list[int]:
        """Under a wrapper, a change to the model's weights does not reach those that are updated."""
        updates_model = getattr(self.trainee.engine, "optimizer", None) is self.trainee.optimizer
        return self.trainee.versions() if updates_model and self._is_detailed else []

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
                self._taps.enter_context(tapped.register_hook(partial(self._on_gradient, gradient, name)))

    def _on_gradient(self, own: MicroGradient, name: str, gradient: Tensor | None) -> None:
        try:
            if gradient is not None and not self.is_muted:
                own.add(name, gradient)
        except Exception as error:
            self._on_fault(error)

    def _norms_on_weights(self) -> dict[str, Tensor]:
        sizes = self._recorder.grid.sizes
        held = {name: each.grad for name, each in self.trainee.weights.items() if each.grad is not None}
        whole = {name: flat(local(each)) for name, each in held.items() if each.numel() == sizes[name]}
        return {name: torch.linalg.vector_norm(each, dtype=torch.float32) for name, each in whole.items()}

    def _ways_of_calling(self, passes: list[Pass]) -> Iterator[Action]:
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
        goes_by_count = is_managed and getattr(engine, "_is_gradient_accumulation_boundary", None) is None
        if goes_by_count and len(step.backwards) > engine.gradient_accumulation_steps():
            yield "overruns"
        if self.trainee.has_step_hooks() or step.versions != self._versions():
            yield "edits_update"

    def _told_norm(self, step: ScriptsStep) -> Any:
        wrapper = getattr(self.trainee.engine, "optimizer", None)
        return getattr(wrapper, "_global_grad_norm", None) if step.grad_norm is None else step.grad_norm

    def _norm(self, step: ScriptsStep) -> float | None:
        """This is before clipping. If no code took it, it is known only where one rank holds it all."""
        told = self._told_norm(step)
        if told is None:
            held = sum(segment["length"] for segment in self._header["segments"])
            holds_all = held == sum(self._header["sizes"].values()) and not self.trainee.is_pipeline
            return self._recorder.given_norm() if holds_all and not step.clipping else None
        if not told >= 0:
            return math.nan  # ZeRO gives -1 for a norm that is not finite.
        is_scaled = keeps_scaled_norm(getattr(self.trainee.engine, "optimizer", None))
        return float(told) / step.loss_scale if is_scaled else float(told)

    def _milliseconds(self, step: ScriptsStep) -> tuple[float, float, float, float]:
        now = time.perf_counter()
        passes = passes_of(step.backwards)
        began = self._ended or min([step.backwards[0].began, *(each.began for each in passes)])
        seconds = (
            sum(each.seconds for each in passes),
            step.backward_seconds,
            now - step.began_update,
            now - began,
        )
        forward, backward, update, whole = (round(1000 * each, 2) for each in seconds)
        return forward, backward, update, whole

    def _describe(
        self, step: ScriptsStep, shares: list[float], milliseconds: tuple[float, float, float, float]
    ) -> ScriptStep:
        scores = [each.scores for each in step.backwards if each.scores is not None]
        by_micro_batch = np.reshape(floats(scores), (-1, 3))
        hits, scored, cross_entropy = by_micro_batch.sum(0)
        passes = None
        if step.reads_passes:
            passes = describe_passes(
                step.backwards,
                self.trainee.module_names,
                losses=shares,
                cross_entropy=float(cross_entropy) if scored else None,
                clipping=step.clipping,
                schedule_positions=(step.first_position, self._position_left),
            )
        return {
            "micro_batches": len(step.backwards),
            "hits": int(hits),
            "scored": int(scored),
            "unlabelled": int((by_micro_batch[:, 1] == 0).sum()),
            "ms": milliseconds,
            "actions": sorted(step.actions),
            "untrained": step.untrained,
            "stale": step.stale,
            "passes": passes,
        }
