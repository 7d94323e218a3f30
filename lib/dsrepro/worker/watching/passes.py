"""What went into each of a script's forward passes, and what came out.

A forward pass is an outermost call of a module with gradients on, with all calls inside it. The watcher shows
each call to the `PassFollower`, which makes a `ForwardPass` of it and lets `Peaks` look for NaN. A pass
belongs to a step only once a `BackwardPass` goes back through it, so evaluation does not count. When the step
has ended, `describe_passes` turns both kinds into the `passes` of its line.

No sample is written. `HashedBatch` reduces a batch to hashes, and each module's output to a few signed sums.
Neither depends on padding or on the samples' order, so two runs can be compared however they deal them out.
"""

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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract import recording
from dsrepro.contract.recording import OUTPUT_SUMS
from dsrepro.worker.measures import dtype_name, first_float, is_plain, tensors_in
from dsrepro.worker.probes.peaks import Peaks
from dsrepro.worker.probes.timer import DeviceTime
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.recorder.terms import MicroGradient
from dsrepro.worker.transfers import Later, Reading, read_each, to_device
from dsrepro.worker.watching.scaling import Scaling
from dsrepro.worker.watching.training import unwrapped

# Evaluation that keeps its gradients on makes passes that no backward pass takes away.
_MOST_WAITING = 256
_MOE_GATE = "TopKGate"
_WORST_FIRST: tuple[recording.Evenness, ...] = ("uneven", "nested", "doubtful", "even")

# At most so many elements of a sample are read. The factors for a sequence's positions repeat after as many.
_MOST_READ = 4096
_FEATURES_READ = 512
# Labels are looked for up to so many tokens ahead. A model that predicts the next token has a shift of 1.
_LONGEST_SHIFT = 2
# Fewer labels could equal some tokens by chance.
_FEWEST_LABELS = 8


class _OutputSums(NamedTuple):
    """What one call of a module gave, as `HashedBatch.sums_of` reduces it."""

    module: nn.Module
    dtype: str
    sums: Tensor
    by_sample: bool


class _GateLoad(NamedTuple):
    """One call of an MoE gate."""

    gate: nn.Module
    places: Reading
    """How many places the experts gave to tokens."""
    tokens: int


class ScaledLoss(NamedTuple):
    """The latest call of `GradScaler.scale` or `engine.scale`."""

    unscaled: Any
    scaled: Any
    read_scale: Callable[[], float | Tensor]


@dataclass(eq=False)
class ForwardPass:
    """One outermost call of a module. It may be the model, or a module without weights, such as a loss."""

    module: weakref.ref[nn.Module]
    has_weights: bool
    through_engine: bool
    batch: HashedBatch | None
    began: DeviceTime
    ended: DeviceTime | None = None
    is_in_evaluation_mode: bool = False
    bypasses_ddp: bool = False
    outputs: list[_OutputSums] | None = None
    """It is None in a pass whose outputs are not read, which is any after the first step."""
    output_values: Later[list[np.ndarray]] = list
    """Once the pass has ended, this gives the sums of each of its `outputs` on the host."""
    random_state: str | None = None
    """A hash of the generator's state as the pass began. It is kept only if the pass drew from it."""
    tokens_at_gate: int = 0
    routing: list[_GateLoad] = field(default_factory=list)


@dataclass(eq=False)
class BackwardPass:
    """One micro-batch of a step. The readings come from the `read_` functions of `scaling.py`."""

    gradient: MicroGradient
    scaling: Scaling
    began: DeviceTime
    loss: Reading | None = None
    divisor: Reading | None = None
    scores: Reading | None = None
    labels: Reading | None = None
    passes: list[ForwardPass] = field(default_factory=list)
    """The forward passes that it went back through."""


