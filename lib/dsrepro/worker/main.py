"""What does a rank's process do, from its start to its end?

It reads the job from `order.json` in the run's folder, sets itself up, joins the process group, and trains.
It ends by writing `rankN.json` with its results, or `errorN.json` if anything was raised.

The elastic agent in `launch/servers/agent.py` starts each of the three entry points in new processes:

    run_rank                                                 a plain run
    run_rank -> run_rank(resumed=True)                       with `resume_at`
    run_rank -> run_relay -> run_rank(resumed=True)          resuming from fewer ranks
    any of these -> run_witness                              with `replay`
"""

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

import torch
import torch.distributed as dist

from dsrepro.contract.job import Job, Placement, read_order
from dsrepro.contract.recording import read_lines
from dsrepro.contract.results import RankResult
from dsrepro.contract.witness import WITNESS_FILE, WitnessFile
from dsrepro.system.files import write_json
from dsrepro.worker import failure, hollow, patches, provenance
from dsrepro.worker.lifetime import be_supervised, end_with_parent, give_back_large_blocks, mark_while_idle
from dsrepro.worker.loop import resuming, steps
from dsrepro.worker.patches import applied
from dsrepro.worker.probes.calls import around_modules
from dsrepro.worker.recorder.journal import JournalWriter
from dsrepro.worker.witness import repeat_steps

# This program runs a reproducer on a release that cannot be imported without our patches.
_RUN_WITH_PATCHES = (
    "import runpy; from dsrepro.worker.patches import import_deepspeed; import_deepspeed({device!r}); "
    "runpy.run_path({path!r}, run_name='__main__')"
)
# So many characters are kept from the end of what a reproducer prints.
_KEPT_OUTPUT = 4000


def run_rank(order_folder: str, resumed: bool = False) -> None:
    """Runs the job as the rank that the environment names."""
    folder = Path(order_folder)
    rank = int(os.environ["RANK"])
    with _reporting_failure(folder, rank):
        job, placement = read_order(folder)
        if job.script:
            write_json(folder / f"rank{rank}.json", _run_reproducer(job, folder, rank))
            return
        # A rank that waits for a GPU or for its turn is idle too, so only here can idleness mean a deadlock.
        if job.uses_deepspeed and job.device == "cpu" and not placement.turns:
            mark_while_idle(folder / f"idle{rank}")
        preloaded = set(sys.modules)
        device = _set_up_process(job, placement, rank)
        # The reference needs no process group, and a hollow run only pretends to have the other ranks.
        if job.hollow and job.abilities.distributed:
            hollow.join_fake_group(job)
        elif job.abilities.distributed:
            _join_process_group(job, placement, folder / f"group{int(resumed)}", rank)
        if job.hollow:
            hollow.hollow_out(job)
        journal = _start_journal(folder) if job.replay else None

        result = steps.train(job, placement, device, folder, resumed)

        if journal:
            result["collectives"] = journal.totals()
        result["provenance"] = provenance.describe(device, job.uses_deepspeed)
        result["patches"] = applied.patches()
        if rank == 0 and job.replay and job.uses_deepspeed:
            result["known_keys"] = provenance.known_keys()
        if rank == 0 and job.device == "cpu":
            # The release's server imports these ahead of later runs, which then start sooner.
            write_json(folder / "imports.json", [name for name in sys.modules if name not in preloaded])
        _write_result(result, job, folder, rank, resumed)
        if job.abilities.distributed:
            _leave_process_group()


def run_relay(order_folder: str) -> None:
    """Loads and saves the checkpoint on one rank fewer, between the two halves of a run."""
    folder = Path(order_folder)
    rank = int(os.environ["RANK"])
    with _reporting_failure(folder, rank):
        job, placement = read_order(folder)
        job = job.on_fewer_ranks()
        failure.position.step = (job.resume_at or 0) + 1
        device = _set_up_process(job, placement, rank)
        _join_process_group(job, placement, folder / "group_of_relay", rank)
        resuming.relay(job, rank, device, folder)
        _leave_process_group()


def run_witness(order_folder: str) -> None:
    """Repeats the recorded steps. It runs with rank 0's variables, but in no process group."""
    folder = Path(order_folder)
    with _reporting_failure(folder, rank=0):
        job, placement = read_order(folder)
        give_back_large_blocks()
        device = _set_up_process(job, placement, rank=0)
        recordings = [read_lines(folder, rank) for rank in range(job.processes)]
        witnessed = repeat_steps(job, device, folder, recordings)
        result = WitnessFile(witnessed=witnessed, patches=applied.patches(), ran_out=False)
        write_json(folder / WITNESS_FILE, result)


