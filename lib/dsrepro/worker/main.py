"""A rank's life: read the order, set the process up, train, and write what happened."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsrepro.contract.job import Job, Placement, read_order
from dsrepro.contract.recording import read_lines
from dsrepro.contract.witness import WITNESS_FILE, WitnessFile
from dsrepro.system.files import write_json
from dsrepro.worker import failure, hollow, patches, provenance
from dsrepro.worker.lifetime import be_supervised, end_with_parent, give_back_large_blocks, mark_while_idle
from dsrepro.worker.loop import resuming, steps
from dsrepro.worker.patches import applied
from dsrepro.worker.probes.calls import around_modules
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.witness import repeat_steps

# MERGED: (was script.py) Runs a reproducer as one rank: in a new interpreter, with the variables that
# MERGED: torchrun gives it.


_PATCHED = (
    "import runpy; from dsrepro.worker.patches import import_deepspeed; import_deepspeed({device!r}); "
    "runpy.run_path({path!r}, run_name='__main__')"
)


def run(job: Job, folder: Path, rank: int) -> dict[str, Any]:
    path = folder / f"repro{rank}.py"
    path.write_text(job.script or "", encoding="utf-8")
    spec = util.find_spec("deepspeed")
    assert spec and spec.origin
    first = [str(Path(spec.origin).parents[1]), os.environ.get("PYTHONPATH")]
    patched = patches.cannot_import_unaided(job.device)
    arguments = ["-c", _PATCHED.format(device=job.device, path=str(path))] if patched else [str(path)]
    ran = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, first))},
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=end_with_parent,
        check=False,
    )
    if ran.returncode < 0:
        raise RuntimeError(f"The script was killed by {signal.Signals(-ran.returncode).name}.")
    said = {"exit": ran.returncode, "output": ran.stdout[-4000:], "errors": ran.stderr[-4000:]}
    return said | {
        "patched": patched,
        "provenance": {"deepspeed": metadata.version("deepspeed")},
        "patches": {},
    }


# MERGED: (was main.py) A rank's life: read the order, set the process up, train, and write what happened.


def run_rank(order_folder: str, resumed: bool = False) -> None:
    folder, rank = Path(order_folder), int(os.environ["RANK"])
    with _supervised(folder, rank):
        job, placement = read_order(folder)
        if job.script:
            write_json(folder / f"rank{rank}.json", run(job, folder, rank))
            return
        if job.uses_deepspeed and job.device == "cpu" and not placement.turns:
            mark_while_idle(folder / f"idle{rank}")
        preloaded = set(sys.modules)
        device = _set_up(job, placement, rank)
        # The reference needs no process group.
        if job.hollow and job.abilities.distributed:
            hollow.join(job)
        elif job.abilities.distributed:
            _join(job, placement, folder / f"group{int(resumed)}", rank)
        if job.hollow:
            hollow.hollow_out(job)
        journal = _journal_in(folder) if job.replay else None
        result = steps.train(job, placement, device, folder, resumed)
        if journal:
            result["collectives"] = journal.totals()
        result |= {
            "provenance": provenance.describe(device, job.uses_deepspeed),
            "patches": applied.patches(),
        }
        if rank == 0 and job.replay and job.uses_deepspeed:
            result["known_keys"] = provenance.known_keys()
        if rank == 0 and job.device == "cpu":
            write_json(folder / "imports.json", [name for name in sys.modules if name not in preloaded])
        # Under another name, so that half a run is never taken for a whole one.
        earlier = folder / f"interrupted{rank}.json"
        if resumed:
            result = steps.joined(json.loads(earlier.read_text()), result)
        write_json(earlier if job.resume_at and not resumed else folder / f"rank{rank}.json", result)
        if job.abilities.distributed:
            # A rank that left early would break the connection under one that is still using it.
            dist.barrier()
            dist.destroy_process_group()


def run_relay(order_folder: str) -> None:
    """Between the two halves of a run that resumes from fewer ranks."""
    folder, rank = Path(order_folder), int(os.environ["RANK"])
    with _supervised(folder, rank):
        job, placement = read_order(folder)
        job, failure.position.step = job.on_fewer_ranks(), (job.resume_at or 0) + 1
        device = _set_up(job, placement, rank)
        _join(job, placement, folder / "group_of_relay", rank)
        resuming.relay(job, rank, device, folder)
        dist.barrier()
        dist.destroy_process_group()


def run_witness(order_folder: str) -> None:
    """In rank 0's place and with its variables, but in no process group."""
    folder = Path(order_folder)
    with _supervised(folder, 0):
        job, placement = read_order(folder)
        give_back_large_blocks()
        device = _set_up(job, placement, 0)
        recordings = [read_lines(folder, rank) for rank in range(job.processes)]
        witnessed = repeat_steps(job, device, folder, recordings)
        write_json(
            folder / WITNESS_FILE, WitnessFile(witnessed=witnessed, patches=applied.patches(), ran_out=False)
        )


@contextmanager
def _supervised(folder: Path, rank: int) -> Iterator[None]:
    try:
        be_supervised(folder / f"stack{rank}")
        yield
    except BaseException as error:
        write_json(folder / f"error{rank}.json", failure.describe(error, rank))
        sys.exit(1)


def _journal_in(folder: Path) -> JournalWriter:
    journal = JournalWriter(folder, lambda: failure.position.step or 1, may_begin=lambda: True)
    journal.tap()
    around_modules(lambda module, inputs: journal.enter(module), lambda module, outputs: None)
    return journal


def _set_up(job: Job, placement: Placement, rank: int) -> torch.device:
    os.chdir(placement.cwd)
    sys.path += placement.import_path
    # A cached .pyc would hide an edit made within the same second.
    sys.dont_write_bytecode = True
    ranks_here = int(os.environ["LOCAL_WORLD_SIZE"])
    if placement.turns and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        share = max(1, len(cores) // (ranks_here if placement.nodes else max(placement.turns.processes)))
        os.sched_setaffinity(0, {cores[(rank * share + each) % len(cores)] for each in range(share)})
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if job.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        _make_cuda_repeatable()
        # An offloaded optimizer works on the host's cores, and one thread would make it look slow.
        cores_here = len(os.sched_getaffinity(0))
        torch.set_num_threads(cores_here if placement.turns else max(1, cores_here // ranks_here))
    if job.uses_deepspeed:
        patches.import_deepspeed(job.device)
    return device


def _join(job: Job, placement: Placement, meeting_file: Path, rank: int) -> None:
    """On one machine ranks meet through a file, which opens no port. On several, at the agents' store."""
    dist.init_process_group(
        "nccl" if job.device == "cuda" else "gloo",
        init_method="env://" if placement.nodes else f"file://{meeting_file}",
        rank=rank,
        world_size=job.processes,
        # Later than the run's own limit, at which the rank that hangs is named and not one that waits.
        timeout=timedelta(seconds=placement.time_limit, minutes=1),
    )


def _make_cuda_repeatable() -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Otherwise every torch.empty is filled, which DeepSpeed's large buckets would pay for.
    if hasattr(torch.utils, "deterministic"):
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
