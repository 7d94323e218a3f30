"""Gives plain PyTorch the engine's weights before each step, and notes what it makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsrepro.contract.arithmetic import EPS32, LARGEST_NORM, coarsest_eps, ratio
from dsrepro.contract.grid import Grid
from dsrepro.contract.job import REFERENCE, Job
from dsrepro.contract.recording import NO_GRADIENT, Lines, Loop, Picks, Step, covers, layout_of, pack, unpack
from dsrepro.contract.witness import (
    Expected,
    Orthogonalized,
    ParameterGroup,
    Split,
    WitnessPasses,
    WitnessResult,
    empty_witness_result,
)
from dsrepro.worker import failure, plain_optimizers
from dsrepro.worker.loop import recorded
from dsrepro.worker.loop.engines.reference import Reference, clip_factor
from dsrepro.worker.loop.recorded import buffers_of, forward_passes
from dsrepro.worker.loop.trainer_rules import uses_trainers_loss
from dsrepro.worker.loop.training import Batch, Training, call, make_workload
from dsrepro.worker.measures import Tensors, fingerprint, first_non_finite, non_finite_buffers, total_norm
from dsrepro.worker.models import named_parameters
from dsrepro.worker.one_process import built_for_one_process
from dsrepro.worker.recorder.masters import Masters, Shard
from dsrepro.worker.recorder.sketches import read_buffers, sketch_of_all
from dsrepro.worker.recorder.terms import MicroGradient, terms_of

# MERGED: (was taking_over.py) Puts what the ranks left into the second model.


@dataclass
class Handed:
    folder: Path
    recordings: list[Lines]

    @property
    def loop(self) -> Loop:
        loop = self.recordings[0]["header"]["loop"]
        assert loop
        return loop

    def has(self, kind: str, step: int) -> bool:
        return recorded.is_left(self.folder, kind, step)

    def fill(self, kind: str, step: int, tensors: Tensors) -> None:
        """Where ranks hold the same stretch, the first one's counts, as it does in the judge."""
        for rank in reversed(range(len(self.recordings))):
            for name, start, values in recorded.take(self.folder, kind, step, rank):
                if name in tensors:
                    whole = tensors[name].detach().contiguous()
                    whole.view(-1)[start : start + len(values)] = values
                    tensors[name].detach().copy_(whole)

    def give_buffers(self, training: Training, step: int, only: set[str] | None = None) -> None:
        """Each rank's own, into the set that stands for that rank."""
        reference = training.engine
        assert isinstance(reference, Reference)
        # A pipeline's stages follow each other, and the reference as an engine is one process.
        for process in range(len(self.recordings)):
            reference.buffers.use(process % training.job.ranks)
            buffers = dict(training.model.named_buffers())
            for name, _, values in recorded.take(self.folder, recorded.BUFFERS, step, process):
                if name in buffers and (only is None or name in only):
                    own = buffers[name]
                    own = torch.view_as_real(own) if own.is_complex() else own
                    if own.numel() == len(values):
                        own.copy_(values.view(own.shape))
        reference.buffers.use(0)

    def give_random_buffers(self, training: Training) -> None:
        """Under zero.Init the draws are others. A buffer is random if another seed changes it."""
        if not any(True for _ in training.model.buffers()):
            return
        built = []
        for seed in (training.job.seed, training.job.seed + 1):
            with built_for_one_process():
                model = make_workload(replace(training.job, seed=seed), training.device).model
            built.append({name: fingerprint(buffer) for name, buffer in model.named_buffers()})
        self.give_buffers(
            training, 1, {name for name, value in built[0].items() if built[1].get(name) != value}
        )


# MERGED: (was splitting.py) Does the gradient depend on how a batch is split into micro-batches?  It does
# MERGED: when the loss is a mean over tokens and their counts differ. No engine is at fault for that.


# A whole batch may not fit in memory, which is why it was split.
MOST_JOINED = 4
# The gap varies with the batch, so a small model is given several.
MOST_STEPS, MOST_ELEMENTS = 8, 1 << 24
SAME_LOSS = 1e-5
SMALLEST_GAP, SMALLEST_GAP_IN_EPS = 0.01, 8


