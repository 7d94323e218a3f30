"""Did a job finish, and if not, whose failure was it? This file reads the folder of a job that has ended.

The runner calls `collect`, which gives a `Record` and removes the folder. These files may be in it:

    rankN.json    rank N's results, if it finished      killed      the rank that a signal ended, and which
    errorN.json   the exception that rank N raised      timed_out   a node reached the time limit
    stackN        where rank N was at the time limit    idleN       rank N was not using the processor then
    nodeN.json    the host name of node N               log*        what the ranks printed

A replayed run also has each rank's recording, and the witness's results. `_failure` decides between `crashed`
and `cannot_test` when any result is missing.
"""

import json
import re
import shutil
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from dsrepro.contract.failure import RankFailure
from dsrepro.contract.recording import read_lines
from dsrepro.contract.witness import WITNESS_FILE, WitnessFile
from dsrepro.launch.machine import devices
from dsrepro.launch.planning import Plan
from dsrepro.launch.store import RankResults
from dsrepro.system.cache import cache_root
from dsrepro.system.errors import BadInput, DiskFull
from dsrepro.system.privacy import scrub
from dsrepro.values.journals import read_journals
from dsrepro.values.record import Record

MESSAGE_LIMIT = 600
LOG_LIMIT = 4000
FULL_BELOW_BYTES = 1 << 16
# A person, a scheduler or the system sends these. Any other, such as SIGSEGV, comes from the code that ran.
_SIGNALS_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")
# torch.distributed raises these in a rank whose peer has gone.
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|DistNetworkError")
_OUR_FRAME = re.compile(r'^ *File ".*/dsrepro/(worker|launch)/.*\n', re.MULTILINE)
_BUILDING = re.compile("/op_builder/|/cpp_extension.py")
# A dumped stack has its innermost frame first, so these two match only the first path in quotes.
_IN_TRAINING_LIBRARY = re.compile(r'\A[^"]*"[^"]*/(torch|deepspeed)/')
_AWAITS_TURN = re.compile(r'\A[^"]*"[^"]*worker/loop/steps.py", line \d+ in turn\b')


def collect(plan: Plan, folder: Path, timed_out: bool) -> Record:
    """The record of the job that ran in `folder`, which is then removed."""
    try:
        results = [folder / f"rank{rank}.json" for rank in range(plan.job.processes)]
        is_recorded = plan.job.replay and not plan.job.script
        awaited = [*results, folder / WITNESS_FILE] if is_recorded else results
        # Listing the folder makes NFS look again.
        if not set(awaited) <= set(folder.glob("*")):
            return replace(_failure(plan, folder, timed_out), journals=read_journals(folder))
        raw: RankResults = [json.loads(path.read_text()) for path in results]
        witness: WitnessFile | None = None
        if is_recorded:
            witness = json.loads((folder / WITNESS_FILE).read_text())
        if witness:
            _add_recordings(raw, folder, witness)
        processor_name, _ = devices.processor()
        raw[0]["provenance"] |= {"processor": processor_name, "cores": devices.cores()}
        node_count = len(list(folder.glob("node*.json")))
        if node_count:
            raw[0]["provenance"]["nodes"] = node_count
        return plan.record("finished", raw=raw, ran_out=bool(witness and witness["ran_out"]))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _add_recordings(raw: RankResults, folder: Path, witness: WitnessFile) -> None:
    """Rank 0's result also holds what belongs to the whole run, such as the witness's results."""
    for rank, result in enumerate(raw):
        result["recording"] = read_lines(folder, rank)
    raw[0]["witnessed"] = witness["witnessed"]
    raw[0]["patches"] |= witness["patches"]


def _failure(plan: Plan, folder: Path, timed_out: bool) -> Record:
    """The record of a job that lacks a result. It names the rank that failed first, as others only follow."""
    errors: list[RankFailure] = sorted(
        (json.loads(path.read_text()) for path in folder.glob("error*.json")), key=itemgetter("time")
    )
    _raise_disk_fault(folder, errors)
    own_errors = [error for error in errors if not _LOST_PEER.search(error["message"])]
    killed_rank = -1
    signal_name = ""
    if (folder / "killed").exists():
        killed_rank, signal_name = json.loads((folder / "killed").read_text())
    timed_out = timed_out or (folder / "timed_out").exists()

    # A signal explains the failure unless the time limit had passed, or that rank had raised an error first.
    if signal_name and not timed_out and all(error["rank"] != killed_rank for error in own_errors):
        return _killed_record(plan, folder, killed_rank, signal_name)
    if timed_out and not own_errors:
        return _timed_out_record(plan, folder)
    if own_errors:
        return _raised_record(plan, own_errors[0])
    if errors:
        lost = "A node was lost." if any(folder.glob("node*.json")) else "The ranks lost each other."
        return _failure_record(plan, "cannot_test", f"{lost} {errors[0]['message']}")
    # This says nothing about the release: a launcher or a scheduler has failed, or was stopped.
    last_lines = " ".join(_logs(folder).strip().splitlines()[-2:])
    return _failure_record(plan, "cannot_test", f"The ranks ended without a result or an error. {last_lines}")


