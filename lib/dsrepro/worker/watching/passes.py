"""Follows a script's passes. A forward pass is an outermost call of a module, with all inside it."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract import recording
from dsrepro.worker.measures import first_float, tensors_in, type_name
from dsrepro.worker.probes.peaks import Peaks
from dsrepro.worker.probes.timer import Moment
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.transfers import Later, Reading, apart
from dsrepro.worker.watching.batches import Batch, digest
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.trainee import unwrapped

# Evaluation that keeps its gradients on makes passes that no backward pass takes away.
MOST_WAITING = 256
_GATE = "TopKGate"


@dataclass(eq=False)
class Pass:
    module: weakref.ref[nn.Module]
    has_weights: bool
    through_engine: bool
    batch: Batch | None
    began: Moment
    ended: Moment | None = None
    is_in_evaluation_mode: bool = False
    bypasses_ddp: bool = False
    outputs: list[tuple[nn.Module, str, Tensor, bool]] | None = None
    sums: Later[list[np.ndarray]] = list
    """These are the sums among its `outputs`, once it has ended."""
    random_state: str | None = None
    """This is as it began, if the pass drew from it."""
    tokens: int = 0
    """So many went into the latest MoE gate."""
    routing: list[tuple[nn.Module, Reading, int]] = field(default_factory=list)


@dataclass(eq=False)
class Backward:
    gradient: MicroGradient
    scaling: Scaling
    began: Moment
    loss: Reading | None = None
    divisor: Reading | None = None
    scores: Reading | None = None
    labels: Reading | None = None
    """These are kept if there is one for each row."""
    passes: list[Pass] = field(default_factory=list)
    """These are the forward passes that it went back through."""


class Passes:
    def __init__(self) -> None:
        self.peaks = Peaks()
        self.waiting: deque[Pass] = deque(maxlen=MOST_WAITING)
        self.reads_batches = self.reads_outputs = True
        self.is_in_engine = False
        self.wrapped_in_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.scaled: tuple[Any, Any, Callable[[], float | Tensor]] | None = None
        """The latest loss that a scaler was given, what it gave back, and a way to ask for its scale."""
        self.device: torch.device | None = None
        """That of the training. Until it is known, a pass is timed on the device of its first weight."""
        self.next_outline: frozenset[int] | None = None
        """It takes effect with the next pass, since a script may step its optimizer inside a module."""
        self.outline: frozenset[int] | None = None
        """If this is set, only these modules are looked at while another one calls them."""
        self.depth = 0
        """So many of the calls that are looked at are under way."""
        self._thread = 0
        self._run_aside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Modules that ran with no gradient, as a frozen encoder does."""
        self._open: Pass | None = None

    def enter(self, module: nn.Module, inputs: Any) -> bool:
        if self.depth:
            is_passed_over = self.outline is not None and id(module) not in self.outline
            if is_passed_over or threading.get_ident() != self._thread:
                return False
        elif not torch.is_grad_enabled() or not self._begin(module, inputs):
            if (
                self.reads_batches
                and not self.peaks.is_recomputing
                and next(module.parameters(), None) is not None
            ):
                self._run_aside.add(module)
            return False
        self.depth += 1
        if self.outline is not None:
            if self.depth == 1:
                self.peaks.glance(None, inputs)
            return True
        self.peaks.enter(module, inputs)
        if self._open and type(module).__name__ == _GATE:
            self._open.tokens = len(next(tensors_in(inputs)))
        return True

    def leave(self, module: nn.Module, outputs: Any) -> Pass | None:
        """Gives the pass, if this call ends it."""
        self.depth -= 1
        if self.outline is None:
            self.peaks.leave(outputs)
        else:
            self.peaks.glance(module, outputs)
            if self.depth:
                return None
            self.peaks.read_glances()
        if (own := self._open) is None:
            return None
        if own.batch and own.outputs is not None:
            output = first_float(outputs)
            if type(module).__name__ == _GATE:
                # Releases lay the routes out differently, but each has one weight for a token at an expert.
                weights = [each for each in tensors_in(outputs) if each.is_floating_point() and each.ndim]
                own.routing += [
                    (module, Reading.of(each.count_nonzero()), own.tokens) for each in weights[:1]
                ]
            elif output is not None and output.ndim:  # A loss is judged by itself.
                own.outputs.append((module, type_name(output), *own.batch.sums_of(output)))
        if self.depth:
            return None
        self._open = None
        own.ended = Moment(own.began.device)
        if own.outputs:
            own.sums = apart([sums for _, _, sums, _ in own.outputs])
        if own.random_state and own.random_state == _random_state():
            own.random_state = None
        self.waiting.append(own)
        return own

    def end_backward(self) -> None:
        self.peaks.is_recomputing = False
        self.peaks.settle()
        self.waiting.clear()

    def script_scale(self) -> float | Tensor:
        return self.scaled[2]() if self.scaled else 1.0

    def unscaled(self, loss: Tensor, scale: float | Tensor) -> Tensor:
        """A scaled loss may overflow where the loss itself does not."""
        scaled, self.scaled = self.scaled, None
        return scaled[0] if scaled and scaled[1] is loss else loss.detach().float() / scale

    def _begin(self, module: nn.Module, inputs: Any) -> bool:
        """A transform in a data loader is a module too, but has no weights and gets no gradient."""
        weight = next((each for each in module.parameters() if each.requires_grad), None)
        has_weights = weight is not None
        first = (
            weight if has_weights else next((each for each in tensors_in(inputs) if each.requires_grad), None)
        )
        if first is None:
            return False
        self._thread = threading.get_ident()
        self.outline = self.next_outline
        if not self.peaks.is_recomputing:
            batch = Batch(inputs) if self.reads_batches and has_weights else None
            if batch and "float" in batch.type and not set(self._run_aside) <= set(module.modules()):
                batch.type = "derived"
            began = Moment(self.device or first.device)
            self._open = Pass(weakref.ref(module), has_weights, self.is_in_engine, batch, began)
            self._open.is_in_evaluation_mode = not unwrapped(module).training
            self._open.bypasses_ddp = module in self.wrapped_in_ddp
            if batch:
                self._open.outputs, self._open.random_state = (
                    [] if self.reads_outputs else None,
                    _random_state(),
                )
        return True


