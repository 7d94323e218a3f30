"""Drives the recorder from our own loop, which knows where its steps begin, and serves the witness."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.grid import fine_resolution
from dsrepro.contract.job import Code
from dsrepro.contract.recording import Forward, Header, Loop, Step, lines_path
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.loop.engines.base import StepOutcome
from dsrepro.worker.loop.training import Batch, Training
from dsrepro.worker.measures import Tensors, fingerprint, flat, non_finite_buffers, tensors_in, type_name
from dsrepro.worker.models import local, named_parameters, shape_of
from dsrepro.worker.plain_optimizers import is_for_muon
from dsrepro.worker.probes.peaks import Peaks
from dsrepro.worker.recorder.masters import segments_of
from dsrepro.worker.recorder.recorder import Recorder, Subject, part_of
from dsrepro.worker.recorder.terms import MicroGradient

# MERGED: (was asked_groups.py) Reads what was asked of DeepSpeed before DeepSpeed can change it.


@contextmanager
def groups_given_to_deepspeed(model: nn.Module) -> Iterator[list[dict[str, Any]]]:
    """Fills the list while an engine is built, with `names` in place of each group's parameters."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    groups: list[dict[str, Any]] = []
    build = DeepSpeedEngine.__init__

    def watched(engine: Any, *given: Any, **named: Any) -> None:
        names = {id(parameter): name for name, parameter in named_parameters(model).items()}
        asked = named.get("model_parameters")
        for group in asked if isinstance(asked, list | tuple) else []:
            if isinstance(group, dict):
                group["params"] = list(group["params"])  # As torch will, since it may be an iterator.
                settings = {key: value for key, value in group.items() if key != "params"}
                groups.append(
                    settings | {"names": [names[id(p)] for p in group["params"] if p.requires_grad]}
                )
        build(engine, *given, **named)

    DeepSpeedEngine.__init__ = watched
    try:
        yield groups
    finally:
        DeepSpeedEngine.__init__ = build


# MERGED: (was precision.py) Without bf16 or fp16 in its config, DeepSpeed and Trainer leave each weight in
# MERGED: the type that it came in.


def require_the_configs_precision(training: Training) -> None:
    job = training.job
    # In 16 bits, Trainer by itself uses autocast over weights of any type.
    if not (job.uses_deepspeed or (job.abilities.trainer and job.recipe.precision == "fp32")):
        return
    for name, weight in training.engine.own_model().named_parameters():
        if weight.is_floating_point() and weight.dtype != training.dtype:
            raise CannotJudge(
                f"The config trains in {job.recipe.precision}, and the engine keeps {name} in "
                f"{type_name(weight)}. The reference cannot follow that. Build the model in the config's "
                "precision (zero.Init takes a dtype, and peft autocast_adapter_dtype=False), and leave out "
                "keep_in_fp32_modules."
            )


@contextmanager
def naming_other_precisions(training: Training) -> Iterator[None]:
    """Plain PyTorch casts such a model and so trains it, which would put this crash on DeepSpeed."""
    try:
        yield
    except RuntimeError:
        require_the_configs_precision(training)
        raise


# MERGED: (was handover.py) Whole tensors that the ranks leave for the witness. They are deleted with the
# MERGED: run's folder.


WEIGHTS, GRADIENT, UPDATED, FROZEN, BUFFERS = "weights", "gradient", "updated", "frozen", "buffers"
Stretch = tuple[str, int, Tensor]
"""A tensor's name, a place in it, and its elements from there."""


def leave(folder: Path, kind: str, step: int, rank: int, stretches: Iterable[Stretch]) -> None:
    """Adds to what is there."""
    with (folder / f"{kind}.{step}.{rank}").open("ab") as file:
        for name, start, values in stretches:
            own = flat(values).cpu()
            array = (own.float() if own.dtype == torch.bfloat16 else own).numpy()
            np.save(file, np.array([name, str(start), array.dtype.str, str(array.nbytes)]))
            # Not numpy's writer, which gives no error number when the disk is full.
            file.write(np.ascontiguousarray(array).data)
            file.flush()


