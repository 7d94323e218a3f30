"""What does a rank do between building the model and handing in its results?

`train` is the one loop that every engine shares. It builds the engine, and takes each step inside the
probes that the job asks for. The first `job.replay` steps go through the recorder. Held-out data is scored
along the way, and in a timed comparison the rank waits for its turn before each step.

`main.py` calls it, and writes what it returns, a `RankResult`, to the rank's file.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsrepro.contract.job import Job, Placement, TurnTaking
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.results import Evaluation, ProbeKey, RankResult, StepRow
from dsrepro.system.errors import BadInput
from dsrepro.worker import failure, hollow, nvme
from dsrepro.worker.loop import resuming
from dsrepro.worker.loop.engine import ScoringShare, StepOutcome
from dsrepro.worker.loop.probing import Probe, probes_for, start_memory_probe
from dsrepro.worker.loop.rank_state import Batch, call_model, seed_all
from dsrepro.worker.loop.recorded import RecordedLoop, explaining_precision_errors
from dsrepro.worker.loop.training import Training, make_workload
from dsrepro.worker.probes.counts import Coverage
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.streams.probe import StreamsProbe
from dsrepro.worker.probes.timer import Marks, PhaseTimer
from dsrepro.worker.provenance import peak_memory

# Reading a value waits for the device, so values are read this many steps at a time.
_READ_EVERY = 200
_PROGRESS_SECONDS = 0.25
_EVALUATION_BATCH = 64


def train(job: Job, placement: Placement, device: torch.device, folder: Path, resumed: bool) -> RankResult:
    """Takes all of a run's steps or, if it is interrupted, those before or after its checkpoint."""
    job = resuming.with_checkpoint_keys(job, loads=resumed)
    failure.position.step = 0
    job = nvme.with_scratch_paths(job, folder)

    # These probes must exist before the model does. Some have it built on a stand-in for a GPU.
    coverage = Coverage() if job.coverage else None
    memory_rows: list[StepMemory] = []
    memory, device = start_memory_probe(job, device, memory_rows.append)
    streams = StreamsProbe() if job.streams else None
    if streams:
        device = sides.DEVICE

    training, recorded = _build(job, device, folder, streams)
    with memory.blocks.uncounted() if memory else nullcontext():
        settings = training.engine.settings() | {"steps per epoch": training.sampler.steps_per_epoch}
    plan = _plan_steps(job, training.sampler.steps_per_epoch, resumed)
    if resumed:
        failure.position.step = plan.first
        resuming.load(training, folder)
    if recorded:
        recorded.attach(settings)
    turns = _Turns(placement.turns, training.rank, device) if placement.turns else None
    probes = _step_probes(training, streams)
    progress = _Progress(folder, plan.total) if training.rank == 0 and not turns else None
    is_scored = not (turns or streams)

    rows: list[StepRow] = []
    unread: list[_UnreadStep] = []
    evaluations: list[Evaluation] = []
    for step in range(plan.first, plan.last + 1):
        loss_scale = training.engine.loss_scale
        failure.position.step = step
        with turns.turn() if turns else nullcontext(), explaining_precision_errors(training):
            batches = training.batches(step)
            if turns:
                turns.line_up()  # Otherwise a rank's time would include waiting for another's data.
            outcome = _take_step(training, step, batches, probes, recorded)
        unread.append(_UnreadStep.collect(training, outcome, loss_scale, probes))
        # Unread tensors would count as the run's memory, and reading them would disturb a timed run.
        if step == plan.last or memory or (step % _READ_EVERY == 0 and not turns):
            rows += [pending.read(training.timer) for pending in unread]
            unread.clear()
        if is_scored and plan.evaluates_after(step):
            evaluations += _evaluate(training, "evaluation", step)
        if progress:
            progress.report(step)

    if plan.last < plan.total:
        resuming.save(training, folder)
    elif is_scored:
        evaluations += _evaluate(training, "test", plan.total)
    if memory:
        memory.finish()
        if job.hollow:
            memory_rows[-1]["outlook"] = memory.outlook(hollow.assumptions_made)
    return {
        "memory": memory_rows,
        "coverage": coverage.take() if coverage else [],
        "steps": rows,
        "evaluations": evaluations,
        "replay": [],  # Readers of format 1 expect this key.
        "settings": settings,
        "peak_memory": peak_memory(device),
    }


