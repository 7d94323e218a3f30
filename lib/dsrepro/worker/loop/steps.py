"""The training loop that every engine shares, and what it records."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dsrepro.contract.job import Job, Placement, TurnTaking
from dsrepro.contract.memory import StepMemory
from dsrepro.system.errors import BadInput
from dsrepro.worker import failure, hollow, nvme
from dsrepro.worker.loop import resuming
from dsrepro.worker.loop.recorded import RecordedLoop, naming_other_precisions
from dsrepro.worker.loop.training import Training, call, make_workload, seed_all
from dsrepro.worker.probes.asked import memory_probe, probes_for
from dsrepro.worker.probes.counts import Coverage
from dsrepro.worker.probes.memory import sides
from dsrepro.worker.probes.streams.probe import StreamsProbe
from dsrepro.worker.probes.timer import PhaseTimer
from dsrepro.worker.provenance import peak_memory

# MERGED: (was evaluation.py) Scores rank 0's model on held-out data, with the work shared among the ranks.


BATCH = 64


@torch.no_grad()
def evaluate(training: Training, split: str, step: int) -> list[dict[str, Any]]:
    """This rank's sums over its share of the split; nothing if the workload has no such split."""
    workload, share = training.workload, training.engine.scoring_share
    place, processes = share or (0, 1)
    dataset = getattr(workload, split)
    if dataset is None:
        return []
    starts = range(0, len(dataset), BATCH)
    loss = score = out_of = 0.0
    count = 0
    with _scoring(training.model, same_buffers=training.job.pipeline_stages == 1):
        # ZeRO-3 gathers weights in each forward pass, so every rank must make equally many.
        for first in range(0, len(starts), processes):
            index = first + place
            start = starts[index % len(starts)]
            samples = list(range(start, min(start + BATCH, len(dataset))))
            seed_all(start, training.device)
            inputs, targets = training.fetch(dataset, samples)
            outputs = call(training.engine.scored_module, inputs)
            if share and index < len(starts):
                count += len(samples)
                loss += float(workload.loss(outputs, targets)) * len(samples)
                if workload.accuracy:
                    value = workload.accuracy(outputs, targets)
                    part, whole = (
                        value if isinstance(value, tuple) else (float(value) * len(samples), len(samples))
                    )
                    score, out_of = score + float(part), out_of + float(whole)
    return [{"step": step, "split": split, "count": count, "loss": loss, "score": score, "out_of": out_of}]


@contextmanager
def _scoring(model: nn.Module, same_buffers: bool) -> Iterator[None]:
    """Evaluation mode with rank 0's running statistics, leaving training as it was."""
    modes = {module: module.training for module in model.modules()}
    own = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.is_floating_point()]
    if same_buffers and dist.is_initialized():
        for buffer, _ in own:
            dist.broadcast(buffer, 0)
    model.eval()
    yield
    for module, mode in modes.items():
        module.training = mode
    for buffer, value in own:
        buffer.copy_(value)


# MERGED: (was turns.py) Lets arms that are alive together step one at a time, so that all meet the same
# MERGED: machine.


class Turns:
    """Passes a byte from arm to arm through named pipes. A rank that waits on one uses no core or GPU."""

    def __init__(self, plan: TurnTaking, rank: int, device: torch.device) -> None:
        self._plan, self._rank, self._device = plan, rank, device
        self._positions = iter([position for position, arm in enumerate(plan.order) if arm == plan.arm])
        # An arm by itself waits for no other, and its ranks may be on several machines.
        self._shared = len(plan.processes) > 1
        # Read and write, so that opening never blocks and a byte survives until it is read.
        self._pipes = [
            [os.open(f"{plan.folder}/{arm}.{each}", os.O_RDWR) for each in range(processes)]
            for arm, processes in enumerate(plan.processes)
            if self._shared
        ]

    @contextmanager
    def turn(self) -> Iterator[None]:
        position = next(self._positions)
        if position and self._shared:
            os.read(self._pipes[self._plan.arm][self._rank], 1)
        yield
        self.line_up()
        if self._shared and self._rank == 0 and position + 1 < len(self._plan.order):
            for pipe in self._pipes[self._plan.order[position + 1]]:
                os.write(pipe, b".")

    def line_up(self) -> None:
        """Waits until every rank and its device are idle."""
        if dist.is_initialized():
            dist.barrier()
        if self._device.type == "cuda":
            torch.cuda.synchronize()


# MERGED: (was steps.py) The training loop that every engine shares, and what it records.


# Reading a value waits for the device, so values are read many steps at a time.
READ_EVERY = 200
PROGRESS_SECONDS = 0.25
_BY_STEP = ("steps", "evaluations", "memory", "coverage")