class PassFollower:
    """Groups the calls of modules into forward passes. A follower sets how much of them is read."""

    def __init__(self) -> None:
        self.peaks = Peaks()
        self.waiting: deque[ForwardPass] = deque(maxlen=_MOST_WAITING)
        """The passes that have ended since the last backward pass."""
        self.reads_batches = True
        self.reads_outputs = True
        self.is_in_engine = False
        self.wrapped_in_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.scaled_loss: ScaledLoss | None = None
        self.device: torch.device | None = None
        """The training's device. Until it is known, a pass is timed on the device of its first weight."""
        self.outline: frozenset[int] | None = None
        """If set, only the modules with these `id`s are looked at within a pass, and in a cheaper way."""
        self.next_outline: frozenset[int] | None = None
        """It takes effect with the next pass, since a script may step its optimizer inside a module."""
        self.depth = 0
        """How many of the calls that are looked at are under way."""
        self._thread = 0
        self._ran_without_gradient: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """The modules with weights that ran outside any pass, as a frozen encoder does."""
        self._open: ForwardPass | None = None

    def enter(self, module: nn.Module, inputs: Any) -> bool:
        """Returns whether this call is looked at, so that `leave` is due. `inputs` are (args, kwargs)."""
        if self.depth:
            is_passed_over = self.outline is not None and id(module) not in self.outline
            if is_passed_over or threading.get_ident() != self._thread:
                return False
        elif not (torch.is_grad_enabled() and self._begin_pass(module, inputs)):
            self._note_call_without_gradient(module)
            return False

        self.depth += 1
        if self.outline is not None:
            if self.depth == 1:
                self.peaks.glance(None, inputs)
            return True
        self.peaks.enter(module, inputs)
        if self._open and type(module).__name__ == _MOE_GATE:
            self._open.tokens_at_gate = len(next(tensors_in(inputs)))
        return True

    def _begin_pass(self, module: nn.Module, inputs: Any) -> bool:
        """Returns False for a call that no gradient can reach, such as a transform in a data loader."""
        trainable: Tensor | None
        trainable = next((weight for weight in module.parameters() if weight.requires_grad), None)
        has_weights = trainable is not None
        if trainable is None:
            trainable = next((tensor for tensor in tensors_in(inputs) if tensor.requires_grad), None)
        if trainable is None:
            return False
        self._thread = threading.get_ident()
        self.outline = self.next_outline
        if self.peaks.is_recomputing:
            return True  # Activation checkpointing repeats a part of a pass that has been seen already.

        batch = HashedBatch(inputs) if self.reads_batches and has_weights else None
        if batch and "float" in batch.type and not set(self._ran_without_gradient) <= set(module.modules()):
            # Another model may have made these floats, and two runs may then differ in them by rounding.
            batch.type = "derived"
        began = DeviceTime(self.device or trainable.device)
        self._open = ForwardPass(weakref.ref(module), has_weights, self.is_in_engine, batch, began)
        self._open.is_in_evaluation_mode = not unwrapped(module).training
        # Had the script called DDP's wrapper, that would be the outermost module.
        self._open.bypasses_ddp = module in self.wrapped_in_ddp
        if batch:
            self._open.outputs = [] if self.reads_outputs else None
            self._open.random_state = _random_state()
        return True

    def _note_call_without_gradient(self, module: nn.Module) -> None:
        if (
            self.reads_batches
            and not self.peaks.is_recomputing
            and next(module.parameters(), None) is not None
        ):
            self._ran_without_gradient.add(module)

    def leave(self, module: nn.Module, outputs: Any) -> ForwardPass | None:
        """Returns the pass, if this call ends it."""
        self.depth -= 1
        if self.outline is None:
            self.peaks.leave(outputs)
        else:
            self.peaks.glance(module, outputs)
            if self.depth:
                return None
            self.peaks.read_glances()

        forward = self._open
        if forward is None:
            return None
        if forward.batch and forward.outputs is not None:
            _read_output(forward, module, outputs)
        if self.depth:
            return None

        self._open = None
        forward.ended = DeviceTime(forward.began.device)
        if forward.outputs:
            forward.output_values = read_each([output.sums for output in forward.outputs])
        if forward.random_state and forward.random_state == _random_state():
            forward.random_state = None
        self.waiting.append(forward)
        return forward

    def end_backward(self) -> None:
        self.peaks.is_recomputing = False
        self.peaks.settle()
        self.waiting.clear()

    def script_scale(self) -> float | Tensor:
        """The scale of the script's own GradScaler, if that has scaled the loss."""
        return self.scaled_loss.read_scale() if self.scaled_loss else 1.0

    def unscaled(self, loss: Tensor, scale: float | Tensor) -> Tensor:
        """The loss before it was scaled. Dividing comes second, as the scaled one may have overflowed."""
        latest = self.scaled_loss
        self.scaled_loss = None
        if latest and latest.scaled is loss:
            return latest.unscaled
        return loss.detach().float() / scale