def join_results(earlier: RankResult, later: RankResult) -> RankResult:
    """Makes one rank's results from before and after a checkpoint into those of a whole run."""
    return {
        **later,
        "steps": earlier["steps"] + later["steps"],
        "evaluations": earlier["evaluations"] + later["evaluations"],
        "memory": earlier["memory"] + later["memory"],
        "coverage": earlier["coverage"] + later["coverage"],
        "peak_memory": max(earlier["peak_memory"], later["peak_memory"]),
    }


def _build(
    job: Job, device: torch.device, folder: Path, streams: StreamsProbe | None
) -> tuple[Training, RecordedLoop | None]:
    """Builds the workload and the engine, and for a replayed run also the recorder's driver."""
    training = Training(job, make_workload(job, device), int(os.environ["RANK"]), device)
    if streams:
        streams.scale_sizes(job, training.model)
    if not job.replay:
        training.start(job.hooks)
        return training, None
    recorded = RecordedLoop(training, folder)
    recorded.start(job.hooks)
    return training, recorded


class _StepPlan(NamedTuple):
    """This process takes the steps from `first` to `last`, of the run's `total`."""

    first: int
    last: int
    total: int
    eval_every: int

    def evaluates_after(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.total


def _plan_steps(job: Job, steps_per_epoch: int, resumed: bool) -> _StepPlan:
    total = job.epochs * steps_per_epoch if job.epochs else job.steps
    eval_every = job.eval_every or (steps_per_epoch if job.epochs else total)
    whole_run = _StepPlan(first=1, last=total, total=total, eval_every=eval_every)
    if not job.resume_at:
        return whole_run
    if job.resume_at >= total:
        raise BadInput(f"resume_at is {job.resume_at}, which leaves none of {total} steps to resume.")
    if resumed:
        return whole_run._replace(first=job.resume_at + 1)
    return whole_run._replace(last=job.resume_at)


def _step_probes(training: Training, streams: StreamsProbe | None) -> dict[ProbeKey, Probe]:
    """Gives the probes to enter around each step, by the key under which its row keeps what they saw."""
    probes = probes_for(training)
    if streams:
        streams.begin(training.job, training.model, training.engine.called_module)
        probes["streams"] = streams
    return probes


def _take_step(
    training: Training,
    step: int,
    batches: list[list[Batch]],
    probes: dict[ProbeKey, Probe],
    recorded: RecordedLoop | None,
) -> StepOutcome:
    with ExitStack() as probing:
        for probe in probes.values():
            probing.enter_context(probe)
        if recorded and step <= training.job.replay:
            return recorded.step(step, batches)
        return training.engine.train_step(batches)


@dataclass
class _UnreadStep:
    """What one step gave, with its numbers still in tensors and events on the device."""

    outcome: StepOutcome
    loss_scale: float
    losses: Tensor
    marks: Marks
    watched: dict[str, Any]
    probed: dict[ProbeKey, Any]

    @classmethod
    def collect(
        cls, training: Training, outcome: StepOutcome, loss_scale: float, probes: dict[ProbeKey, Probe]
    ) -> _UnreadStep:
        return cls(
            outcome,
            loss_scale,
            losses=training.take_losses(),
            marks=training.timer.take(),
            watched=training.watch(),
            probed={key: probe.take() for key, probe in probes.items()},
        )

    def read(self, timer: PhaseTimer) -> StepRow:
        """Gives the step's row of the results, as plain JSON. This waits for the device."""
        outcome = self.outcome
        milliseconds = timer.milliseconds(self.marks)
        row: StepRow = {
            "losses": self.losses.tolist(),
            "grad_norm": None if outcome.grad_norm is None else float(outcome.grad_norm),
            "lr": outcome.lr,
            "skipped": outcome.skipped,
            "loss_scale": self.loss_scale,
            "watched": {name: float(value) for name, value in self.watched.items()},
            "counts": [],  # A probe that counts replaces this.
            "forward_ms": milliseconds["forward_ms"],
            "backward_ms": milliseconds["backward_ms"],
            "allreduce_ms": milliseconds["allreduce_ms"],
            "optimizer_ms": milliseconds["optimizer_ms"],
        }
        if outcome.omitted:
            row["omitted"] = True
        for key, seen in self.probed.items():
            row[key] = seen
        return row


class _Progress:
    """Keeps the share of the run that is done in a file, which the caller reads."""

    def __init__(self, folder: Path, total_steps: int) -> None:
        self._path = folder / "progress"
        self._total_steps = total_steps
        self._written_at = 0.0

    def report(self, step: int) -> None:
        if time.monotonic() - self._written_at > _PROGRESS_SECONDS:
            self._written_at = time.monotonic()
            self._path.write_text(str(step / self._total_steps))


@torch.no_grad()
def _evaluate(training: Training, split: str, step: int) -> list[Evaluation]:
    """Scores this rank's share of a held-out split. It gives nothing if the workload has no such split."""
    workload = training.workload
    share = training.engine.scoring_share
    place, scorers = share or ScoringShare(place=0, scorers=1)
    dataset = getattr(workload, split)
    if dataset is None:
        return []
    starts = range(0, len(dataset), _EVALUATION_BATCH)
    sums = Evaluation(step=step, split=split, count=0, loss=0.0, score=0.0, out_of=0.0)
    with _evaluation_mode(training.model, broadcasts_buffers=training.job.pipeline_stages == 1):
        # ZeRO-3 gathers weights in each forward pass, so every rank must make equally many. A rank that
        # runs out of batches wraps around, and that pass is not counted.
        for first_of_round in range(0, len(starts), scorers):
            index = first_of_round + place
            start = starts[index % len(starts)]
            samples = list(range(start, min(start + _EVALUATION_BATCH, len(dataset))))
            seed_all(start, training.device)
            inputs, targets = training.fetch(dataset, samples)
            outputs = call_model(training.engine.scored_module, inputs)
            if not share or index >= len(starts):
                continue
            sums["count"] += len(samples)
            sums["loss"] += float(workload.loss(outputs, targets)) * len(samples)
            if workload.accuracy:
                accuracy = workload.accuracy(outputs, targets)
                score, out_of = _as_fraction(accuracy, len(samples))
                sums["score"] += score
                sums["out_of"] += out_of
    return [sums]


def _as_fraction(accuracy: Any, sample_count: int) -> tuple[float, float]:
    """A metric such as F1 gives its own numerator and denominator. Any other is a mean over the samples."""
    if isinstance(accuracy, tuple):
        numerator, denominator = accuracy
        return float(numerator), float(denominator)
    return float(accuracy) * sample_count, float(sample_count)


@contextmanager
def _evaluation_mode(model: nn.Module, broadcasts_buffers: bool) -> Iterator[None]:
    """Switches to evaluation mode, and afterwards leaves training as it was.

    Each rank has running statistics of its own. With rank 0's broadcast, all score one and the same model.
    """
    modes = {module: module.training for module in model.modules()}
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.is_floating_point()]
    if broadcasts_buffers and dist.is_initialized():
        for buffer, _ in saved_buffers:
            dist.broadcast(buffer, 0)
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode
    for buffer, saved in saved_buffers:
        buffer.copy_(saved)


