"""What does plain PyTorch make of each recorded step, from the engine's own weights?

The witness is a second model. It runs in one process after the ranks have ended, and builds the workload
afresh under the reference engine. For each step whose weights the ranks left, it:

    1. takes over the engine's master weights, so that no earlier difference adds up;
    2. repeats the forward and backward passes, twice, to see how much rounding alone moves the gradient;
    3. applies the engine's gradient with its own optimizer, if the judge has no formula for that one.

In every step it also keeps its own learning rates. It compares nothing with a limit: it returns a
`WitnessResult`, which the judge holds against the recording. `main.run_witness` calls `repeat_steps`.
"""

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
from dsrepro.contract.recording import (
    NO_GRADIENT,
    Header,
    Lines,
    Loop,
    Picks,
    PlacedSegment,
    Step,
    covers,
    layout_of,
    pack,
    unpack,
)
from dsrepro.contract.witness import (
    Orthogonalized,
    ParameterGroup,
    Split,
    WitnessedStep,
    WitnessPasses,
    WitnessResult,
    empty_witness_result,
)
from dsrepro.worker import failure, plain_optimizers
from dsrepro.worker.loop import recorded
from dsrepro.worker.loop.engines.reference import Reference, clip_factor
from dsrepro.worker.loop.rank_state import Batch, call_model
from dsrepro.worker.loop.trainer_rules import uses_trainers_loss
from dsrepro.worker.loop.training import Training, make_workload
from dsrepro.worker.measures import Tensors, fingerprint, first_non_finite, non_finite_buffers, total_norm
from dsrepro.worker.models import named_parameters
from dsrepro.worker.one_process import built_for_one_process
from dsrepro.worker.recorder.masters import Masters
from dsrepro.worker.recorder.shards import Shard
from dsrepro.worker.recorder.sketches import read_buffers, sketch_of_all
from dsrepro.worker.recorder.terms import MicroGradient, terms_of

# Any scale that is not a power of two makes every rounding in the backward pass fall differently.
_RERUN_SCALE = 11 / 16
# The judge's formulas need these settings of a parameter group.
_FORMULA_SETTINGS = ("betas", "eps", "weight_decay", "momentum", "dampening", "nesterov")

# The rest serve `_measure_dependence_on_split`. A whole batch may not fit in memory, which is why it was
# split, so only a few micro-batches are joined.
_MOST_JOINED = 4
# The gap varies with the batch, so a small model is given several. The budget is steps times elements.
_MOST_SPLIT_STEPS = 8
_SPLIT_ELEMENTS = 1 << 24
# Losses this close count as the same, and their gradients are not taken.
_SAME_LOSS = 1e-5
# A smaller gap than either of these is not worth a note.
_SMALLEST_GAP = 0.01
_SMALLEST_GAP_IN_EPS = 8


def repeat_steps(job: Job, device: torch.device, folder: Path, recordings: list[Lines]) -> WitnessResult:
    """Follows every recorded step. `recordings` has one for each process of the run."""
    handover = _Handover(folder, recordings)
    if not covers(handover.layout(), handover.header["sizes"]):
        wrapper = handover.header["settings"].get("optimizer wrapper", "optimizer")
        raise failure.CannotJudge(f"dsrepro cannot read the master weights of this release's {wrapper}.")
    result = empty_witness_result(job.recipe.clipping)
    failure.position.step = 0
    with _noting_absence(result):
        witness = _Witness(job, device, handover, result)
    if result["absence"]:
        return result
    for step in recordings[0]["steps"]:
        failure.position.step = step["step"]
        result["steps"].append(witness.follow(step))
    return result


@contextmanager
def _noting_absence(result: WitnessResult) -> Iterator[None]:
    """Notes why the workload cannot run in one process, as when its loss talks to other ranks.

    That is no fault, and the recording is still judged. A crash of ours, of a hook or of the machine is one.
    """
    try:
        yield
    except Exception as error:
        described = failure.describe(error, rank=0)
        is_our_crash = described["status"] == "crashed" and described["raised_in"] in ("dsrepro", "hook")
        if is_our_crash or described["origin"] == "machine":
            raise
        result["absence"] = described["message"].splitlines()[0]