def is_left(folder: Path, kind: str, step: int) -> bool:
    return (folder / f"{kind}.{step}.0").exists()


def take(folder: Path, kind: str, step: int, rank: int) -> Iterator[Stretch]:
    if (path := folder / f"{kind}.{step}.{rank}").exists():
        with path.open("rb") as file:
            while file.tell() < path.stat().st_size:
                name, start, dtype, size = np.load(file).tolist()
                yield name, int(start), torch.from_numpy(np.frombuffer(file.read(int(size)), dtype).copy())


# MERGED: (was recorded.py) Drives the recorder from our own loop, which knows where its steps begin, and
# MERGED: serves the witness.


# Steps times trained elements. The witness repeats a step's work twice, so it sees few of a large model's.
WITNESSED_ELEMENTS = 1 << 26
FEWEST_WITNESSED = 2
# Where it must follow the optimizer or a hook from step to step, only the disk limits it.
FOLLOWED_ELEMENTS = 1 << 30
_WITH_FORMULA = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class RecordedLoop:
    def __init__(self, training: Training, folder: Path) -> None:
        self._training = training
        self._folder = folder
        self._born_partitioned = any(hasattr(each, "ds_id") for each in training.model.parameters())
        self._asked_groups: list[dict[str, Any]] = []
        self._peaks = Peaks()
        self._is_first_step = True

    def start(self, hooks: list[Code]) -> None:
        """Builds the engine. Only a hook can give it other groups than the witness would make itself."""
        training = self._training
        with ExitStack() as watching:
            if hooks and training.job.uses_deepspeed:
                self._asked_groups = watching.enter_context(groups_given_to_deepspeed(training.model))
            training.start(hooks)

    def attach(self, settings: dict[str, Any]) -> None:
        """This comes once the engine holds the state that it trains from."""
        training = self._training
        engine = training.engine
        require_the_configs_precision(training)
        held = set(engine.own_model().parameters())
        named = named_parameters(training.model)
        self._subject = Subject(
            weights=dict(engine.parameters),
            frozen={name: each for name, each in named.items() if each in held and name not in engine.shapes},
            buffers=lambda: buffers_of(training),
            optimizer=engine.optimizer,
            shards=engine.shards,
            module_names={id(module): name for name, module in engine.own_model().named_modules() if name},
        )
        self._loop = self._describe_loop(settings)
        self._header = self._describe_rank(settings)
        self._recorder = Recorder(self._subject, self._header, self._peaks)
        self._never_finite = non_finite_buffers(engine.own_model())
        if not lines_path(
            self._folder, training.rank
        ).exists():  # A resumed process goes on in the same file.
            self._write(self._header)
        is_followed = training.job.reference_hooks or not self._header["has_formula"]
        budget = FOLLOWED_ELEMENTS if is_followed else WITNESSED_ELEMENTS
        self._to_witness = max(FEWEST_WITNESSED, budget // sum(self._header["sizes"].values()))

    def step(self, number: int, batches: list[list[Batch]]) -> StepOutcome:
        training = self._training
        model = training.engine.own_model()
        is_witnessed = self._to_witness > 0
        if is_witnessed:
            self._leave_state(number)
        loss_scale = training.engine.loss_scale
        self._recorder.begin_step(number, was_loaded=self._is_first_step and number > 1)
        self._recorder.note_groups()
        taps = _Taps(training, self._recorder)
        with (
            taps.open(),
            self._peaks.open(),
            self._catching(is_witnessed),
            forward_passes(training) as forwards,
        ):
            outcome = training.engine.train_step(batches)
        if is_witnessed and self._loop["muon_matrices"]:
            self._leave_weights(UPDATED, number)
        self._recorder.read_outcome(outcome.skipped)
        row = self._recorder.end_step(
            losses=[forward["loss"] / len(forwards) for forward in forwards],
            grad_norm=None if outcome.grad_norm is None else float(outcome.grad_norm),
            lr=float(outcome.lr),
            loss_scales=(loss_scale, training.engine.loss_scale),
            skipped=outcome.skipped,
            has_lost_buffer=bool(non_finite_buffers(model) - self._never_finite),
        )
        row["loop"] = {"forwards": forwards, "passes": taps.passes, "in_training_mode": model.training}
        self._write(row)
        self._to_witness -= not outcome.skipped
        self._is_first_step = False
        return outcome

    @contextmanager
    def _catching(self, is_witnessed: bool) -> Iterator[None]:
        """torch's own hooks would miss the optimizers of old releases."""
        optimizer = self._subject.optimizer
        update = optimizer.step

        def catch(*given: Any, **named: Any) -> Any:
            entered = self._recorder.catch(named)
            if is_witnessed and not self._header["has_formula"]:
                stretches = (
                    (shard.name, shard.start, part.float() * factor) for shard, part, factor in entered
                )
                self._leave(GRADIENT, self._recorder.step.number, stretches)
            return update(*given, **named)

        vars(catch).update(getattr(update, "__dict__", {}))  # torch's schedulers mark the method.
        vars(optimizer)["step"] = catch
        try:
            yield
        finally:
            vars(optimizer)["step"] = update

    def _describe_loop(self, settings: dict[str, Any]) -> Loop:
        training = self._training
        job = training.job
        workload = training.workload
        saved = training.model.state_dict().keys() if job.resume_at else ()
        has_own_parts = any(
            [workload.optimizer, workload.scheduler, workload.parameter_groups, job.arguments]
        )
        shapes = training.engine.shapes if job.recipe.optimizer == "Muon" else {}
        matrices = [name for name, shape in shapes.items() if is_for_muon(name, shape)]
        return {
            "recipe": asdict(job.recipe),
            "follows_recipe": not has_own_parts and not self._asked_groups,
            "asked_groups": self._asked_groups if self._asked_groups and not has_own_parts else None,
            "saved_buffers": [name for name in buffers_of(training) if name in saved],
            "muon_matrices": matrices,
            "is_given_updates": bool(matrices and settings.get("ZeRO stage")),
        }

    def _describe_rank(self, settings: dict[str, Any]) -> Header:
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
            "types": {name: type_name(weight) for name, weight in engine.parameters.items()},
            "master_type": "float32",
            "segments": segments_of(engine.shards()),
            "partitioned": engine.partitioned,
            "born_partitioned": self._born_partitioned,
            "has_formula": self._has_formula(),
            "settings": settings,
            "loop": self._loop,
            "script": None,
        }

    def _has_formula(self) -> bool:
        optimizer = self._subject.optimizer
        if not self._training.workload.optimizer:
            return self._training.job.recipe.optimizer in [kind.__name__ for kind in _WITH_FORMULA]
        groups = [optimizer.defaults, *optimizer.param_groups]
        is_variant = any(group.get("amsgrad") or group.get("maximize") for group in groups)
        return type(optimizer) in _WITH_FORMULA and not is_variant

    def _leave_state(self, number: int) -> None:
        rank = self._training.rank
        self._leave_weights(WEIGHTS, number)
        if self._is_first_step:
            buffers = [(name, 0, buffer) for name, buffer in self._subject.buffers().items()]
            leave(self._folder, BUFFERS, number, rank, buffers)
        if number == 1 and self._born_partitioned:
            stretches = []
            for name, weight in self._subject.frozen.items():
                part = part_of(weight)
                start = 0 if part is weight else rank * part.numel()
                stretches.append((name, start, flat(part)[: max(0, shape_of(weight).numel() - start)]))
            self._leave(FROZEN, number, stretches)

    def _leave_weights(self, kind: str, number: int) -> None:
        shards = self._subject.shards()
        self._leave(kind, number, [(each.name, each.start, each.within(each.holder)) for each in shards])

    def _leave(self, kind: str, number: int, stretches: Iterable[Stretch]) -> None:
        if self._header["partitioned"] or self._training.rank == 0:
            leave(self._folder, kind, number, self._training.rank, stretches)

    def _write(self, row: Header | Step) -> None:
        with lines_path(self._folder, self._training.rank).open("a") as file:
            file.write(json.dumps(row) + "\n")


