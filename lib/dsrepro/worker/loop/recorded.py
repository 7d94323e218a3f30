"""How is a step of our own loop recorded, and what is left for the witness?

`RecordedLoop` takes the engine's step with three things hooked in, none of which changes a number:

    forward passes     `noting_forward_passes` notes each micro-batch's samples, outputs and loss
    backward passes    `_GradientTaps` hands the recorder each gradient as autograd makes it
    optimizer.step     the recorder reads the gradient that enters the optimizer

The recorder makes one line of the rank's recording from them. That line holds only sketches and picks, but
the witness needs whole weights. So for the first steps, the ranks also leave whole tensors in files named
KIND.STEP.RANK, which are deleted with the run's folder.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.grid import fine_resolution
from dsrepro.contract.job import Code
from dsrepro.contract.recording import Forward, Header, Loop, Step, lines_path
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engine import EngineSettings, StepOutcome
from dsrepro.worker.loop.rank_state import Batch
from dsrepro.worker.loop.training import Training
from dsrepro.worker.measures import (
    Tensors,
    dtype_name,
    fingerprint,
    flatten_real,
    non_finite_buffers,
    tensors_in,
)
from dsrepro.worker.models import local_part, named_parameters, shape_of
from dsrepro.worker.plain_optimizers import Group, is_for_muon
from dsrepro.worker.probes.peaks import Peaks
from dsrepro.worker.recorder.recorder import RankObjects, Recorder, tensor_on_this_rank
from dsrepro.worker.recorder.shards import segments_of
from dsrepro.worker.recorder.terms import MicroGradient

# These budgets are in steps times trained elements. The witness repeats a step's work twice, so it sees
# few steps of a large model.
WITNESSED_ELEMENTS = 1 << 26
_FEWEST_WITNESSED_STEPS = 2
# Where it must follow the optimizer or a hook from step to step, only the disk limits it.
_FOLLOWED_ELEMENTS = 1 << 30
# The judge works out these optimizers' updates by itself. For any other, the witness takes the step too.
_OPTIMIZERS_WITH_FORMULA = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)

# These are the kinds of tensor that are left for the witness.
WEIGHTS = "weights"  # The master weights before each witnessed step.
GRADIENT = "gradient"  # What entered an optimizer that has no formula.
UPDATED = "updated"  # The master weights after a step of Muon.
FROZEN = "frozen"  # The untrained weights of a model that was built under zero.Init.
BUFFERS = "buffers"  # Each rank's own, before its process's first step.


class TensorPiece(NamedTuple):
    """Consecutive elements of one tensor, which begin at `start` once it is flattened."""

    name: str
    start: int
    values: Tensor


class RecordedLoop:
    """Drives the recorder from our own loop. Call `start`, then `attach`, and then `step` for each step."""

    def __init__(self, training: Training, folder: Path) -> None:
        self._training = training
        self._folder = folder
        # No engine exists yet, so only zero.Init can have partitioned a parameter.
        self._built_under_zero_init = any(hasattr(p, "ds_id") for p in training.model.parameters())
        self._asked_groups: list[Group] = []
        self._peaks = Peaks()
        self._is_first_step = True

    def start(self, hooks: list[Code]) -> None:
        """Builds the engine. Only a hook can give it other groups than the witness would make itself."""
        training = self._training
        with ExitStack() as noting:
            if hooks and training.job.uses_deepspeed:
                self._asked_groups = noting.enter_context(_noting_groups_given_to_deepspeed(training.model))
            training.start(hooks)

    def attach(self, settings: EngineSettings) -> None:
        """Sets the recorder up and writes the header. Any checkpoint must have been loaded by now."""
        training = self._training
        _require_the_configs_precision(training)
        self._subject = self._describe_subject()
        self._loop = self._describe_loop(settings)
        self._header = self._describe_rank(settings)
        self._recorder = Recorder(self._subject, self._header, self._peaks)
        self._never_finite = non_finite_buffers(training.engine.own_model())
        # A resumed process goes on in the same file, which has its header already.
        if not lines_path(self._folder, training.rank).exists():
            self._write_line(self._header)

        is_followed = training.job.reference_hooks or not self._header["has_formula"]
        budget = _FOLLOWED_ELEMENTS if is_followed else WITNESSED_ELEMENTS
        trained_elements = sum(self._header["sizes"].values())
        self._steps_left_to_witness = max(_FEWEST_WITNESSED_STEPS, budget // trained_elements)

    def step(self, number: int, batches: list[list[Batch]]) -> StepOutcome:
        """Takes the engine's step, and writes its line of the recording."""
        training = self._training
        model = training.engine.own_model()
        is_witnessed = self._steps_left_to_witness > 0
        if is_witnessed:
            self._leave_state(number)
        loss_scale_before = training.engine.loss_scale
        self._recorder.begin_step(number, was_loaded=self._is_first_step and number > 1)
        self._recorder.note_groups()

        taps = _GradientTaps(training, self._recorder)
        with (
            taps.open(),
            self._peaks.open(),
            self._catching_optimizer_step(is_witnessed),
            noting_forward_passes(training) as forwards,
        ):
            outcome = training.engine.train_step(batches)

        if is_witnessed and self._loop["muon_matrices"]:
            self._leave_weights(UPDATED, number)
        self._recorder.read_outcome(outcome.skipped)
        row = self._recorder.end_step(
            losses=[forward["loss"] / len(forwards) for forward in forwards],
            grad_norm=None if outcome.grad_norm is None else float(outcome.grad_norm),
            lr=float(outcome.lr),
            loss_scales=(loss_scale_before, training.engine.loss_scale),
            skipped=outcome.skipped,
            has_lost_buffer=bool(non_finite_buffers(model) - self._never_finite),
        )
        row["loop"] = {"forwards": forwards, "passes": taps.passes, "in_training_mode": model.training}
        self._write_line(row)
        # An fp16 run may begin with many overflows, which must not use up the witness's steps.
        if not outcome.skipped:
            self._steps_left_to_witness -= 1
        self._is_first_step = False
        return outcome

    @contextmanager
    def _catching_optimizer_step(self, is_witnessed: bool) -> Iterator[None]:
        """Shows the recorder the gradient as it enters the optimizer.

        The method is replaced, because torch's own step hooks would miss the optimizers of old releases.
        """
        optimizer = self._subject.optimizer
        real_step = optimizer.step

        def catch(*args: Any, **kwargs: Any) -> Any:
            entered = self._recorder.catch(kwargs)
            if is_witnessed and not self._header["has_formula"]:
                # A generator makes only one fp32 copy at a time.
                pieces = (
                    TensorPiece(shard.name, shard.start, gradient.float() * factor)
                    for shard, gradient, factor in entered
                )
                self._leave(GRADIENT, self._recorder.step.number, pieces)
            return real_step(*args, **kwargs)

        vars(catch).update(getattr(real_step, "__dict__", {}))  # torch's schedulers mark the method.
        vars(optimizer)["step"] = catch
        try:
            yield
        finally:
            vars(optimizer)["step"] = real_step

    def _describe_subject(self) -> RankObjects:
        """Tells the recorder where this rank's tensors are."""
        training = self._training
        engine = training.engine
        held = set(engine.own_model().parameters())
        named = named_parameters(training.model)
        return RankObjects(
            weights=dict(engine.parameters),
            frozen={name: p for name, p in named.items() if p in held and name not in engine.shapes},
            buffers=lambda: held_buffers(training),
            optimizer=engine.optimizer,
            shards=engine.shards,
            module_names={id(module): name for name, module in engine.own_model().named_modules() if name},
        )

    def _describe_loop(self, settings: EngineSettings) -> Loop:
        training = self._training
        job = training.job
        workload = training.workload
        saved_names = training.model.state_dict().keys() if job.resume_at else ()
        # With any of these, the config alone does not say what the optimizer should do.
        has_own_parts = any(
            [workload.optimizer, workload.scheduler, workload.parameter_groups, job.arguments]
        )
        muon_matrices = []
        if job.recipe.optimizer == "Muon":
            muon_matrices = [
                name for name, shape in training.engine.shapes.items() if is_for_muon(name, shape)
            ]
        return {
            "recipe": asdict(job.recipe),
            "follows_recipe": not has_own_parts and not self._asked_groups,
            "asked_groups": self._asked_groups if self._asked_groups and not has_own_parts else None,
            "saved_buffers": [name for name in held_buffers(training) if name in saved_names],
            "muon_matrices": muon_matrices,
            "is_given_updates": bool(muon_matrices and settings.get("ZeRO stage")),
        }

    def _describe_rank(self, settings: EngineSettings) -> Header:
        training = self._training
        engine = training.engine
        return {
            "row": "header",
            "rank": training.rank,
            "ranks": training.job.processes,
            "data_rank": engine.ranks[0],
            "stage": engine.stage,
            "engine": training.job.engine,
            "device": training.device.type,
            "resolution": fine_resolution(len(engine.shapes), training.job.ranks),
            "sizes": {name: shape.numel() for name, shape in engine.shapes.items()},
            "types": {name: dtype_name(weight) for name, weight in engine.parameters.items()},
            "master_type": "float32",
            "segments": segments_of(engine.shards()),
            "partitioned": engine.partitioned,
            "born_partitioned": self._built_under_zero_init,
            "has_formula": self._judge_has_formula(),
            "settings": settings,
            "loop": self._loop,
            "script": None,
        }

    def _judge_has_formula(self) -> bool:
        optimizer = self._subject.optimizer
        if not self._training.workload.optimizer:
            # The name decides, since DeepSpeed may serve the config's Adam with a class of its own.
            names = [kind.__name__ for kind in _OPTIMIZERS_WITH_FORMULA]
            return self._training.job.recipe.optimizer in names
        groups = [optimizer.defaults, *optimizer.param_groups]
        is_variant = any(group.get("amsgrad") or group.get("maximize") for group in groups)
        return type(optimizer) in _OPTIMIZERS_WITH_FORMULA and not is_variant

    def _write_line(self, row: Header | Step) -> None:
        with lines_path(self._folder, self._training.rank).open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _leave_state(self, number: int) -> None:
        """Leaves what the witness needs in order to begin this step where the engine does."""
        self._leave_weights(WEIGHTS, number)
        if self._is_first_step:
            buffers = [TensorPiece(name, 0, buffer) for name, buffer in self._subject.buffers().items()]
            _append_pieces(self._folder, BUFFERS, number, self._training.rank, buffers)
        # zero.Init draws other weights than the witness will, so it cannot make the frozen ones itself.
        if number == 1 and self._built_under_zero_init:
            self._leave_frozen_weights(number)

    def _leave_weights(self, kind: str, number: int) -> None:
        shards = self._subject.shards()
        pieces = [TensorPiece(shard.name, shard.start, shard.within(shard.holder)) for shard in shards]
        self._leave(kind, number, pieces)

    def _leave_frozen_weights(self, number: int) -> None:
        pieces = []
        for name, weight in self._subject.frozen.items():
            partition = tensor_on_this_rank(weight)
            start = 0 if partition is weight else self._training.rank * partition.numel()
            # ZeRO-3 pads the partitions to equal sizes, and the padding is cut off here.
            remaining = max(0, shape_of(weight).numel() - start)
            pieces.append(TensorPiece(name, start, flatten_real(partition)[:remaining]))
        self._leave(FROZEN, number, pieces)

    def _leave(self, kind: str, number: int, pieces: Iterable[TensorPiece]) -> None:
        """Where every rank has a replica, rank 0's is enough."""
        if self._header["partitioned"] or self._training.rank == 0:
            _append_pieces(self._folder, kind, number, self._training.rank, pieces)


