"""Gives the reference the engine's own state before a step, and measures how the two steps differ.

Each measurement is an error in units of what rounding can explain. docs/method.md derives the units;
`analysis.replay` turns them into a verdict.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.worker.engines.base import Outcome, Tensors, norm, total_norm
from dsrepro.worker.engines.reference import Reference, clip_factor
from dsrepro.worker.rounding import EPS32, Rounding, coarsest_type, dot
from dsrepro.worker.training import Batch, Training

# Any scale that is not a power of two makes every rounding in the backward pass fall differently.
OTHER_SCALE = 11 / 16
FP16_SAFELY_FINITE = torch.finfo(torch.float16).max / 2


@dataclasses.dataclass
class Observed:
    """One step of the engine, as rank 0 sees it."""

    weights: Tensors
    moments: dict[str, Tensors]
    loss_scale: float
    gradient: Tensors
    outcome: Outcome
    new_weights: Tensors
    new_moments: dict[str, Tensors]
    ranks: list[dict[str, Any]]


class Replay:
    def __init__(self, training: Training) -> None:
        self.rows: list[dict[str, Any]] = []
        self._training = training
        self._model = copy.deepcopy(training.model) if training.rank == 0 else None
        self._judge: _Judge | None = None

    def start(self, settings: dict[str, Any]) -> None:
        """The model was copied before any hook or engine could touch it."""
        if self._model is not None:
            self._judge = _Judge(self._training, self._model, settings, self.rows)

    def step(self, step: int, batches: list[list[Batch]]) -> Outcome:
        training, engine = self._training, self._training.engine
        weights, moments, loss_scale = engine.weights(), engine.moments(), engine.loss_scale
        fingerprints: list[float] = []
        training.on_outputs = lambda outputs: fingerprints.append(_fingerprint(outputs))
        outcome, gradient = engine.train_step_and_catch_gradient(batches)
        training.on_outputs = lambda outputs: None
        new_weights = engine.weights()
        own = {
            "samples": [
                batch.samples for micro_batches in batches for batch in micro_batches if training.losses
            ],
            "losses": [float(loss) for rank in sorted(training.losses) for loss in training.losses[rank]],
            "fingerprints": fingerprints,
            "stale": _stalest(engine.module_weights(), new_weights),
        }
        ranks: list[Any] = [own] * training.job.processes
        if dist.is_initialized():
            dist.all_gather_object(ranks, own)
        seen = Observed(weights, moments, loss_scale, gradient, outcome, new_weights, engine.moments(), ranks)
        if self._judge:
            self._judge.measure(step, seen)
        return outcome


class _Judge:
    """The reference's side."""

    def __init__(
        self, judged: Training, model: nn.Module, settings: dict[str, Any], rows: list[dict[str, Any]]
    ) -> None:
        job = dataclasses.replace(judged.job, engine="pytorch", noise=0)
        workload = dataclasses.replace(judged.workload, model=model)
        self._training = Training(job, workload, 0, judged.device)
        self._training.judged_settings = settings
        self._training.start(job.reference_hooks)
        assert isinstance(self._training.engine, Reference)
        self._reference = self._training.engine
        self._rows, self._step, self._same_forward = rows, 0, True
        recipe = job.recipe
        self._coarsest = coarsest_type(recipe)
        # Kernels hold 1 - beta in fp32, which costs Adam's update this much precision.
        self._update_eps = EPS32 / (1 - max(recipe.optimizer_settings.get("betas", [0])))

    def measure(self, step: int, seen: Observed) -> None:
        self._step = step
        if step == 1:
            self._initial_state(seen)
        self._reference.load(seen.weights, seen.moments)
        batches = self._training.batches(step)
        gradient, spread, rerun = self._gradients(batches, seen)
        overflowed = not math.isfinite(total_norm(gradient))
        if seen.outcome.skipped or overflowed:
            self._skip(seen, spread, overflowed)
            return
        self._gradient(seen, gradient, Rounding(self._training.job, seen.loss_scale, gradient, spread, rerun))
        self._update(seen, gradient.keys())

    def _initial_state(self, seen: Observed) -> None:
        expected = self._reference.weights()
        self._worst("initial weights", seen.weights, expected, _scaled_norms(expected, EPS32))
        for key, tensors in seen.moments.items():
            expected = self._reference.moments().get(key) or _zeros(tensors)
            self._worst("initial optimizer state", tensors, expected, _scaled_norms(expected, EPS32))

    def _gradients(self, batches: list[list[Batch]], seen: Observed) -> tuple[Tensors, Tensors, Tensors]:
        """The gradient, the same mean over its terms' magnitudes, and the gradient rounded another way."""
        training, reference = self._training, self._reference
        with reference.buffers.preserved():
            rerun = reference.gradient(batches, seen.loss_scale * OTHER_SCALE)
        training.losses.clear()

        fingerprints: list[float] = []
        training.on_outputs = lambda outputs: fingerprints.append(_fingerprint(outputs))
        spread: Tensors = {}
        gradient = reference.gradient(batches, seen.loss_scale, spread)
        training.on_outputs = lambda outputs: None
        training.timer.take()
        self._forward(batches, seen, fingerprints)
        return gradient, spread, rerun

    def _forward(self, batches: list[list[Batch]], seen: Observed, fingerprints: list[float]) -> None:
        def of_all_ranks(key: str) -> list[Any]:
            return [value for rank in seen.ranks for value in rank[key]]

        expected = [batch.samples for micro_batches in batches for batch in micro_batches]
        wrong = sum(ours != theirs for ours, theirs in zip(expected, of_all_ranks("samples"), strict=False))
        self._add("batch", wrong, 0, wrong / len(expected), engine=wrong, reference=len(expected))

        losses, self._training.losses = self._training.losses, {}
        ours = torch.tensor([float(loss) for rank in sorted(losses) for loss in losses[rank]])
        theirs = torch.tensor(of_all_ranks("losses"))
        self._same_forward = fingerprints == of_all_ranks("fingerprints")
        if ours.isfinite().all() and len(ours) == len(theirs):
            error, size = norm(theirs - ours), norm(ours)
            unit = self._coarsest.eps * size
            means = {"engine": float(theirs.mean()), "reference": float(ours.mean())}
            self._add("loss", error, unit, _ratio(error, size), **means)

    def _skip(self, seen: Observed, spread: Tensors, overflowed: bool) -> None:
        """Near the top of fp16's range either side may overflow first, so only a clear case is judged."""
        largest = max(float(value.max()) for value in spread.values()) * seen.loss_scale
        could_overflow = self._coarsest.dtype == "float16" and not (
            largest * self._training.job.ranks < FP16_SAFELY_FINITE
        )
        fault = None
        if not overflowed and not could_overflow:
            fault = "the engine skipped the update although the reference's gradient is far from overflowing"
        elif math.isfinite(total_norm(seen.weights)):
            if seen.outcome.skipped and any(
                not torch.equal(w, seen.new_weights[n]) for n, w in seen.weights.items()
            ):
                fault = "the engine skipped the update and yet changed its weights"
            elif self._training.job.recipe.precision == "fp16" and not math.isfinite(
                total_norm(seen.new_weights)
            ):
                fault = (
                    "the engine applied a gradient that had overflowed, and its weights are no longer finite"
                )
        self._add("skipped step", bool(fault), 0, float(bool(fault)), fault=fault)
        if not seen.outcome.skipped:
            self._reference.update({name: value.clone() for name, value in seen.gradient.items()})

    def _gradient(self, seen: Observed, gradient: Tensors, rounding: Rounding) -> None:
        size = total_norm(gradient)
        factor = float(clip_factor(torch.tensor(size), self._training.job.recipe.clipping))
        scale = dot(seen.gradient, gradient) / (factor * size**2) if size else 1.0
        if factor < 1:
            # Clipping hides a wrong scale from the optimizer, but not from the norm.
            if seen.outcome.grad_norm is not None:
                theirs = float(seen.outcome.grad_norm)
                error = abs(theirs / size - 1)
                unit = rounding.of_scale + rounding.of_norm
                self._add("norm before clipping", error, unit, error, engine=theirs, reference=size)
            slack = 8 * rounding.of_norm
            allowed = min(max(scale, 1 - slack), 1 + slack)
            factor, scale = factor * allowed, scale / allowed
        expected = _zeros(seen.gradient) | {name: value * factor for name, value in gradient.items()}
        units = {name: rounding.of_tensors.get(name, 0) * factor for name in expected}
        resolution = _ratio(math.hypot(*rounding.of_tensors.values()), size)
        sizes = {"engine": total_norm(seen.gradient), "reference": size * factor}
        self._worst("gradient", seen.gradient, expected, units, resolution=resolution, **sizes)
        error, unit = abs(scale - 1), rounding.of_scale
        self._add(
            "gradient scale", error, unit, error, scale=scale, loss_scale=seen.loss_scale, resolution=unit
        )

    def _update(self, seen: Observed, names: Iterable[str]) -> None:
        reference = self._reference
        lr = reference.update({name: seen.gradient[name].clone() for name in names})
        error = abs(seen.outcome.lr - lr)
        self._add("learning rate", error, EPS32 * lr, _ratio(error, lr), engine=seen.outcome.lr, reference=lr)

        for key, expected in reference.moments().items():
            if key in seen.new_moments:
                before = seen.moments.get(key, {})
                units = {
                    name: self._update_eps * (norm(value) + norm(before.get(name, value)))
                    + torch.finfo(torch.float32).smallest_normal * math.sqrt(value.numel())
                    for name, value in expected.items()
                }
                self._worst("optimizer state", seen.new_moments[key], expected, units)

        ours = {name: value - seen.weights[name] for name, value in reference.weights().items()}
        theirs = {name: value - seen.weights[name] for name, value in seen.new_weights.items()}
        units = {
            name: EPS32 * norm(seen.weights[name]) + self._update_eps * norm(change)
            for name, change in ours.items()
        }
        self._worst("update", theirs, ours, units, engine=total_norm(theirs), reference=total_norm(ours))
        error, name = max(rank["stale"] for rank in seen.ranks)
        self._add("model weights", error, 1, error * torch.finfo(self._training.dtype).eps, tensor=name)

    def _worst(
        self, quantity: str, theirs: Tensors, ours: Tensors, units: dict[str, float], **facts: float
    ) -> None:
        errors = {name: norm(theirs[name] - value) for name, value in ours.items()}
        name = max(errors, key=lambda each: _ratio(errors[each], units[each]))
        relative = _ratio(errors[name], norm(ours[name]))
        self._add(quantity, errors[name], units[name], relative, tensor=name, **facts)

    def _add(self, quantity: str, error: float, unit: float, relative: float, **facts: Any) -> None:
        row = {"step": self._step, "quantity": quantity, "units": _ratio(error, unit), "relative": relative}
        self._rows.append(row | {"same_forward": self._same_forward} | facts)


def _ratio(error: float, unit: float) -> float:
    if error == 0:
        return 0.0
    return error / unit if unit and math.isfinite(error) else math.inf


def _zeros(like: Tensors) -> Tensors:
    return {name: torch.zeros_like(value) for name, value in like.items()}


def _scaled_norms(tensors: Tensors, factor: float) -> dict[str, float]:
    return {name: factor * norm(value) for name, value in tensors.items()}


def _fingerprint(outputs: Any) -> float:
    """A number that changes if any bit of the outputs does."""
    if isinstance(outputs, Tensor):
        return float(outputs.detach().double().sum())
    parts = outputs.values() if hasattr(outputs, "values") else outputs
    return sum(map(_fingerprint, parts)) if isinstance(outputs, dict | list | tuple) else 0.0


def _stalest(in_model: Tensors, masters: Tensors) -> tuple[float, str]:
    """How far this rank's model is from rank 0's master weights, in roundings of the worst element."""
    worst = (0.0, "")
    for name, weight in in_model.items():
        info, master = torch.finfo(weight.dtype), masters[name]
        roundings = (weight.float() - master).abs() / (info.eps * (master.abs() + info.smallest_normal))
        worst = max(worst, (float(roundings.nan_to_num(0).max()), name))
    return worst
