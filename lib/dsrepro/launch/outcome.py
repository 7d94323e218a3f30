"""Reads what the ranks of an ended job left behind."""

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
from dsrepro.system.cache import cache_root
from dsrepro.system.errors import BadInput, DiskFull
from dsrepro.system.privacy import scrub
from dsrepro.values.record import Record
from dsrepro.values.recording import read_journals

MESSAGE_LIMIT, LOG_LIMIT = 600, 4000
FULL_BELOW = 1 << 16
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|DistNetworkError")
_OUR_FRAME = re.compile(r'^ *File ".*/dsrepro/(worker|launch)/.*\n', re.MULTILINE)
_BUILDING = re.compile("/op_builder/|/cpp_extension.py")
_IN_TRAINING_LIBRARY = re.compile(r'\A[^"]*"[^"]*/(torch|deepspeed)/')
_AWAITS_TURN = re.compile(r'\A[^"]*"[^"]*worker/loop/steps.py", line \d+ in turn\b')


def collect(plan: Plan, folder: Path, timed_out: bool) -> Record:
    try:
        results = [folder / f"rank{rank}.json" for rank in range(plan.job.processes)]
        is_recorded = plan.job.replay and not plan.job.script
        awaited = [*results, folder / WITNESS_FILE] if is_recorded else results
        # Listing the folder makes NFS look again.
        if not set(awaited) <= set(folder.glob("*")):
            return replace(_failure(plan, folder, timed_out), journals=read_journals(folder))
        raw = [json.loads(path.read_text()) for path in results]
        told: WitnessFile | None = json.loads((folder / WITNESS_FILE).read_text()) if is_recorded else None
        if told:
            _add_recordings(raw, folder, told)
        raw[0]["provenance"] |= {"processor": devices.processor()[0], "cores": devices.cores()}
        if nodes := len(list(folder.glob("node*.json"))):
            raw[0]["provenance"]["nodes"] = nodes
        return plan.record("finished", raw=raw, ran_out=bool(told and told["ran_out"]))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _add_recordings(raw: list[dict[str, Any]], folder: Path, told: WitnessFile) -> None:
    for rank, result in enumerate(raw):
        result["recording"] = read_lines(folder, rank)
    raw[0]["witnessed"] = told["witnessed"]
    raw[0]["patches"] |= told["patches"]


def _failure(plan: Plan, folder: Path, timed_out: bool) -> Record:
    """Names the rank that failed first: the others fail only because it has gone."""
    errors: list[RankFailure] = sorted(
        (json.loads(path.read_text()) for path in folder.glob("error*.json")), key=itemgetter("time")
    )
    _raise_disk_fault(folder, errors)
    own = [error for error in errors if not _LOST_PEER.search(error["message"])]
    killed, by = json.loads((folder / "killed").read_text()) if (folder / "killed").exists() else (-1, "")
    timed_out = timed_out or (folder / "timed_out").exists()
    if by and not timed_out and all(error["rank"] != killed for error in own):
        return _killed(plan, folder, killed, by)
    if timed_out and not own:
        return _timed_out(plan, folder)
    if own:
        return _raised(plan, own[0])
    if errors:
        lost = "A node was lost." if any(folder.glob("node*.json")) else "The ranks lost each other."
        return _failed(plan, "cannot_test", f"{lost} {errors[0]['message']}")
    # This says nothing about the release: a launcher or a scheduler has failed, or was stopped.
    last = " ".join(_logs(folder).strip().splitlines()[-2:])
    return _failed(plan, "cannot_test", f"The ranks ended without a result or an error. {last}")


def _killed(plan: Plan, folder: Path, rank: int, by: str) -> Record:
    message = f"Rank {rank} was killed by {by}."
    if by == "SIGKILL":
        message += " That usually means that the machine ran out of memory."
    if by in _FROM_OUTSIDE:
        return _failed(plan, "crashed", message, ran_out=True, origin="machine", failed_rank=rank)
    return _failed(plan, "crashed", message, scrub(_logs(folder))[-LOG_LIMIT:], failed_rank=rank)


def _timed_out(plan: Plan, folder: Path) -> Record:
    stacks = [folder / f"stack{rank}" for rank in range(plan.job.processes)]
    texts = [stack.read_text(errors="replace") if stack.exists() else "" for stack in stacks]
    details = "".join(f"Rank {rank}: {_OUR_FRAME.sub('', text)}\n" for rank, text in enumerate(texts) if text)
    stopped, advice = (
        f"Stopped at the time limit of {plan.run.time_limit:g} s.",
        "Raise the limit if it needs more.",
    )
    if all(_AWAITS_TURN.search(text) for text in texts):
        return _failed(
            plan, "cannot_test", f"{stopped} It was waiting for another arm's step. {advice}", ran_out=True
        )
    if any(_BUILDING.search(text) for text in texts):
        message = f"{stopped} A kernel was being built. {advice}"
        return _failed(plan, "cannot_test", message, ran_out=True, origin="machine")
    all_idle = all((folder / f"idle{rank}").exists() for rank in range(len(texts)))
    if all_idle and all(map(_IN_TRAINING_LIBRARY.search, texts)) and "/deepspeed/" in details:
        message = f"{stopped} The ranks are deadlocked: all were waiting, and none used the processor."
        return _failed(plan, "crashed", message, details, ran_out=True, raised_in="deepspeed")
    return _failed(plan, "crashed", f"{stopped} {_stuck(texts)} {advice}", details, ran_out=True)


def _logs(folder: Path) -> str:
    return "".join(log.read_text(errors="replace") for log in folder.glob("log*"))


def _raised(plan: Plan, error: RankFailure) -> Record:
    status, message = error["status"], error["message"]
    if status == "bad_input":
        raise BadInput(message)
    return _failed(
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


def _failed(plan: Plan, status: str, message: str, details: str = "", **facts: Any) -> Record:
    return plan.record(status, error=_as_sentence(message), traceback=scrub(details), **facts)


def _as_sentence(message: str) -> str:
    message = " ".join(scrub(message).split())
    message += "" if message.endswith((".", "!", "?")) else "."
    return message if len(message) <= MESSAGE_LIMIT else message[:MESSAGE_LIMIT] + "..."


def _stuck(stacks: list[str]) -> str:
    """Where the first rank was that was not waiting for the others."""
    for rank, stack in enumerate(stacks):
        if not (innermost := re.search(r'File "(.*)", line (\d+) in (.*)', stack)):
            return f"Rank {rank} did not say where it was."
        file, line, function = innermost.groups()
        if not re.search("torch/distributed/|deepspeed/comm/", file):
            return f"Rank {rank} was in {function} ({Path(file).name}, line {line})."
    return "Every rank was waiting for another."


def _raise_disk_fault(folder: Path, errors: list[RankFailure]) -> None:
    for error in errors:
        if code := error["disk_errno"]:
            raise DiskFull.under(cache_root(), code)
    # A rank that cannot write cannot say why it failed.
    if folder.exists() and shutil.disk_usage(folder).free < FULL_BELOW:
        raise DiskFull.under(cache_root())