class _Witness:
    """The second model. It writes what holds for the whole run into `result`."""

    def __init__(self, job: Job, device: torch.device, handover: _Handover, result: WitnessResult) -> None:
        self._handover = handover
        self._result = result
        header = handover.header
        training = _build_second_model(job, device, handover)
        assert isinstance(training.engine, Reference)
        self._training = training
        self._reference = training.engine

        masters = self._reference.masters
        if {name: master.numel() for name, master in masters.items()} != header["sizes"]:
            raise failure.CannotJudge("Built again, the workload trains other tensors.")
        if header["born_partitioned"]:
            # zero.Init drew other numbers than we just have, also for the tensors that are never trained.
            handover.copy_into(dict(named_parameters(training.model)), recorded.FROZEN, step=1)
            handover.copy_random_buffers(training)

        # With the engine's grid and shards, our sketches and picks read the same elements as the recorder's.
        self._grid = Grid(header["sizes"], header["resolution"])
        self._most_terms = header["resolution"]["terms"]
        self._shards = []
        for segment in handover.layout():
            name = segment["name"]
            start = segment["start"]
            self._shards.append(Shard(name, start, segment["length"], holder=masters[name], offset=start))

        self._follows_updates = not header["has_formula"]
        # Under ZeRO, Muon's matrices reach the optimizer orthogonalized, so only we have their gradient.
        self._keeps_own_gradient = handover.loop["is_given_updates"]
        self._own_gradient: Tensors = {}
        self._never_finite = non_finite_buffers(training.model)
        self._describe_start()

    def _describe_start(self) -> None:
        """Notes the weights, the groups and the optimizer's counts that training should begin with."""
        optimizer = self._reference.optimizer
        name_by_id = {id(master): name for name, master in self._reference.masters.items()}
        for index, group in enumerate(optimizer.param_groups):
            for master in group["params"]:
                name = name_by_id[id(master)]
                state = optimizer.state.get(master, {})
                self._result["group_of"][name] = index
                # SGD keeps no count, but it has state only once it has stepped.
                self._result["counts"][name] = int(state.get("step", bool(state)))
        self._result["clipping"] = self._reference.clipping
        self._result["initial"] = self._read_picks()

    def follow(self, step: Step) -> WitnessedStep:
        """Gives what the engine should have done in one recorded step."""
        training = self._training
        reference = self._reference
        number = step["step"]
        loop = self._handover.loop
        micros = range(training.job.recipe.accumulation)
        samples = [reference.samples(number, micro, rank) for rank in reference.ranks for micro in micros]

        has_weights = self._handover.has(recorded.WEIGHTS, number)
        passes = self._repeat_from_engines_weights(step) if has_weights else None
        if passes and number == 1:
            self._result["split"] = _measure_dependence_on_split(training, reference, step["loss_scale"])
            self._result["trainers_factor"] = _measure_trainers_factor(training, reference)

        groups = [_describe_group(group, reference.optimizer) for group in reference.optimizer.param_groups]
        # Once our optimizer has missed an update, its state is no longer the engine's.
        can_follow = bool(passes) if loop["is_given_updates"] else has_weights
        if not can_follow:
            self._follows_updates = False
        after = None
        orthogonalized = None
        if not step["skipped"]:
            # An update with no gradient moves no weight, but it still advances the schedule.
            gradient = self._engines_gradient(step, passes) if self._follows_updates else {}
            if gradient and loop["muon_matrices"]:
                orthogonalized = self._follow_muon(step, gradient)
            else:
                reference.update(gradient)
            if self._follows_updates:
                after = self._read_picks()
        training.timer.take()  # The witness is not timed, and the marks would only pile up.
        return {
            "samples": samples,
            "groups": groups,
            "backward": passes,
            "after": after,
            "orthogonalized": orthogonalized,
        }

    def _repeat_from_engines_weights(self, step: Step) -> WitnessPasses | None:
        """Gives None if the workload cannot run here. The weights are taken over even so, for the update."""
        number = step["step"]
        self._handover.copy_into(self._reference.masters, recorded.WEIGHTS, number)
        self._reference.copy_masters_to_model()
        if step["detail"] and step["detail"]["was_loaded"]:
            self._handover.copy_buffers(self._training, number)
        if not self._result["absence"]:
            with _noting_absence(self._result):
                return self._run_passes(number, step["loss_scale"])
        return None

    def _run_passes(self, step: int, loss_scale: float) -> WitnessPasses:
        """Runs the step's forward and backward passes. Only the last time may they change the buffers."""
        training = self._training
        reference = self._reference
        batches = training.batches(step)
        buffers_before = read_buffers(recorded.held_buffers(training))

        def sketch_and_norm(scale: float) -> tuple[Any, float]:
            gradient = reference.gradient(batches, scale)
            self._own_gradient = gradient if self._keeps_own_gradient else {}
            return sketch_of_all(gradient, self._grid), total_norm(gradient)

        # How far this rerun lands from the real one shows how much rounding can explain.
        with reference.buffers.preserved():
            rerun_sketch, rerun_norm = sketch_and_norm(loss_scale * _RERUN_SCALE)
        # An overflow that a scale of 1 cures is ordinary in fp16. `not <` also holds for NaN.
        if not rerun_norm < LARGEST_NORM and loss_scale > 1:
            with reference.buffers.preserved():
                _, rerun_norm = sketch_and_norm(1)
        training.losses.clear()

        with recorded.noting_forward_passes(training) as forwards, self._noting_terms() as micro_gradients:
            sketch, norm = sketch_and_norm(loss_scale)
        training.losses.clear()
        is_lost = not (norm < LARGEST_NORM or rerun_norm < LARGEST_NORM)
        return {
            "buffers": buffers_before(),
            "forwards": forwards,
            "terms": terms_of(micro_gradients, self._most_terms),
            "norm": norm,
            "noise": pack(rerun_sketch - sketch),
            "gradient_is_lost": is_lost,
            "non_finite": first_non_finite(
                losses=[forward["loss"] for forward in forwards],
                gradient=is_lost,
                update=False,
                buffer=bool(non_finite_buffers(training.model) - self._never_finite),
            ),
        }

    @contextmanager
    def _noting_terms(self) -> Iterator[list[MicroGradient]]:
        """Notes each micro-batch's gradient as the reference takes it off the model.

        Hooks on the parameters would also see a gradient that the loss itself asks autograd for.
        """
        reference = self._reference
        real_take = reference.take_gradients
        micro_gradients: list[MicroGradient] = []

        def take_and_note(precision: str) -> Tensors:
            taken = real_take(precision)
            batch = self._training.batch
            micro_gradient = MicroGradient(self._grid, batch.rank, batch.micro)
            micro_gradients.append(micro_gradient)
            for name, gradient in taken.items():
                micro_gradient.add(name, gradient)
            micro_gradient.finish()
            return taken

        vars(reference)["take_gradients"] = take_and_note
        yield micro_gradients
        vars(reference)["take_gradients"] = real_take

    def _engines_gradient(self, step: Step, passes: WitnessPasses | None) -> Tensors:
        """Reads the gradient that entered the engine's optimizer, for the tensors that a micro-batch reached.

        The others are left out, because plain PyTorch does not update a parameter that has no gradient.
        """
        details = [recording["steps"][step["step"] - 1]["detail"] for recording in self._handover.recordings]
        engines_terms = [term for detail in details if detail for term in detail["terms"]]
        terms = passes["terms"] if passes else engines_terms
        norms_by_term = [unpack(term["norms"]) for term in terms]
        gradient = {}
        for index, name in enumerate(self._grid.sizes):
            if any(norms[index] != NO_GRADIENT for norms in norms_by_term):
                gradient[name] = torch.zeros_like(self._reference.masters[name])
        self._handover.copy_into(gradient, recorded.GRADIENT, step["step"])
        return gradient

    def _follow_muon(self, step: Step, gradient: Tensors) -> Orthogonalized:
        """Takes the reference's step, and measures how far the engine moved each matrix from that.

        Muon's matrices are judged by how their weights change, since ZeRO orthogonalizes before the
        optimizer. `gradient` is what reached the engine's optimizer.
        """
        reference = self._reference
        optimizer = reference.optimizer
        masters = reference.masters
        loop = self._handover.loop
        assert isinstance(optimizer, plain_optimizers.Muon)
        if loop["is_given_updates"]:
            # For the matrices, what reached the optimizer is no gradient, so our own takes its place.
            ours = self._own_gradient
            clipping = clip_factor(torch.tensor(total_norm(ours)), reference.clipping)
            gradient |= {name: ours[name] * clipping for name in loop["muon_matrices"] if name in ours}

        names = [name for name in loop["muon_matrices"] if name in gradient]
        momenta = {name: optimizer.look_ahead(masters[name], gradient[name]) for name in names}
        # Both updates are measured from where weight decay alone would leave the weights.
        group_by_master = {master: group for group in optimizer.param_groups for master in group["params"]}
        decayed = {}
        for name in names:
            group = group_by_master[masters[name]]
            decayed[name] = masters[name] * (1 - group["lr"] * group["weight_decay"])

        # A mirror may clip the update. Its norm is mostly rounding where the momentum lacks directions, so
        # we step without clipping, and scale by the factor that the engine's own norm gives.
        limit = optimizer.update_clipping
        factor = float(clip_factor(torch.tensor(step["grad_norm"] or 0), limit))
        optimizer.update_clipping = 0
        reference.update(gradient)
        optimizer.update_clipping = limit
        our_updates = {name: (decayed[name] - masters[name]) * factor for name in names}

        self._handover.copy_into({name: masters[name] for name in names}, recorded.UPDATED, step["step"])
        gaps = {}
        floors = {}
        for name, our_update in our_updates.items():
            if our_update.any():
                engines_update = decayed[name] - masters[name]
                gaps[name] = plain_optimizers.update_gap(engines_update, our_update, momenta[name])
            floors[name] = ratio(EPS32 * float(decayed[name].norm()), float(our_update.norm()))
        return {"factor": factor, "gaps": gaps, "floors": floors}

    def _read_picks(self) -> Picks:
        """Reads the same few elements of the weights and moments as the recorder does in the ranks."""
        masters = Masters(self._reference.optimizer, self._shards, self._grid, reads_moments=True)
        reading = masters.read_picks()
        return reading()


