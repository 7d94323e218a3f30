"""How are one job's ranks started? By torch's elastic agent, which is torchrun's engine.

A release server forks a process that calls `run_agent`, and on a cluster each node calls `run_ranks`. The
ranks get torchrun's variables, and write their own results into the job's folder. Only a rank that a signal
killed cannot, so the agent writes that down. In a replayed run the witness starts once the ranks have ended,
so that the two never hold memory together.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch.distributed import HashStore, PrefixStore, Store, TCPStore
from torch.distributed.elastic import multiprocessing, rendezvous
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from dsrepro.contract.job import Job, Placement, read_order
from dsrepro.contract.witness import WITNESS_FILE, WitnessFile, empty_witness_result
from dsrepro.launch.machine.driver import has_started
from dsrepro.system import shared_gpu
from dsrepro.system.files import write_json
from dsrepro.worker.lifetime import end_with_parent, use_batch_scheduling
from dsrepro.worker.main import run_rank, run_relay, run_witness

LOOPBACK = "127.0.0.1"


@dataclass
class Meeting:
    """Where a job's agents meet. With one agent and ranks that meet through a file, no port is opened."""

    store: Store = field(default_factory=HashStore)
    address: str = LOOPBACK
    port: int = 29500
    node: int = 0
    nodes: int = 1

    @classmethod
    def hosted(cls, address: str, nodes: int = 1) -> "Meeting":
        """Opens the store on our own socket, as torch's listens on every interface even for one machine."""
        listener = socket.create_server((LOOPBACK if address == LOOPBACK else "", 0), backlog=1024)
        port = listener.getsockname()[1]
        store = TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return cls(store, address, port, 0, nodes)

    @classmethod
    def joined(cls, address: str, port: int, node: int, nodes: int) -> "Meeting":
        return cls(TCPStore(address, port, is_master=False), address, port, node, nodes)


def run_agent(folder: Path) -> None:
    """Runs a job on this machine."""
    job, placement = read_order(folder)

    def meet(resumed: bool) -> Meeting:
        # A script joins its process group as it would under torchrun, and for that it needs a port.
        return Meeting.hosted(LOOPBACK) if job.script else Meeting()

    run_ranks(folder, job, placement, meet)


def run_ranks(folder: Path, job: Job, placement: Placement, meet: Callable[[bool], Meeting]) -> None:
    """Runs this node's share of the ranks and then the witness, and exits with 1 if any of them fails.

    A job with `resume_at` is launched twice, so that it resumes in new processes as a real run does. `meet`
    is told which of the two launches it is for.
    """
    if job.device == "cpu" and not placement.turns:
        use_batch_scheduling()
    meetings = []  # These are kept open, as another node may still be leaving the first.
    launches = (False, True) if job.resume_at and not job.script else (False,)
    for resumed in launches:
        if resumed and job.resume_from == "fewer ranks":
            relay = partial(run_relay, str(folder))
            if not _launch_ranks(folder, job.on_fewer_ranks(), placement.gpus, Meeting(), relay):
                sys.exit(1)
        meetings.append(meet(resumed))
        rank_main = partial(run_rank, str(folder), resumed)
        if not _launch_ranks(folder, job, placement.gpus, meetings[-1], rank_main):
            sys.exit(1)
    if job.replay and not job.script and meetings[0].node == 0:
        _run_witness_and_exit(folder, job, placement.gpus)


def _launch_ranks(folder: Path, job: Job, gpus: list[str], meeting: Meeting, run: Callable[[], None]) -> bool:
    """Calls `run` in each of this node's ranks, waits for them, and says whether all succeeded."""
    ranks_by_node = [len(range(node, job.processes, meeting.nodes)) for node in range(meeting.nodes)]
    # DeepSpeed's own launcher sets this variable, and torchrun does not.
    os.environ["LOCAL_SIZE"] = str(ranks_by_node[meeting.node])
    # `elastic_launch` is avoided: its LaunchConfig asks if CUDA is available, which can start the driver.
    spec = WorkerSpec(
        role="rank",
        local_world_size=ranks_by_node[meeting.node],
        entrypoint=_in_child,
        args=(run, gpus),
        rdzv_handler=_PrearrangedRendezvous(meeting),
        max_restarts=0,
        monitor_interval=0.02,
        master_addr=meeting.address,
        master_port=meeting.port,
    )
    logs: dict[str, Any] = {"log_dir": str(folder / f"elastic{meeting.node}")}
    if hasattr(multiprocessing, "DefaultLogsSpecs"):  # From torch 2.3.
        logs = {"logs_specs": multiprocessing.DefaultLogsSpecs(**logs)}
    agent = Agent(spec, start_method=_start_method(), **logs)
    result = agent.run()
    _note_killed_rank(folder, agent, result, first_rank=sum(ranks_by_node[: meeting.node]))
    return not result.is_failed()