class _Turns:
    """Lets the arms of a timed comparison step one at a time, so that all meet the same machine.

    A byte is passed from arm to arm through named pipes. A rank that waits on one uses no core or GPU.
    """

    def __init__(self, plan: TurnTaking, rank: int, device: torch.device) -> None:
        self._plan = plan
        self._rank = rank
        self._device = device
        self._own_positions = iter([position for position, arm in enumerate(plan.order) if arm == plan.arm])
        # An arm by itself waits for no other, and its ranks may be on several machines.
        self._has_other_arms = len(plan.processes) > 1
        self._pipes_by_arm = []
        if self._has_other_arms:
            for arm, processes in enumerate(plan.processes):
                paths = [f"{plan.folder}/{arm}.{process}" for process in range(processes)]
                # With O_RDWR, opening never blocks and a byte survives until it is read.
                self._pipes_by_arm.append([os.open(path, os.O_RDWR) for path in paths])

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for this arm's next turn, and afterwards wakes the arm that follows.

        `launch/outcome.py` knows a rank that only awaits its turn by this file and function being the
        innermost frame of its stack. So the read must stay here.
        """
        position = next(self._own_positions)
        if position and self._has_other_arms:
            os.read(self._pipes_by_arm[self._plan.arm][self._rank], 1)
        yield
        self.line_up()
        if self._has_other_arms and self._rank == 0 and position + 1 < len(self._plan.order):
            next_arm = self._plan.order[position + 1]
            for pipe in self._pipes_by_arm[next_arm]:
                os.write(pipe, b".")

    def line_up(self) -> None:
        """Waits until every rank and its device are idle."""
        if dist.is_initialized():
            dist.barrier()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