class _Taps:
    """Hands each gradient of one step to the recorder, under the micro-batch that it belongs to."""

    def __init__(self, training: Training, recorder: Recorder) -> None:
        self.passes = 0
        self._training = training
        self._recorder = recorder
        self._hooks = ExitStack()
        self._tapped: dict[int, Tensor] = {}
        self._gradients: dict[tuple[int, int], MicroGradient] = {}
        self._in_backward: Batch | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        model = self._training.engine.own_model()
        weights = self._training.engine.parameters
        # FSDP puts another parameter in a sharded one's place while its module runs.
        sharded = {id(weight): name for name, weight in weights.items() if local(weight) is not weight}
        with self._hooks:
            for module in model.modules():
                for attribute, weight in module.named_parameters(recurse=False):
                    if id(weight) in sharded:
                        hook = partial(self._tap_gathered, sharded[id(weight)], attribute)
                        self._hooks.enter_context(module.register_forward_pre_hook(hook))
            for name, weight in weights.items():
                if id(weight) not in sharded:
                    self._tap(name, weight)
            if not isinstance(model, torch.jit.ScriptModule):
                self._hooks.enter_context(model.register_forward_hook(self._on_outputs))
            yield
        self._finish_gradients()
        self._recorder.step.gradients = list(self._gradients.values())

    def _finish_gradients(self) -> None:
        for gradient in self._gradients.values():
            gradient.finish()

    def _tap(self, name: str, weight: Tensor) -> None:
        if id(weight) not in self._tapped and weight.requires_grad:
            self._tapped[id(weight)] = weight
            self._hooks.enter_context(weight.register_hook(partial(self._on_gradient, name)))

    def _tap_gathered(self, name: str, attribute: str, module: nn.Module, inputs: Any) -> None:
        self._tap(name, getattr(module, attribute))

    def _on_outputs(self, model: nn.Module, inputs: Any, outputs: Any) -> None:
        """A pipeline runs several forward passes before the first backward one."""
        self.passes += 1
        self._in_backward = None
        for output in tensors_in(outputs):
            if output.grad_fn:
                output.register_hook(partial(self._on_backward, self._training.batch))

    def _on_backward(self, batch: Batch, gradient: Tensor) -> None:
        self._in_backward = batch

    def _on_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            batch = self._in_backward or self._training.batch
            key = batch.rank, batch.micro
            if key not in self._gradients:
                self._finish_gradients()  # Otherwise each micro-batch would keep its copies until the end.
                self._gradients[key] = MicroGradient(self._recorder.grid, *key)
            self._gradients[key].add(name, gradient)


def buffers_of(training: Training) -> Tensors:
    held = set(training.engine.own_model().buffers())
    return {name: buffer for name, buffer in training.model.named_buffers() if buffer in held}


@contextmanager
def forward_passes(training: Training) -> Iterator[list[Forward]]:
    """Gives a list that holds, afterwards, each micro-batch whose loss this process took."""
    forwards: list[Forward] = []

    def note(outputs: Any) -> None:
        batch = training.batch
        forwards.append(
            {
                "rank": batch.rank,
                "micro": batch.micro,
                "samples": batch.samples,
                "inputs": fingerprint([batch.inputs, batch.targets]),
                "outputs": fingerprint(outputs),
                "loss": 0.0,
            }
        )

    earlier, training.on_outputs = training.on_outputs, note
    yield forwards
    training.on_outputs = earlier
    losses = {rank: iter(own) for rank, own in training.losses.items()}
    for forward in forwards:
        forward["loss"] = float(next(losses[forward["rank"]]))