@contextmanager
def _reporting_failure(folder: Path, rank: int) -> Iterator[None]:
    """Leaves the caller a description of any error, and lets it ask for the stack of a rank that hangs."""
    try:
        be_supervised(folder / f"stack{rank}")
        yield
    except BaseException as error:
        write_json(folder / f"error{rank}.json", failure.describe(error, rank))
        sys.exit(1)


def _set_up_process(job: Job, placement: Placement, rank: int) -> torch.device:
    """Takes on the caller's folder and import path, chooses cores and the device, and imports DeepSpeed."""
    os.chdir(placement.cwd)
    sys.path += placement.import_path
    # A cached .pyc would hide an edit made within the same second.
    sys.dont_write_bytecode = True
    ranks_here = int(os.environ["LOCAL_WORLD_SIZE"])
    if placement.turns and hasattr(os, "sched_setaffinity"):
        # On one machine the largest arm decides, so that a rank of any arm gets equally many cores.
        sharing_ranks = ranks_here if placement.nodes else max(placement.turns.processes)
        _pin_to_cores(rank, sharing_ranks)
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


def _pin_to_cores(rank: int, sharing_ranks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    cores_per_rank = max(1, len(cores) // sharing_ranks)
    first = rank * cores_per_rank
    os.sched_setaffinity(0, {cores[(first + offset) % len(cores)] for offset in range(cores_per_rank)})


def _make_cuda_repeatable() -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Otherwise every torch.empty is filled, which DeepSpeed's large buckets would pay for.
    if hasattr(torch.utils, "deterministic"):
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _join_process_group(job: Job, placement: Placement, meeting_file: Path, rank: int) -> None:
    """On one machine ranks meet through a file, which opens no port. On several, at the agents' store."""
    dist.init_process_group(
        "nccl" if job.device == "cuda" else "gloo",
        init_method="env://" if placement.nodes else f"file://{meeting_file}",
        rank=rank,
        world_size=job.processes,
        # The run's own limit must come first, since that names the rank that hangs and not one that waits.
        timeout=timedelta(seconds=placement.time_limit, minutes=1),
    )


def _leave_process_group() -> None:
    # A rank that left early would break the connection under one that is still using it.
    dist.barrier()
    dist.destroy_process_group()


def _start_journal(folder: Path) -> JournalWriter:
    """Starts writing down this rank's collectives, and the modules that it enters between them."""
    journal = JournalWriter(folder, lambda: failure.position.step or 1, may_begin=lambda: True)
    journal.tap()
    around_modules(lambda module, inputs: journal.enter(module), lambda module, outputs: None)
    return journal


def _write_result(result: RankResult, job: Job, folder: Path, rank: int, resumed: bool) -> None:
    # The first half of an interrupted run has another name, so that it is never taken for a whole run.
    first_half = folder / f"interrupted{rank}.json"
    if resumed:
        result = steps.join_results(json.loads(first_half.read_text()), result)
    is_first_half = job.resume_at and not resumed
    write_json(first_half if is_first_half else folder / f"rank{rank}.json", result)


def _run_reproducer(job: Job, folder: Path, rank: int) -> RankResult:
    """Runs `job.script` as a user would: in a new interpreter, with the variables that torchrun gives it."""
    path = folder / f"repro{rank}.py"
    path.write_text(job.script or "", encoding="utf-8")
    # The new interpreter must find the same release as this one.
    spec = util.find_spec("deepspeed")
    assert spec and spec.origin
    release_folder = str(Path(spec.origin).parents[1])
    import_path = [release_folder, os.environ.get("PYTHONPATH")]
    needs_patches = patches.cannot_import_unaided(job.device)
    if needs_patches:
        arguments = ["-c", _RUN_WITH_PATCHES.format(device=job.device, path=str(path))]
    else:
        arguments = [str(path)]
    process = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_path))},
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=end_with_parent,
        check=False,
    )
    if process.returncode < 0:
        raise RuntimeError(f"The script was killed by {signal.Signals(-process.returncode).name}.")
    return {
        "exit": process.returncode,
        "output": process.stdout[-_KEPT_OUTPUT:],
        "errors": process.stderr[-_KEPT_OUTPUT:],
        "patched": needs_patches,
        "provenance": {"deepspeed": metadata.version("deepspeed")},
        "patches": {},
    }