def _note_killed_rank(folder: Path, agent: "Agent", result: RunResult, first_rank: int) -> None:
    """Writes down the first rank that a signal ended, other than the agent's own SIGTERM."""
    # The result has only the failure that was seen first, which may be a rank that lost its killed peer.
    for rank, process in enumerate(agent.processes, first_rank):
        has_ended_first = rank in result.failures or process in agent.ended
        stopped_by_agent = process.exitcode == -signal.SIGTERM and not has_ended_first
        if (process.exitcode or 0) < 0 and not stopped_by_agent:
            write_json(folder / "killed", [rank, signal.Signals(-process.exitcode).name])
            break


def _start_method() -> str:
    """A fork keeps the imports, but cannot use CUDA once the driver has started in its parent."""
    return "spawn" if has_started() else "fork"


def _in_child(run: Callable[..., None], gpus: list[str], *arguments: Any) -> None:
    """This is the first function of each rank's process, and of the witness's."""
    end_with_parent(signal.SIGKILL)
    # The agent's handlers were inherited, and would turn being stopped into an error of this rank's.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if gpus:
        os.environ.update(gpu_variables(gpus, os.environ))
        if forget := getattr(torch.cuda.device_count, "cache_clear", None):  # Before torch 2.4.
            forget()
    run(*arguments)


def gpu_variables(gpus: list[str], given: Mapping[str, str]) -> dict[str, str]:
    """What a rank with the launcher's variables `given` needs to find its own of the job's `gpus`."""
    rank = int(given["RANK"])
    if len(set(gpus)) < len(gpus):
        return shared_gpu.environment_for_rank(gpus[rank], rank)
    first_rank_here = rank - int(given["LOCAL_RANK"])
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(
            gpus[first_rank_here : first_rank_here + int(given["LOCAL_WORLD_SIZE"])]
        )
    }


def _run_witness_and_exit(folder: Path, job: Job, gpus: list[str]) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", LOCAL_SIZE="1")
    context: Any = get_context(_start_method())
    witness = context.Process(target=_in_child, args=(run_witness, gpus[:1], str(folder)))
    witness.start()
    witness.join()
    # A reference hook changes what the run should have done, and only the witness can apply it.
    absence = None if job.reference_hooks else _lack_of_memory(folder, witness.exitcode)
    if absence:
        # It holds the whole model, so it may not fit where the ranks did. Their recording is still judged.
        witnessed = empty_witness_result(job.recipe.clipping, absence)
        write_json(folder / WITNESS_FILE, WitnessFile(witnessed=witnessed, patches={}, ran_out=True))
        sys.exit(0)
    if witness.exitcode < 0:
        write_json(folder / "killed", [0, signal.Signals(-witness.exitcode).name])
    sys.exit(bool(witness.exitcode))


def _lack_of_memory(folder: Path, exit_code: int) -> str | None:
    """Says how the witness ran out of memory, if it did. The ranks have finished, so any error is its own."""
    if exit_code == -signal.SIGKILL:
        return "the second model was killed, which usually means that memory ran out"
    error = folder / "error0.json"
    if error.exists() and json.loads(error.read_text())["ran_out"]:
        return "the second model ran out of memory"
    return None


class _PrearrangedRendezvous(rendezvous.RendezvousHandler):
    """Tells torch's agent what the `Meeting` has already settled. No node ever joins or leaves."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting

    @property
    def use_agent_store(self) -> bool:
        return isinstance(self._meeting.store, TCPStore)

    def next_rendezvous(self) -> Any:
        meeting = self._meeting
        place = PrefixStore("agents", meeting.store), meeting.node, meeting.nodes
        if not hasattr(rendezvous, "RendezvousInfo"):  # Before torch 2.4.
            return place
        return rendezvous.RendezvousInfo(
            *place, rendezvous.RendezvousStoreInfo(meeting.address, meeting.port)
        )

    def get_backend(self) -> str:
        # Older agents let ranks use their store only under this name.
        return "static" if self.use_agent_store else "one-machine"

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


class Agent(LocalElasticAgent):
    """torch's agent stops the other ranks with SIGTERM when one fails, so this notes which ended first."""

    ended: list[Any]

    @property
    def processes(self) -> list[Any]:
        context: Any = self._pcontext
        return list(context._pc.processes)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self.ended = [process for process in self.processes if not process.is_alive()]
        return super()._monitor_workers(worker_group)
