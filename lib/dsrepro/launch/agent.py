"""Starts one job's ranks with torch's elastic agent, which is torchrun's engine."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed import HashStore
from torch.distributed.elastic import multiprocessing, rendezvous
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from dsrepro.job import read_order
from dsrepro.launch.release_server import end_with_parent
from dsrepro.worker.main import run_rank

_LOOPBACK = "127.0.0.1"
# The ranks meet through a file, so this port is never opened.
_PORT = 29500


class OneMachine(rendezvous.RendezvousHandler):
    """With one agent there is nobody to meet. torch's own handlers listen on every interface."""

    def next_rendezvous(self) -> Any:
        if not hasattr(rendezvous, "RendezvousInfo"):  # Before torch 2.4.
            return HashStore(), 0, 1
        return rendezvous.RendezvousInfo(HashStore(), 0, 1, rendezvous.RendezvousStoreInfo(_LOOPBACK, _PORT))

    def get_backend(self) -> str:
        return "one-machine"

    def get_run_id(self) -> str:
        return "dsrepro"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        return None

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True


def run_agent(folder: Path) -> None:
    os.setsid()
    end_with_parent(signal.SIGKILL)
    with (folder / "log").open("w") as log, Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    job, placement = read_order(folder)
    if placement.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    os.environ["LOCAL_SIZE"] = str(job.processes)
    # Not `elastic_launch`: its LaunchConfig asks whether CUDA is available, which can start the driver.
    spec = WorkerSpec(
        role="rank",
        local_world_size=job.processes,
        entrypoint=_rank,
        args=(str(folder),),
        rdzv_handler=OneMachine(),
        max_restarts=0,
        monitor_interval=0.1,
        master_addr=_LOOPBACK,
        master_port=_PORT,
    )
    start_method = "fork" if safe_to_fork() else "spawn"
    logs: dict[str, Any] = {"log_dir": str(folder / "elastic")}
    if hasattr(multiprocessing, "DefaultLogsSpecs"):  # From torch 2.3.
        logs = {"logs_specs": multiprocessing.DefaultLogsSpecs(**logs)}
    agent: Any = LocalElasticAgent(spec, start_method=start_method, **logs)
    result = agent.run()
    # The result has only the failure that was seen first, which may be a rank that lost its killed peer.
    for rank, process in enumerate(agent._pcontext._pc.processes):
        stopped_by_agent = process.exitcode == -signal.SIGTERM and rank not in result.failures
        if (process.exitcode or 0) < 0 and not stopped_by_agent:
            (folder / "killed").write_text(
                f"Rank {rank} was killed by {signal.Signals(-process.exitcode).name}."
            )
    sys.exit(1 if result.is_failed() else 0)


def safe_to_fork() -> bool:
    """False once CUDA may have started. The driver can be running before torch calls it initialized."""
    if torch.cuda.is_initialized():
        return False
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if str(descriptor.readlink()).startswith(("/dev/nvidia", "/dev/dxg")):
                return False
    return True


def _rank(folder: str) -> None:
    end_with_parent(signal.SIGKILL)
    # The agent's handlers were inherited, and would turn being stopped into an error of this rank's.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    run_rank(folder)