def _build_second_model(job: Job, device: torch.device, handover: _Handover) -> Training:
    """Builds the workload under the reference, with the reference's hooks and none of the run's."""
    is_under_trainer = job.abilities.trainer
    job = replace(job, engine=REFERENCE, noise=0)
    with built_for_one_process():
        training = Training(job, make_workload(job, device), rank=0, device=device)
    if is_under_trainer:
        training.model.train()  # Trainer did this to the engine's model.
    training.judged_settings = handover.header["settings"]
    training.judged_layout = handover.layout()
    training.asked_groups = handover.loop["asked_groups"]
    training.take_judged_buffers = lambda: handover.copy_buffers(training, step=1)
    training.start(job.reference_hooks)
    return training


def _describe_group(group: plain_optimizers.Group, optimizer: torch.optim.Optimizer) -> ParameterGroup:
    settings = {key: group[key] for key in _FORMULA_SETTINGS if key in group}
    is_decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay", False)
    return {"lr": float(group["lr"]), "settings": settings | {"decoupled": is_decoupled}}


@dataclass
class _Handover:
    """What the ranks left for the witness: their recordings, and files of whole tensors."""

    folder: Path
    recordings: list[Lines]

    @property
    def header(self) -> Header:
        """Rank 0's, which speaks for the run."""
        return self.recordings[0]["header"]

    @property
    def loop(self) -> Loop:
        loop = self.header["loop"]
        assert loop
        return loop

    def layout(self) -> list[PlacedSegment]:
        """Says which rank keeps which segment of each tensor."""
        return layout_of([recording["header"] for recording in self.recordings])

    def has(self, kind: str, step: int) -> bool:
        return recorded.has_pieces(self.folder, kind, step)

    def copy_into(self, tensors: Tensors, kind: str, step: int) -> None:
        """Overwrites `tensors` with the pieces that the ranks left under the same names."""
        # Where ranks hold the same elements, the first one's are written last and count, as in the judge.
        for rank in reversed(range(len(self.recordings))):
            for name, start, values in recorded.read_pieces(self.folder, kind, step, rank):
                if name in tensors:
                    # This is a copy if the tensor is not contiguous, so it is written back.
                    contiguous = tensors[name].detach().contiguous()
                    contiguous.view(-1)[start : start + len(values)] = values
                    tensors[name].detach().copy_(contiguous)

    def copy_buffers(self, training: Training, step: int, only: set[str] | None = None) -> None:
        """Copies each rank's buffers into the set that the reference keeps for that rank."""
        reference = training.engine
        assert isinstance(reference, Reference)
        for process in range(len(self.recordings)):
            # A pipeline's processes are numbered stage after stage, with all data ranks in each stage.
            reference.buffers.use(process % training.job.ranks)
            buffers = dict(training.model.named_buffers())
            for name, _, values in recorded.read_pieces(self.folder, recorded.BUFFERS, step, process):
                if name in buffers and (only is None or name in only):
                    buffer = buffers[name]
                    if buffer.is_complex():
                        buffer = torch.view_as_real(buffer)
                    if buffer.numel() == len(values):
                        buffer.copy_(values.view(buffer.shape))
        reference.buffers.use(0)

    def copy_random_buffers(self, training: Training) -> None:
        """Copies only the buffers that another seed changes, so that the others can still be judged."""
        if not list(training.model.buffers()):
            return
        fingerprints = []
        for seed in (training.job.seed, training.job.seed + 1):
            with built_for_one_process():
                model = make_workload(replace(training.job, seed=seed), training.device).model
            fingerprints.append({name: fingerprint(buffer) for name, buffer in model.named_buffers()})
        with_seed, with_other_seed = fingerprints
        random_names = {name for name, value in with_seed.items() if with_other_seed.get(name) != value}
        self.copy_buffers(training, step=1, only=random_names)