class _GradientTaps:
    """Hands each gradient of one step to the recorder, under the micro-batch that it belongs to.

    A hook on a parameter sees the gradient before it is accumulated, and so before an engine reduces it.
    """

    def __init__(self, training: Training, recorder: Recorder) -> None:
        self.passes = 0
        """How often the model has been called in this step."""
        self._training = training
        self._recorder = recorder
        self._hooks = ExitStack()
        self._tapped: dict[int, Tensor] = {}
        """By `id`. Holding the tensor keeps another from taking its `id`."""
        self._gradients: dict[tuple[int, int], MicroGradient] = {}
        """By rank and micro-batch."""
        self._batch_in_backward: Batch | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        model = self._training.engine.own_model()
        weights = self._training.engine.parameters
        # FSDP puts another parameter in a sharded one's place while its module runs, and that one gets the
        # gradient. So it can be tapped only then.
        sharded_names = {
            id(weight): name for name, weight in weights.items() if local_part(weight) is not weight
        }
        with self._hooks:
            for module in model.modules():
                for attribute, weight in module.named_parameters(recurse=False):
                    if id(weight) in sharded_names:
                        hook = partial(self._tap_gathered, sharded_names[id(weight)], attribute)
                        self._hooks.enter_context(module.register_forward_pre_hook(hook))
            for name, weight in weights.items():
                if id(weight) not in sharded_names:
                    self._tap(name, weight)
            if not isinstance(model, torch.jit.ScriptModule):  # A scripted module takes no hooks.
                self._hooks.enter_context(model.register_forward_hook(self._on_outputs))
            yield
        self._finish_gradients()
        self._recorder.step.gradients = list(self._gradients.values())

    def _tap(self, name: str, weight: Tensor) -> None:
        if id(weight) not in self._tapped and weight.requires_grad:
            self._tapped[id(weight)] = weight
            self._hooks.enter_context(weight.register_hook(partial(self._on_gradient, name)))

    def _tap_gathered(self, name: str, attribute: str, module: nn.Module, inputs: Any) -> None:
        self._tap(name, getattr(module, attribute))

    def _on_outputs(self, model: nn.Module, inputs: Any, outputs: Any) -> None:
        """Marks the outputs with their micro-batch.

        A pipeline runs several forward passes before the first backward one, so a gradient need not belong
        to the latest.
        """
        self.passes += 1
        self._batch_in_backward = None
        for output in tensors_in(outputs):
            if output.grad_fn:
                output.register_hook(partial(self._on_backward, self._training.batch))

    def _on_backward(self, batch: Batch, gradient: Tensor) -> None:
        self._batch_in_backward = batch

    def _on_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        batch = self._batch_in_backward or self._training.batch
        key = (batch.rank, batch.micro)
        if key not in self._gradients:
            self._finish_gradients()  # Otherwise each micro-batch would keep its copies until the end.
            self._gradients[key] = MicroGradient(self._recorder.grid, batch.rank, batch.micro)
        self._gradients[key].add(name, gradient)

    def _finish_gradients(self) -> None:
        for gradient in self._gradients.values():
            gradient.finish()


