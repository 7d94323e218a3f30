"""How does a job run on other machines? `start_nodes` is the caller's end, and `serve` is each node's.

A node is told the job's folder on its standard input, and stops the job when that input closes. The nodes
find each other through files in that folder: each writes its host name, and node 0 writes the port of the
agents' store.
"""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from dsrepro.contract.job import read_order
from dsrepro.launch.machine.cluster import NODE
from dsrepro.launch.servers import supervision
from dsrepro.system.files import write_json
from dsrepro.worker.lifetime import end_with_parent

POLL_SECONDS = 0.05
# The node that fails first may not be the one where the fault is, and that one needs time to say so.
GRACE_SECONDS = 1


def start_nodes(folder: Path, commands: list[list[str]]) -> None:
    """Starts the commands, and returns when all have ended or one has failed."""
    # They get sessions of their own, since srun cancels its job on SIGTERM and cannot on our SIGKILL.
    started = [
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )
        for command in commands
    ]
    for process in started:
        assert process.stdin
        process.stdin.write(os.fsencode(folder) + b"\n")
        process.stdin.flush()
    while True:
        exit_codes = [process.poll() for process in started]
        if None not in exit_codes or any(exit_codes):
            return
        time.sleep(POLL_SECONDS)


def serve() -> None:
    """Runs this node's agent until it ends, the time limit passes, or the input closes."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))
    folder = Path(os.fsdecode(sys.stdin.buffer.readline().removesuffix(b"\n")))
    node = int(os.environ.get(NODE) or os.environ["SLURM_PROCID"])
    _, placement = read_order(folder)
    agent = multiprocessing.get_context("fork").Process(target=_run_agent, args=(folder, node))
    agent.start()
    try:
        # The time limit starts here, after any wait in a queue.
        if not wait([0, agent.sentinel], placement.time_limit):
            (folder / "timed_out").touch()
            supervision.ask_for_stacks(agent, folder)
        agent.join(0.1)
    finally:
        supervision.kill(agent)
    if agent.exitcode:
        time.sleep(GRACE_SECONDS)
        sys.exit(1)


def _run_agent(folder: Path, node: int) -> None:
    supervision.detach(folder / f"log{node}")
    # This imports torch, so it waits until the output goes to the log and the time limit is running.
    from dsrepro.launch.servers.agent import LOOPBACK, Meeting, run_ranks

    job, placement = read_order(folder)
    write_json(folder / f"node{node}.json", socket.gethostname())
    hosts = [_read_when_written(folder / f"node{other}.json") for other in range(placement.node_count)]
    one_machine = len(set(hosts)) == 1
    if one_machine:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    address = LOOPBACK if one_machine else hosts[0]

    def meet(resumed: bool) -> Meeting:
        port_file = folder / f"port{int(resumed)}.json"
        if node:
            return Meeting.joined(address, _read_when_written(port_file), node, len(hosts))
        meeting = Meeting.hosted(address, len(hosts))
        write_json(port_file, meeting.port)
        return meeting

    run_ranks(folder, job, placement, meet)


def _read_when_written(path: Path) -> Any:
    # Listing the folder makes NFS look again.
    while path not in path.parent.iterdir():
        time.sleep(POLL_SECONDS)
    return json.loads(path.read_text())


if __name__ == "__main__":
    serve()