def _raise_disk_fault(folder: Path, errors: list[RankFailure]) -> None:
    """A full disk says nothing of the run, so it is raised and not made into a record."""
    for error in errors:
        if code := error["disk_errno"]:
            raise DiskFull.under(cache_root(), code)
    # A rank that cannot write cannot say why it failed.
    if folder.exists() and shutil.disk_usage(folder).free < FULL_BELOW_BYTES:
        raise DiskFull.under(cache_root())


def _killed_record(plan: Plan, folder: Path, rank: int, signal_name: str) -> Record:
    message = f"Rank {rank} was killed by {signal_name}."
    if signal_name == "SIGKILL":
        message += " That usually means that the machine ran out of memory."
    if signal_name in _SIGNALS_FROM_OUTSIDE:
        return _failure_record(plan, "crashed", message, ran_out=True, origin="machine", failed_rank=rank)
    return _failure_record(plan, "crashed", message, scrub(_logs(folder))[-LOG_LIMIT:], failed_rank=rank)


def _timed_out_record(plan: Plan, folder: Path) -> Record:
    """Tells from the ranks' stacks whether the job was waiting, building a kernel, deadlocked or slow."""
    stack_files = [folder / f"stack{rank}" for rank in range(plan.job.processes)]
    stacks = [stack.read_text(errors="replace") if stack.exists() else "" for stack in stack_files]
    details = "".join(
        f"Rank {rank}: {_OUR_FRAME.sub('', stack_text)}\n"
        for rank, stack_text in enumerate(stacks)
        if stack_text
    )
    stopped = f"Stopped at the time limit of {plan.run.time_limit:g} s."
    advice = "Raise the limit if it needs more."
    if all(_AWAITS_TURN.search(stack_text) for stack_text in stacks):
        return _failure_record(
            plan, "cannot_test", f"{stopped} It was waiting for another arm's step. {advice}", ran_out=True
        )
    if any(_BUILDING.search(stack_text) for stack_text in stacks):
        message = f"{stopped} A kernel was being built. {advice}"
        return _failure_record(plan, "cannot_test", message, ran_out=True, origin="machine")
    # DeepSpeed is blamed only if no rank was computing, all were inside it or torch, and one had come through
    # it.
    all_idle = all((folder / f"idle{rank}").exists() for rank in range(len(stacks)))
    if all_idle and all(map(_IN_TRAINING_LIBRARY.search, stacks)) and "/deepspeed/" in details:
        message = f"{stopped} The ranks are deadlocked: all were waiting, and none used the processor."
        return _failure_record(plan, "crashed", message, details, ran_out=True, raised_in="deepspeed")
    return _failure_record(
        plan, "crashed", f"{stopped} {_where_stuck(stacks)} {advice}", details, ran_out=True
    )


def _where_stuck(stacks: list[str]) -> str:
    """Says where the first rank was that was not waiting in a collective."""
    for rank, stack in enumerate(stacks):
        innermost = re.search(r'File "(.*)", line (\d+) in (.*)', stack)
        if not innermost:
            return f"Rank {rank} did not say where it was."
        file, line, function = innermost.groups()
        if not re.search("torch/distributed/|deepspeed/comm/", file):
            return f"Rank {rank} was in {function} ({Path(file).name}, line {line})."
    return "Every rank was waiting for another."


def _raised_record(plan: Plan, error: RankFailure) -> Record:
    status = error["status"]
    message = error["message"]
    if status == "bad_input":
        raise BadInput(message)
    return _failure_record(
        plan,
        status,
        f"Rank {error['rank']}: {message}" if status == "crashed" else message,
        error["details"],
        raised=_as_sentence(message),
        raised_in=error["raised_in"],
        origin=error["origin"],
        ran_out=error["ran_out"],
        failed_step=error["step"],
        failed_rank=error["rank"],
        patches=error["patches"],
    )


def _logs(folder: Path) -> str:
    return "".join(log.read_text(errors="replace") for log in folder.glob("log*"))


def _failure_record(plan: Plan, status: str, message: str, details: str = "", **facts: Any) -> Record:
    return plan.record(status, error=_as_sentence(message), traceback=scrub(details), **facts)


def _as_sentence(message: str) -> str:
    message = " ".join(scrub(message).split())
    message += "" if message.endswith((".", "!", "?")) else "."
    return message if len(message) <= MESSAGE_LIMIT else message[:MESSAGE_LIMIT] + "..."
