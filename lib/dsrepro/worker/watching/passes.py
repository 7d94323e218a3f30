"""Follows a script's passes. A forward pass is an outermost call of a module, with all inside it."""

from __future__ import annotations

import hashlib
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract import recording
from dsrepro.contract.recording import OUTPUT_SUMS
from dsrepro.worker.measures import first_float, is_plain, tensors_in, type_name
from dsrepro.worker.probes.peaks import Peaks
from dsrepro.worker.probes.timer import DeviceTime
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.transfers import Later, Reading, apart, to_device
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.trainee import unwrapped

# MERGED: (was batches.py) Hashes of a batch, and signed sums of what modules make of it. Neither depends on
# MERGED: padding or on order.


MOST_READ = 4096
"""Elements of a sample, and positions of a sequence."""
FEATURES_READ = 512
LONGEST_SHIFT = 2
# Fewer labels could equal some tokens by chance.
FEWEST_LABELS = 8


class HashedBatch:
    def __init__(self, inputs: Any) -> None:
        tensors = [
            each for each in tensors_in(inputs) if is_plain(each) and each.ndim and not each.is_complex()
        ]
        named = _by_name(inputs)
        first, mask = named.get("input_ids", next(iter(tensors), None)), named.get("attention_mask")
        # What needs a gradient is another module's output, and no sample.
        self.is_data = first is not None and not first.grad_fn
        self.size, self.type = (len(first), type_name(first)) if first is not None else (0, "")
        has_mask = first is not None and mask is not None and mask.ndim == 2 and mask.shape == first.shape[:2]
        self._mask = mask.detach() != 0 if has_mask and mask is not None else None
        self.labels: Reading | None = None
        """This has a sum for each sample, if the model is given its labels."""
        self.has_label_count = _has_label_count()
        self.ignores_label_count = self.has_label_count and "num_items_in_batch" not in inputs[1]
        self._tokens: Reading | None = None
        if first is not None and first.ndim == 2 and first.dtype == torch.int64:
            self._tokens = Reading([first])
        if first is not None and self.is_data:
            labels = named.get("labels")
            if labels is not None and labels.shape[:1] == first.shape[:1] and not labels.is_floating_point():
                counted = labels.masked_fill(labels < 0, -1)  # An ignored label adds nothing to its sum.
                is_aligned = self._mask is not None and labels.shape == self._mask.shape
                aligned = self._mask.to(labels.device) if is_aligned and self._mask is not None else None
                self.labels = Reading([_sums_of_rows(counted, aligned)])
            self._samples = Reading([_sums_of_rows(first, self._mask if first.ndim == 2 else None)])
            self._inputs = Reading([_sums_of_rows(each, None) for each in tensors or [first]])

    def samples(self) -> list[str]:
        return [digest(each) for each in self._samples.values()] if self.is_data else []

    def hash_with(self, labels: np.ndarray) -> int:
        """This ties each sample to its own labels."""
        pairs = zip(self._samples.values().tolist(), labels.tolist(), strict=True)
        return sum(zlib.crc32(repr(pair).encode()) for pair in pairs)

    def shifts_of(self, labels: np.ndarray) -> set[int] | None:
        """`labels` are a cross-entropy's, row after row. It is None if they do not fit the tokens."""
        if not self._tokens or not self.size or len(labels) % self.size:
            return None
        tokens = self._tokens.values().reshape(self.size, -1)
        scored = labels.reshape(self.size, -1)
        rows, places = np.nonzero(scored >= 0)
        length = tokens.shape[1]
        if not 0 <= length - scored.shape[1] <= LONGEST_SHIFT:
            return None
        # The last labels may be of tokens that the model was not given.
        is_inside = places + LONGEST_SHIFT < length
        rows = rows[is_inside]
        places = places[is_inside]
        if len(rows) < FEWEST_LABELS:
            return None
        return {
            shift
            for shift in range(LONGEST_SHIFT + 1)
            if np.array_equal(scored[rows, places], tokens[rows, places + shift])
        }

    def inputs(self) -> list[str]:
        return [digest(self._inputs.values())] if self.is_data else []

    def sums_of(self, output: Tensor) -> tuple[Tensor, bool]:
        """Signed sums, the squared norm and the count of elements, and whether they add up over samples."""
        values, mask = torch.atleast_2d(output.detach()), self._mask
        by_sample = output.ndim > 1 and len(output) == self.size
        if mask is not None and by_sample and output.ndim > 2 and output.shape[1] == mask.shape[1]:
            mask = mask.to(values.device)
            signs = _signs(values.device)[_positions(mask)] * mask
            rows = values.flatten(2)[..., :FEATURES_READ].float().where(mask[..., None], 0) * signs[..., None]
        else:
            by_sample &= mask is None
            rows = values.flatten(1)
            rows = rows[:, :: max(1, rows.shape[1] // MOST_READ) | 1][:, :MOST_READ].float()
        features = rows.flatten(0, -2).sum(0) * _signs(values.device)[: rows.shape[-1]]
        padded = torch.nn.functional.pad(features, (0, -len(features) % OUTPUT_SUMS))
        sums = padded.view(-1, OUTPUT_SUMS).sum(0)
        return torch.cat([sums, rows.square().sum()[None], sums.new_full([1], rows.numel())]), by_sample


def digest(values: np.ndarray) -> str:
    return hashlib.blake2b(values.tobytes(), digest_size=6).hexdigest()


def _has_label_count() -> bool:
    """Whether Trainer has counted the step's labels, and so leaves it to the loss to divide by them."""
    steps = (frame for frame in frames_from(sys._getframe()) if frame.f_code.co_name == "training_step")
    return any(frame.f_locals.get("num_items_in_batch") is not None for frame in steps)


def _by_name(value: Any) -> dict[str, Tensor]:
    """Lightning hands the whole batch over as one argument."""
    if isinstance(value, Mapping):
        return {key: each for key, each in value.items() if isinstance(each, Tensor) and is_plain(each)}
    if isinstance(value, tuple):
        return {key: each for part in value for key, each in _by_name(part).items()}
    return {}


def _sums_of_rows(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """In integers, which no device rounds. Floats count as bf16, so that a run in it has the same samples."""
    rows = tensor.detach().reshape(len(tensor), -1)
    if mask is None:
        rows = rows[:, :: max(1, rows.shape[1] // MOST_READ) | 1][:, :MOST_READ]
    if rows.is_floating_point():
        rows = rows.bfloat16().contiguous().view(torch.int16)
    factors = _factors(rows.device)
    weights = factors[: rows.shape[1]] if mask is None else factors[_positions(mask)] * mask
    return ((rows.long() + 1) * weights).sum(1)


def _positions(mask: Tensor) -> Tensor:
    return mask.cumsum(1) % MOST_READ


@cache
def _factors(device: torch.device) -> Tensor:
    return to_device(np.random.RandomState(1).randint(1 << 31, size=MOST_READ, dtype=np.int64), device)


@cache
def _signs(device: torch.device) -> Tensor:
    return (_factors(device) % 2 * 2 - 1).float()


# MERGED: (was passes.py) Follows a script's passes. A forward pass is an outermost call of a module, with
# MERGED: all inside it.


# Evaluation that keeps its gradients on makes passes that no backward pass takes away.
MOST_WAITING = 256
_GATE = "TopKGate"


@dataclass(eq=False)
class ForwardPass:
    module: weakref.ref[nn.Module]
    has_weights: bool
    through_engine: bool
    batch: HashedBatch | None
    began: DeviceTime
    ended: DeviceTime | None = None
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
class BackwardPass:
    gradient: MicroGradient
    scaling: Scaling
    began: DeviceTime
    loss: Reading | None = None
    divisor: Reading | None = None
    scores: Reading | None = None
    labels: Reading | None = None
    """These are kept if there is one for each row."""
    passes: list[ForwardPass] = field(default_factory=list)
    """These are the forward passes that it went back through."""


class PassFollower:
    def __init__(self) -> None:
        self.peaks = Peaks()
        self.waiting: deque[ForwardPass] = deque(maxlen=MOST_WAITING)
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
        self._open: ForwardPass | None = None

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

    def leave(self, module: nn.Module, outputs: Any) -> ForwardPass | None:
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
        own.ended = DeviceTime(own.began.device)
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
            batch = HashedBatch(inputs) if self.reads_batches and has_weights else None
            if batch and "float" in batch.type and not set(self._run_aside) <= set(module.modules()):
                batch.type = "derived"
            began = DeviceTime(self.device or first.device)
            self._open = ForwardPass(weakref.ref(module), has_weights, self.is_in_engine, batch, began)
            self._open.is_in_evaluation_mode = not unwrapped(module).training
            self._open.bypasses_ddp = module in self.wrapped_in_ddp
            if batch:
                self._open.outputs, self._open.random_state = (
                    [] if self.reads_outputs else None,
                    _random_state(),
                )
        return True


def passes_of(backwards: list[BackwardPass]) -> list[ForwardPass]:
    return list(dict.fromkeys(own for each in backwards for own in each.passes))


def describe_passes(
    backwards: list[BackwardPass],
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


def _label_shifts(backward: BackwardPass) -> set[int] | None:
    batches = [own.batch for own in backward.passes if own.batch and own.batch.is_data]
    if len(batches) != 1 or not backward.labels:
        return None
    return batches[0].shifts_of(backward.labels.values())


def _labels(backwards: list[BackwardPass], batches: list[HashedBatch]) -> dict[str, int]:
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


def _outputs(passes: list[ForwardPass], names: Mapping[int, str]) -> dict[str, recording.Output]:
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