def _read_output(forward: ForwardPass, module: nn.Module, outputs: Any) -> None:
    assert forward.batch and forward.outputs is not None
    output = first_float(outputs)
    if type(module).__name__ == _MOE_GATE:
        # Releases lay the routes out differently, but each has one weight for a token at an expert.
        routes = [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point() and tensor.ndim]
        if routes:
            places = Reading.of(routes[0].count_nonzero())
            forward.routing.append(_GateLoad(module, places, forward.tokens_at_gate))
    elif output is not None and output.ndim:  # A loss is judged by itself.
        sums, by_sample = forward.batch.sums_of(output)
        forward.outputs.append(_OutputSums(module, dtype_name(output), sums, by_sample))


def _random_state() -> str:
    """CUDA's state is a seed and a counter, which the host keeps. So this does not wait for the device."""
    state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else torch.get_rng_state()
    return _digest(state.numpy())


# Describing a step's passes, once it has ended.


def passes_of(backwards: list[BackwardPass]) -> list[ForwardPass]:
    """The forward passes that these went back through, each once."""
    return list(dict.fromkeys(forward for backward in backwards for forward in backward.passes))


def describe_passes(
    backwards: list[BackwardPass],
    module_names: Mapping[int, str],
    losses: list[float],
    cross_entropy: float | None,
    clipping: float,
    schedule_positions: tuple[int | None, int | None],
) -> recording.Passes:
    """`recording.Passes` explains each key. `module_names` go by each module's `id`."""
    passes = passes_of(backwards)
    batches = _data_batches(passes)
    evenness = {backward.scaling.evenness() for backward in backwards}
    samples = sorted(sample for batch in batches for sample in batch.sample_hashes())
    # A script's own division only matters where the engine divides too.
    divisors = [backward.divisor for backward in backwards if backward.scaling.share != 1]
    described: recording.Passes = {
        "losses": losses,
        "inputs": [batch.input_hash() for batch in batches],
        # Two runs with the same samples share the least hashes, however they deal the samples out.
        "samples": samples[: recording.MOST_SAMPLES],
        "labels": _label_hashes(backwards, batches),
        "has_label_count": any(batch.has_label_count for batch in batches),
        "ignores_label_count": any(batch.ignores_label_count for batch in batches),
        "batch": sum(batch.size for batch in batches),
        "input_type": batches[0].type if batches else "",
        "outputs": _outputs_by_module(passes, module_names),
        "routing": _routing_by_gate(passes, module_names),
        "random_state": next((forward.random_state for forward in passes if forward.random_state), None),
        "divisors": [divisor.number() for divisor in divisors if divisor],
        "cross_entropy": cross_entropy,
        "scaling": min(evenness, key=_WORST_FIRST.index),
        "clipping": clipping,
        "schedule_positions": schedule_positions,
    }
    if all(backward.scaling.has_void_term() for backward in backwards):
        described["has_void_term"] = True
    shifts_by_pass = [shifts for shifts in map(_label_shifts, backwards) if shifts is not None]
    if shifts_by_pass:
        described["label_shifts"] = sorted(set.intersection(*shifts_by_pass))
    return described


def _data_batches(passes: list[ForwardPass]) -> list[HashedBatch]:
    return [forward.batch for forward in passes if forward.batch and forward.batch.is_data]


def _label_shifts(backward: BackwardPass) -> set[int] | None:
    batches = _data_batches(backward.passes)
    if len(batches) != 1 or not backward.labels:
        return None
    return batches[0].shifts_of(backward.labels.values())


def _label_hashes(backwards: list[BackwardPass], batches: list[HashedBatch]) -> dict[str, int]:
    """A hash of each sample with its labels. It is a sum over the samples, so ranks can add theirs up."""
    if batches and all(batch.labels is not None for batch in batches):
        return {"given": sum(batch.hash_with(batch.labels.values()) for batch in batches if batch.labels)}

    # The model was not given its labels, so they are taken from the loss, if that has one for each sample.
    hashes = []
    for backward in backwards:
        batches_of_pass = _data_batches(backward.passes)
        if len(backward.passes) != 1 or not batches_of_pass or not backward.labels:
            return {}
        batch = batches_of_pass[0]
        labels = backward.labels.values()
        if len(labels) != batch.size:
            return {}
        hashes.append(batch.hash_with(labels.astype(np.int64) + 1))
    return {"scored": sum(hashes)} if hashes else {}