@contextmanager
def noting_forward_passes(training: Training) -> Iterator[list[Forward]]:
    """Gives a list that holds, afterwards, each micro-batch whose loss this process took."""
    forwards: list[Forward] = []

    def note_forward(outputs: Any) -> None:
        batch = training.batch
        forwards.append(
            {
                "rank": batch.rank,
                "micro": batch.micro,
                "samples": batch.samples,
                "inputs": fingerprint([batch.inputs, batch.targets]),
                "outputs": fingerprint(outputs),
                "loss": 0.0,  # It is filled in below, from those that `Training` keeps.
            }
        )

    earlier_on_outputs = training.on_outputs
    training.on_outputs = note_forward
    yield forwards
    training.on_outputs = earlier_on_outputs
    losses_by_rank = {rank: iter(losses) for rank, losses in training.losses.items()}
    for forward in forwards:
        forward["loss"] = float(next(losses_by_rank[forward["rank"]]))


def held_buffers(training: Training) -> Tensors:
    """Gives the buffers of the part of the model that this rank runs, by their names in the whole model."""
    held = set(training.engine.own_model().buffers())
    return {name: buffer for name, buffer in training.model.named_buffers() if buffer in held}


@contextmanager
def _noting_groups_given_to_deepspeed(model: nn.Module) -> Iterator[list[Group]]:
    """Copies the parameter groups that an engine is built with, before DeepSpeed can change them.

    Each copy has "names" in place of "params", so that the witness can make the same groups.
    """
    from deepspeed.runtime.engine import DeepSpeedEngine

    groups: list[Group] = []
    real_init = DeepSpeedEngine.__init__

    def noting_init(engine: Any, *args: Any, **kwargs: Any) -> None:
        name_by_id = {id(parameter): name for name, parameter in named_parameters(model).items()}
        model_parameters = kwargs.get("model_parameters")
        if not isinstance(model_parameters, list | tuple):
            model_parameters = []
        for group in model_parameters:
            if isinstance(group, dict):
                group["params"] = list(group["params"])  # It may be an iterator. torch lists it too.
                settings = {key: value for key, value in group.items() if key != "params"}
                names = [name_by_id[id(p)] for p in group["params"] if p.requires_grad]
                groups.append(settings | {"names": names})
        real_init(engine, *args, **kwargs)

    DeepSpeedEngine.__init__ = noting_init
    try:
        yield groups
    finally:
        DeepSpeedEngine.__init__ = real_init