def passes_of(backwards: list[Backward]) -> list[Pass]:
    return list(dict.fromkeys(own for each in backwards for own in each.passes))


def describe_passes(
    backwards: list[Backward],
    names: Mapping[int, str],
    losses: list[float],
    cross_entropy: float | None,
    clipping: float,
    schedule_positions: tuple[int | None, int | None],
) -> recording.Passes:
    """`names` go by each module's identity."""
    passes = passes_of(backwards)
    batches = [own.batch for own in passes if own.batch and own.batch.is_data]
    evenness = {each.scaling.evenness() for each in backwards}
    worst_first: tuple[recording.Evenness, ...] = ("uneven", "nested", "doubtful", "even")
    routing: dict[str, tuple[float, float]] = {}
    for gate, places, tokens in (each for own in passes for each in own.routing if id(each[0]) in names):
        earlier = routing.get(names[id(gate)], (0, 0))
        routing[names[id(gate)]] = earlier[0] + places.number(), earlier[1] + tokens
    described: recording.Passes = {
        "losses": losses,
        "inputs": [each for batch in batches for each in batch.inputs()],
        # Two runs with the same samples share the least hashes, however they deal the samples out.
        "samples": sorted(each for batch in batches for each in batch.samples())[: recording.MOST_SAMPLES],
        "labels": _labels(backwards, batches),
        "has_label_count": any(each.has_label_count for each in batches),
        "ignores_label_count": any(each.ignores_label_count for each in batches),
        "batch": sum(batch.size for batch in batches),
        "input_type": batches[0].type if batches else "",
        "outputs": _outputs(passes, names),
        "routing": routing,
        "random_state": next((own.random_state for own in passes if own.random_state), None),
        "divisors": [each.divisor.number() for each in backwards if each.divisor and each.scaling.share != 1],
        "cross_entropy": cross_entropy,
        "scaling": next(each for each in worst_first if each in evenness),
        "clipping": clipping,
        "schedule_positions": schedule_positions,
    }
    if all(each.scaling.has_void_term() for each in backwards):
        described["has_void_term"] = True
    shifts = [each for each in map(_label_shifts, backwards) if each is not None]
    if shifts:
        described["label_shifts"] = sorted(set.intersection(*shifts))
    return described


def _label_shifts(backward: Backward) -> set[int] | None:
    batches = [own.batch for own in backward.passes if own.batch and own.batch.is_data]
    if len(batches) != 1 or not backward.labels:
        return None
    return batches[0].shifts_of(backward.labels.values())


def _labels(backwards: list[Backward], batches: list[Batch]) -> dict[str, int]:
    """Each hash is a sum over the samples, so ranks can add theirs up."""
    if batches and all(batch.labels is not None for batch in batches):
        return {"given": sum(batch.hash_with(batch.labels.values()) for batch in batches if batch.labels)}
    scored = [(each.passes[0].batch, each.labels) for each in backwards if len(each.passes) == 1]
    hashes = [
        batch.hash_with(labels.values().astype(np.int64) + 1)
        for batch, labels in scored
        if batch and batch.is_data and labels and len(labels.values()) == batch.size
    ]
    return {"scored": sum(hashes)} if hashes and len(hashes) == len(backwards) else {}


def _outputs(passes: list[Pass], names: Mapping[int, str]) -> dict[str, recording.Output]:
    made = [each for own in passes for each in zip(own.outputs or [], own.sums(), strict=True)]
    outputs: dict[str, recording.Output] = {}
    for (module, dtype, _, by_sample), sums in made:
        name = names.get(id(module))
        if name is None:
            continue
        if name in outputs:
            sums = sums + recording.unpack(outputs[name]["sums"])
            by_sample = by_sample and outputs[name]["by_sample"]
        outputs[name] = {"sums": recording.pack(sums), "dtype": dtype, "by_sample": by_sample}
    return outputs


def _random_state() -> str:
    """CUDA's is a seed and a counter, which the host keeps."""
    state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else torch.get_rng_state()
    return digest(state.numpy())
