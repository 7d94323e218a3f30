"""Which other machines do runs go to, and how is a program started on them?

`chosen` reads a list of ssh hosts, or srun's options, from the environment. `Cluster.commands` gives the
command lines that start a program once on each node, and `ask` uses them to learn what the nodes have.
Nothing is copied to a node: each must see this Python and the cache at the same paths.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput
from dsrepro.worker.lifetime import end_with_parent

HOSTS = "DSREPRO_HOSTS"
SLURM = "DSREPRO_SLURM"
# This tells a node its number when it is started without Slurm.
NODE = "DSREPRO_NODE"
MOST_NODES = 256
MOST_SLURM_JOBS = 8
# A host that freezes keeps no time limit, so ssh gives up on it after a minute.
SSH = ("ssh", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=20")


@dataclass(frozen=True)
class Cluster:
    """The nodes that each run is spread over."""

    nodes: int
    hosts: tuple[str, ...] = ()
    """This is empty under Slurm, which chooses the hosts."""
    srun_options: tuple[str, ...] = ()

    @property
    def is_this_machine(self) -> bool:
        return set(self.hosts) == {"localhost"}

    @property
    def jobs_at_once(self) -> int:
        return 1 if self.hosts else MOST_SLURM_JOBS

    def commands(self, program: list[str], nodes: int, alone: bool = False) -> list[list[str]]:
        """The commands that together run `program` once on each of `nodes` nodes, with their standard input.

        With `alone`, Slurm gives no other job those nodes, as a timed run needs.
        """
        if not self.hosts:
            sizes = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
            ours = [*sizes, "--input=all", "--kill-on-bad-exit=1"]
            if alone:
                ours.append("--exclusive")
            return [["srun", "--job-name=dsrepro", *self.srun_options, *ours, *program]]
        numbered = [["env", f"{NODE}={node}", *program] for node in range(nodes)]
        return [
            command if host == "localhost" else [*SSH, host, shlex.join(command)]
            for host, command in zip(self.hosts, numbered, strict=False)
        ]


def chosen() -> Cluster | None:
    """The cluster that the user named, if any. It comes from the environment, so a notebook need not know."""
    hosts = os.environ.get(HOSTS, "").strip()
    slurm = os.environ.get(SLURM, "").strip()
    if hosts and slurm:
        raise BadInput(f"Both {HOSTS} and {SLURM} are set. Choose one.")
    if not (hosts or slurm):
        return None
    cluster = _parse_hosts(hosts) if hosts else _parse_srun_options(slurm)
    if not 1 <= cluster.nodes <= MOST_NODES:
        raise BadInput(f"Runs can span 1 to {MOST_NODES} nodes, not {cluster.nodes}.")
    return cluster


def elsewhere() -> Cluster | None:
    """The chosen cluster, unless all its nodes are this machine and so have the same GPUs."""
    cluster = chosen()
    return None if cluster and cluster.is_this_machine else cluster


@cache
def ask(cluster: Cluster, module: str, shared: Path) -> list[Any]:
    """What a module prints on each node, as JSON. Every node must see this Python and the folder `shared`."""
    # Without these, each node would ask the cluster in its turn.
    variables = [f"{HOSTS}=", f"{SLURM}=", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"]
    program = ["env", f"--chdir={shared}", *variables, sys.executable, "-m", module]
    answers = []
    print("Asking the nodes what they have. A queue may delay this.", file=sys.stderr, flush=True)
    commands = cluster.commands(program, cluster.nodes)
    for name, command in zip(cluster.hosts or ["Slurm"], commands, strict=True):
        if not shutil.which(command[0]):
            raise BadInput(f"Runs cannot be sent to other machines, as {command[0]} is not on PATH.")
        ran = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
            check=False,
        )
        # A login script may print too.
        answers += [json.loads(line) for line in ran.stdout.splitlines() if line.startswith('{"')]
        if ran.returncode:
            raise BadInput(
                f"Nothing could be started on {name}. {' '.join(ran.stderr[-500:].split())} "
                "(Each node needs this Python and the cache, at the same paths as here.)"
            )
    if len(answers) != cluster.nodes:
        raise BadInput(
            f"{len(answers)} of {cluster.nodes} nodes answered. Do not redirect or label their output."
        )
    return answers


def _parse_hosts(text: str) -> Cluster:
    hosts = tuple(text.replace(",", " ").split())
    for host in hosts:
        if not re.fullmatch(r"\w[\w.@-]*", host):
            raise BadInput(
                f"{host!r:.80} is not a host's name. Give names with commas between, as in node1,node2."
            )
    return Cluster(len(hosts), hosts)


def _parse_srun_options(text: str) -> Cluster:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-N", "--nodes", type=int, default=1)
    parser.add_argument("-G", "--gpus")
    try:
        known, others = parser.parse_known_args(shlex.split(text))
    except (argparse.ArgumentError, ValueError) as error:
        raise BadInput(f"The options for Slurm cannot be read: {error}.") from None
    if others and not others[0].startswith("-"):
        raise BadInput(
            f'Slurm takes srun\'s options, such as "--nodes=2 --partition=gpu", not {others[0]!r:.80}.'
        )
    if known.gpus is not None:
        if any(option.startswith("--gpus-per-") for option in others):
            raise BadInput("Give Slurm either --gpus or one of its --gpus-per options, and not both.")
        others.append(f"--gpus-per-node={_gpus_on_each(known.gpus, known.nodes)}")
    return Cluster(known.nodes, srun_options=tuple(others))


def _gpus_on_each(total: str, nodes: int) -> str:
    """Turns --gpus, a job's total, into a number for each node.

    Slurm may spread a total unevenly, and a run on one node would ask for all of it.
    """
    shares = []
    for entry in total.split(","):
        kind, colon, count = entry.rpartition(":")
        if not count.isdecimal() or nodes < 1 or int(count) % nodes:
            raise BadInput(
                f"Ranks are spread evenly, so --gpus must be a multiple of --nodes ({nodes}), "
                f"and {entry!r:.80} is not."
            )
        shares.append(f"{kind}{colon}{int(count) // nodes}")
    return ",".join(shares)