@contextmanager
def explaining_precision_errors(training: Training) -> Iterator[None]:
    """Turns a crash into `CannotJudge` if the model's weights are not in the config's precision.

    The reference casts such a model and so trains it, which would put the crash on DeepSpeed.
    """
    try:
        yield
    except RuntimeError:
        _require_the_configs_precision(training)
        raise


def _require_the_configs_precision(training: Training) -> None:
    """Without bf16 or fp16 in the config, DeepSpeed and Trainer leave each weight in the type it came in."""
    job = training.job
    # In 16 bits, Trainer by itself uses autocast over weights of any type.
    is_fp32_trainer = job.abilities.trainer and job.recipe.precision == "fp32"
    if not (job.uses_deepspeed or is_fp32_trainer):
        return
    for name, weight in training.engine.own_model().named_parameters():
        if weight.is_floating_point() and weight.dtype != training.dtype:
            raise CannotJudge(
                f"The config trains in {job.recipe.precision}, and the engine keeps {name} in "
                f"{dtype_name(weight)}. The reference cannot follow that. Build the model in the config's "
                "precision (zero.Init takes a dtype, and peft autocast_adapter_dtype=False), and leave out "
                "keep_in_fp32_modules."
            )


def has_pieces(folder: Path, kind: str, step: int) -> bool:
    """Says whether the ranks left tensors of this kind for the step. If any did, rank 0 did."""
    return _pieces_path(folder, kind, step, rank=0).exists()