def train(
    job: Job, placement: Placement, device: torch.device, folder: Path, resumed: bool
) -> dict[str, Any]:
    """All of a run's steps or, if it is interrupted, those before or after its checkpoint."""
    failure.position.step, job = 0, resuming.configured(job, loads=resumed)
    job = nvme.in_scratch(job, folder)
    coverage = Coverage() if job.coverage else None
    stretches: list[StepMemory] = []
    memory, device = memory_probe(job, device, stretches.append)
    streams = StreamsProbe() if job.streams else None
    device = sides.DEVICE if streams else device
    training = Training(job, make_workload(job, device), int(os.environ["RANK"]), device)
    if streams:
        streams.scale_sizes(job, training.model)
    recorded = RecordedLoop(training, folder) if job.replay else None
    (recorded or training).start(job.hooks)
    per_epoch = training.sampler.steps_per_epoch
    with memory.blocks.uncounted() if memory else nullcontext():
        settings = training.engine.settings() | {"steps per epoch": per_epoch}
    total = job.epochs * per_epoch if job.epochs else job.steps
    first, last = _span(job, total, resumed)
    if resumed:
        failure.position.step = first
        resuming.load(training, folder)
    if recorded:
        recorded.attach(settings)
    turns = Turns(placement.turns, training.rank, device) if placement.turns else None
    probes = probes_for(training)
    if streams:
        streams.begin(training)
        probes["streams"] = streams
    eval_every = job.eval_every or (per_epoch if job.epochs else total)
    steps: list[dict[str, Any]] = []
    unread: list[dict[str, Any]] = []
    evaluations = []
    is_scored = not (turns or streams)
    told = 0.0

    for step in range(first, last + 1):
        failure.position.step, loss_scale = step, training.engine.loss_scale
        with turns.turn() if turns else nullcontext(), naming_other_precisions(training):
            batches = training.batches(step)
            if turns:
                turns.line_up()
            with ExitStack() as probing:
                for probe in probes.values():
                    probing.enter_context(probe)
                if recorded and step <= job.replay:
                    outcome = recorded.step(step, batches)
                else:
                    outcome = training.engine.train_step(batches)
        unread.append(
            {
                "losses": training.take_losses(),
                "grad_norm": outcome.grad_norm,
                "lr": outcome.lr,
                "skipped": outcome.skipped,
                **({"omitted": True} if outcome.omitted else {}),
                "loss_scale": loss_scale,
                "marks": training.timer.take(),
                "watched": training.watch(),
                "counts": [],
                **{key: probe.take() for key, probe in probes.items()},
            }
        )
        if step == last or memory or (step % READ_EVERY == 0 and not turns):
            steps += [_read(row, training.timer) for row in unread]
            unread.clear()
        if (step % eval_every == 0 or step == total) and is_scored:
            evaluations += evaluate(training, "evaluation", step)
        if training.rank == 0 and not turns and time.monotonic() - told > PROGRESS_SECONDS:
            told = time.monotonic()
            (folder / "progress").write_text(str(step / total))

    if last < total:
        resuming.save(training, folder)
    elif is_scored:
        evaluations += evaluate(training, "test", total)
    if memory:
        memory.finish()
    if memory and job.hollow:
        stretches[-1]["outlook"] = memory.outlook(hollow.made)
    return {
        "memory": stretches,
        "coverage": coverage.take() if coverage else [],
        "steps": steps,
        "evaluations": evaluations,
        "replay": [],  # Readers of format 1 expect it. Earlier versions kept their measurements here.
        "settings": settings,
        "peak_memory": peak_memory(device),
    }


def joined(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """One rank's results from before and after a checkpoint."""
    added = {key: earlier[key] + later[key] for key in _BY_STEP}
    return later | added | {"peak_memory": max(earlier["peak_memory"], later["peak_memory"])}


def _span(job: Job, total: int, resumed: bool) -> tuple[int, int]:
    if not job.resume_at:
        return 1, total
    if job.resume_at >= total:
        raise BadInput(f"resume_at is {job.resume_at}, which leaves none of {total} steps to resume.")
    return (job.resume_at + 1, total) if resumed else (1, job.resume_at)


def _read(row: dict[str, Any], timer: PhaseTimer) -> dict[str, Any]:
    marks = row.pop("marks")
    row["losses"] = row["losses"].tolist()
    row["grad_norm"] = None if row["grad_norm"] is None else float(row["grad_norm"])
    row["watched"] = {name: float(value) for name, value in row["watched"].items()}
    return row | timer.milliseconds(marks)