def _outputs_by_module(passes: list[ForwardPass], names: Mapping[int, str]) -> dict[str, recording.Output]:
    """The sums of all calls of one module are added up."""
    outputs: dict[str, recording.Output] = {}
    for forward in passes:
        for output, sums in zip(forward.outputs or [], forward.output_values(), strict=True):
            name = names.get(id(output.module))
            if name is None:
                continue
            by_sample = output.by_sample
            if name in outputs:
                sums = sums + recording.unpack(outputs[name]["sums"])
                by_sample = by_sample and outputs[name]["by_sample"]
            outputs[name] = {"sums": recording.pack(sums), "dtype": output.dtype, "by_sample": by_sample}
    return outputs


def _routing_by_gate(passes: list[ForwardPass], names: Mapping[int, str]) -> dict[str, tuple[float, float]]:
    routing: dict[str, tuple[float, float]] = {}
    for forward in passes:
        for load in forward.routing:
            name = names.get(id(load.gate))
            if name is not None:
                places, tokens = routing.get(name, (0, 0))
                routing[name] = (places + load.places.number(), tokens + load.tokens)
    return routing


# Hashing a batch.


class HashedBatch:
    """The inputs of one forward pass, reduced on their device to one integer for each sample.

    The samples are the rows of `input_ids`, or else of the first tensor. Only `sums_of` may be called before
    the step has ended, since the other methods wait for the device.
    """

    def __init__(self, inputs: Any) -> None:
        _, kwargs = inputs
        tensors = [tensor for tensor in tensors_in(inputs) if _can_be_hashed(tensor)]
        by_name = _tensors_by_name(inputs)
        samples = by_name.get("input_ids", next(iter(tensors), None))

        # A tensor that has a `grad_fn` is another module's output, and holds no samples.
        self.is_data = samples is not None and not samples.grad_fn
        self.size = 0
        self.type = ""
        self.labels: Reading | None = None
        """A sum for each sample, if the model is given its labels."""
        self.has_label_count = _trainer_has_label_count()
        self.ignores_label_count = self.has_label_count and "num_items_in_batch" not in kwargs
        self._mask: Tensor | None = None
        self._tokens: Reading | None = None
        if samples is None:
            return

        self.size = len(samples)
        self.type = dtype_name(samples)
        mask = by_name.get("attention_mask")
        if mask is not None and mask.ndim == 2 and mask.shape == samples.shape[:2]:
            self._mask = mask.detach() != 0
        if samples.ndim == 2 and samples.dtype == torch.int64:
            self._tokens = Reading([samples])
        if not self.is_data:
            return

        labels = by_name.get("labels")
        if labels is not None and labels.shape[:1] == samples.shape[:1] and not labels.is_floating_point():
            self.labels = self._read_labels(labels)
        self._samples = Reading([_hash_rows(samples, self._mask if samples.ndim == 2 else None)])
        self._inputs = Reading([_hash_rows(tensor, mask=None) for tensor in tensors or [samples]])

    def _read_labels(self, labels: Tensor) -> Reading:
        counted = labels.masked_fill(labels < 0, -1)  # An ignored label then adds nothing to its row's sum.
        mask = None
        if self._mask is not None and labels.shape == self._mask.shape:
            mask = self._mask.to(labels.device)
        return Reading([_hash_rows(counted, mask)])

    def sample_hashes(self) -> list[str]:
        """One hash for each sample of a batch that `is_data`."""
        return [_digest(sample) for sample in self._samples.values()]

    def input_hash(self) -> str:
        """One hash of all tensors in a batch that `is_data`."""
        return _digest(self._inputs.values())

    def hash_with(self, labels: np.ndarray) -> int:
        """A hash that ties each sample to its own labels, whatever the samples' order."""
        pairs = zip(self._samples.values().tolist(), labels.tolist(), strict=True)
        return sum(zlib.crc32(repr(pair).encode()) for pair in pairs)

    def shifts_of(self, labels: np.ndarray) -> set[int] | None:
        """The distances ahead at which the input has the very token that each position is scored on.

        `labels` are a cross-entropy's, row after row. It returns None if they do not fit the tokens.
        """
        if not self._tokens or not self.size or len(labels) % self.size:
            return None
        tokens = self._tokens.values().reshape(self.size, -1)
        scored = labels.reshape(self.size, -1)
        rows, positions = np.nonzero(scored >= 0)
        length = tokens.shape[1]
        if not 0 <= length - scored.shape[1] <= _LONGEST_SHIFT:
            return None
        # The last labels may be of tokens that the model was not given.
        is_inside = positions + _LONGEST_SHIFT < length
        rows = rows[is_inside]
        positions = positions[is_inside]
        if len(rows) < _FEWEST_LABELS:
            return None
        return {
            shift
            for shift in range(_LONGEST_SHIFT + 1)
            if np.array_equal(scored[rows, positions], tokens[rows, positions + shift])
        }

    def sums_of(self, output: Tensor) -> tuple[Tensor, bool]:
        """Reduces a module's output to a few signed sums, its squared norm and the count of elements read.

        The flag says whether these add up over the samples, and so stay the same however the batch is split.
        """
        values = torch.atleast_2d(output.detach())
        mask = self._mask
        by_sample = output.ndim > 1 and len(output) == self.size
        if mask is not None and by_sample and output.ndim > 2 and output.shape[1] == mask.shape[1]:
            # The output is [sample, position, features]. Padding is left out, and each position gets a sign.
            mask = mask.to(values.device)
            signs = _signs(values.device)[_positions(mask)] * mask
            rows = (
                values.flatten(2)[..., :_FEATURES_READ].float().where(mask[..., None], 0) * signs[..., None]
            )
        else:
            # If the batch is padded, the padding cannot be told apart in such an output.
            by_sample &= mask is None
            rows = _spread_columns(values.flatten(1)).float()
        features = rows.flatten(0, -2).sum(0) * _signs(values.device)[: rows.shape[-1]]
        padded = torch.nn.functional.pad(features, (0, -len(features) % OUTPUT_SUMS))
        sums = padded.view(-1, OUTPUT_SUMS).sum(0)
        return torch.cat([sums, rows.square().sum()[None], sums.new_full([1], rows.numel())]), by_sample


