"""Follows one subject from step to step, and writes a line for each."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsrepro.contract.grid import lean_detail
from dsrepro.contract.recording import unpack
from dsrepro.contract.watched import (
    JUDGED_STEPS,
    MOST_MICRO_BATCHES,
    Birth,
    Deed,
    Judged,
    Opening,
    Quantity,
    Step,
    is_kept,
)
from dsrepro.worker.models import local, shape_of
from dsrepro.worker.probes.peaks import owner_of_lost
from dsrepro.worker.recorder.layout import keeps_scaled_norm
from dsrepro.worker.watching import losses
from dsrepro.worker.watching.header import header_of
from dsrepro.worker.watching.passes import Passes
from dsrepro.worker.watching.reader import Reader, dense, floats
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.steps import (
    Backward,
    OpenStep,
    first_lost,
    is_too_large,
    without_copies,
)
from dsrepro.worker.watching.subjects import CannotFollow, Subject, schedule_position
from dsrepro.worker.watching.writer import Writer, place

# A stage knows the layers of the whole pipeline, and not their tensors.
TENSORS_IN_A_LAYER = 8


class Follower:
    def __init__(
        self,
        subject: Subject,
        passes: Passes,
        writer: Writer,
        gathered: Iterable[Any],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.subject, self._passes, self._writer = subject, passes, writer
        self._gathered, self._on_fault = gathered, on_fault
        self._sizes = {name: shape_of(weight).numel() for name, weight in subject.parameters.items()}
        layers = len(subject.engine.module._layer_specs) if subject.is_pipeline else 0
        self._detail = lean_detail(layers * TENSORS_IN_A_LAYER or len(self._sizes))
        self._reader = Reader(self._sizes, self._detail, subject.shards())
        header = header_of(subject, self._reader, self._detail)
        writer.begin(header)
        self._is_a_copy = header["rank"] > 0 and not header["partitioned"]
        self.step: OpenStep | None = None
        self.backward: Backward | None = None
        self.is_muted = False
        """A gradient that `autograd.grad` asks for passes the taps, and is added to nothing."""
        self.scheduler: Any = None
        """A script's own."""
        self._taps, self._steps = ExitStack(), 0
        self._ended: float | None = None
        self._last: Judged | None = None
        self._gradients: dict[str, Tensor] | None = None
        self._left = [group.get("lr") for group in subject.asked.started], subject.asked.position
        self._is_lost = False

    def begin_backward(self, loss: Any, is_the_engines: bool, divides: bool) -> Tensor | None:
        subject, engine = self.subject, self.subject.engine
        step = self.step = self.step or self._open_step()
        if len(step.backwards) >= MOST_MICRO_BATCHES:
            raise CannotFollow("backward passes that no update follows")
        self.note_edits()
        is_scalar = isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None
        is_inner_stage = subject.is_pipeline and not engine.is_last_stage()
        share = 1 / engine.gradient_accumulation_steps() if engine and divides and not is_inner_stage else 1.0
        if engine and not is_the_engines and not is_inner_stage and not hasattr(engine, "scale"):
            raise CannotFollow("loss.backward() on a release that needs engine.backward(loss)", "your_code")
        scale = step.loss_scale = subject.loss_scale if engine else self._passes.script_scale()
        promised = share * scale if is_the_engines else share
        backward = self.backward = Backward(Scaling(promised), share)
        if is_scalar and not is_inner_stage:
            unscaled = loss if is_the_engines else self._passes.unscaled(loss, scale)
            backward.loss, backward.hits = local(unscaled).detach().clone(), losses.hits_of(loss)
            backward.divisor = losses.divisor_of(loss) if share != 1 else None
        if step.is_judged:
            self._add_taps(backward)
        self._passes.peaks.is_recomputing = True
        return backward.scaling.alias(loss) if is_the_engines and is_scalar and step.is_judged else loss

    def end_backward(self, roots: list[Tensor]) -> None:
        backward, step, self.backward = self.backward, self.step, None
        assert backward and step
        self.remove_taps()
        self._passes.peaks.is_recomputing = False
        self._passes.peaks.settle()
        self._passes.waiting.clear()
        step.backward_seconds += time.perf_counter() - backward.began
        backward.scaling.end(roots if step.is_judged else [])
        backward.settle()
        if step.is_judged and not backward.sketches:
            return
        if self.subject.is_pipeline and step.backwards and step.backwards[-1].passes == backward.passes:
            # A stage runs one for each of its outputs.
            step.backwards[-1].sketches += backward.sketches
            step.backwards[-1].largest += backward.largest
        else:
            step.backwards.append(backward)
        self.look_at_gradients()
        is_direct = self.subject.engine and backward.scaling.seed is None and not self.subject.is_pipeline
        if is_direct and not any(each.through_engine for each in backward.passes):
            step.deeds.add("bypasses_engine")

    def remove_taps(self) -> None:
        self._taps.close()

    def note(self, deed: Deed) -> None:
        if self.step and self.step.backwards:
            self.step.deeds.add(deed)

    def begin_update(self) -> None:
        if not (step := self.step) or not step.backwards:
            raise CannotFollow("an update that no backward pass came before")
        step.began_update, step.groups = time.perf_counter(), self.subject.groups()
        step.group_numbers = {id(group): n for n, group in enumerate(self.subject.optimizer.param_groups)}
        self.note_edits()
        if engine := self.subject.engine:
            step.clipping = float(engine.gradient_clipping())
            step.deeds.update(self._deeds_beside(engine, step))
            self.subject.asked.was_loaded = False

    def _deeds_beside(self, engine: Any, step: OpenStep) -> Iterator[Deed]:
        (rates, left), position = self._left, schedule_position(engine.lr_scheduler)
        if not self.subject.asked.was_loaded:
            if position != left and None not in (position, left):
                yield "steps_scheduler"
            elif rates != [group.get("lr") for group in step.groups]:
                yield "sets_learning_rate"
        is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        by_count = is_managed and getattr(engine, "_is_gradient_accumulation_boundary", None) is None
        if by_count and len(step.backwards) > engine.gradient_accumulation_steps():
            yield "overruns"

    def begin_update_of_script(self) -> None:
        if self.subject.engine:
            raise CannotFollow(
                "a script that steps the optimizer itself, where engine.step() must", "your_code"
            )
        self.begin_update()

    def catch(self, named: dict[str, Any]) -> None:
        if self.step and (self.step.is_judged or not self._knows_the_norm()):
            self.step.catch(self.subject, self._reader, named)

    def clipped_by_script(self, limit: float, norm: Tensor) -> None:
        """An infinite limit only asks for the norm."""
        if self.step and not self.subject.engine and not self.step.clipping:
            self.step.grad_norm, self.step.clipping = (
                local(norm).detach(),
                limit if math.isfinite(limit) else 0,
            )

    def clipped_by_engine(self, norm: Any) -> None:
        """With no optimizer wrapper, DeepSpeed keeps no norm."""
        if self.step:
            self.step.grad_norm = norm

    def end_update(self, skipped: bool) -> None:
        step, self.step, subject, ended = self.step, None, self.subject, time.perf_counter()
        assert step
        position = schedule_position(subject.engine.lr_scheduler if subject.engine else self.scheduler)
        self._left = [group.get("lr") for group in subject.groups()], position
        judged = self._last = (
            step.judged(subject, self._reader, place()[1], position) if step.is_judged else None
        )
        own, norm = step.losses(), None if skipped else self._norm(step)
        # An overflow that a lower loss scale may cure is no alarm, but is traced in case none does.
        is_lost = (
            skipped or is_too_large(norm) or is_too_large(math.hypot(*step.norms(len(self._reader.shards))))
        )
        birth = self._birth(step, None if self._is_lost else first_lost(own, is_lost, judged), judged)
        self._is_lost |= bool(birth) and (not skipped or step.loss_scale <= 1)
        hits = floats([part for each in step.backwards for part in each.hits or ()])
        row: Step = {
            "row": "step",
            "step": step.number,
            "micro_batches": len(step.backwards),
            "loss": sum(own) if own else None,
            "hits": int(sum(hits[::2])),
            "scored": int(sum(hits[1::2])),
            "grad_norm": norm,
            "lr": float(np.ravel(step.groups[0].get("lr", math.nan))[0]),
            "loss_scale": step.loss_scale,
            "skipped": skipped,
            "ms": step.milliseconds(self._ended, ended),
            "birth": birth,
            "judged": without_copies(judged) if judged and self._is_a_copy else judged,
        }
        if is_kept(step.number) or birth:
            self._writer.write(row)
        self._passes.reads_outputs, self._passes.reads_batches = False, step.number < JUDGED_STEPS
        self._gradients, self._ended = None, time.perf_counter()

    def _open_step(self) -> OpenStep:
        self._steps += 1
        step = OpenStep(self._steps, self._steps <= JUDGED_STEPS, self.subject.loss_scale)
        if self.subject.asked.was_loaded:  # Loading may replace the tensors that hold the master weights.
            self._reader = Reader(self._sizes, self._detail, self.subject.shards())
        if step.is_judged:
            step.opening = self._opening()
        return step

    def _opening(self) -> Opening | None:
        subject, reader, last = self.subject, self._reader, self._last
        if not subject.engine and len(self._held()) != len(self._sizes):
            raise CannotFollow("a change in which weights are trained")
        state, model = reader.state(subject.optimizer, subject.has_formula), reader.model(subject.parameters)
        if last and (state, model) == (last["after"], last["model"]) and not subject.asked.was_loaded:
            return None
        return {
            "state": state,
            "model": model,
            "counts": subject.counts(reader.shards),
            "was_loaded": subject.asked.was_loaded,
            "schedule_position": schedule_position(getattr(subject.engine, "lr_scheduler", None)),
        }

    def _held(self) -> list[Tensor]:
        return [
            p for group in self.subject.optimizer.param_groups for p in group["params"] if p.requires_grad
        ]

    def _add_taps(self, backward: Backward) -> None:
        """Anew for each pass, so that they run after the script's own hooks and are never saved."""
        whole = {id(each.sharded_param): getattr(each, "_unsharded_param", None) for each in self._gathered}
        for name, weight in self.subject.parameters.items():
            if (tapped := whole.get(id(weight), weight)) is not None and tapped.requires_grad:
                self._taps.enter_context(tapped.register_hook(partial(self._on_gradient, backward, name)))

    def _on_gradient(self, backward: Backward, name: str, gradient: Tensor | None) -> None:
        try:
            if gradient is not None and not self.is_muted:
                backward.add(self._reader, name, gradient)
        except Exception as error:
            self._on_fault(error)

    def look_at_gradients(self) -> None:
        """As DeepSpeed leaves them to the script. In a pipeline, the script never gets a turn."""
        if self.subject.engine and not self.subject.is_pipeline and self.step and self.step.is_judged:
            self._gradients = self._reader.gradients(self.subject.parameters)

    def note_edits(self) -> None:
        earlier, self._gradients = self._gradients, None
        if earlier:
            now = self._reader.gradients(self.subject.parameters)
            if not any(each.any() for each in now.values()):
                self.note("zeroes_gradients")
            elif now.keys() != earlier.keys() or not all(map(torch.equal, now.values(), earlier.values())):
                self.note("edits_gradients")

    def zeroed_by_script(self) -> None:
        """In plain PyTorch a script may throw a backward pass away, as adversarial training does."""
        step, weights = self.step, self.subject.parameters
        if not step or not step.backwards or self.subject.engine or self.backward:
            return
        if not any(dense(each.grad).any() for each in weights.values() if each.grad is not None):
            step.backwards.clear()
            step.deeds.add("zeroes_gradients")

    def _knows_the_norm(self) -> bool:
        engine = self.subject.engine
        assert self.step
        return self.step.grad_norm is not None or bool(
            engine and hasattr(engine.optimizer, "_global_grad_norm")
        )

    def _norm(self, step: OpenStep) -> float | None:
        """Before clipping. One that no code has taken is known only if this rank holds all the gradient."""
        wrapper = getattr(self.subject.engine, "optimizer", None)
        if (
            told := step.grad_norm
            if step.grad_norm is not None
            else getattr(wrapper, "_global_grad_norm", None)
        ) is not None:
            # ZeRO gives -1 for a norm that is not finite.
            return (float(told) if told >= 0 else math.nan) / (
                step.loss_scale if keeps_scaled_norm(wrapper) else 1
            )
        holds_all = sum(shard.length for shard in self._reader.shards) == sum(self._sizes.values())
        is_known = holds_all and not step.clipping and not self.subject.is_pipeline
        return math.hypot(*step.norms(len(self._reader.shards))) if is_known else None

    def _birth(self, step: OpenStep, lost: Quantity | None, judged: Judged | None) -> Birth | None:
        birth = self._passes.peaks.end_step(step.number, lost, self.subject.module_names)
        if birth and judged and not birth["module"]:
            norms = np.sum([unpack(term["norms"]) for term in judged["terms"]], axis=0)
            counts = [len(self._reader.grid.picks_in(each)) for each in self._reader.stretches]
            picks = np.split(unpack(judged["after"]["weight"]), np.cumsum(counts, dtype=int))
            weights = {
                each["name"]: own.sum() for each, own in zip(self._reader.stretches, picks, strict=False)
            }
            birth["module"] = owner_of_lost(
                birth["quantity"], dict(zip(self._sizes, norms, strict=True)), weights
            )
        return birth