def dependence_on_split(training: Training, reference: Reference, loss_scale: float) -> Split | None:
    """Measured at the first weights, and in evaluation mode so that dropout does not count."""
    job = training.job
    count = min(job.ranks * job.recipe.accumulation, MOST_JOINED)
    if count == 1 or uses_trainers_loss(job, training.workload):
        return None
    elements = sum(master.numel() for master in reference.masters.values())
    steps = range(1, 1 + min(MOST_STEPS, max(1, MOST_ELEMENTS // elements)))
    modes = {module: module.training for module in training.model.modules()}
    training.model.eval()
    gaps = [0.0]
    # The note is a favour. A model that cannot take a larger batch, or this mode, goes without it.
    with reference.buffers.preserved(), suppress(Exception):
        gaps = [_gap(training, reference, step, loss_scale) for step in steps]
    training.model.zero_grad()
    for module, mode in modes.items():
        module.training = mode
    is_clear = max(gaps) > max(SMALLEST_GAP, SMALLEST_GAP_IN_EPS * coarsest_eps(training.job.recipe))
    return {"micro_batches": count, "gaps": gaps} if is_clear and math.isfinite(sum(gaps)) else None


def trainers_factor(training: Training, reference: Reference) -> float | None:
    """Not 1 for a model that takes Trainer's count of labels and ignores it, or whose labels it miscounts."""
    if not uses_trainers_loss(training.job, training.workload):
        return None
    batch, factor = training.batch_of(1, 0, 0, reference.samples(1, 0, 0)), 1.0
    if training.trainers_loss.applies_to(batch):
        with reference.buffers.preserved(), suppress(Exception):
            factor = training.trainers_loss.against_own(batch)
    return factor if math.isfinite(factor) and abs(factor - 1) > SMALLEST_GAP else None


def _gap(training: Training, reference: Reference, step: int, scale: float) -> float:
    parts = [batch for own in training.batches(step) for batch in own][:MOST_JOINED]
    whole = training.batch_of(step, 0, 0, [sample for batch in parts for sample in batch.samples])

    def loss_of(batch: Batch) -> Tensor:
        training.begin(batch)
        return training.workload.loss(call(training.model, batch.inputs), batch.targets).float()

    def gradient_of(batches: list[Batch]) -> Tensors:
        for batch in batches:
            (loss_of(batch) / len(batches) * scale).backward()
        return reference.take_gradients("fp32")

    with torch.no_grad():
        if math.isclose(sum(map(loss_of, parts)) / len(parts), loss_of(whole), rel_tol=SAME_LOSS):
            return 0.0
    joined, split = gradient_of([whole]), gradient_of(parts)
    return total_norm({name: split[name].sub_(value) for name, value in joined.items()}) / total_norm(joined)


# MERGED: (was muon_updates.py) Judges Muon's matrices by how their weights change, since ZeRO
# MERGED: orthogonalizes before the optimizer.


def follow(reference: Reference, handed: Handed, step: Step, given: Tensors, own: Tensors) -> Orthogonalized:
    """Takes the reference's step. `given` is what reached the engine's optimizer, and `own` its own."""
    loop = handed.loop
    optimizer, masters = reference.optimizer, reference.masters
    assert isinstance(optimizer, plain_optimizers.Muon)
    if loop["is_given_updates"]:
        clipping = clip_factor(torch.tensor(total_norm(own)), reference.clipping)
        given |= {name: own[name] * clipping for name in loop["muon_matrices"] if name in own}
    groups = {master: group for group in optimizer.param_groups for master in group["params"]}
    names = [name for name in loop["muon_matrices"] if name in given]
    momenta = {name: optimizer.look_ahead(masters[name], given[name]) for name in names}
    decayed = {
        name: masters[name] * (1 - groups[masters[name]]["lr"] * groups[masters[name]]["weight_decay"])
        for name in names
    }
    # An update's norm is mostly rounding where its momentum lacks directions, so the engine's stands.
    limit, optimizer.update_clipping = optimizer.update_clipping, 0
    factor = float(clip_factor(torch.tensor(step["grad_norm"] or 0), limit))
    reference.update(given)
    optimizer.update_clipping = limit
    ours = {name: (decayed[name] - masters[name]) * factor for name in names}
    handed.fill(recorded.UPDATED, step["step"], {name: masters[name] for name in names})
    return {
        "factor": factor,
        "gaps": {
            n: plain_optimizers.gap(decayed[n] - masters[n], ours[n], momenta[n])
            for n in names
            if ours[n].any()
        },
        "floors": {n: ratio(EPS32 * float(decayed[n].norm()), float(ours[n].norm())) for n in names},
    }


# MERGED: (was witnessed.py) Gives plain PyTorch the engine's weights before each step, and notes what it
# MERGED: makes of them.


# Any scale that is not a power of two makes every rounding in the backward pass fall differently.
OTHER_SCALE = 11 / 16
_SETTINGS = ("betas", "eps", "weight_decay", "momentum", "dampening", "nesterov")


def repeat_steps(job: Job, device: torch.device, folder: Path, recordings: list[Lines]) -> WitnessResult:
    if not covers(layout_of([own["header"] for own in recordings]), recordings[0]["header"]["sizes"]):
        wrapper = recordings[0]["header"]["settings"].get("optimizer wrapper", "optimizer")
        raise failure.CannotJudge(f"dsrepro cannot read the master weights of this release's {wrapper}.")
    witnessed = empty_witness_result(job.recipe.clipping)
    failure.position.step = 0
    with _noting_absence(witnessed):
        witness = Witness(job, device, Handed(folder, recordings), witnessed)
    for step in [] if witnessed["absence"] else recordings[0]["steps"]:
        failure.position.step = step["step"]
        witnessed["steps"].append(witness.follow(step))
    return witnessed


class Witness:
    def __init__(self, job: Job, device: torch.device, handed: Handed, witnessed: WitnessResult) -> None:
        header, self._handed, self._result = handed.recordings[0]["header"], handed, witnessed
        is_under_trainer, job = job.abilities.trainer, replace(job, engine=REFERENCE, noise=0)
        with built_for_one_process():
            self._training = training = Training(job, make_workload(job, device), 0, device)
        if is_under_trainer:
            training.model.train()
        layout = layout_of([own["header"] for own in handed.recordings])
        training.judged_settings, training.judged_layout = header["settings"], layout
        training.asked_groups = handed.loop["asked_groups"]
        training.take_judged_buffers = lambda: handed.give_buffers(training, 1)
        training.start(job.reference_hooks)
        assert isinstance(training.engine, Reference)
        self._reference = reference = training.engine
        if {name: master.numel() for name, master in reference.masters.items()} != header["sizes"]:
            raise failure.CannotJudge("Built again, the workload trains other tensors.")
        if header["born_partitioned"]:
            handed.fill(recorded.FROZEN, 1, dict(named_parameters(training.model)))
            handed.give_random_buffers(training)
        self._grid = Grid(header["sizes"], header["resolution"])
        self._most_terms = header["resolution"]["terms"]
        self._shards = [
            Shard(each["name"], each["start"], each["length"], reference.masters[each["name"]], each["start"])
            for each in layout
        ]
        self._follows_updates = not header["has_formula"]
        self._keeps_gradient = handed.loop["is_given_updates"]
        self._gradient: Tensors = {}
        self._never_finite = non_finite_buffers(training.model)
        self._describe_start()

    def follow(self, step: Step) -> Expected:
        training, reference, number = self._training, self._reference, step["step"]
        loop = self._handed.loop
        micros = range(training.job.recipe.accumulation)
        samples = [reference.samples(number, micro, rank) for rank in reference.ranks for micro in micros]
        backward = after = orthogonalized = None
        if is_handed := self._handed.has(recorded.WEIGHTS, number):
            self._handed.fill(recorded.WEIGHTS, number, reference.masters)
            reference.copy_masters_to_model()
            if step["detail"] and step["detail"]["was_loaded"]:
                self._handed.give_buffers(training, number)
        if is_handed and not self._result["absence"]:
            with _noting_absence(self._result):
                backward = self._backward(number, step["loss_scale"])
        if backward and number == 1:
            self._result["split"] = dependence_on_split(training, reference, step["loss_scale"])
            self._result["trainers_factor"] = trainers_factor(training, reference)
        groups = [_described(group, reference.optimizer) for group in reference.optimizer.param_groups]
        self._follows_updates &= bool(backward) if loop["is_given_updates"] else is_handed
        if not step["skipped"]:
            given = self._given(step, backward) if self._follows_updates else {}
            if given and loop["muon_matrices"]:
                orthogonalized = follow(reference, self._handed, step, given, self._gradient)
            else:
                reference.update(given)
            after = self._picks() if self._follows_updates else None
        training.timer.take()
        return {
            "samples": samples,
            "groups": groups,
            "backward": backward,
            "after": after,
            "orthogonalized": orthogonalized,
        }

    def _describe_start(self) -> None:
        reference = self._reference
        names = {id(master): name for name, master in reference.masters.items()}
        for index, group in enumerate(reference.optimizer.param_groups):
            for master in group["params"]:
                state = reference.optimizer.state.get(master, {})
                self._result["group_of"][names[id(master)]] = index
                self._result["counts"][names[id(master)]] = int(state.get("step", bool(state)))
        self._result["clipping"], self._result["initial"] = reference.clipping, self._picks()

    def _backward(self, step: int, loss_scale: float) -> WitnessPasses:
        training, reference = self._training, self._reference
        batches, buffers = training.batches(step), read_buffers(buffers_of(training))

        def measured(scale: float) -> tuple[Any, float]:
            gradient = reference.gradient(batches, scale)
            self._gradient = gradient if self._keeps_gradient else {}
            return sketch_of_all(gradient, self._grid), total_norm(gradient)

        with reference.buffers.preserved():
            rerun, unscaled_norm = measured(loss_scale * OTHER_SCALE)
        if not unscaled_norm < LARGEST_NORM and loss_scale > 1:
            with reference.buffers.preserved():
                _, unscaled_norm = measured(1)
        training.losses.clear()
        with forward_passes(training) as forwards, self._taking_terms() as gradients:
            whole, norm = measured(loss_scale)
        training.losses.clear()
        is_lost = not (norm < LARGEST_NORM or unscaled_norm < LARGEST_NORM)
        return {
            "buffers": buffers(),
            "forwards": forwards,
            "terms": terms_of(gradients, self._most_terms),
            "norm": norm,
            "noise": pack(rerun - whole),
            "gradient_is_lost": is_lost,
            "non_finite": first_non_finite(
                losses=[forward["loss"] for forward in forwards],
                gradient=is_lost,
                update=False,
                buffer=bool(non_finite_buffers(training.model) - self._never_finite),
            ),
        }

    @contextmanager
    def _taking_terms(self) -> Iterator[list[MicroGradient]]:
        """Not through taps, which would also see a gradient that the loss itself asks autograd for."""
        reference, take = self._reference, self._reference.take_gradients
        gradients: list[MicroGradient] = []

        def noted(precision: str) -> Tensors:
            term, batch = take(precision), self._training.batch
            gradients.append(MicroGradient(self._grid, batch.rank, batch.micro))
            for name, gradient in term.items():
                gradients[-1].add(name, gradient)
            gradients[-1].finish()
            return term

        vars(reference)["take_gradients"] = noted
        yield gradients
        vars(reference)["take_gradients"] = take

    def _given(self, step: Step, backward: WitnessPasses | None) -> Tensors:
        """The engine's gradient, for the tensors that some micro-batch reached."""
        details = [own["steps"][step["step"] - 1]["detail"] for own in self._handed.recordings]
        terms = [term for detail in details if detail for term in detail["terms"]]
        norms = [unpack(term["norms"]) for term in (backward["terms"] if backward else terms)]
        used = [n for i, n in enumerate(self._grid.sizes) if any(own[i] != NO_GRADIENT for own in norms)]
        given = {name: torch.zeros_like(self._reference.masters[name]) for name in used}
        self._handed.fill(recorded.GRADIENT, step["step"], given)
        return given

    def _picks(self) -> Picks:
        return Masters(self._reference.optimizer, self._shards, self._grid, reads_moments=True).read_picks()()


def _described(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> ParameterGroup:
    settings = {key: group[key] for key in _SETTINGS if key in group}
    is_decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay", False)
    return {"lr": float(group["lr"]), "settings": settings | {"decoupled": is_decoupled}}


@contextmanager
def _noting_absence(witnessed: WitnessResult) -> Iterator[None]:
    """A workload that needs the other ranks fails here. That is no fault, unlike one of ours or a hook's."""
    try:
        yield
    except Exception as error:
        described = failure.describe(error, 0)
        is_the_workloads = (
            described["raised_in"] not in ("dsrepro", "hook") or described["status"] != "crashed"
        )
        if described["origin"] == "machine" or not is_the_workloads:
            raise
        witnessed["absence"] = described["message"].splitlines()[0]