def _can_be_hashed(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.ndim > 0 and not tensor.is_complex()


def _tensors_by_name(value: Any) -> dict[str, Tensor]:
    """Dicts among the positional arguments count too, since Lightning hands the whole batch over as one."""
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if isinstance(item, Tensor) and is_plain(item)}
    by_name: dict[str, Tensor] = {}
    if isinstance(value, tuple):
        for part in value:
            by_name |= _tensors_by_name(part)
    return by_name


def _trainer_has_label_count() -> bool:
    """Whether Trainer has counted the step's labels, and so leaves it to the loss to divide by them."""
    # No local may hold the list. With this frame in it, that cycle would keep all callers' tensors alive.
    return any(
        frame.f_code.co_name == "training_step" and frame.f_locals.get("num_items_in_batch") is not None
        for frame in frames_from(sys._getframe())
    )


def _hash_rows(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """A sum for each row, of its elements times fixed random factors. Integers are rounded by no device."""
    rows = tensor.detach().reshape(len(tensor), -1)
    if mask is None:
        rows = _spread_columns(rows)
    if rows.is_floating_point():
        # Floats count as bf16, so that a run in that type has the same samples as one in fp32.
        rows = rows.bfloat16().contiguous().view(torch.int16)
    table = _random_factors(rows.device)
    factors = table[: rows.shape[1]] if mask is None else table[_positions(mask)] * mask
    return ((rows.long() + 1) * factors).sum(1)


def _spread_columns(rows: Tensor) -> Tensor:
    """A view of at most `_MOST_READ` columns, at an odd stride."""
    stride = max(1, rows.shape[1] // _MOST_READ) | 1
    return rows[:, ::stride][:, :_MOST_READ]


def _positions(mask: Tensor) -> Tensor:
    """Each token's place among those that are not padding, so that it is the same with any padding."""
    return mask.cumsum(1) % _MOST_READ


@cache
def _random_factors(device: torch.device) -> Tensor:
    """These come from a generator of our own, so that the script's draws stay as they are."""
    return to_device(np.random.RandomState(1).randint(1 << 31, size=_MOST_READ, dtype=np.int64), device)


@cache
def _signs(device: torch.device) -> Tensor:
    return (_random_factors(device) % 2 * 2 - 1).float()


def _digest(values: np.ndarray) -> str:
    return hashlib.blake2b(values.tobytes(), digest_size=6).hexdigest()