def read_pieces(folder: Path, kind: str, step: int, rank: int) -> Iterator[TensorPiece]:
    """Reads back what one rank left for the witness, a piece at a time."""
    path = _pieces_path(folder, kind, step, rank)
    if not path.exists():
        return
    with path.open("rb") as file:
        while file.tell() < path.stat().st_size:
            name, start, dtype, size = np.load(file).tolist()
            array = np.frombuffer(file.read(int(size)), dtype).copy()
            yield TensorPiece(name, int(start), torch.from_numpy(array))


def _append_pieces(folder: Path, kind: str, step: int, rank: int, pieces: Iterable[TensorPiece]) -> None:
    """Writes each piece as a small array that describes it, followed by its raw bytes.

    It appends, because ZeRO calls the optimizer once for each group, and each call leaves a gradient.
    """
    with _pieces_path(folder, kind, step, rank).open("ab") as file:
        for name, start, values in pieces:
            on_host = flatten_real(values).cpu()
            if on_host.dtype == torch.bfloat16:
                on_host = on_host.float()  # numpy has no bfloat16, and fp32 holds it exactly.
            array = on_host.numpy()
            np.save(file, np.array([name, str(start), array.dtype.str, str(array.nbytes)]))
            # numpy's own writer gives no error number when the disk is full.
            file.write(np.ascontiguousarray(array).data)
            file.flush()


def _pieces_path(folder: Path, kind: str, step: int, rank: int) -> Path:
    return folder / f"{kind}.{step}.{rank}"