def _measure_dependence_on_split(training: Training, reference: Reference, loss_scale: float) -> Split | None:
    """Measures whether the gradient depends on how a batch is split into micro-batches.

    It does when the loss is a mean over tokens and their counts differ, and no engine is at fault for that.
    This is measured at the first weights, and in evaluation mode so that dropout does not count.
    """
    job = training.job
    joined_count = min(job.ranks * job.recipe.accumulation, _MOST_JOINED)
    if joined_count == 1 or uses_trainers_loss(job, training.workload):
        return None
    elements = sum(master.numel() for master in reference.masters.values())
    step_count = min(_MOST_SPLIT_STEPS, max(1, _SPLIT_ELEMENTS // elements))

    modes = {module: module.training for module in training.model.modules()}
    training.model.eval()
    gaps = [0.0]
    # This only earns a note. A model that cannot take a larger batch, or this mode, goes without it.
    with reference.buffers.preserved(), suppress(Exception):
        gaps = [_split_gap(training, reference, step, loss_scale) for step in range(1, step_count + 1)]
    training.model.zero_grad()
    for module, mode in modes.items():
        module.training = mode

    is_clear = max(gaps) > max(_SMALLEST_GAP, _SMALLEST_GAP_IN_EPS * coarsest_eps(job.recipe))
    if is_clear and math.isfinite(sum(gaps)):
        return {"micro_batches": joined_count, "gaps": gaps}
    return None


def _split_gap(training: Training, reference: Reference, step: int, scale: float) -> float:
    """Gives the relative gap between a few micro-batches' mean gradient and theirs as one batch."""
    micro_batches = [batch for of_rank in training.batches(step) for batch in of_rank][:_MOST_JOINED]
    samples = [sample for batch in micro_batches for sample in batch.samples]
    joined_batch = training.make_batch(step, micro=0, rank=0, samples=samples)

    def loss_of(batch: Batch) -> Tensor:
        training.begin(batch)
        return training.workload.loss(call_model(training.model, batch.inputs), batch.targets).float()

    def gradient_of(batches: list[Batch]) -> Tensors:
        for batch in batches:
            (loss_of(batch) / len(batches) * scale).backward()
        return reference.take_gradients("fp32")

    with torch.no_grad():
        mean_loss = sum(map(loss_of, micro_batches)) / len(micro_batches)
        if math.isclose(mean_loss, loss_of(joined_batch), rel_tol=_SAME_LOSS):
            return 0.0
    joined = gradient_of([joined_batch])
    split = gradient_of(micro_batches)
    difference = {name: split[name].sub_(value) for name, value in joined.items()}
    return total_norm(difference) / total_norm(joined)


def _measure_trainers_factor(training: Training, reference: Reference) -> float | None:
    """Gives Trainer's loss as a multiple of the model's own, unless that is about 1.

    It is not 1 for a model that takes Trainer's count of labels and ignores it, or whose labels Trainer
    miscounts.
    """
    if not uses_trainers_loss(training.job, training.workload):
        return None
    first_batch = training.make_batch(step=1, micro=0, rank=0, samples=reference.samples(1, 0, 0))
    factor = 1.0
    if training.trainers_loss.applies_to(first_batch):
        with reference.buffers.preserved(), suppress(Exception):
            factor = training.trainers_loss.ratio_to_models_loss(first_batch)
    return factor if math.isfinite(factor) and abs(factor - 1) > _SMALLEST_GAP else None
